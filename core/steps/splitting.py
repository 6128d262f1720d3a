"""Which split each row goes to. But for --stratify, it depends on that row alone.

The hash is permanent. Version 1 takes a record's masked CRC-32C through one step of SplitMix64, and
gives each split a range of the results, in order, in proportion to its weight. The record is the row's
own Example or, with key columns, an Example that holds each as text under the keys "0", "1" and so on.
With a salt, the result is XORed with the salt's XXH3-64 and goes through one more step.

Where no key says so, the rows that are made of one row still stay together. They are a family, and go where
the content of that row would go. A row with no sibling goes by its own content, as it does with no map.
"""

import functools
import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate, compress
from typing import Self, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from shardwright.base.vectors import KEY_SPACE, Integers, Keys, splitmix
from shardwright.errors import DataError, Notices, excerpt
from shardwright.example.encode import crcs_of
from shardwright.example.proto import Example
from shardwright.schema.conform.stored import stored_columns
from shardwright.schema.model import FETCHED, Feature, Schema
from shardwright.splits.options import DEFAULT_SPLIT, SPLIT_NAME_RULE, SplitOptions, is_split_name
from shardwright.steps.keys import identities_of, key_as_stored, key_text, named
from shardwright.steps.nodes import Context, Keeper, PerBatch, Summarizer
from shardwright.steps.protocols import Regrouper, Step
from shardwright.steps.sql.expression import SqlExpression
from shardwright.table.arrays import present, to_mask, values_of
from shardwright.table.rows import AFTER_SPLITS, SPLIT_INPUT, Fault, Hidden, Rows, with_hidden

MOST_SPLITS = 1000
MOST_CLASSES = 25_000
PARENT = Hidden("parent")  # While a user's code runs: each row's index in the batch that the code got.
FAMILY = Hidden("family")  # The checksum of that row's content, or a gap for a row with no sibling.
FOR_RULES = "rule"  # The purpose of the hidden columns that rules read.

_HASH_NAMES = {"shardwright": "crc32c-splitmix64/1", "tfx": "tfx-sha256/1"}
_BIN_SHIFT = 52  # Hashes have 62 bits, so there are 1,024 bins.
_ABOVE_ALL = 2**62
_STRATIFIED = Hidden("stratified")  # The number of the split in whose share of its class a row lies.
_STRATUM = Hidden("stratum")  # A row's class, where all the rows of a key must share one.


def hash_name(options: SplitOptions) -> str | None:
    return _HASH_NAMES[options.split_hash] if options.split and not options.stratify else None


