"""Loading the images and files that rows name, in batches that are bounded by the bytes they hold."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardwright import storage
from shardwright.errors import excerpt
from shardwright.example.images import BadImageError, exif_orientation, inspect_image, source_id_of
from shardwright.schema.checks import BOXES_OF_IMAGE
from shardwright.schema.conform.boxes import Boxes, on_stored_pixels, within_image
from shardwright.schema.model import FETCHED, Feature, Field, Schema
from shardwright.steps.fetch.paths import BadPathError, Paths
from shardwright.steps.fetch.prefetch import Reserve, prefetched
from shardwright.steps.protocols import Step
from shardwright.table.arrays import ARROW_TYPES, Lists, unnest, values_of
from shardwright.table.files import InputFile
from shardwright.table.rows import Fault, Faults, Rows

BATCH_BYTES = 4 << 20
AHEAD_BYTES = 64 << 20
MAX_ROW_BYTES = 2000 << 20  # An Example must be under 2 GiB.
_THREADS = 32

_Loaded = dict[str, Any] | Fault  # A row's values by key, or why it has none.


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
        loader, start, size, waiting = _Loader(rows, self), 0, 0, list[_Loaded]()
        for values, held in prefetched(loader.load, len(rows), _THREADS, AHEAD_BYTES):
            waiting.append(values)
            size += held
            if size >= BATCH_BYTES or start + len(waiting) == len(rows):
                yield loader.batch(start, waiting)
                start, size, waiting = start + len(waiting), 0, []


class _Loader:
    def __init__(self, rows: Rows, fetch: Fetch) -> None:
        self._rows, self._schema = rows, fetch.target
        self._features = [feature for feature in fetch.target.features if feature.type in FETCHED]
        self._keys = {feature.name: [field.key for field in feature.fields()] for feature in self._features}
        folder = storage.parent(rows.file.url) if rows.file else storage.normalize(os.curdir)
        self._paths = Paths(folder, fetch.roots, rows.reads)

    def load(self, row: int, reserve: Reserve) -> tuple[_Loaded, int]:
        """The row's values, and how many bytes they take."""
        values: dict[str, Any] = {}
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            if held + size > MAX_ROW_BYTES:
                raise BadPathError("the row's files are too large", "An Example must be under 2 GiB.")
            reserve(size)
            held += size

        for feature in self._features:
            place = path = self._rows.columns[f"{feature.name}/path"][row].as_py()
            content = self._rows.columns[f"{feature.name}/bytes"][row].as_py()
            try:
                if content is not None:
                    hold(sum(map(len, content)) if feature.shape else len(content))
                elif feature.shape and path is not None:
                    content = []
                    for place in path:
                        content.append(self._read(place, hold))
                elif path:
                    content = self._read(path, hold)
                elif feature.required:
                    return Fault("a required value is missing", feature.source), 0
                values |= self._values(feature, row, content)
            except BadPathError as error:
                return Fault(error.reason, feature.source, excerpt(place, 200), error.fix), 0
            except BadImageError as error:
                fix = "Replace the image, or declare the feature as `file` to take any bytes."
                return Fault(str(error), feature.source, excerpt(path or content[:20], 200), fix), 0
        return values, held

    def _read(self, cell: str, hold: Reserve) -> bytes:
        url, size = self._paths.find(cell)
        hold(size)
        try:
            return storage.store_for(url).read_bytes(url)
        except FileNotFoundError:
            raise self._paths.missing() from None

    def _values(self, feature: Feature, row: int, content: Any) -> dict[str, Any]:
        keys = self._keys[feature.name]
        if feature.type == "file" or content is None:
            return dict.fromkeys(keys, content)
        own_id = feature.source_id is not None
        described = (content, *inspect_image(content))
        source_id = self._rows.columns[keys[-1]][row].as_py() if own_id else source_id_of(content)
        return dict(zip(keys, (*described, source_id), strict=True))

    def batch(self, start: int, loaded: list[_Loaded]) -> Rows:
        faults = {index: values for index, values in enumerate(loaded) if isinstance(values, Fault)}
        paths, used = ({f"{each.name}/{part}" for each in self._features} for part in ("path", "bytes"))
        used |= {f"{feature.name}/source_id" for feature in self._features if feature.source_id is not None}
        # The paths stay for now, to say which row a reject was.
        described = {name: column for name, column in self._rows.columns.items() if name not in used}
        rows = dataclasses.replace(self._rows, columns=described).take(np.arange(start, start + len(loaded)))
        columns = {name: column for name, column in rows.columns.items() if name not in paths}
        for field in (field for feature in self._features for field in feature.fields()):
            values = [None if isinstance(row, Fault) else row[field.key] for row in loaded]
            columns[field.key] = _column_of(values, field)
        images = {feature.name for feature in self._features if feature.type == "image"}
        for feature in self._schema.features:
            if feature.type == "boxes" and feature.name.removesuffix(BOXES_OF_IMAGE) in images:
                faults = _orient_boxes(columns, feature, rows.file) | faults
            if feature.pixels == "normalize":
                faults = _normalize_boxes(columns, feature) | faults
        if faults:
            kept = np.delete(np.arange(len(loaded)), list(faults))
            columns = {name: column.take(kept) for name, column in columns.items()}
        return dataclasses.replace(rows.reject(faults), columns=columns)


