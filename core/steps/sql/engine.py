"""DuckDB, shut off from files, the network, extensions and the machine's time zone."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import pyarrow as pa

if TYPE_CHECKING:  # It takes a while to import, which a job with no SQL is spared.
    import duckdb

_SETTINGS = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
    "threads": 1,  # Each worker has its own.
    "async_threads": 0,  # With any, a process that forks crashes as its child drops the connection.
}
_local = threading.local()


class SqlError(ValueError):
    """What DuckDB says is wrong, as a clause."""


@contextmanager
def connection() -> Iterator[duckdb.DuckDBPyConnection]:
    import duckdb

    if getattr(_local, "process", None) != os.getpid():
        made = duckdb.connect(config=dict(_SETTINGS))  # type: ignore[arg-type]
        made.execute("SET TimeZone = 'UTC'; SET Calendar = 'gregorian'; SET lock_configuration = true")
        _local.connection, _local.process = made, os.getpid()
    try:
        yield _local.connection
    except duckdb.Error as error:
        raise SqlError(message_of(error)) from None


def query(text: str, *parameters: str) -> list[tuple[Any, ...]]:
    with connection() as duck:
        return duck.execute(text, parameters).fetchall()


def evaluate(expression: str, table: pa.Table) -> pa.Array:
    """A value for each row. The expression must have been checked."""
    with connection() as duck:
        result = duck.from_arrow(table).project(f"(\n{expression}\n) AS result").to_arrow_table()
    column = result.column(0)
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def message_of(error: duckdb.Error) -> str:
    """Without the kind of error, and without the query that DuckDB quotes below it."""
    return str(error).partition("\n")[0].partition("Error: ")[2].rstrip(".! ") or type(error).__name__
