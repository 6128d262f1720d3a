"""Python values as flat Arrow columns, a column at a time.

No value is coerced: a column that mixes types is a union of them, so that what becomes of a value
never depends on the other rows of its batch.
"""

import datetime
import decimal
import functools
import itertools
import math
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import length_hint
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardwright import _kernel
from shardwright.base import MAX_COLUMNS, MAX_NESTING
from shardwright.errors import DataError, excerpt
from shardwright.table.arrays import ARROW_TYPES, Lists, either, present
from shardwright.table.nested.names import json_column
from shardwright.table.nested.nesting import USUAL, Nesting, is_utf8, json_texts, map_advice
from shardwright.table.rows import Fault, Faults

Columns = dict[str, pa.Array]
Flat = tuple[Columns, Faults]  # The columns are of use only if no value is at fault.

# In order: a bool is also an int, and a datetime is also a date.
_SORTS: tuple[tuple[Any, str], ...] = (
    (bool | np.bool_, "bool"),
    (np.datetime64 | np.timedelta64, "numpy time"),
    (int | np.integer, "int64"),
    (float | np.floating, "float64"),
    (str, "string"),
    (bytes | bytearray | memoryview, "bytes"),
    (os.PathLike, "path"),
    (uuid.UUID, "uuid"),
    (decimal.Decimal, "decimal"),
    (datetime.datetime, "timestamp"),
    (datetime.date, "date"),
    (datetime.time, "time"),
    (datetime.timedelta, "duration"),
    (Mapping, "mapping"),
    (list | tuple | np.ndarray, "list"),
)
_AS_TEXT: dict[str, Callable[[Any], Any]] = {"path": os.fspath, "uuid": str}
_PLAIN_TYPES = {int: pa.int64(), float: pa.float64(), str: pa.string()}
_SPARSE = 16  # With fewer than one value in so many rows, a key's values are gathered and then spread out.
_REFUSED = (pa.ArrowException, OverflowError, RecursionError, TypeError, ValueError)
_NUMBERS = (bool, int, float, np.int64, np.float64, np.float32)
_UNCHANGING = frozenset([type(None), str, bytes, datetime.datetime, datetime.date, *_NUMBERS])
_VALUE_BYTES = 32  # About what a small Python object takes.


class TooSparseError(DataError):
    """Some objects times their different keys come to more cells than the caller allows."""


class _ValuePath(NamedTuple):
    """Where in a row some values lie."""

    nesting: Nesting
    most_cells: float
    depth: int = 0
    lists: int = 0  # How many lie around them.

    def within(self, lists: int = 0) -> "_ValuePath":
        return _ValuePath(self.nesting, self.most_cells, self.depth + 1, self.lists + lists)


def columns_of_dicts(dicts: Sequence[Any], nesting: Nesting = USUAL, most_cells: float = math.inf) -> Flat:
    if any(sort_of(kind) != "mapping" for kind in set(map(type, dicts))):
        others = (index for index, row in enumerate(dicts) if sort_of(type(row)) != "mapping")
        return {}, {i: Fault("expected a row of named values", found=_described(dicts[i])) for i in others}
    return _of_mappings(None, dicts, _ValuePath(nesting, most_cells))


def _first_sort(kind: type) -> str | None:
    return next((sort for kinds, sort in _SORTS if issubclass(kind, kinds)), None)


sort_of: Callable[[type], str | None] = functools.cache(_first_sort)


def _described(value: Any) -> str:
    is_short = isinstance(value, str | float | None)
    return excerpt(value) if is_short else f"a value of type {type(value).__name__}"


def _of_key(name: str, values: Sequence[Any], place: _ValuePath) -> Flat:
    nesting = place.nesting
    is_whole = nesting.wants_whole(name) and any(isinstance(v, list | Mapping | np.ndarray) for v in values)
    if not (is_whole or nesting.wants_json(name)):
        return _of_values(name, values, place)
    is_only_json = is_whole or nesting.wants_only_json(name)
    columns, faults = ({}, {}) if is_only_json else _of_values(name, values, place)
    try:
        return columns | {json_column(name): json_texts(values)}, faults
    except _REFUSED:
        fault = Fault("the value cannot be written as JSON", name)
        return {}, dict.fromkeys(_refused(json_texts, values), fault)


