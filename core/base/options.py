"""Declaring an option once. Flags, job-file keys, docstrings and reference pages derive from this."""

import dataclasses
import functools
import inspect
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from textwrap import fill, indent
from typing import Any, ClassVar, Self, TypeVar

from shardwright.base.passwords import without_logins
from shardwright.errors import ShardwrightError, UsageError, suggest

Documented = TypeVar("Documented")


@dataclass(frozen=True)
class Kind:
    """A type of option. `parse` takes a flag's text, a YAML value or its own result."""

    name: str
    metavar: str
    parse: Callable[[Any], Any]
    json_schema: Mapping[str, Any]
    repeats: bool = False  # Whether its flag may be given many times. `parse` then gets a tuple.


@dataclass(frozen=True)
class Option:
    name: str
    kind: Kind
    default: Any
    help: str
    metavar: str
    affects_content: bool
    group: str  # The heading that it has in the help.

    @property
    def flag(self) -> str:
        name = self.name.removesuffix("s") if self.kind.repeats else self.name
        return "--" + name.replace("_", "-")

    @property
    def has_default(self) -> bool:
        return self.default not in (None, (), "")

    def parse(self, value: Any) -> Any:
        try:
            return self.kind.parse(value)
        except UsageError:
            raise
        except ValueError as error:
            raise UsageError(f"{self.flag}: found {without_logins(repr(value))}, but {error}.") from None


def option(kind: Kind, default: Any, help: str, metavar: str | None = None, *, content: bool = True) -> Any:
    """A dataclass field that is also an option. Unless `content` is False, a change makes datasets stale."""
    declaration = {"kind": kind, "help": help, "metavar": metavar or kind.metavar, "affects_content": content}
    return dataclasses.field(default=default, metadata=declaration)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The base of every group of options."""

    # A class sets these for the options that it declares itself.
    group: ClassVar[str] = "Running"
    affects_content: ClassVar[bool] = True

    @classmethod
    @functools.cache
    def declared(cls) -> Sequence[Option]:
        owners = {name: vars(base) for base in cls.__mro__ for name in inspect.get_annotations(base)}
        declared = []
        for field in dataclasses.fields(cls):
            owner, said = {**vars(Options), **owners[field.name]}, dict(field.metadata)
            said["affects_content"] &= owner["affects_content"]
            declared.append(Option(field.name, default=field.default, group=owner["group"], **said))
        return declared

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        return cls(**cls.parsed(values))

    @classmethod
    def parsed(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Check and normalise values as users give them. None stands for the default."""
        known = {declared.name: declared for declared in cls.declared()}
        parsed = {}
        for key, value in values.items():
            name = str(key).replace("-", "_")
            if name not in known:
                raise UsageError(f"Unknown option {key!r}. {suggest(name, known, 'options')}")
            if value is not None:
                parsed[name] = known[name].parse(value)
        return parsed

    def changed(self) -> dict[str, Any]:
        """The options that are not at their defaults."""
        values = ((each, getattr(self, each.name)) for each in self.declared())
        return {each.name: value for each, value in values if value != each.default}

    def recipe(self) -> dict[str, Any]:
        """Those that decide a dataset's content. Defaults are left out, so new options change nothing."""
        deciding = {each.name for each in self.declared() if each.affects_content}
        return {name: value for name, value in self.changed().items() if name in deciding}

    @classmethod
    def part_of(cls, larger: "Options") -> Self:
        """This group alone, out of a group that holds it."""
        return cls(**{field.name: getattr(larger, field.name) for field in dataclasses.fields(cls)})


def _text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or value == "":
        raise ValueError("expected some text")
    return str(os.fspath(value))


def _flag(value: Any) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise ValueError("expected true or false")
    return str(value).lower() == "true"


def _names(value: Any) -> tuple[str, ...]:
    names = [name.strip() for name in value.split(",")] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str | int) for name in names):
        raise ValueError("expected a list, or names with commas between them")
    return tuple(str(name) for name in names)


def _size(value: Any) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", str(value).strip().lower())
    if match:
        power = " kmgt".index(match[2] or " ")
        if size := int(float(match[1]) * (1024 if match[3] else 1000) ** power):
            return size
    raise ValueError("expected a size such as 128MB or 1GiB")


def integer(minimum: int, maximum: int = 2**63 - 1) -> Kind:
    def parse(value: Any) -> int:
        if not re.fullmatch(r"-?[0-9]+(_[0-9]+)*", str(value)) or int(value) < minimum:
            raise ValueError(f"expected a whole number, {minimum} or more")
        if int(value) > maximum:
            raise ValueError(f"the most is {maximum:,}")
        return int(value)

    return Kind("int", "N", parse, {"type": "integer", "minimum": minimum, "maximum": maximum})


