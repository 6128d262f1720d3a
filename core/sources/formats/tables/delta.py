"""Delta Lake tables, whose log is read by `deltalake`."""

import base64
import re
import tempfile
import uuid
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from deltalake import DeltaTable

from shardwright import storage
from shardwright.errors import DataError, UsageError
from shardwright.sources.formats.tables.source import in_the_same_store, lacking, pack_positions, pack_schema
from shardwright.table.arrays import to_mask
from shardwright.table.files import InputFile, Snapshot, TableFile

_WHAT = "a Delta table"
_LOG = "_delta_log"
_READER_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"),
    *("typeWidening", "typeWidening-preview", "variantType", "variantType-preview"),
}
_FROM_Z85 = str.maketrans(".-:+=^!/*?&<>()[]{}@%$#", "!#$%&()*+-;<=>?@^_`{|}~")


def live_files(root: str, snapshot: str | None) -> list[InputFile]:
    log = storage.join(root, _LOG)
    names = [found.url[len(log) + 1 :] for found in storage.store_for(log).list_files(log)]
    version = _version(root, names, snapshot)
    # The library gets a copy, so that every store is reached with our one login, and since it would take a
    # folder named `a%20b` for `a b`.
    with tempfile.TemporaryDirectory(prefix="shardwright-") as temporary:
        folder = Path(temporary).resolve()
        _fetch([f"{_LOG}/{name}" for name in _needed(names, version)], root, folder)
        return _files(DeltaTable(folder, version), root, folder)


def _version(root: str, names: Sequence[str], asked: str | None) -> int:
    versions = {int(name[:20]) for name in names if re.fullmatch(r"\d{20}\.json", name)}
    if not versions:
        raise DataError(f"{root} is {_WHAT} with no commit in its {_LOG}. Copy it again, whole.")
    if asked is None:
        return max(versions)
    if not (asked.isascii() and asked.isdigit() and int(asked) in versions):
        raise UsageError(
            f"--snapshot is {asked!r}, but the Delta table {root} has the versions "
            f"{min(versions)} to {max(versions)}."
        )
    return int(asked)


def _needed(names: Sequence[str], version: int) -> list[str]:
    """The log from the last whole checkpoint up to the version."""
    found = (re.fullmatch(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10})|\.[\w-]{36})?\.\w+", n) for n in names)
    parts = Counter((int(each[1]), int(each[2] or 1)) for each in found if each)
    start = max((at for (at, all), count in parts.items() if at <= version and count >= all), default=0)
    return [
        name
        for name in names
        if name.startswith("_sidecars/")
        or (re.match(r"\d{20}\.(json$|checkpoint\.)", name) and start <= int(name[:20]) <= version)
    ]


def _fetch(names: Iterable[str], root: str, folder: Path) -> None:
    def fetch(name: str) -> None:
        if not (path := folder / name).resolve().is_relative_to(folder):
            raise DataError(f"The log of {root} names {name}, which lies outside the table.")
        path.parent.mkdir(parents=True, exist_ok=True)
        size = path.write_bytes(storage.store_for(root).read_bytes(url := storage.join(root, name)))
        if not size and name.endswith(".json"):  # The library would take it for a commit of no changes.
            raise DataError(f"{url} is empty, so its table is damaged. Copy it again.")

    with ThreadPoolExecutor(16) as threads:
        list(threads.map(fetch, names))


def _files(table: Any, root: str, folder: Path) -> list[InputFile]:
    if unknown := sorted(set(table.protocol().reader_features or ()) - _READER_FEATURES):
        raise lacking(root, _WHAT, f"the feature {unknown[0]}")
    if re.search(r'"(type|elementType|keyType|valueType)":\s*"variant"', table.schema().to_json()):
        raise lacking(root, _WHAT, "a column of the type variant")
    metadata = table.metadata()
    snapshot = Snapshot(
        root,
        "delta",
        str(table.version()),
        pack_schema(pa.schema(table.schema().to_arrow())),
        metadata.configuration.get("delta.columnMapping.mode", "none").lower(),
        tuple(metadata.partition_columns),
    )
    added = pa.table(table.get_add_actions(flatten=False))
    used = sorted({"path", "size_bytes", "partition", "deletion_vector"}.intersection(added.schema.names))
    actions = {_url(unquote(action["path"]), root): action for action in added.select(used).to_pylist()}
    deleted = _deleted(table, actions, root, folder)
    files = []
    for url, action in actions.items():
        values = tuple((name, action["partition"][name]) for name in snapshot.unstored)
        part = TableFile(snapshot, repr(values), values, deleted.get(url, b""))
        files.append(InputFile(url, action["size_bytes"], "", table=part))
    return files


def _url(path: str, root: str) -> str:
    is_absolute = path.startswith("/") or re.match(r"[A-Za-z][\w+.-]*:/", path)
    return in_the_same_store(path, root) if is_absolute else storage.join(root, path)


def _deleted(table: Any, actions: Mapping[str, Any], root: str, folder: Path) -> dict[str, bytes]:
    vectors = {url: each["deletion_vector"] for url, each in actions.items() if each.get("deletion_vector")}
    if not vectors:
        return {}
    if any(vector["storageType"] == "p" for vector in vectors.values()):
        raise lacking(root, _WHAT, "deletion vectors in another table", "Make a deep clone of it.")
    codes = {each["pathOrInlineDv"] for each in vectors.values() if each["storageType"] == "u"}
    _fetch(map(_vector_file, codes), root, folder)
    deleted, counts = {}, {}
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for path, kept in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
            url = _url(unquote(path).split(f"/{folder.name}/", 1)[-1], root)
            positions = np.flatnonzero(~to_mask(kept.values))
            deleted[url], counts[url] = pack_positions(positions), len(positions)
    for url, vector in vectors.items():
        if counts.get(url, 0) != vector["cardinality"]:
            raise DataError(
                f"{url}: the log of its Delta table deletes {vector['cardinality']:,} rows, "
                f"but its deletion vector gave {counts.get(url, 0):,}. Copy the table again."
            )
    return deleted


def _vector_file(code: str) -> str:
    """The log gives a folder, and then a UUID in Z85: base 85 with its digits in another order."""
    name = uuid.UUID(bytes=base64.b85decode(code[-20:].swapcase().translate(_FROM_Z85)))
    return f"{code[:-20]}/deletion_vector_{name}.bin".lstrip("/")
