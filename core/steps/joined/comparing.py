"""Bringing the keys and the times of two tables into forms that compare by value."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base.notices import Notices
from shardwright.base.options import number_or_nan
from shardwright.base.vectors import Integers
from shardwright.errors import DataError
from shardwright.schema.cells.times import parse_times
from shardwright.schema.conform.by_value import by_value
from shardwright.schema.conform.casts import without_nan
from shardwright.schema.model import Feature, Meaning
from shardwright.steps.fitted.encodings import VOCABULARY
from shardwright.steps.joined.events import EARLIEST, LATEST
from shardwright.steps.joined.settings import microseconds_in
from shardwright.steps.keys import key_text, named
from shardwright.table.arrays import ARROW_TYPES, decoded, present, values_of, without
from shardwright.table.rows import Faults, Rows

NUMBERS = ("int64", "float32", "float64")
MOMENTS = ("timestamp", "date")

_TEXTS = ("string", "bytes", "label", "json")
_UNKNOWN = 1  # A vocabulary's id for all the tokens that it lacks, which is therefore no key.
_NOTHING = pa.scalar(b"", pa.large_binary())


def key_form(ours: Feature, theirs: Feature) -> str:
    """The type in which two key columns meet. Raises ValueError where no values of theirs could be equal."""
    types = {ours.type, theirs.type}
    if types <= {"int64", "bool"} or types in ({"time"}, {"duration"}):
        return "int64"
    if types <= {*NUMBERS, "bool", *_TEXTS}:
        return "string"
    if {_type_of(ours), _type_of(theirs)} <= set(MOMENTS):
        return "timestamp"
    raise ValueError(f"{ours.name!r} is {ours.type}, and the table's {theirs.name!r} is {theirs.type}")


def keys_of(rows: Rows, features: Sequence[Feature], forms: Sequence[str]) -> pa.Array:
    """Bytes that are equal just where the keys are, or a gap where any part is missing."""
    parts = []
    for feature, form in zip(features, forms, strict=True):
        column = decoded(rows.columns[feature.name])
        if [each.step for each in feature.encodings[-1:]] == [VOCABULARY]:
            column = without(column, values_of(column) == _UNKNOWN)
        if form != "string":
            parts.append(_as_bytes(_cast(rows, feature, ARROW_TYPES[form])))
            continue
        if feature.type in _TEXTS:
            text = named(column, feature).cast(pa.large_binary())
        else:
            text = key_text(without_nan(column.cast(pa.float64())) if "float" in feature.type else column)
        # The length keeps (1, 23) apart from (12, 3).
        parts += [_as_bytes(pc.binary_length(text)), text] if len(features) > 1 else [text]
    return parts[0] if len(parts) == 1 else pc.binary_join_element_wise(*parts, _NOTHING)


def _as_bytes(whole: pa.Array) -> pa.Array:
    return whole.cast(pa.int64()).view(pa.binary(8)).cast(pa.large_binary())


def _type_of(feature: Feature) -> str:
    """Text counts as what it spells. Where a step made it, that must be dates."""
    if feature.type != "string":
        return feature.type
    return feature.meaning.type if feature.meaning and feature.meaning.type != "string" else "timestamp"


def _by_value(rows: Rows, feature: Feature) -> tuple[pa.Array, Faults]:
    column = decoded(rows.columns[feature.name])
    if feature.type != "string":
        return column, {}
    meaning = replace(feature.meaning or Meaning("timestamp"), type=_type_of(feature))
    if meaning.has_nanoseconds:
        raise DataError(
            f"Column {feature.name!r} has nanoseconds, but times are matched by the microsecond. "
            "To drop those digits, declare it as a timestamp in the schema."
        )
    column, faults = by_value(column, meaning)
    return column, {at: replace(fault, column=feature.name) for at, fault in faults.items()}


def _cast(rows: Rows, feature: Feature, type: pa.DataType, is_strict: bool = True) -> pa.Array:
    column, faults = _by_value(rows, feature)
    if faults and is_strict:
        raise DataError(str(rows.reject({min(faults): faults[min(faults)]}).rejected[-1]))
    return without_nan(column.cast(type, safe=False))


def strays(rows: Rows, feature: Feature | None, times: pa.Array) -> Faults:
    """The rows whose text gave no time, though it is not missing."""
    if not (feature and feature.type == "string" and times.null_count):
        return {}
    suspects = np.flatnonzero(~present(times))
    return {int(suspects[at]): fault for at, fault in _by_value(rows.take(suspects), feature)[1].items()}


@dataclass(frozen=True)
class Clock:
    """The type in which the times of both tables meet: timestamp, duration, int64 or float64."""

    type: str

    @classmethod
    def of(cls, features: Sequence[Feature]) -> "Clock":
        types = set(map(_type_of, features))
        if types <= set(MOMENTS):
            return cls("timestamp")
        if types <= set(NUMBERS):
            return cls("int64" if types == {"int64"} else "float64")
        if types in ({"time"}, {"duration"}):
            return cls("duration")
        found = " and ".join(dict.fromkeys(f"{f.name!r} is {_type_of(f)}" for f in features))
        raise ValueError(
            f"times are all dates or all numbers, but {found}. To read seconds since 1970 as dates, declare "
            "them as {type: timestamp, format: '%s'}"
        )

    def times(self, rows: Rows, feature: Feature, is_strict: bool) -> pa.Array:
        type = pa.int64() if self.type == "duration" else ARROW_TYPES[self.type]
        times = _cast(rows, feature, type, is_strict)
        return times if self.type == "float64" else times.cast(pa.int64())

    def length(self, within: str | float | None) -> float | None:
        if within is None:
            return None
        if (self.type in NUMBERS) == isinstance(within, str):
            wanted = "a number in the same unit" if self.type in NUMBERS else "a duration, such as 7d"
            raise ValueError(f"the time is {self.type}, so `within` must be {wanted}")
        if isinstance(within, str):
            return microseconds_in(within)
        return min(int(within), LATEST) if self.type == "int64" else within

    def moment(self, text: str) -> float:
        if self.type in NUMBERS:
            if np.isfinite(number := number_or_nan(text)):
                return number if self.type == "float64" else int(text) if text.isdigit() else int(number // 1)
            raise ValueError(f"the time is {self.type}, so `until` must be a number")
        moments, faults = parse_times(pa.array([text]), Feature("until", self.type), Notices())
        if faults:
            raise ValueError(f"`until`: {faults[0].reason}")
        return int(moments.cast(pa.int64())[0].as_py())


def shifted(times: npt.NDArray[Any], by: float) -> npt.NDArray[Any]:
    """Integers stop at the ends of their range."""
    if times.dtype.kind == "f":
        return np.asarray(times + by)
    moved: npt.NDArray[Any] = np.clip(times, max(EARLIEST, EARLIEST - by), min(LATEST, LATEST - by)) + by
    return moved


def ordinals(times: npt.NDArray[Any] | pa.Array) -> Integers:
    """Integers that order as the times do, so that the time just before or after one is its neighbour."""
    values = values_of(times) if isinstance(times, pa.Array) else times
    if values.dtype.kind != "f":
        return values
    bits = values.view(np.int64)
    return np.where(bits < 0, -(bits & LATEST), bits)
