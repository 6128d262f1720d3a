"""Letting keys and orders see the values that they would see with no fitted step in the chain."""

from collections.abc import Sequence

from shardwright.schema.model import Feature, Schema
from shardwright.steps.features import columns_of, has_parts, with_features
from shardwright.steps.nodes import UNENCODED, JobStep, PerBatch
from shardwright.steps.patterns import is_picked, picked_names
from shardwright.steps.stage import Stage
from shardwright.table.rows import Hidden, Rows, with_hidden


class EncodedColumns:
    """Follows a chain step by step.

    A column that is encoded in place keeps its earlier values beside it, if a later step compares it. One
    that is computed from encoded values has no such values, so comparing it is refused.
    """

    def __init__(self) -> None:
        self._encoders: dict[str, str] = {}  # For each column that depends on a fitted step, that step.
        self._originals: dict[str, Feature] = {}
        self._makers: dict[str, str] = {}  # For those of them that another step computed, that step.

    def originals_for(self, step: JobStep, schema: Schema) -> list[Feature]:
        """The features as they were before, for a step that is to compare them or to gather them in lists."""
        for name in _picked(step.effects.compares, schema):
            if name in self._makers:
                fit, maker = self._encoders[name], self._makers[name]
                raise step.refusal(
                    f"it compares {name!r}, which {maker} computes from what {fit} has encoded. A key or an "
                    f"order must not depend on a fit. Move {fit} after {step.name}, or {maker} before {fit}."
                )
        return list(self._originals.values())

    def to_leave_alone(self, step: JobStep, schema: Schema, later: Sequence[JobStep]) -> dict[str, str]:
        """The later keys that a user's step could compute from encoded values, each with the refusal."""
        effects = step.effects
        if not effects.is_own or effects.is_encoding or not (fit := self._fit_behind(effects.inputs)):
            return {}
        return {
            feature.name: (
                f"The step {step.name} changes {feature.name!r}, which {other.name} compares, and may use "
                f"what {fit} has encoded. Move {fit} after {other.name}, or {step.name} before {fit}."
            )
            for other in later
            for feature in schema.features
            if is_picked(feature.name, other.effects.compares) and not has_parts(feature)
        }

    def follow(self, step: JobStep, before: Schema, after: Schema, later: Sequence[JobStep]) -> list[Stage]:
        """Takes note of what the step does. Gives the stages that must come just before it."""
        effects, keeping = step.effects, []
        had, has = ({feature.name: feature for feature in each.features} for each in (before, after))
        if effects.is_encoding:
            compared = [pattern for other in later for pattern in other.effects.compares]
            for name in _picked(list(effects.changes), before):
                if name not in self._encoders and is_picked(name, compared):
                    self._originals[name] = had[name]
                    keeping += columns_of(had[name])
                self._encoders.setdefault(name, step.name)
        elif effects.is_own:
            self._computed(step, list(has.keys() - had.keys()), self._fit_behind(effects.inputs))
        else:
            earlier = dict(self._encoders)  # An expression sees even a column that is replaced as it came.
            for pattern, sources in effects.changes.items():
                fit = self._fit_behind(sources) or self._fit_behind(sources, earlier)
                self._computed(step, picked_names(pattern, after), fit)
        if effects.single is not None and self._originals:
            gathered = step.schema(with_features(before, *self._originals.values()))
            self._originals = {f.name: f for f in gathered.features if f.name in self._originals}
        self._computed(step, list(had.keys() - has.keys()), None)
        return [Stage(PerBatch(_keep_originals, keeping), before)] if keeping else []

    def _fit_behind(self, patterns: Sequence[str], encoders: dict[str, str] | None = None) -> str | None:
        found = (encoders or self._encoders).items()
        return next((fit for name, fit in found if is_read(name, patterns)), None)

    def _computed(self, step: JobStep, names: Sequence[str], fit: str | None) -> None:
        for name in names:
            for known in (self._encoders, self._originals, self._makers):
                known.pop(name, None)
            if fit:
                self._encoders[name], self._makers[name] = fit, step.name


def _picked(patterns: Sequence[str], schema: Schema) -> list[str]:
    return [name for pattern in patterns for name in picked_names(pattern, schema)]


def is_read(name: str, patterns: Sequence[str]) -> bool:
    """SQL names each key of a weighted feature by itself."""
    return is_picked(name, patterns) or any(is_picked(pattern, [name]) for pattern in patterns)


def _keep_originals(rows: Rows, names: Sequence[str]) -> Rows:
    return with_hidden(rows, {Hidden(UNENCODED, name): rows.columns[name] for name in names})
