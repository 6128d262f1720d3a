"""Labels from a key's later rows, and dropping the rows whose labels are unknown or would leak.

Where a later split begins is told in two ways: by the rules of --split-where that name the time, and by the
times that the rows of each split turn out to have.
"""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.base.notices import Notices
from shardwright.base.options import number_or_nan, option
from shardwright.errors import UsageError, counted
from shardwright.schema.cells.times import parse_times
from shardwright.schema.model import Feature, Meaning
from shardwright.splits.names import DEFAULT_SPLIT
from shardwright.splits.options import SplitOptions
from shardwright.steps.features import with_features
from shardwright.steps.joined.matcher import NUMBERS, Matcher, in_splits, shifted, without_hidden
from shardwright.steps.joined.settings import MOMENT
from shardwright.steps.joined.step import Window
from shardwright.steps.nodes import Context, Effects, Fit, Keeper, Map, Node, PerBatch, Summarizer, sources_of
from shardwright.steps.patterns import overlap, spelled_as
from shardwright.steps.protocols import Step
from shardwright.steps.sql import syntax
from shardwright.steps.sql.expression import SqlExpression, effects_of
from shardwright.steps.sql.values import constant_of
from shardwright.table.arrays import ARROW_TYPES, Mask, decoded, present, to_mask, values_of
from shardwright.table.rows import Rows, with_hidden

_PERIOD_BITS = 13  # The rows' times are cut into at most 2**13 periods.
_LEAST_RUN = 8  # Splits that take turns do so by time, and not by chance, if each turn averages so many rows.
# By NumPy's unit, from the finest on: the parts of a time that change only where such a unit begins.
_PARTS = {
    "h": "hour",
    "D": "date day dayname dayofmonth dayofweek dayofyear dow doy isodow isoyear week weekday weekofyear "
    "yearweek",
    "M": "month monthname quarter year last_day",
}
_UNITS = {part: unit for unit, parts in _PARTS.items() for part in parts.split()}


@dataclass(frozen=True, kw_only=True)
class Future(Window):
    """Adds values over the rows with the row's key that come after its time. Those make labels."""

    until: str | None = option(
        MOMENT, None, "The time up to which the table is complete. By default, its latest."
    )
    known_at = None

    @property
    def effects(self) -> Effects:
        return replace(super().effects, rows="fewer", withholds=True)

    def nodes_after_windows(self) -> Sequence[Node]:
        dropping = Map.of("the labels that are unknown or leak", lambda at: PerBatch(at.follows.with_labels))
        return [] if self.table and self.table.feeds_window else [dropping]

    def nodes_after_splits(self, options: SplitOptions, is_split: bool) -> Sequence[Node]:
        weighted = set(options.split or ())
        finding = Fit.of("the period of each split", lambda at: _FindPeriods(at.follows, weighted))
        may_go_by_time = bool(is_split or options.split_where or options.split_column)
        return [*[finding] * may_go_by_time, *super().nodes_after_splits(options, is_split)]

    def bind(self, context: Context) -> Matcher:
        return _Labeller(self, context)


class _Labeller(Matcher):
    """It only flags the rows to drop, since a later window must still see them."""

    is_forward = True

    def __init__(self, step: Future, context: Context) -> None:
        super().__init__(step, context)
        self.has_ties, has_all_days = not step.is_own, bool(step.table and step.table.is_complete)
        try:
            self.end = None if step.until is None else _moment(step.until, self.clock)
        except ValueError as error:
            raise step.error(f"{error}.") from None
        self._may_pass_the_end = self.length is not None and not (has_all_days and self.end is None)
        self.rules = _TimeRules(cast(Feature, self.ours.time), self.clock, context)
        if self.rules.unclear and has_all_days:  # The job is dated, so that split may begin on another day.
            raise self.rules.hidden_start(self.rules.unclear[0])

    def finished(self, rows: Rows, matched: pa.Array, times: pa.Array) -> Rows:
        values, has_time = values_of(times), present(times)
        if self.length is None:
            ends = np.maximum(values, values if self.end is None else self.end)
        else:
            ends = shifted(values, self.length)
        is_unknown = has_time & self._may_pass_the_end & (self.end is None or ends > self.end)
        is_leaking = self.rules.leaks(self.context.unencoded(rows), times, ends)
        flags = {"end": ends, "unknown": is_unknown, "leaking": is_leaking}
        later = {self.for_later(what): pa.array(values) for what, values in flags.items()}
        return super().finished(with_hidden(rows, later | {self.for_later("time"): times}), matched, times)

    def with_labels(self, rows: Rows) -> Rows:
        """Those that `finished` did not flag."""
        for why in ("unknown", "leaking"):
            flag = self.for_later(why)
            rows = self._without(without_hidden(rows, flag), to_mask(rows.hidden[flag]), why)
        return rows

    def before_starts(self, rows: Rows, starts: Mapping[str, npt.NDArray[Any]]) -> Rows:
        """Those in whose windows no other split starts. `starts` has those times for each split, sorted."""
        times, ends = rows.hidden[self.for_later("time")], values_of(rows.hidden[self.for_later("end")])
        is_leaking = np.zeros(len(rows), bool)
        for name, is_in in in_splits(rows.splits):
            before, by_the_end = np.searchsorted(starts.get(name, ()), [values_of(times), ends], "right")
            is_leaking |= is_in & (by_the_end > before)
        return self._without(rows, is_leaking & present(times), "leaking")

    def _without(self, rows: Rows, unwanted: Mask, why: str) -> Rows:
        if why == "leaking" and self.length is None and unwanted.any():
            raise UsageError(
                "The step future: the splits go by time, and with no `within` the labels of all earlier rows "
                "reach into the later split. Give `within`."
            )
        rows.counts.update({why: int(unwanted.sum()), "rows_out": -int(unwanted.sum())})
        return rows.where(~unwanted)

    def remarks(self, counts: Mapping[str, int]) -> Sequence[str]:
        reasons = {"unknown": "passes the end of the table", "leaking": "reaches into a later split"}
        found = ((counts[name], reason) for name, reason in reasons.items() if counts[name])
        dropped = (f"dropped {counted(count, 'row')} whose window {reason}" for count, reason in found)
        return [*super().remarks(counts), *dropped]


