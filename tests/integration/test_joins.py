"""Jobs of several tables. tests/laws/test_time.py judges the values that the steps add."""

import datetime
import json
import random
import re
from pathlib import Path

import apache_beam as beam
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwright
from shardwright import DataError, DatasetError, InputNotReadyError, UsageError
from shardwright.shuffle import groups
from shardwright.sources import model
from shardwright.steps import History, Join
from shardwright.steps.joined import future
from shardwright.steps.joined.events import Events
from shardwright.transforms import Apply, ToTable, WriteDataset
from tests.support.jobs import files_in, rows_in, write_csv
from tests.support.pipelines import pipeline
from tests.support.resuming import at_every_chunk, killed_at
from tests.support.steps import run_steps

COUNT = {"by": "user", "time": "ts", "values": {"n": "count"}}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parquet(name="other", **columns):
    pq.write_table(pa.table(columns), f"{name}.parquet")
    return f"{name}.parquet"


def convert(inputs, *steps, output="out", **options):
    return shardwright.convert(inputs, output, steps=steps, **{"shuffle": False, "workers": 1} | options)


@pytest.mark.parametrize("is_csv", [True, False])
def test_a_joined_column_is_served_by_the_rules_of_its_own_table(is_csv):
    ours, theirs = [{"id": 1, "d": ""}], [{"id": 1, "c": ""}]
    requests = [ours[0] | theirs[0]]
    if is_csv:
        theirs = str(write_csv(Path("theirs.csv"), theirs))
    else:
        ours = str(write_csv(Path("ours.csv"), ours))
    convert(ours, {"join": {"table": theirs, "by": "id"}}, {"vocabulary": "c"})
    stored, prepare = list(shardwright.load("out").rows("train")), shardwright.load("out").preprocessor()
    assert stored == [{"id": 1, "d": "", "c": None} if is_csv else {"id": 1, "d": None, "c": 2}]
    assert list(map(prepare, requests)) == prepare(pa.Table.from_pylist(requests)).to_pylist() == stored


def test_a_time_may_have_a_comma_in_its_name():
    rows = [{"user": 1, "t, s": n + 1, "n": n} for n in range(2)]
    convert([{"user": 1, "t, s": 1}, {"user": 1, "t, s": 2}], {"history": COUNT | {"time": {"t, s": "t, s"}}})
    assert list(rows_in("out")) == rows == list(map(shardwright.load("out").preprocessor(), rows))


def test_keys_match_by_value_and_times_across_spellings():
    noon = datetime.datetime(2026, 3, 14, 12)
    table = parquet(
        a=["42", "007", "1", "12", "5"],
        b=[1.0, 1.0, 23.0, 3.0, 1.0],
        code=["1.1", "x", "x", "x", "1.10"],
        at=pa.array([noon] * 5, pa.timestamp("ms")),
        v=list("abcde"),
    )
    ours = {
        "a": [42, 42, 7, 12, 5, None],
        "b": [1, 1, 1, 3, 1, 1],
        "code": ["1.1", "1.1", "x", "x", "1.1", "x"],
    }
    ours["ts"] = ["2026-3-14 7:00 -0500", "2026-03-14T11:59:59Z", *["2026-03-15 00:00:00"] * 4]
    join = {"table": table, "by": ["a", "b", "code"], "time": {"ts": "at"}}
    assert run_steps(ours, {"join": join}).column("v") == ["a", None, None, "d", None, None]


