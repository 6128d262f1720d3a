"""How much of this machine the process may use. A container sees all of its host's cores and memory."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_BASE_BYTES = 256 << 20  # For Python, Arrow and Beam.
_WORKER_BYTES = 384 << 20  # Enough for one that moves to a process of its own.
_ROOT = Path("/")


def default_workers() -> int:
    """One for each core, or as many as the CPU and memory limits of the process's control groups allow."""
    bounds = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _groups("cpu"):
        match _numbers(group, "cpu.max") or _numbers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                bounds.append(math.ceil(quota / period))
    for group in _groups("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            bounds += [(limit - _BASE_BYTES) // _WORKER_BYTES for limit in _numbers(group, name)]
    return max(1, min(bounds))


def seconds_waited_for_a_core() -> float:
    """By this thread, so far. Only Linux tells."""
    return sum(int(line.split()[1]) for line in _lines("proc/thread-self/schedstat")) / 1e9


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
