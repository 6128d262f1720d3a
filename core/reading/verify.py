"""The checks of `verify`: every byte of a dataset against its metadata, and no value in two splits."""

import re
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from shardwright import storage
from shardwright.dataset.folder import Folder, PinnedFile
from shardwright.errors import StorageError, UsageError
from shardwright.example.decode import BadExampleError, Decoder, check_labels
from shardwright.example.proto import Example
from shardwright.reading.dataset import Dataset, choose_keys
from shardwright.reading.decoding import Viewer, columns_of, plain_values
from shardwright.records import files
from shardwright.records.files import PAGE_BYTES, Shard, StoredFile, read_pieces, short_digest
from shardwright.records.frames import BAD_PAYLOAD, BrokenStreamError, Frames, Payloads, gunzip, scan_frames
from shardwright.schema.model import Feature
from shardwright.steps.fitted.lineage import VOCABULARY
from shardwright.steps.fitted.tokens import UNKNOWN_ID
from shardwright.steps.sql.syntax import message_of

_FILES_AT_ONCE = 4
_MOST_RECORDS_NAMED = 100  # In one shard.
_SAMPLED_FOR_KEYS = 8  # Of each stretch. Only protobuf sees undeclared keys, and it is slow.
_MEMORY = "256MB"  # For the values of --disjoint. The rest go to disk.
_VALUES_SHOWN = 5


@dataclass(frozen=True)
class Damage:
    file: str
    check: str  # presence, size, checksum, crc, count, index, mark, schema, gaps or stray.
    problem: str
    record: int | None = None


@dataclass
class Overlap:
    columns: Sequence[str]
    values: int  # How many lie in two splits or more.
    examples: list[dict[str, Any]]  # Each has the `value` of each column, and two of its `splits`.
    unknown: int  # Values that were not compared, since their id is the one for unknown.
    is_certain: bool = True  # False where some of those may lie in two splits.


def verify_folder(folder: Folder) -> list[Damage]:
    stored, faults, gaps = folder.shards(), list[Damage](), Counter[str]()
    shards = (
        _ShardCheck(folder, url, length, stored[url])
        for split in folder.splits
        for url, length in zip(split.filepaths, split.shard_lengths, strict=True)
        if length or stored[url]  # TFDS needs no file for an empty shard.
    )
    with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
        for found, counted in threads.map(_ShardCheck.run, shards):
            faults += found
            gaps.update(counted)
    if not any(fault.file in stored for fault in faults):  # Damaged shards would give wrong counts.
        for key, count in gaps.items():
            if count != (said := folder.missing.get(key, 0)):
                problem = f"{count:,} records lack {key!r}, and it says {said:,}"
                faults.append(Damage(folder.witness.url, "gaps", problem))
    for file in folder.manifest.side_files if folder.manifest else ():
        faults += _FileCheck(folder, storage.join(folder.url, file.path), file).finish()
    if not folder.is_adopted:  # What else lies beside adopted files is their owner's business.
        faults += _strays(stored)
    folder.witness.confirm()
    return faults


class _FileCheck:
    """Reads a file once, and compares it with the manifest as the pieces go by."""

    def __init__(self, folder: Folder, url: str, stored: StoredFile | None) -> None:
        self.folder, self.url, self.faults = folder, url, list[Damage]()
        self.is_readable, self.tail = True, files.TailDigester()
        self.pieces = self._read(stored)

    def add(self, check: str, problem: str, record: int | None = None) -> None:
        self.faults.append(Damage(self.url, check, problem, record))

    def finish(self) -> list[Damage]:
        for _ in self.pieces:
            pass
        return self.faults

    def _read(self, stored: StoredFile | None) -> Iterator[bytes]:
        hasher = xxhash.xxh3_64()
        try:
            file = PinnedFile(self.folder, self.url)
            if stored and file.stat.size != stored.bytes:
                self.add("size", f"it has {file.stat.size:,} bytes, and the manifest says {stored.bytes:,}")
            for piece in read_pieces(file, 0, file.stat.size, hasher):
                self.tail.write(piece)
                yield piece
        except (FileNotFoundError, StorageError) as error:
            self.is_readable = False
            self.add("presence", str(error) if isinstance(error, StorageError) else "the file is missing")
            return
        if stored and (found := files.checksum_of(hasher)) != stored.checksum:
            self.add("checksum", f"its checksum is {found}, and the manifest says {stored.checksum}")


