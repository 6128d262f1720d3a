"""A CSV file's decimal and thousands separators.

Between semicolons, one column of numbers may speak for the others. Elsewhere a comma also joins lists, so
a column is inferred to be numbers only on its own evidence.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from shardwright.errors import DataError, first_few
from shardwright.schema.cells import numbers
from shardwright.schema.cells.numbers import DECIMAL_COMMAS, GROUPS, CellProfile
from shardwright.schema.cells.parse import NUMBER_KINDS
from shardwright.schema.model import AUTO
from shardwright.sources.formats.csv.dialect import Sample
from shardwright.sources.formats.text.chunks import TextLayout
from shardwright.sources.model import Reading
from shardwright.sources.options import ReadOptions, spell
from shardwright.table.files import CellStyle

_OTHER = {".": ",", ",": "."}


class NumberColumn(NamedTuple):
    """A column that may hold numbers, and its profiles with a decimal point and with a decimal comma."""

    name: str
    point: CellProfile
    comma: CellProfile
    type: str

    @property
    def doubtful(self) -> str | None:
        """The separator of a column in which every one has three digits after it."""
        point, comma = self.point, self.comma
        if point.is_mostly_numeric and point.texts == comma.texts and point.flags != comma.flags:
            return "," if point.flags & GROUPS[","] else "."
        return None

    @property
    def doubt(self) -> str:
        found = f"numbers such as 1{self.doubtful}234"
        return f"in column {self.name!r}, {found} could have a decimal mark or a thousands mark"


def candidate_styles(options: ReadOptions) -> tuple[CellStyle, CellStyle]:
    """The styles with a decimal point and with a comma; or one of them twice, where options decide."""
    given = options.decimal or _OTHER.get(options.thousands or "")
    point, comma = (
        CellStyle(decimal, f"{_OTHER[decimal]} '" if options.thousands is None else options.thousands)
        for decimal in (given or ".", given or ",")
    )
    return point, comma


def _number_types(reading: Reading) -> dict[str, str | None]:
    """Of each column that the schema reads, by its folded name, its type if it may hold numbers."""
    features = reading.declared.features if reading.declared else ()
    inferred = () if reading.options.all_text else (AUTO,)
    numeric = (f for f in features if f.type in inferred or (f.type in NUMBER_KINDS and not f.shape))
    return {f.source.casefold(): None for f in features} | {f.source.casefold(): f.type for f in numeric}


def columns_to_tally(
    sample: Sample, names: Sequence[str], written: Sequence[str], reading: Reading
) -> Sequence[int]:
    """Where all types are declared, only unnamed columns, and numbers that may have separators."""
    if reading.infers:
        return range(len(names))
    options, delimiter, types = reading.options, sample.grammar.delimiter, _number_types(reading)
    places = {place for place, name in enumerate(names) if types.get(name.casefold())}
    cells = [row.cells[place] for row in sample.rows if len(row.cells) >= len(names) for place in places]
    in_doubt = (
        delimiter == ";"
        or re.search(rb'"[-+ ]*[\d.]+,[\d.,]+"' if delimiter == "," else rb",\d", sample.data)
        or re.search(rb"\d[ '\xa0\xc2\xe2]", b"\n".join(cells))
    )
    wanted = places if in_doubt and not (options.decimal and options.thousands is not None) else ()
    return tuple(place for place, name in enumerate(written) if not name or place in wanted)


class NumberFormat:
    """What a file's columns show together: its `style`, each one's profile in it, and `notices`."""

    def __init__(self, url: str, layout: TextLayout, tallies: list[CellProfile], reading: Reading) -> None:
        options, types, delimiter = reading.options, _number_types(reading), layout.grammar.delimiter
        other = AUTO if reading.infers and not options.all_text else None
        tallied = zip((layout.columns[at] for at in layout.tallied), tallies[::2], tallies[1::2], strict=True)
        typed = ((each, types.get(each[0].casefold(), other)) for each in tallied)
        columns = [NumberColumn(*each, type) for each, type in typed if type]
        self._url, self._columns = url, [column for column in columns if column.point != column.comma]
        self._points = [c for c in self._columns if _is_better(c.point, c.comma)]
        # 192.168.100.200 alone is no sign of a decimal comma, except between semicolons.
        signs = numbers.FRACTION | numbers.WHOLE | (numbers.BY_POINT if delimiter == ";" else 0)
        self._commas = [c for c in self._columns if _is_better(c.comma, c.point) and c.comma.flags & signs]
        self._doubtful = [c for c in self._columns if c.doubtful]
        self._flags: dict[str, int] = {}  # What the columns' profiles gain.
        self.notices: list[str] = []
        use_comma = self._weigh_together() if delimiter == ";" else self._weigh_each(delimiter)
        chosen = {c.name: c.comma if use_comma else c.point for c in columns}
        self.profiles = chosen | {name: _flagged(chosen[name], flags) for name, flags in self._flags.items()}
        self.style = layout.styles[use_comma]
        if options.thousands is None:
            self.style = CellStyle(self.style.decimal, "".join(filter(self._groups, self.style.thousands)))

    def _groups(self, mark: str) -> bool:
        """Whether some column of numbers has this thousands mark."""
        grouped = {n: p for n, p in self.profiles.items() if p.flags & GROUPS[mark] and p.is_mostly_numeric}
        if sure := [name for name, profile in grouped.items() if not profile.is_in_doubt]:
            fix = "If it is not, pass --thousands none."
            self.notices.append(f"in {_named(sure)}, {spell(mark)!r} was read as a thousands mark. {fix}")
        return bool(grouped)

    def _weigh_together(self) -> bool:
        """Whether a file of semicolons has decimal commas."""
        if self._points and self._commas:
            self._note_both(self._points[0], self._points[0])
        elif self._doubtful and not (self._points or self._commas):
            raise self._error(self._doubtful[0])
        return bool(self._commas)

    def _weigh_each(self, delimiter: str) -> bool:
        """Whether any other file has decimal commas."""
        points, commas, doubtful = self._points, self._commas, self._doubtful
        is_sure = any(c.type != AUTO or not _flagged(c.comma, DECIMAL_COMMAS).may_be_lists for c in commas)
        pointed = points or ([] if is_sure else [c for c in doubtful if c.doubtful == "."])
        if commas and not pointed:
            self._flags = {c.name: DECIMAL_COMMAS * (c.type == AUTO) for c in commas}
            self._flags |= {c.name: self._lean(c, ",") for c in self._columns if c.name not in self._flags}
            if declared := [c.name for c in commas if c.type != AUTO]:
                fix = "If they are not, pass --decimal '.'."
                self.notices.append(f"in {_named(declared)}, commas were read as decimal marks. {fix}")
            return True
        if commas:
            self._note_both(pointed[0], commas[0])
        grouped = [c for c in doubtful if c.doubtful == ","]
        # What always writes three decimals never writes 980, so that beside 1,250 shows a thousands mark.
        are_whole = not commas and any(c.comma.flags & numbers.INTEGER or c.type == "int64" for c in grouped)
        if grouped and not (delimiter == "," and (points or are_whole)):
            if not points:
                raise self._error(grouped[0])
            self._flags = {c.name: self._lean(c, ".") for c in grouped}
        elif delimiter != "," and doubtful and not (points or commas):
            fix = "It was read as a decimal point; if it is not, pass --decimal ','."
            self.notices.append(f"{doubtful[0].doubt}. {fix}")
        return False

    def _lean(self, column: NumberColumn, decimal: str) -> int:
        """Flags for a column whose decimal mark is known only from others. Its declared type must agree."""
        if column.type == AUTO:
            return numbers.DOUBTFUL
        if column.doubtful and (column.doubtful == decimal) == (column.type == "int64"):
            raise self._error(column)
        return 0

    def _note_both(self, point: NumberColumn, text: NumberColumn) -> None:
        self.notices.append(
            f"column {point.name!r} has points in its numbers and {self._commas[0].name!r} commas, so "
            f"{text.name!r} stays text. Choose the decimal mark with --decimal."
        )

    def _error(self, column: NumberColumn) -> DataError:
        fix = f"Pass --decimal '{column.doubtful}' for the first, or --thousands '{column.doubtful}'"
        return DataError(f"{self._url}: {column.doubt}. {fix} for the second.")


def _is_better(profile: CellProfile, other: CellProfile) -> bool:
    """A few bad cells must not hide what the rest of a column shows."""
    return profile.is_mostly_numeric and profile.texts < other.texts


def _flagged(profile: CellProfile, flags: int) -> CellProfile:
    return profile._replace(flags=profile.flags | flags) if flags else profile


def _named(names: Sequence[str]) -> str:
    return f"column {first_few(map(repr, names), 1)}"
