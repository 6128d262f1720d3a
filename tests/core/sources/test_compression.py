import bz2
import gzip
import lzma
import random
import threading

import pytest
import zstandard

from shardwright.errors import DataError
from shardwright.sources.formats import opening
from shardwright.sources.formats.opening import detect_compression, open_decompressed
from tests.support.text_files import input_file, read_text

COMPRESSORS = {
    "gzip": gzip.compress,
    "bzip2": lambda data: bz2.compress(data, 1),
    "xz": lambda data: lzma.compress(data, preset=0),
    "zstd": zstandard.ZstdCompressor(write_checksum=True).compress,
}
pytestmark = pytest.mark.parametrize("name", COMPRESSORS)


def content_of(folder, data):
    (folder / "file").write_bytes(data)
    with open_decompressed(input_file(folder / "file")) as stream:
        return stream.read()


def test_joined_members_are_one_stream(name, tmp_path):
    parts = [random.Random(0).randbytes(150_000), b"", b"a" * 700_000, b"end"]
    data = b"".join(map(COMPRESSORS[name], parts))
    assert detect_compression(data[:10]) == name
    assert content_of(tmp_path, data + b"\0" * 4) == b"".join(parts)


def test_a_cut_anywhere_inside_a_member_is_an_error(name, tmp_path):
    first, second = map(COMPRESSORS[name], [b"a,b\n1,2\n", b"3,4\n"])
    for size in {*range(10, len(first + second))} - {len(first)}:
        with pytest.raises(DataError, match=f"file: the {name} data"):
            content_of(tmp_path, (first + second)[:size])


def test_damage_in_a_later_member_is_an_error(name, tmp_path):
    first, second = (bytearray(COMPRESSORS[name](random.Random(seed).randbytes(500))) for seed in (1, 2))
    for place in (0, 250):
        damaged = second.copy()
        damaged[place] ^= 0x55
        with pytest.raises(DataError, match=f"the {name} data"):
            content_of(tmp_path, first + damaged)


def test_a_table_cut_far_from_its_head_gives_no_rows(name, tmp_path):
    data = COMPRESSORS[name](b"id,word\n" + b"".join(b"%d,w\n" % number for number in range(40_000)))
    with pytest.raises(DataError, match="cut short"):
        read_text(tmp_path, data[:-5])


def test_a_second_thread_gives_the_same_bytes_and_errors_and_ends(name, tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "_LARGE_BYTES", 0)
    monkeypatch.setattr("shardwright.sources.formats.opening._PIECE_BYTES", 7000)
    text = random.Random(0).randbytes(100_000)
    threads, path = set(threading.enumerate()), tmp_path / "file"
    path.write_bytes(COMPRESSORS[name](text))
    with open_decompressed(input_file(path), to_the_end=True) as stream:
        assert stream.read(10) == text[:10]
        assert set(threading.enumerate()) - threads
        assert (stream.read(), stream.read()) == (text[10:], b"")
    path.write_bytes(path.read_bytes()[:-5])
    with open_decompressed(input_file(path), to_the_end=True) as stream:
        for _ in range(2):
            with pytest.raises(DataError, match="cut short"):
                stream.read()
    assert not set(threading.enumerate()) - threads
