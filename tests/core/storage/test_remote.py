import errno
import multiprocessing
import os
import random
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from shardwright.errors import StorageError, UsageError
from shardwright.storage import glob, match, store_for
from shardwright.storage.remote import store as remote
from tests.support.servers import SECRET, QuietHandler, scoped_to, serving, unfinished_uploads, watching

pytest_plugins = ["tests.support.servers"]

DATA = random.Random(0).randbytes(10_000) + b"\r"


def test_files_are_written_read_copied_and_removed(bucket):
    store, url = store_for(bucket), f"{bucket}/a/file"
    assert (store.stat(url), store.list_names(bucket), store.is_folder(bucket)) == (None, [], False)
    store.write_bytes(url, DATA)
    store.write_bytes(f"{bucket}/ab", b"")
    store.copy(url, f"{bucket}/a/b/copy")

    assert store.read_bytes(f"{bucket}/a/b/copy") == DATA
    assert store.read_bytes(f"{bucket}/ab") == b""
    assert store.list_names(bucket) == ["a", "ab"]
    assert store.list_files(f"{bucket}/a") == [store.stat(f"{bucket}/a/b/copy"), store.stat(url)]
    assert store.stat(f"{bucket}/a") is None
    assert store.is_folder(f"{bucket}/a") and not store.is_folder(url)
    assert store.is_folder(bucket.removesuffix("/data")) and store.stat(bucket.removesuffix("/data")) is None

    before = store.stat(url)
    store.write_bytes(url, DATA[::-1])
    assert store.stat(url).version != before.version

    store.remove_tree(f"{bucket}/a")
    store.remove(url)
    assert store.list_names(bucket) == ["ab"]
    for read in (
        store.read_bytes,
        store.open_ranges,
        lambda gone: store.copy(gone, url + "2"),
    ):
        with pytest.raises(FileNotFoundError):
            read(url)


def test_ranges_fetch_only_what_is_asked(bucket):
    store, url = store_for(bucket), f"{bucket}/file"
    store.write_bytes(url, DATA)
    with watching(bucket) as seen:
        ranges = store.open_ranges(url)
        assert ranges.read(10, 20) == DATA[10:20]
        assert ranges.read(20_000, 30_000) == b""
        buffer = bytearray(100)
        assert ranges.read_into(9_990, buffer) == 11 and buffer[:11] == DATA[9_990:]
    assert [request.headers["Range"] for request in seen] == [None, "bytes=10-19", "bytes=9990-10000"]


def test_names_are_never_taken_as_patterns(bucket):
    store = store_for(bucket)
    names = ["x1.csv", "x[1].csv", "x*.csv", "x?.csv", "x#1", "é +%20{0}&=.csv"]
    for name in names:
        store.write_bytes(f"{bucket}/[d]/{name}", name.encode())
    assert store.list_names(f"{bucket}/[d]") == sorted(names)
    for name in names[1:]:
        store.copy(f"{bucket}/[d]/{name}", f"{bucket}/*/{name}")
        store.remove(f"{bucket}/[d]/{name}")
        assert store.open_ranges(f"{bucket}/*/{name}").read(0, 99) == name.encode()
    store.remove_tree(f"{bucket}/*")
    assert [found.url for found in store.list_files(bucket)] == [f"{bucket}/[d]/x1.csv"]


def test_patterns_match_as_on_a_local_disk(bucket, tmp_path):
    for name in ["a.csv", "b.txt", ".hidden.csv", "d1/a.csv", "d1/e/f.csv", "d2/x[1].csv", ".git/g.csv"]:
        for root in (bucket, str(tmp_path)):
            store_for(root).write_bytes(f"{root}/{name}", b"1")
    for pattern in [
        "*",
        "*.csv",
        "d?",
        "d*/*.csv",
        "**/*.csv",
        "d[12]/*",
        "d2/x[[]1].csv",
        ".h*",
        "*/e",
        "no*",
    ]:
        found, expected = (
            [url.removeprefix(root) for url in glob(f"{root}/{pattern}")] for root in (bucket, str(tmp_path))
        )
        assert found == expected, pattern
        found, expected = (
            [each.url.removeprefix(root) for each in match(f"{root}/{pattern}", within=True).within]
            for root in (bucket, str(tmp_path))
        )
        assert found == expected, pattern


def test_a_listing_follows_its_pages(s3_bucket):
    for name in "abc":
        store_for(s3_bucket).write_bytes(f"{s3_bucket}/{name}", b"")
    listed = remote.connect("s3", os.getpid()).list(s3_bucket, deep=True, page=2)
    assert [found.url for found in listed] == [f"{s3_bucket}/{name}" for name in "abc"]


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(remote, "SINGLE_REQUEST_BYTES", 1 << 20)
    for module in ("remote.s3", "remote.gcs"):
        monkeypatch.setattr(f"shardwright.storage.{module}._PART_BYTES", 5 << 20)


