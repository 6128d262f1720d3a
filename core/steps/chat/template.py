"""Running a chat template in Jinja's sandbox, and finding the answers in the text that it writes."""

import datetime
import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from shardwright.errors import UsageError
from shardwright.steps.chat.conversations import Message, Span, UnprovedError
from shardwright.steps.text.tokenizer import CONTROL, any_of
from shardwright.table.rows import BadRowError

TODAY = datetime.datetime(2026, 1, 1)  # For a template that reads the clock.

# Unicode sets these codes aside for a program's own use. The first stands before what a message spells of
# a control token, and the second around a note of where the template has got to.
_SPELLED, _NOTE = "\ufdd1", "\ufdd2"
_RESERVED = re.compile(f"[{CONTROL}{_SPELLED}{_NOTE}\ud800-\udfff]")
_PLACES = "shardwright_places"
_ASKED, _ANSWERED = "Zq7asked", "Zq7answered"  # No template has these words.
_QUESTION = {"role": "user", "content": _ASKED}

_TAG = r"<[^<>]*>|\[[^][]*\]"
_PIECES = re.compile(rf"{CONTROL}?(?:{_TAG}|\w+|.)", re.DOTALL)


class Rendering(NamedTuple):
    messages: list[Message]
    variables: dict[str, Any]  # What else the template got, such as `tools`.
    text: str  # With CONTROL before each control token that the template wrote.
    turns: dict[int, list[Span]]  # What its loops wrote for each message, by the message's place.
    tagged: list[Span]  # What lies in `generation` tags.
    spells_controls: bool


