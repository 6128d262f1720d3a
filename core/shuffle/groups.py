"""Bringing the rows of each key together in bounded memory, for a step's groups or for a lookup in a table.

Rows are cut into parts by their key. A part of groups that is too large is cut again, on the local disk.
A lookup takes a broadcast copy of its table, or else one part of both. If that is too large, as one with a
hot key is, it is sorted into blocks on disk. Each block of rows then reads only the blocks of events in which
its windows start or end. Those in between are summed up once.
"""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base import lazy
from shardwright.base.vectors import splitmix
from shardwright.plan.input_spec import FileList
from shardwright.runtime.scratch import AnySpill, in_loads_of
from shardwright.steps.joined.events import EARLIEST, LATEST, Events, Partial, Windows
from shardwright.steps.joined.matcher import TIME, Matcher, ordinals
from shardwright.steps.protocols import AnyStep, Step
from shardwright.table.batches import as_usual, joined, reordered
from shardwright.table.held import HeldChunk, Piece, at_hand
from shardwright.table.rows import Rows

BROADCAST_BYTES = 32 << 20
LOAD_BYTES = 48 << 20
MOST_PARTS = 1024  # Enough for a cluster, and few enough that a chunk's share of each is not tiny.

_MOST_LOCAL_PARTS = 384  # The local runner keeps the address of every piece in memory.
_SUBPARTS = 16
_SAMPLES_PER_BLOCK = 64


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
    rest = iter(pieces)
    held = next(in_loads_of(2 * LOAD_BYTES, rest), [])
    if sum(piece.nbytes for piece in held) < 2 * LOAD_BYTES:
        yield tuple(held)
        return
    parts, keys = defaultdict(list), set[int]()
    for rows in in_loads(piece.rows() for piece in at_hand(itertools.chain(held, rest))):
        keys.update(_hashes_in(rows))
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


