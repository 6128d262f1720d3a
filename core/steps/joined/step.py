"""What `join`, `history` and `future` have in common."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Self

import msgspec
import pyarrow as pa

from shardwright.errors import NoColumnError, suggest
from shardwright.schema.files.schema_file import load_schema, schema_to_dict
from shardwright.schema.infer.meanings import with_meanings
from shardwright.schema.model import Feature, Meaning, Schema
from shardwright.splits.options import SplitOptions
from shardwright.steps.declared import Declared
from shardwright.steps.features import columns_of, with_features
from shardwright.steps.fitted.encodings import agreed
from shardwright.steps.joined.after_splits import CountMatches, for_later
from shardwright.steps.joined.comparing import Clock, key_form
from shardwright.steps.joined.matcher import Reach, Side
from shardwright.steps.joined.settings import OtherTable
from shardwright.steps.keys import check_ordered
from shardwright.steps.nodes import Context, Effects, JobStep, Lookup, Map, Node, Task
from shardwright.steps.patterns import spelled_as
from shardwright.table.arrays import typed_as

BY = "The columns of the key: names that both tables have, or a mapping of ours to the table's."
KNOWN_AT = "The table's column that says when a row became known. A row sees none that came later."
PREFIX = "Goes before the added names."


class _Stored(msgspec.Struct, omit_defaults=True):
    """What serving must know of the added columns."""

    schema: dict[str, Any]
    meanings: dict[str, Meaning]
    fitted: dict[str, str] = {}  # For each whose source was encoded already, the step that did so.

    @classmethod
    def of(cls, added: Schema) -> bytes:
        meanings = {f.name: dataclasses.replace(f.meaning, stray=None) for f in added.features if f.meaning}
        fitted = {f.name: each.step for f in added.features for each in f.encodings if each.column}
        stored = cls(schema_to_dict(added), meanings, fitted)
        return msgspec.json.format(msgspec.json.encode(stored)) + b"\n"


@dataclass(frozen=True)
class Joining(Declared):
    """A subclass declares these as its settings."""

    if TYPE_CHECKING:
        table: OtherTable | None = None
        _: KW_ONLY
        by: Mapping[str, str]
        time: Mapping[str, str] | None = None
        within: str | float | None = None
        known_at: str | None = None
        prefix: str | None = None

    @property
    def their_times(self) -> list[str]:
        return [*(self.time or {}).values(), *filter(None, [self.known_at])]

    @property
    def is_own(self) -> bool:
        return self.table is None or self.table.is_own

    def with_table(self, **changes: Any) -> Self:
        return dataclasses.replace(self, table=self.table and dataclasses.replace(self.table, **changes))

    def located(self, folder: str) -> Self:
        return self.with_table(folder=self.table.folder or folder) if self.table else self

    def settings(self) -> Any:
        settings = self.recipe()
        if settings.pop("table", None) and self.table and not self.table.is_own:
            settings = {"table": self.table.written} | settings
        for name in settings.keys() & {"by", "time"}:
            if all(ours == theirs for ours, theirs in settings[name].items()):
                settings[name] = ",".join(settings[name]) if name == "time" else list(settings[name])
        return settings

    def computation_of(self, column: str) -> str | None:
        """The table's place and the other columns that it adds leave this one as it is."""
        own = self.settings()
        value = own.get("values", {}).get(column.removeprefix(own.get("prefix", "")), "")
        return f"{self.name} {value} {[own.get(name) for name in ('by', 'time', 'within', 'known_at')]}"

    @classmethod
    def from_stored(cls, settings: Any, nth: int, read: Callable[[str], bytes]) -> JobStep:
        step = cls.from_settings(settings)
        stored = msgspec.json.decode(read(step._path(nth)), type=_Stored)
        added = with_meanings(load_schema(stored.schema), stored.meanings)
        return FromRequest(step.name, added.features, stored.fitted)

    def _path(self, nth: int) -> str:
        return f"joined/{self.name}-{nth}.json"

    def nodes(self, task: Task) -> Sequence[Node]:
        return [Lookup((task,))]

    def nodes_after_splits(self, nth: int, options: SplitOptions, is_split: bool) -> Sequence[Node]:
        counting = CountMatches(for_later(self.name, nth, "matched"))
        has_splits = is_split or options.named_splits or options.split_column
        return [Map((Task("the share that matched", lambda _: counting),))] if has_splits else []

    def added(self, theirs: Schema) -> list[Feature]:
        raise NotImplementedError

    def sources_of(self, names: Sequence[str]) -> list[str]:
        """The table's columns whose values it would add under these names."""
        raise NotImplementedError

    def schema(self, schema: Schema) -> Schema:
        added = self.added(self.table.schema if self.table else schema)
        taken = {name.casefold() for f in schema.features for name in (f.name, *columns_of(f))}
        for name in (name for f in added for name in (f.name, *columns_of(f)) if name.casefold() in taken):
            raise self.error(f"it would add {name!r}, which the rows have already. Give it a `prefix`.")
        return with_features(schema, *added)

    def column(self, name: str, schema: Schema, is_theirs: bool = True) -> Feature:
        features = {feature.name: feature for feature in schema.features}
        if (spelled := spelled_as(name, features)) is None:
            where = "its table has" if is_theirs and not self.is_own else "there is"
            raise NoColumnError(
                f"{self.title()}: {where} no column {name!r}. {suggest(name, features, 'columns')}"
            )
        return features[spelled]

    def shared(self, context: Context, reach: Reach) -> dict[str, Any]:
        """The fields that every `Matcher` has."""
        own, time = context.unencoded_schema, self.time or {}
        other = self.table.schema if self.table else own
        ours = Side(self._single(self.by, own, False), *self._single(time, own, False))
        times = self._single([*time.values(), *filter(None, [self.known_at])], other, True)
        theirs = Side(self._single(self.by.values(), other, True), *times)
        for one, other_one in zip(ours.keys, theirs.keys, strict=True) if self.table else ():
            both = [("the job's rows", one.encodings), (f"the table of {self.name}", other_one.encodings)]
            agreed(one.name, both, "match on raw values")
        check_ordered(filter(None, [ours.time, *times]), self.title())
        try:
            forms = list(map(key_form, ours.keys, theirs.keys))
            clock = Clock.of([ours.time, *times]) if ours.time else Clock("int64")
            reach = reach._replace(length=clock.length(self.within))
        except ValueError as error:
            raise self.error(f"{error}.") from None
        added = Schema(tuple(self.added(self.table.schema if self.table else context.schema)))
        written = self.table.written if self.table else ""
        return {
            "name": self.name,
            "table": str(written["inputs"] if isinstance(written, dict) else written),
            "is_own": self.table is None,
            "context": context,
            "ours": ours,
            "theirs": theirs,
            "forms": forms,
            "clock": clock,
            "reach": reach,
            "stored": {self._path(context.nth): _Stored.of(added)},
        }

    def _single(self, names: Any, schema: Schema, is_theirs: bool) -> list[Feature]:
        features = [self.column(name, schema, is_theirs) for name in names]
        for feature in features:
            if feature.shape or columns_of(feature) != [feature.name]:
                raise self.error(f"keys and times are single values, and {feature.name!r} has several.")
        return features


