"""The files that a job's inputs name, each once and in order, and their versions, which show changes."""

import glob
import hashlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import xxhash

from shardwright import storage
from shardwright.errors import DataError, InputNotReadyError, Notices, UsageError, import_extra
from shardwright.runtime.scratch import spill_beside
from shardwright.sources.databases import sql
from shardwright.sources.listing.expanding import InputExpander, fixed_folder, with_splits
from shardwright.sources.listing.names import splits_by_name
from shardwright.sources.model import Reading
from shardwright.sources.options import ReadOptions
from shardwright.splits.options import is_split_name
from shardwright.storage.reads import content_of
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
                return cls(storage.locate(rest, folder), split)
        return cls(storage.locate(text, folder))

    def __str__(self) -> str:
        return f"{self.split}={self.location}" if self.split else self.location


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


@dataclass(frozen=True)
class Listing:
    """A job's inputs, which are listed at its start and again before its commit."""

    inputs: Sequence[Input]
    options: ReadOptions = field(default_factory=ReadOptions)
    output: str | None = None  # Its files are never input.
    markers: Sequence[str] = ()  # Nor are files with these names.
    assigns_splits: bool = False  # Whether the job's options make the splits.
    scratch: str | None = None  # Where a database's rows are held.
    adopts: bool = False  # Then all inputs are plain files, even a dataset's shards.

    def __post_init__(self) -> None:
        """Refuse all that can be refused of a database with no connection."""
        table, query = self.options.table, self.options.query
        for location, engine in self.databases.items():
            if table and query:
                raise UsageError("Give --table or --query, not both.")
            if engine == "sqlite" and not storage.is_local(location):
                raise UsageError(
                    "--table and --query need a local SQLite file, or a postgresql://, snowflake:// or "
                    "bigquery:// URL."
                )
            if query:
                sql.single_select(query, engine)
            elif not table and engine != "bigquery":
                raise UsageError(f"{location} is a database. Say what to read, with --table or --query.")

    @property
    def databases(self) -> dict[str, str]:
        """The engine of each, by its location."""
        locations = () if self.adopts else (each.location for each in self.inputs)
        return {location: engine for location in locations if (engine := self.options.engine_of(location))}

    def files(self, notices: Notices, reading: Reading) -> list[InputFile]:
        """Every file, in the order of the inputs and then by name. This runs the query of each database."""
        files = self._gather(notices, reading)
        if self.options.snapshot is not None and not any(file.table for file in files):
            raise UsageError("--snapshot needs the folder of a Delta or an Iceberg table among the inputs.")
        keys_per_byte, start = 2**64 // sum(file.size + 1 for file in files), 0
        for index, file in enumerate(files):
            end = start + (file.size + 1) * keys_per_byte
            files[index], start = replace(file, key_range=range(start, end)), end
        return files

    def plain_files(self) -> list[InputFile]:
        """Those that belong to no table or database, which may be none. No log is read."""
        return self._gather(Notices(), None)

    def check_still(self, files: Iterable[InputFile]) -> None:
        """A table or a database is not looked at again: the snapshot that was read stays what it was."""
        refuse_changes((file for file in files if not (file.table or file.database)), self.plain_files())

    def _query(self, location: str, reading: Reading, notices: Notices) -> list[InputFile]:
        from shardwright.sources.held import HeldRows

        options, engine = reading.options, str(self.options.engine_of(location))
        module = import_extra(f"shardwright.sources.databases.{engine}", location, engine)
        query = options.query and sql.single_select(options.query, engine)
        is_ordered = not options.is_unordered(location)
        if options.limit and not is_ordered:
            notices.add("With no ORDER BY, the database chooses which rows --limit reads.")
        if engine == "bigquery":
            return list(module.streams_of(location, query, reading))
        table = options.table and sql.quoted_table(options.table, engine)
        held = HeldRows(spill_beside(self.output, self.scratch), is_ordered, options.limit)
        module.read(location, query or f"SELECT * FROM {table}", table, held)
        return [InputFile(location, held.size, held.digest, database=held)]

    def _gather(self, notices: Notices, reading: Reading | None) -> list[InputFile]:
        """With no `reading`, tables and databases give no files."""
        results = {url: self._query(url, reading, notices) if reading else [] for url in self.databases}
        expander = InputExpander(self, notices, reads_logs=reading is not None)
        locations = (each.location for each in self.inputs)
        listed = [results[url] if url in results else expander.files(url) for url in locations]
        files, splits = [], self._splits_of_folders(listed)
        for each, found in zip(self.inputs, listed, strict=True):
            if reading and not found:
                raise NoInputError(expander.why_nothing(each.location), each.location)
            if each.split and len(own := _splits_of(found)) > 1:
                raise UsageError(
                    f"{each.location} has the splits {', '.join(own)}, which {each.split}= would mix. "
                    f"Leave out {each.split}= to keep them, or name the files of one."
                )
            files += [replace(file, split=each.split or file.split) for file in with_splits(found, splits)]
        return _with_splits_or_none(_each_once(files, notices), self.assigns_splits, notices)

    def _splits_of_folders(self, listed: list[list[InputFile]]) -> dict[str, str]:
        """Folders side by side, such as data/train and data/test, have the splits that data/ would have."""
        folders = [
            (f"{each.location}/", files)
            for each, files in zip(self.inputs, listed, strict=True)
            if files and not each.split and files[0].place.startswith(f"{each.location}/")
        ]
        if len(folders) < 2 or all(file.split for _, files in folders for file in files):
            return {}
        is_images = self.options.format == "images"
        urls = {folder if file.table or is_images else file.url for folder, own in folders for file in own}
        return splits_by_name("", urls, not self.assigns_splits)