@pytest.mark.parametrize(("code", "key"), [("1.10", "1.1"), ("+44", "44"), ("1e3", "1000"), ("7.0", "7")])
def test_a_key_that_inference_would_make_another_text_is_refused(code, key):
    Path("codes.csv").write_text(f"user,ts\n{key},1\n{code},2\n")
    join = {"table": parquet(user=[key, code, "x"], v=[1, 2, 3]), "by": "user"}
    refusal = rf"codes.csv, line 3.* the key {key}, found '{re.escape(code)}'.*as string"
    with pytest.raises(DataError, match=refusal):
        convert("codes.csv", {"join": join})
    if code != "1.10":
        return
    with pytest.raises(DataError, match=refusal):
        convert("codes.csv", {"history": COUNT})
    with pytest.raises(DataError, match=refusal):
        run_steps({"id": [key]}, {"join": {"table": "codes.csv", "by": {"id": "user"}}})
    for type, found in (("string", [1, 2]), ("float64", [1, 1])):
        convert("codes.csv", {"join": join}, output=type, schema={"features": {"user": type}})
        assert [row["v"] for row in rows_in(type)] == found


def test_dedup_takes_two_spellings_of_a_number_as_one_until_they_are_declared_text():
    Path("in.csv").write_text("v\n1.1\n1.10\n2.5\n")
    convert("in.csv", "dedup: v")
    convert(parquet(v=[1.1, 1.10, 2.5]), "dedup: v", output="typed")
    assert len(rows_in("out")) == 2 and rows_in("out") == rows_in("typed")
    convert("in.csv", "dedup: v", output="text", schema={"features": {"v": "string"}})
    assert [row["v"] for row in rows_in("text")] == ["1.1", "1.10", "2.5"]


@pytest.mark.parametrize(("value", "amounts"), [("sum", [9e6 + 1, 9e6, 0.5]), ("mean", [2**24 + 1] * 3)])
def test_a_window_never_rounds_away_a_unit(value, amounts):
    rows = parquet(user=[1] * 3, ts=[1, 2, 3], amount=amounts)
    history = {"history": COUNT | {"values": {"v": f"{value}(amount)"}}}
    with pytest.raises(DataError, match=f"The {value} 'v' is too large for float32. Declare 'amount'"):
        convert(rows, history)
    convert(rows, history, schema={"features": {"amount": "float64"}, "infer_others": True})
    assert rows_in("out")[2]["v"] == sum(amounts[:2]) / (2 if value == "mean" else 1)


def test_a_window_over_derived_numbers_keeps_their_digits():
    last = {"history": COUNT | {"values": {"v": "last(big)"}}}
    convert(parquet(user=[1, 1], ts=[1, 2]), {"derive": {"big": "ts / 1 + 16777216"}}, last, {"drop": "big"})
    assert rows_in("out")[1]["v"] == 2**24 + 1


def test_plain_numbers_and_the_whole_floats_of_pandas_are_keys():
    Path("in.csv").write_text("a,b,c\n42.0,-3,0.1\nNA,5,2\n")
    table = parquet(a=["42"], b=[-3], c=[0.1], v=[1])
    convert("in.csv", {"join": {"table": table, "by": ["a", "b", "c"]}})
    assert [row.get("v") for row in rows_in("out")] == [1, None]


@pytest.mark.parametrize(
    ("fit", "settings"), [("standardize", {}), ("vocabulary", {"shared": True})], ids=["scaled", "ids"]
)
def test_a_history_is_served_raw_values_or_not_at_all(fit, settings):
    rows = parquet(user=[1] * 3, ts=[1, 2, 3], fare=[10, 20, 60])
    seen = {"history": COUNT | {"values": {"seen": "last(fare)"}}}
    convert(rows, {fit: ["fare"]}, seen)
    with pytest.raises(UsageError, match=f"history takes 'seen' from values that {fit} .* put {fit} after"):
        shardwright.load("out").preprocessor()
    convert(rows, seen, {fit: {"columns": ["fare", "seen"]} | settings}, output="after")
    request = {"user": 1, "ts": 3, "fare": 60, "seen": 20}
    assert shardwright.load("after").preprocessor()(request) == rows_in("after")[2]


