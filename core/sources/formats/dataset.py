"""A Shardwright or TFDS dataset, with its splits and types."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from shardwright import storage
from shardwright.dataset.arrow import TypedDecoder, plain_features_of
from shardwright.dataset.folder import Folder, load_folder
from shardwright.dataset.shards import Shards
from shardwright.errors import DataError, Notices, UsageError
from shardwright.records.frames import in_batches
from shardwright.schema.infer.profile import Profile
from shardwright.schema.model import Feature
from shardwright.sources.formats.tfrecord import BATCH_BYTES, BATCH_RECORDS, key_contents
from shardwright.sources.model import Chunk, Reading, Source, SurveyedFile
from shardwright.splits.options import SPLIT_NAME_RULE, is_split_name
from shardwright.table import json_column
from shardwright.table.files import InputFile, Snapshot, TableFile
from shardwright.table.logical import type_refusal
from shardwright.table.rows import Rows

_KINDS = {"float64": "float32", "label": "string", "json": "string"}  # As a profile names them.


class _Stored:
    """What a worker needs of one dataset."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.folder = folder = load_folder(snapshot.table)
        if folder.witness.digest != snapshot.version:
            raise DataError(
                f"The dataset in {folder.url} changed during the run. Run again once nothing writes to it."
            )
        self.shards, self.lengths = Shards([folder], check_crcs=True), dict[str, int]()
        for split in folder.splits:
            self.lengths.update(zip(split.filepaths, split.shard_lengths, strict=True))
        self.features: list[Feature] = []  # Each says how it is read from the columns.
        self.columns: dict[str, Feature] = {}  # By the names under which they are given.
        for feature in folder.features:
            columns = {part.name: part for part in plain_features_of(feature)}
            if feature.type == "image":  # Its format and size are found again, from its bytes.
                data, *_, source_id = columns.values()
                columns = {feature.name: data, source_id.name: source_id}
                feature = replace(feature, source_id=f"{feature.name}/source_id")
            elif feature.type == "boxes":
                feature = replace(feature, columns=tuple(field.key for field in feature.fields()))
            self.features.append(feature)
            self.columns |= columns


_load = functools.lru_cache(maxsize=16)(_Stored)


class DatasetSource(Source):
    """The metadata has the counts and the types, so the records are read only once."""

    def plan(self, file: InputFile, reading: Reading) -> list[Chunk]:
        stored = _stored(file)
        (_, shard), records = stored.shards.find(file.url), stored.lengths[file.url]
        size = (shard.unzipped_bytes or file.size) if shard and not stored.folder.is_sequential else 1
        cuts = reading.ranges(0, records, size)
        columns = {n: key_contents([_KINDS.get(f.type, f.type)], f.shape) for n, f in stored.columns.items()}
        summary = SurveyedFile([], Profile.of_columns(file, columns), features=tuple(stored.features))
        return [Chunk(file, "dataset", a, b, rows=b - a, summary=None if a else summary) for a, b in cuts]

    def read(self, chunk: Chunk, reading: Reading, notices: Notices) -> Iterator[Rows]:
        stored, url, row = _stored(chunk.file), chunk.file.url, chunk.start
        declared = reading.declared.features if reading.declared else ()
        as_json = {each.source for each in declared if each.type == "json"}
        unread = reading.unwanted(name for name, each in stored.columns.items() if each.logical_type)
        wanted = {name: each for name, each in stored.columns.items() if name not in unread}
        names = [
            json_column(name) if name in as_json and each.type == "json" else name
            for name, each in wanted.items()
        ]
        decoder = TypedDecoder(list(wanted.values()), notices)
        reader = stored.shards.open(url, stored.lengths[url])
        runs = reader.read(chunk.start, chunk.end) if chunk.rows else ()
        for records in in_batches(runs, BATCH_RECORDS, BATCH_BYTES):
            columns = dict(zip(names, decoder.arrays(records).values(), strict=True))
            yield Rows(columns, np.arange(row, row := row + len(records)), chunk.file)

    def list(self, location: str, snapshot: str | None, notices: Notices) -> Sequence[InputFile]:
        """The shards that hold records, in their stored order, each with its split."""
        if snapshot is not None:
            raise UsageError(f"--snapshot is for Delta and Iceberg tables, and {location} is a dataset.")
        folder = load_folder(location)
        _check_types(folder, notices)
        if odd := [split.name for split in folder.splits if not is_split_name(split.name)]:
            raise DataError(
                f"{location} has the split {odd[0]!r}, but {SPLIT_NAME_RULE}. "
                "Name its files instead, as SPLIT=GLOB."
            )
        format = "tfrecord" if folder.why_untyped else "dataset"
        state = Snapshot(location, format, folder.witness.digest, b"")
        listed = {found.url: found for found in storage.store_for(location).list_files(location)}
        if folder.is_adopted and folder.manifest:
            known = {*folder.shards(), folder.witness.url}
            known |= {storage.join(location, file.path) for file in folder.manifest.files()}
            for url in (url for url in listed.keys() - known if "/." not in url[len(location) :]):
                notices.add_for_file(url, "not among the files that were adopted, so it is left out.")
        files = []
        for split in folder.splits:
            for url in compress(split.filepaths, split.shard_lengths):
                if not (found := listed.get(url) or storage.store_for(url).stat(url)):
                    raise DataError(f"{url} belongs to the dataset in {location}, but is gone. Restore it.")
                table = TableFile(state, split.name)
                files.append(InputFile(url, found.size, found.version, split=split.name, table=table))
        return files


def stored_splits(files: Iterable[InputFile]) -> list[str]:
    """The splits of the datasets among the inputs, in their stored order, and with the empty ones."""
    shards = {(file.table.snapshot, file.split): file for file in files if file.table and file.is_shard}
    return [
        split.name
        for (snapshot, _), file in shards.items()
        for split in _stored(file).folder.splits
        if (snapshot, split.name) in shards or not any(split.shard_lengths)
    ]


def _stored(file: InputFile) -> _Stored:
    if file.table is None:
        raise UsageError(
            f"{file.url} is read as a dataset. Name the dataset's folder, and leave out --format."
        )
    return _load(file.table.snapshot)


def _check_types(folder: Folder, notices: Notices) -> None:
    if not folder.is_described:
        notices.add(f"The types of {folder.url} are inferred from its records, since {folder.why_untyped}.")
    elif folder.why_untyped:
        for feature in folder.features:  # Its records alone would not show such a type.
            raise type_refusal(feature.name, str(feature.logical_type), "leave it out there")
        raise DataError(
            f"The types of {folder.url} are not known, since {folder.why_untyped}. To read its records as "
            "they are stored, with inferred types and no class names, give each split's shards as SPLIT=GLOB."
        )
    elif folder.manifest is None:
        for key in (field.key for field in folder.fields if field.is_image):
            notices.add(f"The image {key!r} of {folder.url} keeps its key, and is read as bytes.")
