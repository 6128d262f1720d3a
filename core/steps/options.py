"""The options that name a job's steps. What they do to the content, each step says itself."""

from dataclasses import dataclass
from typing import Any

from shardwright.base.options import FLAG, NAMES, SHARE, TEXT, Kind, Options, option
from shardwright.steps.registry import parse_steps

_STEPS = Kind("list", "'NAME: SETTINGS'", parse_steps, {"type": ["array", "string"]}, repeats=True)


def whole_columns(steps: Any) -> tuple[str, ...]:
    return tuple(name for step in parse_steps(steps) for name in step.effects.whole)


@dataclass(frozen=True, kw_only=True)
class StepOptions(Options):
    group = "Steps"

    where: str | None = option(TEXT, None, "Keep the rows for which this is true.", "SQL", content=False)
    dedup: bool = option(FLAG, False, "Keep one of each set of equal rows.", content=False)
    dedup_by: tuple[str, ...] = option(
        NAMES, (), "Keep the first row for each value of these columns.", "COL[,COL]", content=False
    )
    sample: float | None = option(SHARE, None, "Keep this share of the rows.", content=False)
    steps: tuple[Any, ...] = option(
        _STEPS, (), "Steps to run in order, after those of --where, --dedup and --sample.", content=False
    )
    select: tuple[str, ...] = option(
        NAMES, (), "After all steps, keep only these columns. Globs are allowed.", "COL[,COL]", content=False
    )
    fitted: str | None = option(
        TEXT, None, "Use that dataset's vocabularies and figures, and fit nothing.", "DIR", content=False
    )
    keep_fit: bool = option(
        FLAG,
        False,
        "Use an earlier fit even though the map or the steps before it have changed.",
        content=False,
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
