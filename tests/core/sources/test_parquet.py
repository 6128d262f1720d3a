import csv
import datetime as dt
import gzip
import json
import random
import struct
import uuid
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardwright import DataError
from shardwright.errors import Notices
from shardwright.schema.files import load_schema
from shardwright.sources.formats.parquet import file as parquet_file
from shardwright.sources.formats.parquet import source as parquet
from shardwright.sources.model import Reading
from shardwright.sources.options import ReadOptions
from tests.support.examples import convert_files, f32, write_parquet, write_text
from tests.support.text_files import input_file

CASES = Path(__file__).parents[2] / "cases" / "inputs"


@pytest.mark.parametrize("case", ["list_of_lists", "timestamp_date_decimal", "zero_values"])
def test_reported_cases(case):
    folder = CASES / f"parquet_{case}"
    expected = [
        {
            key: [value.encode() if kind == "bytes" else value for value in values]
            for key, feature in row.items()
            for kind, values in feature.items()
        }
        for row in json.loads((folder / "expected.json").read_text())["rows"]
    ]
    assert convert_files(folder / "input.parquet").records == expected


@pytest.mark.parametrize(
    ("value", "arrow_type", "declared", "stored"),
    [
        (-128, pa.int8(), "int64", -128),
        (2**32 - 1, pa.uint32(), "int64", 2**32 - 1),
        (2**63 - 1, pa.uint64(), "int64", 2**63 - 1),
        (True, pa.bool_(), "bool", 1),
        (np.float16(1.5), pa.float16(), "float32", 1.5),
        (0.1, pa.float64(), "float32", f32(0.1)),
        (Decimal("0.1"), pa.decimal256(50, 30), "float32", f32(0.1)),
        # Halfway between two float32 values once it is a double, though it lies above.
        (Decimal("1.00000005960464477539062500001"), pa.decimal128(38, 29), "float32", 1 + 2**-23),
        ("é", pa.large_string(), "string", "é".encode()),
        ("é", pa.dictionary(pa.int8(), pa.string()), "string", "é".encode()),
        (7, pa.dictionary(pa.int8(), pa.int16()), "int64", 7),
        (b"\xff\0", pa.binary(), "bytes", b"\xff\0"),
        (b"\xff\0", pa.binary(2), "bytes", b"\xff\0"),
        (uuid.UUID(int=5).bytes, pa.uuid(), "bytes", uuid.UUID(int=5).bytes),
        (-1, pa.timestamp("ms"), "timestamp", -1000),
        (5000, pa.timestamp("ns", "Asia/Tokyo"), "timestamp", 5),
        (dt.date(1969, 12, 31), pa.date32(), "date", -1),
        (dt.date(1970, 1, 3), pa.date64(), "date", 2),
        (dt.time(0, 0, 2), pa.time32("s"), "time", 2_000_000),
        (3000, pa.time64("ns"), "time", 3),
        (-4, pa.duration("s"), "duration", -4_000_000),
    ],
)
def test_each_type_alone_and_in_a_list(tmp_path, value, arrow_type, declared, stored):
    scalars = pa.array([value, None], arrow_type)
    lists = pa.ListArray.from_arrays([0, 1, 1], scalars[:1])
    result = convert_files(write_parquet(tmp_path, {"x": scalars, "xs": lists}))
    assert result.types == {"x": declared, "xs": {"type": declared, "shape": [-1]}}
    assert result.records == [{"x": [stored], "xs": [stored]}, {"xs": []}]
    assert result.notices == ""


