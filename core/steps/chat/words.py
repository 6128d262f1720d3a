"""Tokenizing each distinct word once, since `tokenizers` before release 1.0 takes microseconds for each."""

import re
from collections.abc import Callable, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np

from shardwright.base.vectors import Integers

_LONE_SPACE = re.compile(r" (?<=\S )(?=\S)")
_SPACE = "Ġ"  # As a byte-level tokenizer spells it.
_MOST_BYTES, _BYTES_A_WORD = 128 << 20, 150
# Llama 3's and Qwen's. Like GPT-2's, they never match across the start of a lone space.
_PATTERNS = [
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}{1,3}", r"\p{N}")
]


def keeps_words_apart(described: dict[str, Any]) -> bool:
    """Whether a tokenizer.json is sure to give a text the ids of its words, each with its space before it."""
    first = described.get("pre_tokenizer") or {"type": None}
    parts = first.get("pretokenizers", [first])

    def splits(part: dict[str, Any]) -> bool:
        if part["type"] == "Split":
            return part["pattern"].get("Regex") in _PATTERNS and part["behavior"] == "Isolated"
        return bool(part["type"] == "ByteLevel" and part.get("use_regex", True))

    return (
        any(map(splits, parts))
        and any(part["type"] == "ByteLevel" for part in parts)
        and described["model"].get("type") == "BPE"
        and _SPACE in described["model"]["vocab"]
        and all(splits(part) or part["type"] in ("ByteLevel", "Digits") for part in parts)
        and not any(part.get("add_prefix_space") or part.get("invert") for part in parts)
        and described.get("normalizer") in (None, {"type": "NFC"})
        and not any(map(described["model"].get, ("dropout", "unk_token")))
        and not any(
            {" ", _SPACE} & {*token["content"]} or token["lstrip"] or token["rstrip"] or token["single_word"]
            for token in described["added_tokens"]
        )
    )


class WordCache:
    """Remembers the ids of each word. It is right only for a tokenizer that keeps words apart."""

    def __init__(self, encode: Callable[[Sequence[str]], list[Integers]], described: dict[str, Any]) -> None:
        self._encode, self._known, self._bytes = encode, dict[str, bytes](), 0
        tokens = described["model"]["vocab"]
        self._spaces = np.zeros(max(tokens.values()) + 2, np.int64)  # How many each token id holds.
        self._spaces[list(tokens.values())] = [token.count(_SPACE) for token in tokens]

    def encode(self, texts: Sequence[str]) -> list[Integers]:
        if self._bytes > _MOST_BYTES:
            self._known, self._bytes = {}, 0
        known, split = self._known, list(map(_LONE_SPACE.split, texts))
        # A text's first word has no space before it, and its last may end in some.
        firsts = self._encode([words.pop(0) for words in split])
        lasts = self._encode([f" {words.pop()}" if words else "" for words in split])
        new = list(set(chain.from_iterable(split)).difference(known))
        groups = [new[start : start + 1000] for start in range(0, len(new), 1000)]
        for words, ids in zip(groups, self._encode([" " + " ".join(each) for each in groups]), strict=True):
            known.update(zip(words, self._apart(words, ids), strict=True))
        middles = (np.frombuffer(b"".join(map(known.__getitem__, words)), np.int32) for words in split)
        return list(map(np.concatenate, zip(firsts, middles, lasts, strict=True)))

    def _apart(self, words: list[str], ids: Integers) -> list[bytes]:
        """The ids of each word, which start with the token that holds the space before it."""
        before = np.cumsum([0, *(word.count(" ") + 1 for word in words)])
        starts = np.searchsorted(np.cumsum(self._spaces.take(ids, mode="clip")), before, "right") * 4
        data = ids.astype(np.int32).tobytes()
        self._bytes += 2 * len(data) + _BYTES_A_WORD * len(words)
        return [data[start:end] for start, end in pairwise(starts.tolist())]
