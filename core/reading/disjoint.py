"""Finding the values of some columns that lie in two splits. What does not fit in memory goes to disk."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.errors import StorageError, UsageError
from shardwright.reading.arguments import choose_keys
from shardwright.reading.dataset import Dataset
from shardwright.reading.decoding import Viewer, columns_of, plain_values
from shardwright.schema.model import Feature
from shardwright.steps.fitted.lineage import VOCABULARY
from shardwright.steps.fitted.tokens import UNKNOWN_ID
from shardwright.steps.sql.engine import message_of

_MEMORY = "256MB"
_SHOWN = 5


@dataclass
class Overlap:
    columns: Sequence[str]
    values: int  # How many lie in two splits or more.
    examples: list[dict[str, Any]]  # Each has the `value` of each column, and two of its `splits`.
    unknown: int  # Values that were not compared, since their id is the one for unknown.
    is_certain: bool = True  # False where some of those may lie in two splits.


def overlap_of(dataset: Dataset, names: Sequence[str]) -> Overlap:
    """Several columns are one key. Each item of a list counts, and a missing value does not."""
    known = columns_of(dataset)
    columns, splits = [known[name] for name in choose_keys(names, known)], list(dataset.splits)
    if len(columns) > 1 and (lists := [each.name for each in columns if each.shape]):
        raise UsageError(f"--disjoint: {lists[0]!r} holds lists, so it can only be checked by itself.")
    found, keys = Overlap(names, 0, [], 0), ", ".join(f"c{at}" for at in range(len(columns)))
    ids = {f"c{at}": each.name for at, each in enumerate(columns) if _has_ids(each)}
    is_known = " AND ".join(["true", *(f"{key} <> {UNKNOWN_ID}" for key in ids)])
    with tempfile.TemporaryDirectory(prefix="shardwright-") as scratch:
        settings: Any = {"memory_limit": _MEMORY, "temp_directory": scratch, "threads": 1}
        with duckdb.connect(config=settings) as database:
            try:
                for at, table in enumerate(_keys(dataset, columns, found)):
                    verb = "INSERT INTO seen" if at else "CREATE TABLE seen AS"
                    database.register("batch", table).execute(f"{verb} SELECT DISTINCT * FROM batch")
                if not dataset.splits["all"].num_examples:
                    return found
                database.execute(
                    f"CREATE TABLE shared AS SELECT {keys}, min(split) AS one, max(split) AS other FROM seen "
                    "GROUP BY ALL HAVING one < other"
                )
                ((hidden,),) = database.execute(f"DELETE FROM shared WHERE NOT ({is_known})").fetchall()
                shared = database.sql(f"FROM shared ORDER BY ALL LIMIT {_SHOWN}").to_arrow_table()
                ((found.values,),) = database.execute("SELECT count(*) FROM shared").fetchall()
            except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
                raise StorageError(f"--disjoint: {message_of(error)}. Set TMPDIR to a larger disk.") from None
    # A token that is unknown on one day may have an id on another, where the vocabulary has grown.
    fits = [folder.manifest.fits or {} for folder in dataset._folders if folder.manifest]
    has_grown = any(len({each.get(name) for each in fits}) > 1 for name in ids.values())
    found.is_certain = not (hidden or (found.unknown and has_grown and len(splits) > 1))
    if found.values:
        examples = {each.name: shared[at].combine_chunks() for at, each in enumerate(columns)}
        values = map(plain_values, Viewer(columns, decode=names).shown(examples).values())
        for row, *value in zip(shared.select(["one", "other"]).to_pylist(), *values, strict=True):
            found.examples.append({"value": value, "splits": [splits[row["one"]], splits[row["other"]]]})
    return found


def _keys(dataset: Dataset, columns: list[Feature], found: Overlap) -> Iterator[pa.Table]:
    viewer = Viewer(columns)
    for number, split in enumerate(dataset.splits.values()):
        for records in dataset._batched(split):
            arrays = viewer.arrays(records).values()
            flat = (pc.list_flatten(each, recursive=True) if columns[0].shape else each for each in arrays)
            table = pa.table({f"c{at}": array for at, array in enumerate(flat)}).drop_null()
            for at, column in enumerate(columns):
                if _has_ids(column):
                    found.unknown += pc.sum(pc.equal(table[at], UNKNOWN_ID), min_count=0).as_py()
                    table = table.filter(pc.greater_equal(table[at], UNKNOWN_ID))
            yield table.append_column("split", pa.repeat(pa.scalar(number, pa.int16()), len(table)))


def _has_ids(column: Feature) -> bool:
    return bool(column.encodings) and column.encodings[-1].step == VOCABULARY
