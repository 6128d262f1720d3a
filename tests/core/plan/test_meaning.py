"""Steps that are right alone must be right together."""

import json
import subprocess
import sys
from collections import Counter

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import shardwright
from shardwright import UsageError
from shardwright.plan import scan
from shardwright.steps import Fault, Feature, Step, with_features
from shardwright.transforms import Apply, ToTable, WriteDataset
from tests.support.jobs import TRIPS, files_in, rows_in, write_csv
from tests.support.pipelines import pipeline
from tests.support.steps import run_steps

SPLIT = {"split": "train=1,test=1"}
RARE = "vocabulary: {columns: user, min_count: 2}"
USERS = {"user": ["a", "a", "c", "b"], "n": [1, 2, 3, 4]}


class Thrice(Step):
    def schema(self, schema):
        return with_features(schema, Feature("crop", "int64"))

    def apply(self, rows):
        yield rows.repeat(np.full(len(rows), 3)).with_columns({"crop": pa.array([0, 1, 2] * len(rows))})


class Lower(Step):
    def apply(self, rows):
        yield rows.with_columns({"user": pc.utf8_lower(rows.columns["user"])})


def crops(row):
    return [row | {"crop": crop} for crop in range(3)]


def in_both(folder, name):
    train, test = ({row[name] for row in rows_in(folder, split)} for split in ("train", "test"))
    assert train and test
    return train & test


def test_unknown_keys_stay_apart():
    assert run_steps(USERS, RARE, "group: user").rows == [
        {"user": 2, "n": [1, 2]},
        {"user": 1, "n": [3]},
        {"user": 1, "n": [4]},
    ]
    assert run_steps(USERS, RARE, "dedup: user").column("n") == [1, 3, 4]
    assert run_steps(USERS, RARE, "drop: n", "dedup: {}").column("user") == [2, 1, 1]


def test_an_order_and_a_sample_go_by_the_values_before_a_fit():
    table = USERS | {"k": [0] * 4}
    assert run_steps(table, RARE, "group: {by: k, order_by: user}").column("n") == [[1, 2, 4, 3]]
    many, sample = {"user": [f"u{n}" for n in range(99)], "n": range(99)}, "sample: {rate: 0.5, key: user}"
    assert run_steps(many, RARE, sample).column("n") == run_steps(many, sample).column("n")


def test_lists_of_encoded_values_are_compared_as_they_were():
    table = {"k": [1, 2, 3], "user": ["b", "c", "b"]}
    steps = ["hash: {columns: user, buckets: 1}", "group: k", "dedup: user"]
    assert run_steps(table, *steps).rows == [{"k": 1, "user": [0]}, {"k": 2, "user": [0]}]


@pytest.mark.parametrize("between", ["derive: {user: user + 1}", Thrice()])
def test_a_key_that_is_computed_from_ids_is_refused(between):
    with pytest.raises(
        UsageError, match=r"computes from what vocabulary has encoded.*Move vocabulary after dedup"
    ):
        run_steps(USERS, RARE, between, "dedup: {}")


@pytest.mark.parametrize(
    ("chain", "fit", "options"),
    [
        (["derive: {user: lower(user)}", "group: user"], "vocabulary: item", SPLIT),
        (["derive: {v: v / 100}"], "vocabulary: item", {"split_where": "test: v >= 0.9"}),
        (["group: {by: user, first: v}"], "vocabulary: item", {"split_where": "test: v >= 10"}),
        (["group: user", "derive: {n: len(v)}"], "vocabulary: item", {"split_where": "test: n > 5"}),
        (["group: user", "derive: {v: 'v[:1]'}"], "vocabulary: item", {"split_where": "test: v > 50"}),
        (["where: v % 3 = 0"], "vocabulary: item", SPLIT | {"stratify": "user"}),
    ],
)
def test_a_fit_changes_no_split_wherever_it_stands(chain, fit, options):
    table = {"user": [f"{'uU'[v % 2]}{v // 2 % 9}" for v in range(100)], "item": ["x"] * 100, "v": range(100)}
    plain = run_steps(table, *chain, **options)
    assert set(plain.splits) == {"train", "test"}
    for at in (0, len(chain)):
        fitted = run_steps(table, *chain[:at], fit, *chain[at:], **options)
        assert (fitted.column("v"), fitted.splits) == (plain.column("v"), plain.splits)


