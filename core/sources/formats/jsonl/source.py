"""JSON Lines, or one array of objects. A chunk owns the lines that start in its byte range."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from shardwright.base.limits import MAX_COLUMNS, MAX_RECORD_BYTES
from shardwright.base.notices import Notices
from shardwright.base.vectors import Integers
from shardwright.errors import DataError
from shardwright.schema.conform.json_features import nesting_of
from shardwright.schema.infer.contents import Contents, Sign
from shardwright.schema.infer.profile import Profile, profile_rows
from shardwright.sources.formats.jsonl.array import items_as_lines
from shardwright.sources.formats.jsonl.native import scan_lines
from shardwright.sources.formats.jsonl.python import parse_lines
from shardwright.sources.formats.text.encoding import rewritten
from shardwright.sources.formats.text.stream import Head, TextForm
from shardwright.sources.model import Chunk, Reading, Source, SurveyedFile
from shardwright.table.files import InputFile
from shardwright.table.nested.flatten_python import TooSparseError, too_many_keys
from shardwright.table.nested.names import by_object, paths_to
from shardwright.table.nested.nesting import Nesting
from shardwright.table.rows import Rows

_BLOCK_BYTES = 4 << 20
_OVERHANG = 4 << 10  # Read past a chunk's end, for the line that straddles it.
_CAREFUL_BYTES = 1 << 20
_CAREFUL_LINES = 4096
_FEW_LINES = 512  # Fewer are not worth a batch of their own.
_NESTED = Contents(signs=Sign.EXACT_KEYS)


@dataclass(frozen=True)
class _JsonLayout:
    form: TextForm
    is_array: bool  # Then each item is made a line, so the file's own lines are not known.
    line_end: bytes
    nesting: Nesting
    twins: tuple[str, ...] = ()  # Keys that differ from another in letter case alone.

    @property
    def is_stream(self) -> bool:
        return self.is_array or not self.form.is_seekable


@dataclass
class _JsonSurvey:
    rows: int = 0
    lines: int = 0
    profile: Profile = field(default_factory=Profile)


class JsonLinesSource(Source):
    def plan(self, file: InputFile, reading: Reading) -> list[Chunk]:
        head = Head(file, reading.options.encoding)
        text = head.data.strip()
        if text.partition(b"\n")[0].rstrip() == b"{":
            raise DataError(
                f"{file.url} starts with a JSON object that is spread over several lines. If it holds rows, "
                "make it one array or an object on each line, as `jq -c .` does. If it only describes the "
                "data beside it, name the data with a glob."
            )
        is_array = text.startswith(b"[")
        line_end = b"\r" if b"\r" in text and b"\n" not in text and not is_array else b"\n"
        layout = _JsonLayout(head.form, is_array, line_end, nesting_of(reading.declared, reading.also))
        size = file.size - head.form.bom_bytes
        ranges = [(0, file.size)] if layout.is_stream else reading.byte_ranges(0, size)
        return [Chunk(file, "jsonl", start, end, layout) for start, end in ranges]

    def survey(self, chunk: Chunk, reading: Reading) -> _JsonSurvey:
        survey = _JsonSurvey()
        for rows, lines in _batches(chunk, reading.most_rows):
            survey.rows += len(rows) + len(rows.rejected)
            survey.lines += lines
            survey.profile = survey.profile.merge(
                profile_rows(rows, weigh_numbers=reading.infers)
            ).as_one_file()
            if len(survey.profile.contents) > MAX_COLUMNS:
                raise DataError(f"{chunk.file.url}: {too_many_keys(_widest(survey.profile))}")
        return survey

    def combine(self, surveys: Sequence[tuple[Chunk, _JsonSurvey]], reading: Reading) -> SurveyedFile:
        file = surveys[0][0].file
        if reading.most_rows is not None:  # Each survey may have gone as far, but only one row is the last.
            surveys = list(self._first_rows(surveys, reading))
        names = by_object(name for _, survey in surveys for name in survey.profile.names())
        layout = dataclasses.replace(surveys[0][0].layout, twins=_twins(names))
        total = sum(survey.rows for _, survey in surveys)
        profile = Profile.of_columns(file, {name: _NESTED if "/" in name else None for name in names})
        chunks, row, line = [], 0, 1
        for chunk, survey in surveys:
            if bad := survey.profile.first_bad:
                bad = dataclasses.replace(bad, row=bad.row + row, line=bad.line and bad.line + line - 1)
            profile = profile.merge(Profile(survey.profile.contents, first_bad=bad))
            chunks.append(
                Chunk(file, chunk.format, chunk.start, chunk.end, layout, row, survey.rows, total, line)
            )
            row, line = row + survey.rows, line + survey.lines
        return SurveyedFile(chunks, profile)

    def _first_rows(
        self, surveys: Iterable[tuple[Chunk, _JsonSurvey]], reading: Reading
    ) -> Iterator[tuple[Chunk, _JsonSurvey]]:
        left = reading.most_rows or 0
        for chunk, survey in surveys:
            if survey.rows > left:
                survey = self.survey(chunk, dataclasses.replace(reading, most_rows=left))
            yield chunk, survey
            if not (left := left - survey.rows):
                return

    def read(self, chunk: Chunk, reading: Reading, notices: Notices) -> Iterator[Rows]:
        # Maps are those of the user's schema, as in the survey. An inferred one may only seem to have some.
        nesting = nesting_of(reading.declared, reading.also)
        nesting = dataclasses.replace(nesting, as_maps=chunk.layout.nesting.as_maps)
        layout = dataclasses.replace(chunk.layout, nesting=nesting)
        for rows, _ in _batches(dataclasses.replace(chunk, layout=layout)):
            nothing = pa.nulls(len(rows))
            for name in layout.twins:  # So that one is never taken for another that the batch lacks.
                rows.columns.setdefault(name, nothing)
            if len(rows) or rows.rejected:
                yield rows


def _twins(names: Iterable[str]) -> tuple[str, ...]:
    paths = dict.fromkeys(path for name in names for path in paths_to(name))
    spellings = Counter(path.casefold() for path in paths)
    return tuple(path for path in paths if spellings[path.casefold()] > 1)


def _widest(profile: Profile) -> str | None:
    """The top-level object that has the most keys."""
    name, count = Counter(name.partition("/")[0] for name in profile.contents).most_common(1)[0]
    return name if count > len(profile.contents) // 2 else None


def _batches(chunk: Chunk, most_rows: int | None = None) -> Iterator[tuple[Rows, int]]:
    """Batches of rows, each with the count of lines that it took."""
    row, line = chunk.first_row, chunk.first_line
    for data, start, end in _blocks(chunk):
        while start < end:
            try:
                rows, size, lines = _batch(chunk, data, start, end, row, line)
            except DataError as error:
                raise DataError(f"{chunk.file.url}: {error}") from None
            count = len(rows) + len(rows.rejected)
            if most_rows is not None and (wanted := chunk.first_row + most_rows - row) < count:
                assert rows.lines is not None
                last = sorted([*rows.lines.tolist(), *(bad.line or 0 for bad in rows.rejected)])[wanted - 1]
                end = start + sum(
                    len(each) + 1 for each in data[start:end].split(chunk.layout.line_end)[: last - line + 1]
                )
                continue  # Again, so that the later lines leave no trace in the types.
            start, row, line = start + size, row + count, line + lines
            if chunk.layout.is_array:
                rows.lines, rows.rejected = None, [dataclasses.replace(b, line=None) for b in rows.rejected]
            yield rows, lines
            if row - chunk.first_row == most_rows:
                return


def _batch(chunk: Chunk, data: bytearray, start: int, end: int, row: int, line: int) -> tuple[Rows, int, int]:
    """The next rows, with the bytes and the lines that they took."""
    layout: _JsonLayout = chunk.layout
    view, most_lines = memoryview(data)[start:end], _CAREFUL_LINES
    if layout.line_end == b"\n" and not layout.nesting:
        scanned = scan_lines(view)
        if scanned.columns is None and scanned.lines >= _FEW_LINES:
            scanned = scan_lines(view[: scanned.size])
        if scanned.columns is not None:
            numbers = np.arange(row, row + len(scanned.starts))
            raw = _raw_text(data, start + scanned.starts, row)
            rows = Rows(scanned.columns, numbers, chunk.file, line + scanned.places, raw=raw)
            return rows, scanned.size, scanned.lines
        most_lines = scanned.lines + _FEW_LINES
    stop = data.find(layout.line_end, start + _CAREFUL_BYTES, end) + 1 or end
    *lines, rest = bytes(view[: stop - start]).split(layout.line_end, most_lines)
    if rest and len(lines) < most_lines:  # The file's last line may have no end.
        lines, rest = [*lines, rest], b""
    size = stop - start - len(rest)
    while True:
        try:
            return parse_lines(lines, chunk.file, row, line, layout.nesting), size, len(lines)
        except TooSparseError as error:
            if len(lines) == 1:
                raise DataError(f"line {line}: {error}") from None
            lines = lines[: len(lines) // 2]
            size = sum(map(len, lines)) + len(lines)


def _raw_text(data: bytearray, starts: Integers, first_row: int) -> Callable[[int], str]:
    def raw(row: int) -> str:
        start = int(starts[row - first_row])
        end = data.find(b"\n", start)
        return data[start : None if end < 0 else end].rstrip(b"\r").decode()

    return raw


def _blocks(chunk: Chunk) -> Iterator[tuple[bytearray, int, int]]:
    """The chunk's whole lines: some bytes at a time, and where in them the lines start and end."""
    layout: _JsonLayout = chunk.layout
    # From one byte before, the first line is always the end of one that the previous chunk owns.
    position = max(chunk.start - 1, 0)
    end = math.inf if layout.is_stream else chunk.end
    is_foreign = chunk.start > 0
    rest = bytearray()
    stream = layout.form.open(chunk.file, position)
    with rewritten(stream, items_as_lines(stream, chunk.file.url)) if layout.is_array else stream as stream:
        while position < end:
            size = max(len(rest), int(min(_BLOCK_BYTES, end - position + _OVERHANG)))
            data = _read_on(stream, rest, size)
            is_final = len(data) == len(rest)
            first = data.find(layout.line_end)
            if not is_foreign and (len(data) if first < 0 else first) > MAX_RECORD_BYTES:
                raise DataError(
                    f"{chunk.file.url}: the line at byte {position:,} is longer than the limit of "
                    f"{MAX_RECORD_BYTES >> 20} MiB. Check that each object is on a line of its own."
                )
            stop = len(data) if is_final or (is_foreign and first < 0) else data.rfind(layout.line_end) + 1
            if position + stop > end:
                stop = data.find(layout.line_end, int(end) - position - 1) + 1 or stop
            start = 0
            if is_foreign:
                start, is_foreign = (stop, True) if first < 0 else (first + 1, False)
            yield data, start, stop
            if is_final:
                return
            position, rest = position + stop, data[stop:]


def _read_on(stream: Any, rest: bytearray, size: int) -> bytearray:
    """`rest`, and about `size` bytes more."""
    data = bytearray(len(rest) + size)
    data[: len(rest)] = rest
    with memoryview(data)[len(rest) :] as room:
        count = stream.readinto(room)
    del data[len(rest) + count :]
    return data
