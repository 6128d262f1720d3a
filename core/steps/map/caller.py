"""Where a map runs. A process runs one call at a time, since calls share `random` and globals."""

import itertools
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import pyarrow as pa

from shardwright.base.pickling import SharedInProcess
from shardwright.errors import Notices, ShardwrightError, StoppedError
from shardwright.runtime.pool import POLL_SECONDS, Pool, WorkerLostError
from shardwright.runtime.runtime import BEFORE_ALL, Progress
from shardwright.steps.map.calls import MapCalls, MapOutput

SECONDS_BEFORE_WORKERS = 0.5  # About what they take to start.
_RESULTS_AHEAD = 4  # Of one task. Its worker then waits for them to be taken.


class _Turns:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._holder: Caller | None = None

    @contextmanager
    def of(self, caller: "Caller") -> Iterator[None]:
        with self._changed:
            while self._holder and not self._holder.is_closed:  # An interrupted call may never return.
                self._changed.wait(0.1)
                caller.check()
            self._holder = caller
        try:
            yield
        finally:
            with self._changed:
                if self._holder is caller:
                    self._holder = None
                self._changed.notify()


_turns = _Turns()
os.register_at_fork(after_in_child=lambda: _Turns.__init__(_turns))


class _Ticket:
    """A task that runs ahead of its reader. Its own thread waits for a process, and takes the answers."""

    def __init__(self, pool: Pool, calls: MapCalls, task: pa.RecordBatch, stalled: set["_Ticket"]) -> None:
        self.task, self.is_wanted = task, True
        self.answers: queue.Queue[Any] = queue.Queue(_RESULTS_AHEAD)  # Results, and then None or an error.
        self._pool, self._stalled, self._claim = pool, stalled, threading.Lock()
        threading.Thread(target=self._run, args=[calls], name="shardwright-map", daemon=True).start()

    def claim(self) -> bool:
        """True for the first to ask, who then runs it."""
        return self._claim.acquire(blocking=False)

    def _run(self, calls: MapCalls) -> None:
        if not (worker := self._pool.take()):
            return
        try:
            if self.is_wanted and self.claim():
                for result in worker.call(MapCalls.run, calls, self.task):
                    self._answer(result)
                self._answer(None)
        except BaseException as error:
            self._answer(error)
        self._pool.give_back(worker)

    def _answer(self, answer: Any) -> None:
        while self.is_wanted and not self._pool.is_closed:
            with suppress(queue.Full):
                self.answers.put(answer, timeout=1)
                break
            self._stalled.add(self)
        self._stalled.discard(self)


