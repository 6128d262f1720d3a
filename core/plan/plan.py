"""The plan of a job: a pure function of its steps and split options, made before any row is read."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from shardwright.plan.order import Order, order_of
from shardwright.splits.options import SplitOptions
from shardwright.steps.nodes import AssignSplits, Fit, Hold, JobStep, Lookup, Map, Node, Shuffle, Task
from shardwright.steps.patterns import overlap
from shardwright.steps.splitting import CountStrata, KeyStrata

TYPING = Map.of("the schema")
# Less is read again sooner than another pass starts, and the rows of more may not stay in the page cache.
_HELD_INPUT_BYTES = range(32 << 20, 1 << 30)


@dataclass(frozen=True)
class Plan:
    head: tuple[Node, ...]  # Those that make typed rows of the input, which binds them itself.
    body: tuple[Node, ...]
    steps: tuple[JobStep, ...]
    options: SplitOptions
    order: Order
    # Of another job's table: the columns that its step compares by value, and those that it matches by.
    times: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()

    @property
    def nodes(self) -> tuple[Node, ...]:
        return (*self.head, *self.body)

    @property
    def input_reads(self) -> int:
        """How often the input's rows are read. Later passes start from what was held or shuffled."""
        from_input = itertools.takewhile(lambda node: not isinstance(node, Hold | Shuffle), self.nodes)
        return 1 + sum(node.passes for node in from_input if isinstance(node, Fit))

    def lines(self) -> list[str]:
        """As a dry run prints it."""
        times = {1: "once", 2: "twice"}.get(self.input_reads, f"{self.input_reads} times")
        nodes = [f"{type(node).__name__:<13}{self._about(node)}".rstrip() for node in self.nodes]
        return [*nodes, f"The input is read {times}, after the survey that counts and types its rows."]

    def _about(self, node: Node) -> str:
        if not isinstance(node, AssignSplits):
            return title_of(node)
        options, key_step = self.options, self.order.key_step
        key = options.split_key or (self.steps[key_step].effects.key if key_step is not None else ())
        ways = (
            options.split_where and "by rule",
            options.split_column and f"by the column {options.split_column}",
            options.split and (f"by the key {', '.join(key)}" if key else "by row"),
            options.stratify and f"within each class of {options.stratify}",
            node.is_tentative and "if those columns exist here",
        )
        return ", ".join(str(way) for way in ways if way) or "as the input says, or else all to train"


def is_worth_holding(input_bytes: int | None, is_local: bool) -> bool:
    """On a cluster, held rows go to shared storage, which costs more than reading the input again."""
    return is_local and (input_bytes or 0) in _HELD_INPUT_BYTES


def title_of(node: Node) -> str:
    return ", ".join(task.title for task in node.tasks)


def plan_of(
    steps: Sequence[JobStep],
    options: SplitOptions,
    head: Sequence[Node] = (TYPING,),
    is_split: bool = False,
    holds_input: bool = False,
) -> Plan:
    """Raises UsageError where no order of nodes gives the chain its meaning.

    `is_split` says whether the input names its rows' splits. With `holds_input`, its rows are held for the
    first fit, rather than read again after it.
    """
    order, nodes = order_of(steps, options), list[Node]()

    def following_up(number: int, nodes_of: Callable[[JobStep], Sequence[Node]]) -> Iterator[Node]:
        """The nodes of the steps whose work ends with this one."""
        for each in (each for each, last in order.ends.items() if last == number):
            for node in nodes_of(steps[each]):
                (task,) = node.tasks
                task = replace(task, title=f"{task.title} (step {each + 1})", counts_for=each)
                yield replace(node, tasks=(task,))

    def running(number: int) -> Iterator[Node]:
        step = steps[number]
        yield from step.nodes(Task(f"{step.name} (step {number + 1})", None, step.effects, number))
        yield from following_up(number, lambda each: each.nodes_after_windows())

    def after_splits(number: int) -> Iterator[Node]:
        return following_up(number, lambda each: each.nodes_after_splits(options, is_split))

    for number in order.before:
        nodes += [AssignSplits(is_tentative=True)] * (number in order.tentative)
        nodes += running(number)
    if options.stratify:
        may_repeat = any(task.effects.is_own for node in (*head, *nodes) for task in node.tasks)
        if not options.is_by_content or order.key_step is not None or may_repeat:
            nodes.append(Shuffle.of("the class of each key", KeyStrata.of))
        nodes.append(Fit((Task("the strata", CountStrata.of),), passes=2))
    nodes.append(AssignSplits())
    for at, number in enumerate(order.before):
        if all(steps[later].effects.rows != "merged" for later in order.before[at:]):
            nodes += after_splits(number)
    for number in order.after:
        nodes += [*running(number), *after_splits(number)]
    body = tuple(_with_holds([*head, *_merged(nodes)], holds_input))[len(head) :]
    return Plan(tuple(head), body, tuple(steps), options, order)


def _merged(nodes: Sequence[Node]) -> list[Node]:
    """Neighbouring maps are one node, and so are neighbouring fits of different columns."""
    merged: list[Node] = []
    for node in nodes:
        last = merged[-1] if merged else None
        if (isinstance(last, Map) and isinstance(node, Map)) or (
            isinstance(last, Fit) and isinstance(node, Fit) and _may_share(last, node)
        ):
            merged[-1] = replace(last, tasks=last.tasks + node.tasks)
        else:
            merged.append(node)
    return merged


def _may_share(first: Fit, second: Fit) -> bool:
    ours, theirs = ([name for task in fit.tasks for name in task.effects.changes] for fit in (first, second))
    return bool(ours and theirs) and not overlap(ours, theirs)


def _with_holds(nodes: Sequence[Node], holds_input: bool) -> Iterator[Node]:
    """A fit or a lookup starts again from the last rows that were kept, so costly ones are held before it.

    So does the pass that weighs derived numbers, which must not run a user's code a second time.
    """
    is_costly = ran_own = derives_from_own = False
    for node in nodes:
        is_held = (isinstance(node, Fit | Lookup) and is_costly) or (isinstance(node, Fit) and holds_input)
        yield from [Hold(), node] if is_held else [node]
        if is_held or isinstance(node, Hold | Shuffle):
            ran_own = derives_from_own = False
        if not isinstance(node, Map | AssignSplits):
            is_costly = holds_input = False
        for effects in (task.effects for task in node.tasks):
            # A derived column's type depends on all its values, and a later step may drop some before a hold.
            holds_input &= not effects.derives
            is_costly |= effects.is_costly
            ran_own |= effects.is_own and effects.is_costly
            derives_from_own |= ran_own and effects.derives
    if derives_from_own:
        yield Hold()
