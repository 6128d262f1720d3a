"""What all databases share, on SQLite; and Snowflake, on a mock of its driver."""

import pickle
import random
import sqlite3
from contextlib import closing
from decimal import Decimal
from unittest import mock

import pyarrow as pa
import pytest
from apache_beam.options.pipeline_options import GoogleCloudOptions
from click.testing import CliRunner

from shardwright import DatasetError, UsageError, convert
from shardwright.base.passwords import with_password, without_password
from shardwright.errors import InputNotReadyError
from shardwright.launch.cli import run
from shardwright.launch.commands.jobs import schema
from shardwright.sources import held
from shardwright.sources.databases import snowflake, sql
from shardwright.sources.held import hash_rows
from shardwright.transforms import ReadTable, WriteDataset
from tests.support.jobs import as_multiset, numbered, rows_in, shards_in
from tests.support.pipelines import pipeline
from tests.support.sqlite import write_sqlite


@pytest.fixture
def shop(tmp_path):
    return write_sqlite(numbered(300), tmp_path / "shop.sqlite")


def test_the_same_rows_in_any_order_give_the_same_dataset(tmp_path, monkeypatch):
    rows, path = numbered(400) + numbered(1) * 60, tmp_path / "t.db"
    convert(write_sqlite(rows, path), tmp_path / "first", table="t")
    random.Random(0).shuffle(rows)
    assert convert(write_sqlite(rows, path), tmp_path / "first", table="t").status == "up to date"
    monkeypatch.setattr(held, "SORTED_BYTES", 200)  # Buckets are cut again, and one holds equal rows alone.
    convert(path, tmp_path / "second", table="t")
    assert shards_in(tmp_path / "second") == shards_in(tmp_path / "first")
    assert as_multiset(rows_in(tmp_path / "second")) == as_multiset(rows)
    with pytest.raises(DatasetError, match=r"t\.db has changed"):
        convert(write_sqlite([*rows[1:], rows[0] | {"user": "new"}], path), tmp_path / "first", table="t")


def test_rows_that_differ_have_other_hashes_in_any_batch():
    columns = [
        [None, "", "a", "a\0", "abcdefgh", "abcdefghi"],
        [None, [], [None], [[]], [[1, 2]], [[1], [2]]],
        [None, {"a": None}, {"a": True}, {"a": False}],
        [None, 0.0, -0.0, 1.0],
    ]
    for values in columns:
        keys, sizes = hash_rows([column := pa.array(values)], len(values))
        assert len(set(keys)) == len(values)
        alone = [hash_rows([column[n : n + 1]], 1) for n in range(len(values))]
        assert [(key[0], size[0]) for key, size in alone] == list(zip(keys, sizes, strict=True))


def test_a_type_that_changes_late_is_inferred_from_all_rows(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "t.db")) as database, database:
        database.execute("CREATE TABLE t (n, word, number, late, digits)")
        database.executemany("INSERT INTO t VALUES (?1, ?1, ?1, NULL, '7')", ([n] for n in range(99_999)))
        database.execute("INSERT INTO t VALUES (99999, 'x', 0.1234567891, 'now', '8')")
    convert(
        path,
        tmp_path / "out",
        table="t",
        where="n >= 99998",
        schema={"features": {"number": "float64"}, "infer_others": True},
    )
    assert sorted(rows_in(tmp_path / "out"), key=len) == [
        {"n": 99998, "word": "99998", "number": 99998, "digits": "7"},
        {"n": 99999, "word": "x", "number": 0.1234567891, "late": "now", "digits": "8"},
    ]


