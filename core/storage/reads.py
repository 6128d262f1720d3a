"""The files that a run reads besides its inputs, each with the version that it had.

There may be one for every row, so each is a line of JSON, and many lines are put aside in sorted parts.
"""

import heapq
import json
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import Self

import xxhash

from shardwright import storage
from shardwright.errors import StorageError
from shardwright.storage.base import Stat

_MOST_HELD = 200
_PARTS_AT_ONCE = 64
_PIECE_BYTES = 256 << 10

Keeper = Callable[[Iterable[bytes]], str]  # Writes lines where every worker can read them, and gives the URL.


@dataclass
class Reads:
    lines: set[bytes] = field(default_factory=set)
    parts: set[str] = field(default_factory=set)

    def merge(self, other: Self) -> Self:
        self.lines |= other.lines
        self.parts |= other.parts
        return self

    def put_aside(self, keep: Keeper | None) -> None:
        """Without a keeper there is no dataset to list them in."""
        if len(self.lines) > _MOST_HELD:
            self.parts.update([keep(sorted(self.lines))] if keep else ())
            self.lines.clear()

    def in_order(self, keep: Keeper) -> Iterator[bytes]:
        """Each line once, whichever workers noted it."""
        parts = list(self.parts)
        while len(parts) > _PARTS_AT_ONCE:
            parts = [*parts[_PARTS_AT_ONCE:], keep(heapq.merge(*map(lines_in, parts[:_PARTS_AT_ONCE])))]
        return (line for line, _ in groupby(heapq.merge(sorted(self.lines), *map(lines_in, parts))))


def lines_in(url: str) -> Iterator[bytes]:
    rest = b""
    for piece in _pieces_of(url):
        *lines, rest = (rest + piece).split(b"\n")
        yield from (line + b"\n" for line in lines)


def _pieces_of(url: str) -> Iterator[bytes]:
    with closing(storage.store_for(url).open_ranges(url)) as file:
        for start in range(0, file.stat.size, _PIECE_BYTES):
            yield file.read(start, start + _PIECE_BYTES)


def by_version(url: str, found: Stat | None) -> bytes:
    """The line of a file that counts as an input does. It may be missing."""
    return _line(file=url, bytes=found and found.size, version=found and found.version)


def by_content(path: str) -> bytes:
    """The line of a local file that counts by its bytes, or of a folder that counts by its names."""
    content = None
    with suppress(OSError, ValueError, StorageError):  # What cannot be read counts as missing.
        if os.path.isdir(path):
            content = xxhash.xxh3_128_hexdigest(ascii(sorted(_names_in(path))).encode())
        elif os.path.isfile(path):
            content = content_of(path)
    return _line(file=path, content=content)


def content_of(path: str) -> str:
    """A checksum, since a local file's version is its time, which a fresh checkout changes."""
    digest = xxhash.xxh3_128()
    for piece in _pieces_of(path):
        digest.update(piece)
    return digest.hexdigest()


def first_changed(lines: Iterable[bytes]) -> str | None:
    """A file that is not as its line says."""
    lines = iter(lines)
    with ThreadPoolExecutor(32, "shardwright-versions") as threads:
        while entries := [json.loads(line) for line in islice(lines, 1024)]:
            is_local = all(storage.is_local(entry["file"]) for entry in entries)
            for entry, now in zip(entries, (map if is_local else threads.map)(_now, entries), strict=True):
                if _line(**entry) != now:
                    return str(entry["file"])
    return None


def _now(entry: dict[str, str]) -> bytes:
    url = entry["file"]
    if "content" in entry:
        return by_content(url)
    if storage.is_local(url) and not os.path.isfile(url):
        return by_version(url, None)
    return by_version(url, storage.store_for(url).stat(url))


def _names_in(folder: str) -> Iterator[str]:
    """All but those that a run itself leaves there: Python's cache, and datasets."""
    for name in os.listdir(folder):
        inner = (os.path.join(folder, name, ours) for ours in ("shardwright.json", ".shardwright"))
        if name != "__pycache__" and not any(map(os.path.exists, inner)):
            yield name


def _line(**entry: object) -> bytes:
    return f"{json.dumps(entry)}\n".encode()
