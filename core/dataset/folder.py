"""One dataset's folder, as its metadata described it at the time of loading."""

import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import msgspec
import xxhash

from shardwright.dataset import layout
from shardwright.dataset.manifest import Manifest, is_absolute, parse_manifest
from shardwright.dataset.tfds import parse_info, read_features, shard_paths
from shardwright.errors import DatasetError, StorageError
from shardwright.records.files import Shard
from shardwright.schema.model import Feature, Field
from shardwright.splits.expression import ALL
from shardwright.splits.info import SplitInfo
from shardwright.storage import join, store_for
from shardwright.storage.base import RangeReader, Stat, Store

REMEDY = "Restore from a copy, or convert again with --overwrite."


@dataclass
class Witness:
    """The metadata file that a commit withdraws before it touches a shard, and puts back last."""

    url: str
    digest: str
    stat: Stat

    def confirm(self) -> Stat:
        """The file's present version. Raises unless it still has the content that was loaded."""
        if store_for(self.url).stat(self.url) == (known := self.stat):
            return known
        found = _read_witness(self.url)
        if found is None or found[0].digest != self.digest:
            raise DatasetError(
                f"The dataset has changed since it was loaded: {self.url} "
                f"{'is gone' if found is None else 'was replaced'}. Load it again once the run that "
                "writes it has ended. Write data that is in use to dated or versioned folders."
            )
        self.stat = found[0].stat
        return found[0].stat


@dataclass
class Folder:
    url: str
    name: str
    splits: list[SplitInfo]
    witness: Witness
    manifest: Manifest | None  # None where TFDS wrote the folder.
    fields: list[Field]
    missing: dict[str, int | None]  # For each key that may have gaps, the records that lack it, if known.
    features: tuple[Feature, ...] = ()  # Each of the fields belongs to one.
    why_untyped: str = ""  # Why TFDS's description gives no fields, if it gives none.
    is_described: bool = True  # Whether there is a description at all, understood or not.
    compression: str | None = None
    is_adopted: bool = False  # Whether its shards are the user's files, which may lie anywhere.

    @property
    def records(self) -> int:
        return sum(split.num_examples for split in self.splits)

    @property
    def is_sequential(self) -> bool:
        """Whether its shards can be read only from their start, as gzip files that were adopted."""
        return self.compression is not None and self.is_adopted

    def shards(self) -> dict[str, Shard | None]:
        """What the manifest says of each shard, by its URL."""
        urls = [url for split in self.splits for url in split.filepaths]
        if self.manifest is None:
            return dict.fromkeys(urls)
        return dict(zip(urls, (each for split in self.manifest.splits for each in split.shards), strict=True))

    def declared_types(self) -> dict[str, str]:
        """The schema's types, which tell a date from a count where the stored ones do not."""
        features: dict[str, Any] = self.manifest.schema.get("features", {}) if self.manifest else {}
        return {name: each if isinstance(each, str) else each["type"] for name, each in features.items()}


def load_folder(url: str) -> Folder:
    if folder := find_folder(url):
        return folder
    raise DatasetError(f"There is no dataset in {url}: {_what_is_there(store_for(url), url)}")


def find_folder(url: str) -> Folder | None:
    """None where nothing was ever committed."""
    store = store_for(url)
    found = _read_witness(join(url, layout.MANIFEST))
    if found and not found[1].startswith(layout.TOMBSTONE):
        witness, data = found
        return _from_manifest(url, witness, parse_manifest(data, witness.url))
    found = _read_witness(join(url, layout.DATASET_INFO))
    if any(store.stat(join(url, name)) for name in (layout.JOURNAL, layout.INPUTS, layout.MANIFEST)):
        raise DatasetError(
            f"{url} is being replaced, or the run that wrote it was cut short: it had no {layout.MANIFEST}. "
            "Try again when that run has ended, or repeat the run."
        )
    return _from_tfds(url, *found) if found else None


