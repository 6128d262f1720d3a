"""Features in the metadata of Arrow fields, for what an Arrow type cannot say: float64, classes, a shape."""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa

from shardwright.errors import DataError, Notices, UsageError
from shardwright.schema.checks import check_schema
from shardwright.schema.model import Feature, Schema
from shardwright.table.arrays import decoded, value_types, values_of, with_scalars, without

_KEY, _SAID = b"shardwright.feature", ("type", "shape", "names")
# What a column of each type would be inferred as, where that is not the type itself.
_LOOKS_LIKE = {"float32": ("int64", "float64"), "float64": ("float32", "int64"), "label": ("string",)}
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


def described_batch(columns: Mapping[str, pa.Array], schema: Schema) -> pa.RecordBatch:
    described = (feature for feature in schema.features if feature.type != "file")
    said = {f.name: {_KEY: json.dumps({key: getattr(f, key) for key in _SAID})} for f in described}
    arrays = {name: decoded(column) for name, column in columns.items()}
    fields = [pa.field(name, array.type, metadata=said.get(name)) for name, array in arrays.items()]
    return pa.RecordBatch.from_arrays(list(arrays.values()), schema=pa.schema(fields))


def features_in(fields: Iterable[pa.Field]) -> set[Feature]:
    found = set()
    for field in fields:
        if field.metadata and _KEY in field.metadata:
            said = json.loads(field.metadata[_KEY])
            if not said["names"] or all(kind == "int64" for kind, _ in value_types(field.type)):
                found.add(Feature(field.name, said["type"], tuple(said["shape"]), names=tuple(said["names"])))
    return found


def as_names(indices: pa.Array, feature: Feature) -> pa.Array:
    """A label's classes in place of their indices, which could be taken for names."""
    try:
        return with_scalars(indices, pa.array(feature.names).take)
    except pa.ArrowIndexError:
        problem = "is described as a label, but holds an index of no class"
        raise DataError(f"Column {feature.name!r} {problem}.") from None


def as_described(inferred: Feature, described: Iterable[Feature]) -> Feature:
    """What the fields said of a column, where all agree and the values bear it out."""
    said = sorted({f for f in described if f.name == inferred.name}, key=lambda feature: feature.type)
    if len({feature.names for feature in said}) > 1:
        raise DataError(f"The batches give {inferred.name!r} different classes. Declare them in a schema.")
    if not said or len({feature.shape for feature in said}) > 1:
        return inferred
    last = said[-1]  # Of float32 and float64, the wider.
    is_alike = inferred.type in (last.type, *_LOOKS_LIKE.get(last.type, ()))
    if not is_alike or len(last.shape) != len(inferred.shape):
        return inferred
    return dataclasses.replace(inferred, type=last.type, shape=last.shape, names=last.names)


def described_columns(
    schema: pa.Schema, types: Mapping[str, pa.DataType], notices: Notices
) -> tuple[Feature, ...]:
    """What our metadata or Hugging Face's adds to the types of a table's flat columns."""
    said: dict[str, tuple[str, tuple[int, ...] | None, tuple[str, ...]]] = {}
    with suppress(*_MALFORMED):
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        said |= {name: ("label", None, names) for name, names in _class_labels("", features)}
    with suppress(*_MALFORMED):
        said |= {f.name: (f.type, f.shape, f.names) for f in features_in(schema)}
    found = []
    for name, (type, shape, names) in said.items():
        if name not in types or len(value_types(types[name])) > 1:
            continue
        ((kind, own_shape),) = value_types(types[name])
        feature = Feature(name, type, own_shape if shape is None else shape, names=names)
        inferred = Feature(name, "string" if names else str(kind), own_shape)
        is_stale = as_described(inferred, [feature]) != feature or (names and kind != "int64")
        if is_stale or feature == inferred:  # A column can be changed without its metadata.
            continue
        try:
            check_schema(Schema((feature,)))
        except UsageError as error:
            notices.add(f"The input's description of a column is not used. {error}")
        else:
            found.append(feature)
    return tuple(found)


def with_class_names(
    columns: dict[str, pa.Array], labels: Iterable[Feature], schema: Schema | None, notices: Notices
) -> dict[str, pa.Array]:
    """Labels by name, unless the schema reads them as numbers. Hugging Face's -1 means no class."""

    def known(indices: pa.Array) -> pa.Array:
        if (unknown := values_of(indices := decoded(indices)) == -1).any():
            notices.add(f"The class index -1 was read as missing in column {label.name!r}.")
        return without(indices, unknown)

    for label in labels:
        features = schema.features if schema else [label]
        read_as = {f.type for f in features if f.source.casefold() == label.name.casefold()}
        if label.name in columns and read_as & {"label", "string", "bytes"}:
            columns = columns | {label.name: as_names(with_scalars(columns[label.name], known), label)}
    return columns


def _class_labels(name: str, feature: Any) -> Iterator[tuple[str, tuple[str, ...]]]:
    if isinstance(feature, list):
        yield from _class_labels(name, feature[0])
    elif not isinstance(kind := feature.get("_type"), str):
        for key, member in feature.items():
            yield from _class_labels(f"{name}/{key}" if name else key, member)
    elif kind == "ClassLabel" and feature.get("names"):
        yield name, tuple(map(str, feature["names"]))
    elif "feature" in feature:
        yield from _class_labels(name, feature["feature"])
