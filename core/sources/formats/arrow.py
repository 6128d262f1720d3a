"""Arrow IPC: files, which Feather is, and streams, which Hugging Face writes."""

import re
import struct
from collections.abc import Collection, Iterator

import pyarrow as pa

from shardwright.errors import DataError
from shardwright.sources.formats.batches import BatchSource, FileOutline, Part, wanted_of
from shardwright.sources.formats.opening import NO_FOOTER, BinaryFile
from shardwright.sources.model import Chunk
from shardwright.table.files import InputFile
from shardwright.table.nested.nesting import Nesting

_MAGIC = b"ARROW1"
_MESSAGE = b"\xff\xff\xff\xff"
# Before Arrow 0.15 a message began with its length, which the small offset of its root follows.
_EARLY_STREAM = re.compile(rb"...\x00[\x04-\x40]\x00\x00\x00", re.DOTALL)


class ArrowSource(BatchSource):
    """Positions count the batches of a file, and the bytes of a stream."""

    format = "arrow"

    def outline(self, file: InputFile) -> FileOutline:
        with BinaryFile(file, "Arrow") as opened:
            if not _has_footer(opened):
                schema = pa.ipc.open_stream(opened).schema
                return FileOutline(schema, opened.tell(), file.size, is_divisible=False)
            reader = pa.ipc.open_file(opened)
            opened.refuse_joined(_MAGIC * 2, *_ends(opened, reader.num_record_batches))
            return FileOutline(reader.schema, 0, reader.num_record_batches)

    def parts(self, chunk: Chunk, unwanted: Collection[str], nesting: Nesting) -> Iterator[Part]:
        with BinaryFile(chunk.file, "Arrow") as file:
            yield from _of_file(file, chunk, unwanted) if _has_footer(file) else _of_stream(file, chunk)


def _has_footer(file: BinaryFile) -> bool:
    head, tail = file.read_at(0, 8), file.read_at(file.size - 8, 8)
    if head.startswith(_MAGIC):
        if not tail.endswith(_MAGIC) or file.size < 18:
            raise file.damaged(NO_FOOTER)
        return True
    if head.startswith(b"FEA1"):
        raise DataError(f"{file.url} is in version 1 of Feather, which cannot be read. Save it as version 2.")
    if not (head.startswith(_MESSAGE) or _EARLY_STREAM.match(head)):
        raise file.of_another_format()
    # Arrow itself reads a stream that was cut between two batches, and says nothing.
    if not tail.endswith(_end_mark(file)):
        raise file.damaged("its stream has no end mark, so it was cut short or its writer was not closed")
    return False


def _ends(file: BinaryFile, batches: int) -> tuple[int, int]:
    """Where the last batch ends and the footer starts. Arrow has checked that FlatBuffer, but hides it."""

    def number(at: int, format: str = "<i") -> int:
        return sum(struct.unpack(format, file.read_at(at, struct.calcsize(format))))

    footer = file.size - 10 - number(file.size - 10)
    if not batches:
        return 0, footer
    table = footer + number(footer)
    field = table + number(table - number(table) + 10, "<H")  # The fourth lists the batches.
    last = field + number(field) + 4 + 24 * (batches - 1)
    return number(last, "<qi4xq"), footer  # Its start, plus the lengths of its head and its body.


def _end_mark(file: BinaryFile) -> bytes:
    return (_MESSAGE if file.read_at(0, 4) == _MESSAGE else b"") + bytes(4)


def _of_file(file: BinaryFile, chunk: Chunk, unwanted: Collection[str]) -> Iterator[Part]:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    reader = pa.ipc.open_file(file, options=options)
    schema = reader.schema
    columns = list(range(len(schema)))
    for index in range(chunk.start, chunk.end):
        # To Arrow, no columns mean all.
        if (wanted := wanted_of(schema, unwanted) or columns[:1]) != columns:
            options.included_fields = columns = wanted
            reader = pa.ipc.open_file(file, options=options)
        file.place = f"batch {index + 1:,}"
        yield Part.checked(reader.get_batch(index), index + 1)


def _of_stream(file: BinaryFile, chunk: Chunk) -> Iterator[Part]:
    reader = pa.ipc.open_stream(file, options=pa.ipc.IpcReadOptions(use_threads=False))
    # A batch may need any dictionary before it, so such a stream is read from its start.
    can_go_on = not any(map(_has_dictionary, reader.schema.types))
    end = file.size - len(_end_mark(file))
    file.seek(chunk.start)
    while (start := file.tell()) < min(chunk.end, end):
        file.place = f"the batch at byte {start:,}"
        if (batch := next(reader, None)) is None:
            if file.tell() < file.size:
                raise file.damaged("more data follows the end of its stream")
            return
        if file.tell() > end:
            raise file.damaged("its stream has no end mark, so it was cut short")
        yield Part.checked(batch, file.tell() if can_go_on else None)


def _has_dictionary(type: pa.DataType) -> bool:
    type = getattr(type, "storage_type", type)
    members = (type.field(index).type for index in range(type.num_fields))
    return isinstance(type, pa.DictionaryType) or any(map(_has_dictionary, members))
