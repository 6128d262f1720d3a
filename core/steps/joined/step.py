"""The steps that add what other rows with a row's key say. `future.py` has the one that makes labels."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import msgspec
import numpy as np
import pyarrow as pa

from shardwright.base.options import NAMES, TEXT, choice, option
from shardwright.errors import NoColumnError, suggest
from shardwright.schema.files.schema_file import load_schema, schema_to_dict
from shardwright.schema.infer.meanings import with_meanings
from shardwright.schema.model import TEMPORAL, EncodedBy, Feature, Meaning, Schema
from shardwright.splits.options import SplitOptions
from shardwright.steps.declared import REQUIRED, Declared
from shardwright.steps.features import columns_of, has_parts, is_single, with_features
from shardwright.steps.fitted.encodings import agreed
from shardwright.steps.joined.aggregates import Aggregate, Count, Ends, Extreme, Sum
from shardwright.steps.joined.comparing import NUMBERS, Clock, key_form
from shardwright.steps.joined.matcher import Matcher, Reach, Side, count_matches
from shardwright.steps.joined.settings import COLUMN, COLUMNS, TABLE, VALUES, WITHIN, OtherTable, Value
from shardwright.steps.keys import check_ordered
from shardwright.steps.nodes import Context, Effects, JobStep, Lookup, Map, Node, PerBatch
from shardwright.steps.patterns import is_picked, spelled_as
from shardwright.steps.splitting.assign import Splitter
from shardwright.table import VARIABLE
from shardwright.table.arrays import to_mask, typed_as
from shardwright.table.rows import Fault, Rows

_BY = "The columns of the key: names that both tables have, or a mapping of ours to the table's."
_KNOWN_AT = "The table's column that says when a row became known. A row sees none that came later."
_PREFIX = "Goes before the added names."


class _Stored(msgspec.Struct, omit_defaults=True):
    """What serving must know of the added columns."""

    schema: dict[str, Any]
    meanings: dict[str, Meaning]
    fitted: dict[str, str] = {}  # For each whose source was encoded already, the step that did so.

    @classmethod
    def of(cls, added: Schema) -> bytes:
        meanings = {f.name: replace(f.meaning, stray=None) for f in added.features if f.meaning}
        fitted = {f.name: each.step for f in added.features for each in f.encodings if each.column}
        stored = cls(schema_to_dict(added), meanings, fitted)
        return msgspec.json.format(msgspec.json.encode(stored)) + b"\n"


class Added(NamedTuple):
    features: Sequence[Feature]
    aggregates: Sequence[Aggregate]  # They compute those,
    sources: Iterable[Feature]  # from these of the table.


@dataclass(frozen=True)
class Joining(Declared):
    """What `join`, `history` and `future` have in common. A subclass declares these as its settings."""

    if TYPE_CHECKING:
        table: OtherTable | None = None
        _: KW_ONLY
        by: Mapping[str, str]
        time: Mapping[str, str] | None = None
        within: str | float | None = None
        known_at: str | None = None
        prefix: str | None = None

    node = Lookup

    @property
    def their_times(self) -> list[str]:
        return [*(self.time or {}).values(), *filter(None, [self.known_at])]

    @property
    def is_own(self) -> bool:
        return self.table is None or self.table.is_own

    def with_table(self, **changes: Any) -> Self:
        return replace(self, table=self.table and replace(self.table, **changes))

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

    def nodes_after_splits(self, options: SplitOptions, is_split: bool) -> Sequence[Node]:
        counting = Map.of("the share that matched", lambda at: PerBatch(at.follows.with_matches_counted))
        return [counting] if is_split or options.named_splits or options.split_column else []

    @property
    def reach(self) -> Reach:
        """Where a row's window lies. Its length comes from `within`."""
        return Reach()

    def added(self, theirs: Schema) -> Added:
        raise NotImplementedError

    def sources_of(self, names: Sequence[str]) -> list[str]:
        """The table's columns whose values it would add under these names."""
        raise NotImplementedError

    def schema(self, schema: Schema) -> Schema:
        added = self.added(self.table.schema if self.table else schema).features
        taken = {name.casefold() for f in schema.features for name in (f.name, *columns_of(f))}
        for name in (name for f in added for name in (f.name, *columns_of(f)) if name.casefold() in taken):
            raise self.error(f"it would add {name!r}, which the rows have already. Give it a `prefix`.")
        return with_features(schema, *added)

    def column(self, name: str, schema: Schema, is_theirs: bool = True) -> Feature:
        features = {feature.name: feature for feature in schema.features}
        if (spelled := spelled_as(name, features)) is None:
            where = "its table has" if is_theirs and not self.is_own else "there is"
            hint = suggest(name, features, "columns")
            raise NoColumnError(f"{self.title()}: {where} no column {name!r}. {hint}")
        return features[spelled]

    def bind(self, context: Context) -> Matcher:
        own = context.unencoded_schema
        other = self.table.schema if self.table else own
        ours = Side(self._single(self.by, own, False), *self._single(self.time or (), own, False))
        times = self._single(self.their_times, other, True)
        theirs = Side(self._single(self.by.values(), other, True), *times)
        for one, other_one in zip(ours.keys, theirs.keys, strict=True) if self.table else ():
            both = [("the job's rows", one.encodings), (f"the table of {self.name}", other_one.encodings)]
            agreed(one.name, both, "match on raw values")
        check_ordered(filter(None, [ours.time, *times]), self.title())
        added = self.added(self.table.schema if self.table else context.schema)
        written = self.table.written if self.table else ""
        try:
            forms = list(map(key_form, ours.keys, theirs.keys))
            clock = Clock.of([ours.time, *times]) if ours.time else Clock("int64")
            reach = self.reach._replace(length=clock.length(self.within))
        except ValueError as error:
            raise self.error(f"{error}.") from None
        return Matcher(
            name=self.name,
            table=str(written["inputs"] if isinstance(written, dict) else written),
            is_own=self.table is None,
            context=context,
            ours=ours,
            theirs=theirs,
            forms=forms,
            clock=clock,
            reach=reach,
            aggregates=added.aggregates,
            sources={name: type for source in added.sources for name, type in _types_of(source).items()},
            stored={self._path(context.nth): _Stored.of(Schema(tuple(added.features)))},
        )

    def _single(self, names: Iterable[str], schema: Schema, is_theirs: bool) -> list[Feature]:
        features = [self.column(name, schema, is_theirs) for name in names]
        for feature in features:
            if not is_single(feature):
                raise self.error(f"keys and times are single values, and {feature.name!r} has several.")
        return features


