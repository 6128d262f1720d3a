"""One pass over a table's rows."""

import copy
import functools
import itertools
import pickle
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import apache_beam as beam
import pyarrow as pa
from apache_beam.pvalue import AsSingleton, TaggedOutput
from apache_beam.transforms.window import GlobalWindows

from shardwright.base.pickling import dumps_by_value
from shardwright.plan.scan import Scan
from shardwright.runtime.pool import Delegate
from shardwright.runtime.runtime import CONVERTING, Place, Runtime
from shardwright.runtime.scratch import AnySpill, Checkpoints, SpillFile, Stretch
from shardwright.sources.model import Chunk
from shardwright.storage.reads import Reads, first_changed, lines_in
from shardwright.table.files import InputFile
from shardwright.table.held import HeldChunk
from shardwright.table.rows import ROW_BITS, RowPlace, Rows
from shardwright.transforms.beam_private import leave_random_to_users
from shardwright.transforms.stages.plumbing import Setting, SpillingFn, count
from shardwright.transforms.stages.sharing import share_locally
from shardwright.transforms.table import Table
from shardwright.writing.tally import RejectLog, Tally

_SECONDS_TOGETHER = 0.25  # Small chunks go to a worker process in groups that take about so long.

TableChunk = Chunk | HeldChunk


def place_of(chunk: InputFile | Chunk | HeldChunk) -> Place:
    if isinstance(chunk, InputFile):
        return chunk.index, 0
    if isinstance(chunk, Chunk):
        return chunk.file.index, chunk.start
    pieces = chunk.pieces if chunk.is_one_batch else chunk.pieces[:1]
    return divmod(min(piece.first_id for piece in pieces), 1 << ROW_BITS)


class _Finished(NamedTuple):
    """What a pass made of some whole chunks. A checkpoint holds one, and a worker process sends one back."""

    made: list[bytes]  # Pickled.
    tally: Tally
    rows: int


