import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardwright.errors import Notices
from shardwright.schema.infer.resolve import resolve_schema
from shardwright.sources.model import Reading
from shardwright.sources.options import ReadOptions
from shardwright.sources.survey import read_chunk, survey_first_rows
from tests.support.jobs import write_csv
from tests.support.text_files import input_file

ROWS = [{"id": i, "text": f"two\n{i},lines", "late": i if i < 25 else "word"} for i in range(40)]


def written(path):
    if path.name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist([row | {"late": 1} for row in ROWS]), path, row_group_size=7)
    elif ".csv" in path.name:
        write_csv(path, ROWS)
    else:
        path.write_text("".join(f"{json.dumps(row)}\n" for row in ROWS))
    if path.name.endswith(".gz"):
        path.write_bytes(gzip.compress(path.read_bytes()))
    return path


def first_rows(paths, limit, chunk_bytes=10**6):
    reading = Reading(ReadOptions(limit=limit), chunk_bytes=chunk_bytes)
    chunks, findings = survey_first_rows(
        [input_file(path, index) for index, path in enumerate(paths)], reading
    )
    batches = [rows for chunk in chunks for rows in read_chunk(chunk, reading, Notices())]
    ids = [int(id) for rows in batches for id in rows.columns["id"].to_pylist()]
    types = {
        feature.name: feature.type for feature in resolve_schema(None, findings.profile, Notices()).features
    }
    return ids, types, [bad.row for rows in batches for bad in rows.rejected]


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.jsonl", "t.jsonl.gz", "t.parquet"])
@pytest.mark.parametrize("chunk_bytes", [13, 100, 10**6])
def test_exactly_the_first_rows_are_read_and_typed(tmp_path, name, chunk_bytes):
    path = written(tmp_path / name)
    for limit in (1, 7, 25, 26, 40, 43, 100):
        ids, types, _ = first_rows([path, path], limit, chunk_bytes)
        assert ids == (list(range(40)) * 2)[:limit]
        assert types["late"] == ("string" if limit > 25 and "parquet" not in name else "int64")


def test_bad_rows_count_and_what_lies_beyond_is_never_met(tmp_path):
    (tmp_path / "a.csv").write_text("id,x\n0,a\n1,b,c\n2,d\n3,e,f\n" + "4,g\n" * 50_000 + '5,"never closed')
    (tmp_path / "b.parquet").write_text("damaged")
    ids, _, bad = first_rows([tmp_path / "a.csv", tmp_path / "b.parquet"], 3)
    assert (ids, bad) == ([0, 2], [1])
