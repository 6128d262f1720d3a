"""What a column of text holds, and the type that follows from it."""

import re
from typing import NamedTuple

from shardwright.base.notices import Notices
from shardwright.schema.cells.numbers import (
    BOOLEAN,
    BOTH_MARKS,
    FINITE,
    FRACTION,
    INEXACT,
    INFINITE,
    INTEGER,
    NOT_A_NUMBER,
    TEXT,
    WHOLE,
)

FEW_TEXTS = 16  # With more cells of text than this, a column is not looked at any further.
EXAMPLE_BYTES = 48

# Flags of a whole column, where neither an option nor its file's delimiter decides its marks.
DECIMAL_COMMAS = 1 << 16
DOUBTFUL_MARKS = 1 << 17  # Its numbers can be read in two ways, and only other columns tell which.

_REMARK = re.compile(rb"#(?![A-Z]|\d)")  # Not a spreadsheet's #REF!, nor the number #1.


class CellProfile(NamedTuple):
    numbers: int = 0
    flags: int = 0  # Of the cells that are not text.
    texts: int = 0
    example: bytes = b""  # The least of the texts.

    @staticmethod
    def of(numbers: int, flags: int, texts: int, example: bytes) -> "CellProfile":
        return ALL_TEXT if texts > FEW_TEXTS else CellProfile(numbers, flags, texts, example.rstrip(b"\0"))

    def merge(self, other: "CellProfile") -> "CellProfile":
        if not self.texts and not other.texts:
            return CellProfile(self.numbers + other.numbers, self.flags | other.flags)
        example = min(side.example for side in (self, other) if side.texts)
        return self.of(
            self.numbers + other.numbers, self.flags | other.flags, self.texts + other.texts, example
        )

    @property
    def is_numeric(self) -> bool:
        return (
            not self.texts
            and not self.flags & BOOLEAN
            and bool(self.flags & (FINITE | NOT_A_NUMBER | INFINITE))
        )

    @property
    def is_mostly_numeric(self) -> bool:
        return self.numbers > 0 and self.texts * 2 <= self.numbers

    @property
    def may_be_lists(self) -> bool:
        """Whether 3,1 stands among whole numbers, with no 1.234,5 to show that it is a decimal."""
        return self.flags & (DECIMAL_COMMAS | INTEGER | BOTH_MARKS) == DECIMAL_COMMAS | INTEGER

    @property
    def is_in_doubt(self) -> bool:
        return self.may_be_lists or bool(self.flags & DOUBTFUL_MARKS)

    def infer(self, column: str, notices: Notices) -> str | None:
        """The column's feature type, or None when every cell is missing."""
        if not self.is_numeric:
            if self.texts and self.is_mostly_numeric:
                fix = "To see them, declare it as a number. If they mean no value, list them in --missing."
                if _REMARK.match(self.example):
                    fix += " If they start comments, pass --comment '#'."
                notices.add(f"Column {column!r} is mostly numbers, but stays text for a few cells. {fix}")
            return "string" if self.texts or self.flags & ~BOOLEAN else "bool" if self.flags else None
        if self.may_be_lists:
            notices.add(
                f"Column {column!r} stays text: among whole numbers, a cell such as 3,1 could be a list or a "
                "decimal. For decimals, pass --decimal ','. For lists, declare it with a `separator`."
            )
            return "string"
        if self.flags & DOUBTFUL_MARKS:
            notices.add(
                f"Column {column!r} stays text: its cells do not show whether their marks are decimal or "
                "thousands marks. To read it as numbers, pass --decimal '.' or --decimal ','."
            )
            return "string"
        if self.flags & DECIMAL_COMMAS:
            notices.add(
                f"Column {column!r} was read with decimal commas. If it has none, pass --decimal '.'."
            )
        return self.number_type

    @property
    def number_type(self) -> str | None:
        """The type that holds the cells as numbers, doubtful or not. A pinned schema may ask for it."""
        if not self.is_numeric:
            return None
        if self.flags & (FRACTION | INFINITE) or not self.flags & (INTEGER | WHOLE):
            return "float32"
        return "float32" if self.flags & WHOLE and not self.flags & INEXACT else "int64"


ALL_TEXT = CellProfile(0, TEXT, FEW_TEXTS + 1)
