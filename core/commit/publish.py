"""Publishing a staged dataset, so that a reader gets the old one, the new one or a clear error.

Staged files are copied into place (on a disk, linked) and stay until the end, so a commit that is cut
short at any point can be finished from its journal, by the same run or by any later one.

A run that may be alive loses its staging only under the lock, so never between its look at its files and its
journal. From then on the journal protects them.
"""

import functools
import os
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from shardwright import storage
from shardwright.commit.destination import (
    FolderState,
    Journal,
    Placement,
    digest_of,
    read_journal,
    write_journal,
)
from shardwright.commit.target import (
    CHECKPOINTS,
    SECONDS_TO_TIDY,
    STAGING_PREFIX,
    StagedFile,
    Target,
    work_folder,
)
from shardwright.dataset.layout import DATASET_INFO, JOURNAL, MANIFEST, TOMBSTONE
from shardwright.errors import DatasetError, ShardwrightError, StorageError, UsageError, log_notice
from shardwright.storage.local import PARTIAL_SUFFIX, reporting
from shardwright.storage.lock import Lock, disown, is_surely_dead, new_owner

_TRIES_WITH_THE_LOCK = 3


@dataclass(frozen=True)
class StagedDataset:
    files: list[StagedFile]  # The manifest too.
    digest: str


class _Holder(Lock):
    """The lock on an output folder, and the changes that only its holder may make."""

    def __init__(self, output: str, patience: float | None = None) -> None:
        super().__init__(work_folder(output), patience)
        self._output = output

    def commit(self, target: Target, staged: StagedDataset) -> bool:
        folder, state = self._output, target.read_folder()
        if finished := self.finish(state, target.staging_name):
            if finished.needs(target.staging_name):
                return True
            state = FolderState.read(folder)
        placements = [
            Placement(each.url[len(folder) + 1 :], each.file.path, each.file.bytes) for each in staged.files
        ]
        lost = state.first_lost(placements)
        if state.holds(staged.digest) and (lost or finished or state.digest != target.replaces):
            self.clear_commit([target.staging_name])
            return False
        state.refuse_rival(target.replaces)
        if lost:
            raise DatasetError(f"The staged {lost} is gone: another run on {folder} cleared it.")
        new = {each.path for each in placements}
        if taken := state.in_the_way(new, target.shares_folder):
            raise DatasetError(f"{storage.join(folder, taken[0])} is in the way, and is not ours to replace.")
        # Every other run that is staging now will be refused, so its staging is cleared with ours.
        journal = Journal(sorted(state.ours | new), list_stagings(folder), placements, staged.digest)
        self._store.sync_folder(target.staging)
        self.check()
        write_journal(folder, journal, target.new_staged_url())
        self._swap(state, journal)
        return True

    def finish(self, state: FolderState, own_staging: str = "") -> Journal | None:
        """Carries out the commit that waits, if there is one."""
        if journal := state.waiting_commit():
            if not journal.needs(own_staging):
                log_notice(f"Finishing the commit that an earlier run left in {self._output}.")
            self._swap(state, journal)
        return journal

    def _swap(self, state: FolderState, journal: Journal) -> None:
        folder, store, url_of = self._output, self._store, functools.partial(storage.join, self._output)
        info, manifest, ours = url_of(DATASET_INFO), url_of(MANIFEST), list(map(url_of, journal.paths))
        new = {url_of(each.path): url_of(each.source) for each in journal.placements}
        staging, rest = storage.parent(new[manifest]), [url for url in new if url not in (info, manifest)]

        store.sync_folder(work_folder(folder))
        if info in ours:  # An adopted dataset has none, and one that lies there is not ours.
            self.withdraw([info], staging, replaced=new)
        self.withdraw([manifest], staging, replaced=new)
        store.sync_folder(folder)

        _remove_partial_files(folder, state.sizes)
        self.withdraw([url for url in ours if url not in new], staging)
        self._for_each(lambda url: self.place(new[url], url), rest)
        for subfolder in sorted(set(map(storage.parent, ours))):
            store.sync_folder(subfolder)
            store.remove_if_empty(subfolder)

        if info in new:
            self.place(new[info], info)
        store.sync_folder(folder)
        self.place(new[manifest], manifest)
        store.sync_folder(folder)
        self.clear_commit(journal.stagings)

    def place(self, staged: str, url: str) -> None:
        self.check()
        self._store.copy(staged, url)

    def withdraw(self, urls: Sequence[str], staging: str, replaced: Collection[str] = ()) -> None:
        """Take published files away, so that a late request cannot hit a later file of the same name.

        A request may time out, succeed when it is retried, and still arrive afterwards. A condition on the
        ETag is not enough, since a later file may have the same content. So a file is first replaced by a
        copy of a unique tombstone. A late copy finds its source gone, and a late removal finds another
        version. Files that will be `replaced` stay as tombstones, since not every store heeds a condition.
        """
        tombstone = storage.join(staging, token := secrets.token_hex(12))

        def cover(url: str) -> None:
            if self._store.stat(url):
                self.place(tombstone, url)

        if urls and not storage.is_local(staging):
            self._store.write_bytes(tombstone, TOMBSTONE + token.encode())
            try:
                self._for_each(cover, urls)
            finally:
                self._store.remove(tombstone)
            urls = [url for url in urls if url not in replaced]
        self._for_each(self._remove_present_version, urls)

    def clear_commit(self, stagings: Iterable[str]) -> None:
        """Remove a finished commit's staging and journal. Stop if the lock is lost: they may be a rival's."""
        for name in stagings:
            if name.startswith(STAGING_PREFIX) and not self.is_lost():
                with suppress(StorageError):  # A rival that still writes there will clear it.
                    self._store.remove_tree(storage.join(work_folder(self._output), name))
        if not self.is_lost():
            self._remove_present_version(storage.join(self._output, JOURNAL))

    def _remove_present_version(self, url: str) -> None:
        """For a file whose content no later one will have."""
        found = None if storage.is_local(url) else self._store.stat(url)
        if found or storage.is_local(url):
            self.check()
            self._store.remove(url, found.version if found else None)

    def _for_each(self, action: Callable[[str], object], urls: Iterable[str]) -> None:
        with ThreadPoolExecutor(1 if storage.is_local(self._output) else 32) as threads:
            list(threads.map(action, urls))  # A failure cancels those that have not begun.


