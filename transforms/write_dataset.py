"""Writing a table as a dataset."""

from typing import Any, Unpack

import apache_beam as beam

from shardwright import storage
from shardwright.base.arguments import WriteArguments
from shardwright.base.notices import log_notice
from shardwright.base.options import naming_arguments, with_option_docs
from shardwright.commit.destination import refuse_to_overwrite
from shardwright.commit.folder import FolderState
from shardwright.errors import UsageError
from shardwright.plan.plan import is_worth_holding, plan_of
from shardwright.plan.tables import Tables
from shardwright.sources.options import Location
from shardwright.steps.nodes import recipe_of
from shardwright.storage.lock import new_owner
from shardwright.transforms.stages.passes import run_passes
from shardwright.transforms.stages.plumbing import ARGUMENTS, Setting, runtime_for
from shardwright.transforms.stages.store import store
from shardwright.transforms.table import Outline, outline_of
from shardwright.transforms.to_table import table_of_examples
from shardwright.writing.options import WriteOptions
from shardwright.writing.shards import Output


@with_option_docs(WriteOptions.declared())
class WriteDataset(beam.PTransform):
    """Split, shuffle and write a `Table`, or the output of `ToExamples`, and commit it as a dataset.

    The result holds one element, the dataset's folder, once it is committed. Rows that come from a
    PCollection have no order, so they are shuffled by their content, and equal ones lie side by side.

    Parameters
    ----------
    output : str
        The folder or URL to write the dataset to.
    {options}

    Examples
    --------
    >>> with beam.Pipeline("FnApiRunner") as pipeline:
    ...     _ = pipeline | ReadTable("trips.csv") | WriteDataset("ordered", shuffle=False)
    """

    @naming_arguments(ARGUMENTS)
    def __init__(self, output: Location, **options: Unpack[WriteArguments]) -> None:
        super().__init__()
        self._folder, self._options = storage.normalize(output), WriteOptions.of(options)
        self.with_output_types(str)

    def display_data(self) -> dict[str, Any]:
        return _shown(self._folder, self._options)

    def expand(self, given: Any) -> beam.PCollection:
        if isinstance(given, beam.PCollection):
            outline = Outline(runtime_for(given.pipeline))
            output = self._claim(outline, tables := Tables())
            given = table_of_examples(given, outline, output)
        else:
            outline = outline_of(given, "WriteDataset")
            output = self._claim(outline, tables := outline.other_tables(self._folder))
        with naming_arguments(ARGUMENTS):
            return StoreTable(output, tables).expand(given) | "Log notices" >> beam.Map(_with_notices_logged)

    @naming_arguments(ARGUMENTS)
    def _claim(self, outline: Outline, tables: Tables) -> Output:
        options = self._options
        if options.max_drift:
            raise UsageError("max_drift compares the days of a job, so it needs `convert`.")
        if not options.shuffle and outline.input_bytes is None:
            raise UsageError(
                "A PCollection has no order to keep. shuffle=False needs a Table from ReadTable."
            )
        state = FolderState.read(self._folder)
        if state.has_dataset() and not options.overwrite:
            raise refuse_to_overwrite(self._folder, [])
        # Building a pipeline changes no file. Its commit finishes the one that waits, and then meets that.
        waiting = state.waiting_commit()
        replaces = state.digest if not waiting else waiting.digest if options.overwrite else None
        recipe = {**outline.recipe, **recipe_of(outline.steps), **tables.recipe, **options.recipe()}
        owner, splits = new_owner(of_this_process=False), outline.input_splits
        return Output(self._folder, owner, replaces, options=options, input_splits=splits, recipe=recipe)


def _with_notices_logged(folder: str) -> str:
    """A pipeline of one's own has no summary to show them in."""
    manifest = FolderState.read(folder).manifest
    for notice in manifest.notices if manifest else ():
        log_notice(notice)
    return folder


class StoreTable(beam.PTransform):
    """`WriteDataset`, for an output that is checked and claimed already."""

    def __init__(self, output: Output, tables: Tables) -> None:
        super().__init__("WriteDataset")
        self._output, self._tables = output, tables

    def display_data(self) -> dict[str, Any]:
        return _shown(self._output.folder, self._output.options)

    def expand(self, table: Any) -> beam.PCollection:
        outline, output = outline_of(table, "WriteDataset"), self._output
        holds = is_worth_holding(outline.input_bytes, outline.runtime.is_local)
        plan = plan_of(outline.steps, output.options, outline.head, bool(outline.input_splits), holds)
        setting = Setting(outline.runtime, output)
        table, tallies = run_passes(table, plan, setting, self._tables, output.options)
        shards = output.options.expected_shards(outline.input_bytes or 0)
        return store(table, tallies, output, outline.runtime, shards)


def _shown(folder: str, options: WriteOptions) -> dict[str, str]:
    return {"output": folder, **{name: str(value) for name, value in options.recipe().items()}}
