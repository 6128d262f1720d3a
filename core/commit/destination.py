"""Comparing a folder with a job: is the run needed, and may it write."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from shardwright import storage
from shardwright.base.options import Fingerprint, are_same_settings
from shardwright.commit.folder import FolderState
from shardwright.dataset.layout import INPUTS, READS
from shardwright.dataset.manifest import Manifest
from shardwright.errors import DatasetError, UsageError, excerpt
from shardwright.sources.listing.files import fingerprint, input_changes
from shardwright.storage.reads import first_changed, lines_in
from shardwright.table.files import InputFile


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
    doubts = dict.fromkeys(_doubts(recipe))
    return [f"The dataset is built anew on every run, since {doubt}." for doubt in doubts]


def _doubts(value: Any) -> Iterator[str]:
    if isinstance(value, Fingerprint) and value.doubt:
        yield value.doubt
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _doubts(each)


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
