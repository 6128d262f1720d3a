"""Serialized Examples to dicts and columns.

The kernel decodes only the regular encoding, which all usual writers give. Protobuf judges any other record,
and either says what is wrong with it or rewrites it in that encoding.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwright import _kernel
from shardwright.errors import DatasetError, counted, excerpt
from shardwright.records.payloads import Payloads
from shardwright.schema.model import Field
from shardwright.table import VARIABLE

NUMBER_TYPES: dict[str, Any] = {"int64": np.int64, "float32": np.float32, "float64": np.float64}
_KERNEL_DTYPES = ("int64", "float32", "float64", "string", "bytes")
_KERNEL_SCALAR = -2

NO_CLASS = -1  # What TFDS stores for a row that has no label.


class BadExampleError(DatasetError):
    """A record that is not an Example of the schema. The message is a clause: readers add the place."""

    def __init__(self, problem: str, row: int = 0) -> None:
        super().__init__(problem)
        self.row = row  # Among those decoded together.


class DecodedColumn(NamedTuple):
    """One key of many records, laid out as Arrow does. A scalar has a zero or empty value in each gap."""

    present: NDArray[np.bool_]
    row_offsets: NDArray[np.int64]  # Of each row's values, for a list; else empty.
    values: NDArray[Any]  # Numbers, or the bytes of all strings.
    value_offsets: NDArray[np.int64]  # Of each string's bytes; else empty.


def check_labels(fields: Sequence[Field], columns: Sequence[DecodedColumn]) -> None:
    """Raises for the first record in which a label is the number of no class."""
    errors = []
    for field, column in zip(fields, columns, strict=True):
        if field.names and (wrong := (column.values < NO_CLASS) | (column.values >= len(field.names))).any():
            item, offsets = int(wrong.argmax()), column.row_offsets
            row = int(offsets.searchsorted(item, "right")) - 1 if len(offsets) else item
            classes = f"its classes are 0 to {len(field.names) - 1}"
            errors.append(BadExampleError(f"{field.key!r} holds {column.values[item]}, and {classes}", row))
    if errors:
        raise min(errors, key=lambda error: error.row)


class Mask(NamedTuple):
    key: str  # Under which a row says whether the value is there.
    filler: Any


class Decoder:
    """Decodes the keys of `fields`, and passes over the others. `masks` are for rows."""

    def __init__(self, fields: Sequence[Field], masks: Mapping[str, Mask] | None = None) -> None:
        self.fields = tuple(fields)
        self._masks = masks or {}
        self._blank = dict.fromkeys(field.key for field in fields)
        for key, mask in self._masks.items():
            self._blank |= {key: mask.filler, mask.key: False}
        self._plan = _kernel.decode_plan(tuple(map(self._describe, fields)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Decoder, (self.fields, self._masks)

    def row(self, payload: bytes) -> dict[str, Any]:
        """Every key. A gap holds None, or its mask's filler."""
        row = _kernel.decode_row(self._plan, self._blank, payload)
        if row is None:
            row = _kernel.decode_row(self._plan, self._blank, _rewritten(payload, self.fields))
        assert row is not None
        return row

    def rows_of(self, records: Payloads) -> Iterator[dict[str, Any]]:
        for row, payload in enumerate(records.payloads()):
            try:
                yield self.row(payload)
            except BadExampleError as error:
                raise records.error(row, error) from None

    def columns_of(self, records: Payloads) -> list[DecodedColumn]:
        try:
            return self.columns(records.buffers, records.places)
        except BadExampleError as error:
            raise records.error(error.row, error) from None

    def columns(self, buffers: tuple[bytes, ...], places: NDArray[np.int64]) -> list[DecodedColumn]:
        """Each row of `places` holds the number of a buffer, and a payload's start and end in it."""
        parts = _kernel.decode_columns(self._plan, buffers, np.ascontiguousarray(places))
        if parts is None:
            found = enumerate(buffers[buffer][start:end] for buffer, start, end in places.tolist())
            regular = tuple(_rewritten(payload, self.fields, row) for row, payload in found)
            places = np.array([(row, 0, len(payload)) for row, payload in enumerate(regular)], np.int64)
            parts = _kernel.decode_columns(self._plan, regular, places)
        if parts is None:
            raise MemoryError
        return [_as_column(field, *parts[4 * i : 4 * i + 4]) for i, field in enumerate(self.fields)]

    def _describe(self, field: Field) -> tuple[str, int, int, str | None]:
        length, mask = field.shape[0] if field.shape else _KERNEL_SCALAR, self._masks.get(field.key)
        return field.key, _KERNEL_DTYPES.index(field.dtype), length, mask.key if mask else None


def string_objects(column: DecodedColumn, as_text: bool) -> NDArray[np.object_]:
    objects = np.empty(len(column.value_offsets) - 1, object)
    _kernel.fill_strings(objects, column.values, column.value_offsets, as_text)
    return objects


def string_crcs(column: DecodedColumn) -> NDArray[np.uint32]:
    return np.frombuffer(_kernel.string_crcs(column.values, column.value_offsets), np.uint32)


def _as_column(
    field: Field, present: bytes, row_offsets: bytes, values: bytes, value_offsets: bytes
) -> DecodedColumn:
    return DecodedColumn(
        np.frombuffer(present, np.bool_),
        np.frombuffer(row_offsets, np.int64),
        np.frombuffer(values, NUMBER_TYPES.get(field.dtype, np.uint8)),
        np.frombuffer(value_offsets, np.int64),
    )


def _rewritten(payload: bytes, fields: Sequence[Field], row: int = 0) -> bytes:
    """The record's values for these fields, in the regular encoding."""
    from google.protobuf.message import DecodeError

    from shardwright.example.proto import Example, serialize_features

    try:
        example = Example.FromString(payload)
    except (DecodeError, UnicodeDecodeError):
        raise BadExampleError("it is not a tf.train.Example", row) from None
    example.DiscardUnknownFields()
    features, kept = example.features.feature, {}
    for field in fields:
        try:
            if _has_value(field, features[field.key]):
                kept[field.key] = features[field.key]
        except ValueError as problem:
            raise BadExampleError(f"{field.key!r} {problem}", row) from None
    return serialize_features(kept)


def _has_value(field: Field, feature: Any) -> bool:
    """Raises ValueError where it is neither a value of the field nor a gap."""
    if (kind := feature.WhichOneof("kind")) is None:
        return False
    if kind != f"{field.kind}_list":
        raise ValueError(f"holds a list of {kind.removesuffix('_list')}, where the schema says {field.dtype}")
    values = getattr(feature, kind).value
    count, (length,) = len(values), field.shape or (1,)
    if field.dtype == "float64":
        count, rest = divmod(sum(map(len, values)), 8)
        if rest or len(values) > 1:
            raise ValueError("does not hold the bytes of float64 values")
    elif field.dtype == "string":
        for value in itertools.filterfalse(_kernel.is_utf8, values):
            raise ValueError(f"holds {excerpt(value)}, which is not UTF-8")
    if count and length not in (VARIABLE, count):
        raise ValueError(f"holds {counted(count, 'value')}, where the schema says {length}")
    return length in (VARIABLE, count)  # TFX writes a gap as an empty list.
