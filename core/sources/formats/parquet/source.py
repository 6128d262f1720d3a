"""Parquet files, read by row group. The survey reads only the columns whose types the footer leaves open."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardwright.base.notices import Notices
from shardwright.errors import DataError
from shardwright.schema.arrow_fields import described_columns, with_class_names
from shardwright.schema.conform.json_features import nesting_of
from shardwright.schema.infer.contents import (
    Contents,
    Sign,
    contents_of,
    is_decided,
    without_values,
)
from shardwright.schema.infer.profile import Profile
from shardwright.schema.model import Feature
from shardwright.sources.formats.calendars import calendar_keys, in_gregorian
from shardwright.sources.formats.parquet.batches import read_batches
from shardwright.sources.formats.parquet.file import ParquetFile, open_parquet
from shardwright.sources.formats.parquet.int96 import check_int96, mend_int96
from shardwright.sources.formats.parquet.leaves import (
    Leaf,
    Leaves,
    contents_by_footer,
    leaves_of,
    logical_type,
    unknown_types_of,
    with_their_fields,
)
from shardwright.sources.model import Chunk, Reading, Source, SurveyedFile
from shardwright.steps.fitted.lineage import FOOTER_KEY
from shardwright.table.arrays import decoded, with_scalars
from shardwright.table.files import InputFile
from shardwright.table.intervals import unpack_intervals
from shardwright.table.nested.flatten import flatten_batch
from shardwright.table.nested.names import json_column
from shardwright.table.nested.nesting import Nesting
from shardwright.table.pandas_index import PandasIndex
from shardwright.table.rows import Rows
from shardwright.table.sizes import even_slices

BATCH_BYTES = 8 << 20
_BYTES_A_COLUMN = 16 << 10  # In wide tables, so that the work on each column outweighs its overhead.


@dataclasses.dataclass(frozen=True)
class _Undecided:
    """The leaves whose values the survey must see."""

    indices: tuple[int, ...]


class ParquetSource(Source):
    """A chunk's `start` and `end` count row groups."""

    def plan(self, file: InputFile, reading: Reading) -> list[Chunk]:
        with open_parquet(file) as parquet:
            footer, leaves = parquet.footer, leaves_of(parquet)
            unknown = reading.refuse_unknown(file, unknown_types_of(parquet, leaves))
            groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
            counts = [group.num_rows for group in groups]
            # The footer's own count of rows is wrong in some files, so those of the row groups are used.
            if min(counts, default=0) < 0 or sum(counts) < footer.num_rows:
                raise parquet.damaged("its counts of rows disagree")
            sizes = list(map(_size_of, groups))
            filled = [group for group in groups if group.num_rows]
            inferred = _wanted(leaves, reading) if reading.infers else {}
            known = {i: contents_by_footer(parquet, filled, i, leaf) for i, leaf in inferred.items()}
            columns = {leaf.name: known.get(index) or leaf.type for index, leaf in enumerate(leaves)}
            pandas_index = _index_of(parquet)
            pandas_index.refuse_loss(file.url, reading.unwanted)
            profile = Profile.of_columns(file, columns).with_index(file, pandas_index)
            labels = _labels(parquet, leaves, Notices())
            lineage = (footer.metadata or {}).get(FOOTER_KEY)
        undecided = tuple(index for index, contents in known.items() if contents is None)
        return [
            Chunk(
                *(file, "parquet", run.start, run.stop, _Undecided(undecided) if undecided else None),
                rows=sum(counts[run.start : run.stop]),
                profile=None if run.start else profile,
                features=() if run.start else labels,
                footer=None if run.start else lineage,
                unknown=unknown,
            )
            for run in _runs(sizes, reading.chunk_bytes)
        ]

    def survey(self, chunk: Chunk, reading: Reading) -> dict[str, Contents] | None:
        if not isinstance(chunk.layout, _Undecided):
            return None
        with open_parquet(chunk.file) as parquet:
            leaves = leaves_of(parquet)
            left = [leaves[index] for index in chunk.layout.indices]
            found = {leaf.name: without_values(leaf.type) for leaf in left}
            for groups in _read_together(parquet, chunk, with_their_fields(leaves, left)):
                wanted = with_their_fields(leaves, left)
                for batch in read_batches(parquet, groups, wanted, _budget(wanted) // 4):
                    columns = _with_intervals(flatten_batch(batch), left)
                    for leaf in left:
                        found[leaf.name] = found[leaf.name].merge(contents_of(columns[leaf.name]))
                    if not (left := [leaf for leaf in left if not is_decided(leaf.scalar, found[leaf.name])]):
                        return found
        return found

    def combine(self, surveys: Sequence[tuple[Chunk, Any]], reading: Reading) -> SurveyedFile:
        surveyed = super().combine(surveys, reading)
        seen = Profile()
        for _, found in surveys:
            seen = seen.merge(Profile(found or {}))
        contents = dict(surveyed.profile.contents)
        for name in contents.keys() & seen.contents.keys():
            contents[name] = seen.contents[name].with_sign(contents[name].signs & Sign.UNNAMED_INDEX)
        surveyed.profile = dataclasses.replace(surveyed.profile, contents=contents)
        return surveyed

    def read(self, chunk: Chunk, reading: Reading, notices: Notices) -> Iterator[Rows]:
        done = 0
        with open_parquet(chunk.file) as parquet:
            leaves, nesting = _wanted(leaves_of(parquet), reading), nesting_of(reading.declared, reading.also)
            index = _index_of(parquet)
            exact = {f.source for f in reading.declared.features if f.is_exact} if reading.declared else set()
            labels = _labels(parquet, leaves.values(), notices)
            before = (
                sum(parquet.footer.row_group(i).num_rows for i in range(chunk.start)) if index.name else 0
            )
            for groups in _read_together(parquet, chunk, leaves):
                for count, columns in _read_groups(parquet, groups, leaves, nesting, exact, notices):
                    numbers = np.arange(chunk.first_row + done, chunk.first_row + done + count)
                    columns = with_class_names(columns, labels, reading.declared, notices)
                    yield Rows(columns | index.columns(before + done, count), numbers, chunk.file)
                    done += count
            if done != chunk.rows:
                raise parquet.damaged(f"{done:,} rows were found in place of {chunk.rows:,}")


def _index_of(parquet: ParquetFile) -> PandasIndex:
    schema, footer = parquet.arrow_schema, parquet.footer
    metadata = None if parquet.is_of_a_table else schema.metadata  # Then its log names the columns.
    return PandasIndex.of(metadata, schema.names, footer.num_rows)


def _labels(parquet: ParquetFile, leaves: Iterable[Leaf], notices: Notices) -> tuple[Feature, ...]:
    if b"huggingface" not in (parquet.arrow_schema.metadata or {}):
        return ()
    described = described_columns(parquet.arrow_schema, {leaf.name: leaf.type for leaf in leaves}, notices)
    return tuple(feature for feature in described if feature.names)


def _wanted(leaves: Sequence[Leaf], reading: Reading) -> Leaves:
    """The leaves of each top-level column of which the job uses any."""
    if reading.declared is None or reading.declared.infer_others:
        return dict(enumerate(leaves))
    names = {name.casefold() for name in (*reading.declared.sources, *reading.also)}
    wholes = tuple(f"{f.source.casefold()}/" for f in reading.declared.features if f.type == "json")
    used = [leaf for leaf in leaves if (name := leaf.name.casefold()) in names or name.startswith(wholes)]
    return with_their_fields(leaves, used)


def _budget(leaves: Leaves) -> int:
    return max(BATCH_BYTES, len(leaves) * _BYTES_A_COLUMN)


def _read_together(parquet: ParquetFile, chunk: Chunk, leaves: Leaves) -> list[list[int]]:
    """Tiny row groups are joined, since every batch has an overhead."""
    sizes = [_size_of(parquet.footer.row_group(index)) for index in range(chunk.start, chunk.end)]
    # Arrow cannot do that for categories in a nested column.
    may_join = not any(leaf.has_categories for leaf in leaves.values())
    return [[chunk.start + i for i in run] for run in _runs(sizes, BATCH_BYTES // 4 if may_join else 0)]


def _size_of(group: pq.RowGroupMetaData) -> int:
    """About what it takes in memory."""
    return int(max(group.total_byte_size, group.num_rows * group.num_columns * 8))


def _runs(sizes: Sequence[int], most: int) -> list[range]:
    """Neighbours joined as far as their sizes allow. There is always one run."""
    starts, total = [0], 0
    for index, size in enumerate(sizes):
        if total and total + size > most:
            starts.append(index)
            total = 0
        total += size
    return list(map(range, starts, [*starts[1:], len(sizes)]))


def _read_groups(
    parquet: ParquetFile,
    groups: list[int],
    leaves: Leaves,
    nesting: Nesting,
    exact: set[str],
    notices: Notices,
) -> Iterator[tuple[int, dict[str, pa.Array]]]:
    """Batches, each as its length and its columns."""
    rows = sum(parquet.footer.row_group(index).num_rows for index in groups)
    if not leaves or not rows:
        for start in range(0, rows, 1 << 16):
            yield min(1 << 16, rows - start), {}
        return
    first, calendar = parquet.footer.row_group(groups[0]), calendar_keys(parquet.footer.metadata)
    int96 = {
        leaf.name: check_int96(parquet, groups, index, leaf.name, leaf.name in exact, notices)
        for index, leaf in leaves.items()
        if isinstance(leaf.scalar, pa.TimestampType) and first.column(index).physical_type == "INT96"
    }
    # A column of the logical type JSON is JSON text already.
    texts = [
        leaf.name
        for i, leaf in leaves.items()
        if nesting.wants_json(leaf.name) and logical_type(parquet, i) == "JSON"
    ]
    for batch in read_batches(parquet, groups, leaves, _budget(leaves)):
        columns = _with_intervals(flatten_batch(batch), leaves.values())
        for leaf in leaves.values():
            if leaf.is_text:
                columns[leaf.name] = _as_bytes_unless_utf8(columns[leaf.name])
            elif mended := int96.get(leaf.name):
                columns[leaf.name] = mend_int96(columns[leaf.name], mended)
        try:
            columns = in_gregorian(columns, calendar, int96)
        except DataError as error:
            raise DataError(f"{parquet.url}: {error}") from None
        has_dictionaries = any(isinstance(column, pa.DictionaryArray) for column in columns.values())
        slices = even_slices(columns.values(), len(batch), _budget(leaves) * (2 if has_dictionaries else 1))
        for run in slices:
            part = columns if len(slices) == 1 else {n: c[run.start : run.stop] for n, c in columns.items()}
            if nesting.as_json:
                part = flatten_batch(batch[run.start : run.stop], nesting) | part
                part |= {json_column(name): part[name] for name in texts}
            yield len(run), part


def _with_intervals(columns: dict[str, pa.Array], leaves: Iterable[Leaf]) -> dict[str, pa.Array]:
    names = (leaf.name for leaf in leaves if leaf.is_interval)
    return columns | {name: with_scalars(columns[name], unpack_intervals) for name in names}


def _as_bytes_unless_utf8(column: pa.Array) -> pa.Array:
    """Arrow does not check text as it reads. As bytes, a bad value is found when it is conformed."""
    values = column
    while not isinstance(values, pa.StringArray | pa.LargeStringArray):
        values = values.dictionary if isinstance(values, pa.DictionaryArray) else values.values
    data = values.buffers()[2]
    if not data or (
        data.to_pybytes().isascii() if len(data) < 1 << 16 else np.frombuffer(data, np.uint8).max() < 0x80
    ):
        return column
    try:
        values.validate(full=True)
    except pa.ArrowInvalid:
        return with_scalars(column, lambda text: decoded(text).cast(pa.large_binary()))
    return column