def choice(*allowed: str) -> Kind:
    def parse(value: Any) -> str:
        if value not in allowed:
            raise ValueError(f"expected one of: {' '.join(allowed)}")
        return str(value)

    return Kind("{" + ", ".join(map(repr, allowed)) + "}", "|".join(allowed), parse, {"enum": list(allowed)})


def pairs_of(value: Any, example: str) -> dict[str, str]:
    if isinstance(value, Mapping):
        return {str(name): str(setting) for name, setting in value.items()}
    pairs = [piece.rpartition("=") for piece in str(value).split(",")]
    if not all(name.strip() for name, _, _ in pairs):
        raise ValueError(f"expected something like {example}")
    named = {name.strip(): setting.strip() for name, _, setting in pairs}
    if len(named) < len(pairs):
        raise ValueError("a name is given twice")
    return named


def number_or_nan(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _share(value: Any) -> float:
    text = str(value).strip()
    share = float(Decimal(text[:-1]) / 100) if re.fullmatch(r"\d*\.?\d+%", text) else number_or_nan(text)
    if not 0 < share <= 1:
        raise ValueError("expected a share above 0 and up to 1, such as 0.05 or 5%")
    return share


TEXT_OR_MAPPING = {"type": ["string", "object"]}
TEXT = Kind("str", "TEXT", _text, {"type": "string"})
FLAG = Kind("bool", "", _flag, {"type": "boolean"})
NAMES = Kind("list of str", "A,B", _names, {"type": ["string", "array"]})
SHARE = Kind("float or str", "P%", _share, {"type": ["string", "number"]})
SIZE = Kind("int or str", "SIZE", _size, {"type": ["string", "integer"]})


def with_option_docs(options: Iterable[Option]) -> Callable[[Documented], Documented]:
    """Puts a NumPy-style entry for each option where a docstring says `{options}`."""
    entries = []
    for each in options:
        default = f"default {each.default!r}" if each.has_default else "optional"
        help = re.sub(r"--(\w[\w-]*)", lambda flag: f"`{flag[1].replace('-', '_')}`", each.help)
        entries += [f"{each.name} : {each.kind.name}, {default}", indent(fill(help, 96), "    ")]

    def document(target: Documented) -> Documented:
        target.__doc__ = inspect.cleandoc(target.__doc__ or "").replace("{options}", "\n".join(entries))
        return target

    return document


OUTLINE = "outline:"  # Before the hash of an object's source and attributes.


class Fingerprint(str):
    """What stands for a user's code in a recipe: the text that a manifest keeps, and any doubt about it."""

    doubt: str | None  # Why the code may have changed though this text has not.

    def __new__(cls, text: str, doubt: str | None = None) -> Self:
        made = super().__new__(cls, text)
        made.doubt = doubt
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        """Workers get the plain text, which is what a manifest can hold."""
        return str, (str(self),)


def texts_in(settings: Any) -> Iterator[str]:
    """At any depth, as keys or as values."""
    if isinstance(settings, str):
        yield settings
    elif isinstance(settings, Mapping | list | tuple):
        for each in settings.items() if isinstance(settings, Mapping) else settings:
            yield from texts_in(each)


def are_same_settings(stored: Any, now: Any) -> bool:
    """Earlier releases hashed an object in a way that is gone, so such a hash matches any outline."""
    old, new = json.dumps(stored), json.dumps(now)
    if OUTLINE in new and OUTLINE not in old:
        return re.fullmatch(re.sub(f"{OUTLINE}[0-9a-f]+", "[0-9a-f]+", re.escape(new)), old) is not None
    return old == new


# Quoted text and paths come from the user, and a command in backticks is meant for the shell.
_PARTS = re.compile(
    r"""`[^`]*`|(?<!\w)'[^']*'|"[^"]*"|(?<![^\s(])--(?P<no>no-)?(?P<name>[a-z][a-z-]*)(?![\w/])"""
    r"""(?: (?P<value>\d+(?![\w%]|\.\d)|'[^']*'|[\d.]+%|\w+=[\w=,%]*[\w%]|none|gzip|dump|tab|tfx)(?!\w))?"""
)


def with_arguments(text: str, options: Iterable[Option]) -> str:
    """Errors name flags. For a caller in Python, they are reworded to name arguments."""
    by_flag = {option.flag[2:]: option for option in options}

    def reworded(part: re.Match[str]) -> str:
        if (option := by_flag.get(part["name"])) is None:
            return part[0]
        value = part["value"]
        if option.kind is FLAG:
            return f"`{option.name}={not part['no']}`{f' {value}' if value else ''}"
        if value is None:
            return f"`{option.name}`"
        return f"`{option.name}={value if value.isdigit() or value[0] == chr(39) else repr(value)}`"

    return _PARTS.sub(reworded, text)


@contextmanager
def naming_arguments(options: Iterable[Option]) -> Iterator[None]:
    try:
        yield
    except ShardwrightError as error:
        error.args = (with_arguments(str(error), options),)
        raise
