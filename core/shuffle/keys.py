"""Each record's 64-bit key. A split is its records in key order, and a shard is a range of keys."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from shardwright.base.vectors import KEY_SPACE, Integers, Keys, order_of, splitmix
from shardwright.errors import DataError
from shardwright.records.frames import Records
from shardwright.table.rows import ROW_BITS, Rows

MOST_BINS = 4096


def keys_by_place(rows: Rows, seed: int, shuffle: bool) -> Keys | None:
    """None for rows that have no place."""
    if (ids := rows.ids) is None:
        return None
    if shuffle:
        return shuffled_keys(seed, ids, rows.parts)
    # In input order, with a file's rows spread evenly over its share of the keys.
    share = rows.file.key_range if rows.file else range(KEY_SPACE)
    count = rows.file_rows if rows.file else len(rows.origins) << ROW_BITS
    stride = (share.stop - share.start - 1) // max(count, 1)
    if stride <= (0 if rows.parts is None else int(rows.parts.max(initial=0))):
        raise DataError("This input has too many rows for its size to be kept in order. Drop --no-shuffle.")
    keys = rows.numbers.astype(np.uint64) * np.uint64(stride) + np.uint64(share.start)
    return keys if rows.parts is None else keys + rows.parts.astype(np.uint64)


def shuffled_keys(seed: int, ids: Keys, parts: Integers | None) -> Keys:
    """From each row's place in the input, so that equal rows are parted and chunking plays no part."""
    keys = splitmix(splitmix(ids) ^ splitmix(splitmix(np.array([seed], np.uint64))))
    return keys if parts is None else np.where(parts == 0, keys, splitmix(keys + parts.astype(np.uint64)))


def in_key_order(keys: Keys, records: Records) -> tuple[Keys, Records]:
    if (keys[1:] > keys[:-1]).all():
        return keys, records
    order = order_of(keys)
    ordered = keys[order]
    if (ordered[1:] == ordered[:-1]).any():  # Then the content decides, never the order of arrival.
        order = np.lexsort((records.crcs(), keys))
    return ordered, records[order]


@dataclass(frozen=True)
class KeyHistogram:
    """How records are spread over bins of 2**shift keys, at most MOST_BINS. Merging may go in any order."""

    shift: int
    bins: Keys
    records: Integers
    bytes: Integers

    @classmethod
    def of(cls, sorted_keys: Keys, sizes: Integers) -> KeyHistogram:
        return cls(0, sorted_keys, np.ones_like(sizes), sizes)._coarsened()

    def merge(self, other: KeyHistogram) -> KeyHistogram:
        shift = max(self.shift, other.shift)
        bins = np.concatenate([each.bins >> np.uint64(shift - each.shift) for each in (self, other)])
        order = np.argsort(bins, kind="stable")
        records = np.concatenate([self.records, other.records])[order]
        sizes = np.concatenate([self.bytes, other.bytes])[order]
        return KeyHistogram(shift, bins[order], records, sizes)._coarsened()

    def cuts(self, parts: int, weights: Integers) -> Keys:
        """The keys that start every part but the first, for parts equal in `records` or in `bytes`."""
        ends = np.cumsum(weights)
        total = int(ends[-1])
        targets = [(total * part + parts // 2) // parts for part in range(1, parts)]
        keys = []
        for target, at in zip(targets, np.searchsorted(ends[:-1], targets, "right"), strict=True):
            # Within a bin, keys are taken to lie evenly.
            within = min(target - int(ends[at] - weights[at]), int(weights[at]) - 1)
            keys.append((int(self.bins[at]) << self.shift) + (within << self.shift) // int(weights[at]))
        return np.array(keys, np.uint64)

    def _coarsened(self) -> KeyHistogram:
        # Neighbours stay apart under a shift only if they differ in a bit above it.
        differences = self.bins[1:] ^ self.bins[:-1]
        more = 0
        if len(differences) >= MOST_BINS:
            more = int(np.partition(differences, -MOST_BINS)[-MOST_BINS]).bit_length()
        firsts = np.concatenate([[0], np.flatnonzero(differences >> np.uint64(more)) + 1])
        return KeyHistogram(
            self.shift + more,
            self.bins[firsts] >> np.uint64(more),
            np.add.reduceat(self.records, firsts),
            np.add.reduceat(self.bytes, firsts),
        )
