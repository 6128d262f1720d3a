"""The commands that take a job: convert, run, adopt and schema. Their flags are made from its options."""

import json
import os
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from itertools import islice
from typing import Any

import click

from shardwright.base.options import FLAG, Option
from shardwright.dataset.layout import REJECTS
from shardwright.errors import InputNotReadyError, ShardwrightError, UsageError, counted, format_bytes
from shardwright.launch import console
from shardwright.launch.console import json_flag, print_json, print_line, print_notice
from shardwright.pipelines.job import ADOPT_OPTIONS, Job, Summary, failure, overridden, read_job_file
from shardwright.pipelines.runners import import_arrow_without_pandas, import_beam
from shardwright.sources.options import TableOptions
from shardwright.steps.registry import StepOptions

# These come first in the help, and the others follow in their groups.
EVERYDAY = (
    "output",
    "split",
    "split_key",
    "schema",
    "where",
    "select",
    "limit",
    "max_rejects",
    "overwrite",
    "dry_run",
)
GROUPS = (
    "Everyday",
    "Steps",
    "Splits",
    "Reading",
    "Writing",
    "Bad rows and bounds",
    "Dated jobs",
    "Running",
    "CSV",
    "RTP",
)

_CLOSE = 0.8  # Among Beam's hundreds of flags, something is always a little alike.

_OF_ROWS = {option.name for option in (*TableOptions.declared(), *StepOptions.declared())}
_SCHEMA_OPTIONS = [each for each in Job.declared() if each.name in (*_OF_ROWS, "date", "span", "workers")]

_inputs_argument = click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")


def _as_flag(option: Option) -> click.Option:
    """A flag that is not given arrives as None, so that it overrides nothing in a job file."""
    if option.kind is FLAG:
        is_switch = option.default is False and option.name != "overwrite"  # A job file often sets that one.
        names = option.flag if is_switch else f"{option.flag}/--no-{option.flag[2:]}"
        return click.Option([names, option.name], is_flag=True, default=None, help=option.help)
    default = ascii(option.default).strip("'")
    return click.Option(
        [option.flag, "-o"] if option.name == "output" else [option.flag, option.name],
        metavar=option.metavar,
        multiple=True,
        callback=None if option.kind.repeats else _only_once,
        help=f"{option.help}  [default: {default}]" if option.has_default else option.help,
    )


def _only_once(context: click.Context, flag: click.Parameter, values: tuple[str, ...]) -> str | None:
    if len(values) > 1:
        raise UsageError(f"{flag.opts[0]} is given twice. Give it once, with commas between several values.")
    return values[0] if values else None


def _given(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value not in (None, ())}


def in_groups(options: Iterable[Option]) -> dict[str, list[Option]]:
    by_name = {option.name: option for option in options}
    groups: dict[str, list[Option]] = {title: [] for title in GROUPS}
    groups["Everyday"] = [by_name.pop(name) for name in EVERYDAY if name in by_name]
    for option in by_name.values():
        groups[option.group].append(option)
    return groups


class _WithJobFlags(click.Command):
    def __init__(self, options: Iterable[Option], **described: Any) -> None:
        super().__init__(**described)
        self.params[:0] = [_as_flag(each) for each in options if each.name not in ("inputs", "beam")]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        described = ((param.name, param.get_help_record(ctx)) for param in self.get_params(ctx))
        records = {name: record for name, record in described if record}
        groups = {
            title: [records.pop(option.name) for option in options if option.name in records]
            for title, options in in_groups(Job.declared()).items()
        }
        for title, lines in (groups | {"Other": list(records.values())}).items():
            if lines:
                with formatter.section(title):
                    formatter.write_dl(lines)


