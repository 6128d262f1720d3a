"""Cells of text as a feature's type. The loops over cells are in the kernel's convert.c and tally.c.

Lists are written as `a|b|c`, `a:0.5|b:2` or `[[1, 2], [3]]`.
"""

import ast
import functools
import itertools
import json
import struct
import warnings
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from shardwright import _kernel
from shardwright.errors import Notices, excerpt, suggest
from shardwright.schema.cells import numbers
from shardwright.schema.cells.numbers import MARKERS, PADDING, CellProfile, match_number, number_in
from shardwright.schema.cells.times import parse_times
from shardwright.schema.model import TEMPORAL, Feature
from shardwright.table.arrays import Mask, decoded, present, to_mask, typed_as, unnest, without
from shardwright.table.files import CellStyle
from shardwright.table.rows import Fault, Faults, attempted, faults_at

AS_TEXT, AS_INT64, AS_FLOAT64 = range(3)
DUMP = "dump"  # In place of an escape character: a backslash that escapes anything, also outside quotes.
NUMBER_KINDS = {"int64": AS_INT64, "float32": AS_FLOAT64, "float64": AS_FLOAT64}

_TYPES = (pa.string(), pa.int64(), pa.float64())
_TALLY = struct.Struct(f"<QII{numbers.EXAMPLE_BYTES}s")
_MARKER_NOTICE = "Cells such as NA, null, '-' and #DIV/0! were read as missing in columns that are not text."
_BOOLEANS = ("false", "true", "0", "1", "no", "yes", "f", "t", "n", "y", "0.0", "1.0")
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str, strict=False)
_NO_LITERAL = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_NUMBER = r"-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?"
_FLAT_NUMBERS = rf"^\[{_NUMBER}(?:, ?{_NUMBER})*\]$"

Edges = npt.NDArray[np.uint32]
Converted = tuple[pa.Array, Faults]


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


def profile_cells(cells: pa.Array, style: CellStyle) -> CellProfile:
    tallies = Tallies([0], (style, style))
    tallies.add(CellTable.of(cells))
    return tallies.profiles()[0]


def as_cells(text: pa.Array) -> pa.Array:
    """Text from a typed source, to be read as the same text in a CSV file would be."""
    text = decoded(text)
    return without(text, to_mask(pc.equal(text, ""))).cast(pa.string())


def trimmed(cells: pa.Array) -> pa.Array:
    """Without padding, and null where nothing else is left."""
    words = pc.ascii_trim(cells, " \t")
    return without(words, to_mask(pc.equal(words, "")))


def are_markers(words: pa.Array) -> Mask:
    """Where a column of dates or numbers has NA or the like in place of a value."""
    return to_mask(pc.is_in(pc.ascii_lower(words), pa.array([*MARKERS, "nan", "nat"])))


def is_named_by_numbers(label: Feature) -> bool:
    """Otherwise a number stands for the class with that index."""
    return any(name.removeprefix("-").isdecimal() for name in label.names)


def split_lists(
    cells: pa.Array, feature: Feature, style: CellStyle | None, notices: Notices
) -> tuple[pa.Array, CellStyle, Faults]:
    """Each cell as a list of cells, with the style of those, and what is wrong where a cell is no list."""
    cells, style = (cells.cast(pa.string()), style) if style else (as_cells(cells), CellStyle())
    if feature.type not in ("string", "bytes", "file", "label"):
        cells = without(cells, _missing(trimmed(cells), style, notices))
    if (separator := feature.separator or style.separator) and len(feature.shape) == 1:
        return _split(cells, separator, feature), style, {}
    lists, faults = _read_bracketed(cells, len(feature.shape))
    return lists, CellStyle(markers=style.markers), faults


def split_weights(texts: pa.Array, separator: str) -> tuple[pa.Array, pa.Array, Faults]:
    """Lists of cells such as `a:0.5`, as lists of their values and lists of their weights."""
    lists, items = unnest(texts)
    pairs, parts = unnest(pc.split_pattern(items, separator, max_splits=1, reverse=True))
    firsts, faults = pairs.offsets[:-1], Faults()
    keys, weights = parts.take(firsts), parts.take(pa.array(firsts + 1, mask=pairs.lengths < 2))
    reason, fix = "expected a value and its weight", f"Write each as value{excerpt(separator)[1:-1]}weight."
    for item in np.flatnonzero(~present(trimmed(keys)) | ~present(trimmed(weights))).tolist():
        faults.setdefault(lists.owner_of(item), Fault(reason, None, excerpt(items[item].as_py()), fix))
    return lists.holding(keys), lists.holding(weights), faults


def parse_columns(
    table: CellTable, types: Mapping[int, str], style: CellStyle, notices: Notices
) -> Iterator[Converted]:
    """The columns at these places, as numbers where they have such a type, and else as text."""
    kinds = [NUMBER_KINDS.get(type, AS_TEXT) for type in types.values()]
    converted = table.convert([*types], kinds, style)
    for place, (values, failed, had_markers) in zip(types, converted, strict=True):
        if had_markers:
            notices.add(_MARKER_NOTICE)
        yield values, _number_faults(table.texts(place), failed, types[place], style) if failed else {}


