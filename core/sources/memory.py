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
from contextlib import nullcontext
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from shardwright.base.vectors import Integers
from shardwright.errors import DataError, UsageError
from shardwright.runtime.scratch import SpillFile, in_loads_of
from shardwright.sources.formats.batches import BATCH_BYTES, BatchSource, FileOutline, Part, wanted_of
from shardwright.sources.held import first_rows, offsets_of, stored_in
from shardwright.sources.model import Chunk
from shardwright.table import arrays
from shardwright.table.arrays import in_one_table, without_dictionaries, without_views
from shardwright.table.batches import even_slices
from shardwright.table.files import IN_MEMORY, InputFile
from shardwright.table.held import as_ipc
from shardwright.table.logical import unknown_types
from shardwright.table.nested.flatten import Copier, rows_from_dicts
from shardwright.table.nested.nesting import Nesting
from shardwright.table.rows import Rows

_ROWS_AT_ONCE = 1 << 16
_MOST_DICTS = 4096
_DECODED_BYTES = 8 << 20
_JOINED_BYTES = 1 << 20

_tables: "weakref.WeakValueDictionary[str, MemoryTable]" = weakref.WeakValueDictionary()
_numbers = itertools.count(1)


class MemoryTable(BatchSource):
    """A job can name it by its `location`, as long as its maker keeps it. Positions count its pieces."""

    format = "memory"
    has_even_parts = True

    def __init__(self, split: str | None) -> None:
        self.location = f"{IN_MEMORY}{next(_numbers)}"
        # It seems to lie in the current folder, from which the paths in its cells start.
        self.name = f"./<{split + ' ' if split else ''}table>"
        self.schema = pa.schema([])
        self.whole_rows: int | None = None  # Where it is known, also those beyond a limit.
        self.pieces: list[Part] = []  # In the place of its batch, each has a function that gives it.
        self._digest = _Digest()
        _tables[self.location] = self

    def file(self) -> InputFile:
        size = sum(piece.size for piece in self.pieces)
        return InputFile(self.name, size, self._digest.text(), memory=self.location)

    def outline(self, file: InputFile) -> FileOutline:
        return FileOutline(self.schema, 0, len(self.pieces), self.whole_rows)

    def parts(self, chunk: Chunk, unwanted: Collection[str], nesting: Nesting) -> Iterator[Part]:
        wanted = wanted_of(self.schema, unwanted)
        for piece in self.pieces[chunk.start : chunk.end]:
            if not isinstance(loaded := piece.batch(), Rows):
                loaded = in_one_table([batch.select(wanted) for batch in loaded])
            yield piece._replace(batch=loaded)

    def take_in(
        self, given: Any, nesting: Nesting, limit: int | None, new_spill: Callable[[], SpillFile]
    ) -> None:
        """What is whole in memory stays where it is. Anything else goes to the disk, to be read twice."""
        try:
            if (whole := _as_whole_table(given)) is not None:
                self.whole_rows = len(whole)
                self._keep_batches(whole.schema, whole.to_batches(), limit, None)
            elif _is_a(given, "datasets", "Dataset", "IterableDataset") and _has_plain_rows(given):
                schema = given.features.arrow_schema
                tables = given.with_format("arrow").iter(1000)  # As it stores them.
                batches = _alike((each.select(schema.names).cast(schema) for each in tables), schema)
                self._keep_batches(schema, batches, limit, new_spill())
            elif _is_stream(given):
                _refuse_raw_duckdb_types(given)
                is_callers = isinstance(given, pa.RecordBatchReader)  # Then it is not ours to close.
                with nullcontext(given) if is_callers else pa.RecordBatchReader.from_stream(given) as reader:
                    self._keep_batches(reader.schema, _batches_of(reader), limit, new_spill())
            else:
                first, items = _first_and_all(given)
                if isinstance(first, Mapping):
                    self._keep_dicts(itertools.islice(items, limit), nesting, new_spill())
                else:
                    self._keep_batches(first.schema, _alike(items, first.schema), limit, new_spill())
        except DataError as error:
            raise DataError(f"{self.name}: {error}") from error.__cause__
        except pa.ArrowException as error:
            raise DataError(f"{self.name} cannot be read as a table: {error}") from error

    def _keep_batches(
        self, schema: pa.Schema, batches: Iterable[pa.RecordBatch], limit: int | None, spill: SpillFile | None
    ) -> None:
        """With no `spill`, the batches are kept as they are."""

        def keep(held: list[pa.RecordBatch], size: int) -> None:
            load = _spilled(spill, held) if spill else lambda: held
            self.pieces.append(Part(load, sum(map(len, held)), size, len(self.pieces) + 1))

        self.schema, unknown, held, size = schema, unknown_types(schema), list[pa.RecordBatch](), 0
        self._digest.add("schema", schema.serialize())
        for batch in _in_moderate_sizes(_blanked(each, unknown) for each in first_rows(batches, limit)):
            ends = size + np.cumsum(self._digest.add_batch(without_views(batch)))
            start = before = 0
            while (last := int(np.searchsorted(ends, before + BATCH_BYTES))) < len(batch):
                keep([*held, batch[start : last + 1]], int(ends[last]) - before)
                held, start, before = [], last + 1, int(ends[last])
            held += [batch[start:]] * (start < len(batch))
            size = int(ends[-1]) - before
        if held:
            keep(held, size)

    def _keep_dicts(self, items: Iterator[Any], nesting: Nesting, spill: SpillFile) -> None:
        count, copies = 16, map(Copier().copy, items)  # Batches start small, since a row may be large.
        while dicts := list(itertools.islice(copies, count)):
            rows = rows_from_dicts(dicts, nesting=nesting)
            columns = pa.record_batch(rows.columns)
            self._digest.add("schema", columns.schema.serialize())
            self._digest.add("rows", ascii((len(rows), rows.rejected)).encode())
            size = int(self._digest.add_batch(columns).sum())
            load = stored_in(spill, pickle.dumps(rows, pickle.HIGHEST_PROTOCOL), pickle.loads)
            self.pieces.append(Part(load, rows.input_rows, size, len(self.pieces) + 1))
            size = sum(column.get_total_buffer_size() for column in rows.columns.values())
            count = max(1, min(4 * count, _MOST_DICTS, count * BATCH_BYTES // (2 * size + 1)))


def table_at(location: str) -> MemoryTable:
    if (table := _tables.get(location)) is None:
        raise UsageError(f"{location} was a table in memory, which only its own call of convert can read.")
    return table


def _spilled(spill: SpillFile, batches: list[pa.RecordBatch]) -> Callable[[], Iterable[pa.RecordBatch]]:
    # Dictionaries are decoded, since each piece would otherwise store a whole one.
    sink = as_ipc(without_dictionaries(in_one_table(batches)), pa.BufferOutputStream())
    return stored_in(spill, sink.getvalue(), pa.ipc.open_stream)


def _blanked(batch: pa.RecordBatch, names: Collection[str]) -> pa.RecordBatch:
    """Columns of unknown types become nulls: they are never stored, and pyarrow cannot read them all."""
    for index, name in enumerate(batch.schema.names if names else ()):
        batch = batch.set_column(index, name, pa.nulls(len(batch))) if name in names else batch
    return batch


def _in_moderate_sizes(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Tiny batches are joined, since each has an overhead, and huge ones are cut."""
    for are_tiny, run in itertools.groupby(batches, lambda batch: _size_of(batch) < _JOINED_BYTES // 16):
        if are_tiny:
            loads = in_loads_of(_JOINED_BYTES, run, _size_of)
            yield from (joined for load in loads for joined in in_one_table(load).to_batches())
        else:
            yield from (b[at : at + _ROWS_AT_ONCE] for b in run for at in range(0, len(b), _ROWS_AT_ONCE))


def _size_of(batch: pa.RecordBatch) -> int:
    """Each row counts for at least 256 bytes, and the rows of a long batch are not measured."""
    if (least := 256 * len(batch)) >= _JOINED_BYTES // 16:
        return least
    return max(least, int(without_views(batch).nbytes))  # Not every version can measure a slice of views.


class ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


GivenTable = ArrowStream | Iterable[Mapping[str, Any]] | Iterable[ArrowStream]


def is_table(given: Any) -> bool:
    """Whether an input is a table, and not locations. An iterator is not looked into."""
    if isinstance(given, list | tuple):
        return bool(given) and (isinstance(given[0], Mapping) or _is_stream(given[0]))
    return not isinstance(given, str | bytes | os.PathLike | Mapping | int | float | None)


def _first_and_all(given: Any) -> tuple[Any, Iterator[Any]]:
    """The items of an iterable, whose first is a dict or an Arrow batch."""
    if not isinstance(given, Iterable):
        raise UsageError(
            f"Expected files, an Arrow stream or dicts, but got {type(given).__name__}. "
            "If it is a lazy query, give its result or a reader of its batches."
        )
    for first in (items := iter(given)):
        if isinstance(first, Mapping | pa.RecordBatch | pa.Table):
            return first, itertools.chain([first], items)
        advice = " Give several files as a list." if isinstance(first, str | os.PathLike) else ""
        if _is_stream(first):
            advice = " Join the frames into one, or turn each into a pyarrow table, all with one schema."
        found = type(first).__name__
        raise UsageError(f"Expected dicts or Arrow batches, but the input's first item is {found}.{advice}")
    raise DataError("the iterator is empty. One that was read before is used up, so make it again.")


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
    if _is_a(given, "pandas", "DataFrame"):
        try:
            return pa.Table.from_pandas(given)
        except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
            raise DataError(
                f"the frame has no Arrow form: {'; '.join(map(str, error.args))}. Give each column a name "
                "of its own and one type. astype('string') does, and keeps the gaps."
            ) from error
    if _is_a(given, "polars", "DataFrame"):
        for name, type in given.schema.items():
            if type == sys.modules["polars"].Object:  # Arrow would get their addresses, as bytes.
                raise DataError(f"column {name!r} holds Python objects. Drop it, or pass frame.to_dicts().")
        return pa.table(given)
    if isinstance(given, pa.RecordBatch):
        return pa.Table.from_batches([given])
    return given if isinstance(given, pa.Table) else None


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
            slices = (arrays.decoded(column[run.start : run.stop]) for run in runs)
            return np.concatenate([np.broadcast_to(self._add_column(key, s), len(s)) for s in slices])
        if isinstance(type, pa.UnionType):
            self.add(f"{key} values", _spelled(column))
            return 8
        self.add(f"{key} gaps", arrays.present(column).view(np.uint8))
        if isinstance(type, pa.StructType):
            return sum(self._add_column(f"{key}.{i}", member) for i, member in enumerate(column.flatten()))
        if isinstance(type, pa.MapType):
            column = arrays.map_entries(column)
        if isinstance(column.type, arrays.LIST_TYPES):
            lists, items = arrays.unnest(column)
            self.add(f"{key} lengths", lists.lengths)
            if isinstance(sizes := self._add_column(f"{key}.0", items), int):
                return lists.lengths * sizes
            return np.diff(np.concatenate([[0], np.cumsum(sizes)])[lists.offsets])
        if isinstance(column, pa.StringArray | pa.BinaryArray | pa.LargeStringArray | pa.LargeBinaryArray):
            offsets = offsets_of(column)
            self.add(f"{key} lengths", lengths := np.diff(offsets))
            self.add(f"{key} values", memoryview(column.buffers()[2] or b"")[offsets[0] : offsets[-1]])
            return lengths + 4
        values = column.drop_null() if column.null_count else column  # Any bytes may lie under a null.
        values = values.cast(pa.uint8()) if type == pa.bool_() else values
        width: int = values.type.bit_width // 8
        if len(values) and width:
            self.add(f"{key} values", values.buffers()[1].slice(values.offset * width, len(values) * width))
        return width


def _spelled(union: pa.UnionArray) -> bytes:
    try:
        return "".join(f"{value!a}\0" for value in union.to_pylist()).encode()
    except (ValueError, OverflowError):  # Python cannot hold every Arrow value. Then it equals nothing.
        return os.urandom(16)
