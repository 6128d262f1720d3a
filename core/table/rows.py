"""A batch of rows that remembers where each came from, and the account of what became of them."""

from __future__ import annotations

import json
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from shardwright.base.vectors import Integers, Keys
from shardwright.errors import DataError, Notices, excerpt
from shardwright.storage.reads import Reads
from shardwright.table.arrays import Mask, to_mask
from shardwright.table.files import CellStyle, InputFile

# A row's id has its number in the low bits, and above them the index of its file among all the files of
# the job. A second table numbers its files after those of the first, so ids never collide.
ROW_BITS = 40
_PART_BITS = 20
OTHER_TYPE = "Declare another type for it in the schema."  # The usual fix for a value that does not fit.
RowPlace = tuple[int, int]  # A file's index, and a row's number in it.


@dataclass(frozen=True)
class Fault:
    """Why a row is bad. `reason` holds nothing from the row, so that rejects can be counted by it."""

    reason: str
    column: str | None = None
    found: str | None = None  # Short and printable: see `errors.excerpt`.
    fix: str | None = None


Faults = dict[int, Fault]  # By the index of a row in its batch.


def faults_at(
    values: pa.Array, bad: Mask, reason: str, fix: str = OTHER_TYPE, column: str | None = None
) -> Faults:
    return {index: Fault(reason, column, shown(values, index), fix) for index in np.flatnonzero(bad).tolist()}


def shown(values: pa.Array, index: int) -> str:
    try:
        value = values[index].as_py()
    except (ValueError, OverflowError):  # Python cannot hold every Arrow value.
        return f"a {values[index].type}"
    return excerpt(value if isinstance(value, str | bytes | int | float | list) else str(value))


def attempted(convert: Callable[[Any], Any], values: Sequence[Any], errors: Any) -> tuple[list[Any], Mask]:
    """Each value converted, and where that raised one of the `errors`. There, and for None, it is None."""
    results, failed = [None] * len(values), np.zeros(len(values), bool)
    for index, value in enumerate(values):
        try:
            results[index] = None if value is None else convert(value)
        except errors:
            failed[index] = True
    return results, failed


class BadRowError(Exception):
    """Ends the work on one row. The step that catches it rejects the row with its `fault`."""

    def __init__(self, reason: str, found: Any = None, fix: str | None = None) -> None:
        self.fault = Fault(reason, None, None if found is None else excerpt(found), fix)


@dataclass(frozen=True)
class BadRow:
    file: str | None
    row: int  # From 0, among the file's rows.
    line: int | None  # From 1, in a text file.
    fault: Fault
    raw: str
    file_index: int = 0

    @property
    def id(self) -> int:
        return self.file_index << ROW_BITS | self.row

    def __str__(self) -> str:
        fault = self.fault
        place = [self.file or "input", f"row {self.row + 1}" if self.line is None else f"line {self.line}"]
        if fault.column is not None:
            place.append(f"column {fault.column!r}")
        found = "" if fault.found is None else f", found {fault.found}"
        return f"{', '.join(place)}: {fault.reason}{found}. {fault.fix or ''}".rstrip()


class Hidden(NamedTuple):
    """Names values that travel with the rows for a later node of the plan, and that no step sees."""

    purpose: str  # One word.
    column: str = ""


SPLIT_INPUT = "split"  # The purpose of a column that decides splits, kept as it was read.
AFTER_SPLITS = "later"  # The purpose of values that a step looks at again once the rows have their splits.


