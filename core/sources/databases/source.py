"""A database's rows as files of a job, and the source that reads those."""

import importlib
from collections.abc import Collection, Iterator
from typing import Protocol, cast

from shardwright.base.notices import Notices
from shardwright.errors import missing_extra
from shardwright.runtime.spill import spill_beside
from shardwright.sources.databases import sql
from shardwright.sources.databases.held import HeldRows
from shardwright.sources.formats.batches import BatchSource, FileOutline, Part
from shardwright.sources.model import Chunk, Reading
from shardwright.table.files import InputFile
from shardwright.table.nested.nesting import Nesting


class Result(Protocol):
    """What `InputFile.database` holds."""

    def outline(self) -> FileOutline: ...

    def parts(self, start: int, end: int, unwanted: Collection[str]) -> Iterator[Part]: ...


class DatabaseSource(BatchSource):
    format = "database"

    def outline(self, file: InputFile) -> FileOutline:
        return cast(Result, file.database).outline()

    def parts(self, chunk: Chunk, unwanted: Collection[str], nesting: Nesting) -> Iterator[Part]:
        return cast(Result, chunk.file.database).parts(chunk.start, chunk.end, unwanted)


def read_database(
    location: str, reading: Reading, notices: Notices, output: str | None, scratch: str | None
) -> list[InputFile]:
    options, engine = reading.options, str(reading.options.engine_of(location))
    try:
        module = importlib.import_module(f"shardwright.sources.databases.{engine}")
    except ImportError as error:
        raise missing_extra(location, engine, error) from error
    query = options.query and sql.single_select(options.query, engine)
    if options.limit and options.is_unordered(location):
        notices.add("With no ORDER BY, the database chooses which rows --limit reads.")
    if engine == "bigquery":
        return cast(list[InputFile], module.streams_of(location, query, reading))
    table = options.table and sql.quoted_table(options.table, engine)
    held = HeldRows(spill_beside(output, scratch), not options.is_unordered(location), options.limit)
    module.read(location, query or f"SELECT * FROM {table}", table, held)
    return [InputFile(location, held.size, held.digest, database=held)]
