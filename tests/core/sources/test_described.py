import pyarrow as pa
import pytest

from shardwright.errors import DataError
from shardwright.schema.infer.profile import Profile
from shardwright.schema.model import AUTO, Feature, Schema
from shardwright.sources.survey import Findings
from shardwright.table.files import InputFile

LABEL = Feature("pet", "label", names=("dog", "cat"))
WIDE = Feature("x", "float64")
COLUMNS = {"k": pa.int64(), "pet": pa.string(), "x": pa.float64()}


def found(*files):
    findings = Findings()
    for index, features in enumerate(files):
        file = InputFile(f"/{index}", 1, "1", index=index)
        described = dict.fromkeys(features, (file.url, 1))
        findings.merge(Findings(Profile.of_columns(file, COLUMNS), described=described))
    return findings


def test_what_files_say_takes_the_place_of_inference():
    assert found([WIDE, LABEL], [LABEL, WIDE]).schema(None).features == (Feature("k", "int64"), LABEL, WIDE)


def test_the_users_schema_comes_first():
    own = Feature("pet", "string")
    assert found([LABEL, WIDE]).schema(Schema((own,), True, ("k", "x"))).features == (own,)
    renamed = found([LABEL, WIDE]).schema(Schema((Feature("animal", AUTO, column="pet"),)))
    assert renamed.features == (Feature("animal", "label", column="pet", names=LABEL.names),)


def test_a_column_that_only_some_files_describe_is_inferred():
    findings = found([LABEL], [])
    assert findings.schema(None).features[1] == Feature("pet", "string")
    assert "/0 describes 'pet' as label" in findings.notices.lines()[0]


@pytest.mark.parametrize("feature", [WIDE, Feature("x", "int64"), Feature("k", "label", names=("a", "b"))])
def test_it_is_refused_where_inference_could_lose_something(feature):
    with pytest.raises(DataError, match=f"/0 describes '{feature.name}' as {feature.type}.*Declare"):
        found([feature], []).schema(None)
    assert feature in found([feature], []).schema(Schema((feature,), infer_others=True)).features


def test_different_classes_are_refused_unless_declared():
    findings = found([LABEL], [Feature("pet", "label", names=("cat", "dog"))])
    with pytest.raises(DataError, match="/0 and /1 give 'pet' different classes"):
        findings.schema(None)
    assert findings.schema(Schema((LABEL,), infer_others=True)).features[1] == LABEL
