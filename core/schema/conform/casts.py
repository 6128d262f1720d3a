"""A column of any Arrow type as a feature: its type, its shape and its default. A harmed value is a fault."""

import functools
import uuid
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.errors import DataError, Notices, UsageError, excerpt
from shardwright.schema.cells.parse import (
    Converted,
    as_cells,
    is_named_by_numbers,
    not_utf8,
    parse_scalars,
    split_lists,
)
from shardwright.schema.conform.stored import overflows, rounding_notice
from shardwright.schema.model import FETCHED, TEMPORAL, UUID, Feature
from shardwright.table import VARIABLE, arrays
from shardwright.table.arrays import ARROW_TYPES, LIST_TYPES, Mask, kind_of, present, values_of, without
from shardwright.table.batches import as_usual
from shardwright.table.files import CellStyle
from shardwright.table.logical import INTERVAL, pack_intervals, parts_of
from shardwright.table.nested.flatten import rows_from_dicts
from shardwright.table.rows import OTHER_TYPE, Fault, attempted, faults_at

_OR_JSON = "If values differ in form, declare their column as `json`, which keeps each as its JSON text."
_NULL_ITEM_FIX = f"In the schema, give the feature an `item_default`, or `drop_null_items: true`. {_OR_JSON}"
_MICROSECONDS = {"s": 10**6, "ms": 10**3, "us": 1, "day": 86_400 * 10**6}
_NUMBERS = ("bool", "int64", "float32", "float64")
_TOO_LATE = "the time does not fit int64 microseconds"


def convert_column(
    values: pa.Array, style: CellStyle | None, feature: Feature, notices: Notices, level: int = 0
) -> Converted:
    """Convert values that lie `level` lists deep in a column. With a `style`, they are cells of text."""
    depth, kind = len(feature.shape) - level, kind_of(values.type)
    if isinstance(values, pa.UnionArray):
        parts = [convert_column(member, style, feature, notices, level) for member in arrays.members(values)]
        joined = pc.coalesce(*(as_usual(column) for column, _ in parts))
        return joined, {index: fault for _, faults in parts for index, fault in faults.items()}
    is_list = isinstance(values.type, LIST_TYPES)
    if is_list and depth:
        return _convert_lists(values, style, feature, notices, level)
    if not is_list and not depth:
        if style:
            return parse_scalars(values, feature, style, notices)
        is_uuid = feature.meaning == UUID and kind == "string"
        return cast_scalars(_as_uuids(values) if is_uuid else values, feature, notices)
    nothing = pa.nulls(len(values), arrays.typed_as(feature.type, depth))
    if values.null_count == len(values):
        return nothing, {}
    if not level and kind == "string":
        texts, item_style, faults = split_lists(values, feature, style, notices)
        lists, more = _convert_lists(texts, item_style, feature, notices, 0)
        faults = more | faults
        unadvised = (index for index in faults if not style and _OR_JSON not in str(faults[index].fix))
        return lists, faults | {i: replace(faults[i], fix=f"{faults[i].fix} {_OR_JSON}") for i in unadvised}
    reason = "expected a single value, not a list" if is_list else "expected a list, not a single value"
    fix = f"Check the feature's `shape` in the schema. {_OR_JSON}"
    return nothing, faults_at(values, present(values), reason, fix)


def _as_uuids(texts: pa.Array) -> pa.Array:
    """Text that spells no UUID keeps its own bytes, since 16 bytes may also be a code."""
    spelled, _ = attempted(lambda text: uuid.UUID(text).bytes, given := texts.to_pylist(), ValueError)
    return pa.array([found or text for found, text in zip(spelled, given, strict=True)], pa.binary())


def fill_gaps(column: pa.Array, feature: Feature) -> Converted:
    """Apply the default, or else find the rows that lack a required value."""
    if column.null_count and feature.default is not None:
        return _filled(column, typed_default(feature)), {}
    if not (column.null_count and feature.required):
        return column, {}
    fault = Fault("a required value is missing", fix="Give the feature a `default`, or do not require it.")
    return column, dict.fromkeys(np.flatnonzero(~present(column)).tolist(), fault)


@functools.lru_cache(maxsize=1 << 16)
def typed_default(feature: Feature, setting: str = "default") -> pa.Array:
    """The feature's `default` or its `item_default`, as an array of one value."""
    value = getattr(feature, setting)
    if setting == "item_default":
        feature = replace(feature, shape=())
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
        column, value = as_usual(column), as_usual(value)
    return pc.fill_null(column, value[0])


def _convert_lists(
    values: pa.Array, style: CellStyle | None, feature: Feature, notices: Notices, level: int
) -> Converted:
    lists, items = arrays.unnest(values)
    typed, item_faults = convert_column(items, style, feature, notices, level + 1)
    faults = {lists.owner_of(item): item_faults[item] for item in sorted(item_faults, reverse=True)}
    if typed.null_count and feature.item_default is not None:
        if inner := len(feature.shape) - level - 1:
            typed = _filled(typed, pa.array([[]], arrays.typed_as(feature.type, inner)))
        else:
            typed = _filled(typed, typed_default(feature, "item_default"))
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


