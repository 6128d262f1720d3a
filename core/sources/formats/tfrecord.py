"""TFRecord files of `tf.train.Example`, plain or compressed, whose records must be found with no index."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardwright.base.notices import Notices
from shardwright.dataset.arrow import arrow_array
from shardwright.errors import DataError
from shardwright.example.decode import BadExampleError, Decoder
from shardwright.example.decode_keys import Holdings, add_keys, survey_keys, values_of_type
from shardwright.records.files import LOCAL_READ_BYTES, REMOTE_READ_BYTES
from shardwright.records.frames import (
    BAD_PAYLOAD,
    HEADER_BYTES,
    BrokenStreamError,
    Frames,
    checked_length,
    scan_frames,
)
from shardwright.records.payloads import Payloads, Stretch, in_bounded_batches
from shardwright.schema.infer.contents import Contents, Sign
from shardwright.schema.infer.profile import Profile
from shardwright.schema.model import AUTO, Schema
from shardwright.sources.formats.compression import FileRange, detect_compression, open_decompressed
from shardwright.sources.model import Chunk, Reading, Source, SurveyedFile
from shardwright.storage import is_local
from shardwright.table.arrays import ValueType, either, typed_as
from shardwright.table.files import InputFile
from shardwright.table.rows import Rows

BATCH_RECORDS = 16_384
BATCH_BYTES = 4 << 20  # With more, the records leave the cache before they are decoded.

_TEXT = ("string", "bytes", "label", "file")

# The upper half of a length, and a CRC that is not zero, which keeps runs of zeros from matching.
_LIKE_A_HEADER = re.compile(rb"\0\0\0\0(?!\0\0\0\0)")
_OTHER_PAYLOAD = "Leave the file out, or write its records as tf.train.Example."
_ZLIB = re.compile(rb"\x78[\x01\x5e\x9c\xda]")


class _TfRecordLayout(NamedTuple):
    is_compressed: bool
    keys: Mapping[str, Holdings] = {}  # Of the whole file, once it is surveyed.


@dataclass
class _TfRecordSurvey:
    """Of the records that start in a chunk's range."""

    begin: int | None
    end: int = 0
    rows: int = 0
    keys: dict[str, Holdings] = field(default_factory=dict)
    problem: Exception | None = None  # With the record that starts at `end`.


class TfRecordSource(Source):
    def plan(self, file: InputFile, reading: Reading) -> list[Chunk]:
        if compression_of(file):
            return [Chunk(file, "tfrecord", 0, 2**63 - 1, _TfRecordLayout(True))]
        ranges = reading.byte_ranges(0, file.size)
        return [Chunk(file, "tfrecord", start, end, _TfRecordLayout(False)) for start, end in ranges]

    def survey(self, chunk: Chunk, reading: Reading) -> _TfRecordSurvey:
        begin = chunk.start and likely_start(chunk.file, chunk.start, chunk.end)
        return _TfRecordSurvey(None) if begin is None else _survey_from(begin, chunk, reading)

    def combine(self, surveys: Sequence[tuple[Chunk, Any]], reading: Reading) -> SurveyedFile:
        file, keys = surveys[0][0].file, dict[str, Holdings]()
        chunks, at, rows = [], 0, 0
        for chunk, found in surveys:
            if at >= chunk.end or (reading.most_rows and rows >= reading.most_rows):
                continue
            if found.begin != at or reading.most_rows:
                left = reading.most_rows and reading.most_rows - rows
                found = _survey_from(at, chunk, replace(reading, most_rows=left))
            if found.problem:
                raise unreadable(file, rows + found.rows, found.end, found.problem)
            add_keys(keys, found.keys)
            chunks.append(replace(chunk, start=at, end=found.end, first_row=rows, rows=found.rows))
            at, rows = found.end, rows + found.rows
        layout = _TfRecordLayout(surveys[0][0].layout.is_compressed, dict(sorted(keys.items())))
        profile = Profile.of_columns(file, {key: _contents(held) for key, held in layout.keys.items()})
        return SurveyedFile([replace(chunk, layout=layout, file_rows=rows) for chunk in chunks], profile)

    def read(self, chunk: Chunk, reading: Reading, notices: Notices) -> Iterator[Rows]:
        keys = _as_wanted(chunk.layout.keys, reading.declared)
        decoder = Decoder([held.field(key) for key, held in keys.items() if len(held.dtypes) < 2])
        mixed = {key: held for key, held in keys.items() if len(held.dtypes) > 1}
        row = chunk.first_row
        for records in in_bounded_batches(_runs(chunk), BATCH_RECORDS, BATCH_BYTES):
            decoded = zip(decoder.fields, decoder.columns_of(records), strict=True)
            columns = {each.key: arrow_array(each, column) for each, column in decoded}
            columns |= {key: _of_mixed_kinds(records, key, held) for key, held in mixed.items()}
            yield Rows(columns, np.arange(row, row := row + len(records)), chunk.file)


