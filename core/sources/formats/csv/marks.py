"""A CSV file's decimal and thousands marks.

Between semicolons, one column of numbers may speak for the others. Elsewhere a comma also joins lists, so
a column is inferred to be numbers only on its own evidence.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from shardwright.base.notices import Notices
from shardwright.errors import DataError
from shardwright.schema.cells.numbers import BY_COMMA, BY_POINT, FRACTION, GROUPS, INTEGER, WHOLE
from shardwright.schema.cells.profile import DECIMAL_COMMAS, DOUBTFUL_MARKS, CellProfile
from shardwright.sources.options import ReadOptions, spell
from shardwright.table.cell_style import CellStyle

_OTHER = {".": ",", ",": "."}


class NumberColumn(NamedTuple):
    """A column that may hold numbers, and its profiles with a decimal point and with a decimal comma."""

    name: str
    point: CellProfile
    comma: CellProfile
    declared: str | None = None  # Its type.

    @property
    def shows_point(self) -> bool:
        return _is_better(self.point, self.comma)

    @property
    def shows_comma(self) -> bool:
        """192.168.100.200 alone is no sign of a decimal comma."""
        return _is_better(self.comma, self.point) and bool(self.comma.flags & (FRACTION | WHOLE))

    @property
    def doubtful_mark(self) -> str | None:
        """The mark of a column in which every one has three digits after it."""
        point, comma = self.point, self.comma
        if point.is_mostly_numeric and point.texts == comma.texts and point.flags != comma.flags:
            return "," if point.flags & BY_COMMA else "."
        return None


def candidate_styles(options: ReadOptions) -> tuple[CellStyle, CellStyle]:
    """The styles with a decimal point and with a comma; or one of them twice, where options decide."""
    given = options.decimal or _OTHER.get(options.thousands or "")
    point, comma = (
        CellStyle(decimal, f"{_OTHER[decimal]} '" if options.thousands is None else options.thousands)
        for decimal in (given or ".", given or ",")
    )
    return point, comma


def choose_style(
    url: str, columns: Sequence[NumberColumn], delimiter: str, options: ReadOptions, notices: Notices
) -> tuple[CellStyle, list[CellProfile]]:
    """A file's style, and its columns' profiles in it."""
    differing = [column for column in columns if column.point != column.comma]
    flags: dict[str, int] = {}
    if delimiter == ";":
        use_comma = _weigh_together(url, differing, notices)
    else:
        use_comma, flags = _weigh_each(url, differing, delimiter, notices)
    style = candidate_styles(options)[use_comma]
    chosen = [_flagged(c.comma if use_comma else c.point, flags.get(c.name, 0)) for c in columns]
    if options.thousands is not None:
        return style, chosen
    seen = functools.reduce(
        operator.or_, (profile.flags for profile in chosen if profile.is_mostly_numeric), 0
    )
    thousands = "".join(mark for mark in style.thousands if seen & GROUPS[mark])
    for mark in thousands:
        grouped = [
            column.name
            for column, profile in zip(columns, chosen, strict=True)
            if profile.flags & GROUPS[mark] and profile.is_mostly_numeric and not is_in_doubt(profile)
        ]
        if grouped:
            notices.add_for_file(
                url,
                f"in {_named(grouped)}, {spell(mark)!r} was read as a thousands mark. If it is not, pass "
                "--thousands none.",
            )
    return CellStyle(style.decimal, thousands), chosen


def has_marks(profile: CellProfile | None) -> bool:
    """Whether how its numbers are read depends on which mark is the decimal one."""
    return profile is not None and bool(profile.flags & (FRACTION | WHOLE | BY_POINT | BY_COMMA))


def is_in_doubt(profile: CellProfile) -> bool:
    return profile.may_be_lists or bool(profile.flags & DOUBTFUL_MARKS)


def _weigh_together(url: str, columns: Sequence[NumberColumn], notices: Notices) -> bool:
    """Whether a file of semicolons has decimal commas."""
    points = [column for column in columns if column.shows_point]
    commas = [
        c for c in columns if c.shows_comma or (_is_better(c.comma, c.point) and c.comma.flags & BY_POINT)
    ]
    if points and commas:
        _note_both(url, points[0], commas[0], points[0], notices)
    elif not points and not commas and (doubtful := [c for c in columns if c.doubtful_mark]):
        raise _doubt_error(url, doubtful[0])
    return bool(commas)


def _weigh_each(
    url: str, columns: Sequence[NumberColumn], delimiter: str, notices: Notices
) -> tuple[bool, dict[str, int]]:
    """Whether any other file has decimal commas, and the flags that its columns' profiles gain."""
    points = [column for column in columns if column.shows_point]
    commas = [column for column in columns if column.shows_comma]
    doubtful = [column for column in columns if column.doubtful_mark]
    sure = [c for c in commas if c.declared or not _flagged(c.comma, DECIMAL_COMMAS).may_be_lists]
    if commas and not points and (sure or not any(c.doubtful_mark == "." for c in doubtful)):
        flags = {c.name: _lean_on_others(url, c, ",") for c in columns if not c.shows_comma}
        if declared := [column.name for column in commas if column.declared]:
            notices.add_for_file(
                url,
                f"in {_named(declared)}, commas were read as decimal marks. If they are not, pass "
                "--decimal '.'.",
            )
        return True, flags | {column.name: DECIMAL_COMMAS for column in commas if not column.declared}

    if commas:
        pointed = points or [column for column in doubtful if column.doubtful_mark == "."]
        _note_both(url, pointed[0], commas[0], commas[0], notices)
    flags = {}
    # What always writes three decimals never writes 980, so that beside 1,250 shows a thousands mark.
    are_thousands = (
        delimiter == ","
        and not commas
        and any(
            c.doubtful_mark == "," and (c.comma.flags & INTEGER or c.declared == "int64") for c in doubtful
        )
    )
    for column in doubtful:
        if column.doubtful_mark == "," and not (are_thousands or (points and delimiter == ",")):
            if not points:
                raise _doubt_error(url, column)
            flags[column.name] = _lean_on_others(url, column, ".")
    if delimiter != "," and doubtful and not points and not commas:
        notices.add_for_file(
            url, f"{_doubt(doubtful[0])}. It was read as a decimal point; if it is not, pass --decimal ','."
        )
    return False, flags


