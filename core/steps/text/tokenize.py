"""Turning text into token ids."""

import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa

from shardwright import storage
from shardwright.base.options import TEXT, Kind, choice, integer, option
from shardwright.base.vectors import Integers
from shardwright.dataset.layout import tokenizer_path
from shardwright.errors import counted, excerpt, suggest
from shardwright.schema.model import EncodedBy, Feature, Schema
from shardwright.steps.features import with_features
from shardwright.steps.nodes import REQUIRED, Context, Declared, Effects
from shardwright.steps.protocols import Step
from shardwright.steps.text.tokenizer import Tokenizer, TokenizerFile, is_model_name, tokenizer_of
from shardwright.table import VARIABLE
from shardwright.table.arrays import LIST_TYPES, Lists, decoded, present, unnest
from shardwright.table.batches import even_slices
from shardwright.table.rows import Fault, Faults, Rows, error_at

_BATCH_BYTES = 1 << 20  # Of text. A tokenizer may take a hundred times as much to work on it.
_TOKEN = Kind(
    "str or int",
    "TOKEN",
    lambda value: TEXT.parse(str(value) if type(value) is int else value),
    {"type": ["string", "integer"]},
)
_NO_IDS = np.empty(0, np.int64)
_STRUCTURED = "the text is laid out with special tokens"
_STRUCTURED_FIX = "Give tokenize `special_tokens: parse` for their ids, or `text` to keep them as text."


class TokenizerStep(Declared):
    """A step with a tokenizer. It is fetched before workers get the step, and the dataset keeps it."""

    tokenizer: str
    is_serving: ClassVar[bool] = False

    def paths(self, nth: int) -> Sequence[str]:
        """Where the dataset keeps the tokenizer, and then its config if the step needs one."""
        return [tokenizer_path(nth)]

    @cached_property
    def file(self) -> TokenizerFile:
        return TokenizerFile.fetched(self.tokenizer)

    def __getstate__(self) -> dict[str, Any]:
        return {"file": self.file} | vars(self)

    def from_stored(self, nth: int, read: Callable[[str], bytes]) -> Self:
        step = dataclasses.replace(self)  # Not `copy.copy`, which would fetch the tokenizer.
        content, *config = map(read, step.paths(nth))
        vars(step).update(file=TokenizerFile.of(content, step.tokenizer, *config), is_serving=True)
        return step

    def located(self, folder: str) -> Self:
        if is_model_name(self.tokenizer, folder):
            return self
        place = storage.locate(self.tokenizer, folder)
        return dataclasses.replace(self, tokenizer=place)  # type: ignore[call-arg]

    def tokenizer_of_columns(self, nth: int) -> EncodedBy:
        return EncodedBy("tokenize", self.file.sha256, {"file": self.paths(nth)[0]})


@dataclass(frozen=True)
class TokenizerOperator(Step):
    """Stores the step's files, and has the rows tokenized in slices that fit in memory."""

    step: TokenizerStep
    nth: int
    names: Sequence[str]  # The columns that it reads.

    def files(self) -> Mapping[str, bytes]:
        file = self.step.file
        return dict(zip(self.step.paths(self.nth), (file.content, file.config), strict=False))

    def apply(self, rows: Rows) -> Iterator[Rows]:
        for span in even_slices((rows.columns[name] for name in self.names), len(rows), _BATCH_BYTES):
            yield self.tokenized(rows.take(slice(span.start, span.stop)))

    def tokenized(self, rows: Rows) -> Rows:
        raise NotImplementedError


@dataclass(frozen=True)
class Tokenize(TokenizerStep):
    """Turns text into a list of token ids, with a tokenizer of Hugging Face's."""

    column: str = option(TEXT, REQUIRED, "The column of text.")
    tokenizer: str = option(
        TEXT, REQUIRED, "The path or URL of a tokenizer.json, or a model's name, as NAME or NAME@REVISION."
    )
    end_token: str | int | None = option(_TOKEN, None, "The token, or its id, that ends each document.")
    max_length: int | None = option(
        integer(1), None, "The most tokens in a document. A longer one is cut, and keeps its special tokens."
    )
    special_tokens: Literal["text", "parse"] | None = option(
        choice("text", "parse"), None, "Whether text that spells a special token stays text, or gets its id."
    )

    def settings(self) -> Any:
        """A hash of the tokenizer stands for its path, since that may change."""
        self._ending()  # So that a wrong file or token stops the job before any row is read.
        return self.recipe() | {"tokenizer": self.file.name, "sha256": self.file.sha256}

    @property
    def effects(self) -> Effects:
        return Effects(changes={self.column: (self.column,)}, is_costly=True)

    def schema(self, schema: Schema) -> Schema:
        features = self.features([self.column], schema)
        for feature in features:
            if feature.type not in ("string", "json") or feature.weight_separator:
                raise self.error(f"{feature.name!r} is {feature.type}. Declare it as string in the schema.")
        ids = (Feature(f.name, "int64", (*f.shape, VARIABLE), f.column) for f in features)
        return with_features(schema, *ids)

    def bind(self, context: Context) -> Step:
        names = [feature.name for feature in self.features([self.column], context.schema)]
        return _Tokenizing(self, context.nth, names, self._ending())

    @property
    def loaded(self) -> Tokenizer:
        return tokenizer_of(self.file, self.special_tokens == "parse")

    def _ending(self) -> Integers:
        """What is added to each document: nothing, where the tokenizer ends it so by itself."""
        tokenizer, ending = self.loaded, _NO_IDS
        frame = tokenizer.encode([""])[0].tolist() if self.max_length or tokenizer.closing else []
        if self.end_token is not None:
            if (id := tokenizer.id_of(token := str(self.end_token))) is None:
                known = suggest(token, tokenizer.special, "special tokens") if tokenizer.special else ""
                raise self.error(f"{self.file.name} has no token {self.end_token!r}. {known}".rstrip())
            ending = _NO_IDS if tokenizer.closing and frame[-1:] == [id] else np.array([id])
        if self.max_length and self.max_length <= (added := len(frame) + len(ending)):
            raise self.error(f"max_length leaves no room for text beside {counted(added, 'special token')}.")
        return ending


