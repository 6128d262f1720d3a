"""TFDS features whose stored values are not their own. TFDS itself writes them."""

import json

import numpy as np
import pytest

import shardwright
from shardwright import DataError, DatasetError
from tests.support.formats import read


@pytest.fixture
def written(tf, tfds, tmp_path):
    def write(feature, value, **others):
        features = tfds.features.FeaturesDict(
            {"id": np.int64, "x": feature} | {k: f for k, (f, _) in others.items()}
        )
        features.save_config(tmp_path)
        row = {"id": 1, "x": value} | {key: given for key, (_, given) in others.items()}
        with tf.io.TFRecordWriter(str(tmp_path / "d-train.tfrecord-00000-of-00001")) as writer:
            writer.write(features.serialize_example(row))
        info = {"name": "d", "splits": [{"name": "train", "shardLengths": ["1"]}]}
        (tmp_path / "dataset_info.json").write_text(json.dumps(info))
        return tmp_path

    return write


@pytest.mark.parametrize("encoding", ["zlib", "bytes"])
def test_an_encoded_tensor_is_refused_unless_it_is_dropped(tfds, written, encoding):
    tensor = tfds.features.Tensor(shape=(2,), dtype=np.int32, encoding=encoding)
    folder, words = written(tensor, np.array([1, 2], np.int32)), f"'x' has the type {encoding}-encoded int32"
    for reading in (read, lambda folder: shardwright.load(folder).to_arrow()):
        with pytest.raises(DataError, match=words):
            reading(folder)
    assert read(folder, schema={"drop": ["x"], "infer_others": True}).column("id") == [[1]]
    box = tfds.features.BBoxFeature(), tfds.features.BBox(0.0, 0.0, 1.0, 1.0)
    with pytest.raises(DataError, match=words):
        read(written(tensor, np.array([1, 2], np.int32), box=box))


def test_a_uint64_never_turns_negative(written):
    assert read(written(np.uint64, 2**63 - 1)).column("x") == [[2**63 - 1]]


def test_a_uint64_beyond_int64_is_refused(written):
    with pytest.raises(DatasetError, match=f"'x' holds the uint64 {2**63}"):
        read(written(np.uint64, np.uint64(2**63)))


def test_labels_in_nested_sequences_keep_their_names(tfds, written):
    label, sequence = tfds.features.ClassLabel(names=["cat", "dog"]), tfds.features.Sequence
    folder = written(sequence(sequence({"y": label})), [[{"y": "dog"}], [{"y": "cat"}, {"y": "dog"}]])
    assert shardwright.load(folder).to_arrow()["x/y"].to_pylist() == [[["dog"], ["cat", "dog"]]]
    assert dict(read(folder).types)["x/y"]["names"] == ["cat", "dog"]


def test_a_feature_of_an_unknown_kind_is_refused_unless_the_shards_are_named(tfds, written):
    folder = written(tfds.features.BBoxFeature(), tfds.features.BBox(0.0, 0.0, 1.0, 1.0))
    with pytest.raises(DataError, match=r"'x' is a .*BBoxFeature.*SPLIT=GLOB"):
        shardwright.convert(folder, folder.with_suffix(".out"))
    shardwright.convert(f"train={folder}/*.tfrecord-*", folder.with_suffix(".out"))
    assert shardwright.load(folder.with_suffix(".out")).to_arrow()["x"].to_pylist() == [[0, 0, 1, 1]]
