"""Reading a request by the rules of the job's own input, and the short way for a single one.

That takes plain Python values straight through the steps that change them. Each call into Arrow costs
microseconds, which for one row of forty columns add up to milliseconds.
"""

import array
import fnmatch
import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base.options import number_or_nan
from shardwright.dataset.manifest import InputRules
from shardwright.errors import DataError
from shardwright.schema.conform.casts import convert_column
from shardwright.schema.conform.rows import find_column
from shardwright.schema.conform.stored import overflows
from shardwright.schema.model import TEMPORAL, Feature, Schema
from shardwright.steps.features import as_float64
from shardwright.steps.fitted.fittable import Columnwise, Encoding, WithFit
from shardwright.steps.nodes import Context, JobStep
from shardwright.steps.patterns import is_picked
from shardwright.steps.rowwise import Drop, Select
from shardwright.steps.stage import Conform, Stage
from shardwright.table import VARIABLE
from shardwright.table.arrays import decoded, kind_of, to_mask, value_types, with_scalars, without
from shardwright.table.nested.flatten import rows_from_dicts
from shardwright.table.nested.names import json_column
from shardwright.table.rows import Rows


@dataclass(frozen=True)
class ReadRequests(Conform):
    rules: InputRules = field(default_factory=InputRules)
    needs_given: tuple[str, ...] = ()  # The columns that the job took from other rows.
    by_value: frozenset[str] = frozenset()  # The texts of which only the value that they spell matters.

    @functools.cached_property
    def gaps(self) -> frozenset[str | float]:
        """The values that were missing in the input. A marker such as -999 may come as a number."""
        texts = [*self.rules.missing, *[""] * bool(self.rules.cells)]
        return frozenset([*texts, *(number for number in map(number_or_nan, texts) if number == number)])

    def cleaned(self, raw: Mapping[str, Any]) -> Mapping[str, Any]:
        """What `apply` does to single values, for a request that takes the short way."""
        if self.rules.trims:
            raw = {name: value.strip(" \t") if type(value) is str else value for name, value in raw.items()}
        if not (gaps := self.gaps):
            return raw
        return {name: None if type(v) in (str, int, float) and v in gaps else v for name, v in raw.items()}

    def apply(self, rows: Rows) -> Iterator[Rows]:
        columns = {name: self._with_gaps(column) for name, column in rows.columns.items()}
        for padded in filter(None, (find_column(rows, each) for each in self.rules.padded)):
            columns[padded] = with_scalars(columns[padded], _unpadded)
        for text in {f.source for f in self.target.features if f.type == "string"} & {*self.target.whole}:
            if json_column(text) in columns:  # The job read JSON text, and the request has the value itself.
                columns[text] = columns.pop(json_column(text))
        style, texts = self.rules.cells, (name for name in columns if kind_of(columns[name].type) == "string")
        rows = replace(rows, columns=columns, cells=dict.fromkeys(texts, style) if style else {})
        for feature in self.target.features:
            if feature.type == "string" and feature.name not in self.by_value and not self.target.is_literal:
                _refuse_times(feature, columns.get(find_column(rows, feature.source) or ""))
            if is_narrow(feature) and (name := find_column(rows, feature.source)):
                typed, faults = convert_column(columns[name], rows.cells.get(name), feature, rows.notices)
                if not (faults or overflows(typed)):  # Or else the schema finds them again.
                    columns[name] = with_scalars(typed, lambda values: values.cast(pa.float32()))
                    rows.cells.pop(name, None)
        return super().apply(rows)

    def _with_gaps(self, column: pa.Array) -> pa.Array:
        kind = kind_of(column.type)
        if kind == "string":
            column = decoded(column).cast(pa.string())
            column = pc.ascii_trim(column, " \t") if self.rules.trims else column
        gaps = [gap for gap in self.gaps if isinstance(gap, str) == (kind == "string")]
        if not gaps or kind not in ("string", "int64", "float32"):
            return column
        compared = column if kind == "string" else decoded(column).cast(pa.float64(), safe=False)
        return without(column, to_mask(pc.is_in(compared, pa.array(gaps))))


