"""`mix`: training batches from several sources, by weight."""

import math
import numbers
from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import chain
from typing import Unpack

from shardwright.errors import UsageError, excerpt
from shardwright.reading.dataset import Columns, Dataset, Shaping, Split, choose_keys
from shardwright.reading.metadata import common_fields, lineage_of
from shardwright.reading.tensors import Tensors
from shardwright.reading.training.batches import TrainingBatches
from shardwright.reading.training.orders import ElasticOrder
from shardwright.reading.training.plan import Batching, TrainingSource
from shardwright.splits.info import BaseSplitInfo, MultiSplitInfo

_FINEST_SHARE = 10**9


def mix(sources: Iterable[tuple[Dataset | BaseSplitInfo, float]]) -> "Mixture":
    """Mix datasets by weight, for training. No shard is opened.

    Parameters
    ----------
    sources
        Pairs of a loaded dataset, or a split info of one, and its weight. Weights are shares of the records
        in the batches, and need not add up to 1.
    """
    usage = "mix takes pairs of a loaded dataset or split info and a weight, as in mix([(a, 0.7), (b, 0.3)])"
    pairs = list(sources) if isinstance(sources, Iterable) else []
    if not pairs:
        raise UsageError(f"{usage}, not {excerpt(sources)}.")
    for pair in pairs:
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2
        if not (is_pair and isinstance(pair[0], Dataset | BaseSplitInfo)):
            raise UsageError(f"{usage}, not {excerpt(pair)}.")
        if not (isinstance(pair[1], numbers.Real) and 0 < float(pair[1]) < math.inf):
            raise UsageError(f"The weight of {pair[0]} must be a number above 0, not {excerpt(pair[1])}.")
    weights = [Fraction(float(weight)) for _, weight in pairs]
    # Rounded, so that 0.7 and 0.3 are the same mix as 7 and 3.
    shares = [(weight / sum(weights)).limit_denominator(_FINEST_SHARE) for weight in weights]
    if not all(shares):
        raise UsageError(f"The weight of {pairs[shares.index(Fraction(0))][0]} is under a billionth of all.")
    return Mixture([source for source, _ in pairs], shares)


class MixedBatches(TrainingBatches):
    """Training batches that can also say how far they have gone through each source."""

    _order: ElasticOrder

    @property
    def drawn(self) -> list[int]:
        """For each source, the records that it has given to all hosts together."""
        return list(map(int, self._order.draw_order.drawn_before([self._order.step_at(self._place)])[0]))

    @property
    def restarts(self) -> list[int]:
        """For each source, how often it has run out and started again."""
        sizes = (source.records for source in self._order.sources)
        return [max(0, drawn - 1) // size for drawn, size in zip(self.drawn, sizes, strict=True)]


class Mixture:
    """Sources and their shares, as `mix` took them."""

    def __init__(self, sources: Sequence[Dataset | BaseSplitInfo], shares: Sequence[Fraction]) -> None:
        self._sources, self._shares = sources, shares
        self._datasets = [each if isinstance(each, Dataset) else _dataset_of(each) for each in sources]

    def __repr__(self) -> str:
        parts = map("{:.3g} of {}".format, map(float, self._shares), self._sources)
        return f"<Mixture: {', '.join(parts)}>"

    def training_batches(
        self,
        split: Split | None = None,
        *,
        batch_size: int | None = None,
        global_batch_size: int | None = None,
        seed: int = 0,
        epochs: int | None = None,
        host: tuple[int, int] | None = None,
        worker: tuple[int, int] = (0, 1),
        buffer_bytes: int = 64_000_000,
        columns: Columns = None,
        **shaping: Unpack[Shaping],
    ) -> MixedBatches:
        """As `Dataset.training_batches`, always in the elastic order.

        `split` is taken from each source that is a dataset. `batch_size` stands for a global batch of that
        many for each host. A source that runs out starts again, so by default the batches never end; an
        epoch is as many full batches as the sources' records together would make.
        """
        plan = Batching.of(batch_size, global_batch_size, seed, buffer_bytes, host, worker, epochs)
        keys = choose_keys(columns, [field.key for dataset in self._datasets for field in dataset.fields])
        groups = [dataset._folders for dataset in self._datasets]
        lineage_of(folders := list(chain(*groups)), keys)  # It refuses ids that mean different things.
        common_fields(groups, set(keys))
        gaps = {key for dataset in self._datasets for key in dataset.missing}
        tensors = Tensors(self._datasets[0]._select(keys), gaps, folders, shaping)
        return MixedBatches(ElasticOrder(self._records(split), self._shares, plan), tensors)

    def _records(self, split: Split | None) -> list[TrainingSource]:
        if (split is None) == any(isinstance(source, Dataset) for source in self._sources):
            raise UsageError(
                "Name the split to take from the datasets, as in training_batches('train', ...)."
                if split is None
                else f"Every source is a split info already, so leave out the split {excerpt(split)}."
            )
        found = []
        for dataset, source in zip(self._datasets, self._sources, strict=True):
            try:
                info = dataset._info(source if isinstance(source, BaseSplitInfo) else split or "")
            except UsageError as error:
                raise UsageError(f"In {dataset}: {error}") from None
            if not info.num_examples:
                raise UsageError(f"{info.name} of {dataset} has no records to mix. Leave that source out.")
            found.append(TrainingSource(dataset._shards, info))
        return found


def _dataset_of(info: BaseSplitInfo) -> Dataset:
    """That of a multi-split has the folders of all its parts."""
    if info._origin:
        return Dataset(*info._origin)
    if not isinstance(info, MultiSplitInfo):
        raise UsageError(f"{info} is of no loaded dataset. Take it from shardwright.load(...).splits.")
    if not (parts := [_dataset_of(each) for each in info.split_infos if each.num_shards]):
        raise UsageError(f"{info} has no records to mix. Leave that source out.")
    folders = {folder.url: folder for part in parts for folder in part._folders}
    window = next((part.window for part in parts if part.window), None)
    return Dataset(list(folders.values()), window, any(part._check_crcs for part in parts))
