"""How elements move between workers: sorted apart, merged, and shared out."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from shardwright.base.pickling import SharedInProcess
from shardwright.runtime.pool import default_workers
from shardwright.runtime.runtime import Runtime

Key = Callable[[Any], Any]


def apart(kind: type) -> beam.PTransform:
    """Gives two PCollections: all the other elements, and those of this kind."""
    return beam.Partition(lambda element, _: int(isinstance(element, kind)), 2)


def merging(empty: Callable[[], Any]) -> beam.PTransform:
    """Combines values that have a `merge` method into one."""
    return beam.CombineGlobally(lambda many: functools.reduce(lambda a, b: a.merge(b), many, empty()))


def spreading(key: Key) -> beam.PTransform:
    """Has the runner share elements out, evenly where their keys are distinct."""
    return (
        "Key" >> beam.Map(lambda element: (repr(key(element)), element))
        | "Group" >> beam.GroupByKey()
        | "Unkey" >> beam.FlatMap(lambda group: group[1])
    )


def spread_on_a_cluster(runtime: Runtime, elements: beam.PCollection, label: str, key: Key) -> Any:
    return elements if runtime.is_local else elements | label >> spreading(key)


def share_locally(runtime: Runtime, elements: beam.PCollection, label: str, order: Key) -> Any:
    """Has each local worker take the next element, by `order`, once it is free. One step must follow.

    A cluster's runner moves work between workers by itself, so there this does nothing.
    """
    taking = (
        "Queue" >> beam.ParDo(_QueueFn(runtime, order))
        | "Group" >> beam.GroupByKey()
        | "Take" >> beam.FlatMapTuple(_take)
    )
    return elements | label >> taking if runtime.is_local else elements


class Queue(SharedInProcess):
    """A worker that starts again gets again what it had taken, so a bundle can be repeated."""

    def __init__(self, elements: list[Any]) -> None:
        super().__init__()
        self._waiting = deque(elements)  # Threads may share one with no lock.
        self._taken: dict[int, list[Any]] = {}

    def taken_by(self, worker: int) -> Iterator[Any]:
        taken = self._taken.setdefault(worker, [])
        yield from taken
        with suppress(IndexError):  # None is left.
            while True:
                taken.append(self._waiting.popleft())
                yield taken[-1]

    def close(self) -> None:
        """Frees nothing, since a worker may still come for an element after its run has failed."""


class _QueueFn(beam.DoFn):
    def __init__(self, runtime: Runtime, order: Key) -> None:
        self._runtime, self._order = runtime, order

    def start_bundle(self) -> None:
        self._elements: list[Any] = []

    def process(self, element: Any) -> None:
        self._elements.append(element)

    def finish_bundle(self) -> Iterator[Any]:
        elements, self._elements = sorted(self._elements, key=self._order), []
        if elements:
            queue = self._runtime.keep(Queue(elements))
            # Prism chooses its own count of threads. A worker that is given two numbers takes them in turn.
            for worker in range(max(self._runtime.workers, default_workers())):
                yield GlobalWindows.windowed_value((worker, queue))


def _take(worker: int, queues: Iterable[Queue]) -> Iterator[Any]:
    for queue in queues:
        yield from queue.taken_by(worker)
