"""SparkRunner. Spark's driver runs inside the job server, and takes its settings from that JVM."""

import math
import re
from typing import Any

from apache_beam.runners.portability.job_server import StopOnExitJobServer
from apache_beam.runners.portability.spark_runner import LOCAL_MASTER_PATTERN, SparkJarJobServer

from shardwright.errors import UsageError
from shardwright.pipelines.runners.portable import EXIT_WHEN_FULL, RETRIES, Portable
from shardwright.runtime.machine import default_workers

PARTITION_BYTES = 128 << 20  # Of input. It is what a retry repeats, and bounds the addresses in a heap.


class Spark(Portable):
    uber_jar_option = "spark_submit_uber_jar"

    def master(self) -> str | None:
        given = self.given
        master: str = (given.spark_submit_uber_jar and given.spark_rest_url) or given.spark_master_url
        return None if re.match(LOCAL_MASTER_PATTERN, master) else master

    def new_job_server(self, options: Any) -> Any:
        """Beam would hand out again the one that an earlier job has stopped."""
        if self.runs_in_own_server():
            return StopOnExitJobServer(SparkJarJobServer(options))
        return super().new_job_server(options)

    def is_spark(self, handle: Any) -> bool:
        return True

    def check_options(self, local_path: str | None) -> None:
        super().check_options(local_path)
        names_master = any("--spark_master_url" in flag for flag in self.job.beam)
        if self.job.workers and names_master and not self.master():
            raise UsageError("--workers and a local --spark_master_url both count the threads. Give one.")

    def defaults(self) -> list[str]:
        workers, threads = self.job.workers, self.job.workers or default_workers()
        settings: dict[str, object] = {"spark.executor.defaultJavaOptions": EXIT_WHEN_FULL}
        if workers:
            settings["spark.cores.max"] = workers
        if (partitions := math.ceil(self.input_bytes / PARTITION_BYTES)) > 1 or workers:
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
