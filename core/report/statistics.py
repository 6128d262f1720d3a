"""Each feature's figures for some splits side by side, from one pass in bounded memory, and as text."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardwright.dataset.arrow import stored_batches
from shardwright.dataset.shards import in_background
from shardwright.errors import format_bytes
from shardwright.reading.dataset import Dataset
from shardwright.reading.metadata import declared_types
from shardwright.report.wording import between, format_number, format_share, format_value
from shardwright.schema.model import Field
from shardwright.table.arrays import decoded

Floats = NDArray[np.float64]

APPROXIMATE = "≈ marks an approximate figure, and ≥ a count that may be higher. All else is exact."
_BATCH_CELLS = 4_000_000  # Wide records that are mostly gaps are small only until they are decoded.
_VALUES_KEPT = 2_000_000  # In samples and counts, over all columns and splits.
_MOST_KEPT_FOR_ONE = 50_000
_LONGEST_COUNTED = 100  # Bytes. Longer strings are not counted one by one.
_FEW_VALUES = 20  # Whole numbers with no more distinct values than this are categories.
_TOP_STRINGS = 8
_BINS = 24
_MOMENTS = ("timestamp", "date", "time")
_DIFFERS = {"missing": "missing share differs", "values": "values differ", "lengths": "list lengths differ"}


@dataclass
class Range:
    """Of the finite values. All is exact, but for the median where it is of a sample."""

    min: float
    max: float
    mean: float | None
    std: float | None
    median: float
    median_approximate: bool


@dataclass
class Figures:
    """One feature in one split."""

    missing: int  # Records that lack it.
    values: int
    not_finite: int
    distinct: int | None  # For strings and categories.
    distinct_approximate: bool  # Then there are at least that many.
    range: Range | None  # Of numbers.
    bytes: Range | None  # Of each string.
    lengths: Range | None  # Of each list.


@dataclass
class Distribution:
    """Counts for each split: between a histogram's `edges`, or of each of `values` and then of the rest."""

    counts: dict[str, list[int]]
    approximate: bool  # A histogram's counts are then of a sample, and the counts of values are lower bounds.
    edges: Sequence[float] = ()
    logarithmic: bool = False
    values: Sequence[Any] = ()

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


@dataclass
class FeatureStatistics:
    key: str
    type: str  # Of one value, as the schema has it.
    splits: dict[str, Figures]
    values: Distribution | None  # For images and long strings, of their sizes.
    lengths: Distribution | None
    difference: Difference | None

    @property
    def verdict(self) -> str:
        """How the splits differ. It is empty unless they do so by more than chance."""
        if not ((found := self.difference) and found.beyond_chance):
            return ""
        return f"{_DIFFERS[found.aspect]} by {format_share(found.distance)} in {found.split}"

    def table(self, records: Mapping[str, int]) -> list[list[str]]:
        """A row for each figure that applies to the feature: its name, and its text in each split."""
        varies = any(each.range and each.range.min < each.range.max for each in self.splits.values())
        columns = [_as_texts(self.type, each, records[name], varies) for name, each in self.splits.items()]
        names = dict.fromkeys(name for column in sorted(columns, key=len, reverse=True) for name in column)
        return [[name, *(column.get(name, "") for column in columns)] for name in names]


@dataclass
class Statistics:
    records: dict[str, int]  # For each split.
    features: list[FeatureStatistics]  # Those that differ most between the splits come first.


