"""A tokenizer.json: fetching it once, and running it in any release of `tokenizers`."""

import functools
import hashlib
import json
import os
import re
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import numpy as np

from shardwright import storage
from shardwright.base.vectors import Integers
from shardwright.errors import StorageError, UsageError, import_extra

FILE_NAME = "tokenizer.json"
IGNORED = -100  # The label of a token that is not taught.
# Suffixes for the name of packed tokens, which name the features that tell a row's documents apart.
SEGMENT_IDS, POSITIONS = "_segment_ids", "_positions"
CONTROL = "\ufdd0"  # No character. It stands before each control token that is to get its id.

_MODEL_NAME = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)(?:@(.+))?")
_UNSPELLABLE = "\U0010fffe"  # Unicode keeps this code from ever being a character.
_threads_lock, _earlier_threads = threading.Lock(), list[int]()


def is_model_name(location: str, folder: str = "") -> bool:
    """What is on the disk comes first, as it does in Hugging Face's libraries."""
    exists = os.path.exists(os.path.join(folder, location))
    return bool(_MODEL_NAME.fullmatch(location)) and not location.endswith(".json") and not exists


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Finds the longest at each place, as a tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


@dataclass(frozen=True)
class TokenizerFile:
    sha256: str
    packed: bytes = field(compare=False, repr=False)  # It travels in the job's graph, which has a limit.
    name: str = field(compare=False)
    config: bytes = field(repr=False)  # For chat: the tokenizer_config.json, with the templates in it.

    @classmethod
    def of(cls, content: bytes, name: str, config: bytes = b"") -> "TokenizerFile":
        return cls(hashlib.sha256(content).hexdigest(), zlib.compress(content), name, config)

    @classmethod
    def fetched(cls, location: str) -> "TokenizerFile":
        _library()
        name = location if is_model_name(location) else storage.basename(storage.normalize(location))
        return cls.of(file_of_model(location, FILE_NAME) or b"", name)

    @property
    def content(self) -> bytes:
        return zlib.decompress(self.packed)


def file_of_model(location: str, name: str) -> bytes | None:
    """The tokenizer at the location, or else the file of that name beside it, if there is one."""
    if is_model_name(location):
        return _from_hub(location, name)
    store = storage.store_for(url := storage.normalize(location))
    if not url.endswith(".json") and store.is_folder(url):
        url = storage.join(url, name)
    elif name != FILE_NAME:
        url = storage.join(storage.parent(url), name)
    if (data := storage.read_or_none(url)) is None and name == FILE_NAME:
        raise UsageError(f"The tokenizer {url} does not exist.")
    return data


@contextmanager
def _one_thread_each() -> Iterator[None]:
    """Our workers fill the cores, so the library's own threads would only spin."""
    with _threads_lock:
        _earlier_threads.append(_library().get_max_threads())
        _library().set_max_threads(1)
    try:
        yield
    finally:
        with _threads_lock:  # The last worker to leave puts back what the first one found.
            _library().set_max_threads(_earlier_threads.pop())


class Tokenizer:
    """Neither cuts nor pads. Unless it `parses`, it never makes a special token of text.

    Each of `controls` gets its id where CONTROL stands before it, and is text elsewhere.
    """

    def __init__(self, file: TokenizerFile, parses: bool = False, controls: Sequence[str] = ()) -> None:
        library, self._parses = _library(), parses
        try:
            described = json.loads(file.content)
            self.switched_off = [name for name in ("truncation", "padding") if described.get(name)]
            stand_ins = _stand_ins(described, controls) if controls else []
            self.special = {t["content"]: t["id"] for t in described.get("added_tokens", ()) if t["special"]}
            self.closing = _closing(described.get("post_processor") or {})
            unknown = self.special.get(described["model"].get("unk_token"), described["model"].get("unk_id"))
            if not parses:
                _hide(described, self.special)
            described["added_tokens"] = [*described.get("added_tokens", ()), *stand_ins]
            loaded = library.Tokenizer.from_str(json.dumps(described | {"truncation": None, "padding": None}))
            self.is_compiled = hasattr(loaded, "compile")  # From release 1.0.
            self._tokenizer = loaded.compile() if self.is_compiled else loaded
        except Exception as error:  # The library raises the bare class.
            raise UsageError(
                f"The tokenizer {file.name} is no {FILE_NAME} that tokenizers {library.__version__} can load "
                f"({str(error)[:200]}). Hugging Face's `save_pretrained` writes one."
            ) from None
        if not self.is_compiled:
            self._tokenizer.encode_special_tokens = not parses
        self.markers = any_of(self.special)
        # Takes each stand-in to its token, and a control token that was made of text to -1.
        own = [self.special[token] for token in controls]
        others = [self._tokenizer.token_to_id(CONTROL + token) for token in controls]
        self._true_ids = np.arange(max(others, default=-1) + 1)
        self._true_ids[[id for id in own if id != unknown]] = -1
        self.is_control = self._true_ids < 0
        self._true_ids[others] = own

    def id_of(self, token: str) -> int | None:
        """Digits stand for the id itself."""
        if token.isascii() and token.isdigit():
            return int(token) if len(token) < 10 and self._tokenizer.id_to_token(int(token)) else None
        return self.special.get(token, self._tokenizer.token_to_id(token))  # type: ignore[no-any-return]

    def encode(self, texts: Sequence[str], framed: bool = True) -> list[Integers]:
        """With `framed`, each has the tokens that the tokenizer puts around a text."""
        if self.is_compiled:
            with _one_thread_each():
                encoded = self._tokenizer.encode_batch(
                    texts, add_special_tokens=framed, encode_special_tokens=not self._parses
                )
            found: list[Any] = [np.from_dlpack(each.ids_dlpack) for each in encoded]
        else:
            encoded = self._tokenizer.encode_batch_fast(texts, add_special_tokens=framed)
            found = [np.array(each.ids, np.int64) for each in encoded]
        return [self._true_ids[ids] for ids in found] if len(self._true_ids) else found

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))


