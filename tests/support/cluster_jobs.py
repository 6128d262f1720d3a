"""Jobs that together use every step. tests/system runs them on real clusters."""

import sqlite3
from contextlib import closing

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.parquet

from shardwright.pipelines import convert
from tests.support.chats import write_model
from tests.support.tokenizers import TEXT

# Their paths are relative to the folder that a job's function fills.
TABLE_STEPS = [
    {"where": "price > 2"},
    {"dedup": {"by": ["user", "ts"]}},
    {"join": {"table": "users.parquet", "by": "user", "columns": ["age"]}},
    {"history": {"by": "user", "time": "ts", "within": 500, "values": {"spent": "sum(price)"}}},
    {"future": {"by": "user", "time": "ts", "within": 100, "values": {"returns": "count"}}},
    {"sample": "80%"},
    {"derive": {"share": "price / (spent + 1)"}},
    {"vocabulary": {"columns": ["item"], "grow": True}},
    {"hash": {"columns": ["shop"], "buckets": 16}},
    {"standardize": {"columns": ["share"]}},
    {"bucketize": {"columns": ["age"], "buckets": 4}},
    {"drop": ["price"]},
    {"group": {"by": "user", "order_by": "ts", "keep_last": 20}},
]
TEXT_STEPS = [
    {"tokenize": {"column": "title", "tokenizer": "model/tokenizer.json"}},
    {"where": "len(title) > 10"},
    {"chat": {"tokenizer": "model"}},
    {"select": ["input_ids", "labels"]},
    {"pack": {"columns": ["input_ids", "labels"], "length": 256, "overlong": "drop"}},
]


def table_job(folder):
    """It reads a database, and its vocabulary grows from that of a day with fewer items."""
    rng = np.random.default_rng(0)
    users = pa.table({"user": np.arange(200), "age": rng.integers(18, 90, 200)})
    pyarrow.parquet.write_table(users, folder / "users.parquet")
    with closing(sqlite3.connect(folder / "shop.sqlite")) as database, database:
        for name, items in {"earlier": 40, "orders": 60}.items():
            database.execute(f"CREATE TABLE {name} (user INT, ts INT, item TEXT, shop TEXT, price INT)")
            rows = rng.integers(0, [200, 3000, items, 31, 50], (4000, 5)).tolist()
            database.executemany(f"INSERT INTO {name} VALUES (?, ?, 'i' || ?, 's' || ?, ?)", rows)
    job = {"inputs": "shop.sqlite", "steps": TABLE_STEPS, "split": "train=80,test=20", "split_key": "user"}
    convert(output="earlier", query="SELECT * FROM earlier ORDER BY rowid", **job)
    return job | {"query": "SELECT * FROM orders ORDER BY rowid", "fitted": "earlier", "shards": 2}


def text_job(folder):
    rng, words = np.random.default_rng(0), TEXT.split()

    def sentence():
        return " ".join(rng.choice(words, rng.integers(3, 20)))

    def row():
        return {
            "title": sentence(),
            "messages": [{"role": role, "content": sentence()} for role in ("user", "assistant")],
        }

    deltalake.write_deltalake(folder / "texts", pa.Table.from_pylist([row() for _ in range(1000)]))
    write_model(folder / "model")
    return {"inputs": "texts", "steps": TEXT_STEPS, "split": "train=90,test=10"}


JOBS = {"table": table_job, "text": text_job}
