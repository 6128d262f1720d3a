import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright import _kernel
from shardwright.example.convert import dict_to_example
from shardwright.example.encode import Encoder
from shardwright.schema.files import load_schema
from tests.oracles.examples import serialize
from tests.oracles.records import frame
from tests.support.columns import KEYS, columns, framed


@settings(max_examples=120)
@given(st.data())
def test_the_kernel_gives_the_bytes_of_dict_to_example(data):
    rows = data.draw(st.integers(0, 10))
    drawn = data.draw(st.dictionaries(KEYS, columns(rows), min_size=1, max_size=4))
    examples = [dict_to_example({}) for _ in range(rows)]
    for key, (_, values, entry) in drawn.items():  # Apart, or `a: []` also means no objects with the key a/b.
        schema = load_schema({"features": {key: entry}})
        for example, value in zip(examples, values, strict=True):
            example.MergeFrom(dict_to_example({key: value}, schema))
    expected = b"".join(frame(serialize(example)) for example in examples)
    assert framed({key: array for key, (array, _, _) in drawn.items()}, rows) == expected


@pytest.mark.parametrize("rows", [15, 16, 17, 100])
def test_many_rows_of_mixed_columns(rows):
    dicts = [
        {
            "n": (-3) ** (i % 39),
            "f": i / 4,
            "s": "x" * (i * 7 % 130),
            "d": "abc"[i % 3] * 9,
            "l": [i] * (1 + i % 3),
        }
        for i in range(rows)
    ]
    dicts = [{key: value for key, value in row.items() if (i + ord(key)) % 5} for i, row in enumerate(dicts)]
    batch = {key: pa.array([row.get(key) for row in dicts]) for key in "nfsdl"}
    batch |= {"f": batch["f"].cast(pa.float32()), "d": batch["d"].dictionary_encode()}
    assert framed(batch, rows) == b"".join(frame(serialize(dict_to_example(row))) for row in dicts)


def test_lengths_of_every_width():
    sizes = [*range(100, 135), 0, *range(16_350, 16_390), 3, 2**21 - 40, 2**21, 1]
    values = [b"x" * size for size in sizes]
    expected = b"".join(frame(serialize(dict_to_example({"a": 1, "b": value}))) for value in values)
    assert framed({"b": pa.array(values), "a": pa.array([1] * len(sizes))}, len(sizes)) == expected


def test_a_row_with_no_values_is_an_empty_map():
    assert framed({"a": pa.array([None], pa.int64())}, 1) == frame(bytes.fromhex("0a00"))


@pytest.mark.parametrize("room", range(0, 1500, 37))
def test_nothing_is_written_past_a_full_buffer(room):
    batch = {
        "a": pa.array([-1] * 40),
        "b": pa.array([b"y" * 3 * i for i in range(40)]),
        "c": pa.array([[1, 2]] * 40),
    }
    memory = np.full(room + 200, 0xEE, np.uint8)
    records = Encoder(batch, 40).fill(memory[:room])
    assert (memory[room:] == 0xEE).all()
    assert memory[: records.nbytes].tobytes() == framed(batch, len(records))


def test_offsets_past_two_gigabytes():
    data = np.zeros(2**31 + 16, np.uint8)  # Untouched pages cost nothing.
    data[2**31 + 1 : 2**31 + 4] = list(b"far")
    offsets = np.array([2**31 + 1, 2**31 + 4], np.int64)
    column = pa.Array.from_buffers(pa.large_binary(), 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])
    assert framed({"a": column}, 1) == frame(serialize(dict_to_example({"a": b"far"})))


def test_a_null_inside_a_list_is_never_written_as_a_value():
    with pytest.raises(ValueError, match="holds a null"):
        framed({"a": pa.array([[1, None]])}, 1)


@settings(max_examples=400)
@given(st.data())
def test_any_description_is_encoded_within_bounds_or_refused(data):
    small = st.integers(-1, 5)
    words = st.none() | st.lists(st.integers(-2, 40), min_size=2, max_size=14).map(
        lambda v: np.array(v, np.int32)
    )
    width = st.sampled_from([4, 4, 8, 0])
    parts = (st.binary(max_size=3), st.sampled_from([10, 18, 26, 1]), small, words, words, width)
    description = data.draw(st.tuples(*parts, words, small, small, words, width, words))
    out, ends = np.zeros(4000, np.uint8), np.zeros(data.draw(st.integers(0, 3)), np.int64)
    try:
        done = _kernel.encode([description], data.draw(small), out, ends)
    except ValueError:
        return
    assert done == len(ends)
    assert (np.diff(ends, prepend=0) >= 18).all()
