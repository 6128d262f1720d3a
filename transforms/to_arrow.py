"""Rows as the Arrow batches of a pipeline, from a table or straight from files."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Unpack

import apache_beam as beam
import pyarrow as pa

from shardwright.base.arguments import TableArguments
from shardwright.base.options import naming_arguments, with_option_docs
from shardwright.plan.plan import plan_of
from shardwright.plan.scan import Scan
from shardwright.schema.arrow_fields import described_batch
from shardwright.sources.listing.files import locate, parse_inputs
from shardwright.sources.options import INPUTS, Inputs, TableOptions
from shardwright.splits.options import SplitOptions
from shardwright.table.rows import Rows
from shardwright.transforms.read_table import ScanInput, listed
from shardwright.transforms.stages.passes import run_passes
from shardwright.transforms.stages.plumbing import ARGUMENTS, Setting, runtime_for
from shardwright.transforms.stages.scanning import ScanFn
from shardwright.transforms.table import Table, outline_of


class ToArrow(beam.PTransform):
    """Run a `Table`, and give its rows as `pyarrow.RecordBatch` elements.

    Each field's metadata holds its feature, so that `ToTable` gets float64, shapes and classes back. A bad
    row fails the pipeline, and notices are logged as warnings.

    Examples
    --------
    >>> with beam.Pipeline("FnApiRunner") as pipeline:
    ...     batches = pipeline | ReadTable("trips.csv") | ToArrow()
    ...     _ = batches | beam.Map(len) | beam.CombineGlobally(sum) | beam.Map(print)
    1000
    """

    def __init__(self) -> None:
        super().__init__()
        self.with_output_types(pa.RecordBatch)

    def expand(self, table: Any) -> beam.PCollection:
        outline = outline_of(table, "ToArrow")
        plan, setting = plan_of(outline.steps, SplitOptions(), outline.head), Setting(outline.runtime)
        scanned = Table(table.chunks, table.scan | "Log notices" >> beam.Map(_with_notices_logged))
        scanned, _ = run_passes(scanned, plan, setting, outline.other_tables())
        return _ToArrowFn(setting).over(scanned, "Read").main


def _with_notices_logged(scan: Scan) -> Scan:
    scan.notices.log()
    return scan


class _ToArrowFn(ScanFn):
    def use(self, batches: Iterator[Rows], scan: Scan) -> Iterator[pa.RecordBatch]:
        return (described_batch(rows.columns, scan.schema) for rows in batches)


@with_option_docs(TableOptions.declared())
class ReadRows(beam.PTransform):
    """Read files as typed `pyarrow.RecordBatch` elements.

    It is `ReadTable | ToArrow`, except that images and files stay paths, for `ToExamples` to fetch.

    Parameters
    ----------
    inputs : str or list
        Files, folders, globs or URLs.
    {options}

    Examples
    --------
    >>> with beam.Pipeline("FnApiRunner") as pipeline:
    ...     _ = pipeline | ReadRows("trips.csv") | beam.Map(len) | beam.CombineGlobally(sum) | beam.Map(print)
    1000
    """

    @naming_arguments(ARGUMENTS)
    def __init__(self, inputs: Inputs, **options: Unpack[TableArguments]) -> None:
        super().__init__()
        self._inputs = parse_inputs([locate(each) for each in INPUTS.parse(inputs)])
        self._options = TableOptions.of(options)
        self.with_output_types(pa.RecordBatch)

    def expand(self, begin: Any) -> beam.PCollection:
        spec = dataclasses.replace(listed(self._inputs, self._options), keeps_paths=True)
        return begin | ScanInput(spec, Setting(runtime_for(begin.pipeline))) | ToArrow()
