"""What Shardwright tells its user: errors, notices, and the pieces that they are worded with.

Each error says where, what was found and what to try.
"""

import difflib
import functools
import importlib
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any


class ShardwrightError(Exception):
    """The root of every error that Shardwright raises on purpose."""

    exit_status = 1


class UsageError(ShardwrightError, ValueError):
    """An option, schema file or split expression is wrong."""

    exit_status = 2


class NoColumnError(UsageError):
    """A step names a column that is not there."""


class DataError(ShardwrightError, ValueError):
    """The input cannot be converted as it stands."""


class DatasetError(ShardwrightError):
    """A dataset is missing, damaged, in the way, or changed by another run."""


class RacedError(DatasetError):
    """Another day of a dated job changed a pin first. The same run can go by that pin if it starts again."""


class StorageError(ShardwrightError):
    """A disk or an object store failed."""


class InputNotReadyError(ShardwrightError):
    """A dated input is not there yet, so the same job may work later."""

    exit_status = 75


class StoppedError(Exception):
    """Ends a step because the run has failed elsewhere."""


def suggest(name: str, known: Iterable[str], what: str) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    names = list(known)
    if close := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"The {what} are: {first_few(map(repr, names), 20)}."


def first_few(items: Iterable[str], most: int) -> str:
    """As in "a, b and 5 more"."""
    texts = list(items)
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


def excerpt(value: object, limit: int = 80) -> str:
    """A value from the data, short and safe to print."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def import_extra(module: str, user: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(user, extra, error) from None


def missing_extra(user: str, extra: str, error: ImportError) -> UsageError:
    return UsageError(
        f"{user} needs the {extra!r} extra, since {error.name or 'a package'} is not installed. "
        f"In Shardwright's source folder, run: pip install '.[{extra}]'"
    )


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def log_notice(text: str) -> None:
    """For what cannot wait for the summary, or has none to go into."""
    logging.getLogger("shardwright").warning(text)


_log_once = functools.lru_cache(maxsize=1024)(log_notice)


@dataclass
class Notices:
    """Sentences that are gathered from many workers and said once. Keep row values out, so repeats merge."""

    _general: set[str] = field(default_factory=set)
    _about_files: dict[str, tuple[str, int]] = field(default_factory=dict)

    def add(self, text: str) -> None:
        self._general.add(text)

    def add_for_file(self, url: str, text: str) -> None:
        """Note something about one file. Files are counted, so call this once for each."""
        count_files(self._about_files, {text: (url, 1)})

    def withdraw(self, start: str) -> None:
        self._general = {text for text in self._general if not text.startswith(start)}

    def merge(self, other: "Notices") -> None:
        self._general |= other._general
        count_files(self._about_files, other._about_files)

    def lines(self) -> list[str]:
        about_files = [
            f"{url}{f' and {count - 1:,} more' if count > 1 else ''}: {text}"
            for text, (url, count) in self._about_files.items()
        ]
        # A file's name need not be UTF-8.
        return [
            line.encode(errors="backslashreplace").decode()
            for line in sorted(about_files) + sorted(self._general)
        ]

    def log(self) -> None:
        """For a pipeline of one's own, which has no summary. A process logs each line once."""
        for line in self.lines():
            _log_once(line)


def count_files(counts: dict[Any, tuple[str, int]], more: dict[Any, tuple[str, int]]) -> None:
    """Adds to the counts. Each key has the first file for which it holds, and how many there are."""
    for key, (url, count) in more.items():
        first, before = counts.get(key, (url, 0))
        counts[key] = (min(first, url), before + count)
