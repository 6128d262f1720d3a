"""The rows of a query, kept on disk for all of a job's passes.

Unless the query orders them, they are read back in the order of their hashes. They are written in buckets by
the first bits of those, and a bucket is sorted when it is read.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from shardwright import _kernel, storage
from shardwright.base.pickling import SharedInProcess
from shardwright.base.vectors import Integers, Keys, order_of, splitmix
from shardwright.runtime.spill import SpillFile, in_loads_of
from shardwright.schema.infer.profile import Profile
from shardwright.sources.formats.arrow import ArrowSource
from shardwright.sources.formats.batches import BATCH_BYTES, FileOutline, Part, profile_of, wanted_of
from shardwright.sources.model import Chunk
from shardwright.table.arrays import LIST_TYPES, decoded, map_entries, present, to_mask, unnest
from shardwright.table.files import CellStyle, InputFile
from shardwright.table.logical import unknown_types
from shardwright.table.nested.flatten import flatten_batch
from shardwright.table.nested.nesting import Nesting
from shardwright.table.rows import Rows

SORTED_BYTES = 40 << 20  # The most that is sorted at once. A larger bucket is cut by the next bits.

_BITS = 6


class _Hashed(NamedTuple):
    batch: pa.RecordBatch  # Its last column is the hashes.
    sizes: Integers  # Of each row.

    @property
    def nbytes(self) -> int:
        return int(self.sizes.sum())


class _Stored(NamedTuple):
    place: range  # In the scratch file.
    rows: int
    size: int


@dataclass
class _Bucket:
    stored: list[_Stored] = field(default_factory=list)
    some_keys: set[int] = field(default_factory=set)  # More than one, unless all its rows are alike.
    size: int = 0


class HeldRows(SharedInProcess):
    """A driver calls `take` once. Before that it sets `finishers`, for types that depend on all rows."""

    def __init__(self, spill: SpillFile, is_ordered: bool, limit: int | None) -> None:
        super().__init__()
        self.limit = limit
        self.finishers: dict[str, Callable[[pa.Array], pa.Array]] = {}
        self.cells: set[str] = set()  # The columns of text whose types are inferred, as in CSV.
        self._spill, self._is_ordered = spill, is_ordered
        self.close = weakref.finalize(self, spill.close)

    def take(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
        self._schema = schema.append(pa.field("", pa.uint64()))
        self.size = self._rows = 0
        digest = xxhash.xxh3_128(ascii([(f.name, str(f.type)) for f in schema]).encode())
        sums = np.zeros(2, np.uint64)
        decided, self._profile = {*self.finishers, *self.cells, *unknown_types(schema)}, Profile()

        def hashed() -> Iterator[_Hashed]:
            for batch in filter(len, batches):
                batch = batch[: self.limit - self._rows] if self.limit else batch
                keys, sizes = hash_rows(batch.columns, len(batch))
                self.size, self._rows = self.size + int(sizes.sum()), self._rows + len(batch)
                np.add(sums, np.array([keys.sum(), splitmix(keys).sum()]), out=sums)
                digest.update(keys.tobytes() if self._is_ordered else b"")
                batch = pa.record_batch([*batch.columns, pa.array(keys)], schema=self._schema)
                self._profile = self._profile.merge(profile_of(batch.select(range(len(schema))), decided))
                yield _Hashed(batch, sizes)
                if self._rows == self.limit:
                    return

        if self._is_ordered:
            self._pieces = [[self._store(batch, sizes)] for batch, sizes in hashed()]
        else:
            self._pieces = list(self._in_pieces(hashed(), 64 - _BITS))
        digest.update(sums.tobytes())
        self.digest = f"xxh3:{digest.hexdigest()}"

    def outline(self) -> FileOutline:
        empty = pa.record_batch([pa.nulls(0, each.type) for each in self._schema], schema=self._schema)
        schema = self._finished(empty).schema
        return FileOutline(schema, 0, len(self._pieces), self._rows, known=self._profile.contents)

    def parts(self, start: int, end: int, unwanted: Collection[str]) -> Iterator[Part]:
        for index in range(start, end):
            piece = self._pieces[index]
            rows, size = sum(each.rows for each in piece), sum(each.size for each in piece)
            is_wanted = any(name not in unwanted for name in self._schema.names[:-1])
            batch = self._piece(index, unwanted) if is_wanted else pa.record_batch({})
            yield _with_cells(Part(batch, rows, size, index + 1), self.cells)

    def copied_to(self, url: str) -> CopiedRows:
        """For workers on other machines."""
        store, schema = storage.store_for(url), self.outline().schema
        with store.open_write(url) as out:
            sink = SimpleNamespace(write=out.write, closed=False)  # Arrow asks that, before it writes.
            with pa.ipc.new_file(sink, schema) as writer:
                for index in range(len(self._pieces)):
                    writer.write_batch(self._piece(index, ()))
        written = store.stat(url)
        assert written is not None
        return CopiedRows(InputFile(url, written.size, written.version), self.cells)

    def _in_pieces(self, batches: Iterable[_Hashed], shift: int) -> Iterator[list[_Stored]]:
        buckets = [_Bucket() for _ in range(1 << _BITS)]
        for load in in_loads_of(BATCH_BYTES, batches):  # So that each bucket's share is worth a write.
            batch = _as_one([each.batch for each in load])
            sizes = np.concatenate([each.sizes for each in load])
            keys = batch.columns[-1].to_numpy()
            places = (keys >> np.uint64(shift)) % len(buckets)
            order = order_of(places)
            batch, keys, sizes = batch.take(order), keys[order], sizes[order]
            ends = np.searchsorted(places[order], range(len(buckets) + 1))
            for bucket, (start, end) in zip(buckets, pairwise(ends.tolist()), strict=True):
                if end > start:
                    bucket.stored.append(self._store(batch[start:end], sizes[start:end]))
                    bucket.size += bucket.stored[-1].size
                    bucket.some_keys |= {int(keys[start:end].min()), int(keys[start:end].max())}
        piece = _Bucket()
        for bucket in buckets:
            if piece.stored and piece.size + bucket.size > min(BATCH_BYTES, SORTED_BYTES):
                yield piece.stored
                piece = _Bucket()
            if bucket.size <= SORTED_BYTES:
                piece = _Bucket(piece.stored + bucket.stored, size=piece.size + bucket.size)
            elif len(bucket.some_keys) == 1:
                yield from ([each] for each in bucket.stored)
            else:
                loaded = (self._load(place) for place, _, _ in bucket.stored)
                sized = (_Hashed(each, hash_rows(each.columns[:-1], len(each))[1]) for each in loaded)
                yield from self._in_pieces(sized, max(shift - _BITS, 0))
        yield from [piece.stored] if piece.stored else ()

    def _store(self, batch: pa.RecordBatch, sizes: Integers) -> _Stored:
        start = self._spill.append([batch.serialize()])
        return _Stored(range(start, self._spill.size), len(batch), int(sizes.sum()))

    def _load(self, place: range) -> pa.RecordBatch:
        self._spill.read_into(place.start, buffer := pa.allocate_buffer(len(place)))
        return pa.ipc.read_record_batch(buffer, self._schema)

    def _piece(self, index: int, unwanted: Collection[str]) -> pa.RecordBatch:
        wanted = sorted({*wanted_of(self._schema, unwanted), len(self._schema) - 1})
        batch = _as_one([self._load(place).select(wanted) for place, _, _ in self._pieces[index]])
        keys = batch.columns[-1].to_numpy()
        return self._finished(batch if self._is_ordered else batch.take(order_of(keys)))

    def _finished(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        batch = batch.select(range(batch.num_columns - 1))
        for index, name in enumerate(batch.schema.names):
            if name in self.finishers:
                batch = batch.set_column(index, name, self.finishers[name](batch.column(index)))
        return batch


@dataclass(frozen=True)
class CopiedRows:
    file: InputFile
    cells: set[str]

    def outline(self) -> FileOutline:
        return ArrowSource().outline(self.file)

    def parts(self, start: int, end: int, unwanted: Collection[str]) -> Iterator[Part]:
        for part in ArrowSource().parts(Chunk(self.file, "arrow", start, end), unwanted, Nesting()):
            batch = part.batch.select(wanted_of(part.batch.schema, unwanted))
            yield _with_cells(part._replace(batch=batch), self.cells)


def _with_cells(part: Part, cells: Collection[str]) -> Part:
    if not (styles := {name: CellStyle() for name in part.batch.schema.names if name in cells}):
        return part
    return part._replace(batch=Rows(flatten_batch(part.batch), np.arange(part.rows), cells=styles))


def _as_one(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    return (
        batches[0] if len(batches) == 1 else pa.Table.from_batches(batches).combine_chunks().to_batches()[0]
    )


def hash_rows(columns: list[pa.Array], count: int) -> tuple[Keys, Integers]:
    """A hash of each row, and about its bytes. Neither depends on the batch that the row is in."""
    keys, sizes = np.zeros(count, np.uint64), np.ones(count, np.int64)
    for column in columns if count else ():
        sizes += _mix_in(keys, column)
    return keys, sizes


def _mix_in(keys: Keys, column: pa.Array) -> Integers:
    column = decoded(column.storage if isinstance(column, pa.ExtensionArray) else column)
    column = map_entries(column) if isinstance(column, pa.MapArray) else column
    is_there, count = present(column), len(column)
    if not is_there.any() or isinstance(column, pa.BooleanArray):
        flags = to_mask(column) if is_there.any() else is_there
        _kernel.mix_values(keys, is_there, np.arange(count + 1), flags)
        return is_there.astype(np.int64)
    if isinstance(column, pa.StructArray):
        members, sizes = hash_rows(column.flatten(), count)
        offsets, data = np.arange(count + 1) * 8, members
    elif isinstance(column.type, LIST_TYPES):
        lists, items = unnest(column)
        data, item_sizes = hash_rows([items], len(items))
        offsets, sizes = lists.offsets * 8, np.diff(np.append(0, np.cumsum(item_sizes))[lists.offsets])
    else:
        _, *ends, data = column.buffers()
        if ends:
            is_large = isinstance(column, pa.LargeStringArray | pa.LargeBinaryArray)
            offsets = np.frombuffer(ends[0], "i8" if is_large else "i4", column.offset + count + 1)
            offsets = offsets[column.offset :].astype(np.int64)
        else:
            offsets = np.arange(column.offset, column.offset + count + 1) * column.type.byte_width
        sizes = np.diff(offsets)
    _kernel.mix_values(keys, is_there, offsets, b"" if data is None else data)
    return sizes * is_there
