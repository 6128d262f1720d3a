import pytest

from shardwright.sources.model import Reading
from shardwright.sources.options import ReadOptions

MIB = 1 << 20


@pytest.mark.parametrize(
    ("start", "end", "ranges"),
    [
        (5, 5, [(5, 5)]),
        (5, 15, [(5, 15)]),
        (5, 16, [(5, 10), (10, 16)]),
        (0, 21, [(0, 7), (7, 14), (14, 21)]),
    ],
)
def test_a_file_is_cut_into_equal_ranges(start, end, ranges):
    assert Reading(ReadOptions(), chunk_bytes=10).byte_ranges(start, end) == ranges


@pytest.mark.parametrize(
    ("size", "chunks"),
    [(0, 1), (4 * MIB, 1), (10 * MIB, 3), (200 * MIB + 1, 16), (512 * MIB, 16), (513 * MIB, 32)],
)
def test_chunks_come_in_whole_rounds_unless_they_would_be_tiny(size, chunks):
    assert len(Reading(ReadOptions()).for_input_of(size).byte_ranges(0, size)) == chunks
