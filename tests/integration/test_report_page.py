"""The report in headless Chromium, and its loading code in the real frameworks."""

import html
import io
import json
import os
import re
import shutil
import subprocess

import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

import shardwright
from shardwright.pipelines import convert
from shardwright.report.page import loading_code, render_page
from shardwright.report.statistics import gather_statistics
from shardwright.schema.model import Field
from tests.support.datasets import write_dataset

MARKUP = '"></style><script>x=1</script><img src=x>'

# The page runs no script of its own, so another page frames it and reports what the browser made of it.
PROBE = """<pre id=found></pre><iframe src=report.html width=WIDTH height=900></iframe><script>
onload = () => {
  const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
  found.textContent = JSON.stringify({
    title: page.title,
    sections: all("h2").map(each => each.textContent),
    features: all("article .key").map(each => each.textContent),
    differing: all(".differs").map(each => each.textContent),
    values: all(".top .value").map(each => each.textContent),
    rejects: page.querySelector("#rejects").innerText,
    samples: page.querySelector("#samples").innerText,
    images: all("img").map(each => [each.naturalWidth, each.naturalHeight]),
    scripts: all("script").length,
    requests: frames[0].performance.getEntriesByType("resource").length,
    brokenLinks: all("a").filter(each => !page.getElementById(each.hash.slice(1))).length,
    tallestBar: Math.max(...all(".plot i").map(each => each.offsetHeight)),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  });
};
</script>"""


def in_browser(folder, width):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    assert browser, "this test needs chromium on PATH"
    (folder / "probe.html").write_text(PROBE.replace("WIDTH", str(width)))
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *(
            "--disable-background-networking",
            "--disable-component-update",
            "--host-resolver-rules=MAP * ~NOTFOUND",
        ),
        *("--allow-file-access-from-files", f"--user-data-dir={folder / 'profile'}", "--dump-dom"),
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
    ]
    command = [browser, *flags, (folder / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=180, check=True).stdout
    return json.loads(html.unescape(re.search(r'<pre id="found">(.*?)</pre>', dom, re.DOTALL)[1]))


@pytest.mark.parametrize("width", [1280, 390])
def test_the_page(tmp_path, width):
    Image.new("RGB", (512, 256), "teal").save(photo := io.BytesIO(), "JPEG")
    fields = [
        Field(MARKUP, "string"),
        Field("photo", "bytes", is_image=True),
        Field("tags", "int64", (-1,)),
        Field("age", "int64"),
    ]

    def rows(shift):
        return [
            {
                MARKUP: MARKUP,
                "photo": photo.getvalue() if i else b"<svg/>",
                "tags": [i] * (i % 3),
                "age": i % 50 + shift,
            }
            for i in range(200)
        ]

    splits = {"train": [rows(0), rows(0)], "test": [rows(25)]}
    folder = write_dataset(
        tmp_path / "data", splits, fields, name=MARKUP, rejects_by_reason={MARKUP: 7}, notices=[MARKUP * 9]
    )
    dataset = shardwright.load(folder)
    (tmp_path / "report.html").write_text(render_page(dataset, gather_statistics(dataset)), "utf-8")

    page = in_browser(tmp_path, width)
    assert page["sections"] == ["Splits", "Schema", "Features", "Samples", "Rejects", "Origin", "Loading"]
    assert (page["features"][0], sorted(page["features"])) == ("age", sorted(field.key for field in fields))
    assert page["differing"] == ["values differ by 50.0% in test"]
    assert all(MARKUP in page[place] for place in ("title", "values", "rejects", "samples"))
    assert page["images"] == [[128, 64]] * 8
    assert page["samples"].count("cannot be shown") == 2
    assert [page[key] for key in ("scripts", "requests", "brokenLinks", "overflow")] == [0, 0, 0, 0]
    assert page["tallestBar"] > 100


@pytest.mark.parametrize("lists", [{}, {"tags": [["a"], [], None]}])
def test_the_loading_code_runs(tmp_path, tfds, lists):
    parquet.write_table(
        pa.table({"id": [1, 2, 3], "city": ["a", None, "b"], **lists}), tmp_path / "in.parquet"
    )
    convert(tmp_path / "in.parquet", tmp_path / "out")
    code = loading_code(shardwright.load(tmp_path / "out"), "train[1:]")

    def run(framework):
        exec(code[framework], names := {})
        return names

    expected = [row["id"] for row in shardwright.load(tmp_path / "out").rows("train[1:]")]
    assert next(iter(run("TensorFlow")["batches"]))["id"].numpy().tolist() == expected
    assert [int(record["id"]) for record in run("TFDS")["records"]] == expected
    batch = run("Grain")["batches"][0]
    assert sorted([row["id"] for row in batch] if lists else batch["id"]) == sorted(expected)
