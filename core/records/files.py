"""The files that hold records: how a manifest describes them, and the hashes that they are checked by."""

from collections.abc import Iterator
from typing import Any

import msgspec
import xxhash

from shardwright.storage import is_local
from shardwright.storage.base import RangeReader, Writer

LOCAL_READ_BYTES = 1 << 20  # Stays in the processor's cache until it is decoded.
REMOTE_READ_BYTES = 16 << 20

# A digest shows from a small read that a shard's tail, or a page of its index, is what the manifest names.
# The tail holds the CRC of the last record or gzip member, so its digest covers that one whole.
TAIL_BYTES = 4096
PAGE_BYTES = 32 << 10
DIGEST_DIGITS = 8


class StoredFile(msgspec.Struct, frozen=True, gc=False):
    path: str  # Relative to the dataset's folder. That of an adopted file may be absolute.
    bytes: int
    checksum: str  # "xxh3-64:" and 16 hex digits.


class Shard(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    records: int
    file: StoredFile
    index: StoredFile
    # The first release wrote none of these.
    tail: str | None = None  # The digest of the file's last bytes.
    index_pages: str | None = None  # The digests of the index's pages, if it has more than one.
    unzipped_bytes: int | None = None  # Of a gzip shard.


def read_pieces(file: RangeReader, begin: int, end: int, hasher: Any = None) -> Iterator[bytes]:
    step = LOCAL_READ_BYTES if is_local(file.stat.url) else REMOTE_READ_BYTES
    for at in range(begin, end, step):
        piece = file.read(at, min(at + step, end))
        if hasher:
            hasher.update(piece)
        yield piece


def checksum_of(hasher: Any) -> str:
    return f"xxh3-64:{hasher.hexdigest()}"


def short_digest(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)[:DIGEST_DIGITS]


class TailDigester:
    """Passes a shard's bytes on, and keeps the last of them for their digest."""

    def __init__(self, file: Writer | None = None) -> None:
        self._file = file
        self._tail = b""

    def write(self, data: bytes | memoryview) -> None:
        if self._file is not None:
            self._file.write(data)
        self._tail = (self._tail + memoryview(data)[-TAIL_BYTES:])[-TAIL_BYTES:]

    def digest(self) -> str:
        return short_digest(self._tail)


class PageDigester:
    """Passes an index's bytes on, and takes a digest of each page."""

    def __init__(self, file: Writer) -> None:
        self._file = file
        self._digests: list[str] = []
        self._rest = bytearray()

    def write(self, data: bytes | memoryview) -> None:
        self._file.write(data)
        self._rest += data
        while len(self._rest) > PAGE_BYTES:
            self._digests.append(short_digest(bytes(self._rest[:PAGE_BYTES])))
            del self._rest[:PAGE_BYTES]

    def digests(self) -> str | None:
        """None for a single page, which the file's checksum covers."""
        return "".join([*self._digests, short_digest(bytes(self._rest))]) if self._digests else None
