"""Holding a run to earlier ones: to what a dated job has pinned, or to the schema of an earlier fit."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import msgspec

from shardwright import storage
from shardwright.dataset.manifest import parse_stored
from shardwright.errors import DataError, DatasetError, InputNotReadyError, Notices, RacedError, UsageError
from shardwright.schema.files import load_schema, schema_to_dict
from shardwright.schema.infer.profile import Contents, Profile, Sign
from shardwright.schema.infer.resolve import UNNAMED_INDEX_NOTICE
from shardwright.schema.model import AUTO, Feature, Meaning, Schema
from shardwright.splits.options import SplitRule
from shardwright.storage.dated import Pattern
from shardwright.storage.lock import lock_beside
from shardwright.table import VARIABLE, name_key, paths_to
from shardwright.table.files import InputFile

_FORMAT_VERSION = 1
_RACED = "Another run has just pinned {} differently. Run this one again."
# A day's type, and the pinned types that hold its values all the same.
_FITS_IN = {"int64": ("float32", "float64"), "float32": ("float64",), "string": ("bytes",)}


class _PinFile(msgspec.Struct):
    format_version: int
    schema: dict[str, Any]
    since: dict[str, int]  # For each feature that came later, the span from which it is required.
    awaited: list[str]  # Columns with no value yet. They may appear without --allow-new-columns.
    day_first: dict[str, bool] = {}  # For the text whose dates have shown which of day and month is first.


class _RulesFile(msgspec.Struct, frozen=True):
    """What the first day decides besides its schema and fits. It holds also where the schema is declared."""

    split_rule: SplitRule | None = None  # None where no key decides the splits.
    decimal_mark: str | None = None  # None until a day's numbers have shown one.
    map_text: tuple[str, ...] = ()  # The columns that a map gets as text, even on a day when all are digits.
    folder_splits: tuple[str, ...] = ()  # Those that the names in the input's folders showed.


@dataclass(frozen=True)
class PinnedSchema:
    """The pinned schema as one run found it. `features` is empty before the first run."""

    url: str
    span: int
    allow_new: bool
    is_left_out: Callable[[str], bool]  # Such keys of objects may be data, so no pin has them.
    features: dict[str, Feature] = field(default_factory=dict)  # By name.
    since: dict[str, int] = field(default_factory=dict)
    awaited: frozenset[str] = frozenset()
    day_first: Mapping[str, bool] = field(default_factory=dict)

    def hold(self, today: Schema, profile: Profile, declared: Schema | None, notices: Notices) -> Schema:
        """The schema to write today with, or an error that lists each difference."""
        chosen = {feature.name for feature in declared.features} if declared else set()
        seen = self._pinnable(today)
        unpinned = [feature for feature in today.features if feature.name not in seen]
        pairs = _paired(self.features, seen, profile)
        held, differences = [], []
        for name, pinned in self.features.items():
            if name not in pairs:
                if _has_sign(pinned, profile, Sign.UNNAMED_INDEX) and pinned.source not in today.drop:
                    notices.withdraw(UNNAMED_INDEX_NOTICE)
                    held.append(pinned)
                elif self._requires(name):
                    differences.append(f"- {pinned.name}: {_spelled(pinned)}, is gone")
                continue
            feature = seen.pop(pairs[name])
            if feature.name in chosen and _spelled(feature) == _spelled(pinned):
                held.append(feature)
            elif feature.name not in chosen and _fits_in(feature, pinned, profile):
                if pinned.type != feature.type:
                    notices.withdraw(f"Column {feature.name!r} stays text")
                    notices.withdraw(f"Column {feature.name!r} has no values")
                held.append(pinned)
            else:
                is_harmed = pinned.type == "float32" and feature.type in ("int64", "float64")
                why = " (float32 would change its values, which float64 holds)" * is_harmed
                differences.append(f"~ {name}: was {_spelled(pinned)}, is now {_spelled(feature)}{why}")
        for name, feature in seen.items():
            if feature.name not in chosen and _is_empty(feature, profile):
                notices.withdraw(f"Column {feature.name!r} has no values")
                notices.add(f"Column {feature.name!r} is left out, and not pinned, until it has a value.")
            elif self._admits(name):
                held.append(feature)
            elif feature.name not in chosen and _has_sign(feature, profile, Sign.INDEX_IN_METADATA):
                notices.add(
                    f"The pandas index {name!r} is not pinned, so it is left out. See --allow-new-columns."
                )
            else:
                differences.append(f"+ {feature.name}: {_spelled(feature)}, is new (see --allow-new-columns)")
        if differences:
            raise DataError(
                f"The input differs from the schema pinned in {self.url}:\n  "
                + "\n  ".join(differences)
                + "\nMend the input, or edit that file if the change is meant. To read the days that are "
                "done together with the new ones, then run them again with --force."
            )
        if not held:
            raise DataError("No column has a value, so there is no schema to pin. Declare one with --schema.")
        # Dropped, or an unpinned column could be read as a pinned one that differs only in letter case.
        folded, kept = {feature.source.casefold() for feature in held}, {feature.source for feature in held}
        alike = [f.source for f in seen.values() if f.source.casefold() in folded and f.source not in kept]
        return replace(today, features=(*held, *unpinned), drop=(*today.drop, *alike))

    def save(self, held: Schema, today: Schema, meanings: Mapping[str, Meaning]) -> None:
        """Pin what is new in `held`. Other days may be doing the same at this moment."""
        ours = self._pinnable(held)
        day_first = {name: each.day_first for name, each in meanings.items() if each.day_first is not None}
        if len(_paired(self.features, ours)) == len(ours) and day_first.keys() <= self.day_first.keys():
            return
        with lock_beside(self.url):
            now = self.read()
            pairs = _paired(now.features, ours)
            known = set(pairs.values())
            new = {name: feature for name, feature in ours.items() if name not in known}
            if not now._agrees_with({name: ours[own] for name, own in pairs.items()}, new):
                raise RacedError(_RACED.format(self.url))
            schema = schema_to_dict(Schema(tuple((now.features | new).values())))
            since = now.since | dict.fromkeys(map(str.casefold, new if now.features else ()), self.span)
            waiting = {name.casefold() for name in self._pinnable(today) if name not in ours}
            awaited = sorted((now.awaited - {*map(str.casefold, new)}) | waiting)
            day_first |= {**self.day_first, **now.day_first}
            _write(self.url, _PinFile(_FORMAT_VERSION, schema, since, awaited, day_first))

    def _pinnable(self, schema: Schema) -> dict[str, Feature]:
        return {f.name: f for f in schema.features if not self.is_left_out(f.name)}

    def _requires(self, name: str) -> bool:
        return self.span >= self.since.get(name.casefold(), self.span)

    def _admits(self, name: str) -> bool:
        return not self.features or self.allow_new or name.casefold() in self.awaited

    def _agrees_with(self, known: dict[str, Feature], new: dict[str, Feature]) -> bool:
        return all(map(self._admits, new)) and all(
            _spelled(known[name]) == _spelled(pinned) if name in known else not self._requires(name)
            for name, pinned in self.features.items()
        )

    def read(self) -> Self:
        if (data := storage.read_or_none(self.url)) is None:
            return self
        pinned = parse_stored(data, self.url, _PinFile)
        if pinned.format_version > _FORMAT_VERSION:
            raise DatasetError(f"{self.url} has format version {pinned.format_version}. Upgrade shardwright.")
        stored = self._pinnable(load_schema(pinned.schema)), pinned.since, frozenset(pinned.awaited)
        return type(self)(self.url, self.span, self.allow_new, self.is_left_out, *stored, pinned.day_first)


@dataclass(frozen=True)
class Pins:
    """The two files that hold a table of a dated job, as one run found them."""

    url: str  # That of the rules.
    schema: PinnedSchema | None  # None where the job declares all of it.
    rules: _RulesFile = field(default_factory=_RulesFile)
    has_rules: bool = False  # Whether their file is there.
    # The rest is what this run has seen, and would pin.
    folder_splits: tuple[str, ...] = ()
    map_text: tuple[str, ...] = ()
    held: Schema = field(default_factory=lambda: Schema(()))  # With the types that the pin gives it.
    unpinned: Schema = field(default_factory=lambda: Schema(()))  # What that would be without the pin.
    meanings: Mapping[str, Meaning] = field(default_factory=dict)

    @classmethod
    def read(cls, output: Pattern, span: int, allow_new: bool, is_left_out: Callable[[str], bool]) -> Self:
        stem = storage.join(output.root, output.slug)
        schema = PinnedSchema(f"{stem}.schema.json", span, allow_new, is_left_out).read()
        return cls(f"{stem}.rules.json", schema)._with_stored_rules()

    def seeing(self, held: Schema, unpinned: Schema, map_input: Schema | None, profile: Profile) -> Self:
        features = map_input.features if map_input else ()
        text = (f.name for f in features if (f.type, f.shape) == ("string", ()) and not _is_empty(f, profile))
        return replace(self, held=held, unpinned=unpinned, map_text=tuple(text))

    def with_splits_of(self, files: Iterable[InputFile]) -> Self:
        """A day that lacks a split has a late file, or holds that split's rows among those of another."""
        splits = {file.split for file in files if file.split and not file.is_shard}
        if not splits.issuperset(pinned := self.rules.folder_splits):
            raise InputNotReadyError(
                f"This day's input does not show all the splits that are pinned in {self.url}: "
                f"{', '.join(pinned)}. Wait for its other files, or give each split as SPLIT=INPUT."
            )
        return replace(self, folder_splits=tuple(sorted(splits)))

    def checked(self, rule: SplitRule | None) -> SplitRule | None:
        """The rule as it is pinned, which is only where it has a key. Refuses one that would move keys."""
        rule = rule if rule and rule.key else None
        if rule and rule.stratify:
            raise UsageError(
                f"--stratify splits a key by the other rows of its day, so one {', '.join(rule.key)} could "
                "lie in two splits of a window. Leave it out of a dated job that has a split key."
            )
        if self.has_rules and (pinned := self.rules.split_rule) != rule:
            raise UsageError(
                f"This day's split rule would move keys: it is {rule or 'by no key'}, and the one pinned in "
                f"{self.url} is {pinned or 'by no key'}. Go back to that, or delete the file and run every "
                "day again with --overwrite."
            )
        return rule

    def save(self, rule: SplitRule | None, decimal_mark: str | None) -> None:
        if not self.has_rules or (decimal_mark and not self.rules.decimal_mark):
            with lock_beside(self.url):
                now = self._with_stored_rules()
                rule, mark = now.checked(rule), now.rules.decimal_mark or decimal_mark
                if decimal_mark not in (None, mark):
                    raise RacedError(_RACED.format(self.url))
                first = now.rules if now.has_rules else self
                _write(self.url, _RulesFile(rule, mark, first.map_text, first.folder_splits))
        if self.schema:
            self.schema.save(self.held, self.unpinned, self.meanings)

    def _with_stored_rules(self) -> Self:
        if (data := storage.read_or_none(self.url)) is None:
            return self
        return replace(self, rules=parse_stored(data, self.url, _RulesFile), has_rules=True)


