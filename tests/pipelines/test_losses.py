"""Values that would be moved, merged or overruled unseen: each is right, or the job stops."""

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import shardwright
from shardwright import DataError, UsageError
from shardwright.steps import Step
from tests.support.jobs import rows_in, write_csv


@pytest.fixture
def convert(tmp_path):
    def converted(given, **options):
        given = given if isinstance(given, pa.Table) else str(given)
        shardwright.convert(given, str(tmp_path / "out"), shuffle=False, workers=1, overwrite=True, **options)
        return rows_in(tmp_path / "out")

    return converted


def declaring(**features):
    return {"features": features, "infer_others": True}


def test_an_empty_item_keeps_its_position(tmp_path, convert):
    path = write_csv(tmp_path / "a.csv", [{"id": 1, "x": "1||3"}])
    listed = {"type": "int64", "shape": [-1], "separator": "|"}
    with pytest.raises(DataError, match="item_default"):
        convert(path, schema=declaring(x=listed))
    assert list(convert(path, schema=declaring(x=listed | {"item_default": 0}))[0]["x"]) == [1, 0, 3]


def test_a_column_must_agree_with_its_folder(tmp_path, convert):
    folder = tmp_path / "in" / "month=03" / "day=2026-03-01" / "shop=Oslo"
    agreeing = {"month": 3, "day": "2026-03-01 09:00:00", "shop": "Oslo"}
    write_csv(folder / "a.csv", [agreeing])
    assert convert(tmp_path / "in") == [agreeing]
    pq.write_table(pa.Table.from_pylist([agreeing | {"month": 4}]), folder / "b.parquet")
    with pytest.raises(DataError, match=r"(?s)b\.parquet.*month.*folder says that it is '03'"):
        convert(tmp_path / "in")
    assert len(convert(tmp_path / "in", schema={"drop": ["month"]})) == 2


@pytest.mark.parametrize("is_int96", [False, True])
def test_only_a_declared_time_loses_its_nanoseconds(tmp_path, convert, is_int96):
    table, path = pa.table({"t": pa.array([1001, 1002], pa.timestamp("ns"))}), tmp_path / "a.parquet"
    pq.write_table(table, path, use_deprecated_int96_timestamps=is_int96)
    with pytest.raises(DataError, match="'t' has nanoseconds"):
        convert(path)
    with pytest.raises(DataError, match="has nanoseconds"):
        convert(path, schema={"features": ["T"]})
    assert convert(path, schema=declaring(t="timestamp"))[0]["t"] == 1
    assert convert(path, schema=declaring(t="timestamp"), map=dict)[0]["t"] == 1
    with pytest.raises(DataError, match="'t' has nanoseconds"):
        convert(path, schema=declaring(t="string"), map=dict)


@pytest.mark.parametrize(
    ("type", "features"),
    [
        *((pa.timestamp("ns"), {"t": type}) for type in ("string", "bytes", "json", "int64", "date")),
        (pa.time64("ns"), {"T": "string"}),
        (pa.duration("ns"), {"t": "int64"}),
        (pa.timestamp("ns"), {"t": "timestamp", "text": {"column": "t", "type": "string"}}),
    ],
)
def test_a_map_gets_no_rounded_time_for_a_type_that_would_not_round_it(convert, type, features):
    with pytest.raises(DataError, match=r"'t' has nanoseconds.* a map.*declare its type"):
        convert(pa.table({"t": pa.array([1, 2], type)}), schema={"features": features}, map=dict)


def test_each_feature_of_a_column_decides_on_its_own_nanoseconds(convert):
    table, text = pa.table({"t": pa.array([1001], pa.timestamp("ns"))}), {"column": "t", "type": "string"}
    kept = {"t": 1, "text": "1970-01-01 00:00:00.000001001"}
    assert convert(table, schema=declaring(t="timestamp", text=text)) == [kept]
    with pytest.raises(DataError, match="'t' has nanoseconds"):
        convert(table, schema=declaring(t=None, text=text))
    whole = pa.table({"t": pa.array([1000], pa.timestamp("ns"))})
    assert convert(whole, schema=declaring(t="string"), map=dict) == [{"t": "1970-01-01 00:00:00.000001Z"}]


@pytest.mark.parametrize("features", [{"s/t": "string"}, {"s/t": "bytes"}, {"s": "json"}])
def test_an_int96_time_is_not_written_as_text_without_its_nanoseconds(tmp_path, convert, features):
    def written(nanoseconds):
        times = pa.StructArray.from_arrays([pa.array([nanoseconds], pa.timestamp("ns"))], ["t"])
        pq.write_table(pa.table({"s": times}), tmp_path / "a.parquet", use_deprecated_int96_timestamps=True)
        return tmp_path / "a.parquet"

    with pytest.raises(DataError, match="'s/t' has nanoseconds"):
        convert(written(1001), schema={"features": features})
    assert "00:00:00.000001" in str(convert(written(1000), schema={"features": features}))


