"""Writes and reads a shard with its index. A read gives all that was asked for, or names the bad record."""

import struct
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, NoReturn

import numpy as np
import xxhash
from isal import igzip_lib

from shardwright import _kernel
from shardwright.base import lazy
from shardwright.base.vectors import Integers
from shardwright.errors import DatasetError
from shardwright.records import files, frames
from shardwright.records.files import Shard
from shardwright.records.frames import BAD_PAYLOAD, CUT_SHORT, Frames, Payloads, Records, record_error
from shardwright.storage import is_local, join
from shardwright.storage.base import RangeReader, Stat, Writer

_ONE_FRAME = struct.Struct("<qq")  # Its offset and its end, as the kernel gives them.


def write_shard(
    pieces: Iterable[Records], file: Writer, index: Writer, gzip: bool, level: int | None
) -> partial[Shard]:
    """From runs of frames that each fill their buffer. The result still needs its `file` and `index`."""
    file, index = files.TailDigester(file), files.PageDigester(index)
    records = size = 0
    members = _GzipMembers(file, level) if gzip else None
    for piece in pieces:
        offsets = piece.starts + size
        index.write(offsets.astype("<u8").data)
        if members:
            members.write(piece, offsets, records)
        else:
            file.write(piece.data.data)
        records += len(piece)
        size += len(piece.data)
    index.write(np.array([size, *(members.finish(records) if members else ())], "<u8").data)
    unzipped = size if gzip else None
    return partial(Shard, records, tail=file.digest(), index_pages=index.digests(), unzipped_bytes=unzipped)


class _GzipMembers:
    """A member holds the records that start in one stretch of `member_bytes`, however they arrive."""

    def __init__(self, file: Writer, level: int | None) -> None:
        self._file, self._level = file, level
        self._member_bytes = 64 << 10 if level is None else 256 << 10  # Reading a record unzips its member.
        self._stretch = 0
        self._pending = bytearray()
        self._table = [0, 0]  # Each member's first record, and its offset in the file.

    def write(self, piece: Records, offsets: Integers, first_record: int) -> None:
        stretches = offsets // self._member_bytes
        firsts = np.flatnonzero(np.diff(stretches, prepend=self._stretch))
        data, done, members = piece.data.data, 0, []
        for record, start in zip(firsts.tolist(), piece.starts[firsts].tolist(), strict=True):
            members.append(self._end_member(data[done:start], first_record + record))
            done = start
        self._file.write(b"".join(members))  # At once, since each write hands the GIL to and fro.
        self._pending += data[done:]
        self._stretch = int(stretches[-1])

    def finish(self, records: int) -> list[int]:
        self._file.write(self._end_member(memoryview(b""), records))
        return self._table

    def _end_member(self, rest: memoryview, next_record: int) -> bytes:
        whole = memoryview(self._pending + rest) if self._pending else rest
        if self._level is None:  # ISA-L is several times faster than any level of zlib.
            member = igzip_lib.compress(whole, 1, igzip_lib.COMP_GZIP)
        else:
            member = zlib.compress(whole, self._level, wbits=16 + zlib.MAX_WBITS)
        self._pending.clear()
        self._table += [next_record, self._table[-1] + len(member)]
        return member


class Extent(NamedTuple):
    """Bytes `begin` to `end` of a shard hold exactly its records `first` to `stop`."""

    begin: int
    end: int
    first: int
    stop: int


