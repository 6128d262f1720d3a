"""Iceberg tables, whose metadata is read by `pyiceberg` with no catalog."""

import functools
import gzip
import json
import re
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from shardwright import storage
from shardwright.base.notices import Notices
from shardwright.errors import DataError
from shardwright.sources.formats.tables.columns import StoredFields, field_id
from shardwright.sources.formats.tables.log import reading_log
from shardwright.sources.formats.tables.snapshot_options import SnapshotOptions
from shardwright.sources.formats.tables.source import TableSource
from shardwright.table.files import InputFile, Snapshot

_HINT = "version-hint.text"
_NUMBERED = re.compile(r"v?(\d+)(-[\w-]+)?(\.gz)?\.metadata\.json(\.gz)?")


class IcebergSource(TableSource):
    def stored_field(self, field: pa.Field, stored: StoredFields, snapshot: Snapshot) -> pa.Field | None:
        number = field_id(field) or 0
        if stored.by_id:
            return stored.by_id.get(number)
        if not snapshot.mapping:
            raise DataError(
                f"{stored.url} has no field ids, and its Iceberg table no name mapping, so its columns are "
                "unknown. Set the table's property schema.name-mapping.default."
            )
        names = _names_by_id(snapshot.mapping).get(number, ())
        return next((stored.by_name[name] for name in names if name in stored.by_name), None)

    def list(self, location: str, options: SnapshotOptions, notices: Notices) -> Sequence[InputFile]:
        """`location` is the table's folder, or one of its metadata files."""
        with reading_log(location, "an Iceberg table", "pyiceberg", "iceberg"):
            from shardwright.sources.formats.tables.iceberg_scan import scan

            store = storage.store_for(location)
            url = location if store.stat(location) else _current_metadata(location, options.snapshot)
            data = store.read_bytes(url)
            return scan(
                url, gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data, options.snapshot
            )


@functools.lru_cache(maxsize=16)
def _names_by_id(mapping: str) -> dict[int, list[str]]:
    names: dict[int, list[str]] = {}
    pending: list[Any] = json.loads(mapping)
    for field in pending:
        names[field.get("field-id")] = field["names"]
        pending += field.get("fields") or ()
    return names


def _current_metadata(root: str, snapshot: str | None) -> str:
    folder = storage.join(root, "metadata")
    store = storage.store_for(root)
    names = store.list_names(folder)
    numbered = [*filter(None, map(_NUMBERED.fullmatch, names))]
    numbered.sort(key=lambda each: int(each[1]))
    numbers = [int(each[1]) for each in numbered]
    hint = store.read_bytes(storage.join(folder, _HINT)).decode().strip() if _HINT in names else None
    # Only one unbroken history shows which is current. Failed commits, and tables that were dropped, rolled
    # back or moved to another catalog, leave gaps, rivals or names of two kinds.
    if (
        len({bool(each[2]) for each in numbered}) != 1
        or numbers[-2:-1] not in ([], [numbers[-1] - 1])
        or len({*numbers}) < sum(name.endswith((".metadata.json", ".metadata.json.gz")) for name in names)
        or hint not in (None, str(numbers[-1]), numbered[-1][0].partition(".")[0], numbered[-1][0])
    ):
        raise DataError(
            f"{root} is an Iceberg table, but only its catalog knows which file in {folder} is current. "
            "Name that file, the table's metadata_location, as the input."
        )
    url = storage.join(folder, numbered[-1][0])
    # With no catalog the files are v1, v2 and so on, and to write one is to commit it.
    if numbered[-1][2] and not hint and snapshot is None:
        raise DataError(
            f"{root} is an Iceberg table with a catalog, which alone knows whether {numbered[-1][0]} was "
            "committed. Name the table's metadata_location as the input, or give --snapshot main to take "
            "that newest file as committed."
        )
    return url
