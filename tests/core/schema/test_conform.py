import datetime as dt
import math
import struct
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from shardwright.errors import Notices
from shardwright.schema.conform.rows import conform
from shardwright.schema.files import load_schema
from shardwright.table.nested.flatten import flatten_batch, rows_from_dicts
from shardwright.table.rows import Rows
from tests.support.examples import convert_files, f32, to_stored, write_parquet, write_text

LIST = {"type": "int64", "shape": [-1]}
PETS = {"names": ["cat", "dog"]}


def stored(column, entry, notices=None):
    """The column's stored values and the faults. It is a slice, as batches often are."""
    column = pa.array(column) if isinstance(column, list) else column
    sliced = pa.concat_arrays([column[-1:], column])[1:]
    schema, notices = load_schema({"features": {"x": entry}}), notices or Notices()
    rows = Rows(flatten_batch(pa.table({"x": sliced})), np.arange(len(column)))
    rows = to_stored(conform(rows, schema, notices), schema, notices)
    values = [column.to_pylist() for column in rows.columns.values()]
    return values[0] if len(values) == 1 else values, {bad.row: bad.fault.reason for bad in rows.rejected}


@pytest.mark.parametrize(
    ("column", "entry", "expected"),
    [
        (["12", " 3 ", "", "NA"], "int64", [12, 3, None, None]),
        (pa.array(["1.5", None]).dictionary_encode(), "float32", [1.5, None]),
        ([b"12"], "int64", [12]),
        ([3.0, None, -0.0], "int64", [3, None, 0]),
        ([Decimal(2**63 - 1)], "int64", [2**63 - 1]),
        ([True, False], "float32", [1.0, 0.0]),
        ([1, 0, None], "bool", [1, 0, None]),
        ([2**60 + 2**36 + 1], "float32", [2.0**60 + 2.0**37]),
        ([0.1, None], "float64", [struct.pack("<d", 0.1), None]),
        ([Decimal("0.3")], "float64", [struct.pack("<d", 0.3)]),
        ([[0.1, 2.0], None, []], {"type": "float64", "shape": -1}, [struct.pack("<2d", 0.1, 2), None, b""]),
        ([1.0, 1e15, 0.1, None], "string", ["1", "1000000000000000", "0.1", None]),
        ([True], "string", ["true"]),
        ([dt.date(2024, 1, 2)], "string", ["2024-01-02"]),
        (pa.array([0], pa.timestamp("s", "Asia/Tokyo")), "string", ["1970-01-01 00:00:00Z"]),
        (pa.array(["a"], pa.string_view()), "string", ["a"]),
        (pa.array([[1], None], pa.list_view(pa.int64())), LIST, [[1], None]),
        (["1970-01-01T01:00:00+01:00"], "timestamp", [0]),
        ([19700102], {"type": "date", "format": "%Y%m%d"}, [1]),
        ([dt.datetime(1970, 1, 3)], "date", [2]),
        ([dt.datetime(1970, 1, 1, 0, 0, 1)], "int64", [10**6]),
        (["dog", "0", None], PETS, [1, 0, None]),
        ([1, 0], PETS, [1, 0]),
        ([5, 1], {"names": [1, 3, 5]}, [2, 0]),
        (["5|1"], {"names": [1, 3, 5], "separator": "|"}, [[2, 0]]),
        ([["dog", "cat"]], PETS | {"shape": 2}, [[1, 0]]),
        (["1|2", None], LIST | {"separator": "|"}, [[1, 2], None]),
        (["[1, 2]", "[]"], LIST, [[1, 2], []]),
        (
            ["a:0.5|b:2", None],
            {"separator": "|", "weight_separator": ":"},
            [[["a", "b"], None], [[0.5, 2], None]],
        ),
        (
            pa.array([[("a", 2)]], pa.map_(pa.string(), pa.int8())),
            {"separator": "|", "weight_separator": ":"},
            [[["a"]], [[2]]],
        ),
        ([None, 0], {"type": "int64", "default": "7"}, [7, 0]),
        (pa.array([None, 1], pa.float32()), {"type": "float32", "default": 0.1}, [f32(0.1), 1]),
        (pa.array([None, ""]).dictionary_encode(), {"type": "string", "default": "?"}, ["?", ""]),
        ([None], {"type": "string", "default": ""}, [""]),
        ([None], {"type": "date", "format": "%d/%m/%Y", "default": "1970-01-05"}, [4]),
        ([None], PETS | {"default": "dog"}, [1]),
        ([None, [1]], LIST | {"default": []}, [[], [1]]),
        (
            pa.array([None, [1, 2]], pa.list_(pa.int64(), 2)),
            LIST | {"shape": 2, "default": [0, 9]},
            [[0, 9], [1, 2]],
        ),
        ([[1, None], None], LIST | {"item_default": -1}, [[1, -1], None]),
        (['["cat", null]'], PETS | {"shape": -1, "item_default": "dog"}, [[0, 1]]),
        ([[None, 1], [None]], LIST | {"drop_null_items": True}, [[1], []]),
        ([[None, [None]]], LIST | {"shape": [-1, -1], "item_default": 0}, [[[0]], [[0, 1]]]),
    ],
)
def test_conversions(column, entry, expected):
    assert stored(column, entry) == (expected, {})


