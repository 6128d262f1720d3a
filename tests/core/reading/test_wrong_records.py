"""Files and metadata that are sound in themselves, but not those of the dataset, give no record."""

import json
import shutil

import numpy as np
import pytest

import shardwright
from shardwright import DatasetError
from shardwright.dataset import shards
from shardwright.dataset.folder import PinnedFile, load_folder
from shardwright.pipelines import convert
from shardwright.reading.verify import verify_folder
from shardwright.schema.model import Field
from tests.support.datasets import ID, edit_manifest, encode, ids, numbered, write_dataset
from tests.support.jobs import ROOT

FIRST, EACH = 100_000, 10_000  # Ids that all take three bytes, so that the shards are of one size.


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    (folder / "in.csv").write_text("id\n" + "".join(f"{FIRST + i}\n" for i in range(3 * EACH)))
    convert(folder / "in.csv", folder / "out", shards=3, shuffle=False)
    return folder / "out"


@pytest.fixture(params=["marked", "of the first release"])
def folder(request, converted, tmp_path):
    def unmark(manifest):
        for shard in entries(manifest):
            del shard["tail"], shard["index_pages"]

    folder = shutil.copytree(converted, tmp_path / "out")
    if request.param != "marked":
        edit_manifest(folder, unmark)
    return folder


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/format-1/plain", tmp_path / "plain")


def entries(manifest):
    return manifest["splits"][0]["shards"]


def readers(folder, at):
    split = f"train[{at}:{at + 2}]"
    return [
        lambda: next(shardwright.load(folder).rows(split)),
        lambda: shardwright.load(folder).source()[at],
        lambda: next(shardwright.load(folder).training_batches(split, batch_size=1)),
    ]


def faults(folder):
    return [(fault.check, fault.record, fault.problem) for fault in verify_folder(load_folder(str(folder)))]


def test_a_shard_copied_over_another_of_its_size(folder):
    first, second, _ = sorted(folder.glob("*tfrecord*"))
    assert first.stat().st_size == second.stat().st_size > shards._SMALL_BYTES
    assert faults(folder) == []
    shutil.copy(first, second)
    for read in [*readers(folder, EACH + 5), lambda: next(shardwright.load(folder).rows(f"train[{EACH}:]"))]:
        with pytest.raises(DatasetError, match=f"{second.name} was altered"):
            read()
    assert shardwright.load(folder).source()[5] == {"id": FIRST + 5}


def test_a_shard_of_another_dataset(converted, tmp_path):
    folder = shutil.copytree(converted, tmp_path / "out")
    other = write_dataset(tmp_path / "other", {"train": numbered(EACH, start=2 * FIRST)})
    shutil.copy(*other.glob("*tfrecord*"), min(folder.glob("*tfrecord*")))
    for read in readers(folder, 5):
        with pytest.raises(DatasetError, match="was altered"):
            read()


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_small_shards_with_no_marks_that_changed_places(tmp_path, compression):
    write_dataset(tmp_path, {"train": numbered(3, 3)}, compression=compression, marks=False)
    first, second = contents = sorted(tmp_path.glob("*tfrecord*"))
    for path, data in zip((second, first), [path.read_bytes() for path in contents], strict=True):
        path.write_bytes(data)
    for read in readers(tmp_path, 1):
        with pytest.raises(DatasetError, match=first.name):
            read()


def test_shards_that_end_alike(tmp_path):
    rows = [1, *[0] * 299, 2, *[0] * 299]
    (tmp_path / "in.csv").write_text("id\n" + "".join(f"{i}\n" for i in rows))
    convert(tmp_path / "in.csv", tmp_path / "out", shards=2, shuffle=False)
    assert ids(shardwright.load(tmp_path / "out").source()) == rows
    shutil.copy(*sorted((tmp_path / "out").glob("*tfrecord*")))
    with pytest.raises(DatasetError, match="was altered"):
        shardwright.load(tmp_path / "out").source()[300]


@pytest.mark.parametrize("kept", [0, 10**6])
@pytest.mark.parametrize("shifted", [slice(0, EACH), slice(5000, 5010)])
def test_an_index_shifted_by_an_entry(folder, monkeypatch, kept, shifted):
    monkeypatch.setattr(shards, "_MOST_OFFSETS_KEPT", kept)
    offsets = np.fromfile(index := folder / "index/train-00000.idx", "<i8")
    offsets[shifted] = offsets[1:][shifted].copy()
    offsets.tofile(index)
    for read in readers(folder, 5003):
        with pytest.raises(DatasetError, match=f"{index.name} is damaged: its checksum"):
            read()
    index.unlink()
    assert shardwright.load(folder).source()[5003] == {"id": FIRST + 5003}


