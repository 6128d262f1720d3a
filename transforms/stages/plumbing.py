"""Where a pass runs: its runtime, its scratch space and its counters."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics
from apache_beam.options.pipeline_options import DirectOptions, PortableOptions
from apache_beam.runners.direct.direct_runner import BundleBasedDirectRunner, DirectRunner
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.portability.portable_runner import PortableRunner

from shardwright import storage
from shardwright.runtime.pool import default_workers
from shardwright.runtime.runtime import Progress, Runtime
from shardwright.runtime.scratch import AnySpill, SpillFile, StagedSpill
from shardwright.sources.options import TableOptions
from shardwright.writing.options import WriteOptions
from shardwright.writing.shards import Output

ARGUMENTS = (*TableOptions.declared(), *WriteOptions.declared())


def runtime_for(pipeline: beam.Pipeline) -> Runtime:
    """For a pipeline of a user's own. It has scratch space if all workers are threads of this process."""
    options = pipeline.options
    in_process = (
        isinstance(pipeline.runner, FnApiRunner | DirectRunner | BundleBasedDirectRunner)
        and options.view_as(DirectOptions).direct_running_mode != "multi_processing"
        and options.view_as(PortableOptions).environment_type in (None, "LOOPBACK")
    )
    workers = options.view_as(DirectOptions).direct_num_workers or default_workers()
    progress = Progress(ARGUMENTS)
    if in_process:
        return Runtime(progress, is_local=True, workers=workers)
    return Runtime(progress, stages_rows=isinstance(pipeline.runner, PortableRunner))


@dataclass(frozen=True)
class Setting:
    runtime: Runtime
    output: Output | None = None  # Without one, the first bad row fails the pipeline and notices are logged.


class SpillingFn(beam.DoFn):
    _spill: AnySpill | None = None

    def __init__(self, setting: Setting) -> None:
        self.runtime, self.output = setting.runtime, setting.output

    def start_bundle(self) -> None:
        self._spill = None

    def spill(self) -> AnySpill | None:
        """The bundle's scratch space, or None where rows and records must travel through the runner."""
        self._spill = self._spill or self._new_spill()
        return self._spill

    @contextmanager
    def spilling(self) -> Iterator[Callable[[], AnySpill]]:
        """Without scratch space, it gives a file of this worker's that lasts as long as the context."""
        with ExitStack() as stack:
            on_this_worker = functools.cache(lambda: stack.enter_context(closing(SpillFile(None))))
            yield lambda: self.spill() or on_this_worker()

    def _new_spill(self) -> AnySpill | None:
        runtime, output = self.runtime, self.output
        if not runtime.is_local:
            return StagedSpill(output.new_staged_url()) if output and runtime.stages_rows else None
        beside = output.staging if output and storage.is_local(output.folder) else None
        return runtime.keep(SpillFile(runtime.scratch_folder or beside), output.run if output else "")


def count(name: str, amount: int) -> None:
    """Add to a counter in the runner's UI. No result depends on these."""
    Metrics.counter("shardwright", name).inc(amount)


def in_step(runtime: Runtime, function: Callable[..., Any]) -> Callable[..., Any]:
    def watched(element: Any, *sides: Any) -> Any:
        with runtime.progress.step():
            runtime.progress.check()
            return function(element, *sides)

    return watched
