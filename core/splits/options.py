"""What splits may be called, the options that assign rows to them, and the rule that datasets store."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import msgspec

from shardwright.base.options import (
    NAMES,
    TEXT,
    TEXT_OR_MAPPING,
    Kind,
    Options,
    choice,
    number_or_nan,
    option,
    pairs_of,
)
from shardwright.errors import UsageError

DEFAULT_SPLIT = "train"
SPLIT_NAME_RULE = "a split's name holds only letters, digits, _ and -, and is not 'all'"


def is_split_name(name: str) -> bool:
    return re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}", name) is not None and name != "all"


def _weights(value: Any) -> dict[str, float]:
    pairs = pairs_of(value, "train=90,test=10")
    weights = {name: number_or_nan(weight.removesuffix("%")) for name, weight in pairs.items()}
    if not weights or not all(0 < weight < math.inf for weight in weights.values()):
        raise ValueError("each weight must be a number above 0")
    if not all(map(is_split_name, weights)):
        raise ValueError(SPLIT_NAME_RULE)
    return weights


def _rules(value: Any) -> tuple[tuple[str, str], ...]:
    if isinstance(value, str):
        name, colon, condition = value.partition(":")
        value = {name.strip(): condition} if colon else {"": ""}
    if isinstance(value, list | tuple):
        entries: Iterator[Any] = (dict([each]) if isinstance(each, tuple) else each for each in value)
        return tuple(rule for entry in entries for rule in _rules(entry))
    if not isinstance(value, Mapping) or not all(isinstance(s, str) and s.strip() for s in value.values()):
        raise ValueError("expected a split with its condition, as in \"test: day >= '2026-03-01'\"")
    if not all(is_split_name(str(name)) for name in value):
        raise ValueError(SPLIT_NAME_RULE)
    return tuple((str(name), condition.strip()) for name, condition in value.items())


@dataclass(frozen=True, kw_only=True)
class SplitOptions(Options):
    group = "Splits"

    split: Mapping[str, float] | None = option(
        Kind("str or dict", "NAME=WEIGHT,...", _weights, TEXT_OR_MAPPING),
        None,
        "Splits and their weights, as in train=90,test=10. By default every row goes to train.",
    )
    split_key: tuple[str, ...] = option(
        NAMES,
        (),
        "The columns that decide a row's split, so that equal keys stay together. By default, the whole row.",
        "COL[,COL]",
    )
    split_column: str | None = option(TEXT, None, "A column whose value is the row's split.", "COL")
    split_where: tuple[tuple[str, str], ...] = option(
        Kind("dict or list", "'NAME: SQL'", _rules, {"type": ["string", "array", "object"]}, repeats=True),
        (),
        "A split for the rows that meet a condition. The first that holds wins. --split assigns the rest.",
    )
    stratify: str | None = option(
        TEXT, None, "Give each value of this column its exact share in each split of --split.", "COL"
    )
    split_salt: str | None = option(
        Kind("str", "TEXT", lambda value: TEXT.parse(str(value)), {"type": ["string", "integer"]}),
        None,
        "Any text, to assign the rows of --split in another way.",
    )
    split_hash: str = option(
        choice("shardwright", "tfx"),
        "shardwright",
        "With tfx, the split key assigns rows exactly as TFX's partition_feature_name does.",
    )

    def __post_init__(self) -> None:
        if self.split_column and (self.split or self.split_where):
            raise UsageError(f"Give --split{'' if self.split else '-where'} or --split-column, not both.")
        flags = {"--split-key": self.split_key, "--stratify": self.stratify, "--split-salt": self.split_salt}
        for flag, value in flags.items():
            if value and not self.split:
                raise UsageError(f"{flag} needs weights too, as in --split train=90,test=10.")
        if self.split_hash == "tfx":
            if self.stratify or self.split_salt:
                raise UsageError(
                    "--split-hash tfx assigns rows as TFX does, so it takes no --stratify or --split-salt."
                )
            whole = self.split and all(float(weight).is_integer() for weight in self.split.values())
            if len(self.split_key) != 1 or not whole:
                raise UsageError(
                    "--split-hash tfx needs one column in --split-key, and TFX's hash_buckets "
                    "as whole numbers in --split, as in train=2,eval=1."
                )

    @property
    def split_inputs(self) -> tuple[str, ...]:
        """The columns that splitting reads, but for those of --split-where."""
        return (*self.split_key, *filter(None, (self.split_column, self.stratify)))

    @property
    def is_by_content(self) -> bool:
        """Whether weights assign rows that no key keeps together."""
        return bool(self.split) and not self.split_key

    @property
    def named_splits(self) -> list[str]:
        ruled = [name for name, _ in self.split_where]
        return list(dict.fromkeys([*(self.split or ([DEFAULT_SPLIT] if ruled else ())), *ruled]))


class SplitRule(msgspec.Struct, frozen=True, omit_defaults=True):
    """How weights give a key its split. Two rules are equal where they put each key in the same split."""

    key: tuple[str, ...]  # Empty where the whole row is the key.
    shares: tuple[tuple[str, str], ...]  # Each split with its fraction, in order.
    salt: str | None = None
    hash: str = "shardwright"
    stratify: str | None = None
    conditions: tuple[tuple[str, str], ...] = ()  # Those of --split-where that name the key.

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "SplitRule | None":
        """From the options as a manifest has them. None where no weights assign rows."""
        if not (weights := {name: Fraction(str(w)) for name, w in (options.get("split") or {}).items()}):
            return None
        key = tuple(map(str.casefold, options.get("split_key", ())))
        hash = options.get("split_hash") or "shardwright"
        total = 1 if hash == "tfx" else sum(weights.values())  # TFX's weights are counts of buckets.
        shares = tuple((name, str(weight / total)) for name, weight in weights.items())
        rules = options.get("split_where", ())
        on_key = tuple((name, sql) for name, sql in rules if {*key} & {*re.findall(r"\w+", sql.casefold())})
        return cls(key, shares, options.get("split_salt"), hash, options.get("stratify"), on_key)

    def __str__(self) -> str:
        total = sum(Fraction(share) for _, share in self.shares)
        parts = [
            ",".join(f"{name}={float(100 * Fraction(share) / total):g}" for name, share in self.shares),
            f"by {', '.join(self.key) or 'row'}",
            self.salt and f"with the salt {self.salt!r}",
            self.hash == "tfx" and f"in {total} buckets of TFX's",
            self.stratify and f"within each class of {self.stratify}",
            *(f"and {name} where {condition}" for name, condition in self.conditions),
        ]
        return " ".join(str(part) for part in parts if part)

    def salt_after(self, earlier: Sequence["SplitRule"]) -> str | None:
        """Rows that earlier rules chose fill only a part of their hash, so they need another to spread."""
        salt = self.salt
        if self.hash == "shardwright" and not self.stratify:
            while any((each.key, each.salt, each.hash) == (self.key, salt, self.hash) for each in earlier):
                salt = f"{salt or ''}/again"
        return salt