def commit(target: Target, staged: StagedDataset) -> bool:
    """False where the very same dataset had been published already, by another run or attempt."""
    return _with_lock(target.folder, lambda holder: holder.commit(target, staged))


def finish_waiting_commit(folder: str) -> bool:
    """Whether an earlier run had left a commit, which is now done. One that is under way is waited for."""
    if not storage.store_for(folder).stat(storage.join(folder, JOURNAL)):
        return False
    return _with_lock(folder, lambda holder: holder.finish(FolderState.read(folder)) is not None)


def _with_lock(folder: str, work: Callable[[_Holder], bool], tries: int = _TRIES_WITH_THE_LOCK) -> bool:
    """Where the work stalls and loses the lock, it is started again under a new one."""
    with _Holder(folder) as holder:
        try:
            return work(holder)
        except DatasetError:
            if not holder.is_lost() or tries == 1:
                raise
    return _with_lock(folder, work, tries - 1)


def list_stagings(folder: str) -> list[str]:
    names = storage.store_for(folder).list_names(work_folder(folder))
    return [name for name in names if name.startswith(STAGING_PREFIX)]


def remove_staging(target: Target, earlier: Iterable[str] = ()) -> None:
    """Remove what a run staged, unless its commit needs it. Errors pass, so as not to hide the run's own."""
    with suppress(ShardwrightError):
        if target.store.is_folder(target.staging):
            with _Holder(target.folder, patience=SECONDS_TO_TIDY) as holder:
                _remove_unless_needed(target, [target.staging_name, *earlier], holder)
        target.store.remove_if_empty(work_folder(target.folder))


