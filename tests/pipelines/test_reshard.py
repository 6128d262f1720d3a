"""A dataset as the input of another."""

import json

import numpy as np
import pytest

import shardwright
from shardwright import DataError, DatasetError
from shardwright.pipelines import adopt, convert
from shardwright.sources import model
from tests.support.datasets import flip_bit, numbered, write_dataset
from tests.support.examples import encoded, pixels, write_parquet, write_text
from tests.support.jobs import manifest_in
from tests.support.listing import files_of
from tests.support.tfrecords import TYPED_SCHEMA, example, typed_table, write_records


@pytest.fixture(scope="module")
def typed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("typed")
    table = write_parquet(folder, typed_table(200))
    convert(
        table, folder / "out", schema=TYPED_SCHEMA, split="val=1,none=0.00001,train=3", compression="gzip"
    )
    return folder / "out"


def contents(folder):
    dataset = shardwright.load(folder)
    return {
        name: sorted(dataset.records(name)) for name, split in dataset.splits.items() if split.num_examples
    }


def test_resharding_keeps_records_splits_and_types(typed, tmp_path, monkeypatch):
    monkeypatch.setattr(model, "CHUNK_BYTES", 5000)
    summary = convert(typed, tmp_path, shards=7)
    assert summary.splits["train"]["shards"] == 7
    assert contents(tmp_path) == contents(typed)
    assert list(shardwright.load(tmp_path).splits) == ["val", "none", "train"]
    assert manifest_in(tmp_path)["schema"] == manifest_in(typed)["schema"]
    assert convert(typed, tmp_path, shards=7).status == "up to date"


def test_steps_see_the_types_and_a_limit_is_for_each_split(typed, tmp_path):
    convert(typed, tmp_path, limit=20, where="flag AND day > DATE '1970-01-01'", shuffle=False)
    for split in ("val", "train"):
        first = shardwright.load(typed).to_arrow(f"{split}[:20]").to_pylist()
        expected = [row for row in first if row["flag"] and row["day"] and str(row["day"]) > "1970-01-01"]
        assert shardwright.load(tmp_path).to_arrow(split).to_pylist() == expected != []


def test_images_boxes_weights_and_json_stay_what_they_are(tmp_path):
    (tmp_path / "a.png").write_bytes(encoded(pixels(3)))
    row = {"file": "a.png", "boxes": [[1, 1, 4, 5]], "w": "a:0.5|b:2", "doc": {"a": ["b"]}, "docs": [1, "x"]}
    features = {
        "image": {"type": "image", "column": "file", "boxes": {"pixels": "normalize"}},
        "raw": {"type": "file", "column": "file"},
        "w": {"names": ["b", "a"], "separator": "|", "weight_separator": ":"},
        "doc": "json",
        "docs": {"type": "json", "shape": [-1]},
    }
    first, second = tmp_path / "first", tmp_path / "second"
    convert(write_text(tmp_path, f"{json.dumps(row)}\n{{}}\n"), first, schema={"features": features})
    (tmp_path / "a.png").unlink()
    assert convert(first, second).notices == []
    assert contents(second) == contents(first)
    assert shardwright.load(second).schema == shardwright.load(first).schema
    assert (second / "features.json").read_text() == (first / "features.json").read_text()
    table = shardwright.load(second).to_arrow(columns=["w", "image/width"]).drop_null()
    assert table.to_pylist() == [{"w/key": ["a", "b"], "w/value": [0.5, 2], "image/width": 8}]


def test_splits_are_assigned_anew_on_request(typed, tmp_path):
    summary = convert(typed, tmp_path, split="a=1,b=1", split_salt="new")
    assert "The input's own splits, val, train, are mixed and assigned anew" in summary.notices[0]
    assert list(contents(tmp_path)) == ["a", "b"]
    assert sorted(shardwright.load(tmp_path).records()) == sorted(shardwright.load(typed).records())


