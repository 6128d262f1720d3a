"""The two orders in which training reads records, by arithmetic alone. Saved states depend on all of it.

`ShareOrder` is that of `batch_size=`. An epoch is the records in contiguous blocks, and the blocks in a
seeded order. Each host and worker takes one stretch of that order. It reads a buffer's worth of blocks at a
time and shuffles the records in it. So any position can be reached, and the state is two numbers.

`ElasticOrder` is that of `global_batch_size=` and of a mix. A source is drawn from one record at a time, and
draws are numbered. Each epoch turns the source by a seeded amount and cuts it into contiguous stripes, which
the draws visit in turn. A stripe is read a block at a time, in a seeded order, and each block is shuffled. A
step's draws are lined up by stripe before the hosts divide them, so that a host keeps to its own stripes and
fetches little else.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from itertools import count, pairwise, product
from typing import Any

import numpy as np
import xxhash

from shardwright.base.vectors import Integers
from shardwright.dataset.shards import in_background
from shardwright.errors import UsageError
from shardwright.reading.training.plan import Batching, Position, Share, TrainingSource, name_of, permutation
from shardwright.records.frames import Payloads, in_batches
from shardwright.splits.expression import even_share

_BLOCKS_IN_BUFFER = 16
_MOST_UNDERESTIMATE = 2  # Up to this factor, the first release's size of a record stands, and so its order.
_FEW_IN_A_STRIPE = 16
_FEISTEL_ROUNDS = 6
_FEWEST_STRIPES = 64
_BLOCK_BYTES = 1_000_000  # Stripes double in number rather than let blocks grow to twice this.
_LEAST_PART_OF_BUFFER = Fraction(1, 8)  # So that a light source's blocks are still worth a request.
_SPANS_IN_BUFFER = 4  # A span is the steps that are worked out together.
_MOST_IN_SPAN = 1 << 17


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


@dataclass(frozen=True)
class Stripes:
    """One source's order. Blocks are numbered through all epochs, in rounds of one for each stripe."""

    records: int
    drawn: int  # In each epoch.
    count: int
    block_records: int
    seed: tuple[int, ...]

    @staticmethod
    def of(records: int, drawn: int, count: int, most_in_block: int, seed: tuple[int, ...]) -> "Stripes":
        """With blocks of one size, as nearly as may be."""
        longest = -(-records // count)
        return Stripes(records, drawn, count, -(-longest // -(-longest // most_in_block)), seed)

    def locate(self, draws: Integers) -> tuple[Integers, Integers]:
        """Each draw's block, and its place in the block's shuffled order."""
        epochs, positions = np.divmod(draws, self.drawn)
        depths, stripes = np.divmod(positions, self.count)
        rounds, places = np.divmod(depths, self.block_records)
        return (epochs * self._rounds + rounds) * self.count + stripes, places

    def block(self, number: int) -> tuple[range, tuple[int, ...]]:
        """Its records, which may reach past the source's last one, and the seed of their order."""
        serial, stripe = divmod(number, self.count)
        epoch, turn = divmod(serial, self._rounds)
        length = -(-(self.records - stripe) // self.count)
        full = length // self.block_records
        which = _permuted(turn, full, (*self.seed, epoch, stripe)) if turn < full else full
        offset = which * self.block_records
        start = (_stripe_starts(self, epoch)[stripe] + offset) % self.records
        stop = start + min(self.block_records, length - offset)
        return range(start, stop), (*self.seed, epoch, stripe, turn)

    @property
    def _rounds(self) -> int:
        return -(-self.records // (self.count * self.block_records))


@dataclass(frozen=True)
class DrawOrder:
    """Which draws of which sources make up each step, and in what order."""

    batch_size: int
    shares: tuple[Fraction, ...]
    groups: int  # Draws that are equal modulo this stand together in a batch.

    def drawn_before(self, steps: Sequence[int]) -> Integers:
        """For each step and source. Each source takes its share of what those before it left."""
        left, share_left, counts = [step * self.batch_size for step in steps], sum(self.shares), []
        for share in self.shares:
            top, bottom = (share / share_left).as_integer_ratio()
            counts.append([(2 * total * top + bottom) // (2 * bottom) for total in left])
            left = [total - taken for total, taken in zip(left, counts[-1], strict=True)]
            share_left -= share
        return np.array(counts, np.int64).T

    def draws(self, steps: range, start: int, stop: int) -> tuple[Integers, Integers]:
        """The source and the draw at places `start` to `stop` of each of the steps."""
        begins = self.drawn_before(steps)[:, None, :]
        ends = self.drawn_before([step + 1 for step in steps])[:, None, :]
        # The groups go by their reversed bits, so that any run of draws falls evenly on the hosts.
        scattered = np.argsort([f"{group:032b}"[::-1] for group in range(self.groups)])
        firsts = begins + (scattered[:, None] - begins) % self.groups
        counts = -((firsts - ends) // self.groups).reshape(len(steps), -1)
        afters = counts.cumsum(axis=1)
        befores = afters - counts
        lows = befores.clip(start, stop)
        taken = (afters.clip(start, stop) - lows).ravel()
        # Each (step, group, source) gives a run of draws that lie `groups` apart.
        passed = (lows - befores).ravel() - (taken.cumsum() - taken)
        draws = np.repeat(firsts.ravel() + passed * self.groups, taken)
        sources = np.repeat(np.arange(len(taken)) % len(self.shares), taken)
        return sources, draws + np.arange(len(draws)) * self.groups


@lru_cache(64)
def _stripe_starts(stripes: Stripes, epoch: int) -> list[int]:
    """Stripes that follow one another lie far apart, so that even a small batch spans a sorted source."""
    count = stripes.count
    if stripes.records < _FEW_IN_A_STRIPE * count:  # Shuffling within such stripes would change too little.
        as_stored = permutation(count, *stripes.seed, epoch)
    else:
        stride = next(each for each in range(count * 618 // 1000, 2 * count) if math.gcd(each, count) == 1)
        as_stored = (np.arange(count) * stride % count).argsort()
    starts, at = [0] * count, int(name_of(*stripes.seed, epoch), 16) % stripes.records
    for stripe in as_stored.tolist():
        starts[stripe] = at
        at += -(-(stripes.records - stripe) // count)
    return starts


def _permuted(index: int, size: int, seed: tuple[int, ...]) -> int:
    """One entry of a seeded permutation: a Feistel network, applied until it lands within `size`."""
    bits = max(1, ((size - 1).bit_length() + 1) // 2)
    key = int(name_of(*seed), 16)
    while True:
        high, low = divmod(index, 1 << bits)
        for turn in range(_FEISTEL_ROUNDS):
            high, low = low, high ^ xxhash.xxh3_64_intdigest(b"%d %d" % (turn, low), key) % (1 << bits)
        index = high << bits | low
        if index < size:
            return index


class ElasticOrder:
    """Positions count steps. Without `shares` there is one source, and no batch spans two of its epochs."""

    def __init__(
        self, sources: Sequence[TrainingSource], shares: Sequence[Fraction] | None, plan: Batching
    ) -> None:
        self.plan, self.sources, self._shares = plan, sources, shares
        self._size = size = plan.batch_size * (1 if plan.is_global else plan.host[1])
        records = sum(source.records for source in sources)
        if size % plan.host[1]:
            raise UsageError(f"{plan.host[1]:,} hosts cannot divide a global_batch_size of {size:,} equally.")
        if records < size and not shares:
            raise UsageError(
                f"{sources[0].name} has {records:,} records, and so no batch of {size:,}. "
                "Use a smaller global_batch_size."
            )
        self.epoch_end = self.batches_per_epoch = max(1, records // size)

        doublings = (plan.buffer_bytes // (_FEWEST_STRIPES * _BLOCK_BYTES)).bit_length() - 1
        stripes = _FEWEST_STRIPES << max(0, doublings)
        shares, groups = tuple(shares or [Fraction(1)]), min(size, stripes)
        self.draw_order = DrawOrder(size, shares, groups)
        stripes += -stripes % groups  # So that a stripe stays in one group.
        loads = [share * each.record_bytes for share, each in zip(shares, sources, strict=True)]
        self._stripes = [
            self._stripes_of(number, stripes, max(load / sum(loads), _LEAST_PART_OF_BUFFER))
            for number, load in enumerate(loads)
        ]
        in_span = min(plan.buffer_bytes // sum(loads) // _SPANS_IN_BUFFER, _MOST_IN_SPAN, records)
        self._span = max(1, in_span // (size * plan.worker[1]))
        order: list[object] = [size, *shares]
        for source, each in zip(sources, self._stripes, strict=True):
            order += [source.fingerprint, each.drawn, each.count, each.block_records, *each.seed]
        self.name = name_of("elastic", *order)

    def batches(self, start: Position, end_epoch: int | None) -> Iterator[tuple[Position, Payloads]]:
        """Workers take the steps in turn. Those that have given as many batches are at the same place."""
        (worker, workers), size = self.plan.worker, self._size // self.plan.host[1]
        step, end = self.step_at(start), None if end_epoch is None else end_epoch * self.epoch_end
        for span in in_background(self._spans(step + worker, end), _SPANS_IN_BUFFER):
            for at in range(0, len(span), size):
                step += workers
                yield self._place_at(step if end is None else min(step, end)), span[at : at + size]

    def after(self, start: Position, batches: int) -> Position:
        return self._place_at(self.step_at(start) + batches * self.plan.worker[1])

    def replanned(self, **changes: Any) -> "ElasticOrder":
        return ElasticOrder(self.sources, self._shares, replace(self.plan, **changes))

    def named(self, name: object, hosts: Sequence[Share]) -> "ElasticOrder":
        for host in hosts:
            if (order := self.replanned(host=host)).name == name:
                return order
        raise UsageError(
            "This state is of another order of records. The data, split, weights, seed, "
            "global_batch_size and buffer_bytes must be those that it was saved with."
        )

    def _stripes_of(self, number: int, stripes: int, part_of_buffer: Fraction) -> Stripes:
        source, plan = self.sources[number], self.plan
        drawn = source.records if self._shares else self.epoch_end * self._size
        in_block = max(1, plan.buffer_bytes * part_of_buffer // (stripes * source.record_bytes))
        stripes = 1 if source.records <= in_block else stripes
        return Stripes.of(source.records, drawn, stripes, in_block, (plan.seed, number))

    def step_at(self, place: Position) -> int:
        return place.epoch * self.epoch_end + place.position

    def _place_at(self, step: int) -> Position:
        epoch = max(0, step - 1) // self.epoch_end
        return Position(epoch, step - epoch * self.epoch_end)

    def _spans(self, first: int, end: int | None) -> Iterator[Payloads]:
        (host, hosts), workers = self.plan.host, self.plan.worker[1]
        size, stride = self._size // hosts, self._span * workers
        readers = [_BlockReader(*each) for each in zip(self.sources, self._stripes, strict=True)]
        for start in count(first, stride) if end is None else range(first, end, stride):
            steps = range(start, start + stride if end is None else min(start + stride, end), workers)
            sources, draws = self.draw_order.draws(steps, host * size, (host + 1) * size)
            if len(readers) == 1:
                yield readers[0].take(draws)
            else:
                groups, rows = _grouped(sources)
                taken = [readers[number].take(draws[where]) for number, where in groups.items()]
                yield Payloads.join(taken)[rows]


class _BlockReader:
    """Gives one source's draws, which must not go back. It holds a block until its round has passed."""

    def __init__(self, source: TrainingSource, stripes: Stripes) -> None:
        self._source, self._stripes = source, stripes
        self._held: dict[int, Payloads] = {}
        self._whole: list[Payloads] = []

    def take(self, draws: Integers) -> Payloads:
        numbers, places = self._stripes.locate(draws)
        groups, rows = _grouped(numbers)
        oldest = min(groups) // self._stripes.count * self._stripes.count
        self._held = {number: block for number, block in self._held.items() if number >= oldest}
        lacking = {number: self._stripes.block(number) for number in groups if number not in self._held}
        if self._stripes.count == 1:  # The source is one block, which is read once however often it repeats.
            self._whole = self._whole or self._source.read([range(self._source.records)])
            read = self._whole * len(lacking)
        else:
            read = self._source.read([block for block, _ in lacking.values()])
        for (number, (block, seed)), records in zip(lacking.items(), read, strict=True):
            self._held[number] = records[permutation(len(block), *seed)]
        return Payloads.join([self._held[number][places[where]] for number, where in groups.items()])[rows]


def _grouped(keys: Integers) -> tuple[dict[int, Integers], Integers]:
    """Where each key stands; and for each place, its row among those groups laid end to end."""
    least = keys.min()
    # NumPy sorts narrow integers in linear time.
    order = (keys - least).astype(np.min_scalar_type(keys.max() - least)).argsort(kind="stable")
    cuts = [0, *(np.flatnonzero(np.diff(keys[order])) + 1).tolist(), len(keys)]
    rows = np.empty_like(order)
    rows[order] = np.arange(len(order))
    return {int(keys[order[start]]): order[start:stop] for start, stop in pairwise(cuts)}, rows
