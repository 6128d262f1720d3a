"""The step `tokenize`, judged by the tokenizer itself."""

import functools
import http.server
import json
import pickle
import sys
import threading
from pathlib import Path

import huggingface_hub
import pytest

from shardwright.dataset.manifest import StepRecord
from shardwright.errors import DataError, UsageError
from shardwright.steps.fitted.reuse import recorded_step
from shardwright.steps.text import tokenize
from shardwright.steps.text.tokenize import Tokenize
from shardwright.steps.text.tokenizer import is_model_name
from tests.support.steps import run_steps
from tests.support.tokenizers import END, TEXT, judge, train, write_tokenizer

TEXTS = [TEXT, "", "naïve 雨 🌧\n\x00 train", None, "  in the plain " * 50]
WORDS = {"type": "WordLevel", "vocab": {"?": 0, END: 1, "rain": 2}, "unk_token": "?"}


@pytest.fixture
def path(tmp_path):
    return train(tmp_path / "small.json")


def ids_of(texts, path, **settings):
    return run_steps({"text": texts}, Tokenize("text", path, **settings)).column("text")


@pytest.mark.parametrize("batch_bytes", [20, 1 << 20])
def test_ids_are_the_tokenizers(path, monkeypatch, batch_bytes):
    monkeypatch.setattr(tokenize, "_BATCH_BYTES", batch_bytes)
    found = run_steps({"text": TEXTS, "n": range(5)}, Tokenize("text", path))
    expected = [None if text is None else judge(path).encode(text).ids for text in TEXTS]
    assert found.rows == [{"text": ids, "n": n} for n, ids in enumerate(expected)]
    assert len(expected[0]) < len(TEXT) * 0.7
    counts = found.account.steps[0]
    assert (counts["documents"], counts["tokens"]) == (4, sum(map(len, filter(None, expected))))


def test_the_end_token_by_its_text_or_id(path):
    end = judge(path).token_to_id(END)
    expected = [None if ids is None else [*ids, end] for ids in ids_of(TEXTS, path)]
    assert ids_of(TEXTS, path, end_token=END) == ids_of(TEXTS, path, end_token=end) == expected
    for wrong in ("<|ende|>", end + 1):
        with pytest.raises(UsageError, match=r"has no token .*'<\|end\|>'"):
            Tokenize("text", path, wrong).settings()


def test_an_end_token_that_the_tokenizer_adds_is_not_doubled(tmp_path):
    text, end = {"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": END, "type_id": 0}}
    template = {
        "type": "TemplateProcessing",
        "single": [text, end],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {END: {"id": END, "ids": [1], "tokens": [END]}},
    }
    path = write_tokenizer(tmp_path / "t.json", WORDS, {END: 1}, post_processor=template)
    assert ids_of(["rain"], path) == ids_of(["rain"], path, end_token=END) == [[2, 1]]


OPEN, CLOSE = ({"SpecialToken": {"id": id, "type_id": 0}} for id in ("open", "close"))
FIRST, SECOND = ({"Sequence": {"id": id, "type_id": 0}} for id in "AB")
TEMPLATE = {
    "type": "TemplateProcessing",
    "single": [OPEN, FIRST, CLOSE],
    "pair": [FIRST, SECOND],
    "special_tokens": {
        "open": {"id": "open", "ids": [1], "tokens": ["a"]},
        "close": {"id": "close", "ids": [2, 3], "tokens": ["b", "c"]},
    },
}
BERT = {"type": "BertProcessing", "sep": ["b", 2], "cls": ["a", 1]}


