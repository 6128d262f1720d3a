"""A table's Parquet files as its snapshot has them: less the deleted rows, and under the table's columns."""

import functools
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import pyarrow as pa

from shardwright import storage
from shardwright.base.vectors import Integers
from shardwright.errors import DataError, Notices, ShardwrightError, UsageError, import_extra
from shardwright.schema.infer.profile import Contents, profile_rows
from shardwright.schema.model import Feature, Schema
from shardwright.sources.formats.parquet.file import open_parquet
from shardwright.sources.formats.parquet.source import ParquetSource
from shardwright.sources.model import Chunk, Reading, SurveyedFile
from shardwright.table import json_column
from shardwright.table.arrays import LIST_TYPES, ValueType, decoded, kind_of, scalar_type, with_scalars
from shardwright.table.files import InputFile, Snapshot
from shardwright.table.nested.flatten import flatten_batch
from shardwright.table.rows import Rows

_NESTINGS = (pa.StructType, pa.MapType, LIST_TYPES)
_WIDENINGS = {("date", "timestamp"), ("int64", "float32")}  # Those that change a feature's type.


# From the table's names to the file's, both as `flatten_batch` makes them. A nested value has None where the
# file has other fields in it than the table, or other names for them.
_Names = dict[str, Any]


class TableSource(ParquetSource):
    """Rows are numbered without the deleted ones. Only the launcher reads logs, or needs their library."""

    def __init__(self, format: str, what: str, library: str) -> None:
        self.format, self._what, self._library = format, what, library

    def plan(self, file: InputFile, reading: Reading) -> list[Chunk]:
        if file.table is None:
            raise UsageError(
                f"--format is {self.format}, but {file.url} was not reached through such a "
                "table's log. Name the table's folder, or leave --format out."
            )
        # A declared schema speaks of the table's names, which need not be the file's.
        return super().plan(file, replace(reading, declared=None if reading.infers else Schema(()), also=()))

    def combine(self, surveys: Sequence[tuple[Chunk, Any]], reading: Reading) -> SurveyedFile:
        file, surveyed = surveys[0][0].file, super().combine(surveys, reading)
        assert file.table is not None
        with open_parquet(file) as parquet:
            names = _stored_names(file.table.snapshot, parquet.arrow_schema, file.url)
        deleted, total = unpack_positions(file.table.deleted), surveyed.chunks[0].file_rows
        if len(deleted) and not 0 <= deleted[0] <= deleted[-1] < total:
            raise DataError(f"{file.url} has {total:,} rows, but its table deletes one beyond them.")
        chunks = []
        for chunk in surveyed.chunks:
            first, last = map(int, np.searchsorted(deleted, [chunk.first_row, chunk.first_row + chunk.rows]))
            layout = names, pack_positions(deleted[first:last] - first)  # They move up with its first row.
            start, rows, left = chunk.first_row - first, chunk.rows - (last - first), total - len(deleted)
            chunks.append(replace(chunk, layout=layout, first_row=start, rows=rows, file_rows=left))
        values, stored = _values_of_a_row(file), surveyed.profile.contents
        profile = profile_rows(Rows(values, np.zeros(1, np.int64), file), weigh_numbers=True)
        for name in values.keys() & names.keys():
            profile.contents[name] = _widened_contents(stored[names[name]], values[name].type)
        return replace(surveyed, chunks=chunks, profile=profile, features=())

    def read(self, chunk: Chunk, reading: Reading, notices: Notices) -> Iterator[Rows]:
        if not chunk.rows:
            return
        names, packed = chunk.layout
        values, deleted, row = _values_of_a_row(chunk.file), unpack_positions(packed), chunk.first_row
        if reading.declared is not None and not reading.declared.infer_others:
            used = {name.casefold() for name in (*reading.declared.sources, *reading.also)}
            values = {name: value for name, value in values.items() if name.casefold() in used}
        declared, as_json = _declared_as_stored(reading.declared, names, chunk.file)
        wanted = tuple(names[name] for name in values if name in names)
        reading = replace(reading, declared=declared, also=wanted)
        for stored in filter(len, super().read(chunk, reading, notices)):
            first, last = np.searchsorted(deleted, stored.numbers[[0, -1]])
            if not len(rows := stored.where(~np.isin(stored.numbers, deleted[first : last + 1]))):
                continue
            columns = {
                name: _widened(rows.columns[names[name]], value.type)
                if name in names
                else pa.repeat(value[0], len(rows))
                for name, value in values.items()
            }
            for name in as_json:
                if (whole := json_column(names[name])) in rows.columns:
                    columns[json_column(name)] = rows.columns[whole]
            yield Rows(columns, np.arange(row, row := row + len(rows)), chunk.file)

    def list(self, location: str, snapshot: str | None, notices: Notices) -> Sequence[InputFile]:
        for module in (self._library, f"{__package__}.{self.format}"):
            log_reader = import_extra(module, f"{location} is {self._what}, which", self.format)
        try:
            return cast(Sequence[InputFile], log_reader.live_files(location, snapshot))
        except (ShardwrightError, MemoryError):
            raise
        except Exception as error:
            problem = str(error).strip().partition("\n")[0].rstrip(". ")[:300] or type(error).__name__
            raise DataError(
                f"{location} is {self._what} whose log {self._library} cannot read: {problem}. "
                "Copy it again if it is damaged, or else export it to Parquet."
            ) from error