def _refused(convert: Callable[[list[Any]], object], values: Sequence[Any]) -> Iterator[int]:
    """The indices of the values that cannot be converted alone."""
    for index, value in enumerate(values):
        try:
            convert([value])
        except _REFUSED:
            yield index


def _as_entries(value: Any) -> Any:
    """An object as a map's entries, unless it is the two lists of a map already."""
    if not isinstance(value, Mapping) or ("value" in value and isinstance(value.get("key", ""), list | None)):
        return value
    return [{"key": key, "value": member} for key, member in value.items()]


def _of_values(name: str, values: Sequence[Any], place: _ValuePath) -> Flat:
    if place.nesting.wants_map(name, place.lists):
        values = list(map(_as_entries, values))
    if type(values) is list and (plain := _kernel.plain_column(values)):
        arrow_type = _PLAIN_TYPES[plain[0]]
        buffers = [pa.py_buffer(each) for each in plain[1 : 1 + arrow_type.num_buffers]]
        return {name: pa.Array.from_buffers(arrow_type, len(values), buffers)}, {}
    kinds = set(map(type, values)) - {NoneType}
    if np.ndarray in kinds and any(type(value) is np.ndarray and not value.ndim for value in values):
        values = [value[()] if type(value) is np.ndarray else value for value in values]
        kinds = set(map(type, values)) - {NoneType}
    if gaps := {kind for kind in kinds if kind.__name__ in ("NAType", "NaTType")}:  # Those of pandas.
        values, kinds = [None if type(value) in gaps else value for value in values], kinds - gaps
    sorts = sorted({sort_of(kind) for kind in kinds}, key=str)
    if not sorts:
        return {name: pa.nulls(len(values))}, {}
    if len(sorts) == 1:
        return _of_one_sort(name, values, sorts[0], place)
    columns, faults = Columns(), Faults()
    for sort in sorts:
        these = {kind for kind in kinds if sort_of(kind) == sort}
        only = [value if type(value) in these else None for value in values]
        more, more_faults = _of_one_sort(name, only, sort, place)
        faults |= more_faults | join_columns(columns, more)
    return columns, faults


def _of_one_sort(name: str, values: Sequence[Any], sort: str | None, place: _ValuePath) -> Flat:
    if sort is None:
        fix = "Use numbers, text, bytes, dates and times, or lists and dicts of them."
        given = [(index, value) for index, value in enumerate(values) if value is not None]
        reason = "the value has no form in an Example"
        return {}, {index: Fault(reason, name, _described(value), fix) for index, value in given}
    if sort not in ("mapping", "list"):
        return _of_scalars(name, values, sort)
    if place.depth > MAX_NESTING:
        fault = Fault(f"nested more than {MAX_NESTING} deep, which is the limit", name.partition("/")[0])
        return {}, {index: fault for index, value in enumerate(values) if value is not None}
    return _of_lists(name, values, place) if sort == "list" else _of_mappings(name, values, place)


def _of_mappings(name: str | None, values: Sequence[Any], place: _ValuePath) -> Flat:
    mappings = [value or {} for value in values]
    alike = _kernel.transposed(tuple(mappings), len(mappings[0])) if mappings else None
    keys = list(mappings[0] if alike else dict.fromkeys(itertools.chain.from_iterable(mappings)))
    columns = column_for_objects(name, len(values), len(keys), place.lists > 0)
    if len(keys) * len(values) > place.most_cells:
        raise TooSparseError(
            f"{len(values):,} objects in {name!r} have {len(keys):,} different keys, which is past the "
            f"limit of {place.most_cells:,} for the two multiplied. {map_advice(name or 'NAME')}"
        )
    faults: Faults = {}
    by_key = zip(alike, itertools.repeat(None)) if alike else _transposed(mappings, keys)
    for key, (members, owners) in zip(keys, by_key, strict=True):
        if not isinstance(key, str) or not is_utf8(key):
            fault = Fault("a key must be valid text", name, excerpt(key))
            faults = {index: fault for index, mapping in enumerate(mappings) if key in mapping} | faults
            continue
        more, more_faults = _of_key(key if name is None else f"{name}/{key}", members, place.within())
        if owners is not None:
            more = _spread(more, owners, len(values))
            more_faults = {owners[index]: fault for index, fault in more_faults.items()}
        if more_faults := join_columns(columns, more) | more_faults:
            faults = more_faults | faults
    return columns, faults


