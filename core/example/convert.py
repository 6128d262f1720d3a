"""One `tf.train.Example` from a dict or by hand, on protobuf. The kernel gives the same bytes in bulk."""

import io
import itertools
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from shardwright import keys
from shardwright.base import MAX_NESTING
from shardwright.errors import DataError, Notices, UsageError, excerpt
from shardwright.example.images import ImageInfo, inspect_image, pillow, source_id_of
from shardwright.example.proto import Example, serialize_features
from shardwright.schema.conform.rows import conform, corners_of, nesting_of
from shardwright.schema.conform.stored import stored_columns
from shardwright.schema.files import load_schema
from shardwright.schema.infer.profile import profile_rows
from shardwright.schema.infer.resolve import resolve_schema
from shardwright.schema.model import Feature, Schema
from shardwright.table.nested.flatten import rows_from_dicts, sort_of

Image = bytes | npt.NDArray[Any]  # An encoded file, or pixels as (height, width[, channels]).
Numbers = npt.ArrayLike
Entry = tuple[str, str | None, Sequence[Any]]  # A key, the kind of its list, and its values.

_CHANNELS = {"PNG": (1, 2, 3, 4), "JPEG": (1, 3), "BMP": (1, 3, 4)}
_NUMBERS = {"bool", "int64", "float64"}
_TEXT = {"string", "bytes"}
_PLAIN_FLOATS = (2.0**-126, 2.0**24)  # Between these, rounding to float32 does no harm.


def dict_to_example(
    row: Mapping[str, Any], schema: str | os.PathLike[str] | Mapping[str, Any] | Schema | None = None
) -> Any:
    """Convert one row to an Example message.

    With a schema, the record is the one that a job would write for this row. Without one, each value
    gives its own kind, and `None` and `[]` give a feature with no kind, as in TFX. A value that cannot
    be converted raises `DataError`; what a job would report as a notice is a warning.
    """
    if not isinstance(row, Mapping):
        raise DataError(f"Expected a dict of named values, found a value of type {type(row).__name__}.")
    example = Example()
    example.features.SetInParent()
    entries = _entries_of(None, row, 0) if schema is None else _by_schema(row, load_schema(schema))
    for key, kind, values in entries:
        if key in example.features.feature:
            raise DataError(f"Two values have the key {key!r} once keys are joined with '/'. Rename one.")
        try:
            feature = example.features.feature[key]
            if kind == "bytes":
                values = [value.encode() if isinstance(value, str) else bytes(value) for value in values]
        except ValueError:
            raise DataError(f"Key {key!r}: the text is not valid Unicode.") from None
        if kind is not None:
            getattr(feature, f"{kind}_list").value.extend(values)
            getattr(feature, f"{kind}_list").SetInParent()  # An empty list has a kind too.
    return example


def _by_schema(row: Mapping[str, Any], declared: Schema) -> Iterator[Entry]:
    rows, schema, notices = rows_from_dicts([row], nesting=nesting_of(declared)), declared, Notices()
    if not (rows.rejected or declared.is_complete):
        schema = resolve_schema(declared, profile_rows(rows), Notices())
        # One row must not decide on float64, or the records of a file would differ in their types.
        wide = {f.name for f in declared.features if f.type == "float64"}
        for name in (f.name for f in schema.features if f.type == "float64" and f.name not in wide):
            raise DataError(
                f"Key {name!r}: float32 would change the value by a unit or more, or make it 0 or "
                "infinity. Declare it as float64 in a schema, or round it yourself with numpy.float32."
            )
    rows = rows if rows.rejected else conform(rows, schema, notices)
    if rows.rejected:
        raise DataError(str(rows.rejected[0]).removeprefix("input, row 1").lstrip(",: "))
    columns = stored_columns(rows.columns, schema, notices)
    for line in notices.lines():
        warnings.warn(line, stacklevel=3)
    for field in schema.fields():
        if (value := columns[field.key][0].as_py()) is not None:
            yield field.key, field.kind, value if isinstance(value, list) else [value]


