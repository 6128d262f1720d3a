"""Beam transforms for pipelines of your own."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from shardwright.transforms.elements import ExampleBatch as ExampleBatch
    from shardwright.transforms.elements import ReadDataset as ReadDataset
    from shardwright.transforms.elements import ReadRows as ReadRows
    from shardwright.transforms.elements import ToArrow as ToArrow
    from shardwright.transforms.elements import ToExamples as ToExamples
    from shardwright.transforms.elements import ToTable as ToTable
    from shardwright.transforms.read_table import ReadTable as ReadTable
    from shardwright.transforms.table import Apply as Apply
    from shardwright.transforms.table import Table as Table
    from shardwright.transforms.write_dataset import WriteDataset as WriteDataset
else:
    __getattr__, __dir__, __all__ = lazy_loader.attach(
        __name__,
        submod_attrs={
            "elements": ["ExampleBatch", "ReadDataset", "ReadRows", "ToArrow", "ToExamples", "ToTable"],
            "read_table": ["ReadTable"],
            "table": ["Apply", "Table"],
            "write_dataset": ["WriteDataset"],
        },
    )
