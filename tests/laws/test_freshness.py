"""A dataset that is called up to date is the one that `--force` would make."""

import json
import os
import random
import sys

import pytest

import shardwright
from shardwright import DatasetError
from shardwright.dataset.layout import READS
from shardwright.sources import model
from shardwright.steps.map import caller
from shardwright.storage import reads
from tests.laws.drawing import FORMS
from tests.support.examples import write_text
from tests.support.jobs import files_in, rows_in

HEAD = "import functools, glob, json, pathlib\nimport numpy\n"
# Ways for a map to come by a number that lies in data/rate.txt.
WAYS = {
    "in each call": "rate = lambda: json.load(open('data/rate.txt'))",
    "as it is imported": "RATE = int(pathlib.Path('data/rate.txt').read_text())\nrate = lambda: RATE",
    "once": "rate = functools.cache(lambda: int(numpy.loadtxt('data/rate.txt')))",
    "beside itself": "rate = lambda: int((pathlib.Path(__file__).parent / 'data/rate.txt').read_text())",
    "by a glob": "rate = lambda: sum(int(open(name).read()) for name in glob.glob('data/*.txt'))",
}
USE = "\ndef f(row):\n    return row | {'n': row['n'] + 1000 * rate()}\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write_text(tmp_path, "1", "data/rate.txt")
    return tmp_path


def run(table="t.csv", **options):
    return shardwright.convert(table, "out", **{"workers": 1, "overwrite": True, "shuffle": False} | options)


def test_a_drawn_job_is_up_to_date_until_something_that_it_read_changes(job, folder):
    rng = random.Random(repr(job.steps))
    way, table = rng.choice(list(WAYS)), folder / f"table.{job.form}"
    write_text(folder, HEAD + WAYS[way] + USE, "m.py")
    FORMS[job.form](job.rows, table)
    options = job.writing | {"steps": job.steps, "map": "m.py:f", "min_rows": 0}
    assert [run(table, **options).status for _ in range(2)] == ["written", "up to date"]
    matters, change = rng.choice(
        [
            (True, lambda: write_text(folder, "2", "data/rate.txt")),
            (True, lambda: write_text(folder, HEAD + WAYS[way] + USE.replace("1000", "2000"), "m.py")),
            (True, lambda: FORMS[job.form](job.rows[1:], table)),
            (way == "by a glob", lambda: write_text(folder, "5", "data/more.txt")),
            (False, lambda: os.utime("data/rate.txt", (1, 1))),
        ]
    )
    change()
    assert run(table, **options).status == ("written" if matters else "up to date")
    if not matters:
        kept = files_in(folder / "out")
        run(table, force=True, **options)
        assert files_in(folder / "out") == kept


@pytest.mark.parametrize("way", WAYS)
def test_changed_data_of_a_map(folder, way):
    write_text(folder, "n\n7\n", "t.csv")
    write_text(folder, HEAD + WAYS[way] + USE, "m.py")
    assert [run(map="m.py:f").status for _ in range(2)] == ["written", "up to date"]
    write_text(folder, "2", "data/rate.txt")
    with pytest.raises(DatasetError, match=r"data/rate\.txt has changed"):
        run(map="m.py:f", overwrite=False)
    assert run(map="m.py:f").status == "written" and rows_in(folder / "out") == [{"n": 2007}]


def test_a_file_that_a_map_missed_counts_and_one_that_it_wrote_does_not(folder):
    write_text(folder, "n\n7\n", "t.csv")
    source = """import os, tempfile
def f(row):
    print(row, file=open("log.txt", "a"))
    with tempfile.NamedTemporaryFile() as scratch:
        open(scratch.name).read()
    try:
        return {"n": int(open("override.txt").read())}
    except FileNotFoundError:
        return row
"""
    write_text(folder, source, "m.py")
    assert [run(map="m.py:f").status for _ in range(2)] == ["written", "up to date"]
    write_text(folder, "8", "override.txt")
    assert run(map="m.py:f").status == "written" and rows_in(folder / "out") == [{"n": 8}]


def test_the_same_map_in_another_folder_reads_other_files(folder, monkeypatch):
    write_text(folder, "n\n7\n", "t.csv")
    for rate in "12":
        write_text(folder, HEAD + WAYS["beside itself"] + USE, f"{rate}/m.py")
        write_text(folder, rate, f"{rate}/data/rate.txt")
        monkeypatch.chdir(folder / rate)
        shardwright.convert(folder / "t.csv", folder / "out", map="m:f", overwrite=True)
        assert rows_in(folder / "out") == [{"n": int(rate) * 1000 + 7}]


def test_a_dataset_whose_run_listed_nothing_is_built_again(folder):
    write_text(folder, "n\n7\n", "t.csv")
    write_text(folder, HEAD + WAYS["in each call"] + USE, "m.py")
    run(map="m.py:f")
    manifest = json.loads((folder / "out/shardwright.json").read_text())
    manifest["side_files"] = [file for file in manifest["side_files"] if file["path"] != READS]
    (folder / "out/shardwright.json").write_text(json.dumps(manifest))
    (folder / "out" / READS).unlink()
    assert [run(map="m.py:f", overwrite=False).status for _ in range(2)] == ["written", "up to date"]


NAMED = {"schema": {"features": {"doc": {"type": "file", "column": "p"}}}, "max_rejects": 1}


def test_changed_named_files(folder):
    write_text(folder, "p\na.txt\nlink.txt\nlate.txt\n", "t.csv")
    for name in "abc":
        write_text(folder, name, f"{name}.txt")
    (folder / "link.txt").symlink_to("b.txt")
    for expected, change in (
        ("a b", lambda: None),
        ("AA b", lambda: write_text(folder, "AA", "a.txt")),
        ("AA b z", lambda: write_text(folder, "z", "late.txt")),
        (
            "AA cc z",
            lambda: (os.remove("link.txt"), os.symlink(write_text(folder, "cc", "c.txt"), "link.txt")),
        ),
        ("cc z", lambda: os.remove("a.txt")),
    ):
        change()
        assert [run(**NAMED).status for _ in range(2)] == ["written", "up to date"]
        assert [row["doc"] for row in shardwright.load("out").rows()] == expected.encode().split()


@pytest.mark.parametrize("options", [NAMED, {"map": "m.py:f"}], ids=["named", "opened by a map"])
def test_many_files_give_one_list_whatever_the_chunks_and_workers(folder, monkeypatch, options):
    names = [write_text(folder, str(n), f"data/{n}.txt").name for n in range(300)]
    write_text(folder, "p\n" + "".join(f"data/{name}\n" for name in names * 2), "t.csv")
    write_text(folder, "f = lambda row: {'text': open(row['p']).read()}", "m.py")
    run(**options)
    listed = (folder / "out" / READS).read_text()
    assert [os.path.basename(json.loads(line)["file"]) for line in listed.splitlines()] == sorted(names)
    monkeypatch.setattr(model, "CHUNK_BYTES", 700)
    monkeypatch.setattr(caller, "SECONDS_BEFORE_WORKERS", 0)
    monkeypatch.setattr(reads, "_MOST_HELD", 10)
    monkeypatch.setattr(reads, "_PARTS_AT_ONCE", 3)
    run(force=True, workers=2, **options)
    assert (folder / "out" / READS).read_text() == listed
    write_text(folder, "other", "data/299.txt")
    with pytest.raises(DatasetError, match=r"299\.txt has changed"):
        run(overwrite=False, **options)
