"""Turn tables into sharded TFRecords, and read them back. This imports neither Beam nor TensorFlow."""

from typing import TYPE_CHECKING

import lazy_loader

from shardwright.errors import DataError as DataError
from shardwright.errors import DatasetError as DatasetError
from shardwright.errors import InputNotReadyError as InputNotReadyError
from shardwright.errors import ShardwrightError as ShardwrightError
from shardwright.errors import StorageError as StorageError
from shardwright.errors import UsageError as UsageError

if TYPE_CHECKING:
    from shardwright.example.convert import ExampleBuilder as ExampleBuilder
    from shardwright.example.convert import dict_to_example as dict_to_example
    from shardwright.pipelines.api import convert as convert
    from shardwright.reading.dataset import Dataset as Dataset
    from shardwright.reading.dataset import load as load
    from shardwright.reading.mixture import mix as mix
    from shardwright.splits.expression import ReadInstruction as ReadInstruction
    from shardwright.splits.expression import even_splits as even_splits
    from shardwright.splits.info import FileInstruction as FileInstruction
    from shardwright.splits.info import MultiSplitInfo as MultiSplitInfo
    from shardwright.splits.info import SplitDict as SplitDict
    from shardwright.splits.info import SplitInfo as SplitInfo
    from shardwright.splits.info import SubSplitInfo as SubSplitInfo
else:
    __getattr__, __dir__, __all__ = lazy_loader.attach(
        __name__,
        submod_attrs={
            "example.convert": ["ExampleBuilder", "dict_to_example"],
            "errors": [name for name in globals() if name.endswith("Error")],
            "pipelines.api": ["convert"],
            "reading.dataset": ["Dataset", "load"],
            "reading.mixture": ["mix"],
            "splits.expression": ["ReadInstruction", "even_splits"],
            "splits.info": ["FileInstruction", "MultiSplitInfo", "SplitDict", "SplitInfo", "SubSplitInfo"],
        },
    )

__version__ = "0.3.0"
