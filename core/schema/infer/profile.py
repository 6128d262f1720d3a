"""What the input's columns hold, gathered chunk by chunk. A schema is inferred from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeAlias

import pyarrow as pa

from shardwright.schema.cells.numbers import CellProfile
from shardwright.schema.cells.parse import profile_cells
from shardwright.schema.infer.contents import Contents, Sign, contents_of, contents_of_type
from shardwright.table.files import InputFile
from shardwright.table.pandas_index import PandasIndex
from shardwright.table.rows import BadRow, Rows

Found: TypeAlias = "Contents | CellProfile | pa.DataType | None"  # With None, only a column's name is known.


class Sighting(NamedTuple):
    """The files in which one set of columns was seen."""

    first_file: int
    first_row: int
    files: int  # Bit n stands for the file with the index `first_file + n`.
    url: str  # Of the first file.

    def merge(self, other: "Sighting") -> "Sighting":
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

    def merge(self, other: "Profile") -> "Profile":
        first_bad = min(filter(None, (self.first_bad, other.first_bad)), key=_place, default=None)
        contents, sightings = _merged(self.contents, other.contents), _merged(self.sightings, other.sightings)
        return Profile(contents, sightings, first_bad)

    def with_index(self, file: InputFile | None, index: PandasIndex) -> "Profile":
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

    def as_one_file(self) -> "Profile":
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
