"""Reading text files as a job does, without Beam."""

import os
from dataclasses import dataclass

from shardwright.errors import Notices
from shardwright.schema.conform.rows import conform
from shardwright.schema.files import load_schema
from shardwright.schema.infer.profile import Profile
from shardwright.schema.infer.resolve import resolve_schema
from shardwright.sources.formats.csv.header import refuse_headless
from shardwright.sources.formats.csv.source import CsvSource
from shardwright.sources.model import CHUNK_BYTES, Reading
from shardwright.sources.options import ReadOptions
from shardwright.storage import store_for
from shardwright.table.files import InputFile


@dataclass
class Table:
    types: dict
    rows: list
    numbers: list
    lines: list
    rejected: list
    notices: str
    guesses: dict

    def column(self, name):
        return [row[name] for row in self.rows]


def input_file(path, index=0):
    stat = store_for(os.fspath(path)).stat(os.fspath(path))
    return InputFile(stat.url, stat.size, stat.version, index)


def read_files(*paths, source=None, schema=None, chunk_bytes=CHUNK_BYTES, **options):
    source, notices, profile = source or CsvSource(), Notices(), Profile()
    declared = (
        None if schema is None else load_schema(schema if "features" in schema else {"features": schema})
    )
    reading = Reading(ReadOptions.of(options), declared, chunk_bytes=chunk_bytes)
    chunks = []
    for index, path in enumerate(paths):
        planned = source.plan(input_file(path, index), reading)
        settled = source.combine([(chunk, source.survey(chunk, reading)) for chunk in planned], reading)
        chunks += settled.chunks
        profile = profile.merge(settled.profile)
        notices.merge(settled.notices)
    refuse_headless(profile, reading)
    resolved = resolve_schema(declared, profile, notices)
    table = Table({f.name: f.type for f in resolved.features}, [], [], [], [], "", settled.guesses)
    for chunk in chunks:
        for rows in source.read(chunk, Reading(reading.options, resolved), notices):
            typed = conform(rows, resolved, notices)
            for column in typed.columns.values():
                column.validate(full=True)
            values = [column.to_pylist() for column in typed.columns.values()]
            table.rows += [dict(zip(typed.columns, row, strict=True)) for row in zip(*values, strict=True)]
            table.numbers += typed.numbers.tolist()
            table.lines += typed.lines.tolist()
            table.rejected += typed.rejected
    assert len(table.rows) + len(table.rejected) == sum(chunk.rows for chunk in chunks)
    table.rejected.sort(key=lambda bad: bad.row)
    table.notices = "\n".join(notices.lines())
    return table


def read_text(folder, content, **options):
    path = folder / "input.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_files(path, **options)
