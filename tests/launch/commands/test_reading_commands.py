import json
import math
import subprocess
import sys
import tracemalloc

import pytest
from click.testing import CliRunner

from shardwright import DatasetError, UsageError, load
from shardwright.launch.commands.reading import cat, info, instructions, report, verify
from shardwright.reading.decoding import found_rows
from shardwright.schema.model import Field
from tests.support.datasets import flip_bit, numbered, write_dataset

ESCAPES = "\x1b[2J\x9b\u202e\x7f"


def run(command, *arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), color=True)


@pytest.fixture
def folder(tmp_path):
    return write_dataset(tmp_path / "out", {"train": numbered(5, 0, 5), "test": numbered(2, start=10)})


@pytest.mark.parametrize("command", [cat, info, instructions, report, verify])
def test_help_has_an_example(command):
    assert f"  shardwright {command.name} out" in run(command, "--help").stdout


def test_instructions(folder):
    assert json.loads(run(instructions, folder, "--split", "train[10%:90%]", "--json").stdout) == [
        {
            "filename": f"{folder}/data-train.tfrecord-00000-of-00003",
            "skip": 1,
            "take": 4,
            "examples_in_shard": 5,
        },
        {
            "filename": f"{folder}/data-train.tfrecord-00002-of-00003",
            "skip": 0,
            "take": 4,
            "examples_in_shard": 5,
        },
    ]
    assert run(instructions, folder, "--split", "test").stdout.split()[-3:] == ["0", "2", "2"]


def test_cat_takes_a_split_and_a_limit(folder):
    assert run(cat, folder, "--split", "train[9:]+test", "--limit", 2).stdout == '{"id":9}\n{"id":10}\n'
    assert run(cat, folder, "--limit", 0).stdout == ""


def test_cat_is_always_valid_json(tmp_path):
    fields = [Field("f", "float32", (-1,)), Field("d", "float64"), Field("s", "string"), Field("b", "bytes")]
    rows = [
        {"f": [0.1, math.nan, -math.inf], "d": math.inf, "s": f"é\n\u2028{ESCAPES}", "b": b"\xff"},
        {"f": []},
        {},
    ]
    printed = run(cat, write_dataset(tmp_path, {"train": [rows]}, fields)).stdout
    assert [json.loads(line, parse_constant=pytest.fail) for line in printed.splitlines()] == [
        {"f": [0.1, "NaN", "-Infinity"], "d": "Infinity", "s": rows[0]["s"], "b": "/w=="},
        {"f": []},
        {},
    ]
    assert printed.replace("\n", "").isprintable()
    assert run(cat, tmp_path, "--columns", "b", "--limit", 1).stdout == '{"b":"/w=="}\n'


def test_cat_is_quiet_when_its_pipe_closes(tmp_path):
    write_dataset(tmp_path, {"train": [[{"s": "x" * 1000}] * 1000]}, [Field("s", "string")])
    command = [sys.executable, "-m", "shardwright.launch", "cat", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_info(folder):
    summary = json.loads(run(info, folder, "--json").stdout)
    assert (summary["records"], summary["splits"]["train"]["shard_lengths"]) == (12, [5, 0, 5])
    assert summary["features"] == {"id": {"type": "int64", "dtype": "int64", "shape": [], "missing": 0}}
    assert ["train", "10", "83.3%", "3", "310", "B"] in map(str.split, run(info, folder).stdout.splitlines())
    figures = json.loads(run(info, folder, "--stats", "--split", "test", "--json").stdout)["statistics"]
    assert figures["features"][0]["splits"]["test"]["range"]["mean"] == 10.5
    assert ["max", "9", "11"] in map(str.split, run(info, folder, "--stats").stdout.splitlines())
    assert isinstance(run(info, folder, "--split", "test").exception, UsageError)


def test_values_stay_text_in_the_terminal(tmp_path):
    write_dataset(tmp_path, {"train": [[{ESCAPES: ESCAPES}]]}, [Field(ESCAPES, "string")], name=ESCAPES)
    for flags, times in (((), 2), (("--stats",), 3)):
        printed = run(info, tmp_path, *flags).stdout
        assert printed.count("\\x1b[2J\\x9b\\u202e\\x7f") == times
        assert "\x1b[2J" not in printed


def test_verify(folder, tmp_path):
    unrelated = write_dataset(tmp_path / "other", {"train": [[{"s": "a"}]]}, [Field("s", "string")])
    assert run(verify, folder, unrelated).stdout == "OK: 13 records in 5 shards.\n"
    flip_bit(folder / "data-test.tfrecord-00000-of-00001", 50)
    result = run(verify, folder)
    assert "00000-of-00001: crc: record 1: " in result.stdout
    assert isinstance(result.exception, DatasetError)
    found = json.loads(run(verify, folder, "--json").stdout)
    assert (found["ok"], [fault["check"] for fault in found["faults"]]) == (False, ["checksum", "crc"])


def test_commands_take_a_window(tmp_path):
    for day in (1, 3):
        write_dataset(tmp_path / f"2024-05-0{day}", {"train": numbered(1, start=day)})
    window = (f"{tmp_path}/{{YYYY}}-{{MM}}-{{DD}}", "--last", 3)
    assert "2024-05-02" in str(run(cat, *window).exception)
    result = run(cat, *window, "--allow-missing")
    assert result.stdout == '{"id":1}\n{"id":3}\n'
    assert "2024-05-01..2024-05-03, without 2024-05-02" in result.stderr
    assert json.loads(run(info, *window, "--allow-missing", "--json").stdout)["window"]["missing"] == [
        "2024-05-02"
    ]


def test_report_writes_a_page_and_nothing_else(folder, tmp_path):
    assert run(report, folder, "--output", tmp_path / "new/page.html", "--split", "train[:3]").exit_code == 0
    assert "train[:3]" in (tmp_path / "new/page.html").read_text()
    for taken in (folder, folder / "shardwright.json"):
        assert isinstance(run(report, folder, "--output", taken).exception, UsageError)


@pytest.mark.parametrize(
    ("fields", "row", "count"),
    [
        ([Field("ids", "int64", (-1,))], {"ids": list(range(1000, 3000))}, 1500),
        ([Field(f"k{at}", "int64") for at in range(1000)], {"k7": 7}, 4000),
    ],
    ids=["long lists", "mostly gaps"],
)
def test_cat_holds_few_values_at_a_time(tmp_path, fields, row, count):
    dataset = load(write_dataset(tmp_path, {"train": [[row] * count]}, fields))
    tracemalloc.start()
    try:
        assert next(found_rows(dataset, dataset.splits["train"], None, None, False)) == row
        assert tracemalloc.get_traced_memory()[1] < 50 << 20
    finally:
        tracemalloc.stop()
