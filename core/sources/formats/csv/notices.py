"""What a user should know of how a CSV file was read, each with the flag that says otherwise."""

import re
import shlex
from collections.abc import Iterator, Sequence

from shardwright.errors import DataError, excerpt
from shardwright.schema.cells.table import DUMP
from shardwright.sources.formats.csv.header import Header
from shardwright.sources.formats.csv.sample import FirstRecords, is_number
from shardwright.sources.formats.text.chunks import TextSurvey
from shardwright.sources.formats.text.records import ESCAPES, NULLS, STRAY, count_lines
from shardwright.sources.model import Reading
from shardwright.sources.options import ReadOptions, spell

_SYMBOL = "[$€£¥%]"
_DIGITS = r"\d[\d.,' ]*"
_DRESSED_NUMBER = re.compile(
    rf"-?{_SYMBOL} ?-?{_DIGITS}|-?{_DIGITS}\s?{_SYMBOL}|\({_SYMBOL}?{_DIGITS}\)|{_DIGITS}-"
)
_WORDS_AS_DIGITS = re.sub(rb"[\w.]", b"0", bytes(range(256)))


def about_head(url: str, sample: FirstRecords, header: Header, reading: Reading) -> Iterator[str]:
    options, grammar = reading.options, sample.grammar
    if sample.titles:
        yield f"the header was taken from line {header.line}. If it is elsewhere, pass --skip-rows."
    if grammar.trim and options.trim is None:
        yield "the cells are padded, so the spaces around them were removed. To keep them, pass --no-trim."
    if not grammar.quote and options.quote is None:
        yield "quotes were read as plain text. If they enclose cells, pass --quote '\"'."
    if header.rule:
        yield f"line {header.rule} only underlines the header, and was skipped."
    if header.row_names and not options.columns:
        yield (
            "the header is one cell short of the rows, so their first cells were taken as row names, as R "
            "writes them. If another name is missing, pass --header and name every column with --columns."
        )
    rows = sample.table[header.present :]
    remarks = [row for row in rows if sample.data.startswith(b"# ", row.start)]
    if options.comment is None and 2 * len(remarks) <= len(rows):
        for row in (row for row in remarks if len(row.cells) == len(header.names)):
            raise DataError(
                f"{url}, line {header.line + count_lines(sample.data[sample.table[0].start : row.start])}: "
                "this looks like a comment. Pass --comment '#' to leave such lines out, or --comment '' to "
                "keep them as rows."
            )
    if delimiter := other_delimiter(url, sample, header, reading):
        yield f"read as one column. If its cells are parted by {spell(delimiter)!r}, say so with --delimiter."
    if reading.declared is None and not options.all_text:
        for place in _dressed_columns(sample, header):
            name = excerpt(header.names[place].decode(errors="replace") or place + 1)
            yield (
                f"column {name} stays text, since its numbers have a currency or percent sign, brackets "
                "or a trailing minus. Export them as plain numbers, or convert them with --map."
            )


def about_file(renamed: Sequence[str], whole: TextSurvey, options: ReadOptions) -> Iterator[str]:
    if renamed:
        more = f" and {len(renamed) - 3:,} more" if len(renamed) > 3 else ""
        listed = ", ".join(
            repr(name if len(name) < 70 else f"{name[:40]}...{name[-20:]}") for name in renamed[:3]
        )
        yield f"columns with a blank or repeated name are now called {listed}{more}."
    if whole.blanks:
        yield "rows in which every cell is empty were skipped. To keep them, pass --keep-blank-rows."
    if whole.repeats > (options.totals == "drop"):
        yield (
            "rows that repeat the header were skipped. To keep them, pass --no-header with "
            "--skip-rows and --columns."
        )
    if not whole.rows:
        yield "there are no rows."


def about_backslashes(signs: int, escape: str, may_be_dump: bool, options: ReadOptions) -> Iterator[str]:
    if options.escape == DUMP:
        return
    if escape == DUMP and signs & ESCAPES:
        yield (
            "read as a database dump: \\N is missing, and backslash escapes were undone. "
            "To keep them as text, pass --escape none."
        )
        return
    if signs & NULLS:
        yield "\\N was read as missing in every column. To keep it as text, pass --escape none."
    if signs & ESCAPES and not signs & STRAY and may_be_dump and not escape:
        yield "backslashes were kept as text. If they are a database dump's escapes, pass --escape dump."


def _dressed_columns(sample: FirstRecords, header: Header) -> Iterator[int]:
    rows = [row for row in sample.table[header.present :][:10] if len(row.cells) == len(header.names)]
    shape = sample.data[rows[0].start : rows[-1].end].translate(_WORDS_AS_DIGITS) if rows else b""
    if (
        shape.isascii()
        and not any(sign in shape for sign in b"$%(")
        and shape.count(b"-") == shape.count(b"-0")
    ):
        return  # Most files end here.
    for place, cells in enumerate(zip(*map(sample.values, rows), strict=True)):
        others = [cell.decode(errors="surrogateescape") for cell in cells if cell and not is_number(cell)]
        if others and all(map(_DRESSED_NUMBER.fullmatch, others)):
            yield place


def other_delimiter(url: str, sample: FirstRecords, header: Header, reading: Reading) -> str | None:
    """A character that parts every line of a one-column file alike. An evident table stops the job."""
    if reading.options.delimiter or len(header.names) != 1 or len(sample.table) < 2:
        return None
    if header.present and sample.text(sample.table[0]).startswith(b'"'):
        return None
    for character in " :^~":
        cell = re.compile(rb'"[^"]*+"|[^%s]++' % re.escape(character).encode())
        names, *rows = (cell.findall(sample.text(row)) for row in sample.table)
        # The rows may have R's row names. One in ten may have lost a cell, or have the character inside one.
        for width in (len(names), len(names) + 1) if len(names) > 1 else ():
            fitting = [row for row in rows if len(row) == width]
            if 10 * len(fitting) < 9 * len(rows):
                continue
            if _is_table(names, fitting) and not _is_meant(header, reading):
                aligned = character == " " and any(b"  " in sample.text(row) for row in sample.table)
                fix = "Leave one space between cells, and pass" if aligned else "Pass"
                raise DataError(
                    f"{url} looks like a table whose cells are parted by {spell(character)!r}. {fix} "
                    f"--delimiter {shlex.quote(spell(character))}. If it is one column of text, pass "
                    "--delimiter comma."
                )
            return character
    return None


def _is_table(names: list[bytes], rows: list[list[bytes]]) -> bool:
    """Two words in each line may be a person's name, and a number before some words an address."""
    columns = list(zip(*rows, strict=True))
    if len(names) > 2 and len(rows) > 2 and len(columns) == len(names):
        return True
    if len(columns) > len(names) and columns[0] == tuple(b"%d" % row for row in range(1, len(rows) + 1)):
        return True
    return any(2 * sum(map(is_number, cells)) > len(cells) for cells in columns[-len(names) :])


def _is_meant(header: Header, reading: Reading) -> bool:
    """Whether the user has named the one column."""
    name = header.names[0].decode(errors="replace") or "column_1"
    sources = reading.declared.sources if reading.declared else ()
    return bool(reading.options.columns) or name.casefold() in map(str.casefold, sources)
