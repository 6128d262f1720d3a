"""CSV and TSV files."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

from shardwright.errors import Notices, counted, excerpt, first_few
from shardwright.schema.cells.numbers import ALL_TEXT, BY_COMMA, BY_POINT, FRACTION, WHOLE, CellProfile
from shardwright.schema.cells.parse import DUMP
from shardwright.schema.infer.profile import Profile
from shardwright.sources.formats.csv import decimals
from shardwright.sources.formats.csv.dialect import sniff
from shardwright.sources.formats.csv.header import CsvLayout, FirstRows
from shardwright.sources.formats.csv.totals import total_to_drop
from shardwright.sources.formats.text import chunks as text_chunks
from shardwright.sources.formats.text import records
from shardwright.sources.formats.text.chunks import Selection, Surveys, TextSource, TextSurvey
from shardwright.sources.formats.text.records import ESCAPES, MALFORMED, NULLS, STRAY, Grammar
from shardwright.sources.formats.text.stream import Head, problem_error
from shardwright.sources.model import Chunk, Reading, SurveyedFile
from shardwright.sources.options import ReadOptions, spell
from shardwright.table.files import InputFile
from shardwright.table.rows import BadRow, Fault, Rows

_NO_ROW = re.compile(r" *#|//|```|\((?=\d+ rows?\b)")  # The last is how psql and sqlcmd count their rows.
_SHOWS_MARK = FRACTION | WHOLE | BY_POINT | BY_COMMA
_IS_MONEY = (
    "stays text, since its numbers have a currency or percent sign, brackets or a trailing minus. "
    "Export them as plain numbers, or convert them with --map."
)


class CsvSource(TextSource):
    def plan(self, file: InputFile, reading: Reading) -> list[Chunk]:
        head = Head(file, reading.options.encoding)
        return FirstRows(head, sniff(head, reading.options), reading).layout().chunks(file, "csv", reading)

    def combine(self, surveys: Surveys, reading: Reading) -> SurveyedFile:
        file, options = surveys[0][0].file, reading.options
        layout: CsvLayout = surveys[0][0].layout
        chunks, whole = self.joined(surveys, reading)
        # A file is a dump if it has \N, and no backslash that a dump would have escaped.
        escape = DUMP if whole.backslashes & (NULLS | STRAY) == NULLS else layout.plain_escape or ""
        if layout.plain_escape is not None and escape != layout.grammar.escape:
            layout = replace(layout, grammar=layout.grammar._replace(escape=escape), plain_escape=None)
            if whole.problem or whole.backslashes & (records.AT_EDGES | records.AT_BREAKS):  # Cells may move.
                return self._again(surveys, layout, reading)
        if whole.problem:
            raise problem_error(file, layout.first_line + whole.lines, whole.problem)
        written, names = layout.written, list(layout.columns)
        numbers = decimals.NumberFormat(file.url, layout, whole.profiles, reading)
        renamed = []
        if layout.has_header or options.columns:
            seen = dict(zip(layout.tallied, whole.profiles[::2], strict=True))
            while names and not written[last := len(names) - 1] and seen[last] == CellProfile():
                names.pop()
            renamed = [name for name, before in zip(names, written, strict=False) if name != before]
        found = replace(layout, columns=tuple(names), style=numbers.style)
        chunks = text_chunks.with_layout(chunks, found, whole)
        is_whole = chunks and layout.tail_bytes and whole.rows < (reading.most_rows or math.inf)
        if is_whole and (total := total_to_drop(chunks, whole.tail, options)):
            # The file is surveyed again, since the total's label may have made a column text.
            grammar = layout.grammar._replace(headings=(*layout.grammar.headings, total))
            return self._again(surveys, replace(layout, grammar=grammar, tail_bytes=0), reading)
        notices, profiles = Notices(), numbers.profiles
        for notice in (*layout.notices, *numbers.notices, *_notices(layout, whole, renamed, options)):
            notices.add_for_file(file.url, notice)
        for place, name in enumerate(names):  # A cell with a sign may be a dropped total, or be missing.
            if place in layout.money and profiles[name].texts:
                notices.add_for_file(file.url, f"column {excerpt(written[place] or place + 1)} {_IS_MONEY}")
        columns = {name: profiles.get(name, ALL_TEXT) if reading.infers else ALL_TEXT for name in names}
        guesses = _guesses(found, whole, any(profile.is_in_doubt for profile in profiles.values()))
        marks = frozenset(
            (name, found.style.decimal) for name, p in profiles.items() if p.flags & _SHOWS_MARK
        )
        return SurveyedFile(chunks, Profile.of_columns(file, columns), notices, guesses, marks=marks)

    def _again(self, surveys: Surveys, layout: CsvLayout, reading: Reading) -> SurveyedFile:
        chunks = (replace(chunk, layout=layout) for chunk, _ in surveys)
        return self.combine([(chunk, self.survey(chunk, reading)) for chunk in chunks], reading)

    def read(self, chunk: Chunk, reading: Reading, notices: Notices) -> Iterator[Rows]:
        layout: CsvLayout = chunk.layout
        selection = Selection(dict(enumerate(layout.columns)), layout.style, reading)
        for rows, table, counts in text_chunks.read_cell_batches(chunk, len(selection.names)):
            faults = selection.add_to(rows, table, layout, notices)
            faults |= {row: _shape_fault(n, layout.grammar, reading.options) for row, n in counts.items()}
            rows = rows.reject(faults)
            rows.rejected = [_with_likely_fix(bad) for bad in rows.rejected]
            yield rows


def _notices(layout: CsvLayout, whole: TextSurvey, renamed: list[str], options: ReadOptions) -> Iterator[str]:
    """On what only the whole file showed."""
    if renamed:
        shown = (repr(name if len(name) < 70 else f"{name[:40]}...{name[-20:]}") for name in renamed)
        yield f"columns with a blank or repeated name are now called {first_few(shown, 3)}."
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
        **dict(layout.guesses),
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
    return replace(bad, fault=replace(bad.fault, fix=f"{fix} {bad.fault.fix}"))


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
