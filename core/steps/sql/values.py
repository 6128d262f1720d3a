"""Rewriting an expression so that text compares by what it spells, and a division by zero is missing."""

import copy
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from shardwright.errors import excerpt
from shardwright.schema.cells.times import NANOSECONDS
from shardwright.schema.conform.by_value import by_value
from shardwright.schema.model import TEMPORAL, UUID, Feature, Meaning
from shardwright.steps.sql import syntax
from shardwright.steps.sql.syntax import Node, children, function_of, sql_of, text_of
from shardwright.table.arrays import kind_of

# Outside their domains these give NaN, which SQL would take for the greatest number.
_PARTIAL = ("sqrt", "ln", "log", "log2", "log10", "pow", "power", "**", "^", "asin", "acos", "acosh", "atanh")
_DIVISIONS = ("/", "//", "%", "divide", "mod", "fdiv", "fmod")
_EXTREMES = ("greatest", "least")
_LIST_ORDERS = r"(list|array)_(max|min|median|sort|reverse_sort|grade_up)"
_EQUALITIES = {
    f"COMPARE_{name}" for name in ("EQUAL", "NOTEQUAL", "IN", "NOT_IN", "DISTINCT_FROM", "NOT_DISTINCT_FROM")
}
# These give one of their operands, or some of its items.
_CHOICES = {
    *("CASE_EXPR", "OPERATOR_COALESCE", "OPERATOR_TRY", "if", "ifnull", "nullif", "trim", "ltrim", "rtrim"),
    *("ARRAY_EXTRACT", "ARRAY_SLICE", "list_extract", "list_slice", "list_first", "list_last", "list_value"),
    *("list_filter", "list_distinct", "list_reverse", "list_concat", "list_append", "flatten"),
}
_TO_THE_NANOSECOND = ("+", "-", "age", "epoch_ns", "nanosecond")
_SQL_TYPES = {"duration": "INTERVAL", "int64": "BIGINT", "float64": "DOUBLE", "category": "INTEGER"}


class Operand(NamedTuple):
    """A text whose value the rewritten expression reads from a column of its own."""

    name: str  # That column is "value of NAME". Another, "stray of NAME", has text where there is no value.
    sql: str
    meaning: Meaning
    column: str | None  # Where it is just that.


def _ordered_by_letters(node: Node) -> Iterator[str]:
    """The columns that it orders where no rewriting reaches: among the items of a list, or in a lambda."""
    if re.fullmatch(_LIST_ORDERS, function_of(node)):
        yield from _passed_on(children(node))
    for function in (child for child in children(node) if child["class"] == "LAMBDA"):
        items = syntax.names_in(function["lhs"])
        for inner in filter(_is_ordering, syntax.nodes_in(function["expr"])):
            yield from (names := _passed_on(children(inner)))
            yield from _passed_on(children(node)) if {*names} & {*items} else ()


def _is_ordering(node: Node) -> bool:
    is_comparison = node["type"].startswith("COMPARE_") and node["type"] not in _EQUALITIES
    return is_comparison or function_of(node) in _EXTREMES


def _passed_on(nodes: Sequence[Node]) -> list[str]:
    """The columns whose values, or some of whose items, these expressions give unchanged."""
    names = list(filter(None, map(syntax.column_of, nodes)))
    return names + [name for node in nodes for name in _passed_on(_choices(node))]


def _choices(node: Node) -> list[Node]:
    return children(node) if {node["type"], function_of(node)} & _CHOICES else []


def wants_values(node: Node) -> bool:
    """Whether the meaning of its columns could change the result. Their types are not yet known."""
    if node["type"] in _EQUALITIES:
        texts = [text for text in map(text_of, children(node)) if text is not None]
        return not texts or any(map(_time_spelled_by, texts))
    if any(_ordered_by_letters(node)):
        return True
    if node["class"] == "FUNCTION":
        return function_of(node) in _EXTREMES or not syntax.is_for_text(function_of(node))
    return node["class"] in ("COMPARISON", "BETWEEN", "CAST")


def _time_spelled_by(text: str) -> Meaning | None:
    kinds = () if text.isdigit() else (Meaning("timestamp"), Meaning("time"))
    readings = (dataclasses.replace(kind, day_first=first) for kind in kinds for first in (True, False))
    return next((Meaning(kind.type) for kind in readings if constant_of(text, kind)), None)


