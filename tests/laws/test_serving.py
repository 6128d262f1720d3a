"""A raw row through the preprocessor gives its stored record, in any form and as a SavedModel too."""

import csv
import dataclasses
import datetime
import functools
import itertools
import json
import math
import random
import subprocess
import sys

import pandas as pd
import pyarrow as pa
import pytest

import shardwright
from shardwright import UsageError
from tests.laws.drawing import FORMS, draw_table

ROW_BY_ROW = {"where", "derive", "select", "drop", "sample", "dedup", "tokenize"}
ROW_BY_ROW |= {"vocabulary", "hash", "standardize", "bucketize"}

DERIVED = {
    "rate": "price / y",
    "tenth": "floor(day * 0.1 + 0.7) + day % 3 - n // 7",
    "band": "CASE WHEN price > 2.5 THEN 'high' WHEN price BETWEEN 0 AND 2.5 OR y = 1 THEN user END",
    "filled": "coalesce(price, day, 0) * 2 - greatest(price, y) + abs(round(price, 1))",
    "whole": "CAST(price AS BIGINT) + (day / 2)::INTEGER + round(price) + sign(price)",
    "curve": "ln(1 + day) + sqrt(price) + pow(y, 2) + exp(-day) + floor(log10(1 + n))",
    "is_dog": "pet = 'dog' AND NOT user IN ('ann', 'bo') OR price IS NULL",
    "low": "narrow <= 0.1",
    "upper": "upper(user)",
}
STEPS = [
    {"derive": DERIVED},
    {"vocabulary": {"columns": ["user", "day", "words"], "min_count": 3}},
    {"hash": {"columns": ["item", "band", "y", "codes"], "buckets": 2**32 - 1}},
    {"standardize": {"columns": ["price", "sizes"], "log": True}},
    {"bucketize": {"columns": ["rate", "narrow"], "buckets": 4}},
]
SCHEMA = {"pet": {"names": ["cat", "dog"], "default": "dog"}, "y": {"type": "int64", "default": 1}}

LOADING = """
import json, sys
sys.modules["shardwright"] = None
import tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
inputs = {
    name: (tf.ragged.constant if is_list else tf.constant)(values, dtype=dtype)
    for name, (values, dtype, is_list) in json.load(sys.stdin).items()
}
made = model(inputs).items()
outputs = {name: x.to_list() if hasattr(x, "to_list") else x.numpy().tolist() for name, x in made}
print(json.dumps(outputs))
"""


def test_a_drawn_job_serves_what_it_stored(job, written):
    steps = list(itertools.takewhile(lambda step: step.keys() <= ROW_BY_ROW, job.steps))
    if job.map or steps != job.steps:  # Then no record is that of one raw row.
        written = dataclasses.replace(job, steps=steps, splitting={}, map=None).run("served")
    dataset = shardwright.load(written)
    prepare, stored = dataset.preprocessor(), {row["n"]: row for row in dataset.rows("all")}
    FORMS["csv"](job.rows, job.folder / "as text.csv")
    texts = list(csv.DictReader((job.folder / "as text.csv").read_text(encoding="utf-8").splitlines()))
    chosen = [n for n in stored if job.rows[n]["price"] is None][:2] + list(stored)[:4]
    for rows in (job.rows, texts, pd.DataFrame(job.rows).to_dict("records")):
        assert [prepare(rows[n]) for n in chosen] == [stored[n] for n in chosen]
    assert prepare(pa.Table.from_pylist([job.rows[n] for n in stored])).to_pylist() == list(stored.values())


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("city,fare\nOslo,1.5\n,-999\nNA,\nRome,2.5\n", {"missing": "-999,NA"}),
        ("city;fare\nOslo;1.234,5\n;2,5\nRome;\n", {}),
    ],
)
def test_a_request_is_read_as_the_file_was(tmp_path, text, options):
    (path := tmp_path / "in.csv").write_text(text)
    steps = ["vocabulary: city", "standardize: fare"]
    shardwright.convert(path, tmp_path / "out", steps=steps, shuffle=False, workers=1, **options)
    dataset = shardwright.load(tmp_path / "out")
    prepare, stored = dataset.preprocessor(), list(dataset.rows())
    cells = list(csv.DictReader(text.splitlines(), delimiter=text[4]))
    assert list(map(prepare, cells)) == prepare(pa.Table.from_pylist(cells)).to_pylist() == stored
    frame = pd.read_csv(path, sep=text[4], **({} if options else {"decimal": ",", "thousands": "."}))
    assert [prepare(row) for _, row in frame.iterrows()] == stored


