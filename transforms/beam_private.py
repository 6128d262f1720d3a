"""All that we use of Beam beyond its public API. Each function has a test, to show what a new Beam breaks."""

import argparse
import functools
import os
import random
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import grpc
from apache_beam import Pipeline
from apache_beam.options.pipeline_options import PipelineOptions, _BeamArgumentParser
from apache_beam.runners.worker import opcounters, sdk_worker, statesampler
from apache_beam.transforms import userstate
from apache_beam.utils import thread_pool_executor

from shardwright.errors import UsageError, import_extra

_SAMPLING_MILLISECONDS = 10

# Taken once, since a job that starts amid another would take the other's changes for Beam's own.
_SPECS_OF, _USUAL_SAMPLING = userstate.get_dofn_specs, statesampler.StateSampler.__init__.__defaults__
_stateless: set[tuple[Any, ...]] = set()


class FlagParser(_BeamArgumentParser):
    """Knows every option of Beam's SDK."""

    def __init__(self) -> None:
        super().__init__(allow_abbrev=False, add_help=False)
        for group in {str(group): group for group in PipelineOptions.__subclasses__()}.values():
            group._add_argparse_args(self)
        self.flags: Mapping[str, argparse.Action] = self._option_string_actions

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"Beam's {message}.")


def new_pipeline(runner: Any, options: PipelineOptions) -> Pipeline:
    """Beam gives each a temporary folder, which only `run` removes. Only Java's transforms would use it."""
    pipeline = Pipeline(runner, options)
    os.rmdir(pipeline.local_tempdir)
    return pipeline


def require_dataflow_client() -> None:
    import_extra("apache_beam.runners.dataflow.internal.apiclient", "DataflowRunner", "dataflow")


def dataflow_errors(runner: Any, job_id: str) -> list[str]:
    """What Dataflow has logged as errors of a job that `runner` submitted, oldest first."""
    texts, page = [], None
    while True:
        messages, page = runner.dataflow_client.list_messages(
            job_id, page_token=page, minimum_importance="JOB_MESSAGE_ERROR"
        )
        texts += [str(each.message_text) for each in messages]
        if not page:
            return texts


def connect_with(runner: Any, connect: Callable[[Any], Any]) -> None:
    """Has a portable runner get its job service from `connect(options)`, and wait for a job without limit."""

    def create_job_service(options: Any) -> Any:
        handle = connect(options)
        handle.timeout = None  # Beam also ends its wait for a healthy job after this long.
        return handle

    runner.create_job_service = create_job_service


def portable_job_id(result: Any) -> str:
    return str(result._job_id)


def portable_messages(result: Any) -> list[str]:
    return [each.message_response.message_text for each in result._messages]


@contextmanager
def quiet_loopback_workers() -> Iterator[None]:
    """They print each error that they also report, and their threads die loudly as the runner hangs up."""
    usual = threading.excepthook

    def unless_hung_up(raised: threading.ExceptHookArgs) -> None:
        names = ("read_state", "read_grpc_client_inputs", "run_worker_")
        is_beams = raised.thread is not None and raised.thread.name.startswith(names)
        if not (is_beams and isinstance(raised.exc_value, grpc.RpcError)):
            usual(raised)

    threading.excepthook, vars(sdk_worker)["print"] = unless_hung_up, lambda *_, **__: None
    try:
        yield
    finally:
        threading.excepthook = usual
        vars(sdk_worker).pop("print", None)


def leave_random_to_users() -> None:
    """Beam samples elements' sizes with the shared generator, in any thread, and so amid a map's draws."""
    if getattr(opcounters, "random", None) is random:
        vars(opcounters)["random"] = random.Random()


@contextmanager
def without_delays() -> Iterator[None]:
    """Shortens the two things in Beam that take most of a small job's time."""

    def specs_of(fn: Any) -> Any:
        """Beam searches each DoFn's methods for state and timers eight times."""
        defaults = getattr(fn.process, "__defaults__", None) or ()
        key = type(fn), getattr(fn.process, "__code__", None), *map(type, defaults)
        specs: Any = (set(), set()) if key in _stateless else _SPECS_OF(fn)
        if key[1] and not any(specs):
            _stateless.add(key)
        return specs

    # A stage ends only when the thread that samples its state next wakes, which may be in 0.2 s.
    start = statesampler.StateSampler.__init__
    userstate.get_dofn_specs, start.__defaults__ = specs_of, (_SAMPLING_MILLISECONDS,)
    try:
        yield
    finally:
        userstate.get_dofn_specs, start.__defaults__ = _SPECS_OF, _USUAL_SAMPLING


def with_views_remembered(options: PipelineOptions) -> PipelineOptions:
    """Beam builds a parser for each view of the options, and takes several views for each transform."""
    vars(options)["view_as"] = functools.cache(options.view_as)
    return options


# A forked child has none of its parent's idle threads, and Beam would wait for them for ever.
os.register_at_fork(after_in_child=thread_pool_executor.shared_unbounded_instance().__init__)
