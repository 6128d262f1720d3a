"""The commands that take a job: convert, run, adopt and schema."""

import json
import os
import shlex
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import click

from shardwright.dataset.layout import REJECTS
from shardwright.errors import InputNotReadyError, ShardwrightError, counted, format_bytes
from shardwright.launch import console
from shardwright.launch.console import json_flag, print_json, print_line, print_notice
from shardwright.launch.flags import WithBeamFlags, WithJobFlags, given, inputs_argument
from shardwright.pipelines.job import ADOPT_OPTIONS, Job, Summary, failure, read_job_file
from shardwright.pipelines.runners.beam_start import import_arrow_without_pandas
from shardwright.sources.options import TableOptions
from shardwright.steps.registry import StepOptions

# A flag for one of a pair replaces the other in the file.
_ALTERNATIVES = [("shards", "shard_size"), ("split", "split_column"), ("map", "map_batches")]

_OF_ROWS = {option.name for option in (*TableOptions.declared(), *StepOptions.declared())}
_SCHEMA_OPTIONS = [each for each in Job.declared() if each.name in (*_OF_ROWS, "date", "span", "workers")]


@click.command(cls=WithBeamFlags, options=Job.declared())
@inputs_argument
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
    return _run_job(given(flags), as_json)


@click.command(cls=WithBeamFlags, options=Job.declared())
@click.argument("job_file", metavar="JOB.yaml")
@json_flag
def run(job_file: str, as_json: bool, **flags: Any) -> int:
    """Run the job in a file.

    The file holds the options of convert, and flags override them. Its relative paths start from its
    own folder.

    \b
    Example:
      shardwright run nightly.yaml --date 2026-03-01
    """
    written, flagged = read_job_file(job_file), given(flags)
    replaced = {name for pair in _ALTERNATIVES if flagged.keys() & set(pair) for name in pair}
    kept = {name: value for name, value in written.items() if name not in replaced}
    return _run_job(kept | flagged | {"beam": (*written.get("beam", ()), *flags["beam"])}, as_json)


@click.command(cls=WithBeamFlags, options=ADOPT_OPTIONS)
@inputs_argument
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
    return _run_job(given(flags), as_json, adopts=True)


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
    if adopts:
        from shardwright.pipelines.adoption import AdoptionRun

        with console.showing_progress() as on_progress:
            return [AdoptionRun(job, on_progress).run()]
    from shardwright.pipelines.schedule import Schedule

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


@click.command(cls=WithJobFlags, options=_SCHEMA_OPTIONS)
@inputs_argument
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

    job = Job.of(given(flags))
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
