"""A user's function, applied to rows before they are converted."""

import copy
import dataclasses
import inspect
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardwright.base.notices import log_notice
from shardwright.base.options import Fingerprint
from shardwright.errors import ShardwrightError, UsageError, excerpt
from shardwright.runtime.calling import Caller
from shardwright.runtime.runtime import Runtime
from shardwright.runtime.worker import WorkerLostError
from shardwright.schema.conform.rows import find_column
from shardwright.schema.model import Schema
from shardwright.steps.map.calls import ROW_COLUMN, SAMPLE_ROWS, BatchCalls, MapCalls, MapOutput, RowCalls
from shardwright.steps.map.code import Function, NamedCode, ObjectCode, other_fingerprints
from shardwright.steps.map.text import check_text_kept
from shardwright.steps.protocols import Step
from shardwright.steps.splitting.assign import PARENT, with_families
from shardwright.table.arrays import decoded, present, value_types
from shardwright.table.batches import are_equal, as_usual
from shardwright.table.rows import Rows, with_hidden

# Slices depend on neither time nor workers, since the order of a map's columns may depend on them.
_SLICES = 64
_ROWS_TRIED = 24
_FEWEST_ROWS, _MOST_ROWS, _ROWS_IN_A_BATCH = 32, 4096, 16_384


@dataclass(frozen=True)
class RowMap(Step):
    """A function of one row as a dict, or of a batch of rows as a `pyarrow.RecordBatch`."""

    caller: Caller
    name: str
    batches: bool
    declared: Schema | None = None  # Of its output.
    input_rows: int | None = None  # Of the whole job.
    source: Schema = dataclasses.field(default_factory=lambda: Schema(()))  # Of its input, with encodings.

    @classmethod
    def load(cls, spec: str | Function, batches: bool, data_version: str = "") -> "RowMap":
        """A module that was loaded for another `data_version` is loaded again, to read the data anew."""
        kind = BatchCalls if batches else RowCalls
        if isinstance(spec, str):
            calls = kind(spec, NamedCode.find(spec, data_version))
        elif callable(spec):
            named = spec if hasattr(spec, "__qualname__") else getattr(spec, "func", type(spec))
            calls = kind(f"{named.__module__}:{named.__qualname__}", ObjectCode.of(spec))
            calls.function = spec
        else:
            raise UsageError(f"Expected a function or MODULE:FUNCTION as the map, found {excerpt(spec)}.")
        function = calls.function
        try:
            inspect.signature(function).bind(None)
        except TypeError:
            taken = "a batch" if batches else "a row"
            raise UsageError(f"The map {calls.name} must take one argument: {taken}.") from None
        except ValueError:  # Some built-in functions have no signature.
            pass
        return cls(Caller(calls), calls.name, batches)

    @property
    def calls(self) -> MapCalls:
        assert isinstance(self.caller.work, MapCalls)
        return self.caller.work

    @property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint(self.fingerprint_text, self.calls.code.fingerprint.doubt)

    @property
    def fingerprint_text(self) -> str:
        """The fingerprint without its doubt, which does not reach workers."""
        return ("batches:" if self.batches else "rows:") + self.calls.code.fingerprint

    def is_code_of(self, stored: str) -> bool:
        """Whether it is the map that a manifest keeps as `NAME (FINGERPRINT)`, however each was given."""
        others = other_fingerprints(self.calls.function, stored.rpartition(" (")[0])
        return self.fingerprint in stored or any(f":{each})" in stored for each in others)

    def run_by(self, runtime: Runtime) -> "RowMap":
        if (why := self.calls.stays_because) and not runtime.is_local:
            fix = "Put it in a module, and name it as MODULE:FUNCTION."
            raise UsageError(f"The map cannot be sent to the workers, since {why}. {fix}")
        # The copy loads a function of its own, so that a run does not change the caller's.
        return dataclasses.replace(self, caller=runtime.executor.caller_of(copy.copy(self.calls)))

    def schema(self, schema: Schema) -> Schema:
        """Only its rows can tell."""
        return Schema((), infer_others=True)

    def apply(self, rows: Rows) -> Iterator[Rows]:
        """From conformed rows to the flat rows that the function makes of them, a piece at a time."""
        done, rows = 0, with_hidden(rows, {PARENT: pa.array(np.arange(len(rows)))})
        try:
            for piece in self.caller.results(self._slices(rows), rows.notices):
                rows.reads.lines |= piece.reads
                made = _rows_of(piece, rows, done)
                self._check_encoded(rows, made)
                made = with_families(made, rows, self.source)
                if self.declared:
                    check_text_kept(rows, made, self.declared)
                done += piece.input_rows
                yield made
        except WorkerLostError as ending:
            place = f"{rows.file.url if rows.file else 'the input'}, at or after row {rows.numbers[done] + 1}"
            raise ShardwrightError(
                f"A worker process {ending} while it ran the map {self.name} on {place}. If memory ran out, "
                "give fewer --workers. With --workers 1 the map runs in this process, where you can debug it."
            ) from None

    def is_repeatable(self, rows: Rows) -> bool:
        """Whether a killed run may resume. A map that counts or draws at random would go on differently."""
        task = next(self._slices(rows))[:_ROWS_TRIED]
        tried = [task.slice(start, SAMPLE_ROWS) for start in range(0, len(task), SAMPLE_ROWS)]
        if not (found := self.caller.is_repeatable(tried)):
            log_notice(f"The map {self.name} starts again, since a new process cannot repeat its results.")
        return found

    def _check_encoded(self, given: Rows, made: Rows) -> None:
        """An encoding goes with a column's name, so encoded values must stay as they are under theirs.

        New numbers in a plain column may be computed from encoded ones. Such columns are named in
        `made.counts` for the schema to say so, which is too late if the schema is complete already.
        """
        if not any(feature.encodings for feature in self.source.features):
            return
        for feature in self.source.features:
            name, key = feature.name, find_column(made, feature.name)
            if not key or name in made.counts or not (feature.encodings or _has_numbers(made.columns[key])):
                continue
            if _is_handed_on(given.columns[name].take(made.hidden[PARENT]), made.columns[key]):
                continue
            if feature.encodings:
                harm = "which is encoded in the input, so its values would lose the meaning of their encoding"
            elif self.declared and self.declared.is_complete:
                harm = "which would pass for a plain column though it may now be computed from encoded ones"
            else:
                made.counts[name] += 1
                continue
            raise UsageError(
                f"The map {self.name} changes {name!r}, {harm}. Return the result under a new name."
            )

    def _slices(self, rows: Rows) -> Iterator[pa.RecordBatch]:
        share = (self.input_rows or _SLICES * _MOST_ROWS) // _SLICES
        size = _ROWS_IN_A_BATCH if self.batches else min(max(share, _FEWEST_ROWS), _MOST_ROWS)
        plain = as_usual if self.batches else decoded
        for start in range(0, len(rows), size):
            columns = {name: plain(column.slice(start, size)) for name, column in rows.columns.items()}
            if self.batches:
                columns[ROW_COLUMN] = pa.array(rows.numbers[start : start + size])
            yield pa.record_batch(columns)


