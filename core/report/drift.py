"""How two datasets differ, for `diff` and `--max-drift`.

A column's drift is a total variation distance: the share of the values that would have to change to make the
two alike. It is 0 for the same shares, and 1 for nothing in common.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardwright import storage
from shardwright.base.vectors import bucket
from shardwright.dataset.folder import load_folder
from shardwright.errors import DataError
from shardwright.reading.dataset import Dataset
from shardwright.reading.decoding import Viewer, columns_of, typed_batches, undone
from shardwright.records.frames import Payloads, record_error, shard_frames
from shardwright.report.statistics import Floats, Frequencies, Numbers, Tally, capacity_for, top_values
from shardwright.schema.model import FETCHED, TEMPORAL, Feature, Schema
from shardwright.splits.options import DEFAULT_SPLIT
from shardwright.steps.fitted.tokens import crcs_of_tokens

_COMMONEST = 50  # Rarer values share a bin, since on their own they would differ by chance alone.
_KINDS = dict.fromkeys(("string", "bytes", "json", "label"), "text")
_KINDS |= {kind: kind for kind in TEMPORAL} | {"date": "timestamp"}
_SAMPLE = 200_000  # Records of a shuffled dataset, whose shards each start with a fair sample.
_MOST_SHARDS = 32
_PIECE_BYTES = 4 << 20


class Sketch(Tally):
    """One column's distribution, in bounded memory."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self.counts = Frequencies(capacity, pa.large_binary())
        self.hashed = np.zeros(2 << capacity.bit_length(), np.int64)  # All strings and integers, by bucket.

    def add_values(self, values: pa.Array) -> None:
        if pa.types.is_temporal(values.type):
            values = values.cast(pa.timestamp("us")) if pa.types.is_date(values.type) else values
            values = values.view(pa.int64())
        is_text, is_integer = values.type == pa.large_binary(), pa.types.is_integer(values.type)
        super().add_values(values if is_text else values.cast(pa.float64(), safe=False))
        if len(values) and (is_text or is_integer):  # Integers may be ids, whose order means nothing.
            self.counts.add(tokens := values if is_text else values.cast(pa.string()).cast(pa.large_binary()))
            np.add.at(self.hashed, bucket(crcs_of_tokens(tokens).astype(np.uint64), len(self.hashed)), 1)


def sketches_of(batches: Iterable[pa.RecordBatch]) -> dict[str, Sketch]:
    """By column. The batches have a schema's types, as `typed_batches` gives them."""
    sketches: dict[str, Sketch] = {}
    for batch in batches:
        capacity = capacity_for(batch.num_columns, 200)
        sketches = sketches or {name: Sketch(capacity) for name in batch.schema.names}
        for sketch, column in zip(sketches.values(), batch.columns, strict=True):
            sketch.add(column)
    return sketches


def drift(first: Sketch, second: Sketch) -> float:
    """The greatest distance over the bins of numbers, of common values, of all values and of lists' lengths.

    Bins can only hide a difference, so the greatest is the nearest to the truth. Gaps have a bin in each.
    """
    gaps, distances = np.array([first.missing / first.rows, second.missing / second.rows]), []
    binned = [_by_decile(first.numbers, second.numbers), _by_decile(first.lengths, second.lengths)]
    if first.counts.total and second.counts.total:
        distances.append(_left_out_in_turn(first.hashed, second.hashed, gaps))
        if common := top_values({"first": first.counts, "second": second.counts}, _COMMONEST):
            binned.append(np.array([common.shares("first"), common.shares("second")]))
    shares = (np.column_stack([gaps, each * (1 - gaps[:, None])]) for each in binned)
    distances += [float(np.abs(one - other).sum()) / 2 for one, other in shares]
    return round(max(distances), 6)


