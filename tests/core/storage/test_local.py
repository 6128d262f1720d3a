import os
import random

import pytest

from shardwright.storage import local, store_for


@pytest.mark.parametrize("size", [0, 1, 8192, 3 * 8192, 3 * 8192 + 5])
@pytest.mark.parametrize("block", [8192, 1000], ids=["aligned", "refused by the file system"])
def test_a_file_holds_what_was_written_in_any_pieces(tmp_path, monkeypatch, size, block):
    monkeypatch.setattr(local, "BLOCK_BYTES", block)
    monkeypatch.setattr(local, "_idle_blocks", [])
    data, path = random.Random(size).randbytes(size), str(tmp_path / "a/b")
    with store_for(path).open_write(path) as file:
        for start in range(0, size, 9001):
            file.write(data[start : start + 9001])
    assert (tmp_path / "a/b").read_bytes() == data


def test_files_that_are_written_at_once_share_no_block(tmp_path):
    store = store_for(str(tmp_path))
    store.write_bytes(f"{tmp_path}/earlier", b"e" * 100)
    with store.open_write(f"{tmp_path}/a") as a, store.open_write(f"{tmp_path}/b") as b:
        a.write(b"aaa")
        b.write(b"bb")
    assert [(tmp_path / name).read_bytes() for name in "ab"] == [b"aaa", b"bb"]


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = str(tmp_path / "a")
    store_for(path).write_bytes(path, b"old")
    with pytest.raises(ZeroDivisionError), store_for(path).open_write(path) as file:
        file.write(b"new" * (1 // 0))
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]


def test_copy_works_where_there_are_no_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    (tmp_path / "a").write_bytes(b"data")
    store_for("/").copy(str(tmp_path / "a"), str(tmp_path / "b"))
    assert (tmp_path / "b").read_bytes() == b"data"


def test_listing_follows_links_but_not_in_circles(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "real/a").touch()
    (tmp_path / "real/loop").symlink_to(tmp_path / "real")
    (tmp_path / "in").mkdir()
    (tmp_path / "in/link").symlink_to(tmp_path / "real")
    assert [found.url for found in store_for("/").list_files(f"{tmp_path}/in")] == [f"{tmp_path}/in/link/a"]
