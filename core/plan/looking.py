"""The two looks at the rows that a schema alone cannot spare a job. Each reads only if it has a question.

Before the plan is bound: what does the text spell that steps and rules compare? After its passes: does
float32 hold what `derive` has made?
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

import pyarrow as pa

from shardwright.base.vectors import harmed_by_float32
from shardwright.plan.plan import Plan
from shardwright.plan.scan import Scan
from shardwright.schema.cells.times import names_zone
from shardwright.schema.infer.meanings import TextProfile, with_meanings
from shardwright.schema.model import Meaning, Schema
from shardwright.steps.conform import Conform
from shardwright.steps.features import as_float64
from shardwright.steps.fitted.columnwise import as_doubles, finite, scalars_of
from shardwright.steps.map.step import RowMap
from shardwright.steps.patterns import is_picked
from shardwright.steps.stage import Stage
from shardwright.table.rows import Rows


@dataclass
class Seen:
    texts: dict[str, TextProfile] = field(default_factory=dict)
    flagged: set[str] = field(default_factory=set)  # Times that name a zone, or floats that float32 harms.

    def merge(self, other: Self) -> Self:
        for name, profile in other.texts.items():
            self.texts[name] = self.texts[name].merge(profile) if name in self.texts else profile
        self.flagged |= other.flagged
        return self


@dataclass(frozen=True)
class TextLook:
    """Each is names or globs of the input's columns."""

    by_value: tuple[str, ...]
    zones: tuple[str, ...]
    in_rules: tuple[str, ...]  # Those that a rule may read though the schema leaves them out.

    title = "Reading what text spells"

    @classmethod
    def of(cls, plan: Plan) -> Self | None:
        by_value, zones = list[str](), list[str]()
        for _, condition in plan.options.split_where:
            from shardwright.steps.sql.expression import effects_of  # It imports DuckDB.

            effects = effects_of([condition], "--split-where")
            by_value, zones = [*by_value, *effects.by_value], [*zones, *effects.zones]
        in_rules, by_value = tuple(by_value), [*by_value, *plan.times]
        for effects in (step.effects for step in reversed(plan.steps)):
            for wanted, own in ((by_value, effects.by_value), (zones, effects.zones)):
                wanted += own
                for name, sources in reversed(list(effects.changes.items())):
                    wanted += sources if is_picked(name, wanted) and not effects.is_own else ()
        return cls(tuple(set(by_value)), tuple(set(zones)), in_rules) if by_value or zones else None

    def scan(self, scan: Scan) -> Scan | None:
        """As far as the schema. A map that is not held must not run twice, so its text goes unseen."""
        typed, left_out, times = self._columns(scan)
        if not (typed or left_out or times) or any(isinstance(s.operator, RowMap) for s in scan.stages):
            return None
        stages = [next(stage for stage in scan.stages if type(stage.operator) is Conform)]
        if left_out or times:
            from shardwright.steps.splitting.rules import KeepForRules

            stages.insert(0, Stage(KeepForRules((*left_out, *times.values()), as_text=True), Schema(())))
        reading = scan.reading and dataclasses.replace(scan.reading, also=tuple(left_out))
        return dataclasses.replace(scan, nodes=(tuple(stages),), reading=reading)

    def see(self, batches: Iterator[Rows], scan: Scan) -> Seen:
        seen, (typed, left_out, times) = Seen(), self._columns(scan)
        for rows in batches:
            as_read = {name.column: values for name, values in rows.hidden.items()}
            texts = {name: scalars_of(rows.columns[name]) for name in typed}
            texts |= {name: as_read[name] for name in left_out}
            zoned = {name for name, source in times.items() if names_zone(as_read[source])}
            seen.merge(Seen({name: TextProfile.of(text) for name, text in texts.items()}, zoned))
        return seen

    def answer(self, seen: Seen, scan: Scan) -> Scan:
        if self.scan(scan) is None:
            return scan
        pin = scan.origin.pin if scan.origin else None
        found = {name: Meaning("timestamp", is_zoned=name in seen.flagged) for name in self._columns(scan)[2]}
        for name, profile in seen.texts.items():
            if meaning := profile.meaning(pin.day_first.get(name) if pin else None):
                found[name] = meaning
        nodes = tuple(
            tuple(dataclasses.replace(stage, schema=with_meanings(stage.schema, found)) for stage in stages)
            for stages in scan.nodes
        )
        origin = scan.origin and dataclasses.replace(scan.origin, pin=pin and pin.with_spellings(found))
        return dataclasses.replace(scan, nodes=nodes, origin=origin, meanings=found)

    def _columns(self, scan: Scan) -> tuple[list[str], list[str], dict[str, str]]:
        """Features of text, columns that have no feature, and the sources of times that came as text."""
        single = [feature for feature in scan.schema.features if not feature.shape]
        texts = (f for f in scan.schema.features if f.type == "string" and not f.weight_separator)
        typed = [f.name for f in texts if is_picked(f.name, self.by_value)]
        named = {feature.name.casefold() for feature in scan.schema.features}
        left_out = [n for n in scan.columns if n.casefold() not in named and is_picked(n, self.in_rules)]
        times = (
            f for f in single if f.type == "timestamp" and not f.meaning and is_picked(f.name, self.zones)
        )
        return typed, left_out, {feature.name: feature.source for feature in times}


