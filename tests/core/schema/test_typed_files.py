"""Types as warehouses, pandas and JSON writers give them."""

import datetime as dt
import json
import math
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardwright import DataError, UsageError, dict_to_example
from shardwright.errors import Notices
from shardwright.plan.pins import PinnedSchema
from shardwright.schema.conform.casts import cast_scalars
from shardwright.schema.files import load_schema
from shardwright.schema.infer.resolve import resolve_schema
from shardwright.schema.model import Feature
from shardwright.sources.formats.parquet import source as parquet
from shardwright.sources.model import Reading
from shardwright.sources.options import ReadOptions
from shardwright.sources.survey import Findings, combine_surveys, plan_file, survey_chunk
from tests.support.examples import convert_files, f32, write_parquet, write_text
from tests.support.jobs import ROOT
from tests.support.text_files import input_file

ID = 410_000_001
INTERVALS = ROOT / "tests/cases/inputs/parquet_interval/input.parquet"


def write_json(folder, *rows, name="input.jsonl"):
    return write_text(folder, "".join(f"{json.dumps(row)}\n" for row in rows), name)


def type_of(entry):
    return entry if isinstance(entry, str) else entry["type"]


def whole(*numbers, precision=38):
    return pa.array([n if n is None else Decimal(n) for n in numbers], pa.decimal128(precision, 0))


@pytest.mark.parametrize("statistics", [True, False])
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ([whole(ID, None)], "int64"),
        ([whole(-3, precision=5)], "int64"),
        ([whole(1, 2**63)], "string"),
        ([whole(1), [0.5]], "float32"),
        ([[1.0, None, float(ID)]], "int64"),
        ([[0.0, float(ID), 2.0**40]], "int64"),
        ([[1.0, 2.0**40]], "float32"),
        ([[0.0, 0.5, float(ID)]], "float64"),
        ([[float(ID), math.inf]], "float64"),
        ([[float(ID), 1e19]], "float64"),
        ([[float(ID)], [0.5]], "float64"),
        ([[ID], [2.0]], "int64"),
        ([[0, ID, 2**40], [2.0]], "int64"),
        ([[0, 2**40], [2.0]], "float32"),
        ([pa.array([None], pa.float64()), [3]], "int64"),
        ([pa.array([None, None], pa.string()), [True]], "bool"),
        ([pa.array([], pa.int64()), [dt.date(2020, 1, 1)]], "date"),
        ([pa.array([None], pa.timestamp("us")), pa.nulls(1)], "timestamp"),
    ],
)
def test_values_decide_in_any_nesting_and_any_chunks(tmp_path, files, expected, statistics):
    paths = []
    for index, values in enumerate(map(pa.array, files)):
        lists = pa.ListArray.from_arrays(
            [0, *np.cumsum(values.is_valid().tolist(), dtype=int)], values.drop_null()
        )
        columns = {"x": values, "s": pa.StructArray.from_arrays([values], ["x"]), "l": lists}
        options = {"row_group_size": 1, "write_statistics": statistics}
        paths.append(write_parquet(tmp_path, columns, f"{index}.parquet", **options))
    together, apart = convert_files(*paths), convert_files(*paths, chunk_bytes=1)
    assert [type_of(entry) for entry in together.types.values()] == [expected] * 3
    assert (together.types, together.payloads, together.rejected) == (apart.types, apart.payloads, [])


def test_an_empty_column_has_no_say_in_the_shape(tmp_path):
    empty = {
        "x": pa.array([None], pa.list_(pa.string())),
        "y": pa.array([[]], pa.list_(pa.list_(pa.string()))),
    }
    paths = write_parquet(tmp_path, empty, "a.parquet"), write_parquet(tmp_path, {"x": [1], "y": [[2]]})
    assert convert_files(*paths).records == [{"y": []}, {"x": [1], "y": [2]}]


