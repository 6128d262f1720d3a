"""The commands that read a dataset: info, cat, diff, instructions, verify, report and export."""

import json
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import click

from shardwright import storage
from shardwright.errors import DatasetError, UsageError, counted, format_bytes
from shardwright.launch import console
from shardwright.launch.console import json_flag, print_json, print_line, print_notice, print_table
from shardwright.report.wording import format_share, format_value, visible

if TYPE_CHECKING:
    from shardwright.dataset.folder import Folder
    from shardwright.reading.dataset import Dataset
    from shardwright.reading.metadata import Window
    from shardwright.report.statistics import Statistics

# JSON lets these through, but a terminal would obey them or a reader would take them for a line's end.
_UNSAFE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_TOP_VALUES = 5

_records_flag = partial(click.option, "--split", metavar="EXPR")
_split_flag = _records_flag(default="all", show_default=True, help="The records, such as 'train[:90%]+test'.")
_SPLITS_HELP = "The records to gather figures from. Repeat it to compare. By default, each split."
_splits_flag = _records_flag("expressions", multiple=True, help=_SPLITS_HELP)
# A command gathers these as `chosen`, for `_dataset` or `_folders`.
_CHOOSING = (
    click.Argument(["locations"], nargs=-1, required=True, metavar="DIR..."),
    click.Option(["--date"], metavar="DAYS", help="For a dated pattern: YYYY-MM-DD, FIRST..LAST or latest."),
    click.Option(["--span"], metavar="SPANS", help="For a pattern with {SPAN}: N, FIRST..LAST or latest."),
    click.Option(
        ["--last"], type=int, metavar="N", help="The N days or spans up to the one given, or the latest."
    ),
    click.Option(
        ["--allow-missing"], is_flag=True, help="Pass over the days of a window that have no dataset."
    ),
)


def _folders(chosen: dict[str, Any]) -> tuple[list["Folder"], "Window | None"]:
    from shardwright.reading.metadata import load_folders

    folders, window = load_folders(**chosen)
    if window:
        print_notice(f"The window is {window}.")
    return folders, window


def _dataset(chosen: dict[str, Any]) -> "Dataset":
    from shardwright.reading.dataset import Dataset

    return Dataset(*_folders(chosen), check_crcs=True)


@click.command(params=[*_CHOOSING])
@click.option("--stats", is_flag=True, help="Read the records, and add each feature's figures.")
@_splits_flag
@json_flag
def info(stats: bool, expressions: tuple[str, ...], as_json: bool, **chosen: Any) -> None:
    """Describe datasets: their splits, features and origin.

    \b
    Examples:
      shardwright info out
      shardwright info out --stats --split 'train[:10%]' --split test
      shardwright info 'out/{YYYY}-{MM}-{DD}' --last 30
    """
    from shardwright.reading.metadata import summarize

    if expressions and not stats:
        raise UsageError(
            "--split goes with --stats. `shardwright instructions` tells what an expression holds."
        )
    summary, statistics = summarize(dataset := _dataset(chosen)), None
    if stats:
        from shardwright.report.statistics import gather_statistics

        statistics = gather_statistics(dataset, expressions)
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
    click.secho(console.printable(title), bold=True)
    for origin in summary["folders"]:
        print_line(f"  {origin['folder']}  ({_made(origin)})")
        console.print_steps(origin.get("steps", ()))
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
    from shardwright.report.statistics import APPROXIMATE

    splits = list(statistics.records)
    for feature in statistics.features:
        title = f"{visible(feature.key)}: {visible(summary['features'][feature.key]['type'])}"
        click.secho(f"\n{title}", bold=True, nl=False)
        click.secho(f"  ({visible(feature.verdict)})" if feature.verdict else "", fg="yellow")
        rows = feature.table(statistics.records)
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


