"""What the first day of a dated job decides besides its schema and fits, such as its split rule."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import msgspec

from shardwright import storage
from shardwright.dataset.manifest import parse_stored
from shardwright.errors import InputNotReadyError, RacedError, UsageError
from shardwright.schema.infer.pinned import PinnedSchema, is_empty
from shardwright.schema.infer.profile import Profile
from shardwright.schema.model import Feature, Schema
from shardwright.splits.options import SplitRule
from shardwright.storage.lock import lock_beside
from shardwright.table.files import InputFile


class _Rules(msgspec.Struct, frozen=True):
    split_rule: SplitRule | None = None  # None where no key decides the splits.
    decimal_mark: str | None = None  # None until a day's numbers have shown one.
    map_text: tuple[str, ...] = ()  # The columns that a map gets as text, even on a day when all are digits.
    folder_splits: tuple[str, ...] = ()  # Those that the names in the input's folders showed.


@dataclass(frozen=True)
class PinnedRules:
    url: str
    found: _Rules | None = None
    map_text: tuple[str, ...] = ()  # Today's.
    folder_splits: tuple[str, ...] = ()  # Today's.

    @classmethod
    def beside(cls, pin: PinnedSchema) -> "PinnedRules":
        """They have a file of their own, since they hold also where a declared schema needs no pin."""
        return cls(pin.url.removesuffix("schema.json") + "rules.json")._again()

    @property
    def decimal_mark(self) -> str | None:
        return self.found.decimal_mark if self.found else None

    @property
    def map_input(self) -> Schema:
        return Schema(tuple(Feature(name, "string") for name in (self.found.map_text if self.found else ())))

    def seeing(self, map_input: Schema | None, profile: Profile) -> "PinnedRules":
        features = map_input.features if map_input else ()
        text = (f.name for f in features if (f.type, f.shape) == ("string", ()) and not is_empty(f, profile))
        return replace(self, map_text=tuple(text))

    def with_splits_of(self, files: Iterable[InputFile]) -> "PinnedRules":
        """A day that lacks a split has a late file, or holds that split's rows among those of another."""
        splits = {file.split for file in files if file.split and not file.is_shard}
        pinned = self.found.folder_splits if self.found else ()
        if not splits.issuperset(pinned):
            raise InputNotReadyError(
                f"This day's input does not show all the splits that are pinned in {self.url}: "
                f"{', '.join(pinned)}. Wait for its other files, or give each split as SPLIT=INPUT."
            )
        return replace(self, folder_splits=tuple(sorted(splits)))

    def check(self, rule: SplitRule | None) -> None:
        rule = _if_keyed(rule)
        if rule and rule.stratify:
            raise UsageError(
                f"--stratify splits a key by the other rows of its day, so one {', '.join(rule.key)} could "
                "lie in two splits of a window. Leave it out of a dated job that has a split key."
            )
        if self.found and (pinned := self.found.split_rule) != rule:
            raise UsageError(
                f"This day's split rule would move keys: it is {rule or 'by no key'}, and the one pinned in "
                f"{self.url} is {pinned or 'by no key'}. Go back to that, or delete the file and run every "
                "day again with --overwrite."
            )

    def save(self, rule: SplitRule | None, decimal_mark: str | None) -> None:
        if self.found and (self.decimal_mark or not decimal_mark):
            return
        with lock_beside(self.url):
            now = self._again()
            now.check(rule)
            if len({now.decimal_mark, decimal_mark} - {None}) > 1:
                raise RacedError(f"Another run has just pinned {self.url} differently. Run this one again.")
            first, mark = now.found or self, now.decimal_mark or decimal_mark
            rules = msgspec.json.encode(_Rules(_if_keyed(rule), mark, first.map_text, first.folder_splits))
            storage.store_for(self.url).write_bytes(self.url, msgspec.json.format(rules))

    def _again(self) -> "PinnedRules":
        data = storage.read_or_none(self.url)
        return self if data is None else replace(self, found=parse_stored(data, self.url, _Rules))


def _if_keyed(rule: SplitRule | None) -> SplitRule | None:
    return rule if rule and rule.key else None
