"""Writing a dataset in other formats: as one Parquet file, or as ArrayRecord for TFDS and Grain."""

import os
import tempfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from shardwright import storage
from shardwright.commit.publish import publishing_new
from shardwright.commit.target import StagedFile, Target
from shardwright.dataset import layout
from shardwright.dataset.arrow import plain_features_of
from shardwright.dataset.tfds import TfdsSplit, describe_features, describe_info
from shardwright.errors import StorageError, import_extra, log_notice
from shardwright.reading.dataset import Columns, Dataset
from shardwright.runtime.scratch import in_loads_of
from shardwright.schema.model import Feature, Schema
from shardwright.splits.expression import ALL
from shardwright.splits.info import BaseSplitInfo, MultiSplitInfo
from shardwright.steps.fitted.lineage import FOOTER_KEY, SPLIT_COLUMN_KEY, Lineage
from shardwright.steps.needed import lineage_of_only

ROW_GROUP_BYTES = 64 << 20
SHARD_BYTES = 256 << 20

_OPTIONS = "group_size:1,snappy"  # Grain wants each record on its own. zstd is three times slower.
_TEMPLATE = "{DATASET}-{SPLIT}.array_record-{SHARD_X_OF_Y}"

Exported = tuple[dict[str, int], int]  # The records of each split that was written, and the bytes of all.


def export_parquet(dataset: Dataset, split: str, url: str, columns: Columns = None) -> Exported:
    batches, records = _with_splits(dataset, split, columns), 0
    with publishing_new(url, is_folder=False) as (target, files):
        with target.stage(url) as file, pq.ParquetWriter(file, batches.schema, compression="zstd") as writer:
            for load in in_loads_of(ROW_GROUP_BYTES, batches, pa.RecordBatch.get_total_buffer_size):
                writer.write_table(group := pa.Table.from_batches(load), len(group))
                records += len(group)
            if lineage := _exported_lineage(dataset, split, batches.schema.names if columns else None):
                writer.add_key_value_metadata({FOOTER_KEY: lineage.to_footer()})
        files[url] = file.result().url
    return {str(split): records}, file.result().file.bytes


def _exported_lineage(dataset: Dataset, split: str, only: Collection[str] | None) -> Lineage | None:
    """What converting the export needs in order to keep its ids' meaning, and to split it again."""
    lineage, read = dataset._lineage, {run.name for run in dataset.splits.runs(split)}
    lineage = lineage.of_splits(read, [name for name, info in dataset.splits.items() if info.num_examples])
    # The ids of a weighted feature are in the first of its columns.
    firsts = {feature.name: plain_features_of(feature)[0].name for feature in dataset.schema.features}
    lineage = replace(lineage, columns={firsts.get(name, name): e for name, e in lineage.columns.items()})
    if only and lineage.is_encoded and (manifest := dataset._folders[-1].manifest):
        lineage = lineage_of_only(only, lineage, manifest)
    if lineage.is_encoded:
        return lineage
    return Lineage(chosen_by=lineage.chosen_by) if lineage.chosen_by else None


def _with_splits(dataset: Dataset, split: str, columns: Columns) -> pa.RecordBatchReader:
    """Where the rows come from several splits, a last column says from which."""
    runs, plain = dataset.splits.runs(split), dataset._table(split, columns)
    if len({run.name for run in runs if run.num_examples}) < 2:
        return plain
    name, taken = "split", {name.casefold() for name in plain.schema.names}
    while name in taken:
        name += "_"
    batches = (
        batch.append_column(name, pa.repeat(run.name, len(batch)))
        for run in runs
        for batch in dataset._table(run, columns)
    )
    schema = plain.schema.append(pa.field(name, pa.string())).with_metadata({SPLIT_COLUMN_KEY: name})
    return pa.RecordBatchReader.from_batches(schema, batches)


