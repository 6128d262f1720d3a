"""A user's `Step`, `Fitter` or `Regrouper` as a step of the plan. Nothing else looks at a user's object."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, cast

import numpy as np
import pyarrow as pa

from shardwright.base.vectors import Keys
from shardwright.errors import UsageError
from shardwright.schema.model import Schema
from shardwright.splits.expression import ALL
from shardwright.steps.features import held_to
from shardwright.steps.fitted.fittable import FitStep, Fittable
from shardwright.steps.fitted.stored_fit import StoredFit
from shardwright.steps.nodes import Context, Effects, JobStep, Keeper, Operator, Shuffle, Summarizer
from shardwright.steps.protocols import Fitter, Regrouper, Step, name_of
from shardwright.steps.splitting import PARENT, with_families
from shardwright.table.arrays import decoded
from shardwright.table.batches import are_equal
from shardwright.table.rows import Rows, with_hidden


def as_job_step(step: Any) -> JobStep:
    """Its base class says which kind it is. Only one that has none is judged by its methods."""
    if isinstance(step, JobStep):
        return step
    kinds = {Fitter: (OwnFitter, "summarize"), Regrouper: (OwnRegrouper, "groups"), Step: (OwnStep, "apply")}
    found = [adapter for base, (adapter, _) in kinds.items() if base in type(step).__mro__]
    found += [adapter for adapter, method in kinds.values() if callable(getattr(step, method, None))]
    if isinstance(step, type) or not found:
        raise UsageError(f"Expected a step, such as an instance of shardwright.steps.Step, found {step!r}.")
    return found[0](step)


def _call(step: Any, method: str, *arguments: Any) -> Any:
    """Calls a method that has a default, which a step that subclasses nothing may lack."""
    return getattr(type(step), method, getattr(Regrouper, method))(step, *arguments)


def _plain(rows: Rows) -> Rows:
    """Our steps make use of dictionary arrays, which many of Arrow's functions refuse."""
    return replace(rows, columns={name: decoded(each) for name, each in rows.columns.items()})


class OwnStep(JobStep):
    def __init__(self, given: Any) -> None:
        # Its settings are taken now, since running may fill a cache that the default ones would cover.
        self.given, self._settings = given, _call(given, "settings")

    @property
    def name(self) -> str:
        return name_of(self.given)

    @property
    def effects(self) -> Effects:
        needs = tuple(_call(self.given, "needs"))
        return Effects(reads=needs, changes=dict.fromkeys(needs, needs), rows="any", is_own=True)

    def settings(self) -> Any:
        return self._settings

    def schema(self, schema: Schema) -> Schema:
        return cast(Schema, _call(self.given, "schema", schema))

    def bind(self, context: Context) -> Any:
        return _Checked(self.bound(context), self, context)

    def bound(self, context: Context) -> Any:
        return _call(self.given, "bound", context.schema)


class OwnRegrouper(OwnStep):
    node = Shuffle

    @property
    def effects(self) -> Effects:
        key, needs_splits = getattr(self.given, "split_key", ()), getattr(self.given, "needs_splits", False)
        return replace(super().effects, rows="merged", key=tuple(key), needs_splits=needs_splits)

    def bind(self, context: Context) -> Regrouper:
        return _Regrouping(self.bound(context), self, context)


class OwnFitter(Fittable, OwnStep):
    def __init__(self, given: Any) -> None:
        super().__init__(given)
        if not all(callable(getattr(given, f"summary_{way}_json", None)) for way in ("to", "from")):
            self.why_unstorable = (
                f"Add to {type(given).__name__} the methods summary_to_json(summary), which returns plain "
                "data such as lists and numbers, and summary_from_json(data), which gives the summary back."
            )

    @property
    def effects(self) -> Effects:
        return replace(super().effects, is_encoding=True)

    def from_stored(self, nth: int, read: Callable[[str], bytes]) -> Self:
        if self.why_unstorable:
            raise UsageError(f"The step {self.name} is a fitter. Give the step that its `finish` returned.")
        return super().from_stored(nth, read)

    def fit_settings(self) -> dict[str, Any]:
        return {"fitter": json.loads(json.dumps(self._settings))}

    def bind(self, context: Context) -> Operator:
        return _Stored(self, self.earlier.fit, context) if self.earlier.fit else _Fitting(self, context)


class _Checked(Step):
    """Runs a user's step, and holds it to its schema and to what the plan took for granted."""

    def __init__(self, given: Any, step: OwnStep, context: Context) -> None:
        self.given, self.name, self.context = given, step.name, context
        self.target = step.schema(context.schema)

    def apply(self, rows: Rows) -> Iterator[Rows]:
        rows = with_hidden(_plain(rows), {PARENT: pa.array(np.arange(len(rows)))})
        for made in self.given.apply(rows):
            if self.context.keeps_rows and (made.dropped or made.added):
                raise UsageError(self.context.keeps_rows)
            made = held_to(made, self.target.features, self.name)
            if (parents := made.hidden.get(PARENT)) is not None:
                for name, refusal in self.context.keeps_columns.items():
                    before, after = rows.columns[name].take(parents), made.columns.get(name)
                    if after is not None and not are_equal(before, after):
                        raise UsageError(refusal)
            yield with_families(made, rows, self.context.schema)

    def remarks(self, counts: Mapping[str, int]) -> Sequence[str]:
        return list(_call(self.given, "remarks", counts))

    def files(self) -> Mapping[str, bytes]:
        return dict(_call(self.given, "files"))


class _Regrouping(_Checked, Regrouper):
    def __init__(self, regrouper: Any, step: OwnStep, context: Context) -> None:
        super().__init__(regrouper.step, step, context)
        self._regrouper = regrouper

    def groups(self, rows: Rows) -> Keys:
        return np.asarray(self._regrouper.groups(_plain(rows)), np.uint64)

    def thin(self, rows: Rows) -> Rows:
        return cast(Rows, _call(self._regrouper, "thin", _plain(rows)))


class _Fitting(Summarizer[Any]):
    def __init__(self, step: OwnFitter, context: Context) -> None:
        self._step, self._bound, self._context = step, step.bound(context), context
        split = getattr(self._bound, "fit_on", Fitter.fit_on)
        self.fit_on = None if split == ALL else split

    def summarize(self, rows: Rows) -> Any:
        return self._bound.summarize(_plain(rows))

    def merge(self, first: Any, second: Any) -> Any:
        return self._bound.merge(first, second)

    def finish(self, summary: Any, keep: Keeper | None) -> Step:
        if self._step.why_unstorable:
            return _Checked(self._bound.finish(summary), self._step, self._context)
        data = self._bound.summary_to_json(summary)
        try:  # This run works with just what a later one will read back.
            data = json.loads(json.dumps(data, allow_nan=False, sort_keys=True))
        except (TypeError, ValueError) as error:
            problem = f"summary_to_json must return plain data, and no NaN or infinity. {error}."
            raise self._step.refusal(problem) from None
        return _Stored(self._step, StoredFit(self._step.fit_settings(), {}, summary=data), self._context)


class _Stored(_Checked, FitStep):
    def __init__(self, step: OwnFitter, fit: StoredFit, context: Context) -> None:
        fitter = step.bound(context)
        _Checked.__init__(self, fitter.finish(fitter.summary_from_json(fit.summary)), step, context)
        FitStep.__init__(self, step, fit, context)

    def files(self) -> Mapping[str, bytes]:
        return {**super().files(), **self.fit.files(self.path)}
