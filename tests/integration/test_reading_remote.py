"""The readers on an S3 server (moto), with their requests counted by a proxy."""

import pickle
from collections import Counter

import pytest

import shardwright
from shardwright import DatasetError, storage
from shardwright.dataset.folder import load_folder
from shardwright.reading.verify import verify_folder
from tests.support.datasets import ids, numbered, write_dataset
from tests.support.servers import new_s3_bucket, watching


@pytest.fixture
def url():
    with new_s3_bucket() as url:
        yield url


def upload(folder, url):
    for path in sorted(folder.rglob("*"), key=lambda path: path.name == "shardwright.json"):
        if path.is_file():
            storage.store_for(url).write_bytes(f"{url}/{path.relative_to(folder)}", path.read_bytes())


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_every_reader(tmp_path, url, compression):
    upload(write_dataset(tmp_path, {"train": numbered(5, 0, 5)}, compression=compression), f"{url}/7")
    dataset = shardwright.load(f"{url}/{{SPAN}}", span="latest")
    assert ids(dataset.rows("train[10%:90%]")) == ids(dataset.source("train[1:9]")) == list(range(1, 9))
    assert dataset.arrow_batches().read_all()["id"].to_pylist() == list(range(10))
    assert verify_folder(load_folder(f"{url}/7")) == []


def test_a_shuffled_epoch_costs_one_request_a_block(tmp_path, url):
    upload(write_dataset(tmp_path, {"train": numbered(1600, 1600, start=1000)}), url)
    dataset = shardwright.load(url)
    batches = dataset.training_batches("train", batch_size=100, buffer_bytes=32 * 1600, epochs=2)
    with watching(url) as requests:
        seen = Counter(i for batch in batches for i in batch["id"].tolist())
    assert seen == dict.fromkeys(range(1000, 4200), 2)
    blocks = [request for request in requests if request.command == "GET" and "tfrecord" in request.path]
    assert len(blocks) == 2 * 32 + 2  # And each shard's tail.
    assert (
        len(requests) - len(blocks) == 2 * 5
    )  # For each shard: itself, its index twice, the manifest twice.


def test_an_open_reader_notices_an_overwrite(tmp_path, url):
    upload(write_dataset(tmp_path, {"train": numbered(3, 3)}), url)
    source = shardwright.load(url).source()
    assert source[0] == {"id": 0}
    upload(write_dataset(tmp_path, {"train": numbered(3, 3, start=10)}), url)
    for read in (lambda: source[1], lambda: source[3], lambda: pickle.loads(pickle.dumps(source))[0]):
        with pytest.raises(DatasetError, match="changed since it was loaded"):
            read()
