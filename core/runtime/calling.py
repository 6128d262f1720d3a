"""Where users' Python runs. A process runs one call at a time, since calls share `random` and globals."""

import itertools
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from shardwright.base.notices import Notices
from shardwright.base.pickling import SharedInProcess
from shardwright.errors import ShardwrightError
from shardwright.runtime.progress import StoppedError
from shardwright.runtime.worker import POLL_SECONDS, Worker, WorkerLostError, end

Check = Callable[[], None]  # Raises once the run has ended.
SECONDS_BEFORE_WORKERS = 0.5  # About what they take to start.
_RESULTS_AHEAD = 4  # Of one task. Its worker then waits for them to be taken.


class Work(Protocol):
    """It is pickled for each worker, and so are its tasks and their results."""

    title: str  # Starts a sentence.
    stays_because: str | None  # Why it cannot go to another process.

    def run(self, task: Any, check: Check) -> Iterator[Any]:
        """Others may run between two of its results, none of which is None."""

    def sample(self, task: Any, check: Check) -> Iterator[str]:
        """What becomes of a small part of the task, to compare processes by."""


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


class Caller:
    """Runs work in this process."""

    is_closed = False

    def __init__(self, work: Work) -> None:
        self.work = work
        self._seconds = 0.0

    def check(self) -> None:
        pass

    def results(self, tasks: Iterable[Any], notices: Notices) -> Iterator[Any]:
        """Those of each task, in order."""
        for task in tasks:
            yield from self._run_here(task)

    def is_repeatable(self, tasks: Sequence[Any]) -> bool:
        """Whether their samples come out the same twice. A new process tries, so this one is unchanged."""
        if self.work.stays_because:
            return False
        worker = Worker()
        try:
            worker.give(self.work)
            samples = [list(worker.call("sample", task, self.check)) for task in [*tasks, *tasks]]
            return samples[: len(tasks)] == samples[len(tasks) :]
        except (RuntimeError, ShardwrightError):
            return False
        finally:
            end([worker])

    def _run_here(self, task: Any) -> Iterator[Any]:
        results = self.work.run(task, self.check)
        while True:
            with _turns.of(self):
                started = time.monotonic()
                result = next(results, None)
                self._seconds += time.monotonic() - started
            if result is None:
                return
            yield result


class Ticket:
    """A task, and its results until they are taken."""

    def __init__(self, task: Any) -> None:
        self.task = task
        self.answers: queue.Queue[tuple[bool, Any]] = queue.Queue(_RESULTS_AHEAD)
        self.is_wanted = True
        self._claim = threading.Lock()

    def claim(self) -> bool:
        """True for the first to ask, who then runs it."""
        return self._claim.acquire(blocking=False)


class Team:
    """Worker processes that take tasks from one queue, each driven by a thread."""

    def __init__(self, workers: Sequence[Worker], check: Check) -> None:
        self._workers, self._check = workers, check
        self._tickets: queue.SimpleQueue[Ticket | None] = queue.SimpleQueue()
        self._stalled: set[Ticket] = set()
        self._is_closed = False
        for worker in workers:
            threading.Thread(target=self._drive, args=[worker], name="shardwright-map", daemon=True).start()

    def submit(self, task: Any) -> Ticket:
        self._tickets.put(ticket := Ticket(task))
        return ticket

    def results(self, ticket: Ticket, run_here: Callable[[Any], Iterator[Any]]) -> Iterator[Any]:
        while True:
            try:
                has_more, value = ticket.answers.get(timeout=POLL_SECONDS)
            except queue.Empty:
                self._check()
                # Every worker waits for some other reader, which may have failed and never come back.
                if len(self._stalled) == len(self._workers) and ticket.claim():
                    yield from run_here(ticket.task)
                    return
                continue
            self._check()
            if not has_more:
                break
            yield value
        if value is not None:
            raise value

    def close(self) -> None:
        self._is_closed = True
        for _ in self._workers:
            self._tickets.put(None)
        end(self._workers)

    def _drive(self, worker: Worker) -> None:
        while (ticket := self._tickets.get()) and not self._is_closed:
            if ticket.is_wanted and ticket.claim():
                try:
                    for value in worker.call("run", ticket.task, lambda: None):
                        self._answer(ticket, True, value)
                except BaseException as error:
                    self._answer(ticket, False, error)
                else:
                    self._answer(ticket, False, None)

    def _answer(self, ticket: Ticket, has_more: bool, value: Any) -> None:
        while ticket.is_wanted and not self._is_closed:
            with suppress(queue.Full):
                ticket.answers.put((has_more, value), timeout=1)
                break
            self._stalled.add(ticket)
        self._stalled.discard(ticket)


