"""What the metadata says of a dataset, as plain data and as a notebook shows it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from html import escape
from typing import Any

import msgspec

from shardwright.dataset.folder import Folder
from shardwright.errors import counted, format_bytes
from shardwright.reading.agreement import describe_field
from shardwright.reading.dataset import Dataset

_MOST_ROWS = 20


def summarize(dataset: Dataset) -> dict[str, Any]:
    folders, declared = dataset._folders, declared_types(dataset)
    fields = [] if any(folder.why_untyped for folder in folders) else dataset.fields
    return {
        "name": ", ".join(dict.fromkeys(folder.name for folder in folders)),
        "records": dataset.splits.total_num_examples,
        "bytes": sum(split.num_bytes for split in dataset.splits.values()),
        "splits": {
            name: {"records": info.num_examples, "bytes": info.num_bytes, "shard_lengths": info.shard_lengths}
            for name, info in dataset.splits.items()
        },
        "features": {
            field.key: {
                "type": describe_field(field, declared.get(field.key)),
                "dtype": field.dtype,
                "shape": list(field.shape),
                "missing": dataset.missing.get(field.key, 0),
            }
            for field in fields
        },
        "window": dataset.window and asdict(dataset.window),
        "folders": [_origin(folder) for folder in folders],
    }


def declared_types(dataset: Dataset) -> dict[str, str]:
    return {name: kind for folder in dataset._folders for name, kind in folder.declared_types().items()}


def _origin(folder: Folder) -> dict[str, Any]:
    if folder.manifest is None:
        return {"folder": folder.url, "written_by": "TFDS"}
    told = ["written_by", "format_version", "compression", "rows", "rejects_by_reason"]
    told += ["options", "notices", "steps"]
    return {"folder": folder.url} | {key: msgspec.to_builtins(getattr(folder.manifest, key)) for key in told}


def as_html(summary: Mapping[str, Any]) -> str:
    splits = [
        (name, f"{split['records']:,}", f"{len(split['shard_lengths']):,}", format_bytes(split["bytes"]))
        for name, split in summary["splits"].items()
    ]
    features = [
        (key, feature["type"], "?" if feature["missing"] is None else f"{feature['missing']:,}")
        for key, feature in summary["features"].items()
    ]
    title = f"<p><b>{escape(summary['name'])}</b>: {counted(summary['records'], 'record')}</p>"
    of_splits = _table(("split", "records", "shards", "size"), splits)
    return title + of_splits + _table(("feature", "type", "missing"), features)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    more = [[f"and {len(rows) - _MOST_ROWS:,} more"]] if len(rows) > _MOST_ROWS else []
    lines = ["".join(f"<th>{name}</th>" for name in header)]
    lines += ["".join(f"<td>{escape(cell)}</td>" for cell in row) for row in [*rows[:_MOST_ROWS], *more]]
    # The classes keep Jupyter from taking dollar signs for mathematics.
    return f'<table class="tex2jax_ignore mathjax_ignore"><tr>{"</tr><tr>".join(lines)}</tr></table>'
