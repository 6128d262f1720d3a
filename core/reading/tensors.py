"""Records as tensors, for NumPy and TensorFlow.

Every batch has the same keys, and a mask or lengths stand beside each filler.
"""

import numbers
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from shardwright.base.vectors import bucket
from shardwright.dataset.folder import Folder
from shardwright.errors import UsageError, suggest
from shardwright.example import decode
from shardwright.example.decode import NUMBER_TYPES, BadExampleError, DecodedColumn, Decoder, Mask
from shardwright.reading.dataset import Fillers, Shaping, Sizes, import_optional
from shardwright.records.frames import Payloads, masked_crc
from shardwright.schema.model import Field
from shardwright.table import VARIABLE

Array = NDArray[Any]
Batch = dict[str, Array]

_RAGGED_KEY = re.compile(r"/ragged_(flat_values|row_lengths_\d+)$")  # Cut, they would fall out of step.
_EMPTY = {"string": "", "bytes": b""}
_UNDECLARED_GAP = "{!r} is absent, though the metadata says that it has no gaps"
INFINITE, UNKNOWN = -1, -2  # tf.data's cardinalities.


class Tensor:
    """How one field comes out."""

    def __init__(
        self, field: Field, has_gaps: bool, stored: set[int], buckets: int, pad: int | None, shaping: Shaping
    ) -> None:
        self.field, self.key, self.buckets = field, field.key, buckets
        self.dtype: Any = np.int64 if buckets else NUMBER_TYPES.get(field.dtype, object)
        # Of a list's rows: VARIABLE for the longest in the batch, None for values end to end.
        self.width = pad if field.shape == (VARIABLE,) else next(iter(field.shape), None)
        self.present_key = f"{field.key}/present" if has_gaps else None
        self.lengths_key = f"{field.key}/lengths" if field.shape == (VARIABLE,) else None
        self._truncate, self._pad_side = shaping.get("truncate"), shaping.get("pad_side")
        self.filler = self._filler(shaping.get("pad_value"), stored)

    def _filler(self, given: Fillers, stored: Collection[int]) -> Any:
        """One value for all columns yields to a column's own, so that a pad token never becomes a label."""
        key, is_text = self.key, self.dtype is object
        value: Any = _EMPTY[self.field.dtype] if is_text else 0
        # The lengths of a list of lists must add up, and a column with nothing to fill need not suit a value.
        fills = "/ragged_row_lengths_" not in key and (self.present_key or (self.lengths_key and self.width))
        if isinstance(given, Mapping) and key in given:
            value = given[key]
        elif len(stored) > 1:
            choice = f"pad_value={{{key!r}: N}}"
            raise UsageError(f"The datasets pad {key!r} with {sorted(stored)}. Choose, as {choice}.")
        elif stored:
            (value,) = stored
        elif fills and not isinstance(given, Mapping | None) and isinstance(given, str | bytes) == is_text:
            value = given
        if is_text and isinstance(value, type(_EMPTY[self.field.dtype])):
            return value
        if not is_text and isinstance(value, numbers.Real):
            with suppress(ArithmeticError, ValueError), np.errstate(over="raise"):
                if (held := self.dtype(value).item()) == value or self.dtype is not np.int64:
                    return held
        kind = "int64" if self.buckets else self.field.dtype
        problem = f"pad_value {value!r} does not suit {key!r}, which is {kind}"
        raise UsageError(f"{problem}. Give each key its own.")

    def values(self, column: DecodedColumn) -> Array:
        if self.buckets:
            hashed: NDArray[np.uint64] = bucket(decode.string_crcs(column).astype(np.uint64), self.buckets)
            return hashed.view(np.int64)
        if self.dtype is object:
            return decode.string_objects(column, as_text=self.field.dtype == "string")
        return column.values

    def padded(self, values: Array, lengths: Array) -> tuple[Array, Array]:
        """The rows, and how many values each holds."""
        longest = int(lengths.max())
        width = longest if self.width is None or self.width == VARIABLE else self.width
        if longest > width:
            if (is_ragged := _RAGGED_KEY.search(self.key)) or not self._truncate:
                cut = "A list of lists is never cut." if is_ragged else "truncate='left' or 'right' cuts it."
                raise UsageError(
                    f"A record has {longest:,} values of {self.key!r}, which do not fit the {width:,} that "
                    "pad gives. Raise it, give each key its own as in pad={KEY: 50}, or pass pad=True for "
                    f"the longest list of each batch. {cut}"
                )
            kept = np.minimum(lengths, width)
            starts = lengths.cumsum() - (kept if self._truncate == "left" else lengths)
            values = values[np.repeat(starts - (kept.cumsum() - kept), kept) + np.arange(kept.sum())]
            lengths = kept
        if len(values) == len(lengths) * width:
            return values.reshape(len(lengths), width), lengths
        padded = np.empty((len(lengths), width), values.dtype)
        padded.fill(self.filler)
        from_the_values_side = np.arange(width)[:: -1 if self._pad_side == "left" else 1]
        padded[from_the_values_side < lengths[:, None]] = values
        return padded, lengths

    def converted(self, item: dict[str, Any]) -> Any:
        """Its value in one record. A list also adds its length there."""
        value = item[self.key]
        if not self.field.shape:
            if self.buckets:
                return self.filler if value is None else self._bucket_of(value)
            return np.float32(value)
        values = list(map(self._bucket_of, value or ())) if self.buckets else value or []
        rows, lengths = self.padded(np.array(values, self.dtype), np.array([len(values)]))
        if self.lengths_key:
            item[self.lengths_key] = int(lengths[0])
        return rows[0]

    def _bucket_of(self, value: str | bytes) -> int:
        return int(bucket(masked_crc(value.encode() if isinstance(value, str) else value), self.buckets))