def cast_scalars(values: pa.Array, feature: Feature, notices: Notices) -> Converted:
    """Values as `feature.type`, whatever the feature's shape. Those at fault become null."""
    kind, target = kind_of(values.type), feature.type
    if values.null_count == len(values):
        return pa.nulls(len(values), ARROW_TYPES[target]), {}
    is_fixed = pa.types.is_fixed_size_binary(getattr(values.type, "value_type", values.type))
    if kind == target and kind in ("string", "bytes") and not is_fixed:
        return values, {}
    values = arrays.decoded(values)
    if values.type == INTERVAL:
        values, faults = _from_interval(values, feature, notices)
        cast_values, more = cast_scalars(values, feature, notices)
        return cast_values, more | faults
    if kind in ("int64", "float32") and target in (*_NUMBERS, "label"):
        return _from_number(values, feature, notices)
    if kind in TEMPORAL and (target in (kind, "int64") or {kind, target} == {"date", "timestamp"}):
        return _from_temporal(values, feature, notices)
    if kind == "bool" and target in _NUMBERS:
        return values.cast(ARROW_TYPES[target]), {}
    if kind in ("string", "bytes") and target == "bytes":
        return values.cast(pa.large_binary()), {}
    if kind not in ARROW_TYPES or (kind in TEMPORAL and target not in ("string", "bytes")):
        reason = f"expected {target}, not {kind}"
        return pa.nulls(len(values), ARROW_TYPES[target]), faults_at(values, present(values), reason)
    text, faults = _as_text(values)
    if target in ("string", "bytes"):
        return (text if target == "string" else text.cast(pa.large_binary())), faults
    parsed, more = parse_scalars(as_cells(text), feature, CellStyle(), notices)
    return parsed, more | faults


def without_nan(column: pa.Array) -> pa.Array:
    """A single float that is NaN is missing. One in a list stays, since a list can have no gap."""
    if isinstance(column, pa.UnionArray):
        return functools.reduce(arrays.either, map(without_nan, arrays.members(column)))
    scalar = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    if not pa.types.is_floating(scalar) or not (gaps := pc.is_nan(arrays.decoded(column))).true_count:
        return column
    return without(column, arrays.to_mask(gaps))


def _checked(values: pa.Array, bad: Mask, to: pa.DataType, reason: str, fix: str = OTHER_TYPE) -> Converted:
    return pc.cast(without(values, bad), to, safe=False), faults_at(values, bad, reason, fix)


def _as_text(values: pa.Array) -> Converted:
    kind = kind_of(values.type)
    if kind == "bytes":
        bad = not_utf8(values := values.cast(pa.large_binary()))
        return _checked(values, bad, pa.large_string(), "expected UTF-8 text", "Declare it as bytes.")
    if pa.types.is_floating(values.type):
        # JSON's 1 and 1.0 must read alike, whether or not there were fractions in the same batch.
        wide = _as_doubles(values)
        whole = pc.and_(pc.equal(pc.floor(wide), wide), pc.less_equal(pc.abs(wide), 2.0**53))
        digits = pc.cast(without(wide, ~arrays.to_mask(whole)), pa.int64()).cast(pa.string())
        shortest = (wide if pa.types.is_float16(values.type) else values).cast(pa.string())
        return pc.coalesce(digits, shortest), {}
    if kind == "timestamp" and values.type.tz is not None:
        in_utc = values.view(pa.timestamp(values.type.unit)).cast(pa.string())
        return pc.binary_join_element_wise(in_utc, "Z", ""), {}
    return (values if kind == "string" else values.cast(pa.string())), {}


def _as_doubles(values: pa.Array) -> pa.Array:
    # Arrow's own cast of a decimal does not always give the nearest double.
    exact = values.cast(pa.string()) if pa.types.is_decimal(values.type) else values
    return pc.cast(exact, pa.float64(), safe=False)


def _from_number(values: pa.Array, feature: Feature, notices: Notices) -> Converted:
    is_integer = pa.types.is_integer(values.type)
    if feature.type == "int64":
        return _to_int64(values)
    if feature.type == "float32":
        return _for_float32(values, feature.name, notices), {}
    if feature.type == "bool":
        numbers = values_of(values := values if is_integer else _as_doubles(values))
        return _checked(values, (numbers != 0) & (numbers != 1), pa.bool_(), "expected true, false, 0 or 1")
    if feature.type == "float64":
        doubles, bad = _as_doubles(values), np.zeros(len(values), bool)
        if not is_integer:
            return doubles, {}
        for index in np.flatnonzero(np.abs(values_of(doubles)) >= 2.0**53).tolist():
            bad[index] = values[index].as_py() != doubles[index].as_py()
        return _checked(values, bad, pa.float64(), "float64 would change the integer", "Declare it as int64.")
    if is_named_by_numbers(feature):
        return cast_scalars(_as_text(values)[0], feature, notices)
    (indices, faults), last = _to_int64(values), len(feature.names) - 1
    bad = (values_of(indices) < 0) | (values_of(indices) > last)
    reason = f"expected a class index from 0 to {last}"
    checked, more = _checked(indices, bad, pa.int64(), reason, "Add the class to `names` in the schema.")
    return checked, faults | more


