"""What several folders must agree on to be read as one dataset: their fields, and what their ids mean."""

import re
from collections.abc import Collection, Sequence
from itertools import chain
from typing import Any, NoReturn

from shardwright.dataset.folder import Folder
from shardwright.errors import DatasetError, UsageError, suggest
from shardwright.schema.model import Field
from shardwright.steps.fitted.lineage import VOCABULARY, Lineage, check_split_rules, joined
from shardwright.table import VARIABLE

_APART = "load them apart"
_ONE_SCHEMA = "Convert both with one --schema (and --force, if one is up to date), or load them apart."
_FEWER_COLUMNS = "Convert both with the same names and types, or leave it out with columns=."


def describe_field(field: Field, declared: str | None = None) -> str:
    item = "image" if field.is_image else "label" if field.names else declared or field.dtype
    if not field.shape:
        return item
    return f"list of {item}" if field.shape == (VARIABLE,) else f"list of {field.shape[0]} {item}"


def common_fields(groups: Sequence[Sequence[Folder]], keys: Collection[str] | None = None) -> list[Field]:
    """The fields of the folders that tell theirs, or just those of `keys`. Raises where they disagree.

    A folder may lack a field that another of its group has, as a day of a window may.
    """

    def refuse(key: str, first: Folder, there: str, second: Folder, here: str) -> NoReturn:
        problem = f"it is {there} in {first.url}, and {here} in {second.url}"
        remedy = _ONE_SCHEMA if keys is None else _FEWER_COLUMNS
        raise DatasetError(f"The schemas disagree on {key!r}: {problem}. {remedy}")

    # A list of lists and a weighted value declare their type under another name than their key.
    names = {re.sub(r"/(ragged_flat_values|key)$", "", key) for key in keys or ()} | {*(keys or ())}
    seen: dict[str, tuple[Folder, Field]] = {}
    declared: dict[str, tuple[Folder, str]] = {}
    for folder in chain(*groups):
        for field in (field for field in folder.fields if keys is None or field.key in keys):
            other, known = seen.setdefault(field.key, (folder, field))
            if field.names != known.names and field.names and known.names:
                refuse(field.key, other, "a label with some classes", folder, "one with others")
            if field != known:
                refuse(field.key, other, describe_field(known), folder, describe_field(field))
        for name, kind in folder.declared_types().items():
            other, known_kind = declared.setdefault(name, (folder, kind))
            if kind != known_kind and (keys is None or name in names):
                refuse(name, other, known_kind, folder, kind)
    described = (group for group in groups if not group[0].why_untyped)
    keys_of = [(group[0], {f.key for folder in group for f in folder.fields}) for group in described]
    for key, (other, field) in seen.items():
        if lacking := next((folder for folder, its_keys in keys_of if key not in its_keys), None):
            refuse(key, other, describe_field(field), lacking, "absent")
    return [field for _, field in seen.values()]


def common_missing(folders: Sequence[Folder], fields: Sequence[Field]) -> dict[str, int | None]:
    missing: dict[str, int | None] = {}
    for folder in (folder for folder in folders if not folder.why_untyped):
        absent = {field.key for field in fields} - {field.key for field in folder.fields}
        for key, count in (dict.fromkeys(absent, folder.records) | folder.missing).items():
            before = missing.get(key, 0)
            missing[key] = None if count is None or before is None else before + count
    return {field.key: missing[field.key] for field in fields if missing.get(field.key, 0) != 0}


def lineage_of(folders: Sequence[Folder], keys: Collection[str] | None = None) -> Lineage:
    """Raises where they disagree. With `keys`, only the columns that those are stored from must agree."""
    lineages = [Lineage.of(each.url, each.manifest) for each in folders if each.manifest] or [Lineage()]
    if keys is not None:
        return joined(lineages, _APART, {*keys, *(key.rpartition("/")[0] for key in keys)})
    check_split_rules(lineages, _APART)
    return joined(lineages, _APART)


def tokens_of(lineage: Lineage, name: str) -> list[Any]:
    found = {
        column: (each, [later.step for later in steps[at:] if later.step in ("derive", "map")])
        for column, steps in lineage.columns.items()
        for at, each in enumerate(steps)
        if each.step == VOCABULARY and each.content
        if each.column == column or all(later.digest for later in steps[at:])
    }
    if name not in found:
        advice = suggest(name, found, "columns with one") if found else "No step made one."
        raise UsageError(f"The column {name!r} has no vocabulary. {advice}")
    vocabulary, computing = found[name]
    if computing:
        raise UsageError(
            f"The column {name!r} has no vocabulary, since {computing[0]} has changed its ids. "
            "Give what is computed from them another name."
        )
    from shardwright.steps.fitted.tokens import tokens_in  # Loading a dataset does without Arrow.

    return list(tokens_in(vocabulary).to_pylist())
