"""Each feature's figures for some splits side by side, from one pass through the records, and as text."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardwright.dataset.arrow import stored_batches
from shardwright.dataset.shards import in_background
from shardwright.errors import format_bytes
from shardwright.reading.dataset import Dataset
from shardwright.reading.summary import declared_types
from shardwright.report import distributions
from shardwright.report.distributions import FEW_VALUES, Difference, Distribution, Frequencies, Numbers, Tally
from shardwright.report.wording import between, format_number, format_share, format_value
from shardwright.schema.model import Field

_BATCH_CELLS = 4_000_000  # Wide records that are mostly gaps are small only until they are decoded.
_TOP_STRINGS = 8
APPROXIMATE = "≈ marks an approximate figure, and ≥ a count that may be higher. All else is exact."

_MOMENTS = ("timestamp", "date", "time")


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
class FeatureStatistics:
    key: str
    type: str  # Of one value, as the schema has it.
    splits: dict[str, Figures]
    values: Distribution | None  # For images and long strings, of their sizes.
    lengths: Distribution | None
    difference: Difference | None


@dataclass
class Statistics:
    records: dict[str, int]  # For each split.
    features: list[FeatureStatistics]  # Those that differ most between the splits come first.


class _FieldTally(Tally):
    """Of one key in one split. Whole numbers are counted only as long as they are few."""

    def __init__(self, field: Field, capacity: int) -> None:
        super().__init__(capacity)
        self.is_text = field.dtype in ("string", "bytes")
        self.counts: Frequencies | None = None
        if field.dtype == "int64":
            self.counts = Frequencies(max(FEW_VALUES, len(field.names)), pa.int64())
        elif self.is_text and not field.is_image:
            self.counts = Frequencies(capacity, pa.large_binary())

    def add_values(self, values: pa.Array) -> None:
        super().add_values(values)
        if self.counts:
            self.counts.add(values)
        if self.counts and not self.is_text:
            self.counts.table()
            self.counts = self.counts if self.counts.is_exact else None


def gather_statistics(dataset: Dataset, expressions: Sequence[str] = ()) -> Statistics:
    """Of each split, unless `expressions` choose other records."""
    splits = {expression: dataset.splits[expression] for expression in expressions or dataset.splits}
    fields, records = dataset.fields, {name: info.num_examples for name, info in splits.items()}
    if not (fields and splits):
        return Statistics(records, [])
    capacity = distributions.capacity_for(len(fields) * len(splits), 100)
    tallies = {field: {name: _FieldTally(field, capacity) for name in splits} for field in fields}
    for name, info in splits.items():
        batches = stored_batches(fields, dataset._batched(info, most=max(1, _BATCH_CELLS // len(fields))))
        for batch in in_background(iter(batches), 1):
            for tally, column in zip(tallies.values(), batch.columns, strict=True):
                tally[name].add(column)
    types, largest = declared_types(dataset), max(records, key=lambda name: records[name])
    features = [_feature(f, types.get(f.key, f.dtype), tally, largest) for f, tally in tallies.items()]
    features.sort(key=lambda each: distributions.rank(each.difference), reverse=True)
    return Statistics(records, features)


def _feature(field: Field, kind: str, tallies: Mapping[str, _FieldTally], largest: str) -> FeatureStatistics:
    gaps = Distribution({name: [t.missing, t.rows - t.missing] for name, t in tallies.items()}, False)
    values, kind = _values(field, tallies), "label" if field.names else kind
    lengths = distributions.histogram({name: tally.lengths for name, tally in tallies.items()}, whole=True)
    aspects = {"missing": gaps, "values": values, "lengths": lengths}
    difference = distributions.greatest_difference(aspects, largest)
    figures = {name: _figures(tally) for name, tally in tallies.items()}
    return FeatureStatistics(field.key, kind, figures, values, lengths, difference)


def _values(field: Field, tallies: Mapping[str, _FieldTally]) -> Distribution | None:
    """The commonest values of categories and of short strings, and a histogram of all else."""
    counts = {name: tally.counts for name, tally in tallies.items() if tally.counts}
    if len(counts) < len(tallies) or not _is_listed(field, list(counts.values())):
        numbers = {name: tally.numbers for name, tally in tallies.items()}
        return distributions.histogram(numbers, whole="float" not in field.dtype)
    if top := distributions.top_values(counts, FEW_VALUES if field.dtype == "int64" else _TOP_STRINGS):
        top.values = [_shown(field, value) for value in top.values]
    return top


def _is_listed(field: Field, counts: Sequence[Frequencies]) -> bool:
    if field.dtype != "int64":
        return 2 * sum(each.skipped for each in counts) <= sum(each.total for each in counts)
    return bool(field.names) or len(distributions.sum_counts([each.table() for each in counts])) <= FEW_VALUES


def _shown(field: Field, value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return field.names[value] if 0 <= value < len(field.names) else value


def _figures(tally: _FieldTally) -> Figures:
    numbers, counts = tally.numbers, tally.counts
    return Figures(
        missing=tally.missing,
        values=numbers.count + numbers.not_finite,
        not_finite=numbers.not_finite,
        distinct=len(counts.table()) if counts and not counts.skipped else None,
        distinct_approximate=bool(counts and counts.undercount),
        range=None if tally.is_text else _range(numbers),
        bytes=_range(numbers) if tally.is_text else None,
        lengths=_range(tally.lengths),
    )


def _range(numbers: Numbers) -> Range | None:
    if not numbers.count:
        return None
    mean, deviation = (each if math.isfinite(each) else None for each in (numbers.mean, numbers.deviation))
    median = np.quantile(numbers.sample(), 0.5, method="lower").item()
    is_approximate = numbers.is_sampled and numbers.least < numbers.most
    return Range(numbers.least, numbers.most, mean, deviation, median, is_approximate)


def figure_table(feature: FeatureStatistics, records: dict[str, int]) -> dict[str, list[str]]:
    """For each figure that applies to the feature, its text in each split."""
    varies = any(each.range and each.range.min < each.range.max for each in feature.splits.values())
    columns = [_as_texts(feature.type, each, records[name], varies) for name, each in feature.splits.items()]
    names = dict.fromkeys(name for column in sorted(columns, key=len, reverse=True) for name in column)
    return {name: [column.get(name, "") for column in columns] for name in names}


def describe_difference(difference: Difference) -> str:
    what = {"missing": "missing share differs", "values": "values differ", "lengths": "list lengths differ"}
    return f"{what[difference.aspect]} by {format_share(difference.distance)} in {difference.split}"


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
