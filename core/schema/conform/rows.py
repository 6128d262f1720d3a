"""Rows as a source gives them, turned into one typed column for each feature."""

import functools
import json
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright.base import MAX_NESTING, lazy
from shardwright.base.vectors import Integers
from shardwright.errors import Notices, UsageError
from shardwright.schema.cells.parse import Converted, split_lists, split_weights
from shardwright.schema.conform.casts import convert_column, fill_gaps, without_nan
from shardwright.schema.conform.stored import overflows
from shardwright.schema.model import FETCHED, Feature, Schema
from shardwright.table import VARIABLE, arrays, json_column, name_key, paths_to
from shardwright.table.arrays import ARROW_TYPES, kind_of, present, unnest, values_of
from shardwright.table.nested.nesting import USUAL, Nesting, json_text, json_texts, plain_values
from shardwright.table.rows import Fault, Faults, Rows, attempted, faults_at

_ALREADY_TYPED = {
    **{kind: {ARROW_TYPES[kind].id} for kind in ("int64", "float64", "bool", "date")},
    "float32": {pa.float32().id, pa.float64().id},
    "string": {pa.string().id, pa.large_string().id},
    "bytes": {pa.binary().id, pa.large_binary().id},
}

Boxes = npt.NDArray[np.float64]  # A row of four numbers for each box.

# A corner worked out from a rounded width may pass the edge by a rounding error.
_ROUNDING = 1e-5


def nesting_of(schema: Schema | None, also: Iterable[str] = ()) -> Nesting:
    """What a source must know of the schema as it flattens. `also` are other columns that are read."""
    if schema is None:
        return USUAL
    as_json = frozenset(name_key(feature.source) for feature in schema.features if feature.type == "json")
    as_maps = {
        name_key(source.removesuffix("/key")): len(feature.shape) - 1
        for feature in schema.features
        if feature.shape
        for source in feature.sources
        if source.endswith("/key")
    }
    flat = {*map(name_key, also)} if as_json else set()
    for feature in schema.features if as_json else ():
        if feature.type != "json":
            flat.update(map(name_key, feature.sources))
        flat.add(name_key(feature.source).rpartition("/")[0])
    opened = {name for name in as_json if any(f"{other}/".startswith(f"{name}/") for other in flat)}
    return Nesting(as_json, as_json - opened, as_maps, frozenset(map(name_key, schema.whole)))


@dataclass
class TypedRows(Rows):
    """Rows whose columns are named and typed by `schema`."""

    schema: Schema | None = None


def conform(rows: Rows, schema: Schema, notices: Notices) -> Rows:
    """Select, rename and convert the columns, fill in defaults, and reject the rows that do not fit."""
    if isinstance(rows, TypedRows) and rows.schema == schema:
        return rows
    batch = _Conforming(rows, schema, notices)
    for feature in schema.features:
        batch.add(feature)
    for feature in schema.features:
        batch.check(feature)
    typed = batch.typed
    if batch.faults:
        kept = np.delete(np.arange(len(rows)), list(batch.faults))
        typed = {name: column.take(kept) for name, column in typed.items()}
        rows = rows.reject(batch.faults)
    same = {field.name: getattr(rows, field.name) for field in fields(Rows)}
    same.update(columns=typed, cells={}, schema=schema)
    return TypedRows(**same)


def find_column(rows: Rows, name: str) -> str | None:
    """The column of exactly this name, or else one that differs from it in letter case alone."""
    alike = (other for other in rows.columns if other.casefold() == name.casefold())
    return name if name in rows.columns else min(alike, default=None)


