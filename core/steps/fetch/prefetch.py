"""Work done ahead by threads and given back in order, within a budget of bytes."""

import itertools
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

Result = TypeVar("Result")
Reserve = Callable[[int], None]

_SLOW_SECONDS = 0.002


def prefetched(
    task: Callable[[int, Reserve], Result], count: int, threads: int, budget: int
) -> Iterator[Result]:
    """`task(i, reserve)` for each i. A task calls `reserve(size)`, which may wait, before it takes memory.

    Threads only cost time where files come from memory, so they start once tasks prove slow.
    """
    done, lateness, sizes = 0, 0, [1]
    while done < count and lateness < 2:
        start = time.perf_counter()
        result = task(done, sizes.append)
        lateness = lateness + 1 if time.perf_counter() - start > _SLOW_SECONDS else 0
        done += 1
        yield result
    if done < count:
        # The allocator keeps what each thread last used, so large files get few threads.
        useful = min(threads, max(2, budget // max(sizes)))
        yield from _in_threads(task, range(done, count), useful, budget)


def _in_threads(
    task: Callable[[int, Reserve], Result], indices: range, threads: int, budget: int
) -> Iterator[Result]:
    held = _Budget(budget, indices.start)
    with ThreadPoolExecutor(threads, "shardwright-fetch") as pool:
        submitted = (pool.submit(task, index, partial(held.reserve, index)) for index in indices)
        ahead: deque[Future[Result]] = deque(itertools.islice(submitted, 2 * threads))
        try:
            while ahead:
                yield ahead.popleft().result()
                held.release_oldest()
                ahead.extend(itertools.islice(submitted, 1))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            held.close()


class _Budget:
    def __init__(self, limit: int, first_task: int) -> None:
        self._free, self._oldest, self._closed = limit, first_task, False
        self._taken = Counter[int]()  # By task.
        self._changed = threading.Condition()

    def reserve(self, task: int, size: int) -> None:
        with self._changed:
            # The oldest task never waits, since all the others wait for it.
            self._changed.wait_for(lambda: size <= self._free or task == self._oldest or self._closed)
            if self._closed:
                raise CancelledError
            self._free -= size
            self._taken[task] += size

    def release_oldest(self) -> None:
        with self._changed:
            self._free += self._taken.pop(self._oldest, 0)
            self._oldest += 1
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
