"""The forms in which a row may hold a conversation."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from shardwright.table.rows import BadRowError

Message = dict[str, Any]
Span = tuple[int, int]  # Of the text that a template makes of a conversation.

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_SHAREGPT_ROLES |= {role: role for role in ("system", "user", "assistant", "tool")}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ROLE = re.compile(r"[\w-]+")  # Some templates make a control token of it.


class UnprovedError(Exception):
    """Says what the template does that leaves the mask in doubt."""


def conversation_of(given: Mapping[str, Any]) -> tuple[list[Message], dict[str, Any], list[int]]:
    """The messages, what else the template gets, and the places of the answers that may be taught.

    `given` has `messages`, or `prompt` and `completion`, and perhaps `system`, `tools` and `variables`.
    """
    if (whole := given.get("messages")) is not None:
        prompt, rest = list[Message](), _messages(whole := _parsed(whole))
    else:
        prompt, rest = _pair(given.get("prompt"), given.get("completion"))
    if not (prompt or rest):
        raise BadRowError("the row has no messages")
    if (system := given.get("system")) and (prompt + rest)[0]["role"] != "system":
        prompt = [{"role": "system", "content": system}, *prompt]
    variables, tools = _parsed(given.get("variables")) or {}, _parsed(given.get("tools"))
    tools = list(map(_parsed, tools)) if isinstance(tools, list) else tools
    if not isinstance(variables, dict):
        raise BadRowError("chat_template_kwargs is no object", variables)
    if tools is not None and not (isinstance(tools, list) and all(isinstance(each, dict) for each in tools)):
        raise BadRowError("the tools are no list of objects", tools)
    if tools and whole and "from" in whole[0]:  # ShareGPT lists bare functions.
        tools = [each if "function" in each else {"type": "function", "function": each} for each in tools]
    weighted = ((at, each) for at, each in enumerate(rest, len(prompt)) if each.get("weight") != 0)
    answers = [at for at, each in weighted if each["role"] == "assistant"]
    return prompt + rest, {"tools": tools} | variables, answers


def _pair(prompt: Any, completion: Any) -> tuple[list[Message], list[Message]]:
    """The answer to a plain question is plain text, even where it spells a list of messages."""
    if prompt is None and completion is not None:
        raise BadRowError("the row has a completion but no prompt")
    if not isinstance(prompt := _if_messages(prompt), str):
        completion = _if_messages(completion)
    asked, answered = (
        [{"role": role, "content": part}] if isinstance(part, str) else _messages(part or [])
        for role, part in (("user", prompt), ("assistant", completion))
    )
    return asked, answered


def _if_messages(value: Any) -> Any:
    """The list of messages, if the value is its JSON text, as a database or a CSV file holds it."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(BadRowError):
            return _messages(_parsed(value)) or value
    return value


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value or "null") if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadRowError("expected JSON", value) from None


def _messages(given: Any) -> list[Message]:
    if not (isinstance(given, list) and all(isinstance(each, dict) for each in given)):
        raise BadRowError("expected a list of messages", given)
    return list(map(_message, given))


def _message(given: Message) -> Message:
    """The message as transformers gives it to a template: no nulls, and reasoning under both usual keys."""
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message and "from" in message:
        if (speaker := str(message.pop("from"))) not in _SHAREGPT_ROLES:
            raise BadRowError("unknown speaker", speaker, f"`from` is one of: {' '.join(_SHAREGPT_ROLES)}.")
        message["role"] = _SHAREGPT_ROLES[speaker]
        if "value" in message:
            message["content"] = message.pop("value")
        if speaker == "function_call":
            message |= {"content": "", "tool_calls": _tool_calls(message.get("content"))}
    if not (isinstance(role := message.get("role"), str) and _ROLE.fullmatch(role)):
        raise BadRowError("a message needs a `role` of one word", given)
    for key in _REASONING_KEYS:
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    if "content" not in message and not message.get("tool_calls"):
        raise BadRowError("a message has neither `content` nor `tool_calls`", given)
    return message


def _tool_calls(value: Any) -> list[dict[str, Any]]:
    """ShareGPT's `function_call` holds the JSON of one call, or of a list of them."""
    calls = found if isinstance(found := _parsed(value), list) else [found]
    if not (calls and all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in calls)):
        raise BadRowError("a function_call needs an object with `name` and `arguments`", value)
    return [
        {"type": "function", "function": each | {"arguments": _parsed(each.get("arguments")) or {}}}
        for each in calls
    ]