class _ShardCheck(_FileCheck):
    """Also checks a shard's records and its index, and counts the gaps of each key."""

    def __init__(self, folder: Folder, url: str, records: int, stored: Shard | None) -> None:
        super().__init__(folder, url, stored.file if stored else None)
        self._records, self._stored = records, stored
        self._unfit, self._gaps = list[Damage](), Counter[str]()

    def run(self) -> tuple[list[Damage], Counter[str]]:
        sizes, damaged, records, broken = [np.zeros(1, np.int64)], [], 0, ""
        decoder = Decoder(self.folder.manifest.fields) if self.folder.manifest else None
        seen_keys = {field.key for field in decoder.fields} if decoder else set()
        content = gunzip(self.pieces) if self.folder.compression else self.pieces
        try:
            for frames in scan_frames(content, check_payloads=True, url=self.url):
                damaged += [records + number for number in frames.damaged]
                sizes.append(np.diff(frames.offsets))
                if decoder:
                    self._check_fields(frames, decoder, seen_keys)
                records += frames.records
        except BrokenStreamError as error:
            broken = f"{error}, so nothing after it can be checked"
        self.finish()
        if self.is_readable:
            for record in damaged[:_MOST_RECORDS_NAMED]:
                self.add("crc", BAD_PAYLOAD, record)
            if more := damaged[_MOST_RECORDS_NAMED:]:
                self.add("crc", f"{len(more):,} more records fail the CRC check, up to {more[-1]}")
            if broken:
                self.add("crc", broken, records)
            if records != self._records:
                self.add("count", f"{records:,} records were found, and there should be {self._records:,}")
        of_index = self._check_index(self._stored, np.cumsum(np.concatenate(sizes))) if self._stored else []
        return [*self.faults, *self._unfit, *of_index], self._gaps

    def _check_fields(self, stretch: Frames, decoder: Decoder, seen_keys: set[str]) -> None:
        """Holds records to the manifest's fields. Those that fail their CRC are passed over."""
        numbers = np.delete(np.arange(stretch.records), stretch.damaged)
        records, first = Payloads.of(stretch), stretch.first
        while len(numbers) and len(self._unfit) < _MOST_RECORDS_NAMED:
            try:
                columns = decoder.columns(records.buffers, records.places[numbers])
                check_labels(decoder.fields, columns)
            except BadExampleError as error:
                self._unfit.append(Damage(self.url, "schema", str(error), first + int(numbers[error.row])))
                numbers = numbers[error.row + 1 :]
                continue
            for field, column in zip(decoder.fields, columns, strict=True):
                self._gaps[field.key] += len(numbers) - int(np.count_nonzero(column.present))
            sample = numbers[:_SAMPLED_FOR_KEYS]
            for number, payload in zip(sample.tolist(), records[sample].payloads(), strict=True):
                for key in sorted(set(Example.FromString(payload).features.feature) - seen_keys):
                    seen_keys.add(key)
                    problem = f"it holds {key!r}, which the schema lacks"
                    self._unfit.append(Damage(self.url, "schema", problem, first + number))
            return

    def _check_index(self, stored: Shard, offsets: NDArray[np.int64]) -> list[Damage]:
        index = _FileCheck(self.folder, storage.join(self.folder.url, stored.index.path), stored.index)
        data, is_gzip = b"".join(index.pieces), self.folder.compression
        if self.faults or not index.is_readable:  # A damaged shard would give wrong offsets.
            return index.faults
        pages = "".join(short_digest(data[at : at + PAGE_BYTES]) for at in range(0, len(data), PAGE_BYTES))
        noted = (stored.tail, stored.index_pages, stored.unzipped_bytes)
        found = zip(noted, (self.tail.digest(), pages, int(offsets[-1])), strict=True)
        is_misnoted = not index.faults and any(said not in (None, true) for said, true in found)
        listed, members = np.split(np.frombuffer(data, "<i8", len(data) // 8), [len(offsets)])
        if len(wrong := np.flatnonzero(listed != offsets[: len(listed)])):
            later = f", nor are {len(wrong) - 1:,} later ones" if len(wrong) > 1 else ""
            index.add("index", f"its offset is not the shard's{later}", int(wrong[0]))
        if len(data) % 8 or len(listed) < len(offsets) or (len(members) and not is_gzip):
            index.add("index", f"its size does not suit {len(offsets) - 1:,} records")
        elif is_gzip and not _members_match(PinnedFile(self.folder, self.url), members, offsets):
            index.add("index", "its list of gzip members is not the shard's")
        if is_misnoted:
            problem = f"what it notes of {stored.file.path} is not so"
            index.faults.append(Damage(self.folder.witness.url, "mark", problem))
        return index.faults


def _members_match(shard: PinnedFile, members: NDArray[Any], offsets: NDArray[Any]) -> bool:
    if len(members) < 4 or len(members) % 2:
        return False
    firsts, starts = members[::2], members[1::2]
    ends = [0, 0, len(offsets) - 1, shard.stat.size]
    if members.tolist() == ends:  # The scan has shown that the whole file holds all the records.
        return True
    is_ascending = (np.diff(firsts) >= 0).all() and (np.diff(starts) > 0).all()
    if members[[0, 1, -2, -1]].tolist() != ends or not is_ascending:
        return False
    pieces, data = read_pieces(shard, 0, shard.stat.size), memoryview(b"")
    for packed, unpacked in zip(np.diff(starts).tolist(), np.diff(offsets[firsts]).tolist(), strict=True):
        while len(data) < packed:
            data = memoryview(bytes(data) + next(pieces))
        try:
            if sum(map(len, gunzip([bytes(data[:packed])]))) != unpacked:
                return False
        except BrokenStreamError:
            return False
        data = data[packed:]
    return True


def _strays(shards: Collection[str]) -> Iterator[Damage]:
    """A trainer that globs for shards would read these too."""
    for parent in sorted({storage.parent(url) for url in shards}):
        for name in storage.store_for(parent).list_names(parent):
            if re.search(r"tfrecord-\d+-of-\d+", name) and (url := storage.join(parent, name)) not in shards:
                yield Damage(url, "stray", "it is named like a shard, but is no part of the dataset")


def overlap_of(dataset: Dataset, names: Sequence[str]) -> Overlap:
    """Several columns are one key. Each item of a list counts, and a missing value does not."""
    import duckdb

    known = columns_of(dataset)
    columns, splits = [known[name] for name in choose_keys(names, known)], list(dataset.splits)
    if len(columns) > 1 and (lists := [each.name for each in columns if each.shape]):
        raise UsageError(f"--disjoint: {lists[0]!r} holds lists, so it can only be checked by itself.")
    found, keys = Overlap(names, 0, [], 0), ", ".join(f"c{at}" for at in range(len(columns)))
    ids = [at for at, each in enumerate(columns) if each.encodings and each.encodings[-1].step == VOCABULARY]
    is_known = " AND ".join(["true", *(f"c{at} <> {UNKNOWN_ID}" for at in ids)])
    with tempfile.TemporaryDirectory(prefix="shardwright-") as scratch:
        settings: Any = {"memory_limit": _MEMORY, "temp_directory": scratch, "threads": 1}
        with duckdb.connect(config=settings) as database:
            try:
                for at, table in enumerate(_keys(dataset, columns, ids, found)):
                    verb = "INSERT INTO seen" if at else "CREATE TABLE seen AS"
                    database.register("batch", table).execute(f"{verb} SELECT DISTINCT * FROM batch")
                if not dataset.splits["all"].num_examples:
                    return found
                database.execute(
                    f"CREATE TABLE shared AS SELECT {keys}, min(split) AS one, max(split) AS other FROM seen "
                    "GROUP BY ALL HAVING one < other"
                )
                ((hidden,),) = database.execute(f"DELETE FROM shared WHERE NOT ({is_known})").fetchall()
                shared = database.sql(f"FROM shared ORDER BY ALL LIMIT {_VALUES_SHOWN}").to_arrow_table()
                ((found.values,),) = database.execute("SELECT count(*) FROM shared").fetchall()
            except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
                raise StorageError(f"--disjoint: {message_of(error)}. Set TMPDIR to a larger disk.") from None
    # A token that is unknown on one day may have an id on another, where the vocabulary has grown.
    fits = [folder.manifest.fits or {} for folder in dataset._folders if folder.manifest]
    has_grown = any(len({each.get(columns[at].name) for each in fits}) > 1 for at in ids)
    found.is_certain = not (hidden or (found.unknown and has_grown and len(splits) > 1))
    if found.values:
        examples = {each.name: shared[at].combine_chunks() for at, each in enumerate(columns)}
        values = map(plain_values, Viewer(columns, decode=names).shown(examples).values())
        for row, *value in zip(shared.select(["one", "other"]).to_pylist(), *values, strict=True):
            found.examples.append({"value": value, "splits": [splits[row["one"]], splits[row["other"]]]})
    return found


def _keys(dataset: Dataset, columns: list[Feature], ids: list[int], found: Overlap) -> Iterator[pa.Table]:
    """With the number of their split. The columns at `ids` hold a vocabulary's ids."""
    viewer = Viewer(columns)
    for number, split in enumerate(dataset.splits.values()):
        for records in dataset._batched(split):
            arrays = viewer.arrays(records).values()
            flat = (pc.list_flatten(each, recursive=True) if columns[0].shape else each for each in arrays)
            table = pa.table({f"c{at}": array for at, array in enumerate(flat)}).drop_null()
            for at in ids:
                found.unknown += pc.sum(pc.equal(table[at], UNKNOWN_ID), min_count=0).as_py()
                table = table.filter(pc.greater_equal(table[at], UNKNOWN_ID))
            yield table.append_column("split", pa.repeat(pa.scalar(number, pa.int16()), len(table)))
