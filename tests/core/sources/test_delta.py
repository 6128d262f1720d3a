import datetime
import decimal
import json
import shutil
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, WriterProperties, write_deltalake

import shardwright
from shardwright import DataError, DatasetError, UsageError
from shardwright.errors import Notices
from shardwright.pipelines import convert
from shardwright.sources.model import Reading
from shardwright.storage import store_for
from tests.support.jobs import ROOT
from tests.support.listing import files_of
from tests.support.tables import delta_actions, delta_commit, delta_delete, flat, ids, listing_of, read

pytest_plugins = ["tests.support.servers"]

WITH_VECTORS = {"delta.enableDeletionVectors": "true"}


def numbered(*numbers, **columns):
    return pa.table({"id": numbers, **columns})


def judged(root):
    return flat(pa.RecordBatchReader.from_stream(DeltaTable(root).scan()).read_all())


@pytest.fixture
def root(tmp_path):
    return tmp_path / "a b é"


@pytest.mark.parametrize("inputs", [["d"], ["d/train", "d/test"]])
def test_a_file_has_the_split_of_its_table_wherever_it_lies(tmp_path, inputs):
    write_deltalake(tmp_path / "d/train", numbered(1))
    write_deltalake(tmp_path / "d/test", numbered(2))
    pq.write_table(numbered(3), borrowed := tmp_path / "d/train/a.parquet")
    add = {"path": str(borrowed), "size": borrowed.stat().st_size, "partitionValues": {}}
    delta_commit(tmp_path / "d/test", {"add": add | {"modificationTime": 1, "dataChange": True}})
    convert([tmp_path / each for each in inputs], tmp_path / "out", workers=1)
    dataset = shardwright.load(tmp_path / "out")
    assert {name: {row["id"] for row in dataset.rows(name)} for name in dataset.splits} == {
        "train": {1},
        "test": {2, 3},
    }


def test_a_reported_table_gives_only_its_live_rows(tmp_path):
    case = ROOT / "tests/cases/tables/parquet_delta_table"
    convert(case / "input", tmp_path / "out", shuffle=False)
    rows = json.loads((case / "expected.json").read_text())["rows"]
    expected = [{name: feature["int64"][0] for name, feature in row.items()} for row in rows]
    assert sorted(shardwright.load(tmp_path / "out").rows("train"), key=lambda row: row["id"]) == expected


def test_a_snapshot_is_the_inputs_version(root, tmp_path):
    write_deltalake(root, numbered(1, 2, 3))
    assert convert(root, tmp_path / "out").rows["written"] == 3
    assert convert(root, tmp_path / "out").status == "up to date"
    DeltaTable(root).delete("id = 2")
    with pytest.raises(DatasetError, match="was at snapshot 0 and is now at 1"):
        convert(root, tmp_path / "out")
    assert (ids(root), ids(root, snapshot=0)) == ([1, 3], [1, 2, 3])
    for wrong in (2, "main"):
        with pytest.raises(UsageError, match="has the versions 0 to 1"):
            read(root, snapshot=wrong)
    DeltaTable(root).vacuum(0, dry_run=False, enforce_retention_duration=False)
    with pytest.raises(DataError, match="vacuumed"):
        read(root, snapshot=0)


def test_a_table_may_gain_a_snapshot_during_a_run(root, tmp_path):
    write_deltalake(root, numbered(1, 2))

    def overwrite(row):
        write_deltalake(root, numbered(7), mode="overwrite")
        return row

    convert(root, tmp_path / "out", map=overwrite)
    assert sorted(row["id"] for row in shardwright.load(tmp_path / "out").rows("train")) == [1, 2]


def test_a_file_beside_a_table_may_still_not_change(root, tmp_path):
    write_deltalake(root, numbered(1))
    listing = listing_of(tmp_path)
    files = listing.files(Notices(), Reading(listing.options))
    (tmp_path / "late.csv").write_text("id\n2\n")
    with pytest.raises(DataError, match=r"late\.csv is new"):
        listing.check_still(files)


