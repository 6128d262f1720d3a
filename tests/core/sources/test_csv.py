import gzip
import pickle

import pytest

from shardwright.errors import DataError, Notices, UsageError
from shardwright.schema.files import load_schema
from shardwright.sources.formats.csv.source import CsvSource
from shardwright.sources.formats.text import stream as text_stream
from shardwright.sources.model import Reading
from shardwright.sources.options import ReadOptions
from shardwright.storage import store_for
from tests.support.text_files import input_file, read_files, read_text

pytest_plugins = ["tests.support.servers"]


def columns_of(table):
    assert not table.rejected
    return {name: table.column(name) for name in table.types}


@pytest.mark.parametrize(
    ("content", "expected", "notice"),
    [
        ('a,b\n5" nail,x"y"\n', {"a": ['5" nail'], "b": ['x"y"']}, ""),
        ('a,b\n"say \\"hi\\", \\\\",1\n', {"a": ['say "hi", \\'], "b": [1]}, ""),
        ('a,b\n"C:\\",1\n"D:\\",2\n', {"a": ["C:\\", "D:\\"], "b": [1, 2]}, ""),
        ("'a','b'\n'x,y',1\n", {"a": ["x,y"], "b": [1]}, ""),
        ('a\tb\n"So" he said\t1\n', {"a": ['"So" he said'], "b": [1]}, "--quote"),
        ('a, b, c\n1, "x, y", z\n', {"a": [1], "b": ["x, y"], "c": ["z"]}, "--no-trim"),
        ("a,b,c\n1, x,y\n2,z ,w\n", {"a": [1, 2], "b": [" x", "z "], "c": ["y", "w"]}, ""),
        (",a,a,a_2\n1,2,3,4\n", {"column_1": [1], "a": [2], "a_3": [3], "a_2": [4]}, "'column_1', 'a_3'"),
        ('\xa0\n"q"', {"column_1": ["q"]}, "now called 'column_1'"),
        ("\xa0,\xa0\nq,\n", {"column_1": ["q"]}, "now called 'column_1'."),
        ("a,b\n1,2,\n3,4,\n", {"a": [1, 3], "b": [2, 4]}, ""),
        ("a,b\n1,2,\na,b,\n3,4,\n", {"a": [1, 3], "b": [2, 4]}, "repeat the header"),
        ("a,b,\n1,2\n3,4\n", {"a": [1, 3], "b": [2, 4]}, ""),
        ("a,b,\n1,2,\n3,4,x\n", {"a": [1, 3], "b": [2, 4], "column_3": [None, "x"]}, "column_3"),
        ("a,b\n1,2\n,\n\n3,4\n", {"a": [1, 3], "b": [2, 4]}, "--keep-blank-rows"),
        ('a\n1\n""\n2\n', {"a": [1, None, 2]}, ""),
        ("tags\na|b\nc|d\n", {"tags": ["a|b", "c|d"]}, ""),
        ("id,tags\n1,a|b|c\n2,d|e|f\n", {"id": [1, 2], "tags": ["a|b|c", "d|e|f"]}, ""),
        ("a b\nx y\n", {"a b": ["x y"]}, "--delimiter"),
        ("Report\nMade:,today\n\na,b,c,d\n1,2,3,4\n", {"a": [1], "b": [2], "c": [3], "d": [4]}, "line 4"),
        ("land,2019,2020\nx,1,2\n", {"land": ["x"], "2019": [1], "2020": [2]}, ""),
        ("0,1,2\n5,6,7\n", {"0": [5], "1": [6], "2": [7]}, ""),
        ("a;b\n1.234;0,5\n", {"a": [1234], "b": [0.5]}, "thousands"),
        ("a;b\n1.234;0.5\n", {"a": [1.234], "b": [0.5]}, ""),
        ('a,b\n"1,234",x\n980,y\n', {"a": [1234, 980], "b": ["x", "y"]}, "--thousands none"),
        ('a,b\n"1,234",0.5\n', {"a": [1234], "b": [0.5]}, "--thousands none"),
        ('a,b\n"1,2",0.5\n', {"a": ["1,2"], "b": [0.5]}, "--decimal"),
        ("ip,b\n192.168.100.200,1\n", {"ip": ["192.168.100.200"], "b": [1]}, ""),
        ("Who,,What\nid,name,n\n1,x,2\n", {"id": [1], "name": ["x"], "n": [2]}, "line 2"),
        ("# made today\na,b\nx,y\n", {"a": ["x"], "b": ["y"]}, "line 2"),
        ("a,b\nx,1\nTotal,5\n,\n", {"a": ["x", "Total"], "b": [1, 5]}, "--keep-blank-rows"),
        ("a,b\n$5,(3)\n", {"a": ["$5"], "b": ["(3)"]}, "column 'b' stays text"),
        ("a   |b\nlong|1\nx   |2\n", {"a": ["long", "x"], "b": [1, 2]}, "--no-trim"),
        ("a,b\n", {"a": [], "b": []}, "no rows"),
    ],
)
def test_read_with_no_flags(content, expected, notice, tmp_path):
    table = read_text(tmp_path, content)
    assert columns_of(table) == expected
    assert notice in table.notices if notice else not table.notices


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("a:b\n1:2\n", {"delimiter": ":"}, {"a": [1], "b": [2]}),
        ("a\x01b\n1\x012\n", {"delimiter": "0x01"}, {"a": [1], "b": [2]}),
        ('a,b\n"x,y"\n', {"quote": "none"}, {"a": ['"x'], "b": ['y"']}),
        ('a\n"x\\\\y"\n', {"escape": "\\"}, {"a": ["x\\y"]}),
        ("a, b\nx, y\n", {"trim": False}, {"a": ["x"], "b": [" y"]}),
        ("a,b\n x ,y\n", {"trim": True}, {"a": ["x"], "b": ["y"]}),
        ('"open,b\nx,y\nc,d\n1,2\n', {"skip_rows": 2}, {"c": [1], "d": [2]}),
        ("1,2\n3,4\n", {"columns": "a,b"}, {"a": [1, 3], "b": [2, 4]}),
        ("1,\n", {"columns": "a,", "schema": {"a": "int64"}}, {"a": [1]}),
        ("A,B\n3,4\n", {"columns": "a,b"}, {"a": [3], "b": [4]}),
        ("x,y\n3,4\n", {"columns": "a,b", "header": True}, {"a": [3], "b": [4]}),
        ("x,y\nz,w\n", {"header": False}, {"column_1": ["x", "z"], "column_2": ["y", "w"]}),
        ('a,b\n"1,250",x\n', {"thousands": ","}, {"a": [1250], "b": ["x"]}),
        ('a,b\n"1,250",x\n', {"schema": {"a": "int64"}}, {"a": [1250]}),
        ("7,9\n3,4\n", {"header": True}, {"7": [3], "9": [4]}),
        ("a,b\n,\n\n1,2\n", {"keep_blank_rows": True}, {"a": [None, 1], "b": [None, 2]}),
        ("#x,y\na,b\n1,2\n#z\n3,4\n#,7\n", {"comment": "#"}, {"a": [1, 3], "b": [2, 4]}),
        ("a\n1\n\n2\n", {"keep_blank_rows": True}, {"a": [1, None, 2]}),
        ("a;b\n1.234;1\n", {"decimal": "."}, {"a": [1.234], "b": [1]}),
        ("a;b\n1.234;1\n", {"thousands": "."}, {"a": [1234], "b": [1]}),
        ('a\n"1,234"\n', {"thousands": "none", "decimal": "."}, {"a": ["1,234"]}),
        (
            'a,b\n-999,"NA"\nnix,x\n5,NAB\n',
            {"missing": "NA,-999,nix"},
            {"a": [None, None, 5], "b": [None, "x", "NAB"]},
        ),
        (
            "a,b\n\u2013,é\n5,x\n".encode("cp1252"),
            {"missing": "\u2013", "encoding": "cp1252"},
            {"a": [None, 5], "b": ["é", "x"]},
        ),
        ("a;b\n1.234;true\n", {"all_text": True}, {"a": ["1.234"], "b": ["true"]}),
        ("имя,b\nЮлия,1\n".encode("cp1251"), {"encoding": "windows-1251"}, {"имя": ["Юлия"], "b": [1]}),
        ("名|b\nポ表|1\n".encode("shift_jis"), {"encoding": "shift_jis"}, {"名": ["ポ表"], "b": [1]}),
    ],
)
def test_each_flag_overrides_its_guess(content, options, expected, tmp_path):
    assert columns_of(read_text(tmp_path, content, **options)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('a,b\n1,x\n2,"open\n3,y\n', "line 3: a quote .* never closed"),
        ('a,b\n1,"open\n2,y\n3,"closed"\n', "line 2: a quote .* not closed"),
        ('\n"a,b\n1,2\n', "line 2: a quote .* never closed"),
        ("a;b,c\nx;y,z\n", "--delimiter"),
        ("a;b\n1.234;x\n", "'a'.*--decimal '.'.*--thousands '.'"),
        ("a\tb\n1,234\tx\n", "--decimal ','"),
        ('a,b\n"1,250",x\n"2,125",y\n', "--decimal ','.*--thousands ','"),
        ("id,name\n1,ann,5\n2,bob,7\n", "one cell short.*--header.*--columns"),
        ("a^b\nx^1\ny^2\n", "--delimiter '\\^'"),
        ("1,pear,2.5\n2,plum,3.5\n", "line 1: expected column names.*--columns"),
        ("Exported,2024-01-01\nBy,ann\n\nid,n\n1,5,\n2,7,\n", "line 4: .*--skip-rows 3"),
        (b"PK\x03\x04rest", "Excel"),
        (bytes(range(256)), "not text"),
        ("имя,b\nЮлия,1\n".encode("cp1251"), "line 1.*--encoding"),
        ("," * 100_000 + "a\n", "limit of 100,000 columns"),
        ('"a",' * 100_001, "limit of 100,000 columns"),
        ("", "no columns"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_refusals_name_the_cause(content, message, tmp_path):
    with pytest.raises(DataError, match=message):
        read_text(tmp_path, content)


@pytest.mark.parametrize("chunk_bytes", [2, 1000])
def test_bad_rows_have_their_true_line_and_text(chunk_bytes, tmp_path):
    content = b'id,note\r\n1,"a\r\nb"\r\n\r\n2,x,y\r\nthree,"c\nd"\r\n4\r\n5,"e"f\r\n6,\xc3\xa9\xff\r\n7,ok'
    table = read_text(tmp_path, content, schema={"id": "int64", "note": "string"}, chunk_bytes=chunk_bytes)
    assert (table.column("id"), table.numbers, table.lines) == ([1, 7], [0, 6], [2, 11])
    assert [(bad.line, bad.raw, bad.fault.reason, bad.fault.column) for bad in table.rejected] == [
        (5, "2,x,y", "expected 2 cells", None),
        (6, 'three,"c\nd"', "expected a whole number", "id"),
        (8, "4", "expected 2 cells", None),
        (9, '5,"e"f', "a quoted cell has text after its closing quote", None),
        (10, "6,é\\xff", "the text is not valid UTF-8", "note"),
    ]
    assert all(bad.fault.fix for bad in table.rejected)


@pytest.mark.parametrize(
    "content",
    [
        "name\nSmith, John\nDoe, Jane\n",
        "a,b\nr1,x,1\nr1,y,2\n",
        "a,b,c,d\nr1,x,y,z,w\nr2,y,z,w,v\nr3,x,y,z\n",
        "id,name\n1,Smith, John\n2,Doe, Jane\n",
        "a,b,c\n1,x,y,\n2,z,\n3,w,\n",
    ],
)
def test_a_header_narrower_than_its_rows_is_not_taken_for_a_title(content, tmp_path):
    assert read_text(tmp_path, content).rejected[0].line == 2


def test_what_comes_late_in_a_file_still_counts(tmp_path):
    content = ("n;word\n" + "1.234;plain\n" * 9000 + "0,5;rösti\n").encode()
    for schema in (None, {"n": "float32", "word": "string"}):
        table = read_text(tmp_path, content, schema=schema, chunk_bytes=30_000)
        assert (table.rows[0], table.rows[-1]) == ({"n": 1234, "word": "plain"}, {"n": 0.5, "word": "rösti"})


def test_a_bad_cell_does_not_hide_the_decimal_mark(tmp_path):
    table = read_text(tmp_path, "n;m\n1.234;a\noops;b\n0,5;c\n", schema={"n": "float32"})
    assert (table.column("n"), [bad.line for bad in table.rejected]) == ([1234, 0.5], [3])


def test_guesses_can_be_given_back_as_flags(tmp_path):
    content = "Title\n\na\tb\n1.234,5\té\n".encode("utf-16")
    table = read_text(tmp_path, content)
    assert (table.guesses["delimiter"], table.guesses["skip_rows"], table.guesses["thousands"]) == (
        "tab",
        "2",
        ".",
    )
    assert read_text(tmp_path, content, **table.guesses).rows == table.rows == [{"a": 1234.5, "b": "é"}]


def test_files_match_by_name_in_any_order_case_and_dialect(tmp_path):
    (tmp_path / "a").write_text("id,Price,note\n1,2.5,x\n")
    (tmp_path / "b").write_text("PRICE;ID\n3,5;2\n")
    table = read_files(tmp_path / "a", tmp_path / "b")
    assert columns_of(table) == {"id": [1, 2], "Price": [2.5, 3.5], "note": ["x", None]}
    assert "'note'" in table.notices


def test_files_in_a_bucket(bucket, tmp_path):
    content = ("id,note\n" + "".join(f'{number},"é\n{number}"\n' for number in range(300))).encode()
    expected = read_text(tmp_path, content).rows
    for name, data in [("plain", content), ("packed", gzip.compress(content))]:
        store_for(bucket).write_bytes(f"{bucket}/{name}", data)
        assert read_files(f"{bucket}/{name}", chunk_bytes=1500).rows == expected


def test_only_needed_columns_are_read(tmp_path):
    (path := tmp_path / "a").write_text("n,N,key,other\n1,x,007,y\n")
    source, reading = CsvSource(), Reading(ReadOptions(), load_schema({"features": {"n": "int64"}}), ("key",))
    (chunk,) = source.plan(input_file(path), reading)
    settled = pickle.loads(pickle.dumps(source.combine([(chunk, source.survey(chunk, reading))], reading)))
    (rows,) = source.read(settled.chunks[0], reading, Notices())
    assert {name: column.to_pylist() for name, column in rows.columns.items()} == {"n": [1], "key": ["007"]}
    path.write_text("n,N,key,other\n")
    with pytest.raises(DataError, match="changed while"):
        list(source.read(settled.chunks[0], reading, Notices()))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_long_cells_and_the_limit(pack, tmp_path, monkeypatch):
    monkeypatch.setattr(text_stream, "MAX_RECORD_BYTES", 1 << 20)
    cell = "line\n" * 150_000
    assert read_text(tmp_path, pack(f'a,b\n1,"{cell}"\n2,x\n'.encode()), chunk_bytes=200_000).column("b") == [
        cell,
        "x",
    ]
    for content, line in [(f'a,b\n1,x\n2,"{cell * 2}"\n', 3), ("a" * (2 << 20), 1)]:
        with pytest.raises(DataError, match=f"line {line}: the row is longer than the limit"):
            read_text(tmp_path, pack(content.encode()), chunk_bytes=200_000)


@pytest.mark.parametrize(
    "options",
    [
        {"delimiter": "||"},
        {"encoding": "klingon"},
        {"encoding": "hex"},
        {"decimal": ",", "thousands": ","},
        {"missing": [None]},
    ],
)
def test_wrong_options_are_refused(options):
    with pytest.raises(UsageError, match=f"--{next(iter(options))}"):
        ReadOptions.of(options)


def test_a_declared_column_that_was_renamed_still_shows_its_decimal_mark(tmp_path):
    table = read_text(tmp_path, "n;n\nx;1.234\ny;0,5\n", schema={"n_2": "float32"})
    assert table.column("n_2") == [1234, 0.5]
