"""What every remote run does: set Beam's options, stage the package, submit, wait, and explain a failure."""

import re
import tempfile
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc
from apache_beam.options.pipeline_options import DebugOptions, PipelineOptions, SetupOptions
from apache_beam.runners.runner import PipelineState

from shardwright import errors
from shardwright.errors import ShardwrightError, UsageError, log_notice, suggest
from shardwright.pipelines.job import Job
from shardwright.pipelines.runners import Build, InThread, quiet_beam
from shardwright.pipelines.runners.package import build_package
from shardwright.runtime.runtime import Heartbeat, Runtime
from shardwright.storage import basename, is_local
from shardwright.transforms.beam_private import FlagParser, new_pipeline

SECONDS_BETWEEN_POLLS = 5.0
PATIENCE_SECONDS = 1800.0
SECONDS_TO_CANCEL = 20.0  # Under the 30 s that Kubernetes leaves between SIGTERM and SIGKILL.
SECONDS_BETWEEN_LOOKS = 60.0
_LONGEST_PAUSE_SECONDS = 60.0
_STALL_MINUTES = 60

# A worker's exception arrives as text, inside its traceback, inside the runner's own trace.
_END = r"(?= \[while running |\n\s*\n|\n\s+at |\nCaused by|\s*\Z)"
_OURS = re.compile(rf"shardwright\.errors\.(\w+): (.*?){_END}", re.DOTALL)
_IN_A_STEP = re.compile(r"^([\w.]+: .*) \[while running '(.*)'\]", re.MULTILINE)
_NO_MODULE = re.compile(r"ModuleNotFoundError: No module named '([\w.]+)'")
_PREAMBLE = re.compile(
    r"Pipeline \S+ failed in state FAILED: |Dataflow pipeline failed. State: FAILED, Error:"
)
_CAUSE = re.compile(r"^Caused by: (.*)", re.MULTILINE)
# Beam's Java side reports whichever of its links to a dead worker it happens to touch first.
LOST_WORKER = re.compile(
    r"CANCELLED: (client cancelled|call already cancelled|cancelled before receiving|RPC cancelled)"
    r"|Multiplexer hanging up|SDK harness closed connection|Stream was terminated by error"
    r"|Process died with exit code (?P<status>\d+)"
)
# The JVMs that we start exit with status 3 when their heap is full, and Spark's own status for that is 52.
_FULL_HEAP = re.compile(r"java\.lang\.OutOfMemoryError|ExecutorLostFailure.*exited with code (3|52)\b")
_KILLED = "137"  # The status after SIGKILL, which is how a system takes memory back.


