"""No byte of an output folder tells the values or the keys of a column that the job left out."""

import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwright
from shardwright import UsageError
from shardwright.export import export_parquet
from shardwright.pipelines import backfill
from shardwright.steps import Feature, Step, with_features
from shardwright.steps.fitted.lineage import FOOTER_KEY, Lineage
from tests.support.jobs import files_in, write_csv

ROWS = [{"city": city, "secret": f"hidden-{city}", "pay": 987654.0, "age": 424242.0} for city in "ab"]
FITS = [
    {"vocabulary": ["city", "secret"]},
    {"standardize": "pay"},
    {"bucketize": {"columns": "age", "buckets": 2}},
]
SIGNS = (b"hidden-", b"987654", b"424242")
DROP = {"drop": ["secret", "pay", "age"]}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    made([*ROWS, ROWS[0] | {"age": 1.0}], folder := tmp_path_factory.mktemp("left-out") / "A", steps=FITS)
    assert told(folder) == {b"hidden-", b"987654", b"424242"}
    return folder


def made(source, output="out", **options):
    shardwright.convert(source, output, shuffle=False, workers=1, **options)
    return shardwright.load(output)


def told(folder):
    return {sign for data in files_in(folder).values() for sign in SIGNS if sign in data}


def assert_serves(dataset, rows=ROWS, **code):
    assert list(map(dataset.preprocessor(**code), rows)) == list(dataset.rows("all"))[: len(rows)]


class Doubling(Step):
    def __init__(self, column):
        self.column = column

    def needs(self):
        return [self.column]

    def settings(self):
        return {"column": self.column}

    def schema(self, schema):
        return with_features(schema, Feature("twice", "int64"))

    def apply(self, rows):
        yield rows.with_columns({"twice": pa.array([2 * n for n in rows.columns[self.column].to_pylist()])})


def with_name(row):
    return {"city": row["city"], "name": f"user {row.get('secret')}"}


@pytest.mark.parametrize(
    "options",
    [
        {"steps": [{"where": "secret > 1"}, {"derive": {"t": "secret + pay"}}, {"select": "city"}]},
        {"schema": DROP},
    ],
)
def test_the_fits_of_an_inputs_columns_stay_behind_with_them(first, options):
    assert_serves(made(first, **options))
    assert not told("out")
    assert_serves(made("out", "again"))
    same = made(ROWS, "same", steps=[{"vocabulary": "city"}], fitted="out")
    assert list(same.vocabulary("city")) == ["a", "b"]
    with pytest.raises(UsageError, match="has no column 'pay'"):
        made(ROWS, "blank", steps=[{"standardize": "pay"}], fitted="out")


@pytest.mark.parametrize(("column", "signs"), [("city", set()), ("secret", {b"hidden-"})])
def test_a_step_of_ones_own_keeps_only_the_fits_of_what_it_needs(first, column, signs):
    made(first, "between", steps=[Doubling(column)])
    assert_serves(made("between", steps=[DROP]), steps=[Doubling(column)])
    assert told("out") == signs


@pytest.mark.parametrize(("drop", "signs"), [(["pay", "age"], {b"hidden-"}), (DROP["drop"], set())])
def test_a_map_keeps_only_the_fits_of_what_it_gets(first, drop, signs):
    made(first, "between", steps=[{"drop": drop}])
    assert_serves(made("between", map=with_name), map=with_name)
    assert told("out") == signs


def test_a_map_before_the_fits_keeps_none_of_them():
    made(ROWS, "between", map=dict, steps=FITS)
    assert_serves(made("between", steps=[DROP]), map=dict)
    assert not told("out")


def test_a_fit_that_a_step_of_ones_own_does_not_need_is_refused():
    with pytest.raises(UsageError, match="leaves out 'secret'"):
        made(ROWS, steps=[FITS[0], Doubling("city"), DROP])


def test_a_vocabulary_that_only_filters_rows_is_not_stored_and_so_cannot_grow():
    after = [{"where": "secret > 0"}, DROP]
    assert_serves(made(ROWS, steps=[{"vocabulary": "secret"}, *after]))
    assert not told("out")
    with pytest.raises(UsageError, match="leaves out 'secret'"):
        made(ROWS, "grown", steps=[{"vocabulary": {"columns": "secret", "grow": True}}, *after])


def test_a_day_stores_of_its_pin_what_it_uses_and_stays_up_to_date(tmp_path):
    def run(span, *steps):
        return backfill("in/{SPAN}.csv", "days/{SPAN}", span=f"{span}..{span}", steps=steps, shuffle=False)[0]

    for span in 1, 2, 3, 4:
        write_csv(tmp_path / f"in/{span}.csv", ROWS)
    run(1, FITS[0])
    for span, steps in (
        (2, [{"vocabulary": "city"}, DROP]),
        (3, [FITS[0], {"where": "secret > 1"}, DROP]),
        (4, [{"vocabulary": "city"}]),
    ):
        run(span, *steps)
        assert bool(told(f"days/{span}")) == (span == 4)
        assert_serves(shardwright.load(f"days/{span}"))
        assert run(span, *steps).status == "up to date"


