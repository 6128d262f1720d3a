"""JSON Lines, or one array of objects. A chunk owns the lines that start in its byte range.

The kernel's scanner takes the usual lines, and gives just what Python would. The careful path, in Python,
takes any line, and says what is wrong with a bad one.
"""

import functools
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from shardwright import _kernel
from shardwright.base import MAX_COLUMNS, MAX_NESTING
from shardwright.base.vectors import Integers
from shardwright.errors import DataError, Notices, excerpt
from shardwright.schema.conform.rows import nesting_of
from shardwright.schema.infer.profile import Contents, Profile, Sign, profile_rows
from shardwright.sources.formats.opening import Pieces, naming
from shardwright.sources.formats.text.stream import TO_THE_END, Head, TextForm, read_blocks
from shardwright.sources.model import Chunk, Reading, Source, SurveyedFile
from shardwright.sources.registry import without_compression
from shardwright.table import by_object, paths_to
from shardwright.table.arrays import from_bytes
from shardwright.table.files import InputFile
from shardwright.table.nested.flatten import Columns, Place, TooSparseError, rows_from_dicts, too_many_keys
from shardwright.table.nested.nesting import USUAL, Nesting
from shardwright.table.rows import BadRowError, Fault, Rows

_BLOCK_BYTES = 4 << 20
_CAREFUL_BYTES = _REWRITE_BYTES = 1 << 20
_CAREFUL_LINES = 4096
_FEW_LINES = 512  # Fewer are not worth a batch of their own.
_NESTED = Contents(signs=Sign.EXACT_KEYS)
_BREAK, _WHOLE_LINES, _ROW = map(re.compile, (rb"\n", rb"(?s).*\n", rb"\S[^\n]*\n?"))
_STEPS = np.zeros(256, np.int8)  # How each byte changes the depth.
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
_MATTERS = bytes(byte in b'[]{},"\r\n' for byte in range(256))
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


class _JsonLayout(NamedTuple):
    form: TextForm
    nesting: Nesting
    twins: tuple[str, ...] = ()  # Keys that differ from another in letter case alone.


class _JsonSurvey(NamedTuple):
    rows: int = 0
    lines: int = 0
    profile: Profile = Profile()


class JsonLinesSource(Source):
    def plan(self, file: InputFile, reading: Reading) -> list[Chunk]:
        head = Head(file, reading.options.encoding)
        text, form = head.data.strip(), head.form
        if text.partition(b"\n")[0].rstrip() == b"{":
            raise DataError(
                f"{file.url} starts with a JSON object that is spread over several lines. If it holds rows, "
                "make it one array or an object on each line, as `jq -c .` does. If it only describes the "
                "data beside it, name the data with a glob."
            )
        if text.startswith(b"["):
            form = replace(form, rewrite=items_as_lines)
        elif b"\r" in text and b"\n" not in text:
            form = replace(form, rewrite=_with_line_feeds)
        layout = _JsonLayout(form, nesting_of(reading.declared, reading.also))
        ranges = reading.byte_ranges(0, file.size - form.bom_bytes) if form.is_seekable else [(0, file.size)]
        return [Chunk(file, "jsonl", start, end, layout) for start, end in ranges]

    def survey(self, chunk: Chunk, reading: Reading) -> _JsonSurvey:
        survey = _JsonSurvey()
        for rows, lines in _batches(chunk, chunk.layout.nesting, reading.most_rows):
            profile = survey.profile.merge(profile_rows(rows, weigh_numbers=reading.infers)).as_one_file()
            survey = _JsonSurvey(survey.rows + rows.input_rows, survey.lines + lines, profile)
            if len(profile.contents) > MAX_COLUMNS:
                name, count = Counter(name.partition("/")[0] for name in profile.contents).most_common(1)[0]
                widest = name if count > len(profile.contents) // 2 else ""
                raise DataError(f"{chunk.file.url}: {too_many_keys(widest)}")
        return survey

    def combine(self, surveys: Sequence[tuple[Chunk, _JsonSurvey]], reading: Reading) -> SurveyedFile:
        chunks, names, values, row, line = [], [], Profile(), 0, 1
        for chunk, survey in surveys:
            if reading.most_rows and row + survey.rows > reading.most_rows:  # Each survey went as far.
                survey = self.survey(chunk, replace(reading, most_rows=reading.most_rows - row))
            if bad := survey.profile.first_bad:
                bad = replace(bad, row=bad.row + row, line=bad.line and bad.line + line - 1)
            values = values.merge(Profile(survey.profile.contents, first_bad=bad))
            names += survey.profile.names()
            chunks.append(replace(chunk, first_row=row, rows=survey.rows, first_line=line))
            row, line = row + survey.rows, line + survey.lines
            if row == reading.most_rows:
                break
        if row == 1 and reading.is_one_file and not (reading.options.format or reading.most_rows):
            _refuse_table_as_row(chunks[0], values)
        columns = {name: _NESTED if "/" in name else None for name in by_object(names)}
        paths = dict.fromkeys(path for name in columns for path in paths_to(name))
        spellings = Counter(map(str.casefold, paths))
        twins = tuple(path for path in paths if spellings[path.casefold()] > 1)
        layout = chunks[0].layout._replace(twins=twins)
        chunks = [replace(chunk, layout=layout, file_rows=row) for chunk in chunks]
        return SurveyedFile(chunks, Profile.of_columns(chunks[0].file, columns).merge(values))

    def read(self, chunk: Chunk, reading: Reading, notices: Notices) -> Iterator[Rows]:
        # Maps are those of the user's schema, as in the survey. An inferred one may only seem to have some.
        nesting = nesting_of(reading.declared, reading.also)
        for rows, _ in _batches(chunk, replace(nesting, as_maps=chunk.layout.nesting.as_maps)):
            nothing = pa.nulls(len(rows))
            for name in chunk.layout.twins:  # So that one is never taken for another that the batch lacks.
                rows.columns.setdefault(name, nothing)
            if rows.input_rows:
                yield rows


