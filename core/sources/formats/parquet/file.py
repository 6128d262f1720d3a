"""One version of one Parquet file on any storage, read in as few requests as suit it.

Its leaves are its physical columns. The footer's statistics spare most of them a survey.
"""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.parquet as pq

from shardwright.errors import DataError
from shardwright.schema.infer.contents import (
    Contents,
    Sign,
    contents_of_type,
    signs_of_doubles,
    signs_of_integers,
    without_values,
)
from shardwright.sources.formats.batches import naming
from shardwright.sources.formats.binary import BinaryFile, open_binary
from shardwright.storage import is_local
from shardwright.table.arrays import LIST_TYPES, kind_of, scalar_type, with_scalars
from shardwright.table.files import InputFile
from shardwright.table.logical import EXTENSION, unknown_types, unpack_intervals
from shardwright.table.nested.flatten import flatten_batch

_SMALL_FILE_BYTES = 256 << 10  # Read at once.
_MOST_GROWN_ROWS = 4096
_HELD_BYTES = 64 << 20  # Row groups that are larger are streamed, page by page.
_TEXT_OR_BYTES = (pa.string(), pa.binary(), pa.large_string(), pa.large_binary())


@dataclass(frozen=True)
class Leaf:
    name: str
    type: pa.DataType  # Of the flat column.
    scalar: pa.DataType
    field: int  # Its top-level column.
    is_text: bool
    may_be_dictionary: bool
    is_interval: bool = False

    @property
    def has_categories(self) -> bool:
        return isinstance(self.scalar, pa.DictionaryType)

    @property
    def is_repeated(self) -> bool:
        return isinstance(self.type, LIST_TYPES)


Leaves = dict[int, Leaf]  # By their indices in the file.
_Groups = Sequence[pq.RowGroupMetaData]


@functools.lru_cache(maxsize=16)
def _leaves_of(serialized_schema: bytes) -> tuple[Leaf, ...]:
    schema = pa.ipc.read_schema(pa.py_buffer(serialized_schema))
    empty = pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in schema], schema.names)
    flatten_batch(empty)  # Refuses repeated names and too many columns.
    leaves = []
    for index in range(len(schema)):
        for name, column in flatten_batch(empty.select([index])).items():
            scalar = scalar_type(column.type)
            is_text, is_plain = kind_of(scalar) == "string", schema.field(index).type in _TEXT_OR_BYTES
            leaves.append(Leaf(name, column.type, scalar, index, is_text, may_be_dictionary=is_plain))
    return tuple(leaves)


@contextmanager
def open_parquet(file: InputFile) -> Iterator["ParquetFile"]:
    with open_binary(file, "Parquet", pooled=True) as opened:
        yield ParquetFile(opened)


