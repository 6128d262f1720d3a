"""Laying documents out in rows of one length, from their lengths alone."""

from bisect import bisect_left, insort
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from shardwright.base.vectors import Integers
from shardwright.table.arrays import Lists

# Suffixes for the name of the tokens, which name the features that tell a row's documents apart.
SEGMENT_IDS, POSITIONS = "_segment_ids", "_positions"


class Segments(NamedTuple):
    """The pieces of documents, row by row. A row has them in the order of their documents."""

    documents: Integers
    starts: Integers  # In the document.
    lengths: Integers
    rows: Lists  # Of segments.


def end_to_end(lengths: Integers, width: int) -> Segments:
    """Cuts wherever a row is full, so that only the last has room left."""
    offsets = Lists.of_lengths(lengths).offsets
    row_starts = np.arange(0, offsets[-1], width)
    cuts = np.union1d(offsets, row_starts)
    documents = np.searchsorted(offsets, cuts[:-1], "right") - 1
    rows = Lists(np.append(np.searchsorted(cuts, row_starts), len(documents)))
    return Segments(documents, cuts[:-1] - offsets[documents], np.diff(cuts), rows)


def best_fit(lengths: Integers, width: int) -> Segments:
    """Cuts only what is longer than a row. Rows are in the order of their last documents."""
    pieces = Lists.of_lengths(-(-lengths // width))
    documents = np.repeat(np.arange(len(lengths)), pieces.lengths)
    starts = (np.arange(len(documents)) - pieces.offsets[documents]) * width
    sizes = np.minimum(lengths[documents] - starts, width)
    rows = _tightest_rows(sizes, width)
    last = np.zeros(rows.max(initial=-1) + 1, np.int64)
    np.maximum.at(last, rows, np.arange(len(rows)))
    order = np.argsort(last[rows], kind="stable")
    counts = np.bincount(rows)[np.argsort(last)]
    return Segments(documents[order], starts[order], sizes[order], Lists.of_lengths(counts))


def _tightest_rows(sizes: Integers, width: int) -> Integers:
    """Longest first, each goes to the row with the least room that holds it."""
    rooms: list[int] = []  # The distinct amounts of room that rows have left, ascending.
    rows_with: defaultdict[int, list[int]] = defaultdict(list)
    chosen, taken, opened = [], [], 0
    distinct, counts = np.unique(sizes, return_counts=True)
    for size, left in zip(distinct[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while left:
            if (at := bisect_left(rooms, size)) == len(rooms):
                row, room, opened = opened, width, opened + 1
            else:
                room = rooms[at]
                row = rows_with[room].pop()
                if not rows_with[room]:
                    del rooms[at]
            count = min(left, room // size)
            chosen.append(row)
            taken.append(count)
            left, room = left - count, room - count * size
            if not rows_with[room]:
                insort(rooms, room)
            rows_with[room].append(row)
    rows = np.empty(len(sizes), np.int64)
    rows[np.argsort(-sizes, kind="stable")] = np.repeat(np.array(chosen, np.int64), np.array(taken, np.int64))
    return rows
