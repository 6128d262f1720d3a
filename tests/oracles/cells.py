"""Converting and tallying cells, in place of `CellTable.convert` and `Tallies.add`."""

import math
import re
from collections.abc import Iterator
from decimal import Decimal

import pyarrow as pa

from shardwright.schema.cells import numbers
from shardwright.schema.cells.numbers import FEW_TEXTS, FINITE, INFINITE, NOT_A_NUMBER
from shardwright.schema.cells.parse import (
    _TALLY,
    _TYPES,
    AS_INT64,
    AS_TEXT,
    DUMP,
    CellTable,
    ConvertedCells,
    Tallies,
)
from shardwright.table.files import CellStyle
from tests.oracles.numbers import read_number, to_int64

NULL = rb"\N"
_CONTROLS = {b"\\%c" % key: b"%c" % code for key, code in zip(b"0bfnrtv", b"\0\b\f\n\r\t\v", strict=True)}


def replace_kernel(patch) -> None:
    patch.setattr(CellTable, "convert", convert)
    patch.setattr(Tallies, "add", tally)


def convert(table: CellTable, columns, kinds, style: CellStyle) -> list[ConvertedCells]:
    return [_converted(table, *pair, style) for pair in zip(columns, kinds, strict=True)]


def tally(tallies: Tallies, table: CellTable) -> None:
    for index, column in enumerate(tallies._columns):
        cells = [cell for padded in _cells(table, column) if (cell := padded.strip(numbers.PADDING))]
        for place, style in enumerate(tallies._styles, 2 * index):
            _add(tallies._packed, place * _TALLY.size, cells, style)


def _cells(table: CellTable, column: int, as_text: bool = False) -> Iterator[bytes]:
    data, stride = memoryview(table.data), table.width + table.delimited
    starts = table.edges[column::stride][: table.rows].tolist()
    ends = table.edges[column + 1 :: stride][: table.rows].tolist()
    for start, end in zip(starts, ends, strict=True):
        written = bytes(data[start : max(start, end - table.delimited)])
        cell, quote = _inside(written, table.quote, table.trim)
        if cell.strip(numbers.PADDING) in table.missing or (table.nulls and cell == NULL and not quote):
            yield b""
        else:
            yield unwrap(written, table.quote, table.escape, table.trim) if as_text else cell


def unwrap(cell: bytes, quote: str, escape: str, trim: bool) -> bytes:
    """The value of a cell as it is written: without its padding and quotes, and with its escapes undone."""
    text, opening = _inside(cell, quote, trim)
    literal = re.escape(opening)
    if escape == DUMP:
        pattern = rb"\\[0bfnrtv]|\\[^0-9A-Za-z\x80-\xff]" + (b"|" + literal * 2 if opening else b"")
        return re.sub(pattern, lambda pair: _CONTROLS.get(pair[0], pair[0][1:]), text)
    if opening and escape:
        return re.sub(rb"[\\%s]%s|\\\\" % (literal, literal), lambda pair: pair[0][1:], text)
    return text.replace(opening * 2, opening)


def _inside(cell: bytes, quote: str, trim: bool) -> tuple[bytes, bytes]:
    """A cell without its padding and quotes; and its quote, if it had one."""
    inner, opening = cell.lstrip(b" ") if trim else cell, quote.encode()
    if not opening or not inner.startswith(opening):
        return cell.strip(numbers.PADDING) if trim else cell, b""
    return inner.rstrip(b" ")[1:-1], opening


def _converted(table: CellTable, column: int, kind: int, style: CellStyle) -> ConvertedCells:
    if kind == AS_TEXT:
        texts = pa.array([cell or None for cell in _cells(table, column, as_text=True)], pa.binary())
        return ConvertedCells(texts.view(pa.string()), [], False)
    values: list[float | None] = []
    failed, had_markers = [], False
    for row, padded in enumerate(_cells(table, column)):
        value = None
        if cell := padded.strip(numbers.PADDING):
            flags, exact = read_number(cell, style)
            value = to_int64(exact) if kind == AS_INT64 else _to_float64(flags, exact)
            if value is None and style.markers and flags & (numbers.MARKER | numbers.NOT_A_NUMBER):
                had_markers = True
            elif value is None:
                failed.append(row)
        values.append(value)
    return ConvertedCells(pa.array(values, _TYPES[kind]), failed, had_markers)


def _add(packed: bytearray, offset: int, cells: list[bytes], style: CellStyle) -> None:
    count, seen, texts, example = _TALLY.unpack_from(packed, offset)
    for cell in cells:
        if texts > FEW_TEXTS:
            break
        flags, _ = read_number(cell, style)
        if flags & (numbers.TEXT | numbers.CODE):
            example = min(example, cell) if texts else cell
            texts += 1
        else:
            seen |= flags
            count += bool(flags & numbers.FINITE)
    _TALLY.pack_into(packed, offset, count, seen, texts, example)


def _to_float64(flags: int, value: Decimal) -> float | None:
    if flags & FINITE:
        return None if math.isinf(nearest := float(value)) else nearest
    return float(value) if flags & (NOT_A_NUMBER | INFINITE) else None