def _entries_of(key: str | None, value: Any, depth: int) -> Iterator[Entry]:
    if depth > MAX_NESTING:
        raise DataError(f"Key {key!r} is nested more than {MAX_NESTING} deep, which is the limit.")
    if isinstance(value, Mapping) and (value or key is None):
        for name, member in value.items():
            if not isinstance(name, str):
                raise DataError(f"A key must be text, found {excerpt(name)}.")
            yield from _entries_of(name if key is None else f"{key}/{name}", member, depth + 1)
        return
    assert key is not None
    values = _as_list(value)
    sorts = {sort_of(type(item)) for item in values}
    if not values:
        yield key, None, ()
    elif sorts <= _TEXT:
        yield key, "bytes", values
    elif sorts <= _NUMBERS and "float64" not in sorts:
        yield key, "int64", [_int64(key, item) for item in values]
    elif sorts <= _NUMBERS and all(_is_plain_float(item) for item in values):
        yield key, "float", [float(item) for item in values]
    else:
        _check_one_kind(key, value, {}, depth)
        yield from _by_schema({key: value}, Schema((), infer_others=True))


def _as_list(value: Any) -> Sequence[Any]:
    """A list as it is, and a single value as a list of one."""
    if isinstance(value, np.ndarray):
        is_numbers = value.ndim == 1 and value.dtype.kind in "biuf"
        return value.tolist() if is_numbers else list(np.atleast_1d(value))
    if value is None or (isinstance(value, Mapping) and not value):
        return []
    return value if isinstance(value, list | tuple) else [value]


def _is_plain_float(number: Any) -> bool:
    size = abs(number if isinstance(number, int) else float(number))
    return size == 0 or _PLAIN_FLOATS[0] <= size <= _PLAIN_FLOATS[1]


def _int64(key: str, number: Any) -> int:
    if not -(2**63) <= int(number) < 2**63:
        found = excerpt(int(number)) if int(number).bit_length() < 4096 else "a longer one"
        raise DataError(f"Key {key!r}: the integer does not fit int64, found {found}. Pass it as text.")
    return int(number)


def _check_one_kind(key: str, value: Any, seen: dict[str, tuple[str | None, type]], depth: int) -> None:
    """A job turns a column of mixed types into text and says so. In a single value, a mix is a mistake."""
    sort = sort_of(type(value))
    if value is None or sort is None or depth > MAX_NESTING:
        return
    if sort == "mapping":
        for name, member in value.items():
            _check_one_kind(f"{key}/{name}", member, seen, depth + 1)
    elif sort == "list":
        for item in _as_list(value):
            _check_one_kind(key, item, seen, depth + 1)
    else:
        if sort == "int64":
            _int64(key, value)
        kind = "number" if sort in (*_NUMBERS, "decimal") else "text" if sort in _TEXT else sort
        first_kind, first_type = seen.setdefault(key, (kind, type(value)))
        if kind != first_kind:
            raise DataError(
                f"Key {key!r}: a list holds values of one kind, found {first_type.__name__} "
                f"and {type(value).__name__}."
            )


