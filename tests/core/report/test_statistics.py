import json
import math
from dataclasses import asdict

import numpy as np
import pytest

import shardwright
from shardwright.report import statistics
from shardwright.report.page import loading_code, render_page
from shardwright.report.statistics import gather_statistics
from shardwright.report.wording import format_share, format_value
from shardwright.schema.model import Field
from tests.support.datasets import EVERY_KIND, every_kind_row, numbered, write_dataset


def gather(folder, splits, fields, expressions=(), **manifest):
    dataset = shardwright.load(
        write_dataset(folder, {k: [rows] for k, rows in splits.items()}, fields, **manifest)
    )
    found = gather_statistics(dataset, expressions)
    json.dumps(asdict(found), allow_nan=False)
    assert render_page(dataset, found).count("<article") == len(found.features)
    return {feature.key: feature for feature in found.features}


def test_figures_are_those_of_the_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(statistics, "_BATCH_CELLS", 70)
    rows = [every_kind_row(i) for i in range(101)]
    features = gather(tmp_path, {"train": rows}, EVERY_KIND, ["train[1:]"])
    for field in EVERY_KIND:
        cells = [row[field.key] for row in rows[1:] if row[field.key] is not None]
        values = [value for cell in cells for value in cell] if field.shape else cells
        feature = features[field.key]
        figures = feature.splits["train[1:]"]
        assert (figures.missing, figures.values) == (100 - len(cells), len(values))
        assert sum(feature.values.counts["train[1:]"]) == len(values)
        if field.shape:
            assert figures.lengths.mean == pytest.approx(np.mean(list(map(len, cells))))
        if found := figures.range:
            assert (found.min, found.max) == (min(values), max(values))
            assert found.median == sorted(values)[(len(values) - 1) // 2]
            assert (found.mean, found.std) == pytest.approx((np.mean(values), np.std(values)))
        else:
            assert figures.distinct == len(set(values))
    city, price = features["city"].values, features["price"].values
    assert city.counts["train[1:]"] == [*(sum(row["city"] == c for row in rows[1:]) for c in city.values), 0]
    prices = [row["price"] for row in rows[1:] if row["price"] is not None]
    assert price.counts["train[1:]"] == np.histogram(prices, price.edges)[0].tolist()
    assert not (city.approximate or price.approximate)


def test_what_outgrows_memory_is_marked(tmp_path, monkeypatch):
    monkeypatch.setattr(statistics, "_MOST_KEPT_FOR_ONE", 200)
    monkeypatch.setattr(statistics, "_BATCH_CELLS", 900)
    rows = [
        {"n": i, "word": "common" if i % 4 == 0 else f"w{i}", "text": "x" * (90 + i % 99)}
        for i in range(3000)
    ]
    features = gather(
        tmp_path, {"train": rows}, [Field("n", "int64"), Field("word", "string"), Field("text", "string")]
    )
    numbers, words = features["n"], features["word"]
    assert numbers.values.approximate
    assert 60 < sum(numbers.values.counts["train"]) < 260
    found = numbers.splits["train"].range
    assert (found.min, found.max, found.mean, found.median_approximate) == (
        0,
        2999,
        pytest.approx(1499.5),
        True,
    )
    assert abs(found.median - 1500) < 400
    assert (words.values.values[0], words.values.counts["train"][0], words.values.approximate) == (
        "common",
        750,
        True,
    )
    assert (words.splits["train"].distinct, words.splits["train"].distinct_approximate) == (200, True)
    assert features["text"].values.edges[0] == 90


def test_real_differences_come_first_and_chance_is_not_one(tmp_path):
    rng = np.random.default_rng(0)
    noise = [Field(f"noise{i}", dtype) for i in range(6) for dtype in [("float32", "string", "int64")[i % 3]]]
    fields = [*noise, Field("unique", "string"), Field("moved", "float32"), Field("thin", "int64")]

    def rows(count, shift):
        return [
            {
                f.key: {"float32": float, "string": str, "int64": int}[f.dtype](rng.zipf(1.4) % 500)
                for f in noise
            }
            | {
                "unique": str(rng.random()),
                "moved": rng.normal(2 * shift),
                "thin": None if shift and i % 3 == 0 else 1,
            }
            for i in range(count)
        ]

    features = gather(tmp_path, {"test": rows(120, 1), "train": rows(900, 0)}, fields)
    differences = [(key, f.difference.aspect) for key, f in features.items() if f.difference.beyond_chance]
    assert differences == [("moved", "values"), ("thin", "missing")]
    assert list(features)[:2] == ["moved", "thin"]
    thin = features["thin"].difference
    assert (thin.distance, thin.split, thin.against) == (pytest.approx(1 / 3), "test", "train")


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("float64", [math.nan, math.inf, -math.inf]),
        ("float64", [-1.7e308, 1.7e308, 5e-324, 5e-324, 5e-324, 0.0]),
        ("float32", [0.1] * 3),
        ("float32", [0.0] * 30 + [1e30]),
        ("int64", [-(2**63), 2**63 - 1, *range(30)]),
        ("int64", [2**62 + i for i in range(30)]),
        ("bytes", [b"\xff\x00", b""]),
        ("string", [None]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_extreme_values(tmp_path, dtype, values):
    schema = {"features": {"x": "timestamp" if dtype == "int64" else dtype}}
    splits = {"train": [{"x": value} for value in values], "empty": []}
    feature = gather(tmp_path, splits, [Field("x", dtype)], schema=schema)["x"]
    figures = feature.splits["train"]
    assert figures.values + figures.missing == len(values)
    drawn = sum(feature.values.counts["train"]) if feature.values else 0
    assert drawn == figures.values - figures.not_finite


def test_wording():
    assert [format_share(part, 10**5) for part in (0, 1, 500, 99_999, 10**5)] == [
        "0%",
        "<0.1%",
        "0.5%",
        ">99.9%",
        "100%",
    ]
    assert format_value(86_400_000_000, "timestamp") == "1970-01-02 00:00:00"
    assert (format_value(-1, "date"), format_value(3_600_000_000, "time")) == ("1969-12-31", "01:00:00")
    assert format_value("a\x1b[0m\u202e", "string") == "a\\x1b[0m\\u202e"


def test_the_loading_code_of_a_window_loads_it(tmp_path):
    for span in (1, 3):
        write_dataset(tmp_path / str(span), {"train": numbered(2)}, compression="gzip")
    code = loading_code(shardwright.load(f"{tmp_path}/{{SPAN}}", last=3, allow_missing=True), "train")
    exec(code["TensorFlow"].rpartition("\n")[0], names := {})
    assert list(names["dataset"].window.folders) == ["1", "3"]
    assert code["TFDS"].startswith("# TFDS cannot read gzip")
