import gzip
import json
import random
import socket
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from apache_beam.options.pipeline_options import PipelineOptions

import shardwright
from shardwright import DataError, UsageError, _kernel
from shardwright.pipelines import convert
from shardwright.pipelines.job import Job
from shardwright.pipelines.runners import local
from shardwright.shuffle import blocks
from shardwright.sources import model
from shardwright.steps import Step
from shardwright.transforms import read_table, write_dataset
from shardwright.writing import shards as plan
from tests.oracles import records as record_oracles
from tests.oracles import text as text_oracles
from tests.support.jobs import as_multiset, files_in, manifest_in, numbered, rows_in, shards_in, write_csv


@pytest.fixture
def table(tmp_path):
    return write_csv(tmp_path / "table.csv", numbered(2000))


def ids(folder, split="all"):
    return [row["id"] for row in rows_in(folder, split)]


def test_a_beam_option_that_is_false_is_off_for_beam(table, tmp_path):
    beam = {"use_public_ips": False, "pipeline_type_check": "false", "streaming": False}
    options = PipelineOptions(list(Job.of({"beam": beam}).beam)).get_all_options()
    assert [options[name] for name in beam] == [False, False, False]
    assert convert(table, tmp_path / "out", beam=beam).status == "written"


def test_a_gzip_level_gives_the_same_records_in_fewer_bytes(table, tmp_path):
    convert(table, tmp_path / "fast", compression="gzip")
    convert(table, tmp_path / "small", compression="gzip", gzip_level=6)
    fast, small = (next((tmp_path / name).glob("*.gz")).read_bytes() for name in ("fast", "small"))
    assert gzip.decompress(small) == gzip.decompress(fast) and len(small) < len(fast)
    assert shardwright.load(tmp_path / "small").source("train")[1500] == rows_in(tmp_path / "fast")[1500]
    with pytest.raises(UsageError, match="`gzip_level` needs `compression='gzip'`"):
        convert(table, tmp_path / "plain", gzip_level=6)


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"compression": "gzip", "shards": 1}])
def test_the_bytes_do_not_depend_on_how_the_work_is_cut(tmp_path, monkeypatch, options):
    rng = random.Random(0)
    rows = [
        {"id": i, "note": "".join(rng.choices('ab,"\n', k=rng.randrange(200))) + "."} for i in range(1500)
    ]
    write_csv(tmp_path / "in/a.csv", rows[:1000])
    pq.write_table(pa.Table.from_pylist(rows[1000:]), tmp_path / "in/b.parquet", row_group_size=90)
    options = {"split": "train=3,test=1", "shards": 5} | options
    convert(tmp_path / "in", tmp_path / "plain", workers=1, **options)
    assert as_multiset(rows_in(tmp_path / "plain")) == as_multiset(rows)

    monkeypatch.setattr(model, "CHUNK_BYTES", 4001)
    monkeypatch.setattr(blocks, "RUN_BYTES", 9000)
    monkeypatch.setattr(blocks, "WINDOW_BYTES", 20_000)
    convert(tmp_path / "in", tmp_path / "small", workers=2, **options)
    monkeypatch.setattr(write_dataset, "MOST_SHARDS_IN_ONE_ROUND", 0)
    monkeypatch.setattr(plan, "RANGES", 2)
    convert(tmp_path / "in", tmp_path / "two-rounds", workers=3, **options)
    assert files_in(tmp_path / "plain") == files_in(tmp_path / "small") == files_in(tmp_path / "two-rounds")


