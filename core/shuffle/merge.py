"""Putting records into key order in bounded memory: sorting fresh ones into runs, and merging blocks."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing

import numpy as np

from shardwright.base.vectors import Bytes, Integers, Keys, order_of
from shardwright.example.encode import Encoder, larger_buffer
from shardwright.records.records import Records
from shardwright.runtime.spill import SpillFile
from shardwright.shuffle.blocks import Block, CarriedBlock, SpilledBlock
from shardwright.shuffle.keys import in_key_order

RUN_BYTES = 64 << 20
WINDOW_BYTES = 144 << 20  # Holds a shard of the default size.

# Spilled blocks can be read in parts, and a small window stays in the processor's cache.
_LEAST_WINDOW_BYTES, _LEAST_READ_BYTES = 16 << 20, 1 << 20
_SAMPLES_PER_WINDOW = 2000

# Gives the group and the key of each of some records, which are the given rows of their batch.
Labeller = Callable[[Records, slice], tuple[Integers, Keys]]
Run = tuple[int, Keys, Records]


class Sorter:
    """Yields, for each group, runs of records in key order. A run is valid until the next is asked for."""

    def __init__(self) -> None:
        self._buffer: Bytes = np.empty(RUN_BYTES, np.uint8)
        self._used = 0
        self._held: list[tuple[Integers, Keys, Integers]] = []

    def add(self, encoder: Encoder, label: Labeller) -> Iterator[Run]:
        while encoder.remaining:
            first = encoder.done
            if records := encoder.fill(self._buffer[self._used :]):
                self._held.append((*label(records, slice(first, encoder.done)), records.sizes))
                self._used += records.nbytes
            elif self._held:
                yield from self.flush()
            else:
                self._buffer = larger_buffer(self._buffer)

    def flush(self) -> Iterator[Run]:
        if not self._held:
            return
        groups, keys, sizes = (np.concatenate(arrays) for arrays in zip(*self._held, strict=True))
        self._held, self._used = [], 0
        records = Records.in_a_run(self._buffer, sizes)
        for group in np.flatnonzero(np.bincount(groups)).tolist():
            chosen = np.flatnonzero(groups == group)
            yield group, *in_key_order(keys[chosen], records[chosen])


class Merger:
    """Keeps its buffer from one merge to the next, since fresh memory costs a fault for each page."""

    def __init__(self) -> None:
        self._buffer: Bytes = np.empty(0, np.uint8)

    def merge(self, blocks: Sequence[Block]) -> tuple[Keys, Records]:
        """Blocks that fit in memory together. The result is valid until the next merge."""
        sizes = [block.nbytes for block in blocks]
        if len(self._buffer) < sum(sizes):
            self._buffer = np.empty(max(sum(sizes), WINDOW_BYTES), np.uint8)
        loaded, used = [], 0
        for block, size in zip(blocks, sizes, strict=True):
            loaded.append(block.load(self._buffer[used : used + size]))
            used += size
        keys, record_sizes = (np.concatenate(arrays) for arrays in zip(*loaded, strict=True))
        return in_key_order(keys, Records.in_a_run(self._buffer, record_sizes))

    def merge_all(self, blocks: Iterable[Block]) -> Iterator[Records]:
        """Any amount of blocks. Where they exceed a window, they are merged a range of keys at a time."""
        carried, spilled, size = list[CarriedBlock](), list[SpilledBlock](), 0
        with ExitStack() as files:
            spill = functools.cache(lambda: files.enter_context(closing(SpillFile(None))))
            for block in blocks:
                if isinstance(block, CarriedBlock):
                    carried.append(block)
                else:
                    spilled.append(block)
                size += block.nbytes
                while carried and size > WINDOW_BYTES:
                    block = carried.pop()
                    spilled.append(SpilledBlock.of(block.keys, block.records(), spill()))
            if carried:
                yield self.merge([*carried, *spilled])[1]
            elif spilled:
                yield from (self.merge(window)[1] for window in _in_windows(spilled, size))


def _in_windows(blocks: Sequence[SpilledBlock], size: int) -> list[list[Block]]:
    """The parts of the blocks in each range of keys, in order."""
    window_bytes = WINDOW_BYTES
    if size <= WINDOW_BYTES:
        blocks = [dataclasses.replace(block, held=block.entries()) for block in blocks]
        window_bytes = min(max(_LEAST_WINDOW_BYTES, len(blocks) * _LEAST_READ_BYTES), WINDOW_BYTES)
    cuts, windows = _window_cuts(blocks, math.ceil(size / (0.9 * window_bytes))), defaultdict(list)
    for whole in blocks:
        for number, part in whole.cut(cuts):
            windows[number].append(part)
    return [windows[number] for number in sorted(windows)]


def _window_cuts(blocks: Sequence[SpilledBlock], windows: int) -> Keys:
    """Keys that part the blocks' bytes about evenly, judged from a sample."""
    step = max(1, sum(block.count for block in blocks) // (windows * _SAMPLES_PER_WINDOW))
    keys, sizes, phase = [], [], 0
    for block in blocks:
        entries = block.entries()
        keys.append(entries["key"][phase:-1:step].copy())
        sizes.append(np.diff(entries["offset"])[phase::step].copy())
        phase = (phase - block.count) % step
    sample = np.concatenate(keys)
    order = order_of(sample)
    ends = np.cumsum(np.concatenate(sizes)[order])
    cuts: Keys = sample[order][np.searchsorted(ends, ends[-1] * np.arange(1, windows) // windows)]
    return cuts
