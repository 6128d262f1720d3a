"""What every kind of storage offers."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Stat:
    """A file. `version` changes whenever the content does."""

    url: str
    size: int
    version: str


@dataclass(frozen=True)
class Matches:
    """What a pattern matches. All are sorted."""

    files: list[Stat]
    folders: list[str]
    within: list[Stat]  # The files at any depth in those folders, where they were asked for.


class RangeReader(Protocol):
    """One version of one file, for many threads. It raises rather than give another version's bytes."""

    stat: Stat

    def read(self, start: int, end: int) -> bytes:
        """Bytes `start` to `end`; fewer only where the file ends."""

    def read_into(self, start: int, buffer: Any) -> int:
        """Fill a writable buffer from `start`, and return the count."""
        view = memoryview(buffer).cast("B")
        data = self.read(start, start + len(view))
        view[: len(data)] = data
        return len(data)

    def close(self) -> None:
        """Only a local file holds anything open."""
        return


class Writer(Protocol):
    def write(self, data: Any, /) -> Any: ...


class Store(Protocol):
    """A missing file raises FileNotFoundError; every other failure raises StorageError."""

    def stat(self, url: str) -> Stat | None:
        """None where there is no such file. A folder is not a file."""

    def is_folder(self, url: str) -> bool: ...

    def which_folders(self, folder: str, names: Sequence[str]) -> list[str]:
        """Those of the names that are folders directly inside; none where we may not look."""
        return [name for name in names if self.is_folder(f"{folder.rstrip('/')}/{name}")]

    def list_names(self, folder: str) -> list[str]:
        """The sorted names of the files and folders directly inside; none where the folder is missing."""

    def list_files(self, folder: str) -> list[Stat]:
        """Every file at any depth, sorted; none where the folder is missing."""

    def match(self, pattern: str, within: bool = False) -> Matches:
        """`**` is any depth. On an object store this takes a listing or two, however much matches."""

    def read_bytes(self, url: str) -> bytes: ...

    def open_ranges(self, url: str) -> RangeReader: ...

    def open_write(self, url: str) -> AbstractContextManager[Writer]:
        """The file appears, whole and durable, when the block ends well, and not at all otherwise."""

    def write_bytes(self, url: str, data: bytes) -> None:
        with self.open_write(url) as file:
            file.write(data)

    def copy(self, source: str, target: str) -> None:
        """Replace `target` at once with the content of `source`, which is never written again."""

    def remove(self, url: str, version: str | None = None) -> None:
        """Remove a file if it is there. An object store leaves it if it has another `version` by then."""

    def remove_tree(self, folder: str) -> None: ...

    def abort_uploads(self, folder: str) -> None:
        """End the unfinished uploads below a folder, which are billed although no listing shows them."""
        return

    def remove_if_empty(self, folder: str) -> None:
        """On an object store there is nothing to do, since a folder is only the prefix of its files."""
        return

    def sync_folder(self, folder: str) -> None:
        """Make the folder's entries durable. An object is so once its upload is acknowledged."""
        return
