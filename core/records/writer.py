"""The bytes of a shard and of its index, which `shard` reads."""

import zlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from isal import igzip_lib

from shardwright.base.vectors import Integers
from shardwright.records.files import PageDigester, TailDigester
from shardwright.records.records import Records
from shardwright.storage.base import Writer


class Written(NamedTuple):
    """What the manifest says of a shard, beside its files."""

    records: int
    tail: str
    index_pages: str | None
    unzipped_bytes: int | None


def write_shard(
    pieces: Iterable[Records], file: Writer, index: Writer, gzip: bool, level: int | None
) -> Written:
    """From runs of frames that each fill their buffer."""
    file, index = TailDigester(file), PageDigester(index)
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
    return Written(records, file.digest(), index.digests(), size if gzip else None)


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
