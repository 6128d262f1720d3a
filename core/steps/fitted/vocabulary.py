"""Turning tokens into ids, by a hash or a vocabulary. That grows only at its end, so no id ever changes."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base.options import FLAG, integer, option
from shardwright.base.vectors import bucket
from shardwright.dataset.layout import tokens_path
from shardwright.errors import counted
from shardwright.records.frames import masked_crc
from shardwright.splits.options import DEFAULT_SPLIT
from shardwright.steps.fitted.fittable import TOKENS, Columnwise, Encoding, Fitted, Fitting, scalars_of
from shardwright.steps.fitted.stored_fit import Content, Figures, StoredFit, line_ends
from shardwright.steps.fitted.tokens import (
    FIRST_ID,
    UNKNOWN_ID,
    Lookup,
    TokenCounts,
    TokenTable,
    as_token,
    by_token,
    crcs_of_tokens,
    from_lines,
    to_lines,
)
from shardwright.steps.nodes import REQUIRED, Context, Keeper, Operator
from shardwright.table.arrays import LIST_TYPES, present, to_mask, unnest
from shardwright.table.rows import Rows

_MOST_SPLITS_SHOWN = 8


@dataclass(frozen=True)
class Vocabulary(Fitted):
    """Turns tokens into ids: 0 is free for padding, 1 is unknown, and the commonest token in train is 2."""

    min_count: int = option(integer(1), 1, "Tokens that occur less often are unknown.")
    max_size: int | None = option(integer(1), None, "Keep at most this many tokens, the commonest.")
    shared: bool = option(FLAG, False, "Give all the columns one vocabulary.")
    grow: bool = option(FLAG, False, "In a dated job or with --fitted, append the tokens that are new.")

    takes, gives = TOKENS, "int64"

    def lasting_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        """If it grows, its limits bear only on the tokens to come, so a full one can be given more room."""
        return {name: value for name, value in settings.items() if name == "shared" or not self.grow}

    def bind(self, context: Context) -> Operator:
        if self.shared and len({feature.type == "int64" for feature in self.chosen(context.schema)}) > 1:
            fix = "Declare the integers as string."
            raise self.error(f"a shared vocabulary cannot hold both integers and text. {fix}")
        return _Counting(self, context) if self.is_fitting else super().bind(context)

    def prepared(self, fit: StoredFit) -> dict[str, Lookup]:
        by_file = {path: Lookup(content) for path, content in fit.contents.items()}
        return {name: by_file[figures["file"]] for name, figures in fit.columns.items()}

    def many(self, lookup: Lookup, values: pa.Array) -> pa.Array:
        return by_token(values, lambda tokens: lookup.table.places(tokens) + FIRST_ID)

    def one(self, lookup: Lookup, value: Any) -> int:
        return lookup.table.place(as_token(value)) + FIRST_ID

    def remarks(self, figures: Mapping[str, Figures], counts: Mapping[str, int]) -> Sequence[str]:
        shares = defaultdict(list)
        for what, values in sorted(counts.items(), key=lambda count: -count[1]):
            if what.startswith("values/") and values:
                _, split, name = what.split("/", 2)
                shares[name].append(f"{split} {_percent(counts.get(f'unknown/{split}/{name}', 0), values)}")
        lines = []
        for name in figures:
            size, found = counted(figures[name]["size"], "token"), shares[name]
            shown = ", ".join(found[:_MOST_SPLITS_SHOWN] + ["..."] * (len(found) > _MOST_SPLITS_SHOWN))
            added = f", {figures[name]['added']:,} added" if self.grow else ""
            unknown = f"; unknown in {shown}" * bool(found)
            lines.append(f"{name}: {size}{added}{unknown}")
        return lines

    def count(self, rows: Rows, keys: Mapping[str, str]) -> None:
        """Each split's values, and how many of them are unknown."""
        if (splits := rows.splits) is None:
            return
        names, of_rows = splits.dictionary.to_pylist(), splits.indices.to_numpy().astype(np.intp, copy=False)
        rows_in = np.bincount(of_rows, minlength=len(names))
        for name, key in keys.items():
            ids, owners = rows.columns[key], of_rows
            while isinstance(ids.type, LIST_TYPES):
                lists, ids = unnest(ids)
                owners = owners.repeat(lists.lengths)
            values = rows_in if owners is of_rows else np.bincount(owners, minlength=len(names))
            if ids.null_count:
                values = values - np.bincount(owners[np.flatnonzero(~present(ids))], minlength=len(names))
            is_unknown = pc.equal(ids, pa.scalar(UNKNOWN_ID))
            unknown = np.bincount(owners[np.flatnonzero(to_mask(is_unknown))], minlength=len(names))
            for split in np.flatnonzero(values).tolist():
                rows.counts[f"values/{names[split]}/{name}"] += int(values[split])
                rows.counts[f"unknown/{names[split]}/{name}"] += int(unknown[split])


