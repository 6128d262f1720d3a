"""A dataset's columns with their own types and what their ids stand for, for people and their libraries."""

import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial, reduce
from itertools import compress, groupby, repeat
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

import shardwright
from shardwright.dataset.arrow import TypedDecoder, plain_features_of
from shardwright.errors import DataError, Notices, log_notice
from shardwright.reading.dataset import Columns, Dataset, choose_keys, import_optional
from shardwright.records.frames import Payloads, in_batches
from shardwright.schema.model import EncodedBy, Encodings, Feature, Schema
from shardwright.splits.info import BaseSplitInfo
from shardwright.steps.fitted.lineage import VOCABULARY
from shardwright.steps.fitted.tokens import tokens_in
from shardwright.steps.text.tokenizer import IGNORED, POSITIONS, SEGMENT_IDS, Tokenizer, TokenizerFile
from shardwright.table.arrays import Lists, Mask, decoded, present, scalar_type, to_mask, unnest, with_scalars
from shardwright.table.rows import Rows

_CELLS_SHOWN, _BYTES_SHOWN = 500_000, 1 << 20  # At a time.


def typed_batches(schema: Schema, columns: Columns, batches: Iterable[Payloads]) -> pa.RecordBatchReader:
    """`columns` names features, or single keys of those that take a column for each."""
    parts = {feature.name: plain_features_of(feature) for feature in schema.features}
    known = parts | {part.name: [part] for each in parts.values() for part in each}
    names = parts if columns is None else choose_keys(columns, known)
    notices = Notices()
    decoder = TypedDecoder(list(dict.fromkeys(part for name in names for part in known[name])), notices)

    def decode() -> Iterator[pa.RecordBatch]:
        for records in batches:
            yield pa.record_batch(decoder.arrays(records), schema=decoder.schema)
        for line in notices.lines():
            log_notice(line)

    return pa.RecordBatchReader.from_batches(decoder.schema, decode())


def as_frame(batches: pa.RecordBatchReader) -> Any:
    """By default an integer column with gaps would become floats, which changes large values."""
    pandas = import_optional("pandas", "to_pandas needs pandas. Install it, or call to_arrow.")
    table, series = batches.read_all(), {}
    nullable = {pa.int64(): pandas.Int64Dtype(), pa.bool_(): pandas.BooleanDtype()}
    for name, column in zip(table.column_names, table.columns, strict=True):
        types = nullable.get if column.null_count else None
        series[name] = column.to_pandas(types_mapper=types, integer_object_nulls=True)
    return pandas.DataFrame(series, copy=False)


def columns_of(dataset: Dataset) -> dict[str, Feature]:
    """The columns that `to_arrow` gives, each with its encodings."""
    encodings = dataset._lineage.columns
    return {
        part.name: replace(part, encodings=encodings.get(feature.name, ()) if at == 0 else ())
        for feature in dataset.schema.features
        for at, part in enumerate(plain_features_of(feature))
    }


def undone(column: Feature) -> tuple[Feature, Encodings]:
    """The column with its last encodings undone, as far back as that can be done, and those encodings."""
    left = list(column.encodings)
    while left and left[-1].digest and _gives(left[-1]):
        column = replace(column, type=_gives(left.pop()))
    return replace(column, encodings=tuple(left)), (*reversed(column.encodings[len(left) :]),)


def _gives(encoding: EncodedBy) -> str:
    """The type of the values that it took. It is empty where they cannot be told from those that it gave."""
    if encoding.step == "standardize" and "mean" in encoding.figures:
        return "float32"
    has_tokens = encoding.content and (encoding.step == VOCABULARY or not encoding.column)
    return encoding.figures.get("type", "string") if has_tokens else ""


def undoing(encoding: EncodedBy) -> Callable[[pa.Array], pa.Array]:
    if encoding.step == "standardize":
        return partial(_unscaled, **encoding.figures)
    if encoding.step == VOCABULARY:
        tokens = tokens_in(encoding)
        reserved = [None, None] if tokens.type == pa.int64() else ["[PAD]", "[UNK]"]
        return partial(_looked_up, pa.concat_arrays([pa.array(reserved, tokens.type), tokens]))
    described = json.loads(encoding.content.read())
    known = described["model"]["vocab"]  # A unigram model has a list of tokens with their scores.
    ids = known if isinstance(known, dict) else {token: id for id, (token, _) in enumerate(known)}
    ids |= {each["content"]: each["id"] for each in described.get("added_tokens", ())}
    by_id = {id: token for token, id in ids.items()}
    return partial(_looked_up, pa.array(map(by_id.get, range(max(by_id) + 1)), pa.large_string()))


def _looked_up(tokens: pa.Array, ids: pa.Array) -> pa.Array:
    """An id of no token, such as the filler -100, gives a null."""
    ids = ids.cast(pa.int64())  # A schema or a map may have given them another type.
    return tokens.take(pc.if_else(pc.and_(pc.greater_equal(ids, 0), pc.less(ids, len(tokens))), ids, None))


