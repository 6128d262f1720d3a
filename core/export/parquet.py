"""Writing a split expression as one Parquet file, which appears whole or not at all."""

from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from shardwright.commit.publish import publishing_new
from shardwright.dataset.arrow import plain_features_of
from shardwright.reading.arguments import Columns
from shardwright.reading.dataset import Dataset
from shardwright.runtime.spill import in_loads_of
from shardwright.steps.fitted.lineage import FOOTER_KEY, Lineage

ROW_GROUP_BYTES = 64 << 20


class Exported(NamedTuple):
    records: dict[str, int]  # For each split that was written.
    bytes: int


def export_parquet(dataset: Dataset, split: str, url: str, columns: Columns = None) -> Exported:
    batches, records = _with_splits(dataset, split, columns), 0
    with publishing_new(url, is_folder=False) as (target, files):
        with target.stage(url) as file, pq.ParquetWriter(file, batches.schema, compression="zstd") as writer:
            for load in in_loads_of(ROW_GROUP_BYTES, batches, pa.RecordBatch.get_total_buffer_size):
                writer.write_table(group := pa.Table.from_batches(load), len(group))
                records += len(group)
            if lineage := exported_lineage(dataset, split):
                writer.add_key_value_metadata({FOOTER_KEY: lineage.to_footer()})
        files[url] = file.result().url
    return Exported({str(split): records}, file.result().file.bytes)


def exported_lineage(dataset: Dataset, split: str) -> Lineage | None:
    """What converting the export needs in order to keep its ids' meaning, and to split it again."""
    lineage, read = dataset._lineage, {run.name for run in dataset.splits.runs(split)}
    lineage = lineage.of_splits(read, [name for name, info in dataset.splits.items() if info.num_examples])
    if lineage.is_encoded:  # The ids of a weighted feature are in the first of its columns.
        firsts = {feature.name: plain_features_of(feature)[0].name for feature in dataset.schema.features}
        columns = {firsts.get(name, name): encodings for name, encodings in lineage.columns.items()}
        return replace(lineage, columns=columns)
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
    return pa.RecordBatchReader.from_batches(plain.schema.append(pa.field(name, pa.string())), batches)