def constant_of(text: str, meaning: Meaning) -> str | None:
    """The SQL of a quoted value, read as the cells that it is compared with are."""
    wider = {"date": "timestamp", "int64": "float64"}.get(meaning.type)
    for type in filter(None, (meaning.type, wider)):
        values, _ = by_value(pa.array([text]), dataclasses.replace(meaning, type=type, is_zoned=False))
        if not values.null_count:
            spelled = values.cast(pa.string())[0].as_py() + " microseconds" * (type == "duration")
            return f"CAST('{spelled}' AS {_SQL_TYPES.get(type, type)})"
    return None


@dataclasses.dataclass
class Rewriter:
    _features: Mapping[str, Feature]  # By their names in the SQL, in folded case.
    operands: list[Operand]  # It adds to these.
    _type_of: Callable[[str], pa.DataType | None]  # Of some SQL that may read those. None for an error.

    def rewrite(self, node: Node, in_lambda: bool = False) -> None:
        """In place. Raises ValueError with a clause that says what cannot be compared."""
        for child in children(node):
            self.rewrite(child, in_lambda or node["class"] == "LAMBDA")
        for name in _ordered_by_letters(node):
            feature = self._features.get(name.casefold())
            if feature and feature.type == "string" and feature.meaning and feature.meaning.type != "string":
                raise ValueError(
                    f"it would order {feature.name!r} by its letters. Declare its type in the schema"
                )
        if any(self.meaning_of(child) == UUID for child in children(node)):
            self._beside_uuids(node)
        if not in_lambda and any(feature.type in ("string", "label") for feature in self._features.values()):
            if _is_ordering(node) or node["type"] in _EQUALITIES:
                self._compare(node)
            elif node["class"] in ("FUNCTION", "CAST", "CASE", "OPERATOR"):
                self._compute(node)
        if function_of(node) in _DIVISIONS and len(operands := children(node)) == 2:
            syntax.replace(operands[1], f"nullif({sql_of(operands[1])}, 0)")
        elif function_of(node) in _PARTIAL and not in_lambda:
            syntax.replace(node, f"nullif({sql_of(node)}, 'NaN'::DOUBLE)")

    def meaning_of(self, node: Node) -> Meaning | None:
        """Of a text or a UUID, or of those in a list. It is None where no pass has seen it."""
        if feature := self._feature(node):
            if feature.names and not feature.shape:
                return Meaning("category", order=feature.names)
            return feature.meaning if feature.type in ("string", "bytes") else None
        found = {meaning for child in _choices(node) if (meaning := self.meaning_of(child))}
        return found.pop() if len(found) == 1 else None

    def _beside_uuids(self, node: Node) -> None:
        """DuckDB would compare a UUID's 16 bytes with the 36 letters of its text."""
        if self._kind(node) == "string":
            if node["class"] == "CAST" and not sql_of(node).rstrip(")[]").upper().endswith("UUID"):
                raise ValueError("a UUID's bytes are not its text. Cast it in two steps: ::UUID::VARCHAR")
            return
        for child in children(node):
            for text in children(child) if function_of(child) == "list_value" else [child]:
                if self._type_of(sql := sql_of(text)) in (pa.string(), pa.large_string()):
                    syntax.replace(text, f"coalesce(TRY_CAST({sql} AS UUID)::BLOB, CAST({sql} AS BLOB))")

    def _compare(self, node: Node) -> None:
        is_ordered, is_extreme = _is_ordering(node), function_of(node) in _EXTREMES
        quoted = [child for child in children(node) if text_of(child) is not None]
        kinds = [(child, self._kind(child)) for child in children(node) if text_of(child) is None]
        texts = [child for child, kind in kinds if kind == "string"]
        typed = next((kind for _, kind in kinds if kind not in ("string", None)), None)
        spelled = [str(text_of(child)) for child in quoted]
        if not texts or not (meaning := self._shared_meaning(texts, spelled, typed, is_ordered)):
            return
        constants = [constant_of(text, meaning) for text in spelled]
        if not is_ordered and not all(constants):
            return  # As in day <> 'unknown'.
        written = [sql_of(child) if self._kind(child) == "string" else "''" for child in children(node)]
        for text in texts:
            own = self.meaning_of(text)
            keeps_own = own and own.type != "string" and "category" not in (own.type, meaning.type)
            self._read(text, own if own and keeps_own else meaning)
        for child, word, constant in zip(quoted, spelled, constants, strict=True):
            if constant is None:
                kind = "number" if meaning.type in ("int64", "float64") else meaning.type
                expected = f"one of {excerpt(list(meaning.order))}" if meaning.order else f"a clear {kind}"
                raise ValueError(f"{excerpt(word)} is compared by value, but is not {expected}")
            syntax.replace(child, constant)
        is_fine = meaning.has_nanoseconds or any(re.search(NANOSECONDS, text) for text in spelled)
        if is_fine and meaning.type in ("timestamp", "date", "time") and not is_extreme:
            for child, sql in zip(children(node), written, strict=True):
                digits = f"rpad(regexp_extract({sql}, '{NANOSECONDS}', 1), 3, '0')"
                syntax.replace(child, f"epoch_us({sql_of(child)})::HUGEINT * 1000 + {digits}::INTEGER")
        if is_extreme and meaning.order:
            names = ", ".join("'" + name.replace("'", "''") + "'" for name in meaning.order)
            syntax.replace(node, f"[{names}][{sql_of(node)} + 1]")

    def _shared_meaning(
        self, texts: list[Node], quoted: list[str], typed: str | None, is_ordered: bool
    ) -> Meaning | None:
        """As what the texts of one comparison are read, or None if they stay text."""
        known = [meaning for text in texts if (meaning := self.meaning_of(text))]
        if meaning := next((each for each in known if each.type != "string"), None):
            if meaning.type == "category":
                return meaning if is_ordered and not typed else None
            return meaning if is_ordered or typed or meaning.type in TEMPORAL else None
        if not is_ordered:
            return None
        if typed in TEMPORAL:
            return Meaning("timestamp" if typed == "date" else typed)
        if time := next(filter(None, map(_time_spelled_by, quoted)), None):
            return time
        has_number = typed or any(constant_of(text, Meaning("float64")) for text in quoted)
        return Meaning("float64") if has_number and not known and all(map(self._feature, texts)) else None

    def _compute(self, node: Node) -> None:
        """A function that takes no text gets the values, and so does a cast to a time."""
        places = [
            place
            for place, child in enumerate(children(node))
            if text_of(child) is None and child["class"] != "LAMBDA" and self._kind(child) == "string"
        ]
        if not places:
            return
        kind, known = self._kind(node), [self.meaning_of(children(node)[place]) for place in places]
        if kind and not (node["class"] == "CAST" and kind in TEMPORAL and known[0]):
            return
        is_fine = function_of(node) in _TO_THE_NANOSECOND or self._type_of(sql_of(node)) == pa.timestamp("ns")
        if is_fine and any(meaning and meaning.has_nanoseconds for meaning in known):
            raise ValueError("it would lose a time's nanoseconds. To drop them, declare the column's type")
        for guess in ("timestamp", "date", "time", "float64"):
            trial, before = copy.deepcopy(node), len(self.operands)
            for place, meaning in zip(places, known, strict=True):
                if meaning is None or meaning.type not in ("string", "category"):
                    self._read(children(trial)[place], meaning or Meaning(guess), node.get("try_cast", False))
            if self._kind(trial):
                node.update(trial)
                return
            del self.operands[before:]

    def _read(self, text: Node, meaning: Meaning, may_be_stray: bool = False) -> None:
        """A stray cell fails a cast, and so only in the rows whose result depends on it."""
        if meaning.problem:
            names = ", ".join(map(repr, syntax.names_in(text)))
            raise ValueError(f"the column {names} {meaning.problem}")
        feature, name = self._feature(text), f"operand {len(self.operands)}"
        self.operands.append(Operand(name, sql_of(text), meaning, feature.name if feature else None))
        value, stray = f'"value of {name}"', f'"stray of {name}"'
        type = "TIMESTAMPTZ" if meaning.is_zoned else _SQL_TYPES.get(meaning.type, meaning.type)
        syntax.replace(text, value if may_be_stray else f"coalesce({value}, CAST({stray} AS {type}))")

    def _feature(self, node: Node) -> Feature | None:
        names = node["column_names"] if node["class"] == "COLUMN_REF" else []
        return self._features.get(names[0].casefold()) if len(names) == 1 else None

    def _kind(self, node: Node) -> str | None:
        type = self._type_of(sql_of(node))
        is_null = node.get("literal", {}).get("kind") == "NULL_LITERAL"
        return None if type is None or is_null else kind_of(type)
