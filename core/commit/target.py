"""Where one run writes: each attempt at a file under a name of its own, and checkpoints for the next run."""

import fcntl
import functools
import glob
import os
import secrets
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import xxhash

import shardwright
from shardwright import storage
from shardwright.commit.destination import FolderState
from shardwright.dataset.layout import WORK_FOLDER
from shardwright.errors import StorageError
from shardwright.records.files import StoredFile, checksum_of
from shardwright.runtime.scratch import Stretch, has_checkpoints, open_private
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


CHECKPOINTS = "checkpoints"

_CLAIM = "claim"
_ELSEWHERE = ".shardwright-checkpoints-"  # Hidden, so that it is no input if scratch lies among those.
_SECONDS_UNTIL_ABANDONED = 7 * 24 * 3600


class CheckpointFolder:
    """`job` is a text of all that decides the dataset. Without one, no checkpoint is trusted or kept."""

    def __init__(self, target: Target, scratch: str | None, job: str | None) -> None:
        if scratch or not storage.is_local(target.folder):
            name = _ELSEWHERE + xxhash.xxh3_64_hexdigest(ascii(target.folder).encode())
            self.path = os.path.abspath(os.path.join(scratch or tempfile.gettempdir(), name))
        else:
            self.path = os.path.join(target.folder, WORK_FOLDER, CHECKPOINTS)
        self._job, self._staging = job, target.staging_name
        self._claim: Any = None
        self.stagings: list[str] = []  # Those of the earlier runs whose work it holds.

    @functools.cached_property
    def key(self) -> str:
        return xxhash.xxh3_128_hexdigest(ascii((self._job, _release())).encode())

    def look(self, starts_afresh: bool) -> list[str]:
        """Removes the checkpoints that no run will resume. Gives the staging folders that the rest need."""
        for other in Path(self.path).parent.glob(f"{_ELSEWHERE}*"):
            with suppress(OSError, ValueError):
                age = time.time() - max(each.stat().st_mtime for each in [other, *other.iterdir()])
                if age > _SECONDS_UNTIL_ABANDONED:
                    with _claimed(str(other)):
                        shutil.rmtree(other)
        with suppress(OSError):
            self._claim = _claimed(self.path)
            self._claim.seek(0)
            lines = self._claim.read().decode(errors="replace").split()
            if self._job is not None and not starts_afresh and lines[:1] == [self.key]:
                self.stagings = [line for line in lines if line.startswith(STAGING_PREFIX)]
            else:
                self.clear()
        return self.stagings

    def take(self) -> bool:
        """False where another run has it, or it cannot be had. The job then runs without checkpoints."""
        with suppress(OSError):
            if self._job is not None:
                os.makedirs(self.path, 0o755, exist_ok=True)
                self._claim = self._claim or _claimed(self.path)
                self._claim.write(f"{self.key}\n".encode() * (not os.fstat(self._claim.fileno()).st_size))
                self._claim.write(f"{self._staging}\n".encode())
                return True
        storage.store_for(self.path).remove_if_empty(self.path)
        return False

    @property
    def is_held(self) -> bool:
        return self._claim is not None

    @property
    def has_work(self) -> bool:
        with suppress(OSError):
            return self.is_held and has_checkpoints(self.path)
        return False

    def clear(self) -> None:
        if self._claim:
            with suppress(OSError), ThreadPoolExecutor() as threads:  # Freeing cached pages takes a while.
                threads.map(os.remove, (each for each in Path(self.path).iterdir() if each.name != _CLAIM))
            shutil.rmtree(self.path, ignore_errors=True)
        self.close()

    def close(self) -> None:
        if self._claim:
            fcntl.flock(self._claim, fcntl.LOCK_UN)  # A forked child may still have the file open.
            self._claim.close()
        self._claim = None


def _claimed(folder: str) -> Any:
    """Checkpoints are pickles, so a folder that someone else could have written to is refused."""
    status = os.lstat(folder)
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(folder)
    file = open_private(os.path.join(folder, _CLAIM))
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.fstat(file.fileno()).st_nlink:  # Its last holder has just cleared the folder.
            raise FileNotFoundError(folder)
    except OSError:
        file.close()
        raise
    return file


@functools.cache
def _release() -> str:
    """Stands for our own code, which may change under one version number, and for all that is installed."""
    installed = sorted(name for folder in sys.path for name in glob.glob("*.dist-info", root_dir=folder))
    digest = xxhash.xxh3_128(ascii((sys.version, installed)).encode())
    for path in sorted(glob.glob(f"{glob.escape(shardwright.__path__[0])}/**", recursive=True)):
        if path.endswith((".py", ".so")):
            digest.update(Path(path).read_bytes())
    return digest.hexdigest()