def _from_manifest(url: str, witness: Witness, manifest: Manifest) -> Folder:
    _check_splits(witness.url, [(s.name, [shard.records for shard in s.shards]) for s in manifest.splits])
    try:
        features = tuple(_stored_features(manifest))
        problem = next(_contradictions(manifest, features), None)
    except msgspec.ValidationError as error:
        problem = f"its schema is not understood ({error})"
    if problem:
        raise DatasetError(f"{witness.url} is damaged: {problem}. {REMEDY}")
    has_info = any(file.path == layout.DATASET_INFO for file in manifest.side_files)
    if has_info and (problem := _disagreement(manifest, join(url, layout.DATASET_INFO))):
        witness.confirm()
        raise DatasetError(f"{witness.url} and {layout.DATASET_INFO} disagree: {problem}. {REMEDY}")
    prefix, splits = join(url, ""), []
    for split in manifest.splits:
        urls = [path if is_absolute(path) else prefix + path for path in (s.file.path for s in split.shards)]
        splits.append(SplitInfo(split.name, [shard.records for shard in split.shards], urls, split.bytes))
    missing: dict[str, int | None] = {key: count for key, count in manifest.missing.items() if count}
    folder = Folder(url, manifest.name, splits, witness, manifest, manifest.fields, missing, features)
    return replace(folder, compression=manifest.compression, is_adopted=manifest.is_adopted)


def _from_tfds(url: str, witness: Witness, data: bytes) -> Folder:
    info, splits = parse_info(data, witness.url), []
    if "tfrecord" not in (info.file_format, *info.alternative_file_formats):
        raise DatasetError(f"{url} holds {info.file_format} files, and only TFRecord files can be read.")
    _check_splits(witness.url, [(split.name, split.shard_lengths) for split in info.splits])
    for split in info.splits:
        urls = [join(url, path) for path in shard_paths(info, split, witness.url)]
        splits.append(SplitInfo(split.name, split.shard_lengths, urls, split.num_bytes))
    if (described := read_features(url, info)) is None:
        why = f"it has no {layout.FEATURES}"
        return Folder(url, info.name, splits, witness, None, [], {}, why_untyped=why, is_described=False)
    fields, gaps, features, problem = described
    return Folder(url, info.name, splits, witness, None, fields, dict.fromkeys(gaps), features, problem)


def _stored_features(manifest: Manifest) -> Iterator[Feature]:
    """Without the settings by which the input was once read. Raises ValidationError for a damaged schema."""
    entries = msgspec.convert(manifest.schema.get("features", {}), dict[str, str | dict[str, Any]])
    for name, entry in entries.items():
        settings = {"type": entry} if isinstance(entry, str) else entry
        read = msgspec.convert(settings | {"name": name}, Feature)
        type = "bytes" if read.type == "file" else read.type
        stored = Feature(name, type, read.shape, names=read.names, pad_value=read.pad_value)
        if read.weight_separator is not None:
            stored = replace(stored, separator=read.separator, weight_separator=read.weight_separator)
        yield replace(stored, pixels="keep") if read.pixels == "keep" else stored


def _contradictions(manifest: Manifest, features: Sequence[Feature]) -> Iterator[str]:
    """A manifest says most things twice. Gives where those disagree, as clauses for an error message."""
    if manifest.compression not in (None, "gzip"):
        yield f"it names the compression {manifest.compression!r}"
    yield from _repeated([field.key for field in manifest.fields])
    declared = {field.key: field for feature in features for field in feature.fields()}
    for field in manifest.fields:
        known = field.dtype in ("int64", "float32", "float64", "string", "bytes")
        if not known or len(field.shape) > 1 or not all(-1 <= length < 2**31 for length in field.shape):
            yield f"{field.key!r} is {field.dtype} {list(field.shape)}"
        elif field.key not in declared:
            yield f"{field.key!r} is among its fields, but not in its schema"
        elif field != replace(declared[field.key], is_image=field.is_image):  # That changes no value.
            yield f"its fields and its schema give {field.key!r} different types"
    keys = {field.key for field in manifest.fields}
    for key in sorted(declared.keys() - keys):
        yield f"{key!r} is in its schema, but not among its fields"
    shards = [shard for split in manifest.splits for shard in split.shards]
    yield from _repeated([shard.file.path for shard in shards] + [shard.index.path for shard in shards])
    records = sum(shard.records for shard in shards)
    if records != manifest.rows.written:
        yield f"its shards hold {records:,} records, but {manifest.rows.written:,} were written"
    for shard in shards:
        members = shard.index.bytes - 8 * (shard.records + 1)  # The bytes that list the gzip members.
        if not (members >= 32 and members % 16 == 0 if manifest.compression else members == 0):
            yield f"an index of {shard.index.bytes:,} bytes does not suit the records of {shard.file.path}"
    for key, count in manifest.missing.items():
        if key not in keys:
            yield f"it counts the gaps of {key!r}, which is not among its fields"
        if not 0 <= count <= records:
            yield f"it counts {count:,} gaps of {key!r} in {records:,} records"


