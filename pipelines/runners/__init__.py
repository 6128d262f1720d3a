"""Running a pipeline: on this machine, behind a job server such as Flink's or Spark's, or on Dataflow.

A runner is made for one job. Its `check` refuses what cannot work, before anything is touched. Its `run`
builds the pipeline and, unless this is a dry run, runs it.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Build = Callable[[Any], object]  # Adds all of a job's steps to a Beam pipeline, the commit included.


class Submission(NamedTuple):
    finished: bool  # False after a dry run, and where the job was submitted and not waited for.
    details: Mapping[str, str] = {}  # For the summary, such as `job_id` and `console_url`.
