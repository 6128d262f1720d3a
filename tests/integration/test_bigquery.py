"""BigQuery, with Google's real clients against a mock."""

import datetime as dt
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from grpc import StatusCode

from shardwright import DataError, StorageError, UsageError, convert
from shardwright.sources import model
from tests.support.bigquery import mock_bigquery
from tests.support.jobs import rows_in

URL, COUNT = "bigquery://p/d/t", 100


def typed(name, type, google_type):
    return pa.field(name, type, metadata={"ARROW:extension:name": f"google:sqlType:{google_type}"})


SCHEMA = pa.schema(
    [
        ("n", pa.int64()),
        ("user", pa.struct([("id", pa.string()), ("tags", pa.list_(pa.string()))])),
        ("items", pa.list_(pa.struct([("price", pa.decimal128(38, 9))]))),
        ("big", pa.decimal256(76, 38)),
        typed("at", pa.timestamp("us"), "datetime"),
        typed("doc", pa.string(), "json"),
    ]
)
ROWS = [
    {
        "n": n,
        "user": {"id": f"u{n % 7}", "tags": ["a"] * (n % 3 + 1)},
        "items": [{"price": Decimal(n) / 4}],
        "big": Decimal(n) / 8,
        "at": dt.datetime(2026, 3, 1) + dt.timedelta(hours=n),
        "doc": f'{{"n":{n}}}',
    }
    for n in range(COUNT)
]


@pytest.fixture
def service(monkeypatch):
    with mock_bigquery(pa.Table.from_pylist(ROWS, SCHEMA), monkeypatch) as service:
        yield service


def in_order(folder):
    return sorted(rows_in(folder), key=lambda row: row["n"])


def test_uneven_streams_that_break_and_throttle_give_each_row_once(service, tmp_path, monkeypatch):
    monkeypatch.setattr(model, "CHUNK_BYTES", 3000)  # The long stream is read again in several chunks.
    service.faults = {3: StatusCode.UNAVAILABLE, 6: StatusCode.RESOURCE_EXHAUSTED, 13: StatusCode.UNAVAILABLE}
    convert(URL, tmp_path / "ours", workers=1)
    pq.write_table(service.table, tmp_path / "same.parquet")
    convert(tmp_path / "same.parquet", tmp_path / "theirs")
    assert in_order(tmp_path / "ours") == in_order(tmp_path / "theirs")
    last = in_order(tmp_path / "ours")[-1]
    assert (last["user/id"], last["items/price"], last["big"], last["doc"]) == (
        "u1",
        [24.75],
        12.375,
        '{"n":99}',
    )
    assert not service.faults and len(service.sessions) == 1
    assert any(offset for _, offset in service.reads)


def test_an_expired_session_is_not_replaced(service, tmp_path):
    service.faults = {11: StatusCode.FAILED_PRECONDITION}
    with pytest.raises(StorageError, match=r"session expired.*Run again"):
        convert(URL, tmp_path / "out", workers=1)
    assert len(service.sessions) == 1 and not (tmp_path / "out" / "shardwright.json").exists()


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ({"select": "n,user/id", "where": "big >= 0"}, ["n", "user", "big"]),
        ({"schema": {"features": {"n": "int64"}}, "split": "a=1,b=1", "split_key": "doc"}, ["n", "doc"]),
    ],
)
def test_only_the_columns_in_use_are_asked_for_at_one_time(service, tmp_path, options, fields):
    convert(URL, tmp_path, **options)
    first, second = (each.read_session for each in service.sessions)
    assert list(second.read_options.selected_fields) == fields
    assert first.table_modifiers.snapshot_time == second.table_modifiers.snapshot_time is not None
    assert all("/sessions/2/" in stream for stream, _ in service.reads)
    assert [row["n"] for row in in_order(tmp_path)] == list(range(COUNT))


def test_a_query_runs_once_and_keeps_its_order(service, tmp_path):
    query = "SELECT * FROM t WHERE day = {YYYY}-{MM}-{DD} ORDER BY n;"
    convert("bigquery://p/d?billing=payer", tmp_path, query=query, date="2026-03-01", shuffle=False)
    (job,), (request,) = service.jobs, service.sessions
    assert job["configuration"]["query"]["query"] == "SELECT * FROM t WHERE day = '2026-03-01' ORDER BY n"
    assert (request.parent, request.read_session.table) == (
        "projects/payer",
        "projects/p/datasets/_anon/tables/result",
    )
    assert [row["n"] for row in rows_in(tmp_path)] == list(range(COUNT))


def test_it_is_the_table_of_a_join(service, tmp_path):
    join = {"table": URL + "_{YYYY}{MM}{DD}", "by": "n", "columns": ["big"]}
    convert([{"n": 4}], tmp_path, steps=[{"join": join}], date="2026-03-01")
    assert rows_in(tmp_path) == [{"n": 4, "big": 0.5}]
    assert service.sessions[0].read_session.table.endswith("/t_20260301")


def test_a_dry_run_and_a_refused_query_contact_nothing(service, tmp_path):
    assert convert("bigquery://p", tmp_path, query="SELECT 1", dry_run=True).status == "planned"
    with pytest.raises(UsageError, match="a single SELECT"):
        convert("bigquery://p", tmp_path, query="SELECT 1; DROP TABLE d.t")
    assert service.sessions == service.jobs == []


def test_a_missing_and_an_empty_table(service, tmp_path):
    with pytest.raises(
        UsageError, match=r"^Cannot read bigquery://p/d/missing: Not found: Table p:d.missing$"
    ):
        convert("bigquery://p/d/missing", tmp_path)
    service.table = service.table[:0]
    with pytest.raises(DataError, match="no rows to write: the input holds none"):
        convert(URL, tmp_path)
