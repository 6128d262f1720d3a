"""The `shardwright` command."""

import gc
import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import NoReturn

import click

import shardwright
from shardwright.base.passwords import forgetting_passwords
from shardwright.errors import ShardwrightError
from shardwright.launch.commands.jobs import adopt, convert, run_file, schema
from shardwright.launch.commands.reading import cat, diff, export, info, instructions, report, verify
from shardwright.launch.console import outlive_reader, print_error, print_notice
from shardwright.pipelines.runners import claim_process

_VERBOSE = click.Option(
    ["--verbose"], is_flag=True, expose_value=False, help="Show the traceback of an error."
)


class _Stopped(BaseException):
    """Carries the signal's number. It is no KeyboardInterrupt, on which click prints an empty line."""


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # As they were added, where click would sort them.


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(shardwright.__version__, message="shardwright %(version)s")
def cli() -> None:
    """Turn tables into sharded TFRecords, and read them back.

    \b
    Example:
      shardwright convert trips.csv --output out --split train=90,test=10
    """


for command in (convert, run_file, adopt, schema, info, instructions, cat, diff, verify, report, export):
    command.params.append(_VERBOSE)
    cli.add_command(command)


class _PrintNotices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_notice(record.getMessage())


@forgetting_passwords()
def run(arguments: Sequence[str]) -> int:
    """Run a command, and return its exit status."""
    logger, handler = logging.getLogger("shardwright"), _PrintNotices()
    logger.addHandler(handler)
    outlive_reader(sys.__stderr__)
    try:
        status = cli.main(list(arguments), "shardwright", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except Exception as error:
        if "--verbose" in arguments:
            traceback.print_exc()
        if isinstance(error, ShardwrightError):
            print_error(str(error))
            return error.exit_status
        print_error(f"Unexpected {type(error).__name__}: {error}. Run with --verbose to see where.")
        return 1
    finally:
        logger.removeHandler(handler)
    return status if isinstance(status, int) else 0


def main() -> NoReturn:
    claim_process()
    logging.getLogger().addHandler(logging.NullHandler())  # Beam and its job servers log there too.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    try:
        sys.exit(run(sys.argv[1:]))
    except _Stopped as stopped:
        print_error(f"Stopped by {signal.Signals(stopped.args[0]).name}.")
        os._exit(128 + stopped.args[0])  # Not waiting for threads that may be deep in a read.
    finally:
        gc.freeze()  # Spares the last collection, at exit.


def _stop(number: int, frame: FrameType | None) -> NoReturn:
    signal.signal(number, signal.SIG_DFL)  # A second one kills.
    raise _Stopped(number)
