"""Arrow's several forms of one column brought to a plain one, however deep they lie."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import pyarrow as pa

Batch: TypeAlias = pa.RecordBatch | pa.Table

PLAIN_FOR_VIEW = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}
_BYTES = {
    pa.string().id: pa.binary(),
    pa.large_string().id: pa.large_binary(),
    pa.string_view().id: pa.binary_view(),
}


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


def text_as_bytes(column: pa.Array) -> pa.Array:
    return column.view(_retyped(column.type, lambda type: _BYTES.get(type.id, type)))


def _cast(batch: Batch, change: Callable[[pa.DataType], pa.DataType]) -> Batch:
    types = batch.schema.types
    changed = [_retyped(type, change) for type in types]
    if changed == types:
        return batch
    columns = [column.cast(type) for column, type in zip(batch.columns, changed, strict=True)]
    return type(batch).from_arrays(columns, batch.schema.names)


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
