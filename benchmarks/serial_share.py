"""The share of a job that only one core can do, and what follows from it for many cores.

As a program, it is the `shardwright` command with every task in a worker process from the start. It then
prints the CPU time of its own process, all of which counts as serial.
"""

import atexit
import json
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.processes import Command, paired


def figures(bench: Any, sources: dict[str, Path], few: Path, threads: Any) -> dict[str, float]:
    """A run on the `few` rows gives the start-up of all the processes, which is left out."""
    commands = {name: _in_processes(bench.convert(source)) for name, source in (sources | {"": few}).items()}
    runs, found = paired(commands, bench.repeats), {}
    for form in sources:
        serial, whole = (runs[form][time] - runs[""][time] for time in ("serial", "cpu"))
        share = serial / whole
        found[f"{form}, in worker processes: wall time over threads'"] = (
            runs[form]["wall"] / threads[form]["wall"]
        )
        found[f"{form}: the share that only one core can do, %"] = 100 * share
        for cores in (16, 64):
            found[f"{form}: {cores} cores over one, by Amdahl's law"] = 1 / (share + (1 - share) / cores)
    return found


def _in_processes(command: Command) -> Command:
    return Command(
        [sys.executable, "-m", __name__, *command.arguments[1:]], command.output, times_itself=True
    )


if __name__ == "__main__":
    from shardwright.launch.cli import main
    from shardwright.runtime import pool

    pool.StandbyPool.is_wanted, pool.SECONDS_WAITED = True, 60
    atexit.register(lambda: print(json.dumps({"serial": time.process_time()})))
    main()
