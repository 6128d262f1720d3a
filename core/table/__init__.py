"""Rows in memory, with where they came from, and the Arrow helpers that work on them.

Here is what needs no Arrow: flat columns' shapes, and their names, in which `/` joins nested keys.
"""

from collections.abc import Iterable, Iterator
from itertools import accumulate

VARIABLE = -1  # In a shape, a list of any length.


def paths_to(name: str) -> Iterator[str]:
    """The names of the objects around it, from the outermost, and then its own."""
    return accumulate(name.split("/"), "{}/{}".format)


def by_object(names: Iterable[str]) -> list[str]:
    """In order of first appearance, with each object's keys together, wherever batches happened to end."""
    firsts: dict[str, int] = {}
    places = {
        name: [firsts.setdefault(path, len(firsts)) for path in paths_to(name)]
        for name in dict.fromkeys(names)
    }
    return sorted(places, key=places.__getitem__)


def name_key(name: str) -> str:
    """Names with one key are surely one column: only their top level may differ, and in letter case alone."""
    top, slash, rest = name.partition("/")
    return top.casefold() + slash + rest


def json_column(name: str) -> str:
    """The column in which a source gives the JSON text of the value with this name."""
    return f"{name}/<json>"
