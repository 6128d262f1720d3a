"""A table's Parquet files as its snapshot has them: less the deleted rows, and under the table's columns."""

import functools
import importlib
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa

from shardwright import storage
from shardwright.base.notices import Notices
from shardwright.base.vectors import Integers
from shardwright.errors import DataError, ShardwrightError, UsageError, missing_extra
from shardwright.schema.infer.contents import Contents
from shardwright.schema.infer.profile import Profile, profile_rows
from shardwright.schema.model import Feature, Schema
from shardwright.sources.formats.parquet.file import open_parquet
from shardwright.sources.formats.parquet.source import ParquetSource
from shardwright.sources.formats.tables.columns import StoredNames, stored_names
from shardwright.sources.model import Chunk, Reading, SurveyedFile
from shardwright.sources.registry import FORMATS, TableSign
from shardwright.table.arrays import ValueType, decoded, kind_of, scalar_type, with_scalars
from shardwright.table.files import InputFile, TableFile
from shardwright.table.nested.flatten import flatten_batch
from shardwright.table.nested.names import json_column
from shardwright.table.rows import Rows

_WIDENINGS = {("date", "timestamp"), ("int64", "float32")}  # Those that change a feature's type.


class _SnapshotLayout(NamedTuple):
    stored: Chunk  # As the Parquet source surveyed it, with the deleted rows.
    names: StoredNames
    deleted: bytes


class TableSource(ParquetSource):
    """Rows are numbered without the deleted ones. Only the launcher reads logs, or needs their library."""

    def __init__(self, format: str, library: str) -> None:
        self.format, self._library = format, library

    def plan(self, file: InputFile, reading: Reading) -> list[Chunk]:
        if file.table is None:
            raise UsageError(
                f"--format is {self.format}, but {file.url} was not reached through such a "
                "table's log. Name the table's folder, or leave --format out."
            )
        return super().plan(file, _of_stored(reading))

    def combine(self, surveys: Sequence[tuple[Chunk, Any]], reading: Reading) -> SurveyedFile:
        file, surveyed = surveys[0][0].file, super().combine(surveys, reading)
        assert file.table is not None
        with open_parquet(file) as parquet:
            names = stored_names(_schema_of(file.table), parquet.arrow_schema, file.table.snapshot, file.url)
        deleted, total = unpack_positions(file.table.deleted), surveyed.chunks[0].file_rows
        if len(deleted) and not 0 <= deleted[0] <= deleted[-1] < total:
            raise DataError(f"{file.url} has {total:,} rows, but its table deletes one beyond them.")
        chunks = []
        for chunk in surveyed.chunks:
            first, last = map(int, np.searchsorted(deleted, [chunk.first_row, chunk.first_row + chunk.rows]))
            layout = _SnapshotLayout(chunk, names, pack_positions(deleted[first:last]))
            start, rows, left = chunk.first_row - first, chunk.rows - (last - first), total - len(deleted)
            chunks.append(replace(chunk, layout=layout, first_row=start, rows=rows, file_rows=left))
        profile = _profile(file, surveyed.profile, names.flat)
        return replace(surveyed, chunks=chunks, profile=profile, features=())

    def read(self, chunk: Chunk, reading: Reading, notices: Notices) -> Iterator[Rows]:
        if not chunk.rows:
            return
        layout: _SnapshotLayout = chunk.layout
        names, values = layout.names.flat, _values_of_a_row(chunk.file)
        if reading.declared is not None and not reading.declared.infer_others:
            used = {name.casefold() for name in (*reading.declared.sources, *reading.also)}
            values = {name: value for name, value in values.items() if name.casefold() in used}
        declared, sources = _declared_as_stored(reading.declared, layout.names, chunk.file)
        wanted = tuple(names[name] for name in values if name in names)
        deleted, row = unpack_positions(layout.deleted), chunk.first_row
        of_stored = replace(reading, declared=declared, also=wanted)
        for stored in super().read(layout.stored, of_stored, notices):
            if not len(rows := _without(stored, deleted)):
                continue
            columns = {
                name: _widened(rows.columns[names[name]], value.type)
                if name in names
                else _repeated(value, len(rows))
                for name, value in values.items()
            }
            for name, source in sources.items():
                if (whole := json_column(source)) in rows.columns:
                    columns[json_column(name)] = rows.columns[whole]
            yield Rows(columns, np.arange(row, row := row + len(rows)), chunk.file)

    def list(self, location: str, snapshot: str | None, notices: Notices) -> Sequence[InputFile]:
        what = cast(TableSign, FORMATS[self.format].sign).what
        try:
            importlib.import_module(self._library)
        except ImportError as error:
            raise missing_extra(f"{location} is {what}, which", self.format, error) from None
        try:
            log_reader = importlib.import_module(f"{__package__}.{self.format}")
            return cast(Sequence[InputFile], log_reader.live_files(location, snapshot))
        except (ShardwrightError, MemoryError):
            raise
        except Exception as error:
            problem = str(error).strip().partition("\n")[0].rstrip(". ")[:300] or type(error).__name__
            raise DataError(
                f"{location} is {what} whose log {self._library} cannot read: {problem}. "
                "Copy it again if it is damaged, or else export it to Parquet."
            ) from error


