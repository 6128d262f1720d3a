"""Fails each storage operation of a run in turn, then checks the promise and the re-run."""

import itertools
import os
import re
import threading
import time
from contextlib import contextmanager, suppress

import pytest

import shardwright
from shardwright import storage
from shardwright.dataset.layout import TOMBSTONE
from shardwright.pipelines import convert
from shardwright.storage import lock
from tests.support.jobs import files_in, numbered, write_csv
from tests.support.promise import THOROUGH, cut_short, records_in, what_a_reader_gets
from tests.support.resuming import killed_at
from tests.support.servers import watching

pytest_plugins = ["tests.support.servers"]

CHANGES = {"open_write", "write_bytes", "copy", "remove", "remove_tree", "sync_folder"}
OLD = {"shards": 2, "seed": 1, "workers": 1}
NEW = {"split": "train=1", "workers": 1, "overwrite": True}


class Faults:
    """Fails operation number `at`: "before" it takes effect, "after", or "and all later", as in a crash."""

    def __init__(self, at=None, when=None):
        self.at, self.when = at, when
        self.seen = []
        self._lock = threading.Lock()

    @contextmanager
    def around(self, name):
        with self._lock:
            number = len(self.seen)
            self.seen.append(name)
        if (self.when, number) == ("before", self.at) or (self.when == "and all later" and number > self.at):
            raise shardwright.StorageError("No space left on device.")
        yield
        if number == self.at:
            raise shardwright.StorageError("The connection was lost.")


class FaultyStore:
    def __init__(self, store, faults):
        self._store, self._faults = store, faults

    @contextmanager
    def open_write(self, url):
        with self._faults.around("open_write"), self._store.open_write(url) as file:
            yield file

    def __getattr__(self, name):
        operation = getattr(self._store, name)
        return operation if name == "remove_if_empty" else self._faults.around(name)(operation)


def run_with(faults, table, folder):
    real = storage.store_for
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage, "store_for", lambda url: FaultyStore(real(url), faults))
        try:
            convert(table, folder, **NEW)
        except shardwright.StorageError:
            return False
    return True


@pytest.mark.parametrize("when", ["before", "after", "and all later"])
@pytest.mark.parametrize("overwrite", [False, True], ids=["first", "overwrite"])
@pytest.mark.parametrize("place", ["disk", "s3"])
def test_the_promise_holds_and_the_same_command_finishes(place, overwrite, when, tmp_path, request):
    root = request.getfixturevalue("s3_bucket") if place == "s3" else str(tmp_path)
    store, table = storage.store_for(root), write_csv(tmp_path / "table.csv", numbered(20))
    convert(table, f"{root}/old", **OLD)
    old_files, known = files_in(f"{root}/old"), {"old": records_in(shardwright.load(f"{root}/old"))}
    folders = (f"{root}/{number}" for number in itertools.count())

    def prepared():
        folder = next(folders)
        for path, data in old_files.items() if overwrite else ():
            store.write_bytes(f"{folder}/{path}", data)
        return folder

    undisturbed, counting = prepared(), Faults()
    assert run_with(counting, table, undisturbed)
    new_files, known["new"] = files_in(undisturbed), records_in(shardwright.load(undisturbed))
    # An operation that changes nothing has no "after".
    cases = [at for at, name in enumerate(counting.seen) if when == "before" or name in CHANGES]
    assert len(cases) > 15
    if not THOROUGH:
        step = {"disk": 2, "s3": 8}[place] if when == "before" else {"disk": 1, "s3": 4}[place]
        cases = cases[overwrite::step]

    for at in cases:
        folder, faults = prepared(), Faults(at, when)
        opened = shardwright.load(folder) if overwrite else None
        succeeded = run_with(faults, table, folder)
        case = f"operation {at}, {faults.seen[at]}"
        got = what_a_reader_gets(folder, **known)
        assert got == "new" or not succeeded, case
        if overwrite:
            assert what_a_reader_gets(folder, opened, **known) in ("old", "error"), case
            if "copy" not in faults.seen[: at + 1] and "sync_folder" not in faults.seen[: at + 1]:
                assert got == ("new" if succeeded else "old"), case
        waits = got != "new" and (
            store.stat(f"{folder}/.shardwright/journal.json") or (got == "error" and overwrite)
        )
        again = Faults()
        assert run_with(again, table, folder), case
        assert files_in(folder) == new_files, case
        assert not (waits and "open_write" in again.seen), f"converted again after {case}"