def _column_of(values: list[Any], field: Field) -> pa.Array:
    if field.dtype != "bytes":
        return pa.array(values, ARROW_TYPES[field.dtype])
    if field.shape:
        return pa.array(values, pa.list_(pa.large_binary()))
    # Arrow's own builder would copy the files again each time it grows.
    offsets = Lists.of_lengths([len(value or b"") for value in values]).offsets
    data = pa.allocate_buffer(int(offsets[-1]))
    writer = pa.FixedSizeBufferWriter(data)
    for value in filter(None, values):
        writer.write(value)
    valid = pa.array([value is not None for value in values], pa.bool_()).buffers()[1]
    return pa.Array.from_buffers(pa.large_binary(), len(values), [valid, pa.py_buffer(offsets), data])


def _orient_boxes(columns: dict[str, pa.Array], feature: Feature, file: InputFile | None) -> Faults:
    """Move upright corners, in place, onto the pixels as they are stored. A dataset's are there already."""
    is_stored = file and file.table and file.table.snapshot.format == "dataset"
    if feature.drawn_on == "stored" or (is_stored and not feature.drawn_on):
        return {}
    image, keys = feature.name.removesuffix(BOXES_OF_IMAGE), [field.key for field in feature.fields()]
    lists, orientations = unnest(columns[keys[0]])[0], np.ones(len(columns[keys[0]]), np.int64)
    for row in np.flatnonzero(lists.lengths).tolist():
        data, format = (columns[f"{image}/{part}"][row].as_py() for part in ("encoded", "format"))
        orientations[row] = exif_orientation(data, format)
    if not feature.drawn_on:
        reason = "the image has an Exif orientation, so its boxes can be meant in two ways"
        fix = "Give the boxes `drawn_on: upright` if they fit what viewers show, or else `drawn_on: stored`."
        turned = np.flatnonzero(orientations > 1).tolist()
        return dict.fromkeys(turned, Fault(reason, feature.sources[0], None, fix))
    given, sizes = _corners_and_sizes(columns, keys, image)
    sizes = sizes if feature.pixels else np.ones_like(sizes)
    corners = on_stored_pixels(given, np.repeat(orientations, lists.lengths), sizes).astype(given.dtype)
    columns |= {key: lists.holding(pa.array(side)) for key, side in zip(keys, corners.T, strict=True)}
    return {}


def _corners_and_sizes(columns: dict[str, pa.Array], keys: list[str], image: str) -> tuple[Boxes, Boxes]:
    """For each box, its corners and the width or height that each is measured along."""
    corners = np.stack([values_of(unnest(columns[key])[1]) for key in keys], axis=1)
    sizes = np.stack([values_of(columns[f"{image}/{side}"]) for side in ("width", "height") * 2], axis=1)
    return corners, np.repeat(sizes, unnest(columns[keys[0]])[0].lengths, axis=0)


def _normalize_boxes(columns: dict[str, pa.Array], feature: Feature) -> Faults:
    """Divide the corners, in place, by the size of their image."""
    image, keys = feature.name.removesuffix(BOXES_OF_IMAGE), [field.key for field in feature.fields()]
    lists = unnest(columns[keys[0]])[0]
    pixels, sizes = _corners_and_sizes(columns, keys, image)
    fix = "Check the feature's `format`, and that the image was not resized after it was labelled."
    corners, outside = within_image(pixels / sizes.clip(1), pixels, "a box lies outside its image", fix)
    columns |= {key: lists.holding(pa.array(side)) for key, side in zip(keys, corners.T, strict=True)}
    faults = {lists.owner_of(box): fault for box, fault in outside.items()}
    imageless = np.flatnonzero((values_of(columns[f"{image}/width"]) == 0) & (lists.lengths > 0)).tolist()
    faults |= dict.fromkeys(imageless, Fault("there are boxes in pixels, but no image"))
    return {row: dataclasses.replace(fault, column=feature.sources[0]) for row, fault in faults.items()}