def _frames(chunk: Chunk, at: int, most: int | None) -> Iterator[Frames]:
    """The records from byte `at` on that start in the chunk. What follows them is not checked."""
    left = 2**63 if most is None else most
    if at >= chunk.end or not left:
        return
    for frames in sound_frames(pieces_of(chunk.file, at, chunk.layout.is_compressed)):
        count = min(left, int(frames.offsets[:-1].searchsorted(chunk.end - at)))
        yield first_frames(frames, count)
        at, left = at + int(frames.offsets[count]), left - count
        if at >= chunk.end or not left:
            return


def _survey_from(begin: int, chunk: Chunk, reading: Reading) -> _TfRecordSurvey:
    found = _TfRecordSurvey(begin, begin)
    try:
        for frames in _frames(chunk, begin, reading.most_rows):
            count = frames.records
            try:
                survey_keys(found.keys, Payloads.of(Stretch(chunk.file.url, 0, frames)))
            except BadExampleError as error:
                count = error.row
                raise
            finally:
                found.rows, found.end = found.rows + count, found.end + int(frames.offsets[count])
    except (BrokenStreamError, BadExampleError) as error:
        found.problem = error
    return found


def _runs(chunk: Chunk) -> Iterator[Payloads]:
    row, at = chunk.first_row, chunk.start
    try:
        for frames in _frames(chunk, at, chunk.rows):
            yield Payloads.of(Stretch(chunk.file.url, row, frames))
            row, at = row + frames.records, at + int(frames.offsets[-1])
    except BrokenStreamError as error:
        raise unreadable(chunk.file, row, at, error) from None


def _contents(held: Holdings) -> Contents:
    types = frozenset(ValueType(dtype, held.shape) for dtype in held.dtypes) or frozenset([ValueType(None)])
    return Contents(types, signs=Sign.EXACT_KEYS | (Sign.FRACTION if "float32" in held.dtypes else Sign.NONE))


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
    with closing(FileRange(file)) as stream:
        head = stream.read(HEADER_BYTES) or b""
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


def likely_start(file: InputFile, start: int, end: int) -> int | None:
    """The first place in a range that has a sound header. It may yet lie inside another record."""
    data = b""
    for piece in pieces_of(file, start):
        data, at = data + piece, 4
        while (found := _LIKE_A_HEADER.search(data, at)) and found.end() + 4 <= len(data):
            begin, at = found.start() - 4, found.start() + 1
            if checked_length(data[begin : begin + HEADER_BYTES]) is not None:
                return start + begin if start + begin < end else None
        kept = data[1 - HEADER_BYTES :]
        start, data = start + len(data) - len(kept), kept
        if start >= end:
            break
    return None


def sound_frames(pieces: Iterable[bytes]) -> Iterator[Frames]:
    """The records before the first damaged one, at which `BrokenStreamError` is raised."""
    for frames in scan_frames(pieces, check_payloads=True):
        if frames.damaged:
            yield first_frames(frames, frames.damaged[0])
            raise BrokenStreamError(BAD_PAYLOAD)
        yield frames


def first_frames(frames: Frames, count: int) -> Frames:
    return Frames(frames.data, frames.offsets[: count + 1], [])


def unreadable(
    file: InputFile, record: int, offset: int, problem: Exception, advice: str = _OTHER_PAYLOAD
) -> DataError:
    """`offset` counts the bytes of the content, once it is decompressed."""
    if isinstance(problem, BrokenStreamError):
        advice = "Copy or write the file again." if record else "It is damaged, or is no TFRecord file."
    return DataError(f"{file.url}, record {record:,} at byte {offset:,}: {problem}. {advice}")