class _Conforming:
    def __init__(self, rows: Rows, schema: Schema, notices: Notices) -> None:
        self.rows, self.schema, self.notices = rows, schema, notices
        self.typed: dict[str, pa.Array] = {}
        self.faults: Faults = {}
        # Shared, since a batch of sparse rows may lack thousands of columns.
        self._all_missing = functools.cache(functools.partial(pa.nulls, len(rows)))

    def add(self, feature: Feature) -> None:
        source = feature.source
        column = self.rows.columns.get(source)
        if column is not None and feature.is_plain and source not in self.rows.cells:
            is_coded = feature.type == "string" and isinstance(column, pa.DictionaryArray)
            type = column.type.value_type if is_coded else column.type
            if type.id in _ALREADY_TYPED.get(feature.type, ()):
                self.typed[feature.name] = self._without_nan(column) if "float" in feature.type else column
                return
        if column is None and feature.is_plain and feature.type in _ALREADY_TYPED and not self._find(source):
            self.typed[feature.name] = self._all_missing(ARROW_TYPES[feature.type])
        elif feature.type in FETCHED:
            self._add_fetched(feature)
        elif feature.type == "boxes":
            self._add_boxes(feature)
        elif feature.type == "json":
            self._add_json(feature)
        elif feature.weight_separator is not None:
            self._add_weighted(feature)
        else:
            self.typed[feature.name] = self._filled(self._convert(source, feature), feature)

    def check(self, feature: Feature) -> None:
        if feature.parallel_to is not None:
            other = next(other for other in self.schema.features if other.name == feature.parallel_to)
            mine, theirs = (
                self.typed.get(f.name, self.typed.get(f.fields()[0].key)) for f in (feature, other)
            )
            self._check_lengths(feature.source, mine, theirs, f"feature {other.name!r}")
        if feature.type in ("float32", "boxes") or feature.weight_separator is not None:
            keys = (field.key for field in feature.fields() if field.dtype == "float32")
            for key in [feature.name] if feature.name in self.typed else keys:
                self._note(feature.sources[0], overflows(self.typed[key]))

    def _find(self, source: str) -> str | None:
        if source in self.rows.columns:
            return source
        by_key, by_folded = self._unclaimed
        return by_key.get(name_key(source)) or by_folded.get(source.casefold()) if by_key else None

    @lazy
    def _unclaimed(self) -> tuple[dict[str, str], dict[str, str]]:
        """Those that the schema does not spell exactly: by `name_key`, and the rest by their folded names."""
        names = sorted(self.rows.columns.keys() - self.schema.sources - {*self.schema.drop}, reverse=True)
        known = (*self.schema.sources, *self.schema.drop) if names else ()
        claimed = {path for name in known for path in paths_to(name_key(name))}
        by_folded = {name.casefold(): name for name in names if name_key(name) not in claimed}
        return {name_key(name): name for name in names}, by_folded

    def _column(self, source: str) -> pa.Array:
        name = self._find(source)
        return pa.nulls(len(self.rows)) if name is None else self._without_nan(self.rows.columns[name])

    def _without_nan(self, column: pa.Array) -> pa.Array:
        return column if self.schema.is_literal else without_nan(column)

    def _convert(self, source: str, feature: Feature) -> pa.Array:
        column, style = self._column(source), self.rows.cells.get(self._find(source) or source)
        if feature.shape and style is None:
            column = self._outlined(column, source, len(feature.shape))
        column = self._noted(source, convert_column(column, style, feature, self.notices))
        return self._without_nan(column)  # Text can spell one.

    def _outlined(self, column: pa.Array, source: str, most_depth: int) -> pa.Array:
        """A list of objects none of which has this key still says how many items there are."""
        while source := source.rpartition("/")[0]:
            if (outline := self.rows.columns.get(self._find(source) or source)) is None:
                continue
            kinds, shapes = zip(*arrays.value_types(outline.type), strict=True)
            # Where the column has a feature of its own, its empty lists are values and no outline.
            own = ([*map(str.casefold, f.sources)] == [source.casefold()] for f in self.schema.features)
            if not any(kinds) and 0 < max(map(len, shapes)) <= most_depth and not any(own):
                column = arrays.either(column, arrays.without(outline, present(column)))
        return column

    def _filled(self, column: pa.Array, feature: Feature) -> pa.Array:
        return self._noted(feature.source, fill_gaps(column, feature))

    def _noted(self, source: str, converted: Converted) -> pa.Array:
        self._note(source, converted[1])
        return converted[0]

    def _note(self, source: str, faults: Faults) -> None:
        column = self._find(source) or source if faults else None
        for index, fault in faults.items():
            if index not in self.faults:
                self.faults[index] = replace(fault, column=column)

    def _check_lengths(self, source: str, first: pa.Array, second: pa.Array, other: str) -> None:
        mine, theirs = unnest(first)[0].lengths, unnest(second)[0].lengths
        reason = f"the list must be as long as that of {other}"
        wrong = np.flatnonzero(mine != theirs).tolist()
        self._note(source, {i: Fault(reason, found=f"{mine[i]} against {theirs[i]}") for i in wrong})

    def _add_json(self, feature: Feature) -> None:
        source = feature.source
        if self._find(json_column(source)):
            texts = self._column(json_column(source))
        elif self._find(source) in self.rows.cells:
            cells = self._column(source)
            _, bad = attempted(json.loads, cells.to_pylist(), (ValueError, RecursionError))
            self._note(source, faults_at(cells, bad, "expected JSON", "Declare the column as string."))
            texts = arrays.without(cells, bad)
        elif any(name_key(name).startswith(f"{name_key(source)}/") for name in self.rows.columns):
            raise UsageError(
                f"Feature {feature.name!r}: objects that come from code cannot be kept as json. "
                "Give their text, from json.dumps, and declare the feature as string."
            )
        else:
            texts = json_texts(plain_values(self._column(source)))
        texts = self._outlined(texts, source, MAX_NESTING)
        texts = self._noted(source, _texts_at_depth(texts, len(feature.shape)))
        converted = convert_column(texts, None, replace(feature, type="string"), self.notices)
        self.typed[feature.name] = self._filled(self._noted(source, converted), feature)

    def _add_weighted(self, feature: Feature) -> None:
        source = feature.source
        keys = replace(feature, weight_separator=None, default=None)
        weights = Feature(f"{feature.name}/value", "float32", feature.shape)
        if (name := self._find(source)) is not None and kind_of(self._column(source).type) == "string":
            column, style = self.rows.columns[name], self.rows.cells.get(name)
            pairs, style, _ = split_lists(column, feature, style, self.notices)
            key, value, faults = split_weights(pairs, str(feature.weight_separator))
            self._note(source, faults)
            style = replace(style, markers=False)
            key = self._noted(source, convert_column(key, style, keys, self.notices))
            value = self._noted(source, convert_column(value, style, weights, self.notices))
        else:
            key, value = self._convert(f"{source}/key", keys), self._convert(f"{source}/value", weights)
        self._check_lengths(source, value, key, "its keys")
        self.typed[f"{feature.name}/key"] = self._filled(key, keys)
        self.typed[weights.name] = value

    def _add_fetched(self, feature: Feature) -> None:
        """Paths and contents as two columns, which is how Hugging Face's structs hold them."""
        source = feature.source
        paths = replace(feature, type="string")
        contents = replace(feature, type="bytes", default=None)
        if self._find(f"{source}/bytes") or self._find(f"{source}/path"):
            path, content = self._convert(f"{source}/path", paths), self._convert(f"{source}/bytes", contents)
        elif any(kind == "bytes" for kind, _ in arrays.value_types(self._column(source).type)):
            content = self._convert(source, contents)
            path = pa.nulls(len(content), arrays.typed_as("string", len(feature.shape)))
        else:
            path = self._convert(source, paths)
            content = pa.nulls(len(path), arrays.typed_as("bytes", len(feature.shape)))
        path, gaps = fill_gaps(path, paths)
        given = present(content)
        self._note(source, {index: fault for index, fault in gaps.items() if not given[index]})
        self.typed |= {f"{feature.name}/path": path, f"{feature.name}/bytes": content}
        if feature.source_id is not None:
            name = f"{feature.name}/source_id"
            self.typed[name] = self._convert(feature.source_id, Feature(name, "string"))

    def _add_boxes(self, feature: Feature) -> None:
        numbers = Feature(feature.name, "float64", (VARIABLE,), separator=feature.separator)
        if feature.columns:
            columns = [self._convert(source, numbers) for source in feature.columns]
            for source, column in zip(feature.columns[1:], columns[1:], strict=True):
                self._check_lengths(source, column, columns[0], f"column {feature.columns[0]!r}")
        else:
            columns = [self._convert(feature.source, replace(numbers, shape=(VARIABLE, 4)))]
        self._filled(columns[0], replace(feature, column=feature.sources[0]))
        if self.faults:  # Lists of the wrong length must not shift the numbers of other rows.
            bad = np.isin(np.arange(len(self.rows)), list(self.faults))
            columns = [arrays.without(column, bad) for column in columns]
        lists, items = unnest(columns[0])
        if feature.columns:
            given = np.stack([values_of(unnest(column)[1]) for column in columns], axis=1)
        else:
            given = values_of(unnest(items)[1]).reshape(-1, 4)
        corners, faults = corners_of(given, feature)
        self._note(feature.sources[0], {lists.owner_of(box): fault for box, fault in faults.items()})
        for field, side in zip(feature.fields(), corners.T, strict=True):
            self.typed[field.key] = lists.holding(pa.array(side))


