"""Schema files: reading them, in a YAML without guesses, and writing them."""

import dataclasses
import datetime
import decimal
import itertools
import json
import math
import os
import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import yaml

from shardwright import storage
from shardwright.base.passwords import without_logins
from shardwright.errors import UsageError, excerpt, suggest
from shardwright.schema.checks import BOXES_OF_IMAGE, check_schema
from shardwright.schema.model import AUTO, Feature, Schema
from shardwright.table import VARIABLE

_TOP_KEYS = ("features", "infer_others", "drop")
# Features that may be written inside another, and so get Model Garden's keys.
_PARTS = {"image": ("label", "boxes"), "boxes": ("label", "confidence")}
PART_NAMES = {"label": "/class/label", "boxes": BOXES_OF_IMAGE, "confidence": "/confidence"}
_PART_TYPES = {"boxes": "boxes", "confidence": "float32"}
_UNSET = Feature("", AUTO)
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULLS = ("", "~", "null", "Null", "NULL")
_YAML_FIXES = {
    r"^```": "Remove the lines with ``` on them.",
    r"^\s*(//|/\*)": "Start a comment with #.",
    r"[:-]\xa0|^ *\xa0": "Replace the no-break spaces with plain ones.",
    r"\A\s*[^\s{](.|\n)*^ *\t": "Indent with spaces, not tabs.",
}
_MOST_NODES = 5_000_000  # A few aliases can stand for billions.


def load_schema(given: str | os.PathLike[str] | Mapping[str, Any] | Schema) -> Schema:
    """A schema from the location of a YAML or JSON file, from such text, or from a mapping."""
    if isinstance(given, Schema):
        return given
    if not isinstance(given, str | os.PathLike):
        return _schema_of(given)
    if is_inline(given):
        return _schema_of(parse_document(str(given).encode(), "The schema"))
    url = storage.normalize(given)
    if (data := storage.read_or_none(url)) is None:
        raise UsageError(f"There is no schema file at {url}.")
    document = parse_document(data, url)
    try:
        return _schema_of(document)
    except UsageError as error:
        raise UsageError(f"{url}: {error}") from None


def is_inline(given: object) -> bool:
    """Whether it is a schema's own text, and not a file's name."""
    start = r"""\s*(\{\s*)?["']?(features|infer_others|drop)["']?\s*:"""
    return isinstance(given, str) and bool(re.match(start, given))


def schema_to_dict(schema: Schema) -> dict[str, Any]:
    """The form that `load_schema` takes, made of what JSON can hold."""
    entries = {feature.name: _entry_of(feature) for feature in schema.features}
    settings = {"infer_others": schema.infer_others, "drop": list(schema.drop)}
    return {"features": entries} | {key: value for key, value in settings.items() if value}


def schema_to_yaml(schema: Schema) -> str:
    """A schema file with a line for each feature."""
    root = _Representer(sort_keys=False).represent_data(schema_to_dict(schema))
    for _, entry in root.value[0][1].value:
        entry.flow_style = True
    return str(yaml.serialize(root, allow_unicode=True, width=math.inf))


def parse_document(data: bytes, url: str) -> Any:
    """YAML or JSON as mappings and lists of text, so that `no`, `007` and `1:30` stay as they are written.

    Only a mapping's value can be null, and only JSON gives numbers. Job files are read by this too.
    """
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{url}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None
    try:
        try:
            return json.loads(text, object_pairs_hook=lambda pairs: _mapping(pairs, url), parse_float=str)
        except json.JSONDecodeError:
            root = yaml.compose(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
            return root and _value_of(root, url, itertools.count())
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        found = excerpt(without_logins("".join(text.splitlines()[line : line + 1]).strip(" ")))
        fixes = (fix for pattern, fix in _YAML_FIXES.items() if re.search(pattern, text, re.MULTILINE))
        fix = next(fixes, "Check the indentation, and put punctuation in quotes.")
        problem = f"not valid YAML or JSON ({error.problem}), found {found}"
        raise UsageError(f"{url}, line {line + 1}: {problem}. {fix}") from None
    except yaml.YAMLError:
        raise UsageError(f'{url} holds a control character. Write it as an escape, as in "\\x03".') from None
    except RecursionError:
        raise UsageError(f"{url} is nested too deeply, or refers to itself.") from None


def _mapping(pairs: list[tuple[str, Any]], url: str, lines: Sequence[int] = ()) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for index, (key, value) in enumerate(pairs):
        if key in result:
            place = f"{url}, line {lines[index]}" if lines else url
            raise UsageError(f"{place}: the key {key!r} is given twice. Keep one.")
        result[key] = value
    return result


def _value_of(node: yaml.Node, url: str, count: Iterator[int], may_be_null: bool = True) -> Any:
    if next(count) >= _MOST_NODES:
        raise UsageError(f"{url} is too large once its aliases are expanded.")
    if isinstance(node, yaml.ScalarNode):
        return None if may_be_null and not node.style and node.value in _NULLS else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_value_of(item, url, count, may_be_null=False) for item in node.value]
    inherited, own, lines = dict[str, Any](), [], []
    for key, child in node.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise UsageError(f"{url}, line {line}: expected a name before the colon. Put it in quotes.")
        value = _value_of(child, url, count)
        bases = value if isinstance(value, list) else [value]
        if key.value == "<<" and not key.style and all(isinstance(base, dict) for base in bases):
            inherited = dict(ChainMap(inherited, *bases))
        else:
            own.append((key.value, value))
            lines.append(line)
    return inherited | _mapping(own, url, lines)


