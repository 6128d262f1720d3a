"""Where one run writes. Every attempt at a file is staged under a name of its own."""

import secrets
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import xxhash

from shardwright import storage
from shardwright.commit.destination import FolderState
from shardwright.dataset.layout import WORK_FOLDER
from shardwright.errors import StorageError
from shardwright.records.files import StoredFile, checksum_of
from shardwright.runtime.spill import Stretch
from shardwright.storage.base import Store, Writer
from shardwright.storage.lock import REMOTE

STAGING_PREFIX = "run-"
SECONDS_TO_TIDY = 5.0  # How long a run waits to clean up, before it leaves that to a later run.

_SIGN_OF_LIFE = "alive"
_SECONDS_BETWEEN_SIGNS = 30
# Generous, since clocks are compared. A live run that is taken for dead fails, and harms nothing.
_SECONDS_UNTIL_DEAD = 300
# A remote job outlives the process that signs for it, and may queue or shuffle for hours and stage nothing.
_SECONDS_UNTIL_REMOTE_IS_DEAD = 24 * 3600


def work_folder(folder: str) -> str:
    return storage.join(folder, WORK_FOLDER)


@dataclass(frozen=True)
class Target:
    folder: str
    run: str
    replaces: str | None = None  # The digest of the manifest that was there when the run began.
    shares_folder: bool = False  # With the files that it adopts.
    recipe: Mapping[str, Any] = field(default_factory=dict)  # All that decides the content, but the inputs.

    @property
    def staging_name(self) -> str:
        return STAGING_PREFIX + self.run

    @property
    def staging(self) -> str:
        return storage.join(work_folder(self.folder), self.staging_name)

    @property
    def store(self) -> Store:
        return storage.store_for(self.folder)

    def read_folder(self) -> FolderState:
        return FolderState.read(self.folder, self.shares_folder)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Fails at once where the output cannot be written, and then keeps showing that this run lives."""
        ended = threading.Event()

        def sign() -> None:
            self.store.write_bytes(storage.join(self.staging, _SIGN_OF_LIFE), b"%d" % time.time())

        def keep_signing() -> None:
            while not ended.wait(_SECONDS_BETWEEN_SIGNS):
                with suppress(StorageError, FileNotFoundError):
                    sign()

        sign()
        signing = threading.Thread(target=keep_signing, daemon=True)
        signing.start()
        try:
            yield
        finally:
            ended.set()
            signing.join(SECONDS_TO_TIDY)

    def has_fallen_silent(self) -> bool:
        signs = [name.partition("-")[0] for name in self.store.list_names(self.staging) if "-" in name]
        signs += [(storage.read_or_none(storage.join(self.staging, _SIGN_OF_LIFE)) or b"").decode("latin-1")]
        times = [int(sign) for sign in signs if sign.isdecimal()]
        limit = _SECONDS_UNTIL_REMOTE_IS_DEAD if self.run.startswith(REMOTE) else _SECONDS_UNTIL_DEAD
        return bool(times) and time.time() - max(times) > limit

    def new_staged_url(self) -> str:
        """The time in the name shows other runs that this one is alive, at no extra request."""
        return storage.join(self.staging, f"{int(time.time())}-{secrets.token_hex(12)}")

    @contextmanager
    def stage(self, path: str) -> Iterator["Staging"]:
        url = self.new_staged_url()
        with self.store.open_write(url) as writer:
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
