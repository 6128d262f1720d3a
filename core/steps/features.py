"""Changing a schema, and holding the columns of a step to the one that it promised."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import pyarrow as pa

from shardwright.errors import UsageError
from shardwright.schema.conform.casts import convert_column
from shardwright.schema.model import Feature as Feature
from shardwright.schema.model import Schema as Schema
from shardwright.table.nested.flatten import flatten_batch
from shardwright.table.rows import Fault as Fault  # `shardwright.steps` takes those with `as` from here.
from shardwright.table.rows import Faults
from shardwright.table.rows import Rows as Rows


def with_features(schema: Schema, *features: Feature) -> Schema:
    """With these features added, or in the place of those of their names."""
    by_name = {feature.name: feature for feature in (*schema.features, *features)}
    drop = tuple(name for name in schema.drop if name not in by_name)
    return replace(schema, features=tuple(by_name.values()), drop=drop)


def parts_of(feature: Feature) -> list[Feature]:
    """One for each of its columns: itself, but an image, boxes or weighted values have one for each key."""
    if not has_parts(feature):
        return [feature]
    return [Feature(f.key, "label" if f.names else f.dtype, f.shape, names=f.names) for f in feature.fields()]


def columns_of(feature: Feature) -> list[str]:
    return [part.name for part in parts_of(feature)]


def has_parts(feature: Feature) -> bool:
    return feature.type in ("image", "boxes") or feature.weight_separator is not None


def is_single(feature: Feature) -> bool:
    """Whether it has one value in a row, so that it can be a key or give an order."""
    return not (feature.shape or has_parts(feature))


def parallel_within(feature: Feature, names: Collection[str]) -> Feature:
    """Without its tie to a feature that is not among these. The schema has checked that already."""
    return feature if feature.parallel_to in names else replace(feature, parallel_to=None)


def held_to(rows: Rows, features: Iterable[Feature], step: str) -> Rows:
    """With each feature's column in its Arrow type. A value that does not fit makes a bad row."""
    typed, faults = {}, Faults()
    for feature in features:
        for name in columns_of(feature):
            if name not in rows.columns or len(rows.columns[name]) != len(rows):
                raise UsageError(f"The step {step} promised a column {name!r}, with a value for each row.")
        if not has_parts(feature) and feature.type != "file":
            (column,) = flatten_batch(pa.table([rows.columns[feature.name]], [feature.name])).values()
            plain = Feature(feature.name, "int64" if feature.names else feature.type, feature.shape)
            typed[feature.name], more = convert_column(column, None, plain, rows.notices)
            faults = {row: replace(f, column=feature.name) for row, f in more.items()} | faults
    return replace(rows, columns=rows.columns | typed).reject(faults)


def as_float64(schema: Schema, names: Collection[str]) -> Schema:
    wider = (replace(f, type="float64") for f in schema.features if f.name in names)
    return with_features(schema, *wider)
