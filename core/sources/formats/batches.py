"""What the formats share whose readers give Arrow batches: their types follow the rules of Parquet's."""

import dataclasses
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import pyarrow as pa

from shardwright.base.limits import MAX_COLUMNS
from shardwright.base.notices import Notices
from shardwright.errors import DataError
from shardwright.schema.arrow_fields import described_columns, with_class_names
from shardwright.schema.conform.json_features import nesting_of
from shardwright.schema.infer.contents import Contents, contents_of_type, without_values
from shardwright.schema.infer.profile import Profile
from shardwright.schema.model import Feature
from shardwright.sources.formats.calendars import calendar_keys, in_gregorian
from shardwright.sources.formats.parts import Part, flat_types, joined_parts
from shardwright.sources.model import Chunk, Reading, Source, SurveyedFile
from shardwright.table.files import InputFile
from shardwright.table.logical import unknown_types
from shardwright.table.nested.flatten_python import too_many_keys
from shardwright.table.nested.names import by_object
from shardwright.table.nested.nesting import Nesting
from shardwright.table.pandas_index import PandasIndex
from shardwright.table.rows import Rows


class FileOutline(NamedTuple):
    """What a file's head or footer says."""

    schema: pa.Schema
    start: int  # Positions are the format's own: bytes, batches or stripes.
    end: int
    rows: int | None = None
    is_divisible: bool = True  # Whether reading can start at any position, not only where a part ended.
    known: Mapping[str, Contents] = {}  # Of the columns that need no survey.


@dataclass(frozen=True)
class _BatchLayout:
    names: tuple[str, ...]  # Of the top-level columns.
    index: PandasIndex
    labels: tuple[Feature, ...]
    nesting: Nesting  # Of the user's schema. An inferred one may only seem to have maps.
    calendar: dict[bytes, bytes]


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
        is_blank = not file.size and self.format != "arrow"  # As Hive leaves a part that got no rows.
        outline = FileOutline(pa.schema([]), 0, 0) if is_blank else self.outline(file)
        unknown = reading.refuse_unknown(file, unknown_types(outline.schema))
        with _naming(file):
            flat_types(outline.schema)  # Refuses repeated names and too many columns.
        start, length = outline.start, outline.end - outline.start
        # Under --limit, one survey can stop at the very row. Settling cuts what it saw into chunks.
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
                with _naming(chunk.file):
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
        nesting, calendar = nesting_of(reading.declared, reading.also), calendar_keys(outline.schema.metadata)
        layout = _BatchLayout(tuple(outline.schema.names), index, labels, nesting, calendar)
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
        parts = self.parts(chunk, unwanted, nesting)
        for part in parts if self.has_even_parts else joined_parts(parts):
            with _naming(chunk.file):
                for rows in part.as_rows(chunk.file, row, unwanted, nesting, self.has_even_parts):
                    columns = in_gregorian(rows.columns, layout.calendar)
                    columns = with_class_names(columns, layout.labels, reading.declared, notices)
                    if layout.index.name:
                        columns = columns | layout.index.columns(int(rows.numbers[0]), len(rows))
                    yield dataclasses.replace(rows, columns=columns)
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
def _naming(file: InputFile) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{file.url}: {error}") from None
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise DataError(f"{file.url} is damaged, or has a column that cannot be read: {error}") from error