@pytest.mark.parametrize("chunk_bytes", [1, 1000])
def test_whole_doubles_with_nan_for_a_gap(tmp_path, chunk_bytes):
    values = [float(ID), math.nan, 2.0]
    in_json = write_json(tmp_path, *({"x": value} for value in (*values[:2], 2)))
    for path in (write_parquet(tmp_path, {"x": values}), in_json):
        result = convert_files(path, chunk_bytes=chunk_bytes)
        assert result.records == [{"x": [ID]}, {}, {"x": [2]}]


def test_whole_doubles_agree_with_csv(tmp_path):
    paths = (
        write_text(tmp_path, f"a,b\n{ID},2.0\n", "a.csv"),
        write_parquet(tmp_path, {"a": [2.0], "b": [ID]}),
    )
    assert convert_files(*paths).records == [{"a": [ID], "b": [2]}, {"a": [2], "b": [ID]}]


def _as_float(row):
    return {"x": float(row["x"])}


def test_declared_types_and_floats_from_a_map_stay(tmp_path):
    path = write_parquet(tmp_path, {"x": whole(ID)})
    assert convert_files(path, schema={"x": "float32"}).records == [{"x": [f32(ID)]}]
    assert convert_files(path, map=_as_float).types == {"x": "float64"}


def test_intervals(tmp_path):
    assert convert_files(INTERVALS).types["took"] == "duration"
    stored = pq.read_table(INTERVALS)["took"].to_pylist()
    assert convert_files(INTERVALS, schema={"took": "bytes"}).column("took") == [[each] for each in stored]
    values = pa.array([(1, 0, 0), (0, -1, 5000), None, (0, 2**31 - 1, 0)], pa.month_day_nano_interval())
    durations, faults = cast_scalars(values, Feature("x", "duration"), Notices())
    assert durations.cast(pa.int64()).to_pylist() == [None, 5 - 86_400 * 10**6, None, None]
    assert faults.keys() == {0, 3} and "months" in faults[0].reason


@pytest.mark.parametrize("chunk_bytes", [1, 1000])
def test_a_named_index_is_a_column(tmp_path, chunk_bytes):
    frame = pd.DataFrame({"x": [1, 2, 3]}, pd.RangeIndex(9, 0, -3, name="plot"))
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=2)
    frame.set_axis(pd.Index([5, 1, 2], name="plot")).to_parquet(tmp_path / "b.parquet")
    paths = sorted(tmp_path.iterdir())
    for schema in (None, {"plot": "int64"}):
        result = convert_files(*paths, chunk_bytes=chunk_bytes, schema=schema)
        assert result.column("plot") == [[n] for n in (9, 6, 3, 5, 1, 2)]
    assert convert_files(*paths).notices == ""


def test_an_index_that_no_longer_fits_is_not_made_up(tmp_path):
    table = pa.Table.from_pandas(pd.DataFrame({"x": [1, 2, 3]}, pd.RangeIndex(3, name="plot")))
    pq.write_table(table.slice(1), tmp_path / "a.parquet")
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table.slice(1))
    for path in (tmp_path / "a.parquet", tmp_path / "a.arrow"):
        with pytest.raises(DataError, match=r"index 'plot' is lost.*`drop`"):
            convert_files(path)
        for schema in ({"drop": ["plot"], "infer_others": True}, {"x": "int64"}):
            assert convert_files(path, schema=schema).records == [{"x": [2]}, {"x": [3]}]


@pytest.mark.parametrize(
    "metadata", ["{", "[]", '{"index_columns": 3}', '{"index_columns": [{"name": "a"}]}']
)
def test_metadata_that_is_not_of_pandas_is_passed_over(tmp_path, metadata):
    pq.write_table(pa.table({"x": [1]}, metadata={"pandas": metadata}), tmp_path / "a.parquet")
    assert convert_files(tmp_path / "a.parquet").records == [{"x": [1]}]


