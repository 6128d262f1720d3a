"""The two looks at the rows that a schema alone cannot spare a job. Each reads only if it has a question.

Before the plan is bound: what does the text spell that steps and rules compare? After its passes: does
float32 hold what `derive` has made?
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import pyarrow as pa

from shardwright.base.vectors import harmed_by_float32
from shardwright.plan.keeping import effects_of_rules, keep_as_read
from shardwright.plan.plan import Plan
from shardwright.plan.scan import Scan
from shardwright.schema.cells.times import names_zone
from shardwright.schema.conform.by_value import TextProfile
from shardwright.schema.infer.resolve import with_meanings
from shardwright.schema.model import Meaning, Schema
from shardwright.steps.features import as_float64
from shardwright.steps.fitted.fittable import scalars_of
from shardwright.steps.fitted.numbers import as_doubles, finite
from shardwright.steps.nodes import PerBatch, sources_of
from shardwright.steps.patterns import is_picked, overlap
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

    title = "Looking for dates and numbers in text"

    @classmethod
    def of(cls, plan: Plan) -> Self | None:
        chain, rules = [step.effects for step in plan.steps], effects_of_rules(plan.options)
        by_value, zones = sources_of(plan.times, chain), list[str]()
        for at, effects in enumerate([*chain, *rules]):
            by_value += sources_of(effects.by_value, chain[: at + 1])
            zones += sources_of(effects.zones, chain[: at + 1])
        in_rules = tuple(name for effects in rules for name in effects.by_value)
        return cls(tuple(set(by_value)), tuple(set(zones)), in_rules) if by_value or zones else None

    def scan(self, scan: Scan) -> Scan | None:
        """As far as the schema. A map that is not held must not run twice, so its text goes unseen."""
        typed, left_out, times = self._columns(scan)
        if not (typed or left_out or times) or scan.row_map:
            return None
        keeping = Stage(PerBatch(keep_as_read, (), (*left_out, *times.values())), Schema(()))
        stages = keeping, next(stage for stage in scan.stages if stage.is_typing)
        reading = scan.reading and replace(scan.reading, also=tuple(left_out))
        return replace(scan, nodes=(stages,), reading=reading)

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
        pins = scan.origin.pins if scan.origin else None
        day_first = pins.schema.day_first if pins and pins.schema else {}
        found = {name: Meaning("timestamp", is_zoned=name in seen.flagged) for name in self._columns(scan)[2]}
        for name, profile in seen.texts.items():
            if meaning := profile.meaning(day_first.get(name)):
                found[name] = meaning
        origin = scan.origin and replace(scan.origin, pins=pins and replace(pins, meanings=found))
        scan = _with_schemas(scan, lambda schema: with_meanings(schema, found))
        return replace(scan, origin=origin, meanings=found)

    def _columns(self, scan: Scan) -> tuple[list[str], list[str], dict[str, str]]:
        """Features of text, columns that have no feature, and the sources of times that came as text."""
        texts = (f for f in scan.schema.features if f.type == "string" and not f.weight_separator)
        typed = [f.name for f in texts if is_picked(f.name, self.by_value)]
        named = {feature.name.casefold() for feature in scan.schema.features}
        left_out = [n for n in scan.columns if n.casefold() not in named and is_picked(n, self.in_rules)]
        times = (f for f in scan.schema.features if f.type == "timestamp" and not (f.shape or f.meaning))
        return typed, left_out, {f.name: f.source for f in times if is_picked(f.name, self.zones)}


@dataclass(frozen=True)
class FloatLook:
    derived: tuple[str, ...]  # What `derive` makes, and windows over that, if no fitted step changes it.

    title = "Checking that derived numbers fit float32"

    @classmethod
    def of(cls, plan: Plan) -> Self | None:
        derived = list[str]()
        for effects in (task.effects for node in plan.nodes for task in node.tasks):
            if effects.is_encoding:
                derived = [name for name in derived if not is_picked(name, effects.changes)]
            elif not effects.is_own:
                changes = effects.changes.items()
                derived += [name for name, sources in changes if effects.derives or overlap(sources, derived)]
        return cls(tuple(derived)) if derived else None

    def scan(self, scan: Scan) -> Scan | None:
        """No further than the last step that makes one, since what follows may be costly."""
        if not self._columns(scan):
            return None
        stages = ((at, n, s.step) for at, node in enumerate(scan.nodes) for n, s in enumerate(node))
        making = ((at, n) for at, n, step in stages if step and step.effects.changes.keys() & self.derived)
        at, last = max(making)
        if at < scan.done:
            return replace(scan, nodes=scan.nodes[: scan.done + 1])
        return replace(scan, nodes=(*scan.nodes[:at], scan.nodes[at][: last + 1]))

    def see(self, batches: Iterator[Rows], scan: Scan) -> Seen:
        names = self._columns(scan)
        return Seen(flagged={name for rows in batches for name in names if _is_harmed(rows.columns[name])})

    def answer(self, seen: Seen, scan: Scan) -> Scan:
        last, wide = scan.schema, seen.flagged & {*self._columns(scan)}
        return _with_schemas(scan, lambda schema: as_float64(schema, wide) if schema is last else schema)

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


def _with_schemas(scan: Scan, change: Callable[[Schema], Schema]) -> Scan:
    nodes = (tuple(replace(s, schema=change(s.schema)) for s in node) for node in scan.nodes)
    return replace(scan, nodes=tuple(nodes))


def _is_harmed(column: pa.Array) -> bool:
    return bool(harmed_by_float32(finite(as_doubles(scalars_of(column)))).any())
