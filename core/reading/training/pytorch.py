"""Training batches for PyTorch: a loader of our own, and a dataset for the user's."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from shardwright.errors import UsageError
from shardwright.reading.dataset import require
from shardwright.reading.tensors import Batch, Tensors
from shardwright.reading.training.batches import Order, Passes, TrainingBatches, for_this_host
from shardwright.reading.training.orders import ElasticOrder
from shardwright.reading.training.plan import ALONE, Position, checked_position, name_of

_MOST_LOCAL_HOSTS, _MOST_WORKERS = 64, 256
_ENDLESS = "With epochs=None the batches never end"


class TorchLoader(DataLoader):  # type: ignore[misc]
    """Reads its host's share, goes on to new epochs with each pass, and knows its place."""

    # With these, Accelerate's `prepare` does not divide the share again, and `save_state` saves the place.
    _is_accelerate_prepared = use_stateful_dataloader = True

    def __init__(self, dataset: "LoaderPasses", **options: Any) -> None:
        if options.get("batch_size") or not options.get("in_order", True):
            raise UsageError("torch_loader() gives batches as they are: leave out batch_size and in_order.")
        # Workers learn of their epoch as they start, so they cannot persist.
        self._options = options | {"batch_size": None, "persistent_workers": False}
        self._options.setdefault("collate_fn", _to_tensors)
        super().__init__(dataset, **self._options)
        self.__dict__["sampler"] = dataset  # Lightning tells the epoch only to a sampler.

    @property
    def epoch(self) -> int:
        """The number of the next pass, as `set_epoch` counts."""
        return int(self.dataset.next_start().epoch // (self.dataset.epochs or 1))

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass. The one that was resumed keeps its place."""
        self.dataset.set_epoch(epoch)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        accelerate = sys.modules.get("accelerate")
        for batch in self.dataset.next_pass(self._options):
            if accelerate and accelerate.state.is_initialized():  # As a loader that it prepared would.
                batch = accelerate.utils.send_to_device(batch, accelerate.PartialState().device)
            yield batch

    def state_dict(self) -> dict[str, Any]:
        """The place just after the last batch. It is the same on every host, so one may save it for all."""
        return {**self.dataset.place._asdict(), "order": self._name()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("order") != self._name():
            raise UsageError(
                "This state is not of this loader. The data, split, seed, batch size and buffer_bytes must "
                "be as they were, and without global_batch_size the counts of hosts and workers too."
            )
        self.dataset.resume(state)

    def _name(self) -> str:
        order = self.dataset.order
        if isinstance(order, ElasticOrder):
            return order.name
        hosts, workers = order.plan.host[1], max(1, self.num_workers)
        first = order.replanned(host=(0, hosts))
        return name_of(first.name, hosts, workers, order.plan.batch_size, order.plan.drop_remainder)


class LoaderPasses(IterableDataset):  # type: ignore[misc]
    """Where a loader is, in batches. It stands apart, since Lightning may make the loader again."""

    def __init__(self, batches: TrainingBatches) -> None:
        _check_divisible(batches)
        self._batches, self._order, self.epochs = batches, batches._order, batches._order.plan.epochs
        self.place = self._origin = batches._origin
        self._is_under_way, self._is_resumed = False, any(self.place)

    @property
    def order(self) -> Order:
        self._order = for_this_host(self._order, self._origin)
        return self._order

    def resume(self, state: Mapping[str, Any]) -> None:
        most = self.order.replanned(host=(0, self.order.plan.host[1])).batches_per_epoch  # Of any host.
        self.place, self._is_resumed = checked_position(state, most), True
        is_last_epoch = self.epochs and (self.place.epoch + 1) % self.epochs == 0
        self._is_under_way = bool(is_last_epoch and self.place.position == most)

    def next_start(self) -> Position:
        return Position(self._end_epoch(), 0) if self._is_under_way and self.epochs else self.place

    def set_epoch(self, epoch: int) -> None:
        require(0, epoch=epoch)
        if self.epochs is None:  # Lightning also reads such a loader ahead, so its place would be wrong.
            raise UsageError(
                f"{_ENDLESS}, so no pass can be chosen. Give epochs=1, and the trainer its limit."
            )
        current = self.place.epoch // self.epochs
        if self._is_resumed and epoch < current:
            raise UsageError(f"This loader was resumed in epoch {current}, then set back to epoch {epoch}.")
        if not (self._is_resumed and epoch == current):
            self.place = Position(int(epoch) * self.epochs, 0)
        self._is_under_way = False

    def next_pass(self, options: Mapping[str, Any]) -> Iterator[Any]:
        if self._batches._origin != self._origin:
            raise UsageError("Call load_state_dict() of the batches before torch_loader(), not after.")
        self.place, self._is_under_way, self._is_resumed = self.next_start(), True, False
        order = self.order.replanned(epochs=1, whole_batches=True, finds_host=False)
        end = self.epochs and self._end_epoch()
        while self.place.epoch != end:
            epoch, done = self.place
            loader = DataLoader(_Epoch(order, self._batches._tensors, self.place), **options)
            for position, batch in enumerate(loader, 1):
                self.place = Position(epoch, done + position)
                yield batch
            self.place = Position(epoch + 1, 0)
        self._is_under_way = False

    def __len__(self) -> int:
        return _passes_epochs(self.epochs) * self.order.batches_per_epoch

    def __iter__(self) -> Iterator[Any]:
        raise UsageError(
            "A torch_loader() cannot be rebuilt from its dataset. It resumes by itself once its state is "
            "loaded, so leave out skip_first_batches. For a loader of your own, use for_torch()."
        )

    def _end_epoch(self) -> int:
        epochs = _passes_epochs(self.epochs)
        return (self.place.epoch // epochs + 1) * epochs


class _Epoch(IterableDataset):  # type: ignore[misc]
    """What is left of an epoch. A loader takes its workers in turn, and always starts with the first."""

    def __init__(self, order: Order, tensors: Tensors, start: Position) -> None:
        self._order, self._tensors, self._start = order, tensors, start

    def __iter__(self) -> Iterator[Batch]:
        (index, workers), (epoch, done) = _worker(), self._start
        worker = (index + done) % workers
        order = self._order.replanned(worker=(worker, workers))
        start = order.after(Position(epoch, 0), len(range(worker, done, workers)))
        return TrainingBatches(order, self._tensors, epoch, start)


class _InTransit(Batch):
    """Arrives as tensors. PyTorch would send each tensor through a shared file of its own, which is slow."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _to_tensors, (dict(self),)


def _to_tensors(batch: Batch) -> Any:
    if get_worker_info():
        return _InTransit(batch)
    return {key: each if each.dtype.hasobject else torch.from_numpy(each) for key, each in batch.items()}


class TorchBatches(Passes, IterableDataset):  # type: ignore[misc]
    """Each pass starts at the epoch after the last one, though a loader makes it in copies that then end."""

    def __init__(self, batches: TrainingBatches) -> None:
        _check_divisible(batches)
        super().__init__(batches)
        self._latest_first_epoch: int | None = None
        # For each worker, its next pass's first epoch, or -1. Hosts that one process starts share this too.
        self._next = torch.full((_MOST_LOCAL_HOSTS, _MOST_WORKERS), -1).share_memory_()
        # Up to 0.2, workers divided records, not batches. Once such a state is loaded, this counts them.
        self._earlier_workers = torch.zeros(()).share_memory_()

    def set_epoch(self, epoch: int) -> None:
        """Choose the first epoch of the next pass. The resumed epoch keeps its place."""
        self._check_not_prepared()
        if epoch not in (self._first_epoch, self._start.epoch):
            self._begin_at(epoch)
        self._next_epochs()[:] = self._first_epoch

    def __iter__(self) -> TrainingBatches:
        (worker, workers), next_epochs = _worker(), self._next_epochs()
        if int(next_epochs[worker]) not in (-1, self._first_epoch):
            self._begin_at(int(next_epochs[worker]))
        self._latest_first_epoch = self._first_epoch
        order, is_whole = self._hosts_order(), not self._earlier_workers
        this = self._next_pass(order.replanned(worker=(worker, workers), whole_batches=is_whole))
        next_epochs[worker] = next_epochs[workers:] = self._first_epoch
        return this

    def __len__(self) -> int:
        """The batches in a whole pass."""
        order, workers = self._hosts_order(), int(self._earlier_workers)
        is_whole = isinstance(order, ElasticOrder) or not workers
        shares = [order] if is_whole else [order.replanned(worker=(each, workers)) for each in range(workers)]
        return _passes_epochs(order.plan.epochs) * sum(share.batches_per_epoch for share in shares)

    def __bool__(self) -> bool:
        return True

    def state_dict(self) -> dict[str, int]:
        """Which pass is under way. A StatefulDataLoader restores this, and then its iterator's state."""
        latest = self._latest_first_epoch
        first = self._first_epoch if latest is None else latest
        return {"first_epoch": first, "whole_batches": not self._earlier_workers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        epoch, (worker, workers) = state.get("first_epoch"), _worker()
        if not isinstance(epoch, int) or epoch < 0:
            raise UsageError(
                "This is not a state of for_torch(). Load a state of the training batches into those, first."
            )
        self._begin_at(epoch)
        self._next_epochs()[worker], self._latest_first_epoch = epoch, None
        self._earlier_workers.fill_(0 if state.get("whole_batches") else workers)

    def __getstate__(self) -> dict[str, Any]:
        self._hosts_order()  # A worker that is spawned has no process group to ask.
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._next.share_memory_()  # Only a pickle for another process keeps it shared.

    def _hosts_order(self) -> Order:
        order = super()._hosts_order()
        if self._earlier_workers and order.plan.equal_batches is None:
            return order.replanned(equal_batches=False)
        return order

    def _next_epochs(self) -> Any:
        return self._next[self._hosts_order().plan.host[0] % _MOST_LOCAL_HOSTS]

    def _check_not_prepared(self) -> None:
        """A loader that Accelerate prepared sets the epoch on every host, as its pass starts."""
        if (accelerate := sys.modules.get("accelerate")) and self._hosts_order().plan.host != ALONE:
            dataset = getattr(accelerate.state.GradientState().active_dataloader, "dataset", None)
            if self in (dataset, getattr(dataset, "dataset", None)):
                raise UsageError(
                    "Accelerate's prepare() would divide this host's share among the hosts again. "
                    "Use torch_loader(), or give host=(0, 1) and let Accelerate divide the records."
                )


def _worker() -> tuple[int, int]:
    info = get_worker_info()
    return (info.id, info.num_workers) if info else ALONE


def _passes_epochs(epochs: int | None) -> int:
    if epochs is None:
        raise TypeError(f"{_ENDLESS}, and so have no length.")
    return epochs


def _check_divisible(batches: TrainingBatches) -> None:
    if batches._order.plan.worker[1] != 1:
        raise UsageError("A loader divides the batches among its workers itself, so leave out worker=.")
    if batches._origin.position and not isinstance(batches._order, ElasticOrder):
        raise UsageError(
            "A loader divides the records among its workers from an epoch's start. To resume within one, "
            "use global_batch_size, or save and load the state of a torch_loader()."
        )
