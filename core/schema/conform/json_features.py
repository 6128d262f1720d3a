"""Features that keep nested values as they are: as JSON text, or as a map's keys and values."""

import dataclasses
import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from shardwright.schema.cells.parse import Converted
from shardwright.schema.conform.casts import faults_at
from shardwright.schema.model import Schema
from shardwright.table.arrays import decoded, typed_as, without
from shardwright.table.nested.names import name_key
from shardwright.table.nested.nesting import USUAL, Nesting, json_text


def nesting_of(schema: Schema | None, also: Iterable[str] = ()) -> Nesting:
    """What a source must know of the schema as it flattens. `also` are other columns that are read."""
    if schema is None:
        return USUAL
    as_json = {name_key(feature.source) for feature in schema.features if feature.type == "json"}
    as_maps = {
        name_key(source.removesuffix("/key")): len(feature.shape) - 1
        for feature in schema.features
        if feature.shape
        for source in feature.sources
        if source.endswith("/key")
    }
    flat = {*map(name_key, also)} if as_json else set()
    for feature in schema.features if as_json else ():
        if feature.type != "json":
            flat.update(map(name_key, feature.sources))
        flat.add(name_key(feature.source).rpartition("/")[0])
    opened = {name for name in as_json if any(f"{other}/".startswith(f"{name}/") for other in flat)}
    return Nesting(frozenset(as_json), frozenset(opened), as_maps, frozenset(map(name_key, schema.whole)))


def with_whole(declared: Schema | None, names: Iterable[str]) -> Schema | None:
    """With the columns that steps need whole, unless it takes them apart itself."""
    schema = declared or Schema((), infer_others=True)
    opened = {source.partition("/")[0] for source in (*schema.sources, *schema.drop) if "/" in source}
    opened -= {feature.source for feature in schema.features if feature.type == "json"}
    names = tuple(name for name in names if name not in opened)
    return dataclasses.replace(schema, whole=names) if names else declared


def checked_json(cells: pa.Array) -> Converted:
    """Cells of text, which are to be JSON already."""
    bad = np.array([cell is not None and not _is_json(cell) for cell in cells.to_pylist()], bool)
    return without(cells, bad), faults_at(cells, bad, "expected JSON", "Declare the column as string.")


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def at_depth(texts: pa.Array, depth: int) -> Converted:
    """JSON texts, perhaps in lists, joined or taken apart so that they lie `depth` lists deep."""
    if not depth and not texts.type.num_fields and not pa.types.is_null(texts.type):
        return decoded(texts), {}
    shaped, bad = [], np.zeros(len(texts), bool)
    for index, value in enumerate(texts.to_pylist()):
        try:
            shaped.append(None if value is None else _at_depth(value, depth))
        except TypeError:
            shaped.append(None)
            bad[index] = True
    faults = faults_at(texts, bad, "expected a list, not a single value", "Leave out the feature's `shape`.")
    return pa.array(shaped, typed_as("json", depth)), faults


def _at_depth(value: Any, depth: int) -> Any:
    if isinstance(value, list):
        items = [_at_depth(item, max(depth - 1, 0)) for item in value]
        return items if depth else f"[{','.join(items)}]"
    if not depth:
        return "null" if value is None else value
    if (parsed := None if value is None else json.loads(value)) is None:
        return None
    if not isinstance(parsed, list):
        raise TypeError("not a list")
    return _at_depth(list(map(json_text, parsed)), depth)
