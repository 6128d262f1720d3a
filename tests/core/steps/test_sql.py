"""`where` and `derive`. The judge is the same query over the whole table."""

import datetime as dt
import os
import subprocess
import sys

import duckdb
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright import UsageError
from shardwright.steps import Derive, Where
from tests.support.steps import run_steps

TYPES = pa.schema(
    {
        "n": pa.int64(),
        "x": pa.float64(),
        "s": pa.string(),
        "at": pa.timestamp("us", "UTC"),
        "tags": pa.list_(pa.int64()),
    }
)
ROW = st.fixed_dictionaries(
    {
        "n": st.none() | st.integers(-5, 5),
        "x": st.none() | st.floats(-9, 9),
        "s": st.none() | st.sampled_from(["", "a", "Ab", "é'"]),
        "at": st.none() | st.datetimes(dt.datetime(1960, 1, 1), dt.datetime(2040, 1, 1)),
        "tags": st.none() | st.lists(st.integers(0, 3), max_size=3),
    }
)
CONDITIONS = [
    "n > 0 AND s <> 'a'",
    "x < n OR s IS NULL",
    "\"at\" >= '2000-01-01 00:00+02'",
    "2 IN tags",
    "s.lower() LIKE 'a%'",
    "true",
]
VALUES = [
    *("n * 2", "x / 4", "upper(s) || n", 'hour("at")', '"at"::DATE', "len(tags) > 1", "nullif(n, 1)"),
    *(
        "[t + n FOR t IN tags IF n > 0]",
        "CASE WHEN n > 0 THEN 'up' END",
        '"at" + INTERVAL 1 DAY',
        "list_sum(tags)",
    ),
]
ONE = {"n": [1], "fare": [2.5], "city": ["Oslo"], "user": [{"id": 1}]}


@settings(max_examples=40)
@given(
    st.lists(ROW, min_size=1, max_size=12),
    st.sampled_from(CONDITIONS),
    st.sampled_from(VALUES),
    st.integers(1, 5),
)
def test_the_steps_give_what_the_query_does(rows, condition, value, chunk_rows):
    table = pa.Table.from_pylist(rows, TYPES)
    judge = duckdb.connect().execute("SET TimeZone = 'UTC'")
    expected = (
        judge.from_arrow(table).filter(condition).project(f"*, {value} AS v").to_arrow_table().to_pylist()
    )
    declared = {
        "n": "int64",
        "x": "float64",
        "s": "string",
        "at": "timestamp",
        "tags": {"type": "int64", "shape": [-1]},
    }
    assert (
        run_steps(table, Where(condition), Derive(v=value), chunk_rows=chunk_rows, schema=declared).rows
        == expected
    )


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("(SELECT 1) = n", "subquery"),
        ("n IN (SELECT * FROM read_csv('t.csv'))", "subquery"),
        ("sum(n) > 1", r"sum\(\) works on many rows"),
        ("unnest([true])", "works on many rows"),
        ("row_number() OVER () = 1", "window"),
        ("random() < 0.5", r"random\(\) could give another result"),
        ("year(now()) > 1", "could give another"),
        ("year(current_date) > 1", "current_date could give another"),
        ("ago(INTERVAL 1 DAY) IS NULL", r"ago\(\) could give another"),
        ("age(TIMESTAMP '2020-01-01') IS NULL", "could give another"),
        ("current_setting('threads') = 1", "could give another"),
        ("COLUMNS(*) IS NULL", r"has a \*"),
        ("n = ?", "parameter"),
        ("true FROM t", "not a query"),
        ("true; SELECT 1", "not a query"),
        ("true UNION SELECT false", "not a query"),
        ("true, false", "not a query"),
        ("true) OR (false", "syntax error"),
        ("uper(city) = 'A'", "no function uper.*Did you mean 'upper'"),
        ("fair > 1", "no column 'fair'. Did you mean 'fare'"),
        ("user.id = 1", 'as in "user/id"'),
        ('city = "Oslo"', "no column 'Oslo'.*'single' quotes"),
        ("city > 1", "VARCHAR"),
        ("n + 1", "must be true or false"),
    ],
)
def test_what_is_no_condition_on_one_row_is_refused(sql, message):
    with pytest.raises(UsageError, match=f"The step where: in .*{message}"):
        run_steps(ONE, {"where": sql})


