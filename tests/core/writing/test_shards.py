import os
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from shardwright.errors import StorageError
from shardwright.records.frames import Records
from shardwright.writing.options import WriteOptions
from shardwright.writing.shards import Output, ShardWriter
from tests.oracles.records import frame


@pytest.fixture
def target(tmp_path):
    return Output(str(tmp_path), "test", options=WriteOptions(name="data"))


def piece(payload):
    framed = frame(payload)
    return Records.in_a_run(np.frombuffer(framed, np.uint8), np.array([len(framed)]))


def staged(target):
    return sorted(path.name for path in Path(target.staging).iterdir())


def test_a_shard_is_flushed_while_the_next_is_made_and_reported_only_then(target, monkeypatch):
    next_began, overlapped = threading.Event(), []
    monkeypatch.setattr(os, "fsync", lambda _: overlapped.append(next_began.wait(30)))

    def second_pieces():
        assert all(name.endswith("partial") for name in staged(target))
        next_began.set()
        yield piece(b"second")

    writer = ShardWriter(target)
    assert writer.write("train", 0, 2, [piece(b"first")]) == []
    (first,) = writer.write("train", 1, 2, second_pieces())
    assert (first.number, Path(first.file.url).read_bytes()) == (0, frame(b"first"))
    (second,) = writer.finish()
    assert (second.number, Path(second.file.url).read_bytes()) == (1, frame(b"second"))
    assert overlapped == [True] * 4
    assert writer.finish() == []


@pytest.mark.parametrize("is_last", [False, True])
def test_a_failed_flush_is_raised_and_leaves_no_file(target, monkeypatch, is_last):
    def fail(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    writer = ShardWriter(target)
    writer.write("train", 0, 2, [piece(b"first")])
    with pytest.raises(StorageError, match="No space left"):
        writer.finish() if is_last else writer.write("train", 1, 2, [piece(b"second")])
    assert staged(target) == []


def test_nothing_is_still_being_written_once_a_shard_has_failed(target, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: time.sleep(0.1))

    def failing_pieces():
        yield piece(b"second")
        raise StorageError("The scratch space was cut short.")

    writer = ShardWriter(target)
    writer.write("train", 0, 2, [piece(b"first")])
    with pytest.raises(StorageError, match="cut short"):
        writer.write("train", 1, 2, failing_pieces())
    assert [name.endswith("partial") for name in staged(target)] == [False, False]
