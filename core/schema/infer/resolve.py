"""From what the user declared and what the input holds to a complete schema, and its columns' meanings."""

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import pyarrow as pa

from shardwright.base import MAX_COLUMNS
from shardwright.errors import DataError, Notices, UsageError, counted, first_few, suggest
from shardwright.schema.checks import check_schema
from shardwright.schema.infer.profile import Contents, Profile, Sign
from shardwright.schema.model import AUTO, FETCHED, TEMPORAL, UUID, Feature, Meaning, Schema
from shardwright.table import VARIABLE, name_key
from shardwright.table.arrays import ARROW_TYPES, ValueType
from shardwright.table.nested.nesting import map_advice

# In each, a type holds the values of those before it.
_WIDENINGS = (("bool", "int64", "float32"), ("date", "timestamp"), ("string", "bytes"))
UNNAMED_INDEX_NOTICE = "An unnamed pandas index is left out:"
_MANY_KEYS = 1000  # Of one object. With more, they are likely to be data.


@dataclass(eq=False)
class _Column:
    """A column under all its spellings, of which the first is its name."""

    name: str
    spellings: list[str]
    contents: Contents
    files: int

    def may_be(self, name: str, contents: Contents, files: int) -> bool:
        """Whether a name that differs from its own in letter case alone is another spelling of it."""
        if self.files & files:  # Spellings that meet in one file are different columns.
            return False
        is_exact = Sign.EXACT_KEYS in self.contents.signs | contents.signs
        return not is_exact or name_key(name) == name_key(self.name)


class _Columns:
    def __init__(self, profile: Profile) -> None:
        self._alike: dict[str, list[_Column]] = {}
        files, found = profile.files_by_name(), []
        for name in profile.names():
            alike, contents = self._alike.setdefault(name.casefold(), []), profile.contents[name]
            if same := next((column for column in alike if column.may_be(name, contents, files[name])), None):
                same.spellings.append(name)
                same.contents, same.files = same.contents.merge(contents), same.files | files[name]
            else:
                alike.append(_Column(name, [name], contents, files[name]))
                found.append(alike[-1])
        # Where all objects or lists of them in a batch were empty, the source could only name their parent.
        parents = {name[:end] for name in files for end, letter in enumerate(name) if letter == "/"}
        outlines = {c for c in found if c.name in parents and c.contents.types and not c.contents.kinds}
        self.all = [column for column in found if column not in outlines or column.contents.cells]
        self.places = {column: place for place, column in enumerate(self.all)}

    def find(self, *names: str) -> list[_Column]:
        """For each name, the column that spells it most closely, if there is one."""
        found = []
        for name in names:
            alike = self._alike.get(name.casefold(), [])
            ranks = [(name not in c.spellings, name_key(c.name) != name_key(name)) for c in alike]
            found += [alike[ranks.index(min(ranks))]] if alike else []
        return [column for column in found if column in self.places]

    def parts_of(self, name: str) -> list[_Column]:
        parts = [column for column in self.all if column.name.casefold().startswith(f"{name.casefold()}/")]
        return [column for column in parts if name_key(column.name).startswith(f"{name_key(name)}/")] or parts

    def lacking(self, name: str, wanted_by: str) -> UsageError:
        if parts := self.parts_of(name):
            hint = f"It is made of the columns {_listed(parts)}: name each of those, or declare it as json."
        elif name.endswith(("/key", "/value")) and self.parts_of(parent := name.rpartition("/")[0]):
            hint = map_advice(parent)
        else:
            hint = suggest(name, [column.name for column in self.all], "columns")
        return UsageError(f"{wanted_by} the column {name!r}, which the input does not have. {hint}")


