"""Stored values in the forms that JSON can hold."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from shardwright.schema.model import Field


def plain_rows(rows: Iterable[dict[str, Any]], fields: Sequence[Field]) -> Iterator[dict[str, Any]]:
    """Without absent keys, and with NaN and the infinities as strings. msgspec writes bytes as base64."""
    converters = {"float32": plain_float, "float64": plain_double}
    converted = [(field, converters[field.dtype]) for field in fields if field.dtype in converters]
    for row in rows:
        for field, convert in converted:
            if (value := row[field.key]) is not None:
                row[field.key] = list(map(convert, value)) if field.shape else convert(value)
        yield {key: value for key, value in row.items() if value is not None}


def plain_double(value: float) -> float | str:
    return value if math.isfinite(value) else "NaN" if math.isnan(value) else f"{'-' * (value < 0)}Infinity"


def plain_float(value: float) -> float | str:
    """The shortest decimal that stands for the same float32: 0.1, not 0.10000000149011612."""
    return plain_double(float(str(np.float32(value))))
