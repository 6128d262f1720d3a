import os

import pytest

from shardwright import DataError, UsageError
from shardwright.errors import Notices
from shardwright.sources.listing.files import Input, missing_marker
from shardwright.sources.model import Reading
from shardwright.sources.options import ReadOptions
from shardwright.sources.survey import plan_file
from tests.support.listing import files_of


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make(*paths):
        for path in paths:
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text("a\n1\n")

    return make


def names(*inputs, notices=None, **scope):
    files = files_of(*inputs, notices=notices, **scope)
    return [os.path.relpath(file.url) for file in files]


def test_a_folder_gives_its_data_files_at_any_depth(tree):
    tree(
        "d/b.csv",
        "d/a/z.csv",
        "d/_SUCCESS",
        "d/.b.csv.crc",
        "d/_logs/0/x.csv",
        "d/_k=1/p",
        "d/README.md",
    )
    notices = Notices()
    assert names("d", notices=notices) == ["d/_k=1/p", "d/a/z.csv", "d/b.csv"]
    assert "README.md: not a table" in notices.lines()[0]


def test_a_named_file_is_taken_whatever_its_name(tree):
    tree("x[1].csv", "x1.csv", "_private.csv")
    assert names("x[1].csv", "_private.csv") == ["x[1].csv", "_private.csv"]
    assert names("x[0-9].csv") == ["x1.csv"]


def test_a_job_does_not_read_its_own_output_or_marker(tree):
    tree("d/a.csv", "d/out/shard", "d/DONE")
    assert names("d", output=os.path.abspath("d/out"), markers=["DONE"]) == ["d/a.csv"]


def test_a_path_that_exists_is_not_a_split(tree):
    tree("year=2024/a.csv", "a.csv")
    assert Input.parse("year=2024/").split is None
    assert Input.parse("year=2024/*.csv").split is None
    assert Input.parse("year={SPAN}/").split is None
    assert Input.parse("train=*.csv") == Input(os.path.abspath("*.csv"), "train")
    assert Input.parse("test=s3://b/k=1/") == Input("s3://b/k=1", "test")


@pytest.mark.parametrize("named", ["t", "t/year=2024", "t/*/*/*.csv", "t/year=2024/shop=a%2Fb/p.csv"])
def test_partitions_are_the_same_however_the_files_are_named(tree, named):
    tree("t/year=2024/shop=a%2Fb/p.csv")
    (file,) = files_of(named)
    assert file.partitions == (("year", "2024"), ("shop", "a/b"))


def test_a_file_named_twice_is_read_once_and_never_leaks_across_splits(tree):
    tree("a.csv")
    notices = Notices()
    assert names("a.csv", "*.csv", notices=notices) == ["a.csv"]
    assert "more than once" in notices.lines()[0]
    with pytest.raises(UsageError, match="both train and test"):
        names("train=a.csv", "test=*.csv")
    with pytest.raises(UsageError, match="SPLIT=INPUT"):
        names("train=a.csv", "a.csv")


@pytest.mark.parametrize(
    ("named", "words"),
    [("no.csv", "does not exist"), ("*.tsv", "No file matches"), ("d", "holds no data files")],
)
def test_an_input_that_gives_nothing_is_an_error(tree, named, words):
    tree("a.csv", "d/_SUCCESS")
    with pytest.raises(DataError, match=words):
        names("a.csv", named)


def test_a_file_that_fails_since_it_changed_is_named_as_changed(tree):
    tree("a.parquet")
    (file,), reading = files_of("a.parquet"), Reading(ReadOptions())
    with pytest.raises(DataError, match="Parquet"):
        plan_file(file, reading)
    os.utime("a.parquet", ns=(1, 1))
    with pytest.raises(DataError, match="changed during the run"):
        plan_file(file, reading)
    os.remove("a.parquet")
    with pytest.raises(DataError, match="went missing during the run"):
        plan_file(file, reading)


def test_a_link_to_a_file_is_that_file(tree, tmp_path):
    tree("d/2024.csv")
    (tmp_path / "d/latest.csv").symlink_to("2024.csv")
    assert names("d") == ["d/2024.csv"]
    with pytest.raises(UsageError, match="both train and test"):
        names("train=d/2024.csv", "test=d/latest.csv")


def test_a_table_whose_name_marks_it_as_hidden_gets_a_notice(tree):
    tree("d/a.csv", "d/_b.csv", "d/_SUCCESS", "d/caf\udce9.md")
    notices = Notices()
    assert names("d", notices=notices) == ["d/a.csv"]
    assert [line.rpartition("/")[2][:15] for line in notices.lines()] == [
        "_b.csv: left ou",
        "caf\\udce9.md: n",
    ]


def test_brackets_in_a_real_folders_name_are_no_wildcard(tree):
    tree("run[1]/a.csv", "run1/b.csv")
    assert names("run[1]/*.csv") == ["run[1]/a.csv"]
    assert names("run[0-9]/*.csv") == ["run1/b.csv"]


