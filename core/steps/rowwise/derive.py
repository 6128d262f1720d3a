"""New columns from SQL."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from shardwright.base.options import TEXT, Kind, option
from shardwright.schema.model import EncodedBy, Encodings, Feature, Schema
from shardwright.steps.declared import REQUIRED, Declared
from shardwright.steps.features import columns_of, held_to, with_features
from shardwright.steps.nodes import Context, Effects
from shardwright.steps.patterns import is_picked
from shardwright.steps.protocols import Step
from shardwright.steps.sql.expression import SqlExpression, effects_of, names_of
from shardwright.table.rows import Rows

_FIRST_ROWS, _SLICE_BYTES = 256, 8 << 20


def _expressions(value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping) or not value:
        raise ValueError("expected names with their SQL, as in {tip_rate: tip / fare}")
    if bare := next((name for name, text in value.items() if text is None), None):
        raise ValueError(f"{bare!r} has no SQL. Within braces, put SQL that has a comma in quotes")
    return {
        str(name): str(text) if type(text) in (int, float) else TEXT.parse(text)
        for name, text in value.items()
    }


@dataclass(frozen=True, init=False)
class Derive(Declared):
    """Adds or replaces columns. Each expression sees the row as it came, and the new columns before it."""

    columns: Mapping[str, str] = option(
        Kind("dict", "NAME: SQL", _expressions, {"type": "object"}),
        REQUIRED,
        "Each column's name, with its SQL.",
    )

    def __init__(self, columns: Mapping[str, str] | None = None, /, **more: str) -> None:
        object.__setattr__(self, "columns", {**(columns or {}), **more})
        self.__post_init__()
        for text in self.columns.values():
            names_of(text, self.title())

    @classmethod
    def from_settings(cls, given: Any) -> Self:
        if not isinstance(given, Mapping):
            raise cls.error("it takes names with their SQL, as in {tip_rate: tip / fare}.")
        return cls(given)

    def settings(self) -> dict[str, str]:
        return dict(self.columns)

    @property
    def effects(self) -> Effects:
        changes = {name: names_of(text, self.title()) for name, text in self.columns.items()}
        effects = effects_of(self.columns.values(), self.title())
        return dataclasses.replace(effects, reads=(), changes=changes, derives=True)

    def computation_of(self, column: str) -> str | None:
        """Spaces and letter case count only within quotes."""
        words = re.findall(r"""'[^']*'|"[^"]*"|[\w.]+|\S""", self.columns.get(column, ""))
        return " ".join(word if word[0] == "'" else word.lower() for word in words) or None

    def schema(self, schema: Schema) -> Schema:
        return with_features(schema, *(feature for feature, _ in self._compiled(schema)))

    def bind(self, context: Context) -> Step:
        return Deriving(self._compiled(context.schema))

    def _compiled(self, schema: Schema) -> list[tuple[Feature, SqlExpression]]:
        given, compiled = {feature.name: feature for feature in schema.features}, []
        for name, text in self.columns.items():
            if name in given and columns_of(given[name]) != [name]:
                raise self.error(f"{name!r} has several keys, so it cannot be replaced. Choose another name.")
            expression = SqlExpression(text, schema, self.title())
            feature = dataclasses.replace(expression.feature(name), encodings=self._encodings(text, schema))
            compiled.append((feature, expression))
            schema = schema if name in given else with_features(schema, compiled[-1][0])
        return compiled

    def _encodings(self, text: str, schema: Schema) -> Encodings:
        """A copy of a column means what that does. Anything else depends on the encodings that it reads."""
        names, alone = names_of(text, self.title()), text.strip().strip('"').casefold()
        read = [f for f in schema.features if f.encodings and any(is_picked(n, [f.name]) for n in names)]
        behind = tuple(each for feature in read for each in feature.encodings)
        return (*behind, EncodedBy(self.name)) if read and read[0].name.casefold() != alone else behind


@dataclass(frozen=True)
class Deriving(Step):
    expressions: list[tuple[Feature, SqlExpression]]

    def apply(self, rows: Rows) -> Iterator[Rows]:
        """A list or a text may be far larger than its row, so those are made a slice at a time."""
        features = [feature for feature, _ in self.expressions]
        may_be_large = any(feature.shape or feature.type in ("string", "bytes") for feature in features)
        start, size = 0, _FIRST_ROWS if may_be_large else len(rows)
        while start < len(rows):
            made = self._derived(
                rows if size >= len(rows) and not start else rows.take(slice(start, start + size))
            )
            made_bytes = sum(made.columns[feature.name].nbytes for feature in features)
            start, size = start + size, min(size * 16, size * _SLICE_BYTES // (made_bytes + 1) + 1)
            yield made

    def _derived(self, rows: Rows) -> Rows:
        given = set(rows.columns)
        # A column that replaces another waits under a name of its own, until all have seen the old one.
        waiting = {f.name: f"\0{f.name}" if f.name in given else f.name for f, _ in self.expressions}
        for feature, expression in self.expressions:
            rows, values = expression.run(rows)
            rows = rows.with_columns({waiting[feature.name]: values})
        columns = dict(rows.columns)
        made = {name: columns.pop(place) for name, place in waiting.items()}
        rows = dataclasses.replace(rows, columns=columns).with_columns(made)
        return held_to(rows, [feature for feature, _ in self.expressions], "derive")
