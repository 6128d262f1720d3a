"""Paths in a table's cells. A table is data, not a command: it can name only files under given roots."""

import errno
import os
import posixpath
import re
import stat
from collections.abc import Sequence
from urllib.parse import unquote

from shardwright import storage
from shardwright.errors import StorageError
from shardwright.storage.base import Stat
from shardwright.storage.reads import Reads, by_version
from shardwright.table.rows import BadRowError

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)


class Paths:
    """Finds files from the cells of the table in `folder`."""

    def __init__(self, folder: str, roots: Sequence[str], reads: Reads) -> None:
        self._folder, self._reads = folder, reads
        allowed = (folder, *map(storage.normalize, roots))
        self._roots = tuple(storage.join(_resolved(root), "") for root in allowed)
        self._real_folders: dict[str, str] = {}

    def find(self, cell: str) -> tuple[str, int]:
        """The file's location, with no link or `..` left in it, and its size."""
        try:
            return self._find(cell)
        except BadRowError:
            if "\\" not in cell or cell[1:2] == ":":
                raise
            return self._find(cell.replace("\\", "/"))  # The table was made on Windows.

    def missing(self) -> BadRowError:
        fix = f"A relative path starts from {self._folder}, whatever other folders are allowed."
        return BadRowError("there is no such file", fix=fix)

    def _find(self, cell: str) -> tuple[str, int]:
        if "\0" in cell:
            raise self.missing()
        path = cell.removeprefix("file://")
        url = storage.join(self._folder, path) if storage.is_local(path) and not os.path.isabs(path) else path
        is_local = storage.is_local(url)
        named, url = url, self._real_path(url) if is_local else _resolved(url)
        if not url.startswith(self._roots) or (not is_local and _hides_a_step_up(url)):
            if f"{url}/" in self._roots:
                raise self.missing()
            fix = "If the table may read files from there, name that folder with --file-root."
            raise BadRowError("the path leads outside the table's folder", fix=fix)
        if url.startswith("http") and "?" in url:
            raise BadRowError(
                "a URL with a query cannot be read", fix="Download the file, and give its path."
            )
        found = _stat_of_local(url) if is_local else storage.store_for(url).stat(url)
        # Under the name that the table gives, since a link may come to lead elsewhere.
        watched = named if is_local and os.path.exists(named) == bool(found) else url
        self._reads.lines.add(by_version(watched, found))
        if found is None:
            raise self.missing()
        return url, found.size

    def _real_path(self, path: str) -> str:
        folder, name = os.path.split(path)
        if name in ("", ".", "..") or os.path.islink(path):
            return _resolved(path)
        if folder not in self._real_folders:
            self._real_folders[folder] = _resolved(folder)
        return storage.join(self._real_folders[folder], name)


def _resolved(url: str) -> str:
    if storage.is_local(url):
        real = os.path.realpath(url)
        # At a loop of links, realpath gives up and leaves the links after it as they are.
        return os.path.realpath(real)
    scheme, _, rest = url.partition("://")
    host, _, path = rest.partition("/")
    steps = path.split("/")
    if "." in steps or ".." in steps:
        path = posixpath.normpath(f"/{path}").lstrip("/")
    return f"{scheme}://{host}/{path}"


def _hides_a_step_up(url: str) -> bool:
    """A server may decode %2e%2e, and fsspec reads `::` as a chain of locations."""
    return "::" in url.split("/", 3)[3] or ".." in re.split(r"[/\\;?#]", unquote(unquote(url)))


def _stat_of_local(path: str) -> Stat | None:
    try:
        status = os.stat(path, follow_symlinks=False)
    except OSError as error:
        if error.errno in _ABSENT:
            return None
        raise StorageError(f"Cannot read {path}: {error.strerror}.") from error
    is_file = stat.S_ISREG(status.st_mode)  # Reading a pipe might never end.
    return Stat(path, status.st_size, str(status.st_mtime_ns)) if is_file else None