class Caller(SharedInProcess):
    """Runs a map here, and in `count` processes once it has taken long enough to be worth their start.

    Only a local run gives `progress`, and its threads then share this object. Any other is pickled as a copy.
    """

    def __init__(self, calls: MapCalls, count: int = 1, progress: Progress | None = None) -> None:
        super().__init__()
        self.calls, self._count, self._progress = calls, count, progress
        calls.check = self.check
        self.is_closed = False
        self._seconds = 0.0
        self._lock = threading.Lock()
        self._pool: Pool | None = None
        self._stalled: set[_Ticket] = set()  # Those that hold a process while they wait for their reader.
        self._readers = 0
        self._first_task: pa.RecordBatch | None = None  # A map that remembers rows would treat it otherwise.
        self._stays_because = calls.code.stays_because

    def __reduce__(self) -> tuple[Any, ...]:
        return super().__reduce__() if self._progress else (Caller, (self.calls,))

    def check(self) -> None:
        if self.is_closed:
            raise StoppedError
        if self._progress:
            self._progress.check(BEFORE_ALL)

    def results(self, tasks: Iterator[pa.RecordBatch], notices: Notices) -> Iterator[MapOutput]:
        """Those of each task, in order."""
        with self._lock:
            self._readers += 1
        try:
            for task in tasks:
                if pool := self._pool_for(task):
                    yield from self._run_in(pool, itertools.chain([task], tasks))
                    return
                if self._stays_because and self._count > 1:
                    notices.add(
                        f"The map {self.calls.name} ran in this process, one call at a time and not on every "
                        f"core, since {self._stays_because}."
                    )
                yield from self._run_here(task)
        finally:
            self._readers -= 1

    def is_repeatable(self, tasks: Sequence[pa.RecordBatch]) -> bool:
        """Whether their samples come out the same twice. A new process tries, so this one is unchanged."""
        with suppress(RuntimeError, ShardwrightError), closing(Pool(1)) as pool:
            if not self.calls.code.stays_because:
                samples = [self._sample_in(pool, task) for task in [*tasks, *tasks]]
                return samples[: len(tasks)] == samples[len(tasks) :]
        return False

    def rest(self) -> None:
        """Ends the workers, unless they are in use. More work would start them again."""
        with self._lock:
            if self._pool and (self.is_closed or not self._readers):
                self._pool.close()
                self._pool = None

    def close(self) -> None:
        self.is_closed = True
        self.rest()

    def _sample_in(self, pool: Pool, task: pa.RecordBatch) -> list[str]:
        """Successive calls go to different processes, where there are several."""
        worker = pool.take()
        assert worker is not None
        sample = list(worker.call(MapCalls.sample, self.calls, task, self.check))
        pool.give_back(worker)
        return sample

    def _run_here(self, task: pa.RecordBatch) -> Iterator[MapOutput]:
        results = self.calls.run(task)
        while True:
            with _turns.of(self):
                started = time.monotonic()
                result = next(results, None)
                self._seconds += time.monotonic() - started
            if result is None:
                return
            yield result

    def _run_in(self, pool: Pool, tasks: Iterator[pa.RecordBatch]) -> Iterator[MapOutput]:
        tickets: deque[_Ticket] = deque()
        try:
            while True:
                room = 2 * self._count // max(self._readers, 1) + 1 - len(tickets)
                for task in itertools.islice(tasks, max(room, 0)):
                    tickets.append(_Ticket(pool, self.calls, task, self._stalled))
                if not tickets:
                    return
                yield from self._results_of(tickets[0])
                tickets.popleft()
        finally:
            for ticket in tickets:
                ticket.is_wanted = False

    def _results_of(self, ticket: _Ticket) -> Iterator[MapOutput]:
        while True:
            try:
                answer = ticket.answers.get(timeout=POLL_SECONDS)
            except queue.Empty:
                self.check()
                # Every process waits for some other reader, which may have failed and never come back.
                if len(self._stalled) == self._count and ticket.claim():
                    yield from self._run_here(ticket.task)
                    return
                continue
            self.check()
            if isinstance(answer, BaseException):
                raise answer
            if answer is None:
                return
            yield answer

    def _pool_for(self, task: pa.RecordBatch) -> Pool | None:
        if self._count == 1:
            return None
        with self._lock:
            self.check()
            if self._first_task is None:
                self._first_task = task
            if self._pool is None and not self._stays_because and self._seconds >= SECONDS_BEFORE_WORKERS:
                with ExitStack() as unless_kept:
                    pool = unless_kept.enter_context(closing(Pool(self._count)))
                    self._stays_because = self._objection_to(pool)
                    if not self._stays_because:
                        self._pool = pool
                        unless_kept.pop_all()
            return self._pool

    def _objection_to(self, pool: Pool) -> str | None:
        """A new process lacks whatever this one has set up, or has counted so far."""

        def here() -> list[str]:
            with _turns.of(self):
                return list(self.calls.sample(self._first_task))

        try:
            theirs, ours = self._sample_in(pool, self._first_task), here()
            if theirs == ours or (theirs != self._sample_in(pool, self._first_task) and ours != here()):
                return None  # It is the same there, or is random anywhere.
        except WorkerLostError as ending:
            return f"a worker process {ending} as it tried it"
        except (OSError, RuntimeError, ShardwrightError) as error:
            return f"a worker process could not run it: {str(error).rstrip('.')}"
        return "it gives other results in a new process. It should depend on its row alone"