@pytest.mark.parametrize("mode", ["none", "name", "id"])
def test_partition_values_keep_their_types_and_nested_columns_their_names(root, mode):
    partitions = {
        "zip": ["007", "a b/%41=", None],
        "day": [datetime.date(2026, 3, 1), None, datetime.date(1969, 1, 1)],
        "at": [datetime.datetime(2026, 3, 1, 2, 3, 4, 5, datetime.UTC)] * 3,
        "flag": [True, False, None],
        "price": [decimal.Decimal("1.50")] * 3,
    }
    nested = {
        "s": [{"a": 1, "l": [{"x": 2}]}, None, {"a": None, "l": []}],
        "m": pa.array([[("k", {"v": 1})], [], None], pa.map_(pa.string(), pa.struct({"v": pa.int64()}))),
    }
    table = numbered(1, 2, 3, **partitions, **nested)
    write_deltalake(root, table, partition_by=[*partitions], configuration={"delta.columnMapping.mode": mode})
    assert read(root) == flat(table) == judged(root)


@pytest.mark.parametrize("mode", ["name", "id"])
def test_columns_are_renamed_dropped_and_added(root, tmp_path, mode):
    table = numbered(1, a=["was a"], b=["was b"], c=["dropped"], k=["007"])
    write_deltalake(root, table, partition_by=["k"], configuration={"delta.columnMapping.mode": mode})
    (metadata,) = delta_actions(root, "metaData")
    schema = json.loads(metadata["schemaString"])
    _, a, b, c, k = schema["fields"]
    a["name"], b["name"], k["name"], c["type"] = "b", "a", "key", "long"
    c["metadata"] = {"delta.columnMapping.id": 9, "delta.columnMapping.physicalName": "col-new"}
    changed = {"schemaString": json.dumps(schema), "partitionColumns": ["key"]}
    delta_commit(root, {"metaData": metadata | changed})
    assert read(root) == [{"id": 1, "b": "was a", "a": "was b", "c": None, "key": "007"}] == judged(root)

    convert(root, tmp_path / "all")
    types = {field.key: field.dtype for field in shardwright.load(tmp_path / "all").fields}
    assert (list(types), types["c"]) == (["id", "b", "a", "c", "key"], "int64")
    convert(root, tmp_path / "some", schema={"features": {"a": "string", "key": "string"}})
    assert list(shardwright.load(tmp_path / "some").rows("train")) == [{"a": "was b", "key": "007"}]


@pytest.mark.parametrize("inline", [False, True])
@pytest.mark.parametrize("gone", [[0, 9, 10, 55], list(range(10, 30)), [99], list(range(100))], ids=len)
def test_deletion_vectors_hold_however_a_file_is_cut(root, inline, gone):
    table = numbered(*range(101), k=["a b"] * 100 + ["c"])
    small = WriterProperties(max_row_group_size=10)
    write_deltalake(root, table, partition_by=["k"], configuration=WITH_VECTORS, writer_properties=small)
    (add,) = (add for add in delta_actions(root, "add") if add["partitionValues"]["k"] == "a b")
    delta_delete(root, add, gone, inline)
    assert len(files_of(str(root))) == 2
    for chunk_bytes in (1, 500, 1 << 20):
        assert ids(root, chunk_bytes=chunk_bytes) == [n for n in range(101) if n not in gone]
    assert read(root) == judged(root)


def test_a_table_in_a_bucket_or_behind_a_link(bucket, root, tmp_path):
    write_deltalake(root, numbered(1, 2, 3), configuration=WITH_VECTORS)
    (first,) = delta_actions(root, "add")
    write_deltalake(root, numbered(4), mode="append")
    DeltaTable(root).create_checkpoint()
    delta_delete(root, first, [1])
    root = root.rename(tmp_path / "a%20b")
    (tmp_path / "link").symlink_to(root)
    assert ids(root) == ids(tmp_path / "link") == [1, 3, 4]
    for path in filter(lambda path: path.is_file(), root.rglob("*")):
        store_for(bucket).write_bytes(f"{bucket}/t/{path.relative_to(root)}", path.read_bytes())
    assert ids(f"{bucket}/t") == ids(bucket) == [1, 3, 4]
    assert ids(f"{bucket}/t", snapshot=0) == [1, 2, 3]
    for named in ("t/*.parquet", "*/*.parquet"):
        with pytest.raises(DataError, match=f"{bucket}/t is a Delta table"):
            ids(f"{bucket}/{named}")


