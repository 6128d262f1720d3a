"""Fitted steps in whole jobs: what is stored, and using it again."""

import json
import shutil
from collections import Counter
from urllib.parse import unquote_to_bytes

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwright
from shardwright import DatasetError, UsageError
from shardwright.launch.cli import run
from shardwright.pipelines import convert
from shardwright.pipelines.job import Job
from shardwright.shuffle import groups
from shardwright.sources import model
from shardwright.steps.fitted.reuse import pin_fits, with_pinned_fit
from shardwright.steps.registry import parse_steps
from shardwright.storage.dated import Pattern
from shardwright.transforms import Apply, ReadTable, WriteDataset
from tests.support.jobs import files_in, rows_in, write_csv
from tests.support.pipelines import pipeline
from tests.support.steps import run_steps

STEPS = [
    {"hash": {"columns": "site", "buckets": 5}},
    {"vocabulary": {"columns": ["user", "city"]}},
    {"standardize": {"columns": "price", "log": True}},
    {"bucketize": {"columns": "age", "buckets": 4}},
]
SPLIT = {"split": "train=4,test=1"}


def log(count, seed=0):
    rng = np.random.default_rng(seed)
    return pa.table(
        {
            "id": np.arange(count),
            "site": rng.integers(0, 50, count),
            "user": [f"a user with a long name, {n}" for n in rng.integers(0, 2 * count, count)],
            "city": rng.choice(["Oslo", "", "two\nlines", "100%"], count, p=rng.dirichlet([1] * 4)),
            "price": rng.lognormal(0, 3, count),
            "age": rng.integers(18, 90, count),
        }
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitting")
    pq.write_table(log(6000), folder / "log.parquet", row_group_size=500)
    convert(folder / "log.parquet", folder / "out", steps=STEPS, **SPLIT)
    return folder


def ids_by_split(folder):
    return {split: sorted(row["id"] for row in rows_in(folder, split)) for split in ("train", "test")}


def test_the_fit_is_that_of_train_and_can_be_read_without_shardwright(folder):
    train = log(6000).take(ids_by_split(folder / "out")["train"])
    figures = json.loads((folder / "out/fitted/vocabulary-0.json").read_text())["columns"]
    for name in ("user", "city"):
        counts = Counter(train[name].to_pylist())
        expected = sorted(counts, key=lambda token: (counts[token], token.encode()), reverse=True)
        lines = (folder / "out" / figures[name]["file"]).read_bytes().split(b"\n")[:-1]
        assert [unquote_to_bytes(line).decode() for line in lines] == expected
        assert shardwright.load(folder / "out").vocabulary(name) == expected
    prices = np.log1p(train["price"].to_numpy())
    assert json.loads((folder / "out/fitted/standardize-0.json").read_text())["columns"] == {
        "price": {"log": True, "mean": pytest.approx(prices.mean()), "deviation": pytest.approx(prices.std())}
    }
    with pytest.raises(UsageError, match=r"'citty' has no vocabulary. Did you mean 'city'"):
        shardwright.load(folder / "out").vocabulary("citty")


def test_no_row_moves_to_another_split(folder, tmp_path):
    convert(folder / "log.parquet", tmp_path / "plain", **SPLIT)
    assert ids_by_split(tmp_path / "plain") == ids_by_split(folder / "out")


def test_the_bytes_are_the_same_where_counts_are_cut_small_and_pass_through_the_runner(
    folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(model, "CHUNK_BYTES", 20_000)
    monkeypatch.setattr(groups, "LOAD_BYTES", 30_000)
    monkeypatch.setattr("shardwright.transforms.stages.passes._INPUT_BYTES_FOR_A_PART", 100_000)
    steps = Job.of({"steps": STEPS}).all_steps()
    with pipeline(3, as_on_a_cluster=True) as running:
        write = WriteDataset(tmp_path / "out", **SPLIT)
        _ = running | ReadTable(folder / "log.parquet") | Apply(*steps) | write
    assert files_in(tmp_path / "out") == files_in(folder / "out")


def test_info_and_the_report_show_sizes_and_unknowns(folder, tmp_path, capsys):
    out = folder / "out"
    test = [row["user"] for row in rows_in(out, "test")]
    size = len(shardwright.load(out).vocabulary("user"))
    line = f"user: {size:,} tokens; unknown in train 0%, test {test.count(1) / len(test):.2%}"
    assert run(["info", str(out)]) == run(["report", str(out), "-o", str(tmp_path / "r.html")]) == 0
    assert line in capsys.readouterr().out
    assert line in (tmp_path / "r.html").read_text()


def test_a_damaged_fit_is_found(folder, tmp_path):
    out = shutil.copytree(folder / "out", tmp_path / "out")
    path = out / "fitted/vocabulary-0-1.txt"
    path.write_bytes(path.read_bytes().replace(b"Oslo", b"Olso"))
    assert run(["verify", str(out)]) == 1
    for use in (lambda dataset: dataset.vocabulary("city"), shardwright.Dataset.preprocessor):
        with pytest.raises(DatasetError, match=r"vocabulary-0-1.txt is damaged"):
            use(shardwright.load(out))
    with pytest.raises(DatasetError, match=r"vocabulary-0-1.txt is damaged"):
        convert(folder / "log.parquet", tmp_path / "new", fitted=out)


def test_another_datasets_fit_is_applied_and_only_equal_fits_load_together(folder, tmp_path):
    pq.write_table(table := log(300, seed=1), source := tmp_path / "new.parquet")
    old, new, own = folder / "out", tmp_path / "new", tmp_path / "own"
    convert(source, new, steps=STEPS, fitted=old, max_unknown=1, **SPLIT)
    expected = shardwright.load(old).preprocessor()(table).to_pylist()
    assert sorted(rows_in(new), key=lambda row: row["id"]) == expected
    assert shardwright.load(new).preprocessor()(table).to_pylist() == expected
    assert shardwright.load(old, new).vocabulary("city") == shardwright.load(old).vocabulary("city")
    assert convert(source, new, fitted=old, max_unknown=1, **SPLIT).status == "up to date"  # With no steps.
    with pytest.raises(DatasetError, match="--steps was"):
        convert(source, new, steps=STEPS, **SPLIT)

    convert(source, own, steps=STEPS, **SPLIT)
    assert ids_by_split(own) == ids_by_split(new)
    with pytest.raises(DatasetError, match="--steps was"):
        convert(source, new, steps=STEPS, fitted=own, **SPLIT)
    with pytest.raises(DatasetError, match=r"The fits disagree on 'user'.*--fitted"):
        shardwright.load(old, own)
    mixed = shardwright.mix([(shardwright.load(old), 1), (shardwright.load(own), 1)])
    with pytest.raises(DatasetError, match="The fits disagree on 'price'"):
        mixed.training_batches("train", batch_size=4, columns=["site", "price"])
    assert next(iter(mixed.training_batches("train", batch_size=4, columns=["site"])))["site"].shape == (4,)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (["vocabulary: {columns: city, min_count: 2}"], "was made with the settings {}, and this job has"),
        (["vocabulary: city", "vocabulary: user"], "holds no fit for this job's step vocabulary"),
        (["where: id > 1"], "no step that fits anything.*hash, vocabulary, standardize, bucketize"),
        (["vocabulary: site"], "has no column 'site'"),
    ],
)
def test_a_fit_that_is_not_for_these_steps_is_refused(folder, tmp_path, steps, message):
    with pytest.raises(UsageError, match=message):
        convert(folder / "log.parquet", tmp_path / "new", steps=steps, fitted=folder / "out")


