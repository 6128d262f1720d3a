"""Serving looks nothing up, so a request brings the columns that `join`, `history` and `future` added."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from shardwright.errors import UsageError
from shardwright.reading.serving.routes import is_among, used_by
from shardwright.schema.model import Feature, Schema
from shardwright.steps.conform import Conform
from shardwright.steps.features import columns_of, with_features
from shardwright.steps.joined.step import FromRequest
from shardwright.steps.nodes import JobStep
from shardwright.steps.protocols import Step
from shardwright.steps.stage import Stage
from shardwright.table.rows import Hidden, Rows, with_hidden

_PURPOSE = "requested"


def requested_in(steps: Sequence[JobStep]) -> list[Feature]:
    """Raises UsageError where a request would need two columns of one name."""
    added = [(at, f) for at, step in enumerate(steps) if isinstance(step, FromRequest) for f in step.features]
    for at, feature in added:
        for step in (step for step in steps[:at] if not step.effects.is_own):
            if feature.name in (*used_by(step), *step.effects.adds):
                raise UsageError(
                    f"{step.name} uses a column {feature.name!r}, and {steps[at].name} later adds another of "
                    f"that name, so a request cannot bring both. Give {steps[at].name} a `prefix`."
                )
    return [feature for _, feature in added]


def needed(steps: Sequence[JobStep], made: Schema) -> tuple[str, ...]:
    """Those that the result depends on, but for the labels that `future` makes.

    Raises UsageError for one whose source was encoded already, since a raw value would look just as valid.
    """
    found = [
        (step, feature.name)
        for at, step in enumerate(steps)
        if isinstance(step, FromRequest) and step.name != "future"
        for feature in step.features
        if any(f.name == feature.name for f in made.features)
        or any(is_among(feature.name, used_by(each)) for each in steps[at:] if each.effects.rows != "fewer")
    ]
    for step, name in found:
        if fit := step.fitted.get(name):
            raise UsageError(
                f"{step.name} takes {name!r} from values that {fit} has encoded, so a request's raw value "
                f"would pass unchanged. Give {step.name} the raw values, and put {fit} after it."
            )
    return tuple(name for _, name in found)


def around_map(stages: Sequence[Stage], requested: Sequence[Feature]) -> list[Stage]:
    """The map never saw those columns, so they go past it."""
    if not (stages and requested):
        return list(stages)
    (typing, mapping), names = stages, [name for feature in requested for name in columns_of(feature)]
    source = with_features(typing.schema, *requested)
    return [
        Stage(dataclasses.replace(cast(Conform, typing.operator), target=source), source),
        Stage(
            _SetAside(names, [name for f in typing.schema.features for name in columns_of(f)]), typing.schema
        ),
        mapping,
        Stage(_TakeBack(names), mapping.schema),
    ]


@dataclass(frozen=True)
class _SetAside(Step):
    names: Sequence[str]
    staying: Sequence[str]

    def apply(self, rows: Rows) -> Iterator[Rows]:
        rows = with_hidden(rows, {Hidden(_PURPOSE, name): rows.columns[name] for name in self.names})
        yield dataclasses.replace(rows, columns={name: rows.columns[name] for name in self.staying})


@dataclass(frozen=True)
class _TakeBack(Step):
    names: Sequence[str]

    def apply(self, rows: Rows) -> Iterator[Rows]:
        yield rows.with_columns({name: rows.hidden[Hidden(_PURPOSE, name)] for name in self.names})