def test_nor_does_one_lose_them_in_a_delta_table(tmp_path, convert):
    deltalake = pytest.importorskip("deltalake")
    table = pa.table({"t": pa.array([1001], pa.timestamp("ns", "UTC"))})
    (tmp_path / "in").mkdir()
    pq.write_table(table, tmp_path / "in" / "a.parquet", use_deprecated_int96_timestamps=True)
    deltalake.convert_to_deltalake(tmp_path / "in")
    with pytest.raises(DataError, match="'t' has nanoseconds"):
        convert(tmp_path / "in")
    assert convert(tmp_path / "in", schema=declaring(t="timestamp"))[0]["t"] == 1


@pytest.mark.parametrize("time", [pd.Timestamp(1001), pd.Timestamp(1001, tz="CET"), pd.Timedelta(1001)])
def test_so_does_a_time_from_python(time):
    with pytest.raises(DataError, match="'t' has nanoseconds"):
        shardwright.dict_to_example({"t": time})


class Magnify(Step):
    def apply(self, rows):
        yield rows.with_columns({"x": pc.multiply(rows.columns["x"], 1e30)})


def test_no_finite_number_is_stored_as_infinity(tmp_path, convert):
    path, declared = write_csv(tmp_path / "a.csv", [{"x": 0.5}, {"x": 1e20}]), declaring(x="float32")
    with pytest.raises(DataError, match="line 3, column 'x': the number is too large for float32"):
        convert(path, schema=declared, steps=[Magnify()])
    assert convert(path, schema=declared, steps=[{"derive": {"y": "x * x"}}])[1]["y"] == 1e40
    with pytest.raises(DataError, match=r"line 3, column 'x': .*found 1e\+39. Declare it as float64"):
        convert(write_csv(path, [{"x": 0.5}, {"x": 1e39}]), schema=declared)
    with pytest.raises(UsageError, match="default, 1e\\+39, is not a valid float32"):
        convert(path, schema=declaring(x={"type": "float32", "default": 1e39}))


@pytest.mark.parametrize("type", [pa.float32(), pa.float64()])
def test_nor_served_as_infinity(tmp_path, convert, type):
    convert(
        pa.table({name: pa.array([0.5], type) for name in "xz"}), steps=[{"derive": {"y": "x * x::DOUBLE"}}]
    )
    preprocess = shardwright.load(tmp_path / "out").preprocessor()
    requests = {"z": {"x": 1.0, "z": 1e39}, "x": {"x": -1e39, "z": 1.0}, "y": {"x": 1e20, "z": 1.0}}
    for column, request in requests.items():
        for form in (request, pa.Table.from_pylist([request])):
            with pytest.raises(DataError, match=f"'{column}': the number is too large for float32"):
                preprocess(form)
    tf = pytest.importorskip("tensorflow")
    module = preprocess.to_tensorflow()
    for column, request in requests.items():
        with pytest.raises(tf.errors.InvalidArgumentError, match=f"{column}.*too large for float32"):
            module({name: tf.constant([value], tf.float64) for name, value in request.items()})


def test_text_compares_and_orders_by_its_nanoseconds(tmp_path, convert):
    fractions = ["0000003", "000000020", "000000", "0000001"]
    rows = [{"user": "ann", "n": n, "t": f"2026-03-01T00:00:00.{part}Z"} for n, part in enumerate(fractions)]
    steps = [{"where": "t > '2026-03-01'"}, {"group": {"by": "user", "order_by": "t"}}]
    path = write_csv(tmp_path / "a.csv", rows)
    assert list(convert(path, steps=steps)[0]["n"]) == [1, 3, 0]
    with pytest.raises(DataError, match="'t' has nanoseconds"):
        convert(path, steps=[{"history": {"by": "user", "time": "t", "values": {"before": "count"}}}])
    for sql in ("t + INTERVAL 1 HOUR", "t::TIMESTAMP_NS"):
        with pytest.raises(UsageError, match="would lose a time's nanoseconds"):
            convert(path, steps=[{"derive": {"later": sql}}])
    assert convert(path, steps=[{"derive": {"month": "month(t)"}}])[0]["month"] == 3


def test_a_list_of_dates_is_not_ordered_by_its_letters(convert):
    table = pa.table({"user": ["ann", "ann"], "day": ["12/28/2025", "1/15/2026"]})
    with pytest.raises(UsageError, match="'day' by its letters"):
        convert(table, steps=[{"group": {"by": "user"}}, {"derive": {"last": "list_max(day)"}}])


