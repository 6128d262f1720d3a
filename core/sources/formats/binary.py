"""One version of a binary file on any storage, with its reader's failures turned into clear errors."""

import io
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from shardwright.errors import DataError, ShardwrightError
from shardwright.sources.formats.compression import detect_compression, open_as_listed
from shardwright.storage import is_local
from shardwright.table.files import InputFile

NO_FOOTER = "it has no footer, so it was cut short or is still being written"

_MOST_AHEAD = 4 << 20
_SEARCH_BYTES, _LONGEST_MATCH = 1 << 16, 16


class BinaryFile(io.RawIOBase):
    """Within `with`, the errors of its `damage` are reported as damage to the file."""

    damage: tuple[Any, ...] = (pa.ArrowException, OSError, UnicodeDecodeError)

    def __init__(self, file: InputFile, what: str) -> None:
        self.url, self.size, self._what = file.url, file.size, what
        self.place = ""  # Where its reader is, for errors.
        self._failure: ShardwrightError | None = None  # Of the storage, which a library may report as damage.
        self._ranges = open_as_listed(file)
        self._position, self._held_from, self._held = 0, 0, b""

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._ranges.close()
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

    def readable(self) -> bool:
        return True

    seekable = readable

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
