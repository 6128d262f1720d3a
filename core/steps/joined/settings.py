"""The kinds of setting that `join`, `history` and `future` share."""

from __future__ import annotations

import datetime
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

from shardwright.base.options import NAMES, TEXT, Kind, number_or_nan
from shardwright.base.passwords import without_password
from shardwright.schema.infer.pinned import PinnedSchema
from shardwright.schema.model import Schema
from shardwright.steps.nodes import JobStep
from shardwright.steps.rowwise import Where

DAY = 86_400 * 10**6
MOST_ITEMS = 1_000_000

_UNITS = {"ms": 1000, "s": 10**6, "m": 60 * 10**6, "h": DAY // 24, "d": DAY, "w": 7 * DAY}


@dataclass(frozen=True)
class OtherTable:
    """Describes the table in which a step looks rows up. The plan reads it."""

    written: Any  # As the job gives it, for the manifest.
    inputs: Any  # Locations, or a table in memory.
    options: Mapping[str, Any] = field(default_factory=dict)
    steps: tuple[JobStep, ...] = ()  # Its rows go through these first.
    folder: str = ""  # Where its relative paths start.
    is_own: bool = False  # Whether it is a dated job's own rows, with those of the neighbouring days.
    is_dated: bool = False  # Whether the job's rows are those of some days only.
    is_complete: bool = False  # Whether a dated job has waited for every day that its windows reach.
    feeds_window: bool = False  # Whether its step prepares neighbouring days, of which it withholds no row.
    pin: PinnedSchema | None = None  # In a dated job, so that the added columns keep their types.
    schema: Schema = field(default_factory=lambda: Schema(()))  # Known once it is surveyed.

    @property
    def is_in_memory(self) -> bool:
        return not isinstance(self.inputs, tuple)


def _table(value: Any) -> OtherTable:
    if isinstance(value, OtherTable):
        return value
    if isinstance(value, Mapping):
        options = {str(name).replace("-", "_"): each for name, each in value.items()}
        if "inputs" not in options:
            raise ValueError("a mapping needs `inputs`")
        table = _table(options.pop("inputs"))
        where = options.pop("where", None)
        choice = {"table": options.get("table"), "query": options.get("query"), "where": where}
        written = {"inputs": table.written} | {name: each for name, each in choice.items() if each}
        return OtherTable(written, table.inputs, options, steps=(Where(where),) if where else ())
    listed = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(each, str | os.PathLike | int | float | None) for each in listed):
        return OtherTable("a table in memory", list(value) if isinstance(value, tuple) else value)
    inputs = tuple(without_password(TEXT.parse(each)) for each in listed)
    return OtherTable(inputs[0] if len(inputs) == 1 else list(inputs), inputs)


def _columns(value: Any) -> dict[str, str]:
    if isinstance(value, list | tuple):
        pairs = {ours: theirs for each in value for ours, theirs in _columns(each).items()}
    elif isinstance(value, Mapping):
        pairs = dict(zip(NAMES.parse(list(value)), NAMES.parse(list(value.values())), strict=True))
    else:
        pairs = {name: name for name in NAMES.parse(value)}
    if not pairs:
        raise ValueError("it names no column")
    return pairs


def _column(value: Any) -> dict[str, str]:
    if len(pairs := _columns(value)) > 1:
        raise ValueError("expected one column, or a mapping of ours to the table's")
    return pairs


def microseconds_in(duration: object) -> int | None:
    found = re.fullmatch(rf"(\d+(?:\.\d+)?) ?({'|'.join(_UNITS)})", str(duration))
    return int(Fraction(found[1]) * _UNITS[found[2]]) if found else None


def _within(value: Any) -> str | float:
    if isinstance(value, datetime.timedelta):
        value = f"{value.total_seconds():f}s"
    if microseconds_in(value) is not None:
        return str(value)
    if not 0 <= (number := number_or_nan(str(value))) < math.inf:
        raise ValueError("expected a duration such as 90s, 15m, 12h or 7d, or a number")
    return int(value) if str(value).isdigit() else number


class Value(NamedTuple):
    function: str
    column: str | None = None
    items: int | None = None  # The most, for a list.

    @classmethod
    def of(cls, text: str) -> Value:
        if re.fullmatch(r"count(\(\*?\))?", text.strip(), re.I):
            return cls("count")
        call = r'(sum|mean|min|max|first|last) *\( *(?:"(.+)"|([^,()]+?)) *(?:, *(\d+) *)?\)'
        found = re.fullmatch(call, text.strip(), re.I)
        if not found or (found[4] and found[1].lower() not in ("first", "last")):
            raise ValueError(
                f"{text!r} is none of count, sum(c), mean(c), min(c), max(c), first(c), last(c), first(c, n) "
                "and last(c, n). In YAML's braces, put one that has a comma in quotes. A column's name that "
                'has commas or brackets goes in double quotes, as in sum("mass (g)")'
            )
        if found[4] and not 0 < int(found[4]) <= MOST_ITEMS:
            raise ValueError(f"a list has from 1 to {MOST_ITEMS:,} items")
        return cls(found[1].lower(), found[2] or found[3], int(found[4]) if found[4] else None)


def _values(value: Any) -> dict[str, str]:
    if not (isinstance(value, Mapping) and value):
        raise ValueError("expected names with their values, as in {clicks: count, spent: sum(amount)}")
    for text in value.values():
        Value.of(str(text))
    return {str(name): str(text) for name, text in value.items()}


TABLE = Kind("str, list or dict", "INPUT", _table, {"type": ["string", "array", "object"]})
COLUMNS = Kind("str, list or dict", "COL", _columns, {"type": ["string", "array", "object"]})
COLUMN = Kind("str or dict", "COL", _column, {"type": ["string", "object"]})
WITHIN = Kind("str or float", "DURATION", _within, {"type": ["string", "number"]})
MOMENT = Kind("str or float", "TIME", str, {"type": ["string", "number"]})
VALUES = Kind("dict", "NAME: VALUE", _values, {"type": "object"})
