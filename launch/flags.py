"""Flags made from the option declarations, with Beam's own let through beside them."""

from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from itertools import islice
from typing import Any

import click

from shardwright.base.options import FLAG, Option
from shardwright.errors import UsageError
from shardwright.pipelines.job import Job
from shardwright.pipelines.runners.beam_start import import_beam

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
_SHORT = {"output": ["-o"]}


inputs_argument = click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")


def _as_flag(option: Option) -> click.Option:
    """A flag that is not given arrives as None, so that it overrides nothing in a job file."""
    if option.kind is FLAG:
        is_switch = option.default is False and option.name != "overwrite"  # A job file often sets that one.
        names = option.flag if is_switch else f"{option.flag}/--no-{option.flag[2:]}"
        return click.Option([names, option.name], is_flag=True, default=None, help=option.help)
    default = ascii(option.default).strip("'")
    return click.Option(
        [option.flag, *_SHORT.get(option.name, ()), option.name],
        metavar=option.metavar,
        multiple=True,
        callback=None if option.kind.repeats else _only_once,
        help=f"{option.help}  [default: {default}]" if option.has_default else option.help,
    )


def _only_once(context: click.Context, flag: click.Parameter, values: tuple[str, ...]) -> str | None:
    if len(values) > 1:
        raise UsageError(f"{flag.opts[0]} is given twice. Give it once, with commas between several values.")
    return values[0] if values else None


def given(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value not in (None, ())}


def in_groups(options: Iterable[Option]) -> dict[str, list[Option]]:
    by_name = {option.name: option for option in options}
    groups: dict[str, list[Option]] = {title: [] for title in GROUPS}
    groups["Everyday"] = [by_name.pop(name) for name in EVERYDAY if name in by_name]
    for option in by_name.values():
        groups[option.group].append(option)
    return groups


class WithJobFlags(click.Command):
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


class WithBeamFlags(WithJobFlags):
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
