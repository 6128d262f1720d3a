"""Running a table through its real plan, and keeping the rows that would go to the encoder."""

import tempfile
from dataclasses import dataclass, field
from unittest import mock

import apache_beam as beam

from shardwright.base.pickling import SharedInProcess
from shardwright.errors import Notices
from shardwright.pipelines.job import Job
from shardwright.pipelines.runners.local import LocalRunner
from shardwright.plan.plan import plan_of
from shardwright.plan.tables import Tables
from shardwright.table.rows import Account
from shardwright.transforms.stages.passes import run_passes
from shardwright.transforms.stages.plumbing import Setting
from shardwright.transforms.stages.scanning import ScanFn
from shardwright.transforms.table import outline_of
from shardwright.writing.options import WriteOptions
from shardwright.writing.shards import Output
from shardwright.writing.tally import RejectLog


@dataclass(eq=False)
class Outcome(SharedInProcess):
    scan: object = None
    batches: list = field(default_factory=list)
    account: Account = field(default_factory=Account)

    def __post_init__(self):
        SharedInProcess.__init__(self)


class _KeepFn(ScanFn):
    def __init__(self, setting, outcome):
        super().__init__(setting)
        self._outcome = outcome

    def use(self, batches, scan):
        self._outcome.batches += batches
        return ()


def run_plan(read, steps=(), **options):
    """`read(pipeline, setting)` gives the table. Every bad row is allowed, and lands in the account."""
    outcome, runner = Outcome(), LocalRunner(Job(workers=1))
    options = WriteOptions.of({"max_rejects": 2**62} | options)

    def build(pipeline):
        setting = Setting(runner.runtime, Output(folder, "test", options=options))
        table = read(pipeline, setting)
        plan = plan_of(steps, options, outline_of(table, "A test").head)
        scanned, tallies = run_passes(table, plan, setting, Tables.of(steps).listed(Notices(), 1), options)
        tallies = [*tallies, _KeepFn(setting, outcome).over(scanned, "Keep").tally] | beam.Flatten()
        _ = tallies | "Add up" >> beam.Map(lambda tally: outcome.account.merge(tally) and None)
        _ = scanned.scan | "Note the scan" >> beam.Map(lambda scan: setattr(outcome, "scan", scan))

    def noting(log, bad_rows, check=RejectLog._check):
        outcome.account.rejected += bad_rows if log._final else ()
        check(log, bad_rows)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(RejectLog, "_check", noting):
        runner.run(build)
    outcome.account.notices.merge(outcome.scan.notices)
    return outcome
