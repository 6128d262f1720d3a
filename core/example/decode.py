"""Serialized Examples to dicts and columns. The kernel takes the regular ones, and protobuf the rest."""

import struct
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
_NO_OFFSETS = np.empty(0, np.int64)

NO_CLASS = -1  # What TFDS stores for a row that has no label.


class BadExampleError(DatasetError):
    """A record that is not an Example of the schema. The message is a clause: readers add the place."""

    row = 0  # Among those decoded together.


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
            error = BadExampleError(
                f"{field.key!r} holds {column.values[item]}, and its classes are 0 to {len(field.names) - 1}"
            )
            error.row = int(offsets.searchsorted(item, "right")) - 1 if len(offsets) else item
            errors.append(error)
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
            values = decode_row(payload, self.fields)
            found = {key: value for key, value in values.items() if value is not None}
            return self._blank | found | {mask.key: key in found for key, mask in self._masks.items()}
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
        places = np.ascontiguousarray(places)
        parts = _kernel.decode_columns(self._plan, buffers, places)
        if parts is not None:
            columns = [_as_column(field, *parts[4 * i : 4 * i + 4]) for i, field in enumerate(self.fields)]
            if all(map(_has_valid_text, self.fields, columns)):
                return columns
        rows = []
        for number, (buffer, start, end) in enumerate(places.tolist()):
            try:
                rows.append(decode_row(buffers[buffer][start:end], self.fields))
            except BadExampleError as error:
                error.row = number
                raise
        return [_gather(field, [row[field.key] for row in rows]) for field in self.fields]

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
        np.frombuffer(row_offsets, np.int64) if row_offsets else _NO_OFFSETS,
        np.frombuffer(values, NUMBER_TYPES.get(field.dtype, np.uint8)),
        np.frombuffer(value_offsets, np.int64) if value_offsets else _NO_OFFSETS,
    )


def _has_valid_text(field: Field, column: DecodedColumn) -> bool:
    if field.dtype != "string" or (data := column.values.tobytes()).isascii():
        return True
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    first_bytes = column.values[column.value_offsets[column.value_offsets < len(data)]]
    return not np.any(first_bytes & 0xC0 == 0x80)  # No value starts inside a character.


def _gather(field: Field, cells: list[Any]) -> DecodedColumn:
    present = np.array([cell is not None for cell in cells], np.bool_)
    row_offsets = _NO_OFFSETS
    if field.shape:
        row_offsets = _offsets([cell or () for cell in cells])
        values = [value for cell in cells for value in cell or ()]
    else:
        filler = {"string": "", "bytes": b""}.get(field.dtype, 0)
        values = [filler if cell is None else cell for cell in cells]
    if field.dtype in NUMBER_TYPES:
        return DecodedColumn(present, row_offsets, np.array(values, NUMBER_TYPES[field.dtype]), _NO_OFFSETS)
    if field.dtype == "string":
        values = [value.encode() for value in values]
    return DecodedColumn(present, row_offsets, np.frombuffer(b"".join(values), np.uint8), _offsets(values))


def _offsets(items: list[Any]) -> NDArray[np.int64]:
    return np.cumsum([0, *map(len, items)], dtype=np.int64)


def decode_row(payload: bytes, fields: Sequence[Field]) -> dict[str, Any]:
    """What decoding means, on protobuf. The kernel must agree with it."""
    from google.protobuf.message import DecodeError

    from shardwright.example.proto import Example

    try:
        found = Example.FromString(payload).features.feature
    except (DecodeError, UnicodeDecodeError):
        raise BadExampleError("it is not a tf.train.Example") from None
    return {field.key: _value(field, found[field.key]) if field.key in found else None for field in fields}


def _value(field: Field, feature: Any) -> Any:
    kind = feature.WhichOneof("kind")
    if kind is None:
        return None
    if kind != f"{field.kind}_list":
        raise _unlike_schema(field, f"a list of {kind.removesuffix('_list')}", field.dtype)
    values = list(getattr(feature, kind).value)
    if field.dtype == "float64":
        values = _doubles(field, values)
    elif field.dtype == "string":
        values = [_text(field, value) for value in values]
    (length,) = field.shape or (1,)
    if length in (VARIABLE, len(values)):
        return values if field.shape else values[0]
    if not values:  # How TFX writes a gap.
        return None
    raise _unlike_schema(field, counted(len(values), "value"), length)


def _unlike_schema(field: Field, found: str, expected: object) -> BadExampleError:
    return BadExampleError(f"{field.key!r} holds {found}, where the schema says {expected}")


def _doubles(field: Field, values: list[bytes]) -> list[float]:
    if len(values) > 1 or any(len(value) % 8 for value in values):
        raise BadExampleError(f"{field.key!r} does not hold the bytes of float64 values")
    return [double for value in values for (double,) in struct.iter_unpack("<d", value)]


def _text(field: Field, value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise BadExampleError(f"{field.key!r} holds {excerpt(value)}, which is not UTF-8") from None
