"""What every remote run does: set Beam's options, stage the package, submit, and wait."""

import argparse
import re
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import grpc
from apache_beam.options.pipeline_options import DebugOptions, PipelineOptions, SetupOptions

from shardwright.base.notices import log_notice
from shardwright.errors import ShardwrightError, UsageError, suggest
from shardwright.pipelines.job import Job
from shardwright.pipelines.runners import Build, Submission
from shardwright.pipelines.runners.beam_start import quiet_beam
from shardwright.pipelines.runners.failures import explain_failure
from shardwright.pipelines.runners.package import build_package
from shardwright.pipelines.runners.polling import cancel_and_wait, poll_until_ended, unless_stalled
from shardwright.runtime.progress import Heartbeat
from shardwright.runtime.runtime import Runtime
from shardwright.storage import basename, is_local
from shardwright.transforms.beam_private import FlagParser, new_pipeline

_STALL_MINUTES = 60


def parse_beam_flags(flags: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """The value of each option that Beam's SDK knows, and the names of the other flags."""
    known, others = FlagParser().parse_known_args(list(flags))
    return known, [flag.lstrip("-").partition("=")[0] for flag in others if re.match(r"--?[A-Za-z]", flag)]


def refuse_unknown(names: Sequence[str], known: Sequence[str]) -> None:
    """Beam would drop an option that it does not know, and run without it."""
    for name in names:
        if name not in known:
            raise UsageError(f"The runner has no option --{name}. {suggest(name, known, 'options')}")


class RemoteRunner:
    """Any Beam runner, with nothing added. Subclasses know more about theirs."""

    stages_rows = False
    may_queue = False  # Whether the runner itself ends a job for which it cannot start workers.

    def __init__(self, job: Job, beam_runner: Any) -> None:
        self.job, self.beam_runner = job, beam_runner
        self.given, self.other_flags = parse_beam_flags(job.beam)
        self.pipeline: Any = None  # The newest. Its options are the given ones, over our defaults.
        self.result: Any = None
        self.may_be_running = False  # From the submission until the job is seen in a terminal state.
        self.input_bytes = 0
        self._locations: Sequence[str] = ()
        self._heartbeat: Heartbeat | None = None

    def runtime(self, staging: str, input_bytes: int) -> Runtime:
        """What the workers are given."""
        self._heartbeat, self.input_bytes = Heartbeat(staging, self.may_queue), input_bytes
        return Runtime(self._heartbeat, stages_rows=self.stages_rows)

    def check(self, locations: Sequence[str]) -> None:
        """Workers must be able to reach the `locations`."""
        self._locations = locations
        self.check_options(next(filter(is_local, locations), None))
        with quiet_beam():
            self.pipeline = self._new_pipeline(dry_run=True)
            self._stall_minutes()

    def run(self, build: Build) -> Submission:
        self.result, self.may_be_running = None, False
        with quiet_beam(), tempfile.TemporaryDirectory(prefix="shardwright-") as folder:
            self.pipeline = self._new_pipeline(self.job.dry_run)
            build(self.pipeline)
            self.check_graph()
            details = self._stage_package(Path(folder))
            if self.job.dry_run:
                self.translate()
                return Submission(False, details)
            try:
                self.result = self.pipeline.run()
            except Exception as error:
                raise explain_failure(error, "The job could not be submitted") from error
            self.may_be_running = True
            details |= self.describe()
            if waits := self.job.wait and "template" not in details:
                self._follow(f"job {details.get('job_id', '')}".strip(), details.get("console_url", ""))
            return Submission(waits, details)

    def check_options(self, local_path: str | None) -> None:
        """`local_path` is the first of the workers' locations that lies on this machine."""
        refuse_unknown(self.other_flags, list(vars(self.given)))

    def defaults(self) -> list[str]:
        """Flags that the user's own override."""
        return []

    def worker_machine(self) -> str | None:
        """The processor to stage a package for, or None where the workers need none."""
        return None

    def check_graph(self) -> None:
        """Refuses a pipeline that the runner could not run."""

    def translate(self) -> None:
        """Build the graph that would be submitted."""
        self.pipeline.to_runner_api()

    def describe(self) -> dict[str, str]:
        return {}

    def cancel(self) -> None:
        self.result.cancel()

    def state(self) -> str:
        """Asks once."""
        return str(self.result.state)

    def wait(self) -> tuple[str, Exception | None]:
        """The job's terminal state, and why it failed where that is known."""
        try:
            return self.result.wait_until_finish(), None
        except Exception as error:  # Beam raises alike for a job that failed and for one that it lost.
            return poll_until_ended(self.state), None if isinstance(error, grpc.RpcError) else error

    def _new_pipeline(self, dry_run: bool) -> Any:
        defaults = [f"--job_name={_job_name(self.job)}", "--no_save_main_session", *self.defaults()]
        flags = [*defaults, *self.job.beam]
        # Beam's own dry run is what keeps it from calling the cloud as it checks options.
        options = PipelineOptions([*flags, "--dry_run=True"] if dry_run else flags)
        try:
            return new_pipeline(self.beam_runner, options)
        except ValueError as error:
            problems = str(error).removeprefix("Pipeline has validations errors:").split()
            raise UsageError(f"Beam refuses these options: {' '.join(problems)}") from None

    def _stage_package(self, folder: Path) -> dict[str, str]:
        machine, theirs = self.worker_machine(), self.given.extra_packages or []
        if machine is None or any(re.match(r"shardwright-\d", Path(path).name) for path in theirs):
            return {}
        package = build_package(folder, self._locations, machine)
        self.pipeline.options.view_as(SetupOptions).extra_packages = [str(package), *theirs]
        return {"package": package.name}

    def _follow(self, name: str, console_url: str) -> None:
        """Returns once the job is done, and raises if it ends in any other way."""
        beat, minutes = self._heartbeat, self._stall_minutes()
        try:
            log_notice(f"Waiting for {name}. {console_url}".strip())
            end = unless_stalled(self.wait, lambda: bool(beat and beat.seconds_of_silence() > 60 * minutes))
        except Exception:  # We have lost sight of the job, which is no reason to end it.
            raise
        except BaseException:  # Ctrl-C or SIGTERM. The job must not go on after we have said it stopped.
            self._stop(name)
            raise
        if end is None:
            self._stop(name)
            raise ShardwrightError(
                f"The {name} was stopped, since no worker has made progress for {minutes:g} minutes. The "
                "cluster may have no room for it, or a JVM may be out of memory: see the runner's log. If a "
                "queue or one batch of rows can take so long, raise --experiments=stall_minutes=N."
            )
        self.may_be_running = False
        state, failure = end
        if state == "DONE":
            return
        if failure:
            raise explain_failure(failure, f"The {name} failed") from failure
        raise ShardwrightError(f"The {name} ended as {state}. See the runner's log.")

    def _stop(self, name: str) -> None:
        if doubt := cancel_and_wait(self.cancel, self.state):
            log_notice(f"The {name} {doubt}. What it staged is left for a later run to clear.")
        self.may_be_running = doubt is not None

    def _stall_minutes(self) -> float:
        given = str(
            self.pipeline.options.view_as(DebugOptions).lookup_experiment("stall_minutes", _STALL_MINUTES)
        )
        if not re.fullmatch(r"\d+(\.\d+)?", given) or not float(given):
            raise UsageError(f"--experiments=stall_minutes: found {given!r}, but expected a number above 0.")
        return float(given)


def _job_name(job: Job) -> str:
    """In the form that Dataflow, the strictest, allows."""
    output = re.sub(r"[^a-z0-9]+", "-", basename(job.output.rstrip("/")).lower())[:40].strip("-")
    return "-".join(filter(None, ["shardwright", output, uuid.uuid4().hex[:8]]))
