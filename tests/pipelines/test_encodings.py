"""An id keeps its meaning in whatever is made of its dataset, and a fit is applied only where it suits."""

import shutil
from pathlib import Path

import pyarrow as pa
import pytest
from tokenizers import Tokenizer, models

import shardwright
from shardwright import DataError, DatasetError, UsageError
from shardwright.launch.cli import run
from tests.support.jobs import ROOT, files_in, manifest_in

CITY = [{"vocabulary": ["city"]}]
RAW = [{"city": city, "fare": fare} for city, fare in [("Oslo", 1.0), ("Oslo", 3.0), ("Rome", 5.0)]]
RELEASED = ROOT / "tests/fixtures/format-2/jobs"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encodings") / "first"
    made(RAW, folder, steps=[*CITY, {"standardize": ["fare"]}])
    return folder


def made(source, output="out", **options):
    shardwright.convert(source, output, shuffle=False, workers=1, overwrite=True, **options)
    return shardwright.load(output)


def column(dataset, name, split="all"):
    return [row[name] for row in dataset.rows(split)]


def csv(text, name="in.csv"):
    with open(name, "w") as file:
        file.write(text)
    return name


def test_a_filtered_dataset_keeps_its_fit_when_the_first_is_gone(first):
    made(shutil.copytree(first, "A"), "B", where="city <> 3")
    shutil.rmtree("A")
    assert column(shardwright.load(first, "B"), "city") == [2, 2, 3, 2, 2]
    assert shardwright.load("B").vocabulary("city") == ["Oslo", "Rome"]
    assert column(made(RAW, fitted="B"), "city") == [2, 2, 3]
    # The preprocessor of 0.2.0 knows nothing of earlier jobs, so that release must refuse the second.
    assert [manifest_in(each)["format_version"] for each in (first, "B")] == [1, 4]


def test_an_export_and_loose_shards_keep_the_fit(first):
    assert run(["export", str(first), "--to", "parquet", "-o", "a.parquet"]) == 0
    for source in ("a.parquet", f"{first}/*train.tfrecord*"):
        again = made(source)
        assert again.vocabulary("city") == ["Oslo", "Rome"]
        assert list(map(again.preprocessor(), RAW)) == list(shardwright.load(first).rows("train"))


def test_an_export_of_some_columns_serves_just_those_and_keeps_a_weighted_vocabulary():
    tags = {"type": "string", "shape": [-1], "separator": " ", "weight_separator": ":"}
    rows = [{"tags": "x:0.5 y:1", "city": "Oslo"}, {"tags": "y:2", "city": "Rome"}]
    made(rows, "A", schema={"features": {"tags": tags, "city": "string"}}, steps={"vocabulary": "tags,city"})
    assert run(["export", "A", "--to", "parquet", "--columns", "tags", "-o", "a.parquet"]) == 0
    expected = [{"tags/key": [3, 2], "tags/value": [0.5, 1.0]}, {"tags/key": [2], "tags/value": [2.0]}]
    for again in (made("a.parquet", "copy"), made("a.parquet", "later", where="true")):
        assert again.vocabulary("tags/key") == ["y", "x"]
        assert list(map(again.preprocessor(), rows)) == list(again.rows()) == expected


def test_a_column_that_a_later_pack_leaves_out_is_not_served_from_its_blank_fit():
    rows = [row | {"ids": [4, 5]} for row in RAW]
    made(rows, "A", steps=[*CITY, {"standardize": ["fare"]}])
    packed = made("A", steps=[{"pack": {"column": "ids", "length": 4}}])
    assert packed.preprocessor()(rows[0]) == {"ids": [4, 5]}


def test_a_later_job_may_rename_copy_and_encode_further(first):
    schema = {"features": {"town": {"column": "city"}, "fare": None}}
    steps = [
        {"derive": {"copy": "town", "next": "town + 1"}},
        {"bucketize": {"columns": "fare", "buckets": 2}},
    ]
    later = made(first, schema=schema, steps=[*steps, {"derive": {"n": "7"}}, {"vocabulary": "n"}])
    assert list(map(later.preprocessor(), RAW)) == list(later.rows("train"))
    assert [later.vocabulary(name) for name in ("town", "copy", "n")] == [["Oslo", "Rome"]] * 2 + [[7]]
    with pytest.raises(UsageError, match="'next' has no vocabulary"):
        later.vocabulary("next")


def test_ids_that_derive_changed_in_place_have_no_vocabulary(first):
    shift = {"derive": {"city": "city + 1"}}
    for source, steps in ((RAW, [*CITY, shift]), (first, [shift])):
        with pytest.raises(UsageError, match="'city' has no vocabulary, since derive has changed its ids"):
            made(source, steps=steps).vocabulary("city")
    assert made(first, steps=[shift, *CITY]).vocabulary("city") == [3, 4]


