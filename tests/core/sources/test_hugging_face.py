"""Datasets that Hugging Face's own library holds in memory, or has saved."""

import datasets
import pytest
from datasets import ClassLabel, Dataset, DatasetDict, Features, List, Value

from shardwright import DataError, UsageError
from tests.support.formats import read

PETS = {"type": "label", "names": ["dog", "cat"]}
DIGITS = ["2", "0", "1"]  # As numbers, their indices could be taken for their names.


@pytest.fixture(scope="module")
def pets():
    datasets.disable_progress_bars()
    features = {
        "id": Value("int64"),
        "pet": ClassLabel(names=PETS["names"]),
        "seen": {"digits": List(ClassLabel(names=DIGITS))},
    }
    rows = [{"id": n, "pet": n % 3 - 1, "seen": {"digits": [0, 1, 2][: n % 4]}} for n in range(30)]
    return Dataset.from_list(rows, Features(features))


@pytest.fixture
def saved(pets, tmp_path):
    DatasetDict(train=pets, test=pets.select([4])).save_to_disk(tmp_path / "d", num_shards={"train": 3})
    return tmp_path / "d"


def test_class_labels_become_labels(pets, saved):
    found = read(pets)
    assert dict(found.types) == {
        "id": "int64",
        "pet": PETS,
        "seen/digits": {"type": "label", "shape": [-1], "names": DIGITS},
    }
    assert [each or None for each in found.column("pet")[:3]] == [None, [0], [1]]
    assert found.column("seen/digits")[3] == [0, 1, 2]
    assert found.notices == ["The class index -1 was read as missing in column 'pet'."]
    for same in (
        read(saved / "train", 50),
        read(pets.to_iterable_dataset()),
        read(pets.with_format("numpy")),
    ):
        assert (same.types, same.payloads) == (found.types, found.payloads)


def test_the_users_schema_comes_first(pets):
    def as_declared(feature):
        return read(pets.select([1, 2]), schema={"features": {"pet": feature}}).column("pet")

    assert as_declared("int64") == [[0], [1]]
    assert as_declared("string") == [[b"dog"], [b"cat"]]
    assert as_declared({"type": "label", "names": ["cat", "bird", "dog"]}) == [[2], [0]]


def test_classes_that_no_label_can_have_stay_numbers():
    found = read(Dataset.from_dict({"c": [1]}, Features(c=ClassLabel(names=["a", " b"]))))
    assert found.types == [("c", "int64")] and "is not used" in found.notices[0]


def test_a_choice_of_rows_and_a_transform_hold(pets):
    shuffled = pets.shuffle(seed=1).filter(lambda row: row["id"] % 2)
    assert read(shuffled).column("id") == [[id] for id in shuffled["id"]]
    doubled = pets.with_transform(lambda batch: {"id": [2 * id for id in batch["id"]]})
    assert read(doubled).column("id") == [[2 * id] for id in range(30)]


def test_splits_are_kept_and_caches_are_not_read(pets, saved):
    datasets.load_from_disk(saved).map(lambda row: {"id": -1})
    assert list(saved.glob("train/cache-*.arrow"))
    for given in (saved, DatasetDict(test=pets.select([4]), train=pets)):
        found = read(given)
        assert [split for split, _ in found.places] == ["test"] + ["train"] * 30
        assert found.column("id") == [[4], *([id] for id in range(30))]
    assert len(read(f"{saved}/train/*").payloads) == 30


def test_splits_are_never_mixed(saved, tmp_path):
    (tmp_path / "t.csv").write_text("id\n1\n")
    with pytest.raises(UsageError, match="which train= would mix"):
        read({"train": saved})
    with pytest.raises(UsageError, match="splits of its own: test, train"):
        read(saved, split="a=1,b=1")
    with pytest.raises(UsageError, match=r"t\.csv has none"):
        read([saved, tmp_path / "t.csv"])


def test_a_single_split_may_be_split_anew(pets, tmp_path):
    DatasetDict(train=pets).save_to_disk(tmp_path / "d")
    assert {file.split for file in read(tmp_path / "d", split="a=1,b=1").files} == {None}


def test_a_damaged_folder_is_refused(saved):
    shard = saved / "train/data-00001-of-00003.arrow"
    shard.write_bytes(shard.read_bytes()[:-8])
    with pytest.raises(DataError, match=r"00001-of-00003\.arrow is damaged.*cut short"):
        read(saved)
    shard.unlink()
    with pytest.raises(DataError, match=r"00001-of-00003\.arrow is part of .* missing"):
        read(saved)
    (saved / "train/state.json").write_text('{"_data_files": [], "_indices_data_files": [{}]}')
    with pytest.raises(DataError, match="keeps a choice of its rows"):
        read(saved)
    (saved / "train/state.json").write_text("{")
    with pytest.raises(DataError, match=r"state\.json is damaged"):
        read(saved)
