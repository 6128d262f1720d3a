"""From measured totals to shards, once the rows are known to be fit to commit."""

import math
from dataclasses import dataclass

import numpy as np

from shardwright.base.notices import Notices
from shardwright.base.vectors import Keys
from shardwright.errors import DataError, counted, first_few
from shardwright.schema.model import Schema
from shardwright.shuffle.keys import KeyHistogram
from shardwright.splits.names import DEFAULT_SPLIT
from shardwright.writing.bounds import check_bounds
from shardwright.writing.options import DEFAULT_SHARD_BYTES, WriteOptions
from shardwright.writing.rejects import Tally, check_budget
from shardwright.writing.shards import Output

RANGES = 1024  # Enough to keep a cluster busy, and few enough that a run's share of each is not tiny.

_FAR_FROM_WEIGHT = 0.2
_NO_CHANCE = 10  # Where so many rows are expected, chance alone leaves none once in 20,000 times.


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
    notices = Notices()
    splits = {}
    for name in dict.fromkeys(named or [DEFAULT_SPLIT]):
        records = tally.records_in(name)
        if records:
            splits[name] = SplitPlan(records, _cuts(name, tally.splits[name], options, notices))
        else:
            splits[name] = SplitPlan(0, np.empty(0, np.uint64))
            notices.add(f"Split {name!r} is empty.{_why_empty(name, options, tally)}")
    _note_weights(options, splits, notices)
    _note_absent(schema, tally, notices)
    return ShardPlan(splits, notices)


def _why_empty(name: str, options: WriteOptions, tally: Tally) -> str:
    weights = options.split or {}
    if name not in weights or options.stratify:
        return ""
    expected = sum(map(tally.records_in, weights)) * weights[name] / sum(weights.values())
    if expected < _NO_CHANCE:
        return ""
    return (
        " The same keys always get the same place in the hash, so rows that an earlier split chose do not "
        "spread again: give --split-salt with any new text. Otherwise, there are too few distinct keys."
    )


def _cuts(name: str, histogram: KeyHistogram, options: WriteOptions, notices: Notices) -> Keys:
    records = int(histogram.records.sum())
    if options.shards is None:
        shards = math.ceil(int(histogram.bytes.sum()) / (options.shard_size or DEFAULT_SHARD_BYTES))
        if options.shard_size and options.shard_size < 1024:
            notices.add(f"--shard-size {options.shard_size} counts bytes. For more, add a unit, as in 128MB.")
        return np.unique(histogram.cuts(min(shards, records), histogram.bytes))
    if records < options.shards:
        notices.add(
            f"Split {name!r} has {counted(records, 'record')}, so it gets as many shards and no more."
        )
    return histogram.cuts(min(options.shards, records), histogram.records)


def _note_absent(schema: Schema, tally: Tally, notices: Notices) -> None:
    written = tally.counts().written
    absent = [field.key for field in schema.fields() if written and tally.missing[field.key] == written]
    if absent:
        notices.add(f"No record has a value for {first_few(map(repr, absent), 8)}.")


def _note_weights(options: WriteOptions, splits: dict[str, SplitPlan], notices: Notices) -> None:
    weights = options.split or {}
    if weights.keys() & dict(options.split_where).keys():  # A rule adds rows beyond the weight.
        return
    total = sum(splits[name].records for name in weights)
    for name, weight in weights.items():
        share, records = weight / sum(weights.values()), splits[name].records
        if records and abs(records - share * total) > max(_FAR_FROM_WEIGHT * share * total, 1):
            notices.add(
                f"Split {name!r} has {records / total:.1%} of the rows, far from its weight of {share:.1%}. "
                "Rows are assigned by a hash, so few rows or few distinct keys give uneven splits, "
                "and so do rows that an earlier split chose, unless --split-salt is new."
            )
