"""The columns that a file gets from its `key=value` folders."""

import dataclasses

import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base.notices import Notices
from shardwright.errors import excerpt
from shardwright.schema.conform.by_value import values_spelled, words_of
from shardwright.schema.conform.casts import cast_scalars, faults_at, without_nan
from shardwright.schema.conform.rows import find_column
from shardwright.schema.model import Feature, Meaning
from shardwright.sources.model import Reading
from shardwright.table.arrays import Mask, decoded, present, to_mask, values_of
from shardwright.table.files import CellStyle
from shardwright.table.rows import Rows

_FIX = "Correct the one that is wrong, or rename the folder if it means something else."


def with_partitions(rows: Rows, reading: Reading) -> Rows:
    """Where the file has such a column itself, a row that disagrees with its folder is a bad row."""
    if rows.file is None or not rows.file.partitions:
        return rows
    for key, value in rows.file.partitions:
        if (name := find_column(rows, key)) is None:
            column = pa.repeat(pa.scalar(value, pa.string()), len(rows))
            rows = dataclasses.replace(
                rows, columns=rows.columns | {key: column}, cells={**rows.cells, key: CellStyle()}
            )
        elif not reading.unwanted([name]):
            column, reason = rows.columns[name], f"its folder says that it is {excerpt(value or 'missing')}"
            text, _ = cast_scalars(without_nan(column), Feature("", "string"), Notices())
            cells = pc.dictionary_encode(decoded(text), null_encoding="encode")
            faults = faults_at(
                column, ~_agrees(cells.dictionary, value)[values_of(cells.indices)], reason, _FIX
            )
            rows = rows.reject({row: dataclasses.replace(f, column=name) for row, f in faults.items()})
    return rows


def _agrees(text: pa.Array, value: str | None) -> Mask:
    """In any spelling. A time agrees with the day on which it falls."""
    ours, theirs = words_of(text), words_of(pa.array([value], pa.string()))
    if theirs.null_count:
        return ~present(ours)
    agrees = to_mask(pc.equal(pc.utf8_lower(ours), pc.utf8_lower(theirs)[0]))
    times = (Meaning(type, first) for type in ("timestamp", "date") for first in (True, False))
    for meaning in (Meaning("int64"), Meaning("float64"), *times):
        if agrees.all():
            break
        if (wanted := values_spelled(theirs, meaning)[0]).null_count:
            continue
        if meaning.type == "date":
            found = values_spelled(ours, Meaning("timestamp", meaning.day_first))[0].cast(pa.date32())
        else:
            found = values_spelled(ours, meaning)[0]
        agrees = agrees | to_mask(pc.equal(found, wanted[0]))
    return agrees
