"""Control over checkpoints and worker processes. tests/integration/test_kills.py has real kills."""

import itertools
from contextlib import contextmanager, suppress

import pytest

from shardwright.runtime import pool
from shardwright.runtime.pool import Delegate
from shardwright.runtime.scratch import Checkpoints
from shardwright.transforms import read_table
from shardwright.transforms.stages import passes, scanning


class KilledError(Exception):
    pass


def at_every_chunk(monkeypatch, rng=None):
    """With `rng`, some checkpoints hold several chunks."""
    seconds = property(lambda _: rng.choice([0, 0, 1e9]) if rng else 0)
    monkeypatch.setattr(scanning.ScanFn, "checkpoint_seconds", seconds)
    monkeypatch.setattr(passes._SummarizeFn, "checkpoint_seconds", seconds)
    monkeypatch.setattr(read_table, "LEAST_BYTES_KEPT", 0)


def in_processes(monkeypatch, before_call=lambda delegate: None):
    """All that may go to a worker process does. Gives a list that says of each call whether it succeeded."""
    call, calls = Delegate.call, []

    def noted(delegate, *given):
        if not delegate.is_ready():
            return None
        before_call(delegate)
        calls.append(bool(result := call(delegate, *given)))
        if not result:  # Its process has ended, so a wait may be in vain.
            monkeypatch.setattr(pool, "SECONDS_WAITED", 0)
        return result

    monkeypatch.setattr(pool.StandbyPool, "is_wanted", True)
    monkeypatch.setattr(pool, "SECONDS_WAITED", 60)
    monkeypatch.setattr(Delegate, "call", noted)
    return calls


@contextmanager
def killed_at(count, noun=None):
    """The run ends just after so many checkpoints, or so many of that noun. Gives a list, true if it did."""
    keep, numbers, killed = Checkpoints.keep, itertools.count(1), []

    def keep_and_die(self, *given):
        if not killed:
            keep(self, *given)
        if killed or (noun in (None, self.noun) and next(numbers) == count):
            killed.append(True)
            raise KilledError

    with pytest.MonkeyPatch.context() as patch, suppress(KilledError):
        patch.setattr(Checkpoints, "keep", keep_and_die)
        yield killed