def with_copy(row):
    return row | {"copy": row["city"], "word": "a"}


@pytest.mark.parametrize(
    "schema", [None, {"features": {"city": "int64", "fare": "float32", "copy": "int64"}}]
)
def test_a_map_keeps_the_encodings_of_what_it_hands_on(first, schema):
    later = made(first, map=with_copy, schema=schema)
    assert later.vocabulary("city") == ["Oslo", "Rome"]
    assert list(map(later.preprocessor(map=with_copy), RAW)) == list(later.rows("train"))
    with pytest.raises(UsageError, match="'city' is already encoded"):
        made("out", "twice", steps=CITY)
    with pytest.raises(UsageError, match=r"The map .* changes 'fare', which is encoded"):
        made(first, "changed", map=lambda row: with_copy(row) | {"fare": row["fare"] * 2}, schema=schema)


def test_what_is_computed_from_ids_is_joined_only_with_its_like(first):
    made([{"city": "Rome"}], "B", steps=CITY)
    for source, output in ((first, "A2"), ("B", "B2")):
        made(source, output, map=lambda row: {"town": row["city"]})
    with pytest.raises(DatasetError, match="disagree on 'town'"):
        made(["A2", "B2"])
    made(first, "shifted", steps=[{"derive": {"city": "city + 1"}}])
    with pytest.raises(DatasetError, match="disagree on 'city': it is computed"):
        made([first, "shifted"])


def test_ids_that_a_map_writes_into_a_plain_column_stay_encoded():
    for name, city in (("A", "Oslo"), ("B", "Rome")):
        made([{"city": city, "n": 7, "x": [float("nan"), 1.0]}], name, steps=CITY)
        made(name, f"{name}2", map=lambda row: {"n": row["city"], "x": row["x"]})
    assert manifest_in("A2")["encodings"] == {"n": [*manifest_in("A")["encodings"]["city"], {"step": "map"}]}
    with pytest.raises(DatasetError, match="disagree on 'n'"):
        made(["A2", "B2"])
    with pytest.raises(UsageError, match=r"changes 'n', .* under a new name"):
        made("A", map=lambda row: {"n": row["city"]}, schema={"features": {"n": "int64"}})


def test_ids_that_a_map_hands_on_as_floats_are_decoded(first, capsys):
    made(first, map=lambda row: {"city": float(row["city"])})
    assert run(["cat", "out", "--decode", "--limit", "1"]) == 0
    assert capsys.readouterr().out == '{"city":"Oslo"}\n'


def test_a_sum_of_scaled_values_depends_on_their_fit(first):
    made(first, steps=[{"history": {"by": "city", "time": "fare", "values": {"spent": "sum(fare)"}}}])
    encodings = manifest_in("out")["encodings"]
    assert encodings["spent"] == [*encodings["fare"], {"step": "history"}]


def test_a_map_of_grouped_ids_is_not_served(first):
    made(first, "A", steps=[{"group": "city"}])
    with pytest.raises(UsageError, match="The map needs what a step makes that serving skips"):
        made("A", map=with_copy).preprocessor(map=with_copy)


def test_the_datasets_of_the_second_release_hand_on_their_encodings():
    old, new = shardwright.load(RELEASED / "fitted"), made(RELEASED / "fitted", shards=1)
    assert new.vocabulary("item") == old.vocabulary("item")
    assert shardwright.load(RELEASED / "fitted", "out").vocabulary("seen") == old.vocabulary("seen")
    assert manifest_in("out")["fits"] == manifest_in(RELEASED / "fitted")["fits"]
    made(RELEASED / "packed")
    assert (RELEASED / "packed/tokenizer.json").read_bytes() == Path("out/tokenizer.json").read_bytes()


@pytest.mark.parametrize("again", [{"fitted": "A"}, {"steps": CITY}])
def test_nothing_is_encoded_twice(again):
    made(pa.table({"city": [70, 70, 80]}), "A", steps=CITY)
    with pytest.raises(UsageError, match="'city' is already encoded"):
        made("A", **again)


def test_columns_whose_encodings_differ_are_not_converted_as_one(first):
    made([{"city": "Rome"}], "B", steps=CITY)
    for other in ("B", "train=" + csv("city\n2\n")):
        with pytest.raises(DatasetError, match="The fits disagree on 'city'"):
            made([first, other] if other == "B" else [f"train={first}/*tfrecord*", other])


