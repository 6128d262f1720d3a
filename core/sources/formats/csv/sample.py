"""A CSV file's first records as one grammar reads them, less the titles and rules around its header."""

import codecs
import re
from collections import Counter
from dataclasses import dataclass, field

from shardwright.schema.cells.numbers import FINITE, MARKERS, read_number
from shardwright.schema.cells.table import NULL, unwrap
from shardwright.sources.formats.text.records import (
    AT_BREAKS,
    AT_EDGES,
    BROKEN,
    MALFORMED,
    UNCLOSED,
    Grammar,
    Record,
    records,
    weigh_backslashes,
)
from shardwright.sources.options import ReadOptions
from shardwright.table.cell_style import CellStyle

BOM = codecs.BOM_UTF8

_MOST_TITLES = 30
_PLAIN_SAMPLE = 8  # Enough where all agree, which keeps the cost of a small file low.
_SAMPLE_RECORDS, _SAMPLE_FOR_QUOTING = 80, 1000
_RULE_CELL = re.compile(rb'[ \t]*+"?[-=+:]*+"?[ \t]*+')
_ANY_STYLE = (CellStyle(".", ", '"), CellStyle(",", ". '"))


@dataclass
class FirstRecords:
    """The first records that are not blank, as one grammar reads them. Offsets count from `start`."""

    grammar: Grammar
    start: int
    data: bytes
    rows: list[Record]
    problem: int  # That ended the sample.
    titles: int = 0
    rules: list[Record] = field(default_factory=list)  # Lines of dashes, which are not among the rows.
    extra_headers: list[Record] = field(default_factory=list)  # Nor are the further rows of --header-rows.
    # Whether the file is a dump, or None where only the backslashes of the whole file can tell.
    is_dump: bool | None = None
    escape: str = ""  # For where it is no dump.

    @property
    def table(self) -> list[Record]:
        return self.rows[self.titles :]

    @property
    def flaws(self) -> int:
        return bool(self.problem) + sum(row.problem == MALFORMED for row in self.table)

    @property
    def fit(self) -> float:
        """The share of records that are as wide as the first, give or take empty cells at the end."""
        table = self.table
        if self.has_row_names:
            return 1
        width = len(table[0].cells) if table else 0
        if width < 2:
            return 0
        fitting = sum(
            not row.problem and (len(row.cells) == width or 1 < self.filled(row) <= width) for row in table
        )
        return fitting / (len(table) + bool(self.problem))

    @property
    def has_row_names(self) -> bool:
        """Whether each row starts with a name of its own that the header has no cell for, as R writes it."""
        header, rows = self.table[:1], self.table[1:]
        if not rows or any(row.problem or len(row.cells) != len(header[0].cells) + 1 for row in rows):
            return False
        names, width = header[0].cells, len(rows[0].cells)
        if self.filled(header[0]) < len(names) or 2 * sum(self.filled(row) == width for row in rows) <= len(
            rows
        ):
            return False  # The rows end with a delimiter.
        firsts = [row.cells[0] for row in rows]
        if self.has_quoted_row_names:
            return True
        is_prose = all(any(cell.startswith(b" ") for cell in row.cells) for row in rows)  # Smith, John
        return (
            len(names) > 1 and len(rows) > 1 and all(firsts) and len({*firsts}) == len(rows) and not is_prose
        )

    @property
    def has_quoted_row_names(self) -> bool:
        header, *rows = self.table
        return all(cell.startswith(b'"') for cell in (*header.cells, *(row.cells[0] for row in rows)))

    def text(self, row: Record) -> bytes:
        return self.data[row.start : row.end]

    def values(self, row: Record) -> list[bytes]:
        quote = self.grammar.quote.encode()
        if b"\\" in self.text(row):
            return [b"" if cell == NULL else unwrap(cell, *self.grammar[1:4]).strip() for cell in row.cells]
        if quote not in self.text(row):
            return list(map(bytes.strip, row.cells))
        return [(unwrap(cell, *self.grammar[1:4]) if quote in cell else cell).strip() for cell in row.cells]

    def filled(self, row: Record) -> int:
        """The count of cells up to the last that is not empty."""
        count = len(row.cells)
        while count and row.cells[count - 1].strip() in (b"", b'""'):
            count -= 1
        return count


def is_number(cell: bytes) -> bool:
    return (
        cell[-1:].isdigit()
        and not cell[:1].isalpha()
        and any(read_number(cell, style)[0] & FINITE for style in _ANY_STYLE)
    )


def has_escaped(quote: bytes, data: bytes) -> bool:
    return b"\\" in data and b"\\" + quote in data  # One byte is found many times faster than two.


