"""From a plan to its Beam graph: the passes that look at rows, hold them and fit steps, up to the last."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import apache_beam as beam
from apache_beam.pvalue import AsIter, AsSingleton

from shardwright.commit.target import StagedFile
from shardwright.errors import DataError, UsageError
from shardwright.plan.binding import bind
from shardwright.plan.fitting import Summaries, summarizers_among
from shardwright.plan.looking import FloatLook, Seen, TextLook
from shardwright.plan.plan import Plan, title_of
from shardwright.plan.scan import Scan, held, held_in_slices
from shardwright.plan.tables import Tables, TableSpec, with_keys_checked, with_tables
from shardwright.runtime.scratch import Checkpoints
from shardwright.shuffle import groups
from shardwright.steps.joined.step import Joining
from shardwright.steps.nodes import Fit, Hold, Lookup, Shuffle
from shardwright.table.held import HeldChunk, Piece
from shardwright.table.rows import Rows
from shardwright.transforms.read_table import ScanInput
from shardwright.transforms.stages.plumbing import Setting, SpillingFn, in_step
from shardwright.transforms.stages.scanning import ScanFn, TableChunk, place_of
from shardwright.transforms.stages.sharing import apart, merging, spread_on_a_cluster
from shardwright.transforms.stages.shuffle import look_up, look_up_among_own, shuffle
from shardwright.transforms.table import Table
from shardwright.writing.options import WriteOptions
from shardwright.writing.tally import Tally, check_bounded_features

_MOST_TITLE = 80
_INPUT_BYTES_FOR_A_PART = 16 << 20  # A part that turns out too large is cut again.
_PARTS_OF_UNKNOWN_SIZE = 16

Tallies = list[beam.PCollection]


def bound(
    table: Table, plan: Plan, setting: Setting, tables: Tables, options: WriteOptions | None = None
) -> tuple[Table, dict[int, tuple[Table, Tallies]]]:
    """Also gives the other tables, by the numbers of their steps."""
    look, others, pipeline = TextLook.of(plan), {}, table.scan.pipeline
    table = look_at(table, look, setting)
    for number, other in tables.by_step.items():
        compared = cast(Joining, plan.steps[number]).sources_of(look.by_value if look else ())
        theirs = dataclasses.replace(other.plan, times=(*other.plan.times, *compared))
        reading = _ReadOther(dataclasses.replace(other, plan=theirs), _setting_for(other.is_own, setting))
        others[number] = pipeline | f"Table of step {number + 1}" >> reading
    scans = (AsSingleton(other.scan) for other, _ in others.values())
    binding = beam.Map(in_step(setting.runtime, _bound), plan, options, list(others), *scans)
    return Table(table.chunks, table.scan | "Bind the plan" >> binding), others


def run_passes(
    table: Table, plan: Plan, setting: Setting, tables: Tables, options: WriteOptions | None = None
) -> tuple[Table, Tallies]:
    """Gives a table whose operators are all plain steps, and the tallies of the rows that it has lost."""
    (table, others), tallies = bound(table, plan, setting, tables, options), []
    first = table
    for at, node in enumerate(plan.nodes):
        title = title_of(node)[:_MOST_TITLE]
        # Flink's optimizer walks every path through the graph, so what needs no earlier pass avoids them all.
        # Local passes must stay in one chain, on which their checkpoints depend.
        early = first if setting.runtime.stages_rows else table
        if isinstance(node, Fit):
            for count in range(node.passes):
                table = _fit(table, at, title + f", pass {count + 1}" * (node.passes > 1), setting)
        elif isinstance(node, Shuffle):
            table, tally = shuffle(table, early, at, title, setting)
            tallies.append(tally)
        elif isinstance(node, Lookup) and node.tasks[0].number not in others:
            table, tally = look_up_among_own(table, early, at, title, setting)
            tallies.append(tally)
        elif isinstance(node, Lookup):
            number = cast(int, node.tasks[0].number)
            (theirs, before), is_own = others[number], tables.by_step[number].is_own
            their_setting = _setting_for(is_own, setting)
            table, ours, last = look_up(table, early, theirs, at, title, setting, their_setting)
            tallies += ours
            for nth, lost in enumerate([*before, last]):
                label = f"Bad rows {nth} of the table for {title}"
                tallies.append(lost | label >> beam.FlatMap(_bad_rows, is_own))
        elif isinstance(node, Hold) and not node.is_done:
            table, tally = _hold(table, at, node, setting)
            tallies.append(tally)
    return look_at(table, FloatLook.of(plan), setting), tallies


class _ReadOther(beam.PTransform):
    def __init__(self, table: TableSpec, setting: Setting) -> None:
        super().__init__()
        self._table, self._setting = table, setting

    def expand(self, begin: Any) -> Any:
        table, setting = self._table, self._setting
        return run_passes(begin | ScanInput(table.spec, setting), table.plan, setting, table.tables)


def _setting_for(is_own: bool, setting: Setting) -> Setting:
    """The bad rows of a dated job's neighbouring days count on their own days."""
    if not (is_own and setting.output):
        return setting
    options = dataclasses.replace(setting.output.options, max_rejects=2**62)
    return dataclasses.replace(setting, output=dataclasses.replace(setting.output, options=options))


