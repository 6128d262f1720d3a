"""Tables of the calling process, which stand in a job as one file each.

Their rows are kept in pieces whose bounds follow from the content alone, and never from the caller's batches.
"""

import itertools
import os
import pickle
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from shardwright.base.vectors import Integers
from shardwright.errors import UsageError
from shardwright.runtime.spill import SpillFile
from shardwright.sources.formats.batches import BATCH_BYTES, BatchSource, FileOutline, Part, wanted_of
from shardwright.sources.model import Chunk
from shardwright.table.arrays import LIST_TYPES, decoded, map_entries, present, unnest
from shardwright.table.files import IN_MEMORY, InputFile
from shardwright.table.logical import unknown_types
from shardwright.table.nested.nesting import Nesting
from shardwright.table.retyping import in_one_table, without_dictionaries, without_views
from shardwright.table.rows import Rows
from shardwright.table.sizes import even_slices

_ROWS_AT_ONCE = 1 << 16
_DECODED_BYTES = 8 << 20
_SMALL_ROWS, _SMALL_BYTES = 4096, 1 << 20

_tables: "weakref.WeakValueDictionary[str, MemoryTable]" = weakref.WeakValueDictionary()
_numbers = itertools.count(1)


class _StoredBatch(NamedTuple):
    rows: int
    size: int
    data: list[pa.RecordBatch] | range  # Slices of the caller's table, or bytes of the scratch file.
    is_arrow: bool = True  # Or else pickled `Rows`.


class MemoryTable:
    """A job can name it by its `location`, as long as its maker keeps it."""

    def __init__(self, split: str | None) -> None:
        self.location = f"{IN_MEMORY}{next(_numbers)}"
        # It seems to lie in the current folder, from which the paths in its cells start.
        self.name = f"./<{split + ' ' if split else ''}table>"
        self.schema = pa.schema([])
        self.whole_rows: int | None = None  # Where it is known, also those beyond a limit.
        self.pieces: list[_StoredBatch] = []
        self._digest = _Digest()
        self._spill: SpillFile | None = None
        _tables[self.location] = self

    def file(self) -> InputFile:
        size = sum(piece.size for piece in self.pieces)
        return InputFile(self.name, size, self._digest.text(), memory=self.location)

    def keep_batches(
        self, schema: pa.Schema, batches: Iterable[pa.RecordBatch], spill: SpillFile | None
    ) -> None:
        """With no `spill`, the batches are kept as they are."""
        self.schema, self._spill = schema, spill
        self._digest.add("schema", schema.serialize())
        held: list[pa.RecordBatch] = []
        size = 0
        unknown = unknown_types(schema)
        for batch in _of_handy_sizes(_blanked(each, unknown) for each in batches):
            ends = size + np.cumsum(self._digest.add_batch(without_views(batch)))
            start = before = 0
            while (last := int(np.searchsorted(ends, before + BATCH_BYTES))) < len(batch):
                self._keep([*held, batch[start : last + 1]], int(ends[last]) - before)
                held, start, before = [], last + 1, int(ends[last])
            held += [batch[start:]] * (start < len(batch))
            size = int(ends[-1]) - before
        if held:
            self._keep(held, size)

    def keep_rows(self, batches: Iterable[Rows], spill: SpillFile) -> None:
        self._spill = spill
        for rows in batches:
            columns = pa.record_batch(rows.columns)
            self._digest.add("schema", columns.schema.serialize())
            self._digest.add("rows", ascii((len(rows), rows.rejected)).encode())
            size = int(self._digest.add_batch(columns).sum())
            start = spill.append([pickle.dumps(rows, pickle.HIGHEST_PROTOCOL)])
            self.pieces.append(_StoredBatch(rows.input_rows, size, range(start, spill.size), is_arrow=False))

    def part(self, index: int, unwanted: Collection[str]) -> Part:
        piece = self.pieces[index]
        if isinstance(piece.data, range):
            assert self._spill is not None
            buffer = pa.allocate_buffer(len(piece.data))
            self._spill.read_into(piece.data.start, buffer)
            if not piece.is_arrow:
                return Part(pickle.loads(buffer), piece.rows, piece.size, index + 1)
            batches = list(pa.ipc.open_stream(buffer))
        else:
            batches = piece.data
        wanted = wanted_of(self.schema, unwanted)
        return Part(in_one_table([b.select(wanted) for b in batches]), piece.rows, piece.size, index + 1)

    def _keep(self, batches: list[pa.RecordBatch], size: int) -> None:
        rows = sum(map(len, batches))
        if self._spill is None:
            self.pieces.append(_StoredBatch(rows, size, batches))
            return
        # Dictionaries are decoded, since each piece would otherwise store a whole one.
        table, sink = without_dictionaries(in_one_table(batches)), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        start = self._spill.append([sink.getvalue()])
        self.pieces.append(_StoredBatch(rows, size, range(start, self._spill.size)))


class MemorySource(BatchSource):
    """Positions count pieces."""

    format = "memory"
    has_even_parts = True

    def outline(self, file: InputFile) -> FileOutline:
        table = table_at(str(file.memory))
        return FileOutline(table.schema, 0, len(table.pieces), table.whole_rows)

    def parts(self, chunk: Chunk, unwanted: Collection[str], nesting: Nesting) -> Iterator[Part]:
        table = table_at(str(chunk.file.memory))
        return (table.part(index, unwanted) for index in range(chunk.start, chunk.end))


