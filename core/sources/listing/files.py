"""From what a user names as inputs to the job's files, each once and in order."""

import dataclasses
import glob
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from shardwright import storage
from shardwright.base.notices import Notices
from shardwright.errors import DataError, InputNotReadyError, UsageError
from shardwright.sources.listing.expanding import InputExpander, Scope, fixed_folder, local_status
from shardwright.sources.listing.names import splits_by_name
from shardwright.splits.names import is_split_name
from shardwright.table.files import InputFile


class NoInputError(DataError):
    """An input names nothing that exists."""

    def __init__(self, problem: str, location: str = "") -> None:
        super().__init__(problem)
        self.location = location


@dataclass(frozen=True)
class Input:
    location: str
    split: str | None = None

    @classmethod
    def parse(cls, text: str, folder: str = "") -> "Input":
        """INPUT or SPLIT=INPUT. A relative path starts from `folder`, or else from the current one."""
        split, equals, rest = text.partition("=")
        if equals and rest and is_split_name(split):
            # A path that exists, such as year=2024/, is a path.
            first = re.sub(r"\{[A-Z]+(:\d+)?\}", "*", text.partition("/")[0])
            if not storage.is_local(folder) or not glob.glob(first, root_dir=folder or None):
                return cls(locate(rest, folder), split)
        return cls(locate(text, folder))

    def __str__(self) -> str:
        return f"{self.split}={self.location}" if self.split else self.location


Listed = list[tuple[Input, list[InputFile]]]


def locate(location: str, folder: str = "") -> str:
    is_relative = storage.is_local(location) and not os.path.isabs(os.path.expanduser(location))
    return storage.normalize(storage.join(folder, location) if folder and is_relative else location)


def parse_inputs(texts: Sequence[str]) -> list[Input]:
    inputs = [Input.parse(text) for text in texts]
    if not inputs:
        raise UsageError("No input was given. Name a file, folder, glob or URL.")
    if len({each.split is None for each in inputs}) > 1:
        bare = next(each for each in inputs if each.split is None)
        raise UsageError(
            f"Some inputs name a split, but {bare} does not. "
            "Write each as SPLIT=INPUT, and put globs in quotes."
        )
    return inputs


def list_inputs(
    inputs: Sequence[Input],
    notices: Notices,
    scope: Scope | None = None,
    results: Mapping[str, list[InputFile]] | None = None,
) -> list[InputFile]:
    """Every file, in the order of the inputs and then by name, but for markers and the job's own output.

    `results` has what stands for the files of each input that is a database.
    """
    scope = scope or Scope()
    files = _gather(inputs, notices, scope, results or {})
    if scope.snapshot is not None and not any(file.table for file in files):
        raise UsageError("--snapshot needs the folder of a Delta or an Iceberg table among the inputs.")
    if scope.assigns_splits:  # Then the shards of a dataset lose their own.
        if len(splits := _splits_of(file for file in files if file.is_shard)) > 1:
            notices.add(
                f"The input's own splits, {', '.join(splits)}, are mixed and assigned anew. "
                "To keep them, leave out --split, --split-where and --split-column."
            )
        files = [dataclasses.replace(file, split=None) if file.is_shard else file for file in files]
    return _with_key_ranges(_with_splits_or_none(files, scope.assigns_splits))


def list_plain_files(inputs: Sequence[Input], scope: Scope) -> list[InputFile]:
    """The files that belong to no table, which may be none. No log is read."""
    files = _gather(inputs, Notices(), dataclasses.replace(scope, reads_logs=False), {})
    return _with_splits_or_none(files, scope.assigns_splits)


def _gather(
    inputs: Sequence[Input], notices: Notices, scope: Scope, results: Mapping[str, list[InputFile]]
) -> list[InputFile]:
    expander = InputExpander(scope, notices)
    files: dict[str, InputFile] = {}
    by_inode: dict[tuple[int, int], InputFile] = {}
    listed = [(each, results.get(each.location) or expander.files(each.location)) for each in inputs]
    for each, expanded in _with_splits_of_folders(listed, scope):
        if not expanded and scope.reads_logs:
            raise NoInputError(expander.why_nothing(each.location), each.location)
        if each.split and len(own := _splits_of(expanded)) > 1:
            raise UsageError(
                f"{each.location} has the splits {', '.join(own)}, which {each.split}= would mix. "
                f"Leave out {each.split}= to keep them, or name the files of one."
            )
        for found in expanded:
            file = dataclasses.replace(found, index=len(files), split=each.split or found.split)
            identity = os.path.realpath(file.url) if storage.is_local(file.url) else file.url
            inode = _shared_inode(file)
            earlier = files.get(identity) or (by_inode.setdefault(inode, file) if inode else file)
            if earlier.split != file.split:
                alias = "" if earlier.url == file.url else f", as a link to {earlier.url}"
                raise UsageError(f"{file.url} is an input of both {earlier.split} and {file.split}{alias}.")
            if earlier is not file and (earlier.table is None) != (file.table is None):
                raise UsageError(f"{file.url} is an input both through its table and as a file. Give one.")
            # Tools that save space link equal files, whose rows still differ by their partitions' values.
            is_alike = (earlier.partitions, earlier.table) == (file.partitions, file.table)
            if identity in files or (earlier is not file and is_alike):
                notices.add_for_file(file.url, "named or linked more than once, and read once.")
            else:
                files[identity] = file
    return list(files.values())


