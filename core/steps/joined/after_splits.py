"""What `join`, `history` and `future` can do only once later windows have run, or rows have splits."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc

from shardwright.base.units import counted
from shardwright.errors import UsageError
from shardwright.splits.names import DEFAULT_SPLIT
from shardwright.steps.joined.time_rules import TimeRules, hidden_start
from shardwright.steps.nodes import Keeper, Summarizer
from shardwright.steps.protocols import Step
from shardwright.table.arrays import Mask, present, to_mask, values_of
from shardwright.table.rows import AFTER_SPLITS, Hidden, Rows

Periods = dict[str, tuple[Any, Any]]  # For each split, the first and the last time of its rows.


def for_later(step: str, nth: int, what: str) -> Hidden:
    return Hidden(AFTER_SPLITS, f"{step} {nth} {what}")


def remarks_on(counts: Mapping[str, int]) -> list[str]:
    def share(part: int, whole: int) -> str:
        return f"{1000 * part // whole / 10:g}%"  # Rounded down, so that 100% means all.

    splits = [name.removeprefix("rows/") for name in counts if name.startswith("rows/") and counts[name]]
    shares = ", ".join(
        f"{name} {share(counts[f'matched/{name}'], counts[f'rows/{name}'])}" for name in splits
    )
    matched, rows = counts["matched"], counts["rows_in"]
    if splits == [DEFAULT_SPLIT] and counts[f"rows/{DEFAULT_SPLIT}"] == rows:
        shares = ""
    lines = [f"{share(matched, rows)} of the rows matched" + f" ({shares})" * bool(shares)] if rows else []
    if counts["unknown"]:
        lines.append(f"dropped {counted(counts['unknown'], 'row')} whose window passes the end of the table")
    if counts["leaking"]:
        lines.append(f"dropped {counted(counts['leaking'], 'row')} whose window reaches into a later split")
    return lines


def _in_splits(rows: Rows) -> Iterator[tuple[str, Mask]]:
    assert rows.splits is not None
    numbers = values_of(rows.splits.indices.fill_null(-1))
    return ((name, numbers == at) for at, name in enumerate(rows.splits.dictionary.to_pylist()))


def count_matches(rows: Rows, matched: Mask) -> None:
    for name, is_in in _in_splits(rows) if rows.splits is not None else ():
        if size := np.count_nonzero(is_in):
            rows.counts.update({f"rows/{name}": size, f"matched/{name}": np.count_nonzero(is_in & matched)})


@dataclass(frozen=True)
class CountMatches(Step):
    matched: Hidden

    def apply(self, rows: Rows) -> Iterator[Rows]:
        count_matches(rows, to_mask(rows.hidden[self.matched]))
        yield dataclasses.replace(rows, hidden={n: v for n, v in rows.hidden.items() if n != self.matched})


@dataclass(frozen=True)
class DropWithheld(Step):
    unknown: Hidden
    leaking: Hidden
    is_bounded: bool

    def apply(self, rows: Rows) -> Iterator[Rows]:
        hidden = dict(rows.hidden)
        is_unknown, is_leaking = (to_mask(hidden.pop(name)) for name in (self.unknown, self.leaking))
        rows.counts["unknown"] += int(is_unknown.sum())
        rows.counts["rows_out"] -= int(is_unknown.sum())
        known = dataclasses.replace(rows, hidden=hidden).where(~is_unknown)
        yield _without_leaks(known, is_leaking[~is_unknown], self.is_bounded)


def _without_leaks(rows: Rows, is_leaking: Mask, is_bounded: bool) -> Rows:
    if not is_bounded and is_leaking.any():
        raise UsageError(
            "The step future: the splits go by time, and with no `within` the labels of all earlier rows "
            "reach into the later split. Give `within`."
        )
    rows.counts["leaking"] += int(is_leaking.sum())
    rows.counts["rows_out"] -= int(is_leaking.sum())
    return rows.where(~is_leaking)


@dataclass(frozen=True)
class FindPeriods(Summarizer[Periods]):
    """Splits go by time if all rows of one come before all rows of another, whatever column decides that."""

    time: Hidden
    end: Hidden  # Of each row's window.
    weighted: Sequence[str]  # The splits that rows get by chance, so that their order means nothing.
    is_bounded: bool
    rules: TimeRules

    def summarize(self, rows: Rows) -> Periods:
        found = {
            name: pc.min_max(rows.hidden[self.time].filter(is_in)).as_py() for name, is_in in _in_splits(rows)
        }
        return {name: (each["min"], each["max"]) for name, each in found.items() if each["min"] is not None}

    def merge(self, first: Periods, second: Periods) -> Periods:
        both = {name: (*first.get(name, ()), *second.get(name, ())) for name in first | second}
        return {name: (min(times), max(times)) for name, times in both.items()}

    def finish(self, summary: Periods, keep: Keeper | None) -> Step:
        limits: dict[str, Any] = {}
        for later, (start, end) in summary.items():
            for name, (first, last) in summary.items():
                if later in self.rules.unclear and name != later and first < end and start < last:
                    raise UsageError(f"The step future: {hidden_start(later, self.rules.time.name)}.")
                if last < start and later != DEFAULT_SPLIT and not {name, later} <= {*self.weighted}:
                    limits[name] = min(start, limits[name]) if name in limits else start
        return _DropLeaks(self, limits)


@dataclass(frozen=True)
class _DropLeaks(Step):
    periods: FindPeriods
    limits: Mapping[str, Any]  # For a split, the time that its rows' windows must not reach.

    def apply(self, rows: Rows) -> Iterator[Rows]:
        ends, is_leaking = values_of(rows.hidden[self.periods.end]), np.zeros(len(rows), bool)
        for name, is_in in _in_splits(rows):
            if name in self.limits:
                is_leaking |= is_in & (ends >= self.limits[name]) & present(rows.hidden[self.periods.time])
        yield _without_leaks(rows, is_leaking, self.periods.is_bounded)
