"""Loading the images and files that rows name, in batches that are bounded by the bytes they hold."""

import dataclasses
import errno
import functools
import os
import posixpath
import re
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from shardwright import storage
from shardwright.errors import StorageError, excerpt
from shardwright.example.images import BadImageError, exif_orientation, inspect_image, source_id_of
from shardwright.runtime.scratch import in_loads_of, read_together
from shardwright.schema.checks import BOXES_OF_IMAGE
from shardwright.schema.conform.rows import on_stored_pixels, within_image
from shardwright.schema.model import FETCHED, Feature, Field, Schema
from shardwright.steps.protocols import Step
from shardwright.storage.base import Stat
from shardwright.storage.reads import Reads, by_version
from shardwright.table.arrays import ARROW_TYPES, Lists, from_bytes, unnest, values_of
from shardwright.table.batches import row_bytes
from shardwright.table.rows import BadRowError, Fault, Faults, Rows

BATCH_BYTES = 4 << 20
AHEAD_BYTES = 64 << 20
MAX_ROW_BYTES = 2000 << 20  # An Example must be under 2 GiB.
_SLOW_SECONDS = 0.002
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)


def names_files(schema: Schema | None) -> bool:
    return schema is not None and any(feature.type in FETCHED for feature in schema.features)


def fetched(schema: Schema) -> Schema:
    """The schema after a fetch, which moves all boxes onto the stored pixels and so ends `drawn_on`."""
    features = tuple(dataclasses.replace(each, drawn_on=None) for each in schema.features)
    return dataclasses.replace(schema, features=features)


@dataclasses.dataclass(frozen=True)
class Fetch(Step):
    """Puts each image and file of conformed rows under its keys."""

    target: Schema
    roots: Sequence[str]

    def apply(self, rows: Rows) -> Iterator[Rows]:
        loader = _Loader(rows, self)
        found = prefetched(loader.find, map(Files, range(len(rows))))
        for loaded in in_loads_of(BATCH_BYTES, prefetched(loader.read, found)):
            yield loader.batch(loaded)


@dataclasses.dataclass
class Files:
    """Those of one row, which are first found and then read."""

    row: int
    nbytes: int = 0
    urls: dict[str, str] = dataclasses.field(default_factory=dict)  # By the cell that names each.
    values: dict[str, Any] = dataclasses.field(default_factory=dict)  # By key.
    fault: Fault | None = None


def prefetched(task: Callable[[Files], Files], rows: Iterable[Files]) -> Iterator[Files]:
    """Threads only cost time where files come from memory, so they start after two slow tasks in a row."""
    rows, lateness = iter(rows), 0
    while lateness < 2 and (files := next(rows, None)):
        start, done = time.perf_counter(), task(files)
        lateness = lateness + 1 if time.perf_counter() - start > _SLOW_SECONDS else 0
        yield done
    yield from read_together(task, rows, AHEAD_BYTES)


