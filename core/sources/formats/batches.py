"""Formats whose readers give Arrow batches: what they share, and Arrow's own IPC files and streams."""

import re
import struct
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardwright.base import MAX_COLUMNS
from shardwright.errors import DataError, Notices
from shardwright.runtime.scratch import in_loads_of
from shardwright.schema.arrow_fields import described_columns, with_class_names
from shardwright.schema.conform.rows import nesting_of
from shardwright.schema.infer.profile import Profile, contents_of, is_decided, profile_rows, without_values
from shardwright.schema.model import Feature
from shardwright.sources.formats.opening import NO_FOOTER, BinaryFile, naming
from shardwright.sources.model import Chunk, Reading, Source, SurveyedFile
from shardwright.table import by_object
from shardwright.table.arrays import Batch, in_one_table, scalar_type, text_as_bytes, without_views
from shardwright.table.batches import even_slices
from shardwright.table.files import InputFile
from shardwright.table.logical import PandasIndex, calendar_keys, in_gregorian, unknown_type, unknown_types
from shardwright.table.nested.flatten import flatten_batch, too_many_keys
from shardwright.table.nested.nesting import Nesting
from shardwright.table.rows import Rows

BATCH_BYTES = 8 << 20

_MOST_DIGITS = 76


class Part(NamedTuple):
    """A piece of a file's rows, as its reader gives them."""

    batch: Any  # A `Batch`, or for Python values `Rows` that are numbered from 0.
    rows: int
    size: int  # About its bytes in memory.
    end: int | None  # Where reading could go on after it.
    has_bad_text: bool = False

    @classmethod
    def checked(cls, batch: pa.RecordBatch, end: int | None) -> "Part":
        """Arrow trusts the bytes of a file. Text that is not UTF-8 spoils only its own row."""
        part = cls(batch, len(batch), max(batch.get_total_buffer_size(), len(batch)), end)
        with suppress(pa.ArrowInvalid):
            batch.validate(full=True)
            return part
        batch.validate()
        for column in batch.columns:
            text_as_bytes(column).validate(full=True)
        return part._replace(has_bad_text=True)


def in_slices(rows: Rows, batch: Batch, nesting: Nesting, budget: int | None) -> Iterator[Rows]:
    """The flattened rows of a batch, in about `budget` bytes each, with the columns wanted as JSON."""
    for run in even_slices(rows.columns.values(), len(rows), budget) if budget else [range(len(rows))]:
        some = rows if len(run) == len(rows) else rows.take(slice(run.start, run.stop))
        if nesting.as_json:
            some.columns = flatten_batch(batch[run.start : run.stop], nesting) | some.columns
        yield some


def profile_of(batch: Batch, decided: set[str]) -> Profile:
    """A column of which more values could say nothing new is added to `decided`."""
    found: dict[str, Any] = {}
    for index, name in enumerate(batch.schema.names):
        if name not in decided:
            columns = flatten_batch(without_views(batch.select([index])))
            found |= {key: contents_of(column) for key, column in columns.items()}
            if all(is_decided(scalar_type(column.type), found[key]) for key, column in columns.items()):
                decided.add(name)
    return Profile(found)


def wanted_of(schema: pa.Schema, unwanted: Collection[str]) -> list[int]:
    return [index for index, name in enumerate(schema.names) if name not in unwanted]


