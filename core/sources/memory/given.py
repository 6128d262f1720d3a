"""The objects that a caller may give in place of a file, each taken once into a `MemoryTable`."""

import itertools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol

import pyarrow as pa

from shardwright.errors import DataError, UsageError
from shardwright.runtime.spill import SpillFile
from shardwright.sources.formats.batches import BATCH_BYTES
from shardwright.sources.memory.source import MemoryTable
from shardwright.table.copying import Copier
from shardwright.table.nested.flatten import rows_from_dicts
from shardwright.table.nested.nesting import Nesting
from shardwright.table.rows import Rows

_MOST_DICTS = 4096
_HUGGING_FACE_ROWS = 1000  # As it stores them.
_NOTHING = object()


class ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


GivenTable = ArrowStream | Iterable[Mapping[str, Any]] | Iterable[ArrowStream]


def is_table(given: Any) -> bool:
    """Whether it is meant as one, and not as locations. An iterator is not looked into."""
    if isinstance(given, list | tuple):
        return bool(given) and (isinstance(given[0], Mapping) or _is_stream(given[0]))
    return not isinstance(given, str | bytes | os.PathLike | Mapping | int | float | None)


def take_in(
    given: Any, table: MemoryTable, nesting: Nesting, limit: int | None, new_spill: Callable[[], SpillFile]
) -> None:
    """What is whole in memory stays where it is. Anything else goes to the disk, to be read twice."""
    with _naming(table):
        if (whole := _if_whole(given)) is not None:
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


def _if_whole(given: Any) -> pa.Table | None:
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
