"""The grammar of numbers in text. The kernel's numbers.h reads the same, and gives these flags."""

import functools
import re
from decimal import Decimal

from shardwright.table.cell_style import CellStyle

# What a cell can be. The first four say which separator groups its thousands.
BY_POINT, BY_COMMA, BY_SPACE, BY_APOSTROPHE = 1, 2, 4, 8
INTEGER = 1 << 4
WHOLE = 1 << 5  # Written N.0.
FRACTION = 1 << 6
INEXACT = 1 << 7  # A number that float32 would harm.
CODE = 1 << 8  # It reads as a number, but would be harmed as one: 00417, +4915112345, 77e999.
NOT_A_NUMBER, INFINITE, BOOLEAN, MARKER, TEXT = (1 << bit for bit in range(9, 14))
BOTH_MARKS = 1 << 14  # It has a thousands separator and a decimal one.
FINITE = INTEGER | WHOLE | FRACTION

GROUPS = {".": BY_POINT, ",": BY_COMMA, " ": BY_SPACE, "'": BY_APOSTROPHE}
MARKERS = ["na", "n/a", "n.a.", "#n/a", "#na", "<na>", "null", "(null)", "none", "\\n", "-", "--", "?", "."]
# What a spreadsheet writes where a formula has no value.
MARKERS += ["#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#spill!", "#calc!", "#error!", "#nv"]
MARKERS += ["#wert!", "#bezug!", "#zahl!", "#nom?", "#valor!", "#valeur!", "#nombre!", "err:502"]
PADDING = b" \t"

_LONGEST_NUMBER = 400
_SIGN = rb"(?P<sign>[-+]|\xe2\x88\x92|)"
_GROUPED = {
    ".": rb"(?:\.\d{3})+",
    ",": rb"(?:,\d{2,3})*,\d{3}",
    " ": rb"(?:(?: |\xc2?\xa0|\xe2\x80\xaf)\d{3})+",
    "'": rb"(?:(?:'|\xe2\x80\x99)\d{3})+",
}


def marks_of(style: CellStyle) -> tuple[int, int]:
    """The decimal and thousands separators as the kernel takes them."""
    return ord(style.decimal), sum(GROUPS[separator] for separator in style.thousands)


@functools.cache
def _grammar(decimal: str, thousands: str) -> re.Pattern[bytes]:
    grouped = b"".join(rb"[1-9]\d{0,2}%s|" % _GROUPED[separator] for separator in thousands)
    digits = rb"(?=[%s]?\d)(?P<whole>%s\d*)" % (decimal.encode(), grouped)
    fraction = rb"(?:[%s](?P<fraction>\d*))?" % decimal.encode()
    return re.compile(_SIGN + digits + fraction + rb"(?:[eE](?P<power>[-+]?\d+))?")


def match_number(cell: bytes, decimal: str, thousands: str) -> re.Match[bytes] | None:
    """The parts of a finite number. The cell has no padding."""
    return _grammar(decimal, thousands).fullmatch(cell) if len(cell) <= _LONGEST_NUMBER else None


def number_in(cell: bytes, decimal: str, thousands: str) -> Decimal | None:
    if not (match := match_number(cell, decimal, thousands)):
        return None
    digits = re.sub(rb"\D", b"", match["whole"]) + b"." + (match["fraction"] or b"")
    exponent = max(-9999, min(int(match["power"] or 0), 9999))
    return Decimal(f"{'' if match['sign'] in b'+' else '-'}{digits.decode()}e{exponent}")
