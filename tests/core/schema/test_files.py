import json

import jsonschema
import pytest
import yaml

from docs.generate import schema_json_schema
from shardwright import UsageError
from shardwright.schema.files import load_schema, schema_to_dict, schema_to_yaml
from shardwright.schema.model import Feature, Schema
from tests.support.examples import write_text

EVERYTHING = """
features:
  id: {type: int64, required: true}
  price: {type: float64, column: Price (EUR), default: 0.1}
  tags: {separator: "|", drop_null_items: true}
  weights: {type: int64, separator: "\\x03", weight_separator: ':'}
  vector: {type: float32, shape: 3, default: [0, 0, .5], item_default: nan}
  day: {type: date, format: '%d/%m/%Y', default: 2024-02-29}
  kind: {names: [no, yes, '007', null], default: no}
  guessed:
  left:
    features:
      score: float32
      image:
        type: image
        column: path
        source_id: id
        label: {column: kind, names: [cat, dog]}
        boxes: {column: bbox, format: xywh, pixels: normalize, label: category, confidence: sure}
infer_others: true
drop: [notes]
"""


def load(folder, text):
    return load_schema(write_text(folder, text, "schema.yaml"))


@pytest.mark.parametrize(
    "content",
    [
        "features: {id: int64, é: string}",
        "features: {id: INT64, é: ' String'}",
        '{\n\t"features": {"id": "int64", "\\u00e9": {"type": "string"}}\n}',
        "\ufeff# note\r\n---\r\nfeatures:\r\n  id: int64 \r\n  é: string\r\n",
        "features: {id: int64, é: string}".encode("utf-16"),
    ],
)
def test_yaml_and_json(tmp_path, content):
    assert load(tmp_path, content) == Schema((Feature("id", "int64"), Feature("é", "string")))


def test_yaml_guesses_nothing(tmp_path):
    text = "features:\n  on: {type: string, default: 007}\n  no: {names: [NO, 1:30, 1.10, ~]}\n"
    text += "  007: bool\n  null: date"
    assert load(tmp_path, text).features == (
        Feature("on", "string", default="007"),
        Feature("no", "label", names=("NO", "1:30", "1.10", "~")),
        Feature("007", "bool"),
        Feature("null", "date"),
    )


def test_anchors_share_settings(tmp_path):
    text = "features:\n  a: &count {type: int64, default: 0}\n  b: *count\n  c: {<<: *count, default: 1}"
    assert [(f.type, f.default) for f in load(tmp_path, text).features] == [("int64", n) for n in "001"]


def test_a_list_selects_and_drop_alone_keeps_the_rest():
    assert load_schema({"features": ["a"]}) == Schema((Feature("a", "auto"),))
    assert load_schema({"drop": "a"}) == Schema((), infer_others=True, drop=("a",))


def test_groups_and_images_get_the_standard_keys(tmp_path):
    schema = load(tmp_path, EVERYTHING)
    image = [
        f"image/{key}"
        for key in ("encoded", "format", "height", "width", "channels", "source_id", "class/label")
    ]
    boxes = [f"image/object/bbox/{side}" for side in ("xmin", "ymin", "xmax", "ymax")]
    keys = ["score", *image, *boxes, "image/object/class/label", "image/object/bbox/confidence"]
    assert [field.key for field in schema.fields() if field.key.startswith("left/")] == [
        f"left/{key}" for key in keys
    ]
    assert "score" in schema.sources


def test_what_is_written_reads_back_and_fits_the_json_schema(tmp_path):
    schema = load(tmp_path, EVERYTHING)
    assert load(tmp_path, schema_to_yaml(schema)) == schema
    assert load_schema(json.loads(json.dumps(schema_to_dict(schema)))) == schema
    assert yaml.safe_load(schema_to_yaml(schema)) == schema_to_dict(schema)
    jsonschema.validate(schema_to_dict(schema), schema_json_schema())
    jsonschema.validate(
        {"features": {"g": {"features": {"i": {"type": "image", "label": "x"}}}}}, schema_json_schema()
    )
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"features": {"a": {"typ": "int64"}}}, schema_json_schema())


def test_any_name_survives_being_printed(tmp_path):
    names = [
        "",
        " a ",
        "features",
        "type",
        "<<",
        "a: b",
        "#",
        "x\ny",
        "\x02",
        "\x85",
        "1e3",
        "~",
        "😀",
        "k" * 2000,
    ]
    schema = Schema(tuple(Feature(name, "int64", (-1,) * (index % 2)) for index, name in enumerate(names)))
    assert load(tmp_path, schema_to_yaml(schema)) == schema


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Expected a schema, found nothing"),
        ("id: int64", "Unknown key 'id'"),
        ("feature: {a: int64}", "Did you mean 'features'?"),
        ("```yaml\nfeatures: {a: int64}\n```", "line 1: .*Remove the lines with"),
        ("features:\n  a:\xa0int64\n  b: int64", "no-break spaces"),
        ('// note\n{\n"features": {"a": "int64"}}', "Start a comment with #"),
        ("features: {}", "has no features"),
        ("features:\n  a: int64\n  a: string", "line 3: the key 'a' is given twice"),
        ('{"features": {"a": "int64", "a": "bool"}}', "the key 'a' is given twice"),
        ("features:\n\ta: int64", "line 2: not valid YAML.*Indent with spaces"),
        ("features:\n  a:\n    type: string\n    separator: |\n", "a separator may not be empty"),
        ("features:\n  a:\n    separator: #\n", "`separator` is empty"),
        ("features: {a: {separator: \x03}}", "control character"),
        ("features: &x {a: {features: *x}}", "refers to itself"),
        ("features: {a: int}", "Did you mean 'int64'?"),
        ("features: {a: [int64]}", "A list is written as"),
        ("features: {a: {type: int64, defualt: 0}}", "unknown setting 'defualt'. Did you mean 'default'?"),
        ("features: {a: {rename: b}}", "as its `column`"),
        ("features: {a: {type: int64, default: x}}", "its default, 'x', is not a valid int64"),
        ("features: {a: {type: int64, shape: 2, default: [1]}}", r"not a valid int64 with shape \[2\]"),
        ("features: {a: {names: [x], default: y}}", "is not one of its names"),
        ("features: {a: {type: int64, required: maybe}}", "`required`: found 'maybe', but expected true or"),
        ("features: {a: {type: int64, shape: [0]}}", "1 or more, or -1"),
        ("features: {a: label}", "needs `names`"),
        ("features: {a: {names: [x, x]}}", "listed twice"),
        ("features: {a: {type: int64, format: '%Y'}}", "`format` is for dates"),
        ("features: {a: {type: int64, item_default: 0}}", "need a `shape`"),
        ("features: {a: {type: boxes, pixels: normalize}}", "needs the image's size"),
        ("features: {a: {type: int64, shape: -1, parallel_to: b}}", "names no feature"),
        ("features: {a: image, a/height: int64}", "'a/height' would be written twice: by feature 'a'"),
        ("features: {a/b: int64, a: {features: {b: int64}}}", "'a/b' would be written twice"),
        ("features: {a: int64}\ndrop: [a]", "is under `drop`"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(UsageError, match=rf"schema\.yaml.*{message}"):
        load(tmp_path, text)


def test_a_name_that_yaml_made_a_boolean_and_a_missing_file(tmp_path):
    with pytest.raises(UsageError, match="found True, but expected text, so put it in quotes"):
        load_schema(yaml.safe_load("features: {on: int64}"))
    with pytest.raises(UsageError, match="There is no schema file at"):
        load_schema(tmp_path / "absent.yaml")
