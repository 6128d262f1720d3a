"""What encoding, decoding and surveying Examples mean, on protobuf alone. The kernel must agree."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from shardwright.example.decode import NUMBER_TYPES, DecodedColumn, Holdings, add_keys
from shardwright.example.proto import Example
from shardwright.schema.model import Field
from shardwright.table import VARIABLE

_KINDS = ("bytes_list", "float_list", "int64_list")  # By their bits.


def as_field(content: bytes, tag: int = 0x0A) -> bytes:
    """The tag, which by default is a message's first, the length as a varint, and the content."""
    head, size = [tag], len(content)
    while size >= 0x80:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size]) + content


def serialize(example: Any) -> bytes:
    """With its keys in sorted order. Messages written one after another merge into one."""
    features, one = example.features.feature, type(example.features)
    return as_field(
        b"".join(one(feature={key: features[key]}).SerializeToString() for key in sorted(features))
    )


def decode_row(payload: bytes, fields: Sequence[Field]) -> dict[str, Any] | None:
    """None for a record that is no Example of these fields."""
    try:
        found = Example.FromString(payload).features.feature
        return {field.key: _value(field, found[field.key]) for field in fields}
    except (DecodeError, ValueError, struct.error):
        return None


def decode_columns(payloads: Sequence[bytes], fields: Sequence[Field]) -> list[DecodedColumn]:
    rows = [decode_row(payload, fields) for payload in payloads]
    return [_column(field, [row[field.key] for row in rows]) for field in fields]


def survey_keys(payloads: Sequence[bytes]) -> dict[str, Holdings] | None:
    """None unless each is an Example with nothing else in it."""
    keys = {}
    for payload in payloads:
        try:
            example = Example.FromString(payload)
        except (DecodeError, UnicodeDecodeError):
            return None
        size = example.ByteSize()
        example.DiscardUnknownFields()
        if example.ByteSize() != size:
            return None
        add_keys(keys, {key: _holdings(feature) for key, feature in example.features.feature.items()})
    return keys


def _value(field: Field, feature: Any) -> Any:
    if (kind := feature.WhichOneof("kind")) is None:
        return None
    values = list(getattr(feature, kind).value)
    if kind != f"{field.kind}_list" or (field.dtype == "float64" and len(values) > 1):
        raise ValueError
    if field.dtype == "float64":
        values = [double for value in values for (double,) in struct.iter_unpack("<d", value)]
    elif field.dtype == "string":
        values = [value.decode() for value in values]
    (length,) = field.shape or (1,)
    if length in (VARIABLE, len(values)):
        return values if field.shape else values[0]
    if values:
        raise ValueError
    return None


def _column(field: Field, cells: list[Any]) -> DecodedColumn:
    present, none = np.array([cell is not None for cell in cells]), np.empty(0, np.int64)
    if field.shape:
        row_offsets = _offsets([cell or () for cell in cells])
        values = [value for cell in cells for value in cell or ()]
    else:
        filler = {"string": "", "bytes": b""}.get(field.dtype, 0)
        row_offsets, values = none, [filler if cell is None else cell for cell in cells]
    if field.dtype in NUMBER_TYPES:
        return DecodedColumn(present, row_offsets, np.array(values, NUMBER_TYPES[field.dtype]), none)
    if field.dtype == "string":
        values = [value.encode() for value in values]
    return DecodedColumn(present, row_offsets, np.frombuffer(b"".join(values), np.uint8), _offsets(values))


def _offsets(items: list[Any]) -> np.ndarray:
    return np.cumsum([0, *map(len, items)], dtype=np.int64)


def _holdings(feature: Any) -> Holdings:
    if (kind := feature.WhichOneof("kind")) is None:
        return Holdings()
    values = getattr(feature, kind).value
    is_binary = kind == "bytes_list" and any(v.decode(errors="ignore").encode() != v for v in values)
    return Holdings(1 << _KINDS.index(kind), int(bool(values)), int(not values), len(values), is_binary)
