"""The nodes that steps and split options give."""

import pytest

import shardwright
from shardwright import UsageError, steps
from shardwright.launch.cli import run
from shardwright.plan import plan, scan
from shardwright.plan.plan import plan_of
from shardwright.splits.options import SplitOptions
from shardwright.steps.registry import STEPS, parse_steps, step_class
from tests.support.jobs import TRIPS

SPLIT = {"split": "train=1,test=1"}
TOKENIZE = "tokenize: {column: text, tokenizer: t.json}"


def outline(*chain, **options):
    """Each node as its kind and the numbers of its steps, and then how often the input is read."""
    made = plan_of(parse_steps(chain), SplitOptions.of(options))
    tasks = ((node, [task.number for task in node.tasks if task.number is not None]) for node in made.body)
    nodes = (type(node).__name__ + "".join(str(number + 1) for number in found) for node, found in tasks)
    return " ".join(nodes), made.input_reads


@pytest.mark.parametrize(
    ("chain", "options", "nodes", "reads"),
    [
        (["where: a > 0", "derive: {b: a}"], {}, "Map12 AssignSplits", 1),
        (
            ["vocabulary: [C*, a]", "standardize: I*", "bucketize: {columns: '*1', buckets: 2}"],
            {},
            "AssignSplits Fit12 Fit3",
            3,
        ),
        (["hash: {columns: a, buckets: 2}", "dedup: a"], {}, "AssignSplits Map1 Shuffle2", 1),
        ([TOKENIZE, "vocabulary: a", "standardize: a"], {}, "Map1 AssignSplits Hold Fit2 Fit3", 1),
        ([TOKENIZE, "pack: {column: text, length: 2}"], {}, "Map1 AssignSplits Map Hold Fit Shuffle2", 1),
        ([], SPLIT | {"stratify": "y"}, "Fit AssignSplits", 3),
        ([], SPLIT | {"stratify": "y", "split_key": "u"}, "Shuffle Fit AssignSplits", 1),
        (["vocabulary: a", "where: b > 0"], SPLIT, "AssignSplits Fit1 Map2", 2),
        (["vocabulary: a", "where: b > 0"], SPLIT | {"stratify": "y"}, "Map2 Fit AssignSplits Fit1", 4),
        (["vocabulary: a", "derive: {u: lower(u)}", "group: u"], SPLIT, "Map2 AssignSplits Fit1 Shuffle3", 2),
        (["group: u", "vocabulary: a"], {"split_where": "test: t > 1"}, "AssignSplits Shuffle1 Fit2", 1),
    ],
)
def test_nodes(chain, options, nodes, reads):
    assert outline(*chain, **options) == (nodes, reads)


@pytest.mark.parametrize(
    ("chain", "options", "message"),
    [
        (["standardize: v", "derive: {w: v * 2}"], {"split_where": "test: w > 1"}, "makes 'w'.*both use 'v'"),
        (["standardize: v", "where: v < 3"], SPLIT | {"stratify": "y"}, "Move where before standardize"),
        (
            ["vocabulary: a", "drop: a", "derive: {u: u + 1}"],
            SPLIT | {"split_key": "u"},
            "Move derive before",
        ),
        (["group: u"], SPLIT | {"stratify": "y"}, "'y' must be under `by` or `first`"),
    ],
)
def test_a_chain_that_no_order_can_mend_is_refused(chain, options, message):
    with pytest.raises(UsageError, match=message):
        outline(*chain, **options)


def test_a_dry_run_prints_the_plan(tmp_path, capsys):
    job = [str(TRIPS), "-o", str(tmp_path / "out"), "--split", "train=9,test=1", "--split-key", "rider"]
    assert run(["convert", *job, "--where", "fare > 1", "--step", "vocabulary: city", "--dry-run"]) == 0
    assert capsys.readouterr().out.partition("  plan:\n")[2].splitlines() == [
        "    Map          the schema",
        "    Map          where (step 1)",
        "    AssignSplits by the key rider",
        "    Fit          vocabulary (step 2)",
        "    The input is read twice, after the survey that counts and types its rows.",
        "    One more pass reads what text spells, if any of these comes as text: fare.",
    ]


def test_a_local_run_holds_an_input_of_middling_size_for_its_fits(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(plan, "_HELD_INPUT_BYTES", range(1, 1 << 30))
    assert not plan.is_worth_holding(1000, is_local=False)
    job = ["convert", str(TRIPS), "-o", str(tmp_path / "out"), "--step", "vocabulary: city"]
    assert run([*job, "--dry-run"]) == 0
    lines = capsys.readouterr().out.partition("  plan:\n")[2].splitlines()
    assert [line.split()[0] for line in lines[:-1]] == ["Map", "AssignSplits", "Hold", "Fit"]
    rows, read = [], scan.read_chunk
    monkeypatch.setattr(
        scan, "read_chunk", lambda chunk, *more: rows.append(chunk.rows) or read(chunk, *more)
    )
    assert run(job) == 0
    assert sum(rows) == shardwright.load(tmp_path / "out").to_arrow().num_rows


def test_the_input_is_not_held_where_that_could_change_the_type_of_a_derived_column():
    chain = parse_steps(["derive: {b: a * 1.0}", "where: b < 9", "vocabulary: c"])
    assert plan_of(chain, SplitOptions(), holds_input=True).input_reads == 2
    assert plan_of(chain[1:], SplitOptions(), holds_input=True).input_reads == 1


@pytest.mark.parametrize("name", STEPS)
def test_each_step_is_public(name):
    assert getattr(steps, name.capitalize()) is step_class(name)
