"""Adopting TFRecord files that stay where they are: choosing them, scanning them and describing them."""

import functools
import glob
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import xxhash

import shardwright
from shardwright import storage
from shardwright.base import MAX_COLUMNS
from shardwright.commit.destination import FolderState, digest_of, read_journal
from shardwright.commit.publish import StagedDataset
from shardwright.commit.target import StagedFile, Target
from shardwright.dataset import layout
from shardwright.dataset.manifest import ADOPTED_VERSION, Manifest, RowCounts, Split, is_inside
from shardwright.errors import DataError, Notices, UsageError, suggest
from shardwright.example.decode import BadExampleError, Decoder, Holdings, add_keys, check_labels, survey_keys
from shardwright.records.files import PageDigester, Shard, StoredFile, TailDigester, checksum_of
from shardwright.records.frames import HEADER_BYTES, BrokenStreamError, Payloads, checked_length, gunzip
from shardwright.runtime.runtime import SURVEYING, Progress
from shardwright.schema.checks import check_schema
from shardwright.schema.files import schema_to_dict
from shardwright.schema.model import AUTO, FETCHED, Feature, Field, Schema
from shardwright.sources.formats.tfrecord import compression_of, pieces_of, sound_frames, unreadable
from shardwright.sources.listing.expanding import fixed_folder
from shardwright.sources.listing.files import Input, Listing, NoInputError, describe_inputs, fingerprint
from shardwright.sources.listing.names import lone_split, splits_by_name
from shardwright.splits.options import DEFAULT_SPLIT
from shardwright.table import VARIABLE
from shardwright.table.files import InputFile

_BESIDE_RECORDS = re.compile(
    r"readme|licen[cs]e|.*\.(jsonl?|txt|md|pbtxt|ya?ml|csv|tsv|html|py|sh|log|idx|index)", re.IGNORECASE
)
_METADATA = re.compile(rf"{re.escape(layout.MANIFEST)}|{re.escape(layout.INPUTS)}|index/[^/]+\.idx")
_ONE_STREAM = (
    "These gzip files can be read only in order. For training_batches and source, "
    "convert this dataset with --compression gzip."
)
_MEND_SCHEMA = "Mend the schema, leave that key out, or have `shardwright convert` change its values."


def list_adoptable(inputs: Sequence[Input], output: str, notices: Notices) -> list[InputFile]:
    """The output may be the very folder that holds the files."""
    owned_in = functools.cache(_owned_in)
    patterns = list(map(_as_pattern, inputs))
    named, files = {each.location for each in inputs}, list[InputFile]()
    for file in Listing(patterns, adopts=True).plain_files():
        if file.url not in named and _BESIDE_RECORDS.fullmatch(storage.basename(file.url)):
            if _METADATA.fullmatch(file.url.removeprefix(f"{output}/")):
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
        files.append(replace(file, index=len(files), partitions=()))
    for each, pattern in zip(inputs, patterns, strict=True):
        if not storage.store_for(each.location).stat(each.location) and not _finds(pattern, files):
            raise NoInputError(f"{each.location} does not exist, or holds no TFRecord file.")
    if any(each.split for each in inputs):
        return files
    root, urls = min((fixed_folder(each.location) for each in inputs), key=len), [file.url for file in files]
    splits = splits_by_name(root.rpartition("/")[0], urls)
    if not splits and named == {root}:
        splits = lone_split(root, urls)
    return [replace(file, split=splits.get(file.url)) for file in files]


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


def _as_pattern(given: Input) -> Input:
    """A folder becomes a glob, which still finds its files after it has been adopted."""
    is_folder = storage.store_for(given.location).is_folder(given.location)
    return replace(given, location=storage.join(given.location, "**", "*")) if is_folder else given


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


def _owned_in(folder: str) -> set[str]:
    """What a commit in this folder may remove."""
    if folder.endswith(":/"):  # Above a bucket.
        return set()
    state = FolderState(folder, journal=read_journal(folder))
    state.read_manifest()
    return {storage.join(folder, path) for path in state.ours}


class ScannedFile(NamedTuple):
    file: InputFile
    shard: Shard
    staged_index: StagedFile


@dataclass
class Scanned:
    files: list[ScannedFile] = field(default_factory=list)
    held: dict[str, Holdings] = field(default_factory=dict)
    first_files: dict[tuple[str, str], str] = field(default_factory=dict)  # For each key and kind of list.

    def merge(self, other: "Scanned") -> "Scanned":
        self.files += other.files
        add_keys(self.held, other.held)
        if len(self.held) > MAX_COLUMNS:
            raise DataError(f"The files have over {MAX_COLUMNS:,} keys between them, which is the limit.")
        for pair, url in other.first_files.items():
            self.first_files[pair] = min(url, self.first_files.get(pair, url))
        return self

    def holders(self, field: Field) -> int:
        """How many records have a value for it. Where one value is due, an empty list is a gap."""
        held = self.held[field.key]
        return held.filled + (held.empty if field.shape == (VARIABLE,) else 0)

    def schema(self, declared: Sequence[Feature]) -> Schema:
        if not self.held:
            raise DataError("There is nothing to adopt: the files hold no record with a key.")
        for key in (each.key for feature in declared for each in feature.fields()):
            if key not in self.held:
                hint = suggest(key, self.held, "keys")
                raise UsageError(f"The schema has {key!r}, which no record has. {hint}")
        typed = [feature for feature in declared if feature.type != AUTO]
        others = self.held.keys() - {each.key for feature in typed for each in feature.fields()}
        features = [*typed, *map(self._inferred, sorted(others))]
        schema = Schema(tuple(sorted(features, key=lambda feature: feature.name)))
        check_schema(schema)
        return schema

    def _inferred(self, key: str) -> Feature:
        held = self.held[key]
        if len(held.dtypes) > 1:
            kinds = (Field(key, dtype).kind for dtype in held.dtypes)
            places = " and ".join(f"{kind} in {self.first_files[key, kind]}" for kind in kinds)
            raise DataError(f"The key {key!r} holds {places}. `shardwright convert` can give it one type.")
        return Feature(key, held.field(key).dtype, held.shape)


