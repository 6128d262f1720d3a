"""Folders that keep a list of their own files: tables, by their logs, and Hugging Face's datasets."""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from shardwright import storage
from shardwright.errors import DataError, Notices
from shardwright.sources.listing.names import in_order, refuse_broken_sets
from shardwright.sources.registry import source_named
from shardwright.splits.options import SPLIT_NAME_RULE, is_split_name
from shardwright.storage.base import Stat
from shardwright.table.files import InputFile


class LoggedTable(NamedTuple):
    """A kind of table, with the signs that show it. One that was found has its `root`."""

    what: str
    log: str  # The folder of its log. A table that has none is known by the names of its data files.
    names: str = ""  # A pattern for the names in that folder, unless the folder's own is proof enough.
    format: str | None = None  # None where it cannot be read.
    root: str = ""
    state: str = ""  # The file of its log that the user named in its place.

    def live_files(
        self, folder: str, listed: Mapping[str, Stat], snapshot: str | None, notices: Notices
    ) -> Iterator[InputFile]:
        """The files of one snapshot, or those of them in `folder`. `listed` spares a request for each."""
        if self.format is None:
            raise DataError(
                f"{self.root} is {self.what}, which Shardwright cannot read: its files may hold rows that "
                "were deleted, replaced or never committed. Export it to Parquet, Delta or Iceberg. To read "
                "the files as they lie, name them with a glob and pass --format."
            )
        live = source_named(self.format).list(self.state or self.root, snapshot, notices)
        files = sorted(live, key=lambda file: in_order(file.url))
        for file in self._within(folder, files, notices) if folder else files:
            if not (found := listed.get(file.url) or storage.store_for(file.url).stat(file.url)):
                raise DataError(
                    f"{file.url} belongs to this snapshot of {self.root}, but is gone. "
                    "It may have been vacuumed or expired: read a newer snapshot."
                )
            if found.size != file.size:
                raise DataError(
                    f"{file.url} has {found.size:,} bytes, but {file.size:,} by its table's log. "
                    "Copy it again."
                )
            yield replace(file, version=found.version)

    def _within(self, folder: str, files: list[InputFile], notices: Notices) -> list[InputFile]:
        inside = [file for file in files if file.url.startswith(f"{folder}/")]
        partitions = {file.table.partition for file in inside if file.table}
        for file in files:
            if file.table and file.table.partition in partitions and not file.url.startswith(f"{folder}/"):
                raise DataError(
                    f"{folder} is part of {self.what}, but not whole partitions of it: {file.url} belongs "
                    f"with its files. Name {self.root} as the input, and pick rows from that."
                )
        if len(inside) < len(files):
            notices.add(
                f"{folder} is part of {self.what}, {self.root}. "
                f"Of its {len(files):,} live files, those that lie in this folder are read: {len(inside):,}."
            )
        return inside


ICEBERG = LoggedTable(
    "an Iceberg table", "metadata", r"(v\d+|\d{5,}-[\w-]+)(\.gz)?\.metadata\.json(\.gz)?$", "iceberg"
)
_HIVE_BUCKET = r"((delete_)?delta|base)_\d{7,}(_v?\d+)*/(bucket_\d{5}|\d{6}_\d)[^/]*$"
# A table with two logs is read by the first.
_KINDS = (
    LoggedTable("a Delta table", "_delta_log", format="delta"),
    ICEBERG,
    LoggedTable("a Hudi table", ".hoodie"),
    LoggedTable("the output of a Spark stream", "_spark_metadata"),
    LoggedTable("a Paimon table", "snapshot", r"snapshot-\d+$"),
    LoggedTable("a Lance table", "_versions", r"\d+\.manifest$"),
    LoggedTable("a transactional Hive table", "", _HIVE_BUCKET),
    LoggedTable("a DuckLake table", "", r"ducklake-[0-9a-f-]{36}(?:-delete)?\.parquet$"),
)
# The lists that Hugging Face's `save_to_disk` and `load_dataset` put beside their Arrow streams.
_SPLITS, _STATE, _INFO = "dataset_dict.json", "state.json", "dataset_info.json"
SAVED_ENDINGS = (f"/{_SPLITS}", f"/{_STATE}", f"/{_INFO}", ".arrow")


