"""Text as the dates, numbers or categories that it spells, so that it compares and orders by them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.errors import excerpt
from shardwright.schema.cells.numbers import EXAMPLE_BYTES
from shardwright.schema.cells.parse import AS_FLOAT64, AS_INT64, CellTable, Converted, are_markers, trimmed
from shardwright.schema.cells.times import NANOSECONDS, names_zone, read_times
from shardwright.schema.conform.casts import without_nan
from shardwright.schema.model import TEMPORAL, Feature, Meaning
from shardwright.table.arrays import Mask, decoded, present, to_mask, without
from shardwright.table.files import CellStyle
from shardwright.table.rows import Faults, faults_at

_UNCLEAR = "day and month could be either way round"
_FOR_STRAYS = "Correct the cell, list it in --missing, or leave its row out with an earlier `where`."
_FOR_OPEN_DATES = (
    "Declare it as a date or a timestamp with a `format`, such as '%d/%m/%Y' or '%m/%d/%Y', in the schema."
)
# Numbers that only a file's own decimal and thousands marks could read.
_WITH_MARKS = r"^[-+]?(\d+,\d+|\d{1,3}([.,' ]\d{3})+([.,]\d+)?)$"
_WITH_SHORT_YEAR = r"^(\d\d?/\d\d?/|\d\d\.\d\d\.|\d\d?-(\d\d?|[A-Za-z]{3})-)\d\d( |$)"


def words_of(text: pa.Array) -> pa.Array:
    """With no padding, and with gaps for what is missing in a column of dates or numbers, such as NA."""
    words = trimmed(decoded(text).cast(pa.string()))
    return without(words, are_markers(words))


def by_value(text: pa.Array, meaning: Meaning) -> Converted:
    """The value of each text, and a fault for each that spells none."""
    if meaning.type == "category":
        places = pc.index_in(decoded(text).cast(pa.string()), pa.array(meaning.order, pa.string()))
        unknown = present(text) & ~present(places)
        return places, faults_at(text, unknown, "expected one of the ordered categories", _FOR_STRAYS)
    values, unclear = values_spelled(words := words_of(text), meaning)
    kind = meaning.type if meaning.type in TEMPORAL else "number"
    reason = f"the text is compared as a {kind}, but is none"
    faults = faults_at(text, present(words) & ~present(values), reason, _FOR_STRAYS)
    return values, faults | faults_at(text, unclear, _UNCLEAR, _FOR_OPEN_DATES)


def order_keys(column: pa.Array, feature: Feature) -> tuple[list[pa.Array], Faults]:
    """What to sort by, in turn, to order rows by this column. A row with no value has nulls in all."""
    meaning, faults = feature.meaning, Faults()
    if feature.type != "string" or (meaning and meaning.type == "string"):
        return [decoded(column)], faults
    if meaning:
        values, faults = by_value(column, meaning)
        keys = [values, _nanoseconds(column, values)] if meaning.has_nanoseconds else [values]
    else:  # A step made it, so each text must speak for itself: dates, then times, numbers and all else.
        words, text, keys = words_of(column), decoded(column), []
        for type in ("timestamp", "time", "int64", "float64"):
            values, unclear = values_spelled(words, Meaning(type))
            faults |= faults_at(column, unclear, _UNCLEAR, _FOR_OPEN_DATES)
            keys.append(values)
        text = without(text, np.any(list(map(present, keys)), axis=0))
        times = [key for values in keys[:2] for key in (values, _nanoseconds(column, values))]
        keys = [*times, keys[3], keys[2], text]  # Integers order what doubles cannot tell apart.
    return keys, {row: replace(fault, column=feature.name) for row, fault in faults.items()}


def _nanoseconds(text: pa.Array, times: pa.Array) -> pa.Array:
    """What the times have lost of their text, since they count microseconds."""
    if times.null_count == len(times):
        return pa.nulls(len(times), pa.int64())
    digits = pc.struct_field(pc.extract_regex(decoded(text).cast(pa.string()), NANOSECONDS), 0)
    return without(pc.ascii_rpad(digits.fill_null(""), 3, "0").cast(pa.int64()), ~present(times))


def values_spelled(words: pa.Array, meaning: Meaning) -> tuple[pa.Array, Mask]:
    """The values, and where a date has none since its day and month are open."""
    if meaning.type not in TEMPORAL:
        kind = AS_INT64 if meaning.type == "int64" else AS_FLOAT64
        (numbers,) = CellTable.of(words).convert([0], [kind], CellStyle())
        return without_nan(numbers.values), np.zeros(len(words), bool)
    times = read_times(words, Feature("", meaning.type, meaning=meaning))
    is_zoneless = meaning.type == "timestamp" and not meaning.is_zoned
    return times.values.cast(pa.timestamp("us")) if is_zoneless else times.values, times.unclear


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
            return Meaning("date", problem=f"has dates whose year is not written out. {_FOR_OPEN_DATES}")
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
        problem = f"has dates whose day and month could be either way round. {_FOR_OPEN_DATES}"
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