def clear_leftovers(target: Target, spared: Iterable[str] = ()) -> None:
    """Remove what dead runs left, but for `spared`, and the journal and files of an unfinished commit."""
    store, work = target.store, work_folder(target.folder)
    names = sorted(set(store.list_names(work)) - {CHECKPOINTS, *spared})
    runs = [name.removeprefix(STAGING_PREFIX) for name in names if name.startswith(STAGING_PREFIX)]
    dead = [STAGING_PREFIX + run for run in runs if is_surely_dead(run)]
    others = (Target(target.folder, run) for run in runs if not is_surely_dead(run))
    silent = [other.staging_name for other in others if other.has_fallen_silent()]
    if len(names) == len(runs) and not silent:  # No lock: dead runs may have left no room to write one.
        _remove_unless_needed(target, dead)
    else:
        with _Holder(target.folder) as holder:
            state = target.read_folder()
            if state.journal and state.has_dataset() and not state.waiting_commit():
                holder.clear_commit(state.journal.stagings)
            _remove_unless_needed(target, [*dead, *silent], holder)
            _remove_partial_files(work, store.list_names(work))
    store.remove_if_empty(work)


def _remove_unless_needed(target: Target, stagings: list[str], lock: Lock | None = None) -> None:
    journal = read_journal(target.folder) if stagings else None
    for name in stagings:
        if not (journal and journal.needs(name)) and not (lock and lock.is_lost()):
            target.store.remove_tree(storage.join(work_folder(target.folder), name))


def _remove_partial_files(folder: str, paths: Iterable[str]) -> None:
    for path in paths:
        if path.endswith(PARTIAL_SUFFIX):
            storage.store_for(folder).remove(storage.join(folder, path))


@contextmanager
def publishing_new(url: str, is_folder: bool) -> Iterator[tuple[Target, dict[str, str]]]:
    """Publish a file or a folder that has no manifest, such as an export. It never replaces anything.

    Gives a target to stage in, and a dict to fill: for each file's URL in turn, the staged file's.
    """
    store, files = storage.store_for(url), dict[str, str]()
    _refuse_taken(url, is_folder)
    by_renaming = is_folder and storage.is_local(url) and not store.is_folder(url)
    folder = url if is_folder and not by_renaming else storage.parent(url)
    target = Target(folder, new_owner(), shares_folder=True)
    whole = storage.join(target.staging, "whole") if by_renaming else url
    try:
        clear_leftovers(target)
        with target.in_use():
            yield target, files
            with _Holder(folder) as holder:
                _stop_stalled_rivals(target, url)
                _refuse_taken(url, is_folder)
                places = {whole + each.removeprefix(url): staged for each, staged in files.items()}
                _place_all_or_none(places, target, holder)
                if by_renaming:
                    store.sync_folder(whole)
                    with reporting("publish", url):
                        os.rename(whole, url)
                store.sync_folder(folder)
    except FileNotFoundError:
        _refuse_taken(url, is_folder)
        raise StorageError(f"Another run cleared what was staged for {url}. Export again.") from None
    finally:
        remove_staging(target)
        disown(target.run)


def _stop_stalled_rivals(target: Target, url: str) -> None:
    """An export that lost the lock may still have a copy under way, which fails once its source is gone."""
    store, intent = target.store, "for" + digest_of(os.fsencode(storage.basename(url)))
    for name in list_stagings(target.folder):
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


def _place_all_or_none(files: dict[str, str], target: Target, holder: _Holder) -> None:
    for number, (url, staged) in enumerate(files.items()):
        try:
            holder.place(staged, url)
        except BaseException:
            with suppress(ShardwrightError):
                holder.withdraw(list(files)[number::-1], target.staging)
            raise
