"""Putting records into key order in bounded memory: they are sorted into blocks, shuffled, and merged.

Each record has a 64-bit key. A split is its records in key order, and a shard is a range of keys.
On Dataflow a block carries its records, compressed. Other runners hold what a task makes in memory, so there
the records are spilled, to disk or to the staging folder, and a block is only their address.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.base.vectors import KEY_SPACE, Bytes, Integers, Keys, order_of, splitmix
from shardwright.errors import DataError
from shardwright.example.encode import Encoder, larger_buffer
from shardwright.records.frames import Records
from shardwright.runtime.scratch import AnySpill, SpillFile
from shardwright.table.rows import ROW_BITS, Rows

MOST_BINS = 4096
CARRIED_BYTES = 8 << 20
RUN_BYTES = 64 << 20
WINDOW_BYTES = 144 << 20  # Holds a shard of the default size.

# Spilled blocks can be read in parts, and a small window stays in the processor's cache.
_LEAST_WINDOW_BYTES, _LEAST_READ_BYTES = 16 << 20, 1 << 20
_SAMPLES_PER_WINDOW = 2000
_CODEC = "lz4"
# A spilled run ends with one of these for each record, and one more for where the last record ends.
_ENTRY = np.dtype([("key", np.uint64), ("offset", np.int64)])

# Gives the group and the key of each of some records, which are the given rows of their batch.
Labeller = Callable[[Records, slice], tuple[Integers, Keys]]
Run = tuple[int, Keys, Records]


def keys_by_place(rows: Rows, seed: int, shuffle: bool) -> Keys | None:
    """None for rows that have no place."""
    if (ids := rows.ids) is None:
        return None
    if shuffle:
        return shuffled_keys(seed, ids, rows.parts)
    # In input order, with a file's rows spread evenly over its share of the keys.
    share = rows.file.key_range if rows.file else range(KEY_SPACE)
    count = rows.file_rows if rows.file else len(rows.origins) << ROW_BITS
    stride = (share.stop - share.start - 1) // max(count, 1)
    if stride <= (0 if rows.parts is None else int(rows.parts.max(initial=0))):
        raise DataError("This input has too many rows for its size to be kept in order. Drop --no-shuffle.")
    keys = rows.numbers.astype(np.uint64) * np.uint64(stride) + np.uint64(share.start)
    return keys if rows.parts is None else keys + rows.parts.astype(np.uint64)


def shuffled_keys(seed: int, ids: Keys, parts: Integers | None) -> Keys:
    """From each row's place in the input, so that equal rows are parted and chunking plays no part."""
    keys = splitmix(splitmix(ids) ^ splitmix(splitmix(np.array([seed], np.uint64))))
    return keys if parts is None else np.where(parts == 0, keys, splitmix(keys + parts.astype(np.uint64)))


def in_key_order(keys: Keys, records: Records) -> tuple[Keys, Records]:
    if (keys[1:] > keys[:-1]).all():
        return keys, records
    order = order_of(keys)
    ordered = keys[order]
    if (ordered[1:] == ordered[:-1]).any():  # Then the content decides, never the order of arrival.
        order = np.lexsort((records.crcs(), keys))
    return ordered, records[order]


