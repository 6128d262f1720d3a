"""Arrow columns to Example records, in the kernel. The bytes are those that protobuf would write.

Through the shuffle they travel as compact records, without the keys that they all repeat:

    payload length (4 bytes)  signature (4)  a state byte for each key  values  the payload's masked CRC (4)

The state is 0 for an absent key, 0x80 plus the size of a short value, or 0xff for an entry kept whole.
The signature stands for the keys, and is never 0. A frame has 0 there, as the top of its length, so the two
can be mixed: the kernel leaves a record framed where that is smaller.
Zeros after the values fill a record up to 64 bytes. Buffers are bounded in bytes, and so that also bounds the
count of records in one, each of which takes memory to sort.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from shardwright import _kernel
from shardwright.base.vectors import Bytes, Integers, Keys
from shardwright.errors import DataError
from shardwright.example.proto import LIST_TAGS
from shardwright.records.frames import FRAME_BYTES, MAX_PAYLOAD_BYTES, PIECE_BYTES, Records, masked_crc
from shardwright.schema.model import Schema
from shardwright.table.arrays import decoded, with_scalars

_BYTES, _FLOAT, _INT64 = (LIST_TAGS[kind] for kind in ("bytes", "float", "int64"))
# For each type of item: its list in a Feature, and the width of a value or of an offset.
_ITEMS = {
    pa.int64().id: (_INT64, 8),
    pa.float32().id: (_FLOAT, 4),
    pa.string().id: (_BYTES, 4),
    pa.binary().id: (_BYTES, 4),
    pa.large_string().id: (_BYTES, 8),
    pa.large_binary().id: (_BYTES, 8),
}
_MOST_BUFFER_BYTES = MAX_PAYLOAD_BYTES + FRAME_BYTES
_SPARE_BYTES = 20 << 10  # The kernel may write this far past the last record that it frames.


class Encoder:
    """Encodes one batch of stored columns, in which a null is an absent key.

    With `compact`, the records need a `RecordFramer` to become frames.
    """

    def __init__(self, columns: Mapping[str, Any], rows: int, compact: bool = False) -> None:
        keys = [key for key, column in columns.items() if column.null_count < rows]
        # The kernel spends time on every cell, so a sparse batch leaves out its empty columns.
        is_sparse = 2 * len(keys) < len(columns)
        compact = compact and not is_sparse
        self._columns = {key: _plain(columns[key]) for key in sorted(keys if is_sparse else columns)}
        self._described = [_describe(key, column) for key, column in self._columns.items()]
        self._signature = signature_of(*(each[:2] for each in self._described)) if compact else 0
        self.remaining = rows
        self.done = 0

    def fill(self, buffer: Bytes) -> Records:
        """Encode as many of the remaining rows as fit."""
        bounds = np.zeros(self.remaining + 1, np.int64)
        count = _kernel.encode(self._described, self.done, buffer, bounds[1:], self._signature)
        self.done += count
        self.remaining -= count
        return Records.between(buffer, bounds[: count + 1])


class RecordFramer:
    """Frames the records of one schema."""

    def __init__(self, schema: Schema) -> None:
        self._keys = sorted((field.key.encode(), LIST_TAGS[field.kind]) for field in schema.fields())
        self._signature = signature_of(*self._keys)
        self._buffer: Bytes = np.empty(PIECE_BYTES + _SPARE_BYTES, np.uint8)

    def pieces(self, records: Records) -> Iterator[Records]:
        """Runs of frames, each valid until the next is made."""
        bounds = np.zeros(len(records) + 1, np.int64)
        while records:
            source = (records.data, records.starts, records.sizes)
            if count := _kernel.gather(source, self._buffer, bounds[1:], self._keys, self._signature):
                yield Records.between(self._buffer[: bounds[count]], bounds[: count + 1])
                records = records[count:]
            else:
                self._buffer = np.empty(framed_sizes(records[:1])[0] + PIECE_BYTES + _SPARE_BYTES, np.uint8)


@functools.lru_cache(maxsize=16)  # Every batch of a job has the same.
def signature_of(*keys: tuple[bytes, int]) -> int:
    """Of keys, each with the tag of its kind of list."""
    return masked_crc(repr(keys).encode()) | 1


def framed_sizes(records: Records) -> Integers:
    return records.words_at(records.starts).astype(np.int64) + FRAME_BYTES


def larger_buffer(buffer: Bytes) -> Bytes:
    """For a record that does not fit an empty buffer."""
    if len(buffer) >= _MOST_BUFFER_BYTES:
        raise DataError("A row is too large: protobuf holds an Example to under 2 GiB.")
    return np.empty(min(len(buffer) * 4, _MOST_BUFFER_BYTES), np.uint8)


def encode_rows(columns: Mapping[str, Any], rows: int) -> Iterator[Records]:
    """All the rows, in order. Each run of records is valid until the next is asked for."""
    encoder = Encoder(columns, rows)
    buffer: Bytes = np.empty(max(1 << 20, len(columns) << 13), np.uint8)
    while encoder.remaining:
        if records := encoder.fill(buffer):
            yield records
        else:
            buffer = larger_buffer(buffer)


def crcs_of(columns: Mapping[str, Any], rows: int) -> Keys:
    """The masked CRC of each row's Example."""
    crcs = [records.crcs() for records in encode_rows(columns, rows)]
    return np.concatenate([np.empty(0, np.uint64), *crcs])


def hashes_of(records: Records, seed: int = 0) -> Keys:
    """64 bits for each framed record. They stand in for the ids of rows that have no place."""
    hashes = (xxhash.xxh3_64_intdigest(payload, seed) for payload in records.payloads())
    return np.fromiter(hashes, np.uint64, len(records))


def _plain(column: Any) -> pa.Array:
    """As the kernel reads it: lists have offsets, and a dictionary has strings and int32 indices."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if isinstance(column, pa.DictionaryArray):
        words = column.dictionary
        if words.null_count or _ITEMS.get(words.type.id, (None,))[0] != _BYTES:
            return column.dictionary_decode()
        if column.type.index_type != pa.int32():
            return pa.DictionaryArray.from_arrays(column.indices.cast(pa.int32()), words)
    return with_scalars(column, decoded) if isinstance(column, pa.FixedSizeListArray) else column


def _describe(key: str, column: pa.Array) -> tuple[Any, ...]:
    """One column, in the order that the kernel's `read_column` takes."""
    buffers = column.buffers()
    items, list_offsets, list_width, indices = column, None, 0, None
    if isinstance(column, pa.DictionaryArray):
        items, indices = column.dictionary, buffers[1]
    elif isinstance(column, pa.ListArray | pa.LargeListArray):
        items, list_offsets = column.values, buffers[1]
        list_width = 8 if isinstance(column, pa.LargeListArray) else 4
        if items.null_count and column.flatten().null_count:
            raise ValueError(f"{key}: a list holds a null")
    kind, width = _ITEMS[items.type.id]
    item_buffers = buffers if items is column else items.buffers()
    value_offsets = item_buffers[1] if kind == _BYTES else None
    of_rows = (column.offset, buffers[0] if column.null_count else None, list_offsets, list_width, indices)
    return key.encode(), kind, *of_rows, items.offset, len(items), value_offsets, width, item_buffers[-1]
