"""Guesses that could change a value, each in every delimiter, compressed or not, and at any chunk size."""

import csv
import gzip
import io
import lzma
import random

import pytest

from shardwright.errors import DataError, Notices
from shardwright.schema.cells.numbers import DECIMAL_COMMAS, FRACTION, INTEGER, CellProfile
from tests.support.text_files import read_files, read_text

NO_SEMICOLON = ",\t|"


def written(rows, delimiter, **style):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, **{"lineterminator": "\n"} | style).writerows(rows)
    return out.getvalue()


@pytest.fixture
def read(tmp_path):
    """Reads some files whole, in small chunks and compressed, which must all give the same."""

    def read(*contents, **options):
        paths, tables = [tmp_path / f"part-{index}" for index in range(len(contents))], []
        small = max(3, len(contents[0]) // 9)
        for pack, chunk_bytes in [(bytes, 1 << 20), (bytes, small), (gzip.compress, 9), (lzma.compress, 9)]:
            for path, content in zip(paths, contents, strict=True):
                path.write_bytes(pack(content.encode() if isinstance(content, str) else content))
            tables.append(read_files(*paths, chunk_bytes=chunk_bytes, **options))
        assert all(table == tables[0] for table in tables)
        return tables[0]

    return read


def values(table):
    assert not table.rejected
    return [[*row.values()] for row in table.rows]


@pytest.mark.parametrize("delimiter", NO_SEMICOLON)
class TestNumberMarks:
    def test_a_list_does_not_make_a_point_a_thousands_mark(self, read, delimiter):
        table = read(written([["bins", "kg"], [4, "1.250"], ["2,5", "2.125"]], delimiter))
        assert values(table) == [["4", 1.25], ["2,5", 2.125]]
        assert "'bins' stays text" in table.notices

    def test_commas_among_whole_numbers_stay_text_until_told(self, read, delimiter):
        content = written([["t", "ids"], ["a", 7], ["b", "3,1"], ["c", "3,10"]], delimiter)
        table = read(content)
        assert table.column("ids") == ["7", "3,1", "3,10"]
        assert "'ids' stays text" in table.notices
        assert read(content, **table.guesses).rows == table.rows
        assert read(content, decimal=",").column("ids") == [7, 3.1, 3.1]
        assert read(content, schema={"ids": "float32"}).column("ids") == [7, 3.1, 3.1]
        lists = {"ids": {"type": "int64", "shape": [-1], "separator": ","}}
        assert read(content, schema=lists).column("ids") == [[7], [3, 1], [3, 10]]

    def test_the_whole_numbers_may_be_in_another_file(self, read, delimiter):
        parts = [
            written([["t", "ids"], *rows], delimiter) for rows in ([["a", "3,1"], ["b", "3,10"]], [["c", 7]])
        ]
        assert read(*parts).column("ids") == ["3,1", "3,10", "7"]

    def test_a_column_may_show_its_own_decimal_commas(self, read, delimiter):
        table = read(written([["a", "b"], ["0,5", "1.234,5"], ["2,25", 7]], delimiter))
        assert values(table) == [[0.5, 1234.5], [2.25, 7]]
        assert "Column 'a' was read with decimal commas" in table.notices

    @pytest.mark.parametrize("cell", ["1.250", "1,250", "192.168.100.200"])
    def test_but_not_those_of_another(self, read, delimiter, cell):
        table = read(written([["a", "b"], ["0,5", cell]], delimiter))
        assert values(table) == [[0.5, cell]]
        assert "'b' stays text" in table.notices

    def test_a_declared_type_must_bear_out_what_other_columns_show(self, read, delimiter):
        content = written([["a", "b"], ["0,5", "1.250"]], delimiter)
        assert values(read(content, schema={"a": "float32", "b": "int64"})) == [[0.5, 1250]]
        with pytest.raises(DataError, match=r"'b'.*--decimal"):
            read(content, schema={"a": "float32", "b": "float32"})


def test_a_doubtful_column_still_knows_the_type_that_a_pin_may_ask_for():
    profile = CellProfile(3, DECIMAL_COMMAS | INTEGER | FRACTION)
    assert (profile.infer("ids", Notices()), profile.number_type) == ("string", "float32")


@pytest.mark.parametrize("delimiter", ",;\t|")
class TestHeaders:
    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
    def test_joined_files_repeat_the_header_and_its_rule(self, read, delimiter, encoding):
        head = [["id", "größe"], ["--", "-----"]]
        parts = [written([*head, [n, n + 0.5]], delimiter, lineterminator="\r\n") for n in range(3)]
        table = read(b"".join(part.encode(encoding) for part in parts), encoding=encoding)
        assert (values(table), table.lines) == ([[0, 0.5], [1, 1.5], [2, 2.5]], [3, 6, 9])
        assert "repeat the header" in table.notices
        assert "line 2 only underlines" in table.notices

    def test_a_repeated_header_may_be_quoted_otherwise(self, read, delimiter):
        rows = [["word", "mood"], ["tea", "good"]]
        content = written(rows, delimiter) + written(rows, delimiter, quoting=csv.QUOTE_ALL)
        for options in ({}, {"columns": "word,mood"}, {"schema": {"word": "string", "mood": "string"}}):
            assert values(read(content, **options)) == [["tea", "good"]] * 2

    def test_rows_that_only_look_like_headings_are_kept(self, read, delimiter):
        assert values(read(written([[0, 1, 2], [5, 6, 7], [0, 1, 2]], delimiter))) == [[5, 6, 7], [0, 1, 2]]
        assert values(read(written([["a", "b"], "--", [1, 2]], delimiter))) == [[None, None], [1, 2]]
        assert read("word\nthe\nword\n---\n", delimiter=delimiter, header=True).column("word") == [
            "the",
            "word",
            "---",
        ]
        assert values(read(written(["ab", "cd", "ab"], delimiter), header=False))[2] == ["a", "b"]

    @pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC])
    def test_row_names_of_r(self, read, delimiter, quoting):
        content = written(
            [["site", "kg"], ["ann", "a,b", 2.5], ["bob", "c", 3.5]], delimiter, quoting=quoting
        )
        table = read(content, header=None if quoting == csv.QUOTE_NONNUMERIC else True)
        assert table.rows[0] == {"column_1": "ann", "site": "a,b", "kg": 2.5}
        assert "row names" in table.notices
        assert read(content, header=True, columns="x,y,z").column("x") == ["ann", "bob"]

    def test_row_names_beside_one_column(self, read, delimiter):
        content = written([["x"], ["1", 5], ["2", 6]], delimiter, quoting=csv.QUOTE_NONNUMERIC)
        assert read(content).column("x") == [5, 6]

    @pytest.mark.parametrize("schema", [None, {"word": "string"}])
    def test_a_later_file_with_no_header(self, read, delimiter, schema):
        parts = [written(rows, delimiter) for rows in ([["word", "mood"], "ab"], [["late", ""], "cd"])]
        with pytest.raises(DataError, match=r"part-1 seems to have no header.*part-0.*--columns"):
            read(*parts, schema=schema)
        assert read(*parts, schema=schema, columns="word,mood").column("word") == ["a", "late", "c"]
        assert read(*parts, schema=schema, header=True).column("word") == ["a", None]

    def test_a_later_file_with_a_header_of_its_own(self, read, delimiter):
        first = written([["word", "mood"], "ab"], delimiter)
        assert len(read(first, written([["x", "y"], ["c", 1]], delimiter)).types) == 4
        assert len(read(first, written([["MOOD", "y"], "cd"], delimiter)).types) == 3

    def test_a_row_of_units(self, read, delimiter):
        content = written([["at", "heat", "n"], ["", "°C", "-"], ["a", 1.5, 1], ["b", 2.5, 2]], delimiter)
        for schema in (None, {"heat": "float32"}):
            with pytest.raises(DataError, match=r"line 2.*°C.*--header-rows 2"):
                read(content, schema=schema)
        assert values(read(content * 2, header_rows=2)) == [["a", 1.5, 1], ["b", 2.5, 2]] * 2

    def test_a_row_of_no_units(self, read, delimiter):
        with pytest.raises(DataError, match="--header-rows 2"):
            read(written(["ab", ["", "-"], ["x", 1], ["y", 2]], delimiter))

    def test_header_rows_never_skip_data_under_a_guessed_title(self, read, delimiter):
        content = written([["Who", "", "What"], ["id", "name", "n"], [1, "x", 2], [3, "y", 4]], delimiter)
        with pytest.raises(DataError, match="--skip-rows"):
            read(content, header_rows=2)
        assert values(read(content, header_rows=2, skip_rows=0)) == [[1, "x", 2], [3, "y", 4]]

    def test_a_stray_comment(self, read, delimiter):
        rows = [["n", "t"], *([n, "x"] for n in range(99))]
        assert "--comment '#'" in str(read(written([*rows, ["# late"]], delimiter)).rejected[0])
        content = written([*rows, ["# late", "and wide"]], delimiter)
        assert "--comment '#'" in read(content).notices
        assert "--comment '#'" in str(read(content, schema={"n": "int64"}).rejected[0])
        content = written(["ab", "cd", ["# e", "f"], "gh"], delimiter)
        with pytest.raises(DataError, match=r"line 3: .*--comment '#'"):
            read(content)
        assert read(content, comment="").column("a") == ["c", "# e", "g"]


