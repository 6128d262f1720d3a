"""What the second release stored. The fixtures were written once, by a9166b5. Never write them again.

The JSON files beside `jobs` hold what that release read, served and made from them.
"""

import json

import pytest

import shardwright
from shardwright.launch.cli import run
from shardwright.steps import Step
from tests.released.test_stored_files import as_if_run_in
from tests.support.jobs import ROOT, files_in, manifest_in

FIXTURES = ROOT / "tests/fixtures/format-2"
STORED = FIXTURES / "jobs"
ROWS, LATER_ROWS, SERVING, STATES = (
    json.loads((FIXTURES / f"{name}.json").read_text())
    for name in ("rows", "later-rows", "serving", "training-states")
)


@pytest.fixture
def jobs(tmp_path):
    return as_if_run_in(tmp_path / "jobs", STORED, "/tmp/format-2")


def rows_by_split(folder):
    dataset = shardwright.load(folder)
    return {split["name"]: list(dataset.rows(split["name"])) for split in manifest_in(folder)["splits"]}


@pytest.mark.parametrize("name", ROWS)
def test_its_datasets_open_whole_and_verify(name):
    assert rows_by_split(STORED / name) == ROWS[name]
    assert run(["verify", str(STORED / name)]) == 0


@pytest.mark.parametrize("name", SERVING)
def test_its_datasets_serve_the_same_values(name, jobs):
    saved, dataset = SERVING[name], shardwright.load(STORED / name)
    prepare = dataset.preprocessor(map=f"{jobs}/maps.py:with_total" if name == "mapped" else None)
    assert [prepare(row) for row in saved["raw"]] == saved["served"]
    assert {column: list(dataset.vocabulary(column)) for column in saved["vocabularies"]} == saved[
        "vocabularies"
    ]


def test_its_dataset_is_served_with_an_edited_map_only_on_the_callers_word(jobs):
    saved, dataset, file = SERVING["mapped"], shardwright.load(STORED / "mapped"), jobs / "maps.py"
    file.write_text((code := file.read_text()).replace("1.5", "150"))
    with pytest.raises(shardwright.UsageError, match=r"cannot be shown to be .* check_code=False"):
        dataset.preprocessor(map=f"{file}:with_total")
    file.write_text(f"# Only a comment is new.\n{code}")
    prepare = dataset.preprocessor(map=f"{file}:with_total", check_code=False)
    assert [prepare(row) for row in saved["raw"]] == saved["served"]


@pytest.mark.parametrize("name", ["Own", "Other"])
def test_a_step_of_ones_own_is_served_only_on_the_callers_word(jobs, name):
    """That release recorded such a step by a hash of its pickle."""
    manifest, saved = manifest_in(jobs / "fitted"), SERVING["fitted"]
    manifest["steps"].append({"name": "own", "settings": {"code": "0" * 32}, "rows_in": 1, "rows_out": 1})
    (jobs / "fitted/shardwright.json").write_text(json.dumps(manifest))
    dataset, step = (
        shardwright.load(jobs / "fitted"),
        type(name, (Step,), {"apply": lambda _, rows: [rows]})(),
    )
    with pytest.raises(shardwright.UsageError, match="check_code=False"):
        dataset.preprocessor(steps=[step])
    assert dataset.preprocessor(steps=[step], check_code=False)(saved["raw"][0]) == saved["served"][0]


@pytest.mark.parametrize("saved", STATES)
def test_its_training_states_resume_at_the_same_batch(saved):
    if isinstance(named := saved["source"], str):
        source = shardwright.load(STORED / named)
    else:
        source = shardwright.mix(
            [(shardwright.load(STORED / name), weight) for name, weight in named.items()]
        )
    batches = source.training_batches("train", columns=["id"], **saved["arguments"])
    batches.load_state_dict(saved["state"])
    assert [batch["id"].tolist() for batch in batches] == saved["remaining"]


@pytest.mark.parametrize("name", ["fitted", "grouped", "mapped"])
def test_its_fits_apply_to_new_rows(name, jobs):
    job = jobs / "later.yaml"
    job.write_text((jobs / f"{name}.yaml").read_text().replace("events.csv", "later.csv"))
    assert run(["run", str(job), "--output", str(jobs / "later"), "--fitted", str(STORED / name)]) == 0
    assert rows_by_split(jobs / "later") == LATER_ROWS[name]


def test_its_pinned_schema_and_fit_still_hold_new_days(jobs):
    """By itself, this day would have integers for codes and prices, and other ids."""
    before = files_in(jobs / "days")
    (jobs / "in/2026-03-03.csv").write_text("id,code,price\n7,11,6\n8,13,7\n")
    assert run(["run", str(jobs / "dated.yaml"), "--date", "2026-03-03"]) == 0
    assert rows_by_split(jobs / "days/2026-03-03") == LATER_ROWS["days/2026-03-03"]
    assert before.items() <= files_in(jobs / "days").items()
    window = shardwright.load(f"{jobs}/days/{{YYYY}}-{{MM}}-{{DD}}", last=3)
    assert sorted(row["id"] for row in window.rows("all")) == list(range(1, 9))


@pytest.mark.parametrize(
    "job",
    [
        *([f"{name}.yaml"] for name in ("fitted", "grouped", "packed", "sampled")),
        *(["dated.yaml", "--date", date] for date in ("2026-03-01", "latest")),
    ],
    ids=" ".join,
)
def test_its_datasets_are_still_up_to_date(jobs, job, capsys):
    before = files_in(jobs)
    assert run(["run", str(jobs / job[0]), *job[1:], "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["status"] == "up to date"
    assert files_in(jobs) == before