@dataclass(frozen=True, kw_only=True)
class Adoption(Target):
    name: str
    declared: tuple[Feature, ...]

    def scan(self, file: InputFile, number: int, progress: Progress) -> Scanned:
        """Reads the file once. It is shard `number` of its split."""
        compression = compression_of(file)
        if compression not in (None, "gzip"):
            raise DataError(f"{file.url} is compressed with {compression}. Use `shardwright convert` for it.")
        decoder = Decoder([each for f in self.declared if f.type != AUTO for each in f.fields()])
        hasher, tail, keys, records, size = xxhash.xxh3_64(), TailDigester(), dict[str, Holdings](), 0, 0

        def pieces() -> Iterator[bytes]:
            for piece in pieces_of(file):
                hasher.update(piece)
                tail.write(piece)
                yield piece
                progress.check()
                progress.advance(SURVEYING, len(piece))

        with self.stage(layout.index_path(file.split or DEFAULT_SPLIT, number)) as staged:
            index = PageDigester(staged)
            try:
                for frames in sound_frames(gunzip(pieces()) if compression else pieces(), file.url):
                    run, offsets = Payloads.of(frames), frames.offsets + size
                    survey_keys(keys, run)
                    try:
                        if decoder.fields:
                            check_labels(decoder.fields, decoder.columns(run.buffers, run.places))
                    except BadExampleError as misfit:
                        offset = int(offsets[misfit.row])
                        raise unreadable(file, records + misfit.row, offset, misfit, _MEND_SCHEMA) from None
                    index.write(offsets[:-1].astype("<u8").tobytes())
                    records, size = records + frames.records, int(offsets[-1])
            except BrokenStreamError as error:
                raise unreadable(file, records, size, error) from None
            except BadExampleError as error:
                raise unreadable(file, records + error.row, int(offsets[error.row]), error) from None
            members = [0, 0, records, file.size] if compression else []  # The whole file counts as one.
            index.write(np.array([size, *members], "<u8").tobytes())
        within = file.url.removeprefix(f"{self.folder}/")
        stored = StoredFile(within if is_inside(within) else file.url, file.size, checksum_of(hasher))
        unzipped = size if compression else None
        shard = Shard(records, stored, staged.result().file, tail.digest(), index.digests(), unzipped)
        kinds = ((key, Field(key, dtype).kind) for key, held in keys.items() for dtype in held.dtypes)
        return Scanned([ScannedFile(file, shard, staged.result())], keys, dict.fromkeys(kinds, file.url))

    def describe(self, found: Scanned, files: Sequence[InputFile]) -> StagedDataset:
        scanned = sorted(found.files, key=lambda each: each.file.index)
        if [each.file for each in scanned] != list(files):
            raise DataError("The runner lost or doubled files. Nothing is committed.")
        # A file of no bytes is neither gzip nor plain.
        kinds = {each.shard.unzipped_bytes is not None: each.file.url for each in scanned if each.file.size}
        if len(kinds) > 1:
            raise DataError(
                f"{kinds[True]} is gzip, but {kinds[False]} is not. Adopt each kind into a folder of its "
                "own, or use `shardwright convert`."
            )
        is_gzip = True in kinds
        scanned = [each for each in scanned if each.file.size or not is_gzip]
        shards: dict[str, list[Shard]] = {file.split or DEFAULT_SPLIT: [] for file in files}
        if len({name.lower() for name in shards}) < len(shards):
            raise UsageError(
                f"Split names differ only in letter case, which many disks ignore: {list(shards)}."
            )
        for each in scanned:
            shards[each.file.split or DEFAULT_SPLIT].append(each.shard)
        records, schema = sum(each.shard.records for each in scanned), found.schema(self.declared)
        gaps = {each.key: records - found.holders(each) for each in schema.fields()}
        input_list = describe_inputs(files)
        inputs = self.stage_bytes(layout.INPUTS, input_list)
        manifest = Manifest(
            format_version=ADOPTED_VERSION,
            adopted=True,
            written_by=f"shardwright {shardwright.__version__}",
            name=self.name,
            compression="gzip" if is_gzip else None,
            schema=schema_to_dict(schema),
            fields=schema.fields(),
            missing={key: count for key, count in sorted(gaps.items()) if count},
            splits=[Split(*split) for split in shards.items()],
            rows=RowCounts(records, records),
            options=dict(self.recipe),
            inputs_fingerprint=fingerprint(input_list),
            side_files=[inputs.file],
            notices=[_ONE_STREAM] if is_gzip else [],
        ).to_json()
        described = self.stage_bytes(layout.MANIFEST, manifest)
        staged = [*(each.staged_index for each in scanned), inputs, described]
        return StagedDataset(staged, digest_of(manifest))