@dataclass
class Rows:
    """Flat columns of one length: each holds scalars or (nested) lists of them, never structs or maps."""

    columns: dict[str, pa.Array]
    numbers: Integers  # Each row's number in its file, from 0, ascending.
    file: InputFile | None = None
    lines: Integers | None = None
    # The columns that are still untyped cells of text, where an empty cell is null, and how to read them.
    cells: dict[str, CellStyle] = field(default_factory=dict)
    raw: Callable[[int], str] | None = None  # The text of a row, by its number in the file.
    parts: Integers | None = None  # Each row's index among what a map made of one input row.
    hidden: dict[Hidden, pa.Array] = field(default_factory=dict)
    rejected: list[BadRow] = field(default_factory=list)
    dropped: int = 0  # Input rows of which nothing was made.
    added: int = 0  # Rows that were made beyond one for each input row.
    file_rows: int = 0  # How many its file has.
    origins: Sequence[InputFile] = ()  # Once files are mixed: all of them. `numbers` are then ids.
    splits: pa.DictionaryArray | None = None  # Each row's, once they are assigned.
    groups: Keys | None = None  # For the step of a regrouper.
    # What a step has to say, and figures of its own for the manifest. All batches of a worker share them.
    notices: Notices = field(default_factory=Notices)
    counts: Counter[str] = field(default_factory=Counter)
    reads: Reads = field(default_factory=Reads)  # The files that were read for them, besides the inputs.

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def input_rows(self) -> int:
        """How many rows of the input this batch accounts for."""
        return len(self) + len(self.rejected) + self.dropped - self.added

    @property
    def ids(self) -> Keys | None:
        """Ids grow through the input, and rows made of one share its id. Rows of a PCollection have none."""
        if self.file is None and not self.origins:
            return None
        return self.numbers.astype(np.uint64) + np.uint64(self.file.index << ROW_BITS if self.file else 0)

    def with_columns(self, columns: Mapping[str, pa.Array]) -> Rows:
        """A copy with these columns added, or in the place of those of their names."""
        outdated = {Hidden(SPLIT_INPUT, name) for name in columns} if self.hidden else ()
        hidden = {name: values for name, values in self.hidden.items() if name not in outdated}
        return replace(self, columns={**self.columns, **columns}, hidden=hidden)

    def where(self, wanted: pa.Array | Mask) -> Rows:
        """The rows for which `wanted` is true. The others count as dropped."""
        indices = np.flatnonzero(to_mask(wanted) if isinstance(wanted, pa.Array) else wanted)
        if len(indices) == len(self):
            return self
        return replace(self.take(indices), dropped=self.dropped + len(self) - len(indices))

    def repeat(self, times: Integers) -> Rows:
        """Each row so many times in a run, which counts as dropping or adding rows."""
        parents = np.repeat(np.arange(len(self)), times)
        made, fruitful = self.take(parents), np.count_nonzero(times)
        parts = np.arange(len(parents)) - np.searchsorted(parents, parents)
        if made.parts is not None and len(parents):
            if parts.max() >> _PART_BITS or made.parts.max() >> (63 - _PART_BITS):
                raise DataError("Too many rows were made of one, in several steps. Make them in one step.")
            parts += made.parts << _PART_BITS
        dropped, added = self.dropped + len(self) - fruitful, self.added + len(parents) - fruitful
        return replace(made, parts=parts, dropped=int(dropped), added=int(added))

    def reject(self, faults: Mapping[int, Fault]) -> Rows:
        """Set aside the rows at these indices of the batch."""
        if not faults:
            return self
        kept = self.take(np.delete(np.arange(len(self)), list(faults)))
        kept.rejected = self.rejected + [self._bad_row(i, faults[i]) for i in sorted(faults)]
        return kept

    def take(self, which: Integers | slice) -> Rows:
        """A copy with only these rows. It keeps the account of rejected, dropped and added rows."""

        def part(array: Any) -> Any:
            if array is None:
                return None
            return array[which] if isinstance(which, slice) else array.take(which)

        return replace(
            self,
            columns={name: part(column) for name, column in self.columns.items()},
            hidden={name: part(values) for name, values in self.hidden.items()},
            **{name: part(getattr(self, name)) for name in ("numbers", "lines", "parts", "splits", "groups")},
        )

    def _bad_row(self, index: int, fault: Fault) -> BadRow:
        number = int(self.numbers[index])
        line = None if self.lines is None else int(self.lines[index]) or None
        raw = self.raw(number) if self.raw else self._as_json(index)
        file = self.origins[number >> ROW_BITS] if self.origins else self.file
        if file is None:
            return BadRow(None, number, line, fault, raw)
        return BadRow(file.url, number & (1 << ROW_BITS) - 1, line, fault, raw, file.index)

    def _as_json(self, index: int) -> str:
        def value(column: pa.Array) -> object:
            try:
                return column[index].as_py()
            except (ValueError, OverflowError):  # Python cannot hold every Arrow value.
                return f"<{column.type}>"

        return json.dumps({name: value(column) for name, column in self.columns.items()}, default=str)


def error_at(rows: Rows, index: int, fault: Fault) -> DataError:
    """For a fault that stops the job, whatever its budget of bad rows."""
    return DataError(str(rows._bad_row(index, fault)))


def with_hidden(rows: Rows, more: Mapping[Hidden, pa.Array]) -> Rows:
    return replace(rows, hidden={**rows.hidden, **more})


@dataclass
class Account:
    read: int = 0
    dropped: int = 0
    added: int = 0
    rejected: list[BadRow] = field(default_factory=list)  # Until someone takes them.
    # By each step's number: its `rows_in` and `rows_out`, and what else it counts.
    steps: defaultdict[int, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    notices: Notices = field(default_factory=Notices)
    reads: Reads = field(default_factory=Reads)
    # Called amid a batch with the last row that is through every step, if that is known. It may raise.
    after_piece: Callable[[RowPlace | None], None] | None = field(default=None, compare=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"after_piece": None}

    def absorb(self, rows: Rows) -> Rows:
        """Moves the batch's rejected, dropped and added rows to this account."""
        if rows.notices is self.notices and not (rows.rejected or rows.dropped or rows.added):
            return rows
        self.dropped += rows.dropped
        self.added += rows.added
        file = rows.file
        self.rejected += (replace(bad, file_index=file.index) if file else bad for bad in rows.rejected)
        return replace(rows, rejected=[], dropped=0, added=0, notices=self.notices, reads=self.reads)

    def take_rejected(self, last: RowPlace | None = None) -> list[BadRow]:
        """Removes and gives the rejected rows in input order, as far as the `last` row."""
        place = attrgetter("file_index", "row")
        self.rejected.sort(key=place)
        end = len(self.rejected) if last is None else bisect_right(self.rejected, last, key=place)
        taken, self.rejected = self.rejected[:end], self.rejected[end:]
        return taken

    def merge(self, other: Self) -> Self:
        self.read += other.read
        self.dropped += other.dropped
        self.added += other.added
        self.rejected += other.rejected
        for number, counts in other.steps.items():
            self.steps[number].update(counts)
        self.notices.merge(other.notices)
        self.reads.merge(other.reads)
        return self
