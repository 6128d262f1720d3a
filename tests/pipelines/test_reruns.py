import threading
import time
from concurrent.futures import ThreadPoolExecutor

import apache_beam as beam
import pytest

import shardwright
from shardwright import DataError, DatasetError, UsageError
from shardwright.pipelines import convert, lifecycle, running
from shardwright.storage.lock import is_surely_dead, new_owner
from shardwright.transforms import ReadTable, WriteDataset, write_dataset
from shardwright.writing import shards
from tests.support.jobs import files_in, numbered, rows_in, write_csv
from tests.support.promise import cut_short


@pytest.fixture
def table(tmp_path):
    return write_csv(tmp_path / "in" / "a.csv", numbered(50))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_the_same_job_again_touches_nothing_unless_forced(table, out):
    convert(table, out, split="a=1,b=1")
    manifest = out / "shardwright.json"
    before, content = manifest.stat().st_ino, files_in(out)
    again = convert(table, out, split={"a": 1, "b": 1}, workers=1, overwrite=True)
    assert (again.status, again.rows["written"], manifest.stat().st_ino) == ("up to date", 50, before)
    assert convert(table, out, split="a=1,b=1", force=True).status == "written"
    assert files_in(out) == content


def test_a_change_needs_overwrite_and_is_named(table, out):
    convert(table.parent, out, split="a=1,b=1")
    with pytest.raises(
        DatasetError, match=r"`seed` was the default and is now 4; `split` was a=1,b=1 and is now b=1,a=1"
    ):
        convert(table.parent, out, split="b=1,a=1", seed=4)
    write_csv(table, numbered(51))
    write_csv(table.parent / "b.csv", numbered(1))
    with pytest.raises(DatasetError, match=r"b\.csv is new; .*a\.csv has changed\. Give `overwrite=True`"):
        convert(table.parent, out, split="a=1,b=1")


def test_a_run_gives_up_its_name_however_early_it_ends(table, out, monkeypatch):
    names = []

    def recorded(**options):
        names.append(new_owner(**options))
        assert not is_surely_dead(names[-1])
        return names[-1]

    monkeypatch.setattr(lifecycle, "new_owner", recorded)
    with pytest.raises(UsageError, match="no effect on a local run"):
        convert(table, out, beam=["--streaming"])
    with pytest.raises(DataError, match="does not exist"):
        convert(table.with_name("absent.csv"), out)
    convert(table, out)
    assert [is_surely_dead(name) for name in names] == [True, True, True]


def test_bounds_hold_for_a_dataset_that_is_up_to_date(table, out):
    convert(table, out)
    assert convert(table, out, max_rejects=5, min_rows=50).status == "up to date"
    with pytest.raises(DataError, match="under `min_rows=51`"):
        convert(table, out, min_rows=51)


def test_the_same_file_with_other_partitions_is_a_change(tmp_path, out):
    table = write_csv(tmp_path / "d/year=2024/raw/a.csv", [{"x": 1}])
    convert(table.parent, out)
    convert(tmp_path / "d", out, overwrite=True)
    assert rows_in(out) == [{"x": 1, "year": 2024}]


def test_another_machines_staging_is_cleared_once_it_falls_silent(table, out):
    convert(table, out)
    for name, age in [("run-far-1-dead", 1000), ("run-far-1-live", 10), ("run-remote-1-job", 1000)]:
        (out / ".shardwright" / name).mkdir(parents=True)
        (out / ".shardwright" / name / "alive").write_text(str(int(time.time() - age)))
    convert(table, out)
    assert sorted(path.name for path in (out / ".shardwright").iterdir()) == [
        "run-far-1-live",
        "run-remote-1-job",
    ]


def test_a_dataset_that_lost_a_file_is_not_up_to_date(table, out):
    convert(table, out)
    (out / "index/train-00000.idx").unlink()
    with pytest.raises(DatasetError, match="missing or damaged"):
        convert(table, out)


def test_overwrite_removes_our_files_and_no_others(table, out, tmp_path):
    convert(table, out, shards=3, layout="tfx")
    (out / "notes.txt").write_text("mine")
    convert(table, out, shards=2, overwrite=True)
    convert(table, tmp_path / "fresh", shards=2)
    assert files_in(out) == files_in(tmp_path / "fresh") | {"notes.txt": b"mine"}
    assert not (out / "Split-train").exists()