@click.command(params=[*_CHOOSING])
@_split_flag
@click.option("--limit", type=click.IntRange(0), metavar="N", help="Stop after this many records.")
@click.option("--columns", metavar="KEY[,KEY]", help="Print only these keys.")
@click.option("--where", metavar="SQL", help="Print only the records for which this is true.")
@click.option("--decode", is_flag=True, help="Show tokens, labels and dates in place of their numbers.")
def cat(
    split: str, limit: int | None, columns: str | None, where: str | None, decode: bool, **chosen: Any
) -> None:
    """Print records as JSON Lines.

    Absent keys are left out. Bytes are base64, and floats that JSON lacks are "NaN", "Infinity" and
    "-Infinity".

    \b
    Examples:
      shardwright cat out --split test --limit 3
      shardwright cat out --decode --where "city = 'Oslo' AND fare > 50"
    """
    import msgspec

    from shardwright.reading.decoding import found_rows
    from shardwright.splits.info import first_records

    dataset, keys = _dataset(chosen), None if columns is None else columns.split(",")
    info = dataset.splits[split]
    if limit is not None and where is None:
        info = first_records(info, limit)
    rows = found_rows(dataset, info, keys, where, decode)
    output = sys.stdout.buffer
    try:
        for row in islice(rows, limit):
            line = msgspec.json.encode(row)
            if not line.isascii() or b"\x7f" in line:
                line = _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", line.decode()).encode()
            output.write(line + b"\n")
        output.flush()
    except BrokenPipeError:
        # The reader has all it wants. Python would complain as it flushed on the way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@click.command()
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@_split_flag
@json_flag
def diff(first: str, second: str, split: str, as_json: bool) -> None:
    """Compare two datasets: splits, types, encodings and each column's drift.

    Drift is the total variation distance, from 0 for the same shares to 1 for nothing in common. Columns that
    cannot be compared come first, and then the largest drift.

    \b
    Example:
      shardwright diff days/2026-03-01 days/2026-03-02 --split train
    """
    from shardwright.reading.dataset import load
    from shardwright.report.drift import compare

    found = compare([load(first), load(second)], split)
    if as_json:
        print_json(asdict(found))
        return
    counts = ([name, *("-" if n is None else f"{n:,}" for n in both)] for name, both in found.records.items())
    print_table(("split", "A", "B"), counts, numeric=(1, 2))
    click.echo()
    lines = []
    for each in found.columns:
        drift = "-" if each.drift is None else f"{each.drift:.3f}"
        gaps = each.missing or ()
        missing = _from_to([f"{share:.1%}" for share in gaps]) if any(gaps) else ""
        differs = " (differs)" if each.same_encoding is False else ""
        encoding = _from_to(each.encodings) + differs if any(each.encodings) else ""
        lines.append([each.name, drift, _from_to(each.types), missing, encoding])
    print_table(("column", "drift", "type", "missing", "encoding"), lines, numeric=(1,))


def _from_to(both: Sequence[str | None]) -> str:
    return " -> ".join(each or "none" for each in dict.fromkeys(both))


@click.command(params=[*_CHOOSING])
@_split_flag
@json_flag
def instructions(split: str, as_json: bool, **chosen: Any) -> None:
    """Say which records of which files make up a split expression.

    No shard is opened. For a folder that TFDS wrote, its dataset_info.json is enough.

    \b
    Example:
      shardwright instructions out --split 'train[:90%]+test'
    """
    keys = ("filename", "skip", "take", "examples_in_shard")
    found = _dataset(chosen).splits[split].file_instructions
    parts = [{key: getattr(part, key) for key in keys} for part in found]
    if as_json:
        print_json(parts)
    else:
        print_table(keys, (list(map(str, part.values())) for part in parts), numeric=(1, 2, 3))


