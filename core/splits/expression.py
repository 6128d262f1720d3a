"""Split expressions, such as `train[:90%]+test`, and the ranges of records that they stand for."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import chain

from shardwright.errors import UsageError, excerpt, suggest

ALL = "all"
ShardLengths = Mapping[str, Sequence[int]]
RecordRange = tuple[str, int, int]  # A split, and where to start and stop in it.

_UNITS = {"abs": "", "%": "%", "shard": "shard"}
_ROUNDINGS = ("closest", "pct1_dropremainder")
_DIGITS = r"[0-9]{1,30}(?:_[0-9]{1,30}){0,9}"
_NUMBER = rf"-?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})"
_UNIT = r"(?<=[0-9.])(?:%|shard)"
# Each part may be empty, so that an error can point at the first one that is missing.
_TERM = re.compile(
    rf"(?P<name>[\w-]*)(?:\[(?P<low>{_NUMBER}|)(?P<low_unit>{_UNIT}|)(?P<colon>:?)"
    rf"(?P<high>{_NUMBER}|)(?P<high_unit>{_UNIT}|)(?P<close>\]?))?(?P<plus>\s*\+\s*)?"
)


class Expression(ABC):
    """A choice of records. Expressions add up, with each other and with strings."""

    @abstractmethod
    def ranges(self, splits: ShardLengths) -> list[RecordRange]:
        """One range for each term, given the shard lengths of each split."""

    def __add__(self, other: "str | Expression") -> "Expression":
        both = (each.terms if isinstance(each, _Union) else [each] for each in (self, parse(other)))
        return _Union(tuple(chain(*both)))

    def __radd__(self, other: str) -> "Expression":
        return parse(other) + self


@dataclass(frozen=True)
class ReadInstruction(Expression):
    """A slice of one split: `ReadInstruction("train", to=90, unit="%")` is `train[:90%]`.

    `unit` is "abs" for records, "%" or "shard". Percents round to the "closest" record, or under
    "pct1_dropremainder" each percent is the same whole number of records.
    """

    split_name: str
    _: KW_ONLY
    from_: float | None = None
    to: float | None = None
    unit: str = "abs"
    rounding: str = "closest"

    def __post_init__(self) -> None:
        for what, given, known in (("unit", self.unit, _UNITS), ("rounding", self.rounding, _ROUNDINGS)):
            if given not in known:
                raise UsageError(f"Unknown {what} {given!r}. {suggest(str(given), known, f'{what}s')}")
        for bound in (bound for bound in (self.from_, self.to) if bound is not None):
            if problem := self._problem_with(bound):
                raise UsageError(f"{self}: {problem}.")

    @staticmethod
    def from_spec(spec: "str | Expression") -> Expression:
        """The expression that a string stands for."""
        return parse(spec)

    def ranges(self, splits: ShardLengths) -> list[RecordRange]:
        if self.split_name == ALL:
            return [(name, 0, sum(lengths)) for name, lengths in splits.items()]
        if (lengths := splits.get(self.split_name)) is None:
            known = ", ".join(splits) or "none"
            raise UsageError(f"There is no split {self.split_name!r}. The splits are: {known}.")
        start = 0 if self.from_ is None else self._position(self.from_, lengths)
        stop = sum(lengths) if self.to is None else self._position(self.to, lengths)
        if start > stop:
            raise UsageError(
                f"{self} runs backwards, from record {start:,} to record {stop:,}. Put the lower bound first."
            )
        return [(self.split_name, start, stop)]

    def __str__(self) -> str:
        low, high = ("" if end is None else f"{end}{_UNITS[self.unit]}" for end in (self.from_, self.to))
        return f"{self.split_name}[{low}:{high}]" if low or high else self.split_name

    def _problem_with(self, bound: float) -> str | None:
        if self.split_name == ALL:
            return "'all' cannot be sliced. Slice each split, as in train[:10%]+test[:10%]"
        if self.unit == "%" and not -100 <= bound <= 100:
            return "a percent must lie between -100 and 100"
        if bound % 1 and (self.unit != "%" or self.rounding != "closest"):
            return "only a percent that rounds to the closest record may have a fraction"
        return None

    def _position(self, bound: float, lengths: Sequence[int]) -> int:
        if self.unit == "shard":
            return sum(lengths[: int(bound)])
        total = sum(lengths)
        if self.unit == "abs":
            if abs(bound) > total:
                raise UsageError(f"{self} reaches outside {self.split_name}, which has {total:,} records.")
            offset = int(bound)
        elif self.rounding == "closest":
            offset = round(bound * total / 100.0)  # In floats and in this order, to agree with TFDS.
        elif total < 100:
            raise UsageError(
                f"{self}: pct1_dropremainder needs at least 100 records, and {self.split_name} has {total}."
            )
        else:
            offset = int(bound) * (total // 100)
        return total + offset if bound < 0 else offset


@dataclass(frozen=True)
class _Union(Expression):
    terms: tuple[Expression, ...]

    def ranges(self, splits: ShardLengths) -> list[RecordRange]:
        return [found for term in self.terms for found in term.ranges(splits)]

    def __str__(self) -> str:
        return "+".join(map(str, self.terms))


@dataclass(frozen=True)
class _EvenPart(Expression):
    whole: Expression
    index: int
    count: int
    drop_remainder: bool

    def ranges(self, splits: ShardLengths) -> list[RecordRange]:
        return [
            (split, *even_share(start, stop, self.index, self.count, self.drop_remainder))
            for split, start, stop in self.whole.ranges(splits)
        ]

    def __str__(self) -> str:
        return f"even_splits({self.whole}, {self.count})[{self.index}]"


def even_splits(split: str | Expression, n: int, *, drop_remainder: bool = False) -> list[Expression]:
    """Divide each term of an expression into `n` parts, for hosts, workers or folds.

    A term's parts differ by one record at most, and by none with `drop_remainder`.
    """
    if n < 1:
        raise UsageError(f"even_splits needs at least one part, not {n}.")
    whole = parse(split)
    return [_EvenPart(whole, index, n, drop_remainder) for index in range(n)]


def even_share(start: int, stop: int, index: int, count: int, drop_remainder: bool) -> tuple[int, int]:
    size, remainder = divmod(stop - start, count)
    extra = 0 if drop_remainder else remainder
    return start + index * size + min(index, extra), start + (index + 1) * size + min(index + 1, extra)


def parse(expression: str | Expression) -> Expression:
    if isinstance(expression, Expression):
        return expression
    if not isinstance(expression, str):
        raise UsageError(f"A split is an expression such as 'train[:90%]+test', not {excerpt(expression)}.")
    terms = []
    for found in _TERM.finditer(expression):
        terms.append(_term(found))
        if not found["plus"]:
            break
    if found.end() < len(expression):
        raise _error(expression, found.end(), "expected '+' or the end")
    return terms[0] if len(terms) == 1 else _Union(tuple(terms))


def _term(found: re.Match[str]) -> ReadInstruction:
    name, low, low_unit, high, high_unit = found.group("name", "low", "low_unit", "high", "high_unit")
    if not name:
        raise _error(found.string, found.start(), "expected the name of a split")
    if low is None:
        return ReadInstruction(name)
    unit = low_unit or high_unit or "abs"
    is_one_shard = found[0].startswith(f"{name}[{low}shard]") and low != ""
    for holds, part, problem in (
        (found["colon"] or is_one_shard, "colon", "expected ':'" if low else "expected a number or ':'"),
        (low or high, "high", "expected a number, since a slice needs at least one bound"),
        (high_unit in ("", unit), "high_unit", "the two bounds have different units"),
        (unit == "%" or "." not in low, "low", "only a percent may have a fraction"),
        (unit == "%" or "." not in high, "high", "only a percent may have a fraction"),
        (found["close"], "close", "expected ']'"),
    ):
        if not holds:
            raise _error(found.string, found.start(part), problem)
    if is_one_shard:
        return ReadInstruction(name, from_=int(low), to=int(low) + 1 or None, unit=unit)
    from_, to = ((float if "." in text else int)(text) if text else None for text in (low, high))
    return ReadInstruction(name, from_=from_, to=to, unit=unit)


def _error(text: str, at: int, problem: str) -> UsageError:
    found = excerpt(text[at:], 20) if at < len(text) else "the end"
    return UsageError(
        f"Bad split expression {excerpt(text)}: at character {at + 1} ({found}), {problem}. "
        "Expressions look like train, train[:90%], train[100:200], train[2shard] and train+test."
    )
