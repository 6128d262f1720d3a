"""The fitted steps for numbers, with summaries that come out the same in any order of merging."""

import bisect
import decimal
import heapq
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.base.options import FLAG, Kind, integer, number_or_nan, option
from shardwright.base.vectors import Integers
from shardwright.steps.fitted.fittable import NUMBERS, Fitted
from shardwright.steps.fitted.stored_fit import Figures
from shardwright.table.arrays import decoded, present, with_gaps_of

Doubles = npt.NDArray[np.float64]

# So many products of two limbs add up within an int64.
_LIMB_BITS, _AT_ONCE = 23, 1 << 16
_PLACES = 1073 + _LIMB_BITS  # No limb of a double has more binary places after the point.
_ROUNDING = 2.0**-48  # A deviation of this share of the mean lies in the last few bits of a double.
_LARGEST = float(np.finfo(np.float32).max)
MOST_BINS = 1 << 16
_COLUMNS_WITH_MOST_BINS = 16  # More columns share the bins of so many, which bounds the memory of a fit.


def as_doubles(values: pa.Array) -> pa.Array:
    return decoded(values).cast(pa.float64(), safe=False)


def numbers_in(doubles: pa.Array) -> Doubles:
    """Its buffer, with anything at the nulls. Arrow is several times slower where there are some."""
    if doubles.null_count == len(doubles):
        return np.zeros(len(doubles))
    return np.frombuffer(doubles.buffers()[1], np.float64, len(doubles), 8 * doubles.offset)


def finite(doubles: pa.Array) -> Doubles:
    wanted = np.isfinite(numbers := numbers_in(doubles)) & present(doubles)
    return numbers if wanted.all() else numbers.take(np.flatnonzero(wanted))


@dataclass(frozen=True)
class Standardize(Fitted):
    """Turns x into (x - mean) / deviation, with the mean and the population's deviation of train."""

    log: bool = option(FLAG, False, "First take sign(x) * ln(1 + |x|).")

    takes, gives = NUMBERS, "float32"
    takes_infinity = False

    def summary_of(self, values: pa.Array, columns: int) -> "Sums":
        numbers, total, squares = finite(self._doubles(values)), 0, 0
        for start in range(0, len(numbers), _AT_ONCE):
            limbs = _limbs(numbers[start : start + _AT_ONCE])
            for at, (limb, shift) in enumerate(limbs):
                total += int(limb.sum()) << shift
                squares += int(limb @ limb) << (2 * shift)
                squares += sum(2 * int(limb @ other) << (shift + its) for other, its in limbs[:at])
        return Sums(len(numbers), total, squares)

    def figures_of(self, summary: "Sums") -> Figures:
        count, total, squares = summary
        divisor = (count or 1) << _PLACES
        context = decimal.Context(prec=50)  # A variance may lie beyond float64 where its root does not.
        variance = context.divide(squares * count - total**2, divisor**2)
        mean, deviation = total / divisor, float(context.sqrt(variance))
        varies = deviation > abs(mean) * _ROUNDING
        return {"log": self.log, "mean": mean, "deviation": deviation if varies else 0.0}

    def remarks(self, figures: Mapping[str, Figures], counts: Mapping[str, int]) -> Sequence[str]:
        flat = [name for name in figures if not figures[name]["deviation"]]
        return [f"{name}: did not vary where it was fitted, so it is centred but not scaled" for name in flat]

    def many(self, figures: Figures, values: pa.Array) -> pa.Array:
        numbers = numbers_in(doubles := self._doubles(values))
        with np.errstate(all="ignore"):
            scaled = (numbers - figures["mean"]) / (figures["deviation"] or 1.0)
        # A far outlier must not become infinity when it is stored.
        if not -_LARGEST <= scaled.min(initial=0) <= scaled.max(initial=0) <= _LARGEST:
            np.clip(scaled, -_LARGEST, _LARGEST, out=scaled, where=np.isfinite(numbers))
        return with_gaps_of(doubles, scaled)

    def one(self, figures: Figures, value: Any) -> float:
        number = math.copysign(math.log1p(abs(float(value))), value) if self.log else float(value)
        scaled: float = (number - figures["mean"]) / (figures["deviation"] or 1.0)
        return scaled if -_LARGEST < scaled < _LARGEST else math.copysign(_LARGEST, scaled)

    def _doubles(self, values: pa.Array) -> pa.Array:
        """NumPy's logarithm depends on the processor. Arrow's is the C library's, as Python's is."""
        doubles = as_doubles(values)
        if not self.log:
            return doubles
        logs = numbers_in(pc.log1p(pc.abs(doubles)))
        return with_gaps_of(doubles, np.copysign(logs, numbers_in(doubles)))


