"""Summaries of a stream of values in bounded memory, and those of several splits on the same bins."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardwright.table.arrays import decoded

Floats = NDArray[np.float64]

FEW_VALUES = 20  # Whole numbers with no more distinct values than this are categories.
_LONGEST_COUNTED = 100  # Bytes. Longer strings are not counted one by one.
BINS = 24
_VALUES_KEPT = 2_000_000  # In samples and counts, over all columns and splits.
_MOST_KEPT_FOR_ONE = 50_000


class Numbers:
    """Exact moments and extremes of the finite values, and a uniform sample of them."""

    def __init__(self, capacity: int) -> None:
        self.count = self.not_finite = 0
        self.least: float = math.inf
        self.most: float = -math.inf
        self.mean = self._squares = 0.0
        self._capacity = capacity
        self._rate = 1.0
        self._kept: list[NDArray[Any]] = []
        self._random = np.random.default_rng(0)

    @property
    def deviation(self) -> float:
        return math.sqrt(self._squares / self.count)

    @property
    def is_sampled(self) -> bool:
        return self._rate < 1

    def sample(self) -> NDArray[Any]:
        return np.concatenate(self._kept) if self._kept else np.empty(0)

    def add(self, values: NDArray[Any]) -> None:
        if values.dtype.kind == "f":
            finite = values[np.isfinite(values)]
            self.not_finite += len(values) - len(finite)
            values = finite
        if not len(values):
            return
        self.least, self.most = min(self.least, values.min().item()), max(self.most, values.max().item())
        self._add_moments(values.astype(np.float64))
        while self.count * self._rate > self._capacity:
            self._rate /= 2
            self._kept = [self._thinned(self.sample(), 0.5)]
        self._kept.append(self._thinned(values, self._rate))

    def _add_moments(self, values: Floats) -> None:
        with np.errstate(all="ignore"):  # Doubles near their limit overflow, and then there is no mean.
            mean = float(values.mean())
            squares = float(np.square(values - mean).sum())
        share, shift = len(values) / (self.count + len(values)), mean - self.mean
        self._squares += squares + shift * shift * self.count * share
        self.mean += shift * share
        self.count += len(values)

    def _thinned(self, values: NDArray[Any], rate: float) -> NDArray[Any]:
        if rate == 1:
            return values
        kept = self._random.binomial(len(values), rate)
        return values[self._random.choice(len(values), kept, replace=False)]


class Frequencies:
    """How often each value occurs. Beyond `capacity` values, the rarest so far are forgotten."""

    def __init__(self, capacity: int, kind: pa.DataType) -> None:
        self.total = 0
        self.undercount = 0  # No count is short by more than this.
        self.skipped = 0  # Values that were too long to count.
        self._capacity = capacity
        self._tables = [pa.table({"value": pa.array([], kind), "count": pa.array([], pa.int64())})]

    @property
    def is_exact(self) -> bool:
        return not (self.undercount or self.skipped)

    def add(self, values: pa.Array) -> None:
        self.total += (given := len(values))
        if values.type == pa.large_binary():
            values = values.filter(pc.less_equal(pc.binary_length(values), _LONGEST_COUNTED))
        self.skipped += given - len(values)
        self._tables.append(pa.table(pc.value_counts(values).flatten(), ["value", "count"]))
        if sum(map(len, self._tables)) > 3 * self._capacity:
            self.table()

    def table(self) -> pa.Table:
        if len(self._tables) > 1:
            table = sum_counts(self._tables)
            if len(table) > self._capacity:
                order = np.argpartition(-table["count"].to_numpy(), self._capacity)
                self.undercount += table["count"][int(order[self._capacity])].as_py()
                table = table.take(order[: self._capacity])
            self._tables = [table]
        return self._tables[0]


class Tally:
    """What is gathered about one column. Subclasses count its values in their own ways."""

    def __init__(self, capacity: int) -> None:
        self.rows = self.missing = 0
        self.numbers = Numbers(capacity)  # For text, its sizes in bytes.
        self.lengths = Numbers(capacity)

    def add(self, column: pa.Array) -> None:
        self.rows += len(column)
        self.missing += column.null_count
        values = column.drop_null()
        if isinstance(values, pa.ListArray | pa.LargeListArray):
            self.lengths.add(values.value_lengths().to_numpy())
            values = pc.list_flatten(values, recursive=True).drop_null()
        if not pa.types.is_primitive((values := decoded(values)).type):
            values = values.cast(pa.large_binary())
        self.add_values(values)

    def add_values(self, values: pa.Array) -> None:
        """Gets numbers, or text as bytes, with no gaps."""
        numbers = pc.binary_length(values) if values.type == pa.large_binary() else values
        self.numbers.add(numbers.to_numpy())


def capacity_for(tallies: int, least: int) -> int:
    """The values that each of so many may keep."""
    return min(max(_VALUES_KEPT // max(tallies, 1), least), _MOST_KEPT_FOR_ONE)


def sum_counts(tables: list[pa.Table]) -> pa.Table:
    joined = pa.concat_tables(tables)
    encoded = joined["value"].combine_chunks().dictionary_encode()
    counts = np.bincount(encoded.indices.to_numpy(), joined["count"].to_numpy(), len(encoded.dictionary))
    return pa.table({"value": encoded.dictionary, "count": counts.astype(np.int64)})


@dataclass
class Distribution:
    """Counts for each split: between a histogram's `edges`, or of each of `values` and then of the rest."""

    counts: dict[str, list[int]]
    approximate: bool  # A histogram's counts are then of a sample, and the counts of values are lower bounds.
    edges: list[float] = field(default_factory=list)
    logarithmic: bool = False
    values: list[Any] = field(default_factory=list)

    def shares(self, split: str) -> list[float]:
        total = sum(self.counts[split])
        return [count / (total or 1) for count in self.counts[split]]


