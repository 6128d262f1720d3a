"""Opening the listed version of a file: as a stream of plain bytes, or for a binary format's reader."""

import bz2
import io
import itertools
import lzma
import re
import sys
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from typing import Any, BinaryIO

import pyarrow as pa
from isal import igzip_lib

from shardwright.errors import DataError, ShardwrightError
from shardwright.storage import is_local, store_for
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

NO_FOOTER = "it has no footer, so it was cut short or is still being written"

_MOST_AHEAD = 4 << 20
_SEARCH_BYTES, _LONGEST_MATCH = 1 << 16, 16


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
        self._position, self.size, self._closing = start, file.size, ExitStack()
        try:
            self._ranges = self._closing.enter_context(closing(store_for(file.url).open_ranges(file.url)))
        except FileNotFoundError:
            raise DataError(f"{file.url} is gone, or is a broken link.") from None
        if (self._ranges.stat.size, self._ranges.stat.version) != (file.size, file.version):
            self.close()
            raise changed_error(file)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(0, self.size - self._position)]
        count = self._ranges.read_into(self._position, view) if len(view) else 0
        self._position += count
        return count

    def close(self) -> None:
        self._closing.close()
        super().close()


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


class BinaryFile(FileRange):
    """Within `with`, the errors of its `damage` are reported as damage to the file."""

    damage: tuple[Any, ...] = (pa.ArrowException, OSError, UnicodeDecodeError)

    def __init__(self, file: InputFile, what: str) -> None:
        super().__init__(file)
        self.url, self._what = file.url, what
        self.place = ""  # Where its reader is, for errors.
        self._failure: ShardwrightError | None = None  # Of the storage, which a library may report as damage.
        self._held_from, self._held = 0, b""

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._closing.close()
        if error and self._failure:
            raise self._failure
        if isinstance(error, MemoryError):
            raise self.damaged("it asks for more memory than there is") from None
        if isinstance(error, self.damage) and not isinstance(error, ShardwrightError):
            raise self.damaged(str(error) or "it was cut short") from error

    def damaged(self, problem: str) -> DataError:
        problem = problem.strip().partition("\n")[0].rstrip(". ")[:300]
        return DataError(
            f"{self.url} is damaged{self.place and f' in {self.place}'}, or is {self._what} that cannot be "
            f"read: {problem}. Copy or export it again."
        )

    def of_another_format(self) -> DataError:
        if not (head := self.read_at(0, 40)):
            return self.damaged("it is empty")
        if compression := detect_compression(head):
            return DataError(f"{self.url} is compressed as a whole with {compression}. Decompress it first.")
        article = "an" if self._what[0] in "AEIOU" else "a"
        return DataError(
            f"{self.url} is not {article} {self._what} file, but starts with {head!r}. "
            "If it has another format, name that with --format."
        )

    def refuse_joined(self, seam: bytes, data_end: int, footer_start: int) -> None:
        """Where files of one layout were joined, the last footer would be read with the first file's rows.

        Then the data that the footer describes fills less than half of the bytes before it.
        """
        if footer_start > 2 * data_end and any(self.find(seam, data_end, footer_start)):
            raise DataError(
                f"{self.url} is several {self._what} files joined end to end, as by cat or getmerge. "
                "Give the separate files, or their folder."
            )

    def find(self, pattern: bytes, start: int, end: int) -> Iterator[int]:
        """The places in a range at which a short regular expression matches."""
        for at in range(start, end, _SEARCH_BYTES):
            for found in re.finditer(pattern, self.read_at(at, _SEARCH_BYTES + _LONGEST_MATCH), re.DOTALL):
                if found.start() < min(_SEARCH_BYTES, end - at):
                    yield at + found.start()

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            raise self.damaged("it points to before its own start")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        data = self.read_at(self._position, self.size if size < 0 else size)
        self._position += len(data)
        return data

    def read_at(self, start: int, size: int) -> bytes:
        """Fewer bytes where the file ends, so that a damaged length takes no more memory than the file."""
        start = max(start, 0)
        size = min(size, self.size - start)
        if size <= 0:
            return b""
        if not self._holds(start, size):
            # Each remote read is a request, so a reader that goes on where it stopped gets ever more.
            goes_on = self._holds(start, 0) and not is_local(self.url)
            ahead = min(4 * len(self._held), _MOST_AHEAD) if goes_on else 0
            self.hold(start, min(start + max(size, ahead, 4096), self.size))
        return self._held[start - self._held_from : start - self._held_from + size]

    def hold(self, start: int, end: int) -> None:
        """Read a range in one request, and serve later reads within it from memory."""
        try:
            self._held_from, self._held = start, self._ranges.read(start, end)
        except ShardwrightError as error:
            self._failure = error
            raise

    def _holds(self, start: int, size: int) -> bool:
        return 0 <= start - self._held_from <= len(self._held) - size


@contextmanager
def naming(url: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{url}: {error}") from None
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise DataError(f"{url} is damaged, or has a column that cannot be read: {error}") from error