def with_whole(declared: Schema | None, names: Iterable[str]) -> Schema | None:
    """With the columns that steps need whole, unless it takes them apart itself."""
    schema = declared or Schema((), infer_others=True)
    opened = {source.partition("/")[0] for source in (*schema.sources, *schema.drop) if "/" in source}
    opened -= {feature.source for feature in schema.features if feature.type == "json"}
    names = tuple(name for name in names if name not in opened)
    return replace(schema, whole=names) if names else declared


def _texts_at_depth(texts: pa.Array, depth: int) -> Converted:
    """JSON texts, perhaps in lists, joined or taken apart so that they lie `depth` lists deep."""
    if not depth and not texts.type.num_fields and not pa.types.is_null(texts.type):
        return arrays.decoded(texts), {}
    shaped, bad = attempted(lambda value: _at_depth(value, depth), texts.to_pylist(), TypeError)
    faults = faults_at(texts, bad, "expected a list, not a single value", "Leave out the feature's `shape`.")
    return pa.array(shaped, arrays.typed_as("json", depth)), faults


def _at_depth(value: Any, depth: int) -> Any:
    if isinstance(value, list):
        items = [_at_depth(item, max(depth - 1, 0)) for item in value]
        return items if depth else f"[{','.join(items)}]"
    if not depth:
        return "null" if value is None else value
    if (parsed := None if value is None else json.loads(value)) is None:
        return None
    if not isinstance(parsed, list):
        raise TypeError("not a list")
    return _at_depth(list(map(json_text, parsed)), depth)


