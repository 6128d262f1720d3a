"""The jobs as functions, whose inputs may also be tables of the calling process."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any, Unpack

from shardwright.base.arguments import JobArguments
from shardwright.base.options import naming_arguments, with_arguments, with_option_docs
from shardwright.base.passwords import forgetting_passwords
from shardwright.errors import UsageError
from shardwright.pipelines.job import ADOPT_OPTIONS, Job, Summary
from shardwright.pipelines.running import AdoptionRun
from shardwright.pipelines.schedule import Schedule
from shardwright.plan.tables import options_of, table_in
from shardwright.runtime.scratch import SpillFile, spill_beside
from shardwright.schema.conform.rows import nesting_of, with_whole
from shardwright.schema.files import load_schema
from shardwright.sources.memory import GivenTable, MemoryTable, is_table
from shardwright.sources.options import Inputs, Location, TableOptions
from shardwright.steps.registry import whole_columns


@with_option_docs(Job.declared())
@naming_arguments(Job.declared())
@forgetting_passwords()
def convert(
    inputs: Inputs | GivenTable | Mapping[str, Inputs | GivenTable],
    output: Location,
    **options: Unpack[JobArguments],
) -> Summary:
    """Convert tables into a dataset of sharded TFRecords.

    Besides files, `inputs` can be a table in memory: a pyarrow table, a pandas or polars frame, a DuckDB
    relation or anything else with Arrow's stream interface, a Hugging Face dataset, a list or an iterator of
    dicts, or a dict of these by split. Such a job runs on this machine.

    Parameters
    ----------
    {options}

    Returns
    -------
    Summary
        What the run did. Its `notices` are not printed, so show or log them.

    Raises
    ------
    ShardwrightError
        Where the options are wrong, the data is bad or the run fails. No part of a dataset is left.

    Examples
    --------
    >>> summary = convert("trips.csv", "trips", split={"train": 90, "test": 10}, split_key="rider")
    >>> summary.rows["written"]
    1000
    """
    given = GivenInputs({**options, "inputs": inputs, "output": output})
    schedule = Schedule(given.job)
    if given.job.is_backfill:
        raise UsageError("convert makes one dataset. For a range of days or spans, call backfill.")
    with given.taken_in():
        return schedule.run_one()


@naming_arguments(Job.declared())
@forgetting_passwords()
def backfill(inputs: Inputs, output: Location, **options: Unpack[JobArguments]) -> list[Summary]:
    """Run a dated job for each day or span of a range, going on past those that fail.

    It takes the options of `convert`, with `date` or `span` written FIRST..LAST.

    Returns
    -------
    list of Summary
        One for each day or span. Check each `status`: a day's failure is not raised.
    """
    summaries = list(Schedule(Job.of({**options, "inputs": inputs, "output": output})).run_each())
    for summary in summaries:
        if summary.error:
            summary.error.args = (with_arguments(str(summary.error), Job.declared()),)
    return summaries


@with_option_docs(ADOPT_OPTIONS)
def adopt(inputs: Location | list[Location] | Mapping[str, Any], output: Location, **options: Any) -> Summary:
    """Make a dataset of TFRecord files that exist, without changing or copying them.

    Parameters
    ----------
    {options}
    """
    if unknown := sorted(options.keys() - {option.name for option in ADOPT_OPTIONS}):
        raise UsageError(f"adopt takes no {unknown[0]}, since it rewrites nothing. See convert.")
    return AdoptionRun(Job.of({**options, "inputs": inputs, "output": output})).run()


class GivenInputs:
    """Its `job` has a location in the place of each table in memory, among the inputs or in a step."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._tables: list[tuple[Any, MemoryTable, TableOptions | None]] = []  # None stands for the job's.
        if isinstance(inputs := options["inputs"], Mapping):
            located = {split: self._located(each, str(split)) for split, each in inputs.items()}
        else:
            located = self._located(inputs, None)
        job = Job.of({**options, "inputs": located})
        steps = list(job.steps)
        for number, step in enumerate(steps):
            if (other := table_in(step)) and other.is_in_memory:
                table = MemoryTable(f"step {number + 1}")
                self._tables.append((other.inputs, table, options_of(other)))
                steps[number] = step.with_table(inputs=(table.location,))
        self.job = dataclasses.replace(job, steps=tuple(steps))

    @contextmanager
    def taken_in(self) -> Iterator[None]:
        """The job is checked first, since an iterator can be read only once."""
        job = self.job
        if self._tables and not job.is_local:
            raise UsageError(
                f"The workers of {job.runner} cannot reach a table in this process's memory. Write it as "
                "Parquet to storage that they share and give that location, or leave out `runner`."
            )
        if self._tables and job.marker:
            raise UsageError("`marker` is for folders, and a table in memory has none. Leave it out.")
        with ExitStack() as scratch:

            def new_spill() -> SpillFile:
                return scratch.enter_context(closing(spill_beside(job.output, job.scratch)))

            for given, table, own in self._tables:
                options = own or job
                declared = None if options.schema is None else load_schema(options.schema)
                declared = declared if own else with_whole(declared, whole_columns(job.steps))
                nesting = nesting_of(None if options.map or options.map_batches else declared)
                table.take_in(given, nesting, options.limit, new_spill)
            yield

    def _located(self, given: Any, split: str | None) -> Any:
        if not is_table(given):
            return given
        self._tables.append((given, table := MemoryTable(split), None))
        return table.location