def test_a_partitions_folder_gives_its_live_rows(root):
    write_deltalake(root, numbered(1, 2, 3, k=["a", "a", "b"]), partition_by=["k"])
    DeltaTable(root).delete("id = 1")
    assert read(root / "k=a", notices=(notices := Notices())) == [{"id": 2, "k": "a"}]
    assert "part of a Delta table" in notices.lines()[0]
    (root / "exports").mkdir()
    (root / "exports/a.jsonl").write_text('{"id": 9}\n')
    assert ids(root / "exports") == [9]

    add = delta_actions(root, "add")[-1]
    shutil.copy(root / add["path"], root / "elsewhere.parquet")
    delta_commit(root, {"add": add | {"path": "elsewhere.parquet"}})
    with pytest.raises(DataError, match="not whole partitions"):
        read(root / "k=a")
    DeltaTable(root).delete("k = 'b'")
    with pytest.raises(DataError, match="no live file of a Delta table"):
        read(root / "k=b")


def test_tables_below_a_folder_or_matched_by_a_glob(tmp_path):
    for number, name in enumerate(["region=eu", "region=us"]):
        write_deltalake(tmp_path / name, numbered(9))
        write_deltalake(tmp_path / name, numbered(number), mode="overwrite")
    pq.write_table(numbered(2), tmp_path / "loose.parquet")
    expected = [{"id": 0, "region": "eu"}, {"id": 1, "region": "us"}, {"id": 2}]
    notices = Notices()
    assert read(tmp_path, notices=notices) == read(tmp_path / "*", notices=notices) == expected
    assert notices.lines() == []
    with pytest.raises(DataError, match="files in it were named"):
        read(tmp_path, tmp_path / "*/*.parquet")


@pytest.mark.parametrize(
    ("action", "words"),
    [
        ({"protocol": {"minReaderVersion": 4, "minWriterVersion": 7}}, "Delta table.*[Vv]ersion"),
        (
            {
                "protocol": {"minReaderVersion": 3, "minWriterVersion": 7}
                | {"readerFeatures": ["futureFeature"], "writerFeatures": ["futureFeature"]}
            },
            "Delta table.*futureFeature",
        ),
        ({"add": {"path": 1}}, "Delta table whose log.*(path|[Jj]son)"),
    ],
)
def test_a_log_that_cannot_be_read_is_refused_by_name(root, action, words):
    write_deltalake(root, numbered(1))
    delta_commit(root, action)
    with pytest.raises(DataError, match=words):
        read(root)


def test_a_log_may_name_files_elsewhere_on_the_disk_but_in_no_other_store(root, tmp_path):
    write_deltalake(root, numbered(1))
    (add,) = delta_actions(root, "add")
    shutil.copy(root / add["path"], tmp_path / "shared.parquet")
    delta_commit(root, {"add": add | {"path": (tmp_path / "shared.parquet").as_uri()}})
    assert ids(root) == [1, 1]
    delta_commit(root, {"add": add | {"path": "memory://other/a.parquet"}})
    with pytest.raises(DataError, match="another store"):
        read(root)


def test_a_missing_extra_is_named(root, monkeypatch):
    write_deltalake(root, numbered(1))
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(UsageError, match=r"a Delta table, which needs the 'delta' extra.*\.\[delta\]"):
        read(root)


def test_a_log_is_read_from_its_last_whole_checkpoint(root):
    for number in range(4):
        write_deltalake(root, numbered(number), mode="append")
        if number == 1:
            DeltaTable(root).create_checkpoint()
    log = root / "_delta_log"
    (log / f"{0:020}.json").unlink()
    (log / f"{3:020}.checkpoint.{1:010}.{2:010}.parquet").write_bytes(b"one part of two")
    assert (ids(root), ids(root, snapshot=2)) == ([0, 1, 2, 3], [0, 1, 2])
    (log / f"{2:020}.json").unlink()
    with pytest.raises(DataError, match="Delta table whose log"):
        read(root)


def test_a_variant_column_is_refused_by_name(root):
    write_deltalake(root, numbered(1, v=[1]))
    (metadata,) = delta_actions(root, "metaData")
    schema = json.loads(metadata["schemaString"])
    schema["fields"][1]["type"] = "variant"
    features = dict.fromkeys(["readerFeatures", "writerFeatures"], ("variantType",))
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7, **features}
    delta_commit(root, {"protocol": protocol}, {"metaData": metadata | {"schemaString": json.dumps(schema)}})
    with pytest.raises(DataError, match="a column of the type variant"):
        read(root)


def test_a_commit_that_was_copied_empty_is_refused(root):
    for number in (1, 2):
        write_deltalake(root, numbered(number), mode="append")
    max(root.glob("_delta_log/*.json")).write_bytes(b"")
    with pytest.raises(DataError, match=r"01\.json is empty, so its table is damaged"):
        read(root)
    assert ids(root, snapshot=0) == [1]
