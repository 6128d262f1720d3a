"""A raw row through the preprocessor must give the stored record."""

import csv
import dataclasses
import datetime
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwright
from shardwright import DataError, UsageError
from shardwright.pipelines import convert
from shardwright.steps import Step
from tests.support.examples import encoded, pixels
from tests.support.jobs import TRIPS, write_csv

FLOATS = st.floats() | st.floats(-100, 100)
INTEGERS = st.integers(-(2**63), 2**63 - 1) | st.integers(-3, 3)
WORDS = st.sampled_from(["", "a", "b\n", "%0A", "ü"]) | st.text(max_size=2)
COLUMNS = {
    "word": (pa.string(), WORDS),
    "blob": (pa.binary(), st.binary(max_size=1)),
    "code": (pa.int64(), INTEGERS),
    "tags": (pa.list_(pa.string()), st.lists(WORDS, max_size=3)),
    "hashed": (pa.string(), WORDS),
    "count": (pa.int64(), INTEGERS),
    "price": (pa.float64(), FLOATS),
    "sizes": (pa.list_(pa.float64()), st.lists(st.floats(-1e3, 1e3), max_size=3)),
    "age": (pa.float64(), FLOATS),
    "plain": (pa.float64(), FLOATS),
    "exact": (pa.float64(), FLOATS),
    "filled": (pa.string(), WORDS),
    "flag": (pa.bool_(), st.booleans()),
    "gone": (pa.int64(), INTEGERS),
    "day": (pa.date32(), st.dates()),
    "deep": (pa.list_(pa.list_(pa.int64())), st.lists(st.lists(st.integers(0, 3), max_size=2), max_size=2)),
}
ROWS = st.fixed_dictionaries({name: values | st.none() for name, (_, values) in COLUMNS.items()})
ARROW = pa.schema({name: type for name, (type, _) in COLUMNS.items()})
SCHEMA = {
    "features": {"exact": "float64", "filled": {"type": "string", "default": "a"}},
    "infer_others": True,
}
STEPS = [
    "derive: {year: year(day)}",
    "vocabulary: {columns: [word, blob, code, tags, filled, deep, year], max_size: 20}",
    "standardize: {columns: [count, price], log: true}",
    "standardize: sizes",
    "bucketize: {columns: age, buckets: 5}",
    "hash: {columns: hashed, buckets: 100}",
    "drop: gone",
]


def spelled(rows):
    """So that NaN equals itself, and 1 does not equal 1.0."""
    return [repr(row) for row in rows]


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    """Rows that Hypothesis drew, and their dataset, with every other one in train."""
    drawn, folder = [], tmp_path_factory.mktemp("varied")
    settings(max_examples=100)(given(ROWS)(lambda row: drawn.append(row)))()
    for name, rows in (("train", drawn[::2]), ("test", drawn[1::2])):
        pq.write_table(pa.Table.from_pylist(rows, ARROW), folder / f"{name}.parquet")
    inputs = {name: folder / f"{name}.parquet" for name in ("train", "test")}
    convert(inputs, folder / "out", schema=SCHEMA, steps=STEPS, shuffle=False)
    return drawn[::2] + drawn[1::2], shardwright.load(folder / "out")


def test_every_row_gives_its_stored_record(varied):
    rows, dataset = varied
    prepare, stored = dataset.preprocessor(), spelled(dataset.rows("train+test"))
    assert spelled(map(prepare, rows)) == stored
    assert spelled(prepare({k.upper(): v for k, v in row.items()}) for row in rows[:30]) == stored[:30]
    table = prepare(pa.concat_tables(pa.Table.from_pylist(part, ARROW) for part in (rows[:9], rows[9:])))
    assert table.schema == dataset.arrow_batches("train").schema
    assert spelled(table.to_pylist()) == stored
    assert prepare(ARROW.empty_table()) == table.slice(0, 0)


def test_it_can_be_pickled_and_shared_by_threads(varied):
    rows, dataset = varied
    prepare = pickle.loads(pickle.dumps(dataset.preprocessor()))
    with ThreadPoolExecutor(8) as threads:
        assert spelled(threads.map(prepare, rows[:40])) == spelled(dataset.rows("train[:40]"))


def test_bad_requests_say_what_is_wrong(varied):
    prepare = varied[1].preprocessor()
    with pytest.raises(DataError, match=r"row 1, column 'count': .*found 'many'"):
        prepare({"count": "many"})
    with pytest.raises(DataError, match="row 2, column 'code'"):
        prepare(pa.table({"code": [1.0, 1.5]}))
    with pytest.raises(UsageError, match=r"None of the columns.*Did you mean 'word'"):
        prepare({"wrod": "a"})
    with pytest.raises(UsageError, match="a dict or an Arrow table, not a list"):
        prepare([{"word": "a"}])
    assert prepare({"word": "a", "request": object()}) == prepare({"word": "a"})