@dataclass(frozen=True)
class _FindPeriods(Summarizer[pa.Table]):
    """A split goes by time if its rows lie apart from those of another, whatever column decides that."""

    labeller: _Labeller
    weighted: set[str]  # The splits that rows get by chance, so that their order means nothing.

    def summarize(self, rows: Rows) -> pa.Table:
        times = rows.hidden[self.labeller.for_later("time")]
        each = {"split": decoded(rows.splits), "first": times, "last": times, "rows": np.ones(len(rows))}
        return self.merge(pa.table(each).drop_null())

    def merge(self, *summaries: pa.Table) -> pa.Table:
        """A period lasts a power of two, so those of fewer rows lie within those of more."""
        table = pa.concat_tables(summaries)
        first, last = (np.nan_to_num(table[name].to_numpy() / 2) for name in ("first", "last"))
        bits = np.frexp(last.max() - first.min())[1] - _PERIOD_BITS if len(table) else 0
        table = table.append_column("period", pa.array(np.floor(np.ldexp(first, -bits))))
        totals = [("first", "min"), ("last", "max"), ("rows", "sum")]
        merged = table.group_by(["split", "period"], use_threads=False).aggregate(totals)
        return merged.drop_columns("period").rename_columns(summaries[0].column_names)

    def finish(self, summary: pa.Table, keep: Keeper | None) -> Step:
        summary, rules, starts = summary.sort_by("first"), self.labeller.rules, dict[str, Any]()
        splits, *columns = (column.to_numpy() for column in summary.columns)
        periods = {name: [column[splits == name] for column in columns] for name in sorted(set(splits))}
        for later, name in itertools.permutations(periods, 2):
            (begins, ends, later_rows), (firsts, lasts, rows) = periods[later], periods[name]
            if later in rules.unclear and firsts[0] < ends[-1] and begins[0] < lasts[-1]:
                raise rules.hidden_start(later)
            gaps = np.searchsorted(lasts, begins)  # For each period of `later`, the next one of `name`.
            turns = begins[np.unique(gaps, return_index=True)[1]]
            is_apart = (gaps == np.searchsorted(firsts, ends, "right")).all()
            is_by_time = len(turns) == 1 or min(rows.sum(), later_rows.sum()) >= _LEAST_RUN * len(turns)
            if is_apart and is_by_time and later != DEFAULT_SPLIT and not {name, later} <= self.weighted:
                starts[name] = np.union1d(starts.get(name, turns), turns)
        return PerBatch(self.labeller.before_starts, starts)


