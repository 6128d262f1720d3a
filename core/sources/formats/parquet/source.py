"""Parquet files, read by row group. The survey reads only the columns whose types the footer leaves open."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardwright.base.vectors import Integers
from shardwright.errors import Notices
from shardwright.runtime.scratch import in_loads_of
from shardwright.schema.arrow_fields import described_columns
from shardwright.schema.conform.casts import lose_nanoseconds
from shardwright.schema.conform.rows import nesting_of
from shardwright.schema.infer.profile import Profile, contents_of, is_decided, without_values
from shardwright.schema.model import Feature
from shardwright.sources.formats.batches import BATCH_BYTES, Annotations, in_slices, runs_within
from shardwright.sources.formats.opening import naming
from shardwright.sources.formats.parquet.file import Leaf, ParquetFile, contents_by_footer, open_parquet
from shardwright.sources.model import Chunk, Reading, Source, SurveyedFile
from shardwright.steps.fitted.lineage import FOOTER_KEY, SPLIT_COLUMN_KEY
from shardwright.table import json_column, name_key, paths_to
from shardwright.table.arrays import LIST_TYPES, Batch, decoded, kind_of, present, values_of, with_scalars
from shardwright.table.files import InputFile
from shardwright.table.logical import PandasIndex, calendar_keys, unpack_intervals
from shardwright.table.nested.flatten import flatten_batch
from shardwright.table.rows import Rows

_BYTES_A_COLUMN = 16 << 10  # In wide tables, so that the work on each column outweighs its overhead.
_AT_WORST = 16  # What one read may decode to, in budgets.
_CAUTION = 16  # How many reads make a batch where rows of any size could hide among the others.
_SHORT_BYTES = 64
_SHARED_PREFIX_BYTES = 256 << 10  # A guess at the most, where each value may repeat the start of the last.
# Writers give up on a dictionary at about this size, and write the rest of the values plainly.
_DICTIONARY_BYTES = 1 << 20
_DICTIONARY_ROWS = 256  # With fewer, keeping one costs more than it saves.
_MS_IN_A_DAY = 86_400_000
_YEAR_2262 = 2**63 // 1000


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
        metadata = parquet.footer.metadata or {}
        said = {"split_column": name.decode()} if (name := metadata.get(SPLIT_COLUMN_KEY)) else {}
        summary = SurveyedFile([], profile, guesses=said, features=labels, footer=metadata.get(FOOTER_KEY))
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
            for groups in _read_together(parquet, chunk):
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
            as_json = (leaf for leaf in leaves if name_key(leaf.name) in nesting.as_json)
            json_already = [leaf.name for leaf in as_json if parquet.stored_type(leaf) == "JSON"]
            texts = [leaf.name for leaf in leaves if kind_of(leaf.scalar) == "string"]
            times = [leaf for leaf in leaves if kind_of(leaf.scalar) == "timestamp"]
            times = [leaf for leaf in times if parquet.stored_type(leaf) == "INT96"]
            for groups in _read_together(parquet, chunk):
                int96 = {leaf.name: _misread(parquet, groups, leaf, reading, notices) for leaf in times}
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


def _read_together(parquet: ParquetFile, chunk: Chunk) -> list[list[int]]:
    """Tiny row groups are joined, since every batch has an overhead."""
    sizes = [_size_of(parquet.footer.row_group(index)) for index in range(chunk.start, chunk.end)]
    runs = runs_within(BATCH_BYTES // 4, sizes)
    return [list(range(chunk.start + start, chunk.start + end)) for start, end in runs if start < end]


def _size_of(group: pq.RowGroupMetaData) -> int:
    """About what it takes in memory."""
    return int(max(group.total_byte_size, group.num_rows * group.num_columns * 8))


class _Column:
    """One leaf in some row groups."""

    def __init__(self, leaf: Leaf, groups: Sequence[pq.RowGroupMetaData]) -> None:
        self.leaf, self.pieces = leaf, [group.column(leaf.number) for group in groups]
        self.values = sum(piece.num_values for piece in self.pieces)
        self.stored = [piece.total_uncompressed_size for piece in self.pieces]
        width = max(8, leaf.scalar.byte_width) if isinstance(leaf.scalar, pa.FixedSizeBinaryType) else 8
        self.size = max(self.values * width, sum(self.stored))  # If no value is stored once for many.
        self.is_variable = self.pieces[0].physical_type == "BYTE_ARRAY"
        encodings = {name for piece in self.pieces for name in piece.encodings} if self.is_variable else set()
        self.shares_prefixes = "DELTA_BYTE_ARRAY" in encodings
        self.is_coded = not self.shares_prefixes and any(name.endswith("_DICTIONARY") for name in encodings)

    @property
    def suits_dictionary(self) -> bool:
        """Whether it is little more than a dictionary and its indices, which are then kept as such."""
        is_one = self.is_coded and self.leaf.may_be_dictionary and len(self.pieces) == 1
        is_small = self.stored[0] <= _DICTIONARY_BYTES + 2 * self.values
        return bool(is_one and is_small and self.values >= _DICTIONARY_ROWS)


def read_batches(
    parquet: ParquetFile, groups: Sequence[int], leaves: Sequence[Leaf], budget: int
) -> Iterator[pa.RecordBatch | pa.Table]:
    """Each batch takes at most a few times `budget` bytes, with its dictionaries not decoded.

    A dictionary's long value may fill any number of rows, so the rows that were read say nothing of the next.
    """
    described = [parquet.footer.row_group(index) for index in groups]
    rows = sum(group.num_rows for group in described)
    if not (rows and leaves):
        for start in range(0, rows, 1 << 16):
            yield pa.record_batch({"": pa.nulls(min(1 << 16, rows - start))}).select([])
        return
    columns, most = [_Column(leaf, described) for leaf in leaves], _AT_WORST * budget
    parquet.prefetch([piece for column in columns for piece in column.pieces])
    is_uneven = sum(c.size for c in columns if c.is_variable or c.leaf.is_repeated) > most
    is_uneven = is_uneven and any(c.size > most // 2 for c in columns)
    longest = _longest_values(parquet, groups, [c for c in columns if not c.suits_dictionary], rows, most)
    # A list may have any number of items, so only its dictionary can stand for long ones.
    swelling = [c for c, length in longest.items() if length > _SHORT_BYTES and length * c.values > most]
    nested = [column for column in swelling if column.leaf.is_repeated and column.is_coded]
    has_categories = any(leaf.has_categories for leaf in leaves)
    if (nested or has_categories) and len(groups) > 1:  # Arrow cannot join nested dictionaries.
        for group in groups:
            yield from read_batches(parquet, [group], leaves, budget)
        return
    kept = [column.leaf.number for column in columns if column.suits_dictionary or column in nested]
    size = max(1, sum(column.size for column in columns))
    # Arrow builds a dictionary anew for each batch, so they are read in larger ones and sliced.
    usual = max(1, min(rows, rows * budget * (4 if kept else 1) // size))
    swollen = sum(length * column.values for column, length in longest.items() if column not in nested)
    step = max(1, min(usual // (_CAUTION if is_uneven else 1), rows * most // max(1, swollen)))
    batches = parquet.batches(groups, leaves, step, read_dictionary=kept)
    if step < usual and not (kept or has_categories):
        # Small batches are put together, since every batch has an overhead.
        loads = in_loads_of(budget // 2, batches, pa.RecordBatch.get_total_buffer_size)
        batches = map(pa.Table.from_batches, loads)
    yield from batches


def _longest_values(
    parquet: ParquetFile, groups: Sequence[int], columns: list[_Column], rows: int, most: int
) -> dict[_Column, int]:
    """For each column that may store a value once for many rows, a bound on such a value's bytes."""
    plain = [column for column in columns if not column.leaf.has_categories]
    prefixed = {c: min(max(c.stored), _SHARED_PREFIX_BYTES) for c in plain if c.shares_prefixes}
    coded = {column: max(column.stored) for column in plain if column.is_coded}
    worst = sum(length * column.values for column, length in coded.items())
    in_lists = any(column.leaf.is_repeated for column in coded)
    if worst <= most or (not in_lists and rows * most // worst >= _DICTIONARY_ROWS):
        return prefixed | coded
    found = [_longest_words(parquet, group, [column.leaf for column in coded]) for group in groups]
    return prefixed | {column: max(each.get(column.leaf.name, 0) for each in found) for column in coded}


def _longest_words(parquet: ParquetFile, group: int, coded: list[Leaf]) -> dict[str, int]:
    """Arrow gives a whole dictionary with the first value that it reads from it."""
    lengths: dict[str, int] = {}
    needed, numbers = parquet.with_their_fields(coded), [leaf.number for leaf in coded]
    for batch in parquet.batches([group], needed, 1, growing=True, read_dictionary=numbers):
        flat = flatten_batch(batch)
        for name in {leaf.name for leaf in coded} - lengths.keys():
            values = flat[name]
            while isinstance(values.type, LIST_TYPES):
                values = values.values
            if len(words := getattr(values, "dictionary", values.drop_null())):
                lengths[name] = pc.max(pc.binary_length(words)).as_py()
        if len(lengths) == len(coded):
            break
    return lengths


def _flattened(batch: Batch, leaves: Iterable[Leaf]) -> dict[str, pa.Array]:
    columns, intervals = flatten_batch(batch), (leaf.name for leaf in leaves if leaf.is_interval)
    return columns | {name: with_scalars(columns[name], unpack_intervals) for name in intervals}


def _as_bytes_unless_utf8(column: pa.Array) -> pa.Array:
    """Arrow does not check text as it reads. As bytes, a bad value is found when it is conformed."""
    values = column
    while not isinstance(values, pa.StringArray | pa.LargeStringArray):
        values = values.dictionary if isinstance(values, pa.DictionaryArray) else values.values
    if not (data := values.buffers()[2]) or np.frombuffer(data, np.uint8).max() < 0x80:
        return column
    try:
        values.validate(full=True)
    except pa.ArrowInvalid:
        return with_scalars(column, lambda text: decoded(text).cast(pa.large_binary()))
    return column


def _needs_every_digit(feature: Feature, leaf: Leaf) -> bool:
    """Nobody agreed to lose any where a type was inferred, or where times are wanted as their text."""
    source, name = feature.source.casefold(), leaf.name.casefold()
    if feature.type == "json":
        return source in paths_to(name)
    return source == name and (feature.is_exact or feature.type in ("string", "bytes"))


def _misread(
    parquet: ParquetFile, groups: Sequence[int], leaf: Leaf, reading: Reading, notices: Notices
) -> dict[int, int]:
    """For a column of INT96 timestamps, the right value of each that Arrow misreads, by the wrong one.

    Spark, Hive and Impala write these: a Julian day and the nanoseconds within it. They are read as
    microseconds, since nanoseconds wrap round outside the years 1678 to 2262.
    Arrow takes the day and the time as unsigned. But Spark writes its remotest times with both negative,
    and older releases of Arrow write those before 1970 with a negative time.
    """

    def counts(unit: str) -> Iterator[Integers]:
        for batch in parquet.batches(groups, [leaf], 1 << 16, int96_unit=unit):
            (times,) = flatten_batch(batch).values()
            while isinstance(times.type, LIST_TYPES):
                times = times.flatten()
            yield values_of(times.cast(pa.int64()))

    mended, has_nanoseconds = {}, False
    for ms, ns in zip(counts("ms"), counts("ns"), strict=True):
        # Milliseconds never wrap round, and times a million they wrap just as the nanoseconds did.
        us = ms * 1000 + (ns - ms * 10**6) // 1000
        rest, has_negative_day = ns - us * 1000, ms >= 2**31 * _MS_IN_A_DAY
        # A negative time reads as 2**64 ns later: after 2262, or else 616 ns off a whole microsecond.
        is_wrapped = (us > _YEAR_2262) & (us <= 2**64 // 1000) & (rest != 0)
        has_negative_time = is_wrapped | ((np.abs(us) > _YEAR_2262) | has_negative_day) & (rest == 616)
        has_nanoseconds |= bool((rest != 616 * has_negative_time).any())
        if (~has_negative_day & (ms > 2**63 // 1000)).any():
            raise parquet.damaged(f"column {leaf.name!r} has a timestamp beyond int64 microseconds")
        for index in np.flatnonzero(has_negative_day | has_negative_time).tolist():
            nanos = int(us[index]) * 1000 + int(rest[index]) - 2**64 * bool(has_negative_time[index])
            right = nanos // 1000 - 2**32 * _MS_IN_A_DAY * 1000 * bool(has_negative_day[index])
            mended[int(us[index])] = (right + 2**63) % 2**64 - 2**63
    if has_nanoseconds:
        features = reading.declared.features if reading.declared else ()
        lose_nanoseconds(leaf.name, any(_needs_every_digit(each, leaf) for each in features), notices)
    return mended


def _mend_int96(mended: dict[int, int], times: pa.Array) -> pa.Array:
    counts = [mended.get(count, count) for count in values_of(times.cast(pa.int64())).tolist()]
    return pa.array(np.array(counts, np.int64), mask=~present(times)).view(times.type)