@dataclass(frozen=True)
class _Tokenizing(TokenizerOperator):
    step: Tokenize
    ending: Integers

    def tokenized(self, rows: Rows) -> Rows:
        for own in self.step.loaded.switched_off:
            rows.notices.add(f"The tokenizer {self.step.file.name} has {own} of its own, which is not used.")
        for name in self.names:
            ids, faults = self._ids(rows.columns[name], rows.counts)
            named = {row: dataclasses.replace(fault, column=name) for row, fault in faults.items()}
            for row in (row for row, fault in named.items() if fault.reason == _STRUCTURED):
                raise error_at(rows, row, named[row])
            rows = rows.with_columns({name: ids}).reject(named)
        for ids in (rows.columns[name] for name in self.names):
            while isinstance(ids.type.value_type, LIST_TYPES):
                ids = unnest(ids)[1]
            rows.counts.update(documents=len(ids) - ids.null_count, tokens=len(unnest(ids)[1]))
        return rows

    def remarks(self, counts: Mapping[str, int]) -> Sequence[str]:
        lines = [f"{counted(counts['tokens'], 'token')} in {counted(counts['documents'], 'document')}"]
        if cut := counts.get("cut_documents"):
            tokens = counted(counts["cut_tokens"], "token")
            lines.append(f"max_length cut {tokens} from {counted(cut, 'document')}")
        if stray := counts.get("stray_markers"):
            tokens = counted(stray, "special token")
            lines.append(f"text spelled {tokens}, and stays text: see special_tokens")
        return lines

    def _ids(self, column: pa.Array, counts: dict[str, int]) -> tuple[pa.Array, Faults]:
        if isinstance(column.type, LIST_TYPES):
            lists, items = unnest(column)
            ids, faults = self._ids(items, counts)
            return lists.holding(ids), {lists.owner_of(at): faults[at] for at in reversed(faults)}
        step, tokenizer, has_text = self.step, self.step.loaded, present(column)
        texts, places = decoded(column).drop_null().to_pylist(), np.flatnonzero(has_text).tolist()
        documents, faults = [_NO_IDS] * len(texts), Faults()
        try:
            documents = tokenizer.encode(texts)
        except Exception:  # The library raises the bare class, and does not say for which text.
            for at, text in enumerate(texts):
                try:
                    (documents[at],) = tokenizer.encode([text])
                except Exception as error:
                    fix = f"It said: {str(error)[:200]}"
                    faults[places[at]] = Fault("the tokenizer fails on this text", None, excerpt(text), fix)
        if step.special_tokens is None and not step.is_serving:
            faults |= _structured(tokenizer, places, texts, counts)
        may_spell_end = step.special_tokens == "parse" and len(self.ending)
        room, closing = (step.max_length or sys.maxsize) - len(self.ending), tokenizer.closing
        lengths, pieces = [0] * len(column), [_NO_IDS]
        for row, text, ids in zip(places, texts, documents, strict=True):
            if may_spell_end and text and np.array_equal(ids[-1:], self.ending):
                ids = ids[:-1]
            if len(ids) > room:  # What the tokenizer put after the text is kept.
                counts["cut_documents"] += 1
                counts["cut_tokens"] += len(ids) - room
                ids = np.concatenate([ids[: room - closing], ids[len(ids) - closing :]])
            lengths[row] = len(ids) + len(self.ending)
            pieces += ids, self.ending
        lists = Lists.of_lengths(lengths, ~has_text if column.null_count else None)
        return lists.holding(pa.array(np.concatenate(pieces))), faults


def _structured(tokenizer: Tokenizer, places: list[int], texts: list[str], counts: dict[str, int]) -> Faults:
    """The texts that start or end with a special token, or have two at the ends of lines. Counts the rest."""
    faults, markers = {}, tokenizer.markers
    for at, text in zip(places, texts, strict=True):
        if markers.search(text):
            found = list(markers.finditer(text := text.strip()))
            at_edges = sum("\n" in (text[m.start() - 1], text[m.end() : m.end() + 1]) for m in found)
            if found and (at_edges > 1 or found[0].start() == 0 or found[-1].end() == len(text)):
                faults[at] = Fault(_STRUCTURED, found=excerpt(found[0][0]), fix=_STRUCTURED_FIX)
            counts["stray_markers"] += len(found)
    return faults
