import datetime
import json
import shutil
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.manifest import DataFileContent
from pyiceberg.transforms import IdentityTransform, TruncateTransform
from pyiceberg.types import LongType, StringType

import shardwright
from shardwright import DataError, DatasetError, UsageError
from shardwright.errors import Notices
from shardwright.pipelines import convert
from shardwright.storage import store_for
from tests.support.tables import flat, iceberg_delete, iceberg_table, ids, read

pytest_plugins = ["tests.support.servers"]


@pytest.fixture
def root(tmp_path):
    return tmp_path / "db/t"


def holding(folder, properties=None, **columns):
    rows = pa.table(columns)
    table = iceberg_table(folder, rows.schema, **properties or {})
    table.append(rows)
    return table


def data_files(table):
    return [task.file.file_path for task in table.scan().plan_files()]


def test_the_live_rows_of_a_snapshot_however_the_table_is_named(tmp_path, root):
    table = holding(tmp_path, id=[1, 2, 3])
    first, first_metadata = table.current_snapshot().snapshot_id, table.metadata_location
    table.manage_snapshots().create_tag(first, "audit").commit()
    table.delete("id = 2")
    for named in (root, root / "data", tmp_path, table.metadata_location):
        assert ids(named, notices=(notices := Notices())) == [1, 3]
        assert notices.lines() == []
    assert ids(root, snapshot=first) == ids(root, snapshot="audit") == ids(first_metadata) == [1, 2, 3]
    with pytest.raises(UsageError, match=rf"does not have. It has: .*audit.*{first}"):
        read(root, snapshot=5)
    with pytest.raises(DataError, match="is an Iceberg table, but files in it were named"):
        ids(root / "data/*.parquet")


def test_columns_are_found_by_id_at_any_depth(tmp_path, root):
    table = holding(
        tmp_path, id=pa.array([1], pa.int32()), a=["was a"], b=["was b"], c=["gone"], s=[[{"x": 1, "y": 2}]]
    )
    first = table.current_snapshot().snapshot_id
    convert(root, tmp_path / "out")
    table.update_schema().rename_column("a", "t").rename_column("s.element.x", "z").delete_column(
        "c"
    ).commit()
    table.update_schema().rename_column("b", "a").add_column("c", LongType()).commit()
    table.update_schema().update_column("id", LongType()).add_column("n", StringType()).commit()
    with pytest.raises(DatasetError, match="with schema 0 and is now at"):
        convert(root, tmp_path / "out")
    new = {"id": 2**40, "t": "t", "a": "a", "s": [{"z": 3, "y": 4}], "c": 5, "n": "n"}
    table.append(pa.Table.from_pylist([new], table.schema().as_arrow()))

    old = {"id": 1, "t": "was a", "a": "was b", "s/z": [1], "s/y": [2], "c": None, "n": None}
    assert read(root)[0] == old and read(root) == flat(table.scan().to_arrow())
    assert read(root, snapshot=first) == flat(table.scan(snapshot_id=first).to_arrow())
    assert not any("lack" in line for line in convert(root, tmp_path / "out", overwrite=True).notices)
    assert sorted(row["id"] for row in shardwright.load(tmp_path / "out").rows("train")) == [1, 2**40]


def test_hidden_partitions_are_no_columns(tmp_path, root):
    rows = pa.table({"id": [1, 2], "k": ["007", None], "at": [datetime.datetime(2026, 3, n) for n in (1, 2)]})
    table = iceberg_table(tmp_path, rows.schema)
    table.update_spec().add_field("k", IdentityTransform(), "hidden").commit()
    table.append(rows)
    assert read(root) == flat(rows)
    assert read(root / "data/hidden=007") == flat(rows)[:1]


def edit_metadata(table, edit):
    path = Path(table.metadata_location.removeprefix("file://"))
    metadata = json.loads(path.read_text())
    edit(metadata)
    path.write_text(json.dumps(metadata))


