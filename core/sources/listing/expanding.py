"""From one input, a file, folder, glob or table, to the files that it means."""

import functools
import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING
from urllib.parse import unquote

from shardwright import storage
from shardwright.dataset.folder import load_folder
from shardwright.dataset.layout import DATASET_INFO, FEATURES, INPUTS, MANIFEST, READS, REJECTS
from shardwright.errors import DataError, Notices, UsageError
from shardwright.sources.listing import names, tables
from shardwright.sources.listing.tables import ICEBERG, LoggedTable, folders_above, outermost, tables_among
from shardwright.sources.registry import source_named
from shardwright.storage.base import Matches, Stat
from shardwright.table.files import IN_MEMORY, InputFile

if TYPE_CHECKING:
    from shardwright.sources.listing.files import Listing

_METADATA = (MANIFEST, DATASET_INFO, FEATURES, INPUTS, READS, REJECTS, ".labels.txt", ".idx")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_UNDERSCORED_TABLE = re.compile(r"_.*\.(csv|tsv|parquet|jsonl)(\.\w+)?", re.IGNORECASE)
_NOT_A_TABLE = re.compile(
    r"(readme|license|licence|notice|source)(\.txt)?|.*\.(md|rst|pdf|html|ya?ml|py|sh|png|jpe?g|bmp|gif|webp|bak|orig)|.*~",
    re.IGNORECASE,
)
# What exports put beside their data. A manifest may be a table itself, so these count only beside others.
_SIDE_FILE = re.compile(
    r".*\.(metadata|avsc|crc|md5|sha\d+|lock|xsd|sql|ddl|proto|dvc)|.*:Zone\.Identifier"
    r"|[^.]*manifest|cache-[0-9a-f]{16}\w*\.arrow"
    r"|(.*[._-])?schema(\.json|\.txt)?|.*-manifest\.(json|csv)|.*\.\w+[.-]metadata\.json|thumbs\.db|desktop\.ini"
    r"|(manifest(-\w+)?|(dataset-)?metadata|datapackage|dataset_infos?|croissant)\.json",
    re.IGNORECASE,
)
_IMAGE = re.compile(r"[^.]*|.*\.(jpe?g|jfif|png|bmp|gif|webp|tiff?|avif|hei[cf]|p[bgp]m)", re.IGNORECASE)
_OUR_SHARD = re.compile(r"(.*?)/(?:Split-[^/]+/data_|[^/]+\.)tfrecord-\d+-of-\d+(?:\.gz)?")
_UNCOMMITTED = re.compile(r"/(_temporary|__magic[^/]*|\.(spark|hive)-staging[^/]*)/")
# Hadoop, gsutil and gcloud, Flume, Flink, rclone, WinSCP, browsers and, with 8 hex digits, the AWS tools.
_HALF_COPIED = re.compile(
    r"(\._COPYING_|\.gstmp|\.tmp|\.in-?progress(\.[\w-]+)?|\.partial|\.(file)?part|\.(cr)?download"
    r"|\.(csv|tsv|parquet|jsonl?|gz|zst)\.(?-i:(?=.*[A-F])(?=.*[a-f]))[0-9a-f]{8})$",
    re.IGNORECASE,
)

_ByUrl = dict[str, Stat]


def fixed_folder(location: str) -> str:
    """The folder that an input names, or the one that holds its file or the start of its glob."""
    return location if storage.store_for(location).is_folder(location) else storage.glob_root(location)


