"""One column as one feature: its type and shape, nulls inside its lists, its default."""

import functools
import uuid
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base.notices import Notices
from shardwright.errors import UsageError, excerpt
from shardwright.schema.cells.parse import Converted, parse_scalars, split_lists
from shardwright.schema.conform.casts import as_cells, cast_scalars, faults_at
from shardwright.schema.conform.stored import overflows
from shardwright.schema.model import FETCHED, UUID, Feature
from shardwright.table import VARIABLE, arrays
from shardwright.table.arrays import LIST_TYPES, kind_of, present, typed_as, unnest
from shardwright.table.files import CellStyle
from shardwright.table.nested.flatten import rows_from_dicts
from shardwright.table.rows import Fault

_OR_JSON = "If values differ in form, declare their column as `json`, which keeps each as its JSON text."
_NULL_ITEM_FIX = f"In the schema, give the feature an `item_default`, or `drop_null_items: true`. {_OR_JSON}"


def convert_column(
    values: pa.Array, style: CellStyle | None, feature: Feature, notices: Notices, level: int = 0
) -> Converted:
    """Convert values that lie `level` lists deep in a column. With a `style`, they are cells of text."""
    depth, kind = len(feature.shape) - level, kind_of(values.type)
    if isinstance(values, pa.UnionArray):
        parts = [convert_column(member, style, feature, notices, level) for member in arrays.members(values)]
        joined = pc.coalesce(*(_widened(column) for column, _ in parts))
        return joined, {index: fault for _, faults in parts for index, fault in faults.items()}
    is_list = isinstance(values.type, LIST_TYPES)
    if is_list and depth:
        return _convert_lists(values, style, feature, notices, level)
    if not is_list and not depth:
        if style:
            return parse_scalars(values, feature, style, notices)
        is_uuid = feature.meaning == UUID and kind == "string"
        return cast_scalars(_as_uuids(values) if is_uuid else values, feature, notices)
    nothing = pa.nulls(len(values), typed_as(feature.type, depth))
    if values.null_count == len(values):
        return nothing, {}
    if not level and kind == "string":
        cells = values if style else as_cells(values)
        texts, item_style, faults = split_lists(cells, feature, style or CellStyle(), notices)
        lists, more = _convert_lists(texts, item_style, feature, notices, 0)
        faults = more | faults
        unadvised = (index for index in faults if not style and _OR_JSON not in str(faults[index].fix))
        return lists, faults | {i: replace(faults[i], fix=f"{faults[i].fix} {_OR_JSON}") for i in unadvised}
    reason = "expected a single value, not a list" if is_list else "expected a list, not a single value"
    fix = f"Check the feature's `shape` in the schema. {_OR_JSON}"
    return nothing, faults_at(values, present(values), reason, fix)


def _as_uuids(texts: pa.Array) -> pa.Array:
    """Text that spells no UUID keeps its own bytes, since 16 bytes may also be a code."""

    def bytes_of(text: str) -> bytes:
        try:
            return uuid.UUID(text).bytes
        except ValueError:
            return text.encode()

    return pa.array([text and bytes_of(text) for text in texts.to_pylist()], pa.binary())


def fill_gaps(column: pa.Array, feature: Feature) -> Converted:
    """Apply the default, or else find the rows that lack a required value."""
    if column.null_count and feature.default is not None:
        return _filled(column, typed_default(feature)), {}
    if not (column.null_count and feature.required):
        return column, {}
    fault = Fault("a required value is missing", fix="Give the feature a `default`, or do not require it.")
    return column, dict.fromkeys(np.flatnonzero(~present(column)).tolist(), fault)


@functools.lru_cache(maxsize=1 << 16)
def typed_default(feature: Feature) -> pa.Array:
    """The feature's default, as an array of one value."""
    return _typed_setting(feature, "default", feature.default)


@functools.lru_cache(maxsize=1 << 16)
def typed_item_default(feature: Feature) -> pa.Array:
    return _typed_setting(replace(feature, shape=()), "item_default", feature.item_default)


def _typed_setting(feature: Feature, setting: str, value: Any) -> pa.Array:
    if value is None:
        return pa.nulls(1)
    if feature.type in (*FETCHED, "json"):
        feature = replace(feature, type="string")
    # A default may be written in the column's own format or in the standard one.
    for attempt in (feature, replace(feature, format=None)):
        given = rows_from_dicts([{"value": value}])
        if list(given.columns) == ["value"]:
            typed, faults = convert_column(given.columns["value"], None, attempt, Notices())
            if not (faults or typed.null_count or (feature.type == "float32" and overflows(typed))):
                return typed
    shape = f" with shape {list(feature.shape)}" if feature.shape else ""
    expected = "one of its names" if feature.names else f"a valid {feature.type}"
    raise UsageError(f"Feature {feature.name!r}: its {setting}, {excerpt(value)}, is not {expected}{shape}.")


def _filled(column: pa.Array, value: pa.Array) -> pa.Array:
    column = arrays.decoded(column)
    if column.type != value.type:
        column, value = _widened(column), _widened(value)
    return pc.fill_null(column, value[0])


def _widened(column: pa.Array) -> pa.Array:
    """Columns of one feature type may differ in their widths, but not in the widest."""
    return arrays.decoded(column).cast(_widest(column.type))


def _widest(type: pa.DataType) -> pa.DataType:
    if isinstance(type, LIST_TYPES):
        return pa.large_list(_widest(type.value_type))
    wide = {"float32": pa.float64(), "string": pa.large_string(), "bytes": pa.large_binary()}
    return wide.get(str(kind_of(type)), type)


def _convert_lists(
    values: pa.Array, style: CellStyle | None, feature: Feature, notices: Notices, level: int
) -> Converted:
    lists, items = unnest(values)
    typed, item_faults = convert_column(items, style, feature, notices, level + 1)
    faults = {lists.owner_of(item): item_faults[item] for item in sorted(item_faults, reverse=True)}
    if typed.null_count and feature.item_default is not None:
        inner = len(feature.shape) - level - 1
        filler = pa.array([[]], typed_as(feature.type, inner)) if inner else typed_item_default(feature)
        typed = _filled(typed, filler)
    elif typed.null_count:
        lengths, kept = lists.lengths, present(typed)
        lists, typed = lists.keeping(kept), typed.filter(kept)
        if not feature.drop_null_items:
            reason = "an Example cannot hold a null inside a list"
            faults = faults_at(values, lists.lengths != lengths, reason, _NULL_ITEM_FIX) | faults
    if (length := feature.shape[level]) != VARIABLE:
        lengths = lists.lengths
        wrong = lengths != length if lists.missing is None else (lengths != length) & ~lists.missing
        fix = "For lists of any length, declare the shape as [-1]."
        for index in np.flatnonzero(wrong).tolist():
            faults.setdefault(index, Fault(f"expected a list of {length}", None, str(lengths[index]), fix))
    is_view = isinstance(values, pa.ListViewArray | pa.LargeListViewArray)
    if typed is items and not is_view and not isinstance(typed, pa.DictionaryArray):
        return values, faults
    return lists.holding(arrays.decoded(typed)), faults