def _bad_rows(tally: Tally, is_own: bool) -> Iterator[Tally]:
    """Of another table only those are among the job's rows, so that its account still adds up."""
    if not is_own:
        yield dataclasses.replace(tally, read=tally.rejects.total(), dropped=0, added=0, steps=Tally().steps)


def _bound(
    scan: Scan, plan: Plan, options: WriteOptions | None, numbers: Sequence[int], *theirs: Scan
) -> Scan:
    scan, plan = with_tables(scan, plan, dict(zip(numbers, theirs, strict=True)))
    seed = (options.seed if options.shuffle else None) if options else 0
    scan = with_keys_checked(bind(scan, plan, seed), plan)
    if options is None:
        return scan
    if scan.origin and not (options.named_splits or options.split_column or scan.origin.files.all[0].split):
        for column in (value for name, value in scan.origin.guesses if name == "split_column"):
            raise UsageError(f"The input holds several splits. Give --split-column {column}, or --split.")
    if scan.schema.features:
        check_bounded_features(options, scan.schema)
        if scan.origin and scan.origin.pins:
            scan.origin.pins.checked(scan.split_rule)
    elif options.min_rows == 0:
        raise DataError("There are no columns to convert: the map made no row. Declare them in a schema.")
    return scan


def look_at(table: Table, look: TextLook | FloatLook | None, setting: Setting) -> Table:
    """A pass that answers a question about the rows, and puts the answer into their schema."""
    if look is None:
        return table
    seen = _LookFn(setting, look).over(table, look.title).main | f"{look.title}: merge" >> merging(Seen)
    answering = beam.Map(in_step(setting.runtime, look.answer), AsSingleton(table.scan))
    return Table(table.chunks, seen | f"{look.title}: answer" >> answering)


class _LookFn(ScanFn):
    is_final = False

    def __init__(self, setting: Setting, look: TextLook | FloatLook) -> None:
        super().__init__(setting, phase=look.title)
        self._look = look

    def process(self, chunk: TableChunk, scan: Scan) -> Iterator[Any]:
        if asking := self._look.scan(scan):
            yield from super().process(chunk, asking)

    def use(self, batches: Iterator[Rows], scan: Scan) -> Iterator[Seen]:
        yield self._look.see(batches, scan)


def _hold(table: Table, at: int, node: Hold, setting: Setting) -> tuple[Table, beam.PCollection]:
    """Also gives the tallies of the nodes before it."""
    kept = _HoldFn(setting, at, node.rows_per_chunk).over(table, f"Hold {at}")
    chunks = spread_on_a_cluster(setting.runtime, kept.main, f"Spread hold {at}", place_of)
    scan = table.scan | f"Go on from hold {at}" >> beam.Map(lambda scan: dataclasses.replace(scan, done=at))
    return Table(chunks, scan), kept.tally


