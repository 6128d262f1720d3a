"""Bounding boxes: from the usual ways of writing them to checked corners."""

import numpy as np
import numpy.typing as npt

from shardwright.base.vectors import Integers
from shardwright.schema.model import Feature
from shardwright.table.rows import Fault, Faults

Boxes = npt.NDArray[np.float64]  # A row of four numbers for each box.

# A corner worked out from a rounded width may pass the edge by a rounding error.
_ROUNDING = 1e-5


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