@dataclass
class Difference:
    """The share of a split's records or values that would have to change to match the largest split."""

    distance: float
    aspect: str  # missing, values or lengths.
    split: str
    against: str
    beyond_chance: bool


def histogram(numbers: Mapping[str, Numbers], whole: bool) -> Distribution | None:
    least, most = min(n.least for n in numbers.values()), max(n.most for n in numbers.values())
    if least > most:
        return None
    samples = {split: each.sample().astype(np.float64) for split, each in numbers.items()}
    pooled = np.concatenate(list(samples.values()))
    linear, logarithmic = _linear_edges(least, most, whole), _logarithmic_edges(least, most, whole, pooled)
    crowded = _count(pooled, linear).max()
    is_skewed = crowded > len(pooled) / 2 and _count(pooled, logarithmic).max() < crowded * 0.9
    edges = logarithmic if is_skewed else linear
    counts = {split: _count(sample, edges).tolist() for split, sample in samples.items()}
    return Distribution(counts, any(n.is_sampled for n in numbers.values()), edges.tolist(), bool(is_skewed))


def top_values(counts: Mapping[str, Frequencies], most: int) -> Distribution | None:
    """The commonest values of all splits together. Favouring one split would invent a difference."""
    tables = {split: each.table() for split, each in counts.items()}
    pooled = sum_counts(list(tables.values()))
    if not len(pooled):
        return None
    order = pc.select_k_unstable(pooled, most, [("count", "descending"), ("value", "ascending")])
    top = pooled["value"].take(order).combine_chunks()
    found = {}
    for split, table in tables.items():
        each = table["count"].take(pc.index_in(top, table["value"].combine_chunks())).fill_null(0).to_pylist()
        found[split] = [*each, counts[split].total - sum(each)]
    approximate = not all(each.is_exact for each in counts.values())
    return Distribution(found, approximate, values=top.to_pylist())


def greatest_difference(aspects: Mapping[str, Distribution | None], against: str) -> Difference | None:
    differences = []
    for aspect, distribution in aspects.items():
        counts = distribution.counts if distribution else {}
        for split in counts:
            if split != against and any(counts[split]) and any(counts[against]):
                distance, beyond = _distance(np.array(counts[split]), np.array(counts[against]))
                differences.append(Difference(distance, aspect, split, against, beyond))
    return max(differences, key=rank, default=None)


def rank(difference: Difference | None) -> tuple[bool, float]:
    return (difference.beyond_chance, difference.distance) if difference else (False, 0)


def _distance(first: NDArray[Any], second: NDArray[Any]) -> tuple[float, bool]:
    """Total variation, and whether it is 1% or more and far above what two random draws would show."""
    distance = float(np.abs(first / first.sum() - second / second.sum()).sum() / 2)
    pooled = (first + second) / (first.sum() + second.sum())
    variances = pooled * (1 - pooled) * (1 / first.sum() + 1 / second.sum())
    # Each bin's gap is about half-normal, with a mean of 0.8 deviations and a deviation of 0.6.
    chance = (0.8 * np.sqrt(variances).sum() + 6 * 0.6 * math.sqrt(variances.sum())) / 2
    return distance, bool(distance > max(chance, 0.01))


def _count(values: Floats, edges: Floats) -> NDArray[np.intp]:
    return np.bincount(edges[1:-1].searchsorted(values, "right"), minlength=len(edges) - 1)


def _linear_edges(least: float, most: float, whole: bool) -> Floats:
    if whole:  # Each bin spans equally many whole numbers, and leaves out its upper edge.
        width = -(-int(most - least + 1) // BINS)
        return _distinct(np.array(range(int(least), int(most) + width + 1, width), np.float64))
    steps = np.linspace(0, 1, BINS + 1)
    return _distinct(np.clip(least * (1 - steps) + most * steps, least, most))


def _logarithmic_edges(least: float, most: float, whole: bool, pooled: Floats) -> Floats:
    """Linear near zero, so that zero and negative values have a place."""
    sizes = np.abs(pooled[pooled != 0])
    unit = 1.0 if whole or not len(sizes) else float(np.quantile(sizes, 0.02))
    ends = np.array([least, most + whole], np.float64)
    with np.errstate(all="ignore"):
        low, high = np.arcsinh(ends / unit)
        inner = unit * np.sinh(np.linspace(low, high, BINS + 1))[1:-1]
    inner = inner[np.isfinite(inner)]
    return _distinct(np.concatenate([ends, np.clip(inner.round() if whole else inner, ends[0], ends[1])]))


def _distinct(edges: Floats) -> Floats:
    edges = np.unique(edges)
    return edges if len(edges) > 1 else edges.repeat(2)