def test_two_tokenizers_are_not_read_as_one():
    for name, words in (("A", {"?": 0, "a": 1, "b": 2}), ("B", {"?": 0, "b": 1, "a": 2})):
        Tokenizer(models.WordLevel(words, unk_token="?")).save(f"{name}.json")
        made([{"text": "a"}], name, steps=[{"tokenize": {"column": "text", "tokenizer": f"{name}.json"}}])
    mixed = shardwright.mix([(shardwright.load(name), 1) for name in "AB"])
    for use in (
        lambda: shardwright.load("A", "B"),
        lambda: made(["A", "B"]),
        lambda: mixed.training_batches("train", batch_size=1),
    ):
        with pytest.raises(DatasetError, match="The tokenizers disagree on 'text'"):
            use()


def test_a_fit_brings_its_schema_and_its_number_marks():
    schema = {"features": {"fare": {"type": "float32", "default": 0}}, "infer_others": True}
    steps = [{"vocabulary": ["code"]}, {"standardize": ["fare"]}]
    old = made(csv('code,fare\n+1,\n+1,"2,5"\n+44,"1,25"\nx,6\n'), "A", schema=schema, steps=steps)
    new = made(csv('code,fare\n+1,\n+1,"2,500"\n+44,"1,250"\n'), fitted="A")
    assert list(new.rows("train")) == list(old.rows("train[:3]"))


def test_a_fit_knows_the_steps_before_it():
    def steps(cost, *others):
        return [{"derive": {"cost": cost}}, *others, {"standardize": ["cost"]}]

    old = made(RAW, "A", steps=steps("fare * 2"))
    same = made(RAW, fitted="A", steps=steps("FARE*2", {"derive": {"x": "fare + 1"}}, {"where": "fare < 5"}))
    assert column(same, "cost") == column(old, "cost")[:2]
    for changed in ({"steps": steps("fare * 200")}, {"steps": steps("fare * 2"), "map": lambda row: row}):
        with pytest.raises(UsageError, match=r"other values of 'cost'.*to fit anew"):
            made(RAW, fitted="A", **changed)
    assert column(made(RAW, fitted="A", steps=steps("fare + fare"), keep_fit=True), "cost") == column(
        old, "cost"
    )


def test_a_vocabulary_grows_from_another_dataset_and_unknown_values_stop_one_that_does_not(first):
    rows = [{"city": city} for city in ("Bern", "Kyiv", "Kyiv", "Rome")]
    with pytest.raises(DataError, match=r"75.0% of the values of 'city'.*`grow: true`.*max_unknown"):
        made(rows, fitted=first, steps=CITY)
    grown = made(rows, fitted=first, steps=[{"vocabulary": {"columns": "city", "grow": True}}])
    assert (grown.vocabulary("city"), column(grown, "city")) == (
        ["Oslo", "Rome", "Kyiv", "Bern"],
        [5, 4, 4, 3],
    )
    assert manifest_in("out")["steps"][0]["remarks"] == ["city: 4 tokens, 2 added; unknown in train 0%"]


def test_an_earlier_train_is_split_again_in_the_shares_asked_for():
    options = {"split": "train=8,test=2", "split_key": "user"}
    made(pa.table({"user": range(2000)}), "A", **options)
    assert run(["export", "A", "--split", "train", "--to", "parquet", "-o", "train.parquet"]) == 0
    made("A/*train.tfrecord*", "B")
    for source in ("A/*train.tfrecord*", "train.parquet", "B"):
        splits = made(source, **options).splits
        assert splits["test"].num_examples / splits["all"].num_examples == pytest.approx(0.2, abs=0.03)
    assert column(made("A", **options), "user", "test") == column(shardwright.load("A"), "user", "test")


def test_folders_whose_rules_for_one_key_differ_are_not_read_as_one():
    for name, split in (("A", "train=9,test=1"), ("B", "train=90,test=10"), ("C", "train=8,test=2")):
        made(pa.table({"user": range(50)}), name, split=split, split_key="user")
    made("C", "D", where="user > 1")
    assert shardwright.load("A", "B").splits["all"].num_examples == 100
    for use in (lambda: shardwright.load("A", "D"), lambda: made(["A", "C"])):
        with pytest.raises(DatasetError, match=r"split rules disagree.*train=90,test=10 by user"):
            use()


@pytest.mark.parametrize("is_used", [False, True])
def test_the_tokens_of_a_column_that_a_later_job_drops_stay_behind(is_used):
    rows = [row | {"secret": f"hidden-{number}"} for number, row in enumerate(RAW)]
    made(rows, "A", steps=[{"vocabulary": ["city", "secret"]}])
    later = made("A", "B", steps=[*[{"derive": {"next": "secret + 1"}}] * is_used, {"drop": ["secret"]}])
    assert any(b"hidden-" in data for data in files_in("B").values()) == is_used
    assert list(map(later.preprocessor(), rows)) == list(later.rows("all"))
    assert list(made("B", "C").vocabulary("city")) == list(shardwright.load("A").vocabulary("city"))
