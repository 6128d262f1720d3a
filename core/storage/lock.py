"""A lock on a folder, on any storage where a listing shows what was just written.

A run writes a claim, then lists the claims, and holds the lock if its own is the only one. It renews
the claim while it works. A claim whose process is dead, or that is seen to stay the same for a whole
lease, is removed. No clocks are compared, and no conditional write is needed.

A request may hang for longer than a lease, so no renewal waits for the one before it.
"""

import functools
import hashlib
import os
import random
import secrets
import socket
import threading
import time
from contextlib import suppress
from typing import Self

from shardwright import storage
from shardwright.errors import DatasetError, StorageError

CLAIM_PREFIX = "lock-"
LEASE_SECONDS = 30.0
PATIENCE_SECONDS = 900.0
REMOTE = "remote"

_held: set[str] = set()


def new_owner(of_this_process: bool = True) -> str:
    """A name that says which process made a thing, so that what a dead one left can be cleared at once.

    A remote job outlives the process that launched it, so its name holds no machine.
    """
    name = f"{_machine() if of_this_process else REMOTE}-{os.getpid()}-{secrets.token_hex(6)}"
    _held.add(name)
    return name


def disown(name: str) -> None:
    _held.discard(name)


def is_surely_dead(name: str) -> bool:
    machine, _, rest = name.partition("-")
    process = rest.partition("-")[0]
    if machine != _machine() or not process.isdigit():
        return False
    if int(process) == os.getpid():
        return name not in _held
    try:
        os.kill(int(process), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


@functools.cache
def _machine() -> str:
    # Containers may share a host name and still number their processes apart.
    traits = [socket.gethostname()]
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        traits += [boot.read(), os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(repr(traits).encode()).hexdigest()[:12]


class Lock:
    def __init__(self, folder: str, patience: float | None = None) -> None:
        self._folder = folder
        self._patience = PATIENCE_SECONDS if patience is None else patience
        self._store = storage.store_for(folder)
        self._owner = new_owner()
        self._renewed_at = 0.0
        self._counting = threading.Lock()
        self._renewals: list[threading.Thread] = []  # Those that may be under way.
        self._seen: dict[str, tuple[bytes, float]] = {}
        self._released = threading.Event()
        self._renewing = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> Self:
        give_up_at = time.monotonic() + self._patience
        try:
            while not self._try_to_take():
                if time.monotonic() > give_up_at:
                    raise DatasetError(f"Another run has held the lock in {self._folder} for too long.")
                time.sleep(random.uniform(0.02, 0.3))
        except BaseException:
            self._release()
            raise
        self._renewing.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewing.join()
        stop_waiting_at = time.monotonic() + LEASE_SECONDS / 10
        for renewal in self._renewals:
            renewal.join(max(0, stop_waiting_at - time.monotonic()))
        self._release()

    def check(self) -> None:
        """Call before each change. A holder that stalled stops well before others may take over."""
        if self.is_lost():
            raise DatasetError(f"This run stalled and lost its lock in {self._folder}. Run it again.")

    def is_lost(self) -> bool:
        return time.monotonic() - self._renewed_at > LEASE_SECONDS * 2 / 3

    @property
    def _claim(self) -> str:
        return storage.join(self._folder, CLAIM_PREFIX + self._owner)

    def _try_to_take(self) -> bool:
        if self._has_rival():
            return False
        try:
            self._renewed_at = self._write_claim()
        except FileNotFoundError:  # Another run tidied the folder away under the claim.
            return False
        if self._has_rival() or self.is_lost():
            self._store.remove(self._claim)
            disown(self._owner)
            self._owner = new_owner()  # That removal may land again, late, so the next claim has a new name.
            return False
        return True

    def _has_rival(self) -> bool:
        names = [name for name in self._store.list_names(self._folder) if name.startswith(CLAIM_PREFIX)]
        live = [self._is_live(name) for name in names if name != CLAIM_PREFIX + self._owner]
        return any(live)

    def _is_live(self, name: str) -> bool:
        claim = storage.join(self._folder, name)
        if (content := storage.read_or_none(claim)) is None:
            return False
        if name not in self._seen or self._seen[name][0] != content:
            self._seen[name] = (content, time.monotonic())
        expired = time.monotonic() - self._seen[name][1] > LEASE_SECONDS
        if expired or is_surely_dead(name.removeprefix(CLAIM_PREFIX)):
            self._store.remove(claim)
            return False
        return True

    def _write_claim(self) -> float:
        started = time.monotonic()
        self._store.write_bytes(self._claim, repr(started).encode())
        return started

    def _renew(self) -> None:
        with suppress(StorageError, FileNotFoundError):
            started = self._write_claim()
            with self._counting:
                if not self.is_lost():  # Once lost, the lock stays lost: another run may have taken it.
                    self._renewed_at = max(self._renewed_at, started)
        if self._released.is_set():  # This renewal may have written the claim again after its release.
            self._release()

    def _keep_renewing(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 10) and not self.is_lost():
            renewal = threading.Thread(target=self._renew, daemon=True)
            renewal.start()
            self._renewals = [*filter(threading.Thread.is_alive, self._renewals), renewal]

    def _release(self) -> None:
        disown(self._owner)
        with suppress(StorageError):  # A claim that stays behind goes stale.
            self._store.remove(self._claim)
            self._store.remove_if_empty(self._folder)


def lock_beside(url: str) -> Lock:
    """For a file or a folder whose readers take no lock, and must not meet the claims."""
    return Lock(storage.join(storage.parent(url), f".{storage.basename(url)}.lock"))
