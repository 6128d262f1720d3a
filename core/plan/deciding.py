"""Keeping the columns that decide a row's split, where the schema or a step leaves them out."""

from collections.abc import Iterable, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from shardwright.errors import UsageError, suggest
from shardwright.schema.conform.casts import cast_scalars, without_nan
from shardwright.schema.conform.rows import find_column
from shardwright.schema.model import Feature, Meaning, Schema
from shardwright.splits.options import SplitOptions
from shardwright.steps.features import columns_of, is_single, with_features
from shardwright.steps.keys import key_text
from shardwright.steps.nodes import Effects, PerBatch
from shardwright.steps.splitting.assign import FOR_RULES, Splitter, feature_for, values_for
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

    @property
    def names(self) -> tuple[str, ...]:
        """Those that must be read, even if the schema has no use for them."""
        return (*self._options.split_inputs, *(feature.name for feature in self._for_rules))

    def before_schema(self, schema: Schema, meanings: Mapping[str, Meaning]) -> Stage:
        untyped = self._in_rules - {name.casefold() for f in schema.features for name in columns_of(f)}
        lost = [name for name in self._columns if name.casefold() in untyped]
        self._for_rules += (Feature(name, "string", meaning=meanings.get(name)) for name in lost)
        features = {name: feature_for(name, schema) for name in self._options.split_inputs}
        keys = [name for name, f in features.items() if f is None or f.type.startswith("float")]
        return Stage(PerBatch(keep_as_read, keys, lost), Schema(()))

    def before_step(self, before: Schema, after: Schema) -> list[Stage]:
        names = self._options.split_inputs
        keys = {n: f for n in names if (f := feature_for(n, before)) and not feature_for(n, after)}
        staying = {feature.name for feature in after.features}
        gone = (feature for feature in before.features if feature.name not in staying)
        lost = [f for f in gone if any(name.casefold() in self._in_rules for name in columns_of(f))]
        self._for_keys += keys.values()
        self._for_rules += lost
        return [Stage(PerBatch(_keep_typed, before, list(keys), lost), before)] if keys or lost else []

    def splitter(self, schema: Schema) -> Splitter:
        """For rows of this schema. Raises UsageError where a column that decides is not there."""
        options, known = self._options, with_features(Schema(()), *self._for_rules, *schema.features)
        check_split_inputs(options, Schema((*schema.features, *self._for_keys)), self._columns)
        rules = [(name, SqlExpression(sql, known, _FLAG).as_condition()) for name, sql in options.split_where]
        return Splitter(options, schema, rules)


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


def _keep_typed(rows: Rows, schema: Schema, keys: Sequence[str], for_rules: Sequence[Feature]) -> Rows:
    kept = {Hidden(SPLIT_INPUT, name): values_for(rows, name, schema) for name in keys}
    names = (name for feature in for_rules for name in columns_of(feature))
    return with_hidden(rows, kept | {Hidden(FOR_RULES, name): as_usual(rows.columns[name]) for name in names})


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
