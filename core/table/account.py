"""What became of the rows that were read."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from shardwright.base.notices import Notices
from shardwright.storage.reads import Reads
from shardwright.table.rows import BadRow, Rows

RowPlace = tuple[int, int]  # A file's index, and a row's number in it.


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
        self.rejected.sort(key=_place)
        end = len(self.rejected) if last is None else bisect_right(self.rejected, last, key=_place)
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


def _place(bad: BadRow) -> RowPlace:
    return bad.file_index, bad.row