def test_a_marker_lies_at_the_root_or_in_every_matched_folder(tree, tmp_path):
    tree("m/eu/a.csv", "m/eu/DONE", "m/us/a.csv")
    for pattern in ("m/*", "m/*/*.csv"):
        assert missing_marker(f"{tmp_path}/{pattern}", "DONE") == f"{tmp_path}/m/us/DONE"
    assert missing_marker(f"{tmp_path}/m/e*/a.csv", "DONE") is None
    tree("m/DONE")
    assert missing_marker(f"{tmp_path}/m/*/*.csv", "DONE") is None


def test_backups_and_datasets_in_a_folder_are_left_out_aloud(tree):
    tree("d/a.csv", "d/a.csv.bak", "d/out/shardwright.json", "d/out/index/train-00000.idx")
    notices = Notices()
    assert names("d", notices=notices) == ["d/a.csv"]
    assert len(notices.lines()) == 2


@pytest.mark.parametrize("named", ["d", "d/*"])
def test_pipes_are_left_out_and_a_half_copied_file_stops_the_job(tree, named):
    halves = ["b.csv._COPYING_", "c.csv_.gstmp", "e.csv.part", "f.csv.6eF5b5dA", "g.tmp", "h.csv.crdownload"]
    tree("d/a.csv", "d/a.csv.20260301", "d/part", "d/a.csv.tmp")
    os.mkfifo("d/pipe.csv")
    notices = Notices()
    assert names(named, notices=notices) == ["d/a.csv", "d/a.csv.20260301", "d/part"]
    half, pipe = notices.lines()
    assert "a.csv.tmp: a half-copied" in half and "pipe.csv: a pipe" in pipe
    for name in halves:
        tree(f"d/{name}")
        with pytest.raises(DataError, match=f"{name} is half copied"):
            names(named)
        os.remove(f"d/{name}")
    tree("d/e.csv.part", "d/g.tmp")
    assert names("d/*.part", "d/g.tmp") == ["d/e.csv.part", "d/g.tmp"]
    with pytest.raises(DataError, match="pipe or a device"):
        names("d/pipe.csv")


def test_a_hard_link_is_that_file_unless_its_folder_gives_other_values(tree):
    tree("k=1/a.csv", "k=2/other")
    os.link("k=1/a.csv", "k=1/b.csv")
    os.link("k=1/a.csv", "k=2/a.csv")
    notices = Notices()
    assert names("./k=*/*.csv", notices=notices) == ["k=1/a.csv", "k=2/a.csv"]
    assert "b.csv: named or linked more than once" in notices.lines()[0]
    for link in ("k=1/b.csv", "k=2/a.csv"):
        with pytest.raises(UsageError, match=r"both train and test, as a link to .*k=1/a\.csv"):
            names("train=k=1/a.csv", f"test={link}")


@pytest.mark.parametrize(
    ("mark", "what"),
    [
        (".hoodie/hoodie.properties", "a Hudi table"),
        ("_spark_metadata/0", "the output of a Spark stream"),
        ("snapshot/snapshot-1", "a Paimon table"),
        ("_versions/1.manifest", "a Lance table"),
    ],
)
def test_other_table_formats_are_refused_from_above_and_below_and_a_glob_needs_a_format(tree, mark, what):
    tree(f"lake/t/{mark}", "lake/t/k=1/a.parquet", "lake/other/metadata/notes.json")
    for named in ("lake", "lake/*", "lake/t", "lake/t/k=1"):
        with pytest.raises(DataError, match=f"lake/t is {what}, which Shardwright cannot read"):
            names(named)
    for named in ("lake/t/k=*", "lake/**/*.parquet", "lake/t/k=1/*", "lake/t/k=1/a.parquet"):
        with pytest.raises(DataError, match="--format"):
            names(named)
        assert names(named, notices=(notices := Notices()), format="parquet") == ["lake/t/k=1/a.parquet"]
        assert [f"lake/t is {what}, but files in it" in line for line in notices.lines()] == [True]
    assert names("lake/other", notices=(notices := Notices())) and notices.lines() == []


@pytest.mark.parametrize(
    ("path", "what"),
    [
        ("delta_0000002_0000002_0000/bucket_00000", "transactional Hive"),
        ("base_0000005/000000_0", "transactional Hive"),
        ("ducklake-01970ba5-1e2c-7b0a-9d55-1f6a5d3c9e11.parquet", "DuckLake"),
    ],
)
def test_a_table_with_no_log_is_known_by_its_files(tree, path, what):
    tree(f"t/{path}")
    with pytest.raises(DataError, match=f"t is a {what} table"):
        names("t")


def test_a_snapshot_needs_a_table(tree):
    tree("a.csv")
    with pytest.raises(UsageError, match="--snapshot needs"):
        names("a.csv", snapshot="1")
