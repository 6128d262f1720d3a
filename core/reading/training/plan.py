"""What a training reader is asked for, and the records that it draws from."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardwright.dataset.shards import Shards
from shardwright.errors import UsageError
from shardwright.reading.dataset import require
from shardwright.records.frames import Payloads
from shardwright.splits.info import BaseSplitInfo, FileInstruction, instructions_between
from shardwright.storage import is_local

Share = tuple[int, int]  # An index and a count.
ALONE = (0, 1)
_LOCAL_READS_AT_ONCE = 4
_REMOTE_READS_AT_ONCE = 16
_SHARDS_MEASURED = 8
_ASSUMED_GZIP_RATIO = 4  # The first release took this for every gzip shard.


class Position(NamedTuple):
    """Just after a batch, so that an epoch's end belongs to that epoch."""

    epoch: int
    position: int  # In the order's own unit.


@dataclass(frozen=True)
class Batching:
    batch_size: int
    is_global: bool  # Whether that is the size for all hosts together.
    seed: int
    buffer_bytes: int
    finds_host: bool  # Whether `host` stands in for that of the running framework.
    host: Share
    worker: Share
    epochs: int | None  # Of one pass. None never ends.
    equal_batches: bool | None = None  # None makes the hosts' shares equal, but not their workers'.
    drop_remainder: bool = False
    every_record: bool = False
    whole_batches: bool = False  # Whether workers divide the host's batches, and so give as many as it would.

    @classmethod
    def of(
        cls, size: Any, global_size: Any, seed: int, buffer_bytes: int, host: Any, worker: Any, epochs: Any
    ) -> Self:
        """From the arguments that a dataset and a mixture both take."""
        if (size is None) == (global_size is None):
            raise UsageError("Give either batch_size, for this host, or global_batch_size, for all together.")
        sizes = {"global_batch_size": global_size} if size is None else {"batch_size": size}
        require(1, **sizes, buffer_bytes=buffer_bytes)
        require(0, seed=seed)
        finds_host, host = (True, ALONE) if host is None else (False, host)
        # As plain integers, since NumPy's would change the order's name.
        batch_size, seed, buffer_bytes = int(size or global_size), int(seed), int(buffer_bytes)
        return cls(batch_size, size is None, seed, buffer_bytes, finds_host, host, worker, epochs)

    def __post_init__(self) -> None:
        require(1, epochs=1 if self.epochs is None else self.epochs)
        if self.every_record and (self.is_global or self.equal_batches or self.drop_remainder):
            raise UsageError("every_record needs batch_size, and neither equal_batches nor drop_remainder.")
        for name, share in (("host", self.host), ("worker", self.worker)):
            if not (isinstance(share, tuple | list) and len(share) == 2 and 0 <= share[0] < share[1]):
                raise UsageError(f"{name} is (index, count), with 0 <= index < count, not {share!r}.")


class TrainingSource:
    def __init__(self, shards: Shards, info: BaseSplitInfo) -> None:
        shards.check_random_access(info.file_instructions)
        self.name, self.records = info.name, info.num_examples
        self.fingerprint = shards.fingerprint(info.file_instructions)
        self.record_bytes, self.assumed_record_bytes = _mean_sizes(shards, info)
        self._shards, self._info = shards, info

    def read(self, ranges: Iterable[range]) -> list[Payloads]:
        """The records of each range. One that reaches past the last record goes on from the first."""

        def read(part: FileInstruction) -> list[Payloads]:
            return list(self._shards.read([part]))

        wanted = [self._parts_of(each) for each in ranges]
        # One part of each file goes first, so that threads do not race to open it.
        openers = {part.filename: part for part in chain(*wanted)}
        at_once = _LOCAL_READS_AT_ONCE if all(map(is_local, openers)) else _REMOTE_READS_AT_ONCE
        with ThreadPoolExecutor(at_once, "shardwright-read") as threads:
            runs = dict(zip(openers.values(), threads.map(read, openers.values()), strict=True))
            others = [part for part in chain(*wanted) if part not in runs]
            runs.update(zip(others, threads.map(read, others), strict=True))
        return [Payloads.join([run for part in parts for run in runs[part]]) for parts in wanted]

    def _parts_of(self, records: range) -> list[FileInstruction]:
        info, size, start, stop = self._info, self.records, records.start, records.stop
        beyond = instructions_between(info, max(0, start - size), stop - size)
        return [*instructions_between(info, start, stop), *beyond]


def _mean_sizes(shards: Shards, info: BaseSplitInfo) -> tuple[int, int]:
    """Of a record in memory: as it is, and as the first release assumed."""
    plain = zipped = unzipped = records = 0
    untold: list[tuple[FileInstruction, int]] = []
    for part in info.file_instructions:
        folder, stored = shards.find(part.filename)
        if records and not stored:  # Without a manifest, the first shard's mean stands for the others.
            continue
        records += part.examples_in_shard
        if stored and folder.compression:
            zipped += stored.file.bytes
            unzipped += stored.unzipped_bytes or 0
            untold += [(part, stored.file.bytes)] if stored.unzipped_bytes is None else []
        else:
            plain += stored.file.bytes if stored else shards.reader(part).size
    if untold:  # The first release did not store unzipped sizes, so a sample of shards is measured.
        sample = untold[:: -(-len(untold) // _SHARDS_MEASURED)]
        measured = sum(shards.reader(part).unzipped_bytes() for part, _ in sample)
        unzipped += sum(size for _, size in untold) * measured // sum(size for _, size in sample)
    true, assumed = ((plain + size) // max(1, records) for size in (unzipped, _ASSUMED_GZIP_RATIO * zipped))
    return max(1, true), max(1, assumed)


def checked_position(state: Mapping[str, Any], last: int) -> Position:
    epoch, position = state.get("epoch"), state.get("position")
    if not (isinstance(epoch, int) and isinstance(position, int) and epoch >= 0 and 0 <= position <= last):
        raise UsageError(f"This state is damaged: it has epoch {epoch!r} and position {position!r}.")
    return Position(epoch, position)


def permutation(size: int, *seed: int) -> NDArray[np.intp]:
    # NumPy keeps the raw stream the same in every release, but not its own shuffles.
    return np.random.PCG64(list(seed)).random_raw(size).argsort()


def name_of(*deciding: object) -> str:
    """Of an order, from all that decides it."""
    return xxhash.xxh3_64_hexdigest(" ".join(map(str, deciding)).encode())