def test_floats_derived_after_a_map_are_kept_and_the_map_runs_once(tmp_path, convert):
    def logged(row):
        with open(tmp_path / "calls", "a") as log:
            log.write("call")
        return row

    rows = convert(
        pa.table({"ms": [1767225600250]}),
        map=logged,
        schema={"features": {"ms": "int64"}},
        steps=[{"derive": {"seconds": "ms / 1000"}}],
    )
    assert (rows[0]["seconds"], (tmp_path / "calls").read_text()) == (1767225600.25, "call")


@pytest.mark.parametrize("is_file", [False, True])
def test_a_job_with_a_map_can_drop_an_unknown_type(tmp_path, convert, is_file):
    odd = pa.field("odd", pa.int64(), metadata={"ARROW:extension:name": "some.type"})
    given = pa.table([[1], [2], [3]], pa.schema([("a", pa.int64()), ("b", pa.int64()), odd]))
    if is_file:
        pq.write_table(given, given := tmp_path / "a.parquet")
    with pytest.raises(DataError, match="under `drop`"):
        convert(given, map=dict)
    rows = convert(given, map=lambda row: row | {"seen": "".join(row)}, schema={"drop": ["odd", "b"]})
    assert rows == [{"a": 1, "seen": "ab"}]


def holding(folder, text):
    return [path.name for path in folder.rglob("*") if path.is_file() and text in path.read_bytes()]


@pytest.fixture
def secrets(tmp_path):
    (path := tmp_path / "in.jsonl").write_text('{"id": 1, "s": "ZQX"}\n{"id": 2, "s": {"ZQXK": "ZQXV"}}\n')
    return path


@pytest.mark.parametrize("schema", [{"drop": ["s"]}, {"features": {"id": "int64"}}])
def test_what_a_schema_leaves_out_of_json_is_nowhere_with_its_keys(tmp_path, convert, secrets, schema):
    assert convert(secrets, schema=schema) == [{"id": 1}, {"id": 2}]
    assert not holding(tmp_path / "out", b"ZQX")


def test_drop_does_not_guess_whether_a_column_has_parts(tmp_path, convert, secrets):
    with pytest.raises(UsageError, match=r"add 's/\*'"):
        convert(secrets, steps=["drop: S"])
    assert convert(secrets, steps=["drop: [s, s/*]"]) == [{"id": 1}, {"id": 2}]
    speeds = write_csv(tmp_path / "in.csv", [{"km": 1, "km/h": 2}])
    assert convert(speeds, steps=[{"drop": "[k]m"}]) == [{"km/h": 2}]
    assert convert(speeds, schema={"drop": ["km"]}) == [{"km/h": 2}]


SECRETS = pa.table({"s": ["ZQX", "ZQX2"], "city": ["a", "b"]})


@pytest.mark.parametrize(
    "later",
    [
        ["drop: s"],
        ["select: city"],
        ["derive: {s: '0'}"],
        ["derive: {t: s + 1}", "dedup: s", "drop: [s, t]"],
    ],
)
def test_a_fit_on_which_nothing_kept_depends_is_refused(convert, later):
    with pytest.raises(UsageError, match=r"leaves out 's'.*drop it before vocabulary"):
        convert(SECRETS, steps=["vocabulary: [city, s]", *later])


def test_a_fit_is_stored_only_for_the_columns_that_need_it(tmp_path, convert):
    steps = ["vocabulary: [city, s]", "derive: {t: s + 1}", "drop: s"]
    shardwright.convert(SECRETS, first := tmp_path / "first", steps=steps, workers=1)
    assert shardwright.load(first).preprocessor()({"s": "ZQX", "city": "a"}) == {"city": 3, "t": 4}
    assert convert(SECRETS, steps=["vocabulary: city", "drop: s"], fitted=first) == [{"city": 3}, {"city": 2}]
    assert not holding(tmp_path / "out", b"ZQX")


def test_a_glob_that_matches_a_struct_does_not_leave_its_parts_behind(tmp_path):
    rows = [{"id": 1, "a_pii": "x", "b_pii": {"mail": "y"}}]
    with pytest.raises(shardwright.UsageError, match=r"'b_pii/mail' may be a part of.* add '\*_pii/\*'"):
        shardwright.convert(rows, tmp_path / "out", steps=[{"drop": "*_pii"}])
    shardwright.convert(rows, tmp_path / "out", steps=[{"drop": ["*_pii", "*_pii/*"]}])
    assert rows_in(tmp_path / "out") == [{"id": 1}]
