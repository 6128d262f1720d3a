"""Choosing the days of a dated job's other tables, and those of its own rows that a window reaches."""

import dataclasses
import math
from collections.abc import Sequence

import xxhash

from shardwright import storage
from shardwright.errors import DataError, InputNotReadyError
from shardwright.pipelines.job import Job
from shardwright.plan.order import ends_of
from shardwright.plan.tables import inputs_of, table_in
from shardwright.schema.infer.pinned import PinnedSchema
from shardwright.sources.databases.options import DatabaseOptions, is_server
from shardwright.sources.listing.files import Input, missing_marker
from shardwright.sources.table_options import TableOptions
from shardwright.steps.joined.settings import DAY, OtherTable, microseconds_in
from shardwright.steps.joined.step import Joining
from shardwright.steps.nodes import JobStep
from shardwright.steps.patterns import is_glob, overlap
from shardwright.steps.registry import parse_steps
from shardwright.steps.rowwise import Sample
from shardwright.storage.dated import Found, Pattern, is_dated, span_label


def locations_in(steps: Sequence[JobStep]) -> list[str]:
    tables = (table for table in map(table_in, steps) if table and not table.is_in_memory)
    return [each.location for table in tables for each in inputs_of(table)]


def queries_in(steps: Sequence[JobStep]) -> list[str]:
    """The dated queries and table names."""
    return [text for table in map(table_in, steps) if table for text in _query_of(table).dated]


def _query_of(table: OtherTable) -> DatabaseOptions:
    return DatabaseOptions.of({name: table.options.get(name) for name in ("table", "query")})


def with_days(job: Job, steps: Sequence[JobStep], spans: range) -> list[JobStep]:
    """The steps for rows of these days, with no placeholder left. Raises InputNotReadyError."""
    return [
        _for_days(job, step, steps[:at], spans) if isinstance(step, Joining) else step
        for at, step in enumerate(steps)
    ]


def _for_days(job: Job, step: Joining, before: Sequence[JobStep], spans: range) -> Joining:
    step = step.with_table(pin=_pin_of(job, step, spans[-1]))
    table = step.table or OtherTable("", job.inputs, TableOptions.part_of(job).changed(), is_own=True)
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
        feeding = with_days(job, _feeding([*before, step]), range(min(reached), max(reached) + 1))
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


def _pin_of(job: Job, step: Joining, span: int) -> PinnedSchema | None:
    """It is named after the table, so that it outlasts changes to the steps."""
    if not (step.table and is_dated(job.output)) or job.limit:
        return None
    name = xxhash.xxh32_hexdigest(repr((step.table.written, list(step.by.values()))).encode())
    beside = Pattern(f"{storage.normalize(job.output)}.table-{name}")
    takes_all = any(map(is_glob, step.effects.adds))
    return PinnedSchema.read(beside, span, job.allow_new_columns or not takes_all)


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


def newest_versions(pattern: Pattern, days: range) -> dict[int, Found]:
    """For each of these days that is there."""
    found = pattern.find(days)
    newest = {each.span: each for each in found}
    for each in found:
        if each.version == newest[each.span].version and each != newest[each.span]:
            label = span_label(each.span, pattern.by_date)
            raise DataError(f"Both {each.location} and {newest[each.span].location} fit {label}.")
    return newest


def place_of(pattern: Pattern, day: int) -> str:
    """For a message about a day whose version is not known."""
    return pattern.text if pattern.has_version else pattern.fill(day)


def _located(pattern: Pattern, days: range, marker: str | None) -> dict[int, str]:
    """Every day must be there, from the table's first on."""
    newest = newest_versions(pattern, days)
    first = days.start if days.start in newest else next((each.span for each in pattern.find()), days[-1])
    for day in range(max(days.start, first), days.stop):
        if day not in newest:
            label, place = span_label(day, pattern.by_date), place_of(pattern, day)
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
