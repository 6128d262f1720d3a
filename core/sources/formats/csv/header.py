"""A CSV file's column names and the width of its rows. Where its first rows could mislead, the job stops."""

import itertools
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import mode

from shardwright.base import MAX_COLUMNS
from shardwright.base.pickling import PickledOnce
from shardwright.errors import DataError, excerpt
from shardwright.schema.infer.profile import Profile
from shardwright.sources.formats.csv import decimals, dialect
from shardwright.sources.formats.csv.dialect import are_numbers, columns_of, heads_numbers, is_number, is_word
from shardwright.sources.formats.csv.totals import LABEL
from shardwright.sources.formats.text.chunks import TextLayout
from shardwright.sources.formats.text.records import MALFORMED, Record, records
from shardwright.sources.formats.text.stream import Head
from shardwright.sources.model import Reading
from shardwright.sources.options import spell
from shardwright.sources.registry import format_by_name
from shardwright.table.files import CellStyle

_DATE = re.compile(
    rb"(\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|(\d\d?[- ])?[A-Z][a-z]{2,8}\.?[- ](\d\d?,? )?\d{4}"
    rb"|\d{4}-\d\d|\d\d?:\d\d)([T :][\d:.,+ A-Z-]*)?"
)
# Addresses, file names, UUIDs and hashes.
_ADDRESS = re.compile(
    rb"(?i)[\w.+-]+@[\w-]+\.[\w.-]+|(\w+://|www\.|\.?/\w+/|[a-z]:\\)\S+|[\da-f]{8}[-\da-f]{16,}"
    rb"|.+\.(jpe?g|png|gif|tiff?|bmp|webp|wav|mp[34]|flac|txt|pdf|npy)"
)
_UNIT = re.compile(
    rb"(?i)[(\[].*[)\]]|(?-i:[kmc]?[gmls][23]?)|k?wh?|ft|lbs?|min|sec|years?|days?|usd|eur|gbp"
    rb"|\$|[mk]?pa|ppm|deg\w*|\w*(%|\xc2[\xb0\xb2\xb3\xb5])\w*|[a-z]+/[a-z]+\d?"
)
_DETAIL = re.compile(rb"(?i):\s*$|\b(export(ed)?|report|generated|printed|downloaded)\b")
_SENTENCE = re.compile(rb"(\S+ +){5,}\S*[^?:]|(\S+ +){2,}\S+ ?[.!]")  # A question may well be a name.
_SYMBOL, _DIGITS = "[$€£¥%]", r"\d[\d.,' ]*"
_MONEY = re.compile(rf"-?{_SYMBOL} ?-?{_DIGITS}|-?{_DIGITS}\s?{_SYMBOL}|\({_SYMBOL}?{_DIGITS}\)|{_DIGITS}-")


@dataclass(frozen=True, kw_only=True)
class CsvLayout(TextLayout, PickledOnce):
    """Most files of a job have the same, and each chunk carries it through three shuffles."""

    has_header: bool
    written: tuple[str, ...]  # The names in the header or in --columns. Empty where a column has none.
    notices: tuple[str, ...] = ()  # On what was guessed from the file's start.
    money: frozenset[int] = frozenset()  # The columns that have numbers such as $5 or (5) in the first rows.
    labelled_first: bytes = b""  # The first row, if its label is that of a total.
    plain_escape: str | None = None  # As the sample has it, until it is known whether the file is a dump.
    style: CellStyle = field(default_factory=CellStyle)  # Known once the file is surveyed.