def runs_within(most: int, sizes: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Neighbours joined as far as their sizes allow. There is always one run."""
    starts, total = [0], 0
    for index, size in enumerate(sizes):
        if total and total + size > most:
            starts.append(index)
            total = 0
        total += size
    return pairwise([*starts, len(sizes)])


def _joined(parts: Iterable[Part], enough: int) -> Iterator[Part]:
    """Small batches put together, since every batch has an overhead."""

    def size_of(part: Part) -> int:
        return enough if isinstance(part.batch, Rows) else part.size

    filled = (part for part in parts if part.rows)
    for _, alike in groupby(filled, lambda part: part.batch.schema if size_of(part) < enough else None):
        for load in in_loads_of(enough, alike, size_of):
            batches, rows, sizes, ends, bad = zip(*load, strict=True)
            batch = in_one_table(batches) if len(load) > 1 else batches[0]
            yield Part(batch, sum(rows), sum(sizes), ends[-1], any(bad))


def _flat_types(schema: pa.Schema) -> dict[str, pa.DataType]:
    """Of the columns that `flatten_batch` makes. One of an unknown type is given no type."""
    arrays = [pa.nulls(0, pa.null() if unknown_type(field) else field.type) for field in schema]
    columns = flatten_batch(without_views(pa.RecordBatch.from_arrays(arrays, schema.names)))
    for name, column in columns.items():
        if abs(getattr(scalar_type(column.type), "scale", 0)) > _MOST_DIGITS:
            raise DataError(f"column {name!r} is {column.type}, whose scale is beyond any decimal's digits.")
    return {name: column.type for name, column in columns.items()}


def _placed(rows: Rows, file: InputFile, first_row: int) -> Rows:
    rejected = [
        replace(bad, file=file.url, row=bad.row + first_row, file_index=file.index) for bad in rows.rejected
    ]
    return replace(rows, numbers=rows.numbers + first_row, file=file, rejected=rejected)


class FileOutline(NamedTuple):
    """What a file's head or footer says."""

    schema: pa.Schema
    start: int  # Positions are the format's own: bytes, batches or stripes.
    end: int
    rows: int | None = None
    is_divisible: bool = True  # Whether reading can start at any position, not only where a part ended.
    known: Profile = Profile()  # Of the columns that need no survey.

    def pandas_index(self, rows: int) -> PandasIndex:
        return PandasIndex.of(self.schema.metadata, self.schema.names, rows)


class Annotations(NamedTuple):
    """What a file's metadata adds to the values that it stores."""

    pandas_index: PandasIndex
    labels: tuple[Feature, ...]
    calendar: dict[bytes, bytes]

    def applied(self, rows: Rows, reading: Reading, notices: Notices, int96: Collection[str] = ()) -> Rows:
        columns = in_gregorian(rows.columns, self.calendar, int96)
        columns = with_class_names(columns, self.labels, reading.declared, notices)
        if self.pandas_index.name and len(rows):
            columns = columns | self.pandas_index.columns(int(rows.numbers[0]), len(rows))
        return replace(rows, columns=columns)


class _BatchSurvey(NamedTuple):
    cuts: list[tuple[int, int]]  # Positions, each with the count of rows before it.
    profile: Profile
    rows: int


class BatchSource(Source):
    """A subclass writes `outline` and `parts`."""

    format: str
    has_even_parts = False  # Whether each part is a batch of the right size already.

    @abstractmethod
    def outline(self, file: InputFile) -> FileOutline: ...

    @abstractmethod
    def parts(self, chunk: Chunk, unwanted: Collection[str], nesting: Nesting) -> Iterator[Part]:
        """`unwanted` are top-level columns that may be left out. It may grow between two parts."""

    def plan(self, file: InputFile, reading: Reading) -> list[Chunk]:
        is_blank = not file.size and self.format in ("orc", "avro")  # As Hive leaves a part with no rows.
        outline = FileOutline(pa.schema([]), 0, 0) if is_blank else self.outline(file)
        unknown = reading.refuse_unknown(file, unknown_types(outline.schema))
        with naming(file.url):
            _flat_types(outline.schema)  # Refuses repeated names and too many columns.
        # Under --limit, one survey can stop at the very row. `combine` cuts what it saw into chunks.
        size = file.size if outline.is_divisible and not reading.options.limit else 0
        ranges = reading.ranges(outline.start, outline.end, size)
        return [Chunk(file, self.format, start, end, outline, unknown=unknown) for start, end in ranges]

    def survey(self, chunk: Chunk, reading: Reading) -> _BatchSurvey:
        file, outline = chunk.file, chunk.layout
        cuts, profile, rows, size = [(chunk.start, 0)], outline.known, 0, 0
        names, most = outline.schema.names, reading.most_rows or 2**63
        unwanted = reading.unwanted(names) if reading.infers else names
        decided = {*unwanted, *profile.contents, *chunk.unknown}
        must_count = outline.rows is None and outline.pandas_index(0).name is not None
        nesting = nesting_of(reading.declared, reading.also)
        for part in self._evened(chunk, decided, nesting, reading.chunk_bytes) if file.size else ():
            if rows < most:
                with naming(file.url):
                    profile = profile.merge(_profile(part, most - rows, file, rows, decided)).as_one_file()
                    if len(profile.contents) > MAX_COLUMNS:
                        raise DataError(too_many_keys())
            rows, size = rows + part.rows, size + part.size
            if size >= reading.chunk_bytes and part.end is not None and part.end < chunk.end:
                cuts.append((part.end, rows))
                size = 0
            if rows >= most and not must_count:
                break
        return _BatchSurvey([*cuts, (chunk.end, rows)], profile, rows)

    def combine(self, surveys: Sequence[tuple[Chunk, _BatchSurvey]], reading: Reading) -> SurveyedFile:
        file, outline, notices = surveys[0][0].file, surveys[0][0].layout, Notices()
        total = sum(survey.rows for _, survey in surveys)
        if outline.rows not in (None, total) and total < (reading.most_rows or 2**63):
            raise DataError(
                f"{file.url} is damaged: it holds {total:,} rows, but says that it has {outline.rows:,}. "
                "Copy or export it again."
            )
        index = outline.pandas_index(total if outline.rows is None else outline.rows)
        index.refuse_loss(file.url, reading.unwanted)
        types = _flat_types(outline.schema)
        features = described_columns(outline.schema, types, notices)
        labels = tuple(feature for feature in features if feature.names)
        annotations = Annotations(index, labels, calendar_keys(outline.schema.metadata))
        # The maps are those of the user's schema, since an inferred one may only seem to have some.
        layout = outline.schema.names, nesting_of(reading.declared).as_maps, annotations
        chunks, row, seen = [], 0, Profile()
        for _, survey in surveys:
            bad = survey.profile.first_bad
            seen = seen.merge(Profile(survey.profile.contents, {}, bad and replace(bad, row=bad.row + row)))
            for (start, before), (end, after) in pairwise(survey.cuts):
                chunks.append(Chunk(file, self.format, start, end, layout, row, after - before, total))
                row += after - before
        columns = {name: type if total else without_values(type) for name, type in types.items()}
        for name, found in seen.contents.items():
            columns[name] = found.merge(without_values(types[name])) if name in types else found
        if len(columns) > len(types):
            columns = {name: columns[name] for name in by_object(columns)}
        profile = replace(Profile.of_columns(file, columns), first_bad=seen.first_bad).with_index(file, index)
        return SurveyedFile([chunk for chunk in chunks if chunk.rows], profile, notices, features=features)

    def read(self, chunk: Chunk, reading: Reading, notices: Notices) -> Iterator[Rows]:
        names, maps, annotations = chunk.layout
        nesting = replace(nesting_of(reading.declared, reading.also), as_maps=maps)
        row, unwanted = chunk.first_row, reading.unwanted(names)
        for part in self._evened(chunk, unwanted, nesting, BATCH_BYTES):
            with naming(chunk.file.url):
                for rows in self._rows(part, unwanted, nesting):
                    yield annotations.applied(_placed(rows, chunk.file, row), reading, notices)
            row += part.rows

    def _evened(self, chunk: Chunk, unwanted: Collection[str], nesting: Nesting, most: int) -> Iterator[Part]:
        parts = self.parts(chunk, unwanted, nesting)
        return parts if self.has_even_parts else _joined(parts, min(most, BATCH_BYTES // 2))

    def _rows(self, part: Part, unwanted: Collection[str], nesting: Nesting) -> Iterable[Rows]:
        if isinstance(part.batch, Rows):
            return [part.batch]
        batch = without_views(part.batch.select(wanted_of(part.batch.schema, unwanted)))
        columns = flatten_batch(batch)
        if part.has_bad_text:
            columns = {name: text_as_bytes(column) for name, column in columns.items()}
        rows = Rows(columns, np.arange(part.rows))
        return in_slices(rows, batch, nesting, None if self.has_even_parts else BATCH_BYTES)


def _profile(part: Part, most_rows: int, file: InputFile, first_row: int, decided: set[str]) -> Profile:
    if isinstance(part.batch, Rows):
        rows = part.batch.take(slice(0, int(np.searchsorted(part.batch.numbers, most_rows))))
        return profile_rows(_placed(rows, file, first_row), weigh_numbers=True)
    return profile_of(part.batch.slice(0, min(most_rows, part.rows)), decided)


_MAGIC = b"ARROW1"
_MESSAGE = b"\xff\xff\xff\xff"
# Before Arrow 0.15 a message began with its length, which the small offset of its root follows.
_EARLY_STREAM = re.compile(rb"...\x00[\x04-\x40]\x00\x00\x00", re.DOTALL)


class ArrowSource(BatchSource):
    """Positions count the batches of a file, and the bytes of a stream."""

    format = "arrow"

    def outline(self, file: InputFile) -> FileOutline:
        with BinaryFile(file, "Arrow") as opened:
            if not _has_footer(opened):
                schema = pa.ipc.open_stream(opened).schema
                return FileOutline(schema, opened.tell(), file.size, is_divisible=False)
            reader = pa.ipc.open_file(opened)
            opened.refuse_joined(_MAGIC * 2, *_ends(opened, reader.num_record_batches))
            return FileOutline(reader.schema, 0, reader.num_record_batches)

    def parts(self, chunk: Chunk, unwanted: Collection[str], nesting: Nesting) -> Iterator[Part]:
        with BinaryFile(chunk.file, "Arrow") as file:
            yield from _of_file(file, chunk, unwanted) if _has_footer(file) else _of_stream(file, chunk)


def _has_footer(file: BinaryFile) -> bool:
    head, tail = file.read_at(0, 8), file.read_at(file.size - 8, 8)
    if head.startswith(_MAGIC):
        if not tail.endswith(_MAGIC) or file.size < 18:
            raise file.damaged(NO_FOOTER)
        return True
    if head.startswith(b"FEA1"):
        raise DataError(f"{file.url} is in version 1 of Feather, which cannot be read. Save it as version 2.")
    if not (head.startswith(_MESSAGE) or _EARLY_STREAM.match(head)):
        raise file.of_another_format()
    # Arrow itself reads a stream that was cut between two batches, and says nothing.
    if not tail.endswith(_end_mark(file)):
        raise file.damaged("its stream has no end mark, so it was cut short or its writer was not closed")
    return False


def _ends(file: BinaryFile, batches: int) -> tuple[int, int]:
    """Where the last batch ends and the footer starts. Arrow has checked that FlatBuffer, but hides it."""

    def number(at: int, format: str = "<i") -> int:
        return sum(struct.unpack(format, file.read_at(at, struct.calcsize(format))))

    footer = file.size - 10 - number(file.size - 10)
    if not batches:
        return 0, footer
    table = footer + number(footer)
    field = table + number(table - number(table) + 10, "<H")  # The fourth lists the batches.
    last = field + number(field) + 4 + 24 * (batches - 1)
    return number(last, "<qi4xq"), footer  # Its start, plus the lengths of its head and its body.


def _end_mark(file: BinaryFile) -> bytes:
    return (_MESSAGE if file.read_at(0, 4) == _MESSAGE else b"") + bytes(4)


def _of_file(file: BinaryFile, chunk: Chunk, unwanted: Collection[str]) -> Iterator[Part]:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    reader = pa.ipc.open_file(file, options=options)
    schema = reader.schema
    columns = list(range(len(schema)))
    for index in range(chunk.start, chunk.end):
        # To Arrow, no columns mean all.
        if (wanted := wanted_of(schema, unwanted) or columns[:1]) != columns:
            options.included_fields = columns = wanted
            reader = pa.ipc.open_file(file, options=options)
        file.place = f"batch {index + 1:,}"
        yield Part.checked(reader.get_batch(index), index + 1)


def _of_stream(file: BinaryFile, chunk: Chunk) -> Iterator[Part]:
    reader = pa.ipc.open_stream(file, options=pa.ipc.IpcReadOptions(use_threads=False))
    # A batch may need any dictionary before it, so such a stream is read from its start.
    can_go_on = not any(map(_has_dictionary, reader.schema.types))
    end = file.size - len(_end_mark(file))
    file.seek(chunk.start)
    while (start := file.tell()) < min(chunk.end, end):
        file.place = f"the batch at byte {start:,}"
        if (batch := next(reader, None)) is None:
            if file.tell() < file.size:
                raise file.damaged("more data follows the end of its stream")
            return
        if file.tell() > end:
            raise file.damaged("its stream has no end mark, so it was cut short")
        yield Part.checked(batch, file.tell() if can_go_on else None)


def _has_dictionary(type: pa.DataType) -> bool:
    type = getattr(type, "storage_type", type)
    members = (type.field(index).type for index in range(type.num_fields))
    return isinstance(type, pa.DictionaryType) or any(map(_has_dictionary, members))
