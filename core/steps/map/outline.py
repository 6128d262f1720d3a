"""A hash of a function or a step as it is written. It tells of most edits, and is equal in every process."""

import ast
import functools
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, ModuleType
from typing import Any

import numpy as np
import xxhash

from shardwright.base.options import OUTLINE
from shardwright.steps.map.watch import is_library

_DEEPEST = 8  # Objects may refer to each other in a circle.
# Unpickling a script's class, as a run does, replaces its methods with equal ones that have lost their file.
_sources: dict[object, str] = {}


def fingerprint_of(value: Any) -> str:
    """The hash leaves out the files that the code reads, so it may miss a change."""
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
