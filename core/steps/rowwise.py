"""The steps that need nothing but the row itself."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from shardwright.base.options import NAMES, SHARE, TEXT, Kind, integer, option
from shardwright.base.vectors import splitmix
from shardwright.schema.model import EncodedBy, Encodings, Feature, Schema
from shardwright.steps.features import columns_of, has_parts, held_to, parallel_within, with_features
from shardwright.steps.keys import identities_of, portable_hashes
from shardwright.steps.nodes import REQUIRED, Context, Declared, Effects, PerBatch
from shardwright.steps.patterns import is_glob, is_picked, overlap, picks
from shardwright.steps.protocols import Step
from shardwright.steps.sql.expression import SqlExpression, effects_of
from shardwright.table.arrays import to_mask
from shardwright.table.rows import Rows


@dataclass(frozen=True)
class Where(Declared):
    """Keeps the rows for which a SQL condition is true. One that is false or NULL drops the row."""

    condition: str = option(TEXT, REQUIRED, "A SQL expression, such as fare > 0.", "SQL")

    def __post_init__(self) -> None:
        super().__post_init__()
        effects_of(self.condition, self.title())

    @property
    def effects(self) -> Effects:
        return replace(effects_of(self.condition, self.title()), rows="fewer")

    def settings(self) -> str:
        return self.condition

    def bind(self, context: Context) -> Step:
        return PerBatch(_meeting, SqlExpression(self.condition, context.schema, self.title()).as_condition())


def _meeting(rows: Rows, condition: SqlExpression) -> Rows:
    rows, holds = condition.run(rows)
    return rows.where(holds)


_FIRST_ROWS, _SLICE_BYTES = 256, 8 << 20


def _expressions(value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping) or not value:
        raise ValueError("expected names with their SQL, as in {tip_rate: tip / fare}")
    if bare := next((name for name, text in value.items() if text is None), None):
        raise ValueError(f"{bare!r} has no SQL. Within braces, put SQL that has a comma in quotes")
    return {
        str(name): TEXT.parse(str(sql) if type(sql) in (int, float) else sql) for name, sql in value.items()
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
            effects_of(text, self.title())

    @classmethod
    def from_settings(cls, given: Any) -> Self:
        if not isinstance(given, Mapping):
            raise cls.error("it takes names with their SQL, as in {tip_rate: tip / fare}.")
        return cls(given)

    def settings(self) -> dict[str, str]:
        return dict(self.columns)

    @property
    def effects(self) -> Effects:
        found = {name: effects_of(text, self.title()) for name, text in self.columns.items()}
        return Effects(
            changes={name: each.reads for name, each in found.items()},
            by_value=[name for each in found.values() for name in each.by_value],
            zones=[name for each in found.values() for name in each.zones],
            derives=True,
        )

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
            if name in given and has_parts(given[name]):
                raise self.error(f"{name!r} has several keys, so it cannot be replaced. Choose another name.")
            expression = SqlExpression(text, schema, self.title())
            feature = replace(expression.feature(name), encodings=self._encodings(text, schema))
            compiled.append((feature, expression))
            schema = schema if name in given else with_features(schema, feature)
        return compiled

    def _encodings(self, text: str, schema: Schema) -> Encodings:
        """A copy of a column means what that does. Anything else depends on the encodings that it reads."""
        names, alone = effects_of(text, self.title()).reads, text.strip().strip('"').casefold()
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
            is_whole = size >= len(rows) and not start
            made = self._derived(rows if is_whole else rows.take(slice(start, start + size)))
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
        rows = replace(rows, columns=columns).with_columns(made)
        return held_to(rows, [feature for feature, _ in self.expressions], "derive")


@dataclass(frozen=True)
class _Choice(Declared):
    columns: Sequence[str] = option(NAMES, REQUIRED, "The columns, as names or globs.")

    @property
    def effects(self) -> Effects:
        return Effects()

    def _chosen(self, schema: Schema) -> list[Feature]:
        raise NotImplementedError

    def schema(self, schema: Schema) -> Schema:
        if not (chosen := self._chosen(schema)):
            raise self.error("it leaves no column.")
        names = {feature.name for feature in chosen}
        # Boxes are normalized already, so they no longer need their image.
        features = (replace(f, pixels=None) if f.pixels == "normalize" else f for f in chosen)
        return replace(schema, features=tuple(parallel_within(feature, names) for feature in features))

    def bind(self, context: Context) -> Step:
        return PerBatch(_with_only, [name for f in self._chosen(context.schema) for name in columns_of(f)])


def _with_only(rows: Rows, names: Sequence[str]) -> Rows:
    return replace(rows, columns={n: rows.columns[n] for n in names if n in rows.columns})


class Select(_Choice):
    """Keeps only these columns, in this order."""

    def _chosen(self, schema: Schema) -> list[Feature]:
        return self.features(self.columns, schema)

    def may_leave_out(self, pattern: str) -> bool:
        is_kept = pattern in self.columns or (not is_glob(pattern) and is_picked(pattern, self.columns))
        return not is_kept


class Drop(_Choice):
    """Leaves out these columns."""

    def _chosen(self, schema: Schema) -> list[Feature]:
        unwanted = {feature.name for feature in self.features(self.columns, schema)}
        kept = [feature for feature in schema.features if feature.name not in unwanted]
        # JSON may hold text in some rows and objects in others, but `km/h` is no part of a CSV's `km`.
        named = set() if schema.is_literal else {pattern.casefold() for pattern in self.columns}
        for name in sorted(name for name in unwanted if name.casefold() in named):
            if part := next((f for f in kept if f.name.startswith(f"{name}/")), None):
                raise self.error(
                    f"{name!r} is a column, and {part.name!r} may be a part of it. To drop its parts too, "
                    f"add '{name}/*'. To keep them, write it as the glob '[{name[0]}]{name[1:]}'."
                )
        for glob in (pattern for pattern in self.columns if "*" in pattern and named):
            if part := next((f for f in kept if picks(f"{glob}/*", f.name)), None):
                raise self.error(
                    f"{glob!r} matches what {part.name!r} may be a part of. To drop such parts too, add "
                    f"'{glob}/*'. To keep them, name the columns to drop."
                )
        return kept

    def may_leave_out(self, pattern: str) -> bool:
        return overlap([pattern], self.columns) is not None


@dataclass(frozen=True)
class Sample(Declared):
    """Keeps a share of the rows, chosen by a hash that tells nothing about their splits."""

    rate: float | str = option(SHARE, REQUIRED, "The share to keep, such as 0.05 or 5%.")
    where: str | None = option(
        TEXT, None, "Sample only the rows for which this is true, and keep all others.", "SQL"
    )
    key: Sequence[str] = option(
        NAMES, (), "Keep or drop all the rows of each value of these columns together."
    )
    weight: str | None = option(TEXT, None, "A new column that holds 1 / rate for a sampled row, and else 1.")
    seed: int = option(integer(0, 2**64 - 1), 0, "Another seed gives another sample.")
    splits: Sequence[str] = option(NAMES, (), "Sample only the rows of these splits, and keep all others.")

    @property
    def effects(self) -> Effects:
        effects = effects_of(self.where, self.title()) if self.where else Effects()
        changes = {self.weight: effects.reads} if self.weight else {}
        return replace(effects, changes=changes, compares=self.key, rows="fewer", splits=self.splits)

    def schema(self, schema: Schema) -> Schema:
        if self.weight is None:
            return schema
        if any(feature.name == self.weight for feature in schema.features):
            raise self.error(f"there is a column {self.weight!r} already. Give `weight` a new name.")
        return with_features(schema, Feature(self.weight, "float32"))

    def bind(self, context: Context) -> Step:
        condition = self.where and SqlExpression(self.where, context.schema, self.title()).as_condition()
        return PerBatch(self._sampled, context, condition, self.features(self.key, context.unencoded_schema))

    def _sampled(
        self, rows: Rows, context: Context, condition: SqlExpression | None, keys: Sequence[Feature]
    ) -> Rows:
        rate, picked = float(self.rate), np.ones(len(rows), bool)
        if condition:
            rows, holds = condition.run(rows)
            picked = to_mask(holds)
        if self.splits:
            picked = picked & to_mask(pc.is_in(rows.splits, pa.array(self.splits)))
        if keys:
            hashes = splitmix(portable_hashes(context.unencoded(rows), keys))
        else:
            hashes = identities_of(rows, context.schema)
        # A second sample must not choose as the first did.
        salt = np.uint64(xxhash.xxh3_64_intdigest(b"sample %d" % context.nth, self.seed))
        kept = ~picked | (splitmix(hashes ^ salt) >> np.uint64(11) < rate * 2**53)
        if self.weight:
            rows = rows.with_columns({self.weight: pa.array(np.where(picked, 1 / rate, 1.0))})
        return rows.where(kept)
