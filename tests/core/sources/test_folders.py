"""Folders as people have them: with splits, side files, stale parts and parts that are missing."""

import json
import os
import shlex
import shutil

import pyarrow as pa
import pytest
from pyarrow import orc

import shardwright
from shardwright import DataError, UsageError
from shardwright.pipelines import adopt, backfill
from tests.support.listing import files_of


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def listed(names, given="d", **scope):
    """Each file's split, by its path below the folder."""
    for name in names.split():
        os.makedirs(os.path.dirname(f"d/{name}"), exist_ok=True)
        with open(f"d/{name}", "w") as file:
            file.write("a\n1\n")
    files = files_of(*given.split(), **scope)
    return {os.path.relpath(file.url, "d"): file.split for file in files}


def values(folder, split):
    return sorted(row["u"] for row in shardwright.load(folder).rows(split))


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        ("train.csv test.csv validation.jsonl", "train test validation"),
        ("data/train-00000-of-00001-9f3a.parquet data/test-00000-of-00001-c01d.parquet", "train test"),
        ("train/a.csv train/k=1/b.csv test/c.csv", "train train test"),
        ("ab_test_train.csv ab_test_test.csv.gz", "train test"),
        ("irisTraining.csv irisTest.csv", "train test"),
        ("train_1.tsv train_2.tsv dev.tsv", "train train dev"),
        ("split=train/a.csv split=test/a.csv", "train test"),
        ("KDDTrain+.csv KDDTest+.csv", "train test"),
        ("fraudtrain.csv fraudtest.csv", "train test"),
        ("KDDTRAIN.csv KDDTEST.csv", "train test"),
        ("trn.csv tst.csv", "train test"),
        ("mnist_train.csv mnist_t10k.csv", "train test"),
    ],
)
def test_names_that_differ_by_a_splits_word_keep_their_splits(names, splits):
    assert listed(names) == dict(zip(names.split(), splits.split(), strict=True))
    assert set(listed(names, "d/**/*.*").values()) == {None}


@pytest.mark.parametrize(
    "names",
    [
        "ab_test.csv",
        "env=test/a",
        "ab_test.csv users.csv",
        "latest.csv contest.csv",
        "latest.csv strain.csv",
        "env=dev/a env=test/a",
    ],
)
def test_a_word_alone_is_no_split(names):
    assert listed(names) == dict.fromkeys(names.split())


@pytest.mark.parametrize(
    "names",
    [
        "train.csv test.csv sample_submission.csv",
        "X_train.csv y_train.csv X_test.csv y_test.csv",
        "data.csv data_test.csv",
        "test/a.csv more/a.csv",
        "train_fold1.csv test_fold1.csv train_fold2.csv test_fold2.csv",
    ],
)
def test_splits_beside_another_table_stop_the_job(names):
    with pytest.raises(UsageError, match="SPLIT=INPUT"):
        listed(names)


@pytest.mark.parametrize(
    "names",
    ["test.csv", "test/a.csv test/b.csv", "split=test/a.csv", "data/test-0-of-2.csv data/test-1-of-2.csv"],
)
def test_a_folder_of_only_test_rows_keeps_that_split(names):
    assert set(listed(names).values()) == {"test"}
    assert set(listed(names, "d/**/*.csv").values()) == {None}
    assert set(listed(names, "train=d").values()) == {"train"}


@pytest.mark.parametrize("names", ["train/a.csv test/a.csv", "train/train.csv test/test.csv"])
def test_folders_that_are_named_side_by_side_keep_their_splits(names):
    assert list(listed(names, "d/train d/test").values()) == ["train", "test"]
    assert set(listed(names, " ".join(f"d/{name}" for name in names.split())).values()) == {None}
    with pytest.raises(UsageError, match="SPLIT=INPUT"):
        listed(names, "d/train d/test", assigns_splits=True)


@pytest.mark.parametrize("names", ["1/test.csv 2/train.csv", "1/iris_test.csv 2/iris_train.csv"])
def test_days_with_one_split_each_are_not_mixed(names):
    with pytest.raises(UsageError, match="SPLIT=INPUT"):
        listed(names, "d/1 d/2")


@pytest.mark.parametrize("late", ["test.csv", "train.csv", "all.csv"])
def test_a_day_that_lacks_a_split_of_the_first_is_not_ready(late):
    listed(f"1/train.csv 1/test.csv 2/{late}", "d/1")
    days = backfill("d/{SPAN}", "out/{SPAN}", span="1..2")
    assert [day.status for day in days] == ["written", "not ready"]
    assert shardwright.convert("test=d/{SPAN}", "out/{SPAN}", span="2").splits.keys() == {"test"}


