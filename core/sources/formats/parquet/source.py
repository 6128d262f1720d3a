"""Parquet files, read by row group. The survey reads only the columns whose types the footer leaves open."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardwright.base.notices import Notices
from shardwright.schema.arrow_fields import described_columns
from shardwright.schema.conform.json_features import nesting_of
from shardwright.schema.infer.contents import Contents, Sign, contents_of, is_decided, without_values
from shardwright.schema.infer.profile import Profile
from shardwright.schema.model import Feature
from shardwright.sources.formats.batches import Annotations, in_slices, naming
from shardwright.sources.formats.calendars import calendar_keys
from shardwright.sources.formats.parquet.batches import read_batches
from shardwright.sources.formats.parquet.file import (
    Leaf,
    Leaves,
    ParquetFile,
    contents_by_footer,
    open_parquet,
)
from shardwright.sources.formats.parquet.int96 import check_int96, mend_int96
from shardwright.sources.model import Chunk, Reading, Source, SurveyedFile
from shardwright.steps.fitted.lineage import FOOTER_KEY
from shardwright.table.arrays import decoded, with_scalars
from shardwright.table.files import InputFile
from shardwright.table.logical import unpack_intervals
from shardwright.table.nested.flatten import flatten_batch
from shardwright.table.nested.names import json_column
from shardwright.table.pandas_index import PandasIndex
from shardwright.table.retyping import Batch
from shardwright.table.rows import Rows

BATCH_BYTES = 8 << 20
_BYTES_A_COLUMN = 16 << 10  # In wide tables, so that the work on each column outweighs its overhead.


class ParquetSource(Source):
    """A chunk's `start` and `end` count row groups. Until its survey, its `layout` has the leaves to see."""

    format = "parquet"

    def plan(self, file: InputFile, reading: Reading) -> list[Chunk]:
        with open_parquet(file) as parquet:
            footer, leaves = parquet.footer, parquet.leaves
            unknown = reading.refuse_unknown(file, parquet.unknown_types())
            groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
            counts = [group.num_rows for group in groups]
            # The footer's own count of rows is wrong in some files, so those of the row groups are used.
            if min(counts, default=0) < 0 or sum(counts) < footer.num_rows:
                raise parquet.damaged("its counts of rows disagree")
            filled = [group for group in groups if group.num_rows]
            inferred = _wanted(parquet, reading) if reading.infers else {}
            known = {i: contents_by_footer(parquet, filled, i, leaf) for i, leaf in inferred.items()}
            columns = {leaf.name: known.get(index) or leaf.type for index, leaf in enumerate(leaves)}
            pandas_index, labels, _ = _annotations(parquet, file, leaves, Notices())
            pandas_index.refuse_loss(file.url, reading.unwanted)
        profile = Profile.of_columns(file, columns).with_index(file, pandas_index)
        summary = SurveyedFile([], profile, features=labels, footer=(footer.metadata or {}).get(FOOTER_KEY))
        undecided = tuple(index for index, contents in known.items() if contents is None)
        first, *others = (
            Chunk(file, self.format, start, end, undecided, rows=sum(counts[start:end]), unknown=unknown)
            for start, end in _runs(list(map(_size_of, groups)), reading.chunk_bytes)
        )
        return [replace(first, summary=summary), *others]

    def survey(self, chunk: Chunk, reading: Reading) -> dict[str, Contents]:
        if not chunk.layout:
            return {}
        with open_parquet(chunk.file) as parquet:
            left = [parquet.leaves[index] for index in chunk.layout]
            found = {leaf.name: without_values(leaf.type) for leaf in left}
            for groups in _read_together(parquet, chunk, parquet.with_their_fields(left)):
                wanted = parquet.with_their_fields(left)
                for batch in read_batches(parquet, groups, wanted, _budget(wanted) // 4):
                    columns = _flattened(batch, left)
                    for leaf in left:
                        found[leaf.name] = found[leaf.name].merge(contents_of(columns[leaf.name]))
                    if not (left := [leaf for leaf in left if not is_decided(leaf.scalar, found[leaf.name])]):
                        return found
        return found

    def combine(self, surveys: Sequence[tuple[Chunk, Any]], reading: Reading) -> SurveyedFile:
        surveyed = super().combine(surveys, reading)
        seen = functools.reduce(Profile.merge, (Profile(found) for _, found in surveys)).contents
        contents = dict(surveyed.profile.contents)
        for name in contents.keys() & seen.keys():
            contents[name] = seen[name].with_sign(contents[name].signs & Sign.UNNAMED_INDEX)
        return replace(surveyed, profile=replace(surveyed.profile, contents=contents))

    def read(self, chunk: Chunk, reading: Reading, notices: Notices) -> Iterator[Rows]:
        row, nesting = chunk.first_row, nesting_of(reading.declared, reading.also)
        features = reading.declared.features if reading.declared else ()
        exact = {feature.source.casefold() for feature in features if feature.is_exact}
        with open_parquet(chunk.file) as parquet:
            leaves = _wanted(parquet, reading)
            annotations = _annotations(parquet, chunk.file, leaves.values(), notices)
            as_json = {i: leaf.name for i, leaf in leaves.items() if nesting.wants_json(leaf.name)}
            json_already = [name for i, name in as_json.items() if parquet.logical_type(i) == "JSON"]
            for groups in _read_together(parquet, chunk, leaves):
                int96 = {
                    leaf.name: check_int96(
                        parquet, groups, index, leaf.name, leaf.name.casefold() in exact, notices
                    )
                    for index, leaf in leaves.items()
                    if isinstance(leaf.scalar, pa.TimestampType)
                    and parquet.footer.schema.column(index).physical_type == "INT96"
                }
                for batch in read_batches(parquet, groups, leaves, _budget(leaves)):
                    columns = _mended(_flattened(batch, leaves.values()), leaves.values(), int96)
                    has_dictionaries = any(isinstance(each, pa.DictionaryArray) for each in columns.values())
                    rows = Rows(columns, np.arange(row, row := row + len(batch)), chunk.file)
                    for some in in_slices(rows, batch, nesting, _budget(leaves) * (1 + has_dictionaries)):
                        some.columns |= {json_column(name): some.columns[name] for name in json_already}
                        with naming(parquet.url):
                            yield annotations.applied(some, reading, notices, int96)
            if (done := row - chunk.first_row) != chunk.rows:
                raise parquet.damaged(f"{done:,} rows were found in place of {chunk.rows:,}")


def _annotations(
    parquet: ParquetFile, file: InputFile, leaves: Iterable[Leaf], notices: Notices
) -> Annotations:
    schema, footer, labels = parquet.arrow_schema, parquet.footer, tuple[Feature, ...]()
    if b"huggingface" in (schema.metadata or {}):
        described = described_columns(schema, {leaf.name: leaf.type for leaf in leaves}, notices)
        labels = tuple(feature for feature in described if feature.names)
    # The columns of a Delta or an Iceberg table are those that its log names.
    index = PandasIndex() if file.table else PandasIndex.of(schema.metadata, schema.names, footer.num_rows)
    return Annotations(index, labels, calendar_keys(footer.metadata))


def _wanted(parquet: ParquetFile, reading: Reading) -> Leaves:
    """The leaves of each top-level column of which the job uses any."""
    if reading.declared is None or reading.declared.infer_others:
        return dict(enumerate(parquet.leaves))
    names = {name.casefold() for name in (*reading.declared.sources, *reading.also)}
    wholes = tuple(f"{f.source.casefold()}/" for f in reading.declared.features if f.type == "json")
    return parquet.with_their_fields(
        leaf for leaf in parquet.leaves if (name := leaf.name.casefold()) in names or name.startswith(wholes)
    )


def _budget(leaves: Leaves) -> int:
    return max(BATCH_BYTES, len(leaves) * _BYTES_A_COLUMN)


def _read_together(parquet: ParquetFile, chunk: Chunk, leaves: Leaves) -> list[list[int]]:
    """Tiny row groups are joined, since every batch has an overhead."""
    sizes = [_size_of(parquet.footer.row_group(index)) for index in range(chunk.start, chunk.end)]
    # Arrow cannot do that for categories in a nested column.
    may_join = not any(leaf.has_categories for leaf in leaves.values())
    runs = _runs(sizes, BATCH_BYTES // 4 if may_join else 0)
    return [list(range(chunk.start + start, chunk.start + end)) for start, end in runs if start < end]


def _size_of(group: pq.RowGroupMetaData) -> int:
    """About what it takes in memory."""
    return int(max(group.total_byte_size, group.num_rows * group.num_columns * 8))


def _runs(sizes: Sequence[int], most: int) -> Iterator[tuple[int, int]]:
    """Neighbours joined as far as their sizes allow. There is always one run."""
    starts, total = [0], 0
    for index, size in enumerate(sizes):
        if total and total + size > most:
            starts.append(index)
            total = 0
        total += size
    return pairwise([*starts, len(sizes)])


def _flattened(batch: Batch, leaves: Iterable[Leaf]) -> dict[str, pa.Array]:
    columns, intervals = flatten_batch(batch), (leaf.name for leaf in leaves if leaf.is_interval)
    return columns | {name: with_scalars(columns[name], unpack_intervals) for name in intervals}


def _mended(
    columns: dict[str, pa.Array], leaves: Iterable[Leaf], int96: dict[str, dict[int, int]]
) -> dict[str, pa.Array]:
    columns |= {leaf.name: _as_bytes_unless_utf8(columns[leaf.name]) for leaf in leaves if leaf.is_text}
    return columns | {name: mend_int96(columns[name], right) for name, right in int96.items() if right}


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