class _GenerationTags(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope([_note(nodes.Const("(")), *body, _note(nodes.Const(")"))])


class _NotingTurns(NodeTransformer):
    """Has each outermost loop say which message it is at, unless the template can read that output again."""

    def visit_For(self, loop: nodes.For) -> Any:
        if not isinstance(loop.target, nodes.Name) or loop.recursive:
            return loop
        item, places = nodes.Name(loop.target.name, "load"), nodes.Name(_PLACES, "load")
        loop.body.insert(0, _note(nodes.Filter(item, _PLACES, [places], [], None, None)))
        return [loop, _note(nodes.Const(""))]

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        return super().generic_visit(node) if isinstance(node, nodes.Template | nodes.If) else node


def _note(value: nodes.Expr) -> nodes.Output:
    return nodes.Output([nodes.TemplateData(_NOTE), value, nodes.TemplateData(_NOTE)])


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


class Template:
    """Gives the text that transformers gives. `tokens` are variables such as `eos_token`."""

    def __init__(self, source: str, tokens: Mapping[str, str], controls: Sequence[str] = ()) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTags, loopcontrols]
        )
        sandbox.filters |= {"tojson": _to_json, _PLACES: lambda item, places: places.get(id(item), "")}
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": TODAY.strftime}
        try:
            tree = sandbox.parse(source)
            self.has_tags = any(tree.find_all(nodes.Scope))
            self._compiled = sandbox.from_string(_NotingTurns().visit(tree).set_environment(sandbox))
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(f"The chat template, line {error.lineno}: {error.message}") from None
        self.tokens, self.controls = {"tools": None, "documents": None, **tokens}, any_of(controls)
        self._starts = {token[:end] for token in controls for end in range(1, len(token))}
        self._firsts = any_of({token[0] for token in controls})
        self._longest = max(map(len, controls), default=0)

    def render(self, messages: list[Message], variables: dict[str, Any], prompts: bool = False) -> Rendering:
        """With `prompts`, the text ends where the model is to go on."""
        given = [messages, variables]
        guarded = _with_strings(given, self._guarded)
        text = self._run(guarded[0], guarded[1], prompts)
        spells = guarded != given
        if spells and text.replace(_SPELLED, "") != self._run(messages, variables, prompts):
            raise BadRowError("a message spells a control token, and the template acts on that")
        text = self.controls.sub(lambda match: CONTROL + match[0], text)
        if spells:
            spells, text = _SPELLED + CONTROL in text, text.replace(_SPELLED + CONTROL, "")
            text = text.replace(_SPELLED, "")
        pieces = text.split(_NOTE)
        turns, tagged = dict[int, list[Span]](), list[Span]()
        at, turn, opened = len(pieces[0]), "", 0
        for note, piece in zip(pieces[1::2], pieces[2::2], strict=True):
            if note == "(":
                opened = at
            elif note == ")":
                tagged.append((opened, at))
            else:
                turn = note
            if turn and piece:
                turns.setdefault(int(turn), []).append((at, at + len(piece)))
            at += len(piece)
        return Rendering(messages, variables, "".join(pieces[::2]), turns, tagged, spells)

    def ignores_tools(self, messages: list[Message], variables: dict[str, Any], prompts: bool) -> bool:
        try:
            bare = self._run(messages, variables | {"tools": None}, prompts)
        except BadRowError:
            return False
        return bare == self._run(messages, variables, prompts)

    def around_a_question(self, added: Iterable[str]) -> list[str]:
        """The tokens that open and close a user's turn, which DeepSeek's tokenizer does not call special."""
        tokens = any_of(token for token in added if token.strip())
        with suppress(BadRowError):
            before, _, after = self.render([_QUESTION], {}, prompts=True).text.partition(_ASKED)
            return [*tokens.findall(before)[-1:], *tokens.findall(after)[:1]]
        return []

    def _run(self, messages: list[Message], variables: dict[str, Any], prompts: bool) -> str:
        own = {"messages": messages, "add_generation_prompt": prompts}
        places = {id(message): at for at, message in enumerate(messages)}
        try:
            return self._compiled.render({**self.tokens, **variables, **own, _PLACES: places})
        except jinja2.exceptions.SecurityError as error:
            raise UsageError(f"The chat template does what its sandbox forbids: {error}") from None
        except Exception as error:  # It is someone else's code.
            raise BadRowError("the template refuses the row", fix=f"It said: {str(error)[:200]}") from None

    def _guarded(self, text: str) -> str:
        if not text.isascii() and (reserved := _RESERVED.search(text)):
            raise BadRowError("the text holds a code that is no character", f"U+{ord(reserved[0]):04X}")
        if not self._firsts.search(text):
            return text
        text = self.controls.sub(lambda match: _SPELLED + match[0], text)
        # The template may join the start of a token to the rest of it, in another part of the message.
        end = len(text.rstrip())
        for first in reversed([*self._firsts.finditer(text, max(end - self._longest, 0))]):
            if text[first.start() : end] in self._starts:
                text, end = text[: first.start()] + _SPELLED + text[first.start() :], end + 1
        return text


