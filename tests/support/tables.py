"""Delta and Iceberg tables for tests. The libraries write them, but for deletes of single rows."""

import json
import struct
import uuid
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg import manifest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.table.snapshots import Operation
from pyiceberg.table.update.snapshot import _FastAppendFiles
from pyiceberg.typedef import Record
from pyroaring import BitMap64

from shardwright.errors import Notices
from shardwright.sources.listing.files import Listing, parse_inputs
from shardwright.sources.model import Reading
from shardwright.sources.options import ReadOptions
from shardwright.sources.survey import combine_surveys, plan_file, read_chunk, survey_chunk
from shardwright.table.nested.flatten import flatten_batch

_Z85 = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"


def listing_of(*inputs, **options):
    return Listing(parse_inputs(list(map(str, inputs))), ReadOptions.of(options))


def read(*inputs, notices=None, chunk_bytes=1 << 20, **options):
    """The flat rows, in the order of their ids."""
    listing, found = listing_of(*inputs, **options), []
    reading = Reading(listing.options, chunk_bytes=chunk_bytes)
    for file in listing.files(notices or Notices(), reading):
        surveys = [(chunk, survey_chunk(chunk, reading)) for chunk in plan_file(file, reading)]
        chunks, numbers = combine_surveys(surveys, reading)[0], []
        for rows in (rows for chunk in chunks for rows in read_chunk(chunk, reading, Notices())):
            found += pa.table(rows.columns).to_pylist()
            numbers += rows.numbers.tolist()
        assert numbers == list(range(chunks[0].file_rows))
    return sorted(found, key=lambda row: row["id"])


def ids(*inputs, **options):
    return [row["id"] for row in read(*inputs, **options)]


def flat(table):
    """A library's own reading, in the form of `read`."""
    return pa.table(flatten_batch(pa.table(table))).sort_by("id").to_pylist()


def _z85(data):
    words = struct.unpack(f">{-(-len(data) // 4)}I", data + bytes(-len(data) % 4))
    return "".join(_Z85[word // 85**power % 85] for word in words for power in (4, 3, 2, 1, 0))


def _vector(positions):
    """As both formats store it: a magic number and a bitmap, between their length and their checksum."""
    data = struct.pack("<I", 1681511377) + BitMap64(positions).serialize()
    return struct.pack(">I", len(data)) + data + struct.pack(">I", zlib.crc32(data))


def delta_actions(root, kind):
    commits = sorted(Path(root, "_delta_log").glob("*.json"))
    actions = [json.loads(line) for commit in commits for line in commit.read_text().splitlines()]
    return [action[kind] for action in actions if kind in action]


def delta_commit(root, *actions):
    version = len(list(Path(root, "_delta_log").glob("*.json")))
    Path(root, f"_delta_log/{version:020}.json").write_text("".join(f"{json.dumps(a)}\n" for a in actions))


def delta_delete(root, add, positions, inline=False):
    vector, name = _vector(positions), uuid.UUID("f7e6d5c4b3a291807f6e5d4c3b2a1908")
    descriptor = {"sizeInBytes": len(vector) - 8, "cardinality": len(positions)}
    if inline:
        descriptor |= {"storageType": "i", "pathOrInlineDv": _z85(vector[4:-4])}
    else:
        path = Path(root, f"ab/deletion_vector_{name}.bin")
        path.parent.mkdir()
        path.write_bytes(b"\1" + vector)
        descriptor |= {"storageType": "u", "pathOrInlineDv": "ab" + _z85(name.bytes), "offset": 1}
    remove = {"path": add["path"], "dataChange": True, "deletionTimestamp": 1}
    delta_commit(root, {"remove": remove}, {"add": add | {"deletionVector": descriptor}})


def iceberg_table(folder, schema, **properties):
    """It lies in FOLDER/db/t. A version hint names each commit, so its folder can be read."""
    catalog = _HintingCatalog("test", uri="sqlite:///:memory:", warehouse=f"file://{folder}")
    catalog.create_namespace("db")
    return _hinted(catalog.create_table("db.t", schema, properties=properties))


class _HintingCatalog(SqlCatalog):
    def commit_table(self, *arguments):
        return _hinted(super().commit_table(*arguments))


def _hinted(table):
    path = Path(table.metadata_location.removeprefix("file://"))
    path.with_name("version-hint.text").write_text(path.name)
    return table


class _DeletesWriter(manifest.ManifestWriterV2):
    def content(self):
        return manifest.ManifestContent.DELETES

    @property
    def _meta(self):
        return super()._meta | {"content": "deletes"}


class _AppendDeletes(_FastAppendFiles):
    def new_manifest_writer(self, spec):
        schema = self._transaction.table_metadata.schema()
        return _DeletesWriter(spec, schema, self.new_manifest_output(), self.snapshot_id, "deflate")


def iceberg_delete(table, positions, format="PARQUET", content=manifest.DataFileContent.POSITION_DELETES):
    """`positions` are by data file, in a table with no partitions."""
    path = Path(table.location().removeprefix("file://"), f"data/{uuid.uuid4()}-deletes.{format.lower()}")
    if format == "PUFFIN":
        body, blobs = b"PFA1", []
        for file, rows in positions.items():
            blob = {"type": "deletion-vector-v1", "fields": [], "snapshot-id": -1, "sequence-number": -1}
            properties = {"referenced-data-file": file, "cardinality": str(len(rows))}
            blobs.append(blob | {"offset": len(body), "length": len(_vector(rows)), "properties": properties})
            body += _vector(rows)
        footer = json.dumps({"blobs": blobs}).encode()
        path.write_bytes(body + b"PFA1" + footer + struct.pack("<II", len(footer), 0) + b"PFA1")
    else:
        rows = [{"file_path": file, "pos": row} for file, rows in sorted(positions.items()) for row in rows]
        pq.write_table(pa.Table.from_pylist(rows), path)
    deletes = manifest.DataFile.from_args(
        content=content,
        file_path=f"file://{path}",
        file_format=manifest.FileFormat(format),
        partition=Record(),
        record_count=sum(map(len, positions.values())),
        file_size_in_bytes=path.stat().st_size,
    )
    deletes.spec_id = 0
    with table.transaction() as change, _AppendDeletes(Operation.APPEND, change, table.io) as append:
        append.append_data_file(deletes)
