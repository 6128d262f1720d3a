"""What the formats share whose readers give Arrow batches: their types follow the rules of Parquet's."""

import dataclasses
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardwright.base import MAX_COLUMNS
from shardwright.base.notices import Notices
from shardwright.errors import DataError
from shardwright.schema.arrow_fields import described_columns, with_class_names
from shardwright.schema.conform.json_features import nesting_of
from shardwright.schema.infer.contents import (
    Contents,
    contents_of,
    contents_of_type,
    is_decided,
    without_values,
)
from shardwright.schema.infer.profile import Profile, profile_rows
from shardwright.schema.model import Feature
from shardwright.sources.formats.calendars import calendar_keys, in_gregorian
from shardwright.sources.model import Chunk, Reading, Source, SurveyedFile
from shardwright.table.arrays import scalar_type
from shardwright.table.batches import even_slices
from shardwright.table.files import InputFile
from shardwright.table.logical import unknown_type, unknown_types
from shardwright.table.nested.flatten import flatten_batch
from shardwright.table.nested.flatten_python import too_many_keys
from shardwright.table.nested.names import by_object
from shardwright.table.nested.nesting import Nesting
from shardwright.table.pandas_index import PandasIndex
from shardwright.table.retyping import Batch, in_one_table, text_as_bytes, without_views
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
        has_bad_text = False
        try:
            batch.validate(full=True)
        except pa.ArrowInvalid:
            batch.validate()
            for column in batch.columns:
                text_as_bytes(column).validate(full=True)
            has_bad_text = True
        return cls(batch, len(batch), max(batch.get_total_buffer_size(), len(batch)), end, has_bad_text)

    def profile(self, file: InputFile, first_row: int, most_rows: int, decided: set[str]) -> Profile:
        """A column of which more values could say nothing new is added to `decided`."""
        if isinstance(self.batch, Rows):
            rows = self.batch.take(slice(0, int(np.searchsorted(self.batch.numbers, most_rows))))
            return profile_rows(_placed(rows, file, first_row), weigh_numbers=True)
        return profile_of(self.batch.slice(0, min(most_rows, self.rows)), decided)

    def as_rows(
        self, file: InputFile, first_row: int, unwanted: Collection[str], nesting: Nesting, budget: int | None
    ) -> Iterable[Rows]:
        if isinstance(self.batch, Rows):
            return [_placed(self.batch, file, first_row)]
        batch = without_views(self.batch.select(wanted_of(self.batch.schema, unwanted)))
        columns = flatten_batch(batch)
        if self.has_bad_text:
            columns = {name: text_as_bytes(column) for name, column in columns.items()}
        rows = Rows(columns, np.arange(first_row, first_row + self.rows), file)
        return in_slices(rows, batch, nesting, budget)


def in_slices(rows: Rows, batch: Batch, nesting: Nesting, budget: int | None) -> Iterator[Rows]:
    """The flattened rows of a batch, in about `budget` bytes each, with the columns wanted as JSON."""
    for run in even_slices(rows.columns.values(), len(rows), budget) if budget else [range(len(rows))]:
        some = rows if len(run) == len(rows) else rows.take(slice(run.start, run.stop))
        if nesting.as_json:
            some.columns = flatten_batch(batch[run.start : run.stop], nesting) | some.columns
        yield some


def profile_of(batch: Batch, decided: set[str]) -> Profile:
    found: dict[str, Contents] = {}
    for index, name in enumerate(batch.schema.names):
        if name not in decided:
            columns = flatten_batch(without_views(batch.select([index])))
            found |= {key: contents_of(column) for key, column in columns.items()}
            if all(is_decided(scalar_type(column.type), found[key]) for key, column in columns.items()):
                decided.add(name)
    return Profile(found)


def wanted_of(schema: pa.Schema, unwanted: Collection[str]) -> list[int]:
    return [index for index, name in enumerate(schema.names) if name not in unwanted]


