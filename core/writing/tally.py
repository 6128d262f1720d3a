"""A run's tally of rows: setting bad ones aside, and the bounds that it must keep to be committed."""

import json
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Self

from shardwright import storage
from shardwright.commit.target import StagedFile, Target
from shardwright.dataset.layout import REJECTS, fit_path
from shardwright.dataset.manifest import Manifest, RowCounts
from shardwright.errors import DataError, UsageError, counted, suggest
from shardwright.schema.model import Schema
from shardwright.shuffle.blocks import KeyHistogram
from shardwright.steps.fitted.lineage import VOCABULARY
from shardwright.steps.fitted.vocabulary import unknown_shares
from shardwright.steps.needed import ANY_KEY
from shardwright.steps.splitting import check_split_count
from shardwright.table.rows import Account, BadRow, Fault, RowPlace
from shardwright.writing.options import OTHERS, WriteOptions

_HELD_BYTES = 16 << 20
_ID_DIGITS = 16  # Before each line of a part, in hexadecimal.

_MORE_UNKNOWN = 0.3  # Than in a fit's own data.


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


def check_bounds(options: WriteOptions, schema: Schema, rows: RowCounts, missing: Mapping[str, int]) -> None:
    """A dataset must also keep them to pass for up to date."""
    if rows.read + rows.added != rows.written + rows.rejected + rows.dropped:
        raise DataError(f"Rows were lost or doubled, so nothing is committed: {rows}. Please report this.")
    if rows.rejected > options.rejects_allowed(rows.read):
        raise DataError(
            f"Found {counted(rows.rejected, 'bad row')}, over --max-rejects {options.max_rejects}."
        )
    if rows.written == 0 and options.min_rows != 0:
        why = f"all {rows.read:,} were rejected or dropped" if rows.read else "the input holds none"
        if rows.read and rows.dropped == rows.read:
            why = f"the map or the steps dropped all {rows.read:,}"
        raise DataError(f"There are no rows to write: {why}. To allow an empty dataset, give --min-rows 0.")
    if options.min_rows and rows.written < options.min_rows:
        raise DataError(f"Found {counted(rows.written, 'row')}, under --min-rows {options.min_rows}.")
    if options.max_rows is not None and rows.written > options.max_rows:
        raise DataError(f"Found {counted(rows.written, 'row')}, over --max-rows {options.max_rows}.")
    check_bounded_features(options, schema)
    for feature in schema.features:
        bound = (options.max_missing or {}).get(feature.name)
        gaps = missing.get(feature.fields()[0].key, 0)
        if bound is not None and gaps > round(bound * rows.written, 6):
            raise DataError(
                f"Feature {feature.name!r} is missing from {gaps:,} of {rows.written:,} rows "
                f"({gaps / rows.written:.1%}), over --max-missing {bound * 100:g}%."
            )


def check_unknown(options: WriteOptions, manifest: Manifest) -> None:
    given, records = options.max_unknown or {}, [each for each in manifest.steps if each.name == VOCABULARY]
    names = [remark.rpartition(": ")[0] for record in records for remark in record.remarks]
    for name in sorted(given.keys() - {OTHERS, *names}):
        raise UsageError(
            f"--max-unknown: {name!r} has no vocabulary. {suggest(name, names, 'columns with one')}"
        )
    for nth, record in enumerate(records):
        basis = (manifest.fit_bases or {}).get(fit_path(VOCABULARY, nth), {})
        for name, share in unknown_shares(record.counts).items():
            bound, own = given.get(name, given.get(OTHERS)), basis[name].unknown if name in basis else None
            why = f"over --max-unknown {(bound or 0) * 100:g}%"
            if bound is None and own is not None:
                bound, why = own + _MORE_UNKNOWN, f"against {own:.1%} in the data that it was fitted on"
            if bound is not None and round(share - bound, 9) > 0:
                fix = "Check the input. If the tokens are new, give the step `grow: true`"
                if record.settings.get("grow"):
                    fix = "Check the input. To let it `grow` further, raise `max_size` or lower `min_count`"
                raise DataError(
                    f"{share:.1%} of the values of {name!r} are unknown to its vocabulary, {why}. {fix}. "
                    f"To allow them, give --max-unknown {name}={math.ceil(round(share * 100, 6))}%."
                )


def check_bounded_features(options: WriteOptions, schema: Schema) -> None:
    names = [feature.name for feature in schema.features]
    for flag, bounds in (("--max-missing", options.max_missing), ("--max-drift", options.max_drift)):
        for name in bounds or ():
            if name not in names and (flag, name) != ("--max-drift", OTHERS):
                raise UsageError(f"{flag}: there is no feature {name!r}. {suggest(name, names, 'features')}")
