"""Ways in which a job or an export could lose what it was given, or what another had written."""

import time

import pyarrow.parquet as pq
import pytest

import shardwright
from shardwright import StorageError, UsageError, storage
from shardwright.export import export_parquet
from shardwright.pipelines import convert
from shardwright.storage import lock
from shardwright.storage.lock import disown, is_surely_dead
from tests.support.jobs import files_in
from tests.support.promise import before_each, cut_short
from tests.support.servers import QuietHandler, serving


@pytest.fixture
def dataset(tmp_path):
    convert({"train": [{"x": 1}, {"x": 2}], "test": [{"x": 3}]}, tmp_path / "o", shuffle=False)
    return shardwright.load(tmp_path / "o")


@pytest.mark.parametrize(
    ("source", "output"),
    [("current", "o"), ("o", "current"), ("up/o", "o"), ("shard.tfrecord", "o"), ("o/features.json", "o")],
)
def test_a_job_does_not_replace_its_own_input(dataset, tmp_path, source, output):
    (tmp_path / "current").symlink_to("o")
    (tmp_path / "up").symlink_to(".")
    (tmp_path / "shard.tfrecord").symlink_to(dataset.splits["train"].filepaths[0])
    before = files_in(str(tmp_path / "o"))
    with pytest.raises(UsageError, match="Write to another folder"):
        convert(tmp_path / source, tmp_path / output, overwrite=True)
    assert files_in(str(tmp_path / "o")) == before


def test_a_job_that_takes_its_fit_from_its_output_finishes_its_commit(tmp_path):
    out, steps = str(tmp_path / "o"), [{"vocabulary": {"columns": ["w"]}}]
    convert([{"w": "a"}, {"w": "a"}, {"w": "b"}], out, steps=steps, shuffle=False)
    ids = [row["w"] for row in shardwright.load(out).rows()]
    again = {"steps": steps, "fitted": out, "overwrite": True}
    with cut_short(out):
        convert([{"w": "b"}], out, **again)
    assert convert([{"w": "b"}], out, **again).status == "written"
    assert [row["w"] for row in shardwright.load(out).rows()] == ids[2:]


def test_an_export_that_stalls_in_its_copy_does_not_replace_a_rivals(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(lock.Lock, "is_lost", lambda self: is_surely_dead(self._owner))
    url, rivals = str(tmp_path / "t.parquet"), ["test"]

    def overtake(*_):
        if rivals:
            (claim,) = tmp_path.glob(".shardwright/lock-*")
            disown(claim.name.removeprefix("lock-"))  # As when its lease runs out.
            export_parquet(dataset, rivals.pop(), url)

    with before_each("copy", tmp_path, overtake), pytest.raises(UsageError, match="never writes over"):
        export_parquet(dataset, "train", url)
    assert pq.read_table(url).to_pydict() == {"x": [3]}


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("all", {"x": [1, 2, 3], "split": ["train", "train", "test"]}),
        ("test+train[1:]", {"x": [3, 2], "split": ["test", "train"]}),
        ("train[:1]+train[1:]", {"x": [1, 2]}),
    ],
)
def test_an_export_says_which_split_each_row_was_in(dataset, tmp_path, split, expected):
    export_parquet(dataset, split, str(tmp_path / "t.parquet"))
    assert pq.read_table(tmp_path / "t.parquet").to_pydict() == expected


def test_the_column_of_splits_gives_way_to_a_feature(tmp_path):
    convert({"train": [{"split": 1}], "test": [{"split": 2}]}, tmp_path / "o")
    export_parquet(shardwright.load(tmp_path / "o"), "all", str(tmp_path / "t.parquet"))
    assert pq.read_table(tmp_path / "t.parquet").to_pydict() == {"split": [1, 2], "split_": ["train", "test"]}


@pytest.mark.parametrize(
    ("asked", "waited"), [("8", 8), ("soon", 0.2), ("Thu, 01 Jan 1970 00:00:00 GMT", 0.2), ("3600", None)]
)
def test_a_web_server_is_given_the_time_that_it_asks_for(asked, waited, monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)

    class Busy(QuietHandler):
        def respond(self, _):
            self.send(*((200, b"x") if waits else (429, b"", {"Retry-After": asked})))

    with serving(Busy) as port:
        url = f"http://127.0.0.1:{port}/t.csv"
        if waited:
            assert (storage.store_for(url).read_bytes(url), waits) == (b"x", [waited])
        else:
            with pytest.raises(StorageError, match=r"429 .*a wait of 3,600 s"):
                storage.store_for(url).read_bytes(url)
