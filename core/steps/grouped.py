"""The steps that bring a key's rows together: `dedup` keeps one, and `group` makes lists of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base import MAX_RECORD_BYTES
from shardwright.base.options import NAMES, choice, integer, option
from shardwright.base.vectors import Integers, Keys, order_of, splitmix
from shardwright.errors import counted
from shardwright.schema.conform.by_value import order_keys
from shardwright.schema.model import Feature, Schema
from shardwright.steps.features import columns_of, has_parts, is_single, parallel_within
from shardwright.steps.keys import check_ordered, ids_of, key_at, key_hashes, key_numbers, runs, sorted_by
from shardwright.steps.nodes import REQUIRED, UNENCODED, Context, Declared, Effects, Shuffle
from shardwright.steps.protocols import Regrouper
from shardwright.table import VARIABLE
from shardwright.table.arrays import Lists, Mask, decoded, present, values_of, without
from shardwright.table.batches import row_bytes
from shardwright.table.rows import Fault, Faults, Hidden, Rows

MOST_EVENTS = 1_000_000  # In one row.

_OR_LEAVE_OUT = "or leave such rows out with a `where` step before `group`."
_NO_KEY = Fault("the row has no key to group by", fix=f"Give the feature a `default`, {_OR_LEAVE_OUT}")
_NO_PLACE = Fault("the row has no value to order by", fix=_NO_KEY.fix)
_GAP = Fault(
    "a missing value would put the lists of `group` out of step",
    fix=f"Give the feature a `default` in the schema, fill it with coalesce in `derive`, {_OR_LEAVE_OUT}",
)
_TOO_LARGE = Fault(
    f"the group has over {MOST_EVENTS:,} events or {MAX_RECORD_BYTES >> 20} MiB",
    fix="Bound it with `keep_last`, or leave the key out with a `where` step before `group`.",
)


class _ByKey(Regrouper):
    """What the operators of both steps share. Keys and orders see the values that no fit has encoded."""

    def __init__(self, step: "Dedup | Group", context: Context) -> None:
        self.context, schema = context, context.unencoded_schema
        self.keys = step.features(step.by, schema) or list(schema.features)
        self.order = step.features(step.order_by, schema)
        for name in (feature.name for feature in self.order if not is_single(feature)):
            raise step.error(f"{name!r} holds more than one value in a row, so it gives no order.")
        check_ordered(self.order, step.title())

    def groups(self, rows: Rows) -> Keys:
        """The rows that stay alone are scattered, so that a million of them make no giant group."""
        hashes, alone = key_hashes(self.context.unencoded(rows), self.keys), self._stay_alone(rows)
        return np.where(alone, splitmix(ids_of(rows, self.context.schema)), hashes) if alone.any() else hashes

    def _stay_alone(self, rows: Rows) -> Mask:
        raise NotImplementedError

    def _ordering(self, rows: Rows) -> tuple[list[pa.Array], Faults]:
        """The arrays to sort by, with dates and numbers in text as their values; and the stray cells."""
        found = [order_keys(self.context.unencoded(rows).columns[f.name], f) for f in self.order]
        faults = {row: fault for _, faults in reversed(found) for row, fault in faults.items()}
        return [key for keys, _ in found for key in keys], faults


@dataclass(frozen=True)
class Dedup(Declared):
    """Keeps one row for each value of some columns. Rows that lack all of `by` are all kept."""

    by: Sequence[str] = option(NAMES, (), "The columns that make rows duplicates. By default, all.")
    keep: Literal["first", "last"] = option(choice("first", "last"), "first", "Which of them stays.")
    order_by: Sequence[str] = option(
        NAMES, (), "The columns that say which is first. Then the input's order does."
    )

    node = Shuffle

    @property
    def effects(self) -> Effects:
        return Effects(
            compares=[*(self.by or ["*"]), *self.order_by],
            by_value=self.order_by,
            rows="fewer",
            sees_other_rows=True,
            goes_by_order=bool(self.by) and not self.order_by,
        )

    def bind(self, context: Context) -> Regrouper:
        return _Deduplicating(self, context)


class _Deduplicating(_ByKey):
    def __init__(self, dedup: Dedup, context: Context) -> None:
        super().__init__(dedup, context)
        self.dedup = dedup

    def remarks(self, counts: Mapping[str, int]) -> Sequence[str]:
        across = counts["across_splits"]
        return [f"{counted(across, 'set')} of duplicates lay across splits"] if across else []

    def thin(self, rows: Rows) -> Rows:
        """It leaves one row in each split, so that those across splits are still seen."""
        values, splits = self._values(rows), self._splits(rows)
        keys, strays = self._ordering(rows)
        kept = self._best(keys, values * (splits.max() + 1) + splits)
        kept[list(strays)] = True
        return rows.where(kept)

    def apply(self, rows: Rows) -> Iterator[Rows]:
        rows = rows.reject(self._ordering(rows)[1])
        assert rows.groups is not None
        rows.counts["across_splits"] += 0
        in_order = rows.groups[order_of(rows.groups)]
        shared = np.flatnonzero(np.isin(rows.groups, in_order[1:][in_order[1:] == in_order[:-1]]))
        kept = np.ones(len(rows), bool)
        if len(shared):  # Equal hashes only name the rows that must be compared.
            alike = rows.take(shared)
            values, splits = self._values(alike), self._splits(alike)
            kept[shared] = self._best(self._ordering(alike)[0], values)
            _, firsts, sets = np.unique(values, return_index=True, return_inverse=True)
            rows.counts["across_splits"] += len(np.unique(values[splits != splits[firsts][sets]]))
        yield rows.where(kept)

    def _stay_alone(self, rows: Rows) -> Mask:
        """A row that lacks all of `by` is nobody's duplicate."""
        columns, keyless = self.context.unencoded(rows).columns, np.full(len(rows), bool(self.dedup.by))
        for feature in self.keys if self.dedup.by else ():
            keyless &= ~present(columns[columns_of(feature)[0]])
        return keyless

    def _values(self, rows: Rows) -> Integers:
        """Equal for duplicates, and for no other rows."""
        values = key_numbers(self.context.unencoded(rows), self.keys)
        return np.where(self._stay_alone(rows), len(rows) + np.arange(len(rows)), values)

    def _best(self, keys: list[pa.Array], values: Integers) -> Mask:
        """For each value, the row that stays. One that lacks what orders it loses, for first and last."""
        step, direction = (1, "ascending") if self.dedup.keep == "first" else (-1, "descending")
        order = np.arange(len(values))[::step].copy()
        if keys:
            order = order[sorted_by([key.take(order) for key in keys], direction)]
        best = np.zeros(len(values), bool)
        best[order[np.unique(values[order], return_index=True)[1]]] = True
        return best

    def _splits(self, rows: Rows) -> Integers:
        """A number for each row's split, as far as that is known, to tell the duplicates across splits."""
        if (splits := self.context.splits_so_far(rows)) is None:
            return np.zeros(len(rows), np.int64)
        return np.asarray(pc.dictionary_encode(decoded(splits), "encode").indices, np.int64)