# The threads and bundles of a process share one tokenizer.
tokenizer_of: Callable[[TokenizerFile, bool], Tokenizer] = functools.lru_cache(maxsize=4)(Tokenizer)


def _stand_ins(described: dict[str, Any], controls: Sequence[str]) -> list[dict[str, Any]]:
    """Makes the controls special, and gives a plain added token for each, which strips spaces as it does."""
    known, added = described["model"]["vocab"], described["added_tokens"]
    ids = [*(known.values() if isinstance(known, dict) else [len(known) - 1]), *(t["id"] for t in added)]
    tokens = [token for token in added if token["content"] in controls]
    for token in tokens:
        token["special"] = True
    return [
        token | {"id": id, "content": CONTROL + token["content"], "special": False}
        for id, token in enumerate(tokens, max(ids) + 1)
    ]


def _closing(processor: dict[str, Any]) -> int:
    """How many tokens a post-processor puts after the text."""
    if "processors" in processor:
        return sum(map(_closing, processor["processors"]))
    if "single" not in processor:
        return int("sep" in processor)  # BERT's and RoBERTa's.
    after = takewhile(lambda piece: "SpecialToken" in piece, reversed(processor["single"]))
    return sum(len(processor["special_tokens"][piece["SpecialToken"]["id"]]["ids"]) for piece in after)


def _hide(described: dict[str, Any], special: dict[str, int]) -> None:
    """Respells special tokens, since a model that looks up words or pieces would find them in the text."""
    model = described["model"]
    if "merges" in model:
        return
    hidden = {token: _UNSPELLABLE + token for token in special if len(token) > 1}
    if isinstance(model["vocab"], dict):
        model["vocab"] = {hidden.get(token, token): id for token, id in model["vocab"].items()}
    else:
        model["vocab"] = [[hidden.get(token, token), score] for token, score in model["vocab"]]
    if model.get("unk_token") in hidden:
        model["unk_token"] = hidden[model["unk_token"]]
    for token in described.get("added_tokens", ()):
        token["content"] = hidden.get(token["content"], token["content"])


def _from_hub(name: str, file_name: str) -> bytes | None:
    """Downloads a file of a model. Gives None if it has no such file, unless that is the tokenizer."""
    from huggingface_hub import constants, errors, hf_hub_download

    model, _, revision = name.partition("@")
    try:
        with open(hf_hub_download(model, file_name, revision=revision or None), "rb") as file:
            return file.read()
    except Exception as error:
        answers = (getattr(each, "response", None) for each in (error, error.__cause__))
        status = next((answer.status_code for answer in answers if answer is not None), None)
        if file_name != FILE_NAME and (status == 404 or constants.HF_HUB_OFFLINE):
            return None
        is_wrong = status in (401, 403, 404) or isinstance(error, errors.HFValidationError)
        fix = "Check the name, set HF_TOKEN for a gated model" if is_wrong else "Check the connection"
        raise (UsageError if is_wrong else StorageError)(
            f"The tokenizer {name!r} is no file or folder here, and the Hugging Face Hub gave no {file_name} "
            f"for it ({status or type(error).__name__}). {fix}, or give the file's path."
        ) from error


def _library() -> Any:
    return import_extra("tokenizers", "Tokenizing", "text")
