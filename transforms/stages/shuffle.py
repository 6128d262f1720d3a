"""The passes that bring the rows of a key together: those of a `Shuffle` node, and of a `Lookup`."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import apache_beam as beam
import numpy as np
import pyarrow.compute as pc
from apache_beam.pvalue import AsIter, AsSingleton

from shardwright.errors import DataError
from shardwright.plan.input_spec import FileList
from shardwright.plan.scan import Scan, held
from shardwright.runtime.scratch import AnySpill
from shardwright.shuffle import groups
from shardwright.steps.joined.matcher import KEY, MATCHED, TIME, Matcher, Side, matchable, strays
from shardwright.steps.keys import in_groups
from shardwright.steps.protocols import Regrouper
from shardwright.steps.stage import Stage
from shardwright.table.arrays import present
from shardwright.table.held import HeldChunk, Piece
from shardwright.table.rows import Rows
from shardwright.transforms.stages.plumbing import Setting, SpillingFn, in_step
from shardwright.transforms.stages.scanning import ScanFn
from shardwright.transforms.stages.sharing import apart, merging
from shardwright.transforms.table import Table

_BROADCAST = 0  # As the number of parts.


def shuffle(
    table: Table, early: Table, at: int, title: str, setting: Setting
) -> tuple[Table, beam.PCollection]:
    """Also gives the tallies of the nodes before it."""
    size = _likely_size(early, at, title)
    sized = table.scan | f"Parts for {title}" >> beam.Map(_in_parts, size, setting.runtime.is_local)
    cut = _CutFn.of(Table(table.chunks, sized), at, title, setting)
    chunks = (
        cut.main
        | f"Shuffle for {title}" >> beam.GroupByKey()
        | f"Gather for {title}" >> beam.ParDo(_GatherFn(setting), AsSingleton(early.scan), at)
    )
    return Table(chunks, table.scan | f"Go on to {title}" >> beam.Map(_regrouped, at)), cut.tally


def _likely_size(table: Table, at: int, title: str) -> AsSingleton:
    sizes = table.chunks | f"Size for {title}" >> beam.Map(_likely_bytes, AsSingleton(table.scan), at)
    return AsSingleton(sizes | f"Total for {title}" >> beam.CombineGlobally(sum))


def _regrouper(scan: Scan, at: int) -> Regrouper:
    return cast(Regrouper, scan.nodes[at][-1].operator)


def _regrouped(scan: Scan, at: int) -> Scan:
    """For the chunks of whole groups that the shuffle gives."""
    return scan.with_operators(at, {-1: _regrouper(scan, at).step}, done=at)


def _likely_bytes(chunk: Any, scan: Scan, at: int) -> int:
    """A guess at its rows' size in memory. A part that turns out too large is cut again."""
    if isinstance(chunk, HeldChunk):
        # With room to spare, since a few large groups fill the parts unevenly.
        return 2 * sum(piece.nbytes for piece in chunk.pieces)
    in_memory = 32 + 11 * len(scan.schema_before(at).features)
    return int(chunk.rows * max(in_memory, 1.5 * chunk.file.size / max(chunk.file_rows, 1)))


def _in_parts(scan: Scan, size: int, is_local: bool) -> Scan:
    return dataclasses.replace(scan, parts=groups.parts_for(size, is_local))


class _CutFn(ScanFn):
    """Cuts rows into the scan's `parts`, by their groups."""

    until: int

    @classmethod
    def of(cls, table: Table, at: int, title: str, setting: Setting) -> Any:
        return cls(setting, at, f"Grouping for {title}").over(table, f"Cut for {title}")

    def use(self, batches: Iterator[Rows], scan: Scan) -> Iterator[Any]:
        schema = scan.schema_before(self.until)
        keyed = (in_groups(rows, schema, _regrouper(scan, self.until).groups(rows)) for rows in batches)
        for load in groups.in_loads(keyed):
            yield from groups.cut(load, scan.parts, self.spill())


