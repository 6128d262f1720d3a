"""The order of `global_batch_size`, which is the same for any count of hosts and workers."""

import json
import pickle
from collections import Counter
from fractions import Fraction
from itertools import chain, islice, product, zip_longest

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwright
from shardwright import DatasetError, UsageError
from shardwright.reading.training.orders import DrawOrder, Stripes
from shardwright.reading.training.plan import permutation
from tests.support.datasets import numbered, write_dataset
from tests.support.training import fetched_from_shards, lists, steps_of

SMALL_BUFFER = 8000  # Blocks of three records.
FIRST, MANY = 100_000, 20_000


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("elastic")
    return shardwright.load(write_dataset(folder, {"train": numbered(40, 0, 7, 1153)}))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    shards = numbered(*[MANY // 2] * 2, start=FIRST)
    return shardwright.load(write_dataset(tmp_path_factory.mktemp("large"), {"train": shards}))


@pytest.mark.parametrize("buffer_bytes", [SMALL_BUFFER, 64_000_000])
@pytest.mark.parametrize("size", [12, 140])
def test_a_step_is_the_same_for_any_hosts_and_workers(dataset, size, buffer_bytes):
    def start(host, worker=(0, 1)):
        options = {"epochs": 2, "buffer_bytes": buffer_bytes, "host": host, "worker": worker}
        return dataset.training_batches("train[:300]", global_batch_size=size, **options)

    whole = lists(start((0, 1)))
    assert [len(batch) for batch in whole] == [size] * (2 * (300 // size))
    for hosts in [count for count in range(2, 8) if size % count == 0]:
        assert steps_of([start((host, hosts)) for host in range(hosts)]) == whole
    for workers in (2, 3, 5):
        turns = zip_longest(*(lists(start((1, 2), (worker, workers))) for worker in range(workers)))
        assert list(filter(None, chain(*turns))) == [batch[size // 2 :] for batch in whole]


def test_resumes_from_every_position_between_every_pair_of_host_counts(dataset):
    def start(hosts):
        options = {"global_batch_size": 6, "epochs": 2, "seed": 3, "buffer_bytes": SMALL_BUFFER}
        return [dataset.training_batches("train[30:50]", host=(i, hosts), **options) for i in range(hosts)]

    whole = steps_of(start(1))
    assert len(whole) == 6
    for before, after in product((1, 2, 3, 6), repeat=2):
        running = start(before)
        for done in range(len(whole) + 1):
            (state,) = {json.dumps(each.state_dict()) for each in running}
            assert json.loads(state) == start(1)[0].state_after(done)
            resumed = start(after)
            for each in resumed:
                each.load_state_dict(json.loads(state))
            assert steps_of(resumed) == whole[done:]
            for each in running:
                next(each, None)


def test_resumes_within_blocks_and_on_other_workers(dataset):
    def start(worker=(0, 1)):
        options = {"epochs": 2, "buffer_bytes": SMALL_BUFFER, "worker": worker}
        return dataset.training_batches("train", global_batch_size=100, **options)

    whole, running = lists(start()), [start((worker, 2)) for worker in range(2)]
    for done in range(0, len(whole), 2):
        assert running[0].state_dict() == running[1].state_dict()
        resumed = start((done % 3, 3))
        resumed.load_state_dict(running[0].state_dict())
        assert lists(islice(pickle.loads(pickle.dumps(resumed)), 2)) == whole[done + done % 3 :: 3][:2]
        assert [next(each)["id"].tolist() for each in running] == whole[done : done + 2]


def test_an_epoch_leaves_out_only_its_remainder_and_another_each_time(dataset):
    steps = lists(
        dataset.training_batches("train", global_batch_size=70, epochs=3, buffer_bytes=SMALL_BUFFER)
    )
    left_out = [set(range(1200)).difference(*steps[at : at + 17]) for at in (0, 17, 34)]
    assert len(steps) == 3 * 17
    assert [len(each) for each in left_out] == [1200 % 70] * 3
    assert not set.intersection(*left_out)


@settings(max_examples=60)
@given(st.integers(1, 3000), st.sampled_from([1, 6, 64, 70]), st.integers(1, 50), st.integers(0, 10**9))
def test_an_epoch_is_a_permutation(records, count, most_in_block, epoch):
    stripes = Stripes.of(records, records, count, most_in_block, (0,))
    numbers, places = stripes.locate(np.arange(records) + epoch * records)
    seen = []
    for number in set(numbers.tolist()):
        block, seed = stripes.block(number)
        start, length = block.start, len(block)
        assert length <= most_in_block
        seen += ((start + permutation(length, *seed)[places[numbers == number]]) % records).tolist()
    assert sorted(seen) == list(range(records))


@settings(max_examples=60)
@given(st.lists(st.integers(1, 99), min_size=1, max_size=5), st.integers(1, 200), st.integers(0, 10**13))
def test_steps_take_each_draw_once_and_keep_to_the_shares(weights, size, first):
    deal = DrawOrder(size, tuple(Fraction(weight, sum(weights)) for weight in weights), min(size, 64))
    sources, draws = deal.draws(range(first, first + 5), 0, size)
    before, after = deal.drawn_before([first, first + 5])
    for number, share in enumerate(deal.shares):
        assert sorted(draws[sources == number].tolist()) == list(range(before[number], after[number]))
        assert abs(int(before[number]) - first * size * share) <= len(weights) / 2


def test_the_end_of_a_vast_epoch_takes_no_array_of_its_size():
    stripes = Stripes.of(10**17, 10**17, 64, 1000, (0,))
    numbers, _ = stripes.locate(np.arange(10**17 - 64, 10**17))
    assert len({stripes.block(number)[0].start for number in numbers.tolist()}) == 64


def test_the_order_is_permanent(dataset):
    """Saved states depend on it."""

    def some(split, **options):
        batches = dataset.training_batches(split, seed=7, epochs=2, **options)
        return lists(batches)[-2][:4], batches.state_dict()["position"]

    found = [
        some("train", global_batch_size=4),
        some("train", global_batch_size=4, buffer_bytes=SMALL_BUFFER),
        some("train[:500]", global_batch_size=100, buffer_bytes=SMALL_BUFFER),
    ]
    assert found == [([606, 488, 1148, 1153], 300), ([783, 1044, 315, 576], 300), ([437, 438, 248, 247], 5)]


@pytest.mark.parametrize(("size", "hosts"), [(16, 1), (256, 8)])
def test_sorted_input_gives_mixed_batches(large, size, hosts):
    batches = large.training_batches("train", global_batch_size=size, host=(0, hosts), buffer_bytes=200_000)
    labels = [Counter((i - FIRST) * 4 // MANY for i in batch) for batch in lists(batches)]
    assert all(len(each) == 4 and max(each.values()) <= 0.4 * size / hosts for each in labels)


@pytest.mark.parametrize(("size", "hosts"), [(8, 8), (24, 3), (200, 8), (512, 8), (960, 6)])
def test_hosts_fetch_little_but_their_own_blocks(large, monkeypatch, size, hosts):
    sizes = fetched_from_shards(monkeypatch)
    for host in range(hosts):
        lists(
            large.training_batches("train", global_batch_size=size, host=(host, hosts), buffer_bytes=200_000)
        )
    assert 0.95 < sum(sizes) / large.splits["train"].num_bytes < 1.25
    assert np.median(sizes) > 200_000 / 64 / 2


def test_resuming_reads_nothing_that_came_before(large, monkeypatch):
    batches = large.training_batches("train", global_batch_size=100, buffer_bytes=64_000)
    batches.load_state_dict(batches.state_after(batches.batches_per_epoch - 1))
    sizes = fetched_from_shards(monkeypatch)
    assert len(lists(batches)) == 1
    assert sum(sizes) < 64_000 + 2 * 4096


def test_a_state_fits_the_same_order_only(dataset):
    state = dataset.training_batches("train", global_batch_size=10).state_dict()
    for split, options in [
        ("train[1:]", {"global_batch_size": 10}),
        ("train", {"global_batch_size": 20}),
        ("train", {"global_batch_size": 10, "seed": 1}),
        ("train", {"global_batch_size": 10, "buffer_bytes": SMALL_BUFFER}),
        ("train", {"batch_size": 10}),
    ]:
        with pytest.raises(UsageError, match="another order"):
            dataset.training_batches(split, **options).load_state_dict(state)
    with pytest.raises(UsageError, match="damaged"):
        dataset.training_batches("train", global_batch_size=10).load_state_dict(state | {"position": 121})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give either"),
        ({"batch_size": 2, "global_batch_size": 2}, "Give either"),
        ({"global_batch_size": 0}, "global_batch_size must be"),
        ({"global_batch_size": 10, "host": (0, 4)}, "4 hosts cannot divide"),
        ({"global_batch_size": 1201}, "1,200 records, and so no batch"),
    ],
)
def test_wrong_arguments(dataset, options, message):
    with pytest.raises(UsageError, match=message):
        dataset.training_batches("train", **options)


def test_a_failure_is_not_taken_for_the_end(tmp_path):
    write_dataset(tmp_path, {"train": numbered(4)})
    batches = shardwright.load(tmp_path).training_batches("train", global_batch_size=2)
    (shard,) = tmp_path.glob("*tfrecord*")
    shard.rename(tmp_path / "away")
    for _ in range(2):
        with pytest.raises(DatasetError, match="missing"):
            next(batches)
    (tmp_path / "away").rename(shard)
    assert sorted(chain(*lists(batches))) == [0, 1, 2, 3]
