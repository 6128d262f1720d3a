"""Snowflake. Its driver gives every NUMBER as a decimal, so none is rounded."""

import os
from urllib.parse import quote

from adbc_driver_snowflake import dbapi

from shardwright.base.passwords import with_password, without_password
from shardwright.sources.databases.adbc import connected
from shardwright.sources.held import HeldRows


def read(location: str, query: str, table: str | None, held: HeldRows) -> None:
    # In nanoseconds, a time after the year 2262 would wrap round.
    settings = {"adbc.snowflake.sql.client_option.max_timestamp_precision": "microseconds"}
    url = with_password(location)
    if url == location and (password := os.environ.get("SNOWFLAKE_PASSWORD")):
        url = with_password(without_password(url.replace("@", f":{quote(password, safe='')}@", 1)))
    with connected(location, dbapi, url.removeprefix("snowflake://"), settings) as cursor:
        cursor.execute(f"{query} LIMIT {held.limit}" if table and held.limit else query)
        reader = cursor.fetch_record_batch()
        held.take(reader.schema, reader)