def table_at(location: str) -> MemoryTable:
    if (table := _tables.get(location)) is None:
        raise UsageError(f"{location} was a table in memory, which only its own call of convert can read.")
    return table


def _blanked(batch: pa.RecordBatch, names: Collection[str]) -> pa.RecordBatch:
    """Such columns are refused or left out later, and pyarrow cannot even look at some of them."""
    for index, name in enumerate(batch.schema.names if names else ()):
        batch = batch.set_column(index, name, pa.nulls(len(batch))) if name in names else batch
    return batch


def _of_handy_sizes(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Tiny ones are joined, since every batch has an overhead."""
    small: list[pa.RecordBatch] = []
    rows = size = 0
    for batch in batches:
        own_size = _size_of(batch) if len(batch) < _SMALL_ROWS // 16 else _SMALL_BYTES
        if (is_small := own_size < _SMALL_BYTES // 16) and len(batch):
            small.append(batch)
            rows, size = rows + len(batch), size + own_size
        if small and (not is_small or rows >= _SMALL_ROWS or size >= _SMALL_BYTES):
            yield from in_one_table(small).to_batches()
            small, rows, size = [], 0, 0
        for start in range(0, 0 if is_small else len(batch), _ROWS_AT_ONCE):
            yield batch[start : start + _ROWS_AT_ONCE]
    if small:
        yield from in_one_table(small).to_batches()


def _size_of(batch: pa.RecordBatch) -> int:
    try:
        return int(batch.nbytes)
    except pa.ArrowException:  # Not every version can measure a slice of views.
        return int(batch.get_total_buffer_size())


class _Digest:
    """A hash of a table's content that is the same however the table is cut into batches.

    So each level of each column has hashes of its own, for its gaps, its lengths and its values.
    """

    def __init__(self) -> None:
        self._hashes: defaultdict[str, xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)

    def add(self, key: str, data: Any) -> None:
        if len(data):
            self._hashes[key].update(data)

    def add_batch(self, batch: pa.RecordBatch) -> Integers:
        """Gives about the bytes of each row. The batch holds no views."""
        sizes = np.ones(len(batch), np.int64)
        for index, column in enumerate(batch.columns):
            sizes += self._add_column(str(index), column)
        return sizes

    def text(self) -> str:
        parts = (f"{key}:{self._hashes[key].hexdigest()} " for key in sorted(self._hashes))
        return f"xxh3:{xxhash.xxh3_128_hexdigest(''.join(parts).encode())}"

    def _add_column(self, key: str, column: pa.Array) -> Integers | int:
        type = column.type
        if not len(column) or pa.types.is_null(type):
            return 0
        if isinstance(type, pa.BaseExtensionType):
            return self._add_column(key, column.storage)
        if isinstance(type, pa.RunEndEncodedType):
            return self._add_column(key, pc.run_end_decode(column))
        if isinstance(type, pa.DictionaryType):
            runs = even_slices([column], len(column), _DECODED_BYTES)
            slices = (decoded(column[run.start : run.stop]) for run in runs)
            return np.concatenate([np.broadcast_to(self._add_column(key, s), len(s)) for s in slices])
        if isinstance(type, pa.UnionType):
            self.add(f"{key} values", _spelled(column))
            return 8
        self.add(f"{key} gaps", present(column).view(np.uint8))
        if isinstance(type, pa.StructType):
            return sum(self._add_column(f"{key}.{i}", member) for i, member in enumerate(column.flatten()))
        if isinstance(type, pa.MapType):
            column = map_entries(column)
        if isinstance(column.type, LIST_TYPES):
            lists, items = unnest(column)
            self.add(f"{key} lengths", lists.lengths)
            if isinstance(sizes := self._add_column(f"{key}.0", items), int):
                return lists.lengths * sizes
            return np.diff(np.concatenate([[0], np.cumsum(sizes)])[lists.offsets])
        if isinstance(column, pa.StringArray | pa.BinaryArray | pa.LargeStringArray | pa.LargeBinaryArray):
            return self._add_bytes(key, column)
        values = column.drop_null() if column.null_count else column  # Any bytes may lie under a null.
        values = values.cast(pa.uint8()) if type == pa.bool_() else values
        width: int = values.type.bit_width // 8
        if len(values) and width:
            self.add(f"{key} values", values.buffers()[1].slice(values.offset * width, len(values) * width))
        return width

    def _add_bytes(self, key: str, column: pa.Array) -> Integers:
        is_large = isinstance(column, pa.LargeStringArray | pa.LargeBinaryArray)
        _, ends, data = column.buffers()
        width: Any = np.int64 if is_large else np.int32
        offsets = np.frombuffer(ends, width, column.offset + len(column) + 1)[column.offset :]
        lengths: Integers = offsets[1:] - offsets[:-1]
        self.add(f"{key} lengths", lengths)
        if offsets[-1] > offsets[0]:
            self.add(f"{key} values", data.slice(int(offsets[0]), int(offsets[-1] - offsets[0])))
        return lengths + 4


def _spelled(union: pa.UnionArray) -> bytes:
    try:
        return "".join(f"{value!a}\0" for value in union.to_pylist()).encode()
    except (ValueError, OverflowError):  # Python cannot hold every Arrow value. Then it equals nothing.
        return os.urandom(16)