def joined_parts(parts: Iterable[Part], most_bytes: int = BATCH_BYTES) -> Iterator[Part]:
    """Small batches put together, since every batch has an overhead."""
    held: list[Part] = []
    size, enough = 0, min(most_bytes, BATCH_BYTES // 2)
    for part in parts:
        if not part.rows:
            continue
        is_alone = part.size >= enough or isinstance(part.batch, Rows)
        if held and (is_alone or part.batch.schema != held[0].batch.schema):
            yield _as_one(held)
            held, size = [], 0
        held.append(part)
        if (size := size + part.size) >= enough or is_alone:
            yield _as_one(held)
            held, size = [], 0
    if held:
        yield _as_one(held)


def flat_types(schema: pa.Schema) -> dict[str, pa.DataType]:
    """Of the columns that `flatten_batch` makes. One of an unknown type is given no type."""
    arrays = [pa.nulls(0, pa.null() if unknown_type(field) else field.type) for field in schema]
    columns = flatten_batch(without_views(pa.RecordBatch.from_arrays(arrays, schema.names)))
    for name, column in columns.items():
        if abs(getattr(scalar_type(column.type), "scale", 0)) > _MOST_DIGITS:
            raise DataError(f"column {name!r} is {column.type}, whose scale is beyond any decimal's digits.")
    return {name: column.type for name, column in columns.items()}


def _as_one(parts: list[Part]) -> Part:
    if len(parts) == 1:
        return parts[0]
    batches, rows, sizes, ends, bad = zip(*parts, strict=True)
    return Part(in_one_table(batches), sum(rows), sum(sizes), ends[-1], any(bad))


def _placed(rows: Rows, file: InputFile, first_row: int) -> Rows:
    rejected = [
        dataclasses.replace(bad, file=file.url, row=bad.row + first_row, file_index=file.index)
        for bad in rows.rejected
    ]
    return dataclasses.replace(rows, numbers=rows.numbers + first_row, file=file, rejected=rejected)


class FileOutline(NamedTuple):
    """What a file's head or footer says."""

    schema: pa.Schema
    start: int  # Positions are the format's own: bytes, batches or stripes.
    end: int
    rows: int | None = None
    is_divisible: bool = True  # Whether reading can start at any position, not only where a part ended.
    known: Mapping[str, Contents] = {}  # Of the columns that need no survey.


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
        return dataclasses.replace(rows, columns=columns)


class _BatchLayout(NamedTuple):
    names: list[str]  # Of the top-level columns.
    nesting: Nesting  # Of the user's schema. An inferred one may only seem to have maps.
    annotations: Annotations


@dataclass
class _BatchSurvey:
    cuts: list[tuple[int, int]]  # Positions, each with the count of rows before it.
    rows: int = 0
    profile: Profile = field(default_factory=Profile)
    is_whole: bool = True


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
            flat_types(outline.schema)  # Refuses repeated names and too many columns.
        start, length = outline.start, outline.end - outline.start
        # Under --limit, one survey can stop at the very row. `combine` cuts what it saw into chunks.
        is_divisible = outline.is_divisible and not reading.options.limit
        count = max(1, min(length, len(reading.byte_ranges(0, file.size)))) if is_divisible else 1
        cuts = [start + length * part // count for part in range(count + 1)]
        return [Chunk(file, self.format, *ends, outline, unknown=unknown) for ends in pairwise(cuts)]

    def survey(self, chunk: Chunk, reading: Reading) -> _BatchSurvey:
        outline: FileOutline = chunk.layout
        survey, size = _BatchSurvey([(chunk.start, 0)], profile=Profile(dict(outline.known))), 0
        names = outline.schema.names
        decided = {*reading.unwanted(names), *outline.known, *chunk.unknown} if reading.infers else set(names)
        most = reading.most_rows or 2**63
        must_count = outline.rows is None and _index_of(outline.schema, 0).name is not None
        nesting = nesting_of(reading.declared, reading.also)
        parts = self.parts(chunk, decided, nesting) if chunk.file.size else iter(())
        for part in parts if self.has_even_parts else joined_parts(parts, reading.chunk_bytes):
            if survey.rows < most:
                with naming(chunk.file.url):
                    seen = part.profile(chunk.file, survey.rows, most - survey.rows, decided)
                survey.profile = survey.profile.merge(seen).as_one_file()
                if len(survey.profile.contents) > MAX_COLUMNS:
                    raise DataError(f"{chunk.file.url}: {too_many_keys()}")
            survey.rows, size = survey.rows + part.rows, size + part.size
            if size >= reading.chunk_bytes and part.end is not None and part.end < chunk.end:
                survey.cuts.append((part.end, survey.rows))
                size = 0
            if survey.rows >= most and not must_count:
                survey.is_whole = False
                break
        survey.cuts.append((chunk.end, survey.rows))
        return survey

    def combine(self, surveys: Sequence[tuple[Chunk, _BatchSurvey]], reading: Reading) -> SurveyedFile:
        file, outline, notices = surveys[0][0].file, surveys[0][0].layout, Notices()
        total = sum(survey.rows for _, survey in surveys)
        if outline.rows not in (None, total) and surveys[-1][1].is_whole:
            raise DataError(
                f"{file.url} is damaged: it holds {total:,} rows, but says that it has {outline.rows:,}. "
                "Copy or export it again."
            )
        index = _index_of(outline.schema, total if outline.rows is None else outline.rows)
        index.refuse_loss(file.url, reading.unwanted)
        types = flat_types(outline.schema)
        features = described_columns(outline.schema, types, notices)
        labels = tuple(feature for feature in features if feature.names)
        annotations = Annotations(index, labels, calendar_keys(outline.schema.metadata))
        layout = _BatchLayout(outline.schema.names, nesting_of(reading.declared, reading.also), annotations)
        chunks, row, seen = [], 0, Profile()
        for _, survey in surveys:
            bad = survey.profile.first_bad
            bad = bad and dataclasses.replace(bad, row=bad.row + row)
            seen = seen.merge(Profile(survey.profile.contents, first_bad=bad))
            for (start, before), (end, after) in pairwise(survey.cuts):
                if after > before:
                    chunk = Chunk(file, self.format, start, end, layout, row + before, after - before, total)
                    chunks.append(chunk)
            row += survey.rows
        names = list(dict.fromkeys([*types, *(n for _, survey in surveys for n in survey.profile.names())]))
        names = by_object(names) if len(names) > len(types) else names
        columns = {name: _contents(types.get(name), seen.contents.get(name), total) for name in names}
        profile = dataclasses.replace(Profile.of_columns(file, columns), first_bad=seen.first_bad)
        return SurveyedFile(chunks, profile.with_index(file, index), notices, features=features)

    def read(self, chunk: Chunk, reading: Reading, notices: Notices) -> Iterator[Rows]:
        layout: _BatchLayout = chunk.layout
        nesting = nesting_of(reading.declared, reading.also)
        nesting = dataclasses.replace(nesting, as_maps=layout.nesting.as_maps)
        row, unwanted = chunk.first_row, reading.unwanted(layout.names)
        parts, budget = self.parts(chunk, unwanted, nesting), None if self.has_even_parts else BATCH_BYTES
        for part in parts if self.has_even_parts else joined_parts(parts):
            with naming(chunk.file.url):
                for rows in part.as_rows(chunk.file, row, unwanted, nesting, budget):
                    yield layout.annotations.applied(rows, reading, notices)
            row += part.rows


def _index_of(schema: pa.Schema, rows: int) -> PandasIndex:
    return PandasIndex.of(schema.metadata, schema.names, rows)


def _contents(type: pa.DataType | None, seen: Contents | None, rows: int) -> Contents | None:
    if type is None:
        return seen
    if seen is None:
        return contents_of_type(type) if rows else without_values(type)
    return seen.merge(without_values(type))


@contextmanager
def naming(url: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{url}: {error}") from None
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise DataError(f"{url} is damaged, or has a column that cannot be read: {error}") from error