class RemoteRunner:
    """Any Beam runner, with nothing added. Subclasses know more about theirs."""

    stages_rows = False
    may_queue = False  # Whether the runner itself ends a job for which it cannot start workers.

    def __init__(self, job: Job, beam_runner: Any) -> None:
        self.job, self.beam_runner = job, beam_runner
        self.given, others = FlagParser().parse_known_args(list(job.beam))
        # The names of the flags that Beam's SDK does not know. A job server may.
        self.other_flags = [f.lstrip("-").partition("=")[0] for f in others if re.match(r"--?[A-Za-z]", f)]
        self.pipeline: Any = None  # The newest. Its options are the given ones, over our defaults.
        self.result: Any = None
        self.may_be_running = False  # From the submission until the job is seen in a terminal state.
        self.input_bytes = 0
        self._locations: Sequence[str] = ()
        self.runtime = Runtime(stages_rows=self.stages_rows)

    def expect(self, staging: str, input_bytes: int) -> None:
        """Tells it how much the workers will read, and where they are to show that they get on."""
        self.runtime.progress, self.input_bytes = Heartbeat(staging, self.may_queue), input_bytes

    def check(self, locations: Sequence[str]) -> None:
        """Workers must be able to reach the `locations`."""
        self._locations = locations
        self.check_options(next(filter(is_local, locations), None))
        with quiet_beam():
            self.pipeline = self._new_pipeline(dry_run=True)
            self._stall_minutes()

    def run(self, build: Build) -> dict[str, str]:
        self.result, self.may_be_running = None, False
        with quiet_beam(), tempfile.TemporaryDirectory(prefix="shardwright-") as folder:
            self.pipeline = self._new_pipeline(self.job.dry_run)
            build(self.pipeline)
            self.before_submitting()
            details = self._stage_package(Path(folder))
            if self.job.dry_run:
                self.translate()
                return details
            try:
                self.result = self.pipeline.run()
            except Exception as error:
                raise explain_failure(error, "The job could not be submitted") from error
            self.may_be_running = True
            details |= self.describe()
            if self.job.wait and "template" not in details:
                self._follow(f"job {details.get('job_id', '')}".strip(), details.get("console_url", ""))
            return details

    def check_options(self, local_path: str | None) -> None:
        """`local_path` is the first of the workers' locations that lies on this machine."""
        self.refuse_unknown_flags(list(vars(self.given)))

    def refuse_unknown_flags(self, known: Sequence[str]) -> None:
        """Beam would drop an option that it does not know, and run without it."""
        for name in self.other_flags:
            if name not in known:
                raise UsageError(f"The runner has no option --{name}. {suggest(name, known, 'options')}")

    def defaults(self) -> list[str]:
        """Flags that the user's own override."""
        return []

    def worker_machine(self) -> str | None:
        """The processor to stage a package for, or None where the workers need none."""
        return None

    def before_submitting(self) -> None:
        """May refuse the pipeline, once it is built. A dry run calls it too."""

    def translate(self) -> None:
        """Builds the graph that a dry run would submit."""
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
            return self.poll_until_ended(), None if isinstance(error, grpc.RpcError) else error

    def poll_until_ended(self) -> str:
        """Asks on through throttling and outages, since only an answer says that a job has ended."""
        answered_at, failures = time.monotonic(), 0
        while True:
            try:
                if PipelineState.is_terminal(state := self.state()):
                    return state
                answered_at, failures = time.monotonic(), 0
            except Exception as error:
                kind, failures = type(error).__name__, failures + 1
                if time.monotonic() - answered_at > PATIENCE_SECONDS:
                    raise ShardwrightError(
                        f"The runner has not told the job's state for {PATIENCE_SECONDS / 60:.0f} minutes "
                        f"({kind}). The job may still be running, and commit: see its console."
                    ) from error
                if failures == 3:
                    log_notice(f"The runner does not tell the job's state ({kind}). Asking on.")
            time.sleep(min(SECONDS_BETWEEN_POLLS * 2 ** min(failures, 8), _LONGEST_PAUSE_SECONDS))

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
        minutes = self._stall_minutes()
        try:
            log_notice(f"Waiting for {name}. {console_url}".strip())
            ending = self._wait_unless_stalled(name, minutes)
        except Exception:  # The job is out of sight, which is no reason to end it.
            raise
        except BaseException:  # Ctrl-C or SIGTERM. The job must not go on after we have said it stopped.
            self._stop(name)
            raise
        if ending is None:
            raise ShardwrightError(
                f"The {name} was stopped, since no worker has made progress for {minutes:g} minutes. "
                "The cluster may have no room for it, or a JVM may be out of memory: see the runner's log. "
                "If a queue or one batch of rows can take so long, raise --experiments=stall_minutes=N."
            )
        state, failure = ending
        self.may_be_running = False
        if failure and state != "DONE":
            raise explain_failure(failure, f"The {name} failed") from failure
        if state != "DONE":
            raise ShardwrightError(f"The {name} ended as {state}. See the runner's log.")

    def _wait_unless_stalled(self, name: str, minutes: float) -> tuple[str, Exception | None] | None:
        """As `wait`, but once the workers are silent for so long, it stops the job and gives None."""
        beat = self.runtime.progress
        waiting = InThread(self.wait)  # A runner that has run out of memory may never answer again.
        while not waiting.ends_within(SECONDS_BETWEEN_LOOKS):
            if isinstance(beat, Heartbeat) and beat.seconds_of_silence() > 60 * minutes:
                self._stop(name)
                return None
        ending: tuple[str, Exception | None] = waiting.outcome.result()
        return ending

    def _stop(self, name: str) -> None:
        """Cancels the job, and waits a while to see it end."""
        accepted, given_up = threading.Event(), threading.Event()

        def keep_asking() -> None:
            while not given_up.is_set():
                with suppress(Exception):
                    if not accepted.is_set():
                        self.cancel()
                        accepted.set()
                with suppress(Exception):
                    if PipelineState.is_terminal(self.state()):
                        return
                given_up.wait(SECONDS_BETWEEN_POLLS / 5)

        try:  # Beam's clients may retry one request for many minutes.
            self.may_be_running = not InThread(keep_asking).ends_within(SECONDS_TO_CANCEL)
        finally:
            given_up.set()
        if self.may_be_running:
            refused = "could not be cancelled, and may still be running"
            doubt = "is being cancelled" if accepted.is_set() else refused
            log_notice(f"The {name} {doubt}. What it staged is left for a later run to clear.")

    def _stall_minutes(self) -> float:
        experiments = self.pipeline.options.view_as(DebugOptions)
        given = str(experiments.lookup_experiment("stall_minutes", _STALL_MINUTES))
        if not re.fullmatch(r"\d+(\.\d+)?", given) or not float(given):
            raise UsageError(f"--experiments=stall_minutes: found {given!r}, but expected a number above 0.")
        return float(given)


def _job_name(job: Job) -> str:
    """In the form that Dataflow, the strictest, allows."""
    output = re.sub(r"[^a-z0-9]+", "-", basename(job.output.rstrip("/")).lower())[:40].strip("-")
    return "-".join(filter(None, ["shardwright", output, uuid.uuid4().hex[:8]]))


def explain_failure(error: Exception, what: str) -> ShardwrightError:
    """Finds the one line that matters in what a runner says of a failed job."""
    if isinstance(error, ShardwrightError):
        return type(error)(str(error).partition(" [while running ")[0])
    if isinstance(error, grpc.RpcError):
        return ShardwrightError(
            f"{what}: the job server answered {error.code().name} ({_first_line(error.details() or '')}). "
            "If the job had started, it may still be running."
        )
    text = str(error)
    if found := _OURS.findall(text):
        kind, message = found[-1]
        ours: ShardwrightError = getattr(errors, kind, ShardwrightError)(message)
        return ours
    if missing := _NO_MODULE.search(text):
        return ShardwrightError(
            f"{what}: the workers cannot import {missing[1]!r}. Install it in their image, or stage it "
            "with --extra_package or --requirements_file."
        )
    text = _PREAMBLE.sub("", text)
    if found := _IN_A_STEP.findall(text):
        cause = f"{found[-1][0]}, in the step {found[-1][1]!r}"
    elif _FULL_HEAP.search(text):
        cause = "a JVM of the runner ran out of memory, so give it a larger heap"
    elif lost := LOST_WORKER.search(text):
        cause = "a worker died, perhaps for lack of memory"
        if lost["status"] not in (None, _KILLED):
            cause = f"a worker died with exit status {lost['status']}; see its log"
    else:
        cause = _first_line([text, *_CAUSE.findall(text)][-1]) or type(error).__name__
    return ShardwrightError(
        f"{what}: {cause.rstrip('.')}. Run with --verbose for the runner's whole message."
    )


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:500]
