"""The bases of the steps whose fit is stored with the dataset, for another run or a server to apply."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Self

import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base.options import NAMES, TEXT, option
from shardwright.dataset import layout
from shardwright.dataset.manifest import Basis, JobRecord
from shardwright.errors import excerpt
from shardwright.schema.conform.casts import convert_column
from shardwright.schema.model import Feature, Schema
from shardwright.splits.expression import ALL
from shardwright.steps.features import columns_of
from shardwright.steps.fitted.stored_fit import Figures, StoredFit
from shardwright.steps.nodes import (
    REQUIRED,
    Context,
    Declared,
    Effects,
    Fit,
    JobStep,
    Keeper,
    Map,
    Node,
    Operator,
    Summarizer,
    Task,
)
from shardwright.steps.protocols import Step
from shardwright.table.arrays import LIST_TYPES, to_mask, with_scalars, without
from shardwright.table.rows import Fault, Rows, shown

TOKENS = ("string", "bytes", "int64")
NUMBERS = ("int64", "float32", "float64", "bool")


@dataclass(frozen=True)
class Earlier:
    """The fit of an earlier run that a step is to use, or the folder in which it is to pin its own."""

    fit: StoredFit | None = None
    origin: str | None = None  # Where the fit was read from. A server's has none.
    pin: str | None = None  # The folder in which a dated job keeps its fit.
    day: str | None = None  # The name under which it may write there. A trial has none.
    used: StoredFit | None = None  # Of a fit that grows, what an earlier run of this day used.
    basis: Mapping[str, Basis] = field(default_factory=dict)
    job: JobRecord | None = None  # The one whose dataset gave the fit, and gives its schema too.

    @property
    def how_to_refit(self) -> str:
        return "delete that folder to fit anew" if self.pin else "leave out --fitted to fit anew"


class Fittable(JobStep):
    grow: bool = False  # Whether it adds to an earlier fit what it learns from the rows.
    why_unstorable: str | None = None
    earlier = Earlier()  # It is no setting, so `dataclasses.replace` forgets it.

    def with_earlier(self, **changes: Any) -> Self:
        changed = copy.copy(self)
        vars(changed)["earlier"] = replace(self.earlier, **changes)
        return changed

    def from_stored(self, nth: int, read: Callable[[str], bytes]) -> Self:
        return self.with_earlier(fit=StoredFit.parse(read(self.fit_path(nth)), self.fit_path(nth), read))

    def given_figures(self) -> Figures | None:
        """The figures of every column, where the settings leave nothing to fit."""
        return None

    @property
    def needs_fitting(self) -> bool:
        return self.given_figures() is None

    @property
    def is_fitting(self) -> bool:
        """Whether it learns from this run's rows."""
        if self.earlier.fit:
            return self.grow and self.earlier.origin is not None
        return self.needs_fitting

    def nodes(self, task: Task) -> Sequence[Node]:
        return [Fit((task,)) if self.is_fitting else Map((task,))]

    def settings(self) -> Any:
        settings, fit = super().settings(), self.earlier.fit
        if fit is None or self.earlier.pin:  # Or else the day that made the pin would be out of date.
            return settings
        named = settings if isinstance(settings, dict) else {"settings": settings}
        return named | {"fitted": fit.checksum}

    def fit_settings(self) -> dict[str, Any]:
        """Those that its fit depends on."""
        raise NotImplementedError

    def lasting_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Those of a fit's settings that must stay as they are while it is in use."""
        return settings

    def computation_of(self, column: str) -> str | None:
        return f"{self.name} {sorted(self.lasting_settings(self.fit_settings()).items())}"

    def fit_path(self, nth: int) -> str:
        return layout.fit_path(self.name, nth, self.effects.is_own)


class FitStep(Step):
    """The operator that applies a fit, which it stores at `path`."""

    def __init__(self, owner: Fittable, fit: StoredFit, context: Context) -> None:
        self.owner, self.fit, self.path = owner, fit, owner.fit_path(context.nth)


