"""Resolves plain folders or a dated pattern to datasets."""

import datetime
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from shardwright import storage
from shardwright.dataset.folder import Folder, find_folder, load_folder
from shardwright.errors import DatasetError, UsageError, excerpt, first_few
from shardwright.storage.dated import LATEST, Pattern, is_dated, parse_spans, span_label

_FIRST_DAY = -719162  # 0001-01-01
_LONGEST = 100_000


@dataclass(frozen=True)
class Window:
    """What a pattern resolved to. Days are written YYYY-MM-DD, and spans as numbers."""

    pattern: str
    folders: dict[str, str]  # By day, oldest first.
    missing: list[str]

    def __str__(self) -> str:
        days = list(self.folders)
        return f"{days[0]}..{days[-1]}" + f", without {first_few(self.missing, 10)}" * bool(self.missing)


def load_folders(
    locations: Sequence[str | os.PathLike[str]],
    date: str | datetime.date | None,
    span: str | int | None,
    last: int | None,
    allow_missing: bool,
) -> tuple[list[Folder], Window | None]:
    if not locations or not all(isinstance(location, str | os.PathLike) for location in locations):
        given = excerpt(locations)
        raise UsageError(f"Give one or more folders, each as an argument of its own, not {given}.")
    urls = [storage.normalize(location) for location in locations]
    if any(map(is_dated, urls)):
        if len(urls) > 1:
            raise UsageError("A dated pattern is loaded alone, without other folders or patterns.")
        date, span = (None if choice is None else str(choice) for choice in (date, span))
        return _load_window(urls[0], date, span, last, allow_missing)
    if (date, span, last) != (None, None, None) or allow_missing:
        example = "out/{YYYY}-{MM}-{DD}"
        raise UsageError(f"A window needs a dated pattern such as {example!r}, not {urls[0]}.")
    if len(set(urls)) < len(urls):
        twice = max(urls, key=urls.count)
        raise UsageError(f"{twice} is given twice. To read records twice, use a split like train+train.")
    return [load_folder(url) for url in urls], None


def _load_window(
    location: str, date: str | None, span: str | None, last: int | None, allow_missing: bool
) -> tuple[list[Folder], Window]:
    pattern = Pattern(location)
    chosen = _choice(pattern, date, span, last)
    folder_at = cache(find_folder)  # A version that is still being staged is not there yet.
    if chosen == LATEST:
        newest = next((found.span for found in pattern.newest_first() if folder_at(found.location)), None)
        if newest is None:
            raise DatasetError(f"No dataset fits {location}.")
        spans = range(newest, newest + 1)
    else:
        spans = parse_spans(chosen, pattern.by_date)
    if last is not None:
        spans = range(spans.stop - int(last), spans.stop)
        if spans.start < (_FIRST_DAY if pattern.by_date else 0):
            start = "the year 1" if pattern.by_date else "span 0"
            raise UsageError(f"--last {last} reaches back before {start}.")

    versions = defaultdict(list)
    for found in reversed(pattern.find(spans)):
        versions[found.span].append(found.location)
    days = {
        span_label(span, pattern.by_date): next(filter(None, map(folder_at, versions.get(span, ()))), None)
        for span in spans
    }
    present = {day: folder for day, folder in days.items() if folder}
    missing = [day for day in days if day not in present]
    if missing and not (present and allow_missing):
        advice = " To read the rest, pass --allow-missing (allow_missing=True)." if present else ""
        raise DatasetError(f"{location} has no dataset for {first_few(missing, 10)}.{advice}")
    urls = {day: folder.url for day, folder in present.items()}
    return list(present.values()), Window(location, urls, missing)


def _choice(pattern: Pattern, date: str | None, span: str | None, last: int | None) -> str:
    flag, chosen, other = ("--date", date, span) if pattern.by_date else ("--span", span, date)
    if other is not None:
        raise UsageError(f"{pattern.text} is chosen from with {flag}.")
    if chosen is None and last is None:
        raise UsageError(
            f"{pattern.text} is a pattern, so say what to read: {flag} FIRST..LAST, {flag} latest or "
            f"--last N ({flag[2:]}= or last= in Python)."
        )
    if last is not None and last not in range(1, _LONGEST + 1):
        raise UsageError(f"--last must lie between 1 and {_LONGEST:,}, and is {last!r}.")
    if last is not None and ".." in (chosen or ""):
        raise UsageError(f"With --last (last=), {flag} names only the end of the window, not a range.")
    return LATEST if chosen is None else chosen