class _Histories(NamedTuple):
    order: Integers  # The indices of the rows, group by group.
    ends: Integers  # Of each group in `order`. So are the next two.
    starts: Integers
    kept_from: Integers
    too_large: Mask  # Of such a group, just enough is kept to tell so.


@dataclass(frozen=True)
class Group(Declared):
    """Makes one row for each key, in which the other columns are parallel lists."""

    by: Sequence[str] = option(NAMES, REQUIRED, "The columns of the key.")
    order_by: Sequence[str] = option(NAMES, (), "The columns that order a key's rows. Ties keep input order.")
    keep_last: int | None = option(integer(1, MOST_EVENTS), None, "Keep only so many of a key's last rows.")
    min_length: int = option(integer(1, MOST_EVENTS), 1, "Leave out the keys that have fewer rows.")
    first: Sequence[str] = option(NAMES, (), "Columns that keep the value of the key's first row alone.")

    node = Shuffle

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.by:
            raise self.error("`by` names no column.")
        if self.keep_last and self.min_length > self.keep_last:
            raise self.error("`min_length` is above `keep_last`, so no row could be kept.")

    @property
    def effects(self) -> Effects:
        return Effects(
            compares=[*self.by, *self.order_by],
            by_value=self.order_by,
            rows="merged",
            key=self.by,
            single=[*self.by, *self.first],
            goes_by_order=not self.order_by,
        )

    def schema(self, schema: Schema) -> Schema:
        for feature in self.features([*self.by, *self.order_by], schema):
            if not is_single(feature):
                raise self.error(f"`by` and `order_by` take single values, and {feature.name!r} has several.")
        single = {feature.name for feature in self.features([*self.by, *self.first], schema)}
        made = (parallel_within(f, single) if f.name in single else self._as_list(f) for f in schema.features)
        return replace(schema, features=tuple(made))

    def _as_list(self, feature: Feature) -> Feature:
        if has_parts(feature) or (feature.type == "file" and feature.shape):
            raise self.error(
                f"there can be no list of {feature.name!r}. Name it under `first`, or drop it before."
            )
        listed = Feature(feature.name, feature.type, (VARIABLE, *feature.shape), feature.column)
        meaning = feature.meaning if feature.type == "string" else None
        return replace(listed, names=feature.names, pad_value=feature.pad_value, meaning=meaning)

    def bind(self, context: Context) -> Regrouper:
        return _Grouping(self, context)


