"""One run of a job that converts tables."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

from shardwright import storage
from shardwright.commit.destination import (
    changed_reads,
    differences,
    doubts_about,
    lists_reads,
    refuse_own_input,
)
from shardwright.commit.folder import FolderState
from shardwright.dataset.manifest import Manifest
from shardwright.errors import UsageError
from shardwright.pipelines.checks import check_steps_early
from shardwright.pipelines.job import Job
from shardwright.pipelines.lifecycle import Run
from shardwright.pipelines.runners.protocol import Runner
from shardwright.pipelines.summary import Summary
from shardwright.plan.databases import check_order, with_columns_in_use
from shardwright.plan.input_spec import FileList, InputSpec
from shardwright.plan.looking import lines_about_looks
from shardwright.plan.pinned_rules import PinnedRules
from shardwright.plan.plan import is_worth_holding, plan_of
from shardwright.plan.tables import Tables
from shardwright.runtime.progress import OnProgress
from shardwright.schema.files.schema_file import load_schema
from shardwright.schema.infer.pinned import PinnedSchema
from shardwright.sources.listing.files import parse_inputs, refuse_empty_day
from shardwright.sources.listing.versions import describe_inputs
from shardwright.steps.fitted.fittable import WithFit
from shardwright.steps.fitted.reuse import differences_from_pin, keeping_fits, with_fit_of, with_pinned_fit
from shardwright.steps.nodes import JobStep, recipe_of
from shardwright.storage.dated import Pattern
from shardwright.writing.bounds import check_bounds, check_unknown
from shardwright.writing.options import WriteOptions
from shardwright.writing.output import Output

_UNLISTED = "The dataset was built anew, since the run that made it did not list the files that it read."
_MANY_FILES, _TINY_BYTES = 100, 64 << 10


class Day(NamedTuple):
    """A run's place among the days of a dated output."""

    output: Pattern
    span: int


def run_job(
    job: Job,
    runner: Runner | None = None,
    on_progress: OnProgress | None = None,
    day: Day | None = None,
) -> Summary:
    """Run a job whose locations hold no placeholders."""
    return _Conversion(job, runner, on_progress, day).run()


