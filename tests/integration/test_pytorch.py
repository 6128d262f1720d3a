"""Real PyTorch and torchdata. `.ci/test-pytorch` installs them and runs this."""

import json
import os
import re
import subprocess
import sys
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import shardwright
from shardwright.report.page import loading_code
from tests.support.click_log import assert_is_click_log, write_click_log
from tests.support.datasets import numbered, write_dataset
from tests.support.jobs import ROOT, TRIPS
from tests.support.tokenizers import END, TEXT, train
from tests.support.training import lists

WORDS = [f"C{i}" for i in range(1, 27)]


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clicks")
    return write_click_log(folder), shardwright.load(folder)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_the_source_as_it_is(clicks, start):
    table, dataset = clicks
    source = dataset.source("train")
    assert source[0]["id"] == 0  # So a fork inherits open files.
    batches = list(
        DataLoader(source, batch_size=64, shuffle=True, num_workers=2, multiprocessing_context=start)
    )
    assert (batches[0]["I1"].dtype, batches[0]["I1/present"].dtype) == (torch.int64, torch.bool)
    assert_is_click_log(batches, table)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_divide_the_training_batches(clicks, start):
    table, dataset = clicks
    batches = dataset.training_batches("train", batch_size=64, hash_buckets=1000).for_torch()
    loader = DataLoader(
        batches, batch_size=None, num_workers=2, multiprocessing_context=start, persistent_workers=True
    )
    first, second = list(loader), list(loader)
    assert all(isinstance(value, torch.Tensor) for value in first[0].values())
    assert not torch.equal(first[0]["id"], second[0]["id"])
    for epoch in (first, second):
        assert_is_click_log(epoch, table, hashed=WORDS)


def test_set_epoch_chooses_the_shuffle_of_new_workers(clicks):
    batches = clicks[1].training_batches("train", batch_size=64, columns=["id"]).for_torch()

    def order(epoch):
        batches.set_epoch(epoch)
        return torch.cat(
            [batch["id"] for batch in DataLoader(batches, batch_size=None, num_workers=2)]
        ).tolist()

    assert order(3) == order(3) != order(4)


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    return shardwright.load(write_dataset(tmp_path_factory.mktemp("numbers"), {"train": numbered(600, 400)}))


@pytest.mark.filterwarnings("ignore:.*set_vital.*")  # torchdata's own use of PyTorch.
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, True), (2, False)])
@pytest.mark.parametrize("size", ["batch_size", "global_batch_size"])
def test_a_stateful_loader_resumes_in_the_third_epoch(numbers, size, workers, persistent):
    def start():
        batches = numbers.training_batches("train", **{size: 50}).for_torch()
        return StatefulDataLoader(
            batches, batch_size=None, num_workers=workers, persistent_workers=persistent
        )

    def one_pass(loader, epoch):
        if workers and not persistent:
            loader.dataset.set_epoch(epoch)
        return iter(loader)

    running = start()
    earlier = [lists(one_pass(running, epoch)) for epoch in range(2)]
    third = one_pass(running, 2)
    assert len(list(islice(third, 7))) == 7
    within, rest = running.state_dict(), lists(third)
    at_the_end, fourth = running.state_dict(), lists(one_pass(running, 3))
    assert len(rest) == 13
    assert fourth not in earlier
    resumed = start()
    resumed.load_state_dict(within)
    assert [lists(one_pass(resumed, epoch)) for epoch in (2, 3)] == [rest, fourth]
    resumed = start()
    resumed.load_state_dict(at_the_end)
    assert lists(one_pass(resumed, 3)) == fourth


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("options", [{"batch_size": 400}, {"global_batch_size": 300, "epochs": 3}], ids=str)
def test_a_loader_knows_its_length(numbers, options, workers):
    batches = numbers.training_batches("train", **options).for_torch()
    loader = DataLoader(batches, batch_size=None, num_workers=workers)
    assert len(loader) == sum(1 for _ in loader)
    with pytest.raises(TypeError, match="never end"):
        len(DataLoader(numbers.training_batches("train", batch_size=1, epochs=None).for_torch()))


@pytest.mark.parametrize("workers", [0, 1, 2])
def test_any_workers_give_the_elastic_order_from_a_state(numbers, workers):
    def start(epochs):
        return numbers.training_batches("train", global_batch_size=200, host=(1, 2), epochs=epochs)

    whole, resumed = lists(start(3)), start(1)
    resumed.load_state_dict(resumed.state_after(7))
    loader = DataLoader(resumed.for_torch(), batch_size=None, num_workers=workers)
    for epoch, expected in ((1, whole[7:10]), (2, whole[10:])):
        loader.dataset.set_epoch(epoch)
        assert lists(loader) == expected


