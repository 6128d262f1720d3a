"""What the first day of a dated job decides, vocabularies that grow, and the bounds that stop a day."""

import shutil
from pathlib import Path

import pytest

import shardwright
from shardwright import DataError, UsageError
from shardwright.pipelines import backfill
from shardwright.writing import metadata
from tests.released.test_stored_files import as_if_run_in
from tests.support.jobs import ROOT, files_in, write_csv

DAYS = "days/{SPAN}"
CITY = [{"vocabulary": "city"}]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def day(span, text=None, **options):
    if text is not None:
        Path(f"{span}.csv").write_text(text.replace(" ", "\n") + "\n")
    return shardwright.convert("{SPAN}.csv", DAYS, span=span, workers=1, **{"shuffle": False} | options)


def growing(**settings):
    return {"steps": [{"vocabulary": {"columns": "city", "grow": True, **settings}}]}


def column(name, span):
    return [row[name] for row in shardwright.load(DAYS, span=span).rows("all")]


def test_a_trial_pins_nothing():
    day(
        1, "city,kg Oslo,1.5 Rome,2", limit=1, split="train=9,test=1", split_key="kg", **growing(fit_on="all")
    )
    assert [path.name for path in Path("days").iterdir()] == ["1"]
    day(1, overwrite=True, **growing())
    before = files_in("days/SPAN.fit")
    day(2, "city,kg Bern,1", limit=1, **growing())
    assert files_in("days/SPAN.fit") == before
    assert shardwright.load("days/1").vocabulary("city") == ["Rome", "Oslo"]


def test_a_pinned_fit_is_not_applied_to_other_values():
    day(1, "fare 1.5 5.5", steps=["standardize: fare"])
    changed = ["derive: {fare: fare * 100}", "standardize: fare"]
    with pytest.raises(UsageError, match=r"other values of 'fare'.*fare \* 100.*delete that folder"):
        day(2, "fare 0.015", steps=changed)
    day(2, steps=changed, keep_fit=True)
    day(3, "fare 0.055", steps=changed)
    assert column("fare", "1..3") == pytest.approx([-1, 1, -1, 1])


@pytest.mark.parametrize(
    "change",
    [
        {"split": "train=8,test=2"},
        {"split": "test=1,train=9"},
        {"split_salt": "x"},
        {"split_key": "n"},
        {"split_where": "test: user < 3"},
        {"split": None, "split_key": ()},
    ],
)
def test_a_day_whose_split_rule_would_move_keys_stops(change):
    options = {"split": "train=9,test=1", "split_key": "user"}
    day(1, "user,n 1,1", **options)
    with pytest.raises(UsageError, match=r"split rule would move keys.*train=90,test=10 by user"):
        day(2, "user,n 1,1", **options | change)


@pytest.mark.parametrize("schema", [None, "features: {kg: float32, n: int64}"])
def test_number_marks_are_pinned(schema):
    for span, cells in enumerate(['"1,5",1 "2,25",1', "3,1 4,1", '"1,250",1 "2,125",1'], 1):
        day(span, f"kg,n {cells}", schema=schema)
    assert column("kg", "1..3") == [1.5, 2.25, 3, 4, 1.25, 2.125]


def test_the_rules_hold_for_other_tables_and_for_a_days_neighbours():
    steps = [
        {"join": {"table": "kg{SPAN}.csv", "by": "user"}},
        {"history": {"by": "user", "time": "at", "values": {"seen": "count"}}},
    ]
    options = {"steps": steps, "split": "train=9,test=1", "split_key": "user"}
    for span, (ours, other) in enumerate([("1,5", "2,25"), ("1,250", "2,125")], 1):
        Path(f"kg{span}.csv").write_text(f'user,kg\n{span},"{ours}"\n9{span},"{other}"\n')
        if span == 1:
            day(1, "user,at 1,1", limit=1, **options)
            assert [path.name for path in Path("days").iterdir()] == ["1"]
        day(span, f"user,at {span},{span}", overwrite=True, **options)
    assert [column("kg", span) for span in (1, 2)] == [[1.5], [1.25]]


def test_a_map_gets_as_text_what_was_text_on_the_first_day():
    for span, text in enumerate(["city +44 x", "city +44"], 1):
        day(span, text, map=lambda row: {"city": str(row["city"])}, steps=CITY)
    assert column("city", "1..2") == [3, 2, 3]


def test_a_vocabulary_grows_within_its_limits_and_earlier_days_stay_as_they_are():
    options = growing(min_count=2, max_size=4) | {"max_unknown": "100%"}
    day(2, "city a a b", **options)
    added = day(1, "city a b b c c c", **options).steps[0]["remarks"]
    day(3, "city a a b b d d e e e", **options)
    assert added == ["city: 3 tokens, 2 added; unknown in train 0%"]
    window = shardwright.load(DAYS, span="1..3")
    assert window.vocabulary("city") == ["a", "c", "b", "e"]
    assert column("city", "1..3") == [2, 4, 4, 3, 3, 3, 2, 2, 1, 2, 2, 4, 4, 1, 1, 5, 5, 5]
    # The last day of this window has the shorter vocabulary.
    assert shardwright.load(DAYS, span="1..2").preprocessor()({"city": "b"}) == {"city": 4}
    before = files_in("days")
    for span in (1, 2):
        assert day(span, **options).status == "up to date"
        day(span, force=True, **options)
    assert files_in("days") == before
    shardwright.convert(["days/3", "days/2"], "both")
    assert shardwright.load("both").vocabulary("city") == ["a", "c", "b", "e"]
    day(2, "city a a e e", overwrite=True, **options)  # Late rows, with a token that another day added.
    assert column("city", 2) == [2, 2, 5, 5]