class Tensors:
    def __init__(
        self, fields: Sequence[Field], gaps: Collection[str], folders: Sequence[Folder], shaping: Shaping
    ) -> None:
        stored = defaultdict[str, set[int]](set)  # The fillers that the folders store for each key.
        for feature in (f for folder in folders for f in folder.features if f.pad_value is not None):
            stored[feature.fields()[0].key].add(cast(int, feature.pad_value))
        keys = [field.key for field in fields]
        texts = [field.key for field in fields if field.dtype in _EMPTY]
        lists = [field.key for field in fields if field.shape == (VARIABLE,)]
        _check_padding(shaping, keys)
        buckets = sizes_by_key("hash_buckets", shaping.get("hash_buckets"), texts, "string columns")
        if (pad := shaping.get("pad")) is True:
            widths = dict.fromkeys(lists, VARIABLE)
        else:
            widths = sizes_by_key("pad", pad, lists, "list columns")
        self.tensors = [
            Tensor(field, key in gaps, stored[key], buckets.get(key, 0), widths.get(key), shaping)
            for key, field in zip(keys, fields, strict=True)
        ]
        if taken := {*keys} & {key for each in self.tensors for key in (each.present_key, each.lengths_key)}:
            raise UsageError(
                f"The column {min(taken)!r} has the name that the mask or lengths of another needs. "
                "Leave one out with columns=, or read Arrow batches."
            )
        # What `item` must do for each key, worked out once.
        self._to_convert = [t for t in self.tensors if t.field.shape or t.buckets or t.dtype is np.float32]
        self._whole = [t.key for t in self.tensors if not t.present_key]
        masks = {
            t.key: Mask(t.present_key, None if t.field.shape or t.buckets else t.filler)
            for t in self.tensors
            if t.present_key
        }
        self._decoder = Decoder(fields, masks)

    def batch(self, records: Payloads) -> Batch:
        batch: Batch = {}
        for tensor, column in zip(self.tensors, self._decoder.columns_of(records), strict=True):
            key = tensor.key
            batch[key] = values = tensor.values(column)
            if tensor.field.shape:
                lengths = np.diff(column.row_offsets)
                if tensor.width is not None:
                    batch[key], lengths = tensor.padded(values, lengths)
                if tensor.lengths_key:
                    batch[tensor.lengths_key] = lengths
            elif tensor.present_key and (tensor.buckets or tensor.filler):  # Gaps are decoded as 0 or empty.
                batch[key] = values = values.copy()
                values[~column.present] = np.array(tensor.filler, tensor.dtype)
            if tensor.present_key:
                batch[tensor.present_key] = column.present
            elif np.count_nonzero(column.present) < len(records):
                raise records.error(int(column.present.argmin()), _UNDECLARED_GAP.format(key))
        return batch

    def item(self, payload: bytes) -> dict[str, Any]:
        """One record, such that stacking items gives a padded batch."""
        item = self._decoder.row(payload)
        for key in self._whole:
            if item[key] is None:
                raise BadExampleError(_UNDECLARED_GAP.format(key))
        for tensor in self._to_convert:
            item[tensor.key] = tensor.converted(item)
        return item


