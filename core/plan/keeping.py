"""Keeping hidden copies of the columns that a later node must see as they were.

Splits must see the columns that decide them, also where the schema or a step leaves those out. Keys and
orders must see the values that they would see with no fitted step in the chain.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from shardwright.errors import UsageError, suggest
from shardwright.plan.scan import Scan
from shardwright.schema.conform.casts import cast_scalars, without_nan
from shardwright.schema.conform.rows import find_column
from shardwright.schema.model import Feature, Schema
from shardwright.splits.options import SplitOptions
from shardwright.steps.features import columns_of, has_parts, is_single, with_features
from shardwright.steps.keys import key_text
from shardwright.steps.nodes import UNENCODED, Effects, JobStep, PerBatch
from shardwright.steps.patterns import is_picked, is_read, picked_names
from shardwright.steps.splitting import FOR_RULES, Splitter, feature_for, values_for
from shardwright.steps.sql.expression import SqlExpression, effects_of
from shardwright.steps.stage import Stage
from shardwright.table.batches import as_usual
from shardwright.table.rows import SPLIT_INPUT, Hidden, Rows, with_hidden

_FLAG = "--split-where"


def effects_of_rules(options: SplitOptions) -> list[Effects]:
    return [effects_of(condition, _FLAG) for _, condition in options.split_where]


def deciding_columns(options: SplitOptions) -> list[str]:
    return [*options.split_inputs, *sorted(_names_in_rules(options))]


def _names_in_rules(options: SplitOptions) -> set[str]:
    return {name.casefold() for effects in effects_of_rules(options) for name in effects.reads}


class DecidingColumns:
    """Is told of each change of schema in turn, and gives the stages that must come just before it."""

    def __init__(self, options: SplitOptions, columns: Sequence[str]) -> None:
        """`columns` are those that the schema chose from."""
        self._options, self._columns, self._in_rules = options, columns, _names_in_rules(options)
        self._for_keys: list[Feature] = []
        self._for_rules: list[Feature] = []

    def before_schema(self, scan: Scan) -> Scan:
        """The scan of the plan's head, which now reads and keeps what the schema would drop or round."""
        schema, names = scan.schema, self._options.split_inputs
        untyped = self._in_rules - {name.casefold() for f in schema.features for name in columns_of(f)}
        lost = [name for name in self._columns if name.casefold() in untyped]
        self._for_rules += (Feature(name, "string", meaning=scan.meanings.get(name)) for name in lost)
        keys = [name for name in names if not (f := feature_for(name, schema)) or f.type.startswith("float")]
        keeping = Stage(PerBatch(keep_as_read, keys, lost), Schema(()))
        nodes = ((keeping, *stages) if stages and stages[0].is_typing else stages for stages in scan.nodes)
        if scan.reading and scan.origin and scan.origin.map_input is None:
            scan = replace(scan, reading=replace(scan.reading, also=(*names, *lost)))
        return replace(scan, nodes=tuple(nodes))

    def before_step(self, before: Schema, after: Schema) -> list[Stage]:
        names = self._options.split_inputs
        keys = {n: f for n in names if (f := feature_for(n, before)) and not feature_for(n, after)}
        staying = {feature.name for feature in after.features}
        gone = (feature for feature in before.features if feature.name not in staying)
        lost = [f for f in gone if any(name.casefold() in self._in_rules for name in columns_of(f))]
        self._for_keys += keys.values()
        self._for_rules += lost
        keeping = [Stage(PerBatch(_keep_keys, before, list(keys)), before)] if keys else []
        return keeping + _keeping(before, FOR_RULES, lost)

    def splitter(self, schema: Schema) -> Splitter:
        """For rows of this schema. Raises UsageError where a column that decides is not there."""
        options, known = self._options, with_features(Schema(()), *self._for_rules, *schema.features)
        check_split_inputs(options, Schema((*schema.features, *self._for_keys)), self._columns)
        rules = [(name, SqlExpression(sql, known, _FLAG).as_condition()) for name, sql in options.split_where]
        return Splitter(options, schema, rules)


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
                    keeping.append(had[name])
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
        return _keeping(before, UNENCODED, keeping)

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


def check_split_inputs(options: SplitOptions, schema: Schema, columns: Iterable[str]) -> None:
    known = list(dict.fromkeys([*(feature.name for feature in schema.features), *columns]))
    flags = {options.split_column: "--split-column", options.stratify: "--stratify"}
    for name in options.split_inputs:
        flag = flags.get(name, "--split-key")
        if name.casefold() not in {each.casefold() for each in known}:
            raise UsageError(f"{flag}: there is no column {name!r}. {suggest(name, known, 'columns')}")
        feature = feature_for(name, schema)
        if feature and not is_single(feature):
            raise UsageError(f"{flag}: {name!r} holds more than one value in a row. Choose another column.")
        if options.split_hash == "tfx" and (feature is None or feature.type.startswith("float")):
            raise UsageError(f"--split-hash tfx: {name!r} must be an integer or text feature, as in TFX.")


def keep_as_read(rows: Rows, keys: Sequence[str], for_rules: Sequence[str] = ()) -> Rows:
    """Hides copies of columns that have no type yet, as text, since the schema may drop or round them."""
    kept = {Hidden(SPLIT_INPUT, name): _as_key(rows, name) for name in keys}
    return with_hidden(rows, kept | {Hidden(FOR_RULES, name): _as_text(rows, name) for name in for_rules})


def _keeping(schema: Schema, purpose: str, features: Sequence[Feature]) -> list[Stage]:
    names = [Hidden(purpose, name) for feature in features for name in columns_of(feature)]
    return [Stage(PerBatch(_keep, names), schema)] if names else []


def _keep(rows: Rows, names: Sequence[Hidden]) -> Rows:
    return with_hidden(rows, {name: rows.columns[name.column] for name in names})


def _keep_keys(rows: Rows, schema: Schema, keys: Sequence[str]) -> Rows:
    return with_hidden(rows, {Hidden(SPLIT_INPUT, name): values_for(rows, name, schema) for name in keys})


def _as_key(rows: Rows, name: str) -> pa.Array:
    column = find_column(rows, name)
    values = pa.nulls(len(rows), pa.binary()) if column is None else rows.columns[column]
    return key_text(pc.utf8_trim_whitespace(values.cast(pa.string())) if column in rows.cells else values)


def _as_text(rows: Rows, name: str) -> pa.Array:
    if (column := find_column(rows, name)) is None:
        return pa.nulls(len(rows), pa.string())
    if getattr(rows.columns[column].type, "ordered", False):
        return rows.columns[column]  # It keeps the order of its categories.
    text, _ = cast_scalars(without_nan(rows.columns[column]), Feature(name, "string"), rows.notices)
    return pc.utf8_trim_whitespace(as_usual(text)) if column in rows.cells else as_usual(text)
