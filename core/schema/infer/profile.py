"""What the input's columns hold: their types, and what their values say beyond them.

Profiles are gathered chunk by chunk, and merge in any order. A schema is inferred from them.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base.vectors import harmed_by_float32
from shardwright.schema.cells.numbers import ALL_TEXT, FRACTION, INEXACT, INFINITE, CellProfile
from shardwright.schema.cells.parse import profile_cells
from shardwright.schema.conform.casts import without_nan
from shardwright.table import VARIABLE, arrays
from shardwright.table.arrays import LIST_TYPES, ValueType, decoded, kind_of, members, scalar_type
from shardwright.table.files import InputFile
from shardwright.table.logical import INTERVAL, PandasIndex
from shardwright.table.rows import BadRow, Rows

_LAST_EXACT_WHOLE = 2**24  # Of float32.
Found: TypeAlias = "Contents | CellProfile | pa.DataType | None"  # With None, only a column's name is known.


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
    if pa.types.is_decimal((values := decoded(column)).type):
        with suppress(pa.ArrowInvalid):
            values = values.cast(pa.int64())
    if pa.types.is_integer(values.type):
        return _signs_of_integers(values)
    return Sign.INEXACT | Sign.TOO_LARGE if kind == "int64" else _signs_of_fractions(values)


def _signs_of_integers(values: pa.Array) -> Sign:
    ends = pc.call_function("min_max", [values])
    if (signs := signs_of_integers(ends[0].as_py() or 0, ends[1].as_py() or 0)) is not None:
        return signs & Sign.INEXACT  # A uint64 that is too large is a bad row, not a reason for text.
    numbers = arrays.values_of(values).astype(np.int64)
    return Sign.INEXACT if (numbers.astype(np.float32).astype(np.int64) != numbers).any() else Sign.NONE


def _signs_of_fractions(values: pa.Array) -> Sign:
    if values.type in (pa.float16(), pa.float32()):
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


class Sighting(NamedTuple):
    """The files in which one set of columns was seen."""

    first_file: int
    first_row: int
    files: int  # Bit n stands for the file with the index `first_file + n`.
    url: str  # Of the first file.

    def merge(self, other: Sighting) -> Sighting:
        first, second = sorted([self, other])
        return first._replace(files=first.files | second.files << (second.first_file - first.first_file))


@dataclass(frozen=True)
class Profile:
    contents: dict[str, Contents] = field(default_factory=dict)
    sightings: dict[tuple[str, ...], Sighting] = field(default_factory=dict)
    first_bad: BadRow | None = None  # It explains a profile with no columns.

    @classmethod
    def of_columns(cls, file: InputFile | None, columns: Mapping[str, Found], first_row: int = -1) -> Self:
        contents = {name: _contents(found) for name, found in columns.items()}
        sighting = Sighting(file.index if file else 0, first_row, 1, file.url if file else "the input")
        return cls(contents, {tuple(columns): sighting} if columns else {})

    def merge(self, other: Profile) -> Profile:
        first_bad = min(filter(None, (self.first_bad, other.first_bad)), key=_place, default=None)
        contents, sightings = _merged(self.contents, other.contents), _merged(self.sightings, other.sightings)
        return Profile(contents, sightings, first_bad)

    def with_index(self, file: InputFile | None, index: PandasIndex) -> Profile:
        """The profile of one file, with what pandas says of its index."""
        unnamed = dict.fromkeys(self.contents.keys() & index.unnamed, Contents(signs=Sign.UNNAMED_INDEX))
        profile = self.merge(Profile(unnamed))
        if index.name is None:
            return profile
        # Its first two numbers and its last two show whether float32 would change any.
        values = index.values or range(0)
        ends = pa.array([*values[:2], *values[-2:]], pa.int64())
        found = {index.name: contents_of(ends).with_sign(Sign.INDEX_IN_METADATA)}
        return profile.merge(Profile.of_columns(file, found, 0)).as_one_file()

    def names(self) -> list[str]:
        """Every spelling of every column, in order of first appearance."""
        in_order = sorted(self.sightings, key=lambda names: (self.sightings[names][:2], names))
        return list(dict.fromkeys(name for names in in_order for name in names))

    def files_by_name(self) -> dict[str, int]:
        """The files that have each column, as a bit for each file index."""
        files = dict.fromkeys(self.contents, 0)
        for names, sighting in self.sightings.items():
            bits = sighting.files << sighting.first_file
            for name in names:
                files[name] |= bits
        return files

    def as_one_file(self) -> Profile:
        """The same, made small, where all that was merged came from one file."""
        if len(self.sightings) < 2:
            return self
        return replace(self, sightings={tuple(self.names()): min(self.sightings.values())})


def profile_rows(rows: Rows, *, weigh_numbers: bool = False) -> Profile:
    """With `weigh_numbers`, whole doubles can be integers. That suits a source, but not a user's code."""
    columns: dict[str, Found] = {}
    for name, column in rows.columns.items():
        style = rows.cells.get(name)
        columns[name] = profile_cells(column, style) if style else contents_of(column, weigh_numbers)
    profile = Profile.of_columns(rows.file, columns, int(rows.numbers[0]) if len(rows) else 0)
    return replace(profile, first_bad=min(rows.rejected, key=_place, default=None))


def _merged(first: dict[Any, Any], second: dict[Any, Any]) -> dict[Any, Any]:
    return first | second | {key: first[key].merge(second[key]) for key in first.keys() & second.keys()}


def _place(bad: BadRow) -> tuple[str, int, str]:
    return bad.file or "", bad.row, bad.fault.reason


def _contents(found: Found) -> Contents:
    if isinstance(found, Contents):
        return found
    return contents_of_type(found) if isinstance(found, pa.DataType) else Contents(cells=found)
