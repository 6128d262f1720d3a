"""The distance between two columns, against what is known of their distributions."""

import datetime
import math
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import shardwright
from shardwright.report.drift import Shards, check_drift, drift, sketches_of
from tests.support.datasets import flip_bit, numbered, write_dataset

DAY = datetime.date(2026, 3, 1)


def distance(first, second):
    one, other = (sketches_of(pa.table({"c": each}).to_batches(7000))["c"] for each in (first, second))
    assert drift(one, other) == drift(other, one)
    return drift(one, other)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (["a", "b"], ["b", "a", "a", "b"], 0),
        (["a", "b"], ["A", "B"], 1),
        (["a", "a", "a", "b"], ["a", "b", "b", "b"], 0.5),
        (pa.array(["a", "b"]).dictionary_encode(), pa.array(["b", "a"]).dictionary_encode(), 0),
        ([b"x" * 200], [b"x" * 900], 1),
        ([True, False], [True, True], 0.5),
        ([1.0, 2.0], [100.0, 200.0], 1),
        ([1, 2], [1.0, 2.0], 0),
        ([1.0, 1.0, 1.0, None], [1.0], 0.25),
        ([1.0, math.inf], [1.0], 0.5),
        (pa.array([None], pa.int64()), [1], 1),
        (pa.array([None], pa.string()), pa.array([None], pa.string()), 0),
        ([[1], [1]], [[1], [1, 1]], 0.5),
        ([[["a"]], [["b"]]], [[["a"]], [["a"]]], 0.5),
        ([DAY], [DAY + datetime.timedelta(1)], 1),
        ([DAY], [datetime.datetime(2026, 3, 1)], 0),
        (list(range(0, 50, 2)), list(range(1, 50, 2)), 1),
    ],
)
def test_small_columns_give_the_exact_distance(first, second, expected):
    assert distance(first, second) == expected


@pytest.mark.parametrize("shift", [0, 0.5, 2])
def test_two_normal_distributions_give_their_known_distance(shift):
    random = np.random.default_rng(0)
    found = distance(random.normal(size=120_000), random.normal(shift, size=40_000))
    assert found == pytest.approx(math.erf(shift / 2 / math.sqrt(2)), abs=0.02)


def test_values_that_never_repeat_are_no_drift():
    first, second = ([f"{n:08x}" for n in range(start, 20_000, 2)] for start in (0, 1))
    assert distance(first, second) < 0.01


@pytest.mark.parametrize("spelled", ["{:05}".format, "{:0200}".format, lambda n: n % 2000 * 2 + n // 2000])
@pytest.mark.parametrize("replaced", [0, 0.4, 1])
def test_a_catalogue_that_changes_among_its_rare_values_has_drifted(spelled, replaced):
    first, second = np.random.default_rng(0).integers(2000, size=(2, 20_000))
    second[second < replaced * 2000] += 2000
    found = distance(*([spelled(n) for n in each.tolist()] for each in (first, second)))
    assert found == pytest.approx(replaced, abs=0.04)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: flip_bit(path, path.stat().st_size - 5), "record 8 .* fails the CRC"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "record 8 .* cut short"),
        (lambda path: path.unlink(), "record 0 .* missing"),
    ],
)
def test_drift_is_not_measured_from_a_damaged_dataset(tmp_path, damage, message):
    today, earlier = (shardwright.load(write_dataset(tmp_path / n, {"train": numbered(9)})) for n in "ab")
    shards = Shards(today.schema, {"train": today.splits["train"].filepaths}, False, True)
    check_drift(shards, str(tmp_path / "b"), {}, 0.5)
    damage(Path(earlier.splits["train"].filepaths[0]))
    with pytest.raises(shardwright.DatasetError, match=message):
        check_drift(shards, str(tmp_path / "b"), {}, 0.5)
