"""Running files through a job's plan, as far as the Examples."""

import dataclasses
import io
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from shardwright.example.encode import encode_rows
from shardwright.example.proto import Example
from shardwright.plan.input_spec import FileList, InputSpec
from shardwright.schema.conform.stored import stored_columns
from shardwright.schema.files import schema_to_dict
from shardwright.sources.model import CHUNK_BYTES
from shardwright.sources.options import TableOptions
from shardwright.transforms.read_table import ScanInput
from tests.support.plans import run_plan
from tests.support.text_files import input_file


@dataclass
class Converted:
    schema: object
    payloads: list = field(default_factory=list)
    places: list = field(default_factory=list)  # Of each record: its row's number, and its part.
    batches: list = field(default_factory=list)  # The bytes that each held.
    rejected: list = field(default_factory=list)
    dropped: int = 0
    added: int = 0
    notices: str = ""

    @property
    def types(self):
        return schema_to_dict(self.schema)["features"]

    @property
    def records(self):
        return [values_in(Example.FromString(payload)) for payload in self.payloads]

    @property
    def errors(self):
        return [str(bad).rpartition("/input")[2] for bad in self.rejected]

    def column(self, key):
        return [record.get(key) for record in self.records]


def values_in(example):
    """Each key's list, or None where it has no kind."""
    kinds = {key: feature.WhichOneof("kind") for key, feature in example.features.feature.items()}
    return {
        key: kind and list(getattr(example.features.feature[key], kind).value) for key, kind in kinds.items()
    }


def f32(number):
    return float(np.float32(number))


def convert_files(*paths, schema=None, chunk_bytes=CHUNK_BYTES, map=None, batches=False, roots=(), **options):
    if isinstance(schema, dict) and not schema.keys() & {"features", "drop"}:
        schema = {"features": schema}
    function = {"map_batches" if batches else "map": map}
    spec = InputSpec.of([], TableOptions.of(options | function | {"schema": schema, "file_root": roots}))
    reading = dataclasses.replace(spec.reading, chunk_bytes=chunk_bytes)
    files = FileList([input_file(path, index) for index, path in enumerate(paths)])
    spec = dataclasses.replace(spec, reading=reading, files=files)
    outcome = run_plan(lambda pipeline, setting: pipeline | ScanInput(spec, setting))
    scan, account = outcome.scan, outcome.account
    result = Converted(scan.schema, dropped=account.dropped, added=account.added)
    for rows in sorted(outcome.batches, key=lambda rows: rows.ids[0]):
        _collect(result, to_stored(rows, scan.schema, account.notices))
    assert len(result.payloads) + len(account.rejected) + result.dropped == account.read + result.added
    rejected = sorted(account.rejected, key=lambda bad: (bad.file, bad.row))
    return dataclasses.replace(result, rejected=rejected, notices="\n".join(account.notices.lines()))


def _collect(result, rows):
    assert list(rows.columns) == [field.key for field in result.schema.fields()]
    for column in rows.columns.values():
        column.validate(full=True)
    for records in encode_rows(rows.columns, len(rows)):
        result.payloads += map(bytes, records.payloads())
    parts = [0] * len(rows) if rows.parts is None else rows.parts.tolist()
    result.places += zip(rows.numbers.tolist(), parts, strict=True)
    result.batches.append(sum(map(len, result.payloads[len(result.payloads) - len(rows) :])))


def write_parquet(folder, columns, name="input.parquet", **options):
    pq.write_table(pa.table(columns), folder / name, **options)
    return folder / name


def write_text(folder, content, name="input.jsonl"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def pixels(channels, height=6, width=8, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)


def encoded(array, format="PNG", **options):
    stream = io.BytesIO()
    Image.fromarray(array[:, :, 0] if array.shape[2] == 1 else array).save(stream, format, **options)
    return stream.getvalue()


def to_stored(rows, schema, notices):
    return replace(rows, columns=stored_columns(rows.columns, schema, notices))
