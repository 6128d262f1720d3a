"""The one grammar of delimited text, as the kernel's cells.c scans it.

A record ends at LF, CRLF or CR. A quote opens a cell only at the cell's start, and is plain text
elsewhere. Inside quotes, a quote is doubled or escaped. Only spaces may follow the closing quote:
anything else makes the row malformed or, if the cell spans lines, shows that a quote was never closed.
A record with nothing but delimiters, padding and empty quotes is blank, and is no row. Nor is a comment,
or a heading. In a dump, a backslash outside quotes also takes the meaning from the character after it.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardwright import _kernel
from shardwright.base import lazy
from shardwright.schema.cells.parse import DUMP, CellTable, Edges, character_code, packed

# The problems after which no row can be trusted. The first two are the scanner's own.
UNCLOSED, BROKEN = 1, 2  # The quote runs to the end of the file, or to a quote in the middle of a later line.
TOO_LONG, SWALLOWED = 3, 4
MALFORMED = 2**32 - 1
START, END, LINE, FAULT = range(4)  # What is kept of a row. Its fault is 0, MALFORMED or its count of cells.

_EDGE_SLACK = 128
_MOST_ROWS, MOST_CELLS = 1 << 17, 1 << 23
_NUMBER = re.compile(rb"[-+]?[\d.]+")
_NUMBER_OR_GAP = re.compile(rb'(?i)"?([-+]?[\d.,]*|n/?a|nan|null|none)"?')
_FITTING = 0.9  # A few of the rows may be ragged.

# The signs that text is a database dump, as MySQL, PostgreSQL, ClickHouse and Hive write them.
NULLS = 1  # A cell is \N.
IN_TEXT = 2  # An escape such as \t or \\, which moves no cell's edge.
AT_EDGES = 4  # A backslash before a delimiter or a quote.
AT_BREAKS = 8  # One before a line break.
STRAY = 16  # One that no dump would write, as in C:\Users.
ESCAPES = IN_TEXT | AT_EDGES | AT_BREAKS


class Grammar(NamedTuple):
    delimiter: str
    quote: str = ""
    escape: str = ""
    trim: bool = False  # Whether spaces around a cell are padding, also before its quote.
    keep_blank: bool = False
    fewest: int = 1  # A row has from `fewest` to `width` cells.
    width: int = 1
    comment: bytes = b""  # What starts a record that is to be skipped.
    headings: tuple[bytes, ...] = ()  # Whole records to skip: the header, where it comes again.


class ScannedText(NamedTuple):
    """The whole records at the start of some text."""

    rows: int
    size: int
    lines: int  # With a problem, up to the quote.
    blanks: int  # The blank records that could have been rows of missing values.
    repeats: int  # The headings.
    problem: int


@dataclass
class Record:
    """One record as Python's values, for the few that a guess looks at."""

    grammar: Grammar
    text: bytes
    start: int = 0
    following: int = 0  # Where the next one starts.
    problem: int = 0

    @lazy
    def cells(self) -> list[bytes]:
        """As they are written."""
        delimiter, quote = self.grammar.delimiter.encode(), self.grammar.quote.encode()
        if b"\\" in self.text or (quote and quote in self.text):
            return _cell_pattern(*self.grammar[:4]).findall(delimiter + self.text)
        return self.text.split(delimiter) if self.text else []

    @lazy
    def values(self) -> list[bytes]:
        """The cells without their quotes, escapes and spaces."""
        cells, (quote, escape, trim) = self.cells, self.grammar[1:4]
        if b"\\" in self.text:  # Only the kernel undoes escapes.
            written = CellTable.of(pa.array(cells).view(pa.string()))
            table = replace(written, quote=quote, escape=escape, trim=trim, nulls=True)
            cells = table.texts(0).fill_null("").view(pa.binary()).to_pylist()
        elif (mark := quote.encode()) and mark in self.text:
            cells = [cell.strip(b" ") if trim else cell.rstrip(b" ") for cell in cells]
            cells = [cell[1:-1].replace(mark * 2, mark) if cell.startswith(mark) else cell for cell in cells]
        return list(map(bytes.strip, cells))

    @lazy
    def filled(self) -> int:
        """The count of cells up to the last that is not empty."""
        count = len(self.cells)
        while count and self.cells[count - 1].strip() in (b"", b'""'):
            count -= 1
        return count


def scan_records(data: Any, grammar: Grammar, final: bool, stop: int, *out: Edges) -> ScannedText:
    """Count the records that start before `stop`. Unless the data is `final`, its last record may be cut."""
    dialect: Any = (*map(character_code, grammar[:3]), grammar.trim, grammar.keep_blank)
    rules = (grammar.comment, packed(grammar.headings), grammar.fewest, grammar.width)
    return ScannedText(*_kernel.scan_records(data, dialect, *rules, final, stop, *out))