def _repeated(names: list[str]) -> Iterator[str]:
    if len(set(names)) < len(names):
        yield f"it lists {Counter(names).most_common(1)[0][0]!r} more than once"


def _disagreement(manifest: Manifest, info_url: str) -> str | None:
    """Where `dataset_info.json` says otherwise than the manifest, as a clause for an error message."""
    with suppress(FileNotFoundError, DatasetError):  # Readers do without that file, and `verify` names it.
        info = parse_info(store_for(info_url).read_bytes(info_url), info_url)
        ours, theirs = [split.name for split in manifest.splits], [split.name for split in info.splits]
        if ours != theirs:
            return f"one has the splits {ours}, and the other {theirs}"
        for split, other in zip(manifest.splits, info.splits, strict=True):
            listed = ((shard.file.path, shard.records) for shard in split.shards)
            described = zip(shard_paths(info, other, info_url), other.shard_lengths, strict=True)
            if pair := next((pair for pair in zip_longest(listed, described) if pair[0] != pair[1]), None):
                here, there = (f"{each[0]} with {each[1]:,} records" if each else "nothing" for each in pair)
                return f"in the split {split.name!r}, one has {here} where the other has {there}"
    return None


def _check_splits(url: str, splits: list[tuple[str, list[int]]]) -> None:
    names = [name for name, _ in splits]
    for name, lengths in splits:
        if name == ALL:
            raise DatasetError(f"{url} has a split named 'all', which stands for every split. Rename it.")
        if names.count(name) > 1 or not 0 <= min(lengths, default=0) <= max(lengths, default=0) < 2**56:
            problem = f"the split {name!r} is repeated or has an impossible length"
            raise DatasetError(f"{url} is damaged: {problem}.")


def _read_witness(url: str) -> tuple[Witness, bytes] | None:
    store = store_for(url)
    try:
        with closing(store.open_ranges(url)) as file:
            data = file.read(0, file.stat.size)
            return Witness(url, xxhash.xxh3_128_hexdigest(data), file.stat), data
    except FileNotFoundError:
        return None
    except StorageError:
        if store.stat(url) is None:  # Withdrawn while it was read, or the folder is a file.
            return None
        raise


def _what_is_there(store: Store, url: str) -> str:
    if store.stat(url):
        return "it is a file. Give the folder that `shardwright convert` wrote."
    if not store.is_folder(url):
        return "no such folder."
    for name in store.list_names(url)[-3:]:
        if any(store.stat(join(url, name, metadata)) for metadata in (layout.MANIFEST, layout.DATASET_INFO)):
            return f"did you mean {join(url, name)}?"
    return f"it holds neither {layout.MANIFEST} nor {layout.DATASET_INFO}."


class PinnedFile(RangeReader):
    """A file of the dataset that was loaded, never of one that replaced it. It closes with its last user."""

    def __init__(self, folder: Folder, url: str) -> None:
        self._witness = folder.witness
        # A commit withdraws the witness first, so if it stood all through the opening, the file is right.
        while True:
            before = self._witness.stat
            try:
                self._file = store_for(url).open_ranges(url)
            except (FileNotFoundError, StorageError):
                if self._witness.confirm() == before:
                    raise
                continue
            weakref.finalize(self, self._file.close)
            if self._witness.confirm() == before:
                break
        self.stat = self._file.stat

    def read(self, start: int, end: int) -> bytes:
        try:
            return self._file.read(start, end)
        except (FileNotFoundError, StorageError) as error:
            self._witness.confirm()
            raise StorageError(f"{self.stat.url} changed or failed while it was read: {error}") from error
