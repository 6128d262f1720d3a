"""TensorFlow Datasets itself reads every type and shape."""

import datetime as dt
import json
from collections import Counter

import numpy as np
import pytest

from shardwright.dataset.tfds import describe_features
from tests.support.examples import convert_files, encoded, pixels, write_parquet

# For each type: its settings, a value, and what TFDS should give for it.
TYPES = {
    "int64": ({}, -(2**63), -(2**63)),
    "float32": ({}, 0.5, 0.5),
    "float64": ({}, 0.1, 0.1),
    "bool": ({}, True, True),
    "string": ({}, "é", "é".encode()),
    "bytes": ({}, b"\xff", b"\xff"),
    "date": ({}, dt.date(1970, 1, 3), 2),
    "label": ({"names": ["cat", "é dog"]}, "é dog", 1),
}
SHAPES = {
    "scalar": ([], lambda x: x),
    "list": ([-1], lambda x: [x, x, x]),
    "empty": ([-1], lambda x: []),
    "fixed": ([2], lambda x: [x, x]),
    "ragged": ([-1, -1], lambda x: [[x, x], [], [x]]),
    "deep": ([-1, -1, 2], lambda x: [[[x, x]], []]),
}


def read_with_tfds(tf, tfds, folder, result):
    missing = Counter(
        f.key for record in result.records for f in result.schema.fields() if f.key not in record
    )
    for name, content in describe_features(result.schema, missing).items():
        (folder / name).write_bytes(content)
    splits = [{"name": "train", "shardLengths": [len(result.payloads)]}]
    (folder / "dataset_info.json").write_text(json.dumps({"name": "d", "version": "1.0.0", "splits": splits}))
    with tf.io.TFRecordWriter(str(folder / "d-train.tfrecord-00000-of-00001")) as writer:
        for payload in result.payloads:
            writer.write(payload)
    builder = tfds.builder_from_directory(folder)

    def plain(tensor):
        return (
            tensor.to_list()
            if isinstance(tensor, tf.RaggedTensor)
            else np.asarray(tensor.numpy(), object).tolist()
        )

    return builder.info.features, [
        {k: plain(v) for k, v in row.items()} for row in builder.as_dataset(split="train")
    ]


@pytest.mark.parametrize("gaps", [False, True])
def test_every_type_and_shape(tf, tfds, tmp_path, gaps):
    columns, schema, expected = {}, {}, {}
    for type, (settings, value, read) in TYPES.items():
        for kind, (shape, make) in SHAPES.items():
            name = f"{type}/{kind}"
            columns[name] = [make(value), None][: 1 + gaps]
            schema[name] = {"type": type, "shape": shape, **settings}
            expected[name] = [make(read)] if gaps and (not shape or type == "float64") else make(read)
    del expected["float64/ragged"], expected["float64/deep"]
    for kind, count, lengths in [("ragged", 3, [[2, 0, 1]]), ("deep", 2, [[1, 0], [2]])]:
        expected[f"float64/{kind}/ragged_flat_values"] = [[0.1] * count] if gaps else [0.1] * count
        expected |= {f"float64/{kind}/ragged_row_lengths_{level}": each for level, each in enumerate(lengths)}
    features, rows = read_with_tfds(
        tf, tfds, tmp_path, convert_files(write_parquet(tmp_path, columns), schema=schema)
    )
    assert rows == [expected, {key: [] for key in expected}][: 1 + gaps]
    assert features["bool/scalar"].np_dtype == np.bool_
    assert [features[f"label/{kind}"].names for kind in SHAPES] == [["cat", "é dog"]] * len(SHAPES)


@pytest.mark.parametrize("gaps", [False, True])
def test_two_prefixed_images_decode_to_their_pixels(tf, tfds, tmp_path, gaps):
    images = [
        encoded(pixels(n), format)
        for format in ("PNG", "JPEG", "BMP")
        for n in (1, 3, 4)
        if (format, n) != ("JPEG", 4)
    ]
    right = pixels(3, 2, 5)
    columns = {"a": images + [None] * gaps, "b": [encoded(right)] * (len(images) + gaps)}
    schema = {
        side: {"features": {"image": {"type": "image", "column": column}}}
        for side, column in [("left", "a"), ("right", "b")]
    }
    _, rows = read_with_tfds(
        tf, tfds, tmp_path, convert_files(write_parquet(tmp_path, columns), schema=schema)
    )
    decoded = [tf.io.decode_image(image).numpy().tolist() for image in images]
    assert decoded[:3] == [pixels(n).tolist() for n in (1, 3, 4)]
    assert [row["left/image/encoded"] for row in rows] == (
        [[each] for each in decoded] + [[]] if gaps else decoded
    )
    assert all(row["right/image/encoded"] == right.tolist() for row in rows)
