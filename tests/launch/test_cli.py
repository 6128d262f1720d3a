import json
import os
import pty
import re
import shlex
import subprocess
import sys

import pytest

import shardwright
from shardwright.launch import cli
from shardwright.launch.commands import jobs
from tests.support.jobs import COMMAND, TRIPS, files_in, manifest_in, numbered, rows_in, shards_in, write_csv


@pytest.fixture
def shell(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_csv(tmp_path / "t.csv", numbered(40))

    def run(line):
        status = cli.run(line.split())
        return status, *capsys.readouterr()

    return run


def test_a_run_prints_its_summary_and_nothing_else(tmp_path):
    done = subprocess.run(
        [*COMMAND, "convert", TRIPS, "-o", "out"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("Wrote 1,000 rows to out in ")
    assert done.stdout.splitlines()[2].split()[:3] == ["train", "1,000", "1"]


def test_a_terminal_gets_a_progress_bar(tmp_path):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    command = [*COMMAND, "convert", TRIPS, "-o", tmp_path / "out"]
    with subprocess.Popen(command, stderr=theirs, stdout=subprocess.DEVNULL, env=environment) as process:
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError, match="Input/output"):  # How a terminal ends.
            while True:
                shown += os.read(ours, 65536)
    assert process.returncode == 0
    assert b"Writing" in shown
    assert b"100%" in shown


def test_help_and_an_up_to_date_run_load_no_more_than_they_need(shell):
    shell("convert t.csv -o out")
    program = """if True:
        import sys
        from shardwright.launch.cli import cli, run
        for command in ([], *([name] for name in cli.commands)):
            assert run([*command, "--help"]) == 0
        assert not {"numpy", "pyarrow", "apache_beam", "fsspec"} & sys.modules.keys()
        assert run("convert t.csv -o out".split()) == 0
        assert "apache_beam" not in sys.modules
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.endswith("out is up to date, with 40 rows\n"), done.stderr


def test_only_a_job_that_may_need_them_loads_duckdb_or_pandas(shell):
    program = """if True:
        import atexit, sys
        from shardwright.launch.cli import main
        atexit.register(lambda: print(sorted({"duckdb", "pandas"} & sys.modules.keys())))
        main()
    """
    command = [sys.executable, "-c", program, "convert", "t.csv", "-o"]
    assert subprocess.check_output([*command, "plain"], text=True).endswith("[]\n")
    # An Arrow that had been kept from pandas would take a Series' NaN for a number.
    with open("gaps.py", "w") as file:
        file.write("def f(batch):\n import pandas\n return {'x': pandas.Series([float('nan')] * len(batch))}")
    subprocess.run([*command, "mapped", "--map-batches", "gaps.py:f", "--workers", "1"], check=True)
    assert shardwright.load("mapped").to_arrow()["x"].null_count == 40


@pytest.mark.parametrize("command", cli.cli.commands)
def test_each_command_has_an_example_in_its_help(shell, command):
    assert f"shardwright {command} " in shell(f"{command} --help")[1].partition("Example")[2]


def test_the_printed_schema_and_guesses_give_the_same_shards(shell, tmp_path):
    (tmp_path / "t.csv").write_text("Export\nno;price;on\n007;1,5;true\n8;2,25;false\n")
    _, printed, _ = shell("schema t.csv")
    (tmp_path / "schema.yaml").write_text(printed)
    as_json = json.loads(shell("schema t.csv --json")[1])
    assert as_json == {"features": {"no": "string", "price": "float32", "on": "bool"}}
    shell("convert t.csv -o inferred")
    flags = shlex.split(printed.splitlines()[0].removeprefix("# Detected:"))
    assert cli.run(["convert", "t.csv", "-o", "declared", "--schema", "schema.yaml", *flags]) == 0
    assert shards_in(tmp_path / "declared") == shards_in(tmp_path / "inferred")


def test_a_job_file_holds_the_same_options_and_flags_override_it(shell, tmp_path):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/job.yaml").write_text(
        "inputs: ../t.csv\noutput: ../from-file\nsplit: {a: 1, no: 1}\nsplit-key: [user]\nshuffle: false\n"
        "shard_size: 1MB\nschema: {features: {id: int64}}\nbeam: {direct_num_workers: 1}\n"
    )
    (tmp_path / "s.json").write_text('{"features": {"id": "int64"}}')
    assert shell("run jobs/job.yaml --shards 2")[0] == 0
    shell(
        "convert t.csv -o from-flags --split a=1,no=1 --split-key user --no-shuffle --shards 2"
        " --schema s.json"
    )
    assert files_in(tmp_path / "from-file") == files_in(tmp_path / "from-flags")
    assert manifest_in("from-file")["options"]["shuffle"] is False


def test_json_is_all_that_stdout_holds(shell):
    summary = json.loads(shell("convert t.csv -o out --compression gzip --json")[1])
    assert (summary["status"], summary["rows"]["written"], len(summary["notices"])) == ("written", 40, 1)
    assert summary["splits"]["train"]["records"] == len(rows_in("out"))
    status, printed, _ = shell("convert t.csv -o out --json")
    assert (status, json.loads(printed)["status"]) == (1, "failed")


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("convert none.csv -o out", 1, "none.csv does not exist"),
        ("convert *.tsv -o out", 1, "No file matches"),
        ("convert ragged.csv -o out", 1, "ragged.csv, line 3"),
        ("convert cut.parquet -o out", 1, "cut.parquet"),
        ("convert t.csv -o t.csv/out", 1, "t.csv/out"),
        ("convert t.csv", 2, "--output"),
        ("convert t.csv -o out --shard 3", 2, "Did you mean '--shards'"),
        ("convert t.csv -o out --dry_run", 2, "Did you mean --dry-run"),
        ("convert t.csv -o out --flink_mast x", 2, "Unknown flag"),
        ("convert t.csv -o out --shards many", 2, "--shards: found 'many'"),
        ("convert t.csv -o out --split a=1 --split b=1", 2, "given twice"),
        ("convert t.csv -o out --split-column nope", 2, "no column 'nope'"),
        ("convert t.csv -o out --schema none.yaml", 2, "none.yaml"),
        ("convert {SPAN}.csv -o out --span 3", 75, "not there yet"),
        ("convert t.csv -o out --scratch out/tmp", 2, "inside the output"),
        ("convert typo.yaml -o out", 2, "shardwright run"),
        ("convert t.csv -o out --columns a,b,c", 1, "looks like a header"),
        ("convert t.csv -o out --columns a,b", 1, "list them in a schema"),
        ("convert t.csv -o out --map maps.py:forgets", 1, "the map or the steps dropped all 40"),
        ("convert t.csv -o out --map maps.py:fails", 1, "t.csv, line 2: the map raised KeyError"),
        ("run none.yaml", 2, "does not exist"),
        ("run typo.yaml", 2, "typo.yaml: Unknown option 'ouput'. Did you mean 'output'"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(shell, tmp_path, line, status, words):
    (tmp_path / "ragged.csv").write_text("a,b\n1,2\n3\n4,5\n")
    (tmp_path / "cut.parquet").write_bytes(b"PAR1" + bytes(40))
    (tmp_path / "maps.py").write_text("def forgets(row): pass\ndef fails(row): return row['nope']\n")
    (tmp_path / "typo.yaml").write_text("inputs: t.csv\nouput: out\n")
    code, printed, complaint = shell(line)
    assert (code, printed, complaint.count("\n")) == (status, "", 1)
    assert words in complaint
    assert not (tmp_path / "out").exists()


def test_a_traceback_needs_verbose(shell):
    assert "Traceback" in shell("convert none.csv -o out --verbose")[2]


def test_beams_flags_are_told_from_inputs(shell, monkeypatch):
    seen = {}
    monkeypatch.setattr(jobs, "_run_job", lambda options, as_json: seen.update(options))
    shell("convert --flink_master host:1 a.csv --streaming b.csv --region=r -o out -- --only_java=1 x")
    assert seen["inputs"] == ("a.csv", "b.csv")
    assert seen["beam"] == ("--flink_master=host:1", "--streaming", "--region=r", "--only_java=1", "x")


def test_the_help_comes_in_groups_with_the_everyday_flags_first(shell):
    text = shell("convert --help")[1]
    headings = re.findall(r"^(\w[\w ]+):$", text, re.MULTILINE)
    assert headings == [*jobs.GROUPS, "Other"]
    assert (
        text.index("--output DIR")
        < text.index("Steps:")
        < text.index("RTP:")
        < text.index("--value-separator")
    )


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("--worker", "Did you mean '--workers'"),
        ("--regoin", "Did you mean '--region'"),
        ("--epochs", "See --help"),
    ],
)
def test_a_mistyped_flag_gets_only_a_close_suggestion_and_ours_first(shell, typed, hint):
    assert hint in shell(f"convert t.csv -o out {typed} 2")[2]
