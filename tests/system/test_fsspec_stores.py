"""The plain store under real clients: adlfs on Azurite, and huggingface_hub on a mock of the Hub.

Run these with .ci/test-fsspec-stores.
"""

import base64
import hashlib
import json
import os
import subprocess
import sys
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

import shardwright
from tests.support.installed import COMMAND, ROOT, TRIPS, dataset_files, run
from tests.support.servers import QuietHandler, free_port, serving, wait_for_port

TOOLS = ROOT / ".cache" / "fsspec-stores"
CLIENTS = {"PYTHONPATH": str(TOOLS / "python")}


@pytest.fixture
def azure():
    port, key = free_port(), base64.b64encode(b"loopback-key").decode()
    flags = ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    command = [TOOLS / "node_modules/.bin/azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", str(port)]
    with subprocess.Popen([*command, *flags], env=os.environ | {"AZURITE_ACCOUNTS": f"test:{key}"}) as server:
        try:
            wait_for_port(port, server)
            connection = f"AccountName=test;AccountKey={key};BlobEndpoint=http://127.0.0.1:{port}/test"
            yield os.environ | CLIENTS | {"AZURE_STORAGE_CONNECTION_STRING": connection}
        finally:
            server.kill()


def with_azure(environment, code):
    return run(sys.executable, "-c", f"import fsspec; az = fsspec.filesystem('az'); {code}", env=environment)


def test_azure_is_an_input_and_an_output(azure, tmp_path):
    with_azure(azure, f"az.mkdir('lake'); az.put_file({str(TRIPS)!r}, 'lake/in/a/trips[1].csv')")
    job = ["convert", "az://lake/in/*/*.csv", "--output", "az://lake/out", "--shards"]
    assert "Wrote 1,000 rows" in run(COMMAND, *job, "3", env=azure).stdout
    assert "up to date" in run(COMMAND, *job, "3", env=azure).stdout
    run(COMMAND, *job, "2", "--overwrite", env=azure)
    run(COMMAND, "verify", "az://lake/out", env=azure)
    assert len(run(COMMAND, "cat", "abfs://lake/out", env=azure).stdout.splitlines()) == 1000

    with_azure(azure, f"az.get('lake/out', {str(tmp_path / 'copy')!r}, recursive=True)")
    run(COMMAND, "convert", "az://lake/in", "--output", tmp_path / "out", "--shards", "2", env=azure)
    assert dataset_files(tmp_path / "copy") == dataset_files(tmp_path / "out")
    assert not (tmp_path / "copy" / ".shardwright").exists()

    with_azure(azure, "az.pipe_file('lake/in/a/trips[1].csv', b'n\\n1\\n')")
    assert "has changed" in run(COMMAND, *job, "2", env=azure, status=1).stderr


def test_a_large_azure_file_appears_whole_and_is_pinned_to_its_version(azure):
    code = """
import pytest
from shardwright.storage import store_for
url, data = "az://lake/big", bytes(range(256)) * (160 << 10)
store = store_for(url)
with store.open_write(url) as file:
    file.write(data)
    assert store.stat(url) is None
store.copy(url, url + "2")
ranges = store.open_ranges(url + "2")
assert ranges.read(len(data) - 300, len(data)) == data[-300:]
store.write_bytes(url + "2", data[::-1])
with pytest.raises(Exception, match="changed while"):
    ranges.read(0, 9)
with pytest.raises(FileNotFoundError):
    store.copy(url + "3", url)
"""
    with_azure(azure, f"az.mkdir('lake')\n{code}")


def test_a_failed_run_keeps_the_files_that_its_azure_commit_needs(azure, tmp_path):
    code = f"""
import shardwright
from tests.support.promise import cut_short
job = dict(inputs={str(TRIPS)!r}, output="az://lake/out", scratch={str(tmp_path)!r}, workers=1)
with cut_short(job["output"]):
    shardwright.convert(**job)
assert "Nothing was converted again" in str(shardwright.convert(**job).notices)
"""
    with_azure(azure, f"az.mkdir('lake')\n{code}")


