"""Guesses from a CSV file's first records: delimiter, quotes, escapes, padding, and titles to leave out."""

import codecs
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import mode

from shardwright.base import MAX_COLUMNS
from shardwright.errors import DataError
from shardwright.schema.cells.numbers import MARKERS, match_number
from shardwright.schema.cells.parse import DUMP
from shardwright.sources.formats.text import records
from shardwright.sources.formats.text.records import MALFORMED, Grammar, Record, weigh_backslashes
from shardwright.sources.formats.text.stream import Head, problem_error
from shardwright.sources.options import ReadOptions, spell

MOST_TITLES = 30

_PLAIN_SAMPLE = 8  # Enough where all agree, which keeps the cost of a small file low.
_SAMPLE_RECORDS, _SAMPLE_FOR_QUOTING = 80, 1000
_RULE_CELL = re.compile(rb'[ \t]*+"?[-=+:]*+"?[ \t]*+')
_NO_WORDS = {word.encode() for word in ("", *MARKERS, "nan", "inf", "-inf")}
_DELIMITERS = ",\t;|"
_FEWEST_RECORDS = 3
_LARGE_HEAD = 1 << 19
_SEP_LINE = re.compile(rb'"?sep=([^\r\nA-Za-z0-9"\x80-\xff])"?[,;\t|]*(?:\r\n?|\n)', re.IGNORECASE)
_LINE = re.compile(rb"[^\r\n]*+(?:\r\n|\r(?!\Z)|\n)")
_LEADING_BLANKS = re.compile(rb"(?:[ \t]*+(?:\r\n|\r(?!\Z)|\n))*+")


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


def take_sample(data: bytes, start: int, final: bool, grammar: Grammar, options: ReadOptions) -> Sample:
    sample, quote, rows = Sample(grammar, start, data), grammar.quote.encode(), list[Record]()
    in_doubt = quote in data and (grammar.delimiter == "\t" or b"\\" + quote in data)
    in_doubt |= bool(weigh_backslashes(data, grammar) & (records.AT_EDGES | records.AT_BREAKS))
    for record in records.records(data, grammar, final):
        if record.problem in (records.UNCLOSED, records.BROKEN):
            sample.problem = record.problem
        elif record.filled:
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
    width = mode([len(row.cells) for row in reversed(rows) if len(row.cells) > 1] or [0])
    if len(rows) < 2 or not width:
        return 0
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


def sniff(head: Head, options: ReadOptions) -> Sample:
    """The best reading of a file's start. What the options say is not guessed."""
    while True:
        start, delimiter = _preamble(head, options)
        sample = _best_delimiter(head, start, delimiter, options)
        wanted = _FEWEST_RECORDS if len(head.data) < _LARGE_HEAD else 1
        if sample.titles + len(sample.rows) >= wanted or sample.problem or not head.grow():
            break
    if not sample.rows and (sample.problem or not head.final):
        raise problem_error(head.file, head.line_at(start), sample.problem or records.TOO_LONG)
    return sample


def _preamble(head: Head, options: ReadOptions) -> tuple[int, str | None]:
    """Where the records start, and the delimiter if the options or a `sep=` line name it."""
    start, delimiter = 0, options.delimiter
    for _ in range(options.skip_rows or 0):
        while not (line := _LINE.match(head.data, start)) and head.grow():
            pass
        if not line:
            raise DataError(f"{head.file.url} ends within the {options.skip_rows:,} lines of --skip-rows.")
        start = line.end()
    if declaration := _SEP_LINE.match(head.data):
        start, delimiter = max(start, declaration.end()), delimiter or declaration[1].decode()
    blanks = _LEADING_BLANKS.match(head.data, start)
    return blanks.end() if blanks else start, delimiter


def _best_delimiter(head: Head, start: int, given: str | None, options: ReadOptions) -> Sample:
    data = head.data[start:]
    # Files that are parted by control characters, such as Hive's, seldom have a header.
    for control in () if given else (b"\x01", b"\x1f"):
        if control in data[:4096] and all(control in line for line in data.splitlines()[:2]):
            raise DataError(
                f"{head.file.url} looks like a table whose cells are parted by 0x{control.hex()}. Pass "
                f"--delimiter 0x{control.hex()}, and --columns a,b,c if it has no header."
            )
    candidates = given or [each for each in _DELIMITERS if each.encode() in data and each != options.quote]
    first_line = data[: line.end()] if (line := _LINE.match(data)) else data
    if len(first_line) >= MAX_COLUMNS:
        unquoted = re.sub(rb'"[^"]*+(?:"|\Z)', b"", first_line[: 40 * MAX_COLUMNS])
        if any(unquoted.count(each.encode()) >= MAX_COLUMNS for each in candidates):
            raise too_wide_error(head)
    samples: list[Sample] = []
    for each in sorted(candidates, key=lambda other: other.encode() not in first_line) or ",":
        if each.encode() in first_line or all(sample.fit < 1 or sample.titles for sample in samples):
            samples.append(_best_quoting(data, start, head.final, each, options))
    if len(samples) == 1 and (given or samples[0].grammar.delimiter == ","):
        return samples[0]
    ranks = [_rank(sample, options) for sample in samples]
    best = [sample for sample, rank in zip(samples, ranks, strict=True) if rank == max(ranks)]
    if not best[0].fit:  # One column. A comma in it makes a bad row, not a guess.
        return _best_quoting(data, start, head.final, ",", options)
    delimiters = [sample.grammar.delimiter for sample in best]
    if len(best) > 1 and "\t" not in delimiters:
        raise DataError(
            f"{head.file.url}: every line could be split at {' or at '.join(map(repr, delimiters))}. "
            f"Say which with --delimiter, such as --delimiter '{spell(delimiters[-1])}'."
        )
    return best[delimiters.index("\t") if len(best) > 1 else 0]