class FirstRows:
    def __init__(self, head: Head, sample: dialect.Sample, reading: Reading) -> None:
        self.head, self.sample, self.reading, self.options = head, sample, reading, reading.options
        self.declared = reading.declared.sources if reading.declared else frozenset()
        # A file with no rows is read as one whose first row starts at its end.
        self.rows, end = sample.rows, len(sample.data)
        self.first = sample.rows[0] if sample.rows else Record(sample.grammar, b"", end, end)

    def layout(self) -> CsvLayout:
        sample, first, options = self.sample, self.first, self.options
        if self.rows:
            self._refuse_prose()
        present = bool(self.rows) and self._is_header()
        rows, (names, fewest) = self.rows[present:], self._names(present)
        start, rules = 0 if options.keep_blank_rows and rows else first.start, []
        if present:
            below = rows[0].start if rows else len(sample.data)
            rules = [rule for rule in sample.rules if first.start < rule.start < below][:1]
            start = max(record.following for record in (first, *sample.extra_headers, *rules))
        self._refuse_comments(rows, len(names))
        columns, skipped = _unique_names(names), self._line(first) - 1 if self.rows else 0
        grammar = sample.grammar._replace(keep_blank=options.keep_blank_rows, width=len(names) or 1)
        return CsvLayout(
            form=self.head.form,
            grammar=grammar._replace(fewest=fewest or 1, headings=self._headings(rules) if present else ()),
            start=sample.start + start,
            first_line=self.head.line_at(sample.start + start),
            columns=columns,
            tallied=decimals.columns_to_tally(sample, columns, names, self.reading),
            styles=decimals.candidate_styles(options),
            tail_bytes=0 if options.totals == "keep" else max(512, 64 * len(names)),
            doubts_quotes=options.quote is None and bool(grammar.quote) and len(names) > 1,
            nulls=options.escape != "",
            has_header=present,
            written=names,
            guesses=(("skip_rows", str(skipped)), ("header", str(present).lower())),
            notices=tuple(self._notices(columns, present, rules)) if self.rows else (),
            money=frozenset(self._money_columns(rows, len(names))),
            labelled_first=rows[0].text if rows and LABEL.search(rows[0].text) else b"",
            plain_escape=sample.plain_escape,
        )

    def _names(self, present: bool) -> tuple[tuple[str, ...], int]:
        """One for each cell that a row may have, and the fewest cells that it must have."""
        first, rows, values = self.first, self.rows[present:], self.first.values
        given = len(self.options.columns)
        if row_names := present and self.sample.has_row_names and given in (0, len(values) + 1):
            values = [b"", *values]
        usual = mode([len(row.cells) for row in rows] or [len(values)])
        named, width = (first.filled + row_names, len(values)) if present else (usual, usual)
        if given and present and not first.filled <= given <= width:
            raise self._error(first, f"the header has {width:,} columns, but --columns names {given:,}.")
        named, width = given or named, given or width
        fewest = named if all(row.filled <= named for row in rows) else width
        if usual > width and all(row.filled <= width for row in rows):
            # Rows end with a delimiter that the header lacks. One that does not may have lost a cell.
            fewest, width = usual if named == width else fewest, usual
        if width > MAX_COLUMNS:
            raise dialect.too_wide_error(self.head)
        written = self.options.columns or (list(map(self._name, values)) if present else [])
        return (*written, *[""] * (width - len(written))), fewest

    def _name(self, cell: bytes) -> str:
        try:
            return cell.decode().strip().strip("\ufeff\u200b")
        except UnicodeDecodeError:
            found = f"the name {excerpt(cell)} is not valid {self.head.form.encoding.upper()}."
            raise self._error(self.first, f"{found} Name the file's encoding with --encoding.") from None

    def _line(self, record: Record) -> int:
        return self.head.line_at(self.sample.start + record.start)

    def _error(self, record: Record, problem: str) -> DataError:
        return DataError(f"{self.head.file.url}, line {self._line(record)}: {problem}")

    def _is_header(self) -> bool:
        options, sample, first = self.options, self.sample, self.first
        is_expected = options.header or (options.header is None and not options.columns)
        if is_expected and not options.header_rows and (at := _later_heading(self.rows)):
            row, units = self.rows[at], f"--header-rows {at + 1} to leave it out, as units; "
            raise self._error(
                row,
                f"this looks like a row of a header: {excerpt(_decoded(row.text))}. Pass "
                f"{'' if dialect.has_gap_above(self.rows, at) else units}--skip-rows {self._line(row) - 1} "
                "if it has the names; or --header-rows 1 to keep it as data.",
            )
        present = options.has_more_headers or options.header
        if present is None and options.columns:
            written = [_decoded(cell).casefold() for cell in first.values]
            present = written == [name.casefold() for name in options.columns]
            if not present and len(first.cells) == len(options.columns) and heads_numbers(self.rows[:11]):
                fix = "Pass --header to have --columns replace its names, or --no-header if it is data."
                raise self._error(first, f"this looks like a header, with words above numbers. {fix}")
        elif present is None and self._looks_like_data():
            found = f"expected column names, but this looks like data: {excerpt(_decoded(first.text))}."
            fix = "If the file has no header, name its columns with --columns a,b,c."
            raise self._error(first, f"{found} {fix} If this is the header, pass --header.")
        if present is False:
            return False
        if first.problem == MALFORMED:
            fix = "Check --delimiter and --quote."
            raise self._error(first, f"a name in the header has text after its closing quote. {fix}")
        if sample.titles and any(is_number(cell) for row in sample.extra_headers for cell in row.values):
            found = "the names seem to be here, and --header-rows would skip a row of numbers under them."
            fix = "Leave it out, or say how many lines are above the names with --skip-rows."
            raise self._error(first, f"{found} {fix}")
        if sample.has_row_names and not (options.header or options.columns or sample.has_quoted_row_names):
            fix = "If they start with row names, pass --header. If another name is missing, add --columns."
            raise self._error(first, f"the header is one cell short of the rows. {fix}")
        return True

    def _looks_like_data(self) -> bool:
        """Whether a name could be one of its column's cells, and none is a word above numbers."""
        names = self.first.values
        signs = list(filter(is_number, names))
        if heads_numbers(self.rows[:11]) or _is_series(signs, len(names)):
            return False
        # A rare label may come again only far below the sample. Joined files repeat their header.
        later = records(self.sample.data[self.rows[-1].following :], self.sample.grammar, False)
        below = (row for row in (*self.rows[1:], *later) if row.values != names or len(names) == 1)
        for name, cells in columns_of([self.first, *below]):
            signs += [name] if name and _could_be_among(name, cells) else []
        return not self.declared.issuperset(map(_decoded, signs))

    def _headings(self, rules: list[Record]) -> tuple[bytes, ...]:
        """What joined files repeat, unless a true row could be the same: one word among words, or numbers."""
        values, spellings = self.first.values, dialect.spellings_of(self.first)
        if not (any(map(is_word, values)) if len(values) > 1 else heads_numbers(self.rows[:11])):
            return ()
        delimiter, quote = self.sample.grammar.delimiter.encode(), self.sample.grammar.quote.encode()
        if quote and {*b"".join(values)}.isdisjoint(b"\r\n\\" + quote + delimiter):
            spellings += [delimiter.join(values), delimiter.join(quote + value + quote for value in values)]
        worded = [row for row in self.sample.extra_headers if any(map(is_word, row.values))]
        return tuple(dict.fromkeys([*spellings, *(row.text for row in (*worded, *rules))]))

    def _refuse_prose(self) -> None:
        """A file whose name does not say that it is a table must show it, unless the user has said so."""
        options, url, names = self.options, self.head.file.url, self.first.values
        is_said = options.format or options.delimiter or options.columns or options.header is not None
        if is_said or format_by_name(url) or not self.declared.isdisjoint(map(_decoded, names)):
            return
        has_numbers = any(are_numbers(cells) for _, cells in columns_of(self.rows[:11]))
        if has_numbers and (len(names) > 1 or is_word(names[0])):
            return
        is_sentence = any(name.count(b" ") > 3 or name.endswith((b".", b"!", b"?")) for name in names)
        is_prose = self.sample.titles or is_sentence or b", " in self.first.text
        if self.sample.fit < 0.9 or (is_prose and self.sample.grammar.delimiter != "\t"):
            raise DataError(
                f"{url} does not look like a table. For a row from each line, pass --format text. If it is a "
                "table, pass --format csv, and --delimiter if its cells are parted by such as a space."
            )

    def _refuse_comments(self, rows: list[Record], width: int) -> None:
        """One of another width is a bad row, whose fault names the flag."""
        comments = [row for row in rows if row.text.startswith(b"# ")]
        fitting = [row for row in comments if len(row.cells) == width]
        if fitting and self.options.comment is None and 2 * len(comments) <= len(rows):
            fix = "Pass --comment '#' to leave such lines out, or --comment '' to keep them as rows."
            raise self._error(fitting[0], f"this looks like a comment. {fix}")

    def _notices(self, names: tuple[str, ...], present: bool, rules: list[Record]) -> Iterator[str]:
        options, grammar = self.options, self.sample.grammar
        if self.sample.titles:
            yield f"the header was taken from line {self._line(self.first)}. For another, pass --skip-rows."
        if grammar.trim and options.trim is None:
            yield "the cells are padded, so their outer spaces were removed. To keep them, pass --no-trim."
        if not grammar.quote and options.quote is None:
            yield "quotes were read as plain text. If they enclose cells, pass --quote '\"'."
        if rules:
            yield f"line {self._line(rules[0])} only underlines the header, and was skipped."
        if present and self.sample.has_row_names and not options.columns:
            yield "the header is one cell short of the rows, whose first cells were taken as R's row names."
        if len(names) == 1 and (other := self._other_delimiter(names[0], present)):
            yield f"read as one column. If its cells are parted by {other!r}, say so with --delimiter."

    def _money_columns(self, rows: list[Record], width: int) -> Iterator[int]:
        values = [row.values for row in rows[:10] if len(row.cells) == width]
        has_signs = any(re.search(rb"[$%(\xc2\xe2]|-(?!\d)", row.text) for row in self.rows[:11])  # Few do.
        infers = self.reading.declared is None and not self.options.all_text
        for place, cells in enumerate(zip(*values, strict=True) if has_signs and infers else ()):
            others = (_decoded(cell) for cell in cells if cell and not cell.isdigit() and not is_number(cell))
            if _MONEY.fullmatch(next(others, "")) and all(map(_MONEY.fullmatch, others)):
                yield place

    def _other_delimiter(self, name: str, present: bool) -> str | None:
        """A character that parts every line of a one-column file alike. An evident table stops the job."""
        if self.options.delimiter or len(self.rows) < 2 or (present and self.first.text.startswith(b'"')):
            return None
        is_named = self.options.columns or name.casefold() in map(str.casefold, self.declared)
        for character in " :^~":
            cell = re.compile(rb'"[^"]*+"|[^%s]++' % re.escape(character).encode())
            names, *rows = (cell.findall(row.text) for row in self.rows)
            # The rows may have R's row names. One in ten may have lost a cell, or hold the character in one.
            for width in (len(names), len(names) + 1) if len(names) > 1 else ():
                fitting, flag = [row for row in rows if len(row) == width], spell(character)
                if 10 * len(fitting) < 9 * len(rows):
                    continue
                if _is_table(names, fitting) and not is_named:
                    is_aligned = character == " " and any(b"  " in row.text for row in self.rows)
                    fix = "Leave one space between cells, and pass" if is_aligned else "Pass"
                    raise DataError(
                        f"{self.head.file.url} looks like a table whose cells are parted by {flag!r}. {fix} "
                        f"--delimiter {shlex.quote(flag)}. For one column of text, pass --delimiter comma."
                    )
                return flag
        return None


