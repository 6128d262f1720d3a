"""Avro container files. A chunk owns the blocks that start in its byte range.

Blocks are framed here, since fastavro cannot start amid a file, and needs another package for Snappy.
"""

import functools
import io
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import fastavro
import pyarrow as pa
from fastavro.schema import SchemaParseException

from shardwright.errors import DataError
from shardwright.sources.formats.batches import BatchSource, FileOutline, Part
from shardwright.sources.formats.opening import DAMAGE, DECOMPRESSORS, BinaryFile, naming
from shardwright.sources.model import Chunk
from shardwright.table.files import InputFile
from shardwright.table.logical import EXTENSION, calendar_keys
from shardwright.table.nested.flatten import flatten_batch, rows_from_dicts
from shardwright.table.nested.nesting import Nesting

_decoded: Callable[[Any, Any], Any] = fastavro.schemaless_reader

_MAGIC = b"Obj\x01"
_SYNC_BYTES = 16
_MAX_BLOCK_BYTES = 1 << 30
_BYTES_AT_ONCE = 512 << 10  # As Python values they take some twenty times as much.
_TOO_LARGE = f"the block is larger than the limit of {_MAX_BLOCK_BYTES >> 30} GiB"
_MISREAD = (ValueError, LookupError, TypeError, ArithmeticError, RecursionError, AttributeError)
_SCALARS = {
    "null": pa.null(),
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "bytes": pa.binary(),
    "fixed": pa.binary(),
    "string": pa.string(),
    "enum": pa.string(),
}
_UNITS = {"millis": "ms", "micros": "us", "nanos": "ns"}
_TIMES = {
    ("int", "date"): pa.date32(),
    ("int", "time-millis"): pa.time32("ms"),
    ("long", "time-micros"): pa.time64("us"),
    **{("long", f"timestamp-{name}"): pa.timestamp(unit, "UTC") for name, unit in _UNITS.items()},
    **{("long", f"local-timestamp-{name}"): pa.timestamp(unit) for name, unit in _UNITS.items()},
}
_WIDER = {
    frozenset([pa.int32(), pa.int64()]): pa.int64(),
    frozenset([pa.float32(), pa.float64()]): pa.float64(),
}


class _AvroFile(BinaryFile):
    damage = (*DAMAGE, pa.ArrowException, zlib.error, SchemaParseException, *_MISREAD)

    def read_header(self) -> None:
        if self.read(len(_MAGIC)) != _MAGIC:
            raise self.of_another_format()
        self.place = "its header"
        entries = _decoded(self, {"type": "map", "values": "bytes"})
        with naming(self.url):
            self.avro, self.schema = _schemas_of(entries["avro.schema"])
        if (codec := entries.get("avro.codec", b"null").decode()) not in _CODECS:
            raise DataError(
                f"{self.url} is compressed with {codec!r}, which cannot be read. "
                f"Export it with one of Avro's own codecs: {', '.join(_CODECS)}."
            )
        self.decompress, self.sync = _CODECS[codec], self.read(_SYNC_BYTES)
        self.calendar = calendar_keys({key.encode(): value for key, value in entries.items()})
        if len(self.sync) < _SYNC_BYTES:
            raise self.damaged("it was cut short")

    def blocks(self, chunk: Chunk) -> Iterator[tuple[int, bytes]]:
        """Each as its count of records and its stored bytes. Every block follows a marker."""
        markers = self.find(re.escape(self.sync), chunk.start - _SYNC_BYTES, chunk.end)
        self.seek(next(markers, chunk.end) + _SYNC_BYTES)
        while (start := self.tell()) < chunk.end:
            self.place = f"the block at byte {start:,}"
            head = io.BytesIO(self.read_at(start, 20))
            count, size = _decoded(head, "long"), _decoded(head, "long")
            end = start + head.tell() + size
            if min(count, size) < 0 or end + _SYNC_BYTES > self.size:
                raise self.damaged("the block runs past the end of the file, which may have been cut short")
            data = self.read_at(end - size, size) if size <= _MAX_BLOCK_BYTES else b""
            self.seek(end)
            if self.read(_SYNC_BYTES) != self.sync:  # Only the marker shows that the length is sound.
                raise self.damaged("the block does not end with the file's marker")
            if size > _MAX_BLOCK_BYTES:
                raise self.damaged(_TOO_LARGE)
            yield count, data


