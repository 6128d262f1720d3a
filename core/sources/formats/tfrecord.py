"""TFRecord files of `tf.train.Example`, plain or compressed, whose records must be found with no index."""

import functools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardwright.dataset.arrow import arrow_array
from shardwright.errors import DataError, Notices
from shardwright.example.decode import (
    BadExampleError,
    Decoder,
    Holdings,
    add_keys,
    survey_keys,
    values_of_type,
)
from shardwright.records.files import LOCAL_READ_BYTES, REMOTE_READ_BYTES
from shardwright.records.frames import (
    BAD_PAYLOAD,
    HEADER_BYTES,
    BrokenStreamError,
    Frames,
    Payloads,
    checked_length,
    in_batches,
    scan_frames,
)
from shardwright.schema.infer.profile import Contents, Profile, Sign
from shardwright.schema.model import AUTO, Schema
from shardwright.sources.formats.opening import BinaryFile, FileRange, detect_compression, open_decompressed
from shardwright.sources.model import Chunk, Reading, Source, SurveyedFile
from shardwright.storage import is_local
from shardwright.table.arrays import ValueType, either, typed_as
from shardwright.table.files import InputFile
from shardwright.table.rows import Rows

BATCH_RECORDS = 16_384
BATCH_BYTES = 4 << 20  # With more, the records leave the cache before they are decoded.

_NO_END = 2**63 - 1  # Ends the one chunk of a compressed file.
_TEXT = ("string", "bytes", "label", "file")

# The upper half of a length, and a CRC that is not zero, which keeps runs of zeros from matching.
_LIKE_A_HEADER = rb"\0(?=\0\0\0(?!\0\0\0\0))"
_OTHER_PAYLOAD = "Leave the file out, or write its records as tf.train.Example."
_ZLIB = re.compile(rb"\x78[\x01\x5e\x9c\xda]")


class _TfRecordSurvey(NamedTuple):
    """Of the records that start in a chunk's range, from a guess at the first. `combine` checks the guess."""

    start: int | None = None
    end: int = 0
    rows: int = 0
    keys: Mapping[str, Holdings] = {}
    problem: bool = False


class TfRecordSource(Source):
    """A chunk has the records that start in its range. Once surveyed, its `layout` has the file's keys."""

    def plan(self, file: InputFile, reading: Reading) -> list[Chunk]:
        ranges = [(0, _NO_END)] if compression_of(file) else reading.byte_ranges(0, file.size)
        return [Chunk(file, "tfrecord", start, end) for start, end in ranges]

    def survey(self, chunk: Chunk, reading: Reading) -> _TfRecordSurvey:
        if (start := chunk.start and _likely_start(chunk)) is None:
            return _TfRecordSurvey()
        try:
            return _surveyed(replace(chunk, start=start), reading.most_rows)
        except DataError:  # The guess may be wrong, or the damage beyond the limit.
            return _TfRecordSurvey(problem=True)

    def combine(self, surveys: Sequence[tuple[Chunk, Any]], reading: Reading) -> SurveyedFile:
        file, keys = surveys[0][0].file, dict[str, Holdings]()
        chunks, at, rows, most = [], 0, 0, reading.most_rows
        for planned, found in surveys:
            if at >= planned.end or rows == most:
                continue
            chunk = replace(planned, start=at, first_row=rows)
            if found.start != at or most:
                found = _surveyed(chunk, most and most - rows)
            add_keys(keys, found.keys)
            chunks.append(replace(chunk, rows=found.rows))
            at, rows = found.end, rows + found.rows
        keys = dict(sorted(keys.items()))
        columns = {key: key_contents(held.dtypes, held.shape) for key, held in keys.items()}
        chunks = [replace(chunk, layout=keys, file_rows=rows) for chunk in chunks]
        return SurveyedFile(chunks, Profile.of_columns(file, columns))

    def read(self, chunk: Chunk, reading: Reading, notices: Notices) -> Iterator[Rows]:
        keys = _as_wanted(chunk.layout, reading.declared)
        decoder = Decoder([held.field(key) for key, held in keys.items() if len(held.dtypes) < 2])
        mixed = {key: held for key, held in keys.items() if len(held.dtypes) > 1}
        row, runs = chunk.first_row, map(Payloads.of, _stretches(chunk, chunk.rows))
        for records in in_batches(runs, BATCH_RECORDS, BATCH_BYTES):
            decoded = zip(decoder.fields, decoder.columns_of(records), strict=True)
            columns = {each.key: arrow_array(each, column) for each, column in decoded}
            columns |= {key: _of_mixed_kinds(records, key, held) for key, held in mixed.items()}
            yield Rows(columns, np.arange(row, row := row + len(records)), chunk.file)


