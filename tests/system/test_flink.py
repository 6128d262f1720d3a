"""What only Flink is tested for. Run these with .ci/test-flink."""

import os

import apache_beam as beam
import pyarrow.csv
import pytest

from shardwright.errors import UsageError
from shardwright.pipelines import convert
from shardwright.pipelines.job import Job
from shardwright.pipelines.runners import remote_runner
from shardwright.storage import store_for
from shardwright.transforms import ReadDataset
from tests.support.cluster import SLOTS, wait_until
from tests.support.installed import COMMAND, TRIPS, dataset_files, shardwright_json, started

pytest_plugins = ["tests.support.servers"]


def test_a_job_commits_though_its_launcher_was_killed(cluster, portable, tmp_path):
    command = [COMMAND, "convert", TRIPS, "--output", tmp_path / "out", *portable]
    with started(command) as launcher:
        assert "Waiting for job" in launcher.stderr.readline()
        launcher.kill()
    wait_until((tmp_path / "out" / "shardwright.json").exists, "the commit")
    wait_until(lambda: cluster.newest_job()["state"] == "FINISHED", "the job to end")
    assert "rows_written" in str(cluster.get(f"jobs/{cluster.newest_job()['jid']}/accumulators"))
    assert shardwright_json(*command[1:])["status"] == "up to date"


def test_workers_convert_on_s3_and_a_pipeline_reads_it_back(cluster, s3_bucket, tmp_path):
    store_for(s3_bucket).write_bytes(f"{s3_bucket}/trips.csv", TRIPS.read_bytes())
    variables = ",".join(f"{name}={value}" for name, value in os.environ.items() if name.startswith("AWS_"))
    flags = [*cluster.portable_flags, f"--environment_options=process_variables={variables}"]
    options = {"split": "train=90,test=10", "compression": "gzip", "shards": 2}
    remote = {"runner": "PortableRunner", "workers": SLOTS, "beam": flags}
    convert(f"{s3_bucket}/trips.csv", f"{s3_bucket}/out", **remote, **options)
    convert(TRIPS, tmp_path / "local", **options)
    assert dataset_files(f"{s3_bucket}/out") == dataset_files(tmp_path / "local")

    def build(pipeline):
        ids = pipeline | ReadDataset(f"{s3_bucket}/out", "train+test") | beam.Map(lambda row: row["trip_id"])
        ids | beam.io.WriteToText(str(tmp_path / "ids"), shard_name_template="")

    job = Job.of({"runner": "PortableRunner", "workers": SLOTS, "beam": flags})
    runner = remote_runner(job)
    runner.check([s3_bucket])
    runner.run(build)
    assert not runner.may_be_running
    expected = pyarrow.csv.read_csv(TRIPS)["trip_id"].to_pylist()
    assert sorted((tmp_path / "ids").read_text().split()) == sorted(map(str, expected))


def test_an_option_that_the_job_server_lacks_is_refused(cluster, tmp_path):
    with pytest.raises(UsageError, match=r"no option --object_reus\. Did you mean 'object_reuse'"):
        convert(
            TRIPS, tmp_path / "out", runner="PortableRunner", beam=[*cluster.portable_flags, "--object_reus"]
        )


def test_a_job_server_is_not_sent_a_graph_in_which_flink_would_hang(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("shardwright.pipelines.runners.portable._MOST_PATHS", 10)
    with pytest.raises(UsageError, match="too many joins"):
        convert(TRIPS, tmp_path / "out", runner="PortableRunner", beam=cluster.portable_flags)
    assert not (tmp_path / "out").exists()