def find_cells(
    data: Any, grammar: Grammar, final: bool, stop: int, most_rows: int = MOST_CELLS
) -> tuple[ScannedText, Edges, CellTable]:
    """As `scan_records`, up to a batch's worth, with each row's place and cells. A bad row's are empty."""
    room = min(min(len(data) // grammar.fewest, _MOST_ROWS, MOST_CELLS // grammar.width) + 1, most_rows)
    places, edges = _integers(4 * room).reshape(room, 4), _integers(room * (grammar.width + 1) + _EDGE_SLACK)
    scan = scan_records(data, grammar, final, stop, places, edges)
    return scan, places[: scan.rows], CellTable(data, edges, scan.rows, grammar.width, True, *grammar[1:4])


def split_column(table: CellTable, column: int, delimiter: str, width: int) -> tuple[Edges, CellTable]:
    """The cells packed inside one column that has no quotes, and each row's fault."""
    spans = table.edges[: table.rows * (table.width + 1)].reshape(-1, table.width + 1)[:, column : column + 2]
    faults, edges = _integers(table.rows), _integers(table.rows * (width + 1) + _EDGE_SLACK)
    _kernel.split_spans(table.data, spans.copy(), ord(delimiter), width, faults, edges)
    return faults, CellTable(table.data, edges, table.rows, width, missing=table.missing)


def arrange_pairs(
    table: CellTable, keys: Sequence[bytes], between: str, after_key: str
) -> tuple[Edges, CellTable, bytearray]:
    """Lines of key-value pairs as a cell for each key, with `after_key` between the values of a repeated one.

    Also each row's fault, which is 0 or one more than the place of a pair that is not one; and a flag
    for each key that was repeated, then one for unknown keys.
    """
    spans, width, seen = table.edges[: 2 * table.rows], len(keys), bytearray(len(keys) + 1)
    faults, edges = _integers(table.rows), _integers(table.rows * (width + 1))
    text = memoryview(pa.allocate_buffer(len(table.data) + table.rows * width + 16)).cast("B")
    outer, inner = between.encode(), after_key.encode()
    names = b"".join(key + outer for key in keys)
    used = _kernel.arrange_pairs(table.data, spans, names, ord(outer), ord(inner), text, edges, faults, seen)
    return faults, CellTable(text[:used], edges, table.rows, width, missing=table.missing), seen


def records(data: bytes, grammar: Grammar, final: bool) -> Iterator[Record]:
    """The whole records that are not skipped, of any width. An empty one ends them at a problem."""
    scan, places, _ = find_cells(data, grammar._replace(fewest=1, width=1), final, len(data))
    for start, end, _, fault in map(np.ndarray.tolist, places):
        following = min(end + 1 + data.startswith(b"\r\n", end), len(data))
        yield Record(grammar, data[start:end], start, following, MALFORMED if fault == MALFORMED else 0)
    if scan.problem:
        yield Record(grammar, b"", problem=scan.problem)


@functools.cache
def _cell_pattern(delimiter: str, quote: str, escape: str, trim: bool) -> re.Pattern[bytes]:
    """Matches a delimiter and the cell after it, in a record that the kernel has found."""
    padding, is_dump = " *+" if trim and delimiter != " " else "", escape == DUMP
    delimiter, quote, escape = map(re.escape, (delimiter, quote, "\\" if is_dump else escape))
    escaped = f"|{escape}[{escape}{quote}]?" if escape else ""
    quoted = f"{padding}{quote}(?:[^{quote}{escape}]++|{quote}{quote}{escaped})*+{quote}" if quote else ""
    rest = rf"(?:[^{delimiter}\\]++|\\.?)*+" if is_dump else f"[^{delimiter}]*+"
    return re.compile(f"(?s){delimiter}((?:{quoted})?{rest})".encode())


def _integers(count: int) -> Edges:
    """Arrow's pool keeps its pages, where each large NumPy array would fault in new ones."""
    return np.frombuffer(pa.allocate_buffer(4 * count), np.uint32)


def weigh_backslashes(data: Any, grammar: Grammar) -> int:
    """The signs of a dump in some whole records. A file has every sign that any part of it has."""
    return _kernel.weigh_backslashes(data, character_code(grammar.delimiter), character_code(grammar.quote))


def first_swallowing(data: memoryview, places: Edges, lines: int, grammar: Grammar) -> int | None:
    """The line of the first row whose own lines would each be a row, as between two stray quotes."""
    long = places[np.diff(places[:, LINE].astype(np.int64), append=lines) > 1]
    text, spans = np.frombuffer(data, np.uint8), long[:, [START, END]]
    delimiters = np.flatnonzero(text == ord(grammar.delimiter))
    spaced = delimiters[text.take(delimiters + 1, mode="clip") == ord(" ")]
    count, in_prose = (np.diff(np.searchsorted(found, spans)).ravel() for found in (delimiters, spaced))
    # It needs the delimiters of two rows. Those of prose, with a space after them, are no sign.
    is_prose = (2 * in_prose >= count) & (grammar.delimiter != "\t" and not grammar.trim)
    suspects = long[(count >= 2 * (grammar.width - 1)) & ~is_prose].tolist()
    return next((line for start, end, line, _ in suspects if _is_rows(bytes(data[start:end]), grammar)), None)


def _is_rows(text: bytes, grammar: Grammar) -> bool:
    delimiter, quote = grammar.delimiter.encode(), grammar.quote.encode()
    if quote * 2 in text or quote not in text:  # A writer that quotes its cells doubles the quotes in them.
        return False
    rows = [line.split(delimiter) for line in text.splitlines() if line]
    numbers = [place for place, cell in enumerate(rows[0]) if _NUMBER.fullmatch(cell)]
    fitting = sum(
        len(row) == grammar.width
        and bool(row[0]) >= bool(rows[0][0] and grammar.width == 2)  # Not code that a tab indents.
        and all(_NUMBER_OR_GAP.fullmatch(row[place]) for place in numbers if place < len(row))
        for row in rows
    )
    return fitting >= _FITTING * len(rows) and len(rows) > (1 if delimiter == b"\t" or numbers else 2)
