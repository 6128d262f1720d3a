import os
import pickle
from typing import NamedTuple

import apache_beam as beam
import pyarrow as pa
import pytest
from apache_beam.testing.util import assert_that, equal_to
from apache_beam.transforms.display import DisplayData
from apache_beam.utils.timestamp import Timestamp

import shardwright
from shardwright.shuffle import blocks
from shardwright.sources import model
from shardwright.table import held
from shardwright.transforms import (
    Apply,
    ExampleBatch,
    ReadRows,
    ReadTable,
    ToArrow,
    ToExamples,
    ToTable,
    WriteDataset,
)
from tests.oracles.examples import serialize
from tests.support.jobs import as_multiset, manifest_in, numbered, rows_in, shards_in, write_csv
from tests.support.pipelines import pipeline


def test_read_rows_gives_one_file_as_many_typed_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(model, "CHUNK_BYTES", 300)
    rows = [row | {"text": f"two\n{row['id']},lines,here"} for row in numbered(100)]
    with pipeline(2) as p:
        batches = p | ReadRows(write_csv(tmp_path / "t.csv", rows), quote='"')
        assert_that(batches | beam.FlatMap(lambda batch: batch.to_pylist()), equal_to(rows))
        assert_that(batches | beam.Filter(lambda batch: len(batch) > 20), equal_to([]), label="Small")


def test_read_rows_fails_on_a_bad_row(tmp_path):
    (tmp_path / "t.csv").write_text("a;b\n1;2\nx;3\n")
    with pytest.raises(Exception, match="line 3, column 'a'"), pipeline() as p:
        _ = p | ReadRows(tmp_path / "t.csv", delimiter=";", schema={"features": {"a": "int64"}})


def test_dicts_and_batches_get_one_schema():
    elements = [{"n": 0, "x": 1}, {"n": None, "x": 2.5, "s": ""}, pa.record_batch({"n": [7], "x": [3]})]
    expected = [{"n": 0, "x": 1.0}, {"x": 2.5, "s": ""}, {"n": 7, "x": 3.0}]
    with pipeline() as p:
        serialized = p | beam.Create(elements) | ToExamples() | beam.FlatMap(iter)
        assert_that(serialized, equal_to([serialize(shardwright.dict_to_example(row)) for row in expected]))


def test_a_written_dataset_does_not_depend_on_order_or_workers(tmp_path):
    rows = numbered(300) + numbered(5)
    for name, elements, workers in [("a", rows, 1), ("b", rows[::-1], 3)]:
        with pipeline(workers) as p:
            write = WriteDataset(tmp_path / name, split="train=3,test=1", split_key="user", shards=3)
            assert_that(p | beam.Create(elements) | ToExamples() | write, equal_to([str(tmp_path / name)]))
    assert as_multiset(rows_in(tmp_path / "a")) == as_multiset(rows)
    assert shards_in(tmp_path / "a") == shards_in(tmp_path / "b")
    users = [{row["user"] for row in rows_in(tmp_path / "a", split)} for split in ("train", "test")]
    assert users[1] and not users[0] & users[1]
    with pytest.raises(shardwright.DatasetError, match="overwrite"):
        _ = pipeline() | beam.Create(rows) | ToExamples() | WriteDataset(tmp_path / "a")


def test_bad_rows_fail_or_are_set_aside_and_counters_say_so(tmp_path):
    def write(**options):
        p = pipeline()
        examples = p | beam.Create([{"n": 1}, {"n": "many"}]) | ToExamples({"features": {"n": "int64"}})
        _ = examples | WriteDataset(tmp_path / "out", **options)
        return p.run()

    with pytest.raises(Exception, match=r"column 'n'.*many"):
        write()
    counters = write(max_rejects=1).metrics().query()["counters"]
    counted = {c.key.metric.name: c.committed for c in counters if c.key.metric.namespace == "shardwright"}
    assert rows_in(tmp_path / "out") == [{"n": 1}]
    assert counted == {
        "rows_read": 2,
        "rows_rejected": 1,
        "rows_dropped": 0,
        "rows_written": 1,
        "bytes_written": 30,
    }


