"""Reading files as a table."""

import dataclasses
import uuid
from collections.abc import Sequence
from typing import Any, Unpack

import apache_beam as beam
from apache_beam.pvalue import AsSingleton

from shardwright import storage
from shardwright.base.arguments import TableArguments
from shardwright.base.notices import Notices
from shardwright.base.options import naming_arguments, with_option_docs
from shardwright.errors import UsageError
from shardwright.plan.input_spec import FileList, InputSpec
from shardwright.sources.listing.files import Input, parse_inputs
from shardwright.sources.options import INPUTS, Inputs, TableOptions
from shardwright.sources.survey import Findings
from shardwright.table.files import InputFile
from shardwright.transforms.stages.hold import HoldMappedFn
from shardwright.transforms.stages.plumbing import ARGUMENTS, Setting, apart, in_step, merging, runtime_for
from shardwright.transforms.stages.scanning import place_of
from shardwright.transforms.stages.sharing import spread_on_a_cluster
from shardwright.transforms.stages.survey import survey_files
from shardwright.transforms.table import Outline, Table, table_of


@with_option_docs(TableOptions.declared())
class ReadTable(beam.PTransform):
    """Read files as a `Table`. Many workers share a large file, and the schema is inferred from every row.

    Parameters
    ----------
    inputs : str, list or dict
        Files, folders, globs, URLs or databases. For data that is already split, each is SPLIT=INPUT.
    {options}

    Examples
    --------
    >>> with beam.Pipeline("FnApiRunner") as pipeline:
    ...     _ = pipeline | ReadTable("trips.csv") | WriteDataset("mine", split="train=4,test=1")
    """

    @naming_arguments(ARGUMENTS)
    def __init__(self, inputs: Inputs, **options: Unpack[TableArguments]) -> None:
        super().__init__()
        self._inputs, self._options = parse_inputs(INPUTS.parse(inputs)), TableOptions.of(options)

    def display_data(self) -> dict[str, Any]:
        return _shown(self._inputs)

    def expand(self, begin: Any) -> Any:
        setting = Setting(runtime_for(begin.pipeline))
        return ScanInput(listed(self._inputs, self._options), setting).expand(begin)


@naming_arguments(ARGUMENTS)
def listed(inputs: Sequence[Input], options: TableOptions) -> InputSpec:
    notices = Notices()
    spec = InputSpec.of(inputs, options).listed(notices)
    notices.log()
    return spec


class ScanInput(beam.PTransform):
    """`ReadTable`, for an input that is listed and loaded already."""

    def __init__(self, spec: InputSpec, setting: Setting) -> None:
        super().__init__("ReadTable")
        self._spec, self._setting = spec, setting

    def display_data(self) -> dict[str, Any]:
        return _shown(self._spec.listing.inputs)

    def expand(self, begin: Any) -> Any:
        runtime = self._setting.runtime
        spec = _within_reach(self._spec, self._setting, begin.pipeline).run_by(runtime)
        files = begin | beam.Impulse() | "List files" >> beam.FlatMap(lambda _, found: found.all, spec.files)
        chunks, findings = survey_files(files, spec.reading, runtime)
        mapped = rows = None
        if spec.row_map:
            counts = chunks | "Count rows" >> beam.Map(lambda chunk: chunk.rows)
            rows = AsSingleton(counts | "Sum rows" >> beam.CombineGlobally(sum))
        if spec.profiles_map:
            mapping = findings | "Infer the map's input" >> beam.Map(in_step(runtime, spec.mapping), rows)
            made = HoldMappedFn(self._setting, spec.max_rejects).over(Table(chunks, mapping), "Run the map")
            held, seen = made.main | "Sort out the map's output" >> apart(Findings)
            chunks = spread_on_a_cluster(runtime, held, "Spread the map's output", place_of)
            mapped = AsSingleton(seen | "Merge the map's findings" >> merging(Findings))
        scan = findings | "Resolve the schema" >> beam.Map(in_step(runtime, spec.scan), mapped, rows)
        size, count = spec.files.bytes, spec.files.count
        outline = Outline(runtime, spec.nodes(), (), spec.recipe, size, spec.splits, count)
        return table_of(chunks, scan, outline)


def _within_reach(spec: InputSpec, setting: Setting, pipeline: beam.Pipeline) -> InputSpec:
    """A database's rows are held on this machine, so a cluster needs a copy."""
    if scratch := setting.runtime.scratch:
        for held in spec.files.held:
            scratch.keep(held)
    if scratch or not spec.files.held:
        return spec
    folder = pipeline.options.get_all_options().get("temp_location")
    if not (setting.output or folder):
        raise UsageError("The workers need a copy of the database's rows. Set the pipeline's temp_location.")

    def copied(file: InputFile) -> InputFile:
        url = setting.output.new_staged_url() if setting.output else storage.join(folder, uuid.uuid4().hex)
        return dataclasses.replace(file, database=file.database.copied_to(url))

    files = [copied(file) if file.database in spec.files.held else file for file in spec.files.all]
    return dataclasses.replace(spec, files=FileList(files))


def _shown(inputs: Sequence[Input]) -> dict[str, str]:
    return {"inputs": ", ".join(map(str, inputs[:10])) + ", ..." * (len(inputs) > 10)}