class _HoldFn(ScanFn):
    def __init__(self, setting: Setting, at: int, rows_per_chunk: int | None) -> None:
        super().__init__(setting, at, f"Preparing rows for node {at + 1}")
        self._rows_per_chunk = rows_per_chunk

    def use(self, batches: Iterator[Rows], scan: Scan) -> Iterator[HeldChunk]:
        if self._rows_per_chunk:
            return held_in_slices(batches, self._rows_per_chunk, self.spill)
        return held(batches, self.chunk, scan.reading, self.spill)


def _fit(table: Table, at: int, title: str, setting: Setting) -> Table:
    scan = AsSingleton(table.scan)
    seen = _SummarizeFn(setting, at, f"Fitting {title}").over(table, f"Summarize for {title}").main
    counts, summaries = seen | f"Sort out for {title}" >> apart(Summaries)
    merged = summaries | f"Merge for {title}" >> merging(Summaries)
    candidates = (
        counts
        | f"Shuffle counts for {title}" >> beam.GroupByKey()
        | f"Add up counts for {title}" >> beam.ParDo(_AddUpFn(setting), scan, at)
    )
    kept = setting.runtime.next_pass("fit")
    finish = beam.Map(in_step(setting.runtime, _fitted), scan, AsIter(candidates), at, setting, kept)
    return Table(table.chunks, merged | f"Fit {title}" >> finish)


def _fitted(
    summaries: Summaries,
    scan: Scan,
    candidates: Iterable[Piece],
    at: int,
    setting: Setting,
    checkpoints: Checkpoints | None,
) -> Scan:
    """A fit is kept whole, since a user's fitter might make another one of the same summaries."""
    output, staged = setting.output, list[StagedFile]()

    def keep(data: bytes) -> str:
        assert output is not None
        staged.append(output.stage_bytes("", data))
        return staged[-1].url

    if checkpoints:
        checkpoints.begin(scan.outline)
    if checkpoints and (found := checkpoints.find("fit")):
        operators = found.value()
    else:
        for piece in candidates:
            summaries.add_candidates(piece.rows())
        stages, keeper = scan.nodes[at], keep if output else None
        operators = {n: summaries.finish(stages[n], n, keeper) for n in summarizers_among(stages)}
        if checkpoints:
            checkpoints.keep(["fit"], operators, [each.stretch for each in staged])
    return scan.with_operators(at, operators)


class _SummarizeFn(ScanFn):
    is_final = False
    checkpoint_seconds = 5.0  # Each checkpoint sheds all its counts, which then have to be added up.
    until: int

    def start_bundle(self) -> None:
        super().start_bundle()
        self._summaries, self._parts = Summaries(), _PARTS_OF_UNKNOWN_SIZE

    def use(self, batches: Iterator[Rows], scan: Scan) -> Iterator[tuple[int, Piece]]:
        self._summaries.fitters = summarizers_among(scan.nodes[self.until])
        if scan.origin:
            self._parts = min(1 + scan.origin.files.bytes // _INPUT_BYTES_FOR_A_PART, groups.MOST_PARTS)
        for rows in batches:
            self._summaries.add(rows)
            if self._summaries.counted_bytes > groups.LOAD_BYTES:
                yield from self._shed()

    def finish(self) -> Iterator[Any]:
        yield from self._shed()
        yield self._summaries

    def _shed(self) -> Iterator[tuple[int, Piece]]:
        for load in groups.in_loads(self._summaries.shed_counts()):
            yield from groups.cut(load, self._parts, self.spill())


class _AddUpFn(SpillingFn):
    def process(self, part: tuple[int, Iterable[Piece]], scan: Scan, at: int) -> Iterator[Piece]:
        summaries = Summaries(summarizers_among(scan.nodes[at]))
        with self.runtime.progress.step(), self.spilling() as spill:
            for pieces in groups.whole_groups(part[1], lambda rows: rows, spill):
                self.runtime.progress.check()
                for rows in groups.in_loads(summaries.candidates(HeldChunk(pieces).rows())):
                    yield Piece.of(rows, self.spill())
