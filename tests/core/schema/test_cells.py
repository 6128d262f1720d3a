import functools
import random
from datetime import UTC, date, datetime, time, timedelta

import pyarrow as pa
import pytest

from shardwright.errors import Notices, UsageError
from shardwright.schema.cells.numbers import CellProfile
from shardwright.schema.cells.parse import profile_cells
from shardwright.schema.conform.casts import convert_column
from shardwright.schema.conform.rows import conform
from shardwright.schema.model import Feature, Schema
from shardwright.table.files import CellStyle
from shardwright.table.nested.flatten import rows_from_dicts


def profile(cells):
    return profile_cells(pa.array(cells, pa.string()), CellStyle())


def parse(cells, type, notices=None, **settings):
    feature = Feature("x", type, **settings)
    values, faults = convert_column(pa.array(cells, pa.string()), CellStyle(), feature, notices or Notices())
    return values.to_pylist(), faults


def parsed(cells, type, **settings):
    values, faults = parse(cells, type, **settings)
    assert not faults
    return values


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["0", "-12", " 7 ", None], "int64"),
        (["9223372036854775807", "-9223372036854775808"], "int64"),
        (["1", "NA", "N/A", "null", "NaN"], "int64"),
        (["1.0", "17031081001.0"], "int64"),
        (["1.0", "2.0"], "float32"),
        (["1", "2.5", "NA", "nan"], "float32"),
        (["1e5", ".5", "1.5e+50", "1e-300"], "float32"),
        (["1", "inf"], "float32"),
        (["true", "FALSE", None], "bool"),
        (["true", "1"], "string"),
        (["true", "NA"], "string"),
        (["NA", "null"], "string"),
        *(
            (["1", harmed], "string")
            for harmed in ["00417", "0x1F", "77e999", "77e99", "1" * 20, "+4915112345", "1_000"]
        ),
        (["2024-01-31"], "string"),
        ([None, "  "], None),
    ],
)
def test_inferred_type(cells, expected):
    assert profile(cells).infer("x", Notices()) == expected


def test_a_few_texts_among_numbers_get_a_notice():
    notices = Notices()
    assert profile([*"123456789", "12 kg"]).infer("mass", notices) == "string"
    assert "'mass' is mostly numbers, but stays text for a few cells" in notices.lines()[0]


def test_profiles_merge_in_any_order():
    rng = random.Random(0)
    for _ in range(100):
        cells = rng.choices(["1", "2.5", "NA", "x", "y", "true", None], k=rng.randrange(80))
        parts = [profile(cells[start : start + 7]) for start in range(0, len(cells), 7)]
        rng.shuffle(parts)
        assert functools.reduce(CellProfile.merge, parts, CellProfile()) == profile(cells)


def test_declared_numbers():
    assert parsed(["007", "3.0", "1e3", "NA", None, "9007199254740993"], "int64") == [
        7,
        3,
        1000,
        None,
        None,
        2**53 + 1,
    ]
    assert parsed(["0.1", "-inf"], "float64") == [0.1, float("-inf")]


@pytest.mark.parametrize(
    ("cell", "type", "words"),
    [
        ("3.9", "int64", "float32"),
        ("9223372036854775808", "int64", "too large"),
        ("1e999", "float32", "too large"),
        ("1,5", "float32", '--decimal ","'),
        ("1,234.5", "float32", '--thousands ","'),
        ("lots", "int64", "--missing"),
        ("maybe", "bool", "true or false"),
        ("01/02/2024", "date", "'%d/%m/%Y' or '%m/%d/%Y'"),
        ("01.02.2024 10:00", "timestamp", "either way round"),
        ("2023-02-29", "date", "real date"),
        ("13/13/2024", "date", "real date"),
        ("2024-01-31 10:00", "date", "timestamp"),
        ("1700000000", "timestamp", "%s"),
        ("13:00 pm", "time", "real time"),
        ("PT", "duration", "real duration"),
    ],
)
def test_a_bad_cell_says_what_to_try(cell, type, words):
    values, faults = parse([None, cell], type)
    assert values == [None, None]
    assert list(faults) == [1]
    assert faults[1].found == repr(cell)
    assert words in f"{faults[1].reason} {faults[1].fix}"


def test_booleans_and_labels():
    assert parsed(["True", " no", "1", "0", "NA", None], "bool") == [True, False, True, False, None, None]
    values, faults = parse(["dog ", "NA", "null", "cta", "3", "0"], "label", names=("cat", "dog", "NA"))
    assert values == [1, 2, None, None, None, 0]
    assert list(faults) == [3, 4]
    assert "'cat'" in faults[3].fix


def test_spellings_of_a_date():
    spellings = [
        "2024-01-31",
        "2024/1/31",
        "20240131",
        "31.01.2024",
        "1/31/2024",
        "31 Jan 2024",
        "31-JAN-2024",
    ]
    spellings += ["January 31, 2024", "Wed, Jan 31st 2024", "2024-01-31 00:00:00"]
    assert parsed(spellings, "date") == [date(2024, 1, 31)] * len(spellings)
    assert parsed(["2024-02-29", "NA", None], "date") == [date(2024, 2, 29), None, None]


