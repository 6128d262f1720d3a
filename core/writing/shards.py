"""A run's output and its shards: planning them from the tally, and staging them with their indexes."""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import numpy as np

from shardwright import storage
from shardwright.base.vectors import Keys
from shardwright.commit.target import StagedFile, Target
from shardwright.dataset import layout
from shardwright.errors import DataError, UsageError, counted, first_few, suggest
from shardwright.plan.scan import Scan
from shardwright.records.files import Shard
from shardwright.records.frames import Records
from shardwright.records.shard import write_shard
from shardwright.runtime.scratch import Checkpoints
from shardwright.schema.model import Schema
from shardwright.splits.options import DEFAULT_SPLIT
from shardwright.writing.options import DEFAULT_SHARD_BYTES, WriteOptions
from shardwright.writing.tally import Tally, check_bounds, check_budget

RANGES = 1024  # Enough to keep a cluster busy, and few enough that a run's share of each is not tiny.

_FAR_FROM_WEIGHT = 0.2
_NO_CHANCE = 10  # Where so many rows are expected, chance alone leaves none once in 20,000 times.
_SAME_PLACES = (
    " The same keys always get the same place in the hash, so rows that an earlier split chose do not "
    "spread again: give --split-salt with any new text. Otherwise, there are too few distinct keys."
)


