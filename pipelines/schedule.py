"""Dated jobs: choosing the days of the inputs and of the steps' tables, and running each as a plain job."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from itertools import islice

import xxhash

from shardwright import storage
from shardwright.errors import DataError, InputNotReadyError, RacedError, ShardwrightError, UsageError
from shardwright.pipelines.job import Job, Summary, failure
from shardwright.pipelines.lifecycle import Day
from shardwright.pipelines.running import Conversion
from shardwright.plan.input_spec import InputSpec
from shardwright.plan.keeping import deciding_columns
from shardwright.plan.order import ends_of
from shardwright.plan.pins import Pins
from shardwright.plan.tables import inputs_of, table_in
from shardwright.runtime.runtime import OnProgress
from shardwright.sources.listing.files import Input, NoInputError, missing_marker, parse_inputs
from shardwright.sources.options import ReadOptions, TableOptions, is_server
from shardwright.steps.joined.step import DAY, Joining, OtherTable, microseconds_in
from shardwright.steps.needed import is_unjoined_key
from shardwright.steps.nodes import JobStep
from shardwright.steps.patterns import is_glob, overlap
from shardwright.steps.registry import parse_steps
from shardwright.steps.rowwise import Sample
from shardwright.storage import dated
from shardwright.storage.dated import Found, Pattern, is_dated, span_label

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
        if "" in (job.date, job.span):
            flag = "--date" if job.date == "" else "--span"
            raise UsageError(f"{flag} is empty. If a variable gives it, check that the variable is set.")
        self._choice = job.date or job.span
        tables = list(filter(None, map(table_in, job.steps)))
        self._tables = [each.location for t in tables if not t.is_in_memory for each in inputs_of(t)]
        self._queries = [*job.dated, *(text for table in tables for text in _query_of(table).dated)]
        for location in (*job.inputs, *self._tables, job.output, job.table or ""):
            dated.refuse_misspelt(location)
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
                output = _place_of(self._output, span) if self._output else self._job.output
                yield failure(error, output, self._label(span))

    def last_job(self) -> Job:
        return self._job if self._choice is None else self._job_for(self._spans()[-1])

    def _check_placeholders(self) -> None:
        others = filter(is_dated, [*self._tables, *self._queries])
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
        if self._choice == dated.LATEST and all(is_server(each.text) for each in self._dated):
            raise UsageError("latest needs a dated input to look at, of files or folders.")

    def _spans(self) -> Sequence[int]:
        if self._choice is None:
            raise UsageError("A backfill needs --date FIRST..LAST or --span FIRST..LAST.")
        if self._choice != dated.LATEST:
            return dated.parse_spans(self._choice, by_date=self._job.date is not None)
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
            steps=tuple(_with_days(job, [*first, *job.steps], window)[len(first) :]),
            **job.for_span(inputs[0].location, span),
        )

    def _inputs_on(self, span: int) -> tuple[list[Input], int]:
        """With the greatest version, on which all inputs must agree."""
        inputs, versions = [], {}
        for each in self._inputs:
            if not (pattern := is_dated(each.location) and Pattern(each.location)):
                inputs.append(each)
            elif is_server(each.location):
                inputs.append(Input(pattern.fill(span), each.split))
            elif newest := _newest_versions(pattern, range(span, span + 1)).get(span):
                inputs.append(Input(newest.location, each.split))
                if pattern.has_version:
                    versions[newest.version] = newest.location
            else:
                place = _place_of(pattern, span)
                raise InputNotReadyError(f"The input for {self._label(span)} is not there yet: {place}")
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


def _query_of(table: OtherTable) -> ReadOptions:
    return ReadOptions.of({name: table.options.get(name) for name in ("table", "query")})


def _with_days(job: Job, steps: Sequence[JobStep], spans: range) -> list[JobStep]:
    """The steps for rows of these days, with no placeholder left. Raises InputNotReadyError."""
    return [
        _for_days(job, step, steps[:at], spans) if isinstance(step, Joining) else step
        for at, step in enumerate(steps)
    ]


def _for_days(job: Job, step: Joining, before: Sequence[JobStep], spans: range) -> Joining:
    has_days = any(map(is_dated, (*job.inputs, *job.dated)))
    step = step.with_table(read_pins=_pin_reader(job, step, spans[-1]), is_dated=has_days)
    own = TableOptions.part_of(job).changed()
    table = step.table or OtherTable("", job.inputs, own, is_own=True, is_dated=has_days)
    if table.is_in_memory:
        return step
    table = _with_query_for(table, step, spans)
    if not any(is_dated(each.location) for each in inputs_of(table)):
        return step if table.is_own else dataclasses.replace(step, table=table)
    inputs, reached, is_complete, steps = list[Input](), list(spans), True, table.steps
    for each in inputs_of(table):
        if not is_dated(each.location):
            inputs.append(each)
            continue
        days, is_exact = _days_for(step, pattern := Pattern(each.location), spans)
        found = _located(pattern, days, job.marker)
        inputs += (Input(location, each.split) for location in found.values())
        reached, is_complete = [*reached, *found], is_complete and is_exact
    if not inputs:  # All those days are before the table's first, which then gives only the columns.
        inputs, steps = [Input(pattern.find()[0].location)], parse_steps({"where": "false"})
    elif table.is_own:
        feeding = _with_days(job, _feeding([*before, step]), range(min(reached), max(reached) + 1))
        ends = ends_of([*feeding, step])
        steps = tuple(
            each.with_table(feeds_window=ends[at] == len(feeding))
            if isinstance(each, Joining) and each.name == "future"
            else each
            for at, each in enumerate(feeding)
        )
    table = dataclasses.replace(table, inputs=tuple(map(str, inputs)), steps=steps, is_complete=is_complete)
    return dataclasses.replace(step, table=table)


def _with_query_for(table: OtherTable, step: Joining, spans: range) -> OtherTable:
    """A database is asked once, for the job's own day."""
    options, inputs = _query_of(table), inputs_of(table)
    has_dated_url = any(is_server(each.location) and is_dated(each.location) for each in inputs)
    if not (options.dated or has_dated_url):
        return table
    is_query = options.query and not (table.is_own or has_dated_url)
    has_no_length = 0 in (step.within, microseconds_in(step.within))
    # Nothing shows which days a query selects. A join may mean the day's snapshot, but no other day's.
    is_enough = is_query and len(spans) == 1 and (step.name == "join" or has_no_length)
    if (step.time or len(spans) > 1) and not is_enough:
        raise step.refusal(
            "it needs other days too, but the database is asked only for the job's own. Give it a `table` "
            "whose `query` has no placeholders and selects all days, as in SELECT user, ts FROM events. "
            "The step picks each row's own by `time`."
        )
    filled = (
        Pattern(text).fill(spans[-1]) if has_dated_url and is_dated(text) else text for text in table.inputs
    )
    given = {**table.options, **options.for_span(inputs[0].location, spans[-1])}
    return dataclasses.replace(table, inputs=tuple(filled), options=given)


