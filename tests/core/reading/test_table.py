"""A dataset gives its table back, in memory and as an export."""

import json
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwright
from shardwright import DatasetError, UsageError, export
from shardwright.dataset.arrow import arrow_type
from shardwright.launch.cli import run
from shardwright.schema.files import load_schema, schema_to_dict
from shardwright.schema.model import Feature, Schema
from shardwright.storage.lock import Lock
from shardwright.table.arrays import typed_as
from tests.support.datasets import flip_bit, numbered, write_dataset
from tests.support.examples import convert_files, write_parquet
from tests.support.tfrecords import TYPED_SCHEMA, example, typed_table

TABLE = typed_table(30)
SCALARS = {
    "int64": st.integers(-(2**63), 2**63 - 1),
    "float32": st.floats(width=32, allow_nan=False),
    "float64": st.floats(allow_nan=False),
    "bool": st.booleans(),
    "string": st.text(),
    "bytes": st.binary(),
    "date": st.dates(),
    "timestamp": st.datetimes(),
    "time": st.times(),
    "duration": st.integers(-(10**15), 10**15),
}


def stored(folder, schema, **splits):
    missing = {field.key: 1 for field in schema.fields() if field.key != "id"}
    return write_dataset(folder, splits, schema.fields(), schema=schema_to_dict(schema), missing=missing)


@pytest.fixture(scope="module")
def typed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("typed")
    made = convert_files(write_parquet(folder, TABLE), schema=TYPED_SCHEMA)
    return stored(
        folder / "out", made.schema, train=[made.payloads[:9], made.payloads[9:25]], test=[made.payloads[25:]]
    )


@settings(max_examples=12)
@given(st.data(), st.integers(1, 5))
def test_any_column_comes_back_equal(tmp_path_factory, data, rows):
    """Each table has a column of every type, since a conversion costs far more than a column."""
    columns, schema = {}, {}
    for type, cells in SCALARS.items():
        for _ in range(depth := data.draw(st.integers(0, 3))):
            cells = st.lists(cells, max_size=3)
        values = data.draw(st.lists(st.none() | cells, min_size=rows, max_size=rows))
        columns[f"{type}s"] = pa.array(values, typed_as(type, depth))
        schema[f"{type}s"] = {"type": type, "shape": [-1] * depth}
    folder, table = tmp_path_factory.mktemp("any"), pa.table(columns)
    made = convert_files(write_parquet(folder, table), schema=schema)
    assert (
        shardwright.load(stored(folder / "out", made.schema, train=[made.payloads])).to_arrow().equals(table)
    )


def test_the_schema_and_the_table(typed):
    dataset = shardwright.load(typed)
    assert dataset.schema == load_schema(TYPED_SCHEMA)
    table = dataset.to_arrow()
    table.validate(full=True)
    assert table.to_pylist() == TABLE.to_pylist()
    assert table.schema.field("size").type == pa.dictionary(pa.int32(), pa.string())
    assert dataset.to_arrow("test[1:3]", columns=["grid", "id"]) == TABLE.select(["grid", "id"])[26:28]
    assert dataset.to_arrow("test[:0]").schema == table.schema
    with pytest.raises(UsageError, match="Did you mean 'grid'"):
        dataset.to_arrow(columns=["grit"])


def test_pandas_keeps_integers_and_booleans_with_gaps(typed, tmp_path):
    frame = shardwright.load(typed).to_pandas()
    assert list(frame["size"].cat.categories) == ["2", "1", "NA"]
    assert [str(frame[name].dtype) for name in ("id", "flag", "exact")] == ["int64", "boolean", "float64"]
    assert frame["at"][1] == pd.Timestamp("2026-03-01 00:00:00.000001Z")
    assert [list(each) for each in frame["grid"][3]] == [[3], [], [1, 2]]
    assert list(frame["tags"][5]) == ["b", "a"]
    folder = write_dataset(tmp_path, {"train": [[{"id": 2**60 + 1}, {}]]})
    assert shardwright.load(folder).to_pandas()["id"].tolist() == [2**60 + 1, pd.NA]


@pytest.mark.parametrize(
    ("feature", "values", "words"),
    [
        (Feature("x", "bool", (-1,)), {"x": [1, 2]}, "'x' holds 2, which is not a bool"),
        (Feature("x", "date"), {"x": 2**40}, "which is not a date"),
        (Feature("x", "label", names=("a",)), {"x": 1}, "not one of its 1 classes"),
        (Feature("x", "int64", (-1, -1)), {"x/ragged_flat_values": 1, "x/ragged_row_lengths_0": 2}, "add up"),
        (Feature("x", "int64", (-1, -1)), {"x/ragged_row_lengths_0": [-1, 1]}, "add up"),
    ],
)
def test_a_value_that_its_type_cannot_hold(tmp_path, feature, values, words):
    dataset = shardwright.load(stored(tmp_path, Schema((feature,)), train=[[b"", example(**values)]]))
    assert dataset.to_arrow("train[:1]").schema.types == [arrow_type(feature)]
    with pytest.raises(DatasetError, match=f"record 1 of .*{words}"):
        dataset.to_arrow()


