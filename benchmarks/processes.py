"""Measuring whole processes, and comparing what they wrote."""

import gzip
import json
import os
import shutil
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import xxhash

from shardwright.example.proto import Example, serialize_features

PEERS = Path(".cache/peers")
# A process starts with its parent's peak memory, so a small one stands between.
_MEASURER = """import json, os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(json.dumps({"cpu": usage.ru_utime + usage.ru_stime, "memory": usage.ru_maxrss * 1024}))
sys.exit(os.waitstatus_to_exitcode(status))"""

_BOTH = """import subprocess, sys
half = len(sys.argv) // 2 + 1
sys.exit(any([each.wait() for each in list(map(subprocess.Popen, [sys.argv[1:half], sys.argv[half:]]))]))"""


@dataclass(frozen=True)
class Command:
    arguments: Sequence[object]
    output: Path | None = None
    times_itself: bool = False

    def run(self) -> dict[str, float]:
        """CPU and wall seconds, peak memory, and the bytes of its records."""
        if self.output:
            shutil.rmtree(self.output, ignore_errors=True)
        os.sync()
        for argument in self.arguments:
            if isinstance(argument, Path):
                _load_into_cache(argument)
        # Users have compiled bytecode.
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        with tempfile.TemporaryFile() as errors:
            started = time.perf_counter()
            command = [sys.executable, "-S", "-c", _MEASURER, *map(str, self.arguments)]
            done = subprocess.run(command, stdout=subprocess.PIPE, stderr=errors, env=environment)
            wall = time.perf_counter() - started
            if done.returncode:
                errors.seek(0)
                sys.exit(f"{self.arguments} failed:\n{errors.read().decode()[-3000:]}")
        lines = done.stdout.splitlines()
        figures: dict[str, float] = {"wall": wall, **json.loads(lines[-1])}
        if self.times_itself:
            figures |= {"cpu with start-up": figures["cpu"], **json.loads(lines[-2])}
        return figures | {"bytes": sum(path.stat().st_size for path in shards_of(self.output))}


def _load_into_cache(path: Path) -> None:
    """Or whichever run came after a large output would pay for reading its input from the disk."""
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        with open(file, "rb") as opened:
            while opened.read(1 << 20):
                pass


def shardwright(*arguments: object, output: Path | None = None) -> Command:
    program = Path(sys.executable).with_name("shardwright")
    return Command([program, *arguments, *(["--output", output] if output else [])], output)


def side_by_side(first: Command, second: Command, output: Path) -> Command:
    """Two commands of as many arguments each, as processes that share nothing but the machine."""
    return Command([sys.executable, "-S", "-c", _BOTH, *first.arguments, *second.arguments], output)


def peer(
    script: str, source: Path | int, output: Path | None = None, environment: str | None = None
) -> Command | None:
    """None where its environment is not installed."""
    python = PEERS / environment / "bin/python" if environment else Path(sys.executable)
    arguments = [python, Path(__file__).parent / "peers" / script, source, *([output] if output else [])]
    return Command(arguments, output, times_itself=True) if python.exists() else None


def paired(commands: Mapping[str, Command | None], repeats: int) -> dict[str, dict[str, float]]:
    """Medians of runs that take turns, so that a slow spell of the machine falls on all."""
    present = {name: command for name, command in commands.items() if command}
    runs = [{name: command.run() for name, command in present.items()} for _ in range(repeats)]
    return {
        name: {figure: statistics.median(run[name][figure] for run in runs) for figure in runs[0][name]}
        for name in present
    }


def shards_of(folder: Path | None) -> list[Path]:
    return sorted(folder.rglob("*tfrecord*")) if folder else []


def content_of(folder: Path) -> tuple[int, int]:
    """The count and a sum of hashes of the records, whatever their order and their spelling of a gap."""
    count = total = 0
    for record in _records(folder):
        example = Example.FromString(record)
        features = example.features.feature
        for key in list(features):
            kind = features[key].WhichOneof("kind")
            if kind is None or not getattr(features[key], kind).value:
                del features[key]
        count += 1
        total += xxhash.xxh3_64_intdigest(serialize_features(example.features.feature))
    return count, total


def _records(folder: Path) -> Iterator[bytes]:
    for path in shards_of(folder):
        with gzip.open(path) if path.suffix == ".gz" else open(path, "rb") as file:
            while header := file.read(12):
                yield file.read(struct.unpack("<Q", header[:8])[0] + 4)[:-4]
