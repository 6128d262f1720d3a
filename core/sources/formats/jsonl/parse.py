"""Lines of JSON as columns. The kernel's scanner takes the usual lines, and gives just what Python would.

The careful path, in Python, takes any line, and says what is wrong with a bad one.
"""

import json
import math
import re
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from shardwright import _kernel
from shardwright.base import MAX_NESTING
from shardwright.base.vectors import Integers
from shardwright.errors import excerpt
from shardwright.table.files import InputFile
from shardwright.table.nested.flatten import rows_from_dicts
from shardwright.table.nested.flatten_python import Columns, column_for_objects, join_columns
from shardwright.table.nested.nesting import Nesting
from shardwright.table.rows import BadRow, Fault, Rows

BATCH_CELLS = 4 << 20  # Nulls included.
_ROW_CELLS = 64 << 20  # One row cannot be cut in two. The scanner leaves such a large one to us.

_DECODER = msgspec.json.Decoder()
_FIXES = {
    r"^\s*```": "Remove the lines with ``` on them.",
    r"^\s*(//|/\*|#)": "JSON has no comments, so remove the line.",
    r",\s*[]}]\s*$|\}\s*,\s*$": "Remove the last comma.",
}
_FLAG, _REAL, _INTEGRAL, _LIST, _STRING = range(5)
_TYPES = {_FLAG: pa.bool_(), _REAL: pa.float64(), _INTEGRAL: pa.int64(), _STRING: pa.string()}


class ScannedLines(NamedTuple):
    size: int
    lines: int
    starts: Integers  # Of each row, its first byte,
    places: Integers  # and the lines before it.
    columns: Columns | None  # None if the scan ended at a line that needs the careful path.


class _Node(NamedTuple):
    """The values at one path of keys."""

    parent: int
    key: str | None  # None for the items of a list.
    slots: int
    has_objects: bool
    tracks: list[tuple[int, int, bytes, bytes, bytes]]  # Sort, count of nulls, validity, values, text.


class _RefusedError(Exception):
    """With a Fault, or with none where two values of one row have one name once their keys are joined."""


def scan_lines(data: Any) -> ScannedLines:
    """As many of these whole lines as make a batch."""
    size, lines, starts, places, nodes = _kernel.scan_json(data, MAX_NESTING, BATCH_CELLS)
    try:
        columns = _Tree(nodes).objects(0, None, False) if nodes else None
    except _RefusedError:
        size, lines, columns = 0, 0, None
    offsets = np.frombuffer(starts, np.int64)
    return ScannedLines(size, lines, offsets, np.frombuffer(places, np.int64), columns)


class _Tree:
    def __init__(self, nodes: list[Any]) -> None:
        self._nodes = list(map(_Node._make, nodes))
        self._members: dict[int, list[int]] = defaultdict(list)
        self._items: dict[int, int] = {}
        for index, node in enumerate(self._nodes):
            if node.key is None:
                self._items[node.parent] = index
            else:
                self._members[node.parent].append(index)

    def objects(self, index: int, name: str | None, in_list: bool) -> Columns:
        members = self._members[index]
        columns = column_for_objects(name, self._nodes[index].slots, len(members), in_list)
        for member in members:
            key = str(self._nodes[member].key)
            _join(columns, self._values(member, key if name is None else f"{name}/{key}", in_list))
        return columns

    def _values(self, index: int, name: str, in_list: bool) -> Columns:
        node = self._nodes[index]
        parts = []
        for sort, nulls, valid, values, text in node.tracks:
            buffers = [pa.py_buffer(valid) if nulls else None, pa.py_buffer(values)]
            if sort == _LIST:
                items = self._values(self._items[index], name, True)
                parts.append({key: _lists(node.slots, buffers, nulls, each) for key, each in items.items()})
            else:
                buffers += [pa.py_buffer(text)] if sort == _STRING else []
                parts.append({name: pa.Array.from_buffers(_TYPES[sort], node.slots, buffers, nulls)})
        if node.has_objects:  # The careful path has them before strings.
            place = sum(track[0] != _STRING for track in node.tracks)
            parts.insert(place, self.objects(index, name, in_list))
        columns, *others = parts or [{name: pa.nulls(node.slots)}]
        for other in others:
            _join(columns, other)
        return columns


