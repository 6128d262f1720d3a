"""The operator of a `Lookup` node. A row gets the same values whether its table is broadcast or not.

The keys and the times of both tables are first brought into forms that compare by value.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base.vectors import Integers, Keys, splitmix
from shardwright.errors import DataError
from shardwright.schema.conform.by_value import by_value
from shardwright.schema.conform.casts import without_nan
from shardwright.schema.model import Feature, Meaning
from shardwright.splits.options import DEFAULT_SPLIT
from shardwright.steps.features import parts_of
from shardwright.steps.fitted.lineage import VOCABULARY, agreed
from shardwright.steps.fitted.tokens import UNKNOWN_ID, crcs_of_tokens
from shardwright.steps.joined.events import EARLIEST, LATEST, Aggregate, Ends, Events, Partial, Windows
from shardwright.steps.keys import check_ordered, in_groups, in_splits, key_at, key_text, named
from shardwright.steps.nodes import Context
from shardwright.steps.protocols import Step
from shardwright.table.arrays import ARROW_TYPES, decoded, present, typed_as, values_of, without
from shardwright.table.batches import as_usual
from shardwright.table.files import InputFile
from shardwright.table.rows import AFTER_SPLITS, ROW_BITS, Faults, Hidden, Rows, error_at, with_hidden

if TYPE_CHECKING:
    from shardwright.steps.joined.step import Joining

NUMBERS = ("int64", "float32", "float64")
KEY, TIME, KNOWN, MATCHED = (Hidden("lookup", name) for name in ("key", "time", "known", "matched"))

_TEXTS = ("string", "bytes", "label", "json")
_WIDER = {"float32": "float64", "file": "bytes"}  # The types in which a table's columns are kept.
_NOTHING = pa.scalar(b"", pa.large_binary())
_MATCHES = Aggregate(Feature("matches", "int64"))


class Side(NamedTuple):
    """The columns by which one of the two tables is matched."""

    keys: Sequence[Feature]
    time: Feature | None = None
    known: Feature | None = None

    def key_at(self, rows: Rows, at: int) -> str:
        return key_at(rows, self.keys, at)


class Matcher(Step):
    """The plan calls `with_keys` and `with_values`, and then `apply` gets the rows that those give.

    This class is the operator of `history`, and those of `join` and `future` say how they differ.
    """

    is_forward = False  # Whether a row's window lies after its time.
    has_ties = False  # Whether it holds the events of the row's own time.
    needs_a_match = False
    end: float | None = None  # Of the table, in time.

    def __init__(self, step: Joining, context: Context) -> None:
        self.step, self.name, self.context, table = step, step.name, context, step.table
        self.is_own = table is None  # Whether the table is the very rows that are looked up.
        written = table.written if table else ""
        self.table = str(written["inputs"] if isinstance(written, dict) else written)
        own = context.unencoded_schema
        self.ours = step.side(step.by, step.time or (), own, is_theirs=False)
        self.theirs = step.side(step.by.values(), step.their_times, table.schema if table else own, True)
        for ours, theirs in zip(self.ours.keys, self.theirs.keys, strict=True) if table else ():
            both = [("the job's rows", ours.encodings), (f"the table of {self.name}", theirs.encodings)]
            agreed(ours.name, both, "match on raw values")
        times = [time for time in (self.ours.time, self.theirs.time, self.theirs.known) if time]
        check_ordered(times, step.title())
        self.aggregates = step.aggregates(table.schema if table else context.schema)
        read = (part for each in self.aggregates if each.source.name for part in parts_of(each.source))
        self._sources = {f.name: typed_as(_WIDER.get(f.type, f.type), len(f.shape)) for f in read}
        self._forms = list(map(self._key_form, self.ours.keys, self.theirs.keys))
        self.clock = self._clock(times)
        self.length = step.length_on(self.clock)

    def _key_form(self, ours: Feature, theirs: Feature) -> str:
        """The type in which two key columns meet."""
        types = {ours.type, theirs.type}
        if types <= {"int64", "bool"} or types in ({"time"}, {"duration"}):
            return "int64"
        if types <= {*NUMBERS, "bool", *_TEXTS}:
            return "string"
        if {_type_of(ours), _type_of(theirs)} <= {"timestamp", "date"}:
            return "timestamp"
        raise self.step.error(
            f"{ours.name!r} is {ours.type}, and the table's {theirs.name!r} is {theirs.type}."
        )

    def _clock(self, times: Sequence[Feature]) -> str:
        """The type in which the times of both tables meet."""
        types = set(map(_type_of, times))
        if types <= set(NUMBERS):
            return "int64" if types <= {"int64"} else "float64"
        if types <= {"timestamp", "date"}:
            return "timestamp"
        if types in ({"time"}, {"duration"}):
            return "duration"
        found = " and ".join(dict.fromkeys(f"{f.name!r} is {_type_of(f)}" for f in times))
        raise self.step.error(
            f"times are all dates or all numbers, but {found}. To read seconds since 1970 as dates, declare "
            "them as {type: timestamp, format: '%s'}."
        )

    def files(self) -> Mapping[str, bytes]:
        return self.step.for_serving([each.feature for each in self.aggregates], self.context.nth)

    def ending_at(self, latest: float | None) -> Matcher:
        """Once the table's latest time is known."""
        ended = copy.copy(self)
        ended.end = latest if self.end is None else self.end
        return ended

    @property
    def may_broadcast(self) -> bool:
        """With `known_at`, sums and extremes would cost the whole table for each batch of rows."""
        return self.theirs.known is None or all(isinstance(each, Ends) for each in self.aggregates)

    def with_keys(self, rows: Rows) -> Rows:
        return with_hidden(rows, self._compared(self.context.unencoded(rows), self.ours))

    def for_shuffle(self, rows: Rows) -> Rows:
        """Rows with no key are scattered, so that a million of them make no giant group."""
        keyed = self.with_keys(rows)
        rows, keys = in_groups(keyed, self.context.schema, _hashes(keyed)), keyed.hidden[KEY]
        assert rows.groups is not None
        if keys.null_count:
            rows.groups = np.where(present(keys), rows.groups, splitmix(rows.numbers.view(np.uint64)))
        return rows

    def events_in(self, rows: Rows) -> Rows:
        """What is needed of the table's rows. The job's own come from `for_shuffle`."""
        if self.is_own and self.theirs == self.ours:
            compared = {name: rows.hidden[name] for name in (KEY, TIME)}
        else:
            compared = self._compared(self.context.unencoded(rows) if self.is_own else rows, self.theirs)
        ids = rows.numbers if rows.ids is None else rows.ids.view(np.int64)
        shown = () if self.theirs.time else (feature.name for feature in self.theirs.keys)
        columns = {name: as_usual(rows.columns[name]) for name in shown}
        columns |= {name: as_usual(rows.columns[name]).cast(type) for name, type in self._sources.items()}
        lines = None if self.theirs.time else rows.lines
        events = Rows(columns, ids, lines=lines, parts=rows.parts, hidden=compared)
        return replace(events, groups=_hashes(events))

    def no_events(self) -> Rows:
        """A batch with the columns that `events_in` gives, and no row."""
        time = pa.float64() if self.clock == "float64" else pa.int64()
        hidden = {KEY: pa.array([], pa.large_binary()), TIME: pa.array([], time), KNOWN: pa.array([], time)}
        columns = {name: pa.array([], type) for name, type in self._sources.items()}
        return Rows(columns, np.arange(0), hidden=hidden)

    def _compared(self, rows: Rows, side: Side) -> dict[Hidden, pa.Array]:
        """A row that lacks a time gets no key, so that it matches nothing."""
        keys, times = _keys(rows, side.keys, self._forms), {TIME: pa.array(np.zeros(len(rows), np.int64))}
        for name, feature in ((TIME, side.time), (KNOWN, side.known)):
            if feature:
                type = "int64" if self.clock == "duration" else self.clock
                times[name] = _as_numbers(rows, feature, type, is_strict=name == KNOWN)
                keys = pc.if_else(times[name].is_valid(), keys, None) if times[name].null_count else keys
        return {KEY: keys, **times}

    def index(self, rows: Rows, files: Callable[[], Sequence[InputFile]]) -> Events:
        """`rows` come from `events_in`, in the order of the table, whose files these are."""
        known = ordinals(rows.hidden[KNOWN]) if self.theirs.known else None
        columns = {name: without_nan(rows.columns[name]) for name in self._sources}
        events = Events(rows.hidden[KEY].cast(pa.large_binary()), ordinals(rows.hidden[TIME]), known, columns)
        if self.theirs.time is None and events.most_of_a_key > 1:
            first = int(np.argmax(events.codes[1:] == events.codes[:-1]))
            both = events.order[first : first + 2].tolist()
            places = " and at ".join(_place(rows, at, files()) for at in both)
            raise DataError(
                f"The step {self.name}: {self.table} has two rows with {self.theirs.key_at(rows, both[0])}, "
                f"at {places}. A join never multiplies rows. Give `time` to take the newest, or give the "
                "table a `where` that leaves one. For a snapshot of each day, add the day to `by`."
            )
        return events

    def windows(self, keyed: Rows) -> Windows:
        times, is_forward, length = values_of(keyed.hidden[TIME]), self.is_forward, self.length
        now = ordinals(times)
        near = now if self.has_ties else shifted(now, 1 if is_forward else -1)
        if length is not None:
            far = ordinals(shifted(times, length if is_forward else -length))
        elif is_forward and self.end is not None:
            far = ordinals(np.full(len(now), self.end, times.dtype))
        else:
            far = np.full(len(now), LATEST if is_forward else EARLIEST)
        starts, ends = (near, far) if is_forward else (far, near)
        return Windows(keyed.hidden[KEY].cast(pa.large_binary()), starts, ends, now)

    def partials(self, events: Events, windows: Windows) -> list[Partial]:
        found = events.find(windows)
        return [{MATCHED: found.has_any()}, *(each.of(found) for each in self.aggregates)]

    def merged(self, partials: Iterable[list[Partial]]) -> list[Partial]:
        """From those of the blocks of events, in order."""
        aggregates = (_MATCHES, *self.aggregates)

        def merge(earlier: list[Partial], later: list[Partial]) -> list[Partial]:
            return [each.merge(*both) for each, *both in zip(aggregates, earlier, later, strict=True)]

        return functools.reduce(merge, partials)

    def with_values(self, keyed: Rows, partials: list[Partial]) -> Rows:
        columns = dict(keyed.columns)
        for aggregate, partial in zip(self.aggregates, partials[1:], strict=True):
            columns |= aggregate.columns(partial)
        hidden = without_hidden(keyed, KEY).hidden | {MATCHED: pa.array(partials[0][MATCHED] > 0)}
        return replace(keyed, columns=columns, hidden=hidden, groups=None)

    def added_bytes(self, events: Events, most_of_a_key: int) -> int:
        return sum(each.row_bytes(events, most_of_a_key) for each in self.aggregates)

    def apply(self, rows: Rows) -> Iterator[Rows]:
        rows = rows.reject(strays(self.context.unencoded(rows), self.ours.time, rows.hidden[TIME]))
        rows.counts["matched"] += rows.hidden[MATCHED].true_count
        yield self.finished(without_hidden(rows, TIME, MATCHED), rows.hidden[MATCHED], rows.hidden[TIME])

    def finished(self, rows: Rows, matched: pa.Array, times: pa.Array) -> Rows:
        return with_hidden(rows, {self.for_later("matched"): matched})

    def for_later(self, what: str) -> Hidden:
        """Names values that wait for a task that follows the step up."""
        return Hidden(AFTER_SPLITS, f"{self.name} {self.context.nth} {what}")

    def with_matches_counted(self, rows: Rows) -> Rows:
        count_matches(rows, rows.splits, rows.hidden[self.for_later("matched")])
        return without_hidden(rows, self.for_later("matched"))

    def remarks(self, counts: Mapping[str, int]) -> Sequence[str]:
        def share(part: int, whole: int) -> str:
            return f"{1000 * part // whole / 10:g}%"  # Rounded down, so that 100% means all.

        sizes = {key.removeprefix("rows/"): n for key, n in counts.items() if key.startswith("rows/") and n}
        if not (total := counts["rows_in"]):
            return []
        line = f"{share(counts['matched'], total)} of the rows matched"
        shares = ", ".join(f"{name} {share(counts[f'matched/{name}'], n)}" for name, n in sizes.items())
        return [line if sizes in ({}, {DEFAULT_SPLIT: total}) else f"{line} ({shares})"]


