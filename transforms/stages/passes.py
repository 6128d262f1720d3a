"""From a plan to its Beam graph, up to the last pass."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, cast

import apache_beam as beam
from apache_beam.pvalue import AsSingleton

from shardwright.errors import DataError
from shardwright.plan.binding import bind
from shardwright.plan.looking import FloatLook, Seen, TextLook
from shardwright.plan.plan import Plan, title_of
from shardwright.plan.scan import AnyChunk, Scan
from shardwright.plan.tables import Tables, TableSpec, with_keys_checked, with_tables
from shardwright.steps.joined.step import Joining
from shardwright.steps.nodes import Fit, Hold, Lookup, Shuffle
from shardwright.table.rows import Rows
from shardwright.transforms.read_table import ScanInput
from shardwright.transforms.stages.fit import fit
from shardwright.transforms.stages.hold import hold
from shardwright.transforms.stages.lookup import look_up, look_up_among_own
from shardwright.transforms.stages.plumbing import Setting, in_step, merging
from shardwright.transforms.stages.scanning import ScanFn
from shardwright.transforms.stages.shuffle import shuffle
from shardwright.transforms.table import Table
from shardwright.writing.bounds import check_bounded_features
from shardwright.writing.options import WriteOptions
from shardwright.writing.rejects import Tally

_MOST_TITLE = 80

Tallies = list[beam.PCollection]


def bound(
    table: Table, plan: Plan, setting: Setting, tables: Tables, options: WriteOptions | None = None
) -> tuple[Table, dict[int, tuple[Table, Tallies]]]:
    """Also gives the other tables, by the numbers of their steps."""
    look, others, pipeline = TextLook.of(plan), {}, table.scan.pipeline
    table = look_at(table, look, setting)
    for number, other in tables.by_step.items():
        compared = cast(Joining, plan.steps[number]).sources_of(look.by_value if look else ())
        reading = _ReadOther(other.comparing(compared), _setting_for(other.is_own, setting))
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
                table = fit(table, at, title + f", pass {count + 1}" * (node.passes > 1), setting)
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
            table, tally = hold(table, at, node, setting)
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
    if scan.schema.features:
        check_bounded_features(options, scan.schema)
        if scan.origin and scan.origin.rules:
            scan.origin.rules.check(scan.split_rule)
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

    def process(self, chunk: AnyChunk, scan: Scan) -> Iterator[Any]:
        if asking := self._look.scan(scan):
            yield from super().process(chunk, asking)

    def use(self, batches: Iterator[Rows], scan: Scan) -> Iterator[Seen]:
        yield self._look.see(batches, scan)
