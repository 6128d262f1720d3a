"""The operator of a `Lookup` node. A row gets the same values whether its table is broadcast or not."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base.vectors import Integers, Keys, splitmix
from shardwright.errors import DataError
from shardwright.schema.conform.casts import without_nan
from shardwright.schema.model import Feature
from shardwright.splits.names import DEFAULT_SPLIT
from shardwright.steps.features import in_groups
from shardwright.steps.fitted.tokens import crcs_of_tokens
from shardwright.steps.joined.aggregates import Aggregate, Ends, Partial
from shardwright.steps.joined.comparing import Clock, keys_of, ordinals, shifted, strays
from shardwright.steps.joined.events import EARLIEST, LATEST, Events, Windows
from shardwright.steps.keys import key_at
from shardwright.steps.nodes import Context
from shardwright.steps.protocols import Step
from shardwright.table.arrays import Mask, present, to_mask, values_of
from shardwright.table.batches import as_usual
from shardwright.table.files import InputFile
from shardwright.table.rows import AFTER_SPLITS, ROW_BITS, Hidden, Rows, with_hidden

# The purposes of a row's key and times: to look others up, and to be looked up, if that is by others.
_LOOKUP, _AS_EVENT = "lookup", "event"
KEY, TIME, KNOWN, MATCHED = (Hidden(_LOOKUP, name) for name in ("key", "time", "known", "matched"))


class Side(NamedTuple):
    """The columns by which one of the two tables is matched."""

    keys: Sequence[Feature]
    time: Feature | None = None
    known: Feature | None = None

    def key_at(self, rows: Rows, at: int) -> str:
        return key_at(rows, self.keys, at)


class Reach(NamedTuple):
    """Where a row's window lies."""

    is_forward: bool = False
    has_ties: bool = True  # Whether it holds the events of the row's own time.
    length: float | None = None