def test_structs_maps_and_nested_lists(tmp_path):
    columns = {
        "user": [{"id": 1, "home": {"city": "Oslo"}}, None, {"id": None, "home": None}],
        "counts": pa.array([[("a", 1), ("b", 2)], None, []], pa.map_(pa.string(), pa.int32())),
        "objects": [[{"x": 0.5, "tags": ["p", "q"]}, {"x": 1.5, "tags": []}], None, []],
        "cube": [[[[1], []], [[2, 3]]], None, [[]]],
        "vector": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
    }
    result = convert_files(write_parquet(tmp_path, columns))
    assert result.types["vector"] == {"type": "float32", "shape": [2]}
    assert result.records[0] == {
        "user/id": [1],
        "user/home/city": [b"Oslo"],
        "counts/key": [b"a", b"b"],
        "counts/value": [1, 2],
        "objects/x": [0.5, 1.5],
        "objects/tags/ragged_flat_values": [b"p", b"q"],
        "objects/tags/ragged_row_lengths_0": [2, 0],
        "cube/ragged_flat_values": [1, 2, 3],
        "cube/ragged_row_lengths_0": [2, 1],
        "cube/ragged_row_lengths_1": [1, 0, 2],
        "vector": [1, 2],
    }
    assert result.records[1] == {"vector": [3, 4]}
    assert result.records[2]["counts/key"] == result.records[2]["cube/ragged_row_lengths_1"] == []
    assert result.records[2]["cube/ragged_row_lengths_0"] == [0]


@pytest.mark.parametrize("codec", ["none", "snappy", "gzip", "brotli", "lz4", "zstd"])
def test_codecs(tmp_path, codec):
    path = write_parquet(tmp_path, {"x": range(50)}, compression=codec)
    assert convert_files(path).column("x") == [[n] for n in range(50)]


def test_int96_reaches_far_dates_and_says_when_nanoseconds_are_lost(tmp_path):
    far = dt.datetime(9999, 12, 31)
    columns = {"far": [far, None], "fine": pa.array([1500, -1], pa.timestamp("ns"))}
    result = convert_files(
        write_parquet(tmp_path, columns, use_deprecated_int96_timestamps=True, store_schema=False),
        schema={"far": "timestamp", "fine": "timestamp"},
    )
    micros = (far - dt.datetime(1970, 1, 1)) // dt.timedelta(microseconds=1)
    assert result.records == [{"far": [micros], "fine": [1]}, {"fine": [-1]}]
    assert (
        result.notices == "Column 'fine' has nanoseconds, which are lost: times are stored as microseconds."
    )


def write_int96(folder, julian_day, nanos):
    plain = {"compression": "none", "use_dictionary": False, "store_schema": False}
    path = write_parquet(
        folder, {"t": pa.array([0], pa.timestamp("us"))}, use_deprecated_int96_timestamps=True, **plain
    )
    epoch, wanted = struct.pack("<qi", 0, 2440588), struct.pack("<qi", nanos, julian_day)
    path.write_bytes(path.read_bytes().replace(epoch, wanted))
    return path


def test_int96_before_1970_as_older_arrow_writes_it(tmp_path):
    result = convert_files(write_int96(tmp_path, 2440588, -43_200 * 10**9))
    assert (result.records, result.notices) == ([{"t": [-43_200 * 10**6]}], "")


def test_remote_int96_days_that_wrap_round_to_likely_ones(tmp_path):
    right = (-22_991_801 - 2440588) * 86_400 * 10**6
    assert convert_files(write_int96(tmp_path, -22_991_801, 0)).records == [{"t": [right]}]
    with pytest.raises(DataError, match="'t' has a timestamp beyond int64 microseconds"):
        convert_files(write_int96(tmp_path, 1_494_237_161, 0))


def test_values_with_no_form_are_bad_rows(tmp_path):
    columns = {
        "hash": pa.array([1, 2**63, 3, 4], pa.uint64()),
        "text": pa.array([b"a", b"b", b"\xff", b"\xc3\xa9"]).view(pa.string()),
    }
    path = write_parquet(tmp_path, columns)
    result = convert_files(path)
    assert result.records == [{"hash": [1], "text": [b"a"]}, {"hash": [4], "text": ["é".encode()]}]
    assert result.errors == [
        ".parquet, row 2, column 'hash': the integer does not fit int64, found 9223372036854775808. "
        "Declare it as string.",
        ".parquet, row 3, column 'text': expected UTF-8 text, found b'\\xff'. Declare it as bytes.",
    ]
    mended = convert_files(path, schema={"hash": "string", "text": "bytes"})
    assert mended.records[1]["hash"] == [b"9223372036854775808"]
    assert mended.records[2]["text"] == [b"\xff"]


