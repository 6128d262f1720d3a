"""Between a pipeline's own elements (dicts, Arrow batches and Examples), and tables and datasets."""

import dataclasses
import datetime
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Unpack

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.pvalue import AsSingleton, TaggedOutput
from apache_beam.transforms.window import GlobalWindows
from apache_beam.utils.timestamp import Duration, Timestamp

from shardwright import storage
from shardwright.base import MAX_NESTING
from shardwright.base.arguments import TableArguments
from shardwright.base.options import NAMES, naming_arguments, with_option_docs
from shardwright.errors import DataError, Notices, UsageError, suggest
from shardwright.example.encode import encode_rows
from shardwright.plan.plan import plan_of
from shardwright.plan.scan import AnyChunk, Scan
from shardwright.reading.dataset import Dataset, Split, load
from shardwright.schema.arrow_fields import as_described, as_names, described_batch, features_in
from shardwright.schema.conform.rows import nesting_of
from shardwright.schema.conform.stored import stored_columns
from shardwright.schema.files import load_schema
from shardwright.schema.infer.profile import Profile, profile_rows
from shardwright.schema.infer.resolve import resolve_schema, with_input_types
from shardwright.schema.model import Feature, Schema
from shardwright.sources.options import INPUTS, GivenSchema, Inputs, TableOptions
from shardwright.splits.expression import ALL
from shardwright.splits.info import BaseSplitInfo, FileInstruction, SubSplitInfo, instructions_between
from shardwright.splits.options import SplitOptions
from shardwright.steps.fetch import Fetch, names_files
from shardwright.steps.stage import Conform, Stage
from shardwright.table.held import HeldChunk, Piece
from shardwright.table.logical import check_known
from shardwright.table.nested.flatten import flatten_batch, rows_from_dicts
from shardwright.table.rows import Account, Rows
from shardwright.transforms.read_table import ReadTable, ScanInput
from shardwright.transforms.stages.passes import run_passes
from shardwright.transforms.stages.plumbing import ARGUMENTS, Setting, SpillingFn, runtime_for
from shardwright.transforms.stages.scanning import ScanFn
from shardwright.transforms.stages.sharing import merging
from shardwright.transforms.table import Outline, Table, outline_of, table_of
from shardwright.writing.shards import Output

_EXAMPLES_ADVICE = (
    "Serialized Examples have no schema. If ToExamples made them, pass on its ExampleBatch elements as they "
    "are, with no FlatMap(iter). Otherwise turn each into a dict, and give those to ToTable."
)
_DICTS_PER_BATCH = 1024

_Batch = tuple[Rows, set[Feature]]  # With the features that the metadata of its fields describes.

_FORMS = {"rows": dict[str, Any], "records": bytes, "arrow": pa.RecordBatch}
_TASK_RECORDS = 250_000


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
        self._schema, self._roots = schema, tuple(map(storage.normalize, NAMES.parse(file_root)))

    def display_data(self) -> dict[str, Any]:
        return {"schema": "inferred" if self._schema is None else "declared"}

    def expand(self, elements: beam.PCollection) -> Any:
        _refuse_windows(elements, "ToTable")
        declared = None if self._schema is None else load_schema(self._schema)
        setting = Setting(runtime_for(elements.pipeline))
        batches = elements | "Batch" >> beam.ParDo(_BatchFn(declared))
        chunks, seen = _CollectFn(_SeenRows, setting).over(batches)
        scan = seen | "Resolve the schema" >> beam.Map(_resolved, declared, self._roots)
        return table_of(chunks, scan, Outline(setting.runtime))


def _is_batch(elements: beam.PCollection) -> bool:
    return bool(elements.is_bounded and isinstance(elements.windowing.windowfn, GlobalWindows))


def _refuse_windows(elements: beam.PCollection, transform: str) -> None:
    if not _is_batch(elements):
        raise UsageError(
            f"{transform} needs all of its input at once, but this PCollection is windowed or unbounded. "
            "Give it a bounded one, after beam.WindowInto(beam.window.GlobalWindows())."
        )


def _scan_of(schema: Schema, roots: Sequence[str]) -> Scan:
    fetch = [Stage(Fetch(schema, roots), schema)] if names_files(schema) else []
    return Scan(((Stage(Conform(schema, is_surveyed=False), schema), *fetch),))