class _Counting(Fitting):
    """Counts the tokens of each vocabulary, and appends the new ones to the earlier fit or to an empty one.

    It needs only the commonest `max_size` tokens, since they hold all the new ones that have room.
    """

    step: Vocabulary

    def token_counts(self, summary: dict[int, TokenCounts] | None) -> dict[int, TokenCounts]:
        numbers = range(1 if self.step.shared else len(self.keys))
        return summary or {number: TokenCounts(self.step.min_count, self.step.max_size) for number in numbers}

    def summarize(self, rows: Rows) -> dict[int, TokenCounts]:
        summary = self.token_counts(None)
        for number, key in enumerate(self.keys.values()):
            summary[0 if self.step.shared else number].count(scalars_of(rows.columns[key]))
        return summary

    def finish(self, summary: dict[int, TokenCounts], keep: Keeper | None) -> Encoding:
        fit = self._start()
        for number, path in enumerate(fit.contents):
            fit = grown(fit, path, summary[number].ranked(), self.step.max_size, self.step.earlier.used, keep)
        for figures in () if self.step.grow else fit.columns.values():
            del figures["added"]
        return Encoding(self.step, fit, self.context)

    def without_rows(self) -> Encoding | None:
        return self.finish(self.token_counts(None), None) if self.step.earlier.fit else None

    def _start(self) -> StoredFit:
        """The earlier fit of just these columns. A new one has no tokens yet, or those that all share."""
        earlier, empty = self.step.earlier.fit or StoredFit({}, {}), Content.of(b"")
        types = {f.name: f.type for f in self.context.schema.features if f.name in self.keys}
        if self.step.shared and "bytes" in types.values():
            types = dict.fromkeys(types, "bytes")
        paths = (tokens_path(self.context.nth, number) for number in itertools.count())
        free, known = (path for path in paths if path not in earlier.contents), dict(earlier.columns)
        for name in self.keys:
            if self.step.shared and known:
                known.setdefault(name, next(iter(known.values())))
            elif name not in known:
                known[name] = {"type": types[name], "size": 0, "file": next(free), "checksum": empty.checksum}
        columns = {name: known[name] for name in self.keys}
        contents = {each["file"]: earlier.contents.get(each["file"], empty) for each in columns.values()}
        return StoredFit(self.step.fit_settings(), columns, contents)


def grown(
    fit: StoredFit, path: str, tokens: pa.Array, most: int | None, used: StoredFit | None, keep: Keeper | None
) -> StoredFit:
    """With those of the ranked tokens that the file lacks. `used` is what this day had in an earlier run."""
    if not (size := fit.figure(path, "size")):
        return fit.with_file(path, Content.of(to_lines(tokens), keep), len(tokens), len(tokens))
    places = TokenTable.of(from_lines(lines := fit.contents[path].read())).places(tokens)
    if len(new := tokens.filter(places < 0)[: None if most is None else max(most - size, 0)]):
        return fit.with_file(path, Content.of(lines + to_lines(new), keep), size + len(new), len(new))
    # A day that is run again keeps the tokens that it had, though later days have added more.
    if used and path in used.contents:
        then, added = used.figure(path, "size"), used.figure(path, "added")
        if places.max(initial=-1) < then <= size:
            return fit.with_file(path, Content.of(lines[: line_ends(lines)[then]], keep), then, added)
    return fit.with_file(path, fit.contents[path], size, 0)


def unknown_shares(counts: Mapping[str, int]) -> dict[str, float]:
    """From a step's counts, for each column: in train, or in all splits where train has no values."""
    train, everywhere = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for what, count in counts.items():
        if what.count("/") >= 2:
            kind, split, name = what.split("/", 2)
            everywhere[kind, name] += count
            train[kind, name] += count * (split == DEFAULT_SPLIT)
    chosen = {name: train if train["values", name] else everywhere for _, name in everywhere}
    return {name: each["unknown", name] / each["values", name] for name, each in sorted(chosen.items())}


def _percent(part: int, whole: int) -> str:
    return "0%" if not part else "under 0.01%" if part * 10_000 < whole else f"{part / whole:.2%}"


@dataclass(frozen=True)
class Hash(Columnwise):
    """Turns a token into its bucket, as the readers' `hash_buckets` does. An integer counts as its digits."""

    buckets: int = option(integer(1, 2**32 - 1), REQUIRED, "How many buckets there are.")

    takes, gives = TOKENS, "int64"

    def given_figures(self) -> Figures:
        return {"buckets": self.buckets}

    def many(self, figures: Figures, values: pa.Array) -> pa.Array:
        return by_token(values, lambda tokens: bucket(crcs_of_tokens(tokens).astype(np.uint64), self.buckets))

    def one(self, figures: Figures, value: Any) -> int:
        return int(bucket(masked_crc(as_token(value)), self.buckets))
