"""A table's Parquet files as its snapshot has them: less the deleted rows, and under the table's columns."""

import functools
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardwright.base.notices import Notices
from shardwright.base.vectors import Integers
from shardwright.errors import DataError, UsageError
from shardwright.schema.infer.contents import Contents
from shardwright.schema.infer.profile import Profile, profile_rows
from shardwright.schema.model import Feature, Schema
from shardwright.sources.formats.parquet.file import open_parquet
from shardwright.sources.formats.tables.columns import StoredFields, StoredNames, stored_names
from shardwright.sources.formats.tables.log import pack_positions, unpack_positions, unpack_schema
from shardwright.sources.model import Chunk, Reading, Source, SurveyedFile
from shardwright.sources.registry import source_named
from shardwright.table.arrays import ValueType, decoded, kind_of, scalar_type, with_scalars
from shardwright.table.files import InputFile, Snapshot, TableFile
from shardwright.table.nested.flatten import flatten_batch
from shardwright.table.nested.names import json_column
from shardwright.table.rows import Rows

_WIDENINGS = {("date", "timestamp"), ("int64", "float32")}  # Those that change a feature's type.


@dataclass(frozen=True)
class _SnapshotLayout:
    stored: Chunk  # As the Parquet source surveyed it, with the deleted rows.
    names: StoredNames
    deleted: bytes


class TableSource(Source):
    """A table format writes `list` and `stored_field`. Rows are numbered without the deleted ones."""

    @abstractmethod
    def stored_field(self, field: pa.Field, stored: StoredFields, snapshot: Snapshot) -> pa.Field | None:
        """Which of a file's fields holds this one of the table's."""

    def plan(self, file: InputFile, reading: Reading) -> list[Chunk]:
        if file.table is None:
            raise UsageError(
                f"--format is {reading.options.format}, but {file.url} was not reached through such a "
                "table's log. Name the table's folder, or leave --format out."
            )
        format = file.table.snapshot.format
        planned = source_named("parquet").plan(file, _of_stored(reading))
        return [replace(chunk, file=file, format=format) for chunk in planned]

    def survey(self, chunk: Chunk, reading: Reading) -> Any:
        return source_named("parquet").survey(_as_parquet(chunk), _of_stored(reading))

    def combine(self, surveys: Sequence[tuple[Chunk, Any]], reading: Reading) -> SurveyedFile:
        file, format = surveys[0][0].file, surveys[0][0].format
        stored = [(_as_parquet(chunk), survey) for chunk, survey in surveys]
        surveyed = source_named("parquet").combine(stored, _of_stored(reading))
        names = self._stored_names(file)
        deleted, total = unpack_positions(_table_file(file).deleted), surveyed.chunks[0].file_rows
        if len(deleted) and not 0 <= deleted[0] <= deleted[-1] < total:
            raise DataError(f"{file.url} has {total:,} rows, but its table deletes one beyond them.")
        chunks = []
        for chunk in surveyed.chunks:
            first, last = map(int, np.searchsorted(deleted, [chunk.first_row, chunk.first_row + chunk.rows]))
            chunks.append(
                replace(
                    chunk,
                    file=file,
                    format=format,
                    layout=_SnapshotLayout(chunk, names, pack_positions(deleted[first:last])),
                    first_row=chunk.first_row - first,
                    rows=chunk.rows - (last - first),
                    file_rows=total - len(deleted),
                )
            )
        return replace(
            surveyed, chunks=chunks, profile=_profile(file, surveyed.profile, names.flat), features=()
        )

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
        for stored in source_named("parquet").read(layout.stored, of_stored, notices):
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
            yield Rows(columns, np.arange(row, row + len(rows)), chunk.file)
            row += len(rows)

    def _stored_names(self, file: InputFile) -> StoredNames:
        snapshot = _table_file(file).snapshot
        ours = [field for field in unpack_schema(snapshot.schema) if field.name not in snapshot.unstored]
        with open_parquet(file) as parquet:
            theirs = [*parquet.arrow_schema]
        return stored_names(ours, theirs, file.url, functools.partial(self.stored_field, snapshot=snapshot))


def _table_file(file: InputFile) -> TableFile:
    assert file.table is not None
    return file.table


def _as_parquet(chunk: Chunk) -> Chunk:
    return replace(chunk, format="parquet")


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
    part = _table_file(file)
    schema, known = unpack_schema(part.snapshot.schema), dict(part.values)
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
