"""The steps that a job can name. Each is one line here, and is imported only once a job uses it."""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from shardwright.errors import UsageError, excerpt, suggest

if TYPE_CHECKING:
    from shardwright.steps.declared import Declared
    from shardwright.steps.nodes import JobStep

# The module under `shardwright.steps` that has each one's class, which is its name with a capital.
STEPS = {
    "where": "rowwise",
    "derive": "rowwise",
    "select": "rowwise",
    "drop": "rowwise",
    "sample": "rowwise",
    "dedup": "grouped",
    "vocabulary": "fitted.vocabulary",
    "hash": "fitted.hash",
    "standardize": "fitted.standardize",
    "bucketize": "fitted.bucketize",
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
        from shardwright.schema.files.documents import parse_document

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
