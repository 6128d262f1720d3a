"""Reading files as a table: the first pass, which finds exact chunks and what their columns hold."""

import dataclasses
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from operator import call
from typing import Any, Unpack

import apache_beam as beam
import numpy as np
from apache_beam.pvalue import AsSingleton, TaggedOutput
from apache_beam.transforms.window import GlobalWindows

from shardwright import storage
from shardwright.base.arguments import TableArguments
from shardwright.base.options import naming_arguments, with_option_docs
from shardwright.errors import Notices, UsageError
from shardwright.plan.input_spec import FileList, InputSpec
from shardwright.plan.scan import Scan, held
from shardwright.runtime.pool import Delegate
from shardwright.runtime.runtime import CONVERTING, SURVEYING, Runtime
from shardwright.schema.infer.profile import Profile, profile_rows
from shardwright.sources.listing.files import Input, parse_inputs
from shardwright.sources.model import Chunk, Reading
from shardwright.sources.options import INPUTS, Inputs, TableOptions
from shardwright.sources.survey import Findings, combine_surveys, plan_file, survey_chunk, survey_first_rows
from shardwright.storage.reads import Reads
from shardwright.table.files import InputFile
from shardwright.table.rows import Rows
from shardwright.transforms.stages.plumbing import ARGUMENTS, Setting, in_step, runtime_for
from shardwright.transforms.stages.scanning import ScanFn, place_of
from shardwright.transforms.stages.sharing import apart, merging, share_locally, spread_on_a_cluster
from shardwright.transforms.table import Outline, Table, table_of
from shardwright.writing.tally import TrialLog

LEAST_BYTES_KEPT = 1 << 20  # A smaller file is surveyed again sooner than its survey is kept.

_FILES_TOGETHER, _FILES_SENT_TOGETHER = 256, 32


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
        return ScanInput(self._listed(), Setting(runtime_for(begin.pipeline))).expand(begin)

    @naming_arguments(ARGUMENTS)
    def _listed(self) -> InputSpec:
        notices = Notices()
        spec = InputSpec.of(self._inputs, self._options).listed(notices)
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
        chunks, findings = _survey_files(files, spec.reading, runtime)
        mapped = rows = None
        if spec.row_map:
            counts = chunks | "Count rows" >> beam.Map(lambda chunk: chunk.rows)
            rows = AsSingleton(counts | "Sum rows" >> beam.CombineGlobally(sum))
        if spec.profiles_map:
            mapping = findings | "Infer the map's input" >> beam.Map(in_step(runtime, spec.mapping), rows)
            made = _HoldMappedFn(self._setting, spec.max_rejects).over(Table(chunks, mapping), "Run the map")
            held, seen = made.main | "Sort out the map's output" >> apart(Findings)
            chunks = spread_on_a_cluster(runtime, held, "Spread the map's output", place_of)
            mapped = AsSingleton(seen | "Merge the map's findings" >> merging(Findings))
        scan = findings | "Resolve the schema" >> beam.Map(in_step(runtime, spec.scan), mapped, rows)
        size, count = spec.files.bytes, spec.files.count
        outline = Outline(runtime, spec.nodes(), (), spec.recipe, size, spec.splits, count)
        return table_of(chunks, scan, outline)


def _within_reach(spec: InputSpec, setting: Setting, pipeline: beam.Pipeline) -> InputSpec:
    """A database's rows are held on this machine, so a cluster needs a copy."""
    if setting.runtime.is_local:
        for database in spec.files.held:
            setting.runtime.keep(database)
    if setting.runtime.is_local or not spec.files.held:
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


def _survey_files(files: beam.PCollection, reading: Reading, runtime: Runtime) -> Any:
    """Gives the files' chunks, and one `Findings` for them all."""
    if reading.options.limit:
        grouped = files | "By split" >> beam.Map(lambda file: (file.split or "", file)) | beam.GroupByKey()
    else:
        files = spread_on_a_cluster(runtime, files, "Spread files", lambda file: file.index)
        parts = files | "Cut into chunks" >> beam.FlatMap(in_step(runtime, _parts_of), reading, runtime)
        parts = spread_on_a_cluster(runtime, parts, "Spread chunks", place_of)
        grouped = (
            share_locally(runtime, parts, "Share chunks", place_of)
            | "Survey chunks" >> beam.ParDo(_SurveyFn(reading, runtime))
            | "Gather by file" >> beam.GroupByKey()
        )
    combining = beam.FlatMap(in_step(runtime, _combined), reading, runtime)
    surveyed = grouped | "Combine surveys" >> combining.with_outputs("findings", main="chunks")
    return (
        spread_on_a_cluster(runtime, surveyed.chunks, "Spread surveyed chunks", place_of),
        surveyed.findings | "Merge findings" >> merging(Findings),
    )


def _parts_of(file: InputFile, reading: Reading, runtime: Runtime) -> Sequence[InputFile | Chunk]:
    """A small file stays whole, and is planned where it is surveyed."""
    parts = [file] if file.size < LEAST_BYTES_KEPT and not file.database else plan_file(file, reading)
    runtime.progress.expect(SURVEYING, len(parts))
    return parts


