import functools
import pickle
import random

import numpy as np
import pytest

from shardwright.records.frames import Records
from shardwright.runtime.scratch import SpillFile
from shardwright.shuffle import blocks
from shardwright.shuffle.blocks import MOST_BINS, KeyHistogram
from tests.oracles.records import frame


def records_of(payloads):
    frames = list(map(frame, payloads))
    return Records.in_a_run(np.frombuffer(b"".join(frames), np.uint8), np.array(list(map(len, frames))))


def histogram_of(values):
    return KeyHistogram.of(np.sort(values), np.full(len(values), 10))


def test_keys_are_mixed_by_splitmix64():
    # The first outputs of the reference generator from the seed 0.
    states = np.array([0, 0x9E3779B97F4A7C15], np.uint64)
    assert blocks.splitmix(states).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_shuffled_keys_are_distinct_and_follow_the_seed():
    rows = np.arange(20_000)
    drawn = [
        blocks.shuffled_keys(seed, (rows + (file << 40)).astype(np.uint64), None)
        for seed in (0, 1)
        for file in (0, 1)
    ]
    assert len(np.unique(np.concatenate(drawn))) == 80_000
    assert abs(np.corrcoef(np.argsort(drawn[0]), rows)[0, 1]) < 0.03


def test_equal_keys_are_ordered_by_content_not_arrival():
    payloads = [b"a", b"b", b"c", b"d"]
    orders = set()
    for arrival in (payloads, payloads[::-1]):
        _, ordered = blocks.in_key_order(np.full(4, 7, np.uint64), records_of(arrival))
        orders.add(tuple(map(bytes, ordered.payloads())))
    assert len(orders) == 1


@pytest.mark.parametrize("spread", [2**64, 10**6])
def test_a_histogram_is_the_same_however_it_is_merged(spread):
    rng = np.random.default_rng(0)
    values = rng.integers(0, spread, 30_000, np.uint64)
    whole = histogram_of(values)
    for parts in (2, 7, 40):
        merged = functools.reduce(
            KeyHistogram.merge, map(histogram_of, np.array_split(rng.permutation(values), parts))
        )
        assert (merged.shift, merged.bins.tolist(), merged.records.tolist()) == (
            whole.shift,
            whole.bins.tolist(),
            whole.records.tolist(),
        )
    assert MOST_BINS / 2 <= len(whole.bins) <= MOST_BINS


@pytest.mark.parametrize(("count", "slack"), [(7, 1), (1000, 1), (100_000, 30)])
def test_cuts_give_even_parts(count, slack):
    values = np.random.default_rng(1).integers(0, 2**64, count, np.uint64)
    histogram = histogram_of(values)
    sizes = np.bincount(np.searchsorted(histogram.cuts(7, histogram.records), values, "right"))
    assert len(sizes) == 7
    assert np.ptp(sizes) <= slack


@pytest.mark.parametrize(("window", "least"), [(10**9, 10**8), (10**9, 3000), (3000, 10**8)])
@pytest.mark.parametrize("is_spilled", [False, True])
def test_blocks_that_are_cut_and_merged_give_key_order(monkeypatch, is_spilled, window, least):
    monkeypatch.setattr(blocks, "_LEAST_WINDOW_BYTES", least)
    monkeypatch.setattr(blocks, "_LEAST_READ_BYTES", 0)
    monkeypatch.setattr(blocks, "WINDOW_BYTES", window)
    rng, spill = random.Random(2), SpillFile(None) if is_spilled else None
    by_key = {rng.getrandbits(64): rng.randbytes(rng.randrange(60)) for _ in range(900)}
    cuts = np.array([2**60, 2**60 + 1, 2**63], np.uint64)
    parts = [[], [], [], []]
    for start in range(0, 900, 100):
        run = sorted(list(by_key)[start : start + 100])
        for block in blocks.blocks_of(
            np.array(run, np.uint64), records_of([by_key[key] for key in run]), spill
        ):
            for number, part in block.cut(cuts):
                parts[number].append(pickle.loads(pickle.dumps(part)))

    merged, largest = [], 0
    for run in (run for part in parts for run in blocks.Merger().merge_all(part)):
        merged += map(bytes, run.payloads())
        largest = max(largest, run.nbytes)
    assert merged == [by_key[key] for key in sorted(by_key)]
    assert parts[1] == []
    assert largest <= window
