"""Dates, times, timestamps and durations in text. A spelling is a pattern whose named groups are its fields.

Arrow's strptime is of no use here: it turns 30 February into March, and has no fractions of a second.
"""

import functools
import re
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base.vectors import Integers
from shardwright.errors import Notices, UsageError, excerpt
from shardwright.schema.model import Feature
from shardwright.table.arrays import ARROW_TYPES, Mask, present, to_mask, values_of
from shardwright.table.rows import Fault, Faults

_DAY = 86_400 * 10**6
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_DIRECTIVES = {
    "Y": r"(?P<year>\d{4})",
    "y": r"(?P<short_year>\d\d)",
    "m": r"(?P<month>1[0-2]|0?[1-9])",
    **dict.fromkeys("bB", f"(?P<month_name>{'|'.join([*_MONTHS, 'sept', *(name[:3] for name in _MONTHS)])})"),
    **dict.fromkeys("de", r"(?P<day>3[01]|[12]\d|0?[1-9])"),
    "j": r"(?P<day_of_year>\d{1,3})",
    **dict.fromkeys("aA", r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*"),
    **dict.fromkeys("HI", r"(?P<hour>2[0-3]|[01]?\d)"),
    "M": r"(?P<minute>[0-5]?\d)",
    "S": r"(?P<second>[0-5]?\d)",
    "f": r"(?P<fraction>\d{1,9})",
    "p": r"(?P<half>[ap])\.?m\.?",
    "z": r"(?:z|(?P<zone_sign>[-+])(?P<zone_hour>[01]\d|2[0-3])(?::?(?P<zone_minute>[0-5]\d))?)",
    "Z": r"(?:utc|gmt|z)",
    "s": r"(?P<sign>-?)(?P<epoch>\d{1,11})",
    "%": "%",
}
NANOSECONDS = r"[.,]\d{6}(?P<nanoseconds>[1-9]\d{0,2}|0[1-9]\d?|00[1-9])"  # Those past the microsecond.
_SPACE = r"[ \x{a0}\x{202f}]+"
_ZONE = r"(?i)(?:z|utc|gmt|(?::|t\d{4})\d\d[^:]*[-+]\d\d(?::?\d\d)?)$"
_CLOCK = r"%H:(?P<minute>[0-5]\d)(?::%S(?:[.,]%f)?)?(?: ?%p)?"
_TIME_OF_DAY = rf"(?:(?:t|,? |_){_CLOCK}(?: ?%Z)?(?: ?%z)?)?"
_EITHER_ORDER = r"(?P<first>\d\d?)[-/.] ?(?P<other>\d\d?)[-/.] ?%Y"
_DATES = (
    r"%Y[-/.]%m[-/.]%d" + _TIME_OF_DAY,
    r"(?P<year>[12]\d{3})(?P<month>\d\d)(?P<day>\d\d)"
    r"(?:t?(?P<hour>[01]\d|2[0-3])(?P<minute>[0-5]\d)(?P<second>[0-5]\d)(?:\.%f)?%z?)?",
    _EITHER_ORDER + _TIME_OF_DAY,
    r"(?:%a,? )?%d(?:st|nd|rd|th|\.)?(?:-|/| )?%b\.?(?:-|/|,? )?%Y" + _TIME_OF_DAY,
    r"(?:%a,? )?%b\.? %d(?:st|nd|rd|th)?,? %Y" + _TIME_OF_DAY,
)
_SPELLINGS = {
    "timestamp": _DATES,
    "date": _DATES,
    "time": (_CLOCK,),
    "duration": (
        r"(?P<sign>-?)(?P<hours>\d{1,8}):%M:%S(?:\.%f)?",
        r"(?P<days>-?\d{1,7}) days?(?:,? \+?%H:%M:%S(?:\.%f)?)?",
        r"(?P<sign>-?)p(?:(?P<days>\d{1,7})d)?"
        r"(?:t(?:(?P<hours>\d{1,8})h)?(?:(?P<minutes>\d{1,9})m)?(?:(?P<seconds>\d{1,11})(?:\.%f)?s)?)?",
    ),
}
_EXAMPLES = {"timestamp": "2024-01-31 17:30", "date": "2024-01-31", "time": "17:30", "duration": "1:30:00"}
_SECONDS = {"epoch": 1, "second": 1, "seconds": 1, "minute": 60, "minutes": 60, "hours": 3600, "days": 86_400}


class Times(NamedTuple):
    values: pa.Array
    unclear: Mask  # Where day and month could be either way round.
    timed: Mask  # Where a date has a time of day.
    day_first: frozenset[bool] = frozenset()  # The orders of day and month that some cell shows.
    loses_digits: bool = False


def parse_times(cells: pa.Array, feature: Feature, notices: Notices) -> tuple[pa.Array, Faults]:
    """Cells have no padding. A timestamp that names no zone is in UTC."""
    times = read_times(cells, feature)
    if times.loses_digits:
        notices.add(f"Feature {feature.name!r}: digits finer than a microsecond were dropped.")
    wrong = np.flatnonzero(present(cells) & ~present(times.values))
    return times.values, {
        index: _fault(cell, feature, times.unclear[index], times.timed[index])
        for index, cell in zip(wrong.tolist(), cells.take(wrong).to_pylist(), strict=True)
    }


def read_times(cells: pa.Array, feature: Feature) -> Times:
    type, (done, unclear, timed) = ARROW_TYPES[feature.type], np.zeros((3, len(cells)), bool)
    if feature.format is None and (standard := _cast_standard(cells, feature.type)) is not None:
        return Times(standard.cast(type), unclear, timed)
    micros, orders, loses_digits = np.zeros(len(cells), np.int64), frozenset[bool](), False
    waiting, day_first = np.flatnonzero(present(cells)), getattr(feature.meaning, "day_first", None)
    for pattern in _patterns(feature):
        matches = pc.extract_regex(cells.take(waiting), pattern)
        if not (matched := present(matches)).any():
            continue
        rows, waiting, matches = waiting[matched], waiting[~matched], matches.filter(matched)
        fields = _Fields((field.name, matches.field(field.name)) for field in matches.type)
        month, day, nanos = fields.number("month", 1), fields.number("day", 1), np.zeros(1, np.int64)
        if "first" in fields:  # Only a day past the 12th shows which is which.
            first, other = fields.number("first"), fields.number("other")
            month, day = np.minimum(first, other), np.maximum(first, other)
            orders |= {*np.unique((first > other)[(day > 12) & (month <= 12)]).tolist()}
            if day_first is None:
                unclear[rows] = (day <= 12) & (month != day) & (month > 0)
            else:
                day, month = (first, other) if day_first else (other, first)
        if "fraction" in fields:
            nanos = values_of(pc.ascii_rpad(fields["fraction"], 9, "0").cast(pa.int64()))
            loses_digits |= bool((nanos % 1000).any())
        clock, is_time = fields.clock(nanos)
        days, is_date = fields.days(month, day) if fields.keys() & {"year", "short_year"} else (0, True)
        micros[rows] = (days * _DAY + clock) * np.where(fields.says("sign", "-"), -1, 1)
        done[rows] = is_time & is_date & ~unclear[rows]
    if feature.type == "date":
        timed = done & (micros % _DAY != 0)
        counts = pa.array((micros // _DAY).astype(np.int32), mask=~done | timed)
    else:
        counts = pa.array(micros % _DAY if feature.type == "time" else micros, mask=~done)
    return Times(counts.view(type), unclear, timed, orders, loses_digits)


def names_zone(cells: pa.Array) -> bool:
    return bool(pc.match_substring_regex(cells, _ZONE).true_count)


def _cast_standard(cells: pa.Array, type: str) -> pa.Array | None:
    """Arrow's own parser, where every cell is in the part of ISO 8601 that the patterns read alike."""
    shortest = pc.min(pc.binary_length(cells)).as_py() or 0
    if type == "date" or (type == "timestamp" and shortest >= len("2024-01-31T17:30:00")):
        zoned = pc.match_substring_regex(cells.drop_null()[:1], r":\d\d(\.\d+)?[-+Z]").true_count
        with suppress(pa.ArrowInvalid):
            return cells.cast(pa.date32() if type == "date" else pa.timestamp("us", "UTC" if zoned else None))
    return None


@functools.lru_cache(maxsize=4096)
def _patterns(feature: Feature) -> list[str]:
    if feature.format is None:
        spellings = _SPELLINGS[feature.type]
    else:
        shorthand = {"F": "Y-%m-%d", "T": "H:%M:%S"}
        format = re.sub(r"%[-#]?(.)", lambda found: "%" + shorthand.get(found[1], found[1]), feature.format)
        _check_format(format, feature)
        spellings = (re.sub(r"[\\.^$*+?()\[\]{}|]", r"\\\g<0>", re.sub(" +", " ", format)),)
    spaced = (spelling.replace(" ", f"(?:{_SPACE})") for spelling in spellings)
    return [f"(?i)^{re.sub('%(.)', lambda found: f'(?:{_DIRECTIVES[found[1]]})', text)}$" for text in spaced]


def _check_format(format: str, feature: Feature) -> None:
    letters = [letter for letter in re.findall("%(.?)", format) if letter != "%"]
    if unknown := [letter for letter in letters if letter not in _DIRECTIVES]:
        problem = f"has %{unknown[0]}, but only these are known: %{' %'.join(_DIRECTIVES)} %F %T"
    elif len({_DIRECTIVES[letter] for letter in letters}) < len(letters):
        problem = "gives one field twice. Note that %m is the month and %M the minute"
    elif feature.type in ("date", "timestamp") and not {"Y", "y", "s"} & {*letters}:
        problem = "has no year. Write it as for strptime, such as '%d/%m/%Y %H:%M'"
    elif feature.type in ("time", "duration") and not {*"HIMSs"} & {*letters}:
        problem = "has no hours, minutes or seconds. Write it as for strptime, such as '%H:%M:%S'"
    elif "I" in letters and "p" not in letters:
        problem = "has the 12-hour %I but no %p. Use %H for a 24-hour clock"
    else:
        return
    raise UsageError(f"Feature {feature.name!r}: the format {feature.format!r} {problem}.")


def _fault(cell: str, feature: Feature, unclear: bool, timed: bool) -> Fault:
    if unclear:
        reason = "the day and the month could be either way round"
        separator = re.findall(r"[-/.]", cell)[0]
        clock = " %H:%M:%S"[: 3 * cell.count(":") + 3] if ":" in cell else ""
        formats = [f"'%{first}{separator}%{second}{separator}%Y{clock}'" for first, second in ("dm", "md")]
        fix = f"Give the feature a `format`, such as {' or '.join(formats)}."
    elif timed:
        reason, fix = "expected a date with no time of day", "Declare the column as timestamp."
    elif feature.format is not None:
        reason = f"expected a real {feature.type} in the format {feature.format!r}"
        fix = "Correct the cell, or the feature's `format`."
    else:
        reason = f"expected a real {feature.type}, such as {_EXAMPLES[feature.type]}"
        example = "'%s' for a count of seconds" if cell.isdigit() else "'%d.%m.%y %H:%M'"
        fix = f"Correct the cell, or give the feature a `format`, such as {example}."
    return Fault(reason, found=excerpt(cell), fix=fix)


class _Fields(dict[str, pa.Array]):
    """The texts of the groups that one pattern matched in some cells. One that took no part is empty."""

    def number(self, name: str, absent: int = 0) -> Any:
        return values_of(pc.ascii_lpad(self[name], 1, "0").cast(pa.int64())) if name in self else absent

    def says(self, name: str, text: str) -> Any:
        return to_mask(pc.equal(pc.ascii_lower(self[name]), text)) if name in self else np.False_

    def clock(self, nanoseconds: Any) -> tuple[Integers, Mask]:
        """The microseconds of all but the date, and where they are real."""
        hours, afternoon = self.number("hour"), self.says("half", "p")
        of_twelve = afternoon | self.says("half", "a")
        is_real = ~of_twelve | ((hours >= 1) & (hours <= 12))
        if "seconds" in self:  # A bare "P" or "PT" is no duration.
            is_real &= ~np.all([self.says(name, "") for name in ("days", "hours", "minutes", "seconds")], 0)
        seconds = np.where(of_twelve, hours % 12 + 12 * afternoon, hours) * 3600
        seconds = seconds + sum(self.number(name) * _SECONDS[name] for name in self.keys() & _SECONDS)
        zone = (self.number("zone_hour") * 60 + self.number("zone_minute")) * 60
        seconds = seconds + np.where(self.says("zone_sign", "-"), zone, -zone)
        return seconds * 10**6 + nanoseconds // 1000, is_real

    def days(self, month: Any, day: Any) -> tuple[Integers, Mask]:
        """Since 1970, and where the date is real."""
        year = (self.number("short_year") + 31) % 100 + 1969 if "short_year" in self else self.number("year")
        span = 1
        if "month_name" in self:
            starts = pc.ascii_lower(pc.utf8_slice_codeunits(self["month_name"], 0, 3))
            month = values_of(pc.index_in(starts, pa.array([name[:3] for name in _MONTHS]))) + np.int64(1)
        if "day_of_year" in self:
            month, day, span = 1, self.number("day_of_year"), 12
        months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
        start, end = (edge.astype("datetime64[D]").astype(np.int64) for edge in (months, months + span))
        return start + day - 1, (month >= 1) & (month <= 12) & (day >= 1) & (day <= end - start)
