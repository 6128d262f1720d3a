"""A model's tokenizer with its chat template: fetching them, and making ids and labels of conversations."""

import functools
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain, pairwise
from typing import Any

import numpy as np

from shardwright.base.vectors import Integers
from shardwright.errors import UsageError, missing_extra
from shardwright.steps.chat.conversations import Span
from shardwright.steps.text.tokenizer import CONTROL, IGNORED, Tokenizer, TokenizerFile, file_of_model
from shardwright.table.rows import BadRowError

CONFIG = "tokenizer_config.json"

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


def config_of(location: str, template: str | None) -> bytes:
    """The model's config as transformers reads it, with its templates in it or else this one."""
    config = dict[str, Any]()
    for name in ("special_tokens_map.json", CONFIG):
        try:
            config |= json.loads(file_of_model(location, name) or "{}")
        except (ValueError, TypeError):
            raise UsageError(f"The {name} of {location} is no JSON object.") from None
    if template:
        config["chat_template"] = template
    elif default := file_of_model(location, "chat_template.jinja"):
        for_tools = file_of_model(location, "additional_chat_templates/tool_use.jinja")
        named = {"default": default, "tool_use": for_tools}
        config["chat_template"] = [{"name": n, "template": t.decode()} for n, t in named.items() if t]
    if "default" not in _templates_in(config):
        raise UsageError(f"{location} has no chat template. Name a chat model, or give `template`.")
    return json.dumps(config, indent=1).encode()


def _templates_in(config: dict[str, Any]) -> dict[str, str]:
    found = config.get("chat_template") or []
    if isinstance(found, str):
        return {"default": found}
    return {each["name"]: each["template"] for each in found if each["name"] in ("default", "tool_use")}


class ChatModel:
    def __init__(self, file: TokenizerFile) -> None:
        try:  # Only here, since a dataset of conversations can be converted again without Jinja.
            from shardwright.steps.chat.template import Answers, Template
        except ModuleNotFoundError as error:
            raise missing_extra("The step chat", "text", error) from None
        config, described, added = json.loads(file.config), dict[str, Any](), dict[str, bool]()
        with suppress(ValueError, LookupError, TypeError):  # Loading the tokenizer says what is wrong.
            described = json.loads(file.content)
            added = {each["content"]: each["special"] for each in described["added_tokens"]}
        sources = _templates_in(config)
        named = {name: v.get("content") if isinstance(v, dict) else v for name, v in config.items()}
        tokens = {name: each for name, each in named.items() if name.endswith("_token") and type(each) is str}
        for name in ("bos_token", "eos_token"):
            if name in sources["default"] and (tokens[name] not in added if name in tokens else not tokens):
                raise UsageError(
                    f"The chat template uses {name}, so a {CONFIG} beside the tokenizer must name it, as "
                    "one of the tokenizer's added tokens."
                )
        controls = {token for token, is_special in added.items() if is_special or token in tokens.values()}
        controls.update(Template(sources["default"], tokens).around_a_question(added))
        self._tokenizer = Tokenizer(file, controls=sorted(controls))
        self.answers = {
            name: Answers(Template(source, tokens, sorted(controls))) for name, source in sources.items()
        }
        self._encode = functools.partial(self._tokenizer.encode, framed=False)
        is_worth_caching = not self._tokenizer.is_compiled and keeps_words_apart(described)
        self.encode = WordCache(self._encode, described).encode if is_worth_caching else self._encode
        self._short_ids = functools.lru_cache(maxsize=256)(self._ids)

    def labels(self, text: str, ids: Integers, spans: Sequence[Span]) -> Integers:
        """A token is taught if any of its text lies in a span."""
        controls = np.flatnonzero(self._tokenizer.is_control[ids]).tolist()
        if len(controls) != text.count(CONTROL) or (len(ids) and ids.min() < 0):
            raise BadRowError("the tokenizer finds other control tokens than the template wrote")
        labels = np.full(len(ids), IGNORED)
        for start, end in spans:
            if start < end:
                first = self._cut(text, ids, controls, start)[0]
                last = sum(self._cut(text, ids, controls, end))
                labels[first:last] = ids[first:last]
        return labels

    def _cut(self, text: str, ids: Integers, controls: list[int], at: int) -> tuple[int, bool]:
        """How many tokens lie wholly before a place in the text, and whether the next one straddles it.

        Not every release of `tokenizers` gives offsets. But no token reaches across a control token, so the
        text from the last of those on is tokenized again.
        """
        before = text.count(CONTROL, 0, at)
        first, piece = controls[before - 1] if before else 0, text[max(text.rfind(CONTROL, 0, at), 0) : at]
        own = self._short_ids(piece) if len(piece) < 100 else self._ids(piece)
        if (there := ids[first : first + len(own)].tolist()) == own:
            return first + len(own), False
        count = next((n for n, (a, b) in enumerate(zip(own, there, strict=False)) if a != b), len(there))
        wanted, decode = self._tokenizer.decode(own), self._tokenizer.decode
        while first + count < len(ids) and wanted.startswith(decode(ids[first : first + count + 1].tolist())):
            count += 1
        return first + count, decode(ids[first : first + count].tolist()) != wanted

    def _ids(self, text: str) -> list[int]:
        return list(self._encode([text])[0].tolist())


# The threads and bundles of a process share one model.
model_of: Callable[[TokenizerFile], ChatModel] = functools.lru_cache(maxsize=4)(ChatModel)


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
    """Tokenizes each distinct word once, as `tokenizers` before release 1.0 takes microseconds for each."""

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
