"""The shards of loaded folders, of which only so many stay open, and random access to their records."""

import operator
import resource
import weakref
from bisect import bisect_right
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import Any, SupportsIndex, TypeVar

import xxhash

from shardwright.dataset.folder import Folder, PinnedFile
from shardwright.errors import StorageError, UsageError
from shardwright.example.decode import BadExampleError
from shardwright.records.files import TAIL_BYTES, Shard, checksum_of, read_pieces, short_digest
from shardwright.records.frames import Payloads, record_error
from shardwright.records.shard import ShardReader
from shardwright.splits.info import BaseSplitInfo, FileInstruction
from shardwright.storage import is_local, store_for
from shardwright.storage.base import RangeReader, Stat

T = TypeVar("T")
_SMALL_BYTES = 256 << 10
_TAILS_AT_ONCE = 16
_MOST_REMOTE_SHARDS = 2048  # They hold no file, and opening one again costs requests.
_MOST_OFFSETS_KEPT = 8_000_000  # 64 MB. Larger datasets look each one up in the file.
# The limit on open files is the process's, so all datasets share one budget. Oldest first.
_open_on_disk: deque[tuple["weakref.ref[Shards]", str]] = deque()


class Shards:
    """Threads may share it. Reads hold no lock and move no file position, so open files survive a fork."""

    def __init__(self, folders: Sequence[Folder], check_crcs: bool) -> None:
        self.folders = folders
        self._check_crcs = check_crcs
        self._by_url = {url: (folder, shard) for folder in folders for url, shard in folder.shards().items()}
        self._identities = _Identities({url: shard for url, (_, shard) in self._by_url.items() if shard})
        self._open: OrderedDict[str, ShardReader] = OrderedDict()
        self._sound_pages: dict[Stat, set[int]] = {}
        self._keep_indexes = sum(folder.records for folder in folders) <= _MOST_OFFSETS_KEPT

    def __reduce__(self) -> tuple[Any, ...]:
        return Shards, (self.folders, self._check_crcs)

    def read(self, instructions: Iterable[FileInstruction]) -> Iterator[Payloads]:
        for part in instructions:
            yield from self.reader(part).read(part.skip, part.skip + part.take)

    def reader(self, part: FileInstruction) -> ShardReader:
        if reader := self._open.get(part.filename):
            return reader
        try:
            reader = self._open[part.filename] = self.open(part.filename, part.examples_in_shard)
        except FileNotFoundError:
            raise record_error(part.filename, part.skip, "the file is missing") from None
        if is_local(part.filename):
            self._make_room_for(part.filename)
        if len(self._open) > _MOST_REMOTE_SHARDS:
            self._open.popitem(last=False)
        return reader

    def open(self, url: str, records: int) -> ShardReader:
        """A reader that is not kept, and so closes its files with its last user."""
        folder, stored = self.find(url)
        return ShardReader(
            partial(PinnedFile, folder),
            folder.url,
            url,
            records,
            stored,
            is_gzip=folder.compression is not None,
            check_crcs=self._check_crcs,
            keep_index=self._keep_indexes,
            is_the_one=self._identities.is_the_one,
            sound_pages=self._sound_pages,
        )

    def find(self, url: str) -> tuple[Folder, Shard | None]:
        if url not in self._by_url:
            raise UsageError(f"{url} is not a shard of this dataset. Load its folder with the others.")
        return self._by_url[url]

    def check_random_access(self, instructions: Iterable[FileInstruction]) -> None:
        for part in instructions if any(folder.is_sequential for folder in self.folders) else ():
            folder, _ = self.find(part.filename)
            if folder.is_sequential:
                raise UsageError(
                    f"{part.filename} is one gzip stream, which can be read only in order. For random access "
                    f"and shuffling, run: shardwright convert {folder.url} --output NEW --compression gzip"
                )

    def fingerprint(self, instructions: Iterable[FileInstruction]) -> str:
        """Names a run of records, wherever the datasets are moved."""
        hasher = xxhash.xxh3_64()
        for part in instructions:
            folder, _ = self.find(part.filename)
            path = part.filename.removeprefix(folder.url)
            hasher.update(f"{folder.witness.digest} {path} {part.skip} {part.take}\n".encode())
        return hasher.hexdigest()

    def _make_room_for(self, url: str) -> None:
        _open_on_disk.append((weakref.ref(self), url))
        with suppress(IndexError):  # Other threads make room too.
            for _ in range(len(_open_on_disk) - _most_open_shards()):
                owner, oldest = _open_on_disk.popleft()
                if shards := owner():
                    shards._open.pop(oldest, None)