def _each_once(named: Iterable[InputFile], notices: Notices) -> list[InputFile]:
    """Numbered, and without those that are named again or are links to an earlier one."""
    files: dict[str, InputFile] = {}
    first: dict[object, InputFile] = {}
    for found in named:
        file, path = replace(found, index=len(files)), storage.resolved(found.url)
        earlier = first.setdefault(_shared_inode(file) or path, file)
        if earlier.split != file.split:
            alias = "" if earlier.url == file.url else f", as a link to {earlier.url}"
            raise UsageError(f"{file.url} is an input of both {earlier.split} and {file.split}{alias}.")
        if (earlier.table is None) != (file.table is None):
            raise UsageError(f"{file.url} is an input both through its table and as a file. Give one.")
        # Tools that save space link equal files, whose rows still differ by their partitions' values.
        is_alike = (earlier.partitions, earlier.table) == (file.partitions, file.table)
        if path in files or (earlier is not file and is_alike):
            notices.add_for_file(file.url, "named or linked more than once, and read once.")
        else:
            files[path] = file
    return list(files.values())


def _shared_inode(file: InputFile) -> tuple[int, int] | None:
    """What the hard links to a file have in common. An empty file has no rows to repeat."""
    with suppress(OSError):  # Reading it will say why.
        if storage.is_local(file.url) and file.size and (status := os.stat(file.url)).st_nlink > 1:
            return (status.st_dev, status.st_ino) if status.st_ino else None
    return None


def _splits_of(files: Iterable[InputFile]) -> list[str]:
    return list(dict.fromkeys(file.split for file in files if file.split))


def _with_splits_or_none(files: list[InputFile], assigns_splits: bool, notices: Notices) -> list[InputFile]:
    """A folder may bring splits of its own. Rows that it keeps apart are never mixed."""
    if assigns_splits:  # Then the shards of a dataset lose their own.
        if len(splits := _splits_of(file for file in files if file.is_shard)) > 1:
            notices.add(
                f"The input's own splits, {', '.join(splits)}, are mixed and assigned anew. "
                "To keep them, leave out --split, --split-where and --split-column."
            )
        files = [replace(file, split=None) if file.is_shard else file for file in files]
    splits = _splits_of(files)
    if assigns_splits and len(splits) == 1:
        return [replace(file, split=None) for file in files]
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


def refuse_changes(listed_first: Iterable[InputFile], listed_again: Iterable[InputFile]) -> None:
    then, now = describe_inputs(listed_first), describe_inputs(listed_again)
    if then != now:
        changes = "; ".join(input_changes(then, now))
        raise DataError(f"The input changed during the run: {changes}. Run again once nothing writes to it.")


def describe_inputs(files: Iterable[InputFile]) -> bytes:
    lines = []
    for file in files:
        entry = {"file": file.url, "bytes": file.size, "version": file.version, "split": file.split}
        partitions = {"partitions": dict(file.partitions)} if file.partitions else {}
        snapshot = file.table.snapshot if file.table else None
        table = {"table": snapshot.table, "snapshot": snapshot.version} if snapshot else {}
        lines.append(f"{json.dumps({**entry, **partitions, **table})}\n")
    return "".join(lines).encode()


def fingerprint(input_list: bytes) -> str:
    return f"sha256:{hashlib.sha256(input_list).hexdigest()}"


def input_changes(old_list: bytes, new_list: bytes) -> list[str]:
    old, new = (
        {entry["file"]: entry for entry in map(json.loads, each.splitlines())}
        for each in (old_list, new_list)
    )
    then, now = ({e["table"]: e["snapshot"] for e in each.values() if "table" in e} for each in (old, new))
    moved = [table for table in now if then.get(table, now[table]) != now[table]]
    old, new = ({file: e for file, e in each.items() if e.get("table") not in moved} for each in (old, new))
    changes = {
        "is new": [file for file in new if file not in old],
        "is no longer an input": [file for file in old if file not in new],
        "has changed": [file for file in new if file in old and old[file] != new[file]],
    }
    described = [f"{table} was at snapshot {then[table]} and is now at {now[table]}" for table in moved]
    described += [
        f"{files[0]} {what}{f' (and {len(files) - 1:,} more)' if len(files) > 1 else ''}"
        for what, files in changes.items()
        if files
    ]
    return described or ["the inputs are in another order"]


def versions_of(locations: Sequence[str]) -> dict[str, str]:
    """For each file or folder, a text that changes with its content."""
    versions = {}
    for url in sorted(map(storage.normalize, locations)):
        store = storage.store_for(url)
        files = [file] if (file := store.stat(url)) else store.list_files(url)
        if not files:
            raise UsageError(f"--depends-on names {url}, but there is no such file, nor a folder of files.")
        own = [(file.url, content_of(file.url) if storage.is_local(url) else file.version) for file in files]
        versions[url] = xxhash.xxh3_128_hexdigest(repr(own).encode())
    return versions
