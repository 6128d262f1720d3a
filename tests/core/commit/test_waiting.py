"""A commit that has written its journal keeps its staged files, and whoever comes next finishes it."""

import json
import time
from pathlib import Path

import pytest

from shardwright import DatasetError
from shardwright.commit import target as targets
from shardwright.commit.destination import FolderState
from shardwright.commit.publish import (
    clear_leftovers,
    commit,
    finish_waiting_commit,
    list_stagings,
    remove_staging,
)
from shardwright.commit.target import Target
from shardwright.pipelines import convert
from shardwright.storage import lock
from shardwright.storage.lock import disown, new_owner
from tests.support.jobs import files_in, numbered, write_csv
from tests.support.promise import before_each, leave_waiting, stage

DAY = 24 * 3600


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    root = tmp_path_factory.mktemp("datasets")
    table = write_csv(root / "table.csv", numbered(20))
    return [files_in(convert(table, root / str(shards), shards=shards).output) for shards in (2, 3)]


@pytest.fixture
def new(datasets):
    return datasets[1]


@pytest.fixture
def out(tmp_path, datasets):
    """Holds the old dataset."""
    first = Target(str(tmp_path / "out"), "first")
    commit(first, stage(first, datasets[0]))
    return first.folder


def overwriting(out, run="remote-1-a"):
    return Target(out, run, FolderState.read(out).digest)


def dead_owner():
    disown(owner := new_owner())
    return owner


def days_later(monkeypatch, days):
    later = time.time() + days * DAY
    monkeypatch.setattr(targets.time, "time", lambda: later)


@pytest.mark.parametrize("run", [dead_owner, lambda: "far-1-a", lambda: "remote-1-a"])
def test_no_clearing_takes_its_files(out, new, run, monkeypatch):
    target = overwriting(out, run())
    leave_waiting(target, new)
    before = files_in(out)
    days_later(monkeypatch, 400)
    remove_staging(target)
    clear_leftovers(Target(out, "later"))
    assert files_in(out) == before
    assert finish_waiting_commit(out) and files_in(out) == new
    assert not finish_waiting_commit(out)


def test_it_is_finished_after_the_folder_has_moved(out, new):
    leave_waiting(overwriting(out), new)
    Path(out).rename(f"{out}-moved")
    assert finish_waiting_commit(f"{out}-moved") and files_in(f"{out}-moved") == new


def test_a_rival_that_fails_clears_only_its_own_staging(out, new):
    rival = overwriting(out, "remote-2-b")
    stage(rival, new)
    leave_waiting(overwriting(out), new)
    remove_staging(rival)
    assert list_stagings(out) == ["run-remote-1-a"]


def test_a_rival_that_reaches_its_commit_finishes_this_one_and_loses(out, datasets, new):
    rival = overwriting(out, "remote-2-b")
    staged = stage(rival, {**datasets[0], "shardwright.json": datasets[0]["shardwright.json"] + b"\n"})
    leave_waiting(overwriting(out), new)
    with pytest.raises(DatasetError, match="Another run published"):
        commit(rival, staged)
    assert files_in(out) == new


def test_a_workers_retry_changes_nothing_once_another_run_has_finished_it(out, new):
    target = overwriting(out)
    staged = leave_waiting(target, new)
    finish_waiting_commit(out)
    assert not commit(target, staged) and files_in(out) == new


def test_a_late_retry_of_the_commit_before_leaves_no_journal_unfinished(out, datasets, new):
    def fail(url):
        if url.endswith(".shardwright"):
            raise DatasetError("Cut short with nothing withdrawn.")

    target, late = overwriting(out), Target(out, "first")
    staged = stage(target, new)
    with before_each("sync_folder", out, fail), pytest.raises(DatasetError, match="Cut short"):
        commit(target, staged)
    with pytest.raises(DatasetError, match="Another run published"):
        commit(late, stage(late, datasets[0]))
    remove_staging(late)
    assert files_in(out) == new


def test_a_holder_that_lost_its_lock_takes_it_again_and_finishes(out, new, monkeypatch):
    stalls, real, target = [], time.monotonic, overwriting(out)
    monkeypatch.setattr(lock.time, "monotonic", lambda: real() + 25 * bool(stalls))
    staged = stage(target, new)
    with before_each("copy", out, lambda *_: stalls.append(1)):
        assert commit(target, staged)
    assert files_in(out) == new and len(stalls) == len(new) + 1


def test_nothing_is_cleared_while_a_commit_holds_the_lock(out, new, monkeypatch):
    """Between its look at its files and its journal, nothing else protects them."""
    monkeypatch.setattr("shardwright.commit.publish.SECONDS_TO_TIDY", 0)
    target = overwriting(out)
    staged = stage(target, new)
    with before_each("write_bytes", out, lambda url, _: "journal" in url and remove_staging(target)):
        assert commit(target, staged)
    assert files_in(out) == new


@pytest.mark.parametrize("why", ["the first release's journal", "a staged file is gone"])
def test_one_that_cannot_be_finished_is_kept_until_another_is_published(out, new, why):
    target = overwriting(out, dead_owner())
    staged = leave_waiting(target, new)
    journal = Path(out, ".shardwright/journal.json")
    if why == "a staged file is gone":
        Path(staged.files[0].url).unlink()
    else:
        written = json.loads(journal.read_text())
        journal.write_text(json.dumps({key: written[key] for key in ("paths", "stagings")}))
    before = files_in(out)
    assert not finish_waiting_commit(out)
    clear_leftovers(Target(out, "later"))
    assert files_in(out) == before
    again = overwriting(out)
    assert commit(again, stage(again, new)) and files_in(out) == new


@pytest.mark.parametrize("key", ["source", "path"])
def test_a_journal_that_points_outside_the_folder_is_damaged(out, new, key):
    leave_waiting(overwriting(out), new)
    journal = Path(out, ".shardwright/journal.json")
    written = json.loads(journal.read_text())
    written["placements"][0][key] = "../elsewhere"
    journal.write_text(json.dumps(written))
    with pytest.raises(DatasetError, match="is damaged"):
        finish_waiting_commit(out)


def test_a_remote_jobs_staging_goes_a_day_after_its_last_file(out, monkeypatch):
    target = overwriting(out)
    target.stage_bytes("a", b"1")
    Path(target.staging, "alive").write_text(str(int(time.time())))
    days_later(monkeypatch, 0.9)
    target.stage_bytes("b", b"2")
    days_later(monkeypatch, 0.9)
    clear_leftovers(Target(out, "later"))
    assert list_stagings(out) == [target.staging_name]
    days_later(monkeypatch, 0.2)
    clear_leftovers(Target(out, "later"))
    assert not Path(out, ".shardwright").exists()