def test_an_unnamed_index_is_left_out_unless_declared(tmp_path):
    index = pd.MultiIndex.from_tuples([("a", 7.0)], names=["kind", None])
    pd.DataFrame({"x": [1]}, index).to_parquet(path := tmp_path / "a.parquet")
    result = convert_files(path)
    assert result.records == [{"x": [1], "kind": [b"a"]}]
    assert "unnamed pandas index is left out: '__index_level_1__'" in result.notices
    assert convert_files(path, schema={"drop": ["__index_level_1__"]}).notices == ""
    declared = {"features": {"n": {"column": "__index_level_1__"}}, "infer_others": True}
    assert convert_files(path, schema=declared).column("n") == [[7]]


def test_letter_case_matters_below_the_top_level(tmp_path):
    paths = (
        write_json(tmp_path, {"N": {"us": 1}, "l": [{"k": 1}]}, name="a.jsonl"),
        write_json(tmp_path, {"n": {"US": 2}}, name="b.jsonl"),
        write_json(tmp_path, {"n": {"us": 3}, "L": [{"k": 4}]}, name="c.jsonl"),
    )
    result = convert_files(*paths)
    assert result.records == [{"N/us": [1], "l/k": [1]}, {"n/US": [2]}, {"N/us": [3], "l/k": [4]}]
    assert "as 'N/us' and 'n/us' do, are read as one column" in result.notices
    assert convert_files(*paths, schema={"n/us": "int64"}).column("n/us") == [[1], None, [3]]
    assert convert_files(*paths, schema={"n/US": "int64"}).column("n/US") == [None, [2], None]
    # With no rival, a schema may spell a key as it likes.
    assert convert_files(paths[1], schema={"n/us": "int64"}).records == [{"n/us": [2]}]


def held(pinned, *paths):
    """The types that a dated job would write these files with, and its notices."""
    reading, findings = Reading(ReadOptions()), Findings()
    for index, path in enumerate(paths):
        chunks = plan_file(input_file(path, index), reading)
        findings.merge(
            combine_surveys([(chunk, survey_chunk(chunk, reading)) for chunk in chunks], reading)[1]
        )
    pin = PinnedSchema(
        "pin", 0, False, lambda _: False, {f.name: f for f in load_schema({"features": pinned}).features}
    )
    today = resolve_schema(None, findings.profile, findings.notices)
    schema = pin.hold(today, findings.profile, None, findings.notices)
    return {feature.name: feature.type for feature in schema.features}, "".join(findings.notices.lines())


def test_a_pinned_schema_keeps_its_types(tmp_path):
    columns = {
        "a": whole(ID),
        "b": whole(2**70),
        "c": [float(ID)],
        "d": [2.0],
        "e": pa.nulls(1, pa.float64()),
    }
    pinned = dict.fromkeys("abc", "float64") | {"d": "int64", "e": "string"}
    assert held(pinned, write_parquet(tmp_path, columns))[0] == pinned
    with pytest.raises(DataError, match=r"c: was float32, .*float64"):
        held(pinned | {"c": "float32"}, write_parquet(tmp_path, columns))
    assert held({"id": "int64", "took": "bytes"}, INTERVALS)[0]["took"] == "bytes"
    with pytest.raises(DataError, match="was int64, is now float32"):
        held({"d": "int64"}, write_parquet(tmp_path, {"d": [2.5]}))


def test_a_pinned_schema_keeps_its_columns(tmp_path):
    pd.DataFrame({"x": [1, 2, 3]}, [5, 1, 2]).to_parquet(path := tmp_path / "a.parquet")
    pinned = {"x": "int64", "__index_level_0__": "int64"}
    assert held(pinned, path) == (pinned, "")
    pd.DataFrame({"x": [1]}, pd.RangeIndex(1, name="plot")).to_parquet(path)
    types, notices = held({"X": "int64"}, path)
    assert types == {"X": "int64"} and "'plot' is not pinned" in notices
    twins = {"n/us": "int64", "n/US": "string"}
    assert held(twins, write_json(tmp_path, {"N": {"US": "a", "us": 1}}))[0] == twins
    with pytest.raises(DataError, match="n/us: int64, is gone"):
        held({"n/us": "int64"}, write_json(tmp_path, {"n": {"US": 1}}))