class ExampleBuilder:
    """Each `add_` method returns the builder, and replaces its keys. One that fails changes nothing."""

    def __init__(self) -> None:
        self._features: dict[str, Any] = {}

    def build(self) -> Any:
        """A copy of the Example so far."""
        return Example.FromString(self.serialize())

    def serialize(self) -> bytes:
        """The Example's bytes, with its keys in sorted order."""
        return serialize_features(self._features)

    def add_row(self, row: Mapping[str, Any], *, prefix: str | None = None) -> Self:
        """Add values as `dict_to_example` converts them."""
        self._features.update(dict_to_example({prefix: row} if prefix and row else row).features.feature)
        return self

    def add_bytes(
        self, key: str, values: str | bytes | Sequence[str | bytes], *, prefix: str | None = None
    ) -> Self:
        """Add one value or a list. Text becomes UTF-8."""
        return self._set(bytes={_prefixed(key, prefix): values})

    def add_ints(self, key: str, values: Numbers, *, prefix: str | None = None) -> Self:
        """Add one integer or a list."""
        return self._set(int64={_prefixed(key, prefix): values})

    def add_floats(self, key: str, values: Numbers, *, prefix: str | None = None) -> Self:
        """Add one number or a list, as float32."""
        return self._set(float={_prefixed(key, prefix): values})

    def add_image(
        self,
        image: Image,
        *,
        format: str = "PNG",
        source_id: str | int | None = None,
        label: Numbers | None = None,
        prefix: str | None = None,
    ) -> Self:
        """Add an encoded image unchanged, or pixels encoded in `format`: PNG, JPEG, BMP or RAW."""
        key = keys.EncodedImageFeatureKey(prefix)
        data, info = _encoded(image, format)
        source_id = source_id_of(data) if source_id is None else str(source_id)
        texts = {key.encoded: data, key.format: info.format, key.source_id: source_id}
        sizes = {key.height: info.height, key.width: info.width, key.num_channels: info.channels}
        return self._set(bytes=texts, int64={**sizes, key.label: label})

    def add_boxes(
        self,
        *,
        xmin: Numbers,
        ymin: Numbers,
        xmax: Numbers,
        ymax: Numbers,
        labels: Numbers,
        confidences: Numbers | None = None,
        normalized: bool = True,
        prefix: str | None = None,
    ) -> Self:
        """Add boxes as parallel lists. Corners lie from 0 to 1, or are in pixels if not `normalized`."""
        key = keys.BoxFeatureKey(prefix) if normalized else keys.BoxPixelFeatureKey(prefix)
        sides = {key.xmin: xmin, key.ymin: ymin, key.xmax: xmax, key.ymax: ymax}
        others = {key.label: labels, key.confidence: confidences}
        self._check_lengths(sides | others, keys.EncodedInstanceMaskFeatureKey(prefix).mask)
        lists = [_feature(name, "float", side).float_list.value for name, side in sides.items()]
        given = np.array(lists, np.float64).T
        corners, faults = corners_of(given, Feature("", "boxes", pixels=None if normalized else "keep"))
        for box, fault in sorted(faults.items()):
            fix = " If the corners are in pixels, pass normalized=False." if given[box].max() > 1 else ""
            raise DataError(f"Box {box}: {fault.reason}, found {fault.found}.{fix if normalized else ''}")
        sides = dict(zip(sides, corners.T, strict=True))
        return self._set(float={**sides, key.confidence: confidences}, int64={key.label: labels})

    def add_instance_masks(
        self,
        masks: Sequence[Image] | npt.NDArray[Any],
        *,
        areas: Numbers | None = None,
        prefix: str | None = None,
    ) -> Self:
        """Add a PNG mask for each object. An area is by default the count of pixels that are not zero."""
        key = keys.EncodedInstanceMaskFeatureKey(prefix)
        encoded = [_encoded(mask, "PNG") for mask in masks]
        if other := next((info.format for _, info in encoded if info.format != "PNG"), None):
            raise DataError(f"An instance mask must be PNG, found {other}.")
        self._check_sizes([info for _, info in encoded], prefix)
        files = [data for data, _ in encoded]
        if areas is None:
            pixels = (np.atleast_3d(pillow().open(io.BytesIO(data))) for data in files)
            areas = np.array([mask.any(axis=2).sum() for mask in pixels], np.float32)
        self._check_lengths({key.mask: files, key.area: areas}, keys.BoxFeatureKey(prefix).label)
        return self._set(bytes={key.mask: files}, float={key.area: areas})

    def add_semantic_mask(
        self, mask: Image, *, visualization: Image | None = None, prefix: str | None = None
    ) -> Self:
        """Add the class of each pixel. Arrays are encoded as PNG."""
        key = keys.EncodedSemanticMaskFeatureKey(prefix)
        shown = (key.visualization_mask, key.visualization_mask_format)
        return self._set_masks({(key.mask, key.mask_format): mask, shown: visualization}, prefix)

    def add_panoptic_masks(self, category: Image, instance: Image, *, prefix: str | None = None) -> Self:
        """Add the class and the instance of each pixel. Arrays are encoded as PNG."""
        key = keys.EncodedPanopticMaskFeatureKey(prefix)
        categories = (key.category_mask, key.category_mask_format)
        instances = (key.instance_mask, key.instance_mask_format)
        return self._set_masks({categories: category, instances: instance}, prefix)

    def _set_masks(self, masks: Mapping[tuple[str, str], Image | None], prefix: str | None) -> Self:
        encoded = {names: _encoded(mask, "PNG") for names, mask in masks.items() if mask is not None}
        self._check_sizes([info for _, info in encoded.values()], prefix)
        values: dict[str, Any] = dict.fromkeys(itertools.chain(*masks))
        for (data_key, format_key), (data, info) in encoded.items():
            values |= {data_key: data, format_key: info.format}
        return self._set(bytes=values)

    def _set(self, **by_kind: Mapping[str, Any]) -> Self:
        """For each kind of list, its keys and their values. None is missing, and so removes its key."""
        given = {key: (kind, values) for kind, held in by_kind.items() for key, values in held.items()}
        added = {key: _feature(key, kind, each) for key, (kind, each) in given.items() if each is not None}
        self._features = {key: held for key, held in self._features.items() if key not in given} | added
        return self

    def _held(self, key: str) -> Sequence[Any] | None:
        kind = self._features[key].WhichOneof("kind") if key in self._features else None
        return None if kind is None else list(getattr(self._features[key], kind).value)

    def _check_lengths(self, lists: Mapping[str, Any], earlier: str) -> None:
        every = {**lists, earlier: self._held(earlier)}
        lengths = {key: len(_as_list(values)) for key, values in every.items() if values is not None}
        if len(set(lengths.values())) > 1:
            found = ", ".join(f"{key} has {length}" for key, length in lengths.items())
            raise DataError(f"Parallel lists must have one length, but {found}.")

    def _check_sizes(self, masks: Sequence[ImageInfo], prefix: str | None) -> None:
        key = keys.EncodedImageFeatureKey(prefix)
        sizes = {(mask.height, mask.width) for mask in masks}
        if (height := self._held(key.height)) and (width := self._held(key.width)):
            sizes.add((height[0], width[0]))
        if len(sizes) > 1:
            found = " and ".join(f"{height} by {width}" for height, width in sorted(sizes))
            raise DataError(f"An image and its masks must have one size, found {found}.")


