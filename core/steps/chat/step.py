"""The step `chat`."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import pyarrow as pa

from shardwright import storage
from shardwright.base.options import TEXT, Kind, choice, option
from shardwright.dataset.layout import chat_path
from shardwright.errors import NoColumnError, counted, suggest
from shardwright.schema.model import Feature, Schema
from shardwright.steps.chat.conversations import Span, UnprovedError, conversation_of
from shardwright.steps.chat.model import CONFIG, config_of, model_of
from shardwright.steps.nodes import REQUIRED, Context, Effects
from shardwright.steps.patterns import overlap, picks
from shardwright.steps.protocols import Step
from shardwright.steps.text.tokenize import TokenizerOperator, TokenizerStep
from shardwright.steps.text.tokenizer import FILE_NAME, IGNORED, TokenizerFile
from shardwright.table import VARIABLE
from shardwright.table.rows import BadRowError, Fault, Faults, Rows, error_at

_MADE = Feature("input_ids", "int64", (VARIABLE,)), Feature("labels", "int64", (VARIABLE,), pad_value=IGNORED)
_USUAL_COLUMNS = "messages, conversations, or prompt with completion"
_UNPROVED = "Give a `template` with {% generation %} and {% endgeneration %} around each answer."
_TOOLS = Kind(
    "str or list",
    "TOOLS",
    lambda value: value if isinstance(value, list) else TEXT.parse(value),
    {"type": ["string", "array"]},
)


@dataclass(frozen=True)
class Chat(TokenizerStep):
    """Renders conversations with a model's chat template, and gives `input_ids` and `labels`."""

    tokenizer: str = option(
        TEXT, REQUIRED, "A model's name, as NAME or NAME@REVISION, or the path or URL of its folder."
    )
    column: str | None = option(TEXT, None, f"The column of messages. By default {_USUAL_COLUMNS}.")
    template: str | None = option(TEXT, None, "A Jinja template, or its path, in place of the model's own.")
    tools: str | list[Any] | None = option(
        _TOOLS, None, "The column of each row's tools, by default tools. Or a list of tools for all rows."
    )
    loss: Literal["assistant", "last", "all"] = option(
        choice("assistant", "last", "all"), "assistant", "Teach each answer, the last one, or every token."
    )

    @cached_property
    def file(self) -> TokenizerFile:
        template = self.template
        if self._template_path:
            url = storage.normalize(self._template_path)
            try:
                template = storage.store_for(url).read_bytes(url).decode()
            except (FileNotFoundError, UnicodeError):
                raise self.error(f"the template {url} does not exist, or is not UTF-8.") from None
        file = TokenizerFile.fetched(self.tokenizer)
        return dataclasses.replace(file, config=config_of(self.tokenizer, template))

    def paths(self, nth: int) -> Sequence[str]:
        return chat_path(nth, FILE_NAME), chat_path(nth, CONFIG)

    def located(self, folder: str) -> Self:
        template = storage.locate(self._template_path, folder) if self._template_path else self.template
        return dataclasses.replace(super().located(folder), template=template)

    def settings(self) -> Any:
        """A hash of the tokenizer and the template stands for their paths, since those may change."""
        try:  # So that a template that cannot be used stops the job before any row is read.
            answers = model_of(self.file).answers["default"]
            if self.loss != "all":
                answers.check()
        except UnprovedError as error:
            raise self.error(f"the mask cannot be proved, as the template {error}. {_UNPROVED}") from None
        except BadRowError as error:
            raise self.error(f"the template refuses a question and its answer. {error.fault.fix}") from None
        digest = hashlib.sha256(self.file.sha256.encode() + self.file.config).hexdigest()
        recipe = {name: value for name, value in self.recipe().items() if name != "template"}
        return recipe | {"tokenizer": self.file.name, "sha256": digest}

    @property
    def effects(self) -> Effects:
        names = tuple(self._parts)
        return Effects(changes={feature.name: names for feature in _MADE}, whole=names, is_costly=True)

    def may_leave_out(self, pattern: str) -> bool:
        return bool(overlap([pattern], self._parts))

    def schema(self, schema: Schema) -> Schema:
        gone = {feature.name for features in self._sources(schema).values() for feature in features}
        gone.update(feature.name for feature in _MADE)
        kept = (feature for feature in schema.features if feature.name not in gone)
        return dataclasses.replace(schema, features=(*_MADE, *kept))

    def bind(self, context: Context) -> Step:
        sources = self._sources(context.schema)
        return _Chatting(self, context.nth, [f.name for found in sources.values() for f in found], sources)

    @property
    def _template_path(self) -> str | None:
        return None if not self.template or "{{" in self.template or "{%" in self.template else self.template

    @property
    def _parts(self) -> dict[str, str]:
        """The columns that it may read, each with the part of a conversation that it holds."""
        parts = {"prompt": "prompt", "completion": "completion"}
        if self.column is None:
            parts = dict.fromkeys(("messages", "conversations"), "messages") | parts
        elif self.column != "prompt":
            parts = {self.column: "messages"}
        if "conversations" in parts:
            parts = {"system": "system"} | parts
        tools = {} if isinstance(self.tools, list) else {self.tools or "tools": "tools"}
        return parts | tools | {"chat_template_kwargs": "variables"}

    def _sources(self, schema: Schema) -> dict[str, list[Feature]]:
        """For each column that is there, its feature, or one for each key of its objects."""
        found = {name: [f for f in schema.features if picks(name, f.name)] for name in self._parts}
        found = {name: features for name, features in found.items() if features}
        parts = {self._parts[name] for name in found}
        if "messages" not in parts and not {"prompt", "completion"} <= parts:
            hint = suggest(self.column or "messages", [each.name for each in schema.features], "columns")
            wanted = repr(self.column) if self.column else _USUAL_COLUMNS
            raise NoColumnError(f"{self.title()}: there is no column {wanted}. {hint}")
        if len(pair := parts & {"prompt", "completion"}) == 1:  # Alone, it is a column like any other.
            del found[pair.pop()]
        if "conversations" not in found:  # Only ShareGPT keeps the system's message in a column.
            found = {name: features for name, features in found.items() if self._parts[name] != "system"}
        if isinstance(self.tools, str):
            self.features([self.tools], schema)
        for name, features in found.items():
            for each in features:
                is_whole = each.name == name and not each.shape and each.type in ("json", "string")
                is_key = each.name.count("/") == name.count("/") + 1 and len(each.shape) == 1
                if each.name == name and not each.shape and not is_whole:
                    raise self.error(f"{name!r} was read as {each.type}. Declare it as string in the schema.")
                if not (is_whole or (is_key and self._parts[name] not in ("tools", "variables"))):
                    raise self.error(
                        f"it cannot use {each.name!r}. Declare {name!r} as json in the schema. From a map, "
                        "give its text, made by json.dumps."
                    )
        return found


