"""`--split-where`, `--stratify` and `--split-salt`."""

from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright import DataError, UsageError
from shardwright.splits.options import SplitOptions
from shardwright.steps import Dedup, Drop, Select, splitting
from tests.support.steps import run_steps

DAYS = {
    "id": list(range(6)),
    "day": ["2026-01-01", "2026-02-01", "2026-03-01", "2026-03-02", None, "2026-01-05"],
}
RULES = ["test: day >= '2026-03-01'", "valid: day >= '2026-02-01'"]
BY_RULES = ["train", "valid", "test", "test", "train", "train"]


def test_the_first_rule_that_holds_wins_and_the_rest_is_train():
    assert run_steps(DAYS, split_where=RULES, schema={"day": "date"}).splits == BY_RULES


def test_weights_deal_the_rest_as_they_would_alone():
    weights = {"split": "a=1,b=1", "split_key": "id"}
    alone, ruled = run_steps(DAYS, **weights).splits, run_steps(DAYS, split_where=RULES[0], **weights).splits
    assert ruled == [*alone[:2], "test", "test", *alone[4:]]


def test_a_rule_may_name_a_column_that_is_left_out():
    stepped = run_steps(DAYS, Select("id"), Dedup(), split_where=RULES, schema={"day": "date"}, chunk_rows=2)
    untyped = run_steps(DAYS, split_where=RULES, schema={"features": {"id": "int64"}})
    assert stepped.splits == untyped.splits == BY_RULES and stepped.rows == untyped.rows
    assert "as text" not in untyped.notices + stepped.notices


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split_where": "day > 1"}, "expected a split with its condition"),
        ({"split_where": "all: id > 1"}, "is not 'all'"),
        ({"split_where": "t: dya > '1'"}, "--split-where: .*no column 'dya'. Did you mean 'day'"),
        ({"stratify": "id"}, "--stratify needs weights"),
        ({"stratify": "dya", "split": "a=1,b=1"}, "--stratify: there is no column 'dya'"),
        ({"split_salt": "x", "split": "a=1", "split_key": "id", "split_hash": "tfx"}, "as TFX does"),
    ],
)
def test_wrong_options_are_explained(options, message):
    with pytest.raises(UsageError, match=message):
        run_steps(DAYS, **options)


def test_rules_parse_to_themselves():
    rules = SplitOptions.of({"split_where": {"test": "a: b"}}).split_where
    assert rules == (("test", "a: b"),) == SplitOptions.of({"split_where": rules}).split_where


@settings(max_examples=15)
@given(
    st.lists(st.integers(1, 3000), min_size=1, max_size=4),
    st.lists(st.integers(1, 9), min_size=1, max_size=4),
    st.booleans(),
)
def test_each_class_is_within_one_row_of_its_share(sizes, weights, ruled):
    labels = np.repeat([None, "", "missing", "x"][: len(sizes)], sizes).tolist()
    table = {"label": labels, "id": list(range(len(labels)))}
    split = {f"s{place}": weight for place, weight in enumerate(weights)}
    options = {"split": split, "stratify": "label", "split_where": "late: id % 5 = 4" if ruled else None}
    splits = run_steps(table, Drop("label"), chunk_rows=700, **options).splits
    assert splits == run_steps(table, chunk_rows=10_000, **options).splits
    found = Counter(zip(labels, splits, strict=True))
    for label, size in Counter(labels).items():
        for name, weight in split.items():
            assert abs(found[label, name] - (size - found[label, "late"]) * weight / sum(weights)) < 1


def test_many_classes_of_one_row_do_not_all_go_one_way():
    splits = run_steps({"label": np.arange(1000)}, split="a=3,b=1", stratify="label").splits
    assert splits.count("b") == pytest.approx(250, rel=0.2)


@pytest.mark.parametrize("mixed", [False, True])
def test_stratifying_keeps_a_keys_rows_together(mixed):
    users = np.arange(3000) % 1000
    labels = (users < 100) & ((np.arange(3000) < 1000) | (not mixed))
    result = run_steps(
        {"user": users, "label": labels}, split="a=4,b=1", split_key="user", stratify="label", chunk_rows=400
    )
    seen = defaultdict(set)
    for user, split in zip(users, result.splits, strict=True):
        seen[user].add(split)
    assert all(len(splits) == 1 for splits in seen.values())
    assert Counter(zip(labels.tolist(), result.splits, strict=True))[True, "b"] == labels.sum() / 5
    assert ("several classes" in result.notices) == mixed


def test_too_many_classes_are_refused(monkeypatch):
    monkeypatch.setattr(splitting, "MOST_CLASSES", 5)
    with pytest.raises(DataError, match="over 5 classes"):
        run_steps(DAYS, split="a=1,b=1", stratify="id", chunk_rows=2)


def test_a_salt_deals_again():
    options = {"split": "a=1,b=1", "split_key": "id"}
    first = run_steps({"id": np.arange(2000)}, **options)
    kept = {"id": [row["id"] for row, split in zip(first.rows, first.splits, strict=True) if split == "a"]}
    assert set(run_steps(kept, **options).splits) == {"a"}
    assert run_steps(kept, split_salt=2, **options).splits.count("b") == pytest.approx(500, rel=0.12)
