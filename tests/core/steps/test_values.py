"""A value has one meaning for steps and rules, however it is spelled."""

import datetime as dt
import math
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwright
from shardwright import DataError, UsageError
from shardwright.errors import Notices
from shardwright.schema.conform.rows import conform
from shardwright.schema.model import Feature, Schema
from shardwright.table.nested.flatten import rows_from_dicts
from tests.support.steps import run_steps

US = {"user": ["ann"] * 4, "day": ["3/2/2026", "12/28/2025", "10/22/2026", "1/15/2026"], "n": [2, 0, 3, 1]}
RISKS = pd.Categorical(["high", "low", "mid"], ["low", "mid", "high"], ordered=True)


def derived(table, schema=None, **expressions):
    found = run_steps(table, {"derive": expressions}, schema=schema, chunk_rows=1)
    assert not found.errors
    return [found.column(name) for name in expressions]


def converted(tmp_path, text, **options):
    (tmp_path / "in.csv").write_text(text)
    shardwright.convert(tmp_path / "in.csv", tmp_path / "out", shuffle=False, workers=1, **options)
    return shardwright.load(tmp_path / "out")


def test_dates_in_text_compare_and_order_by_value_and_are_stored_as_written():
    steps = "where: day >= '2026-01-01'", "group: {by: user, order_by: day}"
    assert run_steps(US, *steps, chunk_rows=1).column("day") == [["1/15/2026", "3/2/2026", "10/22/2026"]]
    assert run_steps(US, "dedup: {by: user, order_by: day, keep: last}").column("n") == [3]
    for schema in (None, {"features": ["n"]}):
        found = run_steps(US, schema=schema, split_where="test: day >= '3/1/2026'")
        assert found.splits == ["test", "train", "test", "train"] and "as text" not in found.notices


def test_functions_get_the_value_or_the_text_as_they_need():
    times = ["2026-03-01T9:05:00", "2026-03-01 12:00", "2026-03-01 13:30:00+02:00", "NA"]
    assert derived(
        {"t": times},
        hour="hour(t)",
        late="coalesce(t, '2020-01-01') >= '2026-03-01 12:00:00'",
        noon="t IN ('2026-03-01T12:00:00')",
        text="substr(t, 11, 1)",
        cut="t LIKE '2%' AND t <> 'never'",
    ) == [
        [9, 12, 11, None],
        [False, True, False, None],
        [False, True, False, None],
        ["T", " ", " ", ""],
        [True, True, True, False],
    ]
    assert derived(US, month="month(day::DATE)", days="day - DATE '2026-01-01'") == [
        [3, 12, 10, 1],
        [60, -4, 294, 14],
    ]


def test_text_that_a_step_made_keeps_or_shows_its_meaning():
    assert run_steps(US, "derive: {d: trim(day)}", "group: {by: user, order_by: d}").column("n") == [
        [0, 1, 2, 3]
    ]
    table = {"user": [1, 1, 1], "line": ["at 10:00", "at 9:30", "at 11:15"]}
    found = run_steps(table, {"derive": {"t": "substr(line, 4)"}}, "group: {by: user, order_by: t}")
    assert found.column("t") == [["9:30", "10:00", "11:15"]]


@pytest.mark.parametrize("days", [["01/02/2026", "03/04/2026"], ["12/28/25", "1/15/26"]])
@pytest.mark.parametrize("step", ["where: day >= '2026-02-01'", "dedup: {order_by: day}"])
def test_dates_that_can_be_read_in_two_ways_stop_the_job(days, step):
    with pytest.raises(UsageError, match=r"'day'.*`format`"):
        run_steps({"day": days}, step)


def test_a_stray_cell_is_a_bad_row_only_where_it_is_compared():
    table = {"user": [1] * 4, "day": ["2026-3-1", "soon", "2026-10-1", "2026-2-1"]}
    for step in (
        "where: day > '2026-02-15'",
        "dedup: {by: user, order_by: day}",
        "group: {by: user, order_by: day}",
    ):
        (error,) = run_steps(table, step).errors
        assert "row 2, column 'day'" in error and "'soon'" in error
    guarded = "CASE WHEN day <> 'soon' THEN month(day) END"
    assert derived(table, a=guarded, b="month(TRY_CAST(day AS DATE))") == [[3, None, 10, 2]] * 2


