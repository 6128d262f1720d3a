import os
import pickle
import random
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import shardwright
from shardwright import DatasetError, MultiSplitInfo, UsageError, even_splits
from shardwright.dataset import shards
from shardwright.dataset.folder import PinnedFile
from shardwright.records import files
from shardwright.records import frames as records
from shardwright.schema.model import Field
from tests.support.datasets import (
    EVERY_KIND,
    ID,
    edit_manifest,
    encode,
    every_kind_row,
    ids,
    numbered,
    write_dataset,
)

ROWS = [every_kind_row(i) for i in range(40)]


@pytest.fixture
def kinds(tmp_path):
    return shardwright.load(write_dataset(tmp_path, {"train": [ROWS[:25], [], ROWS[25:]]}, EVERY_KIND))


def test_records_rows_and_arrow_give_what_is_stored(kinds):
    assert list(kinds.records()) == [encode(row, EVERY_KIND) for row in ROWS]
    assert list(kinds.rows()) == ROWS
    batches = list(kinds.arrow_batches("train[3:]", batch_size=16))
    assert [len(batch) for batch in batches] == [16, 16, 5]
    table = pa.Table.from_batches(batches)
    table.validate(full=True)
    assert table.to_pylist() == ROWS[3:]
    assert kinds.arrow_batches("train[:0]").read_all().schema == table.schema
    assert list(kinds.rows("train[:1]", columns=["tags", "id"])) == [{"tags": [], "id": 0}]


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize(("indexed", "kept"), [(True, 100), (True, 0), (False, 0)])
def test_every_slice_and_every_record(tmp_path, monkeypatch, compression, indexed, kept):
    monkeypatch.setattr(shards, "_MOST_OFFSETS_KEPT", kept)
    monkeypatch.setattr(files, "LOCAL_READ_BYTES", 50)
    write_dataset(tmp_path, {"train": numbered(7, 0, 1, 4)}, compression=compression)
    for index in () if indexed else list(tmp_path.glob("index/*")):
        index.unlink()
    dataset = shardwright.load(tmp_path)
    for start in range(13):
        for stop in range(start, 13):
            assert ids(dataset.rows(f"train[{start}:{stop}]")) == list(range(start, stop))
    source = dataset.source("train[5:]+train[:5]", form="rows")
    assert ids(source) == [*range(5, 12), *range(5)]
    assert (len(source), source[-1], source[np.int64(2)]) == (12, {"id": 4}, {"id": 7})


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_skipping_seeks(tmp_path, monkeypatch, compression):
    rows = [{"id": i, "blob": random.Random(i).randbytes(300)} for i in range(3000)]
    write_dataset(tmp_path, {"train": [rows]}, [*ID, Field("blob", "bytes")], compression, member_records=100)
    dataset = shardwright.load(tmp_path)
    read, sizes = PinnedFile.read, []
    monkeypatch.setattr(PinnedFile, "read", lambda f, a, b: sizes.append(b - a) or read(f, a, b))
    assert ids(dataset.rows("train[2500:2502]")) == [2500, 2501]
    assert sum(sizes) < dataset.splits["train"].num_bytes / 10


def test_batches_of_no_set_size_are_bounded_in_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LOCAL_READ_BYTES", 62)
    monkeypatch.setattr(records, "BATCH_BYTES", 60)
    batches = shardwright.load(write_dataset(tmp_path, {"train": numbered(10)})).numpy_batches()
    assert [batch["id"].tolist() for batch in batches] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def test_numpy_batches_mask_gaps_and_divide_lists(kinds):
    (batch,) = kinds.numpy_batches(batch_size=100)
    assert "id/present" not in batch
    for field in EVERY_KIND[1:]:
        cells = [row[field.key] for row in ROWS]
        present = batch[f"{field.key}/present"]
        assert present.tolist() == [cell is not None for cell in cells]
        if field.shape == (-1,):
            assert batch[f"{field.key}/lengths"].tolist() == [len(cell or ()) for cell in cells]
            assert batch[field.key].tolist() == [value for cell in cells for value in cell or ()]
        else:
            assert batch[field.key][present].tolist() == [cell for cell in cells if cell is not None]
    assert [batch[key].dtype for key in ("id", "price", "exact", "city")] == [
        "int64",
        "float32",
        "float64",
        "O",
    ]
    assert batch["price"].flags.writeable