def _most_open_shards() -> int:
    """With their indexes they take a quarter, at most, of the files that a process may open."""
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1024 if allowed < 0 else max(1, min(allowed // 8, 1024))


class _Identities:
    """Tells whether a shard's file is the one that the manifest names, mostly from the digest of its tail.

    Where that cannot tell it from another shard of its size, the checksum of the whole file does.
    """

    def __init__(self, shards: Mapping[str, Shard]) -> None:
        self._checksums_by_size: dict[int, dict[str | None, set[str]]] = {}
        self._by_size: dict[int, dict[str, Shard]] = defaultdict(dict)
        for url, shard in shards.items():
            self._by_size[shard.file.bytes][url] = shard

    def is_the_one(self, file: RangeReader, stored: Shard) -> bool:
        tail, size = stored.tail, stored.file.bytes
        if tail and _tail_of(file) != tail:
            return False
        if not tail and size <= _SMALL_BYTES:
            return _has_checksum(file, stored)
        if len(self._by_size[size]) == 1:
            return True
        alike = self._checksums_by_tail(size).get(tail or _tail_of(file), set())
        return alike <= {stored.file.checksum} or _has_checksum(file, stored)

    def _checksums_by_tail(self, size: int) -> dict[str | None, set[str]]:
        """Tails that the manifest lacks are read: a shard copied over another leaves two that end alike."""
        if size not in self._checksums_by_size:
            shards, checksums = self._by_size[size], defaultdict(set)
            unknown = [url for url, shard in shards.items() if not shard.tail]
            with ThreadPoolExecutor(_TAILS_AT_ONCE, "shardwright-tails") as threads:
                found = dict(zip(unknown, threads.map(_tail_at, unknown), strict=True))
            for url, shard in shards.items():
                checksums[shard.tail or found[url]].add(shard.file.checksum)
            self._checksums_by_size[size] = checksums
        return self._checksums_by_size[size]


def _tail_of(file: RangeReader) -> str:
    return short_digest(file.read(max(0, file.stat.size - TAIL_BYTES), file.stat.size))


def _tail_at(url: str) -> str | None:
    try:
        with closing(store_for(url).open_ranges(url)) as file:
            return _tail_of(file)
    except (FileNotFoundError, StorageError):  # That is for its own reader to report.
        return None


def _has_checksum(file: RangeReader, stored: Shard) -> bool:
    hasher = xxhash.xxh3_64()
    for _ in read_pieces(file, 0, file.stat.size, hasher):
        pass
    return checksum_of(hasher) == stored.file.checksum


def in_background(items: Iterator[T], ahead: int) -> Generator[T, None, None]:
    """The same items, made in another thread while the caller is busy."""
    thread = ThreadPoolExecutor(1, "shardwright-prefetch")
    coming = [thread.submit(next, items, None) for _ in range(ahead)]
    try:
        while (item := coming.pop(0).result()) is not None:
            coming.append(thread.submit(next, items, None))
            yield item
    finally:
        for future in coming:  # Not `cancel_futures`, which needs a module that may be gone at exit.
            future.cancel()
        thread.shutdown(wait=False)


class RandomAccess:
    """The records of an expression. Has `len` and `[i]`, can be pickled, and serves many threads."""

    def __init__(self, shards: Shards, info: BaseSplitInfo, decode: Callable[[bytes], Any] | None) -> None:
        shards.check_random_access(info.file_instructions)
        self._shards = shards
        self._decode = decode
        self._parts, self._starts = info._parts, info._starts
        self._description = f"Source({info.name}, {shards.fingerprint(info.file_instructions)})"

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: SupportsIndex) -> Any:
        position, count = operator.index(index), self._starts[-1]
        if not 0 <= position < count:
            if not -count <= position < 0:
                raise IndexError(f"There is no record {position} among {count:,}.")
            position += count
        number = bisect_right(self._starts, position) - 1
        part = self._parts[number]
        record = part.skip + position - self._starts[number]
        payload = self._shards.reader(part).payload(record)
        try:
            return self._decode(payload) if self._decode else payload
        except BadExampleError as error:
            raise record_error(part.filename, record, error) from None

    def __repr__(self) -> str:
        """Grain compares it to tell whether a checkpoint is of the same data."""
        return self._description