DAYS_IN_LISTS = {"days": [["12/28/2025", "1/15/2026"]], "day": ["1/15/2026"], "tags": [["b", "a"]]}


@pytest.mark.parametrize(
    "sql",
    [
        "list_max(days)",
        "list_sort(days[1:2])",
        "list_min([day, days[1]])",
        "[d FOR d IN days IF d > '2026-01-01']",
        "list_reduce(days, lambda a, b: greatest(a, b))",
        "[t FOR t IN tags IF day > '2026-01-01']",
    ],
)
def test_dates_in_lists_are_never_ordered_by_their_letters(sql):
    with pytest.raises(UsageError, match=r"'days?' by its letters"):
        derived(DAYS_IN_LISTS, a=sql)


def test_the_items_of_a_list_compare_by_value_and_plain_text_by_its_letters():
    ordered = {"a": "days[1] < days[2]", "b": "list_max(tags)", "c": "len([d FOR d IN days IF len(d) > 9])"}
    assert derived(DAYS_IN_LISTS, **ordered) == [[True], ["b"], [1]]


def test_numbers_in_text_are_ordered_by_value_and_equal_by_text():
    table = {"k": [1] * 3, "v": ["100", "1.10", "9"]}
    assert derived(table, a="v >= '50'", b="v > 5", c="v = '1.1'") == [
        [True, False, False],
        [True, False, True],
        [False] * 3,
    ]
    assert run_steps(table, "group: {by: k, order_by: v}").column("v") == [["1.10", "9", "100"]]
    assert run_steps({"v": ["1.1", "1.10"]}, "dedup: v").column("v") == ["1.1", "1.10"]


def test_categories_and_labels_compare_by_their_order():
    expected = [[True, False, True], ["high", "mid", "mid"]]
    label = {"risk": {"names": ["low", "mid", "high"]}}
    for risks, schema in ((pa.array(RISKS), None), (list(RISKS), label)):
        assert derived({"risk": risks}, schema, a="risk >= 'mid'", b="greatest(risk, 'mid')") == expected
    with pytest.raises(UsageError, match=r"'huge' .* not one of"):
        run_steps({"risk": pa.array(RISKS)}, "where: risk < 'huge'")


def test_a_time_with_no_zone_is_zoneless():
    there = "hour(t AT TIME ZONE 'UTC' AT TIME ZONE 'America/New_York')"
    for values, schema in (([dt.datetime(2026, 1, 31, 1)], None), (["2026-01-31 01:00"], {"t": "timestamp"})):
        assert derived({"t": values}, schema, a=there, b="t::TIME < TIME '06:00'") == [[20], [True]]
    for schema in (None, {"t": "timestamp"}):
        assert derived({"t": ["2026-01-31 01:00Z"]}, schema, a="hour(t AT TIME ZONE 'America/New_York')") == [
            [20]
        ]


def test_nan_and_a_division_by_zero_are_missing():
    table = {"x": [math.nan, 0.0, -4.0], "many": [[math.nan], [], [1.0]]}
    ratio, is_large, kept = derived(table, a="1 / x", b="sqrt(x) > 1", c="len(many)")
    assert (ratio, is_large, kept) == ([None, None, -0.25], [None, False, None], [1, 0, 1])
    (error,) = run_steps(table, "standardize: many").errors
    assert "NaN" in error and "item_default" in error
    filled = {"many": {"type": "float32", "shape": [-1], "item_default": 0}}
    assert run_steps(table, "bucketize: {columns: many, boundaries: [1]}", schema=filled).column("many") == [
        [0],
        [],
        [1],
    ]


def test_nan_among_python_values_is_a_gap_of_any_type(tmp_path):
    rows = [{"c": "Oslo", "b": True, "l": [1], "w": "NaN"}, dict.fromkeys("cbl", math.nan) | {"w": pd.NA}]
    shardwright.convert(rows, tmp_path / "out", shuffle=False, workers=1)
    assert list(shardwright.load(tmp_path / "out").rows()) == [rows[0], dict.fromkeys("cblw")]


