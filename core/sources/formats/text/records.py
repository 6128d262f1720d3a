"""The one grammar of delimited text, as the kernel's cells.c scans it.

A record ends at LF, CRLF or CR. A quote opens a cell only at the cell's start, and is plain text
elsewhere. Inside quotes, a quote is doubled or escaped. Only spaces may follow the closing quote:
anything else makes the row malformed or, if the cell spans lines, shows that a quote was never closed.
A record with nothing but delimiters, padding and empty quotes is blank, and is no row. Nor is a comment,
or a heading. In a dump, a backslash outside quotes also takes the meaning from the character after it.
`records` reads the same grammar in Python, to guess a dialect and to explain a bad row.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardwright import _kernel
from shardwright.base import lazy
from shardwright.schema.cells.table import DUMP, NULL, CellTable, Edges, character_code, packed, unwrap

# The problems after which no row can be trusted. The first two are the scanner's own.
UNCLOSED, BROKEN = 1, 2  # The quote runs to the end of the file, or to a quote in the middle of a later line.
TOO_LONG, SWALLOWED = 3, 4
MALFORMED = 2**32 - 1
START, END, LINE, FAULT = range(4)  # What is kept of a row. Its fault is 0, MALFORMED or its count of cells.

_EDGE_SLACK = 128
_MOST_ROWS, _MOST_CELLS = 1 << 17, 1 << 23
LINE_END = re.compile(rb"\r\n?|\n")
_LINE = re.compile(rb"([^\r\n]*+)(?:\r\n?|\n|\Z)")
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
    grammar: Grammar
    text: bytes
    start: int
    following: int  # Where the next one starts.
    lines: int  # With a problem, those before the quote.
    cells: list[bytes]  # As they are written.
    problem: int = 0

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def is_comment(self) -> bool:
        return bool(self.grammar.comment) and self.text.startswith(self.grammar.comment)

    @lazy
    def values(self) -> list[bytes]:
        """The cells without their quotes, escapes and spaces."""
        if b"\\" not in self.text and self.grammar.quote.encode() not in self.text:
            return list(map(bytes.strip, self.cells))
        return [b"" if cell == NULL else unwrap(cell, *self.grammar[1:4]).strip() for cell in self.cells]

    @lazy
    def filled(self) -> int:
        """The count of cells up to the last that is not empty."""
        count = len(self.cells)
        while count and self.cells[count - 1].strip() in (b"", b'""'):
            count -= 1
        return count


def count_rows(data: Any, grammar: Grammar, final: bool, stop: int) -> ScannedText:
    """Scan the records that start before `stop`. Unless the data is `final`, its last record may be cut."""
    return ScannedText(*_kernel.scan_records(data, *_for_kernel(grammar), final, stop))


def find_cells(
    data: Any, grammar: Grammar, final: bool, stop: int, missing: tuple[bytes, ...] = (), columns: int = 1
) -> tuple[ScannedText, Edges, CellTable]:
    """As `count_rows`, up to a batch's worth, with each row's place and cells. A bad row's cells are empty.

    `columns` is the count that the rows will be split into, where that is more than their width.
    """
    room = min(len(data) // grammar.fewest, _MOST_ROWS, _MOST_CELLS // max(grammar.width, columns)) + 1
    places, edges = _integers(4 * room).reshape(room, 4), _integers(room * (grammar.width + 1) + _EDGE_SLACK)
    scan = ScannedText(*_kernel.scan_records(data, *_for_kernel(grammar), final, stop, places, edges))
    table = CellTable(data, edges, scan.rows, grammar.width, True, *grammar[1:4], missing)
    return scan, places[: scan.rows], table


def split_column(table: CellTable, column: int, delimiter: str, width: int) -> tuple[Edges, CellTable]:
    """The cells packed inside one column that has no quotes, and each row's fault."""
    spans = _spans(table, column)
    faults, edges = _integers(table.rows), _integers(table.rows * (width + 1) + _EDGE_SLACK)
    _kernel.split_spans(table.data, spans, ord(delimiter), width, faults, edges)
    return faults, CellTable(table.data, edges, table.rows, width, missing=table.missing)


