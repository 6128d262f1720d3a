import json
import pickle
import shutil
import subprocess
import sys
import threading
import time
from itertools import islice, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwright
from shardwright import DatasetError, UsageError
from shardwright.reading.training.plan import TrainingSource
from shardwright.records.files import TAIL_BYTES
from shardwright.schema.model import Field
from tests.support.datasets import ID, numbered, write_dataset
from tests.support.jobs import ROOT
from tests.support.training import fetched_from_shards, lists

FIRST_RELEASE = ROOT / "tests/fixtures/format-1"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("training"), {"train": numbered(40, 0, 7, 53)})


@pytest.fixture(scope="module")
def dataset(folder):
    return shardwright.load(folder)


def flat(batches):
    return [i for batch in lists(batches) for i in batch]


def test_each_epoch_is_a_seeded_shuffle(dataset):
    order = flat(dataset.training_batches("train", batch_size=32, seed=1, epochs=2))
    assert sorted(order[:100]) == sorted(order[100:]) == list(range(100))
    assert list(range(100)) != order[:100] != order[100:]
    assert order == flat(dataset.training_batches("train", batch_size=7, seed=1, epochs=2))
    assert order != flat(dataset.training_batches("train", batch_size=32, seed=2, epochs=2))
    endless = dataset.training_batches("train", batch_size=32, seed=1, epochs=None, drop_remainder=True)
    assert endless.batches_per_epoch == 3
    assert flat(islice(endless, 6)) == order[:96] + order[100:196]


