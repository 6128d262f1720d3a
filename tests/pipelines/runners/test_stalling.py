"""When workers count as silent. tests/system/test_job_server.py has a whole job that stalls."""

from types import SimpleNamespace

import pytest

from shardwright.runtime import runtime
from shardwright.runtime.runtime import Heartbeat


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1.0, gmtime=lambda: None)
    clock.monotonic, clock.strftime = lambda: clock.now, lambda *_: str(clock.now // 60)
    monkeypatch.setattr(runtime, "time", clock)
    return clock


@pytest.mark.parametrize("may_queue", [True, False])
def test_silence_counts_from_the_last_work_and_not_in_a_queue_or_a_commit(clock, tmp_path, may_queue):
    launcher, worker = Heartbeat(str(tmp_path), may_queue), Heartbeat(str(tmp_path))

    def silence_after(seconds):
        launcher.seconds_of_silence()
        clock.now += seconds
        return launcher.seconds_of_silence()

    assert silence_after(9000) == (0 if may_queue else 9000)
    worker.check()
    assert (silence_after(100), silence_after(200)) == (100, 300)
    worker.check()
    assert silence_after(50) == 50
    during = []
    worker.commit(lambda: during.append(silence_after(9000)))
    assert during == [0]