@dataclasses.dataclass
class _SmallFiles:
    """Many travel together, since their findings are dear to pickle."""

    indices: list[int] = dataclasses.field(default_factory=list)
    chunks: list[Chunk] = dataclasses.field(default_factory=list)
    findings: Findings = dataclasses.field(default_factory=Findings)

    def merge(self, other: "_SmallFiles") -> None:
        self.indices += other.indices
        self.chunks += other.chunks
        self.findings.merge(other.findings)


def _survey_small(files: Sequence[InputFile], reading: Reading) -> _SmallFiles:
    small = _SmallFiles()
    for file in files:
        surveys = [(chunk, survey_chunk(chunk, reading)) for chunk in plan_file(file, reading)]
        small.merge(_SmallFiles([file.index], *combine_surveys(surveys, reading)))
    return small


class _SurveyFn(beam.DoFn):
    def __init__(self, reading: Reading, runtime: Runtime) -> None:
        self._reading, self._runtime = reading, runtime
        self._checkpoints = runtime.next_pass("surveyed chunk")

    def start_bundle(self) -> None:
        self._small, self._waiting = _SmallFiles(), list[InputFile]()
        self._delegate = Delegate(self._runtime.pool, lambda: partial(call, reading=self._reading))

    def process(self, part: InputFile | Chunk) -> Iterator[tuple[int, Any]]:
        self._delegate.stop_unless_local((part.file if isinstance(part, Chunk) else part).url)
        if isinstance(part, Chunk):
            yield part.file.index, (part, self._survey_of(part))
            return
        self._waiting.append(part)
        if len(self._waiting) == _FILES_SENT_TOGETHER or not self._delegate.is_ready():
            yield from self._survey_waiting(_FILES_TOGETHER)

    def finish_bundle(self) -> Iterator[Any]:
        yield from map(GlobalWindows.windowed_value, self._survey_waiting(1))
        self._delegate.close()

    def _survey_of(self, chunk: Chunk) -> Any:
        name, checkpoints = ascii((chunk.file, chunk.name)), self._checkpoints
        with self._runtime.progress.step():
            if checkpoints and (found := checkpoints.find(name)):
                self._runtime.progress.advance(SURVEYING, 1)
                return found.value()
            if (survey := self._run(survey_chunk, chunk, 1)) is not None and checkpoints:
                checkpoints.keep([name], survey)
        return survey

    def _survey_waiting(self, least: int) -> Iterator[tuple[int, _SmallFiles]]:
        """Hands the surveyed files on, once there are `least` of them."""
        if self._waiting:
            self._small.merge(self._run(_survey_small, self._waiting, len(self._waiting)))
            self._waiting = []
        if len(self._small.indices) >= least:
            yield self._small.indices[0], self._small
            self._small = _SmallFiles()

    def _run(self, survey: Callable[..., Any], subject: Any, parts: int) -> Any:
        progress = self._runtime.progress
        with progress.step():
            progress.check()
            if (found := self._delegate.call(progress.check, survey, subject)) is None:
                with self._delegate.measuring():
                    found = survey(subject, self._reading)
            progress.advance(SURVEYING, parts)
        return found


def _combined(group: tuple[Any, Iterable[Any]], reading: Reading, runtime: Runtime) -> list[Any]:
    """Takes a split's files under --limit, and otherwise one file's surveys or some small files."""
    match list(group[1]):
        case files if reading.options.limit:
            chunks, findings = survey_first_rows(files, reading)
        case [_SmallFiles(_, chunks, findings)]:
            pass
        case surveys:
            chunks, findings = combine_surveys(surveys, reading)
    runtime.progress.expect(CONVERTING, sum(chunk.rows for chunk in chunks))
    return [*chunks, TaggedOutput("findings", findings)]


class _HoldMappedFn(ScanFn):
    """Runs a map whose schema has to be inferred. It gives held chunks, and `Findings` of what they hold.

    It may run before any output is named, so the rows that it loses are held too, for the next pass to count.
    """

    is_final = False
    log: TrialLog

    def __init__(self, setting: Setting, max_rejects: int | str | None) -> None:
        super().__init__(setting, phase="Running the map")
        self._max_rejects = max_rejects

    def start_bundle(self) -> None:
        super().start_bundle()
        self.log = TrialLog(self._max_rejects)

    def use(self, batches: Iterator[Rows], scan: Scan) -> Iterator[Any]:
        profile, changed = Profile(), set[str]()

        def profiled() -> Iterator[Rows]:
            nonlocal profile
            for rows in batches:
                profile = profile.merge(profile_rows(rows))
                changed.update(rows.counts)
                yield self._with_losses(rows)
            yield self._with_losses(Rows({}, np.arange(0)))

        yield from held(profiled(), self.chunk, scan.reading, self.spill)
        profile = dataclasses.replace(profile.as_one_file(), first_bad=self.log.account.first_bad)
        self.put_reads_aside()
        reads = Reads().merge(self.log.account.reads)
        yield Findings(profile, self.log.account.notices, reads=reads, changed=frozenset(changed))

    def _with_losses(self, rows: Rows) -> Rows:
        log, account = self.log, self.log.account
        rows = dataclasses.replace(rows, rejected=log.waiting, dropped=account.dropped, added=account.added)
        log.waiting, account.dropped, account.added = [], 0, 0
        return rows
