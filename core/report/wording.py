"""Figures and values as people read them."""

import datetime
from contextlib import suppress

_EPOCH = datetime.datetime(1970, 1, 1)


def format_share(part: float, whole: float = 1) -> str:
    """A percentage that is 0% or 100% only when it is exactly so."""
    share = part / whole if whole else 0
    if share in (0, 1):
        return f"{share:.0%}"
    return "<0.1%" if share < 0.001 else ">99.9%" if share > 0.999 else f"{share:.1%}"


def format_number(number: float) -> str:
    """Whole numbers in full, and others to four digits."""
    if isinstance(number, int) or 1000 <= abs(number) < 1e15:
        return f"{round(number):,}"
    return f"{number:.4g}"


def format_value(value: float | str, kind: str) -> str:
    """A stored value as its type in the schema means it."""
    if isinstance(value, str):
        return visible(value) or '""'
    with suppress(OverflowError):  # Beyond the year 9999 the number is shown.
        if kind == "bool" and value in (0, 1):
            return str(bool(value)).lower()
        if kind == "date":
            return (_EPOCH + datetime.timedelta(round(value))).date().isoformat()
        if kind in ("timestamp", "time"):
            moment = _EPOCH + datetime.timedelta(microseconds=value)
            return moment.isoformat(" ", "seconds")[11 if kind == "time" else 0 :]
        if kind == "duration":
            return f"{format_number(value / 1e6)} s"
    return format_number(value)


def visible(text: str, limit: int = 200) -> str:
    """Text from the data, cut short, with escapes for what would not show or would reorder the line."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:limit])
    return shown + "…" * (len(text) > limit)


def describe_step(name: str, settings: object, limit: int) -> str:
    """Much as a job file has it."""
    return visible(f"{name}: {_in_flow_style(settings)}" if settings else name, limit)


def _in_flow_style(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_in_flow_style(each)}" for key, each in value.items()) + "}"
    return f"[{', '.join(map(_in_flow_style, value))}]" if isinstance(value, list | tuple) else str(value)


def between(least: str, most: str) -> str:
    return least if least == most else f"{least} to {most}"
