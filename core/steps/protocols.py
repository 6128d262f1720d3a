"""The three kinds of step that users write. Subclass one, to get its defaults."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, Self, TypeVar, cast

from shardwright.base.options import Fingerprint
from shardwright.base.vectors import Keys
from shardwright.schema.model import Schema
from shardwright.table.rows import Rows

Summary = TypeVar("Summary")


class AnyStep(Protocol):
    def schema(self, schema: Schema) -> Schema:
        """The schema of its rows, from that of the rows it gets. Raise UsageError where that does not fit."""
        return schema

    def bound(self, schema: Schema) -> Self:
        """The step that gets the rows, for one that prepares for their schema."""
        return self

    def needs(self) -> Sequence[str]:
        """The columns that it reads or changes, as names or globs."""
        return ("*",)

    def settings(self) -> Any:
        """What the manifest keeps of it as JSON, for the up-to-date check and to compare a stored fit by.

        By default it is a hash of its methods, attributes and globals, and every run builds the dataset anew.
        """
        from shardwright.steps.map.watch import fingerprint_of

        doubt = (
            f"what the step {name_of(self)} refers to cannot be watched. To spare that, give it `settings`"
        )
        return {"code": Fingerprint(fingerprint_of(self), doubt)}

    def remarks(self, counts: Mapping[str, int]) -> Sequence[str]:
        """Lines for the summary and the report, from all that it added to `rows.counts`."""
        return ()

    def files(self) -> Mapping[str, bytes]:
        """What it adds to the dataset, by path."""
        return {}


class Step(AnyStep, Protocol):
    """Works on each batch of rows. What becomes of a row must not depend on the others in its batch."""

    def apply(self, rows: Rows) -> Iterable[Rows]:
        """To leave rows out use `rows.where` or `rows.reject`, and to add some, `rows.repeat`."""


class Fitter(AnyStep, Protocol[Summary]):
    """Sees the whole of one split in one more pass, and then becomes a step.

    For dated jobs and `--fitted`, which use a fit again, also give it `summary_to_json(summary)`, which
    returns plain data, and `summary_from_json(data)`, which turns that into the summary again.
    """

    fit_on: str | None = "train"  # None stands for all rows.

    def summarize(self, rows: Rows) -> Summary: ...

    def merge(self, first: Summary, second: Summary) -> Summary:
        """Any order of merging must give the same result."""

    def finish(self, summary: Summary) -> Step: ...


class Regrouper(AnyStep, Protocol):
    """Brings rows together in one more shuffle."""

    needs_splits: bool = False  # Whether rows must have their splits before it, as for a fitter.
    split_key: Sequence[str] = ()  # The job's, unless it names one.

    @property
    def step(self) -> Step:
        """Gets batches of whole groups, with the rows in id order and their keys in `rows.groups`."""
        return cast(Step, self)

    def groups(self, rows: Rows) -> Keys:
        """A 64-bit key for each row. Rows with the same key reach the step in one batch."""

    def thin(self, rows: Rows) -> Rows:
        """Gets parts of a group that is too large for memory. It may drop rows that the step would."""
        return rows


def name_of(step: object) -> str:
    kind = step if isinstance(step, type) else type(step)
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", kind.__name__).lower()
