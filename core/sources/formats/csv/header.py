"""A CSV file's column names, the width of its rows, and where they start."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from shardwright.base.limits import MAX_COLUMNS
from shardwright.errors import DataError, excerpt
from shardwright.schema.cells.numbers import MARKERS
from shardwright.schema.infer.profile import Profile
from shardwright.sources.formats.csv.dialect import too_wide_error
from shardwright.sources.formats.csv.sample import BOM, FirstRecords, gap_after, is_number
from shardwright.sources.formats.text.records import MALFORMED, Record, count_lines, records
from shardwright.sources.formats.text.stream import Head, problem_error
from shardwright.sources.model import Reading
from shardwright.sources.registry import format_by_name

_NO_WORDS = (*MARKERS, "nan", "inf", "-inf")

_DATE = re.compile(
    rb"(\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|(\d\d?[- ])?[A-Z][a-z]{2,8}\.?[- ](\d\d?,? )?\d{4}"
    rb"|\d{4}-\d\d|\d\d?:\d\d)([T :][\d:.,+ A-Z-]*)?"
)
_UNIT = re.compile(
    rb"(?i)[(\[].*[)\]]|(?-i:[kmc]?[gmls][23]?)|k?wh?|ft|lbs?|min|sec|years?|days?|usd|eur|gbp"
    rb"|\$|[mk]?pa|ppm|deg\w*|\w*(%|\xc2[\xb0\xb2\xb3\xb5])\w*|[a-z]+/[a-z]+\d?"
)
_DETAIL = re.compile(rb"(?i):\s*$|\b(export(ed)?|report|generated|printed|downloaded)\b")
_SENTENCE = re.compile(rb"(\S+ +){5,}\S*[^?:]|(\S+ +){2,}\S+ ?[.!]")  # A question may well be a name.
_MOST_ABOVE = 30  # Rows between the first and the true header.
_UNNAMED = re.compile(r"column_\d+")


class Header(NamedTuple):
    names: tuple[bytes, ...]  # Not decoded yet. Empty where a column has none, or where options give them.
    fewest: int  # Rows have from this many cells to one for each name.
    line: int  # Of the header, or of the first row where there is none.
    start: int  # Of the first row.
    present: bool
    headings: tuple[bytes, ...] = ()  # Its records, as they would be written if they came again.
    rule: int = 0  # The line of the dashes under it.
    row_names: bool = False


def read_header(head: Head, sample: FirstRecords, reading: Reading) -> Header:
    options, table = reading.options, sample.table
    if not table:
        if sample.problem:
            raise problem_error(head.file, count_lines(head.data[: sample.start]) + 1, sample.problem)
        return Header((b"",) * len(options.columns), len(options.columns), 1, len(head.data), False)
    first, values = table[0], sample.values(table[0])

    def line_of(record: Record) -> int:
        return count_lines(head.data[: sample.start + record.start]) + 1

    line = line_of(first)
    where = f"{head.file.url}, line {line}"
    has_header = options.header or (options.header is None and not options.columns)
    if has_header and not options.header_rows and (later := _later_heading(sample)):
        text, place = sample.text(table[later]).decode(errors="replace"), line_of(table[later])
        units = (
            "" if gap_after(table, later - 1) else f"--header-rows {later + 1} to leave it out, as units; "
        )
        raise DataError(
            f"{head.file.url}, line {place}: this looks like a row of a header: {excerpt(text)}. Pass {units}"
            f"--skip-rows {place - 1} if it has the names; or --header-rows 1 to keep it as data."
        )
    present = options.has_more_headers or options.header
    if present is None and options.columns:
        present = [value.decode(errors="replace").casefold() for value in values] == [
            *map(str.casefold, options.columns)
        ]
        if not present and len(values) == len(options.columns) and _heads_numbers(sample):
            raise DataError(
                f"{where}: this looks like a header, with words above numbers. Pass --header to have "
                "--columns replace its names, or --no-header if it is data."
            )
    elif present is None:
        present = True
        if _looks_like_data(sample, reading):
            text = sample.data[first.start : first.end].decode(errors="replace")
            raise DataError(
                f"{where}: expected column names, but this looks like data: {excerpt(text)}. If the file has "
                "no header, name its columns with --columns a,b,c. If this is the header, pass --header."
            )
    if present and first.problem == MALFORMED:
        raise DataError(
            f"{where}: a name in the header has text after its closing quote. Check --delimiter and --quote."
        )

    if sample.titles and any(is_number(cell) for row in sample.extra_headers for cell in sample.values(row)):
        raise DataError(
            f"{where}: the names seem to be here, and --header-rows would skip a row of numbers under them. "
            "Leave it out, or say how many lines are above the names with --skip-rows."
        )

    rows = table[1:] if present else table
    row_names = present and sample.has_row_names and len(options.columns) in (0, len(values) + 1)
    if row_names:
        if not (options.header or options.columns or sample.has_quoted_row_names):
            raise DataError(
                f"{where}: the header is one cell short of the rows. If their first cells are row names, as "
                "R writes them, pass --header. If another name is missing, also give --columns."
            )
        values = [b"", *values]
    usual = Counter(len(row.cells) for row in rows).most_common(1)[0][0] if rows else len(values)
    if options.columns:
        named = width = len(options.columns)
        if present and not sample.filled(first) <= named <= len(values):
            raise DataError(
                f"{where}: the header has {len(values):,} columns, but --columns names {named:,}."
            )
    else:
        named, width = (sample.filled(first) + row_names, len(values)) if present else (usual, usual)
    fewest = named if all(sample.filled(row) <= named for row in rows) else width
    if usual > width and all(sample.filled(row) <= width for row in rows):
        # Rows end with a delimiter that the header lacks. One that does not may have lost a cell.
        fewest, width = usual if named == width else fewest, usual
    if width > MAX_COLUMNS:
        raise too_wide_error(head)
    written = values if present and not options.columns else []
    names, fewest = (*written, *[b""] * (width - len(written))), max(fewest, 1)
    if not present:
        return Header(
            names, fewest, line, sample.start + (0 if options.keep_blank_rows else first.start), False
        )
    data_start = rows[0].start if rows else len(sample.data)
    rules = [rule for rule in sample.rules if first.start < rule.start < data_start][:1]
    under = [*sample.extra_headers, *rules]
    return Header(
        names,
        fewest,
        line,
        sample.start + max(record.following for record in (first, *under)),
        True,
        _headings(sample, rules),
        line_of(rules[0]) if rules else 0,
        row_names,
    )


def _headings(sample: FirstRecords, rules: list[Record]) -> tuple[bytes, ...]:
    """What joined files repeat, unless a true row could be the same: one word among words, or numbers."""
    first, grammar = sample.table[0], sample.grammar
    values, text = sample.values(first), sample.text(first)
    if not (any(map(is_word, values)) if len(values) > 1 else _heads_numbers(sample)):
        return ()
    spellings = [text]
    if grammar.quote and not re.search(
        rb"[\r\n\\%s]" % re.escape(grammar.quote + grammar.delimiter).encode(), b"".join(values)
    ):
        delimiter, quote = grammar.delimiter.encode(), grammar.quote.encode()
        spellings += [delimiter.join(values), quote + (quote + delimiter + quote).join(values) + quote]
    worded = [row for row in sample.extra_headers if any(map(is_word, sample.values(row)))]
    return tuple(dict.fromkeys([*spellings, BOM + text, *map(sample.text, (*worded, *rules))]))


def _later_heading(sample: FirstRecords) -> int:
    """The place of a row, below the first, that holds units or the true names. It is 0 where none does."""
    table = sample.table
    rows = [sample.values(row) for row in table[: _MOST_ABOVE + 10]]
    gaps = [at for at in range(1, len(rows)) if gap_after(table, at - 1)]
    for at in range(1, min(len(rows) - 1, _MOST_ABOVE)):
        row, below = rows[at], [each for each in rows[at + 1 : at + 11] if len(each) == len(rows[at])]
        if any(map(is_number, row)) or sample.text(table[at]).startswith(b"#") or not below:
            continue
        columns = list(zip(*below, strict=True))
        heads = [cell for cell, cells in zip(row, columns, strict=True) if _are_numbers(cells)]
        # A word above dates bears out one above numbers.
        dated = (cell for cell, cells in zip(row, columns, strict=True) if all(map(_DATE.fullmatch, cells)))
        has_date_word = any(cell.isalpha() and is_word(cell) for cell in dated)
        words = [cell for cell in heads if is_word(cell) and not cell[:1].isdigit()]
        if gaps[:1] == [at] or (at in gaps and words):
            is_titled = any(_DETAIL.search(cell) for each in rows[:at] for cell in each)
            is_new = not _heads_numbers(sample, at) and all(map(is_word, row))
            if is_new and (words or (is_titled and len(gaps) == 1)):
                return at
        above = ([cell for cell in each if is_number(cell)] for each in rows[1:at])
        if not any(len(numbers) >= len(heads) for numbers in above):
            # One word above numbers may be a stray cell, unless the row has nothing else to say.
            is_alone = len(words) == sum(map(bool, row)) and not any(re.search(rb"\d", w) for w in words)
            is_unit = at == 1 and (
                row[0].lower().rstrip(b"s:") == b"unit" or any(map(_UNIT.fullmatch, words))
            )
            is_odd = len(words) + has_date_word > 1 or (words and is_alone) or {*row} - {b""} == {b"-"}
            if (words and is_unit) or (len(below) > 1 and heads and is_odd):
                return at
    return 0


def _are_numbers(cells: Sequence[bytes]) -> bool:
    return any(map(is_number, cells)) and not any(map(is_word, cells))


def is_word(cell: bytes) -> bool:
    return bool(cell) and not is_number(cell) and cell.lower().decode("latin-1") not in _NO_WORDS


def _looks_like_data(sample: FirstRecords, reading: Reading) -> bool:
    """Whether a name could be one of its column's cells, and none is a word above numbers."""
    header = sample.values(sample.table[0])
    if _heads_numbers(sample):
        return False
    signs = [cell for cell in header if not cell[:1].isalpha() and is_number(cell)]
    if _is_series(signs, len(header)):
        return False
    # A rare label may come again only far below the sample.
    later = (row for row in records(sample.data, sample.grammar, False) if row.start > sample.rows[-1].start)
    below = (row for row in map(sample.values, (*sample.table[1:], *later)) if len(row) == len(header))
    below = (row for row in below if row != header or len(row) == 1)  # Joined files repeat their header.
    for name, *cells in zip(header, *below, strict=True):
        is_date = _DATE.fullmatch(name) and any(map(_DATE.fullmatch, cells))
        is_marker = not is_word(name) and not is_number(name) and _are_numbers(cells)
        is_like = _SENTENCE.fullmatch(name) and 2 * sum(cell.count(b" ") > 2 for cell in cells) > len(cells)
        signs += [name] if name and (name in cells or is_date or is_marker or is_like) else []
    declared = reading.declared.sources if reading.declared else ()
    return any(cell.decode(errors="replace") not in declared for cell in signs)


