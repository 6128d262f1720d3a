"""A user's function in a form that reaches workers which do not have its module."""

import ast
import builtins
import importlib.abc
import importlib.util
import inspect
import operator
import pickle
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import cloudpickle
import xxhash

from shardwright.base.pickling import dumps_by_value
from shardwright.errors import UsageError, suggest
from shardwright.steps.map.watch import Watch, fingerprint_of, is_library, noting
from shardwright.storage.reads import by_content, first_changed

Function = Callable[..., Any]
Modules = dict[str, tuple[str, bytes]]  # By name, each one's file and source.

_AN_OBJECT = (
    "what a function object refers to cannot be watched. To spare that, name the map as MODULE:FUNCTION"
)
_UNSEEN = "which may read files unseen. To spare that, name all that it reads with --depends-on"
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


@dataclass(frozen=True)
class NamedCode:
    """MODULE:FUNCTION, with the source of that module and of the modules near it that it imports."""

    module: str
    function: str
    modules: Modules  # Those that go to the workers. None of an installed module, which they must have too.
    fingerprint: str
    doubt: str | None = None  # Why it may read or run what cannot be seen. It is then not watched.
    reads: frozenset[bytes] = frozenset()  # The files that it read as it was imported.

    stays_because = None

    @classmethod
    def named(cls, spec: str) -> "NamedCode":
        """Reads its source, and runs none of it."""
        module, _, function = spec.rpartition(":")
        if not module or not all(part.isidentifier() for part in function.split(".")):
            raise UsageError(f"Expected MODULE:FUNCTION or FILE.py:FUNCTION as the map, found {spec!r}.")
        if module.endswith(".py") or "/" in module:
            file = Path(module).expanduser().resolve()
            if not file.is_file():
                raise UsageError(f"Cannot load the map {spec}: there is no file {file}.")
            module = file.stem.replace(".", "_")
        else:
            file = _file_of(module, spec)
        modules = {} if _is_installed(file) else _with_neighbours(module, file)
        sources = modules or {module: ("", file.read_bytes() if file.is_file() else b"")}
        return cls(module, function, modules, _digest(sources, function.encode()))

    def watched(self, data_version: str) -> "NamedCode":
        """Loads it, which shows what it reads, and where it finds the modules that it is not sent with.

        `data_version` is that of the files for which the user vouches, if there are any.
        """
        if not self.modules:
            doubt = f"the map is in the installed module {self.module}, {_UNSEEN}"
            return self if data_version else replace(self, doubt=doubt)
        importer = _Importer.of(self.modules)
        if importer.is_stale(data_version):
            importer.unload()
        before = sys.modules.keys() - importer.others.keys()
        self.load()
        others = self._others()
        if importer.data_version is None:
            importer.data_version, importer.reads = data_version, frozenset(importer.watch.take())
            importer.others = {name: each for name, each in others.items() if name not in before}
        doubts = [
            f"{name} was imported before the map, so what runs may not be what its file says"
            for name in sorted(others.keys() & before)
        ]
        reads = set(importer.reads)
        for name, (file, source) in sorted((self.modules | others).items()):
            doubts += self._doubts(name, Path(file), source, bool(data_version))
            if b"__file__" in source:  # A copy of the code in another folder finds other files beside it.
                reads.add(by_content(file))
        fingerprint = self._digest_with(others)
        return replace(self, fingerprint=fingerprint, doubt=next(iter(doubts), None), reads=frozenset(reads))

    def _others(self) -> Modules:
        reached = _reached(self.modules, self._find_other)
        return {name: each for name, each in reached.items() if name not in self.modules}

    def _digest_with(self, others: Modules) -> str:
        # The brackets keep the text equal to the one that stored datasets have.
        return _digest(others, self.fingerprint.encode() + b"[]") if others else self.fingerprint

    def _doubts(self, name: str, file: Path, source: bytes, is_vouched_for: bool) -> Iterator[str]:
        """Why a module may run code that the fingerprint lacks, or read what the watch cannot see."""
        unseen = []  # The names, URLs and modules by which it may learn of the world without opening a file.
        for node in _nodes_of(source):
            match node:
                case ast.Attribute(attr=word) | ast.alias(word) | ast.Name(word) if _LOADERS.fullmatch(word):
                    yield f"{file.name} picks code to load as it runs, with {word}"
                case ast.Attribute(attr=word) | ast.alias(word) if _UNSEEN_NAMES.fullmatch(word):
                    unseen.append(word)
                case ast.Constant(str(text)) if re.match(r"\w+://\w", text):
                    unseen.append("a URL")
        for module in _imports(name, file, source):
            top = module.partition(".")[0]
            is_known = top in sys.stdlib_module_names or _SEEN_PACKAGES.fullmatch(top)
            if self._is_sent(module) or (is_known and not _UNSEEN_MODULES.match(module)):
                continue
            if b"sys.path" in source and not _places_of(module):
                yield f"{file.name} changes sys.path as it runs, so {module} cannot be watched"
            elif self._is_foreign(module):
                unseen.append(module)
        if unseen and not is_vouched_for:
            yield f"{file.name} uses {unseen[0]}, {_UNSEEN}"

    def _is_foreign(self, module: str) -> bool:
        """Whether an import brings code whose source is not hashed. A user's bare folder brings none."""
        parent = module.rpartition(".")[0]  # In `from a import b`, b may be no module.
        if self._find_other(module) or self._find_other(parent):
            return False
        return any(is_library(place) or not place.is_dir() for place in _places_of(module))

    def _is_sent(self, module: str) -> bool:
        return any(name.partition(".")[0] == module.partition(".")[0] for name in self.modules)

    def _find_other(self, module: str) -> Path | None:
        places = [] if self._is_sent(module) else _places_of(module)
        files = (_file_under(place.parent, module) for place in places if not is_library(place))
        return next(filter(None, files), None)

    @property
    def may_read(self) -> bool:
        """Code that imports nothing and opens nothing cannot."""
        return not self.modules or any(re.search(rb"import|open", each) for _, each in self.modules.values())

    @property
    def watch(self) -> Watch | None:
        return None if self.doubt else _Importer.of(self.modules).watch

    def load(self) -> Function:
        spec, importer = f"{self.module}:{self.function}", _Importer.of(self.modules)
        module = f"{importer.package}.{self.module}" if self.modules else self.module
        try:
            found = noting(importer.watch, import_module, module)
        except (Exception, SystemExit) as error:
            problem = f"{type(error).__name__}: {error}{line_of_error(error)}"
            raise UsageError(f"Cannot load the map {spec}: {problem}.") from error
        for name in self.function.split("."):
            if not hasattr(found, name):
                known = [key for key, value in vars(found).items() if callable(value) and key[0] != "_"]
                hint = suggest(name, known, "functions")
                raise UsageError(f"Cannot load the map {spec}: {self.module} has no {name!r}. {hint}")
            found = getattr(found, name)
        if not callable(found):
            raise UsageError(f"The map {spec} is a {type(found).__name__}, not a function.")
        return cast(Function, found)


