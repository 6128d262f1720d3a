"""The folder in which a local run keeps its checkpoints, for the next run of the same job.

An output has one such folder. A run holds the lock on its first file, which says whose checkpoints they are,
and which staging folders they point into.
"""

import fcntl
import functools
import glob
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

import shardwright
from shardwright import storage
from shardwright.commit.target import STAGING_PREFIX, Target
from shardwright.dataset.layout import WORK_FOLDER
from shardwright.runtime.checkpoints import has_checkpoints
from shardwright.runtime.spill import open_private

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
