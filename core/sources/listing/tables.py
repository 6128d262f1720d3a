"""Finding the tables above and below an input, by the signs that their logs leave."""

import dataclasses
import functools
import glob
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from shardwright import storage
from shardwright.base.notices import Notices
from shardwright.errors import DataError
from shardwright.sources.listing.names import in_order
from shardwright.sources.registry import FORMATS, TableSign, source_named
from shardwright.storage.base import Stat
from shardwright.table.files import InputFile

_UNREADABLE = (
    TableSign("a Hudi table", ".hoodie"),
    TableSign("the output of a Spark stream", "_spark_metadata"),
    TableSign("a Paimon table", "snapshot", r"snapshot-\d+"),
    TableSign("a Lance table", "_versions", r"\d+\.manifest"),
)
# These have no log beside their files, whose own names give them away.
_UNREADABLE_BY_NAME = {
    "a transactional Hive table": r"/((delete_)?delta|base)_\d{7,}(_v?\d+)*/(bucket_\d{5}|\d{6}_\d)[^/]*$",
    "a DuckLake table": r"/ducklake-[0-9a-f-]{36}(?:-delete)?\.parquet$",
}
# A table with two logs is read by the first.
_SIGNS: dict[TableSign, str | None] = {
    **{format.sign: name for name, format in FORMATS.items() if format.sign},
    **dict.fromkeys(_UNREADABLE),
}


class FoundTable(NamedTuple):
    root: str
    what: str
    format: str | None  # None where it cannot be read.

    @classmethod
    def named_by(cls, url: str) -> "FoundTable | None":
        """The table that one file of its log stands for."""
        for sign, format in _SIGNS.items():
            if sign.is_a_state and re.fullmatch(sign.names or "", storage.basename(url)):
                return cls(url, sign.what, format)
        return None

    def live_files(
        self, folder: str, listed: Mapping[str, Stat], snapshot: str | None, notices: Notices
    ) -> list[InputFile]:
        """The files of one snapshot, or those of them in `folder`. `listed` spares a request for each."""
        if self.format is None:
            raise DataError(
                f"{self.root} is {self.what}, which Shardwright cannot read: its files may hold rows that "
                "were deleted, replaced or never committed. Export it to Parquet, Delta or Iceberg. To read "
                "the files as they lie, name them with a glob and pass --format."
            )
        live = source_named(self.format).list(self.root, snapshot, notices)
        files = sorted(live, key=lambda file: in_order(file.url))
        files = _within(folder, files, self, notices) if folder else files
        return [_with_version(file, listed.get(file.url), self) for file in files]


def tables_among(urls: Collection[str]) -> dict[str, FoundTable]:
    """By their roots, the tables whose signs are among these files."""
    kinds = [
        (sign.what, format, f"/{re.escape(sign.folder)}/" + (f"({sign.names})$" if sign.names else ""))
        for sign, format in _SIGNS.items()
    ]
    kinds += [(what, None, pattern) for what, pattern in _UNREADABLE_BY_NAME.items()]
    tables: dict[str, FoundTable] = {}
    for what, format, pattern in kinds:
        for found in filter(None, map(re.compile(pattern).search, urls)):
            root = found.string[: found.start()]
            tables.setdefault(root, FoundTable(root, what, format))
    return tables


def folders_above(url: str) -> Iterator[str]:
    """The nearest first, as far as the bucket or the disk's first folder."""
    least = 1 if storage.is_local(url) else 2
    while (url := url.rpartition("/")[0]).count("/") >= least:
        yield url


def outermost(tables: Mapping[str, FoundTable], url: str) -> FoundTable | None:
    """The table that holds a file."""
    holding = [tables[folder] for folder in folders_above(url) if folder in tables] if tables else []
    return holding[-1] if holding else None


class TableFinder:
    """Looks into each folder once, however many inputs lie below it."""

    def __init__(self) -> None:
        self._table_at = functools.cache(_table_at)

    def above(self, url: str) -> FoundTable | None:
        return next(filter(None, map(self._table_at, folders_above(url))), None)

    def holding(self, pattern: str, root: str, urls: Collection[str]) -> set[FoundTable]:
        """The tables that hold any of a glob's files. `root` is the folder above its first wildcard."""
        tables = tables_among(urls)
        first = pattern[len(root) + 1 :].partition("/")[0]
        if storage.is_local(root):
            folders = {folder for url in urls for folder in folders_above(url) if len(folder) > len(root)}
            tables |= {table.root: table for table in map(self._table_at, folders) if table}
        elif glob.has_magic(pattern) and any("/" in url[len(root) + 1 :] for url in urls):
            # One more listing, in place of a request for each folder.
            near = storage.match(storage.join(root, first), within=True)
            tables |= tables_among([found.url for found in near.within])
        if urls and (table := self.above(storage.join(root, first))):
            return {table}
        return set(filter(None, (outermost(tables, url) for url in urls)))


def _table_at(folder: str) -> FoundTable | None:
    store = storage.store_for(folder)
    present = store.which_folders(folder, [sign.folder for sign in _SIGNS])
    for sign, format in _SIGNS.items():
        if sign.folder in present and _shows(sign, storage.join(folder, sign.folder)):
            return FoundTable(folder, sign.what, format)
    return None


def _shows(sign: TableSign, folder: str) -> bool:
    if sign.names is None:
        return True
    if storage.is_local(folder) and not os.access(folder, os.R_OK):  # Someone else's, of the same name.
        return False
    return any(re.fullmatch(sign.names, name) for name in storage.store_for(folder).list_names(folder))


def _within(folder: str, files: list[InputFile], table: FoundTable, notices: Notices) -> list[InputFile]:
    inside = [file for file in files if file.url.startswith(f"{folder}/")]
    if len(inside) == len(files):
        return files
    partitions = {file.table.partition for file in inside if file.table}
    for file in files:
        if file.table and file.table.partition in partitions and not file.url.startswith(f"{folder}/"):
            raise DataError(
                f"{folder} is part of {table.what}, but not whole partitions of it: {file.url} belongs with "
                f"its files. Name {table.root} as the input, and pick rows from that."
            )
    notices.add(
        f"{folder} is part of {table.what}, {table.root}. "
        f"Of its {len(files):,} live files, those that lie in this folder are read: {len(inside):,}."
    )
    return inside


def _with_version(file: InputFile, found: Stat | None, table: FoundTable) -> InputFile:
    found = found or storage.store_for(file.url).stat(file.url)
    if found is None:
        raise DataError(
            f"{file.url} belongs to this snapshot of {table.root}, but is gone. "
            "It may have been vacuumed or expired: read a newer snapshot."
        )
    if found.size != file.size:
        raise DataError(
            f"{file.url} has {found.size:,} bytes, but {file.size:,} by its table's log. Copy it again."
        )
    return dataclasses.replace(file, version=found.version)