def _prefixed(key: str, prefix: str | None) -> str:
    return f"{prefix}/{key}" if prefix else key


def _feature(key: str, kind: str, values: Any) -> Any:
    """The values as `dict_to_example` converts them, which must be to this kind of list."""
    items = _as_list(values)
    if kind == "float":
        items = [float(item) if isinstance(item, int | np.integer) else item for item in items]
    features = dict_to_example({key: items}).features.feature
    if key not in features or features[key].WhichOneof("kind") not in (None, f"{kind}_list"):
        raise DataError(f"Key {key!r}: expected {kind} values, found {type(items[-1]).__name__}.")
    getattr(features[key], f"{kind}_list").SetInParent()  # An empty list has a kind too.
    return features[key]


def _encoded(image: Image, format: str) -> tuple[bytes, ImageInfo]:
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image), inspect_image(bytes(image))
    pixels = np.asarray(image)
    if pixels.ndim not in (2, 3) or not pixels.size or pixels.dtype.kind not in "biuf":
        found = f"an array of shape {pixels.shape}" if pixels.ndim else f"a {type(image).__name__}"
        raise DataError(f"Expected an image's bytes, or pixels as (height, width, channels), found {found}.")
    pixels = np.atleast_3d(pixels)
    format = format.upper().replace("JPG", "JPEG")
    info = ImageInfo(format, *pixels.shape)
    if format == "RAW":
        return pixels.tobytes(), info
    if format not in _CHANNELS:
        raise UsageError(f"Unknown image format {format!r}. Use PNG, JPEG, BMP or RAW.")
    if info.channels not in _CHANNELS[format]:
        raise DataError(f"A {format} image cannot have {info.channels} channels, found shape {pixels.shape}.")
    most = 65535 if format == "PNG" and info.channels == 1 else 255
    if pixels.dtype.kind == "f" or pixels.min() < 0 or pixels.max() > most:
        found = f"{pixels.dtype} from {pixels.min()} to {pixels.max()}"
        raise DataError(
            f"The pixels of this {format} image must be integers from 0 to {most}, found {found}."
        )
    is_deep = most > 255 and (pixels.dtype == np.uint16 or pixels.max() > 255)
    pixels = pixels.astype(np.uint16 if is_deep else np.uint8)
    stream = io.BytesIO()
    pillow().fromarray(pixels[:, :, 0] if info.channels == 1 else pixels).save(stream, format, quality=95)
    return stream.getvalue(), info