@dataclass
class LookupTable(AnyStep):
    """Stands in the scan while the rows are shuffled."""

    matcher: Matcher
    table_files: FileList | None

    def index(self, pieces: Sequence[Piece]) -> Events:
        return self.indexed(HeldChunk(tuple(pieces)).rows() if pieces else self.matcher.no_events())

    def indexed(self, events: Rows) -> Events:
        return self.matcher.index(events, lambda: self.table_files.all if self.table_files else ())

    def answer(self, keyed: Rows, events: Events) -> Iterator[Rows]:
        """In slices, since lists may make the rows far larger."""
        matcher = self.matcher
        step = max(1, LOAD_BYTES // max(matcher.added_bytes(events, events.most_of_a_key), 1))
        for start in range(0, len(keyed), step):
            rows = keyed.take(slice(start, start + step)) if step < len(keyed) else keyed
            yield matcher.with_values(rows, matcher.partials(events, matcher.windows(rows)))


@dataclass
class Broadcast(LookupTable, Step):
    pieces: Sequence[Piece]
    own_files: FileList | None

    def __reduce__(self) -> tuple[Any, ...]:
        return Broadcast, (self.matcher, self.table_files, self.pieces, self.own_files)

    @lazy
    def events(self) -> Events:
        return self.index(self.pieces)

    def apply(self, rows: Rows) -> Iterator[Rows]:
        matcher = self.matcher
        rows = matcher.with_keys(rows)
        if rows.file and self.own_files and (ids := rows.ids) is not None:
            # As a shuffle leaves them, so that rejects and the bounds of unshuffled shards are the same.
            rows = dataclasses.replace(
                rows, numbers=ids.view(np.int64), file=None, raw=None, origins=self.own_files.all
            )
        for answered in self.answer(rows, self.events):
            yield from matcher.apply(answered)

    def remarks(self, counts: Any) -> Sequence[str]:
        return self.matcher.remarks(counts)

    def files(self) -> Any:
        return self.matcher.files()


def answer_part(
    table: LookupTable, pieces: Callable[[bool], Iterable[Piece]], spill: Callable[[], AnySpill]
) -> Iterator[Rows]:
    """`pieces(is_ours)` gives those of one side of the part, as often as it is asked."""
    if sum(piece.nbytes for is_ours in (True, False) for piece in pieces(is_ours)) <= 2 * LOAD_BYTES:
        events = table.index(list(pieces(False)))
        if ours := tuple(pieces(True)):
            yield from table.answer(HeldChunk(ours).rows(), events)
        return
    matcher = table.matcher
    theirs, count = _in_order(lambda: pieces(False), table, spill(), 0, by_key=matcher.theirs.time is None)
    summaries = [_Summary.of(block, table, count) for block in theirs]
    growth = max((summary.growth for summary in summaries), default=0)
    load = functools.lru_cache(3)(lambda number: table.indexed(theirs[number].rows()))
    for block in _in_order(lambda: pieces(True), table, spill(), growth, by_key=False)[0]:
        rows = block.rows()
        windows = matcher.windows(rows)
        nothing = matcher.partials(table.index(()), windows)
        partials = _partials(_hashes_in(rows), windows, summaries, load, matcher)
        yield matcher.with_values(rows, matcher.merged(itertools.chain([nothing], partials)))


class _Summary(NamedTuple):
    """Of a block of events. Each pair is the least and the most."""

    hashes: tuple[int, int]
    key: bytes | None  # If all its events have one.
    times: tuple[int, int]
    known: tuple[int, int]
    whole: list[Partial]  # For one row that has that key, and sees them all.
    growth: int  # The bytes that such events may add to a row.

    @classmethod
    def of(cls, block: HeldChunk, table: LookupTable, all_events: int) -> "_Summary":
        hashes, events = _hashes_in(rows := block.rows()), table.indexed(rows)
        everything = Windows(events.keys[:1], *(np.array([time]) for time in (EARLIEST, LATEST, LATEST - 1)))
        known = (EARLIEST, EARLIEST) if events.known is None else (events.known.min(), events.known.max())
        key = events.keys[0].as_py() if len(events.keys) == 1 else None
        times, whole = (events.times[0], events.times[-1]), table.matcher.partials(events, everything)
        return cls(hashes, key, times, known, whole, table.matcher.added_bytes(events, all_events))


def _hashes_in(rows: Rows) -> tuple[int, int]:
    assert rows.groups is not None
    return int(rows.groups.min()), int(rows.groups.max())


def _partials(
    ours: tuple[int, int],
    windows: Windows,
    blocks: Sequence[_Summary],
    load: Callable[[int], Events],
    matcher: Matcher,
) -> Iterator[list[Partial]]:
    """From the blocks of events that some of the rows see, in order. `ours` bounds the rows' hashes."""
    keys, passed = pc.unique(windows.keys), list[list[Partial]]()
    starts, ends, times = ((each.min(), each.max()) for each in windows[1:])

    def for_each_row() -> Iterator[list[Partial]]:
        if passed:
            first = np.zeros(len(windows.keys), np.int64)
            yield [{name: one.take(first) for name, one in each.items()} for each in matcher.merged(passed)]
            passed.clear()

    for number, (hashes, key, (first, last), known, whole, _) in enumerate(blocks):
        if hashes[1] < ours[0] or hashes[0] > ours[1]:
            continue
        if last < starts[0] or first > ends[1] or known[0] > times[1]:
            continue
        is_seen_whole = starts[1] <= first and last <= ends[0] and known[1] <= times[0]
        if is_seen_whole and key is not None and len(keys) == 1 and keys[0].as_py() == key:
            passed.append(whole)
        else:
            yield from for_each_row()
            yield matcher.partials(load(number), windows)
    yield from for_each_row()


def _in_order(
    pieces: Callable[[], Iterable[Piece]], table: LookupTable, spill: AnySpill, growth: int, by_key: bool
) -> tuple[list[HeldChunk], int]:
    """Blocks of neighbours by the hash of their key, and then by time and id; and the count of rows.

    It cuts where a sample says. `by_key` keeps a key's rows in one block, to find any that is there twice.
    """
    samples, weights = [np.empty(0, "S24")], [np.empty(0)]
    for piece in at_hand(pieces()):
        rows = piece.rows()
        size = piece.nbytes + growth * len(rows)
        count = min(size * _SAMPLES_PER_BLOCK // LOAD_BYTES + 1, len(rows))
        samples.append(_places(rows.take((2 * np.arange(count) + 1) * len(rows) // (2 * count)), by_key))
        weights.append(np.full(count, size / count))
    order = np.argsort(sample := np.concatenate(samples))
    filled = np.cumsum(np.concatenate(weights)[order]) // LOAD_BYTES
    cuts = np.unique(sample[order][1:][np.diff(filled) > 0])
    blocks, total = defaultdict(list), 0
    for rows in in_loads(piece.rows() for piece in at_hand(pieces())):
        if by_key:  # It stops at a repeated key, before that can fill a block.
            table.indexed(rows)
        total += len(rows)
        numbers = np.searchsorted(cuts, _places(rows, by_key), "right")
        for number, piece in cut_by(rows, numbers, spill):
            blocks[number].append(piece)
    return [HeldChunk(tuple(blocks[number])) for number in sorted(blocks)], total


def _places(rows: Rows, by_key: bool) -> npt.NDArray[Any]:
    """Bytes that sort as the hash of the key, the time and the id do."""
    places = np.zeros((len(rows), 3), ">u8")
    places[:, 0] = rows.groups
    for at, values in () if by_key else enumerate((ordinals(rows.hidden[TIME]), rows.numbers), 1):
        places[:, at] = values.view(np.uint64) ^ np.uint64(2**63)
    return places.view("S24").ravel()