class AvroSource(BatchSource):
    format = "avro"

    def outline(self, file: InputFile) -> FileOutline:
        with _AvroFile(file, "Avro") as opened:
            opened.read_header()
            return FileOutline(opened.schema.with_metadata(opened.calendar), opened.tell(), file.size)

    def parts(self, chunk: Chunk, unwanted: Collection[str], nesting: Nesting) -> Iterator[Part]:
        with _AvroFile(chunk.file, "Avro") as file:
            file.read_header()
            records, size = list[Any](), 0
            for count, data in file.blocks(chunk):
                if not records and all(name in unwanted for name in file.schema.names):
                    yield Part(pa.record_batch({}), count, len(data), file.tell())
                    continue
                for record, length, is_last in _records(file.decompress(data), count, file.avro):
                    records.append(record)
                    # The end of a block is where a later chunk could start, so it is worth waiting for.
                    if (size := size + max(length, 32)) >= _BYTES_AT_ONCE * (1 if is_last else 2):
                        yield _part(records, file.schema, unwanted, nesting, file.tell() if is_last else None)
                        records, size = [], 0
            if records:
                yield _part(records, file.schema, unwanted, nesting, None)


def _records(block: bytes, count: int, schema: Any) -> Iterator[tuple[Any, int, bool]]:
    """Each with its length in bytes, and whether it is the last."""
    if count > max(len(block), 1 << 20):
        raise ValueError("the block has more records than bytes")
    stream, start = io.BytesIO(block), 0
    for left in reversed(range(count)):
        yield _decoded(stream, schema), stream.tell() - start, not left
        start = stream.tell()
    if start != len(block):
        raise ValueError("the block holds more than its records")


def _part(
    records: list[Any], schema: pa.Schema, unwanted: Collection[str], nesting: Nesting, end: int | None
) -> Part:
    regular = [field for field in schema if field.name not in unwanted and not field.metadata]
    batch = pa.RecordBatch.from_struct_array(pa.array(records, pa.struct(regular)))
    size = batch.get_total_buffer_size()
    if not (irregular := [field.name for field in schema if field.name not in unwanted and field.metadata]):
        return Part(batch, len(records), size, end)
    rows = rows_from_dicts([{name: each[name] for name in irregular} for each in records], nesting=nesting)
    batch = batch.take(rows.numbers) if rows.rejected and regular else batch
    rows.columns |= flatten_batch(batch, nesting)
    return Part(rows, len(records), size + sum(column.nbytes for column in rows.columns.values()), end)


def _snappy(data: bytes) -> bytes:
    # It starts with its length, stored as Avro stores a long but with no sign in the lowest bit.
    signed = _decoded(io.BytesIO(data), "long")
    if (size := signed << 1 ^ signed >> 63) > _MAX_BLOCK_BYTES:
        raise ValueError(_TOO_LARGE)
    plain: bytes = pa.decompress(data[:-4], size, "snappy", asbytes=True)
    if zlib.crc32(plain) != int.from_bytes(data[-4:], "big"):
        raise ValueError("the block's checksum is wrong")
    return plain


def _decompressed(new: Callable[[], Any], data: bytes) -> bytes:
    decompressor = new()
    plain: bytes = decompressor.decompress(data, _MAX_BLOCK_BYTES)
    if not decompressor.eof:
        raise ValueError(_TOO_LARGE if len(plain) == _MAX_BLOCK_BYTES else "the block is cut short")
    return plain


