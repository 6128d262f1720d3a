"""Runners that are reached through a Beam job server: Flink, Spark, or a server that is already up."""

import math
import platform
import re
import shutil
from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import grpc
import requests
from apache_beam.options.pipeline_options import GoogleCloudOptions, PortableOptions
from apache_beam.pipeline import PipelineVisitor
from apache_beam.portability.api import beam_job_api_pb2
from apache_beam.runners.portability import job_server, spark_runner
from apache_beam.runners.portability.portable_runner import PortableRunner

from shardwright.errors import ShardwrightError, StorageError, UsageError, log_notice
from shardwright.pipelines.job import Job
from shardwright.pipelines.runners import Build
from shardwright.pipelines.runners.remote import LOST_WORKER, RemoteRunner
from shardwright.runtime.pool import default_workers
from shardwright.transforms import beam_private

SHARED_DISK = "shared_disk"
RETRIES = 3
# Otherwise a JVM lives on without the thread that ran out of memory, and the job never ends.
EXIT_WHEN_FULL = "-XX:+ExitOnOutOfMemoryError"
_KEEP_WORKERS_MS = 10_000
_RETRY_DELAY_MS = 15_000  # Longer, or the retry would be handed the dead worker.
_SMALL_JOB_BYTES = 1 << 30  # Running such a job again costs less than starting a worker for each task.
_MOST_PATHS = 10**8  # Flink 1.20 took two minutes to plan a graph with half as many.
_PARTITION_BYTES = 128 << 20  # Of Spark's input. It is what a retry repeats, and bounds a heap's addresses.
_FLINK_ENDS = {"FINISHED": "DONE", "FAILED": "FAILED", "CANCELED": "CANCELLED"}
_REST_SECONDS = 30


