"""Parquet files, read by row group. The survey reads only the columns whose types the footer leaves open."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardwright.base.notices import Notices
from shardwright.base.vectors import Integers
from shardwright.schema.arrow_fields import described_columns
from shardwright.schema.conform.casts import lose_nanoseconds
from shardwright.schema.conform.rows import nesting_of
from shardwright.schema.infer.profile import Profile, contents_of, is_decided, without_values
from shardwright.schema.model import Feature, Schema
from shardwright.sources.formats.batches import BATCH_BYTES, Annotations, in_slices, naming, runs_within
from shardwright.sources.formats.calendars import calendar_keys
from shardwright.sources.formats.parquet.batches import read_batches
from shardwright.sources.formats.parquet.file import Leaf, ParquetFile, contents_by_footer, open_parquet
from shardwright.sources.model import Chunk, Reading, Source, SurveyedFile
from shardwright.steps.fitted.lineage import FOOTER_KEY
from shardwright.table.arrays import LIST_TYPES, Batch, decoded, kind_of, present, values_of, with_scalars
from shardwright.table.files import InputFile
from shardwright.table.logical import PandasIndex, unpack_intervals
from shardwright.table.nested.flatten import flatten_batch
from shardwright.table.nested.names import json_column, paths_to
from shardwright.table.rows import Rows

_BYTES_A_COLUMN = 16 << 10  # In wide tables, so that the work on each column outweighs its overhead.
_DAY = 86_400
_YEAR_2262 = 2**63 // 1000
_YEAR_10000 = 253_402_300_800 * 10**6


class ParquetSource(Source):
    """A chunk's `start` and `end` count row groups. Until its survey, its `layout` has the leaves to see."""

    format = "parquet"

    def plan(self, file: InputFile, reading: Reading) -> list[Chunk]:
        with open_parquet(file) as parquet:
            unknown = reading.refuse_unknown(file, parquet.unknown_types())
            groups, undecided = parquet.checked_groups(), []
            filled = [group for group in groups if group.num_rows]
            columns = {leaf.name: leaf.type for leaf in parquet.leaves}
            for leaf in _wanted(parquet, reading) if reading.infers else ():
                known = contents_by_footer(parquet, filled, leaf)
                columns[leaf.name] = known or without_values(leaf.type)
                undecided += [] if known else [leaf.number]
            pandas_index, labels, _ = _annotations(parquet, file, parquet.leaves, Notices())
            pandas_index.refuse_loss(file.url, reading.unwanted)
        profile = Profile.of_columns(file, columns).with_index(file, pandas_index)
        lineage = (parquet.footer.metadata or {}).get(FOOTER_KEY)
        summary = SurveyedFile([], profile, features=labels, footer=lineage)
        counts = [group.num_rows for group in groups]
        first, *others = (
            Chunk(file, self.format, start, end, (*undecided,), rows=sum(counts[start:end]), unknown=unknown)
            for start, end in runs_within(reading.chunk_bytes, list(map(_size_of, groups)))
        )
        return [replace(first, summary=summary), *others]

    def survey(self, chunk: Chunk, reading: Reading) -> Profile:
        if not chunk.layout:
            return Profile()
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
                        return Profile(found)
        return Profile(found)

    def combine(self, surveys: Sequence[tuple[Chunk, Any]], reading: Reading) -> SurveyedFile:
        surveyed = super().combine(surveys, reading)
        seen = reduce(Profile.merge, (found for _, found in surveys))
        return replace(surveyed, profile=surveyed.profile.merge(seen))

    def read(self, chunk: Chunk, reading: Reading, notices: Notices) -> Iterator[Rows]:
        row, nesting = chunk.first_row, nesting_of(reading.declared, reading.also)
        with open_parquet(chunk.file) as parquet:
            leaves = _wanted(parquet, reading)
            annotations = _annotations(parquet, chunk.file, leaves, notices)
            as_json = (leaf for leaf in leaves if nesting.wants_json(leaf.name))
            json_already = [leaf.name for leaf in as_json if parquet.logical_type(leaf) == "JSON"]
            texts = [leaf.name for leaf in leaves if kind_of(leaf.scalar) == "string"]
            for groups in _read_together(parquet, chunk, leaves):
                int96 = _check_int96(parquet, groups, leaves, reading.declared, notices)
                for batch in read_batches(parquet, groups, leaves, _budget(leaves)):
                    columns = _flattened(batch, leaves)
                    columns |= {name: _as_bytes_unless_utf8(columns[name]) for name in texts}
                    for name in filter(int96.get, int96):
                        columns[name] = with_scalars(columns[name], partial(_mend_int96, int96[name]))
                    has_dictionaries = any(isinstance(each, pa.DictionaryArray) for each in columns.values())
                    rows = Rows(columns, np.arange(row, row := row + len(batch)), chunk.file)
                    for some in in_slices(rows, batch, nesting, _budget(leaves) * (1 + has_dictionaries)):
                        some.columns |= {json_column(name): some.columns[name] for name in json_already}
                        with naming(parquet.url):
                            yield annotations.applied(some, reading, notices, int96)


def _annotations(parquet: ParquetFile, file: InputFile, leaves: list[Leaf], notices: Notices) -> Annotations:
    schema, footer, labels = parquet.arrow_schema, parquet.footer, tuple[Feature, ...]()
    if b"huggingface" in (schema.metadata or {}):
        described = described_columns(schema, {leaf.name: leaf.type for leaf in leaves}, notices)
        labels = tuple(feature for feature in described if feature.names)
    # The columns of a Delta or an Iceberg table are those that its log names.
    index = PandasIndex() if file.table else PandasIndex.of(schema.metadata, schema.names, footer.num_rows)
    return Annotations(index, labels, calendar_keys(footer.metadata))


