"""An Arrow table in each binary format, and any input read back without Beam."""

import dataclasses
import datetime
import decimal
import io
from contextlib import contextmanager
from dataclasses import dataclass

import fastavro
import pyarrow as pa
from pyarrow import orc

from shardwright.errors import Notices
from shardwright.example.encode import encode_rows
from shardwright.example.proto import Example
from shardwright.pipelines.api import GivenInputs
from shardwright.plan.input_spec import InputSpec
from shardwright.schema.files import schema_to_dict
from shardwright.sources.listing.files import parse_inputs
from shardwright.sources.survey import Findings, combine_surveys, plan_file, survey_chunk, survey_first_rows
from shardwright.table.rows import Account
from tests.support.examples import to_stored, values_in


@dataclass
class Read:
    types: list  # Of names with their features, since the order matters.
    payloads: list
    places: list  # Each record's split and row number.
    errors: list
    notices: list
    chunks: int = dataclasses.field(compare=False)
    batches: list = dataclasses.field(compare=False)  # Their counts of rows.
    files: list = dataclasses.field(compare=False)

    def column(self, key):
        return [values_in(Example.FromString(payload)).get(key) for payload in self.payloads]


@contextmanager
def _spec(inputs, options):
    given = GivenInputs({"inputs": inputs, "output": "memory://out"} | options)
    with given.taken_in():
        yield InputSpec.of(parse_inputs(given.job.inputs), given.job)


def read(inputs, chunk_bytes=1 << 25, **options):
    """Whatever `convert` takes, as far as its Examples."""
    notices, chunks, findings = Notices(), [], Findings()
    with _spec(inputs, options) as spec:
        spec = spec.listed(notices)
        reading = dataclasses.replace(spec.reading, chunk_bytes=chunk_bytes)
        if reading.options.limit:
            chunks, findings = survey_first_rows(spec.files.all, reading)
        for file in () if reading.options.limit else spec.files.all:
            surveys = [(chunk, survey_chunk(chunk, reading)) for chunk in plan_file(file, reading)]
            settled, found = combine_surveys(surveys, reading)
            chunks += settled
            findings.merge(found)
        scan, account = spec.scan(findings), Account(notices=notices)
        payloads, places, batches = [], [], []
        for rows in (rows for chunk in chunks for rows in scan.rows(chunk, account)):
            stored = to_stored(rows, scan.schema, notices)
            for records in encode_rows(stored.columns, len(stored)):
                payloads += map(bytes, records.payloads())
            places += [(rows.file.split, number) for number in stored.numbers.tolist()]
            batches.append(len(rows))
    notices.merge(scan.notices)
    types = list(schema_to_dict(scan.schema)["features"].items())
    errors = [str(bad).partition(", ")[2] for bad in account.rejected]
    return Read(types, payloads, places, errors, notices.lines(), len(chunks), batches, spec.files.all)


def write_arrow(path, table, batch_rows=None, stream=False, **options):
    new = pa.ipc.new_stream if stream else pa.ipc.new_file
    with new(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, batch_rows)
    return path


def write_orc(path, table, batch_rows=1024, **options):
    """With a stripe for each batch."""
    orc.write_table(table, path, batch_size=batch_rows, stripe_size=1, **options)
    return path


def write_avro(path, fields, records, **options):
    fields = [{"name": name, "type": type} for name, type in fields.items()]
    stream = io.BytesIO()
    fastavro.writer(stream, {"type": "record", "name": "row", "fields": fields}, records, **options)
    path.write_bytes(stream.getvalue())
    return path


def varied_table(count=40):
    """With a column for each rule of typed data."""
    rows, start = range(count), datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC)
    point = pa.struct({"x": pa.int64(), "label": pa.string()})
    return pa.table(
        {
            "id": rows,
            "whole": [None if n % 7 == 0 else float(n if n < count - 2 else 2**40 + n) for n in rows],
            "score": pa.array([n / 4 for n in rows], pa.float32()),
            "word": [None if n < count // 2 else "wörd " * (n % 6) for n in rows],
            "blob": [bytes([n % 256, 255]) for n in rows],
            "flag": [n % 3 == 0 for n in rows],
            "empty": pa.nulls(count, pa.int64()),
            "nothing": pa.nulls(count),
            "category": pa.array([("red", "green")[n % 2] for n in rows]).dictionary_encode(),
            "day": [start.date() + datetime.timedelta(n) for n in rows],
            "moment": pa.array(
                [start + datetime.timedelta(hours=n) for n in rows], pa.timestamp("ms", "UTC")
            ),
            "price": pa.array([decimal.Decimal(n) / 4 for n in rows], pa.decimal128(9, 2)),
            "tags": [None if n % 5 == 0 else ["a", "bc"][: n % 3] for n in rows],
            "vector": pa.array([[n, n / 2] for n in rows], pa.list_(pa.float32(), 2)),
            "point": pa.array([None if n % 4 == 0 else {"x": n, "label": None} for n in rows], point),
            "path": pa.array([[{"x": n, "label": "l"}] * (n % 3) for n in rows], pa.list_(point)),
            "counts": pa.array([[("k", n)][: n % 2] for n in rows], pa.map_(pa.string(), pa.int64())),
        }
    )
