"""Adopting TFRecord files, which stay the user's."""

import gzip
import json
import shutil

import pytest

import shardwright
from shardwright import DataError, DatasetError, UsageError
from shardwright.commit import publish
from shardwright.commit.destination import Journal, write_journal
from shardwright.dataset.manifest import parse_manifest
from shardwright.launch.cli import run
from shardwright.pipelines import adopt, convert
from shardwright.runtime.runtime import Progress
from shardwright.schema.files import load_schema
from shardwright.writing.adoption import Adoption, Scanned
from tests.oracles.records import frame
from tests.support.datasets import edit_manifest, flip_bit, ids, numbered, write_dataset
from tests.support.jobs import TRIPS, files_in, manifest_in
from tests.support.text_files import input_file
from tests.support.tfrecords import example, write_records

RECORDS = [example(id=i, tags=["a"] * (i % 3) or bytes, x=i / 2 if i % 5 else None) for i in range(5000)]


def theirs(folder, zipped=False):
    write_records(folder / "train-0", RECORDS[:4900], zipped)
    write_records(folder / "train-1", [], zipped)
    write_records(folder / "more" / "train-2", RECORDS[4900:], zipped)
    return files_in(folder)


def adopt_without_beam(folder, *paths, schema=None):
    declared = load_schema({"features": schema}).features if schema else ()
    target = Adoption(str(folder), "test", name="data", declared=declared, recipe={})
    files, scanned = [input_file(path, index) for index, path in enumerate(paths)], Scanned()
    for file in files:
        scanned.merge(target.scan(file, file.index, Progress()))
    publish.commit(target, target.describe(scanned, files))
    return shardwright.load(folder)


@pytest.mark.parametrize(("shape", "last"), [([], 2), ([], -2), ([-1], [0, 1, 2])])
def test_a_label_outside_its_classes_is_refused_and_found_by_verify(tmp_path, capsys, shape, last):
    write_records(tmp_path / "a", [example(y=y) for y in (0, 1, -1, last)])
    label = {"type": "label", "shape": shape, "names": ["no", "yes"]}
    with pytest.raises(DataError, match=r"record 3\b.*'y' holds -?2, and its classes are 0 to 1"):
        adopt_without_beam(tmp_path / "out", tmp_path / "a", schema={"y": label})
    adopt_without_beam(tmp_path / "plain", tmp_path / "a", schema={"y": {"type": "int64", "shape": shape}})

    def name_classes(manifest):
        manifest["schema"]["features"]["y"] = label
        manifest["fields"][0]["names"] = label["names"]

    edit_manifest(tmp_path / "plain", name_classes)
    assert run(["verify", str(tmp_path / "plain")]) == 1
    assert "its classes are 0 to 1" in "".join(capsys.readouterr())


