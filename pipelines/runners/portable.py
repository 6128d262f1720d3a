"""Runners that are reached through a Beam job server. One that is already up may be Flink's or Spark's."""

import platform
import shutil
from collections import Counter
from contextlib import ExitStack
from typing import Any
from urllib.parse import urlsplit

import grpc
from apache_beam.options.pipeline_options import PortableOptions
from apache_beam.pipeline import PipelineVisitor
from apache_beam.portability.api import beam_job_api_pb2
from apache_beam.runners.portability.portable_runner import PortableRunner

from shardwright.base.notices import log_notice
from shardwright.errors import ShardwrightError, StorageError, UsageError
from shardwright.pipelines.runners import Build, Submission
from shardwright.pipelines.runners.failures import lost_a_worker
from shardwright.pipelines.runners.remote import RemoteRunner, refuse_unknown
from shardwright.transforms.beam_private import (
    connect_with,
    portable_job_id,
    portable_messages,
    quiet_loopback_workers,
)

SHARED_DISK = "shared_disk"
RETRIES = 3
# Otherwise a JVM lives on without the thread that ran out of memory, and the job never ends.
EXIT_WHEN_FULL = "-XX:+ExitOnOutOfMemoryError"
_KEEP_WORKERS_MS = 10_000
_RETRY_DELAY_MS = 15_000  # Longer, or the retry would be handed the dead worker.
_SMALL_JOB_BYTES = 1 << 30  # Running such a job again costs less than starting a worker for each task.
_MOST_PATHS = 10**8  # Flink 1.20 took two minutes to plan a graph with half as many.


