"""How far a run has come, and whether it should go on."""

import functools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from shardwright import storage
from shardwright.base.options import Option, naming_arguments
from shardwright.errors import ShardwrightError, StorageError

# Is told a phase's name, how much of it is done, and how much there is.
OnProgress = Callable[[str, int, int], None]
Place = tuple[int, int]  # A file's index, and any number that grows through the file.
BEFORE_ALL: Place = (-1, -1)
SURVEYING, CONVERTING, WRITING = "Surveying", "Converting", "Writing"
_COMMITTING = b"committing"


class StoppedError(Exception):
    """Ends a step because the run has failed elsewhere."""


class Progress:
    """For a pipeline that nobody here watches: errors are simply raised."""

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