@click.command(params=[*_CHOOSING])
@click.option(
    "--disjoint",
    multiple=True,
    metavar="COL[,COL]",
    help="Also check that no value of it lies in two splits.",
)
@json_flag
def verify(disjoint: tuple[str, ...], as_json: bool, **chosen: Any) -> None:
    """Check every file of a dataset against its manifest.

    Each shard's presence, size, checksum, CRCs, record count and index are checked, and so are the
    records' types and the counts of gaps. Every fault is named. The exit status is 1 if there is any.

    \b
    Examples:
      shardwright verify out
      shardwright verify 'out/{YYYY}-{MM}-{DD}' --last 30 --disjoint user_id
    """
    from shardwright.dataset.folder import REMEDY
    from shardwright.reading.dataset import Dataset
    from shardwright.reading.verify import overlap_of, verify_folder

    (folders, window), faults = _folders(chosen), []
    for folder in folders:
        if folder.manifest is None:
            print_notice(f"{folder.url} has no manifest, so only presence, CRCs and counts are checked.")
        faults += verify_folder(folder)
    records = sum(folder.records for folder in folders)
    shards = sum(split.num_shards for folder in folders for split in folder.splits)
    overlaps = []
    for key in () if faults else disjoint:
        overlaps.append(overlap_of(Dataset(folders, window, check_crcs=True), key.split(",")))
    leaks = [each for each in overlaps if each.values]
    doubts = [each for each in overlaps if not each.is_certain]
    if as_json:
        found = {"ok": not (faults or leaks or doubts), "records": records, "shards": shards}
        compared = {"disjoint": list(map(asdict, overlaps))} if disjoint else {}
        print_json({**found, "faults": list(map(asdict, faults)), **compared})
    elif faults or leaks or doubts:
        for leak in leaks:
            for each in leak.examples:
                value = json.dumps(each["value"], ensure_ascii=False)[1:-1][:200]
                print_line(f"{','.join(leak.columns)}: {value} is in {' and '.join(each['splits'])}")
        for fault in faults:
            record = "" if fault.record is None else f"record {fault.record}: "
            print_line(f"{fault.file}: {fault.check}: {record}{fault.problem}")
    else:
        apart = f" No value of {' or '.join(disjoint)} lies in two splits." if disjoint else ""
        print_line(f"OK: {counted(records, 'record')} in {counted(shards, 'shard')}.{apart}")
    if faults:
        files = counted(len({fault.file for fault in faults}), "file")
        raise DatasetError(f"Found {counted(len(faults), 'fault')} in {files}. {REMEDY}")
    if leaks:
        key = ",".join(leaks[0].columns)
        raise DatasetError(
            f"Found {counted(leaks[0].values, 'value')} of {key} in two splits. "
            f"To keep each in one, convert with --split-key {key}."
        )
    if doubts:
        raise DatasetError(
            f"Cannot tell whether a value of {','.join(doubts[0].columns)} lies in two splits: the id for "
            f"unknown hides {counted(doubts[0].unknown, 'value')}. Check a copy that `derive` makes before "
            "the vocabulary."
        )


@click.command(params=[*_CHOOSING])
@click.option("--output", "-o", required=True, metavar="FILE.html", help="Where to write the page.")
@_splits_flag
@json_flag
def report(output: str, expressions: tuple[str, ...], as_json: bool, **chosen: Any) -> None:
    """Write a page that shows the data.

    It is one file that works offline: splits, schema, each feature's figures with the splits side by side,
    sample records, rejects, how the dataset was made, and the lines that load it.

    \b
    Examples:
      shardwright report out --output report.html
      shardwright report out --output report.html --split 'train[:10%]' --split test
    """
    from shardwright.report.page import render_page
    from shardwright.report.statistics import gather_statistics

    dataset, url = _dataset(chosen), storage.normalize(output)
    store = storage.store_for(url)
    if store.is_folder(url) or (store.stat(url) and not url.lower().endswith((".html", ".htm"))):
        raise UsageError(
            f"{url} exists and is not a page, so it is left alone. Give a name such as report.html."
        )
    page = render_page(dataset, gather_statistics(dataset, expressions)).encode(errors="backslashreplace")
    store.write_bytes(url, page)
    if as_json:
        print_json({"output": url, "bytes": len(page)})
    else:
        print_line(f"Wrote {url} ({format_bytes(len(page))}).")


@click.command(params=[*_CHOOSING])
@_split_flag
@click.option("--to", required=True, type=click.Choice(["parquet", "array_record"]), help="The format.")
@click.option(
    "--output", "-o", required=True, metavar="PATH", help="A new file for Parquet, or folder for ArrayRecord."
)
@click.option("--columns", metavar="NAME[,NAME]", help="For Parquet: write only these features.")
@json_flag
def export(split: str, to: str, output: str, columns: str | None, as_json: bool, **chosen: Any) -> None:
    """Write records as Parquet or ArrayRecord.

    Parquet gets the schema's types. ArrayRecord gets the records as they are, with the files by which TFDS
    opens them. The output appears whole or not at all, and never replaces anything.

    \b
    Examples:
      shardwright export out --split 'train[:10%]' --to parquet --output sample.parquet
      shardwright export out --to array_record --output gs://bucket/trips
    """
    from shardwright.export import export_array_record, export_parquet

    dataset, url = _dataset(chosen), storage.normalize(output)
    if to == "parquet":
        records, size = export_parquet(dataset, split, url, None if columns is None else columns.split(","))
    elif columns is None:
        records, size = export_array_record(dataset, split, url)
    else:
        raise UsageError("--columns is for Parquet. To leave features out of records, convert with --select.")
    if as_json:
        print_json({"output": url, "records": records, "bytes": size})
    else:
        parts = ", ".join(f"{counted(count, 'record')} as {name}" for name, count in records.items())
        parts = parts if to == "array_record" else counted(sum(records.values()), "row")
        print_line(f"Wrote {parts} to {url} ({format_bytes(size)}).")
