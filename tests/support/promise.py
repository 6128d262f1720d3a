"""Whatever befalls a run, a reader gets the whole old dataset, the whole new one, or an error."""

import os
from contextlib import contextmanager

import pytest

import shardwright
from shardwright import storage
from shardwright.commit.destination import digest_of
from shardwright.commit.publish import StagedDataset, commit

# By default CI tries a seeded share of the slowest cases.
THOROUGH = bool(os.environ.get("SHARDWRIGHT_THOROUGH"))


def stage(target, files):
    """Stages the files of a finished dataset, as a job's workers would have."""
    staged = [target.stage_bytes(path, data) for path, data in files.items()]
    return StagedDataset(staged, digest_of(files["shardwright.json"]))


@contextmanager
def before_each(operation, folder, action):
    """Calls `action` with the arguments of each such operation of the folder's store."""
    store = type(storage.store_for(str(folder)))
    original = getattr(store, operation)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, operation, lambda self, *given: (action(*given), original(self, *given))[1])
        yield


@contextmanager
def cut_short(folder):
    """A commit in this block fails with the old dataset withdrawn, and the new one partly in place."""

    def fail(_, target):
        if target.endswith(".idx"):
            raise shardwright.StorageError("The server answered 429.")

    with before_each("copy", folder, fail), pytest.raises(Exception, match="answered 429"):
        yield
    assert what_a_reader_gets(folder) == "error"


def leave_waiting(target, files):
    staged = stage(target, files)
    with cut_short(target.folder):
        commit(target, staged)
    return staged


def records_in(dataset):
    return [bytes(record) for record in dataset.records()]


def what_a_reader_gets(folder, opened=None, **known):
    """The name of the known dataset that it reads, or "error"."""
    try:
        records = records_in(opened or shardwright.load(folder))
    except shardwright.DatasetError:
        return "error"
    names = [name for name, expected in known.items() if records == expected]
    assert names, f"a reader got {len(records)} records that are neither dataset"
    return names[0]