def _unscaled(values: pa.Array, log: bool, mean: float, deviation: float) -> pa.Array:
    """Rounded to the digits that float32 has kept, so that equal values are equal under any fit."""
    scale = deviation or 1.0
    numbers = values.to_numpy(zero_copy_only=False).astype(np.float64) * scale + mean
    with np.errstate(all="ignore"):
        if log:
            numbers = np.copysign(np.expm1(np.abs(numbers)), numbers)
        errors = scale * (1 + np.abs(numbers)) if log else np.full(len(numbers), scale)
        units = 10.0 ** (np.floor(np.log10(np.nan_to_num(errors, nan=1, posinf=1))) - 4)
        numbers = (np.round(numbers / units) * units + 0.0).astype(np.float32)
    return pa.array(numbers, mask=to_mask(values.is_null()))


class Viewer:
    """Gives some columns of records, with labels by name. Those that `decode` names get their raw values."""

    def __init__(self, columns: Iterable[Feature], decode: Collection[str] = ()) -> None:
        stored = list(columns)
        self.decoder = TypedDecoder(stored, Notices())
        self._changes = {
            each.name: [decoded, *map(undoing, undone(each)[1] if each.name in decode else ())]
            for each in stored
        }

    def arrays(self, records: Payloads) -> dict[str, pa.Array]:
        return self.shown(self.decoder.arrays(records))

    def shown(self, stored: dict[str, pa.Array]) -> dict[str, pa.Array]:
        return {name: reduce(with_scalars, changes, stored[name]) for name, changes in self._changes.items()}


def found_rows(
    dataset: Dataset, split: BaseSplitInfo, keys: Columns, where: str | None, decode: bool
) -> Iterator[dict[str, Any]]:
    """The rows for which `where` is true, in the forms that JSON can hold and without their gaps."""
    columns = {field.key: Feature(field.key, field.dtype, field.shape) for field in dataset.fields}
    columns = columns_of(dataset) if decode else columns
    chosen = [columns[key] for key in choose_keys(keys, columns)]
    viewer = Viewer(chosen, columns)
    labels = {each.name: tokenizer for each in chosen if (tokenizer := _tokenizer_of_labels(each))}
    holds = None if where is None else _condition_of(dataset, where, decode)
    # Python takes tens of bytes for each value, and some for each gap, so batches are small.
    most_records = 1 + _CELLS_SHOWN // (len(columns) or 1)
    for records in in_batches(dataset._runs(split), most_records, _BYTES_SHOWN):
        wanted = np.flatnonzero(holds(records)) if holds else np.arange(len(records))
        if len(wanted):
            stored = {name: array.take(wanted) for name, array in viewer.decoder.arrays(records).items()}
            shown = viewer.shown(stored)
            for name, tokenizer in labels.items():
                taught = pa.array(_taught(tokenizer, ids) for ids in stored[name].to_pylist())
                stored[f"{name}/taught"] = shown[f"{name}/taught"] = taught
            values = [plain_values(array) for array in shown.values()]
            flags = [present(array).tolist() for array in stored.values()]
            for row, there in zip(zip(*values, strict=True), zip(*flags, strict=True), strict=True):
                yield dict(compress(zip(stored, row, strict=True), there))


def _tokenizer_of_labels(column: Feature) -> Tokenizer | None:
    last = column.encodings[-1] if column.pad_value == IGNORED and column.encodings else None
    if last and last.step == "tokenize" and last.content and len(column.shape) == 1:
        return Tokenizer(TokenizerFile.of(last.content.read(), last.figures["file"]), parses=True)
    return None


def _taught(tokenizer: Tokenizer, labels: list[int] | None) -> list[str]:
    """The text of each run of labels that count in the loss."""
    runs = groupby(labels or (), IGNORED.__eq__)
    return [tokenizer.decode(list(run)) for is_ignored, run in runs if not is_ignored]


def _condition_of(dataset: Dataset, where: str, decode: bool) -> Callable[[Payloads], Mask]:
    """Tells for which records some SQL is true. It reads only the columns that the SQL names."""
    from shardwright.steps.sql.expression import SqlExpression  # It imports DuckDB.

    columns = columns_of(dataset)
    seen = (undone(each)[0] if decode else each for each in columns.values())
    schema = Schema(tuple(replace(f, type="string", names=()) if f.names else f for f in seen))
    condition = SqlExpression(where, schema, "--where").as_condition()
    viewer = Viewer((columns[name] for name in condition.inputs), columns if decode else ())

    def holds(records: Payloads) -> Mask:
        rows, found = condition.run(Rows(viewer.arrays(records), np.arange(len(records))))
        for bad in rows.rejected:
            ids = not decode and any(columns[name].encodings for name in condition.inputs)
            hint = "It sees ids, unless you give --decode." if ids else bad.fault.fix
            raise DataError(f"--where: {bad.fault.reason} on {bad.fault.found}. {hint}")
        return to_mask(found)

    return holds


