"""Finding, for many rows at once, a table's rows with their keys and in their windows, and values over those.

The rows that are looked up are called events here. Times are int64 that order as the real ones do.

A key's events may come in several blocks. Each block gives a partial result, and merging those in order
gives exactly what one block would, so no value depends on how rows were shared out.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base import lazy
from shardwright.base.vectors import Integers, harmed_by_float32, order_of
from shardwright.errors import DataError
from shardwright.schema.model import Feature
from shardwright.steps.features import parts_of
from shardwright.steps.fitted.tokens import ABSENT, TokenTable
from shardwright.steps.keys import runs
from shardwright.table.arrays import ARROW_TYPES, Lists, present, unnest, values_of

EARLIEST, LATEST = -(2**63), 2**63 - 1
Partial = dict[Any, Any]  # Of NumPy or Arrow arrays, each with an entry for each row.

_DIGIT_BITS = 31  # So that a sum of digits cannot overflow before four billion events.
_COUNT, _BEST = "count", "best"
_NO_SOURCE = Feature("", "int64")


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


@dataclass(frozen=True)
class Aggregate:
    """Makes one feature. This class counts the events, and its subclasses read their `source`."""

    feature: Feature
    source: Feature = _NO_SOURCE
    function: str = _COUNT
    items: int | None = None  # The most, for a list.

    def of(self, found: Found) -> Partial:
        return {_COUNT: found.total(None)}

    def merge(self, earlier: Partial, later: Partial) -> Partial:
        return {key: earlier.get(key, 0) + later.get(key, 0) for key in earlier | later}

    def columns(self, partial: Partial) -> dict[str, pa.Array]:
        (values,) = partial.values()
        return {self.feature.name: values if isinstance(values, pa.Array) else pa.array(values)}

    def row_bytes(self, events: Events, most_of_a_key: int) -> int:
        """About what it adds to a row."""
        size = sum(events.columns[part.name].nbytes for part in parts_of(self.source) if part.name)
        return 8 + size // max(len(events), 1) * min(self.items or 1, most_of_a_key)


class Sum(Aggregate):
    """A sum or a mean. It adds up each digit of the values apart, as integers.

    A running sum of floats would let a row outside the window, even a later one, change the last bits.
    """

    def of(self, found: Found) -> Partial:
        column = found.events.columns[self.source.name]
        totals: Partial = {place: found.total(digits) for place, digits in _digits(column)}
        return totals | {_COUNT: found.total(present(column).astype(np.int64) if column.null_count else None)}

    def columns(self, partial: Partial) -> dict[str, pa.Array]:
        counts, places = partial[_COUNT], sorted(place for place in partial if isinstance(place, int))
        name, type, total = self.feature.name, self.feature.type, np.zeros(len(counts))
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            for place in places:
                total += np.ldexp(partial[place].astype(np.float64), _DIGIT_BITS * place)
            for infinity in partial.keys() & {np.inf, -np.inf}:
                total += np.where(partial[infinity], infinity, 0)
            total = total / counts if self.function == "mean" else total
        is_float = type in ("float32", "float64")
        if type != "float64" and (harmed_by_float32(total) if is_float else np.abs(total) >= 2.0**63).any():
            raise DataError(
                f"The {self.function} {name!r} is too large for {type}. "
                f"Declare {self.source.name!r}, or the column that it is derived from, as float64."
            )
        if is_float:
            return {name: pa.array(total, from_pandas=True)}
        if self.function == "mean":
            whole = pa.array(total.round(), from_pandas=True).cast(pa.int64())
        else:
            whole = pa.array(sum((partial[at] << _DIGIT_BITS * at for at in places), np.zeros_like(counts)))
        return {name: whole.view(ARROW_TYPES[type])}


def _digits(column: pa.Array) -> Iterator[tuple[float, Integers]]:
    """Each place at which a value has a digit, with all their digits there. An infinity is its own place."""
    if not pa.types.is_floating(column.type):
        whole = values_of(column.cast(pa.int64()))
        signs, sizes = np.sign(whole), np.abs(whole).view(np.uint64)
        for place in range(-(-int(sizes.max(initial=0)).bit_length() // _DIGIT_BITS)):
            shifted = (sizes >> np.uint64(_DIGIT_BITS * place)).view(np.int64)
            yield place, signs * (shifted & 2**_DIGIT_BITS - 1)
        return
    rest = values_of(column).astype(np.float64)
    if not np.isfinite(rest).all():
        yield from ((infinity, (rest == infinity).astype(np.int64)) for infinity in (np.inf, -np.inf))
        rest[~np.isfinite(rest)] = 0
    while largest := np.abs(rest).max(initial=0):
        place = (int(np.frexp(largest)[1]) - 1) // _DIGIT_BITS
        digits = np.trunc(np.ldexp(rest, -_DIGIT_BITS * place))
        rest -= np.ldexp(digits, _DIGIT_BITS * place)
        yield place, digits.astype(np.int64)


class Extreme(Aggregate):
    def of(self, found: Found) -> Partial:
        best = found.extreme(self.source.name, self.function == "min")
        # Adding 0 makes one value of 0 and -0.
        return {_BEST: pc.add(best, 0.0) if pa.types.is_floating(best.type) else best}

    def merge(self, earlier: Partial, later: Partial) -> Partial:
        first, second = earlier[_BEST], later[_BEST]
        is_better = (pc.less if self.function == "min" else pc.greater)(second, first)
        return {_BEST: pc.if_else(pc.coalesce(is_better, first.is_null()), second, first)}


class Ends(Aggregate):
    """The value of the first or the last event, or a list of the first or last values."""

    def of(self, found: Found) -> Partial:
        needed = self.source.name if self.items else None  # A list can hold no gap.
        lists, picked = found.ends(self.items or 1, self.function == "last", needed)
        parts = zip(parts_of(self.feature), parts_of(self.source), strict=True)
        return {ours.name: lists.holding(found.events.columns[its.name].take(picked)) for ours, its in parts}

    def merge(self, earlier: Partial, later: Partial) -> Partial:
        return {name: self._merged(earlier[name], later[name]) for name in earlier}

    def _merged(self, earlier: pa.Array, later: pa.Array) -> pa.Array:
        (old, old_items), (new, new_items), most = unnest(earlier), unnest(later), self.items or 1
        olds = np.minimum(old.lengths, most - new.lengths) if self.function == "last" else old.lengths
        news = np.minimum(new.lengths, most - olds)
        if not (olds.any() and news.any()):
            return earlier if olds.any() else later
        starts = np.stack([old.offsets[1:] - olds, new.offsets[:-1] + len(old_items)], 1).ravel()
        picked = runs(starts, np.stack([olds, news], 1).ravel())
        return Lists.of_lengths(olds + news).holding(pa.concat_arrays([old_items, new_items]).take(picked))

    def columns(self, partial: Partial) -> dict[str, pa.Array]:
        return partial if self.items else {name: _only(column) for name, column in partial.items()}


def _only(column: pa.Array) -> pa.Array:
    lists, items = unnest(column)
    if len(items) == len(column):
        return items
    return items.take(pa.array(lists.offsets[:-1], mask=lists.lengths == 0))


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
