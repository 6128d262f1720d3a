"""What the keys of serialized Examples hold, where there is no schema to say so."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from shardwright import _kernel
from shardwright.base import MAX_COLUMNS
from shardwright.base.vectors import Integers
from shardwright.errors import excerpt
from shardwright.example.decode import BadExampleError
from shardwright.records.payloads import Payloads
from shardwright.schema.model import Field
from shardwright.table import VARIABLE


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
        regular = serialize_features(_features_of(payload, row))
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
    """Protobuf passes over what it does not know, and so would read a part of another message."""
    from google.protobuf.message import DecodeError
    from google.protobuf.unknown_fields import UnknownFieldSet

    from shardwright.example.proto import Example

    try:
        example = Example.FromString(payload)
    except (DecodeError, UnicodeDecodeError):
        raise _not_an_example(payload, row) from None
    unknown: Any = UnknownFieldSet(example)
    if {(field.field_number, field.wire_type) for field in unknown} == {(2, 2)} and all(
        field.data[:1] in (b"", b"\n") for field in unknown
    ):
        raise BadExampleError("it is a tf.train.SequenceExample, and only tf.train.Example can be read", row)
    size = example.ByteSize()
    example.DiscardUnknownFields()
    if example.ByteSize() != size:
        raise _not_an_example(payload, row)
    return example.features.feature


def values_of_type(records: Payloads, key: str, dtype: str) -> Iterator[list[Any] | None]:
    """For a key whose kind differs between records: its list in each, where that is of this type."""
    kind = f"{Field(key, dtype).kind}_list"
    for row, payload in enumerate(records.payloads()):
        feature = _features_of(payload, row)[key]
        yield list(getattr(feature, kind).value) if feature.WhichOneof("kind") == kind else None


def _not_an_example(payload: bytes, row: int) -> BadExampleError:
    return BadExampleError(f"it is not a tf.train.Example, but starts with {excerpt(payload[:24])}", row)