@dataclass(frozen=True)
class Splitter(Step):
    """The operator of `AssignSplits`. Rows whose input names their split keep it."""

    options: SplitOptions
    source: Schema
    rules: Sequence[tuple[str, SqlExpression]] = ()
    # If no node follows, a row that goes by its content is left to the encoder, which has its record anyway.
    is_last: bool = False

    def apply(self, rows: Rows) -> Iterator[Rows]:
        rows = self._assigned(rows)
        hidden = {name: values for name, values in rows.hidden.items() if name.purpose == AFTER_SPLITS}
        yield replace(rows, hidden=hidden)

    def by_rules(self, rows: Rows) -> Rows:
        """Assigns the rows that meet a condition, and leaves the others."""
        own = list(rows.columns)
        kept = {name.column: values for name, values in rows.hidden.items() if name.purpose == FOR_RULES}
        rows = replace(rows, columns=kept | rows.columns)
        for name, condition in self.rules:
            rows, holds = condition.run(rows)
            rows = with_splits(rows, np.where(to_mask(holds), 0, -1), [name])
        return replace(rows, columns={name: rows.columns[name] for name in own})

    def preview(self, rows: Rows) -> pa.DictionaryArray | None:
        """The split that each row would get by its columns, with a gap for a row that would get none."""
        if self.options.stratify:
            return None
        numbered = replace(rows, numbers=np.arange(len(rows)), origins=(), raw=str)
        tried = replace(self, is_last=True)._assigned(numbered)
        if tried.splits is None or len(tried) == len(rows):
            return tried.splits
        return tried.splits.take(pc.index_in(numbered.numbers, pa.array(tried.numbers)))

    def key_crcs(self, rows: Rows) -> Keys:
        keys = {str(i): key_text(self._key(rows, name)) for i, name in enumerate(self.options.split_key)}
        return crcs_of(keys, len(rows))

    def _assigned(self, rows: Rows) -> Rows:
        rows, options = self.by_rules(rows), self.options
        if rows.splits is not None and not rows.splits.null_count:
            return rows
        if options.split_column:
            return self._by_column(rows, options.split_column)
        if not options.split:
            return with_splits(rows, np.zeros(len(rows), np.int64), [DEFAULT_SPLIT])
        if options.stratify:
            numbers = rows.hidden[_STRATIFIED].to_numpy()
        elif options.split_hash == "tfx":
            numbers = self._as_tfx(rows, options.split_key[0])
        else:
            numbers = by_hash(self.key_crcs(rows), options) if options.split_key else self._by_content(rows)
        return rows if numbers is None else with_splits(rows, numbers, list(options.split))

    def _by_content(self, rows: Rows) -> Integers | None:
        numbers, families = None, rows.hidden.get(FAMILY)
        if not self.is_last:
            crcs = crcs_of(stored_columns(rows.columns, self.source, Notices()), len(rows))
            numbers = by_hash(crcs, self.options)
        if families is None:
            return numbers
        by_family = by_hash(values_of(families).astype(np.uint64), self.options)
        return np.where(present(families), by_family, -1 if numbers is None else numbers)

    def _as_tfx(self, rows: Rows, name: str) -> Integers:
        values = key_as_stored(self._key(rows, name))
        distinct = pc.dictionary_encode(values, null_encoding="encode")
        ends, buckets = np.cumsum([int(weight) for weight in (self.options.split or {}).values()]), []
        for value in distinct.dictionary.to_pylist():
            feature = Example().features.feature[name]
            items = feature.int64_list if values.type == pa.int64() else feature.bytes_list
            items.SetInParent()  # TFX writes a missing CSV cell as an empty list.
            items.value.extend([] if value is None else [value])
            digest = hashlib.sha256(feature.SerializeToString()).digest()
            buckets.append(int.from_bytes(digest) % int(ends[-1]))
        numbers: Integers = np.searchsorted(ends, buckets, "right")[distinct.indices.to_numpy()]
        return numbers

    def _by_column(self, rows: Rows, column: str) -> Rows:
        distinct = pc.dictionary_encode(key_text(values_for(rows, column, self.source)).fill_null(b""))
        names = [name.decode(errors="replace") for name in distinct.dictionary.to_pylist()]
        indices, is_name = distinct.indices.to_numpy(), np.array(list(map(is_split_name, names)), bool)
        check_split_count(is_name.sum())
        fix = f"Mend the value: {SPLIT_NAME_RULE}."
        faults = {
            row: Fault("the value names no split", column, excerpt(names[indices[row]]), fix)
            for row in np.flatnonzero(~is_name[indices]).tolist()
        }
        numbers = (np.cumsum(is_name) - 1)[indices[is_name[indices]]]
        return with_splits(rows.reject(faults), numbers, list(compress(names, is_name)))

    def _key(self, rows: Rows, name: str) -> pa.Array:
        values = values_for(rows, name, self.source)
        if values.null_count:
            rows.notices.add(f"The split key {name!r} is missing in some rows. They count as one key.")
        return values


def with_splits(rows: Rows, numbers: Integers, names: Sequence[str]) -> Rows:
    """For the rows that have none yet. A negative number gives none."""
    if rows.splits is not None:
        earlier = rows.splits.dictionary.to_pylist()
        all_names = list(dict.fromkeys([*earlier, *names]))
        renumbered = np.array([*map(all_names.index, names), -1])[numbers]
        numbers, names = np.where(present(rows.splits), values_of(rows.splits.indices), renumbered), all_names
    indices, dictionary = pa.array(numbers, pa.int64(), mask=numbers < 0), pa.array(names, pa.string())
    return replace(rows, splits=pa.DictionaryArray.from_arrays(indices, dictionary))


def salted(hashes: Keys, salt: str | None) -> Keys:
    mixed = splitmix(hashes)
    return mixed if salt is None else splitmix(mixed ^ np.uint64(xxhash.xxh3_64_intdigest(salt.encode())))


def by_hash(crcs: Keys, options: SplitOptions) -> Integers:
    """The place of each one's split among the weights."""
    return np.searchsorted(_cuts(*(options.split or {}).values()), salted(crcs, options.split_salt), "right")


