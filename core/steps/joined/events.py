"""Finding, for many rows at once, the rows of a table that have their keys and lie in their windows.

The rows that are looked up are called events here. Times are int64 that order as the real ones do.
"""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base import lazy
from shardwright.base.vectors import Integers, order_of
from shardwright.steps.fitted.tokens import ABSENT, TokenTable
from shardwright.steps.keys import runs
from shardwright.table.arrays import Lists, present

EARLIEST, LATEST = -(2**63), 2**63 - 1


class Windows(NamedTuple):
    """For each row: its key, the first and the last time of its window, and its own time."""

    keys: pa.Array
    starts: Integers
    ends: Integers
    times: Integers


class Events:
    """Sorted by key, then by time, and then as they were given, so that a window is a range of them."""

    def __init__(
        self, keys: pa.Array, times: Integers, known: Integers | None, columns: Mapping[str, pa.Array]
    ) -> None:
        encoded = pc.dictionary_encode(keys)
        codes, by_time = np.asarray(encoded.indices, np.int64), _order(times)
        self.keys, self._table = encoded.dictionary, TokenTable.of(encoded.dictionary)
        self.order = by_time[_order(codes[by_time])]
        self.codes, self.times = codes[self.order], times[by_time]
        self.known = None if known is None else known[self.order]
        self.columns = {name: column.take(self.order) for name, column in columns.items()}
        self._bounds = Lists.of_lengths(np.bincount(codes)).offsets
        self.most_of_a_key = int(np.diff(self._bounds).max(initial=0))
        # One number that sorts as key and time do: the key's code, and then the event's rank in time.
        self._places = self.codes << 32 | _ranks(by_time)[self.order]
        self._filled: dict[str, Integers] = {}
        self._least: dict[object, Least] = {}

    def __len__(self) -> int:
        return len(self.order)

    def find(self, windows: Windows) -> "Found":
        codes = self._table.places(windows.keys.fill_null(b""))
        codes[~present(windows.keys)] = ABSENT
        low = self._first_from(codes, windows.starts, "left")
        high = np.maximum(low, self._first_from(codes, windows.ends, "right"))
        return Found(self, codes, low, high, windows.times)

    def _first_from(self, codes: Integers, times: Integers, side: Literal["left", "right"]) -> Integers:
        if not len(self) or (side == "left" and (times <= self.times[0]).all()):
            return self._bounds[np.maximum(codes, 0)]
        if side == "right" and (times >= self.times[-1]).all():
            return self._bounds[codes + 1]
        return _search(self._places, codes << 32 | _search(self.times, times, side), "left")

    def filled(self, column: str) -> Integers:
        """The events that have a value."""
        if column not in self._filled:
            self._filled[column] = np.flatnonzero(present(self.columns[column]))
        return self._filled[column]

    def ranks(self, column: str, is_rising: bool) -> "Least":
        """Each event's rank by its value, above its own index. Gaps come last."""
        if (column, is_rising) not in self._least:
            order = pc.array_sort_indices(self.columns[column], "ascending" if is_rising else "descending")
            self._least[column, is_rising] = Least(_ranks(order.to_numpy()) << 32 | np.arange(len(self)))
        return self._least[column, is_rising]

    def known_with(self, column: str | None, is_reversed: bool) -> "Least":
        """When each event became known, which is never if it has no value in the column."""
        if (key := ("known", column, is_reversed)) not in self._least:
            has_value = True if column is None else present(self.columns[column])
            assert self.known is not None
            self._least[key] = Least(np.where(has_value, self.known, LATEST)[:: -1 if is_reversed else 1])
        return self._least[key]


class Least:
    """A sparse table: level k has the least of each 2**k neighbouring values. Levels are made on demand."""

    def __init__(self, values: Integers) -> None:
        self.values = values
        self._levels = {0: values}

    def level(self, k: int) -> Integers:
        if k not in self._levels:
            below, half = self.level(k - 1), 1 << k - 1
            self._levels[k] = np.append(np.minimum(below[:-half], below[half:]), below[-half:])
        return self._levels[k]

    def within(self, low: Integers, high: Integers) -> Integers:
        least = np.full(len(low), LATEST)
        for k, at in _by_level(high - low):
            least[at] = np.minimum(self.level(k)[low[at]], self.level(k)[high[at] - (1 << k)])
        return least

    def first_up_to(self, most: Integers, low: Integers, high: Integers) -> Integers:
        """In each range, which is not empty, the first place with a value of `most` or less, or its end."""
        found, late = low.copy(), np.flatnonzero(self.values[low] > most)
        at, most, high = low[late], most[late], high[late]
        for k in reversed(range(int((high - at).max(initial=0)).bit_length())):
            at += ((at + (1 << k) <= high) & (self.level(k).take(at, mode="clip") > most)) << k
        found[late] = at
        return found