class Portable(RemoteRunner):
    """The subclasses start a job server of their own, unless they are given one."""

    stages_rows = True
    uber_jar_option = ""  # The one that sends the job to the cluster in a jar, with no Java job server.
    _keeps_spark_workers = False  # In the attempt under way.

    def master(self) -> str | None:
        """The cluster's address, or None where it runs inside the job server."""
        return None

    def runs_in_own_server(self) -> bool:
        """Whether the job ends with a server that this command has started."""
        return self.starts_java()

    def new_job_server(self, options: Any) -> Any:
        return self.beam_runner.default_job_server(options)

    def starts_java(self) -> bool:
        return bool(self.uber_jar_option) and not self._server_stays_up()

    def check_options(self, local_path: str | None) -> None:
        job, given, environment, elsewhere = self.job, self.given, self._environment(), self._is_elsewhere()
        if type(self.beam_runner) is PortableRunner and not given.job_endpoint:
            raise UsageError(
                "PortableRunner needs --job_endpoint HOST:PORT, the address of a Beam job server."
            )
        is_apart = environment == "DOCKER" or (elsewhere and environment != "LOOPBACK")
        if local_path and is_apart and SHARED_DISK not in (given.experiments or ()):
            where = "in containers" if environment == "DOCKER" else "on other machines"
            raise UsageError(
                f"{local_path} is a local path, but the workers run {where}. Use a gs:// or s3:// URL, or, "
                f"if every worker mounts that path, add --experiments={SHARED_DISK}."
            )
        if not job.wait and (environment == "LOOPBACK" or not self._server_stays_up()):
            raise UsageError(
                "--no-wait would end the job, since its workers or its job server run inside this command. "
                "Wait, or give the --job_endpoint of a job server that stays up, with workers of its own."
            )
        if self.starts_java():
            if elsewhere and self.worker_machine() and not given.artifacts_dir:
                raise UsageError(
                    "The cluster's machines fetch Shardwright from the job server's folder, on this "
                    f"machine. Add --{self.uber_jar_option}, or an --artifacts_dir that they can read too."
                )
            if not job.dry_run and not shutil.which(java := given.job_server_java_launcher):
                raise UsageError(
                    f"{type(self.beam_runner).__name__} starts Beam's job server with {java!r}, which "
                    "was not found. Install Java, or give the --job_endpoint of a running job server."
                )

    def defaults(self) -> list[str]:
        return [
            # Flink retries nothing unless asked. Job servers without these options drop them.
            f"--number_of_execution_retries={RETRIES}",
            f"--execution_retry_delay={_RETRY_DELAY_MS}",
            # Otherwise workers are started, and the package installed, anew for each stage. Threads of this
            # process start at no cost, and one that outlived its job would print tracebacks.
            f"--environment_cache_millis={0 if self._environment() == 'LOOPBACK' else _KEEP_WORKERS_MS}",
            # Staging that list would need a shared folder even where the image has everything.
            "--experiments=disable_logging_submission_environment",
            f"--job_server_jvm_property={EXIT_WHEN_FULL}",
            *([f"--parallelism={self.job.workers}"] if self.job.workers else []),
        ]

    def worker_machine(self) -> str | None:
        given, environment = self.given, self._environment()
        image = given.environment_config or any(
            option.startswith("docker_container_image=") for option in given.environment_options or ()
        )
        if environment == "LOOPBACK" or (environment == "DOCKER" and image):
            return None
        # Nothing tells what a cluster elsewhere is made of, so it gets the sources to compile.
        return "unknown" if self._is_elsewhere() else platform.machine()

    def run(self, build: Build) -> Submission:
        for attempt in range(0 if "number_of_execution_retries" in self.other_flags else RETRIES):
            try:
                return self.attempt(build, is_first=attempt == 0)
            except ShardwrightError as error:
                may_pass = type(error) in (ShardwrightError, StorageError)
                if self.may_be_running or not may_pass or not self._had_no_fair_retry(error):
                    raise
                log_notice(f"{error} The job is submitted again.")
        return self.attempt(build, is_first=False)

    def attempt(self, build: Build, is_first: bool) -> Submission:
        self._keeps_spark_workers = False

        def connect(options: Any) -> Any:
            handle = self._connect(options, stack)
            if self.is_spark(handle):
                self._suit_spark(options.view_as(PortableOptions), is_first)
            elif self.given.job_endpoint and _has_option(handle, "use_data_stream_for_batch"):
                refuse_for_flink_1(self.pipeline)  # No other job server has that option.
            return handle

        with quiet_loopback_workers(), ExitStack() as stack:
            connect_with(self.beam_runner, connect)
            return super().run(build)

    def is_spark(self, handle: Any) -> bool:
        return _has_option(handle, "spark_master")

    def describe(self) -> dict[str, str]:
        return {"job_id": portable_job_id(self.result)}

    def state(self) -> str:
        try:
            return super().state()
        except grpc.RpcError:
            if self.runs_in_own_server():
                return "FAILED"
            raise

    def wait(self) -> tuple[str, Exception | None]:
        state, failure = super().wait()
        if state == "FAILED" and not failure and self.runs_in_own_server():
            failure = RuntimeError(
                "its job server died, perhaps for lack of memory. --job_server_jvm_property=-Xmx4g gives 4 GB"
            )
        return state, failure

    def _connect(self, options: Any, stack: ExitStack) -> Any:
        portable = options.view_as(PortableOptions)
        if portable.job_endpoint:
            try:
                handle = PortableRunner.create_job_service(self.beam_runner, options)
            except grpc.FutureTimeoutError:
                raise ShardwrightError(
                    f"No job server answered at {portable.job_endpoint} in {portable.job_server_timeout} s. "
                    "Check --job_endpoint."
                ) from None
        else:  # Beam would keep each server it starts until Python exits, and a backfill starts many.
            server = self.new_job_server(options)
            stack.callback(server.stop)
            handle = self.beam_runner.create_job_service_handle(server.start(), options)
        if self.other_flags:
            refuse_unknown(self.other_flags, [key.split(":")[2] for key in handle.get_pipeline_options()])
        return handle

    def _suit_spark(self, portable: Any, is_first: bool) -> None:
        job = self.job
        if job.workers and not self.starts_java():
            raise UsageError(
                "--workers cannot reach a Spark driver that this command does not start. Leave it out, and "
                "set spark.cores.max and spark.default.parallelism where the driver starts."
            )
        if portable.environment_cache_millis and not any("--environment_cache_millis" in f for f in job.beam):
            # Spark retries a task at once, so a worker that is kept would be handed to it, dead or alive.
            self._keeps_spark_workers = is_first and job.wait and self.input_bytes <= _SMALL_JOB_BYTES
            if not self._keeps_spark_workers:
                portable.environment_cache_millis = 0

    def _had_no_fair_retry(self, error: ShardwrightError) -> bool:
        if self._keeps_spark_workers:
            return lost_a_worker(error.__cause__)
        # On Flink 1 a batch job follows only the cluster's restart strategy, and by default has none.
        said = " ".join(portable_messages(self.result) if self.result else ())
        return "Recovery is suppressed by" in said and f"backoffTimeMS={_RETRY_DELAY_MS}" not in said

    def _server_stays_up(self) -> bool:
        return bool(self.given.job_endpoint or vars(self.given).get(self.uber_jar_option))

    def _is_elsewhere(self) -> bool:
        address = self.given.job_endpoint or self.master()
        if address in (None, "embed"):
            return False
        return urlsplit(as_url(address)).hostname not in ("localhost", "127.0.0.1", "::1")

    def _environment(self) -> str:
        """As Beam chooses it."""
        is_embedded = self.uber_jar_option and self.master() is None
        return str(self.given.environment_type or ("LOOPBACK" if is_embedded else "DOCKER")).upper()


def _has_option(handle: Any, name: str) -> bool:
    described = handle.job_service.DescribePipelineOptions(beam_job_api_pb2.DescribePipelineOptionsRequest())
    return any(option.name == name for option in described.options)


class _PathCounter(PipelineVisitor):
    def __init__(self) -> None:
        self.paths = Counter[Any]()  # By the step that they lead to.

    def visit_transform(self, transform_node: Any) -> None:
        inputs = [*transform_node.inputs, *(side.pvalue for side in transform_node.side_inputs)]
        self.paths[transform_node] = sum(self.paths[each.producer] for each in inputs) or 1


def refuse_for_flink_1(pipeline: Any) -> None:
    """Its optimizer walks each path through the graph, side inputs included, before the job starts."""
    counter = _PathCounter()
    pipeline.visit(counter)
    if max(counter.paths.values()) > _MOST_PATHS:
        raise UsageError(
            "This job has too many joins, windows and fits for Flink 1, whose optimizer takes longer with "
            "each, and would seem to hang. Convert with the first steps, and then that dataset with the "
            "rest. Or run it locally or on Spark."
        )


def as_url(address: str) -> str:
    return address if "://" in address else f"http://{address}"