@dataclass(frozen=True)
class ObjectCode:
    """A function that was given as an object, pickled with all it refers to in the user's own modules."""

    function: bytes | Function
    fingerprint: str
    stays_because: str | None = None  # Why no other process may run it.

    reads, may_read, watch, doubt = frozenset[bytes](), True, None, _AN_OBJECT

    @classmethod
    def of(cls, function: Function) -> "ObjectCode":
        home = _home_of(function)
        file = Path(getattr(home, "__file__", None) or "").resolve()
        is_own = file.is_file() and not _is_installed(file)
        near = _with_neighbours(home.__name__, file) if home and is_own else {}
        registered = cloudpickle.list_registry_pickle_by_value()
        with ExitStack() as stack:
            try:
                for name in near.keys() & sys.modules.keys() - registered:
                    cloudpickle.register_pickle_by_value(sys.modules[name])
                    stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
                held, why = dumps_by_value(function), None
            except Exception as error:  # An object's own `__reduce__` may raise anything.
                held, why = None, f"it cannot be pickled: {error}"
        return cls(held or function, fingerprint_of(function), why)

    def load(self) -> Function:
        return pickle.loads(self.function) if isinstance(self.function, bytes) else self.function


def other_fingerprints(function: Function, spec: str) -> Iterator[str]:
    """The function's fingerprints if a job is given it as an object, and if it names it as `spec` does."""
    yield fingerprint_of(function)
    home, name = _home_of(function), spec.rpartition(":")[2]
    with suppress(AttributeError, UsageError):
        if home and operator.attrgetter(name)(home) == function:
            for module in (home.__file__, home.__name__):
                code = NamedCode.named(f"{module}:{name}")
                yield code._digest_with(code._others())


def _home_of(function: Function) -> ModuleType | None:
    return inspect.getmodule(inspect.unwrap(getattr(function, "func", function)))


def line_of_error(error: BaseException) -> str:
    """Where in the user's own code an exception came from."""
    # A function that was pickled by value has lost its file's name, but its globals still have it.
    frames = ((frame.f_globals, line) for frame, line in traceback.walk_tb(error.__traceback__))
    own = [
        (file, line)
        for module, line in frames
        if not _is_installed(Path(file := module.get("__file__") or ""))
        if not module.get("__name__", "").startswith("shardwright.")
    ]
    return f" at {Path(own[-1][0]).name}, line {own[-1][1]}" if own else ""


