"""Removing what earlier runs left, staged or published, but sparing live runs and commits that wait.

A run that may be alive loses its staging only under the lock, so never between its look at its files and its
journal. From then on the journal protects them.
"""

import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from shardwright import storage
from shardwright.commit.folder import FolderState, read_journal
from shardwright.commit.resuming import CHECKPOINTS
from shardwright.commit.target import STAGING_PREFIX, Target, work_folder
from shardwright.dataset.layout import JOURNAL, TOMBSTONE
from shardwright.errors import ShardwrightError, StorageError
from shardwright.storage.local import PARTIAL_SUFFIX
from shardwright.storage.lock import REMOTE, Lock, is_surely_dead

SIGN_OF_LIFE = "alive"

_SECONDS_BETWEEN_SIGNS = 30
# Generous, since clocks are compared. A live run that is taken for dead fails, and harms nothing.
_SECONDS_UNTIL_DEAD = 300
# A remote job outlives the process that signs for it, and may queue or shuffle for hours and stage nothing.
_SECONDS_UNTIL_REMOTE_IS_DEAD = 24 * 3600
_SECONDS_TO_TIDY = 5.0  # How long a run waits to clean up, before it leaves that to a later run.


@contextmanager
def staging_in_use(target: Target) -> Iterator[None]:
    """Fails at once where the output cannot be written, and then keeps showing that this run lives."""
    ended = threading.Event()

    def sign() -> None:
        url = storage.join(target.staging, SIGN_OF_LIFE)
        storage.store_for(url).write_bytes(url, str(int(time.time())).encode())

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
        signing.join(_SECONDS_TO_TIDY)


def remove_staging(target: Target, earlier: Iterable[str] = ()) -> None:
    """Remove what a run staged, unless its commit needs it. Errors pass, so as not to hide the run's own."""
    store, work = storage.store_for(target.folder), work_folder(target.folder)
    with suppress(ShardwrightError):
        if store.is_folder(target.staging):
            with Lock(work, patience=_SECONDS_TO_TIDY) as lock:
                _remove_unless_needed(target.folder, [target.staging_name, *earlier], lock)
        store.remove_if_empty(work)


def clear_leftovers(folder: str, is_shared: bool = False, spared: Iterable[str] = ()) -> None:
    """Remove what dead runs left, but for `spared`, and the journal and files of an unfinished commit."""
    store, work = storage.store_for(folder), work_folder(folder)
    names = sorted(set(store.list_names(work)) - {CHECKPOINTS, *spared})
    stagings = [name for name in names if name.startswith(STAGING_PREFIX)]
    dead = [name for name in stagings if is_surely_dead(name.removeprefix(STAGING_PREFIX))]
    silent = [name for name in stagings if name not in dead and _has_fallen_silent(work, name)]
    if names == stagings and not silent:  # No lock: dead runs may have left no room to write one.
        _remove_unless_needed(folder, dead)
    else:
        with Lock(work) as lock:
            state = FolderState.read(folder, is_shared)
            if state.journal and state.has_dataset() and not state.waiting_commit():
                clear_commit(folder, state.journal.stagings, lock)
            _remove_unless_needed(folder, [*dead, *silent], lock)
            clear_partial_files(work, store.list_names(work))
    store.remove_if_empty(work)


def clear_commit(folder: str, stagings: Iterable[str], lock: Lock) -> None:
    """Remove a finished commit's staging and journal. Stop if the lock is lost: they may be a rival's."""
    store = storage.store_for(folder)
    for name in stagings:
        if name.startswith(STAGING_PREFIX) and not lock.is_lost():
            with suppress(StorageError):  # A rival that still writes there will clear it.
                store.remove_tree(storage.join(work_folder(folder), name))
    if not lock.is_lost():
        _remove_present_version(storage.join(folder, JOURNAL), lock)


def clear_partial_files(folder: str, paths: Iterable[str]) -> None:
    for path in paths:
        if path.endswith(PARTIAL_SUFFIX):
            storage.store_for(folder).remove(storage.join(folder, path))


def list_stagings(folder: str) -> list[str]:
    names = storage.store_for(folder).list_names(work_folder(folder))
    return [name for name in names if name.startswith(STAGING_PREFIX)]


def _remove_unless_needed(folder: str, stagings: list[str], lock: Lock | None = None) -> None:
    journal = read_journal(folder) if stagings else None
    for name in stagings:
        if not (journal and journal.needs(name)) and not (lock and lock.is_lost()):
            storage.store_for(folder).remove_tree(storage.join(work_folder(folder), name))


def _has_fallen_silent(work: str, name: str) -> bool:
    store, staging = storage.store_for(work), storage.join(work, name)
    signs = [each.partition("-")[0] for each in store.list_names(staging) if "-" in each]
    with suppress(FileNotFoundError):
        signs.append(store.read_bytes(storage.join(staging, SIGN_OF_LIFE)).decode(errors="replace"))
    times = [int(sign) for sign in signs if sign.isdecimal()]
    limit = _SECONDS_UNTIL_REMOTE_IS_DEAD if name.startswith(STAGING_PREFIX + REMOTE) else _SECONDS_UNTIL_DEAD
    return bool(times) and time.time() - max(times) > limit


def withdraw(urls: Sequence[str], staging: str, lock: Lock, replaced: Collection[str] = ()) -> None:
    """Take published files away, so that a request that lands late cannot hit a later file of the same name.

    A request may time out, succeed when it is retried, and still arrive afterwards. A condition on the ETag
    is not enough, since a later file may have the same content. So a file is first replaced by a copy of a
    unique tombstone. A late copy finds its source gone, and a late removal finds another version. Files that
    will be `replaced` stay as tombstones, since not every store heeds a removal's condition.
    """
    store, token = storage.store_for(staging), secrets.token_hex(12)
    tombstone = storage.join(staging, token)

    def cover(url: str) -> None:
        if store.stat(url):
            lock.check()
            store.copy(tombstone, url)

    if urls and not storage.is_local(staging):
        store.write_bytes(tombstone, TOMBSTONE + token.encode())
        try:
            for_each(cover, urls, staging)
        finally:
            store.remove(tombstone)
        urls = [url for url in urls if url not in replaced]
    for_each(lambda url: _remove_present_version(url, lock), urls, staging)


def _remove_present_version(url: str, lock: Lock) -> None:
    """For a file whose content no later one will have."""
    store = storage.store_for(url)
    found = None if storage.is_local(url) else store.stat(url)
    if found or storage.is_local(url):
        lock.check()
        store.remove(url, found.version if found else None)


def for_each(action: Callable[[str], None], items: Iterable[str], folder: str) -> None:
    threads = ThreadPoolExecutor(1 if storage.is_local(folder) else 32)
    try:
        list(threads.map(action, items))
    finally:
        threads.shutdown(cancel_futures=True)
