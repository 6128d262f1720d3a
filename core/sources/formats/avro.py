"""Avro container files. A chunk owns the blocks that start in its byte range.

Blocks are framed here, since fastavro cannot start amid a file, and needs another package for Snappy.
"""

import bz2
import functools
import io
import json
import lzma
import sys
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, BinaryIO, NamedTuple, cast

import fastavro
import pyarrow as pa
from fastavro.schema import SchemaParseException

from shardwright.errors import DataError
from shardwright.sources.formats.batches import BatchSource, FileOutline, Part
from shardwright.sources.formats.binary import BinaryFile, open_binary
from shardwright.sources.formats.calendars import calendar_keys
from shardwright.sources.model import Chunk
from shardwright.table.files import InputFile
from shardwright.table.logical import EXTENSION
from shardwright.table.nested.flatten import flatten_batch, rows_from_dicts
from shardwright.table.nested.nesting import Nesting

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_MAGIC = b"Obj\x01"
_SYNC_BYTES = 16
_MAX_BLOCK_BYTES = 1 << 30
_BYTES_AT_ONCE = 512 << 10  # As Python values they take some twenty times as much.
_DAMAGE: Any = (
    *(ValueError, LookupError, TypeError, ArithmeticError, EOFError, RecursionError, AttributeError),
    *(SchemaParseException, zlib.error, lzma.LZMAError, zstd.ZstdError),
)
_PRIMITIVES = {
    "null": pa.null(),
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "bytes": pa.binary(),
    "string": pa.string(),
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


class _AvroTypes(NamedTuple):
    avro: Any  # Parsed, to decode by. Times stay numbers, since Python cannot hold every one.
    arrow: pa.Schema
    irregular: tuple[str, ...]  # Columns of no one Arrow type. They are null in `arrow`, and read as JSON is.


class _AvroHeader(NamedTuple):
    types: _AvroTypes
    codec: str
    sync: bytes
    calendar: dict[bytes, bytes]


class AvroSource(BatchSource):
    format = "avro"

    def outline(self, file: InputFile) -> FileOutline:
        with open_binary(file, "Avro") as opened:
            header = _header(opened)
            return FileOutline(header.types.arrow.with_metadata(header.calendar), opened.tell(), file.size)

    def parts(self, chunk: Chunk, unwanted: Collection[str], nesting: Nesting) -> Iterator[Part]:
        with open_binary(chunk.file, "Avro") as file:
            header = _header(file)
            records: list[Any] = []
            size = 0
            try:
                for count, data in _blocks(file, header, chunk):
                    if not records and all(name in unwanted for name in header.types.arrow.names):
                        yield Part(pa.record_batch({}), count, len(data), file.tell())
                        continue
                    for record, length, is_last in _records(_CODECS[header.codec](data), count, header):
                        records.append(record)
                        # The end of a block is where a later chunk could start, so it is worth waiting for.
                        if (size := size + max(length, 32)) >= _BYTES_AT_ONCE * (1 if is_last else 2):
                            end = file.tell() if is_last else None
                            yield _part(records, header.types, unwanted, nesting, end)
                            records, size = [], 0
                if records:
                    yield _part(records, header.types, unwanted, nesting, None)
            except _DAMAGE as error:
                raise file.damaged(str(error) or "a record is cut short") from error


def _records(block: bytes, count: int, header: _AvroHeader) -> Iterator[tuple[Any, int, bool]]:
    """Each with its length in bytes, and whether it is the last."""
    if count > max(len(block), 1 << 20):
        raise ValueError("the block has more records than bytes")
    stream, start = io.BytesIO(block), 0
    for left in reversed(range(count)):
        yield fastavro.schemaless_reader(stream, header.types.avro), stream.tell() - start, not left
        start = stream.tell()
    if start != len(block):
        raise ValueError("the block holds more than its records")


def _part(
    records: list[Any], types: _AvroTypes, unwanted: Collection[str], nesting: Nesting, end: int | None
) -> Part:
    regular = [f for f in types.arrow if f.name not in unwanted and f.name not in types.irregular]
    batch = pa.RecordBatch.from_struct_array(pa.array(records, pa.struct(regular)))
    size = batch.get_total_buffer_size()
    if not (irregular := [name for name in types.irregular if name not in unwanted]):
        return Part(batch, len(records), size, end)
    rows = rows_from_dicts([{name: each[name] for name in irregular} for each in records], nesting=nesting)
    batch = batch.take(rows.numbers) if rows.rejected and regular else batch
    rows.columns |= flatten_batch(batch, nesting)
    return Part(rows, len(records), size + sum(column.nbytes for column in rows.columns.values()), end)


def _header(file: BinaryFile) -> _AvroHeader:
    if file.read(len(_MAGIC)) != _MAGIC:
        raise file.of_another_format()
    file.place = "its header"
    try:
        entries = fastavro.schemaless_reader(cast(BinaryIO, file), {"type": "map", "values": "bytes"})
        assert isinstance(entries, dict)
        codec = entries.get("avro.codec", b"null").decode()
        types = _types_of(entries["avro.schema"])
    except _DAMAGE as error:
        raise file.damaged(str(error) or "it was cut short") from error
    if isinstance(types, str):
        raise DataError(f"{file.url} {types}")
    if codec not in _CODECS:
        raise DataError(
            f"{file.url} is compressed with {codec!r}, which cannot be read. "
            f"Export it with one of Avro's own codecs: {', '.join(_CODECS)}."
        )
    if len(sync := file.read(_SYNC_BYTES)) < _SYNC_BYTES:
        raise file.damaged("it was cut short")
    return _AvroHeader(types, codec, sync, calendar_keys({key.encode(): entries[key] for key in entries}))


@functools.lru_cache(maxsize=16)
def _types_of(text: bytes) -> _AvroTypes | str:
    """The types of a file's schema, or else why it cannot be read."""
    named: dict[str, Any] = {}
    # Defaults are of no use in reading, and many writers give wrong ones.
    given = json.loads(text, object_hook=lambda found: {k: v for k, v in found.items() if k != "default"})
    schema = fastavro.parse_schema(given, named)
    if not isinstance(schema, dict) or schema["type"] != "record":
        return "holds Avro values that are not records, so it has no columns. Export it as records."
    if name := _record_in_itself(schema):  # fastavro would follow it until the stack ran out.
        return f"has the record {name!r} inside itself, which no columns can hold. Export it as JSON Lines."
    avro, arrow, irregular = [], [], []
    for field in schema["fields"]:
        try:
            arrow.append((field["name"], _arrow_type(field["type"], named)))
        except _IrregularError as error:
            arrow.append(pa.field(field["name"], pa.null(), metadata={EXTENSION: str(error)}))
            irregular.append(field["name"])
        avro.append({"name": field["name"], "type": _plain(field["type"], field["name"] in irregular)})
    plain = {"type": "record", "name": schema["name"], "fields": avro}
    return _AvroTypes(fastavro.parse_schema(plain), pa.schema(arrow), tuple(irregular))


def _blocks(file: BinaryFile, header: _AvroHeader, chunk: Chunk) -> Iterator[tuple[int, bytes]]:
    """Each as its count of records and its stored bytes."""
    file.seek(_first_block(file, header.sync, chunk))
    while (start := file.tell()) < chunk.end:
        file.place = f"the block at byte {start:,}"
        head = io.BytesIO(file.read_at(start, 20))
        count, size = (number >> 1 if number % 2 == 0 else -1 for number in (_varint(head), _varint(head)))
        end = start + head.tell() + size
        if min(count, size) < 0 or end + _SYNC_BYTES > file.size:
            raise file.damaged("the block runs past the end of the file, which may have been cut short")
        data = file.read_at(end - size, size) if size <= _MAX_BLOCK_BYTES else None
        file.seek(end)
        if file.read(_SYNC_BYTES) != header.sync:
            raise file.damaged("the block does not end with the file's marker")
        if data is None:
            raise file.damaged(_TOO_LARGE)
        yield count, data


def _first_block(file: BinaryFile, sync: bytes, chunk: Chunk) -> int:
    """Every block follows a marker."""
    step = 1 << 16
    for start in range(chunk.start - _SYNC_BYTES, chunk.end, step):
        if (found := file.read_at(start, step + _SYNC_BYTES).find(sync)) >= 0:
            return start + found + _SYNC_BYTES
    return chunk.end


def _varint(stream: io.BytesIO) -> int:
    """-1 where it has no end."""
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := stream.read(1)):
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    return -1


