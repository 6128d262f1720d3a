"""JSON Lines, or one array of objects. A chunk owns the lines that start in its byte range."""

import dataclasses
import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from shardwright.base import MAX_COLUMNS
from shardwright.base.notices import Notices
from shardwright.base.vectors import Integers
from shardwright.errors import DataError
from shardwright.schema.conform.json_features import nesting_of
from shardwright.schema.infer.contents import Contents, Sign
from shardwright.schema.infer.profile import Profile, profile_rows
from shardwright.sources.formats.compression import Pieces
from shardwright.sources.formats.jsonl.parse import parse_lines, scan_lines
from shardwright.sources.formats.text.stream import TO_THE_END, Head, TextForm, read_blocks
from shardwright.sources.model import Chunk, Reading, Source, SurveyedFile
from shardwright.table.files import InputFile
from shardwright.table.nested.flatten_python import TooSparseError, too_many_keys
from shardwright.table.nested.names import by_object, paths_to
from shardwright.table.nested.nesting import Nesting
from shardwright.table.rows import Rows

_BLOCK_BYTES = 4 << 20
_CAREFUL_BYTES = _REWRITE_BYTES = 1 << 20
_CAREFUL_LINES = 4096
_FEW_LINES = 512  # Fewer are not worth a batch of their own.
_NESTED = Contents(signs=Sign.EXACT_KEYS)
_BREAK, _WHOLE_LINES, _ROW = map(re.compile, (rb"\n", rb"(?s).*\n", rb"\S[^\n]*\n?"))
_STEPS = np.zeros(256, np.int8)  # How each byte changes the depth.
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
_MATTERS = bytes(byte in b'[]{},"\r\n' for byte in range(256))


@dataclass(frozen=True)
class _JsonLayout:
    form: TextForm
    nesting: Nesting
    twins: tuple[str, ...] = ()  # Keys that differ from another in letter case alone.


@dataclass
class _JsonSurvey:
    rows: int = 0
    lines: int = 0
    profile: Profile = field(default_factory=Profile)


class JsonLinesSource(Source):
    def plan(self, file: InputFile, reading: Reading) -> list[Chunk]:
        head = Head(file, reading.options.encoding)
        text, form = head.data.strip(), head.form
        if text.partition(b"\n")[0].rstrip() == b"{":
            raise DataError(
                f"{file.url} starts with a JSON object that is spread over several lines. If it holds rows, "
                "make it one array or an object on each line, as `jq -c .` does. If it only describes the "
                "data beside it, name the data with a glob."
            )
        if text.startswith(b"["):
            form = dataclasses.replace(form, rewrite=items_as_lines)
        elif b"\r" in text and b"\n" not in text:
            form = dataclasses.replace(form, rewrite=_with_line_feeds)
        layout = _JsonLayout(form, nesting_of(reading.declared, reading.also))
        ranges = reading.byte_ranges(0, file.size - form.bom_bytes) if form.is_seekable else [(0, file.size)]
        return [Chunk(file, "jsonl", start, end, layout) for start, end in ranges]

    def survey(self, chunk: Chunk, reading: Reading) -> _JsonSurvey:
        survey = _JsonSurvey()
        for rows, lines in _batches(chunk, chunk.layout.nesting, reading.most_rows):
            profile = survey.profile.merge(profile_rows(rows, weigh_numbers=reading.infers)).as_one_file()
            survey = _JsonSurvey(survey.rows + rows.input_rows, survey.lines + lines, profile)
            if len(profile.contents) > MAX_COLUMNS:
                name, count = Counter(name.partition("/")[0] for name in profile.contents).most_common(1)[0]
                widest = name if count > len(profile.contents) // 2 else None
                raise DataError(f"{chunk.file.url}: {too_many_keys(widest)}")
        return survey

    def combine(self, surveys: Sequence[tuple[Chunk, _JsonSurvey]], reading: Reading) -> SurveyedFile:
        chunks, names, values, row, line = [], [], Profile(), 0, 1
        for chunk, survey in surveys:
            if reading.most_rows and row + survey.rows > reading.most_rows:  # Each survey went as far.
                survey = self.survey(chunk, dataclasses.replace(reading, most_rows=reading.most_rows - row))
            if bad := survey.profile.first_bad:
                bad = dataclasses.replace(bad, row=bad.row + row, line=bad.line and bad.line + line - 1)
            values = values.merge(Profile(survey.profile.contents, first_bad=bad))
            names += survey.profile.names()
            chunks.append(dataclasses.replace(chunk, first_row=row, rows=survey.rows, first_line=line))
            row, line = row + survey.rows, line + survey.lines
            if row == reading.most_rows:
                break
        columns = {name: _NESTED if "/" in name else None for name in by_object(names)}
        layout = dataclasses.replace(chunks[0].layout, twins=_twins(columns))
        chunks = [dataclasses.replace(chunk, layout=layout, file_rows=row) for chunk in chunks]
        return SurveyedFile(chunks, Profile.of_columns(chunks[0].file, columns).merge(values))

    def read(self, chunk: Chunk, reading: Reading, notices: Notices) -> Iterator[Rows]:
        # Maps are those of the user's schema, as in the survey. An inferred one may only seem to have some.
        nesting = nesting_of(reading.declared, reading.also)
        for rows, _ in _batches(chunk, dataclasses.replace(nesting, as_maps=chunk.layout.nesting.as_maps)):
            nothing = pa.nulls(len(rows))
            for name in chunk.layout.twins:  # So that one is never taken for another that the batch lacks.
                rows.columns.setdefault(name, nothing)
            if rows.input_rows:
                yield rows


