"""Scanning delimited text. The public functions take what the kernel's take."""

import functools
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shardwright import _kernel
from shardwright.schema.cells.parse import DUMP, Edges
from shardwright.sources.formats.text.records import (
    AT_BREAKS,
    AT_EDGES,
    BROKEN,
    IN_TEXT,
    MALFORMED,
    NULLS,
    STRAY,
    UNCLOSED,
    Grammar,
    ScannedText,
)
from tests.oracles import cells as cell_oracles

_LINE = re.compile(rb"([^\r\n]*+)(?:\r\n?|\n|\Z)")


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


def replace_kernel(patch) -> None:
    cell_oracles.replace_kernel(patch)
    for oracle in (scan_records, split_spans, arrange_pairs, weigh_backslashes, is_utf8):
        patch.setattr(_kernel, oracle.__name__, oracle)


def scan_records(data, codes, comment, headings, fewest, width, final, stop, *out) -> ScannedText:
    grammar = Grammar(*map(_character, codes[:3]), *codes[3:], fewest, width, comment, _unpacked(headings))
    return _scan(bytes(data), grammar, final, stop, out)


def split_spans(data, spans, delimiter, width, faults, edges) -> None:
    for row, (start, end) in enumerate(spans.tolist()):
        text = bytes(data[start : max(end - 1, 0)])
        record = Record(Grammar(chr(delimiter)), text, start, end, 1, text.split(bytes([delimiter])))
        faults[row] = _place_cells(record, width, width, edges[row * (width + 1) :])


def arrange_pairs(data, spans, names, between, after_key, text, edges, faults, seen) -> int:
    outer, inner = bytes([between]), bytes([after_key])
    keys = names.split(outer)[:-1]
    width = len(keys)
    used, places = 0, {key: place for place, key in enumerate(keys)}
    for row, (start, end) in enumerate(spans.reshape(-1, 2).tolist()):
        values: list[list[bytes]] = [[] for _ in range(width + 1)]
        faults[row] = 0
        for pair in bytes(data[start : end - 1]).split(outer):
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
