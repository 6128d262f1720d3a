"""Nested data as flat columns: a struct's keys are joined with `/`, and a map is two parallel lists."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base import MAX_COLUMNS, MAX_NESTING
from shardwright.base.vectors import Integers
from shardwright.errors import DataError, excerpt
from shardwright.table.arrays import LIST_TYPES, PLAIN_FOR_VIEW, decoded, map_entries, unnest
from shardwright.table.files import InputFile
from shardwright.table.nested.flatten_python import columns_of_dicts
from shardwright.table.nested.names import json_column
from shardwright.table.nested.nesting import USUAL, Nesting, json_texts, plain_values
from shardwright.table.rows import Rows

_PLAIN_ARRAYS = {pa.Int64Array, pa.Int32Array, pa.FloatArray, pa.DoubleArray, pa.StringArray}


def flatten_batch(batch: pa.RecordBatch | pa.Table, nesting: Nesting = USUAL) -> dict[str, pa.Array]:
    """The batch's columns, each of scalars or of lists of them. Those that are flat are not copied."""
    columns: dict[str, pa.Array] = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        is_plain = type(column) in _PLAIN_ARRAYS and not nesting.as_json
        for key, flat in [(name, column)] if is_plain else _flatten(name, _in_one_piece(column), 0, nesting):
            if key in columns:
                raise DataError(f"There are two columns named {key!r}. Rename one where the data is made.")
            columns[key] = flat
    if len(columns) > MAX_COLUMNS:
        raise DataError(f"There are more than {MAX_COLUMNS:,} columns, which is the limit.")
    return columns


def rows_from_dicts(
    dicts: Sequence[Mapping[Any, Any]],
    numbers: Integers | None = None,
    file: InputFile | None = None,
    lines: Integers | None = None,
    *,
    raw: Callable[[int], str] | None = None,
    nesting: Nesting = USUAL,
    most_cells: float = math.inf,
) -> Rows:
    """Python rows as flat columns. A row with a value that has no Arrow form is rejected."""
    ids = np.arange(len(dicts)) if numbers is None else np.asarray(numbers, np.int64)
    rows, good = Rows({}, ids, file, None if lines is None else np.asarray(lines, np.int64)), dicts
    rows.raw = raw or (lambda number: _as_text(dicts[int(np.searchsorted(ids, number))]))
    while True:
        columns, faults = columns_of_dicts(good, nesting, most_cells)
        if not faults:
            rows.columns, rows.raw = columns, raw
            rows.rejected.sort(key=lambda bad: bad.row)
            return rows
        # Begin again, so that the bad rows leave no trace in the columns' names and types.
        rows, good = rows.reject(faults), [row for index, row in enumerate(good) if index not in faults]


def _as_text(row: object) -> str:
    try:
        return excerpt(row, 10_000)
    except (RecursionError, ValueError):
        return f"<{type(row).__name__}>"


def _in_one_piece(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    if column.num_chunks == 0:
        return pa.nulls(0, column.type)
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _flatten(name: str, array: pa.Array, depth: int, nesting: Nesting) -> Iterator[tuple[str, pa.Array]]:
    if nesting.wants_whole(name) and not _is_flat(array.type) and array.type.num_fields:
        yield json_column(name), json_texts(plain_values(array, keeps_nulls=False))
        return
    if nesting.wants_json(name):
        yield json_column(name), json_texts(plain_values(array))
    if not nesting.wants_only_json(name):
        yield from _parts(name, array, depth, nesting)


def _parts(name: str, array: pa.Array, depth: int, nesting: Nesting) -> Iterator[tuple[str, pa.Array]]:
    type = array.type
    if _is_flat(type):
        # A null among a dictionary's values is not counted as one, until it is decoded.
        hides_nulls = isinstance(array, pa.DictionaryArray) and array.dictionary.null_count
        yield name, decoded(array) if hides_nulls else array
    elif depth >= MAX_NESTING:
        raise DataError(f"Column {name!r} is nested more than {MAX_NESTING} deep, which is the limit.")
    elif type.id in PLAIN_FOR_VIEW:
        yield name, array.cast(PLAIN_FOR_VIEW[type.id])
    elif isinstance(type, pa.BaseExtensionType):
        is_flag = type.extension_name == "arrow.bool8"
        yield from _parts(name, array.storage.cast(pa.bool_()) if is_flag else array.storage, depth, nesting)
    elif isinstance(type, pa.DictionaryType):
        yield from _parts(name, decoded(array), depth, nesting)
    elif isinstance(type, pa.RunEndEncodedType):
        yield from _parts(name, pc.run_end_decode(array), depth, nesting)
    elif isinstance(type, pa.StructType):
        for field, member in zip(type, array.flatten(), strict=True):
            yield from _flatten(f"{name}/{field.name}", member, depth + 1, nesting)
    elif isinstance(type, pa.MapType):
        yield from _parts(name, map_entries(array), depth, nesting)
    elif isinstance(type, LIST_TYPES):
        if _is_flat(type.value_type) and not isinstance(type.value_type, pa.DictionaryType):
            yield name, array
            return
        lists, items = unnest(array)
        for key, flat in _parts(name, items, depth + 1, nesting):
            yield key, array if flat is items else lists.holding(flat)
    else:
        raise DataError(f"Column {name!r} has the type {type}, which has no form in an Example.")


def _is_flat(type: pa.DataType) -> bool:
    if isinstance(type, pa.DictionaryType):
        return _is_flat(type.value_type)
    is_wrapped = isinstance(type, pa.BaseExtensionType | pa.StructType) or type.id in PLAIN_FOR_VIEW
    return type.num_fields == 0 and not is_wrapped