def test_the_ways_to_name_datasets(tmp_path):
    def listed(pattern, output=None):
        files = files_of(f"{tmp_path}/{pattern}", output=output)
        return [(file.url.removeprefix(f"{tmp_path}/").partition("/data")[0], file.split) for file in files]

    for day in ("days/1", "days/2"):
        write_dataset(tmp_path / day, {"test": numbered(2)})
    assert listed("days/*") == [("days/1", "test"), ("days/2", "test")]
    assert listed("days/*", f"{tmp_path}/days/2") == [("days/1", "test")]
    assert listed("days/1/*") == [("days/1", "test")]
    with pytest.raises(DataError, match="both the input and the output"):
        listed("days/1", f"{tmp_path}/days/1")
    write_records(tmp_path / "tfds/1.0.0/x-test.tfrecord-00000-of-00001", [example(a=1)])
    write_text(tmp_path, "{}", "tfds/1.0.0/dataset_info.json")
    with pytest.raises(DataError, match=r"but those of the dataset .*/tfds/1.0.0. Name that"):
        listed("tfds")
    write_text(tmp_path, "a\n1\n", "days/a.csv")
    assert listed("days/*") == listed("days") == [("days/a.csv", None)]


def test_a_dataset_that_tfds_built(tfds, tmp_path):
    features = tfds.features
    described = {
        "label": features.ClassLabel(names=["even", "odd"]),
        "flag": np.bool_,
        "text": features.Text(),
        "image": features.Image(shape=(1, 1, 3)),
        "exact": features.Tensor(shape=(), dtype=np.float64, encoding="bytes"),
        "ragged": features.Sequence(features.Sequence(np.int64)),
    }

    class Numbers(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(builder=self, features=features.FeaturesDict(described))

        def _split_generators(self, manager):
            return {"train": self._generate_examples([0, 1] * 10), "test": self._generate_examples([-1] * 3)}

        def _generate_examples(self, labels):
            for i, label in enumerate(labels):
                image = np.zeros((1, 1, 3), np.uint8)
                values = (label, i == 1, f"é{i}", image, np.array(i / 10), [[i], [], [1, 2]])
                yield i, dict(zip(described, values, strict=True))

    builder = Numbers(data_dir=tmp_path / "tfds")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    notices = "\n".join(convert(builder.data_dir, tmp_path / "out", shards=2).notices)
    assert "'label' is -1 in some records" in notices
    dataset = shardwright.load(tmp_path / "out")
    assert list(dataset.splits) == ["train", "test"]
    row = dataset.to_arrow("train").sort_by("exact").to_pylist()[1]
    assert row.pop("image").startswith(b"\x89PNG")
    assert row == {"label": "odd", "flag": True, "text": "é1", "exact": 0.1, "ragged": [[1], [], [1, 2]]}
    assert dataset.to_arrow("test")["label"].null_count == 3
    assert dataset.schema == shardwright.load(builder.data_dir).schema


def test_a_tfds_folder_with_no_features_is_inferred(tmp_path):
    write_records(tmp_path / "in" / "x-test.tfrecord-00000-of-00001", [example(a=1)])
    info = {"name": "x", "splits": [{"name": "test", "shardLengths": ["1"]}]}
    write_text(tmp_path / "in", json.dumps(info), "dataset_info.json")
    assert "inferred from its records" in convert(tmp_path / "in", tmp_path / "out").notices[0]
    assert contents(tmp_path / "out") == {"test": [example(a=1)]}
    write_text(tmp_path / "in", "{", "features.json")
    with pytest.raises(DataError, match=r"not known, since its features\.json is not understood"):
        convert(tmp_path / "in", tmp_path / "again")


def test_adopted_gzip_is_converted_as_its_error_advises(tmp_path):
    payloads = sorted(example(id=i) for i in range(100))
    adopt(f"test={write_records(tmp_path / 'in', payloads, zipped=True)}", tmp_path / "adopted")
    convert(tmp_path / "adopted", tmp_path / "out", compression="gzip")
    assert sorted(shardwright.load(tmp_path / "out").source("test", form="records")) == payloads


def test_a_damaged_dataset_is_not_converted(tmp_path):
    folder = write_dataset(tmp_path / "in", {"train": numbered(5, 5)})
    first, second = sorted(folder.glob("data-*"))
    flip_bit(second, 14)
    with pytest.raises(DatasetError, match=f"record 0 of {second}"):
        convert(folder, tmp_path / "out")
    first.unlink()
    with pytest.raises(DataError, match=f"{first} belongs to the dataset"):
        convert(folder, tmp_path / "out")
    assert not (tmp_path / "out").exists()