def _unpadded(values: pa.Array) -> pa.Array:
    return pc.ascii_rtrim(decoded(values), " ") if kind_of(values.type) == "string" else values


def _refuse_times(feature: Feature, given: pa.Array | None) -> None:
    """A time has many spellings, and the dataset does not record which one its input had."""
    if given is None or given.null_count == len(given):
        return
    if kind := next((kind for kind, _ in value_types(given.type) if kind in TEMPORAL), None):
        raise DataError(
            f"The job read {feature.source!r} as text, and the request has a {kind}. Give the text as the "
            f"input spells it, or declare the column as {kind} in the schema and convert again."
        )


def used_only_by_value(stages: Sequence[Stage]) -> frozenset[str]:
    """The request's columns that are not kept, and that steps take only for the values that they spell."""
    effects = [stage.step.effects for stage in stages[1:] if stage.step]
    if len(effects) < len(stages) - 1 or any(each.is_own for each in effects):
        return frozenset()
    as_text = [name for each in effects for name in Counter(each.inputs) - Counter(each.by_value)]
    as_text += [feature.name for feature in stages[-1].schema.features]
    return frozenset(f.name for f in stages[0].schema.features if not is_picked(f.name, as_text))


class NotPlainError(Exception):
    """A value cannot take the short way, so the request goes through the whole schema."""


def is_narrow(feature: Feature) -> bool:
    """Whether the input held it as float32, to which a request's value is then rounded too."""
    return feature.meaning is not None and feature.meaning.type == "float32"


def root_of(name: Any) -> str:
    """What all spellings of a column, and of its parts, have in common."""
    return str(name).casefold().partition("/")[0]


def is_among(name: str, patterns: Sequence[str]) -> bool:
    """Whether a step that needs these may read the column. In doubt it does."""
    root = root_of(name)
    return any(root == pattern or fnmatch.fnmatchcase(root, pattern) for pattern in map(root_of, patterns))


def used_by(step: JobStep) -> list[str]:
    return [*step.effects.inputs, *step.effects.changes]


def is_columnwise(step: JobStep) -> bool:
    return isinstance(step, WithFit) and isinstance(step.step, Columnwise)


def within(step: JobStep, schema: Schema) -> JobStep:
    """A fitted step for just those of its columns that the schema has."""
    if not (isinstance(step, WithFit) and isinstance(step.step, Columnwise) and step.fit):
        return step
    there = tuple(feature.name for feature in schema.features if feature.name in step.fit.columns)
    return replace(step, step=replace(step.step, columns=there))


def _is_real(value: Any) -> bool:
    return (type(value) is float and abs(value) < 3e38) or (type(value) is int and abs(value) < 2**24)


def _as_float32(value: float) -> float:
    return array.array("f", [value])[0]


def _is_text(value: Any) -> bool:
    return type(value) is str and (value.isascii() or value.encode(errors="ignore").decode() == value)


# For each type, whether the schema would leave a value as it is, and how that is stored.
_PLAIN: dict[str, tuple[Callable[[Any], bool], Callable[[Any], Any]]] = {
    "int64": (lambda value: type(value) is int and -(2**63) <= value < 2**63, int),
    "float32": (_is_real, _as_float32),
    "float64": (_is_real, float),
    "bool": (lambda value: type(value) is bool, int),
    "string": (_is_text, str),
    "bytes": (lambda value: type(value) is bytes, bytes),
}


# Text that spells a number in the same way in every file whose decimal mark is a point.
_INTEGER, _DECIMAL = re.compile(r"-?[0-9]{1,18}"), re.compile(r"-?[0-9]{1,15}(\.[0-9]{1,20})?")


