"""Maps in worker processes."""

import decimal
import os
import random
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pytest

import shardwright
from shardwright import ShardwrightError, UsageError
from shardwright.pipelines import convert
from shardwright.runtime.runtime import Runtime
from shardwright.sources import model
from shardwright.steps.map import caller, calls
from shardwright.steps.map.step import RowMap
from shardwright.table.nested.flatten import rows_from_dicts
from shardwright.transforms import ReadTable, WriteDataset
from tests.support.examples import write_text
from tests.support.jobs import shards_in
from tests.support.pipelines import pipeline


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(caller, "SECONDS_BEFORE_WORKERS", 0)


def numbers(folder, count):
    return write_text(folder, "id\n" + "".join(f"{n}\n" for n in range(count)), "in.csv")


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextmanager
def on_two_workers(function):
    runtime = Runtime(is_local=True, workers=2)
    try:
        yield RowMap.load(function, False).run_by(runtime)
    finally:
        runtime.close()


def run(function, count=40):
    rows = rows_from_dicts([{"id": n} for n in range(count)])
    with on_two_workers(function) as row_map:
        made = [row for piece in row_map.apply(rows) for row in pa.table(piece.columns).to_pylist()]
    return made, "".join(rows.notices.lines())


def draws(row):
    random.seed(row["id"])
    time.sleep(0)  # Lets another thread run.
    return {"id": row["id"], "drawn": random.randrange(1 << 40)}


@pytest.mark.parametrize("seconds", [0, float("inf")], ids=["in workers", "in threads"])
def test_a_seeded_map_has_the_generator_to_itself(tmp_path, monkeypatch, seconds):
    monkeypatch.setattr(caller, "SECONDS_BEFORE_WORKERS", seconds)
    monkeypatch.setattr(model, "CHUNK_BYTES", 400)
    summary = convert(numbers(tmp_path, 3000), tmp_path / "out", map=draws, workers=2)
    drawn = {row["id"]: row["drawn"] for row in shardwright.load(tmp_path / "out").rows("train")}
    assert drawn == {n: random.Random(n).randrange(1 << 40) for n in range(3000)}
    assert summary.notices == []


