"""What every input format offers.

A file is read in two passes. The survey finds exactly where its chunks start, counts their rows and,
unless the schema is declared, profiles their columns. The second pass then knows every row's number.

A file that knows more of a column than its Arrow type shows (float64, a fixed shape, an image, a label's
classes) says so in `SurveyedFile.features`. That counts as declared wherever the user's schema would have the
column inferred, provided that all files with the column say the same. Otherwise it is inferred from the
profile, which must therefore still describe it. Give a label's values as names: a number can be taken for a
name, and the user may declare the classes in another order.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

from shardwright.errors import DataError, Notices
from shardwright.table import paths_to
from shardwright.table.files import InputFile

if TYPE_CHECKING:
    from shardwright.schema.infer.profile import Profile
    from shardwright.schema.model import Feature, Schema
    from shardwright.sources.options import ReadOptions
    from shardwright.table.rows import Rows

CHUNK_BYTES = 32 << 20

_LEAST_CHUNK_BYTES = 4 << 20
# Fixed, because chunks decide the batches that a map sees, and those must not depend on the workers.
_CHUNKS_IN_A_ROUND = 16


@dataclass(frozen=True)
class Reading:
    """How a job reads its files."""

    options: ReadOptions
    declared: Schema | None = None  # The schema of the input, where the user gave one.
    also: tuple[str, ...] = ()  # Columns to read though they may not be features, such as split keys.
    picked: tuple[str, ...] = ()  # Where the steps keep only some columns: patterns for all that they use.
    chunk_bytes: int = CHUNK_BYTES
    most_rows: int | None = None  # Under --limit, a survey that reads rows stops after so many.
    dropped: tuple[str, ...] = ()  # With a map, what the schema of its output lists under `drop`.
    is_one_file: bool = False
    classes: tuple[str, ...] = ()  # For --format images, the names of all the files' folders.

    @property
    def infers(self) -> bool:
        return self.declared is None or not self.declared.is_complete

    def unwanted(self, names: Iterable[str]) -> set[str]:
        """Those of the top-level columns of which the job uses nothing."""
        if self.declared is None:
            return set()
        used = {name.casefold() for name in (*self.declared.sources, *self.also)}
        around = {path for name in used for path in paths_to(name)}
        if self.declared.infer_others:
            names = set(names).intersection(self.declared.drop)
        return {n for n in names if n.casefold() not in around and used.isdisjoint(paths_to(n.casefold()))}

    def refuse_unknown(self, file: InputFile, types: Mapping[str, str]) -> frozenset[str]:
        """Stop if the job uses one of these columns of unknown logical types. Otherwise give their names."""
        from shardwright.table.logical import type_refusal

        if used := sorted(types.keys() - self.unwanted(types) - {*self.dropped}):
            raise DataError(f"{file.url}: {type_refusal(used[0], types[used[0]])}")
        return frozenset(types)

    def for_input_of(self, size: int) -> Reading:
        """With a count of chunks that workers can share evenly, so that none waits long for another."""
        rounds = math.ceil(max(size, 1) / (_CHUNKS_IN_A_ROUND * self.chunk_bytes))
        even = math.ceil(size / (_CHUNKS_IN_A_ROUND * rounds))
        return replace(self, chunk_bytes=min(self.chunk_bytes, max(even, _LEAST_CHUNK_BYTES)))

    def byte_ranges(self, start: int, end: int) -> list[tuple[int, int]]:
        return self.ranges(start, end, end - start)

    def ranges(self, start: int, end: int, size: int) -> list[tuple[int, int]]:
        """Positions that span `size` bytes, cut evenly, since a nearly empty chunk leaves a worker idle."""
        count = max(1, min(end - start, math.ceil(size / self.chunk_bytes)))
        return list(pairwise(start + (end - start) * part // count for part in range(count + 1)))


@dataclass(frozen=True)
class Chunk:
    """A part of a file that one task reads. `start`, `end` and `layout` mean what its format says."""

    file: InputFile
    format: str
    start: int
    end: int
    layout: Any = None
    # The rest is known once the file is surveyed. Bad rows count as rows; headers and blank lines do not.
    first_row: int = 0
    rows: int = 0
    file_rows: int = 0
    first_line: int = 1
    summary: SurveyedFile | None = None  # Where a footer tells all, the file's first planned chunk has it.
    unknown: frozenset[str] = frozenset()  # The file's columns of unknown logical types. They are not read.

    @property
    def name(self) -> str:
        """Among the chunks of one job."""
        return f"{self.file.index} {self.start} {self.end} {self.first_row}"


@dataclass
class SurveyedFile:
    """A surveyed file. `profile` names all its columns, and describes their values if the job infers."""

    chunks: list[Chunk]
    profile: Profile
    notices: Notices = field(default_factory=Notices)
    guesses: dict[str, str] = field(default_factory=dict)  # Option name to the value that was detected.
    features: tuple[Feature, ...] = ()  # What the file says that its columns are.
    footer: bytes | None = None  # The lineage of an exported dataset.
    marks: frozenset[tuple[str, str]] = frozenset()  # The columns whose numbers show a decimal mark, with it.


class Source(ABC):
    """An input format. All that it returns is small and can be pickled, except for `Rows`.

    A format with a footer writes only `plan` and `read`: its chunks know their `rows` and `summary`.
    """

    # The columns whose text it gives in one of several spellings: `padded` ones without their trailing
    # spaces, `uuid` ones in lower case, `inet` hosts with no mask, and `json` as the database writes it.
    respelled: Mapping[str, str] = {}

    @abstractmethod
    def plan(self, file: InputFile, reading: Reading) -> list[Chunk]:
        """Look at the file's head or footer, and cut it into one or more chunks."""

    def survey(self, chunk: Chunk, reading: Reading) -> Any:
        """Learn what `combine` needs to know of one chunk. Chunks are surveyed in parallel."""
        return None

    def combine(self, surveys: Sequence[tuple[Chunk, Any]], reading: Reading) -> SurveyedFile:
        """Join one file's surveys, given in order, into exact chunks."""
        planned = [chunk for chunk, _ in surveys]
        *firsts, total = accumulate((chunk.rows for chunk in planned), initial=0)
        chunks = [
            replace(chunk, first_row=first, file_rows=total, summary=None)
            for chunk, first in zip(planned, firsts, strict=True)
        ]
        assert planned[0].summary is not None
        return replace(planned[0].summary, chunks=chunks)

    @abstractmethod
    def read(self, chunk: Chunk, reading: Reading, notices: Notices) -> Iterator[Rows]:
        """A surveyed chunk's rows, in batches of a few megabytes."""

    def list(self, location: str, snapshot: str | None, notices: Notices) -> Sequence[InputFile]:
        """For a dataset, or a kind of table in `listing/tables.py`: the live files of one snapshot."""
        raise NotImplementedError(f"{type(self).__name__} has a table sign, so it must list its files.")
