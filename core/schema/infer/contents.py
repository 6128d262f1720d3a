"""What one column of the input holds: its types, and what its values say beyond them.

Any source of Arrow data can use `contents_of` on each batch. The results merge in any order.
"""

from __future__ import annotations

import enum
import functools
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base.vectors import harmed_by_float32
from shardwright.schema.cells.numbers import ALL_TEXT, FRACTION, INEXACT, INFINITE, CellProfile
from shardwright.schema.conform.casts import without_nan
from shardwright.table import VARIABLE, arrays
from shardwright.table.arrays import LIST_TYPES, ValueType, decoded, kind_of, members, scalar_type
from shardwright.table.logical import INTERVAL

_LAST_EXACT_WHOLE = 2**24  # Of float32.


class Sign(enum.Flag):
    """Something that holds for part of a typed column, at least."""

    NONE = 0
    FRACTION = enum.auto()  # A float that is no integer, or that nobody has looked at.
    INEXACT = enum.auto()  # A number that float32 would harm.
    TOO_LARGE = enum.auto()  # A whole decimal beyond int64.
    INTERVAL = enum.auto()
    UNNAMED_INDEX = enum.auto()  # Of pandas.
    INDEX_IN_METADATA = enum.auto()
    EXACT_KEYS = enum.auto()  # Below its top level, the letter case of its name matters.


class Contents(NamedTuple):
    """Typed values in some files, perhaps, and cells of text in others."""

    types: frozenset[ValueType] = frozenset()
    cells: CellProfile | None = None
    signs: Sign = Sign.NONE
    idle_types: frozenset[ValueType] = frozenset()  # Its types where it has no values.
    arrow_types: frozenset[pa.DataType] = frozenset()  # Of its scalars, as its files have them.

    def merge(self, other: Contents) -> Contents:
        if self == other and self.cells in (None, ALL_TEXT):  # Neither has counts to add up.
            return self
        cells = self.cells.merge(other.cells) if self.cells and other.cells else self.cells or other.cells
        idle_types, arrow_types = self.idle_types | other.idle_types, self.arrow_types | other.arrow_types
        return Contents(self.types | other.types, cells, self.signs | other.signs, idle_types, arrow_types)

    def with_sign(self, sign: Sign) -> Contents:
        return self._replace(signs=self.signs | sign)

    @property
    def kinds(self) -> frozenset[str]:
        """Of its typed values."""
        return frozenset(kind for kind, _ in self.types if kind is not None)

    @property
    def is_whole(self) -> bool:
        """Whether all its numbers are."""
        flags = self.cells.flags if self.cells else 0
        return Sign.FRACTION not in self.signs and not flags & (FRACTION | INFINITE)

    @property
    def is_inexact(self) -> bool:
        """Whether float32 would harm some of its numbers."""
        return Sign.INEXACT in self.signs or bool(self.cells and self.cells.flags & INEXACT)


@functools.lru_cache(maxsize=4096)
def contents_of_type(type: pa.DataType) -> Contents:
    """Of a flat column of which nothing else is known."""
    contents = Contents(arrays.value_types(type), arrow_types=frozenset([scalar_type(type)]) - {pa.null()})
    if scalar_type(type) == INTERVAL:
        return contents.with_sign(Sign.INTERVAL)
    return contents.with_sign(Sign.FRACTION) if "float32" in contents.kinds else contents


@functools.lru_cache(maxsize=4096)
def without_values(type: pa.DataType) -> Contents:
    """Of a flat column that is all null, or has no rows."""
    return Contents(frozenset([ValueType(None)]), idle_types=arrays.value_types(type))


def contents_of(column: pa.Array, may_be_whole: bool = True) -> Contents:
    """Of a flat column. Unless they `may_be_whole`, floats are never taken for integers."""
    if isinstance(column, pa.UnionArray):
        parts = [contents_of(member, may_be_whole) for member in members(column)]
        return functools.reduce(Contents.merge, parts)
    values, shape = (column := without_nan(column)), tuple[int, ...]()
    while isinstance(values.type, LIST_TYPES) and values.null_count < len(values):
        values, shape = values.flatten(), (*shape, getattr(values.type, "list_size", 0) or VARIABLE)
    if values.null_count == len(values):  # Then only the lists that it really has count.
        return without_values(column.type)._replace(types=frozenset([ValueType(None, shape)]))
    contents, signs = contents_of_type(column.type), _signs_of(values)
    return contents._replace(signs=signs if may_be_whole else signs | contents.signs)


def signs_of_integers(least: int, most: int) -> Sign | None:
    """From their bounds alone, or None where those leave it open."""
    if least < -(2**63) or most >= 2**63:
        return Sign.INEXACT | Sign.TOO_LARGE
    if max(-least, most) <= _LAST_EXACT_WHOLE:
        return Sign.NONE
    return Sign.INEXACT if any(int(np.float32(end)) != end for end in (least, most)) else None


def _signs_of(column: pa.Array) -> Sign:
    if isinstance(column, pa.UnionArray):
        return functools.reduce(Sign.__or__, map(_signs_of, members(column)))
    if isinstance(column.type, LIST_TYPES):
        return _signs_of(column.flatten())
    if (kind := kind_of(column.type)) not in ("int64", "float32"):
        return contents_of_type(column.type).signs
    if column.null_count == len(column):
        return Sign.NONE
    return (_signs_of_integers if kind == "int64" else _signs_of_fractions)(decoded(column))


def _signs_of_integers(values: pa.Array) -> Sign:
    if pa.types.is_decimal(values.type):
        try:
            values = values.cast(pa.int64())
        except pa.ArrowInvalid:
            return Sign.INEXACT | Sign.TOO_LARGE
    ends = pc.call_function("min_max", [values])
    least, most = ends[0].as_py() or 0, ends[1].as_py() or 0
    if (signs := signs_of_integers(least, most)) is not None:
        return signs & Sign.INEXACT  # A uint64 that is too large is a bad row, not a reason for text.
    numbers = arrays.values_of(values).astype(np.int64)
    return Sign.INEXACT if (numbers.astype(np.float32).astype(np.int64) != numbers).any() else Sign.NONE


def _signs_of_fractions(values: pa.Array) -> Sign:
    if pa.types.is_decimal(values.type):
        with suppress(pa.ArrowInvalid):
            return _signs_of_integers(values.cast(pa.int64()))
    elif values.type != pa.float64():
        return Sign.FRACTION
    numbers = values.drop_null().cast(pa.float64()).to_numpy()
    are_whole = (np.floor(numbers) == numbers) & (abs(numbers) < 2.0**63)
    is_whole = values.type == pa.float64() and are_whole.all()
    return (Sign.NONE if is_whole else Sign.FRACTION) | signs_of_doubles(numbers)


def signs_of_doubles(numbers: npt.ArrayLike) -> Sign:
    return Sign.INEXACT if harmed_by_float32(np.asarray(numbers, np.float64)).any() else Sign.NONE


def is_decided(scalar: pa.DataType, contents: Contents) -> bool:
    """Whether more values of a column could say nothing new."""
    if "int64" in contents.kinds:
        return (Sign.TOO_LARGE if getattr(scalar, "precision", 0) > 18 else Sign.INEXACT) in contents.signs
    if "float32" in contents.kinds:
        is_narrow = scalar in (pa.float16(), pa.float32())
        return Sign.FRACTION in contents.signs and (is_narrow or Sign.INEXACT in contents.signs)
    return bool(contents.kinds)