def _digest(modules: Modules, more: bytes) -> str:
    sources = sorted((name, source) for name, (_, source) in modules.items())
    return xxhash.xxh3_128_hexdigest(repr(sources).encode() + more)


def _is_installed(file: Path) -> bool:
    return file.suffix != ".py" or is_library(file)


def _file_under(root: Path, module: str) -> Path | None:
    path = root.joinpath(*module.split("."))
    return next((file for file in (path / "__init__.py", Path(f"{path}.py")) if file.is_file()), None)


def _file_of(module: str, spec: str) -> Path:
    if file := _file_under(Path.cwd(), module):
        return file
    with suppress(ImportError, ValueError):
        if (found := importlib.util.find_spec(module)) and found.origin:
            return Path(found.origin)
    problem = f"there is no module {module!r} in {Path.cwd()}, or installed"
    raise UsageError(f"Cannot load the map {spec}: {problem}.")


def _places_of(module: str) -> list[Path]:
    """The file or the folders of its top package, which is not imported for that."""
    top = module.partition(".")[0]
    if top == "shardwright":
        return [Path(__file__)]
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(top):
            return list(map(Path, spec.submodule_search_locations or [str(spec.origin)]))
    return []


def _with_neighbours(module: str, file: Path) -> Modules:
    root = file.parents[min(module.count(".") + (file.name == "__init__.py"), len(file.parents) - 1)]
    return _reached({module: (str(file), file.read_bytes())}, lambda name: _file_under(root, name))


def _reached(start: Modules, find: Callable[[str], Path | None]) -> Modules:
    """These modules and all that they import, at any depth, as far as `find` gives their files."""
    modules, waiting = dict(start), list(start)
    while waiting:
        file, source = modules[name := waiting.pop()]
        for imported in (name, *_imports(name, Path(file), source)):
            parts = imported.split(".")
            for each in (".".join(parts[:end]) for end in range(1, len(parts) + 1)):
                if each not in modules and (found := find(each)):
                    modules[each] = (str(found), found.read_bytes())
                    waiting.append(each)
    return modules


def _nodes_of(source: bytes) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return []  # Loading it says what is wrong.


def _imports(module: str, file: Path, source: bytes) -> Iterator[str]:
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    for node in _nodes_of(source):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= package.count(".") + bool(package):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports a map's modules under a private package, so that they never shadow others or go stale."""

    def __init__(self, package: str, modules: Modules) -> None:
        self.package, self._modules = package, modules
        self._tops = {name.partition(".")[0] for name in modules}
        self.watch = Watch()
        # As of the job that loaded it: the files that the user vouched for, those that the import read, and
        # the user's other modules that are loaded for its sake.
        self.data_version: str | None = None
        self.reads = frozenset[bytes]()
        self.others: Modules = {}

    @classmethod
    def of(cls, modules: Modules) -> "_Importer":
        package = f"_shardwright_map_{xxhash.xxh3_64_hexdigest(repr(modules).encode())}"
        known = [each for each in sys.meta_path if isinstance(each, cls) and each.package == package]
        if not known:
            sys.meta_path.insert(0, importer := cls(package, modules))
        return known[0] if known else importer

    def is_stale(self, data_version: str) -> bool:
        """Whether the loaded map may hold what is no longer so, or what another job would not see it read."""
        return (
            (self.data_version, self.watch.count) != (data_version, len(self.reads))
            or first_changed(self.reads) is not None
            or any(not Path(f).is_file() or Path(f).read_bytes() != text for f, text in self.others.values())
        )

    def unload(self) -> None:
        for name in [name for name in sys.modules if name.startswith(f"{self.package}.")] + list(self.others):
            parent, _, last = name.rpartition(".")
            sys.modules.pop(name, None)
            getattr(sys.modules.get(parent), "__dict__", {}).pop(last, None)
        self.watch, self.data_version, self.others = Watch(), None, {}

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        if package != self.package:
            return None
        is_parent = not name or any(other.startswith(f"{name}.") for other in self._modules)
        if not is_parent and name not in self._modules:
            return None
        is_package = is_parent or self._modules[name][0].endswith("__init__.py")
        return ModuleSpec(fullname, self, is_package=is_package)

    def exec_module(self, module: ModuleType) -> None:
        if (name := module.__name__.partition(".")[2]) in self._modules:
            file, source = self._modules[name]
            vars(module).update(__file__=file, __builtins__=vars(builtins) | {"__import__": self._import})
            exec(compile(source, file, "exec", dont_inherit=True), vars(module))

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        top = name.partition(".")[0]
        if level or top not in self._tops or top in sys.stdlib_module_names:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self.package}.{name}", globals, locals, fromlist)
        return module if fromlist else import_module(f"{self.package}.{top}")
