"""Guesses from a CSV file's first records: delimiter, quotes, escapes and padding."""

import itertools
import re
from dataclasses import replace

from shardwright.base import MAX_COLUMNS
from shardwright.errors import DataError
from shardwright.schema.cells.table import DUMP
from shardwright.sources.formats.csv.sample import Sample, has_escaped, take_sample
from shardwright.sources.formats.text import records
from shardwright.sources.formats.text.records import AT_BREAKS, AT_EDGES, NULLS, STRAY, weigh_backslashes
from shardwright.sources.formats.text.stream import Head, problem_error
from shardwright.sources.options import ReadOptions, spell

DELIMITERS = ",\t;|"

_FEWEST_RECORDS = 3
_LARGE_HEAD = 1 << 19
_SEP_LINE = re.compile(rb'"?sep=([^\r\nA-Za-z0-9"\x80-\xff])"?[,;\t|]*(?:\r\n?|\n)', re.IGNORECASE)
_LINE = re.compile(rb"[^\r\n]*+(?:\r\n|\r(?!\Z)|\n)")
_LEADING_BLANKS = re.compile(rb"(?:[ \t]*+(?:\r\n|\r(?!\Z)|\n))*+")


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
    candidates = given or [each for each in DELIMITERS if each.encode() in data and each != options.quote]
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
        grammar = records.Grammar(delimiter, quote, escape, trim, comment=(options.comment or "").encode())
        return take_sample(data, start, final, grammar, options)

    quote = options.quote if options.quote is not None else "" if delimiter == '"' else '"'
    in_apostrophes = rb"'[^'\r\n]*'(?:%s ?'[^'\r\n]*')+[\r\n]" % re.escape(delimiter).encode()
    if options.quote is None and re.match(in_apostrophes, data):
        quote = "'"
    escape, trim = options.escape or "", bool(options.trim)
    sample = read(quote, escape, trim)
    if options.trim is None and _is_padded(sample):
        sample = read(quote, escape, trim := True)
    if options.escape is None and quote and has_escaped(quote.encode(), data):
        sample = max(sample, read(quote, "\\", trim), key=_soundness)
    if options.quote is None and delimiter == "\t" and sample.flaws and not sample.problem:
        unquoted = read("", "", trim)  # Many TSV files know no quoting, so a cell may start with a quotation.
        if unquoted.fit == 1 and not any(cell.startswith(b'"') for cell in unquoted.rows[0].cells):
            sample = unquoted
    if options.escape in ("", DUMP) or delimiter == "\\" or _doubles_quotes(sample):
        return sample
    escape = sample.grammar.escape
    signs = weigh_backslashes(data if final else data[: data.rfind(b"\n") + 1], sample.grammar)
    if signs & STRAY or not signs & (NULLS | AT_EDGES | AT_BREAKS):
        return replace(sample, plain_escape=escape)
    dump = read(sample.grammar.quote, DUMP, trim)
    if _soundness(dump) != _soundness(sample):
        return max(sample, dump, key=_soundness)
    # What escapes only quotes, as Spark does, would have doubled a backslash before a line break.
    if escape and any(weigh_backslashes(row.text, row.grammar) & AT_BREAKS for row in sample.rows):
        return dump
    return replace(dump if signs & NULLS else sample, plain_escape=escape)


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
