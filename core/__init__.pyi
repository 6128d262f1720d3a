from .errors import DataError as DataError
from .errors import DatasetError as DatasetError
from .errors import InputNotReadyError as InputNotReadyError
from .errors import ShardwrightError as ShardwrightError
from .errors import StorageError as StorageError
from .errors import UsageError as UsageError
from .example.convert import ExampleBuilder as ExampleBuilder
from .example.convert import dict_to_example as dict_to_example
from .pipelines.api import convert as convert
from .reading.dataset import Dataset as Dataset
from .reading.dataset import load as load
from .reading.mixture import mix as mix
from .splits.expression import ReadInstruction as ReadInstruction
from .splits.expression import even_splits as even_splits
from .splits.info import FileInstruction as FileInstruction
from .splits.info import MultiSplitInfo as MultiSplitInfo
from .splits.info import SplitDict as SplitDict
from .splits.info import SplitInfo as SplitInfo
from .splits.info import SubSplitInfo as SubSplitInfo

__version__: str
