"""A typed file's values keep their meaning, or the column is refused. They are never stored as raw parts."""

import datetime
import decimal
import json
import uuid

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwright
from shardwright import DataError, UsageError
from shardwright.pipelines import convert
from shardwright.table.logical import JAVA_ORC, in_gregorian
from tests.support.formats import read, write_arrow, write_avro
from tests.support.jobs import ROOT
from tests.support.tables import delta_commit

CASES = ROOT / "tests/cases/inputs"
EPOCH = datetime.date(1970, 1, 1)
DAY = 86_400 * 10**6
SPARK = "org.apache.spark."
LEGACY = {f"{SPARK}version": "3.5.3", f"{SPARK}legacyDateTime": "", f"{SPARK}timeZone": "UTC"}


def parquet(path, table, **options):
    pq.write_table(table, path, **options)
    return path


def from_duckdb(path, value):
    duckdb.sql(f"SELECT 1 AS id, {value} AS x").write_parquet(str(path))
    return path


def unregistered(name):
    item = pa.field("item", pa.int64(), metadata={"ARROW:extension:name": name})
    return pa.table({"id": [1], "x": pa.array([[7]], pa.list_(item))})


def periods():
    return pd.DataFrame({"id": [1], "x": pd.period_range("2026-01", periods=1, freq="M")})


def avro(path, type, value):
    return write_avro(path, {"id": "long", "x": type}, [{"id": 1, "x": value}])


DURATION = {"type": "fixed", "name": "d", "size": 12, "logicalType": "duration"}
UNKNOWN = {
    "pandas.period": lambda path: parquet(path, pa.table(periods())),
    "pandas.period,": lambda _: periods(),
    "VARIANT": lambda path: from_duckdb(path, "7::VARIANT"),
    "DuckDB bignum": lambda _: duckdb.sql("SELECT 1 AS id, [12::BIGNUM] AS x"),
    "acme.money": lambda path: write_arrow(path, unregistered("acme.money")),
    "duration": lambda path: avro(path, ["null", DURATION], bytes(12)),
}


@pytest.mark.parametrize("type", UNKNOWN)
def test_an_unknown_type_is_refused_unless_it_is_left_out(tmp_path, type):
    def given():
        return UNKNOWN[type](tmp_path / "t")

    for schema in (None, {"features": {"x": "json"}}):
        with pytest.raises(DataError, match=f"'x' has the type {type}"):
            read(given(), schema=schema)
    for schema in ({"drop": ["x"], "infer_others": True}, {"features": {"id": "int64"}}):
        found = read(given(), schema=schema)
        assert (len(found.types), found.column("id")) == (1, [[1]])


@pytest.mark.parametrize(
    ("path", "name"),
    [("orc_masked_column/input.orc", "income"), ("arrow_short_intervals/input.arrow", "waited")],
)
def test_the_rest_of_a_file_is_read(path, name):
    assert read(CASES / path, schema={"drop": [name], "infer_others": True}).column("id")[:2] == [[1], [2]]


def test_short_intervals_in_memory():
    with pytest.raises(DataError, match="'waited' has the type day_time_interval"):
        read(pa.ipc.open_file(CASES / "arrow_short_intervals/input.arrow").read_all())


@pytest.mark.parametrize("value", ["'101'::BIT", "{'a': ['1'::BIT]}", "'10:00:00+02'::TIMETZ", "1::UHUGEINT"])
def test_what_duckdb_hands_over_without_its_type(value):
    with pytest.raises(DataError, match=r"'x' has the type .*Cast it"):
        read(duckdb.sql(f"SELECT {value} AS x"))


def test_names_that_only_look_like_such_types(tmp_path):
    assert read(duckdb.sql("SELECT {'BIT': 1} AS x, 'BIT'::ENUM('BIT') AS y")).column("x/BIT") == [[1]]
    table = pa.table({"v": [{"metadata": b"a", "value": b"b"}]})
    assert read(parquet(tmp_path / "t", table)).column("v/value") == [[b"b"]]


def test_a_map_may_not_return_an_unknown_type(tmp_path):
    with pytest.raises(DataError, match=r"'x' has the type acme\.money"):
        convert([{"id": 1}], tmp_path / "out", map_batches=lambda _: unregistered("acme.money"), workers=1)


