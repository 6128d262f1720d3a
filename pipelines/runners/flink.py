"""FlinkRunner. Where it has a cluster, Flink itself is asked about the job."""

from typing import Any

import requests
from apache_beam.options.pipeline_options import GoogleCloudOptions

from shardwright.errors import ShardwrightError
from shardwright.pipelines.runners import Build, Submission
from shardwright.pipelines.runners.portable import Portable, as_url, refuse_for_flink_1

_ENDS = {"FINISHED": "DONE", "FAILED": "FAILED", "CANCELED": "CANCELLED"}
_REST_SECONDS = 30


class Flink(Portable):
    uber_jar_option = "flink_submit_uber_jar"
    _earlier_jobs: frozenset[str] = frozenset()  # A name may be used again.

    def master(self) -> str | None:
        return None if self.given.flink_master in ("[local]", "[auto]") else as_url(self.given.flink_master)

    def runs_in_own_server(self) -> bool:
        return not (self.given.job_endpoint or self.master())

    def is_spark(self, handle: Any) -> bool:
        return False

    def attempt(self, build: Build, is_first: bool) -> Submission:
        self.result = None
        if not self.job.dry_run and not self.given.job_endpoint and (url := self.master()):
            # This also fails at once, where Flink's own client would try a silent address for minutes.
            self._earlier_jobs = frozenset(each["jid"] for each in _jobs_at(url))
        return super().attempt(build, is_first)

    def check_graph(self) -> None:
        if "flink-1." in (self.given.flink_job_server_jar or f"flink-{self.given.flink_version}"):
            refuse_for_flink_1(self.pipeline)

    def describe(self) -> dict[str, str]:
        return super().describe() | ({"console_url": url} if (url := self.master()) else {})

    def cancel(self) -> None:
        # The job server gets the same Ctrl-C as we do, so Flink is asked directly.
        running = [job for job in self._our_jobs() if job["state"] not in _ENDS]
        if not running:
            super().cancel()
        for job in running:
            requests.patch(f"{self.master()}/jobs/{job['jid']}", timeout=_REST_SECONDS).raise_for_status()

    def state(self) -> str:
        """Flink's own word where we have it: a job server calls a job failed once it loses sight of it."""
        if not self.given.job_endpoint and (jobs := self._our_jobs()):
            return _ENDS.get(max(jobs, key=lambda job: job["start-time"])["state"], "RUNNING")
        return super().state()

    def _our_jobs(self) -> list[Any]:
        jobs = _jobs_at(url) if (url := self.master()) else []
        name = self.pipeline.options.view_as(GoogleCloudOptions).job_name
        return [job for job in jobs if job["name"] == name and job["jid"] not in self._earlier_jobs]


def _jobs_at(url: str) -> Any:
    try:
        return requests.get(f"{url}/jobs/overview", timeout=_REST_SECONDS).json()["jobs"]
    except (requests.RequestException, KeyError) as error:
        raise ShardwrightError(
            f"Flink does not answer at {url} ({type(error).__name__}). Check --flink_master: it is the "
            "HOST:PORT of Flink's web page."
        ) from None
