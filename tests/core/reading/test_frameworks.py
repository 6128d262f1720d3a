"""Real TFDS, tf.data and Grain as the judges. PyTorch has its own test among the integration tests."""

import json
import struct
from importlib import import_module
from itertools import chain

import numpy as np
import pytest

import shardwright
from shardwright import DatasetError, ReadInstruction, even_splits
from shardwright.dataset.folder import load_folder
from shardwright.reading.verify import verify_folder
from tests.support.click_log import assert_is_click_log, write_click_log
from tests.support.datasets import EVERY_KIND, every_kind_row, ids, numbered, write_dataset
from tests.support.training import lists


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clicks")
    return write_click_log(folder), shardwright.load(folder)


@pytest.fixture(scope="module")
def built_by_tfds(tfds, tmp_path_factory):
    features = tfds.features

    class Numbers(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            described = {
                "id": np.int64,
                "text": features.Text(),
                "label": features.ClassLabel(names=["even", "odd"]),
                "image": features.Image(shape=(1, 1, 3)),
                "exact": features.Tensor(shape=(), dtype=np.float64, encoding="bytes"),
                "grid": features.Tensor(shape=(2, 2), dtype=np.float32),
                "boxes": features.Sequence({"x": np.int32}),
                "ragged": features.Sequence(features.Sequence(np.int64)),
            }
            return tfds.core.DatasetInfo(
                builder=self, features=features.FeaturesDict(described), disable_shuffling=True
            )

        def _split_generators(self, manager):
            return {"train": self._generate_examples(0, 205), "test": self._generate_examples(205, 212)}

        def _generate_examples(self, start, stop):
            for i in range(start, stop):
                yield (
                    i,
                    {
                        "id": i,
                        "text": f"é{i}",
                        "label": i % 2,
                        "image": np.zeros((1, 1, 3), np.uint8),
                        "exact": np.array(i / 10),
                        "grid": np.full((2, 2), i, np.float32),
                        "boxes": {"x": [i] * (i % 3)},
                        "ragged": [[i], [], [1, 2]],
                    },
                )

    builder = Numbers(data_dir=tmp_path_factory.mktemp("tfds"))
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(num_shards=3, try_download_gcs=False)
    )
    return builder


def test_the_same_records_as_tfds(tfds, built_by_tfds):
    dataset = shardwright.load(built_by_tfds.data_dir)
    percents = {"from_": 10, "to": -3, "unit": "%", "rounding": "pct1_dropremainder"}
    pairs = [
        *(
            (text, text)
            for text in ("all", "train[:90%]+test", "train[-33.3%:]", "train[60:75]+train[-1shard]")
        ),
        (ReadInstruction("train", **percents), tfds.core.ReadInstruction("train", **percents)),
        (even_splits("train[5:]+test", 3)[1], tfds.even_splits("train[5:]+test", 3)[1]),
    ]
    only_ids = tfds.decode.PartialDecoding({"id": True})
    for ours, theirs in pairs:
        expected = ids(built_by_tfds.as_dataset(split=theirs, decoders=only_ids).as_numpy_iterator())
        assert ids(dataset.rows(ours)) == ids(dataset.source(ours)) == expected


def test_the_features_of_a_tfds_folder(built_by_tfds):
    dataset = shardwright.load(built_by_tfds.data_dir)
    row = next(dataset.rows("train[101:]"))
    assert row.pop("image").startswith(b"\x89PNG")
    assert row == {
        "id": 101,
        "text": "é101",
        "label": 1,
        "exact": 10.1,
        "grid": [101.0] * 4,
        "boxes/x": [101, 101],
        "ragged/ragged_flat_values": [101, 1, 2],
        "ragged/ragged_row_lengths_0": [1, 0, 2],
    }
    assert [field.names for field in dataset.fields if field.names] == [("even", "odd")]
    assert sorted(ids(dataset.training_batches("test", batch_size=1))) == [[i] for i in range(205, 212)]
    assert verify_folder(load_folder(str(built_by_tfds.data_dir))) == []


def test_dataset_info_alone_gives_instructions(tmp_path):
    def load(**split):
        info = {"name": "d", "splits": [{"name": "train", "shardLengths": ["5", "0", 5], **split}]}
        (tmp_path / "dataset_info.json").write_text(json.dumps(info))
        return shardwright.load(tmp_path)

    assert [(p.filename, p.take) for p in load().splits["train[:90%]"].file_instructions] == [
        (f"{tmp_path}/d-train.tfrecord-00000-of-00003", 5),
        (f"{tmp_path}/d-train.tfrecord-00002-of-00003", 4),
    ]
    assert (
        load(filepathTemplate="{SPLIT}/{SHARD_INDEX}").splits["train"].filepaths[2]
        == f"{tmp_path}/train/00002"
    )
    with pytest.raises(DatasetError, match=r"no features\.json"):
        load().rows()
    for wrong in ({"filepathTemplate": "../{SHARD_INDEX}"}, {"shardLengths": ["x"]}, {"name": "all"}):
        with pytest.raises(DatasetError, match=r"dataset_info\.json"):
            load(**wrong)


