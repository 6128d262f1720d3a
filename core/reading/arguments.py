"""Checks of the arguments that several readers take."""

import importlib
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, TypedDict

from shardwright.errors import UsageError, suggest

Side = Literal["left", "right"]
Filler = float | str | bytes
Fillers = Filler | Mapping[str, Filler] | None
Columns = Sequence[str] | None
Sizes = int | Mapping[str, int]


class Shaping(TypedDict, total=False):
    """How values become tensors. `Dataset` describes each option."""

    hash_buckets: Sizes | None
    pad: Sizes
    truncate: Side | None
    pad_side: Side
    pad_value: Fillers


def require(least: int, **values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, numbers.Integral) or int(value) < least:
            raise UsageError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def choose_keys(columns: Columns, known: Collection[str]) -> list[str]:
    keys = dict.fromkeys(known)
    if isinstance(columns, str) or (columns is not None and not len(columns)):
        raise UsageError(f"columns is a list of one or more keys, not {columns!r}.")
    for key in () if columns is None else columns:
        if key not in keys:
            raise UsageError(f"There is no column {key!r}. {suggest(str(key), keys, 'columns')}")
    return list(keys if columns is None else dict.fromkeys(columns))


def import_optional(module: str, refusal: str) -> Any:
    """`refusal` says what to do without it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"{refusal} ({error})") from error
