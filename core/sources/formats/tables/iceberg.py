"""Iceberg tables, whose metadata is read by `pyiceberg` with no catalog."""

import gzip
import io
import re
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.manifest import DataFile, FileFormat
from pyiceberg.schema import Schema, index_by_id
from pyiceberg.table import DataScan, FileScanTask
from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
from pyiceberg.table.metadata import TableMetadata, TableMetadataUtil
from pyiceberg.table.puffin import PuffinFile
from pyiceberg.transforms import IdentityTransform

from shardwright import storage
from shardwright.base.vectors import Integers
from shardwright.errors import DataError, UsageError
from shardwright.sources.formats.tables.source import (
    in_the_same_store,
    lacking,
    pack_positions,
    pack_schema,
    unpack_positions,
)
from shardwright.table.files import InputFile, Snapshot, TableFile

_HINT = "version-hint.text"
_NUMBERED = re.compile(r"v?(\d+)(-[\w-]+)?(\.gz)?\.metadata\.json(\.gz)?")
_WHAT = "an Iceberg table"
_COMPACT = "Compact it, as with Spark's rewrite_data_files, or export it to Parquet."


class _Files:
    """Stands in for the library's `FileIO`, which would obey the table's properties, such as an endpoint."""

    def __init__(self, url: str, metadata: TableMetadata) -> None:
        self.root, self._written_at = storage.parent(url), ""
        if storage.basename(self.root) == "metadata" and "write.metadata.path" not in metadata.properties:
            self.root, self._written_at = storage.parent(self.root), metadata.location.rstrip("/")

    def url(self, path: str) -> str:
        """Paths are absolute, so those of a table that was copied or moved still name its old place."""
        if self._written_at and path.startswith(f"{self._written_at}/"):
            return self.root + path.removeprefix(self._written_at)
        return in_the_same_store(path, self.root)

    def read(self, path: str) -> bytes:
        if (data := storage.read_or_none(url := self.url(path))) is None:
            raise DataError(
                f"{url} belongs to this snapshot of the Iceberg table {self.root}, but is gone. "
                "It may have expired: read a newer snapshot."
            )
        return data

    def new_input(self, location: str) -> SimpleNamespace:
        """Planning a scan asks no more of a file than to open it."""
        return SimpleNamespace(open=lambda seekable=True: io.BytesIO(self.read(location)))


def live_files(location: str, asked: str | None) -> list[InputFile]:
    """`location` is the table's folder, or one of its metadata files."""
    store = storage.store_for(location)
    url = location if store.stat(location) else _current_metadata(location, asked)
    data = store.read_bytes(url)
    data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    metadata = TableMetadataUtil.parse_raw(data.decode())
    files = _Files(url, metadata)
    snapshot_id = None if asked is None else _snapshot_id(metadata, asked, files.root)
    planned = DataScan(metadata, cast(Any, files), snapshot_id=snapshot_id)
    if (chosen := planned.snapshot()) is None:
        return []
    schema = planned.projection()
    try:
        tasks = list(planned.plan_files())
    except ValueError as error:
        if "equality deletes" in str(error):
            raise lacking(files.root, _WHAT, "equality deletes", _COMPACT) from None
        raise
    snapshot = Snapshot(
        files.root,
        "iceberg",
        f"{chosen.snapshot_id} with schema {schema.schema_id}",  # A change of columns makes no snapshot.
        pack_schema(schema_to_pyarrow(schema)),
        metadata.properties.get("schema.name-mapping.default", ""),
    )
    defaults, deleted, specs = _defaults(schema, files.root), _deleted(tasks, files), metadata.specs()
    names = {field.field_id: field.name for field in schema.fields}
    live = []
    for file in (task.file for task in tasks):
        if file.file_format != FileFormat.PARQUET:
            raise lacking(files.root, _WHAT, f"data in {file.file_format.name} files")
        fields = specs[file.spec_id].fields
        partition = [file.partition[index] for index in range(len(fields))]
        values = defaults | {
            names[field.source_id]: value
            for field, value in zip(fields, partition, strict=True)
            if isinstance(field.transform, IdentityTransform) and field.source_id in names
        }
        plain = tuple((name, v.bytes if isinstance(v, uuid.UUID) else v) for name, v in values.items())
        part = TableFile(snapshot, repr((file.spec_id, partition)), plain, deleted.get(file.file_path, b""))
        live.append(InputFile(files.url(file.file_path), file.file_size_in_bytes, "", table=part))
    return live


