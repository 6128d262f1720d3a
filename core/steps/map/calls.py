"""Calling a map on a slice of rows. Arrow goes in and comes out, so that this can run in any process."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from shardwright import _kernel
from shardwright.base import lazy
from shardwright.base.vectors import Integers
from shardwright.errors import DataError, UsageError, excerpt
from shardwright.runtime.pool import Check
from shardwright.steps.map.code import Function, NamedCode, ObjectCode, line_of_error
from shardwright.steps.map.watch import noting
from shardwright.table.logical import check_known
from shardwright.table.nested.flatten import Copier, flatten_batch, rows_from_dicts
from shardwright.table.rows import Fault, Faults

ROW_COLUMN = "__row__"
PIECE_BYTES = 16 << 20  # A piece ends once the map's results take so much memory in Python.
_FAILURES_OF_A_BROKEN_MAP = 50
SAMPLE_ROWS = 3


@dataclass
class MapOutput:
    """What a map made of the next so many rows. The rows made of one are never parted."""

    input_rows: int
    made: pa.RecordBatch
    parents: Integers  # For each row that was made, the index of its input row in the piece, ascending.
    faults: Faults  # The input rows on which the map failed.
    unfit: Faults = field(default_factory=dict)  # The rows in `parents` that Arrow cannot hold.
    reads: set[bytes] = field(default_factory=set)


class MapCalls:
    """A piece ends at the 1st, 2nd, 4th, 8th failure and so on, so that a broken map is soon stopped."""

    def __init__(self, name: str, code: NamedCode | ObjectCode) -> None:
        self.name, self.code, self._watch = name, code, code.watch
        self.check: Check = lambda: None  # A `Caller` sets its own, which no worker process gets.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.code)

    @lazy
    def function(self) -> Function:
        return self.code.load()

    def run(self, task: pa.RecordBatch) -> Iterator[MapOutput]:
        """Files are noted only while the map runs, and not while the caller has a piece."""
        pieces = self._pieces(task)
        while piece := noting(self._watch, next, pieces, None):
            piece.reads = self._watch.take() if self._watch else set()
            yield piece

    def sample(self, task: pa.RecordBatch) -> Iterator[str]:
        """What becomes of the first few rows, to compare processes by."""
        for piece in noting(self._watch, list, self._pieces(task.slice(0, SAMPLE_ROWS))):
            reasons = {index: fault.reason for index, fault in piece.faults.items()}
            yield repr((_values(_by_name(piece.made), 0), piece.parents.tolist(), reasons))

    def _pieces(self, task: pa.RecordBatch) -> Iterator[MapOutput]:
        raise NotImplementedError

    def _fault(self, error: BaseException) -> Fault:
        if isinstance(error, MemoryError):  # The row is not to blame.
            raise error
        fix = f"See {self.name}{line_of_error(error)}."
        message = str(error.args[0] if isinstance(error, KeyError) and error.args else error)
        return Fault(f"the map raised {type(error).__name__}", None, excerpt(message, 200), fix)


class RowCalls(MapCalls):
    def _pieces(self, task: pa.RecordBatch) -> Iterator[MapOutput]:
        function, blank, unreadable = self.function, dict.fromkeys(task.schema.names), Faults()
        columns = [_as_python(name, column, unreadable) for name, column in _by_name(task).items()]
        start = failures = 0
        while start < len(task):
            made, parents, faults, copier = list[Any](), list[int](), Faults(), Copier()
            for index in range(start, len(task)):
                self.check()
                try:
                    if (fault := unreadable.get(index)) is None:
                        results = copier.rows_of(function(_kernel.row_at(blank, columns, index)))
                        made += results
                        parents += [index - start] * len(results)
                except (Exception, SystemExit) as error:
                    fault = self._fault(error)
                if fault:
                    faults[index - start] = fault
                    failures += 1
                if copier.bytes > PIECE_BYTES or (fault and failures.bit_count() == 1):
                    break
            flat = rows_from_dicts(made)
            made.clear()
            unfit = {bad.row: bad.fault for bad in flat.rejected}
            batch = pa.record_batch(flat.columns)
            yield MapOutput(index + 1 - start, batch, np.array(parents, np.int64), faults, unfit)
            start = index + 1


class BatchCalls(MapCalls):
    def _pieces(self, task: pa.RecordBatch) -> Iterator[MapOutput]:
        if not isinstance(result := self._try(task), Fault):
            yield self._piece(task, task, result, {})
            return
        start, faults = 0, {}
        for failures, (index, fault) in enumerate(self._faults_in(task, 0, result), 1):
            faults[index - start] = fault
            if failures == index + 1 == _FAILURES_OF_A_BROKEN_MAP and self._try(task.slice(0, 0)) == fault:
                raise DataError(f"{_describe(fault)} It does so whatever the rows.")
            if failures.bit_count() == 1:
                yield self._without(faults, task.slice(start, index + 1 - start))
                start, faults = index + 1, {}
        if start < len(task):
            yield self._without(faults, task.slice(start))

    def _try(self, batch: pa.RecordBatch) -> Any:
        self.check()
        function = self.function
        try:
            result = function(batch)
            return pa.table(dict(result)) if isinstance(result, Mapping) else result
        except (Exception, SystemExit) as error:
            return self._fault(error)

    def _faults_in(self, batch: pa.RecordBatch, start: int, fault: Fault) -> Iterator[tuple[int, Fault]]:
        """Halves a batch that failed, until the rows that the function fails on stand alone."""
        if len(batch) == 1:
            yield start, fault
            return
        for first, end in itertools.pairwise((0, len(batch) // 2, len(batch))):
            half = batch.slice(first, end - first)
            if isinstance(result := self._try(half), Fault):
                yield from self._faults_in(half, start + first, result)

    def _without(self, faults: Faults, rows: pa.RecordBatch) -> MapOutput:
        good = rows.take(np.delete(np.arange(len(rows)), list(faults)))
        result = self._try(good) if len(good) else None
        if isinstance(result, Fault):
            raise DataError(f"{_describe(result)} It does so on a batch, but on none of its rows alone.")
        return self._piece(rows, good, result, faults)

    def _piece(self, rows: pa.RecordBatch, good: pa.RecordBatch, result: Any, faults: Faults) -> MapOutput:
        columns, numbers = self._in_order(result, good)
        # Copied, since the next call may fill the same NumPy buffer.
        columns = {name: pa.concat_arrays([column]) for name, column in columns.items()}
        if len(good) > 1:
            self._check_independent(good, columns, numbers)
        parents = np.searchsorted(rows[ROW_COLUMN].to_numpy(), numbers)
        return MapOutput(len(rows), pa.record_batch(columns), parents, faults)

    def _in_order(self, result: Any, batch: pa.RecordBatch) -> tuple[dict[str, pa.Array], Integers]:
        """The result's flat columns, in the order of the input rows, and the number of each one's input."""
        given = batch[ROW_COLUMN].to_numpy()
        if result is None:
            return {}, given[:0]
        if not isinstance(result, pa.RecordBatch | pa.Table):
            raise UsageError(
                f"The map {self.name} returned a {type(result).__name__}. It must return a pyarrow "
                "RecordBatch or Table, or a dict of columns."
            )
        check_known(result.schema)
        columns = flatten_batch(result)
        row_column = columns.pop(ROW_COLUMN, None)
        if row_column is None and len(result) in (0, len(batch)):
            return columns, given[: len(result)]
        numbers = None if row_column is None else row_column.to_numpy(zero_copy_only=False)
        if numbers is None or not np.isin(numbers, given).all():
            raise UsageError(
                f"The map {self.name} filters or repeats rows, so its result must keep the column "
                f"{ROW_COLUMN!r} unchanged. That says which input row each came from."
            )
        if (numbers[1:] < numbers[:-1]).any():
            order = np.argsort(numbers, kind="stable")
            return {name: column.take(order) for name, column in columns.items()}, numbers[order]
        return columns, numbers

    def _check_independent(
        self, batch: pa.RecordBatch, columns: dict[str, pa.Array], numbers: Integers
    ) -> None:
        """Tries the last row alone. A random function passes, since two tries of it differ too."""
        last = batch.slice(len(batch) - 1)

        def alone() -> Any:
            result = self._try(last)
            return None if isinstance(result, Fault) else _values(self._in_order(result, last)[0], 0)

        together = _values(columns, int(np.searchsorted(numbers, last[ROW_COLUMN][0].as_py())))
        if (first := alone()) is not None and not _are_close(first, together) and _are_close(first, alone()):
            raise UsageError(
                f"The map {self.name} gives a row another result alone than in a batch, so the dataset would "
                "depend on how the input is cut up. Work out means, ranks and vocabularies beforehand, and "
                f"keep the column {ROW_COLUMN!r} when you sort or join."
            )


def _by_name(batch: pa.RecordBatch) -> dict[str, pa.Array]:
    return dict(zip(batch.schema.names, batch.columns, strict=True))


def _describe(fault: Fault) -> str:
    return f"{fault.reason[0].upper()}{fault.reason[1:]}: {fault.found}. {fault.fix}"


def _as_python(name: str, column: pa.Array, faults: Faults) -> list[Any]:
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError):
        values = []
    for index, scalar in enumerate(column):
        try:
            values.append(scalar.as_py())
        except (ValueError, OverflowError):
            values.append(None)
            faults[index] = Fault("the time lies outside Python's range", name, fix="Use --map-batches.")
    return values


def _values(columns: dict[str, pa.Array], start: int) -> list[Any]:
    """What the rows from `start` on hold, leaving out the columns in which they hold nothing."""
    tails = {name: _as_python(name, column.slice(start), {}) for name, column in sorted(columns.items())}
    return [[name, tail] for name, tail in tails.items() if any(value not in (None, []) for value in tail)]


def _are_close(first: Any, second: Any) -> bool:
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_are_close, first, second))
    if isinstance(first, float) and isinstance(second, float):
        both_nan = math.isnan(first) and math.isnan(second)
        return both_nan or math.isclose(first, second, rel_tol=1e-2, abs_tol=1e-4)
    return bool(first == second)
