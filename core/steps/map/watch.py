"""Noting the files that a map reads, through Python's audit hook, and telling where that cannot see."""

import ast
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

from shardwright.storage.reads import by_content

_MOST_REPEATED, _MOST_REMEMBERED = 100, 100_000
_STANDARD = sysconfig.get_path("stdlib")
_SYSTEM = re.compile(r"/(proc|sys|dev|usr/share/zoneinfo)/")
# Packages that open files through Python, but for the parts that are named below. Any other may not.
_SEEN_PACKAGES = re.compile(r"numpy|pandas|pyarrow|PIL|scipy|sklearn|joblib|yaml|dateutil|pytz|regex|xxhash")
_UNSEEN_MODULES = re.compile(
    r"(pyarrow\.(csv|dataset|feather|flight|fs|ipc|json|orc|parquet)|sqlite3|dbm|shelve|ctypes|subprocess"
    r"|multiprocessing|concurrent|asyncio|socket|http|ftplib|urllib\.request)\b"
)
_UNSEEN_NAMES = re.compile(
    r"read_(parquet|feather|orc|hdf|sql\w*)|memory_map|OSFile|input_stream|ipc|truetype|Thread|system|popen"
    r"|environ|getenv|exists|is_?file|is_?dir|stat|getsize|getmtime"
)
_LOADERS = re.compile(
    r"exec|import_module|__import__|spec_from_file_location|SourceFileLoader|run_(path|module)"
)

_current: ContextVar["Watch | None"] = ContextVar("watch", default=None)


class Watch:
    """What one loaded map has read in this process."""

    def __init__(self) -> None:
        self.count, self._known = 0, set[str]()
        self._first, self._new = set[bytes](), set[bytes]()  # Lines of `Reads`, each for one file.

    @contextmanager
    def noting(self) -> Iterator[None]:
        _add_hook()
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def take(self) -> set[bytes]:
        """The new lines, and the first ones again: a map may keep what it read for a call that was lost."""
        taken, self._new = self._new | self._first, set()
        return taken

    def note(self, path: str, is_written: bool) -> None:
        if path in self._known or _SYSTEM.match(path) or is_library(path):
            return
        if not is_written and _is_pythons_own_read():
            return
        if len(self._known) == _MOST_REMEMBERED:
            self._known.clear()
        self._known.add(path)
        if not is_written:  # What the map reads back of its own writing is no input.
            self.count += 1
            (self._first if self.count <= _MOST_REPEATED else self._new).add(by_content(path))


@cache
def _add_hook() -> None:
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event in ("open", "os.listdir", "os.scandir") and (watch := _current.get()):
        path, flags = arguments[0] or ".", arguments[2] if event == "open" else 0
        if not isinstance(path, int):
            token = _current.set(None)  # Noting a file opens it.
            try:
                watch.note(os.fsdecode(path), bool(flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL)))
            finally:
                _current.reset(token)


def _is_pythons_own_read() -> bool:
    """Whether the file is opened for an import, a warning or a temporary file, and not for the user."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module, file = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
        if file.startswith("<frozen importlib") or module in ("linecache", "tempfile"):
            return True
        if not (file.startswith("<") or module.startswith("shardwright.") or is_library(file)):
            break
    return False


def is_library(file: str | Path) -> bool:
    """Whether it belongs to Python or to an installed package."""
    path = Path(file)
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or path.is_relative_to(_STANDARD)


def is_seen_package(module: str) -> bool:
    """Whether the hook sees all that an installed module reads."""
    top = module.partition(".")[0]
    is_known = top in sys.stdlib_module_names or _SEEN_PACKAGES.fullmatch(top)
    return bool(is_known and not _UNSEEN_MODULES.match(module))


def unseen_in(nodes: list[ast.AST]) -> Iterator[str]:
    """The names and URLs in some source by which it may learn of the world without opening a file."""
    for node in nodes:
        match node:
            case ast.Attribute(attr=name) | ast.alias(name=name) if _UNSEEN_NAMES.fullmatch(name):
                yield name
            case ast.Constant(str(text)) if re.match(r"\w+://\w", text):
                yield "a URL"


def loaders_in(nodes: list[ast.AST]) -> Iterator[str]:
    """The names in some source by which it picks code to load as it runs."""
    for node in nodes:
        match node:
            case ast.Attribute(attr=name) | ast.alias(name=name) | ast.Name(name) if _LOADERS.fullmatch(name):
                yield name
