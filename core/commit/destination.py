"""What an output folder holds, its journal included, and whether a job must and may replace that."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from shardwright import storage
from shardwright.base.options import Fingerprint, are_same_settings, texts_in
from shardwright.dataset.layout import INPUTS, JOURNAL, MANIFEST, READS, TOMBSTONE, WORK_FOLDER
from shardwright.dataset.manifest import Manifest, is_inside, parse_manifest
from shardwright.errors import DatasetError, UsageError, excerpt
from shardwright.sources.listing.files import fingerprint, input_changes
from shardwright.storage.reads import first_changed, lines_in
from shardwright.table.files import InputFile


class Placement(msgspec.Struct):
    """A staged file and where it goes, both relative to the dataset's folder."""

    source: str
    path: str
    bytes: int


class Journal(msgspec.Struct):
    """Once it is written the commit is decided, and any run can finish it."""

    paths: list[str]  # Every path that the commit may have left in the folder, old or new.
    stagings: list[str]  # The staging folders to clear once it is done.
    # The first release wrote neither of these, so its commits cannot be finished.
    placements: list[Placement] = []
    digest: str | None = None  # Of the new manifest.

    def needs(self, staging: str) -> bool:
        """Whether the new dataset may lie in this staging folder."""
        if self.placements:
            return self.placements[0].source.startswith(f"{WORK_FOLDER}/{staging}/")
        return staging in self.stagings


def read_journal(folder: str) -> Journal | None:
    url = storage.join(folder, JOURNAL)
    if (data := storage.read_or_none(url)) is None:
        return None
    with suppress(msgspec.DecodeError):
        journal = msgspec.json.decode(data, type=Journal)
        placed = [path for each in journal.placements for path in (each.source, each.path)]
        if all(map(is_inside, [*journal.paths, *journal.stagings, *placed])):
            return journal
    raise DatasetError(f"{url} is damaged. Remove {folder}, but for any adopted files, and run again.")


def write_journal(folder: str, journal: Journal, staged: str) -> None:
    """By way of a staged file, since a copy cannot land late once its source has been cleared."""
    store = storage.store_for(folder)
    store.write_bytes(staged, msgspec.json.encode(journal))
    store.copy(staged, storage.join(folder, JOURNAL))


def digest_of(manifest: bytes) -> str:
    return hashlib.sha256(manifest).hexdigest()


