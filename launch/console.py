"""What commands print. Results go to stdout; progress, notices and errors go to stderr."""

import errno
import functools
import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

import click

from shardwright.report.wording import describe_step

json_flag = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON, for programs.")

_NO_READER = (errno.EPIPE, errno.ECONNRESET)
_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SECONDS_BETWEEN_LINES = 15


def printable(text: str) -> str:
    """Text from the data, with nothing left in it that a terminal would obey."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


@functools.cache
def outlive_reader(stream: TextIO | None) -> None:
    """Once nobody reads the stream, as after `| head -1`, drop what is written to it and go on.

    It is done below the buffers, so it holds for a user's map, for logging and for the flush at exit.
    """
    if stream is None:
        return
    raw: Any = getattr(stream.buffer, "raw", stream.buffer)
    write = raw.write

    def write_or_drop(data: bytes) -> Any:
        try:
            return write(data)
        except OSError as error:
            if error.errno not in _NO_READER:
                raise
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), raw.fileno())
        return write(data)

    raw.write = write_or_drop


def print_json(value: Any) -> None:
    outlive_reader(sys.__stdout__)
    click.echo(json.dumps(value, indent=2))


def print_line(text: str) -> None:
    click.echo(printable(text))


def print_notice(text: str) -> None:
    click.echo(f"{click.style('notice:', fg='yellow')} {printable(text)}", err=True)


def print_error(text: str) -> None:
    click.echo(f"{click.style('error:', fg='red')} {printable(text)}", err=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[int] = ()) -> None:
    """Plain columns that stay whole in a pipe. Those at the `numeric` indices align right."""
    lines = [[printable(cell).replace("\n", "\\n") for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = ((cell.rjust if i in numeric else cell.ljust)(widths[i]) for i, cell in enumerate(line))
        click.echo(("  " + "  ".join(cells)).rstrip())


@contextmanager
def showing_progress() -> Iterator[Callable[[str, int, int], None]]:
    """A bar on a terminal, and a plain line now and then in a log."""
    last_line_at = time.monotonic()

    def log_line(phase: str, done: int, total: int) -> None:
        nonlocal last_line_at
        if time.monotonic() - last_line_at >= _SECONDS_BETWEEN_LINES:
            last_line_at = time.monotonic()
            click.echo(f"{phase}: {done / max(total, 1):.0%}", err=True)

    outlive_reader(sys.__stdout__)  # A map that prints to a closed pipe must not end the job.
    if not sys.stderr.isatty():
        yield log_line
        return
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    columns = (*Progress.get_default_columns()[:3], TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Starting", total=None)
        yield lambda name, done, total: bar.update(task, description=name, completed=done, total=total + 1e-6)


def print_steps(steps: Sequence[Mapping[str, Any]]) -> None:
    """`steps` are in the form that the manifest has."""
    if not steps:
        return
    rows = [
        (describe_step(s["name"], s["settings"], 60), f"{s['rows_in']:,}", f"{s['rows_out']:,}")
        for s in steps
    ]
    print_table(("step", "rows in", "rows out"), rows, numeric=(1, 2))
    for step in steps:
        for remark in step["remarks"]:
            print_line(f"  {step['name']}{_table_of(step['settings'])}: {remark}")


def _table_of(settings: Any) -> str:
    """What tells one join or history from another."""
    if not (isinstance(settings, dict) and settings.keys() & {"table", "values"} and "by" in settings):
        return ""
    table = settings.get("table", "its own rows")
    table = (table.get("table") or table["inputs"]) if isinstance(table, dict) else table
    return f" of {table if isinstance(table, str) else ', '.join(table)} by {', '.join(settings['by'])}"
