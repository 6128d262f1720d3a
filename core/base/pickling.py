"""Pickling for the values that pass between workers."""

import functools
import io
import os
import pickle
import random
import weakref
from typing import Any

import cloudpickle
import numpy as np

_REMEMBERED = 16

living: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


class PickledOnce:
    """For a frozen dataclass. Equal values are taken apart once, and come back as one object."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (_pickled(self),)


@functools.lru_cache(maxsize=_REMEMBERED)
def _pickled(value: PickledOnce) -> bytes:
    return pickle.dumps((type(value), vars(value)))


@functools.lru_cache(maxsize=_REMEMBERED)
def _unpickled(data: bytes) -> Any:
    kind, fields = pickle.loads(data)
    return kind(**fields)


def shared_generator(library: str) -> Any:
    """The one behind `random.seed` or `numpy.random.seed`."""
    return vars(random)["_inst"] if library == "random" else vars(np.random.mtrand)["_rand"]


def library_sharing(value: Any) -> str | None:
    """Whose shared generator it is, if it is one."""
    library = {"random": "random", "numpy.random.mtrand": "numpy"}.get(type(value).__module__)
    return library if library and value is shared_generator(library) else None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """Shared generators go by name: a copy, as `from random import choice` makes, would miss the seed."""
        library = library_sharing(value)
        return (shared_generator, (library,)) if library else super().reducer_override(value)


def dumps_by_value(value: Any) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
    return stream.getvalue()


class ByValue:
    """For what holds users' objects. Beam pickles elements plainly, which fails for a script's classes."""

    def __getstate__(self) -> bytes:
        return dumps_by_value(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))


def _find(name: str) -> Any:
    return living[name]


class SharedInProcess:
    """Is pickled as a reference to itself, so that Beam's threads share it while its owner keeps it."""

    def __init__(self, name: str | None = None) -> None:
        self._shared_as = name or os.urandom(8).hex()  # A count would mean another object in another process.
        living[self._shared_as] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (self._shared_as,)
