import bz2
import gzip
import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwright
from shardwright import DataError
from shardwright.sources.formats import jsonl
from shardwright.sources.formats.text import stream as text_stream
from shardwright.table.nested import flatten
from tests.oracles import declining
from tests.support.examples import convert_files, write_text

LINES = ['{"id": 1, "name": "é", "tags": ["a"]}', '{"id": 0, "name": "", "tags": []}', '{"name": null}']
RECORDS = [{"id": [1], "name": ["é".encode()], "tags": [b"a"]}, {"id": [0], "name": [b""], "tags": []}, {}]
TEXT = "\n".join(LINES) + "\n"


def convert_lines(folder, *lines, **options):
    return convert_files(write_text(folder, "\n".join(lines)), **options)


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.rstrip(),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        "\n" + TEXT.replace("\n", " \n\t\n"),
        TEXT.encode("utf-8-sig"),
        "".join(f"\ufeff{line}\n" for line in LINES),
        TEXT.encode("utf-16"),
        gzip.compress(TEXT.encode()[:50]) + gzip.compress(TEXT.encode()[50:]),
        bz2.compress(TEXT.encode("utf-16")),
    ],
    ids=range(10),
)
@pytest.mark.parametrize("chunk_bytes", [1, 2, 39, 1000])
def test_ways_to_save_one_file(tmp_path, content, chunk_bytes):
    result = convert_files(write_text(tmp_path, content), chunk_bytes=chunk_bytes)
    assert (result.records, result.rejected) == (RECORDS, [])


def test_another_encoding_is_named(tmp_path):
    path = write_text(tmp_path, TEXT.encode("cp1252"))
    (error,) = convert_files(path).errors
    assert "line 1: the line is not UTF-8" in error and "--encoding" in error
    assert convert_files(path, encoding="cp1252").records == RECORDS


def test_integers_stay_exact(tmp_path):
    lines = [
        '{"a": 9007199254740993, "b": 9007199254740993, "c": 1}',
        '{"a": -1, "b": 1.5, "c": 18446744073709551616}',
    ]
    inferred = convert_lines(tmp_path, *lines)
    assert inferred.types == {"a": "int64", "b": "float64", "c": "string"}
    assert inferred.column("c") == [[b"18446744073709551616"]]
    assert (
        "float64 would change the integer" in str(inferred.rejected[0]) and "Column 'c'" in inferred.notices
    )
    declared = convert_lines(tmp_path, *lines, schema={"a": "int64", "b": "int64"})
    assert declared.records == [{"a": [2**53 + 1], "b": [2**53 + 1]}]
    assert "line 2, column 'b': expected a whole number that fits int64, found 1.5" in declared.errors[0]


def test_an_integer_with_too_many_digits_spoils_only_its_own_row(tmp_path):
    result = convert_lines(tmp_path, json.dumps({"a": 2**64}), json.dumps({"a": 10**2000}))
    assert result.records == [{"a": [b"18446744073709551616"]}]
    assert [bad.line for bad in result.rejected] == [2]


