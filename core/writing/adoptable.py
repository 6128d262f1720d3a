"""Which files `adopt` takes, and which schemas it can hold them to."""

import dataclasses
import functools
import glob
import os
import re
from collections.abc import Sequence
from contextlib import suppress

from shardwright import storage
from shardwright.base.notices import Notices
from shardwright.commit.folder import read_journal
from shardwright.dataset import layout
from shardwright.dataset.manifest import parse_manifest
from shardwright.errors import DataError, UsageError
from shardwright.records.frames import HEADER_BYTES, checked_length
from shardwright.schema.model import AUTO, FETCHED, Feature, Schema
from shardwright.sources.formats.tfrecord import compression_of, pieces_of
from shardwright.sources.listing.expanding import Scope, fixed_folder
from shardwright.sources.listing.files import Input, NoInputError, list_plain_files
from shardwright.sources.listing.names import lone_split, splits_by_name
from shardwright.table.files import InputFile

_BESIDE_RECORDS = re.compile(
    r"readme|licen[cs]e|.*\.(jsonl?|txt|md|pbtxt|ya?ml|csv|tsv|html|py|sh|log|idx|index)", re.IGNORECASE
)


def list_adoptable(inputs: Sequence[Input], output: str, notices: Notices) -> list[InputFile]:
    """The output may be the very folder that holds the files."""
    owned_in = functools.cache(_owned_in)
    patterns = [dataclasses.replace(each, location=_as_pattern(each.location)) for each in inputs]
    named, files = {each.location for each in inputs}, list[InputFile]()
    for file in list_plain_files(patterns, Scope(adopts=True)):
        if file.url not in named and _BESIDE_RECORDS.fullmatch(storage.basename(file.url)):
            if _is_metadata(file.url, output):
                continue
            if not _starts_with_record(file):
                notices.add_for_file(file.url, "not a TFRecord file, so it is left out.")
                continue
        for url in {file.url, os.path.realpath(file.url) if storage.is_local(file.url) else file.url}:
            for folder in (storage.parent(url), storage.parent(storage.parent(url))):
                if url in owned_in(folder) or f"/{layout.WORK_FOLDER}/" in url:
                    raise UsageError(
                        f"{file.url} belongs to the Shardwright dataset in {folder}, and --overwrite there "
                        "would delete it. Load that dataset as it is, or adopt a copy of the file."
                    )
        if file.partitions:
            notices.add("Adopted records stay as they are, so their key=value folders become no features.")
        files.append(dataclasses.replace(file, index=len(files), partitions=()))
    for each, pattern in zip(inputs, patterns, strict=True):
        if not storage.store_for(each.location).stat(each.location) and not _finds(pattern, files):
            raise NoInputError(f"{each.location} does not exist, or holds no TFRecord file.")
    if any(each.split for each in inputs):
        return files
    root, urls = min((fixed_folder(each.location) for each in inputs), key=len), [file.url for file in files]
    splits = splits_by_name(root.rpartition("/")[0], urls)
    if not splits and named == {root}:
        splits = lone_split(root, urls)
    return [dataclasses.replace(file, split=splits.get(file.url)) for file in files]


def check_adoptable(schema: Schema) -> None:
    """A schema can only say what the records are, since they are never rewritten."""
    advice = "To change records, use `shardwright convert`."
    if schema.drop:
        raise UsageError(f"The schema has `drop`, but adopted records stay as they are. {advice}")
    for feature in schema.features:
        plain = Feature(feature.name, feature.type, feature.shape, names=feature.names)
        needs_encoding = feature.type in (*FETCHED, "boxes")
        if feature != plain or needs_encoding or (feature.type == AUTO and feature.shape):
            raise UsageError(
                f"Feature {feature.name!r}: adopted records stay as they are, so it takes only a `type` "
                f"other than image, file or boxes, and with that a `shape` and `names`. {advice}"
            )


def _as_pattern(location: str) -> str:
    """A folder becomes a glob, which still finds its files after it has been adopted."""
    is_folder = storage.store_for(location).is_folder(location)
    return storage.join(location, "**", "*") if is_folder else location


def _finds(pattern: Input, files: Sequence[InputFile]) -> bool:
    if not glob.has_magic(pattern.location):
        return False
    matches, urls = storage.match(pattern.location, within=True), {file.url for file in files}
    return any(found.url in urls for found in (*matches.files, *matches.within))


def _starts_with_record(file: InputFile) -> bool:
    with suppress(DataError):
        head = next(pieces_of(file, decompress=compression_of(file) is not None), b"")
        return len(head) >= HEADER_BYTES and checked_length(head) is not None
    return False


def _is_metadata(url: str, output: str) -> bool:
    path = url.removeprefix(f"{output}/")
    return path in (layout.MANIFEST, layout.INPUTS) or bool(re.fullmatch(r"index/[^/]+\.idx", path))


def _owned_in(folder: str) -> set[str]:
    """What a commit in this folder may remove."""
    if folder.endswith(":/"):  # Above a bucket.
        return set()
    url, journal = storage.join(folder, layout.MANIFEST), read_journal(folder)
    paths = set(journal.paths if journal else ())
    with suppress(FileNotFoundError):
        if not (data := storage.store_for(url).read_bytes(url)).startswith(layout.TOMBSTONE):
            paths |= {file.path for file in parse_manifest(data, url).files()}
    return {storage.join(folder, path) for path in paths}
