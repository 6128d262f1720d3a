"""The finished work of one pass, which the next run of the same job takes up.

A checkpoint names some chunks, and holds what the pass made of them. Nothing is flushed: a checkpoint and the
files that it points into count only if their checksums hold. Passes form a chain. Each one's files are named
after the very checkpoints that the earlier passes ended with, so work that is done again voids all that was
built on its first result.
"""

import os
import pickle
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import xxhash

from shardwright import storage
from shardwright.base.pickling import SharedInProcess, dumps_by_value
from shardwright.errors import StorageError
from shardwright.runtime.spill import SpillFile, Stretch

_HEAD = struct.Struct("<QQ")  # The size and the checksum of what follows.
_LOG = ".log"
_READ_BYTES = 1 << 20


@dataclass
class Checkpoint:
    names: Sequence[str]
    stretches: Sequence[Stretch]
    read: Callable[[], bytes]  # Gives its entry in the log.
    identity: int
    is_sound: bool | None = None  # None until it is first wanted.
    unmet: set[str] = field(default_factory=set)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def value(self) -> Any:
        return pickle.loads(pickle.loads(self.read())[2])


class Checkpoints(SharedInProcess):
    def __init__(self, folder: str, key: str, noun: str, earlier: Sequence["Checkpoints"]) -> None:
        super().__init__()
        self.noun, self.reused = noun, 0  # What its names stand for, and how many were taken up.
        self.identity = 0  # Of all the results that this run goes on with, whatever their order.
        self._folder, self._key, self._earlier = folder, key, earlier
        self._prefix = ""
        self._found: dict[str, Checkpoint] = {}
        self._files: list[SpillFile] = []
        self._log: SpillFile | None = None
        self._lock = threading.RLock()

    def begin(
        self, settings: Callable[[], str] = str, trusts: Callable[[Iterator[Any]], bool] = bool
    ) -> None:
        """Once the earlier passes have ended. `settings` gives what else the results depend on.

        `trusts` is shown the values of an earlier run, if there are any, and may refuse them all.
        """
        with self._lock:
            if self._prefix:
                return
            basis = ascii((self._key, [each.identity for each in self._earlier], settings()))
            number = f"{len(self._earlier)}-"
            self._prefix = f"{number}{xxhash.xxh3_128_hexdigest(basis.encode())}-"
            names = sorted(name for name in os.listdir(self._folder) if name.startswith(number))
            self._files = [SpillFile(self._folder, name) for name in names if name.startswith(self._prefix)]
            found = [each for log in self._files if str(log.path).endswith(_LOG) for each in _read(log)]
            if not (found and trusts(_values(found))):
                self.close()
                found, self._files = [], []
            for name in names:
                if not (found and name.startswith(self._prefix)):
                    os.remove(os.path.join(self._folder, name))
            for each in reversed(found):  # Where two overlap, the later one replaced a torn one.
                if self._found.keys().isdisjoint(each.names):
                    self._found |= dict.fromkeys(each.names, each)

    def find(self, name: str | None) -> Checkpoint | None:
        self.begin()  # For a pass with no settings. Any other has begun already.
        if name is None or (found := self._found.get(name)) is None:
            return None
        with found.lock:
            if found.is_sound is None:
                found.is_sound = all(map(_is_intact, found.stretches)) and bool(list(_values([found])))
                if found.is_sound:
                    found.unmet = set(found.names)
                    self._count(found.identity, len(found.names))
            found.unmet.discard(name)
        return found if found.is_sound else None

    def keep(self, names: Sequence[str | None], value: Any, stretches: Sequence[Stretch] = ()) -> None:
        """A name of None stands for work that a later run could not recognize."""
        data = os.urandom(8)
        if None not in names:
            with suppress(pickle.PicklingError, TypeError):  # As for a user's step that holds a lock.
                data = pickle.dumps((list(names), list(stretches), dumps_by_value(value), data))
                with self._lock:
                    self._log = self._log or self.new_spill(_LOG)
                    self._log.write(_HEAD.pack(len(data), xxhash.xxh3_64_intdigest(data)) + data)
        self._count(xxhash.xxh3_64_intdigest(data), 0)

    def new_spill(self, suffix: str = "") -> SpillFile:
        with self._lock:
            name = f"{self._prefix}{len(self._files):06}-{os.urandom(4).hex()}{suffix}"
            self._files.append(made := SpillFile(self._folder, name))
            return made

    @property
    def is_whole(self) -> bool:
        """False if a checkpoint was taken up although this run did not have all the chunks that it names."""
        return not any(each.unmet for each in self._found.values())

    def close(self) -> None:
        for file in self._files:
            file.close()

    def _count(self, identity: int, reused: int) -> None:
        with self._lock:
            self.identity += identity
            self.reused += reused


def has_checkpoints(folder: str) -> bool:
    return any(name.endswith(_LOG) for name in os.listdir(folder))


def _read(log: SpillFile) -> Iterator[Checkpoint]:
    """As far as the first that is torn."""
    end = 0
    while (start := end + _HEAD.size) <= log.size:
        size, checksum = _HEAD.unpack(log.reader.read(end, start))
        read = partial(log.reader.read, start, end := start + size)
        if xxhash.xxh3_64_intdigest(data := read()) != checksum:
            return
        names, stretches = pickle.loads(data)[:2]
        yield Checkpoint(names, stretches, read, checksum)


def _values(found: Sequence[Checkpoint]) -> Iterator[Any]:
    for each in found:
        try:
            yield each.value()
        except Exception:  # It refers to a file that is gone, or a user's class cannot be made again.
            each.is_sound = False


def _is_intact(stretch: Stretch) -> bool:
    """An object store has checked what it holds, and never changes it, so there the size is enough."""
    url, start, end, checksum = stretch
    with suppress(FileNotFoundError, StorageError), closing(storage.store_for(url).open_ranges(url)) as file:
        if file.stat.size < end or not storage.is_local(url):
            return file.stat.size == end
        digest, buffer = xxhash.xxh3_64(), memoryview(bytearray(_READ_BYTES))
        for at in range(start, end, _READ_BYTES):
            digest.update(buffer[: file.read_into(at, buffer[: end - at])])
        return checksum.endswith(digest.hexdigest())
    return False
