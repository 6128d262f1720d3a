import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwright
from shardwright import DataError, InputNotReadyError, UsageError
from shardwright.launch.cli import run
from shardwright.launch.deploy import flex_main
from shardwright.pipelines import backfill, convert
from shardwright.plan.pins import Pins
from shardwright.storage.dated import Pattern
from tests.support.jobs import as_multiset, manifest_in, numbered, rows_in, write_csv

INPUT, OUTPUT = "logs/{YYYY}/{MM}/{DD}", "out/{YYYY}-{MM}-{DD}"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def day(folder):
    """Writes a day's input and converts it."""

    def convert_day(number, rows, **options):
        write_csv(folder / f"logs/2026/03/{number:02}/part.csv", rows)
        return convert(INPUT, OUTPUT, date=f"2026-03-{number:02}", **options)

    return convert_day


def test_a_week_with_a_day_missing_is_backfilled_and_read_as_a_window(folder, capsys):
    days = {number: numbered(20, 100 * number) for number in range(1, 8)}
    for number in days.keys() - {4}:
        write_csv(folder / f"logs/2026/03/{number:02}/part.csv", days[number])
    week = "2026-03-01..2026-03-07"
    assert run(["convert", INPUT, "--output", OUTPUT, "--date", week, "--json"]) == 75
    statuses = [summary["status"] for summary in json.loads(capsys.readouterr().out)]
    assert statuses == ["written"] * 3 + ["not ready"] + ["written"] * 3

    with pytest.raises(shardwright.ShardwrightError, match="2026-03-04"):
        shardwright.load(OUTPUT, date=week)
    window = shardwright.load(OUTPUT, date=week, allow_missing=True)
    assert as_multiset(window.rows("train")) == as_multiset(r for n in days.keys() - {4} for r in days[n])

    write_csv(folder / "logs/2026/03/04/part.csv", days[4])
    assert [s.status for s in backfill(INPUT, OUTPUT, date=week)] == ["up to date"] * 3 + ["written"] + [
        "up to date"
    ] * 3
    assert shardwright.load(OUTPUT, date=week).splits["train[:90%]"].num_examples == 126


@pytest.mark.parametrize(
    ("name", "holder", "day"), [("date", "{YYYY}-{MM}-{DD}", "2026-03-01"), ("span", "{SPAN}", "1")]
)
def test_an_empty_date_or_span_is_a_usage_error(folder, capsys, name, holder, day):
    table, output = str(write_csv(folder / "a.csv", numbered(2))), f"out/{holder}"
    for file, value in {"empty.json": "", "set.json": day}.items():
        (folder / file).write_text(json.dumps({"inputs": table, "output": output, name: value}))
    statuses = [
        run(["convert", table, "--output", output, f"--{name}", ""]),
        run(["convert", table, "--output", "out", f"--{name}", ""]),
        run(["run", "empty.json"]),
        run(["run", "set.json", f"--{name}="]),
        flex_main.main(["--job=empty.json"]),
        flex_main.main(["--job=set.json", f"--{name}="]),
    ]
    assert statuses == [2] * 6 and capsys.readouterr().err.count(f"--{name} is empty") == 6
    assert flex_main.main([f"--inputs={table}", f"--output={output}", f"--{name}="]) == 2
    assert f"is dated: give --{name}" in capsys.readouterr().err
    for function in (convert, backfill):
        with pytest.raises(UsageError, match=f"`{name}` is empty"):
            function(table, output, **{name: ""})
    assert not (folder / "out").exists()


def test_a_bad_day_does_not_stop_a_backfill(folder):
    write_csv(folder / "logs/2026/03/01/part.csv", [], ["id"])
    write_csv(folder / "logs/2026/03/02/part.csv", numbered(2))
    assert run(["convert", INPUT, "--output", OUTPUT, "--date", "2026-03-01..2026-03-03"]) == 1
    assert len(rows_in("out/2026-03-02")) == 2