@pytest.mark.parametrize(
    ("column", "entry", "reason"),
    [
        (["1", "x"], "int64", "expected a whole number"),
        ([1.0, 1.5], "int64", "expected a whole number"),
        ([1.0, math.inf], "int64", "expected a whole number"),
        ([1.0, 2.0**63], "int64", "fits int64"),
        ([Decimal(1), Decimal(2**63)], "int64", "fits int64"),
        ([Decimal("1.0"), Decimal("1.5")], "int64", "whole number"),
        ([2**53, 2**53 + 1], "float64", "would change the integer"),
        ([math.inf, -1e39], "float32", "too large for float32"),
        (["inf", "3.4028236e38"], "float32", "too large for float32"),
        ([Decimal(1), Decimal(10**39)], "float32", "too large for float32"),
        ([[[1.0]], [[], [2.0, 1e39]]], {"type": "float32", "shape": [-1, -1]}, "too large for float32"),
        (["a:1", "b:1e39"], {"separator": "|", "weight_separator": ":"}, "too large for float32"),
        ([[[0, 0, 1, 1]], [[0, 0, 1, 1e39]]], {"type": "boxes", "pixels": "keep"}, "too large for float32"),
        ([1, 2], "bool", "0 or 1"),
        ([1, 2], PETS, "class index from 0 to 1"),
        (["cat", "2"], PETS, "one of the label's names"),
        ([dt.datetime(2020, 1, 1), dt.datetime(2020, 1, 1, 1)], "date", "no time of day"),
        (pa.array([0, 2**62], pa.timestamp("s")), "timestamp", "does not fit"),
        ([None, dt.time(1)], "float32", "expected float32, not time"),
        ([0, None], {"type": "int64", "required": True}, "required value is missing"),
        ([None, [1]], "int64", "not a list"),
        ([None, 1], LIST, "expected a list"),
        ([[1], [1, None]], LIST, "null inside a list"),
        ([[[1]], [[1], None]], LIST | {"shape": [-1, -1]}, "null inside a list"),
        ([[1, 2], [1]], LIST | {"shape": 2}, "expected a list of 2"),
        ([[[1]], [[1], []]], LIST | {"shape": [-1, 1]}, "expected a list of 1"),
        ([["1"], ["1", "x"]], LIST, "expected a whole number"),
    ],
)
def test_a_value_that_would_be_harmed_is_a_bad_row(column, entry, reason):
    _, faults = stored(column, entry)
    assert list(faults) == [1]
    assert reason in faults[1]


