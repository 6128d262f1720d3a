"""Records that lie in one buffer: framed, or in the shuffle perhaps compact."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from shardwright import _kernel
from shardwright.base.vectors import Bytes, Integers, Keys
from shardwright.records.frames import FOOTER_BYTES, HEADER_BYTES

# Small enough to be hashed and written from the processor's cache, and large enough to seldom need the GIL.
PIECE_BYTES = 4 << 20


@dataclass(frozen=True)
class Records:
    data: Bytes
    starts: Integers
    sizes: Integers

    @classmethod
    def in_a_run(cls, data: Bytes, sizes: Integers) -> Records:
        """Records that follow one another from the start of `data`."""
        return cls(data, np.cumsum(sizes) - sizes, sizes)

    @classmethod
    def between(cls, data: Bytes, bounds: Integers) -> Records:
        return cls(data, bounds[:-1], bounds[1:] - bounds[:-1])

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, which: Any) -> Records:
        return Records(self.data, self.starts[which], self.sizes[which])

    @property
    def nbytes(self) -> int:
        return int(self.sizes.sum())

    def payloads(self) -> Iterator[memoryview]:
        """Of framed records."""
        view = self.data.data
        for start, size in zip(self.starts.tolist(), self.sizes.tolist(), strict=True):
            yield view[start + HEADER_BYTES : start + size - FOOTER_BYTES]

    def crcs(self) -> Keys:
        """Each payload's masked CRC, with which either form ends."""
        return self.words_at(self.starts + self.sizes - FOOTER_BYTES).astype(np.uint64)

    def words_at(self, offsets: Integers) -> npt.NDArray[np.uint32]:
        words = np.empty(len(offsets), np.uint32)  # NumPy takes unaligned ones several times slower.
        source = (self.data, np.ascontiguousarray(offsets), np.full(len(offsets), 4, np.int64))
        _kernel.gather(source, words, np.empty(len(offsets), np.int64))
        return words

    def pieces(self, piece_bytes: int = PIECE_BYTES) -> Iterator[Records]:
        """The records, copied into runs of about `piece_bytes`. Each is valid until the next is made."""
        buffer = np.empty(self.sizes.max(initial=min(piece_bytes, self.nbytes)), np.uint8)
        rest, bounds = self, np.zeros(len(self) + 1, np.int64)
        while rest:
            count = _kernel.gather((rest.data, rest.starts, rest.sizes), buffer, bounds[1:])
            yield Records.between(buffer[: bounds[count]], bounds[: count + 1])
            rest = rest[count:]
