"""Damage to a dataset is an error for a reader, and a named fault for verify."""

import os
import pickle

import pytest

import shardwright
from shardwright import DatasetError
from shardwright.dataset.folder import load_folder
from shardwright.reading.verify import verify_folder
from shardwright.schema.model import Field
from shardwright.storage.local import LocalStore
from tests.support.datasets import edit_manifest, encode, flip_bit, ids, numbered, write_dataset

RECORD_BYTES = 31  # A frame with a small id.
both_kinds = pytest.mark.parametrize("compression", [None, "gzip"])


def shard_of(folder):
    return min(folder.glob("*tfrecord*"))


def faults(folder):
    return [(os.path.basename(f.file), f.check, f.record) for f in verify_folder(load_folder(str(folder)))]


@both_kinds
def test_no_flipped_bit_gives_a_wrong_record(tmp_path, compression):
    write_dataset(tmp_path, {"train": numbered(5)}, compression=compression)
    assert faults(tmp_path) == []
    shard, index = shard_of(tmp_path), tmp_path / "index/train-00000.idx"
    for path in (shard, index):
        for offset in range(path.stat().st_size):
            flip_bit(path, offset)
            dataset = shardwright.load(tmp_path)
            if path == shard:
                with pytest.raises(DatasetError, match=rf"(?=.*{shard.name})(?=.*records? \d)"):
                    list(dataset.records())
            for i in range(5):
                for read in (lambda: dataset.source()[i], lambda: next(dataset.rows(f"train[{i}:{i + 1}]"))):  # noqa: B023
                    try:
                        assert read() == {"id": i}
                    except DatasetError as error:
                        assert shard.name in str(error) or index.name in str(error)
            assert (path.name, "checksum", None) in faults(tmp_path)
            flip_bit(path, offset)


@pytest.mark.parametrize("indexed", [True, False])
def test_a_cut_anywhere_names_the_first_record_lost(tmp_path, indexed):
    shard = shard_of(write_dataset(tmp_path, {"train": numbered(3)}))
    if not indexed:
        (tmp_path / "index/train-00000.idx").unlink()
    for size in reversed(range(3 * RECORD_BYTES)):
        os.truncate(shard, size)
        with pytest.raises(DatasetError, match=f"record {size // RECORD_BYTES} of .*{shard.name}"):
            list(shardwright.load(tmp_path).records())


def test_a_cut_gzip_shard(tmp_path):
    shard = shard_of(write_dataset(tmp_path, {"train": numbered(7)}, compression="gzip"))
    os.truncate(shard, shard.stat().st_size - 1)
    with pytest.raises(DatasetError, match=r"record 6 of .*cut short"):
        list(shardwright.load(tmp_path).records())
    assert {"size", "checksum", "crc"} == {check for _, check, _ in faults(tmp_path)}


def test_a_shard_cut_while_it_is_open(tmp_path):
    shard = shard_of(write_dataset(tmp_path, {"train": numbered(4)}))
    dataset = shardwright.load(tmp_path)
    assert dataset.source()[0] == {"id": 0}
    os.truncate(shard, 2 * RECORD_BYTES)
    for read in (lambda: list(dataset.rows()), lambda: dataset.source()[2]):
        with pytest.raises(DatasetError, match="record 2 of"):
            read()


def test_missing_longer_and_reordered_shards(tmp_path):
    shard = shard_of(write_dataset(tmp_path, {"train": numbered(3)}))
    data = shard.read_bytes()
    for content, message in [
        (data + data[:RECORD_BYTES], "record 3 of"),
        (data[RECORD_BYTES:] + data[:RECORD_BYTES], "was altered"),
        (None, "record 0 of .*the file is missing"),
    ]:
        shard.write_bytes(content) if content else shard.unlink()
        with pytest.raises(DatasetError, match=message):
            list(shardwright.load(tmp_path).records())


