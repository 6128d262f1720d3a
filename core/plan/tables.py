"""The other tables of a job, in which its steps look rows up, and the check of the keys that match them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright import storage
from shardwright.dataset.manifest import ColumnRules, InputRules
from shardwright.errors import Notices, UsageError, excerpt
from shardwright.plan.input_spec import InputSpec, Origin
from shardwright.plan.keeping import deciding_columns
from shardwright.plan.plan import Plan, plan_of
from shardwright.plan.scan import Scan
from shardwright.schema.cells.numbers import FINITE, WHOLE
from shardwright.schema.cells.parse import trimmed
from shardwright.schema.conform.casts import convert_column
from shardwright.schema.conform.rows import find_column
from shardwright.schema.files import is_inline
from shardwright.schema.model import Feature, Schema
from shardwright.sources.listing.files import Input
from shardwright.sources.options import TableOptions, spelled
from shardwright.splits.options import SplitOptions
from shardwright.steps.joined.events import Ends
from shardwright.steps.joined.matcher import NUMBERS
from shardwright.steps.joined.step import Joining, OtherTable
from shardwright.steps.keys import key_text
from shardwright.steps.needed import ANY_KEY, is_unjoined_key, with_stand_ins
from shardwright.steps.nodes import JobStep, PerBatch
from shardwright.steps.patterns import is_picked
from shardwright.steps.stage import Stage
from shardwright.table.arrays import decoded, to_mask
from shardwright.table.files import CellStyle, InputFile
from shardwright.table.rows import Fault, Rows, error_at


def table_in(step: JobStep) -> OtherTable | None:
    return step.table if isinstance(step, Joining) else None


def inputs_of(table: OtherTable) -> list[Input]:
    if table.is_in_memory:
        raise UsageError(
            "Only `convert` takes a table in memory. Write it as Parquet, and give its location."
        )
    return [Input.parse(each, table.folder) for each in table.inputs]


def options_of(table: OtherTable) -> TableOptions:
    given = TableOptions.parsed(table.options)
    if isinstance(schema := given.get("schema"), str) and not is_inline(schema):
        given["schema"] = storage.locate(schema, table.folder)
    if not table.is_own and (refused := given.keys() & {"map", "map_batches", "depends_on"}):
        raise UsageError(f"The `table` of a step takes no `{min(refused)}`. Convert that table first.")
    given["file_root"] = tuple(storage.locate(each, table.folder) for each in given.get("file_root", ()))
    return TableOptions(**given)


@dataclass(frozen=True)
class TableSpec:
    spec: InputSpec
    plan: Plan
    tables: Tables  # Those of its own steps.
    is_own: bool


@dataclass(frozen=True)
class Tables:
    by_step: Mapping[int, TableSpec] = field(default_factory=dict)

    @classmethod
    def of(cls, steps: Sequence[JobStep], output: str | None = None, own: InputSpec | None = None) -> Tables:
        """`own` is the job's input, by whose pins its neighbouring days are read."""
        found, markers = {}, own.listing.markers if own else ()
        for number, step in enumerate(steps):
            if isinstance(step, Joining) and (table := step.table):
                pins, fitted = (table.read_pins() if table.read_pins else None), None
                if own and table.is_own:
                    pins, fitted = own.pins, own.fitted
                try:
                    spec = InputSpec.of(inputs_of(table), options_of(table), output, markers, pins, fitted)
                except UsageError as error:
                    raise step.refusal(f"in `table`: {error}") from None
                plan = plan_of(table.steps, SplitOptions(), spec.nodes())
                plan = replace(plan, times=tuple(step.their_times), keys=tuple(step.by.values()))
                found[number] = TableSpec(spec, plan, cls.of(table.steps, output, own), table.is_own)
        return cls(found)

    def listed(self, notices: Notices, first: int) -> Tables:
        """Their files are numbered from `first` on, so that all rows of a job have ids of their own."""
        found = {}
        for number, table in self.by_step.items():
            # The neighbouring days may be regrouped, which finds a row's file by its place in their list.
            spec = table.spec.listed(notices, 0 if table.is_own else first)
            tables = table.tables.listed(notices, first := first + spec.files.count)
            found[number] = replace(table, spec=spec, tables=tables)
            first += len(tables.files)
        return Tables(found)

    def specs(self) -> Iterator[InputSpec]:
        for table in self.by_step.values():
            yield from (table.spec, *table.tables.specs())

    @property
    def files(self) -> list[InputFile]:
        return [file for spec in self.specs() for file in spec.files.all]

    @property
    def recipe(self) -> dict[str, Any]:
        """How each is read. The job's own rows are read as its options say."""
        others = ((number, table.spec.recipe) for number, table in self.by_step.items() if not table.is_own)
        read = {f"step {number + 1}": recipe for number, recipe in others if recipe}
        return {"tables": read} if read else {}