@dataclass(frozen=True)
class Columnwise(Fittable, Declared):
    """Changes each value of some columns by their figures. `many` and `one` must agree to the last bit."""

    columns: Sequence[str] = option(NAMES, REQUIRED, "The columns, as names or globs.")

    takes: ClassVar[tuple[str, ...]]
    gives: ClassVar[str]
    takes_infinity: ClassVar[bool] = True

    def prepared(self, fit: StoredFit) -> Mapping[str, Any]:
        """For each column, the figures in the form that `many` and `one` take."""
        return fit.columns

    def many(self, figures: Any, values: pa.Array) -> pa.Array:
        raise NotImplementedError

    def one(self, figures: Any, value: Any) -> Any:
        """For a single request, where each call into Arrow would cost more than all the work."""
        raise NotImplementedError

    def count(self, rows: Rows, keys: Mapping[str, str]) -> None:
        """Adds what `remarks` needs to the counts of rows that it has just encoded."""

    def remarks(self, figures: Mapping[str, Figures], counts: Mapping[str, int]) -> Sequence[str]:
        return ()

    @property
    def effects(self) -> Effects:
        # Text is refused in place of numbers, but a look at it finds the cell to blame.
        by_value = self.columns if self.takes == NUMBERS else ()
        return Effects(changes={each: (each,) for each in self.columns}, by_value=by_value, is_encoding=True)

    def fit_settings(self) -> dict[str, Any]:
        return {name: v for name, v in self.recipe().items() if name not in ("columns", "fit_on", "grow")}

    def schema(self, schema: Schema) -> Schema:
        def encoded(old: Feature) -> Feature:
            new = Feature(old.name, self.gives, old.shape, parallel_to=old.parallel_to)
            weights = old.weight_separator
            return replace(new, separator=old.separator, weight_separator=weights) if weights else new

        changed = {feature.name: encoded(feature) for feature in self.chosen(schema)}
        return replace(schema, features=tuple(changed.get(f.name, f) for f in schema.features))

    def bind(self, context: Context) -> Operator:
        keys, earlier = self.keys(context.schema), self.earlier
        fit = earlier.fit or StoredFit({}, dict.fromkeys(keys, self.given_figures() or {}))
        if lacking := [name for name in keys if name not in fit.columns]:
            fix = f"Leave it out of `columns`, or {earlier.how_to_refit}. No dropped column's fit is stored."
            raise self.error(f"the fit in {earlier.origin} has no column {lacking[0]!r}. {fix}")
        return Encoding(self, fit, context)

    def keys(self, schema: Schema) -> dict[str, str]:
        """For each of its features, the column that holds the values."""
        return {feature.name: columns_of(feature)[0] for feature in self.chosen(schema)}

    def chosen(self, schema: Schema) -> list[Feature]:
        features = self.features(self.columns, schema)
        for feature in features:
            if feature.type not in self.takes or (feature.weight_separator and self.takes != TOKENS):
                found = "has weights" if feature.type in self.takes else f"is {feature.type}"
                problem = f"the column {feature.name!r} {found}, and the step takes {', '.join(self.takes)}."
                fix = "Leave it out of `columns`, or declare its type in the schema."
                if stray := feature.meaning and feature.meaning.stray:
                    fix += f" The column {feature.name!r} is text because of cells such as {excerpt(stray)}."
                    fix += " Correct them, or list them in --missing."
                raise self.error(f"{problem} {fix}")
        return features


class Encoding(FitStep):
    owner: Columnwise

    def __init__(self, owner: Columnwise, fit: StoredFit, context: Context) -> None:
        super().__init__(owner, fit, context)
        self.keys, self.figures = owner.keys(context.schema), owner.prepared(fit)
        chosen = () if context.schema.is_literal else owner.chosen(context.schema)
        self.floats = [f for f in chosen if f.type in ("float32", "float64")]  # May hold NaN or infinity.

    def files(self) -> Mapping[str, bytes]:
        return self.fit.only(self.keys).files(self.path)  # An earlier fit may have more columns.

    def apply(self, rows: Rows) -> Iterator[Rows]:
        for feature in self.floats:
            if pc.is_finite(scalars_of(rows.columns[feature.name])).false_count:
                rows = self._with_gaps(rows, feature)
        changes = {key: partial(self.owner.many, self.figures[name]) for name, key in self.keys.items()}
        rows = rows.with_columns({key: with_scalars(rows.columns[key], changes[key]) for key in changes})
        self.owner.count(rows, self.keys)
        yield rows

    def _with_gaps(self, rows: Rows, feature: Feature) -> Rows:
        """A value that the step cannot change is missing. In a list, the rules for a null item then apply."""

        def usable(values: pa.Array) -> pa.Array:
            unusable = pc.is_nan(values) if self.owner.takes_infinity else pc.invert(pc.is_finite(values))
            return without(values, to_mask(unusable))

        given = rows.columns[feature.name]
        column, faults = convert_column(with_scalars(given, usable), None, feature, rows.notices)
        reason = f"the list holds NaN or infinity, which {self.owner.name} cannot change"
        fix = "In the schema, give the feature an `item_default`, or `drop_null_items: true`."
        faults = {row: Fault(reason, feature.name, shown(given, row), fix) for row in faults}
        return rows.with_columns({feature.name: column}).reject(faults)

    def remarks(self, counts: Mapping[str, int]) -> Sequence[str]:
        return self.owner.remarks({name: self.fit.columns[name] for name in self.keys}, counts)


@dataclass(frozen=True)
class Fitted(Columnwise):
    """Learns its figures from one split."""

    fit_on: str = option(TEXT, "train", "The split to fit on, or `all`.")

    def summary_of(self, values: pa.Array, columns: int) -> Any:
        """Summarizes some scalars of one of so many columns. The summary has a method `merge`."""
        raise NotImplementedError

    def figures_of(self, summary: Any) -> Figures:
        raise NotImplementedError

    def bind(self, context: Context) -> Operator:
        return Fitting(self, context) if self.is_fitting else super().bind(context)


class Fitting(Summarizer[dict[Any, Any]]):
    def __init__(self, step: Fitted, context: Context) -> None:
        self.step, self.context, self.keys = step, context, step.keys(context.schema)
        self.columns = list(self.keys.values())
        self.fit_on = None if step.fit_on == ALL else step.fit_on

    def summarize(self, rows: Rows) -> dict[Any, Any]:
        values = {name: scalars_of(rows.columns[key]) for name, key in self.keys.items()}
        return {name: self.step.summary_of(each, len(values)) for name, each in values.items()}

    def merge(self, first: dict[Any, Any], second: dict[Any, Any]) -> dict[Any, Any]:
        return {name: summary.merge(second[name]) for name, summary in first.items()}

    def finish(self, summary: dict[Any, Any], keep: Keeper | None) -> Encoding:
        figures = {name: self.step.figures_of(summary[name]) for name in self.keys}
        return Encoding(self.step, StoredFit(self.step.fit_settings(), figures), self.context)


def scalars_of(column: pa.Array) -> pa.Array:
    return scalars_of(column.flatten()) if isinstance(column.type, LIST_TYPES) else column
