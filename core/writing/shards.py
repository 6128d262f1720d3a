"""A run's output, and staging its shards and their indexes."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from shardwright import storage
from shardwright.commit.target import StagedFile, Target
from shardwright.dataset import layout
from shardwright.errors import UsageError
from shardwright.records.files import Shard
from shardwright.records.records import Records
from shardwright.records.writer import write_shard
from shardwright.runtime.checkpoints import Checkpoints
from shardwright.writing.options import WriteOptions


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
class StagedShard:
    split: str
    number: int
    stored: Shard
    file: StagedFile
    index: StagedFile

    @property
    def records(self) -> int:
        return self.stored.records


class ShardWriter:
    """Writes shards in turn. Each is flushed or uploaded while the next is made, and reported only then."""

    def __init__(self, target: Output, checkpoints: Checkpoints | None = None) -> None:
        self._target, self._checkpoints = target, checkpoints
        self._thread = ThreadPoolExecutor(1)
        self._closing: Future[StagedShard] | None = None

    def find(self, split: str, number: int, count: int) -> StagedShard | None:
        """One that an earlier run has staged. A commit takes its files from one folder, so they move here."""
        if self._checkpoints is None:
            return None
        self._checkpoints.begin()
        if not (found := self._checkpoints.find(f"{split} {number} {count}")):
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
        written = write_shard(pieces, file, index, options.gzip, options.gzip_level)
        stored = Shard(file=file.result().file, index=index.result().file, **written._asdict())
        yield StagedShard(split, number, stored, file.result(), index.result())
