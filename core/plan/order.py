"""Where in a chain of steps rows get their splits.

With no fitted step they get them as late as can be, so that keys and rules see what the steps make. A fit
needs them sooner, and must not change them. So it waits for the last step that bears on the splits.
A sample of some splits does the same.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shardwright.errors import UsageError
from shardwright.plan.keeping import deciding_columns
from shardwright.splits.options import SplitOptions
from shardwright.steps.nodes import Effects, JobStep
from shardwright.steps.patterns import is_glob, is_picked, overlap


@dataclass(frozen=True)
class Order:
    """Steps go by their numbers, which are their places in the job."""

    before: Sequence[int]  # Those that run before rows have their splits.
    after: Sequence[int]
    # The groups before which rows get their splits if the deciding columns exist there already.
    tentative: Sequence[int]
    key_step: int | None  # The step whose key is the split key, where the job names none.
    # Users' steps among `after` that may bear on the splits. They are checked as they run.
    doubted: Sequence[int]
    ends: Mapping[int, int]  # As `ends_of` gives them.


def order_of(steps: Sequence[JobStep], options: SplitOptions) -> Order:
    names = deciding_columns(options)
    end, tentative = _last_moment(steps, names, options)
    key_step, ends = None, ends_of(steps)
    if options.is_by_content:
        nearest = (*reversed(range(end)), *range(end, len(steps)))
        key_step = next((number for number in nearest if steps[number].effects.key), None)
        names += steps[key_step].effects.key if key_step is not None else ()
    first_fit = next((number for number in range(end) if steps[number].effects.waits_for_splits), end)
    ready, doubted = first_fit, []  # The steps that wait for the splits run just before the step `ready`.
    for number in range(first_fit, end):
        drops_late = any(last == number != each for each, last in ends.items())
        if (reason := _bearing(steps[number], names, options, drops_late)) is None:
            # Rows with no key go by their content, to which any step may add.
            waiting = steps[first_fit : number + 1]
            is_fitted = any(step.effects.is_encoding for step in waiting)
            if options.is_by_content and key_step is None and not is_fitted and not _obstacle(waiting):
                ready = number + 1
            continue
        if (obstacle := _obstacle(steps[first_fit : number + 1])) is None:
            ready = number + 1
        elif steps[number].effects.is_own:
            doubted.append(number)
        else:
            fit, other, column = obstacle
            raise UsageError(
                f"The step {steps[number].name} {reason}, so it must come before {fit.name}, which needs the "
                f"splits. Shardwright cannot change that order itself, since {fit.name} and {other.name} "
                f"may both use {column!r}. Move {steps[number].name} before {fit.name}."
            )
    before = [number for number in range(ready) if not steps[number].effects.waits_for_splits]
    after = [number for number in range(len(steps)) if number not in before]
    return Order(before, after, [number for number in tentative if number < ready], key_step, doubted, ends)


def ends_of(steps: Sequence[JobStep]) -> dict[int, int]:
    """For each step, the one after which its work ends: itself, or the last window over what it withholds."""
    ends = {}
    for number, step in enumerate(steps):
        ends[number], misled = number, None
        for at, later in enumerate(steps[number + 1 :] if step.effects.withholds else (), number + 1):
            effects = later.effects
            if effects.rows == "merged":
                break
            if effects.is_window and misled:
                raise later.refusal(
                    f"it must see the rows that {step.name} drops for their labels, and {misled} must not. "
                    f"Move {misled} before {step.name}, or after {later.name}."
                )
            if effects.is_window:
                ends[number] = at
            elif effects.waits_for_splits or effects.sees_other_rows:
                misled = misled or later.name
    return ends


def _last_moment(
    steps: Sequence[JobStep], names: Sequence[str], options: SplitOptions
) -> tuple[int, list[int]]:
    """The step before which rows must have their splits, fits aside, and the groups that may be that step.

    A column that becomes a list can decide splits only before it does, unless a later step makes it.
    """
    end = next((number for number, step in enumerate(steps) if step.effects.needs_splits), len(steps))
    tentative: list[int] = []
    for number, step in enumerate(steps[:end]):
        if (single := step.effects.single) is None:
            continue
        listed = [name for name in names if not is_picked(name, single)]
        made_later = _made_by(steps, range(number + 1, end))
        if certain := [name for name in listed if not overlap([name], made_later)]:
            if options.stratify:
                raise step.refusal(f"with --stratify, {certain[0]!r} must be under `by` or `first`.")
            return number, tentative
        if listed and not options.stratify:
            tentative.append(number)
    return end, tentative


def _made_by(steps: Sequence[JobStep], numbers: range) -> list[str]:
    """A user's step may make any column, but after a fit it comes too late to make one that decides."""
    made: list[str] = []
    for number in numbers:
        effects = steps[number].effects
        is_late = effects.is_own and any(step.effects.waits_for_splits for step in steps[:number])
        if not (effects.is_encoding or is_late):
            made += ["*"] if effects.is_own else [*effects.changes, *effects.adds]
    return made


def _bearing(step: JobStep, names: Sequence[str], options: SplitOptions, drops_late: bool) -> str | None:
    effects = step.effects
    if effects.waits_for_splits:
        return None
    if name := overlap([*effects.changes, *effects.adds], names):
        return f"makes {name!r}, which decides the splits"
    if options.stratify and (effects.rows != "same" or drops_late):
        return "changes the rows that --stratify counts"
    others = [name for name in names if name not in effects.key and not is_picked(name, effects.key)]
    if effects.rows == "merged" and others:
        return f"merges rows that may differ in {others[0]!r}, which decides the splits"
    return None


def _obstacle(steps: Sequence[JobStep]) -> tuple[JobStep, JobStep, str] | None:
    """A step that needs the splits but cannot wait for a later step, with that step and their `_clash`."""
    for waiting, other in itertools.combinations(steps, 2):
        may_clash = waiting.effects.waits_for_splits and not other.effects.waits_for_splits
        if may_clash and (column := _clash(waiting.effects, other)):
            return waiting, other, column
    return None


def _clash(waiting: Effects, other: JobStep) -> str | None:
    """A column by which a fit or a sample, and a later step, would give other rows if they changed places."""
    effects, made = other.effects, list(waiting.changes)
    if waiting.is_encoding:
        if made and waiting.is_own and effects.rows == "merged":  # It is not written for lists.
            return made[0]
        used, lost = [*effects.inputs, *effects.changes], next(filter(other.may_leave_out, made), None)
        return overlap(made, used) or lost or overlap(filter(is_glob, made), effects.adds)
    if effects.rows in ("merged", "any") or effects.sees_other_rows:
        return next(iter([*effects.compares, *effects.inputs]), "*")
    if made and other.may_leave_out("*"):
        return made[0]
    seen = [*waiting.inputs, *waiting.compares]
    lost, changed = next(filter(other.may_leave_out, seen), None), overlap([*seen, *made], effects.changes)
    return lost or changed or overlap(made, [*effects.inputs, *effects.compares])
