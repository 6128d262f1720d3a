"""Dated jobs: choosing the days or spans, and running each as a plain job."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import islice

from shardwright import storage
from shardwright.errors import InputNotReadyError, RacedError, ShardwrightError, UsageError
from shardwright.pipelines.job import Job
from shardwright.pipelines.neighbours import locations_in, newest_versions, place_of, queries_in, with_days
from shardwright.pipelines.running import Conversion, Day
from shardwright.pipelines.summary import Summary, failure
from shardwright.plan.input_spec import InputSpec
from shardwright.runtime.progress import OnProgress
from shardwright.sources.databases.options import is_server
from shardwright.sources.listing.files import Input, NoInputError, missing_marker, parse_inputs
from shardwright.storage.dated import LATEST, Pattern, is_dated, parse_spans, refuse_misspelt, span_label

# A day can lose one race for each pin: the fit, the growth of its vocabularies, the rules and the schema.
_MOST_RACES = 4

ShowProgress = Callable[[], AbstractContextManager[OnProgress | None]]  # It is entered for each run.


class Schedule:
    """The runs of a job: one, unless it is dated and given a range."""

    def __init__(self, job: Job, show_progress: ShowProgress = nullcontext) -> None:
        self._job, self._show_progress = job, show_progress
        self._inputs = parse_inputs(job.inputs)
        self._output = Pattern(storage.normalize(job.output)) if is_dated(job.output) else None
        self._dated = [Pattern(each.location) for each in self._inputs if is_dated(each.location)]
        for flag, given in (("--date", job.date), ("--span", job.span)):
            if given == "":
                raise UsageError(f"{flag} is empty. If a variable gives it, check that the variable is set.")
        self._choice = job.date or job.span
        self._tables = locations_in(job.steps)
        for location in (*job.inputs, *self._tables, job.output, job.table or ""):
            refuse_misspelt(location)
        self._check_placeholders()

    def run_one(self) -> Summary:
        if self._choice is None:
            return self._run(self._job, None)
        (span,) = self._spans()
        return self._run_span(span)

    def run_each(self) -> Iterator[Summary]:
        """Goes on after a day that fails or is not there yet."""
        InputSpec.of(self._inputs, self._job)  # A bad schema or map would fail every day alike.
        for span in self._spans():
            try:
                yield self._run_span(span)
            except ShardwrightError as error:
                output = place_of(self._output, span) if self._output else self._job.output
                yield failure(error, output, self._label(span))

    def last_job(self) -> Job:
        return self._job if self._choice is None else self._job_for(self._spans()[-1])

    def _check_placeholders(self) -> None:
        others = filter(is_dated, [*self._tables, *self._job.dated, *queries_in(self._job.steps)])
        patterns = [*self._dated, *map(Pattern, others), *filter(None, [self._output])]
        if len({pattern.by_date for pattern in patterns}) > 1:
            raise UsageError("Use {SPAN} or {YYYY}, {MM} and {DD} throughout a job, not both.")
        if self._job.last and self._job.dated:
            raise UsageError("--last cannot repeat a dated --table or --query. Let a query select the days.")
        if self._job.last and not self._dated:
            raise UsageError("--last needs {YYYY}, {MM} and {DD}, or {SPAN}, in an input.")
        if self._job.marker and any(is_server(each.location) for each in self._inputs):
            raise UsageError("--marker is for folders of files, and a database has none. Leave it out.")
        if not patterns:
            if self._choice is not None:
                raise UsageError(
                    "--date and --span need {YYYY}, {MM} and {DD}, or {SPAN}, in an input or the output."
                )
            return
        if (self._job.date if patterns[0].by_date else self._job.span) is None:
            flag = "--date YYYY-MM-DD" if patterns[0].by_date else "--span N"
            raise UsageError(f"{patterns[0].text} is dated: give {flag}, a range FIRST..LAST, or latest.")
        if self._output and self._output.has_version and not any(each.has_version for each in self._dated):
            raise UsageError("{VERSION} in the output needs {VERSION} in an input.")
        if self._job.is_backfill and self._output is None and self._job.output:
            raise UsageError(
                "A range writes a dataset for each day or span, so --output needs placeholders too."
            )
        if self._choice == LATEST and all(is_server(each.text) for each in self._dated):
            raise UsageError("latest needs a dated input to look at, of files or folders.")

    def _spans(self) -> Sequence[int]:
        if self._choice is None:
            raise UsageError("A backfill needs --date FIRST..LAST or --span FIRST..LAST.")
        if self._choice != LATEST:
            return parse_spans(self._choice, by_date=self._job.date is not None)
        spans = [found.span for pattern in self._dated for found in islice(pattern.newest_first(), 1)]
        if not spans:
            raise InputNotReadyError(f"Nothing matches {self._dated[0].text} yet.")
        return [max(spans)]

    def _job_for(self, span: int) -> Job:
        """With its placeholders filled. Its inputs are those of its whole window, oldest first."""
        job, window = self._job, range(span + 1 - (self._job.last or 1), span + 1)
        if window.start < 0 and job.span:
            raise UsageError(f"--last {job.last} reaches back before span 0.")
        *earlier, (last, version) = map(self._inputs_on, window)
        inputs = [each for found, _ in earlier for each in found if each not in self._inputs] + last
        # Options such as --where stand for steps, which the rows of neighbouring days go through too.
        first = dataclasses.replace(job, steps=(), select=(), fitted=None).all_steps()
        return dataclasses.replace(
            job,
            inputs=tuple(map(str, inputs)),
            output=self._output.fill(span, version) if self._output else job.output,
            steps=tuple(with_days(job, [*first, *job.steps], window)[len(first) :]),
            **job.for_span(inputs[0].location, span),
        )

    def _inputs_on(self, span: int) -> tuple[list[Input], int]:
        """With the greatest version, on which all inputs must agree."""
        inputs, versions = [], {}
        for each in self._inputs:
            if not is_dated(each.location):
                inputs.append(each)
                continue
            pattern = Pattern(each.location)
            if is_server(each.location):
                inputs.append(Input(pattern.fill(span), each.split))
                continue
            if not (newest := newest_versions(pattern, range(span, span + 1)).get(span)):
                place = place_of(pattern, span)
                raise InputNotReadyError(f"The input for {self._label(span)} is not there yet: {place}")
            inputs.append(Input(newest.location, each.split))
            if pattern.has_version:
                versions[newest.version] = newest.location
        if len(versions) > 1:
            raise InputNotReadyError(f"The inputs' newest versions differ: {' and '.join(versions.values())}")
        return inputs, max(versions, default=0)

    def _run_span(self, span: int) -> Summary:
        job, day = self._job_for(span), Day(self._output, span) if self._output else None
        try:
            return dataclasses.replace(self._run(job, day), span=self._label(span))
        except NoInputError as error:
            as_written = (*self._tables, *(each.location for each in self._inputs))
            if error.location in as_written:  # It is not dated, so waiting would not help.
                raise
            raise InputNotReadyError(f"The input for {self._label(span)} is not there yet. {error}") from None

    def _run(self, job: Job, day: Day | None) -> Summary:
        for each in parse_inputs(job.inputs):
            if job.marker and (marker := missing_marker(each.location, job.marker)):
                raise InputNotReadyError(f"The input is not complete yet: {marker} is not there.")
        with self._show_progress() as on_progress:
            for _ in range(_MOST_RACES):
                with suppress(RacedError):
                    return Conversion(job, on_progress, day).run()
            return Conversion(job, on_progress, day).run()

    def _label(self, span: int) -> str:
        return span_label(span, by_date=self._job.date is not None)
