"""Telling rows apart, and ordering them, by their ids or by the values of some of their columns.

Within one column, `key_hashes` and `key_numbers` compare exactly, so two texts are never one key. Where a
key must agree between types, tables or days, it is `key_text`.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base.vectors import Integers, Keys, splitmix
from shardwright.errors import Notices, UsageError, excerpt
from shardwright.example.encode import crcs_of, encode_rows, hashes_of
from shardwright.schema.arrow_fields import as_names
from shardwright.schema.conform.casts import without_nan
from shardwright.schema.conform.stored import stored_columns
from shardwright.schema.model import Feature, Schema
from shardwright.steps.features import is_single
from shardwright.table.arrays import Lists, Mask, decoded, from_bytes, values_of, with_scalars
from shardwright.table.rows import Rows


def ids_of(rows: Rows, schema: Schema) -> Keys:
    """Rows of a PCollection have no place, so theirs is a hash of their content."""
    if (ids := rows.ids) is not None:
        return ids
    runs = encode_rows(stored_columns(rows.columns, schema, Notices()), len(rows))
    hashes: Keys = np.concatenate([np.empty(0, np.uint64), *map(hashes_of, runs)])
    return hashes >> np.uint64(1)  # They are held as int64.


def in_groups(rows: Rows, schema: Schema, groups: Keys) -> Rows:
    """With their groups' keys, and numbered by their ids, so that files can be mixed."""
    ids = ids_of(rows, schema) if rows.groups is None else rows.numbers  # An earlier node made those ids.
    return replace(rows, groups=groups, numbers=ids.view(np.int64), file=None, raw=None)


def in_splits(splits: pa.DictionaryArray | None) -> Iterator[tuple[str, Mask]]:
    """Each split that has rows so far, with those rows."""
    if splits is not None:
        numbers = values_of(splits.indices.fill_null(-1))
        for at, name in enumerate(splits.dictionary.to_pylist()):
            if (is_in := numbers == at).any():
                yield name, is_in


def identities_of(rows: Rows, schema: Schema) -> Keys:
    """Hashes that also tell apart the rows that were made of one, and so share its id."""
    hashes = splitmix(ids_of(rows, schema))
    return hashes if rows.parts is None else hashes + rows.parts.astype(np.uint64)


def key_hashes(rows: Rows, features: Sequence[Feature]) -> Keys:
    """Equal for equal values, and for one pair of others in four billion."""
    return crcs_of(_as_stored(rows, features), len(rows))


def key_numbers(rows: Rows, features: Sequence[Feature]) -> Integers:
    """Equal for equal values and for no others, counted from 0 in the order in which they first appear."""
    keys = []
    for run in encode_rows(_as_stored(rows, features), len(rows)):
        offsets, data = np.append(run.starts, run.nbytes), run.data[: run.nbytes].copy()
        keys.append(from_bytes(pa.large_binary(), len(run), [None, offsets, data], 0))
    return np.asarray(pc.dictionary_encode(pa.concat_arrays(keys)).indices, np.int64)


def portable_hashes(rows: Rows, features: Sequence[Feature]) -> Keys:
    """As a split key is hashed, so that neither the names nor the types of its columns play a part."""
    keys = []
    for feature in features:
        if is_single(feature):
            keys.append(key_text(named(rows.columns[feature.name], feature)))
        else:
            keys += _as_stored(rows, [feature]).values()
    return crcs_of({str(place): values for place, values in enumerate(keys)}, len(rows))


def named(column: pa.Array, feature: Feature) -> pa.Array:
    """Its plain values, which for a label are the names of its classes."""
    return as_names(decoded(column), feature) if feature.names else decoded(column)


def key_at(rows: Rows, features: Sequence[Feature], at: int) -> str:
    """One row's key, for a message."""
    values = ((f.name, named(rows.columns[f.name][at : at + 1], f)[0].as_py()) for f in features)
    return ", ".join(f"{name} = {excerpt(value)}" for name, value in values)


def sorted_by(keys: Sequence[pa.Array], direction: str = "ascending") -> Integers:
    """The indices that sort rows by each key in turn. Ties keep their order, and gaps come last."""
    table = pa.table({str(place): key for place, key in enumerate(keys)})
    return np.asarray(pc.sort_indices(table, [(name, direction) for name in table.column_names]), np.int64)


def runs(starts: Integers, lengths: Integers) -> Integers:
    """So many numbers from each start on, in one array."""
    offsets = Lists.of_lengths(lengths).offsets
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


def check_ordered(features: Iterable[Feature], owner: str) -> None:
    for feature in features:
        if feature.meaning and feature.meaning.problem:
            raise UsageError(f"{owner}: the column {feature.name!r} {feature.meaning.problem}")


def key_as_stored(values: pa.Array) -> pa.Array:
    """As int64 or binary, where that is how an Example would hold them."""
    values = decoded(values)
    kind = values.type
    if pa.types.is_nested(kind):
        raise UsageError("A column of lists cannot be a key. Choose another column.")
    if pa.types.is_timestamp(kind):
        values = values.cast(pa.timestamp("us", kind.tz), safe=False)
    if pa.types.is_temporal(kind):
        return values.view(pa.int32() if kind.bit_width == 32 else pa.int64()).cast(pa.int64())
    if pa.types.is_boolean(kind) or pa.types.is_signed_integer(kind):
        return values.cast(pa.int64())
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    return values if is_number else values.cast(pa.large_binary())


def key_text(values: pa.Array) -> pa.Array:
    """So that 42, 42.0 and "42" are one key, and so are 1.5 and "1.50"."""
    values = key_as_stored(without_nan(values))
    if pa.types.is_floating(values.type):
        numbers = values.cast(pa.float64())
        shortest = (values if values.type == pa.float32() else numbers).cast(pa.string())
        whole = pc.and_(pc.equal(pc.floor(numbers), numbers), pc.less(pc.abs(numbers), 2.0**63))
        integers = pc.if_else(whole, numbers, 0.0).cast(pa.int64(), safe=False)
        values = pc.if_else(whole, integers.cast(pa.string()), shortest)
    if pa.types.is_integer(values.type):
        return values.cast(pa.large_string()).cast(pa.large_binary())
    text = values if values.type == pa.large_binary() else values.cast(pa.string()).cast(pa.large_binary())
    if pc.any(pc.ends_with(text, "0")).as_py() and pc.any(pc.match_substring(text, ".")).as_py():
        return pc.replace_substring_regex(text, r"^(-?[0-9]+)(?:\.0+|(\.[0-9]*[1-9])0+)$", r"\1\2")
    return text


def _as_stored(rows: Rows, features: Sequence[Feature]) -> dict[str, pa.Array]:
    """With every digit of a float, but as in SQL, one zero and one NaN."""
    floats = [f for f in features if f.type in ("float32", "float64") and not f.weight_separator]
    columns = rows.columns | {f.name: with_scalars(rows.columns[f.name], _canonical) for f in floats}
    exact = tuple(replace(f, type="float64") if f in floats else f for f in features)
    return stored_columns(columns, Schema(exact), Notices())


def _canonical(column: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_nan(column), np.nan, pc.add(column.cast(pa.float64()), 0.0))
