"""Which split each row goes to. It depends on that row alone.

The hash is permanent. Version 1 takes a record's masked CRC-32C through one step of SplitMix64, and
gives each split a range of the results, in order, in proportion to its weight. The record is the row's
own Example or, with key columns, an Example that holds each as text under the keys "0", "1" and so on.
With a salt, the result is XORed with the salt's XXH3-64 and goes through one more step.
"""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from shardwright.base.notices import Notices
from shardwright.base.vectors import KEY_SPACE, Integers, Keys, splitmix
from shardwright.errors import DataError, excerpt
from shardwright.example.encode import crcs_of
from shardwright.example.proto import Example
from shardwright.records.records import Records
from shardwright.schema.conform.stored import to_stored
from shardwright.schema.model import Feature, Schema
from shardwright.splits.names import DEFAULT_SPLIT, SPLIT_NAME_RULE, is_split_name
from shardwright.splits.options import SplitOptions
from shardwright.steps.keys import key_as_stored, key_text, named
from shardwright.steps.protocols import Step
from shardwright.steps.splitting.families import FAMILY
from shardwright.steps.sql.expression import SqlExpression
from shardwright.table.arrays import present, to_mask, values_of
from shardwright.table.rows import AFTER_SPLITS, SPLIT_INPUT, Fault, Hidden, Rows

MOST_SPLITS = 1000
STRATIFIED = Hidden("stratified")  # The number of the split in whose share of its class a row lies.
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

    def preview(self, rows: Rows) -> Integers:
        """A number for the split that each row would get by its columns. All others count as one split."""
        found, assigned = np.zeros(len(rows), np.int64), self.tried_on(rows)
        if assigned.splits is not None:
            found[assigned.numbers] = np.asarray(assigned.splits.indices.fill_null(-1)) + 1
        return found

    def tried_on(self, rows: Rows) -> Rows:
        """A copy with the splits that columns decide, and with each row's index as its number."""
        numbered = replace(rows, numbers=np.arange(len(rows)), origins=(), raw=str)
        if self.options.stratify:
            return numbered
        return replace(self, is_last=True)._assigned(numbered)

    def _assigned(self, rows: Rows) -> Rows:
        rows = self.by_rules(rows)
        if rows.splits is not None and not rows.splits.null_count:
            return rows
        assigner = Assigner(self.options, self.source, rows.notices)
        if self.options.stratify:
            return with_splits(rows, rows.hidden[STRATIFIED].to_numpy(), assigner.names)
        rows, numbers = assigner.by_columns(rows)
        if numbers is None and not self.is_last:
            numbers = assigner.by_hash(crcs_of(to_stored(rows, self.source, Notices()).columns, len(rows)))
        if self.options.is_by_content and (families := rows.hidden.get(FAMILY)) is not None:
            by_family = assigner.by_hash(values_of(families).astype(np.uint64))
            numbers = np.where(present(families), by_family, -1 if numbers is None else numbers)
        return rows if numbers is None else with_splits(rows, numbers, assigner.names)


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


@functools.lru_cache(maxsize=16)
def _ends_and_cuts(*weights: str) -> tuple[list[Fraction], Keys]:
    ends = list(accumulate(map(Fraction, weights)))
    return ends, np.array([KEY_SPACE * end // ends[-1] for end in ends[:-1]], np.uint64)


class Assigner:
    """Gives each row a number, which stands for `names[number]`."""

    def __init__(self, options: SplitOptions, schema: Schema, notices: Notices) -> None:
        self._options, self._schema, self._notices = options, schema, notices
        weights = options.split or {}
        self.names = list(weights)
        self._ends, self._cuts = _ends_and_cuts(*map(str, weights.values()))

    def by_columns(self, rows: Rows) -> tuple[Rows, Integers | None]:
        """The rows that can be assigned, and their splits; or None where `by_content` must tell."""
        if self._options.split_column:
            return self._by_column(rows, self._options.split_column)
        if self._options.split_hash == "tfx":
            return rows, self._as_tfx(rows, self._options.split_key[0])
        if self._options.split_key:
            return rows, self.by_hash(self.key_crcs(rows))
        if self._options.split:
            return rows, None
        return rows, np.full(len(rows), self._number(DEFAULT_SPLIT))

    def by_name(self, splits: pa.DictionaryArray) -> Integers:
        """For rows that have their splits already. It is negative for those that are not."""
        numbers = np.array([*map(self._number, splits.dictionary.to_pylist()), -1], np.int64)
        return np.take(numbers, np.asarray(splits.indices.fill_null(-1), np.int64))

    def by_content(self, records: Records) -> Integers:
        return self.by_hash(records.crcs())

    def by_hash(self, crcs: Keys) -> Integers:
        return np.searchsorted(self._cuts, salted(crcs, self._options.split_salt), "right")

    def key_crcs(self, rows: Rows) -> Keys:
        keys = {str(i): key_text(self._key(rows, name)) for i, name in enumerate(self._options.split_key)}
        return crcs_of(keys, len(rows))

    def _as_tfx(self, rows: Rows, name: str) -> Integers:
        values = key_as_stored(self._key(rows, name))
        distinct = pc.dictionary_encode(values, null_encoding="encode")
        ends = np.array([int(end) for end in self._ends])
        buckets = []
        for value in distinct.dictionary.to_pylist():
            feature = Example().features.feature[name]
            items = feature.int64_list if values.type == pa.int64() else feature.bytes_list
            items.SetInParent()  # TFX writes a missing CSV cell as an empty list.
            items.value.extend([] if value is None else [value])
            digest = hashlib.sha256(feature.SerializeToString()).digest()
            buckets.append(int.from_bytes(digest) % int(ends[-1]))
        numbers: Integers = np.searchsorted(ends, buckets, "right")[distinct.indices.to_numpy()]
        return numbers

    def _by_column(self, rows: Rows, column: str) -> tuple[Rows, Integers]:
        distinct = pc.dictionary_encode(key_text(values_for(rows, column, self._schema)).fill_null(b""))
        names = [name.decode(errors="replace") for name in distinct.dictionary.to_pylist()]
        indices = distinct.indices.to_numpy()
        numbers = np.array([self._number(name) if is_split_name(name) else -1 for name in names], np.int64)
        numbers = numbers[indices]
        fix = f"Mend the value: {SPLIT_NAME_RULE}."
        faults = {
            row: Fault("the value names no split", column, excerpt(names[indices[row]]), fix)
            for row in np.flatnonzero(numbers < 0).tolist()
        }
        return rows.reject(faults), numbers[numbers >= 0]

    def _number(self, name: str) -> int:
        if name not in self.names:
            self.names.append(name)
            check_split_count(len(self.names))
        return self.names.index(name)

    def _key(self, rows: Rows, name: str) -> pa.Array:
        values = values_for(rows, name, self._schema)
        if values.null_count:
            self._notices.add(f"The split key {name!r} is missing in some rows. They count as one key.")
        return values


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
