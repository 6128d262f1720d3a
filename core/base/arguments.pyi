# Written by `make docs`. Edit the declarations, not this file.
# fmt: off
# ruff: noqa: E501
import datetime
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

class TableArguments(TypedDict, total=False):
    delimiter: str | None
    quote: str | None
    escape: str | None
    trim: bool | None
    skip_rows: int | None
    header: bool | None
    header_rows: int | None
    columns: str | Sequence[Any] | None
    comment: str | None
    totals: Literal["drop", "keep"] | None
    keep_blank_rows: bool | None
    decimal: str | None
    thousands: str | None
    all_text: bool | None
    labels: str | Sequence[Any] | None
    selected_columns: str | Sequence[Any] | int | None
    fields: str | Sequence[Any] | None
    column_separator: str | None
    feature_separator: str | None
    value_separator: str | None
    snapshot: str | int | None
    table: str | None
    query: str | None
    format: Literal["csv", "parquet", "jsonl", "arrow", "orc", "avro", "text", "images", "rtp", "rtp-kv", "tfrecord", "dataset", "delta", "iceberg"] | None
    limit: int | None
    encoding: str | None
    missing: str | Sequence[Any] | float | None
    schema: str | Mapping[str, Any] | os.PathLike[str] | None
    map: str | Callable[[Any], Any] | None
    map_batches: str | Callable[[Any], Any] | None
    depends_on: str | Sequence[Any] | os.PathLike[str] | None
    file_root: str | Sequence[Any] | None

class WriteArguments(TypedDict, total=False):
    split: str | Mapping[str, Any] | None
    split_key: str | Sequence[Any] | None
    split_column: str | None
    split_where: str | Sequence[Any] | Mapping[str, Any] | None
    stratify: str | None
    split_salt: str | int | None
    split_hash: Literal["shardwright", "tfx"] | None
    max_rejects: str | int | None
    min_rows: int | None
    max_rows: int | None
    max_missing: str | Mapping[str, Any] | None
    max_unknown: str | float | Mapping[str, Any] | None
    max_drift: str | float | Mapping[str, Any] | None
    name: str | None
    shuffle: bool | None
    seed: int | None
    shards: int | None
    shard_size: str | int | None
    compression: Literal["none", "gzip"] | None
    gzip_level: int | None
    layout: Literal["tfds", "tfx"] | None
    overwrite: bool | None

class JobArguments(TableArguments, WriteArguments, total=False):
    where: str | None
    dedup: bool | None
    dedup_by: str | Sequence[Any] | None
    sample: str | float | None
    steps: Sequence[Any] | str | None
    select: str | Sequence[Any] | None
    fitted: str | os.PathLike[str] | None
    keep_fit: bool | None
    date: str | int | datetime.date | None
    span: str | int | None
    last: int | None
    marker: str | None
    allow_new_columns: bool | None
    force: bool | None
    workers: int | None
    scratch: str | os.PathLike[str] | None
    dry_run: bool | None
    runner: str | None
    wait: bool | None
    beam: Mapping[str, Any] | Sequence[Any] | None
