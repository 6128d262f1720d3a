"""Decoded records as Arrow arrays: each key as it is stored, or each feature with its own type again."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from shardwright.base.vectors import Integers
from shardwright.errors import Notices
from shardwright.example.decode import NO_CLASS, DecodedColumn, Decoder
from shardwright.records.frames import Payloads
from shardwright.schema.model import Feature, Field
from shardwright.table.arrays import ARROW_TYPES, Lists, from_bytes
from shardwright.table.logical import type_refusal

_TYPES = ARROW_TYPES | {"string": pa.large_string(), "bytes": pa.large_binary()}
_MICROSECONDS_IN_A_DAY = 86_400 * 10**6
_BOUNDS = {"bool": (0, 1), "date": (-(2**31), 2**31 - 1), "time": (0, _MICROSECONDS_IN_A_DAY - 1)}
_BOUNDS["uint64"] = (0, 2**63 - 1)  # TFDS stores a larger one as the negative int64 with the same bits.


def arrow_schema(fields: Sequence[Field]) -> pa.Schema:
    return pa.schema((f.key, pa.large_list(_TYPES[f.dtype]) if f.shape else _TYPES[f.dtype]) for f in fields)


def arrow_array(field: Field, column: DecodedColumn) -> pa.Array:
    rows, kind = len(column.present), _TYPES[field.dtype]
    gaps = rows - int(np.count_nonzero(column.present))
    validity = np.packbits(column.present, bitorder="little") if gaps else None
    data = [column.value_offsets, column.values] if field.dtype in ("string", "bytes") else [column.values]
    if not field.shape:
        return from_bytes(kind, rows, [validity, *data], gaps)
    items = from_bytes(kind, int(column.row_offsets[-1]), [None, *data], 0)
    return from_bytes(pa.large_list(kind), rows, [validity, column.row_offsets], gaps, children=[items])


def stored_batches(fields: Sequence[Field], batches: Iterable[Payloads]) -> pa.RecordBatchReader:
    schema, decoded = arrow_schema(fields), map(Decoder(fields).columns_of, batches)
    arrays = (list(map(arrow_array, fields, columns)) for columns in decoded)
    return pa.RecordBatchReader.from_batches(schema, (pa.record_batch(a, schema=schema) for a in arrays))


def plain_features_of(feature: Feature) -> list[Feature]:
    """The feature itself, or a plain one for each key of an image, of boxes or of weighted values."""
    if feature.type not in ("image", "boxes") and feature.weight_separator is None:
        return [feature]
    parts = [Feature(field.key, field.dtype, field.shape) for field in feature.fields()]
    if feature.weight_separator is not None:
        parts[0] = replace(parts[0], type=feature.type, names=feature.names)
    return parts


def arrow_type(column: Feature) -> pa.DataType:
    type = pa.dictionary(pa.int32(), pa.string()) if column.names else ARROW_TYPES[column.type]
    for _ in column.shape:
        type = pa.list_(type)
    return type


class TypedDecoder:
    """Gives an array for each of `columns`, which come from `plain_features_of`."""

    def __init__(self, columns: Sequence[Feature], notices: Notices) -> None:
        for column in columns:
            if column.logical_type and column.logical_type not in _BOUNDS:
                raise type_refusal(column.name, column.logical_type)
        self.schema = pa.schema((column.name, arrow_type(column)) for column in columns)
        self._columns, self._notices = columns, notices
        self._decoder = Decoder([field for column in columns for field in column.fields()])
        self._classes = {each.name: pa.array(each.names, pa.string()) for each in columns if each.names}

    def arrays(self, records: Payloads) -> dict[str, pa.Array]:
        keys = zip(self._decoder.fields, self._decoder.columns_of(records), strict=True)
        return {column.name: self._array(column, keys, records) for column in self._columns}

    def _array(
        self, column: Feature, keys: Iterator[tuple[Field, DecodedColumn]], records: Payloads
    ) -> pa.Array:
        field, stored = next(keys)
        items = self._scalars(column, field, stored, records)
        if not column.shape:
            return items
        for _, lengths in reversed([next(keys) for _ in column.shape[1:]]):
            lists = Lists.of_lengths(lengths.values)
            wrong = lists.offsets[lengths.row_offsets[1:]] != stored.row_offsets[1:]
            wrong[_rows_of(lengths, np.flatnonzero(lengths.values < 0))] = True
            if wrong.any():
                raise records.error(int(wrong.argmax()), f"the lengths of {column.name!r} do not add up")
            items, stored = lists.holding(items), lengths
        return Lists(stored.row_offsets, None if stored.present.all() else ~stored.present).holding(items)

    def _scalars(self, column: Feature, field: Field, stored: DecodedColumn, records: Payloads) -> pa.Array:
        _check_bounds(column, stored, records)
        if column.names:
            if (gaps := stored.values == NO_CLASS).any():
                self._notices.add(f"The label {column.name!r} is -1 in some records, which means missing.")
            gaps = gaps if column.shape else gaps | ~stored.present
            indices = pa.array(stored.values.astype(np.int32), mask=gaps)
            return pa.DictionaryArray.from_arrays(indices, self._classes[column.name], safe=False)
        values = arrow_array(field, stored)
        values = values.values if field.shape else values
        return (values.cast(pa.int32()) if column.type == "date" else values).cast(ARROW_TYPES[column.type])


def _rows_of(stored: DecodedColumn, items: Integers) -> Integers:
    return stored.row_offsets.searchsorted(items, "right") - 1 if len(stored.row_offsets) else items


def _check_bounds(column: Feature, stored: DecodedColumn, records: Payloads) -> None:
    classes = len(column.names)
    bounds = (NO_CLASS, classes - 1) if classes else _BOUNDS.get(column.logical_type or column.type)
    if bounds and len(outside := np.flatnonzero((stored.values < bounds[0]) | (stored.values > bounds[1]))):
        value = int(stored.values[outside[0]])
        what = f"one of its {classes:,} classes" if classes else f"a {column.type}"
        found = f"{value}, which is not {what}"
        if column.logical_type:
            found = f"the uint64 {value % 2**64}, beyond any int64"
        raise records.error(int(_rows_of(stored, outside)[0]), f"{column.name!r} holds {found}")