@dataclass(frozen=True, kw_only=True)
class Matcher(Step):
    """The plan calls `with_keys` and `with_values`, and then `apply` gets the rows that those give."""

    name: str  # Of the step.
    table: str  # As the job names it.
    is_own: bool  # Whether the table is the very rows that are looked up.
    context: Context
    ours: Side
    theirs: Side
    forms: Sequence[str]  # Of the keys.
    clock: Clock
    reach: Reach
    aggregates: Sequence[Aggregate]
    sources: Mapping[str, pa.DataType]  # The table's columns that those read.
    stored: Mapping[str, bytes]
    needs_a_match: bool = False
    end: float | None = None  # Of the table, in time.

    def files(self) -> Mapping[str, bytes]:
        return self.stored

    def ending_at(self, latest: float | None) -> "Matcher":
        """Once the table's latest time is known."""
        return self

    @property
    def may_broadcast(self) -> bool:
        """With `known_at`, sums and extremes would cost the whole table for each batch of rows."""
        return self.theirs.known is None or all(isinstance(each, Ends) for each in self.aggregates)

    def with_keys(self, rows: Rows) -> Rows:
        return with_hidden(rows, self._compared(self.context.unencoded(rows), self.ours))

    def for_shuffle(self, rows: Rows) -> Rows:
        """Rows with no key are scattered, so that a million of them make no giant group."""
        keyed = self.with_keys(rows)
        if self.is_own and self.theirs != self.ours:
            theirs = self._compared(self.context.unencoded(rows), self.theirs)
            keyed = with_hidden(keyed, {Hidden(_AS_EVENT, n.column): each for n, each in theirs.items()})
        rows, keys = in_groups(keyed, self.context.schema, _hashes(keyed)), keyed.hidden[KEY]
        assert rows.groups is not None
        if keys.null_count:
            rows.groups = np.where(present(keys), rows.groups, splitmix(rows.numbers.view(np.uint64)))
        return rows

    def events_in(self, rows: Rows) -> Rows:
        """What is needed of the rows of another table."""
        assert rows.ids is not None
        return self._events(rows, rows.ids.view(np.int64), self._compared(rows, self.theirs))

    def own_events_in(self, rows: Rows) -> Rows:
        """The same, of rows that come from `for_shuffle`."""
        purpose = _LOOKUP if self.theirs == self.ours else _AS_EVENT
        compared = {
            Hidden(_LOOKUP, n.column): each for n, each in rows.hidden.items() if n.purpose == purpose
        }
        return self._events(rows, rows.numbers, compared)

    def _events(self, rows: Rows, ids: Integers, compared: dict[Hidden, pa.Array]) -> Rows:
        shown = () if self.theirs.time else (feature.name for feature in self.theirs.keys)
        columns = {name: as_usual(rows.columns[name]) for name in shown}
        columns |= {name: as_usual(rows.columns[name]).cast(type) for name, type in self.sources.items()}
        lines = None if self.theirs.time else rows.lines
        events = Rows(columns, ids, lines=lines, parts=rows.parts, hidden=compared)
        return replace(events, groups=_hashes(events))

    def no_events(self) -> Rows:
        """A batch with the columns that `events_in` gives, and no row."""
        time = pa.float64() if self.clock.type == "float64" else pa.int64()
        hidden = {KEY: pa.array([], pa.large_binary()), TIME: pa.array([], time), KNOWN: pa.array([], time)}
        columns = {name: pa.array([], type) for name, type in self.sources.items()}
        return Rows(columns, np.arange(0), hidden=hidden)

    def _compared(self, rows: Rows, side: Side) -> dict[Hidden, pa.Array]:
        """A row that lacks a time gets no key, so that it matches nothing."""
        keys, times = keys_of(rows, side.keys, self.forms), {TIME: pa.array(np.zeros(len(rows), np.int64))}
        for name, feature in ((TIME, side.time), (KNOWN, side.known)):
            if feature:
                times[name] = self.clock.times(rows, feature, is_strict=name == KNOWN)
                keys = pc.if_else(times[name].is_valid(), keys, None) if times[name].null_count else keys
        return {KEY: keys, **times}

    def index(self, rows: Rows, files: Callable[[], Sequence[InputFile]]) -> Events:
        """`rows` come from `events_in`, in the order of the table, whose files these are."""
        known = ordinals(rows.hidden[KNOWN]) if self.theirs.known else None
        columns = {name: without_nan(rows.columns[name]) for name in self.sources}
        events = Events(rows.hidden[KEY].cast(pa.large_binary()), ordinals(rows.hidden[TIME]), known, columns)
        if self.theirs.time is None and events.most_of_a_key > 1:
            first = int(np.argmax(events.codes[1:] == events.codes[:-1]))
            both = events.order[first : first + 2].tolist()
            places = " and at ".join(_place(rows, at, files()) for at in both)
            raise DataError(
                f"The step {self.name}: {self.table} has two rows with {self.theirs.key_at(rows, both[0])}, "
                f"at {places}. A join never multiplies rows. Give `time` to take the newest, or give the "
                "table a `where` that leaves one."
            )
        return events

    def windows(self, keyed: Rows) -> Windows:
        times, (is_forward, has_ties, length) = values_of(keyed.hidden[TIME]), self.reach
        now = ordinals(times)
        near = now if has_ties else shifted(now, 1 if is_forward else -1)
        if length is not None:
            far = ordinals(shifted(times, length if is_forward else -length))
        elif is_forward and self.end is not None:
            far = ordinals(np.full(len(now), self.end, times.dtype))
        else:
            far = np.full(len(now), LATEST if is_forward else EARLIEST)
        starts, ends = (near, far) if is_forward else (far, near)
        return Windows(keyed.hidden[KEY].cast(pa.large_binary()), starts, ends, now)

    def partials(self, events: Events, windows: Windows) -> list[Partial]:
        found = events.find(windows)
        return [{MATCHED: found.has_any()}, *(each.of(found) for each in self.aggregates)]

    def merged(self, partials: Iterable[list[Partial]]) -> list[Partial]:
        """From those of the blocks of events, in order."""
        aggregates = (Aggregate(), *self.aggregates)

        def merge(earlier: list[Partial], later: list[Partial]) -> list[Partial]:
            return [each.merge(*both) for each, *both in zip(aggregates, earlier, later, strict=True)]

        return functools.reduce(merge, partials)

    def with_values(self, keyed: Rows, partials: list[Partial]) -> Rows:
        (counts,), columns = partials[0].values(), dict[str, Any]()
        for aggregate, partial in zip(self.aggregates, partials[1:], strict=True):
            columns |= aggregate.columns(partial)
        hidden = {n: values for n, values in keyed.hidden.items() if n != KEY and n.purpose != _AS_EVENT}
        hidden[MATCHED] = pa.array(counts > 0)
        return replace(keyed, columns=keyed.columns | columns, hidden=hidden, groups=None)

    def added_bytes(self, events: Events, most_of_a_key: int) -> int:
        """About what a row grows by."""
        return sum(8 + each.more_bytes(events, most_of_a_key) for each in self.aggregates)

    def apply(self, rows: Rows) -> Iterator[Rows]:
        rows = rows.reject(strays(self.context.unencoded(rows), self.ours.time, rows.hidden[TIME]))
        rows.counts["matched"] += rows.hidden[MATCHED].true_count
        yield self.finished(without_hidden(rows, TIME, MATCHED), rows.hidden[MATCHED], rows.hidden[TIME])

    def finished(self, rows: Rows, matched: pa.Array, times: pa.Array) -> Rows:
        return with_hidden(rows, {self.for_later("matched"): matched})

    def for_later(self, what: str) -> Hidden:
        """Names values that wait for a task that follows the step up."""
        return Hidden(AFTER_SPLITS, f"{self.name} {self.context.nth} {what}")

    def with_matches_counted(self, rows: Rows) -> Rows:
        count_matches(rows, to_mask(rows.hidden[self.for_later("matched")]))
        return without_hidden(rows, self.for_later("matched"))

    def remarks(self, counts: Mapping[str, int]) -> Sequence[str]:
        def share(part: int, whole: int) -> str:
            return f"{1000 * part // whole / 10:g}%"  # Rounded down, so that 100% means all.

        sizes = {
            name.removeprefix("rows/"): n for name, n in counts.items() if name.startswith("rows/") and n
        }
        if not (total := counts["rows_in"]):
            return []
        line = f"{share(counts['matched'], total)} of the rows matched"
        shares = ", ".join(f"{name} {share(counts[f'matched/{name}'], n)}" for name, n in sizes.items())
        return [line if sizes in ({}, {DEFAULT_SPLIT: total}) else f"{line} ({shares})"]