@pytest.mark.parametrize("is_small", [True, False])
def test_two_rows_for_a_key_and_a_join_of_no_row_stop(is_small, tmp_path, monkeypatch):
    if not is_small:
        monkeypatch.setattr(groups, "BROADCAST_BYTES", 0)
        monkeypatch.setattr(groups, "LOAD_BYTES", 300)
    write_csv(tmp_path / "users.csv", [{"user": u, "age": n} for n, u in enumerate(["u1", "u2", "u1"])])
    with pytest.raises(DataError, match=r"user = 'u1', at \S+users.csv, line 2 and at \S+, line 4.*`where`"):
        run_steps({"user": ["u2"]}, {"join": {"table": "users.csv", "by": "user"}})
    table = {"inputs": "users.csv", "where": "age > 0"}
    with pytest.raises(DataError, match=r"matches no row.* user = 2, and users.csv has such as user = 'u\d'"):
        run_steps({"user": [2]}, {"join": {"table": table, "by": "user", "unmatched": "drop"}})


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"join": {"by": "user"}}, "'ts', which the rows have already. Give it a `prefix`"),
        ({"join": {"by": "user", "time": "ts", "within": "7d"}}, "must be a number"),
        ({"history": COUNT | {"values": {"s": "sum(v)"}}}, "sum takes numbers"),
        ({"history": COUNT | {"values": {"s": "max(v)"}}}, "max takes numbers or times.*declare its type"),
        ({"history": COUNT | {"values": {"s": "last(w"}}}, "put one that has a comma in quotes"),
    ],
)
def test_wrong_settings_are_named(step, message):
    ((name, settings),) = step.items()
    with pytest.raises(UsageError, match=message):
        run_steps({"user": [1], "ts": [1]}, {name: settings | {"table": parquet(user=[1], ts=[1], v=["x"])}})


def test_a_job_with_a_join_from_its_files_to_its_server(tmp_path, monkeypatch):
    users = [{"id": f"u{n}", "age": 20 + n, "country": "DE" if n % 2 else "FR"} for n in range(6)]
    write_csv(tmp_path / "users.csv", [*users, {"id": "u6", "age": "old", "country": "FR"}])
    clicks = parquet(user=[f"u{n % 8}" for n in range(80)], n=range(80), spare=range(80))
    table = {"inputs": "users.csv", "schema": {"features": {"age": "int64"}, "infer_others": True}}
    steps = (
        {"select": ["user", "n"]},
        {"vocabulary": {"columns": ["user"]}},
        {"join": {"table": table, "by": {"user": "id"}}},
        {"derive": {"older": "age + 1"}},
    )
    options = {"split_where": "test: country = 'DE'", "max_rejects": 1, "shards": 2}
    summary = convert(clicks, *steps, **options)
    assert summary.rows == {"read": 81, "written": 80, "rejected": 1, "dropped": 0, "added": 0}
    assert summary.steps[2]["remarks"] == ["75% of the rows matched (test 100%, train 60%)"]
    bad = json.loads((tmp_path / "out/rejects.jsonl").read_text())
    assert (bad["file"], bad["line"]) == (str(tmp_path / "users.csv"), 8)

    prepare = shardwright.load("out").preprocessor()
    assert prepare.needs == ("age", "country")
    stored = next(row for row in rows_in("out", "test") if row["n"] == 1)
    assert list(prepare({"user": "u1", "n": 1, "age": 21, "country": "DE"}).items()) == list(stored.items())
    with pytest.raises(UsageError, match="lacks 'country'"):
        prepare({"user": "u1", "age": None})

    monkeypatch.setattr(groups, "BROADCAST_BYTES", 0)
    convert(clicks, *steps, output="shuffled", **options)
    assert files_in(tmp_path / "shuffled") == files_in(tmp_path / "out")

    assert convert(clicks, *steps, **options).status == "up to date"
    table["schema"]["features"]["age"] = "float32"
    write_csv(tmp_path / "users.csv", users)
    with pytest.raises(DatasetError, match=r"tables.*users.csv has changed"):
        convert(clicks, *steps, **options)


def doubled(row):
    return {"user": row["user"], "n": 2 * row["n"]}


