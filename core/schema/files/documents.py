"""YAML and JSON read without YAML's guesses: `no`, `on`, `007` and `1:30` stay the text that was written."""

import itertools
import json
import re
from collections import ChainMap
from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from shardwright.base.passwords import without_logins
from shardwright.errors import UsageError, excerpt

_NULLS = ("", "~", "null", "Null", "NULL")
_FIXES = {
    r"^```": "Remove the lines with ``` on them.",
    r"^\s*(//|/\*)": "Start a comment with #.",
    r"[:-]\xa0|^ *\xa0": "Replace the no-break spaces with plain ones.",
    r"\A\s*[^\s{](.|\n)*^ *\t": "Indent with spaces, not tabs.",
}
_MOST_NODES = 5_000_000  # A few aliases can stand for billions.


def parse_document(data: bytes, url: str) -> Any:
    """Mappings and lists of text. Only a mapping's value can be null, and only JSON gives numbers."""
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
        fixes = (fix for pattern, fix in _FIXES.items() if re.search(pattern, text, re.MULTILINE))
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
