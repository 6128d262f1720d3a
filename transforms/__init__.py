"""Beam transforms for pipelines of your own."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from shardwright.transforms.read_dataset import ReadDataset as ReadDataset
    from shardwright.transforms.read_table import ReadTable as ReadTable
    from shardwright.transforms.table import Apply as Apply
    from shardwright.transforms.table import Table as Table
    from shardwright.transforms.to_arrow import ReadRows as ReadRows
    from shardwright.transforms.to_arrow import ToArrow as ToArrow
    from shardwright.transforms.to_table import ExampleBatch as ExampleBatch
    from shardwright.transforms.to_table import ToExamples as ToExamples
    from shardwright.transforms.to_table import ToTable as ToTable
    from shardwright.transforms.write_dataset import WriteDataset as WriteDataset
else:
    __getattr__, __dir__, __all__ = lazy_loader.attach(
        __name__,
        submod_attrs={
            "read_dataset": ["ReadDataset"],
            "read_table": ["ReadTable"],
            "table": ["Apply", "Table"],
            "to_arrow": ["ReadRows", "ToArrow"],
            "to_table": ["ExampleBatch", "ToExamples", "ToTable"],
            "write_dataset": ["WriteDataset"],
        },
    )