def test_a_dated_job_keeps_its_first_days_fit_until_the_pin_is_deleted(tmp_path):
    for span, cities in enumerate(["aab", "bbc"], 1):
        write_csv(tmp_path / f"{span}.csv", [{"n": n, "city": city} for n, city in enumerate(cities)])
    days = tmp_path / "days/{SPAN}"

    def day(span, step="vocabulary: city", **options):
        return convert(
            tmp_path / "{SPAN}.csv", days, span=span, steps=[step], shuffle=False, max_unknown=1, **options
        ).status

    assert [day(1), day(2), day(1), day(2)] == ["written", "written", "up to date", "up to date"]
    both = shardwright.load(days, span="1..2")
    assert both.vocabulary("city") == ["a", "b"]
    assert [row["city"] for row in both.rows()] == [2, 2, 3, 3, 3, 1]
    with pytest.raises(UsageError, match=r"SPAN\.fit was made with.*delete that folder"):
        day(2, "vocabulary: {columns: city, max_size: 1}", overwrite=True)

    shutil.rmtree(tmp_path / "days/SPAN.fit")
    assert day(2, force=True) == "written"
    with pytest.raises(DatasetError, match="The fits disagree on 'city'"):
        shardwright.load(days, span="1..2")
    with pytest.raises(DatasetError, match="its fit is not the one pinned"):
        day(1)
    assert day(1, overwrite=True) == "written"
    assert shardwright.load(days, span="1..2").vocabulary("city") == ["b", "c"]


def test_of_two_first_days_at_once_only_one_pins_its_fit(tmp_path):
    steps = with_pinned_fit(Pattern(str(tmp_path / "{SPAN}")), parse_steps("vocabulary: x"), "1")
    first, second = (run_steps({"x": [token]}, *steps).scan.stages[-1] for token in "ab")
    bases = {"fitted/vocabulary-0.json": {}}
    pin_fits([first], bases)
    pin_fits([first], bases)  # As when a runner tries again.
    with pytest.raises(DatasetError, match="Another run has just pinned"):
        pin_fits([second], bases)
    assert (tmp_path / "SPAN.fit/fitted/vocabulary-0-0.txt").read_text() == "a\n"
