"""Arrow IPC, ORC and Avro files, judged by the same table as Parquet and by the libraries that write them."""

import datetime
import decimal
import gzip
import random
import uuid

import fsspec
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from shardwright import DataError
from tests.support.formats import read, varied_table, write_arrow, write_avro, write_orc

WRITERS = {
    "file": lambda path, table: write_arrow(path, table, 7),
    "zstd": lambda path, table: write_arrow(path, table, 7, compression="zstd"),
    "stream": lambda path, table: write_arrow(path, table, 7, stream=True),
    "orc": lambda path, table: write_orc(path, table, 7),
}
NUMBERED = pa.table({"id": range(30), "word": [f"w{number}" for number in range(30)]})
ALL_WRITERS = WRITERS | {
    "avro": lambda path, table: write_avro(
        path, {"id": "long", "word": "string"}, table.to_pylist(), sync_interval=40
    )
}


def as_parquet(folder, table, **options):
    pq.write_table(table, folder / "same.parquet")
    return read(folder / "same.parquet", **options)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("chunk_bytes", [300, 1 << 20])
def test_a_table_is_read_as_its_parquet_is(tmp_path, name, chunk_bytes):
    table = varied_table()
    table = table.drop_columns(["category", "vector", "nothing"]) if name == "orc" else table
    path = WRITERS[name](tmp_path / "t", table)
    for schema in (None, {"features": {"point": "json", "word": "string", "whole": "int64"}}):
        found = read(path, chunk_bytes, schema=schema)
        assert found == as_parquet(tmp_path, table, schema=schema)


def test_files_of_pandas_and_polars(tmp_path):
    frame = pd.DataFrame({"n": [1, None, 2**40 + 1], "c": pd.Categorical(list("aba"))})
    for index in (pd.RangeIndex(5, 11, 2, name="k"), pd.Index([3, 1, 2]), pd.Index(list("xyz"), name="k")):
        feather.write_feather(frame.set_axis(index), tmp_path / "t.feather", chunksize=2)
        frame.set_axis(index).to_parquet(tmp_path / "t.parquet")
        assert read(tmp_path / "t.feather", 10) == read(tmp_path / "t.parquet")
        assert (
            read(tmp_path / "t.feather", limit=1).column("k") == read(tmp_path / "t.parquet").column("k")[:1]
        )
    polars = pl.from_arrow(varied_table())
    polars.write_parquet(tmp_path / "p.parquet")
    for write in (polars.write_ipc, polars.write_ipc_stream):
        write(tmp_path / "p.arrow")
        assert read(tmp_path / "p.arrow") == read(tmp_path / "p.parquet")


def test_a_stream_whose_dictionaries_change(tmp_path):
    parts = [[f"{part}-{number}" for number in range(100)] for part in range(4)]
    coded = [pa.array(part).dictionary_encode().cast(pa.dictionary(pa.int8(), pa.string())) for part in parts]
    path = write_arrow(tmp_path / "t", pa.table({"c": pa.chunked_array(coded)}), stream=True)
    for chunk_bytes in (10, 1 << 20):
        assert read(path, chunk_bytes).column("c") == [[word.encode()] for part in parts for word in part]


@pytest.mark.parametrize("codec", ["null", "deflate", "bzip2", "xz", "zstandard"])
def test_avros_types(tmp_path, codec):
    table = varied_table().drop_columns(["vector"])
    point = [{"name": "x", "type": "long"}, {"name": "label", "type": ["null", "string"]}]
    fields = {
        "id": ["int", "long"],
        "whole": ["null", "double"],
        "score": "float",
        "word": ["string", "null"],
        "blob": "bytes",
        "flag": "boolean",
        "empty": ["null", "long"],
        "nothing": "null",
        "category": {"type": "enum", "name": "kind", "symbols": ["red", "green"]},
        "day": {"type": "int", "logicalType": "date"},
        "moment": {"type": "long", "logicalType": "timestamp-millis"},
        "price": {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2},
        "tags": ["null", {"type": "array", "items": "string"}],
        "point": ["null", {"type": "record", "name": "point", "namespace": "a.b", "fields": point}],
        "path": {"type": "array", "items": "a.b.point"},
        "counts": {"type": "map", "values": "long"},
    }
    records = [row | {"counts": dict(row["counts"])} for row in table.to_pylist()]
    fields = {name: fields[name] for name in table.column_names}
    path = write_avro(tmp_path / "t.avro", fields, records, codec=codec, sync_interval=200)
    assert read(path, 500) == as_parquet(tmp_path, table)


