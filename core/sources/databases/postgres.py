"""PostgreSQL, in a read-only transaction. A large table is read in ranges of pages, under one snapshot."""

from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from adbc_driver_postgresql import dbapi

from shardwright.base.passwords import with_password
from shardwright.errors import DataError
from shardwright.sources.databases.adbc import connected, rows_of
from shardwright.sources.held import HeldRows
from shardwright.table.arrays import Lists, present, scalar_type, to_mask, unnest, values_of, with_scalars
from shardwright.table.logical import unknown_type

LEAST_PAGES = 4096  # For each connection. A page has 8 kB.

_RESPELLED = {"bpchar": "padded", "uuid": "uuid", "inet": "inet", "json": "json", "jsonb": "json"}
_MOST_CONNECTIONS = 4
_NO_NUMBERS = pa.array(["NaN", "Infinity", "-Infinity"])
_MOST_DIGITS = 76
# Before version 14, each range would scan the whole table. A view has no pages, and children have their own.
_PAGES = """SELECT coalesce(max(pg_relation_size(oid)), 0) / current_setting('block_size')::int FROM pg_class
WHERE oid = $1::text::regclass AND relkind IN ('r', 'm') AND NOT relhassubclass
AND current_setting('server_version_num')::int >= 140000"""


def read(location: str, query: str, table: str | None, held: HeldRows) -> None:
    with ExitStack() as stack:

        def begin() -> Any:
            cursor = stack.enter_context(connected(location, dbapi, with_password(location)))
            cursor.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            cursor.execute("SET LOCAL client_encoding = 'UTF8'")
            return cursor

        cursors = [first := begin()]
        columns = [_Column(field, index) for index, field in enumerate(first.adbc_execute_schema(query))]
        queries = _ranges(first, table) if table and not held.limit else [query]
        if len(queries) > 1:
            ((snapshot,),) = rows_of(first, "SELECT pg_export_snapshot()")
            for _ in queries[1:]:
                cursors.append(cursor := begin())
                cursor.execute(f"SET TRANSACTION SNAPSHOT '{snapshot}'")
                # An ALTER TABLE would wait for the first connection, and make this one wait for ever.
                cursor.execute("SET LOCAL lock_timeout = '60s'")
        asked = ", ".join(expression for column in columns for expression in column.asked)
        aliases, readers = ", ".join(column.alias for column in columns), []
        for cursor, each in zip(cursors, queries, strict=True):
            cursor.execute(f"SELECT {asked} FROM ({each}) AS q({aliases}) LIMIT {held.limit or 'ALL'}")
            readers.append(cursor.fetch_record_batch())

        def seen(arrays: Sequence[pa.Array]) -> pa.RecordBatch:
            given = iter(arrays)
            return pa.record_batch([c.seen(given) for c in columns], [c.name for c in columns])

        schema = seen([pa.nulls(0, type) for type in readers[0].schema.types]).schema
        batches = stack.enter_context(closing(_side_by_side(readers)))
        held.finishers = {column.name: column.finished for column in columns if column.needs_finishing}
        held.take(schema, (seen(batch.columns) for batch in batches))
    held.cells = {column.name for column in columns if column.is_cells}
    held.respelled = {c.name: _RESPELLED[c.type_name] for c in columns if c.type_name in _RESPELLED}


