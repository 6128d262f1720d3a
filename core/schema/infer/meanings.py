"""What columns mean beyond the types that store them: by the input's own types, and by what text spells."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import pyarrow as pa
import pyarrow.compute as pc

from shardwright.errors import excerpt
from shardwright.schema.cells.numbers import EXAMPLE_BYTES
from shardwright.schema.cells.times import NANOSECONDS, names_zone, read_times
from shardwright.schema.conform.by_value import FOR_OPEN_DATES, values_spelled, words_of
from shardwright.schema.infer.contents import Contents
from shardwright.schema.infer.profile import Profile
from shardwright.schema.model import AUTO, TEMPORAL, UUID, Feature, Meaning, Schema
from shardwright.table.arrays import present, to_mask

# Numbers that only a file's own decimal and thousands marks could read.
_WITH_MARKS = r"^[-+]?(\d+,\d+|\d{1,3}([.,' ]\d{3})+([.,]\d+)?)$"
_WITH_SHORT_YEAR = r"^(\d\d?/\d\d?/|\d\d\.\d\d\.|\d\d?-(\d\d?|[A-Za-z]{3})-)\d\d( |$)"


def with_meanings(schema: Schema, meanings: Mapping[str, Meaning | None]) -> Schema:
    features = (replace(f, meaning=meanings[f.name]) if meanings.get(f.name) else f for f in schema.features)
    return replace(schema, features=tuple(features))


def with_input_types(schema: Schema, profile: Profile) -> Schema:
    """With the meanings that the survey shows."""
    folded = {name.casefold(): contents for name, contents in profile.contents.items()}
    found = {f: profile.contents.get(f.source) or folded.get(f.source.casefold()) for f in schema.features}
    return with_meanings(schema, {f.name: _by_types(f, seen) for f, seen in found.items() if seen})


def with_exact_times(schema: Schema, declared: Schema | None) -> Schema:
    """Only a declared type lets a time lose its nanoseconds."""
    typed = {f.source.casefold() for f in (declared.features if declared else ()) if f.type != AUTO}
    exact = {f.name: f.source.casefold() not in typed for f in schema.features if f.type in TEMPORAL}
    features = (replace(f, is_exact=exact[f.name]) if f.name in exact else f for f in schema.features)
    return replace(schema, features=tuple(features))


def _by_types(feature: Feature, contents: Contents) -> Meaning | None:
    types = contents.arrow_types
    if contents.cells or not types:
        return None
    if feature.type == "bytes" and types == {pa.binary(16)}:  # As Parquet, Arrow and Iceberg store them.
        return UUID
    if feature.type == "timestamp" and all(map(pa.types.is_temporal, types)):
        return Meaning("timestamp", is_zoned=any(getattr(type, "tz", None) for type in types))
    if feature.type in ("float32", "float64") and all(map(pa.types.is_decimal, types)):
        return Meaning("decimal", scale=max(0, *(type.scale for type in types)))
    return Meaning("float32") if feature.type in ("float32", "float64") and types == {pa.float32()} else None


@dataclass
class TextProfile:
    """What the cells of a column of text spell. Profiles merge in any order."""

    counts: Counter[str] = field(default_factory=Counter)
    day_first: frozenset[bool] = frozenset()
    orders: frozenset[tuple[str, ...]] = frozenset()  # Of ordered categories.
    stray: str | None = None  # The least of the cells that are no number.

    @classmethod
    def of(cls, text: pa.Array) -> "TextProfile":
        if isinstance(text, pa.DictionaryArray) and text.type.ordered:
            return cls(orders=frozenset([tuple(text.dictionary.to_pylist())]))
        distinct = pc.value_counts(words_of(text).drop_null())
        words, amounts = distinct.field("values"), distinct.field("counts").to_numpy()
        stray = pc.min(words.filter(values_spelled(words, Meaning("float64"))[0].is_null())).as_py()
        total, has_digits = int(amounts.sum()), to_mask(pc.match_substring_regex(words, r"\d"))
        words, amounts = words.filter(has_digits), amounts[has_digits]
        times = read_times(words, Feature("", "timestamp"))
        kinds = ("time", "duration", "int64", "float64")
        spell = {kind: present(values_spelled(words, Meaning(kind))[0]) for kind in kinds}
        spell["timestamp"] = present(times.values) | times.unclear
        spell["open"] = times.unclear
        spell["zoned"] = spell["timestamp"] & names_zone(words.filter(spell["timestamp"]))
        spell["timed"] = spell["timestamp"] & to_mask(pc.match_substring_regex(words, r":|\d{6}(\D|$)"))
        spell["timed"] &= ~to_mask(pc.match_substring_regex(words, r"^\d{8}$"))
        spell["fine"] = to_mask(pc.match_substring_regex(words, NANOSECONDS))
        spell["marked"] = ~spell["float64"] & to_mask(pc.match_substring_regex(words, _WITH_MARKS))
        spell["short"] = to_mask(pc.match_substring_regex(words, _WITH_SHORT_YEAR))
        spell["long"] = to_mask(pc.match_substring_regex(words, r"^[-+]?0*[1-9]\d{15,}$"))
        counts = {kind: int(amounts[mask].sum()) for kind, mask in spell.items()}
        return cls(Counter(counts | {"all": total}), times.day_first, stray=stray and stray[:EXAMPLE_BYTES])

    def merge(self, other: "TextProfile") -> "TextProfile":
        stray = min(filter(None, (self.stray, other.stray)), default=None)
        counts, day_first = self.counts + other.counts, self.day_first | other.day_first
        return TextProfile(counts, day_first, self.orders | other.orders, stray)

    def meaning(self, day_first: bool | None = None) -> Meaning | None:
        """That of most of its cells. `day_first` is what the days before have shown."""
        counts = self.counts
        if self.orders:
            return _category(self.orders, is_whole=not counts["all"])
        if not counts["all"]:
            return None
        kind = max(("timestamp", "time", "duration", "float64"), key=counts.__getitem__)
        if 2 * counts["short"] > counts["all"]:
            return Meaning("date", problem=f"has dates whose year is not written out. {FOR_OPEN_DATES}")
        if 2 * (counts[kind] + counts["marked"]) < counts["all"]:
            return Meaning("string")
        if counts["marked"] > counts[kind] or kind == "float64":
            return self._numbers()
        meaning = self._dates(day_first) if kind == "timestamp" else Meaning(kind)
        return replace(meaning, has_nanoseconds=kind != "duration" and bool(counts["fine"]))

    def _dates(self, day_first: bool | None) -> Meaning:
        kind = "timestamp" if self.counts["timed"] else "date"
        if day_first is None and len(self.day_first) == 1:
            (day_first,) = self.day_first
        is_open = day_first is None and self.counts["open"]
        problem = f"has dates whose day and month could be either way round. {FOR_OPEN_DATES}"
        is_zoned = bool(self.counts["zoned"])
        return Meaning(kind, day_first, is_zoned, problem=problem if is_open else None)

    def _numbers(self) -> Meaning:
        counts = self.counts
        if counts["marked"]:
            problem = "is text, and holds numbers with marks such as 1,5. Declare its type in the schema."
            return Meaning("float64", problem=problem)
        if counts["int64"] == counts["float64"]:
            return Meaning("int64", stray=self.stray)
        problem = "is text, and holds numbers with too many digits to compare. Cast it to DECIMAL(38)."
        return Meaning("float64", stray=self.stray, problem=problem if counts["long"] else None)


def _category(orders: Iterable[tuple[str, ...]], is_whole: bool) -> Meaning:
    """A file may lack some of the categories, but all must agree on the order of those that they have."""
    longest, *others = sorted(orders, key=lambda order: (-len(order), order))
    if is_whole and all(tuple(filter(set(order).__contains__, longest)) == order for order in others):
        return Meaning("category", order=longest)
    problem = (
        f"has ordered categories, such as {excerpt(list(longest))}, but not in one order throughout. "
        "Declare it as a label, with its `names` in order."
    )
    return Meaning("category", order=longest, problem=problem)
