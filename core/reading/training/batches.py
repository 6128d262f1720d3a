"""Shuffled batches for training: the iterator, its state, and its passes for the frameworks."""

import functools
import multiprocessing
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from shardwright.dataset.shards import in_background
from shardwright.errors import UsageError, log_notice
from shardwright.reading.dataset import require
from shardwright.reading.tensors import INFINITE, UNKNOWN, Batch, Tensors, batch_dataset
from shardwright.reading.training.orders import ElasticOrder, ShareOrder
from shardwright.reading.training.plan import ALONE, Position, Share, checked_position

if TYPE_CHECKING:
    from shardwright.reading.training.pytorch import TorchBatches, TorchLoader

# Each has a `name`, which is a hash of all that decides it, and its last position as `epoch_end`.
Order = ShareOrder | ElasticOrder

_BATCHES_AHEAD = 2
_say_once = functools.cache(log_notice)
# Launchers set these to their count of processes, which may be one job's or each a job of its own.
_COUNTS = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_REMEDY = "Give host=(rank, count), or host=(0, 1) to read every record."


class TrainingBatches(Iterator[Batch]):
    """An iterator of NumPy batches that can say where it is, and go on from there."""

    def __init__(self, order: Order, tensors: Tensors, first: int = 0, at: Position | None = None) -> None:
        """`first` is the number of the first of the epochs."""
        self._tensors = tensors
        self._end_epoch = None if order.plan.epochs is None else first + order.plan.epochs
        self._origin = self._place = at or Position(first, 0)
        self._running: tuple[int, Iterator[tuple[Position, Batch]]] | None = None
        self._order = for_this_host(order, self._place, may_wait=True)

    @property
    def batches_per_epoch(self) -> int:
        return self._hosts_order().batches_per_epoch

    def __next__(self) -> Batch:
        order = self._hosts_order()
        if self._running is None or self._running[0] != os.getpid():  # A fork has none of the threads.
            tensors = self._tensors  # The threads must not hold `self`, so that dropping it stops them.
            records = order.batches(self._place, self._end_epoch)
            batches = ((place, tensors.batch(each)) for place, each in records)
            self._running = os.getpid(), in_background(batches, _BATCHES_AHEAD)
        try:
            self._place, batch = next(self._running[1])
        except BaseException:
            self._running = None  # So that a failure is met again, and never taken for the end.
            raise
        return batch

    def state_dict(self) -> dict[str, Any]:
        """The place just after the last batch, fit for JSON."""
        return self._state_at(self._place)

    def state_after(self, batches: int) -> dict[str, Any]:
        """The state so many batches on from the start, or from the loaded state. Nothing is read.

        It is for loops that get their batches through `for_torch()` or `for_tensorflow()`.
        """
        require(0, batches=batches)
        return self._state_at(self._hosts_order().after(self._origin, int(batches)))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved place. `batch_size` may differ; in the elastic order, hosts and workers."""
        order = self._hosts_order()
        # A state with no count of hosts comes from a reader that was given `host`, or that read every record.
        may_be_whole = order.plan.finds_host and not order.plan.is_global and "hosts" not in state
        order = order.named(state.get("order"), [order.plan.host, *[ALONE] * may_be_whole])
        self._origin = self._place = checked_position(state, order.epoch_end)
        if may_be_whole and order.plan.host == ALONE:
            order.plan = replace(order.plan, finds_host=False)
        self._order, self._running = order, None

    def torch_loader(self, num_workers: int = 0, **options: Any) -> "TorchLoader":
        """A `DataLoader` of these batches for PyTorch, Accelerate or Lightning, which can save and resume.

        Each pass over it goes on to new epochs. `options` are those of `DataLoader`, such as `pin_memory`.
        """
        from shardwright.reading.training.pytorch import LoaderPasses, TorchLoader

        return TorchLoader(LoaderPasses(self), num_workers=num_workers, **options)

    def for_torch(self) -> "TorchBatches":
        """The same batches for `DataLoader(..., batch_size=None)`, whose workers divide them."""
        from shardwright.reading.training.pytorch import TorchBatches

        return TorchBatches(self)

    def for_tensorflow(self) -> Any:
        """The same batches as a `tf.data.Dataset`. Each pass over it goes on to new epochs."""
        passes = Passes(self)
        order = passes._hosts_order()
        epochs, hosts, workers = order.plan.epochs, order.plan.host[1], order.plan.worker[1]
        takes_turns = isinstance(order, ElasticOrder) and workers > 1
        is_whole = passes._start == (passes._first_epoch, 0) and not takes_turns
        length = INFINITE if epochs is None else epochs * order.batches_per_epoch if is_whole else UNKNOWN
        return batch_dataset(lambda: passes._next_pass(order), self._tensors, length, hosts * workers > 1)

    def __getstate__(self) -> dict[str, Any]:
        self._hosts_order()  # A worker that is spawned has no process group to ask.
        return {**vars(self), "_running": None}

    def _hosts_order(self) -> Order:
        if (order := for_this_host(self._order, self._place)) is not self._order:
            self._order, self._running = order, None
        return order

    def _state_at(self, place: Position) -> dict[str, Any]:
        order = self._hosts_order()
        found = {"hosts": order.plan.host[1]} if order.plan.finds_host and not order.plan.is_global else {}
        return {"epoch": place.epoch, "position": place.position, "order": order.name, **found}


class Passes:
    """Batches as PyTorch and TensorFlow take them: a dataset that is passed over again and again.

    Each pass has `epochs` epochs. The first is what remains of the one in which the batches were resumed.
    """

    def __init__(self, batches: TrainingBatches) -> None:
        self._batches, self._order = batches, batches._order
        self._origin = self._start = batches._origin
        epoch, epochs = self._start.epoch, self._order.plan.epochs
        self._first_epoch = epoch - epoch % epochs if epochs else epoch

    def _hosts_order(self) -> Order:
        self._order = for_this_host(self._order, self._origin)
        return self._order

    def _next_pass(self, order: Order) -> TrainingBatches:
        if self._batches._origin != self._origin:
            raise UsageError("Call load_state_dict() before for_torch() or for_tensorflow(), not after.")
        this = TrainingBatches(order, self._batches._tensors, self._first_epoch, self._start)
        if this._end_epoch is not None:
            self._begin_at(this._end_epoch)
        return this

    def _begin_at(self, epoch: int) -> None:
        self._first_epoch, self._start = epoch, Position(epoch, 0)


def for_this_host(order: Order, place: Position, may_wait: bool = False) -> Order:
    """The order as this host reads it. A run may start after its reader was made, so ask before each use."""
    if not order.plan.finds_host or order.plan.host != ALONE:
        return order
    host, teller = _running_host(may_wait)
    if host == ALONE:
        return order
    if divided := next((each.name for each in order.sources if "even_splits(" in each.name), None):
        raise UsageError(f"{divided} may be this host's share already, and would be divided again. {_REMEDY}")
    if any(place) and not order.plan.is_global:
        raise UsageError(
            f"These batches were read or resumed before {teller} told of {host[1]:,} hosts. "
            f"Make them once the run has started. {_REMEDY}"
        )
    if not multiprocessing.current_process().daemon:  # A loader starts its workers again for each epoch.
        _say_once(f"Reading as host {host[0]} of {host[1]}, according to {teller}. host= can say otherwise.")
    return order.replanned(host=host)


def _running_host(may_wait: bool) -> tuple[Share, str]:
    """This host, and what names it. Only frameworks that already run are asked, so none is started."""
    told = {}
    if (torch := sys.modules.get("torch.distributed")) and torch.is_available() and torch.is_initialized():
        told[torch.get_rank(), torch.get_world_size()] = "torch.distributed"
    if (jax := sys.modules.get("jax")) and getattr(jax.distributed, "is_initialized", lambda: True)():
        told[jax.process_index(), jax.process_count()] = "JAX"
    if several := [(host, teller) for host, teller in told.items() if host != ALONE]:
        if len(several) > 1:
            raise UsageError(f"torch.distributed and JAX disagree on which host this is. {_REMEDY}")
        return several[0]
    name = next((name for name in _COUNTS if os.environ.get(name, "1") not in ("", "1")), None)
    if name is None or os.environ.get("WORLD_SIZE") == "1" or "torch.distributed" in told.values():
        return ALONE, ""
    rank, count = os.environ.get("RANK", ""), os.environ[name]
    if name == "WORLD_SIZE" and rank.isdecimal() and count.isdecimal() and int(rank) < int(count):
        return (int(rank), int(count)), "RANK and WORLD_SIZE"
    if may_wait:
        return ALONE, ""
    raise UsageError(f"{name} is {count}, but nothing tells which of those hosts this is. {_REMEDY}")