def _schema_of(document: Any) -> Schema:
    example = "A schema looks like `features: {id: int64, price: float32, city: string}`."
    if not isinstance(document, Mapping) or not document:
        found = excerpt(document) if document else "nothing"
        raise UsageError(f"Expected a schema, found {found}. {example}")
    for key in document:
        if key not in _TOP_KEYS:
            raise UsageError(f"Unknown key {key!r}. {suggest(str(key), _TOP_KEYS, 'keys')} {example}")
    features = tuple(_features_of(document.get("features") or {}, ""))
    drop = document.get("drop") or ()
    drop = _parsed(_names, [drop] if isinstance(drop, str) else drop, "`drop`")
    given = document.get("infer_others")
    infer_others = not features if given is None else _parsed(_flag, given, "`infer_others`")
    if not features and not (infer_others and (drop or "infer_others" in document)):
        raise UsageError(f"The schema has no features. {example}")
    schema = Schema(features, infer_others, drop)
    check_schema(schema)
    return schema


def _features_of(entries: Any, prefix: str) -> Iterator[Feature]:
    are_names = isinstance(entries, list | tuple) and not any(isinstance(each, Mapping) for each in entries)
    if not (are_names or isinstance(entries, Mapping)):
        raise UsageError(f"`features` maps each name to a type, as in `id: int64`. Found {excerpt(entries)}.")
    for key, entry in [(name, None) for name in entries] if are_names else entries.items():
        own_name = _parsed(_text, key, "A feature's name")
        name = prefix + own_name
        if isinstance(entry, Mapping) and "features" in entry:
            if len(entry) > 1:
                raise UsageError(f"The group {name!r} takes `features` and nothing else.")
            yield from _features_of(entry["features"], f"{name}/")
        elif entry is None or isinstance(entry, str | Mapping):
            given = entry if isinstance(entry, Mapping) else {"type": entry}
            yield from _feature_and_parts(name, given, {"column": own_name})
        else:
            raise UsageError(
                f"Feature {name!r}: expected a type or a mapping of settings, found {excerpt(entry)}. "
                "A list is written as {type: int64, shape: [-1]}."
            )


def _feature_and_parts(name: str, given: Mapping[Any, Any], implied: dict[str, Any]) -> Iterator[Feature]:
    values = {"type": AUTO, **implied}
    parts = _PARTS.get(_type_name(str(given.get("type") or values["type"])), ())
    for key, value in given.items():
        if key not in SETTINGS and key not in parts:
            hint = suggest(str(key), [*SETTINGS, *parts], "settings")
            if key in ("name", "rename"):
                hint = "To rename, write the new name as the feature's, and the old one as its `column`."
            raise UsageError(f"Feature {name!r}: unknown setting {key!r}. {hint}")
        if key in SETTINGS and value is not None:
            values[key] = _parsed(SETTINGS[key], value, f"Feature {name!r}, `{key}`")
        elif value is None and key.endswith("separator"):
            raise UsageError(f'Feature {name!r}: `{key}` is empty. Put it in quotes, as in "|".')
    if values.get("column") == name or (values.get("columns") and "column" not in given):
        values.pop("column", None)
    if values.get("names") and values["type"] == AUTO:
        values["type"] = "label"
    if values.get("separator") and values["type"] != "boxes":
        values.setdefault("shape", (VARIABLE,))
        values["type"] = "string" if values["type"] == AUTO else values["type"]
    yield Feature(name, **values)
    # A feature that is written inside another has a standard name, and the settings that its place implies.
    for part in (part for part in parts if given.get(part) is not None):
        own = given[part] if isinstance(given[part], Mapping) else {"column": given[part]}
        implied = {"column": part, "type": _PART_TYPES.get(part, "label" if "names" in own else "int64")}
        implied |= {"shape": (VARIABLE,), "parallel_to": name} if values["type"] == "boxes" else {}
        owner = name.removesuffix("/bbox") if (values["type"], part) == ("boxes", "label") else name
        yield from _feature_and_parts(owner + PART_NAMES[part], own, implied)


