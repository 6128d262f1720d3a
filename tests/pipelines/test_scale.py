"""Checks the formulas of docs/scale.md at a reduced size, with blocks carried as they are on a cluster."""

import math
import pickle
from collections import Counter, defaultdict

import pytest

from shardwright.pipelines.job import Job
from shardwright.pipelines.running import Conversion
from shardwright.runtime.runtime import Runtime
from shardwright.shuffle import blocks
from shardwright.shuffle.blocks import MOST_BINS
from shardwright.sources import model
from shardwright.storage.local import LocalStore
from shardwright.transforms import read_table, write_dataset
from shardwright.writing import shards as plan
from tests.support.jobs import write_csv

FILES, CHUNK, RUN, SHARD, RANGES = 5, 40_000, 49_000, 20_000, 8


def observe(tmp_path, monkeypatch, rows_per_file, **options):
    for name in range(FILES):
        rows = [{"id": 10**6 + i, "text": f"t{name}-{i:07}-" + "x" * 20} for i in range(rows_per_file)]
        write_csv(tmp_path / f"in/{name}.csv", rows)
    seen = defaultdict(list)
    with monkeypatch.context() as patch:

        def spy(owner, name, note):
            original = getattr(owner, name)

            def noting(*args):
                result = original(*args)
                result = list(result) if name == "cut" else result
                seen[name].append(note(args, result))
                return result

            patch.setattr(owner, name, noting)

        for owner, name, value in [
            (model, "CHUNK_BYTES", CHUNK),
            (blocks, "RUN_BYTES", RUN),
            (write_dataset, "RUN_BYTES", RUN),
            (plan, "RANGES", RANGES),
            (write_dataset, "MOST_SHARDS_IN_ONE_ROUND", RANGES),
        ]:
            patch.setattr(owner, name, value)
        spy(read_table, "survey_chunk", lambda *_: 1)
        spy(blocks.CarriedBlock, "cut", lambda _, parts: [part.nbytes for _, part in parts])
        spy(blocks.Merger, "merge", lambda _, merged: merged[1].nbytes)
        spy(write_dataset, "stage_metadata", lambda args, _: len(pickle.dumps(args[1:])))
        for operation in ("open_write", "copy"):
            spy(LocalStore, operation, lambda args, _: args[-1])
        job = Job.of({"inputs": tmp_path / "in", "output": tmp_path / "out", "workers": 1, **options})
        run = Conversion(job)
        run.runtime = Runtime()  # It still runs here, but is built as for a cluster.
        summary = run.run()
    return summary, seen


def test_tasks_blocks_shuffle_bytes_requests_and_memory(tmp_path, monkeypatch):
    summary, seen = observe(tmp_path, monkeypatch, 4000, shard_size=SHARD)
    size, shards = summary.splits["train"]["bytes"], summary.splits["train"]["shards"]
    compact = summary.rows["written"] * max(12 + 2 + 3 + 31, 64)  # Two keys, an id and a text.
    sizes = [block for parts in seen["cut"] for block in parts]
    shards_in_range = math.ceil(shards / max(RANGES, math.isqrt(shards)))
    ranges = math.ceil(shards / shards_in_range)

    assert len(seen["survey_chunk"]) == FILES * math.ceil(summary.details["input_bytes"] / FILES / CHUNK)
    assert shards == math.ceil(size / SHARD) > 8 * RANGES
    assert sum(sizes) == 2 * compact
    assert len(sizes) == pytest.approx(compact / RUN * (ranges + shards_in_range), rel=0.15)
    assert max(sizes) <= RUN
    assert max(seen["merge"]) <= 1.25 * RUN

    def is_data(url):
        return "tfrecord" in url or url.endswith(".idx")

    assert Counter(map(is_data, seen["copy"])) == {True: 2 * shards, False: 5}
    assert sum("/run-" in url for url in seen["open_write"]) == 2 * shards + 6


def test_what_one_worker_holds_does_not_grow_with_the_rows(tmp_path, monkeypatch):
    summary, seen = observe(tmp_path, monkeypatch, 10_000, shards=4)
    histogram, the_rest = 24 * MOST_BINS, 10_000
    assert summary.rows["written"] > 10 * MOST_BINS
    assert seen["stage_metadata"][0] <= histogram + the_rest