def _refuse_table_as_row(chunk: Chunk, values: Profile) -> None:
    """pandas and web services write a whole table as one object, which is also a valid line."""
    has_lists = any(type.shape for each in values.contents.values() for type in each.types)
    is_nested = has_lists or any("/" in name for name in values.contents)
    is_document = without_compression(chunk.file.url).lower().endswith(".json")
    if is_nested and is_document and chunk.layout.form.rewrite is not items_as_lines:
        raise DataError(
            f"{chunk.file.url} is one JSON object, which would be a single row. Save its rows as an array, "
            "as `jq .data` or pandas' to_json(orient='records') does. If it is one row, pass --format jsonl."
        )


def _batches(chunk: Chunk, nesting: Nesting, most_rows: int | None = None) -> Iterator[tuple[Rows, int]]:
    """Batches of rows, each with the count of lines that it took."""
    row, line = chunk.first_row, chunk.first_line
    for data in _whole_lines(chunk):
        if most_rows is not None:  # Later lines must leave no trace in the types.
            wanted = chunk.first_row + most_rows - row
            last = next(itertools.islice(_ROW.finditer(data), wanted - 1, None), None)
            data = data[: last.end()] if last else data
        while data:
            with naming(chunk.file.url):
                rows, size, lines = _batch(chunk.file, data, row, line, nesting)
            data, row, line = data[size:], row + rows.input_rows, line + lines
            if chunk.layout.form.rewrite is items_as_lines:  # Then the file's own lines are not known.
                rows.lines, rows.rejected = None, [replace(b, line=None) for b in rows.rejected]
            yield rows, lines
        if row - chunk.first_row == most_rows:
            return


