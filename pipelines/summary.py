"""What a run did."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from shardwright.dataset.manifest import Manifest
from shardwright.errors import InputNotReadyError, ShardwrightError

Status = Literal["written", "up to date", "submitted", "planned", "not ready", "failed"]


@dataclass(frozen=True)
class Summary:
    """What a run did.

    Attributes
    ----------
    status : str
        "written", "up to date", "submitted" (not waited for) or "planned" (a dry run). In a backfill,
        also "not ready" or "failed", with the reason in `error`.
    output : str
        The dataset's folder.
    span : str or None
        The day or span of a dated job.
    rows : dict
        How many were `read`, `written`, `rejected`, and `dropped` or `added` by a map or a step.
    splits : dict
        For each split, its `records`, `shards` and `bytes`.
    steps : list of dict
        For each step, its `name`, `settings`, `rows_in` and `rows_out`, and what else it counted.
    details : dict
        The size of the input, and what the runner has to say, such as a `job_id`.
    """

    status: Status
    output: str
    span: str | None = None
    rows: dict[str, int] = field(default_factory=dict)
    splits: dict[str, dict[str, int]] = field(default_factory=dict)
    seconds: float = 0.0
    notices: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    error: ShardwrightError | None = None
    steps: list[dict[str, Any]] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """As `--json` prints it."""
        fields = dataclasses.asdict(dataclasses.replace(self, error=None))
        return fields | {"error": self.error and str(self.error)}


def failure(error: ShardwrightError, output: str, span: str | None) -> Summary:
    status: Status = "not ready" if isinstance(error, InputNotReadyError) else "failed"
    return Summary(status, output, span, error=error)


def summary_of(manifest: Manifest, status: Status, output: str, **more: Any) -> Summary:
    splits = {
        s.name: {"records": s.records, "shards": len(s.shards), "bytes": s.bytes} for s in manifest.splits
    }
    rows, steps = msgspec.structs.asdict(manifest.rows), msgspec.to_builtins(manifest.steps)
    return Summary(status, output, rows=rows, splits=splits, steps=steps, **more)
