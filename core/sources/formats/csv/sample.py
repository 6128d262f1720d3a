"""A CSV file's first records as one grammar reads them, less the titles and rules around its header."""

import codecs
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from shardwright.schema.cells.numbers import MARKERS, match_number
from shardwright.sources.formats.text import records as scanning
from shardwright.sources.formats.text.records import AT_BREAKS, AT_EDGES, MALFORMED, Grammar, Record
from shardwright.sources.options import ReadOptions

MOST_TITLES = 30

_PLAIN_SAMPLE = 8  # Enough where all agree, which keeps the cost of a small file low.
_SAMPLE_RECORDS, _SAMPLE_FOR_QUOTING = 80, 1000
_RULE_CELL = re.compile(rb'[ \t]*+"?[-=+:]*+"?[ \t]*+')
_NO_WORDS = {word.encode() for word in ("", *MARKERS, "nan", "inf", "-inf")}


@dataclass
class Sample:
    """Blank records and comments are left out. The records' offsets count from `start`."""

    grammar: Grammar
    start: int
    data: bytes
    rows: list[Record] = field(default_factory=list)  # The header first, if there is one.
    problem: int = 0  # That ended the sample.
    titles: int = 0  # How many records above the header were left out.
    rules: list[Record] = field(default_factory=list)  # Lines of dashes, which are not among the rows.
    extra_headers: list[Record] = field(default_factory=list)  # Nor are the further rows of --header-rows.
    # Where only the whole file can tell whether it is a dump: the grammar's escape if it is none.
    plain_escape: str | None = None

    @property
    def flaws(self) -> int:
        return bool(self.problem) + sum(row.problem == MALFORMED for row in self.rows)

    @property
    def fit(self) -> float:
        """The share of records that are as wide as the first, give or take empty cells at the end."""
        if self.has_row_names:
            return 1
        if not self.rows or (width := len(self.rows[0].cells)) < 2:
            return 0
        fitting = (len(row.cells) == width or 1 < row.filled <= width for row in self.rows if not row.problem)
        return sum(fitting) / (len(self.rows) + bool(self.problem))

    @property
    def has_row_names(self) -> bool:
        """Whether each row starts with a name of its own that the header has no cell for, as R writes it."""
        if len(self.rows) < 2:
            return False
        header, *rows = self.rows
        width = len(header.cells) + 1
        if any(row.problem or len(row.cells) != width for row in rows):
            return False
        if header.filled < width - 1 or 2 * sum(row.filled == width for row in rows) <= len(rows):
            return False  # The rows end with a delimiter.
        is_prose = all(any(cell.startswith(b" ") for cell in row.cells) for row in rows)  # Smith, John
        are_distinct = len({row.cells[0] for row in rows} - {b""}) == len(rows) > 1
        return self.has_quoted_row_names or (width > 2 and are_distinct and not is_prose)

    @property
    def has_quoted_row_names(self) -> bool:
        header, *rows = self.rows
        return all(cell.startswith(b'"') for cell in (*header.cells, *(row.cells[0] for row in rows)))


def is_number(cell: bytes) -> bool:
    return cell[-1:].isdigit() and bool(match_number(cell, ".", ", '") or match_number(cell, ",", ". '"))


def is_word(cell: bytes) -> bool:
    return cell.lower() not in _NO_WORDS and not is_number(cell)


def are_numbers(cells: Sequence[bytes]) -> bool:
    return any(map(is_number, cells)) and not any(map(is_word, cells))


def columns_of(rows: Sequence[Record]) -> list[tuple[bytes, list[bytes]]]:
    """Each value of the first row, with those below it in the rows that have the same cells."""
    first, width = rows[0], len(rows[0].cells)
    alike = (row.values for row in rows[1:] if row.filled <= width and first.filled <= len(row.cells))
    return [(name, cells) for name, *cells in zip(first.values, *alike, strict=False)]


def heads_numbers(rows: Sequence[Record]) -> bool:
    """Whether the first row has a word above a column of numbers."""
    return any(is_word(name) and are_numbers(cells) for name, cells in columns_of(rows))


def has_gap_above(rows: Sequence[Record], index: int) -> bool:
    return rows[index - 1].following < rows[index].start


def has_escaped(quote: bytes, data: bytes) -> bool:
    return b"\\" in data and b"\\" + quote in data  # One byte is found many times faster than two.