DeltaSource = functools.partial(TableSource, "delta", "a Delta table", "deltalake")
IcebergSource = functools.partial(TableSource, "iceberg", "an Iceberg table", "pyiceberg")


def _stored_names(snapshot: Snapshot, file: pa.Schema, url: str) -> _Names:
    """The table's columns may have been renamed, dropped or added since the file was written."""
    names: _Names = {}

    def match_fields(ours: Sequence[pa.Field], theirs: Sequence[pa.Field], name: str, stored: str) -> bool:
        alike = [
            match(each.type, found.type, name + each.name, stored + found.name) and each.name == found.name
            for each, found in zip(ours, _stored_fields(ours, theirs, snapshot, url), strict=True)
            if found
        ]
        return all(alike) and len(alike) == len(theirs)

    def match(ours: pa.DataType, theirs: pa.DataType, name: str, stored: str) -> bool:
        """Whether the value is stored as the table has it."""
        if any(isinstance(ours, kind) != isinstance(theirs, kind) for kind in _NESTINGS):
            raise DataError(f"{url}: column {name!r} is stored as {theirs}, but is {ours} in its table.")
        is_alike = True
        if isinstance(ours, pa.MapType):
            keys = match(ours.key_type, theirs.key_type, f"{name}/key", f"{stored}/key")
            is_alike = match(ours.item_type, theirs.item_type, f"{name}/value", f"{stored}/value") and keys
        elif isinstance(ours, pa.StructType):
            is_alike = match_fields([*ours], [*theirs], f"{name}/", f"{stored}/")
        elif isinstance(ours, LIST_TYPES):
            return match(ours.value_type, theirs.value_type, name, stored)
        names[name] = stored if is_alike else None
        return is_alike

    match_fields([f for f in _schema_of(snapshot) if f.name not in snapshot.unstored], [*file], "", "")
    return names


def _stored_fields(
    ours: Sequence[pa.Field], theirs: Sequence[pa.Field], snapshot: Snapshot, url: str
) -> list[pa.Field | None]:
    """For each of the table's columns, or the fields of one of its structs, the file's if it has one."""
    by_id = {number: field for field in theirs if (number := _id_of(field)) >= 0}
    by_name, mapping = {field.name: field for field in theirs}, snapshot.mapping
    if snapshot.format == "iceberg":
        if by_id or not ours:
            return [by_id.get(_id_of(field)) for field in ours]
        if not mapping:
            raise DataError(
                f"{url} has no field ids, and its Iceberg table no name mapping, so its columns are "
                "unknown. Set the table's property schema.name-mapping.default."
            )
        aliases = (_names_by_id(mapping).get(_id_of(field), ()) for field in ours)
        return [next((by_name[name] for name in each if name in by_name), None) for each in aliases]
    if mapping == "id":
        if ours and not by_id:
            raise DataError(f"{url} has no field ids, by which its Delta table finds columns.")
        return [by_id.get(_id_of(field, b"delta.columnMapping.id")) for field in ours]
    folded, physical = {field.name.casefold(): field for field in theirs}, b"delta.columnMapping.physicalName"
    names = (field.metadata[physical].decode() if mapping == "name" else field.name for field in ours)
    return [by_name.get(name) or folded.get(name.casefold()) for name in names]