def test_dedup_keeps_every_row_that_has_no_key():
    table = {"email": ["a", None, None, "a"], "n": [1, 2, 2, 3]}
    assert run_steps(table, "dedup: email").column("n") == [1, 2, 2]
    assert run_steps(table, "dedup: {}").column("n") == [1, 2, 3]


def test_float64_is_inferred_where_float32_would_harm(tmp_path):
    text = "t,p,x,ms\n1767225600.25,1e-60,0.1,1767225600000\n1767225630.5,0.5,2.5,1767225630500\n"
    dataset = converted(tmp_path, text, steps=[{"derive": {"s": "ms / 1000", "small": "ln(ms)"}}])
    assert [field.key for field in dataset.fields if field.dtype == "float64"] == ["t", "p", "s"]
    row = list(dataset.rows())[1]
    assert row["t"] == row["s"] == dataset.preprocessor()({"ms": 1767225630500})["s"] == 1767225630.5


@pytest.mark.parametrize("type", [pa.decimal128(10, 2), pa.decimal128(38, 18)])
def test_sql_on_decimals_is_exact_until_it_would_overflow(type):
    table = {"price": pa.array([Decimal("19.99"), Decimal("4.35"), None], type)}
    cents, again, cubed = derived(
        table, a="floor(price * 100)", b="floor(a * price * 100)", c="price * price * price"
    )
    assert (cents, again) == ([1999, 435, None], [1999**2, 435**2, None])
    assert cubed[:2] == pytest.approx([19.99**3, 4.35**3])


def test_a_sample_keeps_the_same_keys_in_any_type():
    found = (
        run_steps({"u": list(map(type, range(60)))}, "sample: {rate: 0.5, key: u}")
        for type in (int, float, str)
    )
    (kept,) = {tuple(map(int, each.column("u"))) for each in found}
    assert 15 < len(kept) < 45


def test_a_plain_name_matches_in_any_case_and_a_glob_does_not():
    table = {"C1": [1], "clicked": [1], "Amount": [1], "id": [1], "ID": [2]}
    assert run_steps(table, "select: [C*, amount, ID]").rows == [{"C1": 1, "Amount": 1, "ID": 2}]


@pytest.mark.parametrize("step", ["where: amount > 70", "standardize: amount", "derive: {x: amount * 2}"])
def test_a_step_shows_the_cell_that_made_numbers_into_text(tmp_path, step):
    with pytest.raises((DataError, UsageError), match="broken"):
        converted(tmp_path, "id,amount\n" + "1,7\n2,14\n3,21\n4,broken\n" * 20, steps=[step])


def test_later_days_and_requests_are_read_as_the_first_day_was(tmp_path):
    job = {
        "inputs": f"{tmp_path}/{{YYYY}}-{{MM}}-{{DD}}.parquet",
        "output": f"{tmp_path}/out/{{YYYY}}-{{MM}}-{{DD}}",
    }
    for date, day, account in (
        ("2026-01-31", "31/01/2026", 7.0),
        ("2026-02-01", "01/02/2026", 8.5),
        ("2026-02-02", "02/02/2026", 410000001.0),
    ):
        pq.write_table(pa.table({"day": [day], "account": [account]}), tmp_path / f"{date}.parquet")
    job |= {"steps": ["derive: {month: month(day)}"], "workers": 1}
    shardwright.convert(**job, date="2026-01-31")
    shardwright.convert(**job, date="2026-02-01")
    dataset = shardwright.load(tmp_path / "out/2026-02-01")
    assert next(dataset.rows())["month"] == dataset.preprocessor()({"day": "03/02/2026"})["month"] == 2
    with pytest.raises(DataError, match=r"account: was float32.*float64"):
        shardwright.convert(**job, date="2026-02-02")


def test_an_empty_list_of_one_feature_is_no_outline_of_another():
    schema = Schema((Feature("a", "int64", (-1,)), Feature("a/b", "int64", (-1,))))
    rows = conform(rows_from_dicts([{"a": []}]), schema, Notices())
    assert pa.table(rows.columns).to_pylist() == [{"a": [], "a/b": None}]