def test_the_engine_itself_reaches_no_file(tmp_path):
    from shardwright.steps.sql.syntax import connection

    (tmp_path / "t.csv").write_text("a\n1\n")
    for query in (
        f"FROM read_csv('{tmp_path}/t.csv')",
        "SET enable_external_access = true",
        "SET TimeZone = 'EST'",
    ):
        with connection() as duck, pytest.raises(duckdb.Error, match=r"disabled|locked|Cannot"):
            duck.execute(query)


@pytest.mark.parametrize("chunk_rows", [1, 100])
def test_a_row_on_which_an_expression_fails_is_a_bad_row(chunk_rows):
    table = {"s": ["1", "x", None, "3", "4"], "n": [1, 1, 1, 2**62, 1]}
    result = run_steps(table, Derive(a="s::INT", b="n * 4", c="n::HUGEINT * s::INT"), chunk_rows=chunk_rows)
    assert [(row["a"], row["c"]) for row in result.rows] == [(1, 1), (None, None), (4, 4)]
    assert result.errors[0].startswith(
        "input, row 2, column 's': the expression 's::INT' fails, found 'x'. Could not"
    )
    assert result.errors[1].startswith("input, row 4, column 'n': the expression 'n * 4' fails")
    assert "int64" in run_steps(table, Derive(a="n::HUGEINT * 4")).errors[0]


def test_names_of_any_spelling_stay_names():
    names = ["a", "A", 'say "hi"', "select", "x; DROP", "ü/ß", "result"]
    table = {name: [place] for place, name in enumerate(names)}
    quoted = ", ".join('"' + name.replace('"', '""') + '"' for name in names)
    result = run_steps(table, Derive({"'); --": f"[{quoted}] -- all of them"}), Where("RESULT = 6"))
    assert result.column("'); --") == [list(range(len(names)))]


def test_derive_sees_the_row_as_it_came_and_its_own_new_columns():
    result = run_steps({"a": [1], "b": [2.5]}, "derive: {a: b, b: a, c: a + 10, d: c * 2, e: 7}")
    assert result.rows == [{"a": 2.5, "b": 1, "c": 11, "d": 22, "e": 7}]
    assert result.types == {"a": "float32", **dict.fromkeys("bcde", "int64")}


def test_labels_are_names_and_float64_stays():
    schema = {"kind": {"type": "label", "names": ["cat", "dog"]}, "x": "float64"}
    result = run_steps(
        {"kind": ["dog", "cat"], "x": [0.1, 1.0]}, Where("kind = 'dog'"), Derive(y="x * 3"), schema=schema
    )
    assert result.rows == [{"kind": 1, "x": 0.1, "y": 0.1 * 3}] and result.types["y"] == "float64"


def test_a_result_that_no_example_holds_is_refused():
    with pytest.raises(UsageError, match="no form in an Example"):
        run_steps(ONE, Derive(s="{'a': n}"))


def test_the_machines_zone_and_locale_change_nothing():
    program = """
from tests.support.steps import run_steps
from shardwright.steps import Derive
then = "epoch(TIMESTAMPTZ '1970-01-02')"
step = Derive(hour="hour(t)", text="t::VARCHAR", year="year(t)", up="upper('i')", then=then)
print(*list(run_steps({"t": ["2026-03-01T23:30:00Z"]}, step, schema={"t": "timestamp"}).rows[0].values())[1:])
"""
    far = os.environ | {"TZ": "Asia/Bangkok", "LC_ALL": "th_TH.UTF-8", "LANG": "tr_TR.UTF-8"}
    printed = subprocess.run(
        [sys.executable, "-c", program], env=far, capture_output=True, text=True, check=True
    )
    assert printed.stdout == "23 2026-03-01 23:30:00+00 2026 I 86400.0\n"
