"""Text as the dates, numbers or categories that it spells, so that it compares and orders by them."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.schema.cells.parse import Converted, are_markers, trimmed
from shardwright.schema.cells.table import AS_FLOAT64, AS_INT64, CellTable
from shardwright.schema.cells.times import NANOSECONDS, read_times
from shardwright.schema.conform.casts import faults_at, without_nan
from shardwright.schema.model import TEMPORAL, Feature, Meaning
from shardwright.table.arrays import Mask, decoded, present, without
from shardwright.table.files import CellStyle
from shardwright.table.rows import Faults

_UNCLEAR = "day and month could be either way round"
_FOR_STRAYS = "Correct the cell, list it in --missing, or leave its row out with an earlier `where`."
FOR_OPEN_DATES = (
    "Declare it as a date or a timestamp with a `format`, such as '%d/%m/%Y' or '%m/%d/%Y', in the schema."
)


def words_of(text: pa.Array) -> pa.Array:
    """With no padding, and with gaps for what is missing in a column of dates or numbers, such as NA."""
    words = trimmed(decoded(text).cast(pa.string()))
    return without(words, are_markers(words))


def by_value(text: pa.Array, meaning: Meaning) -> Converted:
    """The value of each text, and a fault for each that spells none."""
    if meaning.type == "category":
        places = pc.index_in(decoded(text).cast(pa.string()), pa.array(meaning.order, pa.string()))
        unknown = present(text) & ~present(places)
        return places, faults_at(text, unknown, "expected one of the ordered categories", _FOR_STRAYS)
    values, unclear = values_spelled(words := words_of(text), meaning)
    kind = meaning.type if meaning.type in TEMPORAL else "number"
    reason = f"the text is compared as a {kind}, but is none"
    faults = faults_at(text, present(words) & ~present(values), reason, _FOR_STRAYS)
    return values, faults | faults_at(text, unclear, _UNCLEAR, FOR_OPEN_DATES)


def order_keys(column: pa.Array, feature: Feature) -> tuple[list[pa.Array], Faults]:
    """What to sort by, in turn, to order rows by this column. A row with no value has nulls in all."""
    meaning, faults = feature.meaning, Faults()
    if feature.type != "string" or (meaning and meaning.type == "string"):
        return [decoded(column)], faults
    if meaning:
        values, faults = by_value(column, meaning)
        keys = [values, _nanoseconds(column, values)] if meaning.has_nanoseconds else [values]
    else:  # A step made it, so each text must speak for itself: dates, then times, numbers and all else.
        words, text, keys = words_of(column), decoded(column), []
        for type in ("timestamp", "time", "int64", "float64"):
            values, unclear = values_spelled(words, Meaning(type))
            faults |= faults_at(column, unclear, _UNCLEAR, FOR_OPEN_DATES)
            keys.append(values)
        text = without(text, np.any(list(map(present, keys)), axis=0))
        times = [key for values in keys[:2] for key in (values, _nanoseconds(column, values))]
        keys = [*times, keys[3], keys[2], text]  # Integers order what doubles cannot tell apart.
    return keys, {row: dataclasses.replace(fault, column=feature.name) for row, fault in faults.items()}


def _nanoseconds(text: pa.Array, times: pa.Array) -> pa.Array:
    """What the times have lost of their text, since they count microseconds."""
    if times.null_count == len(times):
        return pa.nulls(len(times), pa.int64())
    digits = pc.struct_field(pc.extract_regex(decoded(text).cast(pa.string()), NANOSECONDS), 0)
    return without(pc.ascii_rpad(digits.fill_null(""), 3, "0").cast(pa.int64()), ~present(times))


def values_spelled(words: pa.Array, meaning: Meaning) -> tuple[pa.Array, Mask]:
    """The values, and where a date has none since its day and month are open."""
    if meaning.type not in TEMPORAL:
        kind = AS_INT64 if meaning.type == "int64" else AS_FLOAT64
        (numbers,) = CellTable.of(words).convert([0], [kind], CellStyle())
        return without_nan(numbers.values), np.zeros(len(words), bool)
    times = read_times(words, Feature("", meaning.type, meaning=meaning))
    is_zoneless = meaning.type == "timestamp" and not meaning.is_zoned
    return times.values.cast(pa.timestamp("us")) if is_zoneless else times.values, times.unclear
