"""Scaling numbers to a mean of 0 and a deviation of 1."""

import decimal
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base.options import FLAG, option
from shardwright.base.vectors import Integers
from shardwright.steps.fitted.columnwise import NUMBERS, Doubles, Fitted, as_doubles, finite, numbers_in
from shardwright.steps.fitted.stored_fit import Figures, StoredFit
from shardwright.table.arrays import with_gaps_of

# So many products of two limbs add up within an int64.
_LIMB_BITS, _AT_ONCE = 23, 1 << 16
_ROUNDING = 2.0**-48  # A deviation of this share of the mean lies in the last few bits of a double.
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Standardize(Fitted):
    """Turns x into (x - mean) / deviation, with the mean and the population's deviation of train."""

    log: bool = option(FLAG, False, "First take sign(x) * ln(1 + |x|).")

    takes, gives = NUMBERS, "float32"
    takes_infinity = False

    def summary_of(self, values: pa.Array, columns: int) -> "Sums":
        return Sums.of(finite(_prepared(values, self.log)))

    def figures_of(self, summary: "Sums") -> Figures:
        mean, deviation = summary.mean(), summary.deviation()
        varies = deviation > abs(mean) * _ROUNDING
        return {"log": self.log, "mean": mean, "deviation": deviation if varies else 0.0}

    def changes(self, fit: StoredFit) -> dict[str, "_Scale"]:
        return {name: _Scale(f["log"], f["mean"], f["deviation"] or 1.0) for name, f in fit.columns.items()}

    def remarks(self, figures: Mapping[str, Figures], counts: Mapping[str, int]) -> Sequence[str]:
        flat = [name for name in figures if not figures[name]["deviation"]]
        return [f"{name}: did not vary where it was fitted, so it is centred but not scaled" for name in flat]


class _Scale(NamedTuple):
    log: bool
    mean: float
    divisor: float

    def many(self, values: pa.Array) -> pa.Array:
        doubles = _prepared(values, self.log)
        if doubles.null_count == len(doubles):
            return doubles
        numbers = numbers_in(doubles)
        with np.errstate(all="ignore"):
            scaled = (numbers - self.mean) / self.divisor
        # A far outlier must not become infinity when it is stored.
        if not -_LARGEST <= scaled.min() <= scaled.max() <= _LARGEST:
            np.clip(scaled, -_LARGEST, _LARGEST, out=scaled, where=np.isfinite(numbers))
        return with_gaps_of(doubles, scaled)

    def one(self, value: Any) -> float:
        number = float(value)
        if self.log:
            number = math.copysign(math.log1p(abs(number)), number)
        scaled = (number - self.mean) / self.divisor
        return scaled if -_LARGEST < scaled < _LARGEST else math.copysign(_LARGEST, scaled)


def _prepared(values: pa.Array, log: bool) -> pa.Array:
    """NumPy's logarithm depends on the processor. Arrow's is the C library's, as Python's is."""
    doubles = as_doubles(values)
    if not log:
        return doubles
    return with_gaps_of(doubles, np.copysign(numbers_in(pc.log1p(pc.abs(doubles))), numbers_in(doubles)))


class Sums(NamedTuple):
    """Exact sums of some numbers and of their squares, which come out the same in any order."""

    values: int = 0
    total: Fraction = Fraction(0)
    squares: Fraction = Fraction(0)

    @classmethod
    def of(cls, numbers: Doubles) -> "Sums":
        total = squares = Fraction(0)
        for start in range(0, len(numbers), _AT_ONCE):
            limbs = _limbs(numbers[start : start + _AT_ONCE])
            for at, (limb, power) in enumerate(limbs):
                total += _times_two_to(int(limb.sum()), power)
                squares += _times_two_to(int(limb @ limb), 2 * power)
                for other, other_power in limbs[:at]:
                    squares += _times_two_to(int(limb @ other), power + other_power + 1)
        return cls(len(numbers), total, squares)

    def merge(self, other: "Sums") -> "Sums":
        return Sums(self.values + other.values, self.total + other.total, self.squares + other.squares)

    def mean(self) -> float:
        return float(self.total / (self.values or 1))

    def deviation(self) -> float:
        count = self.values or 1
        variance = self.squares / count - (self.total / count) ** 2
        context = decimal.Context(prec=50)  # A variance may lie beyond float64 where its root does not.
        return float(context.sqrt(context.divide(variance.numerator, variance.denominator)))


def _limbs(numbers: Doubles) -> list[tuple[Integers, int]]:
    """Short integers, each with a power of two, that add up to exactly these numbers."""
    limbs = []
    while largest := max(numbers.max(), -numbers.min()):
        power = math.frexp(largest)[1] - _LIMB_BITS
        limb = np.trunc(_shifted(numbers, -power))
        limbs.append((limb.astype(np.int64), power))
        numbers = numbers - _shifted(limb, power)
    return limbs


def _shifted(numbers: Doubles, power: int) -> Doubles:
    with np.errstate(under="ignore"):
        shifted: Doubles = numbers * 2.0**power if abs(power) < 1000 else np.ldexp(numbers, power)
    return shifted


def _times_two_to(number: int, power: int) -> Fraction:
    return Fraction(number << power) if power >= 0 else Fraction(number, 1 << -power)
