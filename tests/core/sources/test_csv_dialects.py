"""One table in many dialects gives one dataset, at any chunk size; and no bytes at all give a crash."""

import csv
import gzip
import io
import random

import pytest

from shardwright.errors import ShardwrightError
from shardwright.sources.formats.text import chunks as text_chunks
from tests.support.text_files import read_text

WORDS = [
    "pear",
    "crème",
    "a,b",
    "x;y",
    "p|q",
    "t\tu",
    '5" nail',
    '"so"',
    "two\nlines",
    "\r\n\n7,8,9\n",
    "€ 3",
    "NA",
]


def make_rows(rng):
    def maybe(value):
        return None if rng.random() < 0.2 else value

    rows = [{"id": 0, "prénom": "Zoë", "amount": 1234.5, "note": "plain", "paid": True}]
    for number in range(1, rng.randint(2, 14)):
        text = [maybe(" ".join(rng.choices(WORDS, k=rng.randint(1, 3)))) for _ in range(2)]
        values = [
            number * 977,
            text[0],
            maybe(rng.randint(-(10**8), 10**8) / 100),
            text[1],
            maybe(rng.random() < 0.5),
        ]
        rows.append(dict(zip(rows[0], values, strict=True)))
    return rows


def write(rows, rng):
    delimiter, newline = rng.choice(",;\t|"), rng.choice(["\n", "\r\n", "\r"])
    decimal, thousands = rng.choice([(".", ""), (".", ","), (",", ""), (",", "."), (",", "\xa0"), (".", "'")])
    quoting, trailing = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), [""] * rng.choice([0, 0, 1, 3])
    padding = rng.choice(["", "", " "])

    def line(cells):
        out = io.StringIO()
        csv.writer(out, delimiter=delimiter, quoting=quoting).writerow([*cells, *trailing])
        return out.getvalue().removesuffix("\r\n")

    def spell(value):
        if isinstance(value, bool | str | None):
            return value
        return padding + f"{value:,}".translate({ord(","): thousands, ord("."): decimal})

    lines = [f"sep={delimiter}"] if rng.random() < 0.2 else []
    lines += rng.choice(
        [[], [], ["Sales report"], ["Exported today, by hand", ""], [line(["Sales", *[""] * 4])]]
    )
    lines.append(line(f"{name}{padding}" for name in rows[0]))
    for row in rows:
        lines += [line(map(spell, row.values())), *rng.choice([[], [], [], [""], [line([""] * 5)]])]
    text = newline.join(lines) + rng.choice(["", newline])
    data = text.encode(rng.choice(["utf-8", "utf-8", "utf-8", "utf-8-sig", "utf-8-sig", "utf-16", "utf-32"]))
    return gzip.compress(data) if rng.random() < 0.1 else data


def test_every_dialect_gives_the_same_rows(tmp_path):
    for seed in range(80):
        rng = random.Random(seed)
        rows = make_rows(rng)
        data, chunk_bytes = write(rows, rng), rng.choice([5, 23, 60, 200, 1 << 20])
        table = read_text(tmp_path, data, chunk_bytes=chunk_bytes)
        if "Column 'id' stays text" in table.notices:  # Only the amounts show what 1.954 or 1,954 means.
            assert table.guesses["delimiter"] != ";"
            mark = table.rows[2]["id"][-4]
            assert table.rows[2]["id"].strip() == f"1{mark}954"
            table = read_text(tmp_path, data, chunk_bytes=chunk_bytes, thousands=mark)
        assert (table.rows, table.numbers) == (rows, [*range(len(rows))]), seed
        assert [*table.types.values()] == ["int64", "string", "float32", "string", "bool"]


def outcome(folder, data, **options):
    try:
        return read_text(folder, data, **options)
    except ShardwrightError as error:
        return str(error)


@pytest.mark.parametrize("seed", range(3))
def test_damaged_files_read_alike_at_any_chunk_and_block_size(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    pieces = [b'"', b'"', b",", b";", b"\n", b"\r", b"\\", b" ", b"\xff", b"\0", b"1", b"a", b""]
    pieces += [b",\\N,", b"\\\n", b"\n---\n"]
    for _ in range(60):
        data = bytearray(
            write(make_rows(rng), rng) if rng.random() < 0.6 else b"".join(rng.choices(pieces, k=30))
        )
        for _ in range(rng.randrange(4)):
            place = rng.randrange(len(data) + 1)
            data[place : place + rng.randrange(3)] = rng.choice(pieces)
        options = rng.choice(
            [{}, {}, {"keep_blank_rows": True}, {"header": False}, {"columns": "a,b"}, {"skip_rows": 1}]
        )
        whole = outcome(tmp_path, data, **options)
        with monkeypatch.context() as patch:
            patch.setattr(text_chunks, "BATCH_BYTES", rng.randint(5, 40))
            assert outcome(tmp_path, data, chunk_bytes=rng.choice([1, 7, 31, 90]), **options) == whole, data


def test_chunks_inside_long_quoted_text_are_surveyed_once(tmp_path, monkeypatch):
    surveyed_again, survey = [], text_chunks.TextSource.survey

    def spy(source, chunk, reading, start=None):
        surveyed_again.append(start is not None)
        return survey(source, chunk, reading, start)

    monkeypatch.setattr(text_chunks.TextSource, "survey", spy)
    story = 'Once, she said ""go"".\nThen it rained.\n' * 20
    table = read_text(
        tmp_path, "id,story\n" + "".join(f'{n},"{story}End"\n' for n in range(100)), chunk_bytes=3001
    )
    assert table.lines == [*range(2, 4100, 41)]
    assert len(surveyed_again) > 20
    assert not any(surveyed_again)
