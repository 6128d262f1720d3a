"""Submissions to a mock of Dataflow's jobs API, staged on a GCS emulator. No job is really run."""

import io
import json
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from apache_beam.portability.api import beam_runner_api_pb2

from shardwright.commit.publish import commit, list_stagings
from shardwright.commit.target import Target
from shardwright.errors import DataError, ShardwrightError
from shardwright.pipelines import convert
from shardwright.pipelines.runners import remote
from shardwright.storage import basename, store_for
from tests.support.dataflow import JOB_ID, mock_dataflow
from tests.support.flink import wait_until
from tests.support.installed import COMMAND, ROOT, TRIPS, run, shardwright_json, started
from tests.support.jobs import files_in
from tests.support.promise import leave_waiting, stage
from tests.support.servers import watching

pytest_plugins = ["tests.support.servers"]

JOBS = "/v1b3/projects/my-project/locations/us-east1/jobs"


@pytest.fixture
def cloud(gcs_bucket, monkeypatch):
    monkeypatch.setattr(remote, "SECONDS_BETWEEN_POLLS", 0.02)
    store_for(gcs_bucket).write_bytes(f"{gcs_bucket}/trips.csv", TRIPS.read_bytes())
    with mock_dataflow() as mock:
        mock.ends = [f"{gcs_bucket}/trips.csv", f"{gcs_bucket}/out"]
        mock.flags = ["--project=my-project", "--region=us-east1", f"--temp_location={gcs_bucket}/tmp"]
        mock.flags += [f"--dataflow_endpoint={mock.endpoint}", "--no_auth"]
        mock.command = [
            "convert",
            mock.ends[0],
            "--output",
            mock.ends[1],
            "--runner=DataflowRunner",
            *mock.flags,
        ]
        yield mock


def staged(folder):
    store = store_for(folder)
    return {basename(found.url): store.read_bytes(found.url) for found in store.list_files(folder)}


def test_a_job_is_staged_and_submitted_without_waiting(cloud, gcs_bucket):
    with watching(gcs_bucket) as seen:
        summary = shardwright_json(*cloud.command, "--no-wait", "--workers=5")

    assert (summary["status"], summary["details"]["job_id"]) == ("submitted", JOB_ID)
    assert summary["details"]["console_url"].endswith(f"/dataflow/jobs/us-east1/{JOB_ID}?project=my-project")
    assert cloud.requests == [("POST", JOBS)]
    assert not [each for each in seen if each.command == "POST" and each.path.split("?")[0].endswith("/b")]

    (pool,) = cloud.jobs[0]["environment"]["workerPools"]
    package = summary["details"]["package"]
    assert pool["numWorkers"] == 5 and package in [each["name"] for each in pool["packages"]]
    files = staged(f"{gcs_bucket}/tmp/staging")
    assert files["extra_packages.txt"].decode().split() == [package]
    if package.endswith(".whl"):
        assert "shardwright/_kernel.abi3.so" in zipfile.ZipFile(io.BytesIO(files[package])).namelist()
    graph = beam_runner_api_pb2.Pipeline.FromString(files["pipeline.pb"])
    steps = {step.unique_name for step in graph.components.transforms.values()}
    assert {"ReadTable", "WriteDataset", "WriteDataset/Encode and sort", "WriteDataset/Commit"} < steps


def test_a_workers_error_comes_back_as_one_line(cloud):
    cloud.state = "JOB_STATE_FAILED"
    cloud.error = "Traceback:\n  File 'x'\nshardwright.errors.DataError: Bad. [while running 'S']"
    with pytest.raises(DataError, match=r"^Bad\.$"):
        convert(*cloud.ends, runner="DataflowRunner", beam=cloud.flags)
    assert store_for(cloud.ends[1]).list_files(cloud.ends[1]) == []


def test_a_finished_job_is_believed_only_if_its_dataset_is_there(cloud):
    lines = run(COMMAND, *cloud.command, status=1).stderr.splitlines()
    assert JOB_ID in lines[0] and "https://console.cloud.google.com/" in lines[0]
    assert len(lines) == 2 and "The job ended, but" in lines[1]


def test_a_refused_submission_says_why(cloud, monkeypatch):
    monkeypatch.setattr("apache_beam.utils.retry.Clock.sleep", lambda *_: None)
    cloud.refusal = "The Dataflow API is not enabled"
    with pytest.raises(ShardwrightError, match=f"could not be submitted: 403 .*{cloud.refusal}"):
        convert(*cloud.ends, runner="DataflowRunner", beam=cloud.flags)


def test_stopping_the_command_cancels_the_job(cloud):
    cloud.state, cloud.throttled["PUT"] = "JOB_STATE_RUNNING", 1
    with started([COMMAND, *cloud.command]) as command:
        assert "Waiting for job" in command.stderr.readline()
        time.sleep(0.5)
        command.terminate()
        assert command.communicate(timeout=120)[1] == "error: Stopped by SIGTERM.\n"
    assert cloud.requests.count(("PUT", f"{JOBS}/{JOB_ID}")) == 2
    assert files_in(cloud.ends[1]) == {}


@pytest.fixture
def made(cloud):
    """The files that the job's workers would make. The tests stage and commit them in the workers' stead."""
    convert(cloud.ends[0], f"{cloud.ends[1]}-local")
    return files_in(f"{cloud.ends[1]}-local")


