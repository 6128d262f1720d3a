"""Locations with {YYYY}, {MM}, {DD}, {SPAN} or {VERSION} in them. A day's span counts days since 1970."""

import datetime
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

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


class Found(NamedTuple):
    """What exists for one span and version. `location` is the pattern with its placeholders filled."""

    span: int
    version: int
    location: str


@dataclass(frozen=True)
class Pattern:
    text: str  # Normalised, as by `storage.normalize`.

    def __post_init__(self) -> None:
        if set(_names_in(self.text)) - {"VERSION"} not in ({"SPAN"}, set(_DATE_WIDTHS)):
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
        return "SPAN" not in _names_in(self.text)

    @property
    def has_version(self) -> bool:
        return "VERSION" in _names_in(self.text)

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
        found = self._walk({name: str(first[name]) for name in shared}, spans)
        return sorted(each for each in found if each.span in spans)

    def newest_first(self) -> Iterator[Found]:
        """All that exists. A year's, month's or day's folder is listed only once it is reached."""
        return self._walk({}, None)

    def _walk(self, known: _Digits, spans: range | None) -> Iterator[Found]:
        """Newest first. Where many folders may hold the spans, one deep listing covers them all."""
        below = self._next_folders(known)
        if below and spans:
            low, high = (list(self._numbers(span).values()) for span in (spans[0], spans[-1]))
            below = [each for each in below if low[: len(each)] <= _weights(each) <= high[: len(each)]]
        if below is None or (spans and len(below) > _MOST_FOLDERS_LISTED_APART):
            yield from reversed(self._find_all(known))
        else:
            for each in reversed(below):
                yield from self._walk(each, spans)

    def _find_all(self, known: _Digits) -> list[Found]:
        found = set()
        for url, digits in self._listed(self._heads()[-1], known):
            try:
                day = datetime.date(*_weights(digits)[:3]) if self.by_date else None
            except ValueError:
                problem = f"{url} fits {self.text}, but names no real day"
                raise DataError(f"{problem}. Move or rename it.") from None
            span = (day - _EPOCH).days if day else int(digits["SPAN"])
            # The digits stay as they are spelled, so that s-011 is not looked for at s-11.
            found.add(Found(span, int(digits.get("VERSION", 0)), _filled(self.text, digits)))
        return sorted(found)

    def _next_folders(self, known: _Digits) -> list[_Digits] | None:
        """Oldest first. None unless they sort by time, as years above months do, and have more below."""
        head = next((head for head in self._heads() if is_dated(_filled(head, known))), self.text)
        names, all_names = {*known, *_names_in(head)}, _names_in(self.text)
        if len(names) == len(all_names) or names != set(all_names[: len(names)]):
            return None
        listed = {tuple(each.items()): each for _, each in self._listed(head, known)}
        return sorted(listed.values(), key=_weights)

    def _heads(self) -> list[str]:
        """The pattern up to the end of each name that holds a placeholder."""
        return [self.text[: name.end()] for name in re.finditer("[^/]+", self.text) if is_dated(name[0])]

    def _listed(self, head: str, known: _Digits) -> Iterator[tuple[str, _Digits]]:
        """What fits this start of the pattern, each with the digits of its placeholders."""
        head = _filled(head, known)
        root = storage.glob_root(_PLACEHOLDER.sub("*", head))
        shape = _as_regex(head[len(root) :])
        for url in storage.glob(re.sub(r"(?:\*?\0)+\*?", "*", _PLACEHOLDER.sub("\0", head))):
            if match := shape.fullmatch(url[len(root) :]):
                yield url, {**known, **match.groupdict()}

    def _numbers(self, span: int) -> dict[str, int]:
        if not self.by_date:
            return {"SPAN": span}
        day = _EPOCH + datetime.timedelta(span)
        return {"YYYY": day.year, "MM": day.month, "DD": day.day}


def _names_in(pattern: str) -> list[str]:
    """Its placeholders, the weightiest first."""
    return sorted({match[1] for match in _PLACEHOLDER.finditer(pattern)}, key=_BY_WEIGHT.index)


def _weights(digits: _Digits) -> list[int]:
    """What sorts them by time."""
    return [int(digits[name]) for name in _BY_WEIGHT if name in digits]


def _filled(pattern: str, values: Mapping[str, int | str]) -> str:
    def text(match: re.Match[str]) -> str:
        return str(values[match[1]]).zfill(_width(match)) if match[1] in values else match[0]

    return _PLACEHOLDER.sub(text, pattern)


def _width(placeholder: re.Match[str]) -> int:
    return _DATE_WIDTHS.get(placeholder[1]) or int(placeholder[2] or 0)


def _as_regex(pattern: str) -> re.Pattern[str]:
    def translate(match: re.Match[str]) -> str:
        name, token = match[1], match[0]
        if name is None:
            wildcards = {"**/": "(?:.*/)?", "*": "[^/]*?", "?": "[^/]"}
            return wildcards.get(token) or ("[^/]" if len(token) > 1 else re.escape(token))
        if name in _names_in(pattern[: match.start()]):
            return f"(?P={name})"
        return f"(?P<{name}>[0-9]{{{_width(match) or '1,18'}}})"

    return re.compile(re.sub(_PLACEHOLDER.pattern + r"|\*\*/|\[[^]/]+]|.", translate, pattern))
