"""Tokens as bytes: taken from a column, counted, written one to a line, and looked up."""

import functools
import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from shardwright import _kernel
from shardwright.base import lazy
from shardwright.base.vectors import Bytes, Integers
from shardwright.example.decode import DecodedColumn, string_crcs
from shardwright.schema.model import EncodedBy
from shardwright.steps.fitted.stored_fit import Content, line_ends
from shardwright.table.arrays import from_bytes, present, with_gaps_of

ABSENT = -1  # The place of a token that a table lacks.
FIRST_ID = 2
UNKNOWN_ID = FIRST_ID + ABSENT

_ESCAPES = ((b"%", b"%25"), (b"\n", b"%0A"), (b"\r", b"%0D"))
_SEED = secrets.randbits(64) | 1  # So that no input can be made to collide. No result depends on it.
_FEW = 1 << 17  # Tokens that may wait to be added up.


def buffers_of(tokens: pa.Array) -> tuple[Bytes, Integers]:
    """The bytes and offsets of a large binary array."""
    if not len(tokens):
        return np.empty(0, np.uint8), np.zeros(1, np.int64)
    _, offsets, data = tokens.buffers()
    ends = np.frombuffer(offsets, np.int64, len(tokens) + 1, 8 * tokens.offset)
    return np.frombuffer(data or b"", np.uint8), ends


