"""Measures the readers on a converted click log, and prints each figure beside its target.

Usage: python -m benchmarks.reading DATASET_DIR
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

import shardwright
from shardwright.dataset import layout
from shardwright.dataset.manifest import Split, parse_manifest

BATCH_SIZE = 4096
MOST_RECORDS = 500_000
RANDOM_READS = 100_000
MANY_SHARDS = 100_000
TRIES = 3


def measure(dataset_dir: str | os.PathLike[str]) -> dict[str, Any]:
    """Each figure is the best of three tries, in CPU time but for that of a new process."""
    dataset = shardwright.load(dataset_dir)
    return {
        "import_and_load_seconds": _import_and_load(dataset_dir),
        "instructions_seconds": _instructions(Path(dataset_dir)),
        "random_reads_per_second": {
            form: _random_reads(dataset, form) for form in ("records", "rows", "tensors")
        },
        "batch_cpu_microseconds_per_record": _batches(dataset),
    }


def _best(work: Callable[[], object], clock: Callable[[], float] = time.process_time) -> float:
    times = []
    for _ in range(TRIES):
        start = clock()
        work()
        times.append(clock() - start)
    return min(times)


def _drain(items: Iterable[object]) -> None:
    for _ in items:
        pass


def _import_and_load(folder: str | os.PathLike[str]) -> float:
    """A whole new process, with Python's own start."""
    command = [
        sys.executable,
        "-c",
        "import sys, shardwright; shardwright.load(sys.argv[1])",
        os.fspath(folder),
    ]
    return _best(lambda: subprocess.run(command, check=True), time.perf_counter)


def _instructions(folder: Path) -> float:
    """From a manifest of many shards on disk to the list of instructions."""
    manifest = parse_manifest((folder / layout.MANIFEST).read_bytes(), str(folder))
    template, model = layout.shard_template("tfds", None), manifest.splits[0].shards[0]
    shards = [
        replace(
            model,
            file=replace(
                model.file, path=layout.shard_path(template, manifest.name, "train", i, MANY_SHARDS)
            ),
            index=replace(model.index, path=layout.index_path("train", i)),
        )
        for i in range(MANY_SHARDS)
    ]
    with tempfile.TemporaryDirectory() as large:
        rows = replace(manifest.rows, written=model.records * MANY_SHARDS)
        described = replace(manifest, splits=[Split("train", shards)], rows=rows, missing={})
        Path(large, layout.MANIFEST).write_bytes(described.to_json())
        del shards, described
        return _best(lambda: shardwright.load(large).splits["train[:90%]+train[95%:]"].file_instructions)


def _random_reads(dataset: shardwright.Dataset, form: Any) -> float:
    """The first try warms the system's cache."""
    source = dataset.source("all", form=form)
    positions = random.Random(0).choices(range(len(source)), k=RANDOM_READS)
    return RANDOM_READS / _best(lambda: _drain(map(source.__getitem__, positions)))


def _batches(dataset: shardwright.Dataset) -> dict[str, float]:
    """The CPU time of all threads. Both sides check CRCs and decode every feature."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow as tf

    name = max(dataset.splits, key=lambda name: dataset.splits[name].num_examples)
    records = min(dataset.splits[name].num_examples, MOST_RECORDS)
    split, spec = f"{name}[:{records}]", dataset.feature_spec()
    compression = (dataset._folders[0].compression or "").upper()
    serialized = tf.data.TFRecordDataset(dataset.splits[split].filepaths, compression).take(records)
    readers = {
        "tensorflow": lambda: serialized.batch(BATCH_SIZE).map(
            lambda batch: tf.io.parse_example(batch, spec)
        ),
        "arrow": lambda: dataset.arrow_batches(split, batch_size=BATCH_SIZE),
        "numpy, hashed": lambda: dataset.numpy_batches(split, batch_size=BATCH_SIZE, hash_buckets=2**20),
        "numpy, str objects": lambda: dataset.numpy_batches(split, batch_size=BATCH_SIZE),
        "training, hashed": lambda: dataset.training_batches(
            split, batch_size=BATCH_SIZE, hash_buckets=2**20
        ),
    }
    return {
        reader: _best(lambda make=make: _drain(make())) / records * 1e6 for reader, make in readers.items()
    }


def described(figures: dict[str, Any]) -> dict[str, float]:
    batches, reads = dict(figures["batch_cpu_microseconds_per_record"]), figures["random_reads_per_second"]
    theirs = batches.pop("tensorflow")
    return {
        "`TFRecordDataset` with `parse_example`: CPU microseconds a record": theirs,
        **{f"Batches ({name}): share of that": ours / theirs for name, ours in batches.items()},
        **{f"Random access: {form} a second": rate for form, rate in reads.items()},
        f"File instructions over {MANY_SHARDS:,} shards: seconds": figures["instructions_seconds"],
        "`import shardwright` and `load`: seconds": figures["import_and_load_seconds"],
    }


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print("\n".join(f"{what}: {found:,.2f}" for what, found in described(measure(sys.argv[1])).items()))
