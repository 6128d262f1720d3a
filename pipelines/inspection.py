"""Looking at a job without running it all: for its schema, or to find a wrong step early."""

import dataclasses
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from shardwright.base.notices import Notices
from shardwright.base.pickling import SharedInProcess
from shardwright.errors import NoColumnError, ShardwrightError
from shardwright.pipelines.job import Job
from shardwright.pipelines.runners.local import LocalRunner
from shardwright.plan.binding import bind
from shardwright.plan.input_spec import InputSpec
from shardwright.plan.plan import plan_of
from shardwright.plan.scan import Scan
from shardwright.plan.tables import Tables, table_in
from shardwright.runtime.progress import OnProgress, SupervisedProgress
from shardwright.runtime.runtime import Runtime
from shardwright.schema.model import Schema
from shardwright.sources.listing.files import parse_inputs
from shardwright.sources.registry import format_by_name
from shardwright.sources.survey import Findings, survey_first_rows
from shardwright.splits.options import SplitOptions
from shardwright.steps.nodes import JobStep
from shardwright.steps.stage import Conform, Stage

_MOST_HEADERS = 200


class _Receiver(SharedInProcess):
    scan: Scan

    def receive(self, scan: Scan) -> None:
        self.scan = scan


def inspect(job: Job, on_progress: OnProgress | None = None) -> Scan:
    """Runs the survey alone, for the schema and the guesses behind it. The job holds no placeholders."""
    notices, receiver, runtime = Notices(), _Receiver(), Runtime.local(SupervisedProgress(on_progress))
    spec, steps = InputSpec.of(parse_inputs(job.inputs), job).listed(notices), job.all_steps()
    plan = plan_of(steps, SplitOptions(), spec.nodes())
    tables = Tables.of(steps).listed(notices, spec.files.count)

    def build(pipeline: Any) -> None:
        import apache_beam as beam

        from shardwright.transforms.read_table import ScanInput
        from shardwright.transforms.stages.passes import bound
        from shardwright.transforms.stages.plumbing import Setting

        table = pipeline | ScanInput(spec, Setting(runtime))
        _ = bound(table, plan, Setting(runtime), tables)[0].scan | beam.Map(receiver.receive)

    LocalRunner(job, runtime).run(build)
    receiver.scan.notices.merge(notices)
    return receiver.scan


def check_steps_early(spec: InputSpec, steps: Sequence[JobStep]) -> None:
    """A complete schema shows every fault, and the headers of CSV files show a wrong name.

    A footer shows both at the very start of the job. Other inputs must be read to their end.
    """
    steps = list(takewhile(lambda step: not table_in(step), steps))  # Its columns are not known yet.
    if not steps:
        return
    if spec.declared and spec.declared.is_complete:
        _bind(steps, spec.declared)
    elif not spec.row_map and not spec.pin and (error := _no_header_has(steps, spec)):
        raise error


def _no_header_has(steps: Sequence[JobStep], spec: InputSpec) -> NoColumnError | None:
    files, options = spec.files.all, spec.reading.options
    if len(files) > _MOST_HEADERS or any((options.format or format_by_name(f.url)) != "csv" for f in files):
        return None
    reading = dataclasses.replace(spec.reading, options=dataclasses.replace(options, limit=1))
    findings, error = Findings(), None
    for file in files:
        try:
            _bind(steps, spec.input_schema(findings.merge(survey_first_rows([file], reading)[1])))
        except NoColumnError as found:
            error = found
        except ShardwrightError:  # One row says little about types, so the job must tell.
            return None
        else:
            return None
    return error


def _bind(steps: Sequence[JobStep], schema: Schema) -> None:
    bind(Scan(((Stage(Conform(schema), schema),),)), plan_of(steps, SplitOptions()))
