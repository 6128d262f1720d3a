"""Giving each class its exact share of each split.

Rows are assigned by a hash, but each class has cuts of its own. One pass counts a class's rows in
bins of hashes, and a second looks into the bins where the cuts fall. So no worker holds a class's rows.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Self, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from shardwright.base.vectors import Integers, Keys
from shardwright.errors import DataError
from shardwright.steps.features import identities_of
from shardwright.steps.keys import key_text
from shardwright.steps.nodes import Context, Keeper, PerBatch, Summarizer
from shardwright.steps.protocols import Regrouper, Step
from shardwright.steps.splitting.assign import FAMILY, STRATIFIED, Splitter, salted, shares_before, values_for
from shardwright.table.arrays import present, values_of
from shardwright.table.rows import Hidden, Rows, with_hidden

MOST_CLASSES = 25_000

_BIN_SHIFT = 52  # Hashes have 62 bits, so there are 1,024 bins.
_ABOVE_ALL = 2**62
_STRATUM = Hidden("stratum")  # A row's class, where all the rows of a key must share one.


@dataclass(frozen=True)
class _Strata:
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

    def keys(self, rows: Rows) -> Keys:
        """Equal for the rows that must stay together."""
        if self.splitter.options.split_key:
            return self.splitter.key_crcs(rows)
        identities = identities_of(rows, self.splitter.source)
        if (families := rows.hidden.get(FAMILY)) is None:
            return identities
        return np.where(present(families), values_of(families).astype(np.uint64), identities)

    def hashes(self, rows: Rows) -> Integers:
        salt = f"strata {self.splitter.options.split_salt}"
        return (salted(self.keys(rows), salt) >> np.uint64(2)).view(np.int64)

    def unassigned(self, rows: Rows) -> tuple[pa.Array, Integers]:
        """The classes and hashes of the rows that no rule takes."""
        rows = self.splitter.by_rules(rows)
        rows = rows if rows.splits is None else rows.where(~present(rows.splits))
        return self.classes(rows), self.hashes(rows)

    def merge(self, first: pa.Table, second: pa.Table) -> pa.Table:
        return _added_up(pa.concat_tables([first, second]))


class KeyStrata(_Strata, Regrouper):
    """A key's rows stay together, so keys with rows of several classes form a stratum of their own."""

    def groups(self, rows: Rows) -> Keys:
        return self.keys(rows)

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
        return with_hidden(rows, {STRATIFIED: pa.array(numbers)})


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
