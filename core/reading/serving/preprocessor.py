"""Raw rows through the schema and the steps that made a dataset, for serving."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast, overload

import numpy as np
import pyarrow as pa

from shardwright import storage
from shardwright.base.notices import Notices
from shardwright.dataset.arrow import arrow_schema
from shardwright.errors import DataError, UsageError, excerpt, suggest
from shardwright.reading.arguments import Columns, Sizes
from shardwright.reading.serving.requests import NotPlainError, ReadRequests, divided, root_of
from shardwright.reading.tensors import import_tensorflow
from shardwright.schema.conform.rows import nesting_of
from shardwright.schema.conform.stored import to_stored, without_overflows
from shardwright.schema.model import FETCHED, Schema
from shardwright.steps.fetch.step import Fetch
from shardwright.steps.fitted.fittable import Encoding
from shardwright.steps.stage import Stage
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
        self._whole = _Stages(stages, file_root)
        self._routes, rest = divided(stages)
        self._rest = _Stages(rest, file_root) if rest else None
        self._reading = cast(ReadRequests, stages[0].operator)
        self.needs = self._reading.needs_given
        self._keys = self._whole.arrow_schema.names
        self._sources = stages[0].schema.sources
        self._roots = set(map(root_of, self._sources))
        for step in (stage.operator for stage in stages if isinstance(stage.operator, Encoding)):
            for change in step.changes.values():
                change.one(0)  # So that the first request does not wait for a vocabulary's index.

    def __reduce__(self) -> tuple[Any, ...]:
        return Preprocessor, (self._whole.stages, self._whole.file_root)

    @overload
    def __call__(self, raw: Mapping[str, Any]) -> dict[str, Any]: ...
    @overload
    def __call__(self, raw: pa.Table | pa.RecordBatch) -> pa.Table: ...

    def __call__(self, raw: Any) -> Any:
        """A dict gives a dict, as `rows` does, and an Arrow table a table, as `arrow_batches` does."""
        if isinstance(raw, pa.Table | pa.RecordBatch):
            self._check_needs(raw.schema.names)
            return self._whole.table(raw.select(self._known(raw.schema.names)))
        if not isinstance(raw, Mapping) and type(raw).__name__ == "Series":  # A row of a DataFrame.
            raw = raw.to_dict()
        if not isinstance(raw, Mapping):
            raise UsageError(f"A preprocessor takes a dict or an Arrow table, not a {type(raw).__name__}.")
        self._check_needs(raw)
        if not raw.keys() <= self._sources:
            raw = {name: raw[name] for name in self._known(list(raw))}
        if self._routes and raw.keys() <= self._sources:
            with suppress(NotPlainError):
                cleaned = self._reading.cleaned(raw)
                row = {name: route.follow(cleaned) for name, route in self._routes.items()}
                if self._rest:
                    row |= self._rest.row({name: raw[name] for name in raw.keys() & self._rest.sources})
                return {key: row[key] for key in self._keys}
        return self._whole.row(raw)

    def _check_needs(self, names: Collection[str]) -> None:
        if lacking := [name for name in self.needs if name not in names]:
            given = set(map(root_of, names))
            if lacking := [name for name in lacking if root_of(name) not in given]:
                raise UsageError(
                    f"The request lacks {', '.join(map(repr, lacking))}, which the job took from other rows. "
                    "A preprocessor looks nothing up, so give them, as None where nothing matches."
                )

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

        return module_of(self._whole.stages, columns, model, pad, int64)

    def _known(self, names: Sequence[str]) -> list[str]:
        known = [name for name in names if root_of(name) in self._roots]
        if names and not known:
            advice = suggest(str(names[0]), sorted(self._sources), "columns")
            raise UsageError(f"None of the columns {excerpt(list(names))} is one that the job read. {advice}")
        return known


class _Stages:
    def __init__(self, stages: Sequence[Stage], file_root: str | None) -> None:
        self.stages, self.file_root = tuple(stages), file_root
        source, made = stages[0].schema, stages[-1].schema
        self.sources, self._nesting = source.sources, nesting_of(source)
        self.arrow_schema = arrow_schema(made.fields())
        # Readers unpack float64 again, so it passes as it is, which is how text is stored.
        unpacked = (replace(f, type="string") if f.type == "float64" else f for f in made.features)
        self._stored = Schema(tuple(unpacked))

    def row(self, raw: Mapping[str, Any]) -> dict[str, Any]:
        made = [self._columns(rows) for rows in self._run(rows_from_dicts([raw], nesting=self._nesting))]
        if (count := sum(len(columns[0]) for columns in made)) != 1:
            raise DataError(
                f"The map or a step made {count:,} rows of this one. To allow that, pass an Arrow table."
            )
        return {key: column[0].as_py() for key, column in zip(self.arrow_schema.names, made[0], strict=True)}

    def table(self, raw: pa.Table | pa.RecordBatch) -> pa.Table:
        batches, start = [], 0
        for batch in raw.to_batches() if isinstance(raw, pa.Table) else [raw]:
            rows = Rows(flatten_batch(batch, self._nesting), np.arange(start, start := start + len(batch)))
            for made in self._run(rows):
                typed = zip(self._columns(made), self.arrow_schema.types, strict=True)
                columns = [decoded(column).cast(type) for column, type in typed]
                batches.append(pa.RecordBatch.from_arrays(columns, schema=self.arrow_schema))
        return pa.Table.from_batches(batches, self.arrow_schema)

    def _run(self, rows: Rows) -> list[Rows]:
        account = Account()
        rows.file = InputFile(storage.join(self.file_root, "input"), 0, "") if self.file_root else None
        batches = [account.absorb(rows)]
        for stage in self.stages:
            if isinstance(stage.operator, Fetch) and not self.file_root:
                _refuse_paths(batches, stage.schema)
            batches = [made for rows in batches if len(rows) for made in stage.run(rows, account)]
        batches = [account.absorb(without_overflows(rows, self._stored)) for rows in batches]
        for bad in account.take_rejected():
            raise DataError(str(replace(bad, file=None)))
        return batches

    def _columns(self, rows: Rows) -> list[pa.Array]:
        return list(to_stored(rows, self._stored, Notices()).columns.values())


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
