"""Wall time beside polars and DuckDB, CPU time beside the floor and another release, and a resumed run."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks import serial_share, workloads
from benchmarks.features import fitting, json_lines
from benchmarks.processes import Command, paired, peer

Runs = dict[str, dict[str, float]]
_COPY = Path(__file__).parents[1] / "peers/copy_to_parquet.py"
_FORMS = ("CSV", "Parquet")


def measure(bench: Any) -> dict[str, float]:
    clicks = workloads.click_log(bench.folder, bench.rows)
    sources = {form: clicks / f"clicks.{form.lower()}" for form in _FORMS}
    runs = paired(_repeated(bench, sources), bench.repeats)
    runs |= paired({"disk": peer("disk.py", int(runs["Parquet"]["bytes"]), bench.output)}, bench.repeats)
    runs |= paired(_single(bench, sources), 1)
    runs["resumed"] = _resumed(bench, sources["Parquet"], runs)

    def over(ours: str, theirs: str, time: str) -> float:
        return runs[ours][time] / runs[theirs][time]

    def net(name: str) -> float:
        """Peers leave their own start-up out."""
        return runs[name]["cpu"] - (0 if name.endswith("floor") else runs["start-up"]["cpu"])

    figures = {}
    for form in _FORMS:
        figures |= {
            f"{form}: wall seconds": runs[form]["wall"],
            f"{form}: CPU seconds": runs[form]["cpu"],
            f"{form}: peak memory, MB": runs[form]["memory"] / 1e6,
            f"{form}, polars: wall seconds": runs[f"polars {form}"]["wall"],
            f"{form}: wall time over polars'": over(form, f"polars {form}", "wall"),
            f"{form}: wall time over DuckDB's": over(form, f"duckdb {form}", "wall"),
        }
    figures["Writing and flushing as many bytes, and no more: wall seconds"] = runs["disk"]["wall"]
    if bench.release:
        figures["Parquet: CPU time over the other release's"] = over("Parquet", "release", "cpu")
        figures["Parquet: wall time over the other release's"] = over("Parquet", "release", "wall")
    for name in ("Parquet", "Parquet with `--no-shuffle`", "Text", "CSV", "JSON Lines"):
        figures[f"{name}: CPU over the floor"] = net(name) / net(f"{name.split()[0]} floor")
    for form in _FORMS:
        title = f"26 vocabularies and 13 z-scores, {form}: CPU over the plain job"
        figures[title] = over(f"fitted {form}", form, "cpu")
    return figures | {
        "A map that returns its row: CPU over the plain job": net("mapped") / net("unmapped"),
        "Small files: wall time of two workers over one's": over("small files", "one worker", "wall"),
        **serial_share.figures(bench, sources, _few(bench), runs),
        "The rerun after a kill at four fifths: CPU over a whole run": net("resumed") / net("Parquet"),
        "Start-up: wall seconds": runs["start-up"]["wall"],
    }


def _few(bench: Any) -> Path:
    return workloads.click_log(bench.folder, 1000) / "clicks.parquet"


def _repeated(bench: Any, sources: dict[str, Path]) -> dict[str, Command | None]:
    commands = {"start-up": bench.convert(_few(bench))}
    for form, source in sources.items():
        commands |= {form: bench.convert(source), f"polars {form}": _copy("polars", source, bench)}
    if bench.release:
        commands["release"] = Command([bench.release, *commands["Parquet"].arguments[1:]], bench.output)
    return commands


def _single(bench: Any, sources: dict[str, Path]) -> dict[str, Command | None]:
    """To end within minutes, these run once."""
    text = workloads.long_text(bench.folder, bench.rows // 10)
    lines = json_lines.json_clicks(bench.folder, bench.rows // 4)
    quarter = workloads.click_log(bench.folder, bench.rows // 4) / "clicks.parquet"
    small_files = workloads.small_files(bench.folder, bench.rows // 4)
    (script := bench.folder / "same.py").write_text("def row(row):\n    return row\n")
    commands = {
        "Parquet with `--no-shuffle`": bench.convert(sources["Parquet"], "--no-shuffle"),
        "Text": bench.convert(text),
        "Text floor": peer("floor.py", text),
        "JSON Lines": bench.convert(lines),
        "JSON floor": json_lines.floor_of(lines),
        "small files": bench.convert(small_files),
        "one worker": bench.convert(small_files, "--workers", 1),
        "unmapped": bench.convert(quarter),
        "mapped": bench.convert(quarter, "--map", f"{script}:row"),
    }
    for form, source in sources.items():
        commands[f"duckdb {form}"] = _copy("duckdb", source, bench)
        commands[f"{form} floor"] = peer("floor.py", source)
        commands[f"fitted {form}"] = bench.convert(source, *fitting.STEPS)
    return commands


def _copy(tool: str, source: Path, bench: Any) -> Command:
    return Command([sys.executable, _COPY, tool, source, bench.output], bench.output)


def _resumed(bench: Any, source: Path, runs: Runs) -> dict[str, float]:
    """The kill comes four fifths of the way from the end of start-up to the end of a whole run."""
    arguments, start_up = bench.convert(source).arguments, runs["start-up"]["wall"]
    seconds = start_up + 0.8 * (runs["Parquet"]["wall"] - start_up)
    for _ in range(5):
        shutil.rmtree(bench.output, ignore_errors=True)
        subprocess.run(["timeout", "--foreground", "-sKILL", str(seconds), *arguments], capture_output=True)
        if not (bench.output / "shardwright.json").exists():
            # With the output as text, so that what the killed run left is not put in the page cache first.
            return Command([*arguments[:-1], str(bench.output)]).run()
        seconds *= 0.8  # This run was quicker than the others, and ended first.
    sys.exit("No run could be killed before its end.")
