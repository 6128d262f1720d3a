"""Pools of worker processes, and how a local run's tasks move to one once its threads wait for the GIL.

Threads come first, since they need no start and no second Python. A task that fails in a process, for any
reason, is done again in its thread, so results and errors are the same either way.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from shardwright import storage
from shardwright.runtime.machine import default_workers, seconds_waited_for_a_core
from shardwright.runtime.progress import StoppedError
from shardwright.runtime.worker import Check, Worker

SECONDS_MEASURED = 2.0  # Of each thread's work, before the use of the cores is judged.
SECONDS_WAITED = 0.0  # For a process that is still starting. The thread had better work on meanwhile.
_SECONDS_TO_EXIT = 2.0

# Threads that wait for the GIL keep one core busy, and leave others idle. Those that wait for a disk do not.
_LEAST_CORES, _MOST_SHARE_OF_CORES = 0.9, 0.75


class Pool:
    """A thread takes a process, calls it, and gives it back. They all start when the first is asked for."""

    def __init__(self, size: int) -> None:
        self.size, self.is_closed = size, False
        self._workers: list[Worker] = []
        self._idle: list[Worker] = []
        self._changed = threading.Condition()

    def take(self, seconds: float | None = None) -> Worker | None:
        """The one that has been idle the longest. None once closed, or if none comes free in that time."""
        with self._changed:
            while not self.is_closed and len(self._workers) < self.size:
                self._workers.append(worker := Worker())
                self._welcome(worker)
            self._changed.wait_for(lambda: self._idle or self.is_closed, seconds)
            return self._idle.pop(0) if self._idle and not self.is_closed else None

    def give_back(self, worker: Worker) -> None:
        with self._changed:
            self._idle.append(worker)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self.is_closed = True
            self._changed.notify_all()
        deadline = time.monotonic() + _SECONDS_TO_EXIT
        for worker in self._workers:
            worker.dismiss()
        for worker in self._workers:
            worker.reap(deadline)

    def _welcome(self, worker: Worker) -> None:
        self.give_back(worker)


class StandbyPool(Pool):
    """For a run's own tasks. Each process calls `prepare` before it can be taken."""

    is_wanted = False

    def __init__(self, size: int, prepare: Callable[[], object]) -> None:
        super().__init__(size)
        self._prepare = prepare
        self._most_cores = _MOST_SHARE_OF_CORES * min(size, default_workers())
        self._seconds = self._cpu_seconds = 0.0

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Wraps a task that a thread does itself, and that a process could have done."""
        if self.is_wanted or self._most_cores <= _LEAST_CORES:  # No measure could change the verdict.
            yield
            return
        started, cpu_before = _clock(), time.process_time()
        yield
        with self._changed:
            self._seconds += _clock() - started
            self._cpu_seconds += time.process_time() - cpu_before
            if self._seconds >= SECONDS_MEASURED * self.size:
                self.is_wanted |= _LEAST_CORES <= self._cpu_seconds / self._seconds < self._most_cores
                self._seconds = self._cpu_seconds = 0.0

    def _welcome(self, worker: Worker) -> None:
        def prepare() -> None:
            with suppress(Exception):
                list(worker.call(_once, self._prepare, ()))
                self.give_back(worker)

        threading.Thread(target=prepare, daemon=True).start()


def _clock() -> float:
    """It stands still while other programs have the cores, since more processes would not help then."""
    return time.monotonic() - seconds_waited_for_a_core()


class Delegate:
    """Makes one thread's calls of a function in a process of the pool, until one fails."""

    def __init__(self, pool: StandbyPool | None, make_function: Callable[[], Callable[..., Any]]) -> None:
        self._pool, self._make_function = pool, make_function
        self._worker: Worker | None = None
        self._function: Callable[..., Any] | None = None

    def stop_unless_local(self, *urls: str) -> None:
        """Only this process may know how to reach another store."""
        if not all(map(storage.is_local, urls)):
            self.close()
            self._pool = None

    def measuring(self) -> AbstractContextManager[None]:
        return self._pool.measuring() if self._pool else nullcontext()

    def is_ready(self) -> bool:
        if self._pool and self._pool.is_wanted and not self._worker:
            with suppress(Exception):  # As where no more processes can be started.
                self._worker = self._pool.take(SECONDS_WAITED)
        return self._worker is not None

    def call(self, check: Check, *arguments: Any) -> Any:
        """None where the caller has to do the work itself. The function never returns that."""
        if not (self.is_ready() and (worker := self._worker)):
            return None
        try:
            self._function = self._function or self._make_function()
            (result,) = worker.call(_once, self._function, arguments, check)
            return result
        except BaseException as error:
            self._pool = self._worker = None
            worker.reap(deadline=0)  # At once, so that it writes nothing more.
            if isinstance(error, StoppedError) or not isinstance(error, Exception):
                raise
            check()  # A run that has failed ends its processes, and their work is not to be done again.
            return None

    def close(self) -> None:
        if self._pool and self._worker:
            self._pool.give_back(self._worker)
        self._worker = self._function = None


def _once(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Iterator[Any]:
    yield function(*arguments)