@dataclasses.dataclass
class _SeenRows:
    profile: Profile = dataclasses.field(default_factory=Profile)
    described: set[Feature] = dataclasses.field(default_factory=set)

    def add(self, batch: _Batch) -> Rows:
        rows, described = batch
        self.merge(_SeenRows(profile_rows(rows), described))
        return rows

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
        columns = stored_columns(self._rows.columns, self._schema, notices)
        notices.log()
        for records in encode_rows(columns, len(self)):
            yield from map(bytes, records.payloads())


@beam.typehints.with_output_types(ExampleBatch)
class ToExamples(ToTable):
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

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        declared = None if self._schema is None else load_schema(self._schema)
        if declared and declared.is_complete:  # Then no row waits for another, so windows are welcome.
            batches = elements | "Batch" >> beam.ParDo(_BatchFn(declared, gather=_is_batch(elements)))
            scan = _scan_of(declared, self._roots)
            return batches | "Convert" >> beam.FlatMapTuple(lambda rows, _: _examples(rows, scan))
        _refuse_windows(elements, "ToExamples, with no complete schema,")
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
    _refuse_windows(batches, "WriteDataset")
    chunks, seen = _CollectFn(_SeenExamples, Setting(outline.runtime, output)).over(batches)
    return table_of(chunks, seen | "Agree on the schema" >> beam.Map(_SeenExamples.scan), outline)


@dataclasses.dataclass
class _SeenExamples:
    schemas: list[Schema] = dataclasses.field(default_factory=list)
    notices: Notices = dataclasses.field(default_factory=Notices)

    def add(self, batch: Any) -> Rows:
        if not isinstance(batch, ExampleBatch):
            advice = _EXAMPLES_ADVICE if isinstance(batch, bytes) else "Put ToTable() before it."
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


class _BatchFn(beam.DoFn):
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
            raise UsageError(_EXAMPLES_ADVICE)
        if not isinstance(element, Mapping) and not hasattr(element, "_asdict"):
            found = type(element).__name__
            raise UsageError(f"Expected dicts, Beam rows, NamedTuples or Arrow batches, but got a {found}.")
        self._dicts.append(element if isinstance(element, Mapping) else _plain(element, tuples=True))
        if len(self._dicts) >= self._most:
            yield self._flush()

    def finish_bundle(self) -> Iterator[Any]:
        if self._dicts:
            yield GlobalWindows.windowed_value(self._flush())

    def _of_arrow(self, batch: pa.RecordBatch | pa.Table) -> _Batch:
        check_known(batch.schema)
        columns = flatten_batch(batch, self._nesting)
        described = {f for f in features_in(batch.schema) if f.name.casefold() not in self._declared}
        columns |= {f.name: as_names(columns[f.name], f) for f in described if f.names}
        return Rows(columns, np.arange(len(batch))), described

    def _flush(self) -> _Batch:
        dicts, self._dicts = self._dicts, []
        rows = rows_from_dicts(dicts, nesting=self._nesting)
        if rows.rejected:  # Beam's own types are looked for only now, since that visits every value.
            rows = rows_from_dicts([_plain(row, tuples=False) for row in dicts], nesting=self._nesting)
        return rows, set()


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


class _CollectFn(SpillingFn):
    """Keeps rows out of the runner's memory until their schema is known.

    `seen()` has a method `add`, which takes an element and returns its rows, and a method `merge`.
    """

    def __init__(self, seen: Callable[[], Any], setting: Setting) -> None:
        super().__init__(setting)
        self._new_seen = seen

    def over(self, elements: beam.PCollection) -> Any:
        """Gives a chunk for each element, and one `seen` into which all of them were added."""
        held = elements | "Keep" >> beam.ParDo(self).with_outputs("seen", main="chunks")
        return held.chunks, held.seen | "Merge" >> merging(self._new_seen)

    def start_bundle(self) -> None:
        super().start_bundle()
        self._seen = self._new_seen()

    def process(self, element: Any) -> Iterator[Any]:
        yield HeldChunk((Piece.of(self._seen.add(element), self.spill()),))

    def finish_bundle(self) -> Iterator[Any]:
        yield TaggedOutput("seen", GlobalWindows.windowed_value(self._seen))


