"""CSV and TSV files."""

import dataclasses
import functools
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from shardwright.base.notices import Notices
from shardwright.base.pickling import PickledOnce
from shardwright.errors import DataError, counted, excerpt
from shardwright.schema.cells.numbers import ALL_TEXT, BY_COMMA, BY_POINT, FRACTION, WHOLE, CellProfile
from shardwright.schema.cells.table import DUMP
from shardwright.schema.infer.profile import Profile
from shardwright.sources.formats.csv import decimals
from shardwright.sources.formats.csv.dialect import sniff
from shardwright.sources.formats.csv.header import Header, read_header
from shardwright.sources.formats.csv.totals import LABEL, Total, find_total
from shardwright.sources.formats.text import chunks as text_chunks
from shardwright.sources.formats.text import records
from shardwright.sources.formats.text.chunks import Selection, Surveys, TextLayout, TextSource, TextSurvey
from shardwright.sources.formats.text.records import ESCAPES, MALFORMED, NULLS, STRAY, Grammar
from shardwright.sources.formats.text.stream import Head
from shardwright.sources.model import Chunk, Reading, SurveyedFile
from shardwright.sources.options import ReadOptions, spell
from shardwright.table.files import CellStyle, InputFile
from shardwright.table.rows import BadRow, Fault, Rows

_NO_ROW = re.compile(r" *#|//|```|\((?=\d+ rows?\b)")  # The last is how psql and sqlcmd count their rows.
_SHOWS_DECIMAL = FRACTION | WHOLE | BY_POINT | BY_COMMA


@dataclass(frozen=True, kw_only=True)
class CsvLayout(TextLayout, PickledOnce):
    """Most files of a job have the same, and each chunk carries it through three shuffles."""

    header: Header
    labelled_first: bytes = b""  # The first row, if its label is that of a total.
    plain_escape: str | None = None  # As the sample has it, until it is known whether the file is a dump.
    # Known once the file is surveyed:
    names: dict[int, str] = field(default_factory=dict, hash=False)
    style: CellStyle = field(default_factory=CellStyle)


class CsvSource(TextSource):
    def plan(self, file: InputFile, reading: Reading) -> list[Chunk]:
        options, head = reading.options, Head(file, reading.options.encoding)
        sample = sniff(head, options)
        header = read_header(head, sample, reading)
        first, width = b"".join(row.text for row in sample.rows[header.present :][:1]), len(header.names)
        grammar = sample.grammar._replace(fewest=header.fewest, width=width or 1, headings=header.headings)
        return CsvLayout(
            form=head.form,
            grammar=grammar._replace(keep_blank=options.keep_blank_rows),
            start=header.start,
            first_line=head.line_at(header.start),
            tallied=decimals.columns_to_tally(sample, header.names, reading),
            styles=decimals.candidate_styles(options),
            tail_bytes=0 if options.totals == "keep" else max(512, 64 * width),
            doubts_quotes=options.quote is None and bool(grammar.quote) and width > 1,
            labelled_first=first if LABEL.search(first) else b"",
            nulls=options.escape != "",
            plain_escape=sample.plain_escape,
            header=header,
        ).chunks(file, "csv", reading)

    def combine(self, surveys: Surveys, reading: Reading) -> SurveyedFile:
        file, options = surveys[0][0].file, reading.options
        chunks, whole, layout = self._joined(surveys, reading)
        text_chunks.refuse_problem(file, layout, whole)
        written = _written_names(file, layout, options)
        names = dict(enumerate(_unique_names(written)))
        tallied = zip(map(names.__getitem__, layout.tallied), *whole.profiles, strict=True)
        numbers = decimals.NumberFormat(file.url, tallied, layout.grammar.delimiter, reading)
        renamed = []
        if layout.header.present or options.columns:
            seen = dict(zip(layout.tallied, whole.profiles[0], strict=True))
            while names and not written[last := len(names) - 1] and seen[last] == CellProfile():
                del names[last]
            renamed = [name for place, name in names.items() if name != written[place]]
        found = dataclasses.replace(layout, names=names, style=numbers.style)
        chunks = text_chunks.with_layout(chunks, found, whole)
        is_whole = chunks and layout.tail_bytes and whole.rows < (reading.most_rows or math.inf)
        if is_whole and (total := find_total(chunks, whole.tail, reading)):
            # The file is surveyed again, since the total's label may have made a column text.
            layout = _without(total, surveys[0][0], options)
            return self.combine(self._again(surveys, layout, reading), reading)
        notices, profiles = Notices(), numbers.profiles
        for notice in (*layout.header.notices, *numbers.notices, *_notices(layout, whole, renamed, options)):
            notices.add_for_file(file.url, notice)
        columns = dict.fromkeys(names.values(), ALL_TEXT)
        columns |= {name: profiles[name] for name in profiles.keys() & columns if reading.infers}
        guesses = _guesses(found, whole, any(profile.is_in_doubt for profile in profiles.values()))
        shown = ((name, found.style.decimal) for name, p in profiles.items() if p.flags & _SHOWS_DECIMAL)
        return SurveyedFile(
            chunks, Profile.of_columns(file, columns), notices, guesses, marks=frozenset(shown)
        )

    def _joined(self, surveys: Surveys, reading: Reading) -> tuple[list[Chunk], TextSurvey, CsvLayout]:
        """A file is a dump if it has \\N, and no backslash that a dump would have escaped."""
        layout: CsvLayout = surveys[0][0].layout
        chunks, whole = text_chunks.join_surveys(surveys, reading)
        escape = DUMP if whole.backslashes & (NULLS | STRAY) == NULLS else layout.plain_escape or ""
        if layout.plain_escape is not None and escape != layout.grammar.escape:
            grammar = layout.grammar._replace(escape=escape)
            layout = dataclasses.replace(layout, grammar=grammar, plain_escape=None)
            if whole.problem or whole.backslashes & (records.AT_EDGES | records.AT_BREAKS):  # Cells may move.
                chunks, whole = text_chunks.join_surveys(self._again(surveys, layout, reading), reading)
        return chunks, whole, layout

    def _again(self, surveys: Surveys, layout: CsvLayout, reading: Reading) -> Surveys:
        chunks = (dataclasses.replace(chunk, layout=layout) for chunk, _ in surveys)
        return [(chunk, self.survey(chunk, reading)) for chunk in chunks]

    def read(self, chunk: Chunk, reading: Reading, notices: Notices) -> Iterator[Rows]:
        layout: CsvLayout = chunk.layout
        selection = Selection(layout.names, reading)
        for rows, table, counts in text_chunks.read_cell_batches(chunk, reading, len(selection.names)):
            faults = selection.add_to(rows, table, layout.style, notices)
            faults |= text_chunks.encoding_faults(rows.columns, layout)
            for index in np.flatnonzero(counts).tolist():
                faults[index] = _shape_fault(int(counts[index]), layout.grammar, reading.options)
            rows = rows.reject(faults)
            rows.rejected = [_with_likely_fix(bad) for bad in rows.rejected]
            yield rows


