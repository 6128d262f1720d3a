"""What a plan is made of, and what a step must say of itself to take its place in one.

A step is frozen settings. It gives nodes, whose tasks are bound once the schema is known. Binding a task
gives an operator, which is what works on the rows.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, Self

from shardwright.base.options import Options
from shardwright.errors import NoColumnError, UsageError, excerpt, suggest
from shardwright.schema.model import EncodedBy, Feature, Schema
from shardwright.steps.features import columns_of, with_features
from shardwright.steps.patterns import is_picked, picked_names
from shardwright.steps.protocols import AnyStep, Regrouper, Step, Summary, name_of
from shardwright.table.rows import Hidden, Rows

if TYPE_CHECKING:
    import pyarrow as pa

    from shardwright.splits.options import SplitOptions
    from shardwright.steps.fitted.tokens import TokenCounts
    from shardwright.steps.splitting import Splitter

Keeper = Callable[[bytes], str]  # Writes a large file where workers can read it, and gives its URL.
UNENCODED = "unencoded"  # The purpose of hidden values that a column had before a fitted step changed it.
REQUIRED: Any = MISSING  # As the default of a setting.


@dataclass(frozen=True, kw_only=True)
class Effects:
    """What a step does, as far as the order of nodes depends on it. Columns are names or globs."""

    reads: Sequence[str] = ()  # The columns that decide which rows it keeps, as the steps before leave them.
    # The columns that it makes or changes, in order, each with those that it is computed from.
    changes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    adds: Sequence[str] = ()  # Columns from another table. They take no other's place, and depend on no fit.
    compares: Sequence[str] = ()  # Its keys and orders, which it sees as they were before any fitted step.
    by_value: Sequence[str] = ()  # Those in whose text it would compare dates or numbers, if they hold any.
    whole: Sequence[str] = ()  # Those that it needs as JSON, if nested, and not as a column for each key.
    zones: Sequence[str] = ()  # Those of which it matters whether their times name a zone.
    # Whether it keeps each row, leaves some out, makes rows of several, or may do anything.
    rows: Literal["same", "fewer", "merged", "any"] = "same"
    sees_other_rows: bool = False  # Whether, though it merges none, a row's fate depends on the job's others.
    goes_by_order: bool = False  # Whether nothing but the input's order says which row is first.
    is_window: bool = False  # Whether it adds values over the job's own rows.
    withholds: bool = False  # Whether it drops rows for their labels alone, so that windows must see them.
    key: Sequence[str] = ()  # What the rows that it merges have in common. It is the default split key.
    single: Sequence[str] | None = None  # If it gathers columns into lists: those that it leaves single.
    is_encoding: bool = False  # Whether it is a fitted step, even one that has nothing left to fit.
    needs_splits: bool = False  # Whether it must not meet rows that have no split yet.
    splits: Sequence[str] = ()  # If it works on the rows of these splits alone.
    is_costly: bool = False  # Whether its rows are worth holding, so that no later pass makes them again.
    derives: bool = False  # Whether the types of its `changes` are known only once all rows are made.
    is_own: bool = False  # Whether it runs a user's code, so that all of this is only an upper bound.

    @property
    def waits_for_splits(self) -> bool:
        """Whether it needs the splits and must not change them, so that it may run later than it stands."""
        return self.is_encoding or bool(self.splits)

    @property
    def inputs(self) -> list[str]:
        return [*self.reads, *(name for sources in self.changes.values() for name in sources)]


def sources_of(names: Sequence[str], chain: Sequence[Effects]) -> list[str]:
    """These columns, and all from which the steps of the chain compute them."""
    found = list(names)
    for effects in reversed(chain):
        for name, sources in reversed(list(effects.changes.items())):
            if is_picked(name, found) and not effects.is_own:
                found += sources
    return found


@dataclass(frozen=True)
class Context:
    """What a task is bound to."""

    schema: Schema  # Of the rows that it gets.
    nth: int = 0  # How many steps of its name come before it.
    seed: int | None = 0  # None where the records keep the input's order.
    originals: Sequence[Feature] = ()  # The encoded columns that it compares, as they were before.
    # What would assign splits to its rows. It is None once they have them, or if a column for that lacks.
    splitter: Splitter | None = None
    rules: Sequence[tuple[str, str]] = ()  # Those of --split-where.
    earlier: Sequence[Effects] = ()  # Of the steps that run before it,
    later: Sequence[Effects] = ()  # and of those that run after it.
    follows: Any = None  # For a task that follows a step up, that step's operator.
    # For a user's step, which declares too little for the plan to be sure of it: the columns that it must
    # leave as they are, and whether it must keep each row, with what to say if it does not.
    keeps_columns: Mapping[str, str] = field(default_factory=dict)
    keeps_rows: str | None = None

    @property
    def unencoded_schema(self) -> Schema:
        return with_features(self.schema, *self.originals)

    def unencoded(self, rows: Rows) -> Rows:
        """The rows as a key or an order must see them."""
        names = (name for feature in self.originals for name in columns_of(feature))
        originals = {name: rows.hidden[Hidden(UNENCODED, name)] for name in names}
        return replace(rows, columns=rows.columns | originals) if originals else rows

    def splits_so_far(self, rows: Rows) -> pa.DictionaryArray | None:
        """Those that the rows have, or that their columns will give them."""
        return self.splitter.preview(rows) if self.splitter and rows.splits is None else rows.splits


class PerBatch(Step):
    """The operator that calls `change(rows, *arguments)` on each batch."""

    def __init__(self, change: Callable[..., Rows], *arguments: Any) -> None:
        self.change, self.arguments = change, arguments

    def apply(self, rows: Rows) -> Iterator[Rows]:
        yield self.change(rows, *self.arguments)


class Summarizer(AnyStep, Generic[Summary]):
    """The operator of a `Fit` node. It sees one split, and then gives the operator that takes its place."""

    fit_on: str | None = None  # None stands for all rows.
    # If it reads only these columns and ignores their gaps, other splits' values are blanked, not cut out.
    columns: Sequence[str] | None = None

    def summarize(self, rows: Rows) -> Summary:
        raise NotImplementedError

    def merge(self, first: Summary, second: Summary) -> Summary:
        raise NotImplementedError

    def finish(self, summary: Summary, keep: Keeper | None) -> Operator:
        raise NotImplementedError

    def without_rows(self) -> Operator | None:
        """What takes its place where its split has no rows, if it can do without them."""
        return None

    def token_counts(self, summary: Summary | None) -> Mapping[int, TokenCounts]:
        """The parts of a summary, or of an empty one, that grow with the data. Workers share those out."""
        return {}


Operator = Step | Summarizer[Any] | Regrouper


@dataclass(frozen=True)
class Task:
    title: str
    bind: Callable[[Context], Operator] | None = None  # None where the input or a step binds it.
    effects: Effects = Effects()
    number: int | None = None  # For the task that makes a step's rows, that step's place in the job.
    counts_for: int | None = None  # For a task that follows a step up, that step's place.


@dataclass(frozen=True)
class Node:
    tasks: tuple[Task, ...] = ()

    @classmethod
    def of(cls, title: str, bind: Callable[[Context], Operator] | None = None) -> Self:
        return cls((Task(title, bind),))


class Map(Node):
    """Runs its tasks on each batch of rows, within a worker."""


@dataclass(frozen=True)
class Hold(Node):
    """Keeps the rows in scratch, so that the passes that follow start from there."""

    rows_per_chunk: int | None = None  # For rows that stand for far more work than their bytes suggest.
    is_done: bool = False  # Whether it ran before the plan was bound, since the schema depends on its rows.


@dataclass(frozen=True)
class AssignSplits(Node):
    """Gives each row its split."""

    is_tentative: bool = False  # Then it gives way to the next one, unless its columns exist already.


@dataclass(frozen=True)
class Fit(Node):
    """Shows the rows to its tasks in a pass of their own, and then runs the steps that they give."""

    passes: int = 1  # Before the last pass, a summarizer finishes as another one.


class Shuffle(Node):
    """Brings the rows of each group together, and then runs its task on whole groups."""


class Lookup(Node):
    """Gives each row the rows with its key. A small table is broadcast, and any other shuffled with them."""


class JobStep:
    """A step as the plan sees it: one of ours, or a user's behind an adapter."""

    node: ClassVar[type[Node]] = Map  # The kind that does its work.

    @property
    def name(self) -> str:
        return name_of(self)

    @property
    def effects(self) -> Effects:
        raise NotImplementedError

    def settings(self) -> Any:
        """What the manifest keeps of it, for the up-to-date check and for serving."""
        raise NotImplementedError

    def schema(self, schema: Schema) -> Schema:
        """That of its rows, from that of the rows it gets. Raises UsageError where those do not fit."""
        return schema

    def bind(self, context: Context) -> Operator:
        raise NotImplementedError

    def nodes(self, task: Task) -> Sequence[Node]:
        """Those that do its work. `task` runs what `bind` gives, and belongs in the last of them."""
        return [self.node((task,))]

    def nodes_after_windows(self) -> Sequence[Node]:
        """Those that drop the rows that it `withholds`."""
        return ()

    def nodes_after_splits(self, options: SplitOptions, is_split: bool) -> Sequence[Node]:
        """Those that it needs once rows have their splits. `is_split` says whether the input gives them."""
        return ()

    def from_stored(self, nth: int, read: Callable[[str], bytes]) -> JobStep:
        """The step that serves requests, with the files that it stored. `read` gives one by its path."""
        return self

    def computation_of(self, column: str) -> str | None:
        """How it computes a column among its `changes`. A fit of that column holds while this is the same."""
        return f"{self.name} {json.dumps(self.settings(), sort_keys=True)}"

    def tokenizer_of_columns(self, nth: int) -> EncodedBy | None:
        """For a step that turns the columns that it changes into a tokenizer's ids."""
        return None

    def may_leave_out(self, pattern: str) -> bool:
        """Whether a column that the pattern picks may be gone after it."""
        return False

    def located(self, folder: str) -> Self:
        """With its relative paths starting from the folder of a job file."""
        return self

    def refusal(self, problem: str) -> UsageError:
        return UsageError(f"The step {self.name}: {problem}")