def _twins(names: Iterable[str]) -> tuple[str, ...]:
    paths = dict.fromkeys(path for name in names for path in paths_to(name))
    spellings = Counter(path.casefold() for path in paths)
    return tuple(path for path in paths if spellings[path.casefold()] > 1)


def _batches(chunk: Chunk, nesting: Nesting, most_rows: int | None = None) -> Iterator[tuple[Rows, int]]:
    """Batches of rows, each with the count of lines that it took."""
    row, line = chunk.first_row, chunk.first_line
    for data in _whole_lines(chunk):
        if most_rows is not None:  # Later lines must leave no trace in the types.
            wanted = chunk.first_row + most_rows - row
            last = next(itertools.islice(_ROW.finditer(data), wanted - 1, None), None)
            data = data[: last.end()] if last else data
        while data:
            try:
                rows, size, lines = _batch(chunk.file, data, row, line, nesting)
            except DataError as error:
                raise DataError(f"{chunk.file.url}: {error}") from None
            data, row, line = data[size:], row + rows.input_rows, line + lines
            if chunk.layout.form.rewrite is items_as_lines:  # Then the file's own lines are not known.
                rows.lines, rows.rejected = None, [dataclasses.replace(b, line=None) for b in rows.rejected]
            yield rows, lines
        if row - chunk.first_row == most_rows:
            return


def _batch(file: InputFile, data: memoryview, row: int, line: int, nesting: Nesting) -> tuple[Rows, int, int]:
    """The next rows, with the bytes and the lines that they took."""
    most_lines = _CAREFUL_LINES
    if not nesting:
        scanned = scan_lines(data)
        if scanned.columns is None and scanned.lines >= _FEW_LINES:
            scanned = scan_lines(data[: scanned.size])
        if scanned.columns is not None:
            numbers = np.arange(row, row + len(scanned.starts))
            raw = functools.partial(_raw, data, scanned.starts, row)
            rows = Rows(scanned.columns, numbers, file, line + scanned.places, raw=raw)
            return rows, scanned.size, scanned.lines
        most_lines = scanned.lines + _FEW_LINES
    text = bytes(data[: _line_end(data, _CAREFUL_BYTES)]).removesuffix(b"\n")
    lines = text.split(b"\n", most_lines)[:most_lines]
    while True:
        try:
            return parse_lines(lines, file, row, line, nesting), sum(map(len, lines)) + len(lines), len(lines)
        except TooSparseError as error:
            if len(lines) == 1:
                raise DataError(f"line {line}: {error}") from None
            lines = lines[: len(lines) // 2]


def _line_end(data: memoryview, start: int) -> int:
    return found.end() if (found := _BREAK.search(data, start)) else len(data)


def _raw(data: memoryview, starts: Integers, first_row: int, row: int) -> str:
    start = int(starts[row - first_row])
    return bytes(data[start : _line_end(data, start)]).rstrip(b"\r\n").decode()


def _whole_lines(chunk: Chunk) -> Iterator[memoryview]:
    form: TextForm = chunk.layout.form
    # From one byte before, the first line is always the end of one that the previous chunk owns.
    start, is_foreign = max(chunk.start - 1, 0), chunk.start > 0
    end = chunk.end if form.is_seekable else TO_THE_END
    for block in read_blocks(form, chunk.file, start, end, _BLOCK_BYTES):
        data = block.data
        first = _line_end(data, 0) if is_foreign else 0
        is_foreign = is_foreign and not _BREAK.search(data, 0, first)
        if last := _BREAK.search(data, min(block.stop - 1, len(data))):
            block.used = last.end()
        elif block.final or is_foreign:
            block.used = len(data)
        elif last := _WHOLE_LINES.match(data):
            block.used = last.end()
        yield data[first : block.used]


def _with_line_feeds(stream: BinaryIO, url: str) -> Pieces:
    """For a file whose lines end with CR alone."""
    while block := stream.read(_REWRITE_BYTES):
        yield block.replace(b"\r", b"\n")


def items_as_lines(stream: BinaryIO, url: str) -> Pieces:
    """One array's brackets and commas become line breaks, and its own line breaks spaces.

    Memory stays bounded, and the parser of lines checks each item.
    """
    depth, quotes, escape = 0, 0, b""
    while block := stream.read(_REWRITE_BYTES):
        plain = (escape + block).replace(b"\\\\", b"..").replace(b'\\"', b"..")[len(escape) :]
        escape = b"\\" if plain.endswith(b"\\") else b""
        places = np.flatnonzero(np.frombuffer(plain.translate(_MATTERS), np.bool_))
        text = np.frombuffer(block, np.uint8).copy()
        found = text[places]
        counts = quotes + np.cumsum(found == ord('"'))
        is_outside = counts % 2 == 0
        steps = _STEPS[found] * is_outside
        depths = depth + np.cumsum(steps)
        is_break = (found == ord("\n")) | (found == ord("\r"))
        text[places[is_break]] = np.where(is_outside[is_break], ord(" "), 0)  # A string may hold neither.
        text[places[(depths == 1) & ((steps == 1) | (is_outside & (found == ord(","))))]] = ord("\n")
        if len(ends := places[(depths == 0) & (steps == -1)]):
            rest = block[ends[0] + 1 :]
            while not rest.strip() and (rest := stream.read(_REWRITE_BYTES)):
                pass
            if rest or block[ends[0]] != ord("]"):
                raise DataError(
                    f"{url} starts with a JSON array, but is not one array. A file must hold one array of "
                    "objects, or an object on each line."
                )
            yield text[: ends[0]].tobytes()
            return
        if len(places):
            depth, quotes = int(depths[-1]), int(counts[-1])
        yield text.tobytes()
    raise DataError(f"{url}: the JSON array never ends, so the file was cut short or has a stray quote.")
