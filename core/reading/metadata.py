"""What `load` learns without opening a shard: which folders are meant, whether they agree, and a summary."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from html import escape
from itertools import chain
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec

from shardwright import storage
from shardwright.dataset.folder import Folder, find_folder, load_folder
from shardwright.errors import DatasetError, UsageError, counted, excerpt, first_few, format_bytes, suggest
from shardwright.schema.model import Field
from shardwright.steps.fitted.lineage import VOCABULARY, Lineage, check_split_rules, joined
from shardwright.storage.dated import LATEST, Pattern, is_dated, parse_spans, span_label
from shardwright.table import VARIABLE

if TYPE_CHECKING:
    from shardwright.reading.dataset import Dataset

_FIRST_DAY = -719162  # 0001-01-01
_LONGEST_WINDOW = 100_000
_MOST_ROWS = 20  # Of a table in a notebook.
_APART = "load them apart"
_ONE_SCHEMA = "Convert both with one --schema (and --force, if one is up to date), or load them apart."
_FEWER_COLUMNS = "Convert both with the same names and types, or leave it out with columns=."


@dataclass(frozen=True)
class Window:
    """What a pattern resolved to. Days are written YYYY-MM-DD, and spans as numbers."""

    pattern: str
    folders: dict[str, str]  # By day, oldest first.
    missing: list[str]

    def __str__(self) -> str:
        days = list(self.folders)
        return f"{days[0]}..{days[-1]}" + f", without {first_few(self.missing, 10)}" * bool(self.missing)


def load_folders(
    locations: Sequence[Any], date: Any, span: Any, last: int | None, allow_missing: bool
) -> tuple[list[Folder], Window | None]:
    if not locations or not all(isinstance(location, str | os.PathLike) for location in locations):
        given = excerpt(locations)
        raise UsageError(f"Give one or more folders, each as an argument of its own, not {given}.")
    urls = [storage.normalize(location) for location in locations]
    if any(map(is_dated, urls)):
        if len(urls) > 1:
            raise UsageError("A dated pattern is loaded alone, without other folders or patterns.")
        date, span = (None if choice is None else str(choice) for choice in (date, span))
        return _load_window(urls[0], date, span, last, allow_missing)
    if (date, span, last) != (None, None, None) or allow_missing:
        example = "out/{YYYY}-{MM}-{DD}"
        raise UsageError(f"A window needs a dated pattern such as {example!r}, not {urls[0]}.")
    if len(set(urls)) < len(urls):
        twice = max(urls, key=urls.count)
        raise UsageError(f"{twice} is given twice. To read records twice, use a split like train+train.")
    return [load_folder(url) for url in urls], None


def _load_window(
    location: str, date: str | None, span: str | None, last: int | None, allow_missing: bool
) -> tuple[list[Folder], Window]:
    pattern = Pattern(location)
    flag, chosen, other = ("--date", date, span) if pattern.by_date else ("--span", span, date)
    if other is not None:
        raise UsageError(f"{location} is chosen from with {flag}.")
    if chosen is None and last is None:
        raise UsageError(
            f"{location} is a pattern, so say what to read: {flag} FIRST..LAST, {flag} latest or "
            f"--last N ({flag[2:]}= or last= in Python)."
        )
    if last is not None and last not in range(1, _LONGEST_WINDOW + 1):
        raise UsageError(f"--last must lie between 1 and {_LONGEST_WINDOW:,}, and is {last!r}.")
    if last is not None and ".." in (chosen or ""):
        raise UsageError(f"With --last (last=), {flag} names only the end of the window, not a range.")

    folder_at = cache(find_folder)  # A version that is still being staged is not there yet.
    if chosen is None or chosen == LATEST:
        newest = next((found.span for found in pattern.newest_first() if folder_at(found.location)), None)
        if newest is None:
            raise DatasetError(f"No dataset fits {location}.")
        spans = range(newest, newest + 1)
    else:
        spans = parse_spans(chosen, pattern.by_date)
    if last is not None:
        spans = range(spans.stop - int(last), spans.stop)
        if spans.start < (_FIRST_DAY if pattern.by_date else 0):
            start = "the year 1" if pattern.by_date else "span 0"
            raise UsageError(f"--last {last} reaches back before {start}.")

    latest: dict[int, Folder] = {}
    for found in reversed(pattern.find(spans)):  # Each span's greatest version comes first.
        if found.span not in latest and (folder := folder_at(found.location)):
            latest[found.span] = folder
    present = {span_label(span, pattern.by_date): latest[span] for span in spans if span in latest}
    missing = [span_label(span, pattern.by_date) for span in spans if span not in latest]
    if missing and not (present and allow_missing):
        advice = " To read the rest, pass --allow-missing (allow_missing=True)." if present else ""
        raise DatasetError(f"{location} has no dataset for {first_few(missing, 10)}.{advice}")
    urls = {day: folder.url for day, folder in present.items()}
    return list(present.values()), Window(location, urls, missing)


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


def summarize(dataset: "Dataset") -> dict[str, Any]:
    folders, declared = dataset._folders, declared_types(dataset)
    fields = [] if any(folder.why_untyped for folder in folders) else dataset.fields
    return {
        "name": ", ".join(dict.fromkeys(folder.name for folder in folders)),
        "records": dataset.splits.total_num_examples,
        "bytes": sum(split.num_bytes for split in dataset.splits.values()),
        "splits": {
            name: {"records": info.num_examples, "bytes": info.num_bytes, "shard_lengths": info.shard_lengths}
            for name, info in dataset.splits.items()
        },
        "features": {
            field.key: {
                "type": describe_field(field, declared.get(field.key)),
                "dtype": field.dtype,
                "shape": list(field.shape),
                "missing": dataset.missing.get(field.key, 0),
            }
            for field in fields
        },
        "window": dataset.window and asdict(dataset.window),
        "folders": [_origin(folder) for folder in folders],
    }


def declared_types(dataset: "Dataset") -> dict[str, str]:
    return {name: kind for folder in dataset._folders for name, kind in folder.declared_types().items()}


def _origin(folder: Folder) -> dict[str, Any]:
    if folder.manifest is None:
        return {"folder": folder.url, "written_by": "TFDS"}
    told = ["written_by", "format_version", "compression", "rows", "rejects_by_reason"]
    told += ["options", "notices", "steps"]
    return {"folder": folder.url} | {key: msgspec.to_builtins(getattr(folder.manifest, key)) for key in told}


def as_html(summary: Mapping[str, Any]) -> str:
    splits = [
        (name, f"{split['records']:,}", f"{len(split['shard_lengths']):,}", format_bytes(split["bytes"]))
        for name, split in summary["splits"].items()
    ]
    features = [
        (key, feature["type"], "?" if feature["missing"] is None else f"{feature['missing']:,}")
        for key, feature in summary["features"].items()
    ]
    title = f"<p><b>{escape(summary['name'])}</b>: {counted(summary['records'], 'record')}</p>"
    of_splits = _table(("split", "records", "shards", "size"), splits)
    return title + of_splits + _table(("feature", "type", "missing"), features)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    more = [[f"and {len(rows) - _MOST_ROWS:,} more"]] if len(rows) > _MOST_ROWS else []
    lines = ["".join(f"<th>{name}</th>" for name in header)]
    lines += ["".join(f"<td>{escape(cell)}</td>" for cell in row) for row in [*rows[:_MOST_ROWS], *more]]
    # The classes keep Jupyter from taking dollar signs for mathematics.
    return f'<table class="tex2jax_ignore mathjax_ignore"><tr>{"</tr><tr>".join(lines)}</tr></table>'
