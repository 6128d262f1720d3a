"""Rows that can be read only once, such as a query's, kept on disk for all of a job's passes.

Unless the query orders them, they are read back in the order of their hashes. They are written in buckets by
the first bits of those, and a bucket is sorted when it is read.
"""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash

from shardwright import _kernel, storage
from shardwright.base.pickling import SharedInProcess
from shardwright.base.vectors import Integers, Keys, order_of, splitmix
from shardwright.runtime.scratch import SpillFile, in_loads_of
from shardwright.schema.infer.profile import Profile
from shardwright.sources.formats.batches import (
    BATCH_BYTES,
    ArrowSource,
    BatchSource,
    FileOutline,
    Part,
    profile_of,
    runs_within,
    wanted_of,
)
from shardwright.sources.model import Chunk
from shardwright.table.arrays import LIST_TYPES, decoded, in_one_batch, map_entries, present, to_mask, unnest
from shardwright.table.files import CellStyle, InputFile
from shardwright.table.logical import unknown_types
from shardwright.table.nested.flatten import flatten_batch
from shardwright.table.nested.nesting import Nesting
from shardwright.table.rows import Rows

SORTED_BYTES = 40 << 20  # The most that is sorted at once. A larger bucket is cut by the next bits.

_BITS = 6


class HeldRows(BatchSource, SharedInProcess):
    """A driver calls `take` once. Before that it sets `finishers`, for types that depend on all rows."""

    format = "database"

    def __init__(self, spill: SpillFile, is_ordered: bool, limit: int | None) -> None:
        super().__init__()
        self.limit = limit
        self.finishers: dict[str, Callable[[pa.Array], pa.Array]] = {}
        self.cells: set[str] = set()  # The columns of text whose types are inferred, as in CSV.
        self._spill, self._is_ordered = spill, is_ordered
        self.close = weakref.finalize(self, spill.close)

    def take(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
        digest = xxhash.xxh3_128(ascii([(f.name, str(f.type)) for f in schema]).encode())
        sums = np.zeros(2, np.uint64)
        decided, self._profile = {*self.finishers, *self.cells, *unknown_types(schema)}, Profile()
        self._schema, longer = schema, pa.schema([*schema, ("", pa.int64()), ("", pa.uint64())])

        def hashed(batch: pa.RecordBatch) -> pa.RecordBatch:
            keys, sizes = hash_rows(batch.columns, len(batch))
            np.add(sums, np.array([keys.sum(), splitmix(keys).sum()]), out=sums)
            digest.update(keys.tobytes() if self._is_ordered else b"")
            batch = pa.record_batch([*batch.columns, pa.array(sizes), pa.array(keys)], schema=longer)
            self._profile = self._profile.merge(profile_of(batch.select(range(len(schema))), decided))
            return batch

        rows = map(hashed, first_rows(batches, self.limit))
        self._pieces = [[self._store(each)] for each in rows] if self._is_ordered else self._in_pieces(rows)
        digest.update(sums.tobytes())
        self.digest = f"xxh3:{digest.hexdigest()}"
        self.size = sum(each.size for piece in self._pieces for each in piece)

    def outline(self, file: InputFile | None = None) -> FileOutline:
        empty = pa.record_batch([pa.nulls(0, each.type) for each in self._schema], schema=self._schema)
        schema, rows = self._finished(empty).schema, sum(s.rows for piece in self._pieces for s in piece)
        return FileOutline(schema, 0, len(self._pieces), rows, known=self._profile)

    def parts(self, chunk: Chunk, unwanted: Collection[str], nesting: Nesting) -> Iterator[Part]:
        for end, piece in enumerate(self._pieces[chunk.start : chunk.end], chunk.start + 1):
            rows, size = sum(each.rows for each in piece), sum(each.size for each in piece)
            yield _with_cells(Part(self._sorted(piece, unwanted), rows, size, end), self.cells)

    def copied_to(self, url: str) -> "CopiedRows":
        """For workers on other machines."""
        store = storage.store_for(url)
        with store.open_write(url) as out:
            sink = SimpleNamespace(write=out.write, closed=False)  # Arrow asks that, before it writes.
            with pa.ipc.new_file(sink, self.outline().schema) as writer:
                for piece in self._pieces:
                    writer.write_batch(self._sorted(piece, ()))
        written = store.stat(url)
        assert written is not None
        return CopiedRows(InputFile(url, written.size, written.version), self.cells, self.respelled)

    def _in_pieces(self, batches: Iterable[pa.RecordBatch], shift: int = 64 - _BITS) -> list[list[Part]]:
        """In the order of their hashes, each small enough to be sorted."""
        buckets: list[list[Part]] = [[] for _ in range(1 << _BITS)]
        for load in in_loads_of(BATCH_BYTES, batches, _size_of):  # So that each bucket gains enough to write.
            places = (_keys_of(batch := in_one_batch(load)) >> np.uint64(shift)) % len(buckets)
            batch, counts = batch.take(order_of(places)), np.bincount(places.astype(np.int64))
            for place, (start, end) in enumerate(pairwise([0, *counts.cumsum().tolist()])):
                buckets[place] += [self._store(batch[start:end])] if end > start else []
        pieces, buckets = [], list(filter(None, buckets))
        sizes = [sum(each.size for each in bucket) for bucket in buckets]
        for start, end in runs_within(min(BATCH_BYTES, SORTED_BYTES), sizes) if buckets else ():
            piece = [each for bucket in buckets[start:end] for each in bucket]
            if sum(sizes[start:end]) <= SORTED_BYTES:
                pieces.append(piece)
                continue
            key = _keys_of(piece[0].batch())[0]
            if all((_keys_of(each.batch()) == key).all() for each in piece):  # Equal rows need no sorting.
                pieces += [[each] for each in piece]
            else:
                pieces += self._in_pieces((each.batch() for each in piece), max(shift - _BITS, 0))
        return pieces

    def _store(self, batch: pa.RecordBatch) -> Part:
        """The part's `batch` is a function that loads it. Its last two columns are sizes and hashes."""
        parse = partial(pa.ipc.read_record_batch, schema=batch.schema)
        return Part(stored_in(self._spill, batch.serialize(), parse), len(batch), _size_of(batch), None)

    def _sorted(self, piece: list[Part], unwanted: Collection[str]) -> pa.RecordBatch:
        if not (wanted := wanted_of(self._schema, unwanted)):
            return pa.record_batch({})
        batch = in_one_batch([each.batch().select([*wanted, len(self._schema) + 1]) for each in piece])
        keys, batch = _keys_of(batch), batch.select(range(len(wanted)))
        return self._finished(batch if self._is_ordered else batch.take(order_of(keys)))

    def _finished(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        for index, name in enumerate(batch.schema.names):
            if name in self.finishers:
                batch = batch.set_column(index, name, self.finishers[name](batch.column(index)))
        return batch


@dataclass(frozen=True)
class CopiedRows(ArrowSource):
    copy: InputFile
    cells: set[str]
    respelled: Mapping[str, str] = field(default_factory=dict)
    format = "database"

    def outline(self, file: InputFile) -> FileOutline:
        return super().outline(self.copy)

    def parts(self, chunk: Chunk, unwanted: Collection[str], nesting: Nesting) -> Iterator[Part]:
        for part in super().parts(replace(chunk, file=self.copy), unwanted, nesting):
            batch = part.batch.select(wanted_of(part.batch.schema, unwanted))
            yield _with_cells(part._replace(batch=batch), self.cells)


def stored_in(spill: SpillFile, data: Any, parse: Callable[[pa.Buffer], Any]) -> Callable[[], Any]:
    """Appends the bytes, and gives a function that reads and parses them."""
    start, size = spill.append([data]), len(data)

    def load() -> Any:
        spill.read_into(start, buffer := pa.allocate_buffer(size))
        return parse(buffer)

    return load


def first_rows(batches: Iterable[pa.RecordBatch], limit: int | None) -> Iterator[pa.RecordBatch]:
    for batch in filter(len, batches):
        yield batch.slice(0, limit)
        if limit is not None and (limit := limit - len(batch)) <= 0:
            return


def offsets_of(column: pa.Array) -> npt.NDArray[Any]:
    """Where each text or bytes value starts in its buffer, and where the last one ends."""
    width = "i8" if isinstance(column, pa.LargeStringArray | pa.LargeBinaryArray) else "i4"
    return np.frombuffer(column.buffers()[1], width, column.offset + len(column) + 1)[column.offset :]


def _with_cells(part: Part, cells: Collection[str]) -> Part:
    if not (styles := {name: CellStyle() for name in part.batch.schema.names if name in cells}):
        return part
    return part._replace(batch=Rows(flatten_batch(part.batch), np.arange(part.rows), cells=styles))


def _keys_of(batch: pa.RecordBatch) -> Any:
    return batch.column(-1).to_numpy()


def _size_of(batch: pa.RecordBatch) -> int:
    return int(batch.column(-2).to_numpy().sum())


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
        _kernel.mix_keys(keys, is_there, np.arange(count + 1), flags)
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
            offsets = offsets_of(column).astype(np.int64)
        else:
            offsets = np.arange(column.offset, column.offset + count + 1) * column.type.byte_width
        sizes = np.diff(offsets)
    _kernel.mix_keys(keys, is_there, offsets, b"" if data is None else data)
    return sizes * is_there
