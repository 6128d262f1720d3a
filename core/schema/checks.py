"""What makes a schema wrong, whatever the input."""

from shardwright.base import MAX_NESTING
from shardwright.errors import UsageError, suggest
from shardwright.schema.model import AUTO, TEMPORAL, TYPES, Feature, Schema
from shardwright.table import VARIABLE

CHOICES = {  # For the settings of boxes.
    "format": ("xyxy", "yxyx", "xywh", "cxcywh"),
    "pixels": ("keep", "normalize"),
    "drawn_on": ("upright", "stored"),
}
BOXES_OF_IMAGE = "/object/bbox"

_PADDED = ("int64", "float32", "float64", "label")
_ONLY_FOR = {"names": ("label",), "source_id": ("image",), "format": (*TEMPORAL, "boxes")}
_ONLY_FOR |= dict.fromkeys(("columns", "pixels", "drawn_on"), ("boxes",))
_TYPE_HINTS = {
    **dict.fromkeys(["int", "integer", "long", "bigint", "int8", "int16", "int32"], "int64"),
    **dict.fromkeys(["float", "number", "real", "decimal", "float16"], "float32"),
    **dict.fromkeys(["str", "text", "varchar", "category"], "string"),
    "double": "float64",
    "boolean": "bool",
    "binary": "bytes",
    "datetime": "timestamp",
}


def check_schema(schema: Schema) -> None:
    features = {feature.name: feature for feature in schema.features}
    owners: dict[str, Feature] = {}
    for feature in schema.features:
        if problem := _problem_of(feature, features):
            raise UsageError(f"Feature {feature.name!r}: {problem}")
        for setting in ("default", "item_default"):
            if feature.type != AUTO and getattr(feature, setting) is not None:
                from shardwright.schema.conform import casts  # Arrow is slow to import.

                casts.typed_default(feature, setting)
        for field in feature.fields():
            if (owner := owners.setdefault(field.key, feature)) is not feature:
                raise UsageError(
                    f"The key {field.key!r} would be written twice: by feature {owner.name!r}, from column "
                    f"{owner.source!r}, and by feature {feature.name!r}, from column {feature.source!r}. "
                    "Rename or drop one of them in the schema."
                )
    if len(features) < len(schema.features):
        twice = next(f.name for f in schema.features if features[f.name] is not f)
        raise UsageError(f"There are two features named {twice!r}. Rename or drop one of them in the schema.")
    if both := sorted(schema.sources.intersection(schema.drop)):
        raise UsageError(f"The column {both[0]!r} is under `drop`, but a feature is read from it.")


def _problem_of(feature: Feature, features: dict[str, Feature]) -> str | None:
    type, shape = feature.type, feature.shape
    if type not in (*TYPES, AUTO):
        if hint := _TYPE_HINTS.get(type):
            return f"unknown type {type!r}. Did you mean {hint!r}?"
        if "[" in type or "list" in type:
            return f"unknown type {type!r}. A list is written as {{type: int64, shape: [-1]}}."
        return f"unknown type {type!r}. {suggest(type, TYPES, 'types')}"
    for setting, types in _ONLY_FOR.items():
        if getattr(feature, setting) not in (None, ()) and type not in types:
            return f"`{setting}` is for {'dates, times and boxes' if types[1:] else f'the type {types[0]}'}."
    for setting, choices in CHOICES.items():
        if type == "boxes" and getattr(feature, setting) not in (None, *choices):
            return f"the `{setting}` of boxes is one of: {' '.join(choices)}."
    names, separator, is_weighted = feature.names, feature.separator, feature.weight_separator is not None
    if any(length < 1 and length != VARIABLE for length in shape):
        return "each length in `shape` is 1 or more, or -1 for any."
    if len(shape) > MAX_NESTING:
        return f"lists may nest at most {MAX_NESTING} deep."
    if type in ("image", "boxes") and shape:
        return f"the type {type} takes no `shape`."
    if type == "json" and separator is not None:
        return "the type json takes no `separator`."
    if type == "file" and len(shape) > 1:
        return "the type file holds one file, or one list of files."
    if type == "label" and not names:
        return "a label needs `names`, the list of its classes."
    if len(set(names)) < len(names):
        return "a class is listed twice in `names`."
    if any(name != name.strip() or len(name.splitlines()) != 1 for name in names):
        return "a class name may not be empty, hold a line break, or start or end with a space."
    if feature.drawn_on and not feature.name.endswith(BOXES_OF_IMAGE):
        return "`drawn_on` is for the `boxes` of an image."
    if feature.columns and (len(feature.columns) != 4 or feature.column is not None):
        return "`columns` lists four columns, in the order of `format`, and takes the place of `column`."
    if feature.pad_value is not None and (is_weighted or type not in _PADDED):
        return "`pad_value` needs a `type` of plain numbers or labels."
    if "" in (separator, feature.weight_separator):
        return "a separator may not be empty."
    if separator is not None and (type == AUTO or (len(shape) != 1 and not feature.columns)):
        return "`separator` needs a `type`, and a `shape` of one dimension."
    if is_weighted and (separator in (None, feature.weight_separator) or type in ("file", "boxes")):
        return "`weight_separator` needs a `separator` that differs from it, and a type of plain values."
    if feature.default is not None and (feature.required or is_weighted or type == "boxes"):
        return "a feature takes no `default` if it is `required`, is weighted, or holds boxes."
    if (feature.item_default is not None or feature.drop_null_items) and not shape and type != AUTO:
        return "`item_default` and `drop_null_items` need a `shape`."
    if feature.item_default is not None and feature.drop_null_items:
        return "give either `item_default` or `drop_null_items`."
    if feature.parallel_to is not None:
        if (other := features.get(feature.parallel_to)) is None:
            return f"`parallel_to` names no feature. {suggest(feature.parallel_to, features, 'features')}"
        if any(f.type == "file" or not (f.shape or f.type in ("boxes", AUTO)) for f in (feature, other)):
            return "`parallel_to` joins two lists of values or boxes."
    if feature.pixels == "normalize":
        image = features.get(feature.name.removesuffix(BOXES_OF_IMAGE))
        if image is None or image.type != "image":
            return "`pixels: normalize` needs the image's size, so write the boxes under an image's `boxes`."
    return None