class Route(NamedTuple):
    feature: Feature
    reading: ReadRequests  # Of this feature alone.
    is_plain: Callable[[Any], bool]
    changes: list[Callable[[Any], Any]]
    read: Callable[[Any], Any] | None  # What a plain value is to the steps, if not itself.

    def follow(self, raw: Mapping[str, Any]) -> Any:
        value = raw.get(self.feature.source)
        if not self._is_typed(value) and not self._is_typed(value := self._simplified(value)):
            value = self._conformed(raw.get(self.feature.source))
        elif self.read and value is not None:
            value = list(map(self.read, value)) if self.feature.shape else self.read(value)
        if value is None:
            return None
        return list(map(self._changed, value)) if self.feature.shape else self._changed(value)

    def _is_typed(self, value: Any) -> bool:
        if value is None:
            return self.feature.default is None
        if self.feature.shape:
            return type(value) is list and all(map(self.is_plain, value))
        return self.is_plain(value)

    def _simplified(self, value: Any) -> Any:
        """As plain Python, for the commonest values of a file's text and of a DataFrame."""
        kind, style = self.feature.type, self.reading.rules.cells
        if type(value) is float and not self.reading.target.is_literal:
            is_whole = kind == "int64" and value.is_integer()
            return None if math.isnan(value) else int(value) if is_whole else value
        if type(value) is str and (style is None or style.decimal == "."):
            if kind == "int64" and _INTEGER.fullmatch(value):
                return int(value)
            if kind in ("float32", "float64") and _DECIMAL.fullmatch(value):
                return float(value)
        return value

    def _conformed(self, value: Any) -> Any:
        rows = rows_from_dicts([{self.feature.source: value}])
        if list(rows.columns) == [self.feature.source]:
            (rows,) = self.reading.apply(rows)
            if not rows.rejected:
                value = rows.columns[self.feature.name][0].as_py()
                if value is None or self._is_typed(value):
                    return value
        raise NotPlainError

    def _changed(self, value: Any) -> Any:
        for change in self.changes:
            value = change(value)
        return value


def divided(stages: Sequence[Stage]) -> tuple[dict[str, Route], list[Stage]]:
    """The routes of the columns that can go the short way, and the stages for any others."""
    source, steps = stages[0].schema, [stage.step for stage in stages[1:] if stage.step]
    if len(steps) < len(stages) - 1 or any(step.effects.is_own for step in steps):
        return {}, []
    encodings = [stage.operator for stage in stages if isinstance(stage.operator, Encoding)]
    needed = [pattern for step in steps if not is_columnwise(step) for pattern in used_by(step)]
    final = {feature.name: feature for feature in stages[-1].schema.features}
    routes, reading = {}, cast(ReadRequests, stages[0].operator)
    for feature in source.features:
        is_flat = feature.shape in ((), (VARIABLE,)) and feature.weight_separator is None
        is_plain = is_flat and feature.type in _PLAIN and "/" not in feature.source
        if is_plain and feature.source not in reading.rules.padded and not is_among(feature.name, needed):
            changes = [each.changes[feature.name].one for each in encodings if feature.name in each.keys]
            store = _PLAIN[final.get(feature.name, feature).type][1]
            alone, read = _for(reading, [feature]), _as_float32 if is_narrow(feature) else None
            routes[feature.name] = Route(feature, alone, _PLAIN[feature.type][0], [*changes, store], read)
    if final.keys() <= routes.keys():
        return routes, []
    rest = tuple(feature for feature in source.features if feature.name not in routes)
    if not rest:  # A step makes a column out of nothing.
        return {}, []
    long_way = [Stage(own := _for(reading, rest), own.target)]
    for step in (step for step in steps if not isinstance(step, Select | Drop)):
        schema = long_way[-1].schema
        long_way.append(Stage.of(within(step, schema), Context(schema)))
    return routes, widened(long_way, stages[-1].schema)


def _for(reading: ReadRequests, features: Sequence[Feature]) -> ReadRequests:
    return replace(reading, target=replace(reading.target, features=tuple(features)))


def widened(stages: Sequence[Stage], stored: Schema) -> list[Stage]:
    """Gives the last stage the dataset's float64 columns, which only the job's own rows could show."""
    wide = [feature.name for feature in stored.features if feature.type == "float64"]
    return [*stages[:-1], replace(stages[-1], schema=as_float64(stages[-1].schema, wide))]