def _snappy(data: bytes) -> bytes:
    if not 0 <= (size := _varint(io.BytesIO(data))) <= _MAX_BLOCK_BYTES:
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


_TOO_LARGE = f"the block is larger than the limit of {_MAX_BLOCK_BYTES >> 30} GiB"
_CODECS: dict[str, Callable[[bytes], bytes]] = {
    "null": bytes,
    "deflate": functools.partial(_decompressed, lambda: zlib.decompressobj(-15)),
    "snappy": _snappy,
    "bzip2": functools.partial(_decompressed, bz2.BZ2Decompressor),
    "xz": functools.partial(_decompressed, lzma.LZMADecompressor),
    "zstandard": functools.partial(_decompressed, zstd.ZstdDecompressor),
}


class _IrregularError(Exception):
    """A union of unlike types, a decimal too wide for Arrow, or the unknown logical type that it names."""


def _record_in_itself(type: Any, within: tuple[str, ...] = ()) -> str | None:
    """A name must be defined before its use, so every cycle shows as a record's name inside that record."""
    if isinstance(type, str):
        return type if type in within else None
    members = type
    if isinstance(type, dict):
        within = (*within, type["name"]) if "fields" in type else within
        members = [type[key] for key in ("items", "values") if key in type]
        members += [field["type"] for field in type.get("fields", ())]
    return next(filter(None, (_record_in_itself(member, within) for member in members)), None)