def test_parquet_in_row_groups(typed, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(export, "ROW_GROUP_BYTES", 1)
    monkeypatch.setattr("shardwright.reading.dataset._DEFAULT_BATCH", 10)
    path = tmp_path / "new" / "train.parquet"
    command = ["export", str(typed), "--split", "train[1:]", "--to", "parquet", "-o", str(path), "--json"]
    assert run(command) == 0
    assert json.loads(capsys.readouterr().out)["bytes"] == path.stat().st_size
    assert pq.read_metadata(path).num_row_groups == 3
    assert pq.read_table(path).to_pylist() == pl.read_parquet(path).to_dicts() == TABLE[1:25].to_pylist()
    assert run(command) == 2
    assert "never writes over" in capsys.readouterr().err


def test_tfds_and_grain_open_array_records(tfds, typed, tmp_path, monkeypatch):
    import grain

    monkeypatch.setattr(export, "SHARD_BYTES", 2000)
    assert run(["export", str(typed), "--to", "array_record", "-o", str(tmp_path / "all")]) == 0
    shards = sorted(map(str, tmp_path.glob("all/data-train.array_record-*")))
    assert len(shards) > 1
    source = grain.sources.ArrayRecordDataSource(shards)
    assert [source[i] for i in range(len(source))] == list(shardwright.load(typed).records("train"))
    sources = tfds.builder_from_directory(tmp_path / "all").as_data_source()
    assert {name: len(each) for name, each in sources.items()} == {"train": 25, "test": 5}
    assert [sources["test"][i]["id"] for i in range(5)] == TABLE["id"][25:].to_pylist()
    for row, expected in zip(sources["train"], shardwright.load(typed).rows("train"), strict=True):
        for key in ("flag", "size", "tags", "point", "day"):
            assert np.asarray(row[key]).tolist() == expected[key]
        assert row["blob"] == expected["blob"]
        assert (row["grid"] is None) == (expected["grid/ragged_flat_values"] is None)
    assert [each.name for each in tmp_path.iterdir()] == ["all"]


@pytest.mark.parametrize(
    ("expression", "expected"), [("test[:2]", {"test": 2}), ("test+train[:1]", {"test": 5, "train": 1})]
)
def test_the_split_that_an_expression_becomes(typed, tmp_path, expression, expected):
    records, _ = export.export_array_record(shardwright.load(typed), expression, str(tmp_path))
    assert records == expected
    splits = json.loads((tmp_path / "dataset_info.json").read_text())["splits"]
    assert {split["name"]: int(*split["shardLengths"]) for split in splits} == expected


@pytest.mark.parametrize("to", ["parquet", "array_record"])
def test_a_failed_export_leaves_nothing(tmp_path, capsys, to):
    folder = write_dataset(tmp_path / "out", {"train": numbered(5), "test": numbered(5)})
    flip_bit(next(folder.glob("data-test*")), 14)
    assert run(["export", str(folder), "--to", to, "-o", str(tmp_path / "export")]) == 1
    assert "record 0 of" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(
    ("to", "exists"), [("parquet", False), ("array_record", False), ("array_record", True)]
)
def test_of_two_racing_exports_the_slower_is_refused(typed, tmp_path, monkeypatch, capsys, to, exists):
    output, enter, published = tmp_path / "export", Lock.__enter__, []
    command = ["export", str(typed), "--to", to, "-o", str(output), "--split"]
    if exists:
        output.mkdir()

    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def overtaken(lock):
        monkeypatch.setattr(Lock, "__enter__", enter)
        assert run([*command, "test"]) == 0
        published.append(
            {path: data for path, data in contents().items() if ".shardwright" not in path.parts}
        )
        return enter(lock)

    monkeypatch.setattr(Lock, "__enter__", overtaken)
    assert run([*command, "train"]) == 2
    assert "never writes over" in capsys.readouterr().err
    assert published == [contents()] != [{}]


def test_what_is_not_installed_is_named(typed, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "array_record.python.array_record_module", None)
    assert run(["export", str(typed), "--to", "array_record", "-o", str(tmp_path / "export")]) == 2
    assert "'array-record' extra" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(UsageError, match="needs pandas"):
        shardwright.load(typed).to_pandas()


def test_tfds_decodes_what_has_no_gaps(tfds, tmp_path):
    made = convert_files(write_parquet(tmp_path, TABLE[:2]), schema=TYPED_SCHEMA)
    folder = write_dataset(
        tmp_path / "out", {"train": [made.payloads]}, made.schema.fields(), schema=schema_to_dict(made.schema)
    )
    assert run(["export", str(folder), "--to", "array_record", "-o", str(tmp_path / "export")]) == 0
    builder = tfds.builder_from_directory(tmp_path / "export")
    row = builder.as_data_source("train")[1]
    assert (row["exact"], row["flag"], row["text"].decode()) == (0.1, False, "東京")
    assert [list(each) for each in row["grid"]] == [[1]]
    assert builder.info.features["size"].int2str(row["size"]) == "1"


def test_an_export_of_several_splits_is_not_read_back_as_one(typed, tmp_path):
    export.export_parquet(
        dataset := shardwright.load(typed), "all", path := str(tmp_path / "all.parquet"), ["id"]
    )
    with pytest.raises(shardwright.UsageError, match="holds several splits"):
        shardwright.convert(path, tmp_path / "again", workers=1)
    summary = shardwright.convert(path, tmp_path / "again", split_column="split", workers=1)
    counts = {name: split["records"] for name, split in summary.splits.items()}
    assert counts == {name: info.num_examples for name, info in dataset.splits.items()}
