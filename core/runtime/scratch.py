"""Scratch: the bytes that wait between passes, and the checkpoints from which the next run takes them up.

It lies on the local disk, where a job that fits reads from the page cache, or in staging. A checkpoint names
some chunks, and holds what a pass made of them. Nothing is flushed: a checkpoint and the files that it points
into count only if their checksums hold. Each pass's files are named after the very checkpoints that earlier
passes ended with, so work that is done again voids all that was built on its first result.
"""

import os
import pickle
import struct
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import xxhash

from shardwright import storage
from shardwright.base.pickling import SharedInProcess, dumps_by_value, living
from shardwright.errors import StorageError
from shardwright.storage.local import LocalRangeReader, reporting

T = TypeVar("T")

_FILE_SPAN = 1 << 40  # The addresses that each file of a staged spill has to itself.
_READS_AT_ONCE = 32


class Stretch(NamedTuple):
    """Some bytes of a file, as they were written."""

    url: str
    start: int
    end: int
    checksum: str  # It ends with their XXH3-64, in hexadecimal.


class SpillFile(SharedInProcess):
    """One thread appends, and any may read.

    Without a name, not even a kill leaves it behind. With one, a worker process or a later run can open it,
    and the addresses that were pickled in this process hold there too.
    """

    closed = False  # Arrow asks, before it writes.

    def __init__(self, folder: str | None, name: str | None = None) -> None:
        folder = folder or tempfile.gettempdir()
        self.path = name and os.path.join(folder, name)
        super().__init__(self.path)
        self._place = f"scratch space in {folder}"
        with reporting("make", self._place):
            os.makedirs(folder, exist_ok=True)
            if self.path:
                self._file = open_private(self.path)
            else:
                self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self.reader = LocalRangeReader(self._place, self._file)
        self.size = self._sealed = self.reader.stat.size
        self._hash = xxhash.xxh3_64()

    def __reduce__(self) -> tuple[Any, ...]:
        return (_reopened, (self.path,)) if self.path else super().__reduce__()

    def append(self, pieces: Iterable[Any]) -> int:
        """Returns where the first piece starts."""
        start = self.size
        for piece in pieces:
            self.write(piece)
        return start

    def write(self, data: Any) -> None:
        rest = _as_bytes(data)
        if self.path:
            self._hash.update(rest)
        with reporting("write to", self._place):
            while rest:
                count = self._file.write(rest)
                self.size, rest = self.size + count, rest[count:]

    def seal(self) -> Stretch:
        """What a named file has gained since it was last asked."""
        stretch = Stretch(str(self.path), self._sealed, self.size, self._hash.hexdigest())
        self._sealed, self._hash = self.size, xxhash.xxh3_64()
        return stretch

    def read_into(self, start: int, buffer: Any) -> None:
        view = _as_bytes(buffer)
        if self.reader.read_into(start, view) != len(view):
            raise StorageError(f"The {self._place} was cut short.")

    def close(self) -> None:
        self._file.close()


def _reopened(path: str) -> Any:
    if found := living.get(path):
        return found
    os.stat(path)  # A file that is gone must not be made anew.
    return SpillFile(*os.path.split(path))


def spill_beside(output: str | None, scratch: str | None) -> SpillFile:
    """By default on the output's disk, since the folder for temporary files may itself be memory."""
    if scratch or not (output and storage.is_local(output)):
        return SpillFile(scratch)
    folder = storage.normalize(output)
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return SpillFile(folder)


class StagedSpill:
    """Scratch space that every machine can read. Each `append` makes a file, whole once it returns."""

    path = None  # No later run takes it up.

    def __init__(self, prefix: str) -> None:
        self._prefix, self._files = prefix, 0

    def append(self, pieces: Iterable[Any]) -> int:
        self._files += 1
        with storage.store_for(self._prefix).open_write(f"{self._prefix}-{self._files}") as writer:
            for piece in pieces:
                writer.write(_as_bytes(piece))
        return self._files * _FILE_SPAN

    def read_into(self, start: int, buffer: Any) -> None:
        (number, start), view = divmod(start, _FILE_SPAN), _as_bytes(buffer)
        url = f"{self._prefix}-{number}"
        with closing(storage.store_for(url).open_ranges(url)) as reader:
            if reader.read_into(start, view) != len(view):
                raise StorageError(f"The staged file {url} was cut short.")


AnySpill = SpillFile | StagedSpill


def in_loads_of(
    load_bytes: int, items: Iterable[T], size_of: Callable[[T], int] = attrgetter("nbytes")
) -> Iterator[list[T]]:
    load: list[T] = []
    size = 0
    for item in items:
        load.append(item)
        if (size := size + size_of(item)) >= load_bytes:
            yield load
            load, size = [], 0
    if load:
        yield load


def read_together(read: Callable[[T], T], items: Iterable[Any], most_bytes: int = 32 << 20) -> Iterator[T]:
    """Many at a time, since an object store takes far longer to answer than to send a small range.

    The results come in order. Threads work ahead on no more items than have `most_bytes` together.
    """
    ahead, sizes = deque[Future[T]](), deque[int]()
    threads = ThreadPoolExecutor(_READS_AT_ONCE)
    try:
        for item in items:
            sizes.append(item.nbytes)
            while ahead and (sum(sizes) > most_bytes or len(ahead) == 2 * _READS_AT_ONCE):
                yield ahead.popleft().result()
                sizes.popleft()
            ahead.append(threads.submit(read, item))
        while ahead:
            yield ahead.popleft().result()
    finally:
        threads.shutdown(cancel_futures=True)


def open_private(path: str) -> Any:
    """To read and append to. Scratch may hold columns that the dataset leaves out, so others may not."""
    return open(path, "a+b", buffering=0, opener=lambda path, flags: os.open(path, flags, 0o600))


def _as_bytes(data: Any) -> memoryview:
    view = memoryview(data)
    return view.cast("B") if view.nbytes else memoryview(b"")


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