def test_a_table_in_memory_and_serving_past_a_map():
    join = {"table": [{"user": 1, "tags": ["a", "b"]}], "by": "user"}
    convert(pa.table({"user": [1, 2], "n": [3, 4]}), {"join": join}, map=doubled)
    assert rows_in("out") == [{"user": 1, "n": 6, "tags": ["a", "b"]}, {"user": 2, "n": 8}]
    prepare = shardwright.load("out").preprocessor(map=doubled)
    assert prepare({"user": 1, "n": 3, "tags": ["a", "b"]}) == rows_in("out")[0]


def test_a_column_that_its_table_had_fitted_is_not_served():
    users = parquet("raw", user=[1, 2], age=[20.0, 40.0], rank=[7, 8])
    scale, clicks = {"standardize": ["age"]}, parquet(user=[1, 2])
    convert(users, scale, output="users")
    convert(clicks, {"join": {"table": "users", "by": "user"}})
    with pytest.raises(UsageError, match="join takes 'age' from values that standardize has encoded"):
        shardwright.load("out").preprocessor()
    convert(clicks, {"join": {"table": "users", "by": "user", "columns": "rank"}}, output="plain")
    assert shardwright.load("plain").preprocessor().needs == ("rank",)
    convert(clicks, {"join": {"table": users, "by": "user"}}, scale, output="after")
    assert shardwright.load("after").preprocessor()({"user": 2, "age": 40.0, "rank": 8})["age"] == 1


def test_keys_whose_encodings_differ_are_refused():
    convert(parquet(user=["a", "b"], age=[1, 2]), {"vocabulary": {"columns": ["user"]}}, output="users")
    with pytest.raises(DatasetError, match="disagree on 'user'"):
        run_steps({"user": [2, 3]}, {"join": {"table": "users", "by": "user"}})


@pytest.mark.parametrize(("rule", "last_of_train"), [("ts >= '2026-03-10'", 7), ("day >= 10", 8)])
def test_labels_that_are_unknown_or_reach_into_test_are_dropped(rule, last_of_train):
    """A rule on the time says when test begins. Otherwise its first row does, which is 18 hours later."""
    days = range(1, 15)
    rows = {"user": [1] * 14, "day": days, "ts": [f"2026-03-{day:02} 18:00:00" for day in days]}
    made = run_steps(rows, {"future": COUNT | {"within": "36h"}}, split_where=f"test: {rule}")
    assert made.column("day") == [*range(1, last_of_train + 1), 10, 11, 12]
    counts = made.account.steps[0]
    assert (counts["unknown"], counts["leaking"], counts["rows_out"]) == (
        2,
        9 - last_of_train,
        len(made.rows),
    )


DAILY = {"user": [1] * 20, "ts": range(20), "day": range(20)}
SOON = {"future": COUNT | {"within": 3}}


@pytest.mark.parametrize("rule", ["ts BETWEEN 10 AND 11", "ts > 9 AND ts < 11.5"])
def test_a_window_that_spans_a_whole_split_leaks_too(rule):
    made = run_steps(DAILY, {"future": COUNT | {"within": 5}}, split_where=f"test: {rule}")
    assert made.column("ts") == [*range(5), *range(10, 15)]


@pytest.mark.parametrize(
    ("rule", "kept"),
    [
        ("month(ts) = 6", [0, 3, 4]),
        ("strftime(ts, '%m') = '06' AND user = 1", [0, 3, 4]),
        ("date_part('day', ts) = 15 AND month(ts) = 6", [0, 1, 3, 4]),
        ("ts >= make_date(2026, 6, 1)", [0, 3, 4]),
    ],
)
def test_a_window_leaks_into_a_split_whose_rule_spells_no_time(rule, kept):
    days = ["04-01", "04-25", "05-31", "06-15", "07-01", "12-31"]
    rows = {"user": [1] * 6, "id": range(6), "ts": [f"2026-{day} 12:00:00" for day in days]}
    made = run_steps(rows, {"future": COUNT | {"within": "45d"}}, split_where=f"test: {rule}")
    assert made.column("id") == kept