class LocalCaller(Caller, SharedInProcess):
    """Moves work to worker processes, once it has taken long enough here to be worth their start."""

    def __init__(self, work: Work, count: int, check: Check) -> None:
        Caller.__init__(self, work)
        SharedInProcess.__init__(self)
        self._count, self._check_run = count, check
        self._lock = threading.Lock()
        self._team: Team | None = None
        self._readers = 0
        self._first_task: Any = None
        self._stays_because = work.stays_because

    def check(self) -> None:
        if self.is_closed:
            raise StoppedError
        self._check_run()

    def results(self, tasks: Iterable[Any], notices: Notices) -> Iterator[Any]:
        tasks = iter(tasks)
        with self._lock:
            self._readers += 1
        try:
            for task in tasks:
                if team := self._team_for(task):
                    yield from self._run_in(team, itertools.chain([task], tasks))
                    return
                if self._stays_because and self._count > 1:
                    notices.add(
                        f"{self.work.title} ran in this process, one call at a time and not on every core, "
                        f"since {self._stays_because}."
                    )
                yield from self._run_here(task)
        finally:
            self._readers -= 1

    def rest(self) -> None:
        """Ends the workers, unless they are in use. More work would start them again."""
        with self._lock:
            if self._team and (self.is_closed or not self._readers):
                self._team.close()
                self._team = None

    def close(self) -> None:
        self.is_closed = True
        self.rest()

    def _run_in(self, team: Team, tasks: Iterator[Any]) -> Iterator[Any]:
        tickets: deque[Any] = deque()
        try:
            while True:
                room = 2 * self._count // max(self._readers, 1) + 1 - len(tickets)
                tickets += map(team.submit, itertools.islice(tasks, max(room, 0)))
                if not tickets:
                    return
                yield from team.results(tickets[0], self._run_here)
                tickets.popleft()
        finally:
            for ticket in tickets:
                ticket.is_wanted = False

    def _team_for(self, task: Any) -> Team | None:
        if self._count == 1:
            return None
        with self._lock:
            self.check()
            if self._first_task is None:
                self._first_task = task
            if self._team is None and not self._stays_because and self._seconds >= SECONDS_BEFORE_WORKERS:
                self._start()
            return self._team

    def _start(self) -> None:
        workers: list[Worker] = []
        try:
            workers.extend(Worker() for _ in range(self._count))
            for worker in workers:
                worker.give(self.work)
            self._stays_because = self._difference(*workers[:2])
            if not self._stays_because:
                self._team = Team(workers, self.check)
        except WorkerLostError as ending:
            self._stays_because = f"a worker process {ending} as it tried it"
        except (OSError, RuntimeError, ShardwrightError) as error:
            self._stays_because = f"a worker process could not run it: {str(error).rstrip('.')}"
        finally:
            if self._team is None:
                end(workers)

    def _difference(self, first: Worker, second: Worker) -> str | None:
        """A new process lacks whatever this one has set up, or has counted so far."""

        def here() -> list[str]:
            with _turns.of(self):
                return list(self.work.sample(self._first_task, self.check))

        def there(worker: Worker) -> list[str]:
            return list(worker.call("sample", self._first_task, self.check))

        if (theirs := there(first)) == (ours := here()):
            return None
        if theirs != there(second) and ours != here():
            return None  # It is random anywhere.
        return "it gives other results in a new process. It should depend on its row alone"
