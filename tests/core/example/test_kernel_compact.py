from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright import _kernel
from shardwright.example import encode
from shardwright.example.encode import Encoder, RecordFramer, framed_sizes
from shardwright.records.frames import Records
from shardwright.schema.files import load_schema
from tests.oracles import records as oracle
from tests.support.columns import KEYS, columns, framed

SCHEMA = load_schema(
    {"features": {"count": "int64", "name": "string", "tags": {"type": "int64", "shape": [-1]}}}
)
BATCH = {
    "count": pa.array([0, None, -1, 300]),
    "name": pa.array(["", "b" * 40, None, "d" * 200]),
    "tags": pa.array([[1, 2], [], None, [3]]),
}


def compacted(batch, rows, room=1 << 20):
    records = Encoder(batch, rows, compact=True).fill(np.empty(room, np.uint8))
    return Records.in_a_run(records.data[: records.nbytes].copy(), records.sizes)  # With nothing to spare.


def expanded(records, schema, expand=_kernel.gather):
    with mock.patch.object(_kernel, "gather", expand):
        return b"".join(piece.data.tobytes() for piece in RecordFramer(schema).pieces(records))


both_expanders = pytest.mark.parametrize("expand", [_kernel.gather, oracle.gather], ids=["kernel", "python"])


@settings(max_examples=120)
@given(st.data())
def test_both_expanders_give_back_the_frames(data):
    rows = data.draw(st.integers(0, 10))
    drawn = data.draw(st.dictionaries(KEYS, columns(rows), min_size=1, max_size=4))
    schema = load_schema({"features": {key: entry for key, (_, _, entry) in drawn.items()}})
    batch = {key: array for key, (array, _, _) in drawn.items()}
    records, expected = compacted(batch, rows), framed(batch, rows)
    assert expanded(records, schema) == expanded(records, schema, oracle.gather) == expected
    assert records.nbytes <= len(expected)


def test_a_compact_record_tells_the_size_and_crc_of_its_frame():
    frames = Encoder(BATCH, 4).fill(np.empty(1 << 20, np.uint8))
    records = compacted(BATCH, 4)
    assert framed_sizes(records).tolist() == frames.sizes.tolist()
    assert records.crcs().tolist() == frames.crcs().tolist()


def test_a_short_value_costs_one_byte_more_than_itself():
    batch = {f"column{i}": pa.array(["eight..."]) for i in range(40)}
    assert compacted(batch, 1).nbytes == 12 + 40 * 9


def test_no_record_shrinks_below_64_bytes():
    batch = {f"column{i}": pa.array([1, 2]) for i in range(4)}
    assert compacted(batch, 2).sizes.tolist() == [64, 64]


@both_expanders
@pytest.mark.parametrize("count", [0, 200])
def test_lengths_of_every_width_in_pieces_smaller_than_a_record(monkeypatch, expand, count):
    monkeypatch.setattr(encode, "PIECE_BYTES", 3000)
    sizes = [*range(90, 135), *range(13_050, 13_110), 100_000, 1]
    batch = {f"n{i:03}": pa.array([1] * len(sizes)) for i in range(count + 1)}
    schema = load_schema({"features": dict.fromkeys(batch, "int64") | {"text": "string"}})
    batch["text"] = pa.array(["x" * size for size in sizes])
    assert expanded(compacted(batch, len(sizes), 4 << 20), schema, expand) == framed(batch, len(sizes))


@both_expanders
def test_records_of_other_keys_are_refused(expand):
    other = load_schema({"features": {"count": "int64", "nick": "string", "tags": "int64"}})
    with pytest.raises(ValueError, match="does not fit"):
        expanded(compacted(BATCH, 4), other, expand)


@settings(max_examples=400)
@given(st.data())
def test_any_damage_is_expanded_within_bounds_or_refused(data):
    records = compacted(BATCH, 4)
    for _ in range(data.draw(st.integers(1, 3))):
        array, values = data.draw(
            st.sampled_from(
                [(records.data[:90], (0, 255)), (records.starts, (-1, 400)), (records.sizes, (-1, 400))]
            )
        )
        array[data.draw(st.integers(0, len(array) - 1))] = data.draw(st.integers(*values))
    keys = [(b"count", 0x1A), (b"name", 0x0A), (b"tags", 0x1A)]
    room, ends = data.draw(st.integers(0, 1000)), np.zeros(4, np.int64)
    memory = np.full(room + 300, 0xEE, np.uint8)
    source = (records.data, records.starts, records.sizes)
    try:
        done = _kernel.gather(source, memory[:room], ends, keys, encode.signature_of(*keys))
        assert (np.diff(ends[:done], prepend=0) >= 16).all() and ends.max() <= room
    except ValueError as error:
        assert "does not fit" in str(error)
    assert (memory[room:] == 0xEE).all()
