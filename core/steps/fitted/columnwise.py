"""The base of the steps that change each value of some columns by figures, which the dataset stores."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base.options import NAMES, TEXT, option
from shardwright.schema.conform.casts import convert_column, shown
from shardwright.schema.model import Feature, Schema
from shardwright.splits.expression import ALL
from shardwright.steps.declared import REQUIRED, Declared
from shardwright.steps.features import columns_of, why_text
from shardwright.steps.fitted.fittable import FitStep, Fittable, WithFit
from shardwright.steps.fitted.stored_fit import Figures, StoredFit
from shardwright.steps.nodes import Context, Effects, Fit, Keeper, Node, Operator, Summarizer, Task
from shardwright.table.arrays import LIST_TYPES, to_mask, with_scalars, without
from shardwright.table.rows import Fault, Rows

TOKENS = ("string", "bytes", "int64")
NUMBERS = ("int64", "float32", "float64", "bool")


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
