"""Keeping the rows that are made of one row in one split, where no key says so.

Such rows are a family, and go where the content of the row that they were made of would go. A row that
has no sibling goes by its own content, as it does when there is no map.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base.notices import Notices
from shardwright.example.encode import crcs_of
from shardwright.schema.conform.stored import stored_columns
from shardwright.schema.model import FETCHED, Schema
from shardwright.table.rows import Hidden, Rows

PARENT = Hidden("parent")  # While a user's code runs: each row's index in the batch that the code got.
FAMILY = Hidden("family")  # The checksum of that row's content, or a gap for a row with no sibling.


def with_families(made: Rows, given: Rows, schema: Schema) -> Rows:
    """`made` are the rows that some code made of `given`, whose schema this is."""
    hidden = dict(made.hidden)
    parents = hidden.pop(PARENT, None)
    if parents is not None and made.added and made.splits is None:
        distinct, which, sizes = np.unique(parents.to_numpy(), return_inverse=True, return_counts=True)
        checksums = crcs_of(_contents(given.take(distinct), schema), len(distinct)).astype(np.int64)
        families = pa.array(checksums[which], mask=sizes[which] == 1)
        hidden[FAMILY] = pc.coalesce(hidden[FAMILY], families) if FAMILY in hidden else families
    return replace(made, hidden=hidden)


def _contents(rows: Rows, schema: Schema) -> dict[str, pa.Array]:
    """A file that is not fetched yet counts by its path or its bytes."""
    waiting = [f for f in schema.features if f.type in FETCHED and f"{f.name}/path" in rows.columns]
    others = Schema(tuple(feature for feature in schema.features if feature not in waiting))
    names = (f"{feature.name}/{part}" for feature in waiting for part in ("path", "bytes"))
    return stored_columns(rows.columns, others, Notices()) | {name: rows.columns[name] for name in names}
