"""Numbers in text: their grammar, as in the kernel's numbers.h, and the type of a column of them."""

import functools
import re
from decimal import Decimal
from typing import NamedTuple

from shardwright.errors import Notices
from shardwright.table.files import CellStyle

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
# Flags of a whole column, where neither an option nor its file's delimiter decides its separators.
DECIMAL_COMMAS = 1 << 16
DOUBTFUL = 1 << 17  # Its numbers can be read in two ways, and only other columns tell which.

GROUPS = {".": BY_POINT, ",": BY_COMMA, " ": BY_SPACE, "'": BY_APOSTROPHE}
MARKERS = ["na", "n/a", "n.a.", "#n/a", "#na", "<na>", "null", "(null)", "none", "\\n", "-", "--", "?", "."]
# What a spreadsheet writes where a formula has no value.
MARKERS += ["#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#spill!", "#calc!", "#error!", "#nv"]
MARKERS += ["#wert!", "#bezug!", "#zahl!", "#nom?", "#valor!", "#valeur!", "#nombre!", "err:502"]
PADDING = b" \t"
FEW_TEXTS = 16  # With more cells of text than this, a column is not looked at any further.
EXAMPLE_BYTES = 48

_LONGEST_NUMBER = 400
_COMMENT = re.compile(rb"#(?![A-Z]|\d)")  # Not a spreadsheet's #REF!, nor the number #1.
_SIGN = rb"(?P<sign>[-+]|\xe2\x88\x92|)"
_GROUPED = {
    ".": rb"(?:\.\d{3})+",
    ",": rb"(?:,\d{2,3})*,\d{3}",
    " ": rb"(?:(?: |\xc2?\xa0|\xe2\x80\xaf)\d{3})+",
    "'": rb"(?:(?:'|\xe2\x80\x99)\d{3})+",
}


def separators_of(style: CellStyle) -> tuple[int, int]:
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


class CellProfile(NamedTuple):
    numbers: int = 0
    flags: int = 0  # Of the cells that are not text.
    texts: int = 0
    example: bytes = b""  # The least of the texts.

    @staticmethod
    def of(numbers: int, flags: int, texts: int, example: bytes) -> "CellProfile":
        return ALL_TEXT if texts > FEW_TEXTS else CellProfile(numbers, flags, texts, example.rstrip(b"\0"))

    def merge(self, other: "CellProfile") -> "CellProfile":
        numbers, flags = self.numbers + other.numbers, self.flags | other.flags
        if not self.texts and not other.texts:
            return CellProfile(numbers, flags)
        example = min(side.example for side in (self, other) if side.texts)
        return self.of(numbers, flags, self.texts + other.texts, example)

    @property
    def is_numeric(self) -> bool:
        has_numbers = bool(self.flags & (FINITE | NOT_A_NUMBER | INFINITE))
        return has_numbers and not self.texts and not self.flags & BOOLEAN

    @property
    def is_mostly_numeric(self) -> bool:
        return self.numbers > 0 and self.texts * 2 <= self.numbers

    @property
    def may_be_lists(self) -> bool:
        """Whether 3,1 stands among whole numbers, with no 1.234,5 to show that it is a decimal."""
        return self.flags & (DECIMAL_COMMAS | INTEGER | BOTH_MARKS) == DECIMAL_COMMAS | INTEGER

    @property
    def is_in_doubt(self) -> bool:
        return self.may_be_lists or bool(self.flags & DOUBTFUL)

    def infer(self, column: str, notices: Notices) -> str | None:
        """The column's feature type, or None when every cell is missing."""
        if not self.is_numeric:
            if self.texts and self.is_mostly_numeric:
                fix = "To see them, declare it as a number. If they mean no value, list them in --missing."
                if _COMMENT.match(self.example):
                    fix += " If they start comments, pass --comment '#'."
                notices.add(f"Column {column!r} is mostly numbers, but stays text for a few cells. {fix}")
            return "string" if self.texts or self.flags & ~BOOLEAN else "bool" if self.flags else None
        if self.may_be_lists:
            notices.add(
                f"Column {column!r} stays text: among whole numbers, a cell such as 3,1 could be a list or a "
                "decimal. For decimals, pass --decimal ','. For lists, declare it with a `separator`."
            )
        elif self.flags & DOUBTFUL:
            notices.add(
                f"Column {column!r} stays text: its cells do not show whether their marks are decimal or "
                "thousands marks. To read it as numbers, pass --decimal '.' or --decimal ','."
            )
        elif self.flags & DECIMAL_COMMAS:
            notices.add(f"Column {column!r} was read with decimal commas. For points, pass --decimal '.'.")
        return "string" if self.is_in_doubt else self.number_type

    @property
    def number_type(self) -> str | None:
        """The type that holds the cells as numbers, doubtful or not. A pinned schema may ask for it."""
        if not self.is_numeric:
            return None
        if self.flags & (FRACTION | INFINITE) or not self.flags & (INTEGER | WHOLE):
            return "float32"
        return "float32" if self.flags & WHOLE and not self.flags & INEXACT else "int64"


ALL_TEXT = CellProfile(0, TEXT, FEW_TEXTS + 1)