def is_change(request):
    return request.command not in ("GET", "HEAD")


def is_outside_staging(request):
    """Whether it changes a file whose name is used again."""
    return is_change(request) and not re.search("/(run|lock)-", request.path)


def changes_manifest(request):
    return is_change(request) and request.path.split("?")[0].endswith("shardwright.json")


def published_in(folder):
    return {path: data for path, data in files_in(folder).items() if not path.startswith(".shardwright")}


class Mishap:
    """For `watching`: request number `at` fails for good, or gets no answer until the client gives it up."""

    def __init__(self, at, how):
        self.at, self.how, self.request = at, how, None
        self._numbers = itertools.count()

    def __call__(self, request):
        if next(self._numbers) != self.at:
            return None
        self.request = request
        if self.how != "fail":
            request.rfile.read(1)  # It returns when the client hangs up.
        return 400, b"<Error><Code>InvalidRequest</Code></Error>"


@pytest.mark.parametrize("how", ["fail", "hang", "land late"])
def test_each_request_of_an_overwrite_in_turn(how, s3_bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.read_timeout", 1)
    table, store = write_csv(tmp_path / "table.csv", numbered(20)), storage.store_for(s3_bucket)
    old, new = f"{s3_bucket}/old", f"{s3_bucket}/new"
    convert(table, old, **OLD), convert(table, new, **OLD)
    with watching(new) as seen:
        convert(table, new, **NEW)
    old_files, new_files = files_in(old), files_in(new)
    known = {"old": records_in(shardwright.load(old)), "new": records_in(shardwright.load(new))}
    cases = [at for at, request in enumerate(seen) if how != "land late" or is_change(request)]
    assert len(cases) > 30
    for at in cases if THOROUGH else cases[3 :: len(cases) // 6]:
        folder, mishap, succeeded = f"{s3_bucket}/{at}", Mishap(at, how), False
        for path, data in old_files.items():
            store.write_bytes(f"{folder}/{path}", data)
        with watching(folder, mishap), suppress(shardwright.StorageError):
            succeeded = convert(table, folder, **NEW).status == "written"
        if how == "land late":
            mishap.request.land()
        case = f"request {at}"
        assert succeeded or how == "fail", case
        assert what_a_reader_gets(folder, **known) == "new" or not succeeded, case
        assert not succeeded or published_in(folder) == new_files, case
        convert(table, folder, **NEW)
        assert files_in(folder) == new_files, case


def test_no_late_request_harms_a_later_dataset_even_with_the_same_bytes(s3_bucket, tmp_path):
    table, out = write_csv(tmp_path / "table.csv", numbered(20)), f"{s3_bucket}/out"
    earlier = []
    for options in (OLD, NEW, NEW, OLD):
        with watching(out) as seen:
            convert(table, out, **{**options, "overwrite": True, "force": True})
        earlier += filter(is_outside_staging, seen)
        files = published_in(out)
        for request in reversed(earlier):  # In order, they would only make the same commits again.
            request.land()
        assert published_in(out) == files
        assert not storage.store_for(out).stat(f"{out}/.shardwright/journal.json")


def test_a_late_removal_spares_the_journal_of_a_later_commit(s3_bucket, tmp_path):
    table, out = write_csv(tmp_path / "table.csv", numbered(20)), f"{s3_bucket}/out"
    with watching(out) as seen:
        convert(table, out, **OLD)
    with cut_short(out):
        convert(table, out, **NEW)
    for request in filter(is_outside_staging, seen):
        request.land()
    assert "Nothing was converted again" in convert(table, out, **NEW).notices[-1]


def test_the_same_job_mends_a_tombstone_that_landed_late(tmp_path):
    """As it could on Azure, before a copy there named the version that it replaces."""
    table, out = write_csv(tmp_path / "table.csv", numbered(20)), tmp_path / "out"
    convert(table, out, **OLD)
    files = files_in(str(out))
    (out / "shardwright.json").write_bytes(TOMBSTONE)
    with pytest.raises(shardwright.DatasetError, match="is being replaced"):
        shardwright.load(out)
    with pytest.raises(shardwright.DatasetError, match="is in the way"):
        convert(table, out, **NEW)
    convert(table, out, **OLD)
    assert files_in(str(out)) == files


def test_a_server_with_no_conditional_removal(s3_bucket, tmp_path):
    table, out = write_csv(tmp_path / "table.csv", numbered(20)), f"{s3_bucket}/out"

    def fault(request):
        if request.command == "DELETE" and "If-Match" in request.headers:
            return 501, b"<Error><Code>NotImplemented</Code></Error>"
        return None

    with watching(out, fault):
        convert(table, out, **OLD), convert(table, out, **NEW)
    convert(table, f"{s3_bucket}/new", **NEW)
    assert files_in(out) == files_in(f"{s3_bucket}/new")


def test_shards_in_a_bucket_are_taken_up(bucket, tmp_path):
    table, options = write_csv(tmp_path / "table.csv", numbered(20)), {"shards": 3, "scratch": tmp_path / "s"}
    convert(table, f"{bucket}/whole", **options)
    with killed_at(2, "shard"):
        convert(table, f"{bucket}/out", **options)
    assert "1 chunk, 2 shards" in convert(table, f"{bucket}/out", **options).notices[0]
    assert files_in(f"{bucket}/out") == files_in(f"{bucket}/whole")
    assert not os.listdir(tmp_path / "s")


def test_a_commit_outlasts_a_hung_renewal_and_429s(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 3.0)
    table, out = write_csv(tmp_path / "table.csv", numbered(20)), f"{bucket}/out"
    convert(table, out, **OLD)
    convert(table, f"{bucket}/new", **NEW)
    withdrawn, hung, over, refused = threading.Event(), threading.Event(), threading.Event(), set()

    def fault(request):
        is_claim = "lock-" in request.path and request.command in ("PUT", "POST")
        if changes_manifest(request):
            withdrawn.set()
        elif is_claim and withdrawn.is_set() and not hung.is_set():
            hung.set()
            over.wait(60)
            return 400, b"{}"
        elif "features.json" in request.path and withdrawn.is_set() and not refused:
            refused.add(request.path)
            time.sleep(lock.LEASE_SECONDS)
            return 429, b"<Error><Code>SlowDown</Code></Error>" if bucket[0] == "s" else b"{}"
        return None

    with watching(bucket, fault) as seen:
        try:
            assert convert(table, out, **NEW).status == "written"
        finally:
            over.set()
    assert hung.is_set() and refused
    assert files_in(out) == files_in(f"{bucket}/new")
    assert sum(map(changes_manifest, seen)) == 2, "the lock was lost, and the commit made again"


def test_data_is_flushed_before_the_manifest_is_placed(tmp_path, monkeypatch):
    flushed, unflushed_at_manifest, fsync, replace = set(), [], os.fsync, os.replace
    out = tmp_path / "out"

    def watched_replace(source, target):
        if target == str(out / "shardwright.json"):
            files = [path for path in out.rglob("*") if ".shardwright" not in path.relative_to(out).parts]
            unflushed_at_manifest.append(
                [path for path in [out, *files] if path.stat().st_ino not in flushed]
            )
        replace(source, target)

    monkeypatch.setattr(
        os, "fsync", lambda descriptor: (fsync(descriptor), flushed.add(os.fstat(descriptor).st_ino))
    )
    monkeypatch.setattr(os, "replace", watched_replace)
    convert(write_csv(tmp_path / "table.csv", numbered(20)), out, shards=2)
    assert unflushed_at_manifest == [[]]
