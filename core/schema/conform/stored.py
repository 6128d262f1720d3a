"""Typed columns as an Example stores them: one column of int64, float32 or bytes for each key."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base.vectors import harmed_by_float32
from shardwright.errors import Notices
from shardwright.schema.model import Feature, Schema
from shardwright.table import arrays
from shardwright.table.arrays import LIST_TYPES, Lists, present, unnest, values_of, with_scalars
from shardwright.table.rows import Fault, Faults, Rows

_UNCHANGED = ("int64", "string", "bytes", "label", "file", "json")
_NEAREST = pc.CastOptions.unsafe(pa.float32())
_LAST_EXACT_WHOLE = np.float32(2**24).view(np.int32)
_TOO_LARGE = 2.0**128 - 2.0**103  # From here on, the nearest float32 is infinity.


def overflows(column: pa.Array) -> Faults:
    """Where a column that is to be stored as float32 has a finite number that would become infinity."""
    if isinstance(column.type, LIST_TYPES):
        lists, items = unnest(column)
        return {lists.owner_of(item): fault for item, fault in overflows(items).items()}
    if column.type != pa.float64() or not len(column):
        return {}
    sizes = np.abs(np.frombuffer(column.buffers()[1], np.float64, len(column), 8 * column.offset))
    if sizes.max() < _TOO_LARGE:
        return {}
    wrong = np.flatnonzero((sizes >= _TOO_LARGE) & np.isfinite(sizes) & present(column)).tolist()
    reason, fix = "the number is too large for float32", "Declare it as float64."
    return {index: Fault(reason, None, str(column[index]), fix) for index in wrong}


def without_overflows(rows: Rows, schema: Schema) -> Rows:
    """For the rows that come out of a job's last step. Before that, a derived column may still widen."""
    faults: Faults = {}
    for name in (feature.name for feature in schema.features if feature.type == "float32"):
        found = overflows(rows.columns[name]) if name in rows.columns else {}
        faults |= {index: dataclasses.replace(fault, column=name) for index, fault in found.items()}
    return rows.reject(faults)


def stored_columns(columns: Mapping[str, pa.Array], schema: Schema, notices: Notices) -> dict[str, pa.Array]:
    """Takes the columns of conformed rows, with their images and files loaded."""
    stored = {}
    for feature in schema.features:
        name = feature.name
        if feature.type in _UNCHANGED and not feature.shape:
            stored[name] = columns[name]
        elif len(feature.shape) > 1:
            keys = [field.key for field in feature.fields()]
            stored.update(zip(keys, _ragged(columns[name], feature, notices), strict=True))
        else:
            for field in feature.fields():
                stored[field.key] = _store(columns[field.key], field.dtype, name, notices)
    return stored


def _store(column: pa.Array, dtype: str, name: str, notices: Notices) -> pa.Array:
    if dtype == "float64":
        return _as_packed_doubles(column)
    type = arrays.scalar_type(column.type)
    if dtype in ("string", "bytes") or type == arrays.ARROW_TYPES[dtype]:
        return column
    if dtype == "float32":
        return with_scalars(column, lambda doubles: _to_float32(doubles, name, notices))
    counts = with_scalars(column, lambda days: days.view(pa.int32())) if type == pa.date32() else column
    return with_scalars(counts, lambda each: each.cast(pa.int64()))


def _ragged(column: pa.Array, feature: Feature, notices: Notices) -> list[pa.Array]:
    """The flat values, then the lengths of the lists at each level inward."""
    rows, items = unnest(column)
    lengths = []
    for _ in feature.shape[1:]:
        inner, items = unnest(items)
        lengths.append(rows.holding(pa.array(inner.lengths)))
        rows = Lists(inner.offsets[rows.offsets], rows.missing)
    return [_store(rows.holding(items), feature.fields()[0].dtype, feature.name, notices), *lengths]


def _as_packed_doubles(column: pa.Array) -> pa.Array:
    if isinstance(column.type, LIST_TYPES):
        lists, doubles = unnest(column)
        offsets = lists.offsets
    else:
        offsets, doubles = np.arange(len(column) + 1, dtype=np.int64), column
    valid = pa.array(present(column)).buffers()[1] if column.null_count else None
    data = pa.py_buffer(np.ascontiguousarray(values_of(doubles), "<f8"))
    return pa.Array.from_buffers(pa.large_binary(), len(column), [valid, pa.py_buffer(offsets * 8), data])


def _to_float32(doubles: pa.Array, name: str, notices: Notices) -> pa.Array:
    """Rounds, with a notice where that is likely to hurt."""
    rounded = pc.call_function("cast", [doubles], _NEAREST)
    if not len(doubles):
        return rounded
    # What lies under a null is arbitrary, so nulls are looked at only where something is amiss.
    exact = np.frombuffer(doubles.buffers()[1], np.float64, len(doubles), 8 * doubles.offset)
    bits = np.frombuffer(rounded.buffers()[1], np.int32, len(rounded), 4 * rounded.offset)
    sizes = bits & 0x7FFFFFFF  # As integers they order alike, with NaN above all.
    has_new_zeros = not sizes.min() and np.count_nonzero(sizes) != np.count_nonzero(exact)
    may_hurt = sizes.max() >= _LAST_EXACT_WHOLE or has_new_zeros
    if may_hurt and (harmed_by_float32(exact) & present(doubles)).any():
        notices.add(rounding_notice(name))
    return rounded


def rounding_notice(name: str) -> str:
    return (
        f"Feature {name!r} is declared as float32, so each value is rounded to the nearest one: ids above "
        "16,777,216 may merge, and tiny numbers become 0. To keep them, declare it as float64 or int64."
    )