class Numbers:
    """Exact moments and extremes of the finite values, and a uniform sample of them."""

    def __init__(self, capacity: int) -> None:
        self.count = self.not_finite = 0
        self.least, self.most = math.inf, -math.inf
        self.rate = 1.0  # The share of the values that is in the sample.
        self._mean = self._squares = 0.0
        self._capacity = capacity
        self._kept: list[NDArray[Any]] = []
        self._random = np.random.default_rng(0)

    def add(self, given: NDArray[Any]) -> None:
        values = given[np.isfinite(given)] if given.dtype.kind == "f" else given
        self.not_finite += len(given) - len(values)
        if not len(values):
            return
        self.least, self.most = min(self.least, values.min().item()), max(self.most, values.max().item())
        with np.errstate(all="ignore"):  # Doubles near their limit overflow, and then there is no mean.
            doubles = values.astype(np.float64)
            mean = float(doubles.mean())
            squares = float(np.square(doubles - mean).sum())
        share, shift = len(values) / (self.count + len(values)), mean - self._mean
        self._squares += squares + shift * shift * self.count * share
        self._mean += shift * share
        self.count += len(values)
        while self.count * self.rate > self._capacity:
            self.rate /= 2
            self._kept = [self._thinned(self.sample(), 0.5)]
        self._kept.append(values if self.rate == 1 else self._thinned(values, self.rate))

    def sample(self) -> NDArray[Any]:
        return np.concatenate(self._kept) if self._kept else np.empty(0)

    def range(self) -> Range | None:
        if not self.count:
            return None
        moments = (self._mean, math.sqrt(self._squares / self.count))
        mean, std = (each if math.isfinite(each) else None for each in moments)
        median = np.quantile(self.sample(), 0.5, method="lower").item()
        return Range(self.least, self.most, mean, std, median, self.rate < 1 and self.least < self.most)

    def _thinned(self, values: NDArray[Any], rate: float) -> NDArray[Any]:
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
            table = _sum_counts(self._tables)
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


def _sum_counts(tables: list[pa.Table]) -> pa.Table:
    joined = pa.concat_tables(tables)
    encoded = joined["value"].combine_chunks().dictionary_encode()
    counts = np.bincount(encoded.indices.to_numpy(), joined["count"].to_numpy(), len(encoded.dictionary))
    return pa.table({"value": encoded.dictionary, "count": counts.astype(np.int64)})


class _FieldTally(Tally):
    """Of one key in one split. Whole numbers are counted only as long as they are few."""

    def __init__(self, field: Field, capacity: int) -> None:
        super().__init__(capacity)
        self.is_text = field.dtype in ("string", "bytes")
        self.counts: Frequencies | None = None
        if field.dtype == "int64":
            self.counts = Frequencies(max(_FEW_VALUES, len(field.names)), pa.int64())
        elif self.is_text and not field.is_image:
            self.counts = Frequencies(capacity, pa.large_binary())

    def add_values(self, values: pa.Array) -> None:
        super().add_values(values)
        if self.counts:
            self.counts.add(values)
        if self.counts and not self.is_text:
            self.counts.table()  # Adding the counts up shows whether there are too many values.
            self.counts = None if self.counts.undercount else self.counts