PARTS = [{"type": "text", "text": "é"}, {"url": None, "type": "image", "size": {}}]
CHATS = [
    {"id": 1, "messages": [{"role": "user", "content": "hi"}, {"role": "tool", "content": None}]},
    {"id": 2, "messages": [{"role": "user", "content": PARTS}]},
    {"id": 3, "messages": [{"role": "user"}]},
    {"id": 4},
]


def parsed(result, key):
    return [texts and list(map(json.loads, texts)) for texts in result.column(key)]


@pytest.mark.parametrize("chunk_bytes", [1, 1000])
def test_json_keeps_any_value(tmp_path, chunk_bytes):
    values = ["hi", "[1]", "", PARTS, {"a": [1, None]}, [], {}, 10**30, 0.1, False, "\ud800"]
    path = write_json(tmp_path, *({"content": value, "n": 1} for value in (*values, None)))
    schema = {"features": {"Content": "json"}, "infer_others": True}
    result = convert_files(path, schema=schema, chunk_bytes=chunk_bytes)
    assert (result.types, result.notices) == ({"Content": "json", "n": "int64"}, "")
    assert parsed(result, "Content") == [*([value] for value in values), None]
    assert result.column("Content")[3] == [
        json.dumps(PARTS, ensure_ascii=False, separators=(",", ":")).encode()
    ]


@pytest.mark.parametrize("chunk_bytes", [1, 1000])
def test_json_in_lists(tmp_path, chunk_bytes):
    schema = {
        "messages/role": {"shape": [-1]},
        "messages/content": {"type": "json", "shape": [-1]},
        "joined": {"type": "json", "column": "messages/content"},
        "each": {"type": "json", "column": "messages", "shape": [-1]},
    }
    result = convert_files(write_json(tmp_path, *CHATS), schema=schema, chunk_bytes=chunk_bytes)
    assert result.column("messages/role") == [[b"user", b"tool"], [b"user"], [b"user"], None]
    assert parsed(result, "messages/content") == [["hi", None], [PARTS], [None], None]
    assert parsed(result, "joined") == [[["hi", None]], [[PARTS]], [[None]], None]
    assert parsed(result, "each") == [chat.get("messages") for chat in CHATS]


@pytest.mark.parametrize("rows", [CHATS[:2], [{"content": "hi"}, {"content": PARTS[:1]}]])
def test_the_error_for_a_chat_log_suggests_json(tmp_path, rows):
    result = convert_files(write_json(tmp_path, *rows))
    assert result.errors and all("`json`" in error for error in result.errors)
    assert "content' has both lists and single values" in result.notices


def test_json_from_parquet_csv_and_code(tmp_path):
    nested = {"items": [{"k": 1}, None], "raw": b"\xff", "when": dt.datetime(2020, 1, 2, tzinfo=dt.UTC)}
    counts = pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.int8()))
    path = write_parquet(tmp_path, {"s": [nested, None], "m": counts, "t": ["x", None]})
    assert convert_files(path, schema=dict.fromkeys("smt", "json")).records == [
        {
            "s": [b'{"items":[{"k":1},null],"raw":"/w==","when":"2020-01-02T00:00:00.000000Z"}'],
            "m": [b'{"a":1}'],
            "t": [b'"x"'],
        },
        {},
    ]
    cells = convert_files(write_text(tmp_path, 'n,c\n1,"[1, 2]"\n2,hi\n', "input.csv"), schema={"c": "json"})
    assert cells.records == [{"c": [b"[1, 2]"]}] and "expected JSON, found 'hi'" in cells.errors[0]
    example = dict_to_example({"c": PARTS}, {"features": {"c": "json"}})
    assert json.loads(example.features.feature["c"].bytes_list.value[0]) == PARTS


def _nested(row):
    return {"c": {"a": row["x"]}}


