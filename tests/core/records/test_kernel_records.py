import random

import numpy as np
import pytest

from shardwright import _kernel
from shardwright.base.vectors import order_of, splitmix
from shardwright.records.frames import Records
from tests.oracles.records import frame, masked_crc


def test_frames_match_tensorflows():
    assert frame(b"").hex() == "000000000000000029039807d8ea82a2"
    assert frame(b"abc").hex() == "0300000000000000b099490e6162636e57f121"


@pytest.mark.parametrize("use_tables", [False, True])
def test_both_crcs_agree_with_googles_at_any_length_and_alignment(use_tables):
    data = random.Random(0).randbytes(70_000)
    for start in range(9):
        for size in [*range(70), *range(70, 2000, 37), 69_000]:
            piece = memoryview(data)[start : start + size]
            assert _kernel.masked_crc(piece, use_tables) == masked_crc(piece)


@pytest.mark.parametrize("piece_bytes", [1, 100, 10**6])
def test_pieces_hold_the_chosen_records_in_order(piece_bytes):
    rng = random.Random(1)
    frames = [frame(rng.randbytes(rng.randrange(300))) for _ in range(50)]
    records = Records.in_a_run(np.frombuffer(b"".join(frames), np.uint8), np.array(list(map(len, frames))))
    order = rng.sample(range(50), 40)
    gathered = [
        frame(bytes(payload)) for piece in records[order].pieces(piece_bytes) for payload in piece.payloads()
    ]
    assert gathered == [frames[i] for i in order]


@pytest.mark.parametrize(("start", "size"), [(8, 3), (-1, 2), (0, -1), (11, 0)])
def test_gather_refuses_what_lies_outside(start, size):
    with pytest.raises(ValueError, match="does not fit"):
        _kernel.gather((bytes(10), np.array([start]), np.array([size])), bytearray(9), bytearray(8))


def test_gather_stops_before_a_record_that_has_no_room():
    out, ends = bytearray(b"......"), np.zeros(2, np.int64)
    assert _kernel.gather((b"abcde", np.array([3, 0]), np.array([2, 3])), memoryview(out)[:4], ends) == 1
    assert (out, ends.tolist()) == (b"de....", [2, 0])


@pytest.mark.parametrize("count", [0, 1, 24, 25, 3000, 70_000])
def test_keys_are_ordered_as_by_a_stable_sort_however_they_cluster(count):
    rng = np.random.default_rng(count)
    spread = rng.integers(0, 2**64, count, np.uint64)
    of_any_size = spread >> rng.integers(0, 64, count, np.uint64)
    for keys in (spread, of_any_size, ~of_any_size, spread % np.uint64(3), spread[::-2]):
        assert np.array_equal(order_of(keys), np.argsort(keys, kind="stable"))


def test_mixing_gives_the_numbers_of_splitmix64():
    states = np.array([0, 0, 0x9E3779B97F4A7C15], np.uint64)
    assert splitmix(states[::2]).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
    assert states[0] == 0
