"""Worker processes that take over a local run's tasks, once its threads are seen to wait for the GIL.

Threads come first, since they need no start and no second Python. A task that fails in a process, for any
reason, is done again in its thread, so results and errors are the same either way.
"""

import pickle
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from shardwright import storage
from shardwright.base.pickling import dumps_by_value
from shardwright.runtime.calling import Check
from shardwright.runtime.machine import default_workers, seconds_waited_for_a_core
from shardwright.runtime.progress import StoppedError
from shardwright.runtime.worker import Worker, end

SECONDS_MEASURED = 2.0  # Of each thread's work, before the use of the cores is judged.

# Threads that wait for the GIL keep one core busy, and leave others idle. Those that wait for a disk do not.
_LEAST_CORES, _MOST_SHARE_OF_CORES = 0.9, 0.75


class Pool:
    def __init__(self, size: int, prepare: Callable[[], object]) -> None:
        """Each process calls `prepare` as it starts."""
        self.is_wanted = False
        self._size, self._prepare = size, prepare
        self._cores = min(size, default_workers())
        self._seconds = self._cpu_seconds = 0.0
        self._workers: list[Worker] = []
        self._idle: list[Worker] = []
        self._is_closed = False
        self._lock = threading.Lock()

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Wraps a task that a thread does itself, and that a process could have done."""
        started, cpu_before = _clock(), time.process_time()
        yield
        with self._lock:
            self._seconds += _clock() - started
            self._cpu_seconds += time.process_time() - cpu_before
            if self._seconds >= SECONDS_MEASURED * self._size:
                cores = self._cpu_seconds / self._seconds
                self.is_wanted |= _LEAST_CORES <= cores < _MOST_SHARE_OF_CORES * self._cores
                self._seconds = self._cpu_seconds = 0.0

    def take(self) -> Worker | None:
        """None until one is ready, so that the threads work on while the processes start."""
        with self._lock, suppress(Exception):
            while self.is_wanted and not self._is_closed and len(self._workers) < self._size:
                self._workers.append(worker := Worker())
                threading.Thread(target=self._start, args=[worker], daemon=True).start()
            return self._idle.pop() if self._idle else None
        return None

    def give_back(self, worker: Worker) -> None:
        self._idle.append(worker)

    def close(self) -> None:
        with self._lock:
            self._is_closed, self._idle = True, []
        end(self._workers)

    def _start(self, worker: Worker) -> None:
        with suppress(Exception):
            worker.give(_Server())
            list(worker.call("run", (dumps_by_value(self._prepare), pickle.dumps(())), lambda: None))
            self.give_back(worker)


def _clock() -> float:
    """It stands still while other programs have the cores, since more processes would not help then."""
    return time.monotonic() - seconds_waited_for_a_core()


class Delegate:
    """Makes one thread's calls of a function in a process of the pool, until one fails."""

    def __init__(self, pool: Pool | None, make_function: Callable[[], Callable[..., Any]]) -> None:
        self._pool, self._make_function = pool, make_function
        self._worker: Worker | None = None
        self._is_sent = False

    def stop_unless_local(self, *urls: str) -> None:
        """Only this process may know how to reach another store."""
        if not all(map(storage.is_local, urls)):
            self.close()
            self._pool = None

    def measuring(self) -> AbstractContextManager[None]:
        return self._pool.measuring() if self._pool else nullcontext()

    def is_ready(self) -> bool:
        if self._pool and not self._worker:
            self._worker = self._pool.take()
        return self._worker is not None

    def call(self, check: Check, *arguments: Any) -> Any:
        """None where the caller has to do the work itself. The function never returns that."""
        if not (self.is_ready() and (worker := self._worker)):
            return None
        try:
            function = None if self._is_sent else dumps_by_value(self._make_function())
            self._is_sent = True
            (result,) = worker.call("run", (function, dumps_by_value(arguments)), check)
            return pickle.loads(result)
        except BaseException as error:
            self._pool = self._worker = None
            end([worker])  # At once, so that it writes nothing more.
            if isinstance(error, StoppedError) or not isinstance(error, Exception):
                raise
            check()  # A run that has failed ends its processes, and their work is not to be done again.
            return None

    def close(self) -> None:
        if self._pool and self._worker:
            self._pool.give_back(self._worker)
        self._worker, self._is_sent = None, False


class _Server:
    """A process's side. It keeps its function, and so that function's buffers, until it is sent another."""

    def run(self, task: tuple[bytes | None, bytes], check: Check) -> Iterator[bytes]:
        if task[0]:
            self._function = pickle.loads(task[0])
        yield dumps_by_value(self._function(*pickle.loads(task[1])))
