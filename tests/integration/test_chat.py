"""`chat` and `pack` with a real model, judged by transformers and TRL. `.ci/test-pytorch` runs this."""

import json
import random
import runpy
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import shardwright
from shardwright.steps.chat import model as chat_model
from tests.support.chats import CALLING, TOOLS, talk
from tests.support.jobs import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TALKS = [
    talk("What is 12 + 30?", "42, in 2026."),
    [{"role": "system", "content": "Be brief."}, *talk("Tromsø?", "Cold 🥶", " And Rome? ", "\n\nWarm.\n")],
    talk("Why?", "<think>\nHm.\n</think>\n\nBecause.", "Sure?", "<think>\nYes.\n</think>\n\nSure."),
]
PACK = {"pack": {"columns": ["input_ids", "labels"], "length": 200, "overlong": "drop"}}


@pytest.fixture(scope="module")
def tokenizer():
    import transformers

    return transformers.AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(autouse=True)
def quiet(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda *_, **__: None)


def converted(folder, rows, *more, **settings):
    folder.mkdir(exist_ok=True)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    steps = [{"chat": {"tokenizer": MODEL} | settings}, *more]
    shardwright.convert(folder / "rows.jsonl", folder / "out", steps=steps, shuffle=False, workers=1)
    return shardwright.load(folder / "out")


def small_model():
    import transformers

    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    # Large weights, so that a token of another document would move the loss.
    config = transformers.LlamaConfig(vocab_size=49152, initializer_range=0.5, **sizes)
    return transformers.LlamaForCausalLM(config)


def trls_template(name):
    import trl

    return Path(trl.__file__).with_name("chat_templates").joinpath(f"{name}.jinja").read_text()


def by_transformers(tokenizer, messages, template, tools=None):
    found = tokenizer.apply_chat_template(
        messages, tools, chat_template=template, return_dict=True, return_assistant_tokens_mask=True
    )
    ids, mask = found["input_ids"], found["assistant_masks"]
    return {"input_ids": ids, "labels": [id if on else -100 for id, on in zip(ids, mask, strict=True)]}


def test_ids_and_masks_are_those_of_transformers(tmp_path, tokenizer):
    import transformers

    turn = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    answer = "{{'<|im_start|>assistant\n'}}{% generation %}{{message.content}}<|im_end|>{% endgeneration %}"
    tagged = "{% if message.role == 'assistant' %}" + answer + "{{'\n'}}{% else %}" + turn + "{% endif %}"
    template = tokenizer.chat_template.replace(turn, tagged)
    dataset = converted(tmp_path, [{"messages": each} for each in TALKS])
    rows = list(dataset.rows("train"))
    assert [row["input_ids"] for row in rows] == tokenizer.apply_chat_template(TALKS, return_dict=False)
    assert rows == [by_transformers(tokenizer, each, template) for each in TALKS]
    kept = transformers.AutoTokenizer.from_pretrained(tmp_path / "out/chat")
    prompt = kept.apply_chat_template(TALKS[1][:-1], add_generation_prompt=True, return_dict=False)
    assert dataset.preprocessor()({"messages": TALKS[1][:-1]})["input_ids"] == prompt


