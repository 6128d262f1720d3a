"""`select`, `drop`, `sample` and `dedup`, and how steps are named."""

import fnmatch

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright import UsageError
from shardwright.shuffle import groups
from shardwright.steps import Dedup, Derive, Drop, Sample, Select, Where, grouped
from shardwright.steps.nodes import recipe_of, sources_of
from shardwright.steps.registry import StepOptions, parse_steps
from tests.support.steps import run_steps

MANY = {"id": np.arange(20_000), "user": np.arange(20_000) % 2000, "label": np.arange(20_000) % 10 == 0}


def test_select_and_drop_take_names_globs_and_structs():
    table = [{"C1": 1, "C2": 2, "c[1]": 3, "user": {"id": 4, "age": 5}, "y": 6}]
    assert list(run_steps(table, Select(["y", "C*", "c[1]"])).rows[0]) == ["y", "C1", "C2", "c[1]"]
    assert list(run_steps(table, Drop("user,C?")).types) == ["c[1]", "y"]


def test_the_names_of_a_wide_table_are_not_compiled_as_globs(monkeypatch):
    monkeypatch.delattr(fnmatch, "translate")
    names = [f"wide{at}" for at in range(3)]
    assert sources_of(names, [Derive(other="wide0", wide2="wide1").effects]) == [*names, "wide1"]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("select: [lable]", "select: there is no column 'lable'. Did you mean 'label'"),
        ("drop: '*'", "leaves no column"),
        ("wher: id > 1", "Unknown step 'wher'. Did you mean 'where'"),
        ("sample: {rat: 0.5}", "unknown setting 'rat'. Did you mean 'rate'"),
        ("sample: 5", "`rate`: found '5', but expected a share"),
        ("sample", "it needs `rate`"),
        ("sample: {rate: 1%, weight: id}", "a column 'id' already"),
        ("derive: {a: round(id, 2)}", "put SQL that has a comma in quotes"),
        ({"where": "id > 1", "sample": 0.5}, "start each step with a dash"),
        (len, "Expected a step"),
    ],
)
def test_a_wrong_step_is_explained(step, message):
    with pytest.raises(UsageError, match=message):
        run_steps(MANY, step)


def test_flags_objects_and_yaml_name_the_same_steps_in_order():
    flags = {
        "select": "a",
        "steps": ["drop: b"],
        "sample": "1%",
        "dedup_by": "a,b",
        "dedup": True,
        "where": "a > 1",
    }
    objects = (Where("a > 1"), Dedup(), Dedup(["a", "b"]), Sample(0.01), Drop("b"), Select("a"))
    assert StepOptions.of(flags).all_steps() == objects == parse_steps(recipe_of(objects)["steps"])


def ids(*steps, **options):
    return set(run_steps(MANY, *steps, **{"chunk_rows": 7000} | options).column("id"))


def test_a_sample_is_seeded_stable_and_nested():
    tenth = ids(Sample("10%"))
    assert len(tenth) == pytest.approx(2000, rel=0.07)
    assert ids(Sample(0.01)) < tenth == ids(Sample(0.1), chunk_rows=333)
    assert len(tenth & ids(Sample(0.1, seed=1))) == pytest.approx(200, rel=0.25)
    assert len(ids(Sample(0.5), Sample(0.5))) == pytest.approx(5000, rel=0.05)


def test_a_sample_of_keys_keeps_them_whole_and_tells_nothing_of_splits():
    result = run_steps(MANY, Sample(0.5, key="user"), split="a=1,b=1", split_key="user")
    assert len(result.rows) == 10 * len(set(result.column("user"))) == pytest.approx(10_000, rel=0.07)
    assert result.splits.count("a") == pytest.approx(len(result.rows) / 2, rel=0.1)


def test_negative_downsampling():
    rows = run_steps(MANY, "sample: {rate: 0.25, where: NOT label, weight: w}").rows
    assert [row["w"] for row in rows if row["label"]] == [1] * 2000
    assert {row["w"] for row in rows if not row["label"]} == {4}
    assert sum(row["w"] for row in rows) == pytest.approx(20_000, rel=0.05)


ROW = st.fixed_dictionaries(
    {
        "a": st.sampled_from([None, "", "x"]),
        "x": st.sampled_from([None, 0.0, -0.0, 1.0, 1.0 + 1e-12, float("nan")]),
        "tags": st.sampled_from([None, [], [1], [1, 1]]),
        "t": st.none() | st.integers(0, 2),
    }
)
TYPES = pa.schema({"a": pa.string(), "x": pa.float64(), "tags": pa.list_(pa.int64()), "t": pa.int64()})


@settings(max_examples=60)
@given(
    st.lists(ROW, min_size=1, max_size=25),
    st.sampled_from([["a"], ["x"], ["a", "tags"], ["a", "x", "tags", "t"]]),
    st.sampled_from(["first", "last"]),
    st.booleans(),
    st.sampled_from(["roomy", "tight", "colliding"]),
)
def test_dedup_keeps_what_the_query_does(rows, by, keep, ordered, setting):
    table = pa.Table.from_pylist(rows, TYPES).append_column("id", pa.array(range(len(rows))))
    order = ", ".join(f"{name} {'DESC' * (keep == 'last')} NULLS LAST" for name in ["t"] * ordered + ["id"])
    query = "WITH read AS (SELECT * REPLACE (nullif(x, 'NaN'::DOUBLE) AS x) FROM t) SELECT id FROM read "
    query += f"QUALIFY row_number() OVER (PARTITION BY {', '.join(by)} ORDER BY {order}) = 1"
    query += f" OR ({' AND '.join(f'{name} IS NULL' for name in by)})"
    expected = sorted(id for (id,) in duckdb.from_arrow(table).query("t", query).fetchall())
    with pytest.MonkeyPatch.context() as patch:
        if setting != "roomy":
            patch.setattr(groups, "LOAD_BYTES", 1500)
        if setting == "colliding":
            patch.setattr(grouped, "key_hashes", lambda rows, _: np.zeros(len(rows), np.uint64))
        result = run_steps(table, Dedup(by, keep, ["t"] * ordered), chunk_rows=4)
    assert result.column("id") == expected
    assert (result.account.steps[0]["rows_in"], result.account.steps[0]["rows_out"]) == (
        len(rows),
        len(expected),
    )


@pytest.mark.parametrize("options", [{"split_column": "part"}, {"split_where": "b: part = 'b'"}])
@pytest.mark.parametrize("load_bytes", [1, 10**6])
def test_dedup_counts_the_duplicates_that_lay_across_splits(options, load_bytes, monkeypatch):
    monkeypatch.setattr(groups, "LOAD_BYTES", load_bytes)
    table = {"k": [1, 1, 1, 2, 2, 3, 3, 4], "part": list("aabaabab")}
    result = run_steps(table, Dedup("k"), chunk_rows=3, **options)
    assert result.column("part") == list("aabb") and result.account.steps[0]["across_splits"] == 2
