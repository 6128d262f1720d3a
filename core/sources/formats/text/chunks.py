"""Delimited text in chunks that are exact, though cells may hold line breaks.

A chunk owns the records that start inside its range. Where its first record starts is a guess, which
is checked against where the previous chunk ended. A wrong guess costs a second survey, never a row.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from shardwright import _kernel
from shardwright.errors import Notices
from shardwright.schema.cells.numbers import ALL_TEXT, CellProfile
from shardwright.schema.cells.parse import NUMBER_KINDS, CellTable, Edges, Tallies, not_utf8, parse_columns
from shardwright.schema.infer.profile import Profile
from shardwright.sources.formats.opening import changed_error
from shardwright.sources.formats.text import records, stream
from shardwright.sources.formats.text.records import END, FAULT, LINE, NULLS, START, Grammar, find_cells
from shardwright.sources.formats.text.stream import OVERHANG, TO_THE_END, Head, TextForm, read_blocks
from shardwright.sources.model import Chunk, Reading, Source, SurveyedFile
from shardwright.storage import is_local
from shardwright.table.arrays import without
from shardwright.table.files import CellStyle, InputFile
from shardwright.table.rows import Faults, Rows, faults_at

BATCH_BYTES = 4 << 20

_BYTES_PER_COLUMN = 8 << 10  # Each column of a batch has a fixed cost, so wide batches are larger.


@dataclass(frozen=True, kw_only=True)
class TextLayout:
    form: TextForm
    grammar: Grammar
    start: int = 0  # Of the first row.
    first_line: int = 1
    columns: tuple[str, ...]
    tallied: Sequence[int] = ()  # The columns that the survey profiles, in both `styles`.
    styles: tuple[CellStyle, CellStyle] = (CellStyle(), CellStyle())
    tail_bytes: int = 0  # How much of the file's end the survey keeps.
    doubts_quotes: bool = False  # Whether the survey looks for rows between two stray quotes.
    missing: tuple[bytes, ...] = ()
    guesses: tuple[tuple[str, str], ...] = ()  # Options that were detected, with their values.
    is_utf8: bool = True  # Known once the file is surveyed.
    nulls: bool = False  # Whether \N is missing, and backslashes are weighed.

    def chunks(self, file: InputFile, format: str, reading: Reading) -> list[Chunk]:
        ranges = reading.byte_ranges(self.start, file.size - self.form.bom_bytes)
        ranges = ranges if self.form.is_seekable else [(self.start, TO_THE_END)]
        missing = {text.encode(errors="backslashreplace") for text in reading.options.missing} - {b""}
        layout = replace(self, missing=tuple(sorted(missing))) if missing else self
        return [Chunk(file, format, start, end, layout) for start, end in ranges]


@dataclass
class TextSurvey:
    start: int
    end: int
    rows: int = 0
    lines: int = 0
    blanks: int = 0
    repeats: int = 0
    problem: int = 0  # Not raised yet, since it may come of a wrong start.
    backslashes: int = 0
    is_utf8: bool = True
    tail: bytes = b""
    profiles: list[CellProfile] = field(default_factory=list)  # Of each tallied column, one for each style.

    def extend(self, more: "TextSurvey", layout: TextLayout) -> None:
        self.end, self.problem = more.end, more.problem
        self.rows, self.lines = self.rows + more.rows, self.lines + more.lines
        self.blanks, self.repeats = self.blanks + more.blanks, self.repeats + more.repeats
        self.backslashes |= more.backslashes
        self.is_utf8 &= more.is_utf8
        self.tail = (self.tail + more.tail)[-layout.tail_bytes :]
        self.profiles = list(map(CellProfile.merge, self.profiles, more.profiles)) or more.profiles


Surveys = Sequence[tuple[Chunk, TextSurvey]]


class TextSource(Source):
    def survey(self, chunk: Chunk, reading: Reading, start: int | None = None) -> TextSurvey:
        layout: TextLayout = chunk.layout
        if start is None:
            start = chunk.start if chunk.start == layout.start else _guess_start(chunk)
        survey, tallies = TextSurvey(start, start), Tallies(layout.tallied, layout.styles)
        grammar, size = layout.grammar, BATCH_BYTES if is_local(chunk.file.url) else 2 * BATCH_BYTES
        most = TO_THE_END if reading.most_rows is None else reading.most_rows
        only_counts = not layout.tallied and reading.most_rows is None  # Which is faster than finding cells.
        try:
            for block in read_blocks(layout.form, chunk.file, start, chunk.end, size):
                given = (block.data, grammar, block.final, block.stop)
                if only_counts:
                    scan = records.scan_records(*given)
                if not only_counts or (layout.doubts_quotes and scan.lines > scan.rows):
                    scan, places, table = find_cells(*given, most - survey.rows)
                if layout.doubts_quotes and scan.lines > scan.rows:
                    line = records.first_swallowing(block.data, places, scan.lines, grammar)
                    scan = scan if line is None else scan._replace(lines=line, problem=records.SWALLOWED)
                text, block.used = block.data[: scan.size], scan.size
                signs = records.weigh_backslashes(text, grammar) if layout.nulls else 0
                if layout.tallied:
                    tallies.add(replace(table, missing=layout.missing, nulls=bool(signs & NULLS)))
                counts = (scan.rows, scan.lines, scan.blanks, scan.repeats, scan.problem)
                tail = bytes(text[-layout.tail_bytes :]) if layout.tail_bytes else b""
                is_utf8, end = _kernel.is_utf8(text), survey.end + scan.size
                survey.extend(TextSurvey(survey.end, end, *counts, signs, is_utf8, tail), layout)
                if survey.problem or survey.rows == most:
                    break
        except stream.LongRecordError:
            survey.problem = records.TOO_LONG
        survey.profiles = tallies.profiles()
        return survey

    def joined(self, surveys: Surveys, reading: Reading) -> tuple[list[Chunk], TextSurvey]:
        """The exact chunks, and the survey of the whole file as far as its first problem."""
        first, chunks = surveys[0][0], []
        whole = TextSurvey(first.layout.start, first.layout.start)
        for chunk, survey in surveys:
            if whole.problem or (whole.end >= chunk.end and chunk is not first):
                continue
            if survey.start != whole.end or survey.rows > (reading.most_rows or TO_THE_END) - whole.rows:
                most = reading.most_rows and max(reading.most_rows - whole.rows, 0)
                survey = self.survey(chunk, replace(reading, most_rows=most), whole.end)
            if survey.rows:
                place = (survey.start, survey.end, None, whole.rows, survey.rows)
                line = first.layout.first_line + whole.lines
                chunks.append(Chunk(first.file, chunk.format, *place, first_line=line))
            whole.extend(survey, first.layout)
        return chunks, whole

    def combine(self, surveys: Surveys, reading: Reading) -> SurveyedFile:
        file, layout = surveys[0][0].file, surveys[0][0].layout
        chunks, whole = self.joined(surveys, reading)
        if whole.problem:
            raise stream.problem_error(file, layout.first_line + whole.lines, whole.problem)
        profile = Profile.of_columns(file, dict.fromkeys(layout.columns, ALL_TEXT))
        guesses = {"encoding": layout.form.encoding, **dict(layout.guesses)}
        return SurveyedFile(with_layout(chunks, layout, whole), profile, guesses=guesses)


class LinesSource(TextSource):
    """Plain text, with a row for each line."""

    def plan(self, file: InputFile, reading: Reading) -> list[Chunk]:
        form, grammar = Head(file, reading.options.encoding).form, Grammar("\n", keep_blank=True)
        return TextLayout(form=form, grammar=grammar, columns=("text",)).chunks(file, "text", reading)

    def read(self, chunk: Chunk, reading: Reading, notices: Notices) -> Iterator[Rows]:
        for rows, table, _ in read_cell_batches(chunk, 1):
            rows.columns["text"] = table.texts(0).fill_null("")
            yield rows.reject(encoding_faults(rows.columns, chunk.layout))


def _guess_start(chunk: Chunk) -> int:
    """The next line's start, unless the text after it makes more sense as the inside of a quoted cell."""
    grammar = chunk.layout.grammar
    with chunk.layout.form.open(chunk.file, chunk.start - 1) as text:
        data = text.read(min(stream.HEAD_BYTES, OVERHANG + chunk.end - chunk.start))
        while not (found := stream.LINE_END.search(data, 0, len(data) - 1)):
            if len(data) > chunk.end - chunk.start or not (more := text.read(3 * len(data))):
                return chunk.end
            data += more
        start, data = chunk.start - 1 + found.end(), data[found.end() :]
        if not grammar.quote:
            return start
        for size in (0, 1 << 20):
            data += text.read(size)
            scan, places, _ = find_cells(data, grammar, False, len(data))
            if scan.rows and not scan.problem and not places[:, FAULT].any():
                break
            inside, places, _ = find_cells(grammar.quote.encode() + data, grammar, False, 1)
            if inside.size and not (places[:, FAULT] == records.MALFORMED).any():
                return start + inside.size - 1
            if inside.size or inside.problem:
                break
    return start


