"""Locations with {YYYY}, {MM}, {DD}, {SPAN} or {VERSION} in them. A day's span counts days since 1970."""

import datetime
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile

from shardwright import storage
from shardwright.errors import DataError, UsageError

LATEST = "latest"

_PLACEHOLDER = re.compile(r"\{(YYYY|MM|DD|SPAN|VERSION)(?::([1-9][0-9]?))?\}")
_DATE_WIDTHS = {"YYYY": 4, "MM": 2, "DD": 2}
_EPOCH = datetime.date(1970, 1, 1)
_MOST_SPANS = 100_000
_MOST_FOLDERS_LISTED_APART = 16
_BY_WEIGHT = ("YYYY", "MM", "DD", "SPAN", "VERSION")

_Digits = Mapping[str, str]  # Of some placeholders, by name, as a path spells them.


def is_dated(location: str) -> bool:
    return _PLACEHOLDER.search(location) is not None


def refuse_misspelt(location: str) -> None:
    if found := re.search(r"\{(yyyy|mm|dd|span|version|date)(:\d+)?\}", _PLACEHOLDER.sub("", location), re.I):
        known = "{YYYY}, {MM}, {DD}, {SPAN} and {VERSION}"
        raise UsageError(f"{location}: {found[0]} is no placeholder. They are {known}, in capitals.")


def span_label(span: int, by_date: bool) -> str:
    """A span as users write it."""
    return (_EPOCH + datetime.timedelta(span)).isoformat() if by_date else str(span)


def parse_spans(text: str, by_date: bool) -> range:
    """One day or span, or FIRST..LAST with both ends included."""
    first, dots, last = text.partition("..")
    spans = range(_parse_span(first, by_date), _parse_span(last if dots else first, by_date) + 1)
    if not spans:
        raise UsageError(f"The range {text} ends before it starts.")
    if len(spans) > _MOST_SPANS:
        raise UsageError(f"The range {text} is too long: the most is {_MOST_SPANS:,}.")
    return spans


def _parse_span(text: str, by_date: bool) -> int:
    if not by_date:
        if not re.fullmatch(r"[0-9]{1,18}", text):
            raise UsageError(f"{text!r} is not a span. Give a number, or a range such as 3..9.")
        return int(text)
    try:
        return (datetime.date.fromisoformat(text) - _EPOCH).days
    except ValueError:
        raise UsageError(f"{text!r} is not a day. Give YYYY-MM-DD, or two with .. between them.") from None


@dataclass(frozen=True, order=True)
class Found:
    """What exists for one span and version. `location` is the pattern with its placeholders filled."""

    span: int
    version: int
    location: str


