import datetime as dt
import functools
import pickle
import random
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from shardwright import DataError, UsageError
from shardwright.pipelines import convert
from shardwright.steps.map import calls
from shardwright.steps.map.step import RowMap
from shardwright.table.nested.flatten import rows_from_dicts
from tests.support.examples import convert_files, write_parquet, write_text


@pytest.fixture
def table(tmp_path):
    return write_text(tmp_path, "n,word\n0,a\n1,\n2,c\n3,d\n", "input.csv")


@pytest.mark.parametrize("chunk_bytes", [4, 1000])
def test_none_one_or_several_rows(table, chunk_bytes):
    def repeat(row):
        return row if row["n"] == 1 else ({"n": row["n"], "copy": {"of": i / 2}} for i in range(row["n"]))

    result = convert_files(table, map=repeat, chunk_bytes=chunk_bytes)
    assert result.types == {"n": "int64", "word": "string", "copy/of": "float32"}
    assert result.places == [(1, 0), (2, 0), (2, 1), (3, 0), (3, 1), (3, 2)]
    assert result.column("copy/of") == [None, [0], [0.5], [0], [0.5], [1]]
    assert (result.dropped, result.added) == (1, 3)


def test_a_map_sees_python_values_with_all_their_digits(tmp_path):
    when = dt.datetime(2024, 1, 2, tzinfo=dt.UTC)
    row = {"x": 0.1, "when": when, "tags": ["a"], "flag": False}
    path = write_parquet(
        tmp_path, {name: [value, None] for name, value in row.items()} | {"s": [{"k": 1}, None]}
    )
    expected = [row | {"s/k": 1}, dict.fromkeys([*row, "s/k"])]
    result = convert_files(path, map=lambda given: {"k": expected.index(given)}, schema={"k": "int64"})
    assert result.column("k") == [[0], [1]]


def test_exceptions_and_bad_results_are_bad_rows_with_their_place(table):
    def fragile(row):
        yield {"size": len(row["word"])}
        yield {0: None, 2: {"size": {1}}, 3: {"size": "x"}}[row["n"]]

    result = convert_files(table, map=fragile, schema={"size": "int64"})
    assert result.places == [(0, 0), (2, 0), (3, 0)]
    assert [(bad.line, bad.raw) for bad in result.rejected] == [(3, "1,"), (4, "2,c"), (5, "3,d")]
    assert "the map raised TypeError, found \"object of type 'NoneType' has no len()\"" in result.errors[0]
    assert f"at test_map.py, line {fragile.__code__.co_firstlineno + 1}." in result.errors[0]
    assert "type set" in result.errors[1] and "expected a whole number" in result.errors[2]
    assert "expected a row of named values" in convert_files(table, map=str, schema={"n": "int64"}).errors[0]


def test_a_map_that_fails_on_every_row_shows_its_exception(table):
    with pytest.raises(DataError, match=r"input\.csv, line 2: the map raised KeyError, found 'wrod'"):
        convert_files(table, map=lambda row: row["wrod"], chunk_bytes=4)


@pytest.mark.parametrize("chunk_bytes", [4, 1000])
def test_the_batch_form_gives_what_the_row_form_gives(table, chunk_bytes):
    def by_row(row):
        return [{"share": 6 // row["n"]}] * 2 if row["word"] else None

    def by_batch(batch):
        kept = pa.Table.from_batches([batch, batch]).drop_null()
        return {"share": pc.divide(6, kept["n"]), "__row__": kept["__row__"]}

    rows, batches = (
        convert_files(table, map=by_row),
        convert_files(table, map=by_batch, batches=True, chunk_bytes=chunk_bytes),
    )
    assert batches.column("share") == [[3], [3], [2], [2]]
    assert (batches.payloads, batches.places, batches.dropped, batches.added) == (
        rows.payloads,
        rows.places,
        1,
        2,
    )
    assert "line 2: the map raised ArrowInvalid, found 'divide by zero'" in batches.errors[0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch: batch.drop_null().select(["n"]), "must keep the column '__row__'"),
        (lambda batch: {"__row__": [99]}, "must keep the column '__row__'"),
        (
            lambda batch: {"x": pc.subtract(batch["n"], pc.mean(batch["n"]))},
            "another result alone than in a batch",
        ),
        (lambda batch: {"x": batch["n"][::-1]}, "another result alone than in a batch"),
        (lambda batch: batch["n"], "returned a Int64Array"),
    ],
)
def test_a_batch_map_that_would_depend_on_the_chunks_is_refused(table, function, message):
    with pytest.raises(UsageError, match=message):
        convert_files(table, map=function, batches=True)


