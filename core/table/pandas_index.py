"""A data frame's index, as pandas describes it in the metadata of an Arrow schema."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardwright.errors import DataError

_PLACEHOLDER = re.compile(r"__index_level_\d+__|__null_dask_index__")


class PandasIndex(NamedTuple):
    unnamed: tuple[str, ...] = ()  # The columns that hold an index with no name of its own.
    name: str | None = None  # Of an evenly spaced index, which the metadata alone holds.
    values: range | None = None  # None where the metadata no longer fits the table.

    @classmethod
    def of(cls, metadata: Mapping[bytes, bytes] | None, columns: Collection[str], rows: int) -> "PandasIndex":
        """`rows` counts those of the whole table or file."""
        try:
            levels = json.loads((metadata or {}).get(b"pandas", b"{}"))["index_columns"]
            unnamed = tuple(name for name in levels if isinstance(name, str) and _PLACEHOLDER.fullmatch(name))
            spaced = next((level for level in levels if isinstance(level, dict)), {})
            name = spaced.get("name")
            if name is None or _PLACEHOLDER.fullmatch(str(name)) or str(name) in columns:
                return cls(unnamed)
            return cls(unnamed, str(name), _range_of(spaced, rows))
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
            return cls()

    def columns(self, first_row: int, count: int) -> dict[str, pa.Array]:
        """What these rows lack of the index."""
        if self.name is None or self.values is None:
            return {}
        steps = np.arange(first_row, first_row + count, dtype=np.int64)
        return {self.name: pa.array(self.values.start + steps * self.values.step)}

    def refuse_loss(self, url: str, unwanted: Callable[[list[str]], Collection[str]]) -> None:
        """`unwanted` gives those of some columns that the job does not use."""
        if self.name is not None and self.values is None and not unwanted([self.name]):
            raise DataError(
                f"{url}: the pandas index {self.name!r} is lost, since only the metadata held it, and that "
                "describes another count of rows. Save the frame again with index=True, or list the index "
                "under `drop` in a schema."
            )


def _range_of(level: dict[str, Any], rows: int) -> range | None:
    values = range(level["start"], level["stop"], level["step"])
    fits = all(-(2**63) <= end < 2**63 for end in (values.start, values.step, *values[-1:]))
    return values if fits and len(values) == rows else None
