"""Records as tensors, for NumPy and TensorFlow.

Every batch has the same keys, and a mask or lengths stand beside each filler.
"""

import numbers
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwright.base.vectors import bucket
from shardwright.errors import UsageError, suggest
from shardwright.example import decode
from shardwright.example.decode import NUMBER_TYPES, BadExampleError, DecodedColumn, Decoder, Mask
from shardwright.reading.arguments import Fillers, Shaping, Side, Sizes, import_optional
from shardwright.records.frames import masked_crc
from shardwright.records.payloads import Payloads
from shardwright.schema.model import Field
from shardwright.table import VARIABLE

Array = NDArray[Any]
Batch = dict[str, Array]

_RAGGED_KEY = re.compile(r"/ragged_(flat_values|row_lengths_\d+)$")  # Cut, they would fall out of step.
_EMPTY = {"string": "", "bytes": b""}
_UNDECLARED_GAP = "{!r} is absent, though the metadata says that it has no gaps"
INFINITE, UNKNOWN = -1, -2  # tf.data's cardinalities.


class Tensor(NamedTuple):
    """How one field comes out."""

    field: Field
    buckets: int | None
    width: int | None  # Of a list's rows: VARIABLE for the longest in the batch, None for values end to end.
    present_key: str | None
    lengths_key: str | None
    truncate: Side | None  # The end from which a long list loses values.
    pad_side: Side
    pad_value: Any = None

    @property
    def dtype(self) -> Any:
        return np.int64 if self.buckets else NUMBER_TYPES.get(self.field.dtype, object)

    @property
    def filler(self) -> Any:
        if self.pad_value is not None:
            return self.pad_value
        return _EMPTY[self.field.dtype] if self.dtype is object else self.dtype(0).item()


class Tensors:
    def __init__(
        self, fields: Sequence[Field], gaps: Collection[str], stored: Mapping[str, set[int]], shaping: Shaping
    ) -> None:
        """`stored` has the fillers that the datasets store for each key."""
        keys = [field.key for field in fields]
        texts = [field.key for field in fields if field.dtype in _EMPTY]
        lists = [field.key for field in fields if field.shape == (VARIABLE,)]
        pad, truncate, pad_side, pad_value = _padding(shaping, keys)
        buckets = sizes_by_key("hash_buckets", shaping.get("hash_buckets"), texts, "string columns")
        widths = (
            dict.fromkeys(lists, VARIABLE) if pad is True else sizes_by_key("pad", pad, lists, "list columns")
        )
        self.tensors = []
        for key, field in zip(keys, fields, strict=True):
            width = widths.get(key) if key in lists else next(iter(field.shape), None)
            present_key = f"{key}/present" if key in gaps else None
            lengths_key = f"{key}/lengths" if key in lists else None
            cut_side = None if _RAGGED_KEY.search(key) else truncate
            tensor = Tensor(field, buckets.get(key), width, present_key, lengths_key, cut_side, pad_side)
            self.tensors.append(tensor._replace(pad_value=_pad_value(tensor, pad_value, stored.get(key, ()))))
        if taken := {*keys} & {key for each in self.tensors for key in (each.present_key, each.lengths_key)}:
            raise UsageError(
                f"The column {min(taken)!r} has the name that the mask or lengths of another needs. "
                "Leave one out with columns=, or read Arrow batches."
            )
        # What `item` must do for each key, worked out once.
        self._to_convert = [t for t in self.tensors if t.field.shape or t.buckets or t.dtype is np.float32]
        self._whole = [t.field.key for t in self.tensors if not t.present_key]
        masks = {
            t.field.key: Mask(t.present_key, None if t.field.shape or t.buckets else t.filler)
            for t in self.tensors
            if t.present_key
        }
        self._decoder = Decoder(fields, masks)

    def batch(self, records: Payloads) -> Batch:
        batch: Batch = {}
        for tensor, column in zip(self.tensors, self._decoder.columns_of(records), strict=True):
            key = tensor.field.key
            batch[key] = values = _values(tensor, column)
            if tensor.field.shape:
                lengths = np.diff(column.row_offsets)
                if tensor.width is not None:
                    batch[key], lengths = _padded(tensor, values, lengths)
                if tensor.lengths_key:
                    batch[tensor.lengths_key] = lengths
            elif tensor.present_key and (tensor.buckets or tensor.pad_value is not None):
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
            item[tensor.field.key] = _converted(tensor, item)
        return item


