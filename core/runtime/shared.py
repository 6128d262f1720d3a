"""Objects that the threads of a local run share, although Beam pickles all that it hands them."""

import os
import weakref
from typing import Any

living: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def _find(name: str) -> Any:
    return living[name]


class SharedInProcess:
    """Is pickled as a reference to itself, which holds while its owner keeps it."""

    def __init__(self, name: str | None = None) -> None:
        self._shared_as = name or os.urandom(8).hex()  # A count would mean another object in another process.
        living[self._shared_as] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (self._shared_as,)