class _Loader:
    def __init__(self, rows: Rows, fetch: Fetch) -> None:
        self._rows, self._schema = rows, fetch.target
        self._features = [feature for feature in fetch.target.features if feature.type in FETCHED]
        self._keys = {feature.name: [field.key for field in feature.fields()] for feature in self._features}
        self._sizes = {name: row_bytes(rows.columns[f"{name}/bytes"]) for name in self._keys}
        folder = storage.parent(rows.file.url) if rows.file else storage.normalize(os.curdir)
        self._paths = _Paths(folder, fetch.roots, rows.reads)

    def find(self, files: Files) -> Files:
        for feature in self._features:
            cell = path = self._cell(feature, "path", files).as_py()
            try:
                if self._cell(feature, "bytes", files).is_valid:
                    files.nbytes += int(self._sizes[feature.name][files.row])
                elif path or path == []:
                    for cell in path if feature.shape else [path]:
                        files.urls[cell], size = self._paths.find(cell)
                        files.nbytes += size
                elif feature.required:
                    return Files(files.row, fault=Fault("a required value is missing", feature.source))
                if files.nbytes > MAX_ROW_BYTES:
                    raise BadRowError("the row's files are too large", fix="An Example must be under 2 GiB.")
            except BadRowError as error:
                return _failed(files, error.fault, feature, cell)
        return files

    def read(self, files: Files) -> Files:
        for feature in () if files.fault else self._features:
            path, content = (self._cell(feature, part, files).as_py() for part in ("path", "bytes"))
            try:
                if content is None and (path or path == []):
                    urls = (files.urls[cell] for cell in (path if feature.shape else [path]))
                    contents = [storage.store_for(url).read_bytes(url) for url in urls]
                    content = contents if feature.shape else contents[0]
                files.values |= self._values(feature, files, content)
            except FileNotFoundError:
                return _failed(files, self._paths.missing().fault, feature, path)
            except BadImageError as error:
                fix = "Replace the image, or declare the feature as `file` to take any bytes."
                return _failed(files, Fault(str(error), fix=fix), feature, path or content[:20])
        return files

    def _cell(self, feature: Feature, part: str, files: Files) -> pa.Scalar:
        return self._rows.columns[f"{feature.name}/{part}"][files.row]

    def _values(self, feature: Feature, files: Files, content: Any) -> dict[str, Any]:
        keys = self._keys[feature.name]
        if feature.type == "file" or content is None:
            return dict.fromkeys(keys, content)
        has_id = feature.source_id is not None
        source_id = self._cell(feature, "source_id", files).as_py() if has_id else source_id_of(content)
        return dict(zip(keys, (content, *inspect_image(content), source_id), strict=True))

    def batch(self, loaded: list[Files]) -> Rows:
        faults = {index: files.fault for index, files in enumerate(loaded) if files.fault}
        paths, used = ({f"{each.name}/{part}" for each in self._features} for part in ("path", "bytes"))
        used |= {f"{feature.name}/source_id" for feature in self._features if feature.source_id is not None}
        # The paths stay for now, to say which row a reject was.
        described = {name: column for name, column in self._rows.columns.items() if name not in used}
        which = np.array([files.row for files in loaded])
        rows = dataclasses.replace(self._rows, columns=described).take(which)
        columns = {name: column for name, column in rows.columns.items() if name not in paths}
        for field in (field for feature in self._features for field in feature.fields()):
            columns[field.key] = _column_of([files.values.get(field.key) for files in loaded], field)
        images = {feature.name for feature in self._features if feature.type == "image"}
        is_dataset = bool(rows.file and rows.file.table and rows.file.table.snapshot.format == "dataset")
        for feature in self._schema.features:
            if feature.type == "boxes" and feature.name.removesuffix(BOXES_OF_IMAGE) in images:
                faults = _place_boxes(columns, feature, is_dataset) | faults
        if faults:
            kept = np.delete(np.arange(len(loaded)), list(faults))
            columns = {name: column.take(kept) for name, column in columns.items()}
        return dataclasses.replace(rows.reject(faults), columns=columns)


def _failed(files: Files, fault: Fault, feature: Feature, found: Any) -> Files:
    return Files(files.row, fault=Fault(fault.reason, feature.source, excerpt(found, 200), fault.fix))


def _column_of(values: list[Any], field: Field) -> pa.Array:
    if field.dtype != "bytes":
        return pa.array(values, ARROW_TYPES[field.dtype])
    if field.shape:
        return pa.array(values, pa.list_(pa.large_binary()))
    # Arrow's own builder would copy the files again each time it grows.
    offsets = Lists.of_lengths([len(value or b"") for value in values]).offsets
    valid = np.packbits([value is not None for value in values], bitorder="little")
    return from_bytes(pa.large_binary(), len(values), [valid, offsets, b"".join(filter(None, values))])


def _place_boxes(columns: dict[str, pa.Array], feature: Feature, is_dataset: bool) -> Faults:
    """Moves the corners, in place, onto the pixels as they are stored, where a dataset's are already.

    With `pixels: normalize`, it then divides them by the size of their image.
    """
    image, keys = feature.name.removesuffix(BOXES_OF_IMAGE), [field.key for field in feature.fields()]
    lists, faults = unnest(columns[keys[0]])[0], Faults()
    corners = np.stack([values_of(unnest(columns[key])[1]) for key in keys], axis=1)
    sides = np.stack([values_of(columns[f"{image}/{side}"]) for side in ("width", "height") * 2], axis=1)
    sizes, orientations = np.repeat(sides, lists.lengths, axis=0), np.ones(len(sides), np.int64)
    if feature.drawn_on == "upright" or not (feature.drawn_on or is_dataset):
        for row in np.flatnonzero(lists.lengths).tolist():
            data, format = (columns[f"{image}/{part}"][row].as_py() for part in ("encoded", "format"))
            orientations[row] = exif_orientation(data, format)
    if feature.drawn_on == "upright":
        extents = sizes if feature.pixels else np.ones_like(sizes)
        corners = on_stored_pixels(corners, orientations.repeat(lists.lengths), extents).astype(corners.dtype)
    if feature.pixels == "normalize":
        fix = "Check the feature's `format`, and that the image was not resized after it was labelled."
        corners, outside = within_image(corners / sizes.clip(1), corners, "a box lies outside its image", fix)
        faults = {lists.owner_of(box): fault for box, fault in outside.items()}
        imageless = np.flatnonzero((sides[:, 0] == 0) & (lists.lengths > 0)).tolist()
        faults |= dict.fromkeys(imageless, Fault("there are boxes in pixels, but no image"))
    if not feature.drawn_on:
        reason = "the image has an Exif orientation, so its boxes can be meant in two ways"
        fix = "Give the boxes `drawn_on: upright` if they fit what viewers show, or else `drawn_on: stored`."
        faults |= dict.fromkeys(np.flatnonzero(orientations > 1).tolist(), Fault(reason, fix=fix))
    columns |= {key: lists.holding(pa.array(side)) for key, side in zip(keys, corners.T, strict=True)}
    return {row: dataclasses.replace(fault, column=feature.sources[0]) for row, fault in faults.items()}


