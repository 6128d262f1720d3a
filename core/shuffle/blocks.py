"""Blocks: runs of records in key order, as they travel through the runner's shuffle.

On Dataflow a block carries its records, compressed. Other runners hold what a task makes in memory, so there
the records are spilled, to disk or to the staging folder, and a block is only their address.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.base.vectors import Bytes, Integers, Keys
from shardwright.records.records import Records
from shardwright.runtime.spill import AnySpill

CARRIED_BYTES = 8 << 20

_CODEC = "lz4"
# A spilled run ends with one of these for each record, and one more for where the last record ends.
_ENTRY = np.dtype([("key", np.uint64), ("offset", np.int64)])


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