@dataclass(frozen=True)
class Declared(Options, JobStep):
    """A step that a job can name: a frozen dataclass whose first setting may stand alone, as `drop: [a]`."""

    def __post_init__(self) -> None:
        for setting in self.declared():
            value = getattr(self, setting.name)
            if value is None and setting.default is not REQUIRED:
                object.__setattr__(self, setting.name, setting.default)
            elif value is not setting.default:
                try:
                    object.__setattr__(self, setting.name, setting.kind.parse(value))
                except ValueError as error:
                    raise self.error(f"`{setting.name}`: found {excerpt(value)}, but {error}.") from None

    @classmethod
    def from_settings(cls, given: Any) -> Self:
        known = {setting.name: setting for setting in cls.declared()}
        if not isinstance(given, Mapping):
            given = {} if given is None else {next(iter(known)): given}
        settings = {str(key).replace("-", "_"): value for key, value in given.items()}
        for name in settings.keys() - known.keys():
            raise cls.error(f"unknown setting {name!r}. {suggest(name, known, 'settings')}")
        for name, setting in known.items():
            if setting.default is REQUIRED and settings.get(name) is None:
                raise cls.error(f"it needs `{name}`. {setting.help}")
        return cls(**settings)

    @classmethod
    def error(cls, problem: str) -> UsageError:
        return UsageError(f"{cls.title()}: {problem}")

    @classmethod
    def title(cls) -> str:
        return f"The step {name_of(cls)}"

    def settings(self) -> Any:
        return self.recipe()

    def no_column(self, name: str, known: Iterable[str], where: str) -> NoColumnError:
        return NoColumnError(f"{self.title()}: {where} no column {name!r}. {suggest(name, known, 'columns')}")

    def features(self, patterns: Sequence[str], schema: Schema, where: str = "there is") -> list[Feature]:
        """Those that the names and globs pick, in their order. A struct's name picks all of its parts."""
        by_name = {feature.name: feature for feature in schema.features}
        picked: list[str] = []
        for pattern in patterns:
            if not (found := picked_names(pattern, schema)):
                raise self.no_column(pattern, by_name, where)
            picked += found
        return [by_name[name] for name in dict.fromkeys(picked)]


def recipe_of(steps: Sequence[JobStep]) -> dict[str, Any]:
    return {"steps": [{step.name: step.settings()} for step in steps]} if steps else {}


def numbered(steps: Sequence[JobStep]) -> Iterator[tuple[JobStep, int]]:
    """Each with the count of those of its name before it."""
    return ((step, [each.name for each in steps[:at]].count(step.name)) for at, step in enumerate(steps))
