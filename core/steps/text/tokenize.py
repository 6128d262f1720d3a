"""Turning text into token ids."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, cast

import numpy as np
import pyarrow as pa

from shardwright.base.options import TEXT, Kind, choice, integer, option
from shardwright.base.vectors import Integers
from shardwright.dataset.layout import tokenizer_path
from shardwright.errors import DataError, counted, excerpt, suggest
from shardwright.schema.model import EncodedBy, Feature, Schema
from shardwright.steps.features import with_features
from shardwright.steps.nodes import REQUIRED, Context, Declared, Effects
from shardwright.steps.protocols import Step
from shardwright.steps.text.tokenizer import Tokenizer, TokenizerFile, located, tokenizer_of
from shardwright.table import VARIABLE
from shardwright.table.arrays import LIST_TYPES, Lists, decoded, present, unnest
from shardwright.table.batches import even_slices
from shardwright.table.rows import Fault, Faults, Rows

_BATCH_BYTES = 2 << 20  # Of text. A tokenizer may take a hundred times as much to work on it.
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

    def fetch(self) -> TokenizerFile:
        return TokenizerFile.fetched(self.tokenizer)

    def paths(self, nth: int) -> Sequence[str]:
        """Where the dataset keeps the tokenizer, and then its config if the step needs one."""
        return [tokenizer_path(nth)]

    @property
    def file(self) -> TokenizerFile:
        if "_file" not in vars(self):
            vars(self)["_file"] = self.fetch()
        return cast(TokenizerFile, vars(self)["_file"])

    def __getstate__(self) -> dict[str, Any]:
        return {"_file": self.file} | vars(self)

    @classmethod
    def from_stored(cls, settings: Any, nth: int, read: Callable[[str], bytes]) -> Self:
        step = cls.from_settings({name: value for name, value in settings.items() if name != "sha256"})
        content, *config = map(read, step.paths(nth))
        vars(step).update(_file=TokenizerFile.of(content, step.tokenizer, *config), is_serving=True)
        return step

    def located(self, folder: str) -> Self:
        return dataclasses.replace(self, tokenizer=located(self.tokenizer, folder))  # type: ignore[call-arg]

    def files(self, nth: int) -> dict[str, bytes]:
        return dict(zip(self.paths(nth), (self.file.content, self.file.config), strict=False))

    def tokenizer_of_columns(self, nth: int) -> EncodedBy:
        return EncodedBy("tokenize", self.file.sha256, {"file": self.paths(nth)[0]})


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
class _Tokenizing(Step):
    step: Tokenize
    nth: int
    names: list[str]
    ending: Integers

    def files(self) -> Mapping[str, bytes]:
        return self.step.files(self.nth)

    def apply(self, rows: Rows) -> Iterator[Rows]:
        for setting in self.step.loaded.switched_off:
            rows.notices.add(
                f"The tokenizer {self.step.file.name} has {setting} of its own, which is not used."
            )
        for span in even_slices((rows.columns[name] for name in self.names), len(rows), _BATCH_BYTES):
            some = rows.take(slice(span.start, span.stop))
            for name in self.names:
                ids, faults = self._ids(some.columns[name], rows.counts)
                named = {row: dataclasses.replace(fault, column=name) for row, fault in faults.items()}
                for row in (row for row, fault in named.items() if fault.reason == _STRUCTURED):
                    raise DataError(str(some.reject({row: named[row]}).rejected[-1]))
                some = some.with_columns({name: ids}).reject(named)
            for name in self.names:
                _count(some.columns[name], rows.counts)
            yield some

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
        texts, faults = decoded(column).drop_null().to_pylist(), {}
        try:
            documents = tokenizer.encode(texts)
        except Exception:  # The library raises the bare class, and does not say for which text.
            documents = []
            for at, text in zip(np.flatnonzero(has_text).tolist(), texts, strict=True):
                try:
                    documents += tokenizer.encode([text])
                except Exception as error:
                    fix = f"It said: {str(error)[:200]}"
                    faults[at] = Fault("the tokenizer fails on this text", found=excerpt(text), fix=fix)
                    documents.append(_NO_IDS)
        if step.special_tokens is None and not step.is_serving:
            faults |= _structured(tokenizer, np.flatnonzero(has_text).tolist(), texts, counts)
        elif step.special_tokens == "parse" and len(self.ending):  # The text may spell its own end.
            documents = [
                ids[:-1] if text and np.array_equal(ids[-1:], self.ending) else ids
                for text, ids in zip(texts, documents, strict=True)
            ]
        if step.max_length:
            room = step.max_length - len(self.ending)
            documents = [_cut(ids, room, tokenizer.closing, counts) for ids in documents]
        lengths = np.zeros(len(column), np.int64)
        lengths[has_text] = np.fromiter(map(len, documents), np.int64, len(documents)) + len(self.ending)
        pieces = [self.ending] * (2 * len(documents) + 1)
        pieces[0], pieces[1::2] = _NO_IDS, documents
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


def _cut(ids: Integers, room: int, closing: int, counts: dict[str, int]) -> Integers:
    """It keeps the last `closing` tokens, which the tokenizer put after the text."""
    if len(ids) <= room:
        return ids
    counts["cut_documents"] += 1
    counts["cut_tokens"] += len(ids) - room
    return np.concatenate([ids[: room - closing], ids[len(ids) - closing :]])


def _count(ids: pa.Array, counts: dict[str, int]) -> None:
    while isinstance(ids.type.value_type, LIST_TYPES):
        ids = unnest(ids)[1]
    counts["documents"] += len(ids) - ids.null_count
    counts["tokens"] += len(unnest(ids)[1])