def _batch(file: InputFile, data: memoryview, row: int, line: int, nesting: Nesting) -> tuple[Rows, int, int]:
    """The next rows, with the bytes and the lines that they took."""
    most_lines = _CAREFUL_LINES
    if nesting == USUAL:
        size, count, places, columns = scan_lines(data)
        if columns is None and count >= _FEW_LINES:
            size, count, places, columns = scan_lines(data[:size])
        if columns is not None:
            split = functools.cache(lambda: bytes(data[:size]).split(b"\n"))
            return replace(_blank_rows(split, places, file, row, line), columns=columns), size, count
        most_lines = count + _FEW_LINES
    text = bytes(data[: _line_end(data, _CAREFUL_BYTES)]).removesuffix(b"\n")
    lines = text.split(b"\n", most_lines)[:most_lines]
    while True:
        try:
            return parse_lines(lines, file, row, line, nesting), sum(map(len, lines)) + len(lines), len(lines)
        except TooSparseError as error:
            if len(lines) == 1:
                raise DataError(f"line {line}: {error}") from None
            lines = lines[: len(lines) // 2]


def _line_end(data: memoryview, start: int) -> int:
    return found.end() if (found := _BREAK.search(data, start)) else len(data)


def _blank_rows(
    lines: Callable[[], list[bytes]], places: Integers, file: InputFile, first_row: int, first_line: int
) -> Rows:
    """A row for each of the lines at these places. The lines are needed only to show a bad row."""

    def raw(number: int) -> str:
        return lines()[int(places[number - first_row])].rstrip(b"\r").decode(errors="backslashreplace")

    return Rows({}, np.arange(len(places)) + first_row, file, places + first_line, raw=raw)


def _whole_lines(chunk: Chunk) -> Iterator[memoryview]:
    form: TextForm = chunk.layout.form
    # From one byte before, the first line is always the end of one that the previous chunk owns.
    start, is_foreign = max(chunk.start - 1, 0), chunk.start > 0
    end = chunk.end if form.is_seekable else TO_THE_END
    for block in read_blocks(form, chunk.file, start, end, _BLOCK_BYTES):
        data = block.data
        first = _line_end(data, 0) if is_foreign else 0
        is_foreign = is_foreign and not _BREAK.search(data, 0, first)
        if last := _BREAK.search(data, min(block.stop - 1, len(data))):
            block.used = last.end()
        elif block.final or is_foreign:
            block.used = len(data)
        elif last := _WHOLE_LINES.match(data):
            block.used = last.end()
        yield data[first : block.used]


def _with_line_feeds(stream: BinaryIO, url: str) -> Pieces:
    """For a file whose lines end with CR alone."""
    while block := stream.read(_REWRITE_BYTES):
        yield block.replace(b"\r", b"\n")


def items_as_lines(stream: BinaryIO, url: str) -> Pieces:
    """One array's brackets and commas become line breaks, and its own line breaks spaces.

    Memory stays bounded, and the parser of lines checks each item.
    """
    depth, quotes, escape = 0, 0, b""
    while block := stream.read(_REWRITE_BYTES):
        plain = (escape + block).replace(b"\\\\", b"..").replace(b'\\"', b"..")[len(escape) :]
        escape = b"\\" if plain.endswith(b"\\") else b""
        places = np.flatnonzero(np.frombuffer(plain.translate(_MATTERS), np.bool_))
        text = np.frombuffer(block, np.uint8).copy()
        found = text[places]
        counts = quotes + np.cumsum(found == ord('"'))
        is_outside = counts % 2 == 0
        steps = _STEPS[found] * is_outside
        depths = depth + np.cumsum(steps)
        is_break = (found == ord("\n")) | (found == ord("\r"))
        text[places[is_break]] = np.where(is_outside[is_break], ord(" "), 0)  # A string may hold neither.
        text[places[(depths == 1) & ((steps == 1) | (is_outside & (found == ord(","))))]] = ord("\n")
        if len(ends := places[(depths == 0) & (steps == -1)]):
            rest = block[ends[0] + 1 :]
            while not rest.strip() and (rest := stream.read(_REWRITE_BYTES)):
                pass
            if rest or block[ends[0]] != ord("]"):
                raise DataError(
                    f"{url} starts with a JSON array, but is not one array. A file must hold one array of "
                    "objects, or an object on each line."
                )
            yield text[: ends[0]].tobytes()
            return
        if len(places):
            depth, quotes = int(depths[-1]), int(counts[-1])
        yield text.tobytes()
    raise DataError(f"{url}: the JSON array never ends, so the file was cut short or has a stray quote.")


def scan_lines(data: Any) -> tuple[int, int, Integers, Columns | None]:
    """As many whole lines as make a batch: their bytes and count, the place of each row, and the columns.

    There are no columns if the scan ended at a line that needs the careful path.
    """
    size, count, places, root = _kernel.scan_json(data, MAX_NESTING, BATCH_CELLS)
    place = Place({})
    columns = _of_node(root[0][1], place) if root else None
    if place.faults:  # Two values of some row have one name, once their keys are joined.
        size, count, columns = 0, 0, None
    return size, count, np.frombuffer(places, np.int64), columns


def _of_node(node: Any, place: Place) -> Columns:
    """The values at one path of keys, from a track for each sort of them."""
    slots, has_objects, tracks, children = node
    members, parts = dict(children), list[Columns]()
    items = members.pop(None, None)
    for sort, nulls, *data in tracks:
        if sort == _LIST:
            lists = functools.partial(from_bytes, length=slots, data=data, nulls=nulls)
            inner = _of_node(items, place.items())
            parts.append({name: lists(pa.list_(each.type), children=[each]) for name, each in inner.items()})
        else:
            parts.append({place.name: from_bytes(_TYPES[sort], slots, data, nulls)})
    if has_objects:  # The careful path has them before strings.
        keyed = [_of_node(member, place.member(key)) for key, member in members.items()]
        objects = place.joined([place.for_objects(slots, len(keyed)), *keyed])
        parts.insert(sum(sort != _STRING for sort, *_ in tracks), objects)
    return place.joined(parts) if parts else {place.name: pa.nulls(slots)}


def parse_lines(lines: list[bytes], file: InputFile, row: int, line: int, nesting: Nesting) -> Rows:
    places = [place for place, text in enumerate(lines) if text and not text.isspace()]
    texts = lines if len(places) == len(lines) else [lines[place] for place in places]
    rows = _blank_rows(lambda: lines, np.array(places, np.int64), file, row, line)
    if (objects := _decode_quickly(texts)) is None:
        results = [(_decode_quickly([text]) or [_decode_carefully(text)])[0] for text in texts]
        rows = rows.reject({index: each for index, each in enumerate(results) if isinstance(each, Fault)})
        objects = [each for each in results if not isinstance(each, Fault)]
    return rows_from_dicts(objects, rows, nesting, BATCH_CELLS if len(lines) > 1 else _ROW_CELLS)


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
    except BadRowError as error:
        return error.fault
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
        raise BadRowError("an object has the same key twice", key)
    return result


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise BadRowError("a number is too large for float64", text, "Put it in quotes.")
    return number