def mixed(row):
    for part in range(row["id"] % 4):
        yield {"id": 60 // (row["id"] % 61), "any": [part, "a", {1}][(row["id"] % 50 == 3) + part % 2]}


def odd(batch):
    return batch.filter([6 // (n % 61) >= 0 and n % 2 == 1 for n in batch["id"].to_pylist()])


@pytest.mark.parametrize("job", [{"map": mixed}, {"map_batches": odd}], ids=["rows", "batches"])
def test_workers_change_neither_shards_nor_rejects(tmp_path, at_once, job):
    path = numbers(tmp_path, 500)
    one, two = (convert(path, tmp_path / str(n), workers=n, max_rejects=99, **job) for n in (1, 2))
    assert (one.rows, one.notices) == (two.rows, two.notices) and one.rows["rejected"]
    assert shards_in(tmp_path / "1") == shards_in(tmp_path / "2")
    assert (tmp_path / "1/rejects.jsonl").read_text() == (tmp_path / "2/rejects.jsonl").read_text()


def test_a_pipeline_of_ones_own_has_workers_while_it_runs(tmp_path, at_once):
    with pipeline(workers=2) as own:
        table = own | ReadTable(
            numbers(tmp_path, 99), map=lambda row: {"pid": os.getpid(), "x": random.random()}
        )
        _ = table | WriteDataset(tmp_path / "out")
    pids = {row["pid"] for row in shardwright.load(tmp_path / "out").rows("train")}
    assert os.getpid() not in pids and not any(map(is_running, pids))


def test_a_small_job_starts_no_process(monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    assert run(lambda row: row) == ([{"id": n} for n in range(40)], "")


def test_a_random_map_moves_and_its_workers_end_with_the_run(at_once):
    made, notices = run(lambda row: {"pid": os.getpid(), "x": random.random()})
    pids = {row["pid"] for row in made}
    assert notices == "" and os.getpid() not in pids and not any(map(is_running, pids))


def test_a_map_that_cannot_be_pickled_stays(at_once):
    lock = threading.Lock()

    def locked(row):
        with lock:
            return {"pid": os.getpid()}

    made, notices = run(locked)
    assert {row["pid"] for row in made} == {os.getpid()}
    assert "ran in this process, one call at a time" in notices and "cannot be pickled" in notices
    with pytest.raises(UsageError, match="cannot be sent to the workers"):
        RowMap.load(locked, False).run_by(Runtime())


def test_a_map_that_needs_what_this_process_has_set_up_stays(at_once):
    with decimal.localcontext(prec=2):
        made, notices = run(lambda row: {"third": str(decimal.Decimal(1) / 3)})
    assert {row["third"] for row in made} == {"0.33"} and "other results in a new process" in notices


def test_a_map_that_a_worker_cannot_load_stays(at_once, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "only_here", 1, raising=False)
    made, notices = run(f"{write_text(tmp_path, 'from sys import only_here; f = dict', 'm.py')}:f")
    assert len(made) == 40 and "could not run it" in notices and "only_here" in notices


@pytest.mark.parametrize(
    ("end", "said"),
    [
        (lambda: os._exit(3), "exited with status 3"),
        (lambda: os.kill(os.getpid(), 9), "was killed by SIGKILL"),
    ],
)
def test_a_worker_that_dies_gives_one_error(at_once, end, said):
    own = os.getpid()
    with pytest.raises(ShardwrightError, match=f"A worker process {said} while it ran the map .* row 1"):
        run(lambda row: end() if row["id"] == 20 and os.getpid() != own else row)


def test_a_reader_that_never_comes_back_holds_up_no_other(at_once):
    count = calls.PIECE_BYTES + 1
    rows = rows_from_dicts([{"id": n} for n in range(8192)])
    with on_two_workers(lambda row: {"x": bytes(count if row["id"] > 2 else 1)}) as row_map:
        next(abandoned := row_map.apply(rows))
        assert sum(map(len, row_map.apply(rows.take(slice(2))))) == 2
        abandoned.close()


SCRIPT = """
import os, re, sys, time
from shardwright.pipelines import convert

print("top", flush=True)
CALLER = os.getpid()

def f(row):
    if os.getpid() != CALLER and row["id"] > 2:
        open(f"worker-{os.getpid()}", "w").close()
        re.match("(a+)+b", "a" * 99)  # For ever, and no other thread runs meanwhile.
    time.sleep(0.01)
    return row

try:
    convert("in.csv", "out", map=f, workers=2)
except KeyboardInterrupt:
    print("interrupted", flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_of_a_script_with_no_guard_outlives_the_job(tmp_path, number):
    numbers(tmp_path, 2000)
    script = "import signal; signal.signal(2, signal.default_int_handler)" + SCRIPT
    command = [sys.executable, write_text(tmp_path, script, "job.py")]
    pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    with subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as job:
        try:
            wait_until(lambda: len(list(tmp_path.glob("worker-*"))) == 2)
            pids = [path.name.removeprefix("worker-") for path in tmp_path.glob("worker-*")]
            opened = [os.readlink(path) for pid in pids for path in Path(f"/proc/{pid}/fd").iterdir()]
            assert not [each for each in opened if each.startswith("socket:")]
            job.send_signal(number)
            assert job.stdout.readline() == "top\n"
            if number == signal.SIGINT:
                assert job.stdout.readline() == "interrupted\n"
                assert not any(map(is_running, pids))
            wait_until(lambda: not any(map(is_running, pids)))
        finally:
            job.kill()


AFTERWARDS = """
import multiprocessing, os, signal, threading, time
from shardwright.pipelines import convert

def interrupts(row):
    with open("calls", "a") as calls:
        calls.write(".")
    if row["id"] == 0:
        os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.05)

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    convert("in.csv", "stopped", map=interrupts, workers=1)
except KeyboardInterrupt:
    calls = os.path.getsize("calls")
convert("in.csv", "first", map=lambda row: row, workers=2)
assert os.path.getsize("calls") == calls < 100, "the map went on"

options = {"map": lambda row: row, "workers": 2}
child = multiprocessing.get_context("fork").Process(target=convert, args=["in.csv", "second"], kwargs=options)
child.daemon = True
child.start()
child.join(120)
assert child.exitcode == 0
"""


def test_ctrl_c_stops_the_map_and_a_forked_child_can_convert(tmp_path):
    numbers(tmp_path, 6400)
    subprocess.run([sys.executable, "-c", AFTERWARDS], cwd=tmp_path, check=True)
    assert shardwright.load(tmp_path / "second").splits["train"].num_examples == 6400
