import os
import pickle
import random
from contextlib import closing

import pytest
import xxhash

from shardwright.errors import StorageError
from shardwright.runtime.scratch import SpillFile


@pytest.fixture
def spill(tmp_path):
    with closing(SpillFile(str(tmp_path))) as file:
        yield file


def read(spill, start, size):
    spill.read_into(start, buffer := bytearray(size))
    return buffer


def test_any_range_reads_back(spill, tmp_path):
    rng, written = random.Random(0), b""
    for size in (0, 5, 8187, 1, *(rng.randrange(9000) for _ in range(20))):
        piece = rng.randbytes(size)
        assert spill.append([piece]) == len(written)
        written += piece
        for _ in range(10):
            start, end = sorted(rng.randrange(len(written) + 1) for _ in range(2))
            assert read(spill, start, end - start) == written[start:end]
    assert not os.listdir(tmp_path)


def test_a_named_file_is_private_and_its_addresses_outlast_it(tmp_path):
    with closing(SpillFile(str(tmp_path), "named")) as first:
        first.append([b"abc"])
        first.seal()
        first.append([b"de", b"f"])
        assert first.seal() == (str(tmp_path / "named"), 3, 6, xxhash.xxh3_64_hexdigest(b"def"))
        address = pickle.dumps(first)
    assert (tmp_path / "named").stat().st_mode & 0o077 == 0
    with closing(SpillFile(str(tmp_path), "named")):
        assert read(pickle.loads(address), 2, 3) == b"cde"


def test_reading_past_the_end_is_an_error(spill):
    spill.append([b"abc"])
    with pytest.raises(StorageError, match="cut short"):
        read(spill, 1, 3)


def test_a_full_disk_is_named(spill):
    with open("/dev/full", "wb") as full:
        os.dup2(full.fileno(), spill._file.fileno())
    with pytest.raises(StorageError, match=r"Cannot write to scratch space in .*No space left"):
        spill.append([b"abc"])
