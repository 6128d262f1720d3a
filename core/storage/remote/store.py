"""A Store over the few requests of a `Service`. Nothing is cached, so every answer is the server's own."""

import datetime
import errno
import fnmatch
import functools
import itertools
import os
import pkgutil
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import fsspec

from shardwright.errors import ShardwrightError, StorageError, UsageError, missing_extra
from shardwright.storage.base import Matches, RangeReader, Stat, Store, Writer

Answer = TypeVar("Answer")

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
TRANSIENT = (408, 429, 500, 502, 503, 504)
_RETRIES = 4
# What file systems call the detail that changes with a file's content, the surest first.
_VERSIONS = (
    *("etag", "ETag", "generation", "blob_id", "sha"),
    *("mtime", "modificationTime", "last_modified", "LastModified", "modify", "created"),
)


@dataclass(eq=False)
class Refusal(Exception):
    """Why a request failed: its HTTP status if it got one, and words that hold no secret."""

    status: int | None
    detail: str = ""
    retry_after: float | None = None  # In seconds, where trying again may help.

    def advice(self, credentials: str) -> str:
        detail = f" ({self.detail})" if self.detail else ""
        if self.status in (401, 403):
            return f"access was denied{detail}. {credentials}"
        if self.status == 404:
            return "there is no such bucket. Check its name, or create it; Shardwright never does."
        if self.status in (412, 416):
            return "it changed while it was being read. Try again once nothing is writing it."
        if self.status is None:
            return f"{self.detail}."
        return f"the server answered {self.status}{detail}."

    @classmethod
    def denied(cls, message: str) -> "Refusal":
        """Keeps only the name of the missing permission from a server's message."""
        permission = re.search(r"\b(s3:[A-Z]\w+|storage\.(objects|buckets)\.\w+)", message)
        return cls(403, f"it needs {permission[0]}" if permission else "")


class Service:
    """Reads any file system that fsspec knows, such as HDFS. A subclass knows one well enough to write.

    Each method retries transient failures, and takes names literally, never as patterns.
    """

    def __init__(self, scheme: str) -> None:
        try:
            self._class = fsspec.get_filesystem_class(scheme)
        except ValueError:
            raise UsageError(
                f"Cannot reach {scheme}:// locations, since fsspec knows no such file system. "
                "Check the spelling, or install the package that adds it."
            ) from None
        self._by_host: dict[str, Any] = {}
        self.credentials = f"Check the credentials that {self._class.__name__} looks for."

    def explain(self, error: Exception) -> Refusal:
        if isinstance(error, Refusal):
            return error
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return Refusal(404)
        if isinstance(error, PermissionError):
            return Refusal(403)
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(status, int):
            return Refusal(status, retry_after=0 if status in TRANSIENT else None)
        detail = f"the request failed with {type(error).__name__}. Check the network and the endpoint"
        return Refusal(None, detail, retry_after=0)

    def head(self, url: str) -> Stat:
        system, path = self._open(url)
        details = system.info(path)
        if details["type"] == "directory":
            raise Refusal(404)
        return _describe(url, details)

    def list(self, prefix: str, deep: bool, page: int) -> Iterator[Stat]:
        """The objects that start with `prefix`. Unless `deep`, a folder is one entry, ending in a slash."""
        folder = prefix[: prefix.rindex("/") + 1]
        system, path = self._open(folder)
        try:
            entries = system.find(path, detail=True).values() if deep and page > 1 else system.ls(path, True)
        except (FileNotFoundError, NotADirectoryError):
            return
        inside = f"{path.strip('/')}/".lstrip("/")
        for details in entries:
            name = details["name"].strip("/")
            url = folder + name.removeprefix(inside)
            if name.startswith(inside) and url.startswith(prefix):  # A file is listed as its own content.
                yield Stat(f"{url}/", 0, "") if details["type"] == "directory" else _describe(url, details)

    def get(self, url: str) -> bytes:
        system, path = self._open(url)
        return bytes(system.cat_file(path))

    def get_range(self, stat: Stat, start: int, end: int) -> bytes:
        """Fails with status 412 if the object is no longer at that version."""
        system, path = self._open(stat.url)
        data = system.cat_file(path, start=start, end=end)
        if self.head(stat.url) != stat:  # fsspec has no way to ask for one version.
            raise Refusal(412)
        return bytes(data)

    def put(self, url: str, data: bytes) -> None:
        raise self._read_only(url)

    def put_file(self, url: str, path: str) -> None:
        """Upload in parts. The object appears with the last one."""
        raise self._read_only(url)

    def copy(self, source: str, target: str) -> None:
        raise self._read_only(target)

    def delete(self, url: str, version: str | None) -> None:
        raise self._read_only(url)

    def clear(self, prefix: str) -> None:
        """Remove what a folder holds besides its objects, such as unfinished uploads. The objects stay."""

    def _read_only(self, url: str) -> Exception:
        return UsageError(
            f"{url.partition(':')[0]}:// can only be read: a commit needs a store that is known to replace a "
            "file in one step. Write to a path, gs://, s3:// or az://, and copy the dataset from there."
        )

    def _retrying(self, request: Callable[[], Answer], wait: float) -> Answer:
        """For a request that no library repeats. The `wait` is in seconds, and doubles each time."""
        for attempt in range(_RETRIES):
            try:
                return request()
            except Exception as error:
                if (asked := self.explain(error).retry_after) is None:
                    raise
                time.sleep(max(asked, wait * 2**attempt))
        return request()

    def _open(self, url: str) -> tuple[Any, str]:
        host = url.split("/")[2]
        if host not in self._by_host:
            settings = self._class._get_kwargs_from_urls(url)
            self._by_host[host] = self._class(**settings, skip_instance_cache=True)
        system = self._by_host[host]
        system.invalidate_cache()  # Some file systems fail with their cache turned off.
        return system, system._strip_protocol(url.rstrip("/"))


def bucket_and_key(url: str) -> tuple[str, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    return bucket, key


def range_header(start: int, end: int) -> str:
    return f"bytes={start}-{end - 1}"


def _describe(url: str, details: Mapping[str, Any]) -> Stat:
    if details.get("size") is None:
        raise Refusal(None, "its file system does not tell its size. Download it first")
    version = next((details[name] for name in _VERSIONS if details.get(name)), "")
    if isinstance(version, datetime.datetime):  # A listing may give the same time as a number.
        version = version.timestamp()
    return Stat(url, int(details["size"]), str(version).strip('"'))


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
        kind = pkgutil.resolve_name(f"{__package__}.{_SERVICES.get(scheme, 'store:Service')}")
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
        return super().which_folders(folder, names)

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
