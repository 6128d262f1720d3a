"""The step `pack`: unpacking must give back every document."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright.errors import UsageError
from shardwright.shuffle import groups
from shardwright.steps.protocols import Step
from shardwright.steps.text import pack
from shardwright.steps.text.pack import Pack, best_fit, end_to_end
from tests.support.packs import segments_in
from tests.support.steps import run_steps


def numbered(lengths):
    """Documents in which no token occurs twice."""
    return [list(range(*pair)) for pair in pairwise(np.cumsum([1, *lengths]).tolist())]


def corpus(count, seed=0):
    return numbered(np.random.default_rng(seed).lognormal(2.5, 1, count).astype(int) + 1)


def packed(documents, length, *before, method="concat", segments=True, seed=0, shuffle=True, **options):
    pack = Pack("t", length, method, segments)
    return run_steps({"t": documents}, *before, pack, seed=seed, shuffle=shuffle, **options)


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(pack, "BATCH_TOKENS", (2000, 2000))
    monkeypatch.setattr(pack, "_TOKENS_AT_A_TIME", 500)


def test_concat_in_input_order():
    found = packed([[1, 2, 3], [], [4, 5], None, [6, 7, 8, 9, 10]], 4, shuffle=False)
    assert found.rows == [
        {"t": [1, 2, 3, 4], "t_segment_ids": [1, 1, 1, 2], "t_positions": [0, 1, 2, 0]},
        {"t": [5, 6, 7, 8], "t_segment_ids": [1, 2, 2, 2], "t_positions": [0, 0, 1, 2]},
        {"t": [9, 10, 0, 0], "t_segment_ids": [1, 1, 0, 0], "t_positions": [0, 1, 0, 0]},
    ]
    assert found.remarks == [
        "3 documents, 10 tokens and 16.67% padding",
        "2 documents had to be cut",
        "2 rows had no tokens",
    ]


def test_concat_is_grains():
    import grain

    documents = corpus(60)
    source = grain.MapDataset.source([{"t": np.array(each)} for each in documents]).to_iter_dataset()
    theirs = grain.experimental.ConcatThenSplitIterDataset(source, length_struct={"t": 32})
    expected = [{name: values.tolist() for name, values in row.items()} for row in theirs]
    assert packed(documents, 32, shuffle=False).rows == expected


def test_without_segments_rows_are_not_padded():
    documents = [[1, 2, 3], [4, 5], [6]]
    assert packed(documents, 4, segments=False, shuffle=False).rows == [{"t": [1, 2, 3, 4]}, {"t": [5, 6]}]
    found = packed(documents, 4, segments=False, shuffle=False, method="fit")
    assert found.rows == [{"t": [4, 5]}, {"t": [1, 2, 3, 6]}]


@settings(max_examples=200)
@given(st.lists(st.integers(0, 30), max_size=30), st.integers(1, 12), st.sampled_from([best_fit, end_to_end]))
def test_a_layout_holds_each_token_once(lengths, width, lay_out):
    laid = lay_out(np.array(lengths, np.int64), width)
    pieces = zip(laid.documents, laid.starts, laid.lengths, strict=True)
    tokens = [(document, start + i) for document, start, length in pieces for i in range(length)]
    assert sorted(tokens) == [(document, i) for document, n in enumerate(lengths) for i in range(n)]
    filled = [laid.lengths[start:end].sum() for start, end in pairwise(laid.rows.offsets)]
    assert all(0 < each <= width for each in filled) and laid.lengths.all()
    if lay_out is end_to_end:
        assert tokens == sorted(tokens) and set(filled[:-1]) <= {width}
    else:
        assert np.bincount(laid.documents, minlength=len(lengths)).tolist() == [
            -(-n // width) for n in lengths
        ]
        assert len(filled) < 2 or sum(sorted(filled)[:2]) > width


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("method", ["concat", "fit"])
def test_unpacking_gives_back_each_splits_documents(small_batches, monkeypatch, method, shuffle):
    documents, options = corpus(600), {"method": method, "shuffle": shuffle, "split": "train=4,test=1"}
    found = packed(documents, 64, **options)
    splits = dict(zip(map(min, documents), [None] * 600, strict=True))
    owners = {token: document[0] for document in documents for token in document}
    segments = []
    for row, split in zip(found.rows, found.splits, strict=True):
        for segment in segments_in(row, "t"):
            first = owners[segment[0]]
            assert segment == list(range(segment[0], segment[-1] + 1)) and owners[segment[-1]] == first
            assert splits[first] in (None, split)
            splits[first] = split
            segments.append(segment)
    assert sorted(token for segment in segments for token in segment) == list(owners)
    assert 80 < list(splits.values()).count("test") < 160
    if method == "fit":
        assert all(document in segments for document in documents if len(document) <= 64)
    counts = found.account.steps[0]
    assert (counts["documents"], counts["tokens"]) == (600, len(owners))
    assert counts["padding"] == 64 * len(found.rows) - len(owners) < 0.05 * len(owners)
    assert len(found.scan.stages[-2].operator.arguments[0]["train"]) > 4

    monkeypatch.setattr(groups, "LOAD_BYTES", 5000)
    again = packed(documents, 64, chunk_rows=70, **options)
    assert (again.rows, again.splits, again.account.dropped) == (
        found.rows,
        found.splits,
        found.account.dropped,
    )


def test_the_order_is_the_seeds_or_the_inputs(small_batches):
    documents = corpus(400)
    rows = [packed(documents, 64, segments=False, seed=seed).column("t") for seed in (0, 1)]
    assert not any(row in rows[1] for row in rows[0] if row[-1] - row[0] != len(row) - 1)
    assert np.median([max(row) - min(row) for row in rows[0]]) > documents[-1][-1] / 4
    in_order = packed(documents, 64, segments=False, shuffle=False, chunk_rows=50).column("t")
    assert [token for row in in_order for token in row] == list(range(1, documents[-1][-1] + 1))


@pytest.mark.parametrize("shuffle", [True, False])
def test_rows_that_were_made_of_one_get_places_of_their_own(small_batches, shuffle):
    class Thrice(Step):
        def apply(self, rows):
            yield rows.repeat(np.full(len(rows), 3))

    found = run_steps({"t": corpus(100)}, Thrice(), Pack("t", 8), chunk_rows=30, shuffle=shuffle)
    assert len(set(found.places)) == len(found.rows) > 600


def test_tokens_of_any_size_survive():
    documents = [[1, 65_535], [65_536], [-1], [2**31], [-(2**63), 2**63 - 1]]
    found = packed(documents, 9, segments=False, shuffle=False, chunk_rows=1)
    assert found.rows == [{"t": [token for document in documents for token in document]}]


def test_other_columns_are_left_out_with_a_remark():
    found = run_steps({"url": ["a"], "t": [[1]]}, "pack: {column: t, length: 2}")
    assert list(found.types) == ["t", "t_segment_ids", "t_positions"]
    assert found.remarks[-1] == "columns left out: url"


def test_no_tokens_make_no_rows():
    assert packed([[], None], 4, schema={"t": {"type": "int64", "shape": [-1]}}).rows == []


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("pack: t", "it needs `length`"),
        ("pack: {column: text, length: 8}", "Put the step tokenize before it"),
        ("pack: {column: 't*', length: 8}", "the name of one column"),
        ("pack: {column: t, length: 8, method: best}", "one of: concat fit"),
    ],
)
def test_wrong_settings(step, message):
    with pytest.raises(UsageError, match=message):
        run_steps({"t": [[1]], "text": ["a"]}, step)


LABELLED = {"t": [[1, 2, 3], [4, 5], [6] * 7, [7, 8]], "labels": [[1, -100, 3], [4, 5], [6] * 7, [7, 8]]}


def test_labels_are_cut_with_their_tokens_and_no_document_is_split():
    table = LABELLED | {"w": [[token / 2 for token in each] for each in LABELLED["t"]]}
    found = run_steps(table, Pack(columns=["t", "labels", "w"], length=5), shuffle=False)
    assert found.column("t") == [[1, 2, 3, 4, 5], [7, 8, 0, 0, 0]]
    assert found.column("labels") == [[-100, -100, 3, -100, 5], [-100, 8, -100, -100, -100]]
    assert found.column("w") == [[0.5, 1, 1.5, 2, 2.5], [3.5, 4, 0, 0, 0]]
    assert found.types["labels"]["pad_value"] == -100
    assert found.remarks[1:] == ["left out as longer than a row: 1 document with 7 tokens"]
    assert found.account.steps[0]["rows_in"] == 4


def test_an_overlong_document_may_be_split_or_rejected():
    split, rejected = (
        run_steps(LABELLED, Pack(columns=["t", "labels"], length=5, overlong=each), shuffle=False)
        for each in ("split", "reject")
    )
    assert [-100, 6, 6, 6, 6] in split.column("labels") and split.account.steps[0]["tokens"] == 14
    assert rejected.errors == [
        "input, row 3, column 't': it has more than 5 tokens, found 7. "
        "Give pack a greater `length`, or `overlong: drop` or `split`."
    ]


def test_the_inputs_padding_is_dropped():
    table = {
        "input_ids": [[9, 9, 1, 2], [3, 0, 9, 9], [5]],
        "attention_mask": [[0, 0, 1, 1], [1, 1, 0, 0], [1, 1]],
    }
    found = run_steps(table, Pack("input_ids", 4), shuffle=False)
    assert found.column("input_ids") == [[1, 2, 3, 0]]
    assert found.remarks[1:] == ["attention_mask marked 4 tokens as padding"]
    assert "row 3, column 'attention_mask': it is not as long as 'input_ids'" in found.errors[0]


def test_a_parallel_column_is_never_left_out():
    with pytest.raises(UsageError, match=r"Give `columns: \[t, labels\]`"):
        run_steps(LABELLED, Pack("t", 8), chunk_rows=1)
    found = run_steps({"t": [[1], [2, 3]], "tags": [["a"], ["b"]]}, Pack("t", 8), chunk_rows=1)
    assert found.remarks[-1] == "columns left out: tags"