def test_a_delimiter_that_fits_the_header_beats_one_that_needs_row_names(read):
    assert values(read("kg, net;price\n1,5;2,5\n3,5;4,5\n")) == [[1.5, 2.5], [3.5, 4.5]]


def test_the_table_that_psql_prints(read):
    content = " id | name \n----+------\n  1 | ann\n  2 | bob\n(2 rows)\n"
    assert "--comment '('" in str(read(content).rejected[0])
    assert values(read(content, comment="(")) == [[1, "ann"], [2, "bob"]]


@pytest.mark.parametrize(
    "content",
    [
        "a b\n1 2\n",
        "1 2.5\n3 4.5\n",
        '"a" "b"\n"1" "x y" 2\n',
        'town n\n"New York" 2\nRome 3\n',
        "a b\n1 x y\n2 z w\n",
        "a b c\nx y z\nu v w\nr s t\n",
        "name    kg\nann    2.5\nbob   13.5\n",
        "a\x01b\nx\x012\n",
    ],
)
def test_a_table_parted_by_spaces_is_refused(content, tmp_path):
    with pytest.raises(DataError, match="--delimiter"):
        read_text(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("full name\nAnn Lee\nBob Ray\n", {}),
        ("home address\n12 Main St\n7 High St\n", {}),
        ("ids\n1 2\n3 4\n", {}),
        ("token ids\n1 2\n3 4\n", {"delimiter": "comma"}),
        ("token ids\n1 2\n3 4\n", {"schema": {"token ids": "string"}}),
        ("1 2\n3 4\n", {"columns": "ids"}),
    ],
)
def test_one_column_may_hold_spaces(content, options, tmp_path):
    assert values(read_text(tmp_path, content, **options)) == [[line] for line in content.splitlines()[-2:]]