def _pin_reader(job: Job, step: Joining, span: int) -> Callable[[], Pins] | None:
    """Each attempt reads them anew, since one that has lost a race must follow the winner."""
    if not (step.table and is_dated(job.output)) or job.limit:
        return None
    steps, name = dataclasses.replace(job, fitted=None).all_steps(), _pin_name(step)
    places = [at for at, each in enumerate(steps) if _pin_name(each) == name]
    is_left_out = partial(is_unjoined_key, steps, deciding_columns(job), places)
    beside = Pattern(f"{storage.normalize(job.output)}.table-{name}")
    takes_all = any(map(is_glob, step.effects.adds))
    return partial(Pins.read, beside, span, job.allow_new_columns or not takes_all, is_left_out)


def _pin_name(step: JobStep) -> str | None:
    """It goes by the table, so that the pin outlasts changes to the steps."""
    if not (isinstance(step, Joining) and step.table):
        return None
    return xxhash.xxh32_hexdigest(repr((step.table.written, list(step.by.values()))).encode())


def _days_for(step: Joining, pattern: Pattern, spans: range) -> tuple[range, bool]:
    """And whether `within` says just which those are. If not, they are all that may matter."""
    if not step.time:
        return spans, True
    length = microseconds_in(step.within) if pattern.by_date else None
    days = None if length is None else math.ceil(length / DAY)
    if step.name != "future":
        return range(0 if days is None else max(spans.start - days, 0), spans.stop), True
    if days is None:
        newest = next((found.span for found in pattern.newest_first()), 0)
        return range(spans.start, max(spans.stop, newest + 1)), False
    return range(spans.start, spans.stop + days), True


def _newest_versions(pattern: Pattern, days: range) -> dict[int, Found]:
    """For each of these days that is there."""
    found = pattern.find(days)
    newest = {each.span: each for each in found}
    for each in found:
        if each.version == newest[each.span].version and each != newest[each.span]:
            label = span_label(each.span, pattern.by_date)
            raise DataError(f"Both {each.location} and {newest[each.span].location} fit {label}.")
    return newest


def _place_of(pattern: Pattern, day: int) -> str:
    """For a message about a day whose version is not known."""
    return pattern.text if pattern.has_version else pattern.fill(day)


def _located(pattern: Pattern, days: range, marker: str | None) -> dict[int, str]:
    """Every day must be there, from the table's first on."""
    newest = _newest_versions(pattern, days)
    first = days.start if days.start in newest else next((each.span for each in pattern.find()), days[-1])
    for day in range(max(days.start, first), days.stop):
        if day not in newest:
            label, place = span_label(day, pattern.by_date), _place_of(pattern, day)
            raise InputNotReadyError(f"A step needs its table for {label}, which is not there yet: {place}")
        if marker and (missing := missing_marker(newest[day].location, marker)):
            raise InputNotReadyError(f"A step's table is not complete yet: {missing} is not there.")
    return {day: each.location for day, each in newest.items()}


def _feeding(steps: Sequence[JobStep]) -> list[JobStep]:
    """Those before the last step that the rows of other days must go through. No fit can be among them."""
    if any(isinstance(step, Sample) and (step.splits or not step.key) for step in steps):
        raise steps[-1].refusal(
            "it reads the neighbouring days, where sample would keep other rows than in those days' own "
            f"runs. List sample after {steps[-1].name}, or give it a `key` and no `splits`."
        )
    for at, fit in enumerate(steps):
        later = (step.effects for step in steps[at + 1 :] if not step.effects.is_encoding)
        used = [name for effects in later for name in effects.inputs]
        if fit.effects.is_encoding and (column := overlap(fit.effects.changes, used)):
            raise steps[-1].refusal(
                f"it reads the neighbouring days, but {fit.name} encodes {column!r} for this day alone. "
                f"Move {fit.name} after {steps[-1].name}."
            )
    return [step for step in steps[:-1] if not step.effects.is_encoding]
