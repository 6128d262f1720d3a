"""Steps whose fit is stored with the dataset, so that another run or a server can apply it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardwright.dataset import layout
from shardwright.dataset.manifest import Basis, JobRecord
from shardwright.schema.model import Schema
from shardwright.steps.fitted.stored_fit import StoredFit
from shardwright.steps.nodes import Context, Effects, JobStep, Node, Operator, Task
from shardwright.steps.protocols import Step


class Fittable(JobStep):
    grow: bool = False  # Whether it adds to an earlier fit what it learns from the rows.

    @property
    def needs_fitting(self) -> bool:
        """False where the settings leave nothing to learn from the rows."""
        return True

    @property
    def why_unstorable(self) -> str | None:
        return None

    def computation_of(self, column: str) -> str | None:
        return f"{self.name} {sorted(self.lasting_settings(self.fit_settings()).items())}"

    def lasting_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Those of a fit's settings that must stay as they are while it is in use."""
        return settings

    def fit_path(self, nth: int) -> str:
        return layout.fit_path(self.name, nth, self.effects.is_own)

    def fit_settings(self) -> dict[str, Any]:
        """Those that its fit depends on."""
        raise NotImplementedError

    def bind_fit(self, fit: StoredFit, context: Context) -> "FitStep":
        raise NotImplementedError

    def bind_earlier(self, fit: StoredFit, earlier: "WithFit", context: Context) -> Operator:
        """As `bind_fit`, for the fit of another run, which may lack a column or may grow."""
        return self.bind_fit(fit, context)


@dataclass(frozen=True)
class FitStep(Step):
    """The operator that applies a fit."""

    owner: Fittable
    fit: StoredFit
    nth: int

    @property
    def path(self) -> str:
        return self.owner.fit_path(self.nth)

    def files(self) -> Mapping[str, bytes]:
        return self.fit.files(self.path)


@dataclass(frozen=True)
class WithFit(JobStep):
    """A step with the fit of an earlier run, or with the folder in which it is to pin its own."""

    step: Fittable
    fit: StoredFit | None = None
    origin: str | None = None  # Where the fit was read from.
    pin: str | None = None  # The folder in which a dated job keeps its fit.
    day: str | None = None  # The name under which it may write there. A trial has none.
    used: StoredFit | None = None  # Of a fit that grows, what an earlier run of this day used.
    basis: Mapping[str, Basis] = field(default_factory=dict)
    job: JobRecord | None = None  # The one whose dataset gave the fit, and gives its schema too.

    @property
    def name(self) -> str:
        return self.step.name

    @property
    def effects(self) -> Effects:
        return self.step.effects

    @property
    def grows(self) -> bool:
        return self.step.grow and self.origin is not None  # A server's fit has no origin.

    def computation_of(self, column: str) -> str | None:
        return self.step.computation_of(column)

    @property
    def how_to_refit(self) -> str:
        return "delete that folder to fit anew" if self.pin else "leave out --fitted to fit anew"

    def settings(self) -> Any:
        settings = self.step.settings()
        if self.fit is None or self.pin:  # Or else the day that made the pin would no longer be up to date.
            return settings
        named = settings if isinstance(settings, dict) else {"settings": settings}
        return named | {"fitted": self.fit.checksum}

    def schema(self, schema: Schema) -> Schema:
        return self.step.schema(schema)

    def nodes(self, task: Task) -> Sequence[Node]:
        return super().nodes(task) if self.fit and not self.grows else self.step.nodes(task)

    def bind(self, context: Context) -> Operator:
        return self.step.bind_earlier(self.fit, self, context) if self.fit else self.step.bind(context)
