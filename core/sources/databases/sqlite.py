"""SQLite, where each value has a type of its own.

The driver takes a column's type from its first rows, and rounds the numbers that do not fit it. So the result
goes to a temporary table, and each column is asked for in a type that holds all of its values.
"""

import os
import re
from urllib.parse import quote

import pyarrow as pa
from adbc_driver_sqlite import dbapi

from shardwright.errors import DataError, UsageError
from shardwright.sources.databases.adbc import connected, rows_of
from shardwright.sources.held import HeldRows
from shardwright.sources.listing.files import NoInputError

_EXAMPLES = {"integer": "0", "real": "0.5", "text": "'a'", "blob": "x'00'"}
# `quote` writes every digit of a float, and `CAST` does not.
_AS_TEXT = "iif(typeof({0}) = 'real', replace(quote({0}), '9.0e+999', 'inf'), CAST({0} AS TEXT))"


def read(location: str, query: str, table: str | None, held: HeldRows) -> None:
    if not os.path.isfile(location):
        raise NoInputError(f"There is no SQLite file {location}.", location)
    with connected(location, dbapi, f"file:{quote(location)}?mode=ro") as cursor:
        cursor.execute("PRAGMA busy_timeout = 60000")
        cursor.execute(f"SELECT * FROM ({query}) LIMIT 0")
        names = cursor.fetch_arrow_table().column_names
        definitions = rows_of(cursor, "SELECT sql FROM sqlite_master WHERE sql IS NOT NULL")
        _refuse_renamed(names, " ".join([query, *(text for (text,) in definitions)]), location)
        columns = [f"c{index}" for index in range(len(names))]
        result, listed = 'temp."shardwright result"', ", ".join(columns)
        cursor.execute(f"CREATE TABLE {result} ({listed})")
        cursor.execute(f"INSERT INTO {result} SELECT * FROM ({query}) LIMIT {held.limit or -1}")
        asking = ", ".join(f"group_concat(DISTINCT nullif(typeof({each}), 'null'))" for each in columns)
        (found,) = rows_of(cursor, f"SELECT {asking} FROM {result}")
        asked, examples = [], []
        for name, column, type_names in zip(names, columns, found, strict=True):
            types = (type_names or "text").split(",")
            type = types[0] if len(types) == 1 else "blob" if "blob" in types else "text"
            if len(types) > 1 and type == "text":
                column = f"nullif({_AS_TEXT.format(column)}, '')"
                held.cells.add(name)
            elif len(types) > 1:
                column = f"iif(typeof({column}) = 'blob', {column}, CAST({_AS_TEXT.format(column)} AS BLOB))"
            asked.append(column)
            examples.append(_EXAMPLES[type])
        # A first row shows the driver each type, however many nulls follow.
        cursor.execute(f"INSERT INTO {result} (rowid, {listed}) VALUES (0, {', '.join(examples)})")
        cursor.execute(f"SELECT {', '.join(asked)} FROM {result} ORDER BY rowid")
        reader = cursor.fetch_record_batch()
        schema = pa.schema(zip(names, reader.schema.types, strict=True))
        held.take(schema, (_checked(b[0 if n else 1 :], names, location) for n, b in enumerate(reader)))


def _refuse_renamed(names: list[str], sql: str, location: str) -> None:
    """SQLite calls a second `id` `id:1`. A name that some SQL spells out is the column's own."""
    folded = {name.casefold() for name in names}
    for name in names:
        if (found := re.fullmatch(r"(.*):\d+", name)) and found[1].casefold() in folded and name not in sql:
            raise UsageError(
                f"{location}: the result has two columns named {found[1]!r}, of which SQLite would call one "
                f"{name!r}. List the columns in a query, and give each a name of its own with AS."
            )


def _checked(batch: pa.RecordBatch, names: list[str], location: str) -> pa.RecordBatch:
    for name, column in zip(names, batch.columns, strict=True):
        try:
            column.validate(full=True)
        except pa.ArrowInvalid:
            raise DataError(
                f"{location}: column {name!r} holds text that is not UTF-8. Cast it to BLOB in a query."
            ) from None
    return batch