def test_a_random_batch_map_is_allowed_and_a_broken_one_stops_at_once(tmp_path):
    path, rng = write_parquet(tmp_path, {"n": range(5000)}), random.Random(0)
    assert (
        len(convert_files(path, map=lambda b: {"x": [rng.random() for _ in b["n"]]}, batches=True).payloads)
        == 5000
    )
    with pytest.raises(DataError, match=r"The map raised KeyError.*whatever the rows"):
        convert_files(path, map=lambda batch: batch["absent"], batches=True)


def test_values_are_taken_as_they_are_yielded(table):
    buffer, raw, boxed = np.zeros(2, np.int64), bytearray(1), np.empty(1, object)

    def growing(row):
        history, nested = [], {"seen": {"last": -1}}
        boxed[0] = history
        for item in range(3 if row["n"] == 0 else 0):
            buffer[:], raw[0] = item, item
            yield {"history": history, "buffer": buffer, "raw": raw, "n": nested, "boxed": boxed}
            history.append(item)
            nested["seen"]["last"] = item

    result = convert_files(table, map=growing)
    assert result.column("history") == result.column("boxed/ragged_flat_values") == [[], [0], [0, 1]]
    assert result.column("buffer") == [[0, 0], [1, 1], [2, 2]]
    assert result.column("raw") == [[b"\0"], [b"\1"], [b"\2"]]
    assert result.column("n/seen/last") == [[-1], [0], [1]]


def test_a_buffer_that_a_map_returns_may_be_filled_again(table):
    buffer = np.zeros(4, np.int64)

    def by_row(row):
        buffer[0] = row["n"]
        return {"n": buffer[:1]}

    def by_batch(batch):
        buffer[: len(batch)] = batch["n"]
        return {"n": buffer[: len(batch)]}

    assert convert_files(table, map=by_row).column("n") == [[0], [1], [2], [3]]
    assert convert_files(table, map=by_batch, batches=True).column("n") == [[0], [1], [2], [3]]


def test_a_row_that_holds_itself_is_a_bad_row(table):
    def circular(row):
        row["self"] = row if row["n"] == 1 else None
        return row

    (error,) = convert_files(table, map=circular, schema={"n": "int64"}).errors
    assert "line 3" in error and "nested more than" in error


HARM = "Column 'v' does not reach the map as text, so feature "


@pytest.mark.parametrize("batches", [False, True])
@pytest.mark.parametrize(
    "cells", [["1.10", "2.5"], ["9007199254740993", "0.5"], ["NA", "1"], ["TRUE", "false"]]
)
def test_a_declared_string_reaches_a_map_as_it_is_written(tmp_path, cells, batches):
    path = write_text(tmp_path, f"k,v\n1,{cells[0]}\n2,{cells[1]}\n", "input.csv")
    job = {"map": lambda given: given, "batches": batches, "schema": {"k": "string", "v": "string"}}
    as_text = convert_files(path, **job)
    assert (as_text.column("v"), as_text.notices) == ([[cell.encode()] for cell in cells], "")


def test_lost_text_is_followed_to_another_name_and_to_an_integer(tmp_path):
    path = write_text(tmp_path, "v\n9007199254740993\n0.5\n", "input.csv")
    for kind in ("string", "int64"):
        with pytest.raises(UsageError, match=f"{HARM}'w'.* --all-text"):
            convert_files(path, map=lambda row: {"w": row["v"]}, schema={"w": kind})
    path = write_text(tmp_path, '{"v": 9007199254740993}\n{"v": 0.5}\n')
    result = convert_files(path, map=lambda row: row, schema={"v": "string"})
    assert [bad.fault.reason for bad in result.rejected] == ["float64 would change the integer"]


def test_a_map_that_formats_or_changes_numbers_gets_numbers_and_no_notice(tmp_path):
    path = write_text(tmp_path, "v\n1.10\n2.5\n", "input.csv")
    for change, stored in [("{:.3f}".format, [b"1.100"]), (lambda number: 2 * number, [b"2.2"])]:
        result = convert_files(path, map=lambda row, f=change: {"w": f(row["v"])}, schema={"w": "string"})
        assert (result.column("w")[0], result.notices) == (stored, "")


def test_a_fan_out_is_passed_on_as_it_comes(monkeypatch):
    monkeypatch.setattr(calls, "PIECE_BYTES", 100_000)
    called = []

    def fan_out(row):
        called.append(row["n"])
        return ({"text": "x" * 1000} for _ in range(60))

    pieces = RowMap.load(fan_out, False).apply(rows_from_dicts([{"n": n} for n in range(9)]))
    first = next(pieces)
    assert called == [0, 1]
    places = [place for each in (first, *pieces) for place in zip(each.numbers, each.parts, strict=True)]
    assert places == [(n, part) for n in range(9) for part in range(60)]