class ToArrow(beam.PTransform):
    """Run a `Table`, and give its rows as `pyarrow.RecordBatch` elements.

    Each field's metadata holds its feature, so that `ToTable` gets float64, shapes and classes back. A bad
    row fails the pipeline, and notices are logged as warnings.

    Examples
    --------
    >>> with beam.Pipeline("FnApiRunner") as pipeline:
    ...     batches = pipeline | ReadTable("trips.csv") | ToArrow()
    ...     _ = batches | beam.Map(len) | beam.CombineGlobally(sum) | beam.Map(print)
    1000
    """

    def __init__(self) -> None:
        super().__init__()
        self.with_output_types(pa.RecordBatch)

    def expand(self, table: Any) -> beam.PCollection:
        outline = outline_of(table, "ToArrow")
        plan, setting = plan_of(outline.steps, SplitOptions(), outline.head), Setting(outline.runtime)
        scanned = Table(table.chunks, table.scan | "Log notices" >> beam.Map(_with_notices_logged))
        scanned, _ = run_passes(scanned, plan, setting, outline.other_tables())
        return _ToArrowFn(setting).over(scanned, "Read").main


def _with_notices_logged(scan: Scan) -> Scan:
    scan.notices.log()
    return scan


class _ToArrowFn(ScanFn):
    def use(self, batches: Iterator[Rows], scan: Scan) -> Iterator[pa.RecordBatch]:
        return (described_batch(rows.columns, scan.schema) for rows in batches)


@with_option_docs(TableOptions.declared())
class ReadRows(ReadTable):
    """Read files as typed `pyarrow.RecordBatch` elements.

    It is `ReadTable | ToArrow`, except that images and files stay paths, for `ToExamples` to fetch.

    Parameters
    ----------
    inputs : str or list
        Files, folders, globs or URLs.
    {options}

    Examples
    --------
    >>> with beam.Pipeline("FnApiRunner") as pipeline:
    ...     _ = pipeline | ReadRows("trips.csv") | beam.Map(len) | beam.CombineGlobally(sum) | beam.Map(print)
    1000
    """

    @naming_arguments(ARGUMENTS)
    def __init__(self, inputs: Inputs, **options: Unpack[TableArguments]) -> None:
        super().__init__(list(map(storage.normalize, INPUTS.parse(inputs))), **options)

    def expand(self, begin: Any) -> beam.PCollection:
        spec = dataclasses.replace(self._listed(), keeps_paths=True)
        return begin | ScanInput(spec, Setting(runtime_for(begin.pipeline))) | ToArrow()


class ReadDataset(beam.PTransform):
    """Read the records of a split expression, in no particular order.

    Parameters
    ----------
    dataset : str or Dataset
        A folder, or what `shardwright.load` gave for several folders or a window.
    split : str
        An expression such as `train[:90%]+test`.
    form : {'rows', 'records', 'arrow'}
        The elements: dicts with None in the gaps, serialized Examples, or Arrow record batches.
    columns : list of str
        The keys to decode. By default, all.

    Examples
    --------
    >>> with beam.Pipeline("FnApiRunner") as pipeline:
    ...     rows = pipeline | ReadDataset("out", "train[:10]+test[:5]")
    ...     _ = rows | beam.combiners.Count.Globally() | beam.Map(print)
    15
    """

    def __init__(
        self,
        dataset: str | os.PathLike[str] | Dataset,
        split: Split = ALL,
        *,
        form: Literal["rows", "records", "arrow"] = "rows",
        columns: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        if form not in _FORMS:
            raise UsageError(f"Unknown form {form!r}. {suggest(str(form), _FORMS, 'forms')}")
        if form == "records" and columns is not None:
            raise UsageError("Serialized records are not decoded, so they take no columns.")
        self._dataset, self._split, self._form, self._columns = dataset, split, form, columns
        self.with_output_types(_FORMS[form])

    def display_data(self) -> dict[str, Any]:
        return {"dataset": str(self._dataset), "split": str(self._split), "form": self._form}

    def expand(self, start: Any) -> Any:
        dataset = self._dataset if isinstance(self._dataset, Dataset) else load(self._dataset)
        info = self._split if isinstance(self._split, BaseSplitInfo) else dataset.splits[self._split]
        _read([], dataset, self._form, self._columns)  # Wrong columns are refused before the job starts.
        tasks = [
            list(instructions_between(info, first, first + _TASK_RECORDS))
            for first in range(0, info.num_examples, _TASK_RECORDS)
        ]
        return (
            start
            | "Plan" >> beam.Create(tasks).with_output_types(Any)
            | "Read" >> beam.FlatMap(_read, dataset, self._form, self._columns)
        )


def _read(
    task: list[FileInstruction], dataset: Dataset, form: str, columns: Sequence[str] | None
) -> Iterator[Any]:
    split = SubSplitInfo("task", task)
    if form == "records":
        return dataset.records(split)
    return iter((dataset.rows if form == "rows" else dataset.arrow_batches)(split, columns=columns))