class _WithBeamFlags(_WithJobFlags):
    """Passes `beam`: the flags that Beam knows, and all that follows a lone `--`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        flags = (param for param in self.get_params(ctx) if isinstance(param, click.Option))
        ours = {name: flag for flag in flags for name in (*flag.opts, *flag.secondary_opts)}
        kept: list[str] = []
        beam: list[str] = []
        rest = iter(args)
        for argument in rest:
            name, equals, _ = argument.partition("=")
            if argument == "--":
                beam += rest
            elif name in ours:
                kept += [argument] if equals or ours[name].is_flag else [argument, *islice(rest, 1)]
            elif name.startswith("--"):
                beam.append(_beam_flag(argument, rest, [each for each in ours if each.startswith("--")]))
            else:
                kept.append(argument)
        remaining = super().parse_args(ctx, kept)
        ctx.params["beam"] = tuple(beam)
        return remaining


def _beam_flag(argument: str, rest: Iterator[str], ours: list[str]) -> str:
    name, equals, _ = argument.partition("=")
    if name.replace("_", "-") in ours:  # Beam's --dry_run, for one, must not pass for ours.
        raise UsageError(f"Unknown flag {name}. Did you mean {name.replace('_', '-')}?")
    import_beam(for_local_run=False)
    from shardwright.transforms.beam_private import FlagParser

    known = FlagParser().flags
    if name not in known:
        close = [each for flags in (ours, known) for each in get_close_matches(name, flags, 1, _CLOSE)]
        hint = f"Did you mean {close[0]!r}?" if close else "See --help."
        raise UsageError(
            f"Unknown flag {name}. {hint} Options that only a job server knows go after a lone --."
        )
    if equals or known[name].nargs == 0:
        return argument
    if (value := next(rest, None)) is None:
        raise UsageError(f"{name} needs a value.")
    return f"{name}={value}"


@click.command(cls=_WithBeamFlags, options=Job.declared())
@_inputs_argument
@json_flag
def convert(as_json: bool, **flags: Any) -> int:
    """Convert tables into a dataset of sharded TFRecords.

    An INPUT is a file, folder, glob or URL, or SPLIT=INPUT for data that is already split. Beam's own
    options may be given too; those that only a job server knows go after a lone --.

    \b
    Examples:
      shardwright convert trips.csv --output out --split train=90,test=10 --split-key rider
      shardwright convert 'train=a/*.parquet' 'test=b/*.parquet' --output out
    """
    return _run_job(_given(flags), as_json)


@click.command("run", cls=_WithBeamFlags, options=Job.declared())
@click.argument("job_file", metavar="JOB.yaml")
@json_flag
def run_file(job_file: str, as_json: bool, **flags: Any) -> int:
    """Run the job in a file.

    The file holds the options of convert, and flags override them. Its relative paths start from its
    own folder.

    \b
    Example:
      shardwright run nightly.yaml --date 2026-03-01
    """
    return _run_job(overridden(read_job_file(job_file), _given(flags)), as_json)


@click.command(cls=_WithBeamFlags, options=ADOPT_OPTIONS)
@_inputs_argument
@json_flag
def adopt(as_json: bool, **flags: Any) -> int:
    """Make a dataset of TFRecord files where they lie.

    Every record is checked, and the counts, indexes, checksums and schema are written to the output. The
    files are never changed, copied or deleted. An INPUT is a file, folder, glob or URL, or SPLIT=INPUT.

    \b
    Examples:
      shardwright adopt records --output records
      shardwright adopt 'train=old/train-*' 'test=old/validation-*' --output adopted
    """
    return _run_job(_given(flags), as_json, adopts=True)


def _run_job(options: dict[str, Any], as_json: bool, adopts: bool = False) -> int:
    """Returns the exit status."""
    console.outlive_reader(sys.__stdout__)
    if not (options.get("map") or options.get("map_batches")):
        import_arrow_without_pandas()
    summaries = []
    try:
        for summary in _runs_of(job := Job.of(options), adopts):
            summaries.append(summary)
            _report(summary, as_json, adopts)
    except ShardwrightError as error:
        if as_json:
            span = options.get("date") or options.get("span")
            print_json(failure(error, options.get("output", ""), span).to_dict())
        raise
    if as_json:
        print_json([each.to_dict() for each in summaries] if job.is_backfill else summaries[0].to_dict())
    statuses = {summary.status for summary in summaries}
    return 1 if "failed" in statuses else InputNotReadyError.exit_status if "not ready" in statuses else 0


def _runs_of(job: Job, adopts: bool) -> Iterable[Summary]:
    from shardwright.pipelines.running import AdoptionRun
    from shardwright.pipelines.schedule import Schedule

    if adopts:
        with console.showing_progress() as on_progress:
            return [AdoptionRun(job, on_progress).run()]
    schedule = Schedule(job, console.showing_progress)
    return schedule.run_each() if job.is_backfill else [schedule.run_one()]


def _report(summary: Summary, as_json: bool, adopts: bool) -> None:
    prefix = f"{summary.span}: " if summary.span else ""
    output = summary.output.removeprefix(os.getcwd() + "/")
    for notice in summary.notices:
        print_notice(prefix + notice)
    if (rejected := summary.rows.get("rejected")) and summary.status == "written":
        print_notice(f"{prefix}Set {counted(rejected, 'bad row')} aside in {output}/{REJECTS}.")
    if summary.error:
        console.print_error(f"{prefix}{summary.error}")
    if as_json:
        return
    print_line(prefix + _headline(summary, output, adopts))
    if summary.status == "written":
        rows = [
            (name, f"{split['records']:,}", f"{split['shards']:,}", format_bytes(split["bytes"]))
            for name, split in summary.splits.items()
        ]
        console.print_steps(summary.steps)
        console.print_table(("split", "records", "files" if adopts else "shards", "size"), rows, (1, 2, 3))
    for name, value in summary.details.items():
        if name == "plan":
            print_line("\n    ".join(["  plan:", *value]))
        elif not name.startswith("input_"):
            text = value if isinstance(value, str) else json.dumps(value)
            print_line(f"  {name.replace('_', ' ')}: {text}")


def _headline(summary: Summary, output: str, adopts: bool) -> str:
    status, rows, files = summary.status, summary.rows, summary.details.get("input_files")
    written = counted(rows.get("written", 0), "record" if adopts else "row")
    if summary.error:
        return status
    if status == "up to date":
        return f"{output} is up to date, with {written}"
    if files is None:
        return f"Dry run: would submit a job that writes {output}"
    if status != "written":
        verb, inputs = "adopt" if adopts else "convert", counted(files, "file")
        start = f"Dry run: would {verb}" if status == "planned" else f"Submitted: {verb}ing"
        return f"{start} {inputs} ({format_bytes(summary.details['input_bytes'])}) to {output}"
    if adopts:
        return f"Adopted {written} in {counted(files, 'file')} as {output} in {summary.seconds:.1f} s"
    words = {name: name for name in ("rejected", "dropped", "added")}
    if any(step["name"] in ("group", "pack") for step in summary.steps):
        words["dropped"] = "merged or dropped"
    others = [f"{rows[name]:,} {word}" for name, word in words.items() if rows[name]]
    account = f" ({rows['read']:,} read, {', '.join(others)})" if others else ""
    account += f" from {files:,} files" if files > 1 else ""
    speed = f"{summary.seconds:.1f} s, {rows['read'] / summary.seconds:,.0f} rows a second"
    return f"Wrote {written}{account} to {output} in {speed}"


@click.command(cls=_WithJobFlags, options=_SCHEMA_OPTIONS)
@_inputs_argument
@json_flag
def schema(as_json: bool, **flags: Any) -> None:
    """Print the inferred schema, as --schema takes it.

    Comments above it show each guess about the files, as the flag that would override it.

    \b
    Example:
      shardwright schema trips.csv > schema.yaml
    """
    from shardwright.pipelines.running import inspect
    from shardwright.pipelines.schedule import Schedule
    from shardwright.report.wording import describe_step
    from shardwright.schema.files import schema_to_dict, schema_to_yaml
    from shardwright.steps.nodes import recipe_of

    job = Job.of(_given(flags))
    with console.showing_progress() as on_progress:
        scan = inspect(Schedule(job).last_job(), on_progress)
    for notice in scan.notices.lines():
        print_notice(notice)
    guesses = _as_flags(scan.origin.guesses if scan.origin else {})
    guesses += [
        f"After the step {describe_step(name, settings, 100)}"
        for each in recipe_of(job.all_steps()).get("steps", ())
        for name, settings in each.items()
    ]
    if as_json:
        click.echo("\n".join(guesses), err=True)
        print_json(schema_to_dict(scan.schema))
    else:
        click.echo("".join(f"# {line}\n" for line in guesses) + schema_to_yaml(scan.schema), nl=False)


def _as_flags(guesses: Mapping[tuple[str, str], tuple[str, int]]) -> list[str]:
    files = sum(count for (name, _), (_, count) in guesses.items() if name == "format")
    flags_by_place: dict[str, list[str]] = {}
    for (name, value), (url, count) in guesses.items():
        if value == "database":
            continue
        place = "" if count == files else f" for {url}{f' and {count - 1:,} more' if count > 1 else ''}"
        flag = name.replace("_", "-")
        switches = {"true": f"--{flag}", "false": f"--no-{flag}"}
        spelled = switches.get(value.lower(), f"--{flag} {shlex.quote(value)}")
        flags_by_place.setdefault(place, []).append(spelled)
    lines = (f"Detected{place}: {' '.join(flags)}" for place, flags in sorted(flags_by_place.items()))
    return [console.printable(line).replace("\n", "\\n") for line in lines]