def _write(url: str, pinned: _PinFile | _RulesFile) -> None:
    storage.store_for(url).write_bytes(url, msgspec.json.format(msgspec.json.encode(pinned)))


def _paired(
    pinned: Iterable[str], today: Mapping[str, Feature], profile: Profile | None = None
) -> dict[str, str]:
    """Today's name for each pinned one that it has. The closest spellings are paired first."""
    pairs: dict[str, str] = {}
    free = set(today)
    for fold in (str, name_key, str.casefold):
        if fold is str.casefold and profile is not None:
            free = {name for name in free if not _has_sign(today[name], profile, Sign.EXACT_KEYS)}
        by_key = {fold(name): name for name in sorted(free, reverse=True)}
        for name in pinned:
            if name not in pairs and fold(name) in by_key:
                pairs[name] = by_key.pop(fold(name))
        free -= {*pairs.values()}
    return pairs


def _has_sign(feature: Feature, profile: Profile, sign: Sign) -> bool:
    return sign in profile.contents.get(feature.source, Contents()).signs


def _spelled(feature: Feature) -> str:
    return feature.type + "".join("[]" if length == VARIABLE else f"[{length}]" for length in feature.shape)


def _is_empty(feature: Feature, profile: Profile) -> bool:
    contents = profile.contents.get(feature.source)
    if contents is None or contents.kinds:
        return False
    return contents.cells is None or contents.cells.infer(feature.name, Notices()) is None


