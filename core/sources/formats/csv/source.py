"""CSV and TSV files."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from shardwright.base.notices import Notices
from shardwright.base.pickling import PickledOnce
from shardwright.base.units import counted
from shardwright.errors import DataError, excerpt
from shardwright.schema.cells.parse import NUMBER_KINDS
from shardwright.schema.cells.profile import ALL_TEXT, CellProfile
from shardwright.schema.cells.table import DUMP
from shardwright.schema.infer.profile import Profile
from shardwright.schema.model import AUTO
from shardwright.sources.formats.csv import dialect as csv_dialect
from shardwright.sources.formats.csv import marks as csv_marks
from shardwright.sources.formats.csv import notices as csv_notices
from shardwright.sources.formats.csv.header import Header, read_header, refuse_prose, unique_names
from shardwright.sources.formats.csv.sample import FirstRecords
from shardwright.sources.formats.csv.totals import LABEL, Total, find_total
from shardwright.sources.formats.text import chunks as text_chunks
from shardwright.sources.formats.text.chunks import TextLayout, TextSurvey
from shardwright.sources.formats.text.columns import Selection
from shardwright.sources.formats.text.records import (
    AT_BREAKS,
    AT_EDGES,
    MALFORMED,
    NULLS,
    STRAY,
    Grammar,
    count_lines,
)
from shardwright.sources.formats.text.stream import Head
from shardwright.sources.model import Chunk, Reading, Source, SurveyedFile
from shardwright.sources.options import spell
from shardwright.table.cell_style import CellStyle
from shardwright.table.files import InputFile
from shardwright.table.rows import BadRow, Fault, Rows

_NO_ROW = re.compile(r" *#|//|```|\((?=\d+ rows?\b)")  # The last is how psql and sqlcmd count their rows.


@dataclass(frozen=True, kw_only=True)
class CsvLayout(TextLayout, PickledOnce):
    """Most files of a job have the same, and each chunk carries it through three shuffles."""

    header: Header
    remarks: tuple[str, ...] = ()  # On what was guessed from the file's start.
    labelled_first: bytes = b""  # The first row, if its label is that of a total.
    is_dump: bool | None = None  # None where only the whole file can tell.
    plain_escape: str = ""  # The grammar's escape, if the file turns out to be no dump.
    # Known once the file is settled:
    names: dict[int, str] = field(default_factory=dict, hash=False)
    style: CellStyle = field(default_factory=CellStyle)


class CsvSource(Source):
    def plan(self, file: InputFile, reading: Reading) -> list[Chunk]:
        options = reading.options
        head = Head(file, options.encoding)
        sample = csv_dialect.sniff(head, options)
        refuse_prose(file.url, sample, reading)
        header = read_header(head, sample, reading)
        first = b"".join(map(sample.text, sample.table[header.present :][:1]))
        width = max(len(header.names), 1)
        layout = CsvLayout(
            form=head.form,
            grammar=sample.grammar._replace(
                keep_blank=options.keep_blank_rows,
                fewest=max(header.fewest, 1),
                width=width,
                headings=header.headings,
            ),
            start=header.start,
            first_line=count_lines(head.data[: header.start]) + 1,
            tallied=range(len(header.names))
            if reading.infers
            else _columns_in_doubt(sample, header, reading),
            styles=csv_marks.candidate_styles(options),
            tail_bytes=0 if options.totals == "keep" else max(512, 64 * width),
            doubts_quotes=options.quote is None and bool(sample.grammar.quote) and width > 1,
            labelled_first=first if LABEL.search(first) else b"",
            nulls=options.escape != "",
            is_dump=sample.is_dump,
            plain_escape=sample.escape,
            header=header,
            remarks=tuple(csv_notices.about_head(file.url, sample, header, reading)),
        )
        return text_chunks.plan_chunks(file, "csv", layout, reading)

    def survey(self, chunk: Chunk, reading: Reading) -> TextSurvey:
        return text_chunks.survey_text(chunk, reading)

    def combine(self, surveys: Sequence[tuple[Chunk, TextSurvey]], reading: Reading) -> SurveyedFile:
        file, options, notices = surveys[0][0].file, reading.options, Notices()
        chunks, whole, layout = _join_surveys(surveys, reading)
        layout = text_chunks.settled_layout(file, layout, whole)
        written = _decoded_names(file, layout, reading)
        names = dict(enumerate(unique_names(written)))
        style, profiles = _weigh_columns(file, layout, names, whole, reading, notices)
        chunks = text_chunks.with_layout(chunks, layout)
        is_whole = chunks and layout.tail_bytes and whole.rows < (reading.most_rows or math.inf)
        if is_whole and (total := find_total(chunks, layout.labelled_first, whole.tail, style, reading)):
            return self._without(total, [chunk for chunk, _ in surveys], reading)
        renamed = []
        if layout.header.present or options.columns:
            seen = dict(zip(layout.tallied, whole.profiles[0], strict=True))
            while names and not written[last := len(names) - 1] and seen[last] == CellProfile():
                del names[last]
            renamed = [name for place, name in names.items() if name != written[place]]
        backslashes = csv_notices.about_backslashes(
            whole.backslashes, layout.grammar.escape, layout.is_dump is None, options
        )
        for remark in (*layout.remarks, *backslashes, *csv_notices.about_file(renamed, whole, options)):
            notices.add_for_file(file.url, remark)
        layout = dataclasses.replace(layout, names=names, style=style)
        infers = reading.infers
        columns = {name: profiles[place] if infers else ALL_TEXT for place, name in names.items()}
        return SurveyedFile(
            text_chunks.with_layout(chunks, layout),
            Profile.of_columns(file, columns),
            notices,
            _guesses(layout, any(map(csv_marks.is_in_doubt, profiles.values()))),
            marks=frozenset(
                (name, style.decimal)
                for place, name in names.items()
                if csv_marks.has_marks(profiles.get(place))
            ),
        )

    def _without(self, total: Total, planned: list[Chunk], reading: Reading) -> SurveyedFile:
        """The file is surveyed again, since the total's label may have made a column text."""
        if reading.options.totals != "drop" or total.has_subtotals:
            drop = "--comment TEXT for rows that start so" if total.has_subtotals else "--totals drop"
            raise DataError(
                f"{planned[0].file.url}, line {total.line}: this row is a total, with the sums of the other "
                f"rows{' and of their subtotals' * total.has_subtotals}. To leave it out, pass {drop}. "
                "To keep it, pass --totals keep."
            )
        layout: CsvLayout = planned[0].layout
        grammar = layout.grammar._replace(headings=(*layout.grammar.headings, total.text))
        layout = dataclasses.replace(layout, grammar=grammar, tail_bytes=0)
        planned = [dataclasses.replace(chunk, layout=layout) for chunk in planned]
        return self.combine([(chunk, self.survey(chunk, reading)) for chunk in planned], reading)

    def read(self, chunk: Chunk, reading: Reading, notices: Notices) -> Iterator[Rows]:
        layout: CsvLayout = chunk.layout
        selection = Selection(layout.names, reading)
        for rows, table, counts in text_chunks.read_cell_batches(chunk, reading, len(selection.places)):
            faults = selection.add_to(rows, table, layout.style, notices)
            faults |= text_chunks.encoding_faults(rows.columns, layout)
            for index in np.flatnonzero(counts).tolist():
                faults[index] = _shape_fault(
                    int(counts[index]), layout.grammar, bool(reading.options.columns)
                )
            rows = rows.reject(faults)
            rows.rejected = [_with_likely_fix(bad) for bad in rows.rejected]
            yield rows