def _lean_on_others(url: str, column: NumberColumn, decimal: str) -> int:
    """Flags for a column whose decimal mark is known only from others. Its declared type must agree."""
    if not column.declared:
        return DOUBTFUL_MARKS
    if column.doubtful_mark and (column.doubtful_mark == decimal) == (column.declared == "int64"):
        raise _doubt_error(url, column)
    return 0


def _is_better(profile: CellProfile, other: CellProfile) -> bool:
    """A few bad cells must not hide what the rest of a column shows."""
    return profile.is_mostly_numeric and profile.texts < other.texts


def _flagged(profile: CellProfile, flags: int) -> CellProfile:
    return profile._replace(flags=profile.flags | flags) if flags else profile


def _named(names: Sequence[str]) -> str:
    return f"column {names[0]!r}" + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")


def _note_both(
    url: str, point: NumberColumn, comma: NumberColumn, text: NumberColumn, notices: Notices
) -> None:
    notices.add_for_file(
        url,
        f"column {point.name!r} has points in its numbers and {comma.name!r} commas, so {text.name!r} stays "
        "text. Choose the decimal mark with --decimal.",
    )


def _doubt(column: NumberColumn) -> str:
    return (
        f"in column {column.name!r}, numbers such as 1{column.doubtful_mark}234 could have a decimal mark or "
        "a thousands mark"
    )


def _doubt_error(url: str, column: NumberColumn) -> DataError:
    mark = column.doubtful_mark
    return DataError(
        f"{url}: {_doubt(column)}. Pass --decimal '{mark}' for the first, or --thousands '{mark}' for the "
        "second."
    )
