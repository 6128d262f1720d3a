"""`load`, and the ways to read what it loaded, with their arguments. It imports neither NumPy nor Arrow."""

from __future__ import annotations

import datetime
import importlib
import numbers
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

from shardwright import storage
from shardwright.base import lazy
from shardwright.dataset.folder import Folder
from shardwright.errors import DatasetError, UsageError, first_few, suggest
from shardwright.reading import metadata
from shardwright.schema.model import Feature, Field, Schema
from shardwright.splits.expression import ALL, Expression
from shardwright.splits.info import BaseSplitInfo, MultiSplitInfo, SplitDict

if TYPE_CHECKING:
    import pyarrow as pa

    from shardwright.dataset.shards import RandomAccess, Shards
    from shardwright.reading.serving.preprocessor import Preprocessor
    from shardwright.reading.tensors import Batch, Tensors
    from shardwright.reading.training.batches import TrainingBatches
    from shardwright.records.frames import Payloads
    from shardwright.steps.fitted.lineage import Lineage

Split = str | Expression | BaseSplitInfo
Side = Literal["left", "right"]
Filler = float | str | bytes
Fillers = Filler | Mapping[str, Filler] | None
Columns = Sequence[str] | None
Sizes = int | Mapping[str, int]

_DEFAULT_BATCH = 8192


class Shaping(TypedDict, total=False):
    """How values become tensors. `Dataset` describes each option."""

    hash_buckets: Sizes | None
    pad: Sizes
    truncate: Side | None
    pad_side: Side
    pad_value: Fillers


def load(
    *folders: str | os.PathLike[str],
    date: str | datetime.date | None = None,
    span: str | int | None = None,
    last: int | None = None,
    allow_missing: bool = False,
    check_crcs: bool = True,
) -> Dataset:
    """Load the metadata of one or more datasets. No shard is opened.

    Parameters
    ----------
    folders
        Paths or URLs, whose splits join by name; or one dated pattern, such as `out/{YYYY}-{MM}-{DD}`.
    date, span
        What to take from the pattern: one day or span, `FIRST..LAST`, or `latest`.
    last
        Take this many days or spans, up to the one given, or else up to the latest.
    allow_missing
        Pass over the days of a window that have no dataset.
    check_crcs
        Check each record's CRC, that each shard is the one named, and the checksum of one that is read whole.
    """
    return Dataset(*metadata.load_folders(folders, date, span, last, allow_missing), check_crcs)


