"""What makes a job with a map out of date, and what must not."""

import importlib
import json
import os
import runpy
import subprocess
import sys
import types

import cloudpickle
import pytest
import xxhash

from shardwright import UsageError, load
from shardwright.commit.destination import differences, doubts_about
from shardwright.pipelines import convert
from shardwright.plan.input_spec import InputSpec
from shardwright.sources.listing.files import fingerprint
from shardwright.sources.options import TableOptions
from shardwright.steps.map.step import RowMap
from shardwright.steps.map.watch import fingerprint_of
from shardwright.table.nested.flatten import rows_from_dicts
from tests.support.examples import write_text

HELPER = "def scale(n):\n    return n * {}\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path
    forget(tmp_path)


def forget(folder):
    """As if Python were started again."""
    for name, module in list(sys.modules.items()):
        known = vars(module) if isinstance(module, types.ModuleType) else {}
        if str(folder) in str(known.get("__file__")) or name == "pkg":
            del sys.modules[name]
    importlib.invalidate_caches()


def cell(source, package=None):
    """The function `f` of a notebook's cell, or of `python -m package.job`."""
    scope = {"__name__": "__main__", "__package__": package}
    exec(source, scope)
    return scope["f"]


def recipe(spec, **options):
    return InputSpec.of([], TableOptions.of({"map": spec, **options})).recipe


def reasons(stored, new):
    manifest = types.SimpleNamespace(
        options=json.loads(json.dumps(stored)), inputs_fingerprint=fingerprint(b"")
    )
    return differences(types.SimpleNamespace(manifest=manifest, first_damaged=lambda: None), new, b"")


def result(row_map):
    return next(row_map.apply(rows_from_dicts([{"n": 2}]))).columns["n"][0].as_py()


USE = "def f(row):\n    return {'n': helper.scale(row['n'])}\n"
WAYS = {
    "a file in a package": ("pkg/helper.py", lambda: "pkg/maps.py:f"),
    "an import that waits": ("pkg/helper.py", lambda: "pkg/late.py:f"),
    "a folder added to the path": ("lib/helper.py", lambda: "adds.py:f"),
    "a helper's helper": ("pkg/helper.py", lambda: "pkg/far.py:f"),
}


@pytest.mark.parametrize("way", WAYS)
def test_an_edited_helper_makes_the_job_out_of_date(folder, way):
    adds = f"import sys\nsys.path.insert(0, {str(folder / 'lib')!r})\n"
    for name, source in {
        "pkg/maps.py": f"from pkg import helper\n{USE}",
        "pkg/late.py": "def f(row):\n    import pkg.helper\n",
        "outer.py": "def f(row):\n    from pkg.helper import scale\n",
        "adds.py": f"{adds}import helper\n{USE}",
        "pkg/far.py": "from outer import f",
    }.items():
        write_text(folder, source, name)
    helper, given = WAYS[way]
    recipes = []
    for factor in (10, 10, 20):
        write_text(folder, HELPER.format(factor), helper)
        forget(folder)
        recipes.append(recipe(given()))
    assert reasons(recipes[0], recipes[1]) == doubts_about(recipes[1]) == []
    assert reasons(recipes[0], recipes[2]) == ["what --map names has changed"]


def test_a_helper_is_loaded_again_after_an_edit_unless_the_user_imported_it(folder):
    write_text(folder, f"from pkg import helper\n{USE}", "pkg/m.py")
    for factor in (10, 200):
        write_text(folder, HELPER.format(factor), "pkg/helper.py")
        row_map = RowMap.load("pkg/m.py:f", False)
        assert (result(row_map), row_map.code.doubt) == (2 * factor, None)
    write_text(folder, HELPER.format(3), "mine.py")
    write_text(folder, f"import mine as helper\n{USE}", "pkg/m.py")
    importlib.import_module("mine")
    assert "mine was imported before the map" in RowMap.load("pkg/m.py:f", False).code.doubt


@pytest.mark.parametrize(
    ("body", "why", "can_be_vouched_for"),
    [
        ("import importlib; importlib.import_module(row['kind'])", "picks code to load", False),
        ("exec(open('rules.py').read())", "picks code to load", False),
        ("import sys; sys.path.append('lib'); import rules", "changes sys.path", False),
        ("import pyarrow.parquet as pq", "uses pyarrow.parquet", True),
        ("from pyarrow import csv", "uses pyarrow.csv", True),
        ("import duckdb", "uses duckdb", True),
        ("from tokenizers import Tokenizer", "uses tokenizers", True),
        ("import pandas; pandas.read_parquet('rates')", "uses read_parquet", True),
        ("import pandas; pandas.read_csv('s3://bucket/rates.csv')", "uses a URL", True),
        ("import sqlite3", "uses sqlite3", True),
        ("import os; os.path.exists('rates')", "uses exists", True),
        ("from os import environ", "uses environ", True),
    ],
)
def test_code_that_cannot_be_watched_is_in_doubt(folder, body, why, can_be_vouched_for):
    write_text(folder, f"def f(row):\n    {body}", "m.py")
    (doubt,) = doubts_about(recipe("m:f"))
    assert why in doubt and ("--depends-on" in doubt) == can_be_vouched_for
    assert (doubts_about(recipe("m:f", depends_on="m.py")) == []) == can_be_vouched_for