def _wanted(parquet: ParquetFile, reading: Reading) -> list[Leaf]:
    unwanted = reading.unwanted(parquet.arrow_schema.names)
    return [leaf for leaf in parquet.leaves if leaf.field not in unwanted]


def _budget(leaves: list[Leaf]) -> int:
    return max(BATCH_BYTES, len(leaves) * _BYTES_A_COLUMN)


def _read_together(parquet: ParquetFile, chunk: Chunk, leaves: list[Leaf]) -> list[list[int]]:
    """Tiny row groups are joined, since every batch has an overhead."""
    sizes = [_size_of(parquet.footer.row_group(index)) for index in range(chunk.start, chunk.end)]
    # Arrow cannot do that for categories in a nested column.
    may_join = not any(leaf.has_categories for leaf in leaves)
    runs = runs_within(BATCH_BYTES // 4 if may_join else 0, sizes)
    return [list(range(chunk.start + start, chunk.start + end)) for start, end in runs if start < end]


def _size_of(group: pq.RowGroupMetaData) -> int:
    """About what it takes in memory."""
    return int(max(group.total_byte_size, group.num_rows * group.num_columns * 8))


def _flattened(batch: Batch, leaves: Iterable[Leaf]) -> dict[str, pa.Array]:
    columns, intervals = flatten_batch(batch), (leaf.name for leaf in leaves if leaf.is_interval)
    return columns | {name: with_scalars(columns[name], unpack_intervals) for name in intervals}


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


def _check_int96(
    parquet: ParquetFile, groups: Sequence[int], leaves: list[Leaf], schema: Schema | None, notices: Notices
) -> dict[str, dict[int, int]]:
    """For each column of INT96 timestamps, the right value of each that Arrow misreads.

    Spark, Hive and Impala write these: a Julian day and the nanoseconds within it. They are read as
    microseconds, since nanoseconds wrap round outside the years 1678 to 2262.
    """
    found = {}
    for leaf in (leaf for leaf in leaves if isinstance(leaf.scalar, pa.TimestampType)):
        if parquet.footer.schema.column(leaf.number).physical_type == "INT96":
            found[leaf.name], has_nanoseconds = _misread(parquet, groups, leaf)
            if has_nanoseconds:
                needed = any(_needs_every_digit(f, leaf) for f in schema.features) if schema else False
                lose_nanoseconds(leaf.name, needed, notices)
    return found


def _needs_every_digit(feature: Feature, leaf: Leaf) -> bool:
    """Nobody agreed to lose any where a type was inferred, or where times are wanted as their text."""
    source, name = feature.source.casefold(), leaf.name.casefold()
    if feature.type == "json":
        return source in paths_to(name)
    return source == name and (feature.is_exact or feature.type in ("string", "bytes"))


def _misread(parquet: ParquetFile, groups: Sequence[int], leaf: Leaf) -> tuple[dict[int, int], bool]:
    """The right values by the wrong ones, and whether any value has nanoseconds.

    Arrow takes the day and the time as unsigned. But Spark writes its remotest times with both negative,
    and older releases of Arrow write those before 1970 with a negative time.
    """

    def counts(unit: str) -> Iterator[Integers]:
        for batch in parquet.batches(groups, [leaf], 1 << 16, int96_unit=unit):
            (times,) = flatten_batch(batch).values()
            while isinstance(times.type, LIST_TYPES):
                times = times.flatten()
            yield values_of(times.cast(pa.int64()))

    # Microseconds times 1,000 wrap round just as nanoseconds do.
    pairs = zip(counts("us"), counts("ns"), strict=True)
    if not any(((us * 1000 != ns) | (np.abs(us) > _YEAR_10000)).any() for us, ns in pairs):
        return {}, False
    mended, has_nanoseconds = {}, False
    for seconds, us, ns in zip(counts("s"), counts("us"), counts("ns"), strict=True):
        rest, has_negative_day = ns - us * 1000, seconds // _DAY >= 2**31
        # A negative time reads as 2**64 ns later: after 2262, or else 616 ns off a whole microsecond.
        is_wrapped = (us > _YEAR_2262) & (us <= 2**64 // 1000) & (rest != 0)
        has_negative_time = is_wrapped | ((np.abs(us) > _YEAR_2262) | has_negative_day) & (rest == 616)
        has_nanoseconds |= bool((rest != 616 * has_negative_time).any())
        if (~has_negative_day & (seconds > 2**63 // 10**6)).any():
            raise parquet.damaged(
                f"column {leaf.name!r} has a timestamp that does not fit int64 microseconds"
            )
        for index in np.flatnonzero(has_negative_day | has_negative_time).tolist():
            nanos = int(us[index]) * 1000 + int(rest[index]) - 2**64 * bool(has_negative_time[index])
            right = nanos // 1000 - 2**32 * _DAY * 10**6 * bool(has_negative_day[index])
            mended[int(us[index])] = (right + 2**63) % 2**64 - 2**63
    return mended, has_nanoseconds


def _mend_int96(mended: dict[int, int], times: pa.Array) -> pa.Array:
    counts = [mended.get(count, count) for count in values_of(times.cast(pa.int64())).tolist()]
    return pa.array(np.array(counts, np.int64), mask=~present(times)).view(times.type)