def _decoded(cell: bytes) -> str:
    return cell.decode(errors="replace")


def _unique_names(names: tuple[str, ...]) -> tuple[str, ...]:
    """A blank name becomes column_N, from 1, and a repeated one NAME_2, NAME_3 and so on."""
    taken, unique, numbers = set(names), [], Counter[str]()
    for place, name in enumerate(names, 1):
        base = chosen = name or f"column_{place}"
        numbers[base] += 1
        if numbers[base] > 1 or (not name and base in taken):
            while (chosen := f"{base}_{max(numbers[base], 2)}") in taken:
                numbers[base] += 1
        taken.add(chosen)
        unique.append(chosen)
    return tuple(unique)


def _could_be_among(name: bytes, cells: list[bytes]) -> bool:
    if name in cells or (not is_word(name) and are_numbers(cells)):
        return True
    if any(kind.fullmatch(name) and any(map(kind.fullmatch, cells)) for kind in (_DATE, _ADDRESS)):
        return True
    words = re.split(rb"\d+", name)
    if len(words) > 1 and len(cells) > 1 and all(re.split(rb"\d+", cell) == words for cell in cells):
        return True  # As user17 above user4 and user305.
    return bool(_SENTENCE.fullmatch(name)) and 2 * sum(cell.count(b" ") > 2 for cell in cells) > len(cells)