def _join_surveys(
    surveys: Sequence[tuple[Chunk, TextSurvey]], reading: Reading
) -> tuple[list[Chunk], TextSurvey, CsvLayout]:
    """A file is a dump if it has \\N, and no backslash that a dump would have escaped."""
    layout: CsvLayout = surveys[0][0].layout
    chunks, whole = text_chunks.join_surveys(surveys, reading)
    escape = DUMP if whole.backslashes & (NULLS | STRAY) == NULLS else layout.plain_escape
    if layout.is_dump is not None or escape == layout.grammar.escape:
        return chunks, whole, layout
    layout = dataclasses.replace(
        layout, grammar=layout.grammar._replace(escape=escape), is_dump=escape == DUMP
    )
    if whole.problem or whole.backslashes & (AT_EDGES | AT_BREAKS):  # Else the cells stay where they were.
        again = (dataclasses.replace(chunk, layout=layout) for chunk, _ in surveys)
        surveys = [(chunk, text_chunks.survey_text(chunk, reading)) for chunk in again]
        chunks, whole = text_chunks.join_surveys(surveys, reading)
    return chunks, whole, layout


def _number_columns(reading: Reading) -> dict[str, str | None]:
    """Of each column that the schema reads, by its folded name, its type if it may hold numbers."""
    features = reading.declared.features if reading.declared else ()
    numbers = (f for f in features if f.type == AUTO or (f.type in NUMBER_KINDS and not f.shape))
    return {f.source.casefold(): None for f in features} | {
        f.source.casefold(): f.type for f in numbers if f.type != AUTO or not reading.options.all_text
    }


