"""Raw rows through the schema and the steps that made a dataset, for serving.

A single request takes a short way, with plain Python values going straight through the steps that change
them. Each call into Arrow costs microseconds, which for one row of forty columns add up to milliseconds.
"""

import array
import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast, overload

import numpy as np
import pyarrow as pa

from shardwright import storage
from shardwright.dataset.arrow import arrow_schema
from shardwright.errors import DataError, Notices, UsageError, excerpt, suggest
from shardwright.reading.dataset import Columns, Sizes
from shardwright.reading.serving.stages import (
    RESPELLINGS,
    ReadRequests,
    gaps_of,
    is_narrow,
    narrowed,
    used_by,
)
from shardwright.reading.tensors import import_tensorflow
from shardwright.schema.conform.rows import nesting_of
from shardwright.schema.conform.stored import stored_columns, without_overflows
from shardwright.schema.model import FETCHED, Feature, Schema
from shardwright.steps.fetch import Fetch
from shardwright.steps.fitted.fittable import Encoding
from shardwright.steps.patterns import is_read
from shardwright.steps.stage import Stage
from shardwright.table import VARIABLE
from shardwright.table.arrays import decoded, present
from shardwright.table.files import InputFile
from shardwright.table.nested.flatten import flatten_batch, rows_from_dicts
from shardwright.table.rows import Account, Rows


class Preprocessor:
    """Gives a raw row or table the values that training saw. It can be pickled, and threads may share it.

    Attributes
    ----------
    needs : tuple of str
        The columns that `join` and `history` added. It looks nothing up, so each request must have them.
    """

    def __init__(self, stages: Sequence[Stage], file_root: str | None = None) -> None:
        self._stages, self._file_root = tuple(stages), file_root
        reading, source, made = cast(ReadRequests, stages[0].operator), stages[0].schema, stages[-1].schema
        self.needs = reading.needs_given
        json = {name for name in source.sources if reading.rules.of(name).spelling == "json"}
        self._json_texts = json - {*source.whole}
        self._sources, self._nesting = source.sources, nesting_of(source)
        self._roots = set(map(_root_of, self._sources))
        self._arrow_schema = arrow_schema(made.fields())
        self._keys = self._arrow_schema.names
        # Readers unpack float64 again, so it passes as it is, which is how text is stored.
        unpacked = (replace(f, type="string") if f.type == "float64" else f for f in made.features)
        self._stored = Schema(tuple(unpacked))
        self._routes, rest = _divided(stages)
        self._rest = Preprocessor(narrowed(stages, rest), file_root) if rest else None
        for step in (stage.operator for stage in stages if isinstance(stage.operator, Encoding)):
            for figures in step.figures.values():
                step.owner.one(figures, 0)  # So that the first request waits for no vocabulary's index.

    def __reduce__(self) -> tuple[Any, ...]:
        return Preprocessor, (self._stages, self._file_root)

    @overload
    def __call__(self, raw: Mapping[str, Any]) -> dict[str, Any]: ...
    @overload
    def __call__(self, raw: pa.Table | pa.RecordBatch) -> pa.Table: ...

    def __call__(self, raw: Any) -> Any:
        """A dict gives a dict, as `rows` does, and an Arrow table a table, as `arrow_batches` does."""
        if isinstance(raw, pa.Table | pa.RecordBatch):
            for name in self._json_texts.intersection(raw.schema.names):
                _refuse_parsed(name, raw[name].to_pylist())
            return self._table(raw.select(self._known(raw.schema.names)))
        if not isinstance(raw, Mapping) and type(raw).__name__ == "Series":  # A row of a DataFrame.
            raw = raw.to_dict()
        if not isinstance(raw, Mapping):
            raise UsageError(f"A preprocessor takes a dict or an Arrow table, not a {type(raw).__name__}.")
        for name in self._json_texts:
            _refuse_parsed(name, [raw.get(name)])
        if not {*self.needs} <= raw.keys() <= self._sources:
            raw = {name: raw[name] for name in self._known(list(raw))}
        if self._routes and raw.keys() <= self._sources:
            with suppress(_NotPlainError):
                row = {name: route.follow(raw) for name, route in self._routes.items()}
                if self._rest:
                    row |= self._rest._row({name: raw[name] for name in raw.keys() & self._rest._sources})
                return {key: row[key] for key in self._keys}
        return self._row(raw)

    def to_tensorflow(
        self, columns: Columns = None, *, model: Any = None, pad: Sizes = False, int64: Columns = None
    ) -> Any:
        """The same as a `tf.Module` of plain TensorFlow ops, which takes and gives dicts of batched tensors.

        It saves into a SavedModel that loads with no Shardwright. `columns` names those to give, and `pad` is
        as for batches. With a `model` that takes such a dict, the module gives that model's results. Its
        serving signature takes single integers as float64, so that NaN is a gap, unless `int64` names them.
        """
        import_tensorflow()
        from shardwright.reading.serving.graph import module_of

        return module_of(self._stages, columns, model, pad, int64)

    def _known(self, names: Sequence[str]) -> list[str]:
        """Those of a request's columns that the job read. Raises where it lacks some that it must have."""
        roots = set(map(_root_of, names))
        if lacking := [name for name in self.needs if _root_of(name) not in roots]:
            raise UsageError(
                f"The request lacks {', '.join(map(repr, lacking))}, which the job took from other rows. "
                "A preprocessor looks nothing up, so give them, as None where nothing matches."
            )
        known = [name for name in names if _root_of(name) in self._roots]
        if names and not known:
            advice = suggest(str(names[0]), sorted(self._sources), "columns")
            raise UsageError(f"None of the columns {excerpt(list(names))} is one that the job read. {advice}")
        return known

    def _row(self, raw: Mapping[str, Any]) -> dict[str, Any]:
        made = [self._columns(rows) for rows in self._run(rows_from_dicts([raw], nesting=self._nesting))]
        if (count := sum(len(columns[0]) for columns in made)) != 1:
            raise DataError(
                f"The map or a step made {count:,} rows of this one. To allow that, pass an Arrow table."
            )
        return {key: column[0].as_py() for key, column in zip(self._keys, made[0], strict=True)}

    def _table(self, raw: pa.Table | pa.RecordBatch) -> pa.Table:
        batches, start = [], 0
        for batch in raw.to_batches() if isinstance(raw, pa.Table) else [raw]:
            rows = Rows(flatten_batch(batch, self._nesting), np.arange(start, start := start + len(batch)))
            for made in self._run(rows):
                typed = zip(self._columns(made), self._arrow_schema.types, strict=True)
                columns = [decoded(column).cast(type) for column, type in typed]
                batches.append(pa.RecordBatch.from_arrays(columns, schema=self._arrow_schema))
        return pa.Table.from_batches(batches, self._arrow_schema)

    def _run(self, rows: Rows) -> list[Rows]:
        account = Account()
        rows.file = InputFile(storage.join(self._file_root, "input"), 0, "") if self._file_root else None
        batches = [account.absorb(rows)]
        for stage in self._stages:
            if isinstance(stage.operator, Fetch) and not self._file_root:
                _refuse_paths(batches, stage.schema)
            batches = [made for rows in batches if len(rows) for made in stage.run(rows, account)]
        batches = [account.absorb(without_overflows(rows, self._stored)) for rows in batches]
        for bad in account.take_rejected():
            raise DataError(str(replace(bad, file=None)))
        return batches

    def _columns(self, rows: Rows) -> list[pa.Array]:
        return list(stored_columns(rows.columns, self._stored, Notices()).values())


