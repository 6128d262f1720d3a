"""A user's function, applied to rows before they are converted."""

import copy
import dataclasses
import inspect
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.errors import Notices, ShardwrightError, UsageError, excerpt, log_notice
from shardwright.runtime.pool import WorkerLostError
from shardwright.runtime.runtime import Runtime
from shardwright.schema.conform.casts import convert_column
from shardwright.schema.conform.rows import TypedRows, conform, find_column
from shardwright.schema.infer.profile import Profile
from shardwright.schema.model import Feature, Schema
from shardwright.steps.map.caller import Caller
from shardwright.steps.map.calls import ROW_COLUMN, SAMPLE_ROWS, BatchCalls, MapOutput, RowCalls
from shardwright.steps.map.code import Function, NamedCode, ObjectCode, other_fingerprints
from shardwright.steps.protocols import Step
from shardwright.steps.splitting import PARENT, with_families
from shardwright.steps.stage import Conform
from shardwright.table.arrays import Mask, decoded, kind_of, present, to_mask, value_types
from shardwright.table.batches import are_equal, as_usual
from shardwright.table.rows import Rows, with_hidden

# Slices depend on neither time nor workers, since the order of a map's columns may depend on them.
_SLICES = 64
_ROWS_TRIED = 24
_FEWEST_ROWS, _MOST_ROWS, _ROWS_IN_A_BATCH = 32, 4096, 16_384
_EXACT_TYPES = {"string", "bytes", "label", "int64"}  # These tell apart cells that are one float.
_PARSED_KINDS = ("int64", "float32", "bool")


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
            calls = kind(spec, NamedCode.named(spec).watched(data_version))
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
    def code(self) -> NamedCode | ObjectCode:
        return self.caller.calls.code

    @property
    def fingerprint(self) -> str:
        return ("batches:" if self.batches else "rows:") + self.code.fingerprint

    def is_code_of(self, stored: str) -> bool:
        """Whether it is the map that a manifest keeps as `NAME (FINGERPRINT)`, however each was given."""
        others = other_fingerprints(self.caller.calls.function, stored.rpartition(" (")[0])
        return self.fingerprint in stored or any(f":{each})" in stored for each in others)

    def run_by(self, runtime: Runtime) -> "RowMap":
        # The copy loads a function of its own, so that a run does not change the caller's.
        calls = copy.copy(self.caller.calls)
        if runtime.is_local:
            caller = runtime.keep(Caller(calls, runtime.workers, runtime.progress))
            runtime.after_scan.append(caller.rest)
            return dataclasses.replace(self, caller=caller)
        if why := self.code.stays_because:
            fix = "Put it in a module, and name it as MODULE:FUNCTION."
            raise UsageError(f"The map cannot be sent to the workers, since {why}. {fix}")
        return dataclasses.replace(self, caller=Caller(calls))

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


@dataclass
class _WithText(TypedRows):
    as_read: Rows | None = None


class MapInput(Conform):
    """Types the rows for a map. That loses a text such as 1.10, so it remembers them as they were read."""

    def apply(self, rows: Rows) -> Iterator[Rows]:
        yield _WithText(**vars(conform(rows, self.target, rows.notices)), as_read=rows)


def with_declared_text(source: Schema, declared: Schema | None, profile: Profile) -> Schema:
    """A map's input, in which cells stay as they are written if the schema declares their column as text."""
    features = declared.features if declared else ()
    wanted = {f.source.casefold() for f in features if f.type in ("string", "bytes") and not f.shape}
    wanted -= _typed_columns(profile)
    kept = (Feature(f.name, "string") if f.name.casefold() in wanted else f for f in source.features)
    return dataclasses.replace(source, features=tuple(kept))


def with_text_kept(source: Schema, declared: Schema | None, profile: Profile) -> Schema:
    """What to read a map's input by. A source leaves as text a column that is wanted as two types."""
    exact = {feature.type for feature in (declared.features if declared else ())} & _EXACT_TYPES
    at_risk = _PARSED_KINDS if exact - {"int64"} else ("float32",) if exact else ()
    numbers = (f for f in source.features if f.type.replace("float64", "float32") in at_risk)
    typed = _typed_columns(profile)
    cells = (feature for feature in numbers if feature.source.casefold() not in typed)
    twins = (Feature(f"{feature.name} as text", "string", column=feature.source) for feature in cells)
    return dataclasses.replace(source, features=(*source.features, *twins))


def _typed_columns(profile: Profile) -> set[str]:
    return {name.casefold() for name, found in profile.contents.items() if found.cells is None or found.types}


def check_text_kept(given: Rows, made: Rows, declared: Schema) -> None:
    """Stops where a value that the map handed on is stored otherwise than it would be with no map."""
    if not isinstance(given, _WithText) or (as_read := given.as_read) is None or not len(made):
        return
    for feature in (each for each in declared.features if each.type in _EXACT_TYPES and not each.shape):
        if not (key := find_column(made, feature.source)):
            continue
        result = made.columns[key]
        if (kind := kind_of(result.type)) not in (*_PARSED_KINDS, None) or kind == feature.type:
            continue
        parents, places = (np.searchsorted(rows.numbers, made.numbers) for rows in (given, as_read))
        for name, typed in given.columns.items():
            may_be_source = kind == kind_of(typed.type) if kind else name == key
            if not may_be_source or kind_of(typed.type) not in _PARSED_KINDS:
                continue
            source = find_column(as_read, name)
            if source is None or (source not in as_read.cells and as_read.columns[source].type == typed.type):
                continue
            handed_on = _equal(result, typed.take(parents))
            # Under another name, a few equal values may be chance.
            if not (handed_on.any() if name == key else handed_on.all()):
                continue
            style = as_read.cells.get(source)
            direct, _ = convert_column(as_read.columns[source].take(places), style, feature, Notices())
            stored, _ = convert_column(result, None, feature, Notices())
            if (handed_on & present(direct) & ~_equal(direct, stored)).any():
                fix = "pass --all-text if the file is CSV" if style else "quote its values in the file"
                raise UsageError(
                    f"Column {name!r} does not reach the map as text, so feature {feature.name!r} would "
                    "differ from the file: 1.10 becomes 1.1, a long number loses digits and NA goes missing. "
                    f"To keep the text, {fix}, and let the map parse the numbers that it needs."
                )


def _equal(first: pa.Array, second: pa.Array) -> Mask:
    both_missing: Mask = ~present(first) & ~present(second)
    if pa.types.is_null(first.type):
        return both_missing
    first, second = as_usual(first), as_usual(second)
    return both_missing | to_mask(pc.equal(first.cast(second.type, safe=False), second))
