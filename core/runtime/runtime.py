"""What a pipeline's work needs of whoever runs it: progress, scratch space, and threads and processes."""

import functools
import os
import threading
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from shardwright import storage
from shardwright.base.options import Option, naming_arguments
from shardwright.base.pickling import SharedInProcess
from shardwright.errors import ShardwrightError, StoppedError, StorageError
from shardwright.runtime.pool import StandbyPool
from shardwright.runtime.scratch import Checkpoints

# Is told a phase's name, how much of it is done, and how much there is.
OnProgress = Callable[[str, int, int], None]
Place = tuple[int, int]  # A file's index, and any number that grows through the file.
BEFORE_ALL: Place = (-1, -1)
SURVEYING, CONVERTING, WRITING = "Surveying", "Converting", "Writing"
_COMMITTING = b"committing"

Closeable = TypeVar("Closeable", bound=Any)


class Progress:
    """How far a run has come, and whether it should go on. Where nobody watches, errors are simply raised."""

    def __init__(self, arguments: Sequence[Option] = ()) -> None:
        self.arguments = arguments  # Those that errors name in place of flags, in a user's own pipeline.

    def expect(self, phase: str, amount: int) -> None:
        pass

    def advance(self, phase: str, amount: int) -> None:
        pass

    @contextmanager
    def step(self, place: Place | None = None) -> Iterator[None]:
        """Wraps one unit of work. `place` orders those that read input."""
        with naming_arguments(self.arguments):
            yield

    def check(self, place: Place | None = None) -> None:
        """Raises where going on is of no use."""

    def commit(self, publish: Callable[[], bool]) -> None:
        publish()


class SupervisedProgress(Progress):
    """Shows progress, stops all threads at a failure, and keeps the error as it was raised."""

    def __init__(self, on_progress: OnProgress | None = None) -> None:
        super().__init__()
        self._on_progress = on_progress
        self._lock = threading.Lock()
        self._committing = threading.Lock()
        self._done: Counter[str] = Counter()
        self._expected: Counter[str] = Counter()
        self._failed_at: tuple[int, ...] = ()
        self.failure: BaseException | None = None
        self.published: bool | None = None

    def expect(self, phase: str, amount: int) -> None:
        with self._lock:
            self._expected[phase] += amount

    def advance(self, phase: str, amount: int) -> None:
        with self._lock:
            self._done[phase] += amount
            if self._on_progress and self.failure is None:
                expected = self._expected[phase] or self._expected[CONVERTING]
                self._on_progress(phase, self._done[phase], expected)

    @contextmanager
    def step(self, place: Place | None = None) -> Iterator[None]:
        try:
            yield
        except StoppedError:
            if place is None:
                raise
        except Exception as error:
            ordered = place is not None and isinstance(error, ShardwrightError)
            self.fail(error, place if place and ordered else ())
            # Work on earlier input goes on, so that the first bad row is the one reported.
            if not ordered:
                raise

    def check(self, place: Place | None = None) -> None:
        if self.failure is not None and (place is None or place >= self._failed_at):
            raise StoppedError

    def fail(self, error: BaseException, place: tuple[int, ...] = ()) -> None:
        with self._lock:
            if self.failure is None or place < self._failed_at:
                self._failed_at, self.failure = place, error

    def commit(self, publish: Callable[[], bool]) -> None:
        with self._committing:
            self.check()
            self.published = publish()

    def wait_for_commit(self, seconds: float) -> None:
        """After a failure none can begin, but one under way is better left to end."""
        if self._committing.acquire(timeout=seconds):
            self._committing.release()


class Heartbeat(Progress):
    """How a launcher learns that a cluster's workers still get on: they keep changing one staged file."""

    def __init__(self, staging: str, may_queue: bool = False) -> None:
        super().__init__()
        self._url, self._may_queue = storage.join(staging, "heartbeat"), may_queue
        self._last: bytes | None = b""
        self._heard_at = 0.0

    def check(self, place: Place | None = None) -> None:
        _beat_once(self._url, time.strftime("%F %R", time.gmtime()).encode())

    def commit(self, publish: Callable[[], bool]) -> None:
        _beat(self._url, _COMMITTING)
        publish()

    def seconds_of_silence(self) -> float:
        """Neither the commit counts, nor an outage of the store, nor the wait of a job that may queue."""
        try:
            beat = storage.read_or_none(self._url)
        except StorageError:
            return 0.0
        if beat != self._last or beat == _COMMITTING or (beat is None and self._may_queue):
            self._last, self._heard_at = beat, time.monotonic()
        return time.monotonic() - self._heard_at


def _beat(url: str, beat: bytes) -> None:
    """Only a minute's first worker writes, since a store limits how often one object may change."""
    with suppress(StorageError, FileNotFoundError):
        if beat == _COMMITTING or storage.read_or_none(url) != beat:
            storage.store_for(url).write_bytes(url, beat)


_beat_once = functools.lru_cache(maxsize=16)(_beat)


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