class _Paths:
    """Finds the files that cells name. A table is data, not a command, so it may not lead out of `roots`."""

    def __init__(self, folder: str, roots: Sequence[str], reads: Reads) -> None:
        self._folder, self._reads = folder, reads
        allowed = (folder, *map(storage.normalize, roots))
        self._roots = tuple(storage.join(_resolved(root), "") for root in allowed)
        self._real_folder = functools.cache(_resolved)

    def find(self, cell: str) -> tuple[str, int]:
        """The file's location, with no link or `..` left in it, and its size."""
        try:
            return self._find(cell)
        except BadRowError:
            if "\\" not in cell or cell[1:2] == ":":
                raise
            return self._find(cell.replace("\\", "/"))  # The table was made on Windows.

    def missing(self) -> BadRowError:
        fix = f"A relative path starts from {self._folder}, whatever other folders are allowed."
        return BadRowError("there is no such file", fix=fix)

    def _find(self, cell: str) -> tuple[str, int]:
        if "\0" in cell:
            raise self.missing()
        path = cell.removeprefix("file://")
        url = os.path.join(self._folder, path) if storage.is_local(path) else path
        is_local = storage.is_local(url)
        named, url = url, self._real_path(url) if is_local else _resolved(url)
        if not url.startswith(self._roots) or (not is_local and _hides_a_step_up(url)):
            if f"{url}/" in self._roots:
                raise self.missing()
            fix = "If the table may read files from there, name that folder with --file-root."
            raise BadRowError("the path leads outside the table's folder", fix=fix)
        if url.startswith("http") and "?" in url:
            fix = "Download the file, and give its path."
            raise BadRowError("a URL with a query cannot be read", fix=fix)
        found = _stat_of_local(url) if is_local else storage.store_for(url).stat(url)
        # Under the name that the table gives, since a link may come to lead elsewhere.
        watched = named if is_local and os.path.exists(named) == bool(found) else url
        self._reads.lines.add(by_version(watched, found))
        if found is None:
            raise self.missing()
        return url, found.size

    def _real_path(self, path: str) -> str:
        folder, name = os.path.split(path)
        if name in ("", ".", "..") or os.path.islink(path):
            return _resolved(path)
        return storage.join(self._real_folder(folder), name)


def _resolved(url: str) -> str:
    if storage.is_local(url):
        real = os.path.realpath(url)
        # At a loop of links, realpath leaves the later links as they are. The given path then opens nothing.
        return real if os.path.realpath(real) == real else url
    scheme, _, rest = url.partition("://")
    host, _, path = rest.partition("/")
    steps = path.split("/")
    if "." in steps or ".." in steps:
        path = posixpath.normpath(f"/{path}").lstrip("/")
    return f"{scheme}://{host}/{path}"


def _hides_a_step_up(url: str) -> bool:
    """A server may decode %2e%2e, and fsspec reads `::` as a chain of locations."""
    return "::" in url.split("/", 3)[3] or ".." in re.split(r"[/\\;?#]", unquote(unquote(url)))


def _stat_of_local(path: str) -> Stat | None:
    try:
        status = os.stat(path, follow_symlinks=False)
    except OSError as error:
        if error.errno in _ABSENT:
            return None
        raise StorageError(f"Cannot read {path}: {error.strerror}.") from error
    is_file = stat.S_ISREG(status.st_mode)  # Reading a pipe might never end.
    return Stat(path, status.st_size, str(status.st_mtime_ns)) if is_file else None
