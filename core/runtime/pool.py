"""Worker processes: how many this machine allows, and how a local run's tasks move to a pool of them.

Threads come first, since they need no start and no second Python, and tasks move once those wait for the GIL.
A task that fails in a process, for any reason, is done again in its thread, so results and errors are the
same either way.
"""

import fcntl
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from multiprocessing.connection import Connection
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa

from shardwright import storage
from shardwright.base.pickling import ValuePickler, dumps_by_value
from shardwright.errors import ShardwrightError, StoppedError

_BASE_BYTES = 256 << 20  # For Python, Arrow and Beam.
_WORKER_BYTES = 384 << 20  # Enough for one that moves to a process of its own.
_ROOT = Path("/")

Check = Callable[[], None]  # Raises once the run has ended.
Method = Callable[[Any, Any], Iterator[Any]]

POLL_SECONDS = 0.05
SECONDS_MEASURED = 2.0  # Of each thread's work, before the use of the cores is judged.
SECONDS_WAITED = 0.0  # For a process that is still starting. The thread had better work on meanwhile.
_SECONDS_TO_EXIT = 2.0
_START = f"import sys; sys.path[:] = sys.argv[5:]; from {__name__} import serve; serve(*sys.argv[1:5])"

# Threads that wait for the GIL keep one core busy, and leave others idle. Those that wait for a disk do not.
_LEAST_CORES, _MOST_SHARE_OF_CORES = 0.9, 0.75


