"""Logical types, such as intervals. An unknown one is refused, since its stored parts would mislead."""

import re
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.errors import DataError
from shardwright.table.arrays import Mask, present

EXTENSION = b"ARROW:extension:name"
INTERVAL = pa.month_day_nano_interval()
_IN_ARROW = np.dtype([("months", "<i4"), ("days", "<i4"), ("nanoseconds", "<i8")])
_IN_PARQUET = np.dtype([("months", "<i4"), ("days", "<i4"), ("milliseconds", "<u4")])

# The stored form of each of these is a value in its own right: a document, a tensor's numbers or two bounds.
_KNOWN = re.compile(
    r"arrow\.(bool8|json|uuid|(fixed|variable)_shape_tensor)|geoarrow\.(wkb|wkt)|pandas\.interval"
    r"|ray\.data\.arrow_tensor|datasets\.features\.|google:sqlType:(datetime|geography|json)"
)


def unknown_type(field: pa.Field) -> str | None:
    """The name of the first unknown type in the field, at any depth."""
    type, metadata = field.type, field.metadata or {}
    if b"encrypt" in metadata:
        return "encrypted"  # ORC gives a reader that has no key a mask in place of the values.
    # An extension that no library has registered shows only in the metadata.
    name = getattr(type, "extension_name", metadata.get(EXTENSION, b"").decode(errors="replace"))
    if name and not _KNOWN.match(name):
        return f"{type.vendor_name} {type.type_name}" if isinstance(type, pa.OpaqueType) else str(name)
    if isinstance(type, pa.BaseExtensionType | pa.DictionaryType):
        inner = type.value_type if isinstance(type, pa.DictionaryType) else type.storage_type
        return unknown_type(pa.field("", inner))
    if isinstance(type, pa.UnionType) or str(type) in ("day_time_interval", "month_interval"):
        return str(type)
    return next(filter(None, (unknown_type(type.field(index)) for index in range(type.num_fields))), None)


def unknown_types(schema: pa.Schema) -> dict[str, str]:
    return {field.name: type for field in schema if (type := unknown_type(field))}


def check_known(schema: pa.Schema) -> None:
    """Refuses a batch from the user's own code that has an unknown type."""
    for column, type in unknown_types(schema).items():
        raise type_refusal(column, type, "leave it out")


def type_refusal(column: str, type: str, remedy: str = "list it under `drop` in a schema") -> DataError:
    what = "is encrypted, so only its mask can be read" if type == "encrypted" else f"has the type {type}"
    return DataError(
        f"Column {column!r} {what}, which has no form in an Example. "
        f"Give it a plain type, such as text, where the data is made, or {remedy}."
    )


def parts_of(intervals: pa.Array) -> npt.NDArray[Any]:
    """Records of `months`, `days` and `nanoseconds`, which are zero for null."""
    parts = _records(intervals, _IN_ARROW).copy()
    parts[~present(intervals)] = 0
    return parts


def unpack_intervals(packed: pa.Array) -> pa.Array:
    given, parts = _records(packed, _IN_PARQUET), np.empty(len(packed), _IN_ARROW)
    parts["months"], parts["days"] = given["months"], given["days"]
    parts["nanoseconds"] = given["milliseconds"].astype(np.int64) * 10**6
    return _array(parts, INTERVAL, present(packed))


def pack_intervals(intervals: pa.Array) -> tuple[pa.Array, Mask]:
    """Parquet's twelve bytes for each interval, and which intervals those cannot hold."""
    parts, packed = parts_of(intervals), np.empty(len(intervals), _IN_PARQUET)
    packed["months"], packed["days"] = parts["months"], parts["days"]
    packed["milliseconds"] = parts["nanoseconds"] // 10**6
    harmed = packed["milliseconds"].astype(np.int64) * 10**6 != parts["nanoseconds"]
    return _array(packed, pa.binary(_IN_PARQUET.itemsize), present(intervals) & ~harmed), harmed


def _records(array: pa.Array, layout: np.dtype[Any]) -> npt.NDArray[Any]:
    if not len(array):
        return np.empty(0, layout)
    return np.frombuffer(array.buffers()[1], layout, array.offset + len(array))[array.offset :]


def _array(records: npt.NDArray[Any], type: pa.DataType, valid: Mask) -> pa.Array:
    buffers = [pa.array(valid).buffers()[1], pa.py_buffer(records.view(np.uint8))]
    return pa.Array.from_buffers(type, len(records), buffers)
