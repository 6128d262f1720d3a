"""The kernel's scanner gives what the careful path gives, or leaves the line to it."""

import json
import random

import pytest

from shardwright.sources.formats import jsonl
from shardwright.sources.formats.jsonl import parse_lines, scan_lines
from shardwright.table.files import InputFile
from shardwright.table.nested.nesting import USUAL
from tests.oracles import declining
from tests.support.examples import convert_files, write_text

SCALARS = r"""
    null true false 0 -0 -0.0 7 -12 16777217 9223372036854775807 -9223372036854775808 0.5 1.0 1e2 1E-2
    2.5e+300 1e-999 4.9e-324 0.1234567890123456789012345 123456789012345678901234567890.5 410000001.0 NaN
    Infinity -Infinity "" "x" "12" "é€😀" "\u00e9\u20ac\ud83d\ude00\u0000" "\"\\\/\b\f\n\r\t"
    "a:b,c}]long-enough"
""".split()  # noqa: SIM905
UNUSUAL = r"""
    9223372036854775808 -9223372036854775809 18446744073709551617 1e999 01 1. .5 +1 - 1e -NaN nul tru
    "\ud800" "\udc00\ud800" "\ud800\u0041" "\x" "\u12g4" 'a' [1,] {"p":1,} {"p":1,"\u0070":2} {p:1}
""".split()  # noqa: SIM905
KEYS = ["p", "q", "P", "pq", "p/q", "", "é", r"\u00e8", r"\"", r"\\"]
STRAY = [
    b"\xff",
    b"\xc0\x80",
    b"\xed\xa0\x80",
    b"\xf4\x90\x80\x80",
    b"\xe0\x9f\x80",
    b"\xc3",
    b"\xef\xbb\xbf",
]
STRAY += [bytes([byte]) for byte in b'\0\x0b\x1f\x7f\t\r "\\{}[],:0e.-']


def _value(rng, depth, odd):
    choice, space = rng.random(), rng.choice(["", "", " ", "\t "])
    if depth and (depth > 3 or choice < 0.6):
        return rng.choice(UNUSUAL if rng.random() < odd else SCALARS)
    if depth and choice < 0.8:
        return f"[{space}{f'{space},'.join(_value(rng, depth + 1, odd) for _ in range(rng.randrange(4)))}]"
    keys = rng.sample(KEYS[: rng.choice([3, 3, len(KEYS)])], rng.randrange(4))
    members = (f'"{key}"{space}:{space}{_value(rng, depth + 1, odd)}' for key in keys)
    return f"{{{space}{f',{space}'.join(members)}{space}}}{space}"


def _line(rng, odd):
    line = _value(rng, 0, odd).encode() if rng.random() < 0.95 else rng.choice([b"", b" \r"])
    if rng.random() < odd:
        place = rng.randrange(len(line) + 1)
        line = line[:place] + rng.choice([b"", *STRAY]) + line[place + rng.randrange(2) :]
    return line


def _described(columns):
    for column in columns.values():
        column.validate(full=True)
    return [(name, column.type, repr(column.to_pylist())) for name, column in columns.items()]


def _agree(lines):
    """Whether the scanner took the lines. Where it did, it must have read them rightly."""
    _, _, places, columns = scan_lines(b"\n".join(lines))
    if columns is not None:
        careful = parse_lines(lines, InputFile("f", 0, "", 0), 0, 0, USUAL)
        assert (careful.rejected, careful.lines.tolist()) == ([], places.tolist()), lines
        assert _described(columns) == _described(careful.columns), lines
    return columns is not None


def test_what_the_scanner_takes_it_reads_as_the_careful_path_does():
    rng = random.Random(0)
    taken = sum(_agree([_line(rng, 0.1) for _ in range(rng.choice([1, 1, 2, 9]))]) for _ in range(2500))
    assert 1200 < taken < 2200


