"""The steps that a job can name, and the options that name them. A step is imported only once it is used."""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shardwright.base.options import FLAG, NAMES, SHARE, TEXT, Kind, Options, option
from shardwright.errors import UsageError, excerpt, suggest

if TYPE_CHECKING:
    from shardwright.steps.nodes import Declared, JobStep

# The module under `shardwright.steps` that has each one's class, which is its name with a capital.
STEPS = {
    "where": "rowwise",
    "derive": "rowwise",
    "select": "rowwise",
    "drop": "rowwise",
    "sample": "rowwise",
    "dedup": "grouped",
    "vocabulary": "fitted.vocabulary",
    "hash": "fitted.vocabulary",
    "standardize": "fitted.numbers",
    "bucketize": "fitted.numbers",
    "group": "grouped",
    "join": "joined.step",
    "history": "joined.step",
    "future": "joined.future",
    "tokenize": "text.tokenize",
    "chat": "chat.step",
    "pack": "text.pack",
}


def step_class(name: str) -> type[Declared]:
    if name not in STEPS:
        raise UsageError(f"Unknown step {name!r}. {suggest(name, STEPS, 'steps')}")
    found: type[Declared] = pkgutil.resolve_name(f"shardwright.steps.{STEPS[name]}:{name.capitalize()}")
    return found


def parse_steps(given: Any) -> tuple[JobStep, ...]:
    """From step objects, mappings of one name to its settings, or the same as YAML."""
    if isinstance(given, str):
        from shardwright.schema.files import parse_document

        given = parse_document(given.encode(), f"The step {excerpt(given)}")
        given = {given: None} if isinstance(given, str) else given
    if isinstance(given, list | tuple):
        return tuple(step for each in given for step in parse_steps(each))
    if not isinstance(given, Mapping):
        from shardwright.steps.own import as_job_step

        return (as_job_step(given),)
    if len(given) != 1:
        raise UsageError(
            f"A step is one name with its settings, as in `where: fare > 0`. Found {excerpt(dict(given))}. "
            "In a list, start each step with a dash."
        )
    ((name, settings),) = given.items()
    return (step_class(str(name)).from_settings(settings),)


def whole_columns(steps: Any) -> tuple[str, ...]:
    return tuple(name for step in parse_steps(steps) for name in step.effects.whole)


_STEPS = Kind("list", "'NAME: SETTINGS'", parse_steps, {"type": ["array", "string"]}, repeats=True)


@dataclass(frozen=True, kw_only=True)
class StepOptions(Options):
    """What the steps do to the content, each says itself."""

    group = "Steps"
    affects_content = False

    where: str | None = option(TEXT, None, "Keep the rows for which this is true.", "SQL")
    dedup: bool = option(FLAG, False, "Keep one of each set of equal rows.")
    dedup_by: tuple[str, ...] = option(
        NAMES, (), "Keep the first row for each value of these columns.", "COL[,COL]"
    )
    sample: float | None = option(SHARE, None, "Keep this share of the rows.")
    steps: tuple[Any, ...] = option(
        _STEPS, (), "Steps to run in order, after those of --where, --dedup and --sample."
    )
    select: tuple[str, ...] = option(
        NAMES, (), "After all steps, keep only these columns. Globs are allowed.", "COL[,COL]"
    )
    fitted: str | None = option(
        TEXT, None, "Use that dataset's vocabularies and figures, and fit nothing.", "DIR"
    )
    keep_fit: bool = option(
        FLAG, False, "Use an earlier fit even though the map or the steps before it have changed."
    )

    def all_steps(self) -> tuple[Any, ...]:
        first: list[Any] = [
            self.where and {"where": self.where},
            self.dedup and {"dedup": {}},
            self.dedup_by and {"dedup": {"by": self.dedup_by}},
            self.sample and {"sample": self.sample},
        ]
        steps = self.steps
        if self.fitted:
            from shardwright.steps.fitted.reuse import with_fit_of

            steps = with_fit_of(self.fitted, steps)
        return parse_steps([*filter(None, [*first, *steps, self.select and {"select": self.select}])])


def is_own(name: str, settings: Any) -> bool:
    """Whether a step that a dataset records is a user's, which may have the name of one of ours."""
    is_code = isinstance(settings, dict) and settings.keys() - {"fitted"} == {"code"}
    return name not in STEPS or (is_code and name != "derive")