def julian_count(date):
    """The textbook's Julian day number of a date in that calendar, less that of 1970."""
    year, month = date.year + 4800 - (date.month < 3), (date.month + 9) % 12
    return date.day + (153 * month + 2) // 5 + 365 * year + year // 4 - 32083 - 2440588


@pytest.mark.parametrize(
    "metadata", [LEGACY, {f"{SPARK}version": "2.4.8"}, {"writer.date.proleptic": "false"}]
)
def test_julian_dates_keep_the_date_that_was_written(tmp_path, metadata):
    dates = [datetime.date(y, m, d) for y in (1, *range(100, 1501, 100), 1582) for m, d in ((2, 28), (3, 1))]
    counts = [*map(julian_count, dates), -141_427, 20_000]
    right = [*((date - EPOCH).days for date in dates), -141_427, 20_000]
    table = pa.table({"d": pa.array([counts], pa.list_(pa.date32()))}, metadata=metadata)
    assert read(parquet(tmp_path / "t", table)).column("d") == [right]
    type = {"type": "array", "items": {"type": "int", "logicalType": "date"}}
    path = write_avro(tmp_path / "a", {"d": type}, [{"d": counts}], metadata=dict(metadata))
    assert read(path).column("d") == [right]


def test_julian_timestamps(tmp_path):
    first = datetime.date(1, 1, 1)
    stored, right = julian_count(first) * DAY + 5, (first - EPOCH).days * DAY + 5

    def times(metadata, **options):
        table = pa.table({"t": pa.array([stored, 7], pa.timestamp("us", "UTC"))}, metadata=metadata)
        return read(parquet(tmp_path / "t", table, **options)).column("t")

    assert times(LEGACY) == [[right], [7]]
    assert times(LEGACY | {f"{SPARK}legacyINT96": ""}, use_deprecated_int96_timestamps=True) == [[right], [7]]
    assert times(LEGACY, use_deprecated_int96_timestamps=True) == [[stored], [7]]
    assert times({f"{SPARK}version": "3.5.3"}) == [[stored], [7]]
    for metadata in (
        LEGACY | {f"{SPARK}timeZone": "Europe/Oslo"},
        {f"{SPARK}sql.parquet.row.metadata": "{}"},
    ):
        with pytest.raises(DataError, match=r"'t' has a timestamp before 1900.*Julian calendar"):
            times(metadata)


def test_only_early_dates_are_in_doubt():
    late = {"d": pa.array([-141_427, None], pa.date32())}
    assert in_gregorian(late, {JAVA_ORC: b""}) == late
    with pytest.raises(DataError, match="Julian calendar"):
        in_gregorian({"d": pa.array([-141_428], pa.date32())}, {JAVA_ORC: b""})


@pytest.mark.parametrize(
    ("stored", "wider", "type", "right"),
    [
        (pa.array([datetime.date(1970, 1, 2)]), "timestamp_ntz", "timestamp", DAY),
        (pa.array([3], pa.int32()), "double", "float32", 3.0),
        (pa.array([3], pa.int32()), "decimal(12,2)", "float32", 3.0),
        (pa.array([decimal.Decimal(3)]), "decimal(5,2)", "float32", 3.0),
    ],
)
def test_a_widened_delta_column_has_its_new_type(tmp_path, stored, wider, type, right):
    (tmp_path / "_delta_log").mkdir()
    size = parquet(tmp_path / "p.parquet", pa.table({"x": stored})).stat().st_size
    features = ["typeWidening", "timestampNtz"]
    schema = {"type": "struct", "fields": [{"name": "x", "type": wider, "nullable": True, "metadata": {}}]}
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
    table = {"id": "x", "format": {"provider": "parquet", "options": {}}, "schemaString": json.dumps(schema)}
    file = {"path": "p.parquet", "partitionValues": {}, "size": size, "modificationTime": 1}
    delta_commit(
        tmp_path,
        {"protocol": protocol | {"readerFeatures": features, "writerFeatures": features}},
        {"metaData": table | {"partitionColumns": [], "configuration": {}}},
        {"add": file | {"dataChange": True}},
    )
    found = read(tmp_path)
    assert (found.types, found.column("x")) == ([("x", type)], [[right]])


