"""What a file's metadata says beyond plain types: logical types, a data frame's index, and its calendar.

An unknown logical type is refused, since its stored parts would mislead. Spark and Hive may count dates
before October 1582 in the Julian calendar.
"""

import functools
import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.errors import DataError
from shardwright.table.arrays import (
    Mask,
    decoded,
    kind_of,
    present,
    scalar_type,
    values_of,
    with_gaps_of,
    with_scalars,
    without,
)

EXTENSION = b"ARROW:extension:name"
INTERVAL = pa.month_day_nano_interval()
_IN_ARROW = np.dtype([("months", "<i4"), ("days", "<i4"), ("nanoseconds", "<i8")])
_IN_PARQUET = np.dtype([("months", "<i4"), ("days", "<i4"), ("milliseconds", "<u4")])
_PLACEHOLDER = re.compile(r"__index_level_\d+__|__null_dask_index__")  # The name of an unnamed index.

# The stored form of each of these is a value in its own right: a document, a tensor's numbers or two bounds.
_KNOWN = re.compile(
    r"arrow\.(bool8|json|uuid|(fixed|variable)_shape_tensor)|geoarrow\.(wkb|wkt)|pandas\.interval"
    r"|ray\.data\.arrow_tensor|datasets\.features\.|google:sqlType:(datetime|geography|json)"
)

# Added to the metadata of an ORC file that Java wrote, since Arrow does not show its calendar.
JAVA_ORC = b"shardwright.java_orc"

