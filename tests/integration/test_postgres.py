"""Reading from a real PostgreSQL server."""

import datetime as dt
import json
import subprocess
import uuid
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import shardwright
from shardwright import DataError, StorageError, UsageError, convert
from shardwright.sources import held
from shardwright.sources.databases import postgres
from tests.support.jobs import COMMAND, files_in, manifest_in, rows_in, shards_in
from tests.support.postgres import PASSWORD, cursor_of, postgres_server


@pytest.fixture(scope="module")
def server():
    with postgres_server() as url:
        yield url


@pytest.fixture
def url(server, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    return server


@pytest.fixture
def sql(url):
    def run(*statements):
        with cursor_of(url) as cursor:
            for statement in statements:
                cursor.execute(statement)
            return cursor.fetchall() if statement.startswith("SELECT") else None

    run("DROP SCHEMA public CASCADE", "CREATE SCHEMA public")
    return run


def after_the_first_batch(monkeypatch, action):
    hash_rows, done = held.hash_rows, []

    def acting(*arguments):
        done.append(done or action())
        return hash_rows(*arguments)

    monkeypatch.setattr(held, "hash_rows", acting)


def test_types_give_what_they_give_from_parquet(url, sql, tmp_path):
    id = uuid.UUID(int=7)
    values = {
        "12.50::numeric(10, 2)": Decimal("12.50"),
        "9007199254740993::numeric": Decimal(9007199254740993),
        "1e40::numeric": Decimal(10**40),
        "ARRAY[1.5, 2.25]": [Decimal("1.5"), Decimal("2.25")],
        "1.25::money": Decimal("1.25"),
        "'2026-03-01 01:02:03.000004'::timestamp": dt.datetime(2026, 3, 1, 1, 2, 3, 4),
        "'2026-03-01 01:00+05'::timestamptz": dt.datetime(2026, 2, 28, 20, tzinfo=dt.UTC),
        "'1969-12-31'::date": dt.date(1969, 12, 31),
        "'12:30'::time": dt.time(12, 30),
        "'2 days 3 seconds'::interval": dt.timedelta(2, 3),
        "ARRAY['a', 'b']": ["a", "b"],
        "ARRAY[[1, 2, 3], [4, 5, 6]]": [[1, 2, 3], [4, 5, 6]],
        """'{"a":1}'::jsonb""": '{"a": 1}',
        f"'{id}'::uuid": str(id),
        "'glad'::mood": "glad",
        "'10.0.0.0/8'::cidr": "10.0.0.0/8",
        "int4range(1, 5)": "[1,5)",
        "(1, 2.5)::pair": '{"a": 1, "b": 2.5}',
        "4000000000::oid": 4000000000,
        "true": True,
    }
    columns = ", ".join(f"{each} AS c{n}" for n, each in enumerate(values))
    sql("CREATE TYPE mood AS ENUM ('glad')", "CREATE TYPE pair AS (a int, b numeric)")
    sql(f'CREATE TABLE "Odd; name" AS SELECT {columns}', 'INSERT INTO "Odd; name" (c19) VALUES (false)')
    expected = {f"c{n}": [each, False if each is True else None] for n, each in enumerate(values.values())}
    pq.write_table(pa.table(expected), tmp_path / "same.parquet")
    convert(url, tmp_path / "ours", table="public.Odd; name")
    convert(tmp_path / "same.parquet", tmp_path / "theirs")
    found = [sorted(rows_in(tmp_path / each), key=len) for each in ("ours", "theirs")]
    assert repr(found[0]) == repr(found[1])
    assert manifest_in(tmp_path / "ours")["schema"] == manifest_in(tmp_path / "theirs")["schema"]


def test_uuids_and_padded_text_equal_their_text(url, tmp_path):
    id = uuid.UUID(int=7)
    query = f"SELECT '{id}'::uuid AS u, 'ab'::char(4) AS c"
    query = f"SELECT *, ARRAY[u] AS us, ARRAY[c] AS cs FROM ({query}) t"
    convert(url, tmp_path, query=query, where=f"u = '{id}' AND c = 'ab'")
    assert list(rows_in(tmp_path)) == [{"u": str(id), "c": "ab", "us": [str(id)], "cs": ["ab"]}]


def test_padded_text_is_served_as_a_driver_returns_it(url, tmp_path):
    query = "SELECT 'ab'::char(4) AS c, ARRAY['ab'::char(4)] AS cs, 'ab  '::text AS t"
    convert(url, tmp_path, query=query, steps=[{"vocabulary": ["c", "cs", "t"]}])
    prepare, request = shardwright.load(tmp_path).preprocessor(), {"c": "ab  ", "cs": ["ab  "], "t": "ab  "}
    assert [prepare(request)] == list(rows_in(tmp_path)) == [{"c": 2, "cs": [2], "t": 2}]
    batch = {name: tf.ragged.constant([value]) for name, value in request.items()}
    served = prepare.to_tensorflow()(batch)
    assert [served[name].numpy().tolist() for name in request] == [[2], [[2]], [2]]


def test_a_uuid_is_served_in_every_spelling_that_the_server_takes(url, sql, tmp_path):
    id = uuid.UUID("a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11")
    query = f"SELECT *, ARRAY[u, u] AS us, u AS kept, u::text AS t FROM (SELECT '{id}'::uuid AS u) q"
    convert(url, tmp_path, query=query, steps=[{"vocabulary": ["u", "us", "t"]}], workers=1)
    prepare, upper = shardwright.load(tmp_path).preprocessor(), str(id).upper()
    texts = [upper, f"{{{upper}}}", id.hex, "a0ee-bc99-9c0b-4ef8-bb6d-6bb9-bd38-0a11"]
    assert all(sql(f"SELECT '{text}'::uuid = '{id}'") == [(True,)] for text in texts)
    requests = [{"u": text, "us": [text, str(id)], "kept": text, "t": text} for text in [*texts, "None"]]
    expected = [{"u": 2, "us": [2, 2], "kept": str(id), "t": 1}] * len(texts)
    expected.append({"u": 1, "us": [1, 2], "kept": "None", "t": 1})
    table = pa.Table.from_pylist(requests)
    assert list(map(prepare, requests)) == prepare(table).to_pylist() == expected
    assert prepare(requests[0] | {"u": id, "us": [id, upper]}) == expected[0]
    served = prepare.to_tensorflow()({name: tf.ragged.constant(v) for name, v in table.to_pydict().items()})
    assert served["kept"].numpy().tolist() == [row["kept"].encode() for row in expected]
    for name in "u", "us", "t":
        assert served[name].numpy().tolist() == [row[name] for row in expected]


def test_so_are_the_columns_that_a_join_or_a_window_takes_from_the_server(url, tmp_path):
    id = uuid.UUID("a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11")
    query = f"SELECT 1 AS k, n, '{id}'::uuid AS u, 'ab'::char(4) AS c FROM generate_series(1, 2) n ORDER BY n"
    joining = {"table": {"inputs": url, "query": f"{query} LIMIT 1"}, "by": "k", "prefix": "their_"}
    window = {"by": "k", "time": "n", "values": {"seen": "last(u, 2)"}}
    fitted = ["their_u", "their_c", "seen"]
    steps = [{"join": joining}, {"history": window}, {"select": fitted}, {"vocabulary": fitted}]
    convert(url, tmp_path, query=query, steps=steps, workers=1, shuffle=False)
    request = {"their_u": str(id).upper(), "their_c": "ab  ", "seen": [id.hex]}
    served = shardwright.load(tmp_path).preprocessor()(request)
    assert served == list(rows_in(tmp_path))[1] == {"their_u": 2, "their_c": 2, "seen": [2]}


def test_json_is_served_as_the_servers_text_and_addresses_as_clients_show_them(url, tmp_path):
    query = (
        """SELECT '{"a":1}'::jsonb AS j, '10.0.0.2'::inet AS ip, '{10.0.0.2,10.1.0.0/16}'::inet[] AS ips"""
    )
    convert(url, tmp_path, query=query, workers=1)
    prepare = shardwright.load(tmp_path).preprocessor()
    request = {"j": '{"a": 1}', "ip": "10.0.0.2", "ips": ["10.0.0.2", "10.1.0.0/16"]}
    assert [prepare(request)] == list(rows_in(tmp_path)) == [request]
    masked = request | {"ip": "10.0.0.2/32", "ips": ["10.0.0.2/32", "10.1.0.0/16"]}
    assert prepare(masked) == request
    served = prepare.to_tensorflow(["ip"])({"ip": tf.constant(["10.0.0.2/32", "::1/128", "2001:db8::/32"])})
    assert served["ip"].numpy().tolist() == [b"10.0.0.2", b"::1", b"2001:db8::/32"]
    assert prepare(request | {"j": None})["j"] is None
    with pytest.raises(shardwright.DataError, match="read 'j' as JSON text"):
        prepare(pa.Table.from_pylist([request | {"j": {"a": None}}]))
    convert(url, tmp_path / "json", query=query, schema={"features": {"j": "json"}}, workers=1)
    assert [shardwright.load(tmp_path / "json").preprocessor()(request)] == list(rows_in(tmp_path / "json"))
    for parsed in {"a": 1}, {"a": "x"}, {}, [1], 5:
        with pytest.raises(shardwright.DataError, match="read 'j' as JSON text"):
            prepare(request | {"j": parsed})


def test_a_query_with_no_rows_keeps_its_columns(url, tmp_path):
    convert(
        url, tmp_path, query="SELECT 1 AS n, 1.5::numeric(4, 1) AS x, ARRAY['a'] AS s WHERE false", min_rows=0
    )
    found = [(feature.name, feature.type) for feature in shardwright.load(tmp_path).schema.features]
    assert found == [("n", "int64"), ("x", "float32"), ("s", "string")]


def test_numerics_that_no_decimal_holds(url, tmp_path):
    query = "SELECT * FROM (VALUES (1, 0.5), (2, 'Infinity'), (3, 1e-100), (4, 'NaN')) t(n, x) ORDER BY n"
    convert(url, tmp_path, query=query, shuffle=False)
    assert [row.get("x") for row in rows_in(tmp_path)][:3] == [0.5, float("inf"), 1e-100]


@pytest.mark.parametrize(
    ("query", "error", "reason"),
    [
        ("SELECT 'infinity'::timestamp AS t", DataError, "'t' holds an infinite time"),
        ("SELECT '-infinity'::date AS t", DataError, "'t' holds an infinite time"),
        ("VALUES (ARRAY[1]), (ARRAY[[1], [2]])", DataError, "differ in depth"),
        ("SELECT nope", UsageError, 'postgres: column "nope" does not exist$'),
        ("SELECT 1 / n FROM generate_series(0, 0) n", (UsageError, StorageError), "division by zero$"),
        ("SELECT nextval('counter')", (UsageError, StorageError), "in a read-only transaction$"),
        (
            "WITH gone AS (DELETE FROM t RETURNING n) SELECT * FROM gone",
            (UsageError, StorageError),
            "data-mod",
        ),
        ("SELECT 1; COMMIT; DELETE FROM t", UsageError, "a single SELECT"),
    ],
)
def test_a_refusal_is_one_line(url, sql, tmp_path, query, error, reason):
    sql("CREATE SEQUENCE counter", "CREATE TABLE t AS SELECT 1 AS n")
    with pytest.raises(error, match=reason) as raised:
        convert(url, tmp_path / "out", query=query)
    assert "\n" not in str(raised.value) and not (tmp_path / "out").exists()
    assert sql("SELECT n, nextval('counter') FROM t") == [(1, 1)]


def test_ranges_share_one_snapshot_while_another_writes(url, sql, tmp_path, monkeypatch):
    sql("CREATE TABLE t AS SELECT n, 100 AS balance FROM generate_series(1, 5000) n")
    convert(url, tmp_path / "before", table="t")
    monkeypatch.setattr(postgres, "LEAST_PAGES", 2)
    connect, connections = postgres.dbapi.connect, []

    def connect_after_a_write(*arguments, **options):
        if connections:
            with connect(url, autocommit=True) as writer, writer.cursor() as cursor:
                cursor.execute("UPDATE t SET balance = balance + 1")
        connections.append(connect(*arguments, **options))
        return connections[-1]

    with monkeypatch.context() as patch:
        patch.setattr(postgres.dbapi, "connect", connect_after_a_write)
        convert(url, tmp_path / "during", table="t")
    assert len(connections) == 4 and sql("SELECT min(balance) FROM t") == [(103,)]
    assert shards_in(tmp_path / "during") == shards_in(tmp_path / "before")

    sql("UPDATE t SET balance = 100 WHERE n % 2 = 0", "UPDATE t SET balance = 100 WHERE n % 2 = 1")
    assert convert(url, tmp_path / "before", table="t").status == "up to date"


def test_a_killed_connection_commits_nothing(url, sql, tmp_path, monkeypatch):
    others = "FROM pg_stat_activity WHERE query LIKE 'COPY%repeat%' AND pid <> pg_backend_pid()"
    after_the_first_batch(monkeypatch, lambda: sql(f"SELECT pg_terminate_backend(pid) {others}"))
    with pytest.raises(StorageError, match=r"^Cannot read .*(terminating|closed|lost).*$"):
        convert(url, tmp_path / "out", query="SELECT repeat('x', 10000) FROM generate_series(1, 20000)")
    assert list(tmp_path.iterdir()) == []


def test_a_password_shows_nowhere(server, sql, tmp_path, monkeypatch):
    sql("CREATE TABLE t AS SELECT 1 AS n", "CREATE TABLE u AS SELECT 1 AS n, 'a' AS word")
    monkeypatch.delenv("PGPASSWORD")
    given = server.replace("@", f":{PASSWORD}@")
    join = {"join": {"table": {"inputs": given, "table": "u"}, "by": "n"}}
    job = {"inputs": given, "table": "t", "output": "out", "steps": [join]}
    (tmp_path / "job.json").write_text(json.dumps(job))
    done = subprocess.run([*COMMAND, "run", tmp_path / "job.json", "--json"], capture_output=True)
    assert rows_in(tmp_path / "out") == [{"n": 1, "word": "a"}], done.stderr
    planned = shardwright.convert(given, tmp_path / "planned", table="t", steps=[join], dry_run=True)
    shown = [done.stdout, done.stderr, repr(planned).encode(), *files_in(tmp_path / "out").values()]
    assert not [each for each in shown if b"s3cr" in each]

    with pytest.raises(StorageError, match=r'password authentication failed for user "nobody"$') as raised:
        convert(server.replace("ml@", "nobody:hunter%zz2@"), tmp_path / "wrong", table="t")
    assert "hunter" not in str(raised.value)
