"""Sharing work out among the workers."""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from shardwright.base.pickling import SharedInProcess
from shardwright.runtime.machine import default_workers
from shardwright.runtime.runtime import Executor, Runtime, Scratch

Key = Callable[[Any], Any]


def spreading(key: Key) -> beam.PTransform:
    """Has the runner share elements out, evenly where their keys are distinct."""
    return (
        "Key" >> beam.Map(lambda element: (repr(key(element)), element))
        | "Group" >> beam.GroupByKey()
        | "Unkey" >> beam.FlatMap(lambda group: group[1])
    )


class Share(beam.PTransform):
    """Has each local worker take the next element, by `order`, once it is free. One step must follow.

    A cluster's runner moves work between workers by itself, so there this does nothing.
    """

    def __init__(self, runtime: Runtime, order: Key) -> None:
        super().__init__()
        self._runtime, self._order = runtime, order

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        runtime = self._runtime
        if not runtime.scratch:
            return elements
        return (
            elements
            | "Queue" >> beam.ParDo(_QueueFn(runtime.scratch, runtime.executor, self._order))
            | "Group" >> beam.GroupByKey()
            | "Take" >> beam.FlatMapTuple(_take)
        )


def spread_on_a_cluster(
    runtime: Runtime, elements: beam.PCollection, label: str, key: Key
) -> beam.PCollection:
    return elements if runtime.is_local else elements | label >> spreading(key)


class Queue(SharedInProcess):
    """A worker that starts again gets again what it had taken, so a bundle can be repeated."""

    def __init__(self, elements: list[Any]) -> None:
        super().__init__()
        self._elements, self._next = elements, 0
        self._taken: dict[int, list[Any]] = {}
        self._lock = threading.Lock()

    def taken_by(self, worker: int) -> Iterator[Any]:
        taken = self._taken.setdefault(worker, [])
        yield from taken
        while True:
            with self._lock:
                if self._next == len(self._elements):
                    return
                taken.append(self._elements[self._next])
                self._next += 1
            yield taken[-1]

    def close(self) -> None:
        """Frees nothing, since a worker may still come for an element after its run has failed."""


class _QueueFn(beam.DoFn):
    def __init__(self, scratch: Scratch, executor: Executor, order: Key) -> None:
        self._scratch, self._executor, self._order = scratch, executor, order

    def start_bundle(self) -> None:
        self._elements: list[Any] = []

    def process(self, element: Any) -> None:
        self._elements.append(element)

    def finish_bundle(self) -> Iterator[Any]:
        elements, self._elements = sorted(self._elements, key=self._order), []
        if elements:
            queue = self._scratch.keep(Queue(elements))
            # Prism chooses its own count of threads. A worker that is given two numbers takes them in turn.
            for worker in range(max(self._executor.workers, default_workers())):
                yield GlobalWindows.windowed_value((worker, queue))


def _take(worker: int, queues: Iterable[Queue]) -> Iterator[Any]:
    for queue in queues:
        yield from queue.taken_by(worker)
