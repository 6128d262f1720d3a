import apache_beam as beam
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to

import shardwright
from shardwright import UsageError
from shardwright.transforms import ReadDataset, elements
from tests.support.datasets import ID, encode, numbered, write_dataset


def test_each_form_holds_the_records_of_the_expression(tmp_path, monkeypatch):
    monkeypatch.setattr(elements, "_TASK_RECORDS", 3)
    write_dataset(tmp_path, {"train": numbered(5, 0, 5), "test": numbered(1, start=50)}, compression="gzip")
    split, expected = "train[10%:]+test", [{"id": i} for i in (*range(1, 10), 50)]
    with beam.Pipeline(FnApiRunner()) as pipeline:
        rows = pipeline | "rows" >> ReadDataset(tmp_path, split)
        records = pipeline | "records" >> ReadDataset(shardwright.load(tmp_path), split, form="records")
        batches = pipeline | "arrow" >> ReadDataset(tmp_path, split, form="arrow", columns=["id"])
        assert_that(rows, equal_to(expected), "check rows")
        assert_that(records, equal_to([encode(row, ID) for row in expected]), "check records")
        assert_that(
            batches | beam.FlatMap(lambda batch: batch.to_pylist()), equal_to(expected), "check arrow"
        )
        assert_that(pipeline | "none" >> ReadDataset(tmp_path, "train[:0]"), equal_to([]), "check none")


def test_mistakes_show_before_the_job_runs(tmp_path):
    write_dataset(tmp_path, {"train": numbered(1)})
    for options in ({"split": "test"}, {"columns": ["di"]}, {"form": "dicts"}):
        with pytest.raises(UsageError):
            beam.Pipeline(FnApiRunner()) | ReadDataset(tmp_path, **options)
