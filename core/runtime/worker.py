"""A worker process, and its caller's end of the two pipes between them.

It is started afresh, not forked from a process that has threads, and it never imports the caller's script.
"""

import fcntl
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import pyarrow as pa

from shardwright.base.pickling import ValuePickler, dumps_by_value
from shardwright.errors import ShardwrightError

Check = Callable[[], None]  # Raises once the run has ended.
Method = Callable[[Any, Any], Iterator[Any]]
POLL_SECONDS = 0.05
_START = f"import sys; sys.path[:] = sys.argv[5:]; from {__name__} import serve; serve(*sys.argv[1:5])"


class WorkerLostError(ShardwrightError):
    """Its text is how the process ended."""


class Worker:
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
