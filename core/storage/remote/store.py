"""Object stores and web servers as a Store. Nothing is cached, so every answer is the server's own."""

import errno
import fnmatch
import functools
import itertools
import os
import pkgutil
import re
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from shardwright.errors import ShardwrightError, StorageError, UsageError, missing_extra
from shardwright.storage.base import Matches, RangeReader, Stat, Store, Writer
from shardwright.storage.remote.service import Refusal, Service

SINGLE_REQUEST_BYTES = 32 << 20
_PARALLEL_DELETES = 16
_PAGE = 1000
_SERVICES = {
    "s3": "s3:S3",
    "gs": "gcs:Gcs",
    **dict.fromkeys(("az", "abfs", "abfss"), "azure:Azure"),
    **dict.fromkeys(("http", "https"), "web:Web"),
}
_EXTRAS = {"s3": "s3", "gs": "gcs"}
_WEB = ("http", "https")
_SLASH = re.compile("/")


def remote_store(url: str) -> Store:
    scheme, _, rest = url.partition("://")
    if _holds_a_secret(scheme, rest):
        # Locations are logged and kept in the manifest, so this one is not even repeated here.
        raise UsageError(
            f"A {scheme}:// location holds a password or a query, which would be recorded with the dataset. "
            "Give a plain location; credentials come from the cloud's usual variables and files."
        )
    connect(scheme, os.getpid())
    return RemoteStore()


def _holds_a_secret(scheme: str, rest: str) -> bool:
    user, at, _ = rest.partition("/")[0].rpartition("@")
    if scheme in _EXTRAS:
        return bool(at)
    if scheme in _WEB:
        return bool(at) or "?" in rest
    # Azure names a container before the @, and others a user. A lone ? is a wildcard.
    return ":" in user or re.search(r"\?([^/]*&)?\w+=[^/]*$|[?&]sig=", rest) is not None


@functools.cache
def connect(scheme: str, process: int) -> Service:
    """One client for each process, since its sockets and its thread do not survive a fork."""
    try:
        kind = pkgutil.resolve_name(f"{__package__}.{_SERVICES.get(scheme, 'service:Service')}")
        return cast(Service, kind(scheme))
    except ImportError as error:
        if scheme in _EXTRAS:
            raise missing_extra(f"{scheme}://", _EXTRAS[scheme], error) from None
        raise UsageError(f"{scheme}:// needs a package that is not installed: {error}") from None


@contextmanager
def _asking(action: str, url: str) -> Iterator[Service]:
    """A library's own words can quote a token or a signed request, so they are never passed on."""
    service = connect(url.partition("://")[0], os.getpid())
    try:
        yield service
    except (ShardwrightError, MemoryError):
        raise
    except Exception as error:
        refusal = service.explain(error)
        is_missing = refusal.status == 404 or (
            refusal.status == 403 and action in ("read", "copy") and _is_unlisted(service, url)
        )
        if is_missing and action in ("read", "remove", "copy"):
            raise FileNotFoundError(2, "No such file", url) from None
        raise StorageError(f"Cannot {action} {url}: {refusal.advice(service.credentials)}") from None


def _is_unlisted(service: Service, url: str) -> bool:
    """A role that is scoped to `trips/*` is denied the name `trips`, and may be denied a missing object."""
    if url.startswith(_WEB):
        return False
    for prefix in (url, _inside(url)):
        with suppress(Exception):
            first = next(service.list(prefix, deep=True, page=1), None)
            return first is None or first.url != url
    return False


