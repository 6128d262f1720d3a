"""Scratch space: on the local disk, where a job that fits reads from the page cache, or in staging."""

import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import xxhash

from shardwright import storage
from shardwright.base.pickling import SharedInProcess, living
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
