import datetime as dt
import math
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright import DataError, dict_to_example
from tests.oracles.examples import serialize
from tests.support.examples import convert_files, f32, values_in, write_parquet


@pytest.mark.parametrize(
    ("value", "kind", "values"),
    [
        (0, "int64", [0]),
        (False, "int64", [0]),
        (0.0, "float", [0.0]),
        ("", "bytes", [b""]),
        (b"", "bytes", [b""]),
        (b"\xff", "bytes", [b"\xff"]),
        ([b"\xff", "é", bytearray(b"x")], "bytes", [b"\xff", "é".encode(), b"x"]),
        ([1, 2.5], "float", [1.0, 2.5]),
        ((1, True, -(2**63)), "int64", [1, 1, -(2**63)]),
        ([np.int64(1), np.uint8(2)], "int64", [1, 2]),
        ([np.float32(0.1), np.float16(2)], "float", [f32(0.1), 2.0]),
        (np.bool_(True), "int64", [1]),
        (np.array(3), "int64", [3]),
        (np.array([1, 2], np.uint64), "int64", [1, 2]),
        (np.array([0.5, math.inf]), "float", [0.5, math.inf]),
        (np.array(["a", "bc"]), "bytes", [b"a", b"bc"]),
        (np.array([b"a", "b"], object), "bytes", [b"a", b"b"]),
        (Decimal("0.1"), "float", [f32(0.1)]),
        (dt.date(1970, 1, 2), "int64", [1]),
        (np.datetime64("1970-01-02"), "int64", [1]),
        (np.array([1, 2], "datetime64[ms]"), "int64", [1000, 2000]),
        (dt.datetime(1970, 1, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=1))), "int64", [0]),
        (dt.timedelta(seconds=1), "int64", [10**6]),
    ],
)
def test_each_value_gives_its_kind(value, kind, values):
    example = dict_to_example({"k": value})
    assert example.features.feature["k"].WhichOneof("kind") == f"{kind}_list"
    assert values_in(example) == {"k": values}


def test_none_and_an_empty_list_have_no_kind_as_in_tfx():
    assert values_in(dict_to_example({"a": None, "b": [], "c": np.array([])})) == dict.fromkeys("abc")
    assert serialize(dict_to_example({"k": [1]})).hex() == "0a0c0a0a0a016b12051a030a0101"


def test_nested_values():
    row = {
        "user": {"id": 1, "tag": None},
        "grid": np.array([[1, 2], [3, 4]]),
        "objects": [{"x": 1}, {"x": 2.5}],
    }
    assert values_in(dict_to_example(row)) == {
        "user/id": [1],
        "user/tag": None,
        "grid/ragged_flat_values": [1, 2, 3, 4],
        "grid/ragged_row_lengths_0": [2, 2],
        "objects/x": [1.0, 2.5],
    }


def _endless():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({1, 2}, "'k'.*type set"),
        ([1j], "'k'.*type complex"),
        ([1, "a"], "'k'.*int and str"),
        ([["a"], [1]], "'k'.*str and int"),
        ([1, None], "'k'.*null inside a list"),
        ([1, [2]], "'k'.*expected a list"),
        (2**63, "'k'.*does not fit int64"),
        ([0.5, 2**64], "'k'.*does not fit int64"),
        (np.uint64(2**63), "'k'.*does not fit int64"),
        ("\ud800", "'k'.*not valid Unicode"),
        ({1: 2}, "must be text"),
        (_endless(), "nested more than 32 deep"),
    ],
    ids=range(12),
)
def test_an_unsupported_value_names_its_key(value, message):
    with pytest.raises(DataError, match=message):
        dict_to_example({"k": value})


@pytest.mark.parametrize("value", [1e39, 1e-50, 2.0**24 + 1, [2**24 + 1, 0.5], [[1e39]]])
def test_a_number_that_float32_would_harm_is_refused(value):
    with pytest.raises(DataError, match="'k': float32 would change the value"):
        dict_to_example({"k": value})


def test_large_numbers_that_float32_holds_are_kept():
    row = {"a": np.float32(3e30), "b": 2.0**40, "c": math.inf}
    assert values_in(dict_to_example(row)) == {key: [float(value)] for key, value in row.items()}


def test_a_schema_gives_types_defaults_and_errors():
    schema = {
        "features": {
            "a": "float32",
            "b": {"type": "int64", "default": 7},
            "c": "string",
            "d": {"type": "int64", "shape": -1},
        }
    }
    assert values_in(dict_to_example({"a": 1, "c": None, "d": []}, schema)) == {"a": [1.0], "b": [7], "d": []}
    with pytest.raises(DataError, match=r"^column 'a': expected a number, found 'x'"):
        dict_to_example({"a": "x"}, schema)


FEATURES = {
    "int": ("int64", st.integers(-(2**63), 2**63 - 1)),
    "float": ("float32", st.floats(-1e6, 1e6, width=32)),
    "double": ({"type": "float64", "default": 0.1}, st.floats()),
    "flag": ("bool", st.booleans()),
    "text": ("string", st.text(max_size=3)),
    "blob": ("bytes", st.binary(max_size=3)),
    "when": ("timestamp", st.datetimes()),
    "pet": ({"names": ["cat", "dog"]}, st.sampled_from(["cat", "dog"])),
    "words": ({"type": "string", "shape": -1}, st.lists(st.text(max_size=2), max_size=2)),
    "ragged": ({"type": "date", "shape": [-1, -1]}, st.lists(st.lists(st.dates(), max_size=2), max_size=2)),
}


@settings(max_examples=30)
@given(
    st.lists(
        st.fixed_dictionaries({k: st.none() | v for k, (_, v) in FEATURES.items()}), min_size=1, max_size=4
    )
)
def test_a_row_gives_the_same_bytes_as_the_batch_path(tmp_path_factory, rows):
    schema = {"features": {name: entry for name, (entry, _) in FEATURES.items()}}
    path = write_parquet(
        tmp_path_factory.getbasetemp(), {name: [row[name] for row in rows] for name in FEATURES}
    )
    assert convert_files(path, schema=schema).payloads == [
        serialize(dict_to_example(row, schema)) for row in rows
    ]
