"""Against Beam's real classes, so that a release which changes them fails here."""

import random
import subprocess
import sys
import tempfile
from types import MethodType, SimpleNamespace

import pytest
from apache_beam.coders import PickleCoder
from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions
from apache_beam.portability.api import beam_job_api_pb2 as job_api
from apache_beam.runners.dataflow.internal.apiclient import DataflowApplicationClient
from apache_beam.runners.portability.portable_runner import JobServiceHandle, PipelineResult, PortableRunner
from apache_beam.runners.worker.opcounters import OperationCounters
from apache_beam.runners.worker.statesampler import StateSampler
from apache_beam.transforms import core, userstate
from apache_beam.utils.counters import CounterFactory

from shardwright import UsageError
from shardwright.pipelines import convert
from shardwright.transforms import beam_private
from tests.support.dataflow import JOB_ID, mock_dataflow
from tests.support.jobs import TRIPS


def test_the_parser_knows_beams_flags_and_raises_our_error():
    parser = beam_private.FlagParser()
    assert parser.flags["--streaming"].nargs == 0 and parser.flags["--region"].nargs is None
    known, others = parser.parse_known_args(["--num_workers=3", "--num_work=4"])
    assert (known.num_workers, others) == (3, ["--num_work=4"])
    with pytest.raises(UsageError, match="invalid int value"):
        parser.parse_known_args(["--num_workers=many"])


@pytest.mark.parametrize("options", [{}, {"dry_run": True}, {"dry_run": True, "runner": "FlinkRunner"}])
def test_a_job_leaves_nothing_in_the_temporary_folder(tmp_path, monkeypatch, options):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    convert(TRIPS, tmp_path / "out", **options)
    assert list(temporary.iterdir()) == []


def test_the_dataflow_client_is_found_or_missed(monkeypatch):
    beam_private.require_dataflow_client()
    monkeypatch.setitem(sys.modules, "apache_beam.runners.dataflow.internal.apiclient", None)
    with pytest.raises(UsageError, match="needs the 'dataflow' extra"):
        beam_private.require_dataflow_client()


def test_dataflows_client_lists_a_jobs_errors():
    with mock_dataflow() as mock:
        mock.error = "Bad."
        flags = ["--project=p", "--region=r", "--no_auth", f"--dataflow_endpoint={mock.endpoint}"]
        runner = SimpleNamespace(dataflow_client=DataflowApplicationClient(PipelineOptions(flags)))
        assert beam_private.dataflow_errors(runner, JOB_ID) == ["Bad."]


def test_a_portable_runner_connects_our_way_and_waits_without_limit():
    runner, options = PortableRunner(), PipelineOptions([])
    handle = JobServiceHandle(None, options)
    assert handle.timeout and callable(PortableRunner.create_job_service)
    beam_private.connect_with(runner, lambda _: handle)
    assert runner.create_job_service(options) is handle and handle.timeout is None


def test_a_portable_result_tells_its_id_and_messages():
    class Service:
        def GetState(self, request):
            return job_api.JobStateEvent(state=job_api.JobState.DONE)

    said = job_api.JobMessagesResponse(message_response=job_api.JobMessage(message_text="hello"))
    done = job_api.JobStateEvent(state=job_api.JobState.DONE)
    result = PipelineResult(Service(), "job-7", iter([said]), iter([done]))
    result.wait_until_finish()
    assert beam_private.portable_job_id(result) == "job-7"
    assert beam_private.portable_messages(result) == ["hello"]


def test_a_job_leaves_its_callers_beam_and_logging_as_they_were(tmp_path):
    program = f"""
import logging, sys, types
import apache_beam as beam
from shardwright.pipelines import convert

def functions():
    modules = [(name, module) for name, module in sys.modules.items() if name.startswith("apache_beam.")]
    return {{(name, key): each for name, module in modules for key, each in vars(module).items()
            if isinstance(each, types.FunctionType)}}

def row_map(row):
    assert logging.root.manager.disable == 0
    return row

before = functions()
convert({str(TRIPS)!r}, "out", map=row_map)
assert before.items() <= functions().items()
assert logging.getLogger("apache_beam").level == 0
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_beam_samples_sizes_without_drawing_from_the_shared_generator():
    beam_private.leave_random_to_users()
    counters, before = OperationCounters(CounterFactory(), "step", PickleCoder(), 0), random.getstate()
    sampled = [counters.should_sample() for _ in range(500)]
    assert random.getstate() == before and 10 < sum(sampled) < 500


def test_beam_searches_a_stateless_fn_once_and_still_finds_state(monkeypatch):
    def wrapped(default):
        return core.CallableWrapperDoFn(MethodType(lambda self, element, state=default: [], object()))

    state = core.DoFn.StateParam(userstate.BagStateSpec("bag", PickleCoder()))
    with beam_private.without_delays():
        found = [userstate.is_stateful_dofn(wrapped(each)) for each in (None, state, None, state)]
        assert found == [False, True] * 2
        monkeypatch.setattr(beam_private, "_SPECS_OF", None)
        assert not userstate.is_stateful_dofn(wrapped(None))
        monkeypatch.undo()  # Before the block ends, which gives Beam that function back.


def test_remembered_views_still_share_their_values():
    options = beam_private.with_views_remembered(PipelineOptions(["--direct_num_workers=3"]))
    assert options.view_as(DirectOptions) is options.view_as(DirectOptions)
    options.view_as(DirectOptions).direct_num_workers += 1
    assert options.get_all_options(drop_default=True) == {"direct_num_workers": 4}


def test_states_are_sampled_often_only_within_the_block():
    with beam_private.without_delays():
        assert StateSampler("a", CounterFactory()).sampling_period_ms == 10
    assert StateSampler("a", CounterFactory()).sampling_period_ms > 10
