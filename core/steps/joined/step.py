"""The steps that add what other rows with a row's key say, and their settings. `future.py` makes labels."""

import datetime
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import msgspec
import numpy as np
import pyarrow as pa

from shardwright.base.options import NAMES, TEXT, Kind, choice, number_or_nan, option
from shardwright.base.passwords import without_password
from shardwright.dataset.manifest import InputRules, parse_stored
from shardwright.schema.files import load_schema, schema_to_dict
from shardwright.schema.infer.resolve import with_meanings
from shardwright.schema.model import TEMPORAL, EncodedBy, Feature, Meaning, Schema
from shardwright.splits.options import SplitOptions
from shardwright.steps.features import columns_of, has_parts, is_single, with_features
from shardwright.steps.joined.events import LATEST, Aggregate, Ends, Extreme, Sum
from shardwright.steps.joined.matcher import NUMBERS, Matcher, Side, count_matches
from shardwright.steps.nodes import REQUIRED, Context, Declared, Effects, JobStep, Lookup, Map, Node, PerBatch
from shardwright.steps.patterns import is_picked, spelled_as
from shardwright.steps.rowwise import Where
from shardwright.table import VARIABLE
from shardwright.table.arrays import to_mask
from shardwright.table.rows import Fault, Rows

DAY = 86_400 * 10**6
MOST_ITEMS = 1_000_000

_UNITS = {"ms": 1000, "s": 10**6, "m": 60 * 10**6, "h": DAY // 24, "d": DAY, "w": 7 * DAY}
_BY = "The columns of the key: names that both tables have, or a mapping of ours to the table's."
_KNOWN_AT = "The table's column that says when a row became known. A row sees none that came later."
_PREFIX = "Goes before the added names."


@dataclass(frozen=True)
class OtherTable:
    """Describes the table in which a step looks rows up. The plan reads it."""

    written: Any  # As the job gives it, for the manifest.
    inputs: Any  # Locations, or a table in memory.
    options: Mapping[str, Any] = field(default_factory=dict)
    steps: tuple[JobStep, ...] = ()  # Its rows go through these first.
    folder: str = ""  # Where its relative paths start.
    is_own: bool = False  # Whether it is a dated job's own rows, with those of the neighbouring days.
    is_dated: bool = False  # Whether the job's rows are those of some days only.
    is_complete: bool = False  # Whether a dated job has waited for every day that its windows reach.
    feeds_window: bool = False  # Whether its step prepares neighbouring days, of which it withholds no row.
    read_pins: Callable[[], Any] | None = None  # In a dated job, so that the added columns keep their types.
    schema: Schema = field(default_factory=lambda: Schema(()))  # Known once it is surveyed.
    rules: InputRules = field(default_factory=InputRules)  # Likewise.

    @property
    def is_in_memory(self) -> bool:
        return not isinstance(self.inputs, tuple)


def _table(value: Any) -> OtherTable:
    if isinstance(value, OtherTable):
        return value
    if isinstance(value, Mapping):
        options = {str(name).replace("-", "_"): each for name, each in value.items()}
        if "inputs" not in options:
            raise ValueError("a mapping needs `inputs`")
        table = _table(options.pop("inputs"))
        where = options.pop("where", None)
        choice = {"table": options.get("table"), "query": options.get("query"), "where": where}
        written = {"inputs": table.written} | {name: each for name, each in choice.items() if each}
        return OtherTable(written, table.inputs, options, steps=(Where(where),) if where else ())
    listed = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(each, str | os.PathLike | int | float | None) for each in listed):
        return OtherTable("a table in memory", list(value) if isinstance(value, tuple) else value)
    inputs = tuple(without_password(TEXT.parse(each)) for each in listed)
    return OtherTable(inputs[0] if len(inputs) == 1 else list(inputs), inputs)


def _columns(value: Any) -> dict[str, str]:
    if isinstance(value, list | tuple):
        pairs = {ours: theirs for each in value for ours, theirs in _columns(each).items()}
    elif isinstance(value, Mapping):
        pairs = dict(zip(NAMES.parse(list(value)), NAMES.parse(list(value.values())), strict=True))
    else:
        pairs = {name: name for name in NAMES.parse(value)}
    if not pairs:
        raise ValueError("it names no column")
    return pairs


def _column(value: Any) -> dict[str, str]:
    if len(pairs := _columns(value)) > 1:
        raise ValueError("expected one column, or a mapping of ours to the table's")
    return pairs


def microseconds_in(duration: object) -> int | None:
    found = re.fullmatch(rf"(\d+(?:\.\d+)?) ?({'|'.join(_UNITS)})", str(duration))
    return int(Fraction(found[1]) * _UNITS[found[2]]) if found else None


