import json
from pathlib import Path

import numpy as np
import pytest

from shardwright.errors import UsageError
from shardwright.sources.formats.rtp import RtpKeyValueSource, RtpSource
from tests.support.text_files import read_files, read_text

CASES = Path(__file__).parents[2] / "cases" / "rtp"
LAYOUT = json.loads((CASES / "taobao_layout.json").read_text())
TYPES = {"INT32": "int64", "DOUBLE": "float64", "STRING": "string"}
SCHEMA = {field["name"]: TYPES[field["type"]] for field in LAYOUT["fields"]}
LISTS = {name: {"type": "string", "shape": [-1]} for name in LAYOUT["multi_valued_in_sample"]}
SMALL = {"clk": "int64", "id": "int64", "word": "string"}
READABLE = {"feature_separator": ",", "value_separator": "=", "labels": "clk"}


def easyrec_rows(version):
    return [
        json.loads(line) for line in (CASES / f"synthetic_{version}.expected.jsonl").read_text().splitlines()
    ]


def read_rtp(folder, content, schema=SMALL, source=None, **options):
    return read_text(folder, content, source=source or RtpSource(), schema=schema, **READABLE | options)


def faults(table):
    return [(bad.line, bad.fault.reason, bad.fault.column) for bad in table.rejected]


@pytest.mark.parametrize("chunk_bytes", [101, 1 << 20])
def test_rows_are_those_of_easyrec(chunk_bytes):
    options = {"schema": SCHEMA, "labels": "clk", "chunk_bytes": chunk_bytes}
    table = read_files(CASES / "synthetic_v1.txt", source=RtpSource(), selected_columns="0,3", **options)
    assert table.rows == easyrec_rows("v1")
    table = read_files(CASES / "synthetic_v2.txt", source=RtpKeyValueSource(), **options)
    as_easyrec = [
        row | {"clk": str(row["clk"]), "price": float(np.float32(row["price"]))} for row in table.rows
    ]
    assert as_easyrec == easyrec_rows("v2")


@pytest.mark.parametrize(("version", "source"), [("v1", RtpSource()), ("v2", RtpKeyValueSource())])
def test_lists_are_split_at_the_value_separator(version, source):
    table = read_files(CASES / f"synthetic_{version}.txt", source=source, schema=SCHEMA | LISTS, labels="clk")
    split = [
        row | {name: [*filter(None, row[name].split("\x03"))] for name in LISTS} for row in easyrec_rows("v1")
    ]
    assert table.rows == split
    assert not table.notices


def test_empty_fields_take_defaults_and_ids_stay_exact(tmp_path):
    schema = SMALL | {"price": "float32", "seen": "bool", "age": {"type": "int64", "default": -1}}
    table = read_rtp(tmp_path, '1;9007199254740993,"a ,1e3,True,7\r\n0;,,,,\r\n', schema)
    assert [[*row.values()] for row in table.rows] == [
        [1, 2**53 + 1, '"a ', 1000, True, 7],
        [0, 0, "", 0, False, -1],
    ]
    assert read_rtp(tmp_path, "1;\n", {"clk": "int64", "word": "string"}).rows == [{"clk": 1, "word": ""}]


def test_every_line_is_checked(tmp_path):
    lines = [
        "1;5,a,true",
        "1;5,a,true,extra",
        "1;5,a",
        ";5,a,true",
        "x;5,a,true",
        "1;3.9,a,true",
        "1;NA,a,true",
    ]
    table = read_rtp(
        tmp_path, "\n".join([*lines, "1;u;5,a,true", "1;5,a,1", "0;6,b,0"]), SMALL | {"on": "bool"}
    )
    assert table.column("id") == [5, 6]
    assert faults(table) == [
        (2, "expected 3 fields", None),
        (3, "expected 3 fields", None),
        (4, "the label is empty", "clk"),
        (5, "expected a whole number", "clk"),
        (6, "expected a whole number", "id"),
        (7, "expected a whole number", "id"),
        (8, "expected 2 columns, as in the file's first lines", None),
        (9, "EasyRec would read this as false", "on"),
    ]


def test_a_choice_of_columns_and_fields(tmp_path):
    options = {
        "labels": "buy,clk",
        "selected_columns": "3,0,1",
        "fields": "id,skipped,word",
        "column_separator": "tab",
    }
    table = read_rtp(
        tmp_path, "1\t5,x,a\tuser\t0\n", {"word": "string", "clk": "int64", "buy": "int64"}, **options
    )
    assert table.rows == [{"word": "a", "clk": 1, "buy": 0}]


def test_weighted_tags(tmp_path):
    tags = {"type": "string", "shape": [-1], "separator": "=", "weight_separator": "\x05"}
    table = read_rtp(tmp_path, "1;a\x050.5=b\x052\n0;\n", {"clk": "int64", "t": tags})
    assert (table.column("t/key"), table.column("t/value")) == ([["a", "b"], []], [[0.5, 2], []])


def test_an_empty_item_keeps_its_place_where_the_schema_needs_it(tmp_path):
    lists = {"type": "int64", "shape": [-1]}
    schema = {"clk": "int64", "a": lists, "b": lists | {"item_default": 0}}
    assert read_rtp(tmp_path, "1;1==3,1==3\n", schema).rows == [{"clk": 1, "a": [1, 3], "b": [1, 0, 3]}]
    schema["b"] = lists | {"parallel_to": "a"}
    assert read_rtp(tmp_path, "1;1=2=,1==3\n", schema).rejected


def test_key_value_lines(tmp_path):
    lines = [
        "word=a,other=z,clk=1,word=b,id=",
        "id=5",
        "clk=1,id=5,id=6",
        "clk=1,word",
        "clk=1id=5",
        "clk=0,",
    ]
    table = read_rtp(tmp_path, "\n".join(lines), source=RtpKeyValueSource())
    assert table.rows == [{"clk": 1, "id": 0, "word": "a,b"}, {"clk": 0, "id": 0, "word": ""}]
    assert [bad.fault.found for bad in table.rejected] == [None, "'5=6'", "'word'", "'clk=1id=5'"]
    assert "not in the schema" in table.notices


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schema": None}, "--schema"),
        ({"labels": "clck"}, "Did you mean 'clk'"),
        ({"selected_columns": "0,1,2"}, "needs 2"),
        ({"selected_columns": "0,3"}, "at least 4"),
        ({"column_separator": "|"}, "--column-separator"),
        ({"fields": "id,id"}, "twice"),
        ({"schema": {"features": SMALL, "drop": ["x"]}}, "--fields"),
    ],
)
def test_a_wrong_layout_is_refused(options, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        read_rtp(tmp_path, "1;5,a\n", **options)
