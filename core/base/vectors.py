"""The NumPy vectors that every layer passes, and mixing, bucketing and sorting keys."""

from typing import Any

import numpy as np
import numpy.typing as npt

from shardwright import _kernel

Bytes = npt.NDArray[np.uint8]
Integers = npt.NDArray[np.int64]
Keys = npt.NDArray[np.uint64]

KEY_SPACE = 2**64


def splitmix(values: Keys) -> Keys:
    """One step of SplitMix64, which maps 64-bit values one to one."""
    mixed = np.array(values, np.uint64, order="C")
    _kernel.mix_keys(mixed)
    return mixed


def order_of(keys: Keys) -> Integers:
    """A stable argsort. NumPy sorts numbers far faster than indices, so each index is packed in its key."""
    packed, bits = keys - keys.min(initial=KEY_SPACE - 1), len(keys).bit_length()
    lost_bits = max(int(packed.max(initial=0)).bit_length() + bits - 64, 0)
    packed >>= np.uint64(lost_bits)
    packed <<= np.uint64(bits)
    packed |= np.arange(len(keys), dtype=np.uint64)
    packed.sort()
    order: Integers = (packed & np.uint64(2**bits - 1)).view(np.int64)
    packed >>= np.uint64(bits)
    if lost_bits and (packed[1:] == packed[:-1]).any():  # Quick, as they are nearly in order.
        order = order[np.argsort(keys[order], kind="stable")]
    return order


def bucket(crc: Any, buckets: int) -> Any:
    """Of the step `hash` and of readers, and never to change. The multiplication spreads similar strings."""
    return (crc * 0x9E3779B1 & 0xFFFFFFFF) * buckets >> 32


def harmed_by_float32(doubles: npt.NDArray[np.float64]) -> npt.NDArray[np.bool_]:
    """Where it would round away a unit or more, or give 0 or infinity. Other rounding is what floats do."""
    with np.errstate(all="ignore"):
        near = doubles.astype(np.float32)
        harmed: npt.NDArray[np.bool_] = ((np.abs(near) >= 2**24) | (near == 0)) & (near != doubles)
    return harmed