def test_many_tiny_files_keep_their_order_on_a_worker_for_each_core_or_on_those_asked_for(
    tmp_path, monkeypatch
):
    for number in range(120):
        write_csv(tmp_path / f"in/{number:03}.csv", [{"id": 3 * number + i, "word": "w"} for i in range(3)])
    monkeypatch.setattr(read_table, "_FILES_TOGETHER", 7)
    monkeypatch.setattr(local, "default_workers", lambda: 2)
    workers, run = [], local.LocalRunner._run
    monkeypatch.setattr(
        local.LocalRunner, "_run", lambda it, p: workers.append(it.runtime.workers) or run(it, p)
    )
    convert(tmp_path / "in", tmp_path / "one", shuffle=False, shards=3)
    assert (workers, ids(tmp_path / "one")) == ([2], list(range(360)))
    convert(tmp_path / "in", tmp_path / "three", shuffle=False, shards=3, workers=3)
    assert (workers, files_in(tmp_path / "three")) == ([2, 3], files_in(tmp_path / "one"))


def test_a_step_of_ones_own_may_reuse_the_buffer_that_it_yields(tmp_path):
    class Refill(Step):
        def apply(self, rows):
            buffer = np.zeros(1, np.int64)
            for row in range(len(rows)):
                buffer[0] = row
                yield rows.take(slice(row, row + 1)).with_columns({"id": pa.array(buffer)})

    write_csv(tmp_path / "in.csv", [{"id": 0}] * 5)
    convert(tmp_path / "in.csv", tmp_path / "out", steps=[Refill()], shuffle=False)
    assert ids(tmp_path / "out") == list(range(5))


def test_the_kernels_oracles_give_the_same_bytes(tmp_path, table, monkeypatch):
    fast = convert(table, tmp_path / "fast", split="a=1,b=1")
    text_oracles.replace_kernel(monkeypatch)
    monkeypatch.setattr(_kernel, "gather", record_oracles.gather)
    slow = convert(table, tmp_path / "slow", split="a=1,b=1")
    assert shards_in(tmp_path / "fast") == shards_in(tmp_path / "slow")
    assert fast.notices == slow.notices == []