def test_objects_from_a_map_are_refused_rather_than_lost(tmp_path):
    with pytest.raises(UsageError, match=r"json\.dumps"):
        convert_files(write_json(tmp_path, {"x": 1}), map=_nested, schema={"c": "json"})


@pytest.mark.parametrize("chunk_bytes", [1, 1000])
def test_an_object_is_read_as_a_map_as_in_parquet(tmp_path, chunk_bytes):
    maps = [{"u1": 1, "U1": 2}, {}, None, {"key": 3, "value": 4}]
    in_parquet = write_parquet(tmp_path, {"seen": pa.array(maps, pa.map_(pa.string(), pa.int64()))})
    in_json = write_json(tmp_path, *({"seen": each} for each in maps))
    lists = {"seen/key": {"shape": [-1]}, "seen/value": {"type": "int64", "shape": [-1]}}
    for schema in (lists, {"seen": {"type": "string", "separator": "|", "weight_separator": ":"}}):
        result = convert_files(in_json, schema=schema, chunk_bytes=chunk_bytes)
        assert result.payloads == convert_files(in_parquet, schema=schema).payloads
        assert result.column("seen/key") == [[b"u1", b"U1"], [], None, [b"key", b"value"]]
    for spelled in ({"key": ["a"], "value": [1]}, [{"key": "a", "value": 1}]):
        result = convert_files(write_json(tmp_path, {"seen": spelled}), schema=lists)
        assert result.records == [{"seen/key": [b"a"], "seen/value": [1]}]


def test_sparse_keys_keep_their_rows(tmp_path):
    rows = [{"seen": {f"u{n}": [n, "x"][n % 500 == 0]}} for n in range(1001)]
    result = convert_files(write_json(tmp_path, *rows), schema={"seen/u7": "int64", "seen/u500": "int64"})
    assert result.column("seen/u7")[6:9] == [None, [7], None] and [bad.line for bad in result.rejected] == [
        501
    ]


def test_many_keys_get_the_advice_of_a_map(tmp_path):
    result = convert_files(write_json(tmp_path, *({"seen": {f"u{n}": n}} for n in range(1001))))
    assert result.records == [{f"seen/u{n}": [n]} for n in range(1001)]
    assert "declare 'seen/key' and 'seen/value'" in result.notices


def _heavy_columns(rows=3000, empty=2500):
    """Each takes 5 MB in its last rows, and nothing before."""
    long = pa.array([None] * empty + ["x" * 10_000] * (rows - empty))
    in_lists = pa.ListArray.from_arrays([0] * (rows - 50) + list(range(0, 501, 10)), long.drop_null())
    return {
        "flat": long,
        "struct": pa.StructArray.from_arrays([long], ["t"]),
        "list": in_lists,
        "categories": pa.ListArray.from_arrays(in_lists.offsets, in_lists.values.dictionary_encode()),
        "map": pa.MapArray.from_arrays(in_lists.offsets, pa.array(range(500)), in_lists.values),
        "fixed": pa.array([b"x" * 2000] * rows, pa.binary(2000)),
    }


@pytest.mark.parametrize("group_rows", [40, 3000])
@pytest.mark.parametrize("name", ["flat", "struct", "list", "categories", "map", "fixed"])
def test_batches_are_sized_by_decoded_bytes_whatever_comes_first(tmp_path, monkeypatch, name, group_rows):
    path = write_parquet(tmp_path, {name: _heavy_columns()[name]}, row_group_size=group_rows)
    whole = convert_files(path)
    monkeypatch.setattr(parquet, "BATCH_BYTES", 50_000)
    read, sizes = parquet.read_batches, []

    def watched(*arguments):
        for batch in read(*arguments):
            sizes.append(batch.get_total_buffer_size())
            yield batch

    monkeypatch.setattr(parquet, "read_batches", watched)
    result = convert_files(path)
    assert result.payloads == whole.payloads and sum(whole.batches) > 5_000_000
    assert max(result.batches) < 250_000 and max(sizes) < 1_000_000
