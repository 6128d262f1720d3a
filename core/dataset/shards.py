"""Writing shards and their indexes."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
from isal import igzip_lib

from shardwright.dataset import layout
from shardwright.dataset.target import StagedFile, Staging, Target
from shardwright.records.records import Integers, Records

MEMBER_BYTES = 1 << 16

_GZIP_LEVEL = 1


@dataclass(frozen=True)
class StagedShard:
    split: str
    number: int
    records: int
    file: StagedFile
    index: StagedFile


class ShardWriter:
    """Writes shards in turn. Each is flushed or uploaded while the next is made, and reported only then."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._thread = ThreadPoolExecutor(1)
        self._closing: Future[StagedShard] | None = None

    def write(self, split: str, number: int, count: int, pieces: Iterable[Records]) -> list[StagedShard]:
        """As `stage_shard`. Gives the shard before this one, if there was one."""
        with ExitStack() as files:
            try:
                shard = files.enter_context(stage_shard(self._target, split, number, count, pieces))
            finally:  # Also after a failure, so that no file appears once the staging is cleared.
                durable = self.finish()
            self._closing = self._thread.submit(_close, files.pop_all(), shard)
        return durable

    def finish(self) -> list[StagedShard]:
        """Gives the shard that is yet to be reported, if there is one."""
        closing, self._closing = self._closing, None
        return [closing.result()] if closing else []


def _close(files: ExitStack, shard: StagedShard) -> StagedShard:
    files.close()
    return shard


@contextmanager
def stage_shard(
    target: Target, split: str, number: int, count: int, pieces: Iterable[Records]
) -> Iterator[StagedShard]:
    """Stage shard `number` of `count`, from runs of frames that each fill their buffer.

    The file, its index and its length all come from this one attempt. They are durable once the block ends.
    """
    options = target.options
    template = layout.shard_template(options.layout, "gzip" if options.gzip else None)
    records = size = 0
    with (
        target.stage(layout.shard_path(template, options.name, split, number, count)) as file,
        target.stage(layout.index_path(split, number)) as index,
    ):
        members = _GzipMembers(file) if options.gzip else None
        for piece in pieces:
            offsets = piece.starts + size
            index.write(offsets.astype("<u8").data)
            if members:
                members.write(piece, offsets, records)
            else:
                file.write(piece.data.data)
            records += len(piece)
            size += len(piece.data)
        index.write(np.array([size, *(members.finish(records) if members else ())], "<u8").data)
        yield StagedShard(split, number, records, file.result(), index.result())


class _GzipMembers:
    """A member holds the records that start in one stretch of MEMBER_BYTES, however they arrive."""

    def __init__(self, file: Staging) -> None:
        self._file = file
        self._stretch = 0
        self._pending = bytearray()
        self._table = [0, 0]  # Each member's first record, and its offset in the file.

    def write(self, piece: Records, offsets: Integers, first_record: int) -> None:
        stretches = offsets // MEMBER_BYTES
        firsts = np.flatnonzero(np.diff(stretches, prepend=self._stretch))
        data, done, members = piece.data.data, 0, []
        for record, start in zip(firsts.tolist(), piece.starts[firsts].tolist(), strict=True):
            members.append(self._end_member(data[done:start], first_record + record))
            done = start
        self._file.write(b"".join(members))  # At once, since each write hands the GIL to and fro.
        self._pending += data[done:]
        self._stretch = int(stretches[-1])

    def finish(self, records: int) -> list[int]:
        self._file.write(self._end_member(memoryview(b""), records))
        return self._table

    def _end_member(self, rest: memoryview, next_record: int) -> bytes:
        whole = memoryview(self._pending + rest) if self._pending else rest
        member = igzip_lib.compress(whole, _GZIP_LEVEL, igzip_lib.COMP_GZIP)
        self._pending.clear()
        self._table += [next_record, self._table[-1] + len(member)]
        return member
