"""Copying the rows that a user's map or generator gives, since it may reuse a list, a dict or an array."""

import datetime
from collections.abc import Iterable, Mapping
from operator import length_hint
from typing import Any

import numpy as np

from shardwright import _kernel
from shardwright.base import MAX_NESTING

_NUMBERS = (bool, int, float, np.int64, np.float64, np.float32)
_UNCHANGING = frozenset([type(None), str, bytes, datetime.datetime, datetime.date, *_NUMBERS])
_VALUE_BYTES = 32  # About what a small Python object takes.


class Copier:
    def __init__(self) -> None:
        self.bytes = 0  # Roughly, of all that was copied.

    def rows_of(self, result: Any) -> list[Any]:
        if result is None:
            return []
        if (size := _kernel.plain_size(result)) >= 0:
            self.bytes += size + _VALUE_BYTES * (len(result) + 2)
            return [result.copy()]
        if isinstance(result, (dict, Mapping, str, bytes)) or not isinstance(result, Iterable):
            return [self.copy(result)]
        return [self.copy(row) for row in result if row is not None]

    def copy(self, value: Any, depth: int = 0) -> Any:
        if type(value) in _UNCHANGING:
            self.bytes += length_hint(value)
            return value
        if depth > MAX_NESTING + 1:  # Its row will be rejected.
            return value
        if isinstance(value, list | tuple):
            return list(value) if self._are_flat(value) else [self.copy(item, depth + 1) for item in value]
        if isinstance(value, np.ndarray):
            self.bytes += value.nbytes
            copy = value.copy()
            for place in np.ndindex(value.shape) if value.dtype == object else ():
                copy[place] = self.copy(value[place], depth + 1)
            return copy
        if isinstance(value, dict | Mapping):
            if self._are_flat(value.values()):
                return dict(value)
            return {key: self.copy(member, depth + 1) for key, member in value.items()}
        return self.copy(bytes(value), depth) if isinstance(value, bytearray | memoryview) else value

    def _are_flat(self, values: Any) -> bool:
        self.bytes += _VALUE_BYTES * (len(values) + 2)
        kinds = set(map(type, values))
        if not kinds <= _UNCHANGING:
            return False
        if str in kinds or bytes in kinds:
            self.bytes += sum(map(length_hint, values))
        return True