class _GatherFn(SpillingFn):
    def process(self, part: tuple[int, Iterable[Piece]], scan: Scan, at: int) -> Iterator[HeldChunk]:
        with self.runtime.progress.step(), self.spilling() as spill:
            for pieces in groups.whole_groups(part[1], _regrouper(scan, at).thin, spill):
                self.runtime.progress.check()
                yield HeldChunk(pieces if self.spill() else tuple(each.with_bytes() for each in pieces))


@dataclass
class _Seen:
    """What the passes learn of both tables."""

    table_bytes: int = 0
    may_broadcast: bool = True
    files: FileList | None = None  # The table's.
    latest: float | None = None
    matched: bool = False
    our_key: str = ""  # This and the next are examples, for an error.
    their_key: str = ""

    def merge(self, other: "_Seen") -> "_Seen":
        return _Seen(
            self.table_bytes + other.table_bytes,
            self.may_broadcast and other.may_broadcast,
            self.files or other.files,
            max((each for each in (self.latest, other.latest) if each is not None), default=None),
            self.matched or other.matched,
            max(self.our_key, other.our_key),
            max(self.their_key, other.their_key),
        )


def look_up_among_own(
    ours: Table, early: Table, at: int, title: str, setting: Setting
) -> tuple[Table, beam.PCollection]:
    """Also gives the tallies of the nodes before it."""
    sizing = beam.Map(_shuffled, at, _likely_size(early, at, title), None, setting.runtime.is_local)
    scan = ours.scan | f"Parts for {title}" >> sizing
    cut = _CutByKeyFn.of(Table(ours.chunks, scan), at, title, setting)
    pieces, seen = cut.main | f"Sort out the rows for {title}" >> apart(_Seen)
    answered, _ = _answers(pieces, scan, at, title, setting)
    return Table(answered, scan | f"Go on to {title}" >> beam.Map(_looked_up, at, AsIter(seen))), cut.tally


def look_up(
    ours: Table, early: Table, theirs: Table, at: int, title: str, setting: Setting, their_setting: Setting
) -> tuple[Table, list[beam.PCollection], beam.PCollection]:
    """Also gives the tallies of our nodes before it, and those of the table's last pass.

    The table is read first, and measured. The graph has both ways from there on, and the rows take one of
    them: past a small table, which the scan then carries, or else through a shuffle with it.
    """
    runtime = setting.runtime
    # Our scan was made with theirs as a side input. If theirs were a main input here, FnApiRunner would
    # see a cycle, and now and then run a stage before its side input is there.
    their_scan = early.scan | f"Table for {title}" >> beam.Map(_before, AsSingleton(theirs.scan), at)
    reading = _EventsFn(their_setting, -1, f"Reading the table of {title}")
    read = reading.over(Table(theirs.chunks, their_scan), f"Read for {title}")
    events, measures = read.main | f"Sort out the table for {title}" >> apart(_Seen)
    measured = AsSingleton(measures | f"Measure for {title}" >> merging(_Seen))
    large, small = events | f"Route the table for {title}" >> beam.Partition(_is_small, 2, measured)
    size = _likely_size(early, at, title)
    choosing = beam.Map(_chosen, at, measured, AsIter(small), size, runtime.is_local)
    scan = ours.scan | f"Choose for {title}" >> choosing
    chosen = AsSingleton(scan)

    staying, moving = ours.chunks | f"Route for {title}" >> beam.Partition(_is_shuffled, 2, chosen)
    probed = staying | f"Probe for {title}" >> beam.ParDo(_ProbeFn(setting, at, f"Matching {title}"), chosen)
    cut = _CutByKeyFn.of(Table(moving, scan), at, title, setting)
    cut_events = large | f"Cut the table for {title}" >> beam.ParDo(_CutEventsFn(setting), chosen)
    pieces = (cut.main, cut_events) | f"Both for {title}" >> beam.Flatten()
    answered, matches = _answers(pieces, scan, at, title, setting)
    # Flink and Spark cannot fuse a Flatten whose input also feeds a step that has a side input.
    passed = staying | f"Pass by {title}" >> beam.Map(lambda chunk: chunk)
    chunks = (passed, answered) | f"Rows of {title}" >> beam.Flatten()

    checking = beam.FlatMap(in_step(runtime, _check_matches), at, measured, AsIter(probed), AsIter(matches))
    checked = scan | f"Check for {title}" >> checking
    # Flink's optimizer walks every path through the graph, so there only the commit waits for the check.
    tallies, awaited = ([cut.tally, checked], []) if runtime.stages_rows else ([cut.tally], [AsIter(checked)])
    going_on = beam.Map(_looked_up, at, AsIter(measures), *awaited)
    return Table(chunks, scan | f"Go on to {title}" >> going_on), tallies, read.tally


