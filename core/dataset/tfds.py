"""The files that TensorFlow Datasets reads and writes: `dataset_info.json` and `features.json`."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from shardwright.dataset import layout
from shardwright.dataset.manifest import is_inside, parse_stored
from shardwright.errors import DatasetError
from shardwright.schema.model import Feature, Field, Schema
from shardwright.storage import join, read_or_none, store_for
from shardwright.table import VARIABLE

Node = dict[str, Any]

_LONGEST_FILE_NAME = 200


class TfdsSplit(msgspec.Struct, rename="camel"):
    name: str
    shard_lengths: list[int] = []
    num_bytes: int = 0
    filepath_template: str = ""


class TfdsInfo(msgspec.Struct, rename="camel"):
    name: str
    splits: list[TfdsSplit] = []
    file_format: str = "tfrecord"
    alternative_file_formats: list[str] = []
    features: dict[str, Any] | None = None


def parse_info(data: bytes, url: str) -> TfdsInfo:
    return parse_stored(data, url, TfdsInfo, strict=False)  # Protobuf writes integers as strings.


def describe_info(name: str, file_format: str, splits: Iterable[TfdsSplit]) -> bytes:
    """It is protobuf's JSON, in which 64-bit integers are text."""
    described = [
        {"name": each.name, "shardLengths": [*map(str, each.shard_lengths)], "numBytes": str(each.num_bytes)}
        | ({"filepathTemplate": each.filepath_template} if each.filepath_template else {})
        for each in splits
    ]
    info = {"name": name, "version": "1.0.0", "fileFormat": file_format, "splits": described}
    return json.dumps(info, indent=2).encode() + b"\n"


def shard_paths(info: TfdsInfo, split: TfdsSplit, url: str) -> list[str]:
    """Relative to the folder of the file at `url`."""
    template = split.filepath_template or layout.shard_template("tfds", None)
    count = len(split.shard_lengths)
    width = max(5, len(str(count)))
    values = {"SHARD_X_OF_Y": "{SHARD_INDEX}-of-{NUM_SHARDS}", "NUM_SHARDS": f"{count:0{width}}"}
    values |= {"FILEFORMAT": "tfrecord", "DATASET": info.name, "SPLIT": split.name}
    for key, value in values.items():
        template = template.replace(f"{{{key}}}", value)
    unnumbered = count > 1 and "{SHARD_INDEX}" not in template
    if unnumbered or not is_inside(template) or re.search(r"\{(?!SHARD_INDEX\})", template):
        raise DatasetError(f"{url} is damaged: {template!r} cannot name its shards.")
    return [template.replace("{SHARD_INDEX}", str(shard).zfill(width)) for shard in range(count)]


def describe_features(schema: Schema, missing: Mapping[str, int]) -> dict[str, bytes]:
    """The content of each file, by name. `missing` counts the records that lack each key."""
    nodes: dict[str, Node] = {}
    classes: dict[str, tuple[str, ...]] = {}
    for feature in schema.features:
        fields = feature.fields()
        if feature.type == "bool":
            fields = [replace(fields[0], dtype="bool"), *fields[1:]]
        if len(feature.shape) > 1 and feature.type != "float64":  # TFDS makes up the keys of the lengths.
            nodes[feature.name], classes[feature.name] = _item(fields[0]), feature.names
            for _ in feature.shape:
                nodes[feature.name] = _sequence(nodes[feature.name])
        else:
            nodes |= {field.key: _node(field, has_gaps=bool(missing.get(field.key))) for field in fields}
            classes |= {field.key: field.names for field in fields}
    root = _of_class("features_dict.FeaturesDict", featuresDict={"features": nodes})
    return {layout.FEATURES: json.dumps(root, indent=1).encode() + b"\n", **_label_files(classes)}


def _label_files(classes: Mapping[str, tuple[str, ...]]) -> dict[str, bytes]:
    """TFDS finds a label's names by its key. Where no file can serve, the label keeps only their count."""
    wanted: dict[str, set[bytes]] = {}
    for key, names in classes.items():
        if names and len(key.encode()) <= _LONGEST_FILE_NAME and not {"\0", "\\"} & set(key):
            lines = "".join(f"{name}\n" for name in names).encode()
            wanted.setdefault(f"{key.replace('/', '.')}.labels.txt", set()).add(lines)
    return {file: contents.pop() for file, contents in wanted.items() if len(contents) == 1}


def _node(field: Field, has_gaps: bool) -> Node:
    """A feature with gaps is a list, since TFDS would fill them in with no sign of it."""
    if field.dtype == "float64":
        packed = _tensor("float64", field.shape, encoding="bytes")
        return _sequence(packed) if has_gaps else packed
    shape = (VARIABLE,) if has_gaps else field.shape
    if field.is_image or field.names:
        return _sequence(_item(field), shape[0]) if shape else _item(field)
    return _tensor(field.dtype, shape)


def _item(field: Field) -> Node:
    if field.is_image:
        return _of_class("image_feature.Image", image={"shape": {"dimensions": [-1] * 3}, "dtype": "uint8"})
    if field.names:
        return _of_class("class_label_feature.ClassLabel", classLabel={"numClasses": len(field.names)})
    return _tensor(field.dtype, ())


