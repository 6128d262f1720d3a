"""Stopping a job whose keys would change as their text is read as numbers, as 1.10 becomes 1.1."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base.notices import Notices
from shardwright.errors import DataError, excerpt
from shardwright.plan.scan import Scan
from shardwright.schema.cells.numbers import FINITE, WHOLE
from shardwright.schema.cells.parse import trimmed
from shardwright.schema.conform.columns import convert_column
from shardwright.schema.conform.rows import find_column
from shardwright.schema.model import Feature, Schema
from shardwright.steps.conform import Conform
from shardwright.steps.joined.comparing import NUMBERS
from shardwright.steps.joined.step import Joining
from shardwright.steps.keys import key_text
from shardwright.steps.nodes import JobStep
from shardwright.steps.patterns import is_picked
from shardwright.steps.protocols import Step
from shardwright.steps.stage import Stage
from shardwright.table.arrays import decoded, to_mask
from shardwright.table.rows import Fault, Rows


def with_keys_checked(scan: Scan, steps: Sequence[JobStep], keys: Sequence[str]) -> Scan:
    """`keys` are those by which another job looks up the rows that the steps leave."""
    if not (scan.origin and scan.reading) or scan.origin.map_input:
        return scan
    for step in reversed(steps):
        if step.effects.derives:
            keys = [name for name in keys if not is_picked(name, list(step.effects.changes))]
        elif isinstance(step, Joining):
            keys = [*keys, *step.by, *(step.by.values() if step.is_own else ())]
    held, flags = scan.origin.held, scan.origin.unpinned.inferred_numbers
    checked = {
        f: flags[f.name] & FINITE == WHOLE
        for f in held.features
        if f.name in flags and f.type in NUMBERS and not f.shape and is_picked(f.name, keys)
    }
    typing, *later = scan.nodes
    if not checked or not any(type(stage.operator) is Conform for stage in typing):
        return scan
    # A source leaves as text a column that is wanted as two types.
    twins = (Feature(f"{f.name} as text", "string", column=f.source) for f in checked)
    declared = scan.reading.declared or held
    declared = dataclasses.replace(declared, features=(*declared.features, *twins))
    return dataclasses.replace(
        scan,
        nodes=((Stage(_CheckKeys(checked), Schema(())), *typing), *later),
        reading=dataclasses.replace(scan.reading, declared=declared),
    )


@dataclass(frozen=True)
class _CheckKeys(Step):
    keys: Mapping[Feature, bool]  # Whether all its cells end in .0, as pandas writes integers with gaps.

    def apply(self, rows: Rows) -> Iterator[Rows]:
        for feature, is_padded in self.keys.items():
            if (name := find_column(rows, feature.source)) is None or name not in rows.cells:
                continue
            numbers, _ = convert_column(rows.columns[name], rows.cells[name], feature, Notices())
            cells, keys = trimmed(decoded(rows.columns[name]).cast(pa.string())), key_text(numbers)
            keys = keys.cast(pa.string())
            expected = pc.binary_join_element_wise(keys, ".0", "") if is_padded else keys
            for at in np.flatnonzero(to_mask(pc.not_equal(cells, expected)))[:1].tolist():
                fault = Fault(
                    f"the column is inferred as numbers, which would make this cell the key {keys[at]}",
                    name,
                    excerpt(cells[at].as_py()),
                    "In the schema of its table, declare it as string to match texts, or as "
                    f"{feature.type.replace('float32', 'float64')} to match numbers.",
                )
                raise DataError(str(rows.reject({at: fault}).rejected[-1]))
        yield rows