def test_padding(kinds):
    (batch,) = kinds.numpy_batches("train[:3]", pad=True)
    assert batch["tags"].tolist() == [[""], ["a"], [""]]
    assert (batch["tags/lengths"].tolist(), batch["tags/present"].tolist()) == (
        [0, 1, 0],
        [True, True, False],
    )
    (batch,) = kinds.numpy_batches("train[3:6]", pad={"clicks": 3})
    assert batch["clicks"].tolist() == [[0, 0, 0], [-4, 0, 0], [-5, 0, 0]]
    with pytest.raises(UsageError, match="3 values of 'tags'"):
        list(kinds.numpy_batches(pad=2))


@pytest.mark.parametrize("hash_buckets", [None, 1000])
def test_items_of_a_source_stack_into_the_padded_batch(kinds, hash_buckets):
    (batch,) = kinds.numpy_batches(pad=3, hash_buckets=hash_buckets)
    source = pickle.loads(pickle.dumps(kinds.source(pad=3, hash_buckets=hash_buckets)))
    items = list(source)
    assert all(item.keys() == batch.keys() for item in items)
    for key, values in batch.items():
        assert [np.asarray(item[key], values.dtype).tolist() for item in items] == values.tolist(), key
        assert values.dtype == object or np.stack([item[key] for item in items]).dtype == values.dtype


def test_buckets_are_permanent_and_even(tmp_path):
    rows = [{"word": word} for word in ["", "a", "Zürich", *(f"user{i}" for i in range(3200))]]
    dataset = shardwright.load(write_dataset(tmp_path, {"train": [rows]}, [Field("word", "string")]))
    assert next(dataset.numpy_batches("train[:3]", hash_buckets=10**6))["word"].tolist() == [
        7514,
        38804,
        375243,
    ]
    counts = np.bincount(next(dataset.numpy_batches(hash_buckets={"word": 16}))["word"])
    assert len(counts) == 16
    assert 150 < counts.min() < counts.max() < 250


def test_several_folders_form_multi_splits(tmp_path):
    first = write_dataset(tmp_path / "a", {"train": numbered(3), "test": numbered(1, start=9)})
    second = write_dataset(tmp_path / "b", {"train": numbered(2, 2, start=3)}, compression="gzip")
    dataset = shardwright.load(first, second)
    assert isinstance(dataset.splits["train"], MultiSplitInfo)
    assert ids(dataset.rows("train[2:6]+test")) == [2, 3, 4, 5, 9]
    assert ids(dataset.rows(even_splits("train", 2)[1])) == [4, 5, 6]
    mixed = MultiSplitInfo("mixed", [dataset.splits["test"], dataset.splits["train[-1:]"]])
    assert ids(dataset.rows(mixed)) == [9, 6]
    with pytest.raises(UsageError, match="not a shard of this dataset"):
        list(shardwright.load(first).rows(mixed))


@pytest.mark.parametrize(
    ("fields", "extra", "message"),
    [
        ([Field("id", "float32")], {}, "'id': it is int64 in .*a, and float32 in .*b"),
        ([Field("id", "int64", (-1,))], {}, "'id': .* list of int64"),
        ([*ID, Field("new", "string")], {}, "'new': it is string in .*b, and absent in .*a"),
        (ID, {"schema": {"features": {"id": {"type": "date"}}}}, "'id': it is int64 .* date"),
    ],
)
def test_schemas_that_disagree_are_refused(tmp_path, fields, extra, message):
    first = write_dataset(tmp_path / "a", {"train": [[]]})
    second = write_dataset(tmp_path / "b", {"train": [[]]}, fields, **extra)
    with pytest.raises(DatasetError, match=message):
        shardwright.load(first, second)