def test_workers_really_run_at_once_and_open_no_socket(tmp_path, table, monkeypatch):
    meeting, original = threading.Barrier(2, timeout=60), read_table.survey_chunk
    monkeypatch.setattr(model, "CHUNK_BYTES", table.stat().st_size * 2 // 3)
    monkeypatch.setattr(read_table, "LEAST_BYTES_KEPT", 0)
    monkeypatch.setattr(read_table, "survey_chunk", lambda *args: (meeting.wait(), original(*args))[1])
    for method in ("bind", "connect"):
        monkeypatch.setattr(socket.socket, method, lambda *args: pytest.fail("a socket was used"))
    assert convert(table, tmp_path / "out", workers=2, runner="DirectRunner").rows["written"] == 2000


def test_the_seed_changes_the_order_and_not_the_splits(tmp_path, table):
    for seed in (0, 1):
        convert(table, tmp_path / str(seed), split="train=80,test=20", seed=seed)
    first, second = ids(tmp_path / "0", "test"), ids(tmp_path / "1", "test")
    assert sorted(first) == sorted(second)
    assert len({tuple(first), tuple(second), tuple(sorted(first))}) == 3


def test_no_shuffle_keeps_the_order_in_even_shards(tmp_path):
    write_csv(tmp_path / "b.csv", numbered(30))
    (tmp_path / "a.csv.gz").write_bytes(
        gzip.compress(write_csv(tmp_path / "a", numbered(70, 30)).read_bytes())
    )
    convert([tmp_path / "b.csv", tmp_path / "a.csv.gz"], tmp_path / "out", shuffle=False, shards=4)
    assert ids(tmp_path / "out") == list(range(100))
    assert list(shardwright.load(tmp_path / "out").splits["train"].shard_lengths) == [25] * 4


def test_a_key_never_straddles_splits_and_new_data_moves_nobody(tmp_path):
    homes = []
    for count in (300, 900):
        rows = [{"id": i, "user": random.Random(i).randrange(100)} for i in range(count)]
        convert(
            write_csv(tmp_path / f"{count}.csv", rows),
            tmp_path / str(count),
            split="a=2,b=1",
            split_key="user",
        )
        homes.append(
            {split: {row["user"] for row in rows_in(tmp_path / str(count), split)} for split in "ab"}
        )
    assert not homes[1]["a"] & homes[1]["b"]
    assert all(set() < homes[0][split] <= homes[1][split] for split in "ab")


@pytest.mark.parametrize(
    "schema", [{"id": "int64"}, {"id": "int64", "user": "float32"}, {"id": "int64", "user": "string"}]
)
def test_a_key_splits_alike_whether_it_is_dropped_rounded_or_text(tmp_path, schema):
    table = write_csv(tmp_path / "t.csv", [{"id": i, "user": 2**40 + i % 50} for i in range(200)])
    convert(table, tmp_path / "inferred", split="a=1,b=1", split_key="user")
    convert(table, tmp_path / "declared", split="a=1,b=1", split_key="user", schema={"features": schema})
    assert ids(tmp_path / "inferred", "a") == ids(tmp_path / "declared", "a")


def test_splits_by_column(tmp_path):
    names = ["valid", "train", "train", "all", "", "2024"]
    table = write_csv(tmp_path / "t.csv", [{"id": i, "set": name} for i, name in enumerate(names)])
    with pytest.raises(DataError, match="line 5, column 'set': the value names no split, found 'all'"):
        convert(table, tmp_path / "out", split_column="set")
    summary = convert(table, tmp_path / "out", split_column="set", max_rejects=2)
    assert {split: sorted(ids(tmp_path / "out", split)) for split in summary.splits} == {
        "train": [1, 2],
        "2024": [5],
        "valid": [0],
    }


def test_splits_by_input_share_one_schema(tmp_path):
    inputs = {
        "train": write_csv(tmp_path / "a.csv", [{"id": 1, "x": 2}]),
        "test": [write_csv(tmp_path / "b.csv", [{"id": 2, "x": 2.5}])],
        "unseen": write_csv(tmp_path / "c.csv", [], ["id", "x"]),
    }
    summary = convert(inputs, tmp_path / "out")
    assert json.dumps(rows_in(tmp_path / "out", "train+test")) == '[{"id": 1, "x": 2.0}, {"id": 2, "x": 2.5}]'
    assert summary.notices == [f"{tmp_path}/c.csv: there are no rows.", "Split 'unseen' is empty."]


def test_a_lopsided_split_gets_a_notice(tmp_path):
    table = write_csv(tmp_path / "t.csv", [{"id": i, "shop": i % 3} for i in range(300)])
    notices = convert(table, tmp_path / "out", split="a=1,b=1", split_key="shop").notices
    assert any("far from its weight of 50.0%" in notice for notice in notices)


def test_shards_by_size_and_by_count(tmp_path, table):
    convert(table, tmp_path / "sized", shard_size="20kB", name="logs")
    sizes = [
        len(data) for path, data in files_in(tmp_path / "sized").items() if path.startswith("logs-train")
    ]
    assert len(sizes) == -(-sum(sizes) // 20_000)
    assert max(sizes) - min(sizes) < 300
    summary = convert(write_csv(tmp_path / "few.csv", numbered(3)), tmp_path / "few", shards=10)
    assert summary.splits["train"]["shards"] == 3
    assert "as many shards and no more" in summary.notices[0]


@pytest.fixture
def flawed(tmp_path):
    lines = ["id,price", *(f"{i},1.5" for i in range(1000))]
    lines[101], lines[501], lines[901] = "100,cheap", "500,1,extra", "x,2"
    (tmp_path / "t.csv").write_text("\n".join(lines))
    return {"inputs": tmp_path / "t.csv", "schema": {"features": {"id": "int64", "price": "float32"}}}


def test_the_first_bad_row_stops_the_job_whichever_worker_is_first(tmp_path, flawed, monkeypatch):
    monkeypatch.setattr(model, "CHUNK_BYTES", 500)
    with pytest.raises(DataError, match=r"t\.csv, line 102, column 'price'.*'cheap'.*`max_rejects`"):
        convert(output=tmp_path / "out", workers=4, **flawed)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("budget", [3, "0.3%"])
def test_rejects_within_the_budget_are_set_aside_and_counted(tmp_path, flawed, monkeypatch, budget):
    monkeypatch.setattr(model, "CHUNK_BYTES", 500)
    summary = convert(output=tmp_path / "out", max_rejects=budget, **flawed)
    rejects = [json.loads(line) for line in (tmp_path / "out/rejects.jsonl").read_text().splitlines()]
    assert [(r["line"], r["column"], r["raw"]) for r in rejects] == [
        (102, "price", "100,cheap"),
        (502, None, "500,1,extra"),
        (902, "id", "x,2"),
    ]
    assert summary.rows == {"read": 1000, "written": 997, "rejected": 3, "dropped": 0, "added": 0}
    assert manifest_in(tmp_path / "out")["rows"] == summary.rows
    assert sorted(ids(tmp_path / "out")) == sorted(set(range(1000)) - {100, 500, 900})


@pytest.mark.parametrize("budget", [2, "0.29%"])
def test_rejects_over_the_budget_commit_nothing(tmp_path, flawed, monkeypatch, budget):
    monkeypatch.setattr(model, "CHUNK_BYTES", 500)
    with pytest.raises(DataError, match=r"3 bad rows .* over `max_rejects="):
        convert(output=tmp_path / "out", max_rejects=budget, **flawed)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("bound", "words"),
    [
        ({"min_rows": 5}, "under `min_rows=5`"),
        ({"max_rows": 3}, "over `max_rows=3`"),
        ({"max_missing": "x=24%"}, "25.0%"),
    ],
)
def test_bounds_stop_a_bad_day(tmp_path, bound, words):
    table = write_csv(tmp_path / "t.csv", [{"id": i, "x": i or None} for i in range(4)])
    with pytest.raises(DataError, match=words):
        convert(table, tmp_path / "out", **bound)
    assert not (tmp_path / "out").exists()
    assert convert(table, tmp_path / "out", min_rows=4, max_rows=4, max_missing="x=25%").status == "written"


def test_no_rows_is_an_error_unless_allowed(tmp_path):
    table = write_csv(tmp_path / "t.csv", [], ["id"])
    with pytest.raises(DataError, match="no rows"):
        convert(table, tmp_path / "out")
    convert(table, tmp_path / "out", min_rows=0)
    assert rows_in(tmp_path / "out", "train") == []


def test_a_dry_run_writes_nothing(tmp_path, table):
    summary = convert(table, tmp_path / "out", dry_run=True)
    assert (summary.status, summary.details["input_bytes"]) == ("planned", table.stat().st_size)
    assert not (tmp_path / "out").exists()


def test_scratch_space_goes_where_it_is_told(tmp_path, table):
    with pytest.raises(shardwright.StorageError, match="scratch space"):
        convert(table, tmp_path / "out", scratch=table / "inside-a-file")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"splits": "a=1"}, "Did you mean 'split'"),
        ({"split": "train=0"}, "above 0"),
        ({"split": "all=1"}, "not 'all'"),
        ({"split": "a=1,a=2"}, "twice"),
        ({"shards": 2, "shard_size": "1MB"}, "not both"),
        ({"shard_size": "big"}, "such as 128MB"),
        ({"split_key": "user"}, "needs weights"),
        ({"split": "a=1", "split_key": "usr"}, "Did you mean 'user'"),
        ({"max_missing": "txt=1%"}, "Did you mean 'text'"),
        ({"name": "../up"}, "dataset's name"),
        ({"beam": {"flink_master": "host"}}, "no effect on a local run"),
    ],
)
def test_bad_options_are_refused(tmp_path, table, options, words):
    with pytest.raises(UsageError, match=words):
        convert(table, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
