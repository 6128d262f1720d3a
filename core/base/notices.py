"""Things that a user should know about a run, gathered from many workers and said once."""

import functools
import logging
from dataclasses import dataclass, field
from typing import Any


def log_notice(text: str) -> None:
    """For what cannot wait for the summary, or has none to go into."""
    logging.getLogger("shardwright").warning(text)


_log_once = functools.lru_cache(maxsize=1024)(log_notice)


@dataclass
class Notices:
    """A set of sentences. Keep row values out of them, so that repeats merge."""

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
