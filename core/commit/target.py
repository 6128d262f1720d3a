"""Where one run writes. Every attempt at a file is staged under a name of its own."""

import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

import xxhash

from shardwright import storage
from shardwright.dataset.layout import WORK_FOLDER
from shardwright.records.files import StoredFile, checksum_of
from shardwright.runtime.spill import Stretch
from shardwright.storage.base import Writer

STAGING_PREFIX = "run-"


def work_folder(folder: str) -> str:
    return storage.join(folder, WORK_FOLDER)


@dataclass(frozen=True)
class Target:
    folder: str
    run: str
    replaces: str | None = None  # The digest of the manifest that was there when the run began.
    shares_folder: bool = False  # With the files that it adopts.

    @property
    def staging_name(self) -> str:
        return STAGING_PREFIX + self.run

    @property
    def staging(self) -> str:
        return storage.join(work_folder(self.folder), self.staging_name)

    def new_staged_url(self) -> str:
        """The time in the name shows other runs that this one is alive, at no extra request."""
        return storage.join(self.staging, f"{int(time.time())}-{secrets.token_hex(12)}")

    @contextmanager
    def stage(self, path: str) -> Iterator["Staging"]:
        url = self.new_staged_url()
        with storage.store_for(url).open_write(url) as writer:
            yield Staging(url, path, writer)

    def stage_bytes(self, path: str, data: bytes) -> "StagedFile":
        return self.stage_lines(path, [data])

    def stage_lines(self, path: str, lines: Iterable[bytes]) -> "StagedFile":
        lines = iter(lines)
        with self.stage(path) as staging:
            while piece := b"".join(islice(lines, 4096)):
                staging.write(piece)
        return staging.result()

    def keep_lines(self, lines: Iterable[bytes]) -> str:
        """Gives a URL from which a later step of the same run can read them."""
        return self.stage_lines("", lines).url


@dataclass(frozen=True)
class StagedFile:
    url: str
    file: StoredFile

    @property
    def stretch(self) -> Stretch:
        return Stretch(self.url, 0, self.file.bytes, self.file.checksum)


class Staging:
    """A file on its way to the staging folder, measured as it goes."""

    closed = False  # Arrow asks this of a file before it writes to it.

    def __init__(self, url: str, path: str, writer: Writer) -> None:
        self._url, self._path, self._writer = url, path, writer
        self._hash = xxhash.xxh3_64()
        self._size = 0

    def write(self, data: bytes | memoryview) -> None:
        self._hash.update(data)
        self._writer.write(data)
        self._size += memoryview(data).nbytes

    def result(self) -> StagedFile:
        return StagedFile(self._url, StoredFile(self._path, self._size, checksum_of(self._hash)))