class _Conversion(Run[Output]):
    def __init__(
        self, job: Job, runner: Runner | None, on_progress: OnProgress | None, day: Day | None
    ) -> None:
        super().__init__(job, runner, on_progress)
        self._day = day

    def prepare(self, owner: str) -> list[str]:
        job, folder, inputs = self.job, self.folder, parse_inputs(self.job.inputs)
        if job.scratch and f"{storage.normalize(job.scratch)}/".startswith(f"{folder}/"):
            raise UsageError(
                "--scratch lies inside the output folder. Leave it out: that disk is the default."
            )
        pin = self._day and PinnedSchema.read(self._day.output, self._day.span, job.allow_new_columns)
        spec = InputSpec.of(inputs, job, folder, [job.marker] if job.marker else [], pin)
        options = WriteOptions.part_of(job)
        self._fitted = [storage.normalize(job.fitted)] if job.fitted else []
        # Read once, so that the recipe and the pipeline have the same fit.
        self.job = job = dataclasses.replace(job, steps=self._with_earlier_fits(), fitted=None)
        earlier = next((step.job for step in job.steps if isinstance(step, WithFit) and step.job), None)
        self.spec = spec = spec.following(PinnedRules.beside(pin) if pin else None, earlier)
        self._plan = plan_of(job.all_steps(), options, spec.nodes())
        check_order(spec.listing, self._plan, options.shuffle)
        if spec.listing.databases and not spec.row_map:
            self.spec = spec = dataclasses.replace(
                spec, reading=with_columns_in_use(spec.reading, self._plan)
            )
        self._tables = tables = Tables.of(self._plan.steps, folder, spec)
        recipe = {**spec.recipe, **recipe_of(self._plan.steps), **tables.recipe, **options.recipe()}
        self.target = Output(folder, owner, options=options, input_splits=spec.splits, recipe=recipe)
        specs = [spec, *tables.specs()]
        databases = {location for spec in specs for location in spec.listing.databases}
        self.reads_database = bool(databases)
        read_here = {location for location in databases if not location.startswith("bigquery://")}
        read = [
            each.location for spec in specs for each in spec.listing.inputs if each.location not in read_here
        ]
        return [*read, *(root for spec in specs for root in spec.file_roots), *self._fitted]

    def _with_earlier_fits(self) -> tuple[JobStep, ...]:
        job = self.job
        steps = with_fit_of(job.fitted, job.steps) if job.fitted else job.steps
        if self._day:
            name = self.folder.removeprefix(self._day.output.root).strip("/")
            steps = with_pinned_fit(self._day.output, steps, None if job.limit else name)
        return keeping_fits(steps) if job.keep_fit else steps

    def list_inputs(self) -> FileList:
        self.spec = self.spec.listed(self.notices)
        if (self.job.date or self.job.span) and self.job.min_rows != 0:
            refuse_empty_day(self.spec.files.all)
        self._tables = self._tables.listed(self.notices, self.spec.files.count)
        # A folder may bring splits of its own.
        self.target = dataclasses.replace(self.target, input_splits=self.spec.splits)
        return self.spec.files

    def other_input_bytes(self) -> int:
        return sum(file.size for file in self._tables.files)

    def differences(self, state: FolderState) -> list[str]:
        return differences(
            state, self.target.recipe, describe_inputs([*self.spec.files.all, *self._tables.files])
        )

    def reasons_to_replace(self, state: FolderState) -> list[str]:
        assert state.manifest is not None
        found = self.differences(state) or differences_from_pin(self.job.steps, state.manifest)
        return found or changed_reads(state, self.spec.known_reads)

    def doubts(self, manifest: Manifest) -> list[str]:
        is_unlisted = self.spec.may_read and not lists_reads(manifest)
        return doubts_about(self.target.recipe) or [_UNLISTED] * is_unlisted

    def check_kept(self, manifest: Manifest) -> None:
        check_bounds(self.target.options, load_schema(manifest.schema), manifest.rows, manifest.missing)
        check_unknown(self.target.options, manifest)

    def before_building(self, state: FolderState) -> None:
        refuse_own_input(state, [*self.spec.files.all, *self._tables.files])
        check_steps_early(self.spec, self._plan.steps)
        if self.job.max_drift:
            self.target = dataclasses.replace(self.target, last_good=self._last_good())
        if self.job.is_local and not self.job.workers and self._is_all_python():
            self.job = dataclasses.replace(self.job, workers=1)

    def identity(self) -> str | None:
        if self.reads_database:
            return None
        if doubts_about(self.target.recipe) or any(spec.may_read for spec in self._tables.specs()):
            return None
        spec, options = self.spec, dataclasses.replace(self.target.options, overwrite=False)
        pinned = [vars(step) | {"step": None} for step in self._plan.steps if isinstance(step, WithFit)]
        files = [*spec.files.all, *self._tables.files]
        return ascii((self.target.recipe, options, pinned, spec.reading.options, files, spec.file_roots))

    def plan(self) -> dict[str, Any]:
        plan, holds = self._plan, is_worth_holding(self.spec.files.bytes, self.job.is_local)
        plan = plan_of(plan.steps, plan.options, plan.head, bool(self.spec.splits), holds)
        return {
            "inputs": list(self.job.inputs),
            "options": dict(self.target.recipe),
            "plan": [*plan.lines(), *lines_about_looks(plan)],
        }

    def build(self, pipeline: Any) -> None:
        from shardwright.transforms import Apply
        from shardwright.transforms.read_table import ScanInput
        from shardwright.transforms.stages.scanning import Setting
        from shardwright.transforms.write_dataset import StoreTable

        table = pipeline | ScanInput(self.spec, Setting(self.runtime, self.target))
        _ = table | Apply(*self._plan.steps) | StoreTable(self.target, self._tables)

    def _last_good(self) -> str | None:
        """The newest day before this one. With no days, the dataset that is replaced or that gave the fit."""
        places: Iterable[str] = [self.folder, *self._fitted]
        if day := self._day:
            places = (each.location for each in day.output.newest_first() if each.span < day.span)
        for place in places:
            manifest = FolderState.read(place).manifest
            if manifest and manifest.rows.written and "limit" not in manifest.options:
                return place
        self.notices.add("--max-drift has no earlier dataset to compare this one with.")
        return None

    def _is_all_python(self) -> bool:
        """Whether its work is to open many tiny files, over which threads would only fight for the GIL."""
        spec, files, gzip = self.spec, self.spec.files.all, self.target.options.gzip
        if len(files) < _MANY_FILES or spec.row_map or spec.fetches or self._plan.steps or gzip:
            return False
        return all(file.size < _TINY_BYTES and storage.is_local(file.url) for file in files)
