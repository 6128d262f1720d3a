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
    return _Parser(expression).union()


_DIGITS = r"[0-9]{1,30}(?:_[0-9]{1,30}){0,9}"
_NUMBER = rf"-?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})"


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0

    def union(self) -> Expression:
        terms = [self._term()]
        while self._take(r"\s*\+\s*"):
            terms.append(self._term())
        if self._at < len(self._text):
            raise self._error("expected '+' or the end")
        return terms[0] if len(terms) == 1 else _Union(tuple(terms))

    def _term(self) -> Expression:
        if not (name := self._take(r"[\w-]+")):
            raise self._error("expected the name of a split")
        if not self._take(r"\["):
            return ReadInstruction(name)
        low, low_unit = self._bound()
        if low_unit == "shard" and self._take(r"\]"):
            shard = self._number(low, low_unit)
            assert shard is not None
            return ReadInstruction(name, from_=shard, to=shard + 1 or None, unit="shard")
        if not self._take(":"):
            raise self._error("expected ':'" if low else "expected a number or ':'")
        high, high_unit = self._bound()
        if not low and not high:
            raise self._error("expected a number, since a slice needs at least one bound")
        if low_unit and high_unit and low_unit != high_unit:
            raise self._error("the two bounds have different units", self._at - len(high_unit))
        unit = low_unit or high_unit or "abs"
        from_, to = self._number(low, unit), self._number(high, unit)
        if not self._take(r"\]"):
            raise self._error("expected ']'")
        return ReadInstruction(name, from_=from_, to=to, unit=unit)

    def _bound(self) -> tuple[str, str]:
        number = self._take(_NUMBER)
        return number, number and self._take("%|shard")

    def _number(self, text: str, unit: str) -> float | None:
        if "." not in text:
            return int(text) if text else None
        if unit != "%":
            raise self._error("only a percent may have a fraction", self._text.rindex(text, 0, self._at))
        return float(text)

    def _take(self, pattern: str) -> str:
        match = re.compile(pattern).match(self._text, self._at)
        self._at = match.end() if match else self._at
        return match[0] if match else ""

    def _error(self, problem: str, at: int | None = None) -> UsageError:
        at = self._at if at is None else at
        found = excerpt(self._text[at:], 20) if at < len(self._text) else "the end"
        return UsageError(
            f"Bad split expression {excerpt(self._text)}: at character {at + 1} ({found}), {problem}. "
            "Expressions look like train, train[:90%], train[100:200], train[2shard] and train+test."
        )
