"""The table that passes between the public transforms, and adding steps to it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import apache_beam as beam

from shardwright.errors import Notices, UsageError
from shardwright.plan.plan import TYPING
from shardwright.plan.tables import Tables
from shardwright.runtime.runtime import Runtime
from shardwright.steps.nodes import JobStep, Node
from shardwright.steps.own import as_job_step
from shardwright.steps.protocols import AnyStep


@dataclass(frozen=True)
class Outline:
    """What the shape of the graph depends on, and so must be known before the scan is."""

    runtime: Runtime
    head: tuple[Node, ...] = (TYPING,)
    steps: tuple[JobStep, ...] = ()
    recipe: Mapping[str, Any] = field(default_factory=dict)
    input_bytes: int | None = None  # None where the rows come from no files.
    input_splits: tuple[str, ...] = ()
    input_files: int = 0

    def other_tables(self, output: str | None = None) -> Tables:
        notices = Notices()
        tables = Tables.of(self.steps, output).listed(notices, self.input_files)
        notices.log()
        return tables


class _OutlinedScan(beam.PCollection):
    """Beam passes nothing but PCollections between transforms, so the outline rides on one.

    Two PCollections with one producer and tag are equal, so to Beam this is the one that it was made of.
    """

    def __init__(self, scan: beam.PCollection, outline: Outline) -> None:
        super().__init__(scan.pipeline, scan.tag, scan.element_type, scan.windowing, scan.is_bounded)
        self.producer, self.outline = scan.producer, outline


# Beam warns of an `expand` that is annotated with a tuple, so those say Any.
class Table(NamedTuple):
    """Typed rows, as the `chunks` that say where they are and the one `scan` that says what to do with them.

    `ReadTable` and `ToTable` make one, `Apply` adds steps to it, and `ToArrow` and `WriteDataset` run it.
    """

    chunks: beam.PCollection
    scan: beam.PCollection


def table_of(chunks: beam.PCollection, scan: beam.PCollection, outline: Outline) -> Table:
    return Table(chunks, _OutlinedScan(scan, outline))


def outline_of(table: Any, transform: str) -> Outline:
    if not (isinstance(table, Table) and isinstance(table.scan, _OutlinedScan)):
        raise UsageError(f"{transform} takes a Table. Put ReadTable or ToTable before it.")
    return table.scan.outline


class Apply(beam.PTransform):
    """Add steps to a `Table`. They run, in order, where the table is written or turned into batches.

    Parameters
    ----------
    *steps : Step, Fitter or Regrouper
        See `shardwright.steps`.
    """

    def __init__(self, *steps: AnyStep | JobStep) -> None:
        super().__init__()
        self._steps = tuple(map(as_job_step, steps))
        self._names = ", ".join(step.name for step in self._steps)

    def default_label(self) -> str:
        return f"Apply({self._names})"

    def display_data(self) -> dict[str, Any]:
        return {"steps": self._names}

    def expand(self, table: Any) -> Any:
        outline = outline_of(table, "Apply")
        return table_of(table.chunks, table.scan, replace(outline, steps=outline.steps + self._steps))
