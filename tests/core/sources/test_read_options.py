import dataclasses

import pytest

from shardwright import convert
from shardwright.errors import UsageError
from shardwright.sources.options import ReadOptions
from tests.support.jobs import TRIPS

FORMATS = ["csv", "jsonl", "rtp", "rtp-kv", "parquet", "delta", "avro"]
USERS = {
    "csv": {
        "delimiter": ";",
        "quote": "none",
        "escape": "none",
        "trim": False,
        "skip_rows": 0,
        "header": True,
        "header_rows": 2,
        "columns": "a,b",
        "comment": "#",
        "totals": "drop",
        "keep_blank_rows": True,
        "decimal": ",",
        "thousands": "none",
        "all_text": True,
    },
    "csv jsonl text rtp rtp-kv": {"encoding": "cp1252"},
    "csv rtp rtp-kv": {"missing": "NA"},
    "rtp rtp-kv": {"labels": "a", "fields": "b", "feature_separator": ",", "value_separator": "="},
    "rtp": {"selected_columns": "0", "column_separator": "|"},
}


@pytest.mark.parametrize(("users", "given"), USERS.items())
def test_an_option_needs_one_file_that_can_use_it(users, given):
    for name, value in given.items():
        options = ReadOptions.of({name: value})
        options.refuse_unused([])
        for format in FORMATS:
            if format in users.split():
                options.refuse_unused({"parquet", format})
            else:
                with pytest.raises(
                    UsageError, match=f"^--(no-)?{name.replace('_', '-')} .* read as {format}"
                ):
                    options.refuse_unused({format})


def test_every_option_is_accounted_for():
    own = {field.name for field in dataclasses.fields(ReadOptions)}
    own.remove("snapshot")
    assert own == {"format", "limit", "table", "query", *(name for given in USERS.values() for name in given)}


@pytest.mark.parametrize("option", [{"table": "trips"}, {"query": "SELECT * FROM trips"}])
def test_a_databases_options_are_refused_for_a_file(tmp_path, option):
    with pytest.raises(UsageError, match="is not a database"):
        convert(TRIPS, tmp_path, **option)


def test_options_at_their_defaults_are_not_refused():
    ReadOptions.of({"format": "parquet", "all_text": False, "column_separator": ";"}).refuse_unused(
        ["parquet"]
    )


def test_header_rows_need_a_header():
    with pytest.raises(UsageError, match="--skip-rows"):
        ReadOptions.of({"header": False, "header_rows": 2})
