"""Arrow columns to Example records, in the kernel. The bytes are those that protobuf would write."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from shardwright import _kernel
from shardwright.base.vectors import Bytes, Keys
from shardwright.errors import DataError
from shardwright.example.compact import signature_of
from shardwright.example.proto import LIST_TAGS
from shardwright.records.frames import FRAME_BYTES, MAX_PAYLOAD_BYTES
from shardwright.records.records import Records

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
_LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)
_MOST_BUFFER_BYTES = MAX_PAYLOAD_BYTES + FRAME_BYTES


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
        records = Records.between(buffer, bounds[: count + 1])
        self.done += len(records)
        self.remaining -= len(records)
        return records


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
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if isinstance(column, pa.DictionaryArray):
        words = column.dictionary
        if words.null_count or _ITEMS.get(words.type.id, (None,))[0] != _BYTES:
            return column.dictionary_decode()
        if column.type.index_type != pa.int32():
            return pa.DictionaryArray.from_arrays(column.indices.cast(pa.int32()), words)
    return column


def _describe(key: str, column: pa.Array) -> tuple[Any, ...]:
    """One column, in the order that the kernel's `read_column` takes."""
    buffers = item_buffers = column.buffers()
    items, list_offsets, list_width, indices = column, None, 0, None
    if isinstance(column, pa.DictionaryArray):
        items, indices = column.dictionary, buffers[1]
        item_buffers = items.buffers()
    elif isinstance(column, _LISTS):
        items = column.values
        item_buffers = items.buffers()
        if items.null_count and column.flatten().null_count:
            raise ValueError(f"{key}: a list holds a null")
        if isinstance(column, pa.FixedSizeListArray):
            rows = np.arange(column.offset + len(column) + 1, dtype=np.int64)
            list_offsets, list_width = pa.py_buffer(rows * column.type.list_size), 8
        else:
            list_offsets, list_width = buffers[1], 8 if isinstance(column, pa.LargeListArray) else 4
    kind, width = _ITEMS[items.type.id]
    validity = buffers[0] if column.null_count else None
    value_offsets = item_buffers[1] if kind == _BYTES else None
    of_rows = (column.offset, _view(validity), _view(list_offsets), list_width, _view(indices))
    of_items = (items.offset, len(items), _view(value_offsets), width, _view(item_buffers[-1]))
    return key.encode(), kind, *of_rows, *of_items


def _view(buffer: pa.Buffer | None) -> pa.Buffer | None:
    return buffer if buffer is not None and buffer.size else None