class TokenTable:
    """A hash table of tokens. Arrow's is several times slower, and cannot be kept from batch to batch."""

    def __init__(self, tokens: pa.Array, counts: Integers, sums: Integers) -> None:
        """Holds the tokens whose count is not 0, and adds each count to `sums` at the first equal token."""
        slots = np.zeros(1 << (3 * len(tokens) // 2).bit_length(), np.uint32)
        self._table = (slots, _SEED, *buffers_of(tokens))
        _kernel.add_tokens(self._table, np.ascontiguousarray(counts), sums)

    @classmethod
    def of(cls, distinct: pa.Array) -> "TokenTable":
        ones = np.ones(len(distinct), np.int64)
        return cls(distinct, ones, ones)  # Nobody needs the sums, so they take no memory of their own.

    def places(self, tokens: pa.Array) -> Integers:
        places = np.empty(len(tokens), np.int64)
        _kernel.find_tokens(self._table, *buffers_of(tokens), places)
        return places

    def place(self, token: bytes) -> int:
        places = np.empty(1, np.int64)
        _kernel.find_tokens(self._table, token, np.array([0, len(token)], np.int64), places)
        return places.item()


def as_token(value: str | bytes | int) -> bytes:
    return value if isinstance(value, bytes) else str(value).encode()


def _is_plain_text(values: pa.Array) -> bool:
    return not isinstance(values, pa.DictionaryArray) and not pa.types.is_integer(values.type)


def _coded(values: pa.Array) -> tuple[pa.Array, Integers, pa.Array]:
    """Of integers or a dictionary: the tokens that occur, the count of each index, and the indices."""
    if isinstance(values, pa.DictionaryArray) and values.dictionary.null_count:
        values = values.dictionary_decode()
    coded = values if isinstance(values, pa.DictionaryArray) else pc.dictionary_encode(values)
    indices = coded.indices if coded.indices.type == pa.int32() else coded.indices.cast(pa.int32())
    _visit(indices, counts := np.zeros(len(coded.dictionary) + 1, np.int64))
    counts[-1] = 0  # That of the gaps.
    # A copy, since a dictionary may lie in a buffer that holds a whole batch.
    tokens = coded.dictionary.take(np.flatnonzero(counts > 0))
    tokens = tokens.cast(pa.large_string()) if pa.types.is_integer(tokens.type) else tokens
    return tokens.cast(pa.large_binary()), counts, indices


def _visit(indices: pa.Array, *arrays: Integers) -> None:
    if len(indices):
        validity, data = indices.buffers()
        gaps = validity if indices.null_count else None
        _kernel.visit_indices((data, gaps, indices.offset, len(indices)), *arrays)


def by_token(values: pa.Array, number: Callable[[pa.Array], Integers]) -> pa.Array:
    """For each value, the number of its token."""
    if _is_plain_text(values):
        numbers = number(values.cast(pa.large_binary())).astype(np.int64, copy=False)
    else:
        tokens, by_index, values = _coded(values)
        by_index[by_index > 0] = number(tokens)
        _visit(values, by_index, numbers := np.empty(len(values), np.int64))
    return with_gaps_of(values, numbers)


def crcs_of_tokens(tokens: pa.Array) -> npt.NDArray[np.uint32]:
    data, offsets = buffers_of(tokens)
    return string_crcs(DecodedColumn(np.empty(0, bool), np.empty(0, np.int64), data, offsets))


def to_lines(tokens: pa.Array) -> bytes:
    for raw, escaped in _ESCAPES:
        if (buffers_of(tokens)[0] == ord(raw)).any():
            tokens = pc.replace_substring(tokens, raw, escaped)
    nothing, end = (pa.scalar(each, pa.large_binary()) for each in (b"", b"\n"))
    data, offsets = buffers_of(pc.binary_join_element_wise(tokens, nothing, end))
    return data[offsets[0] : offsets[-1]].tobytes()


def from_lines(lines: bytes) -> pa.Array:
    offsets = line_ends(lines)
    offsets -= np.arange(len(offsets))
    tokens = from_bytes(pa.large_binary(), len(offsets) - 1, [None, offsets, lines.replace(b"\n", b"")], 0)
    for raw, escaped in reversed(_ESCAPES):
        if escaped in lines:
            tokens = pc.replace_substring(tokens, escaped, raw)
    return tokens


def tokens_in(vocabulary: EncodedBy) -> pa.Array:
    """The tokens in their own type. A token's id is its index + 2."""
    tokens, type = from_lines(vocabulary.content.read()), vocabulary.figures["type"]
    tokens = tokens if type == "bytes" else tokens.cast(pa.large_string())
    return tokens.cast(pa.int64()) if type == "int64" else tokens


@functools.lru_cache(maxsize=256)
def _table_of_file(content: Content) -> TokenTable:
    return TokenTable.of(from_lines(content.read()))


_loading, forget_loaded = threading.Lock(), _table_of_file.cache_clear


class Lookup:
    """A vocabulary's table, made once it is needed. It is never pickled, and a process reads a file once."""

    def __init__(self, content: Content) -> None:
        self._content = content

    def __reduce__(self) -> tuple[Any, ...]:
        return Lookup, (self._content,)

    @lazy
    def table(self) -> TokenTable:
        if isinstance(self._content.held, bytes):
            return TokenTable.of(from_lines(self._content.held))
        with _loading:
            return _table_of_file(self._content)


@dataclass
class TokenCounts:
    """Exact counts for one vocabulary. Unlike other summaries they grow with the data, so workers share them.

    Parts are added up only once they have doubled, so that the work stays linear.
    """

    min_count: int = 1
    max_size: int | None = None
    nbytes: int = 0
    _parts: list[tuple[pa.Array, Integers]] = field(default_factory=list)
    _length: int = 0
    _distinct: int = 0  # How many tokens there were when they were last added up.

    def count(self, values: pa.Array) -> None:
        if _is_plain_text(values):
            self.add(*_added_up(values.cast(pa.large_binary()), present(values).astype(np.int64)))
        else:
            tokens, by_index, _ = _coded(values)
            self.add(tokens, by_index[by_index > 0])

    def add(self, tokens: pa.Array, counts: Integers) -> None:
        self._append(tokens, counts)
        if self._length > 2 * self._distinct + _FEW or len(self._parts) > 1024:
            self._append(*self.drain())
            self._distinct = self._length

    def merge(self, other: "TokenCounts") -> "TokenCounts":
        for tokens, counts in other._parts:
            self.add(tokens, counts)
        return self

    def drain(self) -> tuple[pa.Array, Integers]:
        """Each token once, with its count. None is left here."""
        tokens = pa.concat_arrays([pa.array([], pa.large_binary()), *(part[0] for part in self._parts)])
        counts = np.concatenate([np.empty(0, np.int64), *(part[1] for part in self._parts)])
        self._parts, self._length, self._distinct, self.nbytes = [], 0, 0, 0
        return _added_up(tokens, counts)

    def candidates(self) -> tuple[pa.Array, Integers]:
        """Drains it of those that may be in the vocabulary. It must hold all the counts of its tokens."""
        tokens, counts = self.drain()
        best = np.flatnonzero(counts >= self.min_count)
        if self.max_size and len(best) > self.max_size:
            best = np.flatnonzero(counts >= np.partition(counts, -self.max_size)[-self.max_size])
            best = best[_ranks(tokens.take(best), counts[best])[: self.max_size]]
        return tokens.take(best), counts[best]

    def add_candidates(self, tokens: pa.Array, counts: Integers) -> None:
        self._append(tokens, counts)
        if self.max_size and self._length > 2 * self.max_size + _FEW:
            self._append(*self.candidates())

    def ranked(self) -> pa.Array:
        """Drains it of the vocabulary."""
        tokens, counts = self.candidates()
        return tokens.take(_ranks(tokens, counts))

    def _append(self, tokens: pa.Array, counts: Integers) -> None:
        self._parts.append((tokens, counts))
        self._length += len(tokens)
        self.nbytes += tokens.nbytes + counts.nbytes


def _added_up(tokens: pa.Array, counts: Integers) -> tuple[pa.Array, Integers]:
    """Each token once, with the sum of its counts. Those with none are left out."""
    sums = np.zeros(len(tokens), np.int64)
    TokenTable(tokens, counts, sums)
    firsts = np.flatnonzero(sums > 0)
    return tokens.take(firsts), sums[firsts]


def _ranks(tokens: pa.Array, counts: Integers) -> Integers:
    both = pa.record_batch([pa.array(counts), tokens], ["count", "token"])
    order: Integers = pc.sort_indices(both, [("count", "descending"), ("token", "descending")]).to_numpy()
    return order