def with_layout(chunks: list[Chunk], layout: TextLayout, whole: TextSurvey) -> list[Chunk]:
    """The chunks, with what only the whole file can tell."""
    layout = replace(layout, is_utf8=whole.is_utf8, nulls=bool(whole.backslashes & NULLS))
    return [replace(chunk, layout=layout, file_rows=whole.rows) for chunk in chunks]


def read_cell_batches(chunk: Chunk, columns: int) -> Iterator[tuple[Rows, CellTable, dict[int, int]]]:
    """Rows with no columns yet, their cells, and the scanner's faults. Batches suit this many columns."""
    layout: TextLayout = chunk.layout
    size = min(max(BATCH_BYTES, columns * _BYTES_PER_COLUMN), 4 * BATCH_BYTES)
    row, line = chunk.first_row, chunk.first_line
    most = records.MOST_CELLS // max(columns, 1) + 1  # RTP has more columns than cells.
    for block in read_blocks(layout.form, chunk.file, chunk.start, chunk.end, size):
        scan, places, table = find_cells(block.data, layout.grammar, block.final, block.stop, most)
        if scan.problem or row + scan.rows > chunk.first_row + chunk.rows:
            raise changed_error(chunk.file)
        if scan.rows:
            numbers, lines = np.arange(row, row + scan.rows), places[:, LINE].astype(np.int64) + line
            rows = Rows({}, numbers, chunk.file, lines, raw=functools.partial(_raw, block.data, places, row))
            yield rows, replace(table, missing=layout.missing, nulls=layout.nulls), nonzero(places[:, FAULT])
        row, line, block.used = row + scan.rows, line + scan.lines, scan.size