def test_schemas_widen_between_files(tmp_path):
    first = {
        "n": pa.array([1], pa.int8()),
        "when": [dt.date(1970, 1, 2)],
        "Id": [7],
        "gone": [None],
        "v": [[]],
    }
    second = {
        "id": ["x7"],
        "n": [2.5],
        "when": [dt.datetime(1970, 1, 1, 0, 0, 1)],
        "gone": [3],
        "v": [[True]],
    }
    paths = [
        write_parquet(tmp_path, first, "a.parquet"),
        write_parquet(tmp_path, second | {"new": [1]}, "b.parquet"),
    ]
    result = convert_files(*paths)
    assert list(result.types) == ["n", "when", "Id", "gone", "v", "new"]
    assert result.records == [
        {"n": [1.0], "when": [86_400_000_000], "Id": [b"7"], "v": []},
        {"n": [2.5], "when": [1_000_000], "Id": [b"x7"], "gone": [3], "v": [1], "new": [1]},
    ]
    assert "Column 'Id' has values of the types int64 and string" in result.notices
    assert f"1 of 2 files, such as {paths[0]}, lacks 'new'" in result.notices


@pytest.mark.parametrize("group_rows", [1, 7, 500])
def test_any_row_groups_chunks_and_batches_give_the_same_records(tmp_path, monkeypatch, group_rows):
    columns = {"n": range(60), "word": [f"w{n % 5}" if n % 7 else None for n in range(60)]}
    columns["items"] = [list(range(n % 4)) for n in range(60)]
    whole = convert_files(write_parquet(tmp_path, columns, "whole.parquet"))
    monkeypatch.setattr(parquet, "BATCH_BYTES", 200)
    monkeypatch.setattr(parquet, "_BYTES_A_COLUMN", 1)
    monkeypatch.setattr(parquet_file, "_HELD_BYTES", 100)
    monkeypatch.setattr(parquet_file, "_SMALL_FILE_BYTES", 16)
    cut = convert_files(write_parquet(tmp_path, columns, row_group_size=group_rows), chunk_bytes=500)
    assert cut.payloads == whole.payloads
    assert cut.places == [(n, 0) for n in range(60)]
    assert len(cut.batches) > 3


@pytest.mark.parametrize("nested", [False, True])
def test_batches_are_bounded_by_what_a_dictionary_expands_to(tmp_path, monkeypatch, nested):
    monkeypatch.setattr(parquet, "BATCH_BYTES", 100_000)
    value = "x" * 10_000
    result = convert_files(write_parquet(tmp_path, {"page": [[value] if nested else value] * 400}))
    assert len(result.payloads) == 400
    assert max(result.batches) < 400_000


def test_categories_inside_lists_over_many_row_groups(tmp_path):
    words = pa.array([["a"], ["b", "a"], ["c"]], pa.list_(pa.dictionary(pa.int8(), pa.string())))
    path = write_parquet(tmp_path, {"words": words}, row_group_size=1)
    assert convert_files(path).column("words") == [[b"a"], [b"b", b"a"], [b"c"]]


def test_a_file_with_no_rows_still_gives_its_columns(tmp_path):
    pq.ParquetWriter(tmp_path / "a.parquet", pa.schema({"x": pa.float32(), "y": pa.date32()})).close()
    paths = (
        tmp_path / "a.parquet",
        write_parquet(tmp_path, {}, "b.parquet"),
        write_parquet(tmp_path, {"x": [1]}),
    )
    result = convert_files(*paths)
    assert (result.types, result.records) == ({"x": "int64", "y": "date"}, [{"x": [1]}])


