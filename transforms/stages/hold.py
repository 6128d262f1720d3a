"""The passes that keep rows in scratch."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import apache_beam as beam
import numpy as np

from shardwright.plan.scan import Scan, held, held_in_slices
from shardwright.schema.infer.profile import Profile, profile_rows
from shardwright.sources.survey import Findings
from shardwright.steps.nodes import Hold
from shardwright.storage.reads import Reads
from shardwright.table.held import HeldChunk
from shardwright.table.rows import Rows
from shardwright.transforms.stages.plumbing import Setting
from shardwright.transforms.stages.scanning import ScanFn, place_of
from shardwright.transforms.stages.sharing import spread_on_a_cluster
from shardwright.transforms.table import Table
from shardwright.writing.rejects import TrialLog


def hold(table: Table, at: int, node: Hold, setting: Setting) -> tuple[Table, beam.PCollection]:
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


class HoldMappedFn(ScanFn):
    """Runs a map whose schema has to be inferred. It gives held chunks, and `Findings` of what they hold.

    It may run before any output is named, so the rows that it loses are held too, for the next pass to count.
    """

    is_final = False
    log: TrialLog

    def __init__(self, setting: Setting, max_rejects: int | str | None) -> None:
        super().__init__(setting, phase="Running the map")
        self._max_rejects = max_rejects

    def start_bundle(self) -> None:
        super().start_bundle()
        self.log = TrialLog(self._max_rejects)

    def use(self, batches: Iterator[Rows], scan: Scan) -> Iterator[Any]:
        profile, changed = Profile(), set[str]()

        def profiled() -> Iterator[Rows]:
            nonlocal profile
            for rows in batches:
                profile = profile.merge(profile_rows(rows))
                changed.update(rows.counts)
                yield self._with_losses(rows)
            yield self._with_losses(Rows({}, np.arange(0)))

        yield from held(profiled(), self.chunk, scan.reading, self.spill)
        profile = dataclasses.replace(profile.as_one_file(), first_bad=self.log.first_bad)
        self.put_reads_aside()
        reads = Reads().merge(self.log.account.reads)
        yield Findings(profile, self.log.account.notices, reads=reads, changed=frozenset(changed))

    def _with_losses(self, rows: Rows) -> Rows:
        log, account = self.log, self.log.account
        rows = dataclasses.replace(rows, rejected=log.waiting, dropped=account.dropped, added=account.added)
        log.waiting, account.dropped, account.added = [], 0, 0
        return rows