def test_spellings_of_a_timestamp():
    spellings = [
        "2024-01-31T17:30:00Z",
        "2024-01-31 17:30:00",
        "2024-01-31 17:30",
        "2024-01-31T19:30:00+02:00",
    ]
    spellings += [
        "2024-01-31 12:00:00.000 -0530",
        "2024-01-31 17:30:00 UTC",
        "1/31/2024 5:30 PM",
        "20240131T173000Z",
    ]
    spellings += ["Wed, 31 Jan 2024 17:30:00 GMT"]
    expected = [datetime(2024, 1, 31, 17, 30, tzinfo=UTC)]
    assert parsed(spellings, "timestamp") == expected * len(spellings)
    assert all(parsed([spelling], "timestamp") == expected for spelling in spellings)


def test_times_and_durations():
    assert parsed(["17:30", "12:05:09.25 am"], "time") == [time(17, 30), time(0, 5, 9, 250_000)]
    spans = parsed(
        ["36:00:01", "1 days 12:00:01", "P1DT12H1S", "-0:00:01.5", "-1 day, 23:59:58.5"], "duration"
    )
    assert spans == [timedelta(hours=36, seconds=1)] * 3 + [timedelta(seconds=-1.5)] * 2


def test_nanoseconds_get_a_notice():
    notices = Notices()
    values, _ = parse(["1970-01-01 00:00:00.000001999"], "timestamp", notices)
    assert values[0].microsecond == 1
    assert "finer than a microsecond" in notices.lines()[0]


@pytest.mark.parametrize(
    "format",
    [
        "%d/%m/%Y %H:%M:%S.%f",
        "%m%d%y%H%M",
        "%A (%B %d) %Y, %I:%M %p",
        "%Y-%j",
        "%Y-%m-%dT%H:%M:%S%z",
        "%b %Y",
    ],
)
def test_formats_agree_with_strptime(format):
    rng = random.Random(1)
    start = datetime(1969, 1, 1, tzinfo=UTC)
    cells = [(start + timedelta(seconds=rng.uniform(0, 3.1e9))).strftime(format) for _ in range(200)]
    expected = [datetime.strptime(cell, format).replace(tzinfo=UTC) for cell in cells]
    assert parsed(cells, "timestamp", format=format) == expected


def test_a_count_of_seconds():
    assert parsed(["86400"], "timestamp", format="%s") == [datetime(1970, 1, 2, tzinfo=UTC)]


@pytest.mark.parametrize("format", ["%Y-%U", "%Y-%m-%d %H:%m", "dd/MM/yyyy", "%Y %I:%M", "%Y%"])
def test_a_wrong_format_is_refused(format):
    with pytest.raises(UsageError, match="Feature 'x': the format"):
        parse(["2024"], "timestamp", format=format)


def test_separated_values():
    assert parsed(["a|b c", "NA", None], "string", shape=(-1,), separator="|") == [["a", "b c"], ["NA"], None]
    values, faults = parse(["1, 2", "NA", "3,x"], "int64", shape=(-1,), separator=",")
    assert values[:2] == [[1, 2], None]
    assert {index: fault.found for index, fault in faults.items()} == {2: "'x'"}
    cells, listed = ["a||b|", None, "", "|a"], {"shape": (-1,), "separator": "|"}
    assert sorted(parse(cells, "string", **listed)[1]) == [0, 3]
    assert parsed(cells, "string", drop_null_items=True, **listed) == [["a", "b"], None, [], ["a"]]
    assert parsed(["1|", "", "|2||3"], "int64", item_default=0, **listed) == [[1, 0], [], [0, 2, 0, 3]]
    assert parsed([" a  b "], "string", shape=(-1,), separator=" ") == [["a", "b"]]


def test_weighted_values():
    cells = ["a:0.5|http://b:2", None, "a:1|b", "a:heavy", ":1"]
    feature = Feature("x", "string", (-1,), separator="|", weight_separator=":")
    rows = conform(rows_from_dicts([{"x": cell} for cell in cells]), Schema((feature,)), Notices())
    assert rows.columns["x/key"].to_pylist() == [["a", "http://b"], None]
    assert rows.columns["x/value"].to_pylist() == [[0.5, 2], None]
    assert {bad.row: bad.fault.found for bad in rows.rejected} == {2: "'b'", 3: "'heavy'", 4: "':1'"}


def test_bracketed_lists():
    assert parsed(["[1, 9007199254740993]", None], "int64", shape=(-1,)) == [[1, 2**53 + 1], None]
    assert parsed(["[]", " [1,2.5] ", "(3,)"], "float32", shape=(-1,)) == [[], [1, 2.5], [3]]
    assert parsed(['["a,b", "", "\\u00e9"]', "['c']"], "string", shape=(-1,)) == [["a,b", "", "é"], ["c"]]
    assert parsed(["[[true], [], [false, true]]"], "bool", shape=(-1, -1)) == [[[True], [], [False, True]]]
    bad = ["[1, 2", "1|2", "[[1]]", "[1.5]", "5", "[" * 5000, '["\\ud800"]', "[{}]"]
    assert sorted(parse(bad, "int64", shape=(-1,))[1]) == [*range(len(bad))]