PEOPLE = [
    {"city": "a", "mail": {"hidden-1@x": "Ann", "work": 1}, "user": {"id": 1, "to": {"hidden-2": [1]}}},
    {"city": "b", "mail": {"hidden-3@x": None, "work": 2}, "user": {"id": 2, "to": {"hidden-4": [{"x": 1}]}}},
]


@pytest.mark.parametrize(
    ("steps", "is_later"),
    [
        ([{"drop": ["mail", "user/to"]}], False),
        ([{"drop": ["mail/*@*", "*/to/*"]}], True),
        ([{"select": ["city", "user", "mail"]}, {"dedup": {}}, {"select": ["city", "user/id"]}], False),
        ([{"derive": {"work": '"mail/work" + 1'}}, {"drop": ["MAIL", "user"]}], True),
    ],
)
def test_the_keys_of_objects_that_a_step_drops_are_nowhere(tmp_path, steps, is_later):
    (source := tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in PEOPLE))
    encoding = [{"vocabulary": "city"}]
    if is_later:
        made(source, source := "between", steps=encoding)
    dataset = made(source, steps=steps if is_later else [*encoding, *steps])
    assert not told("out")
    assert_serves(dataset, PEOPLE)


@pytest.mark.parametrize("leaving", [{"drop": ["mail", "user/to", "rank"]}, {"select": ["city", "user/id"]}])
def test_nor_are_those_that_a_join_brought(leaving):
    ranks = pa.DictionaryArray.from_arrays([0, 1], ["hidden-low", "hidden-high"], ordered=True)
    tables = PEOPLE, pa.table({"city": ["a", "b"], "rank": ranks})
    steps = [*({"join": {"table": table, "by": "city"}} for table in tables), leaving]
    dataset = made([{"city": "a"}, {"city": "b"}], steps=steps)
    assert not told("out")
    assert_serves(dataset, [{"city": "a", "user/id": 1}, {"city": "b", "user/id": 2}])


def test_the_fit_of_a_joined_column_stays_while_a_column_made_of_it_does():
    joining = {"join": {"table": [{"id": 1, "tag": "x"}, {"id": 2, "tag": "y"}], "by": "id"}}
    steps = [joining, {"vocabulary": "ta*"}, {"derive": {"next": "tag + 1"}}, {"drop": "tag"}]
    assert_serves(made([{"id": 1}, {"id": 2}], steps=steps), [{"id": 1, "tag": "x"}, {"id": 2, "tag": "y"}])