def test_a_saved_model_gives_the_stored_records_with_no_shardwright(tmp_path):
    import tensorflow as tf

    rng = random.Random(0)
    rows = [
        row
        | {
            "pet": rng.choice(["cat", "dog"]),
            "narrow": rng.choice([0.1, 0.2, 0.3, 0.4]),
            "words": row["item"].split(),
        }
        | {"codes": rng.sample(range(-5, 5), row["y"]), "sizes": [rng.random() for _ in range(row["y"])]}
        | {"y": None if row["n"] % 9 == 0 else row["y"], "item": row["item"][: row["day"]]}
        for row in draw_table(rng)
    ]
    table = pa.Table.from_pylist(rows)
    table = table.set_column(table.column_names.index("narrow"), "narrow", table["narrow"].cast(pa.float32()))
    schema = {"features": SCHEMA, "infer_others": True}
    shardwright.convert(table, tmp_path / "out", schema=schema, steps=STEPS, shuffle=False, workers=1)
    dataset = shardwright.load(tmp_path / "out")
    prepare, stored = dataset.preprocessor(), list(dataset.rows())
    assert list(map(prepare, rows[:5])) == stored[:5]
    with pytest.raises(UsageError, match=r"'upper' needs upper\(\).*columns="):
        prepare.to_tensorflow()
    names = [name for name in stored[0] if name != "upper"]
    module = prepare.to_tensorflow(columns=names)
    tf.saved_model.save(module, str(tmp_path / "model"))

    inputs = {}
    for name, spec in module.input_signature.items():
        is_list = isinstance(spec, tf.RaggedTensorSpec)
        dtype = (
            "float64" if spec.dtype == tf.int64 and not is_list else spec.dtype.name
        )  # So that y has gaps.
        inputs[name] = [math.nan if row[name] is None else row[name] for row in rows], dtype, is_list
    command = [sys.executable, "-c", LOADING, tmp_path / "model"]
    served = json.loads(subprocess.check_output(command, input=json.dumps(inputs), text=True))
    for name in names:
        expected = [row[name] for row in stored]
        assert served[f"{name}/present"] == [value is not None for value in expected], name
        for found, value in zip(served[name], expected, strict=True):
            is_close = name in ("curve", "price", "sizes")  # Logarithms differ between libraries.
            assert found == (0 if value is None else pytest.approx(value, rel=1e-6) if is_close else value), (
                name
            )


def test_a_saved_model_names_its_inputs_and_takes_integers_in_any_mix(tmp_path):
    import tensorflow as tf

    table = pa.table({"a": [1, None], "B/c": [2, 3], "if": [True, None], "tags": [["x"], ["y", "z"]]})
    shardwright.convert(table, tmp_path / "out", workers=1)
    module = shardwright.load(tmp_path / "out").preprocessor().to_tensorflow(int64=["B/c"])
    tf.saved_model.save(module, str(tmp_path / "model"))
    model, gap = tf.saved_model.load(str(tmp_path / "model")), tf.constant([1, math.nan], tf.float64)
    b, tags = tf.constant([2, 3], tf.int64), tf.ragged.constant([["x"], ["y", "z"]])
    made = model({"a": gap, "B/c": b, "if": gap, "tags": tags})
    assert made["a/present"].numpy().tolist() == made["if/present"].numpy().tolist() == [True, False]
    parts = {"tags_values": tags.values, "tags_row_lengths": tags.row_lengths()}
    serve = functools.partial(model.signatures["serving_default"], B_c=b + 2**60, if_=gap, **parts)
    made = serve(a=gap * 7)
    assert (made["a"].numpy().tolist(), made["B/c"].numpy().tolist()) == ([7, 0], [2**60 + 2, 2**60 + 3])
    assert made["a/present"].numpy().tolist() == made["if/present"].numpy().tolist() == [True, False]
    with pytest.raises(tf.errors.InvalidArgumentError, match="too large for a float"):
        serve(a=gap * 2**53)