class ParquetFile:
    def __init__(self, file: BinaryFile) -> None:
        self.url, self.damaged, self._file = file.url, file.damaged, file
        tail = file.read_at(file.size - _SMALL_FILE_BYTES, _SMALL_FILE_BYTES)
        _check_magic(file, tail[-4:])
        self._stream = pa.BufferReader(tail) if file.size <= _SMALL_FILE_BYTES else file
        reader = self._open(None)
        self.footer: pq.FileMetaData = reader.metadata
        self.arrow_schema: pa.Schema = reader.schema_arrow
        self._unused_reader: pq.ParquetReader | None = reader

    @functools.cached_property
    def leaves(self) -> list[Leaf]:
        with naming(self.url):
            leaves = list(_leaves_of(self.arrow_schema.remove_metadata().serialize().to_pybytes()))
        if len(leaves) != self.footer.num_columns:
            raise self.damaged("its columns do not match its schema")
        for index, leaf in enumerate(leaves):
            # Arrow shows an INTERVAL as its twelve bytes.
            if isinstance(leaf.scalar, pa.FixedSizeBinaryType) and self.logical_type(index) == "INTERVAL":
                type = with_scalars(pa.nulls(0, leaf.type), unpack_intervals).type
                leaves[index] = replace(leaf, type=type, is_interval=True)
        return leaves

    def logical_type(self, index: int) -> str:
        """Its name, which is also there for the types that pyarrow calls unknown."""
        return str(self.footer.schema.column(index).logical_type).upper()

    def unknown_types(self) -> dict[str, str]:
        """By top-level column, with those that Arrow shows as if they had no logical type."""
        found, printed = {}, repr(self.footer.schema)  # Only the printed schema shows the type of a group.
        variants = set(re.findall(r"group field_id=\S+ (.*) \((?:Variant|Undefined).*\) \{", printed))
        endings = tuple(f".{name}.metadata" for name in variants)
        for index, leaf in enumerate(self.leaves):
            column, field = self.footer.schema.column(index), self.arrow_schema.field(leaf.field)
            if column.name == "metadata" and f".{column.path}".endswith(endings):
                found[field.name] = "VARIANT"
            elif column.logical_type.type == "UNDEFINED" and EXTENSION not in (field.metadata or {}):
                found[field.name] = "that a later version of Parquet added"
        return found | unknown_types(self.arrow_schema)

    def with_their_fields(self, wanted: Iterable[Leaf]) -> Leaves:
        """Arrow reads a top-level column whole or not at all."""
        fields = {leaf.field for leaf in wanted}
        return {index: leaf for index, leaf in enumerate(self.leaves) if leaf.field in fields}

    def prefetch(self, pieces: Sequence[pq.ColumnChunkMetaData]) -> None:
        """Fetch these column chunks in one request, where requests are dear and little else lies between."""
        if is_local(self.url) or self._stream is not self._file:
            return
        starts = [piece.dictionary_page_offset or piece.data_page_offset for piece in pieces]
        sizes = [piece.total_compressed_size for piece in pieces]
        start, end = min(starts), max(map(sum, zip(starts, sizes, strict=True)))
        if start >= 0 and end - start <= min(_HELD_BYTES, sum(sizes) + len(pieces) * (1 << 20)):
            self._file.hold(start, end)

    def batches(
        self,
        groups: Sequence[int],
        leaves: Sequence[int],
        rows: int,
        dictionaries: Sequence[int] = (),
        growing: bool = False,
        int96_unit: str = "us",
    ) -> Iterator[pa.RecordBatch]:
        """If `growing`, each batch has twice the rows of the last, for a reader that may soon have enough."""
        is_large = sum(self.footer.row_group(index).total_byte_size for index in groups) > _HELD_BYTES
        buffer = min(max(_HELD_BYTES // len(leaves), 64 << 10), 4 << 20) if is_large else 0
        reader, self._unused_reader = self._unused_reader, None
        if reader is None or dictionaries or buffer or int96_unit != "us":
            reader = self._open(self.footer, dictionaries, buffer, int96_unit)
        for batch in reader.iter_batches(rows, groups, leaves, use_threads=False):
            if growing:
                reader.set_batch_size(rows := min(2 * rows, _MOST_GROWN_ROWS))
            yield batch

    def _open(
        self,
        footer: pq.FileMetaData | None,
        dictionaries: Sequence[int] = (),
        buffer: int = 0,
        int96_unit: str = "us",
    ) -> pq.ParquetReader:
        reader = pq.ParquetReader()
        reader.open(
            self._stream,
            metadata=footer,
            read_dictionary=list(dictionaries) or None,
            buffer_size=buffer,
            pre_buffer=False,
            coerce_int96_timestamp_unit=int96_unit,
            page_checksum_verification=True,
        )
        return reader


def _check_magic(file: BinaryFile, tail: bytes) -> None:
    if tail == b"PAR1" and file.size >= 12:
        return
    if tail == b"PARE":
        raise DataError(f"{file.url} is encrypted Parquet, which cannot be read. Export it unencrypted.")
    if file.read_at(0, 4) == b"PAR1" or not file.size:
        raise file.damaged("it has no footer, so it was cut short or is still being written")
    raise file.of_another_format()


def contents_by_footer(parquet: ParquetFile, groups: _Groups, index: int, leaf: Leaf) -> Contents | None:
    """What `contents_of` would find in the leaf, or None where it must be read. `groups` have rows."""
    contents = contents_of_type(leaf.type)
    if not groups or not contents.kinds:
        return contents if groups else without_values(leaf.type)
    is_whole = "int64" in contents.kinds
    if "float32" in contents.kinds and leaf.scalar not in (pa.float16(), pa.float32()):
        return _doubles_by_footer(parquet, groups, index, contents) if leaf.scalar == pa.float64() else None
    has_values = False
    for statistics in _statistics(parquet, groups, index):
        if statistics is None or not statistics.has_min_max:
            # A list's count of nulls is not to be trusted, and is what long values have alone.
            has_count = statistics is not None and statistics.has_null_count and not leaf.is_repeated
            if is_whole and not (has_count and statistics and statistics.num_values == 0):
                return None
            if has_count and statistics and statistics.num_values:
                return contents
        elif not is_whole:
            return contents
        elif (signs := _signs_between(statistics, leaf.scalar)) is None:
            return None
        else:
            contents, has_values = contents.with_sign(signs) if signs else contents, True
    return contents if has_values else None


def _doubles_by_footer(
    parquet: ParquetFile, groups: _Groups, index: int, contents: Contents
) -> Contents | None:
    """Bounds decide if one of them is a fraction, and either one is harmed by float32 or all are small."""
    found = [each for each in _statistics(parquet, groups, index) if each and each.has_min_max]
    ends = [end for each in found for end in (each.min_raw, each.max_raw)]
    if not any(end % 1 > 0 for end in ends):
        return None
    signs = signs_of_doubles(ends)
    is_small = len(found) == len(groups) and max(map(abs, ends)) < 2**24
    return contents.with_sign(signs) if signs or is_small else None


def _statistics(parquet: ParquetFile, groups: _Groups, index: int) -> Iterator[pq.Statistics | None]:
    physical_type = parquet.footer.schema.column(index).physical_type
    for group in groups:
        piece = group.column(index)
        if piece.physical_type != physical_type:  # Asked for these statistics, Arrow ends the process.
            raise parquet.damaged("its columns do not match its schema")
        yield piece.statistics


def _signs_between(statistics: pq.Statistics, type: pa.DataType) -> Sign | None:
    ends = statistics.min_raw, statistics.max_raw
    if isinstance(ends[0], bytes):
        ends = tuple(int.from_bytes(end, signed=True) for end in ends)  # type: ignore[assignment]
    if getattr(type, "scale", 0) or (min(ends) < 0 and pa.types.is_unsigned_integer(type)):
        return None
    return signs_of_integers(*ends)
