"""Arrow's and Python's nested values as flat columns: keys are joined with `/`, and a map is two lists.

No Python value is coerced: a column that mixes types is a union of them, so that what becomes of a value
never depends on the other rows of its batch.
"""

import datetime
import decimal
import functools
import itertools
import math
import os
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from operator import length_hint
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright import _kernel
from shardwright.base import MAX_COLUMNS, MAX_NESTING
from shardwright.errors import DataError, excerpt
from shardwright.table import arrays, json_column, name_key
from shardwright.table.arrays import ARROW_TYPES, LIST_TYPES, PLAIN_FOR_VIEW, Lists, decoded, either, present
from shardwright.table.nested.nesting import (
    USUAL,
    Nesting,
    is_utf8,
    json_text,
    json_texts,
    map_advice,
    plain_values,
)
from shardwright.table.rows import Fault, Faults, Rows, attempted

Columns = dict[str, pa.Array]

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
_PLAIN_ARRAYS = {pa.Int64Array, pa.Int32Array, pa.FloatArray, pa.DoubleArray, pa.StringArray}
_PLAIN_TYPES = {int: pa.int64(), float: pa.float64(), str: pa.string()}
_SPARSE = 16  # With fewer than one value in so many rows, a key's values are gathered and then spread out.
_REFUSED = (pa.ArrowException, OverflowError, RecursionError, TypeError, ValueError)
_NUMBERS = (bool, int, float, np.int64, np.float64, np.float32)
_UNCHANGING = frozenset([type(None), str, bytes, datetime.datetime, datetime.date, *_NUMBERS])
_VALUE_BYTES = 32  # About what a small Python object takes.


def flatten_batch(batch: arrays.Batch, nesting: Nesting = USUAL) -> Columns:
    """The batch's columns, each of scalars or of lists of them. Those that are flat are not copied."""
    columns: Columns = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        is_plain = type(column) in _PLAIN_ARRAYS and not nesting.as_json
        for key, flat in [(name, column)] if is_plain else _flatten(name, _in_one_piece(column), 0, nesting):
            if key in columns:
                raise DataError(f"There are two columns named {key!r}. Rename one where the data is made.")
            columns[key] = flat
    if len(columns) > MAX_COLUMNS:
        raise DataError(f"There are more than {MAX_COLUMNS:,} columns, which is the limit.")
    return columns


def _in_one_piece(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    chunks = getattr(column, "chunks", [column]) or [pa.nulls(0, column.type)]
    return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)


def _flatten(name: str, array: pa.Array, depth: int, nesting: Nesting) -> Iterator[tuple[str, pa.Array]]:
    if (key := name_key(name)) in nesting.whole and not _is_flat(array.type) and array.type.num_fields:
        yield json_column(name), json_texts(plain_values(array, keeps_nulls=False))
        return
    if key in nesting.as_json:
        yield json_column(name), json_texts(plain_values(array))
    if key not in nesting.only_json:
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
        yield from _parts(name, arrays.map_entries(array), depth, nesting)
    elif isinstance(type, LIST_TYPES):
        if _is_flat(type.value_type) and not isinstance(type.value_type, pa.DictionaryType):
            yield name, array
            return
        lists, items = arrays.unnest(array)
        for key, flat in _parts(name, items, depth + 1, nesting):
            yield key, array if flat is items else lists.holding(flat)
    else:
        raise DataError(f"Column {name!r} has the type {type}, which has no form in an Example.")


def _is_flat(type: pa.DataType) -> bool:
    if isinstance(type, pa.DictionaryType):
        return _is_flat(type.value_type)
    is_wrapped = isinstance(type, pa.BaseExtensionType | pa.StructType) or type.id in PLAIN_FOR_VIEW
    return type.num_fields == 0 and not is_wrapped


class TooSparseError(DataError):
    """Some objects times their different keys come to more cells than the caller allows."""


class Place(NamedTuple):
    """Where in their rows some values lie. The rows themselves lie at depth 0."""

    faults: Faults  # Of the whole batch, by row. The columns are of use only if there are none.
    nesting: Nesting = USUAL
    most_cells: float = math.inf
    name: str = ""
    depth: int = 0
    lists: int = 0  # How many lie around the values.
    row_of: Callable[[int], int] = int  # By the index of a value.

    def member(self, key: str) -> "Place":
        return self._replace(name=f"{self.name}/{key}" if self.depth else key, depth=self.depth + 1)

    def items(self) -> "Place":
        return self._replace(depth=self.depth + 1, lists=self.lists + 1)

    def owned(self, owner_of: Callable[[int], int]) -> "Place":
        """For values that were taken out of those here, and so have other indices."""
        return self._replace(row_of=lambda index: self.row_of(owner_of(index)))

    def refuse(self, faults: Faults) -> Columns:
        """Notes the faults of these values for their rows, each of which keeps its first."""
        for index, fault in faults.items():
            self.faults.setdefault(self.row_of(index), fault)
        return {}

    def for_objects(self, objects: int, keys: int) -> Columns:
        """The column that stands for the objects themselves, if they need one. Too many keys are refused."""
        if keys > MAX_COLUMNS:
            raise DataError(too_many_keys(self.name))
        # In a list, this column gives the lengths for the keys that only other batches have.
        return {self.name: pa.nulls(objects)} if self.depth and (self.lists or not keys) else {}

    def joined(self, parts: Iterable[Columns]) -> Columns:
        """Columns may share a name where no row has a value in both."""
        columns: Columns = {}
        for name, column in itertools.chain.from_iterable(map(dict.items, parts)):
            before = columns.get(name)
            if before is None or pa.types.is_null(before.type):
                columns[name] = column
            elif not pa.types.is_null(column.type):
                fault = Fault("two values have this name once keys are joined with '/'", name)
                self.refuse(dict.fromkeys(np.flatnonzero(present(before) & present(column)).tolist(), fault))
                columns[name] = either(before, column)
        return columns


