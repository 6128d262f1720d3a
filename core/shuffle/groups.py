"""Bringing the rows of each group together, in bounded memory.

Rows are cut into parts by their group's key. A part that is too large is cut again, on the local disk.
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.base.vectors import splitmix
from shardwright.runtime.spill import AnySpill, in_loads_of
from shardwright.table.batches import as_usual, joined, reordered
from shardwright.table.held import Piece, at_hand
from shardwright.table.rows import Rows

LOAD_BYTES = 48 << 20
MOST_PARTS = 1024  # Enough for a cluster, and few enough that a chunk's share of each is not tiny.

_MOST_LOCAL_PARTS = 384  # The local runner keeps the address of every piece in memory.
_SUBPARTS = 16


def parts_for(size: int, is_local: bool) -> int:
    return min(size // LOAD_BYTES + 1, MOST_PARTS, _MOST_LOCAL_PARTS if is_local else MOST_PARTS)


def in_loads(batches: Iterable[Rows]) -> Iterator[Rows]:
    return map(joined, in_loads_of(LOAD_BYTES, batches, _size_of))


def cut(rows: Rows, parts: int, spill: AnySpill | None, depth: int = 0) -> Iterator[tuple[int, Piece]]:
    assert rows.groups is not None
    numbers = (splitmix(rows.groups + np.uint64(depth)) % np.uint64(parts)).astype(np.uint16)
    return cut_by(rows, numbers, spill)


def cut_by(rows: Rows, numbers: npt.NDArray[Any], spill: AnySpill | None) -> Iterator[tuple[int, Piece]]:
    """A piece for each number that some rows have."""
    counts = np.bincount(numbers)
    in_order = reordered(rows, np.argsort(numbers, kind="stable"))
    in_order = dataclasses.replace(in_order, columns={n: as_usual(c) for n, c in in_order.columns.items()})
    filled = np.flatnonzero(counts)
    pieces = Piece.cut(in_order, [0, *np.cumsum(counts[filled]).tolist()], spill)
    return zip(filled.tolist(), pieces, strict=True)


def whole_groups(
    pieces: Iterable[Piece], thin: Callable[[Rows], Rows], spill: Callable[[], AnySpill], depth: int = 1
) -> Iterator[tuple[Piece, ...]]:
    """The pieces of one part, in sets that hold whole groups and fit in memory."""
    held, size, rest = [], 0, iter(pieces)
    for piece in rest:
        held.append(piece)
        if (size := size + piece.nbytes) > 2 * LOAD_BYTES:
            break
    else:
        yield tuple(held)
        return
    parts, keys = defaultdict(list), set()
    for rows in in_loads(piece.rows() for piece in at_hand(itertools.chain(held, rest))):
        assert rows.groups is not None
        keys |= {rows.groups.min(), rows.groups.max()}
        for number, piece in cut(rows, _SUBPARTS, spill(), depth):
            parts[number].append(piece)
    for part in parts.values():
        if len(keys) > 1:
            yield from whole_groups(part, thin, spill, depth + 1)
        else:
            yield (Piece.of(_thinned(part, thin), spill()),)


def _thinned(pieces: list[Piece], thin: Callable[[Rows], Rows]) -> Rows:
    """What is kept is thinned again only once it has grown by a third, so that the work stays linear."""
    kept: list[Rows] = []
    dropped = settled = 0
    for number, piece in enumerate(pieces, 1):
        kept.append(piece.rows())
        if 3 * sum(map(len, kept)) >= 4 * settled or number == len(pieces):
            kept = [joined(kept)]  # No other name holds the rows, so each copy frees the one before.
            kept = [thin(kept[0])]
            dropped, settled, kept[0].dropped = dropped + kept[0].dropped, len(kept[0]), 0
    return dataclasses.replace(kept[0], dropped=dropped)


def _size_of(rows: Rows) -> int:
    """Once its dictionaries are decoded."""
    size = 32 * len(rows)
    for column in (*rows.columns.values(), *rows.hidden.values()):
        if isinstance(column, pa.DictionaryArray):
            size += len(column) * column.dictionary.nbytes // max(len(column.dictionary), 1)
        else:
            size += column.nbytes
    return size