def test_avro_from_polars_with_snappy(tmp_path):
    pl.from_arrow(NUMBERED).write_avro(tmp_path / "t.avro", compression="snappy", name="row")
    assert read(tmp_path / "t.avro") == as_parquet(tmp_path, NUMBERED)
    data = (tmp_path / "t.avro").read_bytes()
    (tmp_path / "t.avro").write_bytes(data.replace(b"w29", b"w28"))
    with pytest.raises(DataError, match=r"in the block at byte \d+.*checksum is wrong"):
        read(tmp_path / "t.avro")


def test_avro_values_of_no_one_type_are_read_as_json_is(tmp_path):
    inner = {"type": "record", "name": "inner", "fields": [{"name": "next", "type": "long"}]}
    link = {"type": "record", "name": "link", "fields": [{"name": "next", "type": ["null", inner, "long"]}]}
    fields = {
        "mixed": ["null", "long", "string"],
        "chain": link,
        "far": {"type": "int", "logicalType": "date"},
        "key": {"type": "string", "logicalType": "uuid"},
    }
    key = uuid.UUID(int=5)
    records = [
        {"mixed": 1, "chain": {"next": None}, "far": 2**30, "key": key},
        {"mixed": "a", "chain": {"next": {"next": 4}}, "far": 0, "key": key},
    ]
    path = write_avro(tmp_path / "t.avro", fields, records, sync_interval=1)
    found = read(path)
    assert found == read(path, 5)
    assert found.types == [
        ("mixed", "string"),
        ("chain/next/next", "int64"),
        ("far", "date"),
        ("key", "string"),
    ]
    assert found.column("mixed") == [[b"1"], [b"a"]] and found.column("far") == [[2**30], [0]]
    assert found.column("key")[0] == [str(key).encode()]


def test_an_avro_block_is_too_large_only_if_its_marker_bears_out_its_length(tmp_path, monkeypatch):
    monkeypatch.setattr("shardwright.sources.formats.avro._MAX_BLOCK_BYTES", 50)
    write_avro(path := tmp_path / "t.avro", {"word": "string"}, [{"word": "w" * 60}])
    with pytest.raises(DataError, match="larger than the limit"):
        read(path)
    path.write_bytes(path.read_bytes().replace(b"w" * 60, b"w" * 61))
    with pytest.raises(DataError, match="does not end with the file's marker"):
        read(path)


def test_an_avro_record_inside_itself_is_refused(tmp_path):
    fields = [{"name": "x", "type": ["long", "string"]}, {"name": "next", "type": ["null", "link"]}]
    link = {"type": "record", "name": "link", "namespace": "n", "fields": fields}
    with pytest.raises(DataError, match=r"the record 'n\.link' inside itself"):
        read(write_avro(tmp_path / "t.avro", {"chain": link}, []))


def test_an_orc_timestamp_out_of_range_is_named(tmp_path):
    path = write_orc(tmp_path / "t.orc", pa.table({"id": [1], "end": [datetime.datetime(9999, 12, 31)]}))
    with pytest.raises(DataError, match="outside the years 1677 to 2262"):
        read(path)


def test_a_decimal_of_no_sense_is_refused(tmp_path):
    table = pa.table({"d": pa.array([1], pa.decimal128(9, 0)).view(pa.decimal128(9, 30_000))})
    with pytest.raises(DataError, match="scale is beyond"):
        read(write_arrow(tmp_path / "t", table))


def test_orc_keeps_far_dates_and_exact_decimals(tmp_path):
    table = pa.table({"a.b": [datetime.date(9999, 12, 31)], "big": [decimal.Decimal(10**30)]})
    assert read(write_orc(tmp_path / "t.orc", table)) == as_parquet(tmp_path, table)


@pytest.mark.parametrize("name", ["file", "orc"])
def test_a_union_is_refused_unless_it_is_dropped(tmp_path, name):
    union = pa.UnionArray.from_sparse(pa.array([0, 1], pa.int8()), [pa.array([1, 2]), pa.array(["a", "b"])])
    path = WRITERS[name](tmp_path / "t", pa.table({"u": union, "id": [1, 2]}))
    with pytest.raises(DataError, match=r"'u' has the type .*union.*`drop`"):
        read(path)
    assert read(path, schema={"drop": ["u"], "infer_others": True}).column("id") == [[1], [2]]


@pytest.mark.parametrize("name", WRITERS)
def test_text_that_is_not_utf8_spoils_only_its_row(tmp_path, name):
    table = pa.table({"word": pa.array([b"a", b"\xff", b"c"]).view(pa.string())})
    found = read(WRITERS[name](tmp_path / "t", table))
    assert found.column("word") == [[b"a"], [b"c"]]
    assert found.errors[0].startswith("row 2, column 'word': expected UTF-8")


