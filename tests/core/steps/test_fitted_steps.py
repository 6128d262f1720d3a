"""vocabulary, hash, standardize and bucketize, against plain Python, NumPy and Keras."""

import math
import pickle
import statistics
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright.errors import UsageError
from shardwright.plan.plan import plan_of
from shardwright.records.frames import masked_crc
from shardwright.steps import Vocabulary
from shardwright.steps.fitted import numbers as numeric
from shardwright.steps.fitted.stored_fit import Content
from shardwright.steps.fitted.tokens import Lookup, from_lines, to_lines
from shardwright.steps.registry import parse_steps
from shardwright.writing.options import WriteOptions
from tests.support.steps import run_steps

NAN, INF = math.nan, math.inf
AWKWARD = [b"", b"a\nb", b"\r", b"\r\n", b"%0A", b"%", b"\xff\xfe", b"\x00", b"[UNK]", b" ", b"%250A"]


def figures(stepped, name="x"):
    return stepped.operator.fit.columns[name]


def tokens_in(stepped, name="x"):
    return from_lines(stepped.operator.files()[figures(stepped, name)["file"]]).to_pylist()


def ranked(tokens, min_count=1):
    found = Counter(token for token in tokens if token is not None)
    return sorted((t for t in found if found[t] >= min_count), key=lambda t: (found[t], t), reverse=True)


@settings(max_examples=40)
@given(
    st.lists(st.none() | st.sampled_from(AWKWARD) | st.binary(max_size=2), min_size=1, max_size=40),
    st.integers(1, 3),
    st.none() | st.integers(1, 6),
    st.integers(3, 40),
    st.booleans(),
)
def test_a_vocabulary_is_exact_and_loses_no_token(tokens, min_count, max_size, chunk_rows, is_coded):
    column = pa.array(tokens, pa.binary())
    step = {"vocabulary": {"columns": "x", "min_count": min_count, "max_size": max_size}}
    table = {"x": column.dictionary_encode() if is_coded else column}
    stepped = run_steps(table, step, chunk_rows=chunk_rows, schema={"x": "bytes"})
    expected = ranked(tokens, min_count)[:max_size]
    assert tokens_in(stepped) == expected
    ids = {None: None} | {token: id for id, token in enumerate(expected, 2)}
    assert stepped.column("x") == [ids.get(token, 1) for token in tokens]


def test_counts_that_are_added_up_and_pruned_on_the_way_stay_exact(monkeypatch):
    monkeypatch.setattr("shardwright.steps.fitted.tokens._FEW", 4)
    tokens = [b"%d" % n for n in np.random.default_rng(0).zipf(1.2, 3000) % 700]
    for max_size in (None, 5, 300):
        step = {"vocabulary": {"columns": "x", "max_size": max_size}}
        assert tokens_in(run_steps({"x": tokens}, step, chunk_rows=100)) == ranked(tokens)[:max_size]


def test_the_token_file_escapes_only_what_it_must():
    assert (
        to_lines(pa.array([b"caf\xc3\xa9", b"", b"5%\r\n"], pa.large_binary()))
        == b"caf\xc3\xa9\n\n5%25%0D%0A\n"
    )
    assert to_lines(pa.array([], pa.large_binary())) == b""


def test_tokens_with_one_crc_keep_their_own_ids():
    first, second, third = (bytes(a ^ b for a, b in zip(b"shardwright", mask.ljust(11, b"\0"), strict=True))
        for mask in (b"", b"\xf1\x76\xec\x05\x01", b"\0\xf1\x76\xec\x05\x01"))  # fmt: skip
    assert masked_crc(first) == masked_crc(second) == masked_crc(third)
    lookup = Lookup(Content.of(to_lines(pa.array([b"a", second, first], pa.large_binary()))))
    tokens = [first, second, third, b"a"]
    step = Vocabulary("x")
    assert step.many(lookup, pa.array(tokens)).to_pylist() == [4, 3, 1, 2]
    assert [step.one(lookup, token) for token in tokens] == [4, 3, 1, 2]


def test_a_large_vocabulary_travels_as_a_file_that_is_read_once(tmp_path):
    path = tmp_path / "tokens"
    lines = b"".join(b"token %d\n" % n for n in range(20_000))
    pickled = pickle.dumps(Lookup(Content.of(lines, lambda data: (path.write_bytes(data), str(path))[1])))
    assert len(pickled) < 1000
    assert Vocabulary("x").one(pickle.loads(pickled), "token 7") == 9
    path.unlink()
    assert Vocabulary("x").one(pickle.loads(pickled), "token 19999") == 20_001


def test_integers_tie_as_their_digits_and_keep_all_of_them():
    numbers = [-1, 10, 100, 9, 2**62, 2**62 + 1]
    stepped = run_steps({"x": numbers}, "vocabulary: x")
    assert tokens_in(stepped) == [b"%d" % n for n in (9, 2**62 + 1, 2**62, 100, 10, -1)]
    assert stepped.column("x") == [7, 6, 5, 2, 4, 3]


