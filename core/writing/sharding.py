"""From measured totals to shards, once the rows are known to be fit to commit."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from shardwright.base.notices import Notices
from shardwright.base.vectors import Keys
from shardwright.errors import DataError, counted, first_few
from shardwright.schema.model import Schema
from shardwright.splits.names import DEFAULT_SPLIT
from shardwright.writing.bounds import check_bounds
from shardwright.writing.options import DEFAULT_SHARD_BYTES, WriteOptions
from shardwright.writing.rejects import Tally, check_budget
from shardwright.writing.shards import Output

RANGES = 1024  # Enough to keep a cluster busy, and few enough that a run's share of each is not tiny.

_FAR_FROM_WEIGHT = 0.2
_NO_CHANCE = 10  # Where so many rows are expected, chance alone leaves none once in 20,000 times.
_SAME_PLACES = (
    " The same keys always get the same place in the hash, so rows that an earlier split chose do not "
    "spread again: give --split-salt with any new text. Otherwise, there are too few distinct keys."
)


@dataclass(frozen=True)
class SplitPlan:
    records: int
    cuts: Keys  # The first key of every shard but the first.

    @property
    def shards(self) -> int:
        return len(self.cuts) + 1 if self.records else 0

    def coarse_cuts(self) -> Keys:
        """Ranges of whole shards, for a first round of shuffling."""
        step = max(1, math.ceil(self.shards / max(RANGES, math.isqrt(self.shards))))
        return self.cuts[step - 1 :: step]


@dataclass(frozen=True)
class ShardPlan:
    splits: dict[str, SplitPlan]
    notices: Notices


def plan_shards(target: Output, schema: Schema, tally: Tally) -> ShardPlan:
    options = target.options
    check_budget(tally, options)
    check_bounds(options, schema, tally.counts(), tally.missing)
    named = [
        *(options.named_splits or target.input_splits),
        *sorted(tally.splits, key=lambda s: (s != DEFAULT_SPLIT, s)),
    ]
    if len({name.lower() for name in named}) < len(set(named)):
        raise DataError(
            f"Split names differ only in letter case, which many disks ignore: {sorted(set(named))}."
        )
    names, notices = dict.fromkeys(named or [DEFAULT_SPLIT]), Notices()
    for text in _remarks(names, options, schema, tally):
        notices.add(text)
    return ShardPlan({name: _split_plan(name, options, tally) for name in names}, notices)


def _split_plan(name: str, options: WriteOptions, tally: Tally) -> SplitPlan:
    if not (records := tally.records_in(name)):
        return SplitPlan(0, np.empty(0, np.uint64))
    histogram = tally.splits[name]
    if options.shards:
        return SplitPlan(records, histogram.cuts(min(options.shards, records), histogram.records))
    shards = math.ceil(int(histogram.bytes.sum()) / (options.shard_size or DEFAULT_SHARD_BYTES))
    return SplitPlan(records, np.unique(histogram.cuts(min(shards, records), histogram.bytes)))


def _remarks(splits: Iterable[str], options: WriteOptions, schema: Schema, tally: Tally) -> Iterator[str]:
    if written := tally.counts().written:
        if options.shard_size and options.shard_size < 1024:
            yield f"--shard-size {options.shard_size} counts bytes. For more, add a unit, as in 128MB."
        if absent := [field.key for field in schema.fields() if tally.missing[field.key] == written]:
            yield f"No record has a value for {first_few(map(repr, absent), 8)}."
    weights = options.split or {}
    has_rule = weights.keys() & dict(options.split_where).keys()  # It adds rows beyond the weight.
    total = sum(map(tally.records_in, weights))
    for name in splits:
        share = weights[name] / sum(weights.values()) if name in weights else 0
        records, expected = tally.records_in(name), share * total
        is_far = name in weights and abs(records - expected) > max(_FAR_FROM_WEIGHT * share * total, 1)
        if not records:
            is_no_chance = round(expected, 6) >= _NO_CHANCE and not options.stratify
            yield f"Split {name!r} is empty.{_SAME_PLACES if is_no_chance else ''}"
        elif is_far and not has_rule:
            yield (
                f"Split {name!r} has {records / total:.1%} of the rows, far from its weight of {share:.1%}. "
                "Rows are assigned by a hash, so few rows or few distinct keys give uneven splits, "
                "and so do rows that an earlier split chose, unless --split-salt is new."
            )
        if 0 < records < (options.shards or 0):
            yield f"Split {name!r} has {counted(records, 'record')}, so it gets as many shards and no more."