def with_tables(scan: Scan, plan: Plan, theirs: Mapping[int, Scan]) -> tuple[Scan, Plan]:
    """Once the tables are surveyed: the steps know their schemas, and the scan their files and notices."""
    steps, notices, origins = list(plan.steps), Notices(), list[Origin]()
    deciding = deciding_columns(plan.options)
    notices.merge(scan.notices)
    for number, other in theirs.items():
        step = cast(Joining, steps[number])
        step = steps[number] = step.with_table(schema=other.schema, rules=rules_of(other))
        if not step.is_own:
            unused = (name for name in other.columns if is_unjoined_key(steps, deciding, [number], name))
            stand_ins = {name: f"{name.partition('/')[0]}/{ANY_KEY}" for name in unused}
            for line in with_stand_ins(other.notices.lines(), stand_ins):
                notices.add(f"In the table of step {number + 1}: {line}")
        read = (each for each in (other.origin, *other.others) if each)
        origins += (replace(each, pins=None) if step.is_own else each for each in read)
    return replace(scan, notices=notices, others=tuple(origins)), replace(plan, steps=tuple(steps))


def rules_of(scan: Scan) -> InputRules:
    """Where files differ in what was guessed of them, most decide. A joined column keeps its table's."""
    rules = InputRules(columns={})
    if origin := scan.origin:
        usual = dict(sorted(origin.guesses, key=lambda guess: (origin.guesses[guess][1], guess)))
        thousands = "".join(map(spelled, usual.get("thousands", "none").split(" and ")))
        cells = CellStyle(usual.get("decimal", "."), thousands) if usual.get("format") == "csv" else None
        own = cells, origin.listing.options.missing, usual.get("trim") == "true"
        kinds = (each for f in origin.files.all if f.database for each in f.database.respelled.items())
        rules = InputRules(*own, columns={name.casefold(): ColumnRules(*own, kind) for name, kind in kinds})
    for stage in scan.stages:
        if isinstance(step := stage.step, Joining):
            schema, theirs = (step.table.schema, step.table.rules) if step.table else (stage.schema, rules)
            for each in step.aggregates(schema):
                read = theirs.of(each.source.source) if isinstance(each, Ends) else ColumnRules(rules.cells)
                if read != rules.of(each.feature.name):
                    rules.columns[each.feature.name.casefold()] = read
    return rules


def with_keys_checked(scan: Scan, plan: Plan) -> Scan:
    """Stops a job whose keys would change as their text is read as numbers, as 1.10 becomes 1.1."""
    if not (scan.origin and scan.reading and (held := scan.reading.declared)) or scan.origin.map_input:
        return scan
    keys = list(plan.keys)
    for step in reversed(plan.steps):
        if step.effects.derives:
            keys = [name for name in keys if not is_picked(name, list(step.effects.changes))]
        elif isinstance(step, Joining):
            keys = [*keys, *step.by, *(step.by.values() if step.is_own else ())]
    flags = held.inferred_numbers
    checked = {
        f: flags[f.name] & FINITE == WHOLE
        for f in held.features
        if f.name in flags and f.type in NUMBERS and not f.shape and is_picked(f.name, keys)
    }
    if not checked:
        return scan
    # A source leaves as text a column that is wanted as two types.
    twins = (Feature(f"{f.name} as text", "string", column=f.source) for f in checked)
    declared = replace(held, features=(*held.features, *twins))
    nodes = ((Stage(PerBatch(_check_keys, checked), Schema(())), *scan.nodes[0]), *scan.nodes[1:])
    return replace(scan, nodes=nodes, reading=replace(scan.reading, declared=declared))


def _check_keys(rows: Rows, checked: Mapping[Feature, bool]) -> Rows:
    """`checked` says of each whether all its cells end in .0, as pandas writes integers with gaps."""
    for feature, is_padded in checked.items():
        if (name := find_column(rows, feature.source)) is None or name not in rows.cells:
            continue
        numbers, _ = convert_column(rows.columns[name], rows.cells[name], feature, Notices())
        cells, keys = trimmed(decoded(rows.columns[name]).cast(pa.string())), key_text(numbers)
        keys = keys.cast(pa.string())
        expected = pc.binary_join_element_wise(keys, ".0", "") if is_padded else keys
        for at in np.flatnonzero(to_mask(pc.not_equal(cells, expected)))[:1].tolist():
            fault = Fault(
                f"the column is inferred as numbers, which would make this cell the key {keys[at]}",
                name,
                excerpt(cells[at].as_py()),
                "In the schema of its table, declare it as string to match texts, or as "
                f"{feature.type.replace('float32', 'float64')} to match numbers.",
            )
            raise error_at(rows, at, fault)
    return rows