def nonzero(faults: Edges) -> dict[int, int]:
    """The kernel's faults, by the index of their row."""
    return {index: int(faults[index]) for index in np.flatnonzero(faults).tolist()}


class Selection:
    """The columns of a table of cells that a job needs, with numbers parsed straight from the text."""

    def __init__(self, names: Mapping[int, str], style: CellStyle, reading: Reading) -> None:
        """`names` are the table's columns by their places."""
        types = dict.fromkeys(reading.also) | (reading.declared.scalar_types if reading.declared else {})
        if folded := {source.casefold(): types[source] for source in types.keys() - {*names.values()}}:
            dropped = reading.declared.drop if reading.declared else ()
            respelled = (name for name in names.values() if name.casefold() in folded and name not in dropped)
            types = {name: folded[name.casefold()] for name in respelled} | types
        self.names = {place: name for place, name in names.items() if name in types or reading.infers}
        self._style, self._types = style, {place: types.get(name) or "" for place, name in self.names.items()}

    def add_to(self, rows: Rows, table: CellTable, layout: TextLayout, notices: Notices) -> Faults:
        """Give the rows these columns, and return what is wrong with their numbers and their text."""
        faults, converted = Faults(), parse_columns(table, self._types, self._style, notices)
        for (place, name), (column, wrong) in zip(self.names.items(), converted, strict=True):
            rows.columns[name] = column
            if self._types[place] not in NUMBER_KINDS and self._types[place] != "string":
                rows.cells[name] = self._style  # It is left for its features to parse.
            for index, fault in wrong.items():
                faults.setdefault(index, replace(fault, column=name))
        return faults | encoding_faults(rows.columns, layout)


def encoding_faults(columns: dict[str, pa.Array], layout: TextLayout) -> Faults:
    """Find the cells that are not text in the file's encoding, and put nulls in their place."""
    faults: Faults = {}
    reason = f"the text is not valid {layout.form.encoding.upper()}"
    fix = "Name the file's encoding with --encoding, such as cp1252, cp1251 or shift_jis."
    for name, column in () if layout.is_utf8 else columns.items():
        if column.type == pa.string():
            cells = column.view(pa.binary())
            columns[name] = without(column, bad := not_utf8(cells))
            faults = faults_at(cells, bad, reason, fix, name) | faults
    return faults


def _raw(data: memoryview, places: Edges, first_row: int, row: int) -> str:
    place = places[row - first_row]
    return str(data[place[START] : place[END]], "utf-8", "backslashreplace")