def too_many_keys(name: str = "") -> str:
    return (
        f"The objects{name and f' in {name!r}'} have more than {MAX_COLUMNS:,} different "
        f"keys, which is the limit on columns. {map_advice(name or 'NAME')}"
    )


def rows_from_dicts(
    dicts: Sequence[Any], blank: Rows | None = None, nesting: Nesting = USUAL, most_cells: float = math.inf
) -> Rows:
    """Rejects each row with a value that has no Arrow form. `blank` says where the rows came from."""
    rows = Rows({}, np.arange(len(dicts)), raw=lambda row: _as_text(dicts[row])) if blank is None else blank
    good = dicts
    while True:
        place = Place(_of_non_mappings(good), nesting, most_cells)
        columns = {} if place.faults else _of_mappings(good, place)
        if not place.faults:
            rejected = sorted(rows.rejected, key=lambda bad: bad.row)
            return replace(rows, columns=columns, rejected=rejected, raw=None if blank is None else blank.raw)
        # Begin again, so that the bad rows leave no trace in the columns' names and types.
        rows, good = rows.reject(place.faults), [row for i, row in enumerate(good) if i not in place.faults]


def _of_non_mappings(rows: Sequence[Any]) -> Faults:
    kinds = {kind for kind in set(map(type, rows)) if sort_of(kind) != "mapping"}
    others = (index for index, row in enumerate(rows if kinds else ()) if type(row) in kinds)
    return {index: Fault("expected a row of named values", found=_described(rows[index])) for index in others}


def _as_text(row: object) -> str:
    try:
        return excerpt(row, 10_000)
    except (RecursionError, ValueError):
        return f"<{type(row).__name__}>"


def _first_sort(kind: type) -> str | None:
    return next((sort for kinds, sort in _SORTS if issubclass(kind, kinds)), None)


sort_of: Callable[[type], str | None] = functools.cache(_first_sort)


def _described(value: Any) -> str:
    is_short = isinstance(value, str | float | None)
    return excerpt(value) if is_short else f"a value of type {type(value).__name__}"


def _of_key(values: Sequence[Any], place: Place) -> Columns:
    name, key, nesting = place.name, name_key(place.name), place.nesting
    is_whole = key in nesting.whole and any(isinstance(v, list | Mapping | np.ndarray) for v in values)
    columns = {} if is_whole or key in nesting.only_json else _of_values(values, place)
    if is_whole or key in nesting.as_json:
        try:
            columns[json_column(name)] = json_texts(values)
        except _REFUSED:
            failed = np.flatnonzero(attempted(json_text, values, _REFUSED)[1]).tolist()
            return place.refuse(dict.fromkeys(failed, Fault("the value cannot be written as JSON", name)))
    return columns


def _as_entries(value: Any) -> Any:
    """An object as a map's entries, unless it is the two lists of a map already."""
    if not isinstance(value, Mapping) or ("value" in value and isinstance(value.get("key", ""), list | None)):
        return value
    return [{"key": key, "value": member} for key, member in value.items()]


def _of_values(values: Sequence[Any], place: Place) -> Columns:
    if place.nesting.as_maps.get(name_key(place.name)) == place.lists:
        values = list(map(_as_entries, values))
    if type(values) is list and (plain := _kernel.plain_column(values)):
        return {place.name: arrays.from_bytes(_PLAIN_TYPES[plain[0]], len(values), plain[1:])}
    kinds = set(map(type, values)) - {NoneType}
    if np.ndarray in kinds and any(type(value) is np.ndarray and not value.ndim for value in values):
        values = [value[()] if type(value) is np.ndarray else value for value in values]
        kinds = set(map(type, values)) - {NoneType}
    if gaps := {kind for kind in kinds if kind.__name__ in ("NAType", "NaTType")}:  # Those of pandas.
        values, kinds = [None if type(value) in gaps else value for value in values], kinds - gaps
    sorts = sorted({sort_of(kind) for kind in kinds}, key=str)
    if len(sorts) < 2:
        return _of_one_sort(values, sorts[0], place) if sorts else {place.name: pa.nulls(len(values))}
    parts = []
    for sort in sorts:
        these = {kind for kind in kinds if sort_of(kind) == sort}
        parts.append(_of_one_sort([value if type(value) in these else None for value in values], sort, place))
    return place.joined(parts)