def dumped(rows, delimiter, quote, letters):
    """As MySQL writes rows, or with `letters` for control characters, as PostgreSQL does."""
    escapes = {mark: f"\\{mark}" for mark in ("\\", "\n", quote or delimiter)} | {"\0": "\\0"}
    table = str.maketrans(escapes | ({"\n": "\\n", "\r": "\\r", "\t": "\\t"} if letters else {}))

    def cell(value):
        if isinstance(value, str):
            return quote + value.translate(table) + quote
        return "\\N" if value is None else str(value)

    return "".join(delimiter.join(map(cell, row)) + "\n" for row in rows)


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(("quote", "letters"), [('"', False), ("", False), ("", True)])
def test_dumps_give_back_their_values(read, delimiter, quote, letters):
    rng = random.Random(delimiter)
    pieces = ["x", "é", "\\", "\\N", "\\t", "\n", "\t", "\0", '"', delimiter]
    for _ in range(6):
        rows = [[n, "x" + "".join(rng.choices(pieces, k=3)), True] for n in range(rng.randint(1, 6))]
        rows.insert(rng.randrange(len(rows) + 1), [9, None, None])
        content = dumped([["id", "body", "seen"], *rows], delimiter, quote, letters)
        table = read(content)
        assert values(table) == rows, content
        assert (
            table.lines[-1] + dumped(rows[-1:], delimiter, quote, letters).count("\n")
            == content.count("\n") + 1
        )
        assert read(content, **table.guesses).rows == table.rows


@pytest.mark.parametrize("quote", ['"', ""])
def test_a_dump_may_show_itself_late(read, quote):
    rows = [[1, "a\\b"], *[[2, "x" * 99]] * 800, [3, None], [4, 'one,\n"two"']]
    table = read(dumped([["id", "body"], *rows], ",", quote, False))
    assert values(table) == rows
    assert "--escape none" in table.notices


def test_a_late_backslash_may_show_that_nothing_is_escaped(read):
    rows = [[1, "a\\tb"], [2, "\\N"], *[[2, "x" * 99]] * 800, [3, "end\\"], [4, "C:\\Users"]]
    table = read(written([["id", "body"], *rows], "\t"))
    assert values(table) == [[1, "a\\tb"], [2, None], *rows[2:]]
    assert "\\N was read as missing" in table.notices


@pytest.mark.parametrize(
    ("content", "options", "expected", "notice"),
    [
        ("a,b\n1,x\\ty\n", {}, ["x\\ty"], "--escape dump"),
        ("a,b\n1,x\\ty\\d\n", {"escape": "dump"}, ["x\ty\\d"], ""),
        ("a,b\n1,x\\ty\n2,\\N\n", {"escape": "none"}, ["x\\ty", "\\N"], ""),
        ("a,b\n1,C:\\Users\\new\n", {}, ["C:\\Users\\new"], ""),
        ('a,b\n1,"\\N"\n2,\\N\n', {}, ["\\N", None], "--escape none"),
        ('a,b\n1,"{""k"": ""\\n""}"\n2,\\N\n', {}, ['{"k": "\\n"}', None], "--escape none"),
        ('a,b\n1,"a \\"b\\""\n2,C:\\temp\n', {}, ['a "b"', "C:\\temp"], ""),
        ("a,b\n1,x\\,y\n2,z\n", {}, ["x,y", "z"], "--escape none"),
    ],
)
def test_backslashes_are_undone_only_in_a_dump(read, content, options, expected, notice):
    table = read(content, **options)
    assert table.column("b") == expected
    assert notice in table.notices if notice else not table.notices