class Sums(NamedTuple):
    """Of some numbers and of their squares. They are exact, since each number counts 2**_PLACES times."""

    values: int
    total: int
    squares: int

    def merge(self, other: "Sums") -> "Sums":
        return Sums(self.values + other.values, self.total + other.total, self.squares + other.squares)


def _limbs(numbers: Doubles) -> list[tuple[Integers, int]]:
    """Short integers, each with a left shift, that add up to exactly these numbers times 2**_PLACES."""
    limbs = []
    while largest := max(numbers.max(), -numbers.min()):
        power = math.frexp(largest)[1] - _LIMB_BITS
        limb = np.trunc(_shifted(numbers, -power))
        limbs.append((limb.astype(np.int64), power + _PLACES))
        numbers = numbers - _shifted(limb, power)
    return limbs


def _shifted(numbers: Doubles, power: int) -> Doubles:
    with np.errstate(under="ignore"):
        shifted: Doubles = numbers * 2.0**power if abs(power) < 1000 else np.ldexp(numbers, power)
    return shifted


def _boundaries(value: Any) -> tuple[float, ...]:
    given = value if isinstance(value, list | tuple) else str(value).split(",")
    numbers = tuple(number_or_nan(str(each)) for each in given)
    if not numbers or not all(map(math.isfinite, numbers)):
        raise ValueError("expected a list of finite numbers")
    if any(low >= high for low, high in itertools.pairwise(numbers)):
        raise ValueError("each must be greater than the one before it")
    return numbers


_BOUNDARIES = Kind("list of float", "X,Y", _boundaries, {"type": ["array", "string", "number"]})