def test_building_a_pipeline_logs_no_warning(tmp_path, caplog):
    _ = (
        pipeline()
        | ReadRows(write_csv(tmp_path / "t.csv", numbered(1)))
        | ToExamples()
        | WriteDataset(tmp_path / "o")
    )
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("elements", "transform", "advice"),
    [
        ([{"a": 1}], WriteDataset, "Put ToTable"),
        ([b""], WriteDataset, "pass on its ExampleBatch elements"),
        ([b""], lambda _: ToExamples(), "turn each into a dict"),
        ([7], lambda _: ToTable(), "Beam rows, NamedTuples or Arrow batches, but got a int"),
        ([{"a": 1}], lambda _: Apply(), "Put ReadTable or ToTable before it"),
    ],
)
def test_each_transform_says_what_it_takes(tmp_path, elements, transform, advice):
    with pytest.raises(Exception, match=advice), pipeline() as p:
        _ = p | beam.Create(elements) | transform(tmp_path / "out")


class Point(NamedTuple):
    x: int
    y: int


class Visit(NamedTuple):
    id: int
    at: Timestamp
    place: Point


def test_beam_rows_named_tuples_and_timestamps(tmp_path):
    at, place = Timestamp(micros=1_700_000_000_000_001), beam.Row(x=1, y=2)
    elements = [
        Visit(0, at, Point(1, 2)),
        beam.Row(id=1, at=at, place=place),
        {"id": 2, "at": at, "place": place},
    ]
    with pipeline() as p:
        _ = p | beam.Impulse() | beam.FlatMap(lambda _: elements) | ToTable() | WriteDataset(tmp_path)
    expected = [{"id": i, "at": at.micros, "place/x": 1, "place/y": 2} for i in range(3)]
    assert as_multiset(rows_in(tmp_path)) == as_multiset(expected)
    assert manifest_in(tmp_path)["schema"]["features"]["at"] == "timestamp"


def test_declared_types_survive_the_elements(tmp_path):
    (tmp_path / "t.csv").write_text('x,grade,pair\n0.1,1,"[1, 2]"\n16777217,0,"[3, 4]"\n')
    features = {
        "x": "float64",
        "grade": {"type": "label", "names": ["1", "0"]},
        "pair": {"type": "int64", "shape": [2]},
    }
    with pipeline() as p:
        batches = p | ReadRows(tmp_path / "t.csv", schema={"features": features})
        _ = batches | beam.Map(lambda batch: batch.slice(0)) | ToExamples() | WriteDataset(tmp_path / "out")
    assert manifest_in(tmp_path / "out")["schema"]["features"] == features
    assert sorted((row["x"], row["grade"]) for row in rows_in(tmp_path / "out")) == [(0.1, 0), (16777217, 1)]


@pytest.mark.parametrize("transform", [ToTable, ToExamples, lambda: WriteDataset("never")])
def test_windowed_input_is_refused(transform):
    windowed = pipeline() | beam.Create([{"a": 1}]) | beam.WindowInto(beam.window.FixedWindows(60))
    with pytest.raises(shardwright.UsageError, match="windowed or unbounded"):
        _ = windowed | transform()


def test_with_a_complete_schema_examples_stay_in_their_windows():
    with pipeline() as p:
        rows = p | beam.Create([0, 1, 70]) | beam.Map(lambda n: beam.window.TimestampedValue({"a": n}, n))
        batches = (
            rows | beam.WindowInto(beam.window.FixedWindows(60)) | ToExamples({"features": {"a": "int64"}})
        )
        assert_that(batches | beam.Map(len) | beam.CombineGlobally(sum).without_defaults(), equal_to([2, 1]))


def test_a_local_pipeline_passes_only_addresses_through_the_runner(tmp_path, monkeypatch):
    for name in ("Piece", "CarriedBlock"):
        kind = getattr(held if name == "Piece" else blocks, name)
        monkeypatch.setattr(
            kind,
            "__getstate__",
            lambda self: sizes.append(len(pickle.dumps(vars(self)))) or vars(self),
            raising=False,
        )
    sizes = []
    rows = [{"text": os.urandom(500).hex()} for _ in range(200)]
    with pipeline() as p:
        _ = p | beam.Create(rows) | ToExamples() | WriteDataset(tmp_path)
    assert len(rows_in(tmp_path)) == 200 and 0 < max(sizes) < 2000


def test_transforms_describe_themselves_and_their_elements(tmp_path):
    read, write = ReadTable(write_csv(tmp_path / "t.csv", numbered(1))), WriteDataset(tmp_path / "o", seed=3)
    shown = {item.key: item.value for each in (read, write) for item in DisplayData.create_from(each).items}
    assert shown == {"inputs": f"{tmp_path}/t.csv", "output": f"{tmp_path}/o", "seed": "3"}
    table = pipeline() | read
    batches = table | ToArrow()
    made = [batches, batches | ToExamples(), table | write]
    assert [each.element_type for each in made] == [pa.RecordBatch, ExampleBatch, str]
