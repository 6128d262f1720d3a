"""What a run takes up of one that was killed, and what it must not. tests/laws holds the bytes at random."""

import fcntl
import json
import os
import shutil

import pyarrow as pa
import pytest

from shardwright import DataError, convert
from shardwright.commit import target
from shardwright.sources import model
from shardwright.transforms.stages.scanning import ScanFn
from tests.support.jobs import files_in, numbered, rows_in, write_csv
from tests.support.resuming import at_every_chunk, killed_at

STEPS = [{"vocabulary": {"columns": ["user"]}}]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch, tmp_path):
    monkeypatch.setattr(model, "CHUNK_BYTES", 1000)
    monkeypatch.chdir(tmp_path)
    at_every_chunk(monkeypatch)
    write_csv(tmp_path / "in.csv", numbered(100))  # Four chunks.


def run(source="in.csv", output="out", **options):
    """What it says that it reused."""
    notices = convert(source, output, **{"workers": 1, "shards": 3} | options).notices
    return next((each.partition(": ")[2] for each in notices if each.startswith("Resumed")), None)


def kill(count, noun, **options):
    with killed_at(count, noun) as killed:
        run(**options)
    assert killed


@pytest.mark.parametrize("scratch", [None, "elsewhere"])
def test_finished_chunks_fits_and_shards_are_not_made_again(scratch, tmp_path, monkeypatch):
    run(output="whole", steps=STEPS)
    kill(2, "chunk", steps=STEPS, scratch=scratch)
    kill(2, "shard", steps=STEPS, scratch=scratch)
    kept = list(tmp_path.glob("**/*checkpoints*/*"))
    assert kept and not any(path.stat().st_mode & 0o077 for path in kept)
    monkeypatch.setattr(ScanFn, "_scan_chunk", None)
    assert run(steps=STEPS, scratch=scratch, workers=2) == "4 surveyed chunks, 8 chunks, 1 fit, 2 shards."
    assert files_in("out") == files_in("whole")
    assert not list(tmp_path.glob("**/*checkpoints*")) + list(tmp_path.glob("out/.*"))


@pytest.mark.parametrize("change", ["input", "option", "release", "force", "owner"])
def test_the_work_of_another_job_is_cleared_and_not_trusted(change, tmp_path, monkeypatch):
    kill(1, "shard")
    options = {"option": {"seed": 1}, "force": {"force": True}}.get(change, {})
    if change == "input":
        (tmp_path / "in.csv").write_text((tmp_path / "in.csv").read_text().replace("word", "ward"))
    elif change == "release":
        monkeypatch.setattr(target, "_release", lambda: "another")
    elif change == "owner":
        os.chmod("out/.shardwright/checkpoints", 0o777)
    assert run(**options) is None
    run(output="whole", **options)
    if change == "owner":  # What others may have written to is not ours to clear.
        shutil.rmtree("out/.shardwright")
    assert files_in("out") == files_in("whole")


def test_a_table_in_memory_that_differs_is_not_resumed():
    kill(1, "shard", source=pa.table({"n": range(10)}))
    assert run(pa.table({"n": range(1, 11)})) is None
    assert sorted(row["n"] for row in rows_in("out")) == list(range(1, 11))


MAPS = """import itertools, json
numbers = itertools.count()
def doubling(row):
    return {"id": row["id"] * 2}
def counting(row):
    return {"id": next(numbers)}
"""


@pytest.mark.parametrize(("function", "step", "chunks"), [("doubling", 2, ", 2 chunks"), ("counting", 1, "")])
def test_a_map_is_resumed_unless_it_has_a_memory(function, step, chunks, tmp_path):
    (tmp_path / "maps.py").write_text(MAPS)
    kill(2, "chunk", map=f"maps.py:{function}")
    assert run(map=f"maps.py:{function}") == f"4 surveyed chunks{chunks}."
    ids = sorted(row["id"] for row in rows_in("out"))
    assert ids == list(range(ids[0], ids[0] + 100 * step, step))


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_map_is_not_resumed_once_a_file_that_it_read_has_changed(is_changed, tmp_path):
    (tmp_path / "reading.py").write_text("def row(row):\n    return {'word': open('word.txt').read()}\n")
    (tmp_path / "word.txt").write_text("old")
    kill(2, "chunk", map="reading.py:row")
    (tmp_path / "word.txt").write_text(word := "new" if is_changed else "old")
    assert (", 2 chunks" in run(map="reading.py:row")) != is_changed
    assert rows_in("out") == [{"word": word}] * 100


def test_a_map_whose_data_cannot_be_known_keeps_nothing(tmp_path):
    with killed_at(1) as killed:
        run(map=lambda row: {"home": os.environ["PATH"]})
    assert not killed


def test_scratch_may_lie_among_the_inputs(tmp_path):
    write_csv(tmp_path / "folder/in.csv", numbered(100))
    kill(1, "shard", source="folder", scratch="folder")
    assert run("folder", scratch="folder").endswith("1 shard.")


def test_a_run_leaves_the_checkpoints_of_a_live_one_alone(tmp_path):
    kill(1, "chunk")
    with open("out/.shardwright/checkpoints/claim") as claim:
        fcntl.flock(claim, fcntl.LOCK_EX)
        kept = files_in("out/.shardwright/checkpoints")
        assert run() is None
        assert files_in("out/.shardwright/checkpoints") == kept
    assert convert("in.csv", "out", shards=3).status == "up to date"
    assert not (tmp_path / "out/.shardwright").exists()


def test_a_job_that_is_refused_leaves_nothing(tmp_path):
    with pytest.raises(DataError, match="min_rows"):
        run(min_rows=101)
    assert not (tmp_path / "out").exists()


def test_bad_rows_count_against_one_budget_and_are_kept_across_a_kill(tmp_path):
    write_csv(
        tmp_path / "in.csv", [row | {"id": "x"} if row["id"] % 20 == 0 else row for row in numbered(100)]
    )
    schema = {"features": {"id": "int64"}}
    with pytest.raises(DataError, match="over `max_rejects=2`") as raised:
        run(schema=schema, max_rejects=2)
    assert "Found 5" not in str(raised.value), "it read on to the end"
    kill(3, "chunk", schema=schema, max_rejects=5)
    assert run(schema=schema, max_rejects=5) == "4 surveyed chunks, 3 chunks."
    rejects = next(data for path, data in files_in("out").items() if "rejects" in path)
    assert [json.loads(line)["row"] for line in rejects.splitlines()] == [1, 21, 41, 61, 81]


def test_checkpoints_that_nobody_came_back_for_are_cleared(tmp_path):
    for output in ("old", "recent"):
        kill(1, "chunk", output=output, scratch="scratch")
        for path in tmp_path.glob("scratch/**/*") if output == "old" else ():
            os.utime(path, (0, 0))
    assert len(os.listdir("scratch")) == 1
    assert run(output="recent", scratch="scratch") == "4 surveyed chunks, 1 chunk."