class InputExpander:
    def __init__(self, listing: "Listing", notices: Notices, reads_logs: bool) -> None:
        """Unless it `reads_logs`, tables and datasets are found but give no files."""
        self._listing, self._options, self._output = listing, listing.options, listing.output
        self._notices, self._reads_logs = notices, reads_logs
        # Each folder is looked into once, however many inputs lie below it.
        self._shards_in = functools.cache(self._stored_shards)
        self._table_at = functools.cache(tables.table_at)
        self._why_nothing: dict[str, str] = {}  # By input, in case it gives no file.

    def files(self, location: str) -> list[InputFile]:
        if location.startswith(IN_MEMORY):
            from shardwright.sources.memory import table_at

            return [table_at(location).file()]
        store = storage.store_for(location)
        if named := store.stat(location):
            return self._of_file(named)
        root = fixed_folder(location)
        if root == location:
            return self._of_folder(location, store.list_files(location))
        if not glob.has_magic(location):
            return []
        matches = storage.match(location, within=True)
        urls = [url for url in (*matches.folders, *_by_url(matches.files)) if self._is_input(root, f"{url}/")]
        # Datasets are read if the glob matches nothing else. Beside other data they are left out.
        if urls and _datasets_among(_by_url(matches.within)).issuperset(urls):
            return [file for folder in urls for file in self._of_dataset(folder)]
        if any(storage.basename(found.url).startswith("part-") for found in matches.files):
            _refuse_uncommitted(root, store.list_files(storage.join(root, "_temporary")))
        return self._as_named(location, root, self._of_matches(location, root, matches))

    def why_nothing(self, location: str) -> str:
        if location == self._output:
            return f"{location} is both the input and the output. Write to another folder."
        if why := self._why_nothing.get(location):
            return f"{location} {why}."
        if storage.store_for(location).is_folder(location):
            return f"The folder {location} holds no data files. Hidden files and markers do not count."
        return f"No file matches {location}." if glob.has_magic(location) else f"{location} does not exist."

    def _of_file(self, named: Stat) -> list[InputFile]:
        url, root = named.url, storage.parent(named.url)
        if _is_special(url):
            raise DataError(f"{url} is a pipe or a device, which cannot be read twice. Save it to a file.")
        if re.match(ICEBERG.names, storage.basename(url)):  # One state of a table stands for that table.
            table = ICEBERG._replace(root=storage.parent(root), state=url)
            spares_requests = not storage.is_local(url) and storage.basename(root) == table.log
            listed = storage.store_for(url).list_files(table.root) if spares_requests else []
            return self._of_table(url, table.root, table, _by_url(listed))
        return self._as_named(url, root, [_input_file(named, root)])

    def _of_folder(self, folder: str, listed: list[Stat]) -> list[InputFile]:
        urls = _by_url(listed)
        if folder != self._output and folder in _datasets_among(urls):
            return self._of_dataset(folder)
        table = None if folder in tables_among(urls) else self._table_above(folder)
        # A table that can be read holds only Parquet, so a folder with none is no part of it.
        if table and (table.format is None or any(map(_may_be_parquet, urls))):
            return self._of_table(folder, folder, table, urls)
        return self._as_shards(self._of_matches(folder, folder, Matches([], [folder], listed)))

    def _of_dataset(self, folder: str) -> list[InputFile]:
        if not self._reads_logs:
            return []
        self._why_nothing[folder] = "is a dataset with no records"
        return list(source_named("dataset").list(folder, self._options.snapshot, self._notices))

    def _of_matches(self, location: str, root: str, matches: Matches) -> list[InputFile]:
        folders, listed = set(matches.folders), _by_url(matches.within)
        logged = {
            folder: table
            for folder, table in tables_among(listed).items()
            if not folders.isdisjoint([folder, *folders_above(folder)]) and self._is_input(root, folder)
        }
        seen = _by_url(matches.files) | listed
        saved = [folder for folder in tables.saved_folders(seen) if self._is_input(root, f"{folder}/")]
        plain = _by_url(self._data_files(location, root, matches, logged, set(saved)))
        if self._options.format != "images":
            beside = [url for url in plain if _SIDE_FILE.fullmatch(storage.basename(url))]
            if len(beside) < len(plain) and not self._listing.adopts:
                for url in beside:
                    why = "a side file by its name, so it is left out. Name it to read it."
                    self._notices.add_for_file(plain.pop(url).url, why)
            names.refuse_copies(plain)
            names.refuse_broken_sets(plain, "*" if location == root else location)
        files = [_input_file(found, root) for found in plain.values()]
        for folder in saved:
            for split, own in tables.saved_files(folder, seen).items():
                files += [_input_file(found, root, split) for found in own]
        for folder, table in sorted(logged.items()):
            if outer := outermost(logged, folder):
                why = f"a table in the folder of {outer.what}, so it is left out."
                self._notices.add_for_file(folder, why)
            else:
                files += self._of_table(location, root, table, listed)
        if location == root:
            folders_of_one = [f"{folder}/" for folder in (*logged, *saved) if folder != root]
            files = with_splits(files, self._splits_in(root, [*plain, *folders_of_one]))
        return sorted(files, key=lambda file: names.in_order(file.url))

    def _splits_in(self, root: str, urls: list[str]) -> dict[str, str]:
        if is_images := self._options.format == "images":  # A class may be called train.
            urls = sorted({f"{storage.parent(storage.parent(url))}/" for url in urls})
        splits = names.splits_by_name(root, urls, not self._listing.assigns_splits)
        if is_images and len(urls) > 1 and not splits:
            raise UsageError(
                f"The class folders of {root} lie in both {urls[0]} and {urls[1]}. Put each image directly "
                "in its class's folder. With a glob, each image's own folder is its class wherever it lies."
            )
        return splits or names.lone_split(root, urls)

    def _of_table(self, location: str, root: str, table: LoggedTable, listed: _ByUrl) -> list[InputFile]:
        if not self._reads_logs:
            return []
        self._why_nothing[location] = f"holds no live file of {table.what}, so this snapshot has no rows"
        part = location if table.root in folders_above(root) else ""
        files = table.live_files(part, listed, self._options.snapshot, self._notices)
        partitions = _partitions(table.root if part else root, storage.join(table.root, ""))
        return [replace(file, partitions=partitions) for file in files]

    def _data_files(
        self, location: str, root: str, matches: Matches, logged: Mapping[str, LoggedTable], saved: set[str]
    ) -> Iterator[Stat]:
        """The files that hold rows, outside the `logged` tables and what Hugging Face `saved`."""
        matched, within = _by_url(matches.files), _by_url(matches.within)
        datasets, globbed_datasets = _datasets_among(within), _datasets_among(matched)
        seen = (within | matched).items()
        listed = {url: each for url, each in seen if not (self._is_ours(url) or outermost(logged, url))}
        _refuse_uncommitted(root, listed.values())
        for url, found in sorted(listed.items()):
            name, relative, why = storage.basename(url), url[len(root) :], None
            is_chosen = url in matched and (self._listing.adopts or not location.endswith("/*"))
            if saved and not saved.isdisjoint(folders_above(url)):
                if not (url.endswith(tables.SAVED_ENDINGS) or _is_hidden(relative)):
                    self._notices.add_for_file(url, "no part of its Hugging Face dataset, so it is left out.")
                continue
            if self._options.format == "images":  # Cameras start names with _.
                if "/." in relative or "/__MACOSX/" in relative:
                    continue
                is_image = _IMAGE.fullmatch(name) and not _NOT_A_TABLE.fullmatch(name.split(".")[0])
                if not is_image or _is_special(url):
                    why = "no image by its name, so it is left out."
            elif _is_hidden(relative):
                if not _UNDERSCORED_TABLE.fullmatch(name):
                    continue
                why = "left out, since its name starts with _. Name it outright to read it."
            elif url not in matched and datasets and (holders := datasets.intersection(folders_above(url))):
                only = f"holds no data files but those of the dataset {min(holders)}. Name that to read it"
                self._why_nothing[location] = only
                kind = "Shardwright" if storage.join(min(holders), MANIFEST) in within else "TFDS"
                why = f"part of a {kind} dataset, so it is left out. Name its folder to read it."
            elif name.endswith(_METADATA) and not globbed_datasets.isdisjoint(folders_above(url)):
                why = "a dataset's metadata, so it is left out. Name the folder to keep its splits and types."
            elif not is_chosen and _NOT_A_TABLE.fullmatch(name):
                why = "not a table by its name, so it is left out."
            elif (end := _HALF_COPIED.search(name)) and not (url in matched and location.endswith(end[0])):
                if url.removesuffix(end[0]).rstrip("_") not in listed:
                    raise DataError(
                        f"{url} is half copied, by its name, so the input is not whole. Wait for it, remove "
                        "it, or name the other files with a glob."
                    )
                why = "a half-copied form of the file beside it, so it is left out."
            elif _is_special(url):
                why = "a pipe, a socket or a device, so it is left out."
            if why:
                self._notices.add_for_file(url, why)
            else:
                yield found

    def _as_named(self, location: str, root: str, files: list[InputFile]) -> list[InputFile]:
        """Check files that were named or globbed, which a table or a dataset above them may hold."""
        plain = [file.url for file in files if not file.table]
        for table in self._tables_holding(location, root, plain) if self._reads_logs else ():
            problem = (
                f"{table.root} is {table.what}, but files in it were named, which may hold rows that "
                "were deleted, replaced or never committed."
            )
            if table.format:
                if any(map(_may_be_parquet, plain)):
                    raise DataError(f"{problem} Name the table's folder, or that of a partition.")
            elif not self._options.format:
                raise DataError(f"{problem} To read them as they lie, name their format with --format.")
            else:
                self._notices.add(problem)
        return self._as_shards(files)

    def _as_shards(self, files: list[InputFile]) -> list[InputFile]:
        """Those of our own datasets have their splits and types, however they were named."""
        named = []
        for file in files:
            shard = None if self._listing.adopts or file.table else _OUR_SHARD.fullmatch(file.url)
            named += self._shards_in(shard[1]).get(file.url, [file]) if shard else [file]
        return named

    def _tables_holding(self, pattern: str, root: str, urls: list[str]) -> set[LoggedTable]:
        """The tables that hold any of a glob's files. `root` is the folder above its first wildcard."""
        first = storage.join(root, pattern[len(root) + 1 :].partition("/")[0])
        if urls and (table := self._table_above(first)):
            return {table}
        near = tables_among(urls)
        if storage.is_local(root):
            folders = {folder for url in urls for folder in folders_above(url) if len(folder) > len(root)}
            near |= {table.root: table for table in map(self._table_at, folders) if table}
        elif glob.has_magic(pattern) and any("/" in url[len(root) + 1 :] for url in urls):
            # One more listing, in place of a request for each folder.
            near |= tables_among(_by_url(storage.match(first, within=True).within))
        return set(filter(None, (outermost(near, url) for url in urls)))

    def _table_above(self, url: str) -> LoggedTable | None:
        return next(filter(None, map(self._table_at, folders_above(url))), None)

    def _stored_shards(self, folder: str) -> dict[str, list[InputFile]]:
        """What each shard of a dataset that we wrote gives as an input, which is nothing if it is empty."""
        manifest = storage.store_for(folder).stat(storage.join(folder, MANIFEST))
        if not manifest or (dataset := load_folder(folder)).is_adopted:
            return {}
        return {url: [] for url in dataset.shards()} | {file.url: [file] for file in self._of_dataset(folder)}

    def _is_input(self, root: str, url: str) -> bool:
        return not (_is_hidden(url[len(root) :]) or self._is_ours(url))

    def _is_ours(self, url: str) -> bool:
        is_output = self._output is not None and url.startswith(f"{self._output}/")
        return is_output or storage.basename(url) in self._listing.markers