def _answers(pieces: beam.PCollection, scan: beam.PCollection, at: int, title: str, setting: Setting) -> Any:
    """The chunks of rows with their new columns, and what was seen of them."""
    return (
        pieces
        | f"Shuffle for {title}" >> beam.GroupByKey()
        | f"Look up for {title}" >> beam.ParDo(_AnswerFn(setting), AsSingleton(scan), at)
        | f"Sort out the answers for {title}" >> apart(_Seen)
    )


def _is_small(_: Any, __: int, seen: _Seen) -> int:
    return int(seen.may_broadcast and seen.table_bytes <= groups.BROADCAST_BYTES)


def _is_shuffled(_: Any, __: int, scan: Scan) -> int:
    return int(scan.parts != _BROADCAST)


def _matcher(scan: Scan, at: int) -> Matcher:
    if not scan.nodes[at]:
        raise DataError("There are no rows to look up: the map made none.")
    operator: Any = scan.nodes[at][-1].operator
    return operator if isinstance(operator, Matcher) else cast(groups.LookupTable, operator).matcher


def _before(ours: Scan, theirs: Scan, at: int) -> Scan:
    """The table's scan, with the matcher as a last node."""
    return dataclasses.replace(theirs, nodes=(*theirs.nodes, (Stage(_matcher(ours, at), theirs.schema),)))


def _chosen(scan: Scan, at: int, seen: _Seen, small: Iterable[HeldChunk], size: int, is_local: bool) -> Scan:
    if not _is_small(None, 2, seen):
        return _shuffled(scan, at, size + seen.table_bytes, seen.files, is_local)
    pieces = [piece for chunk in small for piece in chunk.pieces]
    matcher, own_files = _matcher(scan, at).ending_at(seen.latest), scan.origin.files if scan.origin else None
    table = groups.Broadcast(matcher, seen.files, pieces, own_files)
    return scan.with_operators(at, {-1: table}, parts=_BROADCAST)


def _shuffled(scan: Scan, at: int, size: int, files: FileList | None, is_local: bool) -> Scan:
    table: Any = groups.LookupTable(_matcher(scan, at), files)
    return scan.with_operators(at, {-1: table}, parts=groups.parts_for(size, is_local))


def _looked_up(scan: Scan, at: int, *found: Iterable[_Seen]) -> Scan:
    if scan.parts == _BROADCAST:
        return scan
    latest = functools.reduce(_Seen.merge, itertools.chain(*found), _Seen()).latest
    return scan.with_operators(at, {-1: _matcher(scan, at).ending_at(latest)}, done=at)


def _check_matches(scan: Scan, at: int, measured: _Seen, *found: Iterable[_Seen]) -> None:
    matcher, seen = _matcher(scan, at), functools.reduce(_Seen.merge, itertools.chain(*found), measured)
    if matcher.needs_a_match and seen.our_key and not seen.matched:
        theirs = f"such as {seen.their_key}" if seen.their_key else "none"
        raise DataError(
            f"The step {matcher.name} matches no row. The rows have keys such as {seen.our_key}, and "
            f"{matcher.table} has {theirs}. Check `by`{', `time` and `within`' * bool(matcher.ours.time)}."
        )


def _a_key(side: Side, rows: Rows, keyed: Rows) -> str:
    return side.key_at(rows, int(np.argmax(present(keyed.hidden[KEY]))))


