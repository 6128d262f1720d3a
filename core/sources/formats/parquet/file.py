"""One version of one Parquet file on any storage, read in as few requests as suit it.

Its leaves are its physical columns. The footer's statistics spare most of them a survey.
"""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow.parquet import ColumnChunkMetaData, FileMetaData, ParquetReader, RowGroupMetaData

from shardwright.errors import DataError
from shardwright.schema.infer.profile import (
    Contents,
    Sign,
    contents_of_type,
    signs_of_doubles,
    signs_of_integers,
)
from shardwright.sources.formats.opening import NO_FOOTER, BinaryFile, naming
from shardwright.storage import is_local
from shardwright.table.arrays import LIST_TYPES, scalar_type, with_scalars
from shardwright.table.files import InputFile
from shardwright.table.logical import EXTENSION, unknown_types, unpack_intervals
from shardwright.table.nested.flatten import flatten_batch

_SMALL_FILE_BYTES = 256 << 10  # Read at once.
_MOST_GROWN_ROWS = 4096
_HELD_BYTES = 64 << 20  # Row groups that are larger are streamed, page by page.
_TEXT_OR_BYTES = (pa.string(), pa.binary(), pa.large_string(), pa.large_binary())


class Leaf(NamedTuple):
    number: int  # Among the file's leaves.
    name: str
    type: pa.DataType  # Of the flat column.
    scalar: pa.DataType
    field: str  # Its top-level column.
    may_be_dictionary: bool
    is_interval: bool = False

    @property
    def has_categories(self) -> bool:
        return isinstance(self.scalar, pa.DictionaryType)

    @property
    def is_repeated(self) -> bool:
        return isinstance(self.type, LIST_TYPES)


@functools.lru_cache(maxsize=16)
def _leaves_of(serialized_schema: bytes) -> tuple[Leaf, ...]:
    schema = pa.ipc.read_schema(pa.py_buffer(serialized_schema))
    empty = pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in schema], schema.names)
    flatten_batch(empty)  # Refuses repeated names and too many columns.
    leaves: list[Leaf] = []
    for index, field in enumerate(schema):
        for name, column in flatten_batch(empty.select([index])).items():
            scalar, is_plain = scalar_type(column.type), field.type in _TEXT_OR_BYTES
            leaves.append(Leaf(len(leaves), name, column.type, scalar, field.name, is_plain))
    return tuple(leaves)


@contextmanager
def open_parquet(file: InputFile) -> Iterator["ParquetFile"]:
    with ParquetFile(file, "Parquet") as parquet:
        parquet.read_footer()
        yield parquet