def test_a_distributed_run_stopped_on_two_processes_resumes_on_one(tmp_path):
    def train(name, hosts, stop):
        script = Path(__file__).parents[1] / "support/distributed_training.py"
        arguments = [tmp_path, tmp_path / f"{name}.pt", tmp_path / f"{name}-{stop}.meeting", hosts, stop]
        ranks = [
            subprocess.Popen([sys.executable, script, *map(str, [*arguments, rank])], stdout=subprocess.PIPE)
            for rank in range(hosts)
        ]
        try:
            printed = [rank.communicate(timeout=120)[0] for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
        assert [rank.returncode for rank in ranks] == [0] * hosts
        return json.loads(printed[0].splitlines()[-1])

    write_dataset(tmp_path / "data", {"train": numbered(70, 55)})
    unbroken = train("unbroken", 2, 20)
    stopped, resumed = train("broken", 2, 13), train("broken", 1, 20)
    assert (len(stopped["steps"]), len(resumed["steps"])) == (13, 7)
    assert stopped["steps"] + resumed["steps"] == unbroken["steps"]
    assert len(set(chain(*unbroken["steps"][:10]))) == 120
    assert resumed["weight"] == pytest.approx(unbroken["weight"], rel=1e-9)
    assert resumed["weight"] != pytest.approx(stopped["weight"], rel=1e-3)


def test_the_code_that_a_report_offers(clicks):
    table, dataset = clicks
    exec(loading_code(dataset, "train")["PyTorch"], names := {})
    assert_is_click_log(list(names["batches"]), table, hashed=WORDS)


def test_the_manuals_examples(tmp_path):
    """In a process of their own, since Accelerate's state would outlive them."""
    page = (ROOT / "docs/pytorch.md").read_text()
    assert "not run" not in page
    shardwright.convert(TRIPS, tmp_path / "out", split="train=90,test=10")
    code = "\n".join(re.findall(r"(?s)```python\n(.*?)```", page))
    settings = {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | settings, check=True)
    assert (tmp_path / "checkpoint/dl_state_dict.bin").exists()


def test_trl_takes_the_examples_as_they_are(tmp_path, monkeypatch):
    import datasets
    import transformers
    import trl

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda *_, **__: None)
    path, texts = train(tmp_path / "tokenizer.json"), [TEXT[:length] for length in range(20, 28)]
    table = pa.table({"input_ids": texts})
    steps = [{"tokenize": {"column": "input_ids", "tokenizer": path, "end_token": END, "max_length": 9}}]
    shardwright.convert(table, tmp_path / "data", steps=steps)
    dataset = shardwright.load(tmp_path / "data")
    config = transformers.GPT2Config(vocab_size=300, n_embd=8, n_head=1, n_layer=1)
    trainer = trl.SFTTrainer(
        transformers.GPT2LMHeadModel(config),
        trl.SFTConfig(
            str(tmp_path / "run"), use_cpu=True, bf16=False, num_train_epochs=1, save_strategy="no"
        ),
        train_dataset=dataset.to_huggingface(),
        processing_class=transformers.PreTrainedTokenizerFast(tokenizer_file=path, eos_token=END),
    )
    assert trainer.train().training_loss > 0
    assert trainer.state.log_history[-1]["num_tokens"] == sum(len(row["input_ids"]) for row in dataset.rows())


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize(("size", "records"), [("batch_size", 12), ("global_batch_size", 20)])
def test_our_loader_resumes_from_every_batch(numbers, size, records, workers):
    def start(workers=workers):
        batches = numbers.training_batches("train[:81]", host=(1, 2), epochs=2, **{size: records})
        return batches.torch_loader(workers)

    running, whole, states = start(), [], []
    for batch in chain(running, running):
        whole.append(batch["id"].tolist())
        states.append(json.loads(json.dumps(running.state_dict())))
    assert len(whole) == 2 * len(running) == 16
    for done, state in enumerate(states[:8], 1):
        resumed = start(2 if size == "global_batch_size" else workers)
        resumed.load_state_dict(state)
        assert resumed.epoch == done // 8
        assert lists(resumed) == (whole[done:8] or whole[8:])
    resumed.load_state_dict(states[9])
    with pytest.raises(shardwright.UsageError, match="set back"):
        resumed.set_epoch(0)
    if size == "batch_size":
        with pytest.raises(shardwright.UsageError, match="not of this loader"):
            start(2).load_state_dict(states[0])


def test_our_loader_goes_on_for_ever_and_from_the_batches_state(numbers):
    def start():
        return numbers.training_batches("train", global_batch_size=300, epochs=None)

    (resumed := start()).load_state_dict(start().state_after(2))
    assert lists(islice(resumed.torch_loader(2), 6)) == lists(islice(start(), 2, 8))
    loader = (late := start()).torch_loader()
    late.load_state_dict(late.state_after(2))
    with pytest.raises(shardwright.UsageError, match="before torch_loader"):
        next(iter(loader))


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_our_loader_gives_tensors(clicks, start):
    table, dataset = clicks
    batches = list(
        dataset.training_batches("train", batch_size=64).torch_loader(2, multiprocessing_context=start)
    )
    assert (batches[0]["I1"].dtype, batches[0]["I1/present"].dtype) == (torch.int64, torch.bool)
    assert_is_click_log(batches, table)


@pytest.mark.filterwarnings("ignore:.*set_vital.*")
def test_a_released_state_of_a_stateful_loader_resumes_exactly():
    saved = json.loads((ROOT / "tests/fixtures/format-2/stateful-loader.json").read_text())
    batches = shardwright.load(ROOT / "tests/fixtures/format-1/plain").training_batches(**saved["arguments"])
    loader = StatefulDataLoader(batches.for_torch(), batch_size=None, num_workers=2)
    loader.load_state_dict(saved["state"])
    assert [lists(loader), lists(loader)] == saved["remaining"]
    assert len(loader) == len(saved["remaining"][1])