_SPARK = b"org.apache.spark."
_HIVE = b"writer.date.proleptic"
_FIRST_GREGORIAN_DAY = -141_427
_JULIAN_MARCH_OF_YEAR_0 = -719_470
_YEAR_1900 = -25_567  # Before it, Java's two calendars also disagree on the offsets of time zones.
_IN_A_DAY = {"s": 86_400, "ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}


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


def parts_of(intervals: pa.Array, layout: np.dtype[Any] = _IN_ARROW) -> npt.NDArray[Any]:
    """Records of `months`, `days` and the rest, which are zero for null."""
    start, parts = intervals.offset, np.zeros(len(intervals), layout)
    if (given := present(intervals)).any():
        parts[given] = np.frombuffer(intervals.buffers()[1], layout, start + len(intervals))[start:][given]
    return parts


def unpack_intervals(packed: pa.Array) -> pa.Array:
    parts = parts_of(packed, _IN_PARQUET).astype(_IN_ARROW)  # Fields are matched by position.
    parts["nanoseconds"] *= 10**6
    return with_gaps_of(packed, parts, INTERVAL)


def pack_intervals(intervals: pa.Array) -> tuple[pa.Array, Mask]:
    """Parquet's twelve bytes for each interval, and which intervals those cannot hold."""
    packed = (parts := parts_of(intervals)).astype(_IN_PARQUET)
    packed["milliseconds"] = parts["nanoseconds"] // 10**6
    harmed = packed["milliseconds"].astype(np.int64) * 10**6 != parts["nanoseconds"]
    return without(with_gaps_of(intervals, packed, pa.binary(_IN_PARQUET.itemsize)), harmed), harmed


class PandasIndex(NamedTuple):
    unnamed: tuple[str, ...] = ()  # The columns that hold an index with no name of its own.
    name: str | None = None  # Of an evenly spaced index, which the metadata alone holds.
    values: range | None = None  # None where the metadata no longer fits the table.

    @classmethod
    def of(cls, metadata: Mapping[bytes, bytes] | None, columns: Collection[str], rows: int) -> "PandasIndex":
        """`rows` counts those of the whole table or file."""
        try:
            levels = json.loads((metadata or {}).get(b"pandas", b"{}"))["index_columns"]
            unnamed = tuple(name for name in levels if isinstance(name, str) and _PLACEHOLDER.fullmatch(name))
            spaced = next((level for level in levels if isinstance(level, dict)), {})
            name = spaced.get("name")
            if name is None or _PLACEHOLDER.fullmatch(str(name)) or str(name) in columns:
                return cls(unnamed)
            values = range(spaced["start"], spaced["stop"], spaced["step"])
            fits = all(-(2**63) <= end < 2**63 for end in (values.start, values.step, *values[-1:]))
            return cls(unnamed, str(name), values if fits and len(values) == rows else None)
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
            return cls()

    def columns(self, first_row: int, count: int) -> dict[str, pa.Array]:
        """What these rows lack of the index."""
        if self.name is None or self.values is None:
            return {}
        steps = np.arange(first_row, first_row + count, dtype=np.int64)
        return {self.name: pa.array(self.values.start + steps * self.values.step)}

    def refuse_loss(self, url: str, unwanted: Callable[[list[str]], Collection[str]]) -> None:
        """`unwanted` gives those of some columns that the job does not use."""
        if self.name is not None and self.values is None and not unwanted([self.name]):
            raise DataError(
                f"{url}: the pandas index {self.name!r} is lost, since only the metadata held it, and that "
                "describes another count of rows. Save the frame again with index=True, or list the index "
                "under `drop` in a schema."
            )


def calendar_keys(metadata: Mapping[bytes, bytes] | None) -> dict[bytes, bytes]:
    """The little of a file's metadata that `in_gregorian` needs."""
    found = (metadata or {}).items()
    return {key: value[:64] for key, value in found if key.startswith((_SPARK, _HIVE, JAVA_ORC))}


def in_gregorian(
    columns: dict[str, pa.Array], metadata: Mapping[bytes, bytes], int96: Collection[str] = ()
) -> dict[str, pa.Array]:
    """Each value keeps the date that was written. Where that is in doubt, the file is refused."""
    changed = {}
    for name, column in columns.items() if metadata else ():
        type = scalar_type(column.type)
        is_date = kind_of(type) == "date"
        if is_date or getattr(type, "tz", None) or name in int96:
            is_julian = _is_julian(metadata, name in int96)
            if is_julian and not is_date and metadata.get(_SPARK + b"timeZone") not in (b"UTC", b"Etc/UTC"):
                is_julian = None
            if is_julian is not False:
                changed[name] = with_scalars(column, functools.partial(_rebased, name, not is_julian))
    return columns | changed


def _is_julian(metadata: Mapping[bytes, bytes], is_int96: bool) -> bool | None:
    """None where the writer has used both calendars, and does not say which this is."""
    version = metadata.get(_SPARK + b"version")
    if JAVA_ORC in metadata:
        return True if version else None
    if version:
        flag, since = (b"legacyINT96", b"3.1") if is_int96 else (b"legacyDateTime", b"3.0")
        return _SPARK + flag in metadata or version < since
    if metadata.get(_HIVE) == b"false":
        return True
    return None if _SPARK + b"sql.parquet.row.metadata" in metadata else False


def _rebased(name: str, is_in_doubt: bool, values: pa.Array) -> pa.Array:
    values = decoded(values)
    is_date = pa.types.is_date(values.type)
    values = values.cast(pa.date32()) if is_date else values
    counts = values_of(values.view(pa.int32() if is_date else pa.int64()))
    per_day = 1 if is_date else _IN_A_DAY[values.type.unit]
    days = counts.astype(np.int64) // per_day
    if is_in_doubt and (days < (_FIRST_GREGORIAN_DAY if is_date else _YEAR_1900)).any():
        raise DataError(
            f"Column {name!r} has a {'date before October 1582' if is_date else 'timestamp before 1900'}, "
            "which may be counted in the Julian calendar. Write it again as Parquet, with Spark's "
            "rebase modes set to CORRECTED, or list the column under `drop` in a schema."
        )
    if not (is_early := days < _FIRST_GREGORIAN_DAY).any():
        return values
    centuries = (days - _JULIAN_MARCH_OF_YEAR_0) // 36_525
    counts = counts - (is_early * (centuries - centuries // 4 - 2) * per_day).astype(counts.dtype)
    return pa.array(counts, mask=~present(values)).view(values.type)