def test_every_reader_works_on_tensorflows_files(tf, tmp_path, capsys):
    for name, part in {"a-0": RECORDS[:4500], "a-1": RECORDS[4500:4900], "b-0": RECORDS[4900:]}.items():
        with tf.io.TFRecordWriter(str(tmp_path / name)) as writer:
            for record in part:
                writer.write(record)
    out = str(tmp_path / "out")
    command = ["adopt", f"train={tmp_path}/a-*", f"test={tmp_path}/b-0", "-o", out]
    assert run(command) == 0
    assert "Adopted 5,000 records in 3 files" in capsys.readouterr().out
    dataset = shardwright.load(out)
    assert {name: split.shard_lengths for name, split in dataset.splits.items()} == {
        "train": [4500, 400],
        "test": [100],
    }
    assert [(f.key, f.dtype, f.shape) for f in dataset.fields] == [
        ("id", "int64", ()),
        ("tags", "string", (-1,)),
        ("x", "float32", ()),
    ]
    assert dataset.missing == {"x": 1000}
    assert ids(dataset.rows("train[4490:4510]")) == list(range(4490, 4510))
    assert dataset.source("test", form="rows")[2] == {"id": 4902, "tags": [], "x": 2451.0}
    batches = dataset.training_batches("train", global_batch_size=100)
    assert sorted(each for batch in batches for each in batch["id"]) == list(range(4900))
    found = [
        record.numpy()
        for part in dataset.splits["train[4498:4503]"].file_instructions
        for record in tf.data.TFRecordDataset(part.filename).skip(part.skip).take(part.take)
    ]
    assert found == RECORDS[4498:4503]
    assert run(["verify", out]) == run(["info", out]) == run(["report", out, "-o", f"{out}.html"]) == 0
    capsys.readouterr()
    assert run([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["status"] == "up to date"
    flip_bit(tmp_path / "a-1", 20)
    assert run(["verify", out]) == 1
    assert "a-1: crc: record 0" in capsys.readouterr().out


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_records_are_adopted_whatever_their_file_is_called(tmp_path, pack):
    record = frame(shardwright.dict_to_example({"id": 1}).SerializeToString())
    for name in ("a.tfrecord", "clicks.log", "rows.csv"):
        (tmp_path / name).write_bytes(pack(record))
    (tmp_path / "notes.txt").write_text("Three files of one record each.")
    summary = adopt(tmp_path, tmp_path / "out")
    assert summary.rows["written"] == 3
    assert summary.notices[0].endswith("notes.txt: not a TFRecord file, so it is left out.")


def test_nothing_changes_or_deletes_adopted_files(tmp_path, monkeypatch):
    folder = tmp_path / "records"
    folder.mkdir()
    (folder / "dataset_info.json").write_text("theirs")
    before, journals = theirs(folder), []
    monkeypatch.setattr(
        publish, "write_journal", lambda *given: [journals.append(given[1]), write_journal(*given)]
    )
    assert "dataset_info.json: not a TFRecord file" in adopt(folder, folder).notices[0]
    assert adopt(folder, folder).status == "up to date"
    with pytest.raises(DatasetError, match=r"train-2 is no longer an input.*--overwrite"):
        adopt(f"{folder}/train-*", folder)
    assert adopt(f"{folder}/train-*", folder, overwrite=True).rows["written"] == 4900
    moved = shutil.copytree(folder, tmp_path / "moved")
    assert shardwright.load(moved).splits["train"].filepaths[0] == f"{moved}/train-0"
    (folder / "dataset_info.json").unlink()
    assert before.pop("dataset_info.json") == (moved / "dataset_info.json").read_bytes()
    convert(TRIPS, folder, overwrite=True)
    assert before.items() <= files_in(folder).items()
    assert len(journals) == 3
    assert not before.keys() & {path for journal in journals for path in journal.paths}


def test_a_failed_run_leaves_only_the_users_files(tmp_path):
    theirs(tmp_path)
    flip_bit(tmp_path / "train-0", len(frame(RECORDS[0])) + 14)
    before = files_in(tmp_path)
    with pytest.raises(DataError, match=r"train-0, record 1 at byte \d+: its data fails the CRC check"):
        adopt(tmp_path, tmp_path)
    assert files_in(tmp_path) == before


def test_files_that_a_commit_could_delete_are_refused(tmp_path):
    folder = write_dataset(tmp_path / "ours", {"train": numbered(3)})
    (shard,) = folder.glob("data-*")
    (tmp_path / "link").symlink_to(shard)
    for inputs, output in [
        (folder, folder),
        (shard, tmp_path / "new"),
        (tmp_path / "link", tmp_path / "new"),
    ]:
        with pytest.raises(UsageError, match="belongs to the Shardwright dataset"):
            adopt(inputs, output, overwrite=True)
    (folder / "shardwright.json").unlink()
    write_journal(str(folder), Journal([shard.name], []), str(folder / ".staged"))
    with pytest.raises(UsageError, match="belongs to the Shardwright dataset"):
        adopt(folder, folder)


def test_a_folder_of_other_files_is_no_output(tmp_path):
    theirs(tmp_path / "in")
    theirs(tmp_path / "other")
    with pytest.raises(DatasetError, match="never written over"):
        adopt(tmp_path / "in", tmp_path / "other", overwrite=True)


def test_gzip_is_read_in_order(tmp_path):
    theirs(tmp_path / "in", zipped=True)
    (tmp_path / "in" / "train-3").touch()
    dataset = adopt_without_beam(
        tmp_path / "out", *map(tmp_path.joinpath, ["in/train-0", "in/train-1", "in/train-3"])
    )
    assert list(dataset.records("train[100:4000]")) == RECORDS[100:4000]
    assert run(["verify", str(tmp_path / "out")]) == 0
    for read in (dataset.source, lambda: dataset.training_batches("train", batch_size=2)):
        with pytest.raises(UsageError, match=f"only in order.*shardwright convert {tmp_path}/out"):
            read()


def test_a_schema_says_more_of_some_keys(tmp_path):
    path = write_records(
        tmp_path / "in", [example(y=1, v=[1.0, 2.0], n=int), example(y=0, v=[3.0, 4.0], n=5)]
    )
    schema = {"y": {"names": ["no", "yes"]}, "v": {"type": "float32", "shape": [2]}, "n": "int64"}
    dataset = adopt_without_beam(tmp_path / "out", path, schema=schema)
    assert dataset.to_arrow().to_pydict() == {"n": [None, 5], "v": [[1, 2], [3, 4]], "y": ["yes", "no"]}
    assert run(["verify", str(tmp_path / "out")]) == 0
    with pytest.raises(
        DataError, match=r"record 0 at byte 0: 'v' holds 2 values, where the schema says 1\. Mend"
    ):
        adopt_without_beam(tmp_path / "bad", path, schema={"v": "float32"})
    with pytest.raises(UsageError, match="'yy', which no record has"):
        adopt_without_beam(tmp_path / "bad", path, schema={"yy": "int64"})
    for schema in ({"drop": ["y"]}, {"features": {"z": {"type": "int64", "column": "y"}}}):
        with pytest.raises(UsageError, match="stay as they are"):
            adopt(path, tmp_path / "bad", schema=schema)


def test_files_that_cannot_be_one_dataset(tmp_path):
    first = write_records(tmp_path / "a", [example(x=1)])
    for second, words in [
        (write_records(tmp_path / "b", [example(x=1.0)]), "'x' holds float in .*b and int64 in .*a"),
        (write_records(tmp_path / "c", [example(x=1)], zipped=True), "c is gzip, but .*a is not"),
        (write_records(tmp_path / "d", [example(x=1) + b"\x12\x00"]), "SequenceExample"),
    ]:
        with pytest.raises(DataError, match=words):
            adopt_without_beam(tmp_path / "out", first, second)
    for nothing in (tmp_path / "absent", tmp_path / "z*"):
        with pytest.raises(DataError, match="does not exist, or holds no TFRecord"):
            adopt([first, nothing], tmp_path / "new")


def test_only_an_adopted_dataset_has_version_2_and_paths_outside(tmp_path):
    path, out = write_records(tmp_path / "in", RECORDS[:3]), tmp_path / "out"
    adopt_without_beam(out, path)
    assert manifest_in(out)["format_version"] == 2
    owned = {file.path for file in parse_manifest((out / "shardwright.json").read_bytes(), "").files()}
    assert owned == files_in(out).keys() - {"shardwright.json"}
    write_records(path, RECORDS[2::-1])
    with pytest.raises(DatasetError, match="was altered"):
        shardwright.load(out).source()[0]
    for version, words in [(1, "leads out of the dataset"), (99, "format version 99")]:
        edit_manifest(
            out, lambda manifest, version=version: manifest.update(format_version=version, adopted=False)
        )
        with pytest.raises(DatasetError, match=words):
            shardwright.load(out)