def column_for_objects(name: str | None, objects: int, keys: int, in_list: bool) -> Columns:
    """The column that stands for some objects themselves, if they need one. Too many keys are refused."""
    if keys > MAX_COLUMNS:
        raise DataError(too_many_keys(name))
    # In a list, this column gives the lengths for the keys that only other batches have.
    return {name: pa.nulls(objects)} if name is not None and (in_list or not keys) else {}


def _transposed(mappings: list[Any], keys: list[Any]) -> Iterable[tuple[Sequence[Any], list[int] | None]]:
    """Each key's values: one for each mapping, or else with the indices of the mappings that have it."""
    if len(keys) < _SPARSE or sum(map(len, mappings)) * _SPARSE > len(keys) * len(mappings):
        return (([mapping.get(key) for mapping in mappings], None) for key in keys)
    owners: dict[Any, list[int]] = {key: [] for key in keys}
    for index, mapping in enumerate(mappings):
        for key in mapping:
            owners[key].append(index)
    # The None at the end is for all the other mappings.
    return (([*(mappings[index][key] for index in found), None], found) for key, found in owners.items())


def _spread(columns: Columns, owners: list[int], length: int) -> Columns:
    places = np.full(length, len(owners), np.int32)
    places[owners] = np.arange(len(owners))
    indices = pa.array(places)
    return {name: column.take(indices) for name, column in columns.items()}


def too_many_keys(name: str | None = None) -> str:
    return (
        f"The objects{'' if name is None else f' in {name!r}'} have more than {MAX_COLUMNS:,} different "
        f"keys, which is the limit on columns. {map_advice(name or 'NAME')}"
    )


def _of_lists(name: str, values: Sequence[Any], place: _ValuePath) -> Flat:
    given = [value for value in values if value is not None]
    missing = np.array([value is None for value in values]) if len(given) < len(values) else None
    lists = Lists.of_lengths([0 if value is None else len(value) for value in values], missing)
    if _are_like_vectors(given):
        return {name: lists.holding(pa.array(np.concatenate(given)))}, {}
    items, faults = _of_values(name, list(itertools.chain.from_iterable(given)), place.within(lists=1))
    columns = {key: lists.holding(column) for key, column in items.items()}
    return columns, {lists.owner_of(item): fault for item, fault in faults.items()}


def _are_like_vectors(values: Sequence[Any]) -> bool:
    first = values[0]
    if type(first) is not np.ndarray or first.dtype not in (np.float32, np.float64, np.int32, np.int64):
        return False
    return all(type(each) is np.ndarray and each.ndim == 1 and each.dtype == first.dtype for each in values)


def _of_scalars(name: str, values: Sequence[Any], sort: str) -> Flat:
    try:
        return {name: _array(values, sort)}, {}
    except _REFUSED:
        if sort == "int64":  # Trying each in Arrow would take many times as long.
            refused = {index for index, value in enumerate(values) if not -(2**63) <= int(value or 0) < 2**63}
        else:
            refused = set(_refused(functools.partial(_array, sort=sort), values))
    if sort == "int64" and all(int(values[index]).bit_length() < 4096 for index in refused):
        # Integers beyond int64 are kept as their digits.
        digits = [str(int(value)) if index in refused else None for index, value in enumerate(values)]
        small = [None if index in refused else value for index, value in enumerate(values)]
        return {name: either(_array(small, sort), pa.array(digits, pa.string()))}, {}
    if not refused:  # Each has a form, but not the same one.
        half = len(values) // 2
        first, second = (_of_scalars(name, part, sort)[0][name] for part in (values[:half], values[half:]))
        return {name: either(_padded(first, 0, len(values)), _padded(second, half, len(values)))}, {}
    reason = "the text is not valid Unicode" if sort == "string" else "the value is out of range"
    return {}, {index: Fault(reason, name, _described(values[index])) for index in refused}


