"""Telling from the rules of --split-where whether a row's window reaches into another split."""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.errors import UsageError
from shardwright.schema.model import Feature, Meaning
from shardwright.splits.names import DEFAULT_SPLIT
from shardwright.steps.features import with_features
from shardwright.steps.joined.comparing import NUMBERS, Clock
from shardwright.steps.joined.matcher import Matcher
from shardwright.steps.nodes import Context, sources_of
from shardwright.steps.patterns import overlap, spelled_as
from shardwright.steps.sql import syntax
from shardwright.steps.sql.expression import SqlExpression, effects_of
from shardwright.steps.sql.values import constant_of
from shardwright.table.arrays import ARROW_TYPES, Mask, present, to_mask, values_of
from shardwright.table.rows import Rows

# By NumPy's unit, from the finest on: the parts of a time that change only where such a unit begins.
_PARTS = {
    "h": "hour",
    "D": "date day dayname dayofmonth dayofweek dayofyear dow doy isodow isoyear week weekday weekofyear "
    "yearweek",
    "M": "month monthname quarter year last_day",
}
_UNITS = {part: unit for unit, parts in _PARTS.items() for part in parts.split()}


@dataclass(frozen=True)
class TimeRules:
    """The rules that name a row's time. A split may begin and end within one window."""

    time: Feature
    rules: Sequence[tuple[str, SqlExpression]]
    bounds: Sequence[float]  # The times that they spell out.
    unit: str | None  # The finest of the calendar that they go by.
    unclear: Sequence[str]  # The splits that go by the time too, but whose rules cannot be tried on others.

    @classmethod
    def of(cls, context: Context, matcher: Matcher) -> "TimeRules":
        """Raises ValueError for a rule that could begin to hold at any moment."""
        given, clock = cast(Feature, matcher.ours.time), matcher.clock
        meaning = given.meaning if given.type == "string" else None
        time, rules, bounds, units, unclear = Feature(given.name, clock.type), [], set(), set(), []
        schema = with_features(context.unencoded_schema, time)
        columns = {feature.name: feature for feature in schema.features}
        behind_time = sources_of([time.name], context.earlier)
        changed = [name for e in context.later if not (e.is_encoding or e.is_own) for name in e.changes]
        for split, text in context.rules:
            names = effects_of(text, "--split-where").reads
            others = [name for name in names if spelled_as(name, columns) != time.name]
            if overlap(sources_of(others, [*context.earlier, *context.later]), behind_time):
                unclear.append(split)
            if len(others) == len(names):
                continue
            text = _with_iso_times(text, time.name, meaning) if meaning else text
            units |= set(_units_in(text, time.name))
            if None in units:
                raise ValueError(hidden_start(split, time.name))
            try:
                rules.append((split, SqlExpression(text, schema, "--split-where").as_condition()))
            except UsageError:  # As for a column that only a later step makes.
                unclear.append(split)
            unclear += [split] if overlap(names, changed) else []
            bounds |= set(_times_in(text, clock))
        finest = next((unit for unit in _PARTS if unit in units), None)
        return cls(time, rules, sorted(bounds), finest, unclear)

    def leaks(self, rows: Rows, times: pa.Array, ends: pa.Array) -> Mask:
        leaks = np.zeros(len(rows), bool)
        if not self.rules:
            return leaks
        first, last, is_open = values_of(times), values_of(ends), present(times).copy()
        now = self._splits(rows, times)
        for moments in itertools.chain([last], self._turns(first, last, is_open)):
            if len(at := np.flatnonzero(is_open & (first < moments) & (moments <= last))):
                then = self._splits(rows.take(at), pa.array(moments[at]))
                leaks[at] = (now[at] != then) & (then != 0)
                is_open &= ~leaks
        return leaks

    def _turns(self, first: npt.NDArray[Any], last: npt.NDArray[Any], is_open: Mask) -> Iterator[Any]:
        """For each row in turn, the moments at which its split may change, while `is_open` has any."""
        yield from (np.full(len(first), bound) for bound in self.bounds)
        if self.unit:
            own = first.astype("datetime64[us]").astype(f"datetime64[{self.unit}]")
            for count in itertools.count(1):
                starts = (own + count).astype("datetime64[us]").astype(np.int64)
                if not (is_open & (starts <= last)).any():
                    return
                yield starts

    def _splits(self, rows: Rows, times: pa.Array) -> Any:
        """A number for each. It is 0 for train, which takes the rest unless a rule names it."""
        names = list(dict.fromkeys([DEFAULT_SPLIT, *(name for name, _ in self.rules)]))
        found = np.full(len(rows), -any(name == DEFAULT_SPLIT for name, _ in self.rules))
        columns = rows.columns | {self.time.name: times.cast(ARROW_TYPES[self.time.type])}
        for name, rule in reversed(self.rules):
            judged, holds = rule.run(Rows(columns, np.arange(len(rows))))
            found[judged.numbers[to_mask(holds)]] = names.index(name)
        return found