def _root_of(name: Any) -> str:
    """What all spellings of a column, and of its parts, have in common."""
    return str(name).casefold().partition("/")[0]


def _refuse_parsed(name: str, values: list[Any]) -> None:
    """Drivers parse JSON, and only the database knows how it wrote the text."""
    for value in values:
        if isinstance(value, list):
            _refuse_parsed(name, value)
        elif isinstance(value, Mapping | int | float) and value == value:  # NaN is pandas' gap.
            raise DataError(f"The job read {name!r} as JSON text. Give that, as in SELECT {name}::text.")


def _refuse_paths(batches: Sequence[Rows], schema: Schema) -> None:
    """Or a request could name any file in the server's folder."""
    for name in (feature.name for feature in schema.features if feature.type in FETCHED):
        for rows in batches:
            paths, contents = rows.columns[f"{name}/path"], rows.columns[f"{name}/bytes"]
            if (present(paths) & ~present(contents)).any():
                raise UsageError(
                    f"{name!r} names a file. Pass its bytes, or name the folder that may be read, as in "
                    "preprocessor(file_root=DIR)."
                )


def _is_real(value: Any) -> bool:
    return (type(value) is float and abs(value) < 3e38) or (type(value) is int and abs(value) < 2**24)


def _as_float32(value: float) -> float:
    return array.array("f", [value])[0]


def _is_text(value: Any) -> bool:
    return type(value) is str and (value.isascii() or value.encode(errors="ignore").decode() == value)


_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")