@pytest.mark.parametrize(
    "processor",
    [None, BERT, TEMPLATE, {"type": "Sequence", "processors": [TEMPLATE | {"single": [FIRST, CLOSE]}]}],
)
def test_max_length_cuts_as_the_tokenizer_would(tmp_path, processor):
    texts = [TEXT, "", "the", *(TEXT[:length] for length in range(5, 30))]
    path = train(tmp_path / "whole.json", post_processor=processor)
    cut = {"max_length": 6, "direction": "Right", "strategy": "LongestFirst", "stride": 0}
    cutting = judge(train(tmp_path / "cut.json", post_processor=processor, truncation=cut))
    expected, end = [cutting.encode(text).ids for text in texts], cutting.token_to_id(END)
    found = run_steps({"text": texts}, Tokenize("text", path, max_length=6))
    assert found.column("text") == expected
    assert ids_of(texts, path, max_length=7, end_token=END) == [[*ids, end] for ids in expected]
    lost = [len(ids) - 6 for ids in ids_of(texts, path) if len(ids) > 6]
    counts = found.account.steps[0]
    assert (counts["cut_documents"], counts["cut_tokens"]) == (len(lost), sum(lost))


def test_max_length_must_leave_room_for_text(tmp_path):
    with pytest.raises(UsageError, match="no room for text beside 3 special tokens"):
        Tokenize("text", train(tmp_path / "t.json", post_processor=BERT), END, 3).settings()


def test_text_that_spells_a_special_token_stays_text(path):
    text = f"rain {END} again"
    assert judge(path).token_to_id(END) in judge(path).encode(text).ids
    (ids,) = ids_of([text], path)
    assert judge(path).decode(ids, skip_special_tokens=True) == text


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (WORDS, [2, 0]),
        (
            {"type": "Unigram", "unk_id": 0, "vocab": [["?", 0], [END, 0], ["rain", -1], ["end", -1]]},
            [2, 0, 3, 0],
        ),
    ],
)
def test_nor_does_a_model_find_it_in_its_vocabulary(tmp_path, model, expected):
    path = write_tokenizer(tmp_path / "t.json", model, {END: 1})
    assert ids_of([f"rain {END}"], path, end_token=END, special_tokens="text") == [[*expected, 1]]


def test_the_tokenizers_own_truncation_and_padding_are_not_used(tmp_path, path):
    cutting = train(
        tmp_path / "cutting.json",
        truncation={"max_length": 4, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
        padding={
            "strategy": {"Fixed": 4},
            "direction": "Right",
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": "!",
        },
    )
    assert [len(judge(cutting).encode(text).ids) for text in TEXTS[:2]] == [4, 4]
    found = run_steps({"text": TEXTS}, Tokenize("text", cutting))
    assert found.column("text") == ids_of(TEXTS, path)
    assert "has truncation of its own" in found.notices and "has padding of its own" in found.notices


def test_lists_of_texts(path):
    one, other = ids_of(["rain", "plain"], path)
    assert ids_of([["rain", "plain"], [], None, ["rain"]], path) == [[one, other], [], None, [one]]


def test_a_text_that_the_tokenizer_fails_on_is_a_bad_row(path, monkeypatch):
    tokenizer = Tokenize("text", path).loaded
    encode, expected = tokenizer.encode, ids_of(["rain", None], path)

    def failing(texts):
        if "snow" in texts:
            raise Exception("no such word")
        return encode(texts)

    monkeypatch.setattr(tokenizer, "encode", failing)
    found = run_steps({"text": ["rain", None, "snow"]}, Tokenize("text", path))
    assert found.column("text") == expected
    assert found.errors == [
        "input, row 3, column 'text': the tokenizer fails on this text, found 'snow'. It said: no such word"
    ]


def test_it_is_fetched_once_and_travels_with_the_step(path):
    step, content, expected = Tokenize("text", path, END), Path(path).read_bytes(), ids_of(TEXTS, path)
    sent = pickle.dumps(Tokenize("text", path))
    settings, files = step.settings(), run_steps({"text": ["a"]}, step).operator.files()
    Path(path).unlink()
    assert step.settings() == settings and files == {"tokenizer.json": content}
    assert run_steps({"text": TEXTS}, pickle.loads(sent)).column("text") == expected
    restored = recorded_step(StepRecord("tokenize", json.loads(json.dumps(settings)), 1, 1))
    restored = restored.from_stored(0, files.__getitem__)
    assert run_steps({"text": TEXTS}, restored).rows == run_steps({"text": TEXTS}, step).rows


def test_its_settings_follow_the_content_and_not_the_folder(tmp_path, path):
    before = Tokenize("text", path).settings()
    (tmp_path / "moved").mkdir()
    assert Tokenize("text", train(tmp_path / "moved/small.json")).settings() == before
    assert Tokenize("text", train(Path(path), merges=5)).settings() != before


def test_two_tokenizers_are_stored_apart(tmp_path, path):
    other = train(tmp_path / "other.json", merges=3)
    found = run_steps({"a": ["rain"], "b": ["rain"]}, Tokenize("a", path), Tokenize("b", other))
    files = [stage.operator.files() for stage in found.scan.stages if stage.number is not None]
    assert files == [
        {"tokenizer.json": Path(path).read_bytes()},
        {"tokenizer-2.json": Path(other).read_bytes()},
    ]


def test_paths_folders_and_names(tmp_path):
    (tmp_path / "models/mine").mkdir(parents=True)
    train(tmp_path / "models/mine/tokenizer.json")
    for relative in ("models/mine", "models/mine/tokenizer.json", "./models/mine"):
        assert Tokenize("text", relative).located(str(tmp_path)).settings()["sha256"]
    for fixed in ("openai-community/gpt2", "gpt2@main", "gs://bucket/t.json", "/t.json"):
        assert Tokenize("text", fixed).located(str(tmp_path)).tokenizer == fixed
    assert not any(map(is_model_name, ["t.json", "a/t.json", "./a", "~/a", "a/b/c", "s3://a/b"]))


def test_a_url_and_a_model_that_the_hub_lacks(tmp_path, path, monkeypatch):
    serve = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), serve) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        download = functools.partial(
            huggingface_hub.hf_hub_download, endpoint=url, cache_dir=tmp_path / "hub"
        )
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        try:
            assert Tokenize("text", f"{url}/small.json").settings() == Tokenize("text", path).settings()
            with pytest.raises(UsageError, match=r"no file or folder here, .* \(404\)\. Check the name"):
                Tokenize("text", "some/model").settings()
        finally:
            server.shutdown()


