"""Conversations to packed shards with labels, beside TRL's preparation of them.

The two are compared in the environment that `.ci/test-pytorch` makes, so with one release of `tokenizers`.
"""

import json
import shutil
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from benchmarks.features.packing import LENGTH, write_corpus
from benchmarks.processes import Command, paired
from benchmarks.workloads import made

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEER = Path(__file__).parents[1] / "peers/trl_preparation.py"
ENVIRONMENT = Path(".cache/pytorch").resolve()

_BYTES_PER_ROW = 10  # So that 4,000,000 rows stand for 40 MB.


def write_conversations(folder: Path, size: int) -> None:
    """Of the packing benchmark's text: up to four questions of 30 words, with answers of up to 150."""
    write_corpus(folder / "text.jsonl", size, Path(hf_hub_download(MODEL, "tokenizer.json")))
    with open(folder / "text.jsonl") as texts, open(folder / "all.jsonl", "w") as file:
        for line in texts:
            words = json.loads(line)["text"].split(" ")
            messages = [
                {"role": role, "content": " ".join(words[at + start : at + end])}
                for at in range(0, max(len(words) - 30, 1), 180)
                for role, start, end in (("user", 0, 30), ("assistant", 30, 180))
            ]
            for at in range(0, len(messages), 8):
                print(json.dumps({"messages": messages[at : at + 8]}), file=file)


def measure(bench: Any) -> dict[str, float]:
    size = bench.rows * _BYTES_PER_ROW
    source = (
        made(bench.folder / f"chats-{size}", lambda folder: write_conversations(folder, size)) / "all.jsonl"
    )
    steps = [
        {"chat": MODEL},
        {"pack": {"columns": ["input_ids", "labels"], "length": LENGTH, "overlong": "drop"}},
    ]
    ours, theirs = bench.convert(source, "--step", json.dumps(steps)), bench.folder / "trl"
    beside = [
        "env",
        f"LD_LIBRARY_PATH={ENVIRONMENT}/lib",
        "HF_HUB_DISABLE_TELEMETRY=1",
        f"{ENVIRONMENT}/bin/python",
    ]
    commands = {
        "Shardwright, with tokenizers 1.0": ours,
        "Shardwright": Command([*beside, "-m", "shardwright.launch", *ours.arguments[1:]], ours.output),
        "TRL": Command([*beside, PEER, source, MODEL, LENGTH, theirs], theirs, times_itself=True),
    }
    found, figures = paired(commands, bench.repeats), {"Conversations, MB": source.stat().st_size / 1e6}
    figures["TRL, with start-up: CPU seconds"] = found["TRL"]["cpu with start-up"]
    for name, each in found.items():
        figures[f"{name}: CPU seconds"] = each["cpu"]
        figures[f"{name}: peak memory, MB"] = each["memory"] / 1e6
        if name != "TRL":
            figures[f"{name}: times as fast as TRL"] = found["TRL"]["cpu"] / each["cpu"]
    shutil.rmtree(theirs)
    return figures
