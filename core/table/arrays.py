"""Arrow types in the schema's terms, their plainest forms, and lists taken apart and put together again."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base.vectors import Integers
from shardwright.table import VARIABLE

Mask = npt.NDArray[np.bool_]

ARROW_TYPES = {
    "int64": pa.int64(),
    "float32": pa.float32(),
    "float64": pa.float64(),
    "bool": pa.bool_(),
    "string": pa.string(),
    "bytes": pa.binary(),
    "timestamp": pa.timestamp("us", "UTC"),
    "date": pa.date32(),
    "time": pa.time64("us"),
    "duration": pa.duration("us"),
    "label": pa.int64(),
    "json": pa.string(),
}

_KINDS = {
    None: [pa.types.is_null],
    "int64": [pa.types.is_integer, lambda type: pa.types.is_decimal(type) and type.scale <= 0],
    "float32": [pa.types.is_floating, pa.types.is_decimal],
    "bool": [pa.types.is_boolean],
    "string": [pa.types.is_string, pa.types.is_large_string],
    "bytes": [pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary],
    "timestamp": [pa.types.is_timestamp],
    "date": [pa.types.is_date],
    "time": [pa.types.is_time],
    "duration": [pa.types.is_duration, pa.month_day_nano_interval().equals],
}
LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
Batch: TypeAlias = pa.RecordBatch | pa.Table

PLAIN_FOR_VIEW = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}
_BYTES = {
    pa.string().id: pa.binary(),
    pa.large_string().id: pa.large_binary(),
    pa.string_view().id: pa.binary_view(),
}


class ValueType(NamedTuple):
    kind: str | None  # A feature type; None for nulls; Arrow's own name where no feature type fits.
    shape: tuple[int, ...] = ()


@functools.lru_cache(maxsize=4096)
def value_types(type: pa.DataType) -> frozenset[ValueType]:
    """What a flat column holds. There are several where it is a union of values from JSON or Python."""
    if isinstance(type, LIST_TYPES):
        length = getattr(type, "list_size", 0) or VARIABLE
        return frozenset(ValueType(kind, (length, *shape)) for kind, shape in value_types(type.value_type))
    if isinstance(type, pa.UnionType):
        return frozenset(found for member in type for found in value_types(member.type))
    return frozenset([ValueType(kind_of(type))])


def kind_of(type: pa.DataType) -> str | None:
    if isinstance(type, pa.DictionaryType):
        return kind_of(type.value_type)
    return next((kind for kind, tests in _KINDS.items() for fits in tests if fits(type)), str(type))


def scalar_type(type: pa.DataType) -> pa.DataType:
    """What lies inside all the lists of a flat column."""
    return scalar_type(type.value_type) if isinstance(type, LIST_TYPES) else type


def typed_as(kind: str, depth: int = 0) -> pa.DataType:
    return ARROW_TYPES[kind] if depth == 0 else pa.list_(typed_as(kind, depth - 1))


def decoded(array: pa.Array) -> pa.Array:
    return array.dictionary_decode() if isinstance(array, pa.DictionaryArray) else array


def map_entries(maps: pa.MapArray) -> pa.Array:
    """Each map as a list of structs of `key` and `value`."""
    entry = pa.struct([maps.type.key_field.with_name("key"), maps.type.item_field.with_name("value")])
    return maps.view(pa.list_(pa.field("entry", entry, nullable=False)))


def to_mask(flags: pa.Array) -> Mask:
    """A boolean array as NumPy's, where null is false. NumPy unpacks bits many times faster than Arrow."""
    if not len(flags):
        return np.empty(0, bool)
    flags = flags if isinstance(flags, pa.BooleanArray) else flags.cast(pa.bool_())
    flags = pc.and_kleene(flags, flags.is_valid()) if flags.null_count else flags
    start, skipped = divmod(flags.offset, 8)
    packed = np.frombuffer(flags.buffers()[1], np.uint8, offset=start)
    return np.unpackbits(packed, count=skipped + len(flags), bitorder="little")[skipped:].view(bool)


def present(array: pa.Array) -> Mask:
    if isinstance(array, pa.UnionArray):
        mask: Mask = np.any([present(member) for member in members(array)], axis=0)
        return mask
    return to_mask(array.is_valid()) if array.null_count else np.ones(len(array), bool)


def members(union: pa.UnionArray) -> list[pa.Array]:
    """The arrays of a union made by `either`. At each position, at most one of them has a value."""
    return [union.field(index) for index in range(union.type.num_fields)]


def either(first: pa.Array, second: pa.Array) -> pa.Array:
    """One column from two of any types, each of which is null wherever the other has a value."""
    return pa.UnionArray.from_sparse(pa.array(present(second).astype(np.int8)), [first, second])


def values_of(array: pa.Array) -> npt.NDArray[Any]:
    """The numbers of an array, with zero for null."""
    numbers: npt.NDArray[Any] = (array.fill_null(0) if array.null_count else array).to_numpy()
    return numbers


