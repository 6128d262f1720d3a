"""The kernel's scanner against its Python twin and Python's csv, on text made to hit every rule."""

import csv
import dataclasses
import io
import random
from array import array

import numpy as np
import pytest

from shardwright import _kernel
from shardwright.schema.cells.parse import AS_TEXT, DUMP
from shardwright.sources.formats.text import records as text_records
from shardwright.sources.formats.text.records import FAULT, Grammar, weigh_backslashes
from shardwright.table.files import CellStyle
from tests.oracles import cells as cell_oracle
from tests.oracles import text as oracle

PIECES = [
    b",",
    b",",
    b",",
    b'"',
    b'"',
    b'""',
    b'","',
    b"\n",
    b"\r\n",
    b"\r",
    b" ",
    b"\t",
    b"\\",
    b"\\N",
    b"\\t",
    b"a",
    b"NA",
    b"\0",
]


def on_both_paths(monkeypatch, function):
    compiled = function()
    with monkeypatch.context() as patch:
        oracle.replace_kernel(patch)
        assert compiled == function()
    return compiled


def exactly(data):
    """A buffer with nothing after it, so that a sanitizer sees any read past the end."""
    return memoryview(np.frombuffer(data, np.uint8).copy())


def texts(table):
    columns = table.convert(range(table.width), [AS_TEXT] * table.width, CellStyle())
    return [*zip(*(column.values.view("binary").to_pylist() for column in columns), strict=True)]


def noise(rng, pieces):
    return b"".join(
        rng.choice(pieces) if rng.random() < 0.9 else b"x" * rng.randrange(90)
        for _ in range(rng.randrange(60))
    )


def written(rng, width):
    rows = [
        [noise(rng, PIECES)[: rng.choice([0, 3, 9, 99])].decode() for _ in range(width)]
        for _ in range(rng.randrange(6))
    ]
    out = io.StringIO(newline="")
    csv.writer(out, quoting=rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])).writerows(
        ["k", *row] for row in rows
    )
    return rows, out.getvalue().encode()


@pytest.mark.parametrize("seed", range(4))
def test_scanner_equals_its_twin(seed, monkeypatch):
    rng = random.Random(seed)
    for _ in range(400):
        width = rng.choice([1, 2, 3, 12])
        data = noise(rng, PIECES)
        if rng.random() < 0.5:
            clean = written(rng, width - 1)[1]
            cut = rng.randrange(len(clean) + 1)
            data = clean[:cut] + data[: rng.randrange(3)] + clean[cut:]
        quote = rng.choice(['"', '"', '"', ""])
        escape = rng.choice(["", "", "\\" if quote else "", DUMP])
        trim, keep_blank, final = (rng.random() < 0.4 for _ in range(3))
        grammar = Grammar(
            rng.choice(",,,\t "),
            quote,
            escape,
            trim,
            keep_blank,
            rng.randint(1, width),
            width,
            rng.choice([b"", b"", b"NA"]),
            tuple(rng.sample(lines := data.splitlines(), min(len(lines), rng.randrange(3)))),
        )
        stop, missing = rng.choice([len(data), rng.randrange(len(data) + 1)]), rng.choice([(), (b"NA", b"a")])

        def scan(data=data, grammar=grammar, final=final, stop=stop, missing=missing):
            found, places, table = text_records.find_cells(exactly(data), grammar, final, stop)
            table = dataclasses.replace(table, missing=missing)
            return (
                text_records.scan_records(exactly(data), grammar, final, stop),
                found,
                places.tolist(),
                texts(table),
                texts(dataclasses.replace(table, nulls=True)),
                weigh_backslashes(exactly(data), grammar),
            )

        counted, found, *_ = on_both_paths(monkeypatch, scan)
        assert counted == found or found.rows == len(data) // grammar.fewest + 1
        twins = {record.start: record for record in oracle.records(data, grammar, final)}
        for record in text_records.records(data, grammar, final):
            if record.text:
                twin = twins[record.start]
                assert (record.cells, record.following) == (twin.cells, twin.following)
                assert record.problem == twin.problem
                for cell, value in zip(twin.cells, record.values, strict=True):
                    is_null = not value and cell.strip() == b"\\N"
                    assert is_null or value == cell_oracle.unwrap(cell, quote, escape, trim).strip()