def _of_one_sort(values: Sequence[Any], sort: str | None, place: Place) -> Columns:
    given = (index for index, value in enumerate(values) if value is not None)
    if sort is None:
        fix = "Use numbers, text, bytes, dates and times, or lists and dicts of them."
        reason = "the value has no form in an Example"
        return place.refuse({i: Fault(reason, place.name, _described(values[i]), fix) for i in given})
    if sort not in ("mapping", "list"):
        return _of_scalars(values, sort, place)
    if place.depth > MAX_NESTING:
        reason = f"nested more than {MAX_NESTING} deep, which is the limit"
        return place.refuse(dict.fromkeys(given, Fault(reason, place.name.partition("/")[0])))
    return _of_lists(values, place) if sort == "list" else _of_mappings(values, place)


def _of_mappings(values: Sequence[Any], place: Place) -> Columns:
    mappings, name = [value or {} for value in values], place.name if place.depth else None
    alike = _kernel.transposed(tuple(mappings), len(mappings[0])) if mappings else None
    keys = list(mappings[0] if alike else dict.fromkeys(itertools.chain.from_iterable(mappings)))
    parts = [place.for_objects(len(values), len(keys))]
    if len(keys) * len(values) > place.most_cells:
        raise TooSparseError(
            f"{len(values):,} objects in {name!r} have {len(keys):,} different keys, which is past the "
            f"limit of {place.most_cells:,} for the two multiplied. {map_advice(name or 'NAME')}"
        )
    owners = {} if alike else _owners_if_sparse(mappings, len(keys))
    for number, key in enumerate(keys):
        if not isinstance(key, str) or not is_utf8(key):
            fault = Fault("a key must be valid text", name, excerpt(key))
            place.refuse({index: fault for index, mapping in enumerate(mappings) if key in mapping})
        elif found := owners.get(key):
            members = [mappings[index][key] for index in found]
            gathered = _of_key(members, place.member(key).owned(found.__getitem__))
            parts.append(_spread(gathered, found, len(values)))
        else:
            members = alike[number] if alike else [mapping.get(key) for mapping in mappings]
            parts.append(_of_key(members, place.member(key)))
    return place.joined(parts)


def _owners_if_sparse(mappings: list[Any], keys: int) -> dict[Any, list[int]]:
    """For each key, the indices of the mappings that have it."""
    owners = defaultdict(list)
    if keys >= _SPARSE and sum(map(len, mappings)) * _SPARSE <= keys * len(mappings):
        for index, mapping in enumerate(mappings):
            for key in mapping:
                owners[key].append(index)
    return owners


def _spread(columns: Columns, owners: Sequence[int], length: int) -> Columns:
    """Longer columns, which have these values at the indices of their owners and are otherwise null."""
    places = np.full(length, -1, np.int32)
    places[owners] = np.arange(len(owners))
    indices = pa.array(places, mask=places < 0)
    return {name: column.take(indices) for name, column in columns.items()}


def _of_lists(values: Sequence[Any], place: Place) -> Columns:
    given = [value for value in values if value is not None]
    missing = np.array([value is None for value in values]) if len(given) < len(values) else None
    lists = Lists.of_lengths([0 if value is None else len(value) for value in values], missing)
    if _are_like_vectors(given):
        return {place.name: lists.holding(pa.array(np.concatenate(given)))}
    items = _of_values(list(itertools.chain.from_iterable(given)), place.items().owned(lists.owner_of))
    return {name: lists.holding(column) for name, column in items.items()}


def _are_like_vectors(values: Sequence[Any]) -> bool:
    first = values[0]
    if type(first) is not np.ndarray or first.dtype not in (np.float32, np.float64, np.int32, np.int64):
        return False
    return all(type(each) is np.ndarray and each.ndim == 1 and each.dtype == first.dtype for each in values)


def _of_scalars(values: Sequence[Any], sort: str, place: Place) -> Columns:
    with suppress(*_REFUSED):
        return {place.name: _array(values, sort)}
    if sort == "int64":  # Those beyond int64 are kept as their digits, unless they have too many.
        large = {i: int(value) for i, value in enumerate(values) if not -(2**63) <= int(value or 0) < 2**63}
        if not (refused := [index for index, value in large.items() if value.bit_length() >= 4096]):
            digits = [str(large[index]) if index in large else None for index in range(len(values))]
            small = [None if index in large else value for index, value in enumerate(values)]
            return {place.name: either(_array(small, sort), pa.array(digits, pa.string()))}
    elif (failed := attempted(lambda value: _array([value], sort), values, _REFUSED)[1]).any():
        refused = np.flatnonzero(failed).tolist()
    else:  # Each has a form, but not the same one, as with times in different units.
        halves = range(len(values) // 2), range(len(values) // 2, len(values))
        parts = ((_of_scalars(values[half.start : half.stop], sort, place), half) for half in halves)
        return place.joined(_spread(part, half, len(values)) for part, half in parts)
    reason = "the text is not valid Unicode" if sort == "string" else "the value is out of range"
    return place.refuse({index: Fault(reason, place.name, _described(values[index])) for index in refused})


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
