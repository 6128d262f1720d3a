"""A job server and Flink may disagree about a job. Both are mocks here; tests/system has the real ones."""

import json
from types import SimpleNamespace

import grpc
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.flink_runner import FlinkRunner

from shardwright.pipelines.job import Job
from shardwright.pipelines.runners import remote
from shardwright.pipelines.runners.portable import Flink
from tests.support.servers import QuietHandler, serving


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(remote, "SECONDS_BETWEEN_POLLS", 0.001)


def flink(result, *flags):
    runner = Flink(Job(beam=flags), FlinkRunner())
    runner.pipeline, runner.result = SimpleNamespace(options=PipelineOptions(list(flags))), result
    return runner


def told(error):
    def fail():
        raise error

    return SimpleNamespace(wait_until_finish=fail, state="FAILED")


@pytest.mark.parametrize("error", [grpc.RpcError(), RuntimeError("Pipeline j failed in state FAILED: 429")])
@pytest.mark.parametrize(("last", "state"), [("FINISHED", "DONE"), ("CANCELED", "CANCELLED")])
def test_flink_is_asked_until_it_says_that_the_job_has_ended(error, last, state):
    answers = ["RUNNING", 429, "RESTARTING", 503, 429, "CANCELLING", last]

    class FlinkApi(QuietHandler):
        def respond(self, _):
            if isinstance(answer := answers.pop(0), int):
                return self.send(answer, b'{"errors": ["Busy"]}')
            ours = {"jid": "b", "name": "ours", "start-time": 2, "state": answer}
            other = {"jid": "c", "name": "other", "start-time": 3, "state": "FAILED"}
            return self.send(200, json.dumps({"jobs": [ours, other]}).encode())

    with serving(FlinkApi) as port:
        runner = flink(told(error), f"--flink_master=127.0.0.1:{port}", "--job_name=ours")
        assert runner.wait()[0] == state
    assert answers == []


def test_an_embedded_job_has_ended_with_its_server():
    class Gone:
        @property
        def state(self):
            raise grpc.RpcError

    assert flink(Gone()).state() == "FAILED"
    with pytest.raises(grpc.RpcError):
        flink(Gone(), "--job_endpoint=localhost:8099").state()