@pytest.mark.parametrize(
    ("form", "schema", "budget", "most_calls"),
    [
        ("map_batches", None, 0, 20),
        ("map_batches", {"features": {"n": "int64"}}, 10, 60),
        ("map", None, "1%", 600),
        ("map", {"features": {"n": "int64"}}, 0, 1),
    ],
)
def test_a_broken_map_stops_once_the_budget_is_spent(tmp_path, form, schema, budget, most_calls):
    log = tmp_path / "calls"

    def broken(given):
        with open(log, "a") as file:
            file.write(".")
        return given if form == "map_batches" and not len(given) else 1 / 0

    path = write_parquet(tmp_path, {"n": range(20_000)})
    with pytest.raises(DataError, match=r"row 1: the map raised ZeroDivisionError"):
        convert(path, tmp_path / "out", schema=schema, max_rejects=budget, workers=1, **{form: broken})
    assert len(log.read_text()) <= most_calls


def test_the_first_bad_row_is_reported_whichever_stage_finds_it(tmp_path):
    path = write_text(tmp_path, "n,m\n" + "1,1\n" * 100 + "0,1\n" + "1,1\n" * 100 + "1,1,1\n", "input.csv")
    with pytest.raises(DataError, match=r"line 102: the map raised ZeroDivisionError"):
        convert(path, tmp_path / "out", map=lambda row: {"n": 1 // row["n"]})


def test_a_timestamp_with_no_zone_reaches_a_map_as_utc(tmp_path):
    path = write_parquet(tmp_path, {"at": [dt.datetime(2024, 1, 2, 3)]})
    result = convert_files(path, map=lambda row: {"seen": row["at"].isoformat()})
    assert result.column("seen") == [[b"2024-01-02T03:00:00+00:00"]]


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    main = "import dataclasses, functools\nimport tools.scale\n"
    main += "@dataclasses.dataclass\nclass Box:\n    n: 'int'\n"
    main += "@functools.cache\ndef one():\n    from offsets import ONE\n    return ONE\n"
    main += "def clean(row):\n"
    main += "    return {'n': tools.scale.times(Box(row['n']).n) + one()}\n"
    main += "LIMIT = 3"
    files = {"maps.py": main, "offsets.py": "ONE = 1", "tools/base.py": "FACTOR = 10", "broken.py": "\n1 / 0"}
    files["tools/scale.py"] = "from . import base\ndef times(n):\n    return n * base.FACTOR"
    for name, source in files.items():
        write_text(folder, source, name)
    monkeypatch.chdir(folder)
    return folder


def _result(row_map):
    return next(row_map.apply(rows_from_dicts([{"n": 2}]))).columns["n"][0].as_py()


def _scaled(factor, row):
    return {"n": row["n"] * factor}


def test_a_map_reaches_a_worker_that_lacks_its_modules(project, monkeypatch):
    maps = [
        RowMap.load(spec, False)
        for spec in ("maps:clean", f"{project}/maps.py:clean", functools.partial(_scaled, 4))
    ]
    monkeypatch.chdir(project.parent)
    shutil.rmtree(project)
    worker = """
import pickle, sys
from shardwright.table.nested.flatten import rows_from_dicts
rows = rows_from_dicts([{"n": 2}])
print([next(m.apply(rows)).columns["n"][0].as_py() for m in pickle.load(sys.stdin.buffer)])
"""
    done = subprocess.run([sys.executable, "-c", worker], input=pickle.dumps(maps), capture_output=True)
    assert done.stdout.strip() == b"[21, 21, 8]", done.stderr


def test_the_fingerprint_and_the_code_follow_every_edit(project):
    before = RowMap.load("maps:clean", False)
    assert RowMap.load("maps.py:clean", False).fingerprint == before.fingerprint
    write_text(project, "FACTOR = 20", "tools/base.py")
    after = RowMap.load("maps:clean", False)
    assert after.fingerprint != before.fingerprint
    assert (_result(pickle.loads(pickle.dumps(before))), _result(after)) == (21, 41)
    assert "maps" not in sys.modules
    assert len({RowMap.load(functools.partial(_scaled, n), False).fingerprint for n in (1, 2, 2)}) == 2
    assert _result(RowMap.load("copy:copy", False)) == 2


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("maps", "Expected MODULE:FUNCTION"),
        ("absent:f", "there is no module 'absent'"),
        ("absent.py:f", "there is no file"),
        ("maps:claen", "Did you mean 'clean'"),
        ("maps:LIMIT", "not a function"),
        ("maps:one", "must take one argument"),
        ("broken:f", r"ZeroDivisionError: division by zero at broken\.py, line 2"),
    ],
)
def test_a_map_that_cannot_be_loaded(project, spec, message):
    with pytest.raises(UsageError, match=message):
        RowMap.load(spec, False)
