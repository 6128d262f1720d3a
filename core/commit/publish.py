"""Publishing a staged dataset, so that a reader gets the old one, the new one or a clear error.

Staged files are copied into place (on a disk, linked) and stay until the end, so a commit that is cut
short at any point can be finished from its journal, by the same run or by any later one.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

from shardwright import storage
from shardwright.base.notices import log_notice
from shardwright.commit import leftovers
from shardwright.commit.folder import FolderState, Journal, Placement, digest_of, write_journal
from shardwright.commit.target import StagedFile, Target, work_folder
from shardwright.dataset.layout import DATASET_INFO, JOURNAL, MANIFEST
from shardwright.errors import DatasetError, ShardwrightError, StorageError, UsageError
from shardwright.storage.lock import Lock, disown, new_owner

Result = TypeVar("Result")

_TRIES_WITH_THE_LOCK = 3


@dataclass(frozen=True)
class StagedDataset:
    files: list[StagedFile]  # The manifest too.
    digest: str


def commit(target: Target, staged: StagedDataset) -> bool:
    """False where the very same dataset had been published already, by another run or attempt."""
    return _with_lock(target.folder, lambda lock: _commit(target, staged, lock))


def finish_waiting_commit(folder: str) -> bool:
    """Whether an earlier run had left a commit, which is now done. One that is under way is waited for."""
    if not storage.store_for(folder).stat(storage.join(folder, JOURNAL)):
        return False
    return _with_lock(folder, lambda lock: _finish(FolderState.read(folder), lock)) is not None


def check_no_rival(target: Target) -> None:
    _refuse_rival(target, FolderState.read(target.folder, target.shares_folder))


def _refuse_rival(target: Target, state: FolderState) -> None:
    if state.digest != target.replaces and state.has_dataset():
        raise DatasetError(f"Another run published a dataset in {target.folder} first, so this one did not.")


def _with_lock(folder: str, work: Callable[[Lock], Result]) -> Result:
    """Where the work stalls and loses the lock, it is started again under a new one."""
    tries = 0
    while True:
        tries += 1
        with Lock(work_folder(folder)) as lock:
            try:
                return work(lock)
            except DatasetError:
                if not lock.is_lost() or tries == _TRIES_WITH_THE_LOCK:
                    raise


def _commit(target: Target, staged: StagedDataset, lock: Lock) -> bool:
    folder = target.folder
    state = FolderState.read(folder, target.shares_folder)
    if finished := _finish(state, lock, target):
        if finished.needs(target.staging_name):
            return True
        state = FolderState.read(folder)
    placements = [
        Placement(each.url[len(folder) + 1 :], each.file.path, each.file.bytes) for each in staged.files
    ]
    lost = state.first_lost(placements)
    if state.holds(staged.digest) and (lost or finished or state.digest != target.replaces):
        leftovers.clear_commit(folder, [target.staging_name], lock)
        return False
    _refuse_rival(target, state)
    if lost:
        raise DatasetError(f"The staged {lost} is gone: another run on {folder} cleared it.")
    new = {each.path for each in placements}
    if taken := state.in_the_way(new, target.shares_folder):
        raise DatasetError(f"{storage.join(folder, taken[0])} is in the way, and is not ours to replace.")
    # Every other run that is staging now will be refused, so its staging is cleared with ours.
    journal = Journal(sorted(state.ours | new), leftovers.list_stagings(folder), placements, staged.digest)
    storage.store_for(folder).sync_folder(target.staging)
    lock.check()
    write_journal(folder, journal, target.new_staged_url())
    _swap(state, journal, lock)
    return True


def _finish(state: FolderState, lock: Lock, target: Target | None = None) -> Journal | None:
    if journal := state.waiting_commit():
        if not (target and journal.needs(target.staging_name)):
            log_notice(f"Finishing the commit that an earlier run left in {state.folder}.")
        _swap(state, journal, lock)
    return journal


def _swap(state: FolderState, journal: Journal, lock: Lock) -> None:
    folder, store = state.folder, storage.store_for(state.folder)
    new = {each.path: storage.join(folder, each.source) for each in journal.placements}

    def remove(*paths: str) -> None:
        urls = {storage.join(folder, path): path in new for path in paths}
        leftovers.withdraw([*urls], storage.parent(new[MANIFEST]), lock, [url for url in urls if urls[url]])

    def place(path: str) -> None:
        lock.check()
        store.copy(new[path], storage.join(folder, path))

    store.sync_folder(work_folder(folder))
    if DATASET_INFO in journal.paths:  # An adopted dataset has none, and one that lies there is not ours.
        remove(DATASET_INFO)
    remove(MANIFEST)
    store.sync_folder(folder)

    leftovers.clear_partial_files(folder, state.sizes)
    remove(*(path for path in journal.paths if path not in new))
    leftovers.for_each(place, [path for path in new if path not in (DATASET_INFO, MANIFEST)], folder)
    for subfolder in sorted({storage.parent(storage.join(folder, path)) for path in journal.paths}):
        store.sync_folder(subfolder)
        store.remove_if_empty(subfolder)

    if DATASET_INFO in new:
        place(DATASET_INFO)
    store.sync_folder(folder)
    place(MANIFEST)
    store.sync_folder(folder)
    leftovers.clear_commit(folder, journal.stagings, lock)


@contextmanager
def publishing_new(url: str, is_folder: bool) -> Iterator[tuple[Target, dict[str, str]]]:
    """Publish a file or a folder that has no manifest, such as an export. It never replaces anything.

    Gives a target to stage in, and a dict to fill: for each file's URL in turn, the staged file's.
    """
    store = storage.store_for(url)
    _refuse_taken(url, is_folder)
    by_renaming = is_folder and storage.is_local(url) and not store.is_folder(url)
    target = Target(url if is_folder and not by_renaming else storage.parent(url), new_owner())
    files: dict[str, str] = {}
    try:
        leftovers.clear_leftovers(target.folder, is_shared=True)
        with leftovers.staging_in_use(target):
            yield target, files
            with Lock(work_folder(target.folder)) as lock:
                _stop_stalled_rivals(target, url)
                _refuse_taken(url, is_folder)
                if by_renaming:
                    _rename(files, storage.join(target.staging, "whole"), url, lock)
                else:
                    _place(list(files.items()), target.staging, lock)
                store.sync_folder(target.folder)
    except FileNotFoundError:
        _refuse_taken(url, is_folder)
        raise StorageError(f"Another run cleared what was staged for {url}. Export again.") from None
    finally:
        leftovers.remove_staging(target)
        disown(target.run)


def _stop_stalled_rivals(target: Target, url: str) -> None:
    """An export that lost the lock may still have a copy under way, which fails once its source is gone."""
    store, intent = storage.store_for(url), "for" + digest_of(os.fsencode(storage.basename(url)))
    for name in leftovers.list_stagings(target.folder):
        if store.stat(storage.join(staging := storage.join(work_folder(target.folder), name), intent)):
            store.remove_tree(staging)
    store.write_bytes(storage.join(target.staging, intent), b"")


def _refuse_taken(url: str, is_folder: bool) -> None:
    store = storage.store_for(url)
    if store.stat(url) or (
        any(name[0] != "." for name in store.list_names(url)) if is_folder else store.is_folder(url)
    ):
        raise UsageError(
            f"{url} exists, and an export never writes over anything. Remove it, or give a new name."
        )


def _place(files: Sequence[tuple[str, str]], staging: str, lock: Lock) -> None:
    for number, (url, staged) in enumerate(files):
        try:
            lock.check()
            storage.store_for(url).copy(staged, url)
        except BaseException:
            with suppress(ShardwrightError):
                leftovers.withdraw([placed for placed, _ in reversed(files[: number + 1])], staging, lock)
            raise


def _rename(files: dict[str, str], whole: str, folder: str, lock: Lock) -> None:
    _place([(whole + url.removeprefix(folder), staged) for url, staged in files.items()], whole, lock)
    storage.store_for(whole).sync_folder(whole)
    try:
        os.rename(whole, folder)
    except OSError as error:
        raise StorageError(f"Cannot publish {folder}: {error.strerror}.") from None
