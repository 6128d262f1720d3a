"""Input files as streams of plain bytes, whether or not they are compressed."""

import bz2
import io
import itertools
import lzma
import re
import sys
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Any, BinaryIO

from isal import igzip_lib

from shardwright.errors import DataError
from shardwright.storage import is_local, store_for
from shardwright.storage.base import RangeReader
from shardwright.table.files import InputFile

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

_MAGIC = {
    "gzip": rb"\x1f\x8b\x08",
    "zlib": rb"\x78[\x9c\xda]",  # Its other starts could be text.
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
}
DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP),
    "zlib": lambda: igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_ZLIB),
    "bzip2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
    "zstd": lambda: zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31}),
}
DAMAGE: Any = (OSError, EOFError, igzip_lib.IsalError, lzma.LZMAError, zstd.ZstdError)
_HEAD_BYTES = 1 << 16
_LARGE_BYTES = 2 << 20
_PIECE_BYTES = 4 << 20

Pieces = Generator[bytes, None, None]


def detect_compression(head: bytes) -> str | None:
    """The compression that a file's first ten bytes show."""
    return next((name for name, magic in _MAGIC.items() if re.match(magic, head)), None)


def open_decompressed(file: InputFile, *, to_the_end: bool = False) -> "io.BufferedReader[Any]":
    """The content of a file. Joined members are read as one; a cut or damaged one raises DataError.

    For a reader that goes `to_the_end`, a large file is decompressed in a second thread.
    """
    stream = io.BufferedReader(FileRange(file), _HEAD_BYTES)
    if not (compression := detect_compression(stream.peek(10))):
        return stream
    plain = rewritten(stream, _members(stream, compression, file.url))
    return rewritten(plain, _read_ahead(plain)) if to_the_end and file.size > _LARGE_BYTES else plain


def rewritten(source: BinaryIO, pieces: Pieces) -> "io.BufferedReader[Any]":
    """A stream of the pieces that are made of `source`. Closing it closes both."""
    return io.BufferedReader(_PieceReader(source, pieces))


class FileRange(io.RawIOBase):
    """A file from `start` on. It refuses a file that is not the one that was listed."""

    def __init__(self, file: InputFile, start: int = 0) -> None:
        self._position, self._size, self._closing = start, file.size, ExitStack()
        self._ranges = self._closing.enter_context(closing(open_as_listed(file)))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(0, self._size - self._position)]
        count = self._ranges.read_into(self._position, view) if len(view) else 0
        self._position += count
        return count

    def close(self) -> None:
        self._closing.close()
        super().close()


def open_as_listed(file: InputFile) -> RangeReader:
    try:
        ranges = store_for(file.url).open_ranges(file.url)
    except FileNotFoundError:
        raise DataError(f"{file.url} is gone, or is a broken link.") from None
    if (ranges.stat.size, ranges.stat.version) != (file.size, file.version):
        ranges.close()
        raise changed_error(file)
    return ranges


def changed_error(file: InputFile) -> DataError:
    return DataError(f"{file.url} changed while it was being read. Run the job again once it is complete.")


class _PieceReader(io.RawIOBase):
    def __init__(self, source: BinaryIO, pieces: Pieces) -> None:
        self._source, self._pieces, self._ready = source, pieces, memoryview(b"")
        self._error: Exception | None = None  # A generator that has failed would seem to have ended.

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._error:
            raise self._error
        try:
            self._ready = self._ready or memoryview(next(filter(None, self._pieces), b""))
        except Exception as error:
            self._error = error
            raise
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count

    def close(self) -> None:
        self._pieces.close()
        self._source.close()
        super().close()


def _members(stream: BinaryIO, compression: str, url: str) -> Pieces:
    """The libraries' own readers end in silence at a damaged later bzip2 or xz member."""
    growth = 0 if is_local(url) else 2  # From an object store, each read is a request.
    sizes = (_HEAD_BYTES << growth * min(turn, 3) for turn in itertools.count())
    blocks, data = itertools.takewhile(bool, map(stream.read, sizes)), b""
    where, fix = f"{url}: the {compression} data", "Copy or export it again."
    while data or (data := next(blocks, b"")):
        if not (data := data.lstrip(b"\0")):  # Zeros may pad a member.
            continue
        member = DECOMPRESSORS[compression]()
        while not member.eof:
            if member.needs_input and not (data := data or next(blocks, b"")):
                raise DataError(f"{where} ends too early, so the file was cut short. {fix}")
            try:
                piece, data = member.decompress(data, 1 << 18), b""
            except DAMAGE as error:
                raise DataError(f"{where} is damaged ({error}). {fix}") from None
            yield piece
        data = member.unused_data


def _read_ahead(stream: BinaryIO) -> Pieces:
    """The next piece is decompressed while this one is parsed. Its error is raised once it is reached."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(stream.read, _PIECE_BYTES)
        while piece := coming.result():
            coming = thread.submit(stream.read, _PIECE_BYTES)
            yield piece
