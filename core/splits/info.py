"""What is known of splits without opening a shard, under the names that TFDS uses."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import msgspec

from shardwright.errors import UsageError, counted
from shardwright.splits.expression import ALL, Expression, parse


class FileInstruction(msgspec.Struct, frozen=True, gc=False):
    """Skip `skip` records of a file, then read `take`. A `take` of -1 stands for all the rest."""

    filename: str
    skip: int
    take: int
    examples_in_shard: int

    def __post_init__(self) -> None:
        if self.take == -1:
            msgspec.structs.force_setattr(self, "take", self.examples_in_shard - self.skip)
        if self.skip < 0 or self.take < 0 or self.skip + self.take > self.examples_in_shard:
            raise UsageError(f"{self} reaches outside its shard.")


class BaseSplitInfo:
    """Records in order: a run of parts of files, of which some may be empty."""

    _origin: Any = None  # The arguments of the `Dataset` that it comes from, so that `mix` can read it.

    def __init__(self, name: str, parts: Iterable[FileInstruction], num_bytes: int) -> None:
        self.name = name
        self.num_bytes = num_bytes
        self._parts = list(parts)
        self._starts = list(accumulate(self.shard_lengths, initial=0))

    @property
    def num_examples(self) -> int:
        return self._starts[-1]

    @property
    def num_shards(self) -> int:
        return len(self._parts)

    @property
    def shard_lengths(self) -> list[int]:
        """The records that are read from each shard."""
        return [part.take for part in self._parts]

    @property
    def examples_in_shards(self) -> list[int]:
        """The records that each shard holds."""
        return [part.examples_in_shard for part in self._parts]

    @property
    def filepaths(self) -> list[str]:
        return [part.filename for part in self._parts]

    @property
    def file_instructions(self) -> list[FileInstruction]:
        """What to read, in order. Empty shards are left out."""
        return [part for part in self._parts if part.take]

    def __repr__(self) -> str:
        size = f"{counted(self.num_examples, 'record')} in {counted(self.num_shards, 'shard')}"
        return f"<{type(self).__name__} {self.name}: {size}>"


class SplitInfo(BaseSplitInfo):
    """A whole split of one dataset."""

    def __init__(
        self, name: str, shard_lengths: Sequence[int], filepaths: Sequence[str], num_bytes: int = 0
    ) -> None:
        if len(shard_lengths) != len(filepaths):
            raise UsageError(f"{name} has {len(shard_lengths)} shard lengths for {len(filepaths)} files.")
        parts = (FileInstruction(path, 0, n, n) for path, n in zip(filepaths, shard_lengths, strict=True))
        super().__init__(name, parts, num_bytes)


class SubSplitInfo(BaseSplitInfo):
    """The records that an expression picks."""

    def __init__(self, name: str, file_instructions: Iterable[FileInstruction]) -> None:
        super().__init__(name, file_instructions, 0)


class MultiSplitInfo(BaseSplitInfo):
    """Splits, subsplits and multi-splits, one after another. Slices apply to the whole run."""

    def __init__(self, name: str, split_infos: Iterable[BaseSplitInfo]) -> None:
        self.split_infos = list(split_infos)
        parts = (part for info in self.split_infos for part in info._parts)
        super().__init__(name, parts, sum(info.num_bytes for info in self.split_infos))


class SplitDict(dict[str, BaseSplitInfo]):
    """Splits by name. Any other expression is a key too, and gives a SubSplitInfo."""

    _origin: Any = None  # It is handed on to the infos of expressions.

    def __init__(self, split_infos: Iterable[BaseSplitInfo] = ()) -> None:
        for info in split_infos:
            if info.name == ALL:
                raise UsageError("A split cannot be named 'all', which stands for every split.")
            if info.name in self:
                raise UsageError(f"Two splits are named {info.name!r}. Join them in a MultiSplitInfo.")
            self[info.name] = info

    @property
    def total_num_examples(self) -> int:
        return sum(info.num_examples for info in self.values())

    def __getitem__(self, key: str | Expression) -> BaseSplitInfo:
        if isinstance(key, str) and key in self:
            return super().__getitem__(key)
        info = SubSplitInfo(str(key), (part for run in self.runs(key) for part in run._parts))
        info._origin = self._origin
        return info

    def runs(self, key: str | Expression) -> list[SubSplitInfo]:
        """What an expression picks, in order. Each run is named after the split that it lies in."""
        ranges = parse(key).ranges({name: info.shard_lengths for name, info in self.items()})
        return [SubSplitInfo(name, instructions_between(self[name], *ends)) for name, *ends in ranges]


def instructions_between(info: BaseSplitInfo, start: int, stop: int) -> Iterator[FileInstruction]:
    """The instructions for records `start` to `stop`."""
    starts = info._starts
    for number in range(bisect_right(starts, start) - 1, len(info._parts)):
        part, first = info._parts[number], starts[number]
        if first >= stop:
            return
        low, high = max(start - first, 0), min(stop - first, part.take)
        if 0 < high - low == part.take:
            yield part
        elif low < high:
            yield FileInstruction(part.filename, part.skip + low, high - low, part.examples_in_shard)


def first_records(info: BaseSplitInfo, count: int) -> SubSplitInfo:
    return SubSplitInfo(info.name, instructions_between(info, 0, count))
