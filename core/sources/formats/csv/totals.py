"""A first or last row that holds the sums of the others, as spreadsheets and reports add."""

import re
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base import lazy
from shardwright.errors import DataError
from shardwright.schema.cells.numbers import number_in
from shardwright.schema.cells.parse import AS_FLOAT64, CellTable
from shardwright.sources.formats.text.chunks import read_cell_batches
from shardwright.sources.formats.text.records import Grammar, Record, records
from shardwright.sources.model import Chunk
from shardwright.sources.options import ReadOptions
from shardwright.table.files import CellStyle

LABEL = re.compile(r"(?i)totaa?l|gesamt|\b(sum|summ?[ae]|somme|all|overall)\b|合计|合計|Итого".encode())

_SYMBOLS = re.compile("[$%]|€|£|¥".encode())
_LAST_ROWS = 3  # An average or a count may follow the total.
_ROUNDING = 0.005  # Parts that were rounded need not add up exactly.


class _Row:
    def __init__(self, record: Record, style: CellStyle) -> None:
        self.text, self.style = record.text, style
        self.cells = [_SYMBOLS.sub(b"", cell).strip() for cell in record.values[: record.grammar.width]]

    def number(self, place: int) -> float:
        """0 where there is none. Each is read only when asked for, since every file's last rows come here."""
        cell = self.cells[place] if place < len(self.cells) else b""
        return float((cell[-1:].isdigit() and number_in(cell, self.style.decimal, self.style.thousands)) or 0)

    @lazy
    def numbers(self) -> dict[int, float]:
        return {place: number for place in range(len(self.cells)) if (number := self.number(place))}

    @property
    def is_labelled(self) -> bool:
        return any(len(cell) < 30 and LABEL.search(cell) for cell in self.cells)


def total_to_drop(chunks: Sequence[Chunk], tail: bytes, options: ReadOptions) -> bytes | None:
    """The text of a total, which stops the job unless options drop it. `tail` is the rows' last bytes."""
    layout = chunks[0].layout
    grammar, decimal = layout.grammar, layout.style.decimal
    style = CellStyle(decimal, ", '" if decimal == "." else ". '")  # A sum may be the first in thousands.
    is_cut = len(tail) < chunks[-1].end - chunks[0].start
    lines = [line for line in tail.splitlines()[is_cut:] if line.strip(f'{grammar.delimiter}" \t'.encode())]
    last = _rows(lines[-2 * _LAST_ROWS :], grammar, style)
    suspects = [([row], 0) for row in _rows([layout.labelled_first], grammar, style) if row.is_labelled]
    suspects += [(last, at) for at in range(len(last))[-_LAST_ROWS:] if last[at].is_labelled]
    if last and not last[-1].is_labelled and _may_be_sums(last[-1], last[:-1], chunks[0].file_rows):
        suspects.append((last, len(last) - 1))
    return next((near[at].text for near, at in suspects if _is_total(near, at, chunks, options)), None)


def _rows(lines: list[bytes], grammar: Grammar, style: CellStyle) -> list[_Row]:
    return [_Row(row, style) for line in lines for row in records(line, grammar, True) if not row.problem]


def _may_be_sums(row: _Row, above: list[_Row], rows: int) -> bool:
    """With no label that we know, there must be too many digits for chance."""
    for place in filter(row.number, range(len(row.cells))):
        value, near = row.number(place), [each.number(place) for each in above]
        if min(near, default=0) >= 0 and (sum(near) > value * (1 + 1e-9) or value in near):
            return False
    digits = [re.sub(rb"\D", b"", row.cells[place]) for place in row.numbers]
    if not row.cells[0] and sum(map(bool, row.cells)) == len(digits):
        return rows > 2 and sum(map(len, digits)) > 1
    return rows > 3 and sum(len(each.strip(b"0")) for each in digits) > 3


def _numbers_in(table: CellTable, place: int, like: _Row) -> npt.NDArray[np.float64]:
    if _SYMBOLS.search(like.text):
        cells = table.texts(place).view(pa.binary())
        table, place = CellTable.of(pc.replace_substring_regex(cells, "[^-0-9.,]", "")), 0
    values = table.convert([place], [AS_FLOAT64], like.style)[0].values.to_numpy(zero_copy_only=False)
    return np.asarray(values[np.isfinite(values)])


def _is_total(near: list[_Row], index: int, chunks: Sequence[Chunk], options: ReadOptions) -> bool:
    """A labelled row needs one sum, and any other needs each of its numbers to be one."""
    above, row, below = near[:index], near[index], near[index + 1 :]
    before = above[-1].numbers if above else {}
    # The 3 after 1 and 2 is a row's number, unless it is all that follows the label.
    may_count = len(row.numbers) > 1 or 0 in row.numbers
    places = [place for place, n in row.numbers.items() if not (may_count and n - 1 == before.get(place))]
    needed = 1 if row.is_labelled else len(row.numbers)
    if len(places) < needed:
        return False
    claimed = np.array([row.numbers[place] for place in places])
    sums = -np.array([sum(each.numbers.get(place, 0.0) for each in below) for place in places], float)
    least, line = np.zeros(len(places)), 0
    ends = np.zeros((len(places), 3))  # Each column's last values.
    for rows, table, _ in (batch for chunk in chunks for batch in read_cell_batches(chunk, 1)):
        for at, place in enumerate(places):
            values = _numbers_in(table, place, row)
            sums[at], least[at] = sums[at] + values.sum(), values.min(initial=least[at])
            ends[at] = np.append(ends[at], values[-3:])[-3:]
        if np.sum((least < 0) | (sums <= 4 * claimed)) < needed:
            return False
        assert rows.raw is not None and rows.lines is not None
        for at in (0, *range(len(rows))[-_LAST_ROWS:]):
            if rows.raw(int(rows.numbers[at])) == row.text.decode(errors="backslashreplace"):
                line = int(rows.lines[at])
    if not row.is_labelled and row.cells[0] and np.isclose(np.diff(ends, 2), 0).any():
        return False  # It only goes on in even steps, as 0, 7, 14 and 21 do.
    for times in (1, 2) if row.is_labelled else (1,):  # Subtotals count each row again.
        fits = np.isclose(sums - claimed, times * claimed, _ROUNDING if row.is_labelled else 1e-9, 0)
        if line and fits.sum() >= needed and (times == 1 or any(each.is_labelled for each in above)):
            if options.totals == "drop" and times == 1:
                return True
            drop = "--totals drop" if times == 1 else "--comment TEXT for rows that start so"
            raise DataError(
                f"{chunks[0].file.url}, line {line}: this row is a total, with the sums of the other "
                f"rows{' and of their subtotals' * (times - 1)}. To leave it out, pass {drop}. "
                "To keep it, pass --totals keep."
            )
    return False