def test_hugging_face_labels_in_parquet(tmp_path):
    def labelled(name, classes, values):
        info = {"info": {"features": {"y": {"names": classes, "_type": "ClassLabel"}}}}
        return parquet(tmp_path / name, pa.table({"y": values}, metadata={"huggingface": json.dumps(info)}))

    both = [labelled("a", ["neg", "pos"], [0, 1]), labelled("b", ["pos", "neg"], [0, -1])]
    convert(both[1], tmp_path / "one", shuffle=False)
    assert shardwright.load(tmp_path / "one").to_arrow()["y"].to_pylist() == ["pos", None]
    with pytest.raises(DataError, match="different classes"):
        read(both)
    label = {"type": "label", "names": ["neg", "pos"]}
    assert read(both, schema={"features": {"y": label}}).column("y") == [[0], [1], [1], None]
    assert read(both, schema={"features": {"y": "int64"}}).column("y") == [[0], [1], [0], [-1]]


@pytest.mark.parametrize(
    ("index", "right"),
    [(pd.date_range("1970-01-01", periods=2), [[0], [DAY]]), (["a", "b"], [[b"a"], [b"b"]])],
)
def test_an_unnamed_index_that_is_not_row_numbers_is_kept(tmp_path, index, right):
    frame = pd.DataFrame({"v": [1, 2]}, index=index)
    frame.to_parquet(tmp_path / "t.parquet")
    for given in (frame, tmp_path / "t.parquet"):
        assert read(given).column("__index_level_0__") == right


def test_a_null_in_a_nested_dictionary_is_a_null_item():
    items = pa.DictionaryArray.from_arrays([0, 1], ["a", None])
    inner = pa.StructArray.from_arrays([pa.ListArray.from_arrays([0, 2], items)], ["tags"])
    schema = {"features": {"s/tags": {"type": "string", "shape": [-1], "item_default": "?"}}}
    assert read(pa.table({"s": inner}), schema=schema).column("s/tags") == [[b"a", b"?"]]


def test_an_early_stream_that_was_cut_is_refused(tmp_path):
    (tmp_path / "t.arrows").write_bytes((CASES / "arrow_early_stream/input.arrows").read_bytes()[:-4])
    with pytest.raises(DataError, match="cut short"):
        read(tmp_path / "t.arrows")


def test_the_text_of_a_uuid_means_its_bytes(tmp_path):
    ids = [uuid.UUID(int=0xABC + n) for n in range(3)]
    columns = {"u": pa.array([id.bytes for id in ids], pa.uuid()), "text": [str(ids[1])] * 3}
    path, first = parquet(tmp_path / "a.parquet", pa.table(columns)), str(ids[0])
    derived = {
        "same": f"u = '{first.upper()}'",
        "other": f"u NOT IN ('{first}', 'none')",
        "listed": f"list_contains(['{first}'], u)",
        "by_column": "u = text",
        "spelled": "u::UUID::VARCHAR",
    }
    convert(path, tmp_path / "out", steps=[{"derive": derived}, {"vocabulary": "u"}], shuffle=False)
    dataset = shardwright.load(tmp_path / "out")
    rows = list(dataset.rows())
    found = [[row[name] for row in rows] for name in derived]
    assert found == [[1, 0, 0], [0, 1, 1], [1, 0, 0], [0, 1, 0], list(map(str, ids))]
    for given in (first, ids[0], ids[0].bytes):
        assert dataset.preprocessor()({"u": given, "text": str(ids[1])}) == rows[0]
    tf = pytest.importorskip("tensorflow")
    module = dataset.preprocessor().to_tensorflow(columns=["u"])
    assert module({"u": tf.constant([ids[0].bytes])})["u"].numpy().tolist() == [rows[0]["u"]]
    with pytest.raises(tf.errors.InvalidArgumentError, match="16 bytes"):
        module({"u": tf.constant([first])})
    with pytest.raises(UsageError, match="::UUID::VARCHAR"):
        convert(path, tmp_path / "cast", where=f"u::VARCHAR = '{first}'")


def test_a_fixed_uuid_in_avro_equals_its_text(tmp_path):
    id, type = uuid.UUID(int=5), {"type": "fixed", "name": "id", "size": 16, "logicalType": "uuid"}
    path = avro(tmp_path / "a.avro", type, id.bytes)
    assert convert(path, tmp_path / "out", where=f"x = '{id}'").rows["written"] == 1
