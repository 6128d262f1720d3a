"""One way to reach files, on a local disk or behind a URL. Locations are absolute paths or URLs."""

import os
import re
from glob import escape, has_magic

from shardwright.storage.base import Matches, Store
from shardwright.storage.local import LocalStore


def store_for(url: str) -> Store:
    if is_local(url):
        return LocalStore()
    from shardwright.storage.remote.store import remote_store

    return remote_store(url)


def read_or_none(url: str) -> bytes | None:
    """A whole file, or None where there is none."""
    try:
        return store_for(url).read_bytes(url)
    except FileNotFoundError:
        return None


def is_local(url: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+]+://", url) is None


def normalize(location: str | os.PathLike[str]) -> str:
    """A location as a user gave it, in the form that means the same on every worker."""
    url = os.fspath(location).removeprefix("file://")
    if is_local(url):
        return os.path.abspath(os.path.expanduser(url))
    return url.rstrip("/")


def locate(location: str, folder: str = "") -> str:
    """Normalized, where a relative path starts from `folder`, or else from the current one."""
    is_relative = is_local(location) and not os.path.isabs(os.path.expanduser(location))
    return normalize(join(folder, location) if folder and is_relative else location)


def resolved(url: str) -> str:
    """A normalized location, with its symbolic links followed."""
    return os.path.realpath(url) if is_local(url) else url


def glob_root(pattern: str) -> str:
    """The folder above a glob's first wildcard. A folder that is really named `a[1]` is no wildcard."""
    folders = pattern.split("/")[:-1]
    for depth, name in enumerate(folders):
        if has_magic(name) and not store_for(pattern).is_folder("/".join(folders[: depth + 1])):
            return "/".join(folders[:depth])
    return "/".join(folders)


def match(pattern: str, within: bool = False) -> Matches:
    root = glob_root(pattern)
    return store_for(pattern).match(escape(root) + pattern[len(root) :], within)


def glob(pattern: str) -> list[str]:
    """The sorted files and folders that match."""
    matches = match(pattern)
    return sorted({*matches.folders, *(found.url for found in matches.files)})


def join(folder: str, *names: str) -> str:
    return "/".join([folder.rstrip("/"), *names])


def parent(url: str) -> str:
    return url.rpartition("/")[0] or "/"


def basename(url: str) -> str:
    return url.rpartition("/")[2]
