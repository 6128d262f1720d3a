"""Which of a file's columns hold those of its table, which may have been renamed, dropped or added since."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from shardwright.errors import DataError
from shardwright.table.arrays import LIST_TYPES
from shardwright.table.files import Snapshot


class _StoredFields:
    """The columns of a file, or the fields of one of its structs."""

    def __init__(self, fields: Sequence[pa.Field], snapshot: Snapshot, url: str) -> None:
        self._mapping, self._url = snapshot.mapping, url
        self._by_name = {field.name: field for field in fields}
        self._by_folded_name = {field.name.casefold(): field for field in fields}
        self._by_id = {number: field for field in fields if (number := _id_of(field)) >= 0}
        self.find = self._of_delta if snapshot.format == "delta" else self._of_iceberg

    def _of_delta(self, field: pa.Field) -> pa.Field | None:
        if self._mapping == "id":
            if not self._by_id:
                raise DataError(f"{self._url} has no field ids, by which its Delta table finds columns.")
            return self._by_id.get(_id_of(field, b"delta.columnMapping.id"))
        is_mapped = self._mapping == "name"
        name = field.metadata[b"delta.columnMapping.physicalName"].decode() if is_mapped else field.name
        return self._by_name.get(name) or self._by_folded_name.get(name.casefold())

    def _of_iceberg(self, field: pa.Field) -> pa.Field | None:
        if self._by_id:
            return self._by_id.get(_id_of(field))
        if not self._mapping:
            raise DataError(
                f"{self._url} has no field ids, and its Iceberg table no name mapping, so its columns are "
                "unknown. Set the table's property schema.name-mapping.default."
            )
        names = _names_by_id(self._mapping).get(_id_of(field), ())
        return next((self._by_name[name] for name in names if name in self._by_name), None)


def _id_of(field: pa.Field, key: bytes = b"PARQUET:field_id") -> int:
    return int((field.metadata or {}).get(key, -1))


@functools.lru_cache(maxsize=16)
def _names_by_id(mapping: str) -> dict[int, list[str]]:
    names: dict[int, list[str]] = {}
    pending: list[Any] = json.loads(mapping)
    for entry in pending:
        names[entry.get("field-id")] = entry["names"]
        pending += entry.get("fields") or ()
    return names


@dataclass
class StoredNames:
    """From the table's names to the file's, both as `flatten_batch` makes them."""

    flat: dict[str, str] = field(default_factory=dict)
    # Nested values. None where the file has other fields in one than the table, or other names for them.
    nested: dict[str, str | None] = field(default_factory=dict)


def stored_names(table: pa.Schema, file: pa.Schema, snapshot: Snapshot, url: str) -> StoredNames:
    names = StoredNames()

    def match_fields(ours: Sequence[pa.Field], theirs: Sequence[pa.Field], name: str, stored: str) -> bool:
        fields = _StoredFields(theirs, snapshot, url)
        alike = [
            match(each.type, found.type, name + each.name, stored + found.name) and each.name == found.name
            for each in ours
            if (found := fields.find(each))
        ]
        return all(alike) and len(alike) == len(theirs)

    def match(ours: pa.DataType, theirs: pa.DataType, name: str, stored: str) -> bool:
        """Whether the value is stored as the table has it."""
        if _nesting(ours) != _nesting(theirs):
            raise DataError(f"{url}: column {name!r} is stored as {theirs}, but is {ours} in its table.")
        if isinstance(ours, LIST_TYPES):
            return match(ours.value_type, theirs.value_type, name, stored)
        if isinstance(ours, pa.StructType):
            is_alike = match_fields([*ours], [*theirs], f"{name}/", f"{stored}/")
        elif isinstance(ours, pa.MapType):
            keys = match(ours.key_type, theirs.key_type, f"{name}/key", f"{stored}/key")
            is_alike = match(ours.item_type, theirs.item_type, f"{name}/value", f"{stored}/value") and keys
        else:
            names.flat[name] = stored
            return True
        names.nested[name] = stored if is_alike else None
        return is_alike

    match_fields([field for field in table if field.name not in snapshot.unstored], [*file], "", "")
    return names


def _nesting(type: pa.DataType) -> int | None:
    kinds = (pa.StructType, pa.MapType, LIST_TYPES)
    return next((index for index, kind in enumerate(kinds) if isinstance(type, kind)), None)
