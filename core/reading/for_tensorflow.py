"""What TensorFlow needs to read a dataset."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from shardwright.reading.arguments import import_optional
from shardwright.reading.tensors import Batch, Tensors
from shardwright.records.payloads import Payloads
from shardwright.schema.model import Field
from shardwright.table import VARIABLE

INFINITE, UNKNOWN = -1, -2  # tf.data's cardinalities.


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