DeltaSource = functools.partial(TableSource, "delta", "deltalake")
IcebergSource = functools.partial(TableSource, "iceberg", "pyiceberg")


def _of_stored(reading: Reading) -> Reading:
    """A declared schema speaks of the table's names, which need not be the file's."""
    return replace(reading, declared=None if reading.infers else Schema(()), also=())


def _declared_as_stored(
    declared: Schema | None, names: StoredNames, file: InputFile
) -> tuple[Schema, dict[str, str]]:
    """The declared types, which have a say in how Parquet is read, and what is wanted as JSON."""
    known: dict[str, str | None] = {**names.flat, **names.nested}
    folded = {name.casefold(): name for name in known}
    features, as_json = [], {}
    for feature in declared.features if declared else ():
        name = feature.source if feature.source in known else folded.get(feature.source.casefold(), "")
        if feature.type == "json" and name:
            if (stored := known[name]) is None:
                raise DataError(
                    f"{file.url}: column {name!r} cannot be read as json, since its table has other names "
                    "for the fields in it than the file. Declare those fields one by one."
                )
            as_json[name] = stored
        if stored := as_json.get(name) or names.flat.get(name):
            features.append(Feature(feature.name, feature.type, feature.shape, stored))
    return Schema(tuple(features)), as_json


def _without(rows: Rows, deleted: Integers) -> Rows:
    if not len(deleted) or not len(rows):
        return rows
    first, last = np.searchsorted(deleted, [rows.numbers[0], rows.numbers[-1] + 1])
    return rows.take(np.flatnonzero(~np.isin(rows.numbers, deleted[first:last]))) if first < last else rows


def _values_of_a_row(file: InputFile) -> dict[str, pa.Array]:
    """Each flat column of the table, with the one value that it has where the file does not hold it."""
    assert file.table is not None
    schema, known = _schema_of(file.table), dict(file.table.values)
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


def _repeated(value: pa.Array, count: int) -> pa.Array:
    return pa.nulls(count, value.type) if value.null_count else pa.repeat(value[0], count)


def _profile(file: InputFile, stored: Profile, names: Mapping[str, str]) -> Profile:
    values = _values_of_a_row(file)
    # The Parquet source may leave a column out, and says so itself.
    values = {name: v for name, v in values.items() if name not in names or names[name] in stored.contents}
    profile = profile_rows(Rows(values, np.zeros(1, np.int64), file), weigh_numbers=True)
    held = {n: _widened_contents(stored.contents[names[n]], v.type) for n, v in values.items() if n in names}
    return replace(profile, contents=profile.contents | held)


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


def _schema_of(file: TableFile) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(zlib.decompress(file.snapshot.schema)))


def pack_positions(positions: Integers) -> bytes:
    """Ascending row numbers, by the gaps between them."""
    return zlib.compress(np.diff(positions, prepend=0).astype("<i8").tobytes(), 1) if len(positions) else b""


def unpack_positions(packed: bytes) -> Integers:
    return np.cumsum(np.frombuffer(zlib.decompress(packed) if packed else b"", "<i8"))
