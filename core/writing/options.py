"""The options that say how rows are split, shuffled and stored."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardwright.base.options import (
    FLAG,
    SIZE,
    TEXT_OR_MAPPING,
    Kind,
    Options,
    choice,
    integer,
    number_or_nan,
    option,
    pairs_of,
)
from shardwright.errors import UsageError
from shardwright.splits.options import SplitOptions

DEFAULT_SHARD_BYTES = 128_000_000
OTHERS = "*"
_BOUNDS = {"type": ["string", "number", "object"]}


def _shares(value: Any) -> dict[str, float]:
    shares = {
        name: number_or_nan(share[:-1]) / 100 if share.endswith("%") else number_or_nan(share)
        for name, share in pairs_of(value, "price=5%").items()
    }
    if not all(0 <= share <= 1 for share in shares.values()):
        raise ValueError("each share must lie between 0% and 100%")
    return shares


def _bounds(value: Any) -> dict[str, float]:
    """One that names no column holds for all others."""
    if isinstance(value, Mapping):
        return _shares(value)
    return _shares(",".join(each if "=" in each else f"{OTHERS}={each}" for each in str(value).split(",")))


def _budget(value: Any) -> int | str:
    text = str(value)
    if text.endswith("%") and 0 <= number_or_nan(text[:-1]) <= 100:
        return text
    if text.isascii() and text.isdigit():
        return int(text)
    raise ValueError("expected a number of rows, or a share such as 0.1%")


def _name(value: Any) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,99}", str(value), re.ASCII):
        raise ValueError("a dataset's name holds only letters, digits, _, . and -")
    return str(value)


@dataclass(frozen=True, kw_only=True)
class _Bounds(Options):
    group = "Bad rows and bounds"
    affects_content = False

    max_rejects: int | str = option(
        Kind("int or str", "N|P%", _budget, {"type": ["string", "integer"]}),
        0,
        "How many bad rows may be set aside in rejects.jsonl, as a count or a share of the rows read.",
    )
    min_rows: int | None = option(integer(0), None, "Fail, and commit nothing, with fewer rows than this.")
    max_rows: int | None = option(integer(0), None, "Fail, and commit nothing, with more rows than this.")
    max_missing: Mapping[str, float] | None = option(
        Kind("str or dict", "FEATURE=P%,...", _shares, TEXT_OR_MAPPING),
        None,
        "Fail, and commit nothing, where a feature is missing from a greater share of the rows.",
    )
    max_unknown: Mapping[str, float] | None = option(
        Kind("str, float or dict", "[COL=]P%,...", _bounds, _BOUNDS),
        None,
        "Fail, and commit nothing, where a vocabulary lacks a greater share of a column's values. "
        "By default, 30 points over the share in the fit's own data.",
    )
    max_drift: Mapping[str, float] | None = option(
        Kind("str, float or dict", "[COL=]D,...", _bounds, _BOUNDS),
        None,
        "Fail, and commit nothing, where a column's total variation distance from the last good day is "
        "greater. It lies between 0 and 1.",
    )


@dataclass(frozen=True, kw_only=True)
class WriteOptions(_Bounds, SplitOptions):
    group = "Writing"

    name: str = option(
        Kind("str", "NAME", _name, {"type": "string"}),
        "data",
        "The dataset's name, which starts each shard's file name.",
    )
    shuffle: bool = option(FLAG, True, "Shuffle each split, or keep the order of the input.")
    seed: int = option(integer(0, 2**64 - 1), 0, "The seed of the shuffle. It moves no row between splits.")
    shards: int | None = option(integer(1, 10_000_000), None, "The number of shards in each split.")
    shard_size: int | None = option(
        SIZE, None, "The size to aim for in a shard, before compression. By default, 128MB."
    )
    compression: str = option(choice("none", "gzip"), "none", "TFDS cannot read compressed shards.")
    gzip_level: int | None = option(
        integer(1, 9), None, "Compress with zlib at this level: smaller than by default, and slower."
    )
    layout: str = option(
        choice("tfds", "tfx"), "tfds", "With tfx, shards lie in Split-NAME folders. TFDS reads both layouts."
    )
    overwrite: bool = option(FLAG, False, "Replace the dataset in the output folder.", content=False)

    def __post_init__(self) -> None:
        if self.shards and self.shard_size:
            raise UsageError("Give --shards or --shard-size, not both.")
        if self.gzip_level and not self.gzip:
            raise UsageError("--gzip-level needs --compression gzip.")
        super().__post_init__()

    @property
    def gzip(self) -> bool:
        return self.compression == "gzip"

    def expected_shards(self, input_bytes: int) -> int:
        """A guess, for planning the shuffle. Records take about three times the bytes of their CSV."""
        return self.shards or math.ceil(3 * input_bytes / (self.shard_size or DEFAULT_SHARD_BYTES))

    def rejects_allowed(self, rows_read: int) -> float:
        if isinstance(self.max_rejects, int):
            return self.max_rejects
        return round(float(self.max_rejects[:-1]) * rows_read / 100, 6)  # Or 0.57% of 10,000 is under 57.