@dataclass(frozen=True)
class Bucketize(Fitted):
    """Turns a number into the count of boundaries that lie at or below it."""

    buckets: int | None = option(integer(2, 10_000), None, "Fit boundaries for so many equally full buckets.")
    boundaries: Sequence[float] | None = option(_BOUNDARIES, None, "Use these boundaries, and fit nothing.")

    takes, gives = NUMBERS, "int64"

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.buckets is None) == (self.boundaries is None):
            raise self.error("it needs either `buckets` or `boundaries`.")

    def given_figures(self) -> Figures | None:
        return {"boundaries": list(self.boundaries)} if self.boundaries else None

    def summary_of(self, values: pa.Array, columns: int) -> "Histogram":
        bins = max(MOST_BINS * _COLUMNS_WITH_MOST_BINS // columns, 64 * (self.buckets or 0))
        numbers = finite(as_doubles(values)) + 0.0  # The sum turns -0.0 into 0.0.
        return Histogram([np.unique(numbers, return_counts=True)], min(MOST_BINS, bins))

    def figures_of(self, summary: "Histogram") -> Figures:
        assert self.buckets is not None
        return {"boundaries": summary.quantiles(self.buckets)}

    def remarks(self, figures: Mapping[str, Figures], counts: Mapping[str, int]) -> Sequence[str]:
        found = {name: len(figures[name]["boundaries"]) + 1 for name in figures}
        return [
            f"{name}: has too few distinct quantiles for {self.buckets:,} buckets, and gets {count:,}"
            for name, count in found.items()
            if self.buckets and count < self.buckets
        ]

    def many(self, figures: Figures, values: pa.Array) -> pa.Array:
        doubles = as_doubles(values)
        return with_gaps_of(doubles, np.searchsorted(figures["boundaries"], numbers_in(doubles), "right"))

    def one(self, figures: Figures, value: Any) -> int:
        return bisect.bisect_right(figures["boundaries"], float(value))


class Histogram(NamedTuple):
    """Exact counts in bins of the numbers that agree in all but their last `shift` bits.

    The shift is the least that leaves `bins`. No part of the data needs more than the whole does, so the
    order of merging makes no difference. Parts wait until there are enough to be worth sorting together.
    """

    parts: list[tuple[Doubles, Integers]]  # Each bin's least number, and its count.
    bins: int
    shift: int = 0

    def merge(self, other: "Histogram") -> "Histogram":
        both = Histogram(self.parts + other.parts, self.bins, max(self.shift, other.shift))
        is_long = len(both.parts) > 256 or sum(len(least) for least, _ in both.parts) > 2 * self.bins
        return both._compacted() if is_long else both

    def __reduce__(self) -> tuple[Any, ...]:
        """The runner holds each worker's histograms at once, so they travel with no parts waiting."""
        return Histogram, tuple(self._compacted())

    def quantiles(self, buckets: int) -> list[float]:
        ((least, counts),) = self._compacted().parts
        cuts = _around_dominant(counts, buckets)
        # The runs of values between the dominant ones share the other buckets, by their counts.
        runs = [counts[start:end] for start, end in itertools.pairwise([0, *cuts, len(counts)])]
        totals, shares = [int(run.sum()) for run in runs], [1] * len(runs)
        waiting = [(-total, at) for at, total in enumerate(totals) if len(runs[at]) > 1]
        heapq.heapify(waiting)
        for _ in range(buckets - len(runs)):
            if waiting:
                shares[at := heapq.heappop(waiting)[1]] += 1
                if shares[at] < len(runs[at]):
                    heapq.heappush(waiting, (-totals[at] // shares[at], at))
        for start, run, total, share in zip([0, *cuts], runs, totals, shares, strict=True):
            ranks = [total * step // share for step in range(1, share)]
            cuts += (start + np.searchsorted(run.cumsum(), ranks, "right").clip(1)).tolist()
        found: list[float] = least[sorted(set(cuts))].tolist()
        return found

    def _compacted(self) -> "Histogram":
        least, counts = (np.concatenate(each) for each in zip(*self.parts, strict=True))
        if not len(least):
            return Histogram([(least, counts)], self.bins)
        order = least.argsort(kind="stable")
        least, counts = least[order], counts[order]
        bits = least.view(np.uint64)
        differences, shift = bits[1:] ^ bits[:-1], self.shift
        if len(differences) >= self.bins:
            shift = max(shift, int(np.partition(differences, -self.bins)[-self.bins]).bit_length())
        starts = np.append(0, np.flatnonzero(differences >> np.uint64(shift)) + 1)
        return Histogram([(least[starts], np.add.reduceat(counts, starts))], self.bins, shift)


def _around_dominant(counts: Integers, buckets: int) -> list[int]:
    """The cuts that give a bucket of its own to each value that would more than fill one."""
    cuts, left, before = set[int](), int(counts.sum()), counts.cumsum()
    for taken, at in enumerate(np.argsort(-counts, kind="stable")[: buckets - 1].tolist()):
        if counts[at] * (buckets - taken) <= left:
            break
        left -= int(counts[at])
        # If only one more cut is allowed, it goes on the side that has more values.
        sides = (at, at + 1) if before[at] - counts[at] > before[-1] - before[at] else (at + 1, at)
        for cut in sides:
            if 0 < cut < len(counts) and len(cuts) < buckets - 1:
                cuts.add(cut)
    return sorted(cuts)