def sizes_by_key(option: str, sizes: Sizes | None, keys: list[str], what: str) -> dict[str, int]:
    if sizes is None or sizes is False:
        return {}
    for size in sizes.values() if isinstance(sizes, Mapping) else [sizes]:
        if isinstance(size, bool) or not isinstance(size, int | np.integer) or not 1 <= size < 2**32:
            raise UsageError(f"{option} takes whole numbers from 1 to 2**32 - 1, not {size!r}.")
    if not isinstance(sizes, Mapping):
        return dict.fromkeys(keys, int(sizes))
    for key in sizes:
        if key not in keys:
            advice = suggest(key, keys, what)
            raise UsageError(f"{option} names {key!r}, which is not among the {what}. {advice}")
    return {key: int(size) for key, size in sizes.items()}


def _check_padding(shaping: Shaping, keys: Sequence[str]) -> None:
    for name in shaping.keys() - (known := Shaping.__annotations__):
        raise TypeError(f"Unexpected argument {name!r}. {suggest(name, known, 'options of tensors')}")
    pad, truncate = shaping.get("pad", False), shaping.get("truncate")
    pad_side, pad_value = shaping.get("pad_side", "right"), shaping.get("pad_value")
    for option, side in (("truncate", "left" if truncate is None else truncate), ("pad_side", pad_side)):
        if side not in ("left", "right"):
            raise UsageError(f"{option} is 'left' or 'right', not {side!r}.")
    if truncate and (pad is True or not pad):
        raise UsageError("truncate cuts lists to the length that pad gives, so give one, such as pad=50.")
    if pad_side == "left" and not pad:
        raise UsageError("pad_side says where pad puts its filler, so give pad too.")
    for key in pad_value if isinstance(pad_value, Mapping) else ():
        if key not in keys:
            raise UsageError(f"pad_value names {key!r}, which is not read. {suggest(key, keys, 'columns')}")


def feature_spec(fields: Sequence[Field], gaps: Collection[str]) -> dict[str, Any]:
    tf = import_tensorflow()
    spec = {}
    for field in fields:
        dtype = {"int64": tf.int64, "float": tf.float32, "bytes": tf.string}[field.kind]
        shape = () if field.dtype == "float64" else field.shape
        varies = field.key in gaps or shape == (VARIABLE,)
        spec[field.key] = tf.io.VarLenFeature(dtype) if varies else tf.io.FixedLenFeature(shape, dtype)
    return spec


def serialized_dataset(runs: Callable[[], Iterator[Payloads]], records: int) -> Any:
    tf = import_tensorflow()
    payloads = tf.data.Dataset.from_generator(
        lambda: (tf.constant(run.payloads(), tf.string) for run in runs()),
        output_signature=tf.TensorSpec([None], tf.string),
    )
    return payloads.unbatch().apply(tf.data.experimental.assert_cardinality(records))


def batch_dataset(
    batches: Callable[[], Iterator[Batch]], tensors: Tensors, count: int, is_shared_out: bool = False
) -> Any:
    tf = import_tensorflow()
    signature = {}
    for tensor in tensors.tensors:
        shape = [None] if tensor.width is None else [None, None if tensor.width == VARIABLE else tensor.width]
        dtype = tf.string if tensor.dtype is object else tensor.dtype
        signature[tensor.key] = tf.TensorSpec(shape, dtype)
        for key, dtype in ((tensor.present_key, tf.bool), (tensor.lengths_key, tf.int64)):
            if key:
                signature[key] = tf.TensorSpec([None], dtype)
    dataset = tf.data.Dataset.from_generator(batches, output_signature=signature)
    if is_shared_out:  # Or a distribution strategy would divide this share among the hosts again.
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        dataset = dataset.with_options(options)
    return dataset if count == UNKNOWN else dataset.apply(tf.data.experimental.assert_cardinality(count))


def import_tensorflow() -> Any:
    return import_optional("tensorflow", "This needs TensorFlow. Install it, or use numpy_batches().")
