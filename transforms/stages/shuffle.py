"""The shuffle that brings a regrouper's groups together."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, cast

import apache_beam as beam
from apache_beam.pvalue import AsSingleton

from shardwright.plan.scan import Scan
from shardwright.shuffle import groups
from shardwright.steps.keys import in_groups
from shardwright.steps.protocols import Regrouper
from shardwright.table.held import HeldChunk, Piece
from shardwright.table.rows import Rows
from shardwright.transforms.stages.plumbing import Setting, SpillingFn
from shardwright.transforms.stages.scanning import ScanFn
from shardwright.transforms.table import Table


def shuffle(
    table: Table, early: Table, at: int, title: str, setting: Setting
) -> tuple[Table, beam.PCollection]:
    """Also gives the tallies of the nodes before it."""
    size = likely_size(early, at, title)
    sized = table.scan | f"Parts for {title}" >> beam.Map(_in_parts, size, setting.runtime.is_local)
    cut = CutFn.of(Table(table.chunks, sized), at, title, setting)
    chunks = (
        cut.main
        | f"Shuffle for {title}" >> beam.GroupByKey()
        | f"Gather for {title}" >> beam.ParDo(_GatherFn(setting), AsSingleton(early.scan), at)
    )
    return Table(chunks, table.scan | f"Go on to {title}" >> beam.Map(_regrouped, at)), cut.tally


def likely_size(table: Table, at: int, title: str) -> AsSingleton:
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


class CutFn(ScanFn):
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