def with_gaps_of(array: pa.Array, numbers: npt.NDArray[Any], type: pa.DataType | None = None) -> pa.Array:
    """The numbers, which must be contiguous, with nulls where the array has them."""
    valid = np.packbits(present(array), bitorder="little") if array.null_count else None
    kind = pa.from_numpy_dtype(numbers.dtype) if type is None else type
    return from_bytes(kind, len(array), [valid, numbers], array.null_count)


def from_bytes(type: pa.DataType, length: int, data: Sequence[Any], nulls: int = -1, **more: Any) -> pa.Array:
    """An array around validity, values and text, as far as its type has them. They are not copied."""
    buffers = [pa.py_buffer(data[0]) if nulls else None, *map(pa.py_buffer, data[1 : type.num_buffers])]
    return pa.Array.from_buffers(type, length, buffers, nulls, **more)


def without(array: pa.Array, unwanted: Mask) -> pa.Array:
    """The array with nulls at these positions."""
    return array.take(pa.array(np.arange(len(array)), mask=unwanted)) if unwanted.any() else array


class Lists(NamedTuple):
    """One level of a list column. A null list has no items."""

    offsets: Integers
    missing: Mask | None = None

    @classmethod
    def of_lengths(cls, lengths: Sequence[int] | Integers, missing: Mask | None = None) -> "Lists":
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        return cls(offsets, missing)

    @property
    def lengths(self) -> Integers:
        return self.offsets[1:] - self.offsets[:-1]

    def holding(self, items: pa.Array) -> pa.Array:
        mask = None if self.missing is None else pa.array(self.missing)
        if self.offsets[-1] < 2**31:
            return pa.ListArray.from_arrays(self.offsets.astype(np.int32), items, mask=mask)
        return pa.LargeListArray.from_arrays(self.offsets, items, mask=mask)

    def owner_of(self, item: int) -> int:
        return int(np.searchsorted(self.offsets, item, side="right")) - 1

    def keeping(self, items: Mask) -> "Lists":
        return Lists(Lists.of_lengths(items.astype(np.int64)).offsets[self.offsets], self.missing)


def with_scalars(column: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """A flat column with its scalars changed, however deep in lists they lie."""
    if not isinstance(column.type, LIST_TYPES):
        return change(column)
    lists, items = unnest(column)
    return lists.holding(with_scalars(items, change))


def unnest(array: pa.Array) -> tuple[Lists, pa.Array]:
    """A list column's outer level, and its items."""
    if not array.null_count and len(array) and isinstance(array, pa.ListArray | pa.LargeListArray):
        offsets = array.offsets.to_numpy().astype(np.int64)
        return Lists(offsets - offsets[0]), array.values[offsets[0] : offsets[-1]]
    missing = ~present(array) if array.null_count else None
    return Lists.of_lengths(values_of(pc.list_value_length(array)), missing), array.flatten()


def without_views(batch: Batch) -> Batch:
    """Arrow has few functions for views, and a slice of them holds on to all their bytes."""
    return _cast(batch, lambda type: PLAIN_FOR_VIEW.get(type.id, type))


def without_dictionaries(batch: Batch) -> Batch:
    return _cast(without_views(batch), lambda type: type.value_type if pa.types.is_dictionary(type) else type)


def in_one_table(batches: Sequence[pa.RecordBatch]) -> pa.Table:
    """A table with each column in one piece. Dictionaries that cannot be joined are decoded."""
    try:
        return pa.Table.from_batches(list(map(without_views, batches))).combine_chunks()
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return pa.Table.from_batches(list(map(without_dictionaries, batches))).combine_chunks()


def in_one_batch(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    whole = pa.Table.from_batches(batches).combine_chunks()
    (batch,) = whole.to_batches() if len(whole) else batches[:1]
    return batch


def text_as_bytes(column: pa.Array) -> pa.Array:
    return column.view(_retyped(column.type, lambda type: _BYTES.get(type.id, type)))


def _cast(batch: Batch, change: Callable[[pa.DataType], pa.DataType]) -> Batch:
    types, names = batch.schema.types, batch.schema.names
    changed = [_retyped(type, change) for type in types]
    return batch if changed == types else batch.cast(pa.schema(zip(names, changed, strict=True)))


def _retyped(type: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    inner = functools.partial(_retyped, change=change)
    if isinstance(type, pa.DictionaryType):
        return change(pa.dictionary(type.index_type, inner(type.value_type), type.ordered))
    if not type.num_fields:
        return change(type)
    if isinstance(type, pa.MapType):
        key, item = (field.with_type(inner(field.type)) for field in (type.key_field, type.item_field))
        return pa.map_(key, item, type.keys_sorted)
    if isinstance(type, pa.StructType):
        return pa.struct([field.with_type(inner(field.type)) for field in type])
    if isinstance(type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        item = type.value_field.with_type(inner(type.value_type))
        is_large = isinstance(type, pa.LargeListType)
        return pa.large_list(item) if is_large else pa.list_(item, getattr(type, "list_size", -1))
    return type
