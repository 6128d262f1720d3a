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
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.base.options import number_or_nan, option
from shardwright.base.vectors import order_of, splitmix
from shardwright.errors import Notices, UsageError, counted
from shardwright.schema.cells.times import parse_times
from shardwright.schema.model import Feature, Meaning
from shardwright.splits.options import DEFAULT_SPLIT, SplitOptions
from shardwright.steps.features import with_features
from shardwright.steps.joined.matcher import NUMBERS, Matcher, Side, shifted, without_hidden
from shardwright.steps.joined.step import MOMENT, Window
from shardwright.steps.keys import in_splits
from shardwright.steps.nodes import Context, Effects, Fit, Keeper, Map, Node, PerBatch, Summarizer, sources_of
from shardwright.steps.patterns import overlap, spelled_as
from shardwright.steps.protocols import Step
from shardwright.steps.sql import syntax
from shardwright.steps.sql.expression import SqlExpression, effects_of
from shardwright.steps.sql.values import constant_of
from shardwright.table.arrays import ARROW_TYPES, Mask, decoded, present, to_mask, values_of
from shardwright.table.rows import Rows, with_hidden

Times = npt.NDArray[Any]

_SAMPLED_TIMES = 2**14  # Of all splits together.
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
        if options.split_column and self.table and self.table.is_dated:
            raise self.error(
                "--split-column may start a split on another day, which labels could reach into unseen. "
                "Give each split a rule with --split-where, on the time if it goes by that."
            )
        counting = super().nodes_after_splits(options, is_split)
        if not (is_split or options.split_where or options.split_column):
            return counting
        title, weighted = "the periods of each split", frozenset(options.split or ())
        read = {name for _, rule in options.split_where for name in effects_of(rule, "--split-where").reads}
        if read == set(self.time) and not weighted:  # The rules tell all, so a check of each range will do.
            return [Fit.of(title, lambda at: _FindPeriods(at.follows, weighted, np.empty(0))), *counting]
        sampling = Fit.of(title, lambda at: _SampleTimes(at.follows, weighted))
        return [replace(sampling, passes=2), *counting]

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
        self.rules = _TimeRules(self.ours, self.clock, context)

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

    def clear_of(self, rows: Rows, others: Sequence[tuple[str, "_Periods"]]) -> Rows:
        """Those whose windows reach none of the periods that `others` pairs with their split."""
        times, ends = rows.hidden[self.for_later("time")], values_of(rows.hidden[self.for_later("end")])
        is_leaking, splits = np.zeros(len(rows), bool), dict(in_splits(rows.splits))
        for name, periods in others:
            if name in splits:
                is_leaking |= splits[name] & periods.meet(values_of(times), ends, "right")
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


class _Periods(NamedTuple):
    """Ranges of time, in order, that hold all the rows of a split. Each begins and ends with one of them."""

    firsts: Times
    lasts: Times
    rows: Times
    is_sampled: Mask  # Whether it is just one of the sampled times.

    def meet(self, starts: Times, ends: Times, side: Literal["left", "right"] = "left") -> Mask:
        """For each range, whether a period overlaps it. With "right", its start is no part of it."""
        return np.searchsorted(self.lasts, starts, side) < np.searchsorted(self.firsts, ends, "right")

    def has_long_turns(self, other: "_Periods") -> bool:
        """It goes by the sampled times. The rows of a time that both splits have count against it."""
        rows = np.where(other.meet(self.firsts, self.lasts), -self.rows, self.rows)
        begins_turn = other.meet(np.append(self.firsts[0], self.lasts[:-1]), self.firsts)
        return bool(rows[self.is_sampled].sum() >= _LEAST_RUN * begins_turn[self.is_sampled].sum())