def _tensor(dtype: str, shape: tuple[int, ...], encoding: str = "none") -> Node:
    dtype = "string" if dtype == "bytes" else dtype
    content = {"dtype": dtype, "shape": {"dimensions": list(shape)}, "encoding": encoding}
    return _of_class("tensor_feature.Tensor", tensor=content)


def _sequence(item: Node, length: int = VARIABLE) -> Node:
    return _of_class("sequence_feature.Sequence", sequence={"feature": item, "length": length})


def _of_class(name: str, **content: Any) -> Node:
    return {"pythonClassName": f"tensorflow_datasets.core.features.{name}", **content}


class _FoundField(NamedTuple):
    field: Field
    feature: Feature | None  # None where the field is a part of another's.
    is_optional: bool = False
    problem: str | None = None  # Why its stored form is not known.


def read_features(url: str, info: TfdsInfo) -> tuple[list[Field], list[str], tuple[Feature, ...], str] | None:
    """The fields, the keys that may have gaps, the features, and any problem. None with no description."""
    not_understood = f"its {layout.FEATURES} is not understood ({{}})"
    try:
        tree = info.features or msgspec.json.decode(store_for(url).read_bytes(join(url, layout.FEATURES)))
        found = sorted(_fields(url, tree, "", ()), key=lambda item: item.field.key)
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        return [], [], (), not_understood.format(error)
    features = tuple(each.feature for each in found if each.feature)
    if problem := next((each.problem for each in found if each.problem), None):
        return [], [], tuple(each for each in features if each.logical_type), not_understood.format(problem)
    return [each.field for each in found], [f.field.key for f in found if f.is_optional], features, ""


def _fields(url: str, node: Node, key: str, outer: tuple[int, ...]) -> Iterator[_FoundField]:
    """`outer` has the lengths of the enclosing sequences."""
    if "featuresDict" in node:
        for name, child in node["featuresDict"].get("features", {}).items():
            yield from _fields(url, child, f"{key}/{name}" if key else name, outer)
    elif "sequence" in node:
        length = int(node["sequence"].get("length", 0))
        yield from _fields(url, node["sequence"]["feature"], key, (*outer, length))
    elif (form := _stored_form(node)) is None:
        problem = f"{key!r} is a {node.get('pythonClassName', 'feature')} of a kind that is not supported"
        feature = Feature(key, "bytes", logical_type=_logical_type(node, "bytes"))
        yield _FoundField(Field(key, "bytes"), feature, problem=problem)
    else:
        (dtype, inner), tensor, ragged = form, node.get("tensor", {}), None
        type = "bool" if (tensor.get("dtype"), dtype) == ("bool", "int64") else dtype
        names = _label_names(url, key) if "classLabel" in node else ()
        if len(outer) > 1:
            if not inner and dtype != "float64":
                ragged = Feature(key, type, (VARIABLE,) * len(outer))
            for level in range(len(outer) - 1):
                lengths = Field(f"{key}/ragged_row_lengths_{level}", "int64", (VARIABLE,))
                yield _FoundField(lengths, None if ragged else Feature(lengths.key, "int64", (VARIABLE,)))
            key, outer = f"{key}/ragged_flat_values", (VARIABLE,)
        sizes = (*outer, *inner)
        shape: tuple[int, ...] = () if not sizes else (VARIABLE,) if min(sizes) < 0 else (math.prod(sizes),)
        if dtype == "float64" and outer:  # One bytes value for each step.
            type, dtype, shape = "bytes", "bytes", outer
        feature = ragged or Feature(key, type, tuple(length or VARIABLE for length in shape))
        feature = replace(feature, logical_type=_logical_type(node, dtype))
        # Names that cannot stand for their indices, as when two are alike, leave the feature a number.
        usable = {name for name in names if name == name.strip() and len(name.splitlines()) == 1}
        if names and len(usable) == len(names):
            feature = replace(feature, type="label", names=names)
        field = Field(key, dtype, shape, names=names, is_image="image" in node)
        yield _FoundField(field, feature, tensor.get("optional", False))


def _label_names(url: str, key: str) -> tuple[str, ...]:
    for joiner in ".-":
        if (names := read_or_none(join(url, f"{key.replace('/', joiner)}.labels.txt"))) is not None:
            return tuple(filter(None, names.decode(errors="replace").split("\n")))
    return ()


def _logical_type(node: Node, stored_as: str) -> str | None:
    tensor = node.get("tensor", {})
    if (encoding := tensor.get("encoding", "none").lower()) != "none" and stored_as == "bytes":
        return f"{encoding}-encoded {tensor['dtype']}"
    return "uint64" if tensor.get("dtype") == "uint64" else None


def _stored_form(node: Node) -> tuple[str, tuple[int, ...]] | None:
    for content, dtype in (("text", "string"), ("image", "bytes"), ("classLabel", "int64")):
        if content in node:
            return dtype, ()
    tensor = node.get("tensor")
    shape = tuple(map(int, tensor.get("shape", {}).get("dimensions", ()))) if tensor else ()
    if not tensor or shape.count(VARIABLE) > 1:
        return None
    if (encoding := tensor.get("encoding", "none").lower()) != "none":
        return ("float64", shape) if (tensor["dtype"], encoding) == ("float64", "bytes") else ("bytes", ())
    if tensor["dtype"] == "string":
        return "bytes", shape
    return "float32" if "float" in tensor["dtype"] else "int64", shape
