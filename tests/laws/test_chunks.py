"""The bytes do not depend on chunking, merge order, workers, processes or runner."""

from shardwright.plan import plan, scan
from shardwright.shuffle import groups
from shardwright.sources import model
from shardwright.steps.registry import parse_steps
from shardwright.transforms import Apply, ReadTable, WriteDataset, read_table
from shardwright.transforms.stages import plumbing
from tests.support.jobs import files_in
from tests.support.pipelines import pipeline
from tests.support.resuming import in_processes


def test_small_chunks_on_other_workers_give_the_same_bytes(job, written, monkeypatch):
    monkeypatch.setattr(model, "CHUNK_BYTES", 700)
    monkeypatch.setattr(groups, "LOAD_BYTES", 2500)
    monkeypatch.setattr(scan, "HELD_CHUNK_BYTES", 500)
    monkeypatch.setattr(groups, "BROADCAST_BYTES", 0)
    monkeypatch.setattr(plan, "_HELD_INPUT_BYTES", range(1 << 30))
    if len(job.rows) % 3 == 0:
        monkeypatch.setattr(read_table, "LEAST_BYTES_KEPT", 0)
        calls = in_processes(monkeypatch)
        job.run("cut", workers=2)
        assert calls and all(calls)
    else:
        if len(job.rows) % 3 == 1:  # As on Flink and Spark, where rows and records wait in staging.
            monkeypatch.setattr(plumbing, "PortableRunner", object)
        with pipeline(2, as_on_a_cluster=True) as running:
            table = running | ReadTable(job.input, map=job.map) | Apply(*parse_steps(job.steps))
            _ = table | WriteDataset(job.folder / "cut", **job.writing)
    assert files_in(job.folder / "cut") == files_in(written)
