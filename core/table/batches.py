"""Joining batches from different files, and cutting a batch by the bytes that its rows take."""

import dataclasses
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base.vectors import Integers
from shardwright.table.arrays import LIST_TYPES, Lists, decoded, kind_of, present, unnest, values_of
from shardwright.table.rows import Hidden, Rows

_LONG_LIST = 128
_SHORT_BYTES = 256
_VARIABLE_WIDTH = (pa.StringArray, pa.BinaryArray, pa.LargeStringArray, pa.LargeBinaryArray)
_USUAL = {"float32": pa.float64(), "string": pa.string(), "bytes": pa.binary()}


def as_usual(column: pa.Array) -> pa.Array:
    return decoded(column).cast(_usual(column.type))


def are_equal(first: pa.Array, second: pa.Array) -> bool:
    """Arrow takes no NaN as equal to itself, so where it finds a difference their text decides."""
    first, second = as_usual(first), as_usual(second)
    return bool(first.equals(second)) or repr(first.to_pylist()) == repr(second.to_pylist())


def _usual(type: pa.DataType) -> pa.DataType:
    """One Arrow type for each feature type, however a file happened to hold it."""
    if isinstance(type, LIST_TYPES):
        return pa.list_(_usual(type.value_type))
    return _USUAL.get(str(kind_of(type)), type)


def joined(batches: Sequence[Rows]) -> Rows:
    """Rows of one schema as one batch, in the order of their numbers and parts."""
    first = batches[0]
    rows = dataclasses.replace(
        first,
        columns={name: _concat([each.columns[name] for each in batches]) for name in first.columns},
        hidden=_hidden_of(batches),
        splits=None if first.splits is None else pa.concat_arrays([each.splits for each in batches]),
        **{name: _vector(batches, name) for name in ("numbers", "lines", "parts", "groups")},
    )
    del batches, first  # Unless the caller keeps them, they are freed before the next copy is made.
    if (rows.numbers[1:] > rows.numbers[:-1]).all():
        return rows
    order = np.lexsort((rows.numbers,) if rows.parts is None else (rows.parts, rows.numbers))
    return reordered(rows, order)


def reordered(rows: Rows, order: Integers) -> Rows:
    """As `rows.take`, which copies lists item by item. Long ones are copied whole here."""
    if (order[1:] > order[:-1]).all():
        return rows
    long = {
        name: column
        for name, column in rows.columns.items()
        if isinstance(column, pa.ListArray) and len(column.values) > _LONG_LIST * len(column)
    }
    others = {name: column for name, column in rows.columns.items() if name not in long}
    taken = dataclasses.replace(rows, columns=others).take(order)
    for name, column in long.items():
        lists, items = unnest(column)
        lengths, missing = lists.lengths[order], None if lists.missing is None else lists.missing[order]
        views = pa.LargeListViewArray.from_arrays(lists.offsets[order], lengths, items)
        taken.columns[name] = Lists.of_lengths(lengths, missing).holding(views.flatten())
    return dataclasses.replace(taken, columns={name: taken.columns[name] for name in rows.columns})


def _concat(columns: list[pa.Array]) -> pa.Array:
    if len(columns) == 1:
        return columns[0]
    if not all(isinstance(column, pa.DictionaryArray) for column in columns):
        columns = list(map(as_usual, columns))
        if len(types := {column.type for column in columns}) > 1:  # Integers may travel in narrow types.
            widest = pa.unify_schemas([pa.schema({"": type}) for type in types], promote_options="permissive")
            columns = [column.cast(widest.types[0]) for column in columns]
        return pa.concat_arrays(columns)
    # Indices are cheaper to reorder than text. Arrow would also hash the words, to keep each only once.
    words, indices, start = list[pa.Array](), [], 0
    for before, column in zip([None, *columns], columns, strict=False):
        if before is None or not column.dictionary.equals(before.dictionary):
            start += len(words[-1]) if words else 0
            words.append(as_usual(column.dictionary))
        indices.append(pc.add(column.indices.cast(pa.int32()), pa.scalar(start, pa.int32())))
    return pa.DictionaryArray.from_arrays(pa.concat_arrays(indices), pa.concat_arrays(words), safe=False)


def _hidden_of(batches: Sequence[Rows]) -> dict[Hidden, pa.Array]:
    """The batches' hidden values joined, with nulls for a batch that lacks some."""
    types = {name: values.type for each in batches for name, values in each.hidden.items()}
    return {
        name: _concat([b.hidden[name] if name in b.hidden else pa.nulls(len(b), type) for b in batches])
        for name, type in types.items()
    }


def _vector(batches: Sequence[Rows], name: str) -> Any:
    """That field joined. A batch that lacks it gets zeros, which stand for no line and for a first part."""
    vectors = [getattr(each, name) for each in batches]
    if all(vector is None for vector in vectors):
        return None
    pairs = zip(batches, vectors, strict=True)
    return np.concatenate([np.zeros(len(rows), np.int64) if each is None else each for rows, each in pairs])


def even_slices(columns: Iterable[pa.Array], rows: int, budget: int) -> list[range]:
    """Runs of rows of about `budget` bytes each, once dictionaries are decoded. The columns are flat."""
    fixed, uneven = 0.0, []
    for column in columns:
        if (size := _size_if_even(column, budget)) is None:
            uneven.append(column)
        else:
            fixed += size / max(rows, 1)
    if not uneven:
        step = -(-rows // max(1, round(rows * fixed / budget)))
        return [range(start, min(start + step, rows)) for start in range(0, rows, max(step, 1))]
    ends = np.cumsum(sum(map(row_bytes, uneven), np.full(rows, int(fixed) + 1)))
    count = min(rows, max(1, round(ends[-1] / budget)))
    cuts = np.searchsorted(ends, np.arange(1, count) * (ends[-1] / count), side="right")
    return [range(*pair) for pair in pairwise(sorted({0, *cuts.tolist(), rows}))]


def _size_if_even(column: pa.Array, budget: int) -> int | None:
    """About its bytes, or None where some rows may take far more than others."""
    values = column
    while isinstance(values.type, LIST_TYPES):
        values = values.values
    size: int = column.get_total_buffer_size()
    if isinstance(values, pa.DictionaryArray) and len(words := values.dictionary):
        whole = words.get_total_buffer_size()
        if whole >= 1024 and row_bytes(words).max() >= _SHORT_BYTES:
            return None
        size += whole // len(words) * len(values) - whole
    is_fixed = values is column and not isinstance(column, _VARIABLE_WIDTH)
    return size if is_fixed or size <= 2 * budget else None


def row_bytes(column: pa.Array) -> Integers:
    sizes: Integers
    if isinstance(column.type, LIST_TYPES):
        lists, items = unnest(column)
        if not isinstance(items, (*_VARIABLE_WIDTH, pa.DictionaryArray)) and not items.type.num_fields:
            return lists.lengths * 8
        sizes = np.diff(Lists.of_lengths(row_bytes(items)).offsets[lists.offsets])
    elif isinstance(column, pa.DictionaryArray) and len(column.dictionary):
        sizes = row_bytes(column.dictionary)[values_of(column.indices)] * present(column)
    elif isinstance(column, _VARIABLE_WIDTH):
        sizes = values_of(pc.binary_length(column)).astype(np.int64)
    else:
        width = column.type.byte_width if isinstance(column, pa.FixedSizeBinaryArray) else 8
        sizes = np.full(len(column), width)
    return sizes