def _later_heading(rows: list[Record]) -> int:
    """The place of a row, below the first, that holds units or the true names. It is 0 where none does."""
    gaps = [
        at for at in range(1, min(len(rows), dialect.MOST_TITLES + 10)) if dialect.has_gap_above(rows, at)
    ]
    for at, row in enumerate(rows[:-1][1 : dialect.MOST_TITLES], 1):
        if any(map(is_number, row.values)) or row.text.startswith(b"#"):
            continue
        columns = [(cell, below) for cell, below in columns_of(rows[at : at + 11]) if below]
        heads = [cell for cell, below in columns if are_numbers(below)]
        words = [cell for cell in heads if is_word(cell) and not cell[:1].isdigit()]
        if columns and at in gaps and all(map(is_word, row.values)) and not heads_numbers(rows[:at]):
            is_titled = any(_DETAIL.search(cell) for each in rows[:at] for cell in each.values)
            if words or (is_titled and len(gaps) == 1):
                return at
        if not heads or any(sum(map(is_number, each.values)) >= len(heads) for each in rows[1:at]):
            continue
        is_unit = row.values[0].lower().rstrip(b"s:") == b"unit" or any(map(_UNIT.fullmatch, words))
        # One word above numbers may be a stray cell, unless it is all of the row, or another is above dates.
        is_alone = len(words) == sum(map(bool, row.values)) and not re.search(rb"\d", b"".join(words))
        dated = (cell for cell, below in columns if all(map(_DATE.fullmatch, below)))
        is_borne_out = len(words) > 1 or is_alone or any(cell.isalpha() and is_word(cell) for cell in dated)
        is_odd = (words and is_borne_out) or {*row.values} - {b""} == {b"-"}
        if (words and is_unit and at == 1) or (is_odd and len(columns[0][1]) > 1):
            return at
    return 0