def test_added_files_are_read_by_the_name_mapping_their_partition_and_defaults(tmp_path, root):
    rows = pa.table({"id": [1], "day": [datetime.date(2026, 3, 1)], "old": ["x"]})
    table = iceberg_table(tmp_path, rows.schema)
    table.update_spec().add_identity("day").add_field("id", TruncateTransform(10)).commit()
    pq.write_table(rows, tmp_path / "added.parquet")
    table.add_files([f"file://{tmp_path}/added.parquet"])
    table.update_schema().rename_column("old", "new").add_column("n", LongType()).commit()

    def as_a_migrated_table(metadata):
        mapping = json.loads(metadata["properties"]["schema.name-mapping.default"])
        unstored = [field for field in mapping if "day" not in field["names"]]
        metadata["properties"]["schema.name-mapping.default"] = json.dumps(unstored)
        metadata["schemas"][-1]["fields"][-1]["initial-default"] = 7

    edit_metadata(table, as_a_migrated_table)
    assert read(root) == [{"id": 1, "day": datetime.date(2026, 3, 1), "new": "x", "n": 7}]
    edit_metadata(table, lambda metadata: metadata["properties"].clear())
    with pytest.raises(DataError, match="no field ids"):
        read(root)


@pytest.mark.parametrize("format", ["PARQUET", "PUFFIN"])
def test_deleted_positions_hold_however_a_file_is_cut(tmp_path, root, format):
    table = holding(tmp_path, {"write.parquet.row-group-limit": "10"}, id=range(50))
    (first,) = data_files(table)
    table.append(pa.table({"id": range(50, 60)}))
    (second,) = set(data_files(table)) - {first}
    iceberg_delete(table, {first: [0, 9, 10], second: [9]}, format)
    iceberg_delete(table, {first: [0, 9, 10, 49]}, format)
    for chunk_bytes in (1, 1 << 20):
        assert ids(root, chunk_bytes=chunk_bytes) == sorted({*range(60)} - {0, 9, 10, 49, 59})
    assert read(root) == flat(table.scan().to_arrow())


def test_a_copied_table_is_read_where_it_now_lies(tmp_path, root, bucket):
    table = holding(tmp_path, id=[1, 2, 3])
    iceberg_delete(table, {data_files(table)[0]: [1]})
    for path in filter(Path.is_file, root.rglob("*")):
        store_for(bucket).write_bytes(f"{bucket}/t/{path.relative_to(root)}", path.read_bytes())
    root.rename(tmp_path / "moved")
    assert ids(tmp_path / "moved") == ids(f"{bucket}/t") == ids(f"{bucket}/t/data") == [1, 3]


def test_a_commit_that_its_catalog_never_took_is_not_read_by_a_guess(tmp_path, root):
    table = holding(tmp_path, id=[1])
    committed = table.metadata_location
    table.append(pa.table({"id": [2]}))  # On the disk, a writer that died before the catalog leaves the same.
    (root / "metadata/version-hint.text").unlink()
    with pytest.raises(DataError, match=r"metadata_location.*snapshot"):
        read(root)
    assert ids(committed) == [1] and ids(root, snapshot="main") == [1, 2]


def test_the_current_metadata_is_never_picked_from_rivals(tmp_path, root):
    table = holding(tmp_path, id=[1])
    (root / "metadata/version-hint.text").unlink()
    current = Path(table.metadata_location.removeprefix("file://"))
    for rival in (
        f"{name}.metadata.json" for name in ("00001-failed", "00000-dropped", "00005-gap", "v2", "x")
    ):
        shutil.copy(current, current.with_name(rival))
        with pytest.raises(DataError, match="only its catalog knows"):
            read(root)
        assert ids(current) == [1]
        current.with_name(rival).unlink()
    for number, path in enumerate(sorted(current.parent.glob("*.json")), 9):
        path.rename(path.with_name(f"v{number}.metadata.json"))
    assert ids(root, notices=(notices := Notices())) == [1] and notices.lines() == []
    current.with_name("version-hint.text").write_text("9")
    with pytest.raises(DataError, match="only its catalog knows"):
        read(root)


@pytest.mark.parametrize(
    ("kind", "words"),
    [({"content": DataFileContent.EQUALITY_DELETES}, "equality deletes"), ({"format": "AVRO"}, "in AVRO")],
)
def test_deletes_that_cannot_be_applied_are_refused_by_name(tmp_path, root, kind, words):
    table = holding(tmp_path, id=[1])
    iceberg_delete(table, {data_files(table)[0]: [0]}, **kind)
    with pytest.raises(DataError, match=f"an Iceberg table with .*{words}"):
        read(root)


def test_an_empty_table_and_a_missing_extra_are_named(tmp_path, root, monkeypatch):
    iceberg_table(tmp_path, pa.schema({"id": pa.int64()}))
    with pytest.raises(DataError, match="no live file of an Iceberg table"):
        read(root)
    monkeypatch.setitem(sys.modules, "pyiceberg", None)
    with pytest.raises(UsageError, match=r"needs the 'iceberg' extra"):
        read(root)