def test_the_checks_cost_one_small_read_however_often_a_shard_is_opened(folder, monkeypatch):
    monkeypatch.setattr(shards, "_most_open_shards", lambda: 1)
    monkeypatch.setattr(shards, "_MOST_OFFSETS_KEPT", 0)
    source = shardwright.load(folder).source()
    read, sizes = PinnedFile.read, []
    monkeypatch.setattr(PinnedFile, "read", lambda f, a, b: sizes.append(b - a) or read(f, a, b))
    positions = [shard * EACH + i for i in range(4) for shard in range(3)]
    assert ids(source[i] for i in positions) == [FIRST + i for i in positions]
    assert len(sizes) == 2 * len(positions) + 3
    assert sum(sizes) < 3 * (4096 + 8 * EACH) + 1000


def rename(manifest):
    manifest["fields"][1]["key"] = "title"


def swap_splits(manifest):
    first, second = manifest["splits"]
    first["name"], second["name"] = second["name"], first["name"]


def drop_and_recount(manifest):
    manifest["rows"]["written"] -= entries(manifest).pop()["records"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: entries(manifest).pop(), "hold 13 records, but 20 were written"),
        (lambda manifest: entries(manifest).append(entries(manifest)[0]), "00000-of-00002' more than once"),
        (lambda manifest: manifest["splits"].pop(), "hold 15 records"),
        (lambda manifest: entries(manifest).reverse(), "disagree: in the split 'train'"),
        (drop_and_recount, "one has nothing where the other has data-train.tfrecord-00001"),
        (swap_splits, "disagree: one has the splits"),
        (lambda manifest: manifest.update(compression="gzip"), "an index of 72 bytes"),
        (rename, "'title' is among its fields, but not in its schema"),
        (lambda manifest: manifest["fields"].pop(), "'tags' is in its schema"),
        (lambda manifest: manifest["fields"][1].update(dtype="float64"), "'name' different types"),
        (lambda manifest: manifest["fields"].append(manifest["fields"][0]), "'id' more than once"),
        (lambda manifest: manifest["missing"].update(scor=5), "gaps of 'scor'"),
        (lambda manifest: manifest["missing"].update(score=21), "21 gaps"),
        (lambda manifest: manifest["schema"].update(features=5), "schema is not understood"),
    ],
)
def test_a_manifest_that_contradicts_itself_or_the_info(released, change, message):
    edit_manifest(released, change)
    with pytest.raises(DatasetError, match=message):
        shardwright.load(released)


def test_what_a_manifest_and_its_info_may_gain_or_lose(released):
    expected = list(shardwright.load(released).rows())
    edit_manifest(released, lambda manifest: (manifest.update(new=1), entries(manifest)[0].update(new=1)))
    info = released / "dataset_info.json"
    for content in (json.dumps(json.loads(info.read_text()) | {"description": "Trips"}), "{", None):
        info.write_text(content) if content else info.unlink()
        assert list(shardwright.load(released).rows()) == expected
        assert faults(released)


def test_verify_holds_records_to_the_schema(tmp_path):
    wrong = encode({"id": 1.5}, [Field("id", "float32")])
    write_dataset(tmp_path, {"train": [[{"id": 0}, wrong, {"id": 2}, b"\xff"]]}, ID)
    assert faults(tmp_path) == [
        ("schema", 1, "'id' holds a list of float, where the schema says int64"),
        ("schema", 3, "it is not a tf.train.Example"),
    ]


def test_verify_finds_a_key_that_was_renamed_throughout_the_manifest(released):
    def rename_twice(manifest):
        rename(manifest)
        manifest["schema"]["features"]["title"] = manifest["schema"]["features"].pop("name")

    edit_manifest(released, rename_twice)
    assert faults(released) == [("schema", 0, "it holds 'name', which the schema lacks")] * 4


@pytest.mark.parametrize("missing", [{}, {"score": 4}, {"score": 5, "id": 1}])
def test_verify_counts_the_gaps(released, missing):
    edit_manifest(released, lambda manifest: manifest.update(missing=missing))
    assert [check for check, _, _ in faults(released)] == ["gaps"]


@pytest.mark.parametrize("wrong", [{"tail": "0" * 8}, {"index_pages": "0" * 24}, {"unzipped_bytes": 1}])
def test_verify_checks_the_marks(converted, tmp_path, wrong):
    folder = shutil.copytree(converted, tmp_path / "out")
    edit_manifest(folder, lambda manifest: entries(manifest)[0].update(wrong))
    assert [check for check, _, _ in faults(folder)] == ["mark"]
