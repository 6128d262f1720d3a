"""Pickling for the values that pass between workers."""

import functools
import io
import os
import pickle
import weakref
from pkgutil import resolve_name
from typing import Any

import cloudpickle

_REMEMBERED = 16
# The generators behind `random.seed` and `numpy.random.seed`, by the module of their class.
_SHARED_GENERATORS = {"random": "random:_inst", "numpy.random.mtrand": "numpy.random.mtrand:_rand"}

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


class ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """Shared generators go by name: a copy, as `from random import choice` makes, would miss the seed."""
        if (name := _SHARED_GENERATORS.get(type(value).__module__)) and value is resolve_name(name):
            return resolve_name, (name,)
        return super().reducer_override(value)


def dumps_by_value(value: Any, pickler: type[ValuePickler] = ValuePickler) -> bytes:
    stream = io.BytesIO()
    pickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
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
