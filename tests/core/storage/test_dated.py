from pathlib import Path

import pytest

from shardwright import DataError, UsageError
from shardwright.storage.dated import Pattern, parse_spans, span_label


def found(root, pattern, *folders, span=None):
    span = span and range(span, span + 1)
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
    return [
        (f.span, f.version, f.location[len(str(root)) + 1 :]) for f in Pattern(f"{root}/{pattern}").find(span)
    ]


def test_a_days_span_is_the_same_as_in_tfx():
    assert parse_spans("2020-01-02", by_date=True) == range(18263, 18264)
    assert [span_label(s, True) for s in parse_spans("2024-02-28..2024-03-01", True)] == [
        "2024-02-28",
        "2024-02-29",
        "2024-03-01",
    ]


@pytest.mark.parametrize("text", ["2024-02-30", "yesterday", "2024-01-02..2024-01-01", "2024-01-01.."])
def test_bad_days_are_refused(text):
    with pytest.raises(UsageError):
        parse_spans(text, by_date=True)


@pytest.mark.parametrize("text", ["/d/{YYYY}/{MM}", "/d/{SPAN}/{YYYY}{MM}{DD}", "/d/{VERSION}"])
def test_a_pattern_holds_one_whole_family(text):
    with pytest.raises(UsageError, match="holds either"):
        Pattern(text)


def test_spans_and_versions_sort_as_numbers_and_keep_their_spelling(tmp_path):
    folders = ["s-9/v1", "s-011/v2", "s-011/v10", "s-old/v1"]
    assert found(tmp_path, "s-{SPAN}/v{VERSION}/*.csv", *folders) == [
        (9, 1, "s-9/v1/*.csv"),
        (11, 2, "s-011/v2/*.csv"),
        (11, 10, "s-011/v10/*.csv"),
    ]
    assert found(tmp_path, "s-{SPAN:3}", span=11) == [(11, 0, "s-011")]
    assert found(tmp_path, "s-{SPAN:3}", span=9) == []
    assert Pattern("/s-{SPAN:3}/v{VERSION}").fill(9, 2) == "/s-009/v2"


def test_dates_may_adjoin_repeat_and_mix_with_globs(tmp_path):
    folders = ["2020/log-20200102-a", "2020/log-20200102-b", "2021/log-20200103-a"]
    assert found(tmp_path, "{YYYY}/log-{YYYY}{MM}{DD}-*", *folders) == [(18263, 0, "2020/log-20200102-*")]


def test_a_folder_that_names_no_real_day_is_an_error(tmp_path):
    with pytest.raises(DataError, match="no real day"):
        found(tmp_path, "{YYYY}-{MM}-{DD}", "2024-13-01")


@pytest.mark.parametrize("text", ["/part-{SPAN}*.csv", "/*{SPAN}.csv", "/{SPAN}/v{VERSION}?"])
def test_a_wildcard_may_not_swallow_digits(text):
    with pytest.raises(UsageError, match="could match more digits"):
        Pattern(text)


def test_a_pattern_works_below_a_folder_with_brackets(tmp_path):
    assert found(tmp_path / "run[1]", "{SPAN}", "7") == [(7, 0, "7")]


@pytest.mark.parametrize(
    "text",
    [
        *("{YYYY}/{MM}/{DD}", "{YYYY}-{MM}-{DD}/v{VERSION}", "{DD}/{MM}/{YYYY}", "{YYYY}/{MM}{DD}/{VERSION}"),
        *("v{VERSION}/{YYYY}/{MM}-{DD}", "{YYYY}/x/{YYYY}{MM}/{DD}", "s{SPAN}/v{VERSION}", "{SPAN:6}"),
    ],
)
def test_a_range_and_the_newest_are_what_a_whole_listing_gives(tmp_path, text):
    pattern = Pattern(f"{tmp_path}/{text}")
    for span in [*range(18240, 18300, 2), 17000, 19000]:
        for version in (2, 10):
            Path(pattern.fill(span, version)).mkdir(parents=True, exist_ok=True)
    everything = pattern.find()
    assert len({each.span for each in everything}) == 32
    assert list(pattern.newest_first()) == everything[::-1]
    for first, count in [(18240, 1), (18241, 1), (18258, 9), (18245, 50), (16000, 2290), (20000, 3)]:
        spans = range(first, first + count)
        assert pattern.find(spans) == [each for each in everything if each.span in spans]