def _as_added(feature: Feature, name: str, **changes: Any) -> Feature:
    """It keeps its type, but not what its own table asked of it: an unmatched row has no value."""
    changes |= dict.fromkeys(("column", "default", "parallel_to", "source_id"))
    pixels = None if feature.pixels == "normalize" else feature.pixels
    return replace(feature, name=name, pixels=pixels, columns=(), required=False, **changes)


def _types_of(feature: Feature) -> dict[str, pa.DataType]:
    """The Arrow type of each of its columns, with every digit of a float."""
    parts = [(feature.name, feature.type, feature.shape)]
    if has_parts(feature) or feature.type == "file":
        parts = [(field.key, field.dtype, field.shape) for field in feature.fields()]
    return {name: typed_as(type.replace("float32", "float64"), len(shape)) for name, type, shape in parts}


@dataclass(frozen=True)
class Join(Joining):
    """Adds the columns of the one row of another table with the row's key, or of the newest by its time."""

    table: OtherTable = option(
        TABLE, REQUIRED, "Any input, or a mapping of `inputs` with their `schema`, read options and `where`."
    )
    _: KW_ONLY
    by: Mapping[str, str] = option(COLUMNS, REQUIRED, _BY)
    columns: Sequence[str] = option(NAMES, (), "Those to add. By default, all but the key and the times.")
    time: Mapping[str, str] | None = option(COLUMN, None, "Take the newest row at or before this time.")
    within: str | float | None = option(WITHIN, None, "How old that row may be, such as 30d.")
    known_at: str | None = option(TEXT, None, _KNOWN_AT)
    prefix: str | None = option(TEXT, None, _PREFIX)
    unmatched: Literal["keep", "drop", "reject"] = option(
        choice("keep", "drop", "reject"), "keep", "What becomes of a row that matches none."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("within", "known_at"):
            if getattr(self, name) is not None and not self.time:
                raise self.error(f"`{name}` needs `time`.")

    @property
    def effects(self) -> Effects:
        return Effects(
            adds=[(self.prefix or "") + name for name in self.columns or ["*"]],
            compares=[*self.by, *(self.time or ())],
            by_value=list(self.time or ()),
            rows="same" if self.unmatched == "keep" else "fewer",
        )

    def nodes_after_splits(self, options: SplitOptions, is_split: bool) -> Sequence[Node]:
        return super().nodes_after_splits(options, is_split) if self.unmatched == "keep" else ()

    def added(self, theirs: Schema) -> Added:
        used = [self.column(name, theirs) for name in (*self.by.values(), *self.their_times)]
        try:
            taken = self.features(self.columns, theirs) or [f for f in theirs.features if f not in used]
        except NoColumnError as error:
            raise NoColumnError(str(error).replace("there is no", "its table has no", 1)) from None
        prefix = self.prefix or ""
        if not taken and self.unmatched == "keep":
            raise self.error(
                "its table has no column to add. To keep the rows that match, give `unmatched: drop`."
            )
        newest = Ends({prefix + name: name for f in taken for name in _types_of(f)}, is_last=True)
        return Added([_as_added(feature, prefix + feature.name) for feature in taken], [newest], taken)

    def sources_of(self, names: Sequence[str]) -> list[str]:
        return [name.casefold().removeprefix((self.prefix or "").casefold()) for name in names]

    def bind(self, context: Context) -> Matcher:
        matcher = replace(super().bind(context), needs_a_match=True)
        if self.unmatched == "keep":
            return matcher
        splitter = context.splitter_if_known()
        return _Dropping(**vars(matcher), rejects=self.unmatched == "reject", splitter=splitter)


@dataclass(frozen=True, kw_only=True)
class _Dropping(Matcher):
    """Leaves out the rows that match none."""

    rejects: bool
    splitter: Splitter | None  # To tell the splits of the rows that it leaves out, before those are assigned.

    def finished(self, rows: Rows, matched: pa.Array, times: pa.Array) -> Rows:
        assigned = self.splitter.tried_on(rows) if self.splitter else rows
        count_matches(assigned, to_mask(matched)[assigned.numbers if self.splitter else slice(None)])
        if not self.rejects:
            return rows.where(matched)
        keys, fix = self.context.unencoded(rows), "To let such rows by, give `unmatched: keep` or `drop`."
        reason, unmatched = f"no row of {self.table} matches", np.flatnonzero(~to_mask(matched)).tolist()
        return rows.reject({at: Fault(reason, found=self.ours.key_at(keys, at), fix=fix) for at in unmatched})


@dataclass(frozen=True, kw_only=True)
class Window(Joining):
    """Adds values over those of a key's rows that lie in a range of time."""

    table: OtherTable | None = option(TABLE, None, "As for `join`. By default, the job's own rows.")
    by: Mapping[str, str] = option(COLUMNS, REQUIRED, _BY)
    time: Mapping[str, str] = option(COLUMN, REQUIRED, "The column of the time, named as in `by`.")
    values: Mapping[str, str] = option(
        VALUES,
        REQUIRED,
        "Names for count, sum(c), mean(c), min(c), max(c), first(c), last(c), first(c, n) or last(c, n).",
    )
    within: str | float | None = option(
        WITHIN, None, "The window's length, such as 7d. By default, no bound."
    )
    prefix: str | None = option(TEXT, None, _PREFIX)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_own and any(ours != theirs for ours, theirs in self.time.items()):
            raise self.error(
                "over the job's own rows, `time` is one column. Otherwise a row could see itself."
            )

    @property
    def _values(self) -> dict[str, Value]:
        return {(self.prefix or "") + name: Value.of(text) for name, text in self.values.items()}

    @property
    def effects(self) -> Effects:
        if not self.is_own:
            changes = dict.fromkeys(self._values, ())
            return Effects(changes=changes, compares=[*self.by, *self.time], by_value=list(self.time))
        return Effects(
            changes={name: [value.column] if value.column else [] for name, value in self._values.items()},
            compares=[*self.by, *self.by.values(), *self.their_times],
            by_value=self.their_times,
            sees_other_rows=True,
            is_window=True,
        )

    def sources_of(self, names: Sequence[str]) -> list[str]:
        return [v.column for name, v in self._values.items() if v.column and is_picked(name, names)]

    def added(self, theirs: Schema) -> Added:
        sources = {name: self.column(v.column, theirs) for name, v in self._values.items() if v.column}
        made = [self._made(name, value, sources.get(name)) for name, value in self._values.items()]
        return Added([feature for feature, _ in made], [aggregate for _, aggregate in made], sources.values())

    def _made(self, name: str, value: Value, source: Feature | None) -> tuple[Feature, Aggregate]:
        if source is None:
            return Feature(name, "int64"), Count(name)
        function, is_extreme = value.function, value.function in ("min", "max")
        if has_parts(source) or source.type == "file":
            raise self.error(f"{function} cannot take {source.name!r}, which is no plain value or list.")
        if function in ("first", "last"):
            as_list = {"shape": (VARIABLE, *source.shape), "separator": None} if value.items else {}
            ends = Ends({name: source.name}, function == "last", value.items)
            return _as_added(source, name, **as_list), ends
        if source.shape or source.type not in (*NUMBERS, "bool", *(TEMPORAL if is_extreme else ["duration"])):
            found = f"a list of {source.type}" if source.shape else source.type
            raise self.error(
                f"{function} takes numbers{' or times' * is_extreme}, and {source.name!r} is {found}. "
                "If it holds those, declare its type in the schema."
            )
        if is_extreme:
            return _as_added(source, name), Extreme(name, source.name, function == "min")
        of_whole = "float32" if function == "mean" else "int64"
        type = of_whole if source.type in ("int64", "bool") else source.type
        behind = (*source.encodings, EncodedBy(self.name)) if source.encodings else ()
        return Feature(name, type, encodings=behind), Sum(name, source.name, type, function == "mean")


@dataclass(frozen=True, kw_only=True)
class History(Window):
    """Adds values over the rows with the row's key that come strictly before its time."""

    known_at: str | None = option(TEXT, None, _KNOWN_AT)

    @property
    def reach(self) -> Reach:
        return Reach(has_ties=False)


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
