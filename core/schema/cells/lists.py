"""Cells that hold lists, taken apart into items of text: `a|b|c`, `a:0.5|b:2` and `[[1, 2], [3]]`."""

import ast
import json
import warnings
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.errors import excerpt
from shardwright.schema.model import Feature
from shardwright.table.arrays import Lists, to_mask, unnest, without
from shardwright.table.rows import Fault, Faults

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str, strict=False)
_NUMBER = r"-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?"
_FLAT_NUMBERS = rf"^\[{_NUMBER}(?:, ?{_NUMBER})*\]$"


def trimmed(cells: pa.Array) -> pa.Array:
    """Without padding, and null where nothing else is left."""
    words = pc.ascii_trim(cells, " \t")
    return without(words, to_mask(pc.equal(words, "")))


def split(cells: pa.Array, separator: str, feature: Feature) -> tuple[Lists, pa.Array]:
    """An empty item is a null, since leaving it out would move the items after it."""
    lists, items = unnest(pc.split_pattern(cells, separator))
    filled = pc.binary_length(items).to_numpy() > 0
    if filled.all():
        return lists, items
    # Runs of spaces are padding, a weighted value needs no position, and EasyRec skips those of RTP.
    is_rtp = feature.separator is None and feature.item_default is None and feature.parallel_to is None
    if is_rtp or separator == " " or feature.weight_separator is not None:
        return lists.keeping(filled), items.filter(filled)
    kept, lengths = np.ones_like(filled), lists.lengths
    lasts = np.cumsum(lengths)[lengths > 0] - 1
    # A separator may also end each item, and an empty cell has no items.
    may_end = lasts if feature.item_default is None else lasts[lengths[lengths > 0] == 1]
    kept[may_end] = filled[may_end]
    return lists.keeping(kept), without(items, ~filled).filter(kept)


def split_pairs(items: pa.Array, separator: str, from_end: bool = False) -> tuple[pa.Array, pa.Array]:
    """What is before the separator, and what is after it, or null if there is no separator."""
    pairs, parts = unnest(pc.split_pattern(items, separator, max_splits=1, reverse=from_end))
    firsts = pairs.offsets[:-1]
    return parts.take(firsts), parts.take(pa.array(firsts + 1, mask=pairs.lengths < 2))


def read_bracketed(cells: pa.Array, feature: Feature) -> tuple[list[Lists], pa.Array, Faults]:
    """Lists as JSON or Python writes them: their levels from the outside in, items, and bad cells."""
    depth = len(feature.shape)
    if depth == 1 and pc.all(pc.match_substring_regex(cells, _FLAT_NUMBERS)).as_py():
        lists, items = unnest(pc.split_pattern(pc.ascii_trim(cells, "[]"), ","))
        return [lists], pc.ascii_ltrim(items, " "), {}
    values: list[Any] = []
    faults = {}
    for index, cell in enumerate(trimmed(cells).to_pylist()):
        try:
            values.append(None if cell is None else _as_text(_literal(cell), depth))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            values.append(None)
            example = "[" * depth + "1, 2" + "]" * depth
            fix = "For values with a character between them, give the feature a `separator`."
            fix = fix if depth == 1 and "[" not in cell else "Check the cell, and the feature's `shape`."
            faults[index] = Fault(f"expected a list such as {example}", found=excerpt(cell), fix=fix)
    type = pa.string()
    for _ in range(depth):
        type = pa.list_(type)
    levels, items = [], pa.array(values, type)
    for _ in range(depth):
        lists, items = unnest(items)
        levels.append(lists)
    return levels, items, faults


def _literal(cell: str) -> Any:
    try:
        return _DECODER.decode(cell)
    except ValueError:
        if not cell.startswith(("[", "(")):
            raise
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(cell)


def _as_text(value: Any, depth: int) -> Any:
    if value is None:
        return None
    if depth and isinstance(value, list | tuple):
        return [_as_text(item, depth - 1) for item in value]
    if depth or not isinstance(value, str | int | float):
        raise ValueError
    return (str(value).lower() if isinstance(value, bool) else str(value)).encode()