@dataclass(frozen=True)
class _SampleTimes(Summarizer[dict[str, Times]]):
    """Each split gives as many of its times, however few its rows. It gives those with the least hashes."""

    labeller: _Labeller
    weighted: frozenset[str]

    def summarize(self, rows: Rows) -> dict[str, Times]:
        times = rows.hidden[self.labeller.for_later("time")]
        found = {name: values_of(times.filter(is_in).drop_null()) for name, is_in in in_splits(rows.splits)}
        return self.merge({}, {name: each + 0 for name, each in found.items() if len(each)})  # -0 becomes 0.

    def merge(self, first: dict[str, Times], second: dict[str, Times]) -> dict[str, Times]:
        names, merged = first.keys() | second.keys(), {}
        for name in names:
            times = np.unique(np.concatenate([each[name] for each in (first, second) if name in each]))
            merged[name] = times[order_of(splitmix(times.view(np.uint64)))[: _SAMPLED_TIMES // len(names)]]
        return merged

    def finish(self, summary: dict[str, Times], keep: Keeper | None) -> "_FindPeriods":
        cuts = np.unique(np.concatenate(list(summary.values()))) if summary else np.empty(0)
        return _FindPeriods(self.labeller, self.weighted, cuts)


@dataclass(frozen=True)
class _FindPeriods(Summarizer[pa.Table]):
    """A split goes by time if it has one stretch to itself, or takes long turns with another."""

    labeller: _Labeller
    weighted: frozenset[str]  # The splits that rows get by chance, so that their order means nothing.
    cuts: Times  # Each is a period of its own, with an odd number. The even ones lie between them.

    def summarize(self, rows: Rows) -> pa.Table:
        times = rows.hidden[self.labeller.for_later("time")]
        periods = sum(np.searchsorted(self.cuts, values_of(times), side) for side in ("left", "right"))
        each = {"split": decoded(rows.splits), "period": periods, "first": times, "last": times}
        return self.merge(pa.table(each | {"rows": np.ones(len(rows))}).drop_null())

    def merge(self, *summaries: pa.Table) -> pa.Table:
        grouped = pa.concat_tables(summaries).group_by(["split", "period"], use_threads=False)
        merged = grouped.aggregate([("first", "min"), ("last", "max"), ("rows", "sum")])
        return merged.rename_columns(summaries[0].column_names)

    def finish(self, summary: pa.Table, keep: Keeper | None) -> Step:
        splits, numbers, *columns = (column.to_numpy() for column in summary.sort_by("period").columns)
        columns.append(numbers % 2 == 1)
        periods = {name: _Periods(*(each[splits == name] for each in columns)) for name in np.unique(splits)}
        rules, table, others = self.labeller.rules, self.labeller.step.table, []
        # Another day may start any split that depends on the rows, unless it is mixed with others here.
        unseen = set(rules.by_rows if table and table.is_dated else ())
        for (later, theirs), (name, ours) in itertools.permutations(periods.items(), 2):
            overlaps = ours.firsts[0] < theirs.lasts[-1] and theirs.firsts[0] < ours.lasts[-1]
            if overlaps and later in rules.unclear:
                raise rules.hidden_start(later)
            takes_turns = ours.meet(theirs.firsts[:1], theirs.lasts[-1:])[0]
            if takes_turns and not (ours.has_long_turns(theirs) and theirs.has_long_turns(ours)):
                unseen.discard(later)
            elif later != DEFAULT_SPLIT and not {name, later} <= self.weighted:
                if takes_turns and later in rules.told:
                    continue
                if takes_turns:
                    self._check_turns(name, ours, later, theirs)
                others.append((name, theirs))
        if unseen:
            raise rules.hidden_start(min(unseen))
        return PerBatch(self.labeller.clear_of, others)

    def _check_turns(self, name: str, ours: _Periods, later: str, theirs: _Periods) -> None:
        """A window that lies inside one of their periods may hold none of their rows, or some.

        And where most windows reach one, the turns may be those of keys whose rows come in bursts.
        """
        if (length := self.labeller.length) is None:
            return
        is_unsure = (shifted(theirs.firsts, length) < theirs.lasts) & ours.meet(theirs.firsts, theirs.lasts)
        is_lost = theirs.meet(ours.lasts, shifted(ours.lasts, length), "right")
        if is_unsure.any() or np.average(is_lost, weights=ours.rows) > 0.5:
            raise Future.error(
                f"the splits {name!r} and {later!r} take turns in time, too often to keep the labels of one "
                "out of the other. If they go by time, give --split-where a rule on "
                f"{self.labeller.rules.time!r}. If by key, use --split-key, or a rule on the columns of `by`."
            )


class _TimeRules:
    """The rules that name a row's time. A split may begin and end within one window."""

    def __init__(self, ours: Side, clock: str, context: Context) -> None:
        given = cast(Feature, ours.time)
        self.time, self._type = given.name, ARROW_TYPES[clock]
        time, keys = Feature(given.name, clock), [key.name for key in ours.keys]
        self._rules: list[tuple[str, SqlExpression]] = []
        self._bounds: set[float] = set()  # The times that they spell out.
        self.unclear: list[str] = []  # The splits that go by the time too, by rules that cannot be tried.
        self.by_rows: list[str] = []  # Those, and all whose rules read more than the time and the key.
        schema, units = with_features(context.unencoded_schema, time), set()
        columns = {feature.name: feature for feature in schema.features}
        behind_time = sources_of([time.name], context.earlier)
        changed = [name for e in context.later if not (e.is_encoding or e.is_own) for name in e.changes]
        for split, text in context.rules:
            names = effects_of(text, "--split-where").reads
            others = [name for name in names if spelled_as(name, columns) != time.name]
            if overlap(sources_of(others, [*context.earlier, *context.later]), behind_time):
                self.unclear.append(split)
            if overlap(names, changed) or any(spelled_as(name, columns) not in keys for name in others):
                self.by_rows.append(split)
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
        self.by_rows += self.unclear
        self.told = () if self.by_rows else dict(context.rules)  # The splits whose every start they show.

    def hidden_start(self, split: str) -> UsageError:
        return Future.error(
            f"the rule of --split-where does not show at which times {split!r} begins, so labels could reach "
            f"into it. Compare {self.time!r} itself with times that are written out, or use a part of "
            f"the calendar, such as month({self.time}). Make any other column of the rule before this "
            "step. In a dated job, a rule on other columns than the time and `by` must give its split rows "
            "that are mixed in time with the others, on every day."
        )

    def leaks(self, rows: Rows, times: pa.Array, last: Times) -> Mask:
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

    def _turns(self, first: Times, last: Times, is_open: Mask) -> Iterator[Any]:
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
        columns = rows.columns | {self.time: times.cast(self._type)}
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