class _EventsFn(ScanFn):
    """Keeps what is needed of the table's rows."""

    def show_columns(self, scan: Scan) -> None:
        self.log.kept_columns = frozenset()  # Its scan does not know which the job's later steps keep.

    def use(self, batches: Iterator[Rows], scan: Scan) -> Iterator[Any]:
        matcher = _matcher(scan, -1)
        seen = _Seen(may_broadcast=matcher.may_broadcast, files=scan.origin.files if scan.origin else None)

        def events() -> Iterator[Rows]:
            nonlocal seen
            for rows in batches:
                made = matcher.events_in(rows)
                self.log.account.absorb(rows.reject(strays(rows, matcher.theirs.time, made.hidden[TIME])))
                key = seen.their_key or _a_key(matcher.theirs, rows, made)
                seen = seen.merge(_Seen(latest=pc.max(made.hidden[TIME]).as_py(), their_key=key))
                yield from filter(len, [matchable(made)])

        for chunk in held(events(), None, None, self.spill):
            yield from (chunk, _Seen(sum(piece.nbytes for piece in chunk.pieces)))
        yield seen


class _ProbeFn(ScanFn):
    """Reads rows until one matches the broadcast table, which as a rule is the very first batch."""

    is_final = False
    until: int

    def start_bundle(self) -> None:
        super().start_bundle()
        self._matched = False

    def use(self, batches: Iterator[Rows], scan: Scan) -> Iterator[_Seen]:
        table, key = cast(groups.Broadcast, scan.nodes[self.until][-1].operator), ""
        matcher = table.matcher
        while matcher.needs_a_match and not self._matched and (rows := next(batches, None)):
            keyed = matcher.with_keys(rows)
            self._matched = bool(table.events.find(matcher.windows(keyed)).has_any().any())
            key = key or _a_key(matcher.ours, matcher.context.unencoded(rows), keyed)
        yield _Seen(matched=self._matched, our_key=key)


class _CutByKeyFn(_CutFn):
    def use(self, batches: Iterator[Rows], scan: Scan) -> Iterator[Any]:
        for load in groups.in_loads(_matcher(scan, self.until).for_shuffle(rows) for rows in batches):
            yield from _cut(load, True, scan.parts, self.spill())
            if (matcher := _matcher(scan, self.until)).is_own:
                load.origins = scan.origin.files.all if scan.origin else ()  # For an error to name the file.
                events = matcher.events_in(load)
                yield _Seen(latest=pc.max(events.hidden[TIME]).as_py())
                yield from _cut(matchable(events), False, scan.parts, self.spill())


class _CutEventsFn(SpillingFn):
    def process(self, chunk: HeldChunk, scan: Scan) -> Iterator[Any]:
        with self.runtime.progress.step():
            yield from _cut(chunk.rows(), False, scan.parts, self.spill())


def _cut(rows: Rows, is_ours: bool, parts: int, spill: AnySpill | None) -> Iterator[Any]:
    return ((part, (is_ours, piece)) for part, piece in (groups.cut(rows, parts, spill) if len(rows) else ()))


class _AnswerFn(SpillingFn):
    def process(self, part: tuple[int, Iterable[tuple[bool, Piece]]], scan: Scan, at: int) -> Iterator[Any]:
        matcher, seen = _matcher(scan, at), _Seen()

        def pieces(of_ours: bool) -> Iterator[Piece]:
            return (piece for is_ours, piece in part[1] if is_ours == of_ours)

        def answered() -> Iterator[Rows]:
            with self.spilling() as spill:
                for rows in groups.answer_part(
                    cast(groups.LookupTable, scan.nodes[at][-1].operator), pieces, spill
                ):
                    self.runtime.progress.check()
                    seen.matched |= bool(rows.hidden[MATCHED].true_count)
                    seen.our_key = seen.our_key or matcher.ours.key_at(matcher.context.unencoded(rows), 0)
                    yield rows

        with self.runtime.progress.step():
            yield from held(answered(), None, None, self.spill)
        yield seen
