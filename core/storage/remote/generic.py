"""Any other file system that fsspec knows, such as HDFS or the Hugging Face Hub. It can only be read."""

import datetime
from collections.abc import Iterator, Mapping
from typing import Any

import fsspec

from shardwright.errors import UsageError
from shardwright.storage.base import Stat
from shardwright.storage.remote.store import Refusal, Service

# What file systems call the detail that changes with a file's content, the surest first.
_VERSIONS = (
    *("etag", "ETag", "generation", "blob_id", "sha"),
    *("mtime", "modificationTime", "last_modified", "LastModified", "modify", "created"),
)


class FsspecService(Service):
    def __init__(self, scheme: str) -> None:
        try:
            self._class = fsspec.get_filesystem_class(scheme)
        except ValueError:
            raise UsageError(
                f"Cannot reach {scheme}:// locations, since fsspec knows no such file system. "
                "Check the spelling, or install the package that adds it."
            ) from None
        super().__init__(scheme)
        self._by_host: dict[str, Any] = {}
        self.credentials = f"Check the credentials that {self._class.__name__} looks for."

    def explain(self, error: Exception) -> Refusal:
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return Refusal(404)
        if isinstance(error, PermissionError):
            return Refusal(403)
        status = getattr(getattr(error, "response", None), "status_code", None)
        return Refusal(status) if isinstance(status, int) else super().explain(error)

    def head(self, url: str) -> Stat:
        system, path = self._open(url)
        details = system.info(path)
        if details["type"] == "directory":
            raise Refusal(404)
        return _describe(url, details)

    def list(self, prefix: str, deep: bool, page: int) -> Iterator[Stat]:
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
        system, path = self._open(stat.url)
        data = system.cat_file(path, start=start, end=end)
        if self.head(stat.url) != stat:  # fsspec has no way to ask for one version.
            raise Refusal(412)
        return bytes(data)

    def _open(self, url: str) -> tuple[Any, str]:
        host = url.split("/")[2]
        if host not in self._by_host:
            settings = self._class._get_kwargs_from_urls(url)
            self._by_host[host] = self._class(**settings, skip_instance_cache=True)
        system = self._by_host[host]
        system.invalidate_cache()  # Some file systems fail with their cache turned off.
        return system, system._strip_protocol(url.rstrip("/"))


def _describe(url: str, details: Mapping[str, Any]) -> Stat:
    if details.get("size") is None:
        raise Refusal(None, "its file system does not tell its size. Download it first")
    version = next((details[name] for name in _VERSIONS if details.get(name)), "")
    if isinstance(version, datetime.datetime):  # A listing may give the same time as a number.
        version = version.timestamp()
    return Stat(url, int(details["size"]), str(version).strip('"'))
