"""The kernel's survey of keys, and its reading of gaps, against protobuf."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright import _kernel
from shardwright.example.decode import BadExampleError, Decoder, Holdings, survey_keys
from shardwright.records.frames import Payloads, scan_frames
from shardwright.schema.model import Field
from tests.oracles.examples import survey_keys as on_protobuf
from tests.oracles.records import frame
from tests.support.tfrecords import example

VALUES = st.one_of(
    st.sampled_from([None, int, float, bytes]),
    *(
        st.lists(items, min_size=1, max_size=3)
        for items in (st.integers(-(2**63), 2**63 - 1), st.floats(width=32), st.text(), st.binary())
    ),
)
EXAMPLES = st.dictionaries(st.sampled_from(["a", "", "é", "a long key 1", "a long key 2"]), VALUES)


def in_a_run(payloads):
    (frames,) = scan_frames([b"".join(map(frame, payloads))], True, "input")
    return Payloads.of(frames)


def surveyed(payloads):
    try:
        survey_keys(keys := {}, in_a_run(payloads))
    except BadExampleError as error:
        return error.row, str(error)
    return keys


@settings(max_examples=60)
@given(st.lists(EXAMPLES, min_size=1, max_size=4))
def test_the_kernel_takes_all_regular_records(rows):
    payloads = [example(**row) for row in rows]
    run = in_a_run(payloads)
    found = _kernel.survey_keys(*run.buffers, run.places)
    assert {key: tuple(held) for key, *held in found} == on_protobuf(payloads)


def test_both_agree_on_every_changed_or_cut_byte():
    sound = example(a=[1, 300], b=["é", "xy"], c=1.5, d=None)
    for at in range(len(sound)):
        changed = [sound[:at] + bytes([sound[at] ^ bits]) + sound[at + 1 :] for bits in (1, 3, 8, 16, 128)]
        for payload in (*changed, sound[:at], sound + sound):
            found, expected = surveyed([sound, payload]), on_protobuf([sound, payload])
            assert found == expected if expected else found[0] == 1


@pytest.mark.parametrize(
    "value",
    [
        "c080",
        "c2",
        "dfbf",
        "e09fbf",
        "e0a080",
        "ed9fbf",
        "eda080",
        "f08fbfbf",
        "f48fbfbf",
        "f4908080",
        "f5808080",
    ],
)
def test_the_edges_of_utf8(value):
    payloads = [example(a=b"12345678" + bytes.fromhex(value))]
    assert surveyed(payloads) == on_protobuf(payloads)


def test_many_keys_and_too_many(monkeypatch):
    payloads = [example(**{f"key {row} {i}": i for i in range(1000)}) for row in range(3)]
    assert list(surveyed(payloads).values()) == [Holdings(4, 1, 0, 1)] * 3000
    monkeypatch.setattr("shardwright.example.decode.MAX_COLUMNS", 1500)
    assert surveyed(payloads) == (1, "with it the records have over 1,500 keys, which is the limit")


def test_the_gaps_of_tfx_stay_in_the_kernel(monkeypatch):
    decoder = Decoder([Field("a", "int64"), Field("b", "string", (-1,))])
    payloads = [example(a=None, b=None), example(a=int, b=bytes), example(a=1, b="x")]
    assert decoder.row(payloads[2] + payloads[0]) == {"a": None, "b": None}  # The last of a key counts.
    monkeypatch.delattr("shardwright.example.decode._rewritten")
    rows = [{"a": None, "b": None}, {"a": None, "b": []}, {"a": 1, "b": ["x"]}]
    assert list(map(decoder.row, payloads)) == rows
    present = [column.present.tolist() for column in decoder.columns_of(in_a_run(payloads))]
    assert present == [[False, False, True], [False, True, True]]
