"""TFRecord frames, and finding them in bytes that are not trusted.

A frame is a length, its CRC, the payload and its CRC.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from shardwright import _kernel
from shardwright._kernel import masked_crc as masked_crc

HEADER_BYTES = 12
FOOTER_BYTES = 4
FRAME_BYTES = HEADER_BYTES + FOOTER_BYTES
MAX_PAYLOAD_BYTES = 2**31 - 1  # Protobuf's limit on a message.

BAD_PAYLOAD = "its data fails the CRC check"
CUT_SHORT = "it is cut short"

_HEADER = struct.Struct("<QI")
# zlib copies all the input that lies beyond a member's end, so it is fed little at a time.
_GZIP_FEED_BYTES = 32 << 10
_GZIP_OUTPUT_BYTES = 2 << 20


class BrokenStreamError(Exception):
    """Nothing can be read beyond the frames that were yielded. The message is a clause about the next one."""


class Frames(NamedTuple):
    data: bytes
    offsets: NDArray[np.int64]  # Of each frame in `data`, and of the last one's end.
    damaged: list[int]  # Those whose payload fails its CRC.

    @property
    def records(self) -> int:
        return len(self.offsets) - 1


def scan_frames(pieces: Iterable[bytes], check_payloads: bool) -> Iterator[Frames]:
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
            yield Frames(data, offsets, damaged.tolist())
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
