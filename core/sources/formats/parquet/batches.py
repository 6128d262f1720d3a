"""Row groups in batches of a few megabytes once decoded, which a footer does not say how to cut.

A dictionary's long value may fill any number of rows, so the rows that were read say nothing of the next.
"""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardwright.runtime.spill import in_loads_of
from shardwright.sources.formats.parquet.file import Leaf, ParquetFile
from shardwright.table.arrays import LIST_TYPES
from shardwright.table.nested.flatten import flatten_batch

_AT_WORST = 16  # What one read may decode to, in budgets.
_CAUTION = 16  # How many reads make a batch where rows of any size could hide among the others.
_SHORT_BYTES = 64
_SHARED_PREFIX_BYTES = 256 << 10  # A guess at the most, where each value may repeat the start of the last.
# Writers give up on a dictionary at about this size, and write the rest of the values plainly.
_DICTIONARY_BYTES = 1 << 20
_DICTIONARY_ROWS = 256  # With fewer, keeping one costs more than it saves.


class _Column:
    """One leaf in some row groups."""

    def __init__(self, leaf: Leaf, groups: Sequence[pq.RowGroupMetaData]) -> None:
        self.leaf, self.pieces = leaf, [group.column(leaf.number) for group in groups]
        self.values = sum(piece.num_values for piece in self.pieces)
        self.stored = [piece.total_uncompressed_size for piece in self.pieces]
        width = max(8, leaf.scalar.byte_width) if isinstance(leaf.scalar, pa.FixedSizeBinaryType) else 8
        self.size = max(self.values * width, sum(self.stored))  # If no value is stored once for many.
        self.is_variable = self.pieces[0].physical_type == "BYTE_ARRAY"
        encodings = {name for piece in self.pieces for name in piece.encodings} if self.is_variable else set()
        self.shares_prefixes = "DELTA_BYTE_ARRAY" in encodings
        self.is_coded = not self.shares_prefixes and any(name.endswith("_DICTIONARY") for name in encodings)

    @property
    def suits_dictionary(self) -> bool:
        """Whether it is little more than a dictionary and its indices, which are then kept as such."""
        is_one = self.is_coded and self.leaf.may_be_dictionary and len(self.pieces) == 1
        is_small = self.stored[0] <= _DICTIONARY_BYTES + 2 * self.values
        return bool(is_one and is_small and self.values >= _DICTIONARY_ROWS)


def read_batches(
    parquet: ParquetFile, groups: Sequence[int], leaves: Sequence[Leaf], budget: int
) -> Iterator[pa.RecordBatch | pa.Table]:
    """Each batch takes at most a few times `budget` bytes, with its dictionaries not decoded."""
    described = [parquet.footer.row_group(index) for index in groups]
    rows = sum(group.num_rows for group in described)
    if not (rows and leaves):
        for start in range(0, rows, 1 << 16):
            yield pa.record_batch({"": pa.nulls(min(1 << 16, rows - start))}).select([])
        return
    columns, most = [_Column(leaf, described) for leaf in leaves], _AT_WORST * budget
    parquet.prefetch([piece for column in columns for piece in column.pieces])
    is_uneven = sum(c.size for c in columns if c.is_variable or c.leaf.is_repeated) > most
    is_uneven = is_uneven and any(c.size > most // 2 for c in columns)
    longest = _longest_values(parquet, groups, [c for c in columns if not c.suits_dictionary], rows, most)
    # A list may have any number of items, so only its dictionary can stand for long ones.
    swelling = [c for c, length in longest.items() if length > _SHORT_BYTES and length * c.values > most]
    nested = [column for column in swelling if column.leaf.is_repeated and column.is_coded]
    if nested and len(groups) > 1:  # Arrow cannot join their dictionaries.
        for group in groups:
            yield from read_batches(parquet, [group], leaves, budget)
        return
    kept = [column.leaf.number for column in columns if column.suits_dictionary or column in nested]
    size = max(1, sum(column.size for column in columns))
    # Arrow builds a dictionary anew for each batch, so they are read in larger ones and sliced.
    usual = max(1, min(rows, rows * budget * (4 if kept else 1) // size))
    swollen = sum(length * column.values for column, length in longest.items() if column not in nested)
    step = max(1, min(usual // (_CAUTION if is_uneven else 1), rows * most // max(1, swollen)))
    batches = parquet.batches(groups, leaves, step, read_dictionary=kept)
    if step < usual and not (kept or any(leaf.has_categories for leaf in leaves)):
        # Small batches are put together, since every batch has an overhead.
        loads = in_loads_of(budget // 2, batches, pa.RecordBatch.get_total_buffer_size)
        batches = map(pa.Table.from_batches, loads)
    yield from batches


def _longest_values(
    parquet: ParquetFile, groups: Sequence[int], columns: list[_Column], rows: int, most: int
) -> dict[_Column, int]:
    """For each column that may store a value once for many rows, a bound on such a value's bytes."""
    plain = [column for column in columns if not column.leaf.has_categories]
    prefixed = {c: min(max(c.stored), _SHARED_PREFIX_BYTES) for c in plain if c.shares_prefixes}
    coded = {column: max(column.stored) for column in plain if column.is_coded}
    worst = sum(length * column.values for column, length in coded.items())
    in_lists = any(column.leaf.is_repeated for column in coded)
    if worst <= most or (not in_lists and rows * most // worst >= _DICTIONARY_ROWS):
        return prefixed | coded
    found = [_longest_words(parquet, group, [column.leaf for column in coded]) for group in groups]
    return prefixed | {column: max(each.get(column.leaf.name, 0) for each in found) for column in coded}


def _longest_words(parquet: ParquetFile, group: int, coded: list[Leaf]) -> dict[str, int]:
    """Arrow gives a whole dictionary with the first value that it reads from it."""
    lengths: dict[str, int] = {}
    needed, numbers = parquet.with_their_fields(coded), [leaf.number for leaf in coded]
    for batch in parquet.batches([group], needed, 1, growing=True, read_dictionary=numbers):
        flat = flatten_batch(batch)
        for name in {leaf.name for leaf in coded} - lengths.keys():
            values = flat[name]
            while isinstance(values.type, LIST_TYPES):
                values = values.values
            if len(words := getattr(values, "dictionary", values.drop_null())):
                lengths[name] = pc.max(pc.binary_length(words)).as_py()
        if len(lengths) == len(coded):
            break
    return lengths
