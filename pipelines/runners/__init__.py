"""Running a pipeline: on this machine, behind a job server such as Flink's or Spark's, or on Dataflow.

A runner is made for one job. Its `check` refuses what cannot work, before anything is touched. Its `run`
builds the pipeline and, unless this is a dry run, runs it.
"""

import threading
from collections.abc import Callable, Mapping
from concurrent import futures
from typing import Any, NamedTuple

Build = Callable[[Any], object]  # Adds all of a job's steps to a Beam pipeline, the commit included.


class Submission(NamedTuple):
    finished: bool  # False after a dry run, and where the job was submitted and not waited for.
    details: Mapping[str, str] = {}  # For the summary, such as `job_id` and `console_url`.


class InThread(threading.Thread):
    """Calls Beam while the caller stays free to answer a signal, to give up on it, and to exit."""

    def __init__(self, call: Callable[[], Any]) -> None:
        super().__init__(daemon=True)
        self._call, self.outcome = call, futures.Future[Any]()
        self.start()

    def run(self) -> None:
        try:
            self.outcome.set_result(self._call())
        except BaseException as error:
            self.outcome.set_exception(error)

    def ends_within(self, seconds: float) -> bool:
        return bool(futures.wait([self.outcome], seconds).done)
