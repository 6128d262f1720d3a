"""Packing documents of tokens into rows of one length.

Each split's documents have an order, which is cut into batches of a few million tokens, and each batch is
packed by itself. So the documents are first held, which saves making their tokens again, then a pass finds
the cuts, and then a shuffle gathers the batches.
"""

import dataclasses
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from shardwright.base.options import FLAG, NAMES, TEXT, choice, integer, option
from shardwright.base.vectors import Integers, Keys, splitmix
from shardwright.errors import counted, first_few
from shardwright.schema.model import TYPES, Feature, Schema
from shardwright.steps.keys import in_groups, in_splits
from shardwright.steps.nodes import (
    Context,
    Declared,
    Effects,
    Fit,
    Hold,
    Keeper,
    Map,
    Node,
    PerBatch,
    Shuffle,
    Summarizer,
    Task,
)
from shardwright.steps.protocols import Regrouper, Step
from shardwright.steps.text.tokenizer import IGNORED, POSITIONS, SEGMENT_IDS
from shardwright.table import VARIABLE
from shardwright.table.arrays import Lists, unnest
from shardwright.table.rows import Fault, Rows

# The last row of a batch may not be full, so batches are as large as memory allows.
BATCH_ROWS, BATCH_TOKENS = 2048, (4 << 20, 16 << 20)

_SAMPLES_IN_A_BATCH = 16
_DOCUMENT_WEIGHT = 16  # The memory that a document takes beside its tokens, as a count of them.
_TOKENS_AT_A_TIME = 1 << 18
_PART_BITS = 27  # Enough to number the rows that are cut from one document.

BySplit = dict[str, Keys]


