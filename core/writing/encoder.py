"""One worker's part in writing: typed rows in, sorted blocks and a tally out."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardwright.base.vectors import Integers, Keys
from shardwright.example.encode import Encoder, framed_sizes, hashes_of
from shardwright.records.frames import Records
from shardwright.runtime.spill import AnySpill
from shardwright.schema.conform.stored import stored_columns
from shardwright.schema.model import Schema
from shardwright.shuffle.blocks import Block, KeyHistogram, Run, Sorter, blocks_of, keys_by_place
from shardwright.steps.splitting import by_hash, check_split_count
from shardwright.table.rows import Rows
from shardwright.writing.options import WriteOptions
from shardwright.writing.tally import Tally

_TINY_ROWS, _TINY_BYTES = 1024, 256 << 10
_JOINED_BYTES, _MOST_JOINED = 2 << 20, 256
# Wider rows may be sparse, and the encoder skips a column only if a whole batch lacks it.
_MOST_COLUMNS = 512
SplitBlock = tuple[str, Block]


class Placed(NamedTuple):
    columns: dict[str, pa.Array]
    splits: Integers  # Negative for a row that is to be assigned by its content.
    keys: Keys | None  # None for rows that are to be shuffled by their content.


class Joiner:
    """Joins tiny batches, since encoding has a fixed cost for each column of a batch."""

    def __init__(self) -> None:
        self._held: list[Placed] = []
        self._kind: object = None
        self._size = 0

    def add(self, batch: Placed) -> Iterator[Placed]:
        """Gives the batches that are ready, in any order."""
        columns = batch.columns.values()
        if len(batch.splits) > _TINY_ROWS or len(columns) > _MOST_COLUMNS:
            yield batch
            return
        size = sum([column.get_total_buffer_size() for column in columns])
        if size > _TINY_BYTES or pa.DictionaryArray in map(type, columns):
            yield batch
            return
        kind = (list(batch.columns), [column.type for column in columns], batch.keys is None)
        if kind != self._kind or self._size > _JOINED_BYTES or len(self._held) == _MOST_JOINED:
            yield from self.flush()
        self._held.append(batch)
        self._kind, self._size = kind, self._size + size

    def flush(self) -> Iterator[Placed]:
        held, self._held, self._size = self._held, [], 0
        if held:
            columns = {name: pa.concat_arrays([b.columns[name] for b in held]) for name in held[0].columns}
            keys = [batch.keys for batch in held if batch.keys is not None]
            splits = np.concatenate([batch.splits for batch in held])
            yield Placed(columns, splits, np.concatenate(keys) if keys else None)


@dataclass
class BlockEncoder:
    options: WriteOptions
    schema: Schema
    spill: AnySpill | None
    tally: Tally
    sorter: Sorter
    joins: bool  # Whether a tiny batch may wait for others, so that its buffers must not change.

    def __post_init__(self) -> None:
        self._names = list(self.options.split or ())  # Of the splits. A row has its split's place among them.
        self._joiner = Joiner()

    def add(self, rows: Rows) -> Iterator[SplitBlock]:
        """Rows that have been through every step. Those with no split yet are assigned by their content."""
        splits = np.full(len(rows), -1) if rows.splits is None else self._places_of(rows.splits)
        placed = Placed(rows.columns, splits, keys_by_place(rows, self.options.seed, self.options.shuffle))
        for batch in self._joiner.add(placed) if self.joins else [placed]:
            yield from self._encode(batch)

    def flush(self) -> Iterator[SplitBlock]:
        for batch in self._joiner.flush():
            yield from self._encode(batch)
        yield from self._pack(self.sorter.flush())

    def _places_of(self, splits: pa.DictionaryArray) -> Integers:
        """It is negative for a row that has no split yet."""
        given = splits.dictionary.to_pylist()
        self._names = list(dict.fromkeys([*self._names, *given]))
        check_split_count(len(self._names))
        indices: Integers = splits.indices.fill_null(-1).to_numpy()
        return np.array([*map(self._names.index, given), -1], np.int64)[indices]

    def _encode(self, batch: Placed) -> Iterator[SplitBlock]:
        columns = stored_columns(batch.columns, self.schema, self.tally.notices)
        self.tally.missing.update(
            {key: gaps for key, column in columns.items() if (gaps := column.null_count)}
        )

        def label(records: Records, which: slice) -> tuple[Integers, Keys]:
            splits = batch.splits[which]
            if (splits < 0).any():
                splits = np.where(splits < 0, by_hash(records.crcs(), self.options), splits)
            return splits, hashes_of(records, self.options.seed) if batch.keys is None else batch.keys[which]

        # Keys made of the content need whole frames, which the compact form lacks.
        encoder = Encoder(columns, len(batch.splits), compact=batch.keys is not None)
        return self._pack(self.sorter.add(encoder, label))

    def _pack(self, runs: Iterator[Run]) -> Iterator[SplitBlock]:
        for number, sorted_keys, records in runs:
            split = self._names[number]
            self.tally.add_records(split, KeyHistogram.of(sorted_keys, framed_sizes(records)))
            for block in blocks_of(sorted_keys, records, self.spill):
                yield split, block