@dataclass(frozen=True)
class KeyHistogram:
    """How records are spread over bins of 2**shift keys, at most MOST_BINS. Merging may go in any order."""

    shift: int
    bins: Keys
    records: Integers
    bytes: Integers

    @classmethod
    def of(cls, sorted_keys: Keys, sizes: Integers) -> KeyHistogram:
        return cls(0, sorted_keys, np.ones_like(sizes), sizes)._coarsened()

    def merge(self, other: KeyHistogram) -> KeyHistogram:
        shift = max(self.shift, other.shift)
        bins = np.concatenate([each.bins >> np.uint64(shift - each.shift) for each in (self, other)])
        order = np.argsort(bins, kind="stable")
        records = np.concatenate([self.records, other.records])[order]
        sizes = np.concatenate([self.bytes, other.bytes])[order]
        return KeyHistogram(shift, bins[order], records, sizes)._coarsened()

    def cuts(self, parts: int, weights: Integers) -> Keys:
        """The keys that start every part but the first, for parts equal in `records` or in `bytes`."""
        ends = np.cumsum(weights)
        total = int(ends[-1])
        targets = [(total * part + parts // 2) // parts for part in range(1, parts)]
        keys = []
        for target, at in zip(targets, np.searchsorted(ends[:-1], targets, "right"), strict=True):
            # Within a bin, keys are taken to lie evenly.
            within = min(target - int(ends[at] - weights[at]), int(weights[at]) - 1)
            keys.append((int(self.bins[at]) << self.shift) + (within << self.shift) // int(weights[at]))
        return np.array(keys, np.uint64)

    def _coarsened(self) -> KeyHistogram:
        # Neighbours stay apart under a shift only if they differ in a bit above it.
        differences = self.bins[1:] ^ self.bins[:-1]
        more = 0
        if len(differences) >= MOST_BINS:
            more = int(np.partition(differences, -MOST_BINS)[-MOST_BINS]).bit_length()
        firsts = np.concatenate([[0], np.flatnonzero(differences >> np.uint64(more)) + 1])
        return KeyHistogram(
            self.shift + more,
            self.bins[firsts] >> np.uint64(more),
            np.add.reduceat(self.records, firsts),
            np.add.reduceat(self.bytes, firsts),
        )


def _parts(sorted_keys: Keys, cuts: Keys) -> Iterator[tuple[int, int, int]]:
    """The number and the bounds of each part that is not empty, where each of `cuts` starts a part."""
    lowest, highest = np.searchsorted(cuts, sorted_keys[[0, -1]], "right").tolist()
    bounds = [0, *np.searchsorted(sorted_keys, cuts[lowest:highest]).tolist(), len(sorted_keys)]
    for part, (first, last) in enumerate(pairwise(bounds), lowest):
        if first < last:
            yield part, first, last


@dataclass(frozen=True)
class CarriedBlock:
    keys: Keys
    sizes: Integers
    compressed: bytes

    @classmethod
    def of(cls, keys: Keys, sizes: Integers, data: Bytes) -> CarriedBlock:
        return cls(keys, sizes, pa.compress(data, _CODEC, asbytes=True))

    @property
    def nbytes(self) -> int:
        return int(self.sizes.sum())

    def records(self) -> Records:
        data = pa.decompress(self.compressed, self.nbytes, _CODEC)
        return Records.in_a_run(np.frombuffer(data, np.uint8), self.sizes)

    def load(self, buffer: Bytes) -> tuple[Keys, Integers]:
        """Put the records in a buffer of `nbytes`, and return their keys and sizes."""
        buffer[:] = self.records().data
        return self.keys, self.sizes

    def cut(self, cuts: Keys) -> Iterator[tuple[int, Block]]:
        parts = list(_parts(self.keys, cuts))
        if len(parts) == 1:
            yield parts[0][0], self
            return
        records = self.records()
        for part, first, last in parts:
            sizes = self.sizes[first:last]
            data = records.data[records.starts[first] :][: sizes.sum()]
            yield part, CarriedBlock.of(self.keys[first:last], sizes, data)


@dataclass(frozen=True)
class SpilledBlock:
    file: AnySpill
    entries_at: int
    count: int
    nbytes: int
    held: npt.NDArray[Any] | None = None  # Its entries, where they are needed more than once.

    @classmethod
    def of(cls, sorted_keys: Keys, records: Records, spill: AnySpill) -> SpilledBlock:
        entries = np.zeros(len(records) + 1, _ENTRY)
        entries["key"][:-1] = sorted_keys
        entries["offset"][1:] = np.cumsum(records.sizes)
        entries["offset"] += spill.append(piece.data.data for piece in records.pieces())
        return cls(spill, spill.append([entries.view(np.uint8)]), len(records), records.nbytes)

    def entries(self) -> npt.NDArray[Any]:
        if self.held is not None:
            return self.held
        entries = np.empty(self.count + 1, _ENTRY)
        self.file.read_into(self.entries_at, entries.view(np.uint8))
        return entries

    def load(self, buffer: Bytes) -> tuple[Keys, Integers]:
        entries = self.entries()
        offsets = entries["offset"]
        self.file.read_into(int(offsets[0]), buffer)
        return entries["key"][:-1], offsets[1:] - offsets[:-1]

    def cut(self, cuts: Keys) -> Iterator[tuple[int, Block]]:
        entries = self.entries()
        offsets = entries["offset"]
        for part, first, last in _parts(entries["key"][:-1], cuts):
            size = int(offsets[last] - offsets[first])
            held = None if self.held is None else entries[first : last + 1]
            at = self.entries_at + first * _ENTRY.itemsize
            yield part, SpilledBlock(self.file, at, last - first, size, held)


Block = CarriedBlock | SpilledBlock


def blocks_of(sorted_keys: Keys, records: Records, spill: AnySpill | None) -> Iterator[Block]:
    """Without a spill, they carry the records."""
    if spill:
        yield SpilledBlock.of(sorted_keys, records, spill)
        return
    done = 0
    for piece in records.pieces(CARRIED_BYTES):
        yield CarriedBlock.of(sorted_keys[done : done + len(piece)], piece.sizes, piece.data)
        done += len(piece)


def carrying(block: Block) -> Block:
    """The same block with its records, wherever they lay."""
    data = np.empty(block.nbytes, np.uint8)
    return CarriedBlock.of(*block.load(data), data)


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
        bounds = [0, *accumulate(block.nbytes for block in blocks)]
        if len(self._buffer) < bounds[-1]:
            self._buffer = np.empty(max(bounds[-1], WINDOW_BYTES), np.uint8)
        loaded = [block.load(self._buffer[bounds[i] : bounds[i + 1]]) for i, block in enumerate(blocks)]
        keys, sizes = (np.concatenate(arrays) for arrays in zip(*loaded, strict=True))
        return in_key_order(keys, Records.in_a_run(self._buffer, sizes))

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
        blocks = [replace(block, held=block.entries()) for block in blocks]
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