@dataclass(frozen=True)
class FloatLook:
    derived: tuple[str, ...]  # The columns that `derive` makes, and that no fitted step changes afterwards.

    title = "Weighing derived numbers"

    @classmethod
    def of(cls, plan: Plan) -> Self | None:
        derived = list[str]()
        for task in (task for node in plan.nodes for task in node.tasks):
            if task.effects.derives:
                derived += task.effects.changes
            elif task.step and task.effects.is_encoding:
                derived = [name for name in derived if not is_picked(name, task.effects.changes)]
        return cls(tuple(derived)) if derived else None

    def scan(self, scan: Scan) -> Scan | None:
        """No further than the last `derive`, since what follows may be dear."""
        if not self._columns(scan):
            return None
        places = (
            (at, n)
            for at, stages in enumerate(scan.nodes)
            for n, s in enumerate(stages)
            if s.name == "derive"
        )
        at, last = max(places)
        if at < scan.done:
            return dataclasses.replace(scan, nodes=scan.nodes[: scan.done + 1])
        return dataclasses.replace(scan, nodes=(*scan.nodes[:at], scan.nodes[at][: last + 1]))

    def see(self, batches: Iterator[Rows], scan: Scan) -> Seen:
        names = self._columns(scan)
        return Seen(flagged={name for rows in batches for name in names if _is_harmed(rows.columns[name])})

    def answer(self, seen: Seen, scan: Scan) -> Scan:
        at = max(at for at, stages in enumerate(scan.nodes) if stages)
        last = dataclasses.replace(
            scan.nodes[at][-1], schema=as_float64(scan.schema, seen.flagged & {*self._columns(scan)})
        )
        return dataclasses.replace(
            scan, nodes=(*scan.nodes[:at], (*scan.nodes[at][:-1], last), *scan.nodes[at + 1 :])
        )

    def _columns(self, scan: Scan) -> list[str]:
        return [f.name for f in scan.schema.features if f.type == "float32" and f.name in self.derived]


def lines_about_looks(plan: Plan) -> Iterator[str]:
    """For a dry run, which opens no file and so knows no column's type."""
    if text := TextLook.of(plan):
        names = ", ".join(sorted({*text.by_value, *text.zones}))
        yield f"One more pass reads what text spells, if any of these comes as text: {names}."
    if floats := FloatLook.of(plan):
        names = ", ".join(dict.fromkeys(floats.derived))
        yield f"One more pass sees whether float32 is enough, if any of these is a float: {names}."


def _is_harmed(column: pa.Array) -> bool:
    return bool(harmed_by_float32(finite(as_doubles(scalars_of(column)))).any())