def resolve_schema(declared: Schema | None, profile: Profile, notices: Notices) -> Schema:
    """A schema with nothing left to infer."""
    declared = declared or Schema((), infer_others=True)
    if not profile.contents and declared.is_complete:
        return declared  # An input with no rows may have no columns either.
    if not profile.contents and profile.first_bad is not None:
        raise DataError(f"{profile.first_bad} No row is good, so there are no columns to infer.")
    columns, used, placed, dropped = _Columns(profile), list[_Column](), [], []
    for feature in declared.features:
        used += (sources := _sources_of(feature, columns))
        typed = _inferred(feature, sources[0], notices) if feature.type == AUTO else feature
        placed.append((sources[0], typed))
    drop = []  # The manifest stores these, so they name no key of an object: keys may be data.
    for name in declared.drop:
        whole, parts = columns.find(name), columns.parts_of(name)
        if not (whole or parts):
            raise columns.lacking(name, "The schema drops")
        if whole:  # JSON may hold text in some rows and objects in others, but `km/h` is no part of `km`.
            parts = [part for part in parts if Sign.EXACT_KEYS in part.contents.signs and part not in used]
        dropped += whole + parts
        drop.append(whole[0].name if whole else parts[0].name[: len(name)])
    others = sorted(columns.places.keys() - {*used, *dropped}, key=columns.places.__getitem__)
    if declared.infer_others:
        inferred, others = _without_unnamed_indexes(others, notices), []
        _note_keys_as_data(inferred, notices)
        placed += [(column, _inferred(Feature(column.name, AUTO), column, notices)) for column in inferred]
        placed.sort(key=lambda pair: columns.places[pair[0]])
        used += inferred
    elif others:
        tops = ((*column.name.partition("/"), column) for column in others)
        names = dict.fromkeys(
            f"keys of {top!r}" if slash and Sign.EXACT_KEYS in column.contents.signs else repr(column.name)
            for top, slash, _, column in tops
        )
        notices.add(
            f"The schema leaves out {counted(len(others), 'column')}: {first_few(names, 8)}. To keep them, "
            "add `infer_others: true` to it; to leave them out without this notice, list them under `drop`."
        )
    _note_differences(list(dict.fromkeys(used)), profile, notices)
    # Dropped, so that a batch that lacks a feature's column does not use one that differs in letter case.
    in_use = {column.name.casefold() for column in used}
    drop += [column.name for column in (*dropped, *others) if column.name.casefold() in in_use]
    chosen = {feature.name for feature in declared.features if feature.type != AUTO}
    cells = {feature.name: column.contents.cells for column, feature in placed if feature.name not in chosen}
    flags = {name: each.flags for name, each in cells.items() if each and each.is_numeric}
    schema = Schema(tuple(f for _, f in placed), drop=tuple(dict.fromkeys(drop)), inferred_numbers=flags)
    if not schema.features:
        raise DataError("There are no columns to convert: the input is empty, or all of it was dropped.")
    if len(schema.features) > MAX_COLUMNS:
        raise DataError(f"The input has more than {MAX_COLUMNS:,} columns. Select some with --schema.")
    check_schema(schema)
    return schema


def _sources_of(feature: Feature, columns: _Columns) -> list[_Column]:
    parts, needed = [], list(feature.columns or [feature.source])
    if feature.type in FETCHED or feature.weight_separator is not None:
        parts = columns.find(*feature.sources[1:3])
        needed = [] if parts else needed
    elif feature.type == "json":
        parts = columns.parts_of(feature.source)
        needed = [] if parts and not columns.find(feature.source) else needed
    if feature.source_id is not None:
        needed.append(feature.source_id)
    for name in needed:
        if not columns.find(name):
            raise columns.lacking(name, f"Feature {feature.name!r} of the schema is read from")
    return parts + columns.find(*needed)


def _inferred(feature: Feature, column: _Column, notices: Notices) -> Feature:
    contents = column.contents
    found = set(contents.types)
    if contents.cells is not None:
        found.add(ValueType(contents.cells.infer(column.name, notices)))
    if not any(kind for kind, _ in found):  # With no values, it has the types that its files declare.
        found |= contents.idle_types
    elif contents.is_inexact and contents.is_whole:
        found = {ValueType("int64" if kind == "float32" else kind, shape) for kind, shape in found}
        found |= {ValueType("string")} if Sign.TOO_LARGE in contents.signs else set()
    kinds = frozenset(kind for kind, _ in found if kind is not None)
    if unknown := sorted(kinds - ARROW_TYPES.keys()):
        raise DataError(
            f"Column {column.name!r} has the type {unknown[0]}, which has no form in an Example. "
            "List it under `drop` in a schema."
        )
    if not kinds:
        kind = "string"
        notices.add(
            f"Column {column.name!r} has no values, so it is taken as string. A schema can say otherwise."
        )
    elif len(kinds) == 1:
        (kind,) = kinds
    elif widening := next(filter(kinds.issubset, _WIDENINGS), None):
        kind = max(kinds, key=widening.index)
    else:
        kind = "bytes" if "bytes" in kinds else "string"
        notices.add(
            f"Column {column.name!r} has values of the types {' and '.join(sorted(kinds))}, so all are "
            "written as text. If one type is right, declare it in a schema."
        )
    if kind == "float32" and contents.is_inexact:
        kind = "float64"
    shape = feature.shape or _common_shape([shape for _, shape in found])
    if any(kind and len(own) < len(shape) for kind, own in found) and not feature.shape:
        notices.add(
            f"Column {column.name!r} has both lists and single values, and is taken as lists. "
            "To keep each value as it is, declare the column as json in a schema."
        )
    return replace(feature, type=kind, shape=shape, is_exact=True)


