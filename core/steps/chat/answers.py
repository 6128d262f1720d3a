"""Finding the text of each answer, with its end-of-turn token, in a rendered conversation.

An answer lies in the turn that the template wrote for its message, in the one rendering that is tokenized.
So it does not matter if earlier turns are rewritten. What stands around an answer within its turn is learnt
from a made-up conversation.
"""

import functools
import json
import re
from itertools import takewhile
from typing import Any, NamedTuple

from shardwright.steps.chat.conversations import BadRowError, Conversation, Message
from shardwright.steps.chat.template import Rendering, Span, Template, with_strings
from shardwright.steps.text.tokenizer import CONTROL

ASKED, _ANSWERED = "Zq7asked", "Zq7answered"  # No template has these words.
QUESTION = {"role": "user", "content": ASKED}

_TAG = r"<[^<>]*>|\[[^][]*\]"
_PIECES = re.compile(rf"{CONTROL}?(?:{_TAG}|\w+|.)", re.DOTALL)


class UnprovedError(Exception):
    """Says what the template does that leaves the mask in doubt."""


class _Frame(NamedTuple):
    headers: list[str]  # What a model is given of its turn, longest first.
    trailers: list[tuple[str, str]]  # An end-of-turn token, and what the template writes after it.


class Answers:
    def __init__(self, template: Template) -> None:
        self.template, self._frame = template, functools.lru_cache(maxsize=64)(self._learn)
        self._control = re.compile(rf"\s*{CONTROL}(?:{template.controls.pattern})")

    def check(self) -> None:
        """Raises UnprovedError for a template that no row could be masked by."""
        if not self.template.has_tags:
            self._frame("{}")

    def spans(self, conversation: Conversation, whole: Rendering) -> list[Span]:
        (messages, variables, answers), has_tags = conversation, self.template.has_tags
        spans = (self._tagged if has_tags else self._found)(conversation, whole)
        if names := {name for at in answers for name in _names_called(messages[at])}:
            taught = " ".join(whole.text[start:end] for start, end in spans)
            if not all(name in taught for name in names):
                raise BadRowError("the template leaves out a tool call", fix="Give one that knows tools.")
        if not has_tags and any(each["role"] not in ("system", "user", "assistant") for each in messages):
            # Some templates write a tool's result within the turn that called it.
            traced = conversation._replace(messages=list(map(_traced, messages)))
            other = self.template.render(traced.messages, variables)
            if any(ASKED in other.text[start:end] for start, end in self._found(traced, other)):
                raise UnprovedError("writes another message within an answer")
        return spans

    def _tagged(self, conversation: Conversation, whole: Rendering) -> list[Span]:
        places = [at for at, each in enumerate(conversation.messages) if each["role"] == "assistant"]
        spans = whole.tagged
        if len(spans) == len(places):
            spans = [span for at, span in zip(places, spans, strict=True) if at in conversation.answers]
        elif places != conversation.answers or not spans:
            raise UnprovedError("does not put one pair of generation tags around each answer")
        return [(start, self._ended(whole.text, start, end)) for start, end in spans]

    def _found(self, conversation: Conversation, whole: Rendering) -> list[Span]:
        messages, variables, answers = conversation
        text, spans = whole.text, list[Span]()
        frame = self._frame(json.dumps({name: each for name, each in variables.items() if name != "tools"}))
        for at in answers:
            start, end = self._turn(messages, variables, at, whole)
            if at == 0:
                start = max(start, self._opening(text, variables, frame))
            header = next((each for each in frame.headers if text.startswith(each, start, end)), None)
            if header is not None:
                start += len(header)
            else:
                prompt = self.template.render(messages[:at], variables, prompts=True).text
                if not (text.startswith(prompt) and start <= len(prompt) <= end):
                    raise UnprovedError("starts an answer otherwise than its prompt for generation does")
                start = len(prompt)
            trailers = (after for token, after in frame.trailers if text.endswith(token + after, start, end))
            trailer = next(trailers, None)
            spans.append((start, self._ended(text, start, end) if trailer is None else end - len(trailer)))
        return spans

    def _opening(self, text: str, variables: dict[str, Any], frame: _Frame) -> int:
        """The length of what comes before the first message whoever speaks, such as a system prompt."""
        before = self.template.render([QUESTION], variables).text.partition(ASKED)[0]
        places = (text.find(header) for header in frame.headers if header.startswith(CONTROL))
        return next((at for at in places if at > 0 and before.startswith(text[:at])), 0)

    def _turn(self, messages: list[Message], variables: dict[str, Any], at: int, whole: Rendering) -> Span:
        if len(written := whole.turns.get(at, [])) == 1:
            return written[0]
        # It does not simply loop over the messages, so shorter conversations must show where the turn lies.
        before, through = (self.template.render(messages[:end], variables).text for end in (at, at + 1))
        if not (whole.text.startswith(through) and through.startswith(before)):
            raise UnprovedError("rewrites earlier turns, and does not write each in one loop over messages")
        return len(before), len(through)

    def _ended(self, text: str, start: int, end: int) -> int:
        """A turn with no token of its own at its end is ended by the one that follows, as GLM's are."""
        last = self._control.match(text, max(text.rfind(CONTROL, start, end), start), end)
        if last and not text[last.end() : end].strip():
            return end
        following = self._control.match(text, end)
        return following.end() if following else end

    def _learn(self, settings: str) -> _Frame:
        variables, headers, trailers = json.loads(settings), set(), []
        messages = [dict(each) for each in [QUESTION, {"role": "assistant", "content": _ANSWERED}] * 2]
        whole = self.template.render(messages, variables)
        first = self.template.render(messages[:2], variables)
        before = first.text[: self._turn(messages[:2], variables, 1, first)[0]]
        prompt = self.template.render(messages[:1], variables, prompts=True).text
        if not prompt.startswith(before):
            raise UnprovedError("writes a question otherwise in a prompt than before its answer")
        given = prompt[len(before) :]
        for at in (1, 3):
            turn = whole.text[slice(*self._turn(messages, variables, at, whole))]
            opening, found, closing = turn.partition(_ANSWERED)
            if not found or ASKED in turn:
                raise UnprovedError("does not write an answer in a turn of its own")
            pairs = zip(_PIECES.findall(given), _PIECES.findall(opening), strict=False)
            shared = "".join(piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
            rest = opening[len(shared) :]
            # A prompt may go further, as into <think>. But any word that it lacks could name the speaker.
            if not (given and shared == given) and (re.sub(_TAG, "", rest) if shared else rest).strip():
                raise UnprovedError("starts an answer otherwise than its prompt for generation does")
            headers |= {given, shared}
            # Another token may come first, such as one that only ends the text of a response.
            last = closing.find(f"{CONTROL}{self.template.tokens.get('eos_token')}")
            if token := self._control.search(closing, max(last, 0)):
                trailers.append((token[0].lstrip(), closing[token.end() :]))
            elif closing.strip():
                raise UnprovedError("ends an answer with text that is no control token")
        return _Frame(sorted(headers, key=len, reverse=True), trailers)


def _traced(message: Message) -> Message:
    if message["role"] == "assistant" or "content" not in message:
        return message
    content = message["content"]
    if isinstance(content, list):  # The type of a part must stay as it is.
        parts = [each | {"text": ASKED} if isinstance(each, dict) else ASKED for each in content]
        return message | {"content": parts}
    return message | {"content": with_strings(content if isinstance(content, dict) else "", ASKED.__add__)}


def _names_called(message: Message) -> list[str]:
    calls = message.get("tool_calls")
    calls = calls if isinstance(calls, list) else []
    functions = (each.get("function", each) for each in calls if isinstance(each, dict))
    return [str(each.get("name", "")) for each in functions if isinstance(each, dict)]