def _parsed(parse: Callable[[Any], Any], value: Any, place: str) -> Any:
    try:
        return parse(value)
    except ValueError as error:
        raise UsageError(f"{place}: found {excerpt(value)}, but {error}.") from None


def _entry_of(feature: Feature) -> str | dict[str, Any]:
    entry = {
        field.name: _as_json(getattr(feature, field.name))
        for field in dataclasses.fields(feature)[1:]
        if field.compare and getattr(feature, field.name) != getattr(_UNSET, field.name)
    }
    return feature.type if entry.keys() <= {"type"} else entry


def _as_json(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_as_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


class _Representer(yaml.representer.SafeRepresenter):
    def represent_data(self, data: Any) -> Any:
        if isinstance(data, str) and not data.isprintable():  # PyYAML would write some line breaks as spaces.
            return self.represent_scalar("tag:yaml.org,2002:str", data, '"')
        return super().represent_data(data)


def _text(value: Any) -> str:
    if type(value) is int or isinstance(value, str):
        return str(value)
    raise ValueError("expected text" + ("" if isinstance(value, list | dict) else ", so put it in quotes"))


def _type_name(value: Any) -> str:
    return _text(value).strip().lower()


def _flag(value: Any) -> bool:
    if str(value).lower() not in _FLAGS:
        raise ValueError("expected true or false")
    return _FLAGS[str(value).lower()]


def _names(value: Any) -> tuple[str, ...]:
    if not isinstance(value, list | tuple):
        raise ValueError("expected a list, such as [a, b]")
    return tuple(map(_text, value))


def _whole(value: Any) -> int:
    if not re.fullmatch(r"-?[0-9]{1,18}", str(value)):
        raise ValueError("expected a whole number, such as -100")
    return int(value)


def _separator(value: Any) -> str:
    if re.fullmatch(r"\\(t|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4})", _text(value)):
        return str(value).encode().decode("unicode_escape")  # YAML reads escapes only in double quotes.
    return _text(value)


def _shape(value: Any) -> tuple[int, ...]:
    lengths = value if isinstance(value, list | tuple) else [value]
    spelled = [str(VARIABLE if n in (None, "null", "None", "~") else n).removesuffix(".0") for n in lengths]
    if not all(re.fullmatch(r"-?[0-9]{1,9}", length) for length in spelled):
        raise ValueError("expected a list of lengths, such as [3], or [-1] for any length")
    return tuple(map(int, spelled))


def _value(value: Any) -> Any:
    """In a form that can be hashed and written as JSON. Text is parsed later, as a cell would be."""
    if isinstance(value, list | tuple):
        return tuple(map(_value, value))
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise ValueError("expected bytes that are UTF-8") from None
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal):
        return str(value)
    if not isinstance(value, str | int | float):
        raise ValueError("expected a number, some text, or a list of them")
    return value


# The parser of each setting, which raises ValueError.
SETTINGS: dict[str, Callable[[Any], Any]] = {
    "type": _type_name,
    "shape": _shape,
    "pad_value": _whole,
    **dict.fromkeys(["column", "format", "parallel_to", "source_id", "pixels", "drawn_on"], _text),
    **dict.fromkeys(["default", "item_default"], _value),
    **dict.fromkeys(["required", "drop_null_items"], _flag),
    **dict.fromkeys(["separator", "weight_separator"], _separator),
    **dict.fromkeys(["names", "columns"], _names),
}