def _within(value: Any) -> str | float:
    if isinstance(value, datetime.timedelta):
        value = f"{value.total_seconds():f}s"
    if microseconds_in(value) is not None:
        return str(value)
    if not 0 <= (number := number_or_nan(str(value))) < math.inf:
        raise ValueError("expected a duration such as 90s, 15m, 12h or 7d, or a number")
    return int(value) if str(value).isdigit() else number


class Value(NamedTuple):
    function: str
    column: str | None = None
    items: int | None = None  # The most, for a list.

    @classmethod
    def of(cls, text: str) -> Self:
        if re.fullmatch(r"count(\(\*?\))?", text.strip(), re.I):
            return cls("count")
        call = r'(sum|mean|min|max|first|last) *\( *(?:"(.+)"|([^,()]+?)) *(?:, *(\d+) *)?\)'
        found = re.fullmatch(call, text.strip(), re.I)
        if not found or (found[4] and found[1].lower() not in ("first", "last")):
            raise ValueError(
                f"{text!r} is none of count, sum(c), mean(c), min(c), max(c), first(c), last(c), first(c, n) "
                "and last(c, n). In YAML's braces, put one that has a comma in quotes. A column's name that "
                'has commas or brackets goes in double quotes, as in sum("mass (g)")'
            )
        if found[4] and not 0 < int(found[4]) <= MOST_ITEMS:
            raise ValueError(f"a list has from 1 to {MOST_ITEMS:,} items")
        return cls(found[1].lower(), found[2] or found[3], int(found[4]) if found[4] else None)


def _values(value: Any) -> dict[str, str]:
    if not (isinstance(value, Mapping) and value):
        raise ValueError("expected names with their values, as in {clicks: count, spent: sum(amount)}")
    for text in value.values():
        Value.of(str(text))
    return {str(name): str(text) for name, text in value.items()}


TABLE = Kind("str, list or dict", "INPUT", _table, {"type": ["string", "array", "object"]})
COLUMNS = Kind("str, list or dict", "COL", _columns, {"type": ["string", "array", "object"]})
COLUMN = Kind("str or dict", "COL", _column, {"type": ["string", "object"]})
WITHIN = Kind("str or float", "DURATION", _within, {"type": ["string", "number"]})
MOMENT = Kind("str or float", "TIME", str, {"type": ["string", "number"]})
VALUES = Kind("dict", "NAME: VALUE", _values, {"type": "object"})


class Added(msgspec.Struct, omit_defaults=True):
    """What serving must know of the added columns."""

    schema: dict[str, Any]
    meanings: dict[str, Meaning]
    fitted: dict[str, str] = {}  # For each whose source was encoded already, the step that did so.

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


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

    def length_on(self, clock: str) -> float | None:
        """That of `within`, for times of this type."""
        if self.within is None:
            return None
        if (clock in NUMBERS) == isinstance(self.within, str):
            wanted = "a number in the same unit" if clock in NUMBERS else "a duration, such as 7d"
            raise self.error(f"the time is {clock}, so `within` must be {wanted}.")
        if isinstance(self.within, str):
            return microseconds_in(self.within)
        return min(int(self.within), LATEST) if clock == "int64" else self.within

    def with_table(self, **changes: Any) -> Self:
        return replace(self, table=self.table and replace(self.table, **changes))

    def located(self, folder: str) -> Self:
        return self.with_table(folder=self.table.folder or folder) if self.table else self

    def settings(self) -> Any:
        settings = self.recipe()
        if settings.pop("table", None) and self.table and not self.table.is_own:
            settings = {"table": self.table.written} | settings
        for name in settings.keys() & {"by", "time"}:
            if all(ours == theirs and "," not in ours for ours, theirs in settings[name].items()):
                settings[name] = ",".join(settings[name]) if name == "time" else list(settings[name])
        return settings

    def computation_of(self, column: str) -> str | None:
        """The table's place and the other columns that it adds leave this one as it is."""
        own = self.settings()
        value = own.get("values", {}).get(column.removeprefix(own.get("prefix", "")), "")
        return f"{self.name} {value} {[own.get(name) for name in ('by', 'time', 'within', 'known_at')]}"

    def for_serving(self, added: Sequence[Feature], nth: int) -> dict[str, bytes]:
        meanings = {f.name: replace(f.meaning, stray=None) for f in added if f.meaning}
        fitted = {f.name: each.step for f in added for each in f.encodings if each.column}
        stored = Added(schema_to_dict(Schema(tuple(added))), meanings, fitted)
        return {self.stored_path(nth): stored.to_json()}

    def stored_path(self, nth: int) -> str:
        return f"joined/{self.name}-{nth}.json"

    def from_stored(self, nth: int, read: Callable[[str], bytes]) -> JobStep:
        stored = parse_stored(read(self.stored_path(nth)), self.stored_path(nth), Added)
        added = with_meanings(load_schema(stored.schema), stored.meanings)
        return FromRequest(self.name, added.features, stored.fitted)

    def nodes_after_splits(self, options: SplitOptions, is_split: bool) -> Sequence[Node]:
        counting = Map.of("the share that matched", lambda at: PerBatch(at.follows.with_matches_counted))
        return [counting] if is_split or options.named_splits or options.split_column else []

    def aggregates(self, theirs: Schema) -> list[Aggregate]:
        raise NotImplementedError

    def sources_of(self, names: Sequence[str]) -> list[str]:
        """The table's columns whose values it would add under these names."""
        raise NotImplementedError

    def schema(self, schema: Schema) -> Schema:
        added = [each.feature for each in self.aggregates(self.table.schema if self.table else schema)]
        taken = {name.casefold() for f in schema.features for name in (f.name, *columns_of(f))}
        for name in (name for f in added for name in (f.name, *columns_of(f)) if name.casefold() in taken):
            raise self.error(f"it would add {name!r}, which the rows have already. Give it a `prefix`.")
        return with_features(schema, *added)

    def column(self, name: str, schema: Schema, is_theirs: bool = True) -> Feature:
        features = {feature.name: feature for feature in schema.features}
        if (spelled := spelled_as(name, features)) is None:
            where = "its table has" if is_theirs and not self.is_own else "there is"
            raise self.no_column(name, features, where)
        return features[spelled]

    def side(self, keys: Iterable[str], times: Iterable[str], schema: Schema, is_theirs: bool) -> Side:
        found = [[self.column(name, schema, is_theirs) for name in names] for names in (keys, times)]
        for feature in (*found[0], *found[1]):
            if not is_single(feature):
                raise self.error(f"keys and times are single values, and {feature.name!r} has several.")
        return Side(found[0], *found[1])

    def bind(self, context: Context) -> Matcher:
        return Matcher(self, context)


