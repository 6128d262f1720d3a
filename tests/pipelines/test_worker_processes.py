"""A local run's tasks in worker processes. tests/laws/test_chunks.py also sends drawn jobs there."""

import itertools
import os
import threading
from types import SimpleNamespace

import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from shardwright import DataError
from shardwright.pipelines import convert
from shardwright.runtime import pool
from shardwright.runtime.runtime import SupervisedProgress
from shardwright.sources import model
from shardwright.steps import Step
from shardwright.transforms import read_table
from tests.support.jobs import files_in, numbered, write_csv
from tests.support.resuming import at_every_chunk, in_processes, killed_at

JOB = {"split": "train=3,test=1", "shards": 3, "steps": ["vocabulary: user"], "workers": 2}


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    """A file of many chunks, with two bad rows, and many small files."""
    monkeypatch.setattr(model, "CHUNK_BYTES", 2000)
    monkeypatch.setattr(read_table, "LEAST_BYTES_KEPT", 2000)
    lines = write_csv(tmp_path / "in/large.csv", numbered(900)).read_text().splitlines(keepends=True)
    lines[400] = lines[700] = "1,2,3,4\n"
    (tmp_path / "in/large.csv").write_text("".join(lines))
    for number in range(40):
        write_csv(tmp_path / f"in/small-{number}.csv", numbered(3, 1000 + 3 * number))
    return tmp_path / "in"


def test_processes_give_the_bytes_of_threads_and_a_rerun_takes_up_their_work(inputs, tmp_path, monkeypatch):
    convert(inputs, tmp_path / "threads", max_rejects=2, **JOB)
    kinds = set()
    calls = in_processes(monkeypatch, lambda delegate: kinds.add(delegate._make_function.__qualname__))
    at_every_chunk(monkeypatch)
    with killed_at(2, "shard") as killed:
        convert(inputs, tmp_path / "processes", max_rejects=2, **JOB)
    assert killed and all(calls)
    assert {kind.partition(".")[0] for kind in kinds} == {"_SurveyFn", "ScanFn", "_WriteShardFn"}
    monkeypatch.setattr(pool.StandbyPool, "is_wanted", False)
    summary = convert(inputs, tmp_path / "processes", max_rejects=2, **JOB)
    assert " chunks, 1 fit, " in summary.notices[0]
    assert files_in(tmp_path / "processes") == files_in(tmp_path / "threads")


def test_the_work_of_a_process_that_dies_is_done_again(inputs, tmp_path, monkeypatch):
    convert(inputs, tmp_path / "threads", max_rejects=2, **JOB)
    scans = itertools.count(1)

    def kill_one(delegate):
        if delegate._make_function.__qualname__ == "ScanFn._twin" and next(scans) == 3:
            delegate._worker._kill()

    calls = in_processes(monkeypatch, kill_one)
    convert(inputs, tmp_path / "processes", max_rejects=2, **JOB)
    assert calls.count(False) == 1
    assert files_in(tmp_path / "processes") == files_in(tmp_path / "threads")


def test_the_first_bad_row_is_reported_and_no_process_is_left(inputs, tmp_path, monkeypatch):
    processes = set()
    in_processes(monkeypatch, lambda delegate: processes.add(delegate._worker._process))
    with pytest.raises(DataError, match=r"large\.csv, line 401"):
        convert(inputs, tmp_path / "out", **JOB)
    assert processes and all(process.poll() is not None for process in processes)
    assert not (tmp_path / "out").exists()


def test_a_task_that_cannot_be_sent_is_done_in_its_thread(inputs, tmp_path, monkeypatch):
    def refuse(value):
        raise ValueError("ctypes objects containing pointers cannot be pickled")

    convert(inputs, tmp_path / "threads", max_rejects=2, **JOB)
    calls = in_processes(monkeypatch, lambda _: monkeypatch.setattr(pool, "_packed", refuse))
    convert(inputs, tmp_path / "processes", max_rejects=2, **JOB)
    assert calls and not any(calls)
    assert files_in(tmp_path / "processes") == files_in(tmp_path / "threads")


def test_a_thread_that_starts_after_a_bad_row_does_not_cut_the_others_short(tmp_path, monkeypatch):
    """Or a bad row in an earlier chunk, which another thread still reads, would not be the one reported."""
    monkeypatch.setattr(model, "CHUNK_BYTES", 2000)
    lines = write_csv(tmp_path / "in.csv", numbered(900)).read_text().splitlines(keepends=True)
    (tmp_path / "in.csv").write_text("".join([*lines[:3], "1,2,3,4\n", *lines[3:]]))
    check, fail, run = SupervisedProgress.check, SupervisedProgress.fail, FnApiRunner.run_pipeline
    has_started, has_failed, endings = threading.Event(), threading.Event(), []

    def check_in_turn(progress, place=None):
        if place and place[1] < 1000:
            assert has_started.wait(60)
        elif place:
            has_started.set()
            assert has_failed.wait(60)
        check(progress, place)

    def noted(*given):
        with pytest.raises(Exception) as ending:
            run(*given)
        endings.append(repr(ending.value))

    monkeypatch.setattr(SupervisedProgress, "check", check_in_turn)
    monkeypatch.setattr(SupervisedProgress, "fail", lambda *given: (fail(*given), has_failed.set()))
    monkeypatch.setattr(FnApiRunner, "run_pipeline", noted)
    with pytest.raises(DataError, match="line 4"):
        convert(tmp_path / "in.csv", tmp_path / "out", workers=2)
    assert "StoppedError" in endings[0]


def test_a_step_of_ones_own_stays_in_the_callers_process(inputs, tmp_path, monkeypatch):
    class Here(Step):
        def apply(self, rows):
            (tmp_path / f"ran-in-{os.getpid()}").touch()
            yield rows

    calls = in_processes(monkeypatch)
    convert(inputs, tmp_path / "out", steps=[Here()], max_rejects=2, workers=1)
    assert calls and [path.name for path in tmp_path.glob("ran-*")] == [f"ran-in-{os.getpid()}"]


@pytest.mark.parametrize(
    ("workers", "cores", "busy", "is_wanted"),
    [
        (2, 2, 1.0, True),
        (16, 16, 7.0, True),
        (2, 2, 1.8, False),
        (2, 2, 0.4, False),  # The threads wait for a disk.
        (16, 2, 1.9, False),
        (1, 16, 1.0, False),
    ],
)
def test_processes_are_wanted_where_busy_threads_leave_cores_idle(
    monkeypatch, workers, cores, busy, is_wanted
):
    now = 0.0
    monkeypatch.setattr(pool, "SECONDS_MEASURED", 1.0)
    monkeypatch.setattr(pool, "default_workers", lambda: cores)
    monkeypatch.setattr(pool, "_lines", lambda _: [])  # No wait for a core.
    monkeypatch.setattr(pool, "time", SimpleNamespace(monotonic=lambda: now, process_time=lambda: now * busy))
    measured = pool.StandbyPool(workers, print)
    for _ in range(2 * workers):
        assert not measured.is_wanted
        with measured.measuring():
            now += 0.5
    assert measured.is_wanted == is_wanted


def test_a_single_worker_is_not_measured(monkeypatch):
    monkeypatch.setattr(pool, "_clock", None)
    with pool.StandbyPool(1, print).measuring():
        pass
