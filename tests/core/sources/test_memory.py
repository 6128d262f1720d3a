"""Tables in memory, without Beam."""

import itertools
import json
import random

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardwright import DataError, UsageError
from shardwright.sources import memory
from tests.support.formats import read, varied_table


def as_parquet(folder, table, **options):
    pq.write_table(table, folder / "same.parquet")
    return read(folder / "same.parquet", **options)


def cut(table, rng):
    """Into batches with buffers and dictionaries of their own, some of them empty."""
    ends = sorted(rng.choices(range(len(table)), k=rng.randint(1, 12)))
    parts = (table[start:end].to_pylist() for start, end in itertools.pairwise([0, *ends, len(table)]))
    return [pa.RecordBatch.from_pylist(rows, table.schema) for rows in parts]


def version_of(given):
    (file,) = read(given).files
    return file.size, file.version


@pytest.mark.parametrize("seed", range(3))
def test_nothing_depends_on_the_callers_batches(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(memory, "BATCH_BYTES", 9000)
    table, rng = varied_table(600), random.Random(seed)
    whole = read(table)
    assert whole == as_parquet(tmp_path, table) and len(whole.batches) > 3
    for given in (
        pa.Table.from_batches(cut(table, rng)),
        pa.RecordBatchReader.from_batches(table.schema, cut(table, rng)),
        iter(cut(table, rng)),
        table.to_batches(rng.randint(1, 9)),
    ):
        found = read(given, rng.choice([100, 20_000]))
        assert found == whole and found.batches == whole.batches
        assert (found.files[0].size, found.files[0].version) == (whole.files[0].size, whole.files[0].version)


def test_any_change_of_content_shows():
    table = varied_table(12)
    rows, versions = table.to_pylist(), [version_of(table)]
    for name in table.column_names:
        other = next((row[name] for row in reversed(rows) if row[name] != rows[1][name]), None)
        if other != rows[1][name]:
            changed = [rows[0], rows[1] | {name: other}, *rows[2:]]
            versions.append(version_of(pa.Table.from_pylist(changed, table.schema)))
    for values in (
        ["ab", "c"],
        ["a", "bc"],
        ["", None],
        [None, ""],
        [[1], [2]],
        [[1, 2], []],
        [[1, 2], None],
    ):
        versions += [version_of(pa.table({name: values})) for name in "ab"]
    for values in (
        [1, "2"],
        ["1", 2],
        [True, "2"],
        [1, 2],
        [1, object()],
        [{"a": 1}, None],
        [{"b": 1}, None],
    ):
        versions.append(version_of([{"x": value} for value in values]))
    versions += [version_of(pa.table({"s": [{"a": 1}, last]})) for last in (None, {"a": None})]
    assert len(set(versions)) == len(versions) > 35
    assert version_of(rows) == version_of(iter(table.to_pylist()))


def test_frames_are_read_as_their_own_parquet_is(tmp_path):
    path, table = tmp_path / "t.parquet", varied_table()
    frame = table.drop_columns(["counts", "price"]).to_pandas()
    for each in (frame, frame[frame.flag], frame.set_index("word"), frame.rename_axis("row")[5:]):
        each.to_parquet(path)
        assert read(each) == read(path)
    polars = pl.from_arrow(table)
    polars.write_parquet(path)
    assert read(polars) == read(pa.RecordBatchReader.from_stream(polars)) == read(path)
    query = "select * exclude (nothing, vector), uuid '00000000-0000-0000-0000-000000000005'::text u from t"
    connection = duckdb.connect().register("t", table.rename_columns({"empty": "none"}))
    connection.sql(query.replace("nothing", '"nothing"')).write_parquet(str(path))
    assert read(connection.sql(query.replace("nothing", '"nothing"'))) == read(path)


def test_dicts_are_read_as_json_lines_are(tmp_path):
    rows = [{"id": n, "x": n / 2, "o": {"a": [n] * (n % 3)}} for n in range(200)]
    rows += [{"id": 200, "o": {"b": "late"}, "new": True}, {}, {"id": "text"}]
    (tmp_path / "t.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    assert read(rows) == read(iter(rows), 50) == read(tmp_path / "t.jsonl")
    for features in ({"o": "json"}, {"o/key": {"type": "string", "shape": [-1]}}):
        schema = {"features": features}
        assert read(rows, schema=schema).payloads == read(tmp_path / "t.jsonl", schema=schema).payloads


def test_dicts_equal_their_table(tmp_path):
    table = varied_table().drop_columns(["vector", "counts", "empty", "point"])
    assert read(table.to_pylist()).payloads == as_parquet(tmp_path, table).payloads


def test_a_bad_dict_is_a_bad_row_with_its_place():
    found = read([{"id": n} for n in range(50)] + [{"id": object()}, (1, 2), {"id": 52}], 10)
    assert [error.partition(":")[0] for error in found.errors] == ["row 51, column 'id'", "row 52"]
    assert found.places[-1] == (None, 52)


def test_a_generator_may_reuse_its_dict():
    row = {}
    assert read(row.update(id=n) or row for n in range(3)).column("id") == [[0], [1], [2]]


def test_a_generator_may_reuse_what_its_dicts_hold():
    def rows():
        vector, tags, inner, data = np.zeros(2, np.int64), [0], {}, bytearray(1)
        for n in range(3):
            vector[:] = tags[0] = inner["n"] = data[0] = n
            yield {"vector": vector, "tags": tags, "inner": inner, "items": (inner,), "data": data}

    found = read(rows())
    assert found.column("vector") == [[0, 0], [1, 1], [2, 2]]
    assert found.column("tags") == found.column("inner/n") == found.column("items/n") == [[0], [1], [2]]
    assert found.column("data") == [[b"\0"], [b"\1"], [b"\2"]]


def test_a_limit_ends_an_endless_stream():
    batches = (pa.record_batch({"id": [n, n + 1]}) for n in itertools.count(0, 2))
    for endless in (({"id": n} for n in itertools.count()), batches):
        assert read(endless, limit=5).column("id") == [[n] for n in range(5)]
    frame = pd.DataFrame({"x": [1, 2, 3]}, pd.RangeIndex(7, 10, name="k"))
    assert read(frame, limit=2).column("k") == [[7], [8]]


def test_a_stream_is_not_kept_in_memory(monkeypatch):
    monkeypatch.setattr(memory, "BATCH_BYTES", 1 << 18)
    before, peaks = pa.total_allocated_bytes(), []

    def batches():
        for _ in range(40):
            peaks.append(pa.total_allocated_bytes() - before)
            yield pa.record_batch({"blob": [bytes(10_000)] * 20})

    assert len(read(batches()).payloads) == 800
    assert max(peaks) < 2_000_000


def test_tables_and_files_by_split(tmp_path):
    (tmp_path / "t.csv").write_text("id\n3\n")
    found = read({"train": pa.table({"id": [1]}), "dev": [{"id": 2}], "test": tmp_path / "t.csv"})
    assert found.places == [("train", 0), ("dev", 0), ("test", 0)]
    assert found.column("id") == [[1], [2], [3]]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (iter([]), "used up"),
        (iter([1]), "first item is int"),
        (pl.LazyFrame({"x": [1]}), "got LazyFrame"),
        ([pd.DataFrame({"x": [1]})], "Join the frames"),
        (pl.DataFrame({"x": pl.Series([object()], dtype=pl.Object)}), "'x' holds Python objects"),
        (iter(["a.csv"]), "as a list"),
        (pd.DataFrame({"x": [1, "a"]}), r"column x.*astype"),
        (
            pd.DataFrame({"x": pd.period_range("2026-01", periods=2, freq="M")}),
            "'x' has the type pandas.period",
        ),
        (pa.chunked_array([[1]]), "cannot be read as a table"),
        ([pa.table({"x": [1]}), pa.table({"x": ["a"]})], "batch 2 has another schema"),
        (pa.table([[1], [2]], ["x", "x"]), "two columns named 'x'"),
    ],
)
def test_what_is_no_table_is_named(given, words):
    with pytest.raises((DataError, UsageError), match=words):
        read(given)


def test_a_query_that_fails_midway_is_no_shorter_table():
    def batches():
        yield pa.record_batch({"id": [1]})
        raise OSError("the connection was lost")

    with pytest.raises(DataError, match="its stream failed: the connection was lost"):
        read(pa.RecordBatchReader.from_batches(pa.schema({"id": pa.int64()}), batches()))
