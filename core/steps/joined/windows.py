"""Adding values over a key's earlier or later rows."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardwright.base.options import TEXT, option
from shardwright.schema.model import TEMPORAL, EncodedBy, Feature, Schema
from shardwright.splits.options import SplitOptions
from shardwright.steps.declared import REQUIRED
from shardwright.steps.features import columns_of
from shardwright.steps.joined.after_splits import DropWithheld, FindPeriods, for_later
from shardwright.steps.joined.aggregates import Aggregate, Count, Ends, Extreme, Sum
from shardwright.steps.joined.comparing import NUMBERS, shifted
from shardwright.steps.joined.matcher import Matcher, Reach
from shardwright.steps.joined.settings import (
    COLUMN,
    COLUMNS,
    MOMENT,
    TABLE,
    VALUES,
    WITHIN,
    OtherTable,
    Value,
)
from shardwright.steps.joined.step import BY, KNOWN_AT, PREFIX, Joining, as_added, types_of
from shardwright.steps.joined.time_rules import TimeRules, hidden_start
from shardwright.steps.nodes import Context, Effects, Fit, Map, Node, Task
from shardwright.steps.patterns import is_picked
from shardwright.table import VARIABLE
from shardwright.table.arrays import present, values_of
from shardwright.table.rows import Rows, with_hidden


@dataclass(frozen=True, kw_only=True)
class _Window(Joining):
    table: OtherTable | None = option(TABLE, None, "As for `join`. By default, the job's own rows.")
    by: Mapping[str, str] = option(COLUMNS, REQUIRED, BY)
    time: Mapping[str, str] = option(COLUMN, REQUIRED, "The column of the time, named as in `by`.")
    values: Mapping[str, str] = option(
        VALUES,
        REQUIRED,
        "Names for count, sum(c), mean(c), min(c), max(c), first(c), last(c), first(c, n) or last(c, n).",
    )
    within: str | float | None = option(
        WITHIN, None, "The window's length, such as 7d. By default, no bound."
    )
    prefix: str | None = option(TEXT, None, PREFIX)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_own and any(ours != theirs for ours, theirs in self.time.items()):
            raise self.error(
                "over the job's own rows, `time` is one column. Otherwise a row could see itself."
            )

    @property
    def _values(self) -> dict[str, Value]:
        return {(self.prefix or "") + name: Value.of(text) for name, text in self.values.items()}

    @property
    def effects(self) -> Effects:
        theirs = [*self.by.values(), *filter(None, [self.known_at])] if self.is_own else []
        changes = {name: [v.column] if v.column and self.is_own else [] for name, v in self._values.items()}
        times = [*self.time, *(self.their_times if self.is_own else ())]
        return Effects(
            changes=changes,
            compares=[*self.by, *self.time, *theirs],
            by_value=times,
            sees_other_rows=self.is_own,
            is_window=self.is_own,
        )

    def added(self, theirs: Schema) -> list[Feature]:
        return [self._feature(name, value, theirs) for name, value in self._values.items()]

    def sources_of(self, names: Sequence[str]) -> list[str]:
        return [
            value.column for name, value in self._values.items() if value.column and is_picked(name, names)
        ]

    def _feature(self, name: str, value: Value, theirs: Schema) -> Feature:
        if value.column is None:
            return Feature(name, "int64")
        source = self.column(value.column, theirs)
        if columns_of(source) != [source.name] or source.type == "file":
            raise self.error(
                f"{value.function} cannot take {source.name!r}, which is no plain value or list."
            )
        if value.items:
            return as_added(source, name, shape=(VARIABLE, *source.shape), separator=None)
        if value.function in ("first", "last"):
            return as_added(source, name)
        is_extreme = value.function in ("min", "max")
        if source.shape or source.type not in (*NUMBERS, "bool", *(TEMPORAL if is_extreme else ["duration"])):
            found = f"a list of {source.type}" if source.shape else source.type
            raise self.error(
                f"{value.function} takes numbers{' or times' * is_extreme}, and {source.name!r} is {found}. "
                "If it holds those, declare its type in the schema."
            )
        if is_extreme:
            return as_added(source, name)
        whole = "float32" if value.function == "mean" else "int64"
        behind = (*source.encodings, EncodedBy(self.name)) if source.encodings else ()
        return Feature(name, whole if source.type in ("int64", "bool") else source.type, encodings=behind)

    def shared(self, context: Context, reach: Reach) -> dict[str, Any]:
        theirs, aggregates, sources = (
            self.table.schema if self.table else context.schema,
            [],
            dict[str, Any](),
        )
        for name, value in self._values.items():
            aggregate: Aggregate = Count(name)
            if value.column:
                source = self.column(value.column, theirs)
                column, sources = source.name, sources | types_of(source)
                if value.function in ("first", "last"):
                    aggregate = Ends({name: column}, value.function == "last", value.items)
                elif value.function in ("min", "max"):
                    aggregate = Extreme(name, column, value.function == "min")
                else:
                    type = types_of(self._feature(name, value, theirs))[name]
                    aggregate = Sum(name, column, type, value.function == "mean")
            aggregates.append(aggregate)
        return super().shared(context, reach) | {"aggregates": aggregates, "sources": sources}


@dataclass(frozen=True, kw_only=True)
class History(_Window):
    """Adds values over the rows with the row's key that come strictly before its time."""

    known_at: str | None = option(TEXT, None, KNOWN_AT)

    def bind(self, context: Context) -> Matcher:
        return Matcher(**self.shared(context, Reach(has_ties=False)))


