"""shardwright schema"""

import shlex
from collections.abc import Mapping
from typing import Any

import click

from shardwright.launch.console import json_flag, print_json, print_notice, printable, showing_progress
from shardwright.launch.flags import WithJobFlags, given, inputs_argument
from shardwright.pipelines.job import Job
from shardwright.sources.table_options import TableOptions
from shardwright.steps.registry import StepOptions

_FLAGS = {"date", "span", "workers", *(o.name for o in (*TableOptions.declared(), *StepOptions.declared()))}


@click.command(cls=WithJobFlags, options=[option for option in Job.declared() if option.name in _FLAGS])
@inputs_argument
@json_flag
def schema(as_json: bool, **flags: Any) -> None:
    """Print the inferred schema, as --schema takes it.

    Comments above it show each guess about the files, as the flag that would override it.

    \b
    Example:
      shardwright schema trips.csv > schema.yaml
    """
    from shardwright.pipelines.inspection import inspect
    from shardwright.pipelines.schedule import Schedule
    from shardwright.report.wording import describe_step
    from shardwright.schema.files.schema_file import schema_to_dict, schema_to_yaml
    from shardwright.steps.nodes import recipe_of

    job = Job.of(given(flags))
    with showing_progress() as on_progress:
        scan = inspect(Schedule(job).last_job(), on_progress)
    for notice in scan.notices.lines():
        print_notice(notice)
    guesses = _describe(scan.origin.guesses if scan.origin else {})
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


def _describe(guesses: Mapping[tuple[str, str], tuple[str, int]]) -> list[str]:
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
    return [printable(line).replace("\n", "\\n") for line in lines]
