"""Running a chat template in Jinja's sandbox, and noting which text it writes for which message."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from shardwright.errors import UsageError
from shardwright.steps.chat.conversations import BadRowError, Message
from shardwright.steps.text.tokenizer import CONTROL, any_of

Span = tuple[int, int]

TODAY = datetime.datetime(2026, 1, 1)  # For a template that reads the clock.

# Unicode sets these codes aside for a program's own use. The first stands before what a message spells of
# a control token, and the second around a note of where the template has got to.
_SPELLED, _NOTE = "\ufdd1", "\ufdd2"
_RESERVED = re.compile(f"[{CONTROL}{_SPELLED}{_NOTE}\ud800-\udfff]")
_PLACES = "shardwright_places"


class Rendering(NamedTuple):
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
        guarded = with_strings(given, self._guarded)
        text = self._run(guarded[0], guarded[1], prompts)
        spells = guarded != given
        if spells and text.replace(_SPELLED, "") != self._run(messages, variables, prompts):
            raise BadRowError("a message spells a control token, and the template acts on that")
        text = self.controls.sub(lambda match: CONTROL + match[0], text)
        if spells:
            spells, text = _SPELLED + CONTROL in text, text.replace(_SPELLED + CONTROL, "")
            text = text.replace(_SPELLED, "")
        pieces = text.split(_NOTE)
        rendering, at, turn, opened = Rendering("".join(pieces[::2]), {}, [], spells), len(pieces[0]), "", 0
        for note, piece in zip(pieces[1::2], pieces[2::2], strict=True):
            if note == "(":
                opened = at
            elif note == ")":
                rendering.tagged.append((opened, at))
            else:
                turn = note
            if turn and piece:
                rendering.turns.setdefault(int(turn), []).append((at, at + len(piece)))
            at += len(piece)
        return rendering

    def ignores_tools(self, messages: list[Message], variables: dict[str, Any], prompts: bool) -> bool:
        """Whether the text is the same without them."""
        try:
            bare = self._run(messages, variables | {"tools": None}, prompts)
        except BadRowError:
            return False
        return bare == self._run(messages, variables, prompts)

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


def with_strings(value: Any, change: Any) -> Any:
    """A copy of JSON's values, in which each string is changed, and each key."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {change(key): with_strings(item, change) for key, item in value.items()}
    return [with_strings(item, change) for item in value] if isinstance(value, list) else value