@dataclass(frozen=True, kw_only=True)
class Output(Target):
    """All that one run's writers need to know."""

    options: WriteOptions
    input_splits: tuple[str, ...] = ()
    last_good: str | None = None  # The dataset from which --max-drift measures.

    def __post_init__(self) -> None:
        if self.input_splits and (self.options.named_splits or self.options.split_column):
            raise UsageError(
                "Inputs written SPLIT=INPUT are split already. "
                "Leave out --split, --split-where and --split-column."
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


ShardPlan = dict[str, SplitPlan]


def plan_shards(target: Output, scan: Scan, tally: Tally) -> ShardPlan:
    """Refuses rows that are not fit to commit."""
    options = target.options
    check_budget(tally, options)
    check_bounds(options, scan.schema, tally.counts(), tally.missing)
    named = [
        *(options.named_splits or target.input_splits),
        *sorted(tally.splits, key=lambda s: (s != DEFAULT_SPLIT, s)),
    ]
    if len({name.lower() for name in named}) < len(set(named)):
        raise DataError(
            f"Split names differ only in letter case, which many disks ignore: {sorted(set(named))}."
        )
    plan = {name: _split_plan(name, options, tally) for name in dict.fromkeys(named or [DEFAULT_SPLIT])}
    for step in (stage.step for stage in scan.stages if stage.step):
        for name in step.effects.splits:
            if name not in plan:  # A misspelt split would leave the step with nothing to do.
                raise step.refusal(f"there is no split {name!r}. {suggest(name, plan, 'splits')}")
    return plan


def _split_plan(name: str, options: WriteOptions, tally: Tally) -> SplitPlan:
    if not (records := tally.records_in(name)):
        return SplitPlan(0, np.empty(0, np.uint64))
    histogram = tally.splits[name]
    if options.shards:
        return SplitPlan(records, histogram.cuts(min(options.shards, records), histogram.records))
    shards = math.ceil(int(histogram.bytes.sum()) / (options.shard_size or DEFAULT_SHARD_BYTES))
    return SplitPlan(records, np.unique(histogram.cuts(min(shards, records), histogram.bytes)))


def notices_about(plan: ShardPlan, options: WriteOptions, schema: Schema, tally: Tally) -> Iterator[str]:
    if written := tally.counts().written:
        if options.shard_size and options.shard_size < 1024:
            yield f"--shard-size {options.shard_size} counts bytes. For more, add a unit, as in 128MB."
        if absent := [field.key for field in schema.fields() if tally.missing[field.key] == written]:
            yield f"No record has a value for {first_few(map(repr, absent), 8)}."
    for name, split in plan.items():
        if 0 < split.records < (options.shards or 0):
            records = counted(split.records, "record")
            yield f"Split {name!r} has {records}, so it gets as many shards and no more."
    yield from _about_uneven_splits(plan, options, tally)


def _about_uneven_splits(plan: ShardPlan, options: WriteOptions, tally: Tally) -> Iterator[str]:
    weights = options.split or {}
    total = sum(map(tally.records_in, weights))
    # A rule that adds rows to a weighted split moves all the shares away from their weights.
    follows_weights = weights.keys().isdisjoint(dict(options.split_where))
    for name in plan:
        share = weights[name] / sum(weights.values()) if name in weights else 0
        records, expected = tally.records_in(name), share * total
        leeway = max(_FAR_FROM_WEIGHT * share * total, 1)
        if not records:
            is_no_chance = round(expected, 6) >= _NO_CHANCE and not options.stratify
            yield f"Split {name!r} is empty.{_SAME_PLACES if is_no_chance else ''}"
        elif name in weights and follows_weights and abs(records - expected) > leeway:
            yield (
                f"Split {name!r} has {records / total:.1%} of the rows, far from its weight of {share:.1%}. "
                "Rows are assigned by a hash, so few rows or few distinct keys give uneven splits, "
                "and so do rows that an earlier split chose, unless --split-salt is new."
            )


@dataclass(frozen=True)
class StagedShard:
    split: str
    number: int
    stored: Shard
    file: StagedFile
    index: StagedFile


class ShardWriter:
    """Writes shards in turn. Each is flushed or uploaded while the next is made, and reported only then."""

    def __init__(self, target: Output, checkpoints: Checkpoints | None = None) -> None:
        self._target, self._checkpoints = target, checkpoints
        self._thread = ThreadPoolExecutor(1)
        self._closing: Future[StagedShard] | None = None

    def find(self, split: str, number: int, count: int) -> StagedShard | None:
        """One that an earlier run has staged. A commit takes its files from one folder, so they move here."""
        if not (self._checkpoints and (found := self._checkpoints.find(f"{split} {number} {count}"))):
            return None
        shard: StagedShard = found.value()
        return replace(shard, file=self._copy(shard.file), index=self._copy(shard.index))

    def write(self, split: str, number: int, count: int, pieces: Iterable[Records]) -> list[StagedShard]:
        """As `stage_shard`. Gives the shard before this one, if there was one."""
        with ExitStack() as files:
            try:
                shard = files.enter_context(stage_shard(self._target, split, number, count, pieces))
            finally:  # Also after a failure, so that no file appears once the staging is cleared.
                durable = self.finish()
            self._closing = self._thread.submit(self._close, files.pop_all(), shard, count)
        return durable

    def finish(self) -> list[StagedShard]:
        """Gives the shard that is yet to be reported, if there is one."""
        closing, self._closing = self._closing, None
        return [closing.result()] if closing else []

    def keep(self, shard: StagedShard, count: int) -> StagedShard:
        """Notes a shard that is durable, for the next run to find."""
        if self._checkpoints:
            name = f"{shard.split} {shard.number} {count}"
            self._checkpoints.keep([name], shard, [shard.file.stretch, shard.index.stretch])
        return shard

    def _close(self, files: ExitStack, shard: StagedShard, count: int) -> StagedShard:
        files.close()
        return self.keep(shard, count)

    def _copy(self, staged: StagedFile) -> StagedFile:
        url = self._target.new_staged_url()
        storage.store_for(url).copy(staged.url, url)
        return replace(staged, url=url)


@contextmanager
def stage_shard(
    target: Output, split: str, number: int, count: int, pieces: Iterable[Records]
) -> Iterator[StagedShard]:
    """Stage shard `number` of `count`, from runs of frames that each fill their buffer.

    The file, its index and its length all come from this one attempt. They are durable once the block ends.
    """
    options = target.options
    template = layout.shard_template(options.layout, "gzip" if options.gzip else None)
    with (
        target.stage(layout.shard_path(template, options.name, split, number, count)) as file,
        target.stage(layout.index_path(split, number)) as index,
    ):
        entry = write_shard(pieces, file, index, options.gzip, options.gzip_level)
        stored = entry(file=file.result().file, index=index.result().file)
        yield StagedShard(split, number, stored, file.result(), index.result())