def test_what_is_wrong_is_named(tmp_path, path, monkeypatch):
    with pytest.raises(UsageError, match=r"gone\.json does not exist"):
        ids_of(["a"], str(tmp_path / "gone.json"))
    for content in (b"\x0a\x0e\xff", b"[]", b'{"a": 0}', b'{"model": {"vocab": {}, "type": "New"}}'):
        (tmp_path / "wrong.json").write_bytes(content)
        with pytest.raises(UsageError, match=r"wrong\.json is no tokenizer\.json"):
            ids_of(["a"], str(tmp_path / "wrong.json"))
    with pytest.raises(UsageError, match="'text' is int64"):
        ids_of([1], path)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(UsageError, match="the 'text' extra"):
        ids_of(["a"], path)


def test_an_end_token_that_the_tokenizer_only_puts_first_still_ends_a_document(tmp_path):
    path = write_tokenizer(
        tmp_path / "t.json", WORDS, {END: 1}, post_processor=TEMPLATE | {"single": [OPEN, FIRST]}
    )
    assert ids_of(["rain", ""], path, end_token=END) == [[1, 2, 1], [1, 1]]


@pytest.mark.parametrize("text", [f"{END}rain", f"rain{END}\n", f"a{END}\nb\n{END}c"])
def test_markers_that_lay_out_a_text_need_a_choice(path, text):
    with pytest.raises(DataError, match=r"row 2, column 'text': .*`special_tokens: parse`"):
        ids_of(["rain", text], path)
    assert ids_of([text], path, special_tokens="parse") == [judge(path).encode(text).ids]
    assert judge(path).decode(*ids_of([text], path, special_tokens="text"), skip_special_tokens=True) == text


def test_stray_markers_are_counted(path):
    found = run_steps({"text": [f"a {END} b {END} c", "d"]}, Tokenize("text", path))
    assert found.remarks[-1].startswith("text spelled 2 special tokens")


def test_a_parsed_end_is_not_doubled(tmp_path):
    path = write_tokenizer(tmp_path / "t.json", WORDS, {END: 1})
    assert ids_of([f"rain{END}", "rain"], path, end_token=END, special_tokens="parse") == [[2, 1]] * 2