@pytest.fixture(scope="module")
def trips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trips")
    schema = {"features": {"paid_by_card": {"type": "bool", "required": True}}, "infer_others": True}
    steps = [
        "sample: {rate: 1, weight: weight}",
        "vocabulary: [city, rider]",
        "standardize: [fare, weight]",
        "bucketize: {columns: distance_km, buckets: 10}",
        "select: [city, rider, fare, weight, distance_km, started, paid_by_card, tip]",
    ]
    convert(TRIPS, folder, schema=schema, steps=steps, shuffle=False)
    return folder


def test_cells_of_text_and_python_values_give_what_a_csv_file_gave(trips):
    dataset = shardwright.load(trips)
    prepare, cells = dataset.preprocessor(), list(csv.DictReader(TRIPS.read_text().splitlines()))[:40]
    stored = [{key: row[key] for key in row if key != "weight"} for row in dataset.rows("train[:40]")]
    cells = [{name: cell or None for name, cell in row.items()} for row in cells]
    assert list(map(prepare, cells)) == stored
    typed = [
        row | {name: row[name] and float(row[name]) for name in ("fare", "distance_km")} for row in cells
    ]
    for row in typed:
        row |= {"trip_id": 1, "tip": row["tip"] and float(row["tip"])}
        del row["paid_by_card"]
    assert list(map(prepare, typed)) == [row | {"paid_by_card": None} for row in stored]


