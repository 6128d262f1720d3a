"""A map gets numbers where a column holds numbers, which loses a text such as 1.10. That is refused."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base.notices import Notices
from shardwright.errors import UsageError
from shardwright.schema.conform.columns import convert_column
from shardwright.schema.conform.rows import TypedRows, conform, find_column
from shardwright.schema.infer.profile import Profile
from shardwright.schema.model import Feature, Schema
from shardwright.steps.stage import Conform
from shardwright.table.arrays import Mask, kind_of, present, to_mask
from shardwright.table.batches import as_usual
from shardwright.table.rows import Rows

_EXACT_TYPES = {"string", "bytes", "label", "int64"}  # These tell apart cells that are one float.
_PARSED_KINDS = ("int64", "float32", "bool")


@dataclass
class _WithText(TypedRows):
    as_read: Rows | None = None


class MapInput(Conform):
    """Types the rows for a map, and remembers them as they were."""

    def apply(self, rows: Rows) -> Iterator[Rows]:
        yield _WithText(**vars(conform(rows, self.target, rows.notices)), as_read=rows)


def with_declared_text(source: Schema, declared: Schema | None, profile: Profile) -> Schema:
    """A map's input, in which cells stay as they are written if the schema declares their column as text."""
    features = declared.features if declared else ()
    wanted = {f.source.casefold() for f in features if f.type in ("string", "bytes") and not f.shape}
    wanted -= _typed_columns(profile)
    kept = (Feature(f.name, "string") if f.name.casefold() in wanted else f for f in source.features)
    return dataclasses.replace(source, features=tuple(kept))


def with_text_kept(source: Schema, declared: Schema | None, profile: Profile) -> Schema:
    """What to read a map's input by. A source leaves as text a column that is wanted as two types."""
    exact = {feature.type for feature in (declared.features if declared else ())} & _EXACT_TYPES
    at_risk = _PARSED_KINDS if exact - {"int64"} else ("float32",) if exact else ()
    numbers = (f for f in source.features if f.type.replace("float64", "float32") in at_risk)
    typed = _typed_columns(profile)
    cells = (feature for feature in numbers if feature.source.casefold() not in typed)
    twins = (Feature(f"{feature.name} as text", "string", column=feature.source) for feature in cells)
    return dataclasses.replace(source, features=(*source.features, *twins))


def _typed_columns(profile: Profile) -> set[str]:
    return {name.casefold() for name, found in profile.contents.items() if found.cells is None or found.types}


def check_text_kept(given: Rows, made: Rows, declared: Schema) -> None:
    """Stops where a value that the map handed on is stored otherwise than it would be with no map."""
    if not isinstance(given, _WithText) or (as_read := given.as_read) is None or not len(made):
        return
    for feature in (each for each in declared.features if each.type in _EXACT_TYPES and not each.shape):
        if not (key := find_column(made, feature.source)):
            continue
        result = made.columns[key]
        if (kind := kind_of(result.type)) not in (*_PARSED_KINDS, None) or kind == feature.type:
            continue
        parents, places = (np.searchsorted(rows.numbers, made.numbers) for rows in (given, as_read))
        for name, typed in given.columns.items():
            may_be_source = kind == kind_of(typed.type) if kind else name == key
            if not may_be_source or kind_of(typed.type) not in _PARSED_KINDS:
                continue
            source = find_column(as_read, name)
            if source is None or (source not in as_read.cells and as_read.columns[source].type == typed.type):
                continue
            handed_on = _equal(result, typed.take(parents))
            # Under another name, a few equal values may be chance.
            if not (handed_on.any() if name == key else handed_on.all()):
                continue
            style = as_read.cells.get(source)
            direct, _ = convert_column(as_read.columns[source].take(places), style, feature, Notices())
            stored, _ = convert_column(result, None, feature, Notices())
            if (handed_on & present(direct) & ~_equal(direct, stored)).any():
                fix = "pass --all-text if the file is CSV" if style else "quote its values in the file"
                raise UsageError(
                    f"Column {name!r} does not reach the map as text, so feature {feature.name!r} would "
                    "differ from the file: 1.10 becomes 1.1, a long number loses digits and NA goes missing. "
                    f"To keep the text, {fix}, and let the map parse the numbers that it needs."
                )


def _equal(first: pa.Array, second: pa.Array) -> Mask:
    both_missing: Mask = ~present(first) & ~present(second)
    if pa.types.is_null(first.type):
        return both_missing
    first, second = as_usual(first), as_usual(second)
    return both_missing | to_mask(pc.equal(first.cast(second.type, safe=False), second))