def test_no_late_request_harms_a_later_azure_dataset(azure):
    code = f"""
import re, requests, shardwright
from azure.core.pipeline.transport import AioHttpTransport
from shardwright.storage import store_for
out, seen, send = "az://lake/out", [], AioHttpTransport.send
def noting(self, request, **settings):
    if request.method in ("PUT", "DELETE") and not re.search("/run-|/lock-|comp=block(&|$)", request.url):
        seen.append((request.method, request.url, dict(request.headers), request.data))
    return send(self, request, **settings)
AioHttpTransport.send = noting
def files():
    return {{each.url: store_for(out).read_bytes(each.url) for each in store_for(out).list_files(out)}}
for shards, seed in ((3, 1), (2, 1), (2, 2), (3, 1)):
    shardwright.convert({str(TRIPS)!r}, out, shards=shards, seed=seed, overwrite=True)
    before = files()
    for method, url, headers, data in reversed(seen):
        assert requests.request(method, url, headers=headers, data=data).status_code != 403
    assert files() == before
assert len(seen) > 30
"""
    with_azure(azure, f"az.mkdir('lake')\n{code}")


def test_blocks_and_their_list_harm_nothing_when_all_land_late(azure):
    code = """
import itertools, time, requests
from azure.core.exceptions import ServiceResponseError
from azure.core.pipeline.transport import AioHttpTransport
from azure.storage.blob._shared.policies_async import ExponentialRetry
from shardwright.storage import store_for
store, send, sent = store_for("az://lake"), AioHttpTransport.send, []
ExponentialRetry.get_backoff_time, time.sleep = lambda *_: 0, lambda _: None
async def timing_out(self, request, **settings):
    'The first attempt at a block is held up. That at a list arrives, but its answer does not.'
    if request.method != "PUT" or "/target" not in request.url:
        return await send(self, request, **settings)
    is_first, is_list = len(sent) % 2 == 0, "comp=blocklist" in request.url
    sent.append((is_first or is_list, request.url, dict(request.headers), request.data))
    answer = await send(self, request, **settings) if is_list or not is_first else None
    if is_first:
        raise ServiceResponseError("Timed out.")
    return answer
AioHttpTransport.send = timing_out
def content(url):
    return store.read_bytes(url) if store.stat(url) else None
def make(url, data):
    store.write_bytes("az://lake/source", data or b"")
    store.remove(url) if data is None else store.copy("az://lake/source", url)
    assert content(url) == data
for number, case in enumerate(itertools.product([None, b"before"], [b"late", b""], [b"later", None])):
    for data in case:
        make(url := f"az://lake/target{number}", data)
    # Over a later file, even a second arrival of the blocks that were answered does nothing.
    for is_late, address, headers, data in sent:
        if is_late or case[-1]:
            assert requests.put(address, headers=headers, data=data).status_code != 403
            assert content(url) == case[-1], case
    assert len(sent) >= 4
    sent.clear()
"""
    with_azure(azure, f"az.mkdir('lake')\n{code}")


class Hub(QuietHandler):
    """One dataset, me/trips, with one file."""

    data = TRIPS.read_bytes()

    def respond(self, body):
        address = urlsplit(self.path)
        path = unquote(address.path).rstrip("/")
        oid = hashlib.sha1(self.data).hexdigest()
        entries = [
            {"type": "directory", "path": "data", "oid": oid, "size": 0},
            {"type": "file", "path": "data/trips.csv", "oid": oid, "size": len(self.data)},
        ]
        if path == "/datasets/me/trips/resolve/main/data/trips.csv":
            start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            return self.send(206, self.data[start : last + 1])
        answers = {
            "": {"id": "me/trips"},
            "/paths-info/main": [e for e in entries if e["path"] in parse_qs(body.decode()).get("paths", ())],
            "/tree/main": entries if "recursive=true" in address.query.lower() else entries[:1],
            "/tree/main/data": entries[1:],
        }
        if (answer := answers.get(path.removeprefix("/api/datasets/me/trips"))) is not None:
            return self.send(200, json.dumps(answer).encode())
        missing = "EntryNotFound" if path.startswith("/api/datasets/me/trips/") else "RepoNotFound"
        return self.send(404, b"{}", {"X-Error-Code": missing})


@pytest.mark.parametrize("named", ["", "/data/*.csv", "/data/trips.csv"])
def test_the_hub_is_an_input_and_no_output(tmp_path, named):
    with serving(Hub) as port:
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HUB_DISABLE_TELEMETRY": "1"}
        environment = CLIENTS | hub | {"HF_HOME": str(tmp_path / "home")}
        job = ["convert", f"hf://datasets/me/trips{named}", "--output"]
        run(COMMAND, *job, tmp_path / "out", env=environment)
        assert "up to date" in run(COMMAND, *job, tmp_path / "out", env=environment).stdout
        refused = run(COMMAND, *job, "hf://datasets/me/trips/out", env=environment, status=2)
    assert "can only be read" in refused.stderr
    assert shardwright.load(tmp_path / "out").splits["train"].num_examples == 1000