def _id_of(field: pa.Field, key: bytes = b"PARQUET:field_id") -> int:
    return int((field.metadata or {}).get(key, -1))


@functools.lru_cache(maxsize=16)
def _names_by_id(mapping: str) -> dict[int, list[str]]:
    entries: list[Any] = json.loads(mapping)
    for entry in entries:
        entries += entry.get("fields") or ()
    return {entry.get("field-id"): entry["names"] for entry in entries}


def _declared_as_stored(declared: Schema | None, names: _Names, file: InputFile) -> tuple[Schema, list[str]]:
    """The declared types, which have a say in how Parquet is read, and what is wanted as JSON."""
    folded, features, as_json = {name.casefold(): name for name in names}, [], []
    for feature in declared.features if declared else ():
        name = feature.source if feature.source in names else folded.get(feature.source.casefold(), "")
        if stored := names.get(name):
            features.append(Feature(name, feature.type, feature.shape, stored, is_exact=feature.is_exact))
            as_json += [name] if feature.type == "json" else []
        elif name and feature.type == "json":
            raise DataError(
                f"{file.url}: column {name!r} cannot be read as json, since its table has other names "
                "for the fields in it than the file. Declare those fields one by one."
            )
    return Schema(tuple(features)), as_json


def _values_of_a_row(file: InputFile) -> dict[str, pa.Array]:
    """Each flat column of the table, with the one value that it has where the file does not hold it."""
    assert file.table is not None
    schema, known = _schema_of(file.table.snapshot), dict(file.table.values)
    columns = [
        pa.array([known[field.name]], field.type) if field.name in known else pa.nulls(1, field.type)
        for field in schema
    ]
    return flatten_batch(pa.RecordBatch.from_arrays(columns, schema.names))


def _widened(column: pa.Array, type: pa.DataType) -> pa.Array:
    """A file that was written before its table widened the column's type still has the old one."""
    wider = scalar_type(type)
    if (kind_of(scalar_type(column.type)), kind_of(wider)) not in _WIDENINGS:
        return column
    return with_scalars(column, lambda values: decoded(values).cast(wider))


def _widened_contents(stored: Contents, type: pa.DataType) -> Contents:
    kind = kind_of(scalar_type(type))

    def widened(types: frozenset[ValueType]) -> frozenset[ValueType]:
        return frozenset(t._replace(kind=kind) if (t.kind, kind) in _WIDENINGS else t for t in types)

    return stored._replace(types=widened(stored.types), idle_types=widened(stored.idle_types))


def lacking(root: str, what: str, feature: str, advice: str = "Export it to Parquet.") -> DataError:
    return DataError(f"{root} is {what} with {feature}, which Shardwright cannot read. {advice}")


def in_the_same_store(path: str, root: str) -> str:
    """A path from a log, as our URL. A table is data, so it cannot send us to another host or bucket."""
    url = re.sub(r"^file:(//(localhost)?)?(?=/)", "", path)
    scheme, _, rest = url.partition("://")
    if scheme in ("s3a", "s3n") and root.startswith("s3://"):
        url = f"s3://{rest}"
    is_near = url.startswith("/") if storage.is_local(root) else url.split("/")[:3] == root.split("/")[:3]
    if not is_near and not url.startswith(f"{root}/"):
        raise DataError(
            f"The log of {root} names a file in another store or bucket, which is not followed. "
            "Read the table where its files lie, or make a full copy of it."
        )
    return url


def pack_schema(schema: pa.Schema) -> bytes:
    """Small, since it travels with every file."""
    return zlib.compress(schema.serialize())


def _schema_of(snapshot: Snapshot) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(zlib.decompress(snapshot.schema)))


def pack_positions(positions: Integers) -> bytes:
    """Ascending row numbers, by the gaps between them."""
    return zlib.compress(np.diff(positions, prepend=0).astype("<i8").tobytes(), 1) if len(positions) else b""


def unpack_positions(packed: bytes) -> Integers:
    return np.cumsum(np.frombuffer(zlib.decompress(packed) if packed else b"", "<i8"))