def sizes_by_key(option: str, sizes: Sizes | None, keys: list[str], what: str) -> Mapping[str, int]:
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


def _pad_value(tensor: Tensor, given: Fillers, stored: Collection[int]) -> Any:
    """One value for all columns yields to a column's own, so that a pad token never becomes a label."""
    key, is_text = tensor.field.key, tensor.dtype is object
    value: Any
    if isinstance(given, Mapping) and key in given:
        value = given[key]
    elif len(stored) > 1:
        choice = f"pad_value={{{key!r}: N}}"
        raise UsageError(f"The datasets pad {key!r} with {sorted(stored)}. Choose, as {choice}.")
    elif stored:
        (value,) = stored
    elif given is None or isinstance(given, Mapping) or isinstance(given, str | bytes) != is_text:
        return None
    elif "/ragged_row_lengths_" in key or not (tensor.present_key or (tensor.lengths_key and tensor.width)):
        return None  # The lengths must add up, and a column with nothing to fill need not suit the value.
    else:
        value = given
    if is_text and isinstance(value, type(tensor.filler)):
        return value
    if not is_text and isinstance(value, numbers.Real):
        with suppress(ArithmeticError, ValueError), np.errstate(over="raise"):
            if (held := tensor.dtype(value).item()) == value or tensor.dtype is not np.int64:
                return held
    kind = "int64" if tensor.buckets else tensor.field.dtype
    raise UsageError(f"pad_value {value!r} does not suit {key!r}, which is {kind}. Give each key its own.")


def _padding(shaping: Shaping, keys: Sequence[str]) -> tuple[Sizes, Side | None, Side, Fillers]:
    """Those options, checked and with their defaults."""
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
    return pad, truncate, pad_side, pad_value


def _values(tensor: Tensor, column: DecodedColumn) -> Array:
    if tensor.buckets:
        hashed: NDArray[np.uint64] = bucket(decode.string_crcs(column).astype(np.uint64), tensor.buckets)
        return hashed.view(np.int64)
    if tensor.dtype is object:
        return decode.string_objects(column, as_text=tensor.field.dtype == "string")
    return column.values


def _padded(tensor: Tensor, values: Array, lengths: Array) -> tuple[Array, Array]:
    """The rows, and how many values each holds."""
    longest = int(lengths.max())
    width = longest if tensor.width is None or tensor.width == VARIABLE else tensor.width
    if longest > width:
        values, lengths = _truncated(tensor, values, lengths, width)
    if len(values) == len(lengths) * width:
        return values.reshape(len(lengths), width), lengths
    padded = np.empty((len(lengths), width), values.dtype)
    padded.fill(tensor.filler)
    from_the_values_side = np.arange(width)[:: -1 if tensor.pad_side == "left" else 1]
    padded[from_the_values_side < lengths[:, None]] = values
    return padded, lengths


def _truncated(tensor: Tensor, values: Array, lengths: Array, width: int) -> tuple[Array, Array]:
    if not tensor.truncate:
        is_ragged = _RAGGED_KEY.search(tensor.field.key)
        cut = "A list of lists is never cut." if is_ragged else "truncate='left' or 'right' cuts such lists."
        raise UsageError(
            f"A record has {lengths.max():,} values of {tensor.field.key!r}, which do not fit the {width:,} "
            "that pad gives. Raise it, give each key its own as in pad={KEY: 50}, or pass pad=True for the "
            f"longest list of each batch. {cut}"
        )
    kept = np.minimum(lengths, width)
    starts = lengths.cumsum() - (kept if tensor.truncate == "left" else lengths)
    return values[np.repeat(starts - (kept.cumsum() - kept), kept) + np.arange(kept.sum())], kept


def _converted(tensor: Tensor, item: dict[str, Any]) -> Any:
    value, buckets = item[tensor.field.key], tensor.buckets
    if not tensor.field.shape:
        if buckets:
            return tensor.filler if value is None else _bucket_of(value, buckets)
        return np.float32(value)
    values = [_bucket_of(each, buckets) for each in value or ()] if buckets else value or []
    rows, lengths = _padded(tensor, np.array(values, tensor.dtype), np.array([len(values)]))
    if tensor.lengths_key:
        item[tensor.lengths_key] = int(lengths[0])
    return rows[0]


def _bucket_of(value: str | bytes, buckets: int) -> int:
    return int(bucket(masked_crc(value.encode() if isinstance(value, str) else value), buckets))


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
        signature[tensor.field.key] = tf.TensorSpec(shape, dtype)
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
