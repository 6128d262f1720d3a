"""One column as one feature: its type and shape, nulls inside its lists, its default."""

import dataclasses
import functools
import uuid
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base.notices import Notices
from shardwright.errors import UsageError, excerpt
from shardwright.schema.cells.parse import Converted, parse_cells
from shardwright.schema.conform.casts import cast_scalars, faults_at, parse_text
from shardwright.schema.conform.stored import overflows
from shardwright.schema.model import FETCHED, UUID, Feature
from shardwright.table import VARIABLE, arrays
from shardwright.table.arrays import LIST_TYPES, kind_of, present, typed_as, unnest
from shardwright.table.files import CellStyle
from shardwright.table.nested.flatten import rows_from_dicts
from shardwright.table.rows import Fault, Faults

_OR_JSON = "If values differ in form, declare their column as `json`, which keeps each as its JSON text."
_NULL_ITEM_FIX = f"In the schema, give the feature an `item_default`, or `drop_null_items: true`. {_OR_JSON}"


def convert_column(
    column: pa.Array, style: CellStyle | None, feature: Feature, notices: Notices
) -> Converted:
    """`style` is given where the column is still cells of text."""
    faults: Faults = {}
    if style is not None:
        column, faults = parse_cells(column, feature, style, notices)
        if not feature.shape:
            return column, faults
        feature = as_parsed(feature)
    elif feature.meaning == UUID and kind_of(arrays.scalar_type(column.type)) == "string":
        column = arrays.with_scalars(column, _as_uuids)
    column, more = _convert(column, feature, 0, notices)
    return column, more | faults


def _as_uuids(texts: pa.Array) -> pa.Array:
    """Text that spells no UUID keeps its own bytes, since 16 bytes may also be a code."""

    def bytes_of(text: str) -> bytes:
        try:
            return uuid.UUID(text).bytes
        except ValueError:
            return text.encode()

    return pa.array([text and bytes_of(text) for text in texts.to_pylist()], pa.binary())


def as_parsed(feature: Feature) -> Feature:
    """The feature as it applies to values that were parsed as it already: a label is now an index."""
    if not feature.names:
        return feature
    index = None if feature.item_default is None else typed_item_default(feature)[0].as_py()
    return dataclasses.replace(feature, type="int64", item_default=index)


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
    scalar = dataclasses.replace(feature, shape=(), separator=None, weight_separator=None)
    return _typed_setting(scalar, "item_default", feature.item_default)


def _typed_setting(feature: Feature, setting: str, value: Any) -> pa.Array:
    if feature.type in (*FETCHED, "json"):
        feature = dataclasses.replace(feature, type="string")
    # A default may be written in the column's own format or in the standard one.
    for attempt in (feature, dataclasses.replace(feature, format=None)):
        given = rows_from_dicts([{"value": value}])
        if list(given.columns) == ["value"]:
            typed, faults = _convert(given.columns["value"], attempt, 0, Notices())
            if not (faults or typed.null_count or (feature.type == "float32" and overflows(typed))):
                return typed
    shape = f" with shape {list(feature.shape)}" if feature.shape else ""
    expected = "one of its names" if feature.names else f"a valid {feature.type}"
    raise UsageError(f"Feature {feature.name!r}: its {setting}, {excerpt(value)}, is not {expected}{shape}.")


def _filled(column: pa.Array, value: pa.Array) -> pa.Array:
    column = arrays.decoded(column)
    if column.type != value.type:
        column, value = _with_one_type([column, value])
    return pc.fill_null(column, value[0])


def _with_one_type(columns: list[pa.Array]) -> list[pa.Array]:
    """Columns of one feature type may differ in their widths. Give each the widest."""
    widest = _widest(columns[0].type)
    return [arrays.decoded(column).cast(widest) for column in columns]


def _widest(type: pa.DataType) -> pa.DataType:
    if isinstance(type, LIST_TYPES):
        return pa.large_list(_widest(type.value_type))
    wide = {"float32": pa.float64(), "string": pa.large_string(), "bytes": pa.large_binary()}
    return wide.get(str(kind_of(type)), type)


def _convert(values: pa.Array, feature: Feature, level: int, notices: Notices) -> Converted:
    """Convert values that lie `level` lists deep in the column."""
    depth = len(feature.shape) - level
    if isinstance(values, pa.UnionArray):
        parts = [_convert(member, feature, level, notices) for member in arrays.members(values)]
        joined = pc.coalesce(*_with_one_type([column for column, _ in parts]))
        return joined, {index: fault for _, faults in parts for index, fault in faults.items()}
    is_list = isinstance(values.type, LIST_TYPES)
    if not is_list and not depth:
        return cast_scalars(values, feature, notices)
    if is_list and depth:
        return _convert_lists(values, feature, level, notices)
    nothing = pa.nulls(len(values), typed_as(feature.type, depth))
    if values.null_count == len(values):
        return nothing, {}
    if not is_list and not level and kind_of(values.type) == "string":
        parsed, faults = parse_text(values, feature, notices)
        lists, more = _convert_lists(parsed, as_parsed(feature), 0, notices)
        return lists, more | {i: dataclasses.replace(f, fix=f"{f.fix} {_OR_JSON}") for i, f in faults.items()}
    reason = "expected a single value, not a list" if is_list else "expected a list, not a single value"
    fix = f"Check the feature's `shape` in the schema. {_OR_JSON}"
    return nothing, faults_at(values, present(values), reason, fix)


def _convert_lists(values: pa.Array, feature: Feature, level: int, notices: Notices) -> Converted:
    lists, items = unnest(values)
    typed, item_faults = _convert(items, feature, level + 1, notices)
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
