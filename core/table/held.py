"""Chunks that hold rows of their own, where others name a range of a file."""

import dataclasses
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from shardwright.runtime.scratch import AnySpill, StagedSpill, read_together
from shardwright.table.arrays import Batch, in_one_batch
from shardwright.table.batches import joined
from shardwright.table.rows import Hidden, Rows

_OWN_ARRAYS = ("numbers", "lines", "parts", "groups")
_SHELL = ("file", "raw", "dropped", "added", "file_rows")
_REJECTED = b"rejected"
_WRITE_BYTES = 256 << 10


class _Address(NamedTuple):
    file: AnySpill
    start: int
    size: int


@dataclass(frozen=True)
class Piece:
    """Some rows as Arrow IPC, since a pickled slice takes its whole buffer along."""

    shell: dict[str, Any]  # The fields of its rows that _SHELL names.
    data: bytes | _Address
    nbytes: int
    first_id: int

    @classmethod
    def of(cls, rows: Rows, spill: AnySpill | None) -> "Piece":
        return next(cls.cut(rows, [0, len(rows)], spill))

    @classmethod
    def cut(cls, rows: Rows, bounds: Sequence[int], spill: AnySpill | None) -> Iterator["Piece"]:
        """A piece for the rows from each bound to the next."""
        if isinstance(spill, StagedSpill):
            yield from _staged(list(cls.cut(rows, bounds, None)), spill)
            return
        arrays = {f" {name}": column for name, column in rows.columns.items()}
        arrays |= {" ".join(name): values for name, values in rows.hidden.items()}
        arrays |= {name: own for name in (*_OWN_ARRAYS, "splits") if (own := getattr(rows, name)) is not None}
        # There may be many bad rows, so they lie with the data, and not in what the runner keeps in memory.
        metadata = {_REJECTED: pickle.dumps(rows.rejected)} if rows.rejected else None
        whole, ids = pa.record_batch(arrays, metadata=metadata), rows.ids
        first_bad = min((bad.id for bad in rows.rejected), default=0)
        shell = {name: getattr(rows, name) for name in _SHELL}
        for first, last in pairwise(bounds):
            batch = whole[first:last]
            first_id = first_bad if ids is None or first == last else int(ids[first])
            if spill is None:
                data = as_ipc(batch, pa.BufferOutputStream(), "lz4").getvalue().to_pybytes()
                yield cls(shell, data, batch.nbytes, first_id)
                continue
            # The stream makes two writes for each column, which are cheaper in Arrow than in Python.
            start, sink = spill.size, pa.BufferedOutputStream(pa.PythonFile(spill, "w"), _WRITE_BYTES)
            as_ipc(batch, sink).detach()
            yield cls(shell, _Address(spill, start, spill.size - start), spill.size - start, first_id)

    def batch(self) -> pa.RecordBatch:
        options = pa.ipc.IpcReadOptions(use_threads=False)
        return pa.ipc.open_stream(self._buffer(), options=options).read_next_batch()

    def rows(self, batch: pa.RecordBatch | None = None) -> Rows:
        """Its rows, or those of a batch into which several such pieces were joined."""
        batch = self.batch() if batch is None else batch
        rows = Rows({}, np.empty(0, np.int64), **self.shell)
        for label, array in zip(batch.schema.names, batch.columns, strict=True):
            purpose, space, name = label.partition(" ")
            if not space:
                setattr(rows, label, array.to_numpy() if label in _OWN_ARRAYS else array)
            elif purpose:
                rows.hidden[Hidden(purpose, name)] = array
            else:
                rows.columns[name] = array
        if batch.schema.metadata:
            rows.rejected = pickle.loads(batch.schema.metadata[_REJECTED])
        return rows

    def with_bytes(self) -> "Piece":
        """Fit to leave this machine: it holds its bytes, and not their address."""
        return dataclasses.replace(self, data=bytes(self._buffer()))

    def _buffer(self) -> pa.Buffer | bytes:
        if isinstance(self.data, bytes):
            return self.data
        buffer = pa.allocate_buffer(self.data.size)
        self.data.file.read_into(self.data.start, buffer)
        return buffer


def _staged(pieces: list[Piece], spill: StagedSpill) -> Iterator[Piece]:
    data = [piece._buffer() for piece in pieces]
    starts = accumulate(map(len, data), initial=spill.append(data))
    for piece, start, each in zip(pieces, starts, data, strict=False):
        yield dataclasses.replace(piece, data=_Address(spill, start, len(each)))


def at_hand(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """The pieces, read ahead in parallel from the first one on that lies in the staging folder."""
    rest = iter(pieces)
    for piece in rest:
        if isinstance(piece.data, _Address) and isinstance(piece.data.file, StagedSpill):
            yield from read_together(Piece.with_bytes, chain([piece], rest))
        else:
            yield piece


def as_ipc(batch: Batch, sink: Any, compression: str | None = None) -> Any:
    options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
        writer.write(batch)
    return sink


@dataclass(frozen=True)
class HeldChunk:
    pieces: tuple[Piece, ...]
    is_one_batch: bool = True  # Whether its pieces are read together, as the rows of a group must be.

    @property
    def name(self) -> str | None:
        """Where its rows lie, if a later run can find them there."""
        addresses = (piece.data for piece in self.pieces if isinstance(piece.data, _Address))
        places = sorted((each.file.path, each.start) for each in addresses if each.file.path)
        is_lasting = places and len(places) == len(self.pieces)
        return xxhash.xxh3_128_hexdigest(ascii(places).encode()) if is_lasting else None

    def batches(self) -> Iterator[Rows]:
        return iter([self.rows()]) if self.is_one_batch else map(Piece.rows, at_hand(self.pieces))

    def rows(self) -> Rows:
        if len(self.pieces) == 1:
            return self.pieces[0].rows()
        pieces = sorted(self.pieces, key=lambda piece: piece.first_id)
        alike = groupby(map(Piece.batch, at_hand(pieces)), lambda batch: batch.schema)
        rows = joined([pieces[0].rows(in_one_batch(list(batches))) for _, batches in alike])
        rows.dropped = sum(piece.shell["dropped"] for piece in pieces)
        return rows