@settings(max_examples=40)
@given(st.integers(0, 100), st.integers(1, 3), st.integers(1, 3), st.integers(1, 4000), st.booleans())
def test_shares_hold_each_record_once(dataset, stop, hosts, workers, buffer_bytes, equal):
    options = {"batch_size": 4, "buffer_bytes": buffer_bytes, "equal_batches": equal}
    parts = [
        flat(dataset.training_batches(f"train[:{stop}]", host=(h, hosts), worker=(w, workers), **options))
        for h, w in product(range(hosts), range(workers))
    ]
    seen = sorted(i for share in parts for i in share)
    sizes = sorted(map(len, parts))
    if equal:
        assert sizes == [stop // len(parts)] * len(parts)
        assert len(set(seen) & set(range(stop))) == len(seen)
    else:
        assert seen == list(range(stop))
        assert sizes[-1] - sizes[0] <= 1


def test_a_hosts_share_changes_with_the_epoch(dataset):
    order = flat(dataset.training_batches("train", batch_size=50, epochs=2, host=(0, 2)))
    assert 10 < len(set(order[:50]) & set(order[50:])) < 40


@pytest.mark.parametrize("drop_remainder", [False, True])
def test_resumes_from_every_position(dataset, drop_remainder):
    def start():
        options = {"epochs": 2, "host": (1, 2), "buffer_bytes": 600, "drop_remainder": drop_remainder}
        return dataset.training_batches("train[5:]", batch_size=2, **options)

    whole, running = lists(start()), start()
    for done in range(len(whole) + 1):
        resumed = start()
        resumed.load_state_dict(json.loads(json.dumps(running.state_dict())))
        assert lists(resumed) == whole[done:]
        assert start().state_after(done) == running.state_dict()
        assert lists(islice(pickle.loads(pickle.dumps(running)), 1)) == whole[done : done + 1]
        next(running, None)


def test_a_state_fits_the_same_order_only(dataset, folder, tmp_path):
    running = dataset.training_batches("train", batch_size=10)
    next(running)
    state = running.state_dict()
    moved = shardwright.load(shutil.copytree(folder, tmp_path / "moved")).training_batches(
        "train", batch_size=3
    )
    moved.load_state_dict(state)
    assert flat(moved) == flat(running)
    other = shardwright.load(write_dataset(tmp_path / "other", {"train": numbered(40, 0, 7, 53, start=1)}))
    for batches in (
        other.training_batches("train", batch_size=10),
        dataset.training_batches("train[1:]", batch_size=10),
        dataset.training_batches("train", batch_size=10, seed=1),
        dataset.training_batches("train", batch_size=10, host=(0, 2)),
    ):
        with pytest.raises(UsageError, match="another order"):
            batches.load_state_dict(state)
    with pytest.raises(UsageError, match="damaged"):
        moved.load_state_dict({**state, "position": 101})


def test_an_endless_iterator_needs_a_batch(dataset):
    with pytest.raises(UsageError, match="no batch"):
        dataset.training_batches("train[:3]", batch_size=4, epochs=None, drop_remainder=True)


def test_a_failure_is_not_taken_for_the_end(tmp_path):
    batches = shardwright.load(write_dataset(tmp_path, {"train": numbered(4)})).training_batches(
        "train", batch_size=2
    )
    shard = next(tmp_path.glob("*tfrecord*"))
    shard.rename(tmp_path / "away")
    for _ in range(2):
        with pytest.raises(DatasetError, match="missing"):
            next(batches)
    (tmp_path / "away").rename(shard)
    assert sorted(flat(batches)) == [0, 1, 2, 3]


def test_reads_are_whole_blocks_and_stay_near_the_position(tmp_path, monkeypatch):
    dataset = shardwright.load(write_dataset(tmp_path, {"train": numbered(6400, start=1000)}))
    sizes, before = fetched_from_shards(monkeypatch), set(threading.enumerate())
    batches = dataset.training_batches("train", batch_size=10, buffer_bytes=32 * 640)
    next(batches)
    del batches
    while set(threading.enumerate()) - before:  # Dropping the iterator ends them.
        time.sleep(0.01)
    sizes = [size for size in sizes if size != TAIL_BYTES]
    assert set(sizes) == {32 * 40}
    assert len(sizes) <= 2 * 16


def compressible(folder, **options):
    rows = [{"id": i, "zeros": bytes(4000)} for i in range(1000)]
    fields = [*ID, Field("zeros", "bytes")]
    write_dataset(folder, {"train": [rows[:500], rows[500:]]}, fields, "gzip", member_records=5, **options)
    return shardwright.load(folder)


@pytest.mark.parametrize(
    ("size", "told_by"),
    [("global_batch_size", "manifest"), *(("batch_size", each) for each in ("manifest", "index", "shard"))],
)
def test_the_buffer_holds_its_bytes_of_gzip_shards_that_compress_well(tmp_path, monkeypatch, size, told_by):
    dataset = compressible(tmp_path, marks=told_by == "manifest")
    if told_by == "shard":
        shutil.rmtree(tmp_path / "index")
    read, taken = TrainingSource.read, []
    monkeypatch.setattr(
        TrainingSource, "read", lambda *args: taken.append(sum(map(len, args[1]))) or read(*args)
    )
    batches = dataset.training_batches("train", buffer_bytes=300_000, **{size: 10})
    assert sorted(flat(batches)) == list(range(1000))
    assert max(taken) * 4000 <= 300_000


@pytest.mark.parametrize("saved", json.loads((FIRST_RELEASE / "compressible-states.json").read_text()))
def test_a_state_of_the_first_release_resumes_on_such_shards(saved):
    """a8b78b2 wrote the dataset and the states. It never looked at the records' true size."""
    dataset = shardwright.load(FIRST_RELEASE / "compressible")
    resumed = dataset.training_batches("train", columns=["id"], **saved["arguments"])
    assert resumed.state_dict()["order"] != saved["state"]["order"]
    resumed.load_state_dict(saved["state"])
    assert lists(resumed) == saved["remaining"]


def test_a_fork_goes_on_from_the_same_place(folder):
    program = f"""
import os, shardwright
batches = shardwright.load({str(folder)!r}).training_batches("train", batch_size=10, buffer_bytes=600)
next(batches)
child = os.fork()
rest = [batch["id"].tolist() for batch in batches]
if child:
    os.wait()
print(rest, flush=True)
os._exit(0)
"""
    child, parent = subprocess.check_output(
        [sys.executable, "-c", program], text=True, timeout=60
    ).splitlines()
    assert child == parent
    assert len(json.loads(child)) == 9
