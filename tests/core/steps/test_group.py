"""The step `group`, judged by DuckDB's ordered lists."""

import datetime

import duckdb
import numpy as np
import pyarrow as pa
import pytest

from shardwright.errors import UsageError
from shardwright.shuffle import groups
from shardwright.steps import grouped
from tests.support.steps import run_steps

SPLIT = {"split": "train=1,test=1"}


def events(count, users, seed=0):
    rng = np.random.default_rng(seed)
    start = datetime.datetime(2026, 3, 1, tzinfo=datetime.UTC)
    return pa.table(
        {
            "n": np.arange(count),
            "user": [f"u{user}" for user in rng.zipf(1.5, count) % users],
            "shop": rng.integers(0, 2, count),
            "time": [start + datetime.timedelta(hours=int(hour)) for hour in rng.integers(0, 20, count)],
            "price": rng.choice([0.1, -0.0, 0.0, 2.5, np.inf], count),
            "tags": [["a", "bc"][:length] for length in rng.integers(0, 3, count)],
            "home": pa.array(rng.integers(0, 9, count), mask=rng.random(count) < 0.3),
        }
    )


def by_first_event(rows):
    return sorted(rows, key=lambda row: row["n"])


@pytest.fixture(params=["whole", "thinned"])
def either_size(request, monkeypatch):
    if request.param == "thinned":
        monkeypatch.setattr(groups, "LOAD_BYTES", 1500)


@pytest.mark.parametrize(
    ("by", "order_by", "keep_last", "min_length", "chunk_rows"),
    [
        (["user"], [], None, 1, 1000),
        (["user"], ["time"], None, 3, 70),
        (["user", "shop"], ["price", "time"], 5, 2, 45),
        (["price"], ["user"], 1, 1, 100),
    ],
)
def test_lists_are_those_of_duckdb(either_size, by, order_by, keep_last, min_length, chunk_rows):
    table = events(300, 12)
    settings = {"by": by, "order_by": order_by, "keep_last": keep_last, "min_length": min_length}
    found = run_steps(table, {"group": settings | {"first": "home"}}, chunk_rows=chunk_rows)
    order = f"ORDER BY {', '.join([*order_by, 'n'])}"
    lists = [
        f"list({name} {order})[-{keep_last or 300}:] AS {name}"
        for name in table.column_names
        if name not in (*by, "home")
    ]
    query = f"""SELECT {", ".join([*by, *lists])}, first(home {order}) AS home FROM events
        GROUP BY {", ".join(by)} HAVING count(*) >= {min_length}"""
    expected = duckdb.from_arrow(table).query("events", query).to_arrow_table().to_pylist()
    assert by_first_event(found.rows) == by_first_event(expected)
    counts = found.account.steps[0]
    assert (counts["rows_in"], counts["rows_out"]) == (300, len(expected))
    assert counts["events"] == sum(len(row["n"]) for row in expected)


def test_types_and_remarks():
    table = {"k": [1, 1, 1, 2], "size": ["s", "l", "l", "s"], "xy": [[1, 2]] * 4}
    schema = {"size": {"names": ["s", "l"], "default": "s"}, "xy": {"type": "int64", "shape": [2]}}
    found = run_steps(table, "group: {by: k, keep_last: 2, min_length: 2}", schema=schema)
    assert found.rows == [{"k": 1, "size": [1, 1], "xy": [[1, 2], [1, 2]]}]
    shapes = {feature.name: (feature.shape, feature.names) for feature in found.scan.schema.features}
    assert shapes == {"k": ((), ()), "size": ((-1,), ("s", "l")), "xy": ((-1, 2), ())}
    assert found.remarks == [
        "2 events in 1 sequence",
        "keep_last shortened 1 sequence",
        "min_length left out 1 key",
    ]


def test_keys_whose_hashes_are_equal_stay_apart(monkeypatch, either_size):
    table, step = events(200, 9).drop_columns("home"), "group: {by: user, keep_last: 4}"
    expected = run_steps(table, step).rows
    monkeypatch.setattr(grouped, "key_hashes", lambda rows, _: np.zeros(len(rows), np.uint64))
    assert run_steps(table, step, chunk_rows=30).rows == expected


def test_a_gap_takes_the_default():
    found = run_steps({"k": [1, 1, 1], "x": [5, None, 7]}, "group: k", schema={"x": {"default": -1}})
    assert found.rows == [{"k": 1, "x": [5, -1, 7]}]


def test_a_row_with_a_gap_or_without_a_key_is_bad_as_a_whole(either_size):
    table = {
        "k": ["a", None, "a", "a", None, "a", *["a"] * 100],
        "t": [1, 2, 3, None, 5, 6, *[0] * 100],
        "x": [10, 20, None, 40, None, 60, *[0] * 100],
    }
    found = run_steps(table, "group: {by: k, order_by: t, keep_last: 2}", chunk_rows=25)
    assert found.rows == [{"k": "a", "t": [1, 6], "x": [10, 60]}]
    assert [error.partition(". ")[0] for error in found.errors] == [
        "input, row 2, column 'k': the row has no key to group by",
        "input, row 3, column 'x': a missing value would put the lists of `group` out of step",
        "input, row 4, column 't': the row has no value to order by",
        "input, row 5, column 'k': the row has no key to group by",
    ]
    assert all("`default`" in error for error in found.errors)