def as_added(feature: Feature, name: str, **changes: Any) -> Feature:
    """It keeps its type, but not what its own table asked of it: an unmatched row has no value."""
    changes |= dict.fromkeys(("column", "default", "parallel_to", "source_id"))
    pixels = None if feature.pixels == "normalize" else feature.pixels
    return dataclasses.replace(feature, name=name, pixels=pixels, columns=(), required=False, **changes)


def types_of(feature: Feature) -> dict[str, pa.DataType]:
    """The Arrow type of each of its columns, with every digit of a float."""
    parts = [(feature.name, feature.type, feature.shape)]
    if columns_of(feature) != [feature.name] or feature.type == "file":
        parts = [(field.key, field.dtype, field.shape) for field in feature.fields()]
    return {name: typed_as(type.replace("float32", "float64"), len(shape)) for name, type, shape in parts}


@dataclass(frozen=True)
class FromRequest(JobStep):
    """One of these steps at serving, where the request brings the columns that it added."""

    kind: str
    features: Sequence[Feature]
    fitted: Mapping[str, str]

    @property
    def name(self) -> str:
        return self.kind

    @property
    def effects(self) -> Effects:
        return Effects(adds=[feature.name for feature in self.features])

    def schema(self, schema: Schema) -> Schema:
        return with_features(schema, *self.features)
