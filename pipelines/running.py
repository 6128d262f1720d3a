"""What a run reads and builds: a conversion of tables, an adoption of TFRecord files, or a survey alone."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import count, takewhile
from typing import Any

from shardwright import storage
from shardwright.base.pickling import SharedInProcess
from shardwright.commit.destination import FolderState, doubts_about, refuse_own_input
from shardwright.commit.publish import StagedDataset, commit
from shardwright.errors import NoColumnError, Notices, ShardwrightError, UsageError
from shardwright.pipelines.job import Job
from shardwright.pipelines.lifecycle import Run
from shardwright.pipelines.runners.local import LocalRunner
from shardwright.plan.binding import bind, check_order, with_columns_in_use
from shardwright.plan.input_spec import FileList, InputSpec
from shardwright.plan.keeping import deciding_columns
from shardwright.plan.looking import lines_about_looks
from shardwright.plan.pins import Pins
from shardwright.plan.plan import is_worth_holding, plan_of
from shardwright.plan.scan import Scan
from shardwright.plan.tables import Tables, table_in
from shardwright.runtime.runtime import SURVEYING, OnProgress
from shardwright.schema.files import load_schema, schema_to_dict
from shardwright.schema.model import Feature, Schema
from shardwright.sources.listing.files import parse_inputs, refuse_changes, refuse_empty_day
from shardwright.sources.registry import format_by_name
from shardwright.sources.survey import Findings, survey_first_rows
from shardwright.splits.options import SplitOptions
from shardwright.steps.fitted import reuse
from shardwright.steps.fitted.fittable import Fittable
from shardwright.steps.needed import is_unread_key
from shardwright.steps.nodes import JobStep, recipe_of
from shardwright.steps.stage import Conform, Stage
from shardwright.table.files import InputFile
from shardwright.writing.adoption import Adoption, Scanned, check_adoptable, list_adoptable
from shardwright.writing.options import WriteOptions
from shardwright.writing.shards import Output

_MOST_HEADERS = 200


class Conversion(Run[Output]):
    def prepare(self, owner: str) -> list[str]:
        job, folder, inputs = self.job, self.folder, parse_inputs(self.job.inputs)
        if job.scratch and f"{storage.normalize(job.scratch)}/".startswith(f"{folder}/"):
            raise UsageError(
                "--scratch lies inside the output folder. Leave it out: that disk is the default."
            )
        options = WriteOptions.part_of(job)
        self._fitted = [storage.normalize(job.fitted)] if job.fitted else []
        # Read once, so that the recipe and the pipeline have the same fit.
        self.job = job = dataclasses.replace(job, steps=self._with_earlier_fits(), fitted=None)
        steps = job.all_steps()
        is_left_out = partial(is_unread_key, steps, deciding_columns(options))
        pins = self.day and Pins.read(*self.day, job.allow_new_columns, is_left_out)
        earlier = next((s.earlier.job for s in job.steps if isinstance(s, Fittable) and s.earlier.job), None)
        spec = InputSpec.of(inputs, job, folder, [job.marker] if job.marker else [], pins, earlier)
        self._plan = plan = plan_of(steps, options, spec.nodes())
        check_order(spec.listing, plan, options.shuffle)
        if spec.listing.databases and not spec.row_map:
            spec = dataclasses.replace(spec, reading=with_columns_in_use(spec.reading, plan))
        self.spec, self._tables = spec, Tables.of(plan.steps, folder, spec)
        recipe = {**spec.recipe, **recipe_of(plan.steps), **self._tables.recipe, **options.recipe()}
        self.target = Output(folder, owner, options=options, input_splits=spec.splits, recipe=recipe)
        specs = [spec, *self._tables.specs()]
        databases = {location for spec in specs for location in spec.listing.databases}
        self.reads_database = bool(databases)
        read_here = {location for location in databases if not location.startswith("bigquery://")}
        read = [each.location for spec in specs for each in spec.listing.inputs]
        roots = [root for spec in specs for root in spec.file_roots]
        return [location for location in (*read, *roots, *self._fitted) if location not in read_here]

    def _with_earlier_fits(self) -> tuple[JobStep, ...]:
        job = self.job
        steps = reuse.with_fit_of(job.fitted, job.steps) if job.fitted else job.steps
        if self.day:
            name = self.folder.removeprefix(self.day.output.root).strip("/")
            steps = reuse.with_pinned_fit(self.day.output, steps, None if job.limit else name)
        elif job.date or job.span:
            steps = reuse.with_replaced_fit(self.folder, steps)
        return tuple(reuse.keeping_fits(steps)) if job.keep_fit else steps

    def list_inputs(self) -> None:
        self.spec = spec = self.spec.listed(self.notices)
        if spec.pins and not any(each.split for each in spec.listing.inputs):
            self.spec = dataclasses.replace(spec, pins=spec.pins.with_splits_of(spec.files.all))
        if (self.job.date or self.job.span) and self.job.min_rows != 0:
            refuse_empty_day(self.spec.files.all)
        self._tables = self._tables.listed(self.notices, self.spec.files.count)
        self.files, self.other_files = self.spec.files, self._tables.files
        self.may_read, self.known_reads = spec.may_read, spec.known_reads
        # A folder may bring splits of its own.
        self.target = dataclasses.replace(self.target, input_splits=self.spec.splits)

    def before_building(self, state: FolderState) -> None:
        refuse_own_input(state, [*self.files.all, *self.other_files])
        _check_steps_early(self.spec, self._plan.steps)
        if self.job.max_drift:
            self.target = dataclasses.replace(self.target, last_good=self._last_good())

    def identity(self) -> str | None:
        reads_unknown_files = any(spec.may_read for spec in self._tables.specs())
        if self.reads_database or reads_unknown_files or doubts_about(self.target.recipe):
            return None
        spec, options = self.spec, dataclasses.replace(self.target.options, overwrite=False)
        pinned = [step.earlier for step in self._plan.steps if isinstance(step, Fittable)]
        files = [*self.files.all, *self.other_files]
        return ascii((self.target.recipe, options, pinned, spec.reading.options, files, spec.file_roots))

    def plan(self) -> dict[str, Any]:
        plan, holds = self._plan, is_worth_holding(self.spec.files.bytes, self.job.is_local)
        plan = plan_of(plan.steps, plan.options, plan.head, bool(self.spec.splits), holds)
        lines = [*plan.lines(), *lines_about_looks(plan)]
        return {"inputs": list(self.job.inputs), "options": dict(self.target.recipe), "plan": lines}

    def build(self, pipeline: Any) -> None:
        from shardwright.transforms import Apply
        from shardwright.transforms.read_table import ScanInput
        from shardwright.transforms.stages.plumbing import Setting
        from shardwright.transforms.write_dataset import StoreTable

        table = pipeline | ScanInput(self.spec, Setting(self.runtime, self.target))
        _ = table | Apply(*self._plan.steps) | StoreTable(self.target, self._tables)

    def _last_good(self) -> str | None:
        """The newest day before this one. With no days, the dataset that is replaced or that gave the fit."""
        places: Iterable[str] = [self.folder, *self._fitted]
        if day := self.day:
            places = (each.location for each in day.output.newest_first() if each.span < day.span)
        for place in places:
            manifest = FolderState.read(place).manifest
            if manifest and manifest.rows.written and "limit" not in manifest.options:
                return place
        self.notices.add("--max-drift has no earlier dataset to compare this one with.")
        return None


class AdoptionRun(Run[Adoption]):
    def prepare(self, owner: str) -> list[str]:
        job = self.job
        recipe: dict[str, Any] = {"adopted": True, "name": job.name}
        declared: tuple[Feature, ...] = ()
        if job.schema is not None:
            check_adoptable(schema := load_schema(job.schema))
            recipe["schema"], declared = schema_to_dict(schema), schema.features
        self.target = Adoption(self.folder, owner, name=job.name, declared=declared, recipe=recipe)
        self._inputs = parse_inputs(job.inputs)
        return [each.location for each in self._inputs]

    def list_inputs(self) -> None:
        self.files = FileList(list_adoptable(self._inputs, self.folder, self.notices))
        is_shared = any(file.url.startswith(f"{self.folder}/") for file in self.files.all)
        self.target = dataclasses.replace(self.target, shares_folder=is_shared)

    def build(self, pipeline: Any) -> None:
        import apache_beam as beam

        from shardwright.transforms.stages.plumbing import in_step
        from shardwright.transforms.stages.sharing import merging, spreading

        # Workers are sent the functions below with all that they refer to, which must not be this run.
        target, inputs, files, runtime = self.target, self._inputs, self.files, self.runtime

        def numbered(_: Any) -> Iterator[tuple[InputFile, int]]:
            runtime.progress.expect(SURVEYING, files.bytes)
            counters: dict[str | None, Iterator[int]] = defaultdict(count)
            return ((file, next(counters[file.split])) for file in files.all)

        def scan(pair: tuple[InputFile, int]) -> Scanned:
            return target.scan(*pair, runtime.progress)

        def publish(staged: StagedDataset) -> None:
            refuse_changes(files.all, list_adoptable(inputs, target.folder, Notices()))
            runtime.progress.commit(lambda: commit(target, staged))

        _ = (
            pipeline
            | beam.Impulse()
            | "List files" >> beam.FlatMap(numbered)
            | "Spread files" >> spreading(lambda pair: pair[0].index)
            | "Scan files" >> beam.Map(in_step(runtime, scan))
            | "Merge scans" >> merging(Scanned)
            | "Stage metadata" >> beam.Map(in_step(runtime, lambda found: target.describe(found, files.all)))
            # So that a commit that is retried publishes the same attempt.
            | "Checkpoint" >> spreading(lambda _: 0)
            | "Commit" >> beam.Map(in_step(runtime, publish))
        )


class _Receiver(SharedInProcess):
    scan: Scan

    def receive(self, scan: Scan) -> None:
        self.scan = scan


def inspect(job: Job, on_progress: OnProgress | None = None) -> Scan:
    """Runs the survey alone, for the schema and the guesses behind it. The job holds no placeholders."""
    notices, receiver, runner = Notices(), _Receiver(), LocalRunner(job, on_progress)
    spec, steps = InputSpec.of(parse_inputs(job.inputs), job).listed(notices), job.all_steps()
    plan = plan_of(steps, SplitOptions(), spec.nodes())
    tables = Tables.of(steps).listed(notices, spec.files.count)

    def build(pipeline: Any) -> None:
        import apache_beam as beam

        from shardwright.transforms.read_table import ScanInput
        from shardwright.transforms.stages.passes import bound
        from shardwright.transforms.stages.plumbing import Setting

        setting = Setting(runner.runtime)
        table, _ = bound(pipeline | ScanInput(spec, setting), plan, setting, tables)
        _ = table.scan | beam.Map(receiver.receive)

    runner.run(build)
    receiver.scan.notices.merge(notices)
    return receiver.scan


def _check_steps_early(spec: InputSpec, steps: Sequence[JobStep]) -> None:
    """A complete schema shows every fault, and the headers of CSV files show a wrong name.

    A footer shows both at the very start of the job. Other inputs must be read to their end.
    """
    steps = list(takewhile(lambda step: not table_in(step), steps))  # Its columns are not known yet.
    if not steps:
        return
    if spec.declared and spec.declared.is_complete:
        _bind(steps, spec.declared)
    elif not spec.row_map and not spec.pins:
        _check_headers(spec, steps)


def _check_headers(spec: InputSpec, steps: Sequence[JobStep]) -> None:
    """Refuses a column that none of them has."""
    files, options = spec.files.all, spec.reading.options
    if len(files) > _MOST_HEADERS or any((options.format or format_by_name(f.url)) != "csv" for f in files):
        return
    reading = dataclasses.replace(spec.reading, options=dataclasses.replace(options, limit=1))
    findings = Findings()
    for file in files:
        try:
            _bind(steps, spec.input_schema(findings.merge(survey_first_rows([file], reading)[1])))
            return
        except NoColumnError:
            if file is files[-1]:
                raise
        except ShardwrightError:  # One row says little about types, so the job must tell.
            return


def _bind(steps: Sequence[JobStep], schema: Schema) -> None:
    bind(Scan(((Stage(Conform(schema), schema),),)), plan_of(steps, SplitOptions()))