@pytest.mark.parametrize("megabytes", [0, 11])
def test_a_file_appears_only_when_its_block_ends_well(bucket, small_parts, megabytes):
    store, url = store_for(bucket), f"{bucket}/file"
    body = bytes(megabytes << 20)
    with pytest.raises(ZeroDivisionError), store.open_write(url) as file:
        file.write(body + DATA)
        raise ZeroDivisionError
    assert store.stat(url) is None
    with store.open_write(url) as file:
        file.write(memoryview(body))
        file.write(DATA)
        assert store.stat(url) is None
    assert store.read_bytes(url) == body + DATA


def test_a_full_temporary_folder_is_named_and_nothing_is_uploaded(s3_bucket):
    store = store_for(s3_bucket)
    with pytest.raises(StorageError, match="set TMPDIR"), store.open_write(f"{s3_bucket}/file") as file:
        file.write(DATA)
        raise OSError(errno.ENOSPC, "No space left on device")
    assert store.list_files(s3_bucket) == []


def test_an_upload_that_fails_part_way_publishes_nothing(bucket, small_parts):
    store, url = store_for(bucket), f"{bucket}/file"

    def second_part(request):
        if "partNumber=2" in request.path or request.headers.get("Content-Range", "").startswith("bytes 5"):
            return 403, b""
        if request.command == "DELETE" and "upload_id" in request.path:  # The emulator cannot cancel one.
            return 499, b""
        return None

    with watching(bucket, second_part), pytest.raises(StorageError), store.open_write(url) as file:
        file.write(bytes(11 << 20))
    assert store.list_files(bucket) == []


def test_a_large_s3_object_is_copied_in_parts_and_leaves_none(s3_bucket, monkeypatch):
    monkeypatch.setattr("shardwright.storage.remote.s3._COPIED_PART_BYTES", 5 << 20)
    store, body = store_for(s3_bucket), DATA * 600
    store.write_bytes(f"{s3_bucket}/a", body)
    with (
        watching(s3_bucket, lambda request: (400, b"") if "partNumber=2" in request.path else None),
        pytest.raises(StorageError),
    ):
        store.copy(f"{s3_bucket}/a", f"{s3_bucket}/b")
    assert unfinished_uploads(s3_bucket) == []
    for name in ("b", "b2"):
        begin_upload(f"{s3_bucket}/{name}")
    store.copy(f"{s3_bucket}/a", f"{s3_bucket}/b")
    assert store.read_bytes(f"{s3_bucket}/b") == body
    assert unfinished_uploads(s3_bucket) == ["data/b2"]


def begin_upload(url):
    requests.post(f"{os.environ['AWS_ENDPOINT_URL']}/{url[5:]}?uploads", timeout=60).raise_for_status()


def test_removing_a_folder_ends_the_uploads_that_a_killed_run_left_in_it(s3_bucket):
    for name in ("staging/shard", "staging-2/shard"):
        begin_upload(f"{s3_bucket}/{name}")
    store_for(s3_bucket).remove_tree(f"{s3_bucket}/staging")
    assert unfinished_uploads(s3_bucket) == ["data/staging-2/shard"]


def test_a_stopped_run_ends_its_threads_uploads_though_it_may_not_list_them(s3_bucket, small_parts):
    store, sending, stopped = store_for(s3_bucket), threading.Event(), threading.Event()

    def stall(request):
        if "partNumber" in request.path:
            sending.set()
            stopped.wait(60)
            return 400, b""
        return (403, b"") if request.command == "GET" and "uploads" in request.path else None

    def upload():
        with pytest.raises(StorageError), store.open_write(f"{s3_bucket}/staging/shard") as file:
            file.write(bytes(2 << 20))

    with ThreadPoolExecutor() as threads, watching(s3_bucket, stall):
        uploading = threads.submit(upload)
        assert sending.wait(60)
        store.remove_tree(f"{s3_bucket}/staging")
        left = unfinished_uploads(s3_bucket)
        stopped.set()
        uploading.result()
    assert left == []


def test_a_role_scoped_to_a_prefix_sees_a_folder_and_missing_files(s3_bucket):
    store = store_for(s3_bucket)
    for name in ("trips/a.csv", "other/a.csv"):
        store.write_bytes(f"{s3_bucket}/{name}", b"1")
    with watching(s3_bucket, scoped_to(f"{s3_bucket}/trips")):
        assert store.stat(f"{s3_bucket}/trips") is None
        assert store.stat(f"{s3_bucket}/trips/a") is None
        with pytest.raises(FileNotFoundError):
            store.read_bytes(f"{s3_bucket}/trips/none")
        with pytest.raises(StorageError, match="access was denied"):
            store.stat(f"{s3_bucket}/other/a.csv")
    with (
        watching(s3_bucket, lambda request: None if "list-type" in request.path else (403, b"")),
        pytest.raises(StorageError, match="access was denied"),
    ):
        store.stat(f"{s3_bucket}/trips/a.csv")


