"""The kernel's decoder against protobuf, on sound records and on mangled ones."""

import random
import struct

import numpy as np
import pytest

from shardwright import _kernel
from shardwright.example import decode
from shardwright.example.decode import BadExampleError, Decoder, Mask, string_crcs, string_objects
from shardwright.records.frames import BrokenStreamError, scan_frames
from shardwright.schema.model import Field
from tests.oracles import examples as on_protobuf
from tests.oracles import records as oracle
from tests.oracles.records import frame, masked_crc
from tests.support.datasets import EVERY_KIND, encode, every_kind_row

ROWS = [every_kind_row(i) for i in range(60)] + [
    {"city": "x" * 20000, "clicks": [-(2**63), 2**63 - 1] * 99},
    {},
]
PAYLOADS = [encode(row, EVERY_KIND) for row in ROWS]


def places_of(payloads):
    return np.array([[i, 0, len(payload)] for i, payload in enumerate(payloads)], np.int64)


def comparable(columns):
    return [
        [array.tolist() if array.dtype.kind != "f" else repr(array.tolist()) for array in c] for c in columns
    ]


def mangle(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at = rng.randrange(len(data) + 1)
        span = rng.choice([0, 1, 1, 1, 1, 1, 9, len(data)])
        other = rng.choice(PAYLOADS[:60])
        choices = [b"", rng.randbytes(1), bytes([rng.randrange(32)]), b"\x80", b"\xff" * 9 + b"\x01", other]
        data[at : at + span] = rng.choices(choices, [1, 6, 6, 1, 1, 1])[0]
    return bytes(data)


def test_the_kernel_decodes_sound_records_itself(monkeypatch):
    expected = on_protobuf.decode_columns(PAYLOADS, EVERY_KIND)
    monkeypatch.delattr(decode, "_rewritten")
    decoder = Decoder(EVERY_KIND)
    assert [decoder.row(payload) for payload in PAYLOADS] == [
        {f.key: row.get(f.key) for f in EVERY_KIND} for row in ROWS
    ]
    columns = decoder.columns(tuple(PAYLOADS), places_of(PAYLOADS))
    assert comparable(columns) == comparable(expected)
    city = columns[4]
    assert string_objects(city, as_text=True).tolist() == [row.get("city") or "" for row in ROWS]
    assert string_crcs(city).tolist() == [masked_crc((row.get("city") or "").encode()) for row in ROWS]


def test_keys_and_strings_that_are_nearly_alike(monkeypatch):
    words = [stem + end for stem in ("", "abcdefg", "abcdefgh" * 3) for end in ("", "\0", "x", "y", "xz")] * 2
    fields = [Field(word, "string", (-1,)) for word in dict.fromkeys(words)]
    row = {field.key: [field.key, *words] for field in fields}
    payload = encode(row, fields)
    monkeypatch.delattr(decode, "_rewritten")
    assert Decoder(fields).row(payload) == row
    columns = Decoder(fields[::2]).columns((payload,), places_of([payload]))
    assert [string_objects(column, as_text=True).tolist() for column in columns] == list(row.values())[::2]


@pytest.mark.parametrize("unknown_field", [b"", b"\x12\x00"])
def test_masks_in_rows(unknown_field):
    decoder = Decoder(EVERY_KIND[:3], {"count": Mask("count?", 0), "price": Mask("price?", 0.0)})
    assert decoder.row(encode({"price": 1.5}, EVERY_KIND) + unknown_field) == {
        "id": None,
        "count": 0,
        "count?": False,
        "price": 1.5,
        "price?": True,
    }


def test_fuzzed_records_never_decode_otherwise_than_protobuf():
    rng = random.Random(1)
    decoder = Decoder(EVERY_KIND)
    verdicts = {"decoded": 0, "refused": 0}
    for _ in range(6000):
        payload = mangle(rng.choice(PAYLOADS), rng)
        row = _kernel.decode_row(decoder._plan, decoder._blank, payload)
        buffers, expected = (PAYLOADS[1], payload), on_protobuf.decode_row(payload, EVERY_KIND)
        try:
            columns = decoder.columns(buffers, places_of(buffers))
        except BadExampleError as error:
            assert (error.row, row, expected) == (1, None, None)
            verdicts["refused"] += 1
            continue
        if expected is None:
            # The kernel does not look into a key that it was not asked for, as a mangled key is not.
            assert None in row.values()
            continue
        assert repr(decoder.row(payload)) == repr(expected), payload
        assert comparable(columns) == comparable(on_protobuf.decode_columns(buffers, EVERY_KIND)), payload
        verdicts["decoded"] += 1
    assert min(verdicts.values()) > 500


@pytest.mark.parametrize(
    ("wire", "value"),
    [
        ("0a0b 0a09 0a016b 1204 1a02 0807", 7),  # Not packed.
        ("0a0c 0a0a 1205 1a03 0a0107 0a016b", 7),  # The value before the key.
        ("0a18 0a0a 0a016b 1205 1a03 0a0101 0a0a 0a016b 1205 1a03 0a0107", 7),  # The last of two.
        ("0a0c 0a0a 0a016b 1205 1a03 0a0107 1200", 7),  # A SequenceExample's context.
        ("0a07 0a05 0a016b 1200", None),  # No kind.
        ("0a09 0a07 0a016b 1202 1a00", None),  # No value.
        ("", None),
    ],
)
def test_unusual_encodings(wire, value):
    decoder, payload = Decoder([Field("k", "int64")]), bytes.fromhex(wire)
    assert decoder.row(payload) == {"k": value}
    (column,) = decoder.columns((payload,), places_of([payload]))
    assert (column.present.tolist(), column.values.tolist()) == ([value is not None], [value or 0])


def test_rewritten_records_give_the_columns_of_regular_ones():
    unusual = tuple(payload + b"\x12\x00" for payload in PAYLOADS)
    columns = Decoder(EVERY_KIND).columns(unusual, places_of(unusual))
    assert comparable(columns) == comparable(on_protobuf.decode_columns(PAYLOADS, EVERY_KIND))


def test_a_character_cut_between_two_records_is_not_text():
    payloads = [encode({"k": half}, [Field("k", "bytes")]) for half in (b"\xc3", b"\xa9")]
    with pytest.raises(BadExampleError, match="not UTF-8"):
        Decoder([Field("k", "string")]).columns(tuple(payloads), places_of(payloads))


def test_the_kernel_checks_its_arguments():
    kernel, plan = _kernel, Decoder(EVERY_KIND)._plan
    for place in ([1, 0, 0], [0, 2, 1], [0, 0, 3], [0, -1, 2], [-1, 0, 0]):
        assert kernel.decode_columns(plan, (b"\x0a\x00",), np.array([place], np.int64)) is None
    for offsets in ([0, 4], [2, 1], [-1, 0]):
        for call in (lambda *a: kernel.fill_strings(np.empty(1, object), *a, True), kernel.string_crcs):
            with pytest.raises(ValueError, match="outside"):
                call(b"abc", np.array(offsets, np.int64))
    for call in (
        lambda: kernel.decode_plan((("k", 0),)),
        lambda: kernel.decode_columns(plan, ("text",), b""),
        lambda: kernel.decode_columns(None, (), b""),
        lambda: kernel.fill_strings(np.empty(1, np.int64), b"a", np.array([0, 1]), True),
        lambda: kernel.fill_strings(np.empty(0, object), b"a", np.array([0, 1]), True),
        lambda: kernel.decode_row(None, {}, b""),
    ):
        with pytest.raises((TypeError, ValueError)):
            call()


def test_fuzzed_frames():
    rng = random.Random(2)
    for _ in range(4000):
        data = b"".join(frame(rng.randbytes(rng.randrange(30))) for _ in range(rng.choice([1, 5])))
        given = mangle(data, rng) if rng.random() < 0.9 else data, rng.random() < 0.7
        assert _kernel.find_frames(*given) == oracle.find_frames(*given)


@pytest.mark.parametrize("length", [2**31, 2**63, 2**64 - 16, 2**64 - 1])
def test_a_huge_length_with_a_right_crc_is_refused(length):
    header = struct.pack("<Q", length)
    with pytest.raises(BrokenStreamError, match="more than a record can hold"):
        list(scan_frames([header + struct.pack("<I", masked_crc(header)) + bytes(40)], True, "input"))