def test_serving_needs_the_metadata_alone_and_neither_beam_nor_tensorflow(trips, tmp_path):
    copy = shutil.copytree(trips, tmp_path / "copy", ignore=shutil.ignore_patterns("*tfrecord*", "index"))
    code = (
        "import shardwright, sys\n"
        "print(shardwright.load(sys.argv[1]).preprocessor()({'city': 'Atlantis', 'fare': '3'})['city'])\n"
        "print({'apache_beam', 'tensorflow', 'duckdb'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, copy], text=True) == "1\nset()\n"


def words_of(row):
    return [{"word": word, "hour": row["time"].hour} for word in row["text"].split()]


class Doubled(Step):
    def apply(self, rows):
        yield rows.with_columns({"hour": pc.multiply(rows.columns["hour"], 2)})


def test_a_map_and_steps_of_ones_own_must_be_handed_over(tmp_path):
    times = [datetime.datetime(2026, 3, 1, hour) for hour in (5, 6)]
    pq.write_table(table := pa.table({"text": ["b", "a b"], "time": times}), tmp_path / "t.parquet")
    steps = [Doubled(), "vocabulary: word"]
    convert(tmp_path / "t.parquet", tmp_path / "out", map=words_of, steps=steps, shuffle=False)
    dataset = shardwright.load(tmp_path / "out")
    with pytest.raises(UsageError, match=r"the map .*words_of.*preprocessor\(map=FUNCTION\)"):
        dataset.preprocessor()
    with pytest.raises(UsageError, match=r"are: doubled.*preprocessor\(steps=\[STEP\]\)"):
        dataset.preprocessor(map=words_of)
    prepare = pickle.loads(pickle.dumps(dataset.preprocessor(map=words_of, steps=[Doubled()])))
    assert prepare(table).to_pylist() == list(dataset.rows())
    assert prepare({"text": "b", "time": "2026-03-01 07:00:00"}) == {"word": 2, "hour": 14}
    with pytest.raises(DataError, match="made 2 rows of this one"):
        prepare({"text": "a b", "time": times[0]})
    edited = {"map": lambda row: words_of(row | {"text": "a"}), "steps": [Doubled()]}
    with pytest.raises(UsageError, match=r"is not that of the map .* check_code=False"):
        dataset.preprocessor(**edited)
    assert dataset.preprocessor(**edited, check_code=False)({"text": "b", "time": times[0]})["word"] == 3


@pytest.mark.parametrize("made_with", ["file", "module", "object"])
def test_a_map_is_known_by_its_code_however_it_is_given(tmp_path, monkeypatch, made_with):
    name = f"served_by_{made_with}"
    (file := tmp_path / f"{name}.py").write_text(
        "RATE = 2\ndef usd(row):\n    return {'n': row['n'] * RATE}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    forms = {"file": f"{file}:usd", "module": f"{name}:usd", "object": __import__(name).usd}
    convert([{"n": 1}], tmp_path / "out", map=forms[made_with], workers=1)
    dataset = shardwright.load(tmp_path / "out")
    assert [dataset.preprocessor(map=each)({"n": 4}) for each in forms.values()] == [{"n": 8}] * 3
    file.write_text(file.read_text().replace("2", "30"))
    with pytest.raises(UsageError, match="is not that of the map"):
        dataset.preprocessor(map=forms["file"])


def test_a_request_reads_files_only_from_a_folder_that_was_named(tmp_path):
    (tmp_path / "a.png").write_bytes(image := encoded(pixels(3)))
    write_csv(tmp_path / "t.csv", [{"image": "a.png"}])
    convert(tmp_path / "t.csv", tmp_path / "out", schema={"features": {"image": "image"}})
    dataset = shardwright.load(tmp_path / "out")
    (stored,) = dataset.rows()
    assert dataset.preprocessor()({"image": image}) == stored
    assert dataset.preprocessor(file_root=tmp_path)({"image": "a.png"}) == stored
    with pytest.raises(UsageError, match="file_root=DIR"):
        dataset.preprocessor()({"image": "a.png"})
    with pytest.raises(DataError, match="leads outside"):
        dataset.preprocessor(file_root=tmp_path / "out")({"image": "../a.png"})


def test_after_a_group_each_event_gets_the_id_that_it_has_in_the_history(tmp_path):
    events = [{"user": n % 3, "item": f"i{n % 4}", "time": n} for n in range(10)]
    steps = [
        "group: {by: user, order_by: time}",
        "derive: {count: len(item), next: user + 1, time: len(time)}",
        "vocabulary: item",
        "standardize: [count, time]",
    ]
    convert(write_csv(tmp_path / "t.csv", events), tmp_path / "out", steps=steps)
    dataset = shardwright.load(tmp_path / "out")
    (stored,) = (row for row in dataset.rows() if row["user"] == 0)
    with pytest.raises(UsageError, match=r"leave_out=\['time', 'count'\]"):
        dataset.preprocessor()  # Of one event, that would be the length of its text.
    with pytest.raises(UsageError, match="cannot give 'count', which"):
        dataset.preprocessor(leave_out=["time"])
    served = dataset.preprocessor(leave_out=["count", "time"])(pa.Table.from_pylist(events[::3]))
    assert served.to_pydict() == {"user": [0] * 4, "item": stored["item"], "next": [1] * 4}


@dataclasses.dataclass
class Plus(Step):
    amount: int

    def apply(self, rows):
        yield rows.with_columns({"hour": pc.add(rows.columns["hour"], self.amount)})


def test_steps_of_ones_own_are_refused_in_another_order_or_with_other_settings(tmp_path):
    convert([{"hour": 1}], tmp_path / "out", steps=[Doubled(), Plus(1)])
    dataset = shardwright.load(tmp_path / "out")
    assert dataset.preprocessor(steps=[Doubled(), Plus(1)])({"hour": 1}) == next(dataset.rows())
    with pytest.raises(UsageError, match="are: doubled, plus"):
        dataset.preprocessor(steps=[Plus(1), Doubled()])
    with pytest.raises(UsageError, match="code of plus is not that of the step"):
        dataset.preprocessor(steps=[Doubled(), Plus(2)])
    with pytest.raises(UsageError, match="code of other is not that of the step plus"):
        dataset.preprocessor(steps=[Doubled(), type("Other", (Doubled,), {})()])
    assert dataset.preprocessor(steps=[Doubled(), Plus(2)], check_code=False)({"hour": 1}) == {"hour": 4}


def test_a_time_is_refused_for_a_text_whose_spelling_matters(tmp_path):
    row, time = (
        dict.fromkeys(("kept", "fitted", "ts"), "2026-03-01 05:00:00"),
        datetime.datetime(2026, 3, 1, 5),
    )
    steps = ["vocabulary: fitted", "derive: {h: hour(ts)}", "drop: ts"]
    convert(write_csv(tmp_path / "t.csv", [row]), tmp_path / "out", steps=steps)
    dataset = shardwright.load(tmp_path / "out")
    prepare = dataset.preprocessor()
    assert prepare(row | {"ts": time}) == prepare(row) == next(dataset.rows())
    for name in ("kept", "fitted"):
        for request in (row | {name: time}, pa.table({name: [time.date()]})):
            with pytest.raises(DataError, match=f"read '{name}' as text.*as the input spells it"):
                prepare(request)