def _padded(array: pa.Array, start: int, length: int) -> pa.Array:
    places = np.arange(length) - start
    return array.take(pa.array(places, mask=(places < 0) | (places >= len(array))))


def _array(values: Sequence[Any], sort: str) -> pa.Array:
    if text_of := _AS_TEXT.get(sort):
        return _array([None if value is None else text_of(value) for value in values], "string")
    if sort == "numpy time":
        values = [None if value is None or np.isnat(value) else value for value in values]
        if len({value.dtype for value in values if value is not None}) > 1:
            raise TypeError("the units differ")
        dtype = next((value.dtype for value in values if value is not None), "datetime64[us]")
        return pa.array(np.array(values, dtype))
    if sort == "float64" and any(issubclass(kind, np.floating) for kind in set(map(type, values))):
        values = [None if value is None else float(value) for value in values]
    is_zoneless = sort == "timestamp" and not any(getattr(value, "tzinfo", None) for value in values)
    arrow_type = pa.timestamp("us") if is_zoneless else ARROW_TYPES.get(sort)
    if sort == "timestamp" and any(getattr(value, "nanosecond", 0) for value in values):  # As pandas has.
        arrow_type = pa.timestamp("ns", None if is_zoneless else "UTC")
    elif sort == "duration" and any(getattr(value, "nanoseconds", 0) for value in values):
        arrow_type = pa.duration("ns")
    array = pa.array(values, arrow_type, from_pandas=sort == "timestamp")
    if isinstance(array, pa.ChunkedArray):  # Over 2 GB.
        return pa.array(values, pa.large_string() if sort == "string" else pa.large_binary())
    return array


def join_columns(columns: Columns, more: Columns) -> Faults:
    """Add columns, which may have the names of others where no row has a value in both."""
    faults: Faults = {}
    for name, column in more.items():
        before = columns.get(name)
        if before is None or pa.types.is_null(before.type):
            columns[name] = column
        elif not pa.types.is_null(column.type):
            fault = Fault("two values have this name once keys are joined with '/'", name)
            faults |= dict.fromkeys(np.flatnonzero(present(before) & present(column)).tolist(), fault)
            columns[name] = either(before, column)
    return faults


class Copier:
    """Copies the rows that a map or a generator gives, since it may reuse a list, a dict or an array."""

    def __init__(self) -> None:
        self.bytes = 0  # Roughly, of all that was copied.

    def rows_of(self, result: Any) -> list[Any]:
        if result is None:
            return []
        if (size := _kernel.plain_size(result)) >= 0:
            self.bytes += size + _VALUE_BYTES * (len(result) + 2)
            return [result.copy()]
        if isinstance(result, (dict, Mapping, str, bytes)) or not isinstance(result, Iterable):
            return [self.copy(result)]
        return [self.copy(row) for row in result if row is not None]

    def copy(self, value: Any, depth: int = 0) -> Any:
        if type(value) in _UNCHANGING:
            self.bytes += length_hint(value)
            return value
        if depth > MAX_NESTING + 1:  # Its row will be rejected.
            return value
        if isinstance(value, list | tuple):
            return list(value) if self._are_flat(value) else [self.copy(item, depth + 1) for item in value]
        if isinstance(value, np.ndarray):
            self.bytes += value.nbytes
            copy = value.copy()
            for place in np.ndindex(value.shape) if value.dtype == object else ():
                copy[place] = self.copy(value[place], depth + 1)
            return copy
        if isinstance(value, dict | Mapping):
            if self._are_flat(value.values()):
                return dict(value)
            return {key: self.copy(member, depth + 1) for key, member in value.items()}
        return self.copy(bytes(value), depth) if isinstance(value, bytearray | memoryview) else value

    def _are_flat(self, values: Any) -> bool:
        self.bytes += _VALUE_BYTES * (len(values) + 2)
        kinds = set(map(type, values))
        if not kinds <= _UNCHANGING:
            return False
        if str in kinds or bytes in kinds:
            self.bytes += sum(map(length_hint, values))
        return True