def _ranges(cursor: Any, table: str) -> list[str]:
    ((pages,),) = rows_of(cursor, _PAGES, table)
    if (count := min(_MOST_CONNECTIONS, pages // LEAST_PAGES)) < 2:
        return [f"SELECT * FROM {table}"]
    cuts = [*(pages * part // count for part in range(count)), 2**32 - 1]
    return [f"SELECT * FROM {table} WHERE ctid >= '({a},0)' AND ctid < '({b},0)'" for a, b in pairwise(cuts)]


def _side_by_side(readers: list[Any]) -> Generator[pa.RecordBatch, None, None]:
    """Each reader is one batch ahead."""
    with ThreadPoolExecutor(len(readers)) as pool:
        pending = [(reader, pool.submit(next, reader, None)) for reader in readers]
        while pending:
            reader, future = pending.pop(0)
            if (batch := future.result()) is not None:
                pending.append((reader, pool.submit(next, reader, None)))
                yield batch


class _Column:
    """How a column is asked for so that its values arrive whole. It sees all batches, then finishes each."""

    def __init__(self, field: pa.Field, index: int) -> None:
        self.name, self.alias = field.name, f"c{index}"
        metadata, scalar = field.metadata or {}, scalar_type(field.type)
        named = metadata.get(b"POSTGRESQL:type", b"").decode().removeprefix("_")
        self._is_array, self.type_name = pa.types.is_list(field.type), named
        self._is_numeric = named == "money" or getattr(scalar, "type_name", "") == "numeric"
        # NUMERIC(p, s) is kept as 4 + (p << 16 | s), where s has 11 bits and a sign.
        scale = (int(metadata.get(b"POSTGRESQL:typmod", -1)) - 4) & 0x7FF
        self._digits, self._scale, self._is_finite = 0, scale if scale < 0x400 else 0, True
        self._depths: set[int] = set()
        value, many = self.alias, "[]" * self._is_array
        if self._is_numeric:  # The driver gives money in cents.
            value += f"::numeric{many}::text{many}"
        elif named == "oid":  # And these with a sign.
            value += f"::int8{many}"
        elif pa.types.is_struct(scalar):
            value, self._is_array, self.type_name = f"to_jsonb({value})", False, "jsonb"
        elif named == "inet":  # A plain cast would add /32 to a host's address, which no client shows.
            value = f"{value}::text::text[]" if many else f"abbrev({value})"
        # It gives UUIDs, addresses and ranges in the server's own bytes, and char(n) with its padding.
        elif named in ("uuid", "bpchar") or unknown_type(field):
            value += f"::text{many}"
        # It also runs the dimensions of an array together.
        lengths = f"SELECT array_length({self.alias}, n) FROM generate_series(1, array_ndims({self.alias})) n"
        shape = f"CASE WHEN array_ndims({self.alias}) > 1 THEN ARRAY({lengths}) END"
        self.asked = [value, shape] if self._is_array else [value]
        self.needs_finishing = self._is_array or self._is_numeric or _may_be_infinite(scalar)

    @property
    def is_cells(self) -> bool:
        return self._is_numeric and not self._is_array and not pa.types.is_decimal(self._number_type())

    def seen(self, arrays: Iterator[pa.Array]) -> pa.Array:
        """Takes what it asked for, and gives what is held."""
        values = next(arrays)
        if self._is_numeric:
            texts = (values.flatten() if self._is_array else values).drop_null()
            self._is_finite &= not to_mask(pc.is_in(texts, _NO_NUMBERS)).any()
            lengths, points = values_of(pc.binary_length(texts)), values_of(pc.find_substring(texts, "."))
            digits = np.where(points < 0, lengths, points)
            self._digits = int((digits - to_mask(pc.starts_with(texts, "-"))).max(initial=self._digits))
            self._scale = int((lengths - digits - 1).max(initial=self._scale))
        if not self._is_array:
            return values
        shapes = next(arrays)
        depths = np.maximum(unnest(shapes)[0].lengths, 1)[unnest(values)[0].lengths > 0]
        self._depths.update(np.unique(depths).tolist())
        return pa.StructArray.from_arrays([values, shapes], ["values", "shapes"])

    def finished(self, held: pa.Array) -> pa.Array:
        if not self._is_array:
            return self._typed(held)
        values, shapes = held.flatten()
        values = with_scalars(values, self._typed)
        if len(self._depths) > 1 and len(held):
            raise DataError(f"the arrays of column {self.name!r} differ in depth. Ask for to_jsonb() of it.")
        if (depth := max(self._depths, default=1)) == 1:
            return values
        lists, items = unnest(values)
        lengths = np.zeros((len(held), depth), np.int64)
        lengths[present(shapes)] = values_of(shapes.flatten()).reshape(-1, depth)
        for level in range(depth - 1, 0, -1):
            items = Lists.of_lengths(np.repeat(lengths[:, level], lengths[:, :level].prod(1))).holding(items)
        return Lists.of_lengths(lengths[:, 0], lists.missing).holding(items)

    def _number_type(self) -> pa.DataType:
        digits = self._digits + self._scale
        if not self._is_finite or digits > _MOST_DIGITS:
            return pa.float64() if self._is_array else pa.string()
        return pa.decimal128(38, self._scale) if digits <= 38 else pa.decimal256(_MOST_DIGITS, self._scale)

    def _typed(self, values: pa.Array) -> pa.Array:
        if self._is_numeric:
            return values.cast(self._number_type())
        if _may_be_infinite(values.type):
            # The driver moves the epoch, which wraps both infinities round to near the least integer.
            bits = values.type.bit_width
            if values_of(values.view(f"int{bits}")).min(initial=0) < -(2 ** (bits - 2)):
                raise DataError(
                    f"column {self.name!r} holds an infinite time, which has no number. "
                    "Ask for it with CASE WHEN isfinite(...) in a query, or drop it in a schema."
                )
        return values


def _may_be_infinite(type: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(type) or pa.types.is_date32(type))