def test_packages_that_read_through_python_are_no_doubt(folder):
    write_text(
        folder, "import json, numpy, pyarrow.compute\nfrom os import path\nf = lambda row: row", "m.py"
    )
    assert doubts_about(recipe("m:f")) == []


def test_an_import_that_may_fail_is_no_doubt(folder):
    write_text(folder, "try:\n    import absent\nexcept ImportError:\n    pass\nf = lambda row: row", "m.py")
    assert doubts_about(recipe("m:f")) == []


def test_data_files_count_by_their_content(folder):
    write_text(folder, "N = int(open('data/n.txt').read())\nf = lambda row: {'n': N}", "m.py")
    found = []
    for number, content in enumerate("112"):
        os.utime(write_text(folder, content, "data/n.txt"), (number, number))
        found.append(
            InputSpec.of([], TableOptions.of({"map": "m:f", "depends_on": ["data", folder / "m.py"]}))
        )
        assert result(found[-1].row_map) == int(content)
    assert reasons(found[0].recipe, found[1].recipe) == []
    assert reasons(found[0].recipe, found[2].recipe) == [
        f"what --depends-on names has changed ({folder}/data)"
    ]
    with pytest.raises(UsageError, match=r"absent\.txt, but there is no such file"):
        recipe("m:f", depends_on="absent.txt")


@pytest.mark.parametrize(
    "template",
    [
        "def f(row, k={}): pass",
        "import functools\nf = functools.partial(lambda k, row: k, {{'a', 'b{}'}})",
        "K = {}\ndef g(): return [K for _ in 'a'] + g()\ndef f(row): return g()",
        "class Config:\n    K = {}\nf = lambda row: Config.K",
        "def make(k):\n    return lambda row: k\nf = make({})",
        "import types\nm = types.ModuleType('mine')\nm.K = {}\nf = lambda row: m.K",
        "class F:\n    def __call__(self, row): return {}\nf = F()",
        "class F:\n    @property\n    def k(self): return {}\nf = F()",
        "class B:\n    K = {}\nclass F(B): pass\nf = F()",
        "class F:\n    __slots__ = ['k']\nf = F()\nf.k = {}",
        "import numpy\nclass F: pass\nf = F()\nf.k = numpy.zeros(2000)\nf.k[1000] = {}",
        "import threading\nclass F: pass\nf = F()\nf.me, f.lock, f.k = f, threading.Lock(), {}",
    ],
)
def test_the_source_and_the_attributes_of_an_object_count_but_not_its_comments(folder, template):
    found = []
    for number, source in enumerate(
        [template.format(1), f"\n{template.format(1)}  # Why.", template.format(2)]
    ):
        found.append(fingerprint_of(runpy.run_path(write_text(folder, source, f"{number}.py"))["f"]))
    assert found[0] == found[1] != found[2]


SCRIPT = """
import dataclasses, enum, logging, re
from random import choice
import pickle
from shardwright.base.pickling import dumps_by_value
from shardwright.steps.map.code import ObjectCode
from shardwright.steps.protocols import Step

WORDS = set("the quick brown fox jumps over a lazy dog".split())
Kind = enum.Enum("Kind", "A B C D")
KINDS, LOG, PATTERN = set(Kind), logging.getLogger("job"), re.compile("a+")

def f(row):
    return WORDS, KINDS, LOG, PATTERN, choice, row in {"x", "y", "z"}

@dataclasses.dataclass
class Mine(Step):
    words: frozenset = frozenset(WORDS)
    def apply(self, rows):
        return f(self.words)

before = ObjectCode.of(f).fingerprint, Mine().settings()["code"]
pickle.loads(dumps_by_value([f, Mine()]))  # As a run does.
assert before == (ObjectCode.of(f).fingerprint, Mine().settings()["code"])
print(before)
"""


def test_fingerprints_are_the_same_in_every_process(tmp_path):
    command = [sys.executable, write_text(tmp_path, SCRIPT, "job.py")]
    first, second = (
        subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"
    )
    assert first == second


def test_a_function_that_an_earlier_release_stored_is_built_again_without_overwrite(folder):
    function = cell("f = lambda row: row")
    released = {"map": f"__main__:<lambda> (rows:{xxhash.xxh3_128_hexdigest(cloudpickle.dumps(function))})"}
    assert reasons(released, recipe(function)) == [] != doubts_about(recipe(function))
    assert reasons(released, recipe(cell("def f(row): pass"))) == ["what --map names has changed"]


def test_a_function_object_is_built_again_and_says_why(folder):
    write_text(folder, "n\n1\n", "in.csv")
    function = cell("f = lambda row: {'n': N}")
    for n, is_edited in ((2, False), (3, True), (3, False)):
        function.__globals__["N"] = n
        summary = convert("in.csv", "out", map=function, overwrite=is_edited)
        assert summary.status == "written" and list(load("out").rows("train")) == [{"n": n}]
    assert "built anew on every run" in summary.notices[0]