def _columns_in_doubt(sample: FirstRecords, header: Header, reading: Reading) -> tuple[int, ...]:
    """What is profiled though types are declared: unnamed columns, and numbers that may have marks."""
    options, delimiter = reading.options, sample.grammar.delimiter
    names = options.columns or [name.decode(errors="replace") for name in header.names]
    given = [name.encode() for name in options.columns]
    unnamed = [place for place, name in enumerate([*given, *header.names[len(given) :]]) if _is_blank(name)]
    numeric = _number_columns(reading)
    places = [place for place, name in enumerate(names) if numeric.get(name.casefold(), not name.isascii())]
    rows = [row.cells for row in sample.table if len(row.cells) >= len(names)]
    in_doubt = (
        delimiter == ";"
        or re.search(rb'"[-+ ]*[\d.]+,[\d.,]+"' if delimiter == "," else rb",\d", sample.data)
        or re.search(rb"\d[ '\xa0\xc2\xe2]", b"\n".join([cells[place] for cells in rows for place in places]))
    )
    has_options = options.decimal and options.thousands is not None
    return tuple(sorted({*places, *unnamed}) if in_doubt and not has_options else unnamed)


def _is_blank(name: bytes) -> bool:
    """Whether a name that is not decoded yet may come out empty."""
    return re.search(rb"[!-~]", name) is None


def _weigh_columns(
    file: InputFile,
    layout: CsvLayout,
    names: dict[int, str],
    whole: TextSurvey,
    reading: Reading,
    notices: Notices,
) -> tuple[CellStyle, dict[int, CellProfile]]:
    """The file's style, from the columns that may be numbers; and each tallied column's profile in it."""
    numeric, inferred = _number_columns(reading), reading.infers and not reading.options.all_text
    candidates = {
        place: csv_marks.NumberColumn(names[place], point, comma, None if type == AUTO else type)
        for place, point, comma in zip(layout.tallied, *whole.profiles, strict=True)
        if (type := numeric.get(names[place].casefold(), AUTO if inferred else None))
    }
    columns, delimiter = list(candidates.values()), layout.grammar.delimiter
    style, chosen = csv_marks.choose_style(file.url, columns, delimiter, reading.options, notices)
    return style, dict.fromkeys(layout.tallied, ALL_TEXT) | dict(zip(candidates, chosen, strict=True))


def _decoded_names(file: InputFile, layout: CsvLayout, reading: Reading) -> list[str]:
    if given := reading.options.columns:
        return [*given, *[""] * (len(layout.header.names) - len(given))]
    try:
        return list(_decode(layout.header.names))
    except UnicodeDecodeError as error:
        raise DataError(
            f"{file.url}, line {layout.header.line}: the name {excerpt(error.object)} is not valid "
            f"{layout.form.encoding.upper()}. Name the file's encoding with --encoding."
        ) from None


@functools.lru_cache(maxsize=16)
def _decode(names: tuple[bytes, ...]) -> tuple[str, ...]:
    return tuple(name.decode().strip().strip("\ufeff\u200b") for name in names)


def _guesses(layout: CsvLayout, marks_in_doubt: bool) -> dict[str, str]:
    """Only those that, given back as flags, would change nothing."""
    grammar, style = layout.grammar, layout.style
    guesses = {
        "encoding": layout.form.encoding,
        **{name: spell(getattr(grammar, name)) for name in ("delimiter", "quote", "escape")},
        "trim": str(grammar.trim).lower(),
        "skip_rows": str(layout.header.line - 1),
        "header": str(layout.header.present).lower(),
        "decimal": style.decimal,
        "thousands": " and ".join(map(spell, style.thousands)) or spell(""),
    }
    if marks_in_doubt:
        del guesses["decimal"], guesses["thousands"]
    if layout.nulls and not grammar.escape:
        del guesses["escape"]
    return guesses


def _with_likely_fix(bad: BadRow) -> BadRow:
    """A line that was never meant as a row needs skipping more than mending."""
    if not (found := _NO_ROW.match(bad.raw)):
        return bad
    fix = f"If the line is no row, skip it with --comment '{found[0]}'."
    return dataclasses.replace(bad, fault=dataclasses.replace(bad.fault, fix=f"{fix} {bad.fault.fix}"))


def _shape_fault(count: int, grammar: Grammar, names_given: bool) -> Fault:
    if count == MALFORMED:
        fix = "Double the quotes inside it, or pass --escape '\\' or --quote none if the file is written so."
        return Fault("a quoted cell has text after its closing quote", fix=fix)
    if count > grammar.width:
        fix = f"Put quotes around a cell that holds {spell(grammar.delimiter)!r}, or check --delimiter."
    else:
        fix = "Add the missing cells, put quotes around a cell that holds a line break, or remove the line."
    if names_given:
        fix += " --columns names every column; to keep only some, list them in a schema."
    expected = f"expected {counted(grammar.width, 'cell')}{', as in --columns' if names_given else ''}"
    return Fault(expected, found=f"{count:,}", fix=fix)
