import random
from collections import Counter
from contextlib import closing

import numpy as np
import pyarrow as pa
import pytest

from shardwright import _kernel
from shardwright.runtime.scratch import SpillFile
from shardwright.steps.fitted.tokens import ABSENT, TokenCounts, TokenTable, by_token
from shardwright.table.held import Piece
from shardwright.table.rows import Rows


def alike_tokens(count):
    """They differ only in their length, in a trailing zero, or in one byte anywhere."""
    rng = random.Random(count)
    return [bytes(rng.choice(b"\0\0\0\0\0a") for _ in range(rng.randrange(20))) for _ in range(count)]


def count_tokens(values):
    counts = TokenCounts()
    counts.count(values)
    return counts.drain()


@pytest.mark.parametrize("count", [0, 1, 2, 5000])
def test_counts_are_added_up_for_equal_tokens_alone(count):
    tokens, expected = alike_tokens(count), Counter()
    for place, token in enumerate(tokens):
        expected[token] += place % 3
    counts = TokenCounts()
    counts.add(pa.array(tokens, pa.large_binary()), np.arange(count) % 3)
    found, sums = counts.drain()
    assert sorted(zip(found.to_pylist(), sums.tolist(), strict=True)) == sorted((+expected).items())


def test_a_token_is_found_at_its_place_and_no_other_is():
    sought = list(dict.fromkeys(alike_tokens(5000)))
    table = TokenTable.of(pa.array([b"left out", *sought[::2]], pa.large_binary())[1:])
    expected = [ABSENT if place % 2 else place // 2 for place in range(len(sought))]
    assert table.places(pa.array(sought, pa.large_binary())).tolist() == expected
    assert list(map(table.place, sought)) == expected


def test_a_gap_is_no_token_whatever_bytes_lie_under_it():
    offsets = pa.py_buffer(np.arange(5, dtype=np.int32))
    values = pa.Array.from_buffers(pa.string(), 4, [pa.py_buffer(b"\x09"), offsets, pa.py_buffer(b"abca")])
    tokens, counts = count_tokens(values)
    assert (tokens.to_pylist(), counts.tolist()) == ([b"a"], [2])


@pytest.mark.parametrize(
    ("slots", "offsets"),
    [([0] * 4, [0, 9]), ([0] * 4, [2, 1]), ([], [0, 1]), ([7] * 4, [0, 1]), ([1], [0, 2])],
)
def test_a_table_that_is_not_sound_is_refused(slots, offsets):
    table = (np.array(slots, np.uint32), 1, b"ab", np.array([0, 1]))
    with pytest.raises(ValueError, match="do not fit"):
        _kernel.find_tokens(table, b"ab", np.array(offsets), np.empty(1, np.int64))


@pytest.mark.parametrize("width", [np.int8, np.int32])
@pytest.mark.parametrize("part", [slice(None), slice(3, 11), slice(2, 3), slice(0, 0)])
def test_a_dictionary_is_counted_and_looked_up_whatever_index_lies_under_a_gap(width, part):
    indices = np.array([0, 2, 99, 2, 0, -1, 2, 2, 99, 0, 2, 0], width)
    words = pa.array(["a", "unused", "ccc"])
    values = pa.DictionaryArray.from_arrays(pa.array(indices, mask=~np.isin(indices, [0, 2])), words)[part]
    tokens, counts = count_tokens(values)
    expected = Counter(word.encode() for word in values.to_pylist() if word)
    assert dict(zip(tokens.to_pylist(), counts.tolist(), strict=True)) == expected
    lengths = by_token(values, lambda tokens: np.array([len(token) for token in tokens.to_pylist()]))
    assert lengths.to_pylist() == [word and len(word) for word in values.to_pylist()]


@pytest.mark.parametrize(("indices", "first", "count"), [([0, 2], 0, 2), ([-1], 0, 1), ([0, 1], 1, 2)])
def test_an_index_beyond_its_dictionary_or_its_buffer_is_refused(indices, first, count):
    with pytest.raises(ValueError, match="do not fit"):
        _kernel.visit_indices((np.array(indices, np.int32), None, first, count), np.zeros(3, np.int64))


def test_counts_do_not_keep_the_buffer_of_the_batch_that_they_saw():
    before = pa.total_allocated_bytes()
    rows = Rows({"word": pa.array(["a", "b"] * 50_000).dictionary_encode()}, np.arange(100_000))
    with closing(SpillFile(None)) as spill:
        held = Piece.of(rows, spill).rows()  # All its columns lie in one buffer.
    counts = TokenCounts()
    counts.count(held.columns["word"])
    del rows, held
    assert pa.total_allocated_bytes() - before < 10_000
    assert counts.ranked().to_pylist() == [b"b", b"a"]