@dataclass(frozen=True)
class _Chatting(TokenizerOperator):
    step: Chat
    sources: Mapping[str, Sequence[Feature]]

    def remarks(self, counts: Mapping[str, int]) -> Sequence[str]:
        tokens, share = counted(counts["tokens"], "token"), counts["taught"] / max(counts["tokens"], 1)
        lines = [f"{tokens} in {counted(counts['documents'], 'conversation')}, {share:.1%} of them taught"]
        if spelling := counts.get("spelling_controls"):
            lines.append(f"{counted(spelling, 'conversation')} spelled a control token, which stays text")
        return lines

    def tokenized(self, rows: Rows) -> Rows:
        model, rendered, documents, taught, faults = model_of(self.step.file), {}, [], [], Faults()
        for at, given in enumerate(self._given(rows)):
            try:
                rendered[at] = self._rendered(given, rows)
            except BadRowError as error:
                faults[at] = error.fault
            except UnprovedError as error:
                fault = Fault(f"the mask cannot be proved, as the template {error}", fix=_UNPROVED)
                raise error_at(rows, at, fault) from None
        encoded = model.encode([text for text, _ in rendered.values()])
        for (at, (text, spans)), ids in zip(rendered.items(), encoded, strict=True):
            try:
                labels = model.labels(text, ids, spans)
                if spans and not (labels[1:] != IGNORED).any():  # Nothing predicts the first token.
                    raise BadRowError("the row has nothing to teach")
                rows.counts.update(documents=1, tokens=len(ids), taught=int((labels != IGNORED).sum()))
                documents.append(ids.astype(labels.dtype))
                taught.append(labels)
            except BadRowError as error:
                faults[at] = error.fault
        rows, made = rows.reject(faults), {"input_ids": documents, "labels": taught}
        rows.columns = {name: column for name, column in rows.columns.items() if name not in self.names}
        return rows.with_columns({name: pa.array(each, pa.list_(pa.int64())) for name, each in made.items()})

    def _given(self, rows: Rows) -> list[dict[str, Any]]:
        tools = {"tools": self.step.tools} if isinstance(self.step.tools, list) else {}
        given = [dict[str, Any](tools) for _ in range(len(rows))]
        for name, features in self.sources.items():
            part, columns = self.step._parts[name], [rows.columns[each.name].to_pylist() for each in features]
            if features[0].name != name:
                keys = [each.name.removeprefix(f"{name}/") for each in features]
                values = [_objects(keys, lists) for lists in zip(*columns, strict=True)]
            elif features[0].type == "json":
                values = [text and json.loads(text) for text in columns[0]]
            else:
                values = columns[0]
            for row, value in zip(given, values, strict=True):
                if value is not None:
                    row.setdefault(part, value)
        return given

    def _rendered(self, given: Mapping[str, Any], rows: Rows) -> tuple[str, list[Span]]:
        """The text, and the spans of it that are taught."""
        messages, variables, places = conversation_of(given)
        named, loss = model_of(self.step.file).answers, self.step.loss
        answers = named["tool_use" if variables["tools"] is not None and "tool_use" in named else "default"]
        prompts = self.step.is_serving and messages[-1]["role"] != "assistant"
        whole = answers.template.render(messages, variables, prompts)
        rows.counts["spelling_controls"] += whole.spells_controls
        if variables["tools"] and answers.template.ignores_tools(messages, variables, prompts):
            raise self.step.error(
                "the template leaves out the `tools`, so the model would never be shown them. Give a "
                "`template` that writes them. If the messages describe them already, put the step drop "
                "before this one."
            )
        if prompts or loss == "all":
            return whole.text, [] if prompts else [(0, len(whole.text))]
        if not places:
            raise BadRowError("the row has nothing to teach", fix="It needs a message of the role assistant.")
        return whole.text, answers.spans(whole, places[-1:] if loss == "last" else places)


def _objects(keys: Sequence[str], lists: Sequence[list[Any] | None]) -> list[dict[str, Any]] | None:
    """Messages from a list for each key, as a map or `group` leaves them. None if the lengths differ."""
    there = {key: values for key, values in zip(keys, lists, strict=True) if values is not None}
    if len(set(map(len, there.values()))) != 1:
        return None
    return [dict(zip(there, values, strict=True)) for values in zip(*there.values(), strict=True)]
