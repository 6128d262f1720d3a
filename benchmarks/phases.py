"""A conversion's wall time, before and after the first shard begins. Usage: phases.py INPUT OUTPUT WORKERS"""

import json
import sys
import time

from shardwright.pipelines.job import Job
from shardwright.pipelines.running import Conversion
from shardwright.runtime.runtime import SURVEYING, WRITING

source, output, workers = sys.argv[1:]
job = Job.of({"inputs": source, "output": output, "split": "train=90,test=10", "workers": int(workers)})
began: dict[str, float] = {}


def note(phase: str, done: int, total: int) -> None:
    began.setdefault(phase, time.perf_counter())


Conversion(job, note).run()
ended = time.perf_counter()
phases = {"encoding": began[WRITING] - began[SURVEYING], "writing": ended - began[WRITING]}
print(json.dumps(phases))
