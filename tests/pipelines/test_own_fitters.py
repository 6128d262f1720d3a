"""Storing the fit of a user's own fitter."""

import dataclasses
import json

import pyarrow.compute as pc
import pytest

import shardwright
from shardwright import DatasetError, UsageError, convert
from shardwright.steps import Fitter, Step
from tests.support.jobs import rows_in, write_csv


@dataclasses.dataclass
class Minus(Step):
    amount: int

    def apply(self, rows):
        yield rows.with_columns({"x": pc.subtract(rows.columns["x"], self.amount)})


class FromLeast(Fitter):
    def needs(self):
        return ["x"]

    def summarize(self, rows):
        return pc.min(rows.columns["x"]).as_py()

    def merge(self, first, second):
        return min(first, second)

    def finish(self, summary):
        return Minus(summary)


class Stored(FromLeast):
    def summary_to_json(self, summary):
        return {"least": (summary,)}

    def summary_from_json(self, data):
        return data["least"][0]


@pytest.fixture
def day(tmp_path):
    for span, values in enumerate([(10, 12), (20, 25)], 1):
        write_csv(tmp_path / f"{span}.csv", [{"x": x} for x in values])
    return lambda span, step: convert(
        tmp_path / "{SPAN}.csv", tmp_path / "days/{SPAN}", span=span, steps=[step], shuffle=False
    )


def test_one_that_stores_nothing_is_served_by_the_step_that_it_finished_with(tmp_path):
    convert([{"x": 3}, {"x": 5}], tmp_path / "out", steps=[FromLeast()])
    assert shardwright.load(tmp_path / "out").preprocessor(steps=[Minus(3)])({"x": 4}) == {"x": 1}


def test_it_is_pinned_used_again_and_served(day, tmp_path):
    assert [day(span, Stored()).status for span in (1, 2, 1)] == ["written"] * 3
    window = shardwright.load(tmp_path / "days/{SPAN}", span="1..2")
    assert [row["x"] for row in window.rows()] == [0, 2, 10, 15]
    assert json.loads((tmp_path / "days/2/fitted/own-stored-0.json").read_text())["summary"] == {
        "least": [10]
    }

    convert(
        tmp_path / "2.csv", tmp_path / "again", steps=[Stored()], fitted=tmp_path / "days/1", shuffle=False
    )
    assert rows_in(tmp_path / "again") == [{"x": 10}, {"x": 15}]
    assert shardwright.load(tmp_path / "again").preprocessor(steps=[Stored()])({"x": 11}) == {"x": 1}

    convert(tmp_path / "2.csv", tmp_path / "anew", steps=[Stored()])
    with pytest.raises(DatasetError, match="The fits disagree on 'x'"):
        shardwright.load(tmp_path / "again", tmp_path / "anew")


def test_its_pin_is_held_to_its_attributes_or_to_its_own_settings(day):
    class Named(Stored):
        def settings(self):
            return {"version": 1}

    assert [day(span, Named()).status for span in (1, 1)] == ["written", "up to date"]
    day(2, Stored())
    other = Stored()
    other.fit_on = None
    with pytest.raises(UsageError, match="was made with the settings"):
        day(2, other)


def test_one_that_cannot_be_stored_stops_a_dated_job(day, tmp_path):
    with pytest.raises(UsageError, match=r"each day .* Add to FromLeast the methods summary_to_json"):
        day(1, FromLeast())
    assert not (tmp_path / "days").exists()


@pytest.mark.parametrize(
    ("data", "message"), [(object(), "not JSON serializable"), ([float("nan")], "Out of range float")]
)
def test_what_json_cannot_hold_is_refused(day, data, message):
    class Careless(Stored):
        def summary_to_json(self, summary):
            return data

    with pytest.raises(UsageError, match=message):
        day(1, Careless())


SCALE, MEMO = 1, {}


def scaled(number):
    return MEMO.setdefault(number, number * SCALE)


class Scaled(Stored):
    def summarize(self, rows):
        return scaled(super().summarize(rows))


def test_its_pin_is_held_to_the_globals_that_it_had_when_the_job_began(day, monkeypatch):
    for span in (1, 2):
        assert day(span, Scaled()).status == "written"
        MEMO.clear()  # As in the next night's process.
    monkeypatch.setitem(globals(), "SCALE", 100)
    with pytest.raises(UsageError, match="was made with the settings"):
        day(2, Scaled())
