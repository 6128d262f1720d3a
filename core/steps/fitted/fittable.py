"""The bases of the steps whose fit is stored with the dataset, for another run or a server to apply."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol

import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base.options import NAMES, TEXT, option
from shardwright.dataset import layout
from shardwright.dataset.manifest import Basis, JobRecord
from shardwright.schema.conform.casts import convert_column, shown
from shardwright.schema.model import Feature, Schema
from shardwright.splits.expression import ALL
from shardwright.steps.features import columns_of, why_text
from shardwright.steps.fitted.stored_fit import Figures, StoredFit
from shardwright.steps.nodes import (
    REQUIRED,
    Context,
    Declared,
    Effects,
    Fit,
    JobStep,
    Keeper,
    Node,
    Operator,
    Summarizer,
    Task,
)
from shardwright.steps.protocols import Step
from shardwright.table.arrays import LIST_TYPES, to_mask, with_scalars, without
from shardwright.table.rows import Fault, Rows

TOKENS = ("string", "bytes", "int64")
NUMBERS = ("int64", "float32", "float64", "bool")


class Fittable(JobStep):
    grow: bool = False  # Whether it adds to an earlier fit what it learns from the rows.

    @property
    def needs_fitting(self) -> bool:
        """False where the settings leave nothing to learn from the rows."""
        return True

    @property
    def why_unstorable(self) -> str | None:
        return None

    def computation_of(self, column: str) -> str | None:
        return f"{self.name} {sorted(self.lasting_settings(self.fit_settings()).items())}"

    def lasting_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Those of a fit's settings that must stay as they are while it is in use."""
        return settings

    def fit_path(self, nth: int) -> str:
        return layout.fit_path(self.name, nth, self.effects.is_own)

    def fit_settings(self) -> dict[str, Any]:
        """Those that its fit depends on."""
        raise NotImplementedError

    def bind_fit(self, fit: StoredFit, context: Context) -> "FitStep":
        raise NotImplementedError

    def bind_earlier(self, fit: StoredFit, earlier: "WithFit", context: Context) -> Operator:
        """As `bind_fit`, for the fit of another run, which may lack a column or may grow."""
        return self.bind_fit(fit, context)


@dataclass(frozen=True)
class FitStep(Step):
    """The operator that applies a fit."""

    owner: Fittable
    fit: StoredFit
    nth: int

    @property
    def path(self) -> str:
        return self.owner.fit_path(self.nth)

    def files(self) -> Mapping[str, bytes]:
        return self.fit.files(self.path)


@dataclass(frozen=True)
class WithFit(JobStep):
    """A step with the fit of an earlier run, or with the folder in which it is to pin its own."""

    step: Fittable
    fit: StoredFit | None = None
    origin: str | None = None  # Where the fit was read from.
    pin: str | None = None  # The folder in which a dated job keeps its fit.
    day: str | None = None  # The name under which it may write there. A trial has none.
    used: StoredFit | None = None  # Of a fit that grows, what an earlier run of this day used.
    basis: Mapping[str, Basis] = field(default_factory=dict)
    job: JobRecord | None = None  # The one whose dataset gave the fit, and gives its schema too.

    @property
    def name(self) -> str:
        return self.step.name

    @property
    def effects(self) -> Effects:
        return self.step.effects

    @property
    def grows(self) -> bool:
        return self.step.grow and self.origin is not None  # A server's fit has no origin.

    def computation_of(self, column: str) -> str | None:
        return self.step.computation_of(column)

    @property
    def how_to_refit(self) -> str:
        return "delete that folder to fit anew" if self.pin else "leave out --fitted to fit anew"

    def settings(self) -> Any:
        settings = self.step.settings()
        if self.fit is None or self.pin:  # Or else the day that made the pin would no longer be up to date.
            return settings
        named = settings if isinstance(settings, dict) else {"settings": settings}
        return named | {"fitted": self.fit.checksum}

    def schema(self, schema: Schema) -> Schema:
        return self.step.schema(schema)

    def nodes(self, task: Task) -> Sequence[Node]:
        return super().nodes(task) if self.fit and not self.grows else self.step.nodes(task)

    def bind(self, context: Context) -> Operator:
        return self.step.bind_earlier(self.fit, self, context) if self.fit else self.step.bind(context)


class Change(Protocol):
    """What becomes of the values of a column. The two methods must agree to the last bit."""

    def many(self, values: pa.Array) -> pa.Array: ...

    def one(self, value: Any) -> Any:
        """For a single request, where each call into Arrow would cost more than all the work."""