def _without(total: Total, chunk: Chunk, options: ReadOptions) -> CsvLayout:
    """The layout that skips a total, if the options allow that."""
    if options.totals != "drop" or total.has_subtotals:
        drop = "--comment TEXT for rows that start so" if total.has_subtotals else "--totals drop"
        raise DataError(
            f"{chunk.file.url}, line {total.line}: this row is a total, with the sums of the other "
            f"rows{' and of their subtotals' * total.has_subtotals}. To leave it out, pass {drop}. "
            "To keep it, pass --totals keep."
        )
    layout: CsvLayout = chunk.layout
    grammar = layout.grammar._replace(headings=(*layout.grammar.headings, total.text))
    return dataclasses.replace(layout, grammar=grammar, tail_bytes=0)


def _written_names(file: InputFile, layout: CsvLayout, options: ReadOptions) -> list[str]:
    if given := options.columns:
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


def _unique_names(names: list[str]) -> list[str]:
    """A blank name becomes column_N, from 1, and a repeated one NAME_2, NAME_3 and so on."""
    taken = set(names)
    if len(taken) == len(names) and "" not in taken:
        return names
    seen: Counter[str] = Counter()
    unique = []
    for place, name in enumerate(names, 1):
        base = chosen = name or f"column_{place}"
        seen[base] += 1
        if seen[base] > 1 or (not name and base in taken):
            while (chosen := f"{base}_{max(seen[base], 2)}") in taken:
                seen[base] += 1
        taken.add(chosen)
        unique.append(chosen)
    return unique


def _notices(layout: CsvLayout, whole: TextSurvey, renamed: list[str], options: ReadOptions) -> Iterator[str]:
    """On what only the whole file showed."""
    if renamed:
        more = f" and {len(renamed) - 3:,} more" if len(renamed) > 3 else ""
        shown = (repr(name if len(name) < 70 else f"{name[:40]}...{name[-20:]}") for name in renamed[:3])
        yield f"columns with a blank or repeated name are now called {', '.join(shown)}{more}."
    if whole.blanks:
        yield "rows in which every cell is empty were skipped. To keep them, pass --keep-blank-rows."
    if whole.repeats > (options.totals == "drop"):
        yield "rows that repeat the header were skipped. To keep them, pass --no-header and --skip-rows."
    if not whole.rows:
        yield "there are no rows."
    signs, escape = 0 if options.escape == DUMP else whole.backslashes, layout.grammar.escape
    fix = "To keep the text as it is, pass --escape none."
    if escape == DUMP and signs & ESCAPES:
        yield f"read as a database dump: \\N is missing, and backslash escapes were undone. {fix}"
    elif signs & NULLS:
        yield f"\\N was read as missing in every column. {fix}"
    if signs & ESCAPES and not signs & STRAY and layout.plain_escape is not None and not escape:
        yield "backslashes were kept as text. If they are a database dump's escapes, pass --escape dump."


def _guesses(layout: CsvLayout, whole: TextSurvey, numbers_in_doubt: bool) -> dict[str, str]:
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
    if numbers_in_doubt:
        del guesses["decimal"], guesses["thousands"]
    if whole.backslashes & NULLS and not grammar.escape:
        del guesses["escape"]
    return guesses


def _with_likely_fix(bad: BadRow) -> BadRow:
    """A line that was never meant as a row needs skipping more than mending."""
    if not (found := _NO_ROW.match(bad.raw)):
        return bad
    fix = f"If the line is no row, skip it with --comment '{found[0]}'."
    return dataclasses.replace(bad, fault=dataclasses.replace(bad.fault, fix=f"{fix} {bad.fault.fix}"))


def _shape_fault(count: int, grammar: Grammar, options: ReadOptions) -> Fault:
    if count == MALFORMED:
        fix = "Double the quotes inside it, or pass --escape '\\' or --quote none if the file is written so."
        return Fault("a quoted cell has text after its closing quote", fix=fix)
    if count > grammar.width:
        fix = f"Put quotes around a cell that holds {spell(grammar.delimiter)!r}, or check --delimiter."
    else:
        fix = "Add the missing cells, put quotes around a cell that holds a line break, or remove the line."
    if options.columns:
        fix += " --columns names every column; to keep only some, list them in a schema."
    expected = f"expected {counted(grammar.width, 'cell')}{', as in --columns' if options.columns else ''}"
    return Fault(expected, found=f"{count:,}", fix=fix)
