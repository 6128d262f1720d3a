"""Asking a runner how its job is, through throttling and outages. Only an answer says that a job ended."""

import threading
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from typing import TypeVar

from apache_beam.runners.runner import PipelineState

from shardwright.base.notices import log_notice
from shardwright.errors import ShardwrightError

SECONDS_BETWEEN_POLLS = 5.0
PATIENCE_SECONDS = 1800.0
# Under the 30 s that Kubernetes leaves between SIGTERM and SIGKILL.
SECONDS_TO_CANCEL = 20.0
SECONDS_BETWEEN_LOOKS = 60.0
_LONGEST_PAUSE_SECONDS = 60.0

T = TypeVar("T")


def unless_stalled(wait: Callable[[], T], has_stalled: Callable[[], bool]) -> T | None:
    """It waits in a thread, since a runner that has run out of memory may never answer again."""
    outcome: futures.Future[T] = futures.Future()

    def keep_waiting() -> None:
        try:
            outcome.set_result(wait())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=keep_waiting, daemon=True).start()
    while not futures.wait([outcome], SECONDS_BETWEEN_LOOKS).done:
        if has_stalled():
            return None
    return outcome.result()


def poll_until_ended(state: Callable[[], str]) -> str:
    answered_at, failures = time.monotonic(), 0
    while True:
        try:
            if PipelineState.is_terminal(now := state()):
                return now
            answered_at, failures = time.monotonic(), 0
        except Exception as error:
            if time.monotonic() - answered_at > PATIENCE_SECONDS:
                raise ShardwrightError(
                    f"The runner has not told the job's state for {PATIENCE_SECONDS / 60:.0f} minutes "
                    f"({type(error).__name__}). The job may still be running, and commit: see its console."
                ) from error
            failures += 1
            if failures == 3:
                log_notice(f"The runner does not tell the job's state ({type(error).__name__}). Asking on.")
        time.sleep(min(SECONDS_BETWEEN_POLLS * 2 ** min(failures, 8), _LONGEST_PAUSE_SECONDS))


def cancel_and_wait(cancel: Callable[[], None], state: Callable[[], str]) -> str | None:
    """None if the job has ended. Otherwise what is known of it, as the end of a sentence."""
    accepted, ended, given_up = threading.Event(), threading.Event(), threading.Event()

    def keep_asking() -> None:
        while not given_up.is_set():
            with suppress(Exception):
                if not accepted.is_set():
                    cancel()
                    accepted.set()
            with suppress(Exception):
                if PipelineState.is_terminal(state()):
                    ended.set()
                    return
            given_up.wait(SECONDS_BETWEEN_POLLS / 5)

    # In a thread, since Beam's clients may retry one request for many minutes.
    threading.Thread(target=keep_asking, daemon=True).start()
    try:
        if ended.wait(SECONDS_TO_CANCEL):
            return None
    finally:
        given_up.set()
    return "is being cancelled" if accepted.is_set() else "could not be cancelled, and may still be running"
