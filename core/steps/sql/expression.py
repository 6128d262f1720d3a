"""One SQL expression, checked against a schema and run on batches of rows."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.errors import DataError, NoColumnError, UsageError, excerpt, suggest
from shardwright.schema.conform.by_value import by_value
from shardwright.schema.conform.casts import without_nan
from shardwright.schema.model import Feature, Meaning, Schema
from shardwright.steps.features import parts_of
from shardwright.steps.keys import named
from shardwright.steps.nodes import Effects
from shardwright.steps.patterns import spelled_as
from shardwright.steps.sql import syntax
from shardwright.steps.sql.syntax import SqlError, connection, function_of, names_in, parse_sql, sql_of
from shardwright.steps.sql.values import Operand, Rewriter, wants_values
from shardwright.table.arrays import ARROW_TYPES, scalar_type, to_mask, typed_as, value_types, with_scalars
from shardwright.table.rows import Fault, Faults, Rows, shown

_SQL_TYPES = {"float32": "float64", "label": "string", "file": "bytes", "json": "string"}


@contextmanager
def _blaming(owner: str, text: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError) as error:
        problem = str(error)
        end = "" if problem.endswith(("?", ".")) else "."
        kind = NoColumnError if isinstance(error, NoColumnError) else UsageError
        raise kind(f"{owner}: in {excerpt(text, 200)}, {problem[0].lower()}{problem[1:]}{end}") from None


@functools.lru_cache(maxsize=4096)
def effects_of(text: str, owner: str) -> Effects:
    """How it reads its columns. This finds all that is wrong with it whatever those columns are."""
    with _blaming(owner, text):
        syntax.check(root := parse_sql(text))
        nodes, names = syntax.nodes_in(root), names_in(root)
        compared = [name for node in nodes if wants_values(node) for name in names_in(node)]
    # Since our own zone is UTC, only these can tell a time with no zone from one in UTC.
    tells_zones = any(n["class"] == "CAST" or function_of(n) in ("timezone", "strftime") for n in nodes)
    return Effects(reads=names, by_value=compared, zones=names if tells_zones else [])


class SqlExpression:
    """`owner` starts its errors. A label is its class's name, and text has the meaning of its feature."""

    def __init__(self, text: str, schema: Schema, owner: str) -> None:
        self.text, self._owner, self._is_literal = text, owner, schema.is_literal
        self.operands: list[Operand] = []
        self._meaning: Meaning | None = None
        known = {part.name: part for feature in schema.features for part in parts_of(feature)}
        names = effects_of(text, owner).reads
        with _blaming(owner, text):
            found = {name: _column_named(name, known) for name in names}
            self.inputs = {column: known[column] for column in found.values()}
            root, self._aliases = parse_sql(text), {column: column for column in self.inputs}
            if len({column.casefold() for column in self.inputs}) < len(self.inputs):  # DuckDB ignores case.
                self._aliases = {column: f"column {place}" for place, column in enumerate(self.inputs)}
                for _, spelled in syntax.references(root):
                    spelled[0] = self._aliases[found[spelled[0]]]
            features = {self._aliases[name].casefold(): feature for name, feature in self.inputs.items()}
            if not schema.is_literal:
                rewriter = Rewriter(features, self.operands, self._type_of)
                self._meaning = rewriter.meaning_of(root)
                rewriter.rewrite(root)
            sql = text if root == parse_sql(text) else sql_of(root)
            self._type = _evaluate(sql, self._empty()).type
            self._sql = self._exact(sql, features)

    def _exact(self, sql: str, features: Mapping[str, Feature]) -> str:
        """Decimals travel as doubles, whose shortest text gives them back. An overflow goes on in doubles."""
        root, exact = parse_sql(sql), None
        for node, _ in syntax.references(root):
            feature = features.get(syntax.column_of(node).casefold())
            if feature and feature.meaning and feature.meaning.type == "decimal":
                decimal = f"DECIMAL(38, {feature.meaning.scale}){'[]' * len(feature.shape)}"
                syntax.replace(node, f"{sql_of(node)}::VARCHAR::{decimal}")
                exact = sql_of(root)
        if exact is None or (type := self._type_of(exact)) is None:
            return sql
        value = f"TRY({exact})"
        if pa.types.is_decimal(scalar := scalar_type(type)):
            self._meaning = Meaning("decimal", scale=scalar.scale)
            value = f"CAST(CAST({value} AS VARCHAR) AS DOUBLE{'[]' * len(min(value_types(type)).shape)})"
        return f"CASE WHEN TRY(({exact}) IS NULL) IS NULL THEN (\n{sql}\n) ELSE {value} END"

    def _type_of(self, sql: str) -> pa.DataType | None:
        try:
            return _evaluate(sql, self._empty()).type
        except SqlError:
            return None

    def _empty(self) -> pa.Table:
        types = {n: typed_as(_SQL_TYPES.get(f.type, f.type), len(f.shape)) for n, f in self.inputs.items()}
        return self._table({name: pa.nulls(0, type) for name, type in types.items()}, 0)[0]

    def _as_meant(self, column: pa.Array, feature: Feature) -> pa.Array:
        """In one Arrow type for all batches, whatever a default, a shuffle or a request has made of it."""
        meaning = feature.meaning
        if feature.type == "float32" and not self._is_literal:
            type = pa.float32() if meaning and meaning.type == "float32" else pa.float64()
        elif feature.type == "timestamp" and meaning and not meaning.is_zoned:
            type = pa.timestamp("us")
        else:
            return column
        return with_scalars(column, lambda values: values.cast(type))

    def feature(self, name: str) -> Feature:
        """What holds its values. Fractions are float32, unless a column that it reads is float64."""
        scalar = scalar_type(self._type)
        ((kind, shape),) = value_types(self._type)
        if pa.types.is_decimal(scalar):
            kind = "float32" if scalar.scale else "int64"
        elif pa.types.is_interval(scalar):
            kind = "duration"
        if kind == "float32" and any(feature.type == "float64" for feature in self.inputs.values()):
            kind = "float64"
        if kind not in ARROW_TYPES:
            with _blaming(self._owner, self.text):
                raise ValueError(f"the result is {kind or 'NULL'}, which has no form in an Example. Cast it")
        is_decimal = self._meaning and self._meaning.type == "decimal"
        meaning = self._meaning if kind in ("string", "bytes") or is_decimal else None
        if kind == "timestamp":
            meaning = Meaning("timestamp", is_zoned=scalar.tz is not None)
        return Feature(name, str(kind), shape, meaning=meaning)

    def as_condition(self) -> "SqlExpression":
        if self._type != pa.bool_():
            with _blaming(self._owner, self.text):
                raise ValueError(f"the result is {self._type}, but it must be true or false. Compare it")
        return self

    def run(self, rows: Rows) -> tuple[Rows, pa.Array]:
        """The rows on which it does not fail, and its value for each."""
        columns = {name: named(rows.columns[name], feature) for name, feature in self.inputs.items()}
        table, strays = self._table(columns, len(rows))
        with suppress(SqlError):
            return rows, self._values(table)
        try:
            fails = to_mask(_evaluate(f"TRY((\n{self._sql}\n) IS NULL) IS NULL", table))
            failed = np.flatnonzero(fails).tolist()
            faults = {row: strays.get(row) or self._fault(table, row, row == failed[0]) for row in failed}
            return rows.reject(faults), self._values(table.filter(~fails))
        except SqlError as error:
            place = f" in {rows.file.url}" if rows.file else ""
            raise DataError(f"{self._owner}: {excerpt(self.text, 200)} fails{place}: {error}.") from None

    def _values(self, table: pa.Table) -> pa.Array:
        values = _evaluate(self._sql, table)
        return values if self._is_literal else without_nan(values)

    def _table(self, columns: Mapping[str, pa.Array], size: int) -> tuple[pa.Table, Faults]:
        """With the operands' columns too. The faults are of the rows in which one spells no value."""
        meant = {self._aliases[n]: self._as_meant(column, self.inputs[n]) for n, column in columns.items()}
        table, strays = pa.table(meant or {"": pa.nulls(size)}), Faults()
        for operand in self.operands:
            values, faults = by_value(_evaluate(f"TRY({operand.sql})", table), operand.meaning)
            flags = pc.if_else(np.isin(np.arange(size), list(faults)), "stray", pa.scalar(None, pa.string()))
            table = table.append_column(f"value of {operand.name}", values)
            table = table.append_column(f"stray of {operand.name}", flags)
            strays = {at: dataclasses.replace(f, column=operand.column) for at, f in faults.items()} | strays
        return table, strays

    def _fault(self, table: pa.Table, row: int, explained: bool) -> Fault:
        """Asking why costs a query, and only the first bad row's reason is ever shown."""
        fix = "Guard it with CASE, or write TRY(...) around it to get a missing value."
        if explained:
            try:
                _evaluate(self._sql, table.slice(row, 1))
            except SqlError as error:
                fix = f"{error}. {fix}"
        found = ", ".join(shown(table[alias].chunk(0), row) for alias in self._aliases.values())
        column = next(iter(self.inputs)) if len(self.inputs) == 1 else None
        return Fault(f"the expression {excerpt(self.text)} fails", column, found or None, fix)


def _evaluate(expression: str, table: pa.Table) -> pa.Array:
    """A value for each row. The expression must have been checked."""
    with connection() as duck:
        result = duck.from_arrow(table).project(f"(\n{expression}\n) AS result").to_arrow_table()
    column = result.column(0)
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _column_named(name: str, known: Mapping[str, Feature]) -> str:
    if (column := spelled_as(name, known)) is not None:
        return column
    if name.lower() in syntax.UNSTEADY_WORDS - {"user"}:
        raise syntax.unsteady(name)
    parts = [each for each in known if each.startswith(f"{name}/")]
    hint = (
        f'Write its parts in double quotes, as in "{parts[0]}".' if parts else suggest(name, known, "columns")
    )
    raise NoColumnError(f"there is no column {name!r}. {hint} Text goes in 'single' quotes.")
