"""What Arrow's database drivers have in common."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import adbc_driver_manager
import pyarrow as pa

from shardwright.base.passwords import masked
from shardwright.errors import StorageError, UsageError

_DRIVERS_WORDS = re.compile(
    r"^[A-Z_]+: |\[(libpq|SQLite)\] |Failed to (prepare|execute|step) query[^:]*: |ERROR: "
    r"|\n(LINE \d|Query was|query:).*|\. SQLSTATE.*",
    re.DOTALL | re.IGNORECASE,
)


@contextmanager
def connected(location: str, driver: Any, *address: Any) -> Iterator[Any]:
    """A cursor on a new connection. The driver's errors become one line, with the server's reason."""
    try:
        with driver.connect(*address, autocommit=True) as connection, connection.cursor() as cursor:
            yield cursor
    except (adbc_driver_manager.Error, pa.ArrowException, OSError) as error:
        reason = " ".join(_DRIVERS_WORDS.sub("", masked(str(error), location)).split())
        kind = UsageError if isinstance(error, adbc_driver_manager.ProgrammingError) else StorageError
        raise kind(f"Cannot read {location}: {reason}") from None


def rows_of(cursor: Any, query: str, *parameters: Any) -> list[Any]:
    """For a small result."""
    cursor.execute(query, parameters or None)
    return list(cursor.fetchall())