def test_s3_never_gives_another_versions_bytes(s3_bucket):
    store, url = store_for(s3_bucket), f"{s3_bucket}/file"
    store.write_bytes(url, DATA)
    ranges = store.open_ranges(url)
    store.write_bytes(url, DATA[::-1])
    with pytest.raises(StorageError, match="changed while it was being read"):
        ranges.read(0, 10)


def test_gcs_ranges_name_their_generation(gcs_bucket):
    # The emulator ignores preconditions, so the proxy answers as the service is documented to.
    store, url = store_for(gcs_bucket), f"{gcs_bucket}/file"
    store.write_bytes(url, DATA)
    ranges = store.open_ranges(url)
    stale = f"ifGenerationMatch={ranges.stat.version}"
    with (
        watching(gcs_bucket, lambda request: (412, b"") if stale in request.path else None),
        pytest.raises(StorageError, match="changed while it was being read"),
    ):
        ranges.read(0, 10)


def test_transient_failures_are_retried(bucket):
    store, url = store_for(bucket), f"{bucket}/file"
    faults = iter([(503, b""), None, None, "cut", None])
    with watching(bucket, lambda request: next(faults)) as seen:
        store.write_bytes(url, DATA)
        assert store.open_ranges(url).read(1, 9_000) == DATA[1:9_000]
    assert len(seen) == 5


def test_a_missing_bucket_is_named_and_not_created(bucket):
    store, missing = store_for(bucket), bucket.replace("test-", "none-")
    for act in (lambda: store.write_bytes(f"{missing}/file", b"1"), lambda: store.list_files(missing)):
        with pytest.raises(StorageError, match="no such bucket"):
            act()


def test_an_error_never_repeats_what_the_server_echoes(bucket, caplog):
    echo = f"<Error><Code>AccessDenied</Code><Message>{SECRET} lacks s3:PutObject</Message></Error>"
    with watching(bucket, lambda request: (403, echo.encode())), pytest.raises(StorageError) as caught:
        store_for(bucket).write_bytes(f"{bucket}/file", b"1")
    assert "access was denied (it needs s3:PutObject)" in str(caught.value)
    assert SECRET not in "".join(traceback.format_exception(caught.value)) + caplog.text


@pytest.mark.parametrize(
    "url",
    [
        *("s3://id:hunter2@b/k", "https://me:hunter2@localhost/k", "http://localhost/k?hunter2"),
        *("ftp://me:hunter2@localhost/k", "az://container/k?sv=1&sig=hunter2/x"),
    ],
)
def test_a_location_with_a_secret_is_refused_unrepeated(url):
    with pytest.raises(UsageError, match="password or a query") as caught:
        store_for(url)
    assert "hunter2" not in str(caught.value)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules, "shardwright.storage.remote.s3", raising=False)
    remote.connect.cache_clear()
    with pytest.raises(UsageError, match=r"needs the 's3' extra.*\.\[s3\]"):
        store_for("s3://bucket/key")
    with pytest.raises(UsageError, match="Cannot reach s4://"):
        store_for("s4://name/key")


def test_a_reader_opened_before_a_fork_works_after_it(bucket):
    store, url = store_for(bucket), f"{bucket}/file"
    store.write_bytes(url, DATA)
    ranges = store.open_ranges(url)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: store.write_bytes(f"{url}.child", ranges.read(5, 50)), daemon=True
    )
    child.start()
    child.join(60)
    assert store.read_bytes(f"{url}.child") == DATA[5:50]


def test_a_web_server_is_read_by_ranges():
    state = {"etag": "1", "busy": True}

    class Files(QuietHandler):
        def respond(self, _):
            if state.pop("busy", False):
                return self.send(503)
            if self.path == "/none":
                return self.send(404)
            if self.headers["Range"] and self.path == "/ranged":
                start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
                return self.send(206, DATA[start : last + 1], {"ETag": state["etag"]})
            return self.send(200, DATA, {"ETag": state["etag"]})

    with serving(Files) as port:
        root = f"http://127.0.0.1:{port}"
        store = store_for(root)
        ranges = store.open_ranges(f"{root}/ranged")
        assert ranges.read(7, 70) == DATA[7:70]
        assert store.read_bytes(f"{root}/plain") == DATA
        assert store.stat(f"{root}/none") is None
        with pytest.raises(StorageError, match="no byte ranges"):
            store.open_ranges(f"{root}/plain").read(7, 70)
        with pytest.raises(StorageError, match="can only be read"):
            store.write_bytes(f"{root}/plain", b"")
        state["etag"] = "2"
        with pytest.raises(StorageError, match="changed"):
            ranges.read(7, 70)
