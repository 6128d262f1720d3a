"""TFRecord files as other writers leave them, and tables with every type that a dataset keeps."""

import datetime
import gzip

import pyarrow as pa

from shardwright.example.proto import Example
from tests.oracles.records import frame

_KINDS = {int: "int64", float: "float", str: "bytes", bytes: "bytes"}

TYPED_SCHEMA = {
    "features": {
        "id": "int64",
        "flag": "bool",
        "exact": "float64",
        "day": "date",
        "at": "timestamp",
        "clock": "time",
        "took": "duration",
        "size": {"type": "label", "names": ["2", "1", "NA"]},
        "tags": {"type": "label", "names": ["a", "b"], "shape": [-1]},
        "point": {"type": "float32", "shape": [2]},
        "grid": {"type": "int64", "shape": [-1, -1]},
        "cube": {"type": "string", "shape": [-1, -1, -1]},
        "text": "string",
        "blob": "bytes",
    }
}


def typed_table(count):
    start = datetime.datetime(2026, 3, 1, tzinfo=datetime.UTC)
    rows = [
        {
            "id": 2**60 + i,
            "flag": i % 2 == 0,
            "exact": i / 10,
            "day": datetime.date(1969, 12, 20) + datetime.timedelta(i),
            "at": start + datetime.timedelta(microseconds=i),
            "clock": datetime.time(i % 24, 0, 1, 5),
            "took": datetime.timedelta(seconds=-i),
            "size": ["2", "1", "NA"][i % 3],
            "tags": ["b", "a"][: i % 3],
            "point": [i / 2, -1.0],
            "grid": [[i], [], [1, 2]][: i % 4],
            "cube": [[["é"], []], [], [["x", ""]]][: i % 4],
            "text": ["", "東京", "null"][i % 3],
            "blob": bytes([255, i % 256]),
        }
        for i in range(count)
    ]
    return pa.Table.from_pylist(
        [
            {k: None if n and i % (n + 3) == 2 else v for n, (k, v) in enumerate(r.items())}
            for i, r in enumerate(rows)
        ]
    )


def example(**features):
    """A value is a scalar, a list, None for a feature with no kind, or a type for an empty list of it."""
    message = Example()
    for key, given in features.items():
        values = (
            [] if given is None or isinstance(given, type) else given if isinstance(given, list) else [given]
        )
        feature = message.features.feature[key]
        if kind := _KINDS.get(type(values[0]) if values else given):
            held = getattr(feature, f"{kind}_list")
            held.SetInParent()
            held.value.extend(value.encode() if isinstance(value, str) else value for value in values)
    return message.SerializeToString(deterministic=True)


def write_records(path, payloads, zipped=False):
    data = b"".join(map(frame, payloads))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(data) if zipped else data)
    return path
