"""The values that a step computes over the events that each row finds.

A key's events may come in several blocks. Each block gives a partial result, and merging those in order
gives exactly what one block would, so no value depends on how rows were shared out.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base.vectors import Integers, harmed_by_float32
from shardwright.errors import DataError
from shardwright.schema.model import Feature
from shardwright.steps.features import parts_of
from shardwright.steps.joined.events import Events, Found
from shardwright.steps.keys import runs
from shardwright.table.arrays import ARROW_TYPES, Lists, present, unnest, values_of

Partial = dict[Any, Any]  # Of NumPy or Arrow arrays, each with an entry for each row.

_DIGIT_BITS = 31  # So that a sum of digits cannot overflow before four billion events.
_COUNT, _BEST = "count", "best"
_NO_SOURCE = Feature("", "int64")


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
        return 8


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

    def row_bytes(self, events: Events, most_of_a_key: int) -> int:
        size = sum(events.columns[part.name].nbytes for part in parts_of(self.source)) // max(len(events), 1)
        return 8 + int(size * min(self.items or 1, most_of_a_key))


def _only(column: pa.Array) -> pa.Array:
    lists, items = unnest(column)
    if len(items) == len(column):
        return items
    return items.take(pa.array(lists.offsets[:-1], mask=lists.lengths == 0))
