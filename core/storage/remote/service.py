"""The few requests that a remote store is built on, and why one may fail."""

import datetime
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import fsspec

from shardwright.errors import UsageError
from shardwright.storage.base import Stat

Answer = TypeVar("Answer")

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