def test_lists_keep_their_shape_and_may_share_a_vocabulary():
    table = {"seen": [["a", "b", "a"], [], None], "item": ["c", "a", None], "deep": [[["b"], []], None, []]}
    stepped = run_steps(table, {"vocabulary": {"columns": "*", "shared": True}})
    assert stepped.rows == [
        {"seen": [2, 3, 2], "item": 4, "deep": [[3], []]},
        {"seen": [], "item": 2, "deep": None},
        {"seen": None, "item": None, "deep": []},
    ]
    assert len(stepped.operator.files()) == 2


def test_weighted_tokens_keep_their_weights():
    schema = {"x": {"type": "string", "separator": "|", "weight_separator": ":"}}
    stepped = run_steps({"x": ["a:0.5|b:2", "b:1"]}, "vocabulary: x", schema=schema)
    assert stepped.rows == [{"x/key": [3, 2], "x/value": [0.5, 2]}, {"x/key": [2], "x/value": [1]}]


def test_only_train_is_fitted_and_each_splits_unknowns_are_counted():
    table = {
        "x": [["a", "a"], ["b"], ["b", "c", "c", "c"], None],
        "n": [1, 3, 1000, None],
        "part": ["train", "train", "test", "test"],
    }
    stepped = run_steps(table, "standardize: n", "vocabulary: x", split_column="part", chunk_rows=3)
    assert stepped.column("x") == [[2, 2], [3], [3, 1, 1, 1], None]
    assert stepped.column("n") == [-1, 1, 998, None]
    remarks = stepped.operator.remarks(stepped.account.steps[1])
    assert remarks == ["x: 2 tokens; unknown in test 75.00%, train 0%"]
    for split, expected in (("test", [b"c", b"b"]), ("all", [b"c", b"b", b"a"])):
        step = {"vocabulary": {"columns": "x", "fit_on": split}}
        assert tokens_in(run_steps(table, step, split_column="part")) == expected


def test_a_job_with_no_train_split_says_what_to_do():
    with pytest.raises(UsageError, match=r"splits with rows are: 'a'.*`fit_on`.*--fitted"):
        run_steps({"x": ["a"]}, "vocabulary: x", split_column="x")


def test_steps_on_different_columns_share_a_pass_and_those_with_nothing_to_fit_take_none():
    steps = parse_steps(
        [
            'vocabulary: "C*"',
            'standardize: "I*"',
            "bucketize: {columns: price, buckets: 4}",
            "bucketize: {columns: age, boundaries: [18]}",
            "hash: {columns: user, buckets: 9}",
        ]
    )
    assert plan_of(steps, WriteOptions()).input_reads == 2


FINITE = st.floats(allow_nan=False, allow_infinity=False)


@settings(max_examples=60)
@given(
    st.lists(FINITE | st.floats(-10, 10) | st.floats(1e9, 1e9 + 1), min_size=1, max_size=30),
    st.integers(2, 30),
)
def test_the_mean_and_the_deviation_are_exact_whatever_the_chunks(numbers, chunk_rows):
    found = figures(run_steps({"x": numbers}, "standardize: x", chunk_rows=chunk_rows))
    mean, deviation = statistics.mean(numbers), statistics.pstdev(numbers)
    assert (found["mean"], found["deviation"]) == (mean, deviation * (deviation > abs(mean) * 2**-48))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1.0, NAN, 3.0, INF, -INF, None], [-1, None, 1, None, None, None]),
        ([0.1] * 7, [0] * 7),
        ([0.3, 0.1 + 0.2], [-(2.0**-54), 0]),
        ([2**40, 2**40 + 2], [-1, 1]),
        ([True, False], [1, -1]),
        (pa.array([None, None], pa.int64()), [None, None]),
        ([[1, 3], [], None], [[-1, 1], [], None]),
    ],
)
def test_the_stated_results_of_standardize(values, expected):
    np.testing.assert_equal(run_steps({"x": values}, "standardize: x").column("x"), expected)


def test_the_logarithm_keeps_the_sign_and_long_batches_stay_exact():
    numbers = np.random.default_rng(0).integers(-(2**45), 2**46, 70_000)
    scaled = np.sign(numbers) * np.log1p(np.abs(numbers))
    stepped = run_steps({"x": numbers}, "standardize: {columns: x, log: true}", chunk_rows=10**6)
    np.testing.assert_allclose(stepped.column("x"), (scaled - scaled.mean()) / scaled.std(), atol=1e-12)