class _TimeRules:
    """The rules that name a row's time. A split may begin and end within one window."""

    def __init__(self, given: Feature, clock: str, context: Context) -> None:
        self._time = time = Feature(given.name, clock)
        self._rules: list[tuple[str, SqlExpression]] = []
        self._bounds: set[float] = set()  # The times that they spell out.
        self.unclear: list[str] = []  # The splits that go by the time too, by rules that cannot be tried.
        schema, units = with_features(context.unencoded_schema, time), set()
        columns = {feature.name: feature for feature in schema.features}
        behind_time = sources_of([time.name], context.earlier)
        changed = [name for e in context.later if not (e.is_encoding or e.is_own) for name in e.changes]
        for split, text in context.rules:
            names = effects_of(text, "--split-where").reads
            others = [name for name in names if spelled_as(name, columns) != time.name]
            if overlap(sources_of(others, [*context.earlier, *context.later]), behind_time):
                self.unclear.append(split)
            if len(others) == len(names):
                continue
            if given.type == "string" and given.meaning:
                text = _with_iso_times(text, time.name, given.meaning)
            units |= set(_units_in(text, time.name))
            if None in units:
                raise self.hidden_start(split)
            try:
                self._rules.append((split, SqlExpression(text, schema, "--split-where").as_condition()))
            except UsageError:  # As for a column that only a later step makes.
                self.unclear.append(split)
            self.unclear += [split] if overlap(names, changed) else []
            self._bounds |= set(_times_in(text, clock))
        self._unit = next((unit for unit in _PARTS if unit in units), None)  # The finest that they go by.

    def hidden_start(self, split: str) -> UsageError:
        return Future.error(
            f"the rule of --split-where does not show at which times {split!r} begins, so labels could reach "
            f"into it. Compare {self._time.name!r} itself with times that are written out, or use a part of "
            f"the calendar, such as month({self._time.name}). Make any other column of the rule before this "
            "step."
        )

    def leaks(self, rows: Rows, times: pa.Array, last: npt.NDArray[Any]) -> Mask:
        leaks = np.zeros(len(rows), bool)
        if not self._rules:
            return leaks
        first, is_open = values_of(times), present(times).copy()
        now = self._splits(rows, times)
        for moments in itertools.chain([last], self._turns(first, last, is_open)):
            if len(at := np.flatnonzero(is_open & (first < moments) & (moments <= last))):
                then = self._splits(rows.take(at), pa.array(moments[at]))
                leaks[at] = (now[at] != then) & (then != 0)
                is_open &= ~leaks
        return leaks

    def _turns(self, first: npt.NDArray[Any], last: npt.NDArray[Any], is_open: Mask) -> Iterator[Any]:
        """For each row in turn, the moments at which its split may change, while `is_open` has any."""
        yield from (np.full(len(first), bound) for bound in self._bounds)
        if self._unit:
            own = first.astype("datetime64[us]").astype(f"datetime64[{self._unit}]")
            for count in itertools.count(1):
                starts = (own + count).astype("datetime64[us]").astype(np.int64)
                if not (is_open & (starts <= last)).any():
                    return
                yield starts

    def _splits(self, rows: Rows, times: pa.Array) -> Any:
        """A number for each. It is 0 for train, which takes the rest unless a rule names it."""
        names = list(dict.fromkeys([DEFAULT_SPLIT, *(name for name, _ in self._rules)]))
        found = np.full(len(rows), -any(name == DEFAULT_SPLIT for name, _ in self._rules))
        columns = rows.columns | {self._time.name: times.cast(ARROW_TYPES[self._time.type])}
        for name, rule in reversed(self._rules):
            judged, holds = rule.run(Rows(columns, np.arange(len(rows))))
            found[judged.numbers[to_mask(holds)]] = names.index(name)
        return found


def _moment(text: str, clock: str) -> float:
    if clock in NUMBERS:
        if np.isfinite(number := number_or_nan(text)):
            return number if clock == "float64" else int(text) if text.isdigit() else int(number // 1)
        raise ValueError(f"the time is {clock}, so `until` must be a number")
    moments, faults = parse_times(pa.array([text]), Feature("until", clock), Notices())
    if faults:
        raise ValueError(f"`until`: {faults[0].reason}")
    return int(moments.cast(pa.int64())[0].as_py())


def _with_iso_times(rule: str, time: str, meaning: Meaning) -> str:
    """A rule may spell the times that it compares as the column does, such as '24/03/2026'."""
    for node in syntax.nodes_in(root := syntax.parse_sql(rule)):
        operands = syntax.children(node) if node["type"].startswith("COMPARE_") else []
        for operand in operands if any(_is_time(each, time) for each in operands) else ():
            if constant := constant_of(syntax.text_of(operand) or "", meaning):
                syntax.replace(operand, constant)
    return syntax.sql_of(root)


def _times_in(rule: str, clock: str) -> Iterator[float]:
    """Each with the one just after it, where a rule with `>` first holds."""
    for text in re.findall(r"-?\d[\d.]*(?:[eE][-+]?\d+)?" if clock in NUMBERS else r"'([^']*)'", rule):
        with suppress(ValueError):
            time = _moment(text, clock)
            yield from (time, math.nextafter(time, math.inf) if clock == "float64" else time + 1)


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