def test_a_step_of_ones_own_after_a_fit_is_stopped_only_if_it_changes_a_key():
    options, table = SPLIT | {"split_key": "user"}, {"user": list("abcdef"), "item": ["x"] * 6}
    fitted = run_steps(table, "vocabulary: {columns: item, fit_on: all}", Lower(), **options)
    assert fitted.splits == run_steps(table, **options).splits
    with pytest.raises(
        UsageError, match=r"lower changes 'user', which decides the splits.*before vocabulary"
    ):
        run_steps(
            table | {"user": list("abcdEF")}, "vocabulary: {columns: item, fit_on: all}", Lower(), **options
        )


@pytest.mark.parametrize(
    "options",
    [
        {"map": crops},
        {"map": crops, "steps": ["dedup: {}", "standardize: crop"]},
        {"map": crops, "stratify": "crop"},
        {"steps": [Thrice()]},
    ],
)
def test_the_rows_that_are_made_of_one_row_share_a_split(tmp_path, options):
    shardwright.convert(pa.table({"doc": range(200)}), tmp_path, **SPLIT, **options)
    assert in_both(tmp_path, "doc") == set()


def test_so_do_those_made_of_a_pipelines_own_element(tmp_path):
    with pipeline() as running:
        table = running | beam.Create([{"doc": doc} for doc in range(50)]) | ToTable()
        _ = table | Apply(Thrice()) | WriteDataset(tmp_path, **SPLIT)
    assert in_both(tmp_path, "doc") == set()


def test_a_row_with_no_sibling_goes_where_it_would_with_no_map(tmp_path):
    table = pa.table({"doc": range(100)})
    shardwright.convert(table, tmp_path / "plain", **SPLIT)
    shardwright.convert(table, tmp_path / "mapped", map=lambda row: [row] * (1 + row["doc"] % 2), **SPLIT)
    plain, mapped = ({row["doc"] for row in rows_in(tmp_path / name, "test")} for name in ("plain", "mapped"))
    assert plain == mapped


@pytest.mark.parametrize("schema", [None, {"features": {"c": "string", "y": "int64"}}])
def test_a_map_runs_once_for_each_row(tmp_path, schema):
    def noted(row, path=tmp_path / "calls"):
        with open(path, "a") as calls:
            calls.write(".")
        return row

    rows = [{"c": f"c{i % 7}", "y": i % 2} for i in range(200)]
    options = SPLIT | {"map": noted, "steps": ["vocabulary: c"], "stratify": "y", "workers": 1}
    shardwright.convert(rows, tmp_path / "out", schema=schema, **options)
    assert (tmp_path / "calls").stat().st_size == 200


def test_a_held_row_that_turns_out_bad_is_reported_as_the_file_has_it(tmp_path, monkeypatch):
    class NoSevens(Step):
        def apply(self, rows):
            sevens = np.flatnonzero(rows.columns["n"].to_numpy() % 7 == 0)
            yield rows.reject(dict.fromkeys(sevens.tolist(), Fault("seven")))

    source = write_csv(tmp_path / "t.csv", [{"n": n, "text": f"t{n}"} for n in range(1, 200)])
    options = {"map": lambda row: row | {"x": 1 // (row["n"] % 50)}, "max_rejects": 99}
    shardwright.convert(source, tmp_path / "whole", steps=[NoSevens()], **options)
    rejects = [json.loads(line) for line in (tmp_path / "whole/rejects.jsonl").read_text().splitlines()]
    bad = [n for n in range(1, 200) if n % 7 == 0 or n % 50 == 0]
    assert [(each["line"], each["raw"]) for each in rejects] == [(n + 1, f"{n},t{n}") for n in bad]
    assert Counter(each["reason"] for each in rejects)["seven"] == 28
    monkeypatch.setattr(scan, "HELD_CHUNK_BYTES", 1)
    shardwright.convert(source, tmp_path / "cut", steps=[NoSevens()], **options)
    assert files_in(tmp_path / "cut") == files_in(tmp_path / "whole")


def test_a_step_may_have_attributes_of_any_name():
    class Tag(Step):
        groups, summarize, told = ("a", "b"), len, None

        def apply(self, rows):
            yield rows

    assert run_steps({"x": [1]}, Tag()).rows == [{"x": 1}]


def test_sql_with_one_worker_exits_cleanly(tmp_path):
    job = f"import shardwright; shardwright.convert({str(TRIPS)!r}, 'out', where='fare > 1', workers=1)"
    assert subprocess.run([sys.executable, "-c", job], cwd=tmp_path).returncode == 0
