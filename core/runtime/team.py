"""Worker processes that take tasks from one queue, each driven by a thread."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from shardwright.runtime.worker import POLL_SECONDS, Worker, end

_RESULTS_AHEAD = 4  # Of one task. Its worker then waits for them to be taken.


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
    def __init__(self, workers: Sequence[Worker], check: Callable[[], None]) -> None:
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
