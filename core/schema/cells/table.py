"""Cells that still lie in their text, and their conversion. The loops are in convert.c and tally.c."""

import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardwright import _kernel
from shardwright.schema.cells import numbers
from shardwright.schema.cells.numbers import EXAMPLE_BYTES, CellProfile
from shardwright.table.arrays import Mask, present
from shardwright.table.files import CellStyle

AS_TEXT, AS_INT64, AS_FLOAT64 = range(3)
DUMP = "dump"  # In place of an escape character: a backslash that escapes anything, also outside quotes.

_TYPES = (pa.string(), pa.int64(), pa.float64())
_TALLY = struct.Struct(f"<QII{EXAMPLE_BYTES}s")

Edges = npt.NDArray[np.uint32]


class ConvertedCells(NamedTuple):
    values: pa.Array
    failed: Sequence[int]  # The rows whose cells are not numbers of the kind. They are null.
    had_markers: bool


@dataclass(frozen=True)
class CellTable:
    """Cell `i` of a row runs from the row's edge `i` to its next edge, less the delimiter between them.

    Where cells are not `delimited`, there is one column, and `edges` are Arrow's offsets.
    """

    data: Any
    edges: Edges
    rows: int
    width: int
    delimited: bool = True
    quote: str = ""
    escape: str = ""
    trim: bool = False
    missing: tuple[bytes, ...] = ()
    nulls: bool = False  # Whether \N with no quotes around it is missing.

    @classmethod
    def of(cls, cells: pa.Array) -> Self:
        filled = cells.cast(pa.string()).fill_null("")
        _, offsets, data = filled.buffers()
        edges = np.frombuffer(offsets, np.uint32)[filled.offset :] if len(filled) else np.zeros(1, np.uint32)
        return cls(data or b"", edges, len(filled), 1, delimited=False)

    def convert(self, columns: Sequence[int], kinds: Sequence[int], style: CellStyle) -> list[ConvertedCells]:
        """Each column as its kind. Empty cells are null. Text is not checked to be UTF-8."""
        request, codes = self._request(columns), numbers.separators_of(style)
        arena, places = _kernel.convert_cells(request, bytes(kinds), codes, style.markers, pa.allocate_buffer)
        rows, cut, converted = self.rows, arena.slice, []
        for kind, (validity, values, text, text_size, nulls, flags) in zip(kinds, places, strict=True):
            buffers = [cut(validity, values - validity) if nulls else None, cut(values, text - values)]
            if kind == AS_TEXT:
                buffers.append(cut(text, text_size))
            column = pa.Array.from_buffers(_TYPES[kind], rows, buffers, nulls)
            failed: list[int] = []
            if flags & numbers.TEXT:
                is_flagged = np.frombuffer(arena, np.int64, rows, values) == 1
                failed = np.flatnonzero(is_flagged & ~present(column)).tolist()
            converted.append(ConvertedCells(column, failed, bool(flags & numbers.MARKER)))
        return converted

    def texts(self, column: int) -> pa.Array:
        return self.convert([column], [AS_TEXT], CellStyle())[0].values

    def _request(self, columns: Sequence[int]) -> tuple[Any, ...]:
        shape = (self.data, self.edges, self.rows, self.width, self.delimited)
        wrapping = (character_code(self.quote), character_code(self.escape), self.trim)
        return (*shape, *wrapping, self.nulls, packed(self.missing), array("I", columns))


class Tallies:
    """The profiles of some columns over many tables, in two styles, since the right one is not known yet."""

    def __init__(self, columns: Sequence[int], styles: tuple[CellStyle, CellStyle]) -> None:
        self._columns, self._styles = columns, styles
        self._packed = bytearray(2 * _TALLY.size * len(columns))

    def add(self, table: CellTable) -> None:
        first, second = map(numbers.separators_of, self._styles)
        _kernel.tally_cells(table._request(self._columns), first, second, self._packed)

    def profiles(self) -> list[CellProfile]:
        """Of each column in turn, in the first style and in the second."""
        tallies = list(_TALLY.iter_unpack(self._packed))
        # Most columns read alike in both, and one object is made and pickled once.
        profiles = {tally: CellProfile.of(*tally) for tally in set(tallies)}
        return [profiles[each] for each in tallies]


def character_code(character: str) -> int:
    """A character of a grammar as the kernel takes it."""
    return 256 if character == DUMP else ord(character) if character else -1


def packed(texts: Sequence[bytes]) -> bytes:
    return b"".join(struct.pack("<I", len(text)) + text for text in texts)


def not_utf8(cells: pa.Array) -> Mask:
    """Where an array of bytes holds no valid text."""
    try:
        cells.cast(pa.large_string())
    except pa.ArrowInvalid:
        return np.array([bool(cell) and not _kernel.is_utf8(cell) for cell in cells.to_pylist()])
    return np.zeros(len(cells), bool)
