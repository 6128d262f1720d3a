"""Writing a table as a dataset: the last pass makes sorted blocks of records, and those become shards."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Unpack

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.pvalue import AsList, AsSingleton
from apache_beam.transforms.window import GlobalWindows

from shardwright import storage
from shardwright.base.arguments import WriteArguments
from shardwright.base.options import naming_arguments, with_option_docs
from shardwright.base.vectors import Integers, Keys
from shardwright.commit.destination import FolderState, refuse_to_overwrite
from shardwright.commit.publish import StagedDataset, commit
from shardwright.errors import DataError, UsageError, log_notice
from shardwright.example.encode import Encoder, RecordFramer, framed_sizes, hashes_of
from shardwright.plan.plan import is_worth_holding, plan_of
from shardwright.plan.scan import Scan
from shardwright.plan.tables import Tables
from shardwright.records.frames import Records
from shardwright.runtime.pool import Delegate
from shardwright.runtime.runtime import WRITING, Runtime
from shardwright.runtime.scratch import in_loads_of, read_together
from shardwright.schema.conform.stored import stored_columns, without_overflows
from shardwright.schema.model import Schema
from shardwright.shuffle.blocks import (
    RUN_BYTES,
    Block,
    KeyHistogram,
    Merger,
    Run,
    Sorter,
    blocks_of,
    carrying,
    keys_by_place,
)
from shardwright.sources.options import Location
from shardwright.steps.nodes import recipe_of
from shardwright.steps.splitting import by_hash, check_split_count
from shardwright.storage.lock import new_owner
from shardwright.table.rows import Rows
from shardwright.transforms.stages.passes import Tallies, run_passes
from shardwright.transforms.stages.plumbing import ARGUMENTS, Setting, SpillingFn, count, in_step, runtime_for
from shardwright.transforms.stages.scanning import ScanFn
from shardwright.transforms.stages.sharing import merging, share_locally, spreading
from shardwright.transforms.table import Outline, Table, outline_of
from shardwright.writing.metadata import stage_metadata
from shardwright.writing.options import OTHERS, WriteOptions
from shardwright.writing.shards import Output, ShardPlan, ShardWriter, StagedShard, plan_shards, stage_shard
from shardwright.writing.tally import Tally

# With more shards than this, a run's share of one shard is so small that two rounds cost less than one.
MOST_SHARDS_IN_ONE_ROUND = 1024
# Sharing keeps the address of every block in memory, and many shards come out even without it.
_MOST_SHARDS_SHARED = 256
_TINY_ROWS, _TINY_BYTES = 1024, 256 << 10
_JOINED_BYTES, _MOST_JOINED = 2 << 20, 256
# Wider rows may be sparse, and the encoder skips a column only if a whole batch lacks it.
_MOST_COLUMNS = 512

SplitBlock = tuple[str, Block]
Key = tuple[str, int]  # A split, and a range of its keys.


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

    @naming_arguments(ARGUMENTS)
    def expand(self, given: Any) -> beam.PCollection:
        from shardwright.transforms.elements import table_of_examples  # Late, since no whole job needs them.

        is_examples = isinstance(given, beam.PCollection)
        outline = Outline(runtime_for(given.pipeline)) if is_examples else outline_of(given, "WriteDataset")
        tables = outline.other_tables(self._folder)
        output = self._claim(outline, tables)
        table = table_of_examples(given, outline, output) if is_examples else given
        return StoreTable(output, tables).expand(table) | "Log notices" >> beam.Map(_with_notices_logged)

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
        return _store(table, tallies, output, outline.runtime, shards)


def _shown(folder: str, options: WriteOptions) -> dict[str, str]:
    return {"output": folder, **{name: str(value) for name, value in options.recipe().items()}}


class Placed(NamedTuple):
    columns: dict[str, pa.Array]
    splits: Integers  # Negative for a row that is to be assigned by its content.
    keys: Keys | None  # None for rows that are to be shuffled by their content.


class Joiner:
    """Joins tiny batches, since encoding has a fixed cost for each column of a batch."""

    def __init__(self) -> None:
        self._held: list[Placed] = []
        self._kind: object = None
        self._size = 0

    def add(self, batch: Placed) -> Iterator[Placed]:
        """Gives the batches that are ready, in any order."""
        columns = batch.columns.values()
        if len(batch.splits) > _TINY_ROWS or len(columns) > _MOST_COLUMNS:
            yield batch
            return
        size = sum([column.get_total_buffer_size() for column in columns])
        if size > _TINY_BYTES or pa.DictionaryArray in map(type, columns):
            yield batch
            return
        kind = (list(batch.columns), [column.type for column in columns], batch.keys is None)
        if kind != self._kind or self._size > _JOINED_BYTES or len(self._held) == _MOST_JOINED:
            yield from self.flush()
        self._held.append(batch)
        self._kind, self._size = kind, self._size + size

    def flush(self) -> Iterator[Placed]:
        held, self._held, self._size = self._held, [], 0
        if held:
            columns = {name: pa.concat_arrays([b.columns[name] for b in held]) for name in held[0].columns}
            keys = [batch.keys for batch in held if batch.keys is not None]
            splits = np.concatenate([batch.splits for batch in held])
            yield Placed(columns, splits, np.concatenate(keys) if keys else None)


class _EncodeFn(ScanFn):
    """Typed rows in, sorted blocks and a tally out. A row that has no split yet gets one by its content."""

    output: Output
    _sorter: Sorter | None = None  # Its buffer serves all the checkpoints of a bundle.

    def start_bundle(self) -> None:
        super().start_bundle()
        self._joiner = Joiner()
        self._splits = list(self.output.options.split or ())  # A row has its split's place among these.

    def use(self, batches: Iterator[Rows], scan: Scan) -> Iterator[SplitBlock]:
        self._schema, options = scan.schema, self.output.options
        has_steps = any(stage.step for stage in scan.stages)
        may_wait = not scan.runs_users_code  # That may fill the buffers that it has handed over again.
        for rows in batches:
            if has_steps:
                rows = self.log.account.absorb(without_overflows(rows, scan.schema))
            splits = np.full(len(rows), -1) if rows.splits is None else self._places_of(rows.splits)
            placed = Placed(rows.columns, splits, keys_by_place(rows, options.seed, options.shuffle))
            for batch in self._joiner.add(placed) if may_wait else [placed]:
                yield from self._encode(batch)

    def finish(self) -> Iterator[SplitBlock]:
        for batch in self._joiner.flush():
            yield from self._encode(batch)
        if self._sorter:
            yield from self._pack(self._sorter.flush())

    def finish_bundle(self) -> Iterator[Any]:
        yield from super().finish_bundle()
        self._sorter = None

    def _places_of(self, splits: pa.DictionaryArray) -> Integers:
        given = splits.dictionary.to_pylist()
        self._splits = list(dict.fromkeys([*self._splits, *given]))
        check_split_count(len(self._splits))
        indices: Integers = splits.indices.fill_null(-1).to_numpy()
        return np.array([*map(self._splits.index, given), -1], np.int64)[indices]

    def _encode(self, batch: Placed) -> Iterator[SplitBlock]:
        options, tally = self.output.options, self.log.account
        columns = stored_columns(batch.columns, self._schema, tally.notices)
        tally.missing.update({key: gaps for key, column in columns.items() if (gaps := column.null_count)})

        def label(records: Records, which: slice) -> tuple[Integers, Keys]:
            splits = batch.splits[which]
            if (splits < 0).any():
                splits = np.where(splits < 0, by_hash(records.crcs(), options), splits)
            return splits, hashes_of(records, options.seed) if batch.keys is None else batch.keys[which]

        # Keys made of the content need whole frames, which the compact form lacks.
        encoder = Encoder(columns, len(batch.splits), compact=batch.keys is not None)
        self._sorter = self._sorter or Sorter()
        return self._pack(self._sorter.add(encoder, label))

    def _pack(self, runs: Iterator[Run]) -> Iterator[SplitBlock]:
        for number, sorted_keys, records in runs:
            split = self._splits[number]
            self.log.account.add_records(split, KeyHistogram.of(sorted_keys, framed_sizes(records)))
            for block in blocks_of(sorted_keys, records, self.spill()):
                yield split, block


def _store(table: Table, tallies: Tallies, target: Output, runtime: Runtime, expected_shards: int) -> Any:
    """Gives the folder, once it is committed. The `tallies` are those of the earlier passes."""
    setting, scan = Setting(runtime, target), AsSingleton(table.scan)
    encoded = _EncodeFn(setting).over(table, "Encode and sort")
    counted = [*tallies, encoded.tally] | beam.Flatten() if tallies else encoded.tally
    blocks, tally = encoded.main, counted | "Add up" >> merging(Tally)
    plan = AsSingleton(tally | "Plan shards" >> beam.Map(in_step(runtime, _planned), scan, target, runtime))
    if expected_shards > MOST_SHARDS_IN_ONE_ROUND:
        blocks = (
            blocks
            | "Cut into ranges" >> beam.FlatMap(in_step(runtime, _cut), plan, True)
            | "Shuffle ranges" >> beam.GroupByKey()
            | "Sort ranges" >> beam.ParDo(_SortRangeFn(setting))
        )
    groups = (
        blocks
        | "Cut into shards" >> beam.FlatMap(in_step(runtime, _cut), plan, False)
        | "Shuffle" >> beam.GroupByKey()
    )
    if runtime.is_local and 1 < expected_shards <= _MOST_SHARDS_SHARED:
        lists = groups | "List blocks" >> beam.MapTuple(lambda key, blocks: (key, list(blocks)))
        groups = share_locally(runtime, lists, "Share shards", lambda pair: -sum(b.nbytes for b in pair[1]))
    shards = groups | "Write shards" >> beam.ParDo(_WriteShardFn(setting), plan, scan)
    describing = beam.Map(in_step(runtime, _described), scan, plan, AsList(shards), target)
    staged = tally | "Stage metadata" >> describing
    if not runtime.is_local:  # So that a commit that is retried publishes the same attempt.
        staged |= "Checkpoint" >> spreading(lambda _: 0)
    committing = beam.Map(in_step(runtime, _committed), scan, target, runtime)
    return staged | "Commit" >> committing.with_output_types(str)


def _planned(tally: Tally, scan: Scan, target: Output, runtime: Runtime) -> ShardPlan:
    runtime.progress.expect(WRITING, tally.counts().written)
    return plan_shards(target, scan, tally)


def _cut(element: SplitBlock, plan: ShardPlan, is_coarse: bool) -> list[tuple[Key, Block]]:
    split, block = element
    cuts = plan[split].coarse_cuts() if is_coarse else plan[split].cuts
    return [((split, number), part) for number, part in block.cut(cuts)]


def _described(
    tally: Tally, scan: Scan, plan: ShardPlan, shards: list[StagedShard], target: Output
) -> StagedDataset:
    options, urls = target.options, dict[str, list[str]]()
    if options.max_drift and target.last_good:
        from shardwright.report.drift import Shards, check_drift

        for shard in sorted(shards, key=lambda shard: (shard.split, shard.number)):
            urls.setdefault(shard.split, []).append(shard.file.url)
        today = Shards(scan.schema, urls, options.gzip, options.shuffle)
        check_drift(today, target.last_good, options.max_drift, options.max_drift.get(OTHERS))
    return stage_metadata(target, scan, tally, plan, shards)


def _committed(staged: StagedDataset, scan: Scan, target: Output, runtime: Runtime) -> str:
    if not all(each.is_whole for each in runtime.passes):
        raise DataError("This run has other chunks than the one that it resumed. Run it again.")
    runtime.release(target.run)
    scan.before_commit()
    runtime.progress.commit(lambda: commit(target, staged))
    return target.folder


class _MergingFn(SpillingFn):
    output: Output

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._merger = Merger()

    def finish_bundle(self) -> Any:
        self._merger = Merger()  # Frees the buffer.

    def _at_hand(self, blocks: Iterable[Block]) -> Iterable[Block]:
        return read_together(carrying, blocks) if self.runtime.stages_rows else blocks


class _SortRangeFn(_MergingFn):
    def process(self, group: tuple[Key, Iterable[Block]]) -> Iterator[tuple[str, Block]]:
        (split, _), blocks = group
        with self.runtime.progress.step():
            for load in in_loads_of(RUN_BYTES, self._at_hand(blocks)):
                self.runtime.progress.check()
                yield from ((split, block) for block in blocks_of(*self._merger.merge(load), self.spill()))


class _WriteShardFn(_MergingFn):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._checkpoints = self.runtime.next_pass("shard")

    def start_bundle(self) -> None:
        super().start_bundle()
        self._writer = ShardWriter(self.output, self._checkpoints)
        self._delegate = Delegate(self.runtime.pool if self._checkpoints else None, self._twin)
        self._delegate.stop_unless_local(self.output.folder)

    def process(self, group: tuple[Key, Iterable[Block]], plan: ShardPlan, scan: Scan) -> Iterator[Any]:
        (split, number), blocks = group
        place, progress = (split, number, plan[split].shards), self.runtime.progress
        with progress.step():
            shard = self._writer.find(*place)
            if not shard and self._delegate.is_ready():
                shard = self._delegate.call(progress.check, place, blocks := list(blocks), scan.schema)
                shard = shard and self._writer.keep(shard, place[2])
            if shard:
                progress.advance(WRITING, shard.stored.records)
            durable = [shard] if shard else self._writer.write(*place, self._pieces(blocks, scan.schema))
        return map(_counted, durable)

    def finish_bundle(self) -> Iterator[Any]:
        super().finish_bundle()
        self._delegate.close()
        with self.runtime.progress.step():
            durable = self._writer.finish()
        del self._writer  # Ends its thread.
        return map(GlobalWindows.windowed_value, map(_counted, durable))

    def _pieces(self, blocks: Iterable[Block], schema: Schema) -> Iterator[Records]:
        framer = RecordFramer(schema)
        for run in self._merger.merge_all(self._at_hand(blocks)):
            for piece in framer.pieces(run):
                self.runtime.progress.check()
                yield piece
                self.runtime.progress.advance(WRITING, len(piece))

    def _twin(self) -> Callable[..., StagedShard]:
        """What a worker process calls."""
        return _WriteShardFn(Setting(Runtime(), self.output))._write_alone

    def _write_alone(self, place: tuple[str, int, int], blocks: list[Block], schema: Schema) -> StagedShard:
        with stage_shard(self.output, *place, self._pieces(blocks, schema)) as shard:
            return shard


def _counted(shard: StagedShard) -> StagedShard:
    count("rows_written", shard.stored.records)
    count("bytes_written", shard.file.file.bytes)
    return shard
