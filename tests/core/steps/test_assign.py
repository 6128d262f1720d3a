import datetime
import decimal

import google_crc32c
import numpy as np
import pyarrow as pa
import pytest

from shardwright import UsageError
from shardwright.errors import Notices
from shardwright.example.encode import encode_rows
from shardwright.plan.keeping import check_split_inputs, keep_as_read
from shardwright.schema.files import load_schema
from shardwright.steps.splitting import Splitter, by_hash
from shardwright.table.rows import Rows
from shardwright.writing.options import WriteOptions

HUNDRED = {f"s{i}": 1 for i in range(100)}


def assign(columns, features=None, notices=None, **options):
    columns = {
        name: pa.array(values) if isinstance(values, list) else values for name, values in columns.items()
    }
    options = WriteOptions.of({"split": HUNDRED, "split_key": list(columns)} | options)
    schema = load_schema({"features": features or {"other": "int64"}})
    rows = keep_as_read(Rows(columns, np.arange(len(next(iter(columns.values()))))), options.split_inputs)
    rows.notices = notices or Notices()
    return next(Splitter(options, schema).apply(rows)).splits.indices.to_pylist()


def by_the_definition(*texts):
    """The documented hash, in plain Python and from the bytes up."""

    def field(tag, data):
        return bytes([tag, len(data)]) + data

    entries = [
        field(10, field(10, b"%d" % i) + field(18, field(10, field(10, text.encode()))))
        for i, text in enumerate(texts)
        if text is not None
    ]
    crc = google_crc32c.value(field(10, b"".join(entries)))
    z = (((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32 + 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return (z ^ z >> 31) * 100 >> 64


GOLDEN = {"42": 70, "0": 35, "-1": 54, "": 98, "user42": 79, "Kraków": 14, None: 95}


def test_golden_vectors_never_change():
    assert dict(zip(GOLDEN, assign({"k": list(GOLDEN)}), strict=True)) == GOLDEN
    assert {key: by_the_definition(key) for key in GOLDEN} == GOLDEN
    assert assign({"a": ["x", None], "b": [7, 7]}) == [
        by_the_definition("x", "7"),
        by_the_definition(None, "7"),
    ]


def test_the_whole_row_is_hashed_by_the_same_rule():
    records = next(encode_rows({"0": pa.array(list(GOLDEN), pa.string())}, len(GOLDEN)))
    assert by_hash(records.crcs(), WriteOptions.of({"split": HUNDRED})).tolist() == list(GOLDEN.values())


def test_a_key_that_changes_type_moves_nobody():
    numbers = [42, -7, 0, 2**40]
    forms = [
        numbers,
        list(map(str, numbers)),
        [f"{n}.00" for n in numbers],
        list(map(float, numbers)),
        list(map(decimal.Decimal, numbers)),
        pa.array(map(str, numbers)).dictionary_encode(),
    ]
    assert {tuple(assign({"k": form})) for form in forms} == {
        tuple(by_the_definition(str(n)) for n in numbers)
    }
    assert assign({"k": [datetime.date(1970, 2, 12)]}) == [GOLDEN["42"]]
    assert assign({"k": pa.array([2**64 - 1], pa.uint64())}) == [by_the_definition(str(2**64 - 1))]


def test_a_fraction_is_one_key_however_it_is_stored():
    forms = [
        [1.1, 20.5],
        ["1.10", "20.500"],
        pa.array([1.1, 20.5], pa.float32()),
        [decimal.Decimal("1.10"), decimal.Decimal("20.50")],
    ]
    assert {tuple(assign({"k": form})) for form in forms} == {
        (by_the_definition("1.1"), by_the_definition("20.5"))
    }


def test_consecutive_ids_follow_the_weights():
    shares = np.bincount(assign({"k": list(range(100_000))}, split="a=90,b=9,c=1")) / 100_000
    assert shares == pytest.approx([0.9, 0.09, 0.01], abs=0.003)


def test_missing_keys_get_a_notice():
    notices = Notices()
    assign({"k": [1, None]}, notices=notices)
    assert "'k' is missing in some rows" in notices.lines()[0]


@pytest.mark.parametrize(
    ("kind", "values", "buckets", "two_to_one"),
    [("int64", [1, 300, -1], [80, 0, 41], [1, 0, 1]), ("string", ["a", "user42"], [21, 79], [0, 1])],
)
def test_tfx_hash_matches_what_tfx_assigns(kind, values, buckets, two_to_one):
    assert assign({"k": values}, {"k": kind}, split_hash="tfx") == buckets
    assert assign({"k": values}, {"k": kind}, split_hash="tfx", split="train=2,eval=1") == two_to_one


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"split_key": "usr"}, "Did you mean 'user'"),
        ({"split_key": "tags"}, "more than one value"),
        ({"split_key": "price", "split_hash": "tfx"}, "integer or text"),
    ],
)
def test_unfit_keys_are_refused(options, words):
    schema = load_schema({"features": {"price": "float32", "tags": {"type": "string", "shape": [-1]}}})
    with pytest.raises(UsageError, match=words):
        check_split_inputs(WriteOptions.of({"split": "a=1,b=1"} | options), schema, ["user"])
