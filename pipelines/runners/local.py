"""Running on this machine: Beam's FnApiRunner with a thread for each core, and no socket."""

from collections.abc import Sequence
from typing import Any

from shardwright.errors import UsageError
from shardwright.pipelines.job import OFF_SWITCHES, Job
from shardwright.pipelines.runners import Build, InThread, import_beam, quiet_beam, start_worker_process
from shardwright.runtime.pool import StandbyPool, default_workers
from shardwright.runtime.runtime import OnProgress, Runtime, SupervisedProgress

_SECONDS_TO_STOP = 1.0
_SECONDS_TO_COMMIT = 10.0
_LOCAL_FLAGS = ("--direct_num_workers", "--direct_runner_bundle_repeat", "--profile_", *OFF_SWITCHES)


class LocalRunner:
    """The kernel and Arrow release the GIL. Where threads still wait for it, the runtime adds processes."""

    may_be_running = False

    def __init__(self, job: Job, on_progress: OnProgress | None = None) -> None:
        self.job, self._progress = job, SupervisedProgress(on_progress)
        workers = job.workers or default_workers()
        self.runtime = Runtime(self._progress, is_local=True, scratch_folder=job.scratch, workers=workers)

    def check(self, locations: Sequence[str]) -> None:
        for flag in self.job.beam:
            if flag.startswith("--") and not flag.startswith(_LOCAL_FLAGS):
                raise UsageError(
                    f"{flag.partition('=')[0]} has no effect on a local run. "
                    "Leave it out, or choose a runner with --runner. Local threads are set by --workers."
                )

    def run(self, build: Build) -> dict[str, str]:
        job, runtime = self.job, self.runtime
        import_beam(for_local_run=True)
        from shardwright.transforms.beam_private import new_pipeline, with_views_remembered, without_delays

        with quiet_beam(), without_delays():
            # Not DirectRunner, which would download Prism and ignore the number of workers.
            from apache_beam.options.pipeline_options import PipelineOptions
            from apache_beam.runners.portability.fn_api_runner import FnApiRunner

            runtime.pool = StandbyPool(runtime.workers, start_worker_process)
            flags = [f"--direct_num_workers={runtime.workers}", "--no_pipeline_type_check", *job.beam]
            pipeline = new_pipeline(FnApiRunner(), with_views_remembered(PipelineOptions(flags)))
            build(pipeline)
            if not job.dry_run:
                self._run(pipeline)
        return {}

    def _run(self, pipeline: Any) -> None:
        progress = self._progress
        thread = InThread(lambda: pipeline.runner.run_pipeline(pipeline, pipeline.options))
        try:
            while not thread.ends_within(0.1):
                pass
            if (error := thread.outcome.exception()) is not None and progress.failure is None:
                progress.fail(error)
            # The thread closes its DuckDB connection as it ends, and Python aborts if it exits amid that.
            thread.join()
        except BaseException as interruption:
            progress.fail(interruption)
            progress.wait_for_commit(_SECONDS_TO_COMMIT)
            thread.ends_within(_SECONDS_TO_STOP)
            raise
        finally:
            if self.runtime.pool:  # Its processes write to scratch, so they end first.
                self.runtime.pool.close()
            self.runtime.close()
        if progress.failure is not None:
            raise progress.failure