def _fits_in(feature: Feature, pinned: Feature, profile: Profile) -> bool:
    if _is_empty(feature, profile):
        return True
    contents = profile.contents.get(feature.source, Contents())
    fitting = {feature.type, *_FITS_IN.get(feature.type, ())}
    if feature.source in profile.contents and not contents.types:
        # Cells of text have no type of their own: codes that are all digits today are still codes.
        fitting |= {"string", "bytes"}
        # Numbers whose marks are in doubt are inferred as text, but fit a pinned type of number.
        if contents.cells and (as_numbers := contents.cells.number_type):
            fitting |= {as_numbers, *(["float64"] if as_numbers == "float32" else [])}
    elif contents.kinds == {"int64"} and contents.cells is None:  # Even decimals that are beyond int64.
        fitting |= {*_FITS_IN["int64"]}
    elif feature.type == "float32" and contents.types and contents.is_whole:
        fitting.add("int64")  # As pandas saves integers on a day with a gap.
    elif Sign.INTERVAL in contents.signs:
        fitting.add("bytes")
    if contents.is_inexact:
        fitting -= {"float32"}
    return len(feature.shape) == len(pinned.shape) and pinned.type in fitting


def with_declarations_of(theirs: Schema | None, declared: Schema | None, profile: Profile) -> Schema | None:
    """What this job declares, and where that leaves a column to be inferred, what the fit's job declared."""
    if theirs is None or (declared and declared.is_complete):
        return declared
    columns = {path for name in profile.contents for path in paths_to(name.casefold())}

    def is_there(names: Iterable[str]) -> bool:
        return any(name.casefold() in columns for name in names)

    ours = declared or Schema((), theirs.infer_others, tuple(n for n in theirs.drop if is_there([n])))
    features = {feature.name: feature for feature in ours.features}
    taken = {*ours.sources, *ours.drop}
    for feature in (each for each in theirs.features if is_there(each.sources)):
        if (own := features.get(feature.name)) is None:
            if declared is None or (ours.infer_others and taken.isdisjoint(feature.sources)):
                features[feature.name] = feature
        elif own.type == AUTO and own.is_plain:
            features[feature.name] = replace(feature, column=own.column)
    infer_others = ours.infer_others or not features
    return replace(ours, features=tuple(features.values()), infer_others=infer_others)


def with_types_of(
    theirs: Schema, today: Schema, declared: Schema | None, profile: Profile, notices: Notices
) -> Schema:
    """An inferred column takes the type that it had, where that holds its values."""
    chosen = {feature.name for feature in declared.features if feature.type != AUTO} if declared else set()
    had, features = {feature.name: feature for feature in theirs.features if feature.name not in chosen}, []
    for feature in today.features:
        if (old := had.get(feature.name)) and old.type != feature.type and _fits_in(feature, old, profile):
            notices.withdraw(f"Column {feature.name!r} stays text")
            notices.withdraw(f"Column {feature.name!r} has no values")
            feature = replace(feature, type=old.type, shape=old.shape, names=old.names)
        features.append(feature)
    return replace(today, features=tuple(features))