@pytest.mark.parametrize("name", ALL_WRITERS)
def test_a_file_with_no_rows_still_has_its_columns(tmp_path, name):
    found = read(ALL_WRITERS[name](tmp_path / "t", NUMBERED[:0]))
    assert (found.types, found.payloads) == ([("id", "int64"), ("word", "string")], [])


@pytest.mark.parametrize("name", ALL_WRITERS)
def test_a_cut_file_is_refused(tmp_path, name):
    suffix = name if name in ("orc", "avro") else "arrow"
    path = ALL_WRITERS[name](tmp_path / f"t.{suffix}", NUMBERED)
    data = path.read_bytes()
    for size in [*range(suffix != "arrow", len(data), 88), *range(len(data) - 17, len(data), 3)]:
        if name == "avro" and data[:size].endswith(data[-16:]):
            continue  # Nothing in Avro shows that whole blocks are missing.
        path.write_bytes(data[:size])
        with pytest.raises(DataError, match=rf"t\.{suffix} is (damaged|not an)"):
            read(path, 100)


@pytest.mark.parametrize("name", ALL_WRITERS)
def test_damage_gives_a_clear_error_or_rows(tmp_path, name):
    path, rng, errors = ALL_WRITERS[name](tmp_path / "t", NUMBERED), random.Random(1), []
    data, format = path.read_bytes(), name if name in ("orc", "avro") else "arrow"
    for at in rng.sample(range(len(data)), 40):
        path.write_bytes(data[:at] + bytes([data[at] ^ rng.randrange(1, 256)]) + data[at + 1 :])
        try:
            read(path, 100, format=format)
        except DataError as error:
            errors.append(str(error))
    assert all(error.count(str(path)) == 1 for error in errors)
    place = {"orc": "in stripe ", "avro": "in the block at byte ", "stream": "in the batch at byte "}
    assert any(place.get(name, "in batch ") in error for error in errors)


def test_what_is_not_read_is_named(tmp_path):
    stream = write_arrow(tmp_path / "t.arrows", NUMBERED, stream=True).read_bytes()
    for name, content, words in [
        ("twice.arrow", stream * 2, "more data follows the end"),
        ("t.arrow.gz", gzip.compress(stream), "Decompress it first"),
        ("old.feather", b"FEA1\0\0\0\0" * 4, "version 1 of Feather"),
        ("text.orc", b"a,b\n1,2\n", "not an ORC file"),
    ]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(DataError, match=words):
            read(tmp_path / name)


def test_text_that_starts_like_a_binary_format_is_csv(tmp_path):
    for name in ("ORCID", "ORC", "FEA1", "ARROW1"):
        (tmp_path / "t").write_text(f"{name},b\n1,2\n")
        assert read(tmp_path / "t").column(name) == [[1]]


@pytest.mark.parametrize("name", ALL_WRITERS)
def test_a_file_behind_a_url(tmp_path, name):
    bucket = f"memory://{uuid.uuid4().hex}"
    path = ALL_WRITERS[name](tmp_path / "t", NUMBERED)
    fsspec.filesystem("memory").pipe(f"{bucket}/t", path.read_bytes())
    assert read(f"{bucket}/t", 100) == read(path)


def test_a_limit_types_only_its_own_rows_and_meets_no_later_damage(tmp_path):
    table = pa.table({"x": [2.0**40 + 1] * 10 + [0.5] * 20})
    path = write_arrow(tmp_path / "t", table, 4)
    assert read(path, limit=10).types == [("x", "int64")]
    assert read(path, limit=11).types == [("x", "float64")]
    path = write_avro(tmp_path / "t", {"x": "double"}, table.to_pylist() * 1500)
    path.write_bytes(path.read_bytes()[:-1])
    assert read(path, 50, limit=10).column("x") == [[2**40 + 1]] * 10


@pytest.mark.parametrize("name", ["parquet", "file", "orc"])
@pytest.mark.parametrize("last", [NUMBERED, NUMBERED[:0]], ids=["alike", "empty"])
def test_files_that_were_joined_end_to_end_are_refused(tmp_path, name, last):
    write, parts = WRITERS.get(name, lambda path, table: pq.write_table(table, path)), []
    for table in (NUMBERED, last):
        write(tmp_path / "t", table)
        parts.append((tmp_path / "t").read_bytes())
    (tmp_path / "t").write_bytes(b"".join(parts))
    with pytest.raises(DataError, match=r"is several \w+ files joined end to end"):
        read(tmp_path / "t")


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "orc", "avro"])
def test_what_stands_in_the_place_of_a_file_is_shown(tmp_path, suffix):
    (tmp_path / f"t.{suffix}").write_text("version https://git-lfs.github.com/spec/v1\nsize 1234\n")
    with pytest.raises(DataError, match=r"file, but starts with b'version https://git-lfs"):
        read(tmp_path / f"t.{suffix}")