@pytest.mark.filterwarnings("ignore:When providing `inputs` as a dict")  # Keras allows no "/" in a name.
def test_a_saved_keras_model_answers_raw_requests_as_it_did_batches(tmp_path):
    import keras
    import tensorflow as tf

    seen = [["x"], [], ["y", "z", "x"]]
    table = pa.table({"age": [30, None, 5], "seen": seen, "label": [0, 1, 1]})
    shardwright.convert(table, tmp_path / "out", steps=["vocabulary: seen"], shuffle=False, workers=1)
    dataset = shardwright.load(tmp_path / "out")
    shapes = {"age": (), "age/present": (), "seen": (3,), "seen/lengths": ()}
    inputs = {key: keras.Input(shape) for key, shape in shapes.items()}
    joined = keras.layers.Concatenate()([keras.layers.Reshape((-1,))(each) for each in inputs.values()])
    model, prepare = keras.Model(inputs, keras.layers.Dense(1)(joined)), dataset.preprocessor()
    batch = next(dataset.numpy_batches(pad=3))
    expected = model({key: batch[key] for key in inputs}).numpy()
    with pytest.raises(UsageError, match="list 'seen', so give its pad"):
        prepare.to_tensorflow(model=model)
    with pytest.raises(UsageError, match="must take a dict"):
        prepare.to_tensorflow(model=keras.Model(list(inputs.values()), joined))

    tf.saved_model.save(prepare.to_tensorflow(model=model, pad=3), tmp_path / "model")
    loaded, lists = tf.saved_model.load(tmp_path / "model"), tf.ragged.constant(seen)
    request = {"age": tf.constant([30, math.nan, 5], tf.float64), "seen_values": lists.values}
    serve = functools.partial(loaded.signatures["serving_default"], **request)
    assert serve(seen_row_lengths=lists.row_lengths())["output_0"].numpy() == pytest.approx(expected)
    with pytest.raises(tf.errors.InvalidArgumentError, match="more values than the 3"):
        serve(seen_row_lengths=tf.constant([0, 0, 4], tf.int64))


def test_tensorflow_trims_only_what_the_job_trimmed(tmp_path):
    import tensorflow as tf

    (tmp_path / "in.csv").write_text('city,n\n Oslo\t,1\n"Oslo\n",2\n')
    shardwright.convert(tmp_path / "in.csv", tmp_path / "out", trim=True, shuffle=False, workers=1)
    dataset = shardwright.load(tmp_path / "out")
    made = dataset.preprocessor().to_tensorflow("city")({"city": tf.constant([" Oslo\t", "Oslo\n"])})
    stored = [row["city"] for row in dataset.rows()]
    assert [city.decode() for city in made["city"].numpy()] == stored == ["Oslo", "Oslo\n"]


def test_tensorflow_gives_the_parts_of_times_as_sql_does(tmp_path):
    import tensorflow as tf

    rng, day = random.Random(0), 86_400 * 10**6
    edges = [
        (datetime.date(y, 3, 1) - datetime.date(1970, 1, 1)).days * day for y in (1900, 2000, 2024, 2100)
    ]
    times = [at + by for at in (0, *edges) for by in (-1, 0)]
    times += [rng.randrange(-700_000 * day, 2_000_000 * day) for _ in range(2000)]
    given = {"ts": times, "d": [time // day for time in times]}
    table = pa.table(given, pa.schema({"ts": pa.timestamp("us", "Asia/Tokyo"), "d": pa.date32()}))
    parts = "year quarter month day dayofmonth dayofweek weekday isodow hour minute second"
    derived = {f"{part}_{name}": f"{part}({name})" for part in parts.split() for name in given}
    steps = [{"derive": derived | {"later": "ts + INTERVAL 1 DAY > d"}}]
    shardwright.convert(table, tmp_path / "out", steps=steps, shuffle=False, workers=1)
    dataset = shardwright.load(tmp_path / "out")
    made = dataset.preprocessor().to_tensorflow(list(derived))(
        {name: tf.constant(values, tf.int64) for name, values in given.items()}
    )
    stored = pa.Table.from_batches(dataset.arrow_batches())
    assert {name: made[name].numpy().tolist() for name in derived} == stored.select(list(derived)).to_pydict()
    with pytest.raises(UsageError, match="'later' needs"):
        dataset.preprocessor().to_tensorflow("later")