def with_splits(files: list[InputFile], splits: Mapping[str, str]) -> list[InputFile]:
    """A file with no split gets that of its URL, or of the nearest folder above it that has one."""

    def split_of(file: InputFile) -> str | None:
        places = (file.place, *(f"{folder}/" for folder in folders_above(file.place)))
        return file.split or next(filter(None, map(splits.get, places)), None)

    return [replace(file, split=split_of(file)) for file in files] if splits else files


def _input_file(found: Stat, root: str, split: str | None = None) -> InputFile:
    partitions = _partitions(root, found.url)
    return InputFile(found.url, found.size, found.version, split=split, partitions=partitions)


def _by_url(files: Iterable[Stat]) -> _ByUrl:
    return {found.url: found for found in files}


def _datasets_among(urls: Iterable[str]) -> set[str]:
    """The folders of ours and of TFDS's. Hugging Face has a dataset_info.json too, but no records."""
    ours, described, with_records = set(), set(), set()
    for folder, _, name in (url.rpartition("/") for url in urls):
        if name == MANIFEST:
            ours.add(folder)
        elif name == DATASET_INFO:
            described.add(folder)
        elif "tfrecord" in name or ".array_record" in name:
            with_records |= {folder, storage.parent(folder)}
    return ours | (described & with_records)