def test_strings_are_never_taken_for_dates_or_numbers(tmp_path):
    result = convert_lines(tmp_path, '{"day": "2024-01-02", "code": "007", "x": NaN, "y": -Infinity}')
    (record,) = result.records
    assert record == {"day": [b"2024-01-02"], "code": [b"007"], "y": [-math.inf]}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"a": 1', "not valid JSON (expecting ',' delimiter), found the end of the line"),
        ('{"a": 1} {"a": 2}', "not valid JSON (extra data), found '{\"a\": 2}' at character 10"),
        ("[1]", "expected a row of named values, found a value of type list"),
        ("```jsonl", "Remove the lines with ```"),
        ("// exported today", "JSON has no comments"),
        ('{"a": 1,}', "Remove the last comma"),
        ('{"a": 1},', "Remove the last comma"),
        ("null", "expected a row of named values, found None"),
        ('{"a": 1, "a": 2}', "the same key twice, found 'a'"),
        ('{"a": 1, "a": 2, "b": "\\u003a"}', "the same key twice"),
        ('{"a": 1e999}', "too large for float64"),
        ('{"b": "\\ud800"}', "not valid Unicode"),
        ('{"\\ud800": 1}', "a key must be valid text"),
        ('{"b/c": 1, "b": {"c": 2}}', "two values have this name"),
        ('{"b":' + "[" * 40 + "]" * 40 + "}", "nested more than 32 deep"),
        ('{"b":' + "[" * 100_000 + "]" * 100_000 + "}", "nested more than 32 deep"),
        ('{"b":' + "1" * 5000 + "}", "too many digits"),
        ('{"b":' + "1" * 2000 + "}", "out of range"),
    ],
    ids=range(18),
)
@pytest.mark.parametrize("chunks", [1, 7])
def test_a_bad_line_is_a_bad_row_with_its_true_line(tmp_path, line, message, chunks):
    result = convert_lines(
        tmp_path, '{"a": 0}', "", "", line, '{"a": 5}', chunk_bytes=(len(line) + 30) // chunks
    )
    assert (result.records, result.types) == ([{"a": [0]}, {"a": [5]}], {"a": "int64"})
    (bad,) = result.rejected
    assert (bad.row, bad.line, bad.raw) == (1, 4, line)
    assert message in str(bad)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"a": 1}]\n[{"a": 2}]', "is not one array"),
        (json.dumps({"a": 1}, indent=2), "spread over several lines"),
        ("\na,b\n1,2\n", "line 2: not valid JSON"),
        (gzip.compress(TEXT.encode())[:-9], "cut short"),
        ("", "no columns"),
    ],
    ids=range(5),
)
def test_files_that_are_not_json_lines(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        convert_files(write_text(tmp_path, content))


def test_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(text_stream, "MAX_RECORD_BYTES", 5000)
    with pytest.raises(DataError, match="the line at byte 9 is longer than the limit"):
        convert_lines(tmp_path, '{"a": 1}', json.dumps({"a": "x" * 20_000}), chunk_bytes=100)
    for module in (jsonl, flatten):
        monkeypatch.setattr(module, "MAX_COLUMNS", 10)
    with pytest.raises(
        DataError, match=r"input\.jsonl: The objects in 'by_id' have more than 10 different keys"
    ):
        convert_lines(tmp_path, *(json.dumps({"by_id": {str(n): 1}}) for n in range(20)))


def test_sparse_lines_come_in_smaller_batches_and_one_alone_has_a_limit(tmp_path, monkeypatch):
    declining.replace_kernel(monkeypatch)
    monkeypatch.setattr(jsonl, "BATCH_CELLS", 100)
    monkeypatch.setattr(jsonl, "_ROW_CELLS", 400)
    objects = [{f"k{n}": n} for n in range(40)]
    result = convert_lines(tmp_path, *map(json.dumps, objects))
    assert result.records == [{f"k{n}": [n]} for n in range(40)] and len(result.batches) >= 4
    with pytest.raises(DataError, match=r"line 2: 40 objects in 'l' have 40 different keys.*'l/key'"):
        convert_lines(tmp_path, "{}", json.dumps({"l": objects}))


@pytest.mark.parametrize("chunk_bytes", [1, 1000])
def test_lists_of_objects_stay_parallel(tmp_path, chunk_bytes):
    lines = ['{"o": []}', '{"o": [{"x": 1, "y": 2}]}', '{"o": [{"x": 3}, {"x": 4}]}', '{"o": null}']
    result = convert_lines(tmp_path, *lines, chunk_bytes=chunk_bytes)
    assert result.records == [{"o/x": [], "o/y": []}, {"o/x": [1], "o/y": [2]}, {}]
    assert "line 3, column 'o/y': an Example cannot hold a null inside a list" in result.errors[0]
    schema = {"features": {"o/y": {"item_default": -1}}, "infer_others": True}
    assert convert_lines(tmp_path, *lines, schema=schema, chunk_bytes=chunk_bytes).records[2] == {
        "o/x": [3, 4],
        "o/y": [-1, -1],
    }


@pytest.mark.parametrize("chunk_bytes", [1, 1000])
def test_keys_that_differ_in_case_within_a_file_are_different_columns(tmp_path, chunk_bytes):
    lines = ['{"a": 1}', '{"A": 2}']
    assert convert_lines(tmp_path, *lines, chunk_bytes=chunk_bytes).records == [{"a": [1]}, {"A": [2]}]
    assert convert_lines(tmp_path, *lines, chunk_bytes=chunk_bytes, schema={"a": "int64"}).records == [
        {"a": [1]},
        {},
    ]


SCALARS = st.sampled_from([None, True, 0, 1, -7, 2**53 + 1, 10**15, 10**20, 0.5, 1.0, 1e300, "", "x", "12"])


def _objects(values):
    return st.none() | st.dictionaries(st.sampled_from("pq"), values)


def _lists(items):
    return st.none() | st.lists(items, max_size=2)


SHAPES = {
    "scalar": SCALARS | _objects(SCALARS),
    "list": _lists(SCALARS) | SCALARS,
    "object": _objects(_lists(SCALARS)) | st.just([]),
    "objects": _lists(_objects(_lists(SCALARS))),
    "deep": _lists(_objects(_lists(_objects(SCALARS)))),
}


@settings(max_examples=20)
@given(data=st.data())
@pytest.mark.parametrize("shape", SHAPES)
def test_a_row_never_depends_on_the_others_in_its_batch(tmp_path_factory, shape, data):
    rows = [{"a": value} for value in data.draw(st.lists(SHAPES[shape], min_size=2, max_size=4))]
    lines = [json.dumps(row) for row in rows]
    folder = tmp_path_factory.getbasetemp()
    together, alone = convert_lines(folder, *lines), convert_lines(folder, *lines, chunk_bytes=8)
    assert (together.types, together.records) == (alone.types, alone.records)
    assert [bad.line for bad in together.rejected] == [bad.line for bad in alone.rejected]


@pytest.mark.parametrize(
    "text", ['{"a": {"0": 1, "1": 2}}', '{"a": [1, 2]}', '{"total": 2, "data": [{"a": 1}, {"a": 2}]}']
)
def test_a_table_saved_as_one_object_is_not_taken_for_a_row(tmp_path, text):
    paths = [tmp_path / name for name in ("a.json", "b.json", "c.jsonl")]
    for path in paths:
        path.write_text(text)
    with pytest.raises(DataError, match=r"one JSON object.*`format` jsonl"):
        shardwright.convert(paths[0], tmp_path / "out")
    for inputs, options in ([paths[0]], {"format": "jsonl"}), (paths[:2], {}), (paths[2:], {}):
        summary = shardwright.convert(inputs, tmp_path / "out", overwrite=True, **options)
        assert summary.rows["written"] == len(inputs)
