"""Choosing a runner, and starting Beam quietly and quickly, since that is most of a small job's time.

A runner is made for one job, and has the `runtime` that its workers get. Its `check` refuses what cannot
work, before anything is touched. Its `run` builds the pipeline and, unless this is a dry run, runs it. It
gives details for the summary, such as `job_id`. Afterwards, `may_be_running` says whether the job goes on.
"""

import ctypes
import gc
import importlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from shardwright.errors import UsageError, suggest
from shardwright.pipelines.job import Job

if TYPE_CHECKING:
    from shardwright.pipelines.runners.remote import RemoteRunner

_USUAL_RUNNERS = ("DirectRunner", "FlinkRunner", "SparkRunner", "PortableRunner", "DataflowRunner")
# Beam tries each of these as it loads, and does without those that are missing. They are half its time.
_CONNECTORS = (
    "apache_beam.io.aws.s3filesystem",
    "apache_beam.io.azure.blobstoragefilesystem",
    "apache_beam.io.gcp.bigquery",
    "apache_beam.io.gcp.gcsfilesystem",
    "apache_beam.io.hadoopfilesystem",
    "apitools",
    "bson",
    "google.cloud",
    "google.api_core",
    "pandas",
    "pymongo",
)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

# A library call leaves Beam whole, since its caller may want the rest.
_may_skip_connectors = False

Build = Callable[[Any], object]  # Adds all of a job's steps to a Beam pipeline, the commit included.


def remote_runner(job: Job) -> "RemoteRunner":
    import_beam(for_local_run=False)
    from apache_beam.runners.portability.flink_runner import FlinkRunner
    from apache_beam.runners.portability.portable_runner import PortableRunner
    from apache_beam.runners.portability.spark_runner import SparkRunner
    from apache_beam.runners.runner import create_runner

    from shardwright.pipelines.runners.dataflow import Dataflow
    from shardwright.pipelines.runners.portable import Flink, Portable, Spark
    from shardwright.pipelines.runners.remote import RemoteRunner

    name = str(job.runner)
    if name.lower().removesuffix("runner") == "dataflow":
        return Dataflow(job)
    try:
        beam_runner = create_runner(name)
    except (ValueError, ImportError, AttributeError):
        hint = suggest(name, _USUAL_RUNNERS, "usual runners")
        raise UsageError(f"--runner: found {name!r}. {hint}") from None
    kinds = {FlinkRunner: Flink, SparkRunner: Spark, PortableRunner: Portable, object: RemoteRunner}
    return next(ours for theirs, ours in kinds.items() if isinstance(beam_runner, theirs))(job, beam_runner)


def claim_process() -> None:
    """Tunes a process that is ours alone: the command's, or a worker's."""
    global _may_skip_connectors
    _may_skip_connectors = True
    gc.set_threshold(500_000, 20, 20)  # Importing Beam makes a great many objects and no garbage.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start threads that only spin.
    # Memory that goes back to the system after a batch costs a fault for each page of the next.
    os.environ.setdefault("MIMALLOC_PURGE_DELAY", "10000")
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def import_beam(for_local_run: bool) -> None:
    if "apache_beam" in sys.modules:
        return
    # Beam warns through the root logger, which would also give that logger a handler.
    root, silence = logging.getLogger(), logging.NullHandler()
    root.addHandler(silence)
    try:
        with _Hiding(*(_CONNECTORS if for_local_run else ())):
            importlib.import_module("apache_beam")
    finally:
        root.removeHandler(silence)


def import_arrow_without_pandas() -> None:
    """Arrow loads pandas when it first converts a value, in case that is a Series. Only maps make those."""
    with _Hiding("pandas"):
        importlib.import_module("pyarrow").array([])


def start_worker_process() -> None:
    """For one that takes over tasks. Only its parent knows how fsspec is set up, so it must not use that."""
    claim_process()
    sys.meta_path.insert(0, _Hiding("fsspec"))
    import_arrow_without_pandas()
    import_beam(for_local_run=True)


class _Hiding:
    """Makes modules that are not loaded yet seem absent. Cython would take None in `sys.modules` for one."""

    def __init__(self, *names: str) -> None:
        self._names = names if _may_skip_connectors else ()

    def __enter__(self) -> None:
        sys.meta_path.insert(0, self)

    def __exit__(self, *_: object) -> None:
        sys.meta_path.remove(self)

    def find_spec(self, fullname: str, path: object, target: object = None) -> None:
        if fullname in self._names:
            raise ModuleNotFoundError(f"No module named {fullname!r}", name=fullname)


@contextmanager
def quiet_beam() -> Iterator[None]:
    """Beam logs workers' tracebacks and Java traces. They show where INFO is logged, or it has a level."""
    logger = logging.getLogger("apache_beam")
    level = logger.level
    logger.setLevel(level if level or logger.isEnabledFor(logging.INFO) else logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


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
