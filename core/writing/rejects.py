"""A run's tally of rows, and its bad rows: setting them aside, and refusing a run that has too many."""

import json
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Self

from shardwright import storage
from shardwright.commit.target import StagedFile, Target
from shardwright.dataset.layout import REJECTS
from shardwright.dataset.manifest import RowCounts
from shardwright.errors import DataError, counted
from shardwright.plan.needed import ANY_KEY
from shardwright.shuffle.blocks import KeyHistogram
from shardwright.steps.splitting import check_split_count
from shardwright.table.rows import Account, BadRow, Fault, RowPlace
from shardwright.writing.options import WriteOptions

_HELD_BYTES = 16 << 20
_ID_DIGITS = 16  # Before each line of a part, in hexadecimal.


@dataclass
class Tally(Account):
    """What the workers saw and made while encoding. Its size does not grow with the rows."""

    splits: dict[str, KeyHistogram] = field(default_factory=dict)
    missing: Counter[str] = field(default_factory=Counter)
    rejects: Counter[str] = field(default_factory=Counter)  # By reason.
    first_bad: BadRow | None = None
    reject_files: list[tuple[bytes, StagedFile]] = field(default_factory=list)  # Each with its first id.

    def add_records(self, split: str, histogram: KeyHistogram) -> None:
        self.splits[split] = self.splits[split].merge(histogram) if split in self.splits else histogram
        check_split_count(len(self.splits))

    def merge(self, other: Self) -> Self:
        for split, histogram in other.splits.items():
            self.add_records(split, histogram)
        self.missing.update(other.missing)
        self.rejects.update(other.rejects)
        self.first_bad = _first_of(self.first_bad, other.first_bad)
        self.reject_files += other.reject_files
        return super().merge(other)

    def records_in(self, split: str) -> int:
        return int(self.splits[split].records.sum()) if split in self.splits else 0

    def counts(self) -> RowCounts:
        written = sum(map(self.records_in, self.splits))
        return RowCounts(self.read, written, self.rejects.total(), self.dropped, self.added)


def _first_of(*rows: BadRow | None) -> BadRow | None:
    return min(filter(None, rows), key=lambda bad: (bad.file_index, bad.row, str(bad)), default=None)


class RejectLog:
    """Stages one worker's bad rows in parts, which `join_rejects` puts in input order.

    A pass that is not `final` only holds them to the budget, since a later one meets them again.
    """

    def __init__(self, target: Target | None, options: WriteOptions | None, final: bool) -> None:
        self.account = Tally()
        self.input_rows: int | None = None  # Of the whole job, where they were counted.
        self.earlier = Tally()  # The worker's accounts before this one, which count against the same budget.
        self.kept_columns: frozenset[str] | None = None  # Where the job leaves some out.
        self.stored_names: Collection[str] = ()  # Those may be named, even where their cells are not kept.
        self._target, self._options, self._final = target, options, final
        self._held: list[bytes] = []
        self._held_bytes = 0

    def after_batch(self, last: RowPlace | None = None) -> None:
        if not (bad_rows := self.account.take_rejected(last)):
            return
        for bad in bad_rows:
            fault = self._shown(bad.fault)
            reason = fault.reason if fault.column is None else f"{fault.column}: {fault.reason}"
            self.account.rejects[reason] += 1
            if self._final:
                self._hold(bad, fault)
        self._check(bad_rows)
        if self._held_bytes > _HELD_BYTES:
            self.after_chunk()

    def after_chunk(self) -> None:
        if self._held and self._target:
            part = self._target.stage_bytes(REJECTS, b"".join(self._held))
            self.account.reject_files.append((min(self._held)[:_ID_DIGITS], part))
            self._held, self._held_bytes = [], 0

    def _shown(self, fault: Fault) -> Fault:
        """Neither the cells nor the JSON keys of a column that the job leaves out may reach its output."""
        column = fault.column
        if self.kept_columns is None or (column or "").casefold() in self.kept_columns:
            return fault
        if column and "/" in column and column not in self.stored_names:
            column = f"{column.partition('/')[0]}/{ANY_KEY}"
        return Fault(fault.reason, column)

    def _hold(self, bad: BadRow, fault: Fault) -> None:
        place = {"file": bad.file, "line": bad.line, "row": bad.row + 1, "column": fault.column}
        raw = bad.raw if self.kept_columns is None else None
        entry = json.dumps({**place, "reason": fault.reason, "found": fault.found, "raw": raw})
        self._held.append(b"%016x%b\n" % (bad.id, entry.encode()))
        self._held_bytes += len(self._held[-1])

    def _check(self, bad_rows: list[BadRow]) -> None:
        if (options := self._options) is None:
            raise DataError(f"{bad_rows[0]} To set bad rows aside, give the Table itself to WriteDataset.")
        tally, earlier = self.account, self.earlier
        tally.first_bad = _first_of(tally.first_bad, replace(bad_rows[0], raw=""))
        so_far = Tally(read=tally.read + earlier.read, rejects=tally.rejects + earlier.rejects)
        so_far.first_bad = _first_of(tally.first_bad, earlier.first_bad)
        if isinstance(options.max_rejects, int):
            check_budget(so_far, options)
        elif self.input_rows is not None:  # Without that count, a percentage is checked only at the end.
            check_budget(so_far, options, self.input_rows)


class TrialLog(RejectLog):
    """For a pass that runs before any output is named. Without a budget, it lets every bad row by."""

    def __init__(self, max_rejects: int | str | None) -> None:
        options = WriteOptions(max_rejects=2**62 if max_rejects is None else max_rejects)
        super().__init__(None, options, final=False)
        self.waiting: list[BadRow] = []  # To be held with the good rows, for the pass that accounts for both.

    def _check(self, bad_rows: list[BadRow]) -> None:
        self.waiting += bad_rows
        super()._check(bad_rows)


def check_budget(tally: Tally, options: WriteOptions, input_rows: int | None = None) -> None:
    count, rows, first = tally.rejects.total(), input_rows or tally.read, tally.first_bad
    if count <= options.rejects_allowed(rows):
        return
    if options.max_rejects == 0:
        raise DataError(f"{first} To set bad rows aside and go on, give --max-rejects.")
    reasons = "; ".join(f"{reason} ({times:,})" for reason, times in tally.rejects.most_common(3))
    raise DataError(
        f"Found {counted(count, 'bad row')} among {rows:,}, over --max-rejects {options.max_rejects}: "
        f"{reasons}. One of them: {first}"
    )


def join_rejects(target: Target, tally: Tally) -> StagedFile:
    """Parts overlap only after a regrouping, so few lines wait at a time."""
    parts = sorted((first, part.url) for first, part in tally.reject_files)
    waiting: list[bytes] = []
    with target.stage(REJECTS) as joined:
        for (_, url), (following, _) in pairwise([*parts, (b"g", "")]):
            waiting = sorted(waiting + storage.store_for(url).read_bytes(url).splitlines(keepends=True))
            ready = bisect_left(waiting, following)
            joined.write(b"".join(line[_ID_DIGITS:] for line in waiting[:ready]))
            del waiting[:ready]
    return joined.result()
