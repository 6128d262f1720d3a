"""What a pipeline's work needs of whoever runs it: progress, scratch space, and threads and processes."""

import os
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any, TypeVar

from shardwright.base.pickling import SharedInProcess
from shardwright.runtime.calling import Caller, Work
from shardwright.runtime.checkpoints import Checkpoints
from shardwright.runtime.pool import StandbyPool
from shardwright.runtime.progress import BEFORE_ALL, Progress

Closeable = TypeVar("Closeable", bound=Any)


class Scratch(SharedInProcess):
    """What a run on this machine keeps between its passes."""

    def __init__(self, folder: str | None = None) -> None:
        super().__init__()
        self.folder = folder
        self.resumable: tuple[str, str] | None = None  # The folder of the checkpoints, and the job's key.
        self.passes: list[Checkpoints] = []
        self._resources: defaultdict[str, ExitStack] = defaultdict(ExitStack)
        self.close = weakref.finalize(self, _close_all, self._resources, os.getpid())

    def keep(self, resource: Closeable, owner: str = "") -> Closeable:
        """Until the run ends, or its owner releases it."""
        return self._resources[owner].enter_context(closing(resource))

    def reused(self) -> Counter[str]:
        return sum((Counter({each.noun: each.reused}) for each in self.passes), Counter())

    def release(self, owner: str) -> None:
        self._resources[owner].close()


class Executor(SharedInProcess):
    """A thread for each worker of a local run, and as many processes where Python would hold the threads up.

    A cluster has a process for each core already. There it is given no progress, and starts nothing.
    """

    def __init__(self, progress: Progress | None = None, workers: int = 1) -> None:
        super().__init__()
        self._progress, self.workers = progress, workers
        self.pool: StandbyPool | None = None
        self._callers: list[Caller] = []
        self._resources = ExitStack()
        self.close = weakref.finalize(self, _close_all, {"": self._resources}, os.getpid())

    def __reduce__(self) -> tuple[Any, ...]:
        return super().__reduce__() if self._progress else (Executor, ())

    def use(self, workers: int, prepare: Callable[[], object]) -> None:
        """Each process that takes over the run's own tasks first calls `prepare`."""
        self.workers = workers
        self.pool = self._resources.enter_context(closing(StandbyPool(workers, prepare)))

    def caller_of(self, work: Work) -> Caller:
        """Where a user's Python runs."""
        progress = self._progress  # A caller that held the executor would keep it from being finalized.
        if not progress:
            return Caller(work)
        self._callers.append(caller := Caller(work, self.workers, lambda: progress.check(BEFORE_ALL)))
        return self._resources.enter_context(closing(caller))

    def rest(self) -> None:
        """Ends the processes of users' Python that have nothing to do."""
        for caller in self._callers:
            caller.rest()


@dataclass(frozen=True)
class Runtime:
    progress: Progress = field(default_factory=Progress)
    scratch: Scratch | None = None  # None on a cluster.
    executor: Executor = field(default_factory=Executor)
    # Whether a cluster's rows and records wait in the staging folder, and the runner gets only addresses.
    # Beam's Flink and Spark runners keep all of a task's output in the heap, and hang beyond about 1 GB.
    stages_rows: bool = False

    @classmethod
    def local(cls, progress: Progress, scratch: str | None = None, workers: int = 1) -> "Runtime":
        return cls(progress, Scratch(scratch), Executor(progress, workers))

    @property
    def is_local(self) -> bool:
        """Whether all of Beam's workers are threads of this process."""
        return self.scratch is not None

    def next_pass(self, noun: str) -> Checkpoints | None:
        """Call it as the graph is built, and so after the passes that this one takes its rows from."""
        if not ((scratch := self.scratch) and scratch.resumable):
            return None
        scratch.passes.append(scratch.keep(Checkpoints(*scratch.resumable, noun, tuple(scratch.passes))))
        return scratch.passes[-1]

    def close(self) -> None:
        self.executor.close()
        if self.scratch:
            self.scratch.close()


def _close_all(resources: Mapping[str, ExitStack], process: int) -> None:
    for resource in list(resources.values()) if process == os.getpid() else ():  # Not in a forked child.
        resource.close()
