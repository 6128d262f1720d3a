"""Scanning delimited text. The public functions take what the kernel's take."""

import re
import struct

import numpy as np

from shardwright import _kernel
from shardwright.schema.cells.table import DUMP, Edges
from shardwright.sources.formats.text.records import (
    AT_BREAKS,
    AT_EDGES,
    BROKEN,
    IN_TEXT,
    NULLS,
    STRAY,
    UNCLOSED,
    Grammar,
    Record,
    ScannedText,
    records,
)
from tests.oracles import cells as cell_oracles


def replace_kernel(patch) -> None:
    cell_oracles.replace_kernel(patch)
    for oracle in (scan_records, split_spans, arrange_pairs, weigh_backslashes, is_utf8):
        patch.setattr(_kernel, oracle.__name__, oracle)


def scan_records(data, codes, comment, headings, fewest, width, final, stop, *out) -> ScannedText:
    grammar = Grammar(*map(_character, codes[:3]), *codes[3:], fewest, width, comment, _unpacked(headings))
    return _scan(bytes(data), grammar, final, stop, out)


def split_spans(data, spans, delimiter, width, faults, edges) -> None:
    for row, (start, end) in enumerate(spans.tolist()):
        text = bytes(data[start:end])
        record = Record(Grammar(chr(delimiter)), text, start, end, 1, text.split(bytes([delimiter])))
        faults[row] = _place_cells(record, width, width, edges[row * (width + 1) :])


def arrange_pairs(data, spans, names, between, after_key, text, edges, faults, seen) -> int:
    outer, inner = bytes([between]), bytes([after_key])
    keys = names.split(outer)[:-1]
    width = len(keys)
    used, places = 0, {key: place for place, key in enumerate(keys)}
    for row, (start, end) in enumerate(spans.tolist()):
        values: list[list[bytes]] = [[] for _ in range(width + 1)]
        faults[row] = 0
        for pair in bytes(data[start:end]).split(outer):
            if pair and pair.count(inner) != 1:
                faults[row], values = start + 1, [[]] * width
                break
            key, _, value = pair.partition(inner)
            place = places.get(key, width)
            seen[place] |= bool(pair if place == width else value and values[place])
            values[place] += [value] if value else []
            start += len(pair) + 1
        cells = [inner.join(found) + inner for found in values[:width]]
        edges[row * (width + 1) :][: width + 1] = offsets = np.cumsum([used, *map(len, cells)])
        text[used : offsets[-1]], used = b"".join(cells), int(offsets[-1])
    return used


def weigh_backslashes(data, delimiter_code, quote_code) -> int:
    text, signs = bytes(data), 0
    delimiter, quote = _character(delimiter_code).encode(), _character(quote_code).encode()
    padding, edges = b"" if delimiter == b" " else b" ", (delimiter, b"\n", b"\r", b"")

    def is_at_edge(at: int, step: int) -> bool:
        while (byte := text[max(at, 0) : at + 1]) and byte == padding:
            at += step
        return byte in edges

    for pair in re.finditer(rb"(?s)\\(.?)", text):
        if pair[1] == b"N" and is_at_edge(pair.start() - 1, -1) and is_at_edge(pair.end(), 1):
            signs |= NULLS
        elif pair[1] in (b"\n", b"\r"):
            signs |= AT_BREAKS
        elif pair[1] and pair[1] in (delimiter, quote):
            signs |= AT_EDGES
        else:
            signs |= IN_TEXT if pair[1] and pair[1] in b"\\'\"0bfnrtv" else STRAY
    return signs


def is_utf8(data) -> bool:
    return str(data, "utf-8", "ignore").encode() == bytes(data)


def _character(code: int) -> str:
    return DUMP if code == 256 else chr(code) if code >= 0 else ""


def _unpacked(data: bytes) -> tuple[bytes, ...]:
    if not data:
        return ()
    end = 4 + struct.unpack_from("<I", data)[0]
    return (data[4:end], *_unpacked(data[end:]))


def _scan(data: bytes, grammar: Grammar, final: bool, stop: int, out: tuple[Edges, ...]) -> ScannedText:
    quote = re.escape(grammar.quote) if grammar.width > 1 else ""
    empty_quotes = f"|{quote}{quote}(?!{quote})" if quote else ""
    blank = re.compile(f"(?:[{re.escape(grammar.delimiter)} \t]{empty_quotes})*+".encode())
    rows = size = lines = blanks = repeats = 0
    for record in records(data, grammar, final):
        if record.start >= stop or (out and rows == len(out[0])):
            break
        if record.problem in (UNCLOSED, BROKEN):
            return ScannedText(rows, size, lines + record.lines, blanks, repeats, record.problem)
        could_be_row = grammar.width == 1 or len(record.cells) > 1
        if record.end > record.start and data[record.start : record.end] in grammar.headings:
            repeats += 1
        elif record.is_comment:
            pass
        elif blank.fullmatch(data, record.start, record.end) and not (could_be_row and grammar.keep_blank):
            blanks += could_be_row
        else:
            if out:
                fault = _place_cells(
                    record, grammar.fewest, grammar.width, out[1][rows * (grammar.width + 1) :]
                )
                out[0][rows] = record.start, record.end, lines, fault
            rows += 1
        size, lines = record.following, lines + record.lines
    return ScannedText(rows, size, lines, blanks, repeats, 0)


def _place_cells(record: Record, fewest: int, width: int, edges: Edges) -> int:
    count = len(record.cells)
    if record.problem or not fewest <= count <= width:
        edges[: width + 1] = 0
        return record.problem or count
    edges[:count] = np.cumsum([record.start, *(len(cell) + 1 for cell in record.cells[:-1])])
    edges[count : width + 1] = record.end + 1
    return 0
