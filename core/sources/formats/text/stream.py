"""A text file as blocks of UTF-8, in bounded memory."""

import codecs
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import pyarrow as pa

from shardwright.base import MAX_RECORD_BYTES
from shardwright.errors import DataError
from shardwright.sources.formats.opening import FileRange, Pieces, open_decompressed, rewritten
from shardwright.sources.formats.text.records import BROKEN, SWALLOWED, TOO_LONG, UNCLOSED
from shardwright.table.files import InputFile

UTF8 = "utf-8"
HEAD_BYTES = 1 << 16
OVERHANG = 4 << 10  # Read past a chunk's end, for the record that straddles it.
TO_THE_END = 2**62
LINE_END = re.compile(rb"\r\n?|\n")

_COMPRESSED = "compressed in a form that Shardwright cannot read. Decompress it, as `hadoop fs -text` does"
_HAS_NO_MAGIC = (".deflate", ".zlib", ".zz", ".snappy", ".lz4", ".lzo", ".lzo_deflate", ".br")
_NOT_TEXT = {
    rb"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    rb"PAR1\x15": "Parquet. Read it with --format parquet, with no compression around it",
    rb"(?s:.{257})ustar[\0 ]": "a tar archive. Unpack it",
    rb"\x04\x22\x4d\x18|\xff\x06\0\0sNaPpY|\x82SNAPPY|\x89LZO|\x1f\x9d|7z\xbc\xaf": _COMPRESSED,
    rb"%PDF-|\x89PNG|\xff\xd8\xff|ARROW1\0|Obj\x01": "not text",
}
_RARE_IN_TEXT = bytes([0, 6, 7, 8, *range(14, 26)])
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: UTF8,
}
# Bytes that an encoding does not define become one that UTF-8 does not either, so one check finds them all.
_UNDEFINED = "shardwright.undefined"
codecs.register_error(_UNDEFINED, lambda error: ("\udcff", getattr(error, "end")))  # noqa: B009


@dataclass(frozen=True)
class TextForm:
    """How a file holds its text. Offsets count the bytes that `open` gives."""

    is_compressed: bool
    encoding: str
    bom_bytes: int
    rewrite: Callable[[BinaryIO, str], Pieces] | None = None  # Takes the text as UTF-8, and the file's URL.

    @property
    def is_seekable(self) -> bool:
        return not self.is_compressed and self.encoding == UTF8 and not self.rewrite

    def open(self, file: InputFile, start: int) -> Any:
        if self.is_seekable:
            return FileRange(file, self.bom_bytes + start)
        stream = open_decompressed(file, to_the_end=True)
        stream.read(self.bom_bytes)
        if self.encoding != UTF8:
            stream = rewritten(stream, self._as_utf8(stream, file.url))
        if self.rewrite:
            stream = rewritten(stream, self.rewrite(stream, file.url))
        while start and (skipped := len(stream.read(min(start, 1 << 20)))):
            start -= skipped
        return stream

    def _as_utf8(self, stream: BinaryIO, url: str) -> Pieces:
        try:
            for text in codecs.iterdecode(iter(lambda: stream.read(1 << 20), b""), self.encoding, _UNDEFINED):
                yield text.encode(errors="surrogateescape")
        except UnicodeError as error:
            raise DataError(f"{url} is not {self.encoding} text ({error}). Check --encoding.") from None


class Head:
    """The start of a file's text, which grows on demand."""

    def __init__(self, file: InputFile, encoding: str | None) -> None:
        self.file = file
        with open_decompressed(file) as stream:
            data, is_compressed = stream.read(HEAD_BYTES), not isinstance(stream.raw, FileRange)
        if data and not is_compressed and file.url.lower().endswith(_HAS_NO_MAGIC):
            raise DataError(f"{file.url} is {_COMPRESSED}.")
        encoding = f"{encoding}-le" if encoding in ("utf-16", "utf-32") else encoding or UTF8
        bom = next(filter(data.startswith, _BOMS), b"")
        self.form = TextForm(is_compressed, _BOMS.get(bom, encoding), len(bom))
        self.data, self.final = data[len(bom) :], len(data) < HEAD_BYTES
        if self.form.encoding != UTF8:
            self.data, self.final = b"", False
            self.grow()
        for magic, kind in _NOT_TEXT.items():
            if re.match(magic, self.data):
                raise DataError(f"{file.url} is {kind}.")
        start = self.data[:4096]
        if 0 in start and len(start) - len(start.translate(None, _RARE_IN_TEXT)) > 3 + len(start) // 50:
            raise DataError(
                f"{file.url}, line {self.line_at(start.index(0))}: this is not text. If the file is "
                "compressed, decompress it. If it is text, name its encoding with --encoding."
            )

    def line_at(self, offset: int) -> int:
        return len(LINE_END.findall(self.data, 0, offset)) + 1

    def grow(self) -> bool:
        if self.final or len(self.data) >= MAX_RECORD_BYTES:
            return False
        self.data, size = b"", min(max(16 * len(self.data), HEAD_BYTES), MAX_RECORD_BYTES)
        with self.form.open(self.file, 0) as stream:
            self.data = stream.read(size)
        self.final = len(self.data) < size
        return True


class LongRecordError(DataError):
    """A record does not fit the largest block."""


@dataclass
class Block:
    data: memoryview
    final: bool  # Whether the file ends with it.
    stop: int  # The records that start here or later lie beyond the range that was asked for.
    used: int = 0  # Its reader sets this, and the rest starts the next block.


def read_blocks(form: TextForm, file: InputFile, start: int, end: int, usual: int) -> Iterator[Block]:
    """Blocks of about the `usual` size, until every record that starts in the range has been used."""
    data, final, used = memoryview(b""), False, 0
    with form.open(file, start) as stream:
        while start < end and (data or not final):
            if not final and not (used and len(data) > usual // 2):
                if len(data) >= MAX_RECORD_BYTES:
                    raise LongRecordError(
                        f"{file.url}: the line at byte {start:,} is longer than the limit of "
                        f"{MAX_RECORD_BYTES >> 20} MiB. Check that each row is on a line of its own."
                    )
                size = max(min(usual, end - start + OVERHANG), (2 if used else 4) * len(data))
                longer = memoryview(pa.allocate_buffer(min(size, MAX_RECORD_BYTES))).cast("B")
                longer[: len(data)], filled = data, len(data)
                while filled < len(longer) and (count := stream.readinto(longer[filled:])):
                    filled += count
                data, final = longer[:filled], filled < len(longer)
            yield (block := Block(data, final, end - start))
            data, start, used = data[block.used :], start + block.used, block.used


def problem_error(file: InputFile, line: int, problem: int) -> DataError:
    fix = "Close or double it, or pass --quote none if quotes are plain text in this file."
    messages = {
        UNCLOSED: f"a quote opens a cell here and is never closed. {fix}",
        BROKEN: "a quote opens a cell here and is not closed: the next quote, on a later line, is in the "
        f"middle of a cell. {fix} If backslashes escape quotes, pass --escape '\\', or "
        "--escape dump for a database dump.",
        SWALLOWED: "a quote opens a cell of several lines here, but each of them fits the header as a row. "
        "Pass --quote none if quotes are plain text in this file, or --quote '\"' if this is one cell.",
        TOO_LONG: f"the row is longer than the limit of {MAX_RECORD_BYTES >> 20} MiB. Look for a quote "
        "that is never closed, or for missing line breaks.",
    }
    return DataError(f"{file.url}, line {line}: {messages[problem]}")
