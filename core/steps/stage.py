"""A step in its place among others, with the accounting of rows and encodings that no step has to do."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

from shardwright.errors import UsageError
from shardwright.schema.checks import check_schema
from shardwright.schema.conform.rows import conform
from shardwright.schema.model import EncodedBy, Encodings, Feature, Schema
from shardwright.steps.nodes import Context, JobStep, Operator
from shardwright.steps.patterns import picked_names
from shardwright.steps.protocols import Step, name_of
from shardwright.table.rows import Account, RowPlace, Rows


@dataclass(frozen=True)
class Conform(Step):
    """The operator that holds rows to a schema."""

    target: Schema
    is_surveyed: bool = True  # If not, nobody has yet said which columns the schema leaves out.
    is_typed: bool = False  # Whether another scan has done it already.

    def apply(self, rows: Rows) -> Iterator[Rows]:
        if not self.is_surveyed:
            self._note_left_out(rows)
        yield rows if self.is_typed else conform(rows, self.target, rows.notices)

    def _note_left_out(self, rows: Rows) -> None:
        known = {name.casefold() for name in (*self.target.sources, *self.target.drop)}
        for name in rows.columns.keys() - self.target.sources:
            path = f"{name.casefold()}/"
            if not any(path.startswith(f"{each}/") or each.startswith(path) for each in known):
                top, is_nested, _ = name.partition("/")  # An object's keys may be data.
                what = f"keys of {top!r}" if is_nested else f"the column {top!r}"
                rows.notices.add(f"The schema leaves out {what}. List it under `drop` if that is meant.")


@dataclass(frozen=True)
class Stage:
    operator: Operator  # A summarizer or a regrouper until its pass has run, and then the step that it gives.
    schema: Schema  # Of the rows that it makes.
    # Where it makes the rows of one of the job's steps: that step, and its place among them.
    step: JobStep | None = None
    number: int | None = None
    counts_for: int | None = None  # Where it follows a step up, that step's place.

    @classmethod
    def of(cls, step: JobStep, before: Schema) -> "Stage":
        schema = step.schema(before)
        check_schema(schema)
        return cls(step.bind(Context(before)), schema, step)

    @property
    def name(self) -> str:
        return self.step.name if self.step else name_of(self.operator)

    @property
    def is_typing(self) -> bool:
        """Whether it holds the input's rows to their schema."""
        return type(self.operator) is Conform

    def run(self, rows: Rows, account: Account) -> Iterator[Rows]:
        """The account takes over the rows that were dropped, added or rejected. No batch is empty."""
        if (owner := self.counts_for if self.number is None else self.number) is not None:
            rows = replace(rows, counts=account.steps[owner])
        counts, accounted = rows.counts, 0
        for made in cast(Step, self.operator).apply(rows):
            accounted += made.input_rows
            last = _last_of(made)
            made = account.absorb(made)
            if self.number is not None:
                counts["rows_out"] += len(made)
            if len(made):
                yield made
            if account.after_piece and accounted < len(rows):
                account.after_piece(last)
        if self.number is not None:
            counts["rows_in"] += len(rows)
        if accounted != len(rows):
            raise UsageError(
                f"The step {self.name} got {len(rows):,} rows and accounts for {accounted:,}. Leave "
                "rows out with `rows.where` or `rows.reject`, and add them with `rows.repeat`."
            )


def _last_of(rows: Rows) -> RowPlace | None:
    numbers = [*rows.numbers[-1:].tolist(), *(bad.row for bad in rows.rejected)]
    return (rows.file.index, max(numbers)) if rows.file and numbers else None


def schema_after(step: JobStep, number: int, nth: int, before: Schema) -> Schema:
    """The step's schema, in which each feature has the encodings that it had, and any that the step adds."""
    after, effects = step.schema(before), step.effects
    had = {feature.name: feature for feature in before.features}
    tokenizer = step.tokenizer_of_columns(nth)
    if not (effects.is_encoding or tokenizer or any(feature.encodings for feature in before.features)):
        return after
    changed = {name for pattern in effects.changes for name in picked_names(pattern, after)}

    def followed(feature: Feature) -> Encodings:
        name = feature.name
        earlier = had[name].encodings if name in had else ()
        if effects.is_encoding and (name in changed or (effects.is_own and feature != had.get(name))):
            if not effects.is_own:
                _refuse_twice(step, name, earlier)
            return (*earlier, EncodedBy(step.name, column=name, number=number))
        if tokenizer and name in changed:
            return (tokenizer,)
        if feature.encodings or not earlier or step.name == "derive":
            return feature.encodings
        return (*earlier, EncodedBy(step.name)) if effects.is_own else earlier

    features = [(feature, followed(feature)) for feature in after.features]
    made = (f if chain is f.encodings else replace(f, encodings=chain) for f, chain in features)
    return replace(after, features=tuple(made))


def _refuse_twice(step: JobStep, name: str, earlier: Encodings) -> None:
    for each in reversed(earlier):
        if not each.digest and each.number is None:
            return
        if each.step == step.name and each.digest:
            raise step.refusal(
                f"{name!r} is already encoded by {step.name} in the input, and keeps that encoding. Leave "
                "out the step and --fitted, or convert the raw rows."
            )