def test_late_input_never_passes_for_up_to_date(day, folder):
    day(1, numbered(2))
    with pytest.raises(UsageError, match="is dated: give `date`"):
        convert(INPUT, OUTPUT)
    with pytest.raises(InputNotReadyError, match="2026/03/02"):
        convert(INPUT, OUTPUT, date="2026-03-02")
    (folder / "logs/2026/03/02").mkdir()
    for date in ("2026-03-02", "latest"):
        with pytest.raises(InputNotReadyError, match="no data files"):
            convert(INPUT, OUTPUT, date=date)


def test_a_marker_must_be_there_first(day, folder):
    with pytest.raises(InputNotReadyError, match="DONE is not there"):
        day(1, numbered(2), marker="DONE")
    (folder / "logs/2026/03/01/DONE").touch()
    assert day(1, numbered(2), marker="DONE").rows["read"] == 2


def test_the_latest_span_and_its_greatest_version_are_chosen(folder):
    for span, version in [(9, 20), (10, 2), (10, 11)]:
        write_csv(folder / f"s{span}/v{version}/train.csv", [{"id": span * 100 + version}])
    summary = convert("s{SPAN}/v{VERSION}/*.csv", "out/{SPAN:3}.{VERSION}", span="latest")
    assert (summary.span, rows_in("out/010.11")) == ("10", [{"id": 1011}])
    write_csv(folder / "t10/v2/test.csv", [{"id": 0}])
    with pytest.raises(InputNotReadyError, match="versions differ"):
        convert({"train": "s{SPAN}/v{VERSION}", "test": "t{SPAN}/v{VERSION}"}, "both", span=10)


def test_later_days_keep_the_first_days_types(day):
    day(1, [{"zip": "00501", "price": 1.5, "clicks": 3}])
    day(2, [{"zip": "10001", "price": 2, "clicks": None}])
    assert manifest_in("out/2026-03-02")["fields"] == manifest_in("out/2026-03-01")["fields"]
    assert json.dumps(rows_in("out/2026-03-02")) == '[{"zip": "10001", "price": 2.0}]'


def test_drift_fails_with_every_difference(day, folder):
    day(1, [{"id": 1, "price": 2, "city": "Oslo"}])
    with pytest.raises(DataError) as refusal:
        day(2, [{"id": 1, "price": "2 kr", "tax": 0.5}])
    assert str(refusal.value).splitlines()[1:4] == [
        "  ~ price: was int64, is now string",
        "  - city: string, is gone",
        "  + tax: float32, is new (see `allow_new_columns=True`)",
    ]
    assert not (folder / "out/2026-03-02").exists()


def test_a_typed_column_does_not_turn_into_text_unseen(folder):
    for span, values in enumerate([["a"], [1]]):
        pq.write_table(pa.table({"code": values}), folder / f"{span}.parquet")
    first, second = backfill("{SPAN}.parquet", "out/{SPAN}", span="0..1")
    assert first.status == "written"
    assert "was string, is now int64" in str(second.error)


def test_a_new_column_can_be_allowed_and_a_window_across_it_reads(day):
    day(2, [{"id": 2}])
    day(3, [{"id": 3, "tax": 0.5}], allow_new_columns=True)
    day(1, [{"id": 1}])
    with pytest.raises(DataError, match="tax: float32, is gone"):
        day(4, [{"id": 4}])
    assert list(shardwright.load(OUTPUT, date="2026-03-01..2026-03-03").rows()) == [
        {"id": 1, "tax": None},
        {"id": 2, "tax": None},
        {"id": 3, "tax": 0.5},
    ]


def test_a_column_that_starts_empty_is_typed_by_its_first_value(day):
    assert any("until it has a value" in notice for notice in day(1, [{"id": 1, "tip": None}]).notices)
    day(2, [{"id": 2, "tip": 5}])
    assert [row["tip"] for row in shardwright.load(OUTPUT, date="2026-03-01..2026-03-02").rows()] == [None, 5]


def test_a_first_day_that_loses_the_race_to_pin_is_held_to_the_winner(day, monkeypatch):
    unpinned = Pins.read(Pattern(os.path.abspath(OUTPUT)), 20514, False, lambda _: False)
    day(1, [{"a": 1, "b": 2}])
    monkeypatch.setattr(Pins, "read", lambda *_: unpinned)
    with pytest.raises(shardwright.DatasetError, match="has just pinned"):
        day(2, [{"a": 1, "junk": 2}])
    assert day(3, [{"a": 3, "b": 4}]).status == "written"


