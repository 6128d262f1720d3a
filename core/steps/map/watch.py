"""Noting the files that a map reads, through Python's audit hook."""

import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

from shardwright.storage.reads import by_content

_MOST_REPEATED, _MOST_REMEMBERED = 100, 100_000
_STANDARD = sysconfig.get_path("stdlib")
_SYSTEM = re.compile(r"/(proc|sys|dev|usr/share/zoneinfo)/")

_current: ContextVar["Watch | None"] = ContextVar("watch", default=None)
_add_hook_once = cache(sys.addaudithook)


class Watch:
    """What one loaded map has read in this process."""

    def __init__(self) -> None:
        self.count, self._known = 0, set[str]()
        self._first, self._new = set[bytes](), set[bytes]()  # Lines of `Reads`, each for one file.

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


def noting(watch: Watch | None, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the function, and has the watch note what it opens."""
    if watch:
        _add_hook_once(_hear)
    token = _current.set(watch)
    try:
        return function(*arguments)
    finally:
        _current.reset(token)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event in ("open", "os.listdir", "os.scandir") and (watch := _current.get()):
        path, flags = arguments[0] or ".", arguments[2] if event == "open" else 0
        if not isinstance(path, int):
            is_written = bool(flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL))
            noting(None, watch.note, os.fsdecode(path), is_written)  # Noting a file opens it.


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
