"""The Example message, in a pool of its own so that it never clashes with TensorFlow's copy."""

from collections.abc import Mapping
from typing import Any, cast

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

LIST_TAGS = {"bytes": 0x0A, "float": 0x12, "int64": 0x1A}  # The byte that starts each list of a Feature.

_Field = descriptor_pb2.FieldDescriptorProto


def _describe() -> descriptor_pb2.FileDescriptorProto:
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", package="tensorflow", syntax="proto3")
    feature = descriptor_pb2.DescriptorProto(name="Feature")
    feature.oneof_decl.add(name="kind")
    lists = {"Bytes": _Field.TYPE_BYTES, "Float": _Field.TYPE_FLOAT, "Int64": _Field.TYPE_INT64}
    for number, (kind, value_type) in enumerate(lists.items(), 1):
        values = file.message_type.add(name=f"{kind}List")
        values.field.add(name="value", number=1, type=value_type, label=_Field.LABEL_REPEATED)
        _add_message_field(feature, f"{kind.lower()}_list", number, f"{kind}List").oneof_index = 0
    file.message_type.append(feature)

    features = file.message_type.add(name="Features")
    entry = features.nested_type.add(name="FeatureEntry")
    entry.options.map_entry = True
    entry.field.add(name="key", number=1, type=_Field.TYPE_STRING, label=_Field.LABEL_OPTIONAL)
    _add_message_field(entry, "value", 2, "Feature")
    _add_message_field(features, "feature", 1, "Features.FeatureEntry").label = _Field.LABEL_REPEATED
    _add_message_field(file.message_type.add(name="Example"), "features", 1, "Features")
    return file


def _add_message_field(message: descriptor_pb2.DescriptorProto, name: str, number: int, of: str) -> _Field:
    kind, label = _Field.TYPE_MESSAGE, _Field.LABEL_OPTIONAL
    return message.field.add(name=name, number=number, type=kind, type_name=f".tensorflow.{of}", label=label)


_pool = descriptor_pool.DescriptorPool()
_pool.Add(_describe())
Example, _Features, _BytesList = (
    cast(Any, message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"tensorflow.{name}")))
    for name in ("Example", "Features", "BytesList")
)


def parse_example(payload: bytes) -> Any:
    """None where protobuf cannot read it."""
    try:
        return Example.FromString(payload)
    except (DecodeError, UnicodeDecodeError):
        return None


def serialize_features(features: Mapping[str, Any]) -> bytes:
    """An Example's bytes with its keys in sorted order, which protobuf's backends do not agree on."""
    entries = (_Features(feature={key: features[key]}).SerializeToString() for key in sorted(features))
    # An Example is written just as a list of one value is, and that keeps the bytes as they are.
    return bytes(_BytesList(value=[b"".join(entries)]).SerializeToString())