def test_a_rejected_row_names_only_the_keys_that_are_stored(tmp_path):
    good = {"user": {"tags": ["a"]}, "mail": {"hidden-1": [1]}}
    rows = [good, good | {"mail": {"hidden-1": "x"}}, good | {"user": {"tags": [["b"]]}}]
    (source := tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    schema = {"features": {"user/tags": {"type": "string", "shape": [-1]}}, "infer_others": True}
    made(source, steps=[{"vocabulary": "user/tags"}, {"drop": "mail"}], schema=schema, max_rejects=2)
    assert not told("out")
    rejects = map(json.loads, (tmp_path / "out" / "rejects.jsonl").read_text().splitlines())
    assert [each["column"] for each in rejects] == ["mail/<key>", "user/tags"]


@pytest.mark.parametrize("encoding", [{"hash": {"columns": "mail", "buckets": 9}}, {"vocabulary": "mail"}])
def test_nor_are_those_that_a_step_encoded_first(encoding):
    rows = [{"city": city, "mail": {f"hidden-{city}": "x", "work": 1}} for city in "ab"]
    made(rows, "between", steps=[encoding, {"vocabulary": "city"}])
    assert_serves(made("between", steps=[{"drop": "mail"}]), rows)
    assert not told("out")
    if "hash" in encoding:
        assert_serves(made(rows, "at-once", steps=[encoding, {"drop": "mail"}]), rows)
        assert not told("at-once")


@pytest.mark.parametrize(
    "leaving",
    [
        {"steps": [{"drop": ["mail", "user/to"]}]},
        {"select": "city,user/id"},
        {"steps": [{"dedup": {}}, {"group": {"by": "city", "first": "*"}}], "select": "city,user/id"},
        {"steps": [{"hash": {"columns": "mail", "buckets": 9}}], "select": "city,user/id"},
        {"steps": [{"derive": {"ids": '[1, "user/id"]'}}, {"pack": {"column": "ids", "length": 2}}]},
    ],
)
def test_nor_are_they_pinned_so_new_ones_stop_no_day(tmp_path, leaving):
    for span, row in enumerate(PEOPLE):
        (tmp_path / f"{span}.jsonl").write_text(json.dumps(row))
    days = backfill("{SPAN}.jsonl", "days/{SPAN}", span="0..1", workers=1, **leaving)
    assert [day.status for day in days] == ["written"] * 2
    assert not told("days")
    assert "user/id" in (tmp_path / "days" / "SPAN.schema.json").read_text()


@pytest.mark.parametrize(
    "steps",
    [
        [{"join": {"columns": "user/id"}}],
        [{"join": {"prefix": "p_"}}, {"drop": ["p_mail", "p_user/to"]}],
        [{"join": {"columns": "user/id"}}, {"join": {"columns": "mail/work"}}],
    ],
)
def test_nor_are_those_of_a_joined_table(tmp_path, steps):
    for span, row in enumerate(PEOPLE):
        (tmp_path / f"{span}.jsonl").write_text(json.dumps(row))
        write_csv(tmp_path / f"{span}.csv", [{"city": row["city"]}])
    table = {"table": "{SPAN}.jsonl", "by": "city"}
    steps = [{"join": table | step["join"]} if "join" in step else step for step in steps]
    days = backfill("{SPAN}.csv", "days/{SPAN}", span="0..1", workers=1, steps=steps)
    assert [day.status for day in days] == ["written"] * 2
    assert not told("days")
    (pin,) = (tmp_path / "days").glob("*.table-*.schema.json")
    taken = [step["join"].get("columns", "user/id") for step in steps if "join" in step]
    assert set(json.loads(pin.read_text())["schema"]["features"]) == {"city", *taken}


def test_the_categories_of_a_column_that_a_step_drops_are_nowhere():
    ranks = pa.DictionaryArray.from_arrays([0, 1], ["hidden-low", "hidden-high"], ordered=True)
    dataset = made(pa.table({"id": [1, 2], "rank": ranks}), steps=[{"drop": "rank"}])
    assert not told("out")
    assert_serves(dataset, [{"id": 1, "rank": "hidden-low"}])


def test_the_classes_of_a_label_that_a_step_drops_are_nowhere():
    label = {"type": "label", "names": ["hidden-a", "hidden-b"]}
    made(ROWS, "between", schema={"features": {"city": "string", "secret": label}})
    dataset = made("between", steps=[{"drop": "secret"}])
    assert not told("out")
    assert_serves(dataset, [ROWS[0], ROWS[1] | {"secret": 1}])
    made(
        ROWS,
        "encoded",
        schema={"features": {"city": "string", "secret": label}},
        steps=[{"vocabulary": "city"}],
    )
    assert_serves(made("encoded", "later", steps=[{"drop": "secret"}]))
    assert not told("later")


def test_an_export_of_some_columns_has_only_their_fits(first):
    export_parquet(shardwright.load(first), "all", os.path.abspath("city.parquet"), ["city"])
    lineage = Lineage.from_footer("", pq.read_metadata("city.parquet").metadata[FOOTER_KEY])
    stored = b"".join(content.read() for content in lineage.files.values()) + repr(lineage).encode()
    assert b"city" in stored and not any(sign in stored for sign in SIGNS)
    dataset = made("city.parquet")
    assert list(dataset.vocabulary("city")) == ["a", "b"]
    assert_serves(dataset)


def test_the_fit_of_a_column_stays_while_a_window_over_it_does():
    rows = [row | {"user": 1, "time": time} for time, row in enumerate(ROWS)]
    made(rows, "between", steps=FITS)
    window = {"history": {"by": "user", "time": "time", "values": {"last": "last(secret, 2)"}}}
    joining = {"join": {"table": [{"user": 1, "x": 2}], "by": "user"}}
    dataset = made("between", steps=[window, joining, DROP, {"group": {"by": "user"}}])
    assert told("out") == {b"hidden-"}
    assert len(dataset.vocabulary("last")) == 2


def test_a_packed_dataset_serves_all_but_what_a_blank_fit_would_make():
    rows = [row | {"input_ids": [5, 5], "attention_mask": [1, 0]} for row in ROWS]
    made(rows, "between", steps=[{"vocabulary": ["secret", "input_ids"]}, {"derive": {"next": "secret + 1"}}])
    renaming = {"features": {"renamed": {"type": "int64", "column": "secret"}}, "infer_others": True}
    packing = {"pack": {"column": "input_ids", "length": 2}}
    dataset = made("between", schema=renaming, steps=[{"drop": ["pay", "age"]}, packing])
    assert not told("out")
    for served in dataset, made("out", "copy"):
        assert served.preprocessor()(rows[0]) == {"city": "a", "input_ids": [2, 2], "attention_mask": [1, 0]}


def test_a_packed_dataset_serves_its_mask_after_a_join():
    row = {"id": 1, "input_ids": [5, 6], "attention_mask": [1, 0]}
    joining = {"join": {"table": [{"id": 1, "x": 2}], "by": "id"}}
    dataset = made([row], steps=[joining, {"pack": {"column": "input_ids", "length": 2}}])
    assert dataset.preprocessor()(row | {"x": 2}) == row
