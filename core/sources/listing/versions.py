"""The versions of a job's inputs and of the files that its code reads, by which a re-run sees changes."""

import hashlib
import importlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import xxhash

from shardwright import storage
from shardwright.base.notices import Notices
from shardwright.errors import DataError, UsageError, missing_extra
from shardwright.runtime.spill import spill_beside
from shardwright.sources.databases import sql
from shardwright.sources.listing.expanding import Scope
from shardwright.sources.listing.files import Input, list_inputs, list_plain_files
from shardwright.sources.model import Reading
from shardwright.sources.options import ReadOptions
from shardwright.storage.reads import content_of
from shardwright.table.files import InputFile


@dataclass(frozen=True)
class Listing:
    """A job's inputs, which are listed at its start and again before its commit."""

    inputs: Sequence[Input]
    options: ReadOptions
    output: str | None = None  # Its files are never input.
    markers: Sequence[str] = ()
    assigns_splits: bool = False  # Whether the job's options make the splits.
    scratch: str | None = None  # Where a database's rows are held.

    def __post_init__(self) -> None:
        for location in self.databases:
            self.options.check(location)

    @property
    def databases(self) -> list[str]:
        return list(filter(self.options.engine_of, dict.fromkeys(each.location for each in self.inputs)))

    @property
    def _scope(self) -> Scope:
        format, snapshot = self.options.format, self.options.snapshot
        return Scope(self.output, self.markers, format, self.assigns_splits, snapshot=snapshot)

    def files(self, notices: Notices, reading: Reading | None = None) -> list[InputFile]:
        """This runs the query of each database."""
        reading = reading or Reading(self.options)
        results = {location: self._query(location, reading, notices) for location in self.databases}
        return list_inputs(self.inputs, notices, self._scope, results)

    def _query(self, location: str, reading: Reading, notices: Notices) -> list[InputFile]:
        from shardwright.sources.held import HeldRows

        options, engine = reading.options, str(reading.options.engine_of(location))
        try:
            module = importlib.import_module(f"shardwright.sources.databases.{engine}")
        except ImportError as error:
            raise missing_extra(location, engine, error) from error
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

    def check_still(self, files: Iterable[InputFile]) -> None:
        """A table or a database is not looked at again: the snapshot that was read stays what it was."""
        plain = [each for each in self.inputs if not self.options.engine_of(each.location)]
        now = list_plain_files(plain, self._scope)
        refuse_changes((file for file in files if not (file.table or file.database)), now)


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
    return {url: _version_of(url) for url in sorted(map(storage.normalize, locations))}


def _version_of(url: str) -> str:
    store = storage.store_for(url)
    files = [file] if (file := store.stat(url)) else store.list_files(url)
    if not files:
        raise UsageError(f"--depends-on names {url}, but there is no such file, nor a folder of files.")
    versions = [(file.url, content_of(file.url) if storage.is_local(url) else file.version) for file in files]
    return xxhash.xxh3_128_hexdigest(repr(versions).encode())
