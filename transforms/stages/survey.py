"""The first pass over the input: exact chunks, and what their columns hold."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.pvalue import TaggedOutput
from apache_beam.transforms.window import GlobalWindows

from shardwright.runtime.progress import CONVERTING, SURVEYING, Place
from shardwright.runtime.runtime import Runtime
from shardwright.sources.model import Chunk, Reading
from shardwright.sources.survey import Findings, combine_surveys, plan_file, survey_chunk, survey_first_rows
from shardwright.table.files import InputFile
from shardwright.transforms.stages.plumbing import MergeAll, in_step
from shardwright.transforms.stages.scanning import place_of
from shardwright.transforms.stages.sharing import Share, spread_on_a_cluster

_FILES_TOGETHER = 256
LEAST_BYTES_KEPT = 1 << 20  # A smaller file is surveyed again sooner than its survey is kept.


class SurveyFiles(beam.PTransform):
    """From input files to their chunks, and one `Findings` for them all."""

    def __init__(self, reading: Reading, runtime: Runtime) -> None:
        super().__init__()
        self._reading, self._runtime = reading, runtime

    def expand(self, files: beam.PCollection) -> Any:
        runtime = self._runtime
        survey = _FileSurvey(self._reading, runtime)
        if self._reading.options.limit:
            gathered = (
                files | "By split" >> beam.Map(lambda file: (file.split or "", file)) | beam.GroupByKey()
            )
            settle: Any = survey.first_rows
        else:
            files = spread_on_a_cluster(runtime, files, "Spread files", lambda file: file.index)
            planned = files | "Cut into chunks" >> beam.FlatMap(in_step(runtime, survey.plan))
            gathered = (
                spread_on_a_cluster(runtime, planned, "Spread chunks", _Planned.place)
                | "Share chunks" >> Share(runtime, _Planned.place)
                | "Survey chunks" >> beam.ParDo(_SurveyFn(self._reading, runtime))
                | "Gather by file" >> beam.GroupByKey()
            )
            settle = survey.settle
        settling = beam.FlatMap(in_step(runtime, settle)).with_outputs("findings", main="chunks")
        settled = gathered | "Settle chunks" >> settling
        return (
            spread_on_a_cluster(runtime, settled.chunks, "Spread settled chunks", place_of),
            settled.findings | "Merge findings" >> MergeAll(Findings),
        )


class _Planned(NamedTuple):
    chunk: Chunk
    is_whole_file: bool

    def place(self) -> Place:
        return place_of(self.chunk)


@dataclass
class _Settled:
    chunks: list[Chunk] = field(default_factory=list)
    findings: Findings = field(default_factory=Findings)


class _SurveyFn(beam.DoFn):
    """A file of one chunk is settled at once. Many such travel together, since a survey is dear to pickle."""

    def __init__(self, reading: Reading, runtime: Runtime) -> None:
        self._reading, self._runtime = reading, runtime
        self._checkpoints = runtime.next_pass("surveyed chunk")

    def start_bundle(self) -> None:
        self._settled, self._files = _Settled(), list[int]()

    def process(self, planned: _Planned) -> Iterator[tuple[int, Any]]:
        chunk = planned.chunk
        with self._runtime.progress.step():
            self._runtime.progress.check()
            surveyed = chunk, self._survey(chunk)
            self._runtime.progress.advance(SURVEYING, 1)
            if planned.is_whole_file:
                chunks, findings = combine_surveys([surveyed], self._reading)
                self._settled.chunks += chunks
                self._settled.findings.merge(findings)
                self._files.append(chunk.file.index)
        if not planned.is_whole_file:
            yield chunk.file.index, surveyed
        elif len(self._files) == _FILES_TOGETHER:
            yield self._take()

    def finish_bundle(self) -> Iterator[Any]:
        if self._files:
            yield GlobalWindows.windowed_value(self._take())

    def _survey(self, chunk: Chunk) -> Any:
        if self._checkpoints is None or chunk.file.size < LEAST_BYTES_KEPT:
            return survey_chunk(chunk, self._reading)
        self._checkpoints.begin()
        name = ascii((chunk.file, chunk.name))
        if found := self._checkpoints.find(name):
            return found.value()
        if (survey := survey_chunk(chunk, self._reading)) is not None:
            self._checkpoints.keep([name], survey)
        return survey

    def _take(self) -> tuple[int, _Settled]:
        taken = self._files[0], self._settled
        self.start_bundle()
        return taken


@dataclass
class _FileSurvey:
    reading: Reading
    runtime: Runtime

    def plan(self, file: InputFile) -> list[_Planned]:
        chunks = plan_file(file, self.reading)
        self.runtime.progress.expect(SURVEYING, len(chunks))
        return [_Planned(chunk, len(chunks) == 1) for chunk in chunks]

    def settle(self, of_a_file: tuple[int, Iterable[Any]]) -> Iterator[Any]:
        match list(of_a_file[1]):
            case [_Settled(chunks, findings)]:
                return self._outputs(chunks, findings)
            case surveys:
                return self._outputs(*combine_surveys(surveys, self.reading))

    def first_rows(self, files_of_a_split: tuple[Any, Iterable[Any]]) -> Iterator[Any]:
        return self._outputs(*survey_first_rows(files_of_a_split[1], self.reading))

    def _outputs(self, chunks: list[Chunk], findings: Findings) -> Iterator[Any]:
        self.runtime.progress.expect(CONVERTING, sum(chunk.rows for chunk in chunks))
        return iter([*chunks, TaggedOutput("findings", findings)])