class Portable(RemoteRunner):
    """A server that is already up may be Flink's or Spark's. The subclasses can also start their own."""

    stages_rows = True
    uber_jar_option = ""  # The one that sends the job to the cluster in a jar, with no Java job server.

    def __init__(self, job: Job, beam_runner: Any) -> None:
        super().__init__(job, beam_runner)
        given, self.master = self.given, self.find_master()
        self.server_stays_up = bool(given.job_endpoint or vars(given).get(self.uber_jar_option))
        self.starts_java = bool(self.uber_jar_option) and not self.server_stays_up
        host = urlsplit(_as_url(given.job_endpoint or self.master or "localhost")).hostname
        self.is_elsewhere = host not in ("embed", "localhost", "127.0.0.1", "::1")
        beams_choice = "LOOPBACK" if self.uber_jar_option and self.master is None else "DOCKER"
        self.environment: str = (given.environment_type or beams_choice).upper()

    def find_master(self) -> str | None:
        """The cluster's address, or None where it runs inside the job server."""
        return None

    def runs_in_own_server(self) -> bool:
        """Whether the job ends with a server that this command has started."""
        return self.starts_java

    def check_options(self, local_path: str | None) -> None:
        job, given, environment = self.job, self.given, self.environment
        if type(self.beam_runner) is PortableRunner and not given.job_endpoint:
            raise UsageError(
                "PortableRunner needs --job_endpoint HOST:PORT, the address of a Beam job server."
            )
        is_apart = environment == "DOCKER" or (self.is_elsewhere and environment != "LOOPBACK")
        if local_path and is_apart and SHARED_DISK not in (given.experiments or ()):
            where = "in containers" if environment == "DOCKER" else "on other machines"
            raise UsageError(
                f"{local_path} is a local path, but the workers run {where}. Use a gs:// or s3:// URL, or, "
                f"if every worker mounts that path, add --experiments={SHARED_DISK}."
            )
        if not job.wait and (environment == "LOOPBACK" or not self.server_stays_up):
            raise UsageError(
                "--no-wait would end the job, since its workers or its job server run inside this command. "
                "Wait, or give the --job_endpoint of a job server that stays up, with workers of its own."
            )
        if self.starts_java:
            if self.is_elsewhere and self.worker_machine() and not given.artifacts_dir:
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
            f"--environment_cache_millis={0 if self.environment == 'LOOPBACK' else _KEEP_WORKERS_MS}",
            # Staging that list would need a shared folder even where the image has everything.
            "--experiments=disable_logging_submission_environment",
            f"--job_server_jvm_property={EXIT_WHEN_FULL}",
            *([f"--parallelism={self.job.workers}"] if self.job.workers else []),
        ]

    def worker_machine(self) -> str | None:
        given, environment = self.given, self.environment
        image = given.environment_config or any(
            option.startswith("docker_container_image=") for option in given.environment_options or ()
        )
        if environment == "LOOPBACK" or (environment == "DOCKER" and image):
            return None
        # Nothing tells what a cluster elsewhere is made of, so it gets the sources to compile.
        return "unknown" if self.is_elsewhere else platform.machine()

    def run(self, build: Build, earlier_attempts: int = 0) -> dict[str, str]:
        may_repeat = earlier_attempts < RETRIES and "number_of_execution_retries" not in self.other_flags
        self._keeps_spark_workers = False  # In the attempt under way.
        try:
            with beam_private.quiet_loopback_workers(), ExitStack() as stack:
                connect = partial(self._connect, stack, may_repeat and not earlier_attempts)
                beam_private.connect_with(self.beam_runner, connect)
                return super().run(build)
        except ShardwrightError as error:
            may_pass = type(error) in (ShardwrightError, StorageError)
            if self.may_be_running or not (may_repeat and may_pass and self._had_no_fair_retry(error)):
                raise
            log_notice(f"{error} The job is submitted again.")
        return self.run(build, earlier_attempts + 1)

    def describe(self) -> dict[str, str]:
        return {"job_id": beam_private.portable_job_id(self.result)}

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

    def _connect(self, stack: ExitStack, is_first: bool, options: Any) -> Any:
        """Gives the job service. The options that only one kind of server has tell which kind it is."""
        portable, theirs = options.view_as(PortableOptions), set()
        is_spark = isinstance(self.beam_runner, spark_runner.SparkRunner)
        if portable.job_endpoint:
            try:
                handle = PortableRunner.create_job_service(self.beam_runner, options)
            except grpc.FutureTimeoutError:
                raise ShardwrightError(
                    f"No job server answered at {portable.job_endpoint} in {portable.job_server_timeout} s. "
                    "Check --job_endpoint."
                ) from None
            request = beam_job_api_pb2.DescribePipelineOptionsRequest()
            theirs = {option.name for option in handle.job_service.DescribePipelineOptions(request).options}
        else:
            if is_spark and self.starts_java:  # Beam would hand out again one that an earlier job stopped.
                server = job_server.StopOnExitJobServer(spark_runner.SparkJarJobServer(options))
            else:
                server = self.beam_runner.default_job_server(options)
            stack.callback(server.stop)  # Beam would keep it until Python exits, and a backfill starts many.
            handle = self.beam_runner.create_job_service_handle(server.start(), options)
        if self.other_flags:
            self.refuse_unknown_flags([key.split(":")[2] for key in handle.get_pipeline_options()])
        if is_spark or "spark_master" in theirs:
            self._suit_spark(portable, is_first)
        elif "use_data_stream_for_batch" in theirs:
            self.pipeline.visit(_Flink1Limit())
        return handle

    def _suit_spark(self, portable: Any, is_first: bool) -> None:
        job = self.job
        if job.workers and not self.starts_java:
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
            return bool(LOST_WORKER.search(str(error.__cause__)))
        # On Flink 1 a batch job follows only the cluster's restart strategy, and by default has none.
        said = " ".join(beam_private.portable_messages(self.result) if self.result else ())
        return "Recovery is suppressed by" in said and f"backoffTimeMS={_RETRY_DELAY_MS}" not in said


