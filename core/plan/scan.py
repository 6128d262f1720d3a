"""A plan as workers get it: how to read a chunk, the stages that its rows go through, and holding them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from shardwright.base.pickling import ByValue
from shardwright.errors import Notices
from shardwright.runtime.scratch import AnySpill, in_loads_of
from shardwright.schema.model import Meaning, Schema
from shardwright.sources.model import Chunk, Reading
from shardwright.sources.survey import read_chunk
from shardwright.splits.options import SplitRule
from shardwright.steps.fitted.lineage import Lineage
from shardwright.steps.map.step import RowMap
from shardwright.steps.nodes import Operator
from shardwright.steps.splitting import Splitter, with_splits
from shardwright.steps.stage import Stage
from shardwright.table.files import InputFile
from shardwright.table.held import HeldChunk, Piece
from shardwright.table.rows import Account, Rows

if TYPE_CHECKING:
    from shardwright.plan.input_spec import Origin

AnyChunk = Chunk | HeldChunk | Rows


@dataclass(frozen=True)
class Scan(ByValue):
    nodes: tuple[tuple[Stage, ...], ...]  # The stages of each of the plan's nodes that is bound so far.
    notices: Notices = field(default_factory=Notices)
    columns: tuple[str, ...] = ()  # Those that the schema chose from.
    reading: Reading | None = None  # This and the origin are None where the rows come from no files.
    origin: Origin | None = None
    others: tuple[Origin, ...] = ()  # Of the tables in which its steps look rows up.
    meanings: Mapping[str, Meaning] = field(default_factory=dict)  # Of the text that is compared.
    done: int = 0  # How many nodes the rows of the chunks have been through.
    parts: int = 1  # Into how many the next shuffle cuts them.
    lineage: Lineage = field(default_factory=Lineage)  # Of the input.

    @property
    def stages(self) -> list[Stage]:
        return [stage for stages in self.nodes for stage in stages]

    @property
    def row_map(self) -> RowMap | None:
        """The job's map, unless its output is held already."""
        return next((stage.operator for stage in self.stages if isinstance(stage.operator, RowMap)), None)

    @property
    def runs_users_code(self) -> bool:
        return bool(self.row_map) or any(stage.step and stage.step.effects.is_own for stage in self.stages)

    @property
    def input_files(self) -> list[InputFile]:
        """The job's own, and then those of its other tables."""
        return [file for origin in (self.origin, *self.others) if origin for file in origin.files.all]

    @property
    def schema(self) -> Schema:
        return self.schema_before(len(self.nodes))

    @property
    def split_rule(self) -> SplitRule | None:
        """The one by which its rows get their splits, or got them in an earlier job."""
        splitters = (stage.operator for stage in self.stages if isinstance(stage.operator, Splitter))
        own = next((SplitRule.of(each.options.recipe()) for each in splitters), None)
        return own or self.lineage.split_rule

    def before_commit(self) -> None:
        """Makes sure that the inputs are as they were, and pins what later days must follow."""
        origins = [each for each in (*self.others, self.origin) if each]
        for origin in origins:
            origin.listing.check_still(origin.files.all)
        is_trial = self.origin and self.origin.listing.options.limit
        for origin in origins:
            if origin.pins and not is_trial:
                origin.pins.save(self.split_rule if origin is self.origin else None, origin.decimal_mark)

    def schema_before(self, at: int) -> Schema:
        return next(stages[-1].schema for stages in reversed(self.nodes[:at]) if stages)

    def outline(self) -> str:
        """What a job's options do not say of its scan: a schema may be pinned, and files may change."""
        files = self.origin.files.all if self.origin else ()
        chunk_bytes = self.reading and self.reading.chunk_bytes
        return ascii(([stage.schema for stage in self.stages], files, chunk_bytes, self.parts))

    @property
    def kept_columns(self) -> frozenset[str] | None:
        """The input's columns whose cells reach the output as they are. It is None where all do."""
        typed = [stage.schema for stage in self.stages if stage.is_typing]
        stored = {(feature.name, feature.type) for feature in self.schema.features}
        features = [f for schema in typed for f in schema.features if (f.name, f.type) in stored]
        kept = {name.casefold() for feature in features for name in (feature.name, *feature.sources)}
        before_map = self.origin.map_input.sources if self.origin and self.origin.map_input else ()
        names = {*self.columns, *before_map, *(f.name for schema in typed for f in schema.features)}
        return None if kept.issuperset(map(str.casefold, names)) else frozenset(kept)

    def with_operators(self, at: int, operators: Mapping[int, Operator], **changes: Any) -> Scan:
        """For some stages of one node, by their places in it, once its pass has run."""
        stages = list(self.nodes[at])
        for place, operator in operators.items():
            stages[place] = replace(stages[place], operator=operator)
        return replace(self, nodes=(*self.nodes[:at], tuple(stages), *self.nodes[at + 1 :]), **changes)

    def rows(
        self,
        chunk: AnyChunk,
        account: Account,
        until: int | None = None,
        after_batch: Callable[[int], None] = lambda count: None,
    ) -> Iterator[Rows]:
        """The rows that come out of the nodes before `until`. The account gets all the others."""
        stages = [stage for stages in self.nodes[self.done : until] for stage in stages]
        for rows in self._read(chunk, account.notices):
            count = rows.input_rows
            if not self.done:
                account.read += count
            elif rows.dropped and (number := self.nodes[self.done][-1].number) is not None:
                account.steps[number]["rows_in"] += rows.dropped  # The regrouper thinned them out early.
            rows = account.absorb(rows)
            if len(rows):
                yield from _through(stages, rows, account)
            after_batch(count)

    def is_repeatable(self, chunk: AnyChunk) -> bool:
        """False where its rows have yet to go through a map that is seen to depend on more than its row."""
        if self.done or not self.row_map:
            return True
        before_map = replace(self, nodes=(self.nodes[0][:-1],))
        rows = next(before_map.rows(chunk, Account()), None)
        return rows is not None and self.row_map.is_repeatable(rows)

    def _read(self, chunk: AnyChunk, notices: Notices) -> Iterator[Rows]:
        if not isinstance(chunk, Chunk):
            for rows in chunk.batches() if isinstance(chunk, HeldChunk) else [chunk]:
                rows.origins = self.origin.files.all if self.origin and rows.file is None else ()
                yield rows
            return
        assert self.reading is not None
        for rows in read_chunk(chunk, self.reading, notices):
            rows.file_rows = chunk.file_rows
            if chunk.file.split:
                rows = with_splits(rows, np.zeros(len(rows), np.int64), [chunk.file.split])
            yield rows


