"""`diff`, `cat --where --decode` and `verify --disjoint`, on datasets that the pipeline wrote."""

import datetime
import json
import random

import duckdb
import pyarrow as pa
import pytest

import shardwright
from shardwright.dataset.shards import Shards
from shardwright.launch.cli import run
from shardwright.reading import verify
from tests.support import tokenizers

SCHEMA = {"features": {"kind": {"type": "label", "names": ["cab", "bus"]}}, "infer_others": True}
FITS = [{"vocabulary": {"columns": ["city", "zone", "stops"], "min_count": 2}}, {"standardize": ["fare"]}]


def trips(cities, extra=0.0):
    return [
        {
            "n": n,
            "user": f"u{n % 40}",
            "city": city,
            "zone": 70 + n % 2 if n else 99,
            "stops": ["a", "b"][: n % 2 + 1],
            "fare": [0.0, 2.35, 12.5, None][n % 4] if not extra else extra + n,
            "kind": ["cab", "bus"][n % 2],
            "day": datetime.date(2026, 3, 1 + n % 4),
        }
        for n, city in enumerate(cities)
    ]


CITIES = ["Bern", *["Oslo"] * 59, *["Rome"] * 20]


@pytest.fixture(scope="module")
def convert(tmp_path_factory):
    def converted(rows, **options):
        folder = tmp_path_factory.mktemp("out")
        shardwright.convert(rows, folder, **{"shuffle": False, "workers": 1} | options)
        return folder

    return converted


@pytest.fixture(scope="module")
def fitted(convert):
    return convert(trips(CITIES), schema=SCHEMA, steps=FITS)


@pytest.fixture
def command(capfd):
    def ran(*arguments, status=0):
        assert run(list(map(str, arguments))) == status, capfd.readouterr().err
        out, err = capfd.readouterr()
        return out + err

    return ran


def lines(text):
    return list(map(json.loads, text.splitlines()))


def test_decode_gives_the_raw_rows_back(fitted, command):
    expected = [row | {"day": str(row["day"])} for row in trips(CITIES)]
    expected = [{key: value for key, value in row.items() if value is not None} for row in expected]
    expected[0] |= {"city": "[UNK]", "zone": None}
    assert lines(command("cat", fitted, "--decode")) == expected


@pytest.mark.parametrize(
    "where",
    ["city = 'Rome' AND fare > 2", "kind = 'bus' AND day >= DATE '2026-03-03'", "list_contains(stops, 'b')"],
)
def test_where_finds_what_duckdb_finds_in_the_raw_rows(fitted, command, where):
    found = duckdb.from_arrow(pa.Table.from_pylist(trips(CITIES))).filter(where).select("n").fetchall()
    arguments = ("cat", fitted, "--decode", "--where", where, "--columns", "n")
    assert lines(command(*arguments)) == [{"n": n} for (n,) in found] != []
    assert lines(command(*arguments, "--limit", 2)) == [{"n": n} for (n,) in found[:2]]


def test_where_without_decode_sees_ids_and_prints_what_cat_prints(fitted, command):
    everything = lines(command("cat", fitted))
    found = lines(command("cat", fitted, "--where", "city = 3 AND kind = 'bus'"))
    assert found == [row for row in everything if row["city"] == 3 and row["kind"] == 1] != []
    assert "--decode" in command("cat", fitted, "--where", "city = 'Oslo'", status=1)
    assert "Did you mean 'city'" in command("cat", fitted, "--where", "cty = 3", status=2)


def test_decode_shows_a_tokenizers_tokens_and_undoes_a_chain_as_far_as_it_can(convert, command, tmp_path):
    path = tokenizers.train(tmp_path / "tokenizer.json")
    steps = [
        {"tokenize": {"column": "text", "tokenizer": path}},
        {"standardize": {"columns": ["x", "y"], "log": True}},
        {"bucketize": {"columns": ["y"], "boundaries": [0]}},
    ]
    rows = [{"text": "the rain", "x": x, "y": x} for x in (-3.0, 0.0, 1250.0)]
    found = lines(command("cat", convert(rows, steps=steps), "--decode"))
    assert [(row["x"], row["y"]) for row in found] == [(-3, 0), (0, 0), (1250, 1)]
    assert "".join(found[0]["text"]).startswith("theĠrain")


def by_name(text):
    return {column.pop("name"): column for column in json.loads(text)["columns"]}


