import pytest

from shardwright import UsageError
from shardwright.base.options import with_arguments
from shardwright.pipelines import backfill, convert
from shardwright.pipelines.job import Job
from shardwright.transforms import ReadTable, WriteDataset
from tests.support.pipelines import pipeline


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Give --overwrite to replace it.", "Give `overwrite=True` to replace it."),
        ("Drop --no-shuffle.", "Drop `shuffle=False`."),
        ("over --max-rejects 5%: give --min-rows 0.", "over `max_rejects='5%'`: give `min_rows=0`."),
        (
            "--split-key needs weights, as in --split train=90,test=10.",
            "`split_key` needs weights, as in `split='train=90,test=10'`.",
        ),
        (
            "pass --escape '\\' or --quote none if it's so (see --step)",
            "pass `escape='\\'` or `quote='none'` if it's so (see `steps`)",
        ),
        ("a/--split.csv: found ' --split', so add --region or run `shardwright run --force`", None),
    ],
)
def test_our_flags_become_arguments_and_all_else_stays(text, expected):
    assert with_arguments(text, Job.declared()) == (expected or text)


def test_errors_in_python_name_arguments(tmp_path):
    (tmp_path / "1.csv").write_text("a,b\n1,2\n1\n3,4\n")
    with pytest.raises(UsageError, match=r"^Give `shards` or `shard_size`"):
        convert("t.csv", "out", shards=1, shard_size=1)
    with pytest.raises(UsageError, match=r"^`split_key` needs"):
        WriteDataset("out", split_key="a")
    with pytest.raises(UsageError, match=r"^`limit`: found"):
        ReadTable("t.csv", limit="x")
    (summary,) = backfill(tmp_path / "{SPAN}.csv", tmp_path / "out/{SPAN}", span="1..1")
    assert str(summary.error).endswith("give `max_rejects`.")
    with pytest.raises(Exception, match="give `max_rejects`"), pipeline() as p:
        _ = p | ReadTable(tmp_path / "1.csv") | WriteDataset(tmp_path / "piped")