@functools.lru_cache(maxsize=16)
def _cuts(*weights: float) -> Keys:
    return np.array([KEY_SPACE * share // 1 for share in shares_before(*weights)], np.uint64)


def shares_before(*weights: float) -> list[Fraction]:
    """For each split but the first, the share of all those before it."""
    ends = list(accumulate(Fraction(str(weight)) for weight in weights))
    return [end / ends[-1] for end in ends[:-1]]


def check_split_count(count: int) -> None:
    if count > MOST_SPLITS:
        raise DataError(f"--split-column gives over {MOST_SPLITS:,} splits. Did you mean --split-key?")


def values_for(rows: Rows, name: str, schema: Schema) -> pa.Array:
    """Of a column that decides splits. They are hidden if it is left out, or if its type rounds them."""
    feature, kept = feature_for(name, schema), Hidden(SPLIT_INPUT, name)
    if feature is None or (feature.type.startswith("float") and kept in rows.hidden):
        return rows.hidden.get(kept, pa.nulls(len(rows), pa.binary()))
    return named(rows.columns[feature.name], feature)


def feature_for(name: str, schema: Schema) -> Feature | None:
    exact = (feature for feature in schema.features if name == feature.name)
    close = (f for f in schema.features if name.casefold() in (f.name.casefold(), f.source.casefold()))
    return next(exact, None) or next(close, None)


def with_families(made: Rows, given: Rows, schema: Schema) -> Rows:
    """`made` are the rows that some code made of `given`, whose schema this is."""
    hidden = dict(made.hidden)
    parents = hidden.pop(PARENT, None)
    if parents is not None and made.added and made.splits is None:
        distinct, which, sizes = np.unique(parents.to_numpy(), return_inverse=True, return_counts=True)
        checksums = crcs_of(_contents(given.take(distinct), schema), len(distinct)).astype(np.int64)
        families = pa.array(checksums[which], mask=sizes[which] == 1)
        hidden[FAMILY] = pc.coalesce(hidden[FAMILY], families) if FAMILY in hidden else families
    return replace(made, hidden=hidden)


def _contents(rows: Rows, schema: Schema) -> dict[str, pa.Array]:
    """A file that is not fetched yet counts by its path or its bytes."""
    waiting = [f for f in schema.features if f.type in FETCHED and f"{f.name}/path" in rows.columns]
    others = Schema(tuple(feature for feature in schema.features if feature not in waiting))
    names = (f"{feature.name}/{part}" for feature in waiting for part in ("path", "bytes"))
    return stored_columns(rows.columns, others, Notices()) | {name: rows.columns[name] for name in names}


@dataclass(frozen=True)
class _Strata:
    """Gives each class its exact share of each split. Rows go by a hash, but each class has cuts of its own.

    One pass counts a class's rows in bins of hashes, and a second looks into the bins where the cuts fall.
    So no worker holds a class's rows.
    """

    splitter: Splitter

    @classmethod
    def of(cls, context: Context) -> Self:
        """Where it lacks the splitter, the node that assigns the splits says why."""
        return cls(cast(Splitter, context.splitter))

    def classes(self, rows: Rows) -> pa.Array:
        """As text. Missing values are one class."""
        if _STRATUM in rows.hidden:
            return rows.hidden[_STRATUM].cast(pa.large_binary())
        text = key_text(values_for(rows, str(self.splitter.options.stratify), self.splitter.source))
        suffix = (pa.scalar(part, pa.large_binary()) for part in (b"=", b""))  # So that no text is "missing".
        return pc.binary_join_element_wise(text, *suffix).fill_null(b"missing")

    def groups(self, rows: Rows) -> Keys:
        """Equal for the rows that must stay together."""
        if self.splitter.options.split_key:
            return self.splitter.key_crcs(rows)
        identities = identities_of(rows, self.splitter.source)
        if (families := rows.hidden.get(FAMILY)) is None:
            return identities
        return np.where(present(families), values_of(families).astype(np.uint64), identities)

    def hashes(self, rows: Rows) -> Integers:
        salt = f"strata {self.splitter.options.split_salt}"
        return (salted(self.groups(rows), salt) >> np.uint64(2)).view(np.int64)

    def unassigned(self, rows: Rows) -> tuple[pa.Array, Integers]:
        """The classes and hashes of the rows that no rule takes."""
        rows = self.splitter.by_rules(rows)
        rows = rows if rows.splits is None else rows.where(~present(rows.splits))
        return self.classes(rows), self.hashes(rows)

    def merge(self, first: pa.Table, second: pa.Table) -> pa.Table:
        return _added_up(pa.concat_tables([first, second]))


class KeyStrata(_Strata, Regrouper):
    """A key's rows stay together, so keys with rows of several classes form a stratum of their own."""

    def apply(self, rows: Rows) -> Iterator[Rows]:
        assert rows.groups is not None
        classes = self.classes(rows)
        numbers = np.asarray(pc.dictionary_encode(classes).indices)
        _, firsts, keys = np.unique(rows.groups, return_index=True, return_inverse=True)
        is_mixed = np.isin(keys, keys[numbers != numbers[firsts][keys]])
        if is_mixed.any():
            rows.notices.add(
                "Some rows that share a split key, or that were made of one row, are of several classes of "
                f"{self.splitter.options.stratify!r}. They stay together, so the classes' shares are close "
                "to the weights, and not exact."
            )
        strata = pc.if_else(is_mixed, pa.scalar(b"mixed", classes.type), classes)
        yield with_hidden(rows, {_STRATUM: strata})


class CountStrata(_Strata, Summarizer[pa.Table]):
    """Finds the bins in which the cuts fall."""

    def summarize(self, rows: Rows) -> pa.Table:
        classes, hashes = self.unassigned(rows)
        return _counted(classes, hashes >> _BIN_SHIFT)

    def finish(self, summary: pa.Table, keep: Keeper | None) -> "_FindCuts":
        shares, names, bins, ranks = shares_before(*(self.splitter.options.split or {}).values()), [], [], []
        for name, found, counts in _each_class(summary):
            # Each class rounds in its own way, so that many small ones do not all favour one split.
            lean, totals = Fraction(xxhash.xxh3_64_intdigest(name), 2**64), np.cumsum(counts)
            before = np.array([math.floor(int(totals[-1]) * share + lean) for share in shares], np.int64)
            at = np.minimum(np.searchsorted(totals, before, "right"), len(found) - 1)
            names.append(name)
            bins.append(found[at])
            ranks.append(before - (totals - counts)[at])
        shape, classes = (len(names), len(shares)), pa.array(names, pa.large_binary())
        return _FindCuts(self.splitter, classes, np.reshape(bins, shape), np.reshape(ranks, shape))


@dataclass(frozen=True)
class _FindCuts(_Strata, Summarizer[pa.Table]):
    names: pa.Array
    bins: Integers  # For each class and cut: the bin in which it falls,
    ranks: Integers  # and how many rows of that bin lie before it.

    def summarize(self, rows: Rows) -> pa.Table:
        classes, hashes = self.unassigned(rows)
        bins = self.bins[values_of(pc.index_in(classes, self.names))]
        near = (bins == (hashes >> _BIN_SHIFT)[:, None]).any(axis=1)
        return _counted(classes.filter(near), hashes[near])

    def finish(self, summary: pa.Table, keep: Keeper | None) -> Step:
        cuts = np.full(self.bins.shape, _ABOVE_ALL)
        places = {name: place for place, name in enumerate(self.names.to_pylist())}
        for name, hashes, counts in _each_class(summary):
            place = places[name]
            for cut, (bin, rank) in enumerate(zip(self.bins[place], self.ranks[place], strict=True)):
                inside = hashes >> _BIN_SHIFT == bin
                # The rows of one key share a hash, so the nearest edge between keys must do.
                edges = np.concatenate([[0], np.cumsum(counts[inside])])
                nearest = np.abs(edges - rank).argmin()
                cuts[place, cut] = np.append(hashes[inside], (bin + 1) << _BIN_SHIFT)[nearest]
        return PerBatch(self._stratified, cuts)

    def _stratified(self, rows: Rows, cuts: Integers) -> Rows:
        numbers = np.zeros(len(rows), np.int64)
        if len(self.names):  # Otherwise the rules take every row.
            cuts = cuts[values_of(pc.index_in(self.classes(rows), self.names))]
            numbers = (cuts <= self.hashes(rows)[:, None]).sum(axis=1)
        return with_hidden(rows, {_STRATIFIED: pa.array(numbers)})


def _counted(classes: pa.Array, values: Integers) -> pa.Table:
    return _added_up(pa.table({"class": classes, "value": values, "count": np.ones_like(values)}))


def _added_up(counts: pa.Table) -> pa.Table:
    summed = counts.group_by(["class", "value"], use_threads=False).aggregate([("count", "sum")])
    if len(summed) > MOST_CLASSES and pc.count_distinct(summed["class"]).as_py() > MOST_CLASSES:
        raise DataError(
            f"--stratify finds over {MOST_CLASSES:,} classes. Derive a coarser column, and name that."
        )
    return summed.rename_columns(counts.column_names)


def _each_class(counts: pa.Table) -> Iterator[tuple[bytes, Integers, Integers]]:
    """With its values in order, and the rows that have each."""
    by_class = counts.sort_by("value").group_by("class", use_threads=False)
    for name, values, rows in zip(*by_class.aggregate([("value", "list"), ("count", "list")]), strict=True):
        yield name.as_py(), values.values.to_numpy(), rows.values.to_numpy()
