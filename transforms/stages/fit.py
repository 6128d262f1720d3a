"""The pass in which fitters see their split, and the shuffle in which workers add up counts of tokens."""

from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsIter, AsSingleton

from shardwright.commit.target import StagedFile
from shardwright.plan.fitting import Summaries, summarizers_among
from shardwright.plan.scan import Scan
from shardwright.runtime.checkpoints import Checkpoints
from shardwright.shuffle import groups
from shardwright.steps.nodes import Summarizer
from shardwright.table.held import HeldChunk, Piece
from shardwright.table.rows import Rows
from shardwright.transforms.stages.plumbing import Setting, apart, in_step, merging
from shardwright.transforms.stages.scanning import ScanFn
from shardwright.transforms.stages.shuffle import WholeGroupsFn
from shardwright.transforms.table import Table

_INPUT_BYTES_FOR_A_PART = 16 << 20  # A part that turns out too large is cut again.
_PARTS_OF_UNKNOWN_SIZE = 16


def fit(table: Table, at: int, title: str, setting: Setting) -> Table:
    scan = AsSingleton(table.scan)
    seen = _SummarizeFn(setting, at, f"Fitting {title}").over(table, f"Summarize for {title}").main
    counts, summaries = seen | f"Sort out for {title}" >> apart(Summaries)
    merged = summaries | f"Merge for {title}" >> merging(Summaries)
    candidates = (
        counts
        | f"Shuffle counts for {title}" >> beam.GroupByKey()
        | f"Add up counts for {title}" >> beam.ParDo(_AddUpFn(setting), scan, at)
    )
    kept = setting.runtime.next_pass("fit")
    finish = beam.Map(in_step(setting.runtime, _fitted), scan, AsIter(candidates), at, setting, kept)
    return Table(table.chunks, merged | f"Fit {title}" >> finish)


def _fitted(
    summaries: Summaries,
    scan: Scan,
    candidates: Iterable[Piece],
    at: int,
    setting: Setting,
    checkpoints: Checkpoints | None,
) -> Scan:
    """A fit is kept whole, since a user's fitter might make another one of the same summaries."""
    output, staged = setting.output, list[StagedFile]()

    def keep(data: bytes) -> str:
        assert output is not None
        staged.append(output.stage_bytes("", data))
        return staged[-1].url

    if checkpoints:
        checkpoints.begin(scan.outline)
    if checkpoints and (found := checkpoints.find("fit")):
        operators = found.value()
    else:
        for piece in candidates:
            summaries.add_candidates(piece.rows())
        fitting = enumerate(stage for stage in scan.nodes[at] if isinstance(stage.operator, Summarizer))
        operators = [summaries.finish(stage, place, keep if output else None) for place, stage in fitting]
        if checkpoints:
            checkpoints.keep(["fit"], operators, [each.stretch for each in staged])
    fitted = iter(operators)
    return scan.with_operators(
        at, lambda s: next(fitted) if isinstance(s.operator, Summarizer) else s.operator
    )


class _SummarizeFn(ScanFn):
    is_final = False
    checkpoint_seconds = 5.0  # Each checkpoint sheds all its counts, which then have to be added up.
    until: int

    def start_bundle(self) -> None:
        super().start_bundle()
        self._summaries, self._parts = Summaries(), _PARTS_OF_UNKNOWN_SIZE

    def use(self, batches: Iterator[Rows], scan: Scan) -> Iterator[tuple[int, Piece]]:
        self._summaries.fitters = summarizers_among(scan.nodes[self.until])
        if scan.origin:
            self._parts = min(1 + scan.origin.files.bytes // _INPUT_BYTES_FOR_A_PART, groups.MOST_PARTS)
        for rows in batches:
            self._summaries.add(rows)
            if self._summaries.counted_bytes > groups.LOAD_BYTES:
                yield from self._shed()

    def finish(self) -> Iterator[Any]:
        yield from self._shed()
        yield self._summaries

    def _shed(self) -> Iterator[tuple[int, Piece]]:
        for load in groups.in_loads(self._summaries.shed_counts()):
            yield from groups.cut(load, self._parts, self.spill())


class _AddUpFn(WholeGroupsFn):
    def process(self, part: tuple[int, Iterable[Piece]], scan: Scan, at: int) -> Iterator[Piece]:
        summaries = Summaries(summarizers_among(scan.nodes[at]))
        with self.runtime.progress.step():
            for pieces in self.whole_groups(part[1], lambda rows: rows):
                for rows in groups.in_loads(summaries.candidates(HeldChunk(pieces).rows())):
                    yield Piece.of(rows, self.spill())