def tables_among(urls: Collection[str]) -> dict[str, LoggedTable]:
    """By their roots, the tables whose signs are among these files."""
    tables: dict[str, LoggedTable] = {}
    for kind in _KINDS:
        pattern = re.compile(f"/{re.escape(kind.log)}/{kind.names}" if kind.log else f"/{kind.names}")
        for root in {found.string[: found.start()] for found in map(pattern.search, urls) if found}:
            tables.setdefault(root, kind._replace(root=root))
    return tables


def table_at(folder: str) -> LoggedTable | None:
    """The table whose log lies in this folder, which takes a request or two to find out."""
    store = storage.store_for(folder)
    present = store.which_folders(folder, [kind.log for kind in _KINDS if kind.log])
    for kind in (kind for kind in _KINDS if kind.log in present):
        log = storage.join(folder, kind.log)
        may_list = not storage.is_local(log) or os.access(log, os.R_OK)  # It may be someone else's folder.
        if not kind.names or (may_list and any(re.match(kind.names, n) for n in store.list_names(log))):
            return kind._replace(root=folder)
    return None


def folders_above(url: str) -> Iterator[str]:
    """The nearest first, as far as the bucket or the disk's first folder."""
    least = 1 if storage.is_local(url) else 2
    while (url := url.rpartition("/")[0]).count("/") >= least:
        yield url


def outermost(tables: Mapping[str, LoggedTable], url: str) -> LoggedTable | None:
    """The table that holds a file."""
    holding = [tables[folder] for folder in folders_above(url) if folder in tables] if tables else []
    return holding[-1] if holding else None


def saved_folders(listed: Mapping[str, Stat]) -> list[str]:
    """The folders that hold a Hugging Face `DatasetDict`, or a `Dataset` that is no part of one."""
    dicts = {storage.parent(url) for url in listed if storage.basename(url) == _SPLITS}
    described = {storage.parent(url) for url in listed if storage.basename(url) == _INFO}
    single = described & {storage.parent(url) for url in listed if url.endswith((f"/{_STATE}", ".arrow"))}
    return sorted(dicts | {folder for folder in single if storage.parent(folder) not in dicts})


def saved_files(folder: str, listed: Mapping[str, Stat]) -> dict[str | None, list[Stat]]:
    """By split, those that a saved folder lists. Cached results of `map` may lie beside them."""
    is_dict = storage.join(folder, _SPLITS) in listed
    if not is_dict and storage.join(folder, _STATE) in listed:
        return {None: _of_dataset(folder, listed)}
    with _json_in(storage.join(folder, _SPLITS if is_dict else _INFO)) as index:
        splits = list(map(str, index["splits"]))
    if odd := [split for split in splits if not is_split_name(split)]:
        problem = f"{folder} has a split named {odd[0]!r}: {SPLIT_NAME_RULE}"
        raise DataError(f"{problem}. Give each of its folders as SPLIT=INPUT.")
    if is_dict:
        return {split: _of_dataset(f"{folder}/{split}", listed) for split in splits}
    return {split: _cached(folder, split, listed) for split in splits}


def _cached(folder: str, split: str, listed: Mapping[str, Stat]) -> list[Stat]:
    """`load_dataset` names a split's files NAME-SPLIT.arrow, with shard numbers if there are several."""
    pattern = re.compile(rf"{re.escape(folder)}/[^/]+-{split}(-\d+-of-\d+)?\.arrow")
    urls = sorted(filter(pattern.fullmatch, listed)) or [storage.join(folder, f"NAME-{split}.arrow")]
    refuse_broken_sets(urls)
    return [_present(folder, storage.basename(url), listed) for url in urls]


def _of_dataset(folder: str, listed: Mapping[str, Stat]) -> list[Stat]:
    with _json_in(_present(folder, _STATE, listed).url) as state:
        names = [str(each["filename"]) for each in state["_data_files"]]
    if state.get("_indices_data_files"):
        raise DataError(f"{folder} keeps a choice of its rows apart from them. Load it and save it again.")
    return [_present(folder, name, listed) for name in names]


def _present(folder: str, name: str, listed: Mapping[str, Stat]) -> Stat:
    url = storage.join(folder, name)
    if url not in listed:
        raise DataError(f"{url} is part of a Hugging Face dataset, but is missing. Copy or save it again.")
    return listed[url]


@contextmanager
def _json_in(url: str) -> Iterator[Any]:
    """What the block fails to find in it counts as damage."""
    try:
        yield json.loads(storage.store_for(url).read_bytes(url))
    except (ValueError, LookupError, TypeError, RecursionError):
        problem = f"{url} is damaged, or Hugging Face did not write it"
        raise DataError(f"{problem}. Copy or save it again.") from None
