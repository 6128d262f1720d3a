"""TFRecord frames: finding them in bytes that are not trusted, and holding them where they lie.

A frame is a length, its CRC, the payload and its CRC. Slicing, joining and shuffling records copies no data.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from shardwright import _kernel
from shardwright._kernel import masked_crc as masked_crc
from shardwright.base.vectors import Bytes, Integers, Keys
from shardwright.errors import DatasetError

HEADER_BYTES = 12
FOOTER_BYTES = 4
FRAME_BYTES = HEADER_BYTES + FOOTER_BYTES
MAX_PAYLOAD_BYTES = 2**31 - 1  # Protobuf's limit on a message.
BATCH_BYTES = 32 << 20
# Small enough to be hashed and written from the processor's cache, and large enough to seldom need the GIL.
PIECE_BYTES = 4 << 20

BAD_PAYLOAD = "its data fails the CRC check"
CUT_SHORT = "it is cut short"

_HEADER = struct.Struct("<QI")
# zlib copies all the input that lies beyond a member's end, so it is fed little at a time.
_GZIP_FEED_BYTES = 32 << 10
_GZIP_OUTPUT_BYTES = 2 << 20


class BrokenStreamError(Exception):
    """Nothing can be read beyond the frames that were yielded. The message is a clause about the next one."""


class Frames(NamedTuple):
    url: str
    first: int  # The number of the first frame in that file.
    data: bytes
    offsets: Integers  # Of each frame in `data`, and of the last one's end.
    damaged: list[int]  # Those whose payload fails its CRC.

    @property
    def records(self) -> int:
        return len(self.offsets) - 1


def scan_frames(pieces: Iterable[bytes], check_payloads: bool, url: str, first: int = 0) -> Iterator[Frames]:
    """The frames of a stream that comes in pieces, cut anywhere."""
    waiting: list[bytes] = []
    lacking = 0  # Of the frame that the waiting bytes begin.
    for piece in pieces:
        waiting.append(piece)
        lacking -= len(piece)
        if lacking > 0:
            continue
        data = b"".join(waiting)
        found = _kernel.find_frames(data, check_payloads)
        offsets, damaged = (np.frombuffer(each, np.int64) for each in found)
        if len(offsets) > 1:
            yield Frames(url, first, data, offsets, damaged.tolist())
        first += len(offsets) - 1
        rest = data[offsets[-1] :]
        waiting, lacking = [rest] if rest else [], _frame_size(rest) - len(rest)
    if any(waiting):
        raise BrokenStreamError(CUT_SHORT)


def gunzip(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """The content of a run of gzip members."""
    member = None
    output: list[bytes] = []
    size = 0
    try:
        for piece in pieces:
            for at in range(0, len(piece), _GZIP_FEED_BYTES):
                feed = piece[at : at + _GZIP_FEED_BYTES]
                while feed:
                    member = member or isal_zlib.decompressobj(wbits=31)
                    output.append(member.decompress(feed))
                    size += len(output[-1])
                    feed, member = (member.unused_data, None) if member.eof else (b"", member)
                if size >= _GZIP_OUTPUT_BYTES:
                    yield b"".join(output)
                    output, size = [], 0
        problem = member and CUT_SHORT
    except isal_zlib.error:  # type: ignore[misc]  # The stubs call it an instance.
        problem = "the gzip data at or after it is damaged"
    yield b"".join(output)
    if problem:
        raise BrokenStreamError(problem)


def checked_length(header: bytes) -> int | None:
    """None unless it passes its CRC."""
    length, crc = _HEADER.unpack_from(header)
    return length if masked_crc(header[:8]) == crc else None


def _frame_size(start: bytes) -> int:
    """The size of the frame that begins so, as far as can be told yet."""
    if len(start) < HEADER_BYTES:
        return HEADER_BYTES
    length = checked_length(start)
    if length is None:
        raise BrokenStreamError("its length fails the CRC check")
    if length > MAX_PAYLOAD_BYTES:
        raise BrokenStreamError(f"it claims {length:,} bytes, more than a record can hold")
    return FRAME_BYTES + length


def shard_frames(pieces: Iterable[bytes], gzip: bool, check: bool, url: str, first: int) -> Iterator[Frames]:
    """As `scan_frames`, but any damage raises the error that names its record."""
    try:
        for frames in scan_frames(gunzip(pieces) if gzip else pieces, check, url, first):
            if frames.damaged:
                raise record_error(url, first + frames.damaged[0], BAD_PAYLOAD)
            yield frames
            first += frames.records
    except BrokenStreamError as error:
        raise record_error(url, first, error) from None


def record_error(url: str, record: int, problem: object) -> DatasetError:
    return DatasetError(
        f"Cannot read record {record} of {url}: {problem}. `shardwright verify` lists all that is damaged."
    )


@dataclass(frozen=True)
class Payloads:
    """Records that were read, in any order and from any files."""

    stretches: tuple[Frames, ...]
    buffers: tuple[bytes, ...]  # The stretches' data, which each batch would otherwise gather anew.
    places: Integers  # For each record: its stretch's number, and its payload's start and end there.

    @staticmethod
    def of(frames: Frames) -> Payloads:
        places = np.zeros((frames.records, 3), np.int64)
        places[:, 1] = frames.offsets[:-1] + HEADER_BYTES
        places[:, 2] = frames.offsets[1:] - FOOTER_BYTES
        return Payloads((frames,), (frames.data,), places)

    @staticmethod
    def join(parts: Sequence[Payloads]) -> Payloads:
        if len(parts) == 1:
            return parts[0]
        stretches: list[Frames] = []
        buffers: list[bytes] = []
        places, at = np.concatenate([part.places for part in parts]), 0
        for part in parts:
            places[at : (at := at + len(part)), 0] += len(stretches)
            stretches += part.stretches
            buffers += part.buffers
        return Payloads(tuple(stretches), tuple(buffers), places)

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, which: slice | NDArray[np.intp]) -> Payloads:
        places = self.places[which] if isinstance(which, slice) else self.places.take(which, axis=0)
        return Payloads(self.stretches, self.buffers, places)

    def payloads(self) -> list[bytes]:
        buffers = self.buffers
        return [
            buffers[stretch][start:end] for stretch, start, end in zip(*self.places.T.tolist(), strict=True)
        ]

    def error(self, row: int, problem: object) -> DatasetError:
        stretch, start, _ = self.places[row].tolist()
        frames = self.stretches[stretch]
        return record_error(frames.url, frames.first + int(frames.offsets.searchsorted(start)) - 1, problem)


def in_batches(runs: Iterable[Payloads], most: int, most_bytes: float = math.inf) -> Iterator[Payloads]:
    """Batches of `most` records, or of fewer where the records are large."""
    waiting, count, size = list[Payloads](), 0, 0
    for run in runs:
        at = 0
        while at < len(run):
            waiting.append(part := run[at : at + most - count])
            at, count = at + len(part), count + len(part)
            if count < most:
                size += int((part.places[:, 2] - part.places[:, 1]).sum())
            if count == most or size >= most_bytes:
                yield Payloads.join(waiting)
                waiting, count, size = [], 0, 0
    if waiting:
        yield Payloads.join(waiting)


@dataclass(frozen=True)
class Records:
    """Records on their way to be written, in one buffer: framed, or in the shuffle perhaps compact."""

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

    def words_at(self, offsets: Integers) -> NDArray[np.uint32]:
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
