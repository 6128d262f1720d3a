"""Which split each row goes to. It depends on that row alone.

The hash is permanent. Version 1 takes a record's masked CRC-32C through one step of SplitMix64, and
gives each split a range of the results, in order, in proportion to its weight. The record is the row's
own Example or, with key columns, an Example that holds each as text under the keys "0", "1" and so on.
With a salt, the result is XORed with the salt's XXH3-64 and goes through one more step.

Where no key says so, the rows that are made of one row still stay together. They are a family, and go where
the content of that row would go. A row with no sibling goes by its own content, as it does with no map.
"""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate, compress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from shardwright.base.notices import Notices
from shardwright.base.vectors import KEY_SPACE, Integers, Keys, splitmix
from shardwright.errors import DataError, excerpt
from shardwright.example.encode import crcs_of
from shardwright.example.proto import Example
from shardwright.schema.conform.stored import stored_columns, to_stored
from shardwright.schema.model import FETCHED, Feature, Schema
from shardwright.splits.names import DEFAULT_SPLIT, SPLIT_NAME_RULE, is_split_name
from shardwright.splits.options import SplitOptions
from shardwright.steps.keys import key_as_stored, key_text, named
from shardwright.steps.protocols import Step
from shardwright.steps.sql.expression import SqlExpression
from shardwright.table.arrays import present, to_mask, values_of
from shardwright.table.rows import AFTER_SPLITS, SPLIT_INPUT, Fault, Hidden, Rows

MOST_SPLITS = 1000
STRATIFIED = Hidden("stratified")  # The number of the split in whose share of its class a row lies.
PARENT = Hidden("parent")  # While a user's code runs: each row's index in the batch that the code got.
FAMILY = Hidden("family")  # The checksum of that row's content, or a gap for a row with no sibling.
FOR_RULES = "rule"  # The purpose of the hidden columns that rules read.

_HASH_NAMES = {"shardwright": "crc32c-splitmix64/1", "tfx": "tfx-sha256/1"}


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
            numbers = rows.hidden[STRATIFIED].to_numpy()
        elif options.split_hash == "tfx":
            numbers = self._as_tfx(rows, options.split_key[0])
        else:
            numbers = by_hash(self.key_crcs(rows), options) if options.split_key else self._by_content(rows)
        return rows if numbers is None else with_splits(rows, numbers, list(options.split))

    def _by_content(self, rows: Rows) -> Integers | None:
        numbers, families = None, rows.hidden.get(FAMILY)
        if not self.is_last:
            crcs = crcs_of(to_stored(rows, self.source, Notices()).columns, len(rows))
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
