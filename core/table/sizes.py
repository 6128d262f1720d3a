"""Cutting a batch by what its rows take once dictionaries are decoded."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base.vectors import Integers
from shardwright.table.arrays import LIST_TYPES, Lists, present, unnest, values_of

_SHORT_BYTES = 256
_VARIABLE_WIDTH = (pa.StringArray, pa.BinaryArray, pa.LargeStringArray, pa.LargeBinaryArray)


def even_slices(columns: Iterable[pa.Array], rows: int, budget: int) -> list[range]:
    """Runs of rows of about `budget` bytes each. The columns are flat."""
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
