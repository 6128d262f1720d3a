"""The base of the steps that a job can name. Their settings are declared as options are."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from shardwright.base.options import Options
from shardwright.errors import NoColumnError, UsageError, excerpt, suggest
from shardwright.schema.model import Feature, Schema
from shardwright.steps.nodes import JobStep
from shardwright.steps.patterns import picked_names
from shardwright.steps.protocols import name_of

REQUIRED: Any = dataclasses.MISSING  # As the default of a setting.


@dataclass(frozen=True)
class Declared(Options, JobStep):
    """A subclass is a frozen dataclass. Its first setting may stand alone, as in `select: [a, b]`."""

    def __post_init__(self) -> None:
        for setting in self.declared():
            value = getattr(self, setting.name)
            if value is None and setting.default is not REQUIRED:
                object.__setattr__(self, setting.name, setting.default)
            elif value is not setting.default:
                try:
                    object.__setattr__(self, setting.name, setting.kind.parse(value))
                except ValueError as error:
                    raise self.error(f"`{setting.name}`: found {excerpt(value)}, but {error}.") from None

    @classmethod
    def from_settings(cls, given: Any) -> Self:
        known = {setting.name: setting for setting in cls.declared()}
        if not isinstance(given, Mapping):
            given = {} if given is None else {next(iter(known)): given}
        settings = {str(key).replace("-", "_"): value for key, value in given.items()}
        for name in settings.keys() - known.keys():
            raise cls.error(f"unknown setting {name!r}. {suggest(name, known, 'settings')}")
        for name, setting in known.items():
            if setting.default is REQUIRED and settings.get(name) is None:
                raise cls.error(f"it needs `{name}`. {setting.help}")
        return cls(**settings)

    @classmethod
    def from_stored(cls, settings: Any, nth: int, read: Callable[[str], bytes]) -> JobStep:
        return cls.from_settings(settings)

    @classmethod
    def error(cls, problem: str) -> UsageError:
        return UsageError(f"{cls.title()}: {problem}")

    @classmethod
    def title(cls) -> str:
        return f"The step {name_of(cls)}"

    def settings(self) -> Any:
        return self.recipe()

    def no_column(self, name: str, known: Iterable[str], where: str) -> NoColumnError:
        return NoColumnError(f"{self.title()}: {where} no column {name!r}. {suggest(name, known, 'columns')}")

    def features(self, patterns: Sequence[str], schema: Schema, where: str = "there is") -> list[Feature]:
        """Those that the names and globs pick, in their order. A struct's name picks all of its parts."""
        by_name = {feature.name: feature for feature in schema.features}
        picked: list[str] = []
        for pattern in patterns:
            if not (found := picked_names(pattern, schema)):
                raise self.no_column(pattern, by_name, where)
            picked += found
        return [by_name[name] for name in dict.fromkeys(picked)]