# For each type or kind of text, whether the schema would leave a value as it is, and how that is stored.
_PLAIN: dict[str, tuple[Callable[[Any], bool], Callable[[Any], Any]]] = {
    "int64": (lambda value: type(value) is int and -(2**63) <= value < 2**63, int),
    "float32": (_is_real, _as_float32),
    "float64": (_is_real, float),
    "bool": (lambda value: type(value) is bool, int),
    "string": (_is_text, str),
    "bytes": (lambda value: type(value) is bytes, bytes),
    "padded": (lambda value: _is_text(value) and not value.endswith(" "), str),
    "inet": (lambda value: _is_text(value) and not re.search(RESPELLINGS["inet"][0], value), str),
    "uuid": (lambda value: type(value) is str and bool(_UUID.fullmatch(value)), str),
}


# Text that spells a number in the same way in every file whose decimal mark is a point.
_INTEGER, _DECIMAL = re.compile(r"-?[0-9]{1,18}"), re.compile(r"-?[0-9]{1,15}(\.[0-9]{1,20})?")


class _NotPlainError(Exception):
    """A value cannot take the short way, so the request goes through the whole schema."""


class _Route:
    """The short way of one column. `stored_as` is the type that the steps leave it with."""

    def __init__(self, feature: Feature, stages: Sequence[Stage], stored_as: str) -> None:
        self._feature, self._reading = feature, cast(ReadRequests, stages[0].operator).only([feature])
        self._rules = rules = self._reading.rules.of(feature.source)
        self._trims, self._gaps = rules.trims, gaps_of(rules)
        kind = rules.spelling if feature.type == "string" and rules.spelling in RESPELLINGS else None
        self._is_plain, self._is_narrow = _PLAIN[kind or feature.type][0], is_narrow(feature)
        self._changes: list[Callable[[Any], Any]] = []
        for step in (stage.operator for stage in stages):
            if isinstance(step, Encoding) and feature.name in step.keys:
                self._changes.append(functools.partial(step.owner.one, step.figures[feature.name]))
        self._changes.append(_PLAIN[stored_as][1])

    def follow(self, raw: Mapping[str, Any]) -> Any:
        value = given = raw.get(self._feature.source)
        if self._trims and type(value) is str:
            value = value.strip(" \t")
        if self._gaps and type(value) in (str, int, float) and value in self._gaps:
            value = None
        if not self._is_typed(value) and not self._is_typed(value := self._simplified(value)):
            value = self._conformed(given)
        elif self._is_narrow and value is not None:
            value = list(map(_as_float32, value)) if self._feature.shape else _as_float32(value)
        if value is None:
            return None
        return list(map(self._changed, value)) if self._feature.shape else self._changed(value)

    def _is_typed(self, value: Any) -> bool:
        if value is None:
            return self._feature.default is None
        if self._feature.shape:
            return type(value) is list and all(map(self._is_plain, value))
        return self._is_plain(value)

    def _simplified(self, value: Any) -> Any:
        """As plain Python, for the commonest values of a file's text and of a DataFrame."""
        kind, style = self._feature.type, self._rules.cells
        if type(value) is float and not self._reading.target.is_literal:
            is_whole = kind == "int64" and value.is_integer()
            return None if math.isnan(value) else int(value) if is_whole else value
        if type(value) is str and (style is None or style.decimal == "."):
            if kind == "int64" and _INTEGER.fullmatch(value):
                return int(value)
            if kind in ("float32", "float64") and _DECIMAL.fullmatch(value):
                return float(value)
        return value

    def _conformed(self, value: Any) -> Any:
        rows = rows_from_dicts([{self._feature.source: value}])
        if list(rows.columns) == [self._feature.source]:
            (rows,) = self._reading.apply(rows)
            if not rows.rejected:
                value = rows.columns[self._feature.name][0].as_py()
                if value is None or self._is_typed(value):
                    return value
        raise _NotPlainError

    def _changed(self, value: Any) -> Any:
        for change in self._changes:
            value = change(value)
        return value


def _divided(stages: Sequence[Stage]) -> tuple[dict[str, _Route], list[Feature]]:
    """The routes of the columns that can go the short way, and the others where the result needs any."""
    steps = [stage.step for stage in stages if stage.step]
    if len(steps) < len(stages) - 1 or any(step.effects.is_own for step in steps):
        return {}, []
    needed = [name for step in steps if not step.effects.is_encoding for name in used_by(step)]
    final = {feature.name: feature.type for feature in stages[-1].schema.features}
    routes, rest = {}, []
    for feature in stages[0].schema.features:
        is_flat = feature.shape in ((), (VARIABLE,)) and feature.weight_separator is None
        is_plain = is_flat and feature.type in _PLAIN and "/" not in feature.source
        if is_plain and not is_read(feature.name, needed):
            routes[feature.name] = _Route(feature, stages, final.get(feature.name, feature.type))
        else:
            rest.append(feature)
    if final.keys() <= routes.keys():
        return routes, []
    return (routes, rest) if routes and rest else ({}, [])  # With no rest, a step makes a column of nothing.
