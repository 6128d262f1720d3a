"""An Example put together by hand, under Model Garden's keys."""

import io
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from shardwright import keys
from shardwright.errors import DataError, UsageError
from shardwright.example.convert import as_list, dict_to_example
from shardwright.example.images import ImageInfo, inspect_image, pillow, source_id_of
from shardwright.example.proto import Example, serialize_features
from shardwright.schema.conform.boxes import corners_of
from shardwright.schema.model import Feature

# An encoded file, or pixels as (height, width) or (height, width, channels).
Image = bytes | npt.NDArray[Any]
Numbers = npt.ArrayLike

_CHANNELS = {"PNG": (1, 2, 3, 4), "JPEG": (1, 3), "BMP": (1, 3, 4)}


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
        return self._set({_prefixed(key, prefix): ("bytes", values)})

    def add_ints(self, key: str, values: Numbers, *, prefix: str | None = None) -> Self:
        """Add one integer or a list."""
        return self._set({_prefixed(key, prefix): ("int64", values)})

    def add_floats(self, key: str, values: Numbers, *, prefix: str | None = None) -> Self:
        """Add one number or a list, as float32."""
        return self._set({_prefixed(key, prefix): ("float", values)})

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
        return self._set(
            {
                key.encoded: ("bytes", data),
                key.format: ("bytes", info.format),
                key.height: ("int64", info.height),
                key.width: ("int64", info.width),
                key.num_channels: ("int64", info.channels),
                key.source_id: ("bytes", source_id_of(data) if source_id is None else str(source_id)),
                key.label: ("int64", label),
            }
        )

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
        given = np.array(
            [_feature(name, "float", side).float_list.value for name, side in sides.items()], np.float64
        ).T
        corners, faults = corners_of(given, Feature("", "boxes", pixels=None if normalized else "keep"))
        for box, fault in sorted(faults.items()):
            fix = " If the corners are in pixels, pass normalized=False." if given[box].max() > 1 else ""
            raise DataError(f"Box {box}: {fault.reason}, found {fault.found}.{fix if normalized else ''}")
        values = {name: ("float", side) for name, side in zip(sides, corners.T, strict=True)}
        return self._set({**values, key.label: ("int64", labels), key.confidence: ("float", confidences)})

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
        return self._set({key.mask: ("bytes", files), key.area: ("float", areas)})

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
        return self._set_masks(
            {categories: category, (key.instance_mask, key.instance_mask_format): instance}, prefix
        )

    def _set_masks(self, masks: Mapping[tuple[str, str], Image | None], prefix: str | None) -> Self:
        encoded = {names: _encoded(mask, "PNG") for names, mask in masks.items() if mask is not None}
        self._check_sizes([info for _, info in encoded.values()], prefix)
        values: dict[str, tuple[str, Any]] = {name: ("bytes", None) for names in masks for name in names}
        for (data_key, format_key), (data, info) in encoded.items():
            values |= {data_key: ("bytes", data), format_key: ("bytes", info.format)}
        return self._set(values)

    def _set(self, values: Mapping[str, tuple[str, Any]]) -> Self:
        """None is a missing value, and so removes its key."""
        added = {key: _feature(key, kind, each) for key, (kind, each) in values.items() if each is not None}
        self._features = {key: held for key, held in self._features.items() if key not in values} | added
        return self

    def _held(self, key: str) -> Sequence[Any] | None:
        kind = self._features[key].WhichOneof("kind") if key in self._features else None
        return None if kind is None else list(getattr(self._features[key], kind).value)

    def _check_lengths(self, lists: Mapping[str, Any], earlier: str) -> None:
        every = {**lists, earlier: self._held(earlier)}
        lengths = {key: len(as_list(values)) for key, values in every.items() if values is not None}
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
    items = as_list(values)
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
