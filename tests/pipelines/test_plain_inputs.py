"""Lines of text, a JSON array and folders of images; and cells that must not reach the output."""

import io
import json
from pathlib import Path

import pytest
from PIL import Image

import shardwright
from shardwright import DataError
from shardwright.sources.formats import jsonl


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def converted(name, text=None, **options):
    if text is not None:
        Path(name).write_text(text)
    shardwright.convert(name, "out", shuffle=False, overwrite=True, **options)
    return shardwright.load("out")


def test_each_line_is_a_row():
    lines = ["It rained, hard.", '"We stayed', "", " 12 ", "\\N", "It rained, hard."]
    assert [row["text"] for row in converted("a.txt", "\r\n".join(lines), format="text").rows()] == lines


@pytest.mark.parametrize("text", ["It rained.\nWe stayed in.\n", "Well, no\nYes, please\n", "ash\nelm\n"])
def test_prose_is_no_table(text):
    with pytest.raises(DataError, match="`format` text"):
        converted("a.txt", text)


@pytest.mark.parametrize("block_bytes", [1, 2, 7, 1 << 20])
def test_an_arrays_items_are_found_wherever_its_blocks_end(monkeypatch, block_bytes):
    monkeypatch.setattr(jsonl, "_REWRITE_BYTES", block_bytes)
    items = [{"a": 'x\\"],{', "b": [{"c": "\\"}, {}]}, {"a": "\\\\\n"}, {}]
    text = b"".join(jsonl.items_as_lines(io.BytesIO(json.dumps(items, indent=1).encode() + b"\n"), "a"))
    assert [json.loads(line) for line in text.splitlines() if line.strip()] == items


def test_a_json_array_is_read_and_a_broken_one_refused():
    rows = [{"a": 1, "b": "x"}, {"a": 2, "b": "y"}]
    assert list(converted("a.json", json.dumps(rows, indent=2)).rows()) == rows
    for text, words in (
        ('[{"a": 1}, {"a": 2}', "never ends"),
        ("[1]\n[2]", "not one"),
        ('[{"a": 1},\n\n3]', "row 2"),
    ):
        with pytest.raises(DataError, match=words):
            converted("a.json", text)


def test_images_get_their_folders_class_and_split():
    names = ["train/train/_1.png", "train/car/2.png", "test/train/3.png"]
    for width, name in enumerate(names, 1):
        Path("d", name).parent.mkdir(parents=True)
        Image.new("L", (width, 1)).save(f"d/{name}")
    Path("d/train/car/Thumbs.db").write_text("?")
    dataset = converted("d", format="images")
    assert dataset.schema.features[1].names == ("car", "train")
    assert [(row["image/width"], row["label"]) for row in dataset.rows("train")] == [(2, 0), (1, 1)]
    assert [row["image/encoded"] for row in dataset.rows("test")] == [Path("d", names[2]).read_bytes()]
    assert list(converted("d/train", format="images").splits) == ["train"]


@pytest.mark.parametrize(
    "options",
    [
        {"schema": {"features": {"age": "int64"}}},
        {"schema": {"features": {"age": "int64", "phone": "int64"}}, "select": "age"},
        {"select": "age"},
    ],
)
def test_a_column_that_is_left_out_does_not_reach_the_output(options):
    text = "phone,age\n" + "5550001,3\n" * 12 + "secret,4\nsecret,x\nsecret,5,6\n"
    assert converted("a.csv", text, max_rejects=3, **options)
    assert json.loads(Path("out/rejects.jsonl").read_text().splitlines()[-1])["line"] == 16
    assert not [path for path in Path("out").rglob("*") if path.is_file() and b"secret" in path.read_bytes()]