def _heads_numbers(sample: FirstRecords, rows: int = 11) -> bool:
    """Whether the first row has a word above a column of numbers, within so many rows."""
    header = sample.values(sample.table[0])
    below = [sample.values(row) for row in sample.table[1:rows]]
    columns = zip(header, *(row for row in below if len(row) == len(header)), strict=True)
    return any(is_word(name) and _are_numbers(cells) for name, *cells in columns)


def refuse_prose(url: str, sample: FirstRecords, reading: Reading) -> None:
    """A file whose name does not say that it is a table must show it, unless the user has said so."""
    options = reading.options
    if options.format or format_by_name(url) or options.delimiter or options.columns or not sample.table:
        return
    names = sample.values(sample.table[0])
    declared = reading.declared.sources if reading.declared else frozenset()
    if options.header is not None or not declared.isdisjoint(name.decode(errors="replace") for name in names):
        return
    below = (row for row in map(sample.values, sample.table[1:11]) if len(row) == len(names))
    has_numbers = any(map(_are_numbers, zip(*below, strict=True)))
    is_sentence = any(name.count(b" ") > 3 or name.endswith((b".", b"!", b"?")) for name in names)
    is_prose = sample.titles or is_sentence or sample.text(sample.table[0]).count(b", ")
    if has_numbers and (len(names) > 1 or is_word(names[0])):
        return
    if sample.fit < 0.9 or (is_prose and sample.grammar.delimiter != "\t"):
        raise DataError(
            f"{url} does not look like a table. For a row from each line, pass --format text. If it is a "
            "table, pass --format csv, and --delimiter if its cells are parted by such as a space."
        )