def test_crcs_can_go_unchecked(tmp_path):
    flip_bit(shard_of(write_dataset(tmp_path, {"train": numbered(3)})), 2 * RECORD_BYTES - 1)
    assert ids(shardwright.load(tmp_path, check_crcs=False).rows()) == [0, 1, 2]
    with pytest.raises(DatasetError, match=r"record 1 of .*CRC"):
        list(shardwright.load(tmp_path).rows())


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (b"\xff", "not a tf.train.Example"),
        (encode({"id": 1.5}, [Field("id", "float32")]), "'id' holds a list of float"),
        (encode({"id": [1, 2]}, [Field("id", "int64", (-1,))]), "'id' holds 2 values"),
        (b"", "'id' is absent"),
    ],
)
def test_a_record_that_breaks_the_schema_is_named(tmp_path, record, message):
    dataset = shardwright.load(write_dataset(tmp_path, {"train": [*numbered(2), [{"id": 2}, record]]}))
    readers = [dataset.numpy_batches, dataset.source, lambda: dataset.training_batches("train", batch_size=3)]
    for reader in readers + ([dataset.rows, dataset.arrow_batches] if record else []):
        with pytest.raises(DatasetError, match=f"record 1 of .*00001-of-00002: .*{message}"):
            list(reader())


def test_verify_names_every_fault(tmp_path):
    write_dataset(tmp_path, {"train": numbered(4, 4, 4, 4, 4, 0)})
    names = sorted(path.name for path in tmp_path.glob("*tfrecord*"))
    for record in (1, 3):
        flip_bit(tmp_path / names[0], record * RECORD_BYTES + 20)
    os.truncate(tmp_path / names[1], 2 * RECORD_BYTES + 5)
    (tmp_path / names[2]).unlink()
    flip_bit(tmp_path / "index/train-00003.idx", 16)
    (tmp_path / "index/train-00004.idx").unlink()
    (tmp_path / "data-train.tfrecord-00000-of-00001").touch()
    side_file = {"path": "features.json", "bytes": 2, "checksum": ""}
    edit_manifest(tmp_path, lambda manifest: manifest["side_files"].append(side_file))
    assert faults(tmp_path) == [
        *[(names[0], "checksum", None), (names[0], "crc", 1), (names[0], "crc", 3)],
        *[
            (names[1], "size", None),
            (names[1], "checksum", None),
            (names[1], "crc", 2),
            (names[1], "count", None),
        ],
        (names[2], "presence", None),
        *[("train-00003.idx", "checksum", None), ("train-00003.idx", "index", 2)],
        ("train-00004.idx", "presence", None),
        ("features.json", "presence", None),
        ("data-train.tfrecord-00000-of-00001", "stray", None),
    ]


def test_verify_checks_gzip_members_against_the_shard(tmp_path):
    write_dataset(tmp_path, {"train": numbered(7, 0)}, compression="gzip")
    assert faults(tmp_path) == []
    for offset in (8 * 10, 8 * 11):  # The second member's first record, and its place.
        flip_bit(tmp_path / "index/train-00000.idx", offset)
        assert ("train-00000.idx", "index", None) in faults(tmp_path)
        flip_bit(tmp_path / "index/train-00000.idx", offset)


@both_kinds
def test_an_open_reader_never_reads_on_into_a_new_version(tmp_path, compression):
    def write(start):
        return write_dataset(tmp_path, {"train": numbered(3, 3, start=start)}, compression=compression)

    dataset = shardwright.load(write(0))
    rows, source, pickled = dataset.rows(), dataset.source(), pickle.dumps(dataset.source())
    assert next(rows) == source[0] == {"id": 0}
    write(10)
    assert source[2] == {"id": 2}
    for read in (lambda: list(rows), lambda: source[3], lambda: pickle.loads(pickled)[0]):
        with pytest.raises(DatasetError, match=r"changed since it was loaded.*replaced"):
            read()
    write(0)  # The same bytes again are the same dataset.
    assert ids(pickle.loads(pickled)) == list(range(6))
    (tmp_path / "shardwright.json").unlink()
    shard_of(tmp_path).unlink()
    with pytest.raises(DatasetError, match=r"changed since it was loaded.*gone"):
        pickle.loads(pickled)[0]


def test_a_version_that_came_and_went_while_a_shard_was_opened(tmp_path, monkeypatch):
    dataset = shardwright.load(write_dataset(tmp_path, {"train": numbered(3)}), check_crcs=False)

    def open_between_overwrites(store, url):
        monkeypatch.undo()
        write_dataset(tmp_path, {"train": numbered(3, start=10)})
        file = store.open_ranges(url)
        os.utime(write_dataset(tmp_path, {"train": numbered(3)}) / "shardwright.json", (1, 1))
        return file

    monkeypatch.setattr(LocalStore, "open_ranges", open_between_overwrites)
    assert ids(dataset.rows()) == [0, 1, 2]
