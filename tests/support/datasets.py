"""Writes small datasets by hand, so that the readers are tested apart from the writer."""

import gzip
import struct
from itertools import accumulate
from pathlib import Path

import msgspec
import xxhash

from shardwright.dataset import layout
from shardwright.dataset.manifest import Manifest, RowCounts, Split
from shardwright.example.proto import Example
from shardwright.records.files import Shard, StoredFile
from shardwright.schema.model import Field
from tests.oracles.examples import serialize
from tests.oracles.records import frame

ID = [Field("id", "int64")]
EVERY_KIND = [
    *ID,
    Field("count", "int64"),
    Field("price", "float32"),
    Field("exact", "float64"),
    Field("city", "string"),
    Field("blob", "bytes"),
    Field("tags", "string", (-1,)),
    Field("clicks", "int64", (-1,)),
    Field("path", "float64", (-1,)),
    Field("point", "float32", (2,)),
]


def every_kind_row(i):
    row = {
        "id": i,
        "count": (-1) ** i * i**9 % 2**63 - 2**62,
        "price": i / 4,
        "exact": i / 10,
        "city": ["Oslo", "", "Zürich", "東京"][i % 4],
        "blob": bytes([i % 256, 0]),
        "tags": ["a", "bé", ""][: i % 4],
        "clicks": [-i, 0, 300][: i % 3],
        "path": [i / 3] * (i % 2),
        "point": [i / 2, -1.0],
    }
    return {key: None if n and i % (n + 4) == 2 else value for n, (key, value) in enumerate(row.items())}


def encode(row, fields):
    example = Example()
    for field in fields:
        if (value := row.get(field.key)) is not None:
            values = value if field.shape else [value]
            if field.dtype == "float64":
                values = [struct.pack(f"<{len(values)}d", *values)]
            target = getattr(example.features.feature[field.key], f"{field.kind}_list")
            target.SetInParent()
            target.value.extend(v.encode() if isinstance(v, str) else v for v in values)
    return serialize(example)


def numbered(*lengths, start=0):
    """Shards of rows whose ids count up."""
    starts = accumulate(lengths, initial=start)
    return [[{"id": i} for i in range(at, at + length)] for at, length in zip(starts, lengths, strict=False)]


def ids(rows):
    return [row["id"] for row in rows]


def write_dataset(folder, splits, fields=ID, compression=None, member_records=3, marks=True, **manifest):
    """`splits` maps names to lists of shards, and a shard is a list of dicts or of serialized records.

    Without `marks`, the manifest is as the first release wrote it.
    """
    folder = Path(folder)
    (folder / layout.MANIFEST).unlink(missing_ok=True)
    template = layout.shard_template("tfds", compression)
    written = []
    for name, shards in splits.items():
        written.append(Split(name, []))
        for number, rows in enumerate(shards):
            frames = [frame(row if isinstance(row, bytes) else encode(row, fields)) for row in rows]
            data, index = _shard_files(frames, compression, member_records)
            file = _store(folder, layout.shard_path(template, "data", name, number, len(shards)), data)
            noted = _marks(data, index, sum(map(len, frames)) if compression else None) if marks else ()
            written[-1].shards.append(
                Shard(len(rows), file, _store(folder, layout.index_path(name, number), index), *noted)
            )
    rows = [row for shards in splits.values() for shard in shards for row in shard]
    dicts = [row for row in rows if isinstance(row, dict)]
    defaults = {
        "written_by": "a test",
        "name": "data",
        "schema": {"features": {field.key: _schema_entry(field) for field in fields}},
        "missing": {field.key: sum(row.get(field.key) is None for row in dicts) for field in fields},
        "rows": RowCounts(len(rows), len(rows)),
    }
    content = Manifest(compression=compression, fields=fields, splits=written, **defaults | manifest)
    _store(folder, layout.MANIFEST, content.to_json())
    return folder


def edit_manifest(folder, change):
    content = msgspec.json.decode((folder / layout.MANIFEST).read_bytes())
    change(content)
    _store(folder, layout.MANIFEST, msgspec.json.encode(content))


def flip_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def _marks(data, index, unzipped_bytes):
    pages = [index[at : at + 32768] for at in range(0, len(index), 32768)]
    tail, *marks = (xxhash.xxh3_64_hexdigest(part)[:8] for part in (data[-4096:], *pages))
    return tail, "".join(marks) if len(marks) > 1 else None, unzipped_bytes


def _schema_entry(field):
    if not (field.shape or field.names):
        return field.dtype
    return {"type": "label" if field.names else field.dtype, "shape": field.shape, "names": field.names}


def _shard_files(frames, compression, member_records):
    index = list(accumulate(map(len, frames), initial=0))
    data = b"" if compression else b"".join(frames)
    if compression:
        for first in range(0, max(len(frames), 1), member_records):
            index += [first, len(data)]
            data += gzip.compress(b"".join(frames[first : first + member_records]), mtime=0)
        index += [len(frames), len(data)]
    return data, struct.pack(f"<{len(index)}Q", *index)


def _store(folder, path, data):
    partial = folder / f"{path}.partial"
    partial.parent.mkdir(parents=True, exist_ok=True)
    partial.write_bytes(data)
    partial.replace(folder / path)
    return StoredFile(path, len(data), f"xxh3-64:{xxhash.xxh3_64(data).hexdigest()}")