@pytest.mark.parametrize("rule", ["ts % 10 = 5", "ts BETWEEN 2 * 5 AND 11"])
def test_a_rule_that_hides_where_its_split_begins_is_refused(rule):
    with pytest.raises(UsageError, match="does not show at which times 'test' begins"):
        run_steps(DAILY, SOON, split_where=f"test: {rule}")


@pytest.mark.parametrize(
    "rule", ["ts LIKE '2026-06%'", "substr(TS, 1, 7) = '2026-06'", "ts LIKE '2026-06%' AND later = 1"]
)
def test_a_rule_that_takes_the_time_as_text_is_refused(rule):
    rows = {"user": [1] * 4, "ts": ["2026-05-31", "2026-06-15", "2026-07-01", "2026-12-31"]}
    steps = ({"future": COUNT | {"within": "45d"}}, {"derive": {"later": "1"}})
    with pytest.raises(UsageError, match="does not show at which times 'test' begins"):
        run_steps(rows, *steps, split_where=f"test: {rule}")


@pytest.mark.parametrize(
    ("before", "after", "rule"),
    [
        ({"half": "ts // 2"}, {"one": "1"}, "half = 5"),
        ({"one": "1"}, {"half": "ts // 2"}, "half = 5"),
        ({"half": "ts // 2"}, {"one": "1"}, "ts > 0 AND half = 5"),
        ({"two": "2"}, {"one": "1"}, "ts BETWEEN 10 AND 11 AND one = 1"),
        ({"one": "0"}, {"one": "1"}, "ts BETWEEN 10 AND 11 AND one = 1"),
        ({"ts": "day * 1"}, {"one": "1"}, "day BETWEEN 10 AND 11"),
    ],
)
def test_a_split_amid_another_is_refused_if_its_rule_hides_the_time(before, after, rule):
    with pytest.raises(UsageError, match=r"does not show at which times 'test' begins.*'ts' itself"):
        run_steps(DAILY, {"derive": before}, SOON, {"derive": after}, split_where=f"test: {rule}")


@pytest.mark.parametrize(
    ("rule", "kept"), [("half >= 5", [*range(7), *range(10, 17)]), ("one = 1", range(17))]
)
def test_a_rule_on_a_later_column_holds_where_nothing_can_leak(rule, kept):
    later = {"derive": {"half": "ts // 2", "one": "day % 2"}}
    assert run_steps(DAILY, SOON, later, split_where=f"test: {rule}").column("ts") == list(kept)


@pytest.mark.parametrize(
    ("options", "dropped"),
    [
        ({"split_where": "test: day BETWEEN 10 AND 11"}, [7, 8, 9]),
        ({"split_where": "test: day // 20 IN (1, 3)"}, [17, 18, 19, 57, 58, 59]),
        ({"split_column": "part"}, [27, 28, 29]),
        ({"split_where": "test: day % 3 = 1"}, []),
    ],
)
def test_a_window_leaks_into_a_split_amid_another_whatever_column_decides_it(options, dropped):
    days = range(100)
    parts = ["test" if 30 <= day < 35 else "train" for day in days]
    rows = {"user": [1] * 100, "ts": [day + 0.5 for day in days], "day": days, "part": parts}
    made = run_steps(rows, SOON, chunk_rows=40, **options)
    assert made.column("day") == [day for day in range(97) if day not in dropped]


def in_parts(times, in_test):
    parts = ["test" if in_test(time) else "train" for time in times]
    return {"user": [1] * len(times), "ts": times, "part": parts}


@pytest.mark.parametrize(
    ("in_test", "sampled"),
    [
        (range(150, 152), 32),
        ([*range(50, 70), *range(150, 170)], 32),
        ([*range(100, 200), 50], 32),
        ({*range(100, 200)} - {150}, 1000),
    ],
    ids=["short", "two", "stray in train", "stray in test"],
)
def test_a_stretch_is_found_however_small_a_part_of_all_time_it_is(in_test, sampled, monkeypatch):
    monkeypatch.setattr(future, "_SAMPLED_TIMES", sampled)
    times, soon = [*range(200), 10**9], {"future": COUNT | {"within": 15, "until": 2 * 10**9}}
    made = run_steps(in_parts(times, in_test.__contains__), soon, chunk_rows=70, split_column="part")
    kept = [ts for ts in times if ts in in_test or not any(ts < other <= ts + 15 for other in in_test)]
    assert made.column("ts") == kept