def _lists(length: int, buffers: list[pa.Buffer | None], nulls: int, items: pa.Array) -> pa.Array:
    return pa.Array.from_buffers(pa.list_(items.type), length, buffers, nulls, children=[items])


def _join(columns: Columns, more: Columns) -> None:
    if join_columns(columns, more):
        raise _RefusedError


def parse_lines(
    lines: list[bytes], file: InputFile, first_row: int, first_line: int, nesting: Nesting
) -> Rows:
    places = [place for place, line in enumerate(lines) if line and not line.isspace()]
    texts = lines if len(places) == len(lines) else [lines[place] for place in places]
    numbers = np.arange(first_row, first_row + len(texts))
    on_lines = np.array(places, np.int64) + first_line

    def raw(number: int) -> str:
        return texts[number - first_row].rstrip(b"\r").decode(errors="backslashreplace")

    bad = []
    objects = _decode_quickly(texts)
    if objects is None:
        results = [(_decode_quickly([text]) or [_decode_carefully(text)])[0] for text in texts]
        is_good = np.array([not isinstance(result, Fault) for result in results], bool)
        for index in np.flatnonzero(~is_good).tolist():
            number = first_row + index
            bad.append(BadRow(file.url, number, int(on_lines[index]), results[index], raw(number)))
        objects = [result for result in results if not isinstance(result, Fault)]
        numbers, on_lines = numbers[is_good], on_lines[is_good]
    most_cells = BATCH_CELLS if len(lines) > 1 else _ROW_CELLS
    rows = rows_from_dicts(objects, numbers, file, on_lines, raw=raw, nesting=nesting, most_cells=most_cells)
    rows.rejected = sorted(bad + rows.rejected, key=lambda row: row.row)
    return rows


def _decode_quickly(texts: list[bytes]) -> list[Any] | None:
    """None unless every line is strict JSON with no repeated key."""
    try:
        objects = list(map(_DECODER.decode, texts))
        # A repeated key is lost in decoding, and its colon with it.
        joined = b"".join(texts)
        colons = joined.count(b":") + joined.count(b"\\u003a") + joined.count(b"\\u003A")
        return objects if msgspec.json.encode(objects).count(b":") == colons else None
    except (msgspec.MsgspecError, ValueError, RecursionError, OverflowError):
        return None


def _decode_carefully(line: bytes) -> Any:
    """A line's value, or its Fault. This takes the NaN and Infinity that Python and pandas write."""
    try:
        text = line.decode().removeprefix("\ufeff")
        return json.loads(text, object_pairs_hook=_unique, parse_float=_finite)
    except _RefusedError as refusal:
        return refusal.args[0]
    except UnicodeDecodeError as error:
        found = excerpt(line[max(0, error.start - 20) : error.end + 20])
        return Fault("the line is not UTF-8", None, found, "Name the file's encoding with --encoding.")
    except json.JSONDecodeError as error:
        found = f"{excerpt(text[error.pos :].rstrip(), 40)} at character {error.pos + 1:,}"
        found = found if text[error.pos :].strip() else "the end of the line"
        reason = f"not valid JSON ({error.msg.removesuffix(' at').removesuffix(' starting').lower()})"
        fixes = (fix for pattern, fix in _FIXES.items() if re.search(pattern, text))
        return Fault(reason, None, found, next(fixes, "Each line must hold one whole object."))
    except RecursionError:
        return Fault(f"nested more than {MAX_NESTING} deep, which is the limit")
    except ValueError:
        return Fault("an integer has too many digits", fix="Put it in quotes.")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise _RefusedError(Fault("an object has the same key twice", None, excerpt(key)))
    return result


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        fault = Fault("a number is too large for float64", None, excerpt(text), "Put it in quotes.")
        raise _RefusedError(fault)
    return number