def hidden_start(split: str, time: str) -> str:
    return (
        f"the rule of --split-where does not show at which times {split!r} begins, so labels could reach "
        f"into it. Compare {time!r} itself with times that are written out, or use a part of the calendar, "
        f"such as month({time}). Make any other column of the rule before this step"
    )


def _with_iso_times(rule: str, time: str, meaning: Meaning) -> str:
    """A rule may spell the times that it compares as the column does, such as '24/03/2026'."""
    for node in syntax.nodes_in(root := syntax.parse_sql(rule)):
        operands = syntax.children(node) if node["type"].startswith("COMPARE_") else []
        for operand in operands if any(_is_time(each, time) for each in operands) else ():
            if constant := constant_of(syntax.text_of(operand) or "", meaning):
                syntax.replace(operand, constant)
    return syntax.sql_of(root)


def _times_in(rule: str, clock: Clock) -> Iterator[float]:
    """Each with the one just after it, where a rule with `>` first holds."""
    for text in re.findall(r"-?\d[\d.]*(?:[eE][-+]?\d+)?" if clock.type in NUMBERS else r"'([^']*)'", rule):
        with suppress(ValueError):
            time = clock.moment(text)
            yield from (time, math.nextafter(time, math.inf) if clock.type == "float64" else time + 1)


def _units_in(rule: str, time: str) -> Iterator[str | None]:
    """For each use of the time that its bounds and a window's end do not cover: its unit, if it has one."""
    is_time = functools.partial(_is_time, time=time)
    nodes = syntax.nodes_in(syntax.parse_sql(rule))
    uses = [node for node in nodes if not is_time(node) and any(map(is_time, syntax.children(node)))]
    if not uses:
        yield None
    for node in uses:
        others = [each for each in syntax.children(node) if not is_time(each)]
        if node["class"] not in ("COMPARISON", "BETWEEN", "OPERATOR") or "COALESCE" in node["type"]:
            yield _unit_of(node, [(syntax.text_of(each) or "") for each in others])
        elif not (all(map(_is_literal, others)) or (len(uses) == 1 and "THAN" in node["type"])):
            yield None  # One < or > alone changes once, so the window's end would tell.


def _unit_of(node: syntax.Node, texts: Sequence[str]) -> str | None:
    function = "date" if _is_date(node) else syntax.function_of(node)
    if function in ("date_part", "datepart", "date_trunc", "datetrunc"):
        return _UNITS.get(texts[0].lower())
    if function == "strftime":
        return "D" if re.fullmatch(r"(?:[^%]|%-?[aAbBdGjmuUVwWyY])+", texts[0]) else None
    return _UNITS.get(function)


def _is_time(node: syntax.Node, time: str) -> bool:
    if node["class"] == "CAST" and not _is_date(node):
        return "AS TIMESTAMP" in syntax.sql_of(node).replace('"', "") and _is_time(node["child"], time)
    return syntax.column_of(node).casefold() == time.casefold()


def _is_date(node: syntax.Node) -> bool:
    return node["class"] == "CAST" and syntax.sql_of(node).replace('"', "").upper().endswith(" AS DATE)")


def _is_literal(node: syntax.Node) -> bool:
    return _is_literal(node["child"]) if node["class"] == "CAST" else bool(node["class"] == "CONSTANT")
