"""Google Cloud Dataflow."""

import re
import time
from contextlib import suppress

from apache_beam.runners.dataflow.dataflow_runner import DataflowRunner

from shardwright.errors import UsageError
from shardwright.pipelines.job import Job
from shardwright.pipelines.runners import remote
from shardwright.storage import join
from shardwright.transforms.beam_private import dataflow_errors, require_dataflow_client

_NEEDED = {"project": "PROJECT", "region": "REGION", "temp_location": "gs://BUCKET/FOLDER"}
_ARM_MACHINES = ("t2a-", "c4a-", "n4a-")
_POLLS_FOR_A_REASON = 10  # It may be logged half a minute after the job has failed.


class Dataflow(remote.RemoteRunner):
    may_queue = True

    def __init__(self, job: Job) -> None:
        require_dataflow_client()
        super().__init__(job, DataflowRunner())

    def check_options(self, local_path: str | None) -> None:
        given = self.given
        if not given.template_location:  # A Flex Template's launcher may pass flags newer than this Beam.
            super().check_options(local_path)
        # Left to itself, Beam would run gcloud for the region and create a bucket for temporary files.
        if missing := [f"--{name} {value}" for name, value in _NEEDED.items() if not getattr(given, name)]:
            raise UsageError(f"DataflowRunner needs {', '.join(missing)}.")
        for name in ("temp_location", "staging_location"):
            url = getattr(given, name)
            if url and not re.fullmatch(r"gs://[a-z0-9][-_a-z0-9.]+[a-z0-9]/.*", url):
                raise UsageError(f"--{name}: found {url!r}, but expected gs://BUCKET/FOLDER.")
        if local_path:
            raise UsageError(
                f"{local_path} is a local path, but Dataflow's workers run elsewhere. Use a gs:// URL."
            )
        if not (self.job.dry_run or given.no_auth):
            _check_credentials()

    def defaults(self) -> list[str]:
        count = self.job.workers
        workers = [f"--num_workers={count}", f"--max_num_workers={count}"] if count else []
        return [f"--staging_location={join(self.given.temp_location, 'staging')}", *workers]

    def worker_machine(self) -> str | None:
        if self.given.sdk_container_image:
            return None
        return "aarch64" if (self.given.machine_type or "").startswith(_ARM_MACHINES) else "x86_64"

    def translate(self) -> None:
        self.pipeline.run()  # Under Beam's --dry_run, this stops short of staging.

    def describe(self) -> dict[str, str]:
        if not self.result.has_job:
            return {"template": self.given.template_location}
        job_id, region, project = self.result.job_id(), self.given.region, self.given.project
        page = f"https://console.cloud.google.com/dataflow/jobs/{region}/{job_id}?project={project}"
        return {"job_id": job_id, "console_url": page}

    def wait(self) -> tuple[str, Exception | None]:
        """Beam's own wait ends at the first 429, though the job goes on."""
        state = self.poll_until_ended()
        for _ in range(_POLLS_FOR_A_REASON if state == "FAILED" else 0):
            with suppress(Exception):
                if errors := dataflow_errors(self.beam_runner, self.result.job_id()):
                    return state, RuntimeError(max(reversed(errors), key=_how_telling))
            time.sleep(remote.SECONDS_BETWEEN_POLLS)
        return state, None


def _how_telling(error: str) -> tuple[bool, bool]:
    """A worker's traceback says most, and the note that its work was tried four times says least."""
    return "work item was attempted" not in error, "Traceback" in error


def _check_credentials() -> None:
    """Without any, Beam retries for half a minute and then goes on anonymously."""
    import google.auth
    import google.auth.exceptions

    try:
        google.auth.default()
    except google.auth.exceptions.GoogleAuthError:
        raise UsageError(
            "DataflowRunner found no Google credentials. Set GOOGLE_APPLICATION_CREDENTIALS, or run: "
            "gcloud auth application-default login"
        ) from None