def _left_out_in_turn(first: NDArray[np.int64], second: NDArray[np.int64], gaps: Floats) -> float:
    """The distance over many thin bins, whose counts differ by chance too.

    Each value counts for the side that the other values in its bin favour. Chance then cancels out.
    """
    one, other = (each.reshape(min(len(first), len(second)), -1).sum(1) for each in (first, second))
    weights = (1 - gaps) / [one.sum(), other.sum()]
    total = abs(gaps[0] - gaps[1])
    for ours, theirs, (weight, their_weight) in ((one, other, weights), (other, one, weights[::-1])):
        total += weight * (ours * np.sign((ours - 1) * weight - theirs * their_weight)).sum()
    return float(total) / 2


def _by_decile(*both: Numbers) -> Floats:
    """Each one's shares at and between the deciles of both, of what is not finite, and of nothing at all."""
    samples = [each.sample() for each in both]
    deciles = [np.quantile(each, np.linspace(0, 1, 11), method="lower") for each in samples if len(each)]
    edges, shares = np.unique(np.concatenate([[], *deciles])), []
    for numbers, sample in zip(both, samples, strict=True):
        bins = edges.searchsorted(sample, "left") + edges.searchsorted(sample, "right")
        counts = np.bincount(bins, minlength=2 * len(edges) + 1) * numbers.count / max(len(sample), 1)
        total = numbers.count + numbers.not_finite
        shares.append(np.append(counts, [numbers.not_finite, not total]) / max(total, 1))
    return np.array(shares)


@dataclass
class ColumnChange:
    """Each list has the first dataset's figure and the second's. One that lacks the column has None."""

    name: str
    types: list[str | None]
    encodings: list[str | None]
    same_encoding: bool | None = None
    missing: list[float] | None = None  # Shares of the records, where those had to be read.
    drift: float | None = None  # None where the values cannot be compared.


@dataclass
class Comparison:
    records: dict[str, list[int | None]]  # By split.
    columns: list[ColumnChange]  # Those that cannot be compared come first, and then the largest drift.


def compare(both: Sequence[Dataset], split: str) -> Comparison:
    """Only drift needs the records, and not where the manifests show that the shards are the same."""
    sizes = [{name: info.num_examples for name, info in each.splits.items()} for each in both]
    records = {name: [each.get(name) for each in sizes] for name in sizes[0] | sizes[1]}
    first, second = map(columns_of, both)
    changes = {name: _change(name, first.get(name), second.get(name)) for name in first | second}
    differing = {name for name, change in changes.items() if change.same_encoding is False}
    compared = [n for n in first if n in second and _are_comparable(first[n], second[n], n in differing)]
    if (shards := _shards_of(both[0], split)) and shards == _shards_of(both[1], split):
        for name in compared:
            if name not in differing and first[name] == second[name]:
                changes[name].drift = 0.0

    def sketches(dataset: Dataset, columns: Mapping[str, Feature]) -> dict[str, Sketch]:
        viewer = Viewer((columns[name] for name in unknown), differing)
        return sketches_of(pa.record_batch(viewer.arrays(each)) for each in dataset._batched(split))

    if unknown := [name for name in compared if changes[name].drift is None]:
        one, other = map(sketches, both, (first, second))
        for name in one.keys() & other.keys():
            changes[name].drift = drift(one[name], other[name])
            changes[name].missing = [each[name].missing / each[name].rows for each in (one, other)]
    return Comparison(records, sorted(changes.values(), key=lambda c: (c.drift is not None, -(c.drift or 0))))


def _change(name: str, first: Feature | None, second: Feature | None) -> ColumnChange:
    types, encodings = map(list, zip(_described(first), _described(second), strict=True))
    sides = [(each.names, _steps_of(each)) for each in (first, second) if each]
    return ColumnChange(name, types, encodings, sides[0] == sides[1] if first and second else None)


def _described(column: Feature | None) -> tuple[str | None, str | None]:
    """Its type and its encoding."""
    if column is None:
        return None, None
    steps = [f"{len(column.names):,} classes"] if column.names else []
    for each in column.encodings:
        steps.append(each.step + (f" of {each.figures['size']:,}" if "size" in each.figures else ""))
    return column.type + "".join(f"[{max(size, 0) or ''}]" for size in column.shape), ", ".join(steps) or None


