"""A split as a dataset of Hugging Face's, which maps an Arrow file into memory."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

import shardwright
from shardwright.dataset.arrow import plain_features_of
from shardwright.reading.arguments import import_optional
from shardwright.schema.model import Schema
from shardwright.steps.text.tokenizer import IGNORED, POSITIONS, SEGMENT_IDS
from shardwright.table.arrays import Lists, scalar_type, unnest, with_scalars


def cached_dataset(schema: Schema, table: pa.RecordBatchReader, identity: Sequence[object]) -> Any:
    """`table` is read only if the cache lacks it. `identity` is all that decides its records."""
    datasets = import_optional("datasets", "to_huggingface needs datasets. Run: pip install datasets")
    from filelock import FileLock

    names = table.schema.names
    packed = [name for name in names if name + SEGMENT_IDS in names and name + POSITIONS in names]
    if len(packed) == 1:
        empty = _kept_apart(pa.RecordBatch.from_pylist([], table.schema), packed[0])
        table = pa.RecordBatchReader.from_batches(empty.schema, map(_kept_apart, table, repeat(packed[0])))
    images = {f"{each.name}/encoded": each.name for each in schema.features if each.type == "image"}
    columns = {part.name: part for feature in schema.features for part in plain_features_of(feature)}
    features = datasets.Features()
    for name, feature in datasets.Features.from_arrow_schema(table.schema).items():
        if name in columns and columns[name].names:
            feature = datasets.ClassLabel(names=list(columns[name].names))
            for _ in columns[name].shape:
                feature = datasets.List(feature)
        features[images.get(name, name)] = datasets.Image() if name in images else feature

    # By the names that were chosen, since packed columns lose theirs.
    key = xxhash.xxh3_128_hexdigest(repr([shardwright.__version__, *identity, names]).encode())
    path = Path(datasets.config.HF_DATASETS_CACHE, "shardwright", key, "data.arrow")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # The processes of a distributed run all get here at once.
            if not path.exists():
                _write(path, table, features.arrow_schema)
    return datasets.Dataset.from_file(str(path))


def _kept_apart(batch: pa.RecordBatch, tokens: str) -> pa.RecordBatch:
    """Packed rows as transformers and TRL take them. A row's padding is one more document, with no labels."""
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    rows, segments = unnest(columns.pop(tokens + SEGMENT_IDS))
    del columns[tokens + POSITIONS]
    ids, segments = columns.pop(tokens), segments.to_numpy()
    starts = np.union1d(np.flatnonzero(np.diff(segments)) + 1, rows.offsets)
    positions = np.arange(len(segments)) - np.repeat(starts[:-1], np.diff(starts))
    if "labels" not in columns:
        labels = np.where((positions == 0) | (segments == 0), IGNORED, unnest(ids)[1].to_numpy())
        columns["labels"] = rows.holding(pa.array(labels))
    lengths = Lists(np.searchsorted(starts, rows.offsets)).holding(pa.array(np.diff(starts)))
    apart = {"position_ids": rows.holding(pa.array(positions)), "seq_lengths": lengths}
    return pa.record_batch({"input_ids": ids} | columns | apart)


def _write(path: Path, batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> None:
    partial = path.with_suffix(".partial")
    try:
        with pa.OSFile(str(partial), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
            for batch in batches:
                columns = list(map(_as, batch.columns, schema.types))
                writer.write_batch(pa.record_batch(columns, schema=schema))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _as(column: pa.Array, type: pa.DataType) -> pa.Array:
    if pa.types.is_struct(type):  # An image, as its bytes and its path.
        parts = [column.cast(pa.binary()), pa.nulls(len(column), pa.string())]
        return pa.StructArray.from_arrays(parts, fields=list(type), mask=column.is_null())
    is_label = pa.types.is_dictionary(scalar_type(column.type))
    return (with_scalars(column, lambda labels: labels.indices) if is_label else column).cast(type)