@dataclass(frozen=True)
class Pattern:
    text: str  # Normalised, as by `storage.normalize`.

    def __post_init__(self) -> None:
        if self._names - {"VERSION"} not in ({"SPAN"}, set(_DATE_WIDTHS)):
            raise UsageError(
                f"{self.text}: a dated location holds either {{SPAN}} or all of {{YYYY}}, {{MM}} and {{DD}}, "
                "and may add {VERSION}."
            )
        if beside := re.search(r"[*?\]]\{(SPAN|VERSION)\}|\{(SPAN|VERSION)\}[*?[]", self.text):
            raise UsageError(
                f"{self.text}: in {beside[0]}, the wildcard could match more digits, so that 1 took in 10. "
                "Put a separator such as - between them."
            )

    @property
    def by_date(self) -> bool:
        return "SPAN" not in self._names

    @property
    def has_version(self) -> bool:
        return "VERSION" in self._names

    @property
    def root(self) -> str:
        """The folder above all that the placeholders name."""
        return storage.parent(_PLACEHOLDER.split(self.text)[0])

    @property
    def slug(self) -> str:
        """A file name that tells this pattern from others under the same root."""
        return re.sub(r"[^\w.]+", "-", self.text[len(self.root) :]).strip("-")

    def fill(self, span: int, version: int = 0) -> str:
        return _filled(self.text, {**self._numbers(span), "VERSION": version})

    def find(self, spans: range | None = None) -> list[Found]:
        """All that exists, or all for some spans, by ascending span and version."""
        if spans is None:
            return self._find_all({})
        first, last = self._numbers(spans[0]), self._numbers(spans[-1])
        # A shared year or month narrows the listing. A span cannot, as it may be spelled with leading zeros.
        shared = takewhile(lambda name: first[name] == last[name] and name != "SPAN", first)
        low, high = tuple(first.values()), tuple(last.values())

        def is_wanted(digits: _Digits) -> bool:
            numbers = tuple(int(digits[name]) for name in first if name in digits)
            return low[: len(numbers)] <= numbers <= high[: len(numbers)]

        found = self._walk({name: str(first[name]) for name in shared}, is_wanted, _MOST_FOLDERS_LISTED_APART)
        return sorted(each for each in found if each.span in spans)

    def newest_first(self) -> Iterator[Found]:
        """All that exists. A year's, month's or day's folder is listed only once it is reached."""
        return self._walk({}, lambda _: True, math.inf)

    def _walk(self, known: _Digits, is_wanted: Callable[[_Digits], bool], most: float) -> Iterator[Found]:
        """Newest first. Where more than `most` folders are wanted, one deep listing covers them all."""
        below = self._next_folders(known)
        if below is None or len(below := list(filter(is_wanted, below))) > most:
            yield from reversed(self._find_all(known))
        else:
            for each in reversed(below):
                yield from self._walk(each, is_wanted, most)

    def _find_all(self, known: _Digits) -> list[Found]:
        last = list(_PLACEHOLDER.finditer(self.text))[-1]
        return sorted({self._describe(url, digits) for url, digits in self._listed(known, last)})

    def _next_folders(self, known: _Digits) -> list[_Digits] | None:
        """Oldest first. None unless they sort by time, as years above months do, and have more below."""
        open_names = [name for name in _BY_WEIGHT if name in self._names and name not in known]
        if not (first := next((m for m in _PLACEHOLDER.finditer(self.text) if m[1] not in known), None)):
            return None
        names = {match[1] for match in _PLACEHOLDER.finditer(self._head(first))} - set(known)
        if len(names) == len(open_names) or names != set(open_names[: len(names)]):
            return None
        listed = {tuple(each.items()): each for _, each in self._listed(known, first)}
        return sorted(listed.values(), key=lambda each: [int(each.get(name, 0)) for name in _BY_WEIGHT])

    def _head(self, placeholder: re.Match[str]) -> str:
        """The pattern, to the end of the name that holds the placeholder."""
        return self.text[: placeholder.end()] + self.text[placeholder.end() :].partition("/")[0]

    def _listed(self, known: _Digits, last: re.Match[str]) -> Iterator[tuple[str, _Digits]]:
        """What fits the pattern as far as `last`, each with the digits of its placeholders."""
        head = _filled(self._head(last), known)
        root = storage.glob_root(_PLACEHOLDER.sub("*", head))
        shape = _as_regex(head[len(root) :])
        for url in storage.glob(re.sub(r"(?:\*?\0)+\*?", "*", _PLACEHOLDER.sub("\0", head))):
            if match := shape.fullmatch(url[len(root) :]):
                yield url, {**known, **match.groupdict()}

    @property
    def _names(self) -> set[str]:
        return {match[1] for match in _PLACEHOLDER.finditer(self.text)}

    def _numbers(self, span: int) -> dict[str, int]:
        if not self.by_date:
            return {"SPAN": span}
        day = _EPOCH + datetime.timedelta(span)
        return {"YYYY": day.year, "MM": day.month, "DD": day.day}

    def _describe(self, url: str, digits: _Digits) -> Found:
        numbers = {name: int(text) for name, text in digits.items()}
        try:
            parts = [numbers.get(name, 0) for name in _DATE_WIDTHS]
            span = (datetime.date(*parts) - _EPOCH).days if self.by_date else numbers["SPAN"]
        except ValueError:
            raise DataError(f"{url} fits {self.text}, but names no real day. Move or rename it.") from None
        # The digits stay as they are spelled, so that s-011 is not looked for at s-11.
        return Found(span, numbers.get("VERSION", 0), _filled(self.text, digits))


def _filled(pattern: str, values: Mapping[str, int | str]) -> str:
    def text(match: re.Match[str]) -> str:
        return str(values[match[1]]).zfill(_width(match)) if match[1] in values else match[0]

    return _PLACEHOLDER.sub(text, pattern)


def _width(placeholder: re.Match[str]) -> int:
    return _DATE_WIDTHS.get(placeholder[1]) or int(placeholder[2] or 0)


def _as_regex(pattern: str) -> re.Pattern[str]:
    seen = set()

    def translate(match: re.Match[str]) -> str:
        name, token = match[1], match[0]
        if name is None:
            wildcards = {"**/": "(?:.*/)?", "*": "[^/]*?", "?": "[^/]"}
            return wildcards.get(token) or ("[^/]" if len(token) > 1 else re.escape(token))
        if name in seen:
            return f"(?P={name})"
        seen.add(name)
        return f"(?P<{name}>[0-9]{{{_width(match) or '1,18'}}})"

    return re.compile(re.sub(_PLACEHOLDER.pattern + r"|\*\*/|\[[^]/]+]|.", translate, pattern))