@dataclass(frozen=True)
class Pack(Declared):
    """Packs lists of tokens, and the lists that lie parallel to them, into rows of one length."""

    column: str | None = option(TEXT, None, "The column of token ids, if it is packed alone.")
    length: int = option(integer(1, 1 << 22), None, "How many tokens a row has room for. It is required.")
    method: Literal["concat", "fit"] | None = option(
        choice("concat", "fit"),
        None,
        "concat fills rows. fit, the default with labels, keeps documents whole.",
    )
    segments: bool = option(
        FLAG, True, "Add NAME_segment_ids and NAME_positions. Without them, rows are not padded."
    )
    columns: Sequence[str] = option(NAMES, (), "The column of token ids, and then those to cut with it.")
    overlong: Literal["split", "drop", "reject"] | None = option(
        choice("split", "drop", "reject"),
        None,
        "What becomes of a document that is longer than a row: split, or with labels and fit, drop.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.length:
            raise self.error("it needs `length`, which is how many tokens a row has room for.")
        if bool(self.column) == bool(self.columns):
            raise self.error("give either `column` or `columns`, as in `columns: [input_ids, labels]`.")

    @property
    def effects(self) -> Effects:
        return Effects(changes={"*": (*self._names, self._mask)}, rows="merged", needs_splits=True)

    def nodes(self, task: Task) -> Sequence[Node]:
        narrowing = Task(f"the tokens for {task.title}", partial(_Documents, self), counts_for=task.number)
        cutting = Task(f"the batches of {task.title}", partial(_FindBatches, self))
        return [Map((narrowing,)), Hold(), Fit((cutting,)), Shuffle((task,))]

    def schema(self, schema: Schema) -> Schema:
        shape = (self.length if self.segments else VARIABLE,)
        packed = [Feature(f.name, f.type, shape, pad_value=f.pad_value) for f in self._packed(schema)]
        more = (Feature(packed[0].name + end, "int64", shape) for end in (SEGMENT_IDS, POSITIONS))
        return Schema((*packed, *(more if self.segments else ())))

    def bind(self, context: Context) -> Regrouper:
        return _Packing(self, context)

    @property
    def _names(self) -> Sequence[str]:
        return [self.column] if self.column else self.columns

    @property
    def _mask(self) -> str:
        tokens = self._names[0]
        return (tokens.removesuffix("input_ids") if tokens.endswith("input_ids") else "") + "attention_mask"

    def _packed(self, schema: Schema) -> list[Feature]:
        """The features that it packs, the tokens first."""
        features: list[Feature] = []
        for name in dict.fromkeys(self._names):
            found = self.features([name], schema)[0]
            if found.name != name:
                raise self.error(f"{name!r} must be the name of one column, such as {found.name!r}.")
            if not _is_list(found, ("int64", "float32", "bool") if features else ("int64",)):
                fix = " Put the step tokenize before it." if found.type == "string" else ""
                raise self.error(f"{name!r} is no list of {'numbers' if features else 'integers'}.{fix}")
            if not features and len(self._names) > 1 and (name == "labels" or found.pad_value == IGNORED):
                raise self.error(f"{name!r} holds labels. Put the tokens first in `columns`.")
            if not features or name != self._mask:
                is_labels = features and (name, found.type, found.pad_value) == ("labels", "int64", None)
                features.append(dataclasses.replace(found, pad_value=IGNORED) if is_labels else found)
        return features


def _is_list(feature: Feature, types: Sequence[str] = TYPES) -> bool:
    return feature.type in types and len(feature.shape) == 1 and not feature.weight_separator


class Segments(NamedTuple):
    """The pieces of documents, row by row. A row has them in the order of their documents."""

    documents: Integers
    starts: Integers  # In the document.
    lengths: Integers
    rows: Lists  # Of segments.


def end_to_end(lengths: Integers, width: int) -> Segments:
    """Cuts wherever a row is full, so that only the last has room left."""
    offsets = Lists.of_lengths(lengths).offsets
    row_starts = np.arange(0, offsets[-1], width)
    cuts = np.union1d(offsets, row_starts)
    documents = np.searchsorted(offsets, cuts[:-1], "right") - 1
    rows = Lists(np.append(np.searchsorted(cuts, row_starts), len(documents)))
    return Segments(documents, cuts[:-1] - offsets[documents], np.diff(cuts), rows)


def best_fit(lengths: Integers, width: int) -> Segments:
    """Cuts only what is longer than a row. Rows are in the order of their last documents."""
    pieces = Lists.of_lengths(-(-lengths // width))
    documents = np.repeat(np.arange(len(lengths)), pieces.lengths)
    starts = (np.arange(len(documents)) - pieces.offsets[documents]) * width
    sizes = np.minimum(lengths[documents] - starts, width)
    rows = _tightest_rows(sizes, width)
    last = np.zeros(rows.max(initial=-1) + 1, np.int64)
    np.maximum.at(last, rows, np.arange(len(rows)))
    order = np.argsort(last[rows], kind="stable")
    counts = np.bincount(rows)[np.argsort(last)]
    return Segments(documents[order], starts[order], sizes[order], Lists.of_lengths(counts))


def _tightest_rows(sizes: Integers, width: int) -> Integers:
    """Longest first, each goes to the row with the least room that holds it."""
    rooms = [width]  # The distinct amounts of room that rows have left, ascending.
    rows_with = defaultdict(list, {width: list(reversed(range(len(sizes))))})  # No more can be needed.
    chosen, taken = [], []
    distinct, counts = np.unique(sizes, return_counts=True)
    for size, left in zip(distinct[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while left:
            room = rooms[at := bisect_left(rooms, size)]
            row = rows_with[room].pop()
            if not rows_with[room]:
                del rooms[at]
            count = min(left, room // size)
            chosen.append(row)
            taken.append(count)
            left, room = left - count, room - count * size
            if not rows_with[room]:
                insort(rooms, room)
            rows_with[room].append(row)
    rows = np.empty(len(sizes), np.int64)
    rows[np.argsort(-sizes, kind="stable")] = np.repeat(np.array(chosen, np.int64), np.array(taken, np.int64))
    return rows


class _Bound:
    """What the settings come to for a schema. It is the base of the operators that do the work in turn."""

    def __init__(self, pack: Pack, context: Context) -> None:
        self.length, self.has_segments = pack.length, pack.segments
        self.source, self.seed, self.features = context.schema, context.seed, pack._packed(context.schema)
        self.names = [each.name for each in self.features]
        others = [each for each in self.source.features if each.name not in self.names]
        masks = (f.name for f in others if f.name == pack._mask and _is_list(f, ("int64", "bool")))
        self.mask = next(masks, None)  # The column that is 0 on the input's own padding.
        self.left_out = [each for each in others if each.name != self.mask]
        has_labels = any(each.pad_value == IGNORED for each in self.features)
        self.method = pack.method or ("fit" if has_labels else "concat")
        self.overlong = pack.overlong or ("drop" if has_labels and self.method == "fit" else "split")


class _Documents(_Bound, Step):
    """Leaves what is to be packed, in the narrowest types that hold it, since it is held and then shuffled.

    Of each other list there remains only whether it is as long as the tokens.
    """

    def apply(self, rows: Rows) -> Iterator[Rows]:
        names, mask, given = self.names, self.mask, len(rows)
        for name in filter(None, [*names[1:], mask]):
            own, tokens = (unnest(rows.columns[each])[0].lengths for each in (name, names[0]))
            reason = f"it is not as long as {names[0]!r}"
            wrong = np.flatnonzero(own != tokens).tolist()
            rows = rows.reject({at: Fault(reason, name, f"{own[at]} against {tokens[at]}") for at in wrong})
        lists = unnest(rows.columns[names[0]])[0]
        alike = {
            each.name: pa.array(unnest(rows.columns[each.name])[0].lengths == lists.lengths)
            for each in filter(_is_list, self.left_out)
        }
        values = {name: _items(rows.columns[name]) for name in names}
        if mask:
            is_token = _items(rows.columns[mask]) != 0
            rows.counts["input_padding"] += len(is_token) - int(is_token.sum())
            lists = Lists(lists.keeping(is_token).offsets)
            values = {name: each[is_token] for name, each in values.items()}
        columns = {name: lists.holding(pa.array(_narrowed(each))) for name, each in values.items()}
        fits = ((sizes := lists.lengths) <= self.length) | (self.overlong == "split")
        if not fits.all():
            rows.counts.update(overlong=int((~fits).sum()), overlong_tokens=int(sizes[~fits].sum()))
            if self.overlong == "reject":
                reason, long = f"it has more than {self.length:,} tokens", np.flatnonzero(~fits).tolist()
                fix = "Give pack a greater `length`, or `overlong: drop` or `split`."
                rows = rows.reject({at: Fault(reason, names[0], f"{sizes[at]:,}", fix) for at in long})
            else:
                rows = rows.where(fits)
        if gone := given - len(rows):
            rows.counts.update(rows_in=gone, left_out=gone)
        rows = in_groups(rows, self.source, np.zeros(len(rows), np.uint64))
        columns = {name: each.filter(fits) if gone else each for name, each in (columns | alike).items()}
        yield dataclasses.replace(rows, columns=columns, hidden={})


def _items(column: pa.Array) -> Any:
    return unnest(column)[1].to_numpy(zero_copy_only=False)


def _narrowed(values: Any) -> Any:
    if values.dtype.kind not in "iu":
        return values
    least, most = values.min(initial=0), values.max(initial=0)
    types = (np.uint16, np.int32, np.int64)
    narrow = next(each for each in types if np.iinfo(each).min <= least and most <= np.iinfo(each).max)
    return values.astype(narrow, copy=False)


class _Survey(NamedTuple):
    places: BySplit
    parallel: frozenset[str]  # The lists that are left out, and as long as the tokens in every row.


class _FindBatches(_Bound, Summarizer[_Survey]):
    def summarize(self, rows: Rows) -> _Survey:
        """Samples the documents' places in the order, by a hash, with chances that go by their lengths."""
        least, most = BATCH_TOKENS
        tokens_per_batch = min(max(BATCH_ROWS * self.length, least), most // len(self.names))
        tokens_per_sample = tokens_per_batch // _SAMPLES_IN_A_BATCH
        weights = unnest(rows.columns[self.names[0]])[0].lengths + _DOCUMENT_WEIGHT
        chances = (splitmix(_hashes(rows, 0)) % np.uint64(tokens_per_sample)).astype(np.int64)
        samples, places = (weights + chances) // tokens_per_sample, _places(rows, self.seed)
        return _Survey(
            {name: np.repeat(places[which], samples[which]) for name, which in in_splits(rows.splits)},
            frozenset(f.name for f in self.left_out if _is_list(f) and not rows.columns[f.name].false_count),
        )

    def merge(self, first: _Survey, second: _Survey) -> _Survey:
        more = {name: np.append(first.places.get(name, new[:0]), new) for name, new in second.places.items()}
        return _Survey(first.places | more, first.parallel & second.parallel)

    def finish(self, summary: _Survey, keep: Keeper | None) -> Step:
        if parallel := sorted(summary.parallel):
            raise Pack.error(
                f"{parallel[0]!r} has a value for each token, and would be left out. Give "
                f"`columns: [{', '.join(self.names + parallel)}]`, or put the step drop before it."
            )
        every = slice(_SAMPLES_IN_A_BATCH, None, _SAMPLES_IN_A_BATCH)
        cuts = {name: np.sort(places)[every] for name, places in summary.places.items()}
        return PerBatch(_in_batches, cuts, self.seed)


def _in_batches(rows: Rows, cuts: BySplit, seed: int | None) -> Rows:
    """With a key for each batch of each split. `cuts` are the places in the order at which batches start."""
    keys, places, splits = np.empty(len(rows), np.uint64), _places(rows, seed), sorted(cuts)
    for name, which in in_splits(rows.splits):
        keys[which] = np.searchsorted(cuts[name], places[which], "right") * len(splits) + splits.index(name)
    return dataclasses.replace(rows, groups=keys)


class _Packing(_Bound, Regrouper):
    def groups(self, rows: Rows) -> Keys:
        assert rows.groups is not None
        return rows.groups

    def apply(self, rows: Rows) -> Iterator[Rows]:
        lists, places = unnest(rows.columns[self.names[0]])[0], _places(rows, self.seed)
        batches, values = self.groups(rows), [_items(rows.columns[name]) for name in self.names]
        rows = dataclasses.replace(rows, columns={}, groups=None)
        for batch in np.unique(batches):
            drawn = np.flatnonzero(batches == batch)
            drawn = drawn[np.argsort(places[drawn], kind="stable")]
            lengths, offsets = lists.lengths[drawn], lists.offsets[drawn]
            segments = (best_fit if self.method == "fit" else end_to_end)(lengths, self.length)
            made = self._rows_for(rows.take(drawn), segments)
            rows.counts.update(
                documents=int(np.count_nonzero(lengths)),
                cut_documents=len(np.unique(segments.documents[segments.starts > 0])),
                tokens=int(lengths.sum()),
                padding=len(made) * self.length - int(lengths.sum()),
            )
            more, step = len(made) - len(drawn), max(1, _TOKENS_AT_A_TIME // self.length)
            for start in range(0, max(len(made), 1), step):
                some = made.take(slice(start, start + step))
                in_rows = Lists(segments.rows.offsets[start : start + step + 1])
                some.columns = self._columns(values, offsets, segments, in_rows)
                some.dropped, some.added = (0, 0) if start else (max(-more, 0), max(more, 0))
                yield some

    def remarks(self, counts: Mapping[str, int]) -> Sequence[str]:
        share = counts["padding"] / max(counts["tokens"] + counts["padding"], 1)
        documents, tokens = counted(counts["documents"], "document"), counted(counts["tokens"], "token")
        lines = [f"{documents}, {tokens} and {share:.2%} padding"]
        if counts["cut_documents"]:
            lines.append(f"{counted(counts['cut_documents'], 'document')} had to be cut")
        if overlong := counts.get("overlong"):
            lost = f"{counted(overlong, 'document')} with {counted(counts['overlong_tokens'], 'token')}"
            lines.append(f"left out as longer than a row: {lost}")
        if padding := counts.get("input_padding"):
            lines.append(f"{self.mask} marked {counted(padding, 'token')} as padding")
        if empty := counts["rows_in"] - counts["documents"] - counts.get("left_out", 0):
            lines.append(f"{counted(empty, 'row')} had no tokens")
        if others := list(dict.fromkeys(each.name.partition("/")[0] for each in self.left_out)):
            lines.append(f"columns left out: {first_few(others, 8)}")
        return lines

    def _rows_for(self, documents: Rows, segments: Segments) -> Rows:
        """The packed rows, with no columns yet. Each has its last document's id, and a part of its own."""
        lasts = segments.documents[segments.rows.offsets[1:] - 1]
        made, places = documents.take(lasts), np.arange(len(lasts))
        if self.seed is None:  # The parts of an id share a batch, and must stay small to keep an order.
            return dataclasses.replace(made, parts=places - np.searchsorted(made.numbers, made.numbers))
        earlier = 0 if made.parts is None else made.parts << _PART_BITS
        return dataclasses.replace(made, parts=earlier + places - np.searchsorted(lasts, lasts))

    def _columns(
        self, values: Sequence[Any], offsets: Integers, segments: Segments, rows: Lists
    ) -> dict[str, pa.Array]:
        """`values` has the items of each feature, and `offsets` are those of the documents among them."""
        which, features, length = slice(rows.offsets[0], rows.offsets[-1]), self.features, self.length
        lengths, firsts = segments.lengths[which], rows.offsets - rows.offsets[0]
        ends = Lists.of_lengths(lengths).offsets
        positions = np.arange(ends[-1]) - np.repeat(ends[:-1], lengths)
        starts = offsets[segments.documents[which]] + segments.starts[which]
        taken, filled, columns = positions + np.repeat(starts, lengths), Lists(ends[firsts]), {}
        for feature, items in zip(features, values, strict=True):
            columns[feature.name] = items[taken].astype(np.int64 if feature.type == "int64" else items.dtype)
            if feature.pad_value == IGNORED:  # Or the end of one document would learn to predict the next.
                columns[feature.name][ends[:-1]] = IGNORED
        if not self.has_segments:
            return {key: filled.holding(pa.array(found)) for key, found in columns.items()}
        ids = np.repeat(np.arange(len(lengths)) - np.repeat(firsts[:-1], rows.lengths) + 1, lengths)
        columns |= {features[0].name + SEGMENT_IDS: ids, features[0].name + POSITIONS: positions}
        full, fillers = Lists(np.arange(len(firsts)) * length), {f.name: f.pad_value for f in features}
        if ends[-1] < full.offsets[-1]:
            used = (np.arange(length) < filled.lengths[:, None]).ravel()
            for key, found in columns.items():
                columns[key] = np.full(len(used), fillers.get(key) or 0, found.dtype)
                columns[key][used] = found
        return {key: full.holding(pa.array(found)) for key, found in columns.items()}


def _places(rows: Rows, seed: int | None) -> Keys:
    """Each document's place in the order of packing. With no seed, that is the input's order."""
    return rows.numbers.astype(np.uint64) if seed is None else _hashes(rows, seed)


def _hashes(rows: Rows, seed: int) -> Keys:
    """Unrelated to the keys that shuffle the records."""
    hashes = splitmix(splitmix(rows.numbers.astype(np.uint64) ^ splitmix(np.array([seed], np.uint64))))
    return splitmix(hashes if rows.parts is None else hashes + rows.parts.astype(np.uint64))