def _with_strings(value: Any, change: Any) -> Any:
    """A copy of JSON's values, in which each string is changed, and each key."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {change(key): _with_strings(item, change) for key, item in value.items()}
    return [_with_strings(item, change) for item in value] if isinstance(value, list) else value


class _Frame(NamedTuple):
    headers: list[str]  # What a model is given of its turn, longest first.
    trailers: list[tuple[str, str]]  # An end-of-turn token, and what the template writes after it.


class Answers:
    """Finds the text of each answer, with its end-of-turn token, in a rendered conversation.

    An answer lies in the turn that the template wrote for its message, in the one rendering that is
    tokenized. So it does not matter if earlier turns are rewritten. What stands around an answer within its
    turn is learnt from a made-up conversation.
    """

    def __init__(self, template: Template) -> None:
        self.template, self._frame = template, functools.lru_cache(maxsize=64)(self._learn)
        self._control = re.compile(rf"\s*{CONTROL}(?:{template.controls.pattern})")

    def check(self) -> None:
        """Raises UnprovedError for a template that no row could be masked by."""
        if not self.template.has_tags:
            self._frame("{}")

    def spans(self, whole: Rendering, answers: list[int]) -> list[Span]:
        """Those of the messages at these places."""
        messages, has_tags = whole.messages, self.template.has_tags
        spans = (self._tagged if has_tags else self._found)(whole, answers)
        if names := {name for at in answers for name in _names_called(messages[at])}:
            taught = " ".join(whole.text[start:end] for start, end in spans)
            if not all(name in taught for name in names):
                raise BadRowError("the template leaves out a tool call", fix="Give one that knows tools.")
        if not has_tags and any(each["role"] not in ("system", "user", "assistant") for each in messages):
            # Some templates write a tool's result within the turn that called it.
            traced = self.template.render(list(map(_traced, messages)), whole.variables)
            if any(_ASKED in traced.text[start:end] for start, end in self._found(traced, answers)):
                raise UnprovedError("writes another message within an answer")
        return spans

    def _tagged(self, whole: Rendering, answers: list[int]) -> list[Span]:
        places = [at for at, each in enumerate(whole.messages) if each["role"] == "assistant"]
        spans = whole.tagged
        if len(spans) == len(places):
            spans = [span for at, span in zip(places, spans, strict=True) if at in answers]
        elif places != answers or not spans:
            raise UnprovedError("does not put one pair of generation tags around each answer")
        return [(start, self._ended(whole.text, start, end)) for start, end in spans]

    def _found(self, whole: Rendering, answers: list[int]) -> list[Span]:
        text, variables, spans = whole.text, whole.variables, list[Span]()
        frame = self._frame(json.dumps({name: each for name, each in variables.items() if name != "tools"}))
        for at in answers:
            start, end = self._turn(whole, at)
            if at == 0:
                start = max(start, self._opening(text, variables, frame))
            header = next((each for each in frame.headers if text.startswith(each, start, end)), None)
            if header is not None:
                start += len(header)
            else:
                prompt = self.template.render(whole.messages[:at], variables, prompts=True).text
                if not (text.startswith(prompt) and start <= len(prompt) <= end):
                    raise UnprovedError("starts an answer otherwise than its prompt for generation does")
                start = len(prompt)
            trailers = (after for token, after in frame.trailers if text.endswith(token + after, start, end))
            trailer = next(trailers, None)
            spans.append((start, self._ended(text, start, end) if trailer is None else end - len(trailer)))
        return spans

    def _opening(self, text: str, variables: dict[str, Any], frame: _Frame) -> int:
        """The length of what comes before the first message whoever speaks, such as a system prompt."""
        before = self.template.render([_QUESTION], variables).text.partition(_ASKED)[0]
        places = (text.find(header) for header in frame.headers if header.startswith(CONTROL))
        return next((at for at in places if at > 0 and before.startswith(text[:at])), 0)

    def _turn(self, whole: Rendering, at: int) -> Span:
        if len(written := whole.turns.get(at, [])) == 1:
            return written[0]
        # It does not simply loop over the messages, so shorter conversations must show where the turn lies.
        shorter = (whole.messages[:at], whole.messages[: at + 1])
        before, through = (self.template.render(messages, whole.variables).text for messages in shorter)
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
        messages = [dict(each) for each in [_QUESTION, {"role": "assistant", "content": _ANSWERED}] * 2]
        whole = self.template.render(messages, variables)
        first = self.template.render(messages[:2], variables)
        before = first.text[: self._turn(first, 1)[0]]
        prompt = self.template.render(messages[:1], variables, prompts=True).text
        if not prompt.startswith(before):
            raise UnprovedError("writes a question otherwise in a prompt than before its answer")
        given = prompt[len(before) :]
        for at in (1, 3):
            turn = whole.text[slice(*self._turn(whole, at))]
            opening, found, closing = turn.partition(_ANSWERED)
            if not found or _ASKED in turn:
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
        parts = [each | {"text": _ASKED} if isinstance(each, dict) else _ASKED for each in content]
        return message | {"content": parts}
    return message | {"content": _with_strings(content if isinstance(content, dict) else "", _ASKED.__add__)}


def _names_called(message: Message) -> list[str]:
    calls = message.get("tool_calls")
    calls = calls if isinstance(calls, list) else []
    functions = (each.get("function", each) for each in calls if isinstance(each, dict))
    return [str(each.get("name", "")) for each in functions if isinstance(each, dict)]