class Dataset:
    """One or more datasets, as `load` found them. It can be pickled, and never mixes in a later version.

    Each reader takes a `split`: an expression such as `train[:90%]+test`, a part from `even_splits`, or a
    split info. The readers that feed a trainer need it where there are several. `columns` chooses keys.
    Without `batch_size`, an Arrow or NumPy batch holds 8,192 records, or about 32 MB if that is less.

    `shaping` has the options of tensors. `hash_buckets` turns strings into int64 buckets, and `pad` turns
    lists into rows; each is one number, or a number for each key, and `pad=True` fits each batch. `pad_side`,
    by default "right", is the end that gets the filler, and `truncate` the end from which a longer list loses
    values. `pad_value` is the filler, for each key or for all that store none of their own.

    Attributes
    ----------
    splits
        The splits by name, and any expression of them.
    missing
        For each key with gaps, the records that lack it; None where that is not known.
    window
        The days that a dated pattern resolved to, or None.
    """

    def __init__(self, folders: Sequence[Folder], window: metadata.Window | None, check_crcs: bool) -> None:
        self._folders = folders
        self._check_crcs = check_crcs
        self._fields = metadata.common_fields([folders] if window else [[folder] for folder in folders])
        if len(folders) > 1:
            _ = self._lineage  # It refuses folders in which an id or a split means different things.
        self.missing = metadata.common_missing(folders, self._fields)
        self.window = window
        named: dict[str, list[BaseSplitInfo]] = {}
        for split in chain.from_iterable(folder.splits for folder in folders):
            named.setdefault(split.name, []).append(split)
        joined = (MultiSplitInfo(name, each) for name, each in named.items())
        self.splits = SplitDict(joined if len(folders) > 1 else folders[0].splits)
        self.splits._origin = folders, window, check_crcs  # Not `self`, whose files a cycle would keep open.
        for info in self.splits.values():
            info._origin = self.splits._origin

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name} {info.num_examples:,}" for name, info in self.splits.items())
        return f"<Dataset {first_few((folder.url for folder in self._folders), 1)}: {sizes}>"

    def _repr_html_(self) -> str:
        return metadata.as_html(metadata.summarize(self))

    @property
    def fields(self) -> list[Field]:
        """The Example's keys, each with its `key`, `dtype` and `shape`."""
        for folder in self._folders:
            if why := folder.why_untyped:
                raise DatasetError(f"{folder.url} can be read only as serialized records: {why}.")
        return list(self._fields)

    @property
    def schema(self) -> Schema:
        """The features, each with its `name`, `type` and `shape`, and a label with its classes as `names`."""
        features: dict[str, Feature] = {}
        for feature in chain.from_iterable(each.features for each in (self._folders if self.fields else ())):
            features.setdefault(feature.name, feature)
        return Schema(tuple(features.values()))

    def to_arrow(self, split: Split = ALL, *, columns: Columns = None) -> pa.Table:
        """A table with the schema's types: booleans, dates, times, labels as dictionaries, lists of lists."""
        return self._table(split, columns).read_all()

    def to_pandas(self, split: Split = ALL, *, columns: Columns = None) -> Any:
        """As `to_arrow`, with labels as categories. Integers and booleans with gaps get nullable types."""
        from shardwright.reading.decoding import as_frame

        return as_frame(self._table(split, columns))

    def to_huggingface(self, split: Split | None = None, *, columns: Columns = None) -> Any:
        """A `datasets.Dataset` of single examples, with class labels and images, for `Trainer` and TRL.

        The split is copied once into the cache of `datasets`, a batch at a time, and mapped from there.
        """
        from shardwright.reading.decoding import as_huggingface

        return as_huggingface(self, self._info(split), columns)

    def records(self, split: Split = ALL) -> Iterator[bytes]:
        """Serialized Examples."""
        return chain.from_iterable(run.payloads() for run in self._runs(split))

    def rows(self, split: Split = ALL, *, columns: Columns = None) -> Iterator[dict[str, Any]]:
        """Dicts with every key, and None in the gaps."""
        from shardwright.example.decode import Decoder

        decoder = Decoder(self._select(columns))
        return chain.from_iterable(decoder.rows_of(run) for run in self._runs(split))

    def arrow_batches(
        self, split: Split = ALL, *, batch_size: int | None = None, columns: Columns = None
    ) -> pa.RecordBatchReader:
        """Arrow record batches, with nulls in the gaps. Iterate over them, or call `read_all()`."""
        from shardwright.dataset.arrow import stored_batches

        return stored_batches(self._select(columns), self._batched(split, batch_size))

    def numpy_batches(
        self,
        split: Split = ALL,
        *,
        batch_size: int | None = None,
        columns: Columns = None,
        **shaping: Unpack[Shaping],
    ) -> Iterator[Batch]:
        """Dicts of arrays, in stored order. `KEY/present` masks gaps, and `KEY/lengths` divides lists."""
        return map(self._tensors(columns, shaping).batch, self._batched(split, batch_size))

    def training_batches(
        self,
        split: Split,
        *,
        batch_size: int | None = None,
        global_batch_size: int | None = None,
        seed: int = 0,
        epochs: int | None = 1,
        host: tuple[int, int] | None = None,
        worker: tuple[int, int] = (0, 1),
        equal_batches: bool | None = None,
        drop_remainder: bool = False,
        every_record: bool = False,
        buffer_bytes: int = 64_000_000,
        columns: Columns = None,
        **shaping: Unpack[Shaping],
    ) -> TrainingBatches:
        """NumPy batches, shuffled anew for each epoch, prefetched, and resumable through `state_dict()`.

        `epochs=None` never ends. `host` and `worker` are (index, count), and `host` is by default that of the
        distributed run. Hosts get equal counts of batches, so an epoch leaves out fewer records than there
        are hosts; with `every_record`, for evaluation, it leaves out none. `equal_batches=True` makes the
        workers' shares equal too, and `False` neither. `drop_remainder` leaves out an epoch's short last
        batch. Records are mixed within `buffer_bytes`, and up to three such buffers are in memory.

        With `global_batch_size` in place of `batch_size`, the order is elastic: a step holds the same records
        for any count of hosts that divides it, and one state resumes on them all. Workers take the steps in
        turn. Every batch is full, so an epoch leaves out the records beyond the last full one.
        """
        from shardwright.reading.training.batches import TrainingBatches
        from shardwright.reading.training.orders import ElasticOrder, ShareOrder
        from shardwright.reading.training.plan import Batching, TrainingSource

        plan = Batching.of(batch_size, global_batch_size, seed, buffer_bytes, host, worker, epochs)
        plan = replace(
            plan, equal_batches=equal_batches, drop_remainder=drop_remainder, every_record=every_record
        )
        source = TrainingSource(self._shards, self._info(split))
        order = ShareOrder(source, plan) if global_batch_size is None else ElasticOrder([source], None, plan)
        return TrainingBatches(order, self._tensors(columns, shaping))

    def source(
        self,
        split: Split | None = None,
        *,
        form: Literal["tensors", "rows", "records"] = "tensors",
        columns: Columns = None,
        **shaping: Unpack[Shaping],
    ) -> RandomAccess:
        """Random access with `len` and `[i]`, for Grain and PyTorch's DataLoader.

        Items are "tensors", which stack into a batch as `numpy_batches` gives it, "rows" or "records".
        """
        from shardwright.dataset.shards import RandomAccess
        from shardwright.example.decode import Decoder

        if form not in (forms := ("tensors", "rows", "records")):
            raise UsageError(f"Unknown form {form!r}. {suggest(str(form), forms, 'forms')}")
        if shaping.get("pad") is True:
            raise UsageError("Items are padded one by one, so pad needs a length, such as pad={'tags': 8}.")
        decode: Callable[[bytes], Any] | None = None
        if form == "tensors":
            decode = self._tensors(columns, shaping).item
        elif _is_given(shaping) or (columns is not None and form == "records"):
            raise UsageError(
                "hash_buckets, truncate and the options of pad apply only to tensors, and columns not to "
                f"records: form={form!r}."
            )
        elif form == "rows":
            decode = Decoder(self._select(columns)).row
        return RandomAccess(self._shards, self._info(split), decode)

    def feature_spec(self, *, columns: Columns = None) -> dict[str, Any]:
        """For `tf.io.parse_example`. Lists and keys with gaps are VarLenFeatures; float64 stays as bytes."""
        from shardwright.reading.tensors import feature_spec

        return feature_spec(self._select(columns), self.missing)

    def tf_dataset(
        self,
        split: Split | None = None,
        *,
        batch_size: int | None = None,
        columns: Columns = None,
        **shaping: Unpack[Shaping],
    ) -> Any:
        """A `tf.data.Dataset` of serialized Examples; with `batch_size`, of batches as in `numpy_batches`."""
        from shardwright.reading.tensors import batch_dataset, serialized_dataset

        info = self._info(split)
        if batch_size is not None:
            require(1, batch_size=batch_size)
            tensors, count = self._tensors(columns, shaping), -(-info.num_examples // batch_size)
            return batch_dataset(lambda: map(tensors.batch, self._batched(info, batch_size)), tensors, count)
        if columns is not None or _is_given(shaping):
            raise UsageError(
                "Without batch_size the records stay serialized: columns, hash_buckets and pad need one."
            )
        return serialized_dataset(lambda: self._runs(info), info.num_examples)

    def vocabulary(self, name: str) -> list[Any]:
        """The tokens of a column that the step `vocabulary` changed. A token's id is its index + 2."""
        with self._unreplaced():
            return metadata.tokens_of(self._lineage, name)

    def preprocessor(
        self,
        *,
        map: str | Callable[[Any], Any] | None = None,
        steps: Sequence[Any] = (),
        file_root: str | os.PathLike[str] | None = None,
        check_code: bool = True,
        leave_out: Sequence[str] = (),
    ) -> Preprocessor:
        """A function that gives a raw row or Arrow table the values that training saw, for serving.

        No code is stored in a dataset, so give the job's `map` and the `steps` of your own again. `file_root`
        is the one folder from which rows may name images and files. Of several folders, the last is followed.
        Code that has changed is refused, unless `check_code` is false. So is a column that is derived from
        what `group` or `pack` makes, unless `leave_out` names it.
        """
        from shardwright.reading.serving.preprocessor import Preprocessor
        from shardwright.reading.serving.stages import Given, serving_stages

        root = None if file_root is None else storage.normalize(file_root)
        given = Given(map, steps, check_code, [leave_out] if isinstance(leave_out, str) else leave_out)
        with self._unreplaced():
            return Preprocessor(serving_stages(self._folders[-1], self._lineage.files, given), root)

    @lazy
    def _lineage(self) -> Lineage:
        return metadata.lineage_of(self._folders)

    @lazy
    def _shards(self) -> Shards:
        from shardwright.dataset.shards import Shards

        return Shards(self._folders, self._check_crcs)

    def _info(self, split: Split | None) -> BaseSplitInfo:
        if isinstance(split, BaseSplitInfo):
            return split
        if split is None and len(self.splits) > 1:
            raise UsageError(
                f"Name the split, so that no model trains on its test records: {', '.join(self.splits)}, "
                f"or {ALL!r} for every one."
            )
        return self.splits[ALL if split is None else split]

    def _runs(self, split: Split) -> Iterator[Payloads]:
        from shardwright.dataset.shards import in_background

        runs = self._shards.read(self._info(split).file_instructions)
        return runs if storage.is_local(self._folders[0].url) else in_background(runs, 2)

    def _batched(self, split: Split, batch_size: int | None = None, most: int = 0) -> Iterator[Payloads]:
        """Without `batch_size`, a batch is bounded in bytes, and by `most` in records."""
        from shardwright.records.frames import BATCH_BYTES, in_batches

        if batch_size is None:
            return in_batches(self._runs(split), most or _DEFAULT_BATCH, BATCH_BYTES)
        require(1, batch_size=batch_size)
        return in_batches(self._runs(split), batch_size)

    def _table(self, split: Split, columns: Columns) -> pa.RecordBatchReader:
        from shardwright.reading.decoding import typed_batches

        return typed_batches(self.schema, columns, self._batched(split))

    def _select(self, columns: Columns) -> list[Field]:
        fields = {field.key: field for field in self.fields}
        return [fields[key] for key in choose_keys(columns, fields)]

    def _tensors(self, columns: Columns, shaping: Shaping) -> Tensors:
        from shardwright.reading.tensors import Tensors

        return Tensors(self._select(columns), self.missing, self._folders, shaping)

    @contextmanager
    def _unreplaced(self) -> Iterator[None]:
        """A file looks damaged where its dataset has been replaced since it was loaded, so name that."""
        try:
            yield
        except DatasetError:
            for folder in self._folders:
                folder.witness.confirm()
            raise


def _is_given(shaping: Shaping) -> bool:
    plain = {"pad": False, "pad_side": "right"}
    return any(value not in (None, plain.get(name)) for name, value in shaping.items())


def require(least: int, **values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, numbers.Integral) or int(value) < least:
            raise UsageError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def choose_keys(columns: Columns, known: Collection[str]) -> list[str]:
    keys = dict.fromkeys(known)
    if isinstance(columns, str) or (columns is not None and not len(columns)):
        raise UsageError(f"columns is a list of one or more keys, not {columns!r}.")
    for key in () if columns is None else columns:
        if key not in keys:
            raise UsageError(f"There is no column {key!r}. {suggest(str(key), keys, 'columns')}")
    return list(keys if columns is None else dict.fromkeys(columns))


def import_optional(module: str, refusal: str) -> Any:
    """`refusal` says what to do without it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"{refusal} ({error})") from error
