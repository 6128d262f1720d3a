"""A pipeline's own elements as a table, or as Examples."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import apache_beam as beam
import numpy as np
from apache_beam.pvalue import AsSingleton

from shardwright.base.notices import Notices
from shardwright.base.options import NAMES
from shardwright.errors import DataError, UsageError
from shardwright.example.encode import encode_rows
from shardwright.plan.scan import AnyChunk, Scan
from shardwright.schema.arrow_fields import as_described
from shardwright.schema.conform.stored import to_stored
from shardwright.schema.files import load_schema
from shardwright.schema.infer.profile import Profile, profile_rows
from shardwright.schema.infer.resolve import resolve_schema, with_input_types
from shardwright.schema.model import Feature, Schema
from shardwright.sources.listing.files import locate
from shardwright.sources.options import GivenSchema
from shardwright.steps.fetch.step import Fetch, names_files
from shardwright.steps.stage import Conform, Stage
from shardwright.table.rows import Account, Rows
from shardwright.transforms.stages.elements import EXAMPLES_ADVICE, Batch, BatchFn, collect
from shardwright.transforms.stages.plumbing import Setting, is_batch, refuse_windows, runtime_for
from shardwright.transforms.table import Outline, Table, table_of
from shardwright.writing.shards import Output


class ToTable(beam.PTransform):
    """Make a `Table` of dicts, Beam rows, NamedTuples, or Arrow batches and tables.

    Parameters
    ----------
    schema : str or dict, optional
        A schema file, or its content. By default the schema is inferred from every row.
    file_root : list of str, optional
        The folders that image and file features may read.

    Examples
    --------
    >>> with beam.Pipeline("FnApiRunner") as pipeline:
    ...     _ = pipeline | beam.Create([beam.Row(k=1), beam.Row(k=2)]) | ToTable() | WriteDataset("rows")
    """

    def __init__(
        self, schema: GivenSchema | Schema | None = None, *, file_root: str | Sequence[str] = ()
    ) -> None:
        super().__init__()
        self._schema, self._roots = schema, _roots_of(file_root)

    def display_data(self) -> dict[str, Any]:
        return {"schema": "inferred" if self._schema is None else "declared"}

    def expand(self, elements: beam.PCollection) -> Any:
        refuse_windows(elements, "ToTable")
        declared = None if self._schema is None else load_schema(self._schema)
        setting = Setting(runtime_for(elements.pipeline))
        chunks, seen = collect(elements | "Batch" >> beam.ParDo(BatchFn(declared)), _SeenRows, setting)
        scan = seen | "Resolve the schema" >> beam.Map(_resolved, declared, self._roots)
        return table_of(chunks, scan, Outline(setting.runtime))


def _roots_of(file_root: Any) -> tuple[str, ...]:
    return tuple(map(locate, NAMES.parse(file_root)))


def _scan_of(schema: Schema, roots: Sequence[str]) -> Scan:
    fetch = [Stage(Fetch(schema, roots), schema)] if names_files(schema) else []
    return Scan(((Stage(Conform(schema, is_surveyed=False), schema), *fetch),))


@dataclasses.dataclass
class _SeenRows:
    profile: Profile = dataclasses.field(default_factory=Profile)
    described: set[Feature] = dataclasses.field(default_factory=set)

    def add(self, batch: Batch) -> Rows:
        self.merge(_SeenRows(profile_rows(batch.rows), batch.described))
        return batch.rows

    def merge(self, other: "_SeenRows") -> "_SeenRows":
        self.profile = self.profile.merge(other.profile)
        self.described |= other.described
        return self


def _resolved(seen: _SeenRows, declared: Schema | None, roots: Sequence[str]) -> Scan:
    notices, schema = Notices(), declared
    if schema is None or not schema.is_complete:
        schema = resolve_schema(declared, seen.profile, notices)
        features = tuple(as_described(feature, seen.described) for feature in schema.features)
        schema = dataclasses.replace(schema, features=features)
    schema = with_input_types(schema, seen.profile)
    return dataclasses.replace(_scan_of(schema, roots), notices=notices, columns=tuple(seen.profile.names()))


class ExampleBatch:
    """Some rows that fit one schema. Iterate over it for their serialized `tf.train.Example` messages."""

    def __init__(self, rows: Rows, schema: Schema, notices: Notices) -> None:
        self._rows, self._schema, self._notices = rows, schema, notices

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[bytes]:
        if bad := self._rows.rejected:
            raise DataError(f"{bad[0]} The row is {bad[0].raw[:200]}")
        notices = Notices()
        rows = to_stored(self._rows, self._schema, notices)
        notices.log()
        for records in encode_rows(rows.columns, len(rows)):
            yield from map(bytes, records.payloads())


class ToExamples(beam.PTransform):
    """Convert what `ToTable` takes into `ExampleBatch` elements.

    `WriteDataset` takes them as they are, and `beam.FlatMap(iter)` gives serialized Examples. A bad row
    fails the pipeline, unless `WriteDataset` has a budget for it.

    Parameters
    ----------
    schema : str or dict, optional
        A schema file, or its content. By default the schema is inferred from every row.
    file_root : list of str, optional
        The folders that image and file features may read.

    Examples
    --------
    >>> with beam.Pipeline("FnApiRunner") as pipeline:
    ...     serialized = pipeline | beam.Create([{"k": 1}]) | ToExamples() | beam.FlatMap(iter)
    ...     _ = serialized | beam.Map(bytes.hex) | beam.Map(print)
    0a0c0a0a0a016b12051a030a0101
    """

    def __init__(self, schema: GivenSchema | None = None, *, file_root: str | Sequence[str] = ()) -> None:
        super().__init__()
        self._schema, self._roots = schema, _roots_of(file_root)
        self.with_output_types(ExampleBatch)

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        declared = None if self._schema is None else load_schema(self._schema)
        if declared and declared.is_complete:  # Then no row waits for another, so windows are welcome.
            batches = elements | "Batch" >> beam.ParDo(BatchFn(declared, gather=is_batch(elements)))
            scan = _scan_of(declared, self._roots)
            return batches | "Convert" >> beam.FlatMap(lambda batch: _examples(batch.rows, scan))
        refuse_windows(elements, "ToExamples, with no complete schema,")
        table = elements | ToTable(declared, file_root=self._roots)
        return table.chunks | "Convert" >> beam.FlatMap(_examples, AsSingleton(table.scan))


def _examples(chunk: AnyChunk, scan: Scan) -> Iterator[ExampleBatch]:
    account = Account()
    account.notices.merge(scan.notices)
    for rows in scan.rows(chunk, account):
        batch = dataclasses.replace(rows, rejected=account.take_rejected())
        yield ExampleBatch(batch, scan.schema, account.notices)
    if account.rejected:
        yield ExampleBatch(Rows({}, np.arange(0), rejected=account.rejected), scan.schema, account.notices)
    account.notices.log()


def table_of_examples(batches: beam.PCollection, outline: Outline, output: Output) -> Table:
    refuse_windows(batches, "WriteDataset")
    chunks, seen = collect(batches, _SeenExamples, Setting(outline.runtime, output))
    return table_of(chunks, seen | "Agree on the schema" >> beam.Map(_SeenExamples.scan), outline)


@dataclasses.dataclass
class _SeenExamples:
    schemas: list[Schema] = dataclasses.field(default_factory=list)
    notices: Notices = dataclasses.field(default_factory=Notices)

    def add(self, batch: Any) -> Rows:
        if not isinstance(batch, ExampleBatch):
            advice = EXAMPLES_ADVICE if isinstance(batch, bytes) else "Put ToTable() before it."
            raise UsageError(f"WriteDataset got a {type(batch).__name__}. {advice}")
        self.merge(_SeenExamples([batch._schema], batch._notices))
        return batch._rows

    def merge(self, other: "_SeenExamples") -> "_SeenExamples":
        self.schemas += [schema for schema in other.schemas if schema not in self.schemas]
        self.notices.merge(other.notices)
        return self

    def scan(self) -> Scan:
        if not self.schemas:
            raise DataError("There are no rows to write.")
        if len(self.schemas) > 1:
            raise DataError(
                "The batches have different schemas. Flatten the rows before ToExamples, not after."
            )
        return Scan(((Stage(Conform(self.schemas[0], is_typed=True), self.schemas[0]),),), self.notices)