def _common_shape(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    """The deepest shape, with only the fixed lengths that all agree on."""
    levels = ({*lengths} - {0} for lengths in itertools.zip_longest(*shapes, fillvalue=0))
    return tuple(min(seen) if len(seen) == 1 else VARIABLE for seen in levels)


def _without_unnamed_indexes(columns: list[_Column], notices: Notices) -> list[_Column]:
    """Only an index of whole numbers can be row numbers. Any other, such as one of dates, is data."""
    unnamed = (column for column in columns if Sign.UNNAMED_INDEX in column.contents.signs)
    numeric = (column for column in unnamed if column.contents.kinds <= {"int64", "float32"})
    if indexes := [column for column in numeric if column.contents.is_whole]:
        notices.add(
            f"{UNNAMED_INDEX_NOTICE} {_listed(indexes)}. To keep it, declare it in a schema; "
            "to leave it out without this notice, list it under `drop`."
        )
    return [column for column in columns if column not in indexes]


def _note_keys_as_data(columns: list[_Column], notices: Notices) -> None:
    paths = (column.name.split("/") for column in columns if Sign.EXACT_KEYS in column.contents.signs)
    keys = {("/".join(path[:end]), path[end]) for path in paths for end in range(1, len(path))}
    for name, count in Counter(name for name, _ in keys).items():
        if count > _MANY_KEYS:
            notices.add(f"The objects in {name!r} have {count:,} keys, each a feature. {map_advice(name)}")


def _note_differences(used: list[_Column], profile: Profile, notices: Notices) -> None:
    """Of the columns that the files spell differently, or that some of them lack."""
    if respelled := [column for column in used if len(column.spellings) > 1]:
        first, second = respelled[0].spellings[:2]
        notices.add(
            f"Names that differ between files in letter case alone, as {first!r} and {second!r} do, "
            f"are read as one column: {_listed(respelled)}."
        )
    every_file = functools.reduce(operator.or_, profile.files_by_name().values(), 0)
    by_gap: dict[int, list[_Column]] = {}
    for column in used:
        if lacking := every_file & ~column.files:
            by_gap.setdefault(lacking, []).append(column)
    urls = {sighting.first_file: sighting.url for sighting in profile.sightings.values()}
    for lacking, columns in by_gap.items():
        url = urls.get((lacking & -lacking).bit_length() - 1)
        notices.add(
            f"{lacking.bit_count():,} of {counted(every_file.bit_count(), 'file')}"
            f"{f', such as {url},' if url else ''} lack{'s' if lacking.bit_count() == 1 else ''} "
            f"{_listed(columns)}, so the values are missing there."
        )


def _listed(columns: list[_Column]) -> str:
    return first_few((repr(column.name) for column in columns), 8)


def with_meanings(schema: Schema, meanings: Mapping[str, Meaning | None]) -> Schema:
    features = (replace(f, meaning=meanings[f.name]) if meanings.get(f.name) else f for f in schema.features)
    return replace(schema, features=tuple(features))


def with_input_types(schema: Schema, profile: Profile) -> Schema:
    """With the meanings that the survey shows."""
    folded = {name.casefold(): contents for name, contents in profile.contents.items()}
    found = {f: profile.contents.get(f.source) or folded.get(f.source.casefold()) for f in schema.features}
    return with_meanings(schema, {f.name: _by_types(f, seen) for f, seen in found.items() if seen})


def with_exact_times(schema: Schema, declared: Schema | None, *, is_map_input: bool = False) -> Schema:
    """Only a declared type lets a time lose its nanoseconds.

    A map gets one rounded value for all the features of a column, so each must have a type that rounds too.
    """
    given = declared.features if declared else ()
    rounded = {f.name for f in given if f.type != AUTO}
    if is_map_input:
        sources = {f.source.casefold() for f in given}
        sources -= {f.source.casefold() for f in given if f.type not in ("timestamp", "time", "duration")}
        rounded = {f.name for f in schema.features if f.source.casefold() in sources}
    exact = (replace(f, is_exact=f.name not in rounded) if f.type in TEMPORAL else f for f in schema.features)
    return replace(schema, features=tuple(exact))


def _by_types(feature: Feature, contents: Contents) -> Meaning | None:
    types = contents.arrow_types
    if contents.cells or not types:
        return None
    if feature.type == "bytes" and types == {pa.binary(16)}:  # As Parquet, Arrow and Iceberg store them.
        return UUID
    if feature.type == "timestamp" and all(map(pa.types.is_temporal, types)):
        return Meaning("timestamp", is_zoned=any(getattr(type, "tz", None) for type in types))
    if feature.type in ("float32", "float64") and all(map(pa.types.is_decimal, types)):
        return Meaning("decimal", scale=max(0, *(type.scale for type in types)))
    return Meaning("float32") if feature.type in ("float32", "float64") and types == {pa.float32()} else None
