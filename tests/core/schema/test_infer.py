import functools
import itertools
import pickle

import pyarrow as pa
import pytest

from shardwright import DataError, UsageError
from shardwright.errors import Notices
from shardwright.schema.infer.profile import Profile
from shardwright.schema.infer.resolve import resolve_schema
from shardwright.table.files import InputFile
from tests.support.examples import convert_files, write_parquet, write_text


@pytest.fixture
def table(tmp_path):
    return write_text(tmp_path, "Zip,fare,notes,empty\n1234,2.5,hi,\n", "input.csv")


def test_one_guess_is_overridden_alone(table):
    result = convert_files(
        table, schema={"features": {"fare": "float64"}, "infer_others": True, "drop": ["NOTES"]}
    )
    assert list(result.types.items()) == [("Zip", "int64"), ("fare", "float64"), ("empty", "string")]
    assert (
        result.notices
        == "Column 'empty' has no values, so it is taken as string. A schema can say otherwise."
    )


def test_select_and_rename_with_inferred_types(table):
    result = convert_files(table, schema={"price": {"column": "fare"}, "zip": None})
    assert result.records == [{"price": [2.5], "zip": [1234]}]
    assert "leaves out 2 columns: 'notes', 'empty'" in result.notices


def test_two_columns_can_swap_names_and_one_can_feed_two_features(table):
    schema = {
        "fare": {"column": "Zip"},
        "Zip": {"column": "fare"},
        "text": {"column": "fare", "type": "string"},
    }
    assert convert_files(table, schema=schema).records == [{"fare": [1234], "Zip": [2.5], "text": [b"2.5"]}]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"fair": "float32"}, "the column 'fair', which the input does not have. Did you mean 'fare'"),
        ({"drop": ["note"]}, "drops the column 'note'.*Did you mean 'notes'"),
        ({"features": {"fare": {"column": "Zip"}}, "infer_others": True}, "'fare' would be written twice"),
    ],
)
def test_a_schema_that_does_not_fit_the_input(table, schema, message):
    with pytest.raises(UsageError, match=message):
        convert_files(table, schema=schema)


def test_a_struct_is_dropped_whole_but_declared_by_its_parts(tmp_path):
    path = write_parquet(tmp_path, {"id": [1], "user": [{"age": 3, "name": "x"}]})
    assert convert_files(path, schema={"drop": ["user"]}).records == [{"id": [1]}]
    with pytest.raises(UsageError, match="made of the columns 'user/age', 'user/name'"):
        convert_files(path, schema={"user": "string"})
    with pytest.raises(DataError, match="no columns to convert"):
        convert_files(path, schema={"drop": ["user", "id"]})


def test_csv_and_parquet_agree_on_one_type(tmp_path):
    paths = (
        write_text(tmp_path, "n,code\n1.5,007\n", "a.csv"),
        write_parquet(tmp_path, {"N": [2], "code": [8]}),
    )
    assert convert_files(*paths).records == [{"n": [1.5], "code": [b"007"]}, {"n": [2.0], "code": [b"8"]}]


def test_profiles_merge_in_any_order():
    columns = [
        {"b": pa.int8(), "a": pa.null()},
        {"A": pa.float32(), "c": pa.string()},
        {"d": pa.bool_(), "b": pa.float64()},
    ]
    profiles = [
        Profile.of_columns(InputFile(f"f{i}", 0, "", i * 500), found) for i, found in enumerate(columns)
    ]
    merged = [functools.reduce(Profile.merge, order, Profile()) for order in itertools.permutations(profiles)]
    assert all(pickle.loads(pickle.dumps(profile)) == merged[0] for profile in merged)
    notices = Notices()
    types = [(feature.name, feature.type) for feature in resolve_schema(None, merged[-1], notices).features]
    assert types == [("b", "float32"), ("a", "float32"), ("c", "string"), ("d", "bool")]
    assert "1 of 3 files, such as f1, lacks 'b', so the values are missing there." in notices.lines()