@dataclass(frozen=True)
class Columnwise(Declared, Fittable):
    columns: Sequence[str] = option(NAMES, REQUIRED, "The columns, as names or globs.")

    takes: ClassVar[tuple[str, ...]]
    gives: ClassVar[str]
    takes_infinity: ClassVar[bool] = True

    def changes(self, fit: StoredFit) -> Mapping[str, Change]:
        raise NotImplementedError

    def given_figures(self) -> Figures | None:
        """The figures of every column, where the settings leave nothing to fit."""
        return None

    def count(self, rows: Rows, keys: Mapping[str, str]) -> None:
        """Adds what `remarks` needs to the counts of rows that it has just encoded."""

    def remarks(self, figures: Mapping[str, Figures], counts: Mapping[str, int]) -> Sequence[str]:
        return ()

    @classmethod
    def from_stored(cls, settings: Any, nth: int, read: Callable[[str], bytes]) -> WithFit:
        step = cls.from_settings({name: value for name, value in settings.items() if name != "fitted"})
        return WithFit(step, StoredFit.parse(read(step.fit_path(nth)), step.fit_path(nth), read))

    @property
    def effects(self) -> Effects:
        # Text is refused in place of numbers, but a look at it finds the cell to blame.
        by_value = self.columns if self.takes == NUMBERS else ()
        return Effects(changes={each: (each,) for each in self.columns}, by_value=by_value, is_encoding=True)

    @property
    def needs_fitting(self) -> bool:
        return self.given_figures() is None

    def fit_settings(self) -> dict[str, Any]:
        return {name: v for name, v in self.recipe().items() if name not in ("columns", "fit_on", "grow")}

    def schema(self, schema: Schema) -> Schema:
        def encoded(old: Feature) -> Feature:
            new = Feature(old.name, self.gives, old.shape, parallel_to=old.parallel_to)
            weights = old.weight_separator
            return replace(new, separator=old.separator, weight_separator=weights) if weights else new

        changed = {feature.name: encoded(feature) for feature in self._chosen(schema)}
        return replace(schema, features=tuple(changed.get(f.name, f) for f in schema.features))

    def bind(self, context: Context) -> Operator:
        figures = dict.fromkeys(self.keys(context.schema), self.given_figures() or {})
        return self.bind_fit(StoredFit({}, figures), context)

    def bind_earlier(self, fit: StoredFit, earlier: WithFit, context: Context) -> Operator:
        keys = self.keys(context.schema)
        if lacking := [name for name in keys if name not in fit.columns]:
            fix = f"Leave it out of `columns`, or {earlier.how_to_refit}. No dropped column's fit is stored."
            raise self.error(f"the fit in {earlier.origin} has no column {lacking[0]!r}. {fix}")
        return self.bind_fit(fit, context)

    def bind_fit(self, fit: StoredFit, context: Context) -> "Encoding":
        keys = self.keys(context.schema)
        chosen = () if context.schema.is_literal else self._chosen(context.schema)
        floats = tuple(feature for feature in chosen if feature.type in ("float32", "float64"))
        return Encoding(self, fit, context.nth, keys, self.changes(fit), floats)

    def keys(self, schema: Schema) -> dict[str, str]:
        """For each of its features, the column that holds the values."""
        return {feature.name: columns_of(feature)[0] for feature in self._chosen(schema)}

    def _chosen(self, schema: Schema) -> list[Feature]:
        features = self.features(self.columns, schema)
        for feature in features:
            if feature.type not in self.takes or (feature.weight_separator and self.takes != TOKENS):
                found = "has weights" if feature.type in self.takes else f"is {feature.type}"
                raise self.error(
                    f"the column {feature.name!r} {found}, and the step takes {', '.join(self.takes)}. Leave "
                    f"it out of `columns`, or declare its type in the schema.{why_text(feature)}"
                )
        return features


@dataclass(frozen=True)
class Encoding(FitStep):
    owner: Columnwise
    keys: Mapping[str, str]
    changes: Mapping[str, Change]
    floats: tuple[Feature, ...] = ()  # Those of its features that may hold NaN or infinity.

    def files(self) -> Mapping[str, bytes]:
        return self.fit.only(self.keys).files(self.path)  # An earlier fit may have more columns.

    def apply(self, rows: Rows) -> Iterator[Rows]:
        for feature in self.floats:
            if pc.is_finite(scalars_of(rows.columns[feature.name])).false_count:
                rows = self._with_gaps(rows, feature)
        made = {key: with_scalars(rows.columns[key], self.changes[n].many) for n, key in self.keys.items()}
        rows = rows.with_columns(made)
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

    def nodes(self, task: Task) -> Sequence[Node]:
        return [Fit((task,))] if self.needs_fitting else super().nodes(task)

    def bind(self, context: Context) -> Operator:
        return ColumnSummarizer(self, context) if self.needs_fitting else super().bind(context)


class ColumnSummarizer(Summarizer[dict[Any, Any]]):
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
        return self.step.bind_fit(StoredFit(self.step.fit_settings(), figures), self.context)


def scalars_of(column: pa.Array) -> pa.Array:
    return scalars_of(column.flatten()) if isinstance(column.type, LIST_TYPES) else column
