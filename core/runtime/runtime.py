"""What a pipeline's work needs of whoever runs it: progress, scratch space, and threads and processes."""

import os
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any, TypeVar

from shardwright.base.pickling import SharedInProcess
from shardwright.runtime.checkpoints import Checkpoints
from shardwright.runtime.pool import StandbyPool
from shardwright.runtime.progress import Progress

Closeable = TypeVar("Closeable", bound=Any)


@dataclass(eq=False)
class Runtime(SharedInProcess):
    """The threads of a local run share one. A cluster's workers get copies, which keep and start nothing."""

    progress: Progress = field(default_factory=Progress)
    # Whether a cluster's rows and records wait in the staging folder, and the runner gets only addresses.
    # Beam's Flink and Spark runners keep all of a task's output in the heap, and hang beyond about 1 GB.
    stages_rows: bool = False
    is_local: bool = False  # Whether all of Beam's workers are threads of this process.
    scratch_folder: str | None = None
    workers: int = 1  # So many threads, and as many processes where Python would hold the threads up.
    pool: StandbyPool | None = None
    resumable: tuple[str, str] | None = None  # The folder of the checkpoints, and the job's key.
    passes: list[Checkpoints] = field(default_factory=list)
    after_scan: list[Callable[[], None]] = field(default_factory=list)  # Called as a thread ends a scan.

    def __post_init__(self) -> None:
        super().__init__()
        self._resources: defaultdict[str, ExitStack] = defaultdict(ExitStack)
        self.close = weakref.finalize(self, _close_all, self._resources, os.getpid())

    def __reduce__(self) -> tuple[Any, ...]:
        return super().__reduce__() if self.is_local else (Runtime, (self.progress, self.stages_rows))

    def keep(self, resource: Closeable, owner: str = "") -> Closeable:
        """Until the run ends, or its owner releases it."""
        return self._resources[owner].enter_context(closing(resource))

    def release(self, owner: str) -> None:
        self._resources[owner].close()

    def next_pass(self, noun: str) -> Checkpoints | None:
        """Call it as the graph is built, and so after the passes that this one takes its rows from."""
        if not self.resumable:
            return None
        self.passes.append(self.keep(Checkpoints(*self.resumable, noun, tuple(self.passes))))
        return self.passes[-1]

    def reused(self) -> Counter[str]:
        return sum((Counter({each.noun: each.reused}) for each in self.passes), Counter())


def _close_all(resources: Mapping[str, ExitStack], process: int) -> None:
    for resource in list(resources.values()) if process == os.getpid() else ():  # Not in a forked child.
        resource.close()
