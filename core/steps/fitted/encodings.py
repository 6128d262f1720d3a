"""Encodings as a part of a column's type: following them through steps, and telling whether they agree."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from shardwright.errors import DatasetError
from shardwright.schema.model import EncodedBy, Encodings, Feature, Schema
from shardwright.steps.fitted.stored_fit import Content, checksum, line_ends
from shardwright.steps.patterns import picked_names

if TYPE_CHECKING:  # `load` imports this module, and does without Arrow.
    import pyarrow as pa

    from shardwright.steps.nodes import JobStep

VOCABULARY = "vocabulary"


def content_of(encoding: EncodedBy) -> Content:
    """The vocabulary or the tokenizer of a column that was read from a dataset."""
    return cast(Content, encoding.content)


def agreed(name: str, found: Sequence[tuple[str, Encodings]], remedy: str) -> Encodings:
    """The encodings under which a column of several places is one. Of vocabularies, that is the longest."""
    last, chains = found[-1][1], [[each for each in chain if each.digest] for _, chain in found]

    def refusal(one: int, other: int) -> DatasetError:
        first, second = sorted((one, other))
        is_text = any(not each.column for each in (*chains[first], *chains[second]))
        what, same = ("tokenizers", "the tokenizer") if is_text else ("fits", "--fitted and the folder")
        return DatasetError(
            f"The {what} disagree on {name!r}: a value stands for one thing in {found[first][0]} and for "
            f"another in {found[second][0]}. Convert one with {same} of the other, or {remedy}."
        )

    for at, chain in enumerate(chains):
        if [each.step for each in chain] != [each.step for each in chains[0]]:
            raise refusal(0, at)
    longest = []
    for alike in zip(*chains, strict=True):
        best = max(reversed(range(len(alike))), key=lambda at: alike[at].figures.get("size", 0))
        others = {each.digest: at for at, each in enumerate(alike) if each.digest != alike[best].digest}
        for at in _not_prefixes(alike[best], {at: alike[at] for at in others.values()}):
            raise refusal(best, at)
        longest.append(alike[best])
    return tuple(longest.pop(0) if each.digest else each for each in last)


def _not_prefixes(whole: EncodedBy, others: dict[int, EncodedBy]) -> list[int]:
    """The keys of the `others` that are no vocabulary with which `whole` starts."""
    if not others or whole.step != VOCABULARY or whole.content is None:
        return list(others)
    ends = line_ends(lines := content_of(whole).read())
    return [
        at
        for at, each in others.items()
        if each.figures.get("type") != whole.figures["type"]
        or each.figures["checksum"] != checksum(memoryview(lines)[: ends[each.figures["size"]]])
    ]


def tokens_in(vocabulary: EncodedBy) -> pa.Array:
    """The tokens in their own type. A token's id is its index + 2."""
    import pyarrow as pa

    from shardwright.steps.fitted.tokens import from_lines

    tokens, type = from_lines(content_of(vocabulary).read()), vocabulary.figures["type"]
    tokens = tokens if type == "bytes" else tokens.cast(pa.large_string())
    return tokens.cast(pa.int64()) if type == "int64" else tokens


def schema_after(step: JobStep, number: int, nth: int, before: Schema) -> Schema:
    """The step's schema, in which each feature has the encodings that it had, and any that the step adds."""
    after, effects = step.schema(before), step.effects
    had = {feature.name: feature for feature in before.features}
    tokenizer = step.tokenizer_of_columns(nth)
    if not (effects.is_encoding or tokenizer or any(feature.encodings for feature in before.features)):
        return after
    changed = {name for pattern in effects.changes for name in picked_names(pattern, after)}

    def followed(feature: Feature) -> Encodings:
        name = feature.name
        earlier = had[name].encodings if name in had else ()
        if effects.is_encoding and (name in changed or (effects.is_own and feature != had.get(name))):
            if not effects.is_own:
                _refuse_twice(step, name, earlier)
            return (*earlier, EncodedBy(step.name, column=name, number=number))
        if tokenizer and name in changed:
            return (tokenizer,)
        if feature.encodings or not earlier or step.name == "derive":
            return feature.encodings
        return (*earlier, EncodedBy(step.name)) if effects.is_own else earlier

    features = [(feature, followed(feature)) for feature in after.features]
    made = (f if chain is f.encodings else dataclasses.replace(f, encodings=chain) for f, chain in features)
    return dataclasses.replace(after, features=tuple(made))


def _refuse_twice(step: JobStep, name: str, earlier: Encodings) -> None:
    for each in reversed(earlier):
        if not each.digest and each.number is None:
            return
        if each.step == step.name and each.digest:
            raise step.refusal(
                f"{name!r} is already encoded by {step.name} in the input, and keeps that encoding. Leave "
                "out the step and --fitted, or convert the raw rows."
            )
