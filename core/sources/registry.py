"""The input formats. Each is one line here, and is imported only once a job reads it."""

import functools
import pkgutil
import re
from typing import NamedTuple

from shardwright.sources.model import Source


class Format(NamedTuple):
    source: str  # MODULE:CLASS, under `shardwright.sources.formats`.
    suffixes: tuple[str, ...] = ()
    head: bytes | None = None  # A pattern for its first bytes, where a file's name does not tell.


FORMATS = {
    "csv": Format("csv.source:CsvSource", ("csv", "tsv")),
    "parquet": Format("parquet.source:ParquetSource", ("parquet", "pq"), rb"PAR1"),
    "jsonl": Format(
        "jsonl:JsonLinesSource", ("jsonl", "ndjson", "json"), rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"'
    ),
    "arrow": Format(
        "batches:ArrowSource", ("arrow", "arrows", "feather", "ipc"), rb"(ARROW1|FEA1)\0|\xff{4}"
    ),
    "orc": Format("orc:OrcSource", ("orc",), rb"(?s)ORC.{0,64}[\x00\x08\x10\x12]"),
    "avro": Format("avro:AvroSource", ("avro",), rb"Obj\x01[\x01-\x1f]"),
    "text": Format("text.chunks:LinesSource"),
    "images": Format("images:ImagesSource"),
    "rtp": Format("rtp:RtpSource"),
    "rtp-kv": Format("rtp:RtpKeyValueSource"),
    "tfrecord": Format(
        "tfrecord:TfRecordSource", ("tfrecord", "tfrecords"), rb"(?s)...[^\xff]\0{4}(?!\0{4})"
    ),
    "dataset": Format("dataset:DatasetSource"),
    "delta": Format("tables.source:DeltaSource"),
    "iceberg": Format("tables.source:IcebergSource"),
}


@functools.cache
def source_named(format: str) -> Source:
    source: Source = pkgutil.resolve_name(f"shardwright.sources.formats.{FORMATS[format].source}")()
    return source


def without_compression(name: str) -> str:
    return re.sub(r"(?i)\.(gz|gzip|bz2|xz|zst|zstd|deflate|zlib|zz|snappy|lz4|lzo|br)$", "", name)


def format_by_name(name: str) -> str | None:
    suffix = without_compression(name.lower()).rpartition(".")[2]
    return next((format for format, each in FORMATS.items() if suffix in each.suffixes), None)