def _to_int64(values: pa.Array) -> Converted:
    if not pa.types.is_floating(values.type):
        with suppress(pa.ArrowInvalid):
            return values.cast(pa.int64()), {}
    if pa.types.is_integer(values.type):
        bad = values_of(values) >= np.uint64(2**63)
        return _checked(values, bad, pa.int64(), "the integer does not fit int64", "Declare it as string.")
    if pa.types.is_decimal(values.type):
        exact = [number or 0 for number in values.to_pylist()]
        bad = np.array([number != int(number) or not -(2**63) <= number < 2**63 for number in exact])
    else:
        numbers = values_of(values := _as_doubles(values))
        bad = ~((np.floor(numbers) == numbers) & (numbers >= -(2.0**63)) & (numbers < 2.0**63))
    return _checked(values, bad, pa.int64(), "expected a whole number that fits int64")


def _for_float32(values: pa.Array, name: str, notices: Notices) -> pa.Array:
    """Numbers are rounded only when they are stored, so that a map sees their digits."""
    if pa.types.is_floating(values.type):
        return values.cast(pa.float32()) if pa.types.is_float16(values.type) else values
    exact = values.cast(pa.string()) if pa.types.is_decimal(values.type) else values
    doubles, nearest = (pc.cast(exact, type, safe=False) for type in (pa.float64(), pa.float32()))
    if (np.abs(values_of(doubles)) >= 2.0**53).any():
        notices.add(rounding_notice(name))
    # Rounding twice does not always give the nearest.
    rounds_well = pc.or_(pc.equal(pc.cast(doubles, pa.float32(), safe=False), nearest), pc.is_inf(nearest))
    return pc.if_else(rounds_well, doubles, nearest.cast(pa.float64()))


def _from_temporal(values: pa.Array, feature: Feature, notices: Notices) -> Converted:
    """To microseconds or days, or to their count where the feature is int64."""
    kind = kind_of(values.type) if feature.type == "int64" else feature.type
    target = ARROW_TYPES[feature.type]
    if values.type == ARROW_TYPES[str(kind)] and feature.type != "int64":
        return values, {}
    counts = values.view(pa.int32() if values.type.bit_width == 32 else pa.int64()).cast(pa.int64())
    numbers = values_of(counts)
    unit = getattr(values.type, "unit", "day" if values.type == pa.date32() else "ms")
    if kind == "date":
        per_day = _MICROSECONDS["day"] * 1000 if unit == "ns" else _MICROSECONDS["day"] // _MICROSECONDS[unit]
        numbers, rest = np.divmod(numbers, per_day)
        bad, reason = (rest != 0) | (np.abs(numbers) >= 2**31), "expected a date with no time of day"
    elif unit == "ns":
        numbers, rest = np.divmod(numbers, 1000)
        if rest.any():
            lose_nanoseconds(feature.source, feature.is_exact, notices)
        bad, reason = np.zeros(len(values), bool), ""
    else:
        most = (2**63 - 1) // _MICROSECONDS[unit]
        bad, reason = (numbers > most) | (numbers < -most), _TOO_LATE
        numbers = numbers * _MICROSECONDS[unit]
    width = np.int32 if target == pa.date32() else np.int64
    result = pa.array(numbers.astype(width), mask=bad | ~present(values)).view(target)
    return result, faults_at(values, bad, reason)


def _from_interval(values: pa.Array, feature: Feature, notices: Notices) -> Converted:
    """As a duration, in which a day has 24 hours, or as the bytes that Parquet stores."""
    if feature.type == "bytes":
        packed, harmed = pack_intervals(values)
        return packed, faults_at(values, harmed, "the interval does not fit Parquet's twelve bytes")
    parts = parts_of(values)
    micros, rest = np.divmod(parts["nanoseconds"], 1000)
    if rest.any():
        lose_nanoseconds(feature.source, feature.is_exact, notices)
    days, has_months = parts["days"].astype(np.int64), parts["months"] != 0
    too_long = np.abs(days * float(_MICROSECONDS["day"]) + micros) >= 2.0**63
    missing = has_months | too_long | ~present(values)
    durations = pa.array(days * _MICROSECONDS["day"] + micros, ARROW_TYPES["duration"], mask=missing)
    fix = "Turn it into days where the data is made, or declare the column as bytes."
    faults = faults_at(values, has_months, "an interval with months has no fixed length", fix)
    return durations, faults_at(values, too_long, _TOO_LATE) | faults


def lose_nanoseconds(column: str, is_exact: bool, notices: Notices) -> None:
    if is_exact:
        raise DataError(
            f"Column {column!r} has nanoseconds, but times are stored, and given to a map, as microseconds, "
            "so two could become one. To drop those digits, declare its type (timestamp, time or duration) "
            "in a schema. To keep them, turn it into text or integers where the data is made."
        )
    notices.add(f"Column {column!r} has nanoseconds, which are lost: times are stored as microseconds.")