@pytest.mark.parametrize("pattern", [None, *chat_model._PATTERNS])
def test_remembering_words_changes_no_id(monkeypatch, pattern):
    """Here, since only the older `tokenizers` that transformers brings is helped in this way."""
    import tokenizers

    described = json.loads(Path(hf_hub_download(MODEL, "tokenizer.json")).read_bytes())
    if pattern:
        split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        described["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, level]}
        described["normalizer"] = {"type": "NFC"}
    content, rng = json.dumps(described), random.Random(0)
    assert chat_model.keeps_words_apart(described)
    assert not chat_model.keeps_words_apart(described | {"pre_tokenizer": None})
    judge = tokenizers.Tokenizer.from_str(content)
    pieces = [*"     \n\r\t\xa0\x1c\u3000\u0301.'s1é語🥶", "the", "2026", "'ll", "<|im_end|>", "<|im_start|>"]
    monkeypatch.setattr(chat_model, "_MOST_BYTES", 100_000)

    def encode(texts):
        return [np.array(each.ids, np.int64) for each in judge.encode_batch_fast(texts)]

    cache = chat_model.WordCache(encode, described)
    for _ in range(5):
        texts = ["".join(rng.choices(pieces, k=rng.randrange(40))) for _ in range(400)]
        assert list(map(list, cache.encode(texts))) == list(map(list, encode(texts)))


def test_ids_and_masks_are_those_of_trl(tmp_path, tokenizer):
    import datasets
    import trl

    rows = [{"messages": each} for each in TALKS]
    config = trl.SFTConfig(str(tmp_path), use_cpu=True, bf16=False, assistant_only_loss=True)
    trainer = trl.SFTTrainer(
        small_model(), config, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
    )
    theirs = trainer.train_dataset.select_columns(["input_ids", "labels"]).to_list()
    assert list(converted(tmp_path / "a", rows, template=trainer.chat_template).rows("train")) == theirs
    # TRL's tags also take in the line break after the end of a turn, which no model has to write.
    for row in theirs:
        before = [None, *row["input_ids"][:-1]]
        pairs = zip(before, row["labels"], strict=True)
        row["labels"] = [-100 if id == tokenizer.eos_token_id else label for id, label in pairs]
    assert list(converted(tmp_path / "b", rows).rows("train")) == theirs


def test_tools_and_rewritten_turns_with_qwen3s_template(tmp_path, tokenizer):
    template, rows = trls_template("qwen3"), [{"messages": CALLING, "tools": TOOLS}, {"messages": TALKS[2]}]
    found = list(converted(tmp_path, rows, template=template).rows("train"))
    for row, given in zip(found, rows, strict=True):
        expected = by_transformers(tokenizer, given["messages"], template, given.get("tools"))
        assert row["input_ids"] == expected["input_ids"]
    assert [tokenizer.decode([id for id in row["labels"] if id >= 0]) for row in found] == [
        '<tool_call>\n{"name": "rain", "arguments": {"z": 1, "a": "ø"}}\n</tool_call><|im_end|>'
        "<think>\n\n</think>\n\nyes<|im_end|>",
        "Because.<|im_end|><think>\nYes.\n</think>\n\nSure.<|im_end|>",
    ]


def test_the_loss_of_a_packed_row_is_that_of_its_conversations(tmp_path, tokenizer):
    import torch
    import transformers
    import trl

    rows, model = [{"messages": each} for each in TALKS], small_model()
    total = count = 0
    for row in converted(tmp_path / "apart", rows).rows("train"):
        taught = sum(label != -100 for label in row["labels"])
        total += model(**{key: torch.tensor([each]) for key, each in row.items()}).loss.item() * taught
        count += taught
    examples = converted(tmp_path / "packed", rows, PACK).to_huggingface()
    assert len(examples) == 1 and len(examples[0]["seq_lengths"]) == 4
    settings = {"use_cpu": True, "max_steps": 3, "logging_steps": 1, "save_strategy": "no"}
    plain = transformers.TrainingArguments(str(tmp_path), **settings)
    config = trl.SFTConfig(str(tmp_path), bf16=False, max_length=None, **settings)
    for trainer in (
        transformers.Trainer(model, plain, train_dataset=examples),
        trl.SFTTrainer(small_model(), config, train_dataset=examples, processing_class=tokenizer),
    ):
        assert trainer.train().global_step == 3
        first, _, third = (each["loss"] for each in trainer.state.log_history[:3])
        assert first == pytest.approx(total / count, rel=1e-5) and third < first
    joined = {key: torch.tensor(examples[key][:]) for key in ("input_ids", "labels")}
    assert small_model()(**joined).loss.item() != pytest.approx(total / count, rel=1e-4)


def test_the_recipe(tmp_path, monkeypatch):
    """With a small model in place of the real weights, which would take minutes."""
    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", lambda name: small_model())
    done = runpy.run_path(str(ROOT / "examples/fine_tuning.py"))["main"](tmp_path)
    assert done.global_step == 2 and done.training_loss > 0