def _as_added(feature: Feature, name: str, **changes: Any) -> Feature:
    """It keeps its type, but not what its own table asked of it: an unmatched row has no value."""
    changes |= dict.fromkeys(("column", "default", "parallel_to", "source_id"))
    pixels = None if feature.pixels == "normalize" else feature.pixels
    return replace(feature, name=name, pixels=pixels, columns=(), required=False, **changes)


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

    def aggregates(self, theirs: Schema) -> list[Aggregate]:
        used = [self.column(name, theirs) for name in (*self.by.values(), *self.their_times)]
        taken = self.features(self.columns, theirs, "its table has")
        taken = taken or [feature for feature in theirs.features if feature not in used]
        if not taken and self.unmatched == "keep":
            raise self.error(
                "its table has no column to add. To keep the rows that match, give `unmatched: drop`."
            )
        return [Ends(_as_added(f, (self.prefix or "") + f.name), f, "last") for f in taken]

    def sources_of(self, names: Sequence[str]) -> list[str]:
        return [name.casefold().removeprefix((self.prefix or "").casefold()) for name in names]

    def bind(self, context: Context) -> Matcher:
        return _Joiner(self, context)


class _Joiner(Matcher):
    step: Join
    has_ties = needs_a_match = True

    def finished(self, rows: Rows, matched: pa.Array, times: pa.Array) -> Rows:
        if self.step.unmatched == "keep":
            return super().finished(rows, matched, times)
        count_matches(rows, self.context.splits_so_far(rows), matched)
        if self.step.unmatched == "drop":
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

    def aggregates(self, theirs: Schema) -> list[Aggregate]:
        return [self._aggregate(name, value, theirs) for name, value in self._values.items()]

    def _aggregate(self, name: str, value: Value, theirs: Schema) -> Aggregate:
        if value.column is None:
            return Aggregate(Feature(name, "int64"))
        source = self.column(value.column, theirs)
        function, is_extreme = value.function, value.function in ("min", "max")
        if has_parts(source) or source.type == "file":
            raise self.error(f"{function} cannot take {source.name!r}, which is no plain value or list.")
        if function in ("first", "last"):
            as_list = {"shape": (VARIABLE, *source.shape), "separator": None} if value.items else {}
            return Ends(_as_added(source, name, **as_list), source, function, value.items)
        if source.shape or source.type not in (*NUMBERS, "bool", *(TEMPORAL if is_extreme else ["duration"])):
            found = f"a list of {source.type}" if source.shape else source.type
            raise self.error(
                f"{function} takes numbers{' or times' * is_extreme}, and {source.name!r} is {found}. "
                "If it holds those, declare its type in the schema."
            )
        if is_extreme:
            return Extreme(_as_added(source, name), source, function)
        of_whole = "float32" if function == "mean" else "int64"
        type = of_whole if source.type in ("int64", "bool") else source.type
        behind = (*source.encodings, EncodedBy(self.name)) if source.encodings else ()
        return Sum(Feature(name, type, encodings=behind), source, function)


@dataclass(frozen=True, kw_only=True)
class History(Window):
    """Adds values over the rows with the row's key that come strictly before its time."""

    known_at: str | None = option(TEXT, None, _KNOWN_AT)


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
