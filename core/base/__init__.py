"""The ground that all else stands on: limits, options, pickling and vectors."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

# The stated limits on input, set well above real use. Past one, the refusal is quick.
MAX_RECORD_BYTES = 64 << 20  # Of one row of a text file, with its line break.
MAX_COLUMNS = 100_000
MAX_NESTING = 32

T = TypeVar("T")


class lazy(Generic[T]):
    """As cached_property, whose one lock for all instances in Python 3.11 a fork may inherit locked."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = self._compute(instance)
        setattr(instance, self._compute.__name__, value)  # Not through vars(), which slows all later lookups.
        return value
