"""Tables of the calling process, such as DataFrames, which stand in a job as one file each.

Their rows are kept in pieces whose bounds follow from the content alone, and never from the caller's batches.
"""

import itertools
import os
import pickle
import re
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from shardwright.base.vectors import Integers
from shardwright.errors import DataError, UsageError
from shardwright.runtime.spill import SpillFile
from shardwright.sources.formats.batches import BATCH_BYTES, BatchSource, FileOutline, Part, wanted_of
from shardwright.sources.model import Chunk
from shardwright.table.arrays import LIST_TYPES, decoded, map_entries, present, unnest
from shardwright.table.batches import even_slices
from shardwright.table.files import IN_MEMORY, InputFile
from shardwright.table.logical import unknown_types
from shardwright.table.nested.flatten import rows_from_dicts
from shardwright.table.nested.flatten_python import Copier
from shardwright.table.nested.nesting import Nesting
from shardwright.table.retyping import in_one_table, without_dictionaries, without_views
from shardwright.table.rows import Rows

_ROWS_AT_ONCE = 1 << 16
_MOST_DICTS = 4096
_HUGGING_FACE_ROWS = 1000  # As it stores them.
_NOTHING = object()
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
        for batch in _in_moderate_sizes(_blanked(each, unknown) for each in batches):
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
    """Columns of unknown types become nulls: they are never stored, and pyarrow cannot read them all."""
    for index, name in enumerate(batch.schema.names if names else ()):
        batch = batch.set_column(index, name, pa.nulls(len(batch))) if name in names else batch
    return batch