def test_a_time_that_two_splits_share_hides_no_leak():
    rows = in_parts([*range(40), *range(39, 80)], lambda time: time >= 39)
    rows["part"][39] = "train"
    assert run_steps(rows, SOON, split_column="part").column("ts") == [*range(36), *range(39, 77)]


@pytest.mark.parametrize("within", [1, 50], ids=["between the sampled times", "most windows"])
def test_splits_that_take_turns_too_often_are_refused_unless_by_chance_or_key(within, monkeypatch):
    monkeypatch.setattr(future, "_SAMPLED_TIMES", 64)
    times, soon = list(range(4000)), {"future": COUNT | {"within": within}}
    rows = in_parts(times, lambda time: time // 40 % 2)
    with pytest.raises(UsageError, match=r"'train' and 'test' take turns.*rule on 'ts'.*--split-key"):
        run_steps(rows, soon, split_column="part")
    by_key = run_steps(rows | {"user": rows["part"]}, soon, split_where="test: user = 'test'")
    rng = random.Random(0)
    by_chance = run_steps(in_parts(times, lambda _: rng.random() < 0.1), soon, split_column="part")
    assert len(by_key.rows) == len(by_chance.rows) == 4000 - within


@pytest.mark.parametrize("table", [None, "orders.parquet"])
def test_a_dated_job_stops_where_a_column_may_start_a_split_on_another_day(table, tmp_path):
    for day, part in ((1, "train"), (2, "test")):
        times = (f"2026-03-0{day} {hour:02}:00:00" for hour in range(4, 16, 2))
        rows = [{"user": n, "ts": time, "part": part, "odd": n % 2} for n, time in enumerate(times)]
        write_csv(tmp_path / f"in/2026-03-0{day}.csv", rows)
    parquet("orders", user=[1, 1], ts=["2026-03-02 09:00:00", "2026-03-09 09:00:00"])

    def run(**options):
        label = {"future": COUNT | {"table": table, "within": "12h"}}
        return convert("in/{YYYY}-{MM}-{DD}.csv", label, date="2026-03-01", **options)

    with pytest.raises(UsageError, match=r"`split_column` may start a split on another day.*`split_where`"):
        run(split_column="part")
    with pytest.raises(UsageError, match="does not show at which times 'test' begins"):
        run(split_where="test: part = 'test'")
    assert run(split_where=["test: ts >= '2026-03-02'", "valid: odd = 1"]).rows["written"] == 4


def test_a_rule_that_spells_dates_as_their_column_does_hides_no_leak():
    rows, soon = (
        {"user": [1] * 9, "ts": [f"{day}/03/2026" for day in range(20, 29)]},
        COUNT | {"within": "1d"},
    )
    made = run_steps(rows, {"future": soon}, split_where="test: ts BETWEEN '24/03/2026' AND '25/03/2026'")
    assert [int(ts[:2]) for ts in made.column("ts")] == [20, 21, 22, 24, 25, 26, 27]


@pytest.mark.parametrize("rule", ["ts >= 10", "day >= 10"])
@pytest.mark.parametrize("first", [(), ({"standardize": ["user"]},)])
def test_later_windows_see_the_rows_that_future_drops(rule, first):
    sooner = {"future": COUNT | {"within": 2, "prefix": "soon_"}}
    steps = (*first, SOON, sooner, {"derive": {"one": "1"}}, {"history": COUNT | {"prefix": "past_"}})
    made = run_steps(DAILY, *steps, split_where=f"test: {rule}")
    found = [(row["ts"], row["n"], row["soon_n"], row["past_n"]) for row in made.rows]
    assert found == [(ts, 3, 2, ts) for ts in (*range(7), *range(10, 17))]


def test_strata_are_counted_once_future_has_dropped_its_rows():
    steps = (
        {"standardize": ["day"]},
        {"future": COUNT | {"within": 14}},
        {"history": COUNT | {"prefix": "p"}},
    )
    made = run_steps(DAILY, *steps, split="train=1,test=1", stratify="user")
    assert (made.column("pn"), sorted(made.splits)) == (list(range(6)), ["test"] * 3 + ["train"] * 3)


@pytest.mark.parametrize("between", [{"standardize": ["n"]}, {"dedup": {"by": "day"}}])
def test_a_step_that_the_dropped_rows_would_mislead_is_refused_between_windows(between):
    with pytest.raises(UsageError, match=f"Move {min(between)} before future, or after history"):
        run_steps(DAILY, SOON, between, {"history": COUNT | {"prefix": "past_"}})


def test_the_neighbouring_days_keep_the_rows_that_future_drops_and_refuse_a_sample_by_place(tmp_path):
    for span in (1, 2):
        write_csv(tmp_path / f"in/{span}.csv", [{"user": 1, "ts": 10 * span + at} for at in range(3)])
    label = COUNT | {"table": parquet(user=[1], ts=[21]), "within": 1}
    ahead = COUNT | {"within": 10, "until": 30, "prefix": "next_"}
    steps = ({"future": label}, {"future": ahead})
    convert("in/{SPAN}.csv", *steps, output="out/{SPAN}", span=1)
    assert [row["next_n"] for row in rows_in("out/1")] == [3, 3, 3]
    with pytest.raises(UsageError, match="List sample after future"):
        convert("in/{SPAN}.csv", {"sample": 0.5}, steps[1], output="some/{SPAN}", span=2)


@pytest.mark.parametrize(
    ("unmatched", "options", "shares"),
    [
        ("drop", {"split_where": "test: n >= 4"}, " (test 25%, train 75%)"),
        ("reject", {"split_where": "test: n >= 4", "max_rejects": 4}, " (test 25%, train 75%)"),
        ("drop", {}, ""),
    ],
)
def test_the_share_that_matched_counts_the_rows_that_a_join_leaves_out(unmatched, options, shares):
    join = {"table": parquet(n=[0, 1, 2, 7]), "by": "n", "unmatched": unmatched}
    summary = convert(pa.table({"n": range(8)}), {"join": join}, **options)
    assert summary.steps[0]["remarks"] == [f"50% of the rows matched{shares}"]


def test_a_dated_job_reads_the_days_that_its_windows_reach(tmp_path):
    def arrive(folder, day, *amounts):
        rows = [{"user": 1, "ts": f"2026-03-0{day} 1{n}:00:00", "amount": x} for n, x in enumerate(amounts)]
        write_csv(tmp_path / folder / f"2026-03-0{day}.csv", rows)

    def run(day):
        steps = (
            {"history": COUNT | {"within": "2d", "values": {"seen": "last(amount, 9)"}}},
            {"future": COUNT | {"table": "orders/{YYYY}-{MM}-{DD}.csv", "within": "1d"}},
        )
        dated = {"output": "out/{YYYY}-{MM}-{DD}", "date": f"2026-03-0{day}", "where": "amount > 0"}
        convert("in/{YYYY}-{MM}-{DD}.csv", *steps, **dated)
        return [(row.get("seen", []), row["n"]) for row in rows_in(f"out/2026-03-0{day}")]

    for day in (1, 2, 3, 4):
        arrive("in", day, day, -1, 10 * day)
    arrive("orders", 4, 1, 1)
    assert run(1) == [([], 0), ([1], 0)]
    with pytest.raises(InputNotReadyError, match="2026-03-05"):
        run(4)
    arrive("orders", 5, "many")
    with pytest.raises(DataError, match="amount: was int64, is now string"):
        run(4)
    arrive("orders", 5, 1)
    assert run(4) == [([2, 20, 3, 30], 3), ([20, 3, 30, 4], 1)]


def test_a_killed_job_is_not_resumed_once_its_table_has_changed(monkeypatch):
    monkeypatch.setattr(model, "CHUNK_BYTES", 100)
    at_every_chunk(monkeypatch, random.Random(0))
    rows, join = write_csv(Path("in.csv"), [{"user": 1, "n": n} for n in range(200)]), {"by": "user"}
    with killed_at(12) as killed:
        convert(rows, {"join": join | {"table": parquet(user=[1], age=[20])}})
    assert killed
    convert(rows, {"join": join | {"table": parquet(user=[1], age=[30])}})
    assert {row["age"] for row in rows_in("out")} == {30}


def test_a_hot_key_is_looked_up_in_small_blocks_and_each_only_a_few_times(monkeypatch):
    sizes, find = [], Events.find
    monkeypatch.setattr(Events, "find", lambda self, rows: sizes.append(len(self)) or find(self, rows))
    monkeypatch.setattr(groups, "LOAD_BYTES", 20_000)
    times = random.Random(0).sample(range(20_000), 20_000)
    made = run_steps({"user": [1] * len(times), "ts": times}, {"history": COUNT | {"within": 9000}})
    assert made.column("n") == [min(time, 9000) for time in times]
    assert max(sizes) < 1000
    assert sum(sizes) < 8 * len(times)


def test_the_steps_run_on_a_pipelines_own_rows():
    rows, table = [{"user": 1, "ts": ts} for ts in (3, 1, 2)], parquet(user=[1], age=[20])
    with pipeline(2) as running:
        steps = Apply(Join(table, by="user"), History(**COUNT))
        _ = running | beam.Create(rows) | ToTable() | steps | WriteDataset("out")
    assert sorted((row["ts"], row["n"], row["age"]) for row in rows_in("out")) == [
        (1, 0, 20),
        (2, 1, 20),
        (3, 2, 20),
    ]


def test_text_that_is_no_time_makes_a_bad_row_in_either_table():
    days = [f"2026-03-{day:02}" for day in range(1, 21)]
    table = parquet(user=[1] * 21, ts=["soon", *days])
    summary = convert(
        pa.table({"user": [1] * 21, "ts": [*days, "later"]}),
        {"history": COUNT | {"table": table}},
        max_rejects=2,
    )
    assert [row["n"] for row in rows_in("out")] == list(range(20))
    assert summary.rows["read"] == summary.rows["written"] + summary.rows["rejected"] == 22
    rejects = map(json.loads, Path("out/rejects.jsonl").read_text().splitlines())
    places = [(Path(bad["file"]).name, bad["row"], bad["column"]) for bad in rejects]
    assert places == [("<table>", 21, "ts"), ("other.parquet", 1, "ts")]


def test_text_that_is_no_time_in_known_at_stops_the_job_at_its_line():
    days = [f"2026-03-{day:02}" for day in range(1, 21)]
    write_csv(Path("in.csv"), [{"user": 1, "ts": days[0], "known": day} for day in (*days, "soon")])
    with pytest.raises(DataError, match=r"in.csv, line 22, column 'known'"):
        convert("in.csv", {"history": COUNT | {"known_at": "known"}})


def test_joined_dates_in_text_compare_by_value_in_rules_steps_and_serving():
    join = {"table": parquet(user=[1, 2], born=["03/01/2026", "25/12/2025"]), "by": "user", "prefix": "u_"}
    steps = ({"join": join}, {"derive": {"month": "month(u_born)"}})
    convert(pa.table({"user": [1, 2]}), *steps, split_where="test: u_born >= '2026-01-01'")
    (stored,) = rows_in("out", "test")
    assert stored == {"user": 1, "u_born": "03/01/2026", "month": 1}
    assert shardwright.load("out").preprocessor()({"user": 1, "u_born": "03/01/2026"}) == stored