def _stretches(chunk: Chunk, most: int | None) -> Iterator[Frames]:
    """The records that start in the chunk, or the first of them. What follows them is not checked."""
    row, at, left = chunk.first_row, chunk.start, _NO_END if most is None else most
    runs = sound_frames(pieces_of(chunk.file, at, decompress=chunk.end == _NO_END), chunk.file.url, row)
    try:
        while left and at < chunk.end and (frames := next(runs, None)):
            count = min(left, int(frames.offsets[:-1].searchsorted(chunk.end - at)))
            yield _first(frames, count)
            row, at, left = row + count, at + int(frames.offsets[count]), left - count
    except BrokenStreamError as error:
        raise unreadable(chunk.file, row, at, error) from None


def _surveyed(chunk: Chunk, most: int | None) -> _TfRecordSurvey:
    end, rows, keys = chunk.start, 0, dict[str, Holdings]()
    for stretch in _stretches(chunk, most):
        offsets = end + stretch.offsets
        try:
            survey_keys(keys, Payloads.of(stretch))
        except BadExampleError as error:
            raise unreadable(chunk.file, stretch.first + error.row, offsets[error.row], error) from None
        end, rows = int(offsets[-1]), rows + stretch.records
    return _TfRecordSurvey(chunk.start, end, rows, keys)


def _likely_start(chunk: Chunk) -> int | None:
    """The first place in its range that has a sound header. It may yet lie inside another record."""
    with BinaryFile(chunk.file, "TFRecord") as file:
        for found in file.find(_LIKE_A_HEADER, chunk.start + 4, min(chunk.end + 4, file.size - 7)):
            if checked_length(file.read_at(found - 4, HEADER_BYTES)) is not None:
                return found - 4
    return None


def key_contents(kinds: Collection[str], shape: tuple[int, ...]) -> Contents:
    types = frozenset(ValueType(kind, shape) for kind in kinds) or frozenset([ValueType(None)])
    return Contents(types, signs=Sign.EXACT_KEYS | (Sign.FRACTION if "float32" in kinds else Sign.NONE))


def _as_wanted(keys: Mapping[str, Holdings], schema: Schema | None) -> dict[str, Holdings]:
    """An Example does not tell a scalar from a list of one, so the schema does."""
    features = {feature.source.casefold(): feature for feature in schema.features} if schema else {}
    features |= {feature.source: feature for feature in schema.features} if schema else {}
    wanted = dict(keys)
    for key, held in keys.items():
        if (feature := features.get(key) or features.get(key.casefold())) is None:
            continue
        holds_text_to_parse = feature.separator or ("string" in held.dtypes and feature.type not in _TEXT)
        if not feature.shape and feature.type not in ("boxes", AUTO):
            wanted[key] = held._replace(empty=0)  # Then an empty list is a gap, as TFX means it.
        elif (feature.shape or feature.type == "boxes") and not holds_text_to_parse:
            wanted[key] = held._replace(empty=1)
    return wanted


def _of_mixed_kinds(records: Payloads, key: str, held: Holdings) -> pa.Array:
    members = []
    for dtype in held.dtypes:
        lists = values_of_type(records, key, dtype)
        cells = lists if held.shape else (values[0] if values else None for values in lists)
        members.append(pa.array(list(cells), typed_as(dtype, len(held.shape))))
    return functools.reduce(either, members)


def compression_of(file: InputFile) -> str | None:
    """A valid header is looked for first, since a record's length may look like the start of a gzip file."""
    with BinaryFile(file, "TFRecord") as opened:
        head = opened.read(HEADER_BYTES)
    if not head or (len(head) == HEADER_BYTES and checked_length(head) is not None):
        return None
    if _ZLIB.match(head):
        raise DataError(
            f"{file.url} seems to be compressed with ZLIB, which cannot be read. Write it plain or with GZIP."
        )
    return detect_compression(head)


def pieces_of(file: InputFile, start: int = 0, decompress: bool = False) -> Iterator[bytes]:
    step = LOCAL_READ_BYTES if decompress or is_local(file.url) else REMOTE_READ_BYTES // 4
    with open_decompressed(file, to_the_end=True) if decompress else FileRange(file, start) as stream:
        while piece := stream.read(step):
            yield piece


def sound_frames(pieces: Iterable[bytes], url: str, first: int = 0) -> Iterator[Frames]:
    """The records before the first damaged one, at which `BrokenStreamError` is raised."""
    for frames in scan_frames(pieces, check_payloads=True, url=url, first=first):
        if frames.damaged:
            yield _first(frames, frames.damaged[0])
            raise BrokenStreamError(BAD_PAYLOAD)
        yield frames


def _first(frames: Frames, count: int) -> Frames:
    return frames._replace(offsets=frames.offsets[: count + 1], damaged=[])


def unreadable(
    file: InputFile, record: int, offset: int, problem: Exception, advice: str = _OTHER_PAYLOAD
) -> DataError:
    """`offset` counts the bytes of the content, once it is decompressed."""
    if isinstance(problem, BrokenStreamError):
        advice = "Copy or write the file again." if record else "It is damaged, or is no TFRecord file."
    return DataError(f"{file.url}, record {record:,} at byte {offset:,}: {problem}. {advice}")