def count_matches(rows: Rows, splits: pa.DictionaryArray | None, matched: pa.Array) -> None:
    for name, is_in in in_splits(splits):
        rows.counts[f"rows/{name}"] += int(np.count_nonzero(is_in))
        rows.counts[f"matched/{name}"] += matched.filter(is_in).true_count


def without_hidden(rows: Rows, *names: Hidden) -> Rows:
    return replace(rows, hidden={n: values for n, values in rows.hidden.items() if n not in names})


def matchable(events: Rows) -> Rows:
    keys = events.hidden[KEY]
    return events.take(np.flatnonzero(present(keys))) if keys.null_count else events


def _hashes(rows: Rows) -> Keys:
    return crcs_of_tokens(rows.hidden[KEY].cast(pa.large_binary())).astype(np.uint64)


def _place(rows: Rows, at: int, files: Sequence[InputFile]) -> str:
    index, number = divmod(int(rows.numbers[at]), 1 << ROW_BITS)
    line = 0 if rows.lines is None else int(rows.lines[at])
    return f"{files[index - files[0].index].url}, {f'line {line}' if line else f'row {number + 1}'}"


def _keys(rows: Rows, features: Sequence[Feature], forms: Sequence[str]) -> pa.Array:
    """Bytes that are equal just where the keys are, or a gap where any part is missing."""
    parts = []
    for feature, form in zip(features, forms, strict=True):
        column = decoded(rows.columns[feature.name])
        if [each.step for each in feature.encodings[-1:]] == [VOCABULARY]:
            column = without(column, values_of(column) == UNKNOWN_ID)  # It stands for many tokens.
        if form != "string":
            parts.append(_as_bytes(_as_numbers(rows, feature, form)))
            continue
        if feature.type in _TEXTS:
            text = named(column, feature).cast(pa.large_binary())
        else:
            text = key_text(without_nan(column.cast(pa.float64())) if "float" in feature.type else column)
        # The length keeps (1, 23) apart from (12, 3).
        parts += [_as_bytes(pc.binary_length(text)), text] if len(features) > 1 else [text]
    return parts[0] if len(parts) == 1 else pc.binary_join_element_wise(*parts, _NOTHING)