def test_an_order_by_is_kept(shop, tmp_path):
    convert(shop, tmp_path / "out", query="SELECT id FROM t ORDER BY id DESC; -- ;", shuffle=False, limit=200)
    assert [row["id"] for row in rows_in(tmp_path / "out")] == list(range(299, 99, -1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "with `table` or `query`"),
        ({"table": "t", "shuffle": False}, "keeps the input's order"),
        ({"query": "SELECT *, rank() OVER (ORDER BY id) FROM t", "dedup_by": "user"}, "dedup: it goes by"),
        ({"table": "t", "steps": [{"group": {"by": "user"}}]}, "group: it goes by"),
        ({"table": 't"; DROP TABLE t; --'}, 'sqlite: no such table: t"; DROP TABLE t; --$'),
        ({"query": "DELETE FROM t RETURNING id"}, "a single SELECT"),
    ],
)
def test_refusals(shop, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        convert(shop, tmp_path / "out", **options)


@pytest.mark.parametrize(
    ("dialect", "query", "is_allowed"),
    [
        ("snowflake", r"SELECT 'a\'; b', insert(a, 1, 1, 'x'), t.update FROM t; // ;", True),
        ("snowflake", r"SELECT 'a\\'; DROP TABLE t; --'", False),
        ("snowflake", "SELECT 1 ->> DROP TABLE t", False),
        ("snowflake", "WITH p AS PROCEDURE () RETURNS int AS $$ x $$ CALL p()", False),
        ("bigquery", "SELECT ''' ' ; ''', `a;b` # ;", True),
        ("bigquery", "SELECT 1 # '\n; DROP TABLE t; --'", False),
        ("bigquery", "EXPORT DATA OPTIONS () AS SELECT 1", False),
        ("postgres", "SELECT $a$ ; $a$, j ->> 'k' FROM t", True),
        ("sqlite", "WITH a AS (SELECT 1) DELETE FROM t", False),
    ],
)
def test_only_a_single_select_is_sent(dialect, query, is_allowed):
    if is_allowed:
        assert query.startswith(sql.single_select(query, dialect))
    else:
        with pytest.raises(UsageError, match="a single SELECT"):
            sql.single_select(query, dialect)


@pytest.mark.parametrize("date", ["{YYYY}-{MM}-{DD}", "'{YYYY}-{MM}-{DD}'"])
def test_a_dated_query_gets_its_day_as_a_value(tmp_path, date):
    path = write_sqlite([{"day": f"2026-03-0{n}", "n": n} for n in (1, 2, 3)], tmp_path / "t.db")
    other = {"inputs": str(path), "query": f"SELECT n, n * 10 AS more FROM t WHERE day = {date}"}
    options = {"query": f"SELECT n FROM t WHERE day = {date}", "date": "2026-03-02"}
    convert(path, tmp_path / "{YYYY}{MM}{DD}", steps=[{"join": {"table": other, "by": "n"}}], **options)
    assert rows_in(tmp_path / "20260302") == [{"n": 2, "more": 20}]
    history = {"history": {"by": "n", "time": "n", "values": {"seen": "count"}}}
    with pytest.raises(UsageError, match="needs other days too"):
        convert(path, tmp_path / "out", steps=[history], **options)
    for day in ("01", "02"):
        (tmp_path / f"2026-03-{day}.csv").write_text(f"n\n{int(day)}\n")
    days, join = str(tmp_path / "{YYYY}-{MM}-{DD}.csv"), {"join": {"table": other, "by": "n"}}
    with pytest.raises(UsageError, match="needs other days too"):
        convert(days, tmp_path / "out", steps=[join], date="2026-03-02", last=2)


@pytest.mark.parametrize(("step", "counts"), [("history", [0, 1]), ("future", [1, 2])])
def test_a_window_refuses_a_dated_query_unless_it_stays_in_the_day(tmp_path, step, counts):
    path = write_sqlite([{"day": f"2026-03-0{n}", "user": 1} for n in (1, 2, 3)], tmp_path / "t.db")
    dated = "SELECT * FROM t WHERE day = {YYYY}-{MM}-{DD}"

    def count(query, within):
        table = {"inputs": str(path), "query": query}
        window = {"table": table, "by": "user", "time": "day", "within": within, "values": {"n": "count"}}
        options = {"query": dated, "date": "2026-03-02", "overwrite": True, "workers": 1}
        convert(path, tmp_path / "out", steps=[{step: window}], **options)
        return rows_in(tmp_path / "out")[0]["n"]

    for within in ("1h", "1d", None):
        with pytest.raises(UsageError, match=r"needs other days too.*`query` has no placeholders"):
            count(dated, within)
    assert [count(dated, "0s"), count("SELECT * FROM t", "1d")] == counts


def test_a_join_by_time_takes_a_dated_snapshot(tmp_path):
    path = write_sqlite([{"day": f"2026-03-0{n}", "user": 1, "n": n} for n in (1, 2)], tmp_path / "t.db")
    table = {"inputs": str(path), "query": "SELECT * FROM t WHERE day = {YYYY}-{MM}-{DD}"}
    steps = [{"join": {"table": table, "by": "user", "time": "day", "prefix": "then_"}}]
    convert(path, tmp_path / "out", steps=steps, query=table["query"], date="2026-03-01", workers=1)
    assert [row["then_n"] for row in rows_in(tmp_path / "out")] == [1]


@pytest.mark.parametrize("query", ["SELECT * FROM t a JOIN t b ON a.id = b.id", "SELECT id, user ID FROM t"])
def test_two_columns_of_one_name_are_refused(shop, tmp_path, query):
    with pytest.raises(UsageError, match=r"(?i)two columns named 'id'.*with AS"):
        convert(shop, tmp_path / "out", query=query)


def test_so_are_those_of_a_view(shop, tmp_path):
    with closing(sqlite3.connect(shop)) as connection:
        connection.execute("CREATE VIEW pairs AS SELECT * FROM t a JOIN t b ON a.id = b.id")
    with pytest.raises(UsageError, match="two columns named 'id'"):
        convert(shop, tmp_path / "out", table="pairs")


def test_a_day_with_no_rows_is_not_ready_unless_it_may_be_empty(tmp_path):
    path = write_sqlite([{"day": "2026-03-01"}], tmp_path / "t.db")
    job = {"query": "SELECT * FROM t WHERE day = {YYYY}-{MM}-{DD}", "date": "2026-03-02", "workers": 1}
    with pytest.raises(InputNotReadyError, match=r"no rows.*min_rows=0"):
        convert(path, tmp_path / "out", **job)
    for name, types in (("declared", {"features": {"day": "date"}}), ("inferred", None)):
        assert convert(path, tmp_path / name, min_rows=0, schema=types, **job).rows["written"] == 0


@pytest.mark.parametrize("choice", [{"table": "t"}, {"query": 'SELECT a, "a:1" FROM t'}])
def test_a_column_may_have_a_name_like_those_that_sqlite_makes(tmp_path, choice):
    rows = [{"a": 1, "a:1": 2}]
    convert(write_sqlite(rows, tmp_path / "t.db"), tmp_path / "out", workers=1, **choice)
    assert rows_in(tmp_path / "out") == rows


@pytest.mark.parametrize("on_a_cluster", [False, True])
def test_read_table_runs_the_query_once(shop, tmp_path, on_a_cluster):
    query = "SELECT random() AS r, iif(id = 7, 'x', id) AS mixed FROM t"
    running = pipeline(2, on_a_cluster)
    running.options.view_as(GoogleCloudOptions).temp_location = str(tmp_path / "temp")
    with running:
        table = running | ReadTable(shop, query=query)
        shop.unlink()
        _ = table | WriteDataset(tmp_path / "out")
    assert {row["mixed"] for row in rows_in(tmp_path / "out")} == {"x", *map(str, range(300))} - {"7"}
    assert (tmp_path / "temp").exists() == on_a_cluster


def test_the_schema_command(shop):
    shown = CliRunner().invoke(schema, [str(shop), "--table", "t"]).stdout
    assert "id: int64" in shown and "--format" not in shown


@pytest.mark.parametrize(
    ("given", "shown", "sent"),
    [
        ("postgres://a:b@c?@d@h/db", "postgres://a@h/db", "postgres://a:b%40c%3F%40d@h/db"),
        ("x=postgresql+psycopg://a:p%2F@h/", "x=postgresql://a@h", "postgresql://a:p%2F@h"),
        ("postgres://h:5/db?user=a@b&password=p", "postgres://h:5/db?user=a@b", None),
        ("snowflake://a@acc/db?privateKey=p&role=r", "snowflake://a@acc/db?role=r", None),
    ],
)
def test_a_url_loses_its_secrets(given, shown, sent):
    assert without_password(given) == shown
    assert with_password(shown.removeprefix("x=")) == (sent or given)


def test_a_password_serves_each_day_of_its_job_and_no_later_job(tmp_path, monkeypatch):
    monkeypatch.setattr(snowflake.dbapi, "connect", connect := mock.MagicMock())
    monkeypatch.delenv("SNOWFLAKE_PASSWORD", raising=False)
    cursor = connect.return_value.__enter__().cursor().__enter__()
    cursor.fetch_record_batch.side_effect = pa.table({"ID": [1]}).to_reader
    for name, login in {"first": "ml:hunter", "second": "ml"}.items():
        convert(f"snowflake://{login}@dated/shop_{{SPAN}}", tmp_path / name, table="t", span=7)
        assert connect.call_args.args[0] == f"{login}@dated/shop_7"


def test_snowflake_on_a_mock_of_its_driver(tmp_path, monkeypatch):
    rows = pa.table({"ID": pa.array([Decimal(2**60 + 1)], pa.decimal128(38, 0))})
    monkeypatch.setattr(snowflake.dbapi, "connect", connect := mock.MagicMock())
    monkeypatch.setenv("SNOWFLAKE_PASSWORD", "hunter/2")
    cursor = connect.return_value.__enter__().cursor().__enter__()
    cursor.fetch_record_batch.side_effect = rows.to_reader
    convert("snowflake://ml@account/shop?warehouse=w", tmp_path, table='sales."orders"')
    assert rows_in(tmp_path) == [{"ID": 2**60 + 1}]
    assert connect.call_args.args[0] == "ml:hunter%2F2@account/shop?warehouse=w"
    cursor.execute.assert_called_once_with('SELECT * FROM "SALES"."orders"')
    assert b"hunter" not in pickle.dumps(ReadTable("snowflake://ml:hunter@other/shop", table="t"))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ("postgresql://ml:hunter2@127.0.0.1/shop: x", "not valid YAML"),
        ("jdbc:postgresql://127.0.0.1/shop?password=hunter2", "by its URL"),
        ("host=127.0.0.1 password=hunter2", "by its URL"),
        ("Server=127.0.0.1;Pwd=hunter2", "by its URL"),
    ],
)
def test_a_miswritten_input_does_not_show_its_password(tmp_path, capsys, inputs, message):
    (job := tmp_path / "job.yaml").write_text(f"inputs: {inputs}\ntable: t\noutput: out\n")
    assert run(["run", str(job), "--dry-run"]) == 2
    printed = "".join(capsys.readouterr())
    assert message in printed
    assert "hunter2" not in printed


def test_last_says_that_it_cannot_repeat_a_query(shop, tmp_path):
    with pytest.raises(UsageError, match="cannot repeat a dated"):
        convert(shop, tmp_path / "out", query="SELECT {YYYY}-{MM}-{DD}", date="2026-03-02", last=2)