_CODECS: dict[str, Callable[[bytes], bytes]] = {
    "null": bytes,
    "deflate": functools.partial(_decompressed, lambda: zlib.decompressobj(-15)),
    "snappy": _snappy,
    "bzip2": functools.partial(_decompressed, DECOMPRESSORS["bzip2"]),
    "xz": functools.partial(_decompressed, DECOMPRESSORS["xz"]),
    "zstandard": functools.partial(_decompressed, DECOMPRESSORS["zstd"]),
}


@functools.lru_cache(maxsize=16)
def _schemas_of(text: bytes) -> tuple[Any, pa.Schema]:
    """One to decode by, in which times stay numbers since Python cannot hold every one, and Arrow's.

    There a column of no one Arrow type is null and has metadata. It is read as JSON is.
    """
    named: dict[str, Any] = {}
    # Defaults are of no use in reading, and many writers give wrong ones.
    given = json.loads(text, object_hook=lambda found: {k: v for k, v in found.items() if k != "default"})
    schema = fastavro.parse_schema(given, named)
    if not isinstance(schema, dict) or schema["type"] != "record":
        raise DataError("its Avro values are not records, so it has no columns. Export it as records.")
    avro, arrow = [], []
    for field in schema["fields"]:
        name, odd = field["name"], list[str]()
        type = _arrow_type(field["type"], named, (schema["name"],), odd)
        arrow.append(pa.field(name, pa.null(), metadata={EXTENSION: max(odd)}) if odd else (name, type))
        plain = functools.partial(_without_logical_type, keeps_times=bool(odd))
        avro.append({"name": name, "type": json.loads(json.dumps(field["type"]), object_hook=plain)})
    record = {"type": "record", "name": schema["name"], "fields": avro}
    return fastavro.parse_schema(record), pa.schema(arrow)


def _without_logical_type(type: dict[str, Any], keeps_times: bool) -> dict[str, Any]:
    logical = type.get("logicalType")
    keeps = logical == "decimal" or (keeps_times and logical != "uuid")
    return {key: value for key, value in type.items() if key != "logicalType" or keeps}


def _arrow_type(type: Any, named: dict[str, Any], within: tuple[str, ...], odd: list[str]) -> pa.DataType:
    """`within` names the records around it. Where no Arrow type fits, `odd` gains an entry.

    That is the name of an unknown logical type, or "" for a union of unlike types or a very wide decimal.
    """

    def inner(member: Any, *record: str) -> pa.DataType:
        return _arrow_type(member, named, within + record, odd)

    if isinstance(type, str):
        if type in within:  # fastavro would follow it until the stack ran out.
            problem = f"it has the record {type!r} inside itself, which no columns can hold"
            raise DataError(f"{problem}. Export it as JSON Lines.")
        return inner(named[type]) if type in named else _SCALARS[type]
    if isinstance(type, list):
        members = frozenset(map(inner, type)) - {pa.null()}
        if len(members) > 1 and members not in _WIDER:
            odd.append("")
        return _WIDER.get(members, next(iter(members), pa.null()))
    kind, logical = type["type"], type.get("logicalType")
    if (kind, logical) in _TIMES:
        return _TIMES[kind, logical]
    # Text and lists mean what they hold, whatever else is said of them.
    if logical not in (None, "decimal", "uuid") and kind not in ("string", "array"):
        odd.append(str(logical))
    if kind in ("record", "error"):
        return pa.struct([(field["name"], inner(field["type"], type["name"])) for field in type["fields"]])
    if kind == "array":
        return pa.list_(inner(type["items"]))
    if kind == "map":
        return pa.map_(pa.string(), inner(type["values"]))
    if kind in ("bytes", "fixed") and logical == "decimal":
        if type["precision"] <= 76:
            decimal = pa.decimal128 if type["precision"] <= 38 else pa.decimal256
            return decimal(type["precision"], type.get("scale", 0))
        odd.append("")
    is_uuid = (kind, logical, type.get("size")) == ("fixed", "uuid", 16)
    return pa.binary(16) if is_uuid else _SCALARS[kind]  # As Parquet's, so that its text may stand for it.
