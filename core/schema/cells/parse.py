"""Cells of text: what a column of them holds, and their values as a feature's type."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base.notices import Notices
from shardwright.errors import excerpt, suggest
from shardwright.schema.cells import lists as cells_lists
from shardwright.schema.cells.numbers import MARKERS, PADDING, match_number, number_in
from shardwright.schema.cells.profile import CellProfile
from shardwright.schema.cells.table import AS_FLOAT64, AS_INT64, CellTable, Tallies
from shardwright.schema.cells.times import parse_times
from shardwright.schema.model import TEMPORAL, Feature
from shardwright.table.arrays import Lists, present, without
from shardwright.table.cell_style import CellStyle
from shardwright.table.rows import Fault, Faults

NUMBER_KINDS = {"int64": AS_INT64, "float32": AS_FLOAT64, "float64": AS_FLOAT64}
MARKER_NOTICE = "Cells such as NA, null, '-' and #DIV/0! were read as missing in columns that are not text."


_BOOLEANS = ("false", "true", "0", "1", "no", "yes", "f", "t", "n", "y", "0.0", "1.0")


def profile_cells(cells: pa.Array, style: CellStyle) -> CellProfile:
    tallies = Tallies([0], (style, style))
    tallies.add(CellTable.of(cells))
    return tallies.profiles()[0][0]


def parse_cells(
    cells: pa.Array, feature: Feature, style: CellStyle, notices: Notices
) -> tuple[pa.Array, Faults]:
    """The typed values, and what is wrong with the cells that have none.

    A weighted feature comes as a struct of two lists, `key` and `value`. Lengths are not checked.
    """
    if not feature.shape:
        return _parse_scalars(cells, feature, style, notices)
    cells = cells.cast(pa.string())
    if feature.type not in ("string", "bytes", "file", "label"):
        cells = _without_markers(cells, cells_lists.trimmed(cells), style, notices)
    if (separator := feature.separator or style.separator) and len(feature.shape) == 1:
        lists, items = cells_lists.split(cells, separator, feature)
        if feature.weight_separator is not None:
            return _parse_weighted(lists, items, feature, style, notices)
        return _parse_items([lists], items, feature, style, notices)
    levels, items, faults = cells_lists.read_bracketed(cells, feature)
    parsed, item_faults = _parse_items(levels, items, feature, CellStyle(markers=style.markers), notices)
    return parsed, item_faults | faults


def number_faults(cells: pa.Array, failed: Sequence[int], type: str, style: CellStyle) -> Faults:
    """Why the cells at these indices are not numbers of this type."""
    texts = cells.take(pa.array(failed, pa.int64())).cast(pa.binary()).to_pylist()
    return {index: _number_fault(text, type, style) for index, text in zip(failed, texts, strict=True)}


def _number_fault(cell: bytes, type: str, style: CellStyle) -> Fault:
    reason = "expected a whole number" if type == "int64" else "expected a number"
    fix = "Correct the cell, list it in --missing, or declare the column as string."
    stripped = cell.strip(PADDING)
    if (value := number_in(stripped, style.decimal, style.thousands)) is None:
        decimals = (style.decimal, *",.")
        styles = [(decimal, "") for decimal in decimals] + [
            (d, t) for d in decimals for t in ",. '" if t != d
        ]
        if fitting := next((each for each in styles if match_number(stripped, *each)), None):
            thousands = f' --thousands "{fitting[1]}"' if fitting[1] else ""
            fix = f'If this is a number, pass --decimal "{fitting[0]}"{thousands}.'
    elif value != value.to_integral_value() and type == "int64":
        fix = "Correct the cell, or declare the column as float32 or float64."
    else:
        reason, fix = f"the number is too large for {type}", "Declare the column as string to keep it."
    return Fault(reason, found=excerpt(cell.decode(errors="replace")), fix=fix)


def _parse_scalars(
    cells: pa.Array, feature: Feature, style: CellStyle, notices: Notices
) -> tuple[pa.Array, Faults]:
    if feature.type in NUMBER_KINDS:
        ((values, failed, had_markers),) = CellTable.of(cells).convert(
            [0], [NUMBER_KINDS[feature.type]], style
        )
        if had_markers:
            notices.add(MARKER_NOTICE)
        return values, number_faults(cells, failed, feature.type, style) if failed else {}
    if feature.type == "bytes":
        return cells.cast(pa.binary()), {}
    if feature.type not in ("bool", "label", *TEMPORAL):
        return cells, {}
    words = cells_lists.trimmed(cells.cast(pa.string()))
    if feature.type in TEMPORAL:
        return parse_times(_without_markers(words, words, style, notices), feature, notices)
    if feature.type == "bool":
        places = pc.index_in(pc.ascii_lower(words), pa.array(_BOOLEANS))
        values = pc.bit_wise_and(places, 1).cast(pa.bool_())
    else:
        values = pc.index_in(words, pa.array(feature.names, pa.string())).cast(pa.int64())
    if values.null_count == words.null_count:
        return values, {}
    unknown = without(words, present(values))
    wrong = np.flatnonzero(present(_without_markers(unknown, unknown, style, notices)))
    found = dict(zip(wrong.tolist(), words.take(wrong).to_pylist(), strict=True))
    faults = {word: _word_fault(word, feature) for word in set(found.values())}
    return values, {index: faults[word] for index, word in found.items()}


def _word_fault(word: str, feature: Feature) -> Fault:
    if feature.type == "bool":
        fix = "Use true or false, yes or no, or 1 or 0; or declare the column as string."
        return Fault("expected true or false", found=excerpt(word), fix=fix)
    fix = suggest(word, feature.names, "names")
    return Fault("expected one of the label's names", found=excerpt(word), fix=fix)


def _without_markers(cells: pa.Array, words: pa.Array, style: CellStyle, notices: Notices) -> pa.Array:
    if not style.markers:
        return cells
    is_marker = pc.is_in(pc.ascii_lower(words), pa.array([*MARKERS, "nan", "nat"]))
    if not is_marker.true_count:
        return cells
    notices.add(MARKER_NOTICE)
    return pc.if_else(is_marker, None, cells)


def _parse_items(
    levels: list[Lists], items: pa.Array, feature: Feature, style: CellStyle, notices: Notices
) -> tuple[pa.Array, Faults]:
    values, faults = _parse_scalars(items, feature, style, notices)
    for lists in reversed(levels):
        values = lists.holding(values)
        faults = {lists.owner_of(item): faults[item] for item in sorted(faults, reverse=True)}
    return values, faults


def _parse_weighted(
    lists: Lists, items: pa.Array, feature: Feature, style: CellStyle, notices: Notices
) -> tuple[pa.Array, Faults]:
    assert feature.weight_separator is not None
    keys, weights = cells_lists.split_pairs(items, feature.weight_separator, from_end=True)
    strict = dataclasses.replace(style, markers=False)
    key_lists, key_faults = _parse_items([lists], keys, feature, strict, notices)
    weight_lists, faults = _parse_items([lists], weights, Feature(feature.name, "float32"), strict, notices)
    faults |= key_faults
    for item in np.flatnonzero(~present(cells_lists.trimmed(keys)) | ~present(cells_lists.trimmed(weights)))[
        ::-1
    ]:
        fix = f"Write each as value{excerpt(feature.weight_separator)[1:-1]}weight."
        faults[lists.owner_of(item)] = Fault(
            "expected a value and its weight", None, excerpt(items[item].as_py()), fix
        )
    return pa.StructArray.from_arrays([key_lists, weight_lists], ["key", "value"]), faults