def arrange_pairs(
    table: CellTable, keys: Sequence[bytes], between: str, after_key: str
) -> tuple[Edges, CellTable, bytearray]:
    """Lines of key-value pairs as a cell for each key, with `after_key` between the values of a repeated one.

    Also each row's fault, which is 0 or one more than the place of a pair that is not one; and a flag
    for each key that was repeated, then one for unknown keys.
    """
    spans, width, seen = _spans(table, 0), len(keys), bytearray(len(keys) + 1)
    faults, edges = _integers(table.rows), _integers(table.rows * (width + 1))
    text = memoryview(pa.allocate_buffer(len(table.data) + table.rows * width + 16)).cast("B")
    outer, inner = between.encode(), after_key.encode()
    names = b"".join(key + outer for key in keys)
    used = _kernel.arrange_pairs(table.data, spans, names, ord(outer), ord(inner), text, edges, faults, seen)
    return faults, CellTable(text[:used], edges, table.rows, width, missing=table.missing), seen


def _spans(table: CellTable, column: int) -> Edges:
    rows = table.edges[: table.rows * (table.width + 1)].reshape(-1, table.width + 1)
    spans = rows[:, column : column + 2].copy()
    spans[:, 1] = np.maximum(spans[:, 1], 1) - 1
    return spans


def records(data: bytes, grammar: Grammar, final: bool) -> Iterator[Record]:
    """Every whole record, blank or not. One that is UNCLOSED or BROKEN is the last."""
    delimiter, quote = grammar.delimiter.encode(), grammar.quote.encode()
    start, is_dump = 0, grammar.escape == DUMP
    while start < len(data) and (found := _LINE.match(data, start)):
        if (quote and quote in found[1]) or (is_dump and b"\\" in found[1]):
            record = _quoted_record(data, start, grammar)
        else:
            record = Record(grammar, found[1], start, found.end(), 1, found[1].split(delimiter))
        may_go_on = record.following == len(data) and (record.end == len(data) or data.endswith(b"\r"))
        if final or record.problem == BROKEN or not may_go_on:
            yield record
        start = record.following


def count_lines(text: bytes) -> int:
    return text.count(b"\n") + text.count(b"\r") - text.count(b"\r\n")


@functools.cache
def _cell_pattern(delimiter: str, quote: str, escape: str, trim: bool) -> re.Pattern[bytes]:
    padding = "" if delimiter == " " else " *+"
    is_dump = escape == DUMP
    delimiter, quote, escape = map(re.escape, (delimiter, quote, "\\" if is_dump else escape))
    escaped = f"|{escape}[{escape}{quote}]?" if escape else ""
    inside = f"(?:[^{quote}{escape}]++|{quote}{quote}{escaped})*+"
    quoted = f"{padding if trim else ''}{quote}(?P<inside>{inside})(?P<closed>{quote})?{padding}"
    rest = rf"(?:[^{delimiter}\r\n\\]++|\\(?s:\r\n|.)?)*+" if is_dump else f"[^{delimiter}\r\n]*+"
    return re.compile(f"(?:{quoted if quote else '(?!)(?P<inside>)'})?(?P<rest>{rest})".encode())


def _quoted_record(data: bytes, start: int, grammar: Grammar) -> Record:
    pattern, delimiter = _cell_pattern(*grammar[:4]), grammar.delimiter.encode()
    cells, lines, problem, at = [], 0, 0, start
    while cell := pattern.match(data, at):
        if cell["inside"] is not None:
            breaks = count_lines(cell["inside"])
            if not cell["closed"] or (cell["rest"] and breaks):
                problem = BROKEN if cell["closed"] else UNCLOSED
                return Record(grammar, data[start:], start, len(data), lines, [], problem)
            lines += breaks
            problem = MALFORMED if cell["rest"] else problem
        if grammar.escape == DUMP:
            lines += count_lines(cell["rest"])
        cells.append(cell[0])
        at = cell.end()
        if not data.startswith(delimiter, at):
            break
        at += 1
    following = min(at + 1 + data.startswith(b"\r\n", at), len(data))
    return Record(grammar, data[start:at], start, following, lines + 1, cells, problem)


def _for_kernel(grammar: Grammar) -> tuple[Any, bytes, bytes, int, int]:
    dialect = (*map(character_code, grammar[:3]), grammar.trim, grammar.keep_blank)
    return dialect, grammar.comment, packed(grammar.headings), grammar.fewest, grammar.width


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