def without_hidden(rows: Rows, *names: Hidden) -> Rows:
    return replace(rows, hidden={n: values for n, values in rows.hidden.items() if n not in names})


def in_splits(rows: Rows) -> Iterator[tuple[str, Mask]]:
    """Each split, with the rows that it has so far."""
    if rows.splits is not None:
        numbers = values_of(rows.splits.indices.fill_null(-1))
        yield from ((name, numbers == at) for at, name in enumerate(rows.splits.dictionary.to_pylist()))


def count_matches(rows: Rows, matched: Mask) -> None:
    for name, is_in in in_splits(rows):
        if size := np.count_nonzero(is_in):
            rows.counts.update({f"rows/{name}": size, f"matched/{name}": np.count_nonzero(is_in & matched)})


def matchable(events: Rows) -> Rows:
    keys = events.hidden[KEY]
    return events.take(np.flatnonzero(present(keys))) if keys.null_count else events


def _hashes(rows: Rows) -> Keys:
    return crcs_of_tokens(rows.hidden[KEY].cast(pa.large_binary())).astype(np.uint64)


def _place(rows: Rows, at: int, files: Sequence[InputFile]) -> str:
    index, number = divmod(int(rows.numbers[at]), 1 << ROW_BITS)
    line = 0 if rows.lines is None else int(rows.lines[at])
    return f"{files[index - files[0].index].url}, {f'line {line}' if line else f'row {number + 1}'}"