def _arrow_type(type: Any, named: dict[str, Any]) -> pa.DataType:
    if isinstance(type, str):
        return _PRIMITIVES[type] if type in _PRIMITIVES else _arrow_type(named[type], named)
    if isinstance(type, list):
        members = frozenset(_arrow_type(member, named) for member in type) - {pa.null()}
        if len(members) > 1 and members not in _WIDER:
            raise _IrregularError
        return _WIDER.get(members, next(iter(members), pa.null()))
    kind, logical = type["type"], type.get("logicalType")
    # Text and lists mean what they hold, whatever else is said of them.
    is_known = (
        logical in (None, "decimal", "uuid") or kind in ("string", "array") or (kind, logical) in _TIMES
    )
    if not is_known:
        raise _IrregularError(logical)
    if kind in ("record", "error"):
        return pa.struct([(f["name"], _arrow_type(f["type"], named)) for f in type["fields"]])
    if kind == "array":
        return pa.list_(_arrow_type(type["items"], named))
    if kind == "map":
        return pa.map_(pa.string(), _arrow_type(type["values"], named))
    if kind in ("bytes", "fixed") and logical == "decimal":
        if type["precision"] > 76:
            raise _IrregularError
        decimal = pa.decimal128 if type["precision"] <= 38 else pa.decimal256
        return decimal(type["precision"], type.get("scale", 0))
    if (kind, logical, type.get("size")) == ("fixed", "uuid", 16):
        return pa.binary(16)  # As Parquet's, so that its text may stand for it.
    if (kind, logical) in _TIMES:
        return _TIMES[kind, logical]
    return _PRIMITIVES[{"enum": "string", "fixed": "bytes"}.get(kind, kind)]


def _plain(type: Any, keeps_times: bool) -> Any:
    if isinstance(type, list):
        return [_plain(member, keeps_times) for member in type]
    if isinstance(type, str):
        return type
    logical = type.get("logicalType")
    keeps = logical == "decimal" or (keeps_times and logical != "uuid")
    plain = {key: value for key, value in type.items() if key != "logicalType" or keeps}
    plain |= {key: _plain(type[key], keeps_times) for key in ("items", "values") if key in type}
    if "fields" in type:
        plain["fields"] = [
            {"name": f["name"], "type": _plain(f["type"], keeps_times)} for f in type["fields"]
        ]
    return plain