def _with_splits_of_folders(listed: Listed, scope: Scope) -> Listed:
    """Several folders, such as data/train and data/test, have the splits that one above them would have."""

    def name_of(folder: str, file: InputFile) -> str:
        return f"{folder}/" if file.table or scope.format == "images" else file.url

    folders = [(each, files) for each, files in listed if not each.split and _lie_in(each.location, files)]
    if len(folders) < 2 or all(file.split for _, files in folders for file in files):
        return listed
    names = {name_of(each.location, file) for each, files in folders for file in files}
    splits = splits_by_name("", names, not scope.assigns_splits)

    def with_split(location: str, file: InputFile) -> InputFile:
        return dataclasses.replace(file, split=file.split or splits.get(name_of(location, file)))

    return [(each, [with_split(each.location, file) for file in files]) for each, files in listed]


def _lie_in(folder: str, files: list[InputFile]) -> bool:
    return bool(files) and files[0].url.startswith(f"{folder}/")


def _splits_of(files: Iterable[InputFile]) -> list[str]:
    return list(dict.fromkeys(file.split for file in files if file.split))


def _with_splits_or_none(files: list[InputFile], assigns_splits: bool) -> list[InputFile]:
    """A folder may bring splits of its own. Rows that it keeps apart are never mixed."""
    splits = _splits_of(files)
    if assigns_splits and len(splits) == 1:
        return [dataclasses.replace(file, split=None) for file in files]
    if assigns_splits and splits:
        raise UsageError(
            f"The input has splits of its own: {', '.join(splits)}. Leave out --split, --split-where and "
            "--split-column to keep them, or give each as SPLIT=INPUT. To split some anew, name their files."
        )
    if splits and (bare := next((file for file in files if file.split is None), None)):
        raise UsageError(
            f"Some of the input has splits of its own, but {bare.url} has none. Write each as SPLIT=INPUT."
        )
    return files


def _shared_inode(file: InputFile) -> tuple[int, int] | None:
    """What the hard links to a file have in common. An empty file has no rows to repeat."""
    status = local_status(file.url)
    if status and status.st_nlink > 1 and status.st_ino and file.size:
        return status.st_dev, status.st_ino
    return None


def check_unchanged(file: InputFile) -> None:
    if file.memory or file.database:
        return
    now = storage.store_for(file.url).stat(file.url)
    if now is None or (now.size, now.version) != (file.size, file.version):
        what = "changed" if now else "went missing"
        raise DataError(f"{file.url} {what} during the run. Run again once nothing writes to it.")


def refuse_empty_day(files: Sequence[InputFile]) -> None:
    """A day of which a database has no rows is like one whose files are not there."""
    if all(file.database and not file.database.outline(file).end for file in files):
        raise InputNotReadyError(
            f"{files[0].url} has no rows for this day or span yet. To allow that, give --min-rows 0."
        )


def missing_marker(location: str, name: str) -> str | None:
    """A marker lies in the input's folder, or else in every folder that its glob leads to."""
    store = storage.store_for(location)
    at_root = storage.join(fixed_folder(location), name)
    if store.stat(at_root):
        return None
    if not glob.has_magic(location) or store.is_folder(location):
        return at_root
    matches = storage.match(location)
    folders = {*matches.folders, *(storage.parent(found.url) for found in matches.files)}
    places = [location] * bool(matches.folders) + [storage.parent(location)] * bool(matches.files)
    patterns = [storage.join(place, glob.escape(name)) for place in places]
    present = {found.url for pattern in patterns for found in storage.match(pattern).files}
    markers = [storage.join(folder, name) for folder in sorted(folders)] or [at_root]
    return next((marker for marker in markers if marker not in present), None)


def _with_key_ranges(files: list[InputFile]) -> list[InputFile]:
    keys_per_byte = 2**64 // sum(file.size + 1 for file in files)
    ranged, start = [], 0
    for file in files:
        end = start + (file.size + 1) * keys_per_byte
        ranged.append(dataclasses.replace(file, key_range=range(start, end)))
        start = end
    return ranged
