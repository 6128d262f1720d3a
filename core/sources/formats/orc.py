"""ORC files, read by stripe."""

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import pyarrow as pa
from pyarrow import orc

from shardwright.errors import DataError
from shardwright.sources.formats.batches import BatchSource, FileOutline, Part
from shardwright.sources.formats.opening import NO_FOOTER, BinaryFile
from shardwright.sources.model import Chunk, Reading, SurveyedFile
from shardwright.table.files import InputFile
from shardwright.table.logical import JAVA_ORC
from shardwright.table.nested.nesting import Nesting

_MAGIC = b"ORC"
_SEAM = rb"\x03ORC.ORC"  # The end of one file and the start of the next.
_TOO_FAR = (
    "a timestamp lies outside the years 1677 to 2262, which Arrow's reader of ORC cannot hold. "
    "Leave the column out with a schema, or export the table as Parquet."
)


class OrcSource(BatchSource):
    """Positions count stripes."""

    format = "orc"

    def outline(self, file: InputFile) -> FileOutline:
        with BinaryFile(file, "ORC") as opened:
            reader = _open(opened)
            opened.refuse_joined(_SEAM, reader.content_length, file.size - reader.file_footer_length)
            schema = reader.schema
            if reader.writer == "ORC_JAVA":
                schema = schema.with_metadata({**(schema.metadata or {}), JAVA_ORC: b""})
            return FileOutline(schema, 0, reader.nstripes, reader.nrows)

    def combine(self, surveys: Sequence[tuple[Chunk, Any]], reading: Reading) -> SurveyedFile:
        surveyed = super().combine(surveys, reading)
        if any("timestamp" in each.kinds for each in surveyed.profile.contents.values()) and _wraps_times():
            raise DataError(
                f"{surveys[0][0].file.url} has timestamps, and pyarrow {pa.__version__} misreads those "
                "outside the years 1677 to 2262 with no error. Upgrade pyarrow."
            )
        return surveyed

    def parts(self, chunk: Chunk, unwanted: Collection[str], nesting: Nesting) -> Iterator[Part]:
        with BinaryFile(chunk.file, "ORC") as opened:
            reader = _open(opened)
            names = reader.schema.names
            # Arrow takes a dot for a step into a struct, and no columns for all.
            can_choose = not any("." in name or "`" in name for name in names)
            for index in range(chunk.start, chunk.end):
                opened.place = f"stripe {index + 1:,}"
                wanted = [name for name in names if name not in unwanted] or names[:1]
                try:
                    batch = reader.read_stripe(index, wanted if can_choose else None)
                except pa.ArrowInvalid as error:
                    if "out of range for nanosecond" in str(error):
                        raise DataError(f"{opened.url}, {opened.place}: {_TOO_FAR}") from error
                    raise
                yield Part.checked(batch, index + 1)


def _open(file: BinaryFile) -> orc.ORCFile:
    if file.read_at(0, len(_MAGIC)) != _MAGIC:
        raise file.of_another_format()
    try:
        return orc.ORCFile(file)
    except (pa.ArrowException, OSError):
        if file.read_at(file.size - 4, 3) == _MAGIC:  # Early files do not end with it.
            raise
        raise file.damaged(NO_FOOTER) from None


@functools.cache
def _wraps_times() -> bool:
    sink = pa.BufferOutputStream()
    orc.write_table(pa.table({"far": pa.array([2**37], pa.timestamp("s"))}), sink)
    try:
        far = orc.read_table(pa.BufferReader(sink.getvalue()))["far"]
    except pa.ArrowInvalid:
        return False
    return bool(far.cast(pa.timestamp("s"), safe=False)[0].value != 2**37)
