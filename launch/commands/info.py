"""shardwright info"""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from shardwright.base.units import counted, format_bytes
from shardwright.errors import UsageError
from shardwright.launch.console import json_flag, print_json, print_line, print_steps, print_table, printable
from shardwright.launch.dataset_flags import splits_flag, takes_dataset
from shardwright.report.wording import format_share, format_value, visible

if TYPE_CHECKING:
    from shardwright.reading.dataset import Dataset
    from shardwright.report.statistics import Statistics

_TOP_VALUES = 5


@click.command()
@takes_dataset
@click.option("--stats", is_flag=True, help="Read the records, and add each feature's figures.")
@splits_flag
@json_flag
def info(dataset: "Dataset", stats: bool, expressions: tuple[str, ...], as_json: bool) -> None:
    """Describe datasets: their splits, features and origin.

    \b
    Examples:
      shardwright info out
      shardwright info out --stats --split 'train[:10%]' --split test
      shardwright info 'out/{YYYY}-{MM}-{DD}' --last 30
    """
    from shardwright.reading.summary import summarize

    if expressions and not stats:
        raise UsageError(
            "--split goes with --stats. `shardwright instructions` tells what an expression holds."
        )
    summary, statistics = summarize(dataset), None
    if stats:
        from shardwright.report.statistics import chosen_splits, gather_statistics

        statistics = gather_statistics(dataset, chosen_splits(dataset, expressions))
    if as_json:
        print_json(summary | ({"statistics": asdict(statistics)} if statistics else {}))
        return
    _print_splits(summary)
    if statistics:
        _print_statistics(summary, statistics)
    elif summary["features"]:
        _print_features(summary)


def _print_splits(summary: dict[str, Any]) -> None:
    total = summary["records"]
    title = f"{summary['name']}: {counted(total, 'record')}, {format_bytes(summary['bytes'])}"
    click.secho(printable(title), bold=True)
    for origin in summary["folders"]:
        print_line(f"  {origin['folder']}  ({_made(origin)})")
        print_steps(origin.get("steps", ()))
    rows = []
    for name, split in summary["splits"].items():
        records, shards, size = split["records"], len(split["shard_lengths"]), format_bytes(split["bytes"])
        rows.append((name, f"{records:,}", format_share(records, total), f"{shards:,}", size))
    click.echo()
    print_table(("split", "records", "share", "shards", "size"), rows, numeric=(1, 2, 3, 4))


def _print_features(summary: dict[str, Any]) -> None:
    rows = []
    for key, feature in summary["features"].items():
        gaps = feature["missing"]
        rows.append((key, feature["type"], "?" if gaps is None else format_share(gaps, summary["records"])))
    click.echo()
    print_table(("feature", "type", "missing"), rows, numeric=(2,))


def _print_statistics(summary: dict[str, Any], statistics: "Statistics") -> None:
    from shardwright.report.statistics import APPROXIMATE, describe_difference, figure_table

    splits = list(statistics.records)
    for feature in statistics.features:
        title = f"{visible(feature.key)}: {visible(summary['features'][feature.key]['type'])}"
        click.secho(f"\n{title}", bold=True, nl=False)
        difference = feature.difference
        differs = difference and difference.beyond_chance and describe_difference(difference)
        click.secho(f"  ({visible(differs)})" if differs else "", fg="yellow")
        rows = [[name, *texts] for name, texts in figure_table(feature, statistics.records).items()]
        if top := feature.values:
            for at, value in enumerate(top.values[:_TOP_VALUES]):
                shares = ("≈ " * top.approximate + format_share(top.shares(split)[at]) for split in splits)
                rows.append([f"= {visible(format_value(value, feature.type), 40)}", *shares])
        print_table(["", *splits], rows, numeric=range(1, len(splits) + 1))
    click.echo(f"\n{APPROXIMATE}")


def _made(origin: dict[str, Any]) -> str:
    rows = origin.get("rows", {})
    facts = [f"{counted(count, 'row')} {what}" for what, count in rows.items() if count and what != "written"]
    if limit := origin.get("options", {}).get("limit"):
        facts.append(f"limited to the first {counted(limit, 'row')}")
    return ", ".join(filter(None, [origin["written_by"], origin.get("compression"), *facts]))
