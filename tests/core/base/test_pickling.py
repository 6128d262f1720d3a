import dataclasses
import pickle
import random

import numpy as np

from shardwright.base.pickling import dumps_by_value
from shardwright.sources.model import Reading
from shardwright.sources.options import ReadOptions
from shardwright.sources.survey import plan_file
from tests.support.listing import files_of


def layouts_of(folder, texts):
    for number, text in enumerate(texts):
        (folder / f"{number:03}.csv").write_text(text)
    files = files_of(str(folder))
    return [plan_file(file, Reading(ReadOptions()))[0].layout for file in files]


def shipped(value):
    return pickle.loads(pickle.dumps(value))


def test_files_of_one_form_share_their_layout(tmp_path):
    layouts = layouts_of(tmp_path, ["a,b\n1,2\n", "a,b\n3,4\n5,6\n", "a;b\n1;2\n"])
    first, second, third = map(shipped, layouts)
    assert [first, second, third] == layouts
    assert first is second and first != third


def test_layouts_that_differ_only_once_surveyed_are_told_apart(tmp_path):
    (layout,) = layouts_of(tmp_path, ["a,b\n1,2\n"])
    settled = [dataclasses.replace(layout, columns=names) for names in (("a",), ("a", "b"))]
    assert [shipped(each).columns for each in settled] == [("a",), ("a", "b")]


def test_more_layouts_than_are_remembered(tmp_path):
    layouts = layouts_of(tmp_path, [f"a,b{number}\n1,2\n" for number in range(50)])
    pickles = [pickle.dumps(layout) for layout in layouts]
    assert [pickle.loads(data) for data in pickles] == layouts


def test_a_seed_reaches_functions_that_were_imported_by_name():
    draw, numpy_draw = pickle.loads(dumps_by_value([random.random, np.random.rand]))
    random.seed(1)
    np.random.seed(1)
    assert (draw(), numpy_draw()) == (random.Random(1).random(), np.random.RandomState(1).rand())