def corners_of(given: Boxes, feature: Feature) -> tuple[Boxes, Faults]:
    """Each box as xmin, ymin, xmax, ymax, and the boxes at fault."""
    first, second = given[:, :2], given[:, 2:]
    with np.errstate(invalid="ignore", over="ignore"):
        if feature.format == "xywh":
            corners = np.hstack([first, first + second])
        elif feature.format == "cxcywh":
            corners = np.hstack([first - second / 2, first + second / 2])
        else:
            corners = given[:, [1, 0, 3, 2]] if feature.format == "yxyx" else given
    faults: Faults = {}
    if feature.pixels is None:
        fix = "If the boxes are in pixels, add `pixels: normalize` or `pixels: keep` to the feature."
        corners, faults = within_image(corners, given, "a normalised box must lie between 0 and 1", fix)
    is_sound = np.isfinite(corners).all(axis=1) & (corners[:, :2] <= corners[:, 2:]).all(axis=1)
    for box in np.flatnonzero(~is_sound).tolist():
        reason = "a box needs finite corners, with no minimum above its maximum"
        faults.setdefault(box, Fault(reason, None, str(given[box].tolist()), "Check the feature's `format`."))
    return corners, faults


def on_stored_pixels(upright: Boxes, orientations: Integers, sizes: Boxes) -> Boxes:
    """Corners moved back through each box's Exif orientation. `sizes` are the stored widths and heights."""
    corners = np.where((orientations >= 5)[:, None], upright[:, [1, 0, 3, 2]], upright)
    is_mirrored = np.stack([np.isin(orientations, each) for each in ((2, 3, 7, 8), (3, 4, 6, 7)) * 2], axis=1)
    return np.where(is_mirrored, sizes - corners[:, [2, 3, 0, 1]], corners)


def within_image(corners: Boxes, given: Boxes, reason: str, fix: str) -> tuple[Boxes, Faults]:
    """Normalised corners with rounding errors at the edges removed, and the boxes that lie beyond them."""
    outside = np.flatnonzero(((corners < -_ROUNDING) | (corners > 1 + _ROUNDING)).any(axis=1)).tolist()
    return corners.clip(0, 1), {box: Fault(reason, None, str(given[box].tolist()), fix) for box in outside}