def test_feature_spec_parses_every_kind(tf, tmp_path):
    rows = [every_kind_row(i) for i in range(12)]
    dataset = shardwright.load(write_dataset(tmp_path, {"train": [rows[:5], rows[5:]]}, EVERY_KIND))
    serialized = dataset.tf_dataset("train[1:]")
    assert len(serialized) == 11
    parsed = tf.io.parse_example(next(iter(serialized.batch(11))), dataset.feature_spec())
    assert parsed["id"].numpy().tolist() == ids(rows[1:])
    for key, stored in [
        ("price", lambda value: [value]),
        ("city", lambda value: [value.encode()]),
        ("exact", lambda value: [struct.pack("<d", value)]),
        ("clicks", list),
        ("point", list),
    ]:
        expected = [[] if row[key] is None else stored(row[key]) for row in rows[1:]]
        assert tf.RaggedTensor.from_sparse(parsed[key]).to_list() == expected
    for pad in (False, True, 3):
        (batch,) = dataset.tf_dataset(batch_size=20, pad=pad).as_numpy_iterator()
        (ours,) = dataset.numpy_batches(pad=pad)
        assert batch.keys() == ours.keys()
        assert all(batch[key].tolist() == ours[key].tolist() for key in ours if key not in ("city", "tags"))


def test_tf_data_gives_batches_of_the_click_log(tf, clicks):
    table, dataset = clicks
    batches = dataset.tf_dataset("train", batch_size=64, hash_buckets={"C1": 100})
    assert len(batches) == 5
    assert_is_click_log(list(batches.as_numpy_iterator()), table, hashed=["C1"])


def test_tf_data_shuffles_anew_for_each_pass(tf, tmp_path):
    dataset = shardwright.load(
        write_dataset(tmp_path, {"train": [[every_kind_row(i) for i in range(40)]]}, EVERY_KIND)
    )
    shuffled = dataset.training_batches("train", batch_size=16, columns=["id"]).for_tensorflow()
    passes = [[i for batch in shuffled.as_numpy_iterator() for i in batch["id"]] for _ in range(2)]
    ours = [i for batch in dataset.training_batches("train", batch_size=16, epochs=2) for i in batch["id"]]
    assert len(shuffled) == 3
    assert passes[0] != passes[1]
    assert passes[0] + passes[1] == ours
    endless = dataset.training_batches("train", batch_size=16, epochs=None).for_tensorflow()
    assert len(list(endless.take(7))) == 7


@pytest.mark.parametrize("size", [{"batch_size": 5}, {"global_batch_size": 10}], ids=str)
def test_a_strategy_does_not_divide_a_hosts_share_again(tf, tmp_path, size):
    dataset, seen = shardwright.load(write_dataset(tmp_path, {"train": numbered(100)})), []
    for host in range(2):
        share = dataset.training_batches("train", host=(host, 2), **size).for_tensorflow()
        # What MultiWorkerMirroredStrategy does to a dataset, on each worker.
        divided = import_module("tensorflow.python.distribute.input_ops").auto_shard_dataset(share, 2, host)
        seen += chain(*lists(divided.as_numpy_iterator()))
    assert sorted(seen) == list(range(100))


@pytest.mark.parametrize("size", ["batch_size", "global_batch_size"])
def test_tf_data_goes_on_from_a_loaded_state(tf, tmp_path, size):
    def start(epochs):
        return dataset.training_batches("train", epochs=epochs, **{size: 10})

    dataset = shardwright.load(write_dataset(tmp_path, {"train": numbered(40)}))
    whole, state = lists(start(4)), start(4).state_after(9)
    for epochs, first_pass in ((1, whole[9:12]), (4, whole[9:]), (None, whole[9:])):
        resumed = start(epochs)
        too_early = resumed.for_tensorflow()
        resumed.load_state_dict(state)
        passes = resumed.for_tensorflow()
        assert lists((passes if epochs else passes.take(7)).as_numpy_iterator()) == first_pass
        if epochs == 1:
            assert lists(passes.as_numpy_iterator()) == whole[12:]
    with pytest.raises(tf.errors.InvalidArgumentError, match="before for_torch"):
        next(iter(too_early))


def test_grain_gives_batches_of_the_click_log(clicks):
    import grain

    table, dataset = clicks
    batches = grain.MapDataset.source(dataset.source("train")).shuffle(seed=1).batch(64).to_iter_dataset()
    assert_is_click_log(list(batches), table)