def _as_bytes(whole: pa.Array) -> pa.Array:
    return whole.cast(pa.int64()).view(pa.binary(8)).cast(pa.large_binary())


def _type_of(feature: Feature) -> str:
    """Text counts as what it spells. Where a step made it, that must be dates."""
    if feature.type != "string":
        return feature.type
    return feature.meaning.type if feature.meaning and feature.meaning.type != "string" else "timestamp"


def _by_value(rows: Rows, feature: Feature) -> tuple[pa.Array, Faults]:
    column = decoded(rows.columns[feature.name])
    if feature.type != "string":
        return column, {}
    meaning = replace(feature.meaning or Meaning("timestamp"), type=_type_of(feature))
    if meaning.has_nanoseconds:
        raise DataError(
            f"Column {feature.name!r} has nanoseconds, but times are matched by the microsecond. "
            "To drop those digits, declare it as a timestamp in the schema."
        )
    column, faults = by_value(column, meaning)
    return column, {at: replace(fault, column=feature.name) for at, fault in faults.items()}


def _as_numbers(rows: Rows, feature: Feature, type: str, is_strict: bool = True) -> pa.Array:
    column, faults = _by_value(rows, feature)
    if faults and is_strict:
        raise error_at(rows, min(faults), faults[min(faults)])
    values = column.cast(ARROW_TYPES[type], safe=False)
    return without_nan(values) if type == "float64" else values.cast(pa.int64())


def strays(rows: Rows, feature: Feature | None, times: pa.Array) -> Faults:
    """The rows whose text gave no time, though it is not missing."""
    if not (feature and feature.type == "string" and times.null_count):
        return {}
    suspects = np.flatnonzero(~present(times))
    return {int(suspects[at]): fault for at, fault in _by_value(rows.take(suspects), feature)[1].items()}


def shifted(times: npt.NDArray[Any], by: float) -> npt.NDArray[Any]:
    """Integers stop at the ends of their range."""
    if times.dtype.kind == "f":
        return np.asarray(times + by)
    moved: npt.NDArray[Any] = np.clip(times, max(EARLIEST, EARLIEST - by), min(LATEST, LATEST - by)) + by
    return moved


def ordinals(times: npt.NDArray[Any] | pa.Array) -> Integers:
    """Integers that order as the times do, so that the time just before or after one is its neighbour."""
    values = values_of(times) if isinstance(times, pa.Array) else times
    if values.dtype.kind != "f":
        return values
    bits = values.view(np.int64)
    return np.where(bits < 0, -(bits & LATEST), bits)
