"""The first pass over the input: exact chunks, and what their columns hold."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import call
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import TaggedOutput
from apache_beam.transforms.window import GlobalWindows

from shardwright.runtime.pool import Delegate
from shardwright.runtime.progress import CONVERTING, SURVEYING, Place
from shardwright.runtime.runtime import Runtime
from shardwright.sources.model import Chunk, Reading
from shardwright.sources.survey import Findings, combine_surveys, plan_file, survey_chunk, survey_first_rows
from shardwright.table.files import InputFile
from shardwright.transforms.stages.plumbing import in_step, merging
from shardwright.transforms.stages.scanning import place_of
from shardwright.transforms.stages.sharing import Share, spread_on_a_cluster

LEAST_BYTES_KEPT = 1 << 20  # A smaller file is surveyed again sooner than its survey is kept.

_FILES_TOGETHER, _FILES_SENT_TOGETHER = 256, 32


def survey_files(files: beam.PCollection, reading: Reading, runtime: Runtime) -> Any:
    """Gives the files' chunks, and one `Findings` for them all."""
    if reading.options.limit:
        grouped = files | "By split" >> beam.Map(lambda file: (file.split or "", file)) | beam.GroupByKey()
    else:
        files = spread_on_a_cluster(runtime, files, "Spread files", lambda file: file.index)
        parts = files | "Cut into chunks" >> beam.FlatMap(in_step(runtime, _parts_of), reading, runtime)
        grouped = (
            spread_on_a_cluster(runtime, parts, "Spread chunks", _place)
            | "Share chunks" >> Share(runtime, _place)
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


def _place(part: InputFile | Chunk) -> Place:
    return place_of(part) if isinstance(part, Chunk) else (part.index, 0)


@dataclass
class _SmallFiles:
    """Many travel together, since their findings are dear to pickle."""

    indices: list[int] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    findings: Findings = field(default_factory=Findings)

    def merge(self, other: "_SmallFiles") -> "_SmallFiles":
        self.indices += other.indices
        self.chunks += other.chunks
        self.findings.merge(other.findings)
        return self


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
        self._delegate = Delegate(self._runtime.executor.pool, lambda: partial(call, reading=self._reading))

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
            if checkpoints:
                checkpoints.begin()
                if found := checkpoints.find(name):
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
