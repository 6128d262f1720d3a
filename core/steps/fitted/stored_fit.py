"""What a step has fitted, in the form in which datasets and pins store it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import msgspec
import xxhash

from shardwright import storage
from shardwright.dataset.manifest import is_inside
from shardwright.errors import DatasetError
from shardwright.records.files import checksum_of

if TYPE_CHECKING:  # Loading a dataset reads its fits, and imports no NumPy.
    from shardwright.base.vectors import Integers

Figures = dict[str, Any]  # Of one column.

_MOST_INLINE_BYTES = 64 << 10
# The figures of a column that had no values.
_BLANK = {"mean": 0.0, "deviation": 0.0, "boundaries": [], "size": 0, "added": 0}


def checksum(data: bytes | memoryview) -> str:
    return checksum_of(xxhash.xxh3_64(data))


def line_ends(data: bytes) -> Integers:
    """At index n, the size of the first n lines."""
    import numpy as np

    return np.append(0, np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1)


@dataclass(frozen=True)
class Content:
    """A file's bytes, or the URL at which workers find them."""

    held: bytes | str
    checksum: str
    lines: int | None = None  # Of a vocabulary, whose file may have grown since.

    @classmethod
    def of(cls, data: bytes, keep: Callable[[bytes], str] | None = None) -> Content:
        """`keep` writes a large one where all workers can read it."""
        return cls(keep(data) if keep and len(data) > _MOST_INLINE_BYTES else data, checksum(data))

    def read(self) -> bytes:
        if isinstance(self.held, bytes):
            return self.held
        if (data := storage.read_or_none(self.held)) is None:
            raise DatasetError(f"{self.held} is missing. Restore it from a copy.")
        if checksum(data) == self.checksum:
            return data
        start = data if self.lines is None else data[: line_ends(data)[: self.lines + 1][-1]]
        if checksum(start) == self.checksum:
            return start
        problem = "is damaged or was replaced: its checksum differs"
        raise DatasetError(f"{self.held} {problem}. Restore it from a copy.")


class _Document(msgspec.Struct, omit_defaults=True):
    settings: dict[str, Any]
    columns: dict[str, Figures]
    summary: Any = None


@dataclass(frozen=True)
class StoredFit:
    settings: dict[str, Any]  # Those that the figures depend on.
    columns: dict[str, Figures]
    contents: Mapping[str, Content] = field(default_factory=dict)  # Of each `file` that the figures name.
    summary: Any = None  # That of a user's fitter, which has no figures for each column.

    @classmethod
    def parse(cls, data: bytes, url: str, find: Callable[[str], bytes | str]) -> StoredFit:
        """`find` gives the bytes or the URL of a path."""
        try:
            document = msgspec.json.decode(data, type=_Document)
            files = (each for each in document.columns.values() if "file" in each)
            named = {each["file"]: (each["checksum"], each["size"]) for each in files}
        except (msgspec.DecodeError, UnicodeDecodeError, KeyError) as error:
            raise DatasetError(f"{url} is damaged: {error}.") from None
        if not all(isinstance(path, str) and is_inside(path) for path in named):
            raise DatasetError(f"{url} is damaged: a path leads out of its folder.")
        contents = {path: Content(find(path), *expected) for path, expected in named.items()}
        return cls(document.settings, document.columns, contents, document.summary)

    def to_json(self) -> bytes:
        document = _Document(self.settings, self.columns, self.summary)
        return msgspec.json.format(msgspec.json.encode(document), indent=1) + b"\n"

    @property
    def checksum(self) -> str:
        """It covers the other files too, since the figures hold theirs."""
        return checksum(self.to_json())

    def files(self, path: str) -> dict[str, bytes]:
        """The vocabularies, and then the figures at `path`."""
        return {**{name: content.read() for name, content in self.contents.items()}, path: self.to_json()}

    def figure(self, path: str, name: str) -> int:
        """The `size` of the vocabulary in that file, or how many of its tokens were `added`."""
        return int(next(each[name] for each in self.columns.values() if each["file"] == path))

    def with_file(self, path: str, content: Content, size: int, added: int) -> StoredFit:
        figures = {"size": size, "checksum": content.checksum, "added": added}
        columns = {name: f | figures if f["file"] == path else f for name, f in self.columns.items()}
        return StoredFit(self.settings, columns, {**self.contents, path: content})

    def only(self, names: Collection[str]) -> StoredFit:
        columns = {name: figures for name, figures in self.columns.items() if name in names}
        files = {figures.get("file") for figures in columns.values()}
        contents = {path: content for path, content in self.contents.items() if path in files}
        return StoredFit(self.settings, columns, contents, self.summary)

    @property
    def withheld(self) -> set[str]:
        return {name for name, figures in self.columns.items() if "withheld" in figures}

    def withholding(self, names: Collection[str], kept_files: Collection[str]) -> StoredFit:
        """With blanks for what it learnt of these columns, unless they share a vocabulary with others."""
        columns, contents, empty = dict(self.columns), dict(self.contents), Content.of(b"")
        shared = {*self.only(columns.keys() - names).contents, *kept_files}
        for name in names:
            if "withheld" in (figures := columns[name]) or figures.get("file") in shared:
                continue
            columns[name] = {key: _BLANK.get(key, value) for key, value in figures.items()}
            columns[name]["withheld"] = self.digest_of(name)
            if "file" in figures:
                columns[name]["checksum"], contents[figures["file"]] = empty.checksum, empty
        return StoredFit(self.settings, columns, contents)

    def digest_of(self, column: str) -> str:
        """Equal where two fits do the same to the column."""
        figures = self.columns.get(column) or {"fit": self.checksum}
        if "withheld" in figures:
            return str(figures["withheld"])
        figures = {name: value for name, value in figures.items() if name not in ("file", "added")}
        return xxhash.xxh3_64_hexdigest(msgspec.json.encode(figures, order="sorted"))
