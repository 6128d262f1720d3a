import json
import os
import re
import tomllib

import pytest

from shardwright.launch.deploy.flex_main import job_of, main
from shardwright.transforms.beam_private import FlagParser
from tests.support.installed import ROOT, run

DEPLOY = ROOT / "launch" / "deploy"


def test_every_parameter_is_described_and_is_not_one_of_beams():
    metadata = json.loads((DEPLOY / "flex-metadata.json").read_text())
    parameters = {each["name"]: each for each in metadata["parameters"]}
    assert {"job", "inputs", "output", "split", "date"} < parameters.keys()
    assert all(each["label"] and each["helpText"] for each in parameters.values())
    assert not parameters.keys() & vars(FlagParser().parse_args([])).keys()
    (pattern,) = parameters["shuffle"]["regexes"]
    assert re.match(pattern, "false") and not re.match(pattern, "no")


def test_parameters_become_the_job_and_the_launchers_flags_pass_untouched():
    launchers = ["--project=p", '--labels={"a":"b"}', "--template_location=gs://b/job"]
    job = job_of(["--inputs=train=gs://b/a,1.csv;test=gs://b/c", "--shuffle=false", "--seed=", *launchers])
    assert job.inputs == ("train=gs://b/a,1.csv", "test=gs://b/c")
    assert (job.shuffle, job.wait, job.runner, job.beam) == (False, False, "DataflowRunner", tuple(launchers))


@pytest.mark.parametrize(
    ("written", "value", "parameter"),
    [
        ("shard_size", "1MB", "shards=2"),
        ("shards", 2, "shard_size=1MB"),
        ("split", "a=1,b=1", "split_column=part"),
        ("map", "maps:row", "map_batches=maps:batch"),
    ],
)
def test_a_parameter_replaces_its_alternative_in_the_job_file(tmp_path, written, value, parameter):
    (file := tmp_path / "job.json").write_text(json.dumps({written: value, "beam": {"region": "r"}}))
    name = parameter.partition("=")[0]
    job = job_of([f"--job={file}", f"--{parameter}", "--project=p"])
    assert getattr(job, name) and not getattr(job, written)
    assert job.beam == ("--region=r", "--project=p")
    assert getattr(job_of([f"--job={file}", f"--{name}="]), written)


def test_a_range_of_days_is_refused(capsys):
    ends = [f"--{end}=/{end}/{{YYYY}}{{MM}}{{DD}}" for end in ("inputs", "output")]
    assert main([*ends, "--date=2026-03-01..2026-03-02"]) == 2
    assert "A template starts one job" in capsys.readouterr().err


def test_the_image_copies_files_that_exist_and_a_beam_that_we_allow():
    text = (DEPLOY / "Dockerfile").read_text()
    copied = [
        name for line in re.findall(r"^COPY (?!--)(.*) \S+$", text, re.MULTILINE) for name in line.split()
    ]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert all((ROOT / name).exists() for name in copied)
    assert set(project["tool"]["setuptools"]["package-dir"].values()) < set(copied)
    beam = re.search(r"BEAM_VERSION=(\d+\.\d+)", text)[1]
    assert any(need.startswith(f"apache-beam>={beam}") for need in project["project"]["dependencies"])


def test_the_script_starts_workers_on_the_templates_image(tmp_path):
    for tool in ("docker", "gcloud"):  # Mocks that print how they were called.
        (tmp_path / tool).write_text(f'#!/bin/sh\necho {tool} "$@"\n')
        (tmp_path / tool).chmod(0o755)
    environment = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "IMAGE": "my/image",
        "TEMPLATE": "gs://b/t.json",
    }
    built = run(DEPLOY / "flex-template", "build", env=environment).stdout
    assert [line.split()[1] for line in built.splitlines()] == ["build", "push", "dataflow"]
    assert all(os.path.exists(word) for word in built.split() if word.startswith("/"))
    started = run(DEPLOY / "flex-template", "start", "nightly", "--region=r", env=environment).stdout
    assert started.startswith("gcloud dataflow flex-template run nightly --region=r ")
    assert "sdk_container_image=my/image" in started
