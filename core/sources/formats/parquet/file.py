"""One version of one Parquet file on any storage, read in as few requests as suit it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from shardwright.errors import DataError
from shardwright.sources.formats.binary import BinaryFile, open_binary
from shardwright.storage import is_local
from shardwright.table.files import InputFile

_SMALL_FILE_BYTES = 256 << 10  # Read at once.
_MOST_GROWN_ROWS = 4096
_HELD_BYTES = 64 << 20  # Row groups that are larger are streamed, page by page.


@contextmanager
def open_parquet(file: InputFile) -> Iterator["ParquetFile"]:
    with open_binary(file, "Parquet", pooled=True) as opened:
        yield ParquetFile(opened, file.table is not None)


class ParquetFile:
    def __init__(self, file: BinaryFile, is_of_a_table: bool) -> None:
        self.is_of_a_table = is_of_a_table
        self.url, self.damaged, self._file = file.url, file.damaged, file
        tail = file.read_at(file.size - _SMALL_FILE_BYTES, _SMALL_FILE_BYTES)
        _check_magic(file, tail[-4:])
        self._stream = pa.BufferReader(tail) if file.size <= _SMALL_FILE_BYTES else file
        reader = self._open(None)
        self.footer: pq.FileMetaData = reader.metadata
        self.arrow_schema: pa.Schema = reader.schema_arrow
        self._unused_reader: pq.ParquetReader | None = reader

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