def test_folders_that_hold_no_dataset(tmp_path):
    folder = write_dataset(tmp_path / "day", {"train": numbered(1)})
    for place, message in [
        (tmp_path / "nowhere", "no such folder"),
        (tmp_path, "did you mean .*day"),
        (folder / "index", "holds neither"),
        (folder / "shardwright.json", "it is a file"),
    ]:
        with pytest.raises(DatasetError, match=message):
            shardwright.load(place)
    (folder / "shardwright.json").rename(folder / "shardwright-inputs.jsonl")
    (folder / "dataset_info.json").write_text('{"name": "data"}')
    with pytest.raises(DatasetError, match="being replaced"):
        shardwright.load(folder)


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest.update(compression="lz4"),
        lambda manifest: manifest["fields"][0].update(dtype="int8"),
        lambda manifest: manifest["fields"][0].update(shape=[-2]),
        lambda manifest: manifest["splits"][0]["shards"][0].update(records=-1),
        lambda manifest: manifest["splits"].append(manifest["splits"][0]),
    ],
)
def test_damaged_manifests(tmp_path, change):
    edit_manifest(write_dataset(tmp_path, {"train": numbered(1)}), change)
    with pytest.raises(DatasetError, match=r"shardwright\.json is damaged"):
        shardwright.load(tmp_path)


def test_wrong_arguments(kinds, tmp_path):
    for call, message in [
        (lambda: shardwright.load([tmp_path]), "argument of its own"),
        (lambda: shardwright.load(tmp_path, tmp_path), "twice"),
        (lambda: kinds.rows(columns=["citty"]), "Did you mean 'city'"),
        (lambda: kinds.rows(columns="city"), "a list"),
        (lambda: kinds.arrow_batches(batch_size=0), "batch_size"),
        (lambda: kinds.numpy_batches(hash_buckets={"id": 5}), "not among the string columns"),
        (lambda: kinds.numpy_batches(hash_buckets=0), "whole numbers"),
        (lambda: kinds.source(pad=True), "needs a length"),
        (lambda: kinds.source(form="row"), "Did you mean 'rows'"),
        (lambda: kinds.source(form="rows", pad=3), "only to tensors"),
        (lambda: kinds.training_batches("train", batch_size=1, host=(2, 2)), "index < count"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()


def test_a_column_may_not_shadow_a_mask(tmp_path):
    write_dataset(
        tmp_path, {"train": [[{"a/present": 5}]]}, [Field("a", "int64"), Field("a/present", "int64")]
    )
    with pytest.raises(UsageError, match="'a/present'"):
        shardwright.load(tmp_path).numpy_batches()


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts open files through /proc")
def test_open_files_are_bounded_and_closed(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_most_open_shards", lambda: 4)
    source = shardwright.load(write_dataset(tmp_path, {"train": numbered(*[2] * 30)})).source(form="rows")

    def open_files():
        paths = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
        return sum(path.startswith(str(tmp_path)) for path in paths)

    assert ids(source) == list(range(60))
    assert open_files() == 8
    del source
    assert open_files() == 0


def test_datasets_share_the_processs_budget_of_open_files(tmp_path):
    write_dataset(tmp_path, {"train": numbered(*[2] * 20)})
    program = f"""
import resource, shardwright
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
sources = [shardwright.load({str(tmp_path)!r}).source() for _ in range(8)]
assert all([item["id"] for item in source] == list(range(40)) for source in sources * 2)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_reading_imports_no_framework(kinds, tmp_path):
    program = f"""
import sys, shardwright
dataset = shardwright.load({str(tmp_path)!r})
assert not {{"numpy", "pyarrow"}} & set(sys.modules)
for reader in dataset.records, dataset.rows, dataset.arrow_batches, dataset.numpy_batches, dataset.source:
    assert list(reader())
assert not {{"tensorflow", "apache_beam", "torch"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