def target_of_job(cloud):
    wait_until(lambda: ("GET", f"{JOBS}/{JOB_ID}") in cloud.requests, "the first poll")
    (name,) = list_stagings(cloud.ends[1])
    return Target(cloud.ends[1], name.removeprefix("run-"))


def test_a_job_is_waited_for_through_429s(cloud, made):
    cloud.state = "JOB_STATE_RUNNING"
    with ThreadPoolExecutor(1) as thread:
        try:
            waiting = thread.submit(convert, *cloud.ends, runner="DataflowRunner", beam=cloud.flags)
            target = target_of_job(cloud)
            dataset = leave_waiting(target, made)
            cloud.throttled["GET"] = 4
            wait_until(lambda: not cloud.throttled["GET"] or waiting.done(), "four polls")
            assert commit(target, dataset)  # Dataflow tries the step again.
        finally:
            cloud.state = "JOB_STATE_DONE"
    assert waiting.result().status == "written" and files_in(cloud.ends[1]) == made


@pytest.mark.parametrize("how", ["interrupted", "out of patience"])
def test_a_job_that_is_not_seen_to_end_keeps_its_staging(cloud, made, monkeypatch, caplog, how):
    cloud.state, cloud.once_cancelled, jobs = "JOB_STATE_RUNNING", "JOB_STATE_CANCELLING", []
    monkeypatch.setattr(remote, "SECONDS_TO_CANCEL", 1.0)
    monkeypatch.setattr(remote, "PATIENCE_SECONDS", 0.0)

    def between_polls(_):
        target = target_of_job(cloud)
        jobs.append((target, stage(target, made)))
        if how == "interrupted":
            raise KeyboardInterrupt
        cloud.throttled["GET"] = 1

    monkeypatch.setattr(remote, "time", SimpleNamespace(sleep=between_polls, monotonic=time.monotonic))
    with pytest.raises((KeyboardInterrupt, ShardwrightError)) as ended:
        convert(*cloud.ends, runner="DataflowRunner", beam=cloud.flags)
    assert (
        "is being cancelled" in caplog.text if how == "interrupted" else ended.match("may still be running")
    )
    assert commit(*jobs[0]) and files_in(cloud.ends[1]) == made


def test_the_commit_of_a_job_that_outlived_its_launcher_is_finished_by_the_next(cloud, made, gcs_bucket):
    cloud.state = "JOB_STATE_RUNNING"
    with started([COMMAND, *cloud.command]) as command:
        target = target_of_job(cloud)
        command.kill()
    leave_waiting(target, made)
    done = launch_template(cloud, gcs_bucket, f"--inputs={cloud.ends[0]}", f"--output={cloud.ends[1]}")
    assert json.loads(done.stdout)["status"] == "written" and files_in(cloud.ends[1]) == made
    assert b"WriteDataset" not in staged(f"{gcs_bucket}/theirs")["pipeline.pb"]


def test_a_dry_run_submits_and_writes_nothing(cloud, gcs_bucket):
    flags = [flag for flag in cloud.flags if "endpoint" not in flag]  # With it, Beam skips its own checks.
    with watching(gcs_bucket) as seen:
        summary = convert(*cloud.ends, runner="DataflowRunner", beam=flags, dry_run=True)
    assert summary.status == "planned" and summary.details["package"].startswith("shardwright-")
    assert {each.command for each in seen} <= {"GET"}


def launch_template(cloud, bucket, *parameters, status=0):
    launchers = ["--runner=DataflowRunner", "--job_name=nightly", f"--template_location={bucket}/job_object"]
    launchers += [f"--staging_location={bucket}/theirs", '--labels={"a":"b"}', "--newer_than_beam=1"]
    launchers += ["--sdk_container_image=my/image:1", "--service_account_email=me@example.com", *cloud.flags]
    return run(sys.executable, ROOT / "launch/deploy/flex_main.py", *parameters, *launchers, status=status)


def test_the_flex_template_writes_its_job_where_the_launcher_asks(cloud, gcs_bucket):
    store = store_for(gcs_bucket)
    store.write_bytes(f"{gcs_bucket}/job.yaml", b"inputs: trips.csv\nsplit: train=90,test=10\n")
    parameters = [f"--job={gcs_bucket}/job.yaml", f"--output={cloud.ends[1]}", "--shuffle=false", "--seed="]
    assert json.loads(launch_template(cloud, gcs_bucket, *parameters).stdout)["status"] == "submitted"

    job = json.loads(store.read_bytes(f"{gcs_bucket}/job_object"))
    assert job["name"] == "nightly" and "my/image:1" in json.dumps(job["environment"])
    assert cloud.requests == []
    files = staged(f"{gcs_bucket}/theirs")
    assert b"WriteDataset" in files["pipeline.pb"] and "extra_packages.txt" not in files


def test_the_flex_template_starts_an_empty_job_when_there_is_nothing_to_do(cloud, gcs_bucket):
    convert(*cloud.ends)
    done = launch_template(cloud, gcs_bucket, f"--inputs={cloud.ends[0]}", f"--output={cloud.ends[1]}")
    assert json.loads(done.stdout)["status"] == "up to date"
    assert store_for(gcs_bucket).stat(f"{gcs_bucket}/job_object")
    assert b"WriteDataset" not in staged(f"{gcs_bucket}/theirs")["pipeline.pb"]
