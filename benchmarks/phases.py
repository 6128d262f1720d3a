"""A conversion's wall time, before and after the first shard begins. Usage: phases.py INPUT OUTPUT WORKERS"""

import json
import sys
import time

from shardwright.pipelines.job import Job
from shardwright.pipelines.running import Conversion
from shardwright.runtime.progress import SURVEYING, WRITING

source, output, workers = sys.argv[1:]
job = Job.of({"inputs": source, "output": output, "split": "train=90,test=10", "workers": int(workers)})
began: dict[str, float] = {}
spans: dict[str, tuple[float, float]] = {}  # The CPU times of each phase's first and last news.


def note(phase: str, done: int, total: int) -> None:
    began.setdefault(phase, time.perf_counter())
    now = time.process_time()
    spans[phase] = spans.get(phase, (now,))[0], now


Conversion(job, note).run()
ended = time.perf_counter()
between = time.process_time() - spans[SURVEYING][0] - sum(last - first for first, last in spans.values())
phases = {"encoding": began[WRITING] - began[SURVEYING], "writing": ended - began[WRITING]}
print(json.dumps(phases | {"between": between}))
