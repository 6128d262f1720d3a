"""Lines of a text file that are no rows, and rows that could be lost among them."""

import zlib

import pytest

from shardwright import DataError
from tests.support.text_files import read_files, read_text

LONG = "".join(f"{n},c{n},{n * 7 % 13 + 0.25}\n" for n in range(1, 200))
SUM = sum(n * 7 % 13 + 0.25 for n in range(1, 200))


@pytest.mark.parametrize("chunk_bytes", [90, 1 << 20])
@pytest.mark.parametrize(
    ("text", "line", "rows"),
    [
        ("city,amount\nOslo,10\nRome,20\nTotal,30\n", 4, 2),
        ("id,city,amount\n1,Oslo,10\n2,Rome,20\n,Total,30\n\n", 4, 2),
        ("city,amount\nAll cities,30\nOslo,10\nRome,20\n", 2, 2),
        ("city;amount;mean\nOslo;10,5;1\nRome;-20,25;4\nGesamt;-9,75;2,5\n", 4, 2),
        ("city,amount\nOslo,10\nRome,20\n,30\n", 4, 2),
        ("city,amount\nOslo,1\nRome,2\nTOTAL:,3\nAverage,1.5\n", 4, 3),
        ('city,amount\nOslo,$900\nRome,$200\nTotal,"$1,100"\n', 4, 2),
        (f"id,city,amount\n{LONG}Razem,,{SUM}\n", 201, 199),
    ],
    ids=range(8),
)
def test_a_row_of_sums_stops_the_job_until_it_is_dropped_or_kept(tmp_path, text, line, rows, chunk_bytes):
    with pytest.raises(DataError, match=f"line {line}: .*--totals drop.*--totals keep"):
        read_text(tmp_path, text, chunk_bytes=chunk_bytes)
    dropped = read_text(tmp_path, text, totals="drop", chunk_bytes=chunk_bytes)
    assert (len(dropped.rows), dropped.types.get("id", "int64")) == (rows, "int64")
    assert len(read_text(tmp_path, text, totals="keep").rows) == rows + 1


@pytest.mark.parametrize("options", [{"totals": "drop"}, {"totals": "keep", "missing": "$35"}])
def test_a_currency_sign_that_is_left_out_keeps_no_column_text(tmp_path, options):
    text = "city,amount\nOslo,15\nRome,20\nTotal,$35\n"
    read = read_text(tmp_path, text, **options)
    assert read.types["amount"] == "int64"
    assert "stays text" not in str(read.notices)
    assert "'amount' stays text, since" in str(read_text(tmp_path, text, totals="keep").notices)


@pytest.mark.parametrize(
    "text",
    [
        "rank,company,sales\n1,Shell,50\n2,BP,40\n3,Total,35\n",
        "name,n\na,10\nb,20\nc,30\n",
        "street,house\nElm,12B\nOak,3\nAsh,4\nFir,7\n",
        "name,age\nann,unknown\nbob,3\ncy,4\n",
        "name,city\n\nann,Oslo\nbob,Rome\ncy,Bern\n",
        "type,n\ntype,1\nkind,2\nsort,4\n",
    ],
)
def test_rows_that_only_resemble_those_are_data(tmp_path, text):
    assert len(read_text(tmp_path, text).rows) == len(text.split()) - 1


@pytest.mark.parametrize(
    ("text", "flag", "lines"),
    [
        ("id,w,h\n,kg,cm\n1,70.5,180\n2,8,95\n", "header_rows", 2),
        ("name,w\n-,[kg]\nann,70.5\nbob,8\n", "header_rows", 2),
        ("day,w\nUTC,pounds\n2026-01-01,70.5\n2026-01-02,8\n", "header_rows", 2),
        ("Exported,2026-01-01\nBy,ann\n\nid,w\n1,70.5\n2,8\n", "skip_rows", 3),
        ("Rows,2\nBy,ann\nid,w\n1,70.5\n2,8\n", "skip_rows", 2),
        ("Sales report\n\nw\n70.5\n8\n", "skip_rows", 2),
        ("Sales\nw\n70.5\n8\n", "skip_rows", 1),
    ],
)
def test_units_and_titles_stop_the_job_with_both_flags(tmp_path, text, flag, lines):
    with pytest.raises(DataError, match=f"--{flag.replace('_', '-')} {lines}.*--header-rows 1"):
        read_text(tmp_path, text)
    assert read_text(tmp_path, text, **{flag: lines}).column("w") == [70.5, 8]
    assert len(read_text(tmp_path, text, header_rows=1, header=True).rows) > 2


