"""The order of `batch_size=`, in which each host and worker has a share of its own.

An epoch is the records in contiguous blocks, and the blocks in a seeded order. Each host and worker takes
one stretch of that order. It reads a buffer's worth of blocks at a time and shuffles the records in it. So
any position can be reached by arithmetic, and the state is two numbers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, product
from typing import Any

import numpy as np

from shardwright.dataset.shards import in_background
from shardwright.errors import UsageError
from shardwright.reading.training.plan import Batching, Position, Share, TrainingSource, name_of, permutation
from shardwright.records.frames import Payloads, in_batches
from shardwright.splits.expression import even_share

_BLOCKS_IN_BUFFER = 16
_MOST_UNDERESTIMATE = 2  # Up to this factor, the first release's size of a record stands, and so its order.


class ShareOrder:
    """Positions count records."""

    def __init__(self, source: TrainingSource, plan: Batching, record_bytes: int | None = None) -> None:
        self.plan, self._source, self.sources = plan, source, [source]
        (host, hosts), is_equal = plan.host, bool(plan.equal_batches)
        least, extra = divmod(source.records, hosts)
        self._left_out = extra if plan.equal_batches is None and not plan.every_record else 0
        # A host that has a record fewer than others splits a full last batch, so as to have as many.
        self._is_short = plan.every_record and 0 < extra <= host
        if plan.every_record and extra and (plan.batch_size == 1 or not least):
            raise UsageError(
                f"{source.records:,} records do not make equal counts of batches of {plan.batch_size:,} for "
                f"{hosts:,} hosts. Use larger batches, or equal_batches=False if no host waits for another."
            )
        self._start, self._stop = even_share(0, source.records - self._left_out, host, hosts, is_equal)
        if plan.whole_batches or plan.every_record:
            self._take_batches_of_worker()
        else:
            self._start, self._stop = even_share(self._start, self._stop, *plan.worker, is_equal)
        if record_bytes is None:
            assumed, true = source.assumed_record_bytes, source.record_bytes
            record_bytes = true if true > _MOST_UNDERESTIMATE * assumed else assumed
        # Small data gets small blocks, so that the shares still differ from epoch to epoch.
        share = source.records // (plan.host[1] * plan.worker[1])
        buffer = min(plan.buffer_bytes // record_bytes, share + _BLOCKS_IN_BUFFER)
        self._block = max(1, buffer // _BLOCKS_IN_BUFFER)
        order = [source.fingerprint, plan.seed, self._start, self._stop, self._block]
        self.name = name_of(*order, self._left_out) if self._left_out else name_of(*order)
        self.epoch_end = self._stop - self._start
        self.batches_per_epoch = self._batches_in(self.epoch_end)
        if plan.epochs is None and not self.batches_per_epoch:
            raise UsageError(
                f"This share has {self.epoch_end:,} records and so no batch to repeat. "
                "Use fewer hosts or workers, or a smaller batch."
            )

    def batches(self, start: Position, end_epoch: int | None) -> Iterator[tuple[Position, Payloads]]:
        plan, position = self.plan, start.position
        for epoch in count(start.epoch) if end_epoch is None else range(start.epoch, end_epoch):
            buffers = in_background(self._buffers(epoch, position), 1)
            for records in in_batches(buffers, plan.batch_size):
                if plan.drop_remainder and len(records) < plan.batch_size:
                    break
                if self._is_short and position + plan.batch_size == self.epoch_end:
                    yield Position(epoch, self.epoch_end - 1), records[:-1]
                    position, records = self.epoch_end - 1, records[-1:]
                position += len(records)
                yield Position(epoch, position), records
            position = 0

    def after(self, start: Position, batches: int) -> Position:
        epoch, position = start
        if (beyond := batches - self._batches_in(self.epoch_end - position)) > 0:
            epochs, before = divmod(beyond - 1, max(1, self.batches_per_epoch))
            epoch, position, batches = epoch + 1 + epochs, 0, before + 1
        position += batches * self.plan.batch_size
        is_split = self._is_short and batches > 0 and position == self.epoch_end
        return Position(epoch, min(position - is_split, self.epoch_end))

    def replanned(self, **changes: Any) -> "ShareOrder":
        return ShareOrder(self._source, replace(self.plan, **changes))

    def named(self, name: object, hosts: Sequence[Share]) -> "ShareOrder":
        """The order that a state was saved in, as one of these hosts. Raises if there is none."""
        # A state overrides what was left to the defaults, since earlier releases had others.
        equal, sizes = self.plan.equal_batches, (None, self._source.assumed_record_bytes)
        for host, equal_batches, record_bytes in product(hosts, (equal, bool(equal)), sizes):
            plan = replace(self.plan, host=host, equal_batches=equal_batches)
            if (order := ShareOrder(self._source, plan, record_bytes)).name == name:
                return order
        raise UsageError(
            "This state is of another order of records. The data, split, seed, host, worker, "
            "equal_batches and buffer_bytes must be those that it was saved with. "
            "A run that uses global_batch_size from its start can resume on another count of hosts."
        )

    def _take_batches_of_worker(self) -> None:
        size, records = self.plan.batch_size, self._stop - self._start
        batches = self._batches_in(records)
        first, last = even_share(0, batches, *self.plan.worker, False)
        start, stop = (records if at == batches else min(at * size, records - 1) for at in (first, last))
        self._start, self._stop = self._start + start, self._start + stop
        self._is_short = self._is_short and last == batches

    def _batches_in(self, records: int) -> int:
        full, rest = divmod(records + (self._is_short and records > 0), self.plan.batch_size)
        return full + (rest > 0 and not self.plan.drop_remainder)

    def _buffers(self, epoch: int, position: int) -> Iterator[Payloads]:
        """The share's records from `position` on, shuffled a buffer at a time."""
        seed, size, source = self.plan.seed, self._block * _BLOCKS_IN_BUFFER, self._source
        kept, resume = source.records - self._left_out, self._start + position
        blocks = permutation(-(-kept // self._block), seed, epoch, 0)
        bounds = np.append(0, np.minimum(self._block, kept - blocks * self._block).cumsum())
        # The blocks start after the records that this epoch leaves out, and go round to them.
        turn = (seed + epoch + 1) * self._left_out % max(1, source.records)
        for start in range(resume - position % size, self._stop if resume < self._stop else 0, size):
            stop, ranges = min(start + size, self._stop), []
            for at in range(bounds.searchsorted(start, "right") - 1, bounds.searchsorted(stop, "left")):
                shift = turn + blocks[at] * self._block - bounds[at]
                ranges.append(range(max(start, bounds[at]) + shift, min(stop, bounds[at + 1]) + shift))
            records = Payloads.join(source.read(ranges))
            yield records[permutation(stop - start, seed, epoch, start + 1)[max(0, resume - start) :]]
