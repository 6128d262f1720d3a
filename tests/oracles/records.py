"""Making and finding frames, and expanding compact records, as the kernel does."""

import struct

import google_crc32c
import numpy as np

from shardwright.example.encode import signature_of
from shardwright.records.frames import (
    FOOTER_BYTES,
    FRAME_BYTES,
    HEADER_BYTES,
    checked_length,
)
from tests.oracles.examples import as_field

_HEADER = struct.Struct("<II")
_SHORT, _WHOLE = 0x80, 0xFF


def masked_crc(data: bytes) -> int:
    crc = google_crc32c.value(bytes(data))
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def frame(payload: bytes) -> bytes:
    length = struct.pack("<Q", len(payload))
    return length + struct.pack("<I", masked_crc(length)) + payload + struct.pack("<I", masked_crc(payload))


def find_frames(data: bytes, check_payloads: bool) -> tuple[bytes, bytes]:
    """As int64s: the offsets of the leading whole frames and their end, and the numbers of the damaged."""
    offsets, damaged = [0], []
    while len(data) - (at := offsets[-1]) >= FRAME_BYTES:
        length = checked_length(data[at : at + HEADER_BYTES])
        if length is None or (end := at + FRAME_BYTES + length) > len(data):
            break
        payload, footer = data[at + HEADER_BYTES : end - FOOTER_BYTES], data[end - FOOTER_BYTES : end]
        if check_payloads and masked_crc(payload) != int.from_bytes(footer, "little"):
            damaged.append(len(offsets) - 1)
        offsets.append(end)
    return np.array(offsets, np.int64).tobytes(), np.array(damaged, np.int64).tobytes()


def gather(records, out, ends, keys=(), signature=0) -> int:
    (source, starts, sizes), out, used = records, out.view(np.uint8), 0
    for count, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        record = source[start : start + size].tobytes()
        framed = _framed(keys, record) if signature else record
        if used + len(framed) > len(out):
            return count
        ends[count] = used + len(framed)
        out[used : ends[count]] = np.frombuffer(framed, np.uint8)
        used += len(framed)
    return len(sizes)


def _framed(keys: list[tuple[bytes, int]], record: bytes) -> bytes:
    _, signature = _HEADER.unpack_from(record)
    if not signature:
        return record
    at = _HEADER.size + len(keys)
    entries = []
    for (key, tag), state in zip(keys, record[_HEADER.size : at], strict=True):
        size = _field_size(record, at) if state == _WHOLE else state & ~_SHORT
        value, at = record[at : at + size], at + size
        if state == _WHOLE:
            entries.append(value)
        elif state:
            feature = as_field(as_field(value), tag)
            entries.append(as_field(as_field(key) + as_field(feature, 0x12)))
    framed = frame(as_field(b"".join(entries)))
    if signature != signature_of(*keys) or framed[-FOOTER_BYTES:] != record[-FOOTER_BYTES:]:
        raise ValueError("a record does not fit its buffer or its columns")
    return framed


def _field_size(data: bytes, start: int) -> int:
    size = 0
    for place, byte in enumerate(data[start + 1 : start + 6]):
        size |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            break
    return 2 + place + size