def test_only_the_columns_in_use_are_read(tmp_path):
    path = write_parquet(tmp_path, {"a": [1], "a.b": [2], "Key": [3], "s": [{"x": 4}], "unused": [5]})
    reading = Reading(ReadOptions(), load_schema({"features": {"a": "int64", "s/x": "int64"}}), also=("key",))
    source = parquet.ParquetSource()
    (rows,) = source.read(*source.plan(input_file(path), reading), reading, Notices())
    assert {name: column.to_pylist() for name, column in rows.columns.items()} == {
        "a": [1],
        "Key": [3],
        "s/x": [4],
    }


def test_a_file_with_none_of_the_columns_still_gives_its_rows(tmp_path):
    paths = (
        write_parquet(tmp_path, {"a": [1]}, "a.parquet"),
        write_parquet(tmp_path, {"b": [2, 3]}, "b.parquet"),
    )
    assert convert_files(*paths, schema={"a": "int64"}).records == [{"a": [1]}, {}, {}]


def test_a_wrong_page_checksum_is_refused(tmp_path):
    path = write_parquet(tmp_path, {"x": ["needle"]}, compression="none", write_page_checksum=True)
    path.write_bytes(path.read_bytes().replace(b"needle", b"noodle", 1))
    with pytest.raises(DataError, match=r"input\.parquet is damaged.*checksum"):
        convert_files(path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-20], "cut short or is still being written"),
        (lambda data: b"", "cut short"),
        (lambda data: b"a,b\n1,2\n", "not a Parquet file.*--format"),
        (lambda data: data[:-4] + b"PARE", "encrypted"),
        (lambda data: data[:-8] + b"\xff\xff\xff\x7fPAR1", "is damaged"),
        (gzip.compress, "compressed as a whole with gzip"),
    ],
)
def test_files_that_are_not_whole_parquet(tmp_path, spoil, message):
    path = write_parquet(tmp_path, {"x": [1]})
    with pytest.raises(DataError, match=message):
        convert_files(write_text(tmp_path, spoil(path.read_bytes()), path.name))


@pytest.mark.hypothesis  # It draws its inputs, so it runs with the other tests that do.
def test_damage_anywhere_gives_a_clear_error_or_whole_rows(tmp_path):
    columns = {
        "n": range(40),
        "word": [f"w{n % 3}" for n in range(40)],
        "items": [[1.5] * (n % 3) for n in range(40)],
    }
    data = write_parquet(
        tmp_path, columns, row_group_size=20, compression="none", store_schema=False
    ).read_bytes()
    rng, refused = random.Random(1), 0
    for _ in range(300):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.randrange(256)
        try:
            result = convert_files(write_text(tmp_path, bytes(damaged), "damaged.parquet"))
        except DataError as error:
            assert "damaged.parquet" in str(error)
            refused += 1
        else:
            assert len(result.payloads) + len(result.rejected) == 40
    assert refused > 30


def test_repeated_names_and_deep_nesting_are_refused(tmp_path):
    with pytest.raises(DataError, match=r"input\.parquet: There are two columns named 'a/b'"):
        convert_files(write_parquet(tmp_path, {"a/b": [1], "a": [{"b": 2}]}))
    deep = 1
    for _ in range(34):
        deep = {"a": deep}
    with pytest.raises(DataError, match="nested more than 32 deep"):
        convert_files(write_parquet(tmp_path, {"a": [deep]}))


