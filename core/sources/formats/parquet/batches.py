"""Row groups in batches of a few megabytes once decoded, which a footer does not say how to cut.

A dictionary's long value may fill any number of rows, so the rows that were read say nothing of the next.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardwright.sources.formats.parquet.file import Leaf, Leaves, ParquetFile
from shardwright.table.arrays import LIST_TYPES
from shardwright.table.nested.flatten import flatten_batch

_AT_WORST = 16  # What one read may decode to, in budgets.
_CAUTION = 16  # How many reads make a batch where rows of any size could hide among the others.
_SHORT_BYTES = 64
_SHARED_PREFIX_BYTES = 256 << 10  # A guess at the most, where each value may repeat the start of the last.
# Writers give up on a dictionary at about this size, and write the rest of the values plainly.
_DICTIONARY_BYTES = 1 << 20
_DICTIONARY_ROWS = 256  # With fewer, keeping one costs more than it saves.


class _LeafSizes(NamedTuple):
    """One leaf in some row groups."""

    leaf: Leaf
    pieces: list[pq.ColumnChunkMetaData]
    values: int
    size: int  # Decoded, if no value is stored once for many.

    @property
    def is_variable(self) -> bool:
        return bool(self.pieces[0].physical_type == "BYTE_ARRAY")

    def is_encoded(self, ending: str) -> bool:
        return any(encoding.endswith(ending) for piece in self.pieces for encoding in piece.encodings)


def read_batches(
    parquet: ParquetFile, groups: Sequence[int], leaves: Leaves, budget: int
) -> Iterator[pa.RecordBatch | pa.Table]:
    """Each batch takes at most a few times `budget` bytes, with its dictionaries not decoded."""
    described = [parquet.footer.row_group(index) for index in groups]
    rows = sum(group.num_rows for group in described)
    if not (rows and leaves):
        for start in range(0, rows, 1 << 16):
            yield pa.record_batch({"": pa.nulls(min(1 << 16, rows - start))}).select([])
        return
    columns = {index: _column(leaf, [g.column(index) for g in described]) for index, leaf in leaves.items()}
    parquet.prefetch([piece for column in columns.values() for piece in column.pieces])
    most = _AT_WORST * budget
    is_uneven = sum(c.size for c in columns.values() if c.is_variable or c.leaf.is_repeated) > most
    is_uneven = is_uneven and any(c.size > most // 2 for c in columns.values())
    kept = [index for index, column in columns.items() if _suits_dictionary(column)]
    decoded = {index: column for index, column in columns.items() if index not in kept}
    longest = _longest_values(parquet, groups, decoded, rows, most)
    # A list may have any number of items, so only its dictionary can stand for long ones.
    nested = [
        index
        for index, length in longest.items()
        if leaves[index].is_repeated and length > _SHORT_BYTES and length * columns[index].values > most
        if columns[index].is_encoded("_DICTIONARY") and not columns[index].is_encoded("DELTA_BYTE_ARRAY")
    ]
    if nested and len(groups) > 1:  # Arrow cannot join their dictionaries.
        for group in groups:
            yield from read_batches(parquet, [group], leaves, budget)
        return
    kept += nested
    size = max(1, sum(column.size for column in columns.values()))
    # Arrow builds a dictionary anew for each batch, so they are read in larger ones and sliced.
    usual = max(1, min(rows, rows * budget * (4 if kept else 1) // size))
    swollen = sum(length * columns[index].values for index, length in longest.items() if index not in kept)
    step = max(1, min(usual // (_CAUTION if is_uneven else 1), rows * most // max(1, swollen)))
    batches = parquet.batches(groups, list(leaves), step, kept)
    has_dictionaries = kept or any(leaf.has_categories for leaf in leaves.values())
    yield from batches if step == usual or has_dictionaries else _joined(batches, budget)


def _column(leaf: Leaf, pieces: list[pq.ColumnChunkMetaData]) -> _LeafSizes:
    width = max(8, leaf.scalar.byte_width) if isinstance(leaf.scalar, pa.FixedSizeBinaryType) else 8
    values = sum(piece.num_values for piece in pieces)
    stored = sum(piece.total_uncompressed_size for piece in pieces)
    return _LeafSizes(leaf, pieces, values, max(values * width, stored))


def _suits_dictionary(column: _LeafSizes) -> bool:
    """Whether the column is little more than a dictionary and its indices, which are then kept as such."""
    if not column.leaf.may_be_dictionary or len(column.pieces) > 1 or column.values < _DICTIONARY_ROWS:
        return False
    if not column.is_encoded("_DICTIONARY") or column.is_encoded("DELTA_BYTE_ARRAY"):
        return False
    return bool(column.pieces[0].total_uncompressed_size <= _DICTIONARY_BYTES + 2 * column.values)


def _longest_values(
    parquet: ParquetFile, groups: Sequence[int], columns: dict[int, _LeafSizes], rows: int, most: int
) -> dict[int, int]:
    """For each column that may store a value once for many rows, a bound on such a value's bytes."""
    bounds, coded = {}, []
    for index, column in columns.items():
        if column.is_variable and not column.leaf.has_categories:
            stored = max(piece.total_uncompressed_size for piece in column.pieces)
            if column.is_encoded("DELTA_BYTE_ARRAY"):
                bounds[index] = min(stored, _SHARED_PREFIX_BYTES)
            elif column.is_encoded("_DICTIONARY"):
                bounds[index] = stored
                coded.append(index)
    worst = sum(bounds[index] * columns[index].values for index in coded)
    in_lists = any(columns[index].leaf.is_repeated for index in coded)
    if worst <= most or (not in_lists and rows * most // worst >= _DICTIONARY_ROWS):
        return bounds
    fields = {columns[index].leaf.field for index in coded}
    needed = [index for index, column in columns.items() if column.leaf.field in fields]
    found = dict.fromkeys(coded, 0)
    for group in groups:
        for index, length in _longest_words(parquet, group, needed, {i: columns[i] for i in coded}).items():
            found[index] = max(found[index], length)
    return bounds | found


def _longest_words(
    parquet: ParquetFile, group: int, needed: list[int], coded: dict[int, _LeafSizes]
) -> dict[int, int]:
    """Arrow gives a whole dictionary with the first value that it reads from it."""
    lengths: dict[int, int] = {}
    for batch in parquet.batches([group], needed, 1, list(coded), growing=True):
        flat = flatten_batch(batch)
        for index in coded.keys() - lengths.keys():
            values = flat[coded[index].leaf.name]
            while isinstance(values.type, LIST_TYPES):
                values = values.values
            if len(words := getattr(values, "dictionary", values.drop_null())):
                lengths[index] = pc.max(pc.binary_length(words)).as_py()
        if len(lengths) == len(coded):
            break
    return lengths


def _joined(batches: Iterable[pa.RecordBatch], budget: int) -> Iterator[pa.RecordBatch | pa.Table]:
    """Small batches put together, since every batch has an overhead."""
    held, size = [], 0
    for batch in batches:
        held.append(batch)
        size += batch.get_total_buffer_size()
        if size >= budget // 2:
            yield pa.Table.from_batches(held)
            held, size = [], 0
    if held:
        yield pa.Table.from_batches(held)
