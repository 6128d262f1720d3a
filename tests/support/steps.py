"""Running steps on a table in memory, as far as the rows that they leave."""

from dataclasses import dataclass

import apache_beam as beam
import numpy as np
import pyarrow as pa

from shardwright.errors import Notices
from shardwright.plan.input_spec import FileList, Origin
from shardwright.plan.scan import Scan
from shardwright.schema.files import load_schema, schema_to_dict
from shardwright.schema.infer.profile import profile_rows
from shardwright.schema.infer.resolve import resolve_schema, with_input_types
from shardwright.sources.listing.files import Listing
from shardwright.sources.options import ReadOptions
from shardwright.steps.registry import parse_steps
from shardwright.steps.stage import Conform, Stage
from shardwright.table.files import InputFile
from shardwright.table.held import HeldChunk, Piece
from shardwright.table.nested.flatten import flatten_batch
from shardwright.table.rows import Account, Rows
from shardwright.transforms.table import Outline, table_of
from tests.support.plans import run_plan

FILE = InputFile("input", 0, "")


@dataclass
class Stepped:
    scan: Scan
    rows: list  # As dicts, in input order, with values as the steps leave them.
    splits: list  # Of each row. None where the writer would assign it by its content.
    account: Account
    places: list  # Of each row: its id, and its part.

    @property
    def types(self):
        return schema_to_dict(self.scan.schema)["features"]

    @property
    def errors(self):
        return [str(bad) for bad in sorted(self.account.rejected, key=lambda bad: bad.row)]

    @property
    def notices(self):
        return "\n".join(self.account.notices.lines())

    @property
    def operator(self):
        """That of the last step."""
        return next(stage.operator for stage in reversed(self.scan.stages) if stage.step)

    @property
    def remarks(self):
        """Those of the last step."""
        return self.operator.remarks(
            self.account.steps[sum(bool(each.step) for each in self.scan.stages) - 1]
        )

    def column(self, name):
        return [row[name] for row in self.rows]


def run_steps(table, *steps, chunk_rows=1000, schema=None, **split_options):
    """`table` is what `pa.table` takes, or a list of dicts. A step is an object, a mapping or YAML."""
    table = pa.Table.from_pylist(table) if isinstance(table, list) else pa.table(table)
    whole = Rows(flatten_batch(table), np.arange(len(table)), FILE, file_rows=len(table))
    chunks = [whole.take(slice(start, start + chunk_rows)) for start in range(0, len(table), chunk_rows)]
    notices, declared = (
        Notices(),
        schema
        and load_schema(schema if "features" in schema else {"features": schema, "infer_others": True}),
    )
    typed = with_input_types(resolve_schema(declared, profile := profile_rows(whole), notices), profile)
    origin = Origin(Listing((), ReadOptions()), FileList([FILE]), {})
    scan = Scan(((Stage(Conform(typed), typed),),), notices, tuple(whole.columns), origin=origin)
    held = [HeldChunk((Piece.of(rows, None),)) for rows in reversed(chunks)]

    def read(pipeline, setting):
        start = pipeline | beam.Impulse()
        chunks, scans = (
            start | name >> beam.FlatMap(lambda _, values: values, values)
            for name, values in (("Chunks", held), ("Scan", [scan]))
        )
        return table_of(chunks, scans, Outline(setting.runtime))

    outcome, found = run_plan(read, parse_steps(steps), **split_options), []
    for rows in outcome.batches:
        parts = [0] * len(rows) if rows.parts is None else rows.parts.tolist()
        splits = [None] * len(rows) if rows.splits is None else rows.splits.to_pylist()
        found += zip(rows.ids.tolist(), parts, pa.table(rows.columns).to_pylist(), splits, strict=True)
    account = outcome.account
    assert account.read == len(table) == len(found) + len(account.rejected) + account.dropped - account.added
    found.sort(key=lambda row: row[:2])
    return Stepped(
        outcome.scan,
        [row[2] for row in found],
        [row[3] for row in found],
        account,
        [row[:2] for row in found],
    )