def _through(stages: Sequence[Stage], rows: Rows, account: Account) -> Iterator[Rows]:
    if not stages:
        yield rows
        return
    for made in stages[0].run(rows, account):
        yield from _through(stages[1:], made, account)


HELD_CHUNK_BYTES = 16 << 20

Spill = Callable[[], AnySpill | None]  # It gives None where rows must travel through the runner.


def held(
    batches: Iterable[Rows], source: object, reading: Reading | None, spill: Spill
) -> Iterator[HeldChunk]:
    """The batches that were made of one chunk, which is their `source`."""
    text = _SourceText(source, reading) if isinstance(source, Chunk) and reading else None
    pieces = (Piece.of(replace(rows, raw=text) if rows.raw and text else rows, spill()) for rows in batches)
    return (HeldChunk(tuple(load), is_one_batch=False) for load in in_loads_of(HELD_CHUNK_BYTES, pieces))


def held_in_slices(batches: Iterable[Rows], size: int, spill: Spill) -> Iterator[HeldChunk]:
    """Each slice has the text of its rows, since reading a whole chunk again for so few would cost more."""
    for batch in batches:
        for start in range(0, len(batch), size):
            rows = batch.take(slice(start, start + size))
            rows.raw = batch.raw and {n: batch.raw(n) for n in rows.numbers.tolist()}.__getitem__
            yield HeldChunk((Piece.of(rows, spill()),))


class _SourceText:
    """Gives the text of a held row by reading its chunk again. Only a bad row is ever asked for."""

    def __init__(self, chunk: Chunk, reading: Reading) -> None:
        self._chunk, self._reading = chunk, reading
        self._batches: Iterator[Rows] = iter(())
        self._batch: Rows | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _SourceText, (self._chunk, self._reading)

    def __call__(self, number: int) -> str:
        if self._batch is None or number < self._batch.numbers[0]:
            self._batches = filter(len, read_chunk(self._chunk, self._reading, Notices()))
            self._batch = next(self._batches)
        while number > self._batch.numbers[-1]:
            self._batch = next(self._batches)
        assert self._batch.raw is not None
        return self._batch.raw(number)