def take_sample(data: bytes, start: int, final: bool, grammar: Grammar, options: ReadOptions) -> Sample:
    sample, quote, rows = Sample(grammar, start, data), grammar.quote.encode(), list[Record]()
    in_doubt = quote in data and (grammar.delimiter == "\t" or has_escaped(quote, data))
    in_doubt |= b"\\" in data and bool(scanning.weigh_backslashes(data, grammar) & (AT_EDGES | AT_BREAKS))
    for record in scanning.records(data, grammar, final):
        if record.problem in (scanning.UNCLOSED, scanning.BROKEN):
            sample.problem = record.problem
        elif record.filled and not record.is_comment:
            (sample.rules if rows and _underlines(record, rows[-1]) else rows).append(record)
            if max(len(rows), len(sample.rules)) == (_SAMPLE_FOR_QUOTING if in_doubt else _SAMPLE_RECORDS):
                break
            # Details above a narrow table show only in more rows.
            may_end = len(rows) == _PLAIN_SAMPLE and not in_doubt and any(map(is_number, record.values))
            if may_end and all(len(row.cells) == rows[0].filled > 2 for row in rows):
                break
    if options.skip_rows is None and options.header is not False and (options.header or not options.columns):
        sample.titles = _count_titles(rows)
    sample.rows = rows = rows[sample.titles :]
    if options.header is not False and rows:
        sample.extra_headers, below = rows[1 : options.header_rows or 1], rows[options.header_rows or 1 :]
        repeats = spellings_of(rows[0])
        rows[1:] = [row for row in below if row.text not in repeats]
    return sample


def spellings_of(header: Record) -> list[bytes]:
    """As it may come again where files were joined."""
    text, delimiter = header.text, header.grammar.delimiter.encode()
    return [text, codecs.BOM_UTF8 + text, text + delimiter, text.rstrip(delimiter)]


def _underlines(record: Record, above: Record) -> bool:
    """One or two dashes alone may mean a missing value."""
    if not all(map(_RULE_CELL.fullmatch, record.cells)):
        return False
    as_long = list(map(len, record.values)) == list(map(len, above.values))
    if b"---" in record.text or b"===" in record.text:
        return as_long or len(above.cells) > 1 or len(record.text) == len(above.text)
    return as_long and b"--" in record.text and len(record.cells) > 1


def _count_titles(rows: list[Record]) -> int:
    """The records above the header. They count as titles only where what follows looks like a header."""
    widths = Counter(len(row.cells) for row in reversed(rows) if len(row.cells) > 1)
    if len(rows) < 2 or not widths:
        return 0
    width = widths.most_common(1)[0][0]
    used = max([row.filled for row in rows if len(row.cells) == width][-10:])
    count = 0
    while count < min(len(rows) - 1, MOST_TITLES) and _is_title(rows[count : count + 12], width, used):
        count += 1
    if not count or len({*rows[count].values} - {b""}) < 2:
        return 0
    if used > 2 and all(row.filled == 1 for row in rows[:count]):
        return count
    has_numbers = any(is_number(cell) for row in rows[count + 1 : count + 11] for cell in row.values)
    is_apart = has_gap_above(rows, count) or all(row.text.startswith(b"#") for row in rows[:count])
    return count if (has_numbers or is_apart) and not any(map(is_number, rows[count].values)) else 0


def _is_title(rows: list[Record], width: int, used: int) -> bool:
    """Whether the first of these rows is one, above a table of `width` cells of which `used` are filled."""
    row, names = rows[0], rows[1].values[: rows[1].filled]
    if row.filled <= max(1, min(2, used // 2)) or (len(row.cells) != width and row.filled < used - 1):
        return True
    is_suspect = has_gap_above(rows, 1)
    if len(row.cells) == width:
        # Prose with as many commas as the header, or names of groups of columns with gaps between them.
        is_prose = is_suspect and any(cell.startswith(b" ") for cell in row.cells)
        has_gaps = bool(row.values[0]) and not all(row.values[:used])
        is_suspect = is_prose or has_gaps or row.text.startswith(b"# ")
    are_names = all(names) and len(set(names)) == len(names) and not any(map(is_number, names))
    return is_suspect and are_names and heads_numbers(rows[1:])