@dataclass
class RemoteRangeReader(RangeReader):
    stat: Stat

    def read(self, start: int, end: int) -> bytes:
        end = min(end, self.stat.size)
        if start >= end:
            return b""
        with _asking("read", self.stat.url) as service:
            data = service.get_range(self.stat, start, end)
            if len(data) != end - start:
                raise Refusal(None, f"{end - start:,} bytes were asked for and {len(data):,} came")
        return data

    def read_into(self, start: int, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(start, start + len(view))
        view[: len(data)] = data
        return len(data)


class RemoteStore(Store):
    def stat(self, url: str) -> Stat | None:
        if not url.partition("://")[2].partition("/")[2] or url.endswith("/"):
            return None
        with suppress(FileNotFoundError), _asking("read", url) as service:
            return service.head(url)
        return None

    def is_folder(self, url: str) -> bool:
        with _asking("list", url) as service:
            return next(service.list(_inside(url), deep=True, page=1), None) is not None

    def which_folders(self, folder: str, names: Sequence[str]) -> list[str]:
        prefix = _inside(folder)
        with _asking("list", folder) as service:
            try:
                first = {found.url for found in itertools.islice(service.list(prefix, False, _PAGE), _PAGE)}
            except (NotImplementedError, ValueError):  # Such as hf://datasets, which is no folder.
                return []
            except Exception as error:
                if service.explain(error).status in (401, 403, 404):
                    return []
                raise
        if len(first) < _PAGE:
            return [name for name in names if f"{prefix}{name}/" in first]
        return [name for name in names if self.is_folder(prefix + name)]

    def list_names(self, folder: str) -> list[str]:
        prefix = _inside(folder)
        names = {found.url[len(prefix) :].rstrip("/") for found in self._list(prefix, deep=False)}
        return sorted(names - {""})

    def list_files(self, folder: str) -> list[Stat]:
        return _files(self._list(_inside(folder), deep=True))

    def match(self, pattern: str, within: bool = False) -> Matches:
        pattern = pattern.rstrip("/")
        fixed = re.split(r"[*?\[]", pattern, maxsplit=1)[0]
        if fixed.count("/") < 3:
            raise UsageError(f"Found the pattern {pattern}, but a bucket must be named in full.")
        folder = fixed[: fixed.rindex("/") + 1]
        parts = pattern[len(folder) :].split("/")
        deep = len(parts) > 1 or parts == ["**"]
        listed = self._list(fixed, deep)

        def fits(url: str) -> bool:
            return _matches(url[len(folder) :].split("/"), parts)

        def above(url: str) -> Iterator[str]:
            return (url[: slash.start()] for slash in _SLASH.finditer(url, len(folder)))

        folders = set(filter(fits, {each for found in listed for each in above(found.url)}))
        files = [found for found in _files(listed) if fits(found.url)]
        if not (within and folders):
            return Matches(files, sorted(folders), [])
        if not deep:
            start = os.path.commonprefix([*map(_inside, folders)])  # noqa: RUF071 (a prefix is not a path)
            listed = self._list(start, deep=True)
        inside = [found for found in _files(listed) if not folders.isdisjoint(above(found.url))]
        return Matches(files, sorted(folders), inside)

    def read_bytes(self, url: str) -> bytes:
        with _asking("read", url) as service:
            return service.get(url)

    def open_ranges(self, url: str) -> RemoteRangeReader:
        if (stat := self.stat(url)) is None:
            raise FileNotFoundError(2, "No such file", url)
        return RemoteRangeReader(stat)

    @contextmanager
    def open_write(self, url: str) -> Iterator[Writer]:
        # fsspec's own files publish what they hold even when the block fails, so we send at its end.
        try:
            with tempfile.NamedTemporaryFile(prefix="shardwright-") as file:
                yield file
                file.flush()
                with _asking("write", url) as service:
                    if file.tell() > SINGLE_REQUEST_BYTES:
                        service.put_file(url, file.name)
                    else:
                        service.put(url, Path(file.name).read_bytes())
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise StorageError(
                f"Cannot hold {url} in {tempfile.gettempdir()} for its upload: {error.strerror}. "
                "Make room there, or set TMPDIR."
            ) from error

    def write_bytes(self, url: str, data: bytes) -> None:
        with _asking("write", url) as service:
            service.put(url, bytes(data))

    def copy(self, source: str, target: str) -> None:
        with _asking("copy", source) as service:
            service.copy(source, target)

    def remove(self, url: str, version: str | None = None) -> None:
        with suppress(FileNotFoundError), _asking("remove", url) as service:
            try:
                service.delete(url, version)
            except Exception as error:
                status = service.explain(error).status
                if not version or status not in (412, 501):
                    raise
                if status == 501:  # Some servers that speak S3's protocol have no conditional removal.
                    service.delete(url, None)

    def remove_tree(self, folder: str) -> None:
        with ThreadPoolExecutor(_PARALLEL_DELETES) as pool:
            list(pool.map(self.remove, [found.url for found in self._list(_inside(folder), deep=True)]))
        self.abort_uploads(folder)

    def abort_uploads(self, folder: str) -> None:
        with _asking("remove", folder) as service:
            service.clear(_inside(folder))

    def _list(self, prefix: str, deep: bool) -> list[Stat]:
        with _asking("list", prefix) as service:
            return list(service.list(prefix, deep, page=_PAGE))


def _inside(folder: str) -> str:
    return folder.rstrip("/") + "/"


def _files(listed: Sequence[Stat]) -> list[Stat]:
    return sorted((found for found in listed if not found.url.endswith("/")), key=lambda found: found.url)


def _matches(names: Sequence[str], parts: Sequence[str]) -> bool:
    """As on a local disk, a wildcard matches no name that starts with a dot."""
    if not parts:
        return not names
    visible = bool(names) and (not names[0].startswith(".") or parts[0].startswith("."))
    if parts[0] == "**":
        return _matches(names, parts[1:]) or (visible and _matches(names[1:], parts))
    return visible and fnmatch.fnmatchcase(names[0], parts[0]) and _matches(names[1:], parts[1:])