def test_a_spreadsheets_errors_are_missing_numbers(tmp_path):
    table = read_text(tmp_path, "w,note\n1.5,a\n" + "#DIV/0!,#REF!\n#VALUE!,b\n" * 20)
    assert table.column("w") == [1.5, *[None] * 40] and table.column("note")[1] == "#REF!"


@pytest.mark.parametrize(
    "text",
    [
        "pos,Lovely\nneg,Slow\npos,Fine\n",
        "2026-01-01,rain\n2026-01-02,sun\n",
        "ann,NA\nbob,3\ncy,NA\n",
        "spam,Win\n" + "ham,Hello\n" * 300 + "spam,Prize\nham,Bye\n",
        "joy,What a day it was!\nfear,I dare not look\nanger,Never do that again\n",
        "ann,ann@example.com\nbob,b.ray@example.org\n",
        "https://example.com/a,news\nhttps://example.org,shop\n",
        "cats/tom.jpg,cat\ndogs/rex.PNG,dog\n",
        "/data/in/a,one\n/data/in/b,two\n",
        "123e4567-e89b-12d3-a456-426614174000,Oslo\nf81d4fae-7dec-11d0-a765-00a0c91e6bf6,Rome\n",
        "user17,Oslo\nuser4,Rome\nuser305,Bern\n",
    ],
    ids=range(11),
)
def test_a_first_row_like_the_others_is_no_header(tmp_path, text):
    with pytest.raises(DataError, match=r"line 1: .*looks like data.*--columns"):
        read_text(tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        "email,url\nann@example.com,https://example.com\nbob@example.com,www.example.org\n",
        "user.name,image/path\nann.lee,cats/tom.jpg\nbob.ray,dogs/rex.jpg\n",
        "Q1,address2\nA1,flat 2\nA3,flat 7\n",
        "sha256,col1\nda39a3ee5e6b4b0d3255bfef95601890,val1\n2fd4e1c67a2d28fced849ee1bb76e739,val2\n",
    ],
)
def test_names_above_such_cells_are_names(tmp_path, text):
    assert ",".join(read_text(tmp_path, text).types) == text.splitlines()[0]


def test_a_question_above_its_answers_is_a_name(tmp_path):
    text = "who,What did you think of the new shop?\nann,It was fine by me\nbob,I did not like it\n"
    assert read_text(tmp_path, text).column("who") == ["ann", "bob"]


@pytest.mark.parametrize("chunk_bytes", [3000, 1 << 20])
@pytest.mark.parametrize("delimiter", "\t,")
def test_two_stray_quotes_do_not_swallow_the_rows_between(tmp_path, delimiter, chunk_bytes):
    cells = ["plain"] * 1500 + ['"so it starts'] + ["plain"] * 400 + ['a nail of 5"', "plain"]
    text = f"id{delimiter}text\n" + "".join(f"{n}{delimiter}{cell}\n" for n, cell in enumerate(cells))
    with pytest.raises(DataError, match=r"line 1502: .*--quote none"):
        read_text(tmp_path, text, chunk_bytes=chunk_bytes)
    assert read_text(tmp_path, text, quote="none").column("text") == cells
    assert len(read_text(tmp_path, text, quote='"').rows) == 1502


def test_a_letter_with_a_comma_in_each_line_is_one_cell(tmp_path):
    assert len(read_text(tmp_path, 'id,text\n1,"Dear Bob\nthanks, really\nYours, Ann"\n').rows) == 1


def test_an_encoding_is_never_guessed(tmp_path):
    data = "id,city\n1,Łódź\n".encode("cp1250")
    (bad,) = read_text(tmp_path, data).rejected
    assert "line 2" in str(bad) and "--encoding" in str(bad)
    assert read_text(tmp_path, data, encoding="cp1250").column("city") == ["Łódź"]
    with pytest.raises(DataError, match=r"line 1: .*--encoding"):
        read_text(tmp_path, "id,city\n1,Oslo\n".encode("utf-16-le"))


def test_hadoops_codecs_are_read_or_named(tmp_path):
    assert read_text(tmp_path, zlib.compress(b"a\n1\n")).column("a") == [1]
    for name, data in (("p.snappy", b"\0\0\0\4\0\0\0\6\4\x0ca\n1\n"), ("p", b"\x04\x22\x4d\x18\x64\x40")):
        (tmp_path / name).write_bytes(data)
        with pytest.raises(DataError, match="is compressed"):
            read_files(tmp_path / name)