def test_every_usual_value_is_taken_and_no_other():
    assert all(_agree([f'{{"a":{value}}}'.encode()]) for value in SCALARS)
    assert not any(_agree([f'{{"a":{value}}}'.encode()]) for value in UNUSUAL)
    for stray in STRAY[:6]:
        assert not any(_agree([b'{"a":"%s%s%s"}' % (b"x" * n, stray, b"y" * n)]) for n in range(10))
    assert [_agree([b'{"a":%s%s}' % (b"[" * n, b"]" * n)]) for n in (32, 33)] == [True, False]


def test_doubles_are_the_nearest():
    rng = random.Random(1)
    numbers = [repr(rng.uniform(-1, 1) * 10.0 ** rng.randrange(-30, 30)) for _ in range(3000)]
    numbers += [f"{rng.randrange(10**7)}.{rng.randrange(10**20):0{rng.randrange(21)}}" for _ in range(3000)]
    assert _agree([f'{{"a":[{",".join(numbers)}]}}'.encode()])


def _outcome(path, **options):
    result = convert_files(path, **options)
    bad = [(row.row, row.line, row.raw) for row in result.rejected]
    return list(result.types.items()), result.payloads, result.places, bad, result.notices


def _regular_line(rng):
    """Each key keeps to one form, with scalars of any sort in it, and some that are unusual."""

    def scalar():
        return rng.choice(UNUSUAL if rng.random() < 0.02 else SCALARS)

    def some(make):
        return f"[{','.join(make() for _ in range(rng.randrange(3)))}]"

    def member():
        return (
            f"{{{','.join(f'{json.dumps(key)}:{scalar()}' for key in rng.sample('pPq', rng.randrange(3)))}}}"
        )

    forms = {"a": scalar, "A": member, "l": lambda: some(scalar), "o": lambda: some(member)}
    keys = rng.sample(list(forms), rng.randrange(5))
    return f"{{{','.join(f'{json.dumps(key)}:{forms[key]()}' for key in keys)}}}".encode()


@pytest.mark.parametrize("seed", range(10))
def test_a_file_converts_alike_on_both_paths_however_it_is_cut(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    count = rng.choice([3, 25])
    regular = write_text(tmp_path, b"\n".join(_regular_line(rng) for _ in range(count)))
    wild = write_text(tmp_path, b"\n".join(_line(rng, 0.05) for _ in range(count)), "wild.jsonl")
    with monkeypatch.context() as patch:
        declining.replace_kernel(patch)
        careful, types = _outcome(regular), convert_files(wild).types
    monkeypatch.setattr(jsonl, "_FEW_LINES", 2)
    monkeypatch.setattr(jsonl, "_BLOCK_BYTES", 300)
    monkeypatch.setattr(jsonl, "BATCH_CELLS", 50)
    chunk_bytes = rng.choice([97, 10_000])
    assert _outcome(regular, chunk_bytes=chunk_bytes) == careful
    assert convert_files(wild, chunk_bytes=chunk_bytes).types == types


def test_errors_are_the_same_on_both_paths(tmp_path, monkeypatch):
    lines = ['{"a": 1}', "", '{"a": "x"}\r', '{"a": 1, "a": 2}', '{"a": 2}', '  {"a": 1.5}', "[", '{"a": []}']
    path = write_text(tmp_path, "\n".join(lines))
    monkeypatch.setattr(jsonl, "_FEW_LINES", 1)
    fast = convert_files(path, schema={"a": "int64"})
    assert [(bad.line, bad.raw) for bad in fast.rejected] == [
        (n, lines[n - 1].rstrip()) for n in (3, 4, 6, 7, 8)
    ]
    declining.replace_kernel(monkeypatch)
    assert convert_files(path, schema={"a": "int64"}).rejected == fast.rejected


def test_a_batch_of_sparse_rows_ends_before_it_is_large(monkeypatch):
    monkeypatch.setattr(jsonl, "BATCH_CELLS", 10_000)
    _, lines, _, columns = scan_lines("".join(json.dumps({f"k{n}": n}) + "\n" for n in range(1000)).encode())
    assert lines == len(columns) == 100