def too_wide_error(head: Head) -> DataError:
    return DataError(f"{head.file.url} is past the limit of {MAX_COLUMNS:,} columns. Check its line breaks.")


def _rank(sample: Sample, options: ReadOptions) -> tuple[bool, float, int, bool, bool]:
    """Of delimiters that fit about as well, one that splits the first line beats one that skips it."""
    if not (fit := sample.fit):
        return False, -1, 0, False, False
    width = len(sample.rows[0].cells) + sample.has_row_names
    return width == len(options.columns), round(fit, 1), -sample.titles, not sample.has_row_names, width > 3


def _best_quoting(data: bytes, start: int, final: bool, delimiter: str, options: ReadOptions) -> Sample:
    def read(quote: str, escape: str, trim: bool) -> Sample:
        grammar = Grammar(delimiter, quote, escape, trim, comment=(options.comment or "").encode())
        return take_sample(data, start, final, grammar, options)

    quote = options.quote if options.quote is not None else "" if delimiter == '"' else '"'
    in_apostrophes = rb"'[^'\r\n]*'(?:%s ?'[^'\r\n]*')+[\r\n]" % re.escape(delimiter).encode()
    if options.quote is None and re.match(in_apostrophes, data):
        quote = "'"
    escape, trim = options.escape or "", bool(options.trim)
    sample = read(quote, escape, trim)
    if options.trim is None and _is_padded(sample):
        sample = read(quote, escape, trim := True)
    if options.escape is None and quote and b"\\" + quote.encode() in data:
        sample = max(sample, read(quote, "\\", trim), key=_soundness)
    if options.quote is None and delimiter == "\t" and sample.flaws and not sample.problem:
        unquoted = read("", "", trim)  # Many TSV files know no quoting, so a cell may start with a quotation.
        if unquoted.fit == 1 and not any(cell.startswith(b'"') for cell in unquoted.rows[0].cells):
            sample = unquoted
    if options.escape in ("", DUMP) or delimiter == "\\" or _doubles_quotes(sample):
        return sample
    escape = sample.grammar.escape
    signs = weigh_backslashes(data if final else data[: data.rfind(b"\n") + 1], sample.grammar)
    if signs & records.STRAY or not signs & (records.NULLS | records.AT_EDGES | records.AT_BREAKS):
        return replace(sample, plain_escape=escape)
    dump = read(sample.grammar.quote, DUMP, trim)
    if _soundness(dump) != _soundness(sample):
        return max(sample, dump, key=_soundness)
    # What escapes only quotes, as Spark does, would have doubled a backslash before a line break.
    if escape and any(weigh_backslashes(row.text, row.grammar) & records.AT_BREAKS for row in sample.rows):
        return dump
    return replace(dump if signs & records.NULLS else sample, plain_escape=escape)


def _soundness(sample: Sample) -> tuple[int, int, float]:
    widths = {len(row.cells) for row in sample.rows[sample.has_row_names :]}
    return -sample.flaws, sample.fit == 1 and len(widths) == 1, sample.fit


def _doubles_quotes(sample: Sample) -> bool:
    """A writer that doubles quotes has no use for backslashes, though it may write NULL as they do."""
    quote = sample.grammar.quote.encode()
    cells = (cell for row in sample.rows if quote * 2 in row.text and not row.problem for cell in row.cells)
    is_quoted = bool(quote) and not sample.grammar.escape
    return is_quoted and any(cell.startswith(quote) and quote * 2 in cell[1:-1] for cell in cells)


def _is_padded(sample: Sample) -> bool:
    """Whether nearly every delimiter has a space beside it."""
    delimiter, start = sample.grammar.delimiter.encode(), sample.data[:4096]
    if delimiter == b" " or (delimiter + b" " not in start and b" " + delimiter not in start):
        return False
    rows = sample.rows[1:11] or sample.rows
    gaps = [pair for row in rows for pair in itertools.pairwise(row.cells) if pair[1]]
    padded = sum(before.endswith(b" ") or after.startswith(b" ") for before, after in gaps)
    if padded and padded >= 0.9 * len(gaps):
        return True
    # Aligned in columns, where the longest cell of each has no padding.
    inner = [row.cells[:-1] for row in sample.rows[:11]]
    filled_out = any(cell != cell.strip(b" ") for cells in inner for cell in cells)
    return filled_out and len(inner) > 2 and len({tuple(map(len, cells)) for cells in inner}) == 1