def _is_table(names: list[bytes], rows: list[list[bytes]]) -> bool:
    """Two words in each line may be a person's name, and a number before some words an address."""
    columns = list(zip(*rows, strict=True))
    if len(names) > 2 and len(rows) > 2 and len(columns) == len(names):
        return True
    if len(columns) > len(names) and columns[0] == tuple(b"%d" % row for row in range(1, len(rows) + 1)):
        return True
    return any(2 * sum(map(is_number, cells)) > len(cells) for cells in columns[-len(names) :])


def _is_series(numbers: list[bytes], width: int) -> bool:
    """Years and pandas's 0, 1, 2 are common as names."""
    if len(numbers) < 2 or not all(map(bytes.isdigit, numbers)):
        return False
    values = list(map(int, numbers))
    steps = {after - before for before, after in itertools.pairwise(values)}
    counts = values[0] == 0 and steps == {1} and len(values) >= max(width - 1, 3)
    return counts or (all(1800 <= value <= 2100 for value in values) and len(steps) == 1 and steps != {0})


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
    known = {*map(str.casefold, (*first_names, *(reading.declared.sources if reading.declared else ())))}
    for seen, names in later:
        written = [name for name in names if not re.fullmatch(r"column_\d+", name)]
        is_new = len(names) <= len(first_names) and known.isdisjoint(map(str.casefold, written))
        cells = {name: profile.contents[name].cells for name in names}
        numeric = (name for name in written if (found := cells[name]) and found.is_numeric)
        if is_new and all(cells.values()) and not any(is_word(n.encode(errors="replace")) for n in numeric):
            raise DataError(
                f"{seen.url} seems to have no header: its first row, {excerpt(', '.join(names))}, has none "
                f"of the names in {first.url}, {excerpt(', '.join(first_names))}. If only some files have a "
                "header, name the columns with --columns. If every file has one, pass --header."
            )
        known.update(map(str.casefold, written))