@pytest.mark.parametrize(
    ("values", "boundaries", "expected"),
    [
        (list(range(1, 17)), [5, 9, 13], [n // 4 for n in range(16)]),
        ([0] * 6 + [1, 2], [1, 2], [0] * 6 + [1, 2]),
        ([5] * 20 + [1, 2, 6, 7, 8, 9], [5, 6, 8], [1] * 20 + [0, 0, 2, 2, 3, 3]),
        ([-0.0, 0.0, NAN, INF, -INF, None], [], [0, 0, None, 0, 0, None]),
        ([NAN, None], [], [None, None]),
        ([2**40 + n for n in range(4)], [2**40 + n for n in (1, 2, 3)], [0, 1, 2, 3]),
    ],
)
def test_the_stated_results_of_bucketize(values, boundaries, expected):
    stepped = run_steps({"x": values}, "bucketize: {columns: x, buckets: 4}", chunk_rows=3)
    assert figures(stepped)["boundaries"] == boundaries
    assert stepped.column("x") == expected
    assert bool(stepped.operator.remarks({})) == (len(boundaries) < 3)


def test_quantiles_of_more_values_than_bins_are_close_and_the_same_for_any_chunks(monkeypatch):
    monkeypatch.setattr(numeric, "MOST_BINS", 1024)
    rng = np.random.default_rng(0)
    for numbers in (rng.standard_normal(8000), 1.7e15 + rng.random(8000) * 1e9):
        step = "bucketize: {columns: x, buckets: 10}"
        found = [
            figures(run_steps({"x": numbers}, step, chunk_rows=n))["boundaries"] for n in (300, 1900, 8000)
        ]
        assert found[0] == found[1] == found[2] != np.sort(numbers)[800::800].tolist()
        np.testing.assert_allclose(
            np.sort(numbers).searchsorted(found[0]) / 8000, np.arange(1, 10) / 10, atol=0.01
        )


def test_the_hash_is_permanent_and_takes_an_integer_as_its_digits():
    table = {"x": ["7", "", None], "n": [7, None, -1], "many": [["7", ""], [], None]}
    rows = run_steps(table, "hash: {columns: '*', buckets: 1000}").rows
    seven, empty, minus = ((masked_crc(t) * 0x9E3779B1 % 2**32) * 1000 // 2**32 for t in (b"7", b"", b"-1"))
    assert rows == [
        {"x": seven, "n": seven, "many": [seven, empty]},
        {"x": empty, "n": None, "many": []},
        {"x": None, "n": minus, "many": None},
    ]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("vocabulary: price", "'price' is float32, and the step takes string, bytes, int64"),
        ("standardize: city", "'city' is string"),
        ("vocabulary: citty", "Did you mean 'city'"),
        ("vocabulary: {columns: [city, id], shared: true}", "both integers and text"),
        ("hash: city", "it needs `buckets`"),
        ("bucketize: price", "either `buckets` or `boundaries`"),
        ("bucketize: {columns: price, boundaries: [2, 1]}", "greater than the one before"),
        ("bucketize: {columns: price, boundaries: [1, .nan]}", "finite numbers"),
    ],
)
def test_wrong_settings_are_refused(step, message):
    with pytest.raises(UsageError, match=message):
        run_steps({"price": [1.5], "city": ["a"], "id": [1]}, step)


def test_keras_agrees(tf):
    layers, rng = tf.keras.layers, np.random.default_rng(0)
    words = np.array([f"wörd{n}" for n in rng.zipf(1.5, 600) % 150])
    numbers = rng.lognormal(0, 1, 600).astype(np.float32)
    table = {"x": words, "z": numbers, "b": numbers, "part": ["train"] * 400 + ["test"] * 200}
    steps = "vocabulary: {columns: x, max_size: 30}", "standardize: z", "bucketize: {columns: b, buckets: 8}"
    stepped = run_steps(table, *steps, split_column="part", chunk_rows=70)

    lookup = layers.StringLookup(max_tokens=32, mask_token="")
    lookup.adapt(words[:400])
    assert stepped.column("x") == lookup(words).numpy().tolist()
    assert 1 in stepped.column("x")

    normalization = layers.Normalization(axis=None)
    normalization.adapt(numbers[:400])
    np.testing.assert_allclose(stepped.column("z"), np.ravel(normalization(numbers)), atol=1e-5)

    boundaries = figures(stepped, "b")["boundaries"]
    assert boundaries == np.quantile(numbers[:400], np.arange(1, 8) / 8, method="higher").tolist()
    assert stepped.column("b") == layers.Discretization(boundaries)(numbers).numpy().tolist()


@pytest.mark.parametrize("glob", ["*x", "*/x", "s?x"])
def test_a_fitter_sees_what_the_one_before_made_of_a_struct_that_its_glob_reaches_into(glob):
    table = {"s": [{"x": x} for x in (10, 20, 30, 40)]}
    stepped = run_steps(table, "standardize: s", {"bucketize": {"columns": glob, "buckets": 2}})
    assert stepped.column("s/x") == [0, 0, 1, 1]