def take_sample(data: bytes, start: int, final: bool, grammar: Grammar, options: ReadOptions) -> FirstRecords:
    sample = FirstRecords(grammar, start, data, [], 0)
    quote = grammar.quote.encode()
    quoting_in_doubt = quote in data and (grammar.delimiter == "\t" or has_escaped(quote, data))
    quoting_in_doubt |= b"\\" in data and bool(weigh_backslashes(data, grammar) & (AT_EDGES | AT_BREAKS))
    most = _SAMPLE_FOR_QUOTING if quoting_in_doubt else _SAMPLE_RECORDS
    for record in records(data, grammar, final):
        if record.problem in (UNCLOSED, BROKEN):
            sample.problem = record.problem
        elif not sample.filled(record) or grammar.is_comment(data, record.start):
            continue
        elif sample.rows and _is_rule(sample, record):
            sample.rules.append(record)
            if len(sample.rules) == most:
                break
        else:
            sample.rows.append(record)
            if len(sample.rows) == _PLAIN_SAMPLE and not quoting_in_doubt:
                first = sample.rows[0]
                # Details above a narrow table, or labels that recur, show only in more rows.
                is_telling = len(first.cells) > 2 and any(map(is_number, sample.values(record)))
                if is_telling and {len(row.cells) for row in sample.rows} == {sample.filled(first)}:
                    break
            if len(sample.rows) == most:
                break
    if options.skip_rows is None and options.header is not False and (options.header or not options.columns):
        sample.titles = _count_titles(sample)
    if options.header is not False and (table := sample.table):
        header = sample.text(table[0])
        below = table[options.header_rows or 1 :]
        sample.extra_headers = table[1 : options.header_rows or 1]
        sample.rows[sample.titles + 1 :] = [
            row for row in below if sample.text(row).removeprefix(BOM) != header
        ]
    return sample


def _is_rule(sample: FirstRecords, record: Record) -> bool:
    """Whether a record underlines the one above it. One or two dashes alone may mean a missing value."""
    if not all(map(_RULE_CELL.fullmatch, record.cells)):
        return False
    lengths = [len(value) for value in sample.values(record)]
    as_long = lengths == [len(value) for value in sample.values(sample.rows[-1])]
    text = sample.text(record)
    if b"---" in text or b"===" in text:
        return as_long or len(sample.rows[-1].cells) > 1 or len(text) == len(sample.text(sample.rows[-1]))
    return as_long and b"--" in text and len(lengths) > 1


def _count_titles(sample: FirstRecords) -> int:
    """The records above the header. They count as titles only where what follows looks like a header."""
    rows = sample.rows
    widths = Counter(len(row.cells) for row in reversed(rows) if len(row.cells) > 1)
    if len(rows) < 2 or not widths:
        return 0
    width = widths.most_common(1)[0][0]
    used = max(map(sample.filled, [row for row in rows if len(row.cells) == width][-10:]))
    count = 0
    while count < min(len(rows) - 1, _MOST_TITLES) and _is_title(sample, count, width, used):
        count += 1
    if not count:
        return 0
    header, below = sample.values(rows[count]), [sample.values(row) for row in rows[count + 1 : count + 11]]
    lone = all(sample.filled(row) == 1 for row in rows[:count])
    if sample.filled(rows[count]) < 2 or len({name for name in header if name}) < 2:
        return 0
    if any(map(is_number, header)):
        return count if lone and used > 2 else 0
    contrast = any(is_number(cell) for row in below for cell in row)
    set_apart = gap_after(rows, count - 1) or all(row.cells[0].startswith(b"#") for row in rows[:count])
    return count if contrast or set_apart or (lone and used > 2) else 0


def _is_title(sample: FirstRecords, index: int, width: int, used: int) -> bool:
    row = sample.rows[index]
    filled = sample.filled(row)
    if filled == 1 or (2 * filled <= used and filled <= 2):
        return True
    if len(row.cells) != width:
        return filled < used - 1 or (gap_after(sample.rows, index) and _heads_numbers(sample, index + 1))
    # Prose with as many commas as the header, or names of groups of columns with gaps between them.
    is_prose = gap_after(sample.rows, index) and any(cell.startswith(b" ") for cell in row.cells)
    is_comment = row.cells[0].startswith(b"# ")
    values = sample.values(row)[:used]
    has_gaps = bool(values[0]) and not all(values)
    return (is_prose or is_comment or has_gaps) and _heads_numbers(sample, index + 1)


def _heads_numbers(sample: FirstRecords, index: int) -> bool:
    """Whether a record is all distinct words, one of which has only numbers below it."""
    names = sample.values(sample.rows[index])[: sample.filled(sample.rows[index])]
    if not all(names) or len(set(names)) < len(names) or any(map(is_number, names)):
        return False
    columns = zip(*map(sample.values, sample.rows[index + 1 : index + 11]), strict=False)
    return any(
        name.lower().decode("latin-1") not in MARKERS and all(map(is_number, cells))
        for name, cells in zip(names, columns, strict=False)
    )


def gap_after(rows: list[Record], index: int) -> bool:
    return rows[index].following < rows[index + 1].start
