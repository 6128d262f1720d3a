"""The nested values that a schema wants in another form than a column for each key."""

import base64
import datetime
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from shardwright.table.arrays import LIST_TYPES, decoded, kind_of, map_entries, present, unnest


def map_advice(name: str) -> str:
    return (
        f"Where keys are data, read the object as a map: in a schema, declare '{name}/key' and "
        f"'{name}/value', each with `shape: [-1]`, or with one more -1 for each list around the object."
    )


@dataclass(frozen=True)
class Nesting:
    """All names are given by `name_key`."""

    as_json: frozenset[str] = frozenset()
    only_json: frozenset[str] = frozenset()  # Those of `as_json` that are not read in the usual way too.
    # Objects to read as lists of keys and values, each with the count of lists that lie around it.
    as_maps: Mapping[str, int] = field(default_factory=dict)
    # Columns to read as JSON if they are nested. A struct has every row's keys, so its nulls are left out.
    whole: frozenset[str] = frozenset()


USUAL = Nesting()


def _without_json_form(value: Any) -> Any:
    if isinstance(value, bytes | bytearray | memoryview):
        return base64.b64encode(value).decode()
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


_ENCODE, _ENCODE_AS_ASCII = (
    json.JSONEncoder(ensure_ascii=escapes, separators=(",", ":"), default=_without_json_form).encode
    for escapes in (False, True)
)


def is_utf8(text: str) -> bool:
    return text.isascii() or text.encode(errors="ignore").decode() == text


def json_text(value: Any) -> str:
    """Half of a surrogate pair can only be written as an escape."""
    return text if is_utf8(text := _ENCODE(value)) else _ENCODE_AS_ASCII(value)


def json_texts(values: Sequence[Any]) -> pa.Array:
    return pa.array([None if value is None else json_text(value) for value in values], pa.large_string())


def plain_values(array: pa.Array, keeps_nulls: bool = True) -> list[Any]:
    """As `to_pylist`, but a map is a dict and a time is text, since Python cannot hold every one."""
    array = decoded(array.storage if isinstance(array, pa.ExtensionArray) else array)
    type = array.type
    values: list[Any]
    if isinstance(type, pa.StructType):
        names = [member.name for member in type]
        members = (plain_values(member, keeps_nulls) for member in array.flatten())
        rows = zip(*members, strict=True) if names else [()] * len(array)
        values = [dict(zip(names, row, strict=True)) for row in rows]
        if not keeps_nulls:
            values = [{key: value for key, value in row.items() if value is not None} for row in values]
    elif isinstance(type, pa.MapType):
        entries = plain_values(map_entries(array))
        values = [_as_object(pairs or []) for pairs in entries]
    elif isinstance(type, LIST_TYPES):
        lists, items = unnest(array)
        flat, ends = plain_values(items, keeps_nulls), lists.offsets.tolist()
        values = [flat[start:end] for start, end in pairwise(ends)]
    elif kind_of(type) in ("timestamp", "date", "time"):
        is_utc = getattr(type, "tz", None) is not None
        texts = (array.view(pa.timestamp(type.unit)) if is_utc else array).cast(pa.string()).to_pylist()
        return [text and text.replace(" ", "T") + "Z" * is_utc for text in texts]
    else:
        return list(array.to_pylist())
    return [value if given else None for value, given in zip(values, present(array).tolist(), strict=True)]


def _as_object(pairs: list[dict[str, Any]]) -> Any:
    """A map's entries stay a list where an object would lose some."""
    keys = [pair["key"] for pair in pairs]
    if all(isinstance(key, str | int) for key in keys) and len(set(keys)) == len(keys):
        return {pair["key"]: pair["value"] for pair in pairs}
    return pairs