@pytest.mark.parametrize("has_pin", [False, True])
def test_a_day_that_loses_a_race_runs_again_with_other_ids(has_pin, monkeypatch):
    if has_pin:
        day(0, "city,n a,1", steps=[*growing()["steps"], "standardize: n"])
    options, pin_fits = {"steps": [*growing()["steps"], "standardize: n"]}, metadata.pin_fits

    def after_another_day(*arguments):
        monkeypatch.setattr(metadata, "pin_fits", pin_fits)
        day(2, "city,n a,2 a,2 c,4", **options)
        pin_fits(*arguments)

    monkeypatch.setattr(metadata, "pin_fits", after_another_day)
    assert (
        day(1, "city,n a,1 a,1 b,3", **options).steps[0]["remarks"][0].startswith("city: 3 tokens, 1 added")
    )
    assert shardwright.load(DAYS, span="1..2").vocabulary("city") == ["a", "c", "b"]
    assert column("city", "1..2") == [2, 2, 4, 2, 2, 3]


def test_a_growing_vocabulary_takes_a_new_column():
    day(1, "city,user a,x", **growing())
    for span, text in ((2, "user,city y,b"), (3, "user,city z,a y,a")):
        day(span, text, steps=["vocabulary: {columns: [user, city], grow: true}"])
    assert (column("user", "2..3"), column("city", "2..3")) == ([2, 3, 2], [3, 2, 2])


def test_days_share_what_they_add_to_another_datasets_vocabulary():
    shardwright.convert([{"city": "z"}], "start", steps=CITY)
    day(1, "city a", fitted="start", **growing())
    day(2, "city b z", fitted="start", **growing())
    assert column("city", "1..2") == [3, 4, 2]
    assert day(1, fitted="start", **growing()).status == "up to date"


def test_unknown_values_stop_a_day_that_then_commits_nothing():
    options = growing(min_count=2)
    day(1, "city a a a a b", **options)
    before = files_in("days")
    with pytest.raises(DataError, match=r"60.0% of the values of 'city'.*20.0%.*`grow`.*max_unknown"):
        day(2, "city c c d e f", **options)
    assert files_in("days") == before
    assert day(2, "city c c d e", **options).status == "written"
    with pytest.raises(DataError, match=r"over .*max_unknown.*40%"):
        day(2, max_unknown="city=40%", **options)
    with pytest.raises(UsageError, match="'citty' has no vocabulary"):
        day(2, max_unknown="citty=40%", **options)


def test_a_pin_of_the_second_release_takes_its_basis_from_the_next_run(tmp_path):
    jobs = as_if_run_in(tmp_path / "jobs", ROOT / "tests/fixtures/format-2/jobs", "/tmp/format-2")
    shutil.copytree(jobs / "days", "days")
    known = shardwright.load("days/2026-03-01").vocabulary("code")

    def night(date, code, **settings):
        Path(f"2026-03-{date}.csv").write_text(f"id,code,price\n7,{code},6\n")
        steps = [{"vocabulary": {"columns": "code", **settings}}, "standardize: price"]
        shardwright.convert("{YYYY}-{MM}-{DD}.csv", pattern, date=f"2026-03-{date}", steps=steps)

    pattern = "days/{YYYY}-{MM}-{DD}"
    night("03", known[0])
    with pytest.raises(DataError, match="unknown to its vocabulary"):
        night("04", "new")
    night("04", "new", grow=True)
    assert shardwright.load(pattern, last=4).vocabulary("code") == [*known, "new"]


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "compression": "gzip"}])
def test_a_day_that_drifts_from_the_last_good_one_stops(options):
    def rows(span, cities):
        return "at,city " + " ".join(f"2026-03-0{span},{city}" for city in cities)

    options |= {"max_drift": 0.3, "schema": "features: {at: date, city: string}"}
    assert "no earlier dataset" in day(1, rows(1, "aaaab"), **options).notices[0]
    day(2, rows(2, "aaabb"), **options)
    with pytest.raises(DataError, match=r"'city' has drifted by 0.400 .*days/2"):
        day(4, rows(4, "abbbb"), **options)
    assert not Path("days/4").exists()
    assert day(4, **options | {"max_drift": "0.3,city=0.4"}).status == "written"


@pytest.mark.parametrize("has_start", [False, True])
def test_a_dated_job_with_one_output_grows_from_the_dataset_that_it_replaces(has_start):
    def night(span, **options):
        options |= growing() | ({"fitted": "start"} if has_start else {})
        return shardwright.convert("{SPAN}.csv", "recent", span=span, last=2, workers=1, **options).status

    for span, cities in enumerate(["aab", "bbc", "ccd"], 1):
        Path(f"{span}.csv").write_text("\n".join(["city", *cities, ""]))
    if has_start:
        shardwright.convert("1.csv", "start", workers=1, **growing())
    night(2)
    assert night(2) == "up to date"
    night(3, overwrite=True)
    assert night(3) == "up to date"
    assert shardwright.load("recent").vocabulary("city") == list("abcd" if has_start else "bacd")


def test_a_day_on_which_a_pinned_column_is_empty_says_nothing_of_its_type(tmp_path):
    for span, value in (1, 5), (2, ""):
        write_csv(tmp_path / f"in/{span}.csv", [{"a": span, "b": value}])
    days = backfill(f"{tmp_path}/in/{{SPAN}}.csv", f"{tmp_path}/out/{{SPAN}}", span="1..2")
    assert [day.notices for day in days] == [[], ["No record has a value for 'b'."]]