@pytest.mark.parametrize(("limit", "value"), [("MOST_EVENTS", 50), ("MAX_RECORD_BYTES", 50 * 8)])
def test_a_group_past_a_limit_is_a_bad_row_that_names_its_key(either_size, monkeypatch, limit, value):
    monkeypatch.setattr(grouped, limit, value)
    table = {"k": ["fits"] * 50 + ["one more"] * 51 + ["robot"] * 400, "x": np.arange(501)}
    found = run_steps(table, "group: {by: k, min_length: 45}", chunk_rows=40)
    assert found.rows == [{"k": "fits", "x": list(range(50))}]
    assert len(found.errors) == 2
    assert "row 51" in found.errors[0] and "k = 'one more'" in found.errors[0]
    assert (
        "row 102" in found.errors[1] and "k = 'robot'" in found.errors[1] and "keep_last" in found.errors[1]
    )
    assert run_steps(table, "group: {by: k, keep_last: 50}", chunk_rows=40).errors == []


def test_a_giant_group_is_never_held_whole(monkeypatch):
    monkeypatch.setattr(groups, "LOAD_BYTES", 20_000)
    sizes, histories = [], grouped._Grouping._histories
    monkeypatch.setattr(
        grouped._Grouping, "_histories", lambda self, rows: sizes.append(len(rows)) or histories(self, rows)
    )
    table = {"k": np.zeros(20_000, int), "t": np.arange(20_000)[::-1]}
    found = run_steps(table, "group: {by: k, order_by: t, keep_last: 3}", chunk_rows=500)
    assert found.rows == [{"k": 0, "t": [19_997, 19_998, 19_999]}]
    assert max(sizes) < 2000


def test_the_split_key_is_the_groups():
    table = events(300, 40).drop_columns("home")
    plain = run_steps(table, split_key="user", **SPLIT)
    found = run_steps(table, "group: user", **SPLIT)
    assert sorted(zip(found.column("user"), found.splits, strict=True)) == sorted(
        set(zip(plain.column("user"), plain.splits, strict=True))
    )


@pytest.mark.parametrize("options", [{"split_column": "part"}, {"split_where": "test: t >= 3"}])
def test_a_column_that_becomes_a_list_assigns_the_events(options):
    table = {"k": [1, 1, 2, 1], "t": [1, 2, 3, 4], "part": ["train", "train", "test", "test"]}
    found = run_steps(table, "group: k", "drop: part", **options)
    assert found.rows == [{"k": 1, "t": [1, 2]}, {"k": 2, "t": [3]}, {"k": 1, "t": [4]}]
    assert found.splits == ["train", "test", "test"]


def test_before_or_after_a_vocabulary():
    table = events(200, 9).select(["user", "shop", "time"])
    steps = ["vocabulary: shop", "group: {by: user, order_by: time}"]
    found = run_steps(table, *steps, chunk_rows=60)
    assert found.rows == run_steps(table, *reversed(steps), chunk_rows=60).rows
    assert {id for ids in found.column("shop") for id in ids} == {2, 3}


@pytest.mark.parametrize(
    ("before", "options"), [(["vocabulary: shop"], {}), ([], {"split_where": "late: n >= 250"})]
)
def test_events_that_are_assigned_before_the_group_go_by_its_key(before, options):
    table = events(300, 40).drop_columns("home")
    found = run_steps(table, *before, "group: user", **SPLIT, **options)
    users = [user for user, split in zip(found.column("user"), found.splits, strict=True) if split != "late"]
    assert len(users) == len(set(users)) and {"train", "test"} <= set(found.splits)


def test_a_dropped_column_assigns_the_events_as_a_listed_one_does():
    table = {"k": [1, 1, 2], "t": [1, 2, 3], "part": ["train", "train", "test"]}
    assert run_steps(table, "drop: part", "group: k", split_column="part").splits == ["train", "test"]
    found = run_steps(table | {"k": [1, 2, 2]}, "drop: part", "group: k", split_column="part")
    assert found.rows == [{"k": 1, "t": [1]}, {"k": 2, "t": [2]}, {"k": 2, "t": [3]}]
    assert found.splits == ["train", "train", "test"]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("group: {order_by: time}", "it needs `by`"),
        ("group: {by: []}", "names no column"),
        ("group: usr", "Did you mean 'user'"),
        ("group: {by: user, order_by: tags}", "'tags' has several"),
        ("group: {by: user, keep_last: 2, min_length: 3}", "no row could be kept"),
    ],
)
def test_wrong_settings(step, message):
    with pytest.raises(UsageError, match=message):
        run_steps(events(5, 2), step)


def test_times_in_text_are_ordered_by_their_values():
    times = ["2026-03-01 10:00", "2026-03-01T9:05:00", "2026-03-01 10:30+02:00", "2/28/2026"]
    found = run_steps({"user": [1] * 4, "time": times}, "group: {by: user, order_by: time}")
    assert found.column("time") == [times[::-1]]