def _leaves(name, value, type):
    """The data rules once more, on one row of Python values."""
    if pa.types.is_struct(type):
        for field in type:
            yield from _leaves(f"{name}/{field.name}", value and value[field.name], field.type)
    elif pa.types.is_map(type):
        entry = pa.struct({"key": type.key_type, "value": type.item_type})
        yield from _leaves(name, value and [{"key": k, "value": v} for k, v in value], pa.list_(entry))
    elif pa.types.is_list(type):
        items = [{key: leaf for key, leaf, _ in _leaves(name, item, type.value_type)} for item in value or ()]
        for key, _, depth in _leaves(name, None, type.value_type):
            yield (
                key,
                None if value is None else [item[key] for item in items if item[key] is not None],
                depth + 1,
            )
    else:
        value = int(value) if isinstance(value, bool) else value
        is_fraction = isinstance(value, float | Decimal | np.floating)
        yield name, value.encode() if isinstance(value, str) else float(value) if is_fraction else value, 0


def _expected_record(row, schema, doubles):
    record = {}
    for field in schema:
        for key, value, depth in _leaves(field.name, row[field.name], field.type):
            if value is not None and value == value:  # A single NaN is missing.
                for level in range(depth - 1):
                    record[f"{key}/ragged_row_lengths_{level}"] = [len(items) for items in value]
                    value = [item for items in value for item in items]
                store = struct.Struct("<d").pack if key in doubles else f32
                items = [
                    store(item) if isinstance(item, float) else item for item in (value if depth else [value])
                ]
                record[f"{key}/ragged_flat_values" if depth > 1 else key] = items
    return record


def _with_times_as_micros(type):
    if pa.types.is_struct(type):
        return pa.struct([field.with_type(_with_times_as_micros(field.type)) for field in type])
    return pa.int64() if pa.types.is_timestamp(type) else type


def _with_nan_equal(records):
    return [repr(sorted(record.items())) for record in records]


def test_every_file_of_parquet_testing(public_data):
    with_null_items = set()
    paths = sorted((public_data / "parquet-testing").glob("*.parquet"))
    for path in paths:
        result = convert_files(path)
        if result.rejected:
            assert {bad.fault.reason for bad in result.rejected} == {
                "an Example cannot hold a null inside a list"
            }
            with_null_items.add(path.stem)
            lists = {name: entry for name, entry in result.types.items() if isinstance(entry, dict)}
            settled = {name: entry | {"drop_null_items": True} for name, entry in lists.items()}
            result = convert_files(path, schema={"features": settled, "infer_others": True})
        table = pq.ParquetFile(path, coerce_int96_timestamp_unit="us").read()
        assert len(result.payloads) == len(table), path.name
        step = max(1, len(table) // 100)
        table = table.take(np.arange(0, len(table), step))
        table = table.cast(
            pa.schema([field.with_type(_with_times_as_micros(field.type)) for field in table.schema])
        )
        result.payloads = result.payloads[::step]
        doubles = {name for name, type in result.types.items() if type == "float64"}
        expected = [_expected_record(row, table.schema, doubles) for row in table.to_pylist()]
        if path.stem != "int96_from_spark":  # Arrow misreads it, so the next test has its values.
            assert _with_nan_equal(result.records) == _with_nan_equal(expected), path.name
    assert len(paths) == 60
    assert with_null_items == {
        "list_columns",
        "map_no_value",
        "nested_lists.snappy",
        "nested_maps.snappy",
        "nullable.impala",
        "repeated_no_annotation",
    }


def test_the_values_that_parquet_testing_publishes(public_data):
    folder = public_data / "parquet-testing"
    published = sorted(folder.glob("*_expect.csv"))
    for path in published:
        result = convert_files(folder / path.name.replace("_expect.csv", ".parquet"))
        found = [[record.get(key, [b""])[0] for key in result.types] for record in result.records]
        as_text = [[cell.decode() if isinstance(cell, bytes) else str(cell) for cell in row] for row in found]
        assert as_text == list(csv.reader(path.read_text().splitlines()))[1:], path.name
    assert len(published) == 4
    spark = [
        1704141296123456,
        1704070800000000,
        253402225200000000,
        1735599600000000,
        None,
        9089380393200000000,
    ]
    assert convert_files(folder / "int96_from_spark.parquet").column("a") == [n and [n] for n in spark]