def _in_moderate_sizes(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Tiny batches are joined, since each has an overhead, and huge ones are cut."""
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


class ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


GivenTable = ArrowStream | Iterable[Mapping[str, Any]] | Iterable[ArrowStream]


def is_table(given: Any) -> bool:
    """Whether an input is a table, and not locations. An iterator is not looked into."""
    if isinstance(given, list | tuple):
        return bool(given) and (isinstance(given[0], Mapping) or _is_stream(given[0]))
    return not isinstance(given, str | bytes | os.PathLike | Mapping | int | float | None)


def take_in(
    given: Any, table: MemoryTable, nesting: Nesting, limit: int | None, new_spill: Callable[[], SpillFile]
) -> None:
    """What is whole in memory stays where it is. Anything else goes to the disk, to be read twice."""
    with _naming(table):
        if (whole := _as_whole_table(given)) is not None:
            table.whole_rows = len(whole)
            table.keep_batches(whole.schema, whole.slice(0, limit).to_batches(), None)
        elif _is_a(given, "datasets", "Dataset", "IterableDataset") and _has_plain_rows(given):
            schema, tables = given.features.arrow_schema, given.with_format("arrow").iter(_HUGGING_FACE_ROWS)
            batches = _alike((each.select(schema.names).cast(schema) for each in tables), schema)
            table.keep_batches(schema, _first_rows(batches, limit), new_spill())
        elif _is_stream(given):
            _refuse_raw_duckdb_types(given)
            is_callers = isinstance(given, pa.RecordBatchReader)  # Then it is not ours to close.
            with nullcontext(given) if is_callers else pa.RecordBatchReader.from_stream(given) as reader:
                table.keep_batches(reader.schema, _first_rows(_batches_of(reader), limit), new_spill())
        elif isinstance(given, Iterable):
            _take_items(iter(given), table, nesting, limit, new_spill())
        else:
            raise UsageError(
                f"Expected files, an Arrow stream or dicts, but got {type(given).__name__}. "
                "If it is a lazy query, give its result or a reader of its batches."
            )


def _take_items(
    items: Iterator[Any], table: MemoryTable, nesting: Nesting, limit: int | None, spill: SpillFile
) -> None:
    first: Any = next(items, _NOTHING)
    items = itertools.chain([first], items)
    if first is _NOTHING:
        raise DataError("the iterator is empty. One that was read before is used up, so make it again.")
    if isinstance(first, pa.RecordBatch | pa.Table):
        table.keep_batches(first.schema, _first_rows(_alike(items, first.schema), limit), spill)
    elif isinstance(first, Mapping):
        table.keep_rows(_in_batches(itertools.islice(items, limit), nesting), spill)
    else:
        advice = "Give several files as a list." if isinstance(first, str | os.PathLike) else ""
        if _is_stream(first):
            advice = "Join the frames into one, or turn each into a pyarrow table, all with one schema."
        found = type(first).__name__
        raise UsageError(
            f"Expected dicts or Arrow batches, but the input's first item is {found}. {advice}".strip()
        )


def _batches_of(reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    try:
        yield from reader
    except OSError as error:  # Arrow reports the producing library's errors as this.
        raise DataError(f"its stream failed: {error}") from error


def _refuse_raw_duckdb_types(given: Any) -> None:
    """DuckDB hands these to Arrow as plain bytes, or without their offset or sign, and does not say so."""
    if _is_a(given, "duckdb", "DuckDBPyRelation"):
        for name, type in zip(given.columns, given.types, strict=True):
            if re.search(r"(?<![\w\"'])(BIT|UHUGEINT|VARIANT|TIME WITH TIME ZONE)(?![\w\"' ])", str(type)):
                raise DataError(f"column {name!r} has the type {type}. Cast it to VARCHAR, or leave it out.")


def _is_stream(given: Any) -> bool:
    return hasattr(type(given), "__arrow_c_stream__")


def _is_a(given: Any, module: str, *classes: str) -> bool:
    """Without importing the library: if nobody has imported it, the object cannot be one of its own."""
    return any(isinstance(given, getattr(sys.modules.get(module), name, ())) for name in classes)


def _as_whole_table(given: Any) -> pa.Table | None:
    if isinstance(given, pa.Table):
        return given
    if _is_a(given, "pandas", "DataFrame"):
        return _from_pandas(given)
    if _is_a(given, "polars", "DataFrame"):
        for name, type in given.schema.items():
            if type == sys.modules["polars"].Object:  # Arrow would get their addresses, as bytes.
                raise DataError(f"column {name!r} holds Python objects. Drop it, or pass frame.to_dicts().")
        return pa.table(given)
    return pa.Table.from_batches([given]) if isinstance(given, pa.RecordBatch) else None


def _from_pandas(frame: Any) -> pa.Table:
    try:
        return pa.Table.from_pandas(frame)
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise DataError(
            f"the frame has no Arrow form: {'; '.join(map(str, error.args))}. Give each column a name "
            "of its own and one type. astype('string') does, and keeps the gaps."
        ) from error


def _has_plain_rows(dataset: Any) -> bool:
    """A transform shows only in its dicts, and rows with no features have no one Arrow schema."""
    return dataset.features is not None and getattr(dataset, "format", {}).get("type") != "custom"


def _alike(items: Iterable[Any], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    def classes(of: pa.Schema) -> Any:
        return (of.metadata or {}).get(b"huggingface"), [field.metadata for field in of]

    first = classes(schema)
    for number, item in enumerate(items, 1):
        if not isinstance(item, pa.RecordBatch | pa.Table):
            raise DataError(f"item {number:,} is a {type(item).__name__}, but the first is an Arrow batch.")
        if item.schema != schema or classes(item.schema) != first:
            raise DataError(f"batch {number:,} has another schema than the first. Cast them all to one.")
        yield from item.to_batches() if isinstance(item, pa.Table) else [item]


def _first_rows(batches: Iterable[pa.RecordBatch], limit: int | None) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        yield batch.slice(0, limit)
        if limit is not None and (limit := limit - len(batch)) <= 0:
            return


def _in_batches(items: Iterator[Any], nesting: Nesting) -> Iterator[Rows]:
    """Batches start small, since a row may be large."""
    count, copies = 16, map(Copier().copy, items)
    while dicts := list(itertools.islice(copies, count)):
        rows = rows_from_dicts(dicts, nesting=nesting)
        yield rows
        size = sum(column.get_total_buffer_size() for column in rows.columns.values())
        count = max(1, min(4 * count, _MOST_DICTS, count * BATCH_BYTES // (2 * size + 1)))


@contextmanager
def _naming(table: MemoryTable) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{table.name}: {error}") from error.__cause__
    except pa.ArrowException as error:
        raise DataError(f"{table.name} cannot be read as a table: {error}") from error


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