def test_cells_are_what_pythons_csv_wrote():
    rng = random.Random(5)
    for _ in range(150):
        width = rng.randint(1, 20)
        rows, data = written(rng, width)
        grammar = Grammar(",", '"', fewest=width + 1, width=width + 1)
        scan, places, table = text_records.find_cells(exactly(data), grammar, True, len(data))
        assert not places[:, FAULT].any()
        assert scan.lines == len(data.splitlines())
        assert texts(table) == [(b"k", *(cell.encode() or None for cell in row)) for row in rows]


@pytest.mark.parametrize("seed", range(2))
def test_long_quoted_cells_equal_their_twins_wherever_a_mark_falls(seed, monkeypatch):
    rng, grammar = random.Random(seed), Grammar(",", '"', fewest=2, width=2)
    marks = [b'""', b'""""', b"\n", b"\r\n", b"\r", b'""\r""', b"\r\r\n", b","]
    for _ in range(500):
        inside = b"".join(b"x" * rng.randrange(rng.choice([3, 70])) + rng.choice(marks) for _ in range(20))
        whole = b'k,"' + inside + rng.choice([b'"\n', b'"\r\n', b'" \n', b'"x\n', b'",c\n']) + b'k,"last"\n'
        data, final = whole[: rng.choice([len(whole), rng.randrange(len(whole))])], rng.random() < 0.5

        def scan(data=data, final=final):
            found, places, table = text_records.find_cells(exactly(data), grammar, final, len(data))
            assert text_records.scan_records(exactly(data), grammar, final, len(data)) == found
            return found, places.tolist(), texts(table)

        on_both_paths(monkeypatch, scan)


def test_packed_columns_and_pairs_equal_their_twins(monkeypatch):
    rng = random.Random(6)
    for _ in range(400):
        data = noise(
            rng, [b";", b"|", b"|", b"=", b"\n", b"a", b"|a=1", b"|bb=2", b"|c=", b"|a=three", b"|z=4"]
        )
        width = rng.choice([1, 2, 5])

        def split(data=data, width=width):
            *_, outer = text_records.find_cells(
                exactly(data), Grammar(";", fewest=2, width=2), True, len(data)
            )
            counts, packed = text_records.split_column(outer, 1, "|", width)
            *_, lines = text_records.find_cells(exactly(data), Grammar("\n"), True, len(data))
            strays, pairs, seen = text_records.arrange_pairs(lines, [b"a", b"bb", b"c"], "|", "=")
            return counts.tolist(), texts(packed), strays.tolist(), texts(pairs), seen

        on_both_paths(monkeypatch, split)


def test_the_check_of_utf8_equals_pythons_decoder(monkeypatch):
    rng = random.Random(7)
    pieces = [bytes([byte]) for byte in b"a\x80\x8f\x90\x9f\xa0\xbf\xc0\xc2\xe0\xed\xef\xf0\xf4\xf5\xff"]
    for _ in range(1000):
        data = noise(rng, [*pieces, *(letter.encode() for letter in "é€😀")])
        on_both_paths(monkeypatch, lambda data=data: _kernel.is_utf8(exactly(data)))


def test_spans_and_buffers_out_of_range_are_refused():
    def room(count):
        return bytearray(4 * count)

    for span, edges in [((0, 9), 200), ((2, 1), 200), ((0, 3), 1)]:
        with pytest.raises(ValueError, match="out of range"):
            _kernel.split_spans(b"a,b", array("I", span), ord(","), 2, room(1), room(edges))
        with pytest.raises(ValueError, match="out of range"):
            _kernel.arrange_pairs(
                b"a=b", array("I", span), b"a|", *b"|=", room(9), room(edges), room(1), room(1)
            )
    with pytest.raises(ValueError, match="out of range"):
        _kernel.scan_records(b"a", (44, -1, -1, False, False), b"", b"", 0, 0, True, 1)
    cut_short = exactly(b"\2\0\0\0a")  # A heading that claims more bytes than there are matches nothing.
    assert _kernel.scan_records(b"ab", (44, -1, -1, False, False), b"", cut_short, 1, 1, True, 1)[0] == 1