def _steps_of(column: Feature) -> list[tuple[str, str]]:
    return [(each.step, each.digest) for each in column.encodings]


def _are_comparable(first: Feature, second: Feature, decode: bool) -> bool:
    if decode:
        first, second = undone(first)[0], undone(second)[0]
    return _steps_of(first) == _steps_of(second) and _KINDS.get(first.type) == _KINDS.get(second.type)


def _shards_of(dataset: Dataset, split: str) -> list[tuple[str, int, int]] | None:
    """What the split holds, by the checksums that the manifest has."""
    folder, *others = dataset._folders
    if others or not folder.manifest:
        return None
    sums = {url: shard.file.checksum for url, shard in folder.shards().items() if shard}
    return [(sums[part.filename], part.skip, part.take) for part in dataset.splits[split].file_instructions]


class Shards(NamedTuple):
    """The shards of a dataset, which need not be committed yet."""

    schema: Schema
    urls: Mapping[str, Sequence[str]]  # Of each split's shards that hold records.
    is_gzip: bool
    is_shuffled: bool


def check_drift(today: Shards, last_good: str, bounds: Mapping[str, float], others: float | None) -> None:
    """`others` bounds the columns that `bounds` does not name, but for times, which differ on every day."""
    folder = load_folder(last_good)
    earlier = Shards(
        Schema(folder.features),
        {each.name: [part.filename for part in each.file_instructions] for each in folder.splits},
        folder.compression is not None,
        bool(folder.manifest and not folder.is_adopted and folder.manifest.options.get("shuffle", True)),
    )
    had = {feature.name for feature in earlier.schema.features}
    limits = {f.name: others for f in today.schema.features if others is not None and _is_steady(f)}
    limits = {name: limit for name, limit in {**limits, **bounds}.items() if name in had and limit < 1}
    if not limits:
        return
    now, then = (_sketches(each, list(limits)) for each in (today, earlier))
    over = []
    for key in now.keys() & then.keys():
        name = key if key in limits else key.rpartition("/")[0]
        if (distance := drift(then[key], now[key])) > limits[name]:
            over.append((distance, name))
    if over:
        distance, name = max(over)
        more = ", ".join(sorted({other for _, other in over} - {name})[:8])
        raise DataError(
            f"{name!r} has drifted by {distance:.3f} (total variation distance) from {last_good}, over "
            f"--max-drift {limits[name]:g}.{more and f' So have: {more}.'} Check the "
            f"input. To allow it, give --max-drift {name}={math.ceil(distance * 100) / 100:g}."
        )


def _is_steady(feature: Feature) -> bool:
    spelled = feature.meaning.type if feature.meaning else feature.type
    return feature.type not in (*TEMPORAL, *FETCHED) and spelled not in TEMPORAL


def _sketches(shards: Shards, names: Sequence[str]) -> dict[str, Sketch]:
    """Sketches the train split, or all splits where train has no records."""
    urls = shards.urls.get(DEFAULT_SPLIT) or [url for each in shards.urls.values() for url in each]
    if shards.is_shuffled:
        urls = urls[:: len(urls) // _MOST_SHARDS + 1]
    wanted = _SAMPLE // max(len(urls), 1) if shards.is_shuffled else math.inf
    records = (batch for url in urls for batch in _first_records(url, shards.is_gzip, wanted))
    return sketches_of(typed_batches(shards.schema, names, records))


def _first_records(url: str, is_gzip: bool, wanted: float) -> Iterator[Payloads]:
    first = 0
    try:
        with closing(storage.store_for(url).open_ranges(url)) as file:
            pieces = (file.read(at, at + _PIECE_BYTES) for at in range(0, file.stat.size, _PIECE_BYTES))
            for frames in shard_frames(pieces, is_gzip, check=True, url=url, first=0):
                yield Payloads.of(frames)
                if (first := first + frames.records) >= wanted:
                    return
    except FileNotFoundError:
        raise record_error(url, first, "the file is missing") from None