class ScanFn(SpillingFn):
    """Scans each chunk up to the node `until`, and gives the rows to `use`.

    At a checkpoint it calls `finish` and then `start_bundle`, just as if one bundle ended and another began.
    The chunks between two checkpoints may go to a copy of it in a worker process.
    """

    is_final = True  # Whether no later pass goes through the same steps, so that this one accounts for them.
    checkpoint_seconds = 0.1  # Of work, after which the chunk's end is a checkpoint.
    _checkpoints: Checkpoints | None = None
    _total: Tally | None = None  # Of the bundle, up to its last checkpoint.

    def __init__(self, setting: Setting, until: int | None = None, phase: str = CONVERTING) -> None:
        super().__init__(setting)
        self.until, self.phase = until, phase

    def use(self, batches: Iterator[Rows], scan: Scan) -> Iterable[Any]:
        raise NotImplementedError

    def finish(self) -> Iterable[Any]:
        """What is left at the end of a bundle that had a chunk."""
        return ()

    def show_columns(self, scan: Scan) -> None:
        """Says what a rejected row may show of itself."""
        if self.is_final:
            self.log.kept_columns = scan.kept_columns
            self.log.stored_names = {feature.name for feature in scan.schema.features}

    def _new_spill(self) -> AnySpill | None:
        return self._checkpoints.new_spill() if self._checkpoints else super()._new_spill()

    def put_reads_aside(self) -> None:
        self.log.account.reads.put_aside(self.output.keep_lines if self.output else None)

    def over(self, table: Table, label: str) -> Any:
        """Gives the `main` output, and a `tally` for each bundle."""
        self._checkpoints = self.runtime.next_pass("chunk")
        scanning = beam.ParDo(self, AsSingleton(table.scan)).with_outputs("tally", main="main")
        return share_locally(self.runtime, table.chunks, f"{label}: share", place_of) | label >> scanning

    def setup(self) -> None:
        self._unused = copy.copy(self)

    def teardown(self) -> None:
        for action in self.runtime.after_scan:
            action()

    def start_bundle(self) -> None:
        """The spill outlasts it, since one serves all the checkpoints of a bundle."""
        self.log = RejectLog(self.output, self.output.options if self.output else None, self.is_final)
        self._names: list[str | None] = []  # Of the chunks since the last checkpoint.
        self._made: list[bytes] = []
        self._rows, self._started = 0, time.monotonic()

    def process(self, chunk: TableChunk, scan: Scan) -> Iterator[Any]:
        name, checkpoints = chunk.name, self._checkpoints
        with self.runtime.progress.step(place_of(chunk)):
            if self._total is None:
                self._begin(scan)
            self.runtime.progress.check(place_of(chunk))
            if checkpoints:
                checkpoints.begin(scan.outline, lambda kept: self._trusts(kept, chunk, scan))
                if found := checkpoints.find(name):
                    yield from self._take_up(found.value()) if name == found.names[0] else ()
                    return
            if name and not self._names and self._delegate.is_ready():
                self._waiting.append(chunk)
            else:
                yield from self._scan_here(chunk)
        if len(self._waiting) >= self._chunks_together:
            yield from self._send()

    def finish_bundle(self) -> Iterator[Any]:
        if self._total is None:
            return
        yield from map(GlobalWindows.windowed_value, self._send())
        if self._names:
            with self.runtime.progress.step():
                yield from map(GlobalWindows.windowed_value, self._checkpoint())
        tally, self._total, self._spill = self._total, None, None
        self._delegate.close()
        del self._scan  # It may hold a whole table to look rows up in.
        pa.default_memory_pool().release_unused()  # Or it would add to the peak of the next pass.
        if self.is_final:
            count("rows_read", tally.read)
            count("rows_rejected", tally.rejects.total())
            count("rows_dropped", tally.dropped)
            if self.output is None:
                tally.notices.log()
            yield TaggedOutput("tally", GlobalWindows.windowed_value(tally))

    def _begin(self, scan: Scan) -> None:
        self._scan, self._total = scan, Tally()
        self._waiting: list[TableChunk] = []  # For the worker process.
        self._chunks_together = 1
        may_send = self._checkpoints and not scan.runs_users_code
        self._delegate = Delegate(self.runtime.pool if may_send else None, self._twin)
        self._delegate.stop_unless_local(*(file.url for file in scan.input_files))
        self._delegate.stop_unless_local(*[self.output.folder] if self.output else [])

    def _scan_here(self, chunk: TableChunk) -> Iterator[Any]:
        self._names.append(None)  # Until the chunk is whole, since a failure may not end the bundle.
        with self._delegate.measuring():
            yield from self._noted(self._scan_chunk(chunk))
        self._names[-1] = chunk.name
        if self._checkpoints and time.monotonic() - self._started >= self.checkpoint_seconds:
            yield from self._checkpoint()

    def _scan_chunk(self, chunk: TableChunk) -> Iterator[Any]:
        progress, scan, place, self.chunk = self.runtime.progress, self._scan, place_of(chunk), chunk
        if scan.row_map:
            leave_random_to_users()

        def after_batch(rows: int) -> None:
            self.log.after_batch()
            self._rows += rows
            progress.advance(self.phase, rows)

        def after_piece(last: RowPlace | None) -> None:
            if last:
                self.log.after_batch(last)
            progress.check(place)

        def batches() -> Generator[Rows, None, None]:
            for rows in scan.rows(chunk, self.log.account, self.until, after_batch):
                yield rows
                progress.check(place)

        self.log.account.after_piece = after_piece
        self.show_columns(scan)
        self.log.input_rows = scan.origin.rows if scan.origin else None
        self.log.earlier = self._total or Tally()
        with closing(batches()) as scanned:
            yield from self.use(scanned, scan)
            self.log.after_chunk()
            self.put_reads_aside()
        del self.chunk

    def _trusts(self, kept: Iterator[_Finished], chunk: TableChunk, scan: Scan) -> bool:
        """One changed file voids the whole pass, since a map may have read it once for all its chunks."""
        reads = functools.reduce(Reads.merge, (each.tally.reads for each in kept), Reads())
        try:
            changed = first_changed(itertools.chain(reads.lines, *map(lines_in, reads.parts)))
        except (FileNotFoundError, ValueError):
            return False
        return changed is None and scan.is_repeatable(chunk)

    def _noted(self, made: Iterable[Any]) -> Iterator[Any]:
        """Each is pickled at once, since what comes after this step may change it."""
        for each in made:
            self._made += [dumps_by_value(each)] if self._checkpoints else []
            yield each

    def _checkpoint(self) -> Iterator[Any]:
        names, self._names = self._names, [None]
        yield from self._noted(self.finish())
        finished, stretches = self._sealed()
        if self._checkpoints:
            self._checkpoints.keep(names, finished, stretches)

    def _sealed(self) -> tuple[_Finished, list[Stretch]]:
        assert self._total is not None
        stretches = [part.stretch for _, part in self.log.account.reject_files]
        stretches += [self._spill.seal()] if isinstance(self._spill, SpillFile) else []
        finished = _Finished(self._made, self.log.account, self._rows)
        self._total.merge(finished.tally)
        self.start_bundle()
        return finished, stretches

    def _take_up(self, finished: _Finished) -> Iterator[Any]:
        assert self._total is not None
        self._total.merge(finished.tally)
        self.runtime.progress.advance(self.phase, finished.rows)
        return map(pickle.loads, finished.made)

    def _send(self) -> Iterator[Any]:
        """Has the worker process scan the waiting chunks. If it fails, they are scanned here."""
        progress, started = self.runtime.progress, time.monotonic()
        chunks, self._waiting = self._waiting, []
        if not (chunks and self._checkpoints):
            return
        first = min(map(place_of, chunks))
        with progress.step(first):
            if answer := self._delegate.call(lambda: progress.check(first), chunks):
                self._checkpoints.keep([chunk.name for chunk in chunks], *answer)
                yield from self._take_up(answer[0])
                is_quick = time.monotonic() - started < _SECONDS_TOGETHER
                self._chunks_together = 2 * len(chunks) if is_quick else len(chunks) // 2 + 1
                return
        for chunk in chunks:
            with progress.step(place_of(chunk)):
                progress.check(place_of(chunk))
                yield from self._scan_here(chunk)

    def _twin(self) -> Callable[[list[TableChunk]], Any]:
        """What a worker process calls: a copy of this that shares nothing, with a scratch file of its own."""
        assert self._checkpoints is not None
        pa.default_memory_pool().release_unused()  # This thread has no more use for its batches' memory.
        twin = copy.copy(self._unused)
        twin.runtime, twin._checkpoints, twin._scan, twin._total = Runtime(), None, self._scan, Tally()
        twin._spill = self._checkpoints.new_spill()
        return twin._scan_alone

    def _scan_alone(self, chunks: list[TableChunk]) -> tuple[_Finished, list[Stretch]]:
        self.start_bundle()
        for chunk in chunks:
            self._made += map(dumps_by_value, self._scan_chunk(chunk))
        self._made += map(dumps_by_value, self.finish())
        return self._sealed()
