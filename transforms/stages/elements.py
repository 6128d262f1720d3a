"""A pipeline's own elements as rows, kept out of the runner's memory until their schema is known."""

import dataclasses
import datetime
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.pvalue import TaggedOutput
from apache_beam.transforms.window import GlobalWindows
from apache_beam.utils.timestamp import Duration, Timestamp

from shardwright.base import MAX_NESTING
from shardwright.errors import UsageError
from shardwright.schema.arrow_fields import as_names, features_in
from shardwright.schema.conform.rows import nesting_of
from shardwright.schema.model import Feature, Schema
from shardwright.table.held import HeldChunk, Piece
from shardwright.table.logical import check_known
from shardwright.table.nested.flatten import flatten_batch, rows_from_dicts
from shardwright.table.rows import Rows
from shardwright.transforms.stages.plumbing import Setting, SpillingFn, merging

EXAMPLES_ADVICE = (
    "Serialized Examples have no schema. If ToExamples made them, pass on its ExampleBatch elements as they "
    "are, with no FlatMap(iter). Otherwise turn each into a dict, and give those to ToTable."
)

_DICTS_PER_BATCH = 1024


@dataclasses.dataclass
class Batch:
    rows: Rows
    described: set[Feature]  # By the metadata of its fields.


class BatchFn(beam.DoFn):
    """Rows of their own are gathered, unless they lie in windows."""

    def __init__(self, declared: Schema | None, gather: bool = True) -> None:
        self._declared = {name.casefold() for name in declared.sources} if declared else set()
        self._nesting = nesting_of(declared)
        self._most = _DICTS_PER_BATCH if gather else 1

    def start_bundle(self) -> None:
        self._dicts: list[Mapping[str, Any]] = []

    def process(self, element: Any) -> Iterator[Any]:
        if isinstance(element, pa.RecordBatch | pa.Table):
            yield self._of_arrow(element)
            return
        if isinstance(element, bytes):
            raise UsageError(EXAMPLES_ADVICE)
        if not isinstance(element, Mapping) and not hasattr(element, "_asdict"):
            found = type(element).__name__
            raise UsageError(f"Expected dicts, Beam rows, NamedTuples or Arrow batches, but got a {found}.")
        self._dicts.append(element if isinstance(element, Mapping) else _plain(element, tuples=True))
        if len(self._dicts) >= self._most:
            yield self._flush()

    def finish_bundle(self) -> Iterator[Any]:
        if self._dicts:
            yield GlobalWindows.windowed_value(self._flush())

    def _of_arrow(self, batch: pa.RecordBatch | pa.Table) -> Batch:
        check_known(batch.schema)
        columns = flatten_batch(batch, self._nesting)
        described = {f for f in features_in(batch.schema) if f.name.casefold() not in self._declared}
        columns |= {f.name: as_names(columns[f.name], f) for f in described if f.names}
        return Batch(Rows(columns, np.arange(len(batch))), described)

    def _flush(self) -> Batch:
        dicts, self._dicts = self._dicts, []
        rows = rows_from_dicts(dicts, nesting=self._nesting)
        if rows.rejected:  # Beam's own types are looked for only now, since that visits every value.
            rows = rows_from_dicts([_plain(row, tuples=False) for row in dicts], nesting=self._nesting)
        return Batch(rows, set())


def _plain(value: Any, tuples: bool, depth: int = 0) -> Any:
    """Without Beam's types. Within a dict, a NamedTuple is a list like any other tuple."""
    if depth > MAX_NESTING:
        return value
    if isinstance(value, Timestamp):
        return np.datetime64(value.micros, "us")
    if isinstance(value, Duration):
        return datetime.timedelta(microseconds=value.micros)
    if isinstance(value, beam.Row) or (tuples and hasattr(value, "_asdict")):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: _plain(each, tuples, depth + 1) for key, each in value.items()}
    return [_plain(each, tuples, depth + 1) for each in value] if isinstance(value, list | tuple) else value


def collect(elements: beam.PCollection, seen: Callable[[], Any], setting: Setting) -> Any:
    """Gives a chunk for each element, and one `seen` into which all of them were added.

    `seen()` has a method `add`, which takes an element and returns its rows, and a method `merge`.
    """
    held = elements | "Keep" >> beam.ParDo(_CollectFn(seen, setting)).with_outputs("seen", main="chunks")
    return held.chunks, held.seen | "Merge" >> merging(seen)


class _CollectFn(SpillingFn):
    def __init__(self, seen: Callable[[], Any], setting: Setting) -> None:
        super().__init__(setting)
        self._new_seen = seen

    def start_bundle(self) -> None:
        super().start_bundle()
        self._seen = self._new_seen()

    def process(self, element: Any) -> Iterator[Any]:
        yield HeldChunk((Piece.of(self._seen.add(element), self.spill()),))

    def finish_bundle(self) -> Iterator[Any]:
        yield TaggedOutput("seen", GlobalWindows.windowed_value(self._seen))
