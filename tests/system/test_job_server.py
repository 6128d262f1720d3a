"""Run by .ci/test-flink, apart from the other suites: gRPC's threads crash a test that forks after them."""

import time

import apache_beam as beam
import pytest
from apache_beam.runners.portability.local_job_service import LocalJobServicer

from shardwright.errors import ShardwrightError
from shardwright.pipelines import convert
from shardwright.pipelines.job import Job
from shardwright.pipelines.runners import remote, remote_runner
from tests.support.installed import TRIPS
from tests.support.servers import free_port


def test_a_job_may_outlast_the_job_servers_timeout():
    # Beam's own, in Python. Like the uber jar's, it applies the timeout to the wait.
    server = LocalJobServicer()
    flags = [f"--job_endpoint=localhost:{server.start_grpc_server()}", "--job_server_timeout=6"]
    job = Job.of(
        {"runner": "PortableRunner", "beam": [*flags, "--environment_type=beam:env:embedded_python:v1"]}
    )
    try:
        runner = remote_runner(job)
        runner.run(lambda pipeline: pipeline | beam.Create([7]) | beam.Map(time.sleep))
    finally:
        server.stop()
    assert not runner.may_be_running


def test_a_job_that_makes_no_progress_is_stopped(monkeypatch, tmp_path):
    monkeypatch.setattr(remote, "SECONDS_BETWEEN_LOOKS", 0.1)
    monkeypatch.setattr(remote, "SECONDS_TO_CANCEL", 2)
    server = LocalJobServicer()
    flags = [f"--job_endpoint=localhost:{server.start_grpc_server()}", "--experiments=stall_minutes=0.05"]
    flags += ["--environment_type=beam:env:embedded_python:v1"]
    gate = tmp_path / "gate"

    def stuck(row):
        while not gate.exists():
            time.sleep(0.1)
        raise RuntimeError("The test is over.")

    try:
        with pytest.raises(ShardwrightError, match=r"no worker has made progress for 0\.05 minutes"):
            convert(TRIPS, tmp_path / "out", map=stuck, runner="PortableRunner", beam=flags)
    finally:
        gate.touch()
        server.stop()
    assert not (tmp_path / "out" / "shardwright.json").exists()


def test_a_job_server_that_does_not_answer_is_named():
    address = f"localhost:{free_port()}"
    job = Job.of(
        {"runner": "PortableRunner", "beam": [f"--job_endpoint={address}", "--job_server_timeout=1"]}
    )
    with pytest.raises(ShardwrightError, match=f"No job server answered at {address}"):
        remote_runner(job).run(lambda pipeline: pipeline | beam.Impulse())