@pytest.mark.parametrize(
    ("value", "hurts"),
    [(0.1, False), (2.0**40, False), (math.inf, False), (math.nan, False), (0.0, False)]
    + [(value, True) for value in (2.0**24 + 1, 2**24 + 1, Decimal(2**24 + 1), 3.4028235e38, 1e-60)],
)
def test_a_notice_where_float32_hurts(value, hurts):
    notices = Notices()
    stored([[value], None], {"type": "float32", "shape": -1}, notices)
    stored([value, None], "float32", notices)
    assert len(notices.lines()) == hurts


def test_conforming_again_changes_nothing():
    schema = load_schema(
        {"features": {"a": {"type": "int64", "column": "b"}, "b": {"names": [5, 0], "column": "a"}}}
    )
    once = conform(rows_from_dicts([{"a": 5, "b": 2}]), schema, Notices())
    twice = conform(once.take(np.array([0])), schema, Notices())
    assert {name: column.to_pylist() for name, column in twice.columns.items()} == {"a": [2], "b": [0]}


def test_csv_cells_take_the_same_settings(tmp_path):
    path = write_text(tmp_path, 'n,v,pet,w\n,"[1,null]",1,1:2\n3,"[1,2,3]",cat,\n', "input.csv")
    schema = {"n": {"type": "int64", "default": 9}, "v": LIST | {"shape": 2, "item_default": 0}, "pet": PETS}
    result = convert_files(
        path, schema=schema | {"w": {"type": "int64", "separator": "|", "weight_separator": ":"}}
    )
    assert result.records == [{"n": [9], "v": [1, 0], "pet": [1], "w/key": [1], "w/value": [2.0]}]
    assert result.errors[0].startswith(".csv, line 3, column 'v': expected a list of 2, found 3.")


@pytest.mark.parametrize(
    ("format", "box"),
    [
        ("xyxy", [0.25, 0, 1, 0.5]),
        ("yxyx", [0, 0.25, 0.5, 1]),
        ("xywh", [0.25, 0, 0.750001, 0.5]),
        ("cxcywh", [0.625, 0.25, 0.75, 0.5]),
    ],
)
def test_boxes_in_one_column_or_four(tmp_path, format, box):
    columns = {"bbox": [[box], [], None], "kind": [["dog"], [], None]}
    columns |= {name: [[number], [], None] for name, number in zip("abcd", box, strict=True)}
    path = write_parquet(tmp_path, columns)
    expected = {
        f"o/bbox/{side}": [at] for side, at in {"xmin": 0.25, "ymin": 0, "xmax": 1, "ymax": 0.5}.items()
    }
    expected["o/class/label"] = [1]
    for source in ({"column": "bbox"}, {"columns": list("abcd")}):
        entry = {"type": "boxes", "format": format, "label": PETS | {"column": "kind"}} | source
        assert convert_files(path, schema={"o/bbox": entry}).records == [
            expected,
            {key: [] for key in expected},
            {},
        ]


def test_bad_boxes(tmp_path):
    good = [0, 0, 1, 1]
    boxes = [[[0, 0, 1]], [good, [0, 0, 9, 9]], [[1, 0, 0, 1]], [[0, 0, math.nan, 1]], [good, good], [good]]
    path = write_parquet(tmp_path, {"bbox": boxes, "label": [[1], [1, 1], [1], [1], [1], [1]]})
    result = convert_files(path, schema={"bbox": {"type": "boxes", "label": "label"}})
    assert result.places == [(5, 0)]
    expected = [
        "a list of 4",
        "between 0 and 1, found [0.0, 0.0, 9.0, 9.0]",
        "no minimum above",
        "finite",
        "found 1 against 2",
    ]
    assert [part for part, error in zip(expected, result.errors, strict=True) if part not in error] == []
    kept = convert_files(path, schema={"bbox": {"type": "boxes", "pixels": "keep"}})
    assert kept.records[0]["bbox/xmax_pixels"] == [1, 9]