class ShardIndex:
    """`records + 1` offsets of frames; for gzip, pairs of each member's first record and offset follow.

    No byte is used before it is checked against the manifest. An index with no digests is one page.
    """

    def __init__(self, file: RangeReader, stored: Shard, is_gzip: bool, keep: bool, sound: set[int]) -> None:
        """With `keep`, offsets stay in memory where that saves time.

        Pages that pass their check are added to `sound`, which outlasts this object.
        """
        self._file, self._stored, self._is_gzip, self._keep, self._sound = file, stored, is_gzip, keep, sound
        self._size, self._records, self._shard_bytes = file.stat.size, stored.records, stored.file.bytes
        if self._size != stored.index.bytes:
            raise self._damaged(f"it has {self._size:,} bytes, not {stored.index.bytes:,}")
        self._keeps_pages = keep and not is_local(file.stat.url)
        self._kept: dict[int, bytes] = {}

    def extent(self, start: int, stop: int) -> Extent:
        """The least that must be read for records `start` to `stop`."""
        if not self._is_gzip:
            return Extent(*self.bounds(start, stop, often=False), start, stop)
        firsts, offsets = self._members
        low, high = firsts.searchsorted(start, "right") - 1, firsts.searchsorted(stop, "left")
        return Extent(int(offsets[low]), int(offsets[high]), int(firsts[low]), int(firsts[high]))

    def bounds(self, start: int, stop: int, often: bool) -> tuple[int, int]:
        """Where records `start` to `stop` begin and end in a shard that is not compressed."""
        if often and self._keep:
            begin, end = self._offsets[start], self._offsets[stop]
        else:
            offsets = self._read_offsets(start, stop)
            begin, end = offsets[0], offsets[-1]
        if not 0 <= begin < end <= self._shard_bytes:
            raise self._damaged(f"it has no sound place for record {start}")
        return begin, end

    def unzipped_bytes(self) -> int:
        return self._read_offsets(self._records, self._records)[0]

    def record_at(self, offset: int) -> int:
        """The first record that needs the byte at `offset`."""
        if self._is_gzip:
            firsts, offsets = self._members
            return int(firsts[offsets.searchsorted(offset, "right") - 1])
        return bisect_right(self._offsets, offset) - 1

    @lazy
    def _offsets(self) -> memoryview:
        return self._read_offsets(0, self._records)

    def _read_offsets(self, start: int, stop: int) -> memoryview:
        data = self._read(8 * start, 8 * (stop + 1))
        if len(data) != 8 * (stop + 1 - start):
            raise self._damaged(f"it ends before record {stop}")
        return np.frombuffer(data, "<i8").astype(np.int64, copy=False).data

    @lazy
    def _members(self) -> tuple[Integers, Integers]:
        data = self._read(8 * (self._records + 1), self._size)
        pairs = np.frombuffer(data, "<i8", len(data) // 16 * 2).reshape(-1, 2)
        ends = [[0, 0], [self._records, self._shard_bytes]]
        if len(pairs) < 2 or pairs[[0, -1]].tolist() != ends or (pairs[1:] < pairs[:-1]).any():
            raise self._damaged("its list of gzip members is not in order")
        return pairs[:, 0].copy(), pairs[:, 1].copy()

    def _read(self, start: int, end: int) -> bytes:
        size = files.PAGE_BYTES if self._stored.index_pages else self._size
        pages = range(start // size, -(-end // size))
        begin = pages.start * size
        if all(page in self._kept for page in pages):
            return b"".join(self._kept[page] for page in pages)[start - begin : end - begin]
        keep = self._keeps_pages and end - start < self._size  # Whoever reads it all keeps it.
        if not keep and self._sound.issuperset(pages):
            return self._file.read(start, end)
        data = self._file.read(begin, min(pages.stop * size, self._size))
        for page in pages:
            content = data[page * size - begin : (page + 1) * size - begin]
            if not self._is_sound(page, content):
                raise self._damaged("its checksum is not the manifest's")
            self._sound.add(page)
            if keep:
                self._kept[page] = content
        return data[start - begin : end - begin]

    def _is_sound(self, page: int, content: bytes) -> bool:
        if digests := self._stored.index_pages:
            return digests.startswith(files.short_digest(content), page * files.DIGEST_DIGITS)
        return files.checksum_of(xxhash.xxh3_64(content)) == self._stored.index.checksum

    def _damaged(self, problem: str) -> DatasetError:
        advice = "Without that file the shard is scanned instead."
        return DatasetError(f"The index {self._file.stat.url} is damaged: {problem}. {advice}")


@dataclass(eq=False)
class ShardReader:
    """For many threads."""

    open_file: Callable[[str], RangeReader]
    folder: str
    url: str
    records: int
    stored: Shard | None  # None where there is no manifest.
    is_gzip: bool
    check_crcs: bool
    keep_index: bool
    is_the_one: Callable[[RangeReader, Shard], bool]
    sound_pages: dict[Stat, set[int]]  # Readers add the files that they check, each with its pages.

    def __post_init__(self) -> None:
        self._last_member: tuple[int, list[bytes]] = (0, [])
        self._file = self.open_file(self.url)
        self.size = self._file.stat.size
        self._whole = Extent(0, self.size, 0, self.records)
        if self.stored and self.size != (expected := self.stored.file.bytes):
            sizes = f"the file has {self.size:,} bytes, and the manifest says {expected:,}"
            if self.size < expected and self._index:
                raise record_error(self.url, self._index.record_at(self.size), f"{CUT_SHORT}: {sizes}")
            self._refuse(record_error(self.url, self.records, sizes))
        if self.stored and self.check_crcs and self._file.stat not in self.sound_pages:
            if not self.is_the_one(self._file, self.stored):
                problem = f"{self.url} has its checksum, but not its digest"
                self._refuse(DatasetError(f"The manifest is damaged: {problem}. Write the dataset again."))
            self.sound_pages[self._file.stat] = set()

    def read(self, start: int, stop: int) -> Iterator[Payloads]:
        if (start, stop) == (0, self.records):
            extent = self._whole
        elif self._index:
            extent = self._index.extent(start, stop)
        elif self.is_gzip or start == 0:
            extent = self._whole
        else:
            extent = Extent(int(self._scanned_offsets[start]), int(self._scanned_offsets[stop]), start, stop)
        for stretch in self._stretches(extent):
            if records := Payloads.of(stretch)[max(start - stretch.first, 0) : stop - stretch.first]:
                yield records
            # A scan may end early. An extent is read to its end, where a wrong index shows.
            if extent == self._whole and stop <= stretch.first + stretch.records:
                return

    def payload(self, record: int) -> bytes:
        if self.is_gzip:
            return self._gzip_payload(record)
        if index := self._index:
            begin, end = index.bounds(record, record + 1, True)
        else:
            begin, end = self._scanned_offsets[record : record + 2].tolist()
        data = self._file.read(begin, end)
        offsets, damaged = _kernel.find_frames(data, self.check_crcs)
        if offsets != _ONE_FRAME.pack(0, len(data)):
            raise record_error(self.url, record, "it is not where the index says")
        if damaged:
            raise record_error(self.url, record, BAD_PAYLOAD)
        return data[frames.HEADER_BYTES : -frames.FOOTER_BYTES]

    def unzipped_bytes(self) -> int:
        return self._index.unzipped_bytes() if self._index else int(self._scanned_offsets[-1])

    @lazy
    def _index(self) -> ShardIndex | None:
        if self.stored is None:
            return None
        try:
            file = self.open_file(join(self.folder, self.stored.index.path))
        except FileNotFoundError:
            return None
        sound_pages = self.sound_pages.setdefault(file.stat, set())
        return ShardIndex(file, self.stored, self.is_gzip, self.keep_index, sound_pages)

    @lazy
    def _scanned_offsets(self) -> Integers:
        sizes = [np.diff(stretch.offsets) for stretch in self._stretches(self._whole)]
        return np.cumsum(np.concatenate([np.zeros(1, np.int64), *sizes]))

    def _gzip_payload(self, record: int) -> bytes:
        first, payloads = self._last_member
        if not 0 <= record - first < len(payloads):
            first, stop = self._index.extent(record, record + 1)[2:] if self._index else (record, record + 1)
            payloads = [payload for records in self.read(first, stop) for payload in records.payloads()]
            self._last_member = first, payloads
        return payloads[record - first]

    def _stretches(self, extent: Extent) -> Iterator[Frames]:
        """The last stretch comes only once the extent has been found whole."""
        hasher = xxhash.xxh3_64() if self.stored and self.check_crcs and extent == self._whole else None
        pieces = files.read_pieces(self._file, extent.begin, extent.end, hasher)
        record, last = extent.first, None
        for stretch in frames.shard_frames(pieces, self.is_gzip, self.check_crcs, self.url, extent.first):
            if (record := record + stretch.records) > extent.stop:
                raise record_error(self.url, extent.stop, "the metadata leaves no place for it")
            if last:
                yield last
            last = stretch
        if last is None or record < extent.stop:
            raise record_error(self.url, record, f"it is missing, though there should be {self.records:,}")
        if self.stored and hasher and files.checksum_of(hasher) != self.stored.file.checksum:
            raise DatasetError(
                f"{self.url} was altered: records 0 to {self.records - 1} pass their CRC checks, but the "
                "file's checksum is not the manifest's. Restore it from a copy, or write the dataset again."
            )
        yield last

    def _refuse(self, error: DatasetError) -> NoReturn:
        """Names the first record that is amiss, and raises this error only if there is none."""
        for _ in self._stretches(self._whole):
            pass
        raise error