def _snapshot_id(metadata: TableMetadata, asked: str, root: str) -> int:
    known = {str(each.snapshot_id): each.snapshot_id for each in metadata.snapshots[::-1]}
    named = {name: reference.snapshot_id for name, reference in metadata.refs.items()}
    if asked not in named | known:
        raise UsageError(
            f"--snapshot is {asked!r}, which the Iceberg table {root} does not have. "
            f"It has: {', '.join([*named, *known][:10]) or 'none'}."
        )
    return (named | known)[asked]


def _defaults(schema: Schema, root: str) -> dict[str, Any]:
    """What a column holds in the files that were written before it was added."""
    top = {field.field_id for field in schema.fields if field.field_type.is_primitive}
    given = [field for field in index_by_id(schema).values() if field.initial_default is not None]
    if nested := next((field for field in given if field.field_id not in top), None):
        raise lacking(root, _WHAT, f"a default for the nested field {nested.name!r}")
    return {field.name: field.initial_default for field in given}


def _deleted(tasks: Sequence[FileScanTask], files: _Files) -> dict[str, bytes]:
    """Each file of deletes is read once, however many data files it speaks of."""
    applies_to: dict[DataFile, set[str]] = defaultdict(set)
    for task in tasks:
        for deletes in task.delete_files:
            applies_to[deletes].add(task.file.file_path)
    deleted: dict[str, bytes] = {}
    for deletes, paths in applies_to.items():
        for path, positions in _positions_in(deletes, files):
            if path in paths:
                earlier = unpack_positions(deleted.get(path, b""))
                deleted[path] = pack_positions(np.union1d(earlier, positions))
    return deleted


def _positions_in(deletes: DataFile, files: _Files) -> Iterator[tuple[str, Integers]]:
    if deletes.file_format == FileFormat.PUFFIN:
        for vector in deletion_vectors_from_puffin_file(PuffinFile(files.read(deletes.file_path))):
            yield vector.referenced_data_file, vector.to_vector().cast(pa.int64()).to_numpy()
    elif deletes.file_format == FileFormat.PARQUET:
        held = pq.ParquetFile(pa.BufferReader(files.read(deletes.file_path)), read_dictionary=["file_path"])
        table = held.read(["file_path", "pos"]).unify_dictionaries()
        grouped = table.group_by("file_path", use_threads=False).aggregate([("pos", "list")])
        for path, positions in zip(grouped["file_path"], grouped["pos_list"], strict=True):
            yield path.as_py(), positions.values.to_numpy()
    else:
        raise lacking(files.root, _WHAT, f"deletes in {deletes.file_format.name} files", _COMPACT)


def _current_metadata(root: str, snapshot: str | None) -> str:
    folder = storage.join(root, "metadata")
    store = storage.store_for(root)
    names = store.list_names(folder)
    numbered = sorted(filter(None, map(_NUMBERED.fullmatch, names)), key=lambda each: int(each[1]))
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
    # With no catalog the files are v1, v2 and so on, and to write one is to commit it.
    if numbered[-1][2] and not hint and snapshot is None:
        raise DataError(
            f"{root} is an Iceberg table with a catalog, which alone knows whether {numbered[-1][0]} was "
            "committed. Name the table's metadata_location as the input, or give --snapshot main to take "
            "that newest file as committed."
        )
    return storage.join(folder, numbered[-1][0])
