"""Real `datasets`. `Trainer` and TRL have their tests among the integration tests."""

import datetime
import io

import datasets
import PIL.Image
import pyarrow as pa
import pytest

import shardwright
from shardwright import DatasetError, UsageError
from shardwright.schema.model import Field
from tests.support.datasets import EVERY_KIND, every_kind_row, flip_bit, numbered, write_dataset


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return tmp_path / "cache"


def test_every_kind_comes_as_single_examples(tmp_path):
    rows = [every_kind_row(i) for i in range(30)]
    dataset = shardwright.load(write_dataset(tmp_path / "data", {"train": [rows[:9], rows[9:]]}, EVERY_KIND))
    assert list(dataset.to_huggingface()) == rows
    assert dataset.to_huggingface("train[3:5]", columns=["id"]).to_dict() == {"id": [3, 4]}
    assert len(dataset.to_huggingface("train[:0]")) == 0


def test_labels_images_and_dates_keep_their_types(tmp_path):
    PIL.Image.new("RGB", (3, 2)).save(png := io.BytesIO(), "png")
    day = datetime.date(2026, 3, 1)
    table = {
        "kind": ["b", None],
        "tags": [["b", "a"], None],
        "photo": [png.getvalue(), None],
        "day": [day] * 2,
    }
    label = {"type": "label", "names": ["a", "b"]}
    features = {"kind": label, "tags": label | {"shape": [-1]}, "photo": "image", "day": "date"}
    shardwright.convert(pa.table(table), tmp_path / "data", schema={"features": features}, shuffle=False)
    found = shardwright.load(tmp_path / "data").to_huggingface()
    assert found.features["kind"] == found.features["tags"].feature == datasets.ClassLabel(names=["a", "b"])
    assert [(row["kind"], row["tags"], row["day"]) for row in found] == [(1, [1, 0], day), (None, None, day)]
    assert (found[0]["photo"].size, found[1]["photo"]) == ((3, 2), None)


def test_the_copy_is_mapped_and_follows_the_content(tmp_path, cache):
    for start in (0, 0, 7):
        dataset = shardwright.load(write_dataset(tmp_path / "data", {"train": numbered(5000, start=start)}))
        before = pa.total_allocated_bytes()
        found = dataset.to_huggingface()
        assert pa.total_allocated_bytes() - before < 1000
        assert found[0] == {"id": start}
    assert len(list(cache.rglob("*.arrow"))) == 2


def test_a_damaged_shard_leaves_no_copy(tmp_path, cache):
    folder = write_dataset(tmp_path / "data", {"train": numbered(9)})
    flip_bit(next(folder.glob("*.tfrecord*")), 40)
    with pytest.raises(DatasetError):
        shardwright.load(folder).to_huggingface()
    assert list(cache.rglob("data.[ap]*")) == []


@pytest.mark.parametrize("reader", ["source", "tf_dataset", "to_huggingface"])
def test_a_trainers_reader_needs_one_of_several_splits_named(tmp_path, tf, reader):
    dataset = shardwright.load(write_dataset(tmp_path / "data", {"train": numbered(5), "test": numbered(2)}))
    with pytest.raises(UsageError, match=r"Name the split.*train, test"):
        getattr(dataset, reader)()
    assert len(getattr(dataset, reader)("all")) == 7


def test_each_choice_of_packed_columns_has_a_copy_of_its_own(tmp_path):
    packed = {"ids": [5, 6, 7], "ids_segment_ids": [1, 1, 1], "ids_positions": [0, 1, 2]}
    row = packed | {"labels": [-100, -100, 7]}
    fields = [Field(key, "int64", (3,)) for key in row]
    dataset = shardwright.load(write_dataset(tmp_path / "data", {"train": [[row]]}, fields))
    assert dataset.to_huggingface(columns=list(packed))[0]["labels"] == [-100, 6, 7]
    assert dataset.to_huggingface()[0]["labels"] == [-100, -100, 7]