@dataclass(frozen=True, kw_only=True)
class Future(_Window):
    """Adds values over the rows with the row's key that come after its time. Those make labels."""

    until: str | None = option(
        MOMENT, None, "The time up to which the table is complete. By default, its latest."
    )
    known_at = None

    @property
    def effects(self) -> Effects:
        return dataclasses.replace(super().effects, rows="fewer", withholds=True)

    def nodes_after_windows(self, nth: int) -> Sequence[Node]:
        if self.table and self.table.feeds_window:
            return ()
        unknown, leaking = (for_later(self.name, nth, what) for what in ("unknown", "leaking"))
        dropping = DropWithheld(unknown, leaking, self.within is not None)
        return [Map((Task("the labels that are unknown or leak", lambda _: dropping),))]

    def nodes_after_splits(self, nth: int, options: SplitOptions, is_split: bool) -> Sequence[Node]:
        time, end = (for_later(self.name, nth, what) for what in ("time", "end"))

        def periods(context: Context) -> FindPeriods:
            assert isinstance(context.follows, _Labeller)
            weighted = list(options.split or ())
            return FindPeriods(time, end, weighted, self.within is not None, context.follows.rules)

        may_go_by_time = is_split or options.split_where or options.split_column
        finding = [Fit((Task("the period of each split", periods),))] if may_go_by_time else []
        return [*finding, *super().nodes_after_splits(nth, options, is_split)]

    def bind(self, context: Context) -> Matcher:
        shared = self.shared(context, Reach(is_forward=True, has_ties=not self.is_own))
        try:
            end = None if self.until is None else shared["clock"].moment(self.until)
            rules = TimeRules.of(context, shared["ours"].time, shared["clock"])
        except ValueError as error:
            raise self.error(f"{error}.") from None
        if rules.unclear and self.table and self.table.is_complete:  # The split may begin on another day.
            raise self.error(f"{hidden_start(rules.unclear[0], rules.time.name)}.")
        is_complete = self.table is not None and self.table.is_complete and end is None
        return _Labeller(**shared, end=end, is_complete=is_complete, rules=rules)


@dataclass(frozen=True, kw_only=True)
class _Labeller(Matcher):
    is_complete: bool
    rules: TimeRules

    def ending_at(self, latest: float | None) -> Matcher:
        return dataclasses.replace(self, end=latest) if self.end is None else self

    def finished(self, rows: Rows, matched: pa.Array, times: pa.Array) -> Rows:
        values, has_time, length = values_of(times), present(times), self.reach.length
        ends = (
            np.maximum(values, values if self.end is None else self.end)
            if length is None
            else shifted(values, length)
        )
        is_unknown = has_time & (length is not None and not self.is_complete)
        is_unknown &= self.end is None or ends > self.end
        ends = pa.array(ends, mask=~has_time)
        is_leaking = self.rules.leaks(self.context.unencoded(rows), times, ends)
        later = {"time": times, "end": ends, "unknown": pa.array(is_unknown), "leaking": pa.array(is_leaking)}
        rows = with_hidden(rows, {self.for_later(what): values for what, values in later.items()})
        return super().finished(rows, matched, times)