def _is_series(numbers: list[bytes], width: int) -> bool:
    """Years and pandas's 0, 1, 2 are common as names."""
    if len(numbers) < 2 or not all(map(bytes.isdigit, numbers)):
        return False
    values = list(map(int, numbers))
    steps = {after - before for before, after in itertools.pairwise(values)}
    counts = values[0] == 0 and steps == {1} and len(values) >= max(width - 1, 3)
    return counts or (all(1800 <= value <= 2100 for value in values) and len(steps) == 1 and steps != {0})


def unique_names(names: list[str]) -> list[str]:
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


def refuse_headless(profile: Profile, reading: Reading) -> None:
    """Stop at a file whose names share nothing with the first file's, and could as well be one of its rows.

    `profile` is that of all the job's files.
    """
    options = reading.options
    if options.header is not None or options.columns or options.has_more_headers:
        return
    # Columns from folder names are sighted at a row, and those of a header before any.
    headers = sorted((seen, names) for names, seen in profile.sightings.items() if seen.first_row < 0)
    if len(headers) < 2:
        return
    (first, first_names), *later = headers
    known = {
        name.casefold() for name in (*first_names, *(reading.declared.sources if reading.declared else ()))
    }
    for seen, names in later:
        written = [name for name in names if not _UNNAMED.fullmatch(name)]
        is_text = all(profile.contents[name].cells is not None for name in names)
        if (
            is_text
            and len(names) <= len(first_names)
            and known.isdisjoint(map(str.casefold, written))
            and not any(_names_numbers(name, profile) for name in written)
        ):
            raise DataError(
                f"{seen.url} seems to have no header: its first row, {excerpt(', '.join(names))}, has none "
                f"of the names in {first.url}, {excerpt(', '.join(first_names))}. If only some files have a "
                "header, name the columns with --columns. If every file has one, pass --header."
            )
        known.update(map(str.casefold, written))


def _names_numbers(name: str, profile: Profile) -> bool:
    cells = profile.contents[name].cells
    return cells is not None and cells.is_numeric and is_word(name.encode(errors="replace"))