class Found:
    """Each row's range of events. It sees those of them that were known at its time."""

    def __init__(self, events: Events, codes: Integers, low: Integers, high: Integers, now: Integers) -> None:
        self.events, self._codes, self._low, self._high, self._now = events, codes, low, high, now
        self._ends: dict[object, tuple[Lists, Integers]] = {}  # All the columns of a join ask for the same.

    def has_any(self) -> Integers:
        """Above zero for the rows that see an event."""
        return self._high - self._low if self.events.known is None else self.ends(1, True, None)[0].lengths

    def total(self, amounts: Integers | None) -> Integers:
        """Of each event's amount, or else of ones."""
        if self.events.known is None:
            if amounts is None:
                return self._high - self._low
            before = Lists.of_lengths(amounts).offsets
            return before[self._high] - before[self._low]
        places, first, end = self._seen_by
        changes = np.zeros(len(places) + 1, np.int64)
        np.add.at(changes, first, 1 if amounts is None else amounts)
        np.subtract.at(changes, end, 1 if amounts is None else amounts)
        return np.cumsum(changes)[places]

    def extreme(self, column: str, is_least: bool) -> pa.Array:
        ranks = self.events.ranks(column, is_least)
        if self.events.known is None:
            best = ranks.within(self._low, self._high)
        else:
            places, first, end = self._seen_by
            best = np.full(len(places), LATEST)
            for k, at in _by_level(end - first):  # A sparse table, filled from the top down.
                best[1 << k :] = np.minimum(best[1 << k :], best[: -(1 << k)])
                np.minimum.at(best, first[at], ranks.values[at])
                np.minimum.at(best, end[at] - (1 << k), ranks.values[at])
            best = best[places]
        return self.events.columns[column].take(pa.array(best & 2**32 - 1, mask=best == LATEST))

    def ends(self, most: int, is_last: bool, column: str | None) -> tuple[Lists, Integers]:
        """The first or the last events of each row, oldest first. With a column, those that have a value."""
        if (key := (most, is_last, column)) not in self._ends:
            self._ends[key] = self._all_ends(*key) if self.events.known is None else self._known_ends(*key)
        return self._ends[key]

    def _all_ends(self, most: int, is_last: bool, column: str | None) -> tuple[Lists, Integers]:
        low, high, filled = self._low, self._high, None
        if column is not None and self.events.columns[column].null_count:
            filled = self.events.filled(column)
            low, high = _search(filled, low, "left"), _search(filled, high, "left")
        lengths = np.minimum(high - low, most)
        picked = runs(high - lengths if is_last else low, lengths)
        return Lists.of_lengths(lengths), picked if filled is None else filled[picked]

    def _known_ends(self, most: int, is_last: bool, column: str | None) -> tuple[Lists, Integers]:
        known, size = self.events.known_with(column, is_last), len(self.events)
        low, high = (size - self._high, size - self._low) if is_last else (self._low.copy(), self._high)
        rows, rounds = np.flatnonzero(low < high), list[tuple[Integers, Integers]]()
        lengths = np.zeros(len(low), np.int64)
        while len(rows) and len(rounds) < most:
            at = known.first_up_to(self._now[rows], low[rows], high[rows])
            rows, at = rows[at < high[rows]], at[at < high[rows]]
            rounds.append((rows, size - 1 - at if is_last else at))
            low[rows], lengths[rows] = at + 1, len(rounds)
            rows = rows[at + 1 < high[rows]]
        lists = Lists.of_lengths(lengths)
        picked = np.empty(lists.offsets[-1], np.int64)
        for nth, (rows, at) in enumerate(rounds):
            picked[lists.offsets[rows + 1] - 1 - nth if is_last else lists.offsets[rows] + nth] = at
        return lists, picked

    @lazy
    def _seen_by(self) -> tuple[Integers, Integers, Integers]:
        """Among the rows in order of key and time: each row's place, and the range that sees each event."""
        events, by_time = self.events, _order(self._now)
        assert events.known is not None
        order = _order(keys := self._codes << 32 | _ranks(by_time))
        known_from = events.codes << 32 | _search(self._now[by_time], events.known, "left")
        reached = np.searchsorted(self._high[order], np.arange(len(events)), "right")
        passed = np.searchsorted(self._low[order], np.arange(len(events)), "right")
        first = np.maximum(reached, _search(keys[order], known_from, "left"))
        return _ranks(order), np.minimum(first, passed), passed


def _ranks(order: Integers) -> Integers:
    """Each index's place in the order."""
    ranks = np.empty(len(order), np.int64)
    ranks[order] = np.arange(len(order))
    return ranks


def _by_level(lengths: Integers) -> Iterator[tuple[int, Integers]]:
    """From the top down: each k, and the ranges that two spans of 2**k cover."""
    levels = np.frexp(lengths)[1] - 1
    return ((k, np.flatnonzero(levels == k)) for k in range(levels.max(initial=-1), -1, -1))


def _order(values: Integers) -> Integers:
    is_sorted = (values[1:] >= values[:-1]).all()
    return np.arange(len(values)) if is_sorted else order_of(values.view(np.uint64) ^ np.uint64(2**63))


def _search(among: Integers, values: Integers, side: Literal["left", "right"]) -> Integers:
    """In sorted order, since a search at random misses the processor's cache at nearly every step."""
    order, found = _order(values), np.empty(len(values), np.int64)
    found[order] = np.searchsorted(among, values[order], side)
    return found
