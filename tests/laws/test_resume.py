"""The bytes do not depend on a resume, wherever the run before was killed and whatever it left torn."""

import dataclasses
import inspect
import os
import random

import pytest

import shardwright
from shardwright.dataset.layout import WORK_FOLDER
from shardwright.plan import plan, scan
from shardwright.shuffle import groups
from shardwright.sources import model
from tests.support.jobs import files_in
from tests.support.resuming import at_every_chunk, killed_at


def tear(folder, rng):
    """As a power cut may, since nothing there is flushed."""
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path.stat().st_size)
    for path in rng.sample(files, min(len(files), rng.choice([0, 0, 1, 2]))):
        data = bytearray(path.read_bytes())
        data[at := rng.randrange(len(data))] ^= 1
        if rng.random() < 0.2:
            os.remove(path)
        else:
            path.write_bytes(rng.choice([data, data[:at]]))


def test_a_run_that_is_killed_at_random_and_resumed_gives_the_same_bytes(job, written, monkeypatch):
    if job.map:  # What a function object refers to cannot be known, so it would never be resumed.
        (job.folder / "maps.py").write_text(inspect.getsource(job.map))
        job = dataclasses.replace(job, map=f"{job.folder}/maps.py:{job.map.__name__}")
        written = job.run("named")
    monkeypatch.setattr(model, "CHUNK_BYTES", 700)
    monkeypatch.setattr(groups, "LOAD_BYTES", 2500)
    monkeypatch.setattr(scan, "HELD_CHUNK_BYTES", 500)
    rng, out = random.Random(repr(job.rows)), job.folder / "resumed"
    monkeypatch.setattr(plan, "_HELD_INPUT_BYTES", range(len(job.rows) % 3 and 1 << 30))
    at_every_chunk(monkeypatch, rng)
    with killed_at(rng.randrange(1, 25)) as killed:
        job.run("resumed", workers=rng.choice([1, 2]))
    if killed:
        with pytest.raises(shardwright.DatasetError):
            shardwright.load(out)
        tear(out / WORK_FOLDER, rng)
        job.run("resumed", workers=rng.choice([1, 2]))
    assert files_in(out) == files_in(written)