@dataclass
class FolderState:
    folder: str
    manifest: Manifest | None = None
    digest: str | None = None
    journal: Journal | None = None
    is_withdrawn: bool = False  # Whether a tombstone stands in for the manifest.

    @classmethod
    def read(cls, folder: str, is_shared: bool = False) -> "FolderState":
        """Refuses a folder that holds something other than a dataset of ours, unless it `is_shared`."""
        store = storage.store_for(folder)
        if store.stat(folder):
            raise DatasetError(f"{folder} is a file. The output must be a folder.")
        # A commit may be under way, so the manifest is looked for both before and after the journal is.
        others = [name for name in store.list_names(folder) if name[0] != "." and name != "lost+found"]
        state = cls(folder)
        state.read_manifest()
        state.journal = read_journal(folder)
        if others and not (is_shared or state.manifest or state.journal or state.read_manifest()):
            raise DatasetError(
                f"{folder} holds {others[0]!r} and no Shardwright dataset, so it is never written over. "
                "Choose a new or empty folder."
            )
        return state

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The size of every file outside the work folder, by its path."""
        return {path: size for path, size in self._listed.items() if not path.startswith(f"{WORK_FOLDER}/")}

    @cached_property
    def _listed(self) -> dict[str, int]:
        files = storage.store_for(self.folder).list_files(self.folder)
        return {file.url[len(self.folder) + 1 :]: file.size for file in files}

    @property
    def ours(self) -> set[str]:
        listed = {MANIFEST, *(file.path for file in self.manifest.files())} if self.manifest else set()
        return listed | set(self.journal.paths if self.journal else ())

    def in_the_way(self, new: set[str], is_shared: bool) -> list[str]:
        """The files that stop a commit of these paths."""
        if self.is_withdrawn and not self.journal:
            # Nothing lists our files any more, so only a dataset with the same names may replace them.
            return [] if is_shared else sorted(self.sizes.keys() - new)
        return sorted((new & self.sizes.keys()) - self.ours)

    def first_damaged(self) -> str | None:
        """A file of the dataset that is missing or has the wrong size."""
        files = self.manifest.files() if self.manifest else []
        return next((file.path for file in files if self.sizes.get(file.path) != file.bytes), None)

    def has_dataset(self) -> bool:
        """A manifest does not count once a commit has begun to remove the files that it lists."""
        return self.manifest is not None and not (self.journal and self.first_damaged())

    def refuse_rival(self, expected_digest: str | None) -> None:
        if self.digest != expected_digest and self.has_dataset():
            raise DatasetError(
                f"Another run published a dataset in {self.folder} first, so this one did not."
            )

    def holds(self, digest: str | None) -> bool:
        return self.manifest is not None and self.digest == digest and not self.first_damaged()

    def first_lost(self, placements: Iterable[Placement]) -> str | None:
        return next((each.path for each in placements if self._listed.get(each.source) != each.bytes), None)

    def waiting_commit(self) -> Journal | None:
        """The journal of a commit that is not done, and whose files are all still staged."""
        journal = self.journal
        if not journal or not journal.placements or self.holds(journal.digest):
            return None
        return None if self.first_lost(journal.placements) else journal

    def read_manifest(self) -> bool:
        """Whether there is one, or its tombstone."""
        url = storage.join(self.folder, MANIFEST)
        if (data := storage.read_or_none(url)) is not None:
            self.is_withdrawn = data.startswith(TOMBSTONE)
            if self.is_withdrawn:
                return True
            try:
                self.manifest, self.digest = parse_manifest(data, url), digest_of(data)
            except DatasetError as error:
                raise DatasetError(
                    f"{error} To write here again, remove {self.folder} first, but for any adopted files."
                ) from None
        return self.manifest is not None


def differences(state: FolderState, recipe: Mapping[str, Any], input_list: bytes) -> list[str]:
    """Why the dataset in the folder is not the one that this job would make. Empty where it is."""
    assert state.manifest is not None
    if recipe.get("adopted") and not state.manifest.is_adopted:
        return ["it was converted, not adopted"]
    if state.manifest.inputs_fingerprint is None:
        return ["it was written by another pipeline"]
    old, new = state.manifest.options, json.loads(json.dumps(recipe))
    found = [_change(name, old.get(name), new.get(name)) for name in sorted({*old, *new})]
    if state.manifest.inputs_fingerprint != fingerprint(input_list):
        changes = ["the inputs have changed"]
        with suppress(FileNotFoundError, ValueError, KeyError):
            url = storage.join(state.folder, INPUTS)
            changes = input_changes(storage.store_for(url).read_bytes(url), input_list)
        found += changes
    if damaged := state.first_damaged():
        found.append(f"its file {damaged} is missing or damaged")
    return [each for each in found if each]


def lists_reads(manifest: Manifest) -> bool:
    return any(file.path == READS for file in manifest.side_files)


def changed_reads(state: FolderState, known_now: Iterable[bytes]) -> list[str]:
    """As `differences`, for the other files that its run read. `known_now` are some that a run would read."""
    if not (state.manifest and lists_reads(state.manifest)):
        return []
    url = storage.join(state.folder, READS)
    try:
        changed = first_changed(lines_in(url))
        unlisted = set(known_now)
        unlisted.difference_update(lines_in(url) if unlisted else ())
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return [f"its file {READS} is missing or damaged"]
    if changed:
        return [f"{changed} has changed"]
    return [f"the map now reads {json.loads(min(unlisted))['file']}"] if unlisted else []


def doubts_about(recipe: Mapping[str, Any]) -> list[str]:
    """Notices of why a dataset with no differences must be built again all the same."""
    doubts = dict.fromkeys(text.doubt for text in texts_in(recipe) if isinstance(text, Fingerprint))
    return [f"The dataset is built anew on every run, since {doubt}." for doubt in doubts if doubt]


def refuse_to_overwrite(folder: str, reasons: list[str]) -> DatasetError:
    why = f" that differs from this job's: {'; '.join(reasons)}" if reasons else ""
    return DatasetError(f"{folder} holds a dataset{why}. Give --overwrite to replace it.")


def refuse_own_input(state: FolderState, files: Iterable[InputFile]) -> None:
    """By whatever links the input or the output is named."""
    folder = storage.resolved(state.folder)
    replaced = {folder, *(storage.join(folder, path) for path in state.ours)}
    for file in files if state.ours else ():
        for url in (file.table.snapshot.table, file.url) if file.table else (file.url,):
            if storage.resolved(url) in replaced:
                raise UsageError(
                    f"The output {state.folder} would replace the input {url}. Write to another folder."
                )


def _change(name: str, old: Any, new: Any) -> str | None:
    if are_same_settings(old, new):  # The order of splits matters.
        return None
    flag = "--" + name.replace("_", "-")
    if name in ("schema", "map", "map_batches") and old and new:
        return f"what {flag} names has changed"
    if name == "depends_on":
        old, new = old or {}, new or {}
        changed = [url for url in sorted({*old, *new}) if old.get(url) != new.get(url)]
        return f"what {flag} names has changed ({', '.join(changed)})"
    return f"{flag} was {_spelled(old)} and is now {_spelled(new)}"


def _spelled(value: Any) -> str:
    if isinstance(value, dict) and all(isinstance(each, float) for each in value.values()):
        return ",".join(f"{name}={each:g}" for name, each in value.items())
    return "the default" if value is None else excerpt(value)