def _refuse_uncommitted(root: str, files: Iterable[Stat]) -> None:
    for found in files:
        if found.size and _UNCOMMITTED.search(found.url, len(root)):
            raise DataError(
                f"{found.url} is a part that a job has not committed, so {root} is not whole. Wait for that "
                "job or run it again. If it is left from a job that was repeated, remove it."
            )


def _may_be_parquet(url: str) -> bool:
    name = storage.basename(url)
    return name.endswith((".parquet", ".orc", ".avro")) or not ("." in name or name.startswith("_"))


def _is_special(url: str) -> bool:
    """A pipe, a socket or a device."""
    return storage.is_local(url) and not os.path.isfile(url) and os.path.exists(url)


def _is_hidden(relative: str) -> bool:
    """Hidden files, and what Hadoop and Spark leave beside data, such as _SUCCESS and _temporary/."""
    parts = relative.split("/")
    is_hidden = any(name.startswith(".") or (name.startswith("_") and "=" not in name) for name in parts)
    return is_hidden or relative.endswith("_$folder$")


def _partitions(root: str, url: str) -> tuple[tuple[str, str | None], ...]:
    """The key=value folders below the root, and those that lead straight down to it."""
    while "=" in storage.basename(root):
        root = storage.parent(root)
    pairs = (folder.partition("=") for folder in url[len(root) :].split("/")[:-1])
    values = {unquote(key): unquote(value) for key, equals, value in pairs if equals and key}
    return tuple((key, None if value in ("", _HIVE_NULL) else value) for key, value in values.items())
