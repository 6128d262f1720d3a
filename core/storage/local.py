"""The local disk. It is reached directly, since fsspec offers no flush, link or positioned read."""

import errno
import fcntl
import glob
import mmap
import os
import shutil
import stat
import uuid
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from typing import Any

from shardwright.errors import StorageError
from shardwright.storage.base import Matches, Stat, Store, Writer

PARTIAL_SUFFIX = ".shardwright-partial"
BLOCK_BYTES = 4 << 20

# Fresh memory costs a fault for each page, so blocks pass from one file to the next.
_idle_blocks: deque[memoryview] = deque(maxlen=16)


@contextmanager
def reporting(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise
    except OSError as error:
        raise StorageError(f"Cannot {action} {path}: {error.strerror or error}.") from error


def _make_folder(folder: str) -> None:
    for _ in range(5):  # Another run may remove an empty folder above it, while it is being made.
        with suppress(FileNotFoundError, FileExistsError):
            return os.makedirs(folder, exist_ok=True)
    return os.makedirs(folder, exist_ok=True)


def _describe(path: str, status: os.stat_result) -> Stat:
    return Stat(path, status.st_size, str(status.st_mtime_ns))


class LocalRangeReader:
    """Holds the file open, so a file that replaces it is never read."""

    def __init__(self, path: str, file: Any) -> None:
        self._file = file
        self.stat = _describe(path, os.fstat(file.fileno()))

    def read(self, start: int, end: int) -> bytes:
        size = max(0, min(end, self.stat.size) - start)
        try:  # Not with `reporting`, which is slow beside the read of one record.
            data = os.pread(self._file.fileno(), min(size, 1 << 30), start)
        except OSError as error:
            raise StorageError(f"Cannot read {self.stat.url}: {error.strerror}.") from error
        return data + self.read(start + len(data), end) if 0 < len(data) < size else data

    def read_into(self, start: int, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        done = 0
        with reporting("read", self.stat.url):
            while done < len(view) and (count := os.preadv(self._file.fileno(), [view[done:]], start + done)):
                done += count
        return done

    def close(self) -> None:
        self._file.close()


class LocalStore(Store):
    def stat(self, url: str) -> Stat | None:
        with reporting("read", url), suppress(FileNotFoundError, NotADirectoryError):
            status = os.stat(url)
            return None if stat.S_ISDIR(status.st_mode) else _describe(url, status)
        return None

    def is_folder(self, url: str) -> bool:
        return os.path.isdir(url)

    def list_names(self, folder: str) -> list[str]:
        with reporting("list", folder), suppress(FileNotFoundError):
            return sorted(os.listdir(folder))
        return []

    def list_files(self, folder: str) -> list[Stat]:
        return sorted(self._walk(folder, ()), key=lambda found: found.url)

    def match(self, pattern: str, within: bool = False) -> Matches:
        paths = {path.rstrip("/") for path in glob.glob(pattern, recursive=True)}
        folders = sorted(filter(os.path.isdir, paths))
        files = filter(None, map(self._entry, sorted(paths.difference(folders))))
        inside = {found.url: found for folder in folders if within for found in self._walk(folder, ())}
        return Matches(list(files), folders, [inside[url] for url in sorted(inside)])

    def read_bytes(self, url: str) -> bytes:
        with reporting("read", url), open(url, "rb") as file:
            return file.read()

    def open_ranges(self, url: str) -> LocalRangeReader:
        with reporting("read", url):
            return LocalRangeReader(url, open(url, "rb", buffering=0))

    @contextmanager
    def open_write(self, url: str) -> Iterator[Writer]:
        with self._replacing(url) as partial, closing(_DirectWriter(partial)) as writer:
            yield writer
            writer.finish()

    def copy(self, source: str, target: str) -> None:
        with self._replacing(target) as partial:
            try:
                os.link(source, partial)
            except OSError:  # Not every file system has links.
                shutil.copyfile(source, partial)
                with open(partial, "r+b") as file:
                    os.fsync(file.fileno())

    def remove(self, url: str, version: str | None = None) -> None:
        with reporting("remove", url), suppress(FileNotFoundError):
            os.remove(url)

    def remove_tree(self, folder: str) -> None:
        with reporting("remove", folder), suppress(FileNotFoundError):
            shutil.rmtree(folder)

    def remove_if_empty(self, folder: str) -> None:
        with suppress(OSError):
            os.rmdir(folder)

    def sync_folder(self, folder: str) -> None:
        with reporting("flush", folder), suppress(FileNotFoundError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    @contextmanager
    def _replacing(self, path: str) -> Iterator[str]:
        partial = os.path.join(os.path.dirname(path), f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
        try:
            with reporting("write", path):
                _make_folder(os.path.dirname(path))
                yield partial
                os.replace(partial, path)
        finally:
            with suppress(OSError):
                os.remove(partial)

    def _walk(self, folder: str, above: tuple[str, ...]) -> Iterator[Stat]:
        real = os.path.realpath(folder)
        if real in above:  # A link back up the tree would never end.
            return
        for name in self.list_names(folder):
            path = f"{folder.rstrip('/')}/{name}"
            if found := self._entry(path):
                yield found
            elif os.path.isdir(path):
                yield from self._walk(path, (*above, real))

    def _entry(self, path: str) -> Stat | None:
        found = self.stat(path)
        if found is None and os.path.islink(path) and not os.path.exists(path):
            return _describe(path, os.lstat(path))  # Broken: listed, so that reading it fails aloud.
        return found


class _DirectWriter:
    """Writes past the page cache, and fills one aligned block while the one before is being written.

    A shard must be flushed before it is committed anyway, and filling the cache on its way to the disk
    costs more CPU time than encoding it.
    """

    def __init__(self, path: str) -> None:
        self._filling, self._spare = _take_block(), _take_block()
        self._used = 0
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)

    def write(self, data: Any) -> None:
        import numpy as np  # Unlike a plain assignment, its copy releases the GIL.

        rest = memoryview(data).cast("B")
        while count := min(len(rest), BLOCK_BYTES - self._used):
            np.copyto(np.asarray(self._filling[self._used : self._used + count]), np.asarray(rest[:count]))
            self._used += count
            rest = rest[count:]
            if self._used == BLOCK_BYTES:
                self._wait()
                self._writing = self._thread.submit(self._write, self._filling, direct=True)
                self._filling, self._spare, self._used = self._spare, self._filling, 0

    def finish(self) -> None:
        self._wait()
        self._write(self._filling[: self._used], direct=False)
        os.fsync(self._descriptor)

    def close(self) -> None:
        self._thread.shutdown()
        _idle_blocks.extend((self._spare, self._filling))
        os.close(self._descriptor)

    def _wait(self) -> None:
        if self._writing:
            self._writing.result()

    def _write(self, data: memoryview, direct: bool) -> None:
        if direct and hasattr(os, "O_DIRECT"):
            try:
                fcntl.fcntl(self._descriptor, fcntl.F_SETFL, os.O_DIRECT)
                data = data[os.write(self._descriptor, data) :]
            except OSError as error:
                if error.errno != errno.EINVAL:  # That is how a file system says that it cannot.
                    raise
            finally:
                fcntl.fcntl(self._descriptor, fcntl.F_SETFL, 0)
        while data:
            data = data[os.write(self._descriptor, data) :]


def _take_block() -> memoryview:
    with suppress(IndexError):
        return _idle_blocks.pop()
    # Private, so that a forked process does not share it.
    block = mmap.mmap(-1, BLOCK_BYTES, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # Large pages make large requests to the disk.
        block.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(block)
