"""Binding a plan to the schema of its input, which gives each node its stages."""

from contextlib import suppress
from dataclasses import replace

from shardwright.errors import UsageError
from shardwright.plan.fit_bases import check_fit_bases
from shardwright.plan.keeping import DecidingColumns, EncodedColumns, deciding_columns
from shardwright.plan.plan import Plan
from shardwright.plan.scan import Scan
from shardwright.schema.checks import check_schema
from shardwright.schema.model import Schema
from shardwright.sources.listing.files import Listing
from shardwright.sources.model import Reading
from shardwright.splits.options import SplitRule
from shardwright.steps.needed import refuse_unused_fits
from shardwright.steps.nodes import AssignSplits, Context, Node, Operator, Task, numbered
from shardwright.steps.patterns import is_picked, picked_names
from shardwright.steps.rowwise import Select
from shardwright.steps.splitting import Splitter, feature_for
from shardwright.steps.stage import Stage, schema_after


def bind(scan: Scan, plan: Plan, seed: int | None = 0) -> Scan:
    """`scan` has the stages of the plan's head. With no `seed`, records keep the order of the input."""
    if not scan.schema.features:  # No row is left, and a later check says why.
        return replace(scan, nodes=scan.nodes + ((),) * len(plan.body))
    binder = _Binder(plan, scan, seed)
    if scan.origin:
        check_order(scan.origin.listing, plan, seed is not None)
    scan = binder.deciding.before_schema(scan)
    scan = replace(scan, nodes=(*scan.nodes, *map(binder.stages, plan.body)))
    check_fit_bases(scan)
    refuse_unused_fits(scan.stages)
    return scan


class _Binder:
    def __init__(self, plan: Plan, scan: Scan, seed: int | None) -> None:
        self._plan, self._seed, self._schema = plan, seed, scan.schema
        self._nths = [nth for _, nth in numbered(plan.steps)]
        self._order = [*plan.order.before, *plan.order.after]
        self._schemas: dict[int, tuple[Schema, Schema]] = {}  # Before and after each step.
        schema = scan.schema
        for number in self._order:
            after = schema_after(plan.steps[number], number, self._nths[number], schema)
            self._schemas[number] = schema, (schema := after)
            check_schema(schema)
        self._options = plan.options
        if (key_step := plan.order.key_step) is not None:
            key, before = plan.steps[key_step].effects.key, self._schemas[key_step][0]
            names = (name for pattern in key for name in picked_names(pattern, before) or [pattern])
            self._options = replace(plan.options, split_key=tuple(dict.fromkeys(names)))
        if rule := SplitRule.of(self._options.recipe()):
            self._options = replace(self._options, split_salt=rule.salt_after(scan.lineage.chosen_by))
        self.deciding = DecidingColumns(self._options, scan.columns)
        self._encoded = EncodedColumns()
        self._operators: dict[int | None, Operator] = {}  # Of the steps that are bound so far.
        self._is_assigned, self._doubted = False, plan.order.doubted

    def stages(self, node: Node) -> tuple[Stage, ...]:
        if isinstance(node, AssignSplits):
            return self._assigning(node)
        return tuple(stage for task in node.tasks for stage in self._stages_of(task))

    def _splitter(self) -> Splitter | None:
        """For the rows so far, unless they have their splits, or lack a column that decides those."""
        with suppress(UsageError):
            return None if self._is_assigned else self.deciding.splitter(self._schema)
        return None

    def _assigning(self, node: AssignSplits) -> tuple[Stage, ...]:
        if self._is_assigned or (node.is_tentative and not self._splitter()):
            return ()
        self._is_assigned, self._doubted = True, () if node.is_tentative else self._doubted
        for number in self._doubted:
            before, after = self._schemas[number]
            for name in deciding_columns(self._options):
                if feature_for(name, after) and not feature_for(name, before):
                    raise UsageError(self._too_late(number, f"makes {name!r}, which decides the splits"))
        # The encoder knows only the salt that the job names.
        has_its_salt = self._options.split_salt == self._plan.options.split_salt
        splitter, is_last = self.deciding.splitter(self._schema), node is self._plan.body[-1]
        return (Stage(replace(splitter, is_last=is_last and has_its_salt), self._schema),)

    def _stages_of(self, task: Task) -> list[Stage]:
        before, number, steps = self._schema, task.number, self._plan.steps
        context = Context(before, seed=self._seed, splitter=self._splitter(), rules=self._options.split_where)
        if number is None:
            assert task.bind is not None
            context = replace(context, follows=self._operators.get(task.counts_for))
            return [Stage(task.bind(context), before, counts_for=task.counts_for)]
        step, after, place = steps[number], self._schemas[number][1], self._order.index(number)
        later = [steps[each] for each in self._order[place + 1 :]]
        context = replace(
            context,
            nth=self._nths[number],
            earlier=[steps[each].effects for each in self._order[:place]],
            later=[each.effects for each in later],
            originals=self._encoded.originals_for(step, before),
            keeps_columns=self._encoded.to_leave_alone(step, before, later),
        )
        operator = step.bind(self._doubting(context, number) if number in self._doubted else context)
        keeping = [] if self._is_assigned else self.deciding.before_step(before, after)
        keeping += self._encoded.follow(step, before, after, later)
        self._schema, self._operators[number] = after, operator
        return [*keeping, Stage(operator, after, step, number)]

    def _doubting(self, context: Context, number: int) -> Context:
        names = deciding_columns(self._options)
        deciding = {
            feature.name: self._too_late(number, f"changes {feature.name!r}, which decides the splits")
            for feature in context.schema.features
            if is_picked(feature.name, names)
        }
        counted = self._options.stratify and self._too_late(number, "changes the rows that --stratify counts")
        return replace(context, keeps_columns={**context.keeps_columns, **deciding}, keeps_rows=counted)

    def _too_late(self, number: int, reason: str) -> str:
        steps = self._plan.steps
        step, fit = steps[number].name, next(step.name for step in steps if step.effects.waits_for_splits)
        return f"The step {step} {reason}, but {fit} needs the splits sooner. Move {step} before {fit}."


def check_order(listing: Listing, plan: Plan, shuffles: bool) -> None:
    """Refuses what depends on the order of the input, where a database gives none."""
    for location in filter(listing.options.is_unordered, listing.databases):
        problem = f"{location} gives its rows in no order. Read it with a --query that has an ORDER BY"
        if not shuffles:
            raise UsageError(f"--no-shuffle keeps the input's order, but {problem}.")
        for step in plan.steps:
            if step.effects.goes_by_order:
                raise step.refusal(f"it goes by the input's order, but {problem}, or give it `order_by`.")


def with_columns_in_use(reading: Reading, plan: Plan) -> Reading:
    """A database may charge for each, so it is asked for those that the steps up to a `select` use."""
    used = deciding_columns(plan.options)
    reading = replace(reading, also=tuple(used))
    for step in plan.steps if reading.declared is None else ():
        effects = step.effects
        if isinstance(step, Select):
            return replace(reading, picked=(*used, *step.columns))
        if effects.is_own or effects.rows not in ("same", "fewer") or step.may_leave_out("*"):
            break
        used += [*effects.inputs, *effects.compares, *effects.changes]
    return reading