class Flink(Portable):
    """Where it has a cluster, Flink itself is asked about the job."""

    uber_jar_option = "flink_submit_uber_jar"
    _earlier_jobs: frozenset[str] = frozenset()  # A name may be used again.

    def find_master(self) -> str | None:
        return None if self.given.flink_master in ("[local]", "[auto]") else _as_url(self.given.flink_master)

    def runs_in_own_server(self) -> bool:
        return not (self.given.job_endpoint or self.master)

    def before_submitting(self) -> None:
        if not (self.job.dry_run or self.given.job_endpoint):
            # This also fails at once, where Flink's own client would try a silent address for minutes.
            self._earlier_jobs = frozenset(each["jid"] for each in self._all_jobs())
        if "flink-1." in (self.given.flink_job_server_jar or f"flink-{self.given.flink_version}"):
            self.pipeline.visit(_Flink1Limit())

    def describe(self) -> dict[str, str]:
        return super().describe() | ({"console_url": self.master} if self.master else {})

    def cancel(self) -> None:
        # The job server gets the same Ctrl-C as we do, so Flink is asked directly.
        running = [job for job in self._our_jobs() if job["state"] not in _FLINK_ENDS]
        if not running:
            super().cancel()
        for job in running:
            requests.patch(f"{self.master}/jobs/{job['jid']}", timeout=_REST_SECONDS).raise_for_status()

    def state(self) -> str:
        """Flink's own word where we have it: a job server calls a job failed once it loses sight of it."""
        if not self.given.job_endpoint and (jobs := self._our_jobs()):
            return _FLINK_ENDS.get(max(jobs, key=lambda job: job["start-time"])["state"], "RUNNING")
        return super().state()

    def _our_jobs(self) -> list[Any]:
        jobs, name = self._all_jobs(), self.pipeline.options.view_as(GoogleCloudOptions).job_name
        return [job for job in jobs if job["name"] == name and job["jid"] not in self._earlier_jobs]

    def _all_jobs(self) -> Any:
        if not self.master:
            return []
        try:
            return requests.get(f"{self.master}/jobs/overview", timeout=_REST_SECONDS).json()["jobs"]
        except (requests.RequestException, KeyError) as error:
            raise ShardwrightError(
                f"Flink does not answer at {self.master} ({type(error).__name__}). Check --flink_master: it "
                "is the HOST:PORT of Flink's web page."
            ) from None


class _Flink1Limit(PipelineVisitor):
    """Flink 1's optimizer walks each path through the graph, side inputs included, before the job starts."""

    def __init__(self) -> None:
        self._paths = Counter[Any]()  # By the step that they lead to.

    def visit_transform(self, transform_node: Any) -> None:
        inputs = [*transform_node.inputs, *(side.pvalue for side in transform_node.side_inputs)]
        self._paths[transform_node] = sum(self._paths[each.producer] for each in inputs) or 1
        if self._paths[transform_node] > _MOST_PATHS:
            raise UsageError(
                "This job has too many joins, windows and fits for Flink 1, whose optimizer takes longer "
                "with each, and would seem to hang. Convert with the first steps, and then that dataset with "
                "the rest. Or run it locally or on Spark."
            )


class Spark(Portable):
    """Spark's driver runs inside the job server, and takes its settings from that JVM."""

    uber_jar_option = "spark_submit_uber_jar"

    def find_master(self) -> str | None:
        given = self.given
        master: str = (given.spark_submit_uber_jar and given.spark_rest_url) or given.spark_master_url
        return None if re.match(spark_runner.LOCAL_MASTER_PATTERN, master) else master

    def check_options(self, local_path: str | None) -> None:
        super().check_options(local_path)
        names_master = any("--spark_master_url" in flag for flag in self.job.beam)
        if self.job.workers and names_master and not self.master:
            raise UsageError("--workers and a local --spark_master_url both count the threads. Give one.")

    def defaults(self) -> list[str]:
        workers, threads = self.job.workers, self.job.workers or default_workers()
        settings: dict[str, object] = {"spark.executor.defaultJavaOptions": EXIT_WHEN_FULL}
        if workers:
            settings["spark.cores.max"] = workers
        if (partitions := math.ceil(self.input_bytes / _PARTITION_BYTES)) > 1 or workers:
            # In whole rounds of the workers, so that none is idle in the last.
            settings["spark.default.parallelism"] = max(math.ceil(partitions / threads), 1) * threads
        java = [
            # Without it a task dies as it reports its failure, and Spark waits for ever.
            "--add-opens=java.base/sun.security.action=ALL-UNNAMED",
            *(f"-D{name}={value}" for name, value in settings.items()),
        ]
        return [
            *super().defaults(),
            f"--spark_master_url=local[{threads},{1 + RETRIES}]",
            *(f"--job_server_jvm_property={flag}" for flag in java),
        ]


def _as_url(address: str) -> str:
    return address if "://" in address else f"http://{address}"