def test_diff_compares_what_ids_stand_for(fitted, convert, command):
    """Both have the ids 2 and 3 in the same shares, for opposite cities."""
    swapped = [{"Oslo": "Rome", "Rome": "Oslo"}.get(city, city) for city in CITIES]
    rows = [row | {"user": row["n"], "tip": 1} for row in trips(swapped, extra=100)]
    other = convert(
        {"train": rows, "test": rows[:3]},
        schema=SCHEMA,
        steps=FITS,
        select="n,user,city,fare,kind,tip,zone,stops",
    )
    text = command("diff", fitted, other, "--split", "train", "--json")
    assert json.loads(text)["records"] == {"train": [80, 80], "test": [None, 3]}
    found = by_name(text)
    drifts = {name: column["drift"] for name, column in found.items()}
    assert drifts == dict.fromkeys(["user", "day", "tip"]) | {"fare": 1, "city": 39 / 80} | dict.fromkeys(
        ["n", "kind", "zone", "stops"], 0
    )
    assert list(found)[3:5] == ["fare", "city"]
    assert (found["user"]["types"], found["tip"]["types"]) == (["string", "int64"], [None, "int64"])
    assert (found["city"]["same_encoding"], found["zone"]["same_encoding"]) == (False, True)
    assert found["fare"]["missing"] == [0.25, 0]
    assert "city 0.487 int64 vocabulary of 2 (differs)" in " ".join(
        command("diff", fitted, other, "--split", "train").split()
    )


def test_diff_sees_the_same_values_under_another_fit_and_not_through_a_hash(fitted, convert, command):
    steps = [
        {"hash": {"columns": ["city"], "buckets": 8}},
        {"standardize": {"columns": ["fare"], "log": True}},
    ]
    found = by_name(command("diff", fitted, convert(trips(CITIES), steps=steps), "--json"))
    assert [found[name]["drift"] for name in ("fare", "stops", "kind", "city")] == [0, 0, 0, None]


def test_diff_reads_no_record_of_equal_shards(fitted, command, monkeypatch):
    monkeypatch.delattr(Shards, "read")
    assert {column["drift"] for column in by_name(command("diff", fitted, fitted, "--json")).values()} == {0}


def test_disjoint_finds_what_sets_find(convert, command):
    folder = convert(
        trips(CITIES), split="train=3,test=1", steps=["vocabulary: {columns: [user], max_size: 30}"]
    )
    train, test = (
        {row["user"] for row in lines(command("cat", folder, "--decode", "--split", split))} - {"[UNK]"}
        for split in ("train", "test")
    )
    text = command("verify", folder, "--disjoint", "user", status=1)
    assert f"Found {len(train & test)} values of user" in text and "--split-key user" in text
    shown = [line for line in text.splitlines() if line.endswith("is in train and test")]
    assert len(shown) == 5 and {json.loads(line.split()[1]) for line in shown} <= train & test
    assert "No value of n or user,n lies" in command(
        "verify", folder, "--disjoint", "n", "--disjoint", "user,n"
    )
    assert 'stops: "b" is in' in command("verify", folder, "--disjoint", "stops", status=1)
    assert "Did you mean 'user'" in command("verify", folder, "--disjoint", "usr", status=2)


@pytest.mark.parametrize(("train", "status"), [("aab", 1), ("aa", 0)])
def test_disjoint_does_not_pass_where_unknown_tokens_may_be_in_two_splits(convert, command, train, status):
    splits = {"train": pa.table({"user": list(train)}), "test": pa.table({"user": ["b"]})}
    folder = convert(splits, steps=["vocabulary: {columns: [user], min_count: 2}"])
    assert ("Cannot tell" in command("verify", folder, "--disjoint", "user", status=status)) == bool(status)


def test_disjoint_does_not_pass_where_an_unknown_token_may_have_got_an_id_since(tmp_path, command):
    days, steps = str(tmp_path / "days/{SPAN}"), ["vocabulary: {columns: [user], grow: true}"]
    for span, rows in enumerate(["a,train\nb,test", "b,train"], 1):
        (tmp_path / f"{span}.csv").write_text(f"user,part\n{rows}\n")
        shardwright.convert(str(tmp_path / "{SPAN}.csv"), days, span=span, steps=steps, split_column="part")
    assert "Cannot tell" in command("verify", days, "--last", "2", "--disjoint", "user", status=1)


def test_the_lines_of_two_joins_name_their_tables(tmp_path, convert, command):
    steps = []
    for name in ("ages", "towns"):
        (path := tmp_path / f"{name}.csv").write_text(f"user,{name}\nu1,1\n")
        steps.append({"join": {"table": str(path), "by": "user"}})
    steps.append({"history": {"by": "user", "time": "n", "values": {"before": "count"}}})
    text = command("info", convert(trips(CITIES), steps=steps))
    assert all(f"{table} by user: " in text for table in ("ages.csv", "towns.csv", "history of its own rows"))


def test_disjoint_holds_more_values_than_its_memory(convert, monkeypatch):
    monkeypatch.setattr(verify, "_MEMORY", "48MB")
    rng = random.Random(0)
    keys = [rng.randbytes(100).hex() for _ in range(300_000)]
    splits = {"train": keys[:200_007], "test": [*keys[200_000:], None], "more": [keys[0], None]}
    folder = convert({name: pa.table({"key": values}) for name, values in splits.items()})
    assert verify.overlap_of(shardwright.load(folder), ["key"]).values == 8