def plain_values(array: pa.Array) -> list[Any]:
    """In the forms that JSON can hold: times as in ISO 8601, bytes as base64, and NaN as a string."""
    try:
        values: list[Any] = array.to_pylist()
    except (OverflowError, ValueError):  # A year that Python cannot hold.
        values = with_scalars(array, lambda scalars: scalars.cast(pa.string())).to_pylist()
    if (type := scalar_type(array.type)) in (pa.int64(), pa.string()):
        return values
    convert = {pa.float32(): plain_float, pa.float64(): plain_double}.get(type, msgspec.to_builtins)

    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(plain, value))
        return None if value is None else convert(value)

    return list(map(plain, values))


def plain_double(value: float) -> float | str:
    return value if math.isfinite(value) else "NaN" if math.isnan(value) else f"{'-' * (value < 0)}Infinity"


def plain_float(value: float) -> float | str:
    """The shortest decimal that stands for the same float32: 0.1, not 0.10000000149011612."""
    return plain_double(float(str(np.float32(value))))


def as_huggingface(dataset: Dataset, info: BaseSplitInfo, chosen: Columns) -> Any:
    """It maps an Arrow file into memory. The records are read only if its cache lacks that file."""
    datasets = import_optional("datasets", "to_huggingface needs datasets. Run: pip install datasets")
    from filelock import FileLock

    table, schema = dataset._table(info, chosen), dataset.schema
    names = table.schema.names
    packed = [name for name in names if name + SEGMENT_IDS in names and name + POSITIONS in names]
    if len(packed) == 1:
        empty = _kept_apart(pa.RecordBatch.from_pylist([], table.schema), packed[0])
        table = pa.RecordBatchReader.from_batches(empty.schema, map(_kept_apart, table, repeat(packed[0])))
    images = {f"{each.name}/encoded": each.name for each in schema.features if each.type == "image"}
    columns = {part.name: part for feature in schema.features for part in plain_features_of(feature)}
    features = datasets.Features()
    for name, feature in datasets.Features.from_arrow_schema(table.schema).items():
        if name in columns and columns[name].names:
            feature = datasets.ClassLabel(names=list(columns[name].names))
            for _ in columns[name].shape:
                feature = datasets.List(feature)
        features[images.get(name, name)] = datasets.Image() if name in images else feature

    # Only a manifest has the checksums that tell one content from another.
    versions = [folder.witness.stat for folder in dataset._folders if folder.manifest is None]
    identity = [dataset._shards.fingerprint(info.file_instructions), dataset._check_crcs, schema, *versions]
    # By the names that were chosen, since packed columns lose theirs.
    key = xxhash.xxh3_128_hexdigest(repr([shardwright.__version__, *identity, names]).encode())
    path = Path(datasets.config.HF_DATASETS_CACHE, "shardwright", key, "data.arrow")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # The processes of a distributed run all get here at once.
            if not path.exists():
                _write_arrow(path, table, features.arrow_schema)
    return datasets.Dataset.from_file(str(path))


def _kept_apart(batch: pa.RecordBatch, tokens: str) -> pa.RecordBatch:
    """Packed rows as transformers and TRL take them. A row's padding is one more document, with no labels."""
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    rows, segments = unnest(columns.pop(tokens + SEGMENT_IDS))
    del columns[tokens + POSITIONS]
    ids, segments = columns.pop(tokens), segments.to_numpy()
    starts = np.union1d(np.flatnonzero(np.diff(segments)) + 1, rows.offsets)
    positions = np.arange(len(segments)) - np.repeat(starts[:-1], np.diff(starts))
    if "labels" not in columns:
        labels = np.where((positions == 0) | (segments == 0), IGNORED, unnest(ids)[1].to_numpy())
        columns["labels"] = rows.holding(pa.array(labels))
    lengths = Lists(np.searchsorted(starts, rows.offsets)).holding(pa.array(np.diff(starts)))
    apart = {"position_ids": rows.holding(pa.array(positions)), "seq_lengths": lengths}
    return pa.record_batch({"input_ids": ids} | columns | apart)


def _write_arrow(path: Path, batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> None:
    unfinished = path.with_suffix(".partial")
    try:
        with pa.OSFile(str(unfinished), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
            for batch in batches:
                columns = list(map(_as_type, batch.columns, schema.types))
                writer.write_batch(pa.record_batch(columns, schema=schema))
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def _as_type(column: pa.Array, type: pa.DataType) -> pa.Array:
    if pa.types.is_struct(type):  # An image, as its bytes and its path.
        parts = [column.cast(pa.binary()), pa.nulls(len(column), pa.string())]
        return pa.StructArray.from_arrays(parts, fields=list(type), mask=column.is_null())
    is_label = pa.types.is_dictionary(scalar_type(column.type))
    return (with_scalars(column, lambda labels: labels.indices) if is_label else column).cast(type)