def test_the_hint_for_splits_leaves_no_file_out():
    with pytest.raises(UsageError) as refusal:
        listed("en/train.csv en/test.csv de/train.csv de/test.csv")
    hint = str(refusal.value).partition("such as ")[2].partition(". To mix")[0]
    splits = listed("", " ".join(shlex.split(hint)))
    assert splits == {f"{place}/{split}.csv": split for place in ("en", "de") for split in ("train", "test")}
    with pytest.raises(UsageError, match="such as test=GLOB train=GLOB"):
        listed(" ".join(f"en/train-{n}.csv" for n in range(20)))


def test_a_job_that_assigns_splits_does_not_mix_a_folders():
    assert not any(listed("split=train/a.csv split=test/a.csv", assigns_splits=True).values())
    shutil.rmtree("d")
    with pytest.raises(UsageError, match="SPLIT=INPUT"):
        listed("train.csv test.csv", assigns_splits=True)


@pytest.mark.parametrize("given", ["d", "d/*", "d/**/*.csv*"])
@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("p-00000-of-00003.csv p-00002-of-00003.csv", "p-00001-of-00003.csv is missing"),
        ("p_1_of_3.csv p_3_of_3.csv", "p_2_of_3.csv is missing"),
        ("p-0-of-1.csv p-0-of-2.csv p-1-of-2.csv", "p-0-of-1.csv and .* different sets"),
        ("p-0-of-1-9f3a.csv p-0-of-1-c01d.csv", "different sets"),
        ("part-0.csv _temporary/0/task/part-1.csv", "part-1.csv is a part that a job has not committed"),
        ("a.csv a.csv.gz", "a.csv.gz looks like a copy"),
    ],
)
def test_a_folder_that_is_not_whole_stops_the_job(names, words, given):
    with pytest.raises(DataError, match=words):
        listed(names, given)


def test_some_parts_can_be_picked():
    assert len(listed("p-0-of-3.csv p-1-of-3.csv", "d/p-[01]-of-3.csv")) == 2
    assert len(listed("", "d/p-0-of-3.csv")) == 1


def test_numbers_in_names_are_in_order():
    assert list(listed("part.10 part.2 9/a 10/a")) == ["9/a", "10/a", "part.2", "part.10"]


@pytest.mark.parametrize("given", ["d", "d/*"])
def test_side_files_are_no_rows_unless_they_are_all_there_is(given):
    assert list(listed("manifest.json", given)) == ["manifest.json"]
    beside = "a.csv.metadata manifest a.avsc schema.json README.md a.csv-metadata.json"
    beside += " a.csv.dvc a.csv:Zone.Identifier"
    assert list(listed(f"a.csv {beside}", given)) == ["a.csv"]


def test_the_folder_of_load_dataset_keeps_its_splits():
    listed("cache-be9369d1a22465a8.arrow json-train.arrow json-test.arrow")
    with open("d/dataset_info.json", "w") as file:
        json.dump({"splits": {"train": {}, "test": {}}}, file)
    assert listed("") == {"json-test.arrow": "test", "json-train.arrow": "train"}


def test_empty_parts_have_no_rows():
    os.mkdir("d")
    orc.write_table(pa.table({"u": [1, 2]}), "d/part-0.orc")
    for name in ("d/part-1.orc", "d/part-2.avro"):
        open(name, "w").close()
    shardwright.convert("d", "out")
    assert values("out", "train") == [1, 2]


def test_our_own_shards_keep_their_splits_and_types_however_they_are_named():
    table = pa.table({"u": range(50), "even": [n % 2 == 0 for n in range(50)]})
    shardwright.convert(table, "first", split="train=8,test=2")
    shardwright.convert("first/*.tfrecord*", "again")
    assert shardwright.load("again").schema == shardwright.load("first").schema
    assert values("again", "test") == values("first", "test") != []
    shardwright.convert(table, "tfx", split="train=8,test=2", layout="tfx")
    shardwright.convert("tfx/Split-test", "part")
    assert shardwright.load("part").schema == shardwright.load("first").schema
    assert values("part", "test") == values("first", "test")

    os.mkdir("loose")
    for split in ("train", "test"):
        (shard,) = shardwright.load("first").splits[split].filepaths
        assert files_of(str(shard))[0].split == split
        shutil.copy(shard, f"loose/{split}-0")
    adopt("loose", "adopted")
    assert values("adopted", "test") == values("first", "test")
    os.remove("loose/train-0")
    assert adopt("loose", "alone").splits.keys() == {"test"}
