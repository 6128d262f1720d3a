"""Labels from a key's later rows, and dropping the rows whose labels are unknown or would leak."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base.options import option
from shardwright.errors import UsageError, counted
from shardwright.splits.names import DEFAULT_SPLIT
from shardwright.splits.options import SplitOptions
from shardwright.steps.joined.comparing import shifted
from shardwright.steps.joined.matcher import Matcher, Reach, in_splits, without_hidden
from shardwright.steps.joined.settings import MOMENT
from shardwright.steps.joined.step import Window
from shardwright.steps.joined.time_rules import TimeRules, hidden_start
from shardwright.steps.nodes import Context, Effects, Fit, Keeper, Map, Node, PerBatch, Summarizer
from shardwright.steps.protocols import Step
from shardwright.table.arrays import Mask, present, to_mask, values_of
from shardwright.table.rows import Rows, with_hidden

Periods = dict[str, tuple[Any, Any]]  # For each split, the first and the last time of its rows.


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

    @property
    def reach(self) -> Reach:
        return Reach(is_forward=True, has_ties=not self.is_own)

    def nodes_after_windows(self) -> Sequence[Node]:
        dropping = Map.of("the labels that are unknown or leak", lambda at: PerBatch(at.follows.with_labels))
        return [] if self.table and self.table.feeds_window else [dropping]

    def nodes_after_splits(self, options: SplitOptions, is_split: bool) -> Sequence[Node]:
        weighted = set(options.split or ())
        finding = Fit.of("the period of each split", lambda at: _FindPeriods(at.follows, weighted))
        may_go_by_time = bool(is_split or options.split_where or options.split_column)
        return [*[finding] * may_go_by_time, *super().nodes_after_splits(options, is_split)]

    def bind(self, context: Context) -> Matcher:
        matcher, is_complete = super().bind(context), bool(self.table and self.table.is_complete)
        try:
            end = None if self.until is None else matcher.clock.moment(self.until)
            rules = TimeRules.of(context, matcher)
        except ValueError as error:
            raise self.error(f"{error}.") from None
        if rules.unclear and is_complete:  # The job is dated, so that split may begin on another day.
            raise self.error(f"{hidden_start(rules.unclear[0], rules.time.name)}.")
        labeller = _Labeller(**vars(matcher), is_complete=is_complete and end is None, rules=rules)
        return labeller.ending_at(end)


@dataclass(frozen=True, kw_only=True)
class _Labeller(Matcher):
    """It only flags the rows to drop, since a later window must still see them."""

    is_complete: bool  # Whether the table reaches to the end of every window.
    rules: TimeRules

    def ending_at(self, latest: float | None) -> Matcher:
        return replace(self, end=latest) if self.end is None else self

    def finished(self, rows: Rows, matched: pa.Array, times: pa.Array) -> Rows:
        values, has_time, length = values_of(times), present(times), self.reach.length
        if length is None:
            ends = np.maximum(values, values if self.end is None else self.end)
        else:
            ends = shifted(values, length)
        is_unknown = has_time & (length is not None and not self.is_complete)
        is_unknown &= self.end is None or ends > self.end
        ends = pa.array(ends, mask=~has_time)
        is_leaking = self.rules.leaks(self.context.unencoded(rows), times, ends)
        later = {"time": times, "end": ends, "unknown": pa.array(is_unknown), "leaking": pa.array(is_leaking)}
        rows = with_hidden(rows, {self.for_later(what): values for what, values in later.items()})
        return super().finished(rows, matched, times)

    def with_labels(self, rows: Rows) -> Rows:
        """Those that `finished` did not flag."""
        flags = self.for_later("unknown"), self.for_later("leaking")
        is_unknown, is_leaking = (to_mask(rows.hidden[name]) for name in flags)
        known = self._without(without_hidden(rows, *flags), is_unknown, "unknown")
        return self._without(known, is_leaking[~is_unknown], "leaking")

    def before_limits(self, rows: Rows, limits: Mapping[str, Any]) -> Rows:
        """Those whose windows end before the limit of their split, if it has one."""
        ends, is_leaking = rows.hidden[self.for_later("end")], np.zeros(len(rows), bool)
        for name, is_in in in_splits(rows):
            if name in limits:
                is_leaking |= is_in & (values_of(ends) >= limits[name]) & present(ends)
        return self._without(rows, is_leaking, "leaking")

    def _without(self, rows: Rows, unwanted: Mask, why: str) -> Rows:
        if why == "leaking" and self.reach.length is None and unwanted.any():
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
class _FindPeriods(Summarizer[Periods]):
    """Splits go by time if all rows of one come before all rows of another, whatever column decides that."""

    labeller: _Labeller
    weighted: set[str]  # The splits that rows get by chance, so that their order means nothing.

    def summarize(self, rows: Rows) -> Periods:
        times = rows.hidden[self.labeller.for_later("time")]
        found = {name: pc.min_max(times.filter(is_in)).as_py() for name, is_in in in_splits(rows)}
        return {name: (each["min"], each["max"]) for name, each in found.items() if each["min"] is not None}

    def merge(self, first: Periods, second: Periods) -> Periods:
        both = {name: (*first.get(name, ()), *second.get(name, ())) for name in first | second}
        return {name: (min(times), max(times)) for name, times in both.items()}

    def finish(self, summary: Periods, keep: Keeper | None) -> Step:
        rules, limits = self.labeller.rules, dict[str, Any]()
        for (later, (start, end)), (name, (first, last)) in itertools.permutations(summary.items(), 2):
            if later in rules.unclear and first < end and start < last:
                raise UsageError(f"The step future: {hidden_start(later, rules.time.name)}.")
            if last < start and later != DEFAULT_SPLIT and not {name, later} <= self.weighted:
                limits[name] = min(start, limits[name]) if name in limits else start
        return PerBatch(self.labeller.before_limits, limits)