class ParquetFile(BinaryFile):
    def read_footer(self) -> None:
        tail = self.read_at(self.size - _SMALL_FILE_BYTES, _SMALL_FILE_BYTES)
        if tail.endswith(b"PARE"):
            raise DataError(f"{self.url} is encrypted Parquet, which cannot be read. Export it unencrypted.")
        if not tail.endswith(b"PAR1") or self.size < 12:
            raise (self.damaged(NO_FOOTER) if self.read(4) in (b"PAR1", b"") else self.of_another_format())
        self._whole = tail if self.size <= _SMALL_FILE_BYTES else None
        reader = self._reader()
        self.footer: FileMetaData = reader.metadata
        self.arrow_schema: pa.Schema = reader.schema_arrow

    def read_buffer(self, size: int) -> pa.Buffer:
        """Arrow calls this where a file has it. Its pool reuses memory that the system would clear."""
        start, size = self._position, max(0, min(size, self.size - self._position))
        if self._holds(start, size):
            data = pa.py_buffer(self._held).slice(start - self._held_from, size)
        else:
            data = pa.allocate_buffer(size)
            data = data.slice(0, self._ranges.read_into(start, data) if size else 0)
        self._position += len(data)
        return data

    @functools.cached_property
    def leaves(self) -> list[Leaf]:
        with naming(self.url):
            leaves = list(_leaves_of(self.arrow_schema.remove_metadata().serialize().to_pybytes()))
        if len(leaves) != self.footer.num_columns:
            raise self.damaged("its columns do not match its schema")
        for leaf in leaves:
            # Arrow shows an INTERVAL as its twelve bytes.
            if isinstance(leaf.scalar, pa.FixedSizeBinaryType) and self.stored_type(leaf) == "INTERVAL":
                type = with_scalars(pa.nulls(0, leaf.type), unpack_intervals).type
                leaves[leaf.number] = leaf._replace(type=type, is_interval=True)
        return leaves

    def checked_groups(self) -> list[RowGroupMetaData]:
        groups = [self.footer.row_group(index) for index in range(self.footer.num_row_groups)]
        counts = [group.num_rows for group in groups]
        # The footer's own count of rows is wrong in some files, so those of the row groups are used.
        if min(counts, default=0) < 0 or sum(counts) < self.footer.num_rows:
            raise self.damaged("its counts of rows disagree")
        ends = [_place_of(g.column(g.num_columns - 1)).stop for g in groups[-1:] if g.num_columns]
        self.refuse_joined(b"PAR1PAR1", max([4, *ends]), self.size - self.footer.serialized_size)
        return groups

    def stored_type(self, leaf: Leaf) -> str:
        """INT96, or the name of its logical type, even where pyarrow calls that unknown."""
        column = self.footer.schema.column(leaf.number)
        return str(column.physical_type if column.physical_type == "INT96" else column.logical_type).upper()

    def unknown_types(self) -> dict[str, str]:
        """By top-level column, with those that Arrow shows as if they had no logical type."""
        found, printed = {}, repr(self.footer.schema)  # Only the printed schema shows the type of a group.
        variants = set(re.findall(r"group field_id=\S+ (.*) \((?:Variant|Undefined).*\) \{", printed))
        endings = tuple(f".{name}.metadata" for name in variants)
        for leaf in self.leaves:
            column, field = self.footer.schema.column(leaf.number), self.arrow_schema.field(leaf.field)
            if column.name == "metadata" and f".{column.path}".endswith(endings):
                found[field.name] = "VARIANT"
            elif column.logical_type.type == "UNDEFINED" and EXTENSION not in (field.metadata or {}):
                found[field.name] = "that a later version of Parquet added"
        return found | unknown_types(self.arrow_schema)

    def with_their_fields(self, wanted: Iterable[Leaf]) -> list[Leaf]:
        """Arrow reads a top-level column whole or not at all."""
        fields = {leaf.field for leaf in wanted}
        return [leaf for leaf in self.leaves if leaf.field in fields]

    def prefetch(self, pieces: Sequence[ColumnChunkMetaData]) -> None:
        """Fetch these column chunks in one request, where requests are dear and little else lies between."""
        if is_local(self.url) or self._whole:
            return
        places = list(map(_place_of, pieces))
        start, end = min(place.start for place in places), max(place.stop for place in places)
        if start >= 0 and end - start <= min(_HELD_BYTES, sum(len(place) + (1 << 20) for place in places)):
            self.hold(start, end)

    def batches(
        self, groups: Sequence[int], leaves: Sequence[Leaf], rows: int, growing: bool = False, **options: Any
    ) -> Iterator[pa.RecordBatch]:
        """If `growing`, each batch has twice the rows of the last, for a reader that may soon have enough."""
        is_large = sum(self.footer.row_group(index).total_byte_size for index in groups) > _HELD_BYTES
        buffer = min(max(_HELD_BYTES // len(leaves), 64 << 10), 4 << 20) if is_large else 0
        reader = self._reader(metadata=self.footer, buffer_size=buffer, **options)
        for batch in reader.iter_batches(rows, groups, [leaf.number for leaf in leaves], use_threads=False):
            if growing:
                reader.set_batch_size(rows := min(2 * rows, _MOST_GROWN_ROWS))
            yield batch

    def _reader(self, int96_unit: str = "us", **options: Any) -> ParquetReader:
        reader = ParquetReader()
        options |= {"coerce_int96_timestamp_unit": int96_unit, "page_checksum_verification": True}
        reader.open(pa.BufferReader(self._whole) if self._whole else self, pre_buffer=False, **options)
        return reader


def _place_of(piece: ColumnChunkMetaData) -> range:
    start = piece.dictionary_page_offset or piece.data_page_offset
    return range(start, start + piece.total_compressed_size)


def contents_by_footer(parquet: ParquetFile, groups: list[RowGroupMetaData], leaf: Leaf) -> Contents | None:
    """What `contents_of` would find in the leaf, or None where it must be read. `groups` have rows."""
    contents, scalar = contents_of_type(leaf.type), leaf.scalar
    if groups and not contents.kinds:
        return contents
    said = _statistics(parquet, groups, leaf)
    if contents.kinds.isdisjoint(["int64", "float32"]) or scalar in (pa.float16(), pa.float32()):
        has_value = any(bounds or count for bounds, count in said)  # Its type says all the rest.
        return contents if has_value else None
    ends, counts = list[Any](), list[int | None]()
    for bounds, count in said:
        ends += bounds
        if not bounds:
            counts.append(count)
    signs_by_bounds = _signs_of_whole_numbers if "int64" in contents.kinds else _signs_of_fractions
    signs = signs_by_bounds(scalar, ends, counts)
    return None if signs is None else contents.with_sign(signs)


def _statistics(
    parquet: ParquetFile, groups: list[RowGroupMetaData], leaf: Leaf
) -> Iterator[tuple[list[Any], int | None]]:
    """For each group, the leaf's least and greatest value, or else its count of values if that is known."""
    physical_type = parquet.footer.schema.column(leaf.number).physical_type
    for piece in (group.column(leaf.number) for group in groups):
        if piece.physical_type != physical_type:  # Asked for these statistics, Arrow ends the process.
            raise parquet.damaged("its columns do not match its schema")
        if (said := piece.statistics) and said.has_min_max:
            yield [said.min_raw, said.max_raw], None
        else:  # Long values have a count but no bounds. A list's count is not to be trusted.
            yield [], said.num_values if said and said.has_null_count and not leaf.is_repeated else None


def _signs_of_whole_numbers(scalar: pa.DataType, ends: list[Any], counts: list[int | None]) -> Sign | None:
    """From the groups' bounds, and the `counts` of the groups that have none. None where they do not tell."""
    if not ends or any(count != 0 for count in counts) or getattr(scalar, "scale", 0) != 0:
        return None
    ends = [int.from_bytes(end, signed=True) if isinstance(end, bytes) else end for end in ends]
    is_wrapped = min(ends) < 0 and pa.types.is_unsigned_integer(scalar)
    return None if is_wrapped else signs_of_integers(min(ends), max(ends))


def _signs_of_fractions(scalar: pa.DataType, ends: list[Any], counts: list[int | None]) -> Sign | None:
    """Bounds decide doubles if one of them is a fraction, and either float32 harms one or all are small."""
    if scalar != pa.float64() or not any(end % 1 > 0 for end in ends):
        return None
    signs, is_small = signs_of_doubles(ends), not counts and max(map(abs, ends)) < 2**24
    return signs if signs or is_small else None
