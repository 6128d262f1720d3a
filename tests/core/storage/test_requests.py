"""Requests grow with the pages of a listing, and not with the files or folders in it."""

from urllib.parse import unquote

import pytest

import shardwright
from shardwright.pipelines import convert
from shardwright.sources.listing.files import missing_marker
from shardwright.storage import store_for
from shardwright.storage.dated import Pattern
from tests.support.listing import files_of
from tests.support.servers import new_s3_bucket, watching

DAYS = range(18250, 18290)


@pytest.fixture(scope="module")
def days():
    with new_s3_bucket() as url:
        pattern = Pattern(url + "/{YYYY}/{MM}/{DD}")
        for day in DAYS:
            for name in ("a.csv", "_SUCCESS"):
                store_for(url).write_bytes(f"{pattern.fill(day)}/{name}", b"a\n1\n")
        yield url


@pytest.mark.parametrize(
    ("named", "count"),
    [("", 40), ("/*/*/*", 40), ("/*/*/*/*.csv", 40), ("/**/*.csv", 40), ("/2020/01/*", 28)],
)
def test_inputs_and_their_markers(days, named, count):
    with watching(days) as seen:
        assert len(files_of(days + named)) == count
        assert len(seen) <= 16
        seen.clear()
        assert missing_marker(days + named, "_SUCCESS") == (None if named else f"{days}/_SUCCESS")
        assert len(seen) <= 10


def test_a_missing_marker_is_found_among_many(days):
    assert missing_marker(f"{days}/*/*/*/*.csv", "DONE") == f"{days}/2019/12/20/DONE"


def test_a_dated_pattern_lists_only_the_folders_that_can_hold_its_days(days):
    pattern = Pattern(days + "/{YYYY}/{MM}/{DD}")
    with watching(days) as seen:
        assert [found.span for found in pattern.find(range(18263, 18264))] == [18263]
        assert [unquote(request.path).count("prefix=data/2020/01/02&") for request in seen] == [1]
        seen.clear()
        assert [found.span for found in pattern.find(DAYS[5:])] == list(DAYS[5:])
        assert next(pattern.newest_first()).span == DAYS[-1]
        assert len(seen) == 5 + 3 and all("delimiter" in request.path for request in seen)


@pytest.mark.parametrize("window", [{"date": "2020-01-02"}, {"date": "latest"}])
def test_loading_one_day_lists_no_other_days_files(days, window):
    pattern = days + "-out/{YYYY}/{MM}/{DD}"
    for day in ("2019/12/31", "2020/01/01"):
        store_for(days).write_bytes(f"{days}-out/{day}/shardwright.json", b"not read")
    convert(f"{days}/2020/01/02/a.csv", f"{days}-out/2020/01/02")
    with watching(days) as seen:
        assert shardwright.load(pattern, **window).splits["train"].num_examples == 1
    listings = [unquote(request.path) for request in seen if "list-type" in request.path]
    assert 0 < len(listings) <= 4
    assert all("delimiter" in path or "2020/01/02" in path for path in listings)
