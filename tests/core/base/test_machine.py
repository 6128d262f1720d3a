import os

import pytest

from shardwright.runtime import pool

GIB = 1 << 30
UNIFIED = "42 32 0:39 / /sys/fs/cgroup rw,relatime shared:9 - cgroup2 cgroup2 rw,nsdelegate\n"
# Docker on version 1 mounts the container's own group at the top.
SEPARATE = (
    "30 29 0:30 /docker/abc /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n"
    "31 29 0:31 /docker/abc /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
    "32 29 0:32 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
)


@pytest.fixture
def workers_with(tmp_path, monkeypatch):
    """On an imitation of /proc and /sys, for a host with 64 cores."""
    monkeypatch.setattr(pool, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)

    def workers(groups, mounts, limits):
        files = {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts}
        for name, text in (files | {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return pool.default_workers()

    return workers


@pytest.mark.parametrize(
    ("limits", "workers"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000", "memory.max": "max", "memory.high": "max"}, 64),
        ({"cpu.max": "400000 100000"}, 4),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "10000 100000"}, 1),
        ({"cpu.max": "12800000 100000"}, 64),
        ({"memory.max": 2 * GIB}, 4),
        ({"memory.max": 8 * GIB, "memory.high": GIB}, 2),
        ({"memory.max": GIB // 8}, 1),
        ({"cpu.max": "800000 100000", "memory.max": GIB}, 2),
        ({"cpu.max": "", "memory.max": "plenty"}, 64),
    ],
)
def test_limits_of_a_container(workers_with, limits, workers):
    assert workers_with("0::/", UNIFIED, limits) == workers


def test_a_limit_on_a_group_above_holds_and_one_beside_does_not(workers_with):
    limits = {
        "jobs.slice/trips.service/cpu.max": "max 100000",
        "jobs.slice/cpu.max": "600000 100000",
        "jobs.slice/other.service/cpu.max": "100000 100000",
    }
    assert workers_with("0::/jobs.slice/trips.service", UNIFIED, limits) == 6


@pytest.mark.parametrize(
    ("quota", "memory", "workers"), [(-1, 9223372036854771712, 64), (200000, 64 * GIB, 2), (-1, GIB, 2)]
)
def test_limits_of_version_1(workers_with, quota, memory, workers):
    groups = "5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc\n3:cpuset:/docker/abc\n0::/"
    limits = {
        "cpu,cpuacct/cpu.cfs_quota_us": quota,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
        "memory/memory.limit_in_bytes": memory,
    }
    assert workers_with(groups, SEPARATE, limits) == workers


def test_a_system_with_no_control_groups(workers_with):
    assert pool.default_workers() == 64


def test_this_machine():
    assert 1 <= pool.default_workers() <= os.cpu_count()
