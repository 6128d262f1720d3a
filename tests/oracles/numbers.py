"""What a cell can be, in place of the kernel's numbers.h."""

import re
import struct
from decimal import Decimal

import numpy as np

from shardwright.base.vectors import harmed_by_float32
from shardwright.schema.cells import numbers
from shardwright.schema.cells.numbers import (
    _SIGN,
    BOOLEAN,
    BOTH_MARKS,
    CODE,
    FRACTION,
    GROUPS,
    INEXACT,
    INFINITE,
    INTEGER,
    MARKER,
    MARKERS,
    NOT_A_NUMBER,
    TEXT,
    WHOLE,
)
from shardwright.table.files import CellStyle

_WORDS = dict.fromkeys((marker.encode() for marker in MARKERS), MARKER) | {
    b"true": BOOLEAN,
    b"false": BOOLEAN,
}
_SPECIAL = re.compile(_SIGN + rb"(?P<word>nan|inf|infinity)", re.IGNORECASE)


def read_number(cell: bytes, style: CellStyle) -> tuple[int, Decimal]:
    """The flags and exact value of a cell that has no padding and is not empty."""
    if (value := numbers.number_in(cell, style.decimal, style.thousands)) is None:
        return _read_word(cell)
    match = numbers.match_number(cell, style.decimal, style.thousands)
    sign, whole, fraction, power = match.group("sign", "whole", "fraction", "power")
    flags = sum(GROUPS[mark] for mark in style.thousands if re.search(numbers._GROUPED[mark], whole))
    if flags and fraction is not None:
        flags |= BOTH_MARKS
    if len(whole) > 1 and whole.startswith(b"0"):
        flags |= CODE
    magnitude = value.adjusted() + 1
    if power is not None:
        bare = fraction is None and power[:1].isdigit()
        harmed = (value and not -323 <= magnitude <= 309) or (bare and (magnitude > 38 or not value))
        return flags | _fraction_flags(value) | (CODE if harmed else 0), value
    if fraction is None and sign == b"+" and magnitude >= 7:
        flags |= CODE
    if (integer := to_int64(value)) is None:
        return flags | (INTEGER | CODE if fraction is None else _fraction_flags(value)), value
    exact = struct.unpack("f", struct.pack("f", integer))[0] == integer
    return flags | (INTEGER if fraction is None else WHOLE) | (0 if exact else INEXACT), value


def _fraction_flags(value: Decimal) -> int:
    return FRACTION | (INEXACT if harmed_by_float32(np.array([float(value)]))[0] else 0)


def _read_word(cell: bytes) -> tuple[int, Decimal]:
    if not (special := _SPECIAL.fullmatch(cell)):
        return _WORDS.get(cell.lower(), TEXT), Decimal("nan")
    if special["word"].lower() == b"nan":
        return NOT_A_NUMBER, Decimal("nan")
    return INFINITE, Decimal("inf" if special["sign"] in b"+" else "-inf")


def to_int64(value: Decimal) -> int | None:
    return int(value) if value.is_finite() and -(2**63) <= value < 2**63 and value == int(value) else None