def default_workers() -> int:
    """One for each core, within the limits of the control groups. A container sees all its host's cores."""
    bounds = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _groups("cpu"):
        match _numbers(group, "cpu.max") or _numbers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                bounds.append(math.ceil(quota / period))
    for group in _groups("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            bounds += [(limit - _BASE_BYTES) // _WORKER_BYTES for limit in _numbers(group, name)]
    return max(1, min(bounds))


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's groups, and of the groups above them, whose limits hold too."""
    paths: dict[str, PurePosixPath] = {}  # By controller. Version 2 has one tree for all, and names none.
    for line in _lines("proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        paths |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    for line in _lines("proc/self/mountinfo"):
        mount, _, system = line.partition(" - ")
        if system.startswith("cgroup2 "):
            own = paths.get("")
        elif system.startswith("cgroup ") and controller in system.split()[-1].split(","):
            own = paths.get(controller)
        else:
            continue
        top, point = mount.split()[3:5]
        below = own.relative_to(top).parts if own and own.is_relative_to(top) else ()
        yield from (_ROOT.joinpath(point.lstrip("/"), *below[:depth]) for depth in range(len(below) + 1))


def _lines(path: str | Path) -> list[str]:
    with suppress(OSError):
        return (_ROOT / path).read_text(errors="surrogateescape").splitlines()
    return []


def _numbers(group: Path, *names: str) -> list[int]:
    """Empty where there is no limit, which is written `max` or -1."""
    words = " ".join(line for name in names for line in _lines(group / name)).split()
    return list(map(int, words)) if all(word.isdecimal() and int(word) for word in words) else []


class WorkerLostError(ShardwrightError):
    """Its text is how the process ended."""


class Worker:
    """It is started afresh, not forked from a process that has threads, and never imports a user's script."""

    def __init__(self) -> None:
        (their_in, out), (in_, their_out), (lifeline, held) = os.pipe(), os.pipe(), os.pipe()
        self._out, self._in = Connection(out, readable=False), Connection(in_, writable=False)
        self._lifeline = Connection(held, readable=False)
        self._is_busy = False
        self._work: Callable[[], Any] = lambda: None  # A weak reference to what the process holds.
        theirs = (their_in, their_out, lifeline)
        flags = ["-O"] * sys.flags.optimize + ["-B"] * sys.dont_write_bytecode
        try:
            # In a process group of its own, since Ctrl-C is for the caller to answer.
            self._process = subprocess.Popen(
                [sys.executable, *flags, "-c", _START, *map(str, [*theirs, os.getpid(), *sys.path])],
                stdin=subprocess.DEVNULL,
                pass_fds=theirs,
                process_group=0,
            )
        finally:
            for descriptor in theirs:
                os.close(descriptor)

    def call(self, method: Method, work: Any, task: Any, check: Check = lambda: None) -> Iterator[Any]:
        """What `method(work, task)` yields there. All of these may hold objects of a user's script.

        The process keeps its copy of the work, with its state, until it is called with another.
        """
        self._is_busy = True
        self._send(_packed((None if work is self._work() else work, sys.argv, method, task)))
        self._work = weakref.ref(work)
        while True:
            # Its own children may hold the pipe open after its death.
            while not self._in.poll(POLL_SECONDS):
                check()
                if self._process.poll() is not None and not self._in.poll():
                    raise self._lost()
            try:
                has_more, value = pickle.loads(self._in.recv_bytes())
            except (EOFError, OSError):
                raise self._lost() from None
            if not has_more:
                break
            yield value
        self._is_busy = False
        if value is not None:
            self._work = lambda: None  # It may have failed to load it.
            raise value

    def dismiss(self) -> None:
        """One that is idle may exit as a program does, and flush its files."""
        if self._is_busy:
            self._kill()
        else:
            self._send(b"")

    def reap(self, deadline: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(deadline - time.monotonic(), 0))
        self._kill()
        self._process.wait()

    def _kill(self) -> None:
        if self._process.poll() is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _send(self, message: bytes) -> None:
        with suppress(BrokenPipeError):  # The wait for its answer finds out why.
            self._out.send_bytes(message)

    def _lost(self) -> WorkerLostError:
        self.reap(time.monotonic() + 1)
        status = self._process.returncode
        if status >= 0:
            return WorkerLostError(f"exited with status {status}")
        names = {each.value: each.name for each in signal.Signals}
        return WorkerLostError(f"was killed by {names.get(-status, f'signal {-status}')}")


def serve(*numbers: str) -> None:
    """The worker's program."""
    incoming, outgoing, lifeline, parent = map(int, numbers)
    for descriptor in (incoming, outgoing, lifeline):
        os.set_inheritable(descriptor, False)
    _die_with(parent, lifeline)
    requests, answers = Connection(incoming, writable=False), Connection(outgoing, readable=False)
    work = None
    with suppress(EOFError, BrokenPipeError):
        while request := requests.recv_bytes():
            try:
                given, sys.argv, method, task = pickle.loads(request)
                work, failure = given or work, None
                del request  # It may be large.
                for value in method(work, task):
                    answers.send_bytes(_packed((True, value)))
            except BaseException as error:
                is_ours = isinstance(error, ShardwrightError) or type(error) is MemoryError
                failure = error if is_ours else RuntimeError(f"{type(error).__name__}: {error}")
            with suppress(OSError, ValueError, AttributeError):
                sys.stdout.flush()
            answers.send_bytes(_packed((False, failure)))


def _die_with(parent: int, lifeline: int) -> None:
    # On Linux the pipe's closing sends a fatal SIGIO, which ends even code that never lets a thread run.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:  # For other systems, and for a parent whose forked child holds the pipe.
        while os.getppid() == parent:
            time.sleep(0.5)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


class _PipePickler(ValuePickler):
    def reducer_override(self, value: Any) -> Any:
        """A slice's own pickle would hold all that it was cut from."""
        if not isinstance(value, pa.RecordBatch):
            return super().reducer_override(value)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, value.schema) as writer:
            writer.write_batch(value)
        return _read_batch, (sink.getvalue(),)


def _read_batch(buffer: pa.Buffer) -> pa.RecordBatch:
    return pa.ipc.open_stream(buffer).read_next_batch()


def _packed(message: Any) -> bytes:
    return dumps_by_value(message, _PipePickler)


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
    waited_ns = sum(int(line.split()[1]) for line in _lines("proc/thread-self/schedstat"))  # Only on Linux.
    return time.monotonic() - waited_ns / 1e9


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
