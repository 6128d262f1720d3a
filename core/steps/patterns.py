"""The names and globs by which steps pick columns."""

import fnmatch
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from glob import has_magic

from shardwright.schema.model import Schema


def picks(pattern: str, name: str) -> bool:
    """The name of a struct picks all of its parts."""
    if name == pattern or name.startswith(f"{pattern}/"):
        return True
    # Each of a wide table's names may come as a pattern, and fnmatch would compile them all.
    return has_magic(pattern) and fnmatch.fnmatchcase(name, pattern)


def picked_names(pattern: str, schema: Schema) -> list[str]:
    """A plain name matches in any letter case, where none matches exactly. A glob keeps its case."""
    names = [feature.name for feature in schema.features]
    found = [pattern] if pattern in names else [name for name in names if picks(pattern, name)]
    if found or is_glob(pattern):
        return found
    alike = [name for name in names if name.casefold() == pattern.casefold()]
    found = alike or [name for name in names if is_picked(name, [pattern])]
    return found if len({name[: len(pattern)] for name in found}) == 1 else []


def spelled_as(name: str, known: Mapping[str, object]) -> str | None:
    """As in SQL, letter case matters only where it tells two columns apart."""
    alike = [name] if name in known else [each for each in known if each.casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else None


def is_picked(name: str, patterns: Iterable[str]) -> bool:
    """In any letter case, as SQL and the split options name columns."""
    return any(picks(pattern.casefold(), name.casefold()) for pattern in patterns)


def is_read(name: str, patterns: Sequence[str]) -> bool:
    """SQL names each key of a weighted feature by itself."""
    return is_picked(name, patterns) or any(is_picked(pattern, [name]) for pattern in patterns)


def is_glob(pattern: str) -> bool:
    return len(_literal_parts(pattern)) > 1


def overlap(first: Iterable[str], second: Iterable[str]) -> str | None:
    """A pattern that may pick a column that both sides pick, a plain name if there is one.

    It is judged from the patterns alone, since the plan is made before the columns are known.
    """
    pairs = (pair for pair in itertools.product(first, second) if _may_overlap(*pair))
    return next((min(pair, key=is_glob) for pair in pairs), None)


def _may_overlap(first: str, second: str) -> bool:
    if first.startswith(f"{second}/") or second.startswith(f"{first}/"):
        return True
    ours, theirs = _literal_parts(first), _literal_parts(second)
    if len(ours) == len(theirs) == 1:
        return ours == theirs
    if len(ours) == 1 or len(theirs) == 1:
        name, glob = (ours[0], second) if len(ours) == 1 else (theirs[0], first)
        # The name may be a struct's, which picks all of its parts.
        return fnmatch.fnmatchcase(name, glob.casefold()) or _may_overlap(f"{name}/*", glob)
    starts = ours[0].startswith(theirs[0]) or theirs[0].startswith(ours[0])
    return starts and (ours[-1].endswith(theirs[-1]) or theirs[-1].endswith(ours[-1]))


def _literal_parts(pattern: str) -> list[str]:
    return re.split(r"[*?]|\[.*\]", pattern.casefold())