def gather_statistics(dataset: Dataset, expressions: Sequence[str] = ()) -> Statistics:
    """Of each split, unless `expressions` choose other records."""
    splits = {expression: dataset.splits[expression] for expression in expressions or dataset.splits}
    fields, records = dataset.fields, {name: info.num_examples for name, info in splits.items()}
    if not (fields and splits):
        return Statistics(records, [])
    capacity = capacity_for(len(fields) * len(splits), 100)
    tallies = {field: {name: _FieldTally(field, capacity) for name in splits} for field in fields}
    for name, info in splits.items():
        batches = stored_batches(fields, dataset._batched(info, most=max(1, _BATCH_CELLS // len(fields))))
        for batch in in_background(iter(batches), 1):
            for tally, column in zip(tallies.values(), batch.columns, strict=True):
                tally[name].add(column)
    types, largest = declared_types(dataset), max(records, key=lambda name: records[name])
    features = [_feature(f, types.get(f.key, f.dtype), tally, largest) for f, tally in tallies.items()]
    features.sort(key=lambda each: _rank(each.difference), reverse=True)
    return Statistics(records, features)


def _feature(field: Field, kind: str, tallies: Mapping[str, _FieldTally], largest: str) -> FeatureStatistics:
    gaps = Distribution({name: [t.missing, t.rows - t.missing] for name, t in tallies.items()}, False)
    values, kind = _values(field, tallies), "label" if field.names else kind
    lengths = _histogram({name: tally.lengths for name, tally in tallies.items()}, whole=True)
    differences = []
    for aspect, distribution in {"missing": gaps, "values": values, "lengths": lengths}.items():
        counts = distribution.counts if distribution else {}
        others = [name for name in counts if name != largest and any(counts[name]) and any(counts[largest])]
        differences += [_difference(aspect, counts, name, largest) for name in others]
    difference = max(differences, key=_rank, default=None)
    figures = {name: _figures(tally) for name, tally in tallies.items()}
    return FeatureStatistics(field.key, kind, figures, values, lengths, difference)


def _values(field: Field, tallies: Mapping[str, _FieldTally]) -> Distribution | None:
    """The commonest values of categories and of short strings, and a histogram of all else."""
    counts = {name: tally.counts for name, tally in tallies.items() if tally.counts}
    if len(counts) < len(tallies) or not _is_listed(field, list(counts.values())):
        numbers = {name: tally.numbers for name, tally in tallies.items()}
        return _histogram(numbers, whole="float" not in field.dtype)
    if top := top_values(counts, _FEW_VALUES if field.dtype == "int64" else _TOP_STRINGS):
        top.values = [_shown(field, value) for value in top.values]
    return top


def _is_listed(field: Field, counts: Sequence[Frequencies]) -> bool:
    if field.dtype != "int64":
        return 2 * sum(each.skipped for each in counts) <= sum(each.total for each in counts)
    return bool(field.names) or len(_sum_counts([each.table() for each in counts])) <= _FEW_VALUES


def _shown(field: Field, value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return field.names[value] if 0 <= value < len(field.names) else value


def top_values(counts: Mapping[str, Frequencies], most: int) -> Distribution | None:
    """The commonest values of all splits together. Favouring one split would invent a difference."""
    tables = {split: each.table() for split, each in counts.items()}
    pooled = _sum_counts(list(tables.values()))
    if not len(pooled):
        return None
    order = pc.select_k_unstable(pooled, most, [("count", "descending"), ("value", "ascending")])
    top = pooled["value"].take(order).combine_chunks()
    found = {}
    for split, table in tables.items():
        each = table["count"].take(pc.index_in(top, table["value"].combine_chunks())).fill_null(0).to_pylist()
        found[split] = [*each, counts[split].total - sum(each)]
    approximate = any(each.undercount or each.skipped for each in counts.values())
    return Distribution(found, approximate, values=top.to_pylist())


def _histogram(numbers: Mapping[str, Numbers], whole: bool) -> Distribution | None:
    least, most = min(n.least for n in numbers.values()), max(n.most for n in numbers.values())
    if least > most:
        return None
    samples = {split: each.sample().astype(np.float64) for split, each in numbers.items()}
    pooled = np.concatenate(list(samples.values()))
    linear, logarithmic = _linear_edges(least, most, whole), _logarithmic_edges(least, most, whole, pooled)
    crowded = np.histogram(pooled, linear)[0].max()
    is_skewed = crowded > len(pooled) / 2 and np.histogram(pooled, logarithmic)[0].max() < crowded * 0.9
    edges = logarithmic if is_skewed else linear
    counts = {split: np.histogram(sample, edges)[0].tolist() for split, sample in samples.items()}
    return Distribution(counts, any(n.rate < 1 for n in numbers.values()), edges.tolist(), bool(is_skewed))


def _linear_edges(least: float, most: float, whole: bool) -> Floats:
    if whole:  # Each bin spans equally many whole numbers, and leaves out its upper edge.
        width = -(-int(most - least + 1) // _BINS)
        return _distinct(np.array(range(int(least), int(most) + width + 1, width), np.float64))
    steps = np.linspace(0, 1, _BINS + 1)
    return _distinct(np.clip(least * (1 - steps) + most * steps, least, most))


def _logarithmic_edges(least: float, most: float, whole: bool, pooled: Floats) -> Floats:
    """Linear near zero, so that zero and negative values have a place."""
    sizes = np.abs(pooled[pooled != 0])
    unit = 1.0 if whole or not len(sizes) else float(np.quantile(sizes, 0.02))
    ends = np.array([least, most + whole], np.float64)
    with np.errstate(all="ignore"):
        low, high = np.arcsinh(ends / unit)
        inner = unit * np.sinh(np.linspace(low, high, _BINS + 1))[1:-1]
    inner = inner[np.isfinite(inner)]
    return _distinct(np.concatenate([ends, np.clip(inner.round() if whole else inner, ends[0], ends[1])]))


def _distinct(edges: Floats) -> Floats:
    edges = np.unique(edges)
    return edges if len(edges) > 1 else edges.repeat(2)


def _difference(aspect: str, counts: Mapping[str, list[int]], split: str, against: str) -> Difference:
    """Total variation. It is beyond chance if over 1% and far above what two random draws would show."""
    first, second = np.array(counts[split]), np.array(counts[against])
    distance = float(np.abs(first / first.sum() - second / second.sum()).sum() / 2)
    pooled = (first + second) / (first.sum() + second.sum())
    variances = pooled * (1 - pooled) * (1 / first.sum() + 1 / second.sum())
    # Each bin's gap is about half-normal, with a mean of 0.8 deviations and a deviation of 0.6.
    chance = (0.8 * np.sqrt(variances).sum() + 6 * 0.6 * math.sqrt(variances.sum())) / 2
    return Difference(distance, aspect, split, against, bool(distance > max(chance, 0.01)))


def _rank(difference: Difference | None) -> tuple[bool, float]:
    return (difference.beyond_chance, difference.distance) if difference else (False, 0)


def _figures(tally: _FieldTally) -> Figures:
    numbers, counts = tally.numbers, tally.counts
    return Figures(
        missing=tally.missing,
        values=numbers.count + numbers.not_finite,
        not_finite=numbers.not_finite,
        distinct=len(counts.table()) if counts and not counts.skipped else None,
        distinct_approximate=bool(counts and counts.undercount),
        range=None if tally.is_text else numbers.range(),
        bytes=numbers.range() if tally.is_text else None,
        lengths=tally.lengths.range(),
    )


def _as_texts(kind: str, figures: Figures, records: int, varies: bool) -> dict[str, str]:
    texts = {"missing": format_share(figures.missing, records) if records else ""}
    if figures.not_finite:
        texts["not finite"] = f"{figures.not_finite:,}"
    if figures.distinct and kind != "bool":
        texts["distinct"] = f"{'≥ ' * figures.distinct_approximate}{figures.distinct:,}"
    numbers = None if kind in ("bool", "label") else figures.range
    if numbers and not varies:
        texts["always"] = format_value(numbers.min, kind)
    elif numbers:
        texts["min"] = format_value(numbers.min, kind)
        texts["median"] = "≈ " * numbers.median_approximate + format_value(numbers.median, kind)
        texts["max"] = format_value(numbers.max, kind)
        if numbers.mean is not None and numbers.std is not None and kind not in _MOMENTS:
            texts["mean"], texts["std"] = format_value(numbers.mean, kind), format_value(numbers.std, kind)
    if sizes := figures.bytes:
        texts["size"] = between(format_bytes(sizes.min), format_bytes(sizes.max))
    if lengths := figures.lengths:
        texts["list length"] = between(format_number(lengths.min), format_number(lengths.max))
        texts["mean length"] = f"{lengths.mean:,.1f}"
    return texts
