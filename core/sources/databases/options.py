"""The options that say which rows of a database or a lake table are read, and which inputs are databases."""

import os
from dataclasses import dataclass
from typing import Any

from shardwright import storage
from shardwright.base.options import TEXT, Kind, Options, option
from shardwright.errors import UsageError
from shardwright.sources.databases import sql
from shardwright.storage.dated import Pattern, is_dated

_SCHEMES = {"postgresql": "postgres"} | {name: name for name in ("postgres", "snowflake", "bigquery")}


def is_server(location: str) -> bool:
    return not storage.is_local(location) and location.partition("://")[0] in _SCHEMES


def _snapshot(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
        raise ValueError("expected a number, or the name of a tag or branch")
    return str(value)


@dataclass(frozen=True, kw_only=True)
class DatabaseOptions(Options):
    group = "Reading"

    snapshot: str | None = option(
        Kind("int or str", "ID", _snapshot, {"type": ["string", "integer"]}),
        None,
        "The version of a Delta table to read, or an Iceberg table's snapshot id, tag or branch. "
        "By default the newest.",
    )
    table: str | None = option(
        TEXT, None, "The table or view to read, where the input is a database.", "NAME"
    )
    query: str | None = option(TEXT, None, "A SELECT to read, where the input is a database.", "SQL")

    def engine_of(self, location: str) -> str | None:
        """The kind of database, which names its module, its dialect and its extra. None for a file."""
        if is_server(location):
            return _SCHEMES[location.partition("://")[0]]
        is_named_so = location.endswith((".sqlite", ".sqlite3", ".db")) and os.path.isfile(location)
        return "sqlite" if self.table or self.query or is_named_so else None

    def check(self, location: str) -> None:
        """Refuse all that can be refused with no connection."""
        if not (engine := self.engine_of(location)):
            return
        if self.table and self.query:
            raise UsageError("Give --table or --query, not both.")
        if engine == "sqlite" and not storage.is_local(location):
            raise UsageError(
                "--table and --query need a local SQLite file, or a postgresql://, snowflake:// or "
                "bigquery:// URL."
            )
        if self.query:
            sql.single_select(self.query, engine)
        elif not self.table and engine != "bigquery":
            raise UsageError(f"{location} is a database. Say what to read, with --table or --query.")

    def is_unordered(self, location: str) -> bool:
        engine = self.engine_of(location)
        return engine is not None and not (self.query and sql.is_ordered(self.query, engine))

    @property
    def dated(self) -> list[str]:
        return [text for text in (self.table, self.query) if text and is_dated(text)]

    def for_span(self, location: str, span: int) -> dict[str, Any]:
        """The options that have placeholders, filled."""
        if self.query and self.dated:
            return {"query": sql.for_span(self.query, self.engine_of(location) or "sqlite", span)}
        return {"table": Pattern(self.dated[0]).fill(span)} if self.dated else {}