def test_a_file_that_is_not_ours_is_never_replaced(table, out):
    out.mkdir()
    (out / "dataset_info.json").write_text("someone else's")
    with pytest.raises(DatasetError, match="never written over"):
        convert(table, out, overwrite=True)
    (out / "dataset_info.json").unlink()
    convert(table, out)
    (out / "new-train.tfrecord-00000-of-00001").write_text("mine")
    before = files_in(out)
    with pytest.raises(DatasetError, match="not ours to replace"):
        convert(table, out, name="new", overwrite=True)
    assert files_in(out) == before


def test_a_failed_overwrite_leaves_the_old_dataset(table, out):
    convert(table, out)
    before = files_in(out)
    with pytest.raises(DataError):
        convert(table, out, overwrite=True, schema={"features": {"user": "int64"}})
    assert files_in(out) == before


def test_the_same_job_finishes_a_commit_without_converting(table, out, monkeypatch, caplog):
    convert(table, out)
    with cut_short(out):
        convert(table, out, shards=3, overwrite=True)
    assert "Run the job again to finish it" in caplog.text
    waiting = files_in(out)
    assert "would first finish the commit" in convert(table, out, shards=3, dry_run=True).notices[0]
    assert files_in(out) == waiting
    monkeypatch.setattr(running.Conversion, "build", None)
    summary = convert(table, out, shards=3, overwrite=True)
    assert (summary.status, summary.splits["train"]["shards"], len(rows_in(out))) == ("written", 3, 50)
    assert not (out / ".shardwright").exists()


@pytest.mark.parametrize("other", ["other options", "no input"])
def test_another_job_finishes_the_commit_too_and_does_not_replace_it_unasked(table, out, other):
    with cut_short(out):
        convert(table, out)
    if other == "no input":
        table.unlink()
    with pytest.raises((DatasetError, DataError), match=r"Give `overwrite=True`|does not exist"):
        convert(table, out, seed=1)
    assert len(rows_in(out)) == 50


def test_a_pipeline_of_ones_own_meets_a_waiting_commit_as_a_dataset(table, out):
    def write(**options):
        with beam.Pipeline("FnApiRunner") as pipeline:
            _ = pipeline | ReadTable(str(table)) | WriteDataset(out, **options)

    with cut_short(out):
        write(shards=2)
    with pytest.raises(DatasetError, match="Another run published"):
        write(shards=3)
    assert len(list(out.glob("*.tfrecord-*-of-00002"))) == 2 and len(rows_in(out)) == 50
    with cut_short(out):
        write(shards=3, overwrite=True)
    write(shards=4, overwrite=True)
    assert len(list(out.glob("*.tfrecord-*"))) == 4 and not (out / ".shardwright").exists()


def test_an_open_reader_never_mixes_old_and_new(table, out):
    convert(table, out, shards=2)
    rows = iter(shardwright.load(out).rows())
    old = rows_in(out)
    convert(table, out, shards=2, seed=1, overwrite=True)
    with pytest.raises(DatasetError):
        assert list(rows) == old


@pytest.mark.parametrize("name", ["a.csv", "late.csv"])
def test_an_input_that_changes_during_a_run_fails_it(table, out, monkeypatch, name):
    original = shards.stage_shard
    monkeypatch.setattr(
        shards, "stage_shard", lambda *args: (write_csv(table.parent / name, numbered(3)), original(*args))[1]
    )
    with pytest.raises(DataError, match=f"changed during the run: .*{name}"):
        convert(table.parent, out)
    assert not out.exists()


@pytest.mark.parametrize("seeds", [(1, 2), (1, 1)])
def test_of_two_runs_at_once_one_wins_and_the_other_says_so(table, out, tmp_path, monkeypatch, seeds):
    both_staged, original = threading.Barrier(2, timeout=60), write_dataset.commit
    monkeypatch.setattr(write_dataset, "commit", lambda *args: (both_staged.wait(), original(*args))[1])

    def run(seed):
        try:
            summary = convert(table, out, seed=seed)
        except DatasetError as error:
            return str(error)
        return " ".join([summary.status, *summary.notices])

    with ThreadPoolExecutor(2) as threads:
        said = list(threads.map(run, seeds))
    winner = said.index("written")
    assert "Another run published" in said[1 - winner]
    monkeypatch.undo()
    convert(table, tmp_path / "alone", seed=seeds[winner])
    assert files_in(out) == files_in(tmp_path / "alone")


def test_bundles_that_run_twice_change_nothing(table, out, tmp_path):
    convert(table, out, shards=3, beam={"direct_runner_bundle_repeat": 1})
    convert(table, tmp_path / "once", shards=3)
    assert files_in(out) == files_in(tmp_path / "once")