def test_a_day_that_loses_the_race_to_pin_a_table_follows_the_winner(day, folder, monkeypatch):
    join, save = ["join: {table: prices.csv, by: id}"], Pins.save

    def after_another_day(*given):
        monkeypatch.setattr(Pins, "save", save)
        write_csv(folder / "prices.csv", [{"id": 1, "price": 0.5}])
        day(1, [{"id": 1}], steps=join)
        write_csv(folder / "prices.csv", [{"id": 1, "price": 2}])
        save(*given)

    write_csv(folder / "prices.csv", [{"id": 1, "price": 2}])
    monkeypatch.setattr(Pins, "save", after_another_day)
    day(2, [{"id": 1}], steps=join)
    rows = shardwright.load(OUTPUT, date="2026-03-01..2026-03-02").rows()
    assert [repr(row["price"]) for row in rows] == ["0.5", "2.0"]


def test_a_mistyped_undated_input_is_not_waited_for(day, folder):
    write_csv(folder / "logs/2026/03/01/part.csv", numbered(1))
    with pytest.raises(DataError, match=r"typo\.csv does not exist"):
        convert([INPUT, "typo.csv"], OUTPUT, date="2026-03-01")


def test_a_declared_schema_needs_no_pin(day, folder):
    day(1, [{"id": 1}], schema={"features": {"id": "float32"}})
    assert {path.name for path in (folder / "out").iterdir()} == {"2026-03-01", "YYYY-MM-DD.rules.json"}


@pytest.mark.parametrize(
    ("inputs", "output", "options", "words"),
    [
        ("a.csv", "out", {"date": "2026-03-01"}, "need {YYYY}"),
        (INPUT, "out/{SPAN}", {"date": "2026-03-01"}, "not both"),
        (INPUT, "out/{date}", {"date": "2026-03-01"}, "no placeholder"),
        (INPUT, OUTPUT, {"span": 3}, "give `date`"),
        (INPUT, "out", {"date": "2026-03-01..2026-03-02"}, "needs placeholders"),
        (INPUT, OUTPUT, {"date": "2026-03-01..2026-03-02"}, "call backfill"),
        (INPUT, OUTPUT + "/{VERSION}", {"date": "2026-03-01"}, "VERSION} in an input"),
    ],
)
def test_placeholders_and_flags_must_agree(inputs, output, options, words):
    with pytest.raises(UsageError, match=words):
        convert(inputs, output, **options)


def test_the_last_days_make_one_dataset_for_a_group_and_a_fit(folder):
    for number in range(1, 5):
        write_csv(folder / f"logs/2026/03/{number:02}/part.csv", [{"user": "ann", "item": f"i{number}"}])
    write_csv(folder / "always.csv", [{"user": "bo", "item": "i0"}])
    job = {"last": 3, "steps": ["vocabulary: item", "group: {by: user, order_by: item}"], "shuffle": False}
    statuses = [
        each.status for each in backfill([INPUT, "always.csv"], OUTPUT, date="2026-03-02..2026-03-03", **job)
    ]
    assert statuses == ["not ready", "written"]
    assert sorted(shardwright.load("out/2026-03-03").vocabulary("item")) == ["i0", "i1", "i2", "i3"]
    assert sorted(len(row["item"]) for row in rows_in(folder / "out/2026-03-03")) == [1, 3]

    def recent():
        return convert(INPUT, "recent", date="latest", last=2, shuffle=False, overwrite=True).status

    assert [recent(), recent()] == ["written", "up to date"]
    write_csv(folder / "logs/2026/03/03/part.csv", [{"user": "ann", "item": "late"}])
    assert recent() == "written" and [row["item"] for row in rows_in(folder / "recent")] == ["late", "i4"]
    with pytest.raises(InputNotReadyError, match="2026-02-28 is not there"):
        convert(INPUT, "recent", date="2026-03-04", last=5)
    with pytest.raises(UsageError, match="in an input"):
        convert("always.csv", OUTPUT, date="2026-03-04", last=2)
