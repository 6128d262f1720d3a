"""A job: every option that a flag, a job file or `convert` can give, and the summary of what it did."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from shardwright import storage
from shardwright.base.options import FLAG, TEXT, Kind, Options, integer, option
from shardwright.errors import InputNotReadyError, ShardwrightError, UsageError
from shardwright.sources.options import INPUTS, TableOptions
from shardwright.steps.registry import StepOptions
from shardwright.writing.options import WriteOptions

Status = Literal["written", "up to date", "submitted", "planned", "not ready", "failed"]

# Beam's switches that may be on by default. For any other, false is the same as leaving it out.
OFF_SWITCHES = ("--no_use_public_ips", "--no_pipeline_type_check", "--no_save_main_session")
# A flag for one of a pair replaces the other in a job file.
_ALTERNATIVES = [{"shards", "shard_size"}, {"split", "split_column"}, {"map", "map_batches"}]


def _beam_arguments(value: Any) -> tuple[str, ...]:
    if isinstance(value, list | tuple):
        return tuple(map(str, value))
    if not isinstance(value, Mapping):
        raise ValueError("expected a mapping of Beam's options, or a list of its flags")
    return tuple(
        {"true": f"--{name}", "false": f"--no_{name}"}.get(str(each).lower(), f"--{name}={each}")
        for name, setting in value.items()
        for each in (setting if isinstance(setting, list) else [setting])
        if str(each).lower() != "false" or f"--no_{name}" in OFF_SWITCHES
    )


_SPANS = Kind("str", "TEXT", str, {"type": ["string", "integer"]})


@dataclass(frozen=True, kw_only=True)
class _Ends(Options):
    affects_content = False

    inputs: tuple[str, ...] = option(
        INPUTS,
        (),
        "Files, folders, globs, URLs or databases. For data that is already split, each is SPLIT=INPUT.",
    )
    output: str = option(TEXT, "", "The folder or URL to write the dataset to.", "DIR")


@dataclass(frozen=True, kw_only=True)
class _Dates(Options):
    group = "Dated jobs"
    affects_content = False

    date: str | None = option(
        _SPANS, None, "Fills {YYYY}, {MM} and {DD}: a day, a range FIRST..LAST, or latest.", "YYYY-MM-DD"
    )
    span: str | None = option(_SPANS, None, "Fills {SPAN}: a number, a range FIRST..LAST, or latest.", "N")
    last: int | None = option(
        integer(1, 100_000),
        None,
        "Make one dataset of this many days or spans of the input, up to the one given.",
        "N",
    )
    marker: str | None = option(
        TEXT, None, "A file, such as _SUCCESS, that must be in an input's folder before it is read.", "NAME"
    )
    allow_new_columns: bool = option(FLAG, False, "Let a dated job add new columns to its pinned schema.")


@dataclass(frozen=True, kw_only=True)
class Job(_Dates, TableOptions, StepOptions, WriteOptions, _Ends):
    affects_content = False

    force: bool = option(FLAG, False, "Build the dataset again even if it is up to date.")
    workers: int | None = option(integer(1), None, "How many workers to use. Locally, one for each core.")
    scratch: str | None = option(
        TEXT, None, "Where a local run keeps its shuffle. By default, on the output's disk.", "DIR"
    )
    dry_run: bool = option(FLAG, False, "Check the job and show its plan, but write and submit nothing.")
    runner: str | None = option(
        TEXT,
        None,
        "DirectRunner (local, the default), FlinkRunner, SparkRunner, PortableRunner or DataflowRunner.",
        "NAME",
    )
    wait: bool = option(FLAG, True, "Wait for a remote job to end, or return once it is submitted.")
    beam: tuple[str, ...] = option(
        Kind("dict or list", "FLAG", _beam_arguments, {"type": ["object", "array"]}),
        (),
        "Beam's own options. On the command line they are flags like any other, or follow a lone --.",
    )

    def __post_init__(self) -> None:
        TableOptions.__post_init__(self)
        WriteOptions.__post_init__(self)
        if self.date and self.span:
            raise UsageError("Give --date or --span, not both.")

    @property
    def is_backfill(self) -> bool:
        return ".." in (self.date or self.span or "")

    @property
    def is_local(self) -> bool:
        return (self.runner or "direct").lower().removesuffix("runner") == "direct"


_ADOPT_HELP = {
    "output": "The folder or URL for the counts, indexes and schema. It may be the one that holds the files.",
    "schema": "A schema file that says more of some keys, such as a label's classes. The rest are inferred.",
    "name": "The dataset's name.",
    "force": "Scan the files again even if the dataset is up to date.",
    "overwrite": "Replace the dataset in the output folder. No adopted file is ever changed or deleted.",
}
ADOPT_OPTIONS = [
    replace(option, help=_ADOPT_HELP.get(option.name, option.help))
    for option in Job.declared()
    if option.name in (*_ADOPT_HELP, "inputs", "workers", "dry_run", "runner", "wait", "beam")
]


def read_job_file(location: str) -> dict[str, Any]:
    """The options in a YAML or JSON file, checked one by one. Relative paths start from its own folder."""
    from shardwright.schema.files import parse_document  # Late, so that the help is quick.

    url = storage.normalize(location)
    if (data := storage.read_or_none(url)) is None:
        raise UsageError(f"The job file {url} does not exist.")
    written = parse_document(data, url)
    if not isinstance(written, dict):
        raise UsageError(f"{url}: expected options, such as `inputs:` and `output:`.")
    try:
        return _located(Job.parsed(written), storage.parent(url))
    except UsageError as error:
        raise UsageError(f"{url}: {error}") from None


def overridden(written: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """A job file's options, with these in their place. Beam's are added to the file's."""
    replaced = {name for pair in _ALTERNATIVES if flags.keys() & pair for name in pair}
    kept = {name: value for name, value in written.items() if name not in replaced}
    return {**kept, **flags, "beam": (*written.get("beam", ()), *flags.get("beam", ()))}


def _located(options: dict[str, Any], folder: str) -> dict[str, Any]:
    from shardwright.schema.files import is_inline
    from shardwright.sources.listing.files import Input

    for name, value in options.items():
        if name == "inputs":
            options[name] = [str(Input.parse(each, folder)) for each in value]
        elif name == "steps":
            options[name] = [step.located(folder) for step in value]
        elif name in ("file_root", "depends_on"):
            options[name] = [storage.locate(each, folder) for each in value]
        elif name in ("output", "schema", "scratch", "fitted") and isinstance(value, str):
            options[name] = value if is_inline(value) else storage.locate(value, folder)
        elif name in ("map", "map_batches"):
            module, _, function = value.rpartition(":")
            beside = storage.locate(module if module.endswith(".py") else f"{module}.py", folder)
            if storage.store_for(beside).stat(beside):
                options[name] = f"{beside}:{function}"
    return options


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
        return asdict(replace(self, error=None)) | {"error": self.error and str(self.error)}


def failure(error: ShardwrightError, output: str, span: str | None) -> Summary:
    status: Status = "not ready" if isinstance(error, InputNotReadyError) else "failed"
    return Summary(status, output, span, error=error)
