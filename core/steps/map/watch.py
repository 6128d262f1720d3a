"""Watching a user's code for changes: the files that it reads, and a hash of it as it is written."""

import ast
import functools
import inspect
import os
import re
import sys
import sysconfig
import textwrap
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numpy as np
import xxhash

from shardwright.base.options import OUTLINE
from shardwright.storage.reads import by_content

_MOST_REPEATED, _MOST_REMEMBERED = 100, 100_000
_DEEPEST = 8  # Objects may refer to each other in a circle.
_STANDARD = sysconfig.get_path("stdlib")
_SYSTEM = re.compile(r"/(proc|sys|dev|usr/share/zoneinfo)/")

_current: ContextVar["Watch | None"] = ContextVar("watch", default=None)
_add_hook_once = functools.cache(sys.addaudithook)
# Unpickling a script's class, as a run does, replaces its methods with equal ones that have lost their file.
_sources: dict[object, str] = {}


class Watch:
    """What one loaded map has read in this process, as Python's audit hook tells."""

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


def fingerprint_of(value: Any) -> str:
    """Of a function or a step. It is equal in every process, and tells of most edits to the code."""
    functions: dict[Any, None] = {}
    whole, referred, done = ascii(_outline(value, _DEEPEST, functions)), set[str](), 0
    while waiting := list(functions)[done:]:
        done = len(functions)
        for function in waiting:
            for name, each in _referred_to(function):
                referred.add(ascii((function.__name__, name, _outline(each, _DEEPEST, functions))))
    text = "\n".join([whole, *sorted(referred)])
    return OUTLINE + xxhash.xxh3_128_hexdigest(text.encode())


def _referred_to(function: Any) -> Iterator[tuple[str, Any]]:
    """A function's defaults, its closure and the globals that it names, in any module of the user's."""
    code, names = function.__code__, _names_in(function.__code__)
    found = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is empty.
            found[name] = cell.cell_contents
    yield "defaults", (function.__defaults__, function.__kwdefaults__)
    waiting, modules = sorted(found.items()), set()
    for name, each in waiting:
        if not isinstance(each, ModuleType):
            yield name, each
        elif each not in modules and _is_own_module(each.__name__):
            modules.add(each)
            waiting += [(f"{name}.{n}", vars(each)[n]) for n in sorted(names & vars(each).keys())]


def _names_in(code: CodeType) -> set[str]:
    nested = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return {name for name in code.co_names if not name.startswith("__")}.union(*nested)


def _outline(value: Any, depth: int, functions: dict[Any, None]) -> Any:
    """Adds the user's functions that it meets to `functions`."""
    if isinstance(value, str | bytes | int | float | None):
        return value
    inner = functools.partial(_outline, depth=depth - 1, functions=functions)
    if not depth:
        return None
    if isinstance(value, dict | set | frozenset):
        return sorted(ascii(inner(each)) for each in (value.items() if isinstance(value, dict) else value))
    if isinstance(value, list | tuple):
        return list(map(inner, value))
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, property | staticmethod | classmethod) or inspect.isroutine(value):
        function: Any = getattr(value, "fget", None) or getattr(value, "__func__", value)
        function = inspect.unwrap(function)
        if inspect.isfunction(function) and _is_own_module(function.__module__ or ""):
            functions[function] = None
        return _source_of(function)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return str(value.dtype), value.shape, xxhash.xxh3_128_hexdigest(value.tobytes())
    is_class = isinstance(value, type)
    if classes := [kind for kind in (value if is_class else type(value)).__mro__ if _is_own(kind)]:
        members = {name: each for kind in reversed(classes) for name, each in vars(kind).items()}
        names = [name for name in members if name == "__call__" or not name.startswith(("__", "_abc_"))]
        held = {name: members[name] for name in names}
        if is_class:
            return value.__name__, inner(held)
        slots = {name: getattr(value, name, None) for name in held if inspect.ismemberdescriptor(held[name])}
        return type(value).__name__, inner(held | slots | getattr(value, "__dict__", {}))
    for method in ("tolist", "to_pylist", "to_dict"):  # The text of a long array leaves values out.
        if callable(getattr(type(value), method, None)):
            return inner(getattr(value, method)())
    return re.sub(r"0x[0-9a-fA-F]{6,}", "", repr(value))


def _is_own(kind: type) -> bool:
    is_step = any(base.__module__ == "shardwright.steps.protocols" for base in kind.__mro__)
    return _is_own_module(kind.__module__, may_be_installed=is_step)


def _is_own_module(name: str, may_be_installed: bool = False) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    is_users = name.partition(".")[0] not in {"shardwright", *sys.stdlib_module_names}
    return is_users and (may_be_installed or not (file and is_library(file)))


def _source_of(function: Any) -> str:
    """Without its comments and layout. Code that was typed at a prompt has only its name."""
    code = getattr(function, "__code__", None)
    source = _sources.get(code) or str(getattr(function, "__qualname__", ""))
    with suppress(OSError, TypeError, SyntaxError):
        source = textwrap.dedent(inspect.getsource(function))
        source = ast.unparse(ast.parse(source))
    if code:
        _sources[code] = source
    return source
