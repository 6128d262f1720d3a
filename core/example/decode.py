"""Serialized Examples to dicts and columns, and what their keys hold where there is no schema to say so.

The kernel decodes only the regular encoding, which all usual writers give. Protobuf judges any other record,
and either says what is wrong with it or rewrites it in that encoding.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwright import _kernel
from shardwright.base import MAX_COLUMNS
from shardwright.base.vectors import Integers
from shardwright.errors import DatasetError, counted, excerpt
from shardwright.records.frames import Payloads
from shardwright.schema.model import Field
from shardwright.table import VARIABLE

NUMBER_TYPES: dict[str, Any] = {"int64": np.int64, "float32": np.float32, "float64": np.float64}
_KERNEL_DTYPES = ("int64", "float32", "float64", "string", "bytes")
_KERNEL_SCALAR = -2
_SEQUENCE = "it is a tf.train.SequenceExample, and only tf.train.Example can be read"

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
        return [_as_column(field, parts[4 * i : 4 * i + 4]) for i, field in enumerate(self.fields)]

    def _describe(self, field: Field) -> tuple[str, int, int, str | None]:
        length, mask = field.shape[0] if field.shape else _KERNEL_SCALAR, self._masks.get(field.key)
        return field.key, _KERNEL_DTYPES.index(field.dtype), length, mask.key if mask else None


def string_objects(column: DecodedColumn, as_text: bool) -> NDArray[np.object_]:
    objects = np.empty(len(column.value_offsets) - 1, object)
    _kernel.fill_strings(objects, column.values, column.value_offsets, as_text)
    return objects


def string_crcs(column: DecodedColumn) -> NDArray[np.uint32]:
    return np.frombuffer(_kernel.string_crcs(column.values, column.value_offsets), np.uint32)


def _as_column(field: Field, parts: Sequence[bytes]) -> DecodedColumn:
    types = (np.bool_, np.int64, NUMBER_TYPES.get(field.dtype, np.uint8), np.int64)
    return DecodedColumn._make(map(np.frombuffer, parts, types))


def _rewritten(payload: bytes, fields: Sequence[Field], row: int = 0) -> bytes:
    """The record's values for these fields, in the regular encoding."""
    from shardwright.example.proto import serialize_features

    features, kept = _features_of(payload, row), {}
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


class Holdings(NamedTuple):
    """Of one key, in some records."""

    kinds: int = 0  # A bit for each of bytes, float and int64.
    filled: int = 0  # Records in which it has values.
    empty: int = 0  # Records in which it has a list of none.
    longest: int = 0
    is_binary: bool = False  # Whether some value is not UTF-8.

    def merge(self, other: "Holdings") -> "Holdings":
        return Holdings(
            self.kinds | other.kinds,
            self.filled + other.filled,
            self.empty + other.empty,
            max(self.longest, other.longest),
            self.is_binary or other.is_binary,
        )

    @property
    def dtypes(self) -> list[str]:
        names = ("bytes" if self.is_binary else "string", "float32", "int64")
        return [name for bit, name in enumerate(names) if self.kinds >> bit & 1]

    @property
    def shape(self) -> tuple[int, ...]:
        """An empty list is a value, which a scalar would lose."""
        return (VARIABLE,) if self.empty or self.longest > 1 else ()

    def field(self, key: str) -> Field:
        """For a key of one kind, or of none."""
        (dtype,) = self.dtypes or ["string"]
        return Field(key, dtype, self.shape)


def add_keys(keys: dict[str, Holdings], more: Mapping[str, Holdings]) -> None:
    for key, found in more.items():
        keys[key] = keys[key].merge(found) if key in keys else found


def survey_keys(keys: dict[str, Holdings], records: Payloads) -> None:
    """Add what the records of one stretch hold. Anything but a whole Example raises `BadExampleError`."""
    (data,) = records.buffers
    found = _surveyed(data, records.places)
    if found is not None and len(keys.keys() | found.keys()) <= MAX_COLUMNS:
        add_keys(keys, found)
        return
    from shardwright.example.proto import serialize_features

    for row, payload in enumerate(records.payloads()):
        regular = serialize_features(_features_of_whole_example(payload, row))
        if (found := _surveyed(regular, np.array([0, 0, len(regular)], np.int64))) is None:
            raise MemoryError
        add_keys(keys, found)
        if len(keys) > MAX_COLUMNS:
            problem = f"with it the records have over {MAX_COLUMNS:,} keys, which is the limit"
            raise BadExampleError(problem, row)


def _surveyed(data: bytes, places: Integers) -> dict[str, Holdings] | None:
    """None unless all the records have the regular encoding."""
    found = _kernel.survey_keys(data, places)
    return None if found is None else {key: Holdings._make(held) for key, *held in found}


def _features_of(payload: bytes, row: int) -> Any:
    """Protobuf passes over what it does not know, so this also reads parts of other messages."""
    from shardwright.example.proto import parse_example

    if (example := parse_example(payload)) is None:
        raise BadExampleError("it is not a tf.train.Example", row)
    example.DiscardUnknownFields()
    return example.features.feature


def _features_of_whole_example(payload: bytes, row: int) -> Any:
    from google.protobuf.unknown_fields import UnknownFieldSet

    from shardwright.example.proto import parse_example

    if (example := parse_example(payload)) is not None:
        unknown: Any = UnknownFieldSet(example)
        kinds = {(field.field_number, field.wire_type) for field in unknown}
        if kinds == {(2, 2)} and all(field.data[:1] in (b"", b"\n") for field in unknown):
            raise BadExampleError(_SEQUENCE, row)
        size = example.ByteSize()
        example.DiscardUnknownFields()
        if example.ByteSize() == size:
            return example.features.feature
    raise BadExampleError(f"it is not a tf.train.Example, but starts with {excerpt(payload[:24])}", row)


def values_of_type(records: Payloads, key: str, dtype: str) -> Iterator[list[Any] | None]:
    """For a key whose kind differs between records: its list in each, where that is of this type."""
    kind = f"{Field(key, dtype).kind}_list"
    for row, payload in enumerate(records.payloads()):
        feature = _features_of(payload, row)[key]
        yield list(getattr(feature, kind).value) if feature.WhichOneof("kind") == kind else None
