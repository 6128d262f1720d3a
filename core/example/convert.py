"""One row as a `tf.train.Example`, on protobuf. The kernel gives the same bytes for whole batches."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from shardwright.base import MAX_NESTING
from shardwright.base.notices import Notices
from shardwright.errors import DataError, excerpt
from shardwright.example.proto import Example
from shardwright.schema.conform.rows import conform, nesting_of
from shardwright.schema.conform.stored import to_stored
from shardwright.schema.files.schema_file import load_schema
from shardwright.schema.infer.profile import profile_rows
from shardwright.schema.infer.resolve import resolve_schema
from shardwright.schema.model import Schema
from shardwright.table.nested.flatten import rows_from_dicts
from shardwright.table.nested.flatten_python import sort_of
from shardwright.table.rows import Rows

_NUMBERS = {"bool", "int64", "float64"}
_TEXT = {"string", "bytes"}
_PLAIN_FLOATS = (2.0**-126, 2.0**24)  # Between these, rounding to float32 does no harm.


def dict_to_example(
    row: Mapping[str, Any], schema: str | os.PathLike[str] | Mapping[str, Any] | Schema | None = None
) -> Any:
    """Convert one row to an Example message.

    With a schema, the record is the one that a job would write for this row. Without one, each value
    gives its own kind, and `None` and `[]` give a feature with no kind, as in TFX. A value that cannot
    be converted raises `DataError`; what a job would report as a notice is a warning.
    """
    if not isinstance(row, Mapping):
        raise DataError(f"Expected a dict of named values, found a value of type {type(row).__name__}.")
    example = Example()
    example.features.SetInParent()
    entries = _entries_of(None, row, 0) if schema is None else _by_schema(row, load_schema(schema))
    for key, kind, values in entries:
        if key in example.features.feature:
            raise DataError(f"Two values have the key {key!r} once keys are joined with '/'. Rename one.")
        set_feature(example, key, kind, values)
    return example


Entry = tuple[str, str | None, Sequence[Any]]  # A key, the kind of its list, and its values.


def set_feature(example: Any, key: str, kind: str | None, values: Sequence[Any]) -> None:
    try:
        feature = example.features.feature[key]
        feature.Clear()
        if kind == "bytes":
            values = [value.encode() if isinstance(value, str) else bytes(value) for value in values]
    except ValueError:
        raise DataError(f"Key {key!r}: the text is not valid Unicode.") from None
    if kind is not None:
        held = getattr(feature, f"{kind}_list")
        held.SetInParent()
        held.value.extend(values)


def _inferred(declared: Schema | None, rows: Rows) -> Schema:
    """One row must not decide on float64, or the records of a file would differ in their types."""
    wide = {f.name for f in declared.features if f.type == "float64"} if declared else set()
    schema = resolve_schema(declared, profile_rows(rows), Notices())
    for feature in schema.features:
        if feature.type == "float64" and feature.name not in wide:
            raise DataError(
                f"Key {feature.name!r}: float32 would change the value by a unit or more, or make it 0 or "
                "infinity. Declare it as float64 in a schema, or round it yourself with numpy.float32."
            )
    return schema


def _by_schema(row: Mapping[str, Any], schema: Schema | None) -> Iterator[Entry]:
    notices = Notices()
    rows = rows_from_dicts([row], nesting=nesting_of(schema))
    if not rows.rejected:
        if schema is None or not schema.is_complete:
            schema = _inferred(schema, rows)
        rows = conform(rows, schema, notices)
    if rows.rejected or schema is None:
        raise DataError(str(rows.rejected[0]).removeprefix("input, row 1").lstrip(",: "))
    columns = to_stored(rows, schema, notices).columns
    for line in notices.lines():
        warnings.warn(line, stacklevel=3)
    for field in schema.fields():
        if (value := columns[field.key][0].as_py()) is not None:
            yield field.key, field.kind, value if isinstance(value, list) else [value]


def _entries_of(key: str | None, value: Any, depth: int) -> Iterator[Entry]:
    if depth > MAX_NESTING:
        raise DataError(f"Key {key!r} is nested more than {MAX_NESTING} deep, which is the limit.")
    if isinstance(value, Mapping) and (value or key is None):
        for name, member in value.items():
            if not isinstance(name, str):
                raise DataError(f"A key must be text, found {excerpt(name)}.")
            yield from _entries_of(name if key is None else f"{key}/{name}", member, depth + 1)
        return
    assert key is not None
    values = as_list(value)
    sorts = {sort_of(type(item)) for item in values}
    if not values:
        yield key, None, ()
    elif sorts <= _TEXT:
        yield key, "bytes", values
    elif sorts <= _NUMBERS and "float64" not in sorts:
        yield key, "int64", [_int64(key, item) for item in values]
    elif sorts <= _NUMBERS and all(_is_plain_float(item) for item in values):
        yield key, "float", [float(item) for item in values]
    else:
        _check_one_kind(key, value, {}, depth)
        yield from _by_schema({key: value}, None)


def as_list(value: Any) -> Sequence[Any]:
    """A list as it is, and a single value as a list of one."""
    if isinstance(value, np.ndarray):
        is_numbers = value.ndim == 1 and value.dtype.kind in "biuf"
        return value.tolist() if is_numbers else list(np.atleast_1d(value))
    if value is None or (isinstance(value, Mapping) and not value):
        return []
    return value if isinstance(value, list | tuple) else [value]


def _is_plain_float(number: Any) -> bool:
    size = abs(number if isinstance(number, int) else float(number))
    return size == 0 or _PLAIN_FLOATS[0] <= size <= _PLAIN_FLOATS[1]


def _int64(key: str, number: Any) -> int:
    if not -(2**63) <= int(number) < 2**63:
        found = excerpt(int(number)) if int(number).bit_length() < 4096 else "a longer one"
        raise DataError(f"Key {key!r}: the integer does not fit int64, found {found}. Pass it as text.")
    return int(number)


def _check_one_kind(key: str, value: Any, seen: dict[str, tuple[str | None, type]], depth: int) -> None:
    """A job turns a column of mixed types into text and says so. In a single value, a mix is a mistake."""
    sort = sort_of(type(value))
    if value is None or sort is None or depth > MAX_NESTING:
        return
    if sort == "mapping":
        for name, member in value.items():
            _check_one_kind(f"{key}/{name}", member, seen, depth + 1)
    elif sort == "list":
        for item in as_list(value):
            _check_one_kind(key, item, seen, depth + 1)
    else:
        if sort == "int64":
            _int64(key, value)
        kind = "number" if sort in (*_NUMBERS, "decimal") else "text" if sort in _TEXT else sort
        first_kind, first_type = seen.setdefault(key, (kind, type(value)))
        if kind != first_kind:
            raise DataError(
                f"Key {key!r}: a list holds values of one kind, found {first_type.__name__} "
                f"and {type(value).__name__}."
            )
