"""The rule by which weights give a key its split, in the form in which datasets and pins store it."""

import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import msgspec


class SplitRule(msgspec.Struct, frozen=True, omit_defaults=True):
    """Two rules are equal where they put each key in the same split."""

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