def _number_faults(cells: pa.Array, failed: Sequence[int], type: str, style: CellStyle) -> Faults:
    faults, decimals = {}, (style.decimal, *",.")
    others = [*itertools.product(decimals, [""]), *itertools.product(decimals, ",. '")]
    for index, cell in zip(failed, cells.take(failed).cast(pa.binary()).to_pylist(), strict=True):
        reason = "expected a whole number" if type == "int64" else "expected a number"
        fix = "Correct the cell, list it in --missing, or declare the column as string."
        if (value := number_in(stripped := cell.strip(PADDING), style.decimal, style.thousands)) is None:
            if fitting := [(d, t) for d, t in others if d != t and match_number(stripped, d, t)]:
                decimal, thousands = fitting[0]
                flag = f' --thousands "{thousands}"' if thousands else ""
                fix = f'If this is a number, pass --decimal "{decimal}"{flag}.'
        elif value != value.to_integral_value() and type == "int64":
            fix = "Correct the cell, or declare the column as float32 or float64."
        else:
            reason, fix = f"the number is too large for {type}", "Declare the column as string to keep it."
        faults[index] = Fault(reason, found=excerpt(cell.decode(errors="replace")), fix=fix)
    return faults


def parse_scalars(cells: pa.Array, feature: Feature, style: CellStyle, notices: Notices) -> Converted:
    """The typed values, and what is wrong with the cells that have none."""
    if feature.type in NUMBER_KINDS:
        return next(parse_columns(CellTable.of(cells), {0: feature.type}, style, notices))
    if feature.type not in ("bool", "label", *TEMPORAL):
        return cells.cast(pa.binary()) if feature.type == "bytes" else cells, {}
    words = trimmed(cells.cast(pa.string()))
    if feature.type in TEMPORAL:
        return parse_times(without(words, _missing(words, style, notices)), feature, notices)
    if feature.type == "bool":
        values = pc.bit_wise_and(pc.index_in(pc.ascii_lower(words), pa.array(_BOOLEANS)), 1).cast(pa.bool_())
    else:
        values = pc.index_in(words, pa.array(feature.names, pa.string())).cast(pa.int64())
        if values.null_count > words.null_count and not is_named_by_numbers(feature):
            indices = pa.array(map(str, range(len(feature.names))), pa.string())
            values = pc.coalesce(values, pc.index_in(words, indices))
    if values.null_count == words.null_count:
        return values, {}
    unknown = without(words, present(values))
    wrong = present(unknown) & ~_missing(unknown, style, notices)
    if feature.type == "bool":
        fix = "Use true or false, yes or no, or 1 or 0; or declare the column as string."
        return values, faults_at(words, wrong, "expected true or false", fix)
    faults = faults_at(words, wrong, "expected one of the label's names")
    hint = functools.cache(lambda word: suggest(word, feature.names, "names"))
    return values, {index: replace(fault, fix=hint(words[index].as_py())) for index, fault in faults.items()}


def _missing(words: pa.Array, style: CellStyle, notices: Notices) -> Mask:
    missing = are_markers(words) if style.markers else np.zeros(len(words), bool)
    if missing.any():
        notices.add(_MARKER_NOTICE)
    return missing


def _split(cells: pa.Array, separator: str, feature: Feature) -> pa.Array:
    """An empty item is a null, since leaving it out would move the items after it."""
    lists, items = unnest(split := pc.split_pattern(cells, separator))
    filled = pc.binary_length(items).to_numpy() > 0
    if filled.all():
        return split
    # Runs of spaces are padding, a weighted value needs no position, and EasyRec skips those of RTP.
    is_rtp = feature.separator is None and feature.item_default is None and feature.parallel_to is None
    if is_rtp or separator == " " or feature.weight_separator is not None:
        return lists.keeping(filled).holding(items.filter(filled))
    kept, lengths = np.ones_like(filled), lists.lengths
    lasts = np.cumsum(lengths)[lengths > 0] - 1
    # A separator may also end each item, and an empty cell has no items.
    may_end = lasts if feature.item_default is None else lasts[lengths[lengths > 0] == 1]
    kept[may_end] = filled[may_end]
    return lists.keeping(kept).holding(without(items, ~filled).filter(kept))


def _read_bracketed(cells: pa.Array, depth: int) -> Converted:
    """Lists as JSON or Python writes them, with their items still as text."""
    if depth == 1 and pc.all(pc.match_substring_regex(cells, _FLAT_NUMBERS)).as_py():
        lists, items = unnest(pc.split_pattern(pc.ascii_trim(cells, "[]"), ","))
        return lists.holding(pc.ascii_ltrim(items, " ")), {}
    texts, faults = trimmed(cells).to_pylist(), {}
    values, failed = attempted(lambda cell: _as_text(_literal(cell), depth), texts, _NO_LITERAL)
    reason = f"expected a list such as {'[' * depth}1, 2{']' * depth}"
    for index in np.flatnonzero(failed).tolist():
        fix = "For values with a character between them, give the feature a `separator`."
        fix = fix if depth == 1 and "[" not in texts[index] else "Check the cell, and the feature's `shape`."
        faults[index] = Fault(reason, found=excerpt(texts[index]), fix=fix)
    return pa.array(values, typed_as("string", depth)), faults


def _literal(cell: str) -> Any:
    try:
        return _DECODER.decode(cell)
    except ValueError:
        if not cell.startswith(("[", "(")):
            raise
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(cell)


def _as_text(value: Any, depth: int) -> Any:
    if value is None:
        return None
    if depth and isinstance(value, list | tuple):
        return [_as_text(item, depth - 1) for item in value]
    if depth or not isinstance(value, str | int | float):
        raise ValueError
    return (str(value).lower() if isinstance(value, bool) else str(value)).encode()