class _Grouping(_ByKey):
    def __init__(self, group: Group, context: Context) -> None:
        super().__init__(group, context)
        single = {feature.name for feature in group.features([*group.by, *group.first], context.schema)}
        self.group, self.listed = group, [f.name for f in context.schema.features if f.name not in single]

    def thin(self, rows: Rows) -> Rows:
        wanted = self._stay_alone(rows)
        good = np.flatnonzero(~wanted)
        if not len(good):
            return rows
        found = self._histories(rows.take(good) if wanted.any() else rows)
        wanted[good[found.order[found.starts]]] = True
        if spare := rows.columns.keys() - {*(f.name for f in self.keys + self.order), *self.listed}:
            emptied = {name: without(rows.columns[name], ~wanted) for name in spare}
            rows = replace(rows, columns=rows.columns | emptied)
        wanted[good[found.order[runs(found.kept_from, found.ends - found.kept_from)]]] = True
        return rows.where(wanted)

    def apply(self, rows: Rows) -> Iterator[Rows]:
        rows = rows.reject(self._faults(rows))
        if not len(rows):
            yield rows
            return
        found = self._histories(rows)
        firsts, lengths = found.order[found.starts], found.ends - found.kept_from
        short = (lengths < self.group.min_length) & ~found.too_large
        chosen = np.flatnonzero(~short & ~found.too_large)
        chosen = chosen[np.argsort(firsts[chosen])]
        rows.counts["events"] += int(lengths[chosen].sum())
        rows.counts["short_keys"] += int(short.sum())
        rows.counts["cut_keys"] += int((found.kept_from > found.starts)[chosen].sum())

        events = pa.array(found.order[runs(found.kept_from[chosen], lengths[chosen])])
        lists, made = Lists.of_lengths(lengths[chosen]), rows.take(firsts[chosen])
        made.columns |= {name: lists.holding(rows.columns[name].take(events)) for name in self.listed}
        originals = (Hidden(UNENCODED, f.name) for f in self.context.originals if f.name in self.listed)
        made.hidden |= {name: lists.holding(rows.hidden[name].take(events)) for name in originals}
        large = rows.take(np.sort(firsts[found.too_large]))
        keys = (key_at(self.context.unencoded(large), self.keys, at) for at in range(len(large)))
        faults = {at: replace(_TOO_LARGE, found=f"the key {key}") for at, key in enumerate(keys)}
        made.rejected = large.reject(faults).rejected
        made.dropped += len(rows) - len(made) - len(large)
        yield replace(made, groups=None)

    def remarks(self, counts: Mapping[str, int]) -> Sequence[str]:
        lines = [f"{counted(counts['events'], 'event')} in {counted(counts['rows_out'], 'sequence')}"]
        if counts["cut_keys"]:
            lines.append(f"keep_last shortened {counted(counts['cut_keys'], 'sequence')}")
        if counts["short_keys"]:
            lines.append(f"min_length left out {counted(counts['short_keys'], 'key')}")
        return lines

    def _stay_alone(self, rows: Rows) -> Mask:
        return np.isin(np.arange(len(rows)), list(self._faults(rows)))

    def _faults(self, rows: Rows) -> Faults:
        """Text may give a row no place either, as NA or a stray word among dates does."""
        faults = Faults()
        for feature in (feature for feature in self.order if feature.type == "string"):
            keys, strays = order_keys(self.context.unencoded(rows).columns[feature.name], feature)
            gaps = np.flatnonzero(~np.any(list(map(present, keys)), axis=0)).tolist()
            faults |= dict.fromkeys(gaps, replace(_NO_PLACE, column=feature.name)) | strays
        required = [(f.name, _NO_KEY) for f in self.keys] + [(f.name, _NO_PLACE) for f in self.order]
        for name, fault in reversed([*required, *((name, _GAP) for name in self.listed)]):
            if rows.columns[name].null_count:
                gaps = np.flatnonzero(~present(rows.columns[name])).tolist()
                faults |= dict.fromkeys(gaps, replace(fault, column=name))
        return faults

    def _histories(self, rows: Rows) -> _Histories:
        numbers = key_numbers(self.context.unencoded(rows), self.keys)
        if rows.splits is not None:
            numbers = numbers * len(rows.splits.dictionary) + values_of(rows.splits.indices)
        order = sorted_by([pa.array(numbers), *self._ordering(rows)[0]])
        sizes = np.bincount(numbers)
        ends = np.cumsum(sizes[sizes > 0])
        starts = ends - sizes[sizes > 0]

        kept_from = np.maximum(starts, ends - (self.group.keep_last or MOST_EVENTS + 1))
        too_large = ends - kept_from > MOST_EVENTS
        event_bytes = sum((row_bytes(rows.columns[name]) for name in self.listed), np.zeros(len(rows), int))
        if event_bytes.sum() > MAX_RECORD_BYTES:
            before = Lists.of_lengths(event_bytes[order]).offsets
            overflowing = np.searchsorted(before, before[ends] - MAX_RECORD_BYTES) - 1
            too_large |= overflowing >= kept_from
            kept_from = np.maximum(kept_from, overflowing)
        return _Histories(order, ends, starts, kept_from, too_large)
