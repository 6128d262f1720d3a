"""What the fitters of one pass have seen so far."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base.pickling import ByValue
from shardwright.base.vectors import Integers, splitmix
from shardwright.errors import DataError, UsageError
from shardwright.steps.fitted.tokens import TokenCounts, crcs_of_tokens
from shardwright.steps.nodes import Keeper, Operator, Summarizer
from shardwright.steps.stage import Stage
from shardwright.table.arrays import Mask, present, to_mask
from shardwright.table.rows import Rows

_Key = tuple[int, int]  # A fitter's place, and the number of one of its vocabularies.


def summarizers_among(stages: Sequence[Stage]) -> dict[int, Summarizer[Any]]:
    """By their places in the node."""
    return {at: stage.operator for at, stage in enumerate(stages) if isinstance(stage.operator, Summarizer)}


@dataclass
class Summaries(ByValue):
    fitters: dict[int, Summarizer[Any]] = field(default_factory=dict)
    found: dict[int, Any] = field(default_factory=dict)  # By the fitter's place.
    splits: set[str] = field(default_factory=set)

    def add(self, rows: Rows) -> None:
        is_columnwise = all(fitter.columns is not None for fitter in self.fitters.values())
        if is_columnwise:
            keys = (key for fitter in self.fitters.values() for key in fitter.columns or ())
            rows = replace(rows, columns={key: rows.columns[key] for key in keys}, hidden={})
        chosen: dict[str | None, Rows] = {None: rows}
        for place, fitter in self.fitters.items():
            if (split := fitter.fit_on) not in chosen:
                assert rows.splits is not None
                self.splits.update(pc.unique(rows.splits).to_pylist())
                wanted = to_mask(pc.equal(rows.splits.dictionary, split))[np.asarray(rows.splits.indices)]
                if is_columnwise and wanted.any():
                    columns = {key: _values_where(column, wanted) for key, column in rows.columns.items()}
                    chosen[split] = replace(rows, columns=columns)
                else:
                    chosen[split] = rows.where(wanted)
            if len(chosen[split]):
                self._add(place, fitter.summarize(chosen[split]))

    def merge(self, other: "Summaries") -> "Summaries":
        self.fitters = self.fitters or other.fitters
        self.splits |= other.splits
        for place, summary in other.found.items():
            self._add(place, summary)
        return self

    @property
    def counted_bytes(self) -> int:
        return sum(counts.nbytes for _, counts in self._counts())

    def shed_counts(self) -> Iterator[Rows]:
        """Gives up the vocabularies' counts, as rows in which a token's are a group."""
        return (_as_rows(key, *counts.drain()) for key, counts in self._counts() if counts.nbytes)

    def candidates(self, whole_groups: Rows) -> Iterator[Rows]:
        """From all that was shed of some tokens, those that may be in a vocabulary."""
        for (place, number), tokens, amounts in _from_rows(whole_groups):
            counts = self.fitters[place].token_counts(None)[number]
            counts.add(tokens, amounts)
            yield _as_rows((place, number), *counts.candidates())

    def add_candidates(self, rows: Rows) -> None:
        for (place, number), tokens, amounts in _from_rows(rows):
            self.fitters[place].token_counts(self.found[place])[number].add_candidates(tokens, amounts)

    def finish(self, stage: Stage, place: int, keep: Keeper | None) -> Operator:
        """What takes the place of the stage's summarizer."""
        fitter = cast(Summarizer[Any], stage.operator)
        if place in self.found:
            return fitter.finish(self.found[place], keep)
        if operator := fitter.without_rows():
            return operator
        if fitter.fit_on is None:
            return fitter  # No row will reach it, and a later check says why.
        if not self.splits:
            raise DataError(f"No row is left for the step {stage.name} to fit on.")
        there = ", ".join(map(repr, sorted(self.splits)))
        raise UsageError(
            f"The step {stage.name} fits on the split {fitter.fit_on!r}, which has no rows. The "
            f"splits with rows are: {there}. Name one of them as the step's `fit_on`, or take the "
            "fit of another dataset with --fitted."
        )

    def _counts(self) -> Iterator[tuple[_Key, TokenCounts]]:
        for place, summary in self.found.items():
            for number, counts in self.fitters[place].token_counts(summary).items():
                yield (place, number), counts

    def _add(self, place: int, summary: Any) -> None:
        self.found[place] = (
            self.fitters[place].merge(self.found[place], summary) if place in self.found else summary
        )


def _values_where(column: pa.Array, wanted: Mask) -> pa.Array:
    """For a fitter that ignores gaps. Making gaps of the other values copies none."""
    if isinstance(column, pa.DictionaryArray):
        return pa.DictionaryArray.from_arrays(
            _values_where(column.indices, wanted), column.dictionary, safe=False
        )
    if column.type.num_fields or column.null_count == len(column):
        return column.filter(wanted)
    valid = np.packbits(np.append(np.zeros(column.offset, bool), present(column) & wanted), bitorder="little")
    buffers = [pa.py_buffer(valid), *column.buffers()[1:]]
    return pa.Array.from_buffers(column.type, len(column), buffers, offset=column.offset)


def _as_rows(key: _Key, tokens: pa.Array, counts: Integers) -> Rows:
    """A row's number says which vocabulary it is of, so that joining batches sorts them by that."""
    numbers = np.full(len(tokens), key[0] << 32 | key[1], np.int64)
    groups = crcs_of_tokens(tokens).astype(np.uint64) + splitmix(numbers.view(np.uint64))
    return Rows({"token": tokens, "count": pa.array(counts)}, numbers, groups=groups)


def _from_rows(rows: Rows) -> Iterator[tuple[_Key, pa.Array, Integers]]:
    tokens, counts = rows.columns["token"].cast(pa.large_binary()), rows.columns["count"].to_numpy()
    starts = np.flatnonzero(np.diff(rows.numbers, prepend=-1)).tolist()
    for start, end in itertools.pairwise([*starts, len(rows)]):
        yield divmod(int(rows.numbers[start]), 1 << 32), tokens[start:end], counts[start:end]
