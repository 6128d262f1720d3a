import pytest

from shardwright.errors import DataError
from shardwright.pipelines import convert
from shardwright.pipelines.runners.remote import RemoteRunner
from shardwright.steps.registry import STEPS
from tests.support.cluster_jobs import TABLE_STEPS, TEXT_STEPS, table_job
from tests.support.installed import dataset_files


def test_every_step_is_in_a_job_that_runs_on_real_clusters():
    assert {name for step in [*TABLE_STEPS, *TEXT_STEPS] for name in step} == set(STEPS)


def test_rows_that_wait_in_staging_give_a_local_runs_bytes(tmp_path, monkeypatch):
    """The graph that Flink and Spark get, on a runner that needs no Java."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(RemoteRunner, "stages_rows", True)
    job = table_job(tmp_path)
    convert(output="local", **job)
    assert convert(output="staged", runner="FnApiRunner", **job).rows["written"] > 100
    assert dataset_files(tmp_path / "staged") == dataset_files(tmp_path / "local")


def test_a_join_that_matches_no_row_keeps_a_cluster_from_committing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(RemoteRunner, "stages_rows", True)
    (tmp_path / "clicks.csv").write_text("user\n1\n2\n")
    (tmp_path / "users.csv").write_text("user,age\n3,40\n")
    with pytest.raises(DataError, match="matches no row"):
        convert(
            "clicks.csv", "out", steps=[{"join": {"table": "users.csv", "by": "user"}}], runner="FnApiRunner"
        )
    assert not (tmp_path / "out" / "shardwright.json").exists()