def export_array_record(dataset: Dataset, expression: str, folder: str) -> Exported:
    library = import_extra("array_record.python.array_record_module", "ArrayRecord", "array-record")
    described, total = [], 0
    name, splits, contents = dataset._folders[0].name, _splits(dataset, expression), _features(dataset)
    if (lineage := dataset._lineage).is_encoded:
        encodings, _, stored = lineage.stored_beside(contents)
        contents |= {path: content.read() for path, content in stored.items()}
        contents["encodings.json"] = msgspec.json.encode({name: e for name, e in encodings.items() if e})
    with publishing_new(folder, is_folder=True) as (target, files):
        for split, info in splits.items():
            shards = list(_stage_shards(library.ArrayRecordWriter, dataset.records(info), target))
            for number, (_, shard) in enumerate(shards):
                path = layout.shard_path(_TEMPLATE, name, split, number, len(shards))
                files[storage.join(folder, path)] = shard.url
            total += (size := sum(shard.file.bytes for _, shard in shards))
            described.append(TfdsSplit(split, [length for length, _ in shards], size))
        contents[layout.DATASET_INFO] = describe_info(name, "array_record", described)
        for path, content in contents.items():
            files[storage.join(folder, path)] = target.stage_bytes(path, content).url
    return {split: info.num_examples for split, info in splits.items()}, total


def _splits(dataset: Dataset, expression: str) -> Mapping[str, BaseSplitInfo]:
    """Each record stays in its split."""
    if expression == ALL:
        return dict(dataset.splits.items())
    runs = dataset.splits.runs(expression)
    return {run.name: MultiSplitInfo(run.name, (r for r in runs if r.name == run.name)) for run in runs}


def _features(dataset: Dataset) -> dict[str, bytes]:
    """TFDS's own description says more than a schema can, such as a tensor's dimensions."""
    first = dataset._folders[0]
    store = storage.store_for(first.url)
    names = [] if first.manifest else store.list_names(first.url)
    if layout.FEATURES in names:
        wanted = (name for name in names if name == layout.FEATURES or name.endswith(".labels.txt"))
        return {name: store.read_bytes(storage.join(first.url, name)) for name in wanted}
    features = (part for each in dataset.schema.features for part in _as_tfds_decodes(each, dataset.missing))
    return describe_features(Schema(tuple(features)), {})


def _as_tfds_decodes(feature: Feature, gaps: Collection[str]) -> list[Feature]:
    """`as_data_source` gives None for an absent key, but fails on one that it has to decode further."""
    fields = feature.fields()
    is_decoded = feature.type in ("float64", "image") or (feature.names and feature.shape)
    if not is_decoded or len(feature.shape) > 1 or not any(field.key in gaps for field in fields):
        return [feature]
    log_notice(f"Some records lack {feature.name!r}, so TFDS gives it as it is stored, without decoding it.")
    stored = (("bytes", ()) if field.dtype == "float64" else (field.dtype, field.shape) for field in fields)
    return [Feature(field.key, *form) for field, form in zip(fields, stored, strict=True)]


def _stage_shards(kind: Any, records: Iterator[bytes], target: Target) -> Iterator[tuple[int, StagedFile]]:
    """Each shard, after its count of records. The library writes only local files, so each is copied."""
    record = next(records, None)
    with tempfile.TemporaryDirectory(prefix="shardwright-") as scratch:
        path = os.path.join(scratch, "shard")
        while record is not None:
            writer, count, size = kind(path, _OPTIONS), 0, 0
            try:
                while record is not None and size < SHARD_BYTES:
                    writer.write(record)
                    count, size, record = count + 1, size + len(record), next(records, None)
                writer.close()
            except RuntimeError as error:
                raise StorageError(f"Cannot write {path}: {error}. Set TMPDIR to a disk with room.") from None
            with open(path, "rb") as shard, target.stage("shard") as staged:
                while piece := shard.read(8 << 20):
                    staged.write(piece)
            yield count, staged.result()