def _has_numbers(column: pa.Array) -> bool:
    return any(each.kind in ("int64", "float32") for each in value_types(column.type))


def _is_handed_on(before: pa.Array, after: pa.Array) -> bool:
    """Whether the values are the same, though some may be gone or be another type of number."""
    there, before = present(after), as_usual(before)
    try:
        return are_equal(as_usual(after).filter(there).cast(before.type), before.filter(there))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return False


def _rows_of(piece: MapOutput, rows: Rows, start: int) -> Rows:
    """The piece with the ids and the accounts of the rows that it was made of, which begin at `start`."""
    # Only a bad row needs its columns, and there may be thousands to cut.
    given = rows if piece.faults or piece.unfit else dataclasses.replace(rows, columns={})
    given = given.take(slice(start, start + piece.input_rows)).reject(piece.faults)
    times = np.delete(np.bincount(piece.parents, minlength=piece.input_rows), list(piece.faults))
    # A row that does not fit is reported with the columns of the input row that it came from.
    given = given if piece.unfit else dataclasses.replace(given, columns={})
    made = given.repeat(times).reject(piece.unfit)
    # Plain Rows, since what a map makes is not typed yet.
    fields = {field.name: getattr(made, field.name) for field in dataclasses.fields(Rows)}
    fields["columns"] = dict(zip(piece.made.schema.names, piece.made.columns, strict=True))
    return Rows(**fields)
